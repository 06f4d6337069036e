"""Rows that are dropped, and coordinates and labels that are rejected."""

from pathlib import Path

import numpy as np
import pytest
from io_helpers import (
    LABELS,
    OFFSET,
    POINTS,
    assert_equal,
    read_content,
    use_temporary_directory,  # noqa: F401
    write_cloud,
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    convert_array_to_scan,
    make_palette,
    read_scan,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

ALL_SUFFIXES = [".npy", ".npz", ".ply", ".pcd", ".las", ".xyz"]


@pytest.mark.parametrize("suffix", [".npy", ".ply", ".xyz"])
def test_degrees_are_rejected_but_a_thin_vertical_object_is_not(suffix: str) -> None:
    with pytest.raises(UserError, match="degrees"):
        read_scan(write_cloud(suffix, POINTS * [1e-5, 1e-5, 1] + [-70.2, 45.1, 0], LABELS))
    pole = POINTS * [0.01, 0.01, 2] + [-70.2, 45.1, 0]
    assert_equal(read_scan(write_cloud(suffix, pole, LABELS)).points, pole)


@pytest.mark.parametrize("suffix", ALL_SUFFIXES)
@pytest.mark.parametrize("zero_count, dropped_count", [(1, 0), (2, 2), (10, 10)])
def test_repeated_points_at_the_origin_are_dropped(
    suffix: str, zero_count: int, dropped_count: int
) -> None:
    points = np.r_[np.zeros((zero_count, 3)), POINTS]
    labels = np.arange(len(points)) % 3
    scan = read_scan(write_cloud(suffix, points, labels), with_labels=True)
    np.testing.assert_allclose(scan.points, points[dropped_count:], atol=1e-6)
    assert_equal(scan.labels, labels[dropped_count:])
    assert scan.dropped_count == dropped_count


def test_origin_of_a_grid_or_a_mesh_is_kept() -> None:
    grid = np.indices((9, 9, 1)).reshape(3, 9, 9).T
    assert_equal(convert_array_to_scan(grid).points, grid.reshape(-1, 3))
    content = "v 0 0 0\nv 1 0 0\nv 0 1 0\nv 0 0 0\nv 0 0 1\nf 1 2 3\nf 4 2 5\n"
    assert_equal(read_content("a.obj", content).faces, [[0, 1, 2], [3, 1, 4]])


@pytest.mark.parametrize("suffix", ALL_SUFFIXES)
def test_nodata_rows_are_dropped_in_every_format(suffix: str) -> None:
    points = POINTS + OFFSET
    points[::10, 2] = -9999
    scan = read_scan(write_cloud(suffix, points, LABELS))
    assert_equal(scan.valid_mask, np.arange(40) % 10 > 0)


@pytest.mark.parametrize("value", [-999, -9999.9, -32768, -99999, 65535, -3.4028235e38, 1.70141e38])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("axes", [[1], [2], [0, 1, 2]])
def test_common_nodata_values_are_dropped(axes: list[int], dtype: type, value: float) -> None:
    points: np.ndarray = POINTS.astype(dtype)
    points[:30, axes] = value
    assert_equal(convert_array_to_scan(points).points, points[30:])


def test_nodata_value_near_other_coordinates_is_kept() -> None:
    millimetres = np.random.default_rng(0).integers(-9990, 12000, (500, 3))
    millimetres[0] = -9999, 9999, -999
    assert_equal(convert_array_to_scan(millimetres).points, millimetres)


@pytest.mark.parametrize("suffix", ALL_SUFFIXES)
def test_float32_map_coordinates_are_rejected_only_for_a_small_cloud(suffix: str) -> None:
    small, large = ((POINTS * scale + OFFSET).astype(np.float32).astype(float) for scale in (1, 20))
    with pytest.raises(UserError, match="y was rounded to float32, in steps of 0.5"):
        read_scan(write_cloud(suffix, small, LABELS))
    assert len(read_scan(write_cloud(suffix, large, LABELS)).points) == 40


def test_axis_collapsed_by_float32_is_rejected() -> None:
    with pytest.raises(UserError, match="rounded to float32"):
        convert_array_to_scan((POINTS * 0.05 + OFFSET).astype(np.float32))


def test_exact_grids_and_planes_in_map_coordinates_are_read() -> None:
    raster = np.c_[np.indices((8, 5)).reshape(2, -1).T / 2, POINTS[:, 0]]
    for points in raster, POINTS * [1, 0, 1], POINTS[:1]:
        assert_equal(convert_array_to_scan(points + OFFSET).points, points + OFFSET)


@pytest.mark.parametrize("intensity_range", [(-2048, 2048), (0, 256), (0, 65536)])
@pytest.mark.parametrize("attributes", [(), ("3",)])
def test_blue_is_not_taken_for_a_label(
    attributes: tuple[str, ...], intensity_range: tuple[int, int]
) -> None:
    rng = np.random.default_rng(0)
    rows = np.c_[
        rng.normal(size=(500, 3)),
        rng.integers(*intensity_range, 500),
        rng.integers(60, 130, (500, 3)),
    ]
    np.save("scan.npy", rows)
    np.savetxt("scan.txt", rows)
    for path in Path("scan.npy"), Path("scan.txt"):
        with pytest.raises(UserError, match="look like red, green and blue"):
            read_scan(path, True, attributes)
        assert len(read_scan(path).points) == 500


@pytest.mark.parametrize("class_count", [2, 40])
def test_label_after_colours_or_normals_is_read(class_count: int) -> None:
    rng = np.random.default_rng(0)
    points, labels = rng.normal(size=(500, 3)), rng.integers(0, class_count, 500)
    colours, normals = rng.integers(0, 256, (500, 3)), np.eye(3)[labels % 3]
    returns = np.c_[rng.random(500), rng.integers(1, 5, (500, 2))]
    for columns in colours, colours // 4 + 90, make_palette(class_count)[labels], normals, returns:
        np.savetxt("scan.txt", np.c_[points, columns, labels])
        assert_equal(read_scan(Path("scan.txt"), True).labels, labels)
        assert_equal(convert_array_to_scan(np.c_[points, columns, labels], True).labels, labels)
