"""Write output files without corrupting or overwriting existing ones."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pcpn_mae.errors import UserError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` on success. On failure `path` is unchanged."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary_path.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save wraps ENOSPC in a RuntimeError
        cause = error.__context__ or error
        raise UserError(f"could not write {path}, which is unchanged: {cause}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def find_unused_path(path: Path) -> Path:
    """Return `path`, with -2, -3, ... appended to its stem if it exists."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())
