"""The steps around the loop: the initial model, batches and the evaluation schedule."""

import json
from pathlib import Path

import pytest
import torch
from conftest import are_equal, load_run_weights, write_npz_dataset, write_shapes
from hypothesis import given
from hypothesis import strategies as st

import models
import pcpn
from pcpn_mae import checkpoint, load, training
from pcpn_mae.checkpoint import load_checkpoint
from pcpn_mae.config import FIELDS
from pcpn_mae.datasets import GENERATORS, generated
from pcpn_mae.presets import resolve_config
from pcpn_mae.run_directory import read_log

ONE_STEP = "--steps", 1, "--batch-size", 2, "--points", 48


@given(st.integers(1, 10**5), st.integers(2, 256), st.sampled_from([0, 0.4, 0.6]))
def test_evaluations_cost_under_a_tenth_of_the_run(steps, batch_size, mask_ratio):
    overrides = dict(steps=steps, batch_size=batch_size, mask_ratio=mask_ratio)
    config = resolve_config("classify", overrides, "npz")
    sampler = training.BatchSampler(1000, config, torch.device("cpu"))
    schedule = training.schedule_evaluations(sampler, config)
    cost = len(schedule.steps) * (1.5 * schedule.batch_count * batch_size + schedule.cloud_count)
    assert cost <= 0.1 * steps * batch_size * 2.5 * (1 - mask_ratio)
    assert len(schedule.steps) == 4 or steps * batch_size < 30_000


@pytest.mark.parametrize("flags, id_count", [([], 16), (["--clouds", 8], 8)])
def test_a_fixed_set_repeats_and_the_stream_does_not(cli, monkeypatch, flags, id_count):
    seen_ids = set()

    def generate_clouds(ids, *arguments):
        seen_ids.update(ids[ids >= 0].tolist())  # test clouds have negative ids
        return pcpn.sheets(ids, *arguments)

    monkeypatch.setattr(generated, "EPOCH_SIZE", 8)
    monkeypatch.setitem(GENERATORS, "pcpn-mixed", generate_clouds)
    cli.train("pretrain", "--epochs", 2, "--batch-size", 4, "--points", 48, *flags)
    assert seen_ids == set(range(id_count))


def test_the_noise_flags_reach_training_and_scoring(cli, monkeypatch):
    calls, fractal_noise = set(), pcpn.fractal_noise

    def record_noise(x, z, key, frequency, amplitude, octaves):
        calls.add((round(frequency.mean().item(), 4), octaves))
        assert ((amplitude >= 0.7) & (amplitude <= 0.9)).all() and amplitude.std() > 0
        return fractal_noise(x, z, key, frequency, amplitude, octaves)

    monkeypatch.setattr(pcpn, "fractal_noise", record_noise)
    flags = "--data pcpn --objective mae --frequency 7 --amplitude 0.7 0.9 --octaves 5".split()
    scores = cli.train("pretrain", *flags, *ONE_STEP, "--out", "run")
    assert cli.eval("score", "run", "--data", "pcpn")["held_out_loss"] == scores["held_out_loss"]
    assert calls == {(7, 5)}


@pytest.mark.parametrize("cloud_count", [20, 33])
def test_a_set_that_does_not_fill_its_batches(cli, cloud_count):
    flags = "--points 48 --epochs 1 --batch-size 32 --out run".split()
    cli.train("classify", "--data", write_npz_dataset("set", cloud_count), *flags)
    assert read_log(Path("run"))[-1]["step"] == 1


@pytest.mark.parametrize("flags, expected", [([], 12), (["--holdout", 0], 15)])
def test_holdout_0_trains_on_every_file(cli, flags, expected):
    write_shapes("set/train")
    scores = cli.train("classify", "--data", "set", *ONE_STEP, "--pose", "fixed", *flags)
    assert f": {expected} clouds" in cli.stderr and bool(scores) == (not flags)


