"""Per-point inputs of a ScanSegmenter's head: attributes, and context beyond a point's block.

Lengths are in the units of a preprocessed scene, where a block is BLOCK_WIDTH wide. Every feature
is invariant to rotation about the up axis. Grids are sparse, so the cost does not depend on the
bounding box. Shapes: S points, m occupied cells, A attributes.
"""

from collections.abc import Sequence

import numpy as np
import torch

from pcpn_mae.errors import UserError
from pcpn_mae.preprocessing.sample import Sample
from pcpn_mae.preprocessing.scenes import BLOCK_WIDTH
from pcpn_mae.scan_segmenter import SHAPE_FEATURE_COUNT, compute_shape_features

FINE_VOXEL_SIZE, COARSE_VOXEL_SIZES = 1 / 32, (1 / 8, 1 / 2)
COLUMN_WIDTHS = (1 / 16, 1 / 4, 1)  # wider ones make the interior of a wide roof resemble ground
NEIGHBOUR_COUNT = 16  # voxels
GROUND_RADIUS = 13  # in blocks: at --block 5, it reaches past a 60 m roof in a tile's corner
MAX_GROUND_STEP = 0.6  # between adjacent blocks: a 30% slope, or 1.5 m at --block 5
HEIGHT_UNIT = 0.05  # arcsinh(height / HEIGHT_UNIT) is linear below it and logarithmic above it
CHUNK_SIZE = 2**13  # voxels a kNN query, which bounds the temporary arrays
MAX_ATTRIBUTE_RATIO = 8  # 8-bit against 16-bit values is 256, and 12-bit against 16-bit is 16


def get_feature_count(attribute_count: int, with_context: bool) -> int:
    fine = SHAPE_FEATURE_COUNT + 2 * attribute_count
    coarse = len(COARSE_VOXEL_SIZES) * (fine + 2 * SHAPE_FEATURE_COUNT)
    return attribute_count + with_context * (1 + 4 * len(COLUMN_WIDTHS) + fine + coarse)


def compute_point_features(
    sample: Sample, attributes: np.ndarray, with_context: bool
) -> np.ndarray:
    """Raw attributes (S, A) -> (S, F) float32. A missing value gets the attribute's mean."""
    masked = np.ma.masked_invalid(attributes.astype(np.float32))
    attributes = np.where(masked.mask, masked.mean(0).filled(0), masked.data).astype(np.float32)
    if not with_context:
        return attributes
    points = sample.scene_points
    points[:, 1] -= points[:, 1].min()  # the voxels must not depend on the scene's elevation
    elevations = estimate_block_elevations(sample.block_offsets).repeat(sample.lengths)
    groups = [(sample.points[:, 1] + elevations)[:, None], attributes]
    groups += [compute_column_features(points, width) for width in COLUMN_WIDTHS]
    fine = compute_voxel_features(points, attributes, FINE_VOXEL_SIZE)
    # Coarse voxels also aggregate the fine shape, which measures surface texture over an area.
    values = np.hstack([attributes, fine[:, :SHAPE_FEATURE_COUNT]])
    groups += [fine, *(compute_voxel_features(points, values, size) for size in COARSE_VOXEL_SIZES)]
    return np.hstack(groups, dtype=np.float32)


def estimate_block_elevations(block_offsets: np.ndarray) -> np.ndarray:
    """The height (m,) of each block's origin above the terrain. It is large on a roof."""
    from scipy.spatial import KDTree

    height, cells = block_offsets[:, 1], np.floor(block_offsets[:, ::2] / BLOCK_WIDTH)
    ranks = range(1, min((2 * GROUND_RADIUS + 1) ** 2, len(cells)) + 1)
    distance, window = KDTree(cells).query(
        cells, ranks, p=np.inf, distance_upper_bound=GROUND_RADIUS + 0.5
    )
    own_index = np.arange(len(cells))[:, None]
    window = np.where(np.isfinite(distance), window, own_index)  # nearest first
    elevation = height - height[window].min(1)[window].max(1)  # a morphological opening

    # The opening also removes hilltops and uphill borders. Restore them by shortest paths
    # (Bellman-Ford) over adjacent blocks, in which only a rise above MAX_GROUND_STEP has a cost.
    adjacent = np.where(distance[:, :9] <= 1, window[:, :9], own_index)
    rise = height[:, None] - height[adjacent]
    cost = np.where(rise > MAX_GROUND_STEP, rise, 0)
    for _ in range(2 * GROUND_RADIUS):
        elevation = (elevation[adjacent] + cost).min(1)
    return elevation


