"""What Parquet files and workbooks hold besides plain cells, and the limit on columns."""

import tracemalloc
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest

from confssl import InputError
from confssl.data.tables.reader import load_table
from tests.helpers import FILES_DIRECTORY

CASES = FILES_DIRECTORY / "cases" / "tables"
CLEAN = pd.read_csv(CASES / "clean.csv")
ROWS = [list(CLEAN), *CLEAN.to_numpy().tolist()]


def assert_clean(path, expected=CLEAN):
    actual = load_table(path, "throughput")
    assert sorted(actual) == sorted(expected)
    actual, expected = (t[list(expected)].sort_values("throughput", ignore_index=True) for t in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False)


def write_workbook(directory, merges=(), hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    for cells in merges:
        book["runs"].merge_cells(cells)
    book.save(directory / "t.xlsx")
    return directory / "t.xlsx"


def write_ods(directory, *rows):
    """Each cell is its text, or its text and its attributes."""

    def format_cell(text, attributes=""):
        if text is None:
            return "<table:covered-table-cell/>"
        value = f'office:value-type="string" {attributes}><text:p>{text}</text:p' if text else f"{attributes}"
        return f"<table:table-cell {value}></table:table-cell>"

    lines = ("".join(format_cell(*c) if isinstance(c, tuple) else format_cell(c) for c in row) for row in rows)
    body = "".join(f"<table:table-row>{line}</table:table-row>" for line in lines)
    namespaces = " ".join(
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    with zipfile.ZipFile(directory / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="runs">'
            f"{body}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return directory / "t.ods"


@pytest.mark.parametrize("name", ["named_index.parquet", "merged_cells.xlsx"])
def test_case_file_matches_clean_table(name):
    assert_clean(CASES / name)


@pytest.mark.parametrize(
    "table",
    [
        CLEAN.set_index(["threads", "disk"]),
        CLEAN.set_index("disk", append=True),
        CLEAN.set_index("threads", drop=False),
        CLEAN.set_index("throughput"),
        CLEAN.sample(frac=1, random_state=0),
        CLEAN.rename_axis("__null_dask_index__"),
        CLEAN.assign(ratio=[Decimal(str(ratio)) for ratio in CLEAN["ratio"]]),
    ],
)
def test_only_named_index_levels_become_columns(tmp_path, table):
    table.to_parquet(tmp_path / "t.parquet")
    assert_clean(tmp_path / "t.parquet")


def test_named_range_index_becomes_column(tmp_path):
    CLEAN.set_axis(pd.RangeIndex(2, 62, 2, name="nodes")).to_parquet(tmp_path / "t.parquet")
    assert_clean(tmp_path / "t.parquet", CLEAN.assign(nodes=range(2, 62, 2)))


def test_index_that_conflicts_with_column_is_rejected(tmp_path):
    CLEAN.rename_axis("threads").to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match="two columns are named 'threads'"):
        load_table(tmp_path / "t.parquet", "throughput")


def test_partition_keys_become_columns(tmp_path):
    table = CLEAN.assign(disk=CLEAN["disk"] + " a/b", threads=CLEAN["threads"].where(CLEAN["threads"] > 1))
    table.astype({"threads": "Int64"}).to_parquet(tmp_path / "day=1", partition_cols=["threads", "disk"])
    (tmp_path / "day=1/_temporary").mkdir()
    CLEAN.to_parquet(tmp_path / "day=1/_temporary/0.parquet")
    assert_clean(tmp_path / "day=1", table)


def test_merged_cells_are_filled_and_empty_cells_stay_missing(tmp_path):
    rows = [["a", "b", "throughput"], [1, 2, 10], [None, None, 20], [None, 3, 30], [4, None, 40], [], [5, None, 50]]
    table = load_table(write_workbook(tmp_path, ["A2:A3", "A5:B5", "C5:C6"], runs=rows), "throughput")
    expected = [[1, 2, 10], [1, np.nan, 20], [np.nan, 3, 30], [4, 4, 40], [5, np.nan, 50]]
    np.testing.assert_array_equal(table, expected)


@pytest.mark.parametrize(
    ("top", "merges"),
    [
        ([["throughput"], ROWS[0]], ["A1:E1"]),
        ([["Settings", None, None, None, "Result"], ROWS[0]], ["A1:D1"]),
        ([ROWS[0], []], ["A1:A2", "B1:B2", "C1:C2", "D1:D2", "E1:E2"]),
        ([["threads", "Memory", None, "disk", "throughput"], [None, "cache", "ratio"]], ["A1:A2", "B1:C1", "E1:E2"]),
        (
            [["threads", "cache", "ratio", "disk", "Result"], [*[None] * 4, "throughput"]],
            [f"{c}1:{c}2" for c in "ABCD"],
        ),
    ],
)
def test_merged_header_names_each_column(tmp_path, top, merges):
    assert_clean(write_workbook(tmp_path, merges, runs=top + ROWS[1:]))


def test_header_merged_over_two_value_columns_is_rejected(tmp_path):
    with pytest.raises(InputError, match="column 3 has values but no name"):
        load_table(write_workbook(tmp_path, ["B1:C1"], runs=ROWS), "throughput")


@pytest.mark.parametrize("cells", ["E3:E4", "D3:E3"])
def test_merged_target_is_rejected(tmp_path, cells):
    with pytest.raises(InputError, match=r"line 3: .* merged over 2 cells, among them the target"):
        load_table(write_workbook(tmp_path, [cells], runs=ROWS), "throughput")


def test_formula_error_is_not_missing_value(tmp_path):
    with pytest.raises(InputError, match=r"line 3: column 'a' holds numbers, but here it has '#DIV/0!'"):
        load_table(write_workbook(tmp_path, runs=[["a", "y"], [1, 1], ["#DIV/0!", 2], ["#N/A", 3], [4, 4]]), "y")


def test_merged_cells_in_ods_are_filled(tmp_path):
    padding = ("", 'table:number-columns-repeated="16000"')
    rows = [["a", "y", padding], [("4", 'table:number-rows-spanned="2"'), "1"], [None, "2"], ["", "3"]]
    np.testing.assert_array_equal(load_table(write_ods(tmp_path, *rows), "y"), [[4, 1], [4, 2], [np.nan, 3]])


@pytest.mark.parametrize("target", ["throughput", None])
def test_second_sheet_with_extra_column_is_rejected(target):
    with pytest.raises(InputError, match=r"sheets 'day.' and 'day.' each hold rows"):
        load_table(CASES / "two_sheets.xlsx", target)


@pytest.mark.parametrize("hidden", [(), ("more",)])
@pytest.mark.parametrize(
    "more",
    [
        ROWS[:2],
        [row[::-1][:3] for row in ROWS[:9]],
        [[*ROWS[0][:4], "ops"], *ROWS[1:9]],
        ROWS[20:],
        [["nodes", "throughput"], [1, 5], [2, 9], [3, 12]],
    ],
)
def test_second_sheet_of_measurements_is_rejected(tmp_path, more, hidden):
    with pytest.raises(InputError, match=r"'runs' and 'more' \(hidden\) each" if hidden else "'runs' and 'more' each"):
        load_table(write_workbook(tmp_path, hidden=hidden, runs=ROWS[:20], more=more), "throughput")


def test_sheets_of_notes_are_ignored(tmp_path):
    legend = [["column", "meaning"], ["throughput", "operations a second"], ["threads", "how many"]]
    about = [["target", "throughput"], ["runs", 30]]
    prices = [["disk", "price"], ["ssd", 3], ["hdd", 1]]
    assert_clean(
        write_workbook(tmp_path, legend=legend, about=about, empty=[], form=ROWS[:1], runs=ROWS, prices=prices)
    )


@pytest.mark.parametrize("filler", [",", ",1"])
@pytest.mark.parametrize("line", [1, 2, 3, 5000])
def test_line_above_column_limit_is_rejected(tmp_path, line, filler):
    lines = ["Title", "a,y", *(f"{n},{n}" for n in range(4998))]
    lines[line - 1] += filler * 20_000
    (tmp_path / "t.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match=rf"line {line}: 20,00. columns, where a table may have at most 2,500"):
        load_table(tmp_path / "t.csv", "y")


def test_wide_line_does_not_inflate_memory(tmp_path):
    (tmp_path / "t.csv").write_text("a,y\n1,2" + "," * 2400 + "\n" + "3,4\n" * 5000)
    tracemalloc.start()
    shape = load_table(tmp_path / "t.csv", "y").shape
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert shape == (5001, 2)
    assert peak < 20e6


def test_column_limit_applies_to_every_format(tmp_path):
    wide = pd.DataFrame(np.eye(2, 2501)).add_prefix("c")
    wide.iloc[:, :2500].to_csv(tmp_path / "t.csv", index=False)
    assert load_table(tmp_path / "t.csv", "c0").shape == (2, 2500)
    wide.to_csv(tmp_path / "t.csv", index=False)
    wide.to_parquet(tmp_path / "t.parquet")
    write_workbook(tmp_path, runs=[["c0", "a"], [1, 2], {"XFD": 1}])
    write_ods(tmp_path, ["c0", "a"], [("1", 'table:number-columns-repeated="9000"')])
    for name in ("t.csv", "t.parquet", "t.xlsx", "t.ods"):
        with pytest.raises(InputError, match="at most 2,500"):
            load_table(tmp_path / name, "c0")


def test_distant_cell_is_rejected_before_allocation(tmp_path):
    with pytest.raises(InputError, match="cell CAA2: cells far from the table"):
        load_table(write_workbook(tmp_path, runs=[["a", "y"], {"CAA": 1}, *[[1, 2]] * 5000]), "y")
