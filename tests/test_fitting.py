"""`fit_classifier` and `fit_segmenter`."""

import pickle
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import (
    MAP_OFFSET,
    are_equal,
    load_run_weights,
    make_shape,
    make_street,
    save_array,
    write_shapes,
)

from pcpn_mae import UserError, backend, fit_classifier, fit_segmenter, load

OPTIONS = dict(size="tiny", width=48, points=48, steps=2, device="cpu", precision="float32")
FLAGS = "--width 48 --points 48 --steps 2 --holdout 0 --out run".split()
NAMES = ["ball", "rod"] * 3
CLOUDS = np.stack([make_shape(name, 100, seed) for seed, name in enumerate(NAMES)])
POINT_LABELS = (CLOUDS[..., 2] > 0).astype(int)


def get_saved_weights(model):
    model.save("model.pt")
    return torch.load("model.pt")["weights"]


@pytest.mark.parametrize(
    "clouds, labels, expected",
    [
        (CLOUDS, NAMES, ["ball", "rod"]),
        (list(CLOUDS), np.array(NAMES, object), ["ball", "rod"]),
        (torch.tensor(CLOUDS), torch.tensor([10, 2] * 3), ["10", "2"]),
        (iter(CLOUDS), iter(torch.tensor([1.0, -1.0] * 3)), ["1", "-1"]),
        (torch.tensor(CLOUDS).half().unbind(), np.array([True, False] * 3), ["True", "False"]),
    ],
)
def test_a_classifier_takes_any_form_of_clouds_and_labels(clouds, labels, expected):
    model = fit_classifier(clouds, labels, pose="fixed", use_size=False, **OPTIONS)
    assert [prediction.label for prediction in model.predict(CLOUDS)] == expected * 3


def test_a_classifier_equals_the_commands_from_paths_and_from_arrays(cli):
    paths = sorted(Path(write_shapes("set", count=3)).rglob("*.npy"))
    labels = [path.parent.name for path in paths]
    cli.train("classify", "--data", "set", *FLAGS)
    expected = load("run", "cpu").predict(paths)
    for clouds in paths, [np.load(path) for path in paths]:
        model = fit_classifier(clouds, labels, **OPTIONS)
        assert are_equal(get_saved_weights(model), load_run_weights("run"))
        assert model.predict(paths) == expected


def test_a_segmenter_equals_the_commands_from_any_form_of_labels(cli):
    points, labels = make_street(0)
    points, labels = (array[points[:, 1] - MAP_OFFSET[1] < 4] for array in (points, labels))
    points[5] = np.nan
    save_array("set/street.npy", np.c_[points, labels])
    save_array("unlabelled.npy", points)
    cli.train("segment", "--data", "set", "--block", 4, *FLAGS)
    for arguments in (
        ["set/street.npy"],
        ["unlabelled.npy", labels.tolist()],
        [points, labels.astype(np.uint8)],
        [torch.tensor(points)[None], torch.tensor(labels)[None].float()],
        [[points], [np.where(labels == 2, "ground", "pole")]],
    ):
        with pytest.warns(UserWarning, match="dropped 1 "):
            model = fit_segmenter(*arguments, block=4, **OPTIONS)
        assert are_equal(get_saved_weights(model), load_run_weights("run"))
    assert model.classes == ["ground", "pole"]


