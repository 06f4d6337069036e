"""NumPy arrays and files."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from io_helpers import (
    LABELS,
    POINTS,
    assert_equal,
    make_records,
    use_temporary_directory,  # noqa: F401
    write_cloud,
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    UNLABELLED,
    convert_array_to_scan,
    is_point_cloud_file,
    read_scan,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def make_depth_image(height: int, width: int) -> np.ndarray:
    rows, columns = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    depth = 2 + np.random.default_rng(0).normal(0, 0.01, rows.shape)
    return np.stack([columns * depth, rows * depth, depth], axis=2)


def test_array_matches_its_npy_file() -> None:
    rows = np.c_[POINTS, LABELS].astype(np.float32)
    rows[0, 1], rows[1, 3], rows[2, 3] = np.inf, np.nan, -7
    np.save("scan.npy", rows)
    for result in convert_array_to_scan(rows, with_labels=True), read_scan(Path("scan.npy"), True):
        assert_equal(result.points, rows[1:, :3])
        assert_equal(result.labels, [UNLABELLED, UNLABELLED, *LABELS[3:]])
        assert_equal(result.valid_mask, np.arange(40) > 0)
        assert result.points.dtype == np.float64 and result.dropped_count == 1


def test_named_fields_in_any_order_and_case() -> None:
    rows = make_records("Class Z Y X", LABELS, *POINTS.T[::-1])
    result = convert_array_to_scan(rows, with_labels=True)
    assert_equal(result.points, POINTS)
    assert_equal(result.labels, LABELS)


@pytest.mark.parametrize(
    "rows, message",
    [
        (POINTS.T, r"shape \(3, 40\)"),
        (POINTS[0], r"shape \(3,\)"),
        (POINTS.astype(complex), "real numbers"),
        (POINTS.astype(str), "real numbers"),
        (POINTS * np.nan, "no finite"),
        (POINTS[:0], "no finite"),
        (POINTS, "integer labels"),
        (np.c_[POINTS, LABELS / 7], "integer labels"),
        (np.c_[POINTS, LABELS + np.inf], "integer labels"),
        (np.c_[np.resize(POINTS, (101, 3)), np.arange(101)], "colour"),
    ],
)
def test_invalid_labelled_arrays_are_rejected(rows: np.ndarray, message: str) -> None:
    with pytest.raises(UserError, match=message):
        convert_array_to_scan(rows, with_labels=True)


@pytest.mark.parametrize("shape", [(4, 1024), (2, 100), (32, 1024), (300, 512), (1024, 8)])
def test_batch_is_rejected(shape: tuple[int, int]) -> None:
    random = np.random.default_rng(0)
    centres = random.normal(0, 20, (shape[0], 1, 3))
    with pytest.raises(UserError, match=f"batch of {shape[0]} clouds; give each its own"):
        convert_array_to_scan(random.normal(size=(*shape, 3)) + centres)


@pytest.mark.parametrize("shape", [(8, 12), (40, 40), (240, 320), (16, 1024)])
@pytest.mark.parametrize("invalid", [0.0, np.nan])
def test_invalid_pixels_of_a_depth_image_are_dropped(
    shape: tuple[int, int], invalid: float
) -> None:
    image = make_depth_image(*shape)
    valid = np.random.default_rng(0).random(shape) > 0.4
    image[~valid] = invalid
    result = convert_array_to_scan(image)
    assert_equal(result.points, image[valid])
    assert_equal(result.valid_mask, valid.ravel())
    assert result.dropped_count == (~valid).sum()


class UnpickleProbe:
    def __reduce__(self) -> tuple[Callable[[Path], None], tuple[Path]]:
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("name", ["scan.npy", "scan.npz"])
def test_objects_are_not_unpickled(name: str) -> None:
    np.save("scan.npy", np.array([UnpickleProbe()]))
    np.savez("scan.npz", np.array([UnpickleProbe()]))
    with pytest.raises(UserError, match=f"{name}: holds Python objects"):
        read_scan(Path(name))
    assert not Path("unpickled").exists()


def test_npz_requires_one_label_per_point() -> None:
    with pytest.raises(UserError, match="39 labels for 40 points"):
        read_scan(write_cloud(".npz", POINTS, LABELS[1:]), with_labels=True)


def test_index_column_is_rejected() -> None:
    with pytest.raises(UserError, match="row index"):
        convert_array_to_scan(np.c_[np.arange(40), POINTS])


def test_parsed_pandas_header_is_dropped() -> None:
    scan = convert_array_to_scan(np.r_[[[0, 1, 2, 3]], np.c_[POINTS, LABELS]], with_labels=True)
    assert_equal(scan.labels, LABELS)
    assert scan.dropped_count == 1
    assert convert_array_to_scan(np.arange(30).reshape(10, 3)).dropped_count == 0


def test_attribute_columns_follow_the_valid_rows() -> None:
    rows = np.c_[POINTS, np.arange(40), -np.arange(40), LABELS]
    rows[0, 0], rows[1, 3], rows[2, 3] = np.nan, np.inf, 1e300
    scan = convert_array_to_scan(rows, True, ["4", "3"])
    assert scan.attributes is not None and scan.attributes.dtype == np.float32
    assert_equal(scan.attributes[:3], [[-1, np.nan], [-2, np.nan], [-3, 3]])
    assert_equal(scan.labels, LABELS[1:])
    assert scan.field_names == ("3", "4")
    with pytest.raises(UserError, match="holds the labels"):
        convert_array_to_scan(rows, True, ["5"])
    with pytest.raises(UserError, match="available attributes: 3, 4, 5"):
        convert_array_to_scan(rows, attributes=["intensity"])


def test_last_column_is_an_attribute_if_labels_are_not_requested() -> None:
    assert_equal(
        convert_array_to_scan(np.c_[POINTS, LABELS], attributes=["3"]).attributes, LABELS[:, None]
    )


def test_named_arrays_of_an_npz_are_attributes() -> None:
    colours = np.arange(120).reshape(40, 3)
    np.savez(
        "scan.npz",
        points=POINTS,
        Intensity=LABELS,
        colors=colours,
        y=LABELS,
        pose=np.eye(4),
        metadata=np.array({}),
    )
    scan = read_scan(Path("scan.npz"), attributes=["blue", "intensity"])
    assert_equal(scan.points, POINTS)
    assert_equal(scan.attributes, np.c_[colours[:, 2], LABELS])
    assert scan.field_names == ("intensity", "red", "green", "blue")


def test_pointcept_sidecars_are_fields_of_coord() -> None:
    np.save("color.npy", np.full((40, 3), 9))
    assert is_point_cloud_file(Path("color.npy"))
    for stem, array in dict(
        coord=POINTS, normal=-POINTS, segment=LABELS[:, None], instance=LABELS, segment200=LABELS
    ).items():
        np.save(stem, array)
    assert list(filter(is_point_cloud_file, Path().iterdir())) == [Path("coord.npy")]
    scan = read_scan(Path("coord.npy"), True, ["red", "nx"])
    assert_equal(scan.labels, LABELS)
    assert_equal(scan.attributes, np.c_[np.full(40, 9), -POINTS[:, 0]].astype(np.float32))
    with pytest.raises(UserError, match="normal.npy: .*coord.npy"):
        read_scan(Path("normal.npy"))
