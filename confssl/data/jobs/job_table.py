"""Reads a job table: a CSV or Parquet file with one row per job, whose columns `fields` maps to job fields."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
lazy import dask.dataframe as dd

from confssl.config.dataset import DatasetConfig
from confssl.config.job_columns import JobColumns
from confssl.core.errors import InputError, suggest_choice
from confssl.core.protocols import BLOCKSIZE, Reader
from confssl.core.trace import DECLARED_PREFIX
from confssl.data.io.cache import ParseCache
from confssl.data.io.cells import Cells, drop_rule_rows, normalize_name
from confssl.data.io.csv import CsvBlock, split_csv
from confssl.data.io.filesystem import Paths, list_trace_files, resolve_url
from confssl.data.io.parquet import ParquetBlock, is_parquet, split_parquet
from confssl.data.io.partitions import partitioned
from confssl.data.jobs.deduplication import concatenate_files, select_jobs
from confssl.data.jobs.fields import CATEGORICAL_FIELDS, JOB_FIELDS, SKIPPED, FieldSources
from confssl.data.jobs.job_table_cells import CellParser
from confssl.data.jobs.sacct import values
from confssl.data.jobs.sacct.values import STRING_DTYPE, fill_nan, has_state, mask_nonpositive

_NAME_FIELDS = ("job_id", "preceding_job", *CATEGORICAL_FIELDS)
_USAGE_FIELDS = ("run_time", "cpu_time", "cpu_time_per_cpu", "used_cpus", "used_memory", "used_memory_per_cpu")
_CPU_FIELDS = {"requested_memory": "requested_cpus", "used_memory": "allocated_cpus", "cpu_time": "allocated_cpus"}
"""The CPU count that converts each total to an amount per CPU."""
_TOTAL_LABELS = pa.array(["Total", "TOTAL", "Totals", "Total:", "Grand Total"])
_SAMPLE_BYTES, _CHECKED_BYTES = 1_000_000, 50_000
_MIN_CHECKED_JOBS = 3
_TEN_YEARS, _YEAR_2096 = 3e8, 4e9
"""In seconds, and in seconds since 1970."""
_SPREADSHEET_DAY_RANGE = 32_874, 54_789
"""The years 1990 and 2050."""

type NumericColumns = dict[str, np.ndarray]


class JobTableReader(Reader):
    kind = "jobs"
    keys = ("fields", "decimal", "encoding")
    joins_files = True

    @classmethod
    def sources(cls, card: DatasetConfig) -> FieldSources:
        fields = _require_fields(card)
        # Two fields that are read from one column reveal each other, and whatever is computed from either.
        shared = {field: set(fields.find_fields(config.column)) - {field} for field, config in fields.mapped.items()}
        derived = {"used_cpus": {"allocated_cpus", "run_time"}, "cpu_time_per_cpu": {"allocated_cpus"}}
        for total in ("requested_memory", "used_memory"):
            derived[total] = derived[f"{total}_per_cpu"] = {_CPU_FIELDS[total]}
        sources = {field: names.union(*(shared.get(name, ()) for name in names)) for field, names in derived.items()}
        return sources | shared

    def scan(self, url: str, card: DatasetConfig) -> dd.DataFrame:
        urls = list_trace_files(url)
        return concatenate_files([self._scan_file(file, card) for file in urls], urls, self.blocksize)

    def _scan_file(self, url: str, config: DatasetConfig) -> dd.DataFrame:
        fields = _require_fields(config)
        parse = partial(_parse_block, fields, config.decimal)
        blocks = _split_file(url, self.blocksize, fields.submit_time.column, config.encoding, self.cache)
        first_jobs = parse(blocks[0].head(_CHECKED_BYTES))
        _check_times(url, fields, first_jobs)
        return partitioned(parse, blocks, first_jobs[:0], self.label, self.cache, by_file=True)


def read_jobs(
    path: Paths,
    fields: Mapping[str, Any],
    decimal: str | None = None,
    blocksize: int = BLOCKSIZE,
    encoding: str | None = None,
) -> dd.DataFrame:
    """Read a CSV or Parquet table: one row per job, with the columns of `read_swf`. Ids and names are strings.

    `path` is a file, or a directory, pattern or list of files. `fields` names the column of each field, as in
    ``{"submit_time": "queued", "run_time": {"column": "took", "unit": "minutes"}}``.
    `start_time` and `end_time` may replace the wait and the run time.
    Each column in its list `known_at_submission` is returned as strings, with the prefix ``known_``.
    `encoding` overrides the detected text encoding.
    """
    config = DatasetConfig.parse({"path": "", "fields": fields, "decimal": decimal, "encoding": encoding}, "read_jobs")
    return select_jobs(JobTableReader(blocksize, "read_jobs").scan(resolve_url(path), config))


def read_sample(url: str, decimal: str | None, encoding: str | None) -> CellParser:
    """Return all columns of the first rows of a trace."""
    file = next(iter(list_trace_files(url)))
    return CellParser(file, _read_rows(_split_file(file, 1 << 62, None, encoding)[0].head(_SAMPLE_BYTES)), decimal)


def _require_fields(config: DatasetConfig) -> JobColumns:
    if not config.fields:
        raise InputError(
            f'the format {config.format!r} needs fields, as in fields = {{ submit_time = "...", run_time = "..." }}. '
            "`confssl init FILE` writes them."
        )
    return config.fields


def _split_file(
    url: str, blocksize: int, known_column: str | None, encoding: str | None, cache: ParseCache | None = None
) -> Sequence[CsvBlock | ParquetBlock]:
    if is_parquet(url):
        return split_parquet(url, blocksize)
    return split_csv(url, blocksize, known_column, encoding, cache)


def _read_rows(block: CsvBlock | ParquetBlock, names: Sequence[str] | None = None) -> Cells:
    """Read the columns `names`, or all. A row of dashes, or a total with an empty cell, is not a job."""
    if isinstance(block, ParquetBlock):
        return block.read(names)
    cells = drop_rule_rows(block.read(None if names is None else [block.header[0], *names]))
    is_total = np.array(pc.is_in(cells.columns[0], _TOTAL_LABELS))
    for row in np.flatnonzero(is_total).tolist():
        is_total[row] = any(not column[row].as_py() for column in cells.columns)
    return (cells if names is None else cells.select(names)).filter(~is_total)


def _parse_block(fields: JobColumns, decimal: str | None, block: CsvBlock | ParquetBlock) -> pd.DataFrame:
    names = _match_columns(block.url, block.header, fields)
    cells = replace(_read_rows(block, list(names.values())), header=list(names))
    return build_jobs(fields, CellParser(block.url, cells, decimal))


def _match_columns(url: str, header: Sequence[str], fields: JobColumns) -> dict[str, str]:
    """Map each column name in `fields` to its spelling in `header`. An absent optional column is omitted."""
    requested = [(field, config.column, config.optional) for field, config in fields.mapped.items()]
    requested += [("known_at_submission", name, False) for name in fields.known_at_submission]
    names = {}
    for field, name, is_optional in requested:
        matches = [column for column in header if normalize_name(column) == normalize_name(name)]
        if len(matches) > 1:
            raise InputError(f"{url}: two columns are named {name!r}. Rename one.")
        if matches:
            names[name] = matches[0]
        elif not is_optional:
            hint = suggest_choice(name, filter(None, header))
            raise InputError(f"{url}: fields.{field}: no column is named {name!r}. {hint}")
    return names


def build_jobs(fields: JobColumns, parser: CellParser) -> pd.DataFrame:
    """Return one row per job. The columns and their types depend only on `fields`."""
    present = {field: config for field, config in fields.mapped.items() if config.column in parser.columns}
    row_count = len(parser.cells)
    numbers: NumericColumns = defaultdict(lambda: np.full(row_count, np.nan))
    for field in [field for field in present if field not in (*_NAME_FIELDS, "state")]:
        numbers[field] = parser.parse_field(field, present[field])
    states = parser.parse_states(present["state"]) if "state" in present else np.full(row_count, -1, np.int8)
    _derive_times(numbers)
    _mask_unknown_outcomes(numbers, states, set(present))
    _derive_amounts(numbers)
    numbers["status"] = fill_nan(values.to_swf_statuses(states), fill_nan(numbers["status"], 1 - numbers["exit_code"]))

    nulls = pd.Series(index=range(row_count), dtype=STRING_DTYPE)
    jobs: dict[str, Any] = {field: numbers[field] for field in (*JOB_FIELDS, "end_time")}
    for field in _NAME_FIELDS:
        jobs[field] = parser.parse_names(present[field].column) if field in present else nulls.copy()
    jobs |= {"state": values.to_state_names(states)} if fields.state else {}
    jobs |= {"allocated_memory": numbers["allocated_memory"]} if fields.allocated_memory else {}
    jobs |= {DECLARED_PREFIX + name: parser.parse_names(column) for name, column in fields.declared.items()}
    return pd.DataFrame(jobs | {SKIPPED: nulls}, copy=False)


def _derive_times(jobs: NumericColumns) -> None:
    """Fill `wait_time` and `run_time` from the timestamps that the table has."""
    submit = jobs["submit_time"]
    for field in ("start_time", "end_time"):
        # For an event that has not happened, databases write their minimum time, in any zone, or their maximum.
        is_extreme = (jobs[field] < 86400) | (jobs[field] > _YEAR_2096) | (jobs[field] == 2**31 - 1)
        is_unix_time = (submit > _TEN_YEARS) & (submit < _YEAR_2096)
        _mask_fields(jobs, ((submit > 0) & (jobs[field] == 0)) | (is_unix_time & is_extreme), field)
    start = fill_nan(jobs["start_time"], submit + jobs["wait_time"])
    jobs["run_time"] = fill_nan(jobs["run_time"], jobs["end_time"] - start)
    start = fill_nan(start, jobs["end_time"] - mask_nonpositive(jobs["run_time"]))
    jobs["wait_time"] = fill_nan(jobs["wait_time"], start - submit)


def _mask_unknown_outcomes(jobs: NumericColumns, states: np.ndarray, present: set[str]) -> None:
    """Remove the usage of jobs that have not ended, and the wait and allocation of jobs that have not started."""
    lacks_end = np.isnan(jobs["end_time"]) & ("end_time" in present)
    is_unfinished = np.where(states < 0, lacks_end, ~has_state(states, *values.FINISHED_STATES))
    lacks_start = np.isnan(jobs["wait_time"]) & bool(present & {"start_time", "wait_time"}) & ~(jobs["run_time"] > 0)
    # Slurm writes the cancellation time as the start of a job that never ran.
    is_cancelled_in_queue = has_state(states, "CANCELLED") & (jobs["run_time"] == 0) & ("start_time" in present)
    is_unstarted = has_state(states, *values.WAITING_STATES) | is_cancelled_in_queue | lacks_start
    _mask_fields(jobs, is_unfinished | is_unstarted, *_USAGE_FIELDS)
    _mask_fields(jobs, is_unstarted, "wait_time", "allocated_cpus", "allocated_gpus", "allocated_memory")
    _mask_fields(jobs, is_unfinished, "exit_code", "status")
    _mask_fields(jobs, np.isnan(jobs["run_time"]), "end_time")
    # A log of GPU jobs may record 0 CPUs, which otherwise marks a job that never ran.
    _mask_fields(jobs, (jobs["allocated_cpus"] == 0) & (jobs["run_time"] > 0), "allocated_cpus")


def _mask_fields(jobs: NumericColumns, mask: np.ndarray, *fields: str) -> None:
    for field in jobs.keys() & fields:
        jobs[field] = np.where(mask, np.nan, jobs[field])


def _derive_amounts(jobs: NumericColumns) -> None:
    """Fill amounts per CPU from totals, totals from amounts per CPU, and `used_cpus` from the CPU time."""
    for total, cpus in _CPU_FIELDS.items():
        per_cpu = f"{total}_per_cpu"
        jobs[total] = fill_nan(jobs[total], jobs[per_cpu] * jobs[cpus])
        jobs[per_cpu] = fill_nan(jobs[per_cpu], jobs[total] / mask_nonpositive(jobs[cpus]))
    jobs["used_cpus"] = fill_nan(jobs["used_cpus"], jobs["cpu_time"] / mask_nonpositive(jobs["run_time"]))


def _check_times(url: str, fields: JobColumns, jobs: pd.DataFrame) -> None:
    """Raise if most of `jobs` have times that only a wrong column or unit in `fields` explains."""
    for field in ("wait_time", "run_time"):
        if jobs[field].count() >= _MIN_CHECKED_JOBS and not 0 <= (median := jobs[field].median()) < _TEN_YEARS:
            if config := fields.mapped.get(field):
                hint = f"If column {config.column!r} has timestamps, it is start_time or end_time. Or check its unit."
            else:
                hint = "Check the columns and the units of submit_time, start_time and end_time."
            raise InputError(f"{url}: the median {field} is {median:,.0f} seconds. {hint}")
    submit_times = jobs["submit_time"].dropna()
    are_days = len(submit_times) >= _MIN_CHECKED_JOBS and submit_times.between(*_SPREADSHEET_DAY_RANGE).all()
    if are_days and (submit_times % 1).any() and not fields.submit_time.unit:
        raise InputError(
            f"{url}: submit_time has values such as {submit_times.iloc[0]:.4f}, as a spreadsheet writes dates. "
            'Declare that the timestamps are in "days", or in "seconds" if they are.'
        )
    ratios = (jobs["end_time"] - jobs["submit_time"])[jobs["run_time"] > 0] / jobs["run_time"]
    if fields.run_time and ratios.count() >= _MIN_CHECKED_JOBS and ratios.median() < 0.1:
        raise InputError(
            f"{url}: for most jobs, run_time far exceeds the time from submit_time to end_time. "
            'Check the units. Dates that a spreadsheet wrote as numbers are in "days".'
        )
