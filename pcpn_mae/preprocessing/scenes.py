"""Splitting a scene (y up) into full-height square blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from data import CloudBatch
from patches import gather_points, knn
from pcpn_mae.errors import UserError
from pcpn_mae.io import UNLABELLED
from pcpn_mae.preprocessing.sample import BlockView, Sample, collate_blocks, list_blocks

type Cell = tuple[np.ndarray, np.ndarray]  # the indices of its points, and its position

MIN_BLOCK_POINTS = 100  # as in PointNet's S3DIS blocks
GROUND_QUANTILE = 0.02  # of a block's heights
BLOCK_WIDTH = 2.0  # our blocks are scaled to this, which suits an encoder of the unit sphere
TRAINING_BLOCKS = 2000
GRID_SHIFTS = (0, 0), (0.5, 0.5), (0.25, 0.75), (0.75, 0.25)  # in block widths
POINTS_PER_BATCH = 2**14  # inputs and queries together


def split_like_pointnet(points: np.ndarray, width: float) -> list[Cell]:
    """The papers' blocks: a grid from the scene's corner, with heights from its lowest point."""
    corner = points.min(0)
    cells = group_by_cell(points[:, ::2] - corner[::2], width)
    blocks = [(i, corner + [x, 0, z]) for i, (x, z) in cells if len(i) >= MIN_BLOCK_POINTS]
    check_density(points, width, blocks)
    return blocks


def split_into_blocks(
    points: np.ndarray, width: float, drop_isolated: bool
) -> tuple[list[Cell], int]:
    """Our blocks, on a grid at multiples of `width`; and the number of outliers.

    Heights start at each block's ground, and points more than `width` below it are outliers. With
    `drop_isolated`, so is one point that far above the rest, and a block of one point is skipped.
    """
    blocks, outlier_count = [], 0
    for index, centre in group_by_cell(points[:, ::2], width):
        heights = points[index, 1]
        is_inlier = heights > np.quantile(heights, GROUND_QUANTILE, method="higher") - width
        if drop_isolated and len(index) > 1:
            is_inlier &= heights < np.partition(heights, -2)[-2] + width
        outlier_count += int(np.count_nonzero(~is_inlier))
        if len(index := index[is_inlier]) >= (2 if drop_isolated else 1):
            blocks.append((index, get_block_origin(points, index, centre)))
    check_density(points, width, blocks)
    return blocks, outlier_count


def get_block_origin(points: np.ndarray, index: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The point (3,) at `centre` (x, z), on the ground of `points[index]`."""
    return np.array([centre[0], np.quantile(points[index, 1], GROUND_QUANTILE), centre[1]])


def group_by_cell(xz: np.ndarray, width: float) -> list[Cell]:
    """The point indices and the centre (2,) of each occupied cell of a grid over `xz` (n, 2)."""
    x, z = (np.floor(axis / width + 1e-5).astype(np.int64) for axis in xz.T)
    cell_id = (x - x.min()) * (np.ptp(z) + 1) + (z - z.min())
    smallest_type = np.min_scalar_type(cell_id.max())  # NumPy sorts 16 bits in linear time
    order = cell_id.astype(smallest_type).argsort(kind="stable")
    starts = np.flatnonzero(np.diff(cell_id[order], prepend=-1))
    centres = width * (np.stack([x[order[starts]], z[order[starts]]], 1) + 0.5)
    return list(zip(np.split(order, starts[1:]), centres, strict=True))


def check_density(points: np.ndarray, width: float, blocks: list[Cell]) -> None:
    counts = np.array([len(index) for index, _ in blocks])
    if 2 * counts[counts >= MIN_BLOCK_POINTS].sum() < len(points):
        raise UserError(
            f"most points are in blocks of under {MIN_BLOCK_POINTS} points, so the scene is too "
            f"sparse or in other units. To train, try --block {suggest_width(points, width):g}, or "
            "--block 0 for objects; to predict, check --up, and convert it to the training scenes' "
            "units, such as feet to metres"
        )


