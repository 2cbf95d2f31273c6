import json
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd
from distributed import Client

import confssl
from confssl.config.loader import load_matrix
from confssl.data.jobs.fields import SWF_FIELDS
from confssl.data.task_graph import compute_steps
from confssl.studies.planning import create_steps, plan_run

FILES_DIRECTORY = Path(__file__).parent / "files"
TIMEOUT_SECONDS = 120
"""Long enough for an event that must occur, on a heavily loaded machine."""


def read_report(directory):
    """Return the report's HTML, without the attributes of table cells."""
    return re.sub(r"<td [^>]*>", "<td>", Path(directory, "report.html").read_text())


def list_journaled_models(directory):
    journal = directory / "journal.jsonl"
    return set(re.findall(r'"model": ?"(.*?)"', journal.read_text())) if journal.exists() else set()


def drop_timings(table):
    return table.drop(columns=["seconds", "shared_seconds"])


def write_toml(path, content):
    def format_value(item):
        if isinstance(item, dict):
            return "{" + ", ".join(f"{json.dumps(key)} = {format_value(inner)}" for key, inner in item.items()) + "}"
        return json.dumps(item)

    path.write_text("".join(f"{key} = {format_value(item)}\n" for key, item in content.items()))
    return path


def make_gated_estimator(directory, **params):
    """Return the `[estimators]` table of a model named gated, which blocks until `directory` has a file `gate`."""
    return {"gated": {"class": "tests.faulty.Gated", "params": {"gate": str(directory / "gate"), **params}}}


def create_threaded_client(**options):
    return Client(processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address="127.0.0.1:0", **options)


def run_successfully(matrix, client, **options):
    """Run the matrix, assert that no cell failed, and return the cells."""
    cells = confssl.run(matrix, client=client, **options)
    assert (cells["status"] == "ok").all(), cells["error"].dropna().tolist()
    return cells


def compute_outcomes_locally(matrix):
    """Return each cell with its outcome, computed in this process."""
    prepared = plan_run(load_matrix(matrix))
    steps = create_steps(prepared, prepared.cells)
    pairs = zip(steps, compute_steps(*steps), strict=True)
    return [pair for step, outcomes in pairs for pair in zip(step.cells, outcomes, strict=True)]


def format_swf_line(**fields):
    return " ".join(str(fields.get(name, -1)) for name in SWF_FIELDS)


def read_swf_fields(path):
    return pd.DataFrame(np.loadtxt(path, comments=";"), columns=SWF_FIELDS)


def write_swf(path, fields):
    np.savetxt(path, fields.to_numpy(), fmt="%.15g")
    return path


def compute_frame(frame):
    return frame.compute(scheduler="synchronous").reset_index(drop=True)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def read_line_containing(process, text):
    seen = []
    for line in process.stdout:
        if text in line:
            return line.strip()
        seen.append(line)
    raise AssertionError(f"the process ended without {text!r}:\n{''.join(seen)}")
