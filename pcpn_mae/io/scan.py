"""The result of reading a file, and the selection of fields that every format shares."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pcpn_mae.errors import UserError

UNLABELLED = -1
AXES = ("x", "y", "z")
# In order of precedence. CloudCompare adds the prefix `scalar_` to the fields that it saves.
LABEL_NAMES = (
    *("label", "scalar_label", "labels", "scalar_labels"),
    *("class", "scalar_class", "classification", "scalar_classification"),
)
RGB = ("red", "green", "blue")


class Scan(NamedTuple):
    """A point cloud or a mesh, in the coordinates of its file."""

    points: np.ndarray  # (n, 3) float64; for a mesh, its vertices
    labels: np.ndarray | None = None  # (n,) int64
    faces: np.ndarray | None = None  # (f, 3) indices into `points`
    valid_mask: np.ndarray | None = None  # over the file's rows; None if all are kept
    attributes: np.ndarray | None = None  # (n, A) float32, in the order requested
    field_names: tuple[str, ...] = ()  # the fields that can be requested as attributes

    @property
    def dropped_count(self) -> int:
        """The number of invalid rows in the file."""
        return 0 if self.valid_mask is None else len(self.valid_mask) - len(self.points)


def expand_to_rows(values: np.ndarray, scan: Scan, fill_value: float) -> np.ndarray:
    """Scatter per-point `values` (n, ...) to the file's rows, with `fill_value` in dropped rows."""
    if scan.valid_mask is None:
        return values
    expanded = np.full((len(scan.valid_mask), *values.shape[1:]), fill_value, values.dtype)
    expanded[scan.valid_mask] = values
    return expanded


class FieldSelection(NamedTuple):
    """The fields that a reader must load."""

    indices: list[int]  # of x, y, z, then the label if `has_label`, then the attributes
    has_label: bool
    field_names: tuple[str, ...]

    def build_scan(self, columns: Sequence[np.ndarray]) -> Scan:
        """Assemble a scan from one (n,) array for each of `indices`."""
        points = np.stack(columns[:3], axis=1, dtype=np.float64)
        labels = columns[3] if self.has_label else None
        attributes = None
        if attribute_columns := columns[3 + self.has_label :]:
            with np.errstate(over="ignore"):
                attributes = np.stack(attribute_columns, axis=1, dtype=np.float32)
            attributes[np.isinf(attributes)] = np.nan
        return Scan(points, labels, attributes=attributes, field_names=self.field_names)


def find_label_field(names: Sequence[str]) -> int | None:
    """Return the index in `names` of the field that holds the labels, if there is one."""
    names = [name.lower() for name in names]
    return next((names.index(name) for name in LABEL_NAMES if name in names), None)


def normalise_field_name(name: str) -> str:
    return name.lower().removeprefix("scalar_")


def select_fields(
    names: Sequence[str], with_labels: bool, attributes: Sequence[str]
) -> FieldSelection:
    """Locate x, y, z, the label and `attributes` in `names`. An empty name is an unusable field."""
    names = [name.lower() for name in names]
    if not set(AXES) <= set(names):
        found = ", ".join(filter(None, names)) or "none"
        raise UserError(f"expected fields named x, y and z; found {found}")
    indices = [names.index(axis) for axis in AXES]
    label_index = find_label_field(names) if with_labels else None
    reserved = ["", *AXES]
    if label_index is not None:
        indices.append(label_index)
        reserved.append(normalise_field_name(names[label_index]))
    available: dict[str, int] = {}
    for index, name in enumerate(map(normalise_field_name, names)):
        if name not in reserved:
            available.setdefault(name, index)
    for attribute in attributes:
        name = normalise_field_name(attribute)
        if label_index is not None and name == reserved[-1]:
            raise UserError(f"field `{attribute}` holds the labels, so it cannot be an attribute")
        if name not in available:
            found = ", ".join(available) or "none"
            raise UserError(f"has no attribute `{attribute}`; available attributes: {found}")
        indices.append(available[name])
    return FieldSelection(indices, label_index is not None, tuple(available))


def name_columns(width: int, with_labels: bool, attributes: Sequence[str]) -> list[str]:
    """Name `width` unnamed columns: x, y, z, then their indices, and `label` if there is one.

    The label is the last of 4 or 7 columns, or of any number if `attributes` is given.
    """
    names = [*AXES, *map(str, range(3, width))]
    if not with_labels or width == 3 or not (attributes or width in (4, 7)):
        return names
    if names[-1] in attributes:
        raise UserError(f"column {names[-1]} holds the labels, so it cannot be an attribute")
    return [*names[:-1], "label"]


def may_end_with_rgb(names: Sequence[str], attributes: Sequence[str]) -> bool:
    """Return whether the label that `name_columns` chose needs `check_label_is_not_blue`."""
    return len(names) >= 7 and names[-1] == "label" and not set(names[-3:-1]) <= set(attributes)
