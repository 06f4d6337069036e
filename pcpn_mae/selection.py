"""Choosing a run's pose, and whether it uses size, by cross-validation on its training files.

The features come from the frozen shipped encoder, so this takes seconds whatever the run's network.
"""

import logging
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from patches import gather_points
from pcpn_mae.checkpoint import get_shipped_path, load_checkpoint
from pcpn_mae.config import RunConfig, Settings
from pcpn_mae.datasets import LAYOUTS, Listing, Source, read_dataset
from pcpn_mae.datasets.loading import load_samples
from pcpn_mae.datasets.splits import sample_fold, select_shots, split_dataset
from pcpn_mae.errors import UserError
from pcpn_mae.fused import use_fused_forward
from pcpn_mae.inference import Predictor
from pcpn_mae.io import UNLABELLED
from pcpn_mae.lda import Examples, cross_validate
from pcpn_mae.preprocessing import Sample, collate_samples
from pcpn_mae.preprocessing.objects import convert_to_y_up
from pcpn_mae.preprocessing.scenes import suggest_width_if_scene
from pcpn_mae.tasks import build_model

logger = logging.getLogger(__name__)

CLASSIFY_CLOUDS = 300  # to cross-validate on; at least ten of each class
SEGMENT_CLOUDS = 48


def reject_scenes(config: RunConfig, listing: Listing) -> None:
    """Raise if files that would be segmented as objects look like scenes."""
    if (
        config.task != "segment"
        or config.preprocess.block
        or not LAYOUTS[config.data.layout].is_user_data
    ):
        return
    sources = listing.train[:: 1 + len(listing.train) // 5]
    clouds = (convert_to_y_up(s.read()[0][0].points, config.preprocess.up) for s in sources)
    widths = sorted(map(suggest_width_if_scene, clouds))
    if widths and (width := widths[len(widths) // 2]):
        raise UserError(
            f"the clouds of {config.data.data} look like scenes; add --block {width:g} to "
            "split them into blocks of that width, or --block 0 if they are objects"
        )


def select_pose_and_size(config: RunConfig, listing: Listing, device: torch.device) -> Settings:
    """Values for those of --pose and --use-size that `config` leaves to be selected."""
    poses = ["upright", "any", "fixed"] if config.train.select_pose else [config.preprocess.pose]
    selected = {"pose": poses[0], "use_size": config.preprocess.use_size}
    subset = select_training_subset(config, listing)
    if len({sample.group_id for sample in subset}) < 2:
        return selected  # nothing can be held out

    read_source = cache(lambda index: listing.train[index].read())
    sources = []
    for source_index, scan_index in (sample.source_index for sample in subset):
        scan = read_source(source_index)[scan_index]
        sources.append(Source(listing.train[source_index].path, scans=[scan]))
    encoder = load_checkpoint(get_shipped_path("tiny"))
    architecture = replace(encoder.architecture, patches=config.preprocess.patches)
    try:
        network = build_model(replace(encoder, architecture=architecture)).to(device)
    except UserError:
        logger.info("using --pose %s, since weights/tiny.pt does not match models.py", poses[0])
        return selected
    count_errors = count_class_errors if config.task == "classify" else count_part_errors
    errors = {}  # by pose: the counts without size, and with it
    with use_fused_forward(network):
        for pose in poses:
            pose_config = config.replace(pose=pose, use_size=True)
            samples = [
                replace(sample, label=metadata.label, group_id=metadata.group_id)
                for sample, metadata in zip(
                    load_samples(sources, pose_config, False), subset, strict=True
                )
            ]
            predictor = Predictor(network, pose_config.preprocess, shard_and_show_progress=True)
            errors[pose] = count_errors(predictor, samples, config)

    flags = []
    if config.train.select_pose:
        least_errors = {pose: min(counts) for pose, counts in errors.items()}
        selected["pose"] = select_pose(least_errors, config.task)
        flags.append(f"--pose {selected['pose']}")
    if config.train.select_size:
        # Size ties a classifier to one unit, so it must reduce the error count by about a tenth.
        without_size, with_size = errors[str(selected["pose"])]
        selected["use_size"] = without_size - with_size > max(0, without_size / 10 - 1)
        flags.append("--use-size" if selected["use_size"] else "--no-use-size")
    logger.info("chose %s, by cross-validation on the training files", " ".join(flags))
    return selected


def select_training_subset(config: RunConfig, listing: Listing) -> list[Sample]:
    """Some of the run's training samples, without their points. Few-shot runs use fold 0's."""
    dataset = split_dataset(read_dataset(config, listing, metadata_only=True), config)
    if config.data.way:
        dataset = sample_fold(replace(dataset, test=dataset.train), config)
    generator = torch.Generator().manual_seed(0)
    if config.task == "segment":
        order = torch.randperm(len(dataset.train), generator=generator)
        return [dataset.train[i] for i in order[:SEGMENT_CLOUDS]]
    class_count = len(dataset.classes)
    shots = max(10, CLASSIFY_CLOUDS // class_count)
    return select_shots(dataset.train, torch.arange(class_count), shots, generator)


def select_pose(errors: dict[str, int], task: str) -> str:
    """A pose other than `upright` needs a gain beyond the noise of the error count, √count."""
    if task == "classify":
        pose = (
            "any"
            if errors["any"] < errors["upright"] - (errors["upright"] + 1) ** 0.5
            else "upright"
        )
        fixed_threshold = errors[pose] - 2 * (errors[pose] + 1) ** 0.5
    else:  # parts differ mostly in local shape, so here it is `upright` that needs a gain
        pose = "any" if errors["any"] < 1.05 * errors["upright"] else "upright"
        fixed_threshold = 0.7 * errors[pose] - 2 * (errors[pose] + 1) ** 0.5
    return "fixed" if errors["fixed"] < fixed_threshold else pose


def count_class_errors(predictor: Predictor, samples: list[Sample], config: RunConfig) -> list[int]:
    """LDA's error counts without and with size; or only one of them, if --use-size is given."""
    examples = predictor.extract_examples(samples)
    choices = [False, True] if config.train.select_size else [config.preprocess.use_size]
    sizes = [examples.log_sizes[:, : 3 * use_size] for use_size in choices]
    return [count_lda_errors(examples._replace(log_sizes=log_sizes)) for log_sizes in sizes]


def count_part_errors(predictor: Predictor, samples: list[Sample], config: RunConfig) -> list[int]:
    """LDA's error count in predicting each patch centre's label from its token."""
    tokens, centre_index = predictor.encode_tokens(samples)
    point_labels = collate_samples(samples, config.preprocess.points).point_labels
    labels = gather_points(point_labels, centre_index)
    group_ids = torch.tensor([sample.group_id for sample in samples])[:, None].expand_as(labels)
    is_labelled = torch.from_numpy(~np.isin(labels, [UNLABELLED, *config.data.ignore]))
    if not is_labelled.any():
        return [0]
    examples = Examples(tokens, tokens[..., :0], labels, group_ids).select(is_labelled)
    return [
        count_lda_errors(examples._replace(labels=examples.labels.unique(return_inverse=True)[1]))
    ]


def count_lda_errors(examples: Examples) -> int:
    logits, _ = cross_validate(examples, int(examples.labels.max()) + 1)
    return int((logits.argmax(1) != examples.labels).sum())
