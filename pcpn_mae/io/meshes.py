"""OBJ, OFF and STL files, and surface sampling.

trimesh rejects some valid files and accepts some truncated ones, so its input is normalised and
the counts are checked here.
"""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pcpn_mae.errors import UserError, import_optional
from pcpn_mae.io.scan import AXES, Scan, select_fields
from pcpn_mae.io.tables import COMMENT, Line, iter_data_lines, make_line_error, open_text
from pcpn_mae.io.validation import check_not_truncated, check_point_limit

STL_HEADER_BYTES = 84  # the last four hold the triangle count
STL_TRIANGLE_BYTES = 50


def sample_surface(scan: Scan, count: int) -> Scan:
    """Sample `count` points on a mesh, by area and with a fixed seed. A cloud is returned as is.

    Each sample takes the label and attributes of the nearest vertex of its triangle.
    """
    if scan.faces is None:
        return scan
    trimesh = import_optional("trimesh", "files")
    mesh = trimesh.Trimesh(scan.points, scan.faces, process=False)
    points, face_indices = map(np.asarray, trimesh.sample.sample_surface(mesh, count, seed=0))
    if scan.labels is None and scan.attributes is None:
        return Scan(points, field_names=scan.field_names)
    triangles = scan.faces[face_indices]
    nearest = np.square(scan.points[triangles] - points[:, None]).sum(axis=2).argmin(axis=1)
    vertex_indices = triangles[np.arange(count), nearest]
    return Scan(
        points,
        labels=None if scan.labels is None else scan.labels[vertex_indices],
        attributes=None if scan.attributes is None else scan.attributes[vertex_indices],
        field_names=scan.field_names,
    )


def triangulate_polygons(polygons: np.ndarray | list[list[int]], vertex_count: int) -> np.ndarray:
    """Split polygons into triangle fans (f, 3), and check their vertex indices."""
    faces = import_optional("trimesh", "files").geometry.triangulate_quads(polygons).reshape(-1, 3)
    if ((faces < 0) | (faces >= vertex_count)).any():
        raise UserError("a face has a vertex index out of range; export it again")
    return faces


