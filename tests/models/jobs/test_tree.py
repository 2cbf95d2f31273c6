import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.tree import DecisionTreeRegressor

from confssl import PrunedTreeRegressor
from confssl.core.metrics import MAE
from confssl.models.jobs import tree_growth
from confssl.models.jobs.deep_tree import NodeErrors
from confssl.models.jobs.tree_growth import Block, RootTree, grow_tree
from confssl.studies.demand.config import select_tree_setting


@pytest.fixture(scope="module")
def spark_reference(shared):
    rows, cells = (pd.read_csv(shared / "reference" / name) for name in ("tree_rows.csv", "tree_spark.csv"))
    assert len(cells) == 341
    return rows, list(zip(cells["max_depth"], cells["min_info_gain"], strict=True)), cells["train_mae"]


def test_estimator_matches_spark_in_every_cell(spark_reference):
    rows, settings, expected = spark_reference
    X, y = rows.drop(columns="procs"), rows["procs"]
    errors = [np.abs(PrunedTreeRegressor(*setting).fit(X, y).predict(X) - y).mean() for setting in settings]
    np.testing.assert_allclose(errors, expected, atol=0.02, rtol=0)


def test_shared_grid_matches_spark_in_every_cell(spark_reference):
    rows, settings, expected = spark_reference
    x, y = rows.drop(columns="procs").to_numpy(float), rows["procs"].to_numpy(float)
    errors = NodeErrors(grow_tree(list(x.T), y, 30), [MAE], x, y)
    np.testing.assert_allclose(np.divide(*errors.sum_by_setting(settings)[:, 0].T), expected, atol=0.02, rtol=0)


@given(st.integers(0, 99), st.integers(0, 8), st.sampled_from([0, 0.01, 0.1, 0.5]))
def test_pruned_tree_equals_separately_grown_tree(seed, depth, gain):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(150, 3))
    y = x[:, 0] * x[:, 1] + rng.normal(size=150)
    expected = PrunedTreeRegressor(depth, gain).fit(x, y).predict(x)
    np.testing.assert_allclose(grow_tree(list(x.T), y, 30).prune(depth, gain).predict(x), expected)


def test_gain_equal_to_min_info_gain_splits():
    X, y = [[0], [1]], [0, 1]
    assert PrunedTreeRegressor(1, 0.25).fit(X, y).predict(X).tolist() == [0, 1]
    assert PrunedTreeRegressor(1, 0.26).fit(X, y).predict(X).tolist() == [0.5, 0.5]


def test_splits_distinguish_epoch_seconds():
    x = 1.7e9 + np.arange(10.0)[:, None]
    y = (np.arange(10) >= 5).astype(float)
    assert PrunedTreeRegressor(1).fit(x, y).predict(x).tolist() == y.tolist()


def test_tied_errors_select_simplest_tree():
    assert select_tree_setting({(9, 0.5): 1.0, (3, 0.0): 1.0, (3, 0.2): 1.0, (1, 1.0): 1.1}) == (3, 0.2)


@pytest.mark.parametrize("depth", [1, 3, 6])
def test_tree_matches_scikit_learn_without_ties(depth):
    rng = np.random.default_rng(depth)
    x = np.column_stack([rng.integers(0, 5, 2000), rng.integers(0, 1000, 2000), rng.permutation(2000)])
    y = x[:, 0] * np.sin(x[:, 1] / 100) + rng.normal(size=2000)
    expected = DecisionTreeRegressor(max_depth=depth).fit(x, y).predict(x)
    np.testing.assert_allclose(PrunedTreeRegressor(depth).fit(x, y).predict(x), expected)


@pytest.mark.parametrize("seed", range(3))
def test_tied_splits_go_to_first_feature_and_lowest_threshold(seed):
    """Both features give the same gain after the first row and before the last, but separate different rows."""
    X, y = [[0, 3], [1, 2], [2, 1], [3, 0]], [0.1, 0.7, 0.7, 0.1]
    nodes = PrunedTreeRegressor(1, random_state=seed).fit(X, y).nodes_
    assert (nodes.feature[0], nodes.threshold[0]) == (0, 0.5)


def grow_from_blocks(columns, y, block_count, max_leaf_rows, max_depth):
    """Grow the root tree on blocks of the rows, and an exact subtree below each of its leaves."""
    groups = np.array_split(np.random.default_rng(0).permutation(len(y)), block_count)
    blocks = [Block([column[rows] for column in columns], y[rows], np.ones(len(rows), bool)) for rows in groups]
    ranges = (block.compute_ranges() for block in blocks)
    root = RootTree.create(len(y), y.mean(), y.max(), max_leaf_rows, max_depth, *ranges)
    leaves = [root.route_rows(block) for block in blocks]
    while root.open_nodes:
        root = root.select_bins(*map(root.compute_histogram, blocks, leaves, strict=True))
        root = root.split_nodes(*map(root.count_values, blocks, leaves, strict=True))
        leaves = list(map(root.route_rows, blocks, leaves, strict=True))
    tree, row_leaves = root.to_deep_tree(), np.concatenate(leaves)[np.argsort(np.concatenate(groups))]
    subtrees = {
        leaf: grow_tree([c[row_leaves == leaf] for c in columns], y[row_leaves == leaf], max_depth - tree.depth[leaf])
        for leaf in np.flatnonzero(root.find_growing_leaves())
    }
    return tree, tree.attach_subtrees(subtrees)


@pytest.mark.parametrize("is_integer", [True, False])
@pytest.mark.parametrize("max_depth", [2, 30])
def test_histograms_give_exact_tree_for_any_blocks(monkeypatch, is_integer, max_depth):
    """The features have ties, a heavy tail and many more values than there are bins."""
    monkeypatch.setattr(tree_growth, "BIN_COUNT", 16)
    rng, order = np.random.default_rng(max_depth), np.arange(3000, dtype=np.int32)
    columns = [rng.integers(0, 9, 3000, np.int8), order, 1.7e9 + 2.0 * order, rng.lognormal(0, 4, 3000)]
    y = np.where(columns[0] < 3, 1, columns[0] * (order // 700) + (columns[3] > 2) + 3 * rng.random(3000))
    y, x = y.round() if is_integer else y, np.column_stack(columns)
    exact, test_x = grow_tree(columns, y, max_depth), rng.permuted(x, axis=0)
    (root, tree), (other_root, _) = (grow_from_blocks(columns, y, count, 200, max_depth) for count in (3, 1))
    assert len(root.gain) > 3
    np.testing.assert_array_equal(root.nodes.value, other_root.nodes.value)
    for setting in [(1, 0), (max_depth, 0), (max_depth, 0.3)]:
        np.testing.assert_allclose(tree.predict(test_x, setting), exact.predict(test_x, setting))
