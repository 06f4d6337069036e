"""A run's directory: its lock, logs and periodic checkpoints. Only the main process writes."""

import itertools
import json
import logging
import math
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from pcpn_mae import backend
from pcpn_mae.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from pcpn_mae.cli import format_command
from pcpn_mae.config import RunConfig, Settings, validate_value
from pcpn_mae.console import create_progress_bar
from pcpn_mae.errors import UserError, wrap_read_errors
from pcpn_mae.io import atomic_write
from pcpn_mae.metrics import Scores
from pcpn_mae.presets import RESET_ON_RESUME, resolve_resumed_config
from pcpn_mae.tasks import TASKS
from pcpn_mae.training import BatchSampler, RunRequest

logger = logging.getLogger(__name__)

FLAGS_FILE = "run-flags.json"
OUTPUT_FILES = ["log.jsonl", "metrics.json", "config.json", "curves.png", "fold-0"]
OUTPUT_FILES += [f"{figure}.png" for task in TASKS.values() for figure in task.figures]


@contextmanager
def open_run_directory(command: str, overrides: Settings) -> Iterator[Path]:
    """Create and lock the directory. A run that is rejected before it starts leaves none."""
    out, resume = overrides.get("out", ""), overrides.get("resume")
    if resume and not out:
        raise UserError("--resume needs --out, the directory of the run")
    is_new = not out or not Path(out).exists()
    if not out and backend.is_main_process():
        out = str(create_numbered_directory(command))
    directory = Path(backend.all_gather(out)[0])

    has_run, has_folds = (
        any(directory.glob(g)) for g in ("checkpoint*.pt", "fold-*/checkpoint.pt")
    )
    if has_run if command == "fewshot" else has_folds:
        raise UserError(f"{directory} has a run of another command; choose another --out")
    if (has_run or has_folds) and not resume:
        raise UserError(f"{directory} has a run already; add --resume, or choose another --out")
    was_started = has_run or has_folds or (directory / FLAGS_FILE).exists()
    if not was_started and (names := [n for n in OUTPUT_FILES if (directory / n).exists()]):
        raise UserError(f"{directory / names[0]} was not written by a run; choose another --out")
    backend.wait_for_processes()  # every process checks the directory before the main one writes
    if not backend.is_main_process():
        yield directory
        return
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with lock_directory(directory):
            try:
                yield directory
            except UserError:
                if not was_started and not any(directory.rglob("log.jsonl")):
                    (directory / FLAGS_FILE).unlink(missing_ok=True)
                raise
    finally:
        if is_new and not any(directory.iterdir()):
            directory.rmdir()


def create_numbered_directory(command: str) -> Path:
    for number in itertools.count(1):
        with suppress(FileExistsError):  # mkdir is atomic, so concurrent runs cannot clash
            Path("runs", f"{command}-{number}").mkdir(parents=True)
            break
    return Path("runs", f"{command}-{number}")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    lock = FileLock(directory / ".lock")
    try:
        with suppress(NotImplementedError):  # a file system without locks
            lock.acquire(timeout=0)
    except Timeout:
        raise UserError(f"{directory} is in use by another run") from None
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            Path(lock.lock_file).unlink()


def load_request(command: str, overrides: Settings, directory: Path) -> RunRequest:
    """The request of a new run, whose flags are then saved, or of the run to resume."""
    overrides = overrides | {"out": str(directory)}
    flags_path = directory / FLAGS_FILE
    if overrides.get("resume"):
        if resumed := find_checkpoint(directory / "fold-0" if command == "fewshot" else directory):
            return RunRequest.load(command, overrides, resumed)
        if flags_path.exists():  # it was killed before its first checkpoint
            with wrap_read_errors(flags_path):
                stored = json.loads(flags_path.read_bytes())
                stored = {k: validate_value(k, v, k) for k, v in stored.items() if k != "task"}
            request = RunRequest.load(command, stored | {"out": str(directory)})
            resolve_resumed_config(request.resolve(torch.device("cpu")), overrides, request.layout)
            overrides = stored | RESET_ON_RESUME | overrides
        elif "data" not in overrides:
            raise UserError(f"{directory} has no run, so there is nothing to resume")
    request = RunRequest.load(command, overrides)
    write_json(overrides, flags_path)
    return request


