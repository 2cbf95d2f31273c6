"""Takes one step of a search for the best configuration, from a file of the runs so far (`confssl.suggest`)."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from confssl.config.dataset import TABLE_FORMAT, DatasetConfig, Knowledge
from confssl.config.expressions import Expression
from confssl.config.loader import is_matrix
from confssl.core.column_relations import find_unconfirmed_formula
from confssl.core.errors import InputError, suggest_choice
from confssl.core.number_format import MAX_EXACT_INTEGER, apply_spellings, convert_plain_numbers, has_float_collision
from confssl.data.io.cells import normalize_name
from confssl.data.io.filesystem import PathLike, list_files, path_exists, resolve_url
from confssl.data.tables.column_roles import (
    ColumnRoles,
    Role,
    filter_columns,
    infer_column_roles,
    list_enumerated_variables,
)
from confssl.data.tables.measurements import check_finite, check_labels, find_spellings
from confssl.data.tables.runs import FAILED, MEASURED, PENDING, RUNNING, Runs, read_runs
from confssl.data.tables.type_inference import Table
from confssl.inference.inputs import list_paths, load_search_configs, load_table_model
from confssl.inference.serialization import is_model_file
from confssl.models.optimization.candidates import is_numeric_column
from confssl.models.optimization.space import infer_space, perturb_configurations
from confssl.models.preprocessing.encoding import Encoding
from confssl.models.transfer.related_tables import align_related_table
from confssl.models.tuner import Tuner

_GENERATED_CANDIDATE_COUNT = 5000


@dataclass(frozen=True)
class Suggestion:
    """The result of one step of a search.

    Attributes
    ----------
    rows : DataFrame
        The configurations to measure next. It is empty when every candidate has been tried.
    best : Series or None
        The valid configuration with the best median so far.
    best_value : float or None
        That median.
    summary : str
        A description of the best configuration, and of the columns that were excluded.
    """

    rows: pd.DataFrame
    best: pd.Series | None
    best_value: float | None
    summary: str


@dataclass(frozen=True)
class _Problem:
    runs: Runs
    candidates: Runs | None
    """The user's table of candidates, or None if they must be generated."""
    roles: ColumnRoles
    knowledge: Knowledge
    notes: list[str]

    @property
    def known_columns(self) -> pd.DataFrame:
        return self.runs.columns if self.candidates is None else self.candidates.table[self.roles.settings]


