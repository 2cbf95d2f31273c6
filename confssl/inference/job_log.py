"""Detects a job log for `confssl init`, and infers a job table's `fields` from its column names and first rows."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import tomlkit
from pandas.tseries.api import guess_datetime_format

from confssl.config import job_columns
from confssl.config.dataset import JOB_TABLE_FORMAT, TABLE_FORMAT, infer_format
from confssl.config.job_columns import TIMESTAMP_FIELDS, UNITS_BY_FIELD, ColumnConfig, JobColumns
from confssl.core.errors import InputError
from confssl.core.trace import GPU_FIELDS, TARGETS
from confssl.data.io.cells import normalize_name
from confssl.data.io.filesystem import list_trace_files
from confssl.data.io.text import read_head
from confssl.data.jobs.job_table import build_jobs, read_sample
from confssl.data.jobs.job_table_cells import CellParser, find_state
from confssl.data.jobs.sacct.reader import REQUIRED_COLUMNS
from confssl.data.jobs.sacct.values import ACTIVE_STATES
from confssl.studies.demand.config import SplitSettings

type Entry = dict[str, Any]
"""The keys of one `ColumnConfig`."""

_UNIT_SUFFIXES = {
    "seconds": "s sec secs second seconds",
    "minutes": "min mins minute minutes",
    "hours": "h hr hrs hour hours",
    "days": "days",
    "milliseconds": "ms msec millis milliseconds",
    "millicores": "milli millicores",
    "bytes": "bytes",
    **{unit: f"{unit.lower()} {unit[0].lower()}b" for unit in ("KiB", "MiB", "GiB", "TiB")},
}
_UNIT_BY_SUFFIX = {suffix: unit for unit, suffixes in _UNIT_SUFFIXES.items() for suffix in suffixes.split()}

# Templates of regular expressions for column names, in lower case and without separators.
_COUNT = "(?:n|num|numberof|total)?{}(?:num|count)?"
_TIMESTAMP = "(?:{0})(?:time|timestamp|date|datetime|at|on|ts|utc|epoch)*|(?:time|date|t)(?:{0})"
_QUALIFIED = "(?:num)?(?:{0}){1}|{1}(?:{0})"
_REQUESTED = _QUALIFIED.format("req|requested|request|requests|plan|planned|resourcelist", "{0}")
_ALLOCATED = _QUALIFIED.format("alloc|allocated|granted|assigned", "{0}")
_USED = _QUALIFIED.format("used|usage|peak|maxused|resourcesused", "{0}")
_CPUS, _GPUS = _COUNT.format("(?:cpus?|cores?|proc(?:essor)?s?|slots)"), _COUNT.format("gpus?")
_MEMORY, _WALL = "(?:mem|memory|ram)", "(?:wall|walltime|wallclock|wallclocktime)"
_NAME_PATTERNS = {
    "job_id": ["jobid|idjob|job|jobnumber|jobno|jobidraw", "id|podid|taskid"],
    "user": ["user|username|owner|userid|iduser|usr|submitter|login", "uid"],
    "group": ["account|project|projectid|projectname|accountname", "group|groupid|groupname|gid|vc|team|namespace"],
    "executable": ["jobname|executable|application|app|appname|program", "name|command|script"],
    "queue": ["queue|queuename", "qos"],
    "partition": ["partition|partitionname"],
    "submit_time": [
        _TIMESTAMP.format("submit|submitted|submission|arrival|arrived"),
        _TIMESTAMP.format("creation|created|create") + "|ctime",
        "qtime|(?:queued|enqueued?)(?:at|on|timestamp)?",
    ],
    "start_time": [
        _TIMESTAMP.format("start|started|begin|began"),
        _TIMESTAMP.format("scheduled|dispatch|dispatched|launch|launched"),
    ],
    "end_time": [
        _TIMESTAMP.format("end|ended|finish|finished|completion|completed|stop|stopped"),
        _TIMESTAMP.format("deletion|deleted"),
    ],
    "wait_time": ["(?:wait|waited|waiting|queuewait|queueing|queuing|pending)(?:time|duration)?|queue(?:time|delay)"],
    "run_time": [
        f"run|runtime|runningtime|elapsed(?:time|raw)?|exec(?:ution)?time|{_USED.format(_WALL)}"
        f"|actual(?:runtime|{_WALL})",
        "duration|took",
    ],
    "requested_time": [
        _REQUESTED.format(f"(?:time|runtime|duration|{_WALL})") + f"|(?:time|run|{_WALL})limit(?:raw)?|limit|hrt"
    ],
    "requested_cpus": [_REQUESTED.format(_CPUS)],
    "requested_gpus": [_REQUESTED.format(_GPUS)],
    "requested_memory": [f"{_REQUESTED.format(_MEMORY)}|{_MEMORY}limit"],
    "requested_memory_per_cpu": [_REQUESTED.format(f"{_MEMORY}per(?:cpus?|cores?|proc(?:essor)?s?|slots)")],
    "allocated_cpus": [_ALLOCATED.format(_CPUS)],
    "allocated_gpus": [_ALLOCATED.format(_GPUS)],
    "used_memory": [f"{_USED.format(_MEMORY)}|maxrss|peakrss"],
    "cpu_time": ["totalcpu|cput"],
    "state": ["(?:new|final|end|exit|pod)?(?:state|status|phase|outcome|result)"],
    "exit_code": ["(?:exit|return)(?:code|status)|rc", "state|status"],
}
"""The names of each field's column, most likely first."""
_EXTRA_REQUEST = _REQUESTED.format(
    _COUNT.format("(?:nodes?|tasks?|disk|scratch|gputype|gpumodel|licen[cs]es?|features?)")
)
"""Columns that can only be requests. Any other unmapped column may have been written when the job ended."""
_SCHEDULER_FIELDS = {"user", "requested_time", "wait_time", "start_time", "state", "group", "queue", "partition"}
_SPREADSHEET_DATE = r"[345]\d{4}(?:[.,]\d+)?"
"""Days since 1900, for the years 1982 to 2064."""
_SWF_HEAD = re.compile(r"(?:\s*;.*\n)*\s*(?:-?[\d.]+[ \t]+){17}-?[\d.]+\s")


