"""Each of these fails if the undocumented behaviour that runner/compat.py relies on changes."""

import subprocess
import sys

import dask.order
import pytest
from dask.utils import key_split

from confssl.runner.compat import (
    PerformanceRecorder,
    ProcessSettings,
    encode_depth,
    get_dashboard_prefix,
    swap_process_settings,
)
from tests.helpers import create_threaded_client

UNGUARDED_SCRIPT = """
import multiprocessing
from confssl.runner.compat import skip_main_import

print(__name__)
if __name__ == "__main__":
    with skip_main_import():
        process = multiprocessing.get_context("spawn").Process(target=int)
        process.start()
    process.join()
"""


@pytest.fixture(scope="module")
def threaded_client():
    with create_threaded_client(memory_limit="100GB", scheduler_kwargs={"http_prefix": "/team"}) as client:
        yield client


def test_child_process_does_not_import_main_script(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "__main__\n"


def test_process_settings_are_swapped_and_restored(threaded_client):
    """test_workers.py checks their effect on a worker that is paused."""
    [worker] = threaded_client.cluster.workers.values()
    original = swap_process_settings(worker, ProcessSettings(False, False))
    assert original.pause_fraction == dask.config.get("distributed.worker.memory.pause")
    assert swap_process_settings(worker, original) == (False, False)


def test_performance_report_has_neither_caller_source_nor_remote_icon(threaded_client):
    report = PerformanceRecorder(threaded_client).render()
    assert b"confssl run" in report
    assert b"PerformanceRecorder" not in report
    assert b"favicon.ico" not in report


def test_dashboard_prefix_is_found(threaded_client):
    assert get_dashboard_prefix(threaded_client.cluster.scheduler) == "/team"


def test_depth_prefix_is_hidden_and_still_needed():
    assert key_split((encode_depth(200) + "model", "d")) == "model"
    names = [encode_depth(depth) + "model" for depth in range(300)]
    assert sorted(names, reverse=True) == names
    # The Groups page calls this. Once it honours `dependencies`, `encode_depth` can be deleted.
    order = dask.order.order({"a": 1, "b": 1}, dependencies={"a": set(), "b": {"a"}})
    assert order["b"] < order["a"]
