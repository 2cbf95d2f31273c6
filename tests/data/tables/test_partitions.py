"""A table has the same values, types and errors however it is partitioned."""

import pickle
import subprocess
import sys
from dataclasses import asdict
from functools import cache

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import confssl
from confssl import InputError, read_table
from confssl.config.dataset import DatasetConfig
from confssl.data.io.cache import Snapshot
from confssl.data.loading import build_table_step
from confssl.data.tables.measurements import load_measurements
from confssl.data.tables.reader import iter_table_partitions
from confssl.data.tables.type_inference import ColumnTypes
from tests.data.tables.random_tables import write_parquet, write_text
from tests.helpers import FILES_DIRECTORY, compute_frame

SINGLE_BLOCK = 10**9
CASES = FILES_DIRECTORY / "cases" / "tables"


def catch_error(read, *arguments):
    try:
        return read(*arguments)
    except InputError as error:
        return str(error)


def read_values(path, blocksize):
    return pd.concat(table.values for table in iter_table_partitions(str(path), "y", None, ColumnTypes("y"), blocksize))


def assert_same(actual, expected):
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    else:
        np.testing.assert_equal(actual, expected)


def run_steps(path, config, blocksize):
    compute_step = cache(lambda step: step.work(*map(compute_step, step.needs)))
    step = build_table_step("t", config, Snapshot.take(str(path)), blocksize)
    assert len(step.needs) > 1
    return compute_step(step)


@pytest.mark.parametrize(("write", "seeds"), [(write_text, 70), (write_parquet, 12)])
def test_blocksize_changes_no_value_type_line_or_message(tmp_path, write, seeds):
    rejected_count = 0
    for seed in range(seeds):
        (directory := tmp_path / str(seed)).mkdir()
        path = write(directory, seed)
        expected, actual = (
            catch_error(read_values, path, SINGLE_BLOCK),
            catch_error(read_values, path, 40 + seed * 7 % 200),
        )
        rejected_count += isinstance(expected, str)
        # Of several cells with the wrong mark, another may be reported first.
        if not (isinstance(expected, str) and "numbers alike" in expected and "numbers alike" in actual):
            assert_same(actual, expected)
    assert rejected_count < seeds / 2


@pytest.mark.parametrize("keys", [{}, {"keep": "n > 3", "sample": 20}, {"group": "n", "per_group": True}])
@pytest.mark.parametrize(("write", "seeds"), [(write_text, (1, 4, 5)), (write_parquet, (1, 2))])
def test_steps_of_run_match_whole_table(tmp_path, write, seeds, keys):
    for seed in seeds:
        (directory := tmp_path / str(seed)).mkdir()
        path = write(directory, seed)
        # Only numbers can be averaged.
        text_columns = list(read_values(path, SINGLE_BLOCK).select_dtypes(object)) if "per_group" in keys else []
        config = DatasetConfig(path="t", target="y", drop=text_columns, **keys)
        expected, actual = asdict(load_measurements(str(path), config)), asdict(run_steps(path, config, 200))
        assert len(expected["target"]) >= 10
        for name, value in expected.items():
            assert_same(actual[name], value)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"keep": "n > 99"}, "no row has a value of 'y'"), ({"group": "n", "per_group": True}, "is not numbers. Drop it")],
)
@pytest.mark.parametrize("write", [write_text, write_parquet])
def test_steps_of_run_raise_same_error_as_whole_table(tmp_path, write, keys, message):
    path, config = write(tmp_path, 1), DatasetConfig(path="t", target="y", **keys)
    with pytest.raises(InputError, match=message) as expected:
        load_measurements(str(path), config)
    assert catch_error(run_steps, path, config, 200) == str(expected.value)


