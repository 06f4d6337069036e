"""The Chamfer distance (PCPN Eq. 5, PointGame Eq. 6) and per-point cross-entropy.

Both are computed in float32 under mixed precision too. Requires torch and patches.py.
"""

import torch.nn.functional as F
from torch import Tensor

from patches import gather_points, knn


def chamfer(a: Tensor, b: Tensor) -> Tensor:
    """Sum the mean squared nearest-neighbour distances from a to b and from b to a.

    (..., N, 3), (..., M, 3) -> scalar mean over the leading dimensions. Memory is O(N + M).
    """
    if a.shape[:-2] != b.shape[:-2] or 0 in (a.numel(), b.numel()):
        raise ValueError(
            f"cannot pair clouds of shapes {tuple(a.shape)} and {tuple(b.shape)}; "
            "expected non-empty clouds with equal leading dimensions"
        )
    a = a.float().reshape(-1, *a.shape[-2:])
    b = b.float().reshape(-1, *b.shape[-2:])
    return _directed_chamfer(a, b) + _directed_chamfer(b, a)


def _directed_chamfer(source: Tensor, target: Tensor) -> Tensor:
    # The gradient of a minimum involves only the argmin, so the search needs no autograd.
    nearest = gather_points(target, knn(source, target, 1)[..., 0])
    return (source - nearest).square().sum(2).mean()


def point_cross_entropy(
    logits: Tensor, labels: Tensor, class_weights: Tensor, smoothing: float
) -> Tensor:
    """Average the cross-entropy over points, weighted by `class_weights` (classes,).

    `logits` is (B, N, classes) and `labels` is (B, N). Points labelled -1 are ignored.
    """
    logits, labels = logits.float().flatten(0, 1), labels.flatten()
    losses = F.cross_entropy(
        logits, labels, ignore_index=-1, reduction="none", label_smoothing=smoothing
    )
    point_weights = class_weights[labels] * (labels != -1)
    return (point_weights * losses).sum() / point_weights.sum().clamp_min(1e-9)
