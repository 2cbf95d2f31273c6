"""One deep regression tree, from which every tree of the grid is obtained by Spark MLlib's stopping rules."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from confssl.core.metrics import Metric
from confssl.models.ensemble.nodes import Nodes
from confssl.models.jobs.features import JobEncoding

type Setting = tuple[int, float]
"""`max_depth` and `min_info_gain`."""

_CHUNK_ROWS = 50_000
_NODE_ARRAYS = ("left", "right", "feature", "threshold", "value")


@dataclass(frozen=True)
class DeepTree:
    """A tree that contains every shallower or stricter one, because the best split depends on neither setting."""

    nodes: Nodes
    gain: np.ndarray
    """The variance reduction within each node, or -inf at a leaf."""

    @classmethod
    def from_arrays(cls, gain: np.ndarray, **node_arrays: np.ndarray) -> Self:
        """Create a tree whose root is node 0."""
        return cls(Nodes(roots=np.zeros(1, dtype=int), **node_arrays), gain)

    def __sizeof__(self) -> int:
        return 8 * self.gain.nbytes

    @cached_property
    def _path_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Each node's depth, and the minimum gain of its ancestors, which is -inf for an unreachable node."""
        left, right = self.nodes.left, self.nodes.right
        depth, path_gain = np.zeros(len(left), dtype=int), np.append(np.inf, np.full(len(left) - 1, -np.inf))
        parents = np.flatnonzero(left[:1] >= 0)
        while len(parents):
            for children in (left[parents], right[parents]):
                depth[children] = depth[parents] + 1
                path_gain[children] = np.minimum(path_gain[parents], self.gain[parents])
            children = np.union1d(left[parents], right[parents])
            parents = children[left[children] >= 0]
        return depth, path_gain

    @property
    def depth(self) -> np.ndarray:
        """The depth of each node."""
        return self._path_statistics[0]

    def attach_subtrees(self, subtrees: Mapping[int, Self]) -> Self:
        """Return the tree with each leaf in `subtrees` replaced by its subtree."""
        trees, leaves = [self, *subtrees.values()], list(subtrees)
        sizes = [len(tree.gain) for tree in trees]
        roots = np.cumsum([0, *sizes[:-1]])
        arrays = {name: np.concatenate([getattr(tree.nodes, name) for tree in trees]) for name in _NODE_ARRAYS}
        arrays["gain"] = np.concatenate([tree.gain for tree in trees])
        for side in ("left", "right"):
            arrays[side] = np.where(arrays[side] >= 0, arrays[side] + np.repeat(roots, sizes), -1)
        for array in arrays.values():
            array[leaves] = array[roots[1:]]
        return self.from_arrays(**arrays)

    def select_nodes(self, mask: np.ndarray) -> Self:
        """Keep the root and the nodes in `mask`. The result is valid only for rows whose paths stay within them."""
        mask = np.append(True, mask[1:])
        new_indices = np.append(np.where(mask, np.cumsum(mask) - 1, -1), -1)
        arrays = {name: getattr(self.nodes, name)[mask] for name in _NODE_ARRAYS}
        left, right = new_indices[arrays["left"]], new_indices[arrays["right"]]
        arrays |= {"left": np.where(left >= 0, left, right), "right": np.where(right >= 0, right, left)}
        return self.from_arrays(self.gain[mask], **arrays)

    def apply_gain_threshold(self, min_info_gain: float) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the nodes that exist under `min_info_gain`, and of those that it allows to split."""
        # A gain that equals the setting splits, even if rounding has made it slightly smaller.
        threshold = min_info_gain * (1 - 1e-12)
        return self._path_statistics[1] >= threshold, self.gain >= threshold

    def prune(self, max_depth: int, min_info_gain: float) -> Nodes:
        """Return the tree that Spark MLlib grows with these settings."""
        exists, splits = self.apply_gain_threshold(min_info_gain)
        is_leaf = (self.depth >= max_depth) | ~splits
        left, right = np.where(is_leaf, -1, self.nodes.left), np.where(is_leaf, -1, self.nodes.right)
        pruned = replace(self, nodes=replace(self.nodes, left=left, right=right))
        return pruned.select_nodes(exists & (self.depth <= max_depth)).nodes

    def predict(self, x: pd.DataFrame, setting: Setting) -> np.ndarray:
        """Predict with the tree that is pruned to `setting`."""
        nodes = self.prune(*setting)
        return np.concatenate([np.empty(0), *(nodes.predict(chunk) for _, chunk in _iterate_chunks(x))])


@dataclass(frozen=True)
class SelectedTree:
    """The tree of one setting with the encoding of its features, as a saved model holds it."""

    encoding: JobEncoding
    nodes: Nodes

    def predict(self, jobs: pd.DataFrame, rows: np.ndarray) -> np.ndarray:
        """Predict the target of `rows` of `jobs`."""
        return self.nodes.predict(self.encoding.transform(jobs, rows).to_numpy())


class NodeErrors:
    """For each node of `tree`, the sums of the per-row `metrics` on `x` and `y` if that node were a leaf."""

    def __init__(self, tree: DeepTree, metrics: Sequence[Metric], x: pd.DataFrame | np.ndarray, y: np.ndarray) -> None:
        self._tree, node_count = tree, len(tree.gain)
        self._totals = np.zeros((len(metrics), 2, node_count))
        self.is_visited = np.zeros(node_count, dtype=bool)
        for start, chunk in _iterate_chunks(x):
            rows, nodes = map(np.concatenate, zip(*tree.nodes.traverse(chunk), strict=True))
            truth, predicted = y[start + rows], tree.nodes.value[nodes]
            visits = np.bincount(nodes, minlength=node_count)
            self.is_visited |= visits > 0
            for metric, (sums, counts) in zip(metrics, self._totals, strict=True):
                terms = np.asarray(metric.function(truth, predicted), dtype=float)
                is_undefined = np.isnan(terms)
                sums += np.bincount(nodes, np.where(is_undefined, 0, terms), node_count)
                counts += visits - np.bincount(nodes[is_undefined], minlength=node_count)

    def sum_by_setting(self, settings: Sequence[Setting]) -> np.ndarray:
        """Return the sum and the number of each metric's terms: shape (n_settings, n_metrics, 2)."""
        visited, metric_count = np.flatnonzero(self.is_visited), len(self._totals)
        totals = self._totals[..., visited].reshape(2 * metric_count, len(visited))
        level_count, by_gain = int(self._tree.depth.max()) + 2, {}
        for gain in {gain for _, gain in settings}:
            # A node is absent (0), is a leaf at any greater `max_depth` (1), or is one only at its own depth (2).
            exists, splits = (mask[visited] for mask in self._tree.apply_gain_threshold(gain))
            bins = np.where(exists, 1 + splits, 0) * level_count + self._tree.depth[visited]
            sums = np.array([np.bincount(bins, node_totals, 3 * level_count) for node_totals in totals])
            _, leaf_sums, inner_sums = sums.T.reshape(3, level_count, -1)
            by_gain[gain] = leaf_sums.cumsum(axis=0) + inner_sums
        results = [by_gain[gain][min(depth, level_count - 1)] for depth, gain in settings]
        return np.reshape(results, (len(settings), metric_count, 2))


def _iterate_chunks(x: pd.DataFrame | np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    for start in range(0, len(x), _CHUNK_ROWS):
        yield start, np.asarray(x[start : start + _CHUNK_ROWS], dtype=float)
