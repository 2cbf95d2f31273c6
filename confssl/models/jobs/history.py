"""Gradient boosting on the history features: a point prediction, and a quantile from which a request is advised.

The models learn log ratios to a base value. The logarithm preserves quantiles, and gives short and long jobs equal
influence.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd

from confssl.models.ensemble.nodes import BoostedTrees

ADVISOR_MEMBERS = ("ratio_to_guess", "ratio_to_request", "fraction_of_request")
_ROUNDS = 100
_PARAMETERS: dict[str, Any] = {
    "num_iterations": _ROUNDS,
    "min_data_in_leaf": 50,
    "feature_fraction": 0.5,
    "max_bin": 63,
}
_MAX_ERROR_RATIO = 0.9
"""A visible request is corrected only if that reduces the validation error to this fraction."""


@dataclass(frozen=True)
class HistoryRegressor:
    """Corrects the feature `guess` towards the conditional median, which minimises the absolute error."""

    trees: BoostedTrees
    rounds: int
    is_capped: bool
    """Whether the training jobs stay within their request."""
    is_integer: bool

    @classmethod
    def fit(cls, x: pd.DataFrame, y: np.ndarray, seed: int, validation: tuple[pd.DataFrame, np.ndarray] | None) -> Self:
        """Fit the correction. With `validation`, use fewer rounds, or none, if that has a lower error there."""
        trees = BoostedTrees.fit(x, _to_log_ratio(y, x["guess"].to_numpy()), objective="l1", seed=seed, **_PARAMETERS)
        requests = x["request"].to_numpy()
        is_capped = np.sum(y > 1.1 * requests) < 0.01 * np.sum(requests > 0)
        model = cls(trees, _ROUNDS, bool(is_capped), bool((y == y.round()).all()))
        return model._select_rounds(*validation) if validation else model

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        """Predict the target from history features."""
        values = _from_log_ratio(self.trees.predict(x, self.rounds) if self.rounds else 0.0, x["guess"].to_numpy())
        values = np.fmin(values, x["request"].to_numpy()) if self.is_capped else values
        return values.round() if self.is_integer else values

    def _select_rounds(self, x: pd.DataFrame, y: np.ndarray) -> Self:
        candidates = [replace(self, rounds=rounds) for rounds in (0, _ROUNDS // 5, _ROUNDS)]
        errors = np.array([np.abs(candidate.predict(x) - y).mean() for candidate in candidates])
        errors[0] *= _MAX_ERROR_RATIO if (x["request"].to_numpy() > 0).any() else 1
        return candidates[int(errors.argmin())]


@dataclass(frozen=True)
class Advisor:
    """Estimates a quantile as the median of three models, which fail on different jobs."""

    quantile: float
    ratio_to_guess: BoostedTrees
    ratio_to_request: BoostedTrees
    fraction_of_request: BoostedTrees
    default_request: float
    """Replaces a missing request."""
    max_excess: float
    """How far the estimate may exceed the request, as schedulers end jobs slightly late."""
    cold_start_minimum: float = 0.0
    """The minimum for a job with neither a request nor a history, if the training jobs have requests."""

    @classmethod
    def fit(
        cls, x: pd.DataFrame, y: np.ndarray, quantile: float, seed: int, map_function: Callable[..., Any] = map
    ) -> Self:
        """Fit the three members, through `map_function`, which may run them in parallel."""
        members = map_function(partial(cls.fit_member, x, y, quantile, seed), ADVISOR_MEMBERS)
        return cls.from_members(x, y, quantile, *members)

    @staticmethod
    def fit_member(x: pd.DataFrame, y: np.ndarray, quantile: float, seed: int, name: str) -> BoostedTrees:
        """Fit one of `ADVISOR_MEMBERS`."""
        requests = np.where(np.isnan(x["request"].to_numpy()), _compute_default_request(y), x["request"].to_numpy())
        # Jobs that are submitted in a burst are near duplicates, so they get less weight.
        weights = np.clip(np.nan_to_num(x["pace_identical"].to_numpy(), nan=3600) / 3600, 0.05, 1)
        if name == "fraction_of_request":
            denominators = np.where(requests > 0, requests, 1)  # A job may request 0 GPUs.
            labels, weights = y / denominators, weights * denominators / denominators.mean()
        else:
            labels = _to_log_ratio(y, x["guess"].to_numpy() if name == "ratio_to_guess" else requests)
        return BoostedTrees.fit(x, labels, weights, objective="quantile", alpha=quantile, seed=seed, **_PARAMETERS)

    @classmethod
    def from_members(cls, x: pd.DataFrame, y: np.ndarray, quantile: float, *members: BoostedTrees) -> Self:
        """Assemble the `members` that were fitted to `x` and `y`, in the order of `ADVISOR_MEMBERS`."""
        has_request = ~np.isnan(requests := x["request"].to_numpy())
        excess = np.maximum(y - requests, 0)[has_request]
        return cls(
            quantile,
            **dict(zip(ADVISOR_MEMBERS, members, strict=True)),
            default_request=_compute_default_request(y),
            max_excess=float(np.quantile(excess, 1 - 0.4 * (1 - quantile))) if has_request.any() else 0.0,
            cold_start_minimum=float(np.quantile(y, quantile)) if has_request.any() else 0.0,
        )

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        """Estimate the quantile from history features."""
        limits, floors = x["request"].to_numpy().astype(float), x["floor"].to_numpy()
        requests = np.nan_to_num(limits, nan=self.default_request)
        member_predictions = [
            _from_log_ratio(self.ratio_to_guess.predict(x), x["guess"].to_numpy()),
            _from_log_ratio(self.ratio_to_request.predict(x), requests),
            requests * self.fraction_of_request.predict(x),
        ]
        estimates = np.maximum(np.median(member_predictions, axis=0), 1)
        estimates = np.maximum(estimates, self.cold_start_minimum * (np.isnan(limits) & np.isnan(floors)))
        # `floor` is the maximum of 16 jobs, so it bounds only quantiles that are about as high.
        estimates = np.fmax(estimates, floors) if self.quantile >= 0.9 else estimates
        return np.ceil(np.fmin(estimates, limits + self.max_excess))


def _to_log_ratio(values: np.ndarray, base: np.ndarray) -> np.ndarray:
    return np.log1p(values) - np.log1p(base.astype(float))


def _from_log_ratio(log_ratios: np.ndarray | float, base: np.ndarray) -> np.ndarray:
    return np.maximum(np.expm1(np.log1p(base.astype(float)) + log_ratios), 0)


def _compute_default_request(y: np.ndarray) -> float:
    return float(np.quantile(y, 0.99)) + 1
