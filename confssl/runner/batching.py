"""Runs several cheap repeats in one Dask task, because scheduling a task costs more than a small fit.

The first repeat of a study on a data set runs as one task per step. If it was cheap, the others run in batches.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, groupby
from math import ceil
from time import perf_counter
from typing import Any, NamedTuple

from confssl.core.cells import Outcome
from confssl.core.steps import DataStep, Step, sort_topologically
from confssl.runner.guard import StepError, StepTimeoutError, get_callable, run_with_timeout

type StepResult = Sequence[Outcome] | StepError | StepTimeoutError

MIN_REPEATS = 8
MAX_REPEAT_SECONDS = 1.0
"""Repeats that take longer are not batched."""
MAX_BATCH_REPEATS = 50
MAX_BATCH_SECONDS = 2.0
"""After this time, a batch starts no further repeat."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch(Step):
    """A step whose result is a `StepResult` for each of the first of `steps`, as far as it got."""

    steps: tuple[Step, ...]


class _Call(NamedTuple):
    work: Callable[..., Any]
    input_indices: list[int]
    """Indices into the batch's inputs, followed by the results of the repeat's earlier calls."""
    is_output: bool


class RepeatQueue:
    """The repeats of one study on one data set, which wait until the cost of the first is known."""

    def __init__(self, repeats: Sequence[list[Step]], shared_steps: set[Step], timeout: float | None) -> None:
        self.waiting = list(repeats)
        self.shared_steps = shared_steps
        """The steps that several repeats depend on. They remain tasks of their own."""
        self._timeout, self._repeat_count = timeout, len(repeats)
        self._unfinished_probes, self._probe_seconds = set(repeats[0]), 0.0

    def release_unbatched(self, min_repeats: int) -> list[Step]:
        """Return the steps of as many repeats as have been released before, and at least `min_repeats`."""
        count = max(min_repeats, self._repeat_count - len(self.waiting))
        released, self.waiting = self.waiting[:count], self.waiting[count:]
        return [step for steps in released for step in steps]

    def release_after(self, step: Step, seconds: float, thread_count: int) -> list[Step]:
        """Record that `step` ended after `seconds`, and return the steps or batches to submit now."""
        if step not in self._unfinished_probes or not self.waiting:
            return []
        self._unfinished_probes.remove(step)
        self._probe_seconds += seconds
        if self._probe_seconds > MAX_REPEAT_SECONDS:
            return self.release_unbatched(self._repeat_count)
        if self._unfinished_probes:
            return []
        repeats, self.waiting = self.waiting, []
        size = min(MAX_BATCH_REPEATS, ceil(len(repeats) / max(thread_count, 1)))
        return self._create_batches(repeats, size)

    def release_remainder(self, batch: Batch, finished_count: int) -> list[Step]:
        """Return the unfinished steps of `batch`, in batches of as many repeats as it finished, or else separately."""
        finished, remainder = batch.steps[:finished_count], batch.steps[finished_count:]
        if (size := len({step.cells[0].repeat for step in finished})) < 2:
            return list(remainder)
        return self._create_batches([[*steps] for _, steps in groupby(remainder, lambda s: s.cells[0].repeat)], size)

    def _create_batches(self, repeats: Sequence[list[Step]], size: int) -> list[Step]:
        return [create_batch(group, self.shared_steps, self._timeout) for group in batched(repeats, size, strict=False)]


def create_queues(steps: Sequence[Step], timeout: float | None) -> dict[tuple[str, str], RepeatQueue]:
    """Return a queue for each study and data set whose repeats could be batched, by `get_queue_key`."""
    groups: dict[tuple[str, str], dict[int, list[Step]]] = defaultdict(lambda: defaultdict(list))
    for step in steps:
        groups[get_queue_key(step)][step.cells[0].repeat].append(step)
    return {
        key: RepeatQueue([*repeats.values()], shared_steps, timeout)
        for key, repeats in groups.items()
        if len(repeats) >= MIN_REPEATS and (shared_steps := _find_shared_steps([*repeats.values()])) is not None
    }


def get_queue_key(step: Step) -> tuple[str, str]:
    """Return the study and the data set of a step with cells."""
    return step.cells[0].study, step.cells[0].dataset


def create_batch(repeats: Sequence[Sequence[Step]], shared_steps: Collection[Step], timeout: float | None) -> Batch:
    """Return the batch that runs the steps of `repeats` and all their dependencies except `shared_steps`."""
    orders = [sort_topologically(steps, shared_steps) for steps in repeats]
    needs = tuple({need: None for order in orders for step in order for need in step.needs if need in shared_steps})
    calls, steps = [], []
    for order, outputs in zip(orders, map(set, repeats), strict=True):
        indices = {step: index for index, step in enumerate((*needs, *order))}
        calls.append([_Call(get_callable(step), [indices[n] for n in step.needs], step in outputs) for step in order])
        steps += [step for step in order if step in outputs]
    cells = tuple(cell for step in steps for cell in step.cells)
    return Batch("batch", steps[0].dataset, partial(_run_batch, timeout, calls), needs, cells, steps=tuple(steps))


def _run_batch(timeout: float | None, repeats: Sequence[Sequence[_Call]], *inputs: Any) -> list[StepResult]:
    start, outputs = perf_counter(), []
    for calls in repeats:
        results = [*inputs]
        for call in calls:
            results.append(result := _run_call(timeout, call.work, [results[index] for index in call.input_indices]))
            if call.is_output:
                outputs.append(result)
                if isinstance(result, StepTimeoutError):
                    return outputs
        if perf_counter() - start > MAX_BATCH_SECONDS:
            break
    return outputs


def _run_call(timeout: float | None, work: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Return the result of `work`, or its error, or the error of one of its inputs."""
    for value in inputs:
        if isinstance(value, StepError | StepTimeoutError):
            return value
    try:
        return run_with_timeout(timeout, work, inputs)
    except (StepError, StepTimeoutError) as error:
        # A copy has no traceback, which would keep the step's arrays alive.
        return type(error)(*error.args)


def _find_shared_steps(repeats: Sequence[Sequence[Step]]) -> set[Step] | None:
    """Return the steps that several repeats depend on, or None if a repeat uses a partitioned data set."""
    visited: set[Step] = set()
    shared: set[Step] = set()
    for steps in repeats:
        order = sort_topologically(steps, visited)
        shared |= visited.intersection([*steps, *(n for step in order for n in step.needs if isinstance(n, Step))])
        visited.update(order)
    if any(isinstance(step, DataStep) and step.partitions for step in visited) or any(step.cells for step in shared):
        return None
    unshared = (step for steps in repeats for step in sort_topologically(steps, shared))
    return shared if all(isinstance(need, Step) for step in unshared for need in step.needs) else None
