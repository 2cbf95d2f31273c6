"""A kernel with one Matern term per variable and one interaction term, with hyperparameters at their posterior mode.

scikit-learn has no additive kernel. Variables have few levels, so each term is evaluated once per pair of levels,
and a sparse matrix sums the terms for each pair of rows.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy import sparse

from confssl.models.gaussian_process.posterior import Factorisation, GaussianProcess, Posterior
from confssl.models.gaussian_process.samplers import find_posterior_mode
from confssl.models.preprocessing.encoding import find_levels, split_by_variable
from confssl.models.preprocessing.rows import EncodedRows

type Levels = list[tuple[np.ndarray, np.ndarray]]
"""For each variable, its distinct levels and each row's index among them."""

MAX_TUNING_ROWS, _MAX_TRAINING_ROWS = 200, 1000
_JITTER = 1e-6
# Log-normal priors, as (median, standard deviation of the logarithm).
_RELEVANCE_PRIOR, _ROUGHNESS_PRIOR, _INTERACTION_PRIOR, _NOISE_PRIOR = (0.25, 3.0), (1.0, 2.0), (0.5, 1.5), (0.01, 2.0)
# A product of one factor per variable already contains the main effects.
_MAIN_EFFECT_PRIORS = {"matern": (0.1, 2.0), "product": (1e-4, 2.0)}