@pytest.mark.parametrize(
    ("usual", "last", "expected"),
    [
        ("1.1", "1.10", ["1.1", "1.10"]),
        ("1.250", "1.234,5", [1250, 1234.5]),
        ("true", "auto", ["true", "auto"]),
        ("8", "auto", "line 203: column 'version' holds numbers, but here it has 'auto'"),
        ("8", '"9', "line 203: a quote is opened"),
        ("8", "Total", "line 203: 'Total' is a summary"),
    ],
)
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_last_row_determines_column_type(tmp_path, name, usual, last, expected):
    text = "Title\nversion;y\n" + f"{usual};1\n" * 200 + f"{last};2\n"
    with fsspec.open(tmp_path / name, "wb", compression="infer") as file:
        file.write(text.encode("utf-16"))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_table(tmp_path / name, "y", blocksize=150)
        return
    frame = read_table(tmp_path / name, "y", blocksize=150)
    table = compute_frame(frame)
    assert frame.npartitions > 5
    assert table["version"].tolist() == [expected[0]] * 200 + [expected[1]]
    assert frame.dtypes.equals(table.dtypes)
    assert frame.loc[200].compute()["y"].tolist() == [2]


@pytest.mark.parametrize("blocksize", [100, SINGLE_BLOCK])
def test_summary_label_in_unnamed_index_is_rejected(tmp_path, blocksize):
    (tmp_path / "t.csv").write_text(",a,y\n" + "0,1,2\n" * 99 + "Total,99,198\n")
    with pytest.raises(InputError, match="line 101: 'Total' is a summary"):
        read_values(tmp_path / "t.csv", blocksize)


def test_first_of_several_errors_is_reported(tmp_path):
    (tmp_path / "t.csv").write_text("a,y\n" + ("1,2\n" * 99 + "3\n") * 40)
    with pytest.raises(InputError, match="line 101: 1 cells"):
        read_table(tmp_path / "t.csv", blocksize=400)


def test_partitions_are_read_from_file_when_computed(tmp_path):
    table = pd.DataFrame({"a": np.arange(6000.0) % 7, "y": np.arange(6000.0)})
    table.to_csv(path := tmp_path / "t.csv", index=False)
    frame = pickle.loads(pickle.dumps(read_table(path, blocksize=30_000)))
    assert frame.npartitions > 1
    path.rename(tmp_path / "moved.csv")
    with pytest.raises(InputError, match="no such file"):
        frame.compute()
    (tmp_path / "moved.csv").rename(path)
    pd.testing.assert_frame_equal(frame.compute(), table)


@pytest.mark.parametrize("blocksize", [300, SINGLE_BLOCK])
@pytest.mark.parametrize("name", ["csv", "parquet"])
def test_values_are_writable(tmp_path, name, blocksize):
    table = pd.DataFrame({"a": [1, 2] * 50, "y": np.arange(100.0)})
    getattr(table, f"to_{name}")(tmp_path / f"t.{name}", index=False)
    actual = read_values(tmp_path / f"t.{name}", blocksize)
    actual.iloc[0] = -1
    assert actual.min().tolist() == [-1, -1]


def test_high_cardinality_labels_are_detected(tmp_path):
    (tmp_path / "t.csv").write_text("id,y\n" + "".join(f"{n},1\n" for n in range(6000)) + "007,2\n")
    assert read_values(tmp_path / "t.csv", 20_000)["id"].iloc[[7, -1]].tolist() == ["7", "007"]


