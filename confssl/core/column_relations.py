"""Detects exact relations among a table's columns: tied switches, derived columns and conditional options."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import factorial, prod
from typing import Literal

import numpy as np
import pandas as pd
from numpy.linalg import matrix_rank
lazy from scipy.linalg import orth
lazy from scipy.sparse.csgraph import connected_components

type ColumnArrays = Mapping[str, np.ndarray]
"""Numeric columns as floats, with NaN for a missing value, and text columns as object arrays."""
type Term = tuple[str, str | None]
"""A numeric column and None, or a text column and one of its categories."""

RELATIVE_TOLERANCE = 1e-6
_MIN_REDUNDANT_ROWS = 5  # Rows that must confirm a relation, beyond those that determine its coefficients.
_MAX_SEARCHED_ROWS, _MAX_NARROW_COLUMNS, _MAX_CATEGORIES = 2000, 64, 128
_MIN_EXPECTED_COOCCURRENCES = 5
_LOOKUP_SIGNIFICANCE, _LOOKUP_PREFILTER_ROWS = 1e-3, 16
_UNCONFIRMED_MIN_VALUES, _UNCONFIRMED_MIN_ODDS = 3, 10


@dataclass(frozen=True)
class DerivedColumn:
    """A column that is an affine function of others, a product of their powers, or a lookup in one of them."""

    name: str
    kind: Literal["sum", "product", "lookup"]
    terms: tuple[Term, ...]
    coefficients: tuple[float, ...] = ()
    """The intercept, then one coefficient per term. A product is linear in the logarithms."""
    lookup: Mapping[object, object] | None = None
    absolute_tolerance: float = 0.0
    """A result this close to an integer is rounded to it."""

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.terms))

    def __call__(self, columns: ColumnArrays) -> np.ndarray:
        """Compute the column. It is NaN where it is missing, or where the relation is undefined."""
        if self.lookup is not None:
            return pd.Series(columns[self.sources[0]]).map(self.lookup).to_numpy()
        total = self.coefficients[0] + _build_design(columns, self.terms, self.kind) @ self.coefficients[1:]
        values = np.exp(total) if self.kind == "product" else total
        is_integer = np.isclose(values, values.round(), rtol=1e-9, atol=self.absolute_tolerance)
        return np.where(is_integer, values.round(), values)

    def is_defined(self, columns: ColumnArrays) -> np.ndarray:
        """Return a mask of the rows for which the relation has a result, which may be a missing value."""
        if self.lookup is not None:
            return pd.Series(columns[self.sources[0]]).isin(list(self.lookup)).to_numpy()
        return ~np.isnan(self(columns)) | has_missing_value(columns, self.sources)


@dataclass(frozen=True)
class ColumnRelations:
    tied_switches: Sequence[list[str]] = ()
    derived: Sequence[DerivedColumn] = ()


def find_column_relations(
    table: pd.DataFrame, one_hot: Collection[str] = (), independent: Collection[str] = ()
) -> ColumnRelations:
    """Find the tied switches of `table`, and the derived columns among the others.

    Columns in `one_hot` are in a declared group, and those in `independent` are declared not to be derived.
    """
    columns = sample_column_arrays(table)
    tied = find_tied_switches({name: values for name, values in columns.items() if name not in one_hot})
    excluded = {*one_hot, *independent}.union(*tied)
    return ColumnRelations(tied, find_derived_columns(columns, [name for name in columns if name not in excluded]))


def sample_column_arrays(table: pd.DataFrame) -> ColumnArrays:
    """Return a seeded sample of at most 2,000 distinct rows, which is enough to detect an exact relation."""
    rows = table.drop_duplicates()
    return to_column_arrays(rows.sample(min(len(rows), _MAX_SEARCHED_ROWS), random_state=0))


def to_column_arrays(table: pd.DataFrame) -> dict[str, np.ndarray]:
    """Convert numeric columns to floats and all others to text, in which a missing value is the empty string."""
    return {
        str(name): column.to_numpy(float, na_value=np.nan)
        if pd.api.types.is_numeric_dtype(column)
        else column.astype(str).to_numpy(object, na_value="")
        for name, column in table.items()
    }


def has_missing_value(columns: ColumnArrays, names: Sequence[str]) -> np.ndarray:
    """Return a mask of the rows in which any of the columns `names` is missing."""
    return np.any([pd.isna(columns[name]) for name in names], axis=0)


def find_tied_switches(columns: ColumnArrays) -> list[list[str]]:
    """Find groups of binary columns that do not vary independently, such as one-hot groups.

    Switches are tied if they are linearly dependent, or if two never take a combination that independence predicts.
    """
    switches = {name: state for name, values in columns.items() if (state := _to_binary(values)) is not None}
    if len(switches) < 2:
        return []
    states = np.column_stack(list(switches.values())).astype(np.float32)
    adjacency = _find_linear_dependencies(states.astype(float))
    min_expected = _MIN_EXPECTED_COOCCURRENCES + np.log(_count_comparisons(len(switches)))
    both_on, on_counts = states.T @ states, states.sum(axis=0)
    off_counts = len(states) - on_counts
    for observed, first_counts, second_counts in (
        (both_on, on_counts, on_counts),
        (on_counts[:, None] - both_on, on_counts, off_counts),
        (off_counts[:, None] - on_counts + both_on, off_counts, off_counts),
    ):
        adjacency |= (observed == 0) & (np.outer(first_counts, second_counts) >= min_expected * len(states))
    return [group for group in _find_components(list(switches), adjacency) if len(group) > 1]


def find_derived_columns(columns: ColumnArrays, candidates: Sequence[str]) -> list[DerivedColumn]:
    """Find the `candidates` that are exact functions of other columns, in an order in which they can be computed."""
    cardinality = {name: len(pd.unique(values)) for name, values in columns.items()}
    remaining = {name: values for name, values in columns.items() if cardinality[name] > 1}
    # Of columns that determine each other, the one with the most values is derived, or else the last.
    ordered = sorted((name for name in reversed(candidates) if name in remaining), key=lambda name: -cardinality[name])
    if not ordered:
        return []
    index, groups, derived = _LookupIndex(remaining), _group_by_dependence(remaining), []
    for name in ordered:
        values = remaining[name]
        lookup = next((rule for rule in index.find_lookups(name, values) if rule.sources[0] in remaining), None)
        sources = {other: remaining[other] for other in groups[name] if other != name and other in remaining}
        if relation := lookup or _fit_formula(name, values, sources):
            derived.append(relation)
            del remaining[name]
    return derived[::-1]


def find_conditional_options(columns: ColumnArrays, candidates: Sequence[str]) -> list[DerivedColumn]:
    """Find the `candidates` that are missing exactly where another column has certain values.

    Each result is a lookup that gives 1 where the option is inactive, and 0 where it is active.
    """
    if not candidates:
        return []
    index, conditions = _LookupIndex(columns), {}
    for name in candidates:
        lookups = index.find_lookups(name, np.isnan(columns[name]).astype(float))
        if acyclic := [rule for rule in lookups if rule.sources[0] not in conditions]:
            conditions[name] = min(acyclic, key=lambda rule: len(rule.lookup or ()))
    return list(conditions.values())[::-1]


def find_unconfirmed_formula(
    table: pd.DataFrame, candidates: Collection[str]
) -> tuple[str, str, tuple[str, ...]] | None:
    """Find a candidate that is ``k * a``, ``k * a * b`` or ``a + b`` in a table too short to confirm it as derived.

    Returns its name, the formula and the source columns. The odds against a match by chance must be 10 to 1.
    """
    table = table.drop_duplicates()
    complete = to_column_arrays(table.select_dtypes("number").dropna(axis="columns"))
    columns = {name: values for name, values in complete.items() if len(np.unique(values)) > 1}
    if len(columns) > _MAX_NARROW_COLUMNS or len(table) > table.shape[1] + _MIN_REDUNDANT_ROWS:
        return None
    min_permutations = _UNCONFIRMED_MIN_ODDS * len(columns) * (len(columns) - 1) ** 2
    for name in (name for name in reversed(columns) if name in candidates):
        values, others = columns[name], [other for other in columns if other != name]
        counts = np.unique(values, return_counts=True)[1].tolist()
        if (
            len(counts) < _UNCONFIRMED_MIN_VALUES
            or factorial(len(table)) // prod(map(factorial, counts)) < min_permutations
        ):
            continue
        for sources in (*combinations(others, 1), *combinations(others, 2)):
            operands = np.array([columns[source] for source in sources])
            if np.allclose(operands.sum(axis=0), values, RELATIVE_TOLERANCE, atol=0):
                return name, " + ".join(sources), sources
            if (product := operands.prod(axis=0)).any():
                factor = product @ values / (product @ product)
                if np.allclose(factor * product, values, RELATIVE_TOLERANCE, atol=0):
                    return name, " * ".join([f"{factor:g}", *sources]).removeprefix("1 * "), sources
    return None


class _LookupIndex:
    """Finds the key columns that functionally determine a given column, by testing all of them at once."""

    def __init__(self, columns: ColumnArrays) -> None:
        self._columns = list(columns.items())
        codes = [pd.factorize(values, use_na_sentinel=False)[0] for values in columns.values()]
        self._min_counts, self._max_counts = np.array([(c.min(), c.max()) for c in map(np.bincount, codes)]).T
        # For each column and row, the first row that has the same value.
        self._first_rows = np.array([np.unique(c, return_index=True)[1][c] for c in codes], dtype=np.int32)
        is_duplicate = self._first_rows != np.arange(self._first_rows.shape[1])
        self._duplicate_counts = is_duplicate.sum(axis=1)
        self._duplicates = np.argsort(~is_duplicate, axis=1, kind="stable")[:, :_LOOKUP_PREFILTER_ROWS].copy()
        self._originals = np.take_along_axis(self._first_rows, self._duplicates, axis=1)

    def find_lookups(self, name: str, values: np.ndarray) -> Iterator[DerivedColumn]:
        codes = pd.factorize(values, use_na_sentinel=False)[0]
        counts = np.bincount(codes)
        # Every duplicate key tests the dependency. This bounds the probability that all tests pass by chance.
        log_p_values = self._duplicate_counts * np.log(counts.max() / len(codes))
        significant = log_p_values < np.log(_LOOKUP_SIGNIFICANCE / _count_comparisons(len(self._columns)))
        keys = np.flatnonzero(significant & (self._min_counts <= counts.min()) & (self._max_counts <= counts.max()))
        keys = keys[(codes[self._originals[keys]] == codes[self._duplicates[keys]]).all(axis=1)]
        for key in keys[(codes[self._first_rows[keys]] == codes).all(axis=1)]:
            source, source_values = self._columns[key]
            if source != name:
                rows = np.unique(self._first_rows[key])
                lookup = dict(zip(source_values[rows].tolist(), values[rows].tolist(), strict=True))
                yield DerivedColumn(name, "lookup", ((source, None),), lookup=lookup)


def _to_binary(values: np.ndarray) -> np.ndarray | None:
    """Return a switch's state, or None unless `values` has two numbers, or one number and missing values."""
    if values.dtype == object:
        return None
    missing = np.isnan(values)
    levels, counts = np.unique(values[~missing], return_counts=True)
    if len(levels) == 2:
        return np.where(missing, counts[1] > counts[0], values == levels[1])
    return ~missing if len(levels) == 1 and missing.any() else None