def suggest_width(points: np.ndarray, min_width: float) -> float:
    """The first 1-2-5 width above `min_width` at which most points' blocks have 1,000 points."""
    xz = points[:, ::2] - points[:, ::2].min(0)
    power = 10.0 ** np.floor(np.log10(min_width))
    while True:
        for width in (2 * power, 5 * power, 10 * power):
            counts = np.unique((xz // width) @ [2.0**26, 1], return_counts=True)[1]
            is_filled = 2 * counts[counts >= 10 * MIN_BLOCK_POINTS].sum() >= len(points)
            if width > min_width and (is_filled or len(counts) <= 4):
                return width
        power *= 10


def suggest_width_if_scene(points: np.ndarray) -> float:
    """A block width if `points` looks like a scene in metres: dense, wide and low. Otherwise 0."""
    sample = points[:: 1 + len(points) // 10_000]
    x, y, z = np.diff(np.quantile(sample, [0.005, 0.995], axis=0), axis=0)[0]
    if len(points) <= 4096 or min(x, z) < 2.5 or y > 0.75 * max(x, z):
        return 0
    return suggest_width(points, 2 if max(x, z) > 20 else 0.5)


def merge_blocks(sample: Sample) -> Sample:
    """The whole scene as one block, to be split in another way."""
    whole = Sample.from_points(sample.scene_points)
    return replace(whole, point_labels=sample.point_labels, point_features=sample.point_features)


@dataclass(frozen=True)
class TrainingBlocks(CloudBatch):
    """Overlapping blocks. Indexing looks up their point features, which are stored only once."""

    feature_index: Tensor  # (B, P) rows of `feature_table`
    feature_table: Tensor

    def __getitem__(self, index: Tensor | slice) -> CloudBatch:
        tensors = self.points, self.lengths, self.labels, self.point_labels, self.feature_index
        points, lengths, labels, point_labels, rows = (tensor[index] for tensor in tensors)
        return CloudBatch(points, lengths, labels, point_labels, self.feature_table[rows])

    def to(self, device: torch.device) -> "TrainingBlocks":
        return TrainingBlocks(*(tensor.to(device) for tensor in vars(self).values()))


def sample_training_blocks(samples: Sequence[Sample], min_points: int, seed: int) -> CloudBatch:
    """Blocks at random positions, around points of each class equally often."""
    rng = np.random.default_rng(seed)
    scenes = [replace(merge_blocks(s), point_features=s.points[:, :0]) for s in samples]
    x_orders = [scene.points[:, 0].argsort(kind="stable") for scene in scenes]
    sorted_xs = [scene.points[order, 0] for scene, order in zip(scenes, x_orders, strict=True)]
    labels = np.concatenate([s.point_labels[o] for s, o in zip(scenes, x_orders, strict=True)])
    labelled = np.flatnonzero(labels != UNLABELLED)
    weights = 1 / np.bincount(labels[labelled])[labels[labelled]]
    starts = np.cumsum([0, *map(len, x_orders)])
    lengths = np.concatenate([sample.lengths for sample in samples])
    block_count, max_points = max(TRAINING_BLOCKS, len(lengths)), max(min_points, lengths.max())

    blocks, feature_rows = [], []
    for anchor in rng.choice(labelled, block_count, p=weights / weights.sum()):
        i = np.searchsorted(starts, anchor, side="right") - 1
        points, anchor = scenes[i].points, x_orders[i][anchor - starts[i]]
        x, z = centre = points[anchor, ::2] + BLOCK_WIDTH * rng.uniform(-0.499, 0.499, 2)
        start, end = np.searchsorted(sorted_xs[i], [x - BLOCK_WIDTH / 2, x + BLOCK_WIDTH / 2])
        index = x_orders[i][start:end]
        index = rng.permutation(index[np.abs(points[index, 2] - z) <= BLOCK_WIDTH / 2])[:max_points]
        if anchor not in index:  # it may be the block's only labelled point
            index[-1] = anchor
        blocks.append(BlockView(scenes[i], index, get_block_origin(points, index, centre)))
        feature_rows.append(starts[i] + index)
    batch = collate_blocks(blocks, min_points)
    feature_index = np.stack([np.resize(rows, batch.points.shape[1]) for rows in feature_rows])
    feature_table = np.concatenate([sample.point_features for sample in samples])
    features = map(torch.from_numpy, (feature_index, feature_table))
    return TrainingBlocks(*vars(batch).values(), *features)


def iter_grid_batches(
    scene: Sample, grid_index: int, query_mask: np.ndarray, N: int
) -> Iterator[tuple[CloudBatch, np.ndarray]]:
    """Batches of one shifted grid's blocks, and the indices in `scene` of their queries.

    A row holds N input points, then the block's points in `query_mask`. Blocks with similar query
    counts share a batch, which minimises padding.
    """
    shift = BLOCK_WIDTH * np.array(GRID_SHIFTS[grid_index])
    cells = group_by_cell(scene.points[:, ::2] + shift, BLOCK_WIDTH)
    cells = [(index, centre) for index, centre in cells if query_mask[index].any()]
    cells.sort(key=lambda cell: query_mask[cell[0]].sum())
    while cells:
        batch_size = max(1, POINTS_PER_BATCH // (N + query_mask[cells[-1][0]].sum()))
        blocks, queries = [], []
        for index, centre in cells[-batch_size:]:
            index = np.random.default_rng(0).permutation(index)
            origin = get_block_origin(scene.points, index, centre - shift)
            queries.append(index[query_mask[index]])
            blocks.append(
                BlockView(scene, np.concatenate([np.resize(index, N), queries[-1]]), origin)
            )
        del cells[-batch_size:]
        yield collate_blocks(blocks, N), np.concatenate(queries)


class SceneScale(NamedTuple):
    length: float  # proportional to the units: the geometric mean of height and point spacing
    is_flat: bool  # so its height cannot determine its units


def estimate_scene_scale(samples: Sequence[Sample], min_points: int) -> SceneScale:
    blocks = list_blocks(samples)
    ends = np.concatenate([sample.lengths for sample in samples]).cumsum()
    chosen = np.searchsorted(ends, np.linspace(0, ends[-1] - 1, 64).astype(int))  # by point count
    batch = collate_blocks([blocks[i] for i in chosen], min_points)
    height = batch.points[..., 1].quantile(0.98)
    points = batch.points.masked_fill(~batch.valid_mask[..., None], 1e3)  # padding is no neighbour
    queries = batch.points[:, :16]
    neighbours = gather_points(points, knn(queries, points, 2)[..., 1])
    spacing = (neighbours - queries).norm(dim=2).median()
    length = torch.sqrt(height.clamp_min(spacing) * spacing).item()
    return SceneScale(length, is_flat=bool(height < BLOCK_WIDTH / 4))
