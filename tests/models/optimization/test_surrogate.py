import numpy as np
import pandas as pd
from scipy.optimize import approx_fprime

from confssl.config.dataset import Knowledge
from confssl.models.optimization.strategy import CandidateFeatures, Surrogate, SurrogateKernel

TABLE = pd.DataFrame(np.random.default_rng(0).integers(2, size=(40, 6))).add_prefix("x")
FEATURES = CandidateFeatures.from_candidates(TABLE, Knowledge(), [])
TARGET = 2.0 * (TABLE["x0"] ^ TABLE["x1"]).to_numpy() - 1


def test_gradient_matches_finite_differences():
    x, y = FEATURES.x[:10].astype(float), TARGET[:10]
    directions = np.array([1.0, 0, -0.5, 0, 0, 0])

    def compute_log_likelihood(logs):
        kernel = SurrogateKernel(np.exp(logs)[None], directions)
        covariance = kernel.compute_covariance(x, x)[0] + kernel.noise * np.eye(10)
        [residuals] = kernel.compute_residuals(x, y)
        squares = residuals @ np.linalg.solve(covariance, residuals)
        return -6 * np.log(squares + 2) - np.linalg.slogdet(covariance)[1] / 2

    logs = np.linspace(0, -3, 8)
    gradient = SurrogateKernel(np.exp(logs)[None], directions).compute_gradient(x, y)[0]
    np.testing.assert_allclose(gradient, approx_fprime(logs, compute_log_likelihood, 1e-6), atol=1e-4)


def test_sampled_kernels_identify_pure_interaction():
    rows = np.arange(25)
    kernel = SurrogateKernel.sample(FEATURES, rows, TARGET[rows], np.random.default_rng(0))
    weights = np.median(kernel.hyperparameters[:, :-2], axis=0)
    assert weights[:2].min() > 10 * weights[2:].max()
    means = Surrogate(FEATURES, kernel, rows, TARGET[rows]).predict(np.arange(25, 40)).means.mean(axis=0)
    np.testing.assert_allclose(means, TARGET[25:], atol=0.2)


def test_conditioning_on_mean_reduces_variance_like_measuring():
    kernel, all_rows = SurrogateKernel.from_prior_median(FEATURES), np.arange(40)
    conditioned, measured = (Surrogate(FEATURES, kernel, np.arange(n), np.zeros(n)).predict(all_rows) for n in (4, 6))
    conditioned.condition_on_mean(4, kernel.noise)
    conditioned.condition_on_mean(5, kernel.noise)
    np.testing.assert_allclose(conditioned.variances, measured.variances)
