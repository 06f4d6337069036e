"""The files that eval.py writes. None replaces a file of another kind or has the wrong suffix."""

import hashlib
import json
import re
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np

from pcpn_mae.api import Model, Segmentation
from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    UNLABELLED,
    atomic_write,
    expand_to_rows,
    find_unused_path,
    write_las,
    write_ply,
)
from pcpn_mae.plotting import PNG_SOFTWARE

FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".eps", ".ps", ".tif", ".tiff", ".webp")
FEATURE_ARRAYS = {"features", "files", "weights", "preprocessing"}


def resolve_features_path(out: str) -> Path:
    """The output path. An existing file is accepted only if it holds features."""
    if not out:
        return find_unused_path(Path("runs/features.npz"))
    path = check_suffix(out, "embed", (".npz",))
    if path.exists() and not is_features_file(path):
        raise UserError(f"--out {out} exists and is not a features file; choose another name")
    return path


def resolve_backbone_path(out: str) -> Path:
    if not out:
        raise UserError("export needs --out, such as backbone.pt")
    path = check_suffix(out, "export", (".pt", ".pth"))
    if path.exists():
        raise UserError(f"--out {out} exists; choose another name")
    return path


def resolve_figure_path(out: str, figure: str) -> Path:
    """The output path. An existing file is accepted only if it is a PNG that `plot` saved."""
    if not out:
        return find_unused_path(Path(f"runs/{figure}.png"))
    path = check_suffix(out, "plot", FIGURE_SUFFIXES)
    path = path if path.suffix else path.with_suffix(".png")
    marker = f"tEXtSoftware\0{PNG_SOFTWARE}".encode()
    if path.exists() and not (path.suffix.lower() == ".png" and marker in path.read_bytes()):
        raise UserError(f"--out {path} exists; delete it, or choose another name")
    return path


def resolve_labels_directory(out: str) -> Path:
    path = Path(out or "runs")
    has_file_suffix = re.fullmatch(r"\.[A-Za-z][A-Za-z0-9]{1,4}", path.suffix)
    if path.is_file() or (has_file_suffix and not path.is_dir()):
        raise UserError(f"--out {out} must be a directory: predict names the files that it writes")
    return path


def check_suffix(out: str, command: str, suffixes: tuple[str, ...]) -> Path:
    path = Path(out)
    if path.is_dir() or path.suffix.lower() not in (*suffixes, ""):
        raise UserError(f"--out {out}: {command} writes a file ending in {' or '.join(suffixes)}")
    return path


def is_features_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        names = {name.removesuffix(".npy") for name in archive.namelist()}
    return {"features", "files"} <= names <= FEATURE_ARRAYS


def write_features(
    path: Path, rows: list[tuple[str, np.ndarray]], model: Model
) -> dict[str, object]:
    """Features compare only if their `weights` (a SHA-256) and `preprocessing` (JSON) are equal."""
    names, features = zip(*rows, strict=True)
    digest = hashlib.sha256()
    for tensor in model.backbone.state_dict().values():
        digest.update(tensor.numpy(force=True).tobytes())
    preprocessing = asdict(model.config) | {"up": model.config.up or "z"}
    with atomic_write(path) as file:
        np.savez(
            file,
            features=np.stack(features),
            files=np.array(names),
            weights=np.array(digest.hexdigest()),
            preprocessing=np.array(json.dumps(preprocessing)),
        )
    return {"out": str(path), "files": len(names), "width": len(features[0])}


def write_labels(directory: Path, result: Segmentation, classes: list[str]) -> dict[str, object]:
    """Write a coloured PLY, and for LAS or LAZ also a copy of the file. Both get unused names."""
    source = Path(result.name)
    ply_path = find_unused_path(directory / f"{source.stem}-labels.ply")
    write_ply(ply_path, result.scan.points, result.values, result.class_indices)
    summary: dict[str, object] = {"file": str(source), "out": str(ply_path)}
    if source.suffix.lower() in (".las", ".laz"):
        las_path = find_unused_path(ply_path.with_suffix(source.suffix))
        write_las(las_path, source, expand_to_rows(result.values, result.scan, UNLABELLED))
        summary["las"] = str(las_path)
    counts = np.bincount(result.class_indices[result.class_indices >= 0]).tolist()
    return summary | {"points": {classes[i]: count for i, count in enumerate(counts) if count}}
