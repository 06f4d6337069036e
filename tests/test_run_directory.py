"""Saving, stopping and resuming runs, and protecting the files in their directories."""

import math
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from conftest import FAST_FLAGS, ROOT, are_equal, exits_with, load_run_weights, write_npz_dataset

import train
from pcpn_mae import backend, datasets, run_directory
from pcpn_mae.checkpoint import load_checkpoint
from pcpn_mae.run_directory import RunRecorder, read_log

FLAGS = "--data set --points 48 --batch-size 4 --width 48".split()


@pytest.fixture(autouse=True)
def write_dataset(isolate_test):
    write_npz_dataset("set")


def test_a_killed_and_resumed_run_equals_an_uninterrupted_one(cli):
    flags = *FLAGS, "--steps", "30", "--evaluations", "3"
    cli.train("classify", *flags, "--out", "whole")
    command = sys.executable, ROOT / "train.py", "classify", *FAST_FLAGS, *flags
    step, path = 0, Path("run/checkpoint.pt")
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGTERM):
        inode = path.exists() and path.stat().st_ino
        process = subprocess.Popen([*command, "--out", "run", "--resume", "--save-every", "0"])
        while not (
            path.exists() and path.stat().st_ino != inode and any(Path().glob("run/.*.tmp"))
        ):
            assert process.poll() is None
            time.sleep(0.001)
        process.send_signal(number)  # during a save
        assert process.wait() == (-number if number == signal.SIGKILL else 128 + number)
        assert step < (step := load_checkpoint("run").step) < 30
    cli.resume("classify", "run")
    assert are_equal(load_run_weights("run"), load_run_weights("whole"))
    steps = [record["step"] for record in read_log(Path("run"))]
    assert steps == sorted(set(steps)) and not any(Path("run").glob(".*"))


def test_a_run_is_not_overwritten_or_resumed_with_other_settings(cli):
    arguments = "classify", *FLAGS, "--steps", 1, "--out", "run"
    cli.train(*arguments)
    expected = load_run_weights("run")
    with exits_with("has a run already"):
        cli.train(*arguments)
    with exits_with("began with --lr"):
        cli.train(*arguments, "--resume", "--lr", 0.1)
    with exits_with("is from `classify`"):
        cli.resume("pretrain", "run")
    write_npz_dataset("set", 25)
    with exits_with("has changed"):
        cli.train(*arguments, "--resume")
    assert are_equal(load_run_weights("run"), expected)


@pytest.mark.parametrize("flags", [[], ["--resume"]])
@pytest.mark.parametrize("name", ["log.jsonl", "metrics.json", "config.json"])
def test_another_tools_files_are_not_replaced(cli, name, flags):
    path = Path("results", name)
    path.parent.mkdir()
    path.write_text('{"step": 5}\n')
    with exits_with(f"{name} was not written by a run"):
        cli.train("classify", *FLAGS, "--steps", 1, "--out", "results", *flags)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == '{"step": 5}\n'


def test_a_run_killed_before_its_first_checkpoint_resumes_with_its_flags(cli, monkeypatch):
    arguments = "classify", *FLAGS, "--steps", 3, "--lr", 0.002
    cli.train(*arguments, "--out", "whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(datasets, "load_dataset", lambda *_: sys.exit(137))
        cli.train(*arguments, "--out", "run")
    cli.resume("classify", "run", "--device", "cpu")
    assert are_equal(load_run_weights("run"), load_run_weights("whole"))


@pytest.mark.parametrize("log", [b"", b"\0" * 99 + b"\n", b'{"step": 1, "lo'])
def test_a_run_stopped_in_its_final_evaluation_resumes(cli, monkeypatch, log):
    arguments = "pretrain", *FLAGS, "--steps", 2, "--figures"
    expected = cli.train(*arguments, "--no-figures", "--out", "whole")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(train, "evaluate", lambda *_: sys.exit(143))
        cli.train(*arguments, "--out", "run")
    Path("run/log.jsonl").write_bytes(log)
    assert cli.train(*arguments, "--out", "run", "--resume") == expected
    assert read_log(Path("run")) == [{"step": 2} | expected] and Path("run/curves.png").exists()


@pytest.mark.parametrize(
    "has_bfloat16, flags, expected",
    [(True, [], "bfloat16"), (False, [], "float32"), (False, ["--precision=bfloat16"], "bfloat16")],
)
def test_a_bfloat16_run_resumes_in_a_supported_precision(
    cli, monkeypatch, has_bfloat16, flags, expected
):
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunRecorder, "finish", lambda *_: sys.exit(137))
        precision = "--precision", "bfloat16", "--save-every", 0
        cli.train("classify", *FLAGS, *precision, "--steps", 2, "--out", "run")
    monkeypatch.setattr(backend, "supports_bfloat16", lambda device: has_bfloat16)
    cli.resume("classify", "run", "--device", "cpu", *flags)
    assert f"on cpu in {expected}" in cli.stderr
    assert ("continuing in float32" in cli.stderr) == (expected == "float32")


def test_an_exported_checkpoint_is_not_a_run(cli):
    cli.eval("export", "tiny", "--out", "run/checkpoint.pt")
    with exits_with("nothing to resume"):
        cli.resume("pretrain", "run")


def test_two_runs_cannot_share_a_directory(cli):
    with run_directory.lock_directory(Path("run")):
        for _ in range(2):  # a rejected run must not release the lock
            with exits_with("in use"):
                cli.train("classify", "--out", "run")


def test_a_non_finite_loss_leaves_the_last_valid_checkpoint(cli, monkeypatch):
    factors = iter([1, 1, math.nan])
    monkeypatch.setitem(
        train.LOSSES, "classify", lambda *x: train.classify_loss(*x) * next(factors)
    )
    with exits_with("not finite at step 3"):
        cli.train("classify", *FLAGS, "--steps", 9, "--save-every", 0, "--out", "run")
    assert load_checkpoint("run").step == 2
    assert all(weight.isfinite().all() for weight in load_run_weights("run").values())


def test_a_diverging_learning_rate_prints_a_one_line_error(cli):
    with exits_with("not finite at step .*; lower --lr"):
        cli.train("classify", *FLAGS, "--steps", 40, "--lr", 9, "--weight-decay", 9)


def test_a_full_disk_leaves_the_previous_checkpoint(cli, monkeypatch):
    resource = pytest.importorskip("resource")
    limits, save_checkpoint = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        run_directory.save_checkpoint,
    )

    def save_and_limit_file_size(*arguments):
        save_checkpoint(*arguments)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))

    monkeypatch.setattr(run_directory, "save_checkpoint", save_and_limit_file_size)
    try:
        with exits_with("could not write.*checkpoint.pt"):
            cli.train("classify", *FLAGS, "--steps", 9, "--save-every", 0, "--out", "run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert load_checkpoint("run").step == 1 and not any(Path("run").glob(".*"))
