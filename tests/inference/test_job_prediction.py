"""`predict` on a file of many partitions, and `fit` on all jobs. All jobs are simulated."""

import re

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl import InputError
from confssl.data.jobs import trace as traces
from confssl.inference import job_model
from confssl.inference.job_model import IS_ADVISOR_EXAMPLE, JobModel
from tests.data.jobs.helpers import load_trace
from tests.helpers import FILES_DIRECTORY, compute_frame, read_swf_fields, write_swf, write_toml


def fit_model(path, target="run_time", blocksize=10**9, **options):
    study = {"datasets": ["t"], "target": target, "max_depth": [8], "min_info_gain": [0.0]}
    return confssl.fit({"blocksize": blocksize, "datasets": {"t": {"path": str(path)}}, "demand": study}, **options)


@pytest.fixture(scope="module")
def fields(files):
    fields = read_swf_fields(files / "jobs.swf")
    fields[["submit_time", "wait_time", "run_time"]] //= 120
    return fields


@pytest.fixture(scope="module")
def history_path(fields, tmp_path_factory):
    """A trace whose last jobs have not ended."""
    jobs = fields[:1000].copy()
    jobs.loc[950:, ["run_time", "status"]] = -1
    return write_swf(tmp_path_factory.mktemp("past") / "past.swf", jobs)


@pytest.mark.parametrize(
    ("target", "kind"), [("run_time", "history"), ("allocated_cpus", "history"), ("used_memory", "tree")]
)
def test_predictions_match_whole_trace_in_file_order(fields, history_path, tmp_path, monkeypatch, target, kind):
    model, new = fit_model(history_path, target, model=kind), fields[900:].sample(frac=1, random_state=0)
    whole = load_trace(write_swf(tmp_path / "whole.swf", pd.concat([fields[:900], new])))
    expected = model.predict_rows(whole, pd.Index(whole["job_id"]).get_indexer(new["job_id"])).reset_index(drop=True)
    sizes, predict_rows, path = [], JobModel.predict_rows, write_swf(tmp_path / "new.swf", new)
    pd.testing.assert_frame_equal(model.predict(path).compute(), expected, check_dtype=False)
    monkeypatch.setattr(JobModel, "predict_rows", lambda *args: sizes.append(len(args[1])) or predict_rows(*args))
    monkeypatch.setattr(job_model, "MAX_BATCH_JOBS", 300)
    predictions = model.predict(path, blocksize=25_000).persist()
    pd.testing.assert_frame_equal(predictions.compute(), expected, check_dtype=False)
    assert max(*sizes, *predictions.map_partitions(len).compute()) < len(new) / 2


def test_sliced_user_predictions_do_not_depend_on_blocksize(fields, history_path, tmp_path, monkeypatch):
    model, path = fit_model(history_path), write_swf(tmp_path / "new.swf", fields[1000:].assign(user=1))
    for name, value in (("MAX_SLICE_JOBS", 300), ("MIN_CONTEXT_JOBS", 60), ("WINDOW_JOBS", 64)):
        monkeypatch.setattr(traces, name, value)
    small, large = (compute_frame(model.predict(path, blocksize=size)) for size in (10**9, 30_000))
    pd.testing.assert_frame_equal(small, large)
    assert small["job_id"].tolist() == list(range(1001, 3001))


def test_sacct_predictions_do_not_depend_on_blocksize(tmp_path):
    trace = FILES_DIRECTORY / "cases/advice/trace.txt.gz"
    study = {"datasets": ["c"], "target": "used_memory"}
    model = confssl.fit({"datasets": {"c": {"path": str(trace), "format": "sacct"}}, "demand": study})
    pd.read_csv(trace, sep="|", dtype=str)[3000:].to_csv(path := tmp_path / "new.txt", sep="|", index=False)
    small, large = (compute_frame(model.predict(path, blocksize=size)) for size in (10**9, 100_000))
    pd.testing.assert_frame_equal(small, large)


def test_validation_covers_whole_file(fields, history_path, tmp_path):
    model, new = fit_model(history_path), fields[1000:].copy()

    def predict_file():
        return compute_frame(model.predict(write_swf(tmp_path / "new.swf", new), blocksize=30_000))

    new.loc[:1700, "submit_time"] = fields["submit_time"][5]
    assert len(predict_file()) == 2000
    new.loc[:2100, "submit_time"] = fields["submit_time"][5]
    with pytest.raises(InputError, match="same clock"):
        predict_file()
    new.loc[2900, "submit_time"] = -1
    with pytest.raises(InputError, match="job 2901 has no submission time"):
        predict_file()
    (tmp_path / "none.swf").write_text("; No job.\n" * 100)
    with pytest.raises(InputError, match="holds no jobs"):
        compute_frame(model.predict(tmp_path / "none.swf", blocksize=400))


@pytest.mark.parametrize("kind", ["history", "tree"])
def test_all_jobs_trains_on_latest_jobs_and_reports_held_out_error(files, tmp_path, kind):
    fields = read_swf_fields(files / "jobs.swf")[:1500].copy()
    # Each is its user's first job, so that only a model that learnt from them knows their queue.
    fields.loc[1380:, ["queue", "requested_time", "run_time", "status"]] = [9, 86400, 80000, 1]
    fields.loc[1380:, "user"] = np.arange(1000, 1120)
    path = write_swf(tmp_path / "past.swf", fields[:-1].assign(run_time=fields["run_time"].replace(80000, 500)))
    new = write_swf(tmp_path / "new.swf", fields[-1:])
    held_out_model, full_model, sharded = (
        fit_model(path, model=kind, all_jobs=i > 0, blocksize=40_000 if i > 1 else 10**9) for i in range(3)
    )
    before, after, again = (
        compute_frame(model.predict(new))["predicted"].item() for model in (held_out_model, full_model, sharded)
    )
    assert after == again == pytest.approx(500, rel=0.2) != before
    assert full_model.jobs[IS_ADVISOR_EXAMPLE].all()
    error = re.search(r"On the latest 150, the MAE is (\S+)\. ", held_out_model.summary)[1]
    assert full_model.summary.endswith(
        f"all 1,499 jobs. A fit that held out the latest 150 had an MAE of {error} on them."
    )


def test_all_jobs_keeps_rounds_selected_on_validation_set(history_path):
    held_out_model, full_model = (
        fit_model(history_path, "allocated_cpus", all_jobs=all_jobs).predictor for all_jobs in (False, True)
    )
    assert held_out_model.rounds == full_model.rounds
    assert held_out_model.trees != full_model.trees


def test_daily_update_counts_overlapping_exports_once(cli, tmp_path):
    lines = pd.read_csv(FILES_DIRECTORY / "cases/advice/trace.txt.gz", sep="|", dtype=str)
    ids = lines["JobID"].str.partition(".")[0].astype(int)
    (tmp_path / "exports").mkdir()
    for day in (1, 2):
        lines[ids.between(200 * day - 199, 200 * day + 200)].to_csv(
            tmp_path / f"exports/{day}.txt", sep="|", index=False
        )
    (tmp_path / "m").write_text("Yesterday's.")
    study = {"datasets": ["c"], "target": "run_time"}
    write_toml(tmp_path / "daily.toml", {"datasets": {"c": {"path": "exports", "format": "sacct"}}, "demand": study})
    assert "from all 600 jobs" in cli("fit", "daily.toml", "--all-jobs", "--out", "m", "--overwrite").stdout
    rows = cli("predict", "m", "exports/1.txt", "exports/2.txt").stdout.splitlines()[1:]
    assert [int(line.partition(",")[0]) for line in rows] == list(range(1, 601))
