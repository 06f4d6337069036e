"""Resolving flags and recipes into a config."""

import builtins
import io
import os
from dataclasses import replace

import pytest
import torch

from pcpn_mae import UserError, presets
from pcpn_mae.checkpoint import load_checkpoint
from pcpn_mae.objectives import OBJECTIVES
from pcpn_mae.presets import resolve_architecture, resolve_config
from pcpn_mae.training import BatchSampler


@pytest.mark.parametrize(
    "command, layout, expected",
    [
        ("pretrain", "pcpn", (1024, 64, True, 256, 1e-3, 300, 10, 0, "stretch", 0.6)),
        ("classify", "modelnet_text", (1024, 64, True, 32, 5e-4, 300, 10, 10, "stretch", 0)),
        ("segment", "shapenet_part", (2048, 128, True, 16, 2e-4, 300, 10, 10, "scale", 0)),
        ("segment", "s3dis_rooms", (2048, 128, False, 32, 2e-4, 30, 10, 10, "scale", 0)),
    ],
)
def test_base_has_the_papers_recipes(command, layout, expected):
    overrides = {"objective": "mae"} if command == "pretrain" else {}
    settings = resolve_config(command, overrides, layout).to_settings()
    settings["warmup"] = round(settings["warmup"] * settings["epochs"])
    names = "points patches normalise batch_size lr epochs warmup clip augment mask_ratio".split()
    assert tuple(settings[name] for name in names) == expected
    assert settings["class_weights"] == (layout == "s3dis_rooms")
    names = "size smoothing optimizer head".split()
    assert [settings[name] for name in names] == ["base", 0, "adamw", "token"]


@pytest.mark.parametrize("size", ["base", "tiny"])
def test_the_default_objective_is_the_survey_with_its_own_recipe(size):
    expected = dict(OBJECTIVES["survey"].defaults, objective="survey")
    expected |= presets.TINY_BY_OBJECTIVE["survey"] if size == "tiny" else {}
    settings = resolve_config("pretrain", {"size": size}, "pcpn-mixed").to_settings()
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize("command", presets.COMMANDS)
def test_resolving_reads_no_file(monkeypatch, command):
    init = load_checkpoint("tiny")
    init = replace(init, settings=init.settings | {"layout": "user_directory", "up": "y"})
    accesses = []
    with monkeypatch.context() as patch:
        for module, names in ((builtins, "open"), (io, "open"), (os, "open stat listdir scandir")):
            for name in names.split():
                patch.setattr(module, name, lambda *arguments, **_: accesses.append(arguments))
        config = resolve_config(command, {"data": "absent", "init": "tiny"}, "user_directory", init)
        resolve_architecture(config, init)
    assert not accesses and config.model.size == "tiny"


@pytest.mark.parametrize("size", ["base", "tiny"])
@pytest.mark.parametrize("command", presets.COMMANDS)
def test_a_resized_network_keeps_its_recipe(command, size):
    sizes = {"width": 64, "depth": 3, "heads": 2}
    default = resolve_config(command, {"size": size}, "user_directory")
    resized = resolve_config(command, {"size": size} | sizes, "user_directory")
    assert resized == default.replace(**sizes)
    expected = replace(resolve_architecture(default, None), **sizes)
    assert resolve_architecture(resized, None) == expected


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"width": 96}, "its width is 192, not 96"),
        ({"depth": 6}, "its depth is 4, not 6"),
        ({"heads": 6}, "its heads is 3, not 6"),
        ({"size": "base"}, "its size is tiny, not base"),
        ({"model": "pointgame"}, "is False, not True"),
    ],
)
def test_flags_must_agree_with_init(overrides, message):
    with pytest.raises(UserError, match=message):
        resolve_config("classify", overrides, "npz", load_checkpoint("tiny"))


@pytest.mark.parametrize(
    "command, overrides, layout, expected",
    [
        ("classify", {}, "npz", ("multilayer", "muon", 1)),
        ("classify", {"shots": 10}, "npz", ("multilayer", "adamw", 0.2)),
        ("fewshot", {}, "npz", ("multilayer", "adamw", 0.2)),
        ("classify", {"head": "linear"}, "npz", ("linear", "adamw", 1)),
        ("classify", {"freeze": "linear"}, "npz", ("linear", "adamw", 1)),
        ("classify", {}, "user_directory", ("linear", "adamw", 1)),
    ],
)
def test_the_head_and_its_recipe_with_tiny_weights(command, overrides, layout, expected):
    config = resolve_config(command, overrides, layout, load_checkpoint("tiny"))
    assert (config.model.head, config.train.optimizer, config.train.backbone_lr_scale) == expected


def test_a_linear_head_has_one_recipe_with_and_without_init():
    overrides = {"size": "tiny", "head": "linear"}
    scratch = resolve_config("classify", overrides, "npz")
    assert resolve_config("classify", overrides, "npz", load_checkpoint("tiny")) == scratch


@pytest.mark.parametrize(
    "overrides, cloud_count, expected",
    [
        ({}, 50, (400, 64)),
        ({}, 6400, (1200, 64)),
        ({"use_size": True}, 6400, (0, 32)),
        ({"use_size": True, "patches": 48}, 6400, (0, 48)),
        ({"use_size": True, "steps": 7}, 6400, (7, 64)),
        ({"use_size": True, "epochs": 1}, 6400, (200, 64)),
    ],
)
def test_step_and_patch_counts_for_own_objects(overrides, cloud_count, expected):
    init = load_checkpoint("tiny")
    config = resolve_config("classify", overrides | {"init": "tiny"}, "user_directory", init)
    sampler = BatchSampler(cloud_count, config, torch.device("cpu"))
    assert (sampler.total_steps, config.preprocess.patches) == expected


@pytest.mark.parametrize(
    "overrides, expected",
    [
        ({"size": "tiny", "block": 5.0}, 32),
        ({"size": "tiny", "block": 5.0, "patches": 64}, 64),
        ({"size": "tiny", "block": 5.0, "points": 2048}, 128),
        ({"size": "tiny"}, 64),
        ({"size": "base", "block": 5.0}, 64),
    ],
)
def test_only_tiny_scene_segmenters_default_to_32_patches(overrides, expected):
    assert resolve_config("segment", overrides, "user_directory").preprocess.patches == expected


def test_a_backbone_from_scratch_trains_at_the_full_learning_rate():
    config = resolve_config("fewshot", {"size": "tiny", "head": "multilayer"}, "npz")
    assert config.train.backbone_lr_scale == 1