@dataclass(frozen=True)
class _ColumnName:
    column: str
    base_name: str
    """The name in lower case, without separators or its unit."""
    unit: str | None

    @classmethod
    def parse(cls, column: str) -> Self:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]|[A-Z]{2})", " ", column.replace("iB", "ib"))
        words = re.findall(r"[^\W_]+", spaced.lower())
        if not (unit := _UNIT_BY_SUFFIX.get(words[-1]) if len(words) > 1 else None):
            return cls(column, "".join(words), None)
        return cls(column, "".join(words[:-1]).removesuffix("in" if "in" in words else ""), unit)

    def matches(self, pattern: str) -> bool:
        return bool(re.fullmatch(f"(?:job)?(?:{pattern})", self.base_name))


class FieldInference:
    """Infers the `entries` of `fields`, with `remarks` on each uncertain entry and `findings` on rejected columns."""

    def __init__(self, parser: CellParser) -> None:
        self._parser, self._names = parser, [_ColumnName.parse(column) for column in parser.columns]
        self.entries: dict[str, Entry] = {}
        self.remarks: dict[str, str] = {}
        self.findings: list[str] = []
        self.extra_columns = [name.column for name in self._names if name.matches(_EXTRA_REQUEST)]
        self._values: dict[str, np.ndarray] = {}
        for field in (*TIMESTAMP_FIELDS, "wait_time", "run_time"):
            self._map_field(field)
        if not self._has_run_time():
            self._map_wall_time_as_run_time()
        if self.has_times:
            self._infer_duration_units()
            self._map_remaining_fields()

    @property
    def has_times(self) -> bool:
        return "submit_time" in self.entries and self._has_run_time()

    @property
    def has_varied_submissions(self) -> bool:
        """Whether the jobs differ in user or time limit, which the runs of one experiment rarely do."""
        columns = (self.entries[field]["column"] for field in ("user", "requested_time") if field in self.entries)
        return self.has_times and any(self._parser.parse_names(column).nunique() > 1 for column in columns)

    def list_unmapped_names(self) -> list[_ColumnName]:
        mapped = {entry["column"] for entry in self.entries.values()}
        return [name for name in self._names if name.column not in mapped]

    def parse_jobs(self) -> pd.DataFrame:
        """Parse the sample with the current entries."""
        return build_jobs(JobColumns.parse(self.entries, self._parser.url, "fields"), self._parser)

    def _has_run_time(self) -> bool:
        fields = self.entries.keys()
        return "run_time" in fields or ("end_time" in fields and bool(fields & {"start_time", "wait_time"}))

    def _get_text(self, field: str) -> pd.Series:
        return self._parser.parse_names(self.entries[field]["column"])

    def _map_field(self, field: str, pattern: str | None = None) -> bool:
        """Map `field` to the first unmapped column whose name matches and whose cells parse. Return whether one did."""
        patterns = [] if field in self.entries else [pattern] if pattern else _NAME_PATTERNS[field]
        for name in [name for pattern in patterns for name in self.list_unmapped_names() if name.matches(pattern)]:
            text = self._parser.parse_names(name.column).dropna()
            if (name.unit and name.unit not in UNITS_BY_FIELD.get(field, ())) or text.empty:
                continue
            for options, remark in self._propose_options(field, name.unit, text):
                with suppress(InputError):
                    entry = {"column": name.column, **options}
                    if field in (*UNITS_BY_FIELD, "exit_code"):
                        self._values[field] = self._parser.parse_field(field, ColumnConfig(**entry))
                    self.entries[field], self.remarks[field] = entry, remark
                    return True
            if field in UNITS_BY_FIELD:
                self.findings.append(f"{name.column} is named like {field}, but its cells cannot be parsed as that.")
        return False

    def _reject_field(self, field: str, reason: str) -> None:
        if (finding := f"{self.entries.pop(field)['column']} {reason}.") not in self.findings:
            self.findings.append(finding)

    def _propose_options(self, field: str, unit: str | None, text: pd.Series) -> Iterator[tuple[Entry, str]]:
        """Yield the units, formats or state values to try for a column with cells `text`, each with its remark."""
        is_day_number = text.str.fullmatch(_SPREADSHEET_DATE).all() and text.str.contains("[.,]").any()
        if unit:
            yield {"unit": unit}, ""
        elif field in job_columns.MEMORY_FIELDS and text.str.fullmatch(r"[\d.,]+").all():
            yield {"unit": "MiB"}, "also the unit, which the file does not state"
        elif field in TIMESTAMP_FIELDS and is_day_number:
            yield {"unit": "days"}, "also the unit, as spreadsheets store dates in days"
        elif field == "state" and (unknown := [label for label in text.unique() if not find_state(label, {})]):
            if len(unknown) < text.nunique() <= 20:
                yield {"values": dict.fromkeys(unknown, "FAILED")}, "that the labels in values are failures"
        else:
            yield {}, ""
        if field in job_columns.DURATION_FIELDS:
            yield {"unit": "seconds"}, "that 2:30 is minutes and seconds. For hours and minutes, set minutes"
        if field in TIMESTAMP_FIELDS:
            for subsecond_unit in ("milliseconds", "microseconds", "nanoseconds"):
                yield {"unit": subsecond_unit}, "also the unit, from the magnitude of the numbers"
            for date_format in self._rank_date_formats(text.iloc[0]):
                yield {"format": date_format}, "also the order of day and month"

    def _rank_date_formats(self, example: str) -> list[str]:
        """Return the formats already in use, then those that fit `example`, by fewest errors and shortest span."""
        with warnings.catch_warnings(action="ignore"):
            formats = [guess_datetime_format(example, dayfirst=day_first) for day_first in (False, True)]
        # All sampled submissions may be on an ambiguous date such as 01/01, so every timestamp column is scored.
        pattern = "|".join(pattern for field in TIMESTAMP_FIELDS for pattern in _NAME_PATTERNS[field])
        text = pd.concat(self._parser.parse_names(name.column) for name in self._names if name.matches(pattern))

        def score_format(date_format: str) -> tuple[int, pd.Timedelta]:
            dates = pd.to_datetime(text.dropna(), format=date_format, errors="coerce", utc=True)
            return dates.isna().sum(), dates.max() - dates.min()

        in_use = [entry["format"] for entry in self.entries.values() if "format" in entry]
        return in_use + sorted(filter(None, formats), key=score_format)

    def _map_wall_time_as_run_time(self) -> None:
        """Use a wall time as the run time, unless it looks like the time limit, which also has that name."""
        if self._map_field("run_time", _WALL):
            self.remarks["run_time"] += "; that it is the time used, not the request"
            if _has_few_values(times := self._values["run_time"]) and np.mean(times[times > 0] % 5 == 0) > 0.9:
                self._reject_field("run_time", "repeats round amounts like a request, so it is not used as run_time")

    def _has_plain_numbers(self, field: str) -> bool:
        """Return whether `field` is mapped, without a unit, to a column of plain numbers."""
        lacks_unit = len(self.entries.get(field, ())) == 1
        return lacks_unit and self._get_text(field).dropna().str.fullmatch(r"[\d.,e+-]+").all()

    def _set_time_unit(self, field: str, seconds_per_unit: float, evidence: str) -> None:
        """Set the unit that is nearest to `seconds_per_unit` on a log scale."""
        units = ("seconds", "minutes", "hours", "milliseconds")
        unit = min(units, key=lambda unit: abs(np.log(seconds_per_unit / job_columns.SECONDS_PER_UNIT[unit])))
        self.remarks[field] += f"; {'in seconds' if unit == 'seconds' else 'also the unit'}, from {evidence}"
        if unit != "seconds":
            self.entries[field]["unit"] = unit
            self._values[field] = self._parser.parse_field(field, ColumnConfig(**self.entries[field]))

    def _infer_duration_units(self) -> None:
        """Infer the units of the wait and the run time from the timestamps that span them."""
        for field, start, end in (("wait_time", *TIMESTAMP_FIELDS[:2]), ("run_time", *TIMESTAMP_FIELDS[1:])):
            if self._has_plain_numbers(field) and {start, end} <= self._values.keys():
                seconds, durations = self._values[end] - self._values[start], self._values[field]
                if (is_known := (seconds > 0) & (durations > 0)).any():
                    self._set_time_unit(field, np.median(seconds[is_known] / durations[is_known]), f"{start} and {end}")
            elif self._has_plain_numbers(field):
                self.remarks[field] += "; in seconds"

    def _map_remaining_fields(self) -> None:
        for field in _NAME_PATTERNS:
            if field != "exit_code" or "state" not in self.entries:
                self._map_field(field)
        self._check_time_limit()
        if "executable" in self.entries and "job_id" not in self.entries and self._get_text("executable").is_unique:
            self.entries["job_id"], self.remarks["job_id"] = self.entries.pop("executable"), ""
        self._check_exit_code()
        self._map_plain_count("cpus", _CPUS)
        self._map_plain_count("gpus", _GPUS)
        if self._map_field("requested_memory", _MEMORY):
            self.remarks["requested_memory"] += "; that it is the request, not the usage"
            if not _has_few_values(self._values["requested_memory"]):
                self._reject_field("requested_memory", "varies like a measurement, so it is not used as a request")
        for field in (*job_columns.COUNT_FIELDS, *job_columns.MEMORY_FIELDS):
            if field in self.entries and field not in GPU_FIELDS and not np.nan_to_num(self._values[field]).any():
                self._reject_field(field, "is 0 in all of the first rows")
        self._check_running_jobs()

    def _check_time_limit(self) -> None:
        """Choose the unit in which the longest runs best match their limits, and reject a limit that is measured."""
        has_explicit_name = "requested_time" in self.entries
        if not (has_explicit_name or self._map_field("requested_time", _WALL)):
            return
        run_times, limits = self.parse_jobs()["run_time"].to_numpy(), self._values["requested_time"]
        is_known = (run_times > 0) & (limits > 0)
        if is_known.any() and self._has_plain_numbers("requested_time"):
            # Each distinct limit counts once, because a burst of short jobs may fill the sample.
            ratio = pd.Series(run_times[is_known] / limits[is_known]).groupby(limits[is_known]).max().quantile(0.75)
            # Short jobs suggest milliseconds only if the limits are then whole minutes.
            ratio = ratio if np.mean(limits[is_known] % 60_000 == 0) > 0.5 else max(ratio, 1)
            self._set_time_unit("requested_time", ratio, "the run times")
        limits = self._values["requested_time"]
        is_close = np.abs(run_times - limits) <= 60 + 0.01 * run_times
        tracks_run_time = is_known.any() and np.mean(is_close[is_known]) > 0.9
        is_implausible = not has_explicit_name and (tracks_run_time or np.mean(limits % 60 > 0) > 0.2)
        if is_implausible or (tracks_run_time and not _has_few_values(limits)):
            self._reject_field("requested_time", "looks measured, so it is not used as requested_time")
        elif not has_explicit_name:
            self.remarks["requested_time"] += "; that it is the request, not the time used"

    def _check_exit_code(self) -> None:
        """Accept a numeric "status" column as exit_code only if it looks like one. In SWF, 0 is a failure."""
        if (entry := self.entries.get("exit_code")) and _ColumnName.parse(entry["column"]).matches("state|status"):
            if self._get_text("exit_code").dropna().str.fullmatch(r"-\d+|\d\d?").all():
                self._reject_field("exit_code", "has codes of unknown meaning. Map it as status, exit_code or state")
            else:
                self.remarks["exit_code"] = "that 0 is success"

    def _map_plain_count(self, resource: str, pattern: str) -> None:
        """Use a column such as "cpus" as the request and the allocation, except where one has its own column."""
        is_slurm_allocation = resource == "cpus" and "NCPUS" in self._parser.columns
        prefixes = ["allocated"] if is_slurm_allocation else ["allocated", "requested"]
        fields = [field for prefix in prefixes if (field := f"{prefix}_{resource}") not in self.entries]
        if not fields or not self._map_field(fields[0], pattern):
            return
        entry, counts = self.entries[fields[0]], self._values[fields[0]]
        if "unit" not in entry and np.mean(counts % 1 > 0) > 0.5 and not _has_few_values(counts):
            self._reject_field(fields[0], "varies like a measurement, so it is not used as a count")
            return
        for field in fields:
            self.entries[field], self._values[field] = entry, counts
            self.remarks[field] = "the name does not distinguish the request from the allocation"

    def _check_running_jobs(self) -> None:
        if {"state", "end_time"} <= self.entries.keys():
            end_times, is_running = self._values["end_time"], self.parse_jobs()["state"].isin(ACTIVE_STATES)
            is_stale = is_running.to_numpy(bool) & (end_times < self._values["submit_time"].max()) & (end_times > 0)
            if is_stale.mean() > 0.01:
                label = self._get_text("state")[is_stale].iloc[0]
                self.findings.append(
                    f"{is_stale.sum():,} jobs are {label}, but their end_time is in the past. They count as not ended. "
                    f'If they did end, give state values = {{ "{label}" = "COMPLETED" }}.'
                )

    def format_lines(self) -> list[str]:
        """Return the TOML lines of the `fields` table."""
        lines = []
        for field in filter(self.entries.__contains__, JobColumns.model_fields):
            entry, remark = self.entries[field], self.remarks[field].strip("; ")
            value = _format_toml(entry if len(entry) > 1 else entry["column"])
            lines.append(f"{field} = {value}  {format_comment(f'guess: {remark}' if remark else 'guess')}")
        return [
            *lines,
            "# Additional features. Add only columns that are fixed at submission, or the scores will be optimistic.",
            f"known_at_submission = {_format_toml(self.extra_columns)}{'  # guess' * bool(self.extra_columns)}",
        ]


