"""Parses the columns of a job table as names, states, counts, sizes, durations and timestamps."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from confssl.config import job_columns
from confssl.config.job_columns import KILOBYTES_PER_UNIT, ColumnConfig
from confssl.core.errors import InputError
from confssl.core.trace import GPU_FIELDS
from confssl.data.io.cells import MISSING_VALUES, Cells
from confssl.data.jobs.sacct import values
from confssl.data.jobs.sacct.values import STATES, STRING_DTYPE, fill_nan
from confssl.data.tables.type_inference import ColumnTypes, parse_cells

_MISSING_AMOUNTS = pa.array({*MISSING_VALUES, *values.SLURM_MISSING_VALUES, "nat", "\\n"})
_MISSING_NAMES = pa.array(["", "NA", "N/A", "NaN", "nan", "NULL", "null", "<NA>", "#N/A", "\\N", "-1", "-1.0"])
"""Fewer than for amounts, and case-sensitive, because "na" or "none" can be the name of a user or a queue."""
_NUMBER = r"[+\-−]?[\d.,' \x{a0}\x{202f}’]*\d[.,]?(?:[eE][+-]?\d+)?"  # noqa: RUF001
_MAX_TIMESTAMP = 1e11
_NANOSECONDS_PER_UNIT = {"s": 1e9, "ms": 1e6, "us": 1e3, "ns": 1}
_STATE_SYNONYMS = {
    "COMPLETED": "COMPLETE PASS PASSED SUCCESS SUCCEEDED SUCCESSFUL DONE FINISHED OK CD",
    "FAILED": "FAIL FAILURE ERROR EXIT",
    # "Killed" does not give the cause, so kills at a limit are inferred, as for SWF.
    "CANCELLED": "CANCELED KILLED ABORTED DELETED REMOVED CA",
    "TIMEOUT": "TIMEDOUT TIMELIMIT WALLTIME WALLTIMEEXCEEDED DEADLINEEXCEEDED TERMRUNLIMIT TO",
    "OUT_OF_MEMORY": "OOM OOMKILLED TERMMEMLIMIT",
    "PREEMPTED": "EVICTED PR",
    "NODE_FAIL": "NODEFAILURE NF",
    "PENDING": "QUEUED WAITING HELD PEND PD Q SUBMITTED",
    "RUNNING": "RUN R ACTIVE EXECUTING INPROGRESS STARTED",
    "COMPLETING": "CG",
}
_STATE_BY_LABEL = {state.replace("_", ""): state for state in STATES}
_STATE_BY_LABEL |= {label: state for state, labels in _STATE_SYNONYMS.items() for label in labels.split()}

type TextParser = Callable[[pd.Series], np.ndarray]
"""Converts strings to floats, with NaN for those that it cannot parse."""


def find_state(label: str, overrides: Mapping[str, str]) -> str | None:
    """Return the Slurm state that `label` means, if any. It may end in "by USER", or in + if it is truncated."""
    label = {key.casefold(): state for key, state in overrides.items()}.get(label.casefold(), label)
    word = re.sub(r" BY\b.*|[ _+-]", "", label.upper())
    completions = [state for state in STATES if label.endswith("+") and state.replace("_", "").startswith(word)]
    return completions[0] if len(completions) == 1 else _STATE_BY_LABEL.get(word)


@dataclass(frozen=True)
class CellParser:
    """Each `parse_` method converts one column, with nulls for missing values. An invalid cell is an error."""

    url: str
    cells: Cells
    decimal: str | None = None

    @cached_property
    def columns(self) -> dict[str, pa.Array]:
        return {name: column for name, column in zip(self.cells.header, self.cells.columns, strict=True) if name}

    def _check_cells(self, name: str, is_invalid: np.ndarray, problem: str) -> None:
        """Raise an error that names the first invalid cell of column `name`, if there is one."""
        if is_invalid.any():
            row = int(is_invalid.argmax())
            location = f"{'line' if self.cells.delimiter else 'row'} {self.cells.line_numbers[row]}"
            raise InputError(f"{self.url}, {location}: {str(self.columns[name][row])!r} in column {name!r} {problem}")

    def parse_names(self, name: str) -> pd.Series:
        """Return strings. Programs write 7 as 7.0 in a column with missing values, so those are the same name."""
        column = self.columns[name]
        if pa.types.is_floating(column.type):
            with suppress(pa.ArrowInvalid):
                column = pc.if_else(pc.is_nan(column), None, column).cast(pa.int64())
        encoded = _to_strings(column).dictionary_encode()
        text = pc.if_else(pc.is_in(encoded.dictionary, _MISSING_NAMES), None, encoded.dictionary)
        if self.decimal == "," or (self.cells.delimiter == ";" and not self.decimal):
            text = pc.replace_substring_regex(text, r"^(-?\d+),(\d+)$", r"\1.\2")
        if pc.match_substring(text, ".").true_count:
            text = pc.replace_substring_regex(text, r"^(\d+)\.0+$", r"\1")
        return pd.Series(pd.array(text.take(encoded.indices), STRING_DTYPE))

    def parse_states(self, config: ColumnConfig) -> np.ndarray:
        """Return indices into `STATES`, or -1."""
        codes, labels = pd.factorize(self.parse_names(config.column))
        states = [find_state(label, config.values) for label in labels]
        if None in states:
            code = states.index(None)
            example = f'{{ column = "{config.column}", values = {{ "{labels[code]}" = "COMPLETED" }} }}'
            problem = (
                f"is not a known state. Map it, as in {example}, or to FAILED, CANCELLED, TIMEOUT, OUT_OF_MEMORY, "
                "RUNNING or PENDING. A column in which 0 means success is an exit_code."
            )
            self._check_cells(config.column, codes == code, problem)
        return np.array([*map(STATES.index, states), -1], np.int8)[codes]

    def parse_field(self, field: str, config: ColumnConfig) -> np.ndarray:
        """Parse the column of a numeric `field` into seconds, KB, a count or a status."""
        name, factor = config.column, config.unit_factor
        if field in job_columns.TIMESTAMP_FIELDS:
            return self._parse_timestamps(name, factor, config.format)
        if field in job_columns.DURATION_FIELDS:
            return self._parse_durations(name, factor, bool(config.unit))
        if field in job_columns.MEMORY_FIELDS:
            return self._parse_numbers(name, factor, "is not an amount of memory, such as 4096 or 4G.", _parse_sizes)
        if field in job_columns.COUNT_FIELDS:
            counts = self._parse_numbers(
                name, factor, "is not a count. Check the data set's fields.", _parse_millicores
            )
            return np.where(np.isfinite(counts) & (counts >= 0), counts, np.nan) if field in GPU_FIELDS else counts
        if field == "exit_code":
            codes = self.parse_names(name)
            is_valid = codes.str.fullmatch(r"-?\d+(?::\d+)?").fillna(True)  # Slurm appends the signal, as in 0:9.
            self._check_cells(name, ~is_valid.to_numpy(bool), "is not an exit code. Map labels to state.")
            return np.where(codes.isna(), np.nan, ~codes.isin(["0", "0:0"]).to_numpy(bool))
        statuses = self._parse_numbers(name, 1, "is not a number. Check the data set's fields.")
        problem = "is not 1 for completed, 0 for failed or 5 for cancelled. Is it an exit_code?"
        self._check_cells(name, ~np.isin(statuses, [0, 1, 5]) & ~np.isnan(statuses), problem)
        return statuses

    def _parse_durations(self, name: str, factor: float, has_unit: bool) -> np.ndarray:
        """Return seconds. The unit applies to a plain number, and to the last part of a duration such as 2:30."""
        column = self.columns[name]
        if pa.types.is_duration(column.type):
            return _to_floats(column.to_pandas().dt.total_seconds())
        if pa.types.is_time(column.type):
            return values.parse_duration(pd.Series(pd.array(_to_strings(column), STRING_DTYPE)))

        def parse_text(text: pd.Series) -> np.ndarray:
            seconds = values.parse_duration(text.where(~text.str.fullmatch(r"\d+-\d+:\d+")))
            # As for sbatch, a duration that starts with days may omit the seconds.
            seconds = fill_nan(seconds, values.parse_time_limit(text.where(text.str.contains("-", regex=False))))
            has_two_parts = text.str.fullmatch(r"\d+:\d\d(?:\.\d+)?").to_numpy(bool)
            seconds = np.where(has_two_parts, seconds * factor if has_unit and factor in (1, 60) else np.nan, seconds)
            with_letters = text.where(text.str.contains("[A-Za-z]")).astype(object)
            return fill_nan(seconds, _to_floats(pd.to_timedelta(with_letters, errors="coerce").dt.total_seconds()))

        problem = (
            'is not an unambiguous duration, such as 90 or 1-02:30:00. For one such as 2:30, set unit = "seconds" or '
            '"minutes", the unit of its last part. A date belongs to submit_time, start_time or end_time.'
        )
        return self._parse_numbers(name, factor, problem, parse_text)

    def _parse_timestamps(self, name: str, factor: float, date_format: str | None) -> np.ndarray:
        """Return seconds since 1970, or since the origin of plain numbers. Time zones are converted to UTC."""
        column = self.columns[name]
        if _is_string(column) and not date_format and (dates := _try_cast(column, pa.timestamp("us"))) is not None:
            column = dates
        if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
            return _to_unix_times(column)
        if date_format:
            problem = f"does not match the date format {date_format!r}."
            return self._parse_text(name, _to_present_strings(column), lambda t: _parse_dates(t, date_format), problem)
        example = f'{{ column = "{name}", format = "%d/%m/%Y %H:%M" }}'
        problem = f"is not a number or a date such as 2024-01-31 08:00:00. Set the date format, as in {example}."
        seconds = self._parse_numbers(name, factor, problem, _parse_unambiguous_dates)
        problem = 'is thousands of years in the future. Set its unit, such as "milliseconds".'
        self._check_cells(name, seconds > _MAX_TIMESTAMP, problem)
        return seconds

    def _parse_numbers(self, name: str, factor: float, problem: str, fallback: TextParser | None = None) -> np.ndarray:
        """Return plain numbers times `factor`, with -1 as missing, and the result of `fallback` for other cells."""
        column = self.columns[name]
        may_have_commas = _is_string(column) and (self.cells.delimiter == ";" or self.decimal == ",")
        is_plain = not (pa.types.is_temporal(column.type) or may_have_commas)
        if is_plain and (floats := _try_cast(column, pa.float64())) is not None:
            return _scale_numbers(np.asarray(floats), factor)
        text = _to_present_strings(column)
        is_dotted_date = pc.match_substring_regex(text, r"^\d\d?\.\d\d?\.\d")
        is_number = pc.and_not(pc.match_substring_regex(text, f"^{_NUMBER}$"), is_dotted_date)
        is_number = np.asarray(is_number.fill_null(False))
        result = self._parse_text(name, pc.if_else(is_number, None, text), fallback, problem)
        if is_number.any():
            cells = Cells([name], [text], self.cells.line_numbers, self.cells.delimiter).filter(is_number)
            numbers = parse_cells(self.url, cells, self.decimal, ColumnTypes(numbers=[name])).values.iloc[:, 0]
            self._check_cells(name, is_number & (numbers.dtype.kind != "f"), problem)
            result[is_number] = _scale_numbers(numbers.to_numpy(), factor)
        return result

    def _parse_text(self, name: str, text: pa.Array, parse: TextParser | None, problem: str) -> np.ndarray:
        codes, unique = pd.factorize(pd.array(text, STRING_DTYPE))
        parsed = parse(pd.Series(unique)) if parse and len(unique) else np.full(len(unique), np.nan)
        result = np.append(parsed, np.nan)[codes]
        self._check_cells(name, np.isnan(result) & (codes >= 0), problem)
        return result


def _is_string(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) or pa.types.is_large_string(column.type)


def _try_cast(column: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Cast `column`, with nulls for empty strings. Return None if any cell is invalid."""
    column = pc.if_else(pc.equal(column, ""), None, column) if _is_string(column) else column
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return column.cast(data_type, safe=False)
    return None


