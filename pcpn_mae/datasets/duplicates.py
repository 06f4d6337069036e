"""Detecting duplicate clouds, so that no score counts a training cloud as unseen."""

import numpy as np

FEATURE_COUNT = 32
FREQUENCY = 8  # typical, in radians per root mean square radius
# Two separate samples of one surface differ in each feature with a standard deviation of about 1.
MAX_DISTANCE = 0.2 * FEATURE_COUNT**0.5
MAX_BRUTE_FORCE_COUNT = 2048
TREE_COUNT, LEAF_SIZE = 8, 128

_rng = np.random.default_rng(0)
WAVE_VECTORS = _rng.normal(0, FREQUENCY, (FEATURE_COUNT, 3)).astype(np.float32)
PHASES = _rng.uniform(0, 2 * np.pi, (FEATURE_COUNT, 1)).astype(np.float32)


def compute_fingerprint(points: np.ndarray) -> np.ndarray:
    """Random Fourier features summed over the points, in two frames: (2, FEATURE_COUNT).

    Both ignore row order, position, units and rounding. The second frame is the cloud's principal
    axes without their signs, so it ignores rotation too. The first is the file's own, which is
    needed where symmetry leaves the principal axes undefined.
    """
    xyz = np.array(points.T, np.float64, order="C")  # (3, n)
    xyz -= xyz.mean(1, keepdims=True)
    xyz /= xyz.std() * 3**0.5 or 1.0
    axes = np.linalg.eigh(xyz @ xyz.T).eigenvectors.T.astype(np.float32)
    total = np.zeros((2, FEATURE_COUNT))
    for start in range(0, len(points), 2**14):
        chunk = xyz[:, start : start + 2**14].astype(np.float32)
        frames = np.stack([chunk, np.abs(axes @ chunk)])
        total += np.cos(WAVE_VECTORS @ frames + PHASES).sum(2)
    return (total / len(points) ** 0.5).astype(np.float32)


def group_duplicates(fingerprints: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each cloud, the lowest index among its duplicates with the same label: (n,).

    `fingerprints` is (n, frames, FEATURE_COUNT). A match in any frame makes a duplicate.
    """
    pairs = [np.zeros((0, 2), int)]
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        pairs += [members[find_close_pairs(x)] for x in fingerprints[members].swapaxes(0, 1)]
    edges = np.concatenate(pairs)
    group_ids = np.arange(len(labels))
    while (np.diff(group_ids[edges]) != 0).any():  # connected components, by label propagation
        np.minimum.at(group_ids, edges, group_ids[edges[:, ::-1]])
    return group_ids


def find_close_pairs(features: np.ndarray) -> np.ndarray:
    """Index pairs (m, 2) of rows within MAX_DISTANCE, enough to connect each group of them.

    Many rows are compared only within the leaves of random projection trees, in O(n log n).
    """
    x, rng = features.astype(np.float64), np.random.default_rng(0)
    leaves = [np.arange(len(x))]
    if len(x) > MAX_BRUTE_FORCE_COUNT:
        leaves = [leaf for _ in range(TREE_COUNT) for leaf in split_into_leaves(x, leaves[0], rng)]
    pairs = []
    for index in leaves:
        rows = x[index]
        norms = np.square(rows).sum(1)
        first_match = (norms[:, None] - 2 * rows @ rows.T + norms < MAX_DISTANCE**2).argmax(1)
        pairs.append(np.stack([index, index[first_match]], 1)[index != index[first_match]])
    return np.concatenate(pairs)


def split_into_leaves(
    x: np.ndarray, index: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Bisect `index` recursively at the median of a random column of `x`. Ties split randomly."""
    if len(index) <= LEAF_SIZE:
        return [index]
    index = rng.permutation(index)
    halves = np.array_split(index[x[index, rng.integers(FEATURE_COUNT)].argsort()], 2)
    return [leaf for half in halves for leaf in split_into_leaves(x, half, rng)]
