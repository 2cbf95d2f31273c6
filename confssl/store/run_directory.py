"""The output directory of a run: locking, reusing stored cells, and saving new ones.

A list of checksums distinguishes the files that confssl wrote from all others, which are never replaced.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

lazy from filelock import FileLock, Timeout

from confssl.core.cells import KEY_COLUMNS, Cell, Outcome
from confssl.core.errors import InputError
from confssl.core.files import (
    CHECKSUMS_FILE_NAME,
    atomic_write,
    check_not_input,
    format_csv,
    translate_write_errors,
    write_text,
)
from confssl.store.journal import (
    ARRAY_DIRECTORY,
    ArrayStore,
    Entry,
    append_entries,
    create_entry,
    read_journal,
    write_journal,
    write_predictions,
)
from confssl.store.stored import (
    CELLS_CSV,
    CELLS_PARQUET,
    DASK_REPORT,
    JOURNAL,
    LEADERBOARD,
    MANIFEST,
    PREDICTIONS,
    REPORT,
    Manifest,
    StoredRun,
    get_timestamp,
    read_manifest,
)

_FORMAT_2_ARRAYS = "journal.arrays"
"""It is archived but never read, because the cells of an earlier release always run again."""
_REMOVED_ON_START = (CELLS_PARQUET, CELLS_CSV, PREDICTIONS, LEADERBOARD, REPORT, _FORMAT_2_ARRAYS)
_RUN_FILES = (*_REMOVED_ON_START, DASK_REPORT, JOURNAL, ARRAY_DIRECTORY, MANIFEST)
# A run of format 1, or one that was copied without its hidden files, has no checksums.
_CONTENT_MARKERS = {
    CELLS_CSV: b"study,dataset,model,repeat,",
    PREDICTIONS: b"predicted",
    CELLS_PARQUET: b"shared_seconds",
    LEADERBOARD: b"model,mean_rank,error_ratio,wins,datasets",
    REPORT: b"<title>confssl: ",
    DASK_REPORT: b"confssl run",
    _FORMAT_2_ARRAYS: b"confssl arrays\n",
}


class RunDirectory:
    """Reuses the stored cells in `path` that are still valid, and saves new ones. Without `path`, nothing is saved."""

    def __init__(self, path: Path | None, manifest: Manifest, cells: Sequence[Cell], overwrite: bool) -> None:
        self.path, self.manifest = path, manifest
        self.entries: list[Entry] = []
        self._is_initialised = self._needs_archive = False
        if path is None:
            return
        stored = read_journal(path / JOURNAL)
        self._arrays = ArrayStore(path)
        results = [entry for entry in stored if entry["scored"] and _has_succeeded(entry)]
        if not overwrite:
            _check_same_matrix(path, results, cells)
        self.entries = select_reusable_entries(stored, self._arrays, cells)
        reused = {entry["identity"] for entry in self.entries}
        drops_results = any(entry["identity"] not in reused for entry in results)
        self._needs_archive = drops_results or (not stored and (path / CELLS_PARQUET).exists())
        if self.entries and (path / MANIFEST).exists():
            previous = read_manifest(path)
            self.manifest = manifest | {"started": previous["started"], "cluster": previous["cluster"]}

    def select_pending(self, cells: Sequence[Cell]) -> list[Cell]:
        """Return the cells that have no entry."""
        identities = {entry["identity"] for entry in self.entries}
        return [cell for cell in cells if cell.identity not in identities]

    def add_outcomes(self, cells: Sequence[Cell], outcomes: Sequence[Outcome]) -> None:
        """Save one outcome per cell. The predictions are on disk before the entries that refer to them."""
        entries = [create_entry(cell, outcome) for cell, outcome in zip(cells, outcomes, strict=True)]
        if self.path:
            with translate_write_errors(self.path):
                self._initialise(self.path)
                predictions = [
                    (entry, vars(outcome.predictions) if outcome.predictions else {})
                    for entry, cell, outcome in zip(entries, cells, outcomes, strict=True)
                    if cell.declared
                ]
                keys = iter(self._arrays.add([array for _, arrays in predictions for array in arrays.values()]))
                for entry, arrays in predictions:
                    entry["predictions"] = {name: next(keys) for name in arrays}
                append_entries(self.path / JOURNAL, entries)
        self.entries += entries

    def finish(self, run: StoredRun) -> StoredRun:
        """Write the result tables, and return `run` with all entries, marked as finished."""
        run = replace(run, manifest=self.manifest | {"finished": get_timestamp()}, entries=self.entries)
        if self.path:
            with translate_write_errors(self.path):
                self._initialise(self.path)
                write_tracked_file(self.path / CELLS_PARQUET, run.table.to_parquet())
                write_tracked_file(self.path / CELLS_CSV, format_csv(run.table))
                entries, axes = [entry for entry in self.entries if entry.get("predictions")], run.axes
                entries.sort(key=lambda entry: [entry["row"].get(name, 0) for name in (*KEY_COLUMNS, *axes)])
                self._arrays.compact(entries)
                with replace_tracked_file(self.path / PREDICTIONS) as temporary_path:
                    write_predictions(temporary_path, entries, self._arrays, axes)
                write_text(self.path / MANIFEST, json.dumps(run.manifest, indent=1))
        return run

    def _initialise(self, path: Path) -> None:
        """Remove stale files. This waits for the first save, so that invalid input leaves the directory unchanged."""
        if self._is_initialised:
            return
        check_replaceable(path, _REMOVED_ON_START)
        if self._needs_archive:
            archive = next(candidate for n in count(1) if not (candidate := path / "earlier" / str(n)).exists())
            archive.mkdir(parents=True)
            for source in filter(Path.exists, (path / name for name in _RUN_FILES)):
                (shutil.copytree if source.is_dir() else shutil.copy2)(source, archive / source.name)
        for name in _REMOVED_ON_START:
            (path / name).unlink(missing_ok=True)
        write_journal(path / JOURNAL, self.entries)
        self._arrays.compact(self.entries)
        write_text(path / MANIFEST, json.dumps(self.manifest, indent=1))
        self._is_initialised = True


def select_reusable_entries(entries: Sequence[Entry], arrays: ArrayStore, cells: Sequence[Cell]) -> list[Entry]:
    """Return the successful entries of `cells` that used the same data and code, and whose predictions are stored."""
    cells_by_identity, reusable = {cell.identity: cell for cell in cells}, {}
    for entry in filter(_has_succeeded, entries):
        if (cell := cells_by_identity.get(entry["identity"])) and cell.inputs == entry["inputs"]:
            if not cell.declared:
                entry.pop("predictions", None)
            elif "predictions" not in entry or any(key not in arrays for key in entry["predictions"].values()):
                continue
            reusable[cell.identity] = entry
    return list(reusable.values())


def check_output_directory(path: Path, inputs: Sequence[str]) -> None:
    """Raise InputError if a run in `path` would replace one of `inputs`, or a file that confssl did not write."""
    # A list of files can be too long a name for Path.is_dir.
    input_files = [url for url in inputs if not os.path.isdir(url)]  # noqa: PTH112
    for name in _RUN_FILES:
        check_not_input(path / name, input_files)
    check_replaceable(path, [*_REMOVED_ON_START, DASK_REPORT])
    if os.path.lexists(path / MANIFEST):
        read_manifest(path)


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create `path`, and lock it against other runs. The system releases the lock even if this process is killed."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".confssl.lock", blocking=False).acquire()
    except Timeout:
        raise InputError(f"{path}: another run is writing here. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"--out {path}: {error.strerror}. Choose a writable directory.") from error
    with lock:
        yield


def check_replaceable(directory: Path, names: Iterable[str], hint: str = "Move it, or choose another --out.") -> None:
    """Raise InputError if one of these files exists, and was edited or not written by confssl."""
    checksums = _read_checksums(directory)
    for name in names:
        path = directory / name
        if os.path.lexists(path) and not (path.is_file() and _is_unmodified(path, checksums)):
            raise InputError(f"{directory} already holds a {name} that was edited or not written by confssl. {hint}")


@contextmanager
def replace_tracked_file(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on exit, after `check_replaceable`, and record its checksum."""
    check_replaceable(path.parent, [path.name], "Move it, and run the same command again.")
    with atomic_write(path, durable) as temporary_path:
        yield temporary_path
        # The checksum is recorded first, so that the file is recognised after an interruption at any point.
        if (record := (_hash_file(temporary_path), path.name)) not in _read_checksums(path.parent):
            with (path.parent / CHECKSUMS_FILE_NAME).open("a", encoding="utf-8") as file:
                file.write("\n{}  {}".format(*record))


