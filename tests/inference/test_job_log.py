"""From `init` on a job log to scores and advice. Logs made here are simulated."""

import tomllib

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl import InputError
from confssl.config.loader import load_matrix
from confssl.models.jobs.advice import KILLED_REASON
from confssl.studies.planning import plan_run
from tests.data.jobs.job_logs import FIELDS, simulate_log

LOG = simulate_log(2000)
SMALL_GRID = {"max_depth": [3, 8], "min_info_gain": [0.0]}


def run_init(file, directory, target=None, **options):
    path, findings = confssl.init(file, target, directory / "m.toml", **options)
    matrix = tomllib.loads(path.read_text())
    [dataset_config] = matrix["datasets"].values()
    dataset_config["path"] = str(file)
    return matrix, dataset_config, " ".join(findings)


def compute_errors(client, dataset_config, **keys):
    matrix = {
        "datasets": {"log": dataset_config},
        "demand": {"datasets": ["log"], "target": "run_time", **SMALL_GRID, **keys},
    }
    table = confssl.run(matrix, client=client, quiet=True)
    assert set(table["status"]) <= {"ok", "not applicable"}, table["status"]
    return table.set_index(["model", "max_depth"])["mae"].sort_index()


@pytest.fixture(scope="module")
def dataset_config(tmp_path_factory):
    LOG[:-50].to_csv(path := tmp_path_factory.mktemp("log") / "log.csv", index=False)
    return {"path": str(path), "format": "jobs", "fields": FIELDS}


@pytest.mark.parametrize("name", ["log.csv.gz", "log.parquet"])
def test_init_maps_fields_and_omits_post_submission_columns(tmp_path, name):
    (LOG.to_parquet if name.endswith("parquet") else LOG.to_csv)(tmp_path / name)
    matrix, dataset_config, findings = run_init(tmp_path / name, tmp_path)
    assert (dataset_config["format"], dataset_config["fields"], matrix["demand"]["target"]) == (
        "jobs",
        FIELDS,
        "run_time",
    )
    assert "after submission: energy_kwh, node_hours." in findings
    assert (tmp_path / "m.toml").read_text().count("# guess") == len(FIELDS)


