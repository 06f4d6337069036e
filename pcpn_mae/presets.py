"""The training recipes, and the pure functions that resolve them with a command's flags."""

from dataclasses import asdict, fields
from pathlib import Path

from models import MODELS, SIZES, Config
from pcpn_mae.checkpoint import Checkpoint
from pcpn_mae.config import (
    FIELDS,
    PreprocessConfig,
    RunConfig,
    RuntimeConfig,
    Settings,
    format_flag,
    reject_flags,
)
from pcpn_mae.datasets.layouts import LAYOUTS
from pcpn_mae.errors import UserError
from pcpn_mae.objectives import OBJECTIVES

# The papers' recipes, which are Point-MAE's
PAPERS: Settings = dict(
    epochs=300, warmup=10 / 300, weight_decay=0.05, clip=10.0, augment="stretch", mask_ratio=0.0,
    precision="auto",
)  # fmt: skip
CLASSIFY: Settings = dict(PAPERS, task="classify", batch_size=32, lr=5e-4)
COMMANDS: dict[str, Settings] = {
    "pretrain": dict(PAPERS, task="pretrain", batch_size=128, lr=1e-3, clip=0.0, mask_ratio=0.6),
    "classify": CLASSIFY,
    "fewshot": dict(CLASSIFY, way=5, shots=10, epochs=150, warmup=10 / 150, evaluations=1),
    "segment": dict(PAPERS, task="segment", batch_size=16, lr=2e-4, augment="scale"),
}
S3DIS: Settings = dict(batch_size=32, epochs=30, warmup=10 / 30, class_weights=True)
NOISE: Settings = dict(frequency=(0.25, 1.0), amplitude=(0.5, 2.0), octaves=2)  # not in the paper
BY_LAYOUT: dict[tuple[str, str], Settings] = {
    ("pretrain", "pcpn"): dict(NOISE, batch_size=256),
    ("segment", "s3dis_blocks"): S3DIS,
    ("segment", "s3dis_rooms"): S3DIS,
    ("segment", "user_directory"): dict(points=2048),
}

# Our recipes for the tiny size, short enough for a CPU
TINY_CLASSIFY: Settings = dict(
    head="linear", warmup=0.05, smoothing=0.2, augment="nudge", mask_ratio=0.4
)
TINY: dict[str, Settings] = {
    "pretrain": dict(steps=3000, batch_size=64, warmup=0.05),
    "classify": dict(TINY_CLASSIFY, epochs=12, min_steps=500, lr=1e-3),
    "fewshot": dict(TINY_CLASSIFY, steps=150, lr=5e-4),  # also for `classify --shots`
    "segment": dict(steps=500, batch_size=8, lr=1e-3, warmup=0.05),
}
TINY_MULTILAYER: dict[str, Settings] = {  # overrides of TINY for --head multilayer
    "classify": dict(optimizer="muon", batch_size=64, mask_ratio=0.6, epochs=16, min_steps=300),
    "fewshot": dict(lr=1e-3, backbone_lr_scale=0.2, mask_ratio=0.7),
}
TINY_BY_OBJECTIVE: dict[str, Settings] = {"survey": dict(lr=3e-3, steps=4000, batch_size=80)}

# Our recipes for real scans
POINT_LABELS: Settings = dict(points=1024, scan_segmenter=True, queries=128, class_weights=True)
SCANS: dict[str, Settings] = {
    "objects": dict(lda_head=True, select_pose=True, select_size=True),
    "parts": dict(POINT_LABELS, select_pose=True),
    "scenes": dict(POINT_LABELS, shifted_grids=2, context_features=True, augment="spin", epochs=30),
}
TINY_SCANS: dict[str, Settings] = {
    "objects": dict(steps=0, epochs=6, min_steps=400, lr=1e-3, mask_ratio=0.7),
    "parts": dict(steps=400, lr=3e-3, augment="nudge"),
    "scenes": dict(steps=600, lr=3e-3, patches=32),
}
FINE_TUNING_FLAGS = {"steps", "epochs", "lr", "keep"}

FIRST_RUN = "pretrain --data pcpn --objective mae --size tiny --steps 400 --batch-size 16"

# The fields of models.Config that have a flag. `patches` is preprocessing: no weight depends on it.
ARCHITECTURE_FLAGS = [f.name for f in fields(Config) if f.name in FIELDS and f.name != "patches"]
EXCLUSIVE_FLAGS = [("epochs", "steps"), ("head", "freeze"), ("use_size", "freeze")]
RESET_ON_RESUME: Settings = {"device": "auto", "json": False}
# Evaluation takes these from the checkpoint.
STORED_SETTINGS = [field.name for field in fields(PreprocessConfig)]
STORED_SETTINGS += ["legacy_split"]
STORED_SETTINGS += "variant test_areas holdout ignore frequency amplitude octaves seed".split()


