"""A kernel for small samples, with sampled hyperparameters: main effects, pairs and a gated smooth interaction."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from confssl.models.gaussian_process.posterior import Factorisation, GaussianProcess, Posterior
from confssl.models.gaussian_process.samplers import sample_langevin
from confssl.models.preprocessing.encoding import clip_extrapolation
from confssl.models.preprocessing.rows import EncodedRows

# These constants and the prior were chosen on the development tables.
CHAIN_STEPS, _TEMPERATURE = 100, 0.15
_MAX_STEP_FEATURES = 6
_JITTER = 1e-6


class GatedFeatures(NamedTuple):
    values: np.ndarray
    """The varying columns and then the step features, all centred."""
    gates: np.ndarray
    """Each varying column's distance above its minimum, and then each one's distance below its maximum."""


@dataclass(frozen=True)
class StepBasis:
    """Adds smooth steps between a number's levels, whose weights let a kernel learn the spacing of the levels."""

    columns: np.ndarray
    """The encoded column of each feature."""
    knots: np.ndarray
    """For each step, the two levels between which it rises, and its height."""
    means: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray) -> Self:
        varying = np.flatnonzero(np.ptp(x, axis=0))
        columns = list(varying)
        knots: list[tuple[float, float, float]] = []
        for column in varying:
            if len(levels := np.unique(x[:, column])) > 2:
                edges = np.quantile(levels, np.linspace(0, 1, min(len(levels), _MAX_STEP_FEATURES + 1)))
                step_count = len(edges) - 1
                columns += [column] * step_count
                knots += zip(edges[:-1], edges[1:], [step_count**-0.5] * step_count, strict=True)
        low, high = x[:, varying].min(axis=0), x[:, varying].max(axis=0)
        uncentred = cls(np.array(columns, dtype=int), np.reshape(knots, (-1, 3)), np.zeros(len(columns)), low, high)
        return cls(uncentred.columns, uncentred.knots, uncentred.transform(x).values.mean(axis=0), low, high)

    def transform(self, x: np.ndarray) -> GatedFeatures:
        linear, stepped = np.hsplit(clip_extrapolation(x[:, self.columns]), [len(self.low)])
        start, stop, height = self.knots.T
        steps = height / 2 * np.tanh((2 * stepped - start - stop) / (stop - start))
        gates = np.maximum(np.hstack([linear - self.low, self.high - linear]), 0)
        return GatedFeatures(np.hstack([linear, steps]) - self.means, gates)


@dataclass(frozen=True)
class GatedKernel:
    """The sum of a constant, a linear term, a quadratic term and a squared exponential term times a linear gate.

    The gate lets interactions act only where an option is high or low. Each array has one row per kernel.
    """

    basis: StepBasis
    relevance: np.ndarray
    """Each feature's inverse squared length scale."""
    linear_weights: np.ndarray
    quadratic_weights: np.ndarray
    gate_weights: np.ndarray
    amplitude: np.ndarray
    """The variance of the squared exponential term."""
    noise: np.ndarray
    amplitude_slopes: np.ndarray
    """The slope on each column of that term's log standard deviation. The noise's slope is twice as steep."""
    outlier_factors: np.ndarray
    """A factor on the noise of each training row."""

    def extract_features(self, x: np.ndarray) -> GatedFeatures:
        return self.basis.transform(x)

    def compute_covariance(self, first: GatedFeatures, second: GatedFeatures) -> np.ndarray:
        return self._compute_terms(first, second)[0]

    def compute_variance(self, features: GatedFeatures) -> np.ndarray:
        squares = np.square(features.values).T
        smooth = self.amplitude * np.exp(2 * self._compute_log_std(features.values))
        gates = 1 + self.gate_weights @ np.square(features.gates).T
        return 1 + self.linear_weights @ squares + np.square(self.quadratic_weights @ squares) + smooth * gates

    def compute_noise(self, features: GatedFeatures) -> np.ndarray:
        return self.noise * np.exp(4 * self._compute_log_std(features.values))

    def condition(self, x: np.ndarray, y: np.ndarray) -> Posterior[GatedKernel]:
        """Return the posterior given the training rows, to which `outlier_factors` refers."""
        features = self.extract_features(x)
        noise = self.compute_noise(features) * self.outlier_factors
        return Posterior(self, x, y, noise + _compute_jitter(self.compute_variance(features)))

    def compute_gradient(self, features: GatedFeatures, y: np.ndarray) -> np.ndarray:
        """Return the log likelihood's gradient by the arrays' logarithms (`amplitude_slopes`: values), in order."""
        values, noise = features.values, self.compute_noise(features) * self.outlier_factors
        covariance, smooth, gated, quadratic_root = self._compute_terms(features, features)
        factorisation = Factorisation(covariance, noise + _compute_jitter(covariance.diagonal(0, 1, 2)))
        by_entry = factorisation.compute_likelihood_gradient(factorisation.solve(y))
        by_gated, by_noise = by_entry * gated, by_entry.diagonal(0, 1, 2) * noise
        by_row = by_gated.sum(axis=2)
        return np.hstack(
            [
                2 * self.relevance * (_apply_quadratic_forms(by_gated, values) - by_row @ np.square(values)),
                self.linear_weights * _apply_quadratic_forms(by_entry, values),
                2 * self.quadratic_weights * _apply_quadratic_forms(by_entry * quadratic_root, values),
                self.gate_weights * _apply_quadratic_forms(by_entry * smooth, features.gates),
                by_row.sum(axis=1, keepdims=True),
                by_noise.sum(axis=1, keepdims=True),
                (2 * by_row + 4 * by_noise) @ values[:, : self.amplitude_slopes.shape[1]],
                by_noise,
            ]
        )

    def _compute_terms(self, first: GatedFeatures, second: GatedFeatures) -> tuple[np.ndarray, ...]:
        """Return the covariance, the smooth term before and after gating, and the quadratic term's square root."""
        a, b = first.values, second.values
        smooth = _compute_inner_products(a, 2 * self.relevance, b)
        smooth += (offsets := self._compute_exponent_offsets(a))[:, :, None]
        smooth += ((offsets if a is b else self._compute_exponent_offsets(b)) + np.log(self.amplitude))[:, None]
        np.exp(smooth, out=smooth)
        gated = _compute_inner_products(first.gates, self.gate_weights, second.gates)
        gated += 1
        gated *= smooth
        quadratic_root = _compute_inner_products(a, self.quadratic_weights, b)
        covariance = _compute_inner_products(a, self.linear_weights, b)
        for term in (1, np.square(quadratic_root), gated):
            covariance += term
        return covariance, smooth, gated, quadratic_root

    def _compute_exponent_offsets(self, values: np.ndarray) -> np.ndarray:
        return self._compute_log_std(values) - self.relevance @ np.square(values).T

    def _compute_log_std(self, values: np.ndarray) -> np.ndarray:
        return self.amplitude_slopes @ values[:, : self.amplitude_slopes.shape[1]].T


