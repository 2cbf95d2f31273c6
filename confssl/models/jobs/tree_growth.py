"""Grows a regression tree exactly: in one task on presorted features, or from histograms of blocks of rows.

Of splits whose gains are equal within `TIE_TOLERANCE`, the one on the first feature is chosen, and then the lowest
threshold. scikit-learn cannot follow such a rule, as it visits the features in random order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numba import boolean, float64, int8, int16, int32, int64, njit, types, uint32

from confssl.models.ensemble.nodes import compile_kernel
from confssl.models.jobs.deep_tree import DeepTree

TIE_TOLERANCE = 1e-9
BIN_COUNT = 2048
MAX_REFINED_BINS = 128
_AGGREGATIONS = {"count": "sum", "sum": "sum", "positive_sum": "sum", "low": "min", "high": "max"}
_BIN_KEY = ["slot", "feature", "bin"]
"""`slot` is an index into `RootTree.open_nodes`."""


def _declare_input(dtype: Any) -> Any:
    """Return the type of a vector that may be read-only. Kernels compile at import, outside the time of any cell."""
    return types.Array(dtype, 1, "C", readonly=True)


_VALUES, _INDICES = _declare_input(float64), _declare_input(uint32)
_SCAN_SIGNATURES = [
    (_declare_input(dtype), _INDICES, _INDICES, _VALUES, _VALUES, _VALUES, boolean[:, ::1])
    for dtype in (int8, int16, int32, float64)
]


def grow_tree(columns: Sequence[np.ndarray], y: np.ndarray, max_depth: int) -> DeepTree:
    """Grow a tree on finite feature `columns`, splitting every node that has a positive gain, up to `max_depth`."""
    order = np.empty((len(columns) + 1, len(y)), dtype=np.uint32)
    for index, column in enumerate(columns):
        order[index] = np.argsort(column, kind="stable")
    order[-1] = np.arange(len(y))
    integers, floats = _grow_nodes(np.array(columns, dtype=float), np.array(y, dtype=float), order, max_depth)
    left, feature = integers.T.copy()
    threshold, value, gain = floats.T.copy()
    right = np.where(left >= 0, left + 1, -1)
    return DeepTree.from_arrays(gain, left=left, right=right, feature=feature, threshold=threshold, value=value)


@njit(inline="always")
def _compute_gain(left_count: Any, left_sum: Any, count: Any, total: Any) -> Any:
    """Return the variance reduction of a split. The formula is symmetric, so mirrored splits tie exactly."""
    right_count = count - left_count
    difference = left_sum * right_count - (total - left_sum) * left_count
    return difference * difference / (left_count * right_count * count * count)


@njit(inline="always")
def _compute_threshold(below: float, above: float) -> float:
    """Return the midpoint of two adjacent feature values, or `below` if the midpoint rounds up to `above`."""
    midpoint = below / 2 + above / 2
    return midpoint if midpoint < above else below


@njit(inline="always")
def _find_best_split(
    x: np.ndarray, y: np.ndarray, order: np.ndarray, start: int, stop: int, offset: float, total: float
) -> tuple[float, int, int]:
    """Return the gain, the feature (-1 if no split has a gain) and the left row count of a node's best split."""
    best_gain, best_feature, best_count, count = 0.0, -1, 0, float(stop - start)
    for feature in range(len(x)):
        values, rows = x[feature], order[feature, start:stop]
        previous, left_sum = values[rows[0]], 0.0
        if previous == values[rows[-1]]:
            continue
        for left_count, row in enumerate(rows):
            if values[row] > previous:
                previous, gain = values[row], _compute_gain(float(left_count), left_sum, count, total)
                if gain > best_gain * (1 + TIE_TOLERANCE):
                    best_gain, best_feature, best_count = gain, feature, left_count
            left_sum += y[row] - offset
    return best_gain, best_feature, best_count


