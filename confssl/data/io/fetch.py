"""Download of the public data sets."""

import sys
import zipfile
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory

import pooch

from confssl.config.built_in import (
    DEFAULT_DATA_DIRECTORY,
    list_built_in_matrices,
    list_matrix_datasets,
    load_built_in_datasets,
)
from confssl.config.dataset import DatasetConfig
from confssl.core import __version__
from confssl.core.errors import InputError, RunError, suggest_choice
from confssl.data.io.filesystem import PathLike, open_file, resolve_url
from confssl.data.sources import can_fetch, describe_manual_download, diagnose_data, locate_data


def fetch(name: str, data: PathLike = DEFAULT_DATA_DIRECTORY, mirror: str | None = None) -> Path:
    """Download a built-in data set, or those of a built-in matrix, into the directory `data`, unless they are there.

    Returns the data set's file, or for a matrix the directory. `mirror` is the URL of a copy of a data directory, which
    replaces the archives. A `RunError` names every download that failed, after all have been tried.
    """
    return fetch_all([name], data, mirror).get(name, Path(resolve_url(data)))


def fetch_all(
    names: Sequence[str], data: PathLike, mirror: str | None, report: Callable[[str], None] = lambda _: None
) -> dict[str, Path]:
    """Return the file of each data set that `names` refers to. `report` receives a line for each one that succeeds."""
    configs = {key: config for name in names for key, config in _resolve_name(name).items()}
    if "://" in str(data):
        raise InputError(f"--data {data}: files are fetched to a local directory. Copy them from there.")
    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise InputError(f"--mirror {mirror}: expected an HTTP or HTTPS URL. To use a directory, pass it as --data.")
    directory, files, failures = Path(resolve_url(data)), {}, []
    for name, config in configs.items():
        try:
            # A different file with the same name is an error, and is never overwritten.
            if (url := locate_data(config, directory)) and (reason := diagnose_data(name, config, url)):
                raise RunError(reason)
            files[name] = Path(url) if url else _download(config, directory, mirror)
            report(f"{name}: {files[name]}")
        except RunError as error:
            failures.append(f"{name}: {error}")
    if failures:
        heading = [f"{len(failures)} of {len(configs)} data sets were not fetched."] if len(configs) > 1 else []
        raise RunError("\n".join([*heading, *failures]))
    return files


def _resolve_name(name: str) -> dict[str, DatasetConfig]:
    """Return the data set `name`, or the data sets of the matrix `name` that are not simulated."""
    configs = {key: config for key, config in load_built_in_datasets().items() if not config.simulated}
    if name in (matrices := list_built_in_matrices()):
        if not (selected := {key: configs[key] for key in list_matrix_datasets(matrices[name]) if key in configs}):
            raise InputError(f"{name} simulates its data, so there is nothing to fetch. Run `confssl run {name}`.")
        return selected
    if name not in configs:
        raise InputError(f"there is no data set {name!r} to fetch. {suggest_choice(name, [*matrices, *configs])}")
    if not can_fetch(configs[name]):
        raise InputError(f"{name} is not published as one file. Get it {describe_manual_download(configs[name])}.")
    return {name: configs[name]}


def _download(config: DatasetConfig, directory: Path, mirror: str | None) -> Path:
    hint = describe_manual_download(config)
    if not can_fetch(config):
        raise RunError(f"it is not published as one file. Get it {hint}.")
    [path] = config.paths
    urls = {path: config.source}
    if mirror:
        # A mirror is a data directory, in which the file may have any of its names.
        urls = {name: f"{mirror.rstrip('/')}/{name}" for name in (path, *config.other_paths)}
    errors = []
    for name, url in urls.items():
        try:
            return _retrieve(url, directory, name, config.sha256)
        except OSError as error:
            errors.append(error)
            if getattr(getattr(error, "response", None), "status_code", None) != HTTPStatus.NOT_FOUND:
                break
    raise RunError(f"{urls[path]} was not fetched: {errors[0]}. With a browser, get it {hint}.") from errors[0]


def _retrieve(url: str, directory: Path, name: str, sha256: str | None) -> Path:
    """Download to a temporary directory, and move the file to its destination only after it has been verified."""
    destination, headers = directory / name, {"User-Agent": f"confssl/{__version__}"}
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 16, timeout=60, headers=headers)
    pooch.get_logger().setLevel("WARNING")
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=directory, prefix=".fetch") as temporary_directory:
        file = Path(pooch.retrieve(url, None, destination.name, temporary_directory, downloader=downloader))
        if sha256 and pooch.file_hash(str(file)) != sha256:
            raise OSError("the response does not have the sha256 of the published file")
        if not _is_complete_archive(file):
            raise OSError("the response is an error page or a truncated archive")
        destination.parent.mkdir(exist_ok=True)
        return file.replace(destination)


def _is_complete_archive(path: Path) -> bool:
    try:
        with open_file(str(path), decompress=path.suffix != ".zip") as file:
            if path.suffix == ".zip":
                return zipfile.ZipFile(file).testzip() is None
            head = file.read(1 << 10)
            while file.read(1 << 20):
                pass
    except InputError:
        return False
    return bool(head) and not head.lstrip().startswith(b"<")
