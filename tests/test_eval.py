"""eval.py's commands and flags."""

import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import FAST_FLAGS, MAP_OFFSET, exits_with, make_shape, write_npz_dataset, write_shapes

import eval as eval_script
import train
from pcpn_mae import UserError, load
from pcpn_mae.checkpoint import load_checkpoint


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """The directory of a run on 12 files, which is fewer than the default batch size."""
    directory = tmp_path_factory.mktemp("classifier")
    paths = ["--data", str(write_shapes(directory / "set")), "--out", str(directory / "run")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(directory))
        train.main(["classify", *FAST_FLAGS, "--steps", "20", *paths])
    assert json.loads((directory / "run/metrics.json").read_text())["accuracy"] == 100
    return directory / "run"


def embed_files(cli, checkpoint, *arguments):
    return np.load(cli.eval("embed", checkpoint, *arguments)["out"])["features"]


def test_predict_at_any_point_count_and_density(cli, classifier):
    dense = make_shape("plate", 60_000, 7)
    for i, count in enumerate([300, 8000, 100_000]):
        np.save(f"{i}.npy", make_shape("rod", count, 7))
    np.save("3.npy", dense[(dense[:, 0] > 0) | (np.arange(60_000) % 10 == 0)])
    expected = {"0.npy": "rod", "1.npy": "rod", "2.npy": "rod", "3.npy": "plate"}
    cli.eval("predict", classifier, *expected)
    assert [(result["file"], result["label"]) for result in cli.results] == list(expected.items())
    assert all(0.5 < result["confidence"] <= 1 for result in cli.results)


def test_features_do_not_depend_on_other_files_or_on_position(cli, pretrained):
    np.save("a.npy", make_shape("rod"))
    np.save("moved.npy", make_shape("rod")[::-1] * 1000 + MAP_OFFSET)
    alone = embed_files(cli, pretrained, "a.npy")
    batched = embed_files(cli, pretrained, "a.npy", write_shapes("set", 6), "moved.npy", "a.npy")
    assert batched.shape == (21, 384) and np.load(cli.results[0]["out"])["files"][-2] == "moved.npy"
    # Rounding may depend on the batch size, but not on the batch's other clouds.
    assert np.allclose(batched[[0, -1]], alone, rtol=0, atol=2e-5)
    assert np.array_equal(embed_files(cli, pretrained, "a.npy", *["moved.npy"] * 20)[0], batched[0])
    assert np.allclose(batched[-2], alone, atol=1e-3)
    assert not np.allclose(batched[1], alone, atol=0.1)


def test_shipped_weights_probe_better_than_untrained_ones(cli, pretrained):
    assert load_checkpoint("weights/tiny.pt").task == "backbone"  # from any working directory
    untrained, shipped = (
        cli.eval("probe", name, "--data", "pcpn-solids", "--points", 256)["accuracy"]
        for name in (pretrained, "tiny")
    )
    assert shipped > untrained + 10


@pytest.mark.parametrize("command", ["predict", "embed"])
def test_invalid_files_are_reported_and_the_others_processed(cli, classifier, command):
    Path("empty.xyz").touch()
    np.save("a.npy", make_shape("rod"))
    with exits_with("2 of 3 files"):
        cli.eval(command, classifier, "empty.xyz", "a.npy", "absent.ply")
    assert len(cli.results) == 1 and "empty.xyz" in cli.stderr and "absent.ply" in cli.stderr


def test_score_equals_the_runs_and_votes_are_seeded(cli):
    scores = cli.train("classify", "--data", write_npz_dataset("set"), "--steps", 5, "--out", "run")
    assert scores == json.loads(Path("run/metrics.json").read_text())
    assert cli.eval("score", "run", "--data", "set") == scores | {"clouds": 12}
    first, second = (cli.eval("score", "run", "--data", "set", "--votes", 3) for _ in range(2))
    assert first == second and first["unvoted_accuracy"] == scores["accuracy"]
    assert cli.eval("probe", "run", "--data", write_shapes("own"))["accuracy"] == 100
    with exits_with("--up"):
        cli.eval("predict", "run", "own")
    with exits_with("classes.*differ"):
        cli.eval("score", "run", "--data", "own")


