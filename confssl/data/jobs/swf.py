"""Reads the Standard Workload Format (SWF) of the Parallel Workloads Archive.

A job that was checkpointed or swapped out has one *segment* line per partial execution (status 2, 3 or 4), and may
also have a *summary* line with an ordinary status.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv
lazy import dask.dataframe as dd

from confssl.config.dataset import DatasetConfig
from confssl.core.errors import InputError
from confssl.core.protocols import BLOCKSIZE, Reader
from confssl.data.io.cache import ParseCache, compute_cached
from confssl.data.io.filesystem import Paths, list_trace_files, resolve_url
from confssl.data.io.partitions import partitioned
from confssl.data.io.text import TextBlock, read_head, split_text
from confssl.data.jobs.deduplication import coalesce_partitions, mark_duplicates, select_jobs, transform_by_job
from confssl.data.jobs.fields import CATEGORICAL_FIELDS, DUPLICATE, FILE, SKIPPED, SWF_FIELD_SOURCES, SWF_FIELDS

_FIELD_COUNT = len(SWF_FIELDS)
_INTEGER_FIELDS = ("job_id", "preceding_job", "status", *CATEGORICAL_FIELDS)
_CONTINUED, _LAST_COMPLETED, _LAST_FAILED = _SEGMENT_STATUSES = (2, 3, 4)
_SKIP_REASONS = (
    "a segment of a job whose summary line is used",
    "a later segment of a job, added to its first",
    "a segment of a job whose submission is missing",
    DUPLICATE,
)
_SUMMARISED, _LATER_SEGMENT, _UNSUBMITTED, _DUPLICATE = range(len(_SKIP_REASONS))
_SEGMENT_CANDIDATE = rf"(?m)^[^\S\n]*[^;\s]+(?:[^\S\n]+\S+){{{SWF_FIELDS.index('status') - 1}}}[^\S\n]+\S*[234]"
"""Matches every segment line, and few others."""
_DATA_LINE = re.compile(rb"(?m)^[ \t]*([^;\s])")
_START_TIME = re.compile(r"(?i)\s*;\s*UnixStartTime\s*:\s*(\d+)")
_SUBMIT_TIME = re.compile(r"\s*[^;\s]+\s+(\d+)")
_HEAD_BYTES = 1 << 18
_SECONDS_PER_YEAR = 365 * 86_400


class SwfReader(Reader):
    kind = "jobs"
    keys = ("encoding",)
    joins_files = True
    computed_from = SWF_FIELD_SOURCES

    def scan(self, url: str, card: DatasetConfig) -> dd.DataFrame:
        """Return one row per data line. `SKIPPED` gives the reason why a line is not a job."""
        urls, meta = list(list_trace_files(url)), _build_jobs(np.empty((_FIELD_COUNT, 0)))
        blocks = [block for file in urls for block in split_text(file, self.blocksize, card.encoding, self.cache)]
        read_blocks = partial(partitioned, _parse_block, blocks, label=self.label, cache=self.cache, by_file=True)
        if len(urls) > 1:
            shifts = _compute_clock_shifts(urls, card.encoding)
            files = {file: (index, shifts.get(file, 0)) for index, file in enumerate(urls)}
            lines = read_blocks(meta.assign(**{FILE: 0}), finish=partial(_align_clock, files))
            return transform_by_job(coalesce_partitions(lines, urls, self.blocksize), _get_job_key, _merge_files)
        if len(blocks) == 1:
            return read_blocks(meta, finish=lambda _block, lines: _merge_segments(lines))
        # Few traces have segments, and searching for one costs far less than the shuffle.
        with ThreadPoolExecutor(2) as pool:
            needs_shuffle = any(pool.map(partial(_has_segment_candidates, self.cache), blocks))
        lines = read_blocks(meta)
        return transform_by_job(lines, _get_job_key, _merge_segments) if needs_shuffle else lines


def read_swf(path: Paths, blocksize: int = BLOCKSIZE, encoding: str | None = None) -> dd.DataFrame:
    """Read plain or compressed SWF: one row per job, with nulls for missing values.

    `path` is a file, or a directory, pattern or list of files, whose times then count from the earliest
    `UnixStartTime`. Times are in seconds. Memory is in KB, for the whole job except in the ``*_per_cpu`` columns.
    `end_time` is null unless the job was assembled from segments, or paused between them.
    `encoding` overrides the detected text encoding.
    """
    config = DatasetConfig.parse({"path": "", "encoding": encoding}, "read_swf")
    return select_jobs(SwfReader(blocksize, "read_swf").scan(resolve_url(path), config))


def _has_segment_candidates(cache: ParseCache | None, block: TextBlock) -> bool:
    def search_block() -> pd.DataFrame:
        matches = pc.match_substring_regex(pa.array([block.read()], pa.large_binary()), _SEGMENT_CANDIDATE)
        return pd.DataFrame({"matches": matches.to_pylist()})

    return bool(compute_cached(cache, block.url, f"segments {block.cache_key}", search_block)["matches"].any())


def _parse_block(block: TextBlock) -> pd.DataFrame:
    text = block.read()
    if not (first_line := _DATA_LINE.search(text)):
        return _build_jobs(np.empty((_FIELD_COUNT, 0)))
    characters = np.frombuffer(text.replace(b"\t", b" "), np.uint8, offset=first_line.start(1))
    for candidate in _iter_normalised_texts(block, characters):
        with suppress(pa.ArrowInvalid, pa.ArrowKeyError):
            return _parse_lines(candidate)
    raise InputError(_describe_error(block))


def _iter_normalised_texts(block: TextBlock, characters: np.ndarray) -> Iterator[np.ndarray | bytes]:
    """Yield the text as it is, then without padding, then also without comments and extra fields.

    Arrow accepts only single spaces and equal field counts. Each form costs more to compute than the one before.
    """
    yield characters
    is_kept = characters != ord(" ")
    is_kept[1:] |= characters[:-1] > ord(" ")  # Keep only the first space after each field.
    yield characters[is_kept]
    yield "".join(" ".join(fields) + "\n" for _, fields in _split_lines(block)).encode()


def _parse_lines(text: np.ndarray | bytes) -> pd.DataFrame:
    names = [f"f{index}" for index in range(_FIELD_COUNT)]
    table = csv.read_csv(
        pa.py_buffer(text),
        csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
        csv.ParseOptions(delimiter=" ", quote_char=False),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float64()), include_columns=names, null_values=[]),
    )
    values = np.array([column.to_numpy() for column in table.columns])
    values[values == -1] = np.nan
    return _build_jobs(values)


def _split_lines(block: TextBlock) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the standard fields of each data line."""
    for line_number, line in enumerate(block.read().decode().split("\n"), block.first_line):
        if fields := line.partition(";")[0].split():
            yield line_number, fields[:_FIELD_COUNT]


