"""Released behaviour. Each format's own code made its checkpoints and answers in pinned/."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    PINNED,
    exits_with,
    load_run_weights,
    make_room,
    make_shape,
    make_street,
    save_array,
    write_shapes,
)
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import pcpn
from pcpn_mae import load
from pcpn_mae.checkpoint import load_checkpoint

FORMAT_1, FORMAT_2 = PINNED / "format1", PINNED / "format2"
EXPECTED_1, EXPECTED_2 = (np.load(path / "answers.npz") for path in (FORMAT_1, FORMAT_2))
OBJECTS = [make_shape("ball", 300, 7), make_shape("plate", 30_000, 7), make_shape("rod", 2000, 7)]
WITH_LARGE_BALL = [*OBJECTS, 3 * make_shape("ball", 600, 8)]
ROOM = make_room(3000, 9)[0]


def copy_to_run(path):
    Path("run").mkdir(exist_ok=True)
    shutil.copy(path, "run/checkpoint.pt")


def get_probabilities(predictions):
    return [list(prediction.probabilities.values()) for prediction in predictions]


def test_generators_make_the_same_clouds():
    ids = torch.tensor([*range(30), -1, 10**6])
    assert np.allclose(pcpn.sheets(ids, 3, 32), EXPECTED_1["sheets"], atol=1e-5)
    assert np.allclose(pcpn.solids(ids, 3, 64), EXPECTED_1["solids"], atol=1e-5)
    assert np.allclose(pcpn.stacks(ids, 3, 16)[0], EXPECTED_1["stacks"], atol=1e-5)


def test_tiny_gives_the_same_features():
    assert np.allclose(load("tiny", "cpu").embed(OBJECTS), EXPECTED_1["tiny"], atol=1e-4)


@pytest.mark.parametrize("name", ["mae", "occupancy", "classify", "rooms", "parts", "backbone"])
def test_format_1_features(name):
    features = load(FORMAT_1 / f"{name}.pt", "cpu").embed([ROOM] if name == "rooms" else OBJECTS)
    expected = EXPECTED_1[f"{name.replace('backbone', 'classify')}_features"]
    assert np.allclose(features, expected, atol=1e-4)


@pytest.mark.parametrize("name, data", [("mae", "pcpn"), ("occupancy", "pcpn-solids")])
def test_format_1_held_out_losses(cli, name, data):
    loss = cli.eval("score", FORMAT_1 / f"{name}.pt", "--data", data)["held_out_loss"]
    assert loss == pytest.approx(EXPECTED_1[f"{name}_loss"], rel=1e-4)


def test_format_1_classifier(cli):
    path = FORMAT_1 / "classify.pt"
    labels, confidences, _, unknown = zip(*load(path, "cpu").predict(OBJECTS), strict=True)
    assert list(labels) == EXPECTED_1["classify_labels"].tolist() and not any(unknown)
    assert np.allclose(confidences, EXPECTED_1["classify_confidence"], atol=1e-4)
    assert cli.eval("score", path, "--data", write_shapes("set"))["clouds"] == 3
    with exits_with("may include training files"):
        cli.eval("score", path, "--data", "set", "--validation", 0.2)
    with exits_with("may include training files"):
        cli.eval("score", path, "--data", write_shapes("set", 7))


@pytest.mark.parametrize("name, cloud", [("rooms", ROOM), ("parts", OBJECTS[2])])
def test_format_1_point_labels(name, cloud):
    [labels] = load(FORMAT_1 / f"{name}.pt", "cpu").predict([cloud])
    assert np.array_equal(labels, EXPECTED_1[f"{name}_labels"])


def test_format_1_run_resumes_to_the_uninterrupted_weights(cli):
    copy_to_run(FORMAT_1 / "stopped.pt")
    write_shapes("set", 6)
    with exits_with("has changed"):
        cli.resume("classify", "run", "--device", "cpu")
    shutil.rmtree("set")
    write_shapes("set")
    cli.resume("classify", "run", "--device", "cpu")
    actual, expected = load_run_weights("run"), load_checkpoint(FORMAT_1 / "classify.pt").weights
    # A bias before BatchNorm has no true gradient, so Adam moves it by rounding errors alone.
    keys = [key for key in expected if key.endswith("weight")]
    assert_close([actual[k] for k in keys], [expected[k] for k in keys], atol=2e-5, rtol=0)


@pytest.mark.parametrize("is_resaved", [False, True])
def test_format_2_classifier_with_pose_size_and_lda(is_resaved):
    model = load(FORMAT_2 / "classify.pt", "cpu")
    if is_resaved:
        model.save("model.pt")
        model = load("model.pt", "cpu")
    predictions = model.predict(WITH_LARGE_BALL)
    expected = EXPECTED_2["classify_probabilities"]
    assert np.allclose(get_probabilities(predictions), expected, atol=1e-4)
    assert [p.unknown for p in predictions] == EXPECTED_2["classify_unknown"].tolist()
    assert np.allclose(model.embed(WITH_LARGE_BALL), EXPECTED_2["classify_features"], atol=1e-4)
    point_features = model.embed_points(OBJECTS[0])[::10]
    assert np.allclose(point_features, EXPECTED_2["classify_point_features"], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*its scale is about")
def test_format_2_segmenters():
    model = load(FORMAT_2 / "scenes.pt", "cpu")
    [labels] = model.predict(np.concatenate([make_street(seed)[0] for seed in range(9, 17)]))
    assert np.array_equal(labels, EXPECTED_2["scenes_labels"])
    assert np.allclose(model.embed(make_street(9)[0]), EXPECTED_2["scenes_features"], atol=1e-4)
    [labels] = load(FORMAT_2 / "parts.pt", "cpu").predict(make_shape("rod", 6000, 7))
    assert np.array_equal(labels, EXPECTED_2["parts_labels"])


def resume_format_2(cli, command, name):
    """Resume a run that was stopped halfway, and compare it with the uninterrupted one."""
    copy_to_run(FORMAT_2 / f"{name}.pt")
    scores = cli.resume(command, "run", "--device", "cpu")
    expected = {k.split("/")[1]: v for k, v in EXPECTED_2.items() if k.startswith(f"{name}/")}
    weights = load_run_weights("run")
    assert len(expected) == 3
    assert_close({key: weights[key].numpy() for key in expected}, expected, atol=5e-5, rtol=0)
    return scores


def test_format_2_survey_resumes_under_muon(cli):
    loss = resume_format_2(cli, "pretrain", "survey_stopped")["held_out_loss"]
    assert loss == pytest.approx(EXPECTED_2["survey_stopped_loss"], rel=1e-4)


def test_format_2_run_keeps_its_split_of_rotated_duplicates(cli):
    write_shapes("set", 10)
    for i in range(10):
        rotated = Rotation.from_euler("x", 1).apply(make_shape("rod", seed=i))
        save_array(f"set/rod/rotated{i}.npy", rotated)
    resume_format_2(cli, "classify", "classify_stopped")
    probabilities = get_probabilities(load("run", "cpu").predict(WITH_LARGE_BALL))
    assert np.allclose(probabilities, EXPECTED_2["classify_stopped_probabilities"], atol=1e-3)


def test_format_2_run_keeps_its_split_of_one_scene(cli):
    np.save("street.npy", np.column_stack(make_street(0)))
    miou = resume_format_2(cli, "segment", "scene_stopped")["miou"]
    assert miou == pytest.approx(EXPECTED_2["scene_stopped_miou"], abs=1e-3)


def test_stopped_checkpoint_warns_that_it_is_unfinished():
    with pytest.warns(UserWarning, match="unfinished run, at step 4"):
        load(FORMAT_2 / "classify_stopped.pt", "cpu")
