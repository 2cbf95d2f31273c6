"""Counts a run's cells and estimates its remaining time, for the terminal and the dashboard."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from threading import Lock
from time import monotonic

lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TimeElapsedColumn

from confssl.core.cells import Cell, Outcome
from confssl.core.steps import Step

type GroupKey = tuple[str, str, str]
"""A study, a data set and a model."""

MAX_FAILURE_REASONS = 100
_MAX_REASON_LENGTH = 1000
_LOG_INTERVAL_SECONDS = 5


@dataclass
class CellCounts:
    """The number of scored cells in each state."""

    waiting: int = 0
    running: int = 0
    done: int = 0
    failed: int = 0
    reused: int = 0

    @property
    def total(self) -> int:
        return self.waiting + self.running + self.done + self.failed + self.reused

    def __str__(self) -> str:
        return f"{self.total:,} cells: {self.done:,} done, {self.failed:,} failed, {self.reused:,} reused"


@dataclass
class Failure:
    """The failures of one model for one reason. `cell_count` excludes unscored cells."""

    model: str
    reason: str
    cell_count: int = 0
    datasets: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ProgressSnapshot:
    """The progress of a run at one moment."""

    counts: CellCounts
    group_counts: dict[GroupKey, CellCounts]
    failures: list[Failure]
    elapsed_seconds: float
    remaining_seconds: float | None


class ProgressTracker:
    """Counts `cells` as `steps` end. Cells that no step computes count as reused. Snapshots are thread-safe."""

    def __init__(self, cells: Sequence[Cell], steps: Sequence[Step]) -> None:
        self.counts = CellCounts()
        self._group_counts: dict[GroupKey, CellCounts] = defaultdict(CellCounts)
        self._pending = {cell for step in steps for cell in step.cells}
        for cell in cells:
            for counts in self._get_counters(cell):
                counts.waiting += cell in self._pending
                counts.reused += cell not in self._pending
        self._failures: dict[tuple[str, str], Failure] = {}
        self._remaining_steps = Counter(_get_group_key(step.cells[0]) for step in steps)
        self._finished_steps: Counter[GroupKey] = Counter()
        self._work_seconds: dict[GroupKey, float] = defaultdict(float)
        self._dependent_cells = _find_dependent_cells(steps)
        self.start_time: float | None = None
        self.end_time: float | None = None
        self._lock = Lock()

    @property
    def elapsed_seconds(self) -> float:
        return 0.0 if self.start_time is None else (self.end_time or monotonic()) - self.start_time

    def add_outcomes(self, cells: Sequence[Cell], outcomes: Sequence[Outcome]) -> None:
        """Count the outcomes of one step."""
        with self._lock:
            key = _get_group_key(cells[0])
            self._remaining_steps[key] -= 1
            self._finished_steps[key] += 1
            self._work_seconds[key] += sum(outcome.seconds or 0 for outcome in outcomes)
            for cell, outcome in zip(cells, outcomes, strict=True):
                self._pending.discard(cell)
                for counts in self._get_counters(cell):
                    counts.waiting -= 1
                    counts.done += outcome.error is None
                    counts.failed += outcome.error is not None
                if outcome.error is not None:
                    self._add_failure(cell, outcome.error[:_MAX_REASON_LENGTH])

    def estimate_remaining_seconds(self) -> float | None:
        """Extrapolate the elapsed time. Costs differ a thousandfold, so each step counts as its group's mean."""
        if not (total_seconds := sum(self._work_seconds.values())):
            return None
        means = {key: self._work_seconds[key] / count for key, count in self._finished_steps.items()}
        overall_mean = total_seconds / self._finished_steps.total()
        remaining_work = sum(count * means.get(key, overall_mean) for key, count in self._remaining_steps.items())
        return self.elapsed_seconds * remaining_work / total_seconds

    def take_snapshot(self, running_steps: Iterable[Step] = ()) -> ProgressSnapshot:
        """Return the current counts, with the unfinished cells of `running_steps` as running."""
        with self._lock:
            total, groups = replace(self.counts), {key: replace(counts) for key, counts in self._group_counts.items()}
            cells = (cell for step in running_steps for cell in step.cells or self._dependent_cells.get(step, ()))
            for cell in {cell for cell in cells if cell.scored and cell in self._pending}:
                for counts in (total, groups[_get_group_key(cell)]):
                    counts.waiting -= 1
                    counts.running += 1
            failures = [replace(failure, datasets=[*failure.datasets]) for failure in self._failures.values()]
            return ProgressSnapshot(total, groups, failures, self.elapsed_seconds, self.estimate_remaining_seconds())

    def _get_counters(self, cell: Cell) -> tuple[CellCounts, ...]:
        return (self.counts, self._group_counts[_get_group_key(cell)]) if cell.scored else ()

    def _add_failure(self, cell: Cell, reason: str) -> None:
        if (cell.model, reason) in self._failures or len(self._failures) < MAX_FAILURE_REASONS:
            failure = self._failures.setdefault((cell.model, reason), Failure(cell.model, reason))
            failure.cell_count += cell.scored
            if cell.dataset not in failure.datasets:
                failure.datasets.append(cell.dataset)


@contextmanager
def display_progress(console: Console, tracker: ProgressTracker) -> Iterator[Callable[[], None]]:
    """Run the tracker's clock, and yield a function that updates a bar on a terminal, or logs periodic lines."""
    last_log_time = tracker.start_time = monotonic()
    bar = Progress(BarColumn(), "{task.description}", TimeElapsedColumn(), console=console, transient=True)
    task = bar.add_task(_format_status(tracker), total=tracker.counts.total, completed=tracker.counts.reused)

    def refresh() -> None:
        nonlocal last_log_time
        if console.is_terminal:
            ended_count = tracker.counts.total - tracker.counts.waiting
            bar.update(task, completed=ended_count, description=_format_status(tracker))
        elif monotonic() - last_log_time >= _LOG_INTERVAL_SECONDS:
            last_log_time = monotonic()
            console.print(_format_status(tracker))

    try:
        with bar if console.is_terminal else nullcontext():
            yield refresh
    finally:
        tracker.end_time = monotonic()
    console.print(f"{tracker.counts}, in {tracker.elapsed_seconds:.1f} s")


def _format_status(tracker: ProgressTracker) -> str:
    if (remaining := tracker.estimate_remaining_seconds()) is None:
        return f"{tracker.counts}, time left unknown"
    minutes, seconds = divmod(round(remaining), 60)
    return f"{tracker.counts}, about {minutes}:{seconds:02} left"


def _find_dependent_cells(steps: Sequence[Step]) -> dict[Step, tuple[Cell, ...]]:
    """Map each intermediate step of a model to the cells that depend on it, or to none if several steps' cells do."""
    dependent_cells: dict[Step, tuple[Cell, ...]] = {}
    for last in (step for step in steps if step.cells[0].scored):
        stack = [last]
        while stack:
            for need in (need for need in stack.pop().needs if isinstance(need, Step) and need.name == last.name):
                if dependent_cells.get(need) not in ((), last.cells):
                    dependent_cells[need] = () if need in dependent_cells else last.cells
                    stack.append(need)
    return dependent_cells


def _get_group_key(cell: Cell) -> GroupKey:
    return cell.study, cell.dataset, cell.model