def resolve_config(
    command: str, overrides: Settings, layout: str, init: Checkpoint | None = None
) -> RunConfig:
    """The config of a new run. `overrides` are its flags, and `init` is what --init names."""
    check_layout_flags(overrides, layout)
    if "freeze" in overrides and not init:
        raise UserError("--freeze needs --init, a pre-trained backbone")
    settings = COMMANDS[command] | LAYOUTS[layout].defaults | BY_LAYOUT.get((command, layout), {})
    settings |= {"layout": layout} | resolve_model_settings(overrides, init)
    if init and init.settings.get("up") and is_training_data(init, overrides, layout):
        settings["up"] = init.settings["up"]
    is_tiny = settings["size"] == "tiny"
    recipe_name = "fewshot" if "shots" in overrides else command
    if is_tiny:
        settings |= TINY[recipe_name]
    if command == "pretrain":
        objective = overrides.get("objective", FIELDS["objective"].default)
        settings |= OBJECTIVES[objective].defaults
        settings |= TINY_BY_OBJECTIVE.get(objective, {}) if is_tiny else {}
    elif overrides.get("scan_recipe", LAYOUTS[layout].is_user_data):
        settings |= get_scan_recipe(apply_overrides(settings, overrides), overrides)
    elif is_tiny and command != "segment":
        settings |= get_tiny_head_recipe(recipe_name, overrides, is_pretrained=init is not None)
    config = apply_overrides(settings, overrides)
    if config.preprocess.attributes and not config.model.scan_segmenter:
        raise UserError("--attributes needs the recipe for real scans; remove --no-scan-recipe")
    return config


def get_tiny_head_recipe(recipe_name: str, overrides: Settings, is_pretrained: bool) -> Settings:
    """Settings for --head multilayer, the default when fine-tuning --init; {} for other heads."""
    default_head = "multilayer" if is_pretrained and "freeze" not in overrides else "linear"
    if overrides.get("head", default_head) != "multilayer":
        return {}
    recipe = {"head": "multilayer"} | TINY_MULTILAYER[recipe_name]
    return recipe if is_pretrained else recipe | {"backbone_lr_scale": 1.0}


def get_scan_recipe(config: RunConfig, overrides: Settings) -> Settings:
    model, preprocess = config.model, config.preprocess
    if config.task == "segment":
        name = "scenes" if preprocess.block else "parts"
        tiny = TINY_SCANS[name] | {"backbone_lr_scale": 0.1 if model.init else 0.5}
        recipe = {"scan_recipe": True} | SCANS[name] | (tiny if model.size == "tiny" else {})
        if not LAYOUTS[config.data.layout].is_user_data:  # a benchmark's blocks have no context
            recipe["context_features"] = False
        return recipe
    recipe = {"scan_recipe": True} | SCANS["objects"]
    recipe |= TINY_SCANS["objects"] if model.size == "tiny" else {}
    if preprocess.pose != "fixed":
        recipe["augment"] = "tumble" if preprocess.pose == "any" else "tilt"
    if model.freeze:
        recipe |= dict(lda_head=False, select_size=False)
    elif preprocess.use_size and model.init and not overrides.keys() & FINE_TUNING_FLAGS:
        # A fine-tuned encoder separates its training files so well that LDA would ignore size.
        recipe |= dict(steps=0, epochs=0, min_steps=0)
        if model.size == "tiny":  # twice as fast, at nearly the same validation accuracy
            recipe["patches"] = preprocess.patches // 2
    return recipe


def resolve_model_settings(overrides: Settings, init: Checkpoint | None) -> Settings:
    """The model, size and architecture flags. With `init`, the flags must agree with it."""
    if init is None:
        names = {name: overrides.get(name, FIELDS[name].default) for name in ("model", "size")}
        architecture = asdict(SIZES[names["size"]]) | MODELS[names["model"]]
        return names | {name: architecture[name] for name in ARCHITECTURE_FLAGS}
    actual = asdict(init.architecture) | {"size": init.size}
    expected: Settings = {}
    if "model" in overrides:  # every field that distinguishes the models
        model = asdict(SIZES[init.size]) | MODELS[overrides["model"]]
        expected = {name: model[name] for entry in MODELS.values() for name in entry}
    expected |= {name: overrides[name] for name in overrides.keys() & {"size", *ARCHITECTURE_FLAGS}}
    for name, value in expected.items():
        if value != actual[name]:
            difference = f"its {name} is {actual[name]}, not {value}"
            raise UserError(f"{init.path} is another model or size: {difference}")
    matches = [name for name, entry in MODELS.items() if entry.items() <= actual.items()]
    return {"model": matches[-1]} | {name: actual[name] for name in ("size", *ARCHITECTURE_FLAGS)}


def resolve_architecture(config: RunConfig, init: Checkpoint | None) -> Config:
    model = config.model
    base = asdict(init.architecture) if init else asdict(SIZES[model.size]) | MODELS[model.model]
    flags: Settings = {name: getattr(model, name) for name in ARCHITECTURE_FLAGS}
    flags["patches"] = config.preprocess.patches
    try:
        return Config(**base | flags)
    except ValueError as error:
        raise UserError(str(error)) from None


