"""PLY files. Those that are malformed are tested with the other meshes."""

from pathlib import Path

import numpy as np
import pytest
import trimesh
from io_helpers import (
    CUBE,
    LABELS,
    MIXED_POLYGONS,
    OFFSET,
    POINTS,
    QUADS,
    assert_equal,
    compute_area,
    encode_ply,
    format_table,
    read_content,
    use_temporary_directory,  # noqa: F401
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    make_palette,
    read_scan,
    sample_surface,
    write_ply,
)
from pcpn_mae.io.validation import MAX_LABELS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.mark.parametrize(
    "encoding, faces",
    [
        ("ascii", QUADS),
        ("ascii", MIXED_POLYGONS),
        ("binary_little_endian", QUADS),
        ("binary_big_endian", QUADS),
    ],
)
def test_ply_meshes(encoding: str, faces: list[list[int]]) -> None:
    mesh = read_content("cube.ply", encode_ply(encoding, faces, trailer=b"\r\n"), with_labels=True)
    assert_equal(mesh.points, CUBE)
    assert_equal(mesh.labels, np.arange(8))
    assert compute_area(mesh) == 6
    samples = sample_surface(mesh, 200)
    assert_equal(samples.labels, samples.points.round() @ [4, 2, 1])


@pytest.mark.parametrize(
    "content",
    [
        encode_ply(
            "ascii", [], "element edge 1\nproperty int vertex1\nproperty int vertex2\n", b"0 1\n"
        ),
        encode_ply(
            "binary_little_endian", [], "element grid 0\nelement eye 1\nproperty int x\n", b"1234"
        ),
        b"\xef\xbb\xbf" + encode_ply("ascii", []).replace(b"\n", b"\r\n"),
    ],
    ids=["edges", "PCL", "Notepad"],
)
def test_ply_clouds(content: bytes) -> None:
    cloud = read_content("cloud.ply", content)
    assert_equal(cloud.points, CUBE)
    assert cloud.faces is None


def test_write_ply_stores_label_values_and_colours() -> None:
    write_ply(Path("out/a.ply"), POINTS, np.array([40, 1, 7])[LABELS], LABELS)
    assert_equal(
        read_scan(Path("out/a.ply"), with_labels=True).labels, np.array([40, 1, 7])[LABELS]
    )
    colours = trimesh.load("out/a.ply").metadata["_ply_raw"]["vertex"]["data"]["green"]
    assert_equal(colours, make_palette(3)[LABELS, 1])
    assert len(np.unique(make_palette(MAX_LABELS), axis=0)) == MAX_LABELS


def format_header(vertex_count: int, extra_lines: str = "") -> str:
    header = f"ply\nformat ascii 1.0\nelement vertex {vertex_count}\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    return f"{header}{extra_lines}end_header\n"


def test_palette_index_minus_one_is_grey() -> None:
    write_ply(Path("a.ply"), POINTS, LABELS - 1, LABELS - 1)
    scan = read_scan(Path("a.ply"), True, ["red", "green", "blue"])
    assert_equal(scan.labels, LABELS - 1)
    assert_equal(scan.attributes, np.r_[[[160] * 3], make_palette(2)][LABELS])


def test_text_declared_as_float_keeps_its_precision() -> None:
    np.savetxt("scan.ply", POINTS + OFFSET, header=format_header(40), comments="")
    assert_equal(read_scan(Path("scan.ply")).points, POINTS + OFFSET)


@pytest.mark.parametrize("row", ["{x} {y} {z} \n9 {label} ", "{x}\n{y}\n{z}\n9\n{label}"])
def test_vertex_may_span_lines(row: str) -> None:
    content = format_table(row, format_header(40, "property uchar red\nproperty int label\n"))
    scan = read_content("scan.ply", content, with_labels=True)
    assert_equal(scan.points, POINTS)
    assert_equal(scan.labels, LABELS)


def test_labels_on_faces_are_rejected() -> None:
    faces = "element face 2\nproperty list uchar int vertex_indices\nproperty int label\n"
    content = format_header(3, faces) + "0 0 0\n1 0 0\n0 1 0\n3 0 1 2 7\n3 2 1 0 8\n"
    assert compute_area(read_content("a.ply", content)) == 1
    with pytest.raises(UserError, match="labels must be on a mesh's vertices"):
        read_content("a.ply", content, with_labels=True)


@pytest.mark.parametrize("encoding", ["ascii", "binary_big_endian"])
@pytest.mark.parametrize("attribute", ["label", "SCALAR_Label"])
def test_surface_samples_carry_attributes(attribute: str, encoding: str) -> None:
    Path("cube.ply").write_bytes(encode_ply(encoding, QUADS))
    samples = sample_surface(read_scan(Path("cube.ply"), attributes=[attribute]), 100)
    assert_equal(samples.attributes, samples.points.round() @ [[4], [2], [1]])
    assert samples.field_names == ("classification", "label")
