"""LAS and LAZ files, read and written with laspy."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pcpn_mae.errors import UserError, import_optional, wrap_read_errors
from pcpn_mae.io.paths import atomic_write
from pcpn_mae.io.scan import (
    UNLABELLED,
    Scan,
    find_label_field,
    normalise_field_name,
    select_fields,
)
from pcpn_mae.io.validation import DEGREES_MESSAGE, check_not_truncated, check_point_limit

if TYPE_CHECKING:
    from laspy import LasData

# These describe the acquisition, not the surface, so `Scan.field_names` omits them.
METADATA_FIELDS = (
    "synthetic key_point withheld overlap scanner_channel scan_direction_flag edge_of_flight_line "
    "user_data point_source_id gps_time wavepacket_index wavepacket_offset wavepacket_size "
    "return_point_wave_location x_t y_t z_t"
).split()


def _load_las(path: Path) -> "LasData":
    with import_optional("laspy", "files").open(path) as file:
        expected_count = file.header.point_count
        check_point_limit(expected_count)
        problem = "truncated"
        if file.header.are_points_compressed:
            import_optional("lazrs", "files")
            problem = "truncated, or in an old compression format, which laszip can decompress"
        with wrap_read_errors(path, problem):  # lazrs panics on the output of LASzip 1.2
            las = file.read()
    check_not_truncated(len(las.points), expected_count)
    return las


def _list_dimensions(las: "LasData") -> list[str]:
    """Return the names of the scalar dimensions. X, Y and Z come first."""
    return [field.name for field in las.point_format.dimensions if field.num_elements == 1]


def read_las(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    las = _load_las(path)
    scales = las.header.scales
    in_degree_range = np.abs([las.header.mins[:2], las.header.maxs[:2]]).max() <= 360
    if in_degree_range and scales[2] > 5000 * max(scales[:2]):  # detects flat terrain too
        raise UserError(DEGREES_MESSAGE)
    names = _list_dimensions(las)
    selection = select_fields(names, with_labels, attributes)
    names[:3] = "xyz"  # the scaled coordinates; X, Y and Z are the stored integers
    scan = selection.build_scan([np.asarray(las[names[index]]) for index in selection.indices])
    x, y, z = (np.abs(scan.points[:, axis]) <= scales[axis] / 2 for axis in range(3))
    scan.points[x & y & z] = 0  # quantisation moves missing returns off the origin

    dimensions = {normalise_field_name(name): name for name in reversed(names)}
    field_names = []
    for name in scan.field_names:
        if name not in METADATA_FIELDS:
            values = np.asarray(las[dimensions[name]])
            if (values != values[:1]).any():
                field_names.append(name)
    return scan._replace(valid_mask=np.asarray(las.withheld) == 0, field_names=tuple(field_names))


def write_las(path: Path, source: Path, labels: np.ndarray) -> None:
    """Copy `source` to `path`, with `labels` (rows,) in the field that labels are read from.

    That is an extra dimension such as `label` if there is one, and otherwise `classification`.
    A row whose label is UNLABELLED keeps its value.
    """
    with wrap_read_errors(source):
        las = _load_las(source)
    if len(labels) != len(las.points):
        raise UserError(f"{source}: has {len(las.points):,} rows, for {len(labels):,} labels")
    names = _list_dimensions(las)
    label_index = find_label_field(names)
    assert label_index is not None  # every point format has `classification`
    field = las.point_format.dimension_by_name(names[label_index])
    low, high = field.min, field.max
    if field.is_scaled:
        low, high = np.array([low, high]) * field.scales + field.offsets
    labelled_mask = labels != UNLABELLED
    out_of_range = labels[labelled_mask & ((labels < low) | (labels > high))]
    if len(out_of_range):
        raise UserError(
            f"{source}: `{field.name}` in point format {las.point_format.id} holds {low} to "
            f"{high}, not {out_of_range[0]}; renumber the classes (in LAS 1.4's formats 6 to 10, "
            "`classification` holds up to 255)"
        )
    values = np.array(las[field.name])
    values[labelled_mask] = labels[labelled_mask]
    las[field.name] = values

    # A COPC index holds the offsets of compressed chunks, which differ in the copy.
    for records in (las.vlrs, las.evlrs or []):
        records[:] = [record for record in records if record.user_id != "copc"]
    laspy = import_optional("laspy", "files")
    if las.header.version.minor == 0:  # laspy cannot write LAS 1.0; 1.1 has the same layout
        las.header.version = laspy.header.Version(1, 1)
    is_compressed = path.suffix.lower() == ".laz"
    with atomic_write(path) as file:
        writer = laspy.LasWriter(  # "ignore" preserves non-ASCII bytes in the header
            file, las.header, is_compressed, closefd=False, encoding_errors="ignore"
        )
        writer.write_points(las.points)
        if las.evlrs:
            writer.write_evlrs(las.evlrs)
        writer.close()
