"""Content hashes of input files, and the disk cache that is keyed by them."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

lazy import pandas as pd
lazy import pyarrow as pa

from confssl.core.cells import compute_digest
from confssl.core.errors import InputError
from confssl.core.files import atomic_write
from confssl.data.io.filesystem import list_file_details, list_files, open_file, split_urls

CACHE_SUBDIRECTORY = "traces"
MAX_CACHE_BYTES = 5_000_000_000
"""For parsed partitions and decoded blocks together."""
_HASH_RANGE_BYTES = 1 << 26
_ENTRY_NAME = re.compile(r"(\.[0-9a-f]{8}\.draft\.)?confssl-[0-9a-f]{64}\.arrow")


@dataclass(frozen=True)
class Snapshot:
    """The state of a file, a directory or a list of files at the start of a run."""

    url: str
    content_hash: str
    """Stored in run.json, and compared between runs, so its definition must not change."""
    metadata_hash: str
    """A hash of the sizes and modification times. A worker that sees the same ones need not hash the content."""
    files: Mapping[str, Snapshot] = field(default_factory=dict, compare=False)
    """The snapshot of each file, if `url` is not a single file."""

    @classmethod
    def take(cls, url: str) -> Self:
        details = list_file_details(url)
        with ThreadPoolExecutor(8) as executor:
            hashes = dict(zip(details, executor.map(_hash_file, details), strict=True))
        files = {name: cls(name, hashes[name], compute_digest({name: details[name]})) for name in details}
        # The names of the files count, but not that of their directory.
        names = {name: name[len(url) :] if name.startswith(url) else name.rpartition("/")[2] for name in details}
        content_hash = _combine_hashes(f"{names[name]} {hashes[name]}" for name in details)
        snapshot = files.get(url) or cls(url, content_hash, compute_digest(details), files)
        snapshot._require(_hash_metadata(url) == snapshot.metadata_hash)
        return snapshot

    def drop_files(self) -> Self:
        """Return a copy without `files`, which is cheap to send with every task."""
        return replace(self, files={})

    def call_guarded[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function`, and raise unless the data has the snapshot's content throughout the call."""
        metadata_hash = _hash_metadata(self.url)
        if metadata_hash != self.metadata_hash:
            self._require(_hash_content(self.url, metadata_hash) == self.content_hash)
        try:
            return function(*arguments)
        finally:
            self._require(_hash_metadata(self.url) == metadata_hash)

    def _require(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            first_url, *other_urls = split_urls(self.url)
            raise InputError(
                f"{first_url}{' or a file after it' * bool(other_urls)}: it changed after the run began, or a worker "
                "sees another copy. Run the same command again once it is complete."
            )


@dataclass(frozen=True)
class ParseCache:
    """Dataframes that were parsed from one snapshot. Other files in `directory` are neither counted nor deleted."""

    directory: Path
    snapshot: Snapshot
    settings: str
    """A hash of the reader's settings and code."""

    def for_file(self, url: str) -> Self:
        """Return the cache for results that depend on one file. Keys include its name, which gives the compression."""
        snapshot = self.snapshot.files.get(url, self.snapshot).drop_files()
        return replace(self, snapshot=snapshot, settings=f"{self.settings} {url.rpartition('/')[2]}")

    def get(self, key: str, parse: Callable[[], pd.DataFrame]) -> pd.DataFrame:
        """Return the entry for `key`. On a miss, call `parse` and store its result."""
        key = f"{self.snapshot.content_hash} {self.settings} {key}"
        if (frame := load_entry(self.directory, key)) is None:
            frame = self.snapshot.call_guarded(parse)
            store_entry(self.directory, key, frame)
        return frame


def compute_cached(cache: ParseCache | None, url: str, key: str, compute: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """Return the result of `compute`, which depends only on the file `url`, through `cache` if there is one."""
    return cache.for_file(url).get(key, compute) if cache else compute()


def load_entry(directory: Path, key: str) -> pd.DataFrame | None:
    """Return a cache entry, or None if it is absent or damaged."""
    with suppress(OSError, pa.ArrowException):
        frame = pd.read_feather(path := _get_entry_path(directory, key), use_threads=False)
        path.touch()
        return frame
    return None


def store_entry(directory: Path, key: str, frame: pd.DataFrame) -> None:
    """Store a cache entry, and evict the least recently used ones. A full or read-only disk is not an error."""
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with atomic_write(_get_entry_path(directory, key), durable=False) as temporary_path:
            frame.to_feather(temporary_path, compression="lz4")
        entries = [(path.stat(), path) for path in directory.iterdir() if _ENTRY_NAME.fullmatch(path.name)]
        total_bytes = 0
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
            total_bytes += status.st_size
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink()


def compute_sha256(url: str) -> str:
    """Return the checksum for the `sha256` key: of a file's bytes, or of a directory's relative paths and bytes."""
    checksum = hashlib.sha256()
    for file_url in list_files(url):
        checksum.update(file_url[len(url) :].encode())
        with open_file(file_url, decompress=False) as file:
            hashlib.file_digest(file, lambda: checksum)  # type: ignore[call-overload]
    return checksum.hexdigest()


def _get_entry_path(directory: Path, key: str) -> Path:
    return directory / f"confssl-{hashlib.sha256(key.encode()).hexdigest()}.arrow"


def _hash_file(url: str) -> str:
    """Return the SHA-256 of a file, or if it has several ranges of `_HASH_RANGE_BYTES`, a hash of their hashes."""
    checksums, offset = [hashlib.sha256()], 0
    with open_file(url, decompress=False) as file:
        while chunk := file.read(min(1 << 20, _HASH_RANGE_BYTES - offset % _HASH_RANGE_BYTES)):
            if offset == len(checksums) * _HASH_RANGE_BYTES:
                checksums.append(hashlib.sha256())
            checksums[-1].update(chunk)
            offset += len(chunk)
    hashes = [checksum.hexdigest() for checksum in checksums]
    return hashes[0] if len(hashes) == 1 else _combine_hashes(hashes)


def _hash_metadata(url: str) -> str:
    return compute_digest(list_file_details(url))


@lru_cache(maxsize=256)
def _hash_content(url: str, _metadata_hash: str) -> str:
    """Hash the content once for each state of the metadata."""
    return Snapshot.take(url).content_hash


def _combine_hashes(parts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(["parts", *parts]).encode()).hexdigest()
