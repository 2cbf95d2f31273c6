"""A run's stored results, finished or not: its manifest (run.json), its table of cells, and their details."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NotRequired, Protocol, TypedDict

lazy import pandas as pd

from confssl.config.schema import StudySpec
from confssl.core.cells import KEY_COLUMNS, NOT_APPLICABLE, Coordinates
from confssl.core.errors import InputError
from confssl.core.metrics import Metric
from confssl.store.journal import Entry

FORMAT_VERSION = 3
MANIFEST = "run.json"
JOURNAL = "journal.jsonl"
CELLS_PARQUET, CELLS_CSV, PREDICTIONS = "cells.parquet", "cells.csv", "predictions.parquet"
REPORT, DASK_REPORT, LEADERBOARD = "report.html", "dask-report.html", "leaderboard.csv"
COMMON_COLUMNS = {
    **dict.fromkeys(("train_rows", "test_rows"), "Int64"),
    **dict.fromkeys(("seconds", "shared_seconds"), "float64"),
    **dict.fromkeys(("status", "error"), "object"),
}


class ModelMetadata(TypedDict):
    rivals: list[str]
    declared: Coordinates | None
    """The coordinates of the primary setting."""


class StudyMetadata(TypedDict):
    """What a report needs to know about a study whose code is not available."""

    coordinates: Mapping[str, str]
    columns: Mapping[str, str]
    metrics: Mapping[str, str]
    """The title of each metric, by column name."""
    higher_is_better: list[str]
    models: Mapping[str, ModelMetadata]


class Manifest(TypedDict):
    format_version: int
    name: str
    started: str
    finished: str | None
    cells: int
    matrix: dict[str, Any]
    studies: NotRequired[dict[str, StudyMetadata]]
    """Absent in format 1."""
    most_predictions: NotRequired[int]
    """The maximum number of stored predictions per cell. A larger test set is sampled."""
    data: dict[str, str]
    """The checksum of each data set."""
    skipped: dict[str, str]
    versions: dict[str, str]
    machine: str
    cluster: dict[str, str | int] | None


def get_timestamp() -> str:
    """Return the current UTC time in ISO 8601 format."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_manifest(directory: Path) -> Manifest:
    """Read run.json. Raise InputError if it is missing, not a manifest, or of a later format."""
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = int(manifest["format_version"])
        if version <= FORMAT_VERSION and "confssl" not in manifest["versions"]:
            raise ValueError
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Pass the directory that `confssl run` wrote.") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: this is not a confssl run's file. Pass another directory.") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path}: format version {version} is from a later confssl. Upgrade to open it.")
    return manifest


class StoredStudy(Protocol):
    """The members of `confssl.Study` that a stored run and its report use."""

    @property
    def name(self) -> str: ...
    @property
    def Spec(self) -> type[StudySpec]: ...
    @property
    def metrics(self) -> Sequence[Metric]: ...
    @property
    def rivals(self) -> Sequence[str]: ...
    @property
    def coordinates(self) -> Mapping[str, str]: ...
    @property
    def columns(self) -> Mapping[str, str]: ...
    @property
    def axes(self) -> Sequence[str]: ...
    @property
    def question(self) -> Sequence[str]: ...
    def annotated(self, table: pd.DataFrame) -> pd.DataFrame: ...
    def compared(self, table: pd.DataFrame) -> pd.DataFrame: ...
    def views(self, run: StoredRun) -> Iterable[Any]: ...
    def curves(self, run: StoredRun) -> Iterable[Any]: ...
    def sections(self, run: StoredRun) -> Iterable[Any]: ...


@dataclass(frozen=True)
class StoredRun:
    """A run's manifest and journal entries, with the studies that ran, by name."""

    manifest: Manifest
    entries: list[Entry]
    studies: Mapping[str, StoredStudy]
    built_in_studies: Sequence[StoredStudy]
    """The results of every run have their columns, whichever studies ran."""
    _views: dict[str, list[Any]] = field(default_factory=dict, init=False, repr=False)

    @property
    def axes(self) -> list[str]:
        """The coordinates that distinguish the test sets of one repeat."""
        studies = [*self.built_in_studies, *self.studies.values()]
        return list(dict.fromkeys(axis for study in studies for axis in study.axes))

    @cached_property
    def coordinates(self) -> dict[str, str]:
        """The pandas dtype of each coordinate."""
        dtypes = {name: dtype for study in self.built_in_studies for name, dtype in study.coordinates.items()}
        for name in self.studies:
            dtypes |= self.get_metadata(name)["coordinates"]
        return dtypes

    @cached_property
    def columns(self) -> dict[str, str]:
        """The pandas dtype of each column of `table`."""
        metrics = [metric.name for study in self.built_in_studies for metric in study.metrics]
        other_columns = {name: dtype for study in self.built_in_studies for name, dtype in study.columns.items()}
        for metadata in map(self.get_metadata, self.studies):
            metrics += metadata["metrics"]
            other_columns |= metadata["columns"]
        keys = {key: "int64" if key == "repeat" else "object" for key in KEY_COLUMNS}
        return keys | self.coordinates | dict.fromkeys(metrics, "float64") | other_columns | COMMON_COLUMNS

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per scored, applicable cell."""
        rows = [entry["row"] for entry in self.entries if entry["scored"] and entry["row"]["status"] != NOT_APPLICABLE]
        table = build_typed_frame(rows, self.columns)
        table = table.sort_values([*KEY_COLUMNS, *self.coordinates], na_position="first", ignore_index=True)
        for study in self.studies.values():
            table = study.annotated(table)
        return table

    def get_views(self, study: StoredStudy) -> list[Any]:
        """Return the study's views. They are cached, because the leaderboard and the sections both use them."""
        if study.name not in self._views:
            self._views[study.name] = list(study.views(self))
        return self._views[study.name]

    def get_metadata(self, study_name: str) -> StudyMetadata:
        """Return a study's stored metadata. Format 1 has none, so it is derived from the study's metrics."""
        if metadata := self.manifest.get("studies", {}).get(study_name):
            return metadata
        metrics = self.studies[study_name].metrics
        titles = {metric.name: metric.title for metric in metrics}
        maximised = [metric.name for metric in metrics if metric.higher_is_better]
        return StudyMetadata(coordinates={}, columns={}, metrics=titles, higher_is_better=maximised, models={})

    def get_primary_settings(self, study_name: str) -> dict[str, Coordinates]:
        """Return the coordinates of each model's primary setting."""
        return {name: model["declared"] or {} for name, model in self.get_metadata(study_name)["models"].items()}

    def get_details(self, dataset: str, model: str, **columns: object) -> list[dict[str, Any]]:
        """Return the detail of each cell that matches `columns`, merged with its row, in order of repeats."""
        return [cell for cell in self._details[dataset, model] if columns.items() <= cell.items()]

    @cached_property
    def _details(self) -> dict[tuple[str, str], list[dict[str, Any]]]:
        details = defaultdict(list)
        for entry in sorted(self.entries, key=lambda entry: entry["row"]["repeat"]):
            if entry["detail"]:
                details[entry["row"]["dataset"], entry["row"]["model"]].append(entry["row"] | entry["detail"])
        return details


def build_typed_frame(rows: Sequence[Mapping[Any, Any]], dtypes: Mapping[str, str]) -> pd.DataFrame:
    """Return the columns in `dtypes`, with a missing value where a row lacks one."""
    columns = {name: pd.Series([row.get(name) for row in rows], dtype=dtype) for name, dtype in dtypes.items()}
    return pd.DataFrame(columns)
