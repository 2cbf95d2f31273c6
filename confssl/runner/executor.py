"""Submits steps to a cluster, and converts every result and every fault into outcomes."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import batched
from math import ceil, inf
from time import monotonic, sleep
from typing import Any, Self
from urllib.parse import quote
from uuid import uuid4

import dask
from dask.core import get, get_dependencies, toposort
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from dask.typing import Key
from dask.utils import key_split
from distributed import Client, Future, KilledWorker, as_completed

from confssl.core.cells import Outcome, Status
from confssl.core.errors import InputError, RunError
from confssl.core.steps import Step, sort_topologically
from confssl.data.task_graph import build_graph
from confssl.runner.batching import Batch, RepeatQueue, create_queues, get_queue_key
from confssl.runner.compat import encode_depth
from confssl.runner.guard import (
    MAX_CRASHES,
    Guard,
    StepError,
    StepTimeoutError,
    WorkerCrashError,
    count_crashes,
    get_callable,
    run_monitored,
)

type OutcomeCallback = Callable[[Mapping[Step, Sequence[Outcome]]], None]

MAX_IDLE_SECONDS = 1.0
"""How long a worker may be idle while repeats wait for the cost of the first."""
_MAX_RESULTS_PER_REQUEST = 100
_MAX_LABEL_LENGTH = 60
_POLL_SECONDS = 0.01
_SCHEDULER_LOST = "the scheduler was lost, or cancelled the run."


class RunGraph:
    """Guards every task of a run, and gives it the key (label, data set, index, token), which no other run has."""

    def __init__(self, guard: Guard) -> None:
        self.token = uuid4().hex[:8]
        self.tasks: list[tuple[str, Step]] = []
        """The name of each task, and the step that it computes. A dataframe's task has a step that depends on it."""
        self._guard = guard
        self._indices: dict[Key, int] = {}

    def build_submission(self, steps: Sequence[Step], monitored: bool = False) -> tuple[HighLevelGraph, list[Key]]:
        """Return a graph that computes `steps`, and their keys. `monitored` tasks get new keys, without old errors."""
        graph, token = build_graph(steps), self.token + (uuid4().hex[:8] if monitored else "")
        tasks, new_keys, depths = {}, dict[Key, Key](), dict[Key, int]()
        for key, step, input_keys in _sort_tasks(graph, steps):
            if isinstance(node := graph[key], Alias):
                new_keys[key], depths[key] = new_keys[node.target], depths[node.target]
                continue
            if (index := self._indices.setdefault(key, len(self.tasks))) == len(self.tasks):
                self.tasks.append((step.name if key == step.key else key_split(key), step))
            call = self._guard_task(key, node, step, input_keys)
            if monitored:
                call = partial(run_monitored, self.token, index, call)
            depths[key] = max((depths[other] + 1 for other in input_keys), default=0)
            name, dataset = _sanitise_label(self.tasks[index][0]), _sanitise_label(self.tasks[index][1].dataset)
            new_keys[key] = new_key = encode_depth(depths[key]) + name, dataset, index, token
            tasks[new_key] = Task(new_key, call, *(TaskRef(new_keys[other]) for other in input_keys))
        return HighLevelGraph({token: tasks}, {token: set()}), [new_keys[step.key] for step in steps]

    def find_step(self, key: Any) -> Step | None:
        """Return the step behind a submitted key, or None if the task belongs to another client or run."""
        if isinstance(key, tuple) and len(key) == 4 and str(key[3]).startswith(self.token):
            return self.tasks[key[2]][1]
        return None

    def _guard_task(self, key: Key, node: Any, step: Step, input_keys: Sequence[Key]) -> Callable[..., Any]:
        if key != step.key:
            return partial(self._guard.run, partial(_evaluate_node, key, node, input_keys))
        if isinstance(step, Batch):  # A batch applies the timeout to each of its steps.
            return partial(replace(self._guard, timeout=None).run, step.work)
        return partial(self._guard.run, get_callable(step))


