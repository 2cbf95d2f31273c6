"""A simulated job table, and the scan of an SWF file."""

import io

import numpy as np
import pandas as pd

from confssl.config.dataset import DatasetConfig
from confssl.core.protocols import BLOCKSIZE
from confssl.data.jobs.fields import SWF_FIELDS
from confssl.data.jobs.swf import SwfReader
from confssl.data.simulated_jobs import simulate_jobs

EPOCH = 1_709_251_200  # 1 March 2024


def scan_swf(path, blocksize=BLOCKSIZE, cache=None):
    return SwfReader(blocksize, cache=cache).scan(str(path), DatasetConfig(path=""))


def simulate_log(count):
    """Return a table with dates, a limit in minutes, state labels, and columns that are unknown at submission."""
    jobs = pd.DataFrame(np.loadtxt(io.StringIO(simulate_jobs(count)), comments=";"), columns=SWF_FIELDS)
    jobs = jobs[(jobs["run_time"] > 0) & (jobs["wait_time"] >= 0) & (jobs["requested_time"] > 0)].reset_index(drop=True)
    submit = pd.to_datetime(EPOCH + jobs["submit_time"], unit="s")
    start = submit + pd.to_timedelta(jobs["wait_time"], unit="s")
    gpus = (jobs["executable"] % 3).astype(int)
    log = {
        "JobID": jobs["job_id"].astype(int),
        "Owner": "u" + jobs["user"].astype(int).astype(str),
        "SubmittedAt": submit,
        "StartedAt": start,
        "FinishedAt": start + pd.to_timedelta(jobs["run_time"], unit="s"),
        "Walltime": np.ceil(jobs["requested_time"] / 60).astype(int),
        "cores_requested": jobs["requested_cpus"].astype(int),
        "gpus_requested": gpus,
        "gpus_allocated": np.where((gpus > 0) & (jobs["user"] % 2 == 0), 4, gpus),
        "nodes_requested": np.ceil(jobs["requested_cpus"] / 12).astype(int),
        "Status": np.where(jobs.index % 40 == 7, "Timed out", "Done"),
        "energy_kwh": (jobs["run_time"] * jobs["requested_cpus"] / 3.6e5).round(4),
        "node_hours": (jobs["run_time"] / 3600).round(4),
    }
    return pd.DataFrame(log)


FIELDS = {
    "job_id": "JobID",
    "user": "Owner",
    "submit_time": "SubmittedAt",
    "start_time": "StartedAt",
    "end_time": "FinishedAt",
    "requested_time": {"column": "Walltime", "unit": "minutes"},
    "requested_cpus": "cores_requested",
    "requested_gpus": "gpus_requested",
    "allocated_gpus": "gpus_allocated",
    "state": "Status",
    "known_at_submission": ["nodes_requested"],
}
