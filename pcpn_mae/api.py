"""The Python API: `load`, and the Model that it returns. eval.py calls the same methods."""

import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from models import Backbone
from patches import find_three_nearest
from pcpn_mae import backend
from pcpn_mae.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from pcpn_mae.config import PreprocessConfig, RunConfig, format_flag, validate_overrides
from pcpn_mae.errors import UserError, wrap_read_errors
from pcpn_mae.fused import use_fused_forward
from pcpn_mae.inference import ObjectClassifier, Predictor
from pcpn_mae.io import UNLABELLED, Scan, convert_array_to_scan, expand_to_rows, read_scan
from pcpn_mae.metrics import Scores
from pcpn_mae.preprocessing import (
    OBJECT_SAMPLING,
    POINT_SAMPLING,
    PreprocessStats,
    Sample,
    Sampling,
    collate_log_sizes,
    get_surface,
    preprocess_scan,
    subsample_points,
)
from pcpn_mae.preprocessing.features import check_attribute_scales
from pcpn_mae.preprocessing.pipeline import FPS_BATCH_SIZE, convert_to_local_frame
from pcpn_mae.preprocessing.scenes import estimate_scene_scale
from pcpn_mae.presets import check_scene_options, resolve_eval_config
from pcpn_mae.tasks import build_model, require_task, wrap_for_inference

logger = logging.getLogger(__name__)

type Cloud = np.ndarray | Tensor | str | Path

LOAD_OPTIONS = "points patches normalise block up pose keep_strays precision".split()
FIXED_BY_TRAINING = ("points", "patches", "normalise", "block", "pose")  # for a trained head


class Prediction(NamedTuple):
    label: str  # the most likely class, even if the cloud is unknown
    confidence: float
    probabilities: dict[str, float]
    unknown: bool  # it is far from all the training clouds


class Segmentation(NamedTuple):
    name: str
    scan: Scan
    values: np.ndarray  # (n,) the label value of each of the scan's points
    class_indices: np.ndarray  # (n,) -1 for a value that was kept and is none of the classes


def load(name: str | Path, device: str | torch.device = "auto", **options: Any) -> "Model":
    """Load shipped weights such as `"tiny"`, a run directory, or a checkpoint file.

    `options` are the flags `points`, `patches`, `normalise`, `block`, `up`, `pose`, `keep_strays`
    and `precision`. By default, input is preprocessed as it was in training.
    """
    checkpoint = load_checkpoint(name)
    config = resolve_eval_config(checkpoint, validate_overrides(options, LOAD_OPTIONS))
    return Model(checkpoint, config, backend.select_device(str(device)))


