"""The baseline on real scans: a random forest on hand-crafted features. Clouds are z up."""

import numpy as np
from scipy.spatial import KDTree
from sklearn.ensemble import RandomForestClassifier


def compute_neighbourhood_features(points, k, attributes=None):
    """Each point's linearity, planarity, scatter, verticality and radius over k neighbours.

    With `attributes`, also their mean and standard deviation over those neighbours.
    """
    distances, index = KDTree(points).query(points, min(k, len(points)))
    offsets = points[index] - points[index].mean(1, keepdims=True)
    variances, axes = np.linalg.eigh(offsets.mT @ offsets)
    least, middle = (variances[:, :2] / np.maximum(variances[:, 2:], 1e-30)).T
    columns = [1 - middle, middle - least, least, np.abs(axes[:, 2, 0]), distances[:, -1]]
    if attributes is not None:
        columns += [attributes[index].mean(1), attributes[index].std(1)]
    return np.column_stack(columns)


def compute_object_features(points):
    """Size, proportions, and histograms of distances and local shapes."""
    rng = np.random.default_rng(0)
    points = points[rng.permutation(len(points))[:1024]]
    points = points - points.mean(0)
    heading = np.linalg.eigh(points[:, :2].T @ points[:, :2]).eigenvectors
    points = np.column_stack([points[:, :2] @ heading, points[:, 2]])
    size = [np.ptp(points, axis=0), points.std(0)]
    points = points / np.linalg.norm(points, axis=1).max()
    proportions = [np.ptp(points, axis=0), np.linalg.eigvalsh(np.cov(points.T))]

    a, b = rng.choice(points, (2, 4000))
    x, y, z = points.T
    measures = [np.linalg.norm(a - b, axis=1) / 2, np.linalg.norm(points, axis=1), abs(x), abs(y)]
    measures.append((z - z.min()) / max(np.ptp(z), 1e-9))
    measures.extend(compute_neighbourhood_features(points, 16).T[:4])
    histograms = [np.histogram(values, 10, (0, 1))[0] / len(values) for values in measures]
    return np.concatenate(size + proportions + histograms)


def compute_point_features(points, attributes=None):
    """Local shape at three scales, heights in columns of two widths, and any attributes."""
    features = [
        compute_neighbourhood_features(points, k, attributes if k == 30 else None)
        for k in (10, 30, 90)
    ]
    z = points[:, 2]
    for width in (1, 5):
        column = np.unique((points[:, :2] // width) @ [2.0**26, 1], return_inverse=True)[1]
        order = np.lexsort((z, column))
        starts = np.flatnonzero(np.diff(column[order], prepend=-1))
        low, high = (f.reduceat(z[order], starts) for f in (np.minimum, np.maximum))
        features.append(np.column_stack([z - low[column], high[column] - z]))
    return np.hstack(features + ([] if attributes is None else [attributes]))


def fit_forest(features, labels, seed):
    """At most 10,000 examples a class keep a scene's forest fast, and help its rare classes."""
    rng = np.random.default_rng(seed)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    index = np.concatenate([rng.permutation(rows)[:10_000] for rows in members])
    tree_count = 300 if len(index) < 10_000 else 60
    forest = RandomForestClassifier(
        tree_count, class_weight="balanced_subsample", random_state=seed
    )
    return forest.fit(features[index], labels[index])
