"""What a run decides from its training files: pose, size, and whether they are scenes."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from conftest import exits_with, make_shape, make_street, save_array, write_shapes
from scipy.spatial.transform import Rotation

import pcpn
from pcpn_mae import UserError
from pcpn_mae.checkpoint import load_checkpoint
from pcpn_mae.datasets import directories, list_dataset
from pcpn_mae.presets import resolve_config
from pcpn_mae.selection import reject_scenes

SOLIDS = pcpn.solids(torch.arange(6), points=400).double().numpy()


def make_example(pose, index, rng):
    """A label, and a cloud whose class is best recognised under `pose`."""
    pose_rng = np.random.default_rng(index)
    if pose == "fixed":  # aligned left and right brackets
        plates = rng.random((2, 200, 3)) * [[[1, 0.5, 0.05]], [[0.05, 0.5, 0.6]]]
        label, points = index % 2, plates.reshape(-1, 3) * [(-1) ** index, 1, 1]
        rotation = Rotation.identity()
    elif pose == "upright":  # one shape, and the same upside down
        label, points = index % 2, SOLIDS[0] * [1, 1, (-1) ** index]
        rotation = Rotation.from_euler("z", pose_rng.uniform(0, 7))
    else:
        label, points, rotation = index % 6, SOLIDS[index % 6], Rotation.random(rng=pose_rng)
    points = rng.permutation(points)[:200] * rng.uniform(0.8, 1.2, 3) * 10 ** rng.random()
    return label, rotation.apply(points)


@pytest.mark.parametrize("pose", ["fixed", "upright", "any"])
def test_pose_is_selected_from_the_training_files(cli, pose):
    rng = np.random.default_rng(0)
    for i in range(48):
        label, points = make_example(pose, i, rng)
        save_array(f"set/{label}/{i}.npy", points)
    scores = cli.train(*"classify --data set --init tiny --steps 2 --out run".split())
    assert scores["accuracy"] > 80 and f"chose --pose {pose} --no-use-size" in cli.stderr
    assert load_checkpoint("run").config.preprocess.pose == pose


def test_selection_reads_each_file_once_and_a_tie_does_not_select_fixed(cli, monkeypatch):
    read_scan, read_counts = directories.read_scan, Counter()

    def count_read(path, *arguments):
        read_counts[path] += 1
        return read_scan(path, *arguments)

    monkeypatch.setattr(directories, "read_scan", count_read)
    cli.train("classify", "--data", write_shapes("set", 4), "--steps", 1)  # all are aligned
    assert "chose --pose upright --no-use-size" in cli.stderr
    assert list(read_counts.values()) == [1] * 12


def test_few_shot_folds_share_one_selection(cli):
    flags = "--way 2 --shots 3 --folds 2 --init tiny --steps 1".split()
    assert cli.train("fewshot", "--data", write_shapes("set"), *flags)["folds"] == [100, 100]
    assert cli.stderr.count("chose --pose") == 1


def test_no_scan_recipe_selects_nothing(cli):
    cli.train(
        "classify", "--data", write_shapes("set"), *"--steps 1 --no-scan-recipe --out a".split()
    )
    checkpoint = load_checkpoint("a")
    assert not checkpoint.lda and checkpoint.config.preprocess.pose == "fixed"
    assert "chose" not in cli.stderr
    with exits_with("--use-size or --freeze"):
        cli.train(*"classify --data set --init tiny --use-size --freeze linear".split())


def test_scenes_need_a_block_width_and_dense_objects_do_not(cli):
    for i in range(2):
        save_array(f"streets/{i}.npy", np.column_stack(make_street(i)))
        points = make_shape("plate", 5000, i)
        save_array(f"plates/{i}.npy", np.c_[points, points[:, 0] > 0])
    arguments = "segment --steps 1 --holdout 0 --data".split()
    with exits_with("look like scenes; add --block 5 .*--block 0"):
        cli.train(*arguments, "streets")
    cli.train(*arguments, "streets", "--block", 0)
    cli.train(*arguments, "plates")


@pytest.mark.parametrize(
    "name, width", [("oakland", 5), ("semantickitti", 5), ("scannet", 1), ("coseg_aliens", 0)]
)
def test_block_widths_suggested_for_real_data(shared, name, width):
    config = resolve_config("segment", {"data": str(shared / "data" / name)}, "user_directory")
    with pytest.raises(UserError, match=f"add --block {width} ") if width else nullcontext():
        reject_scenes(config, list_dataset(config))
