"""Official checkpoints, and invalid ones. test_migrations.py covers our earlier formats."""

import os
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch
from conftest import are_equal, exits_with, load_run_weights, write_npz_dataset, write_shapes

from data import MODELNET40
from pcpn_mae import UserError, load
from pcpn_mae.checkpoint import load_checkpoint


def test_official_checkpoints_work_in_every_command(cli, official_files, shared):
    pretrained, classifier, segmenter = official_files.values()
    mesh, parts = shared / "data/files/teapot.stl", next((shared / "data").glob("shapenetcore*"))
    small = "--points", 64
    assert cli.eval("predict", classifier, mesh, "--up", "z")["label"] in MODELNET40
    assert "1024 points, 64 patches, in the unit sphere" in cli.stderr
    result = cli.eval("predict", classifier, mesh, "--up", "z", "--no-normalise", *small)
    assert "64 points, 4 patches, not normalised" in cli.stderr
    [prediction] = load(classifier, "cpu", points=64, normalise=False).predict(mesh, up="z")
    assert prediction.probabilities == pytest.approx(result["probabilities"])

    assert set(cli.eval("score", segmenter, "--data", parts)["iou"]) == {"Table"}
    assert "2048 points, 128 patches" in cli.stderr
    counts = cli.eval("predict", segmenter, mesh, "--up", "z", "--category", "Mug")["points"]
    assert set(counts) <= {"Mug 0", "Mug 1"} and sum(counts.values()) == 3 * 894
    assert cli.eval("probe", segmenter, "--data", write_shapes("own"), *small)["accuracy"] == 100

    arguments = "score", pretrained, "--data", write_npz_dataset("set"), *small
    assert cli.eval(*arguments) != cli.eval(*arguments, "--seed", 1)
    assert cli.eval("embed", pretrained, mesh, *small)["width"] == 768
    flags = "--data set --size base --freeze mlp --steps 1 --out run".split()
    cli.train("classify", "--init", pretrained, *flags, *small)
    expected = torch.load(pretrained)["base_model"]["module.MAE_encoder.norm.bias"]
    assert torch.equal(load_run_weights("run")["backbone.encoder.norm.bias"], expected)


def test_unused_conv_fuse_weights_of_the_released_segmenter_are_dropped(official_files):
    weights = torch.load(official_files["segmenter"], weights_only=False)["model_state_dict"]
    layers = torch.nn.Sequential(
        torch.nn.Conv1d(1152, 1024, 1, bias=False), torch.nn.BatchNorm1d(1024)
    )
    weights |= layers.state_dict(prefix="conv_fuse.")
    assert len(weights) == 198
    torch.save({"model_state_dict": weights}, "part_seg.pth")
    expected = load_checkpoint(official_files["segmenter"]).weights
    assert are_equal(load("part_seg.pth", "cpu").network.state_dict(), expected)


@pytest.mark.parametrize(
    "key, value, message",
    [
        ("norm.bias", None, "norm.bias is missing"),
        ("blocks.blocks.0.attn.qkv.bias", torch.zeros(3), "qkv.bias is unknown"),
        ("pos_embed.0.weight", torch.zeros(128, 6), r"shape \[128, 6\]"),
    ],
)
def test_official_weights_are_loaded_strictly(official_files, key, value, message):
    stored = torch.load(official_files["classifier"])["base_model"]
    weights = {k.removeprefix("module."): v for k, v in stored.items()} | {key: value}
    torch.save({"base_model": {k: v for k, v in weights.items() if v is not None}}, "invalid.pth")
    with pytest.raises(UserError, match=message):
        load("invalid.pth")


def test_numpy_1_scalars_in_an_official_checkpoint():
    content = {"model_state_dict": {"norm.bias": torch.ones(1)}, "test_acc": np.float64(1)}
    torch.save(content, "new.pth")
    with ZipFile("new.pth") as new, ZipFile("old.pth", "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    assert b"numpy.core.multiarray" in Path("old.pth").read_bytes()
    assert list(load_checkpoint("old.pth").weights) == ["backbone.encoder.norm.bias"]


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_invalid_checkpoints_are_rejected(cli, pretrained):
    path = pretrained / "checkpoint.pt"
    valid, content = path.read_bytes(), torch.load(path)
    torch.save({"format": 1, "weights": Payload()}, "code.pt")
    torch.save({"format": 99}, "future.pt")
    torch.save({"format": 1}, "pre_zip.pt", _use_new_zipfile_serialization=False)
    torch.save(content | {"extra": 1}, "key.pt")
    torch.save(content | {"settings": {"extra": 1}}, "setting.pt")
    Path("truncated.pt").write_bytes(valid[:99_999])
    Path("flipped.pt").write_bytes(valid[:999_999] + b"\1\2" + valid[1_000_001:])
    for name, message in {
        "code": "pickled code",
        "future": "its format is 99",
        "pre_zip": "torch 1.5 and earlier",
        "key": "unknown key 'extra'",
        "setting": "unknown setting 'extra'",
        "truncated": "corrupt",
        "flipped": "corrupt",
        "absent": "No such",
    }.items():
        with exits_with(f"{name}.pt.*{message}"):
            cli.eval("embed", f"{name}.pt", "set")
    assert not os.path.exists("executed")
    with exits_with("needs a classifier or a segmenter"):
        cli.eval("predict", pretrained, "set")
    for flag in (["--size", "base"], ["--model", "pointgame"]):
        with exits_with("another model or size"):
            cli.train("classify", "--init", pretrained, *flag)