def _compute_jitter(variances: np.ndarray) -> np.ndarray:
    return _JITTER * variances.max(axis=1, keepdims=True) ** 0.5


def _compute_inner_products(first: np.ndarray, weights: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the pairwise inner products of rows, under each row of `weights`."""
    return first @ (weights[:, :, None] * second.T)


def _apply_quadratic_forms(forms: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return np.einsum("kij,ij->kj", forms @ columns, columns)


class _Prior:
    """Log hyperparameters as a linear map of standard normal latents. Those shared by a variable induce sparsity."""

    def __init__(self, basis: StepBasis, variable_indices: np.ndarray, row_count: int) -> None:
        column_count, variables = len(basis.low), variable_indices[basis.columns]
        is_step, gate_count = np.arange(len(variables)) >= column_count, 2 * column_count
        # Indicator matrices that share a latent among all features, a variable's features, or a variable's steps.
        shared = np.ones((len(variables), 1))
        variable = (variables[:, None] == np.unique(variables)).astype(float)
        steps = (variable * is_step[:, None])[:, variable[is_step].any(axis=0)]
        # Each step of a number, and each category of a variable, also has a latent of its own.
        feature = np.eye(len(variables))[:, is_step | (variable @ variable[~is_step].sum(axis=0) > 1)]
        means = {
            "relevance": -1.5 - 0.5 * is_step,
            "linear": -3.5 - 0.5 * is_step,
            "quadratic": -2.0 - is_step,
            "gates": np.full(gate_count, -2.0),
            "amplitude": np.array([-3.0]),
            "noise": np.array([-3.0]),
            "slopes": np.zeros(column_count),
            "outliers": np.zeros(row_count),
        }
        latent_groups = [
            {"relevance": 1.5 * variable, "linear": 1.5 * variable, "quadratic": 1.5 * variable},
            {"relevance": steps, "linear": steps},
            {"relevance": feature, "linear": feature},
            {"relevance": np.hstack([1.5 * shared, 2.5 * variable, 0.5 * steps])},
            {"linear": np.hstack([1.5 * shared, 1.5 * variable, 0.5 * steps, 0.5 * feature])},
            {"quadratic": np.hstack([shared, 1.5 * variable, feature])},
            {"gates": np.hstack([np.ones((gate_count, 1)), 4 * np.eye(gate_count)])},
            {"amplitude": np.array([[1.5]])},
            {"noise": np.array([[3.0]])},
            {"slopes": 0.15 * np.eye(column_count)},
            {"outliers": 0.7 * np.eye(row_count)},
        ]
        widths = [next(iter(group.values())).shape[1] for group in latent_groups]
        blocks = [
            [group.get(name, np.zeros((len(mean), width))) for group, width in zip(latent_groups, widths, strict=True)]
            for name, mean in means.items()
        ]
        self.loadings, self._basis, self._mean = np.block(blocks), basis, np.concatenate([*means.values()])
        self._fields = [slice(*ends) for ends in pairwise(accumulate(map(len, means.values()), initial=0))]

    def build_kernel(self, latents: np.ndarray) -> GatedKernel:
        values = self._mean + latents @ self.loadings.T
        *logs, slopes, outliers = (values[:, field] for field in self._fields)
        return GatedKernel(self._basis, *[*map(np.exp, logs), slopes, np.exp(outliers)])


def fit_gated_process(variable_indices: np.ndarray, rows: EncodedRows, chain_count: int, seed: int) -> GaussianProcess:
    """Fit a mixture of processes, with two kernels from each Langevin chain on the tempered posterior."""
    rows, mean, std = rows.average_duplicates().standardise()
    basis, rng = StepBasis.fit(rows.x), np.random.default_rng(seed)
    prior, features = _Prior(basis, variable_indices, len(rows)), basis.transform(rows.x)
    draws = sample_langevin(
        lambda latents: prior.build_kernel(latents).compute_gradient(features, rows.z) @ prior.loadings,
        0.3 * rng.standard_normal((chain_count, prior.loadings.shape[1])),
        (CHAIN_STEPS * 3 // 5, CHAIN_STEPS),
        _TEMPERATURE,
        rng,
    )
    return GaussianProcess(prior.build_kernel(draws).condition(rows.x, rows.z), mean, std)
