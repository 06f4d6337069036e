"""The settings of a command. Each is declared once, as a dataclass field with its flag.

A field's default applies when neither a preset (presets.py) nor a flag sets it.
"""

import math
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import Field, asdict, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from data import AUGMENTATIONS, SCANOBJECTNN_FILES
from models import MODELS, SIZES
from pcpn_mae.errors import UserError
from pcpn_mae.objectives import OBJECTIVES

type Settings = dict[str, Any]  # field values by name: a preset, or a command's flags

# Groups of commands that accept a flag
FINETUNE = "classify fewshot segment"
TRAIN = f"pretrain {FINETUNE}"
DATASET = f"{TRAIN} score probe plot"
PREPROCESS = f"{DATASET} embed predict"


class Option(NamedTuple):
    """How a field is set by a flag or a keyword argument."""

    help: str
    commands: list[str]
    choices: Mapping[str, str]  # each value's description, or ""
    low: float  # inclusive
    high: float  # exclusive
    item_type: type | None  # of a tuple


def define_option[T](
    default: T,
    help: str,
    commands: str,
    choices: Iterable[str] = (),
    low: float = 0,
    high: float = math.inf,
    item_type: type | None = None,
) -> T:
    described = choices if isinstance(choices, dict) else dict.fromkeys(choices, "")
    option = Option(help, commands.split(), described, low, high, item_type)
    return field(default=default, metadata={"option": option})


# fmt: off
@dataclass(frozen=True)
class DataConfig:
    """Data set"""

    data: str = define_option(
        "pcpn-mixed", "a directory or file, or generated clouds: pcpn (the paper's noise), "
        "pcpn-solids or pcpn-mixed (our shapes)", DATASET)
    variant: str = define_option(
        "", "the ScanObjectNN or ModelNet variant", DATASET,
        [*SCANOBJECTNN_FILES, "modelnet10", "modelnet40"])
    train_areas: tuple[int, ...] = define_option(
        (), "S3DIS areas to train on (default: all others)", "pretrain segment", item_type=int)
    test_areas: tuple[int, ...] = define_option(
        (5,), "S3DIS areas to test on", "pretrain segment score plot", item_type=int)
    holdout: float = define_option(
        0.2, "fraction to test on if there is no test split; 0 trains on everything",
        f"{TRAIN} probe", high=1)
    validation: float = define_option(
        0.0, "evaluate on this fraction of the training split, not on the test split", DATASET,
        high=1)
    way: int = define_option(0, "classes in each fold", "fewshot", low=2)
    shots: int = define_option(0, "training clouds a class", "classify fewshot", low=1)
    folds: int = define_option(10, "number of folds", "fewshot", low=1)
    ignore: tuple[int, ...] = define_option(
        (), "point labels that mean unlabelled, such as LAS's 0 and 1; predict fills in only those",
        "segment score plot predict", item_type=int)
    clouds: int = define_option(
        0, "size of a fixed generated set (default: an endless stream)", "pretrain", low=1)
    frequency: tuple[float, ...] = define_option(
        (0.5, 2.0), "the noise's frequency, or its range LOW HIGH, for --data pcpn",
        "pretrain score plot", low=1e-3, high=1e3, item_type=float)
    amplitude: tuple[float, ...] = define_option(
        (0.15, 0.6), "the noise's amplitude, or its range LOW HIGH, for --data pcpn",
        "pretrain score plot", low=1e-6, high=1e3, item_type=float)
    octaves: int = define_option(
        2, "the noise's octaves, for --data pcpn", "pretrain score plot", low=1, high=13)
    layout: str = ""  # the key of `data` in LAYOUTS
    fold: int = 0
    legacy_split: bool = False  # the hold-out rules of checkpoint formats 1 and 2


