"""Files that other programs wrote. Skipped unless ../shared exists."""

from pathlib import Path

import numpy as np
import pytest
from io_helpers import (
    assert_equal,
    compute_area,
    use_temporary_directory,  # noqa: F401
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    UNLABELLED,
    Scan,
    read_scan,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

SHARED = Path(__file__).parents[3] / "shared"
requires_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="no ../shared beside the clone")


# Each file's point count, and one of its x values.
REAL_FILES = {
    "1.2-with-color.las": (1065, 637012.24),
    "simple.laz": (1065, 637012.24),
    "ballA.off": (1900, -0.25829),
    "bathtub_0001.off": (3514, 18.5143),
    "bun0.pcd": (397, 0.0054216),
    "bunny.pcd": (397, 0.0054216),
    "car6.pcd": (10031, None),
    "colored_cloud.pcd": (1000, None),
    "crlf_test.txt": (10, 289814.15),
    "diamond.ply": (6, None),
    "diamond_color.off": (6, 0.5),
    "fuze.obj": (502, None),
    "fuze.ply": (502, None),
    "multibody.stl": (20, -0.440789347),
    "points_cloudcompare.xyz": (101, 665187.522077),
    "points_emptyface.ply": (1024, -86.01312256),
    "teapot.stl": (3 * 894, None),
    "test.pts": (19, 3.980972),
}
CASE_COUNTS = {
    **dict.fromkeys(["pcl_bin.ply", "trailing_newline.ply", "edge_cloud.ply"], (200, 0)),
    **dict.fromkeys(["nocount.pcd", "tabs.pcd", "spaced_header.txt"], (200, 0)),
    **dict.fromkeys(["latin1_comment.ply", "upper_case.pcd", "padded_zero.pcd"], (1024, 0)),
    **dict.fromkeys(["two_scans.pts", "cloud.asc"], (1024, 0)),
    **dict.fromkeys(["depth_zero.npy", "depth_nan.npy"], (1024, 576)),
    "materials.obj": (162, 0),
    "empty_cell.csv": (198, 2),
    "withheld6.las": (199, 1),
}
CASE_LABELS = {
    "two_labels.ply": {10, 11, 12},
    "two_labels.txt": {10, 11, 12},
    "scalar_class.ply": {0, 1, 2},
    "nan_labels.ply": {UNLABELLED, 0, 1, 2, 4, 7, 8, 10},
    "spaced_names.txt": {0, 1, 2, 4, 5, 7, 8, 10},
    "withheld6.las": {2, 64},
}
CASE_MESSAGES = {
    "batch.npy": "batch",
    "degrees.las": "degrees",
    "survey_ids.csv": "row index",
    "mixed_bin.ply": "only triangles",
}


def read_case(name: str, with_labels: bool = False) -> Scan:
    return read_scan(SHARED / "cases" / name, with_labels)


@requires_shared
@pytest.mark.parametrize("name", REAL_FILES)
def test_real_files_have_the_expected_points(name: str) -> None:
    count, x = REAL_FILES[name]
    points = read_scan(SHARED / "data/files" / name).points
    assert len(points) == count
    assert x is None or np.isclose(points[:, 0], x, rtol=0, atol=1e-5).any()


@requires_shared
@pytest.mark.parametrize("name", CASE_COUNTS)
def test_cases_have_the_expected_row_counts(name: str) -> None:
    result = read_case(name)
    assert (len(result.points), result.dropped_count) == CASE_COUNTS[name]


@requires_shared
@pytest.mark.parametrize("name", CASE_LABELS)
def test_cases_have_the_expected_labels(name: str) -> None:
    labels = read_case(name, with_labels=True).labels
    assert labels is not None and set(labels.tolist()) == CASE_LABELS[name]


@requires_shared
@pytest.mark.parametrize("name", CASE_MESSAGES)
def test_invalid_cases_are_rejected(name: str) -> None:
    with pytest.raises(UserError, match=f"{name}: .*{CASE_MESSAGES[name]}"):
        read_case(name)


@requires_shared
def test_cases_have_the_expected_geometry() -> None:
    assert_equal(read_case("relative.obj").faces, read_case("absolute.obj").faces)
    assert_equal(read_case("depth_zero.npy").points, read_case("depth_nan.npy").points)
    assert_equal(read_case("spaced_header.txt").points[0], [0.636962, 0.269787, 0.0409735])
    for name in "cube_relative_vn.obj", "cube_tabs.obj", "cube_latin1.obj":
        assert compute_area(read_case(name)) == 6
    assert compute_area(read_case("comment2.off")) == 6
