"""What the benchmarks share. Importing it puts the project on the path."""

import contextlib
import io
import json
import math
import multiprocessing
import shlex
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import eval as eval_script
import train
from pcpn_mae.run_directory import write_json


def run_command(command, result_path):
    """Run a command of train.py or eval.py unless `result_path` exists, and save its result there.

    A training run's directory is `result_path` without its suffix, and is resumed if it exists.
    """
    if result_path.exists():
        return
    is_resumed = result_path.with_suffix("").exists()
    arguments, script = [*shlex.split(command), "--json"], eval_script
    if arguments[0] not in eval_script.COMMANDS:
        arguments += ["--out", str(result_path.with_suffix("")), "--resume", "--no-figures"]
        arguments, script = [*arguments, "--evaluations", "1"], train
    print(shlex.join(arguments), file=sys.stderr, flush=True)
    start = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        script.main(arguments)
    scores = {k: v for k, v in json.loads(stdout.getvalue()).items() if not isinstance(v, dict)}
    seconds = math.nan if is_resumed else time.process_time() - start
    write_json(scores | {"cpu_seconds": seconds}, result_path)


def run_commands(commands, job_count):
    """`commands` maps result paths to commands. A failed one is reported, and the rest continue."""
    with ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn")) as pool:
        futures = {
            path: pool.submit(run_command, command, path) for path, command in commands.items()
        }
        for path, future in futures.items():
            if error := future.exception():
                print(f"{path} failed: {error!r}", file=sys.stderr)


def read_scores(paths, key="accuracy"):
    return [json.loads(path.read_text())[key] for path in paths if path.exists()]


def format_scores(scores):
    """The mean, and the standard deviation if there are several."""
    if not scores:
        return "not run"
    deviation = f" ± {statistics.stdev(scores):.1f}" if len(scores) > 1 else ""
    return f"{statistics.mean(scores):.1f}{deviation}"


def print_header(*titles):
    print("\n|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)
