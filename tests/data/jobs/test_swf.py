import bz2
import gzip
import lzma

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from confssl import InputError, read_swf
from confssl.data.io.cache import ParseCache, Snapshot
from confssl.data.jobs import swf
from tests.data.jobs.helpers import load_trace
from tests.data.jobs.job_logs import scan_swf
from tests.helpers import FILES_DIRECTORY, compute_frame, format_swf_line

JOB = {"run_time": 100, "allocated_cpus": 4, "cpu_time_per_cpu": 50, "used_memory_per_cpu": 10, "requested_cpus": 3}
LINES = [
    format_swf_line(job_id=n, submit_time=10 * n, requested_memory_per_cpu=20, status=1, **JOB) for n in range(1, 6)
]
CLEAN = "\n".join(LINES) + "\n"


def read_content(directory, text, name="jobs.swf", **options):
    (directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return compute_frame(read_swf(directory / name, **options))


def test_amounts_are_job_totals_and_missing_values_are_null(tmp_path):
    job = read_content(tmp_path, CLEAN).iloc[0]
    assert job[["used_cpus", "used_memory", "requested_memory"]].tolist() == [2, 40, 60]
    assert job[["wait_time", "user", "requested_time"]].isna().all()


@pytest.mark.parametrize(
    "text",
    [
        b"; Computer: caf\xe9\n;\n" + CLEAN.encode(),
        "\ufeff; MaxJobs: 99\n" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        CLEAN.replace(" ", " \t  "),
        CLEAN.replace("\n", "\n\n  ; a comment in mid-file\n"),
        CLEAN.replace("\n", " node-7 extra text\n"),
        CLEAN.replace("\n", " node-7\n", 2),
        CLEAN.replace("\n", " \n   "),
        CLEAN.replace("\n", ";why\n"),
        CLEAN.replace(" 100 ", " 100.00 ").replace("-1", "-1.0"),
        "\n".join(
            [
                *LINES[:2],
                *(format_swf_line(job_id=2, submit_time=20, run_time=50, status=s) for s in (2, 3)),
                *LINES[2:],
            ]
        ),
    ],
    ids=[
        "header",
        "BOM",
        "CRLF",
        "CR",
        "no final newline",
        "padding",
        "comments",
        "extra columns",
        "some extra columns",
        "margins",
        "comments after fields",
        "fractions",
        "segments",
    ],
)
def test_format_variants_match_clean_file(tmp_path, text):
    pd.testing.assert_frame_equal(read_content(tmp_path, text), read_content(tmp_path, CLEAN))


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)])
def test_compressed_files(tmp_path, suffix, compress):
    pd.testing.assert_frame_equal(
        read_content(tmp_path, compress(CLEAN.encode()), f"jobs.swf.{suffix}"), read_content(tmp_path, CLEAN)
    )


def test_unordered_absolute_and_fractional_times_are_sorted(tmp_path):
    times = [1.7e9 + 5.5, 1.7e9 + 1.25, 1.7e9 + 5.5, 1.7e9]
    read_content(
        tmp_path, "\n".join(format_swf_line(job_id=n, submit_time=t, run_time=1 - n) for n, t in enumerate(times))
    )
    trace = load_trace(tmp_path / "jobs.swf")
    assert trace["job_id"].tolist() == [3, 1, 0, 2]
    assert trace["submit_time"].tolist() == sorted(times)
    assert trace.is_invalid.tolist() == [True, False, False, False]


@given(
    st.lists(st.sampled_from([*LINES, "; note", "", format_swf_line(submit_time=0.5)]), max_size=12),
    st.integers(8, 400),
    st.sampled_from(["\n", "\r\n"]),
)
def test_rows_do_not_depend_on_blocksize(tmp_path_factory, lines, blocksize, line_ending):
    directory = tmp_path_factory.mktemp("swf")
    rows = read_content(directory, line_ending.join(lines), blocksize=blocksize)
    assert len(rows) == sum(line[:1] not in ("", ";") for line in lines)
    pd.testing.assert_frame_equal(rows, read_content(directory, line_ending.join(lines)))


def test_segments_without_summary_are_merged():
    jobs = compute_frame(read_swf(FILES_DIRECTORY / "cases/pieces.swf"))
    assert jobs[["job_id", "wait_time", "run_time", "status"]].to_numpy().tolist() == [[1, 5, 300, 1], [2, 5, 50, 1]]
    assert jobs["end_time"][0] == 325


