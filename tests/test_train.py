"""train.py: the losses, the schedule and the loop."""

import json
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import (
    FAST_FLAGS,
    ROOT,
    are_equal,
    load_run_weights,
    make_shape,
    save_array,
    write_npz_dataset,
    write_shapes,
)

import models
import pcpn
import train
from data import CloudBatch
from losses import chamfer
from patches import fps, gather_points
from pcpn_mae import backend, load, training
from pcpn_mae.checkpoint import load_checkpoint
from pcpn_mae.config import RunConfig, TrainConfig
from pcpn_mae.datasets.generated import get_generator
from pcpn_mae.objectives import compute_occupancy
from pcpn_mae.run_directory import read_log


def read_losses(directory):
    return [record["loss"] for record in read_log(Path(directory))]


@pytest.mark.parametrize("fraction, warmup", [(0.09, 10), (0.5, 55)])
def test_learning_rate_worked_example(fraction, warmup):
    config = TrainConfig(lr=1.0, warmup=fraction)
    rates = [train.get_learning_rate(step, 110, config) for step in range(110)]
    assert [rates[0], rates[warmup - 1], rates[warmup]] == pytest.approx([1 / warmup, 1, 1])
    assert np.interp((warmup + 110) / 2, range(110), rates) == pytest.approx(0.5, abs=1e-5)
    assert rates[-1] < 1e-3


def test_the_segmentation_loss_weights_classes_and_skips_unlabelled_points():
    labels = torch.tensor([[0] * 8 + [1] + [-1] * 3])
    batch = replace(CloudBatch.from_points(torch.rand(1, 12, 3)), point_labels=labels)
    config = RunConfig.from_settings(dict(task="segment", points=50_000, class_weights=True))
    weights = training.compute_class_weights(batch, 2, config)
    assert weights.tolist() == pytest.approx([1, 2])

    def predict_three_to_one(points, _):
        return torch.tensor([3.0, 1]).log().expand(*points.shape[:2], 2)

    loss = train.segment_loss(predict_three_to_one, batch, config, weights)
    assert loss == pytest.approx((8 * math.log(4 / 3) + 2 * math.log(4)) / 10, rel=0.02)


def test_occupancy_learns_more_than_each_cells_frequency(cli):
    points = pcpn.normalise_points(pcpn.solids(-torch.arange(1, 129), points=128))
    cells = compute_occupancy(points, gather_points(points, fps(points, 8)), 6, 0.25).flatten(0, 1)
    baseline = F.binary_cross_entropy(cells.mean(0).expand_as(cells), cells)
    flags = "--objective occupancy --data pcpn-solids --steps 200 --batch-size 16 --lr 3e-3".split()
    flags += "--width 96 --depth 1".split()
    assert cli.train("pretrain", *flags)["held_out_loss"] < 0.8 * baseline


def test_the_segmenter_beats_the_majority_on_unseen_shapes(cli):
    labels = pcpn.stacks(torch.arange(1024, 1280), points=128)[2]
    majority = 100 * labels.flatten().bincount().max() / labels.numel()
    flags = "--steps 200 --lr 3e-3 --width 48 --depth 3".split()
    assert cli.train("segment", *flags)["accuracy"] > majority + 25


@pytest.mark.parametrize(
    "command, pattern, model",
    [
        ("classify", "*resampled", "point-mae"),
        ("classify", "*meshes", "pointgame"),
        ("segment", "shapenet*", "pointgame"),
        ("segment", "s3dis*", "point-mae"),
    ],
)
def test_the_loss_falls_on_real_data(cli, shared, command, pattern, model):
    flags = "--model", model, "--steps", 30, "--batch-size", 8, "--width", 48, "--out", "run"
    cli.train(command, "--data", next((shared / "data").glob(pattern)), *flags)
    assert read_losses("run")[-1] < 0.85 * read_losses("run")[0]


def test_the_segmenter_overfits_real_shapes(cli, shared):
    source = next((shared / "data").glob("shapenet*"))
    shutil.copytree(source, "set/train", ignore=shutil.ignore_patterns("syn*", "train_*"))
    for path in Path("set/train").rglob("*.txt"):  # a test file with most of the same points
        test_path = Path("set/test", *path.parts[2:])
        test_path.parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(test_path, np.loadtxt(path)[300:])
    flags = "--data set --up y --steps 150 --lr 3e-3 --augment none --width 48".split()
    assert cli.train("segment", *flags)["accuracy"] > 95


def test_a_classifier_learns_in_bfloat16(cli):
    flags = "--data", write_shapes("set"), "--points", 48, "--steps", 12, "--precision", "bfloat16"
    assert cli.train("classify", *flags)["accuracy"] == 100


@pytest.mark.parametrize(
    "arguments",
    [
        "pretrain --objective mae --model pointgame",
        "pretrain",
        "segment",
        "segment --data parts --pose any",
    ],
)
def test_the_bfloat16_loss_is_close_to_the_float32_loss(cli, arguments):
    for seed in range(5):
        points = make_shape("rod", 100, seed)
        save_array(f"parts/{seed}.npy", np.c_[points, points[:, 2] > 0.5])
    flags = "--points 48 --steps 3 --batch-size 4 --width 48".split()
    for precision in ("float32", "bfloat16"):
        cli.train(*arguments.split(), *flags, "--precision", precision, "--out", precision)
    exact, rounded = read_losses("float32")[-1], read_losses("bfloat16")[-1]
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.05)


