"""Converts sacct records to numbers, and assembles each job from its attempts, duplicates and steps.

An *attempt* is a record whose id has no step suffix. A job has several if it was requeued, resized or exported twice.
"""

from functools import partial

import numpy as np
import pandas as pd

from confssl.core.errors import InputError
from confssl.data.jobs.fields import JOB_FIELDS, SKIPPED
from confssl.data.jobs.sacct import values
from confssl.data.jobs.sacct.values import BYTES, MEGABYTES, STRING_DTYPE, fill_nan, has_state, mask_nonpositive

USED_COLUMNS = (
    *("jobid", "jobidraw", "cluster", "user", "uid", "account", "group", "jobname", "qos", "partition", "state"),
    *("submit", "start", "end", "elapsed", "elapsedraw", "timelimit", "timelimitraw", "totalcpu"),
    *("ncpus", "alloccpus", "reqcpus", "nnodes", "reqnodes", "ntasks", "reqmem", "reqtres", "maxrss", "tresusageintot"),
    *("alloctres", "usercpu", "systemcpu", "suspended"),
)
LINE_NUMBER = "line_number"
JOB_KEY = "job_key"
"""Column with a hash of the cluster and the job id, which all records of a job share."""
_STEP_ID = r"^[^.\[]*\.[^.]"
"""Does not match the three dots that truncate a long list of array tasks."""
_ENCLOSING_STEP_ID = r"^[^.]*\.(?:batch|interactive|extern)$"
"""The steps of the script, the shell and the container, which run alongside those that srun starts."""
_STEP_COLUMNS = ["job_id", "is_enclosing", "max_rss", "memory", "cpu_time", "start", "end"]
_NARROW_DTYPES = {"state": "int8", "column_count": "int8", "has_blank_start": "bool", "is_enclosing": "bool"}
"""The shuffle holds every record of an export in memory."""


def parse_records(url: str, lines: pd.DataFrame) -> pd.DataFrame:
    """Convert each row of text fields, independently of the others, to columns that do not depend on the layout."""
    ids = _get_field(lines, "jobid", "jobidraw")
    is_record, is_step = lines[SKIPPED].isna().to_numpy(), ids.str.contains(_STEP_ID, na=False).to_numpy(bool)
    tables = [_parse_attempts(url, lines[is_record & ~is_step]), _parse_steps(lines[is_record & is_step])]
    records = pd.concat(tables).reindex(lines.index).fillna(dict.fromkeys(_NARROW_DTYPES, 0)).astype(_NARROW_DTYPES)
    job_keys = _hash_job_ids(ids.fillna(""), _get_field(lines, "cluster").fillna(""))
    return records.assign(is_step=is_step, **{SKIPPED: lines[SKIPPED], JOB_KEY: job_keys})


def _get_field(records: pd.DataFrame, *names: str) -> pd.Series:
    """Return the first of the columns `names` that the export has, or else nulls."""
    for name in names:
        if name in records:
            return records[name]
    return pd.Series(index=records.index, dtype=STRING_DTYPE)


def _hash_job_ids(ids: pd.Series, clusters: pd.Series) -> np.ndarray:
    # The pending tasks of an array share a record, as in 4_[3-9], which the record of the first task supersedes.
    job_ids = ids.str.replace(r"(?s)\..*", "", regex=True).str.replace(r"\[(\d+).*", r"\1", regex=True)
    codes, unique = pd.factorize(clusters + "/" + job_ids)
    return pd.util.hash_array(unique.to_numpy(object), categorize=False).view(np.int64)[codes]


