"""An ensemble of models with and without related tables, weighted by the evidence of the labelled rows.

That evidence comes from a Gaussian process on the tables' predictions and effects, with a sampled switch per table.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import numpy as np
import pandas as pd
lazy from scipy.spatial.distance import cdist

from confssl.models.ensemble.weighted_ensemble import (
    Covariances,
    Member,
    Moments,
    WeightedEnsemble,
    fit_ensemble,
    refit_ensemble,
    score_members,
)
from confssl.models.gaussian_process.posterior import GaussianProcess, Posterior, compute_log_likelihood
from confssl.models.gaussian_process.samplers import sample_metropolis
from confssl.models.preprocessing.encoding import Encoding, Scale, VariableEncoder
from confssl.models.preprocessing.rows import EncodedRows
from confssl.models.transfer.related_tables import RelatedModel

_MAX_SAMPLING_ROWS, _MAX_TRAINING_ROWS = 80, 300
# A related table's predictions have standard deviation 1 over that table. This floor prevents steep slopes on them
# where they are nearly constant over the labelled rows.
_MIN_PREDICTION_STD = 0.3
# Log-normal priors on variances, as (median, standard deviation of the logarithm), for a target of variance 1.
_TABLE_SLOPE_PRIOR, _COMMON_SLOPE_PRIOR, _NONLINEAR_PRIOR = (0.02, 2.5), (1.0, 1.0), (0.005, 2.5)
_EFFECT_PRIOR, _VARIABLE_PRIOR, _DISAGREEMENT_PRIOR, _NOISE_PRIOR = (0.01, 2.5), (0.005, 2.5), (0.1, 2.0), (0.01, 2.5)
_UNIT_SLOPE_VARIANCE_FACTOR, _JITTER = 0.01, 1e-6
_NO_SIGNAL_THRESHOLD = 2.0
"""A table is switched on where its standard normal latent exceeds 0, or this if the table has no signal."""
_MIN_EVIDENCE = 0.75
"""The probability from even odds at a Bayes factor of 3, from which evidence is conventionally substantial."""
_EVIDENCE_EXPONENT, _MAX_PRIOR_WEIGHT, _MIN_RELATIVE_INCLUSION = 4, 0.9, 0.5
_MAX_WEIGHT_EXPONENT, _GROUPS_PER_EXPONENT, _MIN_WEIGHT = 10, 3, 0.02


@dataclass(frozen=True)
class TransferEncoding(Encoding):
    """Appends each related table's prediction, and then each one's main effects, to the encoded variables."""

    related: tuple[RelatedModel, ...]

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        predictions = [model.predict(table) for model in self.related]
        effects = [model.compute_effects(table) for model in self.related if model.has_signal]
        return np.column_stack([super().encode(table), *predictions, *effects])


class TransferFeatures(NamedTuple):
    variables: np.ndarray
    predictions: np.ndarray
    effects: np.ndarray


@dataclass(frozen=True)
class TransferScaler:
    """Splits the rows of a `TransferEncoding` into their three parts, standardised over the labelled rows."""

    variable_width: int
    means: np.ndarray
    stds: np.ndarray
    unit_slopes: np.ndarray
    """For each related table, the slope at which the new target is proportional to that table's."""
    has_signal: np.ndarray

    @classmethod
    def fit(cls, encoding: TransferEncoding, scale: Scale, x: np.ndarray) -> Self:
        width, related = len(encoding.variable_indices), encoding.related
        variables, predictions, effects = np.split(x.var(axis=0), [width, width + len(related)])
        prediction_stds = np.sqrt(np.maximum(predictions, _MIN_PREDICTION_STD**2))
        stds = [
            np.full(width, np.sqrt(variables.sum() + 1e-9)),
            prediction_stds,
            np.full(len(effects), max(np.sqrt(effects.sum()), _MIN_PREDICTION_STD)),
        ]
        per_log_unit = np.ptp(scale.transform(scale.high * np.array([1, np.e]))) if scale.shift is not None else 0
        unit_slopes = per_log_unit * prediction_stds * [model.log_std for model in related]
        has_signal = np.array([model.has_signal for model in related])
        return cls(width, x.mean(axis=0), np.concatenate(stds), unit_slopes, has_signal)

    def transform(self, x: np.ndarray) -> TransferFeatures:
        ends = [self.variable_width, self.variable_width + len(self.unit_slopes)]
        return TransferFeatures(*np.split((x - self.means) / self.stds, ends, axis=1))


