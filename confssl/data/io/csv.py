"""The reader for delimited text, with every cell as a string and the line number of every row.

`pyarrow.csv` parses a block whose rows all have the header's width. Any other block goes to the slower csv module.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Self

lazy import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.compute as pc
lazy from pyarrow import csv as arrow_csv

from confssl.core.errors import InputError
from confssl.data.io.cache import ParseCache
from confssl.data.io.cells import (
    Cells,
    Row,
    check_column_count,
    choose_layout,
    collect_rows,
    drop_non_data_rows,
    find_header,
    get_column_names,
    sample_rows,
)
from confssl.data.io.text import TextBlock, find_last_row_end, read_head, split_text

_DELIMITERS = ("\t", ";", ",", "|", " ")
_HEADER_SEARCH_BYTES = 1_000_000
_ARROW_BLOCK_BYTES = 1 << 26


@dataclass(frozen=True)
class CsvBlock:
    """Whole rows of a CSV file."""

    text: TextBlock
    delimiter: str
    header_row: Row
    head_size: int | None = None
    """If set, only the rows in about this many bytes below the header are read."""

    @property
    def url(self) -> str:
        return self.text.url

    @property
    def header(self) -> list[str]:
        return get_column_names(self.header_row)

    @property
    def cache_key(self) -> str:
        return f"{self.text.cache_key} {self.header_row[0]} {self.head_size}"

    def head(self, size: int) -> Self:
        """Return the block of the rows in about the first `size` bytes of the file."""
        return replace(self, text=TextBlock(self.url, self.text.encoding), head_size=size)

    def read(self, names: Iterable[str] | None = None) -> Cells:
        """Return the data rows, with the columns `names` or all columns."""
        if self.head_size is None:
            text = self.text.read()
        else:
            text = read_head(self.url, _HEADER_SEARCH_BYTES + self.head_size, self.text.encoding).encode()
        first_line = max(self.text.first_line, self.header_row[0] + 1)
        text = b"".join(text.split(b"\n", skipped := first_line - self.text.first_line)[skipped:])
        if self.head_size is not None and len(text) > self.head_size:
            text = text[: find_last_row_end(text, self.delimiter, self.head_size)]
        text += b"\n" if text and not text.endswith(b"\n") else b""
        end = find_last_row_end(text, self.delimiter, len(text))
        if (cells := self._parse_with_arrow(text[:end], first_line)) is None:
            rows = _iter_rows(text[:end].decode(), self.delimiter, first_line)
            cells = collect_rows(self.url, rows, self.header_row, self.delimiter)
        if end < len(text):
            line_number = first_line + text.count(b"\n", 0, end)
            raise InputError(f"{self.url}, line {line_number}: a quote is opened and not closed. Close or remove it.")
        return cells if names is None else cells.select(names)

    def _parse_with_arrow(self, text: bytes, first_line: int) -> Cells | None:
        """Return None if a row does not fit the header, or if padding matters, as Arrow has no `skipinitialspace`."""
        padded_quote = rf'(?<![^{self.delimiter}\n]) +"'.encode()
        if self.delimiter == " " or (b'"' in text and b' "' in text and re.search(padded_quote, text)):
            return None
        schema, width = pa.schema((str(i), pa.string()) for i in range(len(self.header_row[1]))), len(self.header)
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(text),
                arrow_csv.ReadOptions(column_names=schema.names, use_threads=False, block_size=_ARROW_BLOCK_BYTES),
                arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, ignore_empty_lines=False),
                arrow_csv.ConvertOptions(column_types=schema, check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        columns = [pc.utf8_trim_whitespace(column).combine_chunks() for column in table.columns]
        if any(pc.any(pc.not_equal(column, "")).as_py() for column in columns[width:]):
            return None
        line_counts = np.ones(len(table), int)
        if b'"' in text and text.count(b"\n") != len(table):
            line_counts += sum(np.asarray(pc.count_substring(column, "\n")) for column in table.columns)
        line_numbers = first_line - 1 + line_counts.cumsum()
        return drop_non_data_rows(Cells(self.header, columns[:width], line_numbers, self.delimiter))


def split_csv(
    url: str,
    blocksize: int,
    known_column: str | None = None,
    encoding: str | None = None,
    cache: ParseCache | None = None,
) -> list[CsvBlock]:
    """Find the delimiter and the header, which is the row that names `known_column`, and split the file into blocks."""
    head = read_head(url, _HEADER_SEARCH_BYTES, encoding)
    samples = {delimiter: sample_rows(_iter_rows(head, delimiter)) for delimiter in _DELIMITERS}
    delimiter = choose_layout(url, samples, known_column)
    header = find_header(samples[delimiter], known_column)
    for number, cells in takewhile(lambda row: row[0] < header[0], _iter_rows(head, delimiter)):
        check_column_count(f"{url}, line {number}", len(cells))
    return [CsvBlock(text, delimiter, header) for text in split_text(url, blocksize, encoding, cache, delimiter)]


def _iter_rows(text: str, delimiter: str, first_line: int = 1) -> Iterator[Row]:
    """Yield rows of any width, up to a quote that is not closed."""
    # The limit on a cell, 128 kB by default, can only be raised for the whole process.
    csv.field_size_limit(2**31 - 1)
    # An unclosed quote consumes the sentinel, which otherwise is the last row.
    sentinel = "\0end"
    reader = csv.reader(io.StringIO(f"{text}\n{sentinel}"), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if not (cells and cells[-1].endswith(sentinel)):
            yield first_line - 1 + reader.line_num, cells
