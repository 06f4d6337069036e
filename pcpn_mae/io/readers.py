"""Dispatch a file to the reader for its suffix, and validate the result."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pcpn_mae.errors import UserError, wrap_read_errors
from pcpn_mae.io import arrays, las, meshes, pcd, ply, tables
from pcpn_mae.io.scan import Scan
from pcpn_mae.io.validation import validate_scan

MAX_BYTES = 8 * 2**30
# A reader takes (path, with_labels, attributes) and returns every row of the file.
READERS: dict[str, Callable[[Path, bool, Sequence[str]], Scan]] = {
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".pcd": pcd.read_pcd,
    ".las": las.read_las,
    ".laz": las.read_las,
    ".ply": ply.read_ply,
    ".obj": meshes.read_obj,
    ".stl": meshes.read_stl,
    ".off": meshes.read_off,
    **dict.fromkeys(tables.SUFFIXES, tables.read_table),
}
SUFFIXES = tuple(READERS)


def read_scan(path: Path, with_labels: bool = False, attributes: Sequence[str] = ()) -> Scan:
    """Read the valid points of a file.

    `with_labels` requires per-point labels. `attributes` lists further fields to read, by name,
    or by zero-based column index if the columns have no names.
    """
    with wrap_read_errors(path):
        size = path.stat().st_size
        reader = READERS.get(path.suffix.lower())
        if reader is None:
            raise UserError(f"unsupported file type; expected one of {' '.join(SUFFIXES)}")
        if size == 0:
            raise UserError("the file is empty")
        if size > MAX_BYTES:
            raise UserError(f"exceeds the limit of {MAX_BYTES >> 30} GB; split it into tiles")
        return validate_scan(reader(path, with_labels, attributes), with_labels)


def convert_array_to_scan(
    array: ArrayLike, with_labels: bool = False, attributes: Sequence[str] = ()
) -> Scan:
    """Return what `read_scan` would for `array` saved as .npy."""
    scan = arrays.convert_array(np.asarray(array), with_labels, attributes, {})
    return validate_scan(scan, with_labels)


def is_point_cloud_file(path: Path) -> bool:
    """Reject hidden files, unknown suffixes, READMEs, prose and Pointcept's attribute files."""
    suffix = path.suffix.lower()
    if suffix not in READERS or path.name.lower().startswith((".", "readme")):
        return False
    return tables.is_table(path) if suffix in tables.SUFFIXES else not arrays.is_sidecar(path)
