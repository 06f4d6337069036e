"""PCD files. The header is normalised here, and pypcd4 parses the data."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pcpn_mae.errors import UserError, import_optional
from pcpn_mae.io.scan import RGB, Scan, select_fields
from pcpn_mae.io.validation import check_not_truncated, check_point_limit


def read_pcd(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    with path.open("rb") as file:
        header = _read_header(file)
        height = int(header.get("HEIGHT", ["1"])[0])
        count = int(header["POINTS"][0]) if "POINTS" in header else int(header["WIDTH"][0]) * height
        check_point_limit(count)
        body = file.read()
    if count == 0 or not body:
        raise UserError("has no points, or is truncated")
    encoding = header["DATA"][0].lower()
    if encoding == "ascii":  # pypcd4 requires exactly one space between values
        body = b"\n".join(b" ".join(line.split()) for line in body.splitlines())
    content = io.BytesIO(_format_header(header, count, encoding) + body)
    rows = import_optional("pypcd4", "files").PointCloud.from_fileobj(content).pc_data.ravel()
    row_count = len(rows)
    if "compressed" in encoding:  # pypcd4 does not compare POINTS with the uncompressed size
        row_count = int.from_bytes(body[4:8], "little") // rows.itemsize
    check_not_truncated(row_count, count)
    if row_count > count:
        raise UserError(f"has {row_count:,} rows, but its header declares {count:,}; fix POINTS")

    fields: list[tuple[str, np.ndarray]] = []
    for index, name in enumerate(header["FIELDS"]):
        if name != "_" and header["COUNT"][index] == "1":  # `_` is padding
            values = rows[f"field{index}"]
            if name in ("RGB", "RGBA"):
                fields += zip(RGB, _unpack_rgb(values, header["TYPE"][index]), strict=True)
            else:
                fields.append((name, values))
    selection = select_fields([name for name, _ in fields], with_labels, attributes)
    return selection.build_scan([fields[index][1] for index in selection.indices])


def _read_header(file: BinaryIO) -> dict[str, list[str]]:
    """Map each keyword to its values, in upper case, with defaults for optional keywords."""
    header = {}
    for line in file:
        if tokens := line.decode("utf-8-sig", errors="replace").upper().split():
            header[tokens[0]] = tokens[1:]
        if "FIELDS" in header and "DATA" in header:
            width = len(header["FIELDS"])
            return {"SIZE": ["4"] * width, "TYPE": ["F"] * width, "COUNT": ["1"] * width} | header
    raise UserError("has no PCD header with FIELDS and DATA; copy or export it again")


def _format_header(header: dict[str, list[str]], count: int, encoding: str) -> bytes:
    """Return a header for pypcd4, with fields named by index and those of COUNT 0 removed."""
    width = len(header["FIELDS"])
    entries = {"FIELDS": [f"field{index}" for index in range(width)]}
    entries |= {key: header[key] for key in ("SIZE", "TYPE", "COUNT")}
    if encoding == "ascii":  # text can be more precise than its declared type
        entries |= {"SIZE": ["8"] * width, "TYPE": ["F"] * width}
    indices = [index for index in range(width) if header["COUNT"][index] != "0"]
    lines = [" ".join([key, *(values[i] for i in indices)]) for key, values in entries.items()]
    return "\n".join([*lines, f"WIDTH {count}", f"POINTS {count}", f"DATA {encoding}\n"]).encode()


def _unpack_rgb(values: np.ndarray, declared_type: str) -> np.ndarray:
    """Split 0xAARRGGBB, stored as an integer or as the bits of a float32, into (3, n) bytes."""
    if values.itemsize != 4:  # parsed from text, where either form occurs under either type
        with np.errstate(invalid="ignore", over="ignore"):
            integers, floats = values.astype(np.int64), values.astype(np.float32)
        is_integer = (integers == values).all() and (
            declared_type != "F" or (floats != values).any()
        )
        values = integers.astype(np.uint32) if is_integer else floats
    return np.ascontiguousarray(values).view(np.uint8).reshape(-1, 4).T[2::-1]
