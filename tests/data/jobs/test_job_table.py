"""Job tables in the forms that users save. All jobs are simulated."""

import gzip

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl import InputError
from tests.data.jobs.job_logs import EPOCH, FIELDS, simulate_log
from tests.helpers import compute_frame

LOG = simulate_log(200)


def read_file(path, fields=FIELDS, **options):
    return compute_frame(confssl.read_jobs(path, fields, **options))


def read_text(tmp_path, text, fields, **options):
    (tmp_path / "jobs.csv").write_text(text)
    return read_file(tmp_path / "jobs.csv", fields, **options)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    LOG.to_csv(path := tmp_path_factory.mktemp("log") / "jobs.csv", index=False)
    return read_file(path)


def test_table_has_columns_of_swf(plain, files):
    assert set(confssl.read_swf(files / "jobs.swf").columns) <= set(plain.columns)
    assert plain["submit_time"].tolist() == [(t - pd.Timestamp(0)).total_seconds() for t in LOG["SubmittedAt"]]
    assert plain["wait_time"].tolist() == (LOG["StartedAt"] - LOG["SubmittedAt"]).dt.total_seconds().tolist()
    assert plain["run_time"].tolist() == (LOG["FinishedAt"] - LOG["StartedAt"]).dt.total_seconds().tolist()
    assert plain["requested_time"].tolist() == (60 * LOG["Walltime"]).tolist()
    assert set(zip(plain["state"], plain["status"], strict=True)) == {("COMPLETED", 1), ("TIMEOUT", 0)}
    assert plain["known_nodes_requested"].tolist() == LOG["nodes_requested"].astype(str).tolist()