def _has_few_values(amounts: np.ndarray) -> bool:
    """Return whether the amounts repeat, as requests do and measurements do not."""
    positive = amounts[amounts > 0]
    return len(np.unique(positive)) <= 0.2 * len(positive)


@dataclass(frozen=True)
class JobLog:
    """The result of `detect_job_log`."""

    format: str
    target: str
    findings: list[str]
    field_lines: list[str] | None = None
    """For a job table, the TOML lines of its `fields`."""

    def format_matrix(self, name: str, location: str, decimal: str | None, encoding: str | None = None) -> str:
        """Return the text of a matrix file that studies the log at `location` as the data set `name`."""
        keys = {"path": location, "format": self.format, "decimal": self.field_lines and decimal, "encoding": encoding}
        lines = [
            *map(format_comment, ["What confssl init found:", *self.findings]),
            f"\n[datasets.{name}]",
            *(f"{key} = {_format_toml(value)}" for key, value in keys.items() if value),
            *([f"\n[datasets.{name}.fields]", *self.field_lines] if self.field_lines else []),
            "\n[demand]",
            f"datasets = [{_format_toml(name)}]",
            f"target = {_format_toml(self.target)}  # One of {', '.join(TARGETS)}.",
        ]
        return "\n".join(lines) + "\n"


