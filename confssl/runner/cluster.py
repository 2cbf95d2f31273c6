"""Starts a local cluster, or connects to a scheduler."""

import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit
lazy from multiprocessing import forkserver, resource_tracker

lazy import dask
lazy from dask.system import CPU_COUNT
lazy from dask.utils import parse_bytes
lazy from distributed import Client, LocalCluster
lazy from distributed.system import MEMORY_LIMIT

from confssl.core.errors import InputError
from confssl.runner.compat import skip_main_import

START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_LOOPBACK = "127.0.0.1"
_WORKER_ENVIRONMENT = {
    # With Dask's threshold of 64 kB, glibc returns every freed array to the system, and fits take twice as long.
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
}
_LOCAL_CONFIG = {
    "distributed.worker.multiprocessing-method": START_METHOD,
    **{f"distributed.nanny.pre-spawn-environ.{name}": value for name, value in _WORKER_ENVIRONMENT.items()},
    # After a second crash a task is a suspect, and runs again under monitoring.
    "distributed.scheduler.allowed-failures": 1,
    # `WorkerSettings` applies these two to other clusters.
    "distributed.worker.daemon": False,
    "distributed.worker.memory.pause": False,
    # By default, an idle worker waits up to a second for tasks from another.
    "distributed.scheduler.work-stealing-interval": "100ms",
    # Dask's defaults suit tasks of milliseconds, and would take time from the fits.
    "distributed.worker.profile.interval": "50ms",
    "distributed.admin.tick.interval": "250ms",
}


@dataclass(frozen=True)
class ClusterOptions:
    """The cluster to use. Without `scheduler`, a local one is started, with one single-threaded worker per core."""

    workers: int | None = None
    memory_limit: str | None = None
    """Per worker, such as "4GB". By default the machine's memory is divided evenly."""
    dashboard: str | None = None
    """The address at which the dashboard listens; "127.0.0.1:8787" by default."""
    scheduler: str | None = None


def start_fork_server(modules: Iterable[str]) -> None:
    """Start the process from which local workers are forked. It imports `modules` while the client continues."""
    if START_METHOD != "forkserver":
        return
    multiprocessing.set_forkserver_preload(["confssl.runner.gc_settings", "distributed", *modules])
    resource_tracker.ensure_running()
    # Ctrl-C reaches the whole process group. Workers inherit this mask, and leave the shutdown to the client.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with _restore_environment(_WORKER_ENVIRONMENT):
            os.environ.update(_WORKER_ENVIRONMENT)
            forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def open_client(options: ClusterOptions) -> Iterator[Client]:
    """Yield a client of `options.scheduler`, or of a local cluster that is closed on exit."""
    with ExitStack() as stack:
        # Faults become result rows and messages, which Dask's own logs would bury.
        for logger in map(logging.getLogger, ("distributed", "distributed.client", "tornado", "bokeh")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if options.scheduler:
            try:
                client = Client(options.scheduler)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                hint = "Check that `dask scheduler` runs there."
                raise InputError(f"--scheduler {options.scheduler}: {error}. {hint}") from error
        else:
            stack.enter_context(dask.config.set(_LOCAL_CONFIG))
            stack.enter_context(skip_main_import())
            # Nannies set these variables in the caller's process, where they would slow down later subprocesses.
            names = [*dask.config.get("distributed.nanny.pre-spawn-environ"), "PYTHONHASHSEED"]
            stack.enter_context(_restore_environment(names))
            client = Client(stack.enter_context(_start_local_cluster(options)))
        yield stack.enter_context(client)


def get_dashboard_link(client: Client, options: ClusterOptions) -> str:
    """Return the dashboard's link. Dask's own names the scheduler's host even if --dashboard gives another."""
    host = _parse_dashboard_address(options).rpartition(":")[0]
    return client.dashboard_link if host == "0.0.0.0" else client.dashboard_link.replace(_LOOPBACK, host, 1)


def get_cluster_size(client: Client) -> dict[str, int]:
    """Return the numbers of workers and threads."""
    threads = client.nthreads()
    return {"workers": len(threads), "threads": sum(threads.values())}


def _parse_dashboard_address(options: ClusterOptions) -> str:
    text = options.dashboard or ""
    try:
        address = urlsplit(f"//:{text}" if text.isdigit() else f"//{text.rpartition('//')[2]}")
        return f"{address.hostname or _LOOPBACK}:{8787 if address.port is None else address.port}"
    except ValueError as error:
        raise InputError(f"--dashboard: {text!r} is not a port, or an address such as 127.0.0.1:8787.") from error


def _start_local_cluster(options: ClusterOptions) -> LocalCluster:
    worker_count = options.workers or CPU_COUNT
    try:
        memory_limit = parse_bytes(options.memory_limit) if options.memory_limit else MEMORY_LIMIT // worker_count
    except ValueError as error:
        raise InputError(f"--memory-limit: {options.memory_limit!r} is not a size such as 4GB.") from error
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Port \d+ is already in use")
        try:
            return LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                memory_limit=memory_limit,
                host=_LOOPBACK,
                dashboard_address=_parse_dashboard_address(options),
                silence_logs=logging.CRITICAL,
            )
        except RuntimeError as error:
            hint = "Check --dashboard and --memory-limit."
            raise InputError(f"the cluster did not start: {error.__cause__ or error}. {hint}") from error


@contextmanager
def _restore_environment(names: Iterable[str]) -> Iterator[None]:
    original = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in original.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
