"""Exact Gaussian process regression, for a batch of kernels at once.

A batch has one kernel for each draw of the hyperparameters. It is the first axis of every array below.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from scipy.linalg import blas, lapack

from confssl.models.preprocessing.rows import split_into_blocks

_BLOCK_ENTRIES, _MIN_BLOCK_ROWS = 60_000, 32


class Kernel[Features](Protocol):
    """A batch of covariance functions."""

    def extract_features(self, x: np.ndarray) -> Features:
        """Convert rows to the form that the other methods take."""

    def compute_covariance(self, first: Features, second: Features) -> np.ndarray:
        """Return a new array of shape (n_kernels, n_first, n_second)."""

    def compute_variance(self, features: Features) -> np.ndarray:
        """Return the diagonal of the covariance, broadcastable to (n_kernels, n_rows)."""


class NoisyKernel[Features](Kernel[Features], Protocol):
    """A kernel with a model of the measurement noise."""

    @property
    def noise(self) -> np.ndarray:
        """Each kernel's noise variance at a typical row."""

    def compute_noise(self, features: Features) -> np.ndarray:
        """Return the noise variance of a new measurement, broadcastable to (n_kernels, n_rows)."""


class Factorisation:
    """The inverse Cholesky factors of `covariances` plus a diagonal of `noise`, which is added in place.

    Only the upper triangles are read.
    """

    def __init__(self, covariances: np.ndarray, noise: np.ndarray) -> None:
        np.einsum("kii->ki", covariances)[:] += noise
        self._inverses = np.empty_like(covariances)
        for inverse, covariance in zip(self._inverses, covariances, strict=True):
            factor, status = lapack.dpotrf(covariance.T, lower=True)
            if status:
                raise np.linalg.LinAlgError(f"leading minor {status} of a covariance matrix is not positive definite.")
            inverse[:] = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]

    @property
    def log_determinants(self) -> np.ndarray:
        return -2 * np.log(self._inverses.diagonal(0, 1, 2)).sum(axis=1)

    def solve(self, y: np.ndarray) -> np.ndarray:
        """Multiply by the inverse covariances. `y` has shape (n_rows,) or (..., n_kernels, n_rows)."""
        return np.vecmat(np.matvec(self._inverses, y), self._inverses)

    def whiten(self, cross_covariances: np.ndarray) -> np.ndarray:
        """Apply the inverse factors, in place, to the rows of an array of shape (n_kernels, n_new, n_rows)."""
        for matrix, inverse in zip(cross_covariances, self._inverses, strict=True):
            matrix[:] = blas.dtrmm(1.0, inverse.T, matrix.T, trans_a=True, overwrite_b=True).T
        return cross_covariances

    def compute_likelihood_gradient(self, weights: np.ndarray) -> np.ndarray:
        """Return the gradient of the log marginal likelihood by the covariances, where `weights` is ``solve(y)``."""
        gradient = weights[:, :, None] * weights[:, None]
        gradient -= self._inverses.mT @ self._inverses
        gradient *= 0.5
        return gradient


