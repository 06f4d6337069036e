"""OBJ, OFF and STL files, PLY faces, and surface sampling."""

from pathlib import Path

import numpy as np
import pytest
import trimesh
from io_helpers import (
    CUBE,
    MIXED_POLYGONS,
    OFFSET,
    POINTS,
    QUADS,
    assert_equal,
    compute_area,
    encode_ply,
    read_content,
    use_temporary_directory,  # noqa: F401
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    read_scan,
    sample_surface,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

SAME_BYTES_AS_QUADS = [QUADS[0], [4, 6, 7], [0, 4, 5, 1, 3]]


def format_obj(
    template: str = "{}", faces: list[list[int]] = QUADS, first_index: int = 1, x: int = 0
) -> str:
    lines = [f"v {a + x} {b} {c}" for a, b, c in CUBE] + ["vt 0 0", "vn 0 0 1"]
    for face in faces:
        lines.append("f " + " ".join(template.format(index + first_index) for index in face))
    return "\n".join(lines) + "\n"


def format_off(head: str = "OFF\n8 7 0\n", colour: str = "") -> str:
    lines = [" ".join(map(str, vertex)) for vertex in CUBE]
    lines += [" ".join(map(str, [len(face), *face])) for face in MIXED_POLYGONS]
    return head + "".join(f"{line}{colour}\n" for line in lines)


CUBES = {
    "relative.obj": format_obj("{}//-1", first_index=-8).encode(),
    "textured.obj": format_obj("{}/1/1", MIXED_POLYGONS).encode(),
    "tabs.obj": format_obj().replace(" ", "\t").replace("\n", "\r\n  ").encode(),
    "latin1.obj": ("# Würfel in C:\\\n" + format_obj().replace("\n", " # é\n")).encode("latin-1"),
    "bom.obj": format_obj().encode("utf-8-sig"),
    "continued.obj": format_obj().replace("f 1 2 ", "f 1 \\\n2 \\\n").encode(),
    "materials.obj": format_obj().replace("\nf 1", "\nusemtl a\nf 1").encode(),
    "comments.off": format_off("# Würfel\nOFF # kind\n\n8 7 0\n# vertices\n").encode("latin-1"),
    "modelnet.off": format_off("OFF8 7 0\n").encode(),
    "coloured.off": format_off("COFF\n8 7 0\n", " 0.5 0 0 1").encode(),
}


@pytest.mark.parametrize("name", CUBES)
def test_mesh_dialects_are_read(name: str) -> None:
    mesh = read_content(name, CUBES[name])
    assert_equal(mesh.points, CUBE)
    assert compute_area(mesh) == 6


def test_negative_obj_indices_are_relative_to_their_line() -> None:
    relative = read_content("a.obj", format_obj(first_index=-8) + format_obj(first_index=-8, x=5))
    absolute = read_content("b.obj", format_obj(first_index=1) + format_obj(first_index=9, x=5))
    assert_equal(relative.faces, absolute.faces)
    assert np.ptp(sample_surface(relative, 500).points[:, 0]) == 6


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.obj", format_obj().replace("v 0 1 0", "v 0 one 0"), "one"),
        ("a.obj", format_obj().replace("v 0 1 0", "v 0 1 1.#INF"), "INF"),
        ("a.obj", format_obj() + "f 1 2", "truncated"),
        ("a.obj", "# nothing\n", "has no points"),
        ("a.obj", format_obj() + "f 1 \\\n2 3\nf 1 2 9\n", "out of range"),
        ("a.obj", format_obj() + "f 0 1 2\n", "out of range"),
        ("a.off", format_off().replace("3 4 7 5", "3 4 7"), "line 13 "),
        ("a.off", "OFF BINARY\n\0\0\0\x08", "as a text OFF"),
        ("a.ply", encode_ply("ascii", QUADS).replace(b"0 0 1 9 1", b"0 0 1 9"), "line 16 "),
        ("a.ply", encode_ply("binary_big_endian", [[0, 1, 8]]), "out of range"),
        (
            "a.ply",
            encode_ply("binary_big_endian", QUADS, trailer=b"\1"),
            "does not match its header",
        ),
        ("a.ply", encode_ply("ascii", QUADS).replace(b"4 0 1 3 2", b"4 0 1 3 x"), "does not match"),
        ("a.ply", encode_ply("binary_big_endian", QUADS)[:-1], "truncated"),
        ("a.ply", encode_ply("binary_big_endian", MIXED_POLYGONS), "only triangles"),
        ("a.ply", encode_ply("binary_big_endian", SAME_BYTES_AS_QUADS), "only triangles"),
        ("a.ply", format_obj(), "does not begin with `ply`"),
    ],
    ids=lambda value: value[:12],
)
def test_malformed_meshes_are_rejected(name: str, content: str | bytes, message: str) -> None:
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_content(name, content)


def export_sphere(file_type: str) -> bytes:
    """Return a sphere of 80 triangles, as trimesh exports it."""
    sphere = trimesh.creation.icosphere(1)
    if file_type == "ply_ascii":
        return trimesh.exchange.ply.export_ply(sphere, encoding="ascii")
    sphere.export(f"mesh.{file_type[:3]}", file_type)
    return Path(f"mesh.{file_type[:3]}").read_bytes()


