import pytest

from confssl.core.cells import Cell, Outcome
from confssl.core.steps import Step
from confssl.runner.progress import MAX_FAILURE_REASONS, CellCounts, ProgressTracker


def make_step(model, cell_count=1, scored=True):
    return Step(
        model, "d", list, cells=tuple(Cell("s", "d", model, n, {}, 0, "", "", scored) for n in range(cell_count))
    )


def make_tracker(steps, reused=()):
    return ProgressTracker([cell for step in (*steps, *reused) for cell in step.cells], steps)


def test_tracker_counts_cells_not_steps():
    failing, succeeding, running, waiting, detail = steps = [
        make_step("a", 26),
        make_step("b", 2),
        make_step("b", 3),
        make_step("c"),
        make_step("x", 1, False),
    ]
    tracker = make_tracker(steps, [make_step("b", 4)])
    tracker.add_outcomes(failing.cells, [Outcome(status="failed", error="why")] * 26)
    tracker.add_outcomes(detail.cells, [Outcome(status="failed", error="why")])
    tracker.add_outcomes(succeeding.cells, [Outcome()] * 2)
    snapshot = tracker.take_snapshot([running, running, succeeding])
    assert snapshot.counts == CellCounts(waiting=len(waiting.cells), running=3, done=2, failed=26, reused=4)
    assert snapshot.group_counts["s", "d", "b"] == CellCounts(running=3, done=2, reused=4)
    assert [(failure.model, failure.cell_count) for failure in snapshot.failures] == [("a", 26), ("x", 0)]
    assert str(snapshot.counts) == str(tracker.counts) == "36 cells: 2 done, 26 failed, 4 reused"


def test_remaining_time_weights_each_step_by_its_group_mean():
    steps = [make_step(model) for model in "aaabbc"]
    tracker = make_tracker(steps)
    assert tracker.estimate_remaining_seconds() is None
    tracker.start_time, tracker.end_time = 10, 70
    for index, seconds in {0: 1, 1: 3, 3: 20}.items():
        tracker.add_outcomes(steps[index].cells, [Outcome(seconds=seconds)])
    assert tracker.estimate_remaining_seconds() / tracker.elapsed_seconds == pytest.approx((2 + 20 + 24 / 3) / 24)


def test_snapshot_size_is_independent_of_cell_count():
    step = make_step("a", 5000)
    tracker = make_tracker([step])
    tracker.add_outcomes(step.cells, [Outcome(status="failed", error=f"reason {n}") for n in range(5000)])
    snapshot = tracker.take_snapshot()
    assert (len(snapshot.group_counts), len(snapshot.failures), snapshot.counts.failed) == (
        1,
        MAX_FAILURE_REASONS,
        5000,
    )
