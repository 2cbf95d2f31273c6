"""The metrics that score predictions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf, isfinite
from typing import Any

import numpy as np

from confssl.core.cells import Outcome, Predictions, Value


@dataclass(frozen=True)
class Metric:
    """One column of scores.

    >>> worst = Metric("worst", "largest error", lambda truth, predicted: abs(truth - predicted).max())
    >>> worst.score(np.array([1, 2]), np.array([1, 5]))
    3.0
    """

    name: str
    """The name of its result column."""
    title: str
    """Its name in the report."""
    function: Callable[[np.ndarray, np.ndarray], Any]
    """Maps the true and the predicted values to the score, as in scikit-learn."""
    per_row: bool = False
    """Whether `function` instead returns one term per row. The score is then their mean, ignoring NaN."""
    higher_is_better: bool = False
    """False for an error metric."""
    bounds: tuple[float, float] = (0, inf)
    """The range of its scores, to which intervals are clipped."""
    floor: float = 0.0
    """For an error that is often 0: the lower limit of each error in a ratio."""

    def score(self, truth: np.ndarray, predicted: np.ndarray) -> float | None:
        """Return the score, or None where it is undefined."""
        value = self.function(truth, predicted)
        if self.per_row:
            terms = np.asarray(value, dtype=float)
            terms = terms[~np.isnan(terms)]
            value = terms.mean() if len(terms) else np.nan
        return float(value) if isfinite(value) else None


def compute_scores(metrics: Iterable[Metric], truth: np.ndarray, predicted: np.ndarray) -> dict[str, float | None]:
    """Return each metric's score. Predictions must be finite, and have the shape of `truth`."""
    if np.shape(predicted) != np.shape(truth):
        raise ValueError(f"the predictions have the shape {np.shape(predicted)}, and the truth {np.shape(truth)}")
    if not np.isfinite(predicted).all():
        raise ValueError("the model predicted NaN or infinity")
    return {metric.name: metric.score(truth, predicted) for metric in metrics}


def scored(
    metrics: Iterable[Metric], predictions: Predictions, seconds: float, shared_seconds: float = 0.0, **columns: Value
) -> Outcome:
    """Return the outcome of a cell that made these predictions for its test set."""
    values = compute_scores(metrics, predictions.truth, predictions.predicted)
    return Outcome({**values, "test_rows": len(predictions.row), **columns}, seconds, shared_seconds, predictions)


def _compute_absolute_errors(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return np.abs(predicted - truth)


def _compute_relative_errors(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return 100 * np.abs(predicted - truth) / np.where(truth == 0, np.nan, np.abs(truth))


def _compute_rmse(truth: np.ndarray, predicted: np.ndarray) -> float:
    return np.sqrt(np.mean(np.square(predicted - truth)))


# The mean of equal values may be below them by a rounding error.
_TOLERANCE = 1e-9


def _is_within_2x(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return (predicted <= (2 + _TOLERANCE) * truth) & (truth <= 2 * predicted + _TOLERANCE * truth)


def _is_underestimate(truth: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return predicted < truth - _TOLERANCE * np.abs(truth)


ACCURACY = Metric("accuracy", "accuracy", np.equal, per_row=True, higher_is_better=True, bounds=(0, 1))
MAE = Metric("mae", "MAE", _compute_absolute_errors, per_row=True)
MRE = Metric("mre", "mean relative error (%)", _compute_relative_errors, per_row=True)
RMSE = Metric("rmse", "RMSE", _compute_rmse)
WITHIN_2X = Metric("within_2x", "within 2×", _is_within_2x, per_row=True, higher_is_better=True, bounds=(0, 1))
UNDERESTIMATED = Metric("underestimated", "too low", _is_underestimate, per_row=True, bounds=(0, 1))
