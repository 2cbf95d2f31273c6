"""Reads the output of `sacct --parsable` or `sacct --parsable2` into a Dask dataframe.

Slurm escapes neither pipes nor line breaks in free text such as JobName, so a CSV parser cannot read an export.
The patterns of the other fields determine where free text begins and ends.
"""

import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
lazy import dask.dataframe as dd

from confssl.config.dataset import DatasetConfig
from confssl.core.errors import InputError
from confssl.core.protocols import BLOCKSIZE, Reader
from confssl.data.io.filesystem import Paths, list_trace_files, resolve_url
from confssl.data.io.partitions import partitioned
from confssl.data.io.text import TextBlock, read_head, split_text
from confssl.data.jobs.deduplication import coalesce_partitions, select_jobs, transform_by_job
from confssl.data.jobs.fields import FILE, MALFORMED, SACCT_FIELD_SOURCES, SKIPPED
from confssl.data.jobs.sacct import values
from confssl.data.jobs.sacct.jobs import JOB_KEY, LINE_NUMBER, USED_COLUMNS, assemble_jobs, parse_records
from confssl.data.jobs.sacct.values import STRING_DTYPE, TIMESTAMP_PATTERN

_ERROR = "error"
"""Column with the number of a malformed line and the cause, or null for any other line."""
_ERROR_SUMMARY = ["first", "count", "size"]
_CONTINUATION = "the rest of a name that contains a line break"
_HEAD_BYTES = 200_000
_MAX_LINES_PER_RECORD, _MAX_EXTRA_PIPES, _MAX_HEADER_LINE = 50, 40, 5
_MAX_MALFORMED_FRACTION = 0.2

_MISSING = "|".join(values.SLURM_MISSING_VALUES)
_DURATION = re.sub(r"\?P<\w+>", "?:", values.DURATION_PATTERN)
_TIME_LIMIT = re.sub(r"\?P<\w+>", "?:", values.TIME_LIMIT_PATTERN)
_FIELD_PATTERNS = {
    **dict.fromkeys(("jobid", "jobidraw"), r"\d+(?:[_+.][^|\n]*)?"),
    **dict.fromkeys(("submit", "start", "end", "eligible"), f"{TIMESTAMP_PATTERN}|{_MISSING}"),
    **dict.fromkeys(("elapsed", "suspended", "totalcpu", "usercpu", "systemcpu"), f"{_DURATION}|{_MISSING}"),
    **dict.fromkeys(("timelimit", "timelimitraw"), f"{_TIME_LIMIT}|{_MISSING}"),
    **dict.fromkeys(("ncpus", "alloccpus", "reqcpus", "nnodes", "ntasks", "elapsedraw"), r"[\d.]*[KMG]?(?:-\d+)?"),
    "state": r"[A-Z_]+\+?(?: [b+][^|\n]*)?",
}
_FREE_TEXT_COLUMNS = {
    *("jobname", "comment", "admincomment", "systemcomment", "constraints", "extra"),
    *("workdir", "submitline", "stdout", "stderr", "stdin"),
}
REQUIRED_COLUMNS = (("JobID", "JobIDRaw"), ("Submit",), ("State",), ("Elapsed", "ElapsedRaw"))
"""An export needs one column of each group."""
_IDENTIFIER_COLUMNS = (("JobID", "JobIDRaw"), ("User", "UID"), ("Account", "Group"))


