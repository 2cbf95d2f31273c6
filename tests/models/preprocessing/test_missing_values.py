import json

import numpy as np
import pandas as pd
import pytest

from confssl import GuidedRegressor, HealthIndex, PseudoLabeller, SelfTraining, fit, load_model, save_model
from confssl.studies.ssl.tasks import compute_curves
from tests.helpers import FILES_DIRECTORY

CASES_DIRECTORY = FILES_DIRECTORY / "cases" / "tables"


def generate_pool(X, y, **knowledge):
    return PseudoLabeller(labeller="graph", pool_size=500, knowledge=knowledge).fit(X, y).pool_


@pytest.fixture(scope="module")
def stored_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("fit") / "model"
    save_model(fit(CASES_DIRECTORY / "null_level.csv", target="y"), path)
    return load_model(path)


@pytest.fixture(scope="module")
def server_data():
    """A missing `limit` gives the highest target, and `pin` is either 1 or missing."""
    rng = np.random.default_rng(0)
    choices = {"threads": [1, 2, 4, 8, 16], "limit": [10, 20, 40, np.nan], "pin": [1, np.nan], "batch": [1, 2, 3, 4]}
    X = pd.DataFrame({name: rng.choice(levels, 80) for name, levels in choices.items()})
    y = X["threads"] ** 0.5 * X["limit"].fillna(100) * np.where(X["pin"] == 1, 1.5, 1)
    return X, y * rng.lognormal(0, 0.01, 80)


def test_missing_value_has_separate_effect(stored_model):
    predictions = stored_model.predict(CASES_DIRECTORY / "null_level_new.csv")
    assert predictions["predicted"][[0, 2]].tolist() == pytest.approx([1821, 728], rel=0.05)
    assert (predictions["extrapolated"] == "").all()


@pytest.mark.parametrize(
    ("estimator", "tolerance"), [(HealthIndex(), 0.05), (GuidedRegressor(), 0.05), (SelfTraining(), 0.2)]
)
def test_estimators_distinguish_missing_from_median_and_from_only_value(server_data, estimator, tolerance):
    new = pd.DataFrame({"threads": 4, "limit": [20, np.nan, 20], "pin": [np.nan, np.nan, 1], "batch": 2})
    assert estimator.fit(*server_data).predict(new) == pytest.approx([40, 200, 60], rel=tolerance)


def test_missing_value_is_flagged_as_extrapolated_if_training_had_none(stored_model):
    new = pd.DataFrame({"threads": [np.nan, 4], "batch": 20, "opt": np.nan})
    assert stored_model.predict(new)["extrapolated"].tolist() == ["threads", ""]


def test_few_random_missing_values_barely_increase_error(gateway):
    X, y = gateway
    with_missing = X[:100].mask(np.random.default_rng(0).random(X[:100].shape) < 0.01)
    complete_errors, missing_errors = (
        np.abs(GuidedRegressor().fit(x, y[:100]).predict(X[100:]) / y[100:] - 1) for x in (X[:100], with_missing)
    )
    assert missing_errors.mean() < 1.15 * complete_errors.mean()


def test_suggestions_can_contain_missing_values(stored_model):
    best = stored_model.cheapest(
        "threads", at_least=stored_model.predict(stored_model.measured)["predicted"].quantile(0.9)
    )
    assert pd.to_numeric(best["opt"], errors="coerce").isna().tolist() == [True]
    unmeasured = stored_model.to_measure(1000)[list(stored_model.measured)].apply(pd.to_numeric, errors="coerce")
    assert unmeasured["opt"].isna().any()
    assert unmeasured.astype(float).merge(stored_model.measured).empty


def test_pool_treats_missing_as_level(server_data):
    X, y = server_data
    pool = generate_pool(X, y).configurations
    assert len(pool) == 5 * 4 * 2 * 4 - len(X.drop_duplicates())
    bounded = generate_pool(
        X, y, variables={"limit": {"range": [10, 40]}}, constraints=["not limit > 30"]
    ).configurations
    assert bounded["limit"].isna().any()
    assert bounded["limit"].max() == 30
    assert generate_pool(X, y, constraints=["limit <= 30"]).configurations["limit"].notna().all()


@pytest.mark.parametrize("variables", [{}, {"total": {"formula": "limit * threads"}}])
def test_derived_columns_are_missing_where_their_sources_are(server_data, variables):
    X, y = server_data
    X = X.assign(
        total=X["limit"] * X["threads"], queue=X["limit"].map({10: 3, 20: np.nan, 40: 7}).where(X["limit"] > 0, 9)
    )
    pool = generate_pool(X, y, variables=variables).configurations
    assert set(pool["limit"].fillna(0)) == {0, 10, 20, 40}
    np.testing.assert_allclose(pool["total"], pool["limit"] * pool["threads"])
    np.testing.assert_array_equal(pool["queue"], pool["limit"].fillna(0).map({0: 9, 10: 3, 40: 7}))


def test_conditional_setting_stays_missing_where_inactive(server_data):
    X, y = server_data
    codec = np.where(X["limit"].isna(), "none", np.resize(["gzip", "zstd"], len(X)))
    pool = generate_pool(X.assign(codec=codec), y).configurations
    assert set(pool["codec"]) == {"none", "gzip", "zstd"}
    assert (pool["limit"].isna() == (pool["codec"] == "none")).all()


@pytest.mark.parametrize("declared", [[], [["a", "b", "c"]]])
def test_one_hot_group_accepts_missing_values_as_zeros(server_data, declared):
    X, y = server_data
    one_hot = pd.DataFrame(np.where(np.eye(3), 1, np.nan)[np.arange(len(X)) % 3], columns=["a", "b", "c"])
    pool = generate_pool(X.join(one_hot), y, one_hot=declared).configurations
    assert (pool[["a", "b", "c"]].count(axis=1) == 1).all()


def test_report_curves_contain_no_nan(server_data):
    X, y = server_data
    sample = type("TrainingSample", (), {"configurations": X, "target": y.to_numpy()})
    curves = {
        curve["variable"]: curve for curve in compute_curves(HealthIndex().fit(X, y), sample, generate_pool(X, y))
    }
    json.dumps(curves, allow_nan=False)
    heights = dict(curves["pin"]["curve"])
    assert heights["1"] / heights["absent"] == pytest.approx(1.5, rel=0.03)
    assert len(curves["limit"]["real"]) == X["limit"].count()