class FutureRetainer:
    """Holds finished futures within its context, because the dashboard drops released tasks from its bars."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._futures: dict[Hashable, Future] = {}

    def __enter__(self) -> Self:
        self._client.subscribe_topic("all", self._handle_event)
        return self

    def __exit__(self, *_: object) -> None:
        self._release(list(self._futures))
        if self._client.status == "running":
            self._client.unsubscribe_topic("all")

    def retain(self, future: Future) -> None:
        """Hold `future` until the context ends, or until its result is lost with a worker."""
        self._futures[future.key] = future

    def _handle_event(self, event: tuple[float, Any]) -> None:
        # Dask would recompute the lost results, although they are saved already.
        if isinstance(event[1], dict) and event[1].get("action") == "remove-worker":
            self._release(event[1].get("lost-computed-tasks", list(self._futures)))

    def _release(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if (future := self._futures.pop(key, None)) is not None:
                future.release()


class Executor:
    """Runs the steps of one run. `on_outcomes` receives the outcomes of each step once, as soon as it ends."""

    def __init__(self, client: Client, guard: Guard, retainer: FutureRetainer, on_outcomes: OutcomeCallback) -> None:
        self._client, self._retainer, self._on_outcomes = client, retainer, on_outcomes
        self.graph, self._timeout = RunGraph(guard), guard.timeout
        self._pending: dict[Future, Step] = {}
        self._completed = as_completed(loop=client.loop)
        self._queues: dict[tuple[str, str], RepeatQueue] = {}
        self._thread_count = 1
        self._unsubmitted: list[Step] = []
        self._undelivered: dict[Step, Sequence[Outcome]] = {}
        self._suspects: dict[Step, int] = {}
        """The steps that were lost with a worker, each with the index of the task that Dask blames."""
        self._crash_count = 0

    def execute(self, steps: Sequence[Step]) -> None:
        """Run `steps`, which all have cells.

        The steps of a batch that fails run again as separate tasks. Steps that were lost with a worker run
        again under monitoring, which identifies the task that crashed.
        """
        self._queues = create_queues(steps, self._timeout)
        if self._queues:
            self._thread_count = sum(self._request(self._client.nthreads).values())
        initial = [*(step for step in steps if get_queue_key(step) not in self._queues), *self._release_unbatched()]
        # Without futures of their own, the shared steps would be released and recomputed between batches.
        shared = [step for queue in self._queues.values() for step in queue.shared_steps]
        futures = self._submit([*initial, *shared])
        shared_futures = futures[len(initial) :]
        try:
            self._track(initial, futures[: len(initial)])
            del futures
            self._receive_all()
            self._attribute_crashes()
        finally:
            # On the caller's cluster, the tasks would otherwise keep running after an error or Ctrl-C.
            for future in [*self._pending, *shared_futures]:
                future.release()

    def _receive_all(self) -> None:
        last_idle_check = monotonic()
        while self._pending:
            is_waiting = any(queue.waiting for queue in self._queues.values())
            if not (completed := self._completed.next_batch(block=not is_waiting)):
                sleep(_POLL_SECONDS)
            for futures in batched(completed, _MAX_RESULTS_PER_REQUEST, strict=False):
                self._receive({future: self._pending.pop(future) for future in futures})
            if is_waiting and not self._unsubmitted and monotonic() - last_idle_check > MAX_IDLE_SECONDS:
                last_idle_check = monotonic()
                self._fill_idle_workers()
            if self._unsubmitted:
                steps, self._unsubmitted = self._unsubmitted, []
                self._track(steps, self._submit(steps))

    def _fill_idle_workers(self) -> None:
        threads, tasks = self._request(self._client.nthreads), self._request(self._client.processing)
        self._thread_count = sum(threads.values())
        if any(len(tasks.get(worker, ())) < count for worker, count in threads.items()):
            self._unsubmitted += self._release_unbatched()

    def _release_unbatched(self) -> list[Step]:
        """Return the steps of enough waiting repeats to give each thread one."""
        queues = [queue for queue in self._queues.values() if queue.waiting]
        min_repeats = ceil(max(self._thread_count, 1) / max(len(queues), 1))
        return [step for queue in queues for step in queue.release_unbatched(min_repeats)]

    def _attribute_crashes(self) -> None:
        while self._suspects:
            if self._retry(list(self._suspects)):
                continue
            # Workers die between tasks, for example while loading inputs. Only a step that runs alone shows which.
            first = next(iter(self._suspects))
            if len(self._suspects) == 1 or not self._retry([first]):
                self._mark_crashed({self._suspects[first]})

    def _retry(self, steps: Sequence[Step]) -> bool:
        """Run `steps` under monitoring. Return whether a step ended or a crash was attributed to a task."""
        suspect_count, crash_count = len(self._suspects), self._crash_count
        self._track(steps, self._submit(steps, monitored=True))
        self._receive_all()
        counts = self._request(partial(count_crashes, self._client, self.graph.token))
        self._crash_count = sum(counts.values())
        self._mark_crashed({index for index, count in counts.items() if count >= MAX_CRASHES})
        return len(self._suspects) < suspect_count or self._crash_count > crash_count

    def _mark_crashed(self, task_indices: set[int]) -> None:
        for step, index in list(self._suspects.items()):
            if index in task_indices:
                del self._suspects[step]
                self._record_crash(step, index)
        self._deliver_outcomes()

    def _record_crash(self, step: Step, task_index: int) -> None:
        name, _ = self.graph.tasks[task_index]
        self._record_failure(step, "failed", f"{name} killed its worker: it crashed, or exceeded the memory limit")

    def _record_failure(self, step: Step, status: Status, reason: str) -> None:
        self._undelivered[step] = [Outcome(status=status, error=reason)] * len(step.cells)

    def _deliver_outcomes(self) -> None:
        outcomes, self._undelivered = self._undelivered, {}
        if outcomes:
            self._on_outcomes(outcomes)

    def _request[T](self, request: Callable[[], T]) -> T:
        """Make a request to the scheduler. Raise RunError if it is unreachable."""
        if self._client.status != "running":
            raise RunError(_SCHEDULER_LOST)
        try:
            return request()
        except OSError as error:
            raise RunError(_SCHEDULER_LOST) from error

    def _submit(self, steps: Sequence[Step], monitored: bool = False) -> list[Future]:
        graph, keys = self.graph.build_submission(steps, monitored)
        # The graph holds no data, so it is large only if there are many steps.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            return self._request(partial(self._client.get, graph, keys, sync=False))

    def _track(self, steps: Sequence[Step], futures: Sequence[Future]) -> None:
        self._pending.update(zip(futures, steps, strict=True))
        self._completed.update(futures)

    def _receive(self, completed: Mapping[Future, Step]) -> None:
        results = {}
        # Even an empty request to a lost scheduler takes Dask's whole timeout.
        if finished := {future.key: future for future in completed if future.status == "finished"}:
            with suppress(Exception):  # If a result has been lost since, each is fetched separately.
                results = self._client.gather(finished)
        try:
            for future, step in completed.items():
                result = results.pop(future.key) if future.key in results else _get_result_or_error(future)
                if isinstance(step, Batch):
                    self._receive_batch(future, step, result)
                    continue
                seconds = self._receive_step(future, step, result)
                if queue := self._queues.get(get_queue_key(step)):
                    self._unsubmitted += queue.release_after(step, seconds, self._thread_count)
        finally:
            self._deliver_outcomes()

    def _receive_step(self, future: Future, step: Step, result: Any) -> float:
        """Return the seconds that the step's cells took, or infinity if it crashed or timed out."""
        if isinstance(result, KilledWorker):
            self._suspects[step] = result.task[2]
            future.release()
            return inf
        self._suspects.pop(step, None)
        self._record_result(step, result)
        self._retainer.retain(future)
        outcomes = self._undelivered.get(step, [Outcome(seconds=inf)])  # A timeout has been delivered already.
        return sum((outcome.seconds or 0) + (outcome.shared_seconds or 0) for outcome in outcomes)

    def _receive_batch(self, future: Future, batch: Batch, results: Any) -> None:
        if isinstance(results, Exception):
            # Only separate tasks show which steps are at fault.
            future.release()
            self._unsubmitted += batch.steps
            return
        self._retainer.retain(future)
        for step, result in zip(batch.steps, results, strict=False):
            self._record_result(step, result)
        self._unsubmitted += self._queues[get_queue_key(batch)].release_remainder(batch, len(results))

    def _record_result(self, step: Step, result: Sequence[Outcome] | Exception) -> None:
        match result:
            case InputError():
                raise InputError(str(result))
            case WorkerCrashError(args=[task_index]):
                self._record_crash(step, task_index)
            case StepTimeoutError(args=[message, address]):
                self._record_failure(step, "timeout", message)
                self._deliver_outcomes()
                # A worker without a nanny cannot be restarted, and continues beside the abandoned thread.
                with suppress(ValueError, KeyError, OSError):
                    if address in self._client.nthreads():
                        self._client.restart_workers([address], raise_for_error=False)
            case Exception():
                if isinstance(result, CancelledError) or self._client.status != "running":
                    raise RunError(_SCHEDULER_LOST) from result
                self._record_failure(step, "failed", str(result) if isinstance(result, StepError) else repr(result))
            case _:
                self._undelivered[step] = result