def _format_toml(value: Any) -> str:
    """Format `value` as TOML on one line."""
    if not isinstance(value, dict):
        return tomlkit.item(value).as_string()
    pairs = (f"{tomlkit.key(key).as_string()} = {_format_toml(item)}" for key, item in value.items())
    return f"{{ {', '.join(pairs)} }}"


def format_comment(text: str) -> str:
    """Format `text` as a TOML comment, which may not contain control characters."""
    return "# " + re.sub(r"[\x00-\x1f\x7f]", " ", text)


def detect_job_log(
    url: str, target: str | None, decimal: str | None, declared_format: str | None, encoding: str | None = None
) -> JobLog | None:
    """Inspect the start of a file, and return None unless it is a job log. `declared_format` is the user's --format."""
    if declared_format == TABLE_FORMAT:
        return None
    if (name := declared_format or _detect_scheduler_format(url, target, encoding)) and name != JOB_TABLE_FORMAT:
        return JobLog(name, _validate_target(url, target), [f"This is a job trace in the format {name}."])
    try:
        parser = read_sample(url, decimal, encoding)
    except InputError:
        if declared_format:
            raise
        return None
    inference = FieldInference(parser)
    targets = {normalize_name(entry["column"]): field for field, entry in inference.entries.items() if field in TARGETS}
    if declared_format and not inference.has_times:
        raise InputError(
            f"{url}: no columns are named like submit_time, and like run_time or start_time and end_time. "
            + "".join(f"{finding} " for finding in inference.findings)
            + f"Write the data set's fields by hand. The columns are {', '.join(parser.columns)}."
        )
    if not declared_format:
        # Measurements of configurations may also have run as jobs, so an ambiguous file is treated as a table.
        if target and normalize_name(target) in map(normalize_name, parser.columns):
            is_job_log = normalize_name(target) in targets and inference.has_varied_submissions
        else:
            has_scheduler_field = bool(inference.entries.keys() & _SCHEDULER_FIELDS)
            is_job_log = inference.has_times and (not target or target in TARGETS or has_scheduler_field)
        if not is_job_log:
            return None
    target = _validate_target(url, target if target in TARGETS else targets.get(normalize_name(target or ""), target))
    findings = [
        f"This is a job log. Each field is a guess from the column names and the first {len(parser.cells):,} rows. "
        f"If it is a table of configurations, pass --format {TABLE_FORMAT}.",
        *inference.findings,
    ]
    if "user" not in inference.entries:
        findings.append("No column identifies a user, so all jobs share one history.")
    if inference.parse_jobs()[target].isna().all():
        findings.append(f"No column gives {target}. Map one, or choose another target.")
    unmapped = [name.column for name in inference.list_unmapped_names()]
    if unread := [column for column in unmapped if column not in inference.extra_columns]:
        findings.append(f"Not read, as they may be known only after submission: {', '.join(unread)}.")
    return JobLog(JOB_TABLE_FORMAT, target, findings, inference.format_lines())


def _detect_scheduler_format(url: str, target: str | None, encoding: str | None) -> str | None:
    """Return the format that the file name implies, or "swf" or "sacct" if the first lines have that format."""
    with suppress(InputError):
        if (name := infer_format(url)) != TABLE_FORMAT:
            return name
        if (name := infer_format(file := next(iter(list_trace_files(url))))) != TABLE_FORMAT:
            return name
        if target in (None, *TARGETS):
            head = read_head(file, 1 << 16, encoding)
            columns = set(re.sub(r"^\W*", "", head.partition("\n")[0]).rstrip().lower().split("|"))
            if all(columns.intersection(map(str.lower, choices)) for choices in REQUIRED_COLUMNS):
                return "sacct"
            if _SWF_HEAD.match(head):
                return "swf"
    return None


def _validate_target(url: str, target: str | None) -> str:
    return SplitSettings.parse({"target": target or "run_time"}, url).target