class SacctReader(Reader):
    kind = "jobs"
    keys = ("columns", "encoding")
    joins_files = True
    computed_from = SACCT_FIELD_SOURCES

    def scan(self, url: str, card: DatasetConfig) -> dd.DataFrame:
        """Return one row per line that is not blank. `SKIPPED` gives the reason why a line is not a job."""
        layouts, blocks = _read_layouts(url, card.columns, card.encoding), list[_ExportBlock]()
        for file, layout in layouts.items():
            texts = split_text(file, self.blocksize, card.encoding, self.cache)
            blocks += [_ExportBlock(file, layout, texts, index) for index in range(len(texts))]
        urls = list(layouts)

        def add_file(block: _ExportBlock, records: pd.DataFrame) -> pd.DataFrame:
            return records.assign(**{FILE: urls.index(block.url)})

        meta = add_file(blocks[0], _parse_text("", blocks[0].layout, b""))
        records = partitioned(_ExportBlock.parse, blocks, meta, self.label, self.cache, by_file=True, finish=add_file)
        if len(blocks) == 1:
            return records.map_partitions(_assemble_block, urls, meta=_assemble_block(meta, urls))
        records = coalesce_partitions(records, urls, self.blocksize)
        errors = records.groupby(FILE)[_ERROR].agg(_ERROR_SUMMARY, split_out=1)
        records = records.map_partitions(_report_malformed, errors, urls, meta=meta.drop(columns=[FILE, _ERROR]))
        return transform_by_job(records, _get_job_key, assemble_jobs)


def read_sacct(
    path: Paths, columns: Sequence[str] | str | None = None, blocksize: int = BLOCKSIZE, encoding: str | None = None
) -> dd.DataFrame:
    """Read a Slurm accounting export: one row per job in file order, with the columns of `read_swf` and more.

    The additional columns are `state`, `finished`, `allocated_memory`, `max_rss_kb` and `total_cpu_s`.
    `columns` lists the fields of an export without a header. A requeued job is its last attempt, and a resized job
    is the sum of its records. A job that is in several files counts once.
    `encoding` overrides the detected text encoding.
    """
    config = DatasetConfig.parse({"path": "", "columns": columns or (), "encoding": encoding}, "read_sacct")
    return select_jobs(SacctReader(blocksize, "read_sacct").scan(resolve_url(path), config)).reset_index(drop=True)


def _read_layouts(url: str, columns: Sequence[str], encoding: str | None) -> dict[str, ExportLayout]:
    """Return the layout of each file that is not empty, as a headerless export of a day without jobs is."""
    layouts = {}
    for file in list_trace_files(url):
        if (head := read_head(file, _HEAD_BYTES, encoding)).strip():
            layouts[file] = layout = ExportLayout.from_head(file, head, columns)
            # Fail early on a long file whose head has no record, as with a non-default time format.
            if len(head) > _HEAD_BYTES // 2 and not any(map(layout.match_record, head.splitlines())):
                errors = _split_fields(layout, head.encode(), 1)[_ERROR]
                _check_malformed_fraction(file, next(iter(errors.dropna()), ""), errors.count(), len(errors))
    return _align_layouts(layouts or {url: ExportLayout.from_head(url, "", columns)})


def _assemble_block(records: pd.DataFrame, urls: Sequence[str]) -> pd.DataFrame:
    """Assemble an export of one block, which needs no shuffle."""
    return assemble_jobs(_report_malformed(records, records.groupby(FILE)[_ERROR].agg(_ERROR_SUMMARY), urls))


def _report_malformed(records: pd.DataFrame, errors: pd.DataFrame, urls: Sequence[str]) -> pd.DataFrame:
    """Add its file's first error to the reason of each malformed line. `errors` summarises `_ERROR` by file."""
    for file_index, first_error, malformed_count, line_count in errors.itertuples():
        _check_malformed_fraction(urls[file_index], first_error, malformed_count, line_count)
    reasons = (f"{MALFORMED} (first on " + errors["first"] + ")").reindex(records[FILE])
    skipped = records[SKIPPED].mask(records[_ERROR].notna(), reasons.array)
    return records.drop(columns=[FILE, _ERROR]).assign(**{SKIPPED: skipped})


def _check_malformed_fraction(url: str, first_error: str, malformed_count: int, line_count: int) -> None:
    if malformed_count > _MAX_MALFORMED_FRACTION * line_count:
        raise InputError(
            f"{url}, {first_error}. {malformed_count:,} of {line_count:,} lines are malformed. Check the columns, and "
            "export with Slurm's default time format."
        )


