"""Selection and validation of the measured configurations that a data set configuration describes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
lazy import dask.dataframe as dd

from confssl.config.dataset import DatasetConfig
from confssl.config.expressions import Expression
from confssl.core.errors import InputError, InsufficientDataError, suggest_choice
from confssl.core.number_format import Spellings, count_spellings, merge_spellings
from confssl.core.protocols import BLOCKSIZE, Reader
from confssl.data.io.cells import normalize_name
from confssl.data.sources import Note, make_notes
from confssl.data.tables.reader import iter_table_partitions, read_table
from confssl.data.tables.type_inference import ColumnTypes, Table, ValueCounts, are_labels

MIN_CONFIGURATIONS = 10
_SAMPLE_KEY = "\0sample_key"


@dataclass(frozen=True)
class Measurements:
    configurations: pd.DataFrame
    target: np.ndarray
    groups: np.ndarray
    """Rows with the same number share a configuration, VM or job."""
    unlabelled: pd.DataFrame
    notes: list[Note]
    spellings: Spellings = field(default_factory=dict)
    row_numbers: np.ndarray | None = None
    """The zero-based index of each row among the rows of the file. None for samples of a trace, and for averages."""

    @cached_property
    def distinct_groups(self) -> np.ndarray:
        return np.unique(self.groups)

    @cached_property
    def configuration_numbers(self) -> np.ndarray:
        """Rows with the same number have the same configuration, whatever their groups."""
        return _get_group_numbers(self.configurations)


@dataclass(frozen=True)
class Selection:
    """The selected rows of one partition, with the counts that are evaluated over all partitions."""

    rows: pd.DataFrame
    """For a `Reader` with `per_group`, the sums and counts of each group."""
    read_count: int
    kept_count: int
    text_counts: ValueCounts
    error: InputError | None
    """Raised by `keep`. It is deferred until the labels have been checked, which may give its real cause."""
    row_indices: pd.Series | None = None
    """For a table, the index of each selected row in the partition, by line number."""
    spelling_counts: dict[str, pd.DataFrame] = field(default_factory=dict)


class TableReader(Reader):
    """Reads CSV, Parquet and workbooks. A run does not call `scan`, as it also needs line numbers and spellings."""

    kind = "measurements"
    keys = ("decimal", "encoding")

    def scan(self, url: str, card: DatasetConfig) -> dd.DataFrame:
        return read_table(url, card.target, card.decimal, blocksize=self.blocksize, encoding=card.encoding)


def get_column_types(config: DatasetConfig) -> ColumnTypes:
    categories = [name for name, variable in config.variables.items() if variable.shape == "category"]
    # A dropped column need not be well formed, unless `keep` refers to it.
    tested_names = set(map(normalize_name, Expression(config.keep).names if config.keep else ()))
    unused = [name for name in config.drop if normalize_name(name) not in tested_names]
    numbers = [name for name, v in config.variables.items() if v.shape or v.range or v.scale or v.formula]
    return ColumnTypes(config.target, [*categories, *unused], numbers)


def load_measurements(url: str, config: DatasetConfig, blocksize: int = BLOCKSIZE) -> Measurements:
    """Read the measurements of a table in this process, one partition at a time."""
    types = get_column_types(config)
    partitions = iter_table_partitions(url, config.target, config.decimal, types, blocksize, config.encoding)
    return merge_selections(url, config, *(select_rows(url, config, table) for table in partitions))


def find_spellings(table: Table) -> Spellings:
    """Return the most frequent spelling of each value of the numeric columns."""
    return merge_spellings([count_spellings(table.values, table.written)])


def select_rows(url: str, config: DatasetConfig, partition: Table | pd.DataFrame) -> Selection:
    """Apply `keep`, `features`, `drop` and `sample` to one partition of a table, or one that a `Reader` returned."""
    keep, roles = Expression(config.keep) if config.keep else None, list(filter(None, (config.target, config.group)))
    names = [*config.drop, *(keep.names if keep else ()), *config.features, *config.list_columns(), *roles]
    values = match_columns(url, partition.values if isinstance(partition, Table) else partition, names)
    is_kept, keep_error = np.ones(len(values), bool), None
    try:
        is_kept[:] = keep(values) if keep else True
    except InputError as error:
        is_kept[:], keep_error = False, error
    excluded = set(map(normalize_name, [*config.drop, *roles]))
    features = [name for name in config.features or values.columns if normalize_name(name) not in excluded]
    rows = values.loc[is_kept, [*features, *roles]]
    if config.sample:
        # The smallest hashes of whole rows are the same sample for any partitioning.
        hashes = pd.util.hash_pandas_object(values, index=False).to_numpy()[is_kept]
        rows = rows.assign(**{_SAMPLE_KEY: hashes}).nsmallest(config.sample, _SAMPLE_KEY)
    text_counts = _count_text_values(values, {name for test in _list_conditions(config) for name in test.names})
    selection = Selection(rows, len(values), int(is_kept.sum()), text_counts, keep_error)
    if not isinstance(partition, Table):
        return replace(selection, rows=_sum_by_group(url, config, rows)) if config.per_group else selection
    row_indices = pd.Series(values.index.get_indexer(rows.index), rows.index)
    spelling_counts = count_spellings(values[features], partition.written.set_axis(values.columns, axis=1))
    return replace(selection, row_indices=row_indices, spelling_counts=spelling_counts)


def merge_selections(url: str, config: DatasetConfig, *selections: Selection) -> Measurements:
    """Combine the partitions of a data set, and validate the result."""
    text_counts: ValueCounts = defaultdict(Counter)
    row_indices, read_count, kept_count = [], 0, 0
    for selection in selections:
        for name, counts in selection.text_counts.items():
            text_counts[name].update(counts)
        if selection.row_indices is not None:
            row_indices.append(selection.row_indices + read_count)
        read_count, kept_count = read_count + selection.read_count, kept_count + selection.kept_count
    for condition in _list_conditions(config):
        _check_label_comparisons(condition, text_counts)
    if error := next((selection.error for selection in selections if selection.error), None):
        raise error
    rows, notes = pd.concat([selection.rows for selection in selections]), make_notes("read", read_count, "rows")
    notes += make_notes("dropped", read_count - kept_count, f"not ({config.keep})")
    if config.per_group:
        # The rows of a table are summed only here, so that rounding does not depend on its partitions.
        totals = _sum_by_group(url, config, rows) if row_indices else rows.groupby(level=0).sum()
        rows = (totals.xs("sum", axis=1, level=1) / totals.xs("count", axis=1, level=1)).reset_index()
        notes += make_notes("merged", kept_count, f"averaged into {len(rows):,} rows, one per {config.group}")
    elif config.sample:
        rows = rows.sort_values(_SAMPLE_KEY, kind="stable").head(config.sample).drop(columns=_SAMPLE_KEY)
        notes += make_notes("dropped", kept_count - len(rows), f"outside the sample of {config.sample:,}")
    row_numbers = pd.concat(row_indices).loc[rows.index].to_numpy() if row_indices and not config.per_group else None
    spellings = merge_spellings([selection.spelling_counts for selection in selections])
    return replace(_build_measurements(url, config, rows, notes, row_numbers), spellings=spellings)


def _build_measurements(
    url: str, config: DatasetConfig, rows: pd.DataFrame, notes: list[Note], row_numbers: np.ndarray | None
) -> Measurements:
    if rows[config.target].dtype.kind in "iub":
        rows = rows.astype({config.target: float})
    if not (features := set(rows) - {config.target, config.group}):
        raise InputError(f"{url}: no column is left to predict {config.target!r} from.")
    if unused := [name for name in config.list_columns() if name not in features]:
        raise InputError(f"{url}: {unused[0]!r} is declared or constrained, but is not among the features.")
    check_target(url, rows[config.target])
    check_finite(url, rows)
    target = rows.pop(config.target).to_numpy()
    groups = _get_group_numbers(rows.pop(config.group).to_frame() if config.group else rows)
    is_labelled, unit = ~np.isnan(target), config.group or "configuration"
    if (group_count := len(np.unique(groups[is_labelled]))) < MIN_CONFIGURATIONS:
        raise InsufficientDataError(
            f"{url}: only {group_count} different {unit}s have a value of {config.target!r}. "
            f"At least {MIN_CONFIGURATIONS} are needed."
        )
    notes += make_notes("used", (~is_labelled).sum(), "no target, so they join the pool")
    for name, count in rows.isna().sum().items():
        notes += make_notes("filled", count, f"{name} is empty, which is a level of its own")
    notes += make_notes("used", is_labelled.sum(), f"measurements, in {group_count:,} groups by {unit}")
    numbers = None if row_numbers is None else row_numbers[is_labelled]
    # The copy consolidates the columns of each type, which makes sampling rows twice as fast.
    configurations = rows[is_labelled].reset_index(drop=True).copy()
    return Measurements(
        configurations, target[is_labelled], groups[is_labelled], rows[~is_labelled], notes, {}, numbers
    )


def require_disjoint(location: str, measurements: Measurements, related: Measurements) -> Measurements:
    """Return `related`, which has the same file and target as `measurements`, or raise if they may share a row."""
    rows, related_rows = measurements.row_numbers, related.row_numbers
    if rows is None or related_rows is None or np.isin(rows, related_rows).any():
        raise InputError(
            f"{location} may hold rows of this data set, and so its test rows. "
            "Give each data set a keep that selects other rows of the file."
        )
    return related


def match_columns(url: str, table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Rename the columns of `table` that match `names` apart from letter case. Raise if a name has no match."""
    columns = {normalize_name(name): name for name in table.columns}
    for name in names:
        if normalize_name(name) not in columns:
            raise InputError(f"{url}: no column is named {name!r}. {suggest_choice(name, table.columns)}")
    return table.rename(columns={columns[normalize_name(name)]: name for name in names})


