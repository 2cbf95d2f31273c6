"""Opening and listing files, given as paths or fsspec URLs."""

import glob
import lzma
import os
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

lazy from fsspec import AbstractFileSystem
lazy from fsspec.core import url_to_fs

from confssl.core.errors import InputError
from confssl.core.files import CHECKSUMS_FILE_NAME

type PathLike = str | os.PathLike[str]
type Paths = PathLike | Sequence[PathLike]
"""A file, a directory or a glob pattern, or a list of them."""

DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_WILDCARD = re.compile(r"[*?[]")
_NON_TRACE_SUFFIX = re.compile(
    r"(?i)(?:[~#]|\.(?:tmp|temp|part|partial|filepart|crdownload|swp|bak|lock|crc|md5|sha256"
    r"|confssl|toml|json|jsonl|arrays|html|svg|png|pdf|md|py|sh)"
    r"|/(?:_SUCCESS|_metadata|_common_metadata|readme[^/]*|thumbs\.db|desktop\.ini))$"
)
"""Partial copies, backups, documentation, and the files that confssl reads and writes beside a trace."""
_ADVICE_HEADER = b",predicted,advised,reason"


def resolve_url(path: Paths) -> str:
    """Make `path` independent of the working directory, and so valid on workers. A list becomes one URL per line."""
    urls = split_urls(os.fspath(path)) if isinstance(path, str | os.PathLike) else [resolve_url(item) for item in path]
    if not urls:
        raise InputError("the list of files is empty.")
    return "\n".join(url if "://" in url else os.path.abspath(os.path.expanduser(url)) for url in urls)  # noqa: PTH100, PTH111


def split_urls(url: str) -> list[str]:
    """Return the entries of a list that `resolve_url` joined."""
    return url.split("\n")


@contextmanager
def open_file(url: str, decompress: bool = True) -> Iterator[IO[bytes]]:
    """Open a file for binary reading. Any failure to read it raises an `InputError`."""
    filesystem, path = _get_filesystem(url)
    with _translate_read_errors(url), filesystem.open(path, "rb", compression="infer" if decompress else None) as file:
        yield file


def path_exists(url: str) -> bool:
    """Return whether every entry of `url` exists, or is a pattern with a match."""
    return all(_exists_literally(entry) or (is_pattern(entry) and _expand_pattern(entry)) for entry in split_urls(url))


def is_pattern(url: str) -> bool:
    """Return whether `url` has wildcards that are not part of the name of an existing file or directory."""
    return bool(_WILDCARD.search(url) and not _exists_literally(url) and _WILDCARD.search(_split_pattern(url)[1]))


def is_directory(url: str) -> bool:
    filesystem, path = _get_filesystem(url)
    return filesystem.isdir(path)


def list_files(url: str) -> dict[str, int]:
    """Return the URL and size of a file, or of each non-hidden file of a directory or pattern, sorted by name."""
    return {file_url: details["size"] for file_url, details in list_file_details(url).items()}


def list_file_details(url: str) -> dict[str, dict[str, Any]]:
    """Like `list_files`, with all metadata that the file system reports."""
    return {file_url: details for entry in split_urls(url) for file_url, details in _list_entry(entry).items()}


def list_trace_files(url: str) -> dict[str, int]:
    """Return the URL and size of each file of a trace: in list order, and in natural order within an entry.

    Directories and patterns exclude files that are not data. A file that is named explicitly, or whose suffix ends
    the pattern, is never excluded.
    """
    trace_files: dict[str, int] = {}
    list_outputs = cache(_list_run_outputs)
    for entry in split_urls(url):
        sizes = list_files(entry)
        if entry not in sizes:
            sizes = {
                file_url: sizes[file_url]
                for file_url in sorted(sizes, key=_get_natural_sort_key)
                if not ((suffix := _NON_TRACE_SUFFIX.search(file_url)) and not entry.endswith(suffix[0]))
                and file_url not in list_outputs(file_url.rpartition("/")[0])
                and not _is_advice_output(file_url)
            }
        if not sizes:
            raise InputError(f"{entry}: it holds no file of a trace. Check the path.")
        trace_files |= sizes
    return trace_files


def _get_filesystem(url: str) -> tuple[AbstractFileSystem, str]:
    try:
        return url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise InputError(f"{url}: {error}") from error


@contextmanager
def _translate_read_errors(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{url}: no such file. Check the path.") from error
    except DECOMPRESSION_ERRORS as error:
        raise InputError(f"{url}: the archive is cut off or damaged ({error}). Copy it again.") from error
    except OSError as error:
        raise InputError(f"{url}: cannot be read: {error.strerror or error}.") from error


def _list_entry(url: str) -> dict[str, dict[str, Any]]:
    filesystem, path = _get_filesystem(url)
    with _translate_read_errors(url):
        filesystem.invalidate_cache(path)
        if is_pattern(url):
            if not (matches := _expand_pattern(url)):
                raise InputError(f"{url}: no file matches. Check the pattern.")
            return list_file_details("\n".join(matches))
        if not filesystem.isdir(path):
            return {url: filesystem.info(path)}
        # In a chained URL, such as zip://logs::data.zip, the directory is the first component.
        directory, *archive = url.partition("::") if "://" in url and path in url.partition("::")[0] else (url,)
        files = {}
        for name, details in sorted(filesystem.find(path, detail=True).items()):
            if "/." not in (relative_path := name[len(path.rstrip("/")) :]):
                # `find` describes a symbolic link, and `info` its target.
                file_url = "".join([directory.rstrip("/"), relative_path, *archive])
                files[file_url] = filesystem.info(name) if details.get("islink") else details
        return files


def _exists_literally(url: str) -> bool:
    filesystem, path = _get_filesystem(url)
    return filesystem.exists(path)


def _split_pattern(url: str) -> tuple[str, str]:
    """Split a path into its deepest existing directory, whose name may contain brackets, and the remainder."""
    filesystem, path = _get_filesystem(url)
    directory = posixpath.dirname(path)
    while _WILDCARD.search(directory) and not filesystem.isdir(directory):
        directory = posixpath.dirname(directory)
    return path[: len(directory)], path[len(directory) :]


def _expand_pattern(url: str) -> list[str]:
    """Glob with fsspec. As in a shell, a wildcard does not match hidden names."""
    directory, pattern = _split_pattern(url)
    prefix, _, suffix = url.rpartition(pattern)
    names = (name[len(directory) :] for name in sorted(_get_filesystem(url)[0].glob(glob.escape(directory) + pattern)))
    return [prefix + name + suffix for name in names if name and f"/{name}".count("/.") <= f"/{pattern}".count("/.")]


def _get_natural_sort_key(url: str) -> list[str | int]:
    """Return a key that sorts day9 before day10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", url))]


def _list_run_outputs(directory: str) -> set[str]:
    checksums_url = f"{directory}/{CHECKSUMS_FILE_NAME}"
    if "://" in directory.removeprefix("file://") or not path_exists(checksums_url):
        return set()
    with open_file(checksums_url) as file:
        return {f"{directory}/{line.partition('  ')[2]}" for line in file.read().decode().splitlines()}


def _is_advice_output(url: str) -> bool:
    if not url.endswith(".csv"):
        return False
    with open_file(url) as file:
        return _ADVICE_HEADER in file.readline(1000)
