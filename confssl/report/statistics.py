"""Confidence intervals and significance tests: over paired repeats, and across data sets after Demšar (2006)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import exp, inf, nan, sqrt
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit  # Student's t. scipy.stats is slow to import, and only leaderboards need it.
lazy from scipy import stats

from confssl.report.elements import Interval
from confssl.report.formatting import SIGNIFICANCE_LEVEL

FAILED = inf
"""The error of a model that failed in any repeat, so that a failure never improves a rank."""
MIN_DATASETS = 6
"""The minimum for a test or an interval across data sets. With five, winning on all of them has p = 0.06."""
_MAX_EXACT_DATASETS = 50


@dataclass(frozen=True)
class Estimate:
    """A mean, its 95% interval, and the p-value against zero. Values that the sample cannot give are NaN."""

    mean: float
    low: float
    high: float
    p: float
    repeats: int

    @property
    def interval(self) -> Interval:
        return Interval(self.low, self.high)

    def clip(self, minimum: float, maximum: float) -> Self:
        """Restrict the interval to the possible values, which does not reduce its coverage."""
        low, high = np.clip([self.low, self.high], minimum, maximum).tolist()
        return replace(self, low=low, high=high)


@dataclass(frozen=True)
class Comparison:
    """A paired test over repeats. `gain` is positive if the model is better than the rival."""

    model: str
    rival: str
    gain: Estimate
    adjusted_p: float

    @property
    def is_significant(self) -> bool:
        return bool(self.adjusted_p < SIGNIFICANCE_LEVEL)

    @property
    def is_significant_gain(self) -> bool:
        return self.is_significant and self.gain.mean > 0


def estimate_mean(values: Sequence[float] | np.ndarray, overlap: float = 0.0) -> Estimate:
    """Apply Student's t-test or, given the ratio of test to training rows as `overlap`, Nadeau and Bengio's."""
    sample = np.asarray(values, dtype=float)
    count, mean = len(sample), float(sample.mean())
    if count < 2:
        return Estimate(mean, nan, nan, nan, count)
    if np.ptp(sample) <= 1e-12:
        # Accuracy is discrete, so equal gains can occur by chance. Only the sign test applies.
        bound, p = (0.0, 1.0) if abs(mean) <= 1e-12 else (nan, 2.0 ** (1 - count))
        return Estimate(mean, bound, bound, p, count)
    standard_error = np.sqrt(sample.var(ddof=1) * (1 / count + overlap))
    margin = stdtrit(count - 1, 1 - SIGNIFICANCE_LEVEL / 2) * standard_error
    return Estimate(mean, mean - margin, mean + margin, float(2 * stdtr(count - 1, -abs(mean) / standard_error)), count)


def compute_stratified_margin(variances: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the half-width of the 95% interval of a mean of independent sample means, which lie along axis 0.

    The degrees of freedom are Welch and Satterthwaite's. The result is NaN if no sample has any variance.
    """
    terms = variances / counts
    total = terms.sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        degrees_of_freedom = total**2 / (terms**2 / (counts - 1)).sum(axis=0)
    quantile = stdtrit(degrees_of_freedom, 1 - SIGNIFICANCE_LEVEL / 2)
    return np.where(total <= 1e-24, nan, quantile * np.sqrt(total) / len(terms))