def _get_job_key(records: pd.DataFrame) -> pd.Series:
    return records[JOB_KEY].astype(float).where(records[SKIPPED].isna())


@dataclass(frozen=True)
class ExportLayout:
    """The columns of one file, in lower case."""

    columns: tuple[str, ...]
    has_trailing_pipe: bool
    """Whether lines end with a pipe, as with --parsable."""
    ignored_columns: tuple[str, ...] = ()
    """Identifiers that other files lack, and that would prevent jobs from matching their duplicates there."""

    @classmethod
    def from_head(cls, url: str, head: str, columns: Sequence[str]) -> Self:
        """Use the header in `head`, the start of the file, or else `columns`, as passed to sacct's --format."""
        lines = [line.strip() for line in head.splitlines() if "|" in line]
        if not lines:
            raise InputError(f"{url}: no line has fields separated by '|'. Export with `sacct --parsable2`.")
        specifiers = re.split(r"[,|\s]+", ",".join(columns))
        names = [specifier.partition("%")[0].lower() for specifier in specifiers if specifier]
        # A title or the sacct command may precede the header.
        if header := next(filter(_is_header, lines[: 1 if names else _MAX_HEADER_LINE]), None):
            layout = cls(tuple(map(str.strip, header.lower().removesuffix("|").split("|"))), header.endswith("|"))
        elif not names:
            raise InputError(f'{url}: the export has no header. List its columns, as in columns = ["JobID", ...].')
        else:
            pipe_count = int(np.median([line.count("|") for line in lines]))
            if pipe_count not in (len(names) - 1, len(names)):
                raise InputError(
                    f"{url}: lines have {pipe_count + 1} fields, but {len(names)} columns are listed. Correct columns."
                )
            layout = cls(tuple(names), pipe_count == len(names))
        for choices in REQUIRED_COLUMNS:
            if not {choice.lower() for choice in choices} & set(layout.columns):
                raise InputError(f"{url}: the export has no {choices[0]} column. Add it to sacct's --format.")
        return layout

    def _build_pattern(self, free_text: str, capture: bool, patterns: Mapping[str, str]) -> str:
        fields = (patterns.get(name, free_text if name in _FREE_TEXT_COLUMNS else r"[^|\n]*") for name in self.columns)
        groups = [f"({'' if capture else '?:'}{field})" for field in fields]
        return "(?is)^" + r"\|".join(groups + [""] * self.has_trailing_pipe) + "$"

    @cached_property
    def _lenient_pattern(self) -> re.Pattern[str]:
        return re.compile(self._build_pattern(".*?", True, _FIELD_PATTERNS))

    @cached_property
    def strict_pattern(self) -> str:
        """Matches a record without extra pipes. It accepts any state, so that an unknown one raises an error later."""
        return self._build_pattern(r"[^|]*", False, _FIELD_PATTERNS | {"state": r"[^|]*"})

    @property
    def starts_with_free_text(self) -> bool:
        return self.columns[0] in _FREE_TEXT_COLUMNS

    @property
    def ends_with_free_text(self) -> bool:
        return self.columns[-1] in _FREE_TEXT_COLUMNS and not self.has_trailing_pipe

    def match_record(self, text: str) -> dict[str, str] | None:
        """Return the fields of a record whose free text may contain pipes and line breaks, or None."""
        is_plausible = 0 <= text.count("|") - len(self.columns) + 1 <= _MAX_EXTRA_PIPES
        match = self._lenient_pattern.match(text) if is_plausible else None
        return dict(zip(self.columns, match.groups(), strict=True)) if match else None

    def find_record_start(self, text: bytes) -> int:
        """Return the offset of the first line that starts a record whatever precedes `text`, or else its length."""
        offset, follows_record = 0, False
        for line in io.BytesIO(text):
            is_record = self.match_record(line.decode().strip()) is not None
            if is_record and (follows_record or not self.starts_with_free_text):
                break
            offset, follows_record = offset + len(line), is_record
        return offset

    def can_be_free_text(self, line: str) -> bool:
        """Return whether `line` looks like neither a truncated record nor a message from sacct."""
        first, *others = line.strip().split("|")
        starts_record = others and re.fullmatch(_FIELD_PATTERNS.get(self.columns[0], ".*"), first, re.I)
        return not (starts_record or len(others) >= len(self.columns) / 2 or first.startswith("sacct: "))

    def describe_error(self, line: str) -> str:
        """Return why `line` is not a record."""
        fields = line.removesuffix("|" * self.has_trailing_pipe).split("|")
        if len(fields) != len(self.columns):
            return f"{len(fields)} fields, but there are {len(self.columns)} columns"
        for name, value in zip(self.columns, fields, strict=True):
            if not re.fullmatch(_FIELD_PATTERNS.get(name, ".*"), value, re.I):
                return f"{name} is {value!r}"
        return "unreadable"


