"""NumPy arrays: in memory, in .npy and .npz files, and in Pointcept's directory layout."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from pcpn_mae.errors import UserError
from pcpn_mae.io.scan import (
    LABEL_NAMES,
    RGB,
    Scan,
    find_label_field,
    may_end_with_rgb,
    name_columns,
    select_fields,
)
from pcpn_mae.io.validation import check_label_is_not_blue, check_point_limit

# The field names of the columns of an (n, 3) array that accompanies the points.
VECTOR_FIELDS = {
    **dict.fromkeys(("rgb", "color", "colors", "colour", "colours"), RGB),
    **dict.fromkeys(("normal", "normals"), ("nx", "ny", "nz")),
}
# Pointcept stores a scene as coord.npy, and one sidecar file for each other field.
SIDECAR_PATTERN = re.compile(r"(color|normal|strength|segment|instance|superpoint)\d*\.npy")
SIDECAR_FIELDS = {"color": "color", "normal": "normal", "strength": "strength", "segment": "label"}


def is_sidecar(path: Path) -> bool:
    return bool(SIDECAR_PATTERN.fullmatch(path.name)) and path.with_name("coord.npy").exists()


def read_npy(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    if is_sidecar(path):
        raise UserError("holds a field of the points in coord.npy; pass that file instead")
    extra_arrays = {}
    if path.name == "coord.npy":
        paths = {name: path.with_stem(stem) for stem, name in SIDECAR_FIELDS.items()}
        extra_arrays = {name: _load_npy(file) for name, file in paths.items() if file.exists()}
    return convert_array(_load_npy(path), with_labels, attributes, extra_arrays)


def read_npz(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive, _explain_pickle_error():
        names = list(archive)
        candidates = [name for name in names if name in ("points", "xyz") or len(names) == 1]
        if len(candidates) != 1:
            raise UserError(f"expected one array, or one named `points`; found {', '.join(names)}")
        array = archive[candidates[0]]
        names.remove(candidates[0])
        extra_arrays = {}
        for name in names:
            with suppress(ValueError):  # pickled metadata is skipped
                extra_arrays[name] = np.asarray(archive[name])
    return convert_array(array, with_labels, attributes, extra_arrays)


def _load_npy(path: Path) -> np.ndarray:
    """Memory-map the file, so that its shape is checked before its data is read."""
    with _explain_pickle_error():
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))


@contextmanager
def _explain_pickle_error() -> Iterator[None]:
    """Report NumPy's refusal to unpickle as that, and not as a corrupt file."""
    try:
        yield
    except ValueError as error:
        if "Python objects" in str(error) or "allow_pickle" in str(error):
            raise UserError(
                "holds Python objects, and unpickling them could run code; save a numeric array"
            ) from None
        raise


def convert_array(
    array: np.ndarray,
    with_labels: bool,
    attributes: Sequence[str],
    extra_arrays: Mapping[str, np.ndarray],
) -> Scan:
    """Convert a structured array, (n, 3 to 32) rows or an (h, w, 3) depth image to a scan.

    `extra_arrays` holds further per-point fields. A label among them overrides any in `array`.
    """
    extra_names = list(extra_arrays)
    label_index = find_label_field(extra_names) if with_labels else None
    if names := array.dtype.names:
        point_count = array.size
        check_point_limit(point_count)
        fields = [(name, array[name]) for name in names]
    else:
        rows = _reshape_to_rows(array)
        point_count = len(rows)
        column_names = name_columns(rows.shape[1], with_labels and label_index is None, attributes)
        if may_end_with_rgb(column_names, attributes):
            check_label_is_not_blue(rows)
        fields = list(zip(column_names, rows.T, strict=True))
    if label_index is not None:
        labels = extra_arrays[extra_names[label_index]]
        if labels.size != point_count:
            raise UserError(f"has {labels.size:,} labels for {point_count:,} points")
        if labels.dtype.kind not in "biuf":
            raise UserError(f"expected integer labels, not dtype {labels.dtype}")
        fields = [field for field in fields if field[0].lower() not in LABEL_NAMES]
    for name in extra_names:
        values = extra_arrays[name]
        if name.lower() in VECTOR_FIELDS and values.shape[-1:] == (3,):
            fields += zip(VECTOR_FIELDS[name.lower()], values.reshape(-1, 3).T, strict=True)
        else:
            fields.append((name, values))
    fields = [
        (name, values)
        for name, values in fields
        if values.size == point_count and values.dtype.kind in "biuf"
    ]
    selection = select_fields([name for name, _ in fields], with_labels, attributes)
    scan = selection.build_scan([fields[index][1].reshape(-1) for index in selection.indices])
    if not names and _has_header_row(rows):
        return scan._replace(valid_mask=np.arange(point_count) > 0)
    return scan


def _reshape_to_rows(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "iuf":
        raise UserError(f"expected an array of real numbers, not dtype {array.dtype}")
    if array.ndim == 3 and array.shape[2] == 3:
        check_point_limit(array.size // 3)
        if _is_batch(array):
            raise UserError(
                f"shape {array.shape} looks like a batch of {len(array)} clouds; give each its "
                "own file or array, or if it is one scan, reshape it to (-1, 3)"
            )
        return array.reshape(-1, 3)
    if array.ndim != 2 or not 3 <= array.shape[1] <= 32:
        raise UserError(f"expected one row of x y z for each point, not shape {array.shape}")
    check_point_limit(len(array))
    if array.shape[1] > 3 and _has_index_column(array):
        raise UserError("its first column is a row index, not x; remove that column")
    return array


def _has_index_column(rows: np.ndarray) -> bool:
    """Return whether the first column counts up by 1, as after `DataFrame.reset_index()`."""
    if len(rows) < 16 or rows[2, 0] != rows[1, 0] + 1:  # row 0 may be a parsed header
        return False
    return bool((rows[2:, 0] == rows[1:-1, 0] + 1).all() and (rows[1:, 1] != rows[1, 1]).any())


def _has_header_row(rows: np.ndarray) -> bool:
    """Detect pandas' default header 0, 1, 2, ... parsed as a row, above non-integer points."""
    if rows[:1].tolist() != [list(range(rows.shape[1]))]:
        return False
    return bool((rows[:, :3] != rows[:, :3].round()).any())


def _is_batch(array: np.ndarray) -> bool:
    """Distinguish (clouds, points, 3) from a depth image, whose adjacent pixels are close."""
    short_side, long_side = sorted(array.shape[:2])
    is_small_image = long_side <= 2 * short_side and long_side < 256
    if short_side <= 1 or is_small_image:
        return False
    if short_side < 16:  # fewer scan lines than a LiDAR has
        return True
    return _has_unordered_rows(array) or _has_unordered_rows(array.swapaxes(0, 1))


def _has_unordered_rows(array: np.ndarray) -> bool:
    """Return whether consecutive points in a row are about as far apart as arbitrary ones."""
    adjacent_offsets, distant_offsets = [], []
    for row in array[:: 1 + len(array) // 16].astype(np.float64):
        points = row[np.isfinite(row).all(axis=1) & row.any(axis=1)]
        adjacent_offsets.append(np.diff(points, axis=0))
        distant_offsets.append(points - np.roll(points, len(points) // 2, axis=0))
    adjacent = np.linalg.norm(np.concatenate(adjacent_offsets), axis=1)
    distant = np.linalg.norm(np.concatenate(distant_offsets), axis=1)
    return len(adjacent) > 0 and bool(np.median(adjacent) > 0.7 * np.median(distant))
