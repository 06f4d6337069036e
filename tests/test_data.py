"""Sampling, augmentation and splits. tests/datasets/test_layouts.py covers the other readers."""

import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from conftest import ROOT

import data
from data import CloudBatch


def test_works_when_copied_with_patches_and_pcpn():
    for name in ("data.py", "patches.py", "pcpn.py"):
        shutil.copy(ROOT / name, name)
    script = """
import sys
sys.modules.update(dict.fromkeys(["pcpn_mae", "models", "scipy", "h5py"]))  # an import raises
import torch, data, pcpn
batch = data.CloudBatch.from_points(pcpn.solids(torch.arange(2), points=64))
for augmentation in data.AUGMENTATIONS.values():
    assert augmentation.transform(data.sample_points(batch, 32)).shape == (2, 32, 3)
print(data.__file__)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert Path(output.strip()).samefile("data.py")


def test_first_half_of_an_s3dis_block_has_every_class():
    with h5py.File("block.h5", "w") as file:
        file["data"] = np.arange(4096.0)[None, :, None].repeat(9, 2)
        file["label"] = [[0] * 4000 + [7] * 96]
    points, labels = data.read_s3dis_blocks(Path("block.h5"))
    assert 30 < (labels[0, :2048] == 7).sum() < 66
    assert np.array_equal(labels == 7, points[..., 0] >= 4000)
    assert np.array_equal(points, data.read_s3dis_blocks(Path("block.h5"))[0])


def test_each_cloud_samples_its_own_points():
    batch = CloudBatch.from_points(torch.arange(50.0)[None, :, None].expand(2, 50, 3))
    first, second = map(set, data.sample_points(batch, 40)[..., 0].tolist())
    assert len(first) == len(second) == 40 and first != second
    batch.lengths[1] = 20
    first, second = map(set, data.sample_with_replacement(batch, 2000).tolist())
    assert first == set(range(50)) and second == set(range(20))


def test_queries_are_labelled_points_sampled_by_weight():
    labels = torch.tensor([[0] * 8 + [1] + [-1] * 3 + [0] * 4])
    batch = CloudBatch.from_points(torch.zeros(1, 16, 3), point_labels=labels)
    batch.lengths[:] = 12
    [inputs], [queries] = data.sample_queries(batch, 16, 9000, torch.tensor([1.0, 4]))
    assert sorted(inputs[:12]) == list(range(12)) and torch.equal(inputs[12:], inputs[:4])
    assert queries.unique().tolist() == list(range(9))
    assert (queries == 8).float().mean() == pytest.approx(1 / 3, abs=0.02)


@pytest.mark.parametrize(
    "name, low, high, shift", [("stretch", 2 / 3, 3 / 2, 0.2), ("scale", 0.8, 1.25, 0.1)]
)
def test_ranges_of_the_papers_augmentations(name, low, high, shift):
    points = torch.tensor([[0.0] * 3, [1.0] * 3]).expand(4000, 2, 3)
    origin, one = data.AUGMENTATIONS[name].transform(points).unbind(1)
    scale = one - origin
    actual = [scale.min(), scale.max(), origin.min(), origin.max()]
    assert actual == pytest.approx([low, high, -shift, shift], abs=0.01)
    assert torch.allclose(scale[:, 0], scale[:, 1], atol=1e-5) == (name == "scale")


def test_holdout_is_stratified_and_keeps_groups_together():
    labels, group_ids = torch.tensor([0] * 40 + [1] * 4 + [2] * 2), torch.arange(46) // 2
    held_out = data.split_holdout(labels, group_ids, 0.2)
    assert labels[held_out].bincount(minlength=3).tolist() == [8, 2, 0]
    assert torch.equal(held_out[::2], held_out[1::2])
