"""Optuna's samplers, with their defaults, as tuners over a table of candidates."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
lazy import optuna

from confssl.config.dataset import Knowledge
from confssl.core.column_relations import find_tied_switches

_MAX_LEVELS_PER_SWITCH = 2


def encode_parameters(candidates: pd.DataFrame, knowledge: Knowledge) -> tuple[np.ndarray, np.ndarray]:
    """Return each candidate's level index for each Optuna parameter, and a mask of the ordered parameters.

    Numbers become their ranks. Text, switches and one-hot groups become categories. Constant columns are dropped.
    """
    varying = candidates.loc[:, candidates.nunique(dropna=False) > 1]
    groups = [[name for name in group if name in varying] for group in knowledge.one_hot]
    declared = {name for group in groups for name in group}
    numbers = {
        name: column.to_numpy(dtype=float, na_value=np.nan)
        for name, column in varying.items()
        if pd.api.types.is_numeric_dtype(column) and name not in declared
    }
    # Loosely tied switches stay separate: one category of many levels would hide their structure from the sampler.
    groups += [
        group
        for group in find_tied_switches(numbers)
        if len(varying[group].drop_duplicates()) <= _MAX_LEVELS_PER_SWITCH * len(group)
    ]
    grouped = {name for group in groups for name in group}
    groups = [*filter(None, groups), *([name] for name in varying if name not in grouped)]
    levels = np.column_stack([varying.groupby(group, dropna=False).ngroup() for group in groups])
    numeric = {name for name in numbers if knowledge.get_variable(name).shape != "category"}
    is_ranked = [len(group) == 1 and group[0] in numeric for group in groups]
    return levels, np.array(is_ranked) & (levels.max(axis=0) > 1)


class OptunaTuner:
    """Measures the unmeasured candidate nearest to each proposal, and tells the sampler of that candidate.

    Parameters
    ----------
    candidates : DataFrame
        One configuration in each row.
    goal : {"minimise", "maximise"}, default="minimise"
    knowledge : Knowledge, default=None
        Its categories and one-hot groups are used.
    random_state : int, default=None
    log : bool, default=True
        Whether the sampler is told the logarithms of the values, for as long as all are positive.
    options : dict, default=None
        Additional arguments of the sampler.
    """

    sampler: ClassVar[str]
    """The name of its class in `optuna.samplers`."""
    required_packages: ClassVar[tuple[str, ...]] = ("optuna",)

    def __init__(
        self,
        candidates: pd.DataFrame,
        goal: str = "minimise",
        knowledge: Knowledge | None = None,
        random_state: int | None = None,
        log: bool = True,
        options: dict[str, Any] | None = None,
    ) -> None:
        self._candidates, self._goal, self._log = candidates, goal, log
        self._options = {"seed": random_state, **(options or {})}
        self._levels, self._ordered = encode_parameters(candidates, knowledge or Knowledge())
        self._max_levels = self._levels.max(axis=0)
        self._distributions = {
            f"x{index}": optuna.distributions.IntDistribution(0, max_level)
            if ordered
            else optuna.distributions.CategoricalDistribution(range(max_level + 1))
            for index, (max_level, ordered) in enumerate(zip(self._max_levels.tolist(), self._ordered, strict=True))
        }
        self._asked = np.zeros(len(candidates), dtype=bool)
        self._told: list[tuple[int, float]] = []
        self._study = self._create_study()

    def ask(self, count: int = 1) -> pd.DataFrame:
        trials = [self._study.ask(self._distributions) for _ in range(count)]
        positions = [self._reserve_nearest([trial.params[name] for name in self._distributions]) for trial in trials]
        for trial in trials:
            # The nearest candidate is measured in place of the proposal. Samplers ignore failed trials.
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return self._candidates.iloc[positions]

    def tell(self, rows: pd.DataFrame, values: Any) -> None:
        positions = self._candidates.index.get_indexer(rows.index)
        results = [(int(p), float(value)) for p, value in zip(positions, values, strict=True) if not np.isnan(value)]
        self._told += results
        if self._log and any(value <= 0 for _, value in results):
            self._log, self._study, results = False, self._create_study(), self._told
        for position, value in results:
            params = dict(zip(self._distributions, self._levels[position].tolist(), strict=True))
            value = float(np.log(value)) if self._log else value
            self._study.add_trial(optuna.create_trial(params=params, distributions=self._distributions, value=value))

    def _create_study(self) -> Any:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = getattr(optuna.samplers, self.sampler)(**self._options)
        return optuna.create_study(sampler=sampler, direction="maximize" if self._goal == "maximise" else "minimize")

    def _reserve_nearest(self, proposal: list[int]) -> int:
        differences = self._levels - proposal
        distances = np.where(self._ordered, np.square(differences / self._max_levels), differences != 0).sum(axis=1)
        position = int(np.where(self._asked, np.inf, distances).argmin())
        self._asked[position] = True
        return position


class OptunaTpe(OptunaTuner):
    """The tree-structured Parzen estimator, which is Optuna's default."""

    sampler = "TPESampler"


class OptunaGp(OptunaTuner):
    """Optuna's Gaussian process."""

    sampler = "GPSampler"
    required_packages = ("optuna", "torch")
