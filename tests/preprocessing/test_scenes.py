"""Blocks, and a scene segmenter from training to its output files."""

import os
from pathlib import Path

import laspy
import numpy as np
import pytest
from conftest import FAST_FLAGS, exits_with, load_data, make_room, make_street, save_array

import train
from pcpn_mae import UserError, load
from pcpn_mae.io import read_scan
from pcpn_mae.preprocessing.scenes import sample_training_blocks


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    """The directory of a run on streets, in which a fifth of the points are unlabelled."""
    directory = tmp_path_factory.mktemp("streets")
    for i in range(3):
        points, labels = make_street(i)
        labels[::10], labels[5::10] = -1, 1
        save_array(directory / f"set/{i}.npy", np.c_[points, labels])
    flags = "--init tiny --block 4 --ignore 1 --steps 40".split()
    paths = ["--data", str(directory / "set"), "--out", str(directory / "run")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        train.main(["segment", *FAST_FLAGS, *flags, *paths])
    return directory / "run"


def write_las(path, points, **fields):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    las = laspy.create(point_format=6)
    las.header.offsets, las.header.scales = points.min(0), np.full(3, 1e-3)
    las.xyz = points
    for name, values in fields.items():
        las[name] = values
    las.write(path)


def test_labels_are_invariant_to_row_order_and_a_point_below_ground(segmenter):
    model, (points, truth) = load(segmenter, "cpu"), make_street(9)
    [labels] = model.predict(points)
    assert model.classes == ["2", "6"]
    assert (labels == truth)[:4000].mean() > 0.97 and (labels == truth)[4000:].mean() > 0.9
    assert np.array_equal(model.predict(points[::-1])[0], labels[::-1])
    with pytest.warns(UserWarning, match="1 outlier"):
        [with_outlier] = model.predict(np.r_[points, points[:1] - [0, 0, 40]])
    assert np.array_equal(with_outlier[:-1], labels)


@pytest.mark.filterwarnings("error:.*its scale", "ignore:.*dropped 1 outlier")
def test_scene_in_feet_or_with_y_up_gets_a_warning(segmenter):
    model, points = load(segmenter, "cpu"), np.r_[make_street(9)[0], make_street(10)[0]]
    with pytest.warns(UserWarning, match="times larger.*feet"):
        model.predict(points / 0.3048)
    points = np.concatenate([make_street(i)[0] + [0, 8 * i, 0] for i in range(5)])
    model.predict(points)
    with pytest.warns(UserWarning, match="check --up"):
        model.predict(points[:, [0, 2, 1]] * [1, 1, -1])


def test_segmenter_rejects_another_block_width(cli, segmenter):
    save_array("set/0.npy", np.column_stack(make_street(9)))
    for arguments in ["predict", segmenter, "set"], ["score", segmenter, "--data", "set"]:
        with exits_with("trained with --block 4"):
            cli.eval(*arguments, "--block", 0)
    with exits_with("--votes does not apply"):
        cli.eval("score", segmenter, "--data", "set", "--votes", 3)


def test_las_copy_has_the_labels_and_its_other_fields_unchanged(cli, segmenter):
    points, truth = make_street(9)
    rows = np.arange(len(points))
    fields = dict(intensity=rows, withheld=rows == 0, classification=np.full_like(rows, 7))
    write_las("street.laz", points, **fields)
    copy = laspy.read(cli.eval("predict", segmenter, "street.laz", "--out", "out")["las"])
    assert sorted(os.listdir("out")) == ["street-labels.laz", "street-labels.ply"]
    assert np.array_equal(copy.xyz, laspy.read("street.laz").xyz)
    assert np.array_equal(copy.intensity, rows)
    assert copy.classification[0] == 7 and (copy.classification == truth).mean() > 0.97


def test_predict_with_ignore_labels_only_the_points_with_those_values(cli, segmenter):
    points, _ = make_street(9)
    stored = np.resize([1, 0, 2, 6, 9], len(points))  # unrelated to the geometry
    write_las("street.las", points, classification=stored)
    predicted, filled = (
        laspy.read(cli.eval("predict", segmenter, "street.las", *flags)["las"]).classification
        for flags in ([], ["--ignore", 0, 1])
    )
    assert set(predicted) == {2, 6}
    assert np.array_equal(filled, np.where(stored <= 1, predicted, stored))


def test_score_counts_every_labelled_row(cli, segmenter):
    points, labels = map(np.concatenate, zip(*map(make_street, range(9, 17)), strict=True))
    labels[::7], labels[1::7] = 1, 6  # ignored, and mostly wrong
    save_array("set/dense.npy", np.c_[points, labels])
    assert len(load_data("set", "segment", block=4.0, holdout=0).train[0].points) < len(points)
    [predicted] = load(segmenter, "cpu").predict(points)
    expected = 100 * (predicted == labels)[labels != 1].mean()
    assert cli.eval("score", segmenter, "--data", "set")["accuracy"] == pytest.approx(expected)


def test_tile_is_scored_over_the_classes_that_it_has(cli, segmenter):
    save_array("set/ground.npy", np.column_stack(make_street(9))[:4000])
    scores = cli.eval("score", segmenter, "--data", "set")
    assert scores["iou"] == {"2": scores["miou"]} and scores["miou"] > 90


def test_dense_room_is_labelled_in_its_own_coordinates(cli):
    for i in range(3):
        save_array(f"rooms/{i}.npy", np.column_stack(make_room(900, i)))
    cli.train("segment", "--data", "rooms", "--block", 1, "--steps", 20, "--out", "run")
    points, truth = make_room(30_000, 9)
    np.save("new.npy", points)
    first, second = (cli.eval("predict", "run", "new.npy")["out"] for _ in range(2))
    scan = read_scan(Path(first), with_labels=True)
    assert first != second
    assert np.array_equal(scan.points, points) and np.array_equal(scan.labels, truth)
    np.save("new.npy", points * 1000)
    with exits_with("1 of 1"):
        cli.eval("predict", "run", "new.npy")
    assert "metres" in cli.stderr


def test_attributes_are_learned_from_and_required_at_their_scale(cli):
    rng = np.random.default_rng(0)
    for i in range(4):
        points = make_room(1500, i)[0]
        labels = rng.choice([2, 11], len(points))  # only intensity separates them
        intensity = np.where(labels == 2, 40, 160) + rng.integers(40, size=len(points))
        name = f"set/{i}.las" if i < 3 else "new.las"
        returns = rng.integers(1, 4, len(points))
        write_las(
            name, points, classification=labels, intensity=intensity, number_of_returns=returns
        )
    flags = "--data set --block 1 --steps 30 --attributes intensity --out run".split()
    assert cli.train("segment", *flags)["miou"] > 95
    [unused] = [line for line in cli.stderr.splitlines() if "unused per-point fields" in line]
    assert "number_of_returns" in unused and "intensity" not in unused

    model = load("run", "cpu")
    assert (model.predict("new.las")[0] == labels).mean() > 0.97
    np.save("xyz.npy", points)
    with pytest.raises(UserError, match="xyz.npy.*no attribute `intensity`"):
        model.predict("xyz.npy")
    write_las("other/16_bit.las", points, classification=labels, intensity=256 * intensity)
    with pytest.raises(UserError, match="16_bit.las.*intensity.*16 bits"):
        model.predict("other/16_bit.las")
    with exits_with("16_bit.las.*intensity.*16 bits"):
        cli.eval("score", "run", "--data", "other")


def test_too_small_a_block_gets_a_suggestion(cli):
    save_array("street.npy", np.column_stack(make_street(0)))
    with exits_with("try --block 5,"):
        cli.train("segment", "--data", "street.npy", "--block", 0.5)


def test_training_blocks_favour_the_rare_class():
    ground = np.random.default_rng(0).random((40_000, 3)) * [40, 40, 0.1]
    save_array("tile.npy", np.c_[ground, np.abs(ground[:, :2] - 20).max(1) < 0.5])
    blocks = sample_training_blocks(load_data("tile.npy", "segment", block=4.0).train, 64, seed=0)
    assert (blocks.point_labels == 1).any(1).float().mean() == pytest.approx(0.5, abs=0.05)
    assert blocks.points[..., ::2].abs().max() <= 1.001
