"""`load` and the Model that it returns."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from conftest import PINNED, ROOT, make_room, make_shape, write_shapes
from torch.testing import assert_close

from pcpn_mae import UserError, fit_classifier, load, models, pcpn
from pcpn_mae.io import read_scan

CLASSIFIER, SEGMENTER = PINNED / "format1" / "classify.pt", PINNED / "format1" / "rooms.pt"


@pytest.fixture(scope="module")
def tiny():
    return load("tiny", "cpu")


def test_arrays_tensors_paths_and_the_command_agree(cli, tiny):
    points = make_shape("rod", 3000)
    np.save("rod.npy", points)
    expected = np.load(cli.eval("embed", "tiny", "rod.npy")["out"])["features"]
    forms = [points, torch.tensor(points, requires_grad=True), "rod.npy", Path("rod.npy")]
    forms += [points.tolist(), np.c_[points, points]]
    assert all((tiny.embed([form]) == expected).all() for form in forms)
    assert (tiny.embed(points) == expected).all() and (tiny.embed("rod.npy") == expected).all()
    assert np.allclose(tiny.embed(np.stack([points, points])), expected, atol=2e-5)
    assert (tiny.embed([points[:, [0, 2, 1]] * [1, 1, -1]], up="y") == expected).all()
    assert tiny.embed([]).shape == (0, 384)


@pytest.mark.parametrize(
    "clouds, message",
    [
        ([make_shape("rod"), make_shape("rod").T], r"cloud 1: .*\(3, 600\)"),
        (np.zeros((600, 2)), r"cloud 0: .*\(600, 2\)"),
        ([np.stack([make_shape("rod")] * 4)], "batch of 4"),
        ([make_shape("rod", 20)], "cloud 0: .*20 .*32"),
        (["absent.ply"], "absent.ply: No such file"),
        (None, "clouds must be"),
    ],
)
def test_invalid_clouds_are_named(tiny, clouds, message):
    with pytest.raises(UserError, match=message):
        tiny.embed(clouds)


@pytest.mark.parametrize(
    "name, value",
    [
        ("pionts", 9),
        ("points", 9),
        ("points", "512"),
        ("points", 512.5),
        ("patches", True),
        ("normalise", "false"),
        ("block", float("nan")),
        ("precision", "half"),
        ("device", "abacus"),
    ],
)
def test_invalid_options_are_named(name, value):
    with pytest.raises(UserError, match=name):
        load("tiny", **{name: value})


def test_invalid_calls_are_named(tiny):
    points = make_shape("rod")
    with pytest.raises(UserError, match="up must be"):
        tiny.embed(points, up="x")
    with pytest.raises(UserError, match="needs a classifier or a segmenter"):
        tiny.predict(points)
    with pytest.raises(UserError, match="needs a classifier"):
        tiny.preprocess(points)
    with pytest.raises(UserError, match="clouds is empty"):
        load(CLASSIFIER).preprocess([])
    other = load(CLASSIFIER, points=np.int64(256))
    for method, argument in (other.predict, points), (other.preprocess, points), (other.save, "a"):
        with pytest.raises(UserError, match="was trained with --points"):
            method(argument)


def test_an_unknown_objective_is_named(tiny):
    tiny.save("new.pt")
    torch.save(torch.load("new.pt") | {"task": "pretrain", "head": "jigsaw"}, "new.pt")
    with pytest.raises(UserError, match="unknown objective 'jigsaw'"):
        load("new.pt")


def test_point_features_follow_their_points(tiny):
    points = np.r_[make_shape("rod", 1500), make_shape("plate", 1500)]
    features = tiny.embed_points(points)
    order = np.random.default_rng(0).permutation(3000)
    with pytest.warns(UserWarning, match="dropped 1 ") as warnings:
        moved = tiny.embed_points(np.r_[[[np.nan] * 3], points[order] * 100 + 5e5])
    assert warnings[0].filename == __file__
    assert np.isnan(moved[0]).all() and np.allclose(moved[1:], features[order], atol=2e-3)
    # Each token is the feature of its own centre, so their maxima agree.
    assert np.allclose(features.max(0), tiny.embed(points)[0, :192], atol=1e-3)


def test_predictions_equal_the_commands(cli):
    np.save("rod.npy", make_shape("rod"))
    [prediction] = load(CLASSIFIER, "cpu").predict("rod.npy")
    assert {"file": "rod.npy"} | prediction._asdict() == cli.eval("predict", CLASSIFIER, "rod.npy")
    assert sum(prediction.probabilities.values()) == pytest.approx(1)

    np.save("room.npy", np.r_[make_room(3000, 9)[0], [[np.nan] * 3]])
    with pytest.warns(UserWarning):
        [labels] = load(SEGMENTER, "cpu").predict("room.npy")
    written = read_scan(Path(cli.eval("predict", SEGMENTER, "room.npy")["out"]), True)
    assert labels.tolist() == [*written.labels, -1]


def test_the_callers_state_is_unchanged():
    state = torch.get_rng_state()
    model = load("tiny", "cpu")
    expected = model.embed(make_shape("rod"))
    assert isinstance(model.backbone.train(), models.Backbone)
    assert (model.embed(make_shape("rod")) == expected).all() and model.backbone.training
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["tiny", PINNED / "format2" / "classify.pt", SEGMENTER])
def test_a_backbone_trained_in_the_users_loop_is_saved(cli, name):
    model, points = load(name, "cpu"), make_shape("rod")
    before = model.embed(points)
    optimizer = torch.optim.SGD(model.backbone.parameters(), lr=0.1)
    model.backbone.train()(pcpn.solids(torch.arange(2))).sin().mean().backward()
    optimizer.step()
    model.save("saved/model.pt")
    np.save("rod.npy", points)
    features = np.load(cli.eval("embed", "saved/model.pt", "rod.npy")["out"])["features"]
    assert (features == model.embed(points)).all() and not np.allclose(features, before, atol=1e-3)
    if model.classes:
        np.testing.assert_equal(
            load("saved/model.pt", "cpu").predict(points), model.predict(points)
        )


def test_save_keeps_the_load_options_and_replaces_only_a_saved_model(tiny, pretrained):
    tiny.save("model.pt")
    model = load("tiny", "cpu", points=256, pose="upright", up="y")
    model.save("model.pt")
    assert (
        load("model.pt", "cpu").embed(make_shape("rod")) == model.embed(make_shape("rod"))
    ).all()
    Path("notes.txt").write_text("notes")
    for path in "notes.txt", pretrained, pretrained / "checkpoint.pt":
        with pytest.raises(UserError, match="will not be replaced|is a directory"):
            model.save(path)
    assert Path("notes.txt").read_text() == "notes"


def test_every_command_reads_a_saved_model(cli):
    paths = sorted(Path(write_shapes("set")).rglob("*.npy"))
    model = fit_classifier(paths, [x.parent.name for x in paths], init="tiny", points=64, steps=2)
    model.save("model.pt")
    [expected] = model.predict(paths[0])
    actual = cli.eval("predict", "model.pt", paths[0])
    assert actual["probabilities"] == pytest.approx(expected.probabilities, abs=1e-4)
    data = "--data", write_shapes("new", seed=50)
    assert cli.eval("score", "model.pt", *data)["accuracy"] == 100
    assert cli.eval("probe", "model.pt", *data)["accuracy"] == 100
    assert Path(cli.eval("plot", "confusion", "model.pt", *data)["out"]).exists()
    assert Path(cli.eval("export", "model.pt", "--out", "backbone.pt")["out"]).exists()
    assert cli.train("classify", "--init", "model.pt", *data, "--steps", 1)["accuracy"] == 100


@pytest.mark.parametrize(
    "options",
    [
        {"scan_recipe": False, "pose": "upright", "head": "token"},
        {"scan_recipe": False, "head": "multilayer"},
        {"pose": "fixed", "use_size": False},
        {"pose": "any", "use_size": True},
    ],
    ids=["pose", "multilayer", "lda", "pose-lda-size"],
)
def test_the_exported_network_gives_the_predictions_at_any_batch_size(options):
    clouds, labels, _ = pcpn.stacks(torch.arange(17), points=200)
    sizes = dict(size="tiny", width=24, depth=1, points=48, steps=3, device="cpu")
    model = fit_classifier(clouds[:12], labels[:12] % 3, **sizes, **options)
    inputs, shapes = model.preprocess(clouds[:2]), [{0: torch.export.Dim("batch")}] * 2
    program = torch.export.export(model.network, inputs, dynamic_shapes=shapes).module()
    torch.onnx.export(model.network, inputs, "model.onnx", dynamic_shapes=shapes, verbose=False)
    session = onnxruntime.InferenceSession("model.onnx")
    for batch in clouds[-1:], clouds[-5:]:
        predictions = model.predict(batch)
        expected = torch.tensor([list(x.probabilities.values()) for x in predictions])
        points, log_sizes = model.preprocess(batch)
        [logits] = session.run(None, {"points": points.numpy(), "log_sizes": log_sizes.numpy()})
        assert [model.classes[i] for i in logits.argmax(1)] == [x.label for x in predictions]
        for actual in program(points, log_sizes), torch.from_numpy(logits):
            assert_close(actual.softmax(1), expected, atol=1e-3, rtol=0)


def test_save_replaces_only_what_it_wrote():
    model = load("tiny", "cpu")
    shutil.copy(ROOT / "weights/tiny.pt", "other.pt")
    with pytest.raises(UserError, match="will not be replaced"):
        model.save("other.pt")
    model.save("mine.pt")
    model.save("mine.pt")
    assert Path("other.pt").read_bytes() == (ROOT / "weights/tiny.pt").read_bytes()


def test_a_nested_list_is_one_cloud_and_a_scene_takes_no_pose():
    model, points = load("tiny", "cpu", points=128), make_shape("rod")
    assert np.array_equal(model.embed(points.tolist()), model.embed(points))
    with pytest.raises(UserError, match="is for objects"):
        load("tiny", "cpu", block=5).embed(points, pose="any")