def _parse_attempts(url: str, records: pd.DataFrame) -> pd.DataFrame:
    get_field = partial(_get_field, records)
    submit, start, end = (values.parse_timestamps(get_field(name)) for name in ("submit", "start", "end"))
    requested, allocated = get_field("reqtres"), get_field("alloctres")
    cpus = fill_nan(values.parse_count(get_field("reqcpus")), values.parse_count(requested, "cpu"))
    nodes = fill_nan(values.parse_count(get_field("reqnodes")), values.parse_count(requested, "node"))
    nodes = fill_nan(nodes, values.parse_count(get_field("nnodes")))
    memory = values.parse_requested_memory(get_field("reqmem"), cpus, nodes)
    columns = {
        "job_id": get_field("jobid", "jobidraw"),
        "user": get_field("user", "uid"),
        "group": get_field("account", "group"),
        "executable": get_field("jobname"),
        "queue": get_field("qos"),
        "partition": get_field("partition"),
        "state": _parse_states(url, records),
        "submit": submit,
        "start": start,
        "end": fill_nan(end, np.fmax(start, submit) + _parse_wall_time(records)),
        "has_blank_start": (np.isnan(start) & ("start" in records)).astype(float),
        "elapsed": _parse_elapsed(records),
        "cpu_time": _parse_cpu_time(records),
        "allocated_cpus": _parse_allocated_cpus(records),
        "allocated_memory": mask_nonpositive(values.parse_kilobytes(allocated, MEGABYTES, "mem")),
        "requested_cpus": cpus,
        "requested_memory": fill_nan(memory, mask_nonpositive(values.parse_kilobytes(requested, MEGABYTES, "mem"))),
        # TimelimitRaw is in minutes, like a plain number for sbatch.
        "requested_time": values.parse_time_limit(get_field("timelimit", "timelimitraw")),
        "requested_gpus": values.parse_gpu_count(requested),
        "allocated_gpus": values.parse_gpu_count(allocated),
        "column_count": float(records.columns.isin(USED_COLUMNS).sum()),
    }
    return pd.DataFrame(columns, copy=False)


def _parse_steps(records: pd.DataFrame) -> pd.DataFrame:
    get_field = partial(_get_field, records)
    ids, usage = get_field("jobid", "jobidraw"), get_field("tresusageintot")
    is_enclosing = ids.str.contains(_ENCLOSING_STEP_ID).to_numpy(bool)
    # MaxRSS is per task, so a step's total memory needs the task count.
    max_rss, tasks = values.parse_kilobytes(get_field("maxrss"), BYTES), values.parse_count(get_field("ntasks"))
    tasks = np.where(np.isnan(tasks) & (is_enclosing | (_parse_allocated_cpus(records) == 1)), 1, tasks)
    start = values.parse_timestamps(get_field("start", "submit"))  # A step's Submit equals its Start.
    columns = {
        "job_id": ids,
        "is_enclosing": is_enclosing.astype(float),
        "max_rss": max_rss,
        "memory": fill_nan(values.parse_kilobytes(usage, BYTES, "mem"), max_rss * tasks),
        "cpu_time": np.fmax(_parse_cpu_time(records), values.parse_duration(usage, "cpu")),
        "start": start,
        "end": fill_nan(values.parse_timestamps(get_field("end")), start + _parse_wall_time(records)),
    }
    return pd.DataFrame(columns, copy=False)


def _parse_states(url: str, records: pd.DataFrame) -> np.ndarray:
    """Return the state codes as floats. A label that matches no state, or several, is an error."""
    codes, labels = pd.factorize(records["state"].fillna(""))
    states = []
    for code, label in enumerate(labels):
        if len(matches := values.match_states(label.strip())) != 1:
            problem = f"is truncated, and may be {' or '.join(matches)}" if matches else "is unknown"
            raise InputError(
                f"{url}, line {records[LINE_NUMBER][codes == code].iloc[0]}: the state {label!r} {problem}. "
                "Write the full name of a state, such as COMPLETED, FAILED or RUNNING, or remove such lines."
            )
        states.append(values.STATES.index(matches[0]))
    return np.array(states, dtype=float)[codes]


def _parse_elapsed(records: pd.DataFrame) -> np.ndarray:
    has_elapsed = "elapsed" in records
    return values.parse_duration(records["elapsed"]) if has_elapsed else values.parse_count(records["elapsedraw"])


def _parse_wall_time(records: pd.DataFrame) -> np.ndarray:
    """Return the seconds from start to end. Elapsed excludes the time spent suspended."""
    return _parse_elapsed(records) + np.nan_to_num(values.parse_duration(_get_field(records, "suspended")))


def _parse_cpu_time(records: pd.DataFrame) -> np.ndarray:
    """Return TotalCPU, or else UserCPU plus SystemCPU. Slurm writes 0 if it measured nothing."""
    total = mask_nonpositive(values.parse_duration(_get_field(records, "totalcpu")))
    user, system = (values.parse_duration(_get_field(records, name)) for name in ("usercpu", "systemcpu"))
    return fill_nan(total, mask_nonpositive(user + system))


def _parse_allocated_cpus(records: pd.DataFrame) -> np.ndarray:
    cpus = values.parse_count(_get_field(records, "alloccpus", "ncpus"))
    return fill_nan(cpus, values.parse_count(_get_field(records, "alloctres"), "cpu"))


