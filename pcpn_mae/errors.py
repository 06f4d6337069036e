"""The exception for invalid user input, and helpers that raise it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType


class UserError(ValueError):
    """Invalid input. The one-line message names the cause and the fix; no traceback is printed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Match NumPy's MemoryError and the RuntimeError of each of torch's allocators."""
    patterns = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
    if isinstance(error, RuntimeError):
        return any(pattern in str(error) for pattern in patterns)
    return isinstance(error, MemoryError)


@contextmanager
def wrap_read_errors(source: Path | str, problem: str = "corrupt or truncated") -> Iterator[None]:
    """Convert any exception to a UserError prefixed with `source`.

    Parsers raise arbitrary exception types on invalid input; `problem` describes those.
    """
    try:
        yield
    except (KeyboardInterrupt, SystemExit, GeneratorExit):
        raise
    except UserError as error:
        if str(error).startswith(str(source)):
            raise
        raise UserError(f"{source}: {error}") from None
    except BaseException as error:  # a Rust panic does not derive from Exception
        if is_out_of_memory(error):
            reason = "not enough memory; close other programs, or split the file into tiles"
        elif isinstance(error, OSError) and error.strerror:
            reason = error.strerror
        else:
            detail = " ".join(str(error).split())
            reason = f"{problem} ({detail[:200]})"
        raise UserError(f"{source}: {reason}") from None


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a UserError that says to install the extra named `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.split(".")[0]
        fix = f'in a clone, pip install ".[{extra}]"'
        raise UserError(f"requires {package}, from the `{extra}` extra: {fix}") from None
