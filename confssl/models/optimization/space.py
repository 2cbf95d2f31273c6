"""The configuration space of a system, which the pool, the tuner and the explanation share.

`infer_space` builds it from measured rows and declarations, and `declare_space` from declarations alone.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from confssl.config.dataset import Knowledge, Variable
from confssl.config.expressions import Expression
from confssl.core.column_relations import (
    RELATIVE_TOLERANCE,
    ColumnArrays,
    ColumnRelations,
    DerivedColumn,
    find_column_relations,
    find_conditional_options,
    has_missing_value,
    sample_column_arrays,
)
from confssl.core.errors import InputError
from confssl.models.optimization.candidates import Schema, is_numeric_column, snap_to_levels
from confssl.models.preprocessing.encoding import (
    WIDE_TABLE_THRESHOLD,
    Encoding,
    Scale,
    VariableEncoder,
    format_categories,
)

_COARSE_GRID_SIZE, _FINE_GRID_SIZE = 33, 1001
_MAX_COARSE_INTEGERS, _MAX_FINE_INTEGERS = 100, 256
_SIGNIFICANT_DIGITS, _FLOAT_TOLERANCE = 9, 1e-13
_MAX_COMBINATIONS, _MAX_LISTED_ROWS = 200_000, 10_000
_MIN_BATCH_SIZE, _MAX_BATCH_VALUES, _MAX_BATCHES = 1000, 4_000_000, 30
_JUMP_PROBABILITY, _POOL_STEP = 0.15, 0.15


@dataclass(frozen=True)
class Dimension:
    """One independent choice: a variable, or a group of tied switches. Each row of `levels` is a legal value."""

    levels: pd.DataFrame
    ordered: bool

    def get_level_indices(self, table: pd.DataFrame) -> np.ndarray:
        """Return the index of each row's level. An unknown value gets an adjacent level, or else the first."""
        name = self.levels.columns[0]
        if self.ordered:
            return np.minimum(np.searchsorted(self.levels[name], table[name]), len(self.levels) - 1)
        is_numeric = pd.api.types.is_numeric_dtype(self.levels[name])
        values = table[self.levels.columns] if is_numeric else pd.DataFrame({name: format_categories(table[name])})
        return np.maximum(pd.MultiIndex.from_frame(self.levels).get_indexer(pd.MultiIndex.from_frame(values)), 0)


@dataclass(frozen=True)
class Domain:
    """The values that a computed column may take."""

    declared: Variable
    default_range: tuple[float, float] = (-np.inf, np.inf)
    measured_values: np.ndarray | None = field(default_factory=lambda: np.empty(0))
    """Sorted and distinct. None for a text column."""
    nullable: bool = False

    def remove_rounding_errors(self, values: np.ndarray) -> np.ndarray:
        """Round to short decimals and to measured values, so that no measured configuration appears to be new."""
        if values.dtype.kind != "f" or self.measured_values is None:
            return values
        scale = 10 ** np.maximum(_SIGNIFICANT_DIGITS - np.ceil(np.log10(np.abs(values))), 0)
        rounded = (values * scale).round() / scale
        values = np.where(np.abs(rounded - values) <= _FLOAT_TOLERANCE * np.abs(values), rounded, values)
        return snap_to_levels(values, self.measured_values, RELATIVE_TOLERANCE)

    def contains(self, values: np.ndarray) -> np.ndarray:
        if self.measured_values is None or values.dtype == object:
            return pd.notna(values)
        if self.declared.levels:
            return np.isin(values, np.array(self.declared.levels, dtype=float))
        low, high = self.declared.range or self.default_range
        return np.isfinite(values) & (low <= values) & (values <= high)