def find_checkpoint(directory: Path) -> Checkpoint | None:
    if not (directory / "checkpoint.pt").exists():
        return None
    checkpoint = load_checkpoint(directory)
    if checkpoint.step is None:
        raise UserError(f"{checkpoint.path} is not from a run, so there is nothing to resume")
    return checkpoint


def write_json(value: Mapping[str, object], path: Path) -> None:
    if backend.is_main_process():
        with atomic_write(path) as file:
            file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_log(directory: Path) -> list[dict[str, Any]]:
    """The valid records. SIGKILL can truncate the last one, and power loss can leave NULs."""
    records = []
    for line in (directory / "log.jsonl").read_bytes().splitlines():
        with suppress(ValueError):
            record = json.loads(line)
            if isinstance(record, dict) and "step" in record:
                records.append(record)
    return records


def rewrite_log(directory: Path, last_step: int, scores: Scores | None = None) -> None:
    """Drop the records after `last_step`, and add any `scores` to its own."""
    if not backend.is_main_process():
        return
    records = read_log(directory) if (directory / "log.jsonl").exists() else []
    by_step = {record["step"]: record for record in records if record["step"] <= last_step}
    if scores is not None:
        by_step[last_step] = by_step.get(last_step, {"step": last_step}) | scores
    with atomic_write(directory / "log.jsonl") as file:
        file.writelines(json.dumps(record).encode() + b"\n" for record in by_step.values())


def write_scores(directory: Path, checkpoint: Checkpoint, scores: Scores) -> None:
    rewrite_log(directory, checkpoint.step or 0, scores)
    write_json(scores, directory / "metrics.json")