def write_tracked_file(path: Path, content: str | bytes, durable: bool = True) -> None:
    """Write `content` through `replace_tracked_file`."""
    with replace_tracked_file(path, durable) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_checksums(directory: Path) -> set[tuple[str, str]]:
    path = directory / CHECKSUMS_FILE_NAME
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    return {line.partition("  ")[::2] for line in lines}


def _is_unmodified(path: Path, checksums: set[tuple[str, str]]) -> bool:
    if any(name == path.name for _, name in checksums):
        return (_hash_file(path), path.name) in checksums
    has_marker = path.name in _CONTENT_MARKERS and _CONTENT_MARKERS[path.name] in path.read_bytes()
    return has_marker and bool(read_journal(path.with_name(JOURNAL)))


def _has_succeeded(entry: Entry) -> bool:
    return "error" not in entry["row"]


def _check_same_matrix(path: Path, results: Sequence[Entry], cells: Sequence[Cell]) -> None:
    identities = {cell.identity for cell in cells}
    if rows := [entry["row"] for entry in results if entry["identity"] not in identities]:
        raise InputError(
            f"{path} holds {len(rows):,} cells of a different matrix, such as {rows[0]['model']} on "
            f"{rows[0]['dataset']}, repeat {rows[0]['repeat']}. "
            "Choose another --out, or pass --overwrite, which first copies the existing files to earlier/."
        )
