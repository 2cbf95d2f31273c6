import numpy as np
import pandas as pd
import pytest

from confssl import GuidedRegressor, HealthIndex, PseudoLabeller, load_model
from confssl.config.dataset import Knowledge
from confssl.inference.serialization import save_model
from confssl.inference.table_model import TableModel
from confssl.models.optimization.space import infer_space
from confssl.models.preprocessing.encoding import Encoding


def make_switches(row_count, column_count):
    return pd.DataFrame(np.random.default_rng(0).integers(2, size=(row_count, column_count)), dtype=float).add_prefix(
        "v"
    )


def simulate_target(effect):
    return 100 * np.exp(np.asarray(effect) + np.random.default_rng(1).normal(0, 0.02, len(effect)))


def compute_mre(model, X, y):
    return np.abs(model.predict(X) / y - 1).mean()


@pytest.mark.parametrize("column_count", [300, 1000])
def test_selects_relevant_switches_and_survives_serialisation(column_count, tmp_path):
    X = make_switches(200, column_count)
    y = simulate_target(0.8 * X["v7"] - 0.5 * X["v150"] + 0.4 * X["v7"] * X["v299"])
    model = GuidedRegressor().fit(X[:100], y[:100])
    assert compute_mre(model, X[100:], y[100:]) < 0.025
    save_model(TableModel("y", model.forecast_, {}, X[:100], X[:0], None, ""), tmp_path / "model")
    forecast = load_model(tmp_path / "model").forecast
    assert forecast.predict_interval(X[100:], 0.9)["predicted"].to_numpy() == pytest.approx(model.predict(X[100:]))
    assert len(set(forecast.select_informative(X[100:], 5))) == 5


def test_selects_peak_missing_value_and_category_among_numbers():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.uniform(1, 3, (300, 300))).add_prefix("v").assign(disk=rng.choice(["a", "b", "c"], 300))
    X.loc[::4, "v9"] = np.nan
    y = simulate_target(0.5 * X["v9"].isna() - 0.5 * (X["v5"] - 2) ** 2 + 0.6 * (X["disk"] == "b"))
    chi = HealthIndex(knowledge={"variables": {"v1": {"shape": "falling"}}}).fit(X[:150], y[:150])
    assert compute_mre(chi, X[150:], y[150:]) < 0.03
    assert [chi.shapes_[name] for name in ("v5", "v1", "disk")] == ["peaked", "falling", "category"]
    assert sum(chi.influence_[name] for name in ("v5", "v9", "disk")) > 0.9


def test_selects_switches_with_pure_interaction():
    X = make_switches(300, 200)
    y = simulate_target(0.5 * (X["v20"] != X["v170"]))
    assert compute_mre(GuidedRegressor().fit(X[:200], y[:200]), X[200:], y[200:]) < 0.025


def test_ridge_slopes_keep_many_small_effects():
    X = make_switches(500, 150)
    y = simulate_target(X @ np.random.default_rng(2).normal(0, 0.05, 150))
    assert compute_mre(HealthIndex().fit(X[:400], y[:400]), X[400:], y[400:]) < 0.03


def test_selection_does_not_leak_into_out_of_fold_error():
    X, noise = make_switches(60, 1000), np.random.default_rng(1).lognormal(0, 0.3, 60)
    model = GuidedRegressor().fit(X, noise)
    assert np.std(np.log(model.scale_.inverse_transform(model.held_out_) / noise)) > 0.95 * np.std(np.log(noise))


@pytest.fixture(scope="module")
def table_with_relations():
    X, rng = make_switches(100, 600), np.random.default_rng(1)
    X[["v300", "v301", "v302", "v303", "v304"]] = np.eye(5)[rng.integers(5, size=100)]
    X[["v400", "v401"]] = rng.integers(1, 30, (100, 2)).astype(float)
    return X.assign(v402=X["v400"] * X["v401"], v10=X["v400"] % 3)


def test_wide_table_yields_true_relations_and_no_spurious_ones(table_with_relations):
    space = infer_space(table_with_relations, Encoding.fit(table_with_relations, Knowledge()), Knowledge())
    assert space.relations.tied_switches == [["v300", "v301", "v302", "v303", "v304"]]
    assert {rule.name: rule.sources for rule in space.relations.derived} == {"v402": ["v400", "v401"], "v10": ["v400"]}


def test_wide_table_pool_is_valid_and_labels_correlate_with_truth(table_with_relations):
    labeller = PseudoLabeller(labeller="graph", pool_size=300).fit(
        table_with_relations, simulate_target(table_with_relations["v7"])
    )
    pool = labeller.pool_.configurations
    assert len(pool) == 300
    assert (pool["v402"] == pool["v400"] * pool["v401"]).all()
    assert np.corrcoef(labeller.pool_.values, pool["v7"])[0, 1] > 0.9
