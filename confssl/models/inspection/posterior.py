"""Plausible draws of the true response surface, given a fitted ensemble and the size of its errors.

A draw is a random mixture of the members plus an error. The error is a Gaussian process of main effects and
interactions with hyperparameters from a prior. It is conditioned to vanish at the measured rows, and scaled to an
out-of-fold residual. The members' own processes are unsuitable: fitted to few rows, they mistake a lack of evidence
for the absence of an effect.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from confssl.models.ensemble.weighted_ensemble import Forecast
from confssl.models.gaussian_process.posterior import Posterior
from confssl.models.inspection.options import Option, hash_rows
from confssl.models.optimization.space import ConfigurationSpace
from confssl.models.preprocessing.rows import split_into_blocks

_KERNEL_COUNT, _DRAWS_PER_KERNEL = 60, 5
DRAW_COUNT = _KERNEL_COUNT * _DRAWS_PER_KERNEL
_MAX_CONDITIONING_ROWS, _MAX_CALIBRATION_POINTS = 128, 256
_BLOCK_ENTRIES = 2_000_000
_INTERACTION_COUNT, _MAX_TERMS_PER_OPTION = 256, 12
# The prior of the error, chosen for the coverage and width of the intervals on the development tables.
_MIN_RELEVANCE, _RELEVANCE_EXPONENT, _RELEVANCE_LOG_STD, _INTERACTION_VARIANCE = 0.01, 0.7, 1.2, 0.2
_OUT_OF_FOLD_FACTOR, _RARE_CONFIGURATION_FACTOR, _RARE_CONFIGURATION_LOG_STD = 0.7, 0.2, 1.5
_MIN_UNSEEN_LEVEL_SHARE = 0.1


@dataclass(frozen=True)
class PointPredictions:
    """Distinct valid configurations, with the prediction of each ensemble member of positive weight."""

    level_indices: np.ndarray
    member_predictions: np.ndarray
    row_indices: list[np.ndarray]
    """For each configuration of each requested design, its row here, or -1 if it is invalid."""

    @classmethod
    def from_configurations(cls, forecast: Forecast, space: ConfigurationSpace, designs: list[np.ndarray]) -> Self:
        requested = np.vstack([design.reshape(-1, len(space.dimensions)) for design in designs])
        _, first_rows, inverse = np.unique(hash_rows(requested), return_index=True, return_inverse=True)
        existing, valid_blocks, predictions = np.flatnonzero(requested.min(axis=1)[first_rows] >= 0), [], []
        for block in split_into_blocks(existing, _BLOCK_ENTRIES // requested.shape[1]):
            if len(table := space.build_configurations(requested[first_rows[block]])):
                valid_blocks.append(block[table.index])
                predictions.append(forecast.ensemble.predict_members(forecast.encoding.encode(table)))
        valid, rows = np.concatenate(valid_blocks), np.full(len(first_rows), -1)
        rows[valid] = np.arange(len(valid))
        parts = np.split(rows[inverse], np.cumsum([design[..., 0].size for design in designs])[:-1])
        row_indices = [part.reshape(design.shape[:-1]) for part, design in zip(parts, designs, strict=True)]
        return cls(requested[first_rows[valid]], np.vstack(predictions), row_indices)


class _ErrorKernel:
    """Linear kernels on random features: products of random curves of up to four options, and a constant."""

    def __init__(self, options: list[Option], relevance: np.ndarray, rng: np.random.Generator) -> None:
        option_count = len(options)
        term_counts = np.array([min(2 * len(option.levels) - 3, _MAX_TERMS_PER_OPTION) for option in options])
        main = np.repeat(np.arange(option_count), term_counts)
        orders = np.minimum(rng.choice([2, 3, 4], _INTERACTION_COUNT, p=[0.5, 0.3, 0.2]), option_count)
        interacting = np.concatenate([rng.choice(option_count, order, replace=False, p=relevance) for order in orders])
        has_option = np.zeros((len(main) + _INTERACTION_COUNT + 1, option_count), dtype=bool)
        has_option[np.arange(len(main)), main] = True
        has_option[len(main) + np.repeat(np.arange(_INTERACTION_COUNT), orders), interacting] = True
        self._factors = [
            (option, terms, _sample_curves(option, len(terms), rng))
            for option, terms in zip(options, map(np.flatnonzero, has_option.T), strict=True)
        ]
        logs = rng.normal(0, _RELEVANCE_LOG_STD, (_KERNEL_COUNT, option_count)) @ has_option.T
        logs[:, len(main) :] += rng.standard_normal((_KERNEL_COUNT, 1))
        interaction_medians = np.full(_INTERACTION_COUNT, _INTERACTION_VARIANCE / _INTERACTION_COUNT)
        self.variances = np.hstack([(relevance / term_counts)[main], interaction_medians, 1]) * np.exp(logs)
        """The prior variance of each feature's coefficient, of shape (n_kernels, n_features)."""

    def extract_features(self, x: np.ndarray) -> np.ndarray:
        features = np.ones((self.variances.shape[1], len(x)), dtype=np.float32)
        for option, terms, curves in self._factors:
            features[terms] *= curves.take(option.get_level(x), axis=1)
        return features.T

    def compute_covariance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.array([first * variances @ second.T for variances in self.variances])

    def compute_variance(self, features: np.ndarray) -> np.ndarray:
        return self.variances @ np.square(features, dtype=float).T

    def sample_coefficients(self, x: np.ndarray, relative_noise: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw coefficients, of shape (n_features, n_draws), under which the error is 0 up to noise at `x`.

        Each is a prior draw minus its fit to those rows (pathwise conditioning; Wilson et al., 2020).
        """
        features = self.extract_features(x)
        noise = (relative_noise * self.compute_variance(features).mean(axis=1))[:, None]
        normal = rng.standard_normal((_KERNEL_COUNT, sum(features.shape), _DRAWS_PER_KERNEL)).transpose(2, 0, 1)
        prior = np.sqrt(self.variances) * normal[:, :, : -len(x)]
        posterior = Posterior(self, x, prior @ features.T + np.sqrt(noise) * normal[:, :, -len(x) :], noise)
        return (prior - self.variances * (posterior.weights @ features)).T.reshape(-1, DRAW_COUNT)


def _sample_curves(option: Option, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw standardised curves over the option's levels: random walks if they are ordered, else independent values."""
    curves = rng.standard_normal((count, len(option.levels)))
    curves = curves.cumsum(axis=1) if option.ordered else curves
    curves -= curves.mean(axis=1, keepdims=True)
    return (curves / curves.std(axis=1, keepdims=True)).astype(np.float32)


class ResponseSampler:
    """Evaluates `DRAW_COUNT` fixed draws of the scaled target.

    `shares` is each option's share of the ensemble's variance: errors are likelier along options that matter.
    `measured` and `sample` are the level indices of the measured configurations and of random valid ones.
    """

    def __init__(
        self,
        forecast: Forecast,
        space: ConfigurationSpace,
        options: list[Option],
        shares: np.ndarray,
        measured: np.ndarray,
        sample: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        ensemble, sample = forecast.ensemble, sample[:_MAX_CALIBRATION_POINTS]
        relevance = (shares + _MIN_RELEVANCE / len(options)) ** _RELEVANCE_EXPONENT
        self._rng, self._kernel = rng, _ErrorKernel(options, relevance / relevance.sum(), rng)
        self._mixtures = rng.dirichlet(ensemble.weights[ensemble.weights > 0], DRAW_COUNT).T.astype(np.float32)

        x = forecast.encoding.encode(space.build_configurations(sample))
        means, variances = ensemble.predict_with_variance(x)
        residuals, signal_variance = rng.choice(forecast.residual_quantiles, DRAW_COUNT), means.var()
        error_variances = _OUT_OF_FOLD_FACTOR * variances.mean() * np.square(residuals)
        member_noise = [noise for _, noise in ensemble.predict_covariances(x[:1])] or [error_variances.mean()]
        noise = rng.choice(member_noise, _KERNEL_COUNT) * rng.lognormal(size=_KERNEL_COUNT)
        noise_fractions = np.minimum(noise / (error_variances.mean() + 1e-30), 1).repeat(_DRAWS_PER_KERNEL)
        # A sample of n rows may miss a region of about 1/n of the space that is unlike the rest.
        rare_factors = _RARE_CONFIGURATION_FACTOR * rng.lognormal(0, _RARE_CONFIGURATION_LOG_STD, DRAW_COUNT)
        error_variances += rare_factors * signal_variance / len(measured)

        relative_noise = np.clip(noise / (signal_variance + 1e-30), 1e-3, 1)
        coefficients = self._kernel.sample_coefficients(measured[:_MAX_CONDITIONING_ROWS], relative_noise, rng)
        unscaled_variances = (self._kernel.extract_features(sample) @ coefficients).var(axis=0)
        scales = np.sqrt(error_variances * (1 - noise_fractions) / (unscaled_variances + 1e-30))
        self._coefficients = (coefficients * scales).astype(np.float32)
        # Part of the apparent noise may be interactions that are too fine for the model.
        self._nugget_stds = np.sqrt(error_variances * noise_fractions * rng.beta(0.5, 0.5, DRAW_COUNT)).astype(
            np.float32
        )
        # Out-of-fold residuals say nothing about an unmeasured level, which may differ as much as the others do.
        self._unseen_effects = [
            (option, novelty[:, None] * rng.normal(0, std, (1 if option.ordered else len(novelty), DRAW_COUNT)))
            for option, std in zip(options, np.sqrt(signal_variance * (shares + _MIN_UNSEEN_LEVEL_SHARE)), strict=True)
            if (novelty := option.compute_novelty(measured)).any()
        ]

    def sample(self, points: PointPredictions) -> np.ndarray:
        """Return the scaled target, of shape (n_points, DRAW_COUNT)."""
        blocks = split_into_blocks(points.level_indices, _BLOCK_ENTRIES // len(self._coefficients))
        y = np.vstack([self._kernel.extract_features(block) @ self._coefficients for block in blocks])
        y += points.member_predictions.astype(np.float32) @ self._mixtures
        y += self._rng.standard_normal(y.shape, dtype=np.float32) * self._nugget_stds
        for option, effects in self._unseen_effects:
            y += effects[option.get_level(points.level_indices)]
        return y
