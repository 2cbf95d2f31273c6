import numpy as np
import pandas as pd
import pytest

from confssl.config.dataset import Knowledge
from confssl.core.errors import InputError
from confssl.models.transfer.related_tables import fit_related_models

X = pd.DataFrame(
    [(c, s, d) for c in (1, 2, 4, 8, 16) for s in (1, 3, 9, 27) for d in ("hdd", "ssd")],
    columns=["cores", "size", "disk"],
)
Y = (100 * X["size"] / X["cores"] * np.where(X["disk"] == "hdd", 3, 1)).to_numpy()


def fit_predict(table, target):
    [model] = fit_related_models([(table, target)], X, Knowledge())
    return model.predict(X)


def test_model_interpolates_standardised_log_target():
    assert fit_predict(X, Y) == pytest.approx((np.log(Y) - np.log(Y).mean()) / np.log(Y).std(), abs=1e-6)


def test_model_ignores_column_order_case_units_and_extra_columns():
    other = X[["disk", "size", "cores"]].rename(columns={"size": "Size"}).assign(extra=np.arange(len(X)))
    assert fit_predict(other, Y / 1000) == pytest.approx(fit_predict(X, Y), abs=1e-6)


def test_model_skips_failed_runs_and_missing_variable():
    target = Y.copy()
    target[[3, 11, 20, 30]] = [np.nan, 0, -1, np.inf]
    assert np.corrcoef(fit_predict(X.drop(columns="disk"), target), np.log(Y))[0, 1] > 0.9


@pytest.mark.parametrize(
    ("related", "message"),
    [
        ((X, Y), "related.0. is not a pair"),
        ({"old": (X, Y)}, "list of pairs"),
        ([(X, Y[1:])], "40 rows and 39 targets"),
        ([(X, X["disk"])], "must be numbers"),
        ([(X.add_prefix("other_"), Y)], "differ in none of the variables"),
        ([(X, Y * np.nan)], "differ in none of the variables"),
        ([(np.ones((40, 2)), Y)], "2 columns and the new table 3"),
    ],
)
def test_invalid_related_tables_are_rejected(related, message):
    with pytest.raises(InputError, match=message):
        fit_related_models(related, X, Knowledge())