def format_segment(status, run_time, cpus=4, **fields):
    sizes = {"allocated_cpus": cpus, "requested_cpus": cpus, "used_memory_per_cpu": run_time}
    return format_swf_line(
        job_id=9, status=status, run_time=run_time, wait_time=7, cpu_time_per_cpu=10, **sizes, **fields
    )


SEGMENTS = [format_segment(2, 100, submit_time=5), format_segment(2, 300, cpus=2), format_segment(4, 50, cpus=2)]


@pytest.mark.parametrize("blocksize", [50, 170, 10**6])
@pytest.mark.parametrize(
    "segments",
    [SEGMENTS, SEGMENTS[::-1], [line.replace("9 -1", "9 5", 1) for line in SEGMENTS]],
    ids=["in order", "reversed", "submission repeated"],
)
def test_distant_segments_are_merged(tmp_path, segments, blocksize):
    jobs = read_content(tmp_path, f"\n{CLEAN}".join(segments), blocksize=blocksize)
    (job,) = jobs[jobs["job_id"] == 9].to_dict("records")
    expected = {"submit_time": 5, "wait_time": 7, "requested_cpus": 4, "allocated_cpus": 4, "run_time": 450}
    expected |= {"status": 0, "used_memory": 600, "used_cpus": 80 / 450, "end_time": 476}
    assert {name: job[name] for name in expected} == pytest.approx(expected)
    assert len(jobs) == 11
    assert len(compute_frame(scan_swf(tmp_path / "jobs.swf", blocksize))) == 13


@pytest.mark.parametrize("blocksize", [50, 10**6])
@pytest.mark.parametrize("order", [1, -1])
def test_summary_is_used_with_end_time_of_last_segment(tmp_path, blocksize, order):
    lines = [format_segment(0, 444, submit_time=5), CLEAN, "\n".join(SEGMENTS)][::order]
    jobs = read_content(tmp_path, "\n".join(lines), blocksize=blocksize)
    assert jobs.loc[jobs["job_id"] == 9, "run_time"].tolist() == [444]
    assert load_trace(tmp_path / "jobs.swf", blocksize=blocksize).get_end_times().tolist() == [
        476,
        110,
        120,
        130,
        140,
        150,
    ]


def test_recycled_id_is_new_job_and_job_without_last_segment_has_not_ended(tmp_path):
    lines = [
        *SEGMENTS,
        format_segment(1, 20, submit_time=1000),
        format_segment(2, 30, submit_time=2000),
        format_segment(2, 30),
    ]
    jobs = read_content(tmp_path, "\n".join(lines))
    np.testing.assert_array_equal(jobs[["submit_time", "run_time"]], [[5, 450], [1000, 20], [2000, np.nan]])
    assert jobs.loc[2, ["status", "end_time", "used_memory"]].isna().all()


def test_segments_without_first_are_counted_as_skipped(tmp_path):
    read_content(tmp_path, CLEAN + "\n".join(SEGMENTS[1:]))
    assert compute_frame(scan_swf(tmp_path / "jobs.swf"))["skipped"].str.endswith("submission is missing").sum() == 2


def test_segments_are_parsed_once_and_merged_in_many_tasks(tmp_path, monkeypatch):
    parsed_sizes, parse_block, merged_counts, merge_segments = [], swf._parse_block, [], swf._merge_segments
    monkeypatch.setattr(swf, "_parse_block", lambda block: parsed_sizes.append(block.size) or parse_block(block))
    monkeypatch.setattr(swf, "_merge_segments", lambda lines: merged_counts.append(len(lines)) or merge_segments(lines))
    text = "\n".join(f"{job}{line[1:]}" for line in SEGMENTS for job in range(200))
    assert read_content(tmp_path, text, blocksize=4000)["run_time"].tolist() == [450] * 200
    assert sum(parsed_sizes) == len(text)
    assert max(merged_counts) < 150


