"""Conversion of official Point-MAE files and of our formats 1 and 2 to the current format."""

import re
from typing import Any

import torch
from torch import Tensor

from data import MODELNET40, PART_NAMES, PARTS, SCANOBJECTNN

type Renames = list[tuple[str, str]]  # (pattern, replacement), all applied in order

OFFICIAL_WEIGHTS: Renames = [
    (r"^module\.", ""),
    (r"^MAE_encoder\.", ""),
    (r"^encoder\.first_conv\.", "backbone.tokenizer.point_mlp."),
    (r"^encoder\.second_conv\.", "backbone.tokenizer.token_mlp."),
    (r"^pos_embed\.", "backbone.position."),
    (r"^blocks\.blocks\.", "backbone.encoder.blocks."),
    (r"^norm\.", "backbone.encoder.norm."),
    (r"\.mlp\.fc1\.", ".mlp.0."),
    (r"\.mlp\.fc2\.", ".mlp.2."),
    (r"^decoder_pos_embed\.", "position."),
    (r"^MAE_decoder\.", "decoder."),
    (r"^(increase_dim\.0|cls_head_finetune)\.", "head."),
    (r"^label_conv\.", "category."),
    (r"^propagation_0\.mlp_convs\.0\.", "propagation_fc1."),
    (r"^propagation_0\.mlp_bns\.0\.", "propagation_norm1."),
    (r"^propagation_0\.mlp_convs\.1\.", "propagation_fc2."),
    (r"^propagation_0\.mlp_bns\.1\.", "propagation_norm2."),
    (r"^convs1\.", "combine_fc."),
    (r"^bns1\.", "combine_norm."),
    (r"^convs2\.", "head.1."),
    (r"^bns2\.", "head.2."),
    (r"^convs3\.", "head.4."),
]
FORMAT_2_WEIGHTS: Renames = [
    (r"tokenizer\.lift\.", "tokenizer.point_mlp.0."),
    (r"tokenizer\.lift_norm\.", "tokenizer.point_mlp.1."),
    (r"tokenizer\.embed\.", "tokenizer.point_mlp.3."),
    (r"tokenizer\.describe\.", "tokenizer.descriptor_mlp."),
    (r"tokenizer\.join\.", "tokenizer.token_mlp.0."),
    (r"tokenizer\.join_norm\.", "tokenizer.token_mlp.1."),
    (r"tokenizer\.out\.", "tokenizer.token_mlp.3."),
    (r"^spread\.", "propagation_fc1."),
    (r"^spread_norm\.", "propagation_norm1."),
    (r"^local\.", "propagation_fc2."),
    (r"^local_norm\.", "propagation_norm2."),
    (r"^join\.", "combine_fc."),
    (r"^join_norm\.", "combine_norm."),
    (r"^detail\.", "geometry_mlp."),
    (r"^grids\.", "local_occupancy_head."),
    (r"^rings\.", "cylindrical_head."),
    (r"^outline\.", "global_occupancy_head."),
    (r"^spin_images\.", "spin_image_head."),
    (r"^spreads\.", "moment_head."),
]
FORMAT_2_KEYS = {"config": "architecture", "drawn_from": "split_digest", "discriminant": "lda"}
FORMAT_2_SETTINGS = {
    "discriminant": "lda_head",
    "detail": "scan_segmenter",
    "backbone_lr": "backbone_lr_scale",
    "choose_pose": "select_pose",
    "choose_size": "select_size",
}
FORMAT_2_LDA = {
    "deviation": "std",
    "centres": "class_means",
    "usual": "principal_directions",
    "sizes": "class_sizes",
    "size_spread": "size_std",
    "limits": "thresholds",
}


def rename_weights(
    weights: dict[str, Tensor], renames: Renames = FORMAT_2_WEIGHTS
) -> dict[str, Tensor]:
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in renames:
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    return renamed


def rename_keys[Value](values: dict[str, Value], names: dict[str, str]) -> dict[str, Value]:
    return {names.get(key, key): value for key, value in values.items()}


def convert_official(official_weights: dict[str, Tensor]) -> dict[str, Any]:
    """An official file holds the base Point-MAE, with no preprocessing and no class names."""
    weights = {
        key: value.squeeze(2) if value.ndim == 3 else value  # width-1 convolutions
        for key, value in rename_weights(official_weights, OFFICIAL_WEIGHTS).items()
        if not key.startswith("conv_fuse.")  # in the released part_seg.pth, and never used
    }
    content = dict(size="base", architecture={}, settings={}, weights=weights)
    if "propagation_fc1.weight" in weights:
        return dict(content, task="segment", classes=PART_NAMES, categories=PARTS)
    if "head.8.bias" in weights:
        count = len(weights["head.8.bias"])
        classes = {40: MODELNET40, 15: SCANOBJECTNN}.get(count, list(map(str, range(count))))
        return dict(content, task="classify", head="token", classes=classes)
    return dict(content, task="pretrain", head="mae")


def migrate_to_format_3(content: dict[str, Any], version: int) -> dict[str, Any]:
    """A setting that formats 1 and 2 lack defaults to their behaviour, unless it is set here.

    Their digest of the training data is dropped, because it was of the preprocessed tensors.
    """
    content = rename_keys(content, FORMAT_2_KEYS)
    preprocess, run = content.pop("input"), content.pop("run", None)
    content["weights"] = rename_weights(content["weights"])
    content["head"] = "scan" if content["head"] == "detail" else content["head"]
    content["lda"] = rename_keys(content.get("lda") or {}, FORMAT_2_LDA)

    settings = rename_keys((run["settings"] if run else {}) | preprocess, FORMAT_2_SETTINGS)
    if settings:  # an exported official file has none
        npz_up = settings.pop("npz_up", "")
        settings["up"] = npz_up or preprocess.get("up", "")
        settings["layout"] = "npz" if npz_up else "user_directory" if settings["up"] else ""
        settings["shifted_grids"] = 4 * settings.get("shifted_grids", False)
        settings["legacy_split"] = True
    if run:
        settings |= {name: content["architecture"][name] for name in ("width", "depth", "heads")}
        if version == 1:  # trained in bfloat16 on CUDA only
            on_cuda = settings["device"] != "cpu" and torch.cuda.is_available()
            settings["precision"] = "auto" if on_cuda else "float32"
        lacks_lda = settings.get("lda_head") and not content["lda"]
        finished = not (run["optimizer"] or lacks_lda or run["step"] < settings["steps"])
        content |= dict(step=run["step"], optimizer=run["optimizer"], finished=finished)
    return content | {"settings": settings}
