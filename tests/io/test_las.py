"""LAS and LAZ files."""

from pathlib import Path

import laspy
import numpy as np
import pytest
from io_helpers import (
    LABELS,
    OFFSET,
    POINTS,
    assert_equal,
    make_las,
    read_content,
    use_temporary_directory,  # noqa: F401
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    UNLABELLED,
    read_scan,
    write_las,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_points_are_dropped(point_format: int) -> None:
    data = make_las(POINTS, LABELS, point_format)
    data.withheld = np.arange(40) == 7
    data.write("scan.las")
    result = read_scan(Path("scan.las"), with_labels=True)
    assert_equal(result.labels, np.delete(LABELS, 7))
    assert_equal(result.valid_mask, np.arange(40) != 7)


def test_flat_terrain_in_degrees_is_rejected() -> None:
    data = laspy.LasData(laspy.LasHeader())
    data.header.scales = np.array([1e-7, 1e-7, 1e-2])
    data.xyz = POINTS * [0.01, 0.01, 0.1] + [5, 52, 0]
    data.write("scan.las")
    with pytest.raises(UserError, match="degrees.*reproject"):
        read_scan(Path("scan.las"))


def test_lazrs_panic_becomes_a_user_error() -> None:
    make_las(POINTS, LABELS, point_format=1).write("scan.laz")
    content = bytearray(Path("scan.laz").read_bytes())
    record_offset = content.index(b"laszip encoded") + 52
    content[record_offset] = 1  # the compressor of LASzip 1.2, which has no chunks
    content[record_offset + 12 : record_offset + 16] = b"\xff" * 4
    with pytest.raises(UserError, match="old.laz.*old compression.*laszip"):
        read_content("old.laz", bytes(content))
    assert len(read_scan(Path("scan.laz")).points) == 40


@pytest.mark.parametrize("name", ["out.las", "out.LAZ"])
@pytest.mark.parametrize("source", ["in.las", "in.laz"])
@pytest.mark.parametrize("point_format", [3, 7])
def test_las_copy_changes_only_the_classes(point_format: int, source: str, name: str) -> None:
    data = make_las(POINTS + OFFSET, np.full(40, 9), point_format)
    data.add_extra_dim(laspy.ExtraBytesParams("height", "f4"))
    data.height = POINTS[:, 0]
    data.withheld = LABELS == 0
    data.synthetic = LABELS == 1
    data.red = np.arange(40)
    data.vlrs.append(laspy.VLR("custom", 1, "", b"short"))
    if point_format == 7:
        data.evlrs = laspy.vlrs.vlrlist.VLRList([laspy.VLR("custom", 2, "", b"long")])
    data.write(source)

    write_las(Path(name), Path(source), np.array([UNLABELLED, 2, 31])[LABELS])
    copy = laspy.read(name)
    data.classification = np.array([9, 2, 31])[LABELS]
    assert copy.points.array.tobytes() == data.points.array.tobytes()
    assert_equal(copy.xyz, data.xyz)
    assert copy.header.are_points_compressed == (name == "out.LAZ")
    assert copy.vlrs.get_by_id("custom")[0].record_data == b"short"
    assert point_format == 3 or copy.evlrs[0].record_data == b"long"


def test_las_1_0_with_a_latin_header_is_copied() -> None:
    make_las(POINTS, LABELS, point_format=1).write("scan.las")
    content = bytearray(Path("scan.las").read_bytes())
    content[25:30] = b"\0M\xe4rz"  # the minor version, and the system identifier
    Path("scan.las").write_bytes(content)
    write_las(Path("out.las"), Path("scan.las"), LABELS + 4)
    assert_equal(read_scan(Path("out.las"), with_labels=True).labels, LABELS + 4)
    assert Path("out.las").read_bytes()[26:30] == b"M\xe4rz"


def test_copc_index_is_not_copied() -> None:
    data = make_las(POINTS, LABELS)
    data.vlrs.append(laspy.VLR("copc", 1, "", bytes(160)))
    data.write("scan.laz")
    write_las(Path("out.laz"), Path("scan.laz"), LABELS + 4)
    assert not laspy.read("out.laz").vlrs.get_by_id("copc")


@pytest.mark.parametrize("point_format, value", [(3, 32), (6, 256), (6, -2)])
def test_out_of_range_class_is_rejected(point_format: int, value: int) -> None:
    make_las(POINTS, LABELS, point_format).write("scan.las")
    with pytest.raises(UserError, match=f"point format {point_format} .* not {value};"):
        write_las(Path("out.las"), Path("scan.las"), np.array([1, 2, value])[LABELS])
    assert not Path("out.las").exists()


@pytest.mark.parametrize("dtype, scale", [("u2", None), ("f4", None), ("i2", 0.5)])
def test_label_dimension_is_read_and_written_instead_of_classification(
    dtype: str, scale: float | None
) -> None:
    data = make_las(POINTS, np.full(40, 2))
    scaling = {"scales": np.array([scale]), "offsets": np.zeros(1)} if scale else {}
    data.add_extra_dim(laspy.ExtraBytesParams("Label", dtype, **scaling))
    data["Label"] = LABELS + 20
    data.write("scan.laz")
    assert_equal(read_scan(Path("scan.laz"), True).labels, LABELS + 20)
    write_las(Path("out.laz"), Path("scan.laz"), np.array([UNLABELLED, 300, 7])[LABELS])
    assert_equal(read_scan(Path("out.laz"), True).labels, np.array([20, 300, 7])[LABELS])
    assert_equal(np.asarray(laspy.read("out.laz").classification), np.full(40, 2))


def test_field_names_omit_metadata_and_constant_fields() -> None:
    data = make_las(POINTS, LABELS, point_format=3)
    data.intensity = data.gps_time = 1000 * np.arange(40)
    data.number_of_returns = LABELS + 1
    data.write("scan.las")
    scan = read_scan(Path("scan.las"), True, ["Intensity", "number_of_returns", "red"])
    assert_equal(scan.attributes, np.c_[1000 * np.arange(40), LABELS + 1, np.zeros(40)])
    assert scan.field_names == ("intensity", "number_of_returns")