def _describe_error(block: TextBlock) -> str:
    for line_number, fields in _split_lines(block):
        location = f"{block.url}, line {line_number}"
        if len(fields) < _FIELD_COUNT:
            return (
                f"{location}: {len(fields)} fields, but SWF has {_FIELD_COUNT}, separated by spaces. "
                "Complete the line, or start it with ';' to make it a comment."
            )
        for name, field in zip(SWF_FIELDS, fields, strict=True):
            try:
                float(field)
            except ValueError:
                return f"{location}: {name} is {field!r}, not a number. SWF writes a missing value as -1."
    return f"{block.url}: this is not an SWF file. Check the data set's format."


def _build_jobs(values: np.ndarray, merged: pd.DataFrame | None = None) -> pd.DataFrame:
    """Build the columns of a scan from `values`, of shape (fields, lines). Rows of `merged` overwrite their lines."""
    end_times, reason_codes = np.full(values.shape[1], np.nan), np.full(values.shape[1], -1, np.int8)
    if merged is not None:
        values[:, merged.index] = merged[list(SWF_FIELDS)].to_numpy().T
        end_times[merged.index], reason_codes[merged.index] = merged["end_time"], merged[SKIPPED]
    jobs = dict(zip(SWF_FIELDS, values, strict=True))
    with np.errstate(divide="ignore", invalid="ignore"):
        utilisation = np.where(jobs["run_time"] > 0, jobs["cpu_time_per_cpu"] / jobs["run_time"], np.nan)
        for name in _INTEGER_FIELDS:
            # Convert in place: the float columns are views that keep all of `values` alive.
            is_missing, integers = ~np.isfinite(jobs[name]), jobs[name].view(np.int64)
            integers[:] = jobs[name]
            jobs[name] = pd.arrays.IntegerArray(integers, is_missing)
    jobs["requested_memory"] = jobs["requested_memory_per_cpu"] * jobs["requested_cpus"]
    jobs["used_memory"] = jobs["used_memory_per_cpu"] * jobs["allocated_cpus"]
    jobs["used_cpus"] = utilisation * jobs["allocated_cpus"]
    jobs["requested_gpus"], jobs["allocated_gpus"] = np.full((2, len(end_times)), np.nan)
    jobs["end_time"] = end_times
    jobs[SKIPPED] = pd.Categorical.from_codes(reason_codes, _SKIP_REASONS)
    return pd.DataFrame(jobs, copy=False)


