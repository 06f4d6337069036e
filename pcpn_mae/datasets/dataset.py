"""A data set in memory: its samples with duplicates grouped and labels encoded as class indices."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from pcpn_mae.config import RunConfig
from pcpn_mae.console import escape_text
from pcpn_mae.datasets.cache import compute_digest
from pcpn_mae.datasets.duplicates import group_duplicates
from pcpn_mae.datasets.generated import GENERATORS, GeneratedClouds, get_generator
from pcpn_mae.datasets.layouts import LAYOUTS
from pcpn_mae.datasets.listing import Listing
from pcpn_mae.datasets.loading import load_samples
from pcpn_mae.errors import UserError
from pcpn_mae.io import UNLABELLED
from pcpn_mae.preprocessing import PreprocessStats, Sample

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    train: list[Sample]
    test: list[Sample]
    classes: list[str] = field(default_factory=list)
    categories: dict[str, int] = field(default_factory=dict)  # each one's part count
    labelled_task: str = ""  # the task that its labels support
    has_test_split: bool = True  # on disk
    split_digest: str = ""  # without a test split, a hash of file names, labels and duplicates
    generated: GeneratedClouds | None = None  # replaces `train` in pre-training on formulas
    messages: list[str] = field(default_factory=list)  # about how it was read and split

    @property
    def digest(self) -> str:
        """Identifies the training split."""
        items = [(s.checksum, s.label, np.count_nonzero(s.row_labels >= 0)) for s in self.train]
        return compute_digest([self.classes, np.array(items).tolist()])


def get_labels(samples: Sequence[Sample]) -> Tensor:
    return torch.tensor([sample.label for sample in samples], dtype=torch.long)


def read_dataset(
    config: RunConfig, listing: Listing, classes: Sequence[str] = (), metadata_only: bool = False
) -> Dataset:
    """The splits as they are on disk. Labels index `classes`, by default the data set's own."""
    if config.task == "pretrain" and config.data.data in GENERATORS:
        generator, N = get_generator(config.data), config.preprocess.points
        generated = GeneratedClouds(generator, config.train.seed, N, config.data.clouds)
        test_points = generated[-torch.arange(1, 129)].points  # training ids are never negative
        return Dataset([], list(map(Sample.from_points, test_points.numpy())), generated=generated)

    train = load_samples(listing.train, config, metadata_only)
    test = load_samples(listing.test, config, False) if not metadata_only else []
    stats = PreprocessStats()
    for sample in train + test:
        stats.add_sample(sample, config.preprocess.points)
    dataset = Dataset(
        train,
        test,
        listing.classes,
        listing.categories,
        listing.task,
        has_test_split=bool(listing.test),
        messages=stats.format_messages(),
    )
    dataset = assign_groups(dataset, config)
    if not listing.test:
        names = [
            (source.path.name, s.label) for source, s in zip(listing.train, train, strict=True)
        ]
        groups = sorted({sample.group_id for sample in dataset.train})
        has_duplicates = len(groups) < len(names)
        digest = compute_digest([names, groups] if has_duplicates else names)
        dataset = replace(dataset, split_digest=digest)
    if config.task == "pretrain" or (metadata_only and config.task == "segment"):
        return dataset
    return encode_labels(dataset, config, list(classes))


def assign_groups(dataset: Dataset, config: RunConfig) -> Dataset:
    """Give duplicates one group id, and drop test samples that duplicate a training sample."""
    samples, train_count = dataset.train + dataset.test, len(dataset.train)
    group_ids = np.arange(len(samples))
    if not LAYOUTS[config.data.layout].is_published:
        fingerprints = np.stack([sample.fingerprint for sample in samples])
        labels = get_labels(samples).numpy() * (config.task != "segment")
        frames = 1 if config.data.legacy_split else 2  # formats 1 and 2 ignored rotated duplicates
        group_ids = group_duplicates(fingerprints[:, :frames], labels)
    samples = [replace(s, group_id=i) for s, i in zip(samples, group_ids.tolist(), strict=True)]
    test = [sample for sample in samples[train_count:] if sample.group_id >= train_count]
    messages = list(dataset.messages)
    if count := train_count - len(set(group_ids[:train_count].tolist())):
        messages.append(f"{count:,} training clouds are duplicates; a split keeps them together")
    if count := len(dataset.test) - len(test):
        messages.append(f"{count:,} test clouds duplicate training clouds, and are not scored")
    return replace(dataset, train=samples[:train_count], test=test, messages=messages)


