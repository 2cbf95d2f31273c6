"""User-defined estimators, sweeps, directories of tables, rivals and stored predictions."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from confssl import InputError
from confssl.cli.run import validate_plan
from confssl.config.loader import load_matrix
from confssl.data.simulated_gateway import simulate_gateway
from confssl.studies.planning import plan_run
from tests.helpers import FILES_DIRECTORY, drop_timings, read_report, read_swf_fields, run_successfully, write_toml

METHODS = """
import json, uuid
import numpy as np
from pathlib import Path
from sklearn.linear_model import Ridge
from confssl import SelfTraining

def record_call(**fields):
    (Path(__file__).parent / f"{uuid.uuid4().hex}.call").write_text(json.dumps(fields))

class Teacher(Ridge):
    def __init__(self, confidence=0.5, fraction=0.5):
        super().__init__()
        self.confidence, self.fraction = confidence, fraction
    def fit(self, X, y, unlabelled=None):
        pool = None if unlabelled is None else [*unlabelled.shape, unlabelled.min().round(6), unlabelled.max().round(6)]
        record_call(confidence=self.confidence, fraction=self.fraction, width=X.shape[1], pool=pool)
        return super().fit(X, y)

class Required(Ridge):
    def fit(self, X, y, unlabelled):
        self.admitted_ = len(unlabelled)
        return super().fit(np.vstack([X, unlabelled]), np.append(y, np.zeros(len(unlabelled))))

class OverriddenFit(SelfTraining):
    def fit(self, X, y, groups=None, unlabelled=None):
        return super().fit(X, 2 * y, groups, unlabelled)

class Guess(Ridge):
    def fit(self, X, y):
        record_call(columns=list(X), has_missing=bool(X.isna().any(axis=None)))
        return self
    def predict(self, X):
        return X["guess"]

class Failing(Ridge):
    def fit(self, X, y):
        raise ValueError("alpha must be prime")