@pytest.mark.parametrize("flags, ratio", [([], 0.75), (["--mask-ratio", 0.4], 0.4)])
def test_score_uses_the_mask_ratio_of_a_survey_run(cli, flags, ratio):
    data = "--data", write_npz_dataset("set")
    scores = cli.train("pretrain", *data, "--steps", 1, "--out", "run", *flags)
    expected = pytest.approx(scores | {"clouds": 12})
    assert cli.eval("score", "run", *data) == expected
    assert cli.eval("score", "run", *data, "--mask-ratio", ratio) == expected
    assert cli.eval("score", "run", *data, "--mask-ratio", 0.6) != expected


@pytest.mark.parametrize(
    "flags, options",
    [
        ("--points 256", {"points": 256}),
        ("--patches 16", {"patches": 16}),
        ("--no-normalise", {"normalise": False}),
        ("--pose any", {"pose": "any"}),
    ],
)
def test_head_rejects_other_preprocessing(cli, classifier, flags, options):
    [name], data = options, classifier.parent / "set"
    with exits_with(f"trained with --{name}"):
        cli.eval("predict", classifier, data, *flags.split())
    with pytest.raises(UserError, match=f"trained with --{name}"):
        load(classifier, "cpu", **options).predict(make_shape("rod"))
    if name in ("normalise", "pose"):  # `score` may measure the effect of the others
        with exits_with(f"trained with --{name}"):
            cli.eval("score", classifier, "--data", data, *flags.split())


@pytest.mark.parametrize(
    "flags",
    "--points 256,--patches 16,--no-normalise,--up y,--block 2,--pose any,--keep-strays,"
    "--precision bfloat16".split(","),
)
def test_each_flag_of_embed_changes_the_features(cli, flags):
    np.save("a.npy", np.r_[2 * make_shape("rod", 1500), [[30, 0, 0]]])
    default, changed = (embed_files(cli, "tiny", "a.npy", *x) for x in ([], flags.split()))
    assert not np.allclose(changed, default, atol=1e-3)


@pytest.mark.parametrize(
    "command",
    [
        "export RUN --out a.pt --pose any",
        "export RUN --out a.pt --points 64",
        "export RUN --out a.pt --up y",
        "predict RUN set --out labels",
        "predict RUN set --category Mug",
        "predict RUN set --ignore 1",
        "score RUN --data set --ignore 1",
        "score RUN --data set --mask-ratio 0.5",
        "score RUN --data set --seed 1",
        "score RUN --data set --octaves 3",
        "score RUN --data set --test-areas 1",
        "probe RUN --data set --variant obj-bg",
        "probe RUN --data pcpn-solids --holdout 0.5",
        "plot features RUN --data set --mask-ratio 0.5",
        "plot curves RUN --points 64",
        "plot solids --octaves 3",
        "plot noise --data set",
    ],
)
def test_last_flag_is_rejected_because_it_would_have_no_effect(cli, classifier, command):
    write_shapes("set", 2, seed=9)
    with pytest.raises(SystemExit) as error:
        cli.eval(*(classifier if word == "RUN" else word for word in command.split()))
    assert error.value.code and command.split()[-2] in f"{error.value} {cli.stderr}"


def test_unusual_names_take_one_row_each_on_a_cp1252_stream(classifier, monkeypatch, capsys):
    names = {"a\tb": r"a\tb", "c\nd": r"c\nd", os.fsdecode(b"\xe9"): r"\udce9", "棒": r"\u68d2"}
    for name in names:
        np.save(f"{name}.npy", make_shape("rod", 100))
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr("sys.stdout", stdout)
    eval_script.main(["predict", str(classifier), *(f"{name}.npy" for name in names)])
    rows = [line.split("\t")[:2] for line in stdout.buffer.getvalue().decode().splitlines()]
    assert rows == [[f"{name}.npy", "rod"] for name in names.values()]
    stderr = capsys.readouterr().err
    assert stderr.count("sparse") == 1 and "3 other files" in stderr


def test_export_saves_only_the_backbone(cli, classifier):
    np.save("a.npy", make_shape("rod"))
    cli.eval("export", classifier, "--out", "backbone.pt")
    assert np.array_equal(*(embed_files(cli, x, "a.npy") for x in (classifier, "backbone.pt")))
    assert all(key.startswith("backbone.") for key in torch.load("backbone.pt")["weights"])
