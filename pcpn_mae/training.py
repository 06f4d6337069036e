"""The steps around train.py's loop: the config, the initial model, batches and calibration."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from data import CloudBatch
from pcpn_mae import backend
from pcpn_mae.checkpoint import Checkpoint, load_checkpoint, load_weights
from pcpn_mae.config import FIELDS, RunConfig, Settings
from pcpn_mae.datasets import GENERATORS, LAYOUTS, Dataset, Listing, detect_layout
from pcpn_mae.datasets.generated import GeneratedClouds
from pcpn_mae.datasets.listing import preload_training_files
from pcpn_mae.datasets.splits import derive_seed, get_supervised_fingerprints, select_shots
from pcpn_mae.errors import UserError
from pcpn_mae.inference import Predictor, seed_device, use_eval_mode
from pcpn_mae.io import UNLABELLED
from pcpn_mae.lda import fit_lda
from pcpn_mae.metrics import Scores
from pcpn_mae.optim import build_optimizer
from pcpn_mae.preprocessing import collate_samples, scenes
from pcpn_mae.preprocessing.features import check_attribute_scales
from pcpn_mae.presets import resolve_architecture, resolve_config, resolve_resumed_config
from pcpn_mae.selection import reject_scenes, select_pose_and_size
from pcpn_mae.tasks import TASKS, build_model, evaluate, wrap_for_inference

logger = logging.getLogger(__name__)

MAX_LDA_EXAMPLES = 5000
CALIBRATION_BATCHES = 16
EVALUATION_FRACTION, MIN_EVALUATED_CLOUDS = 0.08, 32
TRAINING_COST, CALIBRATION_COST = 2.5, 1.5  # of one cloud, in forward passes


@dataclass(frozen=True)
class RunRequest:
    """What a training command asks for, with the checkpoints that it names."""

    command: str
    overrides: Settings
    layout: str
    init: Checkpoint | None = None
    resumed: Checkpoint | None = None

    @staticmethod
    def load(
        command: str, overrides: Settings, resumed: Checkpoint | None = None, layout: str = ""
    ) -> "RunRequest":
        settings = resumed.settings if resumed else overrides
        layout = layout or detect_layout(settings.get("data", FIELDS["data"].default))
        needs_init = settings.get("init") and (not resumed or command == "fewshot")
        init = load_checkpoint(settings["init"]) if needs_init else None
        return RunRequest(command, overrides, layout, init, resumed)

    def resolve(self, device: torch.device) -> RunConfig:
        if self.resumed is None:
            config = resolve_config(self.command, self.overrides, self.layout, self.init)
            resolve_architecture(config, self.init)  # rejects an invalid one before data is read
        elif self.resumed.task != resolve_config(self.command, {}, self.layout).task:
            raise UserError(
                f"{self.resumed.path} is from `{self.resumed.task}`; resume it with that"
            )
        else:
            config = resolve_resumed_config(self.resumed.config, self.overrides, self.layout)
        precision = self.overrides.get("precision", config.train.precision)
        if precision == "bfloat16" and "precision" not in self.overrides:
            precision = backend.resolve_precision("auto", device)
            if precision != "bfloat16":
                logger.info("continuing in float32, because %s has no native bfloat16", device)
        return config.replace(precision=backend.resolve_precision(precision, device))


def select_preprocessing(
    request: RunRequest, config: RunConfig, listing: Listing, device: torch.device
) -> tuple[RunConfig, Listing]:
    """Check a new run's files, and select its pose and size. The listing keeps what was read."""
    if listing.test and not listing.train:
        raise UserError(f"{config.data.data} has only a test split; add training files")
    if request.resumed:
        return config, listing
    init_up = request.init.settings.get("up") if request.init else ""
    up = config.preprocess.up or LAYOUTS[request.layout].up
    if init_up and init_up != up and "up" not in request.overrides:
        logger.info("taking %s as up in this data; --init was trained with --up %s", up, init_up)
    is_selecting = config.train.select_pose or config.train.select_size
    if is_selecting:
        listing = preload_training_files(listing)
    if "block" not in request.overrides:
        reject_scenes(config, listing)
    if is_selecting:
        overrides = request.overrides | select_pose_and_size(config, listing, device)
        config = replace(request, overrides=overrides).resolve(device)
    return config, listing


