"""Simulated inputs, and the settings that the benchmarks share."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from confssl.config.built_in import load_built_in_datasets
from confssl.data.simulated_gateway import simulate_gateway
from confssl.data.sources import locate_data

BITBRAINS_HEADER = [
    *("Timestamp [ms]", "CPU cores", "CPU capacity provisioned [MHZ]", "CPU usage [MHZ]", "CPU usage [%]"),
    *("Memory capacity provisioned [KB]", "Memory usage [KB]"),
    *("Disk read throughput [KB/s]", "Disk write throughput [KB/s]"),
    *("Network received throughput [KB/s]", "Network transmitted throughput [KB/s]"),
]
SUPERCLOUD_HEADER = ["EpochTime", "CPUFrequency", "CPUTime", "CPUUtilization", "RSS", "VMSize", "ReadMB", "WriteMB"]


class TimedBenchmark:
    """Takes 16 samples per commit, in four rounds so that background load affects both commits.

    asv requires p < 0.002 by Mann-Whitney, which 6 samples cannot reach, and 16 reach despite outliers.
    A range for `repeat` would let it stop early.
    """

    number = 1
    repeat = 4
    rounds = 4
    warmup_time = 1e-6  # One call, which pays for lazy imports.
    timeout = 300


def find_dataset(name: str) -> str:
    """Return the path at which `confssl fetch` saved a built-in data set."""
    directory = os.environ.get("CONFSSL_DATA")
    if not directory or not (url := locate_data(load_built_in_datasets()[name], directory)):
        raise NotImplementedError(f"{name} is not under CONFSSL_DATA")  # asv's way to skip
    return url


def simulate_gateway_split(labelled: int) -> tuple[tuple[pd.DataFrame, pd.Series], tuple[pd.DataFrame, pd.Series]]:
    X = simulate_gateway(labelled + 2000)
    y = X.pop("p")
    return (X[:labelled], y[:labelled]), (X[labelled:], y[labelled:])


def write_series(directory: Path, rows: int) -> None:
    """Write files of 2,000 random samples each, in the layouts of BitBrains and Supercloud."""
    rng = np.random.default_rng(0)
    (directory / "2013-7").mkdir()
    vm = pd.DataFrame(rng.gamma(2, 50, (2000, 11)), columns=BITBRAINS_HEADER).to_csv(sep=";", index=False)
    job = pd.DataFrame(rng.gamma(2, 50, (2000, 8)), columns=SUPERCLOUD_HEADER).assign(Step="batch").to_csv(index=False)
    for index in range(rows // 2000):
        (directory / "2013-7" / f"{index}.csv").write_text(vm.replace(";", ";\t"))
        (directory / f"{index}-timeseries.csv").write_text(job)


def write_sacct(path: Path, rows: int) -> None:
    header = "JobID|User|JobName|Submit|Start|Elapsed|Timelimit|ReqCPUS|AllocCPUS|ReqMem|MaxRSS|TotalCPU|State"
    timestamps = pd.date_range("2024-01-01", periods=rows // 2, freq="37s").strftime("%Y-%m-%dT%H:%M:%S")
    jobs = (
        f"{n}|u{n % 50}|run|{at}|{at}|00:{n % 60:02}:00|02:00:00|4|4|8G||01:00:00|COMPLETED\n"
        f"{n}.batch||batch|{at}|{at}|00:{n % 60:02}:00||4|4||{n}K|01:00:00|COMPLETED"
        for n, at in enumerate(timestamps)
    )
    path.write_text("\n".join([header, *jobs]))
