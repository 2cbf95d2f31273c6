from dataclasses import fields, replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from confssl.models.gaussian_process.additive_kernel import fit_additive_process
from confssl.models.gaussian_process.gated_kernel import fit_gated_process
from confssl.models.preprocessing.rows import EncodedRows


@pytest.fixture(scope="module")
def process():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(0, 2, (20, 2)), rng.integers(0, 5, 20) / 4, rng.random(20), np.zeros(20)])
    y = x[:, 0] * x[:, 2] + np.sin(4 * x[:, 3]) + rng.normal(0, 0.1, 20)
    return fit_gated_process(np.arange(5), EncodedRows(x, y, np.arange(20)), 1, 0)


def test_gradient_matches_finite_differences(process):
    kernel, features, y = process.posterior.kernel, process.posterior.features, process.posterior.y

    def compute_log_likelihood(name, index, step):
        values = getattr(kernel, name).copy()
        values[0, index] += step if name == "amplitude_slopes" else values[0, index] * np.expm1(step)
        posterior = replace(kernel, **{name: values}).condition(process.posterior.x, y)
        covariance = posterior.kernel.compute_covariance(features, features)[0] + np.diag(posterior.noise[0])
        return multivariate_normal.logpdf(y, cov=covariance)

    expected = [
        (compute_log_likelihood(field.name, index, 1e-3) - compute_log_likelihood(field.name, index, -1e-3)) / 2e-3
        for field in fields(kernel)[1:]
        for index in range(getattr(kernel, field.name).shape[1])
    ]
    assert kernel.compute_gradient(features, y)[0] == pytest.approx(expected, abs=2e-3)


def test_measurement_variance_is_latent_variance_plus_noise(process):
    x, kernel = np.random.default_rng(1).random((7, 5)), process.posterior.kernel
    mean, variance = process.predict_with_variance(x)
    noise = process.target_std**2 * kernel.compute_noise(kernel.extract_features(x)).mean(axis=0)
    assert mean == pytest.approx(process.predict(x))
    assert variance == pytest.approx(process.predict_covariance(x)[0].diagonal() + noise)


def test_error_is_lower_than_additive_kernel_when_switch_gates_effects_and_noise():
    rng = np.random.default_rng(0)
    x, variables = np.column_stack([rng.integers(0, 2, (500, 8)), rng.integers(0, 9, 500) / 8]), np.arange(9)
    truth = x[:, 0] * (np.sqrt(x[:, 8]) + x[:, 1] * x[:, 2]) + 0.3 * x[:, 3]
    rows, errors = EncodedRows(x, truth + rng.normal(0, 0.01 + 0.2 * x[:, 0]), np.arange(500)), []
    for seed in range(5):
        train = rows.subsample(50, seed)
        models = fit_gated_process(variables, train, 4, seed), fit_additive_process("matern", variables, train, seed)
        errors.append([np.abs(model.predict(x) - truth).mean() for model in models])
    gated_error, additive_error = np.mean(errors, axis=0)
    assert gated_error < 0.95 * additive_error
