"""The additive model behind the Configuration Health Index: one shape-constrained curve per variable.

In a wide table, only selected variables get a curve, and the curves' residuals select the variables that interact.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lapack
lazy from scipy.optimize import nnls

from confssl.models.preprocessing.encoding import (
    HIGH_CARDINALITY_THRESHOLD,
    Encoding,
    VariableEncoder,
    clip_extrapolation,
    decode_categories,
    find_levels,
    split_by_variable,
)
from confssl.models.preprocessing.rows import EncodedRows, split_into_blocks

# A curve is a sum of ramps. Its shape fixes the signs of the saturating ramps' and the hinge ramps' weights.
_SATURATION_KNOTS, _HINGE_KNOTS, _KNOT_WIDTH = np.array([0.12, 0.35, 0.65, 3.0]), np.array([0.2, 0.5, 0.8]), 0.08
_SHAPE_SIGNS = {"flat": (0, 0), "rising": (1, 0), "falling": (-1, -1), "peaked": (1, -1), "valley": (-1, 1)}
_RAMP_SIGNS = {
    shape: np.repeat(signs, [len(_SATURATION_KNOTS), len(_HINGE_KNOTS)]) for shape, signs in _SHAPE_SIGNS.items()
}
_PARAMETER_COUNTS = {"flat": 0, "rising": 1, "falling": 1, "peaked": 2, "valley": 2}
_RAMP_RIDGE, _CATEGORY_RIDGE = 0.02, 0.2
_MIN_UNEXPLAINED_VARIANCE = 0.003
_MAX_BACKFIT_ITERATIONS, _BACKFIT_TOLERANCE = 30, 1e-4
# With fewer repeated categories, an effect cannot be separated from noise, and keeps a fifth of the residual.
_MIN_CATEGORY_REPEATS, _DEFAULT_SHRINKAGE = 5, 4.0
_SIGNAL_TO_NOISE_GRID = np.append(0, np.logspace(-2, 4, 25))
_MIN_DEVIANCE_GAIN_OF_SLOPES = 4.0
_MAX_MAIN_VARIABLES, _MIN_INTERACTION_VARIABLES, _MAX_PAIRS = 32, 8, 8
_MAX_SELECTION_ROWS = 2000
_MAX_STEPS_WITHOUT_IMPROVEMENT = 8


@dataclass(frozen=True)
class Curves:
    """A sum of one fitted curve per variable. For a target on a log scale, the curves multiply."""

    variable_indices: np.ndarray
    shapes: tuple[str, ...]
    weights: tuple[np.ndarray, ...]
    intercept: float
    slopes: np.ndarray | None = None
    """In a wide table, one slope per encoded column, for the variables that have no curve."""

    @property
    def curve_variables(self) -> list[int]:
        """The indices of the variables that have a curve."""
        return [index for index, weights in enumerate(self.weights) if len(weights)]

    def predict(self, x: np.ndarray) -> np.ndarray:
        if self.slopes is None:
            return self.intercept + self.compute_effects(x).sum(axis=1)
        return self.intercept + clip_extrapolation(x) @ self.slopes + sum(self._evaluate_curves(x))

    def compute_effects(self, x: np.ndarray) -> np.ndarray:
        """Return each variable's term of the sum, of shape (n_rows, n_variables)."""
        if self.slopes is None:
            return np.column_stack(list(self._evaluate_curves(x)))
        starts = np.searchsorted(self.variable_indices, np.arange(len(self.shapes)))
        effects = np.add.reduceat(clip_extrapolation(x) * self.slopes, starts, axis=1)
        for index, curve in zip(self.curve_variables, self._evaluate_curves(x), strict=True):
            effects[:, index] = curve
        return effects

    def compute_influence(self, x: np.ndarray) -> np.ndarray:
        """Return the standard deviation of each variable's effect over `x`, normalised to sum to 1."""
        stds = self.compute_effects(x).std(axis=0) + 1e-9
        return stds / stds.sum()

    def _evaluate_curves(self, x: np.ndarray) -> Iterator[np.ndarray]:
        for index in self.curve_variables:
            block, weights = x[:, self.variable_indices == index], self.weights[index]
            if len(weights) > HIGH_CARDINALITY_THRESHOLD:
                yield np.append(weights, 0)[decode_categories(block, len(weights))]
            else:
                design, codes = _build_design(block, self.shapes[index])
                yield (design @ weights)[codes]


