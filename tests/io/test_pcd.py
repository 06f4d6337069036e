"""PCD files."""

from pathlib import Path

import numpy as np
import pytest
from io_helpers import (
    LABELS,
    OFFSET,
    POINTS,
    assert_equal,
    encode_pcd,
    format_table,
    make_records,
    read_content,
    use_temporary_directory,  # noqa: F401
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    read_scan,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_pcd_with_padding_and_upper_case(encoding: str) -> None:
    axes = [(axis, "f4") for axis in "XYZ"]
    dtype = np.dtype([("_", "u1", 3), *axes, ("none", "u1", 0), ("Label", "u2"), ("last", "f8")])
    fields = np.zeros(40, dtype)
    fields["X"], fields["Y"], fields["Z"] = POINTS.T
    fields["Label"] = LABELS
    content = encode_pcd(fields, encoding)
    result = read_content("scan.pcd", content, with_labels=True)
    assert_equal(result.points, POINTS.astype(np.float32))
    assert_equal(result.labels, LABELS)
    with pytest.raises(UserError, match="truncated"):
        read_content("scan.pcd", content[:-5])


def test_pcd_without_count_or_points() -> None:
    head = "VERSION .5\nFIELDS x y z\nSIZE 8 8 8\nTYPE F F F\nWIDTH 40\nHEIGHT 1\nDATA ascii\n"
    assert_equal(read_content("scan.pcd", format_table(head=head)).points, POINTS)
    with pytest.raises(UserError, match="two"):
        read_content("scan.pcd", format_table(head=head + "1 two 3\n"))
    with pytest.raises(UserError, match="has 41 rows"):
        read_content("scan.pcd", format_table(head=head + "1 2 3\n"))


def test_compressed_pcd_with_a_wrong_count_is_rejected() -> None:
    content = encode_pcd(make_records("x y z", *POINTS.T), "binary_compressed")
    with pytest.raises(UserError, match="has 40 rows"):
        read_content("scan.pcd", content.replace(b"POINTS 40", b"POINTS 39"))


@pytest.mark.parametrize("height", [1, 5, 50])
def test_missing_returns_are_dropped_whether_or_not_organised(height: int) -> None:
    points = np.r_[np.zeros((10, 3)), POINTS]
    scan = read_content("scan.pcd", encode_pcd(make_records("x y z", *points.T), height=height))
    assert_equal(scan.points, POINTS)
    assert scan.dropped_count == 10


def test_text_declared_as_float32_keeps_its_precision() -> None:
    content = encode_pcd(make_records("x y z", *(POINTS + OFFSET).T), "ascii")
    scan = read_content("scan.pcd", content.replace(b"SIZE 8 8 8", b"SIZE 4 4 4"))
    assert_equal(scan.points, POINTS + OFFSET)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
@pytest.mark.parametrize(
    "name, dtype, alpha", [("rgb", "f4", 0), ("rgba", "u4", 255), ("rgb", "u4", 0)]
)
def test_packed_colours_are_unpacked(name: str, dtype: str, alpha: int, encoding: str) -> None:
    colours = np.random.default_rng(0).integers(0, 256, (40, 3))
    packed = (colours @ [1 << 16, 1 << 8, 1] + (alpha << 24)).astype("u4").view(dtype)
    Path("scan.pcd").write_bytes(
        encode_pcd(make_records(f"x y z {name}", *POINTS.T, packed), encoding)
    )
    scan = read_scan(Path("scan.pcd"), attributes=["red", "green", "blue"])
    assert_equal(scan.attributes, colours)
    assert scan.field_names == ("red", "green", "blue")
