"""Stored predictions, and runs in the directories of earlier releases."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl.store.journal import ARRAY_DIRECTORY, ArrayStore
from confssl.store.stored import FORMAT_VERSION
from tests.helpers import FILES_DIRECTORY


def test_arrays_are_deduplicated_and_survive_compaction(tmp_path):
    store, arrays = ArrayStore(tmp_path), [np.array([1, 2]), np.array([]), np.array([0.1, np.nan])]
    keys = store.add(arrays[:2]) + store.add([arrays[2]])
    assert store.add([arrays[0].copy()]) == keys[:1]
    [unused_key] = store.add([np.array([9.0])])
    store.compact([{"predictions": dict(enumerate(keys))}])
    reopened = ArrayStore(tmp_path)
    np.testing.assert_equal(reopened.read(keys), dict(zip(keys, arrays, strict=True)))
    assert unused_key not in reopened
    assert len(list((tmp_path / ARRAY_DIRECTORY).iterdir())) == 1


def test_arrays_in_truncated_file_are_absent(tmp_path):
    [key] = ArrayStore(tmp_path).add([np.arange(5)])
    [path] = (tmp_path / ARRAY_DIRECTORY).iterdir()
    path.write_bytes(path.read_bytes()[:-20])
    assert key not in ArrayStore(tmp_path)


@pytest.mark.parametrize("name", ["v1/run", "v2/run"])
def test_run_in_directory_of_earlier_format_archives_it_unchanged(matrix, client, tmp_path, name):
    del matrix["ssl"]
    matrix["demand"]["models"] = ["median"]
    path = shutil.copytree(FILES_DIRECTORY / name, tmp_path / "run")
    confssl.run(matrix, out=path, client=client, overwrite=True)
    for original in (FILES_DIRECTORY / name).iterdir():
        assert (path / "earlier/1" / original.name).read_bytes() == original.read_bytes()
    assert not (path / "journal.arrays").exists()
    assert json.loads((path / "run.json").read_text())["format_version"] == FORMAT_VERSION == 3
    assert set(pd.read_parquet(path / "predictions.parquet")["model"]) == {"median"}