def suggest(
    source: PathLike,
    *,
    minimise: str | bool | None = None,
    maximise: str | bool | None = None,
    count: int = 1,
    where: str | None = None,
    candidates: PathLike | None = None,
    related: Sequence[PathLike] | PathLike = (),
    target: str | None = None,
    drop: Sequence[str] = (),
    dataset: str | None = None,
    data: PathLike | None = None,
    seed: int | None = None,
    as_text: bool = False,
    encoding: str | None = None,
) -> Suggestion:
    """Choose the next configurations to measure in a search for the best, as ``confssl suggest --minimise`` does.

    `source` is a table of the runs so far, a matrix file that configures such a table, or a saved model. `minimise` or
    `maximise` names the column, or is True for `target` or the source's target. Without either, the data set's ``goal``
    applies. Cells are returned as written. Unless `as_text`, a column written as plain numbers is numeric.
    `encoding` overrides the text encoding of the tables.
    """
    if minimise and maximise:
        raise InputError("pass --minimise or --maximise, not both.")
    list_paths([source, *([] if candidates is None else [candidates])])  # Raises for a DataFrame.
    column = objective if isinstance(objective := minimise or maximise, str) else target
    if target and normalize_name(target) != normalize_name(str(column)):
        raise InputError(f"--target is {target!r}, but the search is for {column!r}. Name one column.")
    related_configs, default_seed, model_runs, has_matrix = list[DatasetConfig](), 0, None, is_matrix(source)
    if has_matrix:
        config, related_configs, default_seed = load_search_configs(source, dataset, data)
    elif dataset or data:
        raise InputError("--dataset and --data apply only to a matrix file.")
    elif is_model_file(source):
        config, model_runs = _load_model_runs(source, column)
    elif (config := DatasetConfig(path=resolve_url(source))).format != TABLE_FORMAT:
        raise InputError(f"{source} is a trace. A search needs a table of configurations.")
    # Related tables with the same target follow a search for another column.
    related_configs = [
        _set_target(other, column if other.target == config.target else None) for other in related_configs
    ]
    related_targets = [str(other.target) for other in related_configs if other.path == config.path]
    config = _set_target(config, column, [*([drop] if isinstance(drop, str) else drop), *related_targets])
    if encoding:
        DatasetConfig.parse({"path": "", "encoding": encoding}, "--encoding")  # Raises for an unknown codec.
        config = config.model_copy(update={"encoding": encoding})
    if not (goal := "minimise" if minimise else "maximise" if maximise else config.goal):
        raise InputError(f"the goal for {config.target} is unknown. Pass --minimise or --maximise, or set `goal`.")

    problem = _read_problem(config, model_runs, candidates, where, has_matrix or model_runs is not None)
    shared_keys = config.model_dump(include={"target", "drop", "decimal", "encoding"})
    related_files = [DatasetConfig(path=resolve_url(path), **shared_keys) for path in list_paths(related)]
    tables = [_read_related(other, problem, is_declared=False) for other in related_files]
    tables += [_read_related(other, problem, is_declared=True) for other in related_configs]
    choices = _generate_candidates(problem, config) if problem.candidates is None else problem.known_columns
    tuner = Tuner(choices, goal, default_seed if seed is None else seed, knowledge=problem.knowledge, related=tables)
    finished = problem.runs.select(MEASURED, FAILED)
    tuner.tell(finished.columns, finished.target_values)
    tuner.reserve(problem.runs.select(RUNNING).columns)
    return _build_suggestion(problem, tuner, goal, count, as_text, is_estimate=model_runs is not None)


def _set_target(config: DatasetConfig, column: str | None, drop: Sequence[str] = ()) -> DatasetConfig:
    """Make `column`, if given, the target. A different declared target is dropped, as it is a second output."""
    if not (target := column or config.target):
        raise InputError(f"{config.path}: name the column to optimise, as in --minimise seconds.")
    if normalize_name(target) in map(normalize_name, [*config.features, *config.list_columns()]):
        raise InputError(f"the target {target!r} is declared as a setting. Name a measured column.")
    keeps_target = normalize_name(config.target or target) == normalize_name(target)
    dropped = [
        name for name in (*config.drop, *drop, config.target) if name and normalize_name(name) != normalize_name(target)
    ]
    return config.model_copy(
        update={"target": target, "drop": tuple(dropped), "goal": config.goal if keeps_target else None}
    )


def _load_model_runs(path: PathLike, column: str | None) -> tuple[DatasetConfig, Runs]:
    """A model stores its configurations but not their target values, so its predictions replace those."""
    model, url = load_table_model(path), resolve_url(path)
    if column and normalize_name(column) != normalize_name(model.target):
        raise InputError(f"{path} is a model of {model.target!r}, not of {column!r}. Search from the table instead.")
    table = pd.concat([model.measured, model.unmeasured], ignore_index=True)
    features = [name for name in table if name not in model.outputs]
    table[model.target] = pd.Series(np.asarray(model.forecast.predict_interval(model.measured, 0.9)["predicted"]))
    keys = {"path": url, "target": model.target, "features": features, "decimal": model.decimal, **model.knowledge}
    source = Table(table, apply_spellings(table, model.spellings, as_text=True))
    return DatasetConfig.parse(keys, url), Runs.from_table(url, model.target, source)


