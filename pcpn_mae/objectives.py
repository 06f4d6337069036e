"""The pre-training objectives: the papers' `mae`, and our `occupancy` and `survey`.

Shapes: B clouds, N points, V visible patches, D channels. Lengths assume clouds in the unit sphere.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from losses import chamfer
from models import (
    Autoencoder,
    Backbone,
    Config,
    Transformer,
    build_mlp,
    init_position_mlp,
    max_and_mean,
)
from patches import compute_local_pca, eigh_3x3, group

GRID_SIZE = 6  # cells along each axis of the occupancy grid around a centre
COARSE_CELL_SIZE, FINE_CELL_SIZE = 0.25, 0.08
GLOBAL_GRID_SIZE = 6  # cells from the centroid to the unit sphere
RADIAL_BINS, HEIGHT_BINS, CYLINDER_EXTENT = 10, 12, 1.25  # the cylindrical histogram
SHELL_BINS, ELEVATION_BINS = 12, 6  # the spin image
MIN_SHELL_RADIUS = 0.04  # each further shell is √2 times as large
MOMENT_RADII = (0.1, 0.2, 0.4, 0.8)  # of the Gaussian windows

# Occupancy


class OccupancyOutput(NamedTuple):
    prediction: Tensor  # (B, V, GRID_SIZE³) a logit for each cell around each visible centre
    target: Tensor  # (B, V, GRID_SIZE³) 1 where the cell contains a point


class Occupancy(nn.Module):
    """Predicts an occupancy grid around each visible centre from its encoded token.

    The grid is much wider than a patch, so a token must aggregate the other tokens and infer the
    masked regions. Masked centres are not an input, and there is no decoder.
    """

    def __init__(self, config: Config):
        super().__init__()
        self.backbone = Backbone(config)
        self.head = build_mlp(config.width, 2 * config.width, GRID_SIZE**3)

    def forward(self, points: Tensor, mask_ratio: float = 0.6) -> OccupancyOutput:
        centres = self.backbone.sample_centres(points, mask_ratio)
        logits = self.head(self.backbone.encode(points, centres))
        target = compute_occupancy(points, centres, GRID_SIZE, COARSE_CELL_SIZE)
        return OccupancyOutput(logits, target)


def occupancy_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Compute the mean binary cross-entropy over cells, in float32."""
    return F.binary_cross_entropy_with_logits(logits.float(), target)


def compute_occupancy(points: Tensor, centres: Tensor, grid_size: int, cell_size: float) -> Tensor:
    """Voxelise `points` (B, N, 3) around each centre (B, V, 3): (B, V, grid_size³) of 0 and 1."""
    padded = grid_size + 2  # a border of cells collects the points outside, and is then cropped
    offset = points.mT.contiguous()[:, None] - centres[..., None]  # (B, V, 3, N)
    x, y, z = offset.div_(cell_size).add_(padded / 2).floor_().clamp_(0, padded - 1).unbind(2)
    cell_index = ((x * padded + y) * padded + z).long()
    grid = points.new_zeros(*centres.shape[:2], padded**3).scatter_(2, cell_index, 1.0)
    return grid.unflatten(2, (padded, padded, padded))[..., 1:-1, 1:-1, 1:-1].flatten(2)


# Survey


class ShapeDescriptors(NamedTuple):
    local_occupancy: Tensor  # (B, V, 432) changes under every rotation
    cylindrical_histograms: Tensor  # (B, V, 120) invariant to rotation about the up axis
    global_occupancy: Tensor  # (B, 432) invariant to multiples of 90° about the up axis
    spin_images: Tensor  # (B, V, 72) invariant to every rotation
    moments: Tensor  # (B, V, 20) invariant to every rotation


class SurveyOutput(NamedTuple):
    prediction: ShapeDescriptors
    target: ShapeDescriptors