def check_finite(url: str, rows: pd.DataFrame) -> None:
    for name, column in rows.select_dtypes("floating").items():
        if (is_infinite := np.isinf(column)).any():
            raise InputError(
                f"{url}, line {is_infinite.idxmax()}: {name!r} is infinite. Write a number, or leave the cell empty."
            )


def check_target(url: str, target: pd.Series) -> None:
    if target.dtype.kind != "f":
        line_number = (pd.to_numeric(target, errors="coerce").isna() & target.notna()).idxmax()
        raise InputError(
            f"{url}, line {line_number}: the target {target.name!r} must be a measured number, "
            f"not {target[line_number]!r}."
        )
    check_finite(url, target.to_frame())
    if target.isna().all():
        raise InputError(f"{url}: no row has a value of {target.name!r}, so there is nothing to learn from.")
    if target.nunique() == 1 and target.count() > 1:
        raise InputError(f"{url}: {target.name!r} is {target.max():g} in every row, so there is nothing to predict.")


def check_labels(expression: Expression, table: pd.DataFrame) -> None:
    """Reject an expression that treats labels such as 1.10 as numbers."""
    _check_label_comparisons(expression, _count_text_values(table, expression.names))


def is_quoted(expression: Expression, values: Iterable[object]) -> bool:
    """Return whether `expression` contains one of `values` as a string literal."""
    distinct_values = pd.Series(list(values), dtype=object).dropna().unique()
    return any(f"{quote}{value}{quote}" in expression.text for value in distinct_values for quote in "'\"")