def _read_problem(
    config: DatasetConfig, runs: Runs | None, candidates_path: PathLike | None, where: str | None, is_declared: bool
) -> _Problem:
    """Read the runs, unless they are given, and the candidates: the rows of `candidates_path`, or the pending runs.

    `is_declared` is False for a table without a matrix.
    """
    url, candidates = str(config.path), None
    if candidates_path:
        is_text = _get_column_types(config, None if runs is None else runs.columns)
        unfiltered = config.model_copy(update={"keep": None})
        if not (candidates := read_runs(resolve_url(candidates_path), unfiltered, is_text, lists_candidates=True)):
            raise InputError(f"{candidates.url}: there are no rows below the header.")
    has_candidates = bool(candidates or list_enumerated_variables(config))
    if runs is None and has_candidates and not (path_exists(url) and any(list_files(url).values())):
        empty, note = Table(pd.DataFrame(), pd.DataFrame()), f"{url} is absent or empty."
        runs = Runs(url, str(config.target), empty.values, np.empty(0, object), empty, notes=[note])
    elif runs is None:
        is_text = _get_column_types(config, candidates.columns if candidates else None)
        runs = read_runs(url, config, is_text, lists_candidates=not has_candidates, zero_is_valid=is_declared)
    _check_column_names(runs, candidates, config, is_declared)
    if candidates is None and runs.select(PENDING):
        candidates = runs
    roles, notes = infer_column_roles(runs, config, candidates), list(runs.notes)
    if candidates is None:
        _check_generated_settings(runs, roles, config)
    elif runs.target not in runs.table and len(runs):
        # A table without the target holds only candidates, unless the target was misnamed.
        if outputs := [*roles.list_columns(Role.OUTPUT), *roles.ambiguous]:
            raise InputError(
                f"{url}: no column is named {runs.target!r}, and {outputs[0]!r} looks like an output. "
                f"Name that column, or add an empty column {runs.target!r}."
            )
        notes.append(f"{url} has no column {runs.target!r} yet.")
    if not roles.settings:
        raise InputError(f"{url}: no column is left as a setting. {' '.join(roles.findings)}")
    knowledge = _build_knowledge(config, where, roles.settings, (candidates or runs).columns)
    _check_setting_values(roles.settings, runs, candidates)
    return _Problem(runs, candidates, roles, knowledge, notes + roles.findings)


def _read_related(config: DatasetConfig, problem: _Problem, is_declared: bool) -> tuple[pd.DataFrame, np.ndarray]:
    """Read the measured runs of a related table, in the settings that it shares with `problem`."""
    is_text = _get_column_types(config, problem.known_columns, problem.knowledge)
    runs = read_runs(str(config.path), config, is_text, lists_candidates=True, zero_is_valid=is_declared)
    if not (runs := runs.select(MEASURED)):
        raise InputError(f"{runs.url}: no row has a value of {runs.target!r}, so there is nothing to learn from.")
    settings = set(map(normalize_name, problem.roles.settings))
    names = [name for name in filter_columns(config, runs.columns) if normalize_name(name) in settings]
    table = runs.table[names], runs.target_values
    known = problem.known_columns.reindex(columns=problem.roles.settings)
    align_related_table(runs.url, table, known)  # Unlike the tuner's, this call names the file in an error.
    return table


def _find_text_columns(knowledge: Knowledge, table: pd.DataFrame | None) -> dict[str, bool]:
    """Map each column of known type to whether it is text. Declarations take precedence over `table`."""
    columns = () if table is None else table.items()
    is_text = {name: column.dtype.kind not in "fiub" for name, column in columns if column.count()}
    for name, variable in knowledge.variables.items():
        if variable.levels:
            is_text[name] = any(isinstance(level, str) for level in variable.levels)
        elif variable.shape or variable.range or variable.scale or variable.formula:
            is_text[name] = variable.shape == "category"
    return is_text


def _get_column_types(
    config: DatasetConfig, other: pd.DataFrame | None, knowledge: Knowledge | None = None
) -> dict[str, bool]:
    """Determine which columns to read as text and which as numbers, because a few rows may not show it."""
    is_text = _find_text_columns(knowledge or config, other) | _find_text_columns(config, None)
    in_keep = set(map(normalize_name, Expression(config.keep).names if config.keep else ()))
    return is_text | {name: True for name in config.drop if normalize_name(name) not in in_keep}


