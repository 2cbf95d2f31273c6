"""A simulation of a large cluster: the CPU time that the client and the scheduler spend on each cell.

The client is `confssl.run`'s own code, from listing the cells of an ssl matrix to saving their outcomes, and the
scheduler is Dask's own, in a process of its own. Only the workers are simulated. They speak Dask's protocol on
loopback, but compute nothing and send no heartbeats. So this says nothing of a real network or of real fits.
"""

import argparse
import asyncio
import logging
import multiprocessing
import pickle
import time
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from distributed import Client, Scheduler
from distributed.batched import BatchedSend
from distributed.comm import Comm, CommClosedError, connect
from distributed.core import Server, Status
from distributed.protocol import to_serialize
from distributed.versions import get_versions

from bench.peers.common import print_against_target
from confssl.api import record_outcomes
from confssl.config.loader import load_matrix
from confssl.core.cells import Outcome
from confssl.core.console import create_console
from confssl.dashboard.live_page import LivePage
from confssl.data.simulated_gateway import simulate_gateway
from confssl.runner.executor import Executor, FutureRetainer
from confssl.runner.guard import Guard, compute_outcomes
from confssl.runner.progress import ProgressTracker, display_progress
from confssl.store.run_directory import RunDirectory
from confssl.studies.base import create_run_manifest, create_stored_run
from confssl.studies.planning import create_steps, plan_run

TASK_SECONDS = 0.05
METRICS = {
    "bandwidth": {"total": 1e8, "workers": {}, "types": {}},
    "digests_total_since_heartbeat": {},
    "memory": 0,
    "managed_bytes": 0,
    "spilled_bytes": {"memory": 0, "disk": 0},
}


class SimulatedWorker:
    """Has one thread, on which each task takes `TASK_SECONDS` and returns constant outcomes."""

    def __init__(self) -> None:
        self._ready: dict[Hashable, dict[str, Any]] = {}
        self._queue: asyncio.PriorityQueue[tuple[Any, Any]] = asyncio.PriorityQueue()
        self._stored_keys: set[Hashable] = set()
        self._stream = BatchedSend(interval="2ms")

    async def serve(self, scheduler: str, cells: dict[Hashable, int]) -> None:
        """`cells` has the number of outcomes of each task, for all workers."""
        self._cells = cells
        server = Server({"get_data": self._get_data})
        await server.listen("tcp://127.0.0.1:0")
        comm = await connect(scheduler)
        identity = {"address": server.address, "name": server.address, "server_id": server.id, "now": time.time()}
        resources = {"status": "running", "nthreads": 1, "memory_limit": 4 << 30, "resources": {}, "services": {}}
        metadata = {"local_directory": "", "nanny": None, "extra": {}, "stimulus_id": "join", "metrics": METRICS}
        await comm.write(
            {"op": "register-worker", "reply": False, "versions": get_versions(), **identity, **resources, **metadata}
        )
        await comm.read()
        self._stream.start(comm)
        await asyncio.gather(self._receive_messages(comm), self._execute_tasks())

    async def _receive_messages(self, comm: Comm) -> None:
        while True:
            for message in await comm.read():
                if message["op"] == "compute-task":
                    self._ready[message["key"]] = message
                    self._queue.put_nowait((message["priority"], message["key"]))
                elif message["op"] == "steal-request":
                    state = "ready" if self._ready.pop(message["key"], None) else "executing"
                    self._stream.send(message | {"op": "steal-response", "state": state})
                elif message["op"] == "remove-replicas":
                    self._stored_keys -= {*message["keys"]}
                    for key in message["keys"]:
                        self._stream.send({"op": "release-worker-data", "key": key, "stimulus_id": "drop"})

    async def _execute_tasks(self) -> None:
        while True:
            _, key = await self._queue.get()
            if not (task := self._ready.pop(key, None)):
                continue
            if fetched := [need for need in task["who_has"] if need not in self._stored_keys]:
                self._stream.send({"op": "add-keys", "keys": fetched, "stimulus_id": "fetch"})
            self._stored_keys |= {key, *fetched}
            work = task["run_spec"].func.args[0]
            self._cells[key] = len(work.args[1]) if getattr(work, "func", None) is compute_outcomes else 0
            start = time.time()
            await asyncio.sleep(TASK_SECONDS)
            span = {"action": "compute", "start": start, "stop": start + TASK_SECONDS}
            result = {"nbytes": 1000, "type": pickle.dumps(list), "typename": "list", "metadata": {}, "thread": 0}
            completion = {
                "key": key,
                "run_id": task["run_id"],
                "startstops": [span],
                "stimulus_id": "end",
                "status": "OK",
            }
            self._stream.send({"op": "task-finished", **completion, **result})

    async def _get_data(self, comm: Comm, keys: list[Hashable], **_: object) -> Any:
        outcome = {"values": {"accuracy": 0.5}, "seconds": TASK_SECONDS}
        data = {key: to_serialize([Outcome(**outcome) for _ in range(self._cells[key])]) for key in keys}
        await comm.write({"status": "OK", "data": data})
        await comm.read()
        return Status.dont_reply


