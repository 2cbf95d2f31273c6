"""Converts a job reader's dataframe into a `Trace`, or into shards that each hold the history of their jobs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
lazy import dask
lazy import dask.dataframe as dd
lazy from dask.delayed import Delayed

from confssl.config.dataset import DatasetConfig
from confssl.config.expressions import Expression
from confssl.core.errors import InputError, suggest_choice
from confssl.core.steps import DataStep, Step
from confssl.core.trace import CONTEXT, NON_NEGATIVE_FIELDS, POSITION, SLICE, Trace, merge_value_counts
from confssl.data.jobs.fields import JOB_FIELDS, LINE, SKIPPED, FieldSources
from confssl.data.sources import make_notes, merge_notes
lazy from confssl.data.task_graph import to_dataframe

MAX_SLICE_JOBS = 500_000
"""A user with more jobs is divided into time slices of about this size."""
MIN_CONTEXT_JOBS = 100_000
"""Each slice also holds at least this many of the user's earlier jobs, as history."""
WINDOW_JOBS = 1 << 15
"""Slices start at positions that are multiples of this, so they do not depend on the partitioning."""
DESTINATION = "_destination"
"""The column that gives `shuffle_partitions` the index of each row's partition."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TraceStep(DataStep[DatasetConfig]):
    """The step whose result is a whole `Trace`. The result of each of its `partitions` is a `Trace` too."""

    schema: Trace
    """An empty trace with the columns of the partitions, from which Dask's metadata is derived."""


def build_trace_step(
    name: str, config: DatasetConfig, lines: dd.DataFrame, computed_from: FieldSources | None, guard: Callable[..., Any]
) -> TraceStep:
    """Return the step that loads a reader's `lines`. Each task runs as `guard(function, *arguments)`."""
    partitions = tuple(lines.to_delayed(optimize_graph=False))
    load_one = partial(guard, _load_jobs, name, config.keep, computed_from)
    load_all = partial(guard, _load_all_jobs, name, config.keep, computed_from)
    steps = tuple(Step("clean", name, load_one, (partition,)) for partition in partitions)
    schema = create_trace(name, [dd.utils.make_meta(lines)], computed_from)
    return TraceStep("clean", name, load_all, partitions, dataset_config=config, partitions=steps, schema=schema)


def load_trace(
    name: str, keep: str | None, partitions: Sequence[pd.DataFrame], computed_from: FieldSources | None
) -> Trace:
    """Return the jobs among all of a reader's `partitions` that satisfy `keep`. Raise if there are none."""
    trace = _load_jobs(name, keep, computed_from, *partitions)
    _require_jobs(trace, len(trace), keep)
    return trace


def create_trace(name: str, partitions: Sequence[pd.DataFrame], computed_from: FieldSources | None = None) -> Trace:
    """Sort the jobs among a reader's lines by submission time, and count the other lines in the notes."""
    lines = concatenate_lines(name, partitions)
    notes = make_notes("read", len(lines), "lines of data")
    for reason, count in lines[SKIPPED].value_counts().sort_index().items():
        notes += make_notes("dropped", count, str(reason))
    is_job = lines.pop(SKIPPED).isna()
    has_submit_time = np.isfinite(lines["submit_time"])
    notes += make_notes("dropped", (is_job & ~has_submit_time).sum(), "no submission time")
    jobs = lines if (is_job & has_submit_time).all() else lines[is_job & has_submit_time]
    if LINE in jobs:
        jobs = jobs.sort_values(["submit_time", LINE])
    elif not jobs["submit_time"].is_monotonic_increasing:
        jobs = jobs.sort_values("submit_time", kind="stable")
    return Trace(name, jobs.reset_index(drop=True), notes, computed_from)


