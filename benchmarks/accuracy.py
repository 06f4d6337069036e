"""The shipped weights on ModelNet40: accuracy, and the CPU time that it takes.

    OMP_NUM_THREADS=1 python benchmarks/accuracy.py MODELNET40 [--weights NAME ...] [--jobs N]

Each result is saved in --out on completion. A rerun skips those, and prints all saved results.
With --validation, a fifth of the training split replaces the test split: tune only with that.
"""

import argparse
import shlex
import statistics
from pathlib import Path

from common import ROOT, format_scores, print_header, print_row, read_scores, run_commands

ROWS = {
    "probe": "probe {weights}",
    "10-shots": "classify --init {weights} --shots 10 --epochs 40",
    "short": "classify --init {weights} --epochs 5",
    "default": "classify --init {weights}",
}


def get_commands(args, weights, row):
    """A cell's commands by result path."""
    directory = args.out / ("validation" if args.validation else "test") / Path(weights).stem
    command = ROWS[row].format(weights=shlex.quote(weights))
    command += f" --data {shlex.quote(args.modelnet40)}" + " --validation 0.2" * args.validation
    if row == "probe":
        return {directory / "probe.json": command}
    return {directory / f"{row}-{seed}.json": f"{command} --seed {seed}" for seed in args.seeds}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modelnet40")
    shipped = sorted(path.stem for path in ROOT.glob("weights/*.pt"))
    parser.add_argument("--weights", nargs="+", default=shipped)
    parser.add_argument("--only", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="commands to run at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    args = parser.parse_args()

    cells = [get_commands(args, weights, row) for row in args.only for weights in args.weights]
    run_commands({path: command for cell in cells for path, command in cell.items()}, args.jobs)
    print_header("Command", "Accuracy", "Seeds", "CPU minutes")
    for weights in args.weights:
        for row, command in ROWS.items():
            paths = get_commands(args, weights, row)
            if seconds := read_scores(paths, "cpu_seconds"):
                accuracy, minutes = format_scores(read_scores(paths)), statistics.mean(seconds) / 60
                print_row(
                    f"`{command.format(weights=weights)}`", accuracy, len(seconds), f"{minutes:.1f}"
                )


if __name__ == "__main__":
    main()