class Model:
    """A trained network with its preprocessing.

    A cloud is an array or tensor with a row of x y z for each point, or the path of a file.
    """

    def __init__(self, checkpoint: Checkpoint, config: RunConfig, device: torch.device):
        if not checkpoint.finished:
            message = f"{checkpoint.path} is from an unfinished run, at step {checkpoint.step}"
            warnings.warn(message, stacklevel=3)
        self.config, self.precision = config.preprocess, config.train.precision
        architecture = replace(checkpoint.architecture, patches=self.config.patches)
        with torch.random.fork_rng(devices=[]):  # initialising the layers draws random numbers
            model = build_model(replace(checkpoint, architecture=architecture)).to(device)
        self.network: Any = wrap_for_inference(model, checkpoint, self.config.pose).eval()
        self.checkpoint = replace(checkpoint, weights={}, optimizer={})
        self.scores: Scores = {}  # from `fit_classifier` or `fit_segmenter` with a held-out split

    @property
    def backbone(self) -> Backbone:
        """For your own network and loop. It takes clouds (B, N, 3), y up, in the unit sphere."""
        return self.network.backbone

    @property
    def classes(self) -> list[str]:
        return self.checkpoint.classes

    @property
    def predictor(self) -> Predictor:
        return Predictor(self.network, self.config, self.precision)

    def embed(
        self, clouds: Cloud | Iterable[Cloud], up: str | None = None, pose: str | None = None
    ) -> np.ndarray:
        """A feature for each cloud, (n, 2D): the maximum of its tokens, then their mean."""
        with self.open_reader(up, pose) as reader:
            rows = [row for _, row in self.iter_features(as_clouds(clouds), reader)]
        return np.array(rows, np.float32).reshape(-1, 2 * self.backbone.config.width)

    def embed_points(
        self, cloud: Cloud, up: str | None = None, pose: str | None = None
    ) -> np.ndarray:
        """A feature for each row, (n, D), from the three nearest tokens; NaN if it is invalid."""
        with self.open_reader(up, pose) as reader:
            name = get_cloud_name(cloud, 0)
            scan = read_cloud(cloud, name)
            sample = reader.preprocess_scan(scan, name, OBJECT_SAMPLING)
            predictor = replace(self.predictor, config=reader.config)
            tokens, index = predictor.encode_tokens([sample])
        starts = sample.lengths.cumsum() - sample.lengths
        point_index = starts[:, None] + index.numpy() % sample.lengths[:, None]  # undoes padding
        centres = get_surface(scan, reader.config).points[sample.row_index[point_index.ravel()]]
        [nearest], [weights] = find_three_nearest(*convert_to_local_frame(scan.points, centres))
        features = F.embedding_bag(
            nearest, tokens.flatten(0, 1), mode="sum", per_sample_weights=weights
        )
        return expand_to_rows(features.numpy(), scan, np.nan)

    def predict(
        self,
        clouds: Cloud | Iterable[Cloud],
        up: str | None = None,
        category: str = "",
        ignore: Sequence[int] = (),
    ) -> list[Prediction] | list[np.ndarray]:
        """For each cloud, a classifier's Prediction, or a segmenter's label for every row.

        A point label is a value that it was trained on, or -1 for an invalid row. With `ignore`,
        only points whose own label is one of those values are predicted; the others keep theirs.
        """
        ignore = validate_overrides({"ignore": ignore}, ["ignore"])["ignore"]
        self.check_prediction(up, category, ignore)
        with self.open_reader(up) as reader:
            if self.checkpoint.task == "classify":
                return [result for _, result in self.iter_predictions(as_clouds(clouds), reader)]
            results = self.iter_segmentations(as_clouds(clouds), reader, category, ignore)
            return [expand_to_rows(result.values, result.scan, UNLABELLED) for result in results]

    def preprocess(
        self, clouds: Cloud | Iterable[Cloud], up: str | None = None
    ) -> tuple[Tensor, Tensor]:
        """The inputs of a classifier's `network`: points (B, N, 3) and log extents (B, 3)."""
        require_task(self.checkpoint, "classify")
        self.check_prediction(up)
        with self.open_reader(up) as reader:
            samples = [s for batch in reader.iter_batches(as_clouds(clouds)) for s in batch]
        if not samples:
            raise UserError("clouds is empty")
        points, device = self.predictor.collate_inputs(samples), self.predictor.device
        return points.contiguous().to(device), collate_log_sizes(samples).to(device)

    def save(self, path: str | Path) -> None:
        """Save the current weights with their preprocessing, for `load` and the commands."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise UserError(f"path {path} is a directory; name a file, such as model.pt")
        if path.exists():
            with wrap_read_errors(f"path {path} exists and will not be replaced"):
                if not load_checkpoint(path).is_replaceable:
                    raise UserError("it is a checkpoint that `save` did not write")
        if self.checkpoint.classes:
            self.check_preprocessing(FIXED_BY_TRAINING)
        is_wrapped = isinstance(self.network, ObjectClassifier)
        model = self.network.classifier if is_wrapped else self.network
        checkpoint = replace(
            self.checkpoint,
            weights=model.state_dict(),
            settings=self.checkpoint.settings | vars(self.config),
            architecture=self.backbone.config,
            step=None,  # marks it as not resumable
            is_replaceable=True,
            finished=True,
        )
        save_checkpoint(checkpoint, path)

    # What the methods above share with eval.py

    @contextmanager
    def open_reader(self, up: str | None, pose: str | None = None) -> Iterator["CloudReader"]:
        options = {name: value for name, value in dict(up=up, pose=pose).items() if value}
        reader = CloudReader(replace(self.config, **validate_overrides(options, LOAD_OPTIONS)))
        check_scene_options(reader.config)
        with use_fused_forward(self.network):
            yield reader
        for message in reader.stats.format_messages(include_padding=False):
            warnings.warn(message, stacklevel=4)

    def iter_features(
        self, clouds: Iterable[Cloud], reader: "CloudReader"
    ) -> Iterator[tuple[str, np.ndarray]]:
        predictor = replace(self.predictor, config=reader.config)
        for samples in reader.iter_batches(clouds):
            by_sample = predictor.embed(samples).split([len(s.lengths) for s in samples])
            for sample, features in zip(samples, by_sample, strict=True):
                maxima, means = features.chunk(2, 1)  # a scene has a row for each block
                yield sample.name, torch.cat([maxima.amax(0), means.mean(0)]).numpy()

    def iter_predictions(
        self, clouds: Iterable[Cloud], reader: "CloudReader"
    ) -> Iterator[tuple[str, Prediction]]:
        for samples in reader.iter_batches(clouds):
            block_counts = [len(sample.lengths) for sample in samples]
            results = (x.split(block_counts) for x in self.predictor.classify(samples))
            for sample, logits, is_unknown in zip(samples, *results, strict=True):
                row = logits.softmax(1).mean(0)
                probabilities = dict(zip(self.classes, row.tolist(), strict=True))
                label, unknown = self.classes[row.argmax()], bool(is_unknown.all())
                yield sample.name, Prediction(label, probabilities[label], probabilities, unknown)

    def iter_segmentations(
        self, clouds: Iterable[Cloud], reader: "CloudReader", category: str, ignore: Sequence[int]
    ) -> Iterator[Segmentation]:
        checkpoint, config = self.checkpoint, reader.config
        label_values = get_label_values(self.classes)
        for index, cloud in enumerate(clouds):
            name = get_cloud_name(cloud, index)
            with reader.handle_errors(name):
                scan = read_cloud(cloud, name, bool(ignore), config.attributes)
                sample = reader.preprocess_scan(scan, name, POINT_SAMPLING)
                check_attribute_scales(sample, config.attributes, checkpoint.attribute_scales)
                if checkpoint.scene_scale:
                    scale, is_flat = estimate_scene_scale([sample], config.points)
                    if scale > checkpoint.scene_scale or not is_flat:
                        reader.stats.add_scale_ratio(name, scale / checkpoint.scene_scale)
                if category:
                    sample = replace(sample, label=list(checkpoint.categories).index(category))
                [labels] = self.predictor.segment([sample], checkpoint.categories)
                class_indices = labels[sample.inverse_index]
                values = label_values[class_indices]
                if scan.labels is not None:
                    keeps_label = ~np.isin(scan.labels, [UNLABELLED, *ignore])
                    values[keeps_label], class_indices[keeps_label] = scan.labels[keeps_label], -1
                    for class_index, value in enumerate(label_values):
                        class_indices[values == value] = class_index
                yield Segmentation(name, scan, values, class_indices)

    def check_prediction(
        self, up: str | None, category: str = "", ignore: Sequence[int] = ()
    ) -> None:
        require_task(self.checkpoint, "classify", "segment")
        self.check_preprocessing(FIXED_BY_TRAINING)
        if not (up or self.config.up):
            raise UserError(
                "the checkpoint stores no up axis, and a wrong one gives wrong labels; give "
                '--up y or --up z, or in Python up="y" or up="z"'
            )
        categories = self.checkpoint.categories
        if categories and category not in categories:
            raise UserError(f"this segmenter needs --category, one of {', '.join(categories)}")
        if category and not categories:
            raise UserError("--category applies only to a ShapeNetPart segmenter; remove it")
        if ignore and self.checkpoint.task != "segment":
            raise UserError("--ignore applies only to a segmenter; remove it")

    def check_preprocessing(self, names: Iterable[str]) -> None:
        """A head is valid only for the preprocessing that it was trained with, if that is known."""
        trained = self.checkpoint.config.preprocess
        for name in ["pose"] if self.checkpoint.is_official else names:
            if getattr(self.config, name) != getattr(trained, name):
                flag = format_flag(name)
                expected = f"{flag} {getattr(trained, name)}, not {getattr(self.config, name)}"
                raise UserError(
                    f"{self.checkpoint.path} was trained with {expected}; remove {flag}"
                )


class CloudReader:
    """Reads and preprocesses clouds. With `skip_invalid`, it logs an error and continues."""

    def __init__(self, config: PreprocessConfig, skip_invalid: bool = False):
        self.config, self.skip_invalid = config, skip_invalid
        self.stats = PreprocessStats()

    @contextmanager
    def handle_errors(self, name: str) -> Iterator[None]:
        try:
            with wrap_read_errors(name, "cannot be processed"):
                yield
        except UserError as error:
            if not self.skip_invalid:
                raise
            logger.error("error: %s", error)
            self.stats.skipped_count += 1

    def preprocess_scan(self, scan: Scan, name: str, sampling: Sampling) -> Sample:
        with wrap_read_errors(name, "cannot be processed"):
            sample = preprocess_scan(scan, self.config, sampling, name)
        self.stats.add_sample(sample, self.config.points)
        return subsample_points([sample], self.config, sampling)[0]

    def iter_batches(self, clouds: Iterable[Cloud]) -> Iterator[list[Sample]]:
        """The valid clouds in order, a few at a time so that memory stays bounded."""

        def preprocess_cloud(cloud: Cloud, name: str) -> Sample:
            return preprocess_scan(read_cloud(cloud, name), self.config, OBJECT_SAMPLING, name)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for batch in batched(enumerate(clouds), FPS_BATCH_SIZE):
                named = [(x, get_cloud_name(x, i)) for i, x in batch]
                futures = [(name, pool.submit(preprocess_cloud, x, name)) for x, name in named]
                samples = []
                for name, future in futures:
                    with self.handle_errors(name):
                        samples.append(future.result())
                        self.stats.add_sample(samples[-1], self.config.points)
                if samples:
                    yield subsample_points(samples, self.config, OBJECT_SAMPLING)


def as_clouds(clouds: Any) -> Iterable[Cloud]:
    """One cloud as a list of one. A batch (B, N, 3) is its B clouds."""
    is_nested_list = isinstance(clouds, list) and clouds and isinstance(clouds[0], list | tuple)
    ndim = 1 + np.ndim(clouds[0]) if is_nested_list else getattr(clouds, "ndim", None)
    is_collection = ndim == 1 and np.asarray(clouds).dtype.kind in "OU"  # of arrays or paths
    if isinstance(clouds, str | os.PathLike) or not (ndim in (None, 3) or is_collection):
        return [clouds]
    if not isinstance(clouds, Iterable):
        raise UserError(f"clouds must be arrays, tensors or paths, not {type(clouds).__name__}")
    return clouds


def get_cloud_name(cloud: object, index: int) -> str:
    return str(cloud) if isinstance(cloud, str | os.PathLike) else f"cloud {index}"


def read_cloud(
    cloud: Cloud,
    name: str,
    with_labels: bool = False,
    attributes: Sequence[str] = (),
    labels: np.ndarray | None = None,
) -> Scan:
    """`labels` has one entry for each row, and replaces any that the cloud has."""
    with wrap_read_errors(name, "is not a cloud"):
        has_own_labels = with_labels and labels is None
        if isinstance(cloud, Tensor):
            cloud = cloud.to(torch.promote_types(cloud.dtype, torch.float32)).numpy(force=True)
        if isinstance(cloud, str | os.PathLike):
            scan = read_scan(Path(cloud).expanduser(), has_own_labels, attributes)
        else:
            scan = convert_array_to_scan(cloud, has_own_labels, attributes)
        if labels is None:
            return scan
        row_count = len(scan.points) + scan.dropped_count
        if len(labels) != row_count:
            raise UserError(f"has {row_count:,} rows, but its point_labels has {len(labels):,}")
        return scan._replace(labels=labels if scan.valid_mask is None else labels[scan.valid_mask])


def get_label_values(classes: list[str]) -> np.ndarray:
    """The integer that stands for each class: its name if all are integers, else its index."""
    are_integers = all(name.removeprefix("-").isdecimal() for name in classes)
    return np.array([int(name) for name in classes] if are_integers else range(len(classes)))
