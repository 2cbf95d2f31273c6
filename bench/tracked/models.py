"""CHI, the pool and each model of the ssl study, on the simulated gateway."""

import numpy as np

import confssl
import confssl.studies.ssl.tasks  # Loads the models once, before asv forks for each benchmark.

from .common import TimedBenchmark, simulate_gateway_split

_LABELLED_COUNT, _POOL_SIZE = 40, 500
_SEMI_SUPERVISED = ["SelfTraining", "CoTraining", "Bagging", "AdaBoost"]
_NOMINAL_COVERAGE = 0.9


class Pool(TimedBenchmark):
    params = (["guided", "graph"],)
    param_names = ("labeller",)

    def setup(self, labeller: str) -> None:
        self.training, _ = simulate_gateway_split(_LABELLED_COUNT)

    def time_fit(self, labeller: str) -> None:
        confssl.PseudoLabeller(labeller=labeller, pool_size=_POOL_SIZE).fit(*self.training)


class Models(TimedBenchmark):
    """The semi-supervised ones get a precomputed pool, as they do in a run. To asv, lower is always better."""

    params = (["HealthIndex", "GuidedRegressor", "Baseline", *_SEMI_SUPERVISED],)
    param_names = ("model",)

    def setup_cache(self) -> object:
        return confssl.PseudoLabeller(pool_size=_POOL_SIZE).fit(*simulate_gateway_split(_LABELLED_COUNT)[0]).pool_

    def setup(self, pool: object, model: str) -> None:
        self.training, self.test = simulate_gateway_split(_LABELLED_COUNT)
        self.model, self.shared = getattr(confssl, model), {"pool": pool} if model in _SEMI_SUPERVISED else {}

    def time_fit(self, _: object, model: str) -> None:
        """CHI is fitted ten times, as one fit is too brief to time steadily."""
        for _ in range(10 if model == "HealthIndex" else 1):
            self.model(classes=4).fit(*self.training, **self.shared)

    def track_error_rate(self, *_: object) -> float:
        return 1 - self.model(classes=4).fit(*self.training, **self.shared).score(*self.test)

    def track_relative_error(self, *_: object) -> float:
        X, y = self.test
        return float(np.mean(np.abs(self.model().fit(*self.training, **self.shared).predict(X) / y - 1)))

    track_error_rate.unit = track_relative_error.unit = "share"


class Intervals:
    unit = "share"

    def track_coverage_error(self) -> float:
        """How far coverage is from nominal. A mean over sizes stays clear of 0, where any change is a large ratio."""
        distances = []
        for labelled in (20, 30, 50, 80):
            training, (X, y) = simulate_gateway_split(labelled)
            bounds = confssl.GuidedRegressor().fit(*training).predict_interval(X, _NOMINAL_COVERAGE)
            distances.append(
                abs(y.between(bounds["low"].to_numpy(), bounds["high"].to_numpy()).mean() - _NOMINAL_COVERAGE)
            )
        return float(np.mean(distances))