def _check_column_names(runs: Runs, candidates: Runs | None, config: DatasetConfig, is_declared: bool) -> None:
    header = list(runs.table)
    if header and runs.target not in header:
        is_misspelt = get_close_matches(normalize_name(runs.target), list(map(normalize_name, header)), cutoff=0.75)
        if is_misspelt or candidates or not len(runs):
            raise InputError(f"{runs.url}: no column is named {runs.target!r}. {suggest_choice(runs.target, header)}")
    names = [*header, *(candidates.table if candidates else ())]
    for name in (*config.features, *(config.drop if names and not is_declared else ())):
        if name not in (*names, *list_enumerated_variables(config)):
            raise InputError(f"{runs.url}: no column is named {name!r}. {suggest_choice(name, names)}")


def _check_generated_settings(runs: Runs, roles: ColumnRoles, config: DatasetConfig) -> None:
    """Raise unless candidates can be generated: every column must have a clear role, and every setting values."""
    if roles.ambiguous:
        raise InputError(
            f"{runs.url}: the values do not show if {roles.ambiguous[0]!r} is a setting, or an output like "
            f"{runs.target!r}. Pass --drop for an output. For a setting, declare its levels in a matrix file, "
            "or pass --candidates."
        )
    for name in roles.settings:
        if name not in list_enumerated_variables(config) and runs.table[name].isna().all():
            raise InputError(
                f"{runs.url}: it is unknown which values {name!r} can take. Pass --candidates, add rows with an empty "
                f"{runs.target!r}, or declare its levels in a matrix file. If it is not a setting, --drop it."
            )


def _check_setting_values(settings: list[str], runs: Runs, candidates: Runs | None) -> None:
    """Raise if started runs lack a setting, or if a setting has values that a float cannot represent."""
    if started := runs.select(MEASURED, FAILED, RUNNING):
        for name in (name for name in settings if name not in runs.columns):
            raise InputError(
                f"{runs.url}: no column is named {name!r}. Add this setting, or --drop it. "
                f"{suggest_choice(name, runs.columns)}"
            )
        check_finite(runs.url, started.table[settings])
    if candidates:
        check_finite(candidates.url, candidates.table[settings])
    for name in settings:
        large_cells: list[str] = []
        for rows in filter(None, (runs, candidates)):
            if name in rows.table and (column := rows.table[name]).dtype.kind == "f":
                large_cells += map(str, rows.cells.loc[column.index[column.abs() >= MAX_EXACT_INTEGER], name])
        if has_float_collision(int(cell) for cell in large_cells if cell.removeprefix("-").isdecimal()):
            raise InputError(
                f"{runs.url}: {name!r} has different integers that are equal as floats. "
                'Declare the variable in a matrix file with shape = "category".'
            )


def _build_knowledge(config: DatasetConfig, where: str | None, settings: list[str], table: pd.DataFrame) -> Knowledge:
    """Add `where` to the declared constraints, and also `keep` if it refers only to settings."""
    keep = config.keep if config.keep and set(Expression(config.keep).names) <= set(settings) else None
    constraints = (*config.constraints, *filter(None, [keep, where]))
    for condition in map(Expression, constraints):
        check_labels(condition, table)
        for name in (name for name in condition.names if name not in settings):
            raise InputError(f"{condition.text!r}: there is no setting {name!r}. {suggest_choice(name, settings)}")
    return config.knowledge.model_copy(update={"constraints": constraints})