def concatenate_lines(name: str, partitions: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate a reader's partitions, and add the fields that it does not return as NaN."""
    lines = pd.concat(partitions, ignore_index=True)
    lines = lines.assign(**{field: np.nan for field in (*JOB_FIELDS, SKIPPED) if field not in lines})
    for field in ("submit_time", *NON_NEGATIVE_FIELDS):
        if not pd.api.types.is_numeric_dtype(lines[field]):
            raise InputError(f"{name}: {field} must be numeric, but the reader returned dtype {lines[field].dtype}.")
    return lines


def get_line_numbers(jobs: pd.DataFrame, partition_index: int) -> np.ndarray:
    """Return integers that give the file order of one partition's jobs among all partitions."""
    return jobs[LINE].to_numpy(np.int64) if LINE in jobs else (partition_index << 32) + np.arange(len(jobs))


def _require_jobs(trace: Trace, job_count: int, keep: str | None) -> None:
    """Raise if `job_count` is 0. `trace` supplies the name and the notes."""
    if job_count:
        return
    if any(entry["reason"] == f"not ({keep})" for entry in trace.notes):
        raise InputError(f"{trace.name}: no job meets keep = {keep!r}.")
    raise InputError(f"{trace.name}: the trace holds no jobs. Check its path and format.")


def _load_all_jobs(name: str, keep: str | None, computed_from: FieldSources | None, *partitions: pd.DataFrame) -> Trace:
    return load_trace(name, keep, partitions, computed_from)


def _load_jobs(name: str, keep: str | None, computed_from: FieldSources | None, *partitions: pd.DataFrame) -> Trace:
    trace = create_trace(name, partitions, computed_from)
    if not keep:
        return trace
    condition, columns = Expression(keep), {}
    for field in condition.names:
        if field not in trace.jobs:
            hint = suggest_choice(field, trace.jobs.columns)
            raise InputError(f"{trace.name}: keep: jobs have no field {field!r}. {hint}")
        is_numeric = pd.api.types.is_numeric_dtype(trace.jobs[field])
        columns[field] = trace[field] if is_numeric else trace.jobs[field].to_numpy(object, na_value="")
    matches = np.broadcast_to(condition(columns), len(trace)).astype(bool)
    notes = trace.notes + make_notes("dropped", (~matches).sum(), f"not ({keep})")
    return replace(trace, jobs=trace.jobs[matches].reset_index(drop=True), notes=notes)


@dataclass(frozen=True)
class Shard:
    """A part of a trace, in the compact form in which it is held between tasks."""

    header: Trace
    """An empty trace with the metadata and the original dtypes."""
    jobs: pd.DataFrame
    """The result of `narrow_dtypes`."""

    def __sizeof__(self) -> int:
        return int(self.jobs.memory_usage().sum())


def expand_shard(shard: Trace | Shard, *fields: str) -> Trace:
    """Return the shard as a `Trace` with its original dtypes. With `fields`, other columns may be omitted."""
    if isinstance(shard, Trace):
        return shard
    dtypes = shard.header.jobs.dtypes
    columns = {name: _restore_column(shard.jobs[name], dtypes.get(name)) for name in fields or shard.jobs}
    return replace(shard.header, jobs=pd.DataFrame(columns, shard.jobs.index, copy=False))


def narrow_dtypes(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert each numeric column to the smallest integer dtype that holds it exactly, if there is one.

    A trace then takes a third of the memory. Partitions may get different dtypes, which `pd.concat` widens losslessly.
    """
    return pd.DataFrame({name: _narrow_column(column) for name, column in frame.items()}, frame.index, copy=False)


def sort_partitions(partitions: Sequence[Step], meta: pd.DataFrame, by: list[str]) -> list[Step]:
    """Sort the dataframe that `partitions` return, which must have a row, and index its rows from 0.

    Rows with equal `by[0]` end up in one partition. `dd.DataFrame.sort_values` does the same, but computes its
    quantiles while the graph is built, which would read the data twice and outside the runner's fault handling.
    """
    create_step, count = partial(_create_step, partitions[0].name, partitions[0].dataset), len(partitions)
    ranges: Sequence[Step | Delayed] = partitions
    if count > 1:
        frame = to_dataframe(partitions, narrow_dtypes(meta))
        boundaries = dask.delayed(frame[by[0]].astype(float).quantile([index / count for index in range(1, count)]))
        labelled = [create_step(partial(_assign_range, by[0]), partition, boundaries) for partition in partitions]
        ranges = shuffle_partitions(labelled, meta, count)
    offsets = create_step(_accumulate_lengths, *(create_step(len, rows) for rows in ranges))
    return [create_step(partial(_sort_range, by, index), rows, offsets) for index, rows in enumerate(ranges)]


def shuffle_partitions(partitions: Sequence[Step], meta: pd.DataFrame, count: int) -> list[Delayed]:
    """Move each row that `partitions` return to its `DESTINATION` among `count` partitions. That becomes the index."""
    frame = to_dataframe(partitions, narrow_dtypes(meta).assign(**{DESTINATION: 0}))
    # When a worker dies, the task-based shuffle recomputes only the lost tasks. It also accepts mixed dtypes.
    return list(frame.set_index(DESTINATION, divisions=[*range(count), count - 1], shuffle_method="tasks").to_delayed())


def build_shard_steps(data: DataStep, by_user: bool) -> list[Step]:
    """Return one step per partition of `data`, whose result is a `Shard`, or the `Trace` itself if that is small.

    Without `by_user`, all jobs count as those of one user.
    """
    sort_step, shard_step = (partial(_create_step, name, data.dataset) for name in ("sort", "shard"))
    if not isinstance(data, TraceStep) or len(data.partitions) < 2:
        return [shard_step(partial(_create_single_shard, by_user), data)]
    blocks = [sort_step(partial(_compact_partition, index), step) for index, step in enumerate(data.partitions)]
    headers = (sort_step(attrgetter("header"), block) for block in blocks)
    header = sort_step(partial(_merge_headers, data.dataset_config.keep), *headers)
    meta = data.schema.jobs.assign(**{LINE: 0})
    periods = sort_partitions([sort_step(_get_jobs, block, header) for block in blocks], meta, ["submit_time", LINE])

    counts = (shard_step(partial(_count_jobs, by_user), period) for period in periods)
    plan = shard_step(_plan_slices, header, *counts)
    labelled = [shard_step(partial(_assign_slices, by_user), period, plan) for period in periods]
    meta = meta.drop(columns=LINE).assign(**{POSITION: 0, SLICE: 0, CONTEXT: False})
    return [shard_step(_create_shard, jobs, plan) for jobs in shuffle_partitions(labelled, meta, len(periods))]


def _create_step(name: str, dataset: str, work: Callable[..., Any], *needs: Any) -> Step:
    return Step(name, dataset, work, needs)


def _narrow_column(column: pd.Series) -> Any:
    if column.dtype.kind not in "fi":
        return column.astype(object) if column.dtype == "category" else column
    is_missing = column.isna().to_numpy()
    dtype = getattr(column.dtype, "numpy_dtype", column.dtype)
    values = column.to_numpy(dtype, na_value=0) if is_missing.any() else column.to_numpy(dtype)
    magnitude = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    for candidate in (np.int8, np.int16, np.int32):
        if magnitude <= np.iinfo(candidate).max and ((integers := values.astype(candidate)) == values).all():
            return pd.arrays.IntegerArray(integers, is_missing) if is_missing.any() else integers
    return column.copy()  # A view would keep the other columns of its block in memory.


def _restore_column(column: pd.Series, dtype: Any) -> Any:
    if dtype == np.float64 and column.isna().all():
        return np.broadcast_to(np.nan, len(column))
    return column.astype(dtype) if dtype is not None and dtype.kind in "fi" else column


def _assign_range(key: str, rows: pd.DataFrame, boundaries: pd.Series) -> pd.DataFrame:
    return rows.assign(**{DESTINATION: np.searchsorted(boundaries, rows[key].to_numpy(float), side="right")})


def _accumulate_lengths(*lengths: int) -> list[int]:
    return np.cumsum([0, *lengths]).tolist()


def _sort_range(by: list[str], index: int, rows: pd.DataFrame, offsets: Sequence[int]) -> pd.DataFrame:
    order = np.lexsort([rows[name].to_numpy() for name in reversed(by)])
    rows = rows.take(order) if (np.diff(order) < 0).any() else rows
    return rows.set_axis(pd.RangeIndex(offsets[index], offsets[index + 1]))


def _compact_partition(index: int, trace: Trace) -> Shard:
    header = replace(trace, jobs=trace.jobs[:0].copy(), total_job_count=len(trace))
    return Shard(header, narrow_dtypes(trace.jobs).assign(**{LINE: get_line_numbers(trace.jobs, index)}))


def _merge_headers(keep: str | None, *headers: Trace) -> Trace:
    job_count = sum(header.total_job_count or 0 for header in headers)
    header = replace(headers[0], notes=merge_notes(header.notes for header in headers), total_job_count=job_count)
    _require_jobs(header, job_count, keep)
    return replace(header, jobs=pd.concat(other.jobs for other in headers if other.total_job_count))


def _get_jobs(block: Shard, _header: Trace) -> pd.DataFrame:
    """Return the block's jobs. The dependency on the header rejects an empty trace before it is sorted."""
    return block.jobs


@dataclass(frozen=True)
class _SlicePlan:
    header: Trace
    slices: pd.DataFrame
    """Each slice's `user` hash and `size`, and the positions `context_start`, `start` and `stop`."""
    unsliced_users: pd.Index
    destinations: np.ndarray
    """The shard of each slice, and then of each unsliced user."""


def _hash_users(jobs: pd.DataFrame, by_user: bool) -> np.ndarray:
    if not by_user:
        return np.zeros(len(jobs), dtype=np.int64)
    users = jobs["user"]
    if pd.api.types.is_numeric_dtype(users):  # The hash must not depend on the partition's dtype.
        users = users.astype(float).fillna(-1)
    return pd.util.hash_pandas_object(users, index=False).to_numpy().view(np.int64)


def _count_jobs(by_user: bool, period: pd.DataFrame) -> tuple[pd.Series, dict[str, int]]:
    """Return the period's job counts by user and window, and the positions of its first requests."""
    keys = pd.DataFrame({"user": _hash_users(period, by_user), "window": period.index // WINDOW_JOBS})
    first_requests = Trace("", period.assign(**{POSITION: period.index}), []).find_first_requests()
    return keys.value_counts(sort=False), dict(first_requests)


def _plan_slices(header: Trace, *periods: tuple[pd.Series, dict[str, int]]) -> _SlicePlan:
    counts = merge_value_counts(counts for counts, _ in periods)
    totals = counts.groupby("user").sum()
    sliced_users, unsliced = totals.index[totals > MAX_SLICE_JOBS], totals[totals <= MAX_SLICE_JOBS]
    rows = [(user, *bounds) for user in sliced_users for bounds in _divide_user(counts.loc[user])]
    slices = pd.DataFrame(rows, columns=["user", "size", "context_start", "start", "stop"], dtype=np.int64)
    # Hashing would put several slices in one shard, whose tasks could then exceed a worker's memory.
    sizes = np.append(slices["size"], unsliced)
    destinations = (sizes.cumsum() - sizes // 2 - 1) * len(periods) // sizes.sum()
    first_requests = {field: position for _, requests in reversed(periods) for field, position in requests.items()}
    return _SlicePlan(replace(header, first_requests=first_requests), slices, unsliced.index, destinations)


def _divide_user(window_counts: pd.Series) -> Iterator[tuple[int, int, int, int]]:
    """Yield the number of rows, and the context start, start and stop positions, of each of one user's slices."""
    earlier_jobs = (window_counts.cumsum() - window_counts).to_numpy()
    starts = window_counts.index.to_numpy() * WINDOW_JOBS
    first_windows = np.unique(earlier_jobs // MAX_SLICE_JOBS, return_index=True)[1]
    for first, stop in zip(first_windows, [*first_windows[1:], len(starts)], strict=True):
        context = max(np.searchsorted(earlier_jobs, earlier_jobs[first] - MIN_CONTEXT_JOBS, side="right") - 1, 0)
        yield window_counts.iloc[context:stop].sum(), starts[context], starts[first], starts[stop - 1] + WINDOW_JOBS


def _assign_slices(by_user: bool, period: pd.DataFrame, plan: _SlicePlan) -> pd.DataFrame:
    """Label each job with its slice and its shard. A job that is context of a later slice is repeated."""
    positions, users = period.index.to_numpy(), _hash_users(period, by_user)
    user_indices = plan.unsliced_users.get_indexer(users)
    selections = [np.flatnonzero(user_indices >= 0)]
    for user, context_start, stop in plan.slices[["user", "context_start", "stop"]].to_numpy():
        first, last = np.searchsorted(positions, [context_start, stop])
        selections.append(first + np.flatnonzero(users[first:last] == user))
    rows, numbers = np.concatenate(selections), np.repeat(range(len(selections)), list(map(len, selections)))
    labels = {
        POSITION: positions[rows],
        SLICE: numbers,
        CONTEXT: positions[rows] < np.append(0, plan.slices["start"])[numbers],
        DESTINATION: plan.destinations[np.where(numbers, numbers - 1, len(plan.slices) + user_indices[rows])],
    }
    jobs = period.drop(columns=LINE, errors="ignore").take(rows).reset_index(drop=True)
    return jobs.assign(**narrow_dtypes(pd.DataFrame(labels)))


def _create_shard(jobs: pd.DataFrame, plan: _SlicePlan) -> Shard:
    header = replace(plan.header, jobs=plan.header.jobs.assign(**{POSITION: 0, SLICE: 0}))
    return Shard(header, jobs.sort_values(POSITION, kind="stable", ignore_index=True))


def _create_single_shard(by_user: bool, trace: Trace) -> Trace | Shard:
    """Slice the users of an unpartitioned trace exactly as those of a partitioned one."""
    if len(trace) <= MAX_SLICE_JOBS:
        return trace
    block = _compact_partition(0, trace)
    plan = _plan_slices(block.header, _count_jobs(by_user, block.jobs))
    return _create_shard(_assign_slices(by_user, block.jobs, plan).drop(columns=DESTINATION), plan)
