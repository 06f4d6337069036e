"""Delimited text: detect the delimiter and the header, select the columns, and parse the rows."""

import csv
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TextIO

import numpy as np

from pcpn_mae.errors import UserError
from pcpn_mae.io.scan import (
    AXES,
    LABEL_NAMES,
    RGB,
    FieldSelection,
    Scan,
    may_end_with_rgb,
    name_columns,
    select_fields,
)
from pcpn_mae.io.validation import check_label_is_not_blue, check_not_truncated, check_point_limit

type Line = tuple[int, str]  # (line number, text)

SUFFIXES = (".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc", ".xyzrgb", ".xyzn")
SAMPLE_LINES = 100  # the layout is detected from this many lines
CHUNK_LINES = 2048
DELIMITERS = (";", "\t", ",", None)  # None is any whitespace
PADDING = ' \t\n;,"'  # the characters of a spreadsheet's empty row
NUMBER = re.compile(r"[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
EXCEL_ERRORS = ("#n/a", "#div/0!", "#value!", "#num!", "#ref!")
MISSING_VALUES = {"", "na", "n/a", "<na>", "null", "none", "-nan(ind)", *EXCEL_ERRORS}
# Excel's error values and MSVC's 1.#INF are not comments.
COMMENT = re.compile(rf"(?<!\.)(?!{'|'.join(EXCEL_ERRORS)})#.*", re.IGNORECASE)
SINGLE_WORD_NAMES = {*AXES, *LABEL_NAMES, *RGB, "r", "g", "b", "nx", "ny", "nz", "intensity"}
HEADER_HINT = "add a header line that names X, Y and Z"
COMMA_HINT = "if those are decimal commas, separate the columns by semicolons"

_load_text = partial(np.loadtxt, comments=None, quotechar='"', ndmin=2)


def open_text(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")


def iter_data_lines(texts: Iterable[str], first_number: int = 1) -> Iterator[Line]:
    """Yield the lines that are neither blank nor comments, with their line numbers."""
    for number, text in enumerate(texts, first_number):
        content = text.lstrip(PADDING)
        if content and (content[0] != "#" or not COMMENT.match(content)):
            yield number, text


def make_line_error(number: int, text: str) -> UserError:
    return UserError(
        f"line {number} is truncated or not numeric ({text.strip()[:60]!r}); fix or delete it"
    )


def is_table(path: Path) -> bool:
    """Return False for prose. Empty and binary files pass, so that reading them reports why."""
    with open_text(path) as file:
        head = list(itertools.islice(file, SAMPLE_LINES))
    return not head or "\0" in head[0] or _find_numeric_row(head) is not None


def read_table(path: Path, with_labels: bool, attributes: Sequence[str]) -> Scan:
    with open_text(path) as file:
        head = list(itertools.islice(file, SAMPLE_LINES))
        start, delimiter = _find_table_start(head)
        preamble = [_split_cells(text.lstrip("/# "), delimiter) for text in head[:start]]
        preamble = [cells for cells in preamble if cells]
        lines = iter_data_lines(head[start:])
        sample = [_split_cells(COMMENT.sub("", text), delimiter) for _, text in lines]
        width = statistics.mode(len(cells) for cells in sample if len(cells) >= 3)
        last_line = " ".join(preamble[-1]) if preamble else ""
        expected_count = int(last_line) if last_line.isdecimal() else None

        selection = _select_by_header(preamble, width, delimiter, with_labels, attributes)
        may_have_ids = False
        rgb_columns: list[int] = []  # parsed only to check the label
        if selection is None:
            offset = None if expected_count else _parse_pandas_header(sample, width)
            if offset is None:
                _check_headerless_rows(sample, width, delimiter)
                offset, may_have_ids = 0, width > 3
            else:
                start, sample = start + 1, sample[1:]
            # The 4th column of a PTS file is an intensity, and the 7th is blue.
            has_label = with_labels and not (path.suffix.lower() == ".pts" and width in (4, 7))
            names = name_columns(width - offset, has_label, attributes)
            selection = select_fields([""] * offset + names, with_labels, attributes)
            if may_end_with_rgb(names, attributes) and all(map(NUMBER.fullmatch, sample[0][-4:])):
                rgb_columns = list(range(width - 4, width))

        texts = itertools.chain(head[start:], file)
        columns = selection.indices + rgb_columns
        rows = _parse_rows(texts, start + 1, columns, delimiter, expected_count)
    if may_have_ids and _has_id_column(rows):
        raise UserError(f"its first column looks like a row index or point ID; {HEADER_HINT}")
    if rgb_columns:
        check_label_is_not_blue(rows)
    return selection.build_scan(list(rows.T[: len(selection.indices)]))


# Layout detection


def _split_cells(text: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        cells = re.findall(r'"[^"]*"|\S+', text)
    else:
        cells = next(csv.reader([text.rstrip(f"{delimiter} \n")], delimiter=delimiter), [])
    return [cell.strip(' "') for cell in cells]


def _find_numeric_row(head: list[str]) -> tuple[int, str | None] | None:
    """Return the index of the first line with three numbers, and the delimiter between them."""
    for index, text in enumerate(head):
        if text.lstrip(PADDING).startswith(("#", "//")):
            continue
        text = COMMENT.sub("", text)
        for delimiter in DELIMITERS:
            is_number = [bool(NUMBER.fullmatch(cell)) for cell in _split_cells(text, delimiter)]
            is_prose = delimiter is None and not all(is_number[:3])
            if sum(is_number) >= 3 and not is_prose:
                return index, delimiter
    return None


def _find_table_start(head: list[str]) -> tuple[int, str | None]:
    """Return the index of the first data line, and the delimiter."""
    found = _find_numeric_row(head)
    if found is None:
        raise UserError(
            f"its first {SAMPLE_LINES} lines have no row of x y z; "
            "save it as UTF-8, with no thousands separators"
        )
    if head[0].lower().startswith("ncols"):
        raise UserError("it is an elevation raster; convert it to rows of x y z with gdal2xyz")
    start, delimiter = found
    width = len(head[start].split(delimiter))
    while start > 0 and _is_malformed_row(head[start - 1], delimiter, width):
        start -= 1
    return start, delimiter


def _is_malformed_row(text: str, delimiter: str | None, width: int) -> bool:
    """Return whether a line is a data row with missing or invalid cells, and not a title."""
    if len(text.split(delimiter)) != width or text.startswith("//") or COMMENT.match(text):
        return False
    cells = _split_cells(text, delimiter)
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    missing_count = sum(cell.lower() in MISSING_VALUES for cell in cells)
    float_count = sum(not cell.isdecimal() for cell in numbers)
    return float_count >= 2 or 1 < len(cells) == len(numbers) + missing_count


def _select_by_header(
    preamble: list[list[str]],
    width: int,
    delimiter: str | None,
    with_labels: bool,
    attributes: Sequence[str],
) -> FieldSelection | None:
    """Select columns by the last line of `preamble` that names x, y and z, if there is one."""
    for cells in reversed(preamble):
        names = [re.sub(r"\s*[(\[].*", "", cell).lower() for cell in cells]  # "X (m)" is "x"
        if delimiter is None:
            names = [name for name in names if name]
        if not set(AXES) <= set(names):
            continue
        mismatch = f"its header ({' '.join(cells)}) does not match {width} columns"
        if len(names) < width or any(names.count(axis) > 1 for axis in AXES):
            raise UserError(f"{mismatch}; name each column once, and {COMMA_HINT}")
        aligned_count = len(names)
        if delimiter is None and len(names) > width:
            names, aligned_count = _join_multiword_names(names, width)
        selection = select_fields(names, with_labels, attributes)
        if max(selection.indices) >= aligned_count:
            raise UserError(f"{mismatch}; give each column a name with no spaces in it")
        return selection
    if delimiter and preamble and len(preamble[-1]) == width > 3:
        header = " ".join(preamble[-1])
        raise UserError(f"its header ({header}) does not say which columns are X, Y and Z")
    return None


def _join_multiword_names(words: list[str], width: int) -> tuple[list[str], int]:
    """Group `words` into names. Also return how many of them are known to match their columns."""
    names: list[str] = []
    for previous, word in itertools.pairwise(["x", *words]):
        if previous in SINGLE_WORD_NAMES or word in SINGLE_WORD_NAMES:
            names.append(word)
        else:
            names[-1] += f" {word}"
    if len(names) == width:
        return names, width
    if len(names) > width:  # some words name no column, so only a leading x y z is reliable
        return names, len(AXES)
    return names, next(index for index, name in enumerate(names) if name != words[index])


def _parse_pandas_header(sample: list[list[str]], width: int) -> int | None:
    """If the first row is pandas' default header `0,1,2,...`, count the index columns before it."""
    header = list(itertools.dropwhile(lambda cell: not NUMBER.fullmatch(cell), sample[0]))
    offset = width - len(header)
    if len(header) < 3 or offset < 0 or not all(map(NUMBER.fullmatch, header)):
        return None
    numbers = [_parse_cell(cell) for cell in header]
    is_increasing = all(
        a.is_integer() and b.is_integer() and a < b for a, b in itertools.pairwise(numbers)
    )
    if not is_increasing or (numbers[:3] != [0, 1, 2] and sample[0][0] != ""):
        return None
    coordinates = (cell for cells in sample[1:] for cell in cells[:3] if NUMBER.fullmatch(cell))
    if offset == 0 and all(_parse_cell(cell).is_integer() for cell in coordinates):
        raise UserError(
            f"its first row ({' '.join(header)}) may be a point or column numbers; {HEADER_HINT}"
        )
    return offset


def _check_headerless_rows(sample: list[list[str]], width: int, delimiter: str | None) -> None:
    content = "".join(itertools.chain.from_iterable(sample))
    if delimiter == "," and width > 4 and "." not in content and "," not in content:
        raise UserError(f"it has only integers and commas; {COMMA_HINT}, otherwise {HEADER_HINT}")
    if not any(NUMBER.fullmatch(cells[0]) for cells in sample if cells):
        raise UserError(f"its first column holds names, such as {sample[0][0]!r}; {HEADER_HINT}")


def _has_id_column(rows: np.ndarray) -> bool:
    """Detect a first column of unique integers that increase or precede non-integers."""
    first, second = np.nan_to_num(rows[:SAMPLE_LINES, :2]).T
    if (first % 1).any() or len(np.unique(first)) < len(first):
        return False
    is_raster_row = np.ptp(second) == 0 and first[0] in rows[1:, 0]
    is_increasing = (np.diff(first) > 0).all()
    return not is_raster_row and bool(is_increasing or (second % 1).any())


# Parsing


def _parse_rows(
    texts: Iterator[str],
    first_number: int,
    columns: Sequence[int],
    delimiter: str | None,
    expected_count: int | None,
) -> np.ndarray:
    """Parse `columns` of all lines. With `expected_count`, further count lines add to it."""
    chunks = [np.empty((0, len(columns)))]
    row_count = 0
    while chunk := list(itertools.islice(texts, CHUNK_LINES)):
        rows = None
        content = "".join(chunk)
        if content.strip() and "#" not in content:
            with suppress(ValueError):  # fast path: nothing but numbers
                rows = _load_text(chunk, delimiter=delimiter, usecols=columns)
        if rows is None:
            lines = []
            for number, text in iter_data_lines(chunk, first_number):
                if expected_count is not None and text.strip(PADDING).isdecimal():
                    expected_count += int(text.strip(PADDING))
                else:
                    lines.append((number, text))
            rows = _parse_lines(lines, columns, delimiter)
        chunks.append(rows)
        first_number += len(chunk)
        row_count += len(rows)
        check_point_limit(row_count)
    check_not_truncated(row_count, expected_count or 0)
    return np.concatenate(chunks)


def _parse_lines(lines: list[Line], columns: Sequence[int], delimiter: str | None) -> np.ndarray:
    """Return (lines, columns) float64, with NaN for missing values. An error names its line."""
    if not lines:
        return np.empty((0, len(columns)))
    decimal_mark = "." if delimiter == "," else ","
    texts = [text.replace(decimal_mark, ".") for _, text in lines]
    with suppress(ValueError):
        return _load_text(texts, delimiter=delimiter, usecols=columns)
    remaining = (COMMENT.sub("", text) for text in texts)
    try:  # a Python converter is slow, so it runs only on what NumPy rejects
        return _load_text(remaining, delimiter=delimiter, usecols=columns, converters=_parse_cell)
    except ValueError:
        failed_index = len(lines) - len(list(remaining)) - 1
        raise make_line_error(*lines[failed_index]) from None


def _parse_cell(cell: str) -> float:
    if cell.strip().lower() in MISSING_VALUES:
        return np.nan
    return float(cell.replace(",", "."))
