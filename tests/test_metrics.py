import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from pcpn_mae import metrics


def stack_confusions(class_count, *clouds):
    """Each cloud is a pair of lists: true labels and predicted labels."""
    return torch.stack([metrics.compute_confusion(*torch.tensor(c), class_count) for c in clouds])


def test_accuracies_with_an_absent_class():
    target, logits = torch.tensor([0, 0, 0, 1]), torch.eye(3)[[0, 0, 2, 1]]
    scores = metrics.compute_class_scores(target, logits, list("abc"))
    assert scores.pop("recall") == pytest.approx({"a": 200 / 3, "b": 100})
    assert scores == pytest.approx({"accuracy": 75, "class_accuracy": (200 / 3 + 100) / 2})


def test_part_iou_with_an_absent_part():
    clouds = ([0, 0, 1, 1], [0, 1, 1, 1]), ([0, 0], [0, 0]), ([2, 3], [3, 3])
    category, categories = torch.tensor([0, 0, 1]), {"a": 2, "b": 3, "c": 0}
    scores = metrics.compute_part_scores(stack_confusions(5, *clouds), category, categories)
    first, second, third = (50 + 200 / 3) / 2, 100, (0 + 50 + 100) / 3
    assert scores.pop("iou") == pytest.approx({"a": (first + second) / 2, "b": third})
    assert scores == pytest.approx(
        {
            "accuracy": 75,
            "instance_miou": (first + second + third) / 3,
            "class_miou": ((first + second) / 2 + third) / 2,
        }
    )


def test_scene_iou_is_over_the_classes_among_the_true_labels():
    confusion = stack_confusions(4, ([0, 0, 1], [0, 1, 1]), ([1, 1, -1], [1, 3, 2])).sum(0)
    scores = metrics.compute_scene_scores(confusion, list("abcd"))
    assert scores == {"accuracy": 60, "miou": 50, "iou": {"a": 50, "b": 50}}


def test_linear_probe_matches_scikit_learn():
    x, labels = torch.randn(200, 5), torch.arange(200) % 3
    x[:, :3] += torch.eye(3)[labels]
    standardised = np.c_[(x - x.mean(0)) / x.std(0, correction=0), np.ones(200)]
    reference = LogisticRegression(alpha=200 * metrics.L2_PENALTY, fit_intercept=False)
    expected = reference.fit(standardised, labels).predict_proba(standardised)
    assert np.allclose(metrics.fit_linear_probe(x, labels, x, 3).softmax(1), expected, atol=2e-3)
