from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from models import SIZES, Backbone, Segmenter
from pcpn_mae.config import PreprocessConfig, RunConfig
from pcpn_mae.datasets import Dataset
from pcpn_mae.inference import ObjectClassifier, Predictor
from pcpn_mae.preprocessing import Sample
from pcpn_mae.scan_segmenter import compute_geometry_features
from pcpn_mae.tasks import evaluate


def test_voting_averages_the_logits_of_stretched_samples():
    class WidthClassifier(torch.nn.Module):
        """Predicts class 1 for a cloud over 1.05 wide, which a unit cube is only if stretched."""

        def __init__(self):
            super().__init__()
            self.backbone = Backbone(SIZES["tiny"])

        def forward(self, points):
            width = points[..., 0].amax(1) - points[..., 0].amin(1)
            return torch.stack([torch.full_like(width, 1.05), width], 1)

    samples = [replace(Sample.from_points(x), label=1) for x in torch.rand(64, 1024, 3).numpy()]
    config = RunConfig.from_settings({"task": "classify"})
    predictor = Predictor(ObjectClassifier(WidthClassifier(), "fixed", None), config.preprocess)
    dataset = Dataset([], samples, ["narrow", "wide"])
    one, many = (evaluate(predictor, dataset, config.replace(votes=n)).scores for n in (1, 300))
    assert one["unvoted_accuracy"] == 0 and 30 < one["accuracy"] < 75  # the mean stretch is 1.083
    assert many["accuracy"] > 90


def test_only_low_confidence_points_are_queried_in_later_grids(monkeypatch):
    query_counts = Counter()  # by row

    def compute_probabilities(self, batch, query_start, categories):
        rows = batch.point_labels[:, query_start:][batch.valid_mask[:, query_start:]]
        query_counts.update(rows.tolist())
        is_high = batch.points[:, query_start:, 1:2] > 1
        return torch.where(is_high, torch.tensor([0.0, 1.0]), torch.tensor([0.6, 0.4]))

    monkeypatch.setattr(Predictor, "compute_probabilities", compute_probabilities)
    points, rows = np.random.default_rng(0).random((5000, 3)) * [5.9, 0.1, 5.9], np.arange(5000)
    is_high = rows % 3 == 0
    points[is_high, 1] += 2
    config = PreprocessConfig(points=64, block=2.0, shifted_grids=4)
    scene = replace(Sample.from_points(points), point_labels=rows)
    assert np.array_equal(
        Predictor(Segmenter(SIZES["tiny"], 2), config).segment_scene(scene), is_high
    )
    assert np.array_equal([query_counts[row] for row in rows], np.where(is_high, 1, 4))


def test_geometry_features_of_a_plane_and_a_line_and_with_padding():
    grid = torch.cartesian_prod(torch.arange(-9.0, 10), torch.zeros(1), torch.arange(-9.0, 10))
    line = torch.arange(-180.0, 181)[:, None] * torch.tensor([0.0, 1, 0])
    clouds, query = torch.stack([grid, line]), torch.zeros(2, 1, 3)
    horizontal, vertical = compute_geometry_features(query, clouds)[:, 0, 9:]
    assert horizontal[[0, 1, 2, 3, 8]].tolist() == pytest.approx([0.71, 0, 0.71, 0, 1], abs=0.05)
    assert vertical[:4].tolist() == pytest.approx([1, 0, 0, 1], abs=0.01)
    points = torch.randn(2, 50, 3)
    padded = compute_geometry_features(points, points.repeat(1, 3, 1))
    assert torch.allclose(padded, compute_geometry_features(points, points), atol=1e-4)
