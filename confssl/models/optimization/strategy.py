"""Bayesian optimisation over a table of candidates: a space-filling start, and then expected improvement.

The surrogate is a Gaussian process with sampled hyperparameters. A few measurements cannot identify the options that
matter: at the posterior mode some would be dismissed, and the search would never vary them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.special import erfcx, log_ndtr, ndtri

from confssl.config.dataset import Knowledge, Variable
from confssl.core.threads import limit_threads
from confssl.models.gaussian_process.posterior import Factorisation, Posterior, Prediction
from confssl.models.gaussian_process.samplers import sample_overdamped_langevin
from confssl.models.optimization.candidates import is_legal
from confssl.models.preprocessing.encoding import Encoding, Scale, VariableEncoder
from confssl.models.transfer.related_tables import Related, fit_related_models

_MAX_STEPS_PER_VARIABLE, _MAX_STEP_FEATURES = 8, 256
_STEP_WEIGHT_FRACTION = 0.2
"""The fraction of a number's weight that goes to the steps between its levels, and not to its trend."""
_RELATED_WEIGHT = 1.5
"""The total weight of the related tables, relative to that of the variables."""
_DECLARED_SLOPE_Z_SCORE, _RELATED_SLOPE_Z_SCORE = 1.0, 0.6
_SLOPE_SIGNS, _CURVATURE_SIGNS = {"rising": 1.0, "falling": -1.0}, {"valley": 1.0, "peaked": -1.0}
# Log-normal priors, as (median, standard deviation of the logarithm).
_WEIGHT_PRIOR, _LINEAR_PRIOR, _NOISE_PRIOR = (0.5, 0.7), (2.0, 1.0), (0.003, 2.0)
_VARIABLE_LOG_STD, _FEATURE_LOG_STD = 1.5, 1.3
_AMPLITUDE_PRIOR_ROWS, _JITTER = 2, 1e-4
_MAX_DRAWS, _MIN_DRAWS, _DRAWS_TIMES_ROWS = 12, 3, 480
_MAX_SAMPLING_ROWS = 100
_INITIAL_ROWS, _INITIAL_ROWS_WITH_PRIOR = 4, 3
"""The measurements needed before their values are used, without and with declared shapes or related tables."""
_INITIAL_EXPLORATION_STDS = 3.0
_STD_INFLATION = 1.25
"""Real systems have heavier tails than a Gaussian process predicts."""
_SUCCESS_EXPONENT = 3
"""The power of the probability of success in the acquisition function. A failed run also yields no value."""
_MAX_TRAINING_ROWS, _SHORTLIST_SIZE = 600, 1000
_MAX_CONDITIONED_ROWS = 200
"""Applies separately to a batch, to the pending rows and to the failed rows. Each makes the next update slower."""


