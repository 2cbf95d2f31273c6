"""The whole demo as a command, on a cluster of two workers."""

import subprocess
import sys
import time
from contextlib import suppress
from tempfile import TemporaryDirectory

import psutil

ResourceUsage = tuple[float, int, int]
"""Seconds, and the peak memory of a command's own process and of all its processes together."""


def measure_command(command: list[str]) -> ResourceUsage:
    start, client_peak, total_peak = time.perf_counter(), 0, 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            sizes = [child.memory_info().rss for child in (process, *process.children(recursive=True))]
            client_peak, total_peak = max(client_peak, sizes[0]), max(total_peak, sum(sizes))
        time.sleep(min(0.2, (time.perf_counter() - start) / 50))
    if process.returncode:
        raise RuntimeError(f"{command} ended with status {process.returncode}")
    return time.perf_counter() - start, client_peak, total_peak


class Demo:
    """asv's own peakmem would miss the workers, so one run is measured from outside."""

    timeout = 600
    unit = "bytes"

    def track_peak_memory(self) -> int:
        command = [sys.executable, "-m", "confssl", "run", "demo", "--workers", "2", "--dashboard", "0"]
        with TemporaryDirectory() as out:
            return measure_command([*command, "--repeats", "1", "--out", out])[2]
