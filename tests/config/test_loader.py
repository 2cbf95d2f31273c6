import numpy as np
import pandas as pd
import pytest
from sklearn.svm import SVR

import confssl
from confssl import InputError
from confssl.config.expressions import Expression
from confssl.config.loader import load_matrix
from confssl.core.metrics import MAE
from confssl.studies.planning import plan_run
from tests.helpers import FILES_DIRECTORY, drop_timings, read_swf_fields, write_swf, write_toml

TABLE = {"path": "t.csv", "target": "y"}


def make_matrix(config=None, **study):
    return {"datasets": {"t": TABLE | (config or {})}, "ssl": {"datasets": ["t"], **study}}


def with_estimator(**keys):
    return make_matrix(models=["e"]) | {"estimators": {"e": {"class": "sklearn.pipeline.Pipeline", **keys}}}


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ({}, "nothing to run"),
        (make_matrix(repeat=3), "ssl: unknown key 'repeat'. Did you mean 'repeats'"),
        (make_matrix(confidence=[95]), "ssl.confidence: .*less than or equal to 1"),
        (make_matrix(fraction=[]), "ssl.fraction: give at least one"),
        (make_matrix(labelled=1.5), "ssl.labelled"),
        (make_matrix(classes=1), "ssl.classes"),
        (make_matrix() | {"timeout": True}, "timeout: .*valid number"),
        (with_estimator(sweep={"memory": [1, "1"]}), "estimators.e: two values of memory"),
        (with_estimator(params={"steps": [("a", SVR())]}), r"estimators.e.params: a run cannot record SVR\(\)"),
        (with_estimator(params={"a": {"class": "a.B", "sweep": {"C": [1]}}}), "sweep belongs to the outer"),
        (make_matrix(models=["selftraining"]), "Did you mean 'self-training'"),
        (make_matrix(repeats=10_000, labelled=[20, 30]), "limit of 1,000,000"),
        (make_matrix({"pool": 10**9}), "datasets.t.pool: .*1000000"),
        (make_matrix({"constraints": ["y > 0"]}), "target 'y' cannot"),
        (make_matrix({"variables": {"a": {"range": [9, 1]}}}), r"variables\.a: range must be"),
        (make_matrix({"encoding": "latin-0x"}), "datasets.t.encoding: expected the name of a codec"),
        (make_matrix(), "t.csv was not found"),
        ({"ssl": {"datasets": ["bitbrain"]}}, "Did you mean 'bitbrains'"),
        ({"ssl": {"datasets": ["ricc"]}}, "holds jobs"),
        ({"demand": {"datasets": ["ricc"], "split": [0.8, 0.1, 0.2]}}, "add up to 1"),
        ({"demand": {"datasets": ["ricc"], "hide": ["requested_cpu"]}}, "Did you mean 'requested_cpus'"),
        ({"demand": {"datasets": ["simulated-jobs"], "models": ["os.system"]}}, "not a scikit-learn estimator"),
        ({"demand": {"datasets": ["simulated-jobs"], "models": ["no.Such"]}}, "No module named 'no'"),
    ],
)
def test_invalid_matrix_is_rejected_before_running(matrix, message):
    with pytest.raises(InputError, match=message):
        plan_run(load_matrix(matrix))


@pytest.mark.parametrize(
    "text",
    ["__import__('os').getcwd()", "a.real", "a[0]", "(lambda: 1)()", "[x for x in a]", "f'{a}'", "(b := 1)", "a ="],
)
def test_expression_rejects_code(text):
    with pytest.raises(InputError):
        Expression(text)


@pytest.mark.parametrize("text", ["9**9**9**9", "'a' * 10**12"])
def test_expression_rejects_unbounded_computation(text):
    with pytest.raises(InputError, match="cannot be computed"):
        Expression(text)({})


def test_expression_evaluates_columns():
    table = pd.DataFrame({"a b": [1, 4, 9], "kind": ["x", "y", "x"]})
    assert Expression("2 < `a b` % 5 and not kind == 'y' or `a b` == 1")(table).tolist() == [True, False, True]


def test_invalid_input_exits_with_one_line_and_status_2(cli, tmp_path):
    (tmp_path / "broken.toml").write_text("[ssl\n")
    assert "broken.toml: not valid TOML" in cli("run", "broken.toml", status=2).stderr
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{n},1\n" for n in range(20)))
    process = cli("run", write_toml(tmp_path / "m.toml", make_matrix()), status=2)
    assert process.stderr.splitlines()[-1].endswith("'y' is 1 in every row, so there is nothing to predict.")
    assert len(process.stderr.splitlines()) <= 2
    assert not (tmp_path / "results/m/run.json").exists()


def test_training_sample_with_one_class_fails_its_cells(client, tmp_path):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{n},{int(n == 0)}\n" for n in range(500)))
    table = confssl.run(make_matrix(labelled=8, repeats=2, models=["chi"]), tmp_path, tmp_path / "out", client=client)
    assert list(table["error"].str.contains("one class")) == [True, True]


def test_user_estimators_improve_with_more_labelled_rows(matrix, client):
    del matrix["demand"]
    matrix["estimators"] = {"ridge": {"class": "sklearn.linear_model.Ridge", "params": {"alpha": 0.01}}}
    matrix["ssl"] |= {"task": "regression", "labelled": [20, 150], "learner": "ridge", "labeller": "graph"}
    matrix["ssl"]["models"] = ["ridge", "sklearn.svm.SVR", "self-training"]
    errors = (
        confssl.run(matrix, client=client)
        .query("not fraction > 0")
        .pivot(index="labelled", columns="model", values="mre")
    )
    assert errors["self-training"].tolist() == errors["ridge"].tolist()
    assert (errors.loc[150] < errors.loc[20]).all()


