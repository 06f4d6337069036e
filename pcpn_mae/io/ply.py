"""PLY files. The header is normalised here, and trimesh parses the data."""

import colorsys
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pcpn_mae.errors import UserError, import_optional
from pcpn_mae.io.meshes import iter_records, raise_parse_warnings, triangulate_polygons
from pcpn_mae.io.paths import atomic_write
from pcpn_mae.io.scan import AXES, RGB, Scan, select_fields
from pcpn_mae.io.tables import iter_data_lines
from pcpn_mae.io.validation import check_point_limit

# (name, PLY type, dtype). Map coordinates need double precision.
OUTPUT_FIELDS = [
    *[(axis, "double", "<f8") for axis in AXES],
    *[(channel, "uchar", "u1") for channel in RGB],
    ("label", "int", "<i4"),
]
GREY = (160, 160, 160)


class Element(NamedTuple):
    row_count: int
    properties: list[tuple[str, str]]  # (PLY type, name)


def read_ply(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    with path.open("rb") as file:
        header = _read_header(file)
        elements = _parse_elements(header)
        if "vertex" not in elements:
            raise UserError("has no points: its header declares no vertices")
        vertex_count, properties = elements["vertex"]
        check_point_limit(vertex_count)
        names = ["" if ply_type.startswith("list") else name for ply_type, name in properties]
        selection = select_fields(names, with_labels, attributes)
        encoding = next(tokens[1] for tokens in header if tokens[:1] == ["format"])
        if encoding == "ascii":
            records: list[str] = []
            with io.TextIOWrapper(file, "utf-8", errors="replace") as text:
                lines = iter_data_lines(text, len(header) + 1)
                for element in elements.values():
                    is_list = [ply_type.startswith("list") for ply_type, _ in element.properties]
                    records += iter_records(lines, element.row_count, is_list)
            body = "".join(records).encode()
        else:
            body = file.read()
    # Other properties are renamed, so that trimesh does not build colours or textures from them.
    aliases = [name if name in AXES else f"field{index}" for index, name in enumerate(names)]
    content = _format_header(encoding, elements, aliases)
    vertices, polygons = _parse_body(content, body, has_faces="face" in elements)
    scan = selection.build_scan([vertices[aliases[index]].ravel() for index in selection.indices])
    return scan._replace(faces=triangulate_polygons(polygons, vertex_count))


def _read_header(file: BinaryIO) -> list[list[str]]:
    """Return the lower-case tokens of each header line."""
    header = []
    for line in file:
        header.append(line.decode("utf-8-sig", errors="replace").lower().split())
        if header[0] != ["ply"]:
            raise UserError("does not begin with `ply`; give it the suffix of its actual format")
        if header[-1] == ["end_header"]:
            return header
    raise UserError("truncated inside its header; copy or export it again")


def _parse_elements(header: list[list[str]]) -> dict[str, Element]:
    """Return the non-empty elements. trimesh fails on the empty ones that PCL writes."""
    elements = {}
    for tokens in header:
        match tokens:
            case ["element", name, row_count]:
                element = elements[name] = Element(int(row_count), [])
            case ["property", "list", length_type, item_type, *words]:
                element.properties.append((f"list {length_type} {item_type}", " ".join(words)))
            case ["property", ply_type, *words]:
                element.properties.append((ply_type, " ".join(words)))
    return {name: item for name, item in elements.items() if item.row_count and item.properties}


def _format_header(encoding: str, elements: dict[str, Element], aliases: list[str]) -> bytes:
    """Return a header for trimesh, with the vertex properties named `aliases` and no edges."""
    lines = ["ply", f"format {encoding} 1.0"]
    for element, (row_count, properties) in elements.items():
        lines.append(f"element {'unused' if element == 'edge' else element} {row_count}")
        for index, (ply_type, name) in enumerate(properties):
            alias = f"field{index}"
            if element == "vertex":
                alias = aliases[index]
                if encoding == "ascii" and not ply_type.startswith("list"):
                    ply_type = "double"  # text can exceed its declared type's precision or range
            elif name.startswith("vertex_ind") or len(properties) == 1:
                alias = "vertex_indices"
            lines.append(f"property {ply_type} {alias}")
    return "\n".join([*lines, "end_header\n"]).encode()


def _parse_body(header: bytes, body: bytes, has_faces: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertex properties and the polygons."""
    load_ply = import_optional("trimesh.exchange.ply", "files").load_ply
    for ending in filter(body.endswith, (b"", b"\n", b"\r\n")):  # some writers append a newline
        with suppress(ValueError, TypeError, KeyError, Warning), raise_parse_warnings():
            mesh = load_ply(io.BytesIO(header + body.removesuffix(ending)), skip_materials=True)
            raw = mesh["metadata"]["_ply_raw"]
            if has_faces and isinstance(faces := raw["face"]["data"], np.ndarray):
                sizes = faces["vertex_indices"]["f0"]
                if (sizes != sizes[0]).any():  # trimesh assumes one size for all binary faces
                    break
            return raw["vertex"]["data"], mesh["faces"] if has_faces else np.empty((0, 3))
    raise UserError(
        "its data does not match its header: it is truncated, or its binary faces differ in size; "
        "export it again, with only triangles and no textures"
    )


def make_palette(count: int) -> np.ndarray:
    """Return (count, 3) uint8 colours. Consecutive hues differ by the golden angle."""
    tones = (0.85, 0.9), (0.9, 0.65), (0.5, 0.95)  # (saturation, value)
    colours = [colorsys.hsv_to_rgb((0.6 + i * 0.382) % 1, *tones[i % 3]) for i in range(count)]
    return (255 * np.array(colours)).astype(np.uint8).reshape(count, 3)


def write_ply(
    path: Path, points: np.ndarray, labels: np.ndarray, palette_indices: np.ndarray
) -> None:
    """Write `points` (n, 3) with the label values `labels` (n,) as a binary PLY.

    `palette_indices` (n,) selects each point's colour from `make_palette`; -1 is grey.
    """
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    header += [f"property {ply_type} {name}" for name, ply_type, _ in OUTPUT_FIELDS]
    header += ["end_header\n"]
    palette = make_palette(int(palette_indices.max(initial=0)) + 1)
    colours = np.vstack([palette, np.array(GREY, np.uint8)])[palette_indices]
    dtype = np.dtype([(name, dtype) for name, _, dtype in OUTPUT_FIELDS])
    with atomic_write(path) as file:
        file.write("\n".join(header).encode())
        file.write(np.rec.fromarrays([*points.T, *colours.T, labels], dtype=dtype).data)
