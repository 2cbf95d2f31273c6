import os
import resource
import signal
import sys
from contextlib import suppress

import pandas as pd
import psutil
import pytest

import confssl
from tests.helpers import (
    TIMEOUT_SECONDS,
    drop_timings,
    make_gated_estimator,
    read_line_containing,
    wait_until,
    write_toml,
)


def list_session_processes(process):
    processes = []
    for other in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE:
                processes.append(other)
    return processes


def limit_file_sizes():
    # Python would leave truncated bytecode behind, which breaks every later import.
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))


@pytest.fixture
def blocked_matrix(matrix, few_settings, tmp_path):
    """A matrix that cannot finish until the file `gate` exists."""
    matrix["estimators"] = make_gated_estimator(tmp_path)
    matrix["ssl"] |= {"models": ["chi", "self-training", "bagging", "gated"], "labeller": "graph", "pseudo_weight": 0.3}
    matrix["demand"]["models"] = ["tree"]
    return matrix


def test_run_resumes_with_same_scores_after_every_kind_of_interruption(blocked_matrix, start, tmp_path):
    command = ("confssl", "run", write_toml(tmp_path / "m.toml", blocked_matrix), "--out", "out", "--workers", "2")
    journal = tmp_path / "out/journal.jsonl"

    def count_entries():
        return journal.read_bytes().count(b"\n") if journal.exists() else 0

    def wait_for_exit(run):
        run.wait(TIMEOUT_SECONDS)
        wait_until(lambda: not list_session_processes(run))
        output = run.stdout.read()
        assert "Traceback" not in output or run.returncode == -signal.SIGKILL, output
        return output

    run = start(*command, fresh=True)
    wait_until(lambda: len(list_session_processes(run)) > 1)
    run.kill()
    wait_for_exit(run)

    run = start(*command, preexec_fn=limit_file_sizes)
    assert "could not be written" in wait_for_exit(run)
    assert run.returncode == 1

    before, run = count_entries(), start(*command)
    wait_until(lambda: count_entries() > before)
    run.kill()
    wait_for_exit(run)

    run = start(*command, fresh=True)
    read_line_containing(run, "Dashboard")
    os.killpg(run.pid, signal.SIGINT)
    assert "Run the same command again" in wait_for_exit(run)
    assert run.returncode == 130

    for pid_file in tmp_path.glob("gate.*.pid"):
        pid_file.unlink()
    run = start(*command)
    os.kill(int(wait_until(lambda: list(tmp_path.glob("gate.*.pid")))[0].suffixes[0][1:]), signal.SIGKILL)
    (tmp_path / "gate").touch()
    assert "0 failed, 0 reused" not in wait_for_exit(run)
    assert run.returncode == 0
    actual = pd.read_parquet(tmp_path / "out/cells.parquet")
    pd.testing.assert_frame_equal(
        drop_timings(actual), drop_timings(confssl.run(blocked_matrix)), check_exact=True, check_dtype=False
    )


def test_only_cells_of_faulty_models_fail(matrix, few_settings, start, tmp_path):
    expected_errors = {
        "Raising": ("failed", "ZeroDivisionError: planted"),
        "Exiting": ("failed", "SystemExit"),
        "Crashing": ("failed", "killed its worker"),
        "MemoryExhausting": ("failed", "memory limit"),
        "Hanging": ("timeout", "timeout of 12 s"),
    }
    matrix["timeout"] = 12
    matrix["ssl"] |= {
        "models": ["chi", "bagging", *(f"tests.faulty.{name}" for name in expected_errors)],
        "labeller": "graph",
    }
    matrix["demand"]["models"] = ["tree", "tests.faulty.Crashing"]
    run = start("confssl", "run", write_toml(tmp_path / "m.toml", matrix), "--workers", "2", "--memory-limit", "1GB")
    output = run.stdout.read()
    assert run.wait() == 1, output
    assert "Traceback" not in output, output
    wait_until(lambda: not list_session_processes(run))
    table = pd.read_parquet(tmp_path / "results/m/cells.parquet")
    assert len(table) == 16
    for cell in table.itertuples():
        status, reason = expected_errors.get(cell.model.removeprefix("tests.faulty."), ("ok", ""))
        assert cell.status == status, cell
        assert reason in str(cell.error)
    assert "ZeroDivisionError" in (tmp_path / "results/m/report.html").read_text()
