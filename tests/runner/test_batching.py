"""Cheap repeats run in batches, in which a fault still fails only its own cells."""

import os
import time
from functools import partial

import dask
import pandas as pd
import pytest

import confssl
from confssl.core.cells import Cell, Outcome
from confssl.core.errors import InputError
from confssl.core.steps import Step
from confssl.runner import batching, executor
from confssl.runner.batching import Batch, create_batch, create_queues
from tests.helpers import drop_timings, wait_until
from tests.runner.helpers import execute_steps

REPEATS = 12


@pytest.fixture
def forced_batching(monkeypatch):
    """All repeats but the first run in batches, however loaded the machine is."""
    monkeypatch.setattr(executor, "MAX_IDLE_SECONDS", 1e9)
    monkeypatch.setattr(batching, "MAX_REPEAT_SECONDS", 1e9)


def succeed(value):
    return [Outcome({"value": value})]


def add_repeat(repeat, data):
    return data + repeat


def make_steps(overrides=None, read=lambda: 100, repeat_count=REPEATS):
    """Return models a and b on one sample per repeat. `overrides` replaces functions, by step name and repeat."""
    data, steps, overrides = Step("read", "d", read), [], overrides or {}
    for repeat in range(repeat_count):
        sample = Step("sample", "d", overrides.get(("sample", repeat), partial(add_repeat, repeat)), (data,))
        for model in "ab":
            cell = Cell("s", "d", model, repeat, {}, 0, "", "")
            steps.append(Step(model, "d", overrides.get((model, repeat), succeed), (sample,), (cell,)))
    return steps


def collect_errors(client, steps, timeout=None):
    """Return the errors by model and repeat. Every other cell must have the value of its own repeat."""
    outcomes = execute_steps(client, steps, timeout=timeout).items()
    assert all(outcome.error or outcome.values == {"value": 100 + step.cells[0].repeat} for step, outcome in outcomes)
    return {(step.name, step.cells[0].repeat): outcome.error for step, outcome in outcomes if outcome.error}


def finish_first_repeat(repeat_count, seconds):
    [queue] = create_queues(make_steps(repeat_count=repeat_count), None).values()
    a, b = queue.release_unbatched(1)
    return queue.release_after(a, seconds, 2) + queue.release_after(b, seconds, 2)


@pytest.mark.parametrize(("repeat_count", "step_counts"), [(11, [10, 10]), (121, [100, 100, 40])])
def test_batch_size_is_bounded_and_gives_each_thread_a_batch(repeat_count, step_counts):
    assert [len(batch.steps) for batch in finish_first_repeat(repeat_count, 0.001)] == step_counts


def test_expensive_repeats_are_not_batched():
    released = finish_first_repeat(102, 5)
    assert len(released) == 202
    assert not any(isinstance(step, Batch) for step in released)


def test_steps_on_dask_collections_are_not_batched():
    steps = [Step(step.name, "d", succeed, (dask.delayed(0),), step.cells) for step in make_steps()]
    assert not create_queues(steps, None)


def test_slow_batch_stops_after_current_repeat(monkeypatch):
    monkeypatch.setattr(batching, "MAX_BATCH_SECONDS", 0)
    steps = make_steps()
    assert create_batch([steps[:2], steps[2:4]], (), None).work() == [succeed(100)] * 2


@pytest.mark.parametrize(("finished_count", "cell_counts"), [(2, [1] * 22), (10, [10, 4])])
def test_remainder_is_batched_by_number_of_finished_repeats(finished_count, cell_counts):
    [queue] = create_queues(make_steps(), None).values()
    batch = create_batch(queue.waiting, queue.shared_steps, None)
    assert [len(step.cells) for step in queue.release_remainder(batch, finished_count)] == cell_counts


def test_remainder_of_slow_batch_is_computed(client, forced_batching):
    def delay(value):
        time.sleep(batching.MAX_BATCH_SECONDS)
        return succeed(value)

    assert not collect_errors(client, make_steps({("a", 3): delay}))


def test_errors_in_batch_fail_only_their_cells_and_data_is_read_once(client, forced_batching, tmp_path):
    def read():
        with (tmp_path / "log").open("a") as log:
            return 99 + log.write("x")

    overrides = {("a", 3): lambda _: 1 / 0, ("sample", 5): lambda _: {}[0], ("b", 9): lambda _: None}
    errors = collect_errors(client, make_steps(overrides, read))
    assert {key: error.partition(":")[0] for key, error in errors.items()} == {
        ("a", 3): "ZeroDivisionError",
        ("a", 5): "KeyError",
        ("b", 5): "KeyError",
        ("b", 9): "TypeError",
    }
    assert (tmp_path / "log").read_text() == "x"


def test_unreadable_data_fails_every_cell(client, forced_batching):
    assert len(collect_errors(client, make_steps(read=lambda: 1 / 0))) == 2 * REPEATS


def test_input_error_in_batch_stops_run(client, forced_batching):
    def reject_input(_):
        raise InputError("injected")

    with pytest.raises(InputError, match="injected"):
        collect_errors(client, make_steps({("a", 6): reject_input}))


def test_later_repeats_run_while_first_is_blocked(client, tmp_path, monkeypatch):
    """Any later repeat counts, because Dask may queue a given task behind the one that stalls."""

    def stall(value):
        wait_until((tmp_path / "later").exists)
        return succeed(value)

    def signal_progress(value):
        (tmp_path / "later").touch()
        return succeed(value)

    monkeypatch.setattr(executor, "MAX_IDLE_SECONDS", 0.05)
    overrides = {(model, repeat): signal_progress for model in "ab" for repeat in range(1, REPEATS)}
    assert not collect_errors(client, make_steps(overrides | {("a", 0): stall}))


def test_scores_do_not_depend_on_batching_or_shared_encoding(matrix, client, forced_batching, monkeypatch):
    del matrix["demand"]
    matrix["estimators"] = {
        "overwriting": {"class": "sklearn.linear_model.Ridge", "params": {"copy_X": False}},
        "tree": {"class": "sklearn.tree.ExtraTreeRegressor"},
    }
    matrix["ssl"] |= {"models": ["overwriting", "tree"], "repeats": 9, "task": "regression"}
    expected = confssl.run(matrix, client=client)
    monkeypatch.setattr(batching, "MIN_REPEATS", 10)
    monkeypatch.setattr("confssl.studies.ssl.study.SupervisedModel._build_plain_estimator", lambda model: None)
    assert set(expected["status"]) == {"ok"}
    pd.testing.assert_frame_equal(
        drop_timings(expected), drop_timings(confssl.run(matrix, client=client)), check_exact=True
    )


def test_crash_in_batch_fails_only_its_cell(client, forced_batching):
    errors = collect_errors(client, make_steps({("b", 4): lambda _: os._exit(1)}))
    assert {key: error.partition(":")[0] for key, error in errors.items()} == {("b", 4): "b killed its worker"}


def test_timeout_in_batch_fails_only_its_cell(client, forced_batching):
    errors = collect_errors(client, make_steps({("a", 4): lambda _: time.sleep(3600)}), timeout=2)
    assert errors == {("a", 4): "still running after the timeout of 2 s"}