def test_init_detects_spreadsheet_dates(tmp_path):
    dates = LOG.select_dtypes("datetime")
    run = (LOG["FinishedAt"] - LOG["StartedAt"]).dt.total_seconds()
    days = (dates - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    LOG.assign(**days, elapsed=run).to_csv(file := tmp_path / "log.csv")
    jobs = confssl.read_jobs(file, run_init(file, tmp_path)[1]["fields"]).compute()
    np.testing.assert_allclose(jobs["end_time"] - jobs["submit_time"] - jobs["wait_time"], run, atol=0.01)
    with pytest.raises(InputError, match='in "days"'):
        confssl.read_jobs(file, FIELDS | {"run_time": "elapsed"})
    with pytest.raises(InputError, match="looks like a job log"):
        confssl.fit(file, "elapsed")


def test_init_does_not_map_measurement_to_request(tmp_path):
    run = (LOG["FinishedAt"] - LOG["StartedAt"]).dt.total_seconds()
    log = LOG.assign(Walltime=run + 2, memory=run * 7 + LOG.index, cpu=run / 7.3, requeued=0, req_time_used=0.5)
    log.drop(columns="cores_requested").to_csv(tmp_path / "log.csv", index=False, date_format="%d.%m.%Y %H:%M:%S")
    fields = run_init(tmp_path / "log.csv", tmp_path)[1]["fields"]
    assert not {"requested_time", "requested_memory", "requested_cpus"} & set(fields)
    assert fields["known_at_submission"] == ["nodes_requested"]
    assert fields["submit_time"]["format"] == "%d.%m.%Y %H:%M:%S"


@pytest.mark.parametrize(("unit", "per_hour"), [(None, 3600), ("minutes", 60), ("hours", 1), ("milliseconds", 3.6e6)])
def test_init_infers_time_limit_unit_despite_short_jobs(tmp_path, unit, per_hour):
    rows = LOG.index[:200]
    log = LOG.loc[rows, ["Owner", "SubmittedAt"]].assign(
        run=np.where(rows % 50, 20, 50_000) + rows, limit=24 * per_hour
    )
    log.to_csv(tmp_path / "log.csv", index=False)
    limit = run_init(tmp_path / "log.csv", tmp_path)[1]["fields"]["requested_time"]
    assert limit == ({"column": "limit", "unit": unit} if unit else "limit")


def test_init_does_not_map_request_to_run_time(tmp_path):
    LOG[["Owner", "SubmittedAt", "Walltime"]].to_csv(tmp_path / "requested.csv", index=False)
    with pytest.raises(InputError, match="Walltime repeats round amounts like a request"):
        run_init(tmp_path / "requested.csv", tmp_path, format="jobs")
    used = (LOG["FinishedAt"] - LOG["StartedAt"]).dt.total_seconds()
    LOG[["Owner", "SubmittedAt"]].assign(Walltime=used, Status="0:0").to_csv(tmp_path / "used.csv", index=False)
    fields = run_init(tmp_path / "used.csv", tmp_path)[1]["fields"]
    assert (fields["run_time"], fields["exit_code"]) == ("Walltime", "Status")


def test_init_does_not_map_running_state_to_failure(tmp_path):
    LOG[:90].assign(Status=["CD", "R", "F"] * 30).to_csv(file := tmp_path / "log.csv", index=False)
    jobs = confssl.read_jobs(file, run_init(file, tmp_path)[1]["fields"]).compute()
    assert jobs["run_time"].isna().tolist() == [False, True, False] * 30


@pytest.mark.parametrize("target", ["run_time", "p"])
def test_configurations_that_ran_as_jobs_are_a_table(tmp_path, files, target):
    table = pd.read_csv(files / "gateway.csv").rename(columns={"p": target})
    times = {"submit_time": LOG["SubmittedAt"], "start_time": LOG["StartedAt"], "end_time": LOG["FinishedAt"]}
    table.assign(user="me", **times).to_csv(tmp_path / "runs.csv", index=False)
    assert "ssl" in run_init(tmp_path / "runs.csv", tmp_path, target)[0]
    with pytest.raises(InputError, match="--target"):
        confssl.init(files / "gateway.csv", out=tmp_path / "other.toml")


@pytest.mark.parametrize("kind", ["swf", "sacct"])
def test_init_detects_scheduler_format_from_content(tmp_path, files, kind):
    sacct = "JobID|User|Submit|State|Elapsed\n1|u|2024-03-01T00:00:00|COMPLETED|00:01:00\n"
    (tmp_path / "log.txt").write_text(sacct if kind == "sacct" else (files / "jobs.swf").read_text())
    assert run_init(tmp_path / "log.txt", tmp_path)[1]["format"] == kind


def test_gpus_are_predicted_and_zero_request_counts(client, dataset_config):
    errors = compute_errors(client, dataset_config, target="allocated_gpus").droplevel(1)
    test = LOG[:-50].sort_values("SubmittedAt", kind="stable")[int(0.9 * (len(LOG) - 50) + 1e-6) :]
    assert errors["request"] == pytest.approx((test["gpus_allocated"] - test["gpus_requested"]).mean())
    assert errors["history"] < 0.3 * errors["request"]


def test_column_shared_by_request_and_allocation_does_not_leak(client, dataset_config):
    same = dataset_config | {"fields": FIELDS | {"requested_gpus": "gpus_allocated"}}
    errors = compute_errors(client, same, target="allocated_gpus", models=["request", "tree"]).droplevel(1)
    assert np.isnan(errors.get("request", np.nan))
    assert errors["tree"].min() > 0


def test_declared_column_is_feature_and_invalidates_cache(client, dataset_config):
    def compute_error(column, **keys):
        declared = dataset_config | {"fields": FIELDS | {"known_at_submission": [column]}}
        return compute_errors(client, declared, models=["tree"], **keys).min()

    baseline_error = compute_error("nodes_requested")
    assert compute_error("node_hours") < 0.2 * baseline_error < compute_error("node_hours", hide=["known_node_hours"])


def test_fields_are_part_of_cell_settings(dataset_config):
    def get_settings(fields):
        demand = {"datasets": ["log"], "models": ["median"]}
        return {
            cell.settings
            for cell in plan_run(
                load_matrix({"datasets": {"log": dataset_config | fields}, "demand": demand}), None
            ).cells
        }

    assert get_settings({}) == get_settings({"fields": dict(reversed(FIELDS.items()))})
    assert not get_settings({}) & get_settings({"fields": FIELDS | {"requested_time": "Walltime"}})


def test_saved_model_reads_new_jobs_and_accounts_for_kills(tmp_path):
    is_killed = LOG["Owner"] == LOG["Owner"][-50:].mode()[0]
    log = LOG.assign(Walltime=LOG["Walltime"].mask(is_killed, 10), Status=LOG["Status"].mask(is_killed, "TIMEOUT"))
    log["FinishedAt"] = log["FinishedAt"].mask(is_killed, log["StartedAt"] + pd.Timedelta(minutes=10))
    log[:-50].to_parquet(tmp_path / "log.parquet")
    log[-50:].drop(columns=["StartedAt", "FinishedAt", "Status", "gpus_allocated"]).to_csv(tmp_path / "new.csv")
    confssl.save_model(confssl.fit(confssl.init(tmp_path / "log.parquet", out=tmp_path / "m.toml")[0]), tmp_path / "m")
    advice = confssl.load_model(tmp_path / "m").predict(tmp_path / "new.csv").compute()
    assert advice["job_id"].tolist() == log["JobID"][-50:].astype(str).tolist()
    raised = advice[is_killed[-50:].to_numpy()]
    assert set(raised["reason"]) == {KILLED_REASON}
    assert raised["advised"].min() >= 750


def test_gpu_model_advises_zero_for_job_without_gpus(dataset_config, tmp_path):
    LOG[-50:].to_csv(tmp_path / "new.csv")
    model = confssl.fit(
        {"datasets": {"log": dataset_config}, "demand": {"datasets": ["log"], "target": "allocated_gpus"}}
    )
    advice = model.predict(tmp_path / "new.csv").compute()
    assert set(advice["advised"][advice["requested_gpus"] == 0]) == {0}
    assert np.mean(advice["predicted"].to_numpy() == LOG["gpus_allocated"][-50:]) > 0.8


@pytest.mark.parametrize(("name", "size"), [("mira", "cpu_num"), ("thetagpu", "gpu_num")])
def test_real_log_scores_equal_its_swf_form(shared, tmp_path, client, name, size):
    _, dataset_config, _ = run_init(file := shared / "data" / "jobs" / f"{name}.csv.gz", tmp_path)
    assert not dataset_config["fields"].pop("known_at_submission")
    # SWF has no GPUs, so they are its processors.
    if size == "gpu_num":
        dataset_config["fields"] = {
            field.replace("_gpus", "_cpus"): column for field, column in dataset_config["fields"].items()
        }
    log = pd.read_csv(file).sort_values("submit_time", kind="stable")
    user, group = (pd.factorize(log[column])[0] for column in ("user", "project"))
    status = log["new_status"].map({"Pass": 1, "Failed": 0, "Killed": 5})
    known = {0: log["job"], 1: log["submit_time"], 2: log["wait_time"], 3: log["run_time"], 4: log[size]}
    known |= {7: log[size], 8: log["wall_time"], 10: status, 11: user, 12: group}
    swf = pd.DataFrame(known).reindex(columns=range(18)).fillna(-1)
    swf.to_csv(tmp_path / "log.swf", sep=" ", header=False, index=False)
    pd.testing.assert_series_equal(
        compute_errors(client, dataset_config), compute_errors(client, {"path": str(tmp_path / "log.swf")})
    )
