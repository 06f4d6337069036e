"""The two papers' claims on ModelNet40: one table for each.

    python benchmarks/papers.py MODELNET40 [--only ROW ...] [--columns COLUMN ...] [--jobs N]

A row's name starts with its budget, and `--only BUDGET` selects all of its rows: `tiny` is
--size tiny, `short` is --size base with shortened schedules, and `base` has the paper's schedules.
Each result is saved in --out on completion. A rerun skips those, and prints all saved results.
With --validation, a fifth of the training split replaces the test split: tune only with that.
"""

import argparse
import shlex
from pathlib import Path

from common import format_scores, print_header, print_row, read_scores, run_commands

BUDGETS = ["tiny", "short", "base"]
NOISE_FLAGS = "--objective mae --data pcpn --clouds"
TINY_FLAGS = "--size tiny --steps 3000 --batch-size 32"
PCPN_ROWS = {  # the flags of `pretrain`, or only the size for training from scratch
    "tiny-scratch": "--size tiny",
    "tiny-pcpn-1k": f"{TINY_FLAGS} {NOISE_FLAGS} 1000",
    "tiny-pcpn-10k": f"{TINY_FLAGS} {NOISE_FLAGS} 10000",
    "tiny-modelnet": f"{TINY_FLAGS} --objective mae {{data}}",  # stands in for ShapeNet
    "short-scratch": "--size base",
    "short-pcpn-1k": f"--size base --steps 900 --batch-size 32 {NOISE_FLAGS} 1000",
    "base-scratch": "--size base",
    "base-pcpn-1k": f"--size base {NOISE_FLAGS} 1000",  # 900 steps of 256
}
ABLATION_FLAGS = "--size tiny --steps 600 --batch-size 32 --objective mae {data}"
POINTGAME_ROWS = {  # Table IX
    "tiny-point-mae": ABLATION_FLAGS,
    "tiny-descriptor": f"{ABLATION_FLAGS} --descriptor",
    "tiny-saliency": f"{ABLATION_FLAGS} --saliency",
    "tiny-external-attention": f"{ABLATION_FLAGS} --external-attention",
    "tiny-pointgame": f"{ABLATION_FLAGS} --model pointgame",
}
ROWS = PCPN_ROWS | POINTGAME_ROWS
# Commands by column and budget. `--head linear` gives scratch and pre-trained rows the same recipe.
COLUMNS = {
    "probe": dict.fromkeys(BUDGETS, "probe"),
    "10-shots": {"tiny": "classify --head linear --shots 10 --epochs 40"},
    "5-way-10-shot": {
        "short": "fewshot --way 5 --shots 10 --folds 4",
        "base": "fewshot --way 5 --shots 10",
    },
    "all-labels": {
        "tiny": "classify --head linear --mask-ratio 0.6 --epochs {tiny_epochs}",
        "short": "classify --head linear --mask-ratio 0.6 --epochs 1"
        " --lr 3e-4 --warmup 0.1 --smoothing 0.2 --augment nudge",
        "base": "classify --epochs {base_epochs}",
    },
}


def get_commands(args, row, column):
    """A cell's commands by result path: one for each seed at tiny size, otherwise one."""
    budget, is_scratch = row.split("-")[0], row.endswith("scratch")
    command = COLUMNS[column].get(budget, "").format(**vars(args))
    if not command or (column == "probe" and is_scratch):
        return {}
    weights = shlex.quote(str(args.out / row / "pretrain"))
    if column == "probe":
        return {args.out / row / "probe.json": f"probe {weights} {args.data}"}
    command += f" {args.data} {ROWS[row] if is_scratch else f'--init {weights}'}"
    seeds = args.seeds if budget == "tiny" else args.seeds[:1]
    return {args.out / row / f"{column}-{seed}.json": f"{command} --seed {seed}" for seed in seeds}


def format_cell(paths, column):
    """The mean accuracy over seeds, or over the folds of a few-shot run."""
    if column != "5-way-10-shot":
        return format_scores(read_scores(paths))
    return format_scores([score for folds in read_scores(paths, "folds") for score in folds])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modelnet40")
    parser.add_argument("--only", nargs="*", choices=[*ROWS, *BUDGETS], default=list(ROWS))
    parser.add_argument("--columns", nargs="*", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of fine-tuning")
    parser.add_argument("--tiny-epochs", type=int, default=3, help="with all labels")
    parser.add_argument("--base-epochs", type=int, default=300, help="with all labels")
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="commands to run at a time")
    parser.add_argument("--out", type=Path, default=Path("runs/papers"))
    args = parser.parse_args()
    args.only = [row for row in ROWS if row in args.only or row.split("-")[0] in args.only]
    args.data = f"--data {shlex.quote(args.modelnet40)}" + " --validation 0.2" * args.validation
    args.out /= "validation" if args.validation else "test"

    pretraining = {
        args.out / row / "pretrain.json": "pretrain " + ROWS[row].format(data=args.data)
        for row in args.only
        if not row.endswith("scratch")
    }
    run_commands(pretraining, args.jobs)
    cells = [get_commands(args, row, column) for column in args.columns for row in args.only]
    run_commands({path: command for cell in cells for path, command in cell.items()}, args.jobs)

    for paper, rows in (("PCPN", PCPN_ROWS), ("PointGame", POINTGAME_ROWS)):
        print_header(paper, *COLUMNS)
        for row in rows:
            paths = {column: get_commands(args, row, column) for column in COLUMNS}
            print_row(row, *(format_cell(paths[c], c) if paths[c] else "" for c in COLUMNS))


if __name__ == "__main__":
    main()
