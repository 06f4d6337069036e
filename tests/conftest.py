import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import eval as eval_script
import pcpn
import train
from pcpn_mae.datasets import detect_layout, list_dataset, load_dataset
from pcpn_mae.presets import resolve_config

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
PINNED = ROOT / "tests" / "pinned"
MAP_OFFSET = np.array([500_000, 5_400_000, 100])
# Float32 on every processor; bfloat16 has its own tests.
FAST_FLAGS = (
    "--size tiny --points 128 --evaluations 1 --no-figures --device cpu --precision float32".split()
)

settings.register_profile("fast", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("fast")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """A seed, a working directory and a cache for each test."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.exists():
        pytest.skip("needs the real data and reference outputs in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def official_files(shared, tmp_path_factory):
    """Paths of full-size checkpoints in the official layouts."""
    directory = tmp_path_factory.mktemp("official")
    paths = {name: directory / f"{name}.pth" for name in ("pretrain", "classifier", "segmenter")}
    script = shared / "reference" / "make_checkpoint.py"
    jobs = [subprocess.Popen([sys.executable, script, name, path]) for name, path in paths.items()]
    assert not any(job.wait() for job in jobs)
    return paths


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The directory of a two-step pre-training run."""
    directory = tmp_path_factory.mktemp("pretrained")
    flags = "--points 1024 --steps 2 --batch-size 4 --out".split()
    train.main(["pretrain", *FAST_FLAGS, *flags, str(directory)])
    return directory


class CommandRunner:
    """Runs the two scripts in this process, and keeps their JSON results and standard error."""

    def __init__(self, capsys):
        self.capsys = capsys

    def run(self, script, arguments):
        self.capsys.readouterr()
        try:
            script.main([*map(str, arguments), "--json"])
        finally:
            stdout, self.stderr = self.capsys.readouterr()
            self.results = [json.loads(line) for line in stdout.splitlines()]
        return self.results[0] if self.results else None

    def train(self, command, *arguments):
        return self.run(train, [command, *FAST_FLAGS, *arguments])

    def resume(self, command, directory, *arguments):
        return self.run(train, [command, "--out", directory, "--resume", *arguments])

    def eval(self, *arguments):
        return self.run(eval_script, [*arguments, "--device", "cpu"])


@pytest.fixture
def cli(capsys):
    return CommandRunner(capsys)


def exits_with(pattern):
    return pytest.raises(SystemExit, match=pattern)


def load_data(root, command="classify", **flags):
    config = resolve_config(command, {"data": root, "points": 128} | flags, detect_layout(root))
    return load_dataset(config, list_dataset(config))


def load_run_weights(directory):
    return torch.load(Path(directory) / "checkpoint.pt", weights_only=True)["weights"]


def are_equal(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def make_shape(name, count=600, seed=0):
    """A ball, a rod or a plate, z up, in float64."""
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(count, 3))
    axes = {"ball": [1, 1, 1], "rod": [0.1, 0.1, 1], "plate": [1, 1, 0.05]}[name]
    return points / np.linalg.norm(points, axis=1, keepdims=True) * axes * rng.uniform(0.9, 1.1, 3)


def make_street(seed):
    """Sloping ground labelled 2 and poles labelled 6, 12 m by 8 m, at map coordinates."""
    rng = np.random.default_rng(seed)
    ground = rng.random((4000, 3)) * [12, 8, 0.02]
    poles = rng.random((6, 1, 3)) * [12, 8, 0] + rng.random((6, 60, 3)) * [0.1, 0.1, 4]
    points = np.r_[ground, poles.reshape(-1, 3) + [0, 0, 0.3]]
    points[:, 2] += 0.05 * points[:, 0]
    return points + MAP_OFFSET, np.repeat([2, 6], [4000, 360])


def make_room(count, seed):
    """A floor labelled 2 under a ceiling labelled 7, three blocks long, at map coordinates."""
    points = np.random.default_rng(seed).random((count, 3)) * [2.9, 0.9, 1]
    points[:, 2] = 2.5 * (points[:, 2] > 0.5) + points[:, 2] / 50
    return points + MAP_OFFSET, np.where(points[:, 2] > 1, 7, 2)


def save_array(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)


def write_shapes(root, count=5, pattern="{name}/{i}.npy", names=("ball", "rod", "plate"), seed=0):
    """A directory with `count` files of each class."""
    for name in names:
        for i in range(count):
            save_array(Path(root) / pattern.format(name=name, i=i), make_shape(name, seed=seed + i))
    return root


def write_npz_dataset(root, train=24, test=12, wrong_test_labels=False):
    points, labels, _ = pcpn.stacks(torch.arange(train + test), points=128)
    points, labels, classes = points.numpy(), labels.numpy() % 3, list(pcpn.PRIMITIVE_TYPES)
    Path(root).mkdir(exist_ok=True)
    np.savez(f"{root}/train.npz", points=points[:train], labels=labels[:train], classes=classes)
    test_labels = np.roll(labels[train:], int(wrong_test_labels))
    np.savez(f"{root}/test.npz", points=points[train:], labels=test_labels)
    return root
