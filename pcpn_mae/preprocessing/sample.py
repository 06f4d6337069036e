"""A preprocessed scan, and padding samples into a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from data import CloudBatch
from pcpn_mae.io import UNLABELLED

make_empty_array = partial(np.zeros, 0, np.int32)


@dataclass(frozen=True)
class Sample:
    """One scan after preprocessing: an object in one block, or a scene in many.

    It retains S of the scan's R rows. The arrays that a task does not need are empty.
    """

    points: np.ndarray  # (S, 3) y up; the blocks in order, each relative to its offset
    lengths: np.ndarray  # (blocks,) point counts
    block_offsets: np.ndarray  # (blocks, 3) positions in the scene
    point_features: np.ndarray  # (S, F)
    log_size: np.ndarray = field(default_factory=partial(np.zeros, 3))  # of an object's extents
    row_index: np.ndarray = field(
        default_factory=make_empty_array
    )  # (S,) each point's row in the scan
    inverse_index: np.ndarray = field(
        default_factory=make_empty_array
    )  # (R,) each row's nearest point
    point_labels: np.ndarray = field(default_factory=make_empty_array)  # (S,) for training
    row_labels: np.ndarray = field(default_factory=make_empty_array)  # (R,) for scoring
    attribute_scales: np.ndarray = field(default_factory=make_empty_array)  # (A,)
    name: str = ""
    dropped_count: int = 0  # invalid rows in the file
    outlier_count: int = 0
    field_names: tuple[str, ...] = ()  # per-point fields in the file
    # The remaining fields are set for a member of a data set.
    label: int = 0  # the class, or in part segmentation the category
    source_index: tuple[int, int] = (0, 0)  # of its file in the split, and of it in that file
    checksum: int = 0  # of the scan's points and labels
    fingerprint: np.ndarray = field(default_factory=make_empty_array)
    group_id: int = 0  # shared by duplicates

    @staticmethod
    def from_points(points: np.ndarray) -> "Sample":
        return Sample(points, np.array([len(points)]), np.zeros((1, 3), np.float32), points[:, :0])

    @property
    def block_slices(self) -> list[slice]:
        ends = self.lengths.cumsum().tolist()
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    @property
    def scene_points(self) -> np.ndarray:
        """All blocks in one frame: (S, 3) float64."""
        return self.points.astype(np.float64) + self.block_offsets.repeat(self.lengths, 0)

    @property
    def is_unlabelled(self) -> bool:
        """Whether it has point labels, and all of them are UNLABELLED."""
        return len(self.row_labels) > 0 and bool((self.row_labels == UNLABELLED).all())

    def select_blocks(self, mask: np.ndarray) -> "Sample":
        """The blocks in `mask`. Its rows are its own points."""
        selected = mask.repeat(self.lengths)
        labels = self.point_labels[selected] if len(self.point_labels) else self.point_labels
        return replace(
            self,
            points=self.points[selected],
            lengths=self.lengths[mask],
            block_offsets=self.block_offsets[mask],
            point_features=self.point_features[selected],
            inverse_index=np.arange(len(labels)),
            point_labels=labels,
            row_labels=labels,
        )


class BlockView(NamedTuple):
    """The points of `sample` at `indices`, translated by `-origin`."""

    sample: Sample
    indices: np.ndarray | slice
    origin: np.ndarray | float = 0.0


def list_blocks(samples: Sequence[Sample]) -> list[BlockView]:
    return [BlockView(sample, index) for sample in samples for index in sample.block_slices]


def collate_samples(samples: Sequence[Sample], min_points: int) -> CloudBatch:
    """A row for each block of each sample."""
    return collate_blocks(list_blocks(samples), min_points)


def collate_blocks(blocks: Sequence[BlockView], min_points: int) -> CloudBatch:
    """Pad the blocks by repetition to a common length of at least `min_points`."""
    lengths = [len(block.sample.points[block.indices]) for block in blocks]
    B, P, first = len(blocks), max(min_points, *lengths), blocks[0].sample
    points = np.empty((B, P, 3), np.float32)
    point_labels = np.empty((B, P if len(first.point_labels) else 0), np.int32)
    point_features = np.empty((B, P, first.point_features.shape[1]), np.float32)
    for i, (sample, index, origin) in enumerate(blocks):
        points[i] = np.resize(sample.points[index] - origin, (P, 3))
        if point_labels.size:
            point_labels[i] = np.resize(sample.point_labels[index], P)
        if point_features.size:
            point_features[i] = np.resize(sample.point_features[index], point_features.shape[1:])
    labels = [block.sample.label for block in blocks]
    arrays = points, np.array(lengths), np.array(labels), point_labels, point_features
    return CloudBatch(*map(torch.from_numpy, arrays))


def collate_log_sizes(samples: Sequence[Sample]) -> torch.Tensor:
    """(B, 3), aligned with `collate_samples`."""
    sizes = np.repeat([s.log_size for s in samples], [len(s.lengths) for s in samples], axis=0)
    return torch.from_numpy(sizes).float()
