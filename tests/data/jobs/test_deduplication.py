import gzip
import itertools
import os

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import confssl
from bench.peers.sacct_export import write_export
from confssl import InputError, read_swf
from confssl.cli.inference import predict
from confssl.config.dataset import DatasetConfig
from confssl.config.loader import load_matrix
from confssl.core.files import check_not_input
from confssl.data.io.filesystem import resolve_url
from confssl.data.jobs import swf
from confssl.data.jobs.fields import DUPLICATE
from confssl.data.loading import build_data_step, scan_dataset
from confssl.data.sources import find_sources
from confssl.data.task_graph import compute_steps
from confssl.inference.inputs import list_input_files
from confssl.store.run_directory import check_output_directory
from tests.data.jobs.job_logs import scan_swf
from tests.data.jobs.test_swf import CLEAN, SEGMENTS, format_segment
from tests.helpers import compute_frame, format_swf_line, read_swf_fields, write_swf


class CsvReader(confssl.Reader):
    kind = "jobs"

    def scan(self, url, dataset_config):
        return dd.read_csv(url, blocksize=self.blocksize, assume_missing=True)


def generate_exports(jobs, days=4):
    """Yield each day's export: the recent jobs, with the fields that are known at the end of that day."""
    start = jobs["submit_time"] + jobs["wait_time"].clip(0)
    end = start + jobs["run_time"]
    cutoffs = [-np.inf, *jobs["submit_time"].quantile(np.arange(1, days) / days), np.inf]
    for since, now in itertools.pairwise(cutoffs):
        export = jobs[(jobs["submit_time"] <= now) & (end > since - 5000)].copy()
        export.loc[end > now, ["run_time", "status", "cpu_time_per_cpu"]] = -1
        export.loc[start > now, "wait_time"] = -1
        yield export


