"""Atomic writes and unused paths."""

from pathlib import Path

import pytest
from io_helpers import use_temporary_directory  # noqa: F401

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    atomic_write,
    find_unused_path,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


@pytest.mark.parametrize(
    "error, expected", [(OSError("disk full"), UserError), (KeyboardInterrupt(), KeyboardInterrupt)]
)
def test_failed_write_leaves_the_file_unchanged(
    error: BaseException, expected: type[BaseException]
) -> None:
    Path("a.bin").write_bytes(b"old")
    with pytest.raises(expected), atomic_write(Path("a.bin")) as file:
        file.write(b"new")
        raise error
    assert [path.read_bytes() for path in Path().iterdir()] == [b"old"]


def test_find_unused_path_numbers_existing_paths() -> None:
    for expected in "a.ply", "a-2.ply", "a-3.ply":
        assert find_unused_path(Path("a.ply")) == Path(expected)
        Path(expected).touch()