def read_start_time(urls: Sequence[str], encoding: str | None = None) -> int | None:
    """Return the Unix time from which a scan of `urls` counts, or None if no file has a `UnixStartTime`."""
    return min((start for start in _read_start_times(urls, encoding).values() if start is not None), default=None)


def _read_start_times(urls: Sequence[str], encoding: str | None) -> dict[str, int | None]:
    """Return the origin of the times in each file that has jobs, or None where the header gives none."""
    start_times: dict[str, int | None] = {}
    for url in urls:
        start = None
        for line in read_head(url, _HEAD_BYTES, encoding).splitlines():
            if header := _START_TIME.match(line):
                start = int(header[1])
            elif job := _SUBMIT_TIME.match(line):
                # Some logs have a UnixStartTime although their times count from 1970.
                is_absolute = start is not None and start > 10**8 and int(job[1]) >= start - _SECONDS_PER_YEAR
                start_times[url] = 0 if is_absolute else start
                break
    return start_times


def _compute_clock_shifts(urls: Sequence[str], encoding: str | None) -> dict[str, int]:
    """Return the seconds to add to each file's times, so that all count from the earliest `UnixStartTime`."""
    start_times = _read_start_times(urls, encoding)
    known = {url: start for url, start in start_times.items() if start is not None}
    if len(set(known.values())) < 2:
        return {}
    if missing := [url for url in start_times if url not in known]:
        raise InputError(
            f"{missing[0]}: it has no UnixStartTime, and the other files differ in theirs, so its times cannot be "
            "aligned. Begin it with a line such as '; UnixStartTime: 1700000000'."
        )
    return {url: start - min(known.values()) for url, start in known.items()}


def _align_clock(files: Mapping[str, tuple[int, int]], block: TextBlock, lines: pd.DataFrame) -> pd.DataFrame:
    file_index, shift = files[block.url]
    return lines.assign(submit_time=lines["submit_time"] + shift, **{FILE: file_index})


def _get_job_key(lines: pd.DataFrame) -> pd.Series:
    """Return a key that a job's segments, summary and duplicates share."""
    return lines["job_id"].astype(float).fillna(lines["submit_time"].mask(_is_segment(lines), -1))


def _is_segment(lines: pd.DataFrame) -> np.ndarray:
    return lines["status"].isin(_SEGMENT_STATUSES).to_numpy(bool)


def _merge_files(lines: pd.DataFrame) -> pd.DataFrame:
    return mark_duplicates(_merge_segments(lines).assign(**{FILE: lines[FILE]}))


def _merge_segments(lines: pd.DataFrame) -> pd.DataFrame:
    """Return one row per line, in which each job's segments are merged into its first or left to its summary."""
    if not (is_segment := _is_segment(lines)).any():
        return lines
    values = np.array([lines[name].to_numpy(float, na_value=np.nan) for name in SWF_FIELDS])
    fields, files = pd.DataFrame(values.T, columns=SWF_FIELDS), lines.get(FILE, pd.Series(0, lines.index))
    segments = fields[is_segment]
    occurrence = segments.assign(file=files[is_segment]).groupby(["file", *SWF_FIELDS], dropna=False).cumcount()
    is_duplicate = segments.assign(occurrence=occurrence).duplicated()
    # A line from an earlier export, in which the job had not ended, is not a summary.
    is_stale = fields["status"].isna() & (files < fields["job_id"].map(files.groupby(segments["job_id"]).min()))
    candidates = fields.loc[~is_segment & ~is_stale, ["job_id", "submit_time", "wait_time", "run_time"]]
    duplicates = segments[is_duplicate].assign(end_time=np.nan, **{SKIPPED: _DUPLICATE})
    merged = pd.concat([_combine_segments(segments[~is_duplicate], candidates), duplicates])
    return _fill_summary_end_times(_build_jobs(values, merged))


