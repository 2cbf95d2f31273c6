"""The code path of large traces, run on small ones."""

import operator

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import confssl
from confssl.config.dataset import DatasetConfig
from confssl.core.trace import Trace
from confssl.data.jobs import trace as traces
from confssl.data.task_graph import compute_steps
from confssl.studies.base import open_run
from confssl.studies.demand import history
from tests.data.jobs.job_logs import scan_swf
from tests.helpers import compute_frame, compute_outcomes_locally, drop_timings, read_swf_fields, write_swf
from tests.models.jobs.test_history import perturb_future


class CountingRegressor(Ridge):
    """Predicts the number of jobs that `partial_fit` has seen."""

    def partial_fit(self, X, y):
        self.seen_ = getattr(self, "seen_", 0) + len(X)
        return self

    def predict(self, X):
        return np.full(len(X), float(getattr(self, "seen_", -1)))


@pytest.fixture
def small_limits(monkeypatch):
    for module, name, value in [
        (traces, "MAX_SLICE_JOBS", 300),
        (traces, "MIN_CONTEXT_JOBS", 60),
        (traces, "WINDOW_JOBS", 64),
        (history, "MAX_VALIDATION_JOBS", 100),
    ]:
        monkeypatch.setattr(module, name, value)


def compute_outcomes(path, blocksize=10**9, **study):
    """Return each cell's outcome, computed in this process."""
    study = {"datasets": ["t"], "target": "run_time", "max_depth": [1, 4, 30], "exact_rows": 400, **study}
    pairs = compute_outcomes_locally({"blocksize": blocksize, "datasets": {"t": {"path": str(path)}}, "demand": study})
    return {(cell.model, cell.scored, *cell.coordinates.values()): outcome for cell, outcome in pairs}


@pytest.mark.parametrize(
    "study", [{}, {"target": "allocated_cpus", "hide": ["user"], "drop_outliers": True, "metrics": ["rmse"]}], ids=str
)
@pytest.mark.usefixtures("small_limits")
def test_outcomes_do_not_depend_on_partitioning_or_file_order(files, tmp_path, study):
    fields = read_swf_fields(files / "jobs.swf").drop_duplicates("submit_time")
    fields.loc[:200, "requested_cpus"] = -1
    study = study | {"models": ["tree", "history", "median", "request", "user-last", "sklearn.tree.ExtraTreeRegressor"]}
    whole = compute_outcomes(write_swf(tmp_path / "a.swf", fields), **study)
    for path in (tmp_path / "a.swf", write_swf(tmp_path / "b.swf", fields.sample(frac=1, random_state=0))):
        for cell, outcome in compute_outcomes(path, 40_000, **study).items():
            assert (outcome.values, outcome.detail) == (whole[cell].values, whole[cell].detail), cell


def test_large_path_gives_exact_tree_and_saved_tree(files, tmp_path):
    rng, fields = np.random.default_rng(0), read_swf_fields(files / "jobs.swf")
    fields["requested_time"] += rng.permutation(3000)
    fields["run_time"] += rng.random(3000).round(6)
    study = {"models": ["tree"], "max_depth": [0, 2, 5, 9, 30]}
    path = write_swf(tmp_path / "t.swf", fields)
    exact, grown = compute_outcomes(path, **study, exact_rows=10**6), compute_outcomes(path, 50_000, **study)
    for cell, outcome in exact.items():
        assert grown[cell].values == pytest.approx(outcome.values), cell
    assert len({outcome.values.get("mae") for outcome in exact.values()}) > 8

    study |= {"datasets": ["t"], "target": "run_time", "exact_rows": 400}
    model = confssl.fit({"blocksize": 50_000, "datasets": {"t": {"path": str(path)}}, "demand": study}, model="tree")
    np.testing.assert_allclose(
        compute_frame(model.predict(path))["predicted"][2700:], exact["tree", False].predictions.predicted
    )


@settings(max_examples=4)
@given(st.integers(1460, 1599), st.sampled_from(["run_time", "used_memory", "allocated_cpus"]))
def test_later_events_do_not_change_prediction(files, tmp_path_factory, job, target):
    fields, directory = read_swf_fields(files / "jobs.swf")[:1600].copy(), tmp_path_factory.mktemp("future")
    fields[["submit_time", "wait_time", "run_time"]] //= 120
    changed, results = perturb_future(fields, job, np.random.default_rng(job)), []
    changed.loc[job, "run_time"] = 7
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "MAX_VALIDATION_JOBS", 100)
        for name, jobs, blocksize in (("a.swf", fields, 30_000), ("b.swf", changed, 45_000)):
            cells = compute_outcomes(
                write_swf(directory / name, jobs), blocksize, target=target, models=["tree", "history", "user-last"]
            )
            predictions = [outcome.predictions for outcome in cells.values() if outcome.predictions]
            results.append([item.predicted[item.row == job].item() for item in predictions])
    assert len(results[0]) == 3
    assert results[0] == results[1]


def test_only_large_trace_uses_partial_fit(files):
    study = {"models": [name := f"{__name__}.CountingRegressor"]}
    large, small = (
        compute_outcomes(files / "jobs.swf", 50_000, **study, exact_rows=rows)[name, True] for rows in (400, 10**6)
    )
    assert set(large.predictions.predicted) == {large.values["train_rows"]}
    assert set(small.predictions.predicted) == {-1}


