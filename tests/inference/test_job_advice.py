"""Advice and its replay where jobs are killed at their limit, or overrun it. All data but thetagpu is simulated."""

import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl.core.trace import TARGETS
from confssl.data.jobs.fields import SWF_FIELDS
from confssl.data.task_graph import compute_steps
from confssl.models.jobs.advice import KILLED_REASON, OVERRUN_REASON, PREDICTION_REASON
from confssl.models.jobs.events import KillRule
from confssl.studies.base import open_run
from confssl.studies.demand.config import DemandSpec
from confssl.studies.demand.history import HistorySteps, Replay, count_earlier_targets, score_replay
from confssl.studies.demand.report import build_advice_table, list_caveats
from confssl.studies.demand.study import DemandStudy
from tests.data.jobs.helpers import load_trace, make_shared_split, split_jobs
from tests.helpers import FILES_DIRECTORY, compute_frame, read_swf_fields, write_swf

GB = 1024**2
DEFAULT_JOB = {
    "limit": 7200,
    "time": 3000,
    "requested_gb": 16,
    "memory": 3,
    "cpus": 4,
    "state": "COMPLETED",
    "name": "job",
}
TIMEOUT = {"time": 7215, "state": "TIMEOUT"}
WHOLE_NODE = {"requested_gb": 2, "memory": 90, "allocated_gb": 128, "cpus": 1, "allocated_cpus": 48, "busy": 40}
# For each user, the overrides of `DEFAULT_JOB` for the nth of 80 jobs, and for the new job.
USER_PATTERNS = {
    "ordinary": (lambda n: {}, {}),
    "always": (lambda n: TIMEOUT, {}),
    "sometimes": (lambda n: TIMEOUT if n % 8 == 0 else {}, {}),
    "once": (lambda n: TIMEOUT if n == 70 else {}, {}),
    "fixed": (lambda n: TIMEOUT if n < 40 else {}, {}),
    "lately": (lambda n: TIMEOUT if n > 76 else {}, {}),
    "raised": (lambda n: TIMEOUT if n < 74 else {"limit": 14400, "time": 9000}, {"limit": 14400}),
    "reverts": (lambda n: TIMEOUT if n < 74 else {"limit": 36000, "time": 30000}, {}),
    "raises": (lambda n: TIMEOUT, {"limit": 28800}),
    "raises_slightly": (lambda n: TIMEOUT, {"limit": 7260}),
    "lowers": (lambda n: TIMEOUT, {"limit": 3600}),
    "other_work": (lambda n: TIMEOUT, {"limit": 600, "name": "test"}),
    "renames": (lambda n: TIMEOUT | {"name": f"job{n}"}, {}),
    "unlimited": (lambda n: TIMEOUT, {"limit": None}),
    "overruns": (lambda n: {"time": 20000}, {}),
    "spikes": (lambda n: {"state": "OUT_OF_MEMORY", "memory": 1}, {}),
    "doubles": (lambda n: {"state": "OUT_OF_MEMORY", "memory": 15.9}, {"requested_gb": 32}),
    "node": (lambda n: WHOLE_NODE, {"requested_gb": 2, "cpus": 1}),
    "full_node": (lambda n: WHOLE_NODE | {"state": "OUT_OF_MEMORY", "memory": 127}, {"requested_gb": 2, "cpus": 1}),
}


