"""The state of each run in a user's table: measured, failed, running or pending.

A state is read from the target's cell, from a run-state column such as ``status`` or ``exit_code``, or from a failure
code such as -1 among positive targets. This module holds all spellings of those states.
"""

import keyword
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from confssl.config.dataset import DatasetConfig
from confssl.config.expressions import Expression
from confssl.core.errors import InputError, suggest_choice
from confssl.data.io.cells import MISSING_VALUES, Cells, drop_rule_rows, normalize_name
from confssl.data.tables.measurements import MIN_CONFIGURATIONS, check_labels, check_target, match_columns
from confssl.data.tables.reader import read_cells
from confssl.data.tables.type_inference import ColumnTypes, Table, parse_cells, to_python_strings

MEASURED, FAILED, RUNNING, PENDING = "measured", "failed", "running", "pending"

_PENDING_WORDS = ("", "-", "--", "?", "todo", "to do", "tbd", "pending", "planned")
_RUNNING_WORDS = ("running", "queued", "submitted", "started")
_SUCCESS_WORD = re.compile(r"^(ok|success(ful)?|succeeded|completed?|done|pass(ed)?|finished)[.!]?$")
_FAILURE_WORD = re.compile(
    "fail|err|crash|time.?out|timed|kill|abort|cancel|oom|out.of.mem|exception|segv|(?<!de)fault$"
)
_NO_RESULT_WORD = re.compile(r"^([-+]?(inf|infinity|nan)|none|dnf|∞)$")
_BOOLEAN_WORDS = {"yes": 1.0, "y": 1.0, "true": 1.0, "no": 0.0, "n": 0.0, "false": 0.0}

_NAME_PREFIX = r"(?i)((is|has|was|run|job|task|test)[ _-]?)?"
_SUCCESS_NAME = re.compile(_NAME_PREFIX + r"(completed?|succe(ss|eded|ssful)|finished|ok|passed)")
_FAILURE_NAME = re.compile(
    _NAME_PREFIX + r"(failed|failure|crashed|killed|timed[ _-]?out|exit|(exit|return|error)[ _-]?(code|status))"
)
_STATUS_NAME = re.compile(_NAME_PREFIX + "status")
_UNAMBIGUOUS_NAMES = (_SUCCESS_NAME, _FAILURE_NAME, _STATUS_NAME)
# These are as likely to name a setting as a run state.
_AMBIGUOUS_NAME = re.compile(_NAME_PREFIX + r"(state|result|outcome|error|time[ _-]?out)")
_MAX_FAILURE_RATE, _MAX_CORROBORATED_FAILURE_RATE = 0.2, 0.4


@dataclass(frozen=True)
class Runs:
    """The rows of a table, indexed by line number, and the state of each."""

    url: str
    target: str
    table: pd.DataFrame
    """All columns, in file order. In a search, the target may be absent."""
    states: np.ndarray
    source: Table
    """All rows of the file, including those that `keep` or `select` exclude."""
    failures: dict[str, pd.Series] = field(default_factory=dict)
    """The mask of unsuccessful rows for each run-state column, and for the target if it has a failure code."""
    notes: Sequence[str] = ()

    @classmethod
    def from_table(cls, url: str, target: str, source: Table) -> Self:
        """Wrap rows whose failed runs are already excluded. Those without a target value are pending."""
        return cls(url, target, source.values, np.where(source.values[target].notna(), MEASURED, PENDING), source)

    def __len__(self) -> int:
        return len(self.states)

    @cached_property
    def columns(self) -> pd.DataFrame:
        """All columns except the target and the run-state columns."""
        return self.table.drop(columns=[self.target, *self.failures], errors="ignore")

    @cached_property
    def cells(self) -> pd.DataFrame:
        return get_original_cells(self.source)

    @property
    def target_values(self) -> np.ndarray:
        """NaN unless the run is measured."""
        return np.where(self.states == MEASURED, self.table.get(self.target, np.nan), np.nan)

    def select(self, *states: str) -> Self:
        mask = np.isin(self.states, states)
        return replace(self, table=self.table[mask], states=self.states[mask])


