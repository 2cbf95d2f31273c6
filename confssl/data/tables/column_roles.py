"""Infers the role of each column of a user's table, for `init`, `fit`, `augment` and `suggest`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
import pandas as pd

from confssl.config.dataset import DatasetConfig
from confssl.core.errors import InputError
from confssl.data.io.cells import normalize_name
from confssl.data.tables.measurements import MIN_CONFIGURATIONS, Measurements, check_finite, load_measurements
from confssl.data.tables.output_detection import find_outputs, find_run_numbers, score_chosen_levels
from confssl.data.tables.runs import FAILED, MEASURED, PENDING, Runs, format_keep, read_runs

_MIN_IDENTIFIER_ROWS = 10
_DATE = r"\d{4}-\d\d-\d\d.*|\d\d?[./]\d\d?[./]\d{4}.*"
_IDENTIFIER_NAME = re.compile(
    r"(?i:(run|row|trial|job|exp|experiment|sample|test|config|record)[ _.-]?(no|nr|num|number|id|index)?\.?"
    r"|#|no\.?|nr|seq|index|idx|rank|unnamed: \d+|(.*[ _.-])?(id|uuid|seed))|.*[a-z]I[dD]"
)
_ROW_NUMBER_REASON = "it is an identifier that numbers the rows"
_OUTPUT_REASON = "it depends on the settings as a second output does"


class Role(Enum):
    SETTING = auto()
    TARGET = auto()
    OUTPUT = auto()
    """Measured in the run, like the target."""
    RUN_STATE = auto()
    BOOKKEEPING = auto()
    """An identifier or a timestamp."""


@dataclass
class ColumnRoles:
    """The role of each column that the data set configuration does not exclude."""

    roles: dict[str, Role]
    declared: frozenset[str]
    """The settings that the configuration names."""
    excluded: dict[str, str | None] = field(default_factory=dict)
    """The columns inferred not to be settings, each with the reason to report, if any."""
    ambiguous: list[str] = field(default_factory=list)
    """The columns whose values do not show whether they are settings or outputs. Their role is only a default."""

    @property
    def settings(self) -> list[str]:
        return self.list_columns(Role.SETTING)

    @property
    def undeclared_settings(self) -> list[str]:
        return [name for name in self.settings if name not in self.declared]

    @property
    def findings(self) -> list[str]:
        return [f"{name} is left out: {reason}." for name, reason in self.excluded.items() if reason]

    def list_columns(self, role: Role) -> list[str]:
        return [name for name in self.roles if self.roles[name] is role]

    def exclude(self, name: str, role: Role, reason: str | None = None) -> None:
        self.roles[name], self.excluded[name] = role, reason


@dataclass(frozen=True)
class Audit:
    """The measurements of a table, with the configuration that selects them and what was found in inferring it."""

    config: DatasetConfig
    measurements: Measurements
    findings: Sequence[str] = ()
    ambiguous: Sequence[str] = ()


def audit_table(url: str, config: DatasetConfig) -> Audit:
    """Load a table without a matrix. Its `keep` excludes failed runs, and its `drop` all columns but the settings."""
    runs = read_runs(url, config, dict.fromkeys(config.drop, True), is_search=False)
    check_finite(url, runs.table)
    keep, findings = format_keep(runs)
    roles = infer_column_roles(runs, config)
    findings += roles.findings
    config = config.model_copy(update={"drop": (*config.drop, *roles.excluded), "keep": keep})
    try:
        # The file is read again as `confssl run` would read it, because `drop` changes the column types.
        return Audit(config, load_measurements(url, config), findings, roles.ambiguous)
    except InputError as error:
        raise InputError(" ".join([str(error), *findings])) from error


def infer_column_roles(runs: Runs, config: DatasetConfig, candidates: Runs | None = None) -> ColumnRoles:
    """Infer the roles from the declarations in `config`, then from the run states, then from the values.

    The values are those of `candidates`, if a search has a table of them, and otherwise those of `runs`.
    """
    names = filter_columns(config, (runs if candidates is None else candidates).columns)
    declared = frozenset([*config.features, *config.list_columns()])
    roles = ColumnRoles(dict.fromkeys(names, Role.SETTING) | {runs.target: Role.TARGET}, declared)
    for name in (name for name in runs.failures if name != runs.target):
        roles.exclude(name, Role.RUN_STATE, "it records how a run ended, which is unknown beforehand")
    if candidates is not None:
        _infer_from_candidates(roles, runs, candidates, config)
        return roles
    header, enumerated = list(runs.table), list_enumerated_variables(config)
    target_index = header.index(runs.target) if runs.target in header else 0
    undeclared = roles.undeclared_settings
    trailing = [name for name in header[target_index:] if target_index and name in undeclared]
    if enumerated and set(undeclared) == set(trailing):
        for name in trailing:
            roles.exclude(name, Role.OUTPUT, f"it comes after {runs.target}, and has no declared levels")
    elif len(runs.select(MEASURED).columns[names].drop_duplicates()) >= MIN_CONFIGURATIONS:
        _infer_from_measurements(roles, runs)
    elif len(runs):
        roles.ambiguous = [name for name in undeclared if name in trailing or not _has_chosen_levels(runs.table[name])]
    roles.roles |= {name: Role.SETTING for name in enumerated if name not in roles.roles}
    return roles


def list_enumerated_variables(config: DatasetConfig) -> list[str]:
    """List the variables whose values `config` gives by levels, a range, a formula or a one-hot group."""
    names = [
        name for name, variable in config.variables.items() if variable.levels or variable.range or variable.formula
    ]
    return list(dict.fromkeys([*names, *(name for group in config.one_hot for name in group)]))


def filter_columns(config: DatasetConfig, names: Iterable[str]) -> list[str]:
    """Return the `names` that `features`, `drop` and `group` do not exclude."""
    dropped = set(map(normalize_name, filter(None, [*config.drop, config.group])))
    return [name for name in names if normalize_name(name) not in dropped and name in (config.features or [name])]


def _infer_from_measurements(roles: ColumnRoles, runs: Runs) -> None:
    counters = []
    for name in roles.undeclared_settings:
        if reason := _describe_identifier(name, runs.table[name]):
            roles.exclude(name, Role.BOOKKEEPING, reason)
        elif _is_counter(runs.table[name]):
            counters.append(name)
    if not roles.settings:
        return
    table = runs.select(MEASURED).table.loc[:, runs.table.columns.isin([*roles.settings, runs.target])]
    outputs = find_outputs(table, runs.target, {*counters, *roles.declared})
    for output in outputs:
        reason = _OUTPUT_REASON if output.is_certain else "its values do not show if it is a setting or a second output"
        correlation = f"(rank correlation with {runs.target}: {output.target_correlation:.2f})"
        roles.exclude(output.name, Role.OUTPUT, f"{reason} {correlation}")
    roles.ambiguous = [output.name for output in outputs if not output.is_certain]
    for name in find_run_numbers(table.drop(columns=[output.name for output in outputs]), runs.target, counters):
        roles.exclude(name, Role.BOOKKEEPING, _ROW_NUMBER_REASON)


def _infer_from_candidates(roles: ColumnRoles, runs: Runs, candidates: Runs, config: DatasetConfig) -> None:
    """A setting is known before a run, so a column that only finished runs have is an output."""
    finished, names = runs.select(MEASURED, FAILED).columns, roles.settings
    for name in (name for name in filter_columns(config, finished) if name not in names and len(finished)):
        roles.exclude(name, Role.OUTPUT, f"{candidates.url} has no such column")
    pending = (candidates.select(PENDING) or candidates).columns[names]
    measured = runs.select(MEASURED).columns.reindex(columns=names)
    for name in roles.undeclared_settings:
        if candidates.table[name].isna().all() and (name not in finished or finished[name].isna().all()):
            roles.exclude(name, Role.OUTPUT)
        elif _is_filled_by_run(name, measured, pending):
            roles.exclude(name, Role.OUTPUT, "only finished runs have a value for it")
    # The remaining tests use all candidates and no target values, so that every step of a search agrees.
    table = candidates.table[roles.settings].drop_duplicates()
    for name in [name for name in roles.undeclared_settings if _is_row_label(name, table)]:
        roles.exclude(name, Role.BOOKKEEPING)
    if (table := table[roles.settings]).shape[1] < 2:
        return
    if len(table) < MIN_CONFIGURATIONS:
        roles.ambiguous = [name for name in reversed(roles.undeclared_settings) if _can_be_output(name, table)]
        return
    random_target = np.random.default_rng(0).random(len(table))
    for output in find_outputs(table.assign(**{runs.target: random_target}), runs.target, roles.declared):
        if output.is_certain:
            roles.exclude(output.name, Role.OUTPUT, _OUTPUT_REASON)
        else:
            roles.ambiguous.append(output.name)


def _describe_identifier(name: str, column: pd.Series) -> str | None:
    """Return why `column` is an identifier or a timestamp, or None if it alone does not show that."""
    values, has_identifier_name = column.dropna(), bool(_IDENTIFIER_NAME.fullmatch(name))
    if len(values) < _MIN_IDENTIFIER_ROWS:
        return None
    if column.dtype.kind != "f":
        counts = values.value_counts()
        if counts.index.astype(str).str.fullmatch(_DATE).all():
            return "it is a timestamp"
        is_identifier = (counts == 1).sum() / len(values) > (0.5 if has_identifier_name else 0.85)
        return "it is an identifier, different in most rows" if is_identifier else None
    numbers = values.to_numpy()
    low, high = numbers.min(), numbers.max()
    is_unix_time = any(low / per_second > 1e9 and high / per_second < 2.2e9 for per_second in (1, 1e3, 1e6, 1e9))
    if is_unix_time and high < 1.1 * low and values.nunique() > 0.6 * len(values):
        return "it is a timestamp"
    is_row_number = has_identifier_name and values.is_unique and (numbers == numbers.round()).all()
    return _ROW_NUMBER_REASON if is_row_number else None


def _is_counter(column: pd.Series) -> bool:
    """Return whether the values are distinct, nearly consecutive integers, as in a run number or a sweep."""
    if column.dtype.kind != "f" or len(values := column.dropna().to_numpy()) < _MIN_IDENTIFIER_ROWS:
        return False
    is_dense = (values == values.round()).all() and np.ptp(values) < 1.5 * len(values)
    return bool(is_dense and len(np.unique(values)) == len(values))


def _is_row_label(name: str, table: pd.DataFrame) -> bool:
    """Unique text, such as a list of flags, is still a setting if the other columns do not distinguish the rows."""
    if table.shape[1] == 1 or not _describe_identifier(name, table[name]):
        return False
    return table[name].dtype.kind == "f" or 2 * len(table.drop(columns=name).drop_duplicates()) > len(table)


def _can_be_output(name: str, table: pd.DataFrame) -> bool:
    """For a few distinct rows: return whether the column is numeric, and looks measured or determined by the others."""
    column = table[name]
    if column.dtype.kind != "f" or column.nunique() == 1 < len(table):
        return False
    return not (_has_chosen_levels(column) and table.drop(columns=name).duplicated().any())


def _is_filled_by_run(name: str, measured: pd.DataFrame, pending: pd.DataFrame) -> bool:
    """Return whether the column is empty before a run for another reason than being an optional setting."""
    measured_values, pending_values = measured[name], pending[name].dropna()
    if len(pending_values) == len(pending) or measured_values.isin(pending_values).any():
        return False
    if len(pending_values):
        # Some runs may have produced this output but no target value.
        return pending_values.is_unique and not (_has_chosen_levels(pending_values) or _is_conditional(name, pending))
    if measured_values.dropna().is_unique or not _has_chosen_levels(measured_values):
        return True
    is_optional = measured_values.dtype.kind == "f" and measured_values.hasnans
    return not (is_optional or _is_conditional(name, pd.concat([measured, pending])))


def _is_conditional(name: str, table: pd.DataFrame) -> bool:
    """Return whether the column is missing exactly where another column has certain levels."""
    is_missing = table[name].isna().to_numpy()
    keys = (column for _, column in table.drop(columns=name).items() if 2 * column.nunique() <= len(table))
    return any(key.notna().all() and not key[is_missing].isin(key[~is_missing]).any() for key in keys)


def _has_chosen_levels(column: pd.Series) -> bool:
    """Return whether a few values look chosen: they are text, repeat, or are round numbers or powers of 2."""
    if column.dtype.kind != "f" or (values := column.dropna()).empty:
        return True
    if 2 * values.nunique() <= len(values) + 1 and len(values) > 1:
        return True
    is_round = values.map(lambda value: float(f"{value:.1g}") == value) | (np.abs(np.frexp(values)[0]) == 0.5)
    return bool(is_round.all() or (values.nunique() > 1 and score_chosen_levels(values.to_numpy()) > 3))