class RunRecorder:
    """Logs and saves a run between steps. Without a `directory`, it only shows progress.

    With `defer_signals`, SIGINT and SIGTERM stop the run after the current step is saved.
    """

    def __init__(
        self,
        directory: Path | None,
        checkpoint: Checkpoint,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        sampler: BatchSampler,
        defer_signals: bool,
    ):
        self.directory, self.checkpoint, self.config = directory, checkpoint, checkpoint.config
        self.model, self.optimizer, self.sampler = model, optimizer, sampler
        self.defer_signals, self.received_signal = defer_signals, 0
        self.step = self.logged_step = checkpoint.step or 0  # counts of completed steps
        self.loss_sum = torch.zeros((), device=sampler.device)  # since the last log record
        self.saved_at, self.save_seconds = time.monotonic(), 0.0
        self.exit_stack = ExitStack()

    def __enter__(self) -> "RunRecorder":
        if len(set(backend.all_gather(self.step))) > 1:
            raise UserError(
                f"the processes see different runs; put {self.directory} on shared storage"
            )
        if self.directory and backend.is_main_process():
            for partial_file in self.directory.glob(".checkpoint*.tmp"):
                partial_file.unlink()
            rewrite_log(self.directory, self.step)
            architecture = {"architecture": asdict(self.checkpoint.architecture)}
            write_json(self.checkpoint.settings | architecture, self.directory / "config.json")
        log_run_start(self.config, self.sampler, self.directory)
        total_steps = self.sampler.total_steps
        self.bar = create_progress_bar(
            self.config.task, total_steps, "step", self.step, total_steps > 0
        )
        self.exit_stack.enter_context(self.bar)
        for number in (signal.SIGINT, signal.SIGTERM) if self.defer_signals else ():
            self.exit_stack.callback(
                signal.signal, number, signal.signal(number, self.store_signal)
            )
        return self

    def __exit__(self, *_: object) -> None:
        self.exit_stack.close()

    def store_signal(self, number: int, frame: object) -> None:
        self.received_signal = number

    def record_step(self, loss: Tensor, lr: float, scores: Scores | None) -> None:
        """Count a step, and log, save or stop if that is due. `finish` saves the last step."""
        self.step += 1
        self.bar.update()
        self.loss_sum += loss  # on the device, so that the host does not wait for it
        if self.step == self.sampler.total_steps:
            self.write_log_record({"lr": lr})
            return
        epoch, elapsed = (
            self.sampler.get_completed_epoch(self.step),
            time.monotonic() - self.saved_at,
        )
        is_epoch_save_due = (
            epoch > 0 and elapsed >= 20 * self.save_seconds
        )  # at most 5% of the time
        is_due = is_epoch_save_due or elapsed >= self.config.runtime.save_every
        stop_signal, is_due_anywhere = backend.all_reduce_max(self.received_signal, is_due)
        is_scheduled = scores is not None or epoch in self.config.runtime.keep
        should_save = self.directory and (stop_signal or is_due_anywhere or is_scheduled)
        if should_save or self.step % 10 == 0:
            self.write_log_record({"lr": lr, **(scores or {})})
        if should_save:
            self.save()
        if stop_signal:
            self.exit_on_signal(stop_signal)

    def finish(self, lda: dict[str, Tensor]) -> Checkpoint:
        self.checkpoint = replace(self.checkpoint, lda=lda, finished=True)
        checkpoint = self.save()
        if stop_signal := backend.all_reduce_max(self.received_signal)[0]:
            self.exit_on_signal(stop_signal)
        return checkpoint

    def write_log_record(self, values: Mapping[str, object]) -> None:
        loss_sum = sum(backend.all_gather(self.loss_sum.item())) / backend.WORLD_SIZE
        loss = loss_sum / (self.step - self.logged_step)
        self.check_finite(math.isfinite(loss), "the loss")
        self.loss_sum.zero_()
        self.logged_step = self.step
        self.bar.set_postfix(loss=f"{loss:.4g}", refresh=False)
        if self.directory and backend.is_main_process():
            with (self.directory / "log.jsonl").open("a") as file:
                print(json.dumps({"step": self.step, "loss": loss, **values}), file=file)

    def save(self) -> Checkpoint:
        start, weights = time.monotonic(), self.model.state_dict()
        self.check_finite(all(weight.isfinite().all() for weight in weights.values()), "a weight")
        checkpoint = replace(self.checkpoint, weights=weights, step=self.step, optimizer={})
        if self.directory and backend.is_main_process():
            if (epoch := self.sampler.get_completed_epoch(self.step)) in self.config.runtime.keep:
                save_checkpoint(checkpoint, self.directory / f"checkpoint-{epoch}.pt")
            state = {} if checkpoint.finished else self.optimizer.state_dict()["state"]
            save_checkpoint(replace(checkpoint, optimizer=state), self.directory / "checkpoint.pt")
        self.saved_at = time.monotonic()
        self.save_seconds = self.saved_at - start
        return checkpoint

    def exit_on_signal(self, number: int) -> None:
        command = "fewshot" if self.config.data.way else self.config.task
        resume = format_command("train", command, "--out", self.config.runtime.out, "--resume")
        logger.info("stopped and saved at step %d; to resume: %s", self.step, resume)
        backend.wait_for_processes()  # torchrun kills the saving process if another exits first
        sys.exit(128 + number)

    def check_finite(self, is_finite: bool, name: str) -> None:
        if not is_finite:
            kept = f". Any checkpoint in {self.directory} is still valid" if self.directory else ""
            raise UserError(f"{name} is not finite at step {self.step}; lower --lr{kept}")


def log_run_start(config: RunConfig, sampler: BatchSampler, directory: Path | None) -> None:
    if not sampler.total_steps:
        logger.info(
            "with size in use only the LDA head is fitted; --steps N fine-tunes the encoder"
        )
        return
    objective = f" with objective {config.train.objective}" if config.task == "pretrain" else ""
    logger.info(
        "%s",
        f"{config.task} {config.model.size} {config.model.model}{objective} on {config.data.data}: "
        f"{sampler.cloud_count:,} clouds of {config.preprocess.points} points, "
        f"{sampler.total_steps:,} steps of {sampler.batch_size}, "
        f"on {sampler.device} in {config.train.precision}, in {directory or 'memory'}",
    )
