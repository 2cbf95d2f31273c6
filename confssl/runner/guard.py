"""The worker's side of fault isolation: code checks, timeouts, errors as text, and crash records."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any

from distributed import Client, get_worker
from distributed.utils import sync

from confssl.config.user_code import ModuleSnapshot, get_code_versions, hash_package
from confssl.core.cells import Outcome
from confssl.core.errors import InputError, InsufficientDataError
from confssl.core.steps import Step
from confssl.core.threads import limit_threads, start_daemon_thread

MAX_CRASHES = 2
"""One crash may be chance, or be caused by memory that another task leaked."""
_METADATA_PREFIX = "confssl-crashes-"
_MONITOR_LOCK = Lock()
_TIMED_OUT_CALLS: list[Future[Any]] = []


class StepError(Exception):
    """A step's error as text, because the original exception may not survive pickling."""


class StepTimeoutError(Exception):
    """The arguments are the message, and the address of the worker on which the step is still running."""


class WorkerCrashError(Exception):
    """The argument is the index of the task that has killed too many workers."""


@dataclass(frozen=True)
class Guard:
    """The conditions under which every task of a run is executed."""

    timeout: float | None = None
    snapshot_token: str = ""
    """Identifies the run's snapshot of the user's modules."""
    packages: Mapping[str, str] = field(default_factory=dict)
    """The client's digests of the installed packages that the user's modules import."""
    preload: Sequence[str] = ()
    """Modules that are imported before a task, outside its timing and its timeout."""
    versions: Mapping[str, str] = field(default_factory=get_code_versions)

    def run(self, work: Callable[..., Any], *inputs: Any) -> Any:
        """Call `work` within the timeout, if this worker has the client's code. A late worker has no other check."""
        if (versions := get_code_versions()) != self.versions:
            raise StepError(f"worker {get_worker().address} joined with other versions than the client's: {versions}")
        for package, digest in self.packages.items():
            if _hash_package_once(package, self.snapshot_token) != digest:
                raise StepError(f"worker {get_worker().address} joined with other code of {package} than the client's")
        if any(snapshot.token == self.snapshot_token and snapshot.is_shadowed() for snapshot in ModuleSnapshot.active):
            raise StepError("another run on this cluster has different code under the name of one of your modules")
        for module in self.preload:
            import_module(module)
        return run_with_timeout(self.timeout, work, inputs)


def get_callable(step: Step) -> Callable[..., Any]:
    """Return the function that a worker calls for `step`."""
    seeds = [cell.seed if cell.declared else None for cell in step.cells]
    return partial(compute_outcomes, step.work, seeds) if seeds else step.work


def compute_outcomes(work: Callable[..., Any], seeds: Sequence[int | None], *inputs: Any) -> list[Outcome]:
    """Call `work`, which must return one outcome per seed. Predictions are sampled, or dropped if the seed is None."""
    outcomes = work(*inputs)
    is_valid = isinstance(outcomes, Sequence) and len(outcomes) == len(seeds)
    if not (is_valid and all(isinstance(outcome, Outcome) for outcome in outcomes)):
        raise TypeError(f"a step with {len(seeds)} cells must return a list of {len(seeds)} Outcomes")
    return [
        replace(
            outcome, predictions=outcome.predictions.sampled(seed) if outcome.predictions and seed is not None else None
        )
        for outcome, seed in zip(outcomes, seeds, strict=True)
    ]


def run_with_timeout(timeout: float | None, work: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Call `work` with one numerical thread. Raise StepTimeoutError after `timeout`, and StepError for its errors."""
    if timeout is None:
        return _call_and_convert_errors(work, inputs)
    # A thread cannot be stopped, so it is abandoned here and the client restarts the worker.
    future = start_daemon_thread(partial(_call_and_convert_errors, work, inputs))
    if not wait([future], timeout).done:
        _TIMED_OUT_CALLS.append(future)
        raise StepTimeoutError(f"still running after the timeout of {timeout:g} s", get_worker().address)
    return future.result()


def run_monitored(token: str, task_index: int, call: Callable[..., Any], *inputs: Any) -> Any:
    """Run a task alone on this worker, and record its start and end on the scheduler.

    Dask blames every task that a dead worker held. The task that started and never ended is the one that killed it.
    """
    worker, keys = get_worker(), [_METADATA_PREFIX + token, str(task_index)]

    def record_state(is_running: bool) -> None:
        sync(worker.loop, worker.scheduler.set_metadata, keys=[*keys, worker.id], value=is_running)

    with _MONITOR_LOCK:
        if sum(sync(worker.loop, worker.scheduler.get_metadata, keys=keys, default={}).values()) >= MAX_CRASHES:
            raise WorkerCrashError(task_index)
        # A worker with a timed-out step is about to be restarted, which is not this task's fault.
        record_state(all(future.done() for future in _TIMED_OUT_CALLS))
        try:
            return call(*inputs)
        finally:
            record_state(False)


def count_crashes(client: Client, token: str) -> dict[int, int]:
    """Return the number of workers that died while each monitored task ran, by task index."""
    records = client.get_metadata(_METADATA_PREFIX + token, {})
    return {int(index): sum(is_running.values()) for index, is_running in records.items()}


@lru_cache
def _hash_package_once(package: str, _snapshot_token: str) -> str:
    return hash_package(package)


def _call_and_convert_errors(work: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    try:
        with limit_threads():
            return work(*inputs)
    except InsufficientDataError as error:
        raise StepError(str(error)) from None
    except InputError:
        raise
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        raise StepError(f"{type(error).__name__}: {error} ({Path(frame.filename).name}, line {frame.lineno})") from None