def resolve_resumed_config(stored: RunConfig, overrides: Settings, layout: str) -> RunConfig:
    """Flags may repeat the stored settings, and may change only precision and RuntimeConfig."""
    settings = stored.to_settings()
    changeable = {field.name for field in fields(RuntimeConfig)} | {"precision"}
    for name, value in normalise_overrides(overrides, layout).items():
        if name not in changeable and value != settings[name]:
            difference = f"{format_flag(name)} {settings[name]!r}, not {value!r}"
            raise UserError(f"the run in {overrides['out']} began with {difference}; remove it")
    runtime = {name: overrides[name] for name in overrides.keys() & changeable}
    return stored.replace(**{"layout": layout} | RESET_ON_RESUME | runtime)


def resolve_eval_config(checkpoint: Checkpoint, overrides: Settings, layout: str = "") -> RunConfig:
    """Flags override the checkpoint's settings, which override the defaults of `layout`."""
    stored = {k: v for k, v in checkpoint.settings.items() if k in STORED_SETTINGS and v != ""}
    settings: Settings = {"task": checkpoint.task, "layout": layout}
    if checkpoint.head in OBJECTIVES:
        stored["objective"] = checkpoint.head
        stored |= {k: v for k, v in checkpoint.settings.items() if k == "mask_ratio"}
    if layout:
        check_layout_flags(overrides, layout)
        settings |= LAYOUTS[layout].defaults
        stored |= NOISE if checkpoint.settings.get("data") != "pcpn" else {}
        if not LAYOUTS[layout].is_user_data and checkpoint.settings.get("layout") != layout:
            stored.pop("up", None)
    return apply_overrides(settings | stored, overrides)


def apply_overrides(settings: Settings, overrides: Settings) -> RunConfig:
    """Apply the flags, and what they imply for other settings."""
    for first, second in EXCLUSIVE_FLAGS:
        if overrides.get(first) and overrides.get(second):
            raise UserError(f"give {format_flag(first)} or {format_flag(second)}, not both")
    implied: Settings = {}
    if "epochs" in overrides:
        implied |= dict(steps=0, min_steps=0)
    if "points" in overrides:
        implied |= dict(patches=0)
    if overrides.get("block"):
        implied |= dict(normalise=False, select_pose=False, select_size=False)
    if "pose" in overrides:
        implied |= dict(select_pose=False)
    if "use_size" in overrides:
        implied |= dict(select_size=False) | (dict(lda_head=True) if overrides["use_size"] else {})
    overrides = normalise_overrides(overrides, settings["layout"])
    config = RunConfig.from_settings(settings | implied | overrides)

    points = config.preprocess.points
    patches = config.preprocess.patches or max(3, points // 16)
    if patches > points:
        raise UserError(f"--patches {patches} exceeds --points {points}")
    check_scene_options(config.preprocess)
    if config.preprocess.block and overrides.get("keep_strays"):
        raise UserError("--keep-strays is for objects, and --block is for scenes")
    ratio = config.train.mask_ratio
    if config.task == "pretrain" and config.data.layout and int(ratio * patches) == 0:
        raise UserError(f"--mask-ratio {ratio} masks 0 of {patches} patches; try 0.6")
    return config.replace(patches=patches)


def check_scene_options(config: PreprocessConfig) -> None:
    if config.block and config.pose != "fixed":
        raise UserError(f"--pose {config.pose} is for objects, and --block is for scenes")


def normalise_overrides(overrides: Settings, layout: str) -> Settings:
    """Flags in the form that a config stores."""
    overrides = dict(overrides)
    if layout == "modelnet_meshes" and overrides.get("up") == "z":
        overrides["up"] = "modelnet"  # z up too, and mirrored like the prepared files
    for name in overrides.keys() & {"frequency", "amplitude"}:
        values = overrides[name]
        if not 1 <= len(values) <= 2 or values[0] > values[-1]:
            raise UserError(f"--{name} takes one value or LOW HIGH, not {list(values)}")
        overrides[name] = (values[0], values[-1])
    return overrides


def check_layout_flags(overrides: Settings, layout: str) -> None:
    """Reject the flags that only other layouts use, unless the value is this one's default."""
    entry = LAYOUTS[layout]
    unused = [name for other in LAYOUTS.values() for name in other.flags if name not in entry.flags]
    defaults = {"up": entry.up, "block": 0.0, "keep_strays": True, "holdout": 0.0} | entry.defaults
    changed = {name: value for name, value in overrides.items() if value != defaults.get(name)}
    reject_flags(changed, unused, f"to {entry.description}")


def is_training_data(checkpoint: Checkpoint, overrides: Settings, layout: str) -> bool:
    """Whether --data is the checkpoint's training data, or a directory above or below it."""
    if checkpoint.settings.get("layout") != layout or "data" not in overrides:
        return False
    stored, current = Path(checkpoint.config.data.data), Path(overrides["data"])
    return stored.is_relative_to(current) or current.is_relative_to(stored)