@pytest.fixture
def daily(tmp_path, files):
    """A directory of overlapping exports with different clocks, a file with each job once, and the duplicate count."""
    jobs, directory = read_swf_fields(files / "jobs.swf")[:1200], tmp_path / "daily"
    jobs["job_id"] %= 500
    directory.mkdir()
    for day, export in enumerate(exports := list(generate_exports(jobs))):
        shift = int(export["submit_time"].min()) if day else 0
        path = write_swf(directory / f"day{day + 8}.swf", export.assign(submit_time=export["submit_time"] - shift))
        path.write_text(f"; UnixStartTime: {1_700_000_000 + shift}\n{path.read_text()}")
    path.with_suffix(".swf.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()
    return directory, write_swf(tmp_path / "whole.swf", jobs), sum(map(len, exports)) - len(jobs)


def find_source(path, **dataset_config):
    matrix = {"datasets": {"d": {"path": path, "format": "swf", **dataset_config}}, "demand": {"datasets": ["d"]}}
    return find_sources(load_matrix(matrix), None)[0]["d"]


@pytest.mark.parametrize("blocksize", [15_000, 10**7])
def test_overlapping_exports_equal_whole_trace(daily, blocksize):
    directory, whole_file, duplicate_count = daily
    pd.testing.assert_frame_equal(compute_frame(read_swf(directory, blocksize)), compute_frame(read_swf(whole_file)))
    [trace] = compute_steps(build_data_step(find_source(f"{directory}/day*"), blocksize, cached=False))
    assert duplicate_count > 0
    assert trace.notes[1:] == [{"action": "dropped", "rows": duplicate_count, "reason": DUPLICATE}]
    assert trace["run_time"].tolist() == read_swf_fields(whole_file)["run_time"].tolist()


def test_most_advanced_record_wins_in_any_file_order(daily):
    jobs = (compute_frame(read_swf(path)) for path in (sorted(daily[0].iterdir(), reverse=True), daily[1]))
    pd.testing.assert_frame_equal(*(frame.sort_values(["submit_time", "job_id"], ignore_index=True) for frame in jobs))


def test_no_task_holds_all_files(daily, monkeypatch):
    sizes, mark_duplicates = [], swf.mark_duplicates
    monkeypatch.setattr(swf, "mark_duplicates", lambda lines: sizes.append(len(lines)) or mark_duplicates(lines))
    partitions = dask.compute(*scan_swf(daily[0], 8000).to_delayed(), scheduler="synchronous")
    assert sum(sizes) == 1200 + daily[2]
    assert max(*sizes, *map(len, partitions)) < 300


def write_files(directory, *texts):
    for index, text in enumerate(texts):
        (directory / f"{index}.swf").write_text(text if isinstance(text, str) else "\n".join(text))
    return directory


def test_later_file_wins_tie_and_repeats_within_file_are_kept(tmp_path):
    def format_job(job_id, submit_time, run_time):
        return format_swf_line(job_id=job_id, submit_time=submit_time, run_time=run_time, status=1)

    write_files(
        tmp_path,
        [format_job(1, 0, 9), format_job(2, 0, 5), format_job(2, 0, 5)],
        "",
        [format_job(1, 0, 8), format_job(2, 70, 6)],
    )
    assert compute_frame(read_swf(tmp_path))["run_time"].tolist() == [8, 5, 5, 6]


@pytest.mark.parametrize("blocksize", [100, 10**6])
@pytest.mark.parametrize(
    "first",
    [SEGMENTS[:1], SEGMENTS[:2], [format_swf_line(job_id=9, submit_time=5)]],
    ids=["cut", "overlapping", "pending before"],
)
def test_segments_in_several_files_are_merged(tmp_path, first, blocksize):
    write_files(tmp_path, first, [CLEAN, *SEGMENTS[first[0] == SEGMENTS[0] :]])
    jobs = compute_frame(read_swf(tmp_path, blocksize))
    assert jobs.loc[jobs["job_id"] == 9, ["run_time", "end_time"]].to_numpy().tolist() == [[450, 476]]


def test_summary_in_another_partition_has_end_time_before_keep_is_applied(tmp_path):
    write_files(tmp_path, [format_segment(0, 444, submit_time=5), CLEAN, *SEGMENTS])
    step = build_data_step(find_source(str(tmp_path), keep="end_time == 476"), 150, cached=False)
    job_counts = [len(partition) for partition in compute_steps(*step.partitions)]
    assert len(job_counts) > 1
    assert sum(job_counts) == 1


def test_clocks_are_aligned_by_unix_start_time(tmp_path):
    def read_submit_times(*files):
        lines = [
            [f"; UnixStartTime: {start}" * bool(start), format_swf_line(job_id=index, submit_time=time)]
            for index, (start, time) in enumerate(files)
        ]
        return compute_frame(read_swf(write_files(tmp_path, *lines)))["submit_time"].tolist()

    now = 1_700_000_000
    assert read_submit_times((now + 100, 1), (now, 2)) == [101, 2]
    assert read_submit_times((now, 1), (None, 2)) == [1, 2]
    assert read_submit_times((now, now + 1), (now + 100, now + 102)) == [now + 1, now + 102]
    with pytest.raises(InputError, match=r"2\.swf: it has no UnixStartTime"):
        read_submit_times((now, 1), (now + 100, 2), (None, 3))


@pytest.mark.parametrize("blocksize", [15_000, 10**7])
@pytest.mark.parametrize("ids", [["job_id"], []], ids=["ids", "no ids"])
def test_single_file_reader_is_applied_to_each_file(tmp_path, files, blocksize, ids):
    jobs, columns = read_swf_fields(files / "jobs.swf")[:1200], [*ids, "submit_time", "wait_time", "run_time", "user"]
    for day, export in enumerate(generate_exports(jobs)):
        export[columns].replace(-1, np.nan).to_csv(tmp_path / f"{day}.csv", index=False)
    lines = compute_frame(
        scan_dataset(f"{tmp_path}/*.csv", DatasetConfig(path="", format=f"{__name__}.CsvReader"), blocksize)
    )
    actual = lines.loc[lines["skipped"].isna(), columns].fillna(-1)
    assert sorted(actual.to_numpy().tolist()) == sorted(jobs[columns].to_numpy().tolist())


def test_only_new_file_is_parsed_and_it_changes_content_hash(daily, tmp_path, monkeypatch):
    directory, parsed, parse = daily[0], [], swf._parse_block
    monkeypatch.setenv("CONFSSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(swf, "_parse_block", lambda block: parsed.append(block.url) or parse(block))
    before = find_source(str(directory))
    (directory / "day1.swf").write_text(f"; UnixStartTime: 1699999000\n{format_swf_line(job_id=7, submit_time=0)}")
    [old] = compute_steps(build_data_step(before, 10**6))
    parsed.clear()
    after = find_source(str(directory))
    [new] = compute_steps(build_data_step(after, 10**6))
    assert parsed == [str(directory / "day1.swf")]
    assert before.content_hash != after.content_hash
    assert new["submit_time"].tolist() == [0, *(old["submit_time"] + 1000)]


def test_fit_and_predict_accept_several_files(daily):
    directory, whole_file, _ = daily
    model, expected = confssl.fit(sorted(directory.iterdir()), model="tree"), confssl.fit(whole_file, model="tree")
    pd.testing.assert_frame_equal(model.history, expected.history)
    pd.testing.assert_frame_equal(compute_frame(model.predict(directory)), compute_frame(model.predict(whole_file)))


def test_file_of_pattern_or_list_is_not_overwritten(daily):
    directory, whole_file, _ = daily
    with pytest.raises(InputError, match="is an input"):
        predict("model.confssl", [f"{directory}/*.swf"], directory / "day9.swf", overwrite=True)
    check_output_directory(directory, [resolve_url([whole_file] * 500)])
    for inputs in (list_input_files(f"{directory}/*.swf", None), [find_source([str(whole_file), str(directory)]).url]):
        with pytest.raises(InputError, match="is an input"):
            check_not_input(directory / "day9.swf", inputs)


@pytest.mark.parametrize(
    ("path", "message"),
    [(["whole.swf", "gone.swf"], r": gone\.swf was not found"), ("*.txt", "not found"), ([], "list")],
)
def test_missing_path_is_named_in_error(daily, monkeypatch, path, message):
    monkeypatch.chdir(daily[1].parent)
    with pytest.raises(InputError, match=message):
        find_source(path)


def test_table_path_cannot_be_pattern(daily):
    with pytest.raises(InputError, match="only a job trace can be a pattern"):
        confssl.fit({"datasets": {"d": {"path": f"{daily[0]}/*", "target": "y"}}, "ssl": {"datasets": ["d"]}})


def test_model_aligns_clock_of_new_file(files, tmp_path):
    fields, start = read_swf_fields(files / "jobs.swf"), 1_700_000_000
    shift = int(fields["submit_time"][2900])

    def write_with_start_time(name, jobs, start):
        write_swf(path := tmp_path / name, jobs)
        path.write_text(f"; UnixStartTime: {start}\n{path.read_text()}")
        return path

    confssl.save_model(confssl.fit(write_with_start_time("past.swf", fields[:2900], start)), tmp_path / "model")
    model, new = confssl.load_model(tmp_path / "model"), fields[2900:]
    expected = compute_frame(model.predict(write_with_start_time("same.swf", new, start)))
    actual = compute_frame(
        model.predict(
            write_with_start_time("shifted.swf", new.eval(f"submit_time = submit_time - {shift}"), start + shift)
        )
    )
    pd.testing.assert_frame_equal(actual, expected.assign(submit_time=expected["submit_time"] - shift))
    dated, counted = (
        model.advise(user=1, time="60", submit_time=submit_time)
        for submit_time in (pd.Timestamp(start + shift, unit="s").isoformat(), shift)
    )
    assert dated == counted


def kill_worker_once(jobs, marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return jobs
    os._exit(1)


def test_shuffles_survive_killed_worker(daily, tmp_path):
    write_export(tmp_path / "export", 600)
    frames = [read_swf(daily[0], 30_000), confssl.read_sacct(tmp_path / "export", blocksize=50_000)]
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        results = client.compute(
            [frame.map_partitions(kill_worker_once, tmp_path / "killed", meta=frame) for frame in frames], sync=True
        )
    assert (tmp_path / "killed").exists()
    for result, expected in zip(results, [read_swf(daily[1]), confssl.read_sacct(tmp_path / "export")], strict=True):
        pd.testing.assert_frame_equal(result.reset_index(drop=True), compute_frame(expected))
