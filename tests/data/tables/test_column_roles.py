"""The rows and columns that `init`, and `fit` without a matrix, exclude. The generated tables are simulated."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from scipy.stats import qmc

import confssl
from confssl import InputError
from confssl.config.dataset import DatasetConfig
from confssl.data.tables.column_roles import infer_column_roles
from confssl.data.tables.output_detection import SparseRegression
from confssl.data.tables.reader import load_table
from confssl.data.tables.runs import Runs
from confssl.data.tables.type_inference import Table
from confssl.inference.inputs import load_input
from tests.helpers import FILES_DIRECTORY

CASES_DIRECTORY = FILES_DIRECTORY / "cases" / "tables"


def simulate_runs(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({name: 2.0 ** rng.integers(5, size=rows) for name in ("a", "b", "c")})
    return table.assign(y=100 * table["a"] ** 0.7 * table["b"] ** 0.3 * rng.lognormal(0, 0.03, rows)), rng


def list_excluded(table, target):
    runs = Runs.from_table("table", target, Table(table, table))
    return list(infer_column_roles(runs, DatasetConfig(path="", target=target)).excluded)


def run_init(table, directory, target="y"):
    """Return the data set configuration that `init` writes, and the measurements that it selects."""
    if isinstance(table, pd.DataFrame):
        table.to_csv(directory / "runs.csv", index=False)
        table = directory / "runs.csv"
    path = confssl.init(table, target, directory / "m.toml")[0]
    [config] = tomllib.loads(path.read_text())["datasets"].values()
    return config, load_input(path).data.measurements


@pytest.mark.parametrize(("file", "rows"), [("sweep.csv", 32), ("timeout_setting.csv", 80)])
def test_init_keeps_all_rows_and_columns_of_clean_table(tmp_path, file, rows):
    config, measurements = run_init(CASES_DIRECTORY / file, tmp_path)
    assert (config["drop"], len(measurements.target)) == ([], rows)


@pytest.mark.parametrize("order", ["as run", "loops", "shuffled", "sorted", "numbered after sorting"])
def test_run_number_is_identifier_in_any_order(order):
    for seed in range(5):
        table, _ = simulate_runs(seed=seed)
        sort_keys = {"loops": ["a", "b", "c"], "numbered after sorting": ["y"]}.get(order, [])
        table = table.sort_values(sort_keys).assign(k=np.arange(60.0))
        table = table.sample(frac=1, random_state=0) if order == "shuffled" else table
        assert list_excluded(table.sort_values("y") if order == "sorted" else table, "y") == ["k"]


@pytest.mark.parametrize("effect", [lambda k: k**0.2, lambda k: 1 + (k - 25) ** 2 / 900, lambda k: 1 + 9 / k])
def test_swept_setting_is_kept_beside_run_number(effect):
    table, rng = simulate_runs()
    table = table.assign(k=np.arange(1.0, 61), n=rng.permutation(60).astype(float))
    assert list_excluded(table.assign(y=table["y"] * effect(table["k"])), "y") == ["n"]


def test_repeated_text_is_not_identifier():
    table, _ = simulate_runs(90)
    table = table.assign(app=[f"app{n % 60}" for n in range(90)], label=[f"r{n}" for n in range(90)])
    assert list_excluded(table, "y") == ["label"]


@pytest.mark.parametrize(
    ("name", "default", "others"),
    [
        ("timeout", 0.0, [30.0]),
        ("timeout", 0.0, [1.0]),
        ("error", 0.0, [0.01, 0.1]),
        ("state", 1.0, [0.0, 2.0]),
        ("state", "done", ["warm", "cold"]),
        ("state", "done", ["default"]),
        ("retry_on_error", 0.0, [1.0]),
    ],
)
def test_setting_with_status_like_name_is_kept(tmp_path, name, default, others):
    table, _ = simulate_runs()
    table[name] = [default] * 42 + others * (18 // len(others))
    config, _ = run_init(table, tmp_path)
    assert (config["drop"], config.get("keep")) == ([], None)


@pytest.mark.parametrize(
    ("name", "success", "failure", "count", "value"),
    [
        ("timeout", 0, 1, 25, 3600),
        ("timeout", 0, 1, 4, None),
        ("error", 0, 1, 20, 0.5),
        ("exit_code", 0, 137, 35, None),
        ("Success", "yes", "no", 9, None),
        ("state", "COMPLETED", "OUT_OF_MEMORY", 30, None),
        ("status", "ok", "it's `odd`", 5, None),
        ("status", "valid", "failed", 5, None),
        ("error", None, "timeout", 5, None),
    ],
)
def test_failed_runs_are_excluded(tmp_path, name, success, failure, count, value):
    table, _ = simulate_runs()
    table[name] = [failure] * count + [success] * (60 - count)
    table.loc[: count - 1, "y"] = value or table["y"]
    config, measurements = run_init(table, tmp_path)
    assert (config["drop"], len(measurements.target)) == ([name], 60 - count)


def test_pending_runs_are_kept_beside_failed_runs(tmp_path):
    table, _ = simulate_runs()
    table["status"] = ["failed"] * 5 + [None] * 7 + ["ok"] * 48
    measurements = run_init(table.assign(y=table["y"].where(table["status"] == "ok")), tmp_path)[1]
    assert (len(measurements.target), len(measurements.unlabelled)) == (48, 7)


def test_zero_count_is_not_failure_code(tmp_path):
    table, rng = simulate_runs()
    assert "keep" not in run_init(table.assign(y=rng.poisson(table["a"]).astype(float)), tmp_path)[0]
    (tmp_path / "m.toml").unlink()
    assert run_init(table.assign(y=table["y"].mask(table.index < 4, 0)), tmp_path)[0]["keep"] == "not y <= 0"


def test_boolean_target_is_measured(tmp_path):
    table, _ = simulate_runs()
    config, measurements = run_init(table.assign(y=table["y"] > 300, run=range(60)), tmp_path)
    assert (config["drop"], len(measurements.target)) == (["run"], 60)


def test_status_is_ignored_if_dropped_or_if_every_run_would_fail(tmp_path):
    table, _ = simulate_runs()
    table = table.assign(status=["crashed"] * 5 + ["ok"] * 55, failed=[1, 2] * 30)
    table.loc[58:, ["y", "failed"]] = np.nan
    table.to_csv(tmp_path / "t.csv", index=False)
    measurements = load_input(tmp_path / "t.csv", "y", ["status"]).data.measurements
    assert (list(measurements.configurations), len(measurements.target)) == (["a", "b", "c", "failed"], 58)


@pytest.mark.parametrize("name", ["True", "None", "lambda", 'say "hi"', "it's", "two\nlines", "back\\slash", "µs"])
def test_matrix_loads_with_special_column_names(tmp_path, name):
    table, _ = simulate_runs()
    table = table.assign(y=table["y"].mask(table.index < 4, -1), label=[f"r{n}" for n in range(60)])
    table = table.rename(columns={"y": name, "a": f"`{name}`", "label": f"{name}`s"})
    config, measurements = run_init(table, tmp_path, name)
    assert (config["drop"], len(measurements.target)) == ([f"{name}`s"], 56)


@pytest.mark.parametrize("fault", ["infinite_input.csv", "infinite", "few", "alone", "constant", "word"])
def test_init_and_fit_raise_same_error(tmp_path, fault):
    table, path = simulate_runs()[0].rename(columns={"y": "throughput"}), CASES_DIRECTORY / fault
    if not path.exists():
        {
            "infinite": table.assign(b=table["b"].mask(table.index == 7, -np.inf)),
            "few": table[:6],
            "alone": table[["throughput"]],
            "constant": table.assign(throughput=3),
            "word": table.assign(throughput="fast"),
        }[fault].to_csv(path := tmp_path / "runs.csv", index=False)
    with pytest.raises(InputError) as fit_error:
        confssl.fit(path, "throughput")
    with pytest.raises(InputError) as init_error:
        confssl.init(path, "throughput", tmp_path / "m.toml")
    assert str(init_error.value) == str(fit_error.value)
    assert ("is infinite" in str(fit_error.value)) == fault.startswith("infinite")
    assert not (tmp_path / "m.toml").exists()


@pytest.mark.parametrize("rows", [20, 30, 50, 100, 1080])
@pytest.mark.parametrize(("target", "other"), ["yz", "zy"])
def test_storm_second_output_is_detected_from_values(shared, rows, target, other):
    table = load_table(shared / "data" / "configs" / "SS-I.csv").set_axis(list("abcdeyz"), axis=1)
    for seed in range(6 if rows < 1080 else 1):
        sample = table.sample(rows, random_state=seed)
        assert list_excluded(sample.round() if seed % 2 else sample, target) == [other]


def test_fit_and_augment_exclude_and_report_same_columns_as_init(tmp_path, caplog):
    table, rng = simulate_runs()
    table = table.assign(
        u=(40 * table["c"] * rng.lognormal(0, 0.3, 60)).round(),
        v=9e4 / table["y"] * rng.lognormal(0, 0.1, 60),
        run=range(60),
        status=["crashed"] * 5 + ["ok"] * 55,
    )
    assert set(run_init(table, tmp_path)[0]["drop"]) == {"u", "v", "run", "status"}
    model = confssl.fit(tmp_path / "runs.csv", "y")
    assert all(phrase in model.summary for phrase in ("55 rows", "u is left out", "v is left out", "5 rows look like"))
    assert list(model.to_measure(2)) == ["a", "b", "c", "predicted", "low", "high"]
    assert list(confssl.augment(tmp_path / "runs.csv", "y")) == ["a", "b", "c", "y", "confidence", "origin"]
    assert "u is left out" in caplog.text


def test_fit_with_matrix_keeps_output_and_warns(tmp_path):
    table, rng = simulate_runs(30)
    table.assign(u=9e4 / table["y"] * rng.lognormal(0, 0.1, 30)).to_csv(tmp_path / "t.csv", index=False)
    for declared in ({}, {"variables": {"u": {"shape": "falling"}}}):
        config = {"path": str(tmp_path / "t.csv"), "target": "y", **declared}
        model = confssl.fit({"datasets": {"t": config}, "ssl": {"datasets": ["t"]}})
        assert "u" in model.measured
        assert ("u looks like a second output" in model.summary) == (not declared)


def test_fit_without_matrix_raises_on_ambiguous_column(tmp_path):
    table, rng = simulate_runs(20)
    table.assign(energy=rng.lognormal(0, 1, 20) ** 2 + rng.normal(50, 3, 20)).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=r"'energy' is a setting.*--drop.*matrix"):
        confssl.fit(tmp_path / "t.csv", "y")
    assert list(load_input(tmp_path / "t.csv", "y", ["energy"]).data.measurements.configurations) == ["a", "b", "c"]


@pytest.mark.parametrize("rows", [20, 50, 400])
@pytest.mark.parametrize("transform", [lambda u: 1 + 9 * u, lambda u: 1000**u], ids=["uniform", "log-uniform"])
def test_continuous_settings_are_kept(rows, transform):
    for seed in range(3):
        table, rng = simulate_runs(rows, seed)
        x = pd.DataFrame(transform(qmc.LatinHypercube(4, seed=seed).random(rows)), columns=list("pqrs"))
        exact = x.assign(y=x["p"] ** 2 * x["q"] / x["r"])
        assert list_excluded(exact, "y") == []
        assert list_excluded(x[["p"]].join(table.assign(y=table["y"] * x["p"])), "y") == []
        if rows > 20:
            assert list_excluded(exact.assign(z=x["p"] * x["s"] * rng.lognormal(0, 0.1, rows)), "y") == ["z"]


def test_derived_setting_is_kept():
    table, rng = simulate_runs()
    table.insert(0, "size", rng.uniform(1, 100, 60))
    assert list_excluded(table.assign(share=table["size"] / table["a"]), "y") == []


def test_regression_count_is_linear_in_column_count(monkeypatch):
    calls, fit = [], SparseRegression.fit
    monkeypatch.setattr(SparseRegression, "fit", lambda *arguments: calls.append(1) or fit(*arguments))
    table = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (100, 300))).rename(columns=str)
    assert list_excluded(table.assign(y=table["0"] * table["1"]), "y") == []
    assert len(calls) <= 3 * 300


def test_many_failure_values_give_short_keep_expression(tmp_path):
    table, _ = simulate_runs(120)
    table["status"] = [f"failed at step {n} of the long benchmark" for n in range(40)] + ["ok"] * 80
    config, measurements = run_init(table, tmp_path)
    assert (config["keep"], len(measurements.target)) == ("status == 'ok'", 80)


def test_no_candidates_are_generated_for_undeclared_output(files, tmp_path):
    table = pd.read_csv(files / "gateway.csv")[:60]
    table["delay"] = 1e4 / table["p"] * np.random.default_rng(0).lognormal(0, 0.1, 60)
    table.to_csv(tmp_path / "t.csv", index=False)
    config = {"path": str(tmp_path / "t.csv"), "target": "p"}
    with pytest.raises(InputError, match="'delay' looks like a second output"):
        confssl.fit({"datasets": {"t": config}, "ssl": {"datasets": ["t"]}}).cheapest("nc", at_least=500)
    named = config | {"variables": {"delay": {}}}
    assert len(confssl.fit({"datasets": {"t": named}, "ssl": {"datasets": ["t"]}}).to_measure(2)) == 2
