"""From a Scan to a Sample. Training, scoring and prediction all use these two steps:

samples = subsample_points([preprocess_scan(scan, config, sampling) ...], config, sampling)
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from patches import fps, knn
from pcpn import normalise_points
from pcpn_mae.config import PreprocessConfig
from pcpn_mae.errors import UserError
from pcpn_mae.io import Scan, sample_surface
from pcpn_mae.preprocessing import objects, scenes
from pcpn_mae.preprocessing.features import compute_point_features, measure_attribute_scales
from pcpn_mae.preprocessing.sample import Sample

FPS_BATCH_SIZE = 64  # with fewer clouds, the overhead of each call dominates


class Sampling(NamedTuple):
    is_raw: bool  # of any size, density and row order; otherwise a benchmark's, used as stored
    max_points: int = 0  # retained of a block; 0 for slightly more than the input size, by FPS
    all_rows: bool = False  # every row of the scan is to be labelled

    def get_point_count(self, N: int) -> int:
        if self.max_points:
            return max(self.max_points, N)
        return min(N * 1200 // 1024, max(8192, N))  # Point-MAE's rule


OBJECT_SAMPLING = Sampling(is_raw=True)
POINT_SAMPLING = Sampling(is_raw=True, max_points=4096, all_rows=True)


def get_surface(scan: Scan, config: PreprocessConfig) -> Scan:
    """A mesh as points on its faces. A cloud is returned as it is."""
    return sample_surface(scan, 2**20 if config.block else max(8192, config.points))


def preprocess_scan(scan: Scan, config: PreprocessConfig, sampling: Sampling, name: str) -> Sample:
    """Everything except FPS and final normalisation. `row_index` refers to `get_surface(scan)`."""
    surface = get_surface(scan, config)
    points = objects.convert_to_y_up(surface.points, config.up or "z")
    is_scene = sampling.is_raw and config.block
    sample = (preprocess_scene if is_scene else preprocess_object)(points, config, sampling)
    index = sample.row_index
    if sampling.is_raw and len(index) < objects.MIN_POINTS:
        raise UserError(
            f"has {len(index)} distinct points, fewer than a patch ({objects.MIN_POINTS})"
        )
    sample = replace(
        sample, name=name, dropped_count=scan.dropped_count, field_names=scan.field_names
    )
    if surface.labels is not None:
        labels = surface.labels[index].astype(np.int32)
        inverse = np.arange(len(index), dtype=np.int32)
        sample = replace(sample, point_labels=labels, row_labels=labels, inverse_index=inverse)
    if not sampling.all_rows:
        return sample

    attributes = surface.points[:, :0] if surface.attributes is None else surface.attributes
    features = compute_point_features(sample, attributes[index], config.context_features)
    inverse = np.full(len(scan.points), -1, np.int32)
    if surface is scan:
        inverse[index] = np.arange(len(index))
    if (unmatched := inverse < 0).any():
        queries, retained = convert_to_local_frame(scan.points[unmatched], surface.points[index])
        inverse[unmatched] = knn(queries, retained, 1).flatten().numpy()
    return replace(
        sample,
        point_features=features,
        attribute_scales=measure_attribute_scales(attributes),
        inverse_index=inverse,
        row_labels=sample.row_labels if scan.labels is None else scan.labels.astype(np.int32),
    )


def preprocess_object(points: np.ndarray, config: PreprocessConfig, sampling: Sampling) -> Sample:
    index, count = np.arange(len(points)), len(points)
    if not sampling.is_raw and not np.isfinite(points).all():
        raise UserError("has points that are NaN or infinite")
    if sampling.is_raw and not config.keep_strays:
        is_outlier = objects.find_outliers(points)
        if is_outlier.any():
            index, points = index[~is_outlier], points[~is_outlier]
    outlier_count = count - len(index)
    points = objects.align_pose(points, config.pose)
    log_size = objects.compute_log_size(points)
    if sampling.is_raw:
        points, kept = downsample_block(points, config, sampling)
    else:
        points = normalise_points(torch.from_numpy(points)).numpy() if config.normalise else points
        kept = index[: sampling.get_point_count(config.points) if sampling.max_points else None]
        points = points[: len(kept)]
    return replace(
        Sample.from_points(points),
        row_index=index[kept],
        log_size=log_size,
        outlier_count=outlier_count,
    )


def preprocess_scene(points: np.ndarray, config: PreprocessConfig, sampling: Sampling) -> Sample:
    if config.shifted_grids:
        blocks, outlier_count = scenes.split_into_blocks(
            points, config.block, config.context_features
        )
        # Offsets start at a grid corner inside the scene, so that float32 resolves them.
        corner = (blocks[len(blocks) // 2][1] - config.block / 2) * [1, 0, 1]
        scale, config = scenes.BLOCK_WIDTH / config.block, replace(config, normalise=False)
    else:
        blocks = scenes.split_like_pointnet(points, config.block)
        corner, scale, outlier_count = blocks[0][1], 1.0, 0
    block_points, row_indices = [], []
    for index, origin in blocks:
        downsampled, kept = downsample_block(points[index], config, sampling, origin)
        block_points.append(scale * downsampled)
        row_indices.append(index[kept])
    return replace(
        Sample.from_points(np.concatenate(block_points)),
        lengths=np.array([len(index) for index in row_indices]),
        block_offsets=np.array([scale * (origin - corner) for _, origin in blocks], np.float32),
        row_index=np.concatenate(row_indices),
        outlier_count=outlier_count,
    )


def downsample_block(
    points: np.ndarray,
    config: PreprocessConfig,
    sampling: Sampling,
    origin: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The retained points, or the candidates for FPS; and their indices in `points`."""
    count = sampling.get_point_count(config.points)
    max_points = max(10_000, 4 * count)
    points, index = objects.canonicalise_points(points, max_points, config.normalise, origin)
    if sampling.max_points:
        return points[:count], index[:count]
    farthest = np.square(points - points.mean(0)).sum(1).argmax()  # FPS starts at index 0
    return np.roll(points, -farthest, 0), np.roll(index, -farthest)


