"""Preprocessed splits, stored in the user's cache directory and memory-mapped from there."""

import hashlib
import inspect
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

import data
import patches
import pcpn
from pcpn_mae.checkpoint import PACKAGE_ROOT, verify_checksums
from pcpn_mae.errors import UserError
from pcpn_mae.io import atomic_write
from pcpn_mae.preprocessing import Sample
from pcpn_mae.scan_segmenter import compute_shape_features

logger = logging.getLogger(__name__)


def compute_digest(value: object) -> str:
    """A short hash of the value's repr, the same in every process."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def load_cached(
    key: object, version: object, paths: list[Path], build: Callable[[], list[Sample]]
) -> list[Sample]:
    """`build()`, or its stored result. `key` and the first of `paths` identify an entry.

    It is rebuilt if it is corrupt, or if `version`, `paths` or the preprocessing code changed.
    """
    signature = compute_digest(
        [version, [get_file_signature(path) for path in paths], get_code_signature()]
    )
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pcpn-mae"
    path = directory / f"{compute_digest([key, str(paths[0].absolute())])}.pt"
    with suppress(Exception):  # absent, or corrupt in any way
        stored = torch.load(path, mmap=True, weights_only=True)
        if stored["signature"] == signature and verify_checksums(path):
            return unpack_samples(stored["columns"])
    stored = None  # unmaps the file, which Windows could not replace otherwise
    samples = build()
    try:
        with atomic_write(path) as file:
            torch.save({"signature": signature, "columns": pack_samples(samples)}, file)
    except (UserError, OSError) as error:
        logger.info("not cached: %s", error)
    return samples


def get_file_signature(path: Path) -> object:
    if path.is_dir():
        return [get_file_signature(child) for child in sorted(path.iterdir())]
    if path.name == "coord.npy":  # its labels and attributes are in sibling files
        return [(p.name, p.stat().st_ctime_ns) for p in sorted(path.parent.glob("*.npy"))]
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def get_code_signature() -> list[object]:
    """The code that preprocessing runs. An edit to a network or a loss leaves it unchanged."""
    packages = [PACKAGE_ROOT / name for name in ("io", "preprocessing", "datasets")]
    readers = [value for name, value in vars(data).items() if name.startswith("read_")]
    functions: list[Any] = [patches.fps, pcpn.normalise_points, *readers]
    functions += [compute_shape_features, patches.compute_local_pca, patches.eigh_3x3]
    sources = map(inspect.getsource, functions)
    return [*sources, *(path.read_bytes() for p in packages for path in sorted(p.rglob("*.py")))]


def pack_samples(samples: list[Sample]) -> dict[str, Any]:
    """A column for each field. Arrays are concatenated, because many small tensors load slowly."""
    columns: dict[str, Any] = {}
    for name in (field.name for field in fields(Sample)):
        values = [getattr(sample, name) for sample in samples]
        if isinstance(values[0], np.ndarray):
            columns[name] = torch.from_numpy(np.concatenate(values)), list(map(len, values))
        else:
            columns[name] = values
    return columns


def unpack_samples(columns: dict[str, Any]) -> list[Sample]:
    values = [
        np.split(column[0].numpy(), np.cumsum(column[1])[:-1]) if type(column) is tuple else column
        for column in columns.values()
    ]
    return [Sample(*row) for row in zip(*values, strict=True)]
