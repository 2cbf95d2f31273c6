"""Ask-and-tell tuners: Bayesian optimisation, and random search as its baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from confssl.config.dataset import Knowledge
from confssl.core.errors import InputError
from confssl.models.optimization.candidates import Candidates, Schema, hash_rows, is_legal, normalise_column_names
lazy from confssl.models.optimization.space import ConfigurationSpace, declare_space, filter_rows
lazy from confssl.models.optimization.strategy import BayesianSearch
lazy from confssl.models.transfer.related_tables import Related, fit_related_models

type RowsLike = pd.DataFrame | pd.Series | Mapping[Any, Any] | Sequence[Mapping[Any, Any]]
_GOALS = {"minimise": "minimise", "minimize": "minimise", "maximise": "maximise", "maximize": "maximise"}
_BATCH_SIZE, _MAX_REJECTION_BATCHES = 1000, 100
_NEIGHBOUR_COUNT, _MAX_PARENTS = 2000, 8


class Tuner:
    """Finds a good configuration in few measurements: `ask` what to measure, and `tell` the result.

    A tuner can be pickled at any point, and then continues with the same choices.

    Parameters
    ----------
    candidates : DataFrame or dict of lists, default=None
        The configurations to choose from, one per row, with only variables as columns. Or each variable's levels, of
        which every combination is a candidate, however many there are. With None, `knowledge` declares them all.
    goal : {"minimise", "maximise"}, default="minimise"
        Whether lower or higher values are better. "minimize" and "maximize" are also accepted.
    random_state : int or None, default=0
        Seeds every random choice.
    knowledge : dict, default=None
        Declared ``variables``, ``constraints`` and ``one_hot`` groups, as in a data set configuration. Only
        configurations that satisfy them are asked for. A range with integer bounds, other than [0, 1], holds integers.
    related : list of (DataFrame, array-like), default=None
        Configurations and values of the same system on other hardware, another workload or an earlier release.

    Attributes
    ----------
    best : Series or None
        The legal configuration with the best median of its successful runs, named by its index, or None.
    best_value : float or None
        That median.
    history : DataFrame
        Every run that was told, in order, with its ``value`` as the last column.
    pending : DataFrame
        The rows that were asked for and have not been told.

    Examples
    --------
    >>> tuner = Tuner({"threads": [1, 2, 4, 8], "cache": [True, False]})
    >>> while len(rows := tuner.ask(3)):
    ...     tuner.tell(rows, 16 / rows["threads"] + rows["threads"] - rows["cache"])
    >>> tuner.best.to_dict(), tuner.best_value
    ({'threads': 4, 'cache': True}, 7.0)
    """

    def __init__(
        self,
        candidates: pd.DataFrame | Mapping[Any, Any] | None = None,
        goal: str = "minimise",
        random_state: int | None = 0,
        *,
        knowledge: Knowledge | Mapping[str, Any] | None = None,
        related: Related | None = None,
    ) -> None:
        if not (isinstance(goal, str) and goal.lower() in _GOALS):
            raise InputError(f"goal must be 'minimise' or 'maximise', not {goal!r}.")
        self.goal = _GOALS[goal.lower()]
        self._seed = _parse_seed(random_state)
        self._knowledge = Knowledge.parse(knowledge or {}, "knowledge")
        self._sampler: CandidateSampler | None = None
        if isinstance(candidates, pd.DataFrame):
            if candidates.empty:
                raise InputError("candidates: the table has no rows or no columns. Give it the configurations to try.")
            self._set_schema(dict(normalise_column_names(candidates, "candidates").items()))
        elif candidates is None or isinstance(candidates, Mapping):
            candidates = self._declare_candidates(candidates or {})
        else:
            raise InputError(f"candidates must be a DataFrame or a dict of levels, not {type(candidates).__name__}.")
        self._candidates = Candidates.from_rows(candidates, self._schema, self._knowledge)
        # These are fitted here, once, as a sampled space has new candidates at every step.
        table = self._candidates.normalised
        self._related = () if related is None else fit_related_models(related, table, self._knowledge)
        # The batches hold rows as they were given. `_told` and `_pending` hold them in canonical form.
        self._told_batches: list[pd.DataFrame] = []
        self._asked_batches: list[pd.DataFrame] = []
        self._told = self._pending = table.iloc[:0]
        self._values = np.empty(0)
        # With related tables, building a search takes about three times as long as one step of it.
        self._cached_search: tuple[pd.Index, BayesianSearch] | None = None

    def ask(self, count: int = 1) -> pd.DataFrame:
        """Return the `count` candidates to measure next, with their index. None was asked for or told before.

        Fewer rows, and finally none, are returned when the candidates run out.
        """
        if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
            raise InputError(f"count must be an integer of at least 1, not {count!r}.")
        # A file need not list its runs chronologically, so no choice may depend on the order in which they were told.
        order = np.lexsort((self._values, hash_rows(self._told)))
        pending = self._pending.iloc[np.unique(hash_rows(self._pending), return_index=True)[1]]
        candidates, started = self._get_candidates(count), pd.concat([self._told.iloc[order], pending])
        started_hashes = pd.Index(hash_rows(started))
        is_extra = ~started_hashes.isin(candidates.hashes) & ~started_hashes.duplicated()
        hashes = candidates.hashes.append(started_hashes[is_extra])
        available = ~hashes.isin(started_hashes)
        if not (count := min(count, int(available.sum()))):
            return candidates.rows.iloc[:0]
        if self._cached_search is None or not self._cached_search[0].equals(hashes):
            table = pd.concat([candidates.normalised, started[is_extra]], ignore_index=True)
            self._cached_search = hashes, BayesianSearch(table, self._knowledge, self._related, self._seed)
        told_indices, pending_indices = np.split(hashes.get_indexer(started_hashes), [len(self._told)])
        indices = self._cached_search[1].choose(
            told_indices, self._values[order], pending_indices, available, count, self.goal == "maximise"
        )
        rows = candidates.rows.iloc[indices]
        if self._sampler:
            start = sum(map(len, self._asked_batches))
            rows = rows.set_axis(pd.RangeIndex(start, start + len(rows)))
        self.reserve(rows)
        return rows.copy()

    def reserve(self, rows: RowsLike) -> None:
        """Mark `rows` as asked for, such as those that are being measured elsewhere."""
        if len(table := _parse_rows(rows)):
            self._pending = pd.concat([self._pending, self._schema.normalise(table, "reserve")], ignore_index=True)
            self._asked_batches.append(self._select_variables(table))

    def tell(self, rows: RowsLike, values: ArrayLike | None) -> None:
        """Record one run of each row. A value of NaN, None or infinity is a failed run.

        Rows are identified by their variables, so they may come in any order, more than once, and without having been
        asked for or being candidates. One row may be a Series or a dict. A Series of values is aligned by its index.
        """
        table = _parse_rows(rows)
        measurements = _parse_values(values, table.index)
        if not len(table):
            return
        normalised = self._schema.normalise(table, "tell")
        self._told_batches.append(self._select_variables(table))
        self._told = pd.concat([self._told, normalised], ignore_index=True)
        self._values = np.append(self._values, measurements)
        self._pending = self._pending[~np.isin(hash_rows(self._pending), hash_rows(normalised))]

    @property
    def best(self) -> pd.Series | None:
        if (medians := self._rank_configurations()).empty:
            return None
        [index] = self._candidates.hashes.get_indexer(hash_rows(self._told.iloc[medians.index[:1]]))
        if self._sampler or index < 0:
            return pd.concat(self._told_batches).astype(object).iloc[medians.index[0]]
        return self._candidates.rows.iloc[[index]].astype(object).iloc[0]

    @property
    def best_value(self) -> float | None:
        return next(iter(self._rank_configurations().tolist()), None)

    @property
    def history(self) -> pd.DataFrame:
        rows, name = pd.concat(self._told_batches or [self._candidates.rows.iloc[:0]]), "value"
        while name in rows:
            name = f"told_{name}"
        return rows.assign(**{name: self._values.copy()})

    @property
    def pending(self) -> pd.DataFrame:
        asked = pd.concat(self._asked_batches or [self._candidates.rows.iloc[:0]])
        return asked[np.isin(hash_rows(self._schema.normalise(asked, "ask")), hash_rows(self._pending))]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached_search": None}

    def _set_schema(self, columns: Mapping[str, pd.Series]) -> None:
        self._schema = Schema.from_columns(columns)
        self._schema.check_names(self._knowledge)

    def _select_variables(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Copy the variables of `rows` unconverted, under the candidates' column names."""
        variables = normalise_column_names(rows, "rows")[list(self._schema.levels)]
        return variables.set_axis(self._candidates.rows.columns, axis=1).copy()

    def _declare_candidates(self, levels: Mapping[Any, Any]) -> pd.DataFrame:
        """List all candidates. If there are too many, set `_sampler` and return a first sample."""
        space = declare_space(levels, self._knowledge)
        self._set_schema({name: space.declared_levels.get(name, pd.Series(dtype=float)) for name in space.names})
        if (rows := space.list_configurations()) is None:
            self._sampler = CandidateSampler(space)
            rows = self._sampler.sample(pd.DataFrame(), 0, np.random.default_rng(self._seed))
        return space.restore_declared_types(rows)

    def _get_candidates(self, count: int) -> Candidates:
        if self._sampler is None:
            return self._candidates
        rng = np.random.default_rng([self._seed, len(self._told) + len(self._pending)])
        sample = self._sampler.sample(self._told.iloc[self._rank_configurations().index], 2 * count, rng)
        rows = self._sampler.space.restore_declared_types(sample) if len(sample) else self._candidates.rows
        return Candidates.from_rows(rows, self._schema, self._knowledge)

    def _rank_configurations(self) -> pd.Series:
        """Return the median of each legal configuration, best first, indexed by the position of its first run."""
        hashes = hash_rows(self._told)
        medians = pd.Series(self._values).groupby(hashes).transform("median")
        mask = medians.notna() & ~pd.Index(hashes).duplicated() & is_legal(self._told, self._knowledge)
        costs = medians[mask] if self.goal == "minimise" else -medians[mask]
        return medians[mask].iloc[np.lexsort((hashes[mask], costs))]


