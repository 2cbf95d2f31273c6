"""The result does not depend on how an export is split into blocks and files."""

import gzip
import random
import zlib
from itertools import pairwise

import dask
import pandas as pd
import pytest

from bench.peers.sacct_export import write_export
from confssl import InputError, read_sacct
from confssl.data.io.text import TextBlock
from confssl.data.jobs.sacct import reader
from tests.data.jobs.sacct.exports import format_export, scan_in_order, scan_sacct
from tests.data.jobs.sacct.test_jobs import CASES, GB, NULL, RESIZED, assert_values, format_time, make_record
from tests.helpers import compute_frame

NAMES = ["plain", "plain", "a|b", "a\nb", "a\n|b\nc", "é\n\n  z", "x\ny|z", ""]
COLUMNS = ["JobID", "User", "Submit", "Start", "ElapsedRaw", "State", "ReqCPUS", "NTasks", "MaxRSS", "TotalCPU"]


def generate_irregular_export(seed):
    """Mix arrays, components, requeues, resizes, duplicates, orphan steps, multi-line names and malformed lines."""
    rng, records = random.Random(seed), []
    for number in range(2, 30):
        job_id = rng.choice([f"{number}", f"7_{number}", f"9+{number}", f"{number}_[1-5%2]", "5"])
        for attempt, state in enumerate([*rng.sample(["REQUEUED", "RUNNING", "RESIZING"], rng.randrange(2)), "FAILED"]):
            records.append(make_record(job_id, 900 * number + 100 * attempt, State=state, User=f"u{number % 3}"))
            for step in ["batch", "0"][: rng.randrange(3) * ("[" not in job_id)]:
                usage = {"NTasks": 2, "MaxRSS": f"{rng.randrange(9)}M", "TotalCPU": f"00:{number}"}
                records.append(make_record(f"{job_id}.{step}", 900 * number, **usage))
    records = [fields | {"JobName": rng.choice(NAMES)} for fields in [*records, *RESIZED, *records[20:30]]]
    for _ in range(5):
        records.insert(rng.randrange(len(records)), records.pop(rng.randrange(len(records))))
    records[3]["Start"], records[-3]["Submit"] = "2026-02-30T00:00:00", "1772400000"
    columns = list(COLUMNS)
    columns.insert([0, 2, len(columns)][seed % 3], "JobName")
    columns += ["Comment"] * (seed % 6 == 3)
    lines = format_export(records, columns).splitlines()
    for malformed_line in (lines[0], "sacct: error: lost", "77|u1|2026-03", ""):
        lines.insert(rng.randrange(1, len(lines)), malformed_line)
    return rng.choice(["\n", "\r\n"]).join(lines), rng


@pytest.mark.parametrize("seed", [0, 1, 2, 3])
def test_rows_do_not_depend_on_blocksize(tmp_path, seed):
    text, rng = generate_irregular_export(seed)
    (path := tmp_path / "export").write_bytes(text.encode())
    whole = scan_in_order(path)
    assert len(whole) == sum(bool(line.strip()) for line in text.splitlines())
    assert whole["skipped"].nunique() >= 6
    pd.testing.assert_frame_equal(scan_in_order(path, blocksize=rng.randrange(500, 1500)), whole)


@pytest.mark.parametrize("seed", range(12))
def test_block_boundary_after_any_line_preserves_names(tmp_path, seed):
    text, rng = generate_irregular_export(seed)
    (path := tmp_path / "export").write_bytes(text.encode())
    url, layout, lines = str(path), reader.ExportLayout.from_head("", text, ()), text.encode().splitlines(True)
    blocks, offset = [], 0
    for start, stop in pairwise([0, *sorted(rng.sample(range(1, len(lines)), 12)), len(lines)]):
        content = b"".join(lines[start:stop])
        blocks.append(
            TextBlock(url, start=offset, size=len(content), first_line=start + 1, checksum=zlib.crc32(content))
        )
        offset += len(content)
    partitions = [reader._ExportBlock(url, layout, blocks, index).parse() for index in range(len(blocks))]
    expected = reader._ExportBlock(url, layout, [TextBlock(url)], 0).parse()
    pd.testing.assert_frame_equal(pd.concat(partitions, ignore_index=True), expected)
    assert max(map(len, partitions)) < len(expected) / 2


@pytest.mark.parametrize("case", sorted(CASES.glob("*.txt")), ids=lambda path: path.stem)
def test_jobs_are_in_file_order(case):
    blocksize = case.stat().st_size // 2
    pd.testing.assert_frame_equal(compute_frame(read_sacct(case, blocksize=blocksize)), compute_frame(read_sacct(case)))