def _is_header(line: str) -> bool:
    names = {name.strip() for name in line.lower().split("|")}
    return len(names.intersection(USED_COLUMNS)) >= 3 and not re.search(TIMESTAMP_PATTERN, line)


def _align_layouts(layouts: Mapping[str, ExportLayout]) -> dict[str, ExportLayout]:
    """Set `ignored_columns`, so that all files identify jobs, users and groups by the same columns."""

    def find_files(column: str) -> set[str]:
        return {url for url, layout in layouts.items() if column.lower() in layout.columns}

    ignored = ["cluster"] if len(find_files("cluster")) < len(layouts) else []
    for preferred, fallback in _IDENTIFIER_COLUMNS:
        if fallback_only := sorted(find_files(fallback) - find_files(preferred)):
            if preferred_only := sorted(find_files(preferred) - find_files(fallback)):
                raise InputError(
                    f"{preferred_only[0]} has {preferred} and {fallback_only[0]} has {fallback}, which cannot be "
                    "matched. Export both with the same column."
                )
            ignored.append(preferred.lower())
    return {url: replace(layout, ignored_columns=tuple(ignored)) for url, layout in layouts.items()}


@dataclass(frozen=True)
class _ExportBlock:
    """The lines from the first record of block `index` of a file up to the first record of a later block."""

    url: str
    layout: ExportLayout
    file_blocks: Sequence[TextBlock]
    index: int

    @property
    def cache_key(self) -> str:
        block = self.file_blocks[self.index]
        return f"{block.cache_key} {block.blocksize} {self.layout}"

    def parse(self) -> pd.DataFrame:
        return _parse_text(self.url, self.layout, *self._read())

    def _read(self) -> tuple[bytes, int]:
        """Return the lines, and the number of the first."""
        block = self.file_blocks[self.index]
        text = block.read()
        start = self.layout.find_record_start(text) if self.index else 0
        parts = [text[start:]]
        for later_block in self.file_blocks[self.index + 1 :] if parts[0] else ():
            later_text = later_block.read()
            parts.append(later_text[: self.layout.find_record_start(later_text)])
            if len(parts[-1]) < len(later_text):
                break
        return b"".join(parts), block.first_line + text.count(b"\n", 0, start)


def _parse_text(url: str, layout: ExportLayout, text: bytes, first_line: int = 1) -> pd.DataFrame:
    lines = _split_fields(layout, text, first_line)
    return parse_records(url, lines).assign(**{_ERROR: lines[_ERROR]})