def _build_design(block: np.ndarray, shape: str | None) -> tuple[np.ndarray, np.ndarray | slice]:
    """Return a variable's design matrix over its levels, and the index that expands it to all rows.

    A number's columns are smooth ramps from (0, 0) to (1, 1), followed by any missing-value indicator.
    """
    if shape == "category":
        return block, slice(None)
    levels, codes = find_levels(block)
    u = np.append(clip_extrapolation(levels[:, 0]), [0, 1])[:, None] / _KNOT_WIDTH
    ramps = np.hstack(
        [-np.logaddexp(-u, -_SATURATION_KNOTS / _KNOT_WIDTH), np.logaddexp(u, _HINGE_KNOTS / _KNOT_WIDTH)]
    )
    return np.hstack([(ramps[:-2] - ramps[-2]) / (ramps[-1] - ramps[-2]), levels[:, 1:]]), codes


class _ShapeRegression:
    """Ridge regression under the sign constraints of each variable's shape, solved from the Gram matrix."""

    def __init__(self, variables: Sequence[VariableEncoder], blocks: Sequence[np.ndarray], rows: EncodedRows) -> None:
        level_designs = map(_build_design, blocks, [variable.shape for variable in variables], strict=True)
        designs = [design[codes] for design, codes in level_designs]
        self.design = np.hstack([np.empty((len(rows), 0)), *designs])
        self.ends = np.cumsum([design.shape[1] for design in designs], dtype=int)
        self.means = self.design.mean(axis=0)
        self.design -= self.means
        self.shapes = [variable.shape or "flat" for variable in variables]
        self._gram, self._group_count = self.design.T @ self.design, rows.group_count
        self._signs, self._is_unconstrained = np.zeros(len(self.means)), np.zeros(len(self.means), dtype=bool)
        self._starts, self._variables = np.append(0, self.ends[:-1]), variables
        self._level_counts = [len(np.unique(block[:, 0])) for block in blocks]
        for index, shape in enumerate(self.shapes):
            self._set_shape(index, shape)

    def set_target(self, y: np.ndarray) -> None:
        self._moments, self._total_squares = self.design.T @ (y - y.mean()), y.var() * len(y)
        self._solution_cache: dict[bytes, np.ndarray] = {}

    def select_shapes(self) -> None:
        """Select each undeclared shape by AIC, and each missing-value effect by BIC, one variable at a time."""
        for _ in range(2):
            for index, variable in enumerate(self._variables):
                if variable.has_missing:
                    column = self.ends[index] - 1
                    self._is_unconstrained[column] = min((False, True), key=lambda on: self._compute_bic(column, on))
                if variable.shape is None and self._level_counts[index] > 1:
                    shapes = list(_RAMP_SIGNS)[: 3 if self._level_counts[index] == 2 else None]
                    self._set_shape(index, min(shapes, key=lambda shape: self._compute_aic(index, shape)))

    def solve(self) -> np.ndarray:
        """Return the weights under the current shapes. Shape selection revisits most combinations of them."""
        if (key := self._signs.tobytes() + self._is_unconstrained.tobytes()) in self._solution_cache:
            return self._solution_cache[key]
        unconstrained = self._is_unconstrained
        signs = np.where(unconstrained, 1, self._signs)
        # An unconstrained column enters twice, once with each sign.
        columns = np.concatenate([np.flatnonzero(signs), np.flatnonzero(unconstrained)])
        weights = self._solution_cache[key] = np.zeros(len(signs))
        if len(columns):
            signs = np.concatenate([signs[signs != 0], -signs[unconstrained]])
            ridge = np.diag(np.where(unconstrained[columns], _CATEGORY_RIDGE, _RAMP_RIDGE))
            # At this size, the checks in scipy.linalg's wrappers take longer than the LAPACK routines.
            factor = lapack.dpotrf(self._gram[columns].take(columns, axis=1) * (signs[:, None] * signs) + ridge)[0]
            target = lapack.dtrtrs(factor, self._moments[columns] * signs, trans=True)[0]
            np.add.at(weights, columns, signs * nnls(factor, target, maxiter=50 * len(columns))[0])
        return weights

    def _set_shape(self, index: int, shape: str) -> None:
        self.shapes[index], start = shape, self._starts[index]
        if shape == "category":
            self._is_unconstrained[start : self.ends[index]] = True
        else:
            self._signs[start : start + len(_RAMP_SIGNS[shape])] = _RAMP_SIGNS[shape]

    def _compute_aic(self, index: int, shape: str) -> float:
        self._set_shape(index, shape)
        return self._compute_deviance() + 2 * _PARAMETER_COUNTS[shape]

    def _compute_bic(self, column: int, has_effect: bool) -> float:
        self._is_unconstrained[column] = has_effect
        return self._compute_deviance() + has_effect * np.log(self._group_count)

    def _compute_deviance(self) -> float:
        weights = self.solve()
        error = self._total_squares - 2 * weights @ self._moments + weights @ self._gram @ weights
        return self._group_count * np.log(error + _MIN_UNEXPLAINED_VARIANCE * self._total_squares + 1e-12)


