"""The files that eval.py writes, and those that it must not replace."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import exits_with, make_shape, write_shapes


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*.*")}


@pytest.mark.parametrize(
    "command",
    [
        "embed run set --out run/checkpoint.pt",
        "embed run set --out cloud.npz",
        "export run --out model.onnx",
        "export run --out run/checkpoint.pt",
        "predict run set --out labels.las",
        "plot noise --out run/checkpoint.pt",
        "plot noise --out paper.pdf",
        "plot noise --out photo.png",
        "plot noise --out photo",
    ],
)
def test_no_command_replaces_another_file_or_uses_a_wrong_suffix(cli, pretrained, command):
    shutil.copytree(pretrained, "run")
    np.savez("cloud.npz", points=make_shape("rod"))
    Path("paper.pdf").write_bytes(b"%PDF")
    Path("photo.png").write_bytes(b"\x89PNG")
    write_shapes("set", 1)
    expected = read_all_files()
    with exits_with("--out"):
        cli.eval(*command.split())
    assert read_all_files() == expected


def test_plot_replaces_its_own_figure_unless_saving_fails(cli, monkeypatch):
    def save_partially(self, file, **options):
        file.write(b"partial")
        raise OSError("the disk is full")

    cli.eval("plot", "noise", "--out", "noise.png")
    first = read_all_files()
    cli.eval("plot", "noise", "--out", "noise.png", "--seed", 1)
    second = read_all_files()
    assert second.keys() == first.keys() and second != first
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", save_partially)
    with exits_with("the disk is full"):
        cli.eval("plot", "noise", "--out", "noise.png")
    assert read_all_files() == second


def test_incomplete_features_do_not_replace_stored_ones(cli):
    cli.eval("embed", "tiny", write_shapes("set", 1), "--out", "f.npz")
    with exits_with("1 of 2 files"):
        cli.eval("embed", "tiny", "set/rod/0.npy", "absent.ply", "--out", "f.npz")
    assert len(np.load("f.npz")["features"]) == 3
    assert np.load(cli.results[0]["out"])["files"].tolist() == ["set/rod/0.npy"]
    cli.eval("embed", "tiny", "set/rod/0.npy", "--out", "f.npz")
    assert len(np.load("f.npz")["features"]) == 1


def test_features_record_their_weights_and_preprocessing(cli, pretrained):
    np.save("a.npy", make_shape("rod"))
    cli.eval("export", pretrained, "--out", "backbone.pt")
    run, exported, shipped, changed = (
        np.load(cli.eval("embed", name, "a.npy", *flags)["out"])
        for name, *flags in [
            [pretrained],
            ["backbone.pt"],
            ["tiny"],
            ["tiny", "--points", 256, "--up", "y", "--pose", "any"],
        ]
    )
    assert run["weights"] == exported["weights"] != shipped["weights"] == changed["weights"]
    for features, expected in (shipped, [1024, "z", "fixed"]), (changed, [256, "y", "any"]):
        preprocessing = json.loads(features["preprocessing"].item())
        assert [preprocessing[name] for name in ("points", "up", "pose")] == expected
