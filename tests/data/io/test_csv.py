"""The CSV reader returns the cells and line numbers of the csv module, at any blocksize."""

import csv
import io

import numpy as np
import pytest

from confssl import InputError
from confssl.data.io.csv import split_csv

COMMON_CELLS = [["0", "1"], ["", "16", "1.5"], ["12345678", "é", "a b"], ["a much longer cell"], ['"a"', '""', "7"]]
RARE_CELLS = [
    '"a,b"',
    '"a""b"',
    ' "a" ',
    ' "a, ""b"',
    '5" disk',
    '"',
    '"a',
    'a"',
    '"a"b',
    '"a\nb"',
    '\t"a"',
    ",",
    "\n",
    "\r",
]


def read_rows(directory, text, blocksize=10**9):
    (directory / "t.csv").write_bytes(text.encode())
    blocks = [block.read() for block in split_csv(str(directory / "t.csv"), blocksize, "y")]
    return {line: row for cells in blocks for line, *row in cells.to_frame().itertuples()}


def read_reference_rows(text, delimiter=","):
    """Return the non-blank rows below the header, or None if one has another width or an unclosed quote."""
    lines = io.StringIO(f"{text}\nend", newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    (_, header), *rows, (_, last) = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    rows = {line: row for line, row in rows if any(row)}
    if last != ["end"] or any(len(row) < len(header) or any(row[len(header) :]) for row in rows.values()):
        return None
    return {line: row[: len(header)] for line, row in rows.items()}


def make_random_text(seed):
    rng, width = np.random.default_rng(seed), 2 + seed % 4
    cells = np.array([rng.choice(COMMON_CELLS[kind], 12) for kind in rng.integers(5, size=width)], object).T
    for _ in range(seed % 3):
        cells.flat[rng.integers(cells.size)] = rng.choice(RARE_CELLS)
    line_break = ["\n", "\r\n", "\r", "\n\n", "\n"][seed % 5]
    return line_break.join(map(",".join, ["yabcd"[:width], *cells])) + line_break * (seed % 7 > 1)


@pytest.mark.parametrize("blocksize", [60, 10_000])
def test_random_text_is_split_as_by_csv_module(tmp_path, blocksize):
    valid_count = 0
    for seed in range(200):
        text = make_random_text(seed)
        if (expected := read_reference_rows(text)) is None:
            with pytest.raises(InputError, match=r"cells, where the header|a quote is opened"):
                read_rows(tmp_path, text, blocksize)
        else:
            assert read_rows(tmp_path, text, blocksize) == expected, text
            valid_count += 1
    assert valid_count > 100


@pytest.mark.parametrize("row", ['"a,b",1', '"a""b",1', ' "a" , "b"', '5" disk,1', "\n1,2", ",", '"a\nb",1,,'])
def test_quotes_blank_lines_and_trailing_delimiters_are_read(tmp_path, row):
    text = f"x,y\r\n{row}\r\nx,2"
    assert read_rows(tmp_path, text) == read_reference_rows(text)


@pytest.mark.parametrize("rows", ["1\n1,2,3\n", '1,"2\n', '"1,2"\n', '1,"2\n3",4\n', '5" disk\na,b\n'])
def test_incomplete_row_is_rejected(tmp_path, rows):
    with pytest.raises(InputError, match=r"line [34]: "):
        read_rows(tmp_path, f"x,y\n1,2\n{rows}")


@pytest.mark.parametrize("comment", ["", "# rerun\n"])
def test_long_cell_is_read(tmp_path, comment):
    assert read_rows(tmp_path, f"x,y\n{'a' * 200_000},1\n{comment}") == {2: ["a" * 200_000, "1"]}


def test_runs_of_spaces_are_one_delimiter(tmp_path):
    assert read_rows(tmp_path, '  x   y\n "a  b"  1 \nc 2\n') == {2: ["a  b", "1"], 3: ["c", "2"]}


def test_head_reads_first_rows_only(tmp_path):
    (tmp_path / "t.csv").write_text("Title\nx,y\n" + '"a\nb",1\n' * 100)
    [block] = split_csv(str(tmp_path / "t.csv"), 10**9, "y")
    assert block.head(20).read(["y"]).to_frame().to_dict() == {"y": {4: "1", 6: "1"}}