def _split_fields(layout: ExportLayout, text: bytes, first_line: int) -> pd.DataFrame:
    """Return one row per line that is not blank: the fields of the record that it starts, or a `SKIPPED` reason."""
    lines = pc.utf8_rtrim_whitespace(pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten())
    indices = np.flatnonzero(pc.binary_length(lines))
    lines, line_numbers = lines.take(indices), first_line + indices
    trimmed = pc.utf8_ltrim_whitespace(lines)
    is_strict = np.array(pc.match_substring_regex(trimmed, layout.strict_pattern), dtype=bool)
    records, rows = _split_strict_lines(layout, trimmed, is_strict), np.flatnonzero(~is_strict)

    # For each line, the row at which its record starts, or -1. The additional entry is the neighbour of both ends.
    record_rows = np.append(np.where(is_strict, np.arange(len(lines)), -1), -1)
    irregular = dict(zip(rows.tolist(), lines.take(rows).to_pylist(), strict=True))
    recovered = _recover_records(layout, irregular, record_rows)
    for name in records if recovered else ():
        cells = [fields[name] or None for fields in recovered.values()]
        records.loc[list(recovered), name] = pd.array(cells, STRING_DTYPE)
    unmatched = {row: line for row, line in irregular.items() if record_rows[row] < 0 and not _is_header(line)}
    _extend_free_text(layout, records, unmatched, record_rows)

    errors = {
        row: f"line {line_numbers[row]}: {layout.describe_error(line.strip())}"
        for row, line in unmatched.items()
        if record_rows[row] < 0
    }
    reasons = {
        row: MALFORMED if row in errors else "a header" if record_rows[row] < 0 else _CONTINUATION
        for row in irregular.keys() - recovered.keys()
    }
    records[LINE_NUMBER] = line_numbers
    records[SKIPPED], records[_ERROR] = pd.Series(reasons, dtype=STRING_DTYPE), pd.Series(errors, dtype=STRING_DTYPE)
    return records


def _split_strict_lines(layout: ExportLayout, text: pa.Array, is_strict: np.ndarray) -> pd.DataFrame:
    """Return the used columns. Empty fields, and all fields of a line that is not `is_strict`, are null."""
    field_count = len(layout.columns) + layout.has_trailing_pipe
    fields = pc.split_pattern(pc.if_else(is_strict, text, "|" * (field_count - 1)), "|").flatten()
    is_empty = np.asarray(pc.binary_length(fields)) == 0
    columns = {}
    for index, name in enumerate(layout.columns):
        if name in USED_COLUMNS and name not in layout.ignored_columns:
            indices = pa.array(np.arange(index, len(fields), field_count), mask=is_empty[index::field_count])
            columns[name] = pd.array(fields.take(indices), STRING_DTYPE)
    return pd.DataFrame(columns, copy=False)


def _recover_records(
    layout: ExportLayout, lines: Mapping[int, str], record_rows: np.ndarray
) -> dict[int, dict[str, str]]:
    """Return, by first row, the records with pipes or line breaks in free text, and enter them in `record_rows`."""
    records = {row: fields for row, line in lines.items() if (fields := layout.match_record(line.lstrip()))}
    record_rows[list(records)] = list(records)
    fragments = lines.keys() - records.keys()
    for row in sorted(fragments):
        if record_rows[row] >= 0:
            continue
        text = lines[row].lstrip()
        for last_row in takewhile(fragments.__contains__, range(row + 1, row + _MAX_LINES_PER_RECORD)):
            text += f"\n{lines[last_row]}"
            if fields := layout.match_record(text):
                records[row], record_rows[row : last_row + 1] = fields, row
                break
    return records


def _extend_free_text(
    layout: ExportLayout, records: pd.DataFrame, unmatched: dict[int, str], record_rows: np.ndarray
) -> None:
    """Add `unmatched` lines, in place, to the free text in the last or first column of the adjacent record."""
    sides = (-1, layout.columns[-1], layout.ends_with_free_text), (1, layout.columns[0], layout.starts_with_free_text)
    for offset, column, is_free_text in sides:
        additions: dict[int, list[str]] = {}
        for row, line in list(unmatched.items())[::-offset]:
            if is_free_text and record_rows[row] < 0 <= record_rows[row + offset] and layout.can_be_free_text(line):
                record_rows[row] = record_rows[row + offset]
                additions.setdefault(record_rows[row], []).append(line)
        if additions and column in records:
            pairs = zip(records.loc[list(additions), column].fillna(""), additions.values(), strict=True)
            records.loc[list(additions), column] = ["\n".join([name, *added][::-offset]) for name, added in pairs]
