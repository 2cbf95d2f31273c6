import io
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl import InputError
from confssl.data.simulated_gateway import simulate_gateway


@pytest.fixture(scope="module")
def model(files):
    return confssl.fit(files / "gateway.csv", "p")


@pytest.fixture(scope="module")
def new_rows():
    return simulate_gateway(1500, seed=1)


def test_intervals_have_nominal_coverage_and_extrapolation_is_flagged(model, new_rows):
    rows = model.predict(new_rows)
    assert 0.85 <= rows["p"].between(rows["low"], rows["high"]).mean() <= 0.95
    assert (rows["extrapolated"] == "").all()
    assert model.predict(new_rows[:1].assign(nc=64, rs=1))["extrapolated"].item() == "nc, rs"


def test_saved_model_gives_same_predictions(model, new_rows, tmp_path):
    confssl.save_model(model, tmp_path / "m")
    pd.testing.assert_frame_equal(confssl.load_model(tmp_path / "m").predict(new_rows), model.predict(new_rows))


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_load_model_runs_no_code_and_reports_invalid_files(tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps(FileCreatingPickle(tmp_path / "created")))
    for name, version in (("array", 1), ("future", 99)):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(
                "model.json", json.dumps({"format_version": version, "model": {"kind": "array", "content": "0"}})
            )
            with archive.open("0", "w") as file:
                np.save(file, np.array([FileCreatingPickle(tmp_path / "created")]))
    for name, message in (
        ("pickle", "not a valid model file. Create one"),
        ("array", "not a valid model"),
        ("future", "Upgrade"),
    ):
        with pytest.raises(InputError, match=message):
            confssl.load_model(tmp_path / name)
    assert not (tmp_path / "created").exists()


def test_cheapest_configurations_meet_goal(model, new_rows):
    selected = model.cheapest("nc * cs + mc / 4", at_least=1500, count=40, candidates=new_rows)
    assert selected["cost"].is_monotonic_increasing
    assert (selected["low"] >= 1500).all()
    assert (selected["p"] >= 1500).mean() >= 0.85
    assert selected["cost"][0] <= (new_rows["nc"] * new_rows["cs"] + new_rows["mc"] / 4)[
        new_rows["p"] >= 1500
    ].quantile(0.2)
    assert model.cheapest("nc", at_least=1e9).empty


def test_suggestions_are_unmeasured_distinct_and_satisfy_where(model, files):
    selected = model.to_measure(8, where="rs == 64 and ar >= 4000")[list(model.measured)]
    assert len(selected.drop_duplicates()) == 8
    assert selected.merge(model.measured).empty
    assert (selected["rs"] == 64).all()


def test_informative_candidates_lie_in_unmeasured_region():
    x = np.r_[np.linspace(0, 0.3, 15), 1.0]
    forecast = confssl.GuidedRegressor().fit(pd.DataFrame({"x": x}), 2 + np.sin(9 * x)).forecast_
    candidates = pd.DataFrame({"x": np.linspace(0, 1, 101)})
    selected = candidates["x"][forecast.select_informative(candidates, 2)]
    assert selected.between(0.4, 0.9).all()
    assert np.ptp(selected) > 0.1


def test_init_reports_every_finding(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"nodes": rng.choice([1, 2, 4, 8], 300), "kind": rng.choice(["a", "b", "c"], 300)})
    table[["x", "y", "z"]] = np.eye(3)[rng.integers(3, size=300)]
    table["slots"] = table["nodes"] * table["kind"].map({"a": 2, "b": 6, "c": 14})
    table["time"] = 900 / table["slots"] * (1 + table["x"]) * rng.lognormal(0, 0.05, 300)
    table = table.assign(
        run=[f"r{n}" for n in range(300)], rate=7 / table["time"], status=["ok"] * 290 + ["crashed"] * 10
    )
    table["energy"] = table["nodes"] ** 2 * rng.lognormal(0, 0.05, 300)
    table.to_csv(tmp_path / "runs.csv", index=False)
    path, findings = confssl.init(tmp_path / "runs.csv", "time", tmp_path / "m.toml")
    for phrase in (
        "10 rows look like failed",
        "run is left out",
        "rate is left out",
        "energy is left out",
        "one-hot group: x, y, z",
        "slots is derived",
        "290 rows hold 36",
    ):
        assert phrase in " ".join(findings)
    fitted = confssl.fit(path)
    assert list(fitted.measured) == ["nodes", "kind", "x", "y", "z", "slots"]
    assert "290 rows" in fitted.summary
    with pytest.raises(InputError, match="exists"):
        confssl.init(tmp_path / "runs.csv", "time", path)


