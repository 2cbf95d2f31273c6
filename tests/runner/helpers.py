"""Starts `dask scheduler` and `dask worker` as a user would, and runs hand-made steps on a cluster."""

import json
import os
from pathlib import Path

from confssl.core.cells import Cell
from confssl.core.steps import Step
from confssl.runner.executor import Executor, FutureRetainer
from confssl.runner.guard import Guard
from tests.helpers import wait_until


def start_quietly(start, *arguments, **options):
    with Path(os.devnull).open("w") as devnull:
        return start("dask", *arguments, stdout=devnull, stderr=devnull, **options)


def start_scheduler(start, tmp_path, protocol="tcp", extra_arguments=(), **options):
    scheduler_file = tmp_path / "scheduler.json"
    loopback_arguments = (
        "--host",
        "127.0.0.1",
        "--port",
        0,
        "--dashboard-address",
        "127.0.0.1:0",
        "--protocol",
        protocol,
    )
    process = start_quietly(
        start, "scheduler", *loopback_arguments, *extra_arguments, "--scheduler-file", scheduler_file, **options
    )
    wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
    return process, json.loads(scheduler_file.read_text())["address"]


def start_worker(start, address, extra_arguments=("--no-nanny", "--nthreads", 1), **options):
    loopback_arguments = ("--host", "127.0.0.1", *extra_arguments, "--dashboard-address", "127.0.0.1:0")
    return start_quietly(start, "worker", address, *loopback_arguments, **options)


def make_cell_step(model, work, *needs):
    return Step(model, "d", work, needs, (Cell("s", "d", model, 0, {}, 0, "", ""),))


def execute_steps(client, steps, **guard_options):
    """Return the outcome of each step, which must be delivered exactly once."""
    delivered = []
    with FutureRetainer(client) as retainer:
        executor = Executor(
            client, Guard(**guard_options), retainer, lambda outcomes: delivered.extend(outcomes.items())
        )
        executor.execute(steps)
    assert len(delivered) == len(steps) == len(dict(delivered))
    return {step: outcome for step, [outcome] in delivered}