@contextmanager
def raise_parse_warnings() -> Iterator[None]:
    """trimesh calls `np.fromstring`, which in older NumPy only warns on an invalid token."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "string or file could not be read")
        yield


def iter_records(lines: Iterator[Line], count: int, is_list: Sequence[bool]) -> Iterator[str]:
    """Yield the next `count` records of a text PLY or OFF, each as one line without extra tokens.

    `is_list` tells, for each field, whether it is a length followed by that many items. A record
    may span lines, if it ends at the end of one.
    """
    for index in range(count):
        first_line = next(lines, None)
        if first_line is None:
            check_not_truncated(index, count)
            return
        tokens = _split_tokens(first_line)
        is_wrapped = False
        while len(tokens) < (width := _get_record_width(tokens, is_list)):
            line = next(lines, None)
            if line is None:
                raise make_line_error(*first_line)
            tokens += _split_tokens(line)
            is_wrapped = True
        if is_wrapped and len(tokens) > width:
            raise make_line_error(*first_line)
        yield " ".join(tokens[:width]) + "\n"


def _split_tokens(line: Line) -> list[str]:
    _, text = line
    if "\0" in text:
        raise make_line_error(*line)
    return (COMMENT.sub("", text) if "#" in text else text).split()


def _get_record_width(tokens: list[str], is_list: Sequence[bool]) -> int:
    width = 0
    for has_length in is_list:
        if has_length and width < len(tokens):
            width += int(tokens[width])
        width += 1
    return width


def read_off(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    select_fields(AXES, with_labels, attributes)  # rejects any attribute
    with open_text(path) as file:
        lines = iter_data_lines(file)
        _, header = next(lines, (0, ""))
        if not re.search(r"OFF\s*\d", header):  # ModelNet puts the counts on the first line
            header += next(lines, (0, ""))[1]
        counts = re.match(r"\s*(?:ST)?C?N?OFF\s*(?:#.*\s+)?(\d+)\s+(\d+)", header)
        if counts is None:
            raise UserError("does not begin with OFF and its counts; export it as a text OFF")
        vertex_count, face_count = map(int, counts.groups())
        check_point_limit(vertex_count)
        vertices = "".join(iter_records(lines, vertex_count, is_list=[False] * 3))
        faces = "".join(iter_records(lines, face_count, is_list=[True]))
    content = io.StringIO(f"OFF\n{vertex_count} {face_count}\n{vertices}{faces}")
    mesh = import_optional("trimesh.exchange.off", "files").load_off(content)
    return Scan(mesh["vertices"], faces=triangulate_polygons(mesh["faces"], vertex_count))


def read_obj(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    """Parsed here: trimesh resolves relative indices wrongly, and point-cloud-utils rounds."""
    select_fields(AXES, with_labels, attributes)  # rejects any attribute
    with open_text(path) as file:
        content = file.read()
    check_point_limit(content.count("\nv "))
    content = re.sub(r"#(?<!\.#).*", "", content)  # MSVC's 1.#INF is not a comment
    content = content.replace("\\\n", " ")  # line continuation
    vertices: list[str] = []
    polygons: list[list[int]] = []
    for text in content.split("\n"):
        match text.split():
            case ["v", *_]:
                vertices.append(text)
            case ["f", *references]:
                indices = [int(reference.partition("/")[0]) for reference in references]
                # Indices are 1-based; negative ones are relative to the vertices read so far.
                polygons.append([i + len(vertices) if i < 0 else i - 1 for i in indices])
    if not vertices:
        raise UserError("has no points: no line begins with `v`")
    if polygons:
        check_not_truncated(len(polygons[-1]), 3, "vertices in the last face")
    points = np.loadtxt(vertices, usecols=(1, 2, 3), ndmin=2, comments=None)
    return Scan(points, faces=triangulate_polygons(polygons, len(points)))


def read_stl(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    select_fields(AXES, with_labels, attributes)  # rejects any attribute
    with path.open("rb") as file:
        header = file.read(STL_HEADER_BYTES)
        face_count = int.from_bytes(header[-4:], "little")
        body_size = face_count * STL_TRIANGLE_BYTES
        size_matches = path.stat().st_size == STL_HEADER_BYTES + body_size
        if size_matches or b"\0" in header[-4:]:  # binary files may begin with "solid" too
            check_point_limit(3 * face_count)
            content = header + file.read(body_size)
            check_not_truncated(len(content), STL_HEADER_BYTES + body_size, "bytes")
            if file.read().strip(b" \r\n\0"):
                raise UserError("has more data than its header declares; export it again")
        else:
            content = (header + file.read()).lower().replace(b"\r", b"\n")
            content = re.sub(rb"[\0\x80-\xff]", b"?", content)  # names may be in any encoding
            content = content.replace(b"normal", b"")  # trimesh logs a traceback for invalid ones
            face_count = len(re.findall(rb"\n[ \t]*outer\s+loop", content))
            check_point_limit(3 * face_count)
    trimesh = import_optional("trimesh", "files")
    with raise_parse_warnings():
        loaded = trimesh.exchange.stl.load_stl(io.BytesIO(content))
    solids = list(loaded["geometry"].values()) if "geometry" in loaded else [loaded]
    if not solids or sum(len(solid["faces"]) for solid in solids) < face_count:
        raise UserError("is truncated, or has no triangles before `endsolid`; export it again")
    if len(solids) == 1:
        return Scan(solids[0]["vertices"].astype(np.float64), faces=solids[0]["faces"])
    meshes = [trimesh.Trimesh(solid["vertices"], solid["faces"]) for solid in solids]
    mesh = trimesh.util.concatenate(meshes)  # each solid's duplicate vertices are merged
    return Scan(np.array(mesh.vertices), faces=np.array(mesh.faces))