def encode_labels(dataset: Dataset, config: RunConfig, classes: list[str]) -> Dataset:
    """Map label values to class indices. Unnamed values, such as 2 and 7, name their classes."""
    samples, name = dataset.train + dataset.test, config.data.data
    is_per_point = config.task == "segment"
    values = {sample.label for sample in samples}
    if is_per_point:
        values = {value for sample in samples for value in np.unique(sample.row_labels).tolist()}
        values -= {UNLABELLED, *config.data.ignore}
    if dataset.classes and not values <= set(range(len(dataset.classes))):
        span = f"from {min(values)} to {max(values)}"
        raise UserError(f"{name} names {len(dataset.classes)} classes, but has labels {span}")
    names = {value: dataset.classes[value] if dataset.classes else str(value) for value in values}
    if not classes:
        classes = dataset.classes or [names[value] for value in sorted(values)]
    if len(classes) < 2 or not values:
        raise UserError(f"{name} has fewer than two classes")
    if unknown := sorted(set(names.values()) - set(classes)):
        listed = ", ".join(map(escape_text, unknown[:5]))
        raise UserError(f"the classes of {name} differ from the checkpoint's, which lacks {listed}")
    indices = {value: classes.index(class_name) for value, class_name in names.items()}

    def encode_point_labels(labels: np.ndarray) -> np.ndarray:
        distinct, inverse = np.unique(labels, return_inverse=True)
        return np.array([indices.get(v, UNLABELLED) for v in distinct.tolist()], np.int32)[inverse]

    def encode_split(split: list[Sample]) -> list[Sample]:
        if not is_per_point:
            return [replace(sample, label=indices[sample.label]) for sample in split]
        return [
            set_point_labels(
                s, encode_point_labels(s.row_labels), encode_point_labels(s.point_labels)
            )
            for s in split
        ]

    train, test = encode_split(dataset.train), encode_split(dataset.test)
    return replace(dataset, train=train, test=test, classes=classes)


def set_point_labels(sample: Sample, row_labels: np.ndarray, point_labels: np.ndarray) -> Sample:
    """An unlabelled point inherits the label of a row that it represents, so none is lost."""
    inherited = np.full(len(sample.points), UNLABELLED, np.int32)
    is_labelled = row_labels != UNLABELLED
    inherited[sample.inverse_index[is_labelled]] = row_labels[is_labelled]
    point_labels = np.where(point_labels == UNLABELLED, inherited, point_labels)
    return replace(sample, row_labels=row_labels, point_labels=point_labels)


def log_dataset(dataset: Dataset, config: RunConfig) -> None:
    """Log the class counts, so that a misread directory is noticed at once."""
    for message in dataset.messages:
        logger.info("%s", message)
    if config.task == "pretrain":
        return
    is_per_point, counts = config.task == "segment", []
    for split in (dataset.train, dataset.test):
        labels = np.concatenate(
            [[-1], *(s.row_labels if is_per_point else [s.label] for s in split)]
        )
        counts.append(np.bincount(labels[labels >= 0], minlength=len(dataset.classes)))
    rows = zip(map(escape_text, dataset.classes), *counts, strict=True)
    listed = ", ".join(f"{name} {train:,}/{test:,}" for name, train, test in rows)
    unit = "points" if is_per_point else "clouds"
    logger.info("%d classes, with their training/test %s: %s", len(dataset.classes), unit, listed)
    fields = dict.fromkeys(name for sample in dataset.train for name in sample.field_names)
    used = {name.lower().removeprefix("scalar_") for name in config.preprocess.attributes}
    if is_per_point and (unused := [escape_text(name) for name in fields if name not in used]):
        logger.info("unused per-point fields, which --attributes can add: %s", " ".join(unused))
