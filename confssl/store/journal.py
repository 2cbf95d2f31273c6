"""The journal: one line of JSON per finished cell, and the arrays of predictions that these lines refer to.

Appending cannot damage earlier lines, on any file system.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any, NotRequired, TypedDict
from uuid import uuid4

lazy import numpy as np
lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from confssl.core.cells import KEY_COLUMNS, MAX_PREDICTIONS, Cell, Outcome
from confssl.core.errors import InputError
from confssl.core.files import atomic_write, write_text

ARRAY_DIRECTORY = "journal.predictions"
_LINE_PREFIX = b'{"identity": "'
_PREDICTION_TYPES = {"row": "int64", "truth": "float64", "predicted": "float64"}
_ARRAYS_PER_ROW_GROUP = 1_000_000 // MAX_PREDICTIONS


class Entry(TypedDict):
    identity: str
    inputs: str
    scored: bool
    row: dict[str, Any]
    detail: dict[str, Any] | None
    predictions: NotRequired[dict[str, str]]
    """For a primary setting, the key of each of its arrays in the `ArrayStore`."""


def create_entry(cell: Cell, outcome: Outcome) -> Entry:
    """Return the journal entry of a cell, without its predictions."""
    times = {"seconds": outcome.seconds, "shared_seconds": outcome.shared_seconds}
    values = {**outcome.values, **times, "status": outcome.status, "error": outcome.error}
    row = cell.row() | {column: value for column, value in values.items() if value is not None}
    detail = None if outcome.detail is None else dict(outcome.detail)
    return Entry(identity=cell.identity, inputs=cell.inputs, scored=cell.scored, row=row, detail=detail)


def read_journal(path: Path) -> list[Entry]:
    """Return the entries at `path`, or none if it is absent. Raise InputError if it is not a journal."""
    if not os.path.lexists(path):
        return []
    error = InputError(f"{path}: this is not the journal of a confssl run. Move it, or choose another directory.")
    if not path.is_file():
        raise error
    entries = []
    # A crash can leave zero bytes in place of a line.
    for line in filter(None, (line.strip(b"\0") for line in path.read_bytes().splitlines())):
        if not _LINE_PREFIX.startswith(line[: len(_LINE_PREFIX)]):
            raise error
        with suppress(ValueError):  # The cell of a truncated line runs again.
            entries.append(json.loads(line))
    if any(not entry.keys() >= Entry.__required_keys__ for entry in entries):
        raise error
    return entries


def write_journal(path: Path, entries: Iterable[Entry]) -> None:
    """Replace the journal atomically."""
    write_text(path, _format_lines(entries))


def append_entries(path: Path, entries: Iterable[Entry]) -> None:
    """Append to the journal, and flush it to disk."""
    with path.open("a", encoding="utf-8") as file:
        file.write(_format_lines(entries))
        file.flush()
        os.fsync(file.fileno())


def _format_lines(entries: Iterable[Entry]) -> str:
    # `tolist` converts NumPy's scalars and arrays.
    return "".join(json.dumps(entry, default=lambda value: value.tolist()) + "\n" for entry in entries)


class ArrayStore:
    """The arrays that journal entries refer to, by content hash, so that an array that cells share is stored once.

    Each `add` writes a Parquet file, and `compact` merges them.
    """

    def __init__(self, run_directory: Path) -> None:
        self._directory = run_directory / ARRAY_DIRECTORY
        if os.path.lexists(self._directory) and not self._directory.is_dir():
            raise InputError(f"{self._directory}: confssl did not write this. Move it, or choose another directory.")
        self._locations: dict[str, tuple[Path, int, int]] = {}
        """The file, the row group and the row of each array."""
        for path in self._list_parts():
            # The cells whose arrays are in a damaged file run again.
            with suppress(pa.ArrowException, OSError), pq.ParquetFile(path) as file:
                for group in range(file.num_row_groups):
                    self._index_keys(path, group, file.read_row_group(group, ["key"])["key"].to_pylist())

    def __contains__(self, key: str) -> bool:
        return key in self._locations

    def add(self, arrays: Sequence[np.ndarray]) -> list[str]:
        """Store the arrays that are new, and return the key of each array."""
        keys, new_arrays = {}, {}
        # The cells of one repeat hold the same objects as their rows and truth.
        for identity, array in {id(array): array for array in arrays}.items():
            values = np.asarray(array, np.float64).ravel()
            keys[identity] = key = hashlib.sha256(values.tobytes()).hexdigest()[:20]
            if key not in self:
                new_arrays[key] = values
        if new_arrays:
            self._write_part([new_arrays])
        return [keys[id(array)] for array in arrays]

    def read(self, keys: Collection[str]) -> dict[str, np.ndarray]:
        """Return the array of each key."""
        arrays: dict[str, np.ndarray] = {}
        rows_by_group: dict[tuple[Path, int], dict[str, int]] = defaultdict(dict)
        for key in keys:
            path, group, row = self._locations[key]
            rows_by_group[path, group][key] = row
        for (path, group), rows in rows_by_group.items():
            with pq.ParquetFile(path) as file:
                column = file.read_row_group(group, ["values"], use_threads=False)["values"]
            arrays |= {key: column[row].values.to_numpy().copy() for key, row in rows.items()}
        return arrays

    def compact(self, entries: Iterable[Entry]) -> None:
        """Replace all files by one that holds only the arrays of `entries`, in their order."""
        keys = dict.fromkeys(key for entry in entries for key in entry.get("predictions", {}).values())
        old_paths = self._list_parts()
        if len(old_paths) > 1 or keys.keys() != self._locations.keys():
            if keys:
                self._write_part(map(self.read, batched(keys, _ARRAYS_PER_ROW_GROUP, strict=False)))
            self._locations = {key: self._locations[key] for key in keys}
            for path in old_paths:
                path.unlink()

    def _list_parts(self) -> list[Path]:
        return sorted(self._directory.glob("confssl-*.parquet"))

    def _write_part(self, row_groups: Iterable[Mapping[str, np.ndarray]]) -> None:
        self._directory.mkdir(exist_ok=True)
        path, written_keys = self._directory / f"confssl-{uuid4().hex}.parquet", []
        schema = pa.schema({"key": pa.string(), "values": pa.list_(pa.float64())})
        options = {"use_dictionary": False, "write_statistics": False}
        with atomic_write(path) as temporary_path, pq.ParquetWriter(temporary_path, schema, **options) as writer:
            for arrays in row_groups:
                writer.write_table(pa.table([[*arrays], [*arrays.values()]], schema=schema), len(arrays))
                written_keys.append([*arrays])
        for group, keys in enumerate(written_keys):
            self._index_keys(path, group, keys)

    def _index_keys(self, path: Path, group: int, keys: Iterable[str]) -> None:
        self._locations |= {key: (path, group, row) for row, key in enumerate(keys)}


def write_predictions(path: Path, entries: Sequence[Entry], store: ArrayStore, axes: Sequence[str]) -> None:
    """Write one row per test row of each entry. `axes` are the coordinates that distinguish a repeat's test sets."""
    text = pa.dictionary(pa.int32(), pa.string())
    key_types = {**dict.fromkeys(KEY_COLUMNS, text), "repeat": pa.int64(), **dict.fromkeys(axes, pa.float64())}
    schema = pa.schema(key_types | _PREDICTION_TYPES)
    # Without Arrow's schema, names are read back as plain strings. Dictionaries of floats would double the time.
    options = {"store_schema": False, "use_dictionary": [*key_types, "row"], "write_statistics": ["dataset", "model"]}
    with pq.ParquetWriter(path, schema, **options) as writer:
        for group in batched(entries, _ARRAYS_PER_ROW_GROUP, strict=False):
            writer.write_table(pa.table(list(_build_columns(group, store, key_types)), schema=schema))


def _build_columns(entries: Sequence[Entry], store: ArrayStore, types: Mapping[str, pa.DataType]) -> Iterator[pa.Array]:
    arrays = store.read({key for entry in entries for key in entry["predictions"].values()})
    values = {name: [arrays[entry["predictions"][name]] for entry in entries] for name in _PREDICTION_TYPES}
    entry_indices = np.repeat(np.arange(len(entries)), [len(rows) for rows in values["row"]])
    for name, arrow_type in types.items():
        yield pa.array([entry["row"].get(name) for entry in entries], arrow_type).take(entry_indices)
    for name, arrow_type in _PREDICTION_TYPES.items():
        yield pa.array(np.concatenate(values[name])).cast(arrow_type)
