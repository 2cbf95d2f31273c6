import io

import numpy as np
import pandas as pd
import pytest
from dask.base import tokenize
from hypothesis import given, settings
from hypothesis import strategies as st

import confssl
from confssl import InputError
from confssl.data.task_graph import compute_steps
from confssl.models.jobs.advice import LimitHistory
from confssl.models.jobs.events import predict_user_last, select_users
from confssl.models.jobs.history import Advisor, HistoryRegressor
from confssl.studies.demand.config import DemandSpec
from confssl.studies.demand.history import HistorySteps
from tests.data.jobs.helpers import load_trace, make_shared_split, split_jobs
from tests.helpers import compute_frame, read_swf_fields, write_swf, write_toml

TARGETS = ["allocated_cpus", "run_time", "used_memory", "used_cpus"]
OUTCOME_FIELDS = ["run_time", "cpu_time_per_cpu", "used_memory_per_cpu", "status"]
FIT_CACHE = {}


@pytest.fixture(scope="module")
def fields(files):
    """Simulated jobs with coarse times, so that many events fall in the same second."""
    fields = read_swf_fields(files / "jobs.swf")[:800].copy()
    fields[["submit_time", "wait_time", "run_time"]] //= 120
    # Some jobs are killed at their limit, and some overrun it.
    fields["requested_time"] = np.maximum(fields["requested_time"] // 120, 1)
    killed, overran = fields.index % 5 == 0, fields.index % 7 == 1
    fields.loc[killed, ["run_time", "used_memory_per_cpu", "status"]] = np.column_stack(
        [fields["requested_time"], fields["requested_memory_per_cpu"], np.zeros(len(fields))]
    )[killed]
    fields.loc[overran, ["allocated_cpus", "used_memory_per_cpu"]] *= 4
    return fields


def perturb_future(fields, job, rng):
    """Return the trace with everything changed that happens after the submission of `job`."""
    now, position = fields["submit_time"][job], np.arange(len(fields))
    start = fields["submit_time"] + fields["wait_time"]
    end = start + fields["run_time"]
    not_started, not_ended = (
        (moment > now) | ((moment == now) & (position >= job)) | (position >= job) for moment in (start, end)
    )
    changed, noise = fields.copy(), rng.integers(1, 50, len(fields))
    changed.loc[not_ended, OUTCOME_FIELDS[1:]] = changed.loc[not_ended, OUTCOME_FIELDS[1:]] * [3, 5, 0]
    changed.loc[not_ended, "run_time"] = np.where(noise > 40, -1, fields["run_time"] + noise)[not_ended]
    changed.loc[not_started, ["wait_time", "allocated_cpus", "partition"]] += noise[not_started, None]
    changed.loc[position > job, ["user", "requested_cpus", "requested_time", "executable"]] += 1
    changed.loc[position > job, "submit_time"] += np.sort(noise)[position > job]
    return changed


def fit_cached(fit, *inputs):
    """Reuse a fit only for identical inputs, so that a leak into the inputs is still detected."""
    if (key := (fit, tokenize(inputs))) not in FIT_CACHE:
        FIT_CACHE[key] = fit(*inputs)
    return FIT_CACHE[key]


def compute_features_and_advice(path, spec, job, slurm=False, **options):
    trace = load_trace(path, **options)
    if slurm:
        killed = "OUT_OF_MEMORY" if spec.target == "used_memory" else "TIMEOUT"
        trace.jobs["state"] = np.where(trace["status"] == 0, killed, "COMPLETED")
        trace.jobs["allocated_memory"] = trace["allocated_cpus"] * trace["requested_memory_per_cpu"]
    steps, rows = HistorySteps(make_shared_split(trace, spec)), np.array([job])
    encoding, examples = compute_steps(steps.encoding, steps.examples)
    x, history = encoding.transform(trace, rows), LimitHistory.compute(encoding, trace, rows)
    regressor = fit_cached(
        HistoryRegressor.fit, *examples.value.get_xy("regressor"), 0, examples.value.get_validation_xy()
    )
    predicted = history.adjust_predictions(regressor.predict(x))
    advisor = fit_cached(Advisor.fit, *examples.value.get_xy("advisor"), 0.95, 0)
    advice, reasons = history.advise_requests(advisor.predict(x), predicted, 0.95)
    inputs = [x, *vars(history.kills).values(), *vars(history.overruns).values()]
    inputs += [history.requests, history.max_overrun_allocation, history.max_same_name_usage]
    user_last = predict_user_last(trace, rows, spec.target, split_jobs(trace, spec).fields.hidden)
    return np.concatenate([*inputs, predicted, advice, len(reasons[0]), user_last], axis=None)


@settings(max_examples=30)
@given(st.integers(720, 799), st.sampled_from(TARGETS), st.booleans(), st.booleans(), st.integers(3000, 90_000))
def test_later_events_do_not_change_prediction(fields, tmp_path_factory, job, target, hidden, slurm, blocksize):
    directory = tmp_path_factory.mktemp("future")
    spec = DemandSpec(datasets=["jobs"], target=target, hide=["requested_cpus"] * hidden)
    changed = write_swf(directory / "changed.swf", perturb_future(fields, job, np.random.default_rng(job)))
    before = compute_features_and_advice(write_swf(directory / "original.swf", fields), spec, job, slurm)
    np.testing.assert_array_equal(compute_features_and_advice(changed, spec, job, slurm, blocksize=blocksize), before)


def test_earlier_events_change_prediction(fields, tmp_path):
    spec, slower = DemandSpec(datasets=["jobs"], target="run_time"), fields.copy()
    slower.loc[720:789, "run_time"] += 1
    first, second = (compute_features_and_advice(write_swf(tmp_path / "t.swf", f), spec, 790) for f in (fields, slower))
    assert not np.array_equal(first, second, equal_nan=True)


@pytest.mark.parametrize("hidden", ["requested_cpus", "requested_time", "user"])
@pytest.mark.parametrize("target", TARGETS)
def test_hidden_field_does_not_affect_history_features(fields, tmp_path, target, hidden):
    changed, spec = fields.copy(), DemandSpec(datasets=["jobs"], target=target, hide=[hidden])
    changed.loc[780, hidden] += 7
    first, second = (
        compute_features_and_advice(write_swf(tmp_path / "t.swf", f), spec, 780) for f in (fields, changed)
    )
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("slurm", [False, True])
@pytest.mark.parametrize(
    ("target", "hidden"), [("run_time", "requested_time"), ("used_memory", "requested_memory_per_cpu")]
)
def test_earlier_jobs_do_not_leak_hidden_request(fields, tmp_path, target, hidden, slurm):
    changed, spec = (
        fields.assign(**{hidden: 3 * fields[hidden]}),
        DemandSpec(datasets=["jobs"], target=target, hide=[hidden]),
    )
    first, second = (
        compute_features_and_advice(write_swf(tmp_path / "t.swf", f), spec, 780, slurm) for f in (fields, changed)
    )
    np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize("target", TARGETS)
def test_history_beats_the_rules_on_simulated_users(matrix, client, target):
    del matrix["ssl"]
    matrix["demand"] |= {"target": target, "repeats": 2}
    table = confssl.run(matrix, client=client)
    assert (table["status"] == "ok").all()
    errors = table.groupby("model")["mae"].mean()
    assert errors["history"] <= errors[["median", "request", "user-last"]].min()


@pytest.mark.parametrize("model", ["history", "tree"])
def test_saved_model_reproduces_scored_error(matrix, client, files, tmp_path, model):
    del matrix["ssl"]
    confssl.save_model(confssl.fit(matrix, model=model), tmp_path / "m")
    predicted = compute_frame(confssl.load_model(tmp_path / "m").predict(files / "jobs.swf", blocksize=30_000))[
        "predicted"
    ]
    matrix["demand"]["models"] = [model]
    cells = confssl.run(matrix, client=client)
    scored = cells[cells["selected"].fillna(True)]["mae"].item()
    assert (predicted - read_swf_fields(files / "jobs.swf")["run_time"])[2700:].abs().mean() == pytest.approx(scored)


def test_new_requests_get_advice_at_the_chosen_quantile(matrix, files, cli, tmp_path):
    fields = read_swf_fields(files / "jobs.swf")
    write_swf(tmp_path / "past.swf", fields[:2900])
    write_swf(
        tmp_path / "new.swf",
        fields[2900:][::-1].assign(**dict.fromkeys([*OUTCOME_FIELDS, "wait_time", "allocated_cpus"], -1)),
    )
    cli("fit", "past.swf")
    default, low = (
        pd.read_csv(io.StringIO(cli("predict", "model.confssl", "new.swf", *options).stdout))
        for options in ([], ["--quantile", "0.5"])
    )
    assert default["job_id"].tolist() == list(range(3000, 2900, -1))
    assert (default["advised"] > default["requested_time"]).equals(default["reason"].notna())
    assert low["advised"].sum() < default["advised"].sum() < default["requested_time"].sum()
    write_swf(tmp_path / "reset.swf", fields[2900:].assign(submit_time=fields["submit_time"][0] + 1))
    with pytest.raises(InputError, match="same clock"):
        compute_frame(confssl.load_model(tmp_path / "model.confssl").predict(tmp_path / "reset.swf"))


def test_slurm_model_predicts_pending_jobs(tmp_path):
    def format_line(number, state):
        timestamp = f"{pd.Timestamp(2024, 1, 1) + pd.Timedelta(hours=number):%Y-%m-%dT%H:%M:%S}"
        minutes = 10 + 30 * (number % 2) if state == "COMPLETED" else 0
        return f"{number}|u{number % 2}|{timestamp}|00:{minutes:02}:00|01:00:00|{state}"

    for name, numbers, state in (("past", range(300), "COMPLETED"), ("queue", [300, 301], "PENDING")):
        (tmp_path / name).write_text(
            "\n".join(["JobID|User|Submit|Elapsed|Timelimit|State", *(format_line(n, state) for n in numbers)])
        )
    matrix = {
        "datasets": {"c": {"path": "past", "format": "sacct"}},
        "demand": {"datasets": ["c"], "target": "run_time"},
    }
    confssl.save_model(confssl.fit(write_toml(tmp_path / "m.toml", matrix)), tmp_path / "m")
    assert compute_frame(confssl.load_model(tmp_path / "m").predict(tmp_path / "queue"))["predicted"].tolist() == [
        600,
        2400,
    ]


@pytest.mark.parametrize("target", ["allocated_cpus", "run_time"])
def test_selected_users_get_same_features_as_in_whole_trace(fields, tmp_path, target):
    fields = fields.copy()
    rare = fields["user"] == fields["user"].value_counts().index[2]
    # The user's first requests are missing, at a time when others' are recorded.
    fields.loc[rare & (fields.index < 400), "requested_cpus"] = -1
    trace = load_trace(write_swf(tmp_path / "t.swf", fields))
    steps = HistorySteps(make_shared_split(trace, DemandSpec(datasets=["t"], target=target)))
    [encoding] = compute_steps(steps.encoding)
    shard, shard_rows = select_users(trace, rows := np.flatnonzero(rare))
    assert len(shard) == len(rows)
    pd.testing.assert_frame_equal(encoding.transform(shard, shard_rows), encoding.transform(trace, rows))
