"""Training from Python, with the same config, preprocessing and loop as train.py."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import nullcontext
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pcpn_mae import backend, datasets, run_directory, training
from pcpn_mae.api import Cloud, Model, as_clouds, get_cloud_name, read_cloud
from pcpn_mae.config import Settings, get_options, validate_overrides
from pcpn_mae.datasets import Listing, Source
from pcpn_mae.errors import UserError
from pcpn_mae.io import UNLABELLED
from pcpn_mae.io.validation import MAX_LABELS
from pcpn_mae.preprocessing import PreprocessStats
from pcpn_mae.presets import resolve_eval_config

COMMAND_ONLY_OPTIONS = ("data", "variant", "train_areas", "test_areas", "resume", "json")


def fit_classifier(clouds: Iterable[Cloud], labels: Iterable[Any], **options: Any) -> Model:
    """Train a classifier on `clouds`, given a label for each: all numbers or all strings.

    `options` are the flags of `train.py classify`, such as `init="tiny"`. Every cloud is trained on
    unless `holdout` says otherwise, and files are written only if `out` names a directory.
    """
    overrides, clouds = validate_options("classify", options), list(as_clouds(clouds))
    classes, indices = encode_class_labels(labels)
    if len(indices) != len(clouds):
        raise UserError(f"labels has {len(indices)} entries for {len(clouds)} clouds")
    sources = []
    for index, (cloud, label) in enumerate(zip(clouds, indices, strict=True)):
        name = get_cloud_name(cloud, index)
        sources.append(Source(Path(name), scans=[(read_cloud(cloud, name), label)]))
    return fit_model("classify", Listing(sources, [], "classify", classes), overrides)


def fit_segmenter(
    clouds: Cloud | Iterable[Cloud], point_labels: Iterable[Any] | None = None, **options: Any
) -> Model:
    """Train a segmenter on `clouds`, given an array of labels for each, with one for each row.

    Labels are integers, where a negative one means unlabelled, or strings. Without `point_labels`,
    they are read from the clouds. `options` are as for `fit_classifier`; scenes need `block`.
    """
    overrides, clouds = validate_options("segment", options), list(as_clouds(clouds))
    if not clouds:
        raise UserError("clouds is empty")
    classes: list[str] = []
    arrays: list[Any] = [None] * len(clouds)
    if point_labels is not None:
        classes, arrays = encode_point_labels(point_labels)
    if len(arrays) != len(clouds):
        raise UserError(f"point_labels has {len(arrays)} arrays for {len(clouds)} clouds")
    sources = []
    for index, (cloud, labels) in enumerate(zip(clouds, arrays, strict=True)):
        name = get_cloud_name(cloud, index)
        scan = read_cloud(cloud, name, True, overrides.get("attributes", ()), labels)
        sources.append(Source(Path(name), scans=[(scan, 0)]))
    return fit_model("segment", Listing(sources, [], "segment", classes), overrides)


def fit_model(command: str, listing: Listing, overrides: Settings) -> Model:
    from train import train_and_evaluate  # the one upward import: there is only one loop

    if backend.WORLD_SIZE > 1:
        raise UserError("fitting from Python runs in one process; under torchrun, use train.py")
    device = backend.select_device(overrides.get("device", "auto"))
    devices = range(0 if device.type == "cpu" else torch.accelerator.device_count())
    output = run_directory.open_run_directory(command, overrides) if "out" in overrides else None
    with (
        torch.random.fork_rng(devices, device_type=device.type),
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),  # for CUDA graphs
        torch.inference_mode(False),  # enables gradients too
        output or nullcontext() as directory,
    ):
        request = training.RunRequest.load(command, overrides, layout="user_directory")
        config = request.resolve(device)
        config, listing = training.select_preprocessing(request, config, listing, device)
        dataset = datasets.load_dataset(config, listing)
        checkpoint, scores = train_and_evaluate(
            config, dataset, request.init, None, device, directory, defer_signals=False
        )
        checkpoint = replace(checkpoint, path="the fitted model")  # for error messages
        model = Model(checkpoint, resolve_eval_config(checkpoint, {}), device)
    stats = PreprocessStats()
    for sample in dataset.train:
        stats.add_sample(sample, config.preprocess.points)
    for message in stats.format_messages(include_padding=False):
        warnings.warn(message, stacklevel=3)
    model.scores = scores
    return model


def validate_options(command: str, options: Settings) -> Settings:
    """Keyword arguments as the command's flags. None stands for a flag that is not given."""
    accepted = [name for name in get_options(command) if name not in COMMAND_ONLY_OPTIONS]
    options = {name: value for name, value in options.items() if value is not None}
    if "device" in options:
        options["device"] = str(options["device"])  # it may be a torch.device
    overrides = validate_overrides(options, accepted)
    for name in ("keep", "save_every", "figures"):
        if overrides.get(name) and "out" not in overrides:
            raise UserError(f"{name} needs out, the directory to write to")
    return {"holdout": 0.0, "data": "the input"} | overrides  # `data` only names it in messages


