"""The untyped cells that every table reader returns, and the search for the header row."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Self

lazy import numpy as np
lazy import pandas as pd
lazy import pyarrow as pa
lazy import pyarrow.compute as pc

from confssl.core.errors import InputError, suggest_choice
from confssl.core.files import unescape_formula

type Row = tuple[int, list[str]]
"""A line number and the cells on that line."""

MISSING_VALUES = frozenset({"", "na", "n/a", "nan", "-nan", "null", "#n/a", "<na>", "-", "--", "?"})
"""In lower case."""
MAX_COLUMNS = 2500
COMMENT_PREFIX = "# "
_HEADER_SEARCH_ROWS = 60


@dataclass(frozen=True)
class Cells:
    """The rows of a table, or of one block of it, before type inference."""

    header: list[str]
    columns: list[pa.Array]
    """Trimmed strings, which are "" for an empty cell. Columns in `stored_types` have their own type, and nulls."""
    line_numbers: np.ndarray
    """From 1. For Parquet, row numbers."""
    delimiter: str | None = None
    """None unless the file is CSV."""
    stored_types: frozenset[str] = frozenset()
    """The names of the columns whose type the file stores, as Parquet does."""

    def __len__(self) -> int:
        return len(self.line_numbers)

    @classmethod
    def from_frame(cls, frame: pd.DataFrame) -> Self:
        """Convert every value of `frame` to a string. A unique index gives the line numbers."""
        columns = [column.astype(str).str.strip().where(column.notna(), "") for _, column in frame.items()]
        line_numbers = frame.index.to_numpy() if frame.index.is_unique else np.arange(len(frame))
        return cls(list(frame), [pa.array(column.to_numpy(object), pa.string()) for column in columns], line_numbers)

    def to_frame(self) -> pd.DataFrame:
        """Return the columns, indexed by line number."""
        return pa.table(self.columns, self.header).to_pandas().set_axis(pd.Index(self.line_numbers))

    def filter(self, mask: np.ndarray) -> Self:
        if mask.all():
            return self
        columns = [column.filter(mask) for column in self.columns]
        return replace(self, columns=columns, line_numbers=self.line_numbers[mask])

    def select(self, names: Iterable[str]) -> Self:
        header = list(names)
        return replace(self, header=header, columns=[self.columns[self.header.index(name)] for name in header])


def drop_non_data_rows(cells: Cells) -> Cells:
    """Drop blank rows, comments, and repetitions of the header, which concatenated files have."""
    first_column = cells.columns[0]
    is_blank = np.array(pc.or_(pc.equal(first_column, ""), pc.starts_with(first_column, COMMENT_PREFIX)))
    is_header = np.array(pc.equal(first_column, cells.header[0]))
    for name, column in zip(cells.header[1:], cells.columns[1:], strict=True):
        if is_blank.any() or is_header.any():
            is_blank &= np.asarray(pc.equal(column, ""))
            is_header &= np.asarray(pc.equal(column, name))
    return cells.filter(~(is_blank | is_header))


def drop_rule_rows(cells: Cells) -> Cells:
    """Drop the rows of a CSV file or workbook that contain only dashes, such as a horizontal rule below the header."""
    is_rule = np.full(len(cells), not cells.stored_types)
    for column in cells.columns:
        if is_rule.any():
            is_rule &= np.asarray(pc.equal(pc.utf8_trim(column, "-"), ""))
    return cells.filter(~is_rule)


@lru_cache(maxsize=1 << 12)
def normalize_name(name: str) -> str:
    """Return the form in which column names are compared: without letter case, padding or a formula escape."""
    return " ".join(unicodedata.normalize("NFC", unescape_formula(name)).casefold().split())


def check_column_count(location: str, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{location}: {column_count:,} columns, where a table may have at most {MAX_COLUMNS:,}. "
            "Remove the columns that are not needed, and empty cells at the end of a line."
        )


def check_unique_names(url: str, names: Iterable[str]) -> None:
    seen = set()
    for name in filter(None, names):
        if normalize_name(name) in seen:
            raise InputError(f"{url}: two columns are named {name!r}. Rename one.")
        seen.add(normalize_name(name))


def sample_rows(rows: Iterable[Row]) -> list[Row]:
    """Return the first rows with data, trimmed, among which the header is sought."""
    trimmed_rows = ((number, [cell.strip() for cell in row]) for number, row in rows if _has_data(row))
    return list(islice(trimmed_rows, _HEADER_SEARCH_ROWS))


def find_header(sample: list[Row], known_column: str | None) -> Row:
    """Return the widest row that names `known_column`, or else the first row that is about as wide as most."""
    if candidates := [row for row in sample if _has_name(row[1], known_column)]:
        return max(candidates, key=lambda row: _count_filled(row[1]))
    usual_width = Counter(_count_filled(cells) for _, cells in sample).most_common(1)[0][0]
    return next(row for row in sample if _count_filled(row[1]) >= max(usual_width - 1, min(usual_width, 2)))


def choose_layout(url: str, samples: dict[str, list[Row]], known_column: str | None) -> str:
    """Return the key, a delimiter or a sheet, whose sample of rows most resembles a table with `known_column`."""

    def score_layout(key: str) -> tuple[bool, bool, bool, float]:
        header_line, header = find_header(samples[key], known_column)
        rows = [cells for number, cells in samples[key] if number > header_line]
        regularity = sum(len(cells) == len(header) for cells in rows) / max(len(rows), 1)
        return _count_filled(header) > 1, _has_name(header, known_column), key != " ", round(regularity, 1)

    if not (keys := [key for key, sample in samples.items() if sample]):
        raise InputError(f"{url}: the file is empty.")
    best_key = max(keys, key=score_layout)
    header_line, header = find_header(samples[best_key], known_column)
    check_column_count(f"{url}, line {header_line}", len(header))
    if known_column and not _has_name(header, known_column):
        hint = suggest_choice(known_column, filter(None, header))
        raise InputError(f"{url}: no column is named {known_column!r}. {hint}")
    return best_key


def get_column_names(header: Row) -> list[str]:
    """Return the cells of `header` without trailing empty ones."""
    return header[1][: max(index for index, name in enumerate(header[1]) if name) + 1]


def collect_rows(url: str, rows: Iterable[Row], header: Row, delimiter: str | None = None) -> Cells:
    """Return the data among the `rows` below `header`. Raise for a row with too few or too many cells."""
    names, cells_by_line = get_column_names(header), {}
    for number, cells in rows:
        check_column_count(f"{url}, line {number}", len(cells))
        if not _has_data(cells):
            continue
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{url}, line {number}: {len(cells)} cells, where the header on line {header[0]} has {len(names)}. "
                "Complete or remove the line, and put quotes around cells that contain the delimiter."
            )
        cells_by_line[number] = cells
    columns = [pa.array([row[i].strip() for row in cells_by_line.values()], pa.string()) for i in range(len(names))]
    return drop_non_data_rows(Cells(names, columns, np.array(list(cells_by_line), int), delimiter))


def _has_data(row: list[str]) -> bool:
    """Return False for a blank row or a comment."""
    first_cell = row[0].strip() if row else ""
    return bool((first_cell and not first_cell.startswith(COMMENT_PREFIX)) or "".join(row[1:]).strip())


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _has_name(cells: list[str], name: str | None) -> bool:
    return name is not None and normalize_name(name) in map(normalize_name, cells)
