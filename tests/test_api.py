import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl.config.loader import load_matrix
from confssl.data.loading import load_dataset
from confssl.data.tables.sampling import draw_training_sample
from confssl.studies.base import open_run
from confssl.studies.demand.config import DemandSpec
from confssl.studies.planning import plan_run
from tests.data.jobs.helpers import load_trace, split_jobs
from tests.helpers import drop_timings, read_swf_fields, write_swf, write_toml


def test_scores_depend_on_neither_workers_nor_partitions(matrix, few_settings, client):
    matrix["ssl"]["pseudo_weight"] = 0.3
    two = confssl.run(matrix, client=client)
    assert (two["status"] == "ok").all()
    assert two["admitted"].max() > 0
    one = confssl.run(matrix | {"blocksize": 20_000}, workers=1)
    pd.testing.assert_frame_equal(drop_timings(one), drop_timings(two), check_exact=True)


def test_test_targets_change_no_demand_model_and_no_selection(matrix, client, files, tmp_path):
    fields = read_swf_fields(files / "jobs.swf")
    fields.loc[2700:, "run_time"] = np.where(np.arange(300) % 7, fields["run_time"][2700:] * 9 + 5, -1)
    del matrix["ssl"]
    before = confssl.run(matrix, client=client)
    matrix["datasets"]["jobs"]["path"] = str(write_swf(tmp_path / "changed.swf", fields))
    after = confssl.run(matrix, client=client)
    fitted_columns = ["selection_mae", "selected", "train_rows"]
    pd.testing.assert_frame_equal(before[fitted_columns], after[fitted_columns], check_exact=True)
    assert (before["mae"] != after["mae"]).all()


def test_test_targets_change_no_ssl_model(matrix, client, files, tmp_path):
    """With test targets of 0, the MAE is the mean prediction. So moving them by 1 must move it by exactly 1."""
    del matrix["demand"]
    matrix["ssl"]["task"] = "regression"
    prepared = plan_run(load_matrix(matrix))
    source, table = prepared.sources["gateway"], pd.read_csv(files / "gateway.csv")
    sample = draw_training_sample("", load_dataset("", source.url, source.dataset_config), 40, source.get_seed(0))
    is_test = table.astype(float).merge(sample.configurations, how="left", indicator=True)["_merge"] == "left_only"
    runs = []
    for value in (0, -1):
        table.assign(p=table["p"].mask(is_test, value)).to_csv(tmp_path / "changed.csv", index=False)
        matrix["datasets"]["gateway"]["path"] = str(tmp_path / "changed.csv")
        runs.append(confssl.run(matrix, client=client))
    np.testing.assert_allclose(runs[1]["mae"] - runs[0]["mae"], 1, rtol=0, atol=1e-9)
    fitted_columns = ["admitted", "pseudo_weight", "winner"]
    pd.testing.assert_frame_equal(runs[0][fitted_columns], runs[1][fitted_columns])


def test_zero_pseudo_weight_equals_supervised_counterpart(matrix, client, tmp_path):
    """The labeller cannot beat a learner that has the target's exact form."""
    X = pd.DataFrame(np.random.default_rng(0).uniform(1, 9, (80, 2)), columns=["a", "b"])
    X.assign(p=X["a"] ** 2 / X["b"]).to_csv(tmp_path / "exact.csv", index=False)
    matrix["datasets"]["gateway"]["path"] = str(tmp_path / "exact.csv")
    matrix["ssl"] |= {
        "task": "regression",
        "models": "self-training",
        "learner": "sklearn.linear_model.LinearRegression",
    }
    cells = confssl.run(matrix, client=client, only="gateway")
    assert cells["fraction"].tolist() == [0, 0.3, 0.9]
    assert cells["admitted"].tolist() == [0, 0, 0]
    assert cells["mae"].nunique() == 1


def test_refitted_cells_and_rules_have_expected_errors(matrix, client, files, tmp_path):
    del matrix["ssl"]
    matrix["demand"] |= {"max_depth": [0, 1, 3], "models": ["tree", "median", "request"]}
    shared = confssl.run(matrix, client=client)
    matrix["demand"]["refit"] = True
    refitted = confssl.run(matrix, out=tmp_path, client=client)
    pd.testing.assert_frame_equal(drop_timings(shared), drop_timings(refitted))
    assert (refitted["shared_seconds"] == 0).all()
    [view] = (run := open_run(tmp_path)).get_views(run.studies["demand"])
    whole_grid = refitted.loc[refitted["model"] == "tree", "seconds"].sum()
    assert view.primary_cells.set_index("model")["seconds"]["tuned tree"] == pytest.approx(whole_grid)
    assert shared["selected"].sum() == 1

    trace = load_trace(files / "jobs.swf")
    parts = split_jobs(trace, DemandSpec(**matrix["demand"]))
    truth, rows = trace["run_time"][parts.test], shared.set_index("model")
    for model, prediction in {
        "median": np.median(trace["run_time"][parts.training]),
        "request": trace["requested_time"][parts.test],
    }.items():
        expected = [
            abs(prediction - truth),
            100 * abs(prediction / truth - 1),
            abs(np.log2(prediction / truth)) <= 1,
            prediction < truth,
        ]
        assert rows.loc[model, ["mae", "mre", "within_2x", "underestimated"]].tolist() == pytest.approx(
            np.mean(expected, axis=1)
        )