@dataclass(frozen=True)
class PreprocessConfig:
    """Preprocessing"""

    points: int = define_option(1024, "input points a cloud", PREPROCESS, low=32, high=2**14 + 1)
    patches: int = define_option(
        0, "patches a cloud (default: points / 16, or 32 in some tiny recipes)", PREPROCESS, low=3)
    normalise: bool = define_option(True, "scale each cloud into the unit sphere", PREPROCESS)
    up: str = define_option(  # "" if it is unknown, or is the layout's
        "", "the up axis of the input (default: z for your own files, y for train.npz)", PREPROCESS,
        {"y": "", "z": "", "modelnet": "z up and mirrored, as raw ModelNet meshes are"})
    block: float = define_option(
        0.0, "split scenes into blocks of this width, in the files' units; 0 for objects",
        PREPROCESS)
    pose: str = define_option(
        "fixed", "how objects are oriented (default for your own files: cross-validated)",
        PREPROCESS,
        {"fixed": "all aligned", "upright": "rotated about the up axis", "any": "rotated freely"})
    use_size: bool = define_option(
        False, "classify by size too (default for your own files: cross-validated)",
        "classify fewshot")
    keep_strays: bool = define_option(False, "keep an object's outlier points", PREPROCESS)
    attributes: tuple[str, ...] = define_option(
        (), "per-point fields to use, such as intensity or red green blue; or column indices",
        "segment", item_type=str)
    shifted_grids: int = 0  # block grids that label a scene in our recipe; 0 for the papers' blocks
    context_features: bool = False  # describe each point's surroundings beyond its block


@dataclass(frozen=True)
class ModelConfig:
    """Network"""

    model: str = define_option("point-mae", "the architecture", TRAIN, list(MODELS))
    size: str = define_option("base", "base is the papers'; tiny suits a CPU", TRAIN, list(SIZES))
    width: int = define_option(0, "token channels", TRAIN, low=1)
    depth: int = define_option(0, "encoder blocks", TRAIN, low=1)
    heads: int = define_option(0, "attention heads", TRAIN, low=1)
    descriptor: bool = define_option(False, "PointGame's SPFH descriptor", TRAIN)
    saliency: bool = define_option(False, "PointGame's saliency gates", TRAIN)
    external_attention: bool = define_option(False, "PointGame's external attention", TRAIN)
    init: str = define_option(
        "", "initialise the backbone from a checkpoint, a run directory or shipped weights", TRAIN)
    freeze: str = define_option(
        "", "freeze the backbone and train this head", "classify fewshot", ["linear", "mlp"])
    head: str = define_option(
        "token", "the classifier's head", "classify fewshot",
        {"token": "the papers' MLP on a class token", "linear": "one layer, for short runs",
         "multilayer": "one layer on features from several blocks; tiny's default with --init"})
    lda_head: bool = False  # fit an LDA head after training
    scan_segmenter: bool = False  # ScanSegmenter instead of the papers' Segmenter


@dataclass(frozen=True)
class TrainConfig:
    """Training"""

    objective: str = define_option(
        "survey", "the pre-training objective", "pretrain",
        {name: objective.description for name, objective in OBJECTIVES.items()})
    mask_ratio: float = define_option(
        0.6, "fraction of the patches to mask", "pretrain classify fewshot score plot", high=1)
    epochs: int = define_option(0, "passes over the training split", TRAIN, low=1)
    steps: int = define_option(0, "optimizer steps, instead of --epochs", TRAIN, low=1)
    batch_size: int = define_option(0, "clouds a step, over all processes", TRAIN, low=1)
    optimizer: str = define_option(
        "adamw", "the optimizer", TRAIN, {"adamw": "the papers'", "muon": "faster in short runs"})
    lr: float = define_option(0.0, "peak learning rate", TRAIN, high=10)
    warmup: float = define_option(0.0, "fraction of the steps with a rising rate", TRAIN, high=1)
    weight_decay: float = define_option(0.0, "decoupled, on matrices only", TRAIN, high=100)
    clip: float = define_option(0.0, "maximum gradient norm; 0 for no clipping", TRAIN)
    smoothing: float = define_option(0.0, "label smoothing", FINETUNE, high=1)
    class_weights: bool = define_option(False, "weight rare labels more", "segment")
    augment: str = define_option(
        "none", "the augmentation", TRAIN,
        {name: augmentation.description for name, augmentation in AUGMENTATIONS.items()})
    seed: int = define_option(0, "random seed", f"{TRAIN} score plot", high=2**31)
    precision: str = define_option(
        "float32", "of matrix products", f"{TRAIN} score probe embed predict",
        {"auto": "bfloat16 if the hardware supports it", "float32": "", "bfloat16": ""})
    scan_recipe: bool = define_option(
        False, "our recipe for real scans (default: on for your own files)", FINETUNE)
    min_steps: int = 0  # lower bound on a run whose length is in epochs
    backbone_lr_scale: float = 1.0
    queries: int = 0  # points of a cloud that a segmenter labels in a step; 0 for all its inputs
    select_pose: bool = False  # these two are cross-validated in selection.py
    select_size: bool = False


