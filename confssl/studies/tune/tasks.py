"""The steps of the tune study. This is the only module that reads the values which a tuner has not yet asked for."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, Self

import numpy as np
import pandas as pd

from confssl.config.dataset import Knowledge
from confssl.core.cells import Outcome
from confssl.core.errors import InputError, InsufficientDataError
from confssl.core.steps import time_call
from confssl.data.io.cells import normalize_name
from confssl.data.sources import make_notes
from confssl.data.tables.measurements import Measurements
from confssl.models.optimization.candidates import Schema, is_legal
from confssl.studies.tune.config import REGRET

type RelatedTables = list[tuple[pd.DataFrame, np.ndarray]]


@dataclass(frozen=True)
class TabularBenchmark:
    """A table that replaces the real system: each legal configuration once, with the median of its measurements."""

    candidates: pd.DataFrame
    values: np.ndarray
    maximise: bool
    measurement_count: int = 0

    @classmethod
    def from_measurements(cls, name: str, knowledge: Knowledge, maximise: bool, measurements: Measurements) -> Self:
        """Aggregate a data set. The candidates are sorted, so that the order of the file cannot leak the values."""
        rows = measurements.configurations
        normalised = Schema.from_columns({str(key): column for key, column in rows.items()}).normalise(rows, name)
        legal = is_legal(normalised, knowledge)
        ids = normalised[legal].groupby(list(normalised), dropna=False).ngroup().to_numpy()
        values = pd.Series(measurements.target[legal]).groupby(ids).median().to_numpy()
        if len(np.unique(values)) < 2:
            raise InsufficientDataError(
                f"{name}: no two legal configurations differ in value, so there is nothing to find."
            )
        candidates = rows[legal].iloc[np.unique(ids, return_index=True)[1]].reset_index(drop=True)
        return cls(candidates, values, maximise, len(ids))

    @property
    def is_log_scale(self) -> bool:
        return bool(self.values.min() > 0)

    def shuffle(self, seed: int) -> Self:
        """Return a copy whose candidates are renumbered in a random order."""
        # Tuners get the same seed, so this uses an independent stream.
        order = np.random.default_rng(seed).spawn(1)[0].permutation(len(self.values))
        return replace(self, candidates=self.candidates.iloc[order].reset_index(drop=True), values=self.values[order])

    def compute_regrets(self) -> np.ndarray:
        """Return each candidate's distance from the best value, divided by the median distance.

        The scale is logarithmic if all values are positive. A median of 0 is replaced by that of the nonzero distances.

        >>> TabularBenchmark(pd.DataFrame(), np.array([8.0, 2.0, 1.0]), maximise=False).compute_regrets().round(9)
        array([3., 1., 0.])
        """
        scaled = np.log(self.values) if self.is_log_scale else self.values
        distances = scaled.max() - scaled if self.maximise else scaled - scaled.min()
        return distances / (np.median(distances) or np.median(distances[distances > 0]))


def prepare_related_tables(withheld_columns: Sequence[str], *tables: Measurements) -> RelatedTables:
    """Drop `withheld_columns` and sort the rows, as a related table may come from the file that is being searched."""
    related, withheld = [], set(map(normalize_name, withheld_columns))
    for table in tables:
        rows = table.configurations[[name for name in table.configurations if normalize_name(name) not in withheld]]
        order = np.lexsort([table.target, rows.groupby(list(rows), dropna=False).ngroup()])
        related.append((rows.iloc[order].reset_index(drop=True), table.target[order]))
    return related


def run_search(tuner: Any, benchmark: TabularBenchmark) -> Iterator[int]:
    """Ask for one candidate at a time, tell the tuner its value, and yield its position, until none is left."""
    asked: set[int] = set()
    arguments = [1] if signature(tuner.ask).parameters else []
    try:
        while len(asked) < len(benchmark.values):
            position = _locate_candidate(tuner.ask(*arguments), benchmark.candidates)
            if position in asked:
                raise ValueError(f"ask returned a row twice, at position {position}. Return each row at most once.")
            asked.add(position)
            # These are copies, as a view would expose the whole array.
            tuner.tell(benchmark.candidates.iloc[[position]].copy(), np.array([benchmark.values[position]]))
            yield position
    except InputError as error:
        raise ValueError(str(error)) from error  # An InputError would abort the run, not only this tuner's cells.


def score_search(
    factory: Callable[..., Any],
    seed: int,
    budget: int,
    counts: Sequence[int],
    benchmark: TabularBenchmark,
    related: RelatedTables | None = None,
) -> list[Outcome]:
    """Return the outcome after each of `counts` measurements. It stays constant once every candidate is measured."""
    benchmark, options = benchmark.shuffle(seed), {} if related is None else {"related": deepcopy(related)}
    tuner = time_call(factory, benchmark.candidates.copy(), **options)
    search = run_search(tuner.value, benchmark)
    trials = [time_call(next, search) for _ in range(min(budget, len(benchmark.values)))]
    positions, seconds = [trial.value for trial in trials], tuner.seconds + np.cumsum([t.seconds for t in trials])
    regrets, values, outcomes = benchmark.compute_regrets(), benchmark.values[positions], []
    for count in (min(count, len(trials)) for count in counts):
        measured = regrets[positions[:count]]
        columns = {"regret": REGRET.score(regrets, measured), "best_value": float(values[measured.argmin()])}
        outcomes.append(Outcome({**columns, "train_rows": count}, float(seconds[count - 1]), 0.0))
    return outcomes


def describe_benchmark(table: Measurements, benchmark: TabularBenchmark) -> list[Outcome]:
    regrets, used_count = benchmark.compute_regrets(), benchmark.measurement_count
    notes = [note for note in table.notes if note["action"] != "used"]
    notes += make_notes("dropped", len(table.unlabelled), "no target")
    notes += make_notes("dropped", len(table.target) - used_count, "outside the declared constraints, ranges or levels")
    notes += make_notes("used", used_count, f"measurements, of {len(regrets):,} configurations with one median each")
    detail = {
        "notes": notes,
        "features": list(benchmark.candidates),
        "configurations": len(regrets),
        "best": benchmark.values[regrets.argmin()],
        "median": np.median(benchmark.values),
        "on_log_scale": benchmark.is_log_scale,
        "median_is_best": bool(np.median(regrets) == 0),
    }
    return [Outcome(detail=detail)]


def _locate_candidate(rows: object, candidates: pd.DataFrame) -> int:
    """Validate what `ask` returned, and return its position in `candidates`."""
    if not isinstance(rows, pd.DataFrame):
        raise ValueError(f"ask returned {type(rows).__name__}. Return rows of the candidates, as a DataFrame.")
    if len(rows) != 1:
        raise ValueError(f"ask returned {len(rows)} rows for count=1. Return exactly count rows.")
    position = int(candidates.index.get_indexer(rows.index)[0])
    actual, expected = rows.iloc[0].reindex(candidates.columns), candidates.iloc[position]
    if position < 0 or not ((actual == expected) | (actual.isna() & expected.isna())).all():
        raise ValueError(f"ask returned row {rows.index[0]}, which is not among the candidates. Return one unchanged.")
    return position