def read_runs(
    url: str,
    config: DatasetConfig,
    is_text: Mapping[str, bool],
    *,
    is_search: bool = True,
    lists_candidates: bool = False,
    zero_is_valid: bool = False,
) -> Runs:
    """Read a table, which may lack rows or the target column, and classify its rows. `is_text` gives known types.

    A search may have few runs, so with `is_search` a name such as ``status`` or a target of -1 is sufficient evidence.
    NA means pending if the table `lists_candidates` and no target cell is empty, and otherwise failed.
    Unless `zero_is_valid`, a target of 0 far below the other values is a failure code.
    """
    source, target, words = _read_table(url, config, is_text)
    table, declared = source.values, [*config.features, *config.list_columns()]
    values = table.get(target, pd.Series(np.nan, table.index))
    states = _classify_target_cells(url, target, words, values, lists_candidates)
    failures, notes = {}, []
    for name in table.columns.difference([target, *declared, *(() if is_search else config.drop)], sort=False):
        if not any(pattern.fullmatch(name) for pattern in (*_UNAMBIGUOUS_NAMES, _AMBIGUOUS_NAME)):
            continue
        column, evidence = table[name], values
        if is_search:
            # An ambiguous name is a run state only if enough runs show it, and pending runs leave it empty.
            measured = values[states == MEASURED]
            is_testable = len(measured) >= MIN_CONFIGURATIONS and column[states == PENDING].isna().all()
            evidence = measured if lists_candidates and is_testable else None
        failed = _find_failed_rows(name, column, evidence, trust_name=is_search)
        if failed is None or (not is_search and failed[values.notna()].all()):
            continue
        failures[name], status = failed, column.astype(str).fillna("").str.lower()
        has_ended = _match_words(status, _FAILURE_WORD) | status.isin(list(_BOOLEAN_WORDS)) | (column.dtype.kind == "f")
        # An unknown status, such as "new", shows that the run has started only if there is a result.
        has_result = (states == MEASURED) & ~status.isin([*_PENDING_WORDS, *_RUNNING_WORDS])
        for value in column[failed & has_result & ~has_ended].unique():
            notes.append(f"A {name} of {value!r} is treated as a failed run.")
        states[failed & (has_ended | has_result)] = FAILED
        states[status.isin(_RUNNING_WORDS)] = RUNNING
    measured = values[states == MEASURED]
    codes = measured[measured <= 0]
    has_code = _has_failure_code(measured) or (is_search and set(codes) == {-1} and (measured > 0).any())
    if has_code and not (zero_is_valid and (codes == 0).any()):
        failures[target], states[codes.index] = values <= 0, FAILED
        notes.append(f"A {target} of {codes.iloc[0]:g} is treated as a failed run.")
    is_kept = np.ones(len(states), dtype=bool)
    for condition in Expression(config.keep).split_conjunction() if config.keep else ():
        rows = match_columns(url, table.assign(**{target: values}), condition.names)
        check_labels(condition, rows)
        is_satisfied = np.broadcast_to(condition(rows), len(rows)).astype(bool)
        if set(map(normalize_name, condition.names)) & set(map(normalize_name, [target, *failures])):
            states[~is_satisfied & (states == MEASURED)] = FAILED
        else:
            is_kept &= is_satisfied
    return Runs(url, target, table[is_kept], states.to_numpy()[is_kept], source, failures, notes)


def format_keep(runs: Runs) -> tuple[str | None, list[str]]:
    """Return the `keep` expression that excludes the `failures` of `runs`, and a finding for each of its conditions."""
    is_kept, conditions, findings, keep = pd.Series(True, runs.table.index), [], [], None
    for name, failed in runs.failures.items():
        if not (failed_count := (is_kept & failed).sum()):
            continue
        is_target = name == runs.target
        condition = f"not {_quote_name(name)} <= 0" if is_target else _format_condition(name, runs.table[name], failed)
        conditions.append(condition)
        findings.append(f"{failed_count:,} rows look like failed runs. Only those with {condition} are kept.")
        keep = " and ".join(f"({text})" if len(conditions) > 1 and " or " in text else text for text in conditions)
        try:
            is_kept = Expression(keep)(runs.table)
        except (InputError, KeyError) as error:
            raise InputError(
                f"{runs.url}: column {name!r} marks failed runs, but no `keep` expression can be written for it. "
                "Remove those rows, or give the column a short name of letters and digits."
            ) from error
    return keep, findings


def get_original_cells(table: Table) -> pd.DataFrame:
    """Return the cells as the file has them: Python strings, or numbers if the file format is typed."""
    columns = {
        name: cells if pd.api.types.is_numeric_dtype(cells) else to_python_strings(cells)
        for name, cells in table.written.items()
    }
    return pd.DataFrame(columns, table.values.index)


