"""Operations on one cloud (n, 3): axes, outliers, downsampling and pose.

Results do not depend on the row order, position or units. Points are float64 until they are
centred, because float32 resolves only half a metre at map coordinates.
"""

import itertools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

MIN_POINTS = 32  # distinct points: one patch
MAX_OUTLIER_FRACTION = 0.02  # or five points, whichever is more
OUTLIER_GAP = 2.5  # times as far from the centre as every inlier
FREE_AXES: dict[str, list[int]] = {"fixed": [], "upright": [0, 2], "any": [0, 1, 2]}  # by pose


def convert_to_y_up(points: np.ndarray, up: str) -> np.ndarray:
    """The result is column-major, which makes reductions over the points fast."""
    x, y, z = points.T
    if up == "z":
        y, z = z, -y  # a quarter turn about x
    elif up == "modelnet":
        y, z = z, y  # ModelNet's prepared files are this mirror image of its raw meshes
    return np.array([x, y, z], np.float64).T


def find_outliers(points: np.ndarray) -> np.ndarray:
    """A mask of the few points beyond an empty spherical shell around all the others.

    A thin part has points at every radius, so it is not an outlier.
    """
    max_count = max(5, int(MAX_OUTLIER_FRACTION * len(points)))
    no_outliers = np.zeros(len(points), bool)
    if len(points) < MIN_POINTS + max_count:
        return no_outliers
    centre = points.mean(0)
    for _ in range(4):  # outliers bias the mean, so recompute it without the farthest points
        radius = np.linalg.norm(points - centre, axis=1)
        farthest = np.sort(np.partition(radius, -max_count - 1)[-max_count - 1 :])
        if farthest[-1] < 1.5 * farthest[0]:
            return no_outliers
        centre = points[radius <= farthest[0]].mean(0)
    inner, outer = farthest[:-1], farthest[1:]
    gap_radii = inner[(outer > OUTLIER_GAP * inner) & (inner > 0)]
    return radius > gap_radii[0] if len(gap_radii) else no_outliers


def compute_log_size(points: np.ndarray) -> np.ndarray:
    """Log extents (3,). The epsilon avoids log(0) for a planar cloud."""
    extent = np.ptp(points, axis=0)
    return np.log(extent + 1e-3 * extent.max() + 1e-30)


def voxel_downsample(points: np.ndarray, max_points: int) -> np.ndarray:
    """Indices of at most `max_points`: one a voxel, on ever coarser grids. Takes linear time."""
    index, corner = np.arange(len(points)), points.min(0)
    voxel_size = np.ptp(points, axis=0).max() / min(len(points) ** 0.5, 1024) or 1.0
    while len(index) > max_points:
        kept = select_voxel_centres(points, corner, voxel_size)
        index, points = index[kept], points[kept]
        voxel_size *= 1.5
    return index


def select_voxel_centres(points: np.ndarray, corner: np.ndarray, voxel_size: float) -> np.ndarray:
    """The index of the point nearest to each occupied voxel's centre."""
    bucket = np.zeros(len(points), np.int64)  # in a hash table; a rare collision drops a voxel
    distance = np.zeros(len(points))
    for axis, prime in enumerate((73856093, 19349663, 83492791)):
        shift = (axis + 5) ** 0.5  # irrational, to keep regular grids off the voxels' faces
        fraction, cell = np.modf((points[:, axis] - corner[axis]) / voxel_size + shift)
        bucket += prime * cell.astype(np.int64)
        distance += (fraction - 0.5) ** 2
    bucket_count = min(16 * len(points), 2**24) + 1
    bucket %= bucket_count
    min_distance = np.full(bucket_count, np.inf)
    np.minimum.at(min_distance, bucket, distance)
    nearest = np.flatnonzero(distance == min_distance[bucket])
    table = np.full(bucket_count, -1, np.int32)
    table[bucket[nearest]] = nearest
    return table[table >= 0]


def canonicalise_points(
    points: np.ndarray, max_points: int, rescale: bool, origin: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """At most `max_points` distinct points in a seeded order, and their indices in `points`.

    They are relative to `origin`, by default the centre of their bounding box.
    """
    low, high = points.min(0), points.max(0)
    half_extent = (high - low).max() / 2 or 1.0
    index = voxel_downsample(points, max_points)
    points = points[index] - ((low + high) / 2 if origin is None else origin)
    points = (points / half_extent * 2**16).round() / 2**16  # removes an offset's rounding error
    order = np.lexsort(points.T)
    is_distinct = np.diff(points[order], axis=0, prepend=np.nan).any(1)
    order = np.random.default_rng(0).permutation(order[is_distinct])
    return points[order] * (1 if rescale else half_extent), index[order]


# Pose. Alignment leaves the signs of the free axes ambiguous, so training flips them at random
# and inference averages over all flips.


def align_pose(points: np.ndarray, pose: str) -> np.ndarray:
    """Canonicalise the orientation of a cloud by PCA of its free axes, longest first."""
    axes = FREE_AXES[pose]
    if not axes:
        return points
    aligned = points - points.mean(0)
    free = aligned[:, axes]
    free = free @ np.linalg.eigh(free.T @ free).eigenvectors[:, ::-1]
    free *= np.where((free * free * free).sum(0) < 0, -1, 1)  # so that voxels ignore the pose
    aligned[:, axes] = free
    if pose == "upright":
        footprint = aligned[voxel_downsample(aligned, 10_000)][:, axes]
        aligned[:, axes] = free @ find_min_rectangle_axes(footprint)
    return aligned


def find_min_rectangle_axes(footprint: np.ndarray) -> np.ndarray:
    """The axes (2, 2) of the minimum-area rectangle around `footprint` (n, 2), to one degree.

    A car scanned from one corner is an L, whose principal axes are not the car's.
    """
    angles = np.radians(np.arange(180))
    directions = np.stack([np.cos(angles), np.sin(angles)], 1)
    widths = np.ptp(np.einsum("da,an->dn", directions, footprint.T.copy()), axis=1)
    best = (widths[:90] * widths[90:]).argmin()
    sides = [best, best + 90] if widths[best] >= widths[best + 90] else [best + 90, best]
    return directions[sides].T


def flip_randomly(points: Tensor, pose: str) -> Tensor:
    """(B, N, 3) -> (B, N, 3)"""
    if not FREE_AXES[pose]:
        return points
    signs = 2.0 * torch.randint(2, (len(points), 1, 3), device=points.device) - 1
    if pose == "upright":
        signs[..., 1] = 1
    return points * signs


def average_over_flips(function: Callable[..., Tensor], pose: str, *points: Tensor) -> Tensor:
    """The mean of `function(*points)` over all flips of the free axes of `points` (..., 3)."""
    signs = [(1.0, -1.0) if axis in FREE_AXES[pose] else (1.0,) for axis in range(3)]
    flips = points[0].new_tensor(list(itertools.product(*signs)))
    return torch.stack([function(*(x * flip for x in points)).float() for flip in flips]).mean(0)