@pytest.mark.parametrize("arguments", ["classify", "fewshot --way 2 --shots 2 --folds 2"])
def test_a_run_loads_init_once(cli, monkeypatch, pretrained, arguments):
    paths, read_torch_file = [], checkpoint.read_torch_file
    monkeypatch.setattr(
        checkpoint, "read_torch_file", lambda path: paths.append(path) or read_torch_file(path)
    )
    cli.train(*arguments.split(), "--data", write_shapes("set"), "--init", pretrained, *ONE_STEP)
    assert paths.count(pretrained / "checkpoint.pt") == 1


def test_a_new_entry_in_models_takes_effect(cli, monkeypatch):
    entry = {"patch_size": 8, "point_width": 12, "depth": 3}
    monkeypatch.setitem(models.MODELS, "narrow", entry)
    monkeypatch.setitem(FIELDS["model"].metadata["option"].choices, "narrow", "")  # set on import
    cli.train("pretrain", "--model", "narrow", "--objective", "mae", *ONE_STEP, "--out", "run")
    network = load("run", "cpu").network
    assert network.head.out_features == 3 * 8 and len(network.backbone.encoder.blocks) == 3
    assert network.backbone.tokenizer.point_mlp[0].out_features == 12
    cli.train("classify", "--data", write_npz_dataset("set"), "--init", "run", *ONE_STEP)
    assert "classify tiny narrow" in cli.stderr


def test_a_resized_run_stores_its_whole_config(cli):
    sizes = {"width": 40, "depth": 3, "heads": 2}
    cli.train("pretrain", *"--width 40 --depth 3 --heads 2 --out run".split(), *ONE_STEP)
    stored, config = load_checkpoint("run"), json.loads(Path("run/config.json").read_text())
    assert config.pop("architecture") == vars(stored.architecture) | sizes
    assert config == json.loads(json.dumps(stored.settings))
    assert config.keys() == {"task", *FIELDS} and config | sizes == config
    assert stored.weights["backbone.encoder.blocks.2.attn.qkv.weight"].shape == (120, 40)
    flags = "--data", write_npz_dataset("set"), "--init", "run", "--out", "tuned"
    cli.train("classify", *flags, *ONE_STEP)
    assert load_checkpoint("tuned").architecture == stored.architecture


@pytest.mark.parametrize("size, head", [("tiny", "token"), ("base", "linear")])
def test_either_size_takes_the_others_head(cli, size, head):
    flags = "--data", write_npz_dataset("set", 4), *ONE_STEP, "--out", "run"
    scores = cli.train("classify", "--size", size, "--head", head, *flags)
    assert ("cls_token" in load_run_weights("run")) == (head == "token")
    assert cli.eval("score", "run", "--data", "set")["accuracy"] == scores["accuracy"]


@pytest.mark.parametrize("head", ["linear", "mlp"])
def test_freezing_keeps_weights_and_statistics(cli, head):
    flags = "--init", "tiny", "--freeze", head, "--pose", "fixed", "--steps", 30, "--out", "run"
    assert cli.train("classify", "--data", write_shapes("set"), *flags)["accuracy"] == 100
    weights = {k: v for k, v in load_run_weights("run").items() if k.startswith("backbone.")}
    assert are_equal(weights, checkpoint.extract_backbone(load_checkpoint("tiny")).weights)


@pytest.mark.parametrize("switch", models.MODELS["pointgame"])
def test_an_ablation_carries_over_from_a_kept_epoch(cli, switch):
    flags = "--clouds 4 --epochs 2 --keep 1 --points 48 --objective mae --out pre".split()
    cli.train("pretrain", "--" + switch.replace("_", "-"), *flags)
    flags = "--init", "pre/checkpoint-1.pt", *ONE_STEP, "--out", "run"
    cli.train("classify", "--data", write_npz_dataset("set"), *flags)
    assert load_checkpoint("pre/checkpoint-1.pt").step == 1
    architecture = vars(load_checkpoint("run").architecture)
    assert [name for name in models.MODELS["pointgame"] if architecture[name]] == [switch]