def add_time_zone(log):
    dates = log.select_dtypes("datetime")
    return log.assign(**{name: dates[name].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo") for name in dates})


_SCRIPTS = ['#!/bin/sh\nsrun "a, b"\n\nexit', "", 'say "hi"', "one\ntwo"]
FILE_VARIANTS = {
    "index.csv": lambda: LOG.to_csv().encode() + b"Total,,,,,,12,,,,,,,\n",
    "units.csv": lambda: LOG.to_csv(index=False).replace("\n", "\n,,,,,-,-,-,-,-,,kWh,-\n", 1).encode(),
    "windows.csv": lambda: (
        b"\xef\xbb\xbfJobs of March\r\n\r\n" + LOG.to_csv(index=False, lineterminator="\r\n").encode()
    ),
    "german.csv": lambda: LOG.astype({"Walltime": float, "JobID": float}).to_csv(sep=";", decimal=",").encode(),
    "latin.tsv": lambda: LOG.assign(note="é\0").to_csv(sep="\t", index=False).encode("cp1252"),
    "joined.csv": lambda: (LOG[:90].to_csv(index=False) + "\n# April\n" + LOG[90:].to_csv(index=False)).encode(),
    "zones.csv.gz": lambda: gzip.compress(add_time_zone(LOG).to_csv(index=False).encode()),
    "scripts.csv": lambda: LOG.assign(script=np.resize(_SCRIPTS, len(LOG)), last=1).to_csv(index=False).encode(),
    "groups.parquet": lambda: LOG.astype({"Owner": "category", "JobID": float}).to_parquet(row_group_size=33),
    "zones.parquet": lambda: add_time_zone(LOG).set_index("JobID").to_parquet(),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_values_and_types_do_not_depend_on_format_or_partitioning(tmp_path, plain, name):
    (tmp_path / name).write_bytes(FILE_VARIANTS[name]())
    frame = confssl.read_jobs(tmp_path / name, FIELDS, blocksize=2900)
    assert frame.npartitions > 5
    assert frame.dtypes.to_dict() == plain.dtypes.to_dict()
    pd.testing.assert_frame_equal(compute_frame(frame), plain)


@pytest.mark.parametrize(
    ("field", "keys", "cells", "expected"),
    [
        ("run_time", {}, ["90", "1-02:00:05", "00:01:30.5", "0 days 01:00:00", "PT2M"], [90, 93605, 90.5, 3600, 120]),
        ("requested_time", {"unit": "minutes"}, ["90", "2:30", "2-12:00", "UNLIMITED"], [5400, 9000, 216000, np.nan]),
        ("requested_time", {"unit": "s"}, ["2:30", "-1", "NA"], [150, np.nan, np.nan]),
        ("requested_memory", {"unit": "MiB"}, ["2", "4G", "1.5 GiB", "8192kb"], [2048, 2**22, 1.5 * 2**20, 8192]),
        ("requested_cpus", {"unit": "millicores"}, ["3152", "500m"], [3.152, 0.5]),
        ("submit_time", {"unit": "ms"}, [f"{EPOCH}500"], [EPOCH + 0.5]),
        ("submit_time", {"format": "%d/%m/%Y %H:%M"}, ["01/03/2024 00:01"], [EPOCH + 60]),
        (
            "submit_time",
            {},
            ["2024-03-01T01:00:00+01:00", "1 Mar 2024 00:00:07", "2024-03-01"],
            [EPOCH, EPOCH + 7, EPOCH],
        ),
    ],
)
def test_units_and_notations(tmp_path, field, keys, cells, expected):
    text = "t,x\n" + "".join(f"5,{cell}\n" for cell in cells)
    jobs = read_text(tmp_path, text, {"submit_time": "t", field: {"column": "x", **keys}})
    np.testing.assert_array_equal(jobs[field], expected)


def test_usage_is_null_until_job_has_ended(tmp_path):
    rows = [
        "10,20,50,30,4,CANCELLED by 7",
        "10,20,,30,4,RUNNING",
        "10,0,0,0,4,pending",
        "10,,15,0,4,Canceled",
        "10,20,,30,4,",
    ]
    fields = {
        "submit_time": "a",
        "start_time": "b",
        "end_time": "c",
        "run_time": "d",
        "allocated_cpus": "e",
        "state": "f",
    }
    jobs = read_text(tmp_path, "\n".join(["a,b,c,d,e,f", *rows]), fields).fillna({"state": ""})
    actual = jobs[["wait_time", "run_time", "allocated_cpus", "status"]].fillna(-1).to_numpy().tolist()
    assert actual == [[10, 30, 4, 5], [10, -1, 4, -1], [-1, -1, -1, -1], [-1, -1, -1, 5], [10, -1, 4, -1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"user": "Ownr"}, "fields.user: no column is named 'Ownr'. Did you mean 'Owner'"),
        ({"runtime": "x"}, "unknown key 'runtime'. Did you mean 'run_time'"),
        ({"submit_time": None}, "submit_time"),
        ({"submit_time": "Owner"}, "line 2: 'u.*' in column 'Owner' is not a number or a date"),
        ({"wait_time": "StartedAt"}, "line 2: .* is not an unambiguous duration"),
        ({"start_time": "FinishedAt", "end_time": "StartedAt"}, "the median run_time is -"),
        ({"start_time": None}, "end_time alone"),
        ({"requested_time": {"column": "Walltime", "unit": "MiB"}}, "requested_time cannot be in 'MiB'"),
        ({"run_time": "Walltime"}, "cannot be both requested_time"),
        ({"known_at_submission": ["status"]}, "'status' is mapped to state"),
        ({"state": "gpus_allocated"}, "is not a known state"),
        ({"status": "energy_kwh"}, "Is it an exit_code"),
    ],
)
def test_invalid_mapping_is_rejected(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, LOG.to_csv(index=False), FIELDS | change)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("01/02/2024,5", "format ="),
        ("7,2:30", "unit ="),
        ('7,"1,234"', "decimal ="),
        ("7", "1 cells"),
        ('7,"5', "quote"),
    ],
)
def test_ambiguous_cell_error_has_line_number_in_any_block(tmp_path, line, message):
    text = "Title\nt,x\n" + "1,2\n\n" * 50 + line + "\n3,4\n"
    for blocksize in (200, 10**6):
        with pytest.raises(InputError, match=f"line 103: .*{message}"):
            read_text(tmp_path, text, {"submit_time": "t", "run_time": "x"}, blocksize=blocksize)