def test_malformed_fraction_is_computed_per_file(tmp_path):
    valid_text, path = format_export([make_record(job) for job in range(39)]), tmp_path / "export"
    path.write_text(valid_text + f"99|{'x' * 100}\n" * 10)
    assert scan_in_order(path, blocksize=600)["skipped"].str.contains("first on line 41: 2 fields").sum() == 10
    path.write_text(valid_text + f"99|{'x' * 100}\n" * 11)
    with pytest.raises(InputError, match=r"line 41: .* 11 of 51 lines"):
        scan_in_order(path, blocksize=600)


def test_first_malformed_line_is_reported_per_file(tmp_path):
    for name, job_count, suffix in (("a", 9, "99|x\n" * 2), ("b", 9, ""), ("c", 5, "99|x|y\n")):
        (tmp_path / name).write_text(format_export([make_record(job) for job in range(job_count)]) + suffix)
    errors = scan_in_order(tmp_path)["skipped"].str.extract(r"first on (line \d+: \d fields)")[0].dropna()
    assert errors.tolist() == ["line 11: 2 fields", "line 11: 2 fields", "line 7: 3 fields"]


def test_long_export_with_other_time_format_is_rejected_before_reading(tmp_path):
    (tmp_path / "export").write_text(
        format_export([make_record(job, Submit="03/01", JobName="x" * 900) for job in range(300)])
    )
    with pytest.raises(InputError, match="line 2: submit is '03/01'"):
        scan_sacct(tmp_path / "export")


def test_no_task_holds_whole_export(tmp_path):
    write_export(path := tmp_path / "export", 6000, 0)
    sizes = []

    def measure(_key, result, *_):
        sizes.append(dask.sizeof.sizeof(result))

    with dask.callbacks.Callback(posttask=measure):
        partitions = dask.compute(*scan_sacct(path, blocksize=100_000).to_delayed(), scheduler="synchronous")
    assert sum(map(len, partitions)) == 6000
    assert max(map(len, partitions)) < 6000 / 8
    assert max(sizes) < path.stat().st_size / 2


MONDAY = [
    make_record("1", User="ann", Cluster="a"),
    make_record("1.batch", MaxRSS="1G", TotalCPU="00:50", Cluster="a"),
    make_record("2", 10, 30, User="bob", State="RUNNING", Cluster="a"),
    make_record("2.batch", 10, 30, MaxRSS="9G", TotalCPU="00:20", State="RUNNING", Cluster="a"),
    make_record("3_[1-4%2]", 20, 0, User="ann", State="PENDING", Start="Unknown", Cluster="a"),
]
TUESDAY = [
    {"User": "ann"} | make_record("1"),
    make_record("1.batch", MaxRSS="1G", TotalCPU="00:50"),
    make_record("2", 10, 500, User="bob"),
    make_record("2.batch", 10, 500, MaxRSS="2G", TotalCPU="01:00"),
    make_record("3_1", 20, 70, User="ann", Start=format_time(90)),
    make_record("3_[2-4%2]", 20, 0, User="ann", State="PENDING", Start="Unknown"),
]


@pytest.mark.parametrize("blocksize", [200, 10**6])
@pytest.mark.parametrize("names", ["ab", "ba"], ids=["oldest first", "newest first"])
def test_overlapping_exports_with_different_columns_count_once(tmp_path, names, blocksize):
    (tmp_path / f"{names[0]}.txt").write_text(format_export(MONDAY))
    (tmp_path / f"{names[1]}.txt.gz").write_bytes(gzip.compress(format_export(TUESDAY).encode()))
    (tmp_path / "holiday.txt").touch()
    jobs = compute_frame(read_sacct(tmp_path, blocksize=blocksize)).sort_values("job_id")
    assert_values(jobs, job_id=["1", "2", "3_1", "3_[2-4%2]"], run_time=[100, 500, 70, NULL])
    assert_values(jobs, used_memory=[GB, 2 * GB, NULL, NULL], total_cpu_s=[50, 60, NULL, NULL])


def test_duplicate_with_more_columns_wins_tie(tmp_path):
    (tmp_path / "a").write_text(format_export(MONDAY[:2]))
    (tmp_path / "b").write_text(format_export([make_record("1")]))
    assert_values(compute_frame(read_sacct(tmp_path)), user=["ann"], used_memory=[GB])


def test_files_use_common_job_id_column(tmp_path):
    (tmp_path / "a").write_text(format_export([make_record("3_1", JobIDRaw=4)]))
    (tmp_path / "b").write_text(format_export([make_record("4")]).replace("JobID", "JobIDRaw"))
    assert_values(compute_frame(read_sacct(tmp_path)), job_id=["4"])
    (tmp_path / "c").write_text(format_export([make_record("3_1")]))
    with pytest.raises(InputError, match=r"c has JobID and .*b has JobIDRaw"):
        read_sacct(tmp_path)
