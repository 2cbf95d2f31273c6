"""Numeric features of jobs: their own fields, and the recent history of their user and of similar jobs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from confssl.core.trace import DECLARED_PREFIX, GPU_FIELDS, TARGETS, Trace, mask_unset
from confssl.models.jobs.events import (
    Events,
    KillRule,
    Lookback,
    compute_row_quantiles,
    get_observations,
    group_jobs,
    refine_groups,
    take_or_nan,
)

SIMILARITY_LEVELS = {
    "identical": (
        *("user", "executable", "requested_time", "requested_cpus", "requested_gpus", "requested_memory_per_cpu"),
        *("queue", "partition"),
    ),
    "namesakes": ("user", "executable", "requested_cpus", "requested_gpus"),
    "same_limit": ("user", "requested_time"),
    "user": ("user",),
}
"""The fields on which similar jobs agree, most specific first. The keys are the suffixes of the feature names."""
MONOTONIC_FIELDS = ("job_id", "submit_time")
PLACEHOLDER_FEATURE = "none"
"""A column of zeros that is the only feature if the training set records no field."""
_OUTCOME_WINDOW, _ACTIVITY_WINDOW = 16, 8
_UNSCALED_PREFIXES = (
    *("hour", "weekday", "count", "pause", "pace", "still_running"),
    *("age_namesakes", "age_same", "age_user"),
)
type _Features = Iterator[tuple[str, np.ndarray]]


@dataclass(frozen=True)
class JobEncoding:
    """Converts job fields to numbers.

    Text values are numbered by first appearance, as in SWF, and unseen ones share the next number. A declared column
    is numeric if all of its training values are. A missing value is replaced by the most frequent one.
    """

    vocabularies: dict[str, list[str]]
    fill_values: dict[str, float]
    """One entry per field that the training set records."""

    @staticmethod
    def count_values(trace: Trace, rows: np.ndarray, fields: Sequence[str]) -> dict[str, pd.DataFrame]:
        """Return, for each field, the `count` of each value in `rows`, and for text its `first` position."""
        counts = {}
        for field in fields:
            column = _take_rows(trace.jobs[field], rows)
            if pd.api.types.is_numeric_dtype(column) or field == "job_id":
                numbers = _convert_to_numbers(column, None)
                numbers = numbers[~np.isnan(numbers)]
                # Nearly all values of these fields are distinct, so their minimum substitutes for their mode.
                if field in MONOTONIC_FIELDS and len(numbers):
                    numbers = numbers.min(keepdims=True)
                values, value_counts = np.unique(numbers, return_counts=True)
                counts[field] = pd.DataFrame({"count": value_counts * (field not in MONOTONIC_FIELDS)}, values)
            else:
                positions = pd.Series(trace.positions[rows]).groupby(column, sort=False, observed=True)
                table = positions.agg(count="size", first="min")
                counts[field] = table.set_axis(table.index.astype(object))
        return counts

    @classmethod
    def from_counts(cls, *shard_counts: Mapping[str, pd.DataFrame]) -> Self:
        """Learn the encoding from the results of `count_values` on all shards."""
        vocabularies, fill_values = {}, {}
        for field in shard_counts[0]:
            groups = pd.concat(counts[field] for counts in shard_counts).groupby(level=0)
            frequencies = groups["count"].sum()
            if "first" in shard_counts[0][field]:
                names = groups["first"].min().sort_values().index.tolist()
                if not (field.startswith(DECLARED_PREFIX) and np.isfinite(_parse_numbers(names)).all()):
                    vocabularies[field] = names
                codes = _convert_to_numbers(pd.Series(frequencies.index, name=field), vocabularies.get(field))
                frequencies = frequencies.groupby(codes).sum()
            # A cluster without GPUs may log either 0 or nothing.
            if frequencies.index.to_numpy().any() if field in GPU_FIELDS else len(frequencies):
                fill_values[field] = float(frequencies.idxmax())
        return cls(vocabularies, fill_values)

    @property
    def feature_names(self) -> list[str]:
        """The columns of `transform`."""
        return list(self.fill_values) or [PLACEHOLDER_FEATURE]

    def select_fields(self, fields: Collection[str]) -> Self:
        """Return the encoding of only these fields."""
        return type(self)(
            {field: names for field, names in self.vocabularies.items() if field in fields},
            {field: value for field, value in self.fill_values.items() if field in fields},
        )

    def transform(self, jobs: pd.DataFrame, rows: np.ndarray, fill: bool = True) -> pd.DataFrame:
        """Encode `rows` of `jobs`. Without `fill`, missing values stay NaN."""
        columns = {}
        for field, fill_value in self.fill_values.items():
            values = _convert_to_numbers(_take_rows(jobs[field], rows), self.vocabularies.get(field))
            columns[field] = np.where(np.isnan(values), fill_value, values) if fill else values
        return pd.DataFrame(columns or {PLACEHOLDER_FEATURE: np.zeros(len(rows))}, copy=False)


@dataclass(frozen=True)
class HistoryEncoding:
    """Computes the history features. Of a job's own fields, only `visible_fields` and the request affect them."""

    target: str
    visible_fields: list[str]
    request_field: str | None
    """None if the request is hidden."""
    field_encoding: JobEncoding
    median_target: float
    waits_recorded: bool
    kill_rule: KillRule | None = None
    """None in a model file of format 1, whose advice ignores kills."""

    def get_requests(self, trace: Trace) -> np.ndarray:
        """Return each job's request, or NaN if it is hidden."""
        return trace.get_requests(self.target) if self.request_field else np.full(len(trace), np.nan)

    def get_start_times(self, trace: Trace) -> np.ndarray:
        """Return the start times. If the trace records waits, a job without one has not started."""
        return trace["submit_time"] + (np.maximum(trace["wait_time"], 0) if self.waits_recorded else 0)

    def group_similar_jobs(self, trace: Trace, level: str, *extra_fields: str) -> np.ndarray:
        """Group the jobs by `extra_fields` and by the visible fields of one of `SIMILARITY_LEVELS`."""
        fields = (field for field in SIMILARITY_LEVELS[level] if field in self.visible_fields)
        return group_jobs(trace, *fields, *extra_fields)

    def transform(self, trace: Trace, rows: np.ndarray) -> pd.DataFrame:
        """Return the features of `rows`, with NaN where there is no history.

        `guess`, `request` and `floor` are in the target's unit. Other amounts are log ratios to `guess`.
        """
        requests = self.get_requests(trace)
        history = {name: values.astype(np.float32) for name, values in self._summarise_history(trace, rows, requests)}
        request, target = requests[rows], TARGETS[self.target]
        guess = request if target.is_allocation else np.full(len(rows), np.nan)
        statistic = "last" if target.is_allocation else "median_of_5"
        for level in SIMILARITY_LEVELS:
            guess = np.where(np.isnan(guess), history[f"{statistic}_{level}"], guess)
        guess = np.fmin(np.where(np.isnan(guess), self.median_target, guess), request)
        # History is no guide if the request is new to the user, or an identical job is running longer than any before.
        maximum = history["high_identical"]
        is_exceeded = history["running_for_identical"] > np.nan_to_num(maximum) if target.is_time else False
        fallback = np.where(np.isnan(request), history["high_user"], request)
        floor = np.where((history["count_same_limit"] < 3) | is_exceeded, fallback, maximum)
        columns = {"guess": guess, "request": request, "floor": floor, "pace_identical": history.pop("pace_identical")}
        log_guess = np.log1p(guess)
        columns["request_ratio"] = np.log1p(request) - log_guess
        for field, column in self.field_encoding.transform(trace.jobs, rows, fill=False).items():
            columns[str(field)] = column.to_numpy()
        for name in list(history):
            values = history.pop(name)
            is_amount = not name.startswith(_UNSCALED_PREFIXES)
            columns[name] = (np.log1p(values) - log_guess).astype(np.float32) if is_amount else values
        x = np.stack(list(columns.values()), axis=1, dtype=np.float32)
        return pd.DataFrame(x, columns=list(columns), copy=False)

    def _summarise_history(self, trace: Trace, rows: np.ndarray, requests: np.ndarray) -> _Features:
        now, (values, observations) = trace["submit_time"][rows], get_observations(trace, self.target)
        submissions = Events(trace, trace["submit_time"])
        starts = Events(trace, self.get_start_times(trace)) if self.waits_recorded else submissions
        ends = None if TARGETS[self.target].is_allocation else Events(trace, trace.get_end_times())
        yield "hour", now % 86400
        yield "weekday", now // 86400 % 7
        for level in SIMILARITY_LEVELS:
            groups = self.group_similar_jobs(trace, level)
            observed = Lookback(observations, groups, rows)
            features = [*_summarise_outcomes(values, observations, observed, now)]
            if level in ("identical", "user"):
                submitted = Lookback(submissions, groups, rows).get_latest_jobs(_ACTIVITY_WINDOW)
                latest_time, earliest_time = take_or_nan(submissions.times, submitted[:, [0, -1]]).T
                features += [("pause", now - latest_time), ("pace", now - earliest_time)]
                started = Lookback(starts, groups, rows)
                if ends is None:
                    allocations = mask_unset(trace[self.target], self.target)
                    features.append(("allocation", take_or_nan(allocations, started.get_latest_jobs(1)[:, 0])))
                    features += _summarise_successors(values, observations, groups, rows)
                else:
                    features += _summarise_running_jobs(starts, ends, started, rows, now)
            if level == "user":
                ratios = take_or_nan(values / mask_unset(requests), observed.get_latest_jobs(5))
                features.append(("usual_share", compute_row_quantiles(ratios, [0.5])[0] * requests[rows]))
            yield from ((f"{name}_{level}", column) for name, column in features)


