"""Sample data and encoders for the tests of pcpn_mae.io, which run without a conftest."""

import struct
from pathlib import Path

import laspy
import lzf
import numpy as np
import pytest
import trimesh

from pcpn_mae.io import (
    Scan,
    read_scan,
    write_ply,
)

POINTS = (np.random.default_rng(0).normal(size=(40, 3)) + [0, 0, 1234]).round(4)
LABELS = np.arange(40) % 3
OFFSET = np.array([500_000.0, 5_400_000.0, 100.0])
CUBE = np.indices((2, 2, 2)).reshape(3, -1).T
QUADS = [[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]]
MIXED_POLYGONS = [QUADS[0], [4, 6, 7], [4, 7, 5], *QUADS[2:]]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def read_content(name: str, content: str | bytes, with_labels: bool = False) -> Scan:
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_scan(Path(name), with_labels)


def assert_equal(actual: np.ndarray | None, expected: object) -> None:
    assert actual is not None and actual.shape == np.shape(np.asarray(expected))
    np.testing.assert_array_equal(actual, expected)


def compute_area(mesh: Scan) -> float:
    return trimesh.Trimesh(mesh.points, mesh.faces, process=False).area


def format_table(
    row: str = "{x} {y} {z}", head: str = "", end: str = "\n", decimal: str = "."
) -> str:
    rows = []
    for i, (x, y, z) in enumerate(POINTS):
        cells = row.format(x=x, y=y, z=z, i=i, id=1001 + 3 * i, mixed=7 * i % 40, label=i % 3)
        rows.append(cells.replace(".", decimal))
    return head + end.join(rows) + end


def make_records(names: str, *columns: np.ndarray) -> np.ndarray:
    dtype = [(name, column.dtype) for name, column in zip(names.split(), columns, strict=True)]
    return np.rec.fromarrays(columns, dtype=dtype)


def encode_pcd(fields: np.ndarray, encoding: str = "binary", height: int = 1) -> bytes:
    names = fields.dtype.names or ()
    header = [
        "# .PCD v0.7 für Tests",
        "FIELDS " + " ".join(names),
        "SIZE " + " ".join(str(fields[name].itemsize) for name in names),
        "TYPE " + " ".join(fields[name].dtype.kind.upper() for name in names),
        "COUNT " + " ".join(str(fields[name][0].size) for name in names),
        f"WIDTH {len(fields) // height}\nHEIGHT {height}\nPOINTS {len(fields)}\nDATA {encoding}\n",
    ]
    body = fields.tobytes()
    if encoding == "ascii":
        rows = np.column_stack([fields[name] for name in names]).tolist()
        body = "".join("\t".join(map(str, row)) + "\n" for row in rows).encode()
    elif encoding == "binary_compressed":
        packed = lzf.compress(b"".join(fields[name].tobytes() for name in names), 2 * len(body))
        body = struct.pack("<II", len(packed), len(body)) + packed
    return "\n".join(header).encode("latin-1") + body


def make_las(points: np.ndarray, labels: np.ndarray, point_format: int = 6) -> laspy.LasData:
    header = laspy.LasHeader(point_format=point_format)
    header.offsets = points.min(axis=0).round()
    header.scales = np.full(3, 1e-4)
    data = laspy.LasData(header)
    data.xyz = points
    data.classification = labels
    return data


def write_cloud(suffix: str, points: np.ndarray, labels: np.ndarray) -> Path:
    path = Path(f"scan{suffix}")
    if suffix == ".npy":
        np.save(path, np.c_[points, labels])
    elif suffix == ".npz":
        np.savez(path, points=points, labels=labels)
    elif suffix == ".ply":
        write_ply(path, points, labels, labels)
    elif suffix == ".pcd":
        path.write_bytes(encode_pcd(make_records("x y z label", *points.T, labels)))
    elif suffix in (".las", ".laz"):
        make_las(points, labels).write(path)
    else:
        np.savetxt(path, np.c_[labels, points], header="label x y z")
    return path


def encode_ply(
    encoding: str, faces: list[list[int]], extra_header: str = "", trailer: bytes = b""
) -> bytes:
    """Encode a cube whose faces have a flag and texture coordinates before their indices."""
    header = f"ply\nformat {encoding} 1.0\ncomment 3 März\nelement vertex 8\n"
    header += "property double x\nproperty float y\nproperty short z\n"
    header += "property float scalar_Classification\nproperty uint8 scalar_Label\n"
    header += f"element face {len(faces)}\nproperty uchar flag\n"
    header += "property list uchar float texcoord\nproperty list uchar int vertex_indices\n"
    records = [("dfhfB", [*vertex, 9, i]) for i, vertex in enumerate(CUBE.tolist())]
    records += [(f"BB2fB{len(face)}i", [1, 2, 0, 1, len(face), *face]) for face in faces]
    order = ">" if "big" in encoding else "<"
    body = b"".join(struct.pack(order + codes, *values) for codes, values in records)
    if encoding == "ascii":
        body = "".join(" ".join(map(str, values)) + "\n" for _, values in records).encode()
    return f"{header}{extra_header}end_header\n".encode("latin-1") + body + trailer
