"""Saving and loading checkpoints, which are plain dicts and tensors on disk (see docs/runs.md)."""

import pickle
import re
import zipfile
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from models import Config
from pcpn_mae.config import RunConfig, Settings
from pcpn_mae.errors import UserError, wrap_read_errors
from pcpn_mae.io import atomic_write
from pcpn_mae.migrations import convert_official, migrate_to_format_3

FORMAT = 3
PACKAGE_ROOT = Path(__file__).resolve().parent
IS_INSTALLED = (PACKAGE_ROOT / "models.py").exists()  # a wheel has the top-level files inside
PROJECT_ROOT = PACKAGE_ROOT if IS_INSTALLED else PACKAGE_ROOT.parent
PRE_ZIP_MAGIC = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)  # of torch <= 1.5


@dataclass(frozen=True)
class Checkpoint:
    task: str  # a key of TASKS, or "backbone"
    size: str
    architecture: Config
    settings: Settings  # of its RunConfig; empty for an official file
    weights: dict[str, Tensor] = field(default_factory=dict)
    head: str = ""  # the objective, the classifier's head, or "scan" for a ScanSegmenter
    classes: list[str] = field(default_factory=list)
    categories: dict[str, int] = field(default_factory=dict)  # each one's part count
    lda: dict[str, Tensor] = field(default_factory=dict)  # an LDAHead's state dict
    scene_scale: float = 0.0  # of the training scenes
    attribute_scales: list[float] = field(default_factory=list)  # in the training files
    fingerprints: Tensor | None = None  # of the training clouds
    init_fingerprints: Tensor | None = None  # of clouds whose labels its --init was trained on
    data_digest: str = ""  # of the training split; "" if unknown
    split_digest: str = ""  # of the file list that a test split was held out from, if any
    step: int | None = None  # completed steps; None if it is not from a run
    finished: bool = True
    is_replaceable: bool = False  # `Model.save` wrote it, and may replace it
    optimizer: dict[int, dict[str, Tensor]] = field(default_factory=dict)  # until it is finished
    path: str = ""  # where it was loaded from; not stored

    @property
    def is_official(self) -> bool:
        return not self.settings

    @property
    def config(self) -> RunConfig:
        return RunConfig.from_settings(self.settings | {"task": self.task})


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    content = vars(checkpoint) | {"format": FORMAT, "architecture": asdict(checkpoint.architecture)}
    content["weights"] = {key: value.cpu() for key, value in checkpoint.weights.items()}
    content["optimizer"] = {
        index: {key: value.cpu() for key, value in state.items()}
        for index, state in checkpoint.optimizer.items()
    }
    del content["path"]
    with atomic_write(path) as file:
        torch.save(content, file)


def load_checkpoint(name: str | Path) -> Checkpoint:
    """Load a file (ours or official), a run directory's checkpoint, or shipped weights by name."""
    path = Path(name).expanduser()
    shipped_name = re.fullmatch(r"weights/([\w-]+)\.pt|([\w-]+)", path.as_posix())
    if shipped_name and not path.exists():
        shipped = get_shipped_path(shipped_name[1] or shipped_name[2])
        path = shipped if shipped.exists() else path
    if path.is_dir():
        path = path / "checkpoint.pt"
    with wrap_read_errors(path, "corrupt, or not a checkpoint"):
        content = read_torch_file(path)
        version = content.pop("format", None)
        if weights := content.get("base_model") or content.get("model_state_dict"):
            content = convert_official(weights)
        elif version in (1, 2):
            content = migrate_to_format_3(content, version)
        elif version != FORMAT:
            found = f"its format is {version}" if version else f"its keys are {list(content)[:4]}"
            raise UserError(f"not an official checkpoint or one of format 1 to {FORMAT}; {found}")
        if unknown := content.keys() - {field.name for field in fields(Checkpoint)}:
            raise UserError(f"has the unknown key {min(unknown)!r}")
        content |= {"architecture": Config(**content["architecture"]), "path": str(path)}
        checkpoint = Checkpoint(**content)
        _ = checkpoint.config  # raises on an unknown setting
    return checkpoint


def get_shipped_path(name: str) -> Path:
    return PROJECT_ROOT / "weights" / f"{name}.pt"


def read_torch_file(path: Path) -> dict[str, Any]:
    if zipfile.is_zipfile(path) and not verify_checksums(path):
        raise UserError("corrupt: a checksum does not match")
    with path.open("rb") as file:
        if file.read(len(PRE_ZIP_MAGIC)) == PRE_ZIP_MAGIC:  # torch 2.16 has no safe reader for it
            fix = "if you trust it, torch.load it with weights_only=False and torch.save it again"
            raise UserError(f"is in the format of torch 1.5 and earlier; {fix}")
    # The official segmenter's scores are NumPy scalars, pickled under NumPy 1's name or NumPy 2's.
    scalar = np.float64(0).__reduce__()[0]
    numpy_1_scalar = (scalar, "numpy.core.multiarray.scalar")
    allowed: list[Any] = [scalar, numpy_1_scalar, np.dtype, np.dtypes.Float64DType]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise UserError(f"contains pickled code ({code[1]}), which is never run") from None
        raise UserError("corrupt, or not a checkpoint") from None


def verify_checksums(path: Path) -> bool:
    """Check the CRCs of a zip archive from `torch.save`, which `torch.load` does not."""
    with zipfile.ZipFile(path) as archive:
        return archive.testzip() is None


def load_weights(module: nn.Module, checkpoint: Checkpoint, prefix: str = "") -> None:
    """Strictly load the weights whose names start with `prefix`."""
    expected = module.state_dict(prefix=prefix)
    weights = {key: value for key, value in checkpoint.weights.items() if key.startswith(prefix)}
    errors = [f"{key} is missing" for key in expected if key not in weights]
    for key, value in weights.items():
        if key not in expected:
            errors.append(f"{key} is unknown")
        elif value.shape != expected[key].shape:
            errors.append(f"{key} has shape {list(value.shape)}, not {list(expected[key].shape)}")
        elif not value.isfinite().all():
            errors.append(f"{key} is not finite")
    if errors:
        others = f" (and {len(errors) - 1} more errors)" if len(errors) > 1 else ""
        raise UserError(f"{checkpoint.path}: {errors[0]}{others}")
    module.load_state_dict({key.removeprefix(prefix): value for key, value in weights.items()})


def extract_backbone(checkpoint: Checkpoint) -> Checkpoint:
    weights = {k: v for k, v in checkpoint.weights.items() if k.startswith("backbone.")}
    backbone = Checkpoint("backbone", checkpoint.size, checkpoint.architecture, checkpoint.settings)
    if checkpoint.task != "pretrain":  # its weights have seen those clouds' labels
        names = ("fingerprints", "init_fingerprints", "data_digest")
        backbone = replace(backbone, **{name: getattr(checkpoint, name) for name in names})
    return replace(backbone, weights=weights)