def _to_strings(column: pa.Array) -> pa.Array:
    if pa.types.is_nested(column.type):
        column = pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
    return pc.utf8_trim_whitespace(column.cast(pa.string()))


def _to_present_strings(column: pa.Array) -> pa.Array:
    text = _to_strings(column)
    return pc.if_else(pc.is_in(pc.ascii_lower(text), _MISSING_AMOUNTS), None, text)


def _to_floats(column: pd.Series) -> np.ndarray:
    return column.astype("Float64").to_numpy(float, na_value=np.nan)


def _scale_numbers(numbers: np.ndarray, factor: float) -> np.ndarray:
    # Dividing, unlike multiplying by 0.001, makes 3152 thousandths exactly equal to 3.152.
    return np.where(numbers == -1, np.nan, numbers * factor if factor >= 1 else numbers / round(1 / factor))


def _parse_millicores(text: pd.Series) -> np.ndarray:
    return _to_floats(text.str.extract(r"^(\d+)m$", expand=False)) / 1000


def _parse_sizes(text: pd.Series) -> np.ndarray:
    sizes = text.str.extract(r"^(?P<amount>\d+(?:\.\d+)?) ?(?P<unit>[A-Za-z]+)$")
    # The suffix m is read as megabytes. Only Kubernetes uses it for thousandths of a byte.
    factors = sizes["unit"].str.lower().map({unit.lower(): factor for unit, factor in KILOBYTES_PER_UNIT.items()})
    return _to_floats(sizes["amount"]) * _to_floats(factors)


def _parse_unambiguous_dates(text: pd.Series) -> np.ndarray:
    """Parse ISO dates, and dates whose month name determines the order of day and month."""
    seconds = _parse_dates(text, "ISO8601")
    has_month_name = np.isnan(seconds) & text.str.contains(r"(?i)jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec")
    return fill_nan(seconds, _parse_dates(text.where(has_month_name & text.str.contains(r"\d{4}")), "mixed"))


def _parse_dates(text: pd.Series, date_format: str) -> np.ndarray:
    try:
        return _to_unix_times(pa.array(pd.to_datetime(text, format=date_format, errors="coerce", utc=True)))
    except ValueError as error:
        raise InputError(f"fields: format = {date_format!r}: {error}") from error


def _to_unix_times(dates: pa.Array) -> np.ndarray:
    dates = dates.cast(pa.timestamp("s")) if pa.types.is_date(dates.type) else dates
    ticks = np.asarray(dates.view(pa.int64()).cast(pa.float64(), safe=False))
    return ticks * _NANOSECONDS_PER_UNIT[dates.type.unit] / 1e9
