from dataclasses import asdict

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor

from confssl.models.ensemble.extra_trees import ExtraTrees
from confssl.models.ensemble.nodes import Nodes


def make_dataset(row_count, seed=0):
    rng = np.random.default_rng(seed)
    x = np.column_stack(
        [
            rng.integers(0, 2, (row_count, 3)),
            rng.integers(0, 4, row_count) / 3,
            rng.random(row_count),
            np.ones(row_count),
        ]
    )
    return x, x[:, 0] * x[:, 3] + x[:, 1] + np.sin(4 * x[:, 4]) + 0.2 * rng.standard_normal(row_count)


@pytest.mark.parametrize("depth", [None, 3])
def test_large_forest_agrees_with_scikit_learn(depth):
    (x, y), x_test = make_dataset(60), make_dataset(200, 1)[0]
    weights = np.resize([1, 0.05, 0, 0.5], len(y))
    actual = ExtraTrees(2000, depth, 0).fit(x, y, weights).predict(x_test)
    expected = ExtraTreesRegressor(400, max_depth=depth, random_state=0).fit(x, y, weights).predict(x_test)
    unweighted = ExtraTrees(2000, depth, 0).fit(x, y, np.sign(weights)).predict(x_test)
    assert np.std(actual - expected) < 0.03 * y.std() < np.std(unweighted - expected)


def test_full_tree_interpolates_rows_and_averages_duplicates_by_weight():
    x, y = make_dataset(300)
    assert np.array_equal(ExtraTrees(1, random_state=0).fit(x, y).predict(x), y)
    duplicated = ExtraTrees(3, random_state=0).fit(
        np.vstack([x, x]), np.append(y, y + 1), np.repeat([3.0, 1.0], len(y))
    )
    np.testing.assert_allclose(duplicated.predict(x), y + 0.25)


def test_identical_columns_are_split_equally_often():
    x = np.repeat([[0.0], [1.0]], 3, axis=1)
    nodes = ExtraTrees(3000, random_state=0).fit(x, np.array([0.1, 0.7])).nodes_
    np.testing.assert_allclose(np.bincount(nodes.feature[nodes.roots]), 1000, rtol=0.1)


@pytest.mark.parametrize("row_count", [0, 1, 37])
def test_compiled_prediction_equals_numpy_prediction(row_count):
    nodes, x_test = ExtraTrees(5, random_state=0).fit(*make_dataset(100)).nodes_, make_dataset(row_count, 1)[0]
    x_test[::5, 4] = np.nan
    assert np.array_equal(nodes.predict_per_tree(x_test), Nodes(**asdict(nodes)).predict_per_tree(x_test))


def test_compiled_prediction_rejects_missing_columns():
    x, y = make_dataset(20)
    with pytest.raises(ValueError, match="x has 2 columns"):
        ExtraTrees(2, random_state=0).fit(x, y).predict(x[:, :2])


@pytest.mark.parametrize(("field", "index"), [("roots", -1), ("left", 0), ("right", 10**6), ("feature", 6)])
def test_corrupt_stored_tree_arrays_are_rejected(field, index):
    x, y = make_dataset(20)
    nodes = ExtraTrees(2, random_state=0).fit(x, y).nodes_
    with pytest.raises(ValueError, match="corrupt"):
        Nodes(**asdict(nodes) | {field: np.append(index, getattr(nodes, field)[1:])}).predict(x)
