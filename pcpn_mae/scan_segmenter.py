"""Our segmenter for real scans, which is in neither paper.

Shapes: B clouds, N points, Q queries.
"""

import torch
from torch import Tensor, nn

from models import Config, Segmenter, apply_per_point, build_batch_norm_mlp
from patches import compute_local_pca, gather_points, knn

NEIGHBOUR_COUNTS = (10, 30)
SHAPE_FEATURE_COUNT = 9
GEOMETRY_FEATURE_COUNT = SHAPE_FEATURE_COUNT * len(NEIGHBOUR_COUNTS)


class ScanSegmenter(Segmenter):
    """A Segmenter without dropout that adds an MLP of local geometry to each query's features.

    Interpolated tokens are too coarse to resolve thin structures and boundaries. Without
    `with_geometry`, the MLP receives only the precomputed `features`.
    """

    def __init__(
        self,
        config: Config,
        classes: int,
        categories: int = 0,
        feature_count: int = 0,
        with_geometry: bool = True,
    ):
        super().__init__(config, classes, categories)
        C, in_width = config.point_width, 3 + with_geometry * GEOMETRY_FEATURE_COUNT + feature_count
        self.feature_count, self.with_geometry = feature_count, with_geometry
        self.head[0] = nn.Dropout(0.0)
        self.geometry_mlp = nn.Sequential(
            nn.BatchNorm1d(in_width), *build_batch_norm_mlp(in_width, 4 * C, 12 * C)
        )

    def forward(
        self,
        points: Tensor,
        category: Tensor | None = None,
        queries: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        """As `Segmenter.forward`, with extra per-query `features` (B, Q, feature_count)."""
        if queries is None:
            queries = points
        expected_shape = (*queries.shape[:2], self.feature_count)
        if features is None and not self.feature_count:
            features = queries[..., :0]
        if features is None or features.shape != expected_shape:
            actual = "is None" if features is None else f"has shape {tuple(features.shape)}"
            raise ValueError(f"features {actual}; expected shape {expected_shape}")
        x, tokens = self.encode_queries(points, queries)
        geometry = [compute_geometry_features(queries, points)] if self.with_geometry else []
        inputs = torch.cat([queries, *geometry, features], 2)
        x = x + apply_per_point(self.geometry_mlp, inputs)
        return self.classify_queries(x, tokens, category)


def compute_geometry_features(queries: Tensor, points: Tensor) -> Tensor:
    """Compute PCA features of each query's neighbours in `points`: (B, Q, GEOMETRY_FEATURE_COUNT).

    A short cloud may be padded by repeating it from its first point. The padding is ignored.
    """
    equals_first = (points == points[:, :1]).all(2)
    is_padding = equals_first.cumsum(1) > 1  # from the second occurrence of the first point
    index = knn(queries, points.masked_fill(is_padding[..., None], 1e3), max(NEIGHBOUR_COUNTS))
    # With fewer than k valid points, the nearest one replaces the padding.
    index = torch.where(gather_points(is_padding, index), index[..., :1], index)
    offsets = gather_points(points, index) - queries[:, :, None]
    return torch.cat([compute_shape_features(offsets[:, :, :k]) for k in NEIGHBOUR_COUNTS], 2)


def compute_shape_features(offsets: Tensor) -> Tensor:
    """Offsets (B, Q, k, 3) from each query to its neighbours -> (B, Q, SHAPE_FEATURE_COUNT)."""
    mean, covariance, variances, normal = compute_local_pca(offsets)
    squared_radius = variances.sum(0) + (mean * mean).sum(0) + 1e-8
    radius = squared_radius.clamp_min(1e-12).sqrt()  # ONNX's optimiser removes the 1e-8
    lengths = [
        *variances.clamp_min(0).sqrt(),  # one is large on a line, and two on a plane
        covariance[1, 1].sqrt(),  # vertical standard deviation
        (mean * mean).sum(0).sqrt(),  # large at a boundary
        (mean * normal).sum(0).abs(),  # large at high curvature
        mean[1],
    ]
    return torch.stack([*(x / radius for x in lengths), radius.log(), normal[1].abs()], 2)
