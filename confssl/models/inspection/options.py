"""The options of a configuration space, and samples of valid configurations that differ in one or two of them.

A configuration is an integer array of *positions*: for each dimension of the space, the index of its value.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from confssl.core.column_relations import DerivedColumn
from confssl.models.optimization.space import ConfigurationSpace, Dimension

_MAX_GRID_SIZE, _SAMPLE_SIZE, _MAX_SAMPLING_ATTEMPTS = 5000, 512, 16_384
_MIN_SWEEPS = 8


@dataclass(frozen=True)
class Option:
    """What can be varied with all else fixed: one variable, or a group of switches that only change together."""

    levels: pd.DataFrame
    """A row for each level and a column for each variable."""
    dimension_index: int
    ordered: bool
    level_by_position: np.ndarray
    transitions: np.ndarray
    """Shape (positions, levels): the position that differs only in having that level, or -1 if there is none."""

    @property
    def name(self) -> str:
        return " | ".join(self.levels)

    @property
    def labels(self) -> list[float | str]:
        """The value of each level or, for a group of switches, the names of those that are on."""
        if self.levels.shape[1] == 1:
            return [_format_level(value) for value in self.levels.iloc[:, 0].tolist()]
        return [
            ", ".join(str(name) if value == 1 else f"{name} = {value:g}" for name, value in enabled.items()) or "none"
            for enabled in (row[row.fillna(0) != 0] for _, row in self.levels.iterrows())
        ]

    @property
    def can_vary(self) -> bool:
        return bool((self.transitions >= 0).sum(axis=1).max() > 1)

    def get_level(self, positions: np.ndarray) -> np.ndarray:
        return self.level_by_position[positions[..., self.dimension_index]]

    def compute_novelty(self, measured: np.ndarray) -> np.ndarray:
        """Score each level in [0, 1]: 1 for an unmeasured category, or its distance from the measured range."""
        seen, levels = self.get_level(measured), np.arange(len(self.levels))
        if not self.ordered:
            return 1.0 - np.isin(levels, seen)
        return np.clip(np.maximum(seen.min() - levels, levels - seen.max()) / np.ptp(seen), 0, 1)

    def with_levels(self, positions: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Copy `positions` with this option set to `levels`. A configuration that contains -1 does not exist."""
        current, result = positions[..., self.dimension_index], positions.copy()
        result[..., self.dimension_index] = np.where(current < 0, -1, self.transitions[current, levels])
        return result


def _format_level(value: float | str) -> float | str:
    if isinstance(value, str):
        return value or "absent"
    return "absent" if np.isnan(value) else int(value) if value % 1 == 0 and abs(value) < 2**53 else value


def list_options(space: ConfigurationSpace) -> list[Option]:
    """List the options of `space` that have more than one level."""
    conditional_names = {rule.name for rule, _ in space.conditional}
    options: list[Option] = []
    for index, dimension in enumerate(space.dimensions):
        values = dimension.levels
        if values.shape[1] > 1:
            options += _split_switch_group(dimension, index)
            continue
        # A conditional setting is missing only where another setting disables it, so missing is not one of its levels.
        levels = values.dropna() if values.columns[0] in conditional_names else values
        transitions = np.broadcast_to(np.arange(len(levels)), (len(values), len(levels)))
        level_by_position = np.minimum(np.arange(len(values)), len(levels) - 1)
        options.append(Option(levels, index, dimension.ordered, level_by_position, transitions))
    return [option for option in options if len(option.levels) > 1]


def _split_switch_group(dimension: Dimension, index: int) -> Iterator[Option]:
    """Yield an option for each switch of the group that can be toggled alone, and one for the remaining switches."""
    values = dimension.levels
    codes = np.column_stack([pd.factorize(column, sort=True, use_na_sentinel=False)[0] for _, column in values.items()])

    def build_option(names: list[str]) -> Option:
        selected = values.columns.isin(names)
        _, first_rows, levels = np.unique(codes[:, selected][:, ::-1], axis=0, return_index=True, return_inverse=True)
        contexts = pd.factorize(hash_rows(codes[:, ~selected]))[0]
        positions = np.full((contexts.max() + 1, len(first_rows)), -1)
        positions[contexts, levels] = np.arange(len(levels))
        return Option(values[names].iloc[first_rows], index, False, levels, positions[contexts])

    independent = {name: option for name in values if (option := build_option([name])).can_vary}
    coupled = [name for name in values if name not in independent]
    if coupled and not build_option(coupled).can_vary:
        yield build_option(list(values))
    else:
        yield from [*independent.values(), *([build_option(coupled)] if coupled else [])]


