"""The classifier head for real scans: linear discriminant analysis (LDA) of features and size.

It is fitted in closed form after training. Each class is a Gaussian, and all share a covariance.
That needs few files, weights shape against size by their reliability, and gives distances that
detect unknown objects. Shapes: n clouds, F features, C classes, E extents (3, or 0 without size).
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# These were chosen on splits of the training files of KITTI, SHREC'11 and ModelNet40.
RIDGE, RIDGE_WITH_SIZE = 3e-5, 1e-3
RBF_COUNT, RBF_WIDTH = 7, 0.7  # they span two standard deviations around the mean log extent
PRINCIPAL_COUNT = 16  # directions of largest within-class variance
UNKNOWN_FRACTION = 0.01  # of the cross-validated files are marked unknown, and at least one
FOLD_COUNT = 10
SHAPE_TIE_RATIO = 1.1  # a class within this factor of the least squared distance matches as well


class Examples(NamedTuple):
    features: Tensor  # (n, F)
    log_sizes: Tensor  # (n, E)
    labels: Tensor  # (n,)
    group_ids: Tensor  # (n,) a group is held out together

    def select(self, index: Tensor) -> "Examples":
        return Examples(*(tensor[index] for tensor in self))


class LDAHead(nn.Module):
    mean: Tensor  # (F + E,) with `std`, standardises features and log sizes
    std: Tensor
    weight: Tensor  # (F + RBF_COUNT * E, C)
    bias: Tensor  # (C,)
    class_means: Tensor  # (C, F)
    principal_directions: Tensor  # (F, PRINCIPAL_COUNT)
    class_sizes: Tensor  # (C, E) mean log sizes
    size_std: Tensor  # (E,) within a class
    thresholds: Tensor  # (3,) a cloud is unknown if any distance exceeds its threshold

    def __init__(self, **buffers: Tensor):
        super().__init__()
        if unknown := buffers.keys() ^ LDAHead.__annotations__.keys():
            raise ValueError(f"the LDA head's buffer {min(unknown)!r} is missing or unknown")
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, features: Tensor, log_sizes: Tensor) -> Tensor:
        """(n, F), (n, 3) -> logits (n, C)"""
        return encode_inputs(features, log_sizes, self.mean, self.std) @ self.weight + self.bias

    def find_unknown(self, features: Tensor, log_sizes: Tensor) -> Tensor:
        return (self.compute_distances(features, log_sizes) > self.thresholds).any(1)

    def compute_distances(self, features: Tensor, log_sizes: Tensor) -> Tensor:
        """(n, 3) to the nearest class: in features, outside the principal directions, in size."""
        x = encode_inputs(features, log_sizes, self.mean, self.std)[:, : features.shape[1]]
        total = torch.cdist(x, self.class_means).square()
        projected = x @ self.principal_directions, self.class_means @ self.principal_directions
        residual = (total - torch.cdist(*projected).square()).clamp_min(0)  # (n, C)
        # Classes may differ in size only, so size is compared with all that match the shape.
        matches_shape = residual <= SHAPE_TIE_RATIO * residual.amin(1, keepdim=True)
        size_offset = log_sizes[:, None, : len(self.size_std)] - self.class_sizes
        size = (size_offset / self.size_std).norm(dim=2).where(matches_shape, torch.inf)
        return torch.stack([total.amin(1), residual.amin(1), size.amin(1)], 1)


def encode_inputs(features: Tensor, log_sizes: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Features of total variance one, then sizes as radial basis functions (RBFs).

    With RBFs, a linear function can favour an intermediate size.
    """
    width = features.shape[1]
    x = (features.to(mean.dtype) - mean[:width]) / std[:width] / width**0.5
    if len(mean) == width:
        return x
    centres = torch.linspace(-2, 2, RBF_COUNT, device=x.device)
    offset = ((log_sizes - mean[width:]) / std[width:])[..., None] - centres
    return torch.cat([x, torch.exp(-0.5 * (offset / RBF_WIDTH) ** 2).flatten(1)], 1)


def fit_lda(examples: Examples, class_count: int) -> LDAHead:
    """Cross-validation calibrates the softmax temperature and the thresholds for `unknown`."""
    logits, distances = cross_validate(examples, class_count)

    def compute_loss(temperature: Tensor) -> float:
        return F.cross_entropy(logits / temperature, examples.labels, label_smoothing=0.01).item()

    temperature = min(2 ** torch.arange(0, 18, 0.5), key=compute_loss)
    scales = distances.quantile(0.9, dim=0) + 1e-12
    head = solve_lda(examples, class_count)
    head.weight, head.bias = head.weight / temperature, head.bias / temperature
    quantile = 1 - max(UNKNOWN_FRACTION, 1 / len(distances))
    head.thresholds = scales * (distances / scales).amax(1).quantile(quantile)
    return head


def cross_validate(examples: Examples, class_count: int) -> tuple[Tensor, Tensor]:
    """Each example's logits and distances, from a head that was fitted without its group."""
    groups, group_index = examples.group_ids.unique(return_inverse=True)
    group_labels = torch.zeros_like(groups).scatter_reduce(0, group_index, examples.labels, "amax")
    fold = group_labels.argsort(stable=True).argsort()[group_index] % FOLD_COUNT  # stratified
    logits = torch.zeros(len(fold), class_count, dtype=torch.float64)
    distances = torch.zeros(len(fold), 3, dtype=torch.float64)
    for held_out in (fold == k for k in fold.unique()):
        if not held_out.all():
            head = solve_lda(examples.select(~held_out), class_count)
            inputs = examples.features[held_out], examples.log_sizes[held_out]
            logits[held_out], distances[held_out] = head(*inputs), head.compute_distances(*inputs)
    return logits, distances


def solve_lda(examples: Examples, class_count: int) -> LDAHead:
    """A float64 head, with a temperature of one and infinite thresholds."""
    features, log_sizes, labels, _ = examples
    n, width = features.shape
    std, mean = torch.std_mean(torch.cat([features, log_sizes], 1).double(), 0, correction=0)
    std = std + 1e-6
    x = encode_inputs(features, log_sizes, mean, std)

    class_average = F.normalize(F.one_hot(labels, class_count).double().T, p=1)  # (C, n)
    M = class_average @ x
    R = (x - M[labels]) / n**0.5  # the shared covariance is RᵀR
    weight = solve_ridge(R, M.T, RIDGE_WITH_SIZE if log_sizes.shape[1] else RIDGE)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # the SVD is randomised
        directions = torch.svd_lowrank(R[:, :width], min(PRINCIPAL_COUNT, n, width), niter=3)[2]
    class_sizes = class_average @ log_sizes.double()
    return LDAHead(
        mean=mean,
        std=std,
        weight=weight,
        bias=-(M * weight.T).sum(1) / 2,
        class_means=M[:, :width].clone(),
        principal_directions=directions,
        class_sizes=class_sizes,
        size_std=(log_sizes - class_sizes[labels]).square().mean(0).sqrt() + 0.01,
        thresholds=torch.full((3,), torch.inf),
    )


def solve_ridge(R: Tensor, B: Tensor, ridge: float) -> Tensor:
    """(RᵀR + ridge I)⁻¹ B, by the smaller of two equivalent systems."""
    row_count, column_count = R.shape
    if row_count >= column_count:
        return torch.linalg.solve(R.T @ R + ridge * torch.eye(column_count), B)
    return (B - R.T @ torch.linalg.solve(R @ R.T + ridge * torch.eye(row_count), R @ B)) / ridge