class RandomSearch:
    """Asks for the candidates in a random order."""

    def __init__(self, candidates: pd.DataFrame, goal: str = "minimise", random_state: int | None = None) -> None:
        self._remaining = candidates.iloc[np.random.default_rng(random_state).permutation(len(candidates))]

    def ask(self, count: int = 1) -> pd.DataFrame:
        rows, self._remaining = self._remaining.iloc[:count], self._remaining.iloc[count:]
        return rows

    def tell(self, rows: pd.DataFrame, values: ArrayLike) -> None:
        """Ignore the results."""


@dataclass(frozen=True)
class CandidateSampler:
    """Samples the tuner's candidates from a space that is too large to list."""

    space: ConfigurationSpace

    def sample(self, ranked_rows: pd.DataFrame, min_size: int, rng: np.random.Generator) -> pd.DataFrame:
        """Sample at least `min_size` rows from the whole space if it has them, and neighbours of the top rows."""
        samples = [self._sample_globally(max(min_size, _BATCH_SIZE), rng)]
        if len(parents := ranked_rows.head(_MAX_PARENTS)):
            weights = 1 / np.arange(1, len(parents) + 1) ** 1.5
            choices = rng.choice(len(parents), _NEIGHBOUR_COUNT, p=weights / weights.sum())
            samples.append(_sample_neighbours(self.space, parents, choices, rng))
        return pd.concat(samples, ignore_index=True)

    def _sample_globally(self, size: int, rng: np.random.Generator) -> pd.DataFrame:
        space, counts = self.space, self.space.level_counts
        rows = space.build_configurations(rng.integers(counts, size=(2 * size, len(counts))))
        if rows.empty:
            rows = self._feasible_rows
        for _ in range(_MAX_REJECTION_BATCHES):
            if len(rows) >= size:
                break
            # Tight constraints often hold where most levels are low, or most are high, and near legal rows.
            skewed = rng.random((size, len(counts))) ** np.exp(rng.uniform(-4, 4, (size, 1)))
            batches = [space.build_configurations(np.minimum(skewed * counts, counts - 1).astype(int))]
            if len(rows):
                batches.append(_sample_neighbours(space, rows, rng.integers(len(rows), size=size), rng))
            previous_count, rows = len(rows), pd.concat([rows, *batches], ignore_index=True).drop_duplicates()
            if 0 < previous_count == len(rows):
                break
        return rows.head(size)

    @cached_property
    def _feasible_rows(self) -> pd.DataFrame:
        """Legal rows, found by imposing one condition at a time where rejection sampling finds none."""
        rng, counts, relaxed = np.random.default_rng(0), self.space.level_counts, replace(self.space, constraints=())
        conditions = [term for constraint in self.space.constraints for term in constraint.split_conjunction()]
        rows = relaxed.build_configurations(rng.integers(counts, size=(_BATCH_SIZE, len(counts))))
        for index, condition in enumerate(conditions):
            if 0 < len(rows) < _BATCH_SIZE // 4:
                neighbours = _sample_neighbours(relaxed, rows, rng.integers(len(rows), size=_BATCH_SIZE), rng)
                rows = pd.concat([rows, filter_rows(neighbours, conditions[:index])], ignore_index=True)
            rows = filter_rows(rows, [condition])
        return rows.drop_duplicates().head(_BATCH_SIZE // 4)


def _sample_neighbours(
    space: ConfigurationSpace, parents: pd.DataFrame, parent_indices: np.ndarray, rng: np.random.Generator
) -> pd.DataFrame:
    """Change about one or a few dimensions of each chosen parent, by steps of log-uniform size."""
    shape, dimension_count = (len(parent_indices), 1), max(int((space.level_counts > 1).sum()), 1)
    change_counts = rng.geometric(max(0.2, 1 / np.sqrt(dimension_count + 1)), shape)
    steps = np.exp(rng.uniform(np.log(0.01), np.log(0.5), shape))
    starts = space.get_level_indices(parents)[parent_indices]
    return space.sample_neighbours(starts, change_counts / dimension_count, steps, rng)


def _parse_seed(random_state: object) -> int:
    if random_state is None:
        return int(np.random.default_rng().integers(2**31 - 1))
    if not isinstance(random_state, int | np.integer) or not 0 <= random_state < 2**32:
        raise InputError(f"random_state must be None or an integer from 0 to 2**32 - 1, not {random_state!r}.")
    return int(random_state)


def _parse_rows(rows: object) -> pd.DataFrame:
    if isinstance(rows, pd.DataFrame):
        return rows
    if isinstance(rows, pd.Series):
        return pd.DataFrame([rows]).infer_objects()
    records = [rows] if isinstance(rows, Mapping) else rows
    if isinstance(records, list | tuple) and all(isinstance(record, Mapping | pd.Series) for record in records):
        return pd.DataFrame(list(records))
    raise InputError(f"rows must be a DataFrame, a Series, a dict or a list of dicts, not {rows!r:.60}.")


def _parse_values(values: Any, index: pd.Index) -> np.ndarray:
    """Return one float for each label of `index`, with NaN for a failed run."""
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    array = np.atleast_1d(np.asarray(values, dtype=object))
    if array.shape not in ((len(index),), (len(index), 1)):
        raise InputError(f"tell: values needs one value for each of the {len(index)} rows, not shape {array.shape}.")
    try:
        numbers = np.where(pd.isna(array), np.nan, array).astype(float).ravel()
    except (TypeError, ValueError) as error:
        raise InputError(f"tell: values must be numbers, with NaN for a failed run: {error}.") from error
    if isinstance(values, pd.Series) and len(index) > 1 and not values.index.equals(index):
        by_position = values.index.equals(pd.RangeIndex(len(values)))
        by_label = values.index.is_unique and set(values.index) == set(index)
        if by_position == by_label:
            raise InputError(
                "tell: the index of values does not determine which row each belongs to. "
                "Give values the index of rows, or pass a list in the order of rows."
            )
        numbers = numbers[values.index.get_indexer(index)] if by_label else numbers
    return np.where(np.isfinite(numbers), numbers, np.nan)