class _CategoryEffects:
    """Each category's mean residual, shrunk by the ratio of the variance within and between categories."""

    def __init__(self, block: np.ndarray, category_count: int) -> None:
        self._codes = decode_categories(block, category_count)
        self._counts = np.bincount(self._codes, minlength=category_count)
        self.weights = np.zeros(category_count)

    def fit_predict(self, residuals: np.ndarray) -> np.ndarray:
        residuals, counts, is_seen = residuals - residuals.mean(), self._counts, self._counts > 0
        sums = np.bincount(self._codes, residuals, len(counts))
        means, shrinkage = sums / np.maximum(counts, 1), _DEFAULT_SHRINKAGE
        if (repeat_count := len(residuals) - is_seen.sum()) >= _MIN_CATEGORY_REPEATS:
            within = np.square(residuals - means[self._codes]).sum() / repeat_count
            between = means[is_seen].var() - within * np.mean(1 / counts[is_seen])
            shrinkage = (within + 1e-12) / max(between, 1e-12)
        self.weights = sums / (counts + shrinkage)
        return self.weights[self._codes]


class _RidgeSlopes:
    """Ridge regression on the encoded columns in `mask`, with the penalty of highest marginal likelihood."""

    def __init__(self, encoding: Encoding, rows: EncodedRows, mask: np.ndarray) -> None:
        # Repeated runs of a configuration are averaged, because their agreement would count as signal.
        keys = np.array([row.tobytes() for row in rows.x], dtype=object)
        _, first_rows, self._configurations = np.unique(keys, return_index=True, return_inverse=True)
        self._mask, self._centred = mask, rows.x[:, mask] - rows.x[:, mask].mean(axis=0)
        self._x = x = self._centred[first_rows] - self._centred[first_rows].mean(axis=0)
        is_dual = len(x) <= x.shape[1]
        eigenvalues, vectors = np.linalg.eigh(x @ x.T if is_dual else x.T @ x)
        is_positive = eigenvalues > 1e-9 * eigenvalues.max(initial=1)
        self._eigenvalues, vectors = eigenvalues[is_positive], vectors[:, is_positive]
        self._basis = vectors if is_dual else x @ (vectors / np.sqrt(self._eigenvalues))
        signs = np.array(
            [(variable.shape == "rising") - (variable.shape == "falling") for variable in encoding.variables]
        )
        self._signs = (signs[encoding.variable_indices] * _is_first_column(encoding))[mask]
        self.weights = np.zeros(len(mask))

    def fit_predict(self, residuals: np.ndarray) -> np.ndarray:
        y = np.bincount(self._configurations, residuals) / np.bincount(self._configurations)
        y -= y.mean()
        projections = y @ self._basis
        ratios = _SIGNAL_TO_NOISE_GRID * len(y) / (self._eigenvalues.sum() + 1e-12)
        variances = 1 + np.outer(ratios, self._eigenvalues)
        errors = max(y @ y - projections @ projections, 0) + (np.square(projections) / variances).sum(axis=1) + 1e-12
        deviances = (len(y) - 1) * np.log(errors) + np.log(variances).sum(axis=1)
        best = np.argmin(deviances + _MIN_DEVIANCE_GAIN_OF_SLOPES * (ratios > 0))
        slopes = self._basis @ (projections * ratios[best] / variances[best]) @ self._x
        slopes[slopes * self._signs < 0] = 0
        self.weights[self._mask] = slopes
        return self._centred @ slopes