def initialise_model(
    config: RunConfig, dataset: Dataset, init: Checkpoint | None, resumed: Checkpoint | None
) -> tuple[Any, Checkpoint]:
    """The model on the CPU, and a checkpoint that describes it and its training data."""
    data_digest = "" if config.data.data in GENERATORS else dataset.digest
    if resumed:
        has_same_classes = config.task == "pretrain" or resumed.classes == dataset.classes
        has_same_data = resumed.data_digest in ("", data_digest)
        if not (
            has_same_classes and has_same_data and resumed.split_digest == dataset.split_digest
        ):
            raise UserError(f"{config.data.data} has changed since {resumed.path}; start a new run")
    elif not dataset.train and not dataset.generated:
        raise UserError(f"{config.data.data} has no labelled training clouds")
    checkpoint = resumed or Checkpoint(
        config.task,
        config.model.size,
        resolve_architecture(config, init),
        settings={},
        head=TASKS[config.task].get_head(config),
        classes=dataset.classes if config.task != "pretrain" else [],
        categories=dataset.categories,
        init_fingerprints=get_supervised_fingerprints(init, dataset) if init else None,
        split_digest=dataset.split_digest,
        step=0,
        finished=False,
    )
    checkpoint = replace(checkpoint, settings=config.to_settings(), data_digest=data_digest)
    if data_digest:
        checkpoint = record_training_data(checkpoint, dataset, config)
    torch.default_generator.manual_seed(derive_seed(config.train.seed, "weights", config.data.fold))
    model = build_model(checkpoint)
    if init and not resumed:
        load_weights(model.backbone, init, "backbone.")
    model.backbone.requires_grad_(not config.model.freeze).train(not config.model.freeze)
    return model, replace(checkpoint, weights={})


def record_training_data(checkpoint: Checkpoint, dataset: Dataset, config: RunConfig) -> Checkpoint:
    """Add what `score` and `predict` compare their input with."""
    samples, preprocess = dataset.train, config.preprocess
    checkpoint = replace(
        checkpoint,
        fingerprints=torch.from_numpy(np.stack([sample.fingerprint for sample in samples])),
    )
    if preprocess.attributes:
        scales = np.median([sample.attribute_scales for sample in samples], axis=0).tolist()
        for sample in samples + dataset.test:
            check_attribute_scales(sample, preprocess.attributes, scales)
        checkpoint = replace(checkpoint, attribute_scales=scales)
    if config.task == "segment" and preprocess.block and LAYOUTS[config.data.layout].is_user_data:
        scale = scenes.estimate_scene_scale(samples, preprocess.points).length
        checkpoint = replace(checkpoint, scene_scale=scale)
    return checkpoint


def create_optimizer(
    model: nn.Module, config: RunConfig, checkpoint: Checkpoint
) -> torch.optim.Optimizer:
    """The run's optimizer, with the state in `checkpoint`."""
    optimizer = build_optimizer(
        model,
        next(model.parameters()).device,
        lr=config.train.lr,
        weight_decay=config.train.weight_decay,
        use_muon=config.train.optimizer == "muon",
        backbone_lr_scale=config.train.backbone_lr_scale,
        precision=config.train.precision,
    )
    optimizer.load_state_dict(optimizer.state_dict() | {"state": checkpoint.optimizer})
    return optimizer


def build_training_clouds(dataset: Dataset, config: RunConfig) -> CloudBatch | GeneratedClouds:
    N = config.preprocess.points
    if dataset.generated:
        return dataset.generated
    if config.task == "segment" and config.preprocess.block and config.preprocess.shifted_grids:
        return scenes.sample_training_blocks(dataset.train, N, config.train.seed)
    clouds = collate_samples(dataset.train, N)
    if config.task != "segment":
        return clouds
    has_labels = (clouds.point_labels != UNLABELLED).any(1)
    return clouds if has_labels.all() else clouds[has_labels]


def compute_class_weights(
    clouds: CloudBatch | GeneratedClouds, class_count: int, config: RunConfig
) -> Tensor:
    """(largest frequency / frequency) ** power for each point label, or ones."""
    if not (config.train.class_weights and isinstance(clouds, CloudBatch)):
        return torch.ones(class_count)
    labels = clouds.point_labels[clouds.valid_mask & (clouds.point_labels != UNLABELLED)]
    counts = labels.bincount(minlength=class_count).clamp_min(1)
    power = 1 / 2 if config.train.queries else 1 / 3  # for our queries, or for MaskSurf's loss
    return (counts.max() / counts) ** power


class BatchSampler:
    """`sampler[step]` holds the ids of this process's clouds. Each epoch has a seeded order."""

    def __init__(self, cloud_count: int, config: RunConfig, device: torch.device):
        train, world_size = config.train, backend.WORLD_SIZE
        self.cloud_count, self.seed, self.device = cloud_count, train.seed, device
        is_stream = config.task == "pretrain" and config.data.data in GENERATORS
        self.epoch_id_offset = cloud_count if is_stream and not config.data.clouds else 0
        self.batch_size = min(train.batch_size, cloud_count) // world_size * world_size
        if self.batch_size < 2 * world_size:
            actual = f"found {cloud_count} training clouds and --batch-size {train.batch_size}"
            raise UserError(f"each process needs two clouds a step; {actual}")
        self.steps_per_epoch = cloud_count // self.batch_size  # the incomplete batch is dropped
        self.total_steps = train.steps or max(train.min_steps, train.epochs * self.steps_per_epoch)
        epochs = self.total_steps // self.steps_per_epoch
        if config.runtime.keep and max(config.runtime.keep) > epochs:
            raise UserError(f"--keep {max(config.runtime.keep)} is past the run's {epochs} epochs")
        self.epoch, self.ids = 0, self.shuffle_epoch(0)

    def __getitem__(self, step: int) -> Tensor:
        epoch, batch = divmod(step, self.steps_per_epoch)
        if epoch != self.epoch:
            self.epoch, self.ids = epoch, self.shuffle_epoch(epoch)
        return self.ids[batch, backend.RANK]

    def shuffle_epoch(self, epoch: int) -> Tensor:
        """Ids (steps, processes, clouds)."""
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "epoch", epoch))
        ids = torch.randperm(self.cloud_count, generator=generator) + epoch * self.epoch_id_offset
        ids = ids[: self.steps_per_epoch * self.batch_size]
        return ids.view(self.steps_per_epoch, backend.WORLD_SIZE, -1).to(self.device)

    def get_completed_epoch(self, completed_steps: int) -> int:
        """The number of the epoch that has just ended, or 0 within an epoch."""
        epoch, remainder = divmod(completed_steps, self.steps_per_epoch)
        return 0 if remainder else epoch


