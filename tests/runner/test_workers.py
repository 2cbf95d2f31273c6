"""Runs on clusters that have Dask's default settings."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_info

import confssl
from confssl.core.cells import Outcome
from confssl.core.steps import Step
from confssl.runner.workers import WorkerSettings, register_plugin
from confssl.studies.base import open_run
from tests.helpers import TIMEOUT_SECONDS, wait_until, write_toml
from tests.runner.helpers import execute_steps, make_cell_step, start_scheduler, start_worker

MODEL_SOURCE = """
from threadpoolctl import threadpool_info
from tests.faulty import Forking

class Model(Forking):
    def predict(self, X):
        return X[:, 0] * 0 + 1e8 * max(library["num_threads"] for library in threadpool_info())
"""


def test_adaptive_cluster_starts_from_no_workers_with_non_default_client(matrix, tmp_path):
    """The worker joins late, and must get the user's module, the right to start processes, and the thread limit."""
    del matrix["ssl"]
    matrix["demand"]["models"] = ["mine.Model"]
    (tmp_path / "mine.py").write_text(MODEL_SOURCE)
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "env": {"OMP_NUM_THREADS": "2"}}
    with LocalCluster(n_workers=0, **options) as cluster, Client(cluster, set_as_default=False) as client:
        # The worker must not be retired while a slow client is between two tasks.
        cluster.adapt(minimum=0, maximum=1, interval="200ms", wait_count=5 * TIMEOUT_SECONDS)
        cells = confssl.run(write_toml(tmp_path / "m.toml", matrix), out=tmp_path / "out", client=client)
    assert cells["mae"].item() == pytest.approx(1e8, rel=1e-3)
    assert open_run(tmp_path / "out").manifest["cluster"]["workers"] == 1
    assert (tmp_path / "out/dask-report.html").exists()


def test_models_may_leak_memory_and_start_processes(matrix, start, tmp_path):
    def get_settings(dask_worker):
        return multiprocessing.current_process().daemon, dask_worker.status.name

    del matrix["demand"]
    matrix["ssl"] |= {"task": "regression", "labeller": "graph", "repeats": 2, "fraction": 0.3}
    _, address = start_scheduler(start, tmp_path)
    # Dask pauses at 80% and kills at 95%. The libraries' memory varies by more than that gap, so widen it.
    pausing_early = os.environ | {"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "0.08"}
    start_worker(start, address, ("--nthreads", 1, "--memory-limit", "2GB"), env=pausing_early, fresh=True)
    with Client(address) as client:
        # The second run finds the worker paused.
        for model in ("MemoryLeaking", "Forking"):
            matrix["ssl"]["models"] = [f"tests.faulty.{model}"]
            assert set(confssl.run(matrix, client=client)["status"]) == {"ok"}
            wait_until(lambda: list(client.run(get_settings).values()) == [(True, "paused")])


@pytest.mark.skipif(os.cpu_count() < 2, reason="BLAS uses no more threads than there are cores")
def test_thread_limit_outlasts_other_run_and_late_worker_is_checked(start, tmp_path):
    def count_blas_threads():
        return max(library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas")

    def run_first(_):
        (tmp_path / "first").touch()
        wait_until((tmp_path / "second").exists)
        return [Outcome()]

    def run_second():
        (tmp_path / "second").touch()
        wait_until((tmp_path / "ended").exists)
        return [Outcome({"threads": count_blas_threads()})]

    _, address = start_scheduler(start, tmp_path)
    two_threads = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    start_worker(start, address, ("--no-nanny", "--nthreads", 2), env=two_threads, fresh=True)
    first = make_cell_step("first", run_first, Step("load", "d", lambda: bool(__import__("numpy"))))
    second = make_cell_step("second", run_second)

    def execute_run(step, **guard_options):
        with register_plugin(client, WorkerSettings()):
            return execute_steps(client, [step], **guard_options)[step]

    with Client(address) as client, ThreadPoolExecutor() as pool:
        first_run = pool.submit(execute_run, first)
        first_run.add_done_callback(lambda _: (tmp_path / "ended").touch())
        wait_until((tmp_path / "first").exists)
        assert execute_run(second).values == {"threads": 1}
        assert not first_run.result().error
        assert list(client.run(count_blas_threads).values()) == [2]
        outcome = execute_run(make_cell_step("any", lambda: [Outcome()]), packages={"tblib": "another digest"})
        assert "joined with other code of tblib" in outcome.error