def _read_table(url: str, config: DatasetConfig, is_text: Mapping[str, bool]) -> tuple[Table, str, pd.Series]:
    """Return the table with NaN for each word in the target column, the file's name for that column, and the words."""
    target, target_key = str(config.target), normalize_name(str(config.target))
    text_columns = [name for name in is_text if is_text[name] and normalize_name(name) != target_key]
    types = ColumnTypes(target, text_columns, [name for name in is_text if not is_text[name]])
    try:
        cells = read_cells(url, target, target, config.encoding)
    except InputError:
        # The target column is optional. If it is present, the first error gives the cause.
        cells = read_cells(url, None, None, config.encoding)
        if target_key in map(normalize_name, cells.header):
            raise
    cells = drop_rule_rows(cells)
    words = pd.Series("", cells.line_numbers, object)
    if target_column := next((name for name in cells.header if normalize_name(name) == target_key), None):
        cells, words = _extract_words(cells, target_column, types)
    try:
        table = parse_cells(url, cells, "." if cells.stored_types else config.decimal, types)
    except InputError as error:
        if target_column:
            raise
        hint = suggest_choice(target, cells.header)
        raise InputError(f"{error} Also, no column is named {target!r}. {hint}") from None
    # The configuration's letter case replaces the file's.
    declared = [*config.drop, *config.features, *config.list_columns(), *is_text]
    spellings = {normalize_name(name): name for name in [*table.values, *declared]}
    names = [spellings[normalize_name(name)] for name in table.values]
    values, written = (frame.set_axis(names, axis=1) for frame in (table.values, table.written))
    return Table(values, written), spellings.get(target_key, target), words


def _extract_words(cells: Cells, target: str, types: ColumnTypes) -> tuple[Cells, pd.Series]:
    """Empty the target cells that are words, such as "timeout after 60 s", and return those words normalised."""
    target_cells = Cells.from_frame(cells.select([target]).to_frame()).to_frame()[target]
    words = target_cells.mask(target_cells.str.fullmatch(r"[\d.]+"), "")
    words = words.map({word: normalize_name(word) for word in words.unique()}).astype(object)
    is_failure = _match_words(words, _FAILURE_WORD)
    is_word = is_failure | _match_words(words, re.compile(r"^(\D*$|exit|sig)"))
    if {"true", "false"} <= set(words.unique()):
        is_word &= ~words.isin(["true", "false"])  # The target is Boolean.
    words, columns = words.where(is_word, ""), list(cells.columns)
    for index, name in enumerate(cells.header):
        if name == target:
            columns[index] = pa.array(target_cells.mask(words != "", "").to_numpy(object), pa.string())
        elif name not in cells.stored_types and is_failure.any() and types.get_declared_type(name) != "text":
            # A script that fails often writes the same word for each of its outputs.
            texts = pd.Series(columns[index].to_pylist(), words.index, object)
            is_repeated = is_failure & (texts.str.lower() == words) & ~texts.isin(texts[words == ""])
            if not texts[~is_repeated].str.match("[A-Za-z]").any():
                columns[index] = pa.array(texts.mask(is_repeated, ""), pa.string())
    return replace(cells, columns=columns, stored_types=cells.stored_types - {target}), words


def _match_words(words: pd.Series, pattern: re.Pattern[str]) -> pd.Series:
    return words.isin(list(filter(pattern.search, words.unique())))


def _classify_target_cells(
    url: str, target: str, words: pd.Series, values: pd.Series, lists_candidates: bool
) -> pd.Series:
    if values.dtype.kind != "f":
        check_target(url, values)  # Raises for the first cell that is not a number.
    has_no_result = _match_words(words, _NO_RESULT_WORD)
    is_pending = words.isin(_PENDING_WORDS) & values.isna()
    if lists_candidates and not is_pending.any():
        is_pending = words.isin(MISSING_VALUES) & values.isna() & ~has_no_result
        is_pending |= (words == "nan") & ((words == "nan").mean() > 0.5)
    states = pd.Series(FAILED, words.index, object)
    states[is_pending], states[words.isin(_RUNNING_WORDS)], states[np.isfinite(values)] = PENDING, RUNNING, MEASURED
    failures = words[states == FAILED]
    is_recognised = has_no_result.any() or _match_words(failures, _FAILURE_WORD).any()
    if lists_candidates and len(failures) and values.isna().all() and not (is_pending.any() or is_recognised):
        raise InputError(
            f"{url}, line {failures.index[0]}: {target!r} must be a measured number, not {failures.iloc[0]!r}. "
            "Write 'failed' for a failed run."
        )
    return states


