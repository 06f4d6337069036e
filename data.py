"""Readers of the papers' data sets; then sampling, augmentation and splits.

A reader takes a path and returns NumPy arrays as they are stored. Where a data set has one file a
shape, a `list_` function returns a split's paths. Objects are y up, and rooms are z up.
Shapes: n or B clouds, P stored points a cloud, N points that a network receives.
Requires torch, numpy, patches.py and pcpn.py, and h5py for HDF5 files.
"""

import json
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patches import gather_points
from pcpn import rotate_2d, sample_categorical

type LabelledPoints = tuple[np.ndarray, np.ndarray]  # points, labels

# ModelNet40 (Wu et al. 2015)

MODELNET40 = """airplane bathtub bed bench bookshelf bottle bowl car chair cone cup curtain desk
door dresser flower_pot glass_box guitar keyboard lamp laptop mantel monitor night_stand person
piano plant radio range_hood sink sofa stairs stool table tent toilet tv_stand vase wardrobe
xbox""".split()


def list_modelnet(root: Path, split: str, name: str = "modelnet40") -> list[tuple[Path, int]]:
    """The text files of `train` or `test` in modelnet40_normal_resampled, with their classes."""
    classes = read_words(root / f"{name}_shape_names.txt")
    shapes = []
    for shape in read_words(root / f"{name}_{split}.txt"):
        class_name = shape.rsplit("_", 1)[0]  # night_stand_0001 -> night_stand
        shapes.append((root / class_name / f"{shape}.txt", classes.index(class_name)))
    return shapes


def read_modelnet_shape(path: Path) -> np.ndarray:
    """(10000, 3). Each row's normal is skipped."""
    return np.loadtxt(path, delimiter=",", usecols=(0, 1, 2), encoding="utf-8-sig")


def read_modelnet_cache(path: Path) -> LabelledPoints:
    """Point-BERT's modelnet40_SPLIT_8192pts_fps.dat: (n, 8192, 3), (n,)."""
    with path.open("rb") as file:
        points, labels = ArrayUnpickler(file).load()
    return np.stack([cloud[:, :3] for cloud in points]), np.ravel(labels)


def read_few_shot(path: Path, split: str) -> LabelledPoints:
    """`train` or `test` of one fold, such as 5way_10shot/0.pkl: (n, 8192, 3), (n,)."""
    with path.open("rb") as file:
        shapes = ArrayUnpickler(file).load()[split]
    points, labels, _modelnet_classes = zip(*shapes, strict=True)
    return np.stack([cloud[:, :3] for cloud in points]), np.ravel(labels)


def read_h5(path: Path) -> LabelledPoints:
    """One file of modelnet40_ply_hdf5_2048, or of ScanObjectNN: (n, 2048, 3), (n,)."""
    import h5py

    with h5py.File(path) as file:
        return file["data"][:, :, :3], file["label"][:].ravel()


# ScanObjectNN (Uy et al. 2019)

SCANOBJECTNN = """bag bin box cabinet chair desk display door shelf table bed pillow sink sofa
toilet""".split()
SCANOBJECTNN_FILES = {  # under h5_files/, for the splits `training` and `test`
    "obj-bg": "main_split/{split}_objectdataset.h5",
    "obj-only": "main_split_nobg/{split}_objectdataset.h5",
    "pb-t50-rs": "main_split/{split}_objectdataset_augmentedrot_scale75.h5",
}

# ShapeNet55 (Chang et al. 2015)


def list_shapenet55(root: Path, split: str) -> list[Path]:
    """The files of `train` or `test`. Each is an array (8192, 3) for `np.load`."""
    directory = root / "ShapeNet55" / "shapenet_pc"  # as the archive unpacks
    if not directory.exists():
        directory = root / "shapenet_pc"
    return [directory / name for name in read_words(root / "ShapeNet-55" / f"{split}.txt")]


# ShapeNetPart (Yi et al. 2016)

PARTS = {  # each category's part count; parts are numbered 0 to 49 in this order
    "Airplane": 4, "Bag": 2, "Cap": 2, "Car": 4, "Chair": 4, "Earphone": 3, "Guitar": 3, "Knife": 2,
    "Lamp": 4, "Laptop": 2, "Motorbike": 6, "Mug": 2, "Pistol": 3, "Rocket": 3, "Skateboard": 3,
    "Table": 3,
}  # fmt: skip
PART_NAMES = [f"{category} {i}" for category, count in PARTS.items() for i in range(count)]


def list_shapenet_part(root: Path, splits: list[str]) -> list[tuple[Path, int]]:
    """The files of the splits, with their categories. The papers train on `train` and `val`."""
    words = read_words(root / "synsetoffset2category.txt")  # a name, then its synset
    synset_names = dict(zip(words[1::2], words[::2], strict=True))
    shapes = {}  # a dict, because nine shapes are listed in both train and val
    for split in splits:
        listing = root / "train_test_split" / f"shuffled_{split}_file_list.json"
        for entry in json.loads(listing.read_bytes()):
            synset, shape = entry.split("/")[-2:]
            shapes[root / synset / f"{shape}.txt"] = list(PARTS).index(synset_names[synset])
    return list(shapes.items())


