"""The search for the best configuration, on the simulated gateway."""

import numpy as np

import confssl
import confssl.models.optimization.strategy  # Loads the model once, before asv forks for each benchmark.
from confssl.data.simulated_gateway import simulate_gateway
from confssl.studies.tune.tasks import TabularBenchmark, score_search

from .common import TimedBenchmark

_CANDIDATE_COUNT, _BUDGET, _SEARCH_COUNT = 1000, 20, 5


class Tuning(TimedBenchmark):
    def setup(self) -> None:
        candidates = simulate_gateway(_CANDIDATE_COUNT)
        values = candidates.pop("p").to_numpy()
        self.benchmark = TabularBenchmark(candidates, values, maximise=True)

    def _compute_regrets(self, seed: int) -> list[float]:
        counts = range(1, _BUDGET + 1)
        outcomes = score_search(
            lambda rows: confssl.Tuner(rows, "maximise", seed), seed, _BUDGET, counts, self.benchmark
        )
        return [outcome.values["regret"] for outcome in outcomes]

    def time_search(self) -> None:
        self._compute_regrets(0)

    def track_regret(self) -> float:
        """The mean over the second half of each search, which stays clear of 0, where any change is a large ratio."""
        return float(np.mean([self._compute_regrets(seed)[_BUDGET // 2 :] for seed in range(_SEARCH_COUNT)]))

    track_regret.unit = "regret"