def run_workers(address: str, count: int) -> None:
    async def serve() -> None:
        cells: dict[Hashable, int] = {}
        with suppress(CommClosedError):
            await asyncio.gather(*(SimulatedWorker().serve(address, cells) for _ in range(count)))

    asyncio.run(serve())


def run_scheduler(parent: Connection) -> None:
    async def serve() -> None:
        async with Scheduler(host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0", worker_ttl="1h") as scheduler:
            parent.send(scheduler.address)
            await scheduler.finished()

    logging.getLogger("distributed").setLevel(logging.ERROR)
    asyncio.run(serve())


@dataclass(frozen=True)
class Cost:
    """The CPU seconds of one run."""

    cells: int
    steps: int
    client: float
    scheduler: float


def simulate(client: Client, table: Path, repeats: int) -> Cost:
    def read_cpu_times() -> tuple[float, float]:
        return time.process_time(), client.run_on_scheduler(time.process_time)

    before = read_cpu_times()
    dataset_config = {"path": str(table), "target": "p", "simulated": True}
    study = {"datasets": ["t"], "repeats": repeats, "fraction": [tenths / 10 for tenths in range(1, 10)]}
    plan = plan_run(load_matrix({"datasets": {"t": dataset_config}, "ssl": study}))
    steps = create_steps(plan, plan.cells)
    tracker = ProgressTracker(plan.cells, steps)
    with TemporaryDirectory() as path:
        manifest = create_run_manifest(plan.matrix, {}, {}, tracker.counts.total)
        directory = RunDirectory(Path(path), manifest, plan.cells, overwrite=False)
        with (
            LivePage(client, tracker, create_stored_run(manifest, directory.entries), ["t"]),
            display_progress(create_console(quiet=True), tracker) as refresh,
            FutureRetainer(client) as retainer,
        ):
            Executor(client, Guard(), retainer, partial(record_outcomes, directory, tracker, refresh)).execute(steps)
    if tracker.counts.done != tracker.counts.total:
        raise RuntimeError(f"the simulation failed: {tracker.take_snapshot().failures}")
    # Forgetting the tasks is part of the cost.
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.1)
    after = read_cpu_times()
    return Cost(tracker.counts.total, len(steps), after[0] - before[0], after[1] - before[1])


def compare_sizes(client: Client, sizes: list[int]) -> None:
    with TemporaryDirectory() as directory:
        simulate_gateway(200).to_csv(table := Path(directory, "simulated.csv"), index=False)
        client.get_task_stream(start=0, stop=0)  # A run records it for Dask's report.
        one_repeat = simulate(client, table, 1).cells  # This also imports all that is needed.
        costs = []
        for size in sizes:
            costs.append(cost := simulate(client, table, -(-size // one_repeat)))
            print(
                f"{cost.cells:,} cells in {cost.steps:,} steps: CPU time per cell "
                f"{cost.client / cost.cells * 1e6:.0f} µs on the client, "
                f"{cost.scheduler / cost.cells * 1e6:.0f} µs on the scheduler",
                flush=True,
            )
    for side in ("client", "scheduler"):
        *smaller, largest = (getattr(cost, side) / cost.cells for cost in costs)
        if smaller:
            print_against_target(
                f"the {side}'s time per cell, largest run over cheapest other", largest / min(smaller), maximum=1.5
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=200)
    parser.add_argument("--cells", type=int, nargs="+", default=[2_000, 20_000, 200_000])
    arguments = parser.parse_args()
    print(f"A simulation of {arguments.workers} workers, with the real client and scheduler")
    spawn = multiprocessing.get_context("spawn")
    parent_end, child_end = spawn.Pipe()
    spawn.Process(target=run_scheduler, args=[child_end], daemon=True).start()
    address = parent_end.recv()
    (workers := spawn.Process(target=run_workers, args=[address, arguments.workers], daemon=True)).start()
    with Client(address) as client:
        client.wait_for_workers(arguments.workers, timeout=120)
        compare_sizes(client, sorted(arguments.cells))
    workers.terminate()


if __name__ == "__main__":
    main()