def _is_first_column(encoding: Encoding) -> np.ndarray:
    """Mark each variable's first encoded column, which for a number is its value and not its missing indicator."""
    return np.diff(encoding.variable_indices, prepend=-1) > 0


def fit_curves(encoding: Encoding, rows: EncodedRows) -> Curves:
    """Fit the curves under the declared shapes, and select the other shapes.

    High-cardinality variables and the unselected variables of a wide table are fitted by backfitting, because a
    joint solution would take cubic time.
    """
    variables, variable_indices = encoding.variables, encoding.variable_indices
    blocks = split_by_variable(rows.x, variable_indices)
    category_effects = {
        index: _CategoryEffects(blocks[index], len(variable.categories))
        for index, variable in enumerate(variables)
        if len(variable.categories) > HIGH_CARDINALITY_THRESHOLD
    }
    main_variables = [index for index in range(len(variables)) if index not in category_effects]
    ridge = None
    if encoding.is_wide:
        residuals = rows.z
        for effects in category_effects.values():
            residuals = residuals - effects.fit_predict(residuals)
        main_variables = _select_main_variables(encoding, replace(rows, z=residuals), main_variables)
        ridge = _RidgeSlopes(encoding, rows, ~np.isin(variable_indices, [*main_variables, *category_effects]))
    regression = _ShapeRegression([variables[i] for i in main_variables], [blocks[i] for i in main_variables], rows)
    weights, residuals = _backfit(regression, [*category_effects.values(), *([ridge] if ridge else [])], rows.z)

    shapes = dict(zip(main_variables, regression.shapes, strict=True))
    variable_weights = dict(zip(main_variables, np.split(weights, regression.ends), strict=False))
    variable_weights |= {index: effects.weights for index, effects in category_effects.items()}
    slopes = ridge.weights if ridge else np.zeros(len(variable_indices))
    trends = np.array(["falling", "flat", "rising"])[np.sign(slopes[_is_first_column(encoding)]).astype(int) + 1]
    return Curves(
        variable_indices,
        tuple(shapes.get(index) or variable.shape or str(trends[index]) for index, variable in enumerate(variables)),
        tuple(variable_weights.get(index, np.empty(0)) for index in range(len(variables))),
        float(residuals.mean() - regression.means @ weights - rows.x.mean(axis=0) @ slopes),
        slopes if ridge else None,
    )


