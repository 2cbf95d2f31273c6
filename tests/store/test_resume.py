import json
import shutil
import zipfile

import pandas as pd
import pytest

import confssl
from confssl import InputError
from confssl.store.run_directory import lock_directory
from tests.helpers import drop_timings, make_gated_estimator, write_toml

KEYS = ["dataset", "model", "repeat", "confidence", "fraction", "max_depth", "min_info_gain"]


@pytest.fixture
def matrix(matrix, few_settings):
    matrix["ssl"] |= {"models": ["chi", "bagging"], "labeller": "graph", "pseudo_weight": 0.3}
    matrix["demand"]["models"] = ["tree", "median"]
    return matrix


@pytest.fixture
def no_pool(matrix):
    matrix["ssl"]["models"] = ["chi"]


def select_reused(before, after):
    """A recomputed cell would not have exactly the same time."""
    merged = before.merge(after, on=KEYS)
    return merged[merged["seconds_x"] == merged["seconds_y"]]


def test_larger_matrix_computes_only_new_cells(matrix, client, tmp_path):
    first = confssl.run(matrix, out=tmp_path, client=client)
    matrix["ssl"] |= {
        "models": ["chi", "bagging", "self-training"],
        "confidence": [0.9, 0.99],
        "fraction": [0.3, 0.45, 0.9],
        "repeats": 2,
    }
    matrix["demand"]["max_depth"] = [0, 2, 5, 7]
    second = confssl.run(matrix, out=tmp_path, client=client)
    assert len(select_reused(first, second)) == len(first)
    pd.testing.assert_frame_equal(
        drop_timings(second), drop_timings(confssl.run(matrix, client=client)), check_exact=True
    )


def test_finished_run_starts_no_cluster(matrix, no_pool, client, cli, tmp_path):
    confssl.run(matrix, out=tmp_path / "out", client=client)
    assert (
        cli("run", write_toml(tmp_path / "m.toml", matrix), "--out", "out").stderr
        == "8 cells: 0 done, 0 failed, 8 reused\n"
    )


def test_changed_data_is_recomputed_and_earlier_results_are_archived(matrix, client, files, tmp_path):
    matrix["datasets"]["gateway"]["path"] = str(path := shutil.copy(files / "gateway.csv", tmp_path))
    first = confssl.run(matrix, out=tmp_path / "out", client=client)
    pd.read_csv(path)[1:].to_csv(path, index=False)
    assert set(select_reused(first, confssl.run(matrix, out=tmp_path / "out", client=client))["dataset"]) == {"jobs"}
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out/earlier/1/cells.parquet"), first, check_dtype=False)


def test_different_matrix_requires_overwrite(matrix, client, tmp_path):
    first = confssl.run(matrix, out=tmp_path, client=client)
    stored = (tmp_path / "journal.jsonl").read_bytes()
    matrix["ssl"]["classes"] = 3
    with pytest.raises(InputError, match=r"different matrix.*--overwrite"):
        confssl.run(matrix, out=tmp_path, client=client)
    assert (tmp_path / "journal.jsonl").read_bytes() == stored
    assert set(select_reused(first, confssl.run(matrix, out=tmp_path, client=client, overwrite=True))["dataset"]) == {
        "jobs"
    }
    assert (tmp_path / "earlier/1/journal.jsonl").read_bytes() == stored


def test_changed_model_code_is_recomputed(matrix, cli, tmp_path):
    del matrix["demand"]
    matrix["ssl"] |= {"models": ["chi", "mine.Model"], "task": "regression"}
    source = (
        "from sklearn.linear_model import Ridge\nclass Model(Ridge):\n    def predict(self, X): return "
        "super().predict(X) * {}\n"
    )
    errors = []
    for factor in ("1", "0.5"):
        (tmp_path / "mine.py").write_text(source.format(factor))
        result = cli("run", write_toml(tmp_path / "m.toml", matrix))
        errors.append(pd.read_csv(tmp_path / "results/m/cells.csv")["mae"][1])
    assert "1 done, 0 failed, 1 reused" in result.stderr
    assert errors[1] > errors[0]


def test_failed_cells_and_truncated_entry_are_recomputed(matrix, no_pool, client, tmp_path):
    matrix["estimators"] = make_gated_estimator(tmp_path, fail=True)
    matrix["demand"]["models"] = ["gated", "median"]
    first = confssl.run(matrix, out=tmp_path / "out", client=client)
    assert "OSError: the gate is shut" in first["error"].dropna().item()
    journal = tmp_path / "out/journal.jsonl"
    lines = sorted(journal.read_text().splitlines(), key=lambda line: '"median"' in line)
    journal.write_text("\n".join(lines)[:-20])
    (tmp_path / "gate").touch()
    second = confssl.run(matrix, out=tmp_path / "out", client=client)
    assert (second["status"] == "ok").all()
    assert set(second["model"]) - set(select_reused(first, second)["model"]) == {"gated", "median"}


def test_second_run_in_locked_directory_is_rejected(matrix, cli, tmp_path):
    with lock_directory(tmp_path / "out"):
        assert (
            "another run is writing"
            in cli("run", write_toml(tmp_path / "m.toml", matrix), "--out", "out", status=2).stderr
        )


def test_foreign_files_and_newer_formats_are_rejected(matrix, tmp_path):
    (tmp_path / "cells.csv").write_text("mine")
    with pytest.raises(InputError, match=r"already holds a cells\.csv"):
        confssl.run(matrix, out=tmp_path)
    (tmp_path / "cells.csv").unlink()
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        confssl.run(matrix, out=tmp_path)


def test_data_may_be_at_fsspec_url(matrix, no_pool, client, files, tmp_path):
    local = confssl.run(matrix, client=client)
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.write(files / "gateway.csv", "gateway.csv")
    matrix["datasets"]["gateway"]["path"] = f"zip://gateway.csv::{tmp_path / 'data.zip'}"
    matrix["datasets"]["jobs"]["path"] = "jobs.swf"
    pd.testing.assert_frame_equal(drop_timings(confssl.run(matrix, files.as_uri(), client=client)), drop_timings(local))


def test_journal_without_manifest_is_reused(matrix, no_pool, client, tmp_path):
    first = confssl.run(matrix, out=tmp_path, client=client)
    (tmp_path / "run.json").unlink()
    with pytest.raises(InputError, match="different matrix"):
        confssl.run(matrix | {"seed": 1}, out=tmp_path, client=client)
    assert len(select_reused(first, confssl.run(matrix, out=tmp_path, client=client))) == len(first)