def test_overlapping_files_are_deduplicated_but_array_tasks_are_not(tmp_path):
    tasks = LOG.assign(
        JobID=LOG["JobID"] // 4, SubmittedAt=LOG["SubmittedAt"].groupby(LOG["JobID"] // 4).transform("min")
    )
    tasks[:120].to_csv(tmp_path / "day9.csv")
    tasks[80:].iloc[:, ::-1].to_parquet(tmp_path / "day10.parquet")
    expected = (LOG["FinishedAt"] - LOG["StartedAt"]).dt.total_seconds()
    assert sorted(read_file(tmp_path, blocksize=5000)["run_time"]) == sorted(expected)
    # Daily exports go by the end, so the tasks of one array may lie in several.
    tasks = tasks.assign(Owner="u1")
    tasks[::2].to_csv(tmp_path / "day9.csv")
    tasks[1::2].to_parquet(tmp_path / "day10.parquet")
    assert sorted(read_file(tmp_path)["run_time"]) == sorted(expected)


def test_spreadsheet_dates_need_unit(tmp_path):
    (path := tmp_path / "jobs.csv").write_text(
        "at,start,end\n45000.25,45000.25,45000.5\n45000.5,45000.5,45001\n45001.75,45001.75,45002\n"
    )
    with pytest.raises(confssl.InputError, match="as a spreadsheet writes dates"):
        confssl.read_jobs(path, {"submit_time": "at", "start_time": "start", "end_time": "end"})
    at, start, end = ({"column": name, "unit": "days"} for name in ("at", "start", "end"))
    jobs = confssl.read_jobs(path, {"submit_time": at, "start_time": start, "end_time": end}).compute()
    assert jobs["run_time"].tolist() == [21600, 43200, 21600]


def test_extreme_database_timestamps_are_null(tmp_path):
    ends = ["0001-01-01 00:00:00", "1900-01-01 00:00:00", "2038-01-19 03:14:07", "9999-12-31 23:59:59"]
    start = "2024-03-01 08:00:00"
    pd.DataFrame({"a": start, "b": start, "c": [*ends, "2024-03-01 08:01:00"]}).to_csv(tmp_path / "log.csv")
    jobs = read_file(tmp_path / "log.csv", {"submit_time": "a", "start_time": "b", "end_time": "c"})
    np.testing.assert_equal(jobs["run_time"].to_numpy(), [np.nan] * 4 + [60])


@pytest.mark.parametrize("owner", ["u1", "two\nlines"])
def test_rows_do_not_depend_on_blocksize(tmp_path, owner):
    LOG.assign(Owner=owner).to_csv(tmp_path / "log.csv", index=False)
    whole = read_file(tmp_path / "log.csv")
    pd.testing.assert_frame_equal(read_file(tmp_path / "log.csv", blocksize=5000), whole)


@pytest.mark.parametrize("blocksize", [100, 10**6])
@pytest.mark.parametrize(
    ("users", "encoding", "options"),
    [
        (["José", "Josè"], "cp1252", {}),
        (["José", "Josè"], "utf-16", {}),
        (["Łucja", "Łukasz"], "cp1250", {"encoding": "cp1250"}),
    ],
)
def test_non_ascii_names_are_decoded(tmp_path, users, encoding, options, blocksize):
    users = ["ann"] * 20 + users
    pd.DataFrame({"time": 1, "owner": users}).to_csv(tmp_path / "log.csv", encoding=encoding)
    jobs = read_file(tmp_path / "log.csv", {"submit_time": "time", "user": "owner"}, blocksize=blocksize, **options)
    assert jobs["user"].tolist() == users