def _find_failed_rows(
    name: str, column: pd.Series, target_values: pd.Series | None, trust_name: bool
) -> pd.Series | None:
    """Return the mask of rows that `column` marks as failed, or None if it is not a run-state column.

    With `trust_name`, an unambiguous name suffices. Numeric codes are otherwise tested against `target_values`.
    """
    is_unambiguous = any(pattern.fullmatch(name) for pattern in _UNAMBIGUOUS_NAMES)
    values, trust_name = column.dropna(), trust_name and is_unambiguous
    if values.empty:
        return column.notna() if trust_name else None
    if values.dtype.kind != "f" and (words := values.astype(str).str.lower()).isin(list(_BOOLEAN_WORDS)).all():
        values = words.map(_BOOLEAN_WORDS)
    if values.dtype.kind == "f":
        failed = _classify_codes(name, values, target_values, trust_name)
    else:
        succeeded, failed = _match_words(words, _SUCCESS_WORD), _match_words(words, _FAILURE_WORD)
        if trust_name and words.isin(list(_BOOLEAN_WORDS)).any():
            failed |= words.map(_BOOLEAN_WORDS) == (0 if _SUCCESS_NAME.fullmatch(name) else 1)
        is_recognised = succeeded | failed | words.isin([*_RUNNING_WORDS, *_PENDING_WORDS])
        has_both = succeeded.any() and failed.any()
        if not (trust_name or ((succeeded | failed).any() and (is_unambiguous or has_both or is_recognised.all()))):
            return None
        failed = ~succeeded if succeeded.any() else failed
    return None if failed is None else failed.reindex(column.index, fill_value=False)


def _classify_codes(name: str, codes: pd.Series, target_values: pd.Series | None, trust_name: bool) -> pd.Series | None:
    """Return the mask of `codes` that mean failure, or None if the column is more likely a setting."""
    is_binary = codes.isin([0, 1]).all()
    if (codes != codes.round()).any() and not trust_name:
        return None
    if _SUCCESS_NAME.fullmatch(name):
        return codes == 0 if is_binary or trust_name else None
    if _FAILURE_NAME.fullmatch(name):
        return codes != 0
    if trust_name:
        # If neither 0 nor HTTP's 200 occurs, the most frequent code is taken to mean success.
        return ~codes.isin([0, 200] if codes.isin([0, 200]).any() else codes.mode())
    if target_values is None or (re.search("(?i)time", name) and not is_binary):
        return None
    if (codes := codes[codes.index.isin(target_values.index)]).empty:
        return None
    success_code = 0 if re.search("(?i)time|error", name) else codes.mode()[0]
    failed = codes != success_code
    failed_targets, other_targets = target_values[codes.index[failed]], target_values[codes.index[~failed]]
    # The target of a failed run is missing, a constant such as a time limit, or outside the range of the others.
    is_constant = len(failed_targets) > 2 and failed_targets.nunique() <= 1
    is_outlying = failed_targets.between(other_targets.min(), other_targets.max()).mean() < 0.2
    max_rate = _MAX_CORROBORATED_FAILURE_RATE if is_outlying or _STATUS_NAME.fullmatch(name) else _MAX_FAILURE_RATE
    return failed if success_code in (0, 1, 200) and (is_constant or failed.mean() < max_rate) else None


def _has_failure_code(values: pd.Series) -> bool:
    """Return whether a single code such as -1 or 0 occurs among otherwise positive measurements."""
    codes, levels = values[values <= 0].unique(), np.unique(values[values > 0])
    if len(codes) != 1 or not codes[0].is_integer() or (values > 0).mean() <= 0.6 or len(levels) < 2:
        return False
    # Zero is a measurement if the values are counts, or if they approach it.
    approaches_zero = levels[0] <= 2 * np.median(np.diff(levels[:6]))
    return not (codes[0] == 0 and approaches_zero and (levels[0] == 1 or levels[0] < 0.02 * values.median()))


def _format_condition(name: str, column: pd.Series, failed: pd.Series) -> str:
    """Format an expression that is false for the `failed` rows."""

    def format_comparisons(operator: str, values: pd.Series) -> list[str]:
        literals = (repr(value) if isinstance(value, str) else f"{value:.0f}" for value in values.dropna().unique())
        return [f"{_quote_name(name)} {operator} {literal.replace('`', r'\x60')}" for literal in literals]

    successes = format_comparisons("==", column[~failed])
    if column.hasnans:
        # A pending run has no status yet, and is kept. Only a missing value differs from itself.
        return " or ".join([*successes, f"{_quote_name(name)} != {_quote_name(name)}"])
    inclusion, exclusion = " or ".join(successes), " and ".join(format_comparisons("!=", column[failed]))
    return inclusion if len(inclusion) < 100 else min(inclusion, exclusion, key=len)


def _quote_name(name: str) -> str:
    """Enclose a column name in backticks, unless an expression can use it as an identifier."""
    is_identifier = name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")
    return name if is_identifier else f"`{name.replace('`', '``')}`"