def test_gzip_table_is_partitioned(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).integers(10**9, size=(30_000, 2)), columns=["a", "y"], dtype=float)
    table.to_csv(tmp_path / "t.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1})
    frame = read_table(tmp_path / "t.csv.gz", blocksize=100_000)
    assert frame.npartitions > 5
    pd.testing.assert_frame_equal(frame.compute(), table)


@pytest.mark.parametrize("blocksize", [100, SINGLE_BLOCK])
@pytest.mark.parametrize(("encoding", "word"), [("utf-8", "\u2212x"), ("utf-8", "é"), ("cp1252", "é")])
def test_last_row_determines_encoding(tmp_path, encoding, word, blocksize):
    (tmp_path / "t.csv").write_bytes(("a,y\n" + "b,1\n" * 5000 + f"{word},2\n").encode(encoding))
    assert read_values(tmp_path / "t.csv", blocksize * 50)["a"].iloc[-1] == word


def test_large_table_keeps_line_numbers(tmp_path):
    rows = np.arange(160_000)
    table = pd.DataFrame({"a": rows % 7, "y": rows / 2}, rows + 3, dtype=float)
    (tmp_path / "t.csv").write_text("Title\n" + table.to_csv(index=False))
    actual = read_values(tmp_path / "t.csv", SINGLE_BLOCK)
    pd.testing.assert_frame_equal(actual, table)


def test_parquet_file_is_partitioned(tmp_path):
    table = pd.DataFrame({"a": np.arange(100.0), "b": ["x", "z"] * 50})
    table.to_parquet(tmp_path / "t.parquet", row_group_size=10)
    frame = read_table(tmp_path / "t.parquet", blocksize=200)
    assert frame.npartitions > 5
    pd.testing.assert_frame_equal(frame.compute(), read_table(tmp_path / "t.parquet").compute())


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("last", [7, None, 2**53 + 1, -(2**53) - 1])
def test_last_parquet_row_determines_type_with_or_without_statistics(tmp_path, last, statistics):
    counts = [*range(38), last and last - np.sign(last).item(), last]
    table = pa.table({"n": counts, "on": [True] * 39 + [last and True], "s": [None] * 39 + ["x"], "y": np.arange(40.0)})
    pq.write_table(table, path := tmp_path / "t.parquet", row_group_size=10, write_statistics=statistics)
    actual = read_values(path, 100)
    assert_same(actual, read_values(path, SINGLE_BLOCK))
    assert actual["n"].nunique() == len(set(counts) - {None})


@pytest.mark.parametrize("blocksize", [100, SINGLE_BLOCK])
@pytest.mark.parametrize(
    ("first", "offset", "expected"),
    [
        (pd.Timestamp("2026-01-03"), "1D", "2026-01-03"),
        (pd.Timestamp("2026-01-03"), "1h", "2026-01-03 00:00:00"),
        (pd.Timestamp("2026-01-03"), "1ms", "2026-01-03 00:00:00.000"),
        (pd.Timestamp("2026-01-03", tz="UTC"), "1D", "2026-01-03 00:00:00+00:00"),
        (pd.Timedelta("2D"), "1D", "2 days"),
        (pd.Timedelta("2D"), "1h", "2 days 00:00:00"),
    ],
)
def test_parquet_times_have_labels_of_saved_models(tmp_path, first, offset, expected, blocksize):
    table = pd.DataFrame({"time": [first] * 38 + [None, first + pd.Timedelta(offset)], "y": np.arange(40.0)})
    table.to_parquet(tmp_path / "t.parquet")
    assert read_values(tmp_path / "t.parquet", blocksize)["time"].tolist()[:-1] == [expected] * 38 + [None]


def test_keep_is_checked_against_labels_of_all_partitions(tmp_path):
    versions = ["1.9", "1.11", "1.10"] * 30 + ["1.12"] * 12
    pd.DataFrame({"version": versions, "n": range(102), "y": range(102)}).to_csv(tmp_path / "t.csv", index=False)
    measurements = run_steps(tmp_path / "t.csv", DatasetConfig(path="t", target="y", keep="version == '1.12'"), 100)
    assert measurements.row_numbers.tolist() == list(range(90, 102))
    with pytest.raises(InputError, match="holds labels, not numbers"):
        run_steps(tmp_path / "t.csv", DatasetConfig(path="t", target="y", keep="version > 1.9"), 100)


def test_predict_parts_matches_predict():
    model = confssl.fit(CASES / "versions.csv", "y")
    parts = list(model.predict_parts(CASES / "versions.csv", blocksize=200))
    assert len(parts) > 3
    pd.testing.assert_frame_equal(pd.concat(parts), model.predict(CASES / "versions.csv", as_text=True))


def test_small_table_does_not_import_dask_dataframe():
    script = "import sys; from confssl.data.tables.reader import load_table as load; load(sys.argv[1]); "
    subprocess.run(
        [sys.executable, "-c", script + "assert 'dask.dataframe' not in sys.modules", CASES / "clean.csv"], check=True
    )