def _iterate_components(first: TransferFeatures, second: TransferFeatures) -> Iterator[np.ndarray]:
    """Yield one kernel on each table's prediction, three on the effects, and two on the variables."""
    for table in range(first.predictions.shape[1]):
        yield _compute_matern(first.predictions[:, [table]], second.predictions[:, [table]], 2)
    yield first.effects @ second.effects.T
    yield from (_compute_matern(first.effects, second.effects, length_scale) for length_scale in (2, 2 / 3))
    yield first.variables @ second.variables.T
    yield _compute_matern(first.variables, second.variables, 2)


def _compute_matern(first: np.ndarray, second: np.ndarray, length_scale: float) -> np.ndarray:
    """Return the Matern 3/2 correlation."""
    distances = np.sqrt(3) / length_scale * cdist(first, second)
    return (1 + distances) * np.exp(-distances)


@dataclass(frozen=True)
class TransferKernel:
    """A constant, a linear term in the related tables' predictions, and a weighted sum of fixed components."""

    scaler: TransferScaler
    slope_covariances: np.ndarray
    """Of shape (n_kernels, n_tables, n_tables)."""
    component_variances: np.ndarray
    """Of shape (n_kernels, n_components)."""
    noise: np.ndarray

    def extract_features(self, x: np.ndarray) -> TransferFeatures:
        return self.scaler.transform(x)

    def compute_covariance(
        self, first: TransferFeatures, second: TransferFeatures, components: np.ndarray | None = None
    ) -> np.ndarray:
        """`components`, which do not depend on the hyperparameters, are computed unless they are given."""
        components = np.array([*_iterate_components(first, second)]) if components is None else components
        linear = first.predictions @ self.slope_covariances @ second.predictions.T
        return np.tensordot(self.component_variances, components, 1) + linear + 1

    def compute_variance(self, features: TransferFeatures) -> np.ndarray:
        variables, predictions, effects = features
        ones = np.ones(len(variables))
        diagonals = [*[ones] * predictions.shape[1], np.vecdot(effects, effects), ones, ones]
        diagonals += [np.vecdot(variables, variables), ones]
        return 1 + np.vecdot(predictions @ self.slope_covariances, predictions) + self.component_variances @ diagonals

    def compute_noise(self, features: TransferFeatures) -> np.ndarray:
        return self.noise[:, None]


