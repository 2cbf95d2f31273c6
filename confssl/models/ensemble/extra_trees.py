"""A scikit-learn estimator for the compiled extra trees."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

lazy from confssl.models.ensemble.compiled_trees import grow_trees


class ExtraTrees(RegressorMixin, BaseEstimator):
    """The algorithm of `ExtraTreesRegressor`, for finite features whose ranges are about 1 or more.

    It has far less overhead per tree, which dominates the semi-supervised models' time: see bench/peers/extra_trees.py.
    """

    def __init__(self, n_estimators: int = 50, max_depth: int | None = None, random_state: int | None = None) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.random_state = random_state

    def fit(self, X: np.ndarray, y: np.ndarray, sample_weight: np.ndarray | None = None) -> Self:
        weights = np.ones(len(y)) if sample_weight is None else sample_weight
        if X.shape[0] != len(y) or len(weights) != len(y) or not X.shape[1] or not (is_used := weights > 0).any():
            raise ValueError(
                f"X needs at least one column, and y and sample_weight one value per row with a positive weight among "
                f"them, but their shapes are {X.shape}, {y.shape} and {weights.shape}."
            )
        if not is_used.all():
            X, y, weights = X[is_used], y[is_used], weights[is_used]
        # Not NumPy's default generator, which may have sampled these rows from the same seed.
        rng = np.random.Generator(np.random.SFC64(self.random_state))
        self.nodes_ = grow_trees(X, y, weights, self.n_estimators, self.max_depth or len(y), rng)
        return self

    def predict(self, X: np.ndarray) -> np.ndarray:
        return self.nodes_.predict(X)