def _count_comparisons(column_count: int) -> int:
    """Return the Bonferroni factor for tests of column pairs. Only wide tables are corrected."""
    return column_count**2 if column_count > _MAX_NARROW_COLUMNS else 1


def _find_components(names: list[str], adjacency: np.ndarray) -> list[list[str]]:
    _, labels = connected_components(adjacency, directed=False)
    return [[names[index] for index in np.flatnonzero(labels == label)] for label in pd.unique(labels)]


def _group_by_dependence(columns: ColumnArrays) -> dict[str, list[str]]:
    """Map each column to those that can share a formula with it: all columns, unless the table is wide."""
    names = list(columns)
    if len(names) <= _MAX_NARROW_COLUMNS:
        return dict.fromkeys(names, names)
    adjacency = np.zeros((len(names), len(names)), dtype=bool)
    for kind in ("sum", "product"):
        if terms := _list_terms(columns, kind):
            column_indices = pd.Index(names).get_indexer(pd.Index([name for name, _ in terms]))
            dependents, sources = _find_linear_dependencies(_build_design(columns, terms, kind)).nonzero()
            adjacency[column_indices[dependents], column_indices[sources]] = True
    return {name: group for group in _find_components(names, adjacency) for name in group}


def _find_linear_dependencies(design: np.ndarray) -> np.ndarray:
    """Return an adjacency matrix that connects the columns of each affine dependency. No column may be constant.

    With about as many columns as rows, any column depends on the others, so a wide table is searched in overlapping
    windows of adjacent columns.
    """
    row_count, column_count = design.shape
    vectors = ((design - design.mean(axis=0)) / design.std(axis=0) / np.sqrt(row_count)).T
    if column_count <= max(_MAX_NARROW_COLUMNS, row_count - 4 * _MIN_REDUNDANT_ROWS):
        return _connect_dependent_vectors(vectors)
    adjacency, width = np.zeros((column_count, column_count), dtype=bool), max(row_count // 2, 2)
    for start in range(0, column_count - width + width // 2, width // 2):
        window = slice(start, start + width)
        adjacency[window, window] |= _connect_dependent_vectors(vectors[window])
    return adjacency


def _connect_dependent_vectors(vectors: np.ndarray) -> np.ndarray:
    """Return the adjacency matrix of unit `vectors`. Those beyond the rank that the rows can confirm are ignored."""
    count, max_rank = len(vectors), max(vectors.shape[1] - _MIN_REDUNDANT_ROWS, 0)
    if count > max_rank:
        count = bisect_left(range(count), max_rank, key=lambda n: matrix_rank(vectors[:n], RELATIVE_TOLERANCE))
    # The projection onto the column space is diagonal, except between vectors that depend on each other.
    basis = orth(vectors[:count], RELATIVE_TOLERANCE)
    return np.pad(np.abs(basis @ basis.T) > RELATIVE_TOLERANCE, (0, len(vectors) - count))


def _fit_formula(name: str, values: np.ndarray, sources: ColumnArrays) -> DerivedColumn | None:
    """Fit `values` exactly as a sum or a product of `sources`. It may be missing only where a source is."""
    if values.dtype == object or not sources:
        return None
    present = ~np.isnan(values)
    values, columns = values[present], {source: column[present] for source, column in sources.items()}
    kinds: tuple[Literal["sum", "product"], ...] = ("sum", "product") if values.min() > 0 else ("sum",)
    for kind in kinds:
        if np.ptp(values) == 0 or not (terms := _list_terms(columns, kind)):
            continue
        response, design = np.log(values) if kind == "product" else values, _build_design(columns, terms, kind)
        means, deviations, tolerance = design.mean(axis=0), design.std(axis=0), RELATIVE_TOLERANCE * response.std()
        effects, _, rank, _ = np.linalg.lstsq((design - means) / deviations, response - response.mean(), rcond=1e-9)
        slopes, is_used = effects / deviations, np.abs(effects) > tolerance
        intercept = response.mean() - means @ slopes
        if (
            len(response) > rank + _MIN_REDUNDANT_ROWS
            and np.abs(intercept + design @ slopes - response).max() <= tolerance
        ):
            used_terms = tuple(terms[index] for index in np.flatnonzero(is_used))
            rounding = 1e-8 * min(values.std(), 1) if kind == "sum" else 0.0
            relation = DerivedColumn(name, kind, used_terms, (intercept, *slopes[is_used]), absolute_tolerance=rounding)
            if (has_missing_value(sources, relation.sources) != present).all():
                return relation
    return None


def _list_terms(columns: ColumnArrays, kind: str) -> tuple[Term, ...]:
    """List the complete numeric columns that vary, and the categories of text columns that are not identifiers."""
    terms: list[Term] = []
    for name, column in columns.items():
        if column.dtype == object:
            categories = pd.unique(column)
            terms += [(name, category) for category in categories[1:] if len(categories) <= _MAX_CATEGORIES]
        elif np.ptp(column) > 0 and (kind == "sum" or column.min() > 0):
            terms.append((name, None))
    return tuple(terms)


def _build_design(columns: ColumnArrays, terms: tuple[Term, ...], kind: str) -> np.ndarray:
    def evaluate_term(name: str, category: str | None) -> np.ndarray:
        if category is not None:
            return (columns[name] == category).astype(float)
        return np.log(np.where(columns[name] > 0, columns[name], np.nan)) if kind == "product" else columns[name]

    return np.column_stack([evaluate_term(name, category) for name, category in terms])