@pytest.mark.parametrize("file_type", ["off", "stl", "stl_ascii", "ply", "ply_ascii"])
def test_complete_meshes_are_read_and_truncated_ones_rejected(file_type: str) -> None:
    name, content = f"mesh.{file_type[:3]}", export_sphere(file_type)
    mesh = read_content(name, content)
    np.testing.assert_allclose(
        mesh.points[mesh.faces], trimesh.creation.icosphere(1).triangles, atol=1e-6
    )
    for fraction in (0.2, 0.8):
        end = int(fraction * len(content))
        line_end = content.rfind(b"\n", 0, end) + 1 or end
        with pytest.raises(UserError, match=f"{name}.*truncated"):
            read_content(name, content[:line_end])


def test_stl_with_a_misleading_header_or_several_solids() -> None:
    sphere = compute_area(read_content("a.stl", export_sphere("stl")))
    assert (
        compute_area(read_content("a.stl", b"solid W\xfcrfel" + export_sphere("stl")[12:] + b"\n"))
        == sphere
    )
    solid = export_sphere("stl_ascii").replace(b"solid", b"SOLID W\xfcrfel") + b"\n"
    assert compute_area(read_content("a.stl", solid * 2)) == pytest.approx(2 * sphere)
    with pytest.raises(UserError, match="truncated"):
        read_content("a.stl", solid + solid[:500])


def test_text_stl_requires_valid_vertices_but_not_normals(caplog: pytest.LogCaptureFixture) -> None:
    content = b"solid\nfacet normal -1.#IND 0 0\nouter loop\n"
    content += b"vertex 0 0 0\nvertex 2 0 0\nvertex 0 1 0.00\nendloop\nendfacet\nendsolid\n"
    assert compute_area(read_content("a.stl", content)) == 1
    assert "normals" not in caplog.text
    with pytest.raises(UserError):
        read_content("a.stl", content.replace(b"0.00", b"0.\xff1"))


@pytest.mark.parametrize("file_type", ["off", "stl", "stl_ascii", "ply", "ply_ascii"])
def test_truncation_at_any_offset_is_rejected(file_type: str) -> None:
    name, content = f"é 点.{file_type[:3]}", export_sphere(file_type)
    assert compute_area(read_content(name, content)) > 11
    for end in range(1, len(content) - 10, 23):
        with pytest.raises(UserError):
            read_content(name, content[:end])


def test_binary_ply_truncated_before_its_faces_is_rejected() -> None:
    with pytest.raises(UserError, match="truncated"):
        read_content("a.ply", export_sphere("ply")[: -80 * 13])


def test_meshes_keep_map_coordinates_and_the_order_of_triangles() -> None:
    points = POINTS[:8] + OFFSET
    faces = [[4, 6, 7], [0, 1, 3], [5, 2, 0]]
    rows = [" ".join(map(str, point)) for point in points]
    body = "\n".join(rows + [f"3 {a} {b} {c}" for a, b, c in faces])
    header = "ply\nformat ascii 1.0\nelement vertex 8\n"
    header += "".join(f"property double {axis}\n" for axis in "xyz")
    header += "element face 3\nproperty list uchar int vertex_index\nend_header\n"
    statements = [f"v {row}" for row in rows] + [f"f {a} {b} {c}" for a, b, c in np.add(faces, 1)]
    contents = {"a.ply": header + body, "a.off": "OFF 8 3\n" + body, "a.obj": "\n".join(statements)}
    for name, content in contents.items():
        mesh = read_content(name, "\ufeff" + content)
        assert_equal(mesh.points, points)
        assert_equal(mesh.faces, faces)


def test_polygons_become_fans() -> None:
    pentagon = [[0, 1, 2, 3, 4]]
    fan = [[0, 1, 2], [0, 2, 3], [0, 3, 4]]
    assert_equal(read_content("a.obj", format_obj(faces=pentagon)).faces, fan)
    assert_equal(
        read_content("a.off", format_off("OFF 8 1\n").replace("4 0 1 3 2", "5 0 1 2 3 4")).faces,
        fan,
    )
    assert_equal(read_content("a.ply", encode_ply("ascii", pentagon * 2)).faces, fan * 2)
    assert_equal(read_content("a.ply", encode_ply("binary_big_endian", pentagon)).faces, fan)


def test_meshes_are_sampled_by_area_without_invalid_vertices() -> None:
    vertices = "v nan 0 0\nv 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 1\nv 3 0 1\nv 0 3 1\n"
    mesh = read_content("two.obj", vertices + "f 1 2 3\nf 2 3 4\nf 5 6 7\n")
    assert_equal(mesh.faces, [[0, 1, 2], [3, 4, 5]])
    samples = sample_surface(mesh, 5000).points
    assert samples[:, 2].mean() == pytest.approx(0.9, abs=0.02)
    first_sample = sample_surface(mesh, 1).points  # old checkpoints need the same seeded samples
    np.testing.assert_allclose(first_sample, [[0.80936014, 0.12292057, 1]])


@pytest.mark.parametrize("name", ["textured.obj", "modelnet.off"])
def test_mesh_formats_without_fields_reject_attributes(name: str) -> None:
    Path(name).write_bytes(CUBES[name])
    with pytest.raises(UserError, match="no attribute `red`; available attributes: none"):
        read_scan(Path(name), attributes=["red"])
