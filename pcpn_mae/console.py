"""Terminal output. Results go to standard output; logs and progress go to standard error."""

import json
import logging
import sys
from collections.abc import Iterable, Mapping
from typing import TextIO

from tqdm import tqdm

from pcpn_mae.backend import is_main_process


class ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write_line(record.getMessage(), sys.stderr)


def print_result(result: Mapping[str, object], as_json: bool) -> None:
    lines = [f"{name}: {format_value(value)}" for name, value in result.items()]
    write_line(json.dumps(result) if as_json else "\n".join(lines), sys.stdout)


def print_row(values: Iterable[object]) -> None:
    write_line("\t".join(map(format_value, values)), sys.stdout)


def create_progress_bar(
    description: str, total: int, unit: str, initial: int = 0, persistent: bool = False
) -> tqdm:
    """Unless it is `persistent`, the bar appears after a second and is erased at the end."""
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        initial=initial,
        leave=persistent or not is_interactive,  # a log file cannot erase it
        delay=0 if persistent else 1,
        mininterval=0.2 if is_interactive else 10,
        disable=not is_main_process(),
    )


def escape_text(text: str) -> str:
    """Escape tabs, newlines and undecodable bytes."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_value(value: object) -> str:
    if isinstance(value, dict):
        return "".join(f"\n  {escape_text(k)}: {format_value(v)}" for k, v in value.items())
    if isinstance(value, list):
        return " ".join(map(format_value, value))
    return f"{value:.4g}" if isinstance(value, float) else escape_text(str(value))


def write_line(text: str, stream: TextIO) -> None:
    if not is_main_process():
        return
    if sys.stderr.isatty():
        tqdm.write(text, file=stream)  # redraws the progress bars below it
    else:
        print(text, file=stream)
    stream.flush()
