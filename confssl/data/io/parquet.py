"""The reader for Parquet files and directories, with named index levels and Hive partition keys as columns."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import unquote

lazy import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from confssl.core.errors import InputError
from confssl.data.io.cells import Cells, check_column_count, check_unique_names
from confssl.data.io.filesystem import is_directory, list_files, open_file

_SUFFIXES = (".parquet", ".pq", ".parq")
_UNNAMED_INDEX = ("__index_level_", "__null_dask_index__")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_MIN_BYTES_PER_CELL = 8


@dataclass(frozen=True)
class ParquetBlock:
    """A range of rows of one Parquet file."""

    url: str
    start: int
    stop: int
    row_bytes: int
    """The approximate size of a row in memory."""
    row_offset: int
    """The number of rows in the preceding files of the table."""
    schema: pa.Schema
    """The stored columns of all files of the table."""
    partition_keys: dict[str, str]
    """The values that the names of its directories give. A key that only other files have is ""."""
    time_resolutions: dict[str, int]
    """For each column of times that is read as text, the greatest common divisor of its values in this file."""

    @property
    def header(self) -> list[str]:
        return [*self.schema.names, *(key for key in self.partition_keys if key not in self.schema.names)]

    @property
    def cache_key(self) -> str:
        return f"{self.start}:{self.stop}"

    def head(self, size: int) -> Self:
        """Return the block of the first rows, which take about `size` bytes."""
        return replace(self, stop=min(self.stop, self.start + size // self.row_bytes + 1))

    def read(self, names: Iterable[str] | None = None) -> Cells:
        """Return the columns `names`, or all columns. Only partition keys are left to type inference."""
        header, row_indices = self.header if names is None else list(names), np.arange(self.start, self.stop)
        with _open_parquet(self.url) as file:
            table = self._read_rows(file, [name for name in file.schema_arrow.names if name in header])
            columns = {name: pa.repeat(value, len(row_indices)) for name, value in self.partition_keys.items()}
            columns |= {name: table[name].combine_chunks() for name in table.column_names}
            for name in self.time_resolutions.keys() & table.column_names:
                columns[name] = _format_times(columns[name], self.time_resolutions[name])
            for name, index in _get_range_indexes(file).items():
                values = pa.array(index.start + index.step * row_indices)
                if name in table.column_names and not columns[name].equals(values):
                    check_unique_names(self.url, [name, name])
                columns[name] = values
        for field in (field for field in self.schema if field.name in header):
            columns[field.name] = columns.get(field.name, pa.nulls(len(row_indices))).cast(field.type, safe=False)
        line_numbers = self.row_offset + row_indices + 1
        return Cells(header, [columns[name] for name in header], line_numbers, None, frozenset(self.schema.names))

    def _read_rows(self, file: pq.ParquetFile, names: list[str]) -> pa.Table:
        bounds = np.cumsum([0, *(file.metadata.row_group(index).num_rows for index in range(file.num_row_groups))])
        row_groups = np.flatnonzero((bounds[1:] > self.start) & (bounds[:-1] < self.stop)).tolist()
        if not row_groups:
            return file.schema_arrow.empty_table()
        # One row group may exceed a worker's memory, so it is read in batches.
        offset, batches = int(bounds[row_groups[0]]), []
        for batch in file.iter_batches(row_groups=row_groups, columns=names, use_threads=False):
            if offset + len(batch) > self.start:
                batches.append(batch[max(self.start - offset, 0) : self.stop - offset])
            if (offset := offset + len(batch)) >= self.stop:
                break
        return pa.Table.from_batches(batches)


def is_parquet(url: str) -> bool:
    """Return whether `url` is a directory, or a file with the suffix or the magic number of Parquet."""
    if url.lower().endswith(_SUFFIXES) or is_directory(url):
        return True
    with open_file(url, decompress=False) as file:
        return file.read(4) == b"PAR1"


def split_parquet(url: str, blocksize: int, times_as_text: bool = False) -> list[ParquetBlock]:
    """Divide a file, or the files of a directory, into blocks that take about `blocksize` bytes in memory."""
    blocks, schemas, row_offset = [], [], 0
    for file_url, keys in _list_data_files(url).items():
        with _open_parquet(file_url) as file:
            resolutions = _compute_time_resolutions(file) if times_as_text else {}
            types = _read_schema(file_url, file)
            row_count = file.metadata.num_rows
            byte_count = sum(file.metadata.row_group(index).total_byte_size for index in range(file.num_row_groups))
        schemas.append({name: pa.string() if name in resolutions else types[name] for name in types})
        row_bytes = max(byte_count // max(row_count, 1), _MIN_BYTES_PER_CELL * len(types), 1)
        step = max(blocksize // row_bytes, 1)
        for start in range(0, max(row_count, 1), step):
            stop = min(start + step, row_count)
            blocks.append(ParquetBlock(file_url, start, stop, row_bytes, row_offset, None, keys, resolutions))
        row_offset += row_count
    schema = _unify_schemas(schemas)
    all_keys = {key: "" for block in blocks for key in block.partition_keys if key not in schema.names}
    check_column_count(url, len(schema) + len(all_keys))
    return [replace(block, schema=schema, partition_keys=all_keys | block.partition_keys) for block in blocks]


def _list_data_files(url: str) -> dict[str, dict[str, str]]:
    """Return the files that contain rows, each with its partition keys."""
    files = {}
    for file_url in list_files(url):
        *directories, name = file_url[len(url.rstrip("/")) :].split("/")
        pairs = (directory.partition("=") for directory in directories)
        keys = {unquote(key): unquote(value).replace(_HIVE_NULL, "").strip() for key, sign, value in pairs if sign}
        # Writers keep logs and unfinished parts in directories with a leading underscore.
        is_internal = any(directory.startswith("_") and "=" not in directory for directory in directories)
        if file_url == url or (not is_internal and (name.lower().endswith(_SUFFIXES) or (keys and name[0].isdigit()))):
            files[file_url] = keys
    if not files:
        raise InputError(f"{url}: this directory holds no .parquet files. Give the table's file.")
    return files


@contextmanager
def _open_parquet(url: str) -> Iterator[pq.ParquetFile]:
    with open_file(url, decompress=False) as file:
        try:
            yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        except pa.ArrowInvalid as error:
            raise InputError(f"{url}: not a whole Parquet file ({error}). Write it again.") from error


def _get_range_indexes(file: pq.ParquetFile) -> dict[str, range]:
    """Return a named `RangeIndex`, which pandas stores only as metadata."""
    match (file.schema_arrow.pandas_metadata or {}).get("index_columns"):
        case [{"kind": "range", "name": name, "start": start, "stop": stop, "step": step}]:
            index = range(start, stop, step)
            if name and not str(name).startswith(_UNNAMED_INDEX) and len(index) == file.metadata.num_rows:
                return {str(name): index}
    return {}


def _read_schema(url: str, file: pq.ParquetFile) -> dict[str, pa.DataType]:
    """Return the types of the named index levels and then of the columns, with dictionaries decoded."""
    schema = file.schema_arrow
    fields = [field for field in schema if not field.name.startswith(_UNNAMED_INDEX)]
    check_unique_names(url, [field.name for field in fields])
    metadata = schema.pandas_metadata or {}
    for column in metadata.get("columns", ()):
        # pandas stores an index level as an unnamed one if a column has its name. That is harmless for a copy.
        name, stored_name = column["name"], column.get("field_name") or ""
        if stored_name.startswith(_UNNAMED_INDEX[0]) and name != stored_name and name in schema.names:
            table = file.read([name, stored_name], use_threads=False)
            if not table[name].equals(table[stored_name]):
                check_unique_names(url, [name, name])
    fields.sort(key=lambda field: field.name not in metadata.get("index_columns", ()))
    types = {
        field.name: field.type.value_type if pa.types.is_dictionary(field.type) else field.type for field in fields
    }
    return dict.fromkeys(_get_range_indexes(file), pa.int64()) | types


def _unify_schemas(schemas: list[dict[str, pa.DataType]]) -> pa.Schema:
    """Return the union of the files' columns. A column whose types have no common type becomes strings."""
    fields = []
    for name in dict.fromkeys(name for schema in schemas for name in schema):
        variants = [pa.schema({name: schema[name]}) for schema in schemas if name in schema]
        try:
            fields.append(pa.unify_schemas(variants, promote_options="permissive").field(0))
        except pa.ArrowTypeError, pa.ArrowInvalid:
            fields.append(pa.field(name, pa.string()))
    return pa.schema(fields)


def _compute_time_resolutions(file: pq.ParquetFile) -> dict[str, int]:
    fields = file.schema_arrow
    resolutions = {field.name: 0 for field in fields if isinstance(field.type, pa.TimestampType | pa.DurationType)}
    for name in resolutions:
        for batch in file.iter_batches(columns=[name], use_threads=False):
            ticks = batch[name].drop_null().cast(pa.int64()).to_numpy()
            resolutions[name] = int(np.gcd.reduce(ticks, initial=resolutions[name]))
    return resolutions


def _format_times(column: pa.Array, resolution: int) -> pa.Array:
    """Return the labels that saved models hold: pandas' format for the whole column of the file.

    pandas uses the precision of the finest value, so appending `resolution` gives every block the same precision.
    """
    times = pa.concat_arrays([column, pa.array([resolution], column.type)]).to_pandas()
    return pa.array(times.astype("str").to_numpy(object, na_value=None)[:-1], pa.string())
