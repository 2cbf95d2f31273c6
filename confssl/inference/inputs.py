"""Resolves the input of a command, which is a matrix, a data file without a matrix, or a saved model."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from confssl.config.built_in import DEFAULT_DATA_DIRECTORY, find_built_in_matrix, load_built_in_datasets, read_toml
from confssl.config.dataset import TABLE_FORMAT, DatasetConfig, infer_format
from confssl.config.loader import DatasetConfigs, DatasetResolver, MatrixLike, MatrixSettings, is_matrix, load_matrix
from confssl.core.errors import InputError, suggest_choice
from confssl.core.steps import DataStep
from confssl.data.io.filesystem import (
    PathLike,
    Paths,
    is_directory,
    is_pattern,
    list_trace_files,
    path_exists,
    resolve_url,
    split_urls,
)
from confssl.data.sources import Source, find_sources, get_reader, locate_data
from confssl.data.tables.column_roles import Audit, audit_table
from confssl.data.tables.measurements import Measurements, require_disjoint
lazy from confssl.data.loading import build_data_step, load_dataset, load_simulated
lazy from confssl.inference.job_log import detect_job_log
lazy from confssl.inference.serialization import is_model_file, load_model
lazy from confssl.inference.table_model import TableModel
lazy from confssl.models.transfer.related_tables import align_related_table


@dataclass(frozen=True)
class FitInput:
    spec: Any
    """The configuration of the study that uses the data set."""
    source: Source
    data: Audit | DataStep
    """A table, or the step that reads a trace."""
    has_matrix: bool
    related: dict[str, tuple[pd.DataFrame, np.ndarray]] = field(default_factory=dict)
    """Each related table, restricted to the columns that it shares with `data`."""


def derive_dataset_name(url: str) -> str:
    """Derive a bare TOML key. Seeds depend on it, so `fit` gives the same model for a file as for its `init` matrix.

    >>> derive_dataset_name("/data/my runs.csv.gz"), derive_dataset_name("/exports/*.txt")
    ('my_runs', 'exports')
    """
    name = Path(url).name.partition(".")[0]
    if is_pattern(url):
        name = re.sub(r"[*?[].*", "", name) or Path(url).parent.name
    return re.sub(r"[^A-Za-z0-9_-]", "_", name) or "table"


def load_input(
    source: MatrixLike | Paths,
    target: str | None = None,
    drop: Sequence[str] = (),
    dataset: str | None = None,
    data: PathLike | None = None,
    related: Paths = (),
    encoding: str | None = None,
) -> FitInput:
    """Load the one data set to fit. A table without a matrix is audited, and a matrix is used as written."""
    has_matrix = True
    if (isinstance(source, Sequence) and not isinstance(source, str)) or not is_matrix(source):
        source, has_matrix = _build_matrix(list_paths(source), target, drop, list_paths(related), encoding), False
    elif target or drop or related or encoding:
        raise InputError(
            "--target, --drop, --related and --encoding apply only to a file without a matrix. "
            "In a matrix, set the data set's keys of the same names."
        )
    matrix = load_matrix(source, data, [dataset] if dataset else ())
    if len(names := matrix.settings.datasets) > 1:
        raise InputError(f"the matrix has several data sets. Choose one with --dataset: {', '.join(names)}.")
    if not (specs := [spec for study, spec in matrix.studies if study.name in ("ssl", "demand")]):
        raise InputError("only a data set of [ssl] or [demand] can be fitted.")
    with matrix.user_modules:
        [selected] = find_sources(matrix, data)[0].values()
        if get_reader(selected.dataset_config).kind == "jobs":
            step = build_data_step(selected, matrix.settings.blocksize, cached=False)
            return FitInput(specs[0], selected, step, has_matrix)
        audit, related_tables = _load_table(selected, has_matrix), {}
        for other in selected.related:
            rows = _load_table(other, has_matrix).measurements
            if selected.shares_target_with(other):
                require_disjoint(selected.describe_related(other), audit.measurements, rows)
            related_tables[other.name] = align_related_table(
                f"the related table {other.name}", (rows.configurations, rows.target), audit.measurements.configurations
            )
    if audit.ambiguous:
        raise InputError(
            f"{selected.url}: the values do not show if {' or '.join(map(repr, audit.ambiguous))} is a setting, "
            f"or an output like {target!r}. Pass --drop for an output. For a setting, run `confssl init`, remove the "
            "column from `drop`, and fit that matrix."
        )
    return FitInput(specs[0], selected, audit, has_matrix, related_tables)


def _load_table(source: Source, has_matrix: bool) -> Audit:
    config = source.dataset_config
    if not has_matrix and config.format == TABLE_FORMAT:
        return audit_table(source.url, config)
    data = load_dataset(source.name, source.url, config) if source.url else load_simulated(source.name, config)
    assert isinstance(data, Measurements)
    return Audit(config, data)


def _build_matrix(
    paths: list[str], target: str | None, drop: Sequence[str], related: list[str], encoding: str | None
) -> dict[str, Any]:
    """Build the matrix that stands for data files. Each `related` file is a data set named by its path."""
    url = split_urls(resolve_url(paths))[0]
    name, format_name = derive_dataset_name(url), infer_format(url)
    if format_name == TABLE_FORMAT and path_exists(url) and (is_pattern(url) or is_directory(url)):
        format_name = infer_format(next(iter(list_trace_files(url))))
    keys: dict[str, Any] = {"path": paths[0] if len(paths) == 1 else paths, "encoding": encoding}
    if get_reader(DatasetConfig.parse(keys | {"format": format_name}, url)).kind == "jobs":
        if related:
            raise InputError("--related applies only to a table of configurations, not to a job trace.")
        demand = {"datasets": [name], "target": target or "run_time", "hide": drop}
        return {"datasets": {name: keys | {"format": format_name}}, "demand": demand}
    if path_exists(url) and detect_job_log(url, target, None, None, encoding):
        raise InputError(
            f"{paths[0]}: this looks like a job log, some of whose columns are unknown at submission. "
            "Run `confssl init` on it, and fit the matrix that it writes."
        )
    if not target:
        raise InputError(f"{paths[0]}: name the column to predict with --target.")
    datasets = {path: keys | {"path": path, "target": target} for path in related}
    datasets[name] = keys | {"target": target, "drop": drop, "related": related}
    return {"datasets": datasets, "ssl": {"datasets": [name]}}


def list_paths(paths: Any) -> list[str]:
    """Convert a path, or a sequence of paths, to a list of strings."""
    items = paths if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    for item in items:
        if not isinstance(item, str | os.PathLike):
            raise InputError(
                f"expected the path of a file, not a {type(item).__name__}. "
                "For tables in memory, use confssl.GuidedRegressor or confssl.Tuner."
            )
    return list(map(str, items))


def load_table_model(path: PathLike) -> TableModel:
    """Load the model that `suggest` was given. Raise if it is a model of jobs."""
    try:
        model = load_model(path)
    except InputError as error:
        hint = "" if is_model_file(path) else " To search from a table, pass --minimise COLUMN or --maximise COLUMN."
        raise InputError(f"{error}{hint}") from error
    if not isinstance(model, TableModel):
        raise InputError(f"{path} is a model of jobs. Use `confssl predict` for advice on their requests.")
    return model


def load_search_configs(
    matrix: PathLike, dataset: str | None, data: PathLike | None
) -> tuple[DatasetConfig, list[DatasetConfig], int]:
    """Return the data set to search, its related data sets and the seed. Each `path` is resolved to a URL.

    The matrix needs no study, and the tables need not exist yet.
    """
    configs, resolver, seed = _read_datasets(matrix, data)
    related_names = _expand_datasets(resolver, [name for config in configs.values() for name in config.related])
    names = [dataset] if dataset else [name for name in configs if name not in related_names]
    if len(names) != 1:
        hint = f"Choose one with --dataset: {', '.join(configs)}." if configs else "Add a [datasets.NAME] table."
        raise InputError(f"{matrix}: a search needs exactly one data set. {hint}")
    if (name := names[0]) not in configs:
        raise InputError(f"--dataset: {matrix} has no data set {dataset!r}. {suggest_choice(name, configs)}")
    resolved = []
    for key, config in ({name: configs[name]} | resolver.resolve_related({name: configs[name]})[1]).items():
        if config.format != TABLE_FORMAT or config.per_group or len(config.paths) > 1:
            raise InputError(f"{matrix}: datasets.{key}: a search needs a single table, with a row for each run.")
        path = config.paths[0]
        future_path = path if "://" in path else Path(resolver.directories[0], path)
        url = locate_data(config, *resolver.directories) or resolve_url(future_path)
        resolved.append(config.model_copy(update={"path": url}))
    return resolved[0], resolved[1:], seed


def _read_datasets(matrix: PathLike, data: PathLike | None) -> tuple[DatasetConfigs, DatasetResolver, int]:
    """Return the data sets that `matrix` declares, their resolver and the seed. Studies are ignored."""
    path = find_built_in_matrix(matrix) or Path(matrix).expanduser()
    content = {key: value for key, value in read_toml(path).items() if key in MatrixSettings.model_fields}
    settings = MatrixSettings.parse(content, str(matrix))
    directories = [path.absolute().parent, data or DEFAULT_DATA_DIRECTORY]
    resolver = DatasetResolver(str(matrix), load_built_in_datasets() | settings.datasets, directories)
    configs = _expand_datasets(resolver, settings.datasets)
    resolver.known |= configs
    return configs, resolver, settings.seed


def _expand_datasets(resolver: DatasetResolver, names: Iterable[str]) -> DatasetConfigs:
    return {key: config for name in names for key, config in resolver.expand(name, "datasets").items()}


def list_input_files(sources: Paths, data: PathLike | None = None, is_search: bool = False) -> list[str]:
    """List the files and directories that a command reads for `sources`, including the data that a matrix names."""
    paths = list_paths(sources)
    for source in list(filter(is_matrix, paths)):
        if is_search:
            configs, resolver, _ = _read_datasets(source, data)
            directories = resolver.directories
        else:
            matrix = load_matrix(source, data)
            configs, directories = matrix.all_datasets, matrix.data_directories
        paths += filter(None, (locate_data(config, *directories) for config in configs.values()))
    urls = [url for path in paths for url in split_urls(resolve_url(path))]
    return [file for url in urls for file in (list_trace_files(url) if is_pattern(url) and path_exists(url) else [url])]
