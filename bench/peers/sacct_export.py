"""Writes a simulated sacct export of any size, with the columns that the manual asks for."""

import io
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from confssl.data.jobs.fields import SWF_FIELDS
from confssl.data.simulated_jobs import simulate_jobs

_COLUMNS = (
    *("JobID", "User", "Account", "Partition", "QOS", "Submit", "Start", "End", "Elapsed", "Timelimit", "State"),
    *("ReqNodes", "ReqCPUS", "AllocCPUS", "NTasks", "ReqMem", "AllocTRES", "MaxRSS", "TRESUsageInTot", "TotalCPU"),
    *("UserCPU", "SystemCPU", "JobName"),
)
_DEPARTMENTS, _DEPARTMENT_JOBS = 4, 15_000
_START_TIME, _NODE_CPUS = 1_420_070_400, 12


def write_export(path: str | Path, lines: int, seed: int = 0) -> None:
    """Write exactly `lines` lines, including the header, for about 480 users.

    Each job has a batch and an extern step, and one that spans nodes has an srun step too.
    Some jobs are tasks of an array, and a few were requeued.
    """
    with Path(path).open("w") as file:
        file.write("|".join(_COLUMNS) + "\n")
        remaining, jobs_before, now = lines - 1, 0, _START_TIME
        for period in count():
            if remaining <= 0:
                return
            jobs = _simulate_period(np.random.default_rng([seed, period]), min(_DEPARTMENT_JOBS, remaining // 10 + 1))
            jobs["submit_time"] += now
            jobs["job_id"] = jobs_before + 1 + np.arange(len(jobs))
            text = _format_lines(jobs)[:remaining].to_pylist()
            file.write("\n".join(text) + "\n")
            remaining, jobs_before, now = (
                remaining - len(text),
                jobs_before + len(jobs),
                jobs["submit_time"].quantile(0.99) // 1,
            )


def _simulate_period(rng: np.random.Generator, size: int) -> pd.DataFrame:
    """Simulate one period. Each department is a separate simulation with different users."""
    departments = []
    for number in range(_DEPARTMENTS):
        text = io.StringIO(simulate_jobs(size, int(rng.integers(2**31))))
        jobs = pd.read_csv(text, sep=" ", skiprows=1, names=SWF_FIELDS)
        jobs[["user", "group", "executable"]] += 1000 * number
        departments.append(jobs)
    jobs = pd.concat(departments).sort_values("submit_time", kind="stable", ignore_index=True)
    return jobs.assign(requeued=rng.random(len(jobs)) < 0.005)


def _format_lines(jobs: pd.DataFrame) -> pa.Array:
    submit, run, cpus = (jobs[name].to_numpy(np.int64) for name in ("submit_time", "run_time", "allocated_cpus"))
    start, nodes = submit + jobs["wait_time"].to_numpy(), -(-cpus // _NODE_CPUS)
    number, application = jobs["job_id"].to_numpy(), jobs["executable"].to_numpy()
    arrays = pd.Series(number).groupby(application).transform("first").to_numpy()
    ids = pc.if_else(application % 5 == 0, _join_strings(arrays, "_", number - arrays), _join_strings(number))
    requested_memory = _join_strings(jobs["requested_memory_per_cpu"] * jobs["requested_cpus"] // 1024, "M")
    used_memory, cpu_time = jobs["used_memory_per_cpu"].to_numpy(), jobs["cpu_time_per_cpu"].to_numpy() * cpus
    state = np.select([jobs["status"] == 1, run >= jobs["requested_time"]], ["COMPLETED", "TIMEOUT"], "FAILED")
    shared = {
        **{
            "Account": _join_strings("project", jobs["group"]),
            "Start": _format_timestamps(start),
            "End": _format_timestamps(start + run),
        },
        **{"Elapsed": _format_durations(run), "State": pa.array(state), "ReqNodes": nodes, "AllocCPUS": cpus},
        **{
            "ReqCPUS": jobs["requested_cpus"],
            "AllocTRES": _join_strings("cpu=", cpus, ",mem=", requested_memory, ",node=", nodes),
        },
    }

    def format_cpu_times(seconds: np.ndarray) -> dict[str, pa.Array]:
        parts = {"TotalCPU": seconds, "UserCPU": seconds - seconds // 20, "SystemCPU": seconds // 20}
        return {name: _format_durations(part) for name, part in parts.items()}

    def build_step(
        name: str, tasks: np.ndarray | str, rss: np.ndarray, memory: np.ndarray, seconds: np.ndarray
    ) -> dict:
        times = format_cpu_times(seconds)
        usage = _join_strings(
            "cpu=", times["TotalCPU"], ",energy=0,fs/disk=", 37 * memory, ",mem=", memory, "K,pages=0"
        )
        step_fields = {
            "JobID": _join_strings(ids, ".", name),
            "Submit": shared["Start"],
            "JobName": name,
            "NTasks": tasks,
        }
        return shared | times | step_fields | {"MaxRSS": _join_strings(rss, "K"), "TRESUsageInTot": usage}

    job = {
        **shared,
        **format_cpu_times(cpu_time),
        **{
            "JobID": ids,
            "User": _join_strings("user", jobs["user"]),
            "Partition": "compute",
            "ReqMem": requested_memory,
        },
        **{
            "QOS": pc.if_else(pa.array(jobs["queue"] == 1), "short", "long"),
            "JobName": _join_strings("app", application),
        },
        **{"Submit": _format_timestamps(submit), "Timelimit": _format_durations(jobs["requested_time"].to_numpy())},
    }
    requeued_times = dict.fromkeys(("Submit", "Start"), _format_timestamps(submit - 60)) | {
        "End": job["Submit"],
        "Elapsed": "00:01:00",
    }
    all_rows, is_multi_node = np.ones(len(jobs), dtype=bool), nodes > 1
    batch_memory = np.where(is_multi_node, 5000, used_memory * cpus)
    kinds = [
        (job | requeued_times | {"State": "REQUEUED"}, jobs["requeued"].to_numpy()),
        (job, all_rows),
        (build_step("batch", "1", batch_memory, batch_memory, cpu_time * ~is_multi_node), all_rows),
        (build_step("extern", nodes, 100 * all_rows, 100 * nodes, 0 * cpu_time), all_rows),
        (build_step("0", cpus, used_memory, used_memory * cpus, cpu_time), is_multi_node),
    ]
    lines = [
        _join_strings(*(fields.get(name, "") for name in _COLUMNS), separator="|").filter(rows)
        for fields, rows in kinds
    ]
    order = np.argsort(np.concatenate([np.flatnonzero(rows) for _, rows in kinds]), kind="stable")
    return pa.concat_arrays(lines).take(order)


def _join_strings(*parts: object, separator: str = "") -> pa.Array:
    texts = (part if isinstance(part, str) else pa.array(part).cast(pa.string()) for part in parts)
    return pc.binary_join_element_wise(*texts, separator)


def _format_timestamps(seconds: np.ndarray) -> pa.Array:
    return pc.replace_substring(pa.array(seconds, pa.timestamp("s")).cast(pa.string()), " ", "T")


def _format_durations(seconds: np.ndarray) -> pa.Array:
    days, rest = divmod(seconds, 86400)
    clock = pa.array(rest.astype(np.int32), pa.time32("s")).cast(pa.string())
    return pc.if_else(days > 0, _join_strings(days, "-", clock), clock)
