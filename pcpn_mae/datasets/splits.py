"""Held-out, validation and few-shot splits. All are seeded, so every command computes the same."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from data import sample_shots, split_holdout
from pcpn_mae.checkpoint import Checkpoint
from pcpn_mae.config import RunConfig
from pcpn_mae.datasets.cache import compute_digest
from pcpn_mae.datasets.dataset import Dataset, get_labels, read_dataset, set_point_labels
from pcpn_mae.datasets.duplicates import group_duplicates
from pcpn_mae.datasets.generated import GENERATORS
from pcpn_mae.datasets.layouts import LAYOUTS, list_dataset
from pcpn_mae.datasets.listing import Listing
from pcpn_mae.errors import UserError
from pcpn_mae.io import UNLABELLED
from pcpn_mae.preprocessing import Sample

logger = logging.getLogger(__name__)

TEST_CLOUDS_PER_CLASS = 20  # in a few-shot fold

type Split = tuple[list[Sample], list[Sample]]  # train, test


def derive_seed(*keys: object) -> int:
    return int(compute_digest(keys)[:15], 16)


def load_dataset(config: RunConfig, listing: Listing) -> Dataset:
    return split_dataset(read_dataset(config, listing), config)


def split_dataset(dataset: Dataset, config: RunConfig) -> Dataset:
    """Apply --holdout, --validation and --shots."""
    train, test, messages = dataset.train, dataset.test, list(dataset.messages)
    if not dataset.has_test_split and config.data.holdout:
        train, test = split_samples(train, config.data.holdout, config)
        messages.append(
            f"no test split: holding out {config.data.holdout:.0%} (--holdout 0 trains on all)"
        )
    if config.data.validation:
        train, test = split_samples(train, config.data.validation, config)
    if config.data.shots and not config.data.way:
        generator = torch.Generator().manual_seed(config.train.seed)
        train = select_shots(
            train, torch.arange(len(dataset.classes)), config.data.shots, generator
        )
    train, test = ([s for s in split if not s.is_unlabelled] for split in (train, test))
    return replace(dataset, train=train, test=test, messages=messages)


def select_shots(
    samples: list[Sample], classes: torch.Tensor, shots: int, generator: torch.Generator
) -> list[Sample]:
    return [samples[i] for i in sample_shots(get_labels(samples), classes, shots, generator)]


def split_samples(samples: list[Sample], fraction: float, config: RunConfig) -> Split:
    """Hold out files of each class; failing that, of any class; failing that, part of a scene."""
    labels = get_labels(samples)
    group_ids = torch.tensor([sample.group_id for sample in samples])
    held_out = split_holdout(labels, group_ids, fraction) if samples else labels.bool()
    if samples and not held_out.any() and (config.task == "segment" or config.preprocess.block):
        if len(group_ids.unique()) > 1:
            held_out = split_holdout(torch.zeros_like(labels), group_ids, fraction)
        elif config.task == "segment" and not config.data.legacy_split and len(samples[0].points):
            return split_scene_labels(samples[0], fraction)
        elif (count := len(samples[0].lengths)) > 1:
            mask = split_holdout(torch.zeros(count), torch.arange(count), fraction).numpy()
            return [samples[0].select_blocks(~mask)], [samples[0].select_blocks(mask)]
    return list(compress(samples, ~held_out)), list(compress(samples, held_out))


def split_scene_labels(scene: Sample, fraction: float) -> Split:
    """Hold out `fraction` of each class's labels. Both splits keep all points, as context.

    Labels are taken block by block, so that a held-out point rarely adjoins a trained one.
    """
    block_rank = np.random.default_rng(0).permutation(len(scene.lengths)).repeat(scene.lengths)
    point_rank = np.lexsort([scene.points[:, 0], block_rank]).argsort()
    order = point_rank[scene.inverse_index].argsort(kind="stable")
    held_out = np.zeros(len(order), bool)
    for label in np.setdiff1d(scene.row_labels, UNLABELLED):
        rows = order[scene.row_labels[order] == label]
        held_out[rows[: min(round(fraction * len(rows)), len(rows) - 1)]] = True
    unlabelled = np.full(len(scene.points), UNLABELLED, np.int32)
    train, test = (
        [set_point_labels(scene, np.where(mask, scene.row_labels, UNLABELLED), unlabelled)]
        for mask in (~held_out, held_out)
    )
    return train, test


def iter_folds(config: RunConfig, listing: Listing) -> Iterator[tuple[RunConfig, Dataset]]:
    """The published few-shot folds if the data set has them, and otherwise seeded ones."""
    is_published = config.data.layout == "few_shot_folds"
    dataset = None if is_published else load_dataset(config, listing)
    for fold_config in (config.replace(fold=fold) for fold in range(config.data.folds)):
        if dataset is None:
            yield fold_config, load_dataset(fold_config, list_dataset(fold_config))
        else:
            yield fold_config, sample_fold(dataset, fold_config)


def sample_fold(dataset: Dataset, config: RunConfig) -> Dataset:
    """`way` random classes, each with `shots` training clouds and some test clouds."""
    way, shots, class_count = config.data.way, config.data.shots, len(dataset.classes)
    is_eligible = get_labels(dataset.train).bincount(minlength=class_count) >= shots
    is_eligible &= get_labels(dataset.test).bincount(minlength=class_count) > 0
    eligible = is_eligible.nonzero()[:, 0]
    if len(eligible) < way:
        required = f"{shots} training clouds and a test cloud"
        raise UserError(f"--way {way}: only {len(eligible)} classes have {required}")
    seed = derive_seed(config.train.seed, "fold", config.data.fold)
    generator = torch.Generator().manual_seed(seed)
    classes = eligible[torch.randperm(len(eligible), generator=generator)[:way]].sort().values
    train, test = (
        [
            replace(sample, label=classes.tolist().index(sample.label))
            for sample in select_shots(split, classes, count, generator)
        ]
        for split, count in ((dataset.train, shots), (dataset.test, TEST_CLOUDS_PER_CLASS))
    )
    names = [dataset.classes[label] for label in classes]
    messages = dataset.messages if config.data.fold == 0 else []
    return replace(dataset, train=train, test=test, classes=names, messages=messages)


def load_unseen_dataset(config: RunConfig, checkpoint: Checkpoint) -> Dataset:
    """A data set whose test split excludes the training clouds of `checkpoint`."""
    name = config.data.data
    classes = [] if checkpoint.is_official else checkpoint.classes  # an official file has no names
    stored = read_dataset(config, list_dataset(config), classes)
    if config.task != "pretrain" and len(stored.classes) != len(checkpoint.classes):
        counts = (
            f"{len(stored.classes)} classes, and {checkpoint.path} has {len(checkpoint.classes)}"
        )
        raise UserError(f"{name} has {counts}")
    dataset, seen_count = split_dataset(stored, config), 0
    is_benchmark = is_published_test_split(dataset, config)
    if checkpoint.fingerprints is None:
        check_legacy_split(dataset, config, checkpoint)
    elif dataset.digest != checkpoint.data_digest and not is_benchmark:
        if not (dataset.has_test_split or config.data.validation):
            dataset = replace(stored, train=[], test=stored.train)
        unseen = drop_seen_samples(dataset.test, checkpoint.fingerprints)
        seen_count = len(dataset.test) - len(unseen)
        dataset = replace(dataset, test=unseen, messages=stored.messages)
    elif not dataset.has_test_split:
        seen_count = len(dataset.train)
        dataset = replace(dataset, messages=stored.messages)
    dataset = exclude_from_test(dataset, config, checkpoint.init_fingerprints)
    message = f"{seen_count:,} clouds were trained on by {checkpoint.path}"
    if not dataset.test:
        raise UserError(f"{name} has no cloud to score" + (f": {message}" if seen_count else ""))
    if seen_count:
        return replace(dataset, messages=[*dataset.messages, f"{message}; scoring only the rest"])
    return dataset


def drop_seen_samples(samples: list[Sample], seen: Tensor) -> list[Sample]:
    """The samples that are not duplicates of a cloud with one of the fingerprints `seen`."""
    fingerprints = np.concatenate([seen, *([sample.fingerprint] for sample in samples)])
    group_ids = group_duplicates(fingerprints, np.zeros(len(fingerprints)))
    return list(compress(samples, group_ids[len(seen) :] >= len(seen)))


def get_supervised_fingerprints(checkpoint: Checkpoint, dataset: Dataset) -> Tensor | None:
    """Of the clouds whose labels `checkpoint` has seen, unless they are `dataset`'s own split."""
    is_other_data = checkpoint.task != "pretrain" and checkpoint.data_digest != dataset.digest
    own = checkpoint.fingerprints if is_other_data else None
    tensors = [x for x in (checkpoint.init_fingerprints, own) if x is not None]
    return torch.cat(tensors) if tensors else None


