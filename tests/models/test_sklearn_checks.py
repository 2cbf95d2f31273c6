"""Runs every estimator through scikit-learn's checks and dask-ml's search, with cheap fits."""

import numpy as np
import pytest
from dask_ml.model_selection import GridSearchCV
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

from confssl import SelfTraining
from confssl.models import baseline
from confssl.models.gaussian_process import additive_kernel, gated_kernel
from confssl.models.preprocessing.rows import EncodedRows
from tests.models.test_estimators import ESTIMATORS, get_class_name


@pytest.fixture(autouse=True)
def _reduce_fit_cost(monkeypatch):
    """Every algorithm still runs, with fewer trees, folds, rows and steps."""
    split_folds = EncodedRows.split_folds
    for module, setting, value in [
        (baseline, "_SELECTION_TREE_COUNT", 4),
        (baseline, "_FINAL_TREE_COUNT", 10),
        (baseline, "_MIN_GROUPS_FOR_ELIMINATION", 1),
        (baseline, "_MAX_SELECTION_ROWS", 60),
        (baseline, "_FINALIST_COUNT", 2),
        (
            EncodedRows,
            "split_folds",
            lambda rows, seed, fold_count=2, strata=None: split_folds(rows, seed, fold_count, strata),
        ),
        (additive_kernel, "MAX_TUNING_ROWS", 30),
        (gated_kernel, "CHAIN_STEPS", 10),
    ]:
        monkeypatch.setattr(module, setting, value)


def make_cheap_clone(estimator):
    """GuidedRegressor covers the guided labeller, and SelfTraining the shared estimation of pseudo_weight."""
    settings = {"labeller": "graph", "fraction": 0.2}
    if not isinstance(estimator, SelfTraining):
        settings["pseudo_weight"] = 0.3
    return clone(estimator).set_params(**{key: value for key, value in settings.items() if hasattr(estimator, key)})


@parametrize_with_checks(list(map(make_cheap_clone, ESTIMATORS)))
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("estimator", list(map(make_cheap_clone, ESTIMATORS)), ids=get_class_name)
def test_estimator_runs_in_dask_ml_grid_search(estimator, gateway):
    X, y = gateway
    grid = {"random_state": [0, 1]}
    search = GridSearchCV(estimator, grid, cv=2, scoring="neg_median_absolute_error", scheduler="synchronous")
    search.fit(X[:120], y[:120])
    assert np.corrcoef(np.log(search.predict(X[120:])), np.log(y[120:]))[0, 1] > 0.5
