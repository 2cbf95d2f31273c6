"""Extremely randomised trees (Geurts et al., 2006), grown and evaluated by loops that Numba compiles.

Import this module lazily, because it loads Numba. Indices are unsigned, which avoids a sign check on each access.
Features and sums are fixed-point integers: addition is then associative, so equal splits tie on every processor.
"""

import numpy as np

from confssl.models.ensemble.nodes import Nodes, compile_kernel

_QUANTISATION_STEPS, _TOTAL_WEIGHT = 2.0**23, 2.0**60
type _QuantisedColumns = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


class CompiledNodes(Nodes):
    """Trees that predict with the compiled loop. A model file loads them as plain `Nodes`."""

    def predict_per_tree(self, x: np.ndarray) -> np.ndarray:
        # Numba checks no bounds.
        if x.shape[1] <= (feature := self.feature.max()):
            raise ValueError(f"x has {x.shape[1]} columns, but the trees split on column {feature}.")
        arrays = self.roots, self.left, self.feature, self.threshold, self.value, x.astype(float, copy=False)
        # Another layout, or a read-only array, would be compiled separately.
        return _predict_trees(*(array if array.flags.carray else array.copy() for array in arrays))


def grow_trees(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, tree_count: int, max_depth: int, rng: np.random.Generator
) -> CompiledNodes:
    """Grow trees in which only leaves have a value. `x` must have a row, and `weights` must be positive."""
    weights, centred = weights * (_TOTAL_WEIGHT / weights.sum()), y - y.mean()
    sums = np.array([np.maximum(weights, 1), weights * (centred / (np.abs(centred).max() or 1))], dtype=np.int64)
    columns = _quantise_columns(np.require(x, float, ["C", "W"]))
    y, max_nodes = np.require(y, float, ["C", "W"]), tree_count * (2 * len(y) - 1)
    indices, values, ends = np.empty((3, max_nodes), np.int64), np.empty((2, max_nodes)), [0]
    for _ in range(tree_count):
        ends.append(_grow_tree(columns, y, sums, max_depth, rng, indices, values, ends[-1]))
    return CompiledNodes(np.array(ends[:-1]), *indices[:, : ends[-1]], *values[:, : ends[-1]])


@compile_kernel()
def _quantise_columns(x: np.ndarray) -> _QuantisedColumns:
    """Return each column as integers from 0, its upper level if it is binary (else 0), its minimum and its step."""
    row_count, column_count = x.shape
    columns, binary_levels = np.empty((column_count, row_count), np.int32), np.empty(column_count, np.int32)
    minima, steps = np.empty(column_count), np.empty(column_count)
    for column in range(column_count):
        low = high = x[0, column]
        for row in range(row_count):
            low, high = min(low, x[row, column]), max(high, x[row, column])
        per_unit = _QUANTISATION_STEPS / max(high - low, 1.0)
        top, has_interior = np.int32((high - low) * per_unit + 0.5), False
        for row in range(row_count):
            columns[column, row] = level = np.int32((x[row, column] - low) * per_unit + 0.5)
            has_interior |= bool((level > 0) & (level < top))
        binary_levels[column], minima[column], steps[column] = 0 if has_interior else top, low, 1 / per_unit
    return columns, binary_levels, minima, steps


