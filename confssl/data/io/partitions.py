"""Construction of Dask dataframes: from the blocks of a file, or from batches of many small CSV files."""

import io
import operator
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any
from uuid import uuid4

lazy import dask.dataframe as dd
lazy import pandas as pd
lazy import pyarrow as pa
lazy from dask.tokenize import tokenize
lazy from pyarrow import csv

from confssl.core.errors import InputError
from confssl.data.io.cache import ParseCache
from confssl.data.io.filesystem import list_files, open_file
from confssl.data.io.text import decode_file, decode_stream

type Parser = Callable[[Any], pd.DataFrame]
type Postprocessor = Callable[[Any, pd.DataFrame], pd.DataFrame]


def partitioned(
    parse: Parser,
    pieces: Sequence[Any],
    meta: pd.DataFrame,
    label: str,
    cache: ParseCache | None,
    by_file: bool = False,
    finish: Postprocessor | None = None,
) -> dd.DataFrame:
    """Return a Dask dataframe with the partition ``parse(piece)`` for each of `pieces`.

    A piece is identified in `cache` by its attribute `cache_key`, or else by its Dask token. With `by_file`, the result
    of `parse` must depend only on the file ``piece.url``, and stays cached when other files of the trace change.
    ``finish(piece, partition)`` is applied afterwards, and is never cached.
    """
    # Dask names tasks after their arguments, but a file can change under the same name.
    token, loaders = uuid4().hex, []
    for index, piece in enumerate(pieces):
        load: Callable[[], pd.DataFrame] = partial(parse, piece)
        if cache:
            key = getattr(piece, "cache_key", None) or tokenize(piece)
            key = key if by_file else f"{cache.snapshot.content_hash} {index} {key}"
            load = partial(cache.for_file(getattr(piece, "url", cache.snapshot.url)).get, key, load)
        loaders.append(partial(_load_partition, token, load, finish and partial(finish, piece)))
    return dd.from_map(operator.call, loaders, meta=meta, label=label)


def _load_partition(_token: str, load: Callable[[], pd.DataFrame], finish: Parser | None) -> pd.DataFrame:
    return finish(load()) if finish else load()


@dataclass(frozen=True)
class SeriesFormat:
    """The layout of a trace that has one CSV file per machine or job, in a directory or a zip archive."""

    description: str
    delimiter: str
    columns: Mapping[str, pa.DataType]
    is_data_file: Callable[[str], bool]
    convert: Callable[[str, pa.Table], pa.Table]
    """Builds the output rows of one file from its URL and its `columns`."""


@dataclass(frozen=True)
class FileBatch:
    """Several whole files, by their names relative to `url`. One task per file would cost more than the parsing."""

    url: str
    names: tuple[str, ...]
    encoding: str | None

    @property
    def cache_key(self) -> str:
        return "\n".join([str(self.encoding), *self.names])

    def read_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield the URL and the text of each file."""
        if not _is_zip(self.url):
            yield from ((self.url + name, b"".join(decode_file(self.url + name, self.encoding))) for name in self.names)
            return
        with open_file(self.url, decompress=False) as file, zipfile.ZipFile(file) as archive:
            for name in self.names:
                with archive.open(name) as member:
                    yield f"{self.url}/{name}", b"".join(decode_stream(member, f"{self.url}/{name}", self.encoding))


def read_series(
    url: str, series_format: SeriesFormat, blocksize: int, label: str, cache: ParseCache | None, encoding: str | None
) -> dd.DataFrame:
    members = _list_members(url).items()
    sizes = {name: size for name, size in members if series_format.is_data_file(f"{url}/{name}" if name else url)}
    if not sizes:
        raise InputError(f"{url}: found no {series_format.description}.")
    batch_indices = pd.Series(sizes).cumsum().shift(fill_value=0) // blocksize
    batches = [FileBatch(url, tuple(names), encoding) for _, names in groupby(sizes, batch_indices.get)]
    meta = series_format.convert(url, pa.schema(series_format.columns).empty_table()).to_pandas()
    return partitioned(partial(_parse_batch, series_format), batches, meta, label, cache)


def _is_zip(url: str) -> bool:
    return url.lower().endswith(".zip")


def _list_members(url: str) -> dict[str, int]:
    if not _is_zip(url):
        return {name[len(url) :]: size for name, size in list_files(url).items()}
    with open_file(url, decompress=False) as file, zipfile.ZipFile(file) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    return {name: size for name, size in sorted(sizes.items()) if "/." not in f"/{name}"}


def _parse_batch(series_format: SeriesFormat, batch: FileBatch) -> pd.DataFrame:
    tables = [series_format.convert(url, _parse_file(series_format, url, text)) for url, text in batch.read_files()]
    return pa.concat_tables(tables).to_pandas(use_threads=False)


def _parse_file(series_format: SeriesFormat, url: str, text: bytes) -> pa.Table:
    """Parse to the known types directly. Parsing strings and then converting them takes 1.5 times as long."""
    header_line = io.TextIOWrapper(io.BytesIO(text), "utf-8-sig").readline()
    header = [name.strip('\n\t "') for name in header_line.split(series_format.delimiter)]
    if missing := [name for name in series_format.columns if name not in header]:
        raise InputError(f"{url}, line 1: no column {missing[0]!r}. Expected {series_format.description}.")
    try:
        return csv.read_csv(
            pa.py_buffer(text),
            csv.ReadOptions(column_names=header, skip_rows=1, use_threads=False, block_size=1 << 24),
            csv.ParseOptions(delimiter=series_format.delimiter),
            csv.ConvertOptions(column_types=series_format.columns, include_columns=list(series_format.columns)),
        )
    except pa.ArrowInvalid as error:
        raise InputError(f"{url}: {error}. Correct that row, or get the file again.") from error
