"""Runs on `dask scheduler` and `dask worker`, started as a user would."""

import os
import platform
import resource
import shutil
import subprocess
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from distributed import Client

import confssl
from confssl import InputError
from tests.helpers import (
    TIMEOUT_SECONDS,
    create_threaded_client,
    drop_timings,
    list_journaled_models,
    make_gated_estimator,
    read_line_containing,
    wait_until,
    write_toml,
)
from tests.runner.helpers import start_scheduler, start_worker


@pytest.fixture
def matrix(matrix, tmp_path):
    del matrix["ssl"]
    matrix["estimators"] = make_gated_estimator(tmp_path)
    matrix["demand"]["models"] = ["tree", "gated"]
    return matrix


@pytest.fixture
def tls(tmp_path, monkeypatch):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    roles = dict.fromkeys(("scheduler", "worker", "client"), {"key": str(key), "cert": str(certificate)})  # noqa: RUF024
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION", "True")
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TLS", repr({"ca-file": str(certificate), **roles}))


def test_workers_join_and_leave_over_tls(matrix, tls, start, tmp_path):
    _, address = start_scheduler(start, tmp_path, "tls")
    assert address.startswith("tls://")
    run = start("confssl", "run", write_toml(tmp_path / "m.toml", matrix), "--scheduler", address)
    read_line_containing(run, "Waiting for a worker")
    first = start_worker(start, address)
    wait_until((tmp_path / f"gate.{first.pid}.pid").exists)
    second = start_worker(start, address)
    first.kill()
    wait_until((tmp_path / f"gate.{second.pid}.pid").exists)
    (tmp_path / "gate").touch()
    assert run.wait(TIMEOUT_SECONDS) == 0, run.stdout.read()
    with create_threaded_client() as threads:
        expected = confssl.run(matrix, client=threads)
    pd.testing.assert_frame_equal(
        drop_timings(pd.read_parquet(tmp_path / "results/m/cells.parquet")), drop_timings(expected), check_dtype=False
    )


def test_incompatible_workers_are_reported_first_and_lost_scheduler_ends_run(matrix, start, files, tmp_path):
    scheduler, address = start_scheduler(start, tmp_path)
    package = Path(confssl.__file__).parent
    (tmp_path / "absent/confssl").mkdir(parents=True)
    (tmp_path / "absent/confssl/__init__.py").write_text("raise ModuleNotFoundError(\"No module named 'confssl'\")")
    shutil.copytree(package, tmp_path / "other/confssl")
    (tmp_path / "other/confssl/models/added.py").write_text("# Another version.")
    with Client(address) as client:
        for name, message in {"absent": "cannot load the code", "other": "confssl code is .* on this client"}.items():
            environment = os.environ | {"PYTHONPATH": f"{tmp_path / name}:{os.environ['PYTHONPATH']}"}
            worker = start_worker(start, address, env=environment, fresh=True)
            with pytest.raises(InputError, match=rf"worker tcp.*{message}"):
                confssl.run(matrix, client=client)
            worker.kill()
            wait_until(lambda: not client.nthreads())

        worker = start_worker(start, address)
        fsspec.filesystem("memory").pipe("/jobs.swf", (files / "jobs.swf").read_bytes())
        with pytest.raises(InputError, match=r"memory://jobs\.swf is absent"):
            confssl.run(matrix | {"datasets": {"jobs": {"path": "memory://jobs.swf"}}}, client=client)
    assert not list(tmp_path.glob("gate.*.pid"))

    # A pending request retries the connection for this long, by default 30 s.
    short_timeout = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "8s"}
    run = start("confssl", "run", write_toml(tmp_path / "m.toml", matrix), "--scheduler", address, env=short_timeout)
    wait_until((tmp_path / f"gate.{worker.pid}.pid").exists)
    wait_until(lambda: {"data", "tree"} <= list_journaled_models(tmp_path / "results/m"))
    scheduler.kill()
    output = run.stdout.read()
    assert run.wait() == 1
    assert "the scheduler was lost" in output
    assert "Traceback" not in output, output


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_local_workers_reuse_freed_memory(client):
    def count_page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(200):
            bytearray(1 << 20)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    # With Dask's default environment, each of the 200 arrays faults in all of its 256 pages.
    assert client.submit(count_page_faults, pure=False).result() < 200 * 256 / 10


def test_report_is_written_if_scheduler_blocks_performance_report(matrix, client, tmp_path, capsys):
    matrix["demand"]["models"] = ["median"]
    confssl.run(matrix, out=tmp_path, client=client)
    assert "Dask's performance report was not saved" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("*.html")] == ["report.html"]


def test_user_module_reaches_worker_without_shared_file_system(matrix, start, tmp_path):
    """The files are deleted after the client has read them, and before the worker joins."""
    project = tmp_path / "project"
    (project / "kit").mkdir(parents=True)
    (project / "kit/levels.py").write_text("LEVEL = 1e8")
    (project / "mine.py").write_text(
        "from sklearn.dummy import DummyRegressor\nclass Model(DummyRegressor):\n    def predict(self, X):\n"
        "        from kit.levels import LEVEL\n        return X[:, 0] * 0 + LEVEL\n"
    )
    matrix["demand"]["models"] = ["mine.Model"]
    _, address = start_scheduler(start, tmp_path, fresh=True)
    run = start("confssl", "run", write_toml(project / "m.toml", matrix), "--scheduler", address)
    read_line_containing(run, "Waiting for a worker")
    shutil.rmtree(project)
    start_worker(start, address, fresh=True)
    assert run.wait(TIMEOUT_SECONDS) == 0, run.stdout.read()
    assert pd.read_parquet(tmp_path / "results/m/cells.parquet")["mae"].item() == pytest.approx(1e8, rel=1e-3)