@compile_kernel()
def _grow_tree(
    quantised: _QuantisedColumns,
    y: np.ndarray,
    sums: np.ndarray,
    max_depth: int,
    rng: np.random.Generator,
    indices: np.ndarray,
    values: np.ndarray,
    root: int,
) -> int:
    """Write one tree, starting at node `root`, and return the index after its last node.

    `sums` holds each row's weight and weighted target. `indices` receives each node's children and feature, and
    `values` its threshold and prediction.
    """
    columns, binary_levels, minima, steps = quantised
    rows, features = np.arange(len(y), dtype=np.uint32), np.arange(len(columns), dtype=np.uint32)
    stack, end = [(root, np.uint64(0), np.uint64(len(y)), len(features), 0)], root + 1
    while stack:
        node, start, stop, feature_count, depth = stack.pop()
        span = range(start, stop)
        weight, total, first_y, is_impure = 0, 0, y[rows[start]], False
        for i in span:
            weight += sums[0, rows[i]]
            total += sums[1, rows[i]]
            is_impure |= y[rows[i]] != first_y
        best_feature, best_gain, best_threshold, tie_count, position = np.uint32(0), -1.0, np.int64(0), 0, 0
        while is_impure and depth < max_depth and position < feature_count:
            feature = features[position]
            low, high = np.int32(0), binary_levels[feature]
            if not high:
                low = high = columns[feature, rows[start]]
                for i in span:
                    low, high = min(low, columns[feature, rows[i]]), max(high, columns[feature, rows[i]])
            left_weight, left_total, threshold = 0, 0, np.int64(low)
            if low < high:
                threshold += np.int64((high - low) * rng.random())
                for i in span:
                    # A mask of all ones or all zeros. A comparison would compile to an unpredictable branch.
                    goes_left = (columns[feature, rows[i]] - threshold - 1) >> 40
                    left_weight += goes_left & sums[0, rows[i]]
                    left_total += goes_left & sums[1, rows[i]]
            if left_weight == 0 or left_weight == weight:
                # The feature is constant in this node, so its descendants skip it.
                feature_count -= 1
                features[position], features[feature_count] = features[feature_count], feature
                continue
            position += 1
            left, right = float(left_weight), float(weight - left_weight)
            gain = (left_total * right - (total - left_total) * left) ** 2 / (left * right)
            tie_count = 1 if gain > best_gain else tie_count + (gain == best_gain)
            if gain > best_gain or (gain == best_gain and tie_count * rng.random() < 1):
                best_feature, best_gain, best_threshold = feature, gain, threshold
        if best_gain < 0:
            deviation = 0.0
            for i in span:
                deviation += sums[0, rows[i]] * (y[rows[i]] - first_y)
            indices[0, node], indices[1, node], indices[2, node] = -1, -1, 0
            values[0, node], values[1, node] = 0.0, first_y + deviation / weight
            continue
        middle = start
        for i in span:
            row = rows[i]
            rows[i], rows[middle] = rows[middle], row
            middle += np.uint64(columns[best_feature, row] <= best_threshold)
        indices[0, node], indices[1, node], indices[2, node] = end, end + 1, best_feature
        values[0, node], values[1, node] = minima[best_feature] + (best_threshold + 0.5) * steps[best_feature], 0.0
        stack.append((end + 1, middle, stop, feature_count, depth + 1))
        stack.append((end, start, middle, feature_count, depth + 1))
        end += 2
    return end


@compile_kernel()
def _predict_trees(
    roots: np.ndarray, left: np.ndarray, feature: np.ndarray, threshold: np.ndarray, value: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """Return each tree's prediction for each row. A right child directly follows its sibling.

    All rows descend one level at a time, which avoids the unpredictable branch at the end of each row's path.
    """
    predictions, rows, nodes = np.empty((len(roots), len(x))), np.empty(len(x), np.uint32), np.empty(len(x), np.uint32)
    for tree, root in enumerate(roots):
        for row in range(len(x)):
            rows[row], nodes[row] = row, root
        active_count = np.uint64(len(x))
        while active_count:
            previous_count, active_count = active_count, np.uint64(0)
            for i in range(previous_count):
                row, node = rows[i], nodes[i]
                predictions[tree, row] = value[node]
                goes_right = not x[row, np.uint64(feature[node])] <= threshold[node]
                rows[active_count], nodes[active_count] = row, left[node] + goes_right
                active_count += np.uint64(left[node] >= 0)
    return predictions


# Numba loads or compiles a function at its first call, which would otherwise count in the first fit's time.
grow_trees(np.eye(2), np.arange(2.0), np.ones(2), 1, 1, np.random.default_rng(0)).predict(np.eye(2))
