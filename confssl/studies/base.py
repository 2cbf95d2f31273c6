"""The base class of studies, and the functions that combine studies with stored runs."""

import os
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, ClassVar

lazy import pandas as pd

from confssl.config.dataset import DatasetConfig
from confssl.config.schema import EstimatorConfig, StudySpec, load_component
from confssl.config.user_code import compute_code_fingerprint, get_code_versions, get_installed_version
from confssl.core import __version__, registry
from confssl.core.cells import KEY_COLUMNS, MAX_PREDICTIONS, Cell, compute_digest
from confssl.core.errors import InputError
from confssl.core.metrics import Metric
from confssl.core.protocols import Kind, Model, Shared
from confssl.core.steps import DataStep, Step, group_cells
from confssl.store import stored
from confssl.store.journal import Entry, read_journal
from confssl.store.stored import COMMON_COLUMNS, JOURNAL, Manifest, StoredRun, StudyMetadata
lazy from confssl.config.loader import Matrix
lazy from confssl.data.sources import Source
lazy from confssl.report.elements import Curves, Section
lazy from confssl.report.view import View


class Study[SpecT: StudySpec]:
    """A kind of experiment: its cells, the steps that compute them, and its sections of the report.

    A subclass sets `name`, `kind` and `metrics`. Every other member has a default.
    """

    name: str
    kind: ClassVar[Kind]
    Spec: type[StudySpec] = StudySpec
    metrics: Sequence[Metric] = ()
    """`confssl compare` uses the first metric for which a cell has a value."""
    rivals: tuple[str, ...] = ()
    """The models against which all others are tested."""
    coordinates: ClassVar[Mapping[str, str]] = {}
    """The pandas dtype of each coordinate that a cell may have."""
    columns: ClassVar[Mapping[str, str]] = {}
    """The pandas dtype of each additional result column."""
    axes: ClassVar[tuple[str, ...]] = ()
    """The coordinates that all models share. Each takes the values of the spec's list of the same name."""
    question: ClassVar[tuple[str, ...]] = ()
    """The spec keys that must be equal in two runs for their scores to be comparable."""

    def preload(self, spec: SpecT) -> list[str]:
        """Return the modules that a worker imports before its first step, so that no cell is timed for the import."""
        return []

    def models(self, spec: SpecT) -> list[Model[SpecT]]:
        """Return the matrix's models, preceded by the unscored models that collect details about them."""
        models = [self.model(spec, name) for name in spec.models]
        detail_models = {detail.name: detail for model in models for detail in model.details(spec)}
        return [*detail_models.values(), *models]

    def models_on(self, spec: SpecT, card: DatasetConfig) -> list[Model[SpecT]]:
        """Return the models that run on the data set whose configuration is `card`."""
        return self.models(spec)

    def model(self, spec: SpecT, name: str) -> Model[SpecT]:
        """Return the model that the matrix calls `name`."""
        definition = spec.definition(self.name, name)
        # Built-in estimators are not imported here: scikit-learn takes a second, and a finished run does not need it.
        model_class = None if definition.class_path.startswith("confssl.models.") else definition.load()
        if not (isinstance(model_class, type) and issubclass(model_class, Model)):
            return self.adapt(spec, name, definition)
        model = definition.instantiate()
        model.name = name
        if not definition.is_built_in:
            model.definitions = (definition,)
        return model

    def adapt(self, spec: SpecT, name: str, definition: EstimatorConfig) -> Model[SpecT]:
        """Wrap a scikit-learn estimator as a model of this study."""
        raise InputError(f"{self.name}.models: {name} is not a subclass of confssl.Model.")

    def all_metrics(self, spec: SpecT) -> list[Metric]:
        """Return the study's metrics, followed by those that the matrix adds."""
        added_metrics = [load_component("metric", name, Metric) for name in spec.metrics]
        by_name = {metric.name: metric for metric in (*added_metrics, *self.metrics)}
        reserved_names = {*KEY_COLUMNS, *self.coordinates, *self.columns, *COMMON_COLUMNS}
        for metric in added_metrics:
            if by_name[metric.name] != metric or metric.name in reserved_names:
                raise InputError(f"{self.name}.metrics: there already is a column {metric.name!r}. Rename the metric.")
        return [by_name[name] for name in dict.fromkeys(metric.name for metric in (*self.metrics, *added_metrics))]

    def count(self, spec: SpecT) -> int:
        """Return the number of result rows, without enumerating the cells."""
        variant_count = sum(len(list(model.variants(spec))) for model in self.models(spec) if model.scored)
        return len(spec.datasets) * spec.repeats * prod(len(getattr(spec, axis)) for axis in self.axes) * variant_count

    def cells(self, spec: SpecT, source: Source) -> Iterator[Cell]:
        """Yield every cell of one data set."""
        metrics = [registry.get_import_path("metric", name) for name in spec.metrics]
        code = (
            get_code_versions(),
            compute_code_fingerprint([f"{type(self).__module__}.", source.reader_path, *metrics]),
            metrics,
        )
        variants = []
        for model in self.models_on(spec, source.dataset_config):
            estimators = [definition.dump_settings() for definition in model.definitions]
            estimator_settings = estimators[0] if len(estimators) == 1 else estimators or None
            settings = compute_digest(source.seed, source.settings, model.settings(spec), estimator_settings)
            fingerprints = [definition.compute_fingerprint() for definition in model.definitions]
            inputs = compute_digest(source.combined_hash, code, fingerprints, model.inputs(spec))
            primary = model.declared(spec)
            variants += [(model, variant, settings, inputs, variant == primary) for variant in model.variants(spec)]
        for *values, repeat in product(*(getattr(spec, axis) for axis in self.axes), range(spec.repeats)):
            axis_values, seed = dict(zip(self.axes, values, strict=True)), source.get_seed(repeat)
            for model, variant, settings, inputs, is_primary in variants:
                key = self.name, source.name, model.name, repeat, {**axis_values, **variant}
                yield Cell(*key, seed, settings, inputs, model.scored, is_primary)

    def steps(self, spec: SpecT, data: DataStep, cells: Sequence[Cell]) -> Iterator[Step]:
        """Yield the steps that compute `cells`, all of one data set. Shared steps are reached through their `needs`."""
        models = {(model.name, model.scored): model for model in self.models_on(spec, data.dataset_config)}
        metrics = self.all_metrics(spec)
        for repeat_cells in group_cells(
            cells, lambda cell: (cell.repeat, *map(cell.coordinates.get, self.axes))
        ).values():
            shared = self.shared(Shared(spec, data, repeat_cells[0].seed, metrics), repeat_cells[0])
            for key, model_cells in group_cells(repeat_cells, lambda cell: (cell.model, cell.scored)).items():
                yield from models[key].steps(shared, model_cells)

    def shared(self, common: Shared[SpecT], cell: Cell) -> Any:
        """Return the object that every model of `cell`'s repeat receives as `shared`."""
        return common

    def annotated(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the result table with the columns that depend on several cells filled in."""
        return table

    def compared(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the study's rows, with `model` naming each group of cells that `confssl compare` tests separately."""
        return table

    def views(self, run: StoredRun) -> Iterable[View[SpecT]]:
        """Return one view per data set and value of `axes`. If there are none, a generic view is used."""
        return ()

    def curves(self, run: StoredRun) -> Iterable[Curves]:
        """Return the curves that the dashboard draws from the results so far."""
        return ()

    def sections(self, run: StoredRun) -> Iterable[Section]:
        """Return the study's report sections, from stored results only. The default is a table of mean scores."""
        return ()


def load_built_in_studies() -> dict[str, Study[Any]]:
    """Instantiate every study in the registry."""
    return {name: load_component("study", name, Study)() for name in registry.list_names("study")}


def open_run(directory: Path) -> StoredRun:
    """Open a run directory, finished or not. No module that its files name is imported."""
    manifest = stored.read_manifest(directory)
    if not (directory / JOURNAL).exists():
        raise InputError(f"{directory}: {JOURNAL} is missing. Copy the whole run directory.")
    return create_stored_run(manifest, read_journal(directory / JOURNAL))


def create_stored_run(manifest: Manifest, entries: list[Entry], studies: Iterable[Study[Any]] = ()) -> StoredRun:
    """Combine a manifest and journal entries with the studies that interpret them.

    `studies` are those of the matrix, if this process loaded it. A study that is neither among them nor built in is
    represented by a plain `Study`.
    """
    built_in = load_built_in_studies()
    known = built_in | {study.name: study for study in studies}
    names = manifest.get("studies") or [name for name in known if manifest["matrix"].get(name)]
    run_studies = {name: known.get(name) or type("UnknownStudy", (Study,), {"name": name})() for name in names}
    return StoredRun(manifest, entries, run_studies, list(built_in.values()))


def create_run_manifest(
    matrix: Matrix, checksums: Mapping[str, str], skipped: Mapping[str, str], cell_count: int
) -> Manifest:
    """Return the manifest of a new run. `checksums` and `skipped`, the reasons for skipping, are by data set."""
    packages = ["dask", "distributed", "dask-ml"]
    packages += [name for study, spec in matrix.studies for model in study.models(spec) for name in model.packages]
    versions = {"confssl": __version__, "python": platform.python_version(), **get_code_versions()}
    return {
        "format_version": stored.FORMAT_VERSION,
        "name": matrix.name,
        "started": stored.get_timestamp(),
        "finished": None,
        "cells": cell_count,
        "matrix": matrix.to_dict(),
        "studies": {study.name: _describe_study(study, spec) for study, spec in matrix.studies},
        "most_predictions": MAX_PREDICTIONS,
        "data": dict(checksums),
        "skipped": dict(skipped),
        "versions": versions | {package: get_installed_version(package) for package in packages},
        "machine": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "cluster": None,
    }


def _describe_study(study: Study[Any], spec: Any) -> StudyMetadata:
    metrics, models = study.all_metrics(spec), (model for model in study.models(spec) if model.scored)
    return {
        "coordinates": study.coordinates,
        "columns": study.columns,
        "metrics": {metric.name: metric.title for metric in metrics},
        "higher_is_better": [metric.name for metric in metrics if metric.higher_is_better],
        "models": {model.name: {"rivals": list(model.rivals), "declared": model.declared(spec)} for model in models},
    }