class Survey(nn.Module):
    """Predicts descriptors of the whole cloud from each visible token.

    The descriptors have three levels of rotation invariance, so that the features suit aligned,
    upright and arbitrarily rotated data. Local occupancy is predicted from an intermediate block,
    which lets later blocks discard the pose. The upright and the fully invariant heads read
    disjoint channels of a one-block decoder, which keeps the encoder from specialising in them.
    """

    def __init__(self, config: Config):
        super().__init__()
        if config.depth < 2:
            raise ValueError(f"depth={config.depth} is invalid for Survey; expected 2 or more")
        D = config.width
        invariant_width = 5 * D // 12
        upright_width = D - invariant_width
        self.split_widths = [invariant_width, upright_width]
        self.backbone = Backbone(config)
        self.decoder = Transformer(config, depth=1)
        self.local_occupancy_head = build_mlp(D, 2 * D, 2 * GRID_SIZE**3)
        self.cylindrical_head = build_mlp(upright_width, 2 * D, RADIAL_BINS * HEIGHT_BINS)
        self.global_occupancy_head = build_mlp(2 * upright_width, 2 * D, 2 * GLOBAL_GRID_SIZE**3)
        self.spin_image_head = nn.Linear(invariant_width, SHELL_BINS * ELEVATION_BINS)
        self.moment_head = nn.Linear(invariant_width, 5 * len(MOMENT_RADII))
        init_position_mlp(self.backbone.position)

    def forward(self, points: Tensor, mask_ratio: float = 0.6) -> SurveyOutput:
        backbone, config = self.backbone, self.backbone.config
        centres = backbone.sample_centres(points, mask_ratio)
        patches = group(points, centres, config.patch_size)
        T, L_T = backbone.tokenizer(patches, centres), backbone.position(centres)
        encoded = backbone.encoder(T, L_T, output_blocks=(3 * config.depth // 4,))  # (B, V, 2D)
        intermediate, T_E = encoded.chunk(2, 2)
        invariant, upright = self.decoder(T_E, L_T).split(self.split_widths, 2)
        prediction = ShapeDescriptors(
            local_occupancy=self.local_occupancy_head(intermediate),
            cylindrical_histograms=self.cylindrical_head(upright),
            global_occupancy=self.global_occupancy_head(max_and_mean(upright)),
            spin_images=self.spin_image_head(invariant),
            moments=self.moment_head(invariant),
        )
        with torch.autocast(points.device.type, enabled=False):
            return SurveyOutput(prediction, compute_survey_targets(points, centres, patches))


def survey_loss(prediction: ShapeDescriptors, target: ShapeDescriptors) -> Tensor:
    """Sum weighted losses: cross-entropy for occupancy, and squared error for the others."""
    losses = [
        1.5 * occupancy_loss(prediction.local_occupancy, target.local_occupancy),
        0.5 * F.mse_loss(prediction.cylindrical_histograms.float(), target.cylindrical_histograms),
        4.0 * occupancy_loss(prediction.global_occupancy, target.global_occupancy),
        0.5 * F.mse_loss(prediction.spin_images.float(), target.spin_images),
        1.0 * F.mse_loss(prediction.moments.float(), target.moments),
    ]
    return torch.stack(losses).sum()


def compute_survey_targets(points: Tensor, centres: Tensor, patches: Tensor) -> ShapeDescriptors:
    """Describe `points` (B, N, 3) around `centres` (B, V, 3); `patches` give the normals."""
    offsets = points.mT.contiguous()[:, None] - centres[..., None]  # (B, V, 3, N)
    distances = offsets.square().sum(2).sqrt()
    normals = compute_local_pca(patches).normal.permute(1, 2, 0)
    cell_sizes = COARSE_CELL_SIZE, FINE_CELL_SIZE
    grids = [compute_occupancy(points, centres, GRID_SIZE, size) for size in cell_sizes]
    moments = [compute_moments(points, centres, distances, radius) for radius in MOMENT_RADII]
    return ShapeDescriptors(
        local_occupancy=torch.cat(grids, 2),
        cylindrical_histograms=compute_cylindrical_histograms(offsets),
        global_occupancy=compute_global_occupancy(points),
        spin_images=compute_spin_images(offsets, distances, normals),
        moments=torch.cat(moments, 2),
    )


def compute_cylindrical_histograms(offsets: Tensor) -> Tensor:
    """Histogram `offsets` (B, V, 3, N) by horizontal distance and height: (B, V, 120)."""
    x, y, z = offsets.unbind(2)
    radius, height = (x * x + z * z).sqrt() / CYLINDER_EXTENT, (y / CYLINDER_EXTENT + 1) / 2
    return compute_log_histogram(radius, RADIAL_BINS, height, HEIGHT_BINS)


def compute_global_occupancy(points: Tensor) -> Tensor:
    """Voxelise each centred cloud, reflected into x ≥ 0 and z ≥ 0: (B, N, 3) -> (B, 432).

    x and z are first swapped if z has the larger variance.
    """
    size = GLOBAL_GRID_SIZE
    points = points - points.mean(1, keepdim=True)
    x_variance, _, z_variance = points.var(1, keepdim=True).split(1, 2)
    x, y, z = torch.where(z_variance > x_variance, points.flip(2), points).unbind(2)
    reflected = torch.stack([x.abs(), y, z.abs()], 2)
    grid = compute_occupancy(reflected, torch.zeros_like(points[:, :1]), 2 * size, 1 / size)
    return grid.view(-1, 2 * size, 2 * size, 2 * size)[:, size:, :, size:].flatten(1)


def compute_spin_images(offsets: Tensor, distances: Tensor, normals: Tensor) -> Tensor:
    """Histogram `offsets` by log distance and elevation over the tangent plane: (B, V, 72).

    After Johnson and Hebert (1999). The elevation is unsigned, because `normals` are unoriented.
    """
    heights = (offsets * normals[..., None]).sum(2).abs()
    distances = distances.clamp_min(1e-5)
    shell = 2 * (distances / MIN_SHELL_RADIUS).log2()
    return compute_log_histogram(
        shell / SHELL_BINS, SHELL_BINS, heights / distances, ELEVATION_BINS
    )


def compute_moments(points: Tensor, centres: Tensor, distances: Tensor, radius: float) -> Tensor:
    """Compute moments of `points` in a Gaussian window around each centre: (B, V, 5).

    They are the three principal standard deviations, the distance from the centre to the mean,
    and the log density. Each is rescaled to about zero mean and unit variance.
    """
    window = (distances / radius).square().clamp_max(50).neg().exp()  # clamped against underflow
    mass = window.mean(2, keepdim=True)
    products = (points[..., :, None] * points[..., None, :]).flatten(2)
    moments = window @ torch.cat([points, products], 2) / window.sum(2, keepdim=True)
    mean, second_moment = moments[..., :3], moments[..., 3:].unflatten(2, (3, 3))
    covariance = second_moment - mean[..., :, None] * mean[..., None, :]
    variances, _ = eigh_3x3(covariance.permute(2, 3, 0, 1))
    mean_shift = (mean - centres).norm(dim=2, keepdim=True)  # large at a tip or a boundary
    lengths = torch.cat([variances.clamp_min(0).sqrt().permute(1, 2, 0), mean_shift], 2) / radius
    return torch.cat([8 * (lengths - 0.4), 2 * (mass / radius**2).log()], 2)


def compute_log_histogram(u: Tensor, row_count: int, v: Tensor, column_count: int) -> Tensor:
    """Bin pairs (u, v), clamped to [0, 1]²: (B, V, N) -> (B, V, row_count * column_count)."""
    row = (u * row_count).floor_().clamp_(0, row_count - 1)
    column = (v * column_count).floor_().clamp_(0, column_count - 1)
    counts = u.new_zeros(*u.shape[:2], row_count * column_count)
    weight = 1024 / u.shape[2]  # rescales the counts to a cloud of 1,024 points
    counts.scatter_add_(2, (row * column_count + column).long(), torch.full_like(u, weight))
    return counts.log1p() - 1  # about zero on average


# The table of objectives. A new objective is one entry.

type PretrainNetwork = Autoencoder | Occupancy | Survey


class Objective(NamedTuple):
    network: Callable[[Config], PretrainNetwork]  # its output has `prediction` and `target`
    loss: Callable[..., Tensor]  # (prediction, target) -> scalar
    description: str  # for --help
    defaults: Mapping[str, Any] = {}  # overrides of the training config


OBJECTIVES: dict[str, Objective] = {
    "survey": Objective(
        Survey,
        survey_loss,
        "predict descriptors of the whole cloud from each visible patch",
        {"mask_ratio": 0.75, "optimizer": "muon", "lr": 2e-3, "augment": "nudge"},
    ),
    "occupancy": Objective(
        Occupancy, occupancy_loss, "predict an occupancy grid around each visible patch"
    ),
    "mae": Objective(Autoencoder, chamfer, "reconstruct the masked patches, as in the papers"),
}
