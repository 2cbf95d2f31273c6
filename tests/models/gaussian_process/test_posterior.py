"""The batched posterior, against scikit-learn's Gaussian process for each kernel of the batch."""

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from confssl.models.gaussian_process.posterior import Posterior, compute_log_likelihood

RNG = np.random.default_rng(0)
X_TRAIN, X_TEST, Y = RNG.random((12, 2)), RNG.random((5, 2)), RNG.standard_normal(12)
NOISE, LENGTH_SCALES = RNG.uniform(0.01, 0.2, (2, 12)), (0.3, 1.0)


class RbfKernel:
    def extract_features(self, x):
        return x

    def compute_covariance(self, first, second):
        return np.array([RBF(length_scale)(first, second) for length_scale in LENGTH_SCALES])

    def compute_variance(self, features):
        return np.ones(1)


@pytest.fixture
def posterior():
    return Posterior(RbfKernel(), X_TRAIN, Y, NOISE)


@pytest.fixture(scope="module")
def references():
    return [
        GaussianProcessRegressor(RBF(length_scale), alpha=noise, optimizer=None).fit(X_TRAIN, Y)
        for length_scale, noise in zip(LENGTH_SCALES, NOISE, strict=True)
    ]


def test_moments_match_scikit_learn(posterior, references):
    means, covariances = zip(*(reference.predict(X_TEST, return_cov=True) for reference in references), strict=True)
    prediction = posterior.predict(X_TEST)
    np.testing.assert_allclose(prediction.means, means)
    np.testing.assert_allclose(posterior.predict_mean(X_TEST), means)
    np.testing.assert_allclose(prediction.variances, np.diagonal(covariances, 0, 1, 2))
    np.testing.assert_allclose(prediction.compute_mean_covariance(), np.mean(covariances, axis=0))


def test_log_likelihood_matches_scikit_learn(references):
    actual = compute_log_likelihood(RbfKernel().compute_covariance(X_TRAIN, X_TRAIN), NOISE, Y)
    expected = [reference.log_marginal_likelihood_value_ for reference in references]
    np.testing.assert_allclose(actual - len(Y) / 2 * np.log(2 * np.pi), expected)


def test_outputs_on_leading_axis_are_solved_independently(posterior):
    outputs = np.array([Y, 2 * Y, -Y])[:, None]
    expected = np.multiply.outer([1, 2, -1], posterior.weights)
    np.testing.assert_allclose(Posterior(RbfKernel(), X_TRAIN, outputs, NOISE).weights, expected)
