"""Directories of a user's files."""

from pathlib import Path

import numpy as np
import pytest
from conftest import load_data, make_shape, make_street, save_array, write_shapes

from pcpn_mae import UserError
from pcpn_mae.datasets import directories


def write_text(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize("pattern", ["{split}/{{name}}/{{i}}.npy", "{{name}}/{split}/é {{i}}.npy"])
def test_splits_above_or_below_classes_among_other_files(pattern):
    write_shapes("set", 3, pattern.format(split="Train"))
    write_shapes("set", 1, pattern.format(split="test"), seed=9)
    for name in "README.txt ball/.DS_Store rod/._0.npy __MACOSX/a.npy notes.txt rod/a.jpg".split():
        write_text(f"set/{name}", "scanned in May\n")
    dataset = load_data("set")
    assert dataset.classes == ["ball", "plate", "rod"]
    assert (len(dataset.train), len(dataset.test)) == (9, 3)


@pytest.mark.parametrize(
    "name, message",
    [
        ("train/0.npy", "CLASS is not train"),
        ("test/rods/0.npy", "'rods' has no training files"),
        ("train/rod/truncated.ply", "truncated.ply"),
        ("train/screw/0.e57", "screw is a class directory with no readable file"),
        ("train/screw/.keep", "screw is a class directory with no readable file"),
    ],
)
def test_invalid_directory_is_rejected(name, message):
    path = Path(write_shapes("set", 2, "train/{name}/{i}.npy"), name)
    write_text(path, "ply\n")
    if path.suffix == ".npy":
        np.save(path, make_shape("rod", seed=9))
    with pytest.raises(UserError, match=message):
        load_data("set")


def test_order_is_case_sensitive_where_path_comparison_is_not(monkeypatch):
    for name in ("a/b.npy", "a/C.npy", "B/a.npy"):
        save_array(f"set/{name}", make_shape("rod"))
    monkeypatch.setattr(Path, "__lt__", lambda a, b: str(a).lower() < str(b).lower())  # Windows
    paths = directories.walk_directory(Path("set")).clouds
    assert [path.as_posix() for path in paths] == ["set/B/a.npy", "set/a/C.npy", "set/a/b.npy"]


def test_run_logs_its_class_counts(cli):
    write_shapes("set", 2, "monday/{name}/{i}.npy")
    write_shapes("set", 1, "tuesday/{name}/{i}.npy", seed=5)
    cli.train("classify", "--data", "set", "--steps", 1, "--no-scan-recipe")
    assert "2 classes, with their training/test clouds: monday 5/1, tuesday 2/1" in cli.stderr


def test_scenes_in_separate_directories_are_split_and_deduplicated():
    for name, seed in {"site 0": 0, "site 1": 1, "site 2": 2, "backup": 0}.items():
        save_array(f"set/{name}/scan.npy", np.column_stack(make_street(seed)))
    dataset = load_data("set", "segment", block=4.0)
    assert dataset.classes == ["2", "6"]
    assert [len({s.group_id for s in split}) for split in (dataset.train, dataset.test)] == [2, 1]
    assert any("1 training clouds are duplicates" in message for message in dataset.messages)
