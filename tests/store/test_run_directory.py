"""confssl replaces only files that it wrote, or the output that the user named, and never an input."""

import json
import os
import shutil
import stat

import pandas as pd
import pytest

import confssl
from confssl import InputError
from confssl.data.io import cache
from confssl.data.io.cache import Snapshot
from tests.data.jobs.job_logs import scan_swf
from tests.helpers import FILES_DIRECTORY, compute_frame, write_toml

RUN_FILES = ["report.html", "dask-report.html", "cells.csv", "cells.parquet", "journal.jsonl", "run.json"]
RUN_FILES += ["journal.arrays", "journal.predictions"]


@pytest.fixture
def matrix(matrix):
    del matrix["demand"]
    matrix["ssl"]["models"] = ["chi"]
    return matrix


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and "lock" not in path.name}


def test_cache_evicts_no_foreign_file(files, tmp_path, monkeypatch):
    trace = shutil.copy(files / "jobs.swf", tmp_path)
    (tmp_path / f"{'0' * 64}.arrow").write_text("mine")
    (tmp_path / "directory").mkdir()
    other_files = read_files(tmp_path)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 200_000)
    for settings in "abcdef":
        compute_frame(scan_swf(trace, cache=cache.ParseCache(tmp_path, Snapshot.take(trace), settings)))
    assert other_files.items() <= read_files(tmp_path).items()
    assert 0 < len(list(tmp_path.glob("confssl-*"))) < 6


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("content", ["mine", json.dumps({"format_version": 1, "identity": "me"})])
@pytest.mark.parametrize("name", RUN_FILES)
def test_run_replaces_no_foreign_file(matrix, tmp_path, name, content, overwrite):
    (tmp_path / name).write_text(content)
    (tmp_path / ".lock").write_text("mine")
    with pytest.raises(InputError, match=name):
        confssl.run(matrix, out=tmp_path, overwrite=overwrite)
    assert read_files(tmp_path) == {tmp_path / name: content.encode()}
    assert (tmp_path / ".lock").read_text() == "mine"


def test_edited_outputs_and_inputs_are_not_replaced(matrix, client, cli, tmp_path):
    matrix["ssl"]["repeats"] = 12
    confssl.run(matrix, out=tmp_path / "out", client=client)
    cli("report", "out", "--export", "markdown")
    cli("report", "out", "--export", "markdown")
    timings = {"t": {"path": str(tmp_path / "out/cells.csv"), "target": "seconds"}}
    with pytest.raises(InputError, match="is an input"):
        confssl.run({"datasets": timings, "ssl": {"datasets": ["t"]}}, out=tmp_path / "out", overwrite=True)
    for name, command in {
        "export/gateway-scores.md": ("report", "out", "--export", "markdown"),
        "report.html": ("report", "out"),
        "cells.csv": ("run", write_toml(tmp_path / "m.toml", matrix), "--out", "out"),
    }.items():
        path = tmp_path / "out" / name
        path.write_text(edited := path.read_text() + "my remark")
        assert path.name in cli(*command, status=2).stderr
        assert path.read_text() == edited
        path.unlink()


def test_overwrite_never_replaces_an_input(files, cli, tmp_path):
    pd.read_csv(files / "gateway.csv")[:20].to_csv(tmp_path / "runs.csv", index=False)
    write_toml(
        tmp_path / "m.toml", {"datasets": {"t": {"path": "runs.csv", "target": "p"}}, "ssl": {"datasets": ["t"]}}
    )
    confssl.save_model(confssl.fit(tmp_path / "m.toml"), tmp_path / "model")
    (tmp_path / "link").symlink_to("runs.csv")
    os.link(tmp_path / "runs.csv", tmp_path / "hard_link")
    before = read_files(tmp_path)
    for *command, out in (
        ("fit", "runs.csv", "--target", "p", "./runs.csv"),
        ("fit", "m.toml", "link"),
        ("fit", "m.toml", "m.toml"),
        ("augment", "m.toml", "hard_link"),
        ("predict", "model", (tmp_path / "runs.csv").as_uri(), "runs.csv"),
        ("predict", "model", "runs.csv", "model"),
        ("suggest", "model", "--candidates", "runs.csv", "runs.csv"),
    ):
        assert "is an input" in cli(*command, "--out", out, "--overwrite", status=2).stderr
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_replaced_output_keeps_permissions_and_symlink(tmp_path, mode):
    (tmp_path / "model").touch()
    (tmp_path / "model").chmod(mode)
    (tmp_path / "latest").symlink_to("model")
    confssl.save_model(confssl.load_model(FILES_DIRECTORY / "v1/table.confssl"), tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()
    assert stat.S_IMODE((tmp_path / "model").stat().st_mode) == mode
    assert confssl.load_model(tmp_path / "model").target == "p"