@dataclass(frozen=True)
class CandidateFeatures:
    x: np.ndarray
    """One row per candidate. Each column has mean 0."""
    variable_indices: np.ndarray
    """The index of each column's variable or related table."""
    weights: np.ndarray
    """The prior weight of each column's squared differences."""
    directions: np.ndarray
    """The prior mean of the target's slope on each column, in prior standard deviations."""

    @classmethod
    def from_candidates(cls, candidates: pd.DataFrame, knowledge: Knowledge, related: Sequence[np.ndarray]) -> Self:
        """`related` holds each related table's standardised predictions for the candidates."""
        variables = Encoding.fit(candidates, knowledge).variables
        max_steps = min(_MAX_STEPS_PER_VARIABLE, _MAX_STEP_FEATURES // len(variables))
        indices, columns, statistics = [], [], []
        for index, variable in enumerate(variables):
            codes, levels = pd.factorize(candidates[variable.name], use_na_sentinel=False)
            declared = knowledge.get_variable(variable.name)
            for values, weight, direction in _iterate_features(variable, pd.Series(levels), declared, max_steps):
                if values.min() < values.max():
                    indices.append(index)
                    columns.append((values - values.take(codes).mean()).astype(np.float32).take(codes))
                    statistics.append((weight, direction, columns[-1].var()))
        weights, directions, variances = np.reshape(statistics, (-1, 3)).T
        related_fractions = np.ones(len(related)) / max(len(related), 1)
        return cls(
            np.ascontiguousarray(np.array([*columns, *related], dtype=np.float32).reshape(-1, len(candidates)).T),
            np.append(indices, len(variables) + np.arange(len(related))).astype(int),
            np.append(weights / (weights @ variances), _RELATED_WEIGHT * related_fractions),
            np.append(_DECLARED_SLOPE_Z_SCORE * directions, _RELATED_SLOPE_Z_SCORE * np.sqrt(related_fractions)),
        )


def _iterate_features(
    variable: VariableEncoder, levels: pd.Series, declared: Variable, max_steps: int
) -> Iterator[tuple[np.ndarray, float, float]]:
    """Yield a category's indicators, or a number's missing indicator, position, curvature and steps.

    Each is its values at `levels`, its weight, and 1 or -1 if the target is declared to rise or fall with it, else 0.
    """
    encoded = variable.encode(levels)
    if variable.scale is None:
        yield from ((indicator, 0.5, 0) for indicator in encoded.T)
        return
    yield from ((is_missing, 1, 0) for is_missing in encoded.T[1:])
    distinct, codes = np.unique(position := encoded[:, 0], return_inverse=True)
    direction = _SLOPE_SIGNS.get(declared.shape or "", 0)
    if len(distinct) <= 2:
        yield position, 1, direction
        return
    ranks = codes / (len(distinct) - 1)
    if not declared.scale:
        # Levels are usually chosen to be roughly equidistant in their effect.
        position = (position + ranks) / 2
    yield position, 1 - _STEP_WEIGHT_FRACTION, direction
    if declared.shape in _CURVATURE_SIGNS:
        yield np.square(2 * position - 1), 1, _CURVATURE_SIGNS[declared.shape]
    step_count = min(len(distinct) - 1, max_steps)
    for step in range(step_count):
        yield np.clip(ranks * step_count - step, 0, 1), _STEP_WEIGHT_FRACTION / step_count, 0


@dataclass(frozen=True)
class SurrogateKernel:
    """A constant, a linear term and a squared exponential term, which share one weight per feature."""

    hyperparameters: np.ndarray
    """For each kernel: the features' weights, the variance of the linear term, and that of the noise."""
    directions: np.ndarray

    @classmethod
    def from_prior_median(cls, features: CandidateFeatures) -> Self:
        medians = np.append(features.weights * _WEIGHT_PRIOR[0], [_LINEAR_PRIOR[0], _NOISE_PRIOR[0]])
        return cls(medians[None], features.directions)

    @classmethod
    def sample(cls, features: CandidateFeatures, rows: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Self:
        """Draw kernels from the posterior, given the target `y` of the candidates `rows`. More rows need fewer."""
        draw_count = int(np.clip(_DRAWS_TIMES_ROWS // len(rows), _MIN_DRAWS, _MAX_DRAWS))
        sample = rng.permutation(len(rows))[:_MAX_SAMPLING_ROWS]
        x, prior = features.x[rows[sample]].astype(float), _Prior(features)

        def compute_gradient(latents: np.ndarray) -> np.ndarray:
            kernel = cls(prior.transform(latents), features.directions)
            return prior.backpropagate(kernel.compute_gradient(x, y[sample]))

        latents = rng.standard_normal((draw_count, len(prior.log_stds)))
        draws = sample_overdamped_langevin(compute_gradient, latents, 0.375 / np.maximum(prior.log_stds**2, 1), rng)
        return cls(prior.transform(draws), features.directions)

    @property
    def noise(self) -> np.ndarray:
        return self.hyperparameters[:, -1] + _JITTER

    @property
    def slopes(self) -> np.ndarray:
        """The prior mean's slopes. They scale with the weights, so an irrelevant feature loses its declared slope."""
        return self.directions * np.sqrt(self.hyperparameters[:, [-2]] * self.hyperparameters[:, :-2])

    def extract_features(self, x: np.ndarray) -> np.ndarray:
        return x.astype(float)

    def compute_covariance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        # Each term is one matrix product, with additional columns for the parts that depend on a single row.
        weights, width = self.hyperparameters[:, :-2], first.shape[1]
        left, right = np.ones((len(weights), len(first), width + 2)), np.ones((len(weights), width + 2, len(second)))
        left[:, :, :width], left[:, :, -1] = first * (2 * weights[:, None]), -weights @ np.square(first).T
        right[:, :width], right[:, -2] = second.T, -weights @ np.square(second).T
        covariance = np.exp(exponents := left @ right, out=exponents)
        right[:, :width] *= self.hyperparameters[:, -2, None, None] / 2
        right[:, -2], right[:, -1] = 1, 0
        covariance += left @ right
        return covariance

    def compute_variance(self, features: np.ndarray) -> np.ndarray:
        return 2 + self.hyperparameters[:, [-2]] * (self.hyperparameters[:, :-2] @ np.square(features).T)

    def compute_residuals(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return `y` minus each kernel's prior mean."""
        return y - y.mean() - self.slopes @ (x - x.mean(axis=0)).T

    def compute_gradient(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the gradient by the log hyperparameters of the log likelihood, with the amplitude integrated out."""
        weights, linear_variance = self.hyperparameters[:, :-2], self.hyperparameters[:, -2, None, None]
        inner = ((x * weights[:, None]).reshape(-1, x.shape[1]) @ x.T).reshape(-1, len(x), len(x))
        half_exponents = inner - inner.diagonal(0, 1, 2)[:, None]
        smooth = np.exp(half_exponents + half_exponents.mT)
        factorisation = Factorisation(linear_variance * inner + smooth + 1, self.noise[:, None])
        dual = factorisation.solve(residuals := self.compute_residuals(x, y))
        amplitudes = _estimate_amplitudes(residuals, dual)
        by_entry = factorisation.compute_likelihood_gradient(dual / np.sqrt(amplitudes))
        by_exponent = 2 * by_entry * smooth
        by_inner = linear_variance * by_entry + by_exponent
        np.einsum("kii->ki", by_inner)[:] -= by_exponent.sum(axis=1)
        by_weight = np.einsum("knf,nf->kf", (by_inner.reshape(-1, len(x)) @ x).reshape(-1, *x.shape), x)
        by_linear, by_noise = np.einsum("kij,kij->k", by_entry, inner), by_entry.trace(axis1=1, axis2=2)
        by_slope = (dual / amplitudes) @ (x - x.mean(axis=0)) * self.slopes / 2
        gradient = self.hyperparameters * np.column_stack([by_weight, by_linear, by_noise])
        gradient[:, :-2] += by_slope
        gradient[:, -2] += by_slope.sum(axis=1)
        return gradient


def _estimate_amplitudes(residuals: np.ndarray, dual: np.ndarray) -> np.ndarray:
    """Return the posterior estimate of a factor on each kernel, of shape (n_kernels, 1)."""
    return (np.vecdot(residuals, dual)[:, None] + _AMPLITUDE_PRIOR_ROWS) / (dual.shape[1] + _AMPLITUDE_PRIOR_ROWS)


class _Prior:
    """Maps standard normal latents to hyperparameters.

    A weight is the product of a global factor, one per variable and one per feature. Their wide log-normal priors
    make a few variables, and a few of their levels, matter far more than the others.
    """

    def __init__(self, features: CandidateFeatures) -> None:
        _, self._starts, self._variables, counts = np.unique(
            features.variable_indices, return_index=True, return_inverse=True, return_counts=True
        )
        per_feature, per_variable = _FEATURE_LOG_STD * (counts[self._variables] > 1), [_VARIABLE_LOG_STD] * len(counts)
        shared = [_LINEAR_PRIOR[1], _NOISE_PRIOR[1], _WEIGHT_PRIOR[1]]
        self.log_stds = np.concatenate([per_feature, shared, per_variable])
        self._medians = SurrogateKernel.from_prior_median(features).hyperparameters
        # Without this correction, the wide priors would raise the expected sum of the weights.
        self._medians[:, :-2] *= np.exp(-(_VARIABLE_LOG_STD**2) / 4)

    def transform(self, latents: np.ndarray) -> np.ndarray:
        width, scaled = len(self._variables), latents * self.log_stds
        logs, global_factor, per_variable = scaled[:, : width + 2], scaled[:, width + 2, None], scaled[:, width + 3 :]
        logs[:, :width] += global_factor + per_variable[:, self._variables]
        return self._medians * np.exp(logs)

    def backpropagate(self, gradient: np.ndarray) -> np.ndarray:
        """Convert a gradient by the log hyperparameters to one by the latents."""
        by_variable = np.add.reduceat(gradient[:, :-2], self._starts, axis=1)
        return np.hstack([gradient, by_variable.sum(axis=1, keepdims=True), by_variable]) * self.log_stds


class Surrogate:
    """The posterior under each kernel, with a linear prior mean, given the target `y` of the candidates `rows`."""

    def __init__(self, features: CandidateFeatures, kernel: SurrogateKernel, rows: np.ndarray, y: np.ndarray) -> None:
        self._candidates, x = features.x, features.x[rows].astype(float)
        self.posterior = Posterior(kernel, x, kernel.compute_residuals(x, y), kernel.noise[:, None])
        self._intercepts = (y.mean() - kernel.slopes @ x.mean(axis=0))[:, None]
        self._amplitudes = _estimate_amplitudes(self.posterior.y, self.posterior.weights)

    def predict(self, rows: np.ndarray) -> Prediction:
        """Predict the candidates `rows`. The variances lack the amplitude, which `compute_stds` applies."""
        prediction = self.posterior.predict(self._candidates[rows])
        prediction.means += self._intercepts + self.posterior.kernel.slopes @ prediction.features.T
        return prediction

    def compute_stds(self, prediction: Prediction) -> np.ndarray:
        return np.sqrt(self._amplitudes * np.maximum(prediction.variances, _JITTER**2))


class BayesianSearch:
    """Chooses candidates by expected improvement, weighted by a second model's probability that the run succeeds.

    Declared shapes and the predictions of related tables enter the prior mean, so measurements can override them.
    """

    def __init__(self, candidates: pd.DataFrame, knowledge: Knowledge, related: Related, seed: int) -> None:
        with limit_threads():
            models = fit_related_models(related, candidates, knowledge)
            predictions = [_compute_scores(model.predict(candidates)) for model in models if model.has_signal]
        self._features = CandidateFeatures.from_candidates(candidates, knowledge, [*filter(np.any, predictions)])
        self._seed, self._is_legal = seed, is_legal(candidates, knowledge)

    def choose(
        self,
        measured: np.ndarray,
        values: np.ndarray,
        pending: np.ndarray,
        is_available: np.ndarray,
        count: int,
        maximise: bool,
    ) -> np.ndarray:
        """Return the indices of `count` distinct available candidates. They depend only on the arguments and the seed.

        `measured` and `pending` are indices of candidates. A value that is not finite is a failed run.
        """
        rng = np.random.default_rng([self._seed, len(measured)])
        available = rng.permutation(np.flatnonzero(is_available))  # This order breaks ties.
        if not self._features.x.size or not count:
            return available[:count]
        features = replace(self._features, directions=self._features.directions * (-1 if maximise else 1))
        if not len(measured) and not len(pending):
            prior_means = features.x @ SurrogateKernel.from_prior_median(features).slopes[0]
            first = available[[prior_means[available].argmin()]]
            is_remaining = is_available & (np.arange(len(is_available)) != first)
            return np.append(first, self.choose(measured, values, first, is_remaining, count - 1, maximise))
        runs = pd.Series(np.where(np.isfinite(values), values, np.nan), index=measured)
        medians, started = runs.dropna().groupby(level=0).median(), np.union1d(measured, pending).astype(int)
        with limit_threads():
            objective = _Objective(features, medians, started, self._is_legal, maximise, rng)
            success_terms = _compute_success_terms(features, runs.isna().groupby(level=0).mean(), available, rng)
            failed, pending = (
                rng.permutation(np.setdiff1d(rows, objective.rows).astype(int))[:_MAX_CONDITIONED_ROWS]
                for rows in (measured, pending)
            )
            return objective.select_batch(success_terms, available, failed, pending, count)


def _compute_scores(values: np.ndarray) -> np.ndarray:
    """Average the standardised values and their normal scores, so that an outlier cannot mask the other differences."""
    normal_scores = ndtri((pd.Series(values).rank().to_numpy() - 0.5) / len(values))
    return _standardise(_standardise(values) + _standardise(normal_scores))


def _standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / values.std() if np.ptp(values) else np.zeros(len(values))


def _fit_surrogate(features: CandidateFeatures, rows: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> Surrogate:
    """Fit to all `rows`, or if they are too many to the best ones and a sample of the others."""
    best, others = np.split(np.argsort(y, kind="stable"), [_MAX_TRAINING_ROWS // 2])
    kept = np.append(best, rng.permutation(others)[: _MAX_TRAINING_ROWS // 2])
    return Surrogate(features, SurrogateKernel.sample(features, rows[kept], y[kept], rng), rows[kept], y[kept])


def _compute_success_terms(
    features: CandidateFeatures, failure_rates: pd.Series, available: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the term that each available candidate's probability of success adds to the log acquisition function."""
    if not failure_rates.any():
        return np.zeros(len(available))
    undirected = replace(features, directions=np.zeros_like(features.directions))
    model = _fit_surrogate(undirected, failure_rates.index.to_numpy(), 1 - 2 * failure_rates.to_numpy(), rng)
    predictions = map(model.predict, model.posterior.split_rows(available))
    log_probabilities = np.hstack([log_ndtr(block.means / model.compute_stds(block)) for block in predictions])
    return _SUCCESS_EXPONENT * np.logaddexp.reduce(log_probabilities)


class _Objective:
    """A surrogate of the scores, of which lower is better, trained on the candidates `rows`."""

    def __init__(
        self,
        features: CandidateFeatures,
        medians: pd.Series,
        started: np.ndarray,
        is_legal: np.ndarray,
        maximise: bool,
        rng: np.random.Generator,
    ) -> None:
        initial_rows = _INITIAL_ROWS_WITH_PRIOR if features.directions.any() else _INITIAL_ROWS
        self._is_space_filling = len(medians) < initial_rows or medians.nunique() < 2
        if self._is_space_filling:
            self.rows = rng.permutation(started)[:_MAX_TRAINING_ROWS]
            kernel = SurrogateKernel.from_prior_median(features)
            self._surrogate = Surrogate(features, kernel, self.rows, features.x[self.rows] @ kernel.slopes[0])
        else:
            self.rows, values = medians.index.to_numpy(), medians.to_numpy()
            scores = _compute_scores(Scale.from_target(values).transform(values)) * (-1 if maximise else 1)
            # A run outside the constraints, such as with an easier workload, may be better than every candidate.
            self._best_score = float(scores[is_legal[self.rows]].min(initial=scores.max()))
            self._surrogate = _fit_surrogate(features, self.rows, scores, rng)

    def select_batch(
        self, success_terms: np.ndarray, available: np.ndarray, failed: np.ndarray, pending: np.ndarray, count: int
    ) -> np.ndarray:
        """Select one candidate at a time, as if the earlier ones were measured at their means (kriging believer)."""
        predictions = map(self._surrogate.predict, self._surrogate.posterior.split_rows(available))
        acquisition = np.concatenate([self._compute_acquisition(block, []) for block in predictions]) + success_terms
        if count == 1 and not len(failed) and not len(pending):
            return available[[acquisition.argmax()]]
        # The best candidates may all be neighbours, so the shortlist also has as many random ones.
        best = np.argsort(-acquisition, kind="stable")[: max(_SHORTLIST_SIZE, count)]
        shortlist = np.union1d(best, np.arange(len(available))[:_SHORTLIST_SIZE])
        rows, noise = np.concatenate([available[shortlist], pending, failed]), self._surrogate.posterior.kernel.noise
        prediction = self._surrogate.predict(rows)
        for index in range(len(shortlist), len(rows)):
            prediction.condition_on_mean(index, noise)
        pending_indices = list(range(len(shortlist), len(shortlist) + len(pending)))
        selected: list[int] = []
        while len(selected) < count:
            acquisition = self._compute_acquisition(prediction, pending_indices + selected)[: len(shortlist)]
            acquisition += success_terms[shortlist]
            acquisition[selected] = -np.inf
            step_size = 1 if len(selected) < _MAX_CONDITIONED_ROWS else count - len(selected)
            selected += np.argsort(-acquisition, kind="stable")[:step_size].tolist()
            prediction.condition_on_mean(selected[-1], noise)
        return rows[selected]

    def _compute_acquisition(self, prediction: Prediction, assumed: list[int]) -> np.ndarray:
        """Return the log expected improvement over the best score and over the means at the indices `assumed`.

        During the space-filling start, return a confidence bound instead.
        """
        stds = self._surrogate.compute_stds(prediction)
        if self._is_space_filling:
            return (_INITIAL_EXPLORATION_STDS * stds - prediction.means)[0]
        best = prediction.means[:, assumed].min(axis=1, keepdims=True, initial=self._best_score)
        stds *= _STD_INFLATION
        z = np.clip((best - prediction.means) / stds, -1e4, 30)
        # The logarithm of E[max(z + N(0, 1), 0)], in a form that does not underflow.
        improvements = np.log(stds * (1 / np.sqrt(2 * np.pi) + z / 2 * erfcx(-z / np.sqrt(2)))) - np.square(z) / 2
        return np.logaddexp.reduce(improvements)
