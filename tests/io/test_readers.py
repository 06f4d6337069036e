"""Behaviour that all formats share."""

from pathlib import Path

import numpy as np
import pytest
from io_helpers import (
    LABELS,
    OFFSET,
    POINTS,
    assert_equal,
    format_table,
    read_content,
    use_temporary_directory,  # noqa: F401
    write_cloud,
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    UNLABELLED,
    convert_array_to_scan,
    expand_to_rows,
    is_point_cloud_file,
    read_scan,
    tables,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def test_is_point_cloud_file_rejects_other_files() -> None:
    contents = {
        "a.asc": format_table(),
        "notes.txt": "Scanned on day 5",
        "README.txt": format_table(),
    }
    contents |= {
        ".hidden.xyz": format_table(),
        "a.jpg": format_table(),
        "empty.csv": "",
        "b.PLY": "ply",
    }
    for name, content in contents.items():
        Path(name).write_text(content)
    clouds = [name for name in contents if is_point_cloud_file(Path(name))]
    assert clouds == ["a.asc", "empty.csv", "b.PLY"]


BINARY = [".npy", ".npz", ".ply", ".pcd", ".las", ".laz"]


@pytest.mark.parametrize("suffix", [*BINARY, ".xyz"])
def test_formats_keep_map_coordinates_and_labels(suffix: str) -> None:
    result = read_scan(write_cloud(suffix, POINTS + OFFSET, LABELS), with_labels=True)
    np.testing.assert_allclose(result.points, POINTS + OFFSET, rtol=0, atol=1e-6)
    assert_equal(result.labels, LABELS)


@pytest.mark.parametrize("suffix", BINARY)
@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9])
def test_truncated_files_are_rejected(suffix: str, fraction: float) -> None:
    content = write_cloud(suffix, POINTS, LABELS).read_bytes()
    with pytest.raises(UserError, match=f"scan{suffix}.*(truncated|export it again)"):
        read_content(f"scan{suffix}", content[: int(fraction * len(content))])


@pytest.mark.parametrize("suffix", [*BINARY, ".xyz"])
@pytest.mark.parametrize("limit", ["validation.MAX_POINTS", "readers.MAX_BYTES"])
def test_size_limits_are_enforced(suffix: str, limit: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(f"pcpn_mae.io.{limit}", 39)
    with pytest.raises(UserError, match="exceeds the limit"):
        read_scan(write_cloud(suffix, POINTS, LABELS))


def test_out_of_memory_is_reported(monkeypatch: pytest.MonkeyPatch) -> None:
    def raise_memory_error(*_: object) -> None:
        raise MemoryError

    monkeypatch.setattr(tables, "_parse_rows", raise_memory_error)
    with pytest.raises(UserError, match="scan.xyz: not enough memory"):
        read_content("scan.xyz", format_table())


@pytest.mark.parametrize("suffix", [".npz", ".ply", ".pcd", ".las", ".xyz"])
def test_missing_attribute_and_label_as_attribute_are_rejected(suffix: str) -> None:
    path = write_cloud(suffix, POINTS, LABELS)
    with pytest.raises(UserError, match="no attribute `nx`; available attributes: .*(label|class)"):
        read_scan(path, attributes=["nx"])
    label_name = {".npz": "labels", ".las": "classification"}.get(suffix, "label")
    with pytest.raises(UserError, match="holds the labels"):
        read_scan(path, True, [label_name])


def test_expand_to_rows_fills_dropped_rows() -> None:
    scan = convert_array_to_scan([[1, 2, 3], [np.nan, 0, 0], [4, 5, 6]])
    assert_equal(expand_to_rows(np.array([7, 8]), scan, UNLABELLED), [7, UNLABELLED, 8])