def _backfit(
    regression: _ShapeRegression, terms: Sequence[_CategoryEffects | _RidgeSlopes], y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights of `regression`, and `y` minus the effects of the other `terms`."""
    effects, residuals = np.zeros((len(terms), len(y))), y
    for _ in range(2 if terms else 1):
        regression.set_target(residuals)
        regression.select_shapes()
        weights = regression.solve()
        for _ in range(_MAX_BACKFIT_ITERATIONS if terms else 0):
            previous, curves = residuals, regression.design @ weights
            for effect, term in zip(effects, terms, strict=True):
                residuals = residuals + effect
                effect[:] = term.fit_predict(residuals - curves)
                residuals = residuals - effect
            regression.set_target(residuals)
            weights = regression.solve()
            if np.std(residuals - previous) <= _BACKFIT_TOLERANCE * y.std():
                break
    return weights, residuals


def _select_main_variables(encoding: Encoding, rows: EncodedRows, candidates: list[int]) -> list[int]:
    """Return the `candidates` that have a declared curve, or that forward selection chooses by a linear or square term.

    The selection path is cut at the lowest extended Bayesian information criterion (Chen and Chen, 2008).
    """
    rows = rows.average_duplicates().subsample(_MAX_SELECTION_ROWS, 0)
    is_candidate = np.isin(encoding.variable_indices, candidates)
    x, term_variables = rows.x[:, is_candidate], encoding.variable_indices[is_candidate]
    is_continuous = ((x > 0) & (x < 1)).any(axis=0)
    terms = _normalise_columns(np.hstack([x, np.square(x[:, is_continuous] - x[:, is_continuous].mean(axis=0))]))
    term_variables = np.append(term_variables, term_variables[is_continuous])
    residuals, remaining_norms = rows.z - rows.z.mean(), np.square(terms).sum(axis=0)
    min_error, basis = 1e-6 * (residuals @ residuals) + 1e-12, np.empty((len(rows), 0))
    path: list[int] = []
    criteria = [len(rows) * np.log(residuals @ residuals + min_error)]
    while len(path) < min(len(rows) // 4, int(np.argmin(criteria)) + _MAX_STEPS_WITHOUT_IMPROVEMENT):
        if len(set(path)) >= _MAX_MAIN_VARIABLES or not (is_independent := remaining_norms > 1e-6).any():
            break
        best = np.argmax(np.square(residuals @ terms) * is_independent / np.maximum(remaining_norms, 1e-6))
        direction = _normalise_columns(terms[:, [best]] - basis @ (basis.T @ terms[:, [best]]))[:, 0]
        basis, residuals = np.column_stack([basis, direction]), residuals - direction * (direction @ residuals)
        remaining_norms -= np.square(direction @ terms)
        path.append(int(term_variables[best]))
        log_subset_count = np.log(len(term_variables) / np.arange(1, len(path) + 1)).sum()
        deviance = len(rows) * np.log(residuals @ residuals + min_error)
        criteria.append(deviance + len(path) * np.log(len(rows)) + 2 * log_subset_count)
    declared = [index for index in candidates if encoding.variables[index].shape not in (None, "category")]
    return sorted({*path[: np.argmin(criteria)], *declared[:_MAX_MAIN_VARIABLES]})


def select_interaction_columns(
    encoding: Encoding, rows: EncodedRows, main_variables: list[int], predictions: np.ndarray
) -> np.ndarray | None:
    """Return the encoded columns in which to model interactions, or None for all if the table is not wide.

    They belong to `main_variables`, to pairs whose product explains the residuals of `predictions`, and, up to
    eight variables in all, to those that correlate best with the target.
    """
    if not encoding.is_wide:
        return None
    variable_indices = encoding.variable_indices
    residuals = replace(rows, z=rows.z - predictions).average_duplicates().subsample(_MAX_SELECTION_ROWS, 0)
    selected = {*main_variables, *variable_indices[_find_interacting_columns(residuals)].tolist()}
    correlations = np.abs((rows.z - rows.z.mean()) @ _normalise_columns(rows.x))
    for column in np.argsort(-correlations.round(9), kind="stable"):
        if len(selected) >= _MIN_INTERACTION_VARIABLES:
            break
        selected.add(int(variable_indices[column]))
    return np.flatnonzero(np.isin(variable_indices, list(selected)))


def _find_interacting_columns(rows: EncodedRows) -> np.ndarray:
    """Return the pairs of columns whose product correlates with the target more than any would by chance."""
    x = _normalise_columns(rows.x).astype(np.float32)
    weighted = x * _normalise_columns(rows.z[:, None]).astype(np.float32)
    partners, scores = np.empty(x.shape[1], dtype=int), np.empty(x.shape[1])
    for block in split_into_blocks(np.arange(x.shape[1]), 256):
        squared = np.square(weighted[:, block].T @ x) / (np.square(weighted[:, block]).T @ np.square(x) + 1e-20)
        partners[block], scores[block] = squared.argmax(axis=1), squared.max(axis=1)
    best = np.argsort(-scores, kind="stable")[: 2 * _MAX_PAIRS]
    best = best[scores[best] > 4 * np.log(x.shape[1])]
    return np.append(best, partners[best])


def _normalise_columns(x: np.ndarray) -> np.ndarray:
    """Centre each column and scale it to norm 1. A constant column becomes zero."""
    x = x - x.mean(axis=0)
    norms = np.linalg.norm(x, axis=0)
    return x / np.where(norms > 1e-9, norms, np.inf)
