"""Drop invalid rows, and reject coordinates and labels that would give wrong results."""

import numpy as np

from pcpn_mae.errors import UserError
from pcpn_mae.io.scan import AXES, UNLABELLED, Scan

MAX_POINTS = 50_000_000
MAX_LABELS = 100
MAX_COORDINATE = 1e38  # floating-point rasters use about ±FLT_MAX as their no-data value
NODATA_VALUES = (
    *(-999, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999, -999999, -32767, -32768),
    *(9999, 99999, 32767, 65535, -(2**31), 1 - 2**31),
)
MIN_FLOAT32_STEPS = 50  # across a cloud's longest side
DEGREES_MESSAGE = (
    "its x and y look like degrees of longitude and latitude, and its z does not; "
    "reproject it to metres, for example with PDAL"
)


def check_point_limit(count: int) -> None:
    if count > MAX_POINTS:
        raise UserError(
            f"exceeds the limit of {MAX_POINTS:,} points; downsample it or split it into tiles"
        )


def check_not_truncated(count: int, expected_count: int, unit: str = "rows") -> None:
    if count < expected_count:
        raise UserError(
            f"truncated: expected {expected_count:,} {unit}, found {count:,}; "
            "copy or export it again"
        )


def check_label_is_not_blue(rows: np.ndarray) -> None:
    """Reject `rows` if the last four columns are `intensity r g b` rather than `r g b label`."""
    sample = rows[:: 1 + len(rows) // 4096, -4:].astype(np.float64)
    sample = sample[np.isfinite(sample).all(axis=1)]
    is_8_bit = ((sample >= 0) & (sample <= 255) & (sample % 1 == 0)).all(axis=0)
    maxima = sample.max(axis=0, initial=0)
    if not is_8_bit[1:].all() or maxima[1:3].min() < 32:
        return
    # If both layouts fit, blue is the column with about as many distinct values as red and green.
    # Labels do too if the points are coloured by label, but then each has only one colour.
    *channel_counts, last_count = (len(np.unique(column)) for column in sample.T[1:])
    colour_count = len(np.unique(sample[:, :3] @ [1 << 16, 1 << 8, 1]))
    varies_like_blue = max(16, min(channel_counts) / 3) < last_count < colour_count / 2
    if not is_8_bit[0] or (varies_like_blue and maxima[3] >= 64):
        raise UserError(
            "its last 3 columns look like red, green and blue, so the last is not a label; "
            "add a column of labels, and name it `label` in a header or a structured array"
        )


def validate_scan(scan: Scan, with_labels: bool) -> Scan:
    """Drop the invalid rows of a reader's result, including any outside its `valid_mask`."""
    check_point_limit(len(scan.points))
    valid_mask = _find_valid_rows(scan)
    if not valid_mask.any():
        raise UserError("has no finite points other than no-data, (0, 0, 0) and withheld ones")
    scan = scan._replace(valid_mask=None) if valid_mask.all() else _select_rows(scan, valid_mask)
    if scan.faces is not None and len(scan.faces) == 0:
        scan = scan._replace(faces=None)
    _check_coordinates(scan.points)
    return scan._replace(labels=_convert_labels(scan) if with_labels else None)


def _find_valid_rows(scan: Scan) -> np.ndarray:
    """Return a mask (n,). Works column by column, which is much faster than `all(axis=1)`."""
    x, y, z = scan.points.T
    valid_mask = np.ones(len(x), bool) if scan.valid_mask is None else scan.valid_mask.copy()
    if scan.faces is None or len(scan.faces) == 0:  # a mesh may repeat a vertex at the origin
        at_origin = (x == 0) & (y == 0) & (z == 0)
        if np.count_nonzero(at_origin) > 1:  # sensors write missing returns as (0, 0, 0)
            valid_mask &= ~at_origin
    if scan.points.min(initial=0) > -998 and scan.points.max(initial=0) < 998:
        return valid_mask  # fast path: no NaN, infinity or no-data value
    for column in x, y, z:
        valid_mask &= np.abs(column) < MAX_COORDINATE
    for column in x, y, z:
        values = column[valid_mask]
        if np.isin(
            np.round([values.min(initial=0), values.max(initial=0)], 3), NODATA_VALUES
        ).any():
            valid_mask[valid_mask] = ~_find_nodata(values)
    return valid_mask


def _find_nodata(values: np.ndarray) -> np.ndarray:
    """Mask each of NODATA_VALUES that is over 10% of its magnitude outside the others' range."""
    mask = np.isin(values.round(3), NODATA_VALUES)
    others, candidates = values[~mask], values[mask]
    low, high = others.min(initial=np.inf), others.max(initial=-np.inf)
    mask[mask] = np.maximum(low - candidates, candidates - high) > 0.1 * np.abs(candidates)
    return mask


def _select_rows(scan: Scan, valid_mask: np.ndarray) -> Scan:
    faces = scan.faces
    if faces is not None:
        new_indices = valid_mask.cumsum() - 1
        faces = new_indices[faces[valid_mask[faces].all(axis=1)]]
    return scan._replace(
        points=scan.points[valid_mask],
        labels=None if scan.labels is None else scan.labels[valid_mask],
        attributes=None if scan.attributes is None else scan.attributes[valid_mask],
        faces=faces,
        valid_mask=valid_mask,
    )


def _check_coordinates(points: np.ndarray) -> None:
    """Reject geographic coordinates, and map coordinates that were rounded to float32."""
    sample = np.sort(points[:: 1 + len(points) // 1000].T)  # (3, m), each axis sorted
    trim = sample.shape[1] // 50  # so that outliers do not count towards the extent
    extents = sample[:, -1 - trim] - sample[:, trim]
    magnitudes = np.maximum(-sample[:, 0], sample[:, -1])

    # A degree is about 100 km, so a scan in degrees is far taller than it is wide.
    width = (sample[:2, -1] - sample[:2, 0]).max()
    if 0 < 100 * width < magnitudes[:2].max() <= 360 and extents[2] > 1000 * width:
        raise UserError(DEGREES_MESSAGE)

    # The values are tested, not the dtype: the rounding survives conversion to float64 or text.
    steps = np.spacing(np.abs(sample[:, sample.shape[1] // 2]).astype(np.float32))
    axis = steps.argmax()
    step = steps[axis]
    if not 0 < extents.max() < MIN_FLOAT32_STEPS * float(step):
        return
    on_grid = (sample % step == 0).all(axis=1)
    is_raster = (on_grid & (steps < step) & (extents > 0)).any()
    is_exact_plane = extents[axis] == 0 and (sample.astype(np.float32) != sample).any()
    if on_grid[axis] and not is_raster and not is_exact_plane:
        raise UserError(
            f"its {AXES[axis]} was rounded to float32, in steps of {step:g}, and the cloud is only "
            f"{extents.max():.3g} across; export it again as float64, or subtract an offset first"
        )


def _convert_labels(scan: Scan) -> np.ndarray:
    """Return the labels as int64, with UNLABELLED for negative values and NaN."""
    values = scan.labels
    if values is None and scan.faces is not None:
        raise UserError(
            "labels must be on a mesh's vertices, not its faces; "
            "save it as a PLY with a vertex property named `label`"
        )
    message = "expected integer labels in a field named `label`, or in the last of 4 or 7 columns"
    if values is None or values.dtype.kind not in "biuf":
        raise UserError(message)
    with np.errstate(invalid="ignore"):  # NaN and infinity cast to arbitrary integers
        labels = values.astype(np.int64)
    is_nan = np.isnan(values)
    if ((labels != values) & ~is_nan).any():
        raise UserError(message)
    labels[is_nan | (labels < 0)] = UNLABELLED
    if np.count_nonzero(np.unique(labels) != UNLABELLED) > MAX_LABELS:
        raise UserError(
            f"its labels have over {MAX_LABELS} distinct values, like a colour or an intensity; "
            "name the correct field `label`"
        )
    return labels