def encode_class_labels(labels: Iterable[Any]) -> tuple[list[str], list[int]]:
    """The sorted class names, and each label's index among them."""
    values, indices = np.unique(as_label_array(labels, "labels"), return_inverse=True)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UserError("labels has NaN or infinite values")
    if len(values) < 2:
        raise UserError(f"labels must have two or more distinct values, not {values.tolist()}")
    suffix = ".0" if values.dtype.kind == "f" else ""
    return [str(value).removesuffix(suffix) for value in values], indices.tolist()


def encode_point_labels(point_labels: Any) -> tuple[list[str], list[np.ndarray]]:
    """The sorted class names, if the labels are strings, and an integer array for each cloud."""
    if isinstance(point_labels, Iterator):
        point_labels = list(point_labels)
    if not np.iterable(point_labels) or np.ndim(next(iter(point_labels), 0)) == 0:
        point_labels = [point_labels]  # of a single cloud
    arrays = [as_label_array(labels, "point_labels") for labels in point_labels]
    values = np.unique(np.concatenate([np.unique(array) for array in arrays]))
    are_strings = values.dtype.kind == "U"
    values = values if are_strings else values[values > UNLABELLED]
    if not 2 <= len(values) <= MAX_LABELS:
        raise UserError(f"point_labels has {len(values):,} classes; expected 2 to {MAX_LABELS}")
    if are_strings:
        return values.tolist(), [np.searchsorted(values, array.astype(str)) for array in arrays]
    if not all(value % 1 == 0 for value in values.tolist()):
        raise UserError("point_labels must be integers or strings, not fractions")
    unlabelled = np.int64(UNLABELLED)  # `fmax` replaces NaN and negative labels by it
    return [], [np.fmax(array, unlabelled).astype(np.int64) for array in arrays]


def as_label_array(labels: Any, name: str) -> np.ndarray:
    """A one-dimensional array of numbers or of strings. Errors refer to the argument `name`."""
    if isinstance(labels, torch.Tensor):
        labels = labels.numpy(force=True)
    if not np.iterable(labels) or isinstance(labels, str | Mapping | Set):
        raise UserError(f"{name} must be a sequence of labels, not {type(labels).__name__}")
    if not isinstance(labels, np.ndarray) or labels.dtype.kind in "OT":
        items = [x.tolist() if isinstance(x, torch.Tensor | np.ndarray) else x for x in labels]
        is_uniform = any(all(isinstance(x, t) for x in items) for t in (str, Real | np.bool_))
        labels = np.array(items if is_uniform else [None])  # NumPy would convert 1 to "1"
    if labels.ndim != 1 or labels.dtype.kind not in "biufU":
        raise UserError(f"{name} must be one-dimensional, and all numbers or all strings")
    return labels
