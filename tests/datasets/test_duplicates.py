from pathlib import Path

import numpy as np
import torch
from conftest import load_data, save_array, write_shapes
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import pcpn
from pcpn_mae.datasets import duplicates
from pcpn_mae.datasets.duplicates import compute_fingerprint, group_duplicates


def group_clouds(clouds):
    fingerprints = np.stack([compute_fingerprint(cloud) for cloud in clouds])
    return group_duplicates(fingerprints, np.zeros(len(clouds), int))


@given(st.integers(0, 999), st.integers(40, 20_000))
def test_two_samples_of_one_surface_are_not_duplicates(seed, count):
    spheres = np.random.default_rng(seed).normal(size=(2, count, 3))
    spheres /= np.linalg.norm(spheres, axis=2, keepdims=True)
    assert group_clouds([*spheres, spheres[0, ::-1].round(3)]).tolist() == [0, 1, 0]


def test_rotated_and_rounded_duplicates_are_found_above_the_brute_force_limit():
    rng = np.random.default_rng(0)
    clouds = rng.random((12_000, 100, 3)) * [1, 0.6, 0.3]
    assert len(clouds) > 5 * duplicates.MAX_BRUTE_FORCE_COUNT
    copies = [Rotation.random(rng=rng).apply(cloud).round(2) for cloud in clouds[:500]]
    group_ids = group_clouds([*clouds, *copies])
    assert np.array_equal(group_ids[: len(clouds)], np.arange(len(clouds)))
    assert (group_ids[len(clouds) :] == np.arange(500)).mean() >= 0.99


def test_large_groups_are_connected_and_labels_separate_them():
    fingerprints = np.random.default_rng(0).normal(size=(2, 2, duplicates.FEATURE_COUNT))
    index = np.arange(10_000)
    group_ids = group_duplicates(fingerprints[index % 2], index % 4 // 2)
    assert np.array_equal(group_ids, index % 4)


def test_rotated_duplicates_stay_in_one_split():
    rng = np.random.default_rng(0)
    for i, points in enumerate(pcpn.solids(torch.arange(20), points=200).double().numpy()):
        for j in range(3):
            save_array(f"set/{i % 2}/{i}_{j}.npy", Rotation.random(rng=rng).apply(points))
    dataset = load_data("set")
    train, test = (
        {Path(sample.name).stem.split("_")[0] for sample in split}
        for split in (dataset.train, dataset.test)
    )
    assert (len(train), len(test)) == (16, 4)


def test_duplicates_in_another_format_order_and_unit_stay_in_one_split():
    rng = np.random.default_rng(0)
    for path in sorted(Path(write_shapes("set", 10)).rglob("*.npy")):
        np.savetxt(path.with_suffix(".xyz"), rng.permutation(np.load(path)) * 1000 + 50, "%.1f")
    test = load_data("set").test
    assert len(test) == 12 and len({Path(sample.name).with_suffix("") for sample in test}) == 6


def test_duplicates_of_training_files_are_not_scored():
    write_shapes("set", 3, "train/{name}/{i}.npy")
    write_shapes("set", 3, "test/{name}/{i}.npy", seed=2)  # test file 0 equals training file 2
    dataset = load_data("set")
    assert [Path(sample.name).stem for sample in dataset.test] == ["1", "2"] * 3
    assert "3 test clouds duplicate training clouds" in dataset.messages[0]