def test_request_model_has_no_row_when_request_is_hidden(matrix, client):
    del matrix["ssl"]
    matrix["demand"] |= {"hide": ["requested_time"], "models": ["request", "median"]}
    assert confssl.run(matrix, client=client)["model"].tolist() == ["median"]


def test_run_command_writes_all_files_and_summary(matrix, few_settings, cli, tmp_path):
    path = write_toml(tmp_path / "mine.toml", matrix)
    assert "cells, of which 0 are already" in cli("run", path, "--dry-run").stdout
    assert not (tmp_path / "results").exists()
    process, out = cli("run", path, fresh=True), tmp_path / "results" / "mine"
    assert "Dashboard: http://127.0.0.1:" in process.stderr
    assert "\x1b" not in process.stderr + process.stdout
    assert "gateway (simulated), 40 labelled: Test accuracy" in process.stdout
    table = pd.read_parquet(out / "cells.parquet")
    assert pd.read_csv(out / "cells.csv")["mae"].tolist() == pytest.approx(table["mae"].tolist())
    assert table.query("model == 'bagging'")["fraction"].tolist() == [0, 0.3, 0.9]
    manifest = json.loads((out / "run.json").read_text())
    assert manifest["format_version"] == 3
    assert manifest["cluster"]["workers"] >= 1
    assert len(manifest["data"]["jobs"]) == 64


def test_script_needs_no_main_guard_and_keeps_environment(matrix, tmp_path):
    del matrix["ssl"]
    matrix["demand"]["models"] = ["tree"]
    script = f"""
import os, confssl
os.environ["OMP_NUM_THREADS"] = "3"
os.environ.pop("MALLOC_TRIM_THRESHOLD_", None)
print(len(confssl.run({matrix!r}, quiet=True)), os.environ["OMP_NUM_THREADS"], os.getenv("MALLOC_TRIM_THRESHOLD_"))
"""
    (tmp_path / "script.py").write_text(script)
    process = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (process.stdout, process.stderr) == ("6 3 None\n", "")


@pytest.fixture(scope="module")
def paper(shared, client, tmp_path_factory):
    out = tmp_path_factory.mktemp("paper")
    return confssl.run("paper", shared / "data", out, client, repeats=1), out


def test_paper_matrix_runs_available_datasets_and_lists_skipped(paper):
    table, out = paper
    assert (table["status"] == "ok").all()
    assert set(table["dataset"]) == {"bitbrains", "ricc", "metacentrum"}
    assert table["max_depth"].notna().sum() == 2 * 341
    skipped = json.loads((out / "run.json").read_text())["skipped"]
    assert set(skipped) == {"es", "das2", "supercloud"}
    assert all("://" in reason for reason in skipped.values())


@pytest.mark.parametrize(("dataset", "stump", "default"), [("ricc", 21.69, 0.64), ("metacentrum", 0.736, 0.35)])
def test_paper_matrix_matches_reference_errors(paper, dataset, stump, default):
    cells = paper[0].query("dataset == @dataset and min_info_gain == 0").set_index("max_depth")
    both = (cells["mae"] + cells["selection_mae"]) / 2
    assert both[0] == pytest.approx(stump, rel=1e-3)
    assert both[5] == pytest.approx(default, abs=0.02)


def test_higher_confidence_admits_fewer_bitbrains_rows(paper):
    [pool] = open_run(paper[1]).get_details("bitbrains", "pool")
    passing = {check["threshold"]: check["pool_rows"] for check in pool["thresholds"]}
    assert passing[0.90] >= passing[0.95] >= passing[0.99]
    assert passing[0.99] < 0.85 * passing[0.90]
    # Whether their weight is positive here depends on the libraries' rounding.
    cells = paper[0].query("fraction > 0")
    offered = (cells["fraction"] * cells["confidence"].map(passing)).round()
    assert cells["admitted"].tolist() == offered.where(cells["pseudo_weight"] > 0, 0).tolist()