def compute_jackknife_log_ratios(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    """Return pseudo-values whose mean is the log of the ratio of the means, and whose variance is the jackknife's."""
    pairs, count = np.array([numerators, denominators], dtype=float), len(numerators)
    totals = pairs.sum(axis=1, keepdims=True)
    logs = np.log(np.hstack([totals, np.maximum(totals - pairs, 0)]) + 1e-12)
    full_sample, leave_one_out = np.split(logs[0] - logs[1], [1])
    return full_sample + (count - 1) * (leave_one_out.mean() - leave_one_out)


def adjust_p_values(p_values: Sequence[float]) -> np.ndarray:
    """Apply Holm's method. A NaN does not count as a test, and stays NaN."""
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    adjusted = np.full(len(p), nan)
    adjusted[order] = np.minimum(np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted


def compare_over_repeats(
    gains: Mapping[tuple[str, str], np.ndarray], overlap: float, max_gain: float = inf
) -> list[Comparison]:
    """Test each (model, rival) pair on the repeats that both finished, and adjust for the number of pairs."""
    finite_gains = {pair: values[np.isfinite(values)] for pair, values in gains.items()}
    estimates = {
        pair: estimate_mean(values, overlap).clip(-max_gain, max_gain)
        for pair, values in finite_gains.items()
        if len(values)
    }
    adjusted = adjust_p_values([gain.p for gain in estimates.values()])
    return [Comparison(*pair, gain, float(p)) for (pair, gain), p in zip(estimates.items(), adjusted, strict=True)]


@dataclass(frozen=True)
class RankTest:
    """A test of `mean_ranks`, which are sorted best first. With too few data sets, its numbers are NaN."""

    mean_ranks: pd.Series
    name: str
    p: float
    critical_difference: float

    def list_worse_models(self, model: str) -> list[str]:
        """Return the models whose mean rank is significantly worse than that of `model`."""
        is_worse = self.mean_ranks - self.mean_ranks[model] > self.critical_difference
        return list(self.mean_ranks.index[is_worse & (self.p < SIGNIFICANCE_LEVEL)])

    def find_cliques(self) -> list[tuple[int, int]]:
        """Return the first and last index of each maximal group of models that do not differ significantly."""
        first_by_last: dict[int, int] = {}
        for first, model in enumerate(self.mean_ranks.index):
            first_by_last.setdefault(len(self.mean_ranks) - 1 - len(self.list_worse_models(model)), first)
        return [(first, last) for last, first in first_by_last.items() if first < last]


def run_rank_test(ranks: np.ndarray, mean_ranks: pd.Series) -> RankTest:
    """Apply Friedman's test (the sign test for two models) and Nemenyi's to `ranks`, of shape (data sets, models)."""
    dataset_count, model_count = ranks.shape
    name = "Friedman's test" if model_count > 2 else "the sign test"
    if dataset_count < MIN_DATASETS or model_count < 2:
        return RankTest(mean_ranks, name, nan, nan)
    if np.ptp(ranks) == 0:
        p = 1.0
    elif model_count == 2:
        p = stats.binomtest(int((ranks[:, 0] == 1).sum()), int((ranks[:, 0] != 1.5).sum())).pvalue
    else:
        p = stats.friedmanchisquare(*ranks.T).pvalue
    scale = sqrt(model_count * (model_count + 1) / (12 * dataset_count))
    quantile = stats.studentized_range.ppf(1 - SIGNIFICANCE_LEVEL, model_count, inf)
    return RankTest(mean_ranks, name, float(p), float(quantile) * scale)


@dataclass(frozen=True)
class PairTest:
    """Wilcoxon's signed-rank test of a model against a rival, across data sets."""

    model: str
    rival: str
    wins: int
    ties: int
    losses: int
    ratio: float
    """The geometric mean of the model's error over the rival's. NaN if either failed, or only one had no error."""
    signed_rank_sum: float
    """Positive if the model is better."""
    p: float
    adjusted_p: float

    @property
    def winner(self) -> str | None:
        """The significantly better of the two."""
        if self.adjusted_p < SIGNIFICANCE_LEVEL:
            return self.model if self.signed_rank_sum > 0 else self.rival
        return None


def compare_across_datasets(errors: Mapping[tuple[str, str], np.ndarray], floor: float = 0.0) -> list[PairTest]:
    """Test each (model, rival) pair, given errors of shape (data sets, 2), and adjust for the number of pairs."""
    gains_by_pair = {pair: _compute_relative_gains(*pair_errors.T) for pair, pair_errors in errors.items()}
    p_values = [_compute_signed_rank_p(gains) for gains in gains_by_pair.values()]
    tests = []
    for (pair, gains), p, adjusted_p in zip(gains_by_pair.items(), p_values, adjust_p_values(p_values), strict=True):
        wins, losses, untied = int((gains > 0).sum()), int((gains < 0).sum()), gains[gains != 0]
        rank_sum = float(np.sign(untied) @ stats.rankdata(np.abs(untied)))
        ratio = _compute_mean_ratio(np.maximum(errors[pair], floor) if floor else errors[pair])
        tests.append(PairTest(*pair, wins, len(gains) - len(untied), losses, ratio, rank_sum, p, float(adjusted_p)))
    return tests


def _compute_relative_gains(errors: np.ndarray, rival_errors: np.ndarray) -> np.ndarray:
    """Return gains with the signs and order of the log ratios, but finite for a zero error or a failure."""
    with np.errstate(invalid="ignore"):
        relative = np.round((rival_errors - errors) / (np.abs(rival_errors) + np.abs(errors)), 12)
    return np.select([errors == rival_errors, errors == FAILED, rival_errors == FAILED], [0, -2, 2], relative)


def _compute_signed_rank_p(gains: np.ndarray) -> float:
    if len(gains) < MIN_DATASETS:
        return nan
    untied = gains[gains != 0]
    if len(untied) > _MAX_EXACT_DATASETS:
        return float(stats.wilcoxon(untied).pvalue)
    # With tied ranks, SciPy enumerates all 2^n signs or uses the normal approximation, which overstates a few wins.
    # The exact null distribution is a convolution over the doubled ranks, which are integers.
    doubled_ranks = (2 * stats.rankdata(np.abs(untied))).astype(int)
    probabilities = np.eye(1, doubled_ranks.sum() + 1)[0]
    for rank in doubled_ranks:
        probabilities = (probabilities + np.roll(probabilities, rank)) / 2
    statistic = min(doubled_ranks[untied > 0].sum(), doubled_ranks[untied < 0].sum())
    return min(2 * float(probabilities[: statistic + 1].sum()), 1.0)


def _compute_mean_ratio(errors: np.ndarray) -> float:
    unequal = errors[errors[:, 0] != errors[:, 1]]
    if (errors == FAILED).any() or (unequal <= 0).any():
        return nan
    return exp(np.log(unequal[:, 0] / unequal[:, 1]).sum() / len(errors))
