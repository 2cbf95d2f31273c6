"""Distinguishes measured outputs and run numbers from settings, by their values.

A setting either takes discrete levels, or was sampled uniformly and independently of the other settings. An output
depends on the settings, and has a roughly normal or log-normal distribution. A column's score is the log posterior odds
of these two models.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import gammaln, ndtri

from confssl.core.column_relations import find_derived_columns, to_column_arrays

_MAX_ROWS = 300
_MIN_OUTPUT_VALUES, _MAX_DISCRETE_VALUES = 8, 32
_MAX_LEVEL_SCORE, _MAX_CHOSEN_LEVELS = 7.0, 16
_MAX_SCREENED_TERMS, _MAX_SELECTED_TERMS, _MAX_INDICATORS = 40, 10, 12
_SIGNAL_TO_NOISE_RATIOS = np.array([1.5, 5.0, 16.0, 100.0, 1000.0])
# Log odds and prior rates, chosen on the development tables and on simulated designs by bench/peers/outputs.py.
_AMBIGUOUS_LOG_ODDS, _CERTAIN_LOG_ODDS = 0.0, 3.0
_NON_UNIFORM_SETTING_RATE, _UNIFORM_OUTPUT_RATE = 0.2, 0.03
_DIRECTION_SUFFIX = re.compile(r"[^+-][+-]$")
_OUTPUT_NAME = re.compile(
    r"(?i)latenc|throughput|energy|elapsed|run_?time|duration|perf|accuracy|utili[sz]ation|usage|measured|[+-]$"
)


@dataclass(frozen=True)
class Output:
    name: str
    is_certain: bool
    target_correlation: float
    """The absolute rank correlation."""


@dataclass(frozen=True)
class _Dependence:
    log_bayes_factor: float
    """Against independence."""
    r_squared: float = 0.0
    sources: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Candidate:
    responses: np.ndarray
    """The normalised values on the linear scale, on the log scale if they are positive, and as normal scores."""
    normal_log_likelihoods: np.ndarray
    """For each response, relative to the best one."""
    uniform_log_likelihood: float
    """Of a uniform or log-uniform distribution, relative to the best normal one."""
    prior_log_odds: float
    level_score: float
    is_discrete: bool
    target_correlation: float


def find_outputs(table: pd.DataFrame, target: str, settings: Collection[str] = ()) -> list[Output]:
    """Find the columns that are, or may be, measured like `target`. Columns in `settings` are not tested."""
    table = table.sample(min(len(table), 10 * _MAX_ROWS), random_state=0)
    table = table[~pd.util.hash_pandas_object(table.drop(columns=target), index=False).duplicated().to_numpy()]
    sample = table[:_MAX_ROWS].loc[:, table[:_MAX_ROWS].nunique(dropna=False) > 1].drop(columns=target, errors="ignore")
    target_values, target_index = table[target].to_numpy()[:_MAX_ROWS], table.columns.get_loc(target)
    # Outputs are usually written last, so a column after the target is more likely to be one.
    trailing = set(table.columns[target_index:] if target_index else ())
    outputs, candidates = [], {}
    for name in (name for name in sample.select_dtypes("floating") if name not in settings):
        values = sample[name].to_numpy()
        # Published tables mark each output with the direction in which it improves, as in "Latency-".
        if _DIRECTION_SUFFIX.search(name) and _DIRECTION_SUFFIX.search(target):
            outputs.append(Output(name, True, _compute_rank_correlation(values, target_values)))
        elif len(np.unique(values)) >= _MIN_OUTPUT_VALUES:
            level_score = score_chosen_levels(table[name].to_numpy())
            if level_score < _MAX_LEVEL_SCORE:
                header_log_odds = 2.0 * bool(_OUTPUT_NAME.search(name)) + (name in trailing)
                candidates[name] = _build_candidate(values, target_values, header_log_odds, level_score)
    sample = sample.drop(columns=[output.name for output in outputs])
    if detected := _select_outputs(sample, candidates) if candidates else []:
        # An exact function of the settings is known before a run, so it is not an output.
        columns = to_column_arrays(sample)
        for output, values in [(output, columns.pop(output.name)) for output in detected]:
            if not find_derived_columns(columns | {output.name: values}, [output.name]):
                outputs.append(output)
    return outputs


def _compute_rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return abs(float(_normalise(_compute_ranks(first)) @ _normalise(_compute_ranks(second))))


def _build_candidate(values: np.ndarray, target: np.ndarray, header_log_odds: float, level_score: float) -> _Candidate:
    is_present = ~np.isnan(values)
    count, scaled = int(is_present.sum()), values / np.abs(values[is_present]).max()
    scales = [scaled]
    if scaled[is_present].min() > 0:
        # In units of the geometric mean, the likelihoods on the two scales are comparable.
        logs = np.log(scaled) - np.log(scaled[is_present]).mean()
        scales = [np.exp(np.minimum(logs, 300)), logs]
    present = np.array(scales)[:, is_present]
    # Location and scale are integrated out of each likelihood, under the invariant prior.
    normal = (
        gammaln((count - 1) / 2) - np.log(4 * count) / 2 - (count - 1) / 2 * np.log(np.pi * count * present.var(axis=1))
    )
    uniform = -(count - 1) * np.log(np.ptp(present, axis=1)) - np.log(count * (count - 1))
    imputed = np.where(is_present, scales, present.mean(axis=1)[:, None])
    distinct_count = len(np.unique(scaled[is_present]))
    return _Candidate(
        responses=_normalise(np.column_stack([*imputed, ndtri(_compute_ranks(values))])).T,
        normal_log_likelihoods=np.append(normal - normal.max(), 0),
        uniform_log_likelihood=float(uniform.max() - normal.max()),
        prior_log_odds=header_log_odds - level_score - 4 * (1 - distinct_count / count),
        level_score=level_score,
        is_discrete=distinct_count <= min(_MAX_DISCRETE_VALUES, count / 2),
        target_correlation=_compute_rank_correlation(scaled, target),
    )


def _select_outputs(table: pd.DataFrame, candidates: dict[str, _Candidate]) -> list[Output]:
    """Repeatedly remove the most likely output and rescore the rest, as an output also predicts its own settings."""
    discrete = table.drop(columns=list(candidates))
    sparse, kernel = SparseRegression(table), _KernelRegression(discrete)
    normal_scores = np.array([candidate.responses[-1] for candidate in candidates.values()])
    correlations = dict(zip(candidates, sparse.compute_correlations(normal_scores), strict=True))

    def score_candidate(name: str) -> tuple[float, _Dependence]:
        candidate = candidates[name]
        fits = [
            (log_likelihood + fit.log_bayes_factor, fit)
            for response, log_likelihood in zip(candidate.responses, candidate.normal_log_likelihoods, strict=True)
            for fit in (sparse.fit(response, name, correlations[name])[0], kernel.fit(response))
        ]
        best = max(fits, key=lambda pair: pair[0])[1]
        has_continuous_sources = bool(best.sources) and all(source in candidates for source in best.sources)
        if _is_explained_by_constraint(candidate, best, len(table), has_continuous_sources):
            return -np.inf, best
        output_evidence = np.logaddexp.reduce([evidence for evidence, _ in fits]) - np.log(len(fits) / 2)
        # A non-uniform column that is almost a monotonic function of the target is seldom a setting.
        setting_rate = _NON_UNIFORM_SETTING_RATE * np.clip((1 - candidate.target_correlation**2) / 0.4, 0.01, 1)
        uniform_evidence = min(candidate.uniform_log_likelihood, -np.log(_UNIFORM_OUTPUT_RATE))
        return output_evidence - np.logaddexp(uniform_evidence, np.log(setting_rate)) + candidate.prior_log_odds, best

    def get_priority(name: str) -> tuple[bool, float]:
        candidate = candidates[name]
        is_continuous = not (candidate.level_score > 3 or candidate.is_discrete)
        return is_continuous, scores[name][0] - candidate.uniform_log_likelihood

    scores = {name: score_candidate(name) for name in candidates}
    outputs: list[Output] = []
    while scores and len(outputs) + 1 < table.shape[1]:
        # With more continuous columns, each is more likely a setting, and there are more chances of a false positive.
        penalty = 2 * np.log(len(scores)) + 2 * discrete.columns.empty
        if not (suspects := [name for name in scores if scores[name][0] - penalty > _AMBIGUOUS_LOG_ODDS]):
            break
        log_odds, fit = scores.pop(name := max(suspects, key=get_priority))
        # Of two correlated non-uniform columns, either may be the cause.
        has_uniform_source = any(
            candidates[source].uniform_log_likelihood > -2 for source in fit.sources & set(candidates)
        )
        is_certain = min(log_odds - penalty, fit.log_bayes_factor) > _CERTAIN_LOG_ODDS
        is_certain = is_certain and (has_uniform_source or not discrete.columns.empty)
        outputs.append(Output(name, is_certain, candidates[name].target_correlation))
        sparse.remove_column(name)
        scores |= {other: score_candidate(other) for other, (_, fit) in scores.items() if name in fit.sources}
    return outputs


def _is_explained_by_constraint(
    candidate: _Candidate, fit: _Dependence, row_count: int, has_continuous_sources: bool
) -> bool:
    """Return whether the dependence is as weak as a constraint such as ``threads <= cores`` induces among settings."""
    if candidate.level_score > 3:
        return fit.r_squared < (0.95 if candidate.level_score > 5 or candidate.is_discrete else 0.65)
    max_r_squared = 0.75 if candidate.is_discrete else 0.55 if has_continuous_sources else -np.inf
    return candidate.uniform_log_likelihood > -0.12 * row_count and fit.r_squared < max_r_squared


def find_run_numbers(table: pd.DataFrame, target: str, counters: list[str]) -> list[str]:
    """Find the `counters` with no effect on `target` beyond that of the settings. The others are swept settings."""
    if not counters:
        return []
    table = table.sample(min(len(table), _MAX_ROWS), random_state=0)
    first, *others = (table[name].to_numpy() for name in counters)
    if len(others) > 1 and np.median([_compute_rank_correlation(first, other) for other in others]) < 0.6:
        return []  # Several uncorrelated permutations are a Latin hypercube.
    regression = SparseRegression(table.drop(columns=[target, *counters]))
    return [name for name in counters if not _has_effect(table[name], table[target].to_numpy(), regression)]


def _has_effect(counter: pd.Series, target: np.ndarray, regression: SparseRegression) -> bool:
    ordering = regression.fit(_normalise(_compute_ranks(counter.to_numpy())))[0]
    # The rows may have been numbered in nested loops over the settings, or after sorting by the target.
    is_target_rank = _compute_rank_correlation(counter.to_numpy(), target) > 0.999
    if ordering.log_bayes_factor > _CERTAIN_LOG_ODDS and (ordering.r_squared > 0.97 or is_target_rank):
        return False
    for response in map(_normalise, (target, np.log(target)) if target.min() > 0 else (target,)):
        basis = regression.fit(response)[1]
        residual, terms = (array - basis.T @ (basis @ array) for array in (response, _build_terms(counter)))
        # The counter's effect may have masked those of the settings, so they are selected again without it.
        for extra_basis in (basis, regression.fit(_normalise(_compute_residuals(terms, residual)))[1]):
            design = np.vstack([basis, extra_basis]).T
            before, after = (
                np.square(_compute_residuals(x, response)).sum() for x in (design, np.hstack([design, terms]))
            )
            row_count = len(response) - (np.linalg.matrix_rank(design) if design.size else 0)
            is_substantial = before > 1e-12 and after < 0.75 * before
            if is_substantial and _compute_log_bayes_factor(after / before, 3, row_count) > _CERTAIN_LOG_ODDS:
                return True
    return False


def _compute_residuals(design: np.ndarray, response: np.ndarray) -> np.ndarray:
    return response - design @ np.linalg.lstsq(design, response)[0]


def _normalise(x: np.ndarray) -> np.ndarray:
    """Scale each column to mean 0 and norm 1. A constant column becomes zeros."""
    centred = x - x.mean(axis=0)
    norm = np.linalg.norm(centred, axis=0)
    return centred / np.where(norm > 1e-9 * np.abs(x).max(axis=0, initial=0), norm, np.inf)


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Compute ranks in (0, 1), with ties averaged and 0.5 for NaN."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.where(np.isnan(values), 0.5, (counts.cumsum() - counts / 2)[codes] / len(values))


def _build_terms(column: pd.Series) -> np.ndarray:
    """Build a column's regressors: indicators of its levels and, if numeric, linear, log and quadratic trends."""
    codes, levels = pd.factorize(column.to_numpy(), use_na_sentinel=False)
    counts = np.bincount(codes)
    frequent = np.argsort(-counts, kind="stable")[: 1 if len(levels) == 2 else _MAX_INDICATORS]
    indicators = codes[:, None] == frequent[counts[frequent] > 1]
    if column.dtype.kind != "f" or len(levels) <= 2:
        return _normalise(indicators.astype(float))
    values = column.to_numpy()
    ranks, values = _compute_ranks(values), np.where(np.isnan(values), np.nanmedian(values), values)
    trends = [values / np.abs(values).max(), np.log(values) if values.min() > 0 else ranks, (ranks - 0.5) ** 2]
    return _normalise(np.column_stack([*trends, *([indicators] if len(levels) <= _MAX_INDICATORS else [])]))