def read_shapenet_part(path: Path) -> LabelledPoints:
    """One shape's points (N, 3) and parts (N,), from rows of x y z nx ny nz part."""
    rows = np.loadtxt(path, usecols=(0, 1, 2, 6), encoding="utf-8-sig")
    return rows[:, :3], rows[:, 3].astype(np.int64)


# S3DIS (Armeni et al. 2016)

S3DIS = "ceiling floor wall beam column window door table chair sofa bookcase board clutter".split()


def list_s3dis_blocks(root: Path) -> list[tuple[Path, np.ndarray]]:
    """PointNet's indoor3d_sem_seg_hdf5_data: each file, with the area of each of its blocks."""
    import h5py

    rooms = read_words(root / "room_filelist.txt")  # one for each block, such as Area_1_office_1
    areas = np.array([int(room.split("_")[1]) for room in rooms])
    paths = [root / Path(line).name for line in read_words(root / "all_files.txt")]
    paths.sort(key=lambda path: int(path.stem.rsplit("_", 1)[1]))  # numerically: 2 before 10
    block_counts = []
    for path in paths:
        with path.open("rb") as stream, h5py.File(stream) as file:
            block_counts.append(len(file["label"]))
    if sum(block_counts) != len(areas):
        raise ValueError(f"room_filelist.txt names {len(areas)} blocks, not {sum(block_counts)}")
    return list(zip(paths, np.split(areas, np.cumsum(block_counts)[:-1]), strict=True))


def read_s3dis_blocks(path: Path) -> LabelledPoints:
    """(n, 4096, 3) in metres, and (n, 4096).

    Rows are shuffled with a fixed seed: a small block is stored object by object, so its first N
    rows could lack a whole class.
    """
    import h5py

    with h5py.File(path) as file:
        points, labels = file["data"][:, :, :3], file["label"][:]
    order = np.random.default_rng(0).permutation(points.shape[1])
    return points[:, order], labels[:, order].astype(np.int64)


def read_s3dis_room(annotations: Path) -> LabelledPoints:
    """A raw room's Annotations directory, which has a file for each object: (N, 3), (N,)."""
    points, labels = [], []
    for path in sorted(annotations.glob("[!.]*.txt")):
        class_name = path.stem.rsplit("_", 1)[0]
        label = S3DIS.index(class_name if class_name in S3DIS else "clutter")
        # Parsing only x y z avoids the corrupt colour in Area_5/hallway_6.
        points.append(np.loadtxt(path, usecols=(0, 1, 2), ndmin=2, encoding="utf-8-sig"))
        labels.append(np.full(len(points[-1]), label))
    return np.concatenate(points), np.concatenate(labels)


# Reader utilities


def read_words(path: Path) -> list[str]:
    return path.read_text("utf-8-sig").split()


class ArrayUnpickler(pickle.Unpickler):
    """Unpickles NumPy arrays only, because an unrestricted pickle can run any code."""

    ALLOWED = (
        "numpy.ndarray",
        "numpy.dtype",
        "numpy._core.multiarray._reconstruct",
        "numpy._core.multiarray.scalar",
        "numpy._core.numeric._frombuffer",
    )

    def find_class(self, module: str, name: str) -> object:
        module = module.replace("numpy.core.", "numpy._core.")  # NumPy 1's name
        if f"{module}.{name}" not in self.ALLOWED:
            raise pickle.UnpicklingError(f"refers to {module}.{name}; only arrays are allowed")
        return super().find_class(module, name)


# Batches and point sampling


@dataclass(frozen=True)
class CloudBatch:
    """Preprocessed clouds, y up, padded to P points by repetition. Evaluation uses the first N.

    For classification the points are in FPS order and P is slightly above N (1,200 for 1,024), so
    no training step runs that FPS.
    """

    points: Tensor  # (B, P, 3)
    lengths: Tensor  # (B,) point counts before padding
    labels: Tensor  # (B,) the class, or in part segmentation the category
    point_labels: Tensor  # (B, P), -1 if unlabelled; or (B, 0)
    point_features: Tensor  # (B, P, F) extra inputs of a segmenter's head; F may be 0

    @staticmethod
    def from_points(
        points: Tensor, labels: Tensor | None = None, point_labels: Tensor | None = None
    ) -> "CloudBatch":
        """A batch of unpadded clouds (B, P, 3)."""
        B, P, _ = points.shape
        lengths = torch.full((B,), P, device=points.device)
        labels = torch.zeros_like(lengths) if labels is None else labels
        point_labels = lengths.new_zeros(B, 0) if point_labels is None else point_labels
        return CloudBatch(points, lengths, labels, point_labels, points.new_zeros(B, P, 0))

    @property
    def valid_mask(self) -> Tensor:
        """(B, P), false for padding."""
        return torch.arange(self.points.shape[1], device=self.points.device) < self.lengths[:, None]

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, index: Tensor | slice) -> "CloudBatch":
        # Not `vars(self)`, which torch 2.11 cannot compile.
        return CloudBatch(*(getattr(self, field.name)[index] for field in fields(self)))

    def to(self, device: torch.device) -> "CloudBatch":
        return CloudBatch(*(tensor.to(device) for tensor in vars(self).values()))


