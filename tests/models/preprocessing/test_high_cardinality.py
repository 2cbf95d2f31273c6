import numpy as np
import pandas as pd
import pytest

from confssl import GuidedRegressor, HealthIndex, InputError
from confssl.config.dataset import Knowledge
from confssl.models.preprocessing.encoding import Encoding
from tests.helpers import FILES_DIRECTORY

CASES_DIRECTORY = FILES_DIRECTORY / "cases" / "tables"


@pytest.mark.parametrize("seed", [0, 1])
def test_out_of_fold_error_is_low_with_hundred_categories(seed):
    X = pd.read_csv(CASES_DIRECTORY / "many_categories.csv")
    y = X.pop("y")
    model = GuidedRegressor(random_state=seed).fit(X, y)
    assert 100 * np.abs(model.scale_.inverse_transform(model.held_out_) / y - 1).mean() < 2.2


@pytest.mark.parametrize(("category_count", "estimator"), [(300, GuidedRegressor()), (1000, HealthIndex())])
def test_estimators_distinguish_digit_encoded_categories(category_count, estimator):
    rng = np.random.default_rng(0)
    app, threads = np.arange(7 * category_count) % category_count, rng.choice([1, 2, 4, 8, 16], 7 * category_count)
    X = pd.DataFrame({"app": [f"app{number}" for number in app], "threads": threads})
    y = rng.lognormal(0, 1, category_count)[app] * threads**0.7 * rng.lognormal(0, 0.02, len(X))
    model = estimator.fit(X[category_count:], y[category_count:])
    assert np.abs(model.predict(X[:category_count]) / y[:category_count] - 1).mean() < 0.025
    geometric_mean = np.exp(np.log(y[threads == 4]).mean())
    assert model.predict(pd.DataFrame({"app": ["new"], "threads": 4})).item() == pytest.approx(geometric_mean, rel=0.2)


def test_identifier_column_has_few_encoded_columns_and_does_not_increase_error():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"run": [f"r{row}" for row in range(20_000)], "threads": rng.choice([1, 2, 4, 8], 20_000)})
    y = X["threads"] * rng.lognormal(0, 0.02, len(X))
    x = Encoding.fit(X, Knowledge()).encode(X)
    assert x.shape[1] <= 65
    assert len({row.tobytes() for row in x[:, :-1]}) == len(X)
    assert np.abs(HealthIndex().fit(X[100:], y[100:]).predict(X[:100]) / y[:100] - 1).mean() < 0.025


def test_integers_that_are_equal_as_floats_become_categories():
    X = pd.DataFrame({"mask": 2**60 + np.arange(24) % 3, "threads": np.arange(24) // 3 + 1})
    y = np.array([1, 9, 3])[np.arange(24) % 3] / X["threads"]
    model = GuidedRegressor().fit(X[:18], y[:18], related=[(X, 2 * y)])
    np.testing.assert_allclose(model.predict(X), y, rtol=0.15)
    with pytest.raises(InputError, match="too long for a float"):
        HealthIndex(knowledge={"variables": {"mask": {"shape": "rising"}}}).fit(X, y)