def _compute_log_bayes_factor(unexplained_fraction: float, term_count: int, row_count: int) -> float:
    """Compute the log Bayes factor of a linear regression, under a mixture of Zellner's g-priors."""
    g = _SIGNAL_TO_NOISE_RATIOS * row_count / term_count
    factors = (row_count - 1 - term_count) / 2 * np.log1p(g) - (row_count - 1) / 2 * np.log1p(g * unexplained_fraction)
    return float(np.logaddexp.reduce(factors) - np.log(len(g)))


class SparseRegression:
    """Forward selection among the terms of many columns, with a multiplicity penalty."""

    def __init__(self, table: pd.DataFrame) -> None:
        blocks = [_build_terms(column) for _, column in table.items()]
        self._names = table.columns
        self._terms = np.vstack([np.empty((0, len(table))), *(block.T for block in blocks)])
        self._screening_terms = self._terms.astype(np.float32)
        self._column_indices = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
        self._is_active = np.ones(len(self._column_indices), dtype=bool)

    def remove_column(self, name: str) -> None:
        self._is_active &= self._column_indices != self._names.get_loc(name)

    def compute_correlations(self, responses: np.ndarray) -> np.ndarray:
        """Compute each response's absolute correlation with each term."""
        return np.abs(responses.astype(np.float32) @ self._screening_terms.T)

    def fit(
        self, response: np.ndarray, exclude: str | None = None, correlations: np.ndarray | None = None
    ) -> tuple[_Dependence, np.ndarray]:
        """Regress a normalised `response`. Also return an orthonormal basis of the selected terms."""
        excluded_index = self._names.get_loc(exclude) if exclude else -1
        usable = np.flatnonzero(self._is_active & (self._column_indices != excluded_index))
        term_count, row_count = len(usable), len(response)
        if term_count > _MAX_SCREENED_TERMS:
            correlations = self.compute_correlations(response) if correlations is None else correlations
            usable = usable[np.argpartition(-correlations[usable], _MAX_SCREENED_TERMS)[:_MAX_SCREENED_TERMS]]
        terms, residual = self._terms[usable], response
        best, best_size, basis, sources = _Dependence(-np.inf), 0, [], []
        for size in range(1, min(_MAX_SELECTED_TERMS, row_count // 3, term_count) + 1):
            squared_norms = np.einsum("ij,ij->i", terms, terms)
            index = np.argmax((terms @ residual) ** 2 / np.where(squared_norms > 1e-8, squared_norms, np.inf))
            if squared_norms[index] <= 1e-8 or size > best_size + 3:
                break
            basis.append(direction := terms[index] / np.sqrt(squared_norms[index]))
            sources.append(self._names[self._column_indices[usable[index]]])
            terms = terms - np.outer(terms @ direction, direction)
            residual = residual - (residual @ direction) * direction
            log_subset_count = gammaln(term_count + 1) - gammaln(size + 1) - gammaln(term_count - size + 1)
            unexplained = float(residual @ residual)
            evidence = _compute_log_bayes_factor(unexplained, size, row_count) - log_subset_count - np.log(size + 1)
            if evidence > best.log_bayes_factor:
                best, best_size = _Dependence(evidence, 1 - unexplained, frozenset(sources)), size
        return best, np.reshape(basis[:best_size], (best_size, row_count))


class _KernelRegression:
    """A Bayesian average of kernel regressions on discrete columns, which detects interactions and small effects."""

    def __init__(self, table: pd.DataFrame) -> None:
        row_count, column_count = table.shape
        # Few rows need, and can afford, many random draws of the columns' relevance.
        draw_count = min(200, 300_000 // row_count**2) if column_count <= _MAX_SCREENED_TERMS else 0
        relevances = np.random.default_rng(0).gamma(0.4, size=(2 + draw_count, column_count)) + 1e-3
        relevances[: 2 + draw_count // 4] = 1
        distances = np.zeros((len(relevances), row_count, row_count))
        for relevance, (_, column) in zip(relevances.T, table.items(), strict=True):
            codes = pd.factorize(column.to_numpy(), sort=True)[0]
            differences = np.abs(codes[:, None] - codes) if column.dtype.kind == "f" else codes[:, None] != codes
            distances += relevance[:, None, None] * (differences / max(differences.max(), 1))
        distances = distances[distances.any(axis=(1, 2))]
        rates = np.resize([0.4, 2.0], len(distances)) / distances.mean(axis=(1, 2))
        kernels = np.exp(-rates[:, None, None] * distances)
        kernels -= kernels.mean(axis=1, keepdims=True)
        kernels -= kernels.mean(axis=2, keepdims=True)
        eigenvalues, self._eigenvectors = np.linalg.eigh(kernels)
        eigenvalues = np.maximum(eigenvalues, 0) / eigenvalues.mean(axis=1, keepdims=True)
        self._precisions = 1 / (1 + _SIGNAL_TO_NOISE_RATIOS[:, None] * eigenvalues[:, None])
        self._complexity = -np.log(self._precisions).sum(axis=2) / 2

    def fit(self, response: np.ndarray) -> _Dependence:
        """Regress a normalised `response`. R squared is that of the best kernel's leave-one-out residuals."""
        if not len(self._eigenvectors):
            return _Dependence(-np.inf)
        noise = np.einsum("ksn,kn->ks", self._precisions, (response @ self._eigenvectors) ** 2)
        factors = (-self._complexity - (len(response) - 1) / 2 * np.log(noise)).ravel()
        best = np.unravel_index(factors.argmax(), noise.shape)
        vectors, precisions = self._eigenvectors[best[0]], self._precisions[best]
        residuals = vectors @ (precisions * (response @ vectors)) / (vectors**2 @ precisions - 1 / len(response))
        return _Dependence(float(np.logaddexp.reduce(factors) - np.log(len(factors))), float(1 - residuals @ residuals))


def score_chosen_levels(values: np.ndarray) -> float:
    """Approximate the log odds that `values` are chosen levels, which repeat and are round, not rounded measurements.

    `values` must not be constant. The score is 0 if there is no evidence of chosen levels.
    """
    levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    spacings = np.diff(levels)
    min_spacing = max(spacings.min(), 1e-12 * np.abs(levels).max())
    # Measurements are rounded to a clock tick, to a decimal place, or to three or more significant digits.
    has_tick = len(levels) > _MAX_CHOSEN_LEVELS and _is_integral(levels / min_spacing).all()
    resolution = min_spacing if has_tick else 10 ** np.floor(np.log10(min_spacing) + 1e-6)
    third_digit = 10 ** (np.floor(np.log10(np.maximum(np.abs(levels), min_spacing))) - 2)
    step = np.maximum(resolution, third_digit * _is_integral(levels / third_digit))
    # Rounding creates ties only where values are dense, so a tie far from its neighbours is evidence of a level.
    neighbour_distances = np.minimum(np.append(spacings, np.inf), np.append(np.inf, spacings)) / step
    surprisals = np.minimum(counts - 1, 2) * np.log(np.clip(neighbour_distances, 1, 12))
    # The largest is discounted, because a measurement may saturate at a limit or have a code for "none".
    tie_score = float(10 * (surprisals.sum() - surprisals.max() / 2) / len(counts))
    return tie_score + _score_roundness(counts, np.abs(levels / step))


def _is_integral(values: np.ndarray) -> np.ndarray:
    return np.abs(values - values.round()) < 1e-6


def _score_roundness(counts: np.ndarray, multiples: np.ndarray) -> float:
    """Compare a uniform last digit with the hypothesis that half of the values are multiples of 2, 4 or 5."""
    is_informative = _is_integral(multiples) & (multiples > 6) & (multiples < 1000)
    integers, weights = multiples[is_informative].round().astype(int), np.where(counts[is_informative] > 1, 1.5, 1)
    if len(integers) < 2 or is_informative.mean() < 0.3:
        return 0.0
    integers //= np.gcd.reduce(integers) if len(integers) > _MAX_CHOSEN_LEVELS else 1
    return max(0.0, *(float(weights @ np.log(0.5 + 0.5 * base * (integers % base == 0))) for base in (2, 4, 5)))