def test_default_gains_are_relative_and_listed_gains_are_absolute(matrix, client, files):
    del matrix["ssl"]
    matrix["demand"] |= {"models": ["tree"], "max_depth": 12}
    del matrix["demand"]["min_info_gain"]
    cells = confssl.run(matrix, client=client)
    assert cells["mae"].nunique() >= 8
    variance = read_swf_fields(files / "jobs.swf")["run_time"][:2400].var()
    assert cells["min_info_gain"].tolist() == pytest.approx((cells["relative_gain"] * variance).tolist(), rel=0.05)
    matrix["demand"]["min_info_gain"] = cells["min_info_gain"].tolist()
    listed = confssl.run(matrix, client=client)
    pd.testing.assert_frame_equal(*(drop_timings(item).drop(columns="relative_gain") for item in (listed, cells)))


def test_report_lists_unused_resources_and_unfinished_jobs(matrix, client, files, tmp_path):
    fields = read_swf_fields(files / "jobs.swf")
    fields.loc[2980:, ["run_time", "status"]] = -1
    matrix = {"blocksize": 50_000, "datasets": {"t": {"path": str(write_swf(tmp_path / "t.swf", fields))}}}
    confssl.run(
        matrix | {"demand": {"datasets": ["t"], "target": "run_time", "models": "median"}},
        None,
        tmp_path / "out",
        client,
    )
    unused = fields[:2980].eval("(requested_time - run_time) * allocated_cpus").groupby(fields["user"]).sum()
    total, top_user, *_ = open_run(tmp_path / "out").get_details("t", "data")[0]["unused"]
    assert (total["unused"], top_user["user"], top_user["unused"]) == (
        unused.sum(),
        f"{unused.idxmax():g}",
        unused.max(),
    )
    report = (tmp_path / "out/report.html").read_text()
    assert "20 test jobs are missing" in report
    assert f"{unused.sum():,.0f}" in report


def test_gpu_only_trace_weights_jobs_by_gpus(client, files, tmp_path):
    jobs = read_swf_fields(files / "jobs.swf")
    jobs.to_csv(tmp_path / "t.csv", index=False)
    fields = {name: name for name in ("submit_time", "wait_time", "run_time", "requested_time", "user")}
    dataset_config = {"path": str(tmp_path / "t.csv"), "fields": fields | {"allocated_gpus": "allocated_cpus"}}
    demand = {"datasets": ["t"], "target": "run_time", "models": "history"}
    confssl.run({"datasets": {"t": dataset_config}, "demand": demand}, None, tmp_path / "out", client)
    run, requested = open_run(tmp_path / "out"), jobs.eval("requested_time * allocated_cpus")
    assert run.get_details("t", "data")[0]["unused"][0]["requested"] == requested.sum()
    assert run.get_details("t", "history")[0]["advice"][-1]["reserved"] == requested[-300:].sum()
    report = (tmp_path / "out/report.html").read_text()
    assert "GPU-seconds" in report
    assert "CPU-seconds" not in report


def test_vocabulary_and_statistics_cover_all_partitions(tmp_path):
    """Each name occurs in only a few rows, and determines the run time."""
    index = np.arange(3000)
    names = np.where(index < 2400, index // 6, index % 400)
    jobs = pd.DataFrame({"submit_time": index * 10**5, "name": [f"job{n}" for n in names], "run_time": names * 7 % 101})
    jobs.to_csv(tmp_path / "t.csv", index=False)
    fields = {"submit_time": "submit_time", "run_time": "run_time", "executable": "name"}
    demand = {"datasets": ["t"], "target": "run_time", "features": ["executable"], "models": ["tree", "median"]}
    demand |= {"max_depth": 400, "min_info_gain": 0.0, "exact_rows": 100}
    matrix = {
        "blocksize": 16_000,
        "datasets": {"t": {"path": str(tmp_path / "t.csv"), "fields": fields}},
        "demand": demand,
    }
    outcomes = {cell.model: outcome for cell, outcome in compute_outcomes_locally(matrix) if cell.scored}
    assert outcomes["tree"].values["mae"] == 0
    assert set(outcomes["median"].predictions.predicted) == {jobs["run_time"][:2400].median()}


def test_tree_scores_do_not_depend_on_seed(files):
    demand = {"datasets": ["t"], "target": "run_time", "models": ["tree"], "max_depth": [9, 30]}
    matrix = {"datasets": {"t": {"path": str(files / "jobs.swf")}}, "demand": demand}
    first, second = ([o.values for _, o in compute_outcomes_locally(matrix | {"seed": seed})] for seed in (0, 1))
    assert first == second


@pytest.mark.usefixtures("small_limits")
def test_shards_are_balanced_when_one_user_has_most_jobs(files, tmp_path):
    fields = read_swf_fields(files / "jobs.swf")
    fields.loc[fields.index % 4 > 0, "user"] = 1
    path, config = str(write_swf(tmp_path / "t.swf", fields)), DatasetConfig(path="")
    data = traces.build_trace_step("t", config, scan_swf(path, 20_000), None, operator.call)
    sizes = [len(shard.jobs) for shard in compute_steps(*traces.build_shard_steps(data, by_user=True))]
    assert len(sizes) > 8
    assert max(sizes) <= 2 * np.mean(sizes)


def test_narrow_dtypes_round_trip():
    frame = pd.DataFrame(
        {
            "whole": [1.0, np.nan, -128, 3e9],
            "fraction": [0.1, np.inf, 2, 3],
            "absent": np.nan,
            "id": pd.array([2**60 + 1, None, 0, 1], "Int64"),
            "name": pd.array([None, None, "a", "b"], "string[pyarrow]"),
            "flag": pd.array([True, None, False, True], "boolean"),
        }
    )
    narrow = pd.concat(traces.narrow_dtypes(frame[rows]) for rows in (slice(1), slice(1, 2), slice(2, 4), slice(0)))
    pd.testing.assert_frame_equal(traces.expand_shard(traces.Shard(Trace("", frame[:0], []), narrow)).jobs, frame)
