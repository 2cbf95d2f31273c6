"""A worker crash fails only the cells of the task that caused it."""

import os
import signal
import time

import pandas as pd
from distributed import SchedulerPlugin

import confssl
from confssl.core.cells import Outcome
from confssl.core.steps import Step
from tests.helpers import drop_timings
from tests.runner.helpers import execute_steps, make_cell_step


def succeed(*_):
    time.sleep(0.02)
    return [Outcome()]


def get_errors(outcomes):
    return {step.name: outcome.error.partition(":")[0] for step, outcome in outcomes.items() if outcome.error}


def test_suspects_are_retried_together_and_only_crashing_steps_fail(client, tmp_path):
    def log_call():
        with (tmp_path / "log").open("a") as log:
            log.write("x")

    def crash(_):
        os._exit(1)

    data = Step("data", "d", log_call)
    # Dask sends a worker all the steps of a small group at once, and blames them all.
    steps = [make_cell_step(f"ok{n}", succeed, data) for n in range(60)]
    steps.insert(30, make_cell_step("crashing", crash, data))
    broken = Step("broken", "d", crash, (data,))
    steps += [make_cell_step(f"after{n}", succeed, broken) for n in range(2)]
    client.wait_for_workers(2)
    outcomes = execute_steps(client, steps)
    assert get_errors(outcomes) == {
        "crashing": "crashing killed its worker",
        "after0": "broken killed its worker",
        "after1": "broken killed its worker",
    }
    assert len((tmp_path / "log").read_text()) <= 14


class CrashOnStore:
    """Kills the worker that stores it, once its step has ended."""

    def __sizeof__(self):
        os._exit(1)


def test_crash_between_tasks_is_attributed(client):
    steps = [
        make_cell_step("after", succeed, Step("fatal", "d", CrashOnStore)),
        *(make_cell_step(f"ok{n}", succeed) for n in range(5)),
    ]
    assert get_errors(execute_steps(client, steps)) == {"after": "fatal killed its worker"}


class WorkerKiller(SchedulerPlugin):
    """Kills the worker that ends each of the `counts`-th tasks with `substring` in their names."""

    def __init__(self, scheduler, substring, counts):
        self.scheduler, self.substring, self.counts, self.match_count = scheduler, substring, counts, 0

    def transition(self, key, start, finish, *, worker=None, **_):
        if (start, finish) == ("processing", "memory") and self.substring in key[0]:
            self.match_count += 1
            if self.match_count in self.counts:
                os.kill(self.scheduler.workers[worker].pid, signal.SIGKILL)


def test_killing_workers_during_partitioned_trace_changes_no_score(client, matrix):
    del matrix["ssl"]
    matrix["blocksize"] = 40_000
    matrix["demand"] |= {"models": ["tree", "median", "user-last"], "exact_rows": 400}
    expected = confssl.run(matrix, client=client)
    scheduler = client.cluster.scheduler
    for substring, counts in [("shuffle", [20]), ("", [150, 200, 300])]:
        scheduler.add_plugin(killer := WorkerKiller(scheduler, substring, counts), name="killer")
        try:
            actual = confssl.run(matrix, client=client)
        finally:
            scheduler.remove_plugin("killer")
        assert killer.match_count > max(counts)
        assert set(actual["status"]) == {"ok"}
        pd.testing.assert_frame_equal(drop_timings(actual), drop_timings(expected), check_exact=True)