def make_records(number, user, overrides, tres):
    job = DEFAULT_JOB | overrides
    pending, cpus = job["state"] == "PENDING", job.get("allocated_cpus", job["cpus"])
    timestamp = f"{pd.Timestamp(2025, 1, 1) + pd.Timedelta(hours=number):%Y-%m-%dT%H:%M:%S}"
    time = 0 if pending else job["time"] - number % 11
    record = {
        "JobID": number,
        "User": user,
        "JobName": job["name"],
        "Submit": timestamp,
        "Start": "Unknown" if pending else timestamp,
    }
    record |= {"ElapsedRaw": time, "TimelimitRaw": job["limit"] // 60 if job["limit"] else "UNLIMITED"}
    record |= {"State": job["state"], "ReqCPUS": job["cpus"], "AllocCPUS": 0 if pending else cpus}
    record |= {
        "ReqMem": f"{job['requested_gb']}G",
        "TotalCPU": "{}:{:02}".format(*divmod(time * job.get("busy", 3), 60)),
    }
    if pending:
        return [record | {"MaxRSS": ""} | ({"AllocTRES": ""} if tres else {})]
    record |= {"AllocTRES": f"cpu={cpus},mem={job.get('allocated_gb', job['requested_gb'])}G"} if tres else {}
    return [record, record | {"JobID": f"{number}.batch", "MaxRSS": f"{int(job['memory'] * 1024) - number % 13}M"}]


@pytest.fixture(scope="module")
def advice(tmp_path_factory):
    directories = {"case": FILES_DIRECTORY / "cases/advice"}
    past = [(user, pattern(n)) for n in range(80) for user, (pattern, _) in USER_PATTERNS.items()]
    new = [(user, job | {"state": "PENDING"}) for user, (_, job) in USER_PATTERNS.items()]
    new.append(("new_user", {"limit": None, "state": "PENDING"}))
    for name in ("tres", "plain"):
        directories[name] = tmp_path_factory.mktemp(name)
        for file, first, jobs in (("trace.txt.gz", 1, past), ("new.txt", 2000, new)):
            lines = [line for n, job in enumerate(jobs, first) for line in make_records(n, *job, name == "tres")]
            pd.DataFrame(lines).to_csv(directories[name] / file, sep="|", index=False)

    @cache
    def fit_model(source, target, model, hide):
        dataset_config = {"path": str(directories[source] / "trace.txt.gz"), "format": "sacct"}
        study = {"datasets": ["c"], "target": target, "hide": list(hide), "max_depth": [8], "min_info_gain": [0.0]}
        path = tmp_path_factory.mktemp("model") / "m"
        confssl.save_model(confssl.fit({"datasets": {"c": dataset_config}, "demand": study}, model=model), path)
        return confssl.load_model(path)

    @cache
    def get_advice(target, source="tres", model="history", quantile=None, hide=()):
        results = compute_frame(
            fit_model(source, target, model, hide).predict(directories[source] / "new.txt", quantile)
        )
        assert (results["advised"] >= results["predicted"]).all()
        requests, explained = results[TARGETS[target].request_field], results["reason"] != ""
        if not hide:
            assert (results["advised"] <= requests.fillna(np.inf))[~explained].all()
            assert (results["advised"] >= 1.25 * requests.fillna(0))[explained].all()
        return results.set_index("user")

    return get_advice


@pytest.mark.parametrize("model", ["history", "tree"])
@pytest.mark.parametrize(
    ("target", "user", "minimum", "maximum", "reason"),
    [
        ("run_time", "u1", 2350, 2450, ""),
        ("run_time", "u5", 5400, 5500, KILLED_REASON),
        ("used_memory", "u1", 2000 * 1024, 2100 * 1024, ""),
        ("used_memory", "u2", 60 * GB, 70 * GB, OVERRUN_REASON),
        ("used_memory", "u3", 7200 * 1024, 8 * GB, ""),
        ("used_memory", "u4", 12 * GB, 12 * GB, KILLED_REASON),
    ],
)
def test_advice_matches_expected_range_for_five_users(advice, model, target, user, minimum, maximum, reason):
    result = advice(target, "case", model).loc[user]
    assert minimum <= result["advised"] <= maximum
    assert result["reason"] == reason


@pytest.mark.parametrize(
    ("user", "minimum", "maximum", "reason"),
    [
        *((user, 10800, 10900, KILLED_REASON) for user in ("always", "sometimes", "lately", "renames", "lowers")),
        *((user, 10800, 30000, KILLED_REASON) for user in ("raises_slightly", "unlimited")),
        ("reverts", 29990, 30000, KILLED_REASON),
        *((user, 3000, 7200, "") for user in ("ordinary", "once", "fixed")),
        ("raised", 9000, 14400, ""),
        ("raises", 28800, 28800, ""),
        ("other_work", 1, 600, ""),
        ("overruns", 20000, 23000, OVERRUN_REASON),
        ("new_user", 7200, np.inf, ""),
    ],
)
def test_run_time_advice_is_in_expected_range(advice, user, minimum, maximum, reason):
    result = advice("run_time").loc[user]
    assert minimum <= result["advised"] <= maximum
    assert result["reason"] == reason


@pytest.mark.parametrize("source", ["tres", "plain"])
def test_memory_advice_follows_kills_and_overruns(advice, source):
    results = advice("used_memory", source).loc[["always", "spikes", "doubles", "node", "full_node"]]
    assert results["reason"].tolist() == ["", KILLED_REASON, "", OVERRUN_REASON, KILLED_REASON]
    assert (results["advised"] / GB).tolist()[1:] == pytest.approx([24, 32, 99, 192], rel=0.05)


def test_unenforced_request_does_not_cap_prediction(advice):
    assert advice("used_memory", "case").loc["u2", "predicted"] == pytest.approx(60 * GB, rel=0.01)
    assert advice("used_memory").loc["node", "predicted"] == pytest.approx(90 * GB, rel=0.01)
    assert advice("run_time").loc["overruns", "predicted"] == pytest.approx(20000, rel=0.01)


@pytest.mark.parametrize(("target", "predicted", "advised"), [("used_cpus", 40, 44), ("allocated_cpus", 48, 48)])
def test_cpu_advice_follows_overruns(advice, target, predicted, advised):
    results = advice(target)
    assert results.loc["node", ["predicted", "advised"]].tolist() == pytest.approx([predicted, advised], abs=1)
    assert results["reason"][results["reason"] != ""].to_dict() == dict.fromkeys(["node", "full_node"], OVERRUN_REASON)


@pytest.mark.parametrize(("quantile", "raised"), [(0.1, 1), (0.5, 1), (0.95, 2), (0.99, 3)])
def test_quantile_sets_tolerated_kill_rate(advice, quantile, raised):
    reasons = advice("run_time", quantile=quantile).loc[["always", "sometimes", "once"], "reason"]
    assert reasons.tolist() == [KILLED_REASON] * raised + [""] * (3 - raised)


def test_hidden_request_does_not_affect_advice(advice):
    results = advice("run_time", hide=("requested_time",)).loc[
        ["always", "raises", "raises_slightly", "lowers", "unlimited"]
    ]
    assert results["advised"].tolist() == pytest.approx([10820] * 5, abs=20)
    assert (results["reason"] == KILLED_REASON).all()


def test_tree_prediction_above_request_gives_reason(advice):
    assert advice("run_time", model="tree").loc["other_work", "reason"] == PREDICTION_REASON


def make_swf_trace(directory, **columns):
    jobs = pd.DataFrame(columns)
    jobs = jobs.assign(job_id=jobs.index + 1, submit_time=jobs.get("submit_time", jobs.index * 20_000))
    return load_trace(write_swf(directory / "t.swf", jobs.reindex(columns=SWF_FIELDS).fillna(-1)))


def infer_kill_rule(trace, target, rows):
    return KillRule.from_counts(target, KillRule.count_outcomes(trace, target, rows))


@pytest.mark.parametrize(("status", "late"), [(0, 0), (0, 25), (5, 25), (-1, 25), (1, 5), (0, -45), (0, 900)])
def test_kills_are_inferred_for_any_grace_period(tmp_path, status, late):
    rng, killed = np.random.default_rng(0), np.arange(400) % 5 == 0
    times = np.where(killed, 3600 + late, rng.integers(1, 3400, 400))
    statuses = np.where(killed, status, rng.integers(0, 2, 400))
    trace = make_swf_trace(tmp_path, run_time=times, requested_time=3600, status=statuses)
    rule = infer_kill_rule(trace, "run_time", np.arange(200))
    assert rule.find_killed(trace, trace["requested_time"]).tolist() == killed.tolist()


@pytest.mark.parametrize("target", ["run_time", "used_memory"])
@pytest.mark.parametrize(("limit", "statuses"), [(60, [0, 1, 1, 1, 1]), (3600, [0, 1, 1, 1, 1]), (3600, [-1])])
def test_no_kill_is_inferred_where_limits_are_not_enforced(tmp_path, target, limit, statuses):
    rng = np.random.default_rng(0)
    used, status = rng.integers(1, 3 * limit, 2000), rng.choice(statuses, 2000)
    amounts = {"run_time": used, "used_memory_per_cpu": used, "allocated_cpus": 1, "requested_cpus": 1}
    trace = make_swf_trace(tmp_path, **amounts, requested_time=limit, requested_memory_per_cpu=limit, status=status)
    assert (
        not infer_kill_rule(trace, target, np.arange(1000))
        .find_killed(trace, trace[TARGETS[target].request_field])
        .any()
    )


@pytest.mark.parametrize(("target", "size"), [("run_time", "allocated_cpus"), ("used_memory", "run_time")])
def test_replay_covers_no_killed_job_and_weights_by_size(tmp_path, target, size):
    killed = np.arange(100) % 2 == 0
    used = np.where(killed, 1000, 400)
    jobs = {"allocated_cpus": 1, "requested_cpus": 1, "run_time": used, "used_memory_per_cpu": used}
    jobs |= {"requested_time": 1000, "requested_memory_per_cpu": 1000, size: np.where(killed, 9, 1)}
    trace = make_swf_trace(tmp_path, **jobs, status=1 * ~killed)
    spec = DemandSpec(datasets=["t"], target=target)
    shared, split = make_shared_split(trace, spec), split_jobs(trace, spec)
    counts = shared.each("counts", count_earlier_targets)
    replay = Replay.create(0.95, *compute_steps(shared.summary, HistorySteps(shared).kill_rule, *counts))
    for killed_advice, given_more in ((1005, 0), (2000, 5)):
        table = replay.tabulate_jobs(trace, split, np.where(killed, killed_advice, 500)[90:])
        advice_row, *_, request = rows = list(score_replay([table], 0.95))
        assert {(row["covered"], row["overruns"], row["killed"]) for row in rows} == {(0.5, 5, 5)}
        assert (advice_row["killed_given_more"], request["killed_given_more"]) == (given_more, 0)
        assert (advice_row["reserved"], request["reserved"]) == (5 * (9 * killed_advice + 500), 50_000)
        assert advice_row["pinball"] == pytest.approx(5)


def test_slightly_longer_limits_do_not_reduce_overruns_on_thetagpu(shared, client, tmp_path):
    jobs = pd.read_csv(shared / "data/jobs/thetagpu.csv.gz")
    make_swf_trace(
        tmp_path,
        **jobs[["submit_time", "wait_time", "run_time"]],
        requested_time=jobs["wall_time"],
        allocated_cpus=jobs["node_num"],
        user=pd.factorize(jobs["user"])[0],
        status=jobs["new_status"].map({"Pass": 1, "Failed": 0, "Killed": 5}),
    )
    study = {"datasets": ["t"], "target": "run_time", "models": ["history"]}
    [path] = tmp_path.glob("*.swf")
    confssl.run({"datasets": {"t": {"path": str(path)}}, "demand": study}, out=tmp_path / "out", client=client)
    advice_row, _, request = open_run(tmp_path / "out").get_details("t", "history")[0]["advice"]
    assert advice_row["overruns"] >= request["overruns"] >= 663
    assert advice_row["killed_given_more"] > advice_row["killed"] / 2


def test_report_describes_replay_weighting(matrix, client, files, cli, tmp_path):
    fields = read_swf_fields(files / "jobs.swf")[:600]
    fields.loc[::9, "run_time"], fields.loc[::9, "status"] = fields["requested_time"], 0
    matrix["datasets"]["jobs"]["path"] = str(write_swf(tmp_path / "t.swf", fields))
    del matrix["ssl"]
    confssl.run(matrix, out=tmp_path / "new", client=client)
    shutil.copytree(FILES_DIRECTORY / "v1/run", tmp_path / "old")
    cli("report", "old")
    new, old = ((tmp_path / name / "report.html").read_text() for name in ("new", "old"))
    for phrase in ("reserved CPU-seconds saved", "of them, killed at their limit", "weight each job by its CPUs"):
        assert (phrase in new, phrase in old) == (True, False)
    assert ("not weighted by job size" in new, "not weighted by job size" in old) == (False, True)


def test_report_compares_advice_and_requests_on_same_folds(client, files, tmp_path):
    fields = read_swf_fields(files / "jobs.swf")[:600]
    fields.loc[:539, "requested_time"], fields["requested_cpus"] = -1, -1
    study = {"datasets": ["t"], "target": "run_time", "models": ["history"], "repeats": 2, "quantile": 0.975}
    matrix = {"datasets": {"t": {"path": str(write_swf(tmp_path / "t.swf", fields))}}, "demand": study}
    confssl.run(matrix, out=tmp_path / "out", client=client)
    [view] = (run := open_run(tmp_path / "out")).get_views(DemandStudy())
    (advice_row, _, request), earlier = (cell["advice"] for cell in run.get_details("t", "history"))
    table = build_advice_table(view)
    assert (table.title, len(earlier)) == ("Advice at the 97.5% quantile", 2)
    assert table.rows[0][-2] == f"{1 - advice_row['reserved'] / request['reserved']:.1%}"
    assert not any("allocation" in caveat for caveat in list_caveats(view))
