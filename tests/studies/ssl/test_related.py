import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.neighbors import KNeighborsRegressor

import confssl
from confssl.cli.run import validate_plan
from confssl.config.loader import load_matrix
from confssl.core.errors import InputError
from confssl.studies.planning import create_steps, plan_run
from tests.helpers import compute_outcomes_locally, read_report
from tests.models.transfer.test_ensemble import NEW, OLD, X, compute_log_error


class RelatedNeighbour(RegressorMixin, BaseEstimator):
    def fit(self, X, y, related=None):
        self.model_ = KNeighborsRegressor(1).fit(*(related[0] if related else (X, y)))
        return self

    def predict(self, X):
        return self.model_.predict(X)


@pytest.fixture
def matrix(tmp_path):
    X.assign(new=NEW, old=OLD).to_csv(path := tmp_path / "t.csv", index=False)
    return {
        "datasets": {
            "new": {"path": str(path), "target": "new", "related": ["old"], "pool": 50},
            "old": {"path": str(path), "target": "old"},
        },
        "ssl": {"datasets": ["new"], "task": "regression", "labelled": 14, "repeats": 1, "models": ["guided"]},
    }


def compute_outcomes(matrix):
    return {cell.model: outcome for cell, outcome in compute_outcomes_locally(matrix)}


def test_report_shows_gain_over_control(matrix, tmp_path, client):
    matrix["ssl"] |= {"repeats": 3, "models": ["guided", "chi", "neighbour"]}
    matrix["estimators"] = {"neighbour": {"class": f"{__name__}.RelatedNeighbour"}}
    errors = confssl.run(matrix, out=tmp_path / "out", client=client, quiet=True).groupby("model")["mre"].mean()
    assert set(errors.index) == {"guided", "chi", "neighbour", "guided without related", "neighbour without related"}
    assert errors["guided"] < 0.3 * errors["guided without related"]
    assert errors["neighbour"] != errors["neighbour without related"]
    report = read_report(tmp_path / "out")
    assert "guided and neighbour also learnt from all rows of the related table old. chi did not" in report
    assert "<td>itself without related tables</td>" in report
    assert "<td>180</td>" in report


def test_test_targets_do_not_affect_fits(matrix, tmp_path):
    matrix["ssl"] |= {"models": ["guided", "self-training"], "confidence": 0.5, "fraction": 0.9}
    before, changed = compute_outcomes(matrix), NEW.copy()
    test_rows = before["guided"].predictions.row
    changed[test_rows] = 1e6 / changed[test_rows]
    X.assign(new=changed, old=OLD).to_csv(tmp_path / "t.csv", index=False)
    after = compute_outcomes(matrix)
    assert before["data"].detail["features"] == before["data"].detail["related"][0]["features"] == list(X)
    for model in ("guided", "self-training", "guided without related", "self-training without related"):
        assert before[model].values["mre"] != after[model].values["mre"]
        assert np.array_equal(before[model].predictions.predicted, after[model].predictions.predicted)
    assert before["self-training"].values["mre"] < before["self-training without related"].values["mre"]


def test_related_table_changes_invalidate_cells_and_repeats_share_its_model(matrix, tmp_path):
    def compute_cell_keys(target):
        X.assign(old=target).to_csv(tmp_path / "old.csv", index=False)
        return {(cell.identity, cell.inputs) for cell in plan_run(load_matrix(matrix)).cells}

    matrix["datasets"]["old"]["path"], matrix["ssl"]["repeats"] = str(tmp_path / "old.csv"), 2
    first = compute_cell_keys(OLD)
    assert first == compute_cell_keys(OLD)
    assert not first & compute_cell_keys(2 * OLD)
    matrix["datasets"]["old"]["keep"] = "cores > 1"
    assert not first & compute_cell_keys(OLD)
    prepared = plan_run(load_matrix(matrix))
    first_step, second_step = (
        step.needs[1].needs[1] for step in create_steps(prepared, prepared.cells) if step.cells[0].model == "guided"
    )
    assert first_step is second_step


@pytest.mark.parametrize(
    ("new", "old", "message"),
    [
        ({"related": ["new"]}, {}, "would learn from itself"),
        ({"related": ["odl"]}, {}, "unknown data set 'odl'.*old"),
        ({"related": ["simulated-jobs"]}, {}, "is a job trace"),
        ({"related": ["simulated-gateway"]}, {}, "differ in none of the variables"),
        ({}, {"target": "new"}, "the same data with the same target"),
        ({"keep": "cores > 2"}, {"target": "new", "keep": "cores < 8"}, "may hold rows of this data set"),
        ({}, {"path": "absent.csv"}, "datasets.old.*not found"),
    ],
)
def test_dry_run_and_fit_reject_invalid_related_table(matrix, new, old, message):
    matrix["datasets"]["new"] |= new
    matrix["datasets"]["old"] |= old
    with pytest.raises(InputError, match=message):
        validate_plan(plan_run(load_matrix(matrix)))
    with pytest.raises(InputError, match=message):
        confssl.fit(matrix)


def test_mutually_related_tables_do_not_leak(matrix):
    expected = confssl.fit(matrix).predict(X)
    matrix["datasets"]["old"]["related"] = ["new"]
    assert confssl.fit(matrix).predict(X).equals(expected)


def test_saved_model_and_pool_use_related_tables(matrix, tmp_path):
    sample = X.assign(seconds=NEW).sample(14, random_state=0)
    sample.to_csv(new := tmp_path / "new.csv", index=False)
    X.assign(seconds=OLD).to_csv(old := tmp_path / "old.csv", index=False)
    fitted = confssl.fit(new, "seconds", related=[old])
    assert "old.csv (180 rows, trust " in fitted.summary
    confssl.save_model(fitted, tmp_path / "m")
    model = confssl.load_model(tmp_path / "m")
    pd.testing.assert_frame_equal(model.predict(X), fitted.predict(X))
    assert compute_log_error(model.predict(X)["predicted"]) < 0.1
    assert len(model.to_measure(2, candidates=X)) == 2

    matrix["datasets"]["new"] |= {"path": str(new), "target": "seconds"}
    pool = confssl.augment(matrix).merge(X.assign(truth=NEW))
    assert compute_log_error(pool["seconds"], pool["truth"]) < 0.1
