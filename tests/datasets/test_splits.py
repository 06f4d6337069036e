"""Held-out, validation and few-shot splits, and what `score` leaves out."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import exits_with, load_data, make_street, save_array, write_npz_dataset, write_shapes

from pcpn_mae.datasets import get_labels
from pcpn_mae.datasets.splits import sample_fold
from pcpn_mae.presets import resolve_config

TRAIN = "classify --data set --steps 1 --no-scan-recipe --out run".split()


def get_names(samples):
    return [sample.name for sample in samples]


def test_holdout_is_stratified_and_the_same_for_every_command():
    dataset = load_data(write_shapes("set", 10))
    assert get_labels(dataset.test).tolist() == [0, 0, 1, 1, 2, 2]
    assert "holding out 20%" in dataset.messages[0]
    assert get_names(load_data("set", "pretrain", seed=1).test) == get_names(dataset.test)
    assert len(dataset.train) == 24 and len(set(get_names(dataset.train + dataset.test))) == 30


def test_validation_split_is_taken_from_the_training_split():
    whole, split = load_data(write_npz_dataset("set")), load_data("set", validation=0.25)
    expected = sorted(sample.points.tobytes() for sample in whole.train)
    assert sorted(sample.points.tobytes() for sample in split.train + split.test) == expected
    assert len(split.test) == pytest.approx(6, abs=1)


def test_few_shot_folds_are_seeded_and_relabelled():
    whole = load_data("pcpn-solids")
    config = resolve_config("fewshot", dict(way=3, shots=4), "pcpn-solids")
    fold, repeated, other = (sample_fold(whole, config.replace(fold=i)) for i in (0, 0, 1))
    assert fold.digest == repeated.digest != other.digest
    assert get_labels(fold.train).bincount().tolist() == [4] * 3
    available = dict(zip(whole.classes, get_labels(whole.test).bincount().tolist(), strict=True))
    expected = [min(20, available[name]) for name in fold.classes]
    assert get_labels(fold.test).bincount().tolist() == expected
    names = {sample.checksum: whole.classes[sample.label] for sample in whole.train}
    assert all(fold.classes[sample.label] == names[sample.checksum] for sample in fold.train)


@pytest.mark.parametrize("density", [1, 8])  # at 8, a block has more points than are retained
def test_each_sparse_label_of_one_tile_is_trained_on_or_scored(density):
    points, labels = map(np.concatenate, zip(*map(make_street, range(density)), strict=True))
    rng, sparse = np.random.default_rng(0), np.ones_like(labels)
    for label, count in {2: 200, 6: 50}.items():
        sparse[rng.choice(np.flatnonzero(labels == label), count, replace=False)] = label
    save_array("tile.npy", np.c_[points, sparse])
    dataset = load_data("tile.npy", "segment", block=5.0, ignore=(1,))
    [train], [test] = dataset.train, dataset.test
    assert np.array_equal((train.row_labels >= 0) ^ (test.row_labels >= 0), sparse != 1)
    assert np.bincount(test.row_labels + 1)[1:].tolist() == [40, 10]
    assert np.bincount(train.point_labels + 1)[1:].tolist() == [160, 40]


def test_score_leaves_out_the_training_split(cli):
    write_shapes("set", 5, "train/{name}/{i}.npy")
    write_shapes("set", 4, "test/{name}/{i}.npy", seed=5)
    scores = cli.train(*TRAIN)
    for name in ("set", "set/test"):
        assert cli.eval("score", "run", "--data", name) == scores | {"clouds": 12}
    with exits_with("no cloud to score.* 3 clouds were trained on"):
        cli.eval("score", "run", "--data", "set", "--validation", 0.2)
    with exits_with("no cloud to score.* 15 clouds were trained on"):
        cli.eval("score", "run", "--data", "set/train")


def test_score_finds_the_validation_split_of_the_run(cli):
    write_shapes("set", 5, "train/{name}/{i}.npy")
    write_shapes("set", 1, "test/{name}/{i}.npy", seed=5)
    expected = cli.train(*TRAIN, "--validation", 0.2) | {"clouds": 3}
    assert cli.eval("score", "run", "--data", "set", "--validation", 0.2) == expected
    assert cli.eval("score", "run", "--data", "set/train") == expected
    assert "12 clouds were trained on" in cli.stderr
    assert cli.eval("score", "run", "--data", "set", "--validation", 0.4) == expected
    assert "3 clouds were trained on" in cli.stderr


def test_score_leaves_out_training_files_after_the_directory_changes(cli):
    write_shapes("set", 5)
    cli.train(*TRAIN)
    for name, count, expected in ("set", 5, 3), ("set", 7, 9), ("renamed", 7, 9):
        assert cli.eval("score", "run", "--data", write_shapes(name, count))["clouds"] == expected
        assert "12 clouds were trained on" in cli.stderr
    shutil.rmtree("set/ball")
    assert cli.eval("score", "run", "--data", "set")["recall"].keys() == {"plate", "rod"}


def test_clouds_whose_labels_trained_the_backbone_are_never_scored(cli):
    flags = "--steps", 1, "--pose", "fixed", "--no-use-size"
    cli.train(
        "classify", "--data", write_shapes("set", 5), *flags, "--holdout", 0, "--out", "first"
    )
    cli.eval("export", "first", "--out", "backbone.pt")
    write_shapes("set", 2, "test/{name}/new{i}.npy", seed=4)  # each class's first was trained on
    for path in Path("set").glob("[brp]*/4.npy"):
        path.unlink()
    message = "3 test clouds trained the backbone"
    cli.train("classify", "--data", "set", *flags, "--init", "backbone.pt", "--out", "second")
    assert message in cli.stderr and "ball 4/1" in cli.stderr
    assert cli.eval("score", "second", "--data", "set")["clouds"] == 3
    cli.eval("probe", "first", "--data", "set")
    assert message in cli.stderr


def test_a_directory_with_only_a_test_split_is_rejected(cli):
    with exits_with("only a test split"):
        cli.train("classify", "--data", write_shapes("set", 2, "test/{name}/{i}.npy"))
