"""Tests that need a CUDA device."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import load_run_weights, make_shape, make_street, write_npz_dataset, write_shapes
from torch.testing import assert_close

import models
import patches
import pcpn
import train
from pcpn_mae import backend, fit_classifier, load
from pcpn_mae.run_directory import RunRecorder, read_log

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = "--device", "cuda"


def read_losses(directory):
    return [record["loss"] for record in read_log(Path(directory))]


@pytest.mark.parametrize("generator", [pcpn.sheets, pcpn.mixed])
def test_clouds_and_tokens_match_the_cpus(generator):
    points = generator(torch.arange(4))
    errors = (generator(torch.arange(4).cuda()).cpu() - points).abs()
    assert errors.flatten(1).median(1).values.max() < 1e-5
    backbone = models.Backbone(models.SIZES["tiny"]).eval()
    assert_close(backbone(points), backbone.cuda()(points.cuda()).cpu(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", models.MODELS)
@pytest.mark.parametrize(
    "task",
    [
        ["pretrain", "--objective", "mae"],
        ["pretrain", "--objective", "occupancy"],
        ["pretrain", "--objective", "survey"],
        ["classify"],
        ["segment"],
        ["segment", "--scan-recipe", "--pose", "upright"],
    ],
)
def test_a_captured_step_learns(cli, task, model):
    """Graph capture fails if the step synchronises with the device."""
    cli.train(*task, *GPU, "--model", model, "--steps", 60, "--precision", "auto", "--out", "run")
    losses = read_losses("run")
    assert losses[-1] < 0.95 * losses[0]


def test_replays_equal_eager_steps(cli, monkeypatch):
    """Each replay must see its own batch, random numbers and learning rate."""
    flags = "classify", *GPU, "--data", write_npz_dataset("set"), "--steps", 12, "--batch-size", 8
    cli.train(*flags, "--out", "replayed")
    monkeypatch.setattr(backend, "capture_cuda_graph", lambda step, device: step)
    cli.train(*flags, "--out", "eager")
    assert_close(load_run_weights("replayed"), load_run_weights("eager"), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_resumed_run_follows_an_uninterrupted_one(cli, monkeypatch, optimizer):
    flags = "classify", *GPU, "--data", write_npz_dataset("set"), "--optimizer", optimizer
    flags += "--steps", 20, "--batch-size", 8, "--save-every", 0
    cli.train(*flags, "--out", "whole")
    record_step = RunRecorder.record_step

    def interrupt_step_7(recorder, *arguments):
        recorder.received_signal = 2 * (recorder.step == 6)
        record_step(recorder, *arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunRecorder, "record_step", interrupt_step_7)
        cli.train(*flags, "--out", "run")
    assert read_log(Path("run"))[-1]["step"] == 7
    states = torch.load("run/checkpoint.pt", weights_only=True)["optimizer"].values()
    assert {value.device.type for state in states for value in state.values()} == {"cpu"}
    cli.train(*flags, "--out", "run", "--resume")
    assert read_losses("run") == pytest.approx(read_losses("whole"), rel=1e-3)


def test_a_gpu_checkpoint_scores_the_same_on_the_cpu(cli):
    flags = "--data", write_npz_dataset("set"), "--steps", 30, "--out", "run"
    scores = cli.train("classify", *GPU, *flags)
    assert cli.eval("score", "run", "--data", "set")["accuracy"] == scores["accuracy"]


def test_each_fold_captures_its_own_step(cli):
    flags = "--data", write_shapes("set", count=8), "--way", 2, "--shots", 4, "--folds", 3
    assert cli.train("fewshot", *GPU, *flags, "--steps", 10)["folds"] == [100] * 3


def test_classifier_predictions_match_the_cpu(cli):
    cli.train("classify", *GPU, "--data", write_shapes("set"), "--steps", 10, "--out", "run")
    names = ["ball", "rod", "plate"]
    clouds = [make_shape(name, seed=9) for name in names]
    on_gpu, on_cpu = load("run", "cuda"), load("run", "cpu")
    assert [prediction.label for prediction in on_gpu.predict(clouds)] == names
    assert np.allclose(on_gpu.embed(clouds), on_cpu.embed(clouds), atol=0.01)
    assert np.allclose(on_gpu.embed_points(clouds[0]), on_cpu.embed_points(clouds[0]), atol=0.01)


def test_a_scene_gets_the_cpus_labels(cli):
    np.save("street.npy", np.column_stack(make_street(0)))
    cli.train("segment", *GPU, "--data", "street.npy", "--block", 4, "--steps", 40, "--out", "run")
    points, expected = make_street(9)
    [on_gpu], [on_cpu] = (load("run", device).predict(points) for device in ("cuda", "cpu"))
    assert (on_gpu == on_cpu).mean() > 0.999
    assert (on_gpu == expected).mean() > 0.97


def test_the_first_run_plots_a_reconstruction():
    train.main([])
    assert list(Path("runs").glob("*/reconstruction.png"))


def test_knn_is_exact_with_tf32(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    points = pcpn.solids(torch.arange(8)).cuda()
    centres = patches.gather_points(points, patches.fps(points, 64))
    distances = (centres.double()[:, :, None] - points.double()[:, None]).norm(dim=3)
    actual = distances.gather(2, patches.knn(centres, points, 32))
    assert_close(actual, distances.sort(2).values[..., :32], atol=1e-6, rtol=0)


def test_fit_classifier_leaves_the_random_state_unchanged():
    labels = ["ball", "rod", "plate"] * 4
    clouds = [make_shape(name, seed=seed) for seed, name in enumerate(labels)]
    torch.rand(3, device="cuda")
    cpu_state, cuda_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    model = fit_classifier(clouds, labels, init="tiny", points=128, steps=10, device="cuda")
    assert [prediction.label for prediction in model.predict(clouds)] == labels
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert torch.equal(torch.cuda.get_rng_state(), cuda_state)
    assert model.network(*model.preprocess(clouds)).is_cuda