def exclude_from_test(dataset: Dataset, config: RunConfig, seen: Tensor | None) -> Dataset:
    """Drop the test clouds with the fingerprints `seen`. A published test split is kept whole."""
    if seen is None or is_published_test_split(dataset, config):
        return dataset
    test = drop_seen_samples(dataset.test, seen)
    if not (count := len(dataset.test) - len(test)):
        return dataset
    message = f"{count:,} test clouds trained the backbone with their labels, and are not scored"
    if not test and config.data.way:
        raise UserError(f"all {message}; use another --init")
    return replace(dataset, test=test, messages=[*dataset.messages, message])


def is_published_test_split(dataset: Dataset, config: RunConfig) -> bool:
    is_published = LAYOUTS[config.data.layout].is_published
    return is_published and dataset.has_test_split and not config.data.validation


def check_legacy_split(dataset: Dataset, config: RunConfig, checkpoint: Checkpoint) -> None:
    """Formats 1 and 2 do not identify their training clouds, so only their own split is safe."""
    if checkpoint.step is None or checkpoint.config.data.data in GENERATORS:
        return
    digests = dataset.split_digest, checkpoint.split_digest
    is_other_holdout = all(digests) and digests[0] != digests[1]
    is_other_validation = config.data.validation not in (0, checkpoint.config.data.validation)
    if is_other_holdout or is_other_validation:
        raise UserError(
            f"{config.data.data} is not split as it was for training, so the score may include "
            "training files; put the files to score under test/"
        )
    if dataset.split_digest and not checkpoint.split_digest:
        logger.warning(
            "%s does not record its training files, so none is left out", checkpoint.path
        )