@pytest.mark.parametrize(
    ("file", "target", "dropped"),
    [
        ("machine.data", "prp", {"model_name", "erp"}),
        ("SS-I.csv", "Throughput+", {"Latency-"}),
        ("sort.tsv", "gross_runtime", set()),
        (
            "scout_multi_node.csv",
            "elapsed_time",
            {"run", "completed", "timestamp", "throughput_cluster", "throughput_node"},
        ),
    ],
)
def test_init_on_real_tables(shared, tmp_path, file, target, dropped):
    findings = confssl.init(shared / "data" / "configs" / file, target, tmp_path / "m.toml")[1]
    assert {finding.split()[0] for finding in findings if "is left out" in finding} == dropped
    assert len(confssl.fit(tmp_path / "m.toml").measured) > 100


def test_commands_preserve_user_columns(files, cli, tmp_path, new_rows):
    pd.read_csv(files / "gateway.csv")[:50].to_csv(tmp_path / "few.csv", index=False)
    cli("fit", "few.csv", "--target", "p")
    new_rows[:2].rename(columns=str.upper).assign(ticket=["007", "=1+1"], low="mine").to_csv(
        tmp_path / "new.csv", sep=";", index=False
    )
    rows = pd.read_csv(io.StringIO(cli("predict", "model.confssl", "new.csv").stdout), dtype=str)
    assert rows["ticket"].tolist() == ["007", "'=1+1"]
    assert {"low", "model_low", "high", "predicted"} <= set(rows)
    assert "is an input" in cli("predict", "model.confssl", "new.csv", "--out", "new.csv", status=2).stderr
    assert "No configuration" in cli("suggest", "model.confssl", "--cost", "nc", "--at-least", "1e9", status=1).stderr
    pool = pd.read_csv(io.StringIO(cli("augment", "few.csv", "--target", "p", "--confidence", "0.95").stdout))
    assert 0 < len(pool) < 3000
    assert pool["confidence"].min() >= 0.95


def test_predictions_keep_caller_index(model, new_rows, tmp_path):
    new_rows.to_csv(tmp_path / "new.csv", index=False)
    assert model.predict(tmp_path / "new.csv").index.equals(pd.read_csv(tmp_path / "new.csv").index)
    assert model.predict(new_rows[::-3]).index.equals(new_rows[::-3].index)


def test_predictions_do_not_depend_on_row_count(model, new_rows):
    many = model.predict(pd.concat([new_rows[:100]] * 450, ignore_index=True))
    few = model.predict(new_rows[:100])
    np.testing.assert_allclose(many[["predicted", "low", "high"]], np.tile(few[["predicted", "low", "high"]], (450, 1)))


def test_closed_output_pipe_is_not_error(model, new_rows, start, tmp_path):
    confssl.save_model(model, tmp_path / "m")
    pd.concat([new_rows[:100]] * 100).to_csv(tmp_path / "new.csv", index=False)
    process = start("confssl", "predict", "m", "new.csv", stderr=subprocess.PIPE, fresh=True)
    assert "predicted" in process.stdout.readline()
    process.stdout.close()
    assert process.stderr.read() == ""


def test_table_model_loads_without_dask_or_scikit_learn(model, new_rows, tmp_path):
    confssl.save_model(model, tmp_path / "m")
    new_rows[:3].to_csv(tmp_path / "new.csv", index=False)
    script = "import sys, confssl; confssl.load_model('m').predict('new.csv'); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).split()
    assert not {"dask", "sklearn"} & set(module_names)


def test_file_and_its_matrix_give_same_model(tmp_path):
    # A column named "self" cannot be passed to a method as a keyword.
    simulate_gateway(20).rename(columns={"nc": "self"}).to_csv(file := tmp_path / "my runs.csv", index=False)
    matrix = confssl.init(file, "p", tmp_path / "m.toml")[0]
    pd.testing.assert_frame_equal(confssl.fit(file, "p").predict(file), confssl.fit(matrix).predict(file))
