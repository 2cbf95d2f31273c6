"""Every use of undocumented behaviour of Dask or the standard library. Each has a test in test_compat.py."""

import multiprocessing
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

lazy from distributed import Client, Scheduler, Status, Worker, performance_report


@contextmanager
def skip_main_import() -> Iterator[None]:
    """Keep new processes from importing the caller's script, which would start another run unless it has a guard.

    multiprocessing skips that import if the spec of the main module is named ``__main__``.
    """
    main = sys.modules["__main__"]
    original_spec = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = original_spec


class ProcessSettings(NamedTuple):
    """The settings of a worker that Dask reads from its configuration only at start-up."""

    is_daemon: bool
    pause_fraction: Any
    """The share of the memory limit at which the worker pauses, or False."""


def swap_process_settings(worker: Worker, settings: ProcessSettings) -> ProcessSettings:
    """Apply `settings` to the running worker in this process, and return the previous ones."""
    process, memory_manager = multiprocessing.current_process(), worker.memory_manager
    previous = ProcessSettings(process.daemon, memory_manager.memory_pause_fraction)
    process.daemon, memory_manager.memory_pause_fraction = settings
    if not settings.pause_fraction and worker.status == Status.paused:
        worker.status = Status.running
    return previous


class PerformanceRecorder:
    """Records Dask's performance report from now on. `performance_report` itself would embed the caller's source."""

    def __init__(self, client: Client) -> None:
        # Without "inline", the page loads its scripts from the internet.
        self._client, self._report = client, performance_report(mode="inline")
        with client.as_current():
            self._report.__enter__()

    def render(self) -> bytes:
        """Return the report as a page that works offline."""
        with self._client.as_current(), TemporaryDirectory() as directory:
            self._report.filename = str(path := Path(directory, "report.html"))
            self._client.sync(self._report.__aexit__, None, None, None, code="confssl run")
            return re.sub(rb"https://docs\.dask\.org/[\w/]*favicon\.ico", b"data:,", path.read_bytes())


def get_dashboard_prefix(scheduler: Scheduler) -> str | None:
    """Return the URL prefix of the scheduler's Bokeh dashboard, or None if it has no dashboard."""
    applications = scheduler.http_application.applications
    return next((application.prefix for application in applications if hasattr(application, "app_paths")), None)


@cache
def encode_depth(depth: int) -> str:
    """Return a key prefix that sorts deeper tasks first, in characters that Dask strips from the progress bars.

    The dashboard's Groups page raises KeyError unless each group's name sorts before those of its dependencies.
    """
    return "".join("_)("[depth // 3**exponent % 3] for exponent in reversed(range(7)))
