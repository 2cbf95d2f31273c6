"""Inference of kernel hyperparameters: their posterior mode, or draws from short parallel Markov chains.

The samplers work on latent vectors with a standard normal prior, one chain to a row. Each kernel maps these to its
hyperparameters.
"""

from collections.abc import Callable, Collection

import numpy as np
lazy from scipy.optimize import minimize

_LATENT_BOUND = 4.0
"""Latent values are clipped to this magnitude, beyond which a covariance may be too ill-conditioned to factorise."""
_LANGEVIN_STEP_SIZE, _LANGEVIN_MOMENTUM = 0.4, 0.9
_METROPOLIS_CHAINS, _METROPOLIS_STEPS, _METROPOLIS_THINNING = 24, 80, 10
_INITIAL_PRIOR_DRAWS, _COORDINATES_PER_PROPOSAL = 256, 3


def find_posterior_mode(
    compute_likelihood: Callable[[np.ndarray], tuple[float, np.ndarray]], prior_mean: np.ndarray, prior_std: np.ndarray
) -> np.ndarray:
    """Maximise the posterior under independent normal priors. The callable gives a log likelihood and its gradient."""

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_likelihood, gradient = compute_likelihood(parameters)
        latent = (parameters - prior_mean) / prior_std
        return latent @ latent / 2 - log_likelihood, latent / prior_std - gradient

    bounds, options = np.column_stack([prior_mean - 12, prior_mean + 7]), {"maxiter": 40, "ftol": 1e-4}
    result = minimize(compute_loss, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    # The search amplifies rounding errors, which differ between processors.
    return result.x.round(2)


def sample_langevin(
    compute_gradient: Callable[[np.ndarray], np.ndarray],
    latents: np.ndarray,
    kept_steps: Collection[int],
    temperature: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Run unadjusted Langevin chains with momentum from `latents`, and stack their states after the `kept_steps`.

    `compute_gradient` gives the log likelihood's gradient. Each coordinate's step size adapts as in RMSProp.
    """
    momentum, mean_square, draws = np.zeros(latents.shape), np.full(latents.shape, 4.0), []
    noise_std = np.sqrt(temperature * (1 - _LANGEVIN_MOMENTUM**2))
    for step in range(1, max(kept_steps) + 1):
        gradient = compute_gradient(latents) - latents
        mean_square = 0.9 * mean_square + 0.1 * np.square(gradient)
        step_size = _LANGEVIN_STEP_SIZE / np.sqrt(np.maximum(mean_square, 1))
        momentum = _LANGEVIN_MOMENTUM * momentum + step_size * gradient + noise_std * rng.standard_normal(latents.shape)
        latents = _clip_latents(latents + step_size * momentum)
        if step in kept_steps:
            draws.append(latents)
    return np.vstack(draws)


def sample_overdamped_langevin(
    compute_gradient: Callable[[np.ndarray], np.ndarray],
    latents: np.ndarray,
    step_sizes: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Run 30 unadjusted Langevin steps without momentum, with a fixed step size for each coordinate."""
    for _ in range(30):
        gradient = compute_gradient(_clip_latents(latents)) - latents
        # No step is rejected, so the drift is clipped.
        latents = latents + np.clip(step_sizes * gradient, -0.7, 0.7)
        latents += np.sqrt(2 * step_sizes) * rng.standard_normal(latents.shape)
    return _clip_latents(latents)


def sample_metropolis(
    compute_log_likelihood: Callable[[np.ndarray], np.ndarray], dimension: int, rng: np.random.Generator
) -> np.ndarray:
    """Run Metropolis chains, which need no gradient, from importance-resampled prior draws. Return thinned states."""
    latents = _clip_latents(rng.standard_normal((_INITIAL_PRIOR_DRAWS, dimension)))
    current = compute_log_likelihood(latents)
    starts = np.argmax(current + rng.gumbel(size=(_METROPOLIS_CHAINS, len(current))), axis=1)
    latents, current, draws = latents[starts], current[starts], []
    for step in range(1, _METROPOLIS_STEPS + 1):
        # A preconditioned Crank-Nicolson proposal preserves the prior, so acceptance depends on the likelihood alone.
        step_size = rng.choice([0.3, 1.0], (len(latents), 1))
        step_size = step_size * (rng.random(latents.shape) < _COORDINATES_PER_PROPOSAL / dimension)
        proposals = _clip_latents(np.sqrt(1 - step_size**2) * latents + step_size * rng.standard_normal(latents.shape))
        proposed = compute_log_likelihood(proposals)
        accepted = proposed - current > np.log(rng.random(len(latents)))
        latents, current = np.where(accepted[:, None], proposals, latents), np.where(accepted, proposed, current)
        if 2 * step > _METROPOLIS_STEPS and step % _METROPOLIS_THINNING == 0:
            draws.append(latents)
    return np.vstack(draws)


def _clip_latents(latents: np.ndarray) -> np.ndarray:
    return latents.clip(-_LATENT_BOUND, _LATENT_BOUND)
