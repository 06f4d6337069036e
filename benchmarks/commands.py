"""Functions, commands and API methods, timed on small and large inputs.

    OMP_NUM_THREADS=1 python benchmarks/commands.py DATA [--only SECTION ...]

DATA holds kitti_objects and oakland, for the comparison with the random forest. Commands run with
an empty cache, and their CPU times include Python's start-up. Memory is read as Linux reports it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import forest
import numpy as np
import scans
import speed
import torch
from common import ROOT, print_header, print_row
from scipy.spatial import KDTree

import losses
import patches
import pcpn
from models import Config
from pcpn_mae import fit_classifier, fit_segmenter
from pcpn_mae.checkpoint import Checkpoint, save_checkpoint
from pcpn_mae.tasks import build_model

# A child's peak memory starts from its parent's, so commands run under this small process.
LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print([usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024])
"""


def time_function(function, max_repeats=1):
    """The least CPU seconds of up to `max_repeats` calls. A slow function runs once."""
    seconds = []
    while len(seconds) < max_repeats and sum(seconds) < 2:
        start = time.process_time()
        function()
        seconds.append(time.process_time() - start)
    return min(seconds)


def time_command(command):
    """CPU seconds and peak megabytes."""
    script, *arguments = command.split()
    launch = [sys.executable, "-c", LAUNCHER, sys.executable, ROOT / script, *arguments]
    result = subprocess.run(launch, capture_output=True)
    if result.returncode:
        sys.exit(result.stderr.decode())
    return json.loads(result.stdout)


def time_textbook_cloud(workload):
    """The CPU seconds that the textbook form takes for one cloud at base size."""
    form, device = speed.Form("textbook", "float32"), torch.device("cpu")
    step = speed.make_step(workload, form, "base", 32, device, ExitStack())
    return min(time_function(step) for _ in range(3)) / 32


def write_solids(count):
    for i in range(count):
        Path("solids", str(i % 2)).mkdir(parents=True, exist_ok=True)
        np.save(f"solids/{i % 2}/{i}.npy", pcpn.solids(torch.tensor([i]), points=2000)[0])


def make_room(count, seed=0):
    """Rows of x y z label on the walls, floor and ceiling of a room of 6 by 6 by 3 metres."""
    rng = np.random.default_rng(seed)
    points, axis = rng.random((count, 3)), rng.integers(3, size=count)
    points[np.arange(count), axis] = rng.integers(2, size=count)
    return np.c_[points * [6, 6, 3], axis]


def compare_with_baselines(data):
    print_header("CPU seconds", "Ours", "Baseline", "Ours / baseline")

    def print_comparison(name, ours, baseline):
        print_row(name, f"{ours:.1f}", f"{baseline:.1f}", f"{ours / baseline:.2f}")

    os.symlink(data / "kitti_objects", "kitti_objects")
    row = scans.ROWS["kitti"]
    baseline = time_function(
        partial(scans.run_forest, row, *scans.split_files(data, row, 0, False), 0)
    )
    ours = time_command("train.py classify --data kitti_objects --init tiny")[0]
    print_comparison("`classify` on KITTI, against the forest", ours, baseline)

    os.symlink(data / "oakland", "oakland")
    row = scans.ROWS["oakland"]
    train, test = scans.split_files(data, row, 0, False)
    trees = forest.fit_forest(
        scans.compute_forest_features(row, train), scans.get_labels(row, train), 0
    )
    tiles = [np.load(path)[:, :3] for path in (train + test) * 2]
    street = np.concatenate([x - x.min(0) + [200 * i, 0, 0] for i, x in enumerate(tiles)])[: 10**6]
    np.save("street.npy", street)
    baseline = time_function(lambda: trees.predict(forest.compute_point_features(street)))
    time_command("train.py segment --data oakland --block 5 --init tiny --no-figures --out streets")
    ours = time_command("eval.py predict streets street.npy")[0]
    print_comparison(
        f"`predict` on a street of {len(street):,} points, against the forest", ours, baseline
    )

    write_solids(500)
    checkpoint = Checkpoint("backbone", "base", Config(), {"points": 1024})
    save_checkpoint(
        replace(checkpoint, weights=build_model(checkpoint).state_dict()), Path("base.pt")
    )
    ours = time_command("eval.py embed base.pt solids")[0]
    name = "`embed` of 500 files at base size, against the textbook network alone"
    print_comparison(name, ours, 500 * time_textbook_cloud("inference"))
    flags = "--data pcpn --objective mae --steps 40 --batch-size 32 --no-figures"
    name = "`pretrain` for 40 steps of 32 at base size, against the textbook steps alone"
    print_comparison(
        name,
        time_command(f"train.py pretrain {flags}")[0],
        1280 * time_textbook_cloud("pre-training"),
    )