class EvalSchedule(NamedTuple):
    """The evaluations for the curves, on part of the test split. No model selection uses them."""

    steps: set[int]  # counts of completed steps; the final evaluation is not among them
    batch_count: int  # to calibrate BatchNorm on
    cloud_count: int  # to score


def schedule_evaluations(sampler: BatchSampler, config: RunConfig) -> EvalSchedule:
    """Spend under a tenth of the training time. Costs are in forward passes of one cloud."""
    training_cost = (
        TRAINING_COST * sampler.total_steps * sampler.batch_size * (1 - config.train.mask_ratio)
    )
    budget, calibration_cost = (
        EVALUATION_FRACTION * training_cost,
        CALIBRATION_COST * sampler.batch_size,
    )
    min_cost = calibration_cost + MIN_EVALUATED_CLOUDS
    count = config.runtime.evaluations or min(5, 1 + int(budget / min_cost))
    cost = max(min_cost, budget / max(1, count - 1))
    batches = min(max(1, int(cost / 4 / calibration_cost)), CALIBRATION_BATCHES)
    cloud_cost = 5 if config.task == "segment" else 1  # it labels more points than in training
    steps = {math.ceil(i * sampler.total_steps / count) for i in range(1, count)} - {
        sampler.total_steps
    }
    return EvalSchedule(steps, batches, int((cost - batches * calibration_cost) / cloud_cost))


def evaluate_subset(
    model: nn.Module, checkpoint: Checkpoint, dataset: Dataset, count: int
) -> Scores:
    """Score `count` random test blocks, without flips, shifted grids or votes."""
    lengths = [len(sample.lengths) for sample in dataset.test]
    is_selected = np.random.default_rng(0).permutation(sum(lengths)) < count
    masks = np.split(is_selected, np.cumsum(lengths)[:-1])
    test = [
        s.select_blocks(mask) for s, mask in zip(dataset.test, masks, strict=False) if mask.any()
    ]
    test = [sample for sample in test if not sample.is_unlabelled]
    config = checkpoint.config.replace(pose="fixed", shifted_grids=0, votes=0)
    predictor = make_predictor(model, checkpoint, config)
    return evaluate(predictor, replace(dataset, test=test), config).scores


def make_predictor(model: nn.Module, checkpoint: Checkpoint, config: RunConfig) -> Predictor:
    network = wrap_for_inference(model, checkpoint, config.preprocess.pose)
    return Predictor(network, config.preprocess, shard_and_show_progress=True)


def calibrate_batch_norm(
    model: nn.Module,
    forward: Callable[[Tensor], Tensor],
    sampler: BatchSampler,
    batch_count: int = CALIBRATION_BATCHES,
) -> None:
    """Set BatchNorm's statistics to their mean over the first `batch_count` training batches.

    The running averages of training take about 100 steps to converge.
    """
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm1d)]
    norms = [norm for norm in norms if norm.weight.requires_grad]  # frozen ones are kept
    seed_device(sampler.seed, sampler.device)
    with use_eval_mode(model), backend.optimized_forward(sampler.device, "float32"):
        for count, ids in enumerate(sampler.shuffle_epoch(0)[:batch_count, 0] if norms else [], 1):
            for norm in norms:
                norm.train()
                norm.momentum = 1 / count
            forward(ids)
    for norm in norms:
        norm.momentum = 0.1  # torch's default, which training uses


def fit_lda_head(model: nn.Module, checkpoint: Checkpoint, dataset: Dataset) -> dict[str, Tensor]:
    """The state dict of the run's LDA head, or an empty one if it has none."""
    config, class_count = checkpoint.config, len(dataset.classes)
    if not config.model.lda_head:
        return {}
    shots = max(10, MAX_LDA_EXAMPLES // class_count)
    generator = torch.Generator().manual_seed(config.train.seed)
    samples = select_shots(dataset.train, torch.arange(class_count), shots, generator)
    examples = make_predictor(model, checkpoint, config).extract_examples(samples)
    return dict(fit_lda(examples, class_count).state_dict())