@dataclass(frozen=True)
class AdditiveKernel:
    """A batch of one kernel. Its `interaction` is "matern" (an ARD kernel) or "product" (one factor per variable)."""

    interaction: str
    hyperparameters: np.ndarray
    """Each variable's relevance, then their main effects' variances, then their roughness (inverse squared length
    scale), and finally the variances of the interaction term and of the noise."""
    variable_indices: np.ndarray

    @property
    def noise(self) -> np.ndarray:
        return self.hyperparameters[-1:] + _JITTER

    def extract_features(self, x: np.ndarray) -> Levels:
        return [find_levels(block) for block in split_by_variable(x, self.variable_indices)]

    def compute_covariance(self, first: Levels, second: Levels) -> np.ndarray:
        main_effects, summands = [], []
        for variable, ((levels, _), (other_levels, other_codes)) in enumerate(zip(first, second, strict=True)):
            distances = _compute_squared_distances(levels, other_levels)
            main_effect, summand = islice(self.iterate_terms(distances, variable), 2)
            main_effects.append(main_effect[:, other_codes])
            summands.append(summand[:, other_codes])
        summation = _build_summation_matrix([codes for _, codes in first], [len(levels) for levels, _ in first])
        main_effects[0] += 1
        interaction = next(self.iterate_interaction(summation @ np.vstack(summands)))
        return (summation @ np.vstack(main_effects) + interaction)[None]

    def compute_variance(self, features: Levels) -> np.ndarray:
        return 1 + self.hyperparameters[:-2].reshape(3, -1)[1].sum() + self.hyperparameters[-2]

    def compute_noise(self, features: Levels) -> np.ndarray:
        return self.noise

    def condition(self, x: np.ndarray, y: np.ndarray) -> Posterior[AdditiveKernel]:
        return Posterior(self, x, y, self.noise[:, None])

    def iterate_terms(self, squared_distances: np.ndarray, variable: np.ndarray | int) -> Iterator[np.ndarray]:
        """Yield a variable's main effect and its summand in the interaction term, and then lazily their derivatives.

        Those are of the main effect by log roughness, and of the summand by log relevance and by log roughness.
        """
        relevance, variance, roughness = self.hyperparameters[:-2].reshape(3, -1).take(variable, axis=1)
        correlation = next(matern := _iterate_matern(squared_distances * roughness))
        yield variance * correlation
        if self.interaction == "matern":
            yield (summand := relevance * squared_distances)
        else:
            weight = relevance / (1 + relevance)
            yield np.log(factor := 1 + weight * (correlation - 1))
        derivative = next(matern) * squared_distances * roughness
        yield variance * derivative
        if self.interaction == "matern":
            yield from (summand, np.zeros_like(summand))
        else:
            yield from ((1 - weight) * (1 - 1 / factor), weight * derivative / factor)

    def iterate_interaction(self, sums: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the interaction term at the `sums` of the variables' summands, and then lazily its derivative."""
        values = _iterate_matern(sums) if self.interaction == "matern" else (np.exp(sums),) * 2
        return (self.hyperparameters[-2] * value for value in values)


def _iterate_matern(squared_distances: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the Matern 5/2 correlation, and then lazily its derivative by the squared distance."""
    distances = np.sqrt(5 * squared_distances)
    decay = np.exp(-distances)
    distances += 1
    yield (distances + 5 / 3 * squared_distances) * decay
    yield -5 / 6 * distances * decay


def _compute_squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the pairwise squared distances between one variable's levels. Different categories are at distance 1."""
    if first.shape[1] > 2:
        mismatches = first.sum(axis=1)[:, None] + second.sum(axis=1) - 2 * first @ second.T
        return np.minimum(mismatches / 2, 1)
    return np.square(first[:, None] - second[None]).sum(axis=2) / first.shape[1]


def _build_summation_matrix(codes: Sequence[np.ndarray], table_sizes: Sequence[int]) -> sparse.csr_array:
    """Return the matrix whose product with stacked per-variable tables sums each table's entry at its `codes`."""
    columns = (np.column_stack(codes) + np.cumsum([0, *table_sizes[:-1]])).ravel()
    starts = np.arange(0, len(columns) + 1, len(table_sizes))
    return sparse.csr_array((np.ones(len(columns)), columns, starts), shape=(len(starts) - 1, sum(table_sizes)))


def _tune_kernel(interaction: str, variable_indices: np.ndarray, rows: EncodedRows) -> AdditiveKernel:
    """Return the kernel at the posterior mode. Only one triangle of the covariance matrix is computed."""
    row_count, variable_count = len(rows), variable_indices[-1] + 1
    first, second = np.tril_indices(row_count)
    diagonal, triangle = np.flatnonzero(first == second), second * row_count + first
    tables, entries = [], []
    for levels, codes in map(find_levels, split_by_variable(rows.x, variable_indices)):
        table, inverse = np.unique(_compute_squared_distances(levels, levels), return_inverse=True)
        entries.append(inverse.reshape(len(levels), -1)[codes[first], codes[second]])
        tables.append(table)
    table_sizes = [len(table) for table in tables]
    squared_distances, variables = np.concatenate(tables), np.repeat(np.arange(variable_count), table_sizes)
    summation = _build_summation_matrix(entries, table_sizes)
    transposed, covariance = summation.T, np.zeros((1, row_count, row_count))

    def compute_likelihood(log_hyperparameters: np.ndarray) -> tuple[float, np.ndarray]:
        kernel = AdditiveKernel(interaction, np.exp(log_hyperparameters), variable_indices)
        terms = kernel.iterate_terms(squared_distances, variables)
        main, summand, main_by_roughness, summand_by_relevance, summand_by_roughness = terms
        joint, joint_by_sum = kernel.iterate_interaction(summation @ summand)
        covariance.ravel()[triangle] = 1 + summation @ main + joint
        factorisation = Factorisation(covariance, kernel.noise)
        weights = factorisation.solve(rows.z)
        by_entry = 2 * factorisation.compute_likelihood_gradient(weights).take(triangle)
        by_entry[diagonal] /= 2
        by_main, by_summand = transposed @ by_entry, transposed @ (by_entry * joint_by_sum)
        by_roughness = by_main * main_by_roughness + by_summand * summand_by_roughness
        by_term = by_summand * summand_by_relevance, by_main * main, by_roughness
        by_shared = by_entry @ joint, kernel.hyperparameters[-1] * by_entry[diagonal].sum()
        gradient = np.concatenate([*(np.bincount(variables, values) for values in by_term), by_shared])
        return -(weights[0] @ rows.z + factorisation.log_determinants[0]) / 2, gradient

    priors = np.repeat([_RELEVANCE_PRIOR, _MAIN_EFFECT_PRIORS[interaction], _ROUGHNESS_PRIOR], variable_count, axis=0)
    medians, log_stds = np.array([*priors, _INTERACTION_PRIOR, _NOISE_PRIOR]).T
    mode = find_posterior_mode(compute_likelihood, np.log(medians), log_stds)
    return AdditiveKernel(interaction, np.exp(mode), variable_indices)


def fit_additive_process(
    kernel: str | AdditiveKernel, variable_indices: np.ndarray, rows: EncodedRows, seed: int
) -> GaussianProcess:
    """Fit a process with the given `kernel`, or with a newly tuned one if only its interaction is given."""
    rows, mean, std = rows.average_duplicates().standardise()
    if not isinstance(kernel, AdditiveKernel):
        kernel = _tune_kernel(kernel, variable_indices, rows.subsample(MAX_TUNING_ROWS, seed))
    rows = rows.subsample(_MAX_TRAINING_ROWS, seed)
    return GaussianProcess(kernel.condition(rows.x, rows.z), mean, std)