def subsample_points(
    samples: list[Sample], config: PreprocessConfig, sampling: Sampling
) -> list[Sample]:
    """Apply FPS, which is faster on a batch of samples, and then normalise objects."""
    is_input_size = not sampling.is_raw and all(len(s.points) <= config.points for s in samples)
    if not sampling.max_points and not is_input_size:
        blocks = [sample.points[index] for sample in samples for index in sample.block_slices]
        orders = iter(compute_fps_orders(blocks, sampling.get_point_count(config.points)))
        samples = [
            select_points(sample, [index.start + next(orders) for index in sample.block_slices])
            for sample in samples
        ]
    finished = []
    for sample in samples:
        points = sample.points
        if sampling.is_raw and not config.block:  # the mean is unbiased only at an even density
            points = points - points.mean(0)
            if config.normalise:
                points = normalise_points(torch.from_numpy(points)).numpy()
        finished.append(replace(sample, points=points.astype(np.float32)))
    return finished


def select_points(sample: Sample, block_indices: list[np.ndarray]) -> Sample:
    index = np.concatenate(block_indices)
    return replace(
        sample,
        points=sample.points[index],
        lengths=np.array([len(block_index) for block_index in block_indices]),
        point_features=sample.point_features[index],
        row_index=sample.row_index[index],
    )


def compute_fps_orders(clouds: list[np.ndarray], count: int) -> list[np.ndarray]:
    """The first `count` indices of each cloud in FPS order, or all of a shorter one's."""
    orders = {}
    by_length = np.argsort([len(points) for points in clouds])  # minimises padding
    for start in range(0, len(clouds), FPS_BATCH_SIZE):
        batch = by_length[start : start + FPS_BATCH_SIZE].tolist()
        max_length = len(clouds[batch[-1]])
        # FPS selects repeated points last, so a cloud's order does not depend on its batch.
        padded = np.stack([np.resize(clouds[i], (max_length, 3)) for i in batch])
        for i, order in zip(
            batch, fps(torch.from_numpy(padded), min(count, max_length)), strict=True
        ):
            orders[i] = order[: len(clouds[i])].numpy()
    return [orders[i] for i in range(len(clouds))]


def convert_to_local_frame(
    queries: np.ndarray, points: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """Both as float32 batches of one, translated and scaled alike to preserve their precision."""
    origin, extent = points[0], np.ptp(points, axis=0).max()
    a, b = (torch.from_numpy((x - origin) / extent).float()[None] for x in (queries, points))
    return a, b