def compute_log_likelihood(covariances: np.ndarray, noise: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the log marginal likelihood of `y` under each kernel, up to a constant, without inverting a factor."""
    # With y as an additional row, the last row of the Cholesky factor is the whitened y.
    bordered = np.full(np.add(covariances.shape, [0, 1, 1]), 1e100)
    bordered[:, :-1, :-1] = covariances
    np.einsum("kii->ki", bordered)[:, :-1] += noise
    bordered[:, -1, :-1] = bordered[:, :-1, -1] = y
    factors = np.linalg.cholesky(bordered)
    return -np.square(factors[:, -1, :-1]).sum(axis=1) / 2 - np.log(factors.diagonal(0, 1, 2)[:, :-1]).sum(axis=1)


@dataclass(frozen=True)
class Posterior[K: Kernel[Any]]:
    """Zero-mean Gaussian processes, one per kernel, conditioned on the same rows."""

    kernel: K
    x: np.ndarray
    y: np.ndarray
    """Of shape (n_rows,) or (n_kernels, n_rows). `weights` also supports a leading axis of several outputs."""
    noise: np.ndarray
    """The noise variance of each measurement, of shape (n_kernels, n_rows) or (n_kernels, 1)."""

    @cached_property
    def features(self) -> Any:
        return self.kernel.extract_features(self.x)

    @cached_property
    def factorisation(self) -> Factorisation:
        return Factorisation(self.kernel.compute_covariance(self.features, self.features), self.noise)

    @cached_property
    def weights(self) -> np.ndarray:
        """The dual coefficients, of shape (..., n_kernels, n_rows)."""
        return self.factorisation.solve(self.y)

    def split_rows(self, x: np.ndarray, column_count: int | None = None) -> list[np.ndarray]:
        """Split `x` so that each block's covariances with `column_count` rows (default: training) fit the CPU cache."""
        entries_per_row = len(self.noise) * (column_count or len(self.x))
        return split_into_blocks(x, max(_BLOCK_ENTRIES // entries_per_row, _MIN_BLOCK_ROWS))

    def predict_mean(self, x: np.ndarray) -> np.ndarray:
        """Return the means alone, of shape (n_kernels, n_new)."""
        blocks = map(self.kernel.extract_features, self.split_rows(x))
        return np.hstack([np.matvec(self.kernel.compute_covariance(b, self.features), self.weights) for b in blocks])

    def predict(self, x: np.ndarray) -> Prediction:
        return Prediction(self, x)


class Prediction:
    """The joint distribution of the noise-free values at `x`. `means` and `variances` have shape (n_kernels, n_new)."""

    def __init__(self, posterior: Posterior[Any], x: np.ndarray) -> None:
        self._posterior, self._kernel, self._x = posterior, posterior.kernel, x
        self.features = self._kernel.extract_features(x)
        cross_covariances = self._kernel.compute_covariance(self.features, posterior.features)
        self.means = np.matvec(cross_covariances, posterior.weights)
        self._whitened = posterior.factorisation.whiten(cross_covariances)
        self._updates = self._whitened[:, :, :0]
        self.variances = self._kernel.compute_variance(self.features) - np.vecdot(self._whitened, self._whitened)

    def compute_mean_covariance(self) -> np.ndarray:
        """Return the covariance between the rows, averaged over the kernels."""
        blocks = map(self._kernel.extract_features, self._posterior.split_rows(self._x, len(self._x)))
        prior = np.vstack([self._kernel.compute_covariance(block, self.features).sum(axis=0) for block in blocks])
        whitened = np.hstack([*self._whitened, *self._updates])
        return (prior - whitened @ whitened.T) / len(self.means)

    def condition_on_mean(self, index: int, noise: np.ndarray) -> None:
        """Update the variances as if row `index` were measured at its mean, with each kernel's `noise` variance."""
        row = self._kernel.extract_features(self._x[[index]])
        covariances = self._kernel.compute_covariance(row, self.features)[:, 0]
        for whitened in (self._whitened, self._updates):
            covariances -= np.matvec(whitened, whitened[:, index])
        covariances /= np.sqrt(np.maximum(covariances[:, index], 0) + noise)[:, None]
        self.variances -= np.square(covariances)
        self._updates = np.dstack([self._updates, covariances])


@dataclass(frozen=True)
class GaussianProcess:
    """A regressor: the equally weighted mixture of the processes of a `posterior` of the standardised target."""

    posterior: Posterior[NoisyKernel[Any]]
    target_mean: float
    target_std: float

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.target_mean + self.target_std * self.posterior.predict_mean(x).mean(axis=0)

    def predict_with_variance(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the variance of a new measurement."""
        moments = []
        for block in map(self.posterior.predict, self.posterior.split_rows(x)):
            variances = np.maximum(block.variances, 0) + self.posterior.kernel.compute_noise(block.features)
            moments.append((block.means.mean(axis=0), variances.mean(axis=0) + block.means.var(axis=0)))
        mean, variance = np.hstack(moments)
        return self.target_mean + self.target_std * mean, self.target_std**2 * variance

    def predict_covariance(self, x: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the covariance between the noise-free values at `x`, and the noise variance of a measurement."""
        prediction = self.posterior.predict(x)
        deviations = prediction.means - prediction.means.mean(axis=0)
        covariance = prediction.compute_mean_covariance() + deviations.T @ deviations / len(deviations)
        return self.target_std**2 * covariance, self.target_std**2 * float(self.posterior.kernel.noise.mean())
