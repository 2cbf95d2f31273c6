"""Reading of a table from CSV, Parquet or a workbook, whole or in partitions."""

import operator
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import accumulate
from uuid import uuid4

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
lazy import dask
lazy import dask.dataframe as dd

from confssl.core.errors import InputError
from confssl.core.protocols import BLOCKSIZE
from confssl.data.io.cells import Cells, drop_rule_rows
from confssl.data.io.csv import CsvBlock, split_csv
from confssl.data.io.excel import is_workbook, read_workbook
from confssl.data.io.filesystem import PathLike, list_files, resolve_url
from confssl.data.io.parquet import ParquetBlock, is_parquet, split_parquet
from confssl.data.io.text import TYPICAL_COMPRESSION_RATIO, is_single_block
from confssl.data.tables.type_inference import (
    ColumnProfile,
    ColumnTypes,
    Conversions,
    Table,
    ValueCounts,
    convert_cells,
    count_values,
    drop_unnamed_columns,
    infer_types,
    parse_cells,
    profile_columns,
)

type Block = CsvBlock | ParquetBlock

_SUMMARY_LABEL = re.compile(r"(grand )?(totals?|sum|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True)
class BlockProfile:
    row_count: int
    columns: dict[str, ColumnProfile]
    last_label: tuple[int, str] | None


@dataclass(frozen=True)
class PartitionedTable:
    """A table that is read in two passes: one profiles every block, and the other converts them to the same types."""

    url: str
    blocks: Sequence[Block]
    decimal: str | None
    types: ColumnTypes

    def profile_block(self, block: Block) -> BlockProfile | InputError:
        """Return an error instead of raising it, so that the first in the file is reported whatever the task order."""
        try:
            all_cells = _check_is_text(self.url, block.read())
            cells = self._select_data(all_cells)
        except InputError as error:
            return error
        return BlockProfile(len(cells), profile_columns(cells, self.types), _get_last_label(all_cells))

    def infer_conversions(self, *results: BlockProfile | InputError) -> Conversions:
        """Infer the types from the result of `profile_block` for every block."""
        profiles = [result for result in results if isinstance(result, BlockProfile)]
        if len(profiles) < len(results):
            raise next(result for result in results if isinstance(result, InputError))
        if delimiter := self.blocks[0].delimiter if isinstance(self.blocks[0], CsvBlock) else None:
            _check_has_rows(self.url, sum(profile.row_count for profile in profiles))
            last_label = next(filter(None, (profile.last_label for profile in reversed(profiles))))
            _check_no_summary_row(self.url, last_label, (block.read() for block in self.blocks))
        columns = {name: reduce(operator.add, (p.columns[name] for p in profiles)) for name in profiles[0].columns}
        return infer_types(self.url, columns, self._count_values, self.decimal, delimiter, self.types)

    def read_block(self, block: Block, conversions: Conversions) -> Table:
        return convert_cells(self.url, self._select_data(block.read()), conversions)

    def _select_data(self, cells: Cells) -> Cells:
        return drop_unnamed_columns(self.url, drop_rule_rows(cells) if self.types.target else cells)

    def _count_values(self, names: Collection[str]) -> ValueCounts:
        totals: ValueCounts = {name: Counter() for name in names}
        for block in self.blocks:
            for name, counts in count_values(self._select_data(block.read()), names).items():
                totals[name].update(counts)
        return totals


def read_table(
    path: PathLike,
    target: str | None = None,
    decimal: str | None = None,
    text: Collection[str] = (),
    blocksize: int = BLOCKSIZE,
    encoding: str | None = None,
) -> dd.DataFrame:
    """Read a table, with numbers as floats and empty cells as nulls.

    The header is the row that names `target`, if given. Columns named in `text` are never converted to numbers.
    `decimal` decides whether ``1,234`` is a fraction. `encoding` is needed only for text that is not in UTF-8, UTF-16
    or Windows-1252. A CSV or Parquet table of more than `blocksize` bytes has several partitions. A column's type
    depends on all of its cells, so this function reads every partition once, through Dask, before it returns.
    """
    url, types = resolve_url(path), ColumnTypes(target, text)
    if not (table := split_table(url, target, decimal, types, blocksize, encoding)):
        values = open_table(url, target, decimal, types, encoding).values
        return dd.from_pandas(values.reset_index(drop=True), npartitions=1)
    profiles = dask.compute(*(dask.delayed(table.profile_block, pure=False)(block) for block in table.blocks))
    conversions = table.infer_conversions(*profiles)
    indices = [index for index, profile in enumerate(profiles) if profile.row_count] or [0]
    *starts, row_count = accumulate((profiles[index].row_count for index in indices), initial=0)
    names = drop_unnamed_columns(url, table.blocks[0].head(0).read()).header
    meta = pd.DataFrame({name: pd.Series(dtype=float if name in conversions else object) for name in names})
    # Dask names tasks after their arguments, but a file can change under the same name.
    read_partition = partial(_read_partition, uuid4().hex, table, conversions)
    divisions = (*starts, max(row_count - 1, 0))
    return dd.from_map(read_partition, indices, starts, meta=meta, divisions=divisions, label="read_table")


def load_table(
    path: PathLike,
    target: str | None = None,
    decimal: str | None = None,
    text: Collection[str] = (),
    encoding: str | None = None,
) -> pd.DataFrame:
    """Like `read_table`, but return a pandas dataframe that is indexed by line number."""
    return open_table(resolve_url(path), target, decimal, ColumnTypes(target, text), encoding).values


def open_table(
    url: str, known_column: str | None, decimal: str | None, types: ColumnTypes, encoding: str | None = None
) -> Table:
    """Read a whole table. The header is the row that names `known_column`."""
    cells = read_cells(url, known_column, types.target, encoding)
    if cells.stored_types:
        return parse_cells(url, cells, ".", types)
    # Among rows to predict, a row of dashes is a configuration whose settings are all absent.
    cells = drop_rule_rows(cells) if types.target else cells
    _check_has_rows(url, len(cells))
    return parse_cells(url, cells, decimal, types)


def read_cells(url: str, known_column: str | None, target: str | None = None, encoding: str | None = None) -> Cells:
    """Read the cells of a whole table without converting them. There may be no rows."""
    if is_workbook(url):
        cells = read_workbook(url, known_column, target)
    elif is_parquet(url):
        blocks = [block.read() for block in split_parquet(url, sys.maxsize, times_as_text=True)]
        columns = [pa.concat_arrays(chunks) for chunks in zip(*(block.columns for block in blocks), strict=True)]
        return replace(blocks[0], columns=columns, line_numbers=np.concatenate([b.line_numbers for b in blocks]))
    else:
        cells = _check_is_text(url, split_csv(url, sys.maxsize, known_column, encoding)[0].read())
    if last_label := _get_last_label(cells):
        _check_no_summary_row(url, last_label, [cells])
    return cells


def iter_table_partitions(
    url: str,
    known_column: str | None,
    decimal: str | None,
    types: ColumnTypes,
    blocksize: int = BLOCKSIZE,
    encoding: str | None = None,
) -> Iterator[Table]:
    """Like `open_table`, but yield one partition at a time, in this process."""
    if not (table := split_table(url, known_column, decimal, types, blocksize, encoding)):
        yield open_table(url, known_column, decimal, types, encoding)
        return
    profiles = [table.profile_block(block) for block in table.blocks]
    conversions = table.infer_conversions(*profiles)
    indices = [index for index, p in enumerate(profiles) if isinstance(p, BlockProfile) and p.row_count]
    yield from (table.read_block(table.blocks[index], conversions) for index in indices or [0])


def split_table(
    url: str, known_column: str | None, decimal: str | None, types: ColumnTypes, blocksize: int, encoding: str | None
) -> PartitionedTable | None:
    """Divide a table into blocks, or return None if it is a workbook or small enough to read whole."""
    if is_workbook(url):
        return None
    if is_parquet(url):
        is_small = sum(list_files(url).values()) * TYPICAL_COMPRESSION_RATIO <= blocksize
        return (
            None if is_small else PartitionedTable(url, split_parquet(url, blocksize, times_as_text=True), ".", types)
        )
    if is_single_block(url, blocksize):
        return None
    return PartitionedTable(url, split_csv(url, blocksize, known_column, encoding), decimal, types)


def _read_partition(
    _token: str, table: PartitionedTable, conversions: Conversions, index: int, start: int
) -> pd.DataFrame:
    values = table.read_block(table.blocks[index], conversions).values
    return values.set_axis(pd.RangeIndex(start, start + len(values)))


def _get_last_label(cells: Cells) -> tuple[int, str] | None:
    """Return the line number and the first non-empty cell of the last row."""
    if cells.stored_types or not len(cells):
        return None
    return int(cells.line_numbers[-1]), next(filter(None, (column[-1].as_py() for column in cells.columns)), "")


def _check_no_summary_row(url: str, last_label: tuple[int, str], blocks: Iterable[Cells]) -> None:
    """Reject a last row of totals. If its label also occurs in an earlier row, it is the value of a setting."""
    line_number, label = last_label
    earlier_rows = (cells.filter(cells.line_numbers < line_number) for cells in blocks)
    occurrences = (pc.any(pc.equal(column, label)).as_py() for cells in earlier_rows for column in cells.columns)
    if _SUMMARY_LABEL.fullmatch(label) and not any(occurrences):
        raise InputError(f"{url}, line {line_number}: {label!r} is a summary, not a measurement. Remove the line.")


def _check_has_rows(url: str, row_count: int) -> None:
    if not row_count:
        raise InputError(f"{url}: there are no rows below the header.")


def _check_is_text(url: str, cells: Cells) -> Cells:
    for column in () if cells.stored_types else cells.columns:
        if (has_null_byte := np.asarray(pc.match_substring(column, "\0"))).any():
            line_number = cells.line_numbers[has_null_byte.argmax()]
            raise InputError(f"{url}, line {line_number}: this is not text, as it has a null byte. Save it again.")
    return cells
