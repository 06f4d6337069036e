from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import pcpn
from models import SIZES
from patches import fps, gather_points, group
from pcpn_mae import objectives
from pcpn_mae.objectives import OBJECTIVES, ShapeDescriptors
from pcpn_mae.optim import build_optimizer

SMALL = replace(SIZES["tiny"], width=48, depth=2, point_width=8, patches=16)
cloud_ids = st.integers(0, 10**6)


def compute_targets(points, count=4):
    centres = gather_points(points, fps(points, count))
    return objectives.compute_survey_targets(points, centres, group(points, centres, 32))


def decode_counts(histogram, N):
    return (histogram + 1).expm1().numpy() * N / 1024


@given(cloud_ids)
def test_survey_targets_against_numpy(cloud_id):
    points = pcpn.mixed(torch.tensor([cloud_id]), points=300)
    targets = compute_targets(points, 1)
    offsets = (points[0] - points[0, 0]).double().numpy()
    distances = np.linalg.norm(offsets, axis=1)

    radii, heights = np.hypot(offsets[:, 0], offsets[:, 2]), offsets[:, 1]
    edges = np.linspace(0, 1.25, 11), np.linspace(-1.25, 1.25, 13)
    cylindrical_histograms = np.histogram2d(
        radii.clip(0, 1.2), heights.clip(-1.2, 1.2) + 1e-7, edges
    )[0]
    assert (
        abs(
            decode_counts(targets.cylindrical_histograms, 300).ravel()
            - cylindrical_histograms.ravel()
        ).sum()
        < 4.1
    )  # two points may be on a bin edge

    normal = np.linalg.eigh(np.cov(offsets[distances.argsort()[:32]].T)).eigenvectors[:, 0]
    elevations = abs(offsets @ normal) / distances.clip(1e-9)
    edges = 0.04 * 2 ** (np.arange(13) / 2), np.linspace(0, 1, 7)
    spin = np.histogram2d(distances.clip(0.041, 2.5), elevations.clip(0, 1), edges)[0]
    assert abs(decode_counts(targets.spin_images, 300).ravel() - spin.ravel()).sum() < 4.1

    for radius, actual in zip(
        objectives.MOMENT_RADII, targets.moments.view(-1, 5).numpy(), strict=True
    ):
        window = np.exp(-((distances / radius) ** 2))
        variances = np.linalg.eigvalsh(np.cov(offsets.T, aweights=window, bias=True))
        mean_shift = np.linalg.norm(np.average(offsets, 0, window))
        lengths = radius * (actual[:4] / 8 + 0.4)
        assert np.allclose(np.sort(lengths[:3]), variances.clip(0) ** 0.5, atol=2e-3)
        assert lengths[3] == pytest.approx(mean_shift, abs=1e-4)
        assert radius**2 * np.exp(actual[4] / 2) == pytest.approx(window.mean(), rel=1e-3)


def test_global_occupancy_worked_example():
    points = torch.tensor([[[0.2, 0.4, 0.9], [-0.2, -0.4, -0.9]]])
    occupied = objectives.compute_global_occupancy(points + 5).view(6, 12, 6).nonzero()
    assert occupied.tolist() == [[5, 3, 1], [5, 8, 1]]  # the longer side, z, has become x


@pytest.mark.parametrize(
    "axis, degrees, invariant",
    [
        ("y", 90, {"cylindrical_histograms", "global_occupancy", "spin_images", "moments"}),
        ("y", 40, {"cylindrical_histograms", "spin_images", "moments"}),
        ("x", 70, {"spin_images", "moments"}),
    ],
)
def test_rotation_invariance_of_each_descriptor(axis, degrees, invariant):
    points = pcpn.jointed(torch.arange(8))
    rotation = torch.tensor(Rotation.from_euler(axis, degrees, degrees=True).as_matrix()).float()
    pairs = zip(
        ShapeDescriptors._fields,
        compute_targets(points),
        compute_targets(points @ rotation),
        strict=True,
    )
    assert {name for name, a, b in pairs if (a - b).abs().mean() < 0.005} == invariant


def test_targets_ignore_mixed_precision_and_are_finite_for_degenerate_clouds():
    points = pcpn.mixed(torch.arange(3), points=128)
    points[0, :, 1], points[1] = 0, points[1, :4].repeat(32, 1)
    model, targets = objectives.Survey(SIZES["tiny"]), []
    for use_autocast in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, use_autocast):
            output = model(points)
            assert objectives.survey_loss(*output).isfinite()
        targets.append(output.target)
    assert_close(*targets, atol=0, rtol=0)


@given(cloud_ids, st.integers(1, 6))
def test_occupancy_against_histograms(seed, grid_size):
    torch.manual_seed(seed)
    points, centres = torch.randn(2, 60, 3), torch.randn(2, 3, 3)
    grids = objectives.compute_occupancy(points, centres, grid_size, 0.5)
    bounds = [(-grid_size / 4, grid_size / 4)] * 3
    for b, v in np.ndindex(2, 3):
        histogram = np.histogramdd((points[b] - centres[b, v]).numpy(), grid_size, bounds)[0]
        assert np.array_equal(grids[b, v], histogram.ravel() > 0)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_objective_gives_every_parameter_a_gradient(name):
    objective = OBJECTIVES[name]
    network = objective.network(SMALL)
    output = network(pcpn.mixed(torch.arange(2), points=128), 0.5)
    objective.loss(output.prediction, output.target).backward()
    assert network.backbone.config == SMALL and objective.description
    assert all(p.grad.isfinite().all() for p in network.parameters())


def test_survey_rejects_a_single_block():
    with pytest.raises(ValueError, match="depth=1"):
        objectives.Survey(replace(SMALL, depth=1))


def test_survey_learns_more_than_the_mean_of_each_descriptor():
    network = objectives.Survey(SMALL)
    options = dict(weight_decay=0.05, use_muon=True, backbone_lr_scale=1.0, precision="float32")
    optimizer = build_optimizer(network, torch.device("cpu"), lr=1e-2, **options)
    for points in pcpn.mixed(torch.arange(80 * 16), points=128).split(16):
        objectives.survey_loss(*network(points, 0.5)).backward()
        optimizer.step()
        optimizer.zero_grad()
    prediction, target = network(pcpn.mixed(-torch.arange(1, 129), points=128), 0.5)
    means = ShapeDescriptors(*(x.flatten(0, -2).mean(0).expand_as(x) for x in target))
    baseline = means._replace(
        local_occupancy=means.local_occupancy.logit(1e-6),
        global_occupancy=means.global_occupancy.logit(1e-6),
    )
    assert objectives.survey_loss(prediction, target) < 0.85 * objectives.survey_loss(
        baseline, target
    )
