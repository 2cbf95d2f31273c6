"""Total-effect indices (Sobol, 2001), total interaction indices (Liu and Owen, 2006) and partial dependence.

Arrays of `values` have a row for each point. Column 0 is the ensemble's estimate, and the other columns are posterior
draws. Arrays of `rows` index into them, with -1 for an invalid configuration. Arrays of `weights` have a row for each
row of `rows`, and the same columns as `values`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd

from confssl.config.dataset import Knowledge
from confssl.core.errors import InputError
from confssl.core.explanation import Explanation
from confssl.core.threads import limit_threads
from confssl.models.ensemble.weighted_ensemble import Forecast
from confssl.models.inspection.options import (
    Option,
    Sweeps,
    describe_excluded_variables,
    list_options,
    sample_configurations,
    sample_factorials,
)
from confssl.models.inspection.posterior import DRAW_COUNT, PointPredictions, ResponseSampler
from confssl.models.optimization.space import ConfigurationSpace, infer_space

_MAX_LEADING_OPTIONS, _MAX_PAIRED_OPTIONS = 24, 6
_POINT_BUDGET, _MAX_NUMERIC_LEVELS, _MAX_CATEGORIES, _FACTORIAL_COUNT = 10_000, 32, 256, 256
_SCREENING_POINTS, _SCREENING_LEVELS = 32, 4
_CURVE_COLUMNS = ("predicted", "low", "high")
_ERROR_CORRELATION_STD = 0.5
# How far a draw may exceed the ensemble's range, on the scale on which the measured values span 1.
_MAX_OVERSHOOT = 0.5
# Bounds are rounded outwards to 1 / _RESOLUTION, because a small sample cannot distinguish such a share from 0.
_RESOLUTION = 1000
type _IndexEstimator = Callable[[np.ndarray], np.ndarray]


def explain(
    forecast: Forecast, knowledge: Knowledge, measured: pd.DataFrame, unmeasured: pd.DataFrame | None, log: bool
) -> Explanation:
    """Explain `forecast` under a uniform distribution on the valid configurations of `knowledge` and the rows."""
    if log and forecast.scale.low <= 0:
        raise InputError(f"log: the target has no logarithm, as its minimum is {forecast.scale.low:g}. Omit log.")
    with limit_threads():
        known = measured if unmeasured is None or unmeasured.empty else pd.concat([measured, unmeasured])
        space = infer_space(known, forecast.encoding, knowledge)
        values = pd.DataFrame(
            {variable.name: variable.get_values(measured[variable.name]) for variable in forecast.encoding.variables}
        )
        rows = values.drop_duplicates().sample(frac=1, random_state=0)
        positions = space.get_level_indices(rows).astype(np.int32)
        return _Explainer(forecast, space, positions, log).explain()


class _Explainer:
    def __init__(self, forecast: Forecast, space: ConfigurationSpace, measured: np.ndarray, log: bool) -> None:
        self._forecast, self._space, self._measured, self._log = forecast, space, measured, log
        self._rng = np.random.default_rng(0)
        self._options = [option for option in list_options(space) if np.ptp(option.get_level(measured))]
        self._sample, self._is_exhaustive = sample_configurations(space, self._options, measured, self._rng)
        if len(self._sample) < 2:
            raise InputError("the measured rows, constraints and ranges leave no two configurations to compare.")

    def explain(self) -> Explanation:
        sweeps, leading = self._build_sweeps()
        points = self._predict_points([sweep.positions for sweep in sweeps])
        sample_rows, *sweep_rows = points.row_indices
        if np.ptp(self._combine_members(points)) < 1e-9:
            raise InputError("the model predicts the same for every configuration, so there is nothing to explain.")
        point_shares = self._estimate_point_shares(points, sweeps)
        posterior = ResponseSampler(
            self._forecast, self._space, self._options, point_shares, self._measured, self._sample, self._rng
        )
        scaled = self._draw_targets(points, posterior)
        weights = [self._draw_weights(sweep.counts, self._is_exhaustive) for sweep in sweeps]
        estimators = [
            partial(_estimate_total_effect, rows=rows, weights=row_weights)
            for rows, row_weights in zip(sweep_rows, weights, strict=True)
        ]
        shares = self._estimate_shares(scaled, sample_rows, estimators, normalise=True)
        shares.insert(0, "option", [option.name for option in self._options])
        shares["note"] = [self._describe_unmeasured_levels(option) for option in self._options]
        is_fixed = [(rows >= 0).sum(axis=1).max() < 2 for rows in sweep_rows]
        shares.loc[is_fixed, ["share", "low", "high", "note"]] = [np.nan, np.nan, np.nan, "cannot be changed alone"]
        shares = shares.sort_values("share", ascending=False, kind="stable")
        ranking = [index for index in shares.dropna().index if index in leading]
        curves = [self._build_curve(scaled, sample_rows, sweeps[i], sweep_rows[i], weights[i]) for i in ranking]
        excluded = describe_excluded_variables(self._space, self._options)
        return Explanation(
            pd.concat([shares, pd.DataFrame(excluded.items(), columns=["option", "note"])], ignore_index=True),
            self._estimate_pairs([self._options[index] for index in ranking[:_MAX_PAIRED_OPTIONS]], posterior),
            pd.concat(curves or [pd.DataFrame(columns=["option", "level", *_CURVE_COLUMNS])], ignore_index=True),
            self._log,
        )

    def _build_sweeps(self) -> tuple[list[Sweeps], set[int]]:
        """Return each option's sweeps, and the indices of the leading options. The others get only a few points."""
        build_sweeps = partial(Sweeps.from_sample, self._sample)
        sweeps = [build_sweeps(option, _SCREENING_LEVELS, _SCREENING_POINTS) for option in self._options]
        leading = np.arange(len(sweeps))
        if len(sweeps) > _MAX_LEADING_OPTIONS:
            points = self._predict_points([sweep.positions for sweep in sweeps])
            leading = np.argsort(-self._estimate_point_shares(points, sweeps), kind="stable")[:_MAX_LEADING_OPTIONS]
        point_count = None if self._is_exhaustive else _POINT_BUDGET // len(leading)
        for index in leading:
            max_levels = _MAX_NUMERIC_LEVELS if self._options[index].ordered else _MAX_CATEGORIES
            sweeps[index] = build_sweeps(self._options[index], max_levels, point_count)
        return sweeps, set(leading.tolist())

    def _predict_points(self, designs: list[np.ndarray]) -> PointPredictions:
        return PointPredictions.from_configurations(self._forecast, self._space, [self._sample, *designs])

    def _combine_members(self, points: PointPredictions) -> np.ndarray:
        weights = self._forecast.ensemble.weights
        return points.member_predictions @ weights[weights > 0, None]

    def _estimate_point_shares(self, points: PointPredictions, sweeps: list[Sweeps]) -> np.ndarray:
        """Estimate each total-effect index from the ensemble alone, on the scaled target."""
        scaled, (sample_rows, *sweep_rows) = self._combine_members(points), points.row_indices
        effects = [
            _estimate_total_effect(scaled, rows, sweep.counts[:, None])
            for rows, sweep in zip(sweep_rows, sweeps, strict=True)
        ]
        return np.concatenate(effects) / (scaled[sample_rows].var() + 1e-30)

    def _draw_targets(self, points: PointPredictions, posterior: ResponseSampler) -> np.ndarray:
        """Return the scaled target: the ensemble's estimate, followed by the posterior draws."""
        estimate = self._combine_members(points)
        low, high = float(estimate.min()) - _MAX_OVERSHOOT, float(estimate.max()) + _MAX_OVERSHOOT
        return np.hstack([estimate, np.clip(posterior.sample(points), low, high)], dtype=np.float32)

    def _draw_weights(self, counts: np.ndarray, is_exact: bool) -> np.ndarray:
        """Unless the rows are the entire space, reweight them in each draw by the Bayesian bootstrap."""
        weights = np.repeat(counts[:, None].astype(np.float32), 1 + DRAW_COUNT, axis=1)
        if not is_exact:
            weights[:, 1:] = self._rng.standard_gamma(weights[:, 1:], dtype=np.float32)
        return weights

    def _standardise(self, scaled: np.ndarray, sample_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the target or its logarithm, standardised so that float32 suffices, and each column's variance."""
        scale = self._forecast.scale
        values = scale.inverse_transform(scaled)
        if self._log:
            values = np.log(np.maximum(values, scale.low / 100))
        values -= values[sample_rows, 0].mean()
        values = (values / (np.abs(values[:, 0]).max() + 1e-300)).astype(np.float32)
        weights = self._draw_weights(np.ones(len(sample_rows)), self._is_exhaustive)
        deviations = values[sample_rows] - np.average(values[sample_rows], axis=0, weights=weights)
        return values, np.average(deviations**2, axis=0, weights=weights) + 1e-30

    def _estimate_shares(
        self, scaled: np.ndarray, sample_rows: np.ndarray, estimators: Sequence[_IndexEstimator], normalise: bool
    ) -> pd.DataFrame:
        """Estimate each index and its interval. With `normalise`, the indices together account for the variance."""
        values, variance = self._standardise(scaled, sample_rows)
        shares, error_shares = (
            np.reshape([estimate(array) for estimate in estimators], (-1, 1 + DRAW_COUNT)) / variance
            for array in (values, values - values[:, :1])
        )
        # The error is correlated with the estimate: an ensemble shrinks real effects, and fits effects to noise.
        shift = self._rng.normal(0, _ERROR_CORRELATION_STD, shares.shape) * np.sqrt(error_shares)
        shifted = np.square(np.maximum(np.sqrt(shares) + shift, 0))
        if normalise:
            shifted /= np.maximum(1 + (shifted - shares).sum(axis=0) / np.maximum(shares.sum(axis=0), 1), 1e-9)
        low, high = _compute_interval(np.column_stack([shares[:, 0], shifted[:, 1:]]))
        bounds = {"low": np.floor(low * _RESOLUTION) / _RESOLUTION, "high": np.ceil(high * _RESOLUTION) / _RESOLUTION}
        return pd.DataFrame({"share": shares[:, 0], **bounds}, dtype=float).clip(upper=1)

    def _describe_unmeasured_levels(self, option: Option) -> str:
        count = np.count_nonzero(option.compute_novelty(self._measured))
        reason = "beyond the measured range" if option.ordered else "not measured"
        return f"{count} of {len(option.levels)} levels {reason}" if count else ""

    def _build_curve(
        self, scaled: np.ndarray, sample_rows: np.ndarray, sweeps: Sweeps, rows: np.ndarray, weights: np.ndarray
    ) -> pd.DataFrame:
        effects = _estimate_level_effects(scaled, rows, weights) + scaled[sample_rows, 0].mean()
        is_comparable = (rows[(rows >= 0).sum(axis=1) > 1] >= 0).any(axis=0)
        # Centre on the measured levels, so that the uncertainty of an unmeasured level does not spread to them.
        is_measured = is_comparable & (sweeps.option.compute_novelty(self._measured)[sweeps.levels] == 0)
        effects -= (effects - effects[:, :1])[is_measured if is_measured.any() else is_comparable].mean(axis=0)
        columns = map(self._forecast.scale.inverse_transform, (effects[:, 0], *_compute_interval(effects)))
        table = pd.DataFrame(dict(zip(_CURVE_COLUMNS, columns, strict=True)))
        table.insert(0, "level", np.array(sweeps.option.labels, dtype=object)[sweeps.levels])
        table.insert(0, "option", sweeps.option.name)
        return table[is_comparable].astype({"level": object})

    def _estimate_pairs(self, options: list[Option], posterior: ResponseSampler) -> pd.DataFrame:
        pairs, starts = list(combinations(options, 2)), self._sample[:_FACTORIAL_COUNT]
        if self._is_exhaustive:
            # A small grid is repeated, so that each option is changed to several of its other levels.
            starts = np.resize(self._sample, (4 * _FACTORIAL_COUNT, self._sample.shape[1]))
        points = self._predict_points([sample_factorials(starts, pair, self._rng) for pair in pairs])
        sample_rows, *factorial_rows = points.row_indices
        names, estimators = [], list[_IndexEstimator]()
        for pair, corners in zip(pairs, factorial_rows, strict=True):
            if len(valid := corners[(corners >= 0).all(axis=1)]):
                weights = self._draw_weights(np.ones(len(valid)), is_exact=False)
                estimators.append(partial(_estimate_interaction, rows=valid, weights=weights, pair=pair))
                names.append([option.name for option in pair])
        shares = self._estimate_shares(self._draw_targets(points, posterior), sample_rows, estimators, normalise=False)
        table = pd.DataFrame(names, columns=["option", "other"]).join(shares)
        return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def _compute_interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the 90% interval of each row's draws, widened to contain the ensemble's estimate."""
    low, high = np.quantile(values[:, 1:], (0.05, 0.95), axis=1)
    return np.minimum(low, values[:, 0]), np.maximum(high, values[:, 0])


def _centre_sweeps(values: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's deviation from its sweep's mean (0 if invalid), and each sweep's count of valid points."""
    is_valid = (rows >= 0)[..., None]
    deviations, counts = values[rows] * is_valid, np.maximum(is_valid.sum(axis=1), 1).astype(values.dtype)
    deviations -= (deviations.sum(axis=1) / counts)[:, None]
    deviations *= is_valid
    return deviations, counts


def _estimate_total_effect(values: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the weighted mean of the variance within each sweep."""
    deviations, counts = _centre_sweeps(values, rows)
    return (np.einsum("ijk,ijk->ik", deviations, deviations) / counts * weights).sum(axis=0) / weights.sum(axis=0)


def _estimate_level_effects(values: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Estimate each level's effect by least squares, because constraints may exclude a level from some sweeps."""
    (deviations, counts), is_valid, weights = _centre_sweeps(values, rows), rows >= 0, weights / weights.sum(axis=0)
    weighted = is_valid * weights[:, :1].astype(float)
    normal_matrix = np.diag(weighted.sum(axis=0)) - weighted.T @ (is_valid / counts.astype(float))
    return np.linalg.pinv(normal_matrix, rcond=1e-8, hermitian=True) @ np.einsum("ijk,ik->jk", deviations, weights)


def _estimate_interaction(
    values: np.ndarray, rows: np.ndarray, weights: np.ndarray, pair: tuple[Option, Option]
) -> np.ndarray:
    """Estimate the variance that depends on both options, from factorial designs whose four corners are valid."""
    start, first, second, both = (values[corner] for corner in rows.T)
    # The designs always change both levels. Independent draws would do so only with this probability.
    probability = np.prod([1 - 1 / len(option.levels) for option in pair])
    return probability / 4 * (np.square(start - first - second + both) * weights).sum(axis=0) / weights.sum(axis=0)