def describe_excluded_variables(space: ConfigurationSpace, options: list[Option]) -> dict[str, str]:
    """Map each variable that belongs to none of `options` to the reason."""
    included = {name for option in options for name in option.levels}
    reasons = {name: "never varied" for name in space.measured if name not in included}
    for name, rule in space.computed.items():
        reasons[name] = "follows from " + ", ".join(rule.sources if isinstance(rule, DerivedColumn) else rule.names)
    return reasons


def hash_rows(positions: np.ndarray) -> np.ndarray:
    return positions @ np.random.default_rng(0).integers(2**63, size=positions.shape[1])


def sample_configurations(
    space: ConfigurationSpace, options: list[Option], measured: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, bool]:
    """Sample valid configurations uniformly. Return their positions, and whether they are the entire space.

    A dimension that belongs to none of `options` keeps its measured position.
    """
    sizes, origin = np.ones(len(space.dimensions), dtype=np.int64), measured[0].copy()
    for option in options:
        values = space.dimensions[option.dimension_index].levels
        sizes[option.dimension_index] = len(option.levels if values.shape[1] == 1 else values)
        origin[option.dimension_index] = 0
    if np.log(sizes).sum() <= np.log(_MAX_GRID_SIZE):
        flat_indices = rng.permutation(sizes.prod())[:, None]
        grid = origin + (flat_indices // (sizes.cumprod() // sizes) % sizes).astype(np.int32)
        return grid[space.build_configurations(grid).index], True
    batches: list[np.ndarray] = []
    while sum(map(len, batches)) < _SAMPLE_SIZE and len(batches) * _SAMPLE_SIZE < _MAX_SAMPLING_ATTEMPTS:
        # A Latin hypercube, so that all positions of a dimension are equally frequent.
        strata = rng.permuted(np.tile(np.arange(_SAMPLE_SIZE), (len(sizes), 1)), axis=1).T
        proposals = origin + ((strata + rng.random(strata.shape)) * sizes / _SAMPLE_SIZE).astype(np.int32)
        batches.append(proposals[space.build_configurations(proposals).index])
    if sum(map(len, batches)) < _SAMPLE_SIZE // 8:
        # The constraints are too tight for rejection sampling.
        batches.append(measured[space.build_configurations(measured).index])
    return np.vstack(batches)[:_SAMPLE_SIZE], False


@dataclass(frozen=True)
class Sweeps:
    """Sets of configurations that differ only in one option. Each contains a configuration of the sample."""

    option: Option
    levels: np.ndarray
    positions: np.ndarray
    """Shape (sweeps, levels, dimensions)."""
    counts: np.ndarray
    """The number of sampled configurations in each sweep."""

    @classmethod
    def from_sample(cls, sample: np.ndarray, option: Option, max_levels: int, point_count: int | None) -> Self:
        """Sweep evenly spaced levels, with about `point_count` points, or from the whole sample if that is None."""
        level_count, dimension = min(len(option.levels), max_levels), option.dimension_index
        levels = ((np.arange(level_count) + 0.5) * len(option.levels) / level_count).astype(int)
        starts = sample[: point_count and max(point_count // level_count, _MIN_SWEEPS)]
        ends = starts.copy()
        ends[:, dimension] = option.transitions[starts[:, [dimension]], levels].max(axis=1)
        _, first_rows, counts = np.unique(hash_rows(ends), return_index=True, return_counts=True)
        positions = option.with_levels(np.repeat(starts[first_rows, None], level_count, axis=1), levels)
        return cls(option, levels, positions, counts)


def sample_factorials(sample: np.ndarray, pair: tuple[Option, Option], rng: np.random.Generator) -> np.ndarray:
    """Build a 2x2 factorial design from each configuration: neither, the first, the second and both options changed."""
    first, second = pair
    first_levels, second_levels = (
        (option.get_level(sample) + rng.integers(1, len(option.levels), len(sample))) % len(option.levels)
        for option in pair
    )
    corners = [sample, first.with_levels(sample, first_levels)]
    return np.stack([*corners, *(second.with_levels(corner, second_levels) for corner in corners)], axis=1)