def assemble_jobs(records: pd.DataFrame) -> pd.DataFrame:
    """Return one row per record: a job, or a `SKIPPED` reason.

    `records` is in file order with a range index, and includes every record of each `JOB_KEY` in it.
    """
    is_record = records[SKIPPED].isna()
    attempts = records[is_record & ~records["is_step"]].reset_index(names="row")
    steps = records.loc[is_record & records["is_step"], [JOB_KEY, *_STEP_COLUMNS]].reset_index(names="row")
    # A step belongs to the nearest preceding attempt with its id.
    parents = attempts[["row", JOB_KEY]].assign(parent=attempts.index)
    parent = pd.merge_asof(steps[["row", JOB_KEY]], parents, on="row", by=JOB_KEY)["parent"].fillna(-1).to_numpy(int)
    job = _find_first_attempts(attempts)
    is_job, is_revoked = job == attempts.index, has_state(attempts["state"], "REVOKED")
    usage = _aggregate_steps(steps[_STEP_COLUMNS], np.append(job, -1)[parent]).reindex(np.flatnonzero(is_job))
    jobs = _compute_job_fields(_merge_resized_attempts(attempts, job)[is_job], usage)

    skipped_rows = {
        "a step whose job line is missing": steps["row"][parent < 0],
        "a step, whose usage is added to its job": steps["row"][parent >= 0],
        "a federation's copy of a job that another cluster started": attempts["row"][is_revoked],
        "an earlier attempt or copy of a job": attempts["row"][(job < 0) & ~is_revoked],
        "a later record of a resized job, added to its first": attempts["row"][(job >= 0) & ~is_job],
    }
    skipped = records[SKIPPED]
    for reason, rows in skipped_rows.items():
        skipped = skipped.mask(records.index.isin(rows), reason)
    return jobs.set_axis(attempts["row"][is_job]).reindex(records.index).assign(**{SKIPPED: skipped})


def _find_first_attempts(attempts: pd.DataFrame) -> np.ndarray:
    """Return, for each attempt, the index of its job's first record, or -1 if it is superseded or revoked."""
    first = np.where(has_state(attempts["state"], "REVOKED"), -1, np.arange(len(attempts)))
    repeated = attempts.loc[first >= 0, [JOB_KEY, "user", "state", "submit", "start", "end", "elapsed", "column_count"]]
    repeated = repeated[repeated[JOB_KEY].duplicated(keep=False)]
    first[repeated.index] = -1
    is_resizing = has_state(repeated["state"], "RESIZING")
    repeated = repeated.assign(
        user=repeated["user"].fillna(repeated.groupby([JOB_KEY, "submit"])["user"].transform("first")).fillna(""),
        progress=is_resizing + 2 * has_state(repeated["state"], *values.FINISHED_STATES),
        resize_time=repeated["end"].where(is_resizing),
    )
    # Of two exports of one record, the more advanced is the newer.
    sort_keys = [JOB_KEY, "user", "submit", "progress", "start", "elapsed", "column_count"]
    repeated = repeated.sort_values(sort_keys, na_position="first")
    repeated = repeated.drop_duplicates([JOB_KEY, "user", "submit", "resize_time"], keep="last")
    has_next = repeated.duplicated([JOB_KEY, "user"], keep="last").to_numpy()
    is_continued = has_next & has_state(repeated["state"], "RESIZING")
    # Ids are recycled, so a later record supersedes an earlier one only if that is not in a terminal state.
    is_superseded = has_next & ~has_state(repeated["state"], *values.TERMINAL_STATES)
    is_first = ~np.roll(is_continued, 1)
    first[repeated.index] = np.where(is_superseded[~is_continued], -1, repeated.index[is_first])[is_first.cumsum() - 1]
    return first


def _merge_resized_attempts(attempts: pd.DataFrame, job: np.ndarray) -> pd.DataFrame:
    """Give the first record of each resized job the summed times of all, and the state and end of the last."""
    is_resized = np.isin(job, job[(job >= 0) & (job != np.arange(len(job)))])
    resized = attempts.assign(job=job, is_last=~has_state(attempts["state"], "RESIZING"))[is_resized]
    by_job = resized.sort_values("is_last", kind="stable").groupby("job")
    attempts = attempts.copy()
    attempts.update(by_job.agg({"state": "last", "end": "max"}).join(by_job[["elapsed", "cpu_time"]].sum(min_count=1)))
    return attempts


