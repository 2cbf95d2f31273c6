"""The provenance of data: locating and validating each data set of a matrix, and accounting for its rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypedDict

from confssl.config.built_in import load_built_in_datasets
from confssl.config.dataset import DESCRIPTIVE_KEYS, DatasetConfig, Knowledge
from confssl.config.schema import load_component
from confssl.core import registry
from confssl.core.cells import compute_digest
from confssl.core.errors import InputError
from confssl.core.protocols import Reader
from confssl.data.io.cache import Snapshot, compute_sha256
from confssl.data.io.cells import normalize_name
from confssl.data.io.filesystem import (
    PathLike,
    is_directory,
    is_pattern,
    list_files,
    list_trace_files,
    path_exists,
    resolve_url,
    split_urls,
)
lazy from confssl.config.loader import Matrix

_COMMON_KEYS = {*DESCRIPTIVE_KEYS, "format", "keep", "simulated"}
_COLUMN_KEYS = {"target", "features", "drop"}
_MEASUREMENT_KEYS = {*_COLUMN_KEYS, "goal", "group", "pool", "related", "per_group", "sample", *Knowledge.model_fields}


type Action = Literal["read", "dropped", "filled", "merged", "used"]


class Note(TypedDict):
    """How many rows of a data set an action applied to, and why."""

    action: Action
    rows: int
    reason: str


@dataclass(frozen=True)
class Source:
    """A data set of a matrix whose files have been found."""

    name: str
    dataset_config: DatasetConfig
    snapshot: Snapshot | None
    """None for data that is simulated during the run."""
    seed: int
    """The seed of the matrix."""
    related: tuple[Source, ...] = ()

    @property
    def url(self) -> str:
        return self.snapshot.url if self.snapshot else ""

    @property
    def content_hash(self) -> str:
        return self.snapshot.content_hash if self.snapshot else "simulated"

    @property
    def combined_hash(self) -> str:
        """The hashes of this data set and of the related ones."""
        return " ".join(source.content_hash for source in (self, *self.related))

    @property
    def settings(self) -> dict[str, Any]:
        """The keys that can change a score. A study that uses `goal` adds it."""
        keys = self.dataset_config.model_dump(exclude={*DESCRIPTIVE_KEYS, "goal"}, exclude_defaults=True)
        return keys | {"related": [(other.name, other.settings) for other in self.related]} if self.related else keys

    @property
    def reader_path(self) -> str:
        return registry.get_import_path("format", self.dataset_config.format)

    def shares_target_with(self, other: Source) -> bool:
        """Return whether both data sets take their target from the same column of the same data."""
        targets = {normalize_name(str(source.dataset_config.target)) for source in (self, other)}
        return self.content_hash == other.content_hash and len(targets) == 1

    def describe_related(self, other: Source) -> str:
        """Return the location of a related data set in the matrix, for error messages."""
        return f"datasets.{self.name}.related: {other.name!r}"

    def get_seed(self, repeat: int) -> int:
        """Return the seed of one repeat. All models of a repeat share it, so that comparisons are paired."""
        return int(compute_digest(self.seed, self.name, repeat), 16) % 2**31


class _DataNotFoundError(Exception):
    """A data set of a built-in matrix is absent, and the run continues without it."""


def find_sources(matrix: Matrix, data: PathLike | None) -> tuple[dict[str, Source], dict[str, str]]:
    """Return the data sets that can run, and for a built-in matrix the reason why each other one is skipped."""
    _check_datasets(matrix)
    if data is not None and not path_exists(resolve_url(data)):
        raise InputError(f"--data: there is no directory {data}.")
    sources, skipped, take_snapshot = {}, {}, cache(Snapshot.take)
    for name, config in matrix.settings.datasets.items():
        try:
            related = [_find_source(matrix, key, matrix.related_datasets[key], take_snapshot) for key in config.related]
            sources[name] = _attach_related(_find_source(matrix, name, config, take_snapshot), related)
        except _DataNotFoundError as error:
            skipped[name] = str(error)
    if not sources:
        raise InputError("No data set was found." + "".join(f"\n{name}: {reason}" for name, reason in skipped.items()))
    return sources, skipped


def get_reader(config: DatasetConfig) -> type[Reader]:
    return load_component("format", config.format, Reader)


def locate_data(config: DatasetConfig, *directories: PathLike) -> str | None:
    """Return the URL of a data set, with each of its paths in the first of `directories` that has it."""
    for paths in (config.paths, *([path] for path in config.other_paths)):
        urls = [url for path in paths if (url := _locate_path(path, directories))]
        if len(urls) == len(paths):
            return resolve_url(urls)
    return None


def expand_files(reader: type[Reader], url: str) -> str:
    """Expand a job trace to the list of its current files, so that a file that appears during a run is ignored."""
    has_several_files = len(split_urls(url)) > 1 or is_pattern(url)
    if reader.kind == "jobs" and (has_several_files or (reader.joins_files and is_directory(url))):
        return resolve_url(list(list_trace_files(url)))
    if has_several_files:
        raise InputError(
            f"{', '.join(split_urls(url))}: only a job trace can be a pattern or a list of files. "
            "Give its format, or for one data set per file use each instead of path."
        )
    return url


def can_fetch(config: DatasetConfig) -> bool:
    return isinstance(config.path, str) and config.source.endswith("/" + config.path.rpartition("/")[2])


def describe_manual_download(config: DatasetConfig) -> str:
    hint = " (`aws s3 sync --no-sign-request` copies any of its subdirectories)" * config.source.startswith("s3:")
    return f"from {config.source}{hint} and put it in the data directory as {config.path}"


def diagnose_data(
    name: str, config: DatasetConfig, url: str | None, directories: Sequence[PathLike] = ()
) -> str | None:
    """Return why the data at `url` cannot be used, with a hint, or None if it can."""
    hint = "Check path, or pass --data."
    if config.source:
        action = f"Run `confssl fetch {name}`, or get it" if can_fetch(config) else "Get it"
        hint = f"{action} {describe_manual_download(config)}."
    if url is None:
        absent_paths = [path for path in config.paths if not _locate_path(path, directories)] or config.paths
        return f"{', '.join(absent_paths)} was not found. {hint}"
    if config.fewest_groups:
        file_count = sum("timeseries" in file_url.rpartition("/")[2] for file_url in list_files(url))
        if file_count < config.fewest_groups:
            return f"it needs at least {config.fewest_groups} {config.group}s, and has {file_count}. {hint}"
    if config.sha256 and compute_sha256(url) != config.sha256.lower():
        reason = f"{url} does not have the sha256 of its configuration, so it is another file or a damaged one."
        return f"{reason} Remove it. {hint}" if config.source else f"{reason} Correct one of them."
    return None


def make_notes(action: Action, rows: int, reason: str) -> list[Note]:
    """Return a list of one note, or an empty list if `rows` is 0."""
    return [Note(action=action, rows=int(rows), reason=reason)] if rows else []


def merge_notes(partition_notes: Iterable[list[Note]]) -> list[Note]:
    """Sum the row counts of notes that have the same action and reason."""
    row_counts = Counter[tuple[Action, str]]()
    for note in (note for notes in partition_notes for note in notes):
        row_counts[note["action"], note["reason"]] += note["rows"]
    return [Note(action=action, rows=count, reason=reason) for (action, reason), count in row_counts.items()]


def _locate_path(path: str, directories: Sequence[PathLike]) -> str | None:
    is_absolute = "://" in path or Path(path).expanduser().is_absolute()
    urls = [path] if is_absolute else [f"{resolve_url(directory).rstrip('/')}/{path}" for directory in directories]
    return next(filter(path_exists, map(resolve_url, urls)), None)


def _find_source(matrix: Matrix, name: str, config: DatasetConfig, take_snapshot: Callable[[str], Snapshot]) -> Source:
    if config.simulated and config == load_built_in_datasets().get(name):
        return Source(name, config, None, matrix.settings.seed)
    url = locate_data(config, *matrix.data_directories)
    if reason := diagnose_data(name, config, url, matrix.data_directories):
        if matrix.is_built_in:
            raise _DataNotFoundError(reason)
        raise InputError(f"datasets.{name} (looked in {' and '.join(map(str, matrix.data_directories))}): {reason}")
    return Source(name, config, take_snapshot(expand_files(get_reader(config), str(url))), matrix.settings.seed)


def _attach_related(source: Source, related: Sequence[Source]) -> Source:
    """Attach the related data sets. The target of one in the same file is dropped from the features of `source`."""
    config, other_targets = source.dataset_config, []
    for other in (other for other in related if other.content_hash == source.content_hash):
        if not source.shares_target_with(other):
            other_targets.append(str(other.dataset_config.target))
        elif not config.keep or other.dataset_config.keep in (None, config.keep):
            raise InputError(
                f"{source.describe_related(other)} is the same data with the same target, so it holds "
                "the test rows. Name another file or target, or give each data set a keep that selects other rows."
            )
    if new_names := [name for name in other_targets if normalize_name(name) not in map(normalize_name, config.drop)]:
        config = config.model_copy(update={"drop": (*config.drop, *new_names)})
    return replace(source, dataset_config=config, related=tuple(related))


def _check_datasets(matrix: Matrix) -> None:
    """Raise for a key that the format would ignore, or for a data set that its study cannot use."""
    for study, spec in matrix.studies:
        for name in spec.datasets:
            config = matrix.settings.datasets[name]
            reader = _get_validated_reader(name, config)
            for other in config.related:
                if _get_validated_reader(other, matrix.related_datasets[other]).kind != "measurements":
                    raise InputError(
                        f"datasets.{name}.related: {other!r} is a job trace. Name only tables of configurations."
                    )
            if reader.kind != study.kind:
                raise InputError(
                    f"{study.name}.datasets: {name!r} holds {reader.kind}, as its format is {config.format!r}, "
                    f"and this study needs {study.kind}. Move it to another study, or check its format."
                )


def _get_validated_reader(name: str, config: DatasetConfig) -> type[Reader]:
    try:
        reader = get_reader(config)
    except InputError as error:
        raise InputError(f"datasets.{name}: {error}") from None
    has_measurements = reader.kind == "measurements"
    for key in config.model_dump(exclude_defaults=True):
        if key not in (*_COMMON_KEYS, *(_MEASUREMENT_KEYS if has_measurements else ()), *reader.keys):
            hint = " A trace's target and features are chosen in its study." * (key in _COLUMN_KEYS)
            raise InputError(f"datasets.{name}: {key} does not apply to the format {config.format!r}. Remove it.{hint}")
    if has_measurements and not config.target:
        raise InputError(f"datasets.{name}: target is required: the name of the column to predict.")
    return reader