def compute_column_features(points: np.ndarray, width: float) -> np.ndarray:
    """(S, 4): height relative to the column's minimum, maximum and mean; standard deviation."""
    column, y = assign_cells(points[:, ::2], width), points[:, 1]
    low, high = np.full(column.max() + 1, np.inf), np.full(column.max() + 1, -np.inf)
    np.minimum.at(low, column, y)
    np.maximum.at(high, column, y)
    centred = y - average_by_cell(column, y)[column]
    std = np.sqrt(average_by_cell(column, centred**2))[column]
    heights = np.stack([y - low[column], high[column] - y, centred, std], 1, dtype=np.float32)
    return np.arcsinh(heights / HEIGHT_UNIT)


def compute_voxel_features(points: np.ndarray, values: np.ndarray, size: float) -> np.ndarray:
    """Shape features of the nearest voxels' centroids, then the mean and std of their `values`."""
    from scipy.spatial import KDTree

    voxel = assign_cells(points, size)
    centroids = np.stack([average_by_cell(voxel, axis) for axis in points.T], 1)
    means = np.array([average_by_cell(voxel, x) for x in values.T], np.float32)
    means = np.ascontiguousarray(means.reshape(-1, len(centroids)).T)
    tree = KDTree(centroids, balanced_tree=False)
    ranks = range(1, min(NEIGHBOUR_COUNT, len(centroids)) + 1)
    chunks = []
    for queries in np.split(centroids, range(CHUNK_SIZE, len(centroids), CHUNK_SIZE)):
        index = tree.query(queries, ranks, workers=torch.get_num_threads())[1]
        shape = compute_shape_features(torch.from_numpy(centroids[index] - queries[:, None])[None])
        neighbours = means.take(index.T, 0)  # NumPy reduces the first axis fastest
        chunks.append(np.hstack([shape[0].numpy(), neighbours.mean(0), neighbours.std(0)]))
    return np.concatenate(chunks)[voxel]


def assign_cells(coordinates: np.ndarray, size: float) -> np.ndarray:
    """Each point's index (S,) among the occupied cells of a grid with spacing `size`."""
    cells = np.floor(coordinates / size).astype(np.int64)
    return np.unique(cells @ (2**21) ** np.arange(cells.shape[1]), return_inverse=True)[1]


def average_by_cell(cell_index: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(cell_index, values) / np.bincount(cell_index)


def measure_attribute_scales(attributes: np.ndarray) -> np.ndarray:
    """The mean magnitude (A,) of each attribute's non-zero values, or 0 if it has none."""
    magnitudes = np.nan_to_num(np.abs(attributes[:: 1 + len(attributes) // 100_000]))
    return magnitudes.sum(0, np.float64) / np.count_nonzero(magnitudes, axis=0).clip(1)


def check_attribute_scales(sample: Sample, names: Sequence[str], expected: Sequence[float]) -> None:
    for name, actual, scale in zip(names, sample.attribute_scales, expected, strict=True):
        if not scale / MAX_ATTRIBUTE_RATIO <= actual <= scale * MAX_ATTRIBUTE_RATIO:
            raise UserError(
                f"{sample.name}: its attribute {name} is typically {actual:.3g}, against "
                f"{scale:.3g} in training; convert it to that scale, such as 8 or 16 bits"
            )