def _aggregate_steps(steps: pd.DataFrame, job: np.ndarray) -> pd.DataFrame:
    """Return `max_rss`, `memory` and `cpu_time` by `job`, which labels each step. NaN means undetermined."""
    steps = steps.assign(job=job, lacks_total=steps["memory"].isna() & (steps["max_rss"] > 0))[job >= 0]
    # A step that spans a resize may be listed under both records of its job.
    steps = steps.groupby(["job", "job_id"], as_index=False, sort=False).max()
    by_job = steps.groupby("job")
    maxima = by_job[["max_rss", "memory", "lacks_total"]].max()
    measured = steps[steps["memory"] > 0]
    peaks = _compute_peak_memory(measured[measured["job"].duplicated(keep=False)]).reindex(maxima.index)
    memory = np.where(maxima["lacks_total"], np.nan, np.fmax(maxima["memory"], peaks))
    return maxima[["max_rss"]].assign(memory=memory, cpu_time=by_job["cpu_time"].sum(min_count=1))


def _compute_peak_memory(steps: pd.DataFrame) -> pd.Series:
    """Return, by job, the maximum total memory of concurrent steps. A step without times overlaps all others."""
    job, memory, start, end = (steps[name].to_numpy() for name in ("job", "memory", "start", "end"))
    start, end = np.nan_to_num(start, nan=-np.inf), np.nan_to_num(np.maximum(start, end), nan=np.inf)
    # Event order within one second: steps end, enclosing steps start, zero-length steps run one by one, others start.
    is_instant = start == end
    priority = np.where(is_instant, 2 + np.arange(len(job)), np.where(steps["is_enclosing"], 1, 2 + len(job)))
    event_jobs = np.tile(job, 2)
    order = np.lexsort((np.append(priority, priority * is_instant), np.append(start, end), event_jobs))
    memory_in_use = pd.Series(np.append(memory, -memory)[order]).groupby(event_jobs[order]).cumsum()
    return memory_in_use.groupby(event_jobs[order]).max()


def _compute_job_fields(attempts: pd.DataFrame, usage: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `read_sacct` from each job's attempt and the `usage` of its steps."""
    state = attempts["state"].to_numpy(int)
    submit, start, elapsed = (attempts[name].to_numpy() for name in ("submit", "start", "elapsed"))
    has_finished = has_state(state, *values.FINISHED_STATES)
    # Older versions write the cancellation time as the start of a job that never ran.
    may_be_unstarted = has_state(state, *values.WAITING_STATES, "CANCELLED", "DEADLINE", "BOOT_FAIL")
    has_started = (elapsed > 0) | ~(may_be_unstarted | attempts["has_blank_start"].to_numpy(bool))
    has_run = has_started & has_finished

    run_time = np.where(has_run, elapsed, np.nan)
    allocated_cpus = np.where(has_started, attempts["allocated_cpus"], np.nan)
    # TotalCPU can miss time that the steps sampled, as when one is killed. A small difference is only rounding.
    is_total_complete = attempts["cpu_time"] * 1.01 + 2 >= usage["cpu_time"].fillna(0)
    cpu_time = np.where(has_run, np.where(is_total_complete, attempts["cpu_time"], usage["cpu_time"]), np.nan)
    # Slurm writes 0 for a job that ended before its memory was first sampled.
    used_memory = np.where(has_run & (usage["memory"] > 0), usage["memory"], np.nan)
    derived = {
        "submit_time": submit,
        "wait_time": np.where(has_started, start - submit, np.nan),
        "run_time": run_time,
        "allocated_cpus": allocated_cpus,
        "cpu_time_per_cpu": cpu_time / mask_nonpositive(allocated_cpus),
        "used_memory_per_cpu": used_memory / mask_nonpositive(allocated_cpus),
        "requested_memory_per_cpu": attempts["requested_memory"] / mask_nonpositive(attempts["requested_cpus"]),
        "status": values.to_swf_statuses(state),
        "used_memory": used_memory,
        "used_cpus": cpu_time / mask_nonpositive(run_time),
        "allocated_gpus": np.where(has_started, attempts["allocated_gpus"], np.nan),
    }
    return pd.DataFrame({name: derived.get(name, attempts.get(name, np.nan)) for name in JOB_FIELDS}).assign(
        max_rss_kb=np.where(has_run, usage["max_rss"], np.nan),
        total_cpu_s=cpu_time,
        finished=pd.array(has_finished, dtype="boolean"),
        state=values.to_state_names(state),
        allocated_memory=np.where(has_started, attempts["allocated_memory"], np.nan),
        end_time=np.maximum(attempts["end"], np.fmax(start, submit) + run_time),
    )