@dataclass(frozen=True)
class ConfigurationSpace:
    """The product of `dimensions`, with the columns that are computed from them, restricted by `constraints`."""

    names: list[str]
    dimensions: list[Dimension]
    computed: Mapping[str, DerivedColumn | Expression]
    """In evaluation order."""
    domains: Mapping[str, Domain]
    """Of the computed columns."""
    constraints: Sequence[Expression]
    conditional: Sequence[tuple[DerivedColumn, np.ndarray]] = ()
    """For each conditional option, a rule that gives 1 where it is inactive, and its levels where it is active."""
    measured: pd.DataFrame = field(default_factory=pd.DataFrame)
    relations: ColumnRelations = field(default_factory=ColumnRelations)
    declared_levels: Mapping[str, pd.Series] = field(default_factory=dict)
    """The levels that `declare_space` was given, with their Python types."""

    @property
    def level_counts(self) -> np.ndarray:
        return np.array([len(dimension.levels) for dimension in self.dimensions])

    def get_level_indices(self, table: pd.DataFrame) -> np.ndarray:
        """Return the level index of each row in each dimension, with shape (n_rows, n_dimensions)."""
        return np.column_stack([dimension.get_level_indices(table) for dimension in self.dimensions])

    def build_configurations(self, level_indices: np.ndarray) -> pd.DataFrame:
        """Build the configuration of each row of `level_indices`. Return the legal ones, indexed by row number."""
        columns = {
            name: dimension.levels[name].to_numpy()[indices]
            for dimension, indices in zip(self.dimensions, level_indices.T, strict=True)
            for name in dimension.levels
        }
        for rule, levels in self.conditional:
            values, inactive = columns[rule.name], rule(columns)
            # An option that becomes active needs a level. The sum of the indices picks one pseudo-randomly.
            fallback = levels[level_indices.sum(axis=1) % len(levels)]
            values = np.where(np.isnan(values) & (inactive == 0), fallback, values)
            columns[rule.name] = np.where(inactive == 1, np.nan, values)
        legal = np.ones(len(level_indices), dtype=bool)
        with np.errstate(all="ignore"):
            for name, compute in self.computed.items():
                domain = self.domains[name]
                columns[name] = domain.remove_rounding_errors(np.broadcast_to(compute(columns), len(legal)))
                legal &= domain.contains(columns[name]) | (domain.nullable and self._is_missing_by_rule(name, columns))
            for constraint in self.constraints:
                legal &= np.asarray(constraint(columns), dtype=bool)
        return pd.DataFrame({name: columns[name][legal] for name in self.names}, np.flatnonzero(legal))

    def list_configurations(self) -> pd.DataFrame | None:
        """Return every legal configuration, or None if there are too many."""
        counts = self.level_counts
        if (size := math.prod(counts.tolist())) > _MAX_COMBINATIONS:
            return None
        legal = self.build_configurations(np.arange(size)[:, None] // (size // np.cumprod(counts)) % counts)
        return legal if len(legal) <= _MAX_LISTED_ROWS else None

    def sample_neighbours(
        self, starts: np.ndarray, change_probability: np.ndarray, step: np.ndarray | float, rng: np.random.Generator
    ) -> pd.DataFrame:
        """Change each of the level indices `starts` with `change_probability`, and return the legal configurations.

        An ordered dimension usually moves by a mean of `step` times its number of levels. Others jump to any level.
        """
        counts, shape = self.level_counts, starts.shape
        steps = rng.choice([-1, 1], shape) * rng.geometric(1 / np.maximum(step * counts, 1.25), shape)
        # Reflection, unlike clipping, does not concentrate the steps on the lowest and highest levels.
        stepped = np.clip(counts - 1 - np.abs(counts - 1 - np.abs(starts + steps)), 0, None)
        ordered = np.array([dimension.ordered for dimension in self.dimensions])
        jumps = ~ordered | (rng.random(shape) < _JUMP_PROBABILITY)
        changed = np.where(jumps, rng.integers(counts, size=shape), stepped)
        return self.build_configurations(np.where(rng.random(shape) < change_probability, changed, starts))

    def restore_declared_types(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Convert built configurations back to `declared_levels`, and integral computed columns to integers."""
        columns = {}
        for name in self.names:
            column = rows[name]
            if (levels := self.declared_levels.get(name)) is not None:
                keys = pd.Index(levels.astype(float) if is_numeric_column(levels) else format_categories(levels))
                is_first = ~keys.duplicated()
                column = levels[is_first].iloc[keys[is_first].get_indexer(pd.Index(column))]
            else:
                is_integral = column.dtype.kind == "f" and (column % 1 == 0).all() and (column.abs() < 2**53).all()
                column = column.astype(int if is_integral else float)
            columns[name] = column.reset_index(drop=True)
        return pd.DataFrame(columns)

    def _is_missing_by_rule(self, name: str, columns: ColumnArrays) -> np.ndarray:
        """Return a mask of the rows in which a computed column is missing because of its sources."""
        if isinstance(rule := self.computed[name], DerivedColumn):
            return rule.is_defined(columns) & pd.isna(columns[name])
        return has_missing_value(columns, rule.names) & pd.isna(columns[name])


def infer_space(table: pd.DataFrame, encoding: Encoding, knowledge: Knowledge) -> ConfigurationSpace:
    """Build the space of the measured rows in `table`. What `knowledge` does not declare is inferred from them."""
    encoders = {encoder.name: encoder for encoder in encoding.variables}
    measured = pd.DataFrame({name: encoders[name].get_values(table[name]) for name in encoders}).drop_duplicates()
    formulas, one_hot = _sort_formulas(knowledge), {name for group in knowledge.one_hot for name in group}
    independent = [name for name, variable in knowledge.variables.items() if variable.levels or variable.range]
    relations = find_column_relations(measured.drop(columns=list(formulas)), one_hot, independent)
    computed: dict[str, DerivedColumn | Expression] = {column.name: column for column in relations.derived} | formulas
    dependent = one_hot.union(computed, *relations.tied_switches)
    single = {
        name: _infer_dimension(encoder, measured[name], knowledge.get_variable(name))
        for name, encoder in encoders.items()
        if name not in dependent
    }
    dimensions = [
        *(_infer_one_hot_dimension(measured[list(group)]) for group in knowledge.one_hot),
        *(Dimension(measured[group].drop_duplicates(), ordered=False) for group in relations.tied_switches),
        *single.values(),
    ]
    conditional = []
    if nullable := [name for name in single if encoders[name].has_missing]:
        rules = find_conditional_options(sample_column_arrays(measured.drop(columns=list(computed))), nullable)
        conditional = [(rule, single[rule.name].levels[rule.name].dropna().to_numpy()) for rule in rules]
    domains = {name: _infer_domain(encoders[name], measured[name], knowledge.get_variable(name)) for name in computed}
    constraints = list(map(Expression, knowledge.constraints))
    return ConfigurationSpace(
        list(encoders), dimensions, computed, domains, constraints, conditional, measured, relations
    )


def declare_space(levels: Mapping[Any, Any], knowledge: Knowledge) -> ConfigurationSpace:
    """Build the space of all combinations of `levels` and of the variables that `knowledge` declares."""
    levels = {str(name): values for name, values in levels.items()}
    one_hot = [name for group in knowledge.one_hot for name in group]
    if not (names := list(dict.fromkeys([*levels, *knowledge.variables, *one_hot]))):
        raise InputError("there are no candidates. Give a table, a dict of levels, or variables in knowledge.")
    formulas, constraints = _sort_formulas(knowledge), list(map(Expression, knowledge.constraints))
    if conflicts := sorted(formulas.keys() & levels.keys()):
        raise InputError(f"candidates: {conflicts[0]} has a formula, so it cannot have levels. Remove them.")
    conditions = [condition for constraint in constraints for condition in constraint.split_conjunction()]
    declared_levels = {name: _parse_levels(name, (0, 1)) for name in one_hot}
    dimensions = [
        Dimension(pd.DataFrame(np.eye(len(group)), columns=list(group)), ordered=False) for group in knowledge.one_hot
    ]
    for name in (name for name in names if name not in formulas and name not in one_hot):
        unary = [condition for condition in conditions if condition.names == [name]]
        values = levels[name] if name in levels else _list_declared_levels(name, knowledge.get_variable(name), unary)
        column = declared_levels[name] = _filter_levels(name, _parse_levels(name, values), unary)
        ordered = is_numeric_column(column)
        distinct = np.unique(column.astype(float)) if ordered else pd.unique(format_categories(column))
        dimensions.append(Dimension(pd.DataFrame({name: distinct}), ordered))
    domains = {name: Domain(knowledge.get_variable(name)) for name in formulas}
    return ConfigurationSpace(names, dimensions, formulas, domains, constraints, declared_levels=declared_levels)


def perturb_configurations(
    space: ConfigurationSpace, influence: Mapping[str, float], size: int, seed: int
) -> pd.DataFrame:
    """Generate up to `size` distinct, legal, unmeasured configurations by perturbing the measured ones.

    Each dimension changes with a probability from 0.25 to 0.75, which rises with the `influence` of its variables.
    """
    rng, counts, parents = np.random.default_rng(seed), space.level_counts, space.get_level_indices(space.measured)
    influences = np.array([sum(influence[name] for name in dimension.levels) for dimension in space.dimensions])
    change_probability = 0.25 + 0.5 * influences / influences.max()
    batch_sizes = [max(2 * size, _MIN_BATCH_SIZE)]
    if len(counts) > WIDE_TABLE_THRESHOLD and size:  # Duplicates are rare in a wide space, and memory is the limit.
        batch_count = math.ceil(size * len(counts) / _MAX_BATCH_VALUES)
        batch_sizes = [max(size, _MIN_BATCH_SIZE) // batch_count + 1] * batch_count
    rows, is_feasible = space.measured, size == 0
    for _ in range(_MAX_BATCHES):
        if len(rows) >= len(space.measured) + size:
            break
        starts = (parents[rng.integers(len(parents), size=batch_size)] for batch_size in batch_sizes)
        batch = pd.concat(space.sample_neighbours(indices, change_probability, _POOL_STEP, rng) for indices in starts)
        is_feasible |= len(batch) > 0
        previous_count, rows = len(rows), pd.concat([rows, batch], ignore_index=True).drop_duplicates()
        if len(rows) == previous_count and is_feasible:
            break
    if not is_feasible:
        raise InputError("no configuration near the measured ones meets the constraints and ranges. Check them.")
    return rows.iloc[len(space.measured) :].head(size).reset_index(drop=True)


def filter_rows(rows: pd.DataFrame, conditions: Iterable[Expression]) -> pd.DataFrame:
    """Return the `rows` that satisfy all `conditions`."""
    mask = np.ones(len(rows), dtype=bool)
    for condition in conditions:
        mask &= np.asarray(condition(rows), dtype=bool)
    return rows[mask]


def _sort_formulas(knowledge: Knowledge) -> dict[str, Expression]:
    """Return the declared formulas in evaluation order."""
    formulas = {name: Expression(config.formula) for name, config in knowledge.variables.items() if config.formula}
    try:
        order = TopologicalSorter({name: formula.names for name, formula in formulas.items()}).static_order()
        return {name: formulas[name] for name in order if name in formulas}
    except CycleError as error:
        raise InputError(f"the formulas of {' and '.join(error.args[1][1:])} depend on each other.") from error


def _infer_domain(encoder: VariableEncoder, measured: pd.Series, declared: Variable) -> Domain:
    if encoder.scale is None:
        return Domain(declared, measured_values=None)
    default_range = (-np.inf, np.inf) if declared.formula else (encoder.scale.low, encoder.scale.high)
    return Domain(declared, default_range, np.unique(measured.dropna()), bool(encoder.has_missing))


def _infer_one_hot_dimension(switches: pd.DataFrame) -> Dimension:
    # A missing value counts as 0, unless no other switch of its row is 1.
    filled, missing = switches.fillna(0), switches.isna()
    if not filled.isin([0, 1]).all(axis=None) or not filled.sum(axis=1).between(1 - missing.any(axis=1), 1).all():
        raise InputError(f"one_hot: in some rows, not exactly one of {', '.join(switches)} is 1. Fix the group.")
    off_values = np.where(missing.any() & ~(switches == 0).any(), np.nan, 0)
    return Dimension(pd.DataFrame(np.where(np.eye(len(off_values)), 1.0, off_values), columns=switches.columns), False)


def _infer_dimension(encoder: VariableEncoder, measured: pd.Series, declared: Variable) -> Dimension:
    """Take the declared levels, or the measured ones with a coarse grid over a declared range."""
    name, levels = encoder.name, np.unique(measured.dropna().to_numpy())
    if encoder.scale is None:
        levels = pd.unique(format_categories(pd.Series(declared.levels, dtype=object))) if declared.levels else levels
        return Dimension(pd.DataFrame({name: levels}), ordered=False)
    if declared.levels:
        if any(isinstance(level, str) for level in declared.levels):
            raise InputError(f"variables.{name}: the column is numeric, but levels is {list(declared.levels)}.")
        levels = np.unique(np.array(declared.levels, dtype=float))
    elif declared.range:
        grid = _make_grid(declared, _COARSE_GRID_SIZE)
        if (levels == levels.round()).all():
            is_narrow = np.ptp(grid) < _MAX_COARSE_INTEGERS
            grid = np.arange(np.ceil(grid[0] - 1e-9), grid[-1] + 1e-9) if is_narrow else grid.round()
        levels = np.unique([*levels, *grid])
    if declared.range:
        low, high = declared.range
        if not len(levels := levels[(low <= levels) & (levels <= high)]):
            raise InputError(f"variables.{name}: no level lies in the range {low:g} to {high:g}.")
    return Dimension(pd.DataFrame({name: np.append(levels, np.nan) if encoder.has_missing else levels}), ordered=True)


def _make_grid(declared: Variable, size: int) -> np.ndarray:
    """Return `size` points that are evenly spaced over the declared range, on its linear or logarithmic scale."""
    return Scale.from_feature(np.array(declared.range), declared.scale).inverse_transform(np.linspace(0, 1, size))


def _list_declared_levels(name: str, declared: Variable, conditions: list[Expression]) -> Iterable[Any]:
    """Return the declared levels, or a fine grid over the range that includes the constants of `conditions`.

    A range with integer bounds, other than [0, 1], holds only integers.
    """
    if declared.levels:
        return declared.get_original("levels")
    if not declared.range:
        raise InputError(f"variables.{name}: give its levels or its range, or give a table of candidates.")
    low, high = declared.range
    is_integral = all(isinstance(bound, Integral) for bound in declared.get_original("range")) and (low, high) != (0, 1)
    if is_integral and high - low <= _MAX_FINE_INTEGERS:
        return range(int(low), int(high) + 1)
    if low == high:
        return [low]
    grid = _make_grid(declared, _FINE_GRID_SIZE)
    decimals = np.ceil(-np.log10(np.gradient(grid)) - 1e-6).astype(int)
    rounded = map(round, grid.tolist(), decimals.clip(max=0 if is_integral else None).tolist(), strict=True)
    constants = [sign * number for condition in conditions for number in condition.list_numbers() for sign in (1, -1)]
    levels = np.unique(np.clip([low, *rounded, *constants, high], low, high))
    return (levels.astype(int) if is_integral else levels).tolist()


def _parse_levels(name: str, levels: Any) -> pd.Series:
    """Validate a collection of levels, or a single one. Their types are kept, and a missing value is put last."""
    if isinstance(levels, Mapping):
        raise InputError(f"candidates: give {name!r} a list of levels. A range goes under variables in knowledge.")
    if isinstance(levels, set | frozenset):
        levels = sorted(levels, key=str)
    values = list(levels) if isinstance(levels, Iterable) and not isinstance(levels, str) else [levels]
    if not values or not all(map(pd.api.types.is_scalar, values)):
        raise InputError(f"candidates: {name!r} needs one or more numbers, booleans or strings, not {values!r:.60}.")
    if any(isinstance(value, float) and math.isinf(value) for value in values):
        raise InputError(f"candidates: a level of {name!r} is infinite. Give a number, or None for no value.")
    return pd.Series(sorted(values, key=pd.isna), dtype=object if len(set(map(type, values))) > 1 else None)


def _filter_levels(name: str, levels: pd.Series, conditions: list[Expression]) -> pd.Series:
    """Apply the conditions on this variable alone to its levels, as rejection sampling could miss the legal ones."""
    normalised = Schema.from_columns({name: levels}).normalise(levels.to_frame(name), "candidates")
    if (legal := filter_rows(normalised, conditions)).empty:
        texts = " and ".join(dict.fromkeys(repr(condition.text) for condition in conditions))
        raise InputError(f"no candidate meets {texts}, as no level of {name!r} does. Check the levels.")
    return levels.iloc[legal.index]