def time_functions(_data):
    def query_kd_trees(x, y):
        a, b = x[0].numpy(), y[0].detach().numpy()
        return KDTree(a).query(b), KDTree(b).query(a)

    functions = {
        "`fps`, 512 centres": lambda x, y: patches.fps(x, 512),
        "`knn`, 32 for every point": lambda x, y: patches.knn(x, x, 32),
        "SciPy's KD-tree, the same": lambda x, y: KDTree(x[0]).query(x[0], 32),
        "`chamfer`, with its gradient": lambda x, y: losses.chamfer(x, y).backward(),
        "SciPy's KD-tree, both ways": query_kd_trees,
        "`normals`": lambda x, y: patches.normals(x),
    }
    pairs = []  # two samples of one solid
    for count in (1000, 10_000, 100_000):
        x, y = pcpn.solids(torch.tensor([1]), points=2 * count).chunk(2, 1)
        pairs.append((x, y.clone().requires_grad_()))
    print_header("CPU milliseconds", "1,000 points", "10,000", "100,000")
    for name, function in functions.items():
        print_row(name, *(f"{1000 * time_function(partial(function, *p), 5):,.1f}" for p in pairs))


def time_commands(_data):
    write_solids(500)
    for name, count in (("room", 300_000), ("2M", 2 * 10**6), ("20M", 20 * 10**6)):
        np.save(f"{name}.npy", make_room(count))
    print_header("Command", "CPU seconds", "Peak MB")
    for command, description in {
        "train.py --help": "",
        "eval.py embed tiny solids/0/0.npy": "one file of 2,000 points",
        "eval.py embed tiny solids": "500 such files",
        "eval.py embed tiny 2M.npy": "one file of 2 million points",
        "eval.py probe tiny --data solids": "",
        "train.py segment --data room.npy --init tiny --steps 60 --out room": "300,000 points",
        "eval.py predict room 2M.npy": "a room of 2 million points",
        "eval.py predict room 20M.npy": "20 million",
    }.items():
        seconds, megabytes = time_command(command)
        print_row(
            f"`{command}`" + f", {description}" * bool(description),
            f"{seconds:.1f}",
            f"{megabytes:,}",
        )


def time_api(_data):
    print_header("CPU seconds", "Small", "Ten times as large")
    rows = {}
    for scale in (1, 10):
        clouds, labels, _ = pcpn.stacks(torch.arange(30 * scale), points=2000)
        room, models = make_room(100_000 * scale), {}

        def fit_objects(clouds=clouds, labels=labels, models=models):
            models["objects"] = fit_classifier(
                clouds, labels % 3, init="tiny", steps=10, pose="upright", use_size=False
            )

        def fit_room(room=room, models=models):
            models["room"] = fit_segmenter(room, init="tiny", block=1, steps=10)

        seconds = {
            "`fit_classifier`, 30 clouds, 10 steps": time_function(fit_objects),
            "`predict`, the same clouds": time_function(partial(models["objects"].predict, clouds)),
            "`preprocess`, the same clouds": time_function(
                partial(models["objects"].preprocess, clouds)
            ),
            "`fit_segmenter`, 100,000 points, 10 steps": time_function(fit_room),
            "`predict`, the same room": time_function(partial(models["room"].predict, room)),
            "`embed_points`, the same room": time_function(
                partial(models["room"].embed_points, room)
            ),
        }
        for name, value in seconds.items():
            rows.setdefault(name, []).append(f"{value:.1f}")
    for name, cells in rows.items():
        print_row(name, *cells)


SECTIONS = {
    "baselines": compare_with_baselines,
    "functions": time_functions,
    "commands": time_commands,
    "api": time_api,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda name: Path(name).absolute())
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    args = parser.parse_args()
    for section in args.only:
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            os.environ["XDG_CACHE_HOME"] = directory
            SECTIONS[section](args.data)


if __name__ == "__main__":
    main()