def test_a_segmenter_learns_from_partly_labelled_points():
    points, labels = make_street(0)
    labels = np.where(np.arange(len(labels)) % 3, labels, [-7, np.nan] * (len(labels) // 2))
    model = fit_segmenter(points, labels, block=4, **OPTIONS | {"steps": 40, "points": 128})
    points, expected = make_street(9)
    assert model.classes == ["2", "6"] and (model.predict(points)[0] == expected).mean() > 0.97
    with pytest.raises(UserError, match="the fitted model is a segmenter"):
        model.preprocess(points)


@pytest.mark.parametrize(
    "function, clouds, labels, options, message",
    [
        (fit_classifier, CLOUDS, NAMES[1:], {}, "labels has 5 entries for 6 clouds"),
        (fit_classifier, CLOUDS, [1] * 6, {}, "labels must have two or more"),
        (fit_classifier, CLOUDS, [1, "a"] * 3, {}, "labels must be .* all numbers or all strings"),
        (fit_classifier, CLOUDS, [1, None] * 3, {}, "labels must be"),
        (fit_classifier, CLOUDS, [1, np.nan] * 3, {}, "labels has NaN"),
        (fit_classifier, CLOUDS, np.eye(6), {}, "labels must be one-dimensional"),
        (fit_classifier, CLOUDS, None, {}, "labels must be a sequence"),
        (fit_classifier, CLOUDS, dict(enumerate(NAMES)), {}, "labels must be .* not dict"),
        (fit_classifier, None, NAMES, {}, "clouds must be"),
        (fit_classifier, CLOUDS.mT, NAMES, {}, r"cloud 0: .*\(3, 100\)"),
        (fit_classifier, [*CLOUDS[:5], CLOUDS[5, :9]], NAMES, {}, "cloud 5: "),
        (fit_classifier, ["absent.ply"] * 6, NAMES, {}, "absent.ply: No such file"),
        (fit_classifier, CLOUDS, NAMES, {"step": 1}, "unknown option 'step'"),
        (fit_classifier, CLOUDS, NAMES, {"lr": "0.1"}, "lr must be of type float"),
        (fit_classifier, CLOUDS, NAMES, {"keep": 1}, "keep needs out"),
        (fit_segmenter, [], [], {}, "clouds is empty"),
        (fit_segmenter, CLOUDS, None, {}, "cloud 0: .*label"),
        (fit_segmenter, CLOUDS, 3, {}, "point_labels must be a sequence"),
        (fit_segmenter, CLOUDS, POINT_LABELS[1:], {}, "point_labels has 5 arrays for 6 clouds"),
        (
            fit_segmenter,
            CLOUDS,
            POINT_LABELS[:, 1:],
            {},
            "cloud 0: .*100 rows.*point_labels has 99",
        ),
        (fit_segmenter, CLOUDS, POINT_LABELS / 2, {}, "point_labels must be integers"),
        (fit_segmenter, CLOUDS, np.arange(600).reshape(6, -1), {}, "point_labels has 600 classes"),
        (fit_segmenter, CLOUDS, POINT_LABELS * 0, {}, "point_labels has 1 classes"),
        (fit_segmenter, *make_street(0), {}, "look like scenes"),
    ],
)
def test_invalid_arguments_are_named(function, clouds, labels, options, message):
    with pytest.raises(UserError, match=message):
        function(clouds, labels, **OPTIONS | options)


@pytest.mark.parametrize(
    "function, labels", [(fit_classifier, NAMES), (fit_segmenter, POINT_LABELS)]
)
def test_fitting_has_no_side_effects(function, labels, monkeypatch, tmp_path, capsys):
    def get_random_state():
        states = torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()
        return pickle.dumps(states)

    paths = [f"{index}.npy" for index in range(6)]
    for path, cloud in zip(paths, CLOUDS, strict=True):
        np.save(path, cloud)
    monkeypatch.setattr(backend, "tune_malloc", pytest.fail)
    monkeypatch.setitem(sys.modules, "ipykernel", sys)  # as in a notebook
    expected = get_random_state()
    with monkeypatch.context() as patch:
        patch.setattr(signal, "signal", lambda *_: pytest.fail("installed a signal handler"))
        function(paths, labels, **OPTIONS).predict(CLOUDS)
    assert get_random_state() == expected
    assert sorted(path.name for path in tmp_path.rglob("*")) == paths  # the cache would be here too
    stdout, stderr = capsys.readouterr()
    assert not stdout and "2/2" in stderr


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_fitting_works_in_another_thread_and_without_gradients(context):
    def fit_model():
        return fit_classifier(CLOUDS, NAMES, scan_recipe=False, **OPTIONS)

    with ThreadPoolExecutor(1) as pool:
        model = pool.submit(context()(fit_model)).result()
    assert are_equal(get_saved_weights(model), get_saved_weights(fit_model()))
    model.backbone(torch.rand(2, 48, 3)).sum().backward()  # its weights are not inference tensors


def test_out_writes_a_run_and_holdout_gives_scores():
    model = fit_classifier(CLOUDS, NAMES, out=Path("run"), holdout=0.34, figures=False, **OPTIONS)
    assert model.scores["accuracy"] == 100 and Path("run/metrics.json").exists()
    assert load("run", "cpu").predict(CLOUDS) == model.predict(CLOUDS)
    with pytest.raises(UserError, match="has a run already"):
        fit_classifier(CLOUDS, NAMES, out="run", **OPTIONS)
