"""The steps that eval.py's commands share: opening a checkpoint with a data set or with files."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from pcpn_mae import backend, datasets
from pcpn_mae.api import CloudReader, Model
from pcpn_mae.checkpoint import Checkpoint, load_checkpoint
from pcpn_mae.config import FIELDS, RunConfig, Settings, reject_flags
from pcpn_mae.console import create_progress_bar
from pcpn_mae.datasets import Dataset
from pcpn_mae.datasets.directories import walk_directory
from pcpn_mae.datasets.splits import exclude_from_test, get_supervised_fingerprints
from pcpn_mae.errors import UserError
from pcpn_mae.fused import use_fused_forward
from pcpn_mae.inference import Predictor
from pcpn_mae.preprocessing.features import check_attribute_scales
from pcpn_mae.presets import is_training_data, resolve_eval_config
from pcpn_mae.tasks import TASKS, require_task

logger = logging.getLogger(__name__)

TASK_FLAGS = {"votes": "classify", "ignore": "segment", "mask_ratio": "pretrain"}


def open_model(checkpoint: Checkpoint, config: RunConfig) -> Model:
    if checkpoint.is_official:
        points, patches = config.preprocess.points, config.preprocess.patches
        scale = "in the unit sphere" if config.preprocess.normalise else "not normalised"
        used = f"{points} points, {patches} patches, {scale}"
        logger.info("an official checkpoint records no preprocessing: using %s", used)
    return Model(checkpoint, config, backend.setup_process(config.runtime.device))


@contextmanager
def open_with_dataset(
    name: str, overrides: Settings, tasks: tuple[str, ...]
) -> Iterator[tuple[Predictor, Dataset, RunConfig]]:
    """Load a checkpoint of one of `tasks`, and the data that it was not trained on.

    With no `tasks`, only its backbone is needed, and the data is a classification set.
    """
    checkpoint = load_checkpoint(name)
    default_data = (
        checkpoint.settings.get("data") if checkpoint.task == "pretrain" and tasks else ""
    )
    data = default_data if default_data in datasets.GENERATORS else FIELDS["data"].default
    overrides = {"data": data} | overrides
    layout = datasets.detect_layout(overrides["data"])
    if tasks:
        require_task(checkpoint, *tasks)
        description = TASKS[checkpoint.task].description
        unused = [flag for flag, task in TASK_FLAGS.items() if task != checkpoint.task]
        reject_flags(overrides, unused, f"to {description}")
        config = resolve_eval_config(checkpoint, overrides, layout)
    else:
        reject_flags(overrides, TASK_FLAGS, "to frozen features")
        stored = dict(
            checkpoint.settings, block=0.0, attributes=(), holdout=FIELDS["holdout"].default
        )
        if layout == "npz" and not is_training_data(checkpoint, overrides, layout):
            stored["up"] = ""
        backbone = replace(checkpoint, task="classify", head="", settings=stored)
        config = resolve_eval_config(backbone, overrides, layout)
    model = open_model(checkpoint, config)
    if tasks:
        if checkpoint.task != "pretrain":
            model.check_preprocessing(("normalise", "block", "pose"))
        dataset = datasets.load_unseen_dataset(config, checkpoint)
        for sample in dataset.test:
            check_attribute_scales(
                sample, config.preprocess.attributes, checkpoint.attribute_scales
            )
    else:
        dataset = datasets.load_dataset(config, datasets.list_dataset(config))
        seen = get_supervised_fingerprints(checkpoint, dataset)
        dataset = exclude_from_test(dataset, config, seen)
        if not dataset.test:
            raise UserError(f"{config.data.data} has no cloud left for a test split")
    for message in dataset.messages:
        logger.info("%s", message)
    with use_fused_forward(model.network):
        yield replace(model.predictor, shard_and_show_progress=True), dataset, config


@contextmanager
def read_files(model: Model, names: list[str]) -> Iterator[tuple[Iterator[Path], CloudReader]]:
    """The files under `names`, and a reader that skips invalid ones. Raises on exit if it did."""
    paths = [path for name in names for path in walk_directory(Path(name)).clouds]

    def iter_with_progress() -> Iterator[Path]:
        with create_progress_bar("running", len(paths), "file") as bar:
            for path in paths:
                yield path
                bar.update()

    if not model.config.up:
        logger.info("taking z as up in these files; if it is y, add --up y")
    reader = CloudReader(model.config, skip_invalid=True)
    with use_fused_forward(model.network):
        yield iter_with_progress(), reader
    for message in reader.stats.format_messages():
        logger.info("%s", message)
    if reader.stats.skipped_count:
        raise UserError(f"{reader.stats.skipped_count} of {len(paths)} files were rejected")