@dataclass(frozen=True)
class TransferHyperparameters:
    """Draws of the hyperparameters, one to a row."""

    kernel: TransferKernel
    is_table_used: np.ndarray
    slope_means: np.ndarray
    disagreement_noise: np.ndarray
    """A row's additional noise variance, per unit of variance among the tables' predictions."""

    @classmethod
    def sample(cls, scaler: TransferScaler, rows: EncodedRows, seed: int) -> TransferHyperparameters:
        """Draw from the posterior. A dozen rows cannot identify one value of each hyperparameter."""
        rows, table_count = rows.average_duplicates().subsample(_MAX_SAMPLING_ROWS, seed), len(scaler.unit_slopes)
        features = scaler.transform(rows.x)
        components = np.array([*_iterate_components(features, features)])
        per_table = np.repeat([_TABLE_SLOPE_PRIOR, _NONLINEAR_PRIOR], table_count, axis=0)
        shared = [*[_EFFECT_PRIOR] * 3, *[_VARIABLE_PRIOR] * 2, _DISAGREEMENT_PRIOR, _COMMON_SLOPE_PRIOR, _NOISE_PRIOR]
        medians, log_stds = np.vstack([per_table, shared]).T

        def build_draws(latents: np.ndarray) -> TransferHyperparameters:
            switches, logs = np.hsplit(latents, [table_count + 2])
            return cls._from_draws(scaler, switches, medians * np.exp(log_stds * logs))

        def compute_likelihood(latents: np.ndarray) -> np.ndarray:
            draws = build_draws(latents)
            covariances = draws.kernel.compute_covariance(features, features, components)
            return compute_log_likelihood(covariances, *draws.compute_noise_and_residuals(features, rows.z))

        dimension = table_count + 2 + len(medians)
        return build_draws(sample_metropolis(compute_likelihood, dimension, np.random.default_rng(seed)))

    @classmethod
    def _from_draws(cls, scaler: TransferScaler, switches: np.ndarray, variances: np.ndarray) -> Self:
        """`switches` has a standard normal latent for each table, for the effects, and for the unit slope."""
        is_used = switches[:, :-2] > _NO_SIGNAL_THRESHOLD * ~scaler.has_signal
        uses_effects, uses_unit_slope = (switches[:, [-2]] > 0) & scaler.has_signal.any(), switches[:, [-1]] > 0
        table_slopes, components, shared = np.hsplit(variances, [is_used.shape[1], -3])
        disagreement, common_slope, noise = shared.T
        # The tables in use share one slope on their mean prediction, and each has a small slope of its own.
        averaging = is_used / np.maximum(is_used.sum(axis=1, keepdims=True), 1)
        common_slope = common_slope[:, None] * np.where(uses_unit_slope, _UNIT_SLOPE_VARIANCE_FACTOR, 1)
        slope_covariances = (table_slopes * is_used)[:, None] * np.eye(is_used.shape[1])
        slope_covariances += (common_slope * averaging)[:, None] * averaging[:, :, None]
        is_component_used = np.hstack([is_used, uses_effects.repeat(3, axis=1), np.ones((len(is_used), 2))])
        kernel = TransferKernel(scaler, slope_covariances, components * is_component_used, noise + _JITTER)
        slope_means = uses_unit_slope * averaging * scaler.unit_slopes
        return cls(kernel, is_used, slope_means, disagreement * is_used.all(axis=1))

    def compute_noise_and_residuals(self, features: TransferFeatures, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each training row's noise variance, and its residual from the prior mean, for a standardised `y`."""
        noise = self.kernel.noise[:, None] + np.outer(self.disagreement_noise, features.predictions.var(axis=1))
        return noise, (y - y.mean() - self.slope_means @ features.predictions.T) / (y.std() + 1e-12)


@dataclass(frozen=True)
class TransferProcess:
    """The posterior mean averaged over the draws, with the variance of one process under their mean kernel.

    Both take the time of one kernel to predict, instead of one per draw.
    """

    mean_kernel_process: GaussianProcess
    intercept: float
    slopes: np.ndarray
    """On each related table's standardised prediction."""
    component_weights: np.ndarray
    """Of shape (n_components, n_rows)."""

    @classmethod
    def fit(cls, draws: TransferHyperparameters, rows: EncodedRows, seed: int) -> Self:
        rows, kernel = rows.average_duplicates().subsample(_MAX_TRAINING_ROWS, seed), draws.kernel
        features, (_, mean, std) = kernel.extract_features(rows.x), rows.standardise()
        noise, residuals = draws.compute_noise_and_residuals(features, rows.z)
        weights = std * Posterior(kernel, rows.x, residuals, noise).weights
        slopes = draws.slope_means + np.matvec(kernel.slope_covariances, weights @ features.predictions)
        arrays = kernel.slope_covariances, kernel.component_variances, kernel.noise, residuals, noise
        *mean_hyperparameters, mean_residuals, mean_noise = (array.mean(axis=0, keepdims=True) for array in arrays)
        mean_kernel = TransferKernel(kernel.scaler, *mean_hyperparameters)
        return cls(
            GaussianProcess(Posterior(mean_kernel, rows.x, mean_residuals, mean_noise), mean, std),
            mean + float(weights.sum(axis=1).mean()),
            slopes.mean(axis=0),
            kernel.component_variances.T @ weights / len(weights),
        )

    def refit(self, rows: EncodedRows, seed: int) -> Self:
        scaler = cast(TransferKernel, self.mean_kernel_process.posterior.kernel).scaler
        return self.fit(TransferHyperparameters.sample(scaler, rows, seed), rows, seed)

    def predict(self, x: np.ndarray) -> np.ndarray:
        posterior, means = self.mean_kernel_process.posterior, []
        for features in map(posterior.kernel.extract_features, posterior.split_rows(x)):
            components = _iterate_components(features, posterior.features)
            terms = map(np.matmul, components, self.component_weights, strict=True)
            means.append(self.intercept + features.predictions @ self.slopes + sum(terms))
        return np.concatenate(means)

    def predict_with_variance(self, x: np.ndarray) -> Moments:
        return self.predict(x), self.mean_kernel_process.predict_with_variance(x)[1]

    def predict_covariances(self, x: np.ndarray) -> Covariances:
        """Return none, because the mean kernel's covariance is not that of this model."""
        return []


@dataclass(frozen=True)
class ResidualModel:
    """A linear model of the rows of a `TransferEncoding`, plus an ensemble that is fitted to its residuals.

    With zero slopes and only the variables' columns, it is the model without related tables.
    """

    ensemble: WeightedEnsemble[Member]
    encoding: Encoding
    """Describes the ensemble's inputs, which are `columns` after subtracting `low` and dividing by `span`."""
    columns: np.ndarray
    low: np.ndarray
    span: np.ndarray
    slopes: np.ndarray

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x @ self.slopes + self.ensemble.predict(self._select_inputs(x))

    def predict_with_variance(self, x: np.ndarray) -> Moments:
        mean, variance = self.ensemble.predict_with_variance(self._select_inputs(x))
        return x @ self.slopes + mean, variance

    def predict_covariances(self, x: np.ndarray) -> Covariances:
        return self.ensemble.predict_covariances(self._select_inputs(x))

    def compute_residual_rows(self, rows: EncodedRows) -> EncodedRows:
        return EncodedRows(self._select_inputs(rows.x), rows.z - rows.x @ self.slopes, rows.groups)

    def refit(self, rows: EncodedRows, seed: int) -> Self:
        ensemble = refit_ensemble(self.ensemble, self.encoding, self.compute_residual_rows(rows), seed)
        return replace(self, ensemble=ensemble)

    def _select_inputs(self, x: np.ndarray) -> np.ndarray:
        return (x[:, self.columns] - self.low) / self.span


def fit_transfer(
    encoding: TransferEncoding,
    scale: Scale,
    rows: EncodedRows,
    base: WeightedEnsemble[Member],
    base_moments: np.ndarray,
    seed: int,
) -> tuple[WeightedEnsemble[ResidualModel | TransferProcess], np.ndarray, np.ndarray] | None:
    """Combine `base`, the model without related tables, with two that use them. None if `rows` support no table.

    Return the ensemble, whose first member is `base`, its out-of-fold mean and variance, and the posterior
    probability that each table is switched on.
    """
    scaler = TransferScaler.fit(encoding, scale, rows.x)
    draws = TransferHyperparameters.sample(scaler, rows, seed)
    if not (prior := _compute_prior_weight(draws)):
        return None
    process, inclusion = TransferProcess.fit(draws, rows, seed), draws.is_table_used.mean(axis=0)
    process_moments, slope_corrections = _cross_validate_process(process, draws, rows, seed)
    width, zero_slopes = scaler.variable_width, np.zeros(rows.x.shape[1])
    base_model = ResidualModel(
        base, Encoding(encoding.variables), np.arange(width), np.zeros(width), np.ones(width), zero_slopes
    )
    tables = np.flatnonzero(inclusion >= _MIN_RELATIVE_INCLUSION * inclusion.max())
    residual_model, residual_moments = _fit_residual_model(base_model, scaler, process.slopes, tables, rows, seed)
    residual_moments[0] += slope_corrections
    moments = np.dstack([base_moments, process_moments, residual_moments])

    def fit_weights(train: np.ndarray | slice) -> np.ndarray:
        exponent = min(_MAX_WEIGHT_EXPONENT, rows[train].group_count / _GROUPS_PER_EXPONENT)
        priors = np.array([1 - prior, prior / 2, prior / 2])
        scores = score_members(priors, moments[0, train] - rows.z[train, None], exponent)
        scores[scores < _MIN_WEIGHT * scores.sum()] = 0
        return scores / scores.sum()

    if (weights := fit_weights(slice(None)))[0] == 1:
        return None
    ensemble = WeightedEnsemble[ResidualModel | TransferProcess]((base_model, process, residual_model), weights)
    return ensemble, ensemble.cross_validate(moments, rows.split_folds(seed), fit_weights), inclusion


def _compute_prior_weight(draws: TransferHyperparameters) -> float:
    """Return the prior weight of the members with related tables, from the Bayes factor of any table against none."""
    probability = draws.is_table_used.any(axis=1).mean()
    prior_odds = max(2.0 ** draws.kernel.scaler.has_signal.sum() - 1, 1)
    evidence = float(probability / (probability + prior_odds * (1 - probability)))
    return min(evidence**_EVIDENCE_EXPONENT, _MAX_PRIOR_WEIGHT) if evidence >= _MIN_EVIDENCE else 0.0


def _cross_validate_process(
    process: TransferProcess, draws: TransferHyperparameters, rows: EncodedRows, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the out-of-fold mean and variance, and the change in each row's linear term under its fold's slopes.

    On a small sample, each fold draws its own hyperparameters, because `draws` would leak the validation rows.
    """
    moments, corrections, scaler = np.empty((2, len(rows))), np.empty(len(rows)), draws.kernel.scaler
    predictions = scaler.transform(rows.x).predictions
    for fold in rows.split_folds(seed):
        if rows.group_count < _MAX_SAMPLING_ROWS:
            draws = TransferHyperparameters.sample(scaler, rows[~fold], seed)
        fold_process = TransferProcess.fit(draws, rows[~fold], seed)
        moments[:, fold] = fold_process.predict_with_variance(rows.x[fold])
        centred = predictions[fold] - predictions[~fold].mean(axis=0)
        corrections[fold] = centred @ (fold_process.slopes - process.slopes)
    return moments, corrections


def _fit_residual_model(
    base: ResidualModel, scaler: TransferScaler, slopes: np.ndarray, tables: np.ndarray, rows: EncodedRows, seed: int
) -> tuple[ResidualModel, np.ndarray]:
    """Fit an ensemble to the residuals of `slopes`, with the predictions of `tables` as additional variables.

    Return the model, and its out-of-fold mean and variance.
    """
    prediction_columns, column_slopes = scaler.variable_width + np.arange(len(slopes)), np.zeros(rows.x.shape[1])
    column_slopes[prediction_columns] = slopes / scaler.stds[prediction_columns]
    added = prediction_columns[tables]
    encoders = [VariableEncoder(f"related[{table}]", None, Scale(0.0, 1.0, None), 0.5, (), False) for table in tables]
    model = ResidualModel(
        base.ensemble,
        Encoding((*base.encoding.variables, *encoders)),
        np.append(base.columns, added),
        np.append(base.low, rows.x[:, added].min(axis=0)),
        np.append(base.span, np.maximum(np.ptp(rows.x[:, added], axis=0), scaler.stds[added])),
        column_slopes,
    )
    ensemble, (mean, variance) = fit_ensemble(model.encoding, model.compute_residual_rows(rows), seed)
    return replace(model, ensemble=ensemble), np.array([rows.x @ column_slopes + mean, variance])