def _generate_candidates(problem: _Problem, config: DatasetConfig) -> pd.DataFrame | dict[str, Any]:
    """Return the measured levels of the undeclared settings or, if settings are dependent, a table of candidates."""
    enumerated = list_enumerated_variables(config)
    if not (undeclared := [name for name in problem.roles.settings if name not in enumerated]):
        return {}
    known = problem.runs.table[problem.roles.settings]
    space = infer_space(known, Encoding.fit(known, problem.knowledge), problem.knowledge)
    # Neither default is safe: ignoring a true formula gives impossible runs, and assuming a false one never tests it.
    if match := find_unconfirmed_formula(known.drop(columns=list(space.computed)), undeclared):
        name, formula, sources = match
        involved = " and ".join(repr(column) for column in (*sources, name) if column in undeclared)
        raise InputError(
            f"{problem.runs.url}: {name!r} is {formula} in every run, but the runs are too few to confirm that. "
            f"If so, --drop it, or declare that formula in a matrix file. If not, declare the levels of {involved}, "
            "or pass --candidates."
        )
    if space.relations.tied_switches or space.relations.derived or known.isna().any(axis=None):
        generated = perturb_configurations(space, dict.fromkeys(known, 1.0), _GENERATED_CANDIDATE_COUNT, 0)
        return pd.concat([known, generated], ignore_index=True)
    return {name: np.unique(known[name]).tolist() for name in undeclared}


def _build_suggestion(
    problem: _Problem, tuner: Tuner, goal: str, count: int, as_text: bool, is_estimate: bool
) -> Suggestion:
    rows, runs = tuner.ask(count), problem.runs
    if problem.candidates is None:
        rows = _format_rows(rows, problem)
    else:
        shown = [*problem.roles.settings, *problem.roles.list_columns(Role.BOOKKEEPING)]
        rows = problem.candidates.cells.loc[rows.index, problem.candidates.cells.columns.isin(shown)]
    best = None if tuner.best is None else _format_rows(tuner.best.to_frame().T.infer_objects(), problem)
    counts = ", ".join(f"{n:,} {state}" for state in (MEASURED, FAILED, RUNNING) if (n := len(runs.select(state))))
    if best is None:
        subject = "No run that meets the constraints" if runs.select(MEASURED) else "No run"
        progress = f"{subject} has a value of {runs.target} yet{f' ({counts})' if counts else ''}."
    else:
        values = ", ".join(f"{name}={'' if pd.isna(cell) else cell}" for name, cell in best.iloc[0].items())
        extreme, qualifier = "Lowest" if goal == "minimise" else "Highest", ", as the model estimates it" * is_estimate
        progress = f"{extreme} {runs.target} so far{qualifier}: {tuner.best_value:.7g}, with {values} ({counts})."
    lines = [*problem.notes, progress]
    if len(rows) < count:
        lines.append(
            f"Only {len(rows)} of the candidates had not been tried." if len(rows) else "No candidate is left."
        )
    if not as_text:
        rows, best = _parse_numbers(rows, problem), None if best is None else _parse_numbers(best, problem)
    best_row = None if best is None else best.astype(object).iloc[0].rename(None)
    return Suggestion(rows.reset_index(drop=True), best_row, tuner.best_value, "\n".join(lines))


def _format_rows(rows: pd.DataFrame, problem: _Problem) -> pd.DataFrame:
    """Convert the tuner's rows to text, in the format of the runs or else of the declared levels."""
    spellings, columns = find_spellings(problem.runs.source), {}
    for name in problem.roles.settings:
        columns[name] = rows[name].astype(float) if is_numeric_column(rows[name]) else rows[name]
        if any(isinstance(level, bool) for level in problem.knowledge.get_variable(name).get_original("levels")):
            spellings.setdefault(name, {"0": "false", "1": "true"})
    return apply_spellings(pd.DataFrame(columns), spellings, as_text=True)


def _parse_numbers(rows: pd.DataFrame, problem: _Problem) -> pd.DataFrame:
    """Convert the columns written as plain numbers. Labels, such as 1.1 beside 1.10, remain text."""
    is_text = _find_text_columns(problem.knowledge, problem.known_columns)
    return rows.assign(**{name: convert_plain_numbers(rows[name]) for name in rows if not is_text.get(name)})
