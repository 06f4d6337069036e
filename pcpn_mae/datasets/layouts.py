"""Data set layouts on disk: detecting one, and listing the files of each split.

A new layout is one entry in LAYOUTS, with a function that lists it.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import data
from pcpn_mae.config import DataConfig, RunConfig, Settings
from pcpn_mae.datasets.directories import list_user_files, read_user_file
from pcpn_mae.datasets.generated import GENERATORS, list_stacks
from pcpn_mae.datasets.listing import LabelledScan, Listing, Source
from pcpn_mae.errors import UserError, import_optional, wrap_read_errors
from pcpn_mae.io import Scan
from pcpn_mae.preprocessing import Sampling

logger = logging.getLogger(__name__)

SPLITS = ("train", "test")


class Layout(NamedTuple):
    description: str
    list_files: Callable[[Path, RunConfig], Listing]
    markers: tuple[str, ...] = ()  # glob patterns; any match selects the layout
    expected: str = ""  # the files that the directory should hold
    up: str = "y"
    sampling: Sampling = Sampling(is_raw=False)
    defaults: Settings = {}
    flags: tuple[str, ...] = ("validation",)  # those of the layout-specific flags that it uses
    is_published: bool = True  # its splits are used as they are, even if they share a cloud
    is_user_data: bool = False


def detect_layout(name: str) -> str:
    """The key in LAYOUTS of what --data names."""
    if name in GENERATORS:
        return name
    path = Path(name)
    if not path.exists():
        raise UserError(f"--data {path}: no such file or directory, nor {', '.join(GENERATORS)}")
    if path.is_file():
        return "user_file"
    return next((key for key in LAYOUTS if find_marker(key, path)), "user_directory")


def find_marker(layout: str, directory: Path) -> Path | None:
    return next((path for glob in LAYOUTS[layout].markers for path in directory.glob(glob)), None)


def list_dataset(config: RunConfig) -> Listing:
    layout, root = LAYOUTS[config.data.layout], Path(config.data.data)
    if layout.list_files is not list_user_files and (
        marker := find_marker(config.data.layout, root)
    ):
        root = marker.parent
    with wrap_read_errors(root, f"not a valid layout of {layout.description}"):
        try:
            listing = layout.list_files(root, config)
            for source in listing.train + listing.test:
                if source.reader:
                    source.path.stat()
        except FileNotFoundError as error:
            raise UserError(f"{error.filename} is missing; expected {layout.expected}") from None
    if config.task not in ("pretrain", listing.task):
        fix = f"use it with `{listing.task or 'pretrain'}`"
        raise UserError(f"{root} is {layout.description}, with no labels to {config.task}; {fix}")
    return listing


def convert_to_scans(points: np.ndarray, labels: np.ndarray) -> list[LabelledScan]:
    return [(Scan(cloud[:, :3]), int(label)) for cloud, label in zip(points, labels, strict=True)]


# train.npz and test.npz


def list_npz(root: Path, config: RunConfig) -> Listing:
    paths = [root / f"{split}.npz" for split in SPLITS]
    has_labels, classes = [], []
    for path in paths:
        path.stat()
        with wrap_read_errors(path), np.load(path) as arrays:
            has_labels.append("labels" in arrays)
            classes.append(arrays["classes"].astype(str).tolist() if "classes" in arrays else [])
    if classes[1] not in ([], classes[0]):
        raise UserError("train.npz and test.npz name different classes")
    train, test = ([Source(path, read_npz)] for path in paths)
    return Listing(train, test, "classify" if all(has_labels) else "", classes[0])


def read_npz(path: Path) -> list[LabelledScan]:
    with np.load(path) as arrays:
        points = arrays["points"]
        labels = arrays["labels"].ravel() if "labels" in arrays else np.zeros(len(points))
    are_clouds = points.ndim == 3 and points.shape[2] >= 3
    if not are_clouds or not len(points) or len(labels) != len(points) or (labels % 1 != 0).any():
        shapes = f"{points.shape} and {labels.shape}"
        raise UserError(f"expected points (n, N, 3) and n integer labels, not {shapes}")
    return convert_to_scans(points, labels)


# ModelNet, in its three prepared forms


def list_modelnet_text(root: Path, config: RunConfig) -> Listing:
    name = config.data.variant or ("modelnet40" if any(root.glob("modelnet40_*")) else "modelnet10")

    def list_split(split: str) -> list[Source]:
        cache = root / f"{name}_{split}_8192pts_fps.dat"
        if cache.exists():
            return [Source(cache, read_modelnet_cache)]
        shapes = data.list_modelnet(root, split, name)
        return [Source(path, read_modelnet_shape, (label,)) for path, label in shapes]

    classes = data.read_words(root / f"{name}_shape_names.txt")
    return Listing(list_split("train"), list_split("test"), "classify", classes)


def read_modelnet_shape(path: Path, label: int) -> list[LabelledScan]:
    return [(Scan(data.read_modelnet_shape(path)), label)]


def read_modelnet_cache(path: Path) -> list[LabelledScan]:
    return convert_to_scans(*data.read_modelnet_cache(path))


def list_modelnet_h5(root: Path, config: RunConfig) -> Listing:
    def list_split(split: str) -> list[Source]:
        lines = data.read_words(root / f"{split}_files.txt")  # with the authors' directory prefixes
        return [Source(root / Path(line).name, read_h5) for line in lines]

    classes = data.read_words(root / "shape_names.txt")
    return Listing(list_split("train"), list_split("test"), "classify", classes)


def read_h5(path: Path) -> list[LabelledScan]:
    import_optional("h5py", "files")
    return convert_to_scans(*data.read_h5(path))


def list_few_shot_fold(root: Path, config: RunConfig) -> Listing:
    way, shots, fold = config.data.way, config.data.shots, config.data.fold
    if not way:
        raise UserError("has few-shot folds, which only `fewshot` reads")
    path = root / f"{way}way_{shots}shot" / f"{fold}.pkl"
    train, test = ([Source(path, read_few_shot_fold, (split,))] for split in SPLITS)
    return Listing(train, test, "classify")


def read_few_shot_fold(path: Path, split: str) -> list[LabelledScan]:
    return convert_to_scans(*data.read_few_shot(path, split))


# ScanObjectNN and ShapeNet


def list_scanobjectnn(root: Path, config: RunConfig) -> Listing:
    variant = config.data.variant or ("obj-only" if root.name == "main_split_nobg" else "pb-t50-rs")
    if variant not in data.SCANOBJECTNN_FILES:
        raise UserError(f"--variant must be one of {', '.join(data.SCANOBJECTNN_FILES)}")
    if root.name.startswith("main_split"):  # --data named one variant's directory
        root = root.parent
    logger.info("ScanObjectNN variant %s (--variant selects another)", variant)
    name = data.SCANOBJECTNN_FILES[variant]
    train, test = ([Source(root / name.format(split=s), read_h5)] for s in ("training", "test"))
    return Listing(train, test, "classify", data.SCANOBJECTNN)


def list_shapenet55(root: Path, config: RunConfig) -> Listing:
    train, test = (
        [Source(path, read_user_file, (0, False, ())) for path in data.list_shapenet55(root, split)]
        for split in SPLITS
    )
    return Listing(train, test, "")


def list_shapenet_part(root: Path, config: RunConfig) -> Listing:
    def list_splits(*splits: str) -> list[Source]:
        shapes = data.list_shapenet_part(root, list(splits))
        return [Source(path, read_shapenet_part, (category,)) for path, category in shapes]

    train, test = list_splits("train", "val"), list_splits("test")
    return Listing(train, test, "segment", data.PART_NAMES, data.PARTS)


def read_shapenet_part(path: Path, category: int) -> list[LabelledScan]:
    return [(Scan(*data.read_shapenet_part(path)), category)]


# S3DIS


def select_areas(config: DataConfig, available: set[int]) -> tuple[list[int], list[int]]:
    test = set(config.test_areas)
    train = set(config.train_areas) or available - test
    if train & test or not train | test <= available:
        flags = f"--train-areas {sorted(train)} and --test-areas {sorted(test)}"
        raise UserError(f"{flags} must differ and be among {sorted(available)}")
    logger.info("S3DIS training areas %s, test areas %s", sorted(train), sorted(test))
    return sorted(train), sorted(test)


def list_s3dis_blocks(root: Path, config: RunConfig) -> Listing:
    import_optional("h5py", "files")
    files = data.list_s3dis_blocks(root)

    def list_areas(areas: list[int]) -> list[Source]:
        rows = {path: np.flatnonzero(np.isin(block_areas, areas)) for path, block_areas in files}
        return [Source(p, read_s3dis_blocks, tuple(r.tolist())) for p, r in rows.items() if len(r)]

    available = np.concatenate([block_areas for _, block_areas in files])
    train, test = select_areas(config.data, set(available.tolist()))
    return Listing(list_areas(train), list_areas(test), "segment", data.S3DIS)


def read_s3dis_blocks(path: Path, *rows: int) -> list[LabelledScan]:
    points, labels = data.read_s3dis_blocks(path)
    return [(Scan(points[row], labels[row]), 0) for row in rows]


def list_s3dis_rooms(root: Path, config: RunConfig) -> Listing:
    rooms = sorted(root.glob("Area_[1-9]/[!.]*/"), key=lambda room: room.parts)
    area = {room: int(room.parent.name.removeprefix("Area_")) for room in rooms}
    train, test = (
        [Source(room / "Annotations", read_s3dis_room) for room in rooms if area[room] in areas]
        for areas in select_areas(config.data, set(area.values()))
    )
    return Listing(train, test, "segment", data.S3DIS)


def read_s3dis_room(path: Path) -> list[LabelledScan]:
    return [(Scan(*data.read_s3dis_room(path)), 0)]


ROOM_DEFAULTS: Settings = dict(points=2048, normalise=False, block=1.0)
AREA_FLAGS = ("validation", "train_areas", "test_areas")
GENERATED = Layout("generated data", list_stacks, flags=("clouds",))
USER_DIRECTORY = Layout(
    "your own files",
    list_user_files,
    sampling=Sampling(is_raw=True),
    defaults={"up": "z"},
    flags=("validation", "holdout", "up", "block", "keep_strays", "attributes"),
    is_published=False,
    is_user_data=True,
)
LAYOUTS: dict[str, Layout] = {  # markers are tried in this order
    **dict.fromkeys(GENERATORS, GENERATED),
    "pcpn": GENERATED._replace(flags=("clouds", "frequency", "amplitude", "octaves")),
    "user_directory": USER_DIRECTORY,
    "user_file": USER_DIRECTORY._replace(defaults={"up": "z"} | ROOM_DEFAULTS),
    "npz": Layout(
        "a pair of npz files",
        list_npz,
        markers=("train.npz", "test.npz"),
        expected="train.npz and test.npz, with `points`, `labels` and optionally `classes`",
        flags=("validation", "up"),
        is_published=False,
    ),
    "modelnet_text": Layout(
        "ModelNet",
        list_modelnet_text,
        markers=("modelnet[14]0_*.txt", "modelnet40_normal_resampled/modelnet[14]0_*.txt"),
        expected="modelnet40_{shape_names,train,test}.txt and CLASS/ID.txt",
        flags=("validation", "variant"),
    ),
    "s3dis_blocks": Layout(
        "S3DIS",
        list_s3dis_blocks,
        markers=("ply_data_all_*.h5", "room_filelist.txt"),
        expected="all_files.txt, room_filelist.txt and ply_data_all_N.h5",
        up="z",
        sampling=Sampling(is_raw=False, max_points=4096),
        defaults=ROOM_DEFAULTS,
        flags=AREA_FLAGS,
    ),
    "modelnet_h5": Layout(
        "ModelNet",
        list_modelnet_h5,
        markers=("ply_data_t*.h5", "train_files.txt"),
        expected="shape_names.txt, train_files.txt, test_files.txt and the .h5 files they list",
    ),
    "few_shot_folds": Layout(
        "a set of few-shot folds",
        list_few_shot_fold,
        markers=("*way_*shot",),
        expected="{5,10}way_{10,20}shot/{0..9}.pkl",
    ),
    "scanobjectnn": Layout(
        "ScanObjectNN",
        list_scanobjectnn,
        markers=("main_split*", "h5_files/main_split*", "training_objectdataset*.h5"),
        expected="h5_files/main_split[_nobg]/{training,test}_objectdataset*.h5",
        defaults=dict(points=2048, normalise=False),
        flags=("validation", "variant"),
    ),
    "shapenet55": Layout(
        "ShapeNet55",
        list_shapenet55,
        markers=("ShapeNet-55", "shapenet_pc"),
        expected="ShapeNet-55/{train,test}.txt, from Point-BERT, beside shapenet_pc/*.npy",
        sampling=Sampling(is_raw=False, max_points=8192),
    ),
    "shapenet_part": Layout(
        "ShapeNetPart",
        list_shapenet_part,
        markers=("synsetoffset2category.txt", "train_test_split"),
        expected="the _normal form: synsetoffset2category.txt, train_test_split/ and SYNSET/ID.txt",
        sampling=Sampling(is_raw=True, max_points=4096),
        defaults=dict(points=2048),
    ),
    "s3dis_rooms": Layout(
        "S3DIS",
        list_s3dis_rooms,
        markers=("Area_[1-9]",),
        expected="Area_N/ROOM/Annotations/CLASS_N.txt",
        up="z",
        sampling=Sampling(is_raw=True, max_points=4096),
        defaults=ROOM_DEFAULTS,
        flags=(*AREA_FLAGS, "block"),
    ),
    "modelnet_meshes": USER_DIRECTORY._replace(
        description="ModelNet meshes",
        markers=tuple(f"{name}/train/{name}_{'[0-9]' * 4}.off" for name in data.MODELNET40),
        defaults={"up": "modelnet"},
        is_published=True,
        is_user_data=False,
    ),
}