def _get_result_or_error(future: Future) -> Any:
    try:
        return future.result()
    except Exception as error:
        return error


def _sort_tasks(graph: Mapping[Key, Any], steps: Sequence[Step]) -> list[tuple[Key, Step, list[Key]]]:
    """Return the key, the step and the input keys of each task that `steps` need, dependencies first."""
    owners: dict[Key, Step] = {step.key: step for step in sort_topologically(steps)}
    inputs = {key: [need.key for need in step.needs] for key, step in owners.items()}
    inputs |= {key: [*get_dependencies(graph, key)] for key in graph.keys() - owners.keys()}
    order = toposort(graph, inputs)
    for key in reversed(order):
        if key in owners:
            owners |= {other: owners[key] for other in inputs[key] if other not in owners}
    return [(key, owners[key], inputs[key]) for key in order if key in owners]


def _evaluate_node(key: Key, node: Any, input_keys: Sequence[Key], *inputs: Any) -> Any:
    return get({key: node}, [key], cache=dict(zip(input_keys, inputs, strict=True)))[0]


@cache
def _sanitise_label(name: str) -> str:
    """Shorten `name`, and keep only letters, digits and underscores.

    The dashboard truncates a label at a hyphen and renders it as HTML, and a worker uses the key as a file name.
    """
    name = re.sub(r"\W", "_", name)[:_MAX_LABEL_LENGTH]
    while len(quote(name)) > _MAX_LABEL_LENGTH:
        name = name[:-1]
    return name