@njit(inline="always")
def _partition_rows(rows: np.ndarray, goes_left: np.ndarray, buffer: np.ndarray) -> None:
    """Move the rows that go left to the front, stably and without branching."""
    left_count = right_count = np.uint64(0)
    for row in rows:
        rows[left_count] = buffer[right_count] = row
        left_count += np.uint64(goes_left[row])
        right_count += np.uint64(not goes_left[row])
    for index in range(right_count):
        rows[left_count + np.uint64(index)] = buffer[index]


@compile_kernel((float64[:, ::1], float64[::1], uint32[:, ::1], int64))
def _grow_nodes(x: np.ndarray, y: np.ndarray, order: np.ndarray, max_depth: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's (left child, feature) and (threshold, value, gain). The right child follows the left.

    `order` lists the rows sorted by each feature, and last in their original order. A node is a range of its columns.
    """
    capacity, node, node_count = 2 * len(y), 0, 1
    integers, floats = np.empty((capacity, 2), np.int64), np.empty((capacity, 3))
    starts, stops, depths = np.zeros(capacity, np.int64), np.zeros(capacity, np.int64), np.zeros(capacity, np.int64)
    goes_left, buffer, stops[0] = np.empty(len(y), np.bool_), np.empty(len(y), np.uint32), len(y)
    while node < node_count:
        start, stop = starts[node], stops[node]
        # Subtracting one of the targets avoids cancellation, and keeps sums of integers exact.
        offset, total, is_pure = y[order[-1, start]], 0.0, True
        for row in order[-1, start:stop]:
            total += y[row] - offset
            is_pure &= y[row] == offset
        integers[node, 0], integers[node, 1] = -1, 0
        floats[node, 0], floats[node, 1], floats[node, 2] = 0.0, offset + total / (stop - start), -np.inf
        gain, feature, left_count = 0.0, -1, 0
        if depths[node] < max_depth and not is_pure:
            gain, feature, left_count = _find_best_split(x, y, order, start, stop, offset, total)
        if feature >= 0:
            rows, left, right = order[feature, start:stop], node_count, node_count + 1
            integers[node, 0], integers[node, 1], floats[node, 2] = left, feature, gain
            floats[node, 0] = _compute_threshold(x[feature, rows[left_count - 1]], x[feature, rows[left_count]])
            for index, row in enumerate(rows):
                goes_left[row] = index < left_count
            for other in range(len(order)):
                # A feature that is constant in this node is skipped in all of its descendants too.
                if other == len(x) or x[other, order[other, start]] < x[other, order[other, stop - 1]]:
                    _partition_rows(order[other, start:stop], goes_left, buffer)
            starts[left], stops[left], starts[right], stops[right] = start, start + left_count, start + left_count, stop
            depths[left] = depths[right] = depths[node] + 1
            node_count += 2
        node += 1
    return integers[:node_count], floats[:node_count]


@compile_kernel((_declare_input(int32), _declare_input(boolean), _declare_input(int32), _VALUES, _VALUES, float64))
def _select_rows(
    leaves: np.ndarray, mask: np.ndarray, slots: np.ndarray, y: np.ndarray, centres: np.ndarray, resolution: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows in `mask` whose leaf has a slot, those slots, and their rounded `y` minus the slot's centre."""
    rows, row_slots, residuals = np.empty(len(y), np.uint32), np.empty(len(y), np.uint32), np.empty(len(y))
    scale = 1 / resolution
    count = 0
    for row in range(len(y)):
        slot = slots[leaves[row]]
        if mask[row] and slot >= 0:
            rows[count], row_slots[count] = row, slot
            residuals[count] = np.rint(y[row] * scale) * resolution - centres[slot]
            count += 1
    return rows[:count], row_slots[:count], residuals[:count]


@compile_kernel(*_SCAN_SIGNATURES)
def _scan_column(
    column: np.ndarray,
    rows: np.ndarray,
    slots: np.ndarray,
    residuals: np.ndarray,
    minima: np.ndarray,
    scales: np.ndarray,
    is_refined: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `_AGGREGATIONS` of `rows` by slot and bin, and the (slot, value, count, sum) of some runs.

    A run is a sequence of rows with one slot and value. Only those with `is_refined[slot, bin]` are listed.
    """
    histogram = np.zeros((*is_refined.shape, 5))
    histogram[..., 3], histogram[..., 4] = np.inf, -np.inf
    runs, run_count, start = np.empty((len(rows) * is_refined.any(), 4)), 0, 0
    while start < len(rows):
        slot, value, stop, total, positive_total = slots[start], column[rows[start]], start, 0.0, 0.0
        while stop < len(rows) and column[rows[stop]] == value and slots[stop] == slot:
            total += residuals[stop]
            positive_total += max(residuals[stop], 0.0)
            stop += 1
        position = (value - minima[slot]) * scales[slot]
        index = int(min(position, is_refined.shape[1] - 1.0)) if position > 0 else 0
        histogram[slot, index, 0] += stop - start
        histogram[slot, index, 1] += total
        histogram[slot, index, 2] += positive_total
        histogram[slot, index, 3] = min(histogram[slot, index, 3], value)
        histogram[slot, index, 4] = max(histogram[slot, index, 4], value)
        if is_refined[slot, index]:
            runs[run_count, 0], runs[run_count, 1] = slot, value
            runs[run_count, 2], runs[run_count, 3] = stop - start, total
            run_count += 1
        start = stop
    return histogram, runs[:run_count]


@dataclass(frozen=True)
class Block:
    """Some of the rows. Only training rows are counted, but all are routed."""

    columns: list[np.ndarray]
    """One contiguous array per feature, of int8, int16, int32 or float64."""
    y: np.ndarray
    is_training: np.ndarray

    def compute_ranges(self) -> np.ndarray:
        """Return the minimum and maximum training value of each feature: shape (n_features, 2)."""
        training = (column[self.is_training] for column in self.columns)
        return np.array([(values.min(), values.max()) if len(values) else (np.inf, -np.inf) for values in training])


@dataclass(frozen=True)
class _Node:
    value: float
    needs_subtree: bool = True
    left: int = -1
    feature: int = 0
    threshold: float = 0.0
    gain: float = -np.inf


@dataclass(frozen=True)
class RootTree:
    """The splits of the nodes that have more than `max_leaf_rows` training rows, grown level by level.

    Each level takes two passes over the blocks. The first builds histograms, which bound the gain inside each bin. The
    second counts the distinct values in the bins that could hold a better split than any bin edge. The split is
    therefore the one that `grow_tree` chooses, unless a node has more than `MAX_REFINED_BINS` such bins.
    """

    nodes: tuple[_Node, ...]
    open_nodes: dict[int, np.ndarray]
    """The leaves that the next level tries to split, with bounds on their features: shape (n_features, 2)."""
    max_leaf_rows: int
    remaining_depth: int
    resolution: float
    """Targets are rounded to multiples of this, so that their sums are exact and independent of the blocks."""
    latest_splits: tuple[int, ...] = ()
    """The nodes that the latest level split."""
    histogram: pd.DataFrame | None = None
    """Between the two passes of a level, the merged histogram with a column `is_refined`."""

    @classmethod
    def create(
        cls, row_count: int, mean: float, maximum: float, max_leaf_rows: int, max_depth: int, *ranges: np.ndarray
    ) -> Self:
        """Start from the `mean` and `maximum` of the non-negative targets, and each block's `compute_ranges`."""
        bounds = np.column_stack([np.min(ranges, axis=0)[:, 0], np.max(ranges, axis=0)[:, 1]]).astype(float)
        open_nodes = {0: bounds} if row_count > max_leaf_rows and max_depth else {}
        resolution = 2.0 ** (np.ceil(np.log2(row_count * maximum)) - 52)
        return cls((_Node(mean, needs_subtree=max_depth > 0),), open_nodes, max_leaf_rows, max_depth, resolution)

    def route_rows(self, block: Block, leaves: np.ndarray | None = None) -> np.ndarray:
        """Return the leaf of each row, given its leaf before the latest level."""
        if leaves is None:
            return np.zeros(len(block.y), dtype=np.int32)
        leaves = leaves.copy() if self.latest_splits else leaves
        for index in self.latest_splits:
            node, rows = self.nodes[index], np.flatnonzero(leaves == index)
            leaves[rows] = np.int32(node.left) + (block.columns[node.feature][rows] > np.float64(node.threshold))
        return leaves

    def compute_histogram(self, block: Block, leaves: np.ndarray) -> pd.DataFrame | None:
        """Return the non-empty bins of the block's rows, for each open node and feature."""
        if not self.open_nodes:
            return None
        # Feature 0 is always counted, so that every open node has a histogram.
        varies = np.any([ranges[:, 0] < ranges[:, 1] for ranges in self.open_nodes.values()], axis=0)
        features, tables = np.union1d(0, np.flatnonzero(varies)), []
        for feature, histogram, _ in self._scan_features(block, leaves, features, np.empty((0, 3), int)):
            slots, bins = np.nonzero(histogram[..., 0])
            tables.append(np.column_stack([slots, np.full(len(bins), feature), bins, histogram[slots, bins]]))
        return pd.DataFrame(np.vstack(tables), columns=[*_BIN_KEY, *_AGGREGATIONS])

    def select_bins(self, *histograms: pd.DataFrame | None) -> Self:
        """Merge the blocks' histograms, and mark the bins inside which the best split may lie."""
        if not self.open_nodes:
            return self
        bins = _evaluate_edges(pd.concat(histograms).groupby(_BIN_KEY, as_index=False).agg(_AGGREGATIONS))
        bounds = _compute_gain_bounds(bins)
        best_gains = bins.groupby("slot")["gain"].transform("max")
        can_improve = (bounds >= best_gains * (1 - TIE_TOLERANCE)) & (bounds > 0)
        bounds = bounds.where(can_improve & (bins["low"] < bins["high"]))
        ranks = bounds.groupby(bins["slot"]).rank(method="first", ascending=False)
        return replace(self, histogram=bins[[*_BIN_KEY, *_AGGREGATIONS]].assign(is_refined=ranks <= MAX_REFINED_BINS))

    def count_values(self, block: Block, leaves: np.ndarray) -> pd.DataFrame | None:
        """Return the count and the residual sum of each distinct value, `low`, in the marked bins."""
        if self.histogram is None or not self.histogram["is_refined"].any():
            return None
        refined = self.histogram.loc[self.histogram["is_refined"], _BIN_KEY].to_numpy(int)
        scans = self._scan_features(block, leaves, np.unique(refined[:, 1]), refined)
        tables = [np.column_stack([np.full(len(runs), feature), runs]) for feature, _, runs in scans]
        table = pd.DataFrame(np.vstack(tables), columns=["feature", "slot", "low", "count", "sum"])
        return table.groupby(["slot", "feature", "low"], as_index=False, sort=False).sum()

    def split_nodes(self, *value_counts: pd.DataFrame | None) -> Self:
        """Split each open node at its best edge, among the bins and the blocks' `count_values`."""
        if self.histogram is None:
            return replace(self, latest_splits=())
        bins = self.histogram[~self.histogram["is_refined"]]
        values = (counts.assign(high=counts["low"]) for counts in value_counts if counts is not None)
        merged = pd.concat([bins, *values]).groupby(["slot", "feature", "low"], as_index=False)
        edges = _evaluate_edges(merged.agg({"count": "sum", "sum": "sum", "high": "max"}))
        nodes, open_nodes = list(self.nodes), {}
        for index, (_, node_edges) in zip(self.open_nodes, edges.groupby("slot"), strict=True):
            gains = node_edges["gain"].to_numpy()
            best = int(np.argmax(gains * (1 + TIE_TOLERANCE) >= gains.max()))
            edge, centre = node_edges.iloc[best], self._get_centre(index)
            value = centre + edge["node_sum"] / edge["node_count"]
            if not gains[best]:
                nodes[index] = _Node(value, needs_subtree=False)
                continue
            feature, next_value = int(edge["feature"]), node_edges["low"].iloc[best + 1]
            threshold = _compute_threshold.py_func(edge["high"], next_value)
            nodes[index] = _Node(value, False, len(nodes), feature, threshold, gains[best])
            observed = node_edges.groupby("feature").agg({"low": "min", "high": "max"})
            ranges = self.open_nodes[index].copy()
            ranges[observed.index.astype(int)] = observed
            left = edge["left_count"], edge["left_sum"], (ranges[feature, 0], edge["high"])
            right = edge["node_count"] - left[0], edge["node_sum"] - left[1], (next_value, ranges[feature, 1])
            for count, total, feature_range in (left, right):
                if count > self.max_leaf_rows and self.remaining_depth > 1:
                    open_nodes[len(nodes)] = bounds = ranges.copy()
                    bounds[feature] = feature_range
                nodes.append(_Node(centre + total / count, needs_subtree=self.remaining_depth > 1))
        splits = tuple(index for index in self.open_nodes if nodes[index].left >= 0)
        tree = replace(self, nodes=tuple(nodes), open_nodes=open_nodes, latest_splits=splits, histogram=None)
        return replace(tree, remaining_depth=self.remaining_depth - 1)

    def find_growing_leaves(self) -> np.ndarray:
        """Return a mask of the nodes below which a subtree is to be grown."""
        return np.array([node.needs_subtree for node in self.nodes])

    def to_deep_tree(self) -> DeepTree:
        """Return the splits so far."""
        names = ("left", "feature", "threshold", "value", "gain")
        arrays = {name: np.array([getattr(node, name) for node in self.nodes]) for name in names}
        return DeepTree.from_arrays(right=np.where(arrays["left"] >= 0, arrays["left"] + 1, -1), **arrays)

    def _get_centre(self, index: int) -> float:
        return round(self.nodes[index].value / self.resolution) * self.resolution

    def _scan_features(
        self, block: Block, leaves: np.ndarray, features: np.ndarray, refined: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Yield each feature with `_scan_column` of the open nodes' training rows. `refined` has `_BIN_KEY` rows."""
        node_slots = np.full(len(self.nodes), -1, dtype=np.int32)
        node_slots[list(self.open_nodes)] = np.arange(len(self.open_nodes))
        centres, y = np.array([self._get_centre(index) for index in self.open_nodes]), block.y.astype(float)
        open_rows = _select_rows(leaves, block.is_training, node_slots, y, centres, self.resolution)
        minima, maxima = np.transpose(list(self.open_nodes.values())).copy()
        scales = BIN_COUNT / np.where(maxima > minima, maxima - minima, 1)
        is_refined = np.zeros((len(block.columns), len(self.open_nodes), BIN_COUNT), dtype=bool)
        is_refined[refined[:, 1], refined[:, 0], refined[:, 2]] = True
        for index in features:
            yield (
                index,
                *_scan_column(block.columns[index], *open_rows, minima[index], scales[index], is_refined[index]),
            )


def _evaluate_edges(bins: pd.DataFrame) -> pd.DataFrame:
    """Add the statistics and the `gain` of a split after each bin. `bins` is sorted by slot, feature and value."""
    groups = bins.groupby(["slot", "feature"])[["count", "sum"]]
    left_count, left_sum = groups.cumsum().to_numpy().T
    node_count, node_sum = groups.transform("sum").to_numpy().T
    with np.errstate(invalid="ignore"):
        gain = np.nan_to_num(_compute_gain.py_func(left_count, left_sum, node_count, node_sum))
    return bins.assign(left_count=left_count, left_sum=left_sum, node_count=node_count, node_sum=node_sum, gain=gain)


def _compute_gain_bounds(bins: pd.DataFrame) -> pd.Series:
    """Return an upper bound on the gain of any split inside each bin.

    The left sum is largest if all positive residuals come first, and smallest if they come last.
    """
    count, before = bins["node_count"], bins["left_sum"] - bins["sum"]
    extreme_sum = np.maximum((before + bins["positive_sum"]).abs(), (bins["left_sum"] - bins["positive_sum"]).abs())
    first, last = bins["left_count"] - bins["count"] + 1, bins["left_count"] - 1
    return (extreme_sum + bins["node_sum"].abs()) ** 2 / np.minimum(first * (count - first), last * (count - last))
