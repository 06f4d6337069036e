"""Context features, and the wide roofs that need them."""

import numpy as np
import pytest
from conftest import MAP_OFFSET

from pcpn_mae import fit_segmenter
from pcpn_mae.preprocessing import features

GROUND, ROOF = 2, 6


def make_tile(roof_start, roof_width, slope, seed, side=90):
    """Six points a square metre, with a flat roof 6 m above the highest ground under it."""
    rng = np.random.default_rng(seed)
    xy = rng.random((6 * side**2, 2)) * side
    is_roof = ((xy > roof_start) & (xy < roof_start + roof_width)).all(1)
    z = np.where(is_roof, slope * (roof_start + roof_width) + 6, slope * xy[:, 0])
    points = np.c_[xy, z + rng.normal(0, 0.03, len(z))] + MAP_OFFSET
    return points, np.where(is_roof, ROOF, GROUND)


@pytest.mark.parametrize("slope", [0, 0.2, -0.2])
@pytest.mark.parametrize("start", [0, 9])  # in the tile's corner, and in its middle
def test_elevation_is_zero_on_a_slope_and_large_on_a_wide_roof(slope, start):
    x, z = np.indices((30, 30)).reshape(2, -1)
    is_roof = (x >= start) & (x < start + 12) & (z >= start) & (z < start + 12)
    terrain = 2 * slope * x
    height = np.where(is_roof, terrain[is_roof].max() + 2, terrain)
    elevation = features.estimate_block_elevations(np.c_[2 * x + 1, height, 2 * z + 1])
    assert np.allclose(elevation[~is_roof], 0) and elevation[is_roof].min() > 1.5


def test_column_features_by_hand():
    points = np.array([[0.1, 1, 0.1], [0.9, 3, 0.2], [5, 7, 5]])
    heights = np.sinh(features.compute_column_features(points, 1)) * features.HEIGHT_UNIT
    assert np.allclose(heights, [[0, 2, -1, 1], [2, 0, 1, 1], [0, 0, 0, 0]], atol=1e-5)


def test_voxel_attribute_statistics_against_brute_force():
    rng = np.random.default_rng(0)
    points, values = rng.random((200, 3)), rng.random((200, 2))
    actual = features.compute_voxel_features(points, values, size=1e-4)  # one point a voxel
    nearest = np.linalg.norm(points[:, None] - points, axis=2).argsort(1)[:, :16]
    expected = np.c_[values[nearest].mean(1), values[nearest].std(1)]
    assert np.allclose(actual[:, features.SHAPE_FEATURE_COUNT :], expected, atol=1e-5)


@pytest.fixture(scope="module")
def roof_model():
    tiles = [make_tile(12, 31, 0, 0, side=60), make_tile(21, 22, 0.05, 1, side=60)]
    options = dict(init="tiny", block=5, points=128, steps=80, device="cpu", precision="float32")
    return fit_segmenter(*zip(*tiles, strict=True), **options)


@pytest.mark.filterwarnings("error")  # flat ground is not a sign of other units
@pytest.mark.parametrize("roof_width, slope", [(0, 0), (60, 0.1)])
def test_open_ground_and_a_wide_roof_are_told_apart(roof_model, roof_width, slope):
    points, expected = make_tile(13, roof_width, slope, seed=9)
    [labels] = roof_model.predict(points)
    assert all((labels[expected == label] == label).mean() > 0.97 for label in set(expected))


@pytest.mark.filterwarnings("ignore:.*dropped 1 outlier")
@pytest.mark.parametrize("offset", [(0, 0, -40), (0, 0, 40), (5000, -300, -40)])
def test_one_outlier_changes_no_label(roof_model, offset):
    points, _ = make_tile(8, 14, 0.1, seed=9, side=30)
    [labels] = roof_model.predict(np.r_[points, points[:1] + offset])
    assert np.array_equal(labels[:-1], roof_model.predict(points)[0])