def _summarise_outcomes(values: np.ndarray, events: Events, lookback: Lookback, now: np.ndarray) -> _Features:
    """Yield statistics of the latest similar jobs' targets, their number, and the age of the last."""
    distinct, inverse = lookback.deduplicate()
    jobs = distinct.get_latest_jobs(_OUTCOME_WINDOW)
    window = take_or_nan(values, jobs)
    features = {"last": window[:, 0], "before": window[:, 1]}
    features["median_of_5"] = compute_row_quantiles(window[:, :5], [0.5])[0]
    features |= zip(("low", "median", "high"), compute_row_quantiles(window, [0.15, 0.5, 1.0]), strict=True)
    yield from ((name, column[inverse]) for name, column in features.items())
    yield "count", np.minimum(lookback.counts, _OUTCOME_WINDOW)
    yield "age", now - take_or_nan(events.times, jobs[:, 0])[inverse]


def _summarise_successors(sizes: np.ndarray, submissions: Events, groups: np.ndarray, rows: np.ndarray) -> _Features:
    """Yield the sizes that earlier followed the same one or two sizes, as users sweep sizes in a fixed order."""
    previous_sizes = take_or_nan(sizes, Lookback(submissions, groups, np.arange(len(sizes))).get_latest_jobs(2))
    for name, previous in zip(("after_one", "after_two"), previous_sizes.T, strict=True):
        groups = refine_groups(groups, previous)
        successors = take_or_nan(sizes, Lookback(submissions, groups, rows).get_latest_jobs(5))
        yield name, successors[:, 0]
        yield f"{name}_median", compute_row_quantiles(successors, [0.5])[0]