@pytest.mark.parametrize("status", ["3", "3.0", "+3", "03", "0.3e1"])
def test_only_file_with_segments_is_shuffled(tmp_path, monkeypatch, status):
    text = f"{format_segment(2, 100, submit_time=5)}\r\n{CLEAN}\t " + format_segment(status, 50).replace(" ", "\t")
    assert read_content(tmp_path, text, blocksize=100)["run_time"][0] == 150
    monkeypatch.delattr(swf, "transform_by_job")
    assert len(read_content(tmp_path, f"; {SEGMENTS[0]}\n{CLEAN}", blocksize=100)) == 5


@pytest.mark.parametrize("blocksize", [70, 10**6])
@pytest.mark.parametrize(
    ("invalid_line", "message"), [("6 60 0", "3 fields"), (format_swf_line(user="ann"), "user is 'ann'")]
)
def test_invalid_line_error_has_file_and_line_number(tmp_path, blocksize, invalid_line, message):
    with pytest.raises(InputError, match=rf"jobs\.swf, line 7: {message}"):
        read_content(tmp_path, f"; header\n{CLEAN}{invalid_line}\n{CLEAN}", blocksize=blocksize)


def test_invalid_line_in_later_gzip_block_has_line_number(tmp_path, files):
    text = (files / "jobs.swf").read_bytes()
    with pytest.raises(InputError, match=rf"jobs\.swf\.gz, line {len(text.splitlines()) + 1}: 3 fields"):
        read_content(tmp_path, gzip.compress(text + b"6 60 0\n" + text), "jobs.swf.gz", blocksize=50_000)


def test_truncated_archive_error_has_file_and_line_number(tmp_path, files):
    archive = gzip.compress((files / "jobs.swf").read_bytes())
    with pytest.raises(InputError, match=r"cut\.swf\.gz, line 1\d\d\d: the archive is cut off"):
        read_content(tmp_path, archive[: len(archive) // 2], "cut.swf.gz")


def test_utf16_is_decoded(tmp_path):
    pd.testing.assert_frame_equal(read_content(tmp_path, CLEAN.encode("utf-16")), read_content(tmp_path, CLEAN))


@pytest.mark.parametrize(
    ("name", "encoding", "options"),
    [("José", "cp1252", {}), ("Josè", "cp1252", {}), ("Łukasz", "cp1250", {"encoding": "cp1250"})],
)
def test_non_ascii_text_is_decoded(tmp_path, name, encoding, options):
    assert len(read_content(tmp_path, f"; Acknowledge: {name}\n{CLEAN}".encode(encoding), **options)) == 5
    with pytest.raises(InputError, match=f"line 6: user is '{name}'"):
        read_content(tmp_path, (CLEAN + format_swf_line(user=name)).encode(encoding), blocksize=100, **options)


def test_cache_is_reused_unless_corrupt(tmp_path):
    def scan_cached(settings):
        return compute_frame(scan_swf(tmp_path / "jobs.swf", cache=ParseCache(tmp_path / "cache", snapshot, settings)))

    read_content(tmp_path, CLEAN)
    snapshot = Snapshot.take(str(tmp_path / "jobs.swf"))
    first = scan_cached("same")
    read_content(tmp_path, LINES[0])
    pd.testing.assert_frame_equal(scan_cached("same"), first)
    read_content(tmp_path, CLEAN)
    for path in (tmp_path / "cache").iterdir():
        path.write_bytes(path.read_bytes()[:99])
    pd.testing.assert_frame_equal(scan_cached("same"), first)


@pytest.mark.parametrize(
    ("file", "jobs", "missing_cpu_count"),
    [
        ("DAS2-fs0-2003-1.first33", 33, 3),
        ("DAS2-fs1-2003-1", 40_315, 959),
        ("KTH-SP2.log", 28_489, 0),
        ("LLNL-Atlas-2006-2.1-cln", 43_778, 4588),
    ],
)
def test_real_traces(shared, file, jobs, missing_cpu_count):
    rows = compute_frame(read_swf(shared / "data" / f"{file}.swf.gz"))
    assert (len(rows), np.isnan(rows["allocated_cpus"]).sum()) == (jobs, missing_cpu_count)


def test_large_integer_is_read_and_hexadecimal_is_rejected(tmp_path):
    line = "1 {} 0 5" + " 1" * 14 + "\n"
    assert read_content(tmp_path, line.format(2**40))["submit_time"].tolist() == [2**40]
    with pytest.raises(InputError, match="'0x10', not a number"):
        read_content(tmp_path, line.format("0x10"))
