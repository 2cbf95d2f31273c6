from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from confssl import GuidedRegressor, SelfTraining, Supervised
from confssl.core.errors import InputError
from confssl.models.pseudo_labels.labeller import PseudoLabeller

X = pd.DataFrame(
    product((1, 2, 4, 8, 16), (1, 3, 9, 27), (0, 1, 2), ("hdd", "ssd", "ram")),
    columns=["cores", "size", "mode", "disk"],
)
_RNG = np.random.default_rng(0)
_SHARED = np.log(X["size"] / X["cores"] ** 0.5) + np.sin(X["cores"] * (1 + X["mode"])) - 2 * (X["disk"] == "ram")
OLD, NEW = (np.exp(_SHARED.to_numpy() + 0.02 * _RNG.standard_normal(len(X))) * unit for unit in (1000, 3))
SHUFFLED = _RNG.permutation(OLD)
# No labelled row has the third disk, which only the related table contains.
LABELLED = _RNG.permutation(np.flatnonzero(X["disk"] != "ram"))[:14]
ROWS = X.iloc[LABELLED], NEW[LABELLED]


def compute_log_error(predicted, truth=NEW):
    return np.abs(np.log(predicted / truth)).mean()


@pytest.fixture(scope="module")
def base_model():
    return GuidedRegressor().fit(*ROWS)


def test_informative_table_is_trusted_and_shuffled_table_is_not(base_model):
    model = GuidedRegressor().fit(*ROWS, related=[(X, SHUFFLED), (X, OLD)])
    assert compute_log_error(model.predict(X)) < 0.2 * compute_log_error(base_model.predict(X))
    assert model.trust_[0] < 0.1 < 0.9 < model.trust_[1]
    assert sum(model.shares_.values()) == pytest.approx(1)
    bounds = model.predict_interval(X)
    assert bounds["predicted"].to_numpy() == pytest.approx(model.predict(X))
    assert ((bounds["low"] <= NEW) & (bounds["high"] >= NEW)).mean() > 0.75


def test_table_of_inverse_target_on_other_rows_reduces_error(base_model):
    others = np.setdiff1d(np.arange(len(X)), LABELLED)
    model = GuidedRegressor().fit(*ROWS, related=[(X.iloc[others], 1 / OLD[others])])
    assert compute_log_error(model.predict(X)) < 0.5 * compute_log_error(base_model.predict(X))


def test_uninformative_tables_leave_model_unchanged(base_model):
    model = GuidedRegressor().fit(*ROWS, related=[(X, SHUFFLED), (X, np.ones(len(X)))])
    assert model.trust_.tolist() == [0, 0]
    pd.testing.assert_frame_equal(model.predict_interval(X), base_model.predict_interval(X))


def test_related_tables_improve_self_training_through_labeller(base_model):
    student = SelfTraining(pool_size=0, confidence=0).fit(*ROWS, unlabelled=X, related=[(X, OLD)])
    assert compute_log_error(student.predict(X)) < 0.5 * compute_log_error(base_model.predict(X))


@pytest.mark.parametrize("estimator", [Supervised(Ridge()), PseudoLabeller(labeller="graph")])
def test_estimator_without_transfer_rejects_related_tables(estimator):
    with pytest.raises(InputError, match="related tables"):
        estimator.fit(*ROWS, related=[(X, OLD)])