def _summarise_running_jobs(
    starts: Events, ends: Events, started: Lookback, rows: np.ndarray, now: np.ndarray
) -> _Features:
    """Yield the number of similar jobs that are still running, and their longest elapsed time.

    Short jobs end first, so the ended jobs alone are a biased sample.
    """
    jobs = started.get_latest_jobs(_ACTIVITY_WINDOW)
    is_running = ends.first_observer[jobs] > rows[:, None]
    elapsed = np.where(is_running, now[:, None] - take_or_nan(starts.times, jobs), np.nan)
    yield "still_running", np.count_nonzero(~np.isnan(elapsed), axis=1)
    yield "running_for", compute_row_quantiles(elapsed, [1.0])[0]


def _take_rows(column: pd.Series, rows: np.ndarray) -> pd.Series:
    return pd.Series(column.array.take(rows), dtype=column.dtype, name=column.name, copy=False)


def _convert_to_numbers(column: pd.Series, vocabulary: list[str] | None) -> np.ndarray:
    if vocabulary is not None:
        codes = pd.Index(vocabulary, dtype=object).get_indexer(column.astype(object))
        return np.where(column.isna(), np.nan, np.where(codes < 0, len(vocabulary), codes))
    if str(column.name).startswith(DECLARED_PREFIX):
        codes, distinct = pd.factorize(column)
        return np.append(_parse_numbers(distinct.tolist()), np.nan)[codes]
    if not pd.api.types.is_numeric_dtype(column):  # A Slurm job id, such as "123_4".
        column = pd.to_numeric(column.str.extract(r"^(\d+)", expand=False))
    return column.to_numpy(dtype=float, na_value=np.nan)


def _parse_numbers(texts: list[str]) -> np.ndarray:
    numbers = pd.to_numeric(pd.Series(texts, dtype=object), errors="coerce").to_numpy(float)
    return np.where(np.isfinite(numbers), numbers, np.nan)
