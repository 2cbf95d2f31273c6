"""An ensemble that is weighted by out-of-fold error: the guided model's members, weights and prediction intervals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd
lazy from scipy.special import stdtrit

from confssl.core.errors import InputError
from confssl.core.threads import create_thread_pool
from confssl.models.ensemble.curves import Curves, fit_curves, select_interaction_columns
from confssl.models.ensemble.nodes import BoostedTrees, Nodes
from confssl.models.gaussian_process.additive_kernel import AdditiveKernel, fit_additive_process
from confssl.models.gaussian_process.gated_kernel import fit_gated_process
from confssl.models.gaussian_process.posterior import GaussianProcess
from confssl.models.preprocessing.encoding import (
    HIGH_CARDINALITY_THRESHOLD,
    Encoding,
    Scale,
    decode_categories,
    find_levels,
)
from confssl.models.preprocessing.rows import MIN_ROWS_FOR_BOOSTING, EncodedRows, Predictor, split_into_blocks
lazy from confssl.models.ensemble.extra_trees import ExtraTrees

# The members for each sample size, with their prior weights. bench/peers/ablation.py measures what each adds.
_SMALL_SAMPLE_MEMBERS = {"chi+matern": 1, "sampled": 3, "product": 1, "chi+trees": 1}
_MEDIUM_SAMPLE_MEMBERS = {"chi+matern": 1, "product": 1, "chi+trees": 1}
_LARGE_SAMPLE_MEMBERS = {"chi+boosting": 1, "boosting": 1}
_MIN_MEDIUM_SAMPLE_SIZE, _MIN_GROUPS_TO_REUSE_KERNELS = 150, 300
# The number of chains falls with the number of rows, which narrow the posterior and make each chain slower.
_CHAINS_TIMES_ROWS, _MAX_CHAINS = 256, 4
_WEIGHT_EXPONENT_RANGE, _ROWS_PER_EXPONENT, _MIN_RELATIVE_WEIGHT = (3, 6), 16, 0.1
_MAX_CANDIDATES, _MAX_REFERENCE_POINTS = 2000, 1000
_BLOCK_ROWS = 20_000
_MAX_PROBE_ROWS, _MAX_PROBE_CATEGORIES = 16, 12
# The prior on a category's effect counts as this many categories, with this fraction of the target's variance.
_PRIOR_CATEGORY_COUNT, _PRIOR_VARIANCE_FRACTION = 2, 0.1

type Moments = tuple[np.ndarray, np.ndarray]
"""The mean and the uncalibrated variance of a new measurement at each row."""
type Covariances = list[tuple[np.ndarray, float]]
"""The result of `predict_covariance` for each `GaussianProcess` in a model."""


class ProbabilisticModel(Predictor, Protocol):
    def predict_with_variance(self, x: np.ndarray) -> Moments: ...

    def predict_covariances(self, x: np.ndarray) -> Covariances: ...


@dataclass(frozen=True)
class WeightedEnsemble[M: Predictor]:
    """A weighted mean of `members`. For probabilistic members, its variance adds their disagreement to their own."""

    members: tuple[M, ...]
    weights: np.ndarray
    variance_weights: np.ndarray | None = None
    """The weights of the members' variances, if they differ from `weights`."""
    min_std: float = 0.0
    """The standard deviation that remains where all members are certain and agree."""

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.predict_members(x) @ self.weights[self.weights > 0]

    def predict_members(self, x: np.ndarray) -> np.ndarray:
        """Return one column of predictions for each member of positive weight."""
        return np.column_stack([self.members[index].predict(x) for index in np.flatnonzero(self.weights)])

    def predict_with_variance[P: ProbabilisticModel](self: WeightedEnsemble[P], x: np.ndarray) -> Moments:
        return self._combine_moments(*_predict_moments(self.members, x))

    def predict_covariances[P: ProbabilisticModel](self: WeightedEnsemble[P], x: np.ndarray) -> Covariances:
        return [covariance for member in self.members for covariance in member.predict_covariances(x)]

    def _combine_moments(self, means: np.ndarray, variances: np.ndarray) -> Moments:
        """Return the ensemble's mean and variance from the members', each of shape (n_rows, n_members)."""
        mean = means @ self.weights
        within = variances @ (self.weights if self.variance_weights is None else self.variance_weights)
        return mean, within + np.square(means - mean[:, None]) @ self.weights + self.min_std**2

    def cross_validate(
        self, moments: np.ndarray, folds: Sequence[np.ndarray], fit_weights: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """Combine the members' out-of-fold `moments` with the weights that `fit_weights` gives for the other folds."""
        combined = np.empty(moments.shape[:2])
        for fold in folds:
            combined[:, fold] = replace(self, weights=fit_weights(~fold))._combine_moments(*moments[:, fold])
        return combined

    def drop_unused_members(self) -> Self:
        used = np.flatnonzero(self.weights)
        return type(self)(tuple(self.members[index] for index in used), self.weights[used])


def _predict_moments(members: Sequence[ProbabilisticModel], x: np.ndarray) -> np.ndarray:
    """Return the members' means and variances, of shape (2, n_rows, n_members)."""
    return np.stack([member.predict_with_variance(x) for member in members], axis=2)


def score_members(priors: np.ndarray, residuals: np.ndarray, exponent: float) -> np.ndarray:
    """Return each prior times a power of the member's inverse error, which is steadier than stacking on few rows."""
    errors = np.abs(residuals).mean(axis=0) + 1e-12
    return priors * (errors.min() / errors) ** exponent


@dataclass(frozen=True)
class Member:
    """A regressor that may build on `curves`: trees take them as a feature, and other models fit their residuals."""

    name: str
    curves: Curves | None
    model: GaussianProcess | Nodes | BoostedTrees
    columns: np.ndarray | None = None
    """The encoded columns that `model` takes, or None for all."""

    def predict(self, x: np.ndarray) -> np.ndarray:
        if self.curves is None:
            return self.model.predict(self._select_columns(x))
        if isinstance(self.model, Nodes):
            return self.model.predict(np.column_stack([self._select_columns(x), self.curves.predict(x)]))
        return self.curves.predict(x) + self.model.predict(self._select_columns(x))

    def predict_with_variance(self, x: np.ndarray) -> Moments:
        if not isinstance(self.model, GaussianProcess):
            return self.predict(x), np.zeros(len(x))
        mean, variance = self.model.predict_with_variance(self._select_columns(x))
        return self.curves.predict(x) + mean if self.curves else mean, variance

    def predict_covariances(self, x: np.ndarray) -> Covariances:
        if not isinstance(self.model, GaussianProcess):
            return []
        return [self.model.predict_covariance(self._select_columns(x))]

    def _select_columns(self, x: np.ndarray) -> np.ndarray:
        return x if self.columns is None else x[:, self.columns]


def compute_variance_weights(members: Sequence[Member]) -> np.ndarray:
    """Return equal weights for the Gaussian processes, and 0 for the members that predict no variance."""
    has_variance = np.array([isinstance(member.model, GaussianProcess) for member in members])
    return has_variance / max(has_variance.sum(), 1)


def compute_weights(priors: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """Return the members' weights from their out-of-fold `residuals`, of shape (n_rows, n_members)."""
    scores = score_members(priors, residuals, np.clip(len(residuals) / _ROWS_PER_EXPONENT, *_WEIGHT_EXPONENT_RANGE))
    scores[scores < _MIN_RELATIVE_WEIGHT * scores.max()] = 0
    return scores / scores.sum()


def fit_ensemble(encoding: Encoding, rows: EncodedRows, seed: int) -> tuple[WeightedEnsemble[Member], np.ndarray]:
    """Return the guided model's ensemble, and its out-of-fold mean and variance, of shape (2, n_rows)."""
    if len(rows) >= MIN_ROWS_FOR_BOOSTING:
        prior_weights = _LARGE_SAMPLE_MEMBERS
    elif len(rows.average_duplicates()) >= _MIN_MEDIUM_SAMPLE_SIZE:
        prior_weights = _MEDIUM_SAMPLE_MEMBERS
    else:
        prior_weights = _SMALL_SAMPLE_MEMBERS
    members, moments, folds = cross_validate_members(tuple(prior_weights), encoding, rows, seed)
    priors, residuals = np.array([*prior_weights.values()]), moments[0] - rows.z[:, None]
    weights = compute_weights(priors, residuals)
    min_std = float(np.median(np.abs(residuals @ weights))) + 1e-9
    ensemble = WeightedEnsemble(members, weights, compute_variance_weights(members), min_std)
    return ensemble, ensemble.cross_validate(moments, folds, lambda train: compute_weights(priors, residuals[train]))


def refit_ensemble(
    ensemble: WeightedEnsemble[Member], encoding: Encoding, rows: EncodedRows, seed: int
) -> WeightedEnsemble[Member]:
    """Fit the members of positive weight to other `rows`, and keep their weights."""
    used, kernels = ensemble.drop_unused_members(), _get_reusable_kernels(ensemble.members, rows)
    names = [member.name for member in used.members]
    return replace(used, members=_fit_members(names, encoding, rows, seed, kernels, chain_fraction=0.5))


def cross_validate_members(
    names: Sequence[str], encoding: Encoding, rows: EncodedRows, seed: int
) -> tuple[tuple[Member, ...], np.ndarray, list[np.ndarray]]:
    """Return the members fitted to all `rows`, their out-of-fold `_predict_moments`, and the folds."""
    members = _fit_members(names, encoding, rows, seed, {})
    kernels, folds = _get_reusable_kernels(members, rows), rows.split_folds(seed, strata=_find_strata(encoding, rows))
    moments = np.empty((2, len(rows), len(names)))
    for fold in folds:
        fold_members = _fit_members(names, encoding, rows[~fold], seed, kernels, chain_fraction=0.5)
        moments[:, fold] = _predict_moments(fold_members, rows.x[fold])
    return members, moments, folds


def _fit_members(
    names: Sequence[str],
    encoding: Encoding,
    rows: EncodedRows,
    seed: int,
    kernels: dict[str, AdditiveKernel],
    chain_fraction: float = 1,
) -> tuple[Member, ...]:
    curves = fit_curves(encoding, rows)
    curve_predictions, members = curves.predict(rows.x), []
    # Features are selected inside each fold, so that its validation rows cannot influence the selection.
    selected = select_interaction_columns(encoding, rows, curves.curve_variables, curve_predictions)
    for name in names:
        uses_curves, algorithm = name.startswith("chi+"), name.removeprefix("chi+")
        columns = None if algorithm == "boosting" else selected
        train, variables = rows, encoding.variable_indices
        if columns is not None:
            train, variables = rows.select_columns(columns), np.unique(variables[columns], return_inverse=True)[1]
        if uses_curves and algorithm != "trees":
            train = replace(train, z=rows.z - curve_predictions)
        model: GaussianProcess | Nodes | BoostedTrees
        if algorithm == "boosting":
            objective = "l2" if uses_curves else "l1"
            model = BoostedTrees.fit(train.x, train.z, objective=objective, num_iterations=150, seed=seed)
        elif algorithm == "trees":
            model = ExtraTrees(random_state=seed).fit(np.column_stack([train.x, curve_predictions]), train.z).nodes_
        elif algorithm == "sampled":
            chain_count = chain_fraction * min(_CHAINS_TIMES_ROWS / len(rows.average_duplicates()), _MAX_CHAINS)
            model = fit_gated_process(variables, train, max(int(chain_count), 1), seed)
        else:
            model = fit_additive_process(kernels.get(name, algorithm), variables, train, seed)
        members.append(Member(name, curves if uses_curves else None, model, columns))
    return tuple(members)


def _find_strata(encoding: Encoding, rows: EncodedRows) -> np.ndarray | None:
    """Return each row's category in the variable of highest cardinality, if its categories are many and recur.

    Unstratified folds would hold out some categories entirely, although the final model is trained on all.
    """
    counts = np.array([len(variable.categories) for variable in encoding.variables])
    counts[2 * counts > rows.group_count] = 0
    if counts.max() <= HIGH_CARDINALITY_THRESHOLD:
        return None
    return decode_categories(rows.x[:, encoding.variable_indices == counts.argmax()], counts.max())


def _get_reusable_kernels(members: Sequence[Member], rows: EncodedRows) -> dict[str, AdditiveKernel]:
    """Return the kernels that a fold need not tune again.

    On a small sample, tuned hyperparameters would leak the validation rows. A kernel on selected columns does not
    apply to a fold, which selects its own.
    """
    if rows.group_count < _MIN_GROUPS_TO_REUSE_KERNELS:
        return {}
    return {
        member.name: kernel
        for member in members
        if member.columns is None
        and isinstance(member.model, GaussianProcess)
        and isinstance(kernel := member.model.posterior.kernel, AdditiveKernel)
    }


@dataclass(frozen=True)
class Forecast:
    """All that prediction needs, as plain data that can be stored and that imports no scikit-learn."""

    encoding: Encoding
    scale: Scale
    ensemble: WeightedEnsemble[Any]
    residual_quantiles: np.ndarray
    """Quantiles of the absolute out-of-fold residuals, each divided by its predicted standard deviation."""
    unseen_category_stds: np.ndarray | None = None
    """For each variable, the scale of an unseen category's effect. None in model files of format 1."""

    def predict_interval(self, table: pd.DataFrame, level: float) -> pd.DataFrame:
        """Return the columns predicted, low and high. The bounds contain a fraction `level` of measurements."""
        if not 0 < level < 1:
            raise InputError(f"the level of an interval must lie between 0 and 1, not {level:g}.")
        blocks = split_into_blocks(self.encoding.encode(table), _BLOCK_ROWS)
        with create_thread_pool() as pool:
            mean, variance = np.hstack(list(pool.map(self.ensemble.predict_with_variance, blocks)))
        half_width = np.sqrt(variance) * np.quantile(self.residual_quantiles, level)
        if self.unseen_category_stds is not None:
            for variable, std in zip(self.encoding.variables, self.unseen_category_stds, strict=True):
                if std and (is_unseen := variable.is_unseen(table[variable.name])).any():
                    t_quantile = stdtrit(_count_degrees_of_freedom(len(variable.categories)), (1 + level) / 2)
                    half_width[is_unseen] = np.hypot(half_width[is_unseen], std * t_quantile)
        columns = {"predicted": mean, "low": mean - half_width, "high": mean + half_width}
        return pd.DataFrame({name: self.scale.inverse_transform(y) for name, y in columns.items()}, index=table.index)

    def list_extrapolated(self, table: pd.DataFrame) -> list[str]:
        """Return, for each row, the comma-separated variables whose values lie outside the training data."""
        is_unseen = np.column_stack([variable.is_unseen(table[variable.name]) for variable in self.encoding.variables])
        names = self.encoding.names
        return [", ".join(compress(names, row)) for row in is_unseen.tolist()]

    def select_informative(self, candidates: pd.DataFrame, count: int) -> np.ndarray:
        """Greedily select the positions of the `count` candidates that most reduce the variance over all of them."""
        sample = np.random.default_rng(0).permutation(len(candidates))[: max(_MAX_CANDIDATES, count)]
        x = self.encoding.encode(candidates.iloc[sample])
        if not (processes := self.ensemble.predict_covariances(x)):
            return sample[np.argsort(-self.ensemble.predict_with_variance(x)[1], kind="stable")[:count]]
        selected: list[int] = []
        for _ in range(min(count, len(x))):
            reductions = np.zeros(len(x))
            for covariance, noise in processes:
                squares = np.square(covariance[:_MAX_REFERENCE_POINTS]).sum(axis=0)
                reductions += squares / (covariance.diagonal() + noise)
            reductions[selected] = -1
            selected.append(best := int(np.argmax(reductions)))
            # The posterior covariance does not depend on the measured value, so it can be updated now.
            for covariance, noise in processes:
                covariance -= np.outer(covariance[best], covariance[best] / (covariance[best, best] + noise))
        return sample[selected]


def estimate_unseen_category_stds(
    encoding: Encoding, ensemble: WeightedEnsemble[Member], rows: EncodedRows, seed: int
) -> np.ndarray:
    """Estimate the scale of an unseen category's effect from how much the measured ones differ. It is 0 for a number.

    Out-of-fold residuals do not show it, because the folds share their categories.
    """
    stds, rng = np.zeros(len(encoding.variables)), np.random.default_rng(seed)
    x, curves = rows.subsample(_MAX_PROBE_ROWS, seed).x, ensemble.members[0].curves
    for index, variable in enumerate(encoding.variables):
        if not (category_count := len(variable.categories)):
            continue
        columns = encoding.variable_indices == index
        levels, codes = find_levels(rows.x[:, columns])
        squares = _PRIOR_CATEGORY_COUNT * _PRIOR_VARIANCE_FRACTION * rows.z.var()
        # The unselected variables of a wide table are too many to probe, and have negligible effects.
        if curves is None or index in curves.curve_variables:
            probe_levels = np.vstack([np.zeros_like(levels[:1]), rng.permutation(levels)[:_MAX_PROBE_CATEGORIES]])
            probes = np.tile(x, (len(probe_levels), 1))
            probes[:, columns] = probe_levels.repeat(len(x), axis=0)
            unseen, *seen = ensemble.predict(probes).reshape(len(probe_levels), -1)
            squares += category_count * np.square(seen - unseen).mean()
        variance = squares / _count_degrees_of_freedom(category_count)
        # A category that occurs once is unseen in its fold, so the out-of-fold residuals already include its effect.
        recurring_fraction = np.mean(np.bincount(codes)[codes] > 1)
        stds[index] = np.sqrt(recurring_fraction * variance * (1 + 1 / category_count))
    return stds


def _count_degrees_of_freedom(category_count: int) -> int:
    return category_count - 1 + _PRIOR_CATEGORY_COUNT
