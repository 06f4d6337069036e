"""Outliers, downsampling and pose."""

import numpy as np
import pytest
import torch
from conftest import make_shape
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

import pcpn
from pcpn_mae import load
from pcpn_mae.preprocessing.objects import find_outliers, voxel_downsample

SOLIDS = pcpn.solids(torch.arange(6), points=400).double().numpy()


@pytest.mark.parametrize("pose", ["upright", "any"])
def test_features_are_invariant_to_the_rotations_of_a_pose(pose):
    model, rng = load("tiny", "cpu", points=256), np.random.default_rng(0)
    angles = rng.uniform(0, 7, (len(SOLIDS), 3)) * [pose == "any", pose == "any", 1]
    rotated = SOLIDS @ Rotation.from_euler("xyz", angles).as_matrix()
    features = model.embed(SOLIDS, pose=pose)
    assert np.allclose(model.embed(rotated, pose=pose), features, atol=0.02)
    assert not np.allclose(model.embed(rotated), model.embed(SOLIDS), atol=0.5)
    if pose == "upright":
        assert not np.allclose(model.embed(SOLIDS * [1, -1, -1], pose=pose), features, atol=0.5)


@given(st.integers(0, 5), st.integers(1, 5), st.sampled_from([8, 40, 1e5]), st.booleans())
def test_only_distant_points_are_outliers(index, count, distance, is_cluster):
    points, rng = SOLIDS[index], np.random.default_rng(count)
    directions = rng.normal(size=(1 if is_cluster else count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    outliers = distance * directions + rng.random((count, 3))
    assert not find_outliers(points).any()
    assert np.flatnonzero(find_outliers(np.r_[outliers, points])).tolist() == list(range(count))


def test_thin_part_is_not_an_outlier():
    mast = np.linspace(1, 9, 15)[:, None] * [0, 0, 1]
    assert not find_outliers(np.r_[make_shape("ball", 2000), mast]).any()


def test_modelnet_has_no_outliers(shared):
    clouds = np.load(shared / "data/modelnet40/train.npz")["points"][::5].astype(float)
    assert not any(find_outliers(points).any() for points in clouds)


def test_outliers_are_dropped_and_counted_unless_they_are_kept():
    model, points = load("tiny", "cpu"), np.r_[SOLIDS[0], [[30, 0, 0], [0, 9, -50]]]
    expected = model.embed(SOLIDS[0])
    with pytest.warns(UserWarning, match="dropped 2 outlier points"):
        assert np.array_equal(model.embed(points), expected)
    assert not np.allclose(load("tiny", "cpu", keep_strays=True).embed(points), expected, atol=0.5)


@given(st.integers(0, 99), st.integers(200, 3000))
def test_voxel_downsampling_ignores_row_order_and_covers_the_cloud(seed, count):
    points = make_shape("ball", count, seed)
    kept, reversed_kept = (x[voxel_downsample(x, 150)] for x in (points, points[::-1]))
    assert np.array_equal(kept, reversed_kept) and 40 < len(kept) <= 150
    assert cdist(points, kept).min(1).max() < 0.8