@pytest.mark.parametrize(
    ("config", "key"),
    [
        *(({"path": "j.swf", key: value}, key) for key, value in {"drop": "user", "sample": 9, "pool": 9}.items()),
        ({"path": "j.swf", "columns": ["JobID"]}, "columns"),
        ({"path": "j", "format": "sacct", "constraints": ["a > 1"]}, "constraints"),
        (TABLE | {"month": "2013-7"}, "month"),
        (TABLE | {"format": "bitbrains", "decimal": ","}, "decimal"),
    ],
)
def test_key_unused_by_format_is_rejected(config, key):
    with pytest.raises(InputError, match=f"datasets.t: {key} does not apply to the format"):
        plan_run(load_matrix({"datasets": {"t": config}, "ssl": {"datasets": ["t"]}}))


def test_keep_on_trace_equals_filtered_file(matrix, client, files, tmp_path):
    del matrix["ssl"]
    fields, config = read_swf_fields(files / "jobs.swf"), matrix["datasets"]["jobs"]
    config["keep"] = "status == 1 and user != 2"
    kept = confssl.run(matrix, client=client)
    config["keep"] = "staus == 1"
    with pytest.raises(InputError, match="Did you mean 'status'"):
        confssl.run(matrix, client=client)
    filtered = write_swf(tmp_path / "kept.swf", fields.query("status == 1 and user != 2"))
    matrix["datasets"]["jobs"] = {"path": str(filtered)}
    pd.testing.assert_frame_equal(drop_timings(kept), drop_timings(confssl.run(matrix, client=client)))


@pytest.mark.parametrize("keep", ["status == 1", "state == 'COMPLETED' or user == ''"])
def test_keep_filters_sacct_export(keep):
    config = {"path": str(FILES_DIRECTORY / "cases/advice/trace.txt.gz"), "format": "sacct", "keep": keep}
    model = confssl.fit({"datasets": {"t": config}, "demand": {"datasets": ["t"], "target": "run_time"}})
    assert "from 2,696 jobs" in model.summary


@pytest.mark.parametrize(
    "command", ["fit t.csv --target a --target b", "init t.csv --target=a --target b", "suggest m --where a --where b"]
)
def test_repeated_option_is_rejected(cli, command):
    assert "is given more than once" in cli(*command.split(), status=2).stderr


def test_missing_boolean_is_false():
    table = pd.DataFrame({"flag": [1, None, 0]})
    assert Expression("not flag")(table).tolist() == [False, True, True]
    assert Expression("flag and 1")(table).tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("kind == 'a`b`'", [True, False]),
        ("`it's` > 1 and kind != \"it's\"", [False, True]),
        ("\N{MICRO SIGN}s > 1", [False, True]),
        ("\n  `it's` > 0\n  and `it's` < 2\n", [True, False]),
        ("5 + -(`it's` > 1)", [5, 4]),
        ("day >= '2024-02-01'", [False, True]),
    ],
)
def test_expression_handles_quoting_unicode_and_whitespace(text, expected):
    columns = {"kind": ["a`b`", "x"], "it's": [1, 2], "\N{MICRO SIGN}s": [1, 2], "day": ["2024-01-31", "2024-11-02"]}
    assert Expression(text)(pd.DataFrame(columns)).tolist() == expected


@pytest.mark.parametrize("text", ["release >= '1.10'", "'1.10' > release"])
def test_ambiguous_version_order_is_rejected(text):
    with pytest.raises(InputError, match=r"order of .* is ambiguous"):
        Expression(text)(pd.DataFrame({"release": ["1.9", None, "1.10", "1.11"]}))


def test_dictionary_matrix_accepts_arrays_and_tuples():
    steps = [("svr", {"class": "sklearn.svm.SVR"})]
    matrix = load_matrix(with_estimator(params={"steps": steps}, sweep={"svr__degree": np.arange(2, 4)}))
    assert list(matrix.to_dict()["estimators"]) == ["e[svr__degree=2]", "e[svr__degree=3]"]
    assert matrix.settings.estimators["e[svr__degree=2]"].build()["svr"].degree == 2


def test_each_keeps_original_level_types(tmp_path):
    (tmp_path / "a.csv").touch()
    config = {"each": "a.csv*", "target": "y", "variables": {"on": {"levels": [False, True]}}}
    [config] = load_matrix(make_matrix() | {"datasets": {"t": config}}, tmp_path).all_datasets.values()
    assert repr(config.get_variable("on").get_original("levels")) == "(False, True)"


def test_two_dimensional_predictions_are_rejected():
    rows = np.arange(3.0)
    with pytest.raises(ValueError, match="shape"):
        confssl.scored([MAE], confssl.Predictions(rows, rows, rows[:, None]), 0.0)


@pytest.mark.parametrize("text", ["threads != '4'", "'True' == cached"])
def test_comparing_numbers_with_quoted_numbers_is_rejected(text):
    with pytest.raises(InputError, match="without quotes"):
        Expression(text)(pd.DataFrame({"threads": [4.0, 8.0], "cached": [1.0, 0.0]}))
