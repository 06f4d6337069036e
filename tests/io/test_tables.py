"""Delimited text."""

from pathlib import Path

import numpy as np
import pytest
from io_helpers import (
    LABELS,
    POINTS,
    assert_equal,
    format_table,
    read_content,
    use_temporary_directory,  # noqa: F401
)

from pcpn_mae.errors import UserError
from pcpn_mae.io import (
    is_point_cloud_file,
    read_scan,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

DIALECTS = {
    "spaces": format_table("{x}   {y}   {z}"),
    "tabs": format_table("{x}\t{y}\t{z}"),
    "commas": format_table("{x}, {y}, {z}"),
    "decimal commas": format_table("{x};{y};{z}", "X;Y;Z\n", decimal=","),
    "decimal commas and spaces": format_table(decimal=","),
    "quoted": format_table('"{x}","{y}","{z}"', '"X","Y","Z"\n'),
    "quoted decimal commas": format_table('"{x}","{y}","{z}"', decimal=","),
    "CloudCompare": format_table(head="//X Y Z\n40\n"),
    "named columns": format_table("{i},leg,{z},{x},{y}", "id,name,Z (m),X (m),Y (m)\n"),
    "pandas": format_table("{i},{x},{y},{z}", ",x,y,z\n"),
    "title": format_table(head="Scan 3 of 12, day 5, site 7\n\n"),
    "count": format_table(head="40\n"),
    "byte-order mark": "\ufeff" + format_table("{x},{y},{z}"),
    "CRLF and blank lines": format_table(end="\r\n\r\n"),
    "empty rows": format_table("{x};{y};{z}", end="\n;;\n"),
    "extra columns": format_table("{x} {y} {z} 255 0 7 wall"),
    "trailing separator": format_table("{x},{y},{z},", "x,y,z,\n"),
    "comments": format_table("{x},{y},{z} # seen", "# origin 1 2 3\n") + "# end\n",
    "a row commented out": format_table("{i},{x},{y},{z}", "id,x,y,z\n") + "#40,1,2,3\n",
    "multi-word name first": format_table("{id} {x} {y} {z} 7", "Point ID X Y Z Intensity\n"),
    "multi-word names last": format_table(
        "{id} {x} {y} {z} 7 8", "id X Y Z Scalar field Point source\n"
    ),
    "a quoted name": format_table("{id} 5 {x} {y} {z}", '"Point ID" "Scan ID" X Y Z\n'),
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", ["é 1.CSV", "scan.asc"])
def test_table_dialects_are_read(name: str, dialect: str) -> None:
    result = read_content(name, DIALECTS[dialect])
    assert_equal(result.points, POINTS)
    assert result.valid_mask is None and result.dropped_count == 0


@pytest.mark.parametrize(
    "content, message",
    [
        (format_table("{x},{y},{z}", "x,y,z\n", decimal=","), "decimal commas"),
        (format_table("{x},{y},{z}", decimal=","), "decimal commas"),
        (format_table("7,{x},{y},{z}", "id,north,east,height\n"), "which columns"),
        (format_table("{i} {x} {y} {z}"), "row index"),
        (format_table("{id},{x},{y},{z}"), "row index"),
        (format_table("{mixed},{x},{y},{z}"), "row index"),
        (format_table("P{i},{x},{y},{z}"), "holds names"),
        (format_table("1 2 {x} {y} {z}", "Point ID Scan ID X Y Z\n"), "no spaces"),
        (format_table("{x} {y} {z} 7", "Columns: x y z intensity\n"), "does not match 4 columns"),
        (format_table(head="50\n"), "expected 50"),
        (format_table(head="40\n") + format_table(head="41\n"), "expected 81"),
        (format_table(head="title\n\n", end="\n\n") + "0.5 0.", "line 83 is truncated"),
        (format_table() * 60 + "1 2 oops\n" + format_table(), "line 2401 .*oops"),
        (format_table("{x},{y},{z}", "x,y,z\n1.5,2.5,about 3\n"), "line 2 "),
        (format_table() + "1 2 1.#INF\n", "line 41 "),
        (format_table("{x} {y}"), "no row of x y z"),
        (format_table(head="ncols 3\nnrows 40\ncellsize 1\n"), "elevation raster"),
        ("", "empty"),
    ],
    ids=lambda value: value[:24],
)
def test_ambiguous_or_malformed_table_is_rejected(content: str, message: str) -> None:
    with pytest.raises(UserError, match=f"scan.txt.*{message}"):
        read_content("scan.txt", content)


def test_integer_raster_is_not_taken_for_point_ids() -> None:
    rows = np.array([[1000 + i % 200, i // 200, i / 8, 9] for i in range(400)])
    np.savetxt("grid.xyz", rows)
    assert_equal(read_scan(Path("grid.xyz")).points, rows[:, :3])


def test_each_scan_may_have_a_count_line() -> None:
    assert_equal(
        read_content("two.pts", format_table(head="40\n") * 2).points, np.r_[POINTS, POINTS]
    )


@pytest.mark.parametrize("missing_value", ["", "n/a", "NA", "#N/A", "#DIV/0!", "null", "NaN"])
@pytest.mark.parametrize("row", ["{},1,2\n", "1,{},2\n", "1,2,{}\n"])
def test_rows_with_empty_cells_are_dropped_and_counted(row: str, missing_value: str) -> None:
    result = read_content(
        "scan.csv",
        format_table("{x},{y},{z}", "x,y,z\n" + row.format(missing_value))
        + row.format(missing_value),
    )
    assert_equal(result.points, POINTS)
    assert_equal(result.valid_mask, [False] + [True] * 40 + [False])
    assert result.dropped_count == 2


@pytest.mark.parametrize(
    "content",
    [
        format_table("{x} {y} {z} {label}"),
        format_table("{x} {y} {z} 9 9 9 {label}"),
        format_table("{x} {y} {z} 9 {label}", "x y z scalar_Classification scalar_Label\n"),
        format_table(
            "{x} {y} {z} 9 {label} 9 9 9", "//X Y Z Original cloud index Classification R G B\n"
        ),
    ],
    ids=["last of 4", "last of 7", "two fields", "multi-word name"],
)
def test_the_label_column_is_found(content: str) -> None:
    assert_equal(read_content("scan.txt", content, with_labels=True).labels, LABELS)


def test_ambiguous_label_column_is_rejected_only_if_requested() -> None:
    content = format_table(
        "{x} {y} {z} 9 9 {label} 9", "X Y Z Scan angle Point source Class Return no\n"
    )
    assert_equal(read_content("scan.txt", content).points, POINTS)
    with pytest.raises(UserError, match="no spaces"):
        read_content("scan.txt", content, with_labels=True)


@pytest.mark.parametrize("name", ["scan.tsv", "scan.xyzrgb", "scan.xyzn"])
def test_other_table_suffixes_are_read(name: str) -> None:
    assert_equal(read_content(name, format_table("{x}\t{y}\t{z}\t0\t0\t1")).points, POINTS)
    assert is_point_cloud_file(Path(name))


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize("has_label", [False, True])
@pytest.mark.parametrize(
    "index_header, index_cells",
    [("", ""), (",", "{i},"), (",", "7,"), (",,", "1,{mixed},")],
)
def test_pandas_default_header_and_index_are_skipped(
    index_header: str, index_cells: str, has_label: bool, delimiter: str
) -> None:
    header = index_header + "0,1,2" + ",3" * has_label + "\n"
    content = format_table(index_cells + "{x},{y},{z}" + ",{label}" * has_label, header)
    scan = read_content("scan.csv", content.replace(",", delimiter), has_label)
    assert_equal(scan.points, POINTS)
    assert scan.dropped_count == 0
    if has_label:
        assert_equal(scan.labels, LABELS)


@pytest.mark.parametrize(
    "header, row", [("id,0,1,2", "P{i},{x},{y},{z}"), ("0.0,1.0,2e0", "{x},{y},{z}")]
)
def test_pandas_header_with_an_index_name_or_reformatted_numbers(header: str, row: str) -> None:
    assert_equal(read_content("scan.csv", format_table(row, header + "\n")).points, POINTS)


def test_first_row_0_1_2_is_a_point_below_a_header_and_ambiguous_among_integers() -> None:
    for head in "x y z\n", "41\n":
        assert len(read_content("scan.txt", format_table(head=head + "0 1 2\n")).points) == 41
    with pytest.raises(UserError, match="may be a point or column numbers"):
        read_content("scan.txt", "0 1 2\n5 3 8\n-4 1 1\n")


def test_attributes_are_selected_by_name_or_column_index() -> None:
    row = "{x} {y} {z} {id} {label}"
    Path("named.txt").write_text(format_table(row, "//X Y Z Intensity Class\n"))
    Path("unnamed.txt").write_text(format_table(row))
    for name, attribute in ("named.txt", "intensity"), ("unnamed.txt", "3"):
        scan = read_scan(Path(name), True, [attribute])
        assert_equal(scan.attributes, 1001 + 3 * np.arange(40)[:, None])
        assert_equal(scan.labels, LABELS)
        assert scan.field_names == (attribute,)


def test_last_column_of_a_pts_file_is_not_a_label() -> None:
    with pytest.raises(UserError, match="expected integer labels"):
        read_content("scan.pts", format_table("{x} {y} {z} {label}"), with_labels=True)