"""


@pytest.fixture(autouse=True)
def _write_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("methods.py").write_text(METHODS)


@pytest.fixture
def ssl_matrix(matrix):
    del matrix["demand"]
    return matrix


def read_calls():
    return [json.loads(path.read_text()) for path in Path().glob("*.call")]


def test_semi_supervised_estimator_gets_pool_thresholds_and_counterpart(ssl_matrix, client):
    ssl_matrix["ssl"] |= {
        "models": ["methods.Teacher", "methods.Required"],
        "confidence": [0.9, 0.99],
        "task": "regression",
    }
    cells = run_successfully(ssl_matrix, client, out="out").set_index("model")
    pools = {(call["confidence"], call["fraction"]): call["pool"] for call in read_calls()}
    assert pools == {(0.5, 0.5): None, **{(c, f): [200, 8, 0, 1] for c in (0.9, 0.99) for f in (0.3, 0.9)}}
    assert cells["fraction"]["methods.Teacher"].tolist() == [0, 0.3, 0.9, 0.3, 0.9]
    assert cells.loc["methods.Required", ["fraction", "admitted"]].values.tolist() == [[0, 0], [1, 200]]
    assert read_report("out").count("<td>its supervised counterpart</td>") == 2


def test_sklearn_semi_supervised_classifiers_run_unmodified(ssl_matrix, client):
    inner = {"class": "sklearn.linear_model.LogisticRegression", "params": {"C": 100}}
    ssl_matrix["estimators"] = {
        "self": {"class": "sklearn.semi_supervised.SelfTrainingClassifier", "params": {"estimator": inner}},
        "inner": inner,
    }
    ssl_matrix["ssl"]["models"] = ["self", "inner", "sklearn.semi_supervised.LabelSpreading"]
    accuracy = run_successfully(ssl_matrix, client).groupby("model")["accuracy"].agg(list)
    assert accuracy["self"][0] == accuracy["inner"][0] != accuracy["self"][1]
    assert len(set(accuracy["sklearn.semi_supervised.LabelSpreading"])) == 2


def test_overridden_fit_is_called(ssl_matrix, few_settings, client):
    ssl_matrix["ssl"] |= {"models": ["methods.OverriddenFit", "self-training"], "task": "regression", "fraction": 0.3}
    errors = run_successfully(ssl_matrix, client).pivot(index="fraction", columns="model", values="mae")
    assert (errors["methods.OverriddenFit"] > 1.3 * errors["self-training"]).all()


def test_demand_estimator_gets_named_history_features(matrix, client):
    del matrix["ssl"]
    matrix["estimators"] = {"guess": {"class": "methods.Guess", "inputs": "history"}}
    matrix["demand"]["models"] = ["guess", "history", "median"]
    errors = run_successfully(matrix, client, out="out").set_index("model")["mae"]
    [call] = read_calls()
    assert {"guess", "request", "user", "last_user", "running_for_identical"} < set(call["columns"])
    assert not call["has_missing"]
    assert errors["guess"] < errors["median"]
    assert "<td>guess</td><td>history</td>" in read_report("out")


def test_sweep_over_directory_is_compared_with_rival(client):
    Path("tables").mkdir()
    simulate_gateway(60).to_csv("tables/a.1.csv", index=False)
    Path("tables/b.csv.gz").write_bytes(gzip.compress(simulate_gateway(60, 1).to_csv(index=False).encode()))
    Path("tables/._b.csv").write_bytes(b"\0")
    study = {"datasets": ["all"], "models": ["ridge"], "against": ["chi"], "task": "regression", "repeats": 2}
    sweep = {"class": "sklearn.linear_model.Ridge", "sweep": {"alpha": [0.01, 5], "fit_intercept": [True]}}
    matrix = {"datasets": {"all": {"each": "tables/*", "target": "p"}}, "ssl": study, "estimators": {"ridge": sweep}}
    cells = run_successfully(matrix, client, out="out")
    names = ["ridge[alpha=0.01,fit_intercept=true]", "ridge[alpha=5,fit_intercept=true]"]
    assert cells.groupby("dataset")["model"].unique().map(list).to_dict() == {
        name: ["chi", *names] for name in ("a.1", "b")
    }
    assert read_report("out").count(f"<td>{names[1]}</td><td>chi</td>") == 2

    matrix["estimators"] = {names[1]: {"class": sweep["class"], "params": {"alpha": 5}}}
    matrix["ssl"] |= {"models": names[1], "against": []}
    single = run_successfully(matrix, client, only="b")
    assert single["mae"].tolist() == cells.query("dataset == 'b' and model == @names[1]")["mae"].tolist()


def test_predictions_reproduce_scores_and_identify_rows(matrix, few_settings, client, files):
    table = pd.read_csv(files / "gateway.csv")
    table.loc[::9, "p"] = np.nan
    table.to_csv("missing.csv", index=False)
    matrix["datasets"]["gateway"] |= {"path": "missing.csv", "keep": "nc > 1"}
    matrix["ssl"] |= {"models": ["chi", "bagging"], "task": "regression", "labelled": [20, 40], "labeller": "graph"}
    run_successfully(matrix, client, out="out")
    matrix["ssl"]["confidence"] = [0.9, 0.95]
    cells, predictions = run_successfully(matrix, client, out="out"), pd.read_parquet("out/predictions.parquet")
    assert list(predictions) == ["study", "dataset", "model", "repeat", "labelled", "row", "truth", "predicted"]
    primary = cells[cells["selected"].fillna(True)].query(
        "fraction != fraction or (confidence == 0.95 and fraction == 0.9)"
    )
    residuals = predictions.eval("abs(truth - predicted)").groupby(
        [predictions["model"], predictions["labelled"].fillna(0)]
    )
    assert residuals.mean().to_dict() == pytest.approx(
        primary.fillna({"labelled": 0}).set_index(["model", "labelled"])["mae"].to_dict()
    )
    for name, truth in {"gateway": table["p"], "jobs": read_swf_fields(files / "jobs.swf")["run_time"]}.items():
        rows = predictions[predictions["dataset"] == name]
        assert truth[rows["row"]].tolist() == rows["truth"].tolist()

    [stored] = Path("out/journal.predictions").glob("*.parquet")
    stored.write_bytes(stored.read_bytes()[:-2000])
    run_successfully(matrix, client, out="out")
    pd.testing.assert_frame_equal(pd.read_parquet("out/predictions.parquet"), predictions)


def test_large_test_set_is_sampled_identically_for_all_models(ssl_matrix, client):
    simulate_gateway(12_000).to_csv("large.csv", index=False)
    ssl_matrix["datasets"]["gateway"]["path"] = "large.csv"
    ssl_matrix["ssl"]["models"] = ["chi", f"{Ridge.__module__}.Ridge"]
    assert run_successfully(ssl_matrix, client, out="out")["test_rows"].tolist() == [11_960] * 2
    rows = pd.read_parquet("out/predictions.parquet").groupby("model")["row"].agg(frozenset)
    assert [len(row_set) for row_set in set(rows)] == [json.loads(Path("out/run.json").read_text())["most_predictions"]]


@pytest.mark.parametrize(
    ("study", "estimator", "message"),
    [
        ("ssl", {"class": "sklearn.svm.SVR", "params": {"Cee": 1}}, "unexpected keyword argument 'Cee'"),
        ("ssl", {"class": "sklearn.svm.SVR", "sweep": {"C": [1, -1]}}, r"mine\[C=-1\] fails on gateway.*'C' parameter"),
        ("ssl", {"class": "methods.Failing"}, "alpha must be prime"),
        ("ssl", {"class": "methods.Teacher", "params": {"fraction": 0.2}}, r"Set it under \[ssl\]"),
        ("ssl", {"class": "methods.Guess", "inputs": "history"}, "inputs is for models of jobs"),
        ("demand", {"class": "sklearn.svm.SVR", "params": {"kernel": "round"}}, "'kernel' parameter"),
        ("demand", {"class": "sklearn.svm.SVC"}, "is a classifier"),
    ],
)
def test_dry_run_reports_invalid_parameters(matrix, study, estimator, message):
    matrix["estimators"], matrix[study]["models"] = {"mine": estimator}, ["mine"]
    with pytest.raises(InputError, match=message):
        prepared = plan_run(load_matrix(matrix))
        with prepared.matrix.user_modules:
            validate_plan(prepared)


def test_module_is_found_next_to_matrix_file(ssl_matrix, cli):
    Path("project").mkdir()
    shutil.move("methods.py", "project")
    ssl_matrix["ssl"]["models"] = ["methods.Failing"]
    assert "must be prime" in cli("run", write_toml(Path("project/m.toml"), ssl_matrix), "--dry-run", status=2).stderr


def test_format_1_run_resumes_in_same_directory(client):
    shutil.copytree(FILES_DIRECTORY / "v1", "v1")
    before = pd.read_parquet("v1/run/cells.parquet")
    matrix = json.loads(Path("v1/run/run.json").read_text())["matrix"]
    after = run_successfully(matrix, client, data="v1", out="v1/run")
    assert drop_timings(after)[["model", "repeat"]].values.tolist() == before[["model", "repeat"]].values.tolist()
    pd.testing.assert_frame_equal(pd.read_parquet("v1/run/earlier/1/cells.parquet"), before)