def _check_label_comparisons(expression: Expression, text_counts: ValueCounts) -> None:
    for name in expression.names:
        if name not in text_counts or is_quoted(expression, text_counts[name]):
            continue
        try:
            has_labels = are_labels("", name, text_counts[name])
        except InputError:  # The values are ambiguous, so the column is text only because it was declared a category.
            has_labels = True
        if has_labels:
            raise InputError(
                f"{expression.text!r}: {name!r} holds labels, not numbers. "
                f"Compare it with one of them in quotes, such as {next(iter(text_counts[name]))!r}."
            )


def _count_text_values(table: pd.DataFrame, names: Iterable[str]) -> ValueCounts:
    text_names = (name for name in names if name in table and not pd.api.types.is_numeric_dtype(table[name]))
    return {name: Counter(table[name].dropna().astype(str).value_counts(sort=False).to_dict()) for name in text_names}


def _list_conditions(config: DatasetConfig) -> list[Expression]:
    return [Expression(text) for text in (config.keep, *config.constraints) if text]


def _sum_by_group(url: str, config: DatasetConfig, rows: pd.DataFrame) -> pd.DataFrame:
    for name, column in rows.items():
        if name != config.group and column.dtype.kind not in "fiub":
            raise InputError(f"{url}: per_group averages rows, and column {name!r} is not numbers. Drop it.")
    return rows.groupby(config.group).agg(["sum", "count"])


def _get_group_numbers(rows: pd.DataFrame) -> np.ndarray:
    return rows.groupby(list(rows.columns), dropna=False, sort=False).ngroup().to_numpy()
