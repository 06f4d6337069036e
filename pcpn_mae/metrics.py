"""Scores in per cent, as the papers define them; and the linear probe."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pcpn_mae.io import UNLABELLED

type Scores = dict[str, Any]  # each a float, or a float for each class

L2_PENALTY = 1e-3  # of the linear probe, chosen on a validation split of ModelNet40


def compute_confusion(target: Tensor, predicted: Tensor, class_count: int) -> Tensor:
    """Counts with a row for each true class. Unlabelled targets are skipped."""
    pairs = (target.long() * class_count + predicted)[target != UNLABELLED]
    return pairs.bincount(minlength=class_count**2).view(class_count, class_count)


def compute_class_scores(target: Tensor, logits: Tensor, classes: list[str]) -> Scores:
    confusion = compute_confusion(target, logits.argmax(1), len(classes)).double()
    recall = 100 * confusion.diag() / confusion.sum(1)  # NaN for a class with no test cloud
    return {
        "accuracy": compute_accuracy(confusion),
        "class_accuracy": recall.nanmean().item(),
        "recall": map_names_to_scores(classes, recall),
    }


def compute_scene_scores(confusion: Tensor, classes: list[str]) -> Scores:
    """IoU over all points, for the classes that occur among the true labels."""
    iou = 100 * compute_iou(confusion).where(confusion.sum(1) > 0, torch.nan)
    return {
        "miou": iou.nanmean().item(),
        "accuracy": compute_accuracy(confusion),
        "iou": map_names_to_scores(classes, iou),
    }


def compute_part_scores(confusions: Tensor, category: Tensor, categories: dict[str, int]) -> Scores:
    """ShapeNetPart's, from each shape's confusion. A shape's IoU averages its category's parts."""
    part_iou = compute_iou(confusions).nan_to_num(1)  # a part that is correctly absent scores 1
    mask = get_part_mask(categories)[category]
    shape_iou = 100 * (part_iou * mask).sum(1) / mask.sum(1)
    category_iou = torch.stack([shape_iou[category == i].mean() for i in range(len(categories))])
    return {
        "instance_miou": shape_iou.mean().item(),
        "class_miou": category_iou.nanmean().item(),
        "accuracy": compute_accuracy(confusions.sum(0)),
        "iou": map_names_to_scores(list(categories), category_iou),
    }


def get_part_mask(categories: dict[str, int]) -> Tensor:
    """(categories, parts), true where the part belongs to the category."""
    part_category = torch.repeat_interleave(torch.tensor(list(categories.values())))
    return part_category == torch.arange(len(categories))[:, None]


def compute_iou(confusion: Tensor) -> Tensor:
    """(..., C, C) -> (..., C), NaN where the union is empty."""
    intersection = confusion.diagonal(dim1=-2, dim2=-1).double()
    return intersection / (confusion.sum(-1) + confusion.sum(-2) - intersection)


def compute_accuracy(confusion: Tensor) -> float:
    return 100 * confusion.trace().item() / confusion.sum().item()


def map_names_to_scores(names: list[str], values: Tensor) -> dict[str, float]:
    """NaN values are left out."""
    return {name: x.item() for name, x in zip(names, values, strict=True) if not x.isnan()}


def fit_linear_probe(train: Tensor, labels: Tensor, test: Tensor, class_count: int) -> Tensor:
    """Fit L2-regularised logistic regression on standardised features. Returns the test logits."""
    mean, std = train.mean(0), train.std(0, correction=0) + 1e-6
    train = F.pad((train - mean) / std, (0, 1), value=1)  # the last column is for the bias
    test = F.pad((test - mean) / std, (0, 1), value=1)
    weight = train.new_zeros(train.shape[1], class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight], max_iter=300, history_size=20, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(train @ weight, labels) + L2_PENALTY / 2 * weight.square().sum()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    return test @ weight.detach()