def test_the_seed_determines_the_weights_and_test_labels_do_not(cli):
    arguments = "classify --epochs 2 --batch-size 8 --evaluations 2 --points 48".split()
    cli.train(*arguments, "--data", write_npz_dataset("set"), "--out", "a")
    cli.train(*arguments, "--data", write_npz_dataset("bad", wrong_test_labels=True), "--out", "b")
    cli.train(*arguments, "--data", "set", "--seed", 1, "--out", "c")
    a, b, c = map(load_run_weights, "abc")
    assert are_equal(a, b) and not are_equal(a, c)


def test_the_commands_run_an_edited_tokenizer(cli, monkeypatch):
    """With zero tokens, the tokenizer gets no gradient, and the features change."""
    write_shapes("set", count=1)
    unedited = np.load(cli.eval("embed", "tiny", "set", "--out", "a.npz")["out"])["features"]
    forward = models.Tokenizer.forward
    monkeypatch.setattr(models.Tokenizer, "forward", lambda *inputs: 0 * forward(*inputs))
    edited = np.load(cli.eval("embed", "tiny", "set", "--out", "b.npz")["out"])["features"]
    assert np.abs(edited - unedited).max() > 0.1
    cli.train("pretrain", "--data", "set", "--holdout", 0, "--steps", 2, "--out", "run")
    assert "Tokenizer.forward runs in its slower plain form" in cli.stderr
    assert not load_run_weights("run")["backbone.tokenizer.token_mlp.3.bias"].any()


@pytest.mark.parametrize("arguments", ["pretrain --precision bfloat16", "classify --data set"])
def test_compile_captures_the_step_in_one_graph(cli, monkeypatch, arguments):
    graphs, compile = [], torch.compile

    def compile_and_record(function, **options):
        return compile(function, **options, backend=lambda graph, _: graphs.append(graph) or graph)

    monkeypatch.setattr(backend, "is_convolution_faster", lambda: True)  # must not break the graph
    monkeypatch.setattr(torch, "compile", compile_and_record)
    write_npz_dataset("set")
    flags = "--compile --steps 3 --batch-size 4 --points 48 --width 48 --depth 2".split()
    cli.train(*arguments.split(), *flags)
    assert len(graphs) == 1


RECORDING_SCRIPT = """
import sys, torch
sys.path.insert(0, sys.argv[1])
import models, train
from pcpn_mae import backend, run_directory
from pcpn_mae.datasets import generated

records = {"points": [], "masks": [], "weights": [], "saves": []}

def record_calls(owner, name, key, select):
    function = getattr(owner, name)
    def wrapper(*arguments):
        result = function(*arguments)
        records[key].append(select(result))
        return result
    setattr(owner, name, wrapper)

record_calls(generated.GeneratedClouds, "__getitem__", "points", lambda batch: batch.points)
record_calls(models, "random_mask", "masks", lambda mask: mask)
record_calls(train, "train_model", "weights", lambda checkpoint: checkpoint.weights)
record_calls(run_directory, "save_checkpoint", "saves", lambda _: None)
commands = "pretrain --objective mae", "pretrain", "classify --data set", "segment"
for command in (*commands, "fewshot --folds 1"):
    train.main([*command.split(), *sys.argv[2:], "--json"])
torch.save(records, f"records-{backend.RANK}.pt")
"""


def test_two_processes_share_weights_and_shard_data(cli):
    write_npz_dataset("set", test=71)
    Path("record.py").write_text(RECORDING_SCRIPT)
    launcher = "-m torch.distributed.run --nproc-per-node=2 --standalone --local-addr=127.0.0.1"
    flags = *FAST_FLAGS, *"--steps 2 --batch-size 8 --width 48 --points 48".split()
    command = sys.executable, *launcher.split(), "record.py", ROOT, *flags
    lines = subprocess.check_output(command, text=True, timeout=200).splitlines()
    a, b = (torch.load(f"records-{rank}.pt") for rank in range(2))
    assert not torch.equal(a["points"][1], b["points"][1])
    assert not torch.equal(a["masks"][0], b["masks"][0])
    assert len(a["weights"]) == len(lines) == 5 and all(map(are_equal, a["weights"], b["weights"]))
    assert len(a["saves"]) == 5 and not b["saves"]
    expected = cli.eval("score", "runs/classify-1", "--data", "set")
    assert json.loads(lines[2]) | {"clouds": 71} == expected


@pytest.mark.parametrize("model", ["point-mae", "pointgame"])
def test_the_decoder_depends_on_the_encoder_after_a_short_run(cli, model):
    flags = "--data pcpn --objective mae --points 512 --steps 150 --batch-size 12 --out run"
    cli.train("pretrain", *flags.split(), "--model", model)
    network = load("run", "cpu").network
    points = get_generator(load_checkpoint("run").config.data)(-torch.arange(1, 65), 0, 512)
    with torch.no_grad():
        prediction, target, centres = network(points)
        tokens = network.encode(points, centres[:, : -target.shape[1]])
        from_other_cloud = network.decode(tokens.roll(1, 0), centres)
    ratio = chamfer(from_other_cloud, target) / chamfer(prediction, target)
    assert ratio > 1.05  # a collapsed encoder gives 1.000
