import numpy as np
import pandas as pd
import pytest

from confssl import InputError, PseudoLabeller
from confssl.data.tables.reader import load_table


def make_pool(X, y, unlabelled=None, size=500, **knowledge):
    return PseudoLabeller(labeller="graph", pool_size=size, knowledge=knowledge).fit(X, y, unlabelled=unlabelled).pool_


@pytest.fixture(scope="module")
def cluster_table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"nodes": rng.choice([2, 4, 6, 8, 12], 60), "type": rng.choice(["small", "large", "huge"], 60)})
    X["slots"] = X["nodes"] * X["type"].map({"small": 2, "large": 8, "huge": 32})
    X[["lz4", "gzip", "zstd"]] = np.eye(3)[rng.integers(3, size=60)]
    X["threads"] = rng.choice([1, 2, 3, 5, 8], 60)
    return X, 1000 / X["slots"] ** 0.7 * (1 + X["gzip"]) * rng.lognormal(0, 0.02, 60)


def test_pool_is_new_and_legal_without_declarations(cluster_table):
    X, y = cluster_table
    pool = make_pool(X, y).configurations
    assert len(pool) == 5 * 3 * 3 * 5 - len(X.drop_duplicates())
    assert not pd.concat([X.drop_duplicates(), pool]).duplicated().any()
    assert (pool[["lz4", "gzip", "zstd"]].sum(axis=1) == 1).all()
    assert (pool["slots"] == pool["nodes"] * pool["type"].map({"small": 2, "large": 8, "huge": 32})).all()


def test_pool_satisfies_declared_ranges_levels_formulas_and_constraints(cluster_table):
    X, y = cluster_table
    variables = {"threads": {"range": [2, 12]}, "nodes": {"levels": [2, 4, 16]}, "slots": {"formula": "nodes * 3"}}
    constraints = ["threads + nodes <= 20", "not (type == 'huge' and gzip)"]
    pool = make_pool(X, y, variables=variables, constraints=constraints).configurations
    assert set(pool["threads"]) == set(range(2, 13))
    assert set(pool["nodes"]) == {2, 4, 16}
    assert (pool["slots"] == 3 * pool["nodes"]).all()
    assert (pool["threads"] + pool["nodes"]).max() == 20
    assert not ((pool["type"] == "huge") & (pool["gzip"] == 1)).any()


def test_infeasible_constraints_raise(cluster_table):
    with pytest.raises(InputError, match="constraints"):
        make_pool(*cluster_table, constraints=["threads > 99"])


def test_pool_includes_rows_without_target(cluster_table):
    X, y = cluster_table
    pool = make_pool(X[:50], y[:50], X[50:], size=5)
    assert len(pool.values) == 15
    assert pool.configurations["slots"][:10].tolist() == X["slots"][50:].tolist()


def test_influential_variables_change_more_often():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(1, 2, (30, 12))).add_prefix("v")
    pool = make_pool(X, X["v0"] ** 3).configurations.to_numpy()
    is_equal = pool[:, None] == X.to_numpy()[None]
    is_changed = ~is_equal[np.arange(len(pool)), is_equal.sum(axis=2).argmax(axis=1)]
    assert is_changed[:, 0].mean() > 2 * is_changed[:, 1:].mean()


@pytest.mark.parametrize("labeller", ["graph", "guided"])
def test_labels_correlate_with_true_values(labeller, gateway):
    X, y = gateway
    pool = PseudoLabeller(labeller=labeller, pool_size=300).fit(X[:100], y[:100], unlabelled=X[100:]).pool_
    assert np.corrcoef(np.log(pool.values[:100]), np.log(y[100:]))[0, 1] > 0.75
    assert ((pool.confidence >= 0) & (pool.confidence <= 1)).all()


@pytest.mark.parametrize(("file", "target"), [("hsmgp_AllNumeric.csv", "performance"), ("Lrzip.csv", "<$performance")])
def test_pool_keeps_switch_patterns_of_real_tables(shared, file, target):
    X = load_table(shared / "data" / "configs" / file)
    y, rows = X.pop(target), X.sample(60, random_state=0).index
    switches = [name for name in X if X[name].nunique() <= 2]
    pool = make_pool(X.loc[rows], y[rows]).configurations
    assert len(pool[switches].merge(X[switches].drop_duplicates())) == len(pool) == 500


@pytest.mark.parametrize("declared", [{}, {"cost": {"formula": "nodes * price"}}])
def test_rounding_in_computed_column_does_not_change_pool(declared):
    grid = pd.MultiIndex.from_product([[1, 2, 3, 5, 7, 9], [0.1, 0.3, 0.7, 1.1], [0, 1]]).to_frame(index=False)
    grid = grid.set_axis(["nodes", "price", "cache"], axis=1).astype(float)
    grid["cost"] = (grid["nodes"] * grid["price"]).round(2)
    measured = (grid["cache"] == 0) | (grid["nodes"] == 2)
    pool = make_pool(grid[measured], 1 + grid["cost"][measured], variables=declared).configurations
    assert sorted(pool.to_numpy().tolist()) == grid[~measured].to_numpy().tolist()


@pytest.mark.parametrize("formula", ["(a - b) * 1e-9", "a * b * 1e-12"])
def test_derived_column_keeps_tiny_values(formula):
    grid = pd.MultiIndex.from_product([range(1, 8)] * 2, names=["a", "b"]).to_frame(index=False)
    grid["tick"] = grid.eval(formula)
    measured = grid.index % 3 != 1
    pool = make_pool(grid[measured], grid.eval("a + b")[measured]).configurations.sort_values(["a", "b"])
    np.testing.assert_allclose(pool, grid[~measured], rtol=1e-8)
