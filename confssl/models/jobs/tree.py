"""Regression trees with Spark MLlib's stopping rules."""

from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

lazy from confssl.models.jobs.tree_growth import grow_tree


class PrunedTreeRegressor(RegressorMixin, BaseEstimator):
    """A regression tree with Spark MLlib's stopping rules.

    A node is split if its depth allows, and the variance reduction within it is positive and at least `min_info_gain`.
    scikit-learn's ``min_impurity_decrease`` weights the reduction by the node's share of the rows, and so stops much
    earlier. Of splits with equal gain, the one on the first feature is chosen, and then the lowest threshold.

    Parameters
    ----------
    max_depth : int, default=5
        The maximum number of splits on the path to a leaf. Depth 0 predicts the mean.
    min_info_gain : float, default=0.0
        The minimum variance reduction within a node for which it is split.
    random_state : int, default=0
        Has no effect, as the tree is deterministic.

    Attributes
    ----------
    nodes_ : Nodes
        The tree, as arrays.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : ndarray of str
        Their names, if `X` had them.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3]], [0, 1, 10, 11]
    >>> PrunedTreeRegressor(max_depth=5, min_info_gain=0.3).fit(X, y).predict(X)
    array([ 0.5,  0.5, 10.5, 10.5])
    """

    def __init__(self, max_depth: int = 5, min_info_gain: float = 0.0, random_state: int | None = 0):
        self.max_depth = max_depth
        self.min_info_gain = min_info_gain
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Grow the tree on `X`, of shape (n_samples, n_features), and `y`, of shape (n_samples,)."""
        check_scalar(self.max_depth, "max_depth", Integral, min_val=0)
        check_scalar(self.min_info_gain, "min_info_gain", Real, min_val=0)
        x, target = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        self.nodes_ = grow_tree(list(x.T), target, self.max_depth).prune(self.max_depth, self.min_info_gain)
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the mean training target of each row's leaf."""
        check_is_fitted(self)
        return self.nodes_.predict(validate_data(self, X, reset=False, dtype=np.float64))
