"""Fitted regression trees as plain data, which can be stored and evaluated without scikit-learn or Numba."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
lazy import lightgbm
lazy from numba import njit

from confssl.models.preprocessing.rows import split_into_blocks

BLOCK_ROWS = 8192
_DETERMINISTIC_PARAMETERS = {"num_threads": 1, "deterministic": True, "force_row_wise": True, "verbose": -1}


@dataclass(frozen=True)
class Nodes:
    """One or more trees. A leaf's children are -1, and a child's index is greater than its parent's."""

    roots: np.ndarray
    left: np.ndarray
    right: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    value: np.ndarray

    @cached_property
    def _min_width(self) -> int:
        """The number of columns that the splits use. This validates the indices, which may come from a file."""
        parents = np.flatnonzero(self.left >= 0)
        children = np.array([self.left[parents], self.right[parents]])
        if self.roots.min() < 0 or (children <= parents).any() or (children >= len(self.left)).any():
            raise ValueError("the tree arrays are corrupt: a node's index is out of range, or precedes its parent's.")
        return int(self.feature[parents].max(initial=-1)) + 1

    def traverse(self, x: np.ndarray, root: int = 0) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, for each depth, the indices of the rows that reach it and their nodes."""
        rows, nodes = np.arange(len(x)), np.full(len(x), root)
        while len(rows):
            yield rows, nodes
            if not (is_internal := (left := self.left[nodes]) >= 0).all():
                rows, nodes, left = rows[is_internal], nodes[is_internal], left[is_internal]
            goes_left, right = x[rows, self.feature[nodes]] <= self.threshold[nodes], self.right[nodes]
            # np.where is slower, because of branch mispredictions.
            nodes = right + goes_left * (left - right)

    def predict_per_tree(self, x: np.ndarray) -> np.ndarray:
        """Return each tree's predictions, of shape (n_trees, n_rows)."""
        if x.shape[1] < self._min_width:
            raise ValueError(f"x has {x.shape[1]} columns, but the trees need {self._min_width}, or are corrupt.")
        leaves = np.empty((len(self.roots), len(x)), dtype=int)
        for tree_leaves, root in zip(leaves, self.roots, strict=True):
            for rows, nodes in self.traverse(x, root):
                tree_leaves[rows] = nodes
        return self.value[leaves]

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the mean prediction of the trees."""
        sums = [sum(self.predict_per_tree(block)) for block in split_into_blocks(x, BLOCK_ROWS)]
        return np.concatenate(sums) / len(self.roots)


@dataclass(frozen=True)
class BoostedTrees:
    """A fitted LightGBM model in its text format, which is stable across versions and executes no code."""

    text: str

    @classmethod
    def fit(cls, x: ArrayLike, y: np.ndarray, weights: np.ndarray | None = None, **parameters: Any) -> Self:
        """Train on `x` of shape (n_samples, n_features), with LightGBM's `parameters`."""
        dataset = lightgbm.Dataset(np.asarray(x), y, weight=weights)
        return cls(lightgbm.train(_DETERMINISTIC_PARAMETERS | parameters, dataset).model_to_string())

    def predict(self, x: ArrayLike, rounds: int | None = None) -> np.ndarray:
        """Predict with the first `rounds` trees, or with all."""
        if not np.shape(x)[0]:
            return np.empty(0)
        return lightgbm.Booster(model_str=self.text).predict(np.asarray(x), num_iteration=rounds, num_threads=1)


def compile_kernel(*signatures: tuple[Any, ...]) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that compiles with Numba: at once for `signatures`, or without them at the first call."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return njit(list(signatures) or None, nogil=True, error_model="numpy", cache=True)(function)
        except RuntimeError:  # No cache directory is writable.
            return njit(list(signatures) or None, nogil=True, error_model="numpy")(function)

    return decorate
