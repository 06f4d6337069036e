"""train.py's flags, help and messages."""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import exits_with, make_shape, write_shapes

import train
from data import AUGMENTATIONS
from pcpn_mae.config import format_flag, get_options
from pcpn_mae.objectives import OBJECTIVES


@pytest.mark.parametrize("command", ["pretrain", "classify", "fewshot", "segment"])
def test_help_has_groups_defaults_and_choice_descriptions(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        train.main([command, "--help"])
    text = capsys.readouterr().out
    groups = ["Data set", "Preprocessing", "Network", "Training", "Output and device"]
    assert re.findall(r"(?m)^([A-Z][\w ]+):$", text) == groups
    assert all(format_flag(name) in text for name in get_options(command))
    assert "token channels (default: 384, tiny 192)" in text
    assert f"nudge: {AUGMENTATIONS['nudge'].description}" in text
    assert (f"mae: {OBJECTIVES['mae'].description}" in text) == (command == "pretrain")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--mask-ratio 1", "--mask-ratio must be at least 0 and below 1, not 1.0"),
        ("--lr 1e30", "--lr must be at least 0 and below 10, not 1e+30"),
        ("--lr nan", "--lr must be at least 0"),
        ("--width 0", "--width must be at least 1"),
        ("--octaves 0", "--octaves must be at least 1"),
    ],
)
def test_a_value_out_of_range_prints_a_one_line_error(cli, flags, message):
    with pytest.raises(SystemExit):
        cli.train("pretrain", *flags.split())
    assert message in cli.stderr and cli.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("pretrain --mask-ratio 0.01", "masks 0 of 8 patches"),
        ("pretrain --width 100", "width=100 is not divisible by heads=3"),
        ("pretrain --depth 1", "depth=1 is invalid"),
        ("pretrain --frequency 2", "--frequency does not apply"),
        ("pretrain --data pcpn --amplitude 2 1", "--amplitude takes one value or LOW HIGH"),
        ("pretrain --clouds 4 --epochs 2 --keep 3", "--keep 3 is past the run's 2 epochs"),
        ("segment --depth 2", "depth=2 is invalid"),
        ("classify --init tiny --width 96", "its width is 192, not 96"),
        ("classify --resume --out runs/typo", "nothing to resume"),
        ("classify --batch-size 1", "two clouds"),
        ("classify --freeze linear", "needs --init"),
        ("classify --init tiny --freeze mlp --head token", "not both"),
        ("classify --data nowhere", "(?i)no such file"),
        ("classify --device abacus", "not available"),
        ("classify --resume", "needs --out"),
        ("fewshot --way 10", "only 9 classes"),
    ],
)
def test_an_invalid_run_prints_a_one_line_error_and_leaves_no_directory(cli, arguments, message):
    with exits_with(message) as error:
        cli.train(*arguments.split())
    assert "\n" not in str(error.value) and not list(Path().glob("runs/*"))


def test_the_startup_line_names_the_data_and_the_objective(cli):
    cli.train(*"pretrain --data pcpn-solids --objective occupancy --steps 1 --batch-size 2".split())
    assert "with objective occupancy on pcpn-solids" in cli.stderr


def test_the_next_command_is_quoted_and_uses_the_same_data(cli):
    cli.train("pretrain", "--data", write_shapes("my scans"), "--steps", 1, "--out", "a; b")
    command = shlex.split(cli.stderr.split("next: ")[1])
    assert command[2:] == ["classify", "--init", "a; b", "--data", str(Path("my scans").absolute())]


def test_running_out_of_memory_prints_a_one_line_error(cli, monkeypatch):
    monkeypatch.setitem(train.LOSSES, "pretrain", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with exits_with("out of memory; lower --batch-size"):
        cli.train("pretrain")


def test_a_missing_extra_is_named(cli, monkeypatch):
    for module in ("matplotlib", "matplotlib.figure", "laspy"):
        monkeypatch.setitem(sys.modules, module, None)
    cli.train("pretrain", "--steps", 1, "--batch-size", 2, "--figures")
    assert "[plots]" in cli.stderr
    np.save("valid.npy", make_shape("rod"))
    Path("scan.las").write_text("LASF")
    with exits_with("1 of 2"):
        cli.eval("embed", "tiny", "valid.npy", "scan.las")
    assert "[files]" in cli.stderr