@dataclass(frozen=True)
class RuntimeConfig:  # a resumed run may change these
    """Output and device"""

    out: str = define_option(
        "", "output path (default: under runs/)", f"{TRAIN} embed predict plot export")
    resume: bool = define_option(False, "resume the run in --out", TRAIN)
    keep: tuple[int, ...] = define_option(
        (), "also save a checkpoint after these epochs", TRAIN, low=1, item_type=int)
    save_every: float = define_option(300.0, "maximum seconds between checkpoints", TRAIN)
    evaluations: int = define_option(
        0, "evaluations in a run, including the final one (default: up to 5)", TRAIN, low=1)
    votes: int = define_option(0, "average the logits of N augmented samples", "classify score")
    category: str = define_option("", "the category, for a ShapeNetPart segmenter", "predict")
    figures: bool = define_option(True, "plot figures after training", TRAIN)
    device: str = define_option("auto", "cpu, cuda, mps or auto", f"{PREPROCESS} export")
    compile: bool = define_option(False, "use torch.compile, for long runs on a GPU", TRAIN)
    json: bool = define_option(False, "print each result as a line of JSON", f"{PREPROCESS} export")
# fmt: on


SECTIONS = (DataConfig, PreprocessConfig, ModelConfig, TrainConfig, RuntimeConfig)
FIELDS: dict[str, Field[Any]] = {f.name: f for section in SECTIONS for f in fields(section)}


@dataclass(frozen=True)
class RunConfig:
    task: str  # a key of TASKS, or "backbone"
    data: DataConfig
    preprocess: PreprocessConfig
    model: ModelConfig
    train: TrainConfig
    runtime: RuntimeConfig

    @staticmethod
    def from_settings(settings: Settings) -> "RunConfig":
        if unknown := settings.keys() - FIELDS.keys() - {"task"}:
            raise UserError(f"unknown setting {min(unknown)!r}")
        sections: list[Any] = [
            section(**{f.name: settings[f.name] for f in fields(section) if f.name in settings})
            for section in SECTIONS
        ]
        return RunConfig(settings["task"], *sections)

    def to_settings(self) -> Settings:
        task, *sections = asdict(self).values()
        return {"task": task} | {k: v for section in sections for k, v in section.items()}

    def replace(self, **settings: object) -> "RunConfig":
        return RunConfig.from_settings(self.to_settings() | settings)


def get_options(command: str) -> dict[str, Option]:
    """The options that `command` accepts, by field name."""
    options = {name: f.metadata["option"] for name, f in FIELDS.items() if f.metadata}
    return {name: option for name, option in options.items() if command in option.commands}


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def validate_overrides(overrides: Settings, accepted: Collection[str]) -> Settings:
    """Check the names, types and ranges of keyword arguments, and convert them to plain types."""
    if unknown := overrides.keys() - accepted:
        raise UserError(f"unknown option {min(unknown)!r}; expected one of {', '.join(accepted)}")
    return {name: validate_value(name, value, name) for name, value in overrides.items()}


def validate_value(name: str, value: Any, display_name: str) -> Any:
    """`value` as the type of the field `name`. Errors refer to it as `display_name`."""
    option: Option = FIELDS[name].metadata["option"]

    def validate_scalar(item: Any, expected: type) -> Any:
        if isinstance(item, os.PathLike) or (option.item_type is str and isinstance(item, int)):
            item = str(item)
        accepted_type = {int: Integral, float: Real}.get(expected, expected)
        if not isinstance(item, accepted_type) or isinstance(item, bool) != (expected is bool):
            raise UserError(f"{display_name} must be of type {expected.__name__}, not {item!r}")
        item = expected(item)
        if option.choices and item not in option.choices:
            choices = ", ".join(option.choices)
            raise UserError(f"{display_name} must be one of {choices}, not {item!r}")
        if expected in (int, float) and not option.low <= item < option.high:
            below = f" and below {option.high:g}" if option.high < math.inf else ""
            raise UserError(f"{display_name} must be at least {option.low:g}{below}, not {item}")
        return item

    if option.item_type is None:
        return validate_scalar(value, type(FIELDS[name].default))
    items = value if isinstance(value, list | tuple | range) else [value]
    return tuple(validate_scalar(item, option.item_type) for item in items)


def reject_flags(overrides: Settings, names: Iterable[str], reason: str) -> None:
    """Raise if a flag in `names` was given, since it would have no effect."""
    for name in names:
        if name in overrides:
            raise UserError(f"{format_flag(name)} does not apply {reason}; remove it")