def _combine_segments(segments: pd.DataFrame, candidates: pd.DataFrame) -> pd.DataFrame:
    """Return one row per segment, with `end_time`, and in `SKIPPED` an index into `_SKIP_REASONS` or -1 for a job.

    A job's first segment gets the totals. If one of `candidates` is its summary, that segment is skipped too, and
    only provides the summary's end time.
    """
    segments = segments.assign(job=_label_jobs(segments))
    # In a log that is sorted by submit_time, the later segments, which have none, precede the first.
    segments = segments.sort_values("submit_time", kind="stable", na_position="last")
    first = segments.drop_duplicates("job")
    jobs = first.assign(**{name: column.to_numpy() for name, column in _compute_totals(segments, first).items()})
    summary_times = _find_summary_submit_times(first, candidates)
    conditions = [~np.isnan(summary_times), first["submit_time"].notna()]
    reasons = np.select(conditions, [_SUMMARISED, _LATER_SEGMENT], _UNSUBMITTED)
    jobs["submit_time"] = np.fmin(summary_times, jobs["submit_time"])
    jobs[SKIPPED] = np.where(reasons == _LATER_SEGMENT, -1, reasons)
    later = segments.drop(first.index)
    later[SKIPPED] = later["job"].map(pd.Series(reasons, first["job"]))
    return pd.concat([jobs, later])


def _label_jobs(segments: pd.DataFrame) -> pd.Series:
    """Group segments by job_id. A segment that is submitted after a final segment starts a new job with that id."""
    ids, submit_times = segments["job_id"].fillna(-1), segments["submit_time"]
    previous = segments[["status"]].assign(submit_time=submit_times.groupby(ids).ffill()).groupby(ids).shift()
    starts_job = (previous["status"] > _CONTINUED) & (submit_times >= previous["submit_time"])
    return segments.groupby([ids, starts_job.groupby(ids).cumsum()]).ngroup()


def _compute_totals(segments: pd.DataFrame, first: pd.DataFrame) -> pd.DataFrame:
    """Return the fields that are known at each job's end, in the order of its `first` segment."""
    job, first = segments["job"], first.set_index("job")
    # Amounts per CPU are rescaled to the CPU count of the first segment.
    scale = (segments["allocated_cpus"] / job.map(first["allocated_cpus"])).where(np.isfinite, 1)
    amounts = pd.DataFrame({"run_time": segments["run_time"], "cpu_time_per_cpu": segments["cpu_time_per_cpu"] * scale})
    totals = amounts.groupby(job).sum().where((amounts >= 0).groupby(job).all())
    totals["used_memory_per_cpu"] = (segments["used_memory_per_cpu"] * scale).groupby(job).max()
    # A later segment's wait counts from the end of the previous one, or from its submit_time if it has one.
    durations = np.fmax(segments["wait_time"], 0) + segments["run_time"].where(segments["run_time"] >= 0)
    submit_times = segments["submit_time"].groupby(job).ffill()
    end_times = durations.groupby([job, submit_times]).transform("sum") + submit_times
    totals["end_time"] = end_times.groupby(job).max().where(totals["run_time"].notna())
    totals["status"] = segments["status"].groupby(job).max().map({_LAST_COMPLETED: 1.0, _LAST_FAILED: 0.0})
    return totals.where(totals["status"].notna(), axis=0).reindex(first.index)


def _find_summary_submit_times(first: pd.DataFrame, candidates: pd.DataFrame) -> np.ndarray:
    """Return the submit_time of each job's summary, or NaN. A summary has the job's id and spans its submission."""
    candidates = candidates[candidates["job_id"].isin(first["job_id"].dropna())].dropna(subset="submit_time")
    durations = np.fmax(candidates["wait_time"], 0) + np.fmax(candidates["run_time"], 0)
    spans = candidates[["job_id"]].assign(start=candidates["submit_time"], end=candidates["submit_time"] + durations)
    queries = first[["job_id"]].fillna(-1).assign(time=first["submit_time"].fillna(np.inf))
    matches = pd.merge_asof(queries, spans.sort_values("start"), left_on="time", right_on="start", by="job_id")
    return matches["start"].where((matches["time"] <= matches["end"]) | np.isinf(matches["time"])).to_numpy()


def _fill_summary_end_times(lines: pd.DataFrame) -> pd.DataFrame:
    """Give a summary line the end time of its job's last segment if the job paused, which run_time excludes."""
    keys, segments = ["job_id", "submit_time"], lines[lines[SKIPPED].notna() & lines["end_time"].notna()]
    end_times = lines[keys].join(segments.groupby(keys)["end_time"].max(), on=keys)["end_time"]
    has_paused = ~(end_times <= lines["submit_time"] + np.fmax(lines["wait_time"], 0) + lines["run_time"])
    return lines.assign(end_time=lines["end_time"].fillna(end_times.where(has_paused)))
