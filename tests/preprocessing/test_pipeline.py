"""From a file to a network's input: the invariances, and the clouds that are rejected."""

import numpy as np
import pytest
from conftest import MAP_OFFSET, make_shape

from pcpn_mae import UserError
from pcpn_mae.api import CloudReader
from pcpn_mae.config import PreprocessConfig

SPARSE = (make_shape("ball", 40) + [0, 0, 1234]).round(4)
GRID = np.indices((28, 28, 28)).reshape(3, -1).T * [0.01, 0.02, 0.03]  # many equal distances


def preprocess_cloud(cloud, **settings):
    [[sample]] = CloudReader(PreprocessConfig(**settings)).iter_batches([cloud])
    return sample.points[:1024]


def test_real_files_fill_the_unit_sphere(shared):
    for path in (shared / "data/files").iterdir():
        if path.name in ("crlf_test.txt", "test.pts"):
            with pytest.raises(UserError, match=f"{path.name}.*fewer than a patch"):
                preprocess_cloud(path)
        else:
            assert 0.9 < np.linalg.norm(preprocess_cloud(path), axis=1).max() < 1.001


@pytest.mark.parametrize(
    "points", [make_shape("rod", 700), make_shape("plate", 5000), make_shape("ball", 50_000), GRID]
)
def test_input_is_invariant_to_position_units_row_order_and_up_axis(points):
    expected = preprocess_cloud(points)
    for variant in points + MAP_OFFSET, points * 1000, np.random.default_rng(0).permutation(points):
        assert np.allclose(preprocess_cloud(variant), expected, atol=1e-4)
    assert np.array_equal(preprocess_cloud(points[:, [0, 2, 1]] * [1, 1, -1], up="y"), expected)


def test_unnormalised_cloud_keeps_its_scale():
    points = preprocess_cloud(5 * make_shape("ball", 3000) + MAP_OFFSET, normalise=False)
    assert np.linalg.norm(points, axis=1).mean() == pytest.approx(5, rel=0.1)


def test_density_becomes_uniform():
    dense = make_shape("ball", 200_000)
    x = preprocess_cloud(dense[(dense[:, 0] > 0) | (np.arange(len(dense)) % 10 == 0)])[:, 0]
    assert (x > (x.min() + x.max()) / 2).mean() == pytest.approx(0.5, abs=0.04)


def test_nan_rows_and_padding_are_reported():
    reader = CloudReader(PreprocessConfig())
    [[sample]] = reader.iter_batches([np.r_[np.resize(SPARSE, (1024, 3)), np.full((7, 3), np.nan)]])
    assert np.isfinite(sample.points).all() and len(np.unique(sample.points, axis=0)) == 40
    dropped, padded = reader.stats.format_messages()
    assert "dropped 7 rows" in dropped and "padded with 984 repeated" in padded


@pytest.mark.parametrize(
    "points, message",
    [
        (np.ones((200, 3)), "1 distinct point"),
        (np.tile(SPARSE[:31], (20, 1)), "fewer than a patch"),
        (SPARSE * np.nan, "no finite"),
        (SPARSE.T, "shape"),
    ],
)
@pytest.mark.parametrize("block", [0, 5])
def test_degenerate_cloud_is_rejected(points, message, block):
    np.save("scan.npy", points)
    with pytest.raises(UserError, match=f"scan.npy.*{message}"):
        preprocess_cloud("scan.npy", block=block)