def sample_points(batch: CloudBatch, N: int) -> Tensor:
    """N points of each cloud, without replacement: (B, N, 3)."""
    B, P, _ = batch.points.shape
    order = torch.rand(B, P, device=batch.points.device).argsort(1)
    return gather_points(batch.points, order[:, :N])


def sample_with_replacement(batch: CloudBatch, N: int) -> Tensor:
    """Point indices (B, N), drawn as the papers do for segmentation."""
    return (torch.rand(len(batch), N, device=batch.points.device) * batch.lengths[:, None]).long()


def sample_queries(batch: CloudBatch, N: int, Q: int, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Ours: indices of N input points (B, N), and of Q labelled query points (B, Q).

    Input points repeat only in a cloud of fewer than N. Queries are drawn by class `weights`.
    """
    B, P, _ = batch.points.shape
    device = batch.points.device
    order = (torch.rand(B, P, device=device) + ~batch.valid_mask).argsort(1)  # padding last
    input_index = order.gather(1, torch.arange(N, device=device) % batch.lengths[:, None])
    point_weights = weights[batch.point_labels] * (batch.valid_mask & (batch.point_labels >= 0))
    return input_index, sample_categorical(point_weights, torch.rand(B, Q, device=device))


# Augmentation, drawn independently for each cloud: (B, N, 3) -> (B, N, 3)


def sample_uniform(points: Tensor, size: int, low: float, high: float) -> Tensor:
    """(B, 1, size) on the device of `points`."""
    return low + (high - low) * torch.rand(len(points), 1, size, device=points.device)


def scale_axes_and_translate(points: Tensor) -> Tensor:
    """The papers' augmentation for pre-training and classification."""
    return points * sample_uniform(points, 3, 2 / 3, 3 / 2) + sample_uniform(points, 3, -0.2, 0.2)


def scale_and_translate(points: Tensor) -> Tensor:
    """The papers' augmentation for segmentation."""
    return points * sample_uniform(points, 1, 0.8, 1.25) + sample_uniform(points, 3, -0.1, 0.1)


def jitter_scale(points: Tensor) -> Tensor:
    return points * 1.1 ** sample_uniform(points, 3, -1, 1)


def rotate_upright_and_scale(points: Tensor) -> Tensor:
    x, y, z = points.split(1, 2)
    x, z = rotate_2d(x, z, sample_uniform(points, 1, 0, 2 * math.pi))
    return jitter_scale(torch.cat([x, y, z], 2))


def rotate_and_scale(points: Tensor, max_angle: float = math.pi) -> Tensor:
    x, y, z = points.split(1, 2)
    x, y = rotate_2d(x, y, sample_uniform(points, 1, -max_angle, max_angle))
    y, z = rotate_2d(y, z, sample_uniform(points, 1, -max_angle, max_angle))
    z, x = rotate_2d(z, x, sample_uniform(points, 1, -max_angle, max_angle))
    return jitter_scale(torch.cat([x, y, z], 2))


class Augmentation(NamedTuple):
    transform: Callable[[Tensor], Tensor]
    description: str


AUGMENTATIONS = {  # the values of --augment
    "stretch": Augmentation(scale_axes_and_translate, "scale each axis by 2/3 to 3/2, translate"),
    "scale": Augmentation(scale_and_translate, "scale uniformly by 0.8 to 1.25, translate"),
    "nudge": Augmentation(jitter_scale, "scale each axis by up to 10%"),
    "spin": Augmentation(rotate_upright_and_scale, "rotate about the up axis, then nudge"),
    "tilt": Augmentation(
        lambda points: rotate_and_scale(points, 0.35),
        "rotate about each axis by up to 20 degrees, then nudge",
    ),
    "tumble": Augmentation(rotate_and_scale, "rotate arbitrarily, then nudge"),
    "none": Augmentation(torch.clone, "no augmentation"),
}

# Splits


def split_holdout(labels: Tensor, group_ids: Tensor, fraction: float) -> Tensor:
    """A mask (n,) of `fraction` of each class's groups. A group is never divided.

    The seed is fixed, so that every command computes the same split.
    """
    generator = torch.Generator().manual_seed(0)
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        groups = group_ids[labels == label].unique()
        count = min(max(1, round(fraction * len(groups))), len(groups) - 1)  # one stays to train on
        order = torch.randperm(len(groups), generator=generator)
        held_out |= torch.isin(group_ids, groups[order[:count]])
    return held_out


def sample_shots(labels: Tensor, classes: Tensor, shots: int, generator: torch.Generator) -> Tensor:
    """Indices of up to `shots` random clouds of each of `classes`."""
    indices = []
    for label in classes:
        members = (labels == label).nonzero()[:, 0]
        indices.append(members[torch.randperm(len(members), generator=generator)[:shots]])
    return torch.cat(indices)
