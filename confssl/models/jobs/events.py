"""What the earlier jobs of a trace reveal: which starts and ends were known at a submission, and which were kills."""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from confssl.core.trace import POSITION, SLICE, TARGETS, Trace, compute_quantile, mask_unset, merge_value_counts

_MAX_RADIX_SORT_KEY = 1 << 16
"""NumPy sorts integers below this in linear time."""
MIN_LIMIT_INCREASE = 1.25
"""The smallest factor by which a limit counts as raised."""
_COMPLETED, _CANCELLED = 1, 5
_MIN_JOB_COUNT = 10
# Schedulers check limits about once a minute, and some signal a job shortly before its limit.
_POLL_SECONDS, _MAX_EARLY_SECONDS = 60, 120
_DEFAULT_GRACE_SECONDS, _MAX_GRACE_SECONDS = 300, 3600
_RELATIVE_TOLERANCE, _RELATIVE_MEMORY_GRACE = 0.05, 0.1


class Events:
    """One event per job, at `times`, which must not precede the job's submission. NaN means no event."""

    def __init__(self, trace: Trace, times: np.ndarray) -> None:
        self.times = times
        with_event = np.flatnonzero(~np.isnan(times))
        self.jobs = with_event[np.argsort(times[with_event], kind="stable")]
        """The jobs that have an event, in the order of the events."""
        self.first_observer = np.full(len(trace), len(trace))
        """For each job, the first job that is submitted after its event. File order decides within a second."""
        submitted_after = np.searchsorted(trace["submit_time"], times[self.jobs])
        self.first_observer[self.jobs] = np.maximum(submitted_after, self.jobs + 1)


class Lookback:
    """For each of `rows`, the events of its group that precede its submission. Later events are unreachable."""

    def __init__(self, events: Events, groups: np.ndarray, rows: np.ndarray) -> None:
        self._stride = stride = len(groups) + 1
        event_groups, group_count = groups[events.jobs], groups.max(initial=0) + 1
        order = np.argsort(event_groups.astype(np.min_scalar_type(group_count)), kind="stable")
        self._jobs = np.append(events.jobs[order], -1)
        keys = (event_groups * stride + events.first_observer[events.jobs])[order]
        self._stops = np.searchsorted(keys, groups[rows] * stride + rows, side="right")
        group_sizes = np.bincount(event_groups, minlength=group_count)
        self.counts = self._stops - (group_sizes.cumsum() - group_sizes)[groups[rows]]
        """The number of events that each row can see."""

    def take(self, indices: np.ndarray) -> Self:
        """Return the lookback of `rows[indices]`."""
        subset = copy(self)
        subset._stops, subset.counts = self._stops[indices], self.counts[indices]
        return subset

    def deduplicate(self) -> tuple[Self, np.ndarray]:
        """Return the distinct lookbacks, as a burst of jobs shares one, and each row's index into them."""
        inverse, distinct = pd.factorize(np.where(self.counts > 0, self._stops, -1))
        representatives = np.empty(len(distinct), dtype=int)
        representatives[inverse] = np.arange(len(inverse))
        return self.take(representatives), inverse

    def get_latest_jobs(self, count: int) -> np.ndarray:
        """Return the jobs of each row's latest events, latest first and padded with -1: shape (n_rows, count)."""
        offsets = np.arange(1, count + 1)
        jobs = self._jobs.take(self._stops[:, None] - offsets, mode="clip")
        jobs[self.counts[:, None] < offsets] = -1
        return jobs

    def count_events_since(self, jobs: np.ndarray) -> np.ndarray:
        """Count the events that each row can see after those of `jobs`, of shape (n_rows, k). -1 gives NaN."""
        indices = np.zeros(self._stride, dtype=int)
        indices[self._jobs] = np.arange(len(self._jobs))
        return self._stops[:, None] - 1 - take_or_nan(indices, jobs)


def take_or_nan(values: np.ndarray, jobs: np.ndarray) -> np.ndarray:
    """Return `values[jobs]` as floats, with NaN where `jobs` is -1."""
    result = values.take(jobs).astype(float, copy=False)
    result[jobs < 0] = np.nan
    return result


def compute_row_quantiles(values: np.ndarray, quantiles: Sequence[float]) -> np.ndarray:
    """Return the nearest-rank quantiles of each row, ignoring NaN: shape (n_quantiles, n_rows).

    `np.nanquantile` loops over the rows in Python.
    """
    last = np.maximum(np.count_nonzero(~np.isnan(values), axis=1) - 1, 0)
    return np.take_along_axis(np.sort(values, axis=1), np.rint(np.outer(last, quantiles)).astype(int), axis=1).T


def group_jobs(trace: Trace, *fields: str) -> np.ndarray:
    """Return a group number per job, which is equal for the jobs of one slice that agree on all `fields`."""
    slices = trace.jobs[SLICE].to_numpy(np.int64) if SLICE in trace.jobs else np.zeros(len(trace), dtype=np.int64)
    return refine_groups(slices, *(trace.jobs[field] for field in fields))


def refine_groups(groups: np.ndarray, *columns: np.ndarray | pd.Series) -> np.ndarray:
    """Subdivide `groups` by the values of `columns`."""
    for column in columns:
        codes, distinct = pd.factorize(column, use_na_sentinel=False)
        if (int(groups.max(initial=0)) + 1) * len(distinct) >= 2**63:
            groups = pd.factorize(groups)[0]
        groups = groups * len(distinct) + codes
    return groups if groups.max(initial=0) < _MAX_RADIX_SORT_KEY else pd.factorize(groups)[0]


def select_users(trace: Trace, rows: np.ndarray) -> tuple[Trace, np.ndarray]:
    """Return a shard with all jobs of the users of `rows`, and the indices of `rows` in it."""
    users = group_jobs(trace, "user")
    selected = np.flatnonzero(np.isin(users, users[rows]))
    if 2 * len(selected) > len(trace):
        return trace, rows
    jobs = trace.jobs.take(selected).assign(**{POSITION: trace.positions[selected]})
    return replace(trace, jobs=jobs, first_requests=trace.find_first_requests()), np.searchsorted(selected, rows)


def get_observations(trace: Trace, target: str) -> tuple[np.ndarray, Events]:
    """Return what each job reveals about `target`, and when: its size at submission, or its usage at its end."""
    if not TARGETS[target].is_allocation:
        usage = trace.get_valid_targets(target)
        return usage, Events(trace, np.where(np.isnan(usage), np.nan, trace.get_end_times()))
    # The allocation substitutes for the request until the trace records its first request.
    request_field = TARGETS[target].request_field
    has_requests = trace.positions >= trace.find_first_requests().get(request_field, np.inf)
    sizes = np.where(has_requests, trace[request_field], trace[target])
    return sizes, Events(trace, np.where(np.isnan(mask_unset(sizes, target)), np.nan, trace["submit_time"]))


def predict_user_last(trace: Trace, rows: np.ndarray, target: str, hidden_fields: Collection[str]) -> np.ndarray:
    """Predict the size of the user's previous job, or the mean usage of their last two, capped at the request."""
    requests = trace.get_requests(target, hidden_fields)[rows]
    users = group_jobs(trace) if "user" in hidden_fields else group_jobs(trace, "user")
    values, events = get_observations(trace, target)
    last, second_last = take_or_nan(values, Lookback(events, users, rows).get_latest_jobs(2)).T
    if TARGETS[target].is_allocation:
        return np.where(np.isnan(last), requests, last)
    return np.fmin(np.where(np.isnan(second_last), last, (last + second_last) / 2), requests)


@dataclass(frozen=True)
class KillRule:
    """A job was killed if its Slurm state says so or, without states, if it ended at its limit without completing."""

    target: str
    is_enforced: bool = True
    """Whether the scheduler kills jobs at their limit."""
    grace_seconds: float = _DEFAULT_GRACE_SECONDS
    """How long after its time limit a killed job may end."""
    logged_as_completed: bool = False
    """Whether the trace gives killed jobs the status of completed ones."""
    by_state: bool = True
    """Whether the `state` column, if there is one, identifies every kill."""

    @staticmethod
    def count_outcomes(trace: Trace, target: str, rows: np.ndarray) -> pd.Series | None:
        """Count the jobs in `rows` that came near their limit, by usage, limit and status (-1 if missing).

        Return None if the states identify the kills, so that nothing has to be inferred.
        """
        # Only sacct has `finished`, and it names every kill. A job table may record kills as failures.
        if not TARGETS[target].killed_state or "finished" in trace.jobs or _has_killed_state(trace, target)[rows].any():
            return None
        used, limits = trace[target][rows], mask_unset(trace[TARGETS[target].request_field])[rows]
        jobs = pd.DataFrame({"used": used, "limit": limits, "status": np.nan_to_num(trace["status"][rows], nan=-1)})
        return jobs[used >= (1 - _RELATIVE_TOLERANCE) * limits - _POLL_SECONDS].value_counts(sort=False)

    @classmethod
    def from_counts(cls, target: str, *shard_counts: pd.Series | None) -> Self:
        """Infer the scheduler's behaviour from the results of `count_outcomes` on all shards."""
        if any(counts is None for counts in shard_counts):
            return cls(target)
        counts = merge_value_counts(shard_counts)
        used, limits, status = counts.index.to_frame().to_numpy(float).T
        excess, weights, is_completed = used - limits, counts.to_numpy(), status == _COMPLETED
        rule = cls(target, by_state=False)
        if TARGETS[target].is_time:
            is_late = ~is_completed & (excess >= 0) & (excess <= _MAX_GRACE_SECONDS)
            rule = replace(rule, grace_seconds=_estimate_grace(counts[is_late].groupby(excess[is_late]).sum()))
            # A job with a short limit may end within a minute of it by chance.
            is_long = limits >= 10 * _POLL_SECONDS
            if _has_peak_at_limit(excess, weights * (is_long & is_completed)):
                return replace(rule, logged_as_completed=True)
            if _has_peak_at_limit(excess, weights * (is_long & ~is_completed)):
                return rule
        was_stopped = rule._is_at_limit(used, limits) & ~is_completed
        continued = exceeds_request(target, used, limits) & ~was_stopped & (is_completed | (status == -1))
        return replace(rule, is_enforced=bool(weights[was_stopped].sum() >= weights[continued].sum()))

    def find_killed(self, trace: Trace, limits: np.ndarray) -> np.ndarray:
        """Return a mask of the jobs that were killed at their limit. Each entry depends only on that job's record."""
        by_state = _has_killed_state(trace, self.target)
        if not (TARGETS[self.target].killed_state and self.is_enforced) or (self.by_state and "state" in trace.jobs):
            return by_state
        used = trace[self.target]
        was_stopped = (trace["status"] != _COMPLETED) | (self.logged_as_completed & (used >= limits))
        return by_state | (was_stopped & self._is_at_limit(used, limits))

    def find_overruns(self, trace: Trace, limits: np.ndarray) -> np.ndarray:
        """Return a mask of the jobs that exceeded their limit, other than in the grace period or until cancelled."""
        used = trace[self.target]
        exceeded = exceeds_request(self.target, used, limits)
        if TARGETS[self.target].is_time and self.is_enforced:
            return exceeded & (used > limits + self.grace_seconds) & (trace["status"] != _CANCELLED)
        return exceeded

    def _is_at_limit(self, used: np.ndarray, limits: np.ndarray) -> np.ndarray:
        if TARGETS[self.target].is_time:
            earliest = limits - np.minimum(_MAX_EARLY_SECONDS, _RELATIVE_TOLERANCE * limits)
            return (used >= earliest) & (used <= limits + self.grace_seconds)
        return (used >= (1 - _RELATIVE_TOLERANCE) * limits) & (used <= (1 + _RELATIVE_MEMORY_GRACE) * limits)


def exceeds_request(target: str, used: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """Return where `used` exceeds `requests` by more than a scheduler's delay or a measurement error."""
    if TARGETS[target].is_allocation:
        return used > requests
    return used > (1 + _RELATIVE_TOLERANCE) * requests + _POLL_SECONDS * TARGETS[target].is_time


def _has_killed_state(trace: Trace, target: str) -> np.ndarray:
    state = TARGETS[target].killed_state
    if not state or "state" not in trace.jobs:
        return np.zeros(len(trace), dtype=bool)
    return trace.jobs["state"].isin([state]).to_numpy(bool)


def _estimate_grace(delay_counts: pd.Series) -> float:
    """Return the default grace period, extended if uncompleted jobs cluster well after their limit."""
    if delay_counts.sum() < _MIN_JOB_COUNT:
        return _DEFAULT_GRACE_SECONDS
    low, high = (compute_quantile(delay_counts, quantile) for quantile in (0.25, 0.75))
    return _DEFAULT_GRACE_SECONDS + (high if low > 2 * _POLL_SECONDS and high - low <= 2 * _POLL_SECONDS else 0)


def _has_peak_at_limit(excess: np.ndarray, weights: np.ndarray) -> bool:
    """Return whether far more jobs end in the minute after their limit than in the minute before, or later."""
    before, after, later = np.histogram(excess, [-_POLL_SECONDS, 0, _POLL_SECONDS, np.inf], weights=weights)[0]
    return bool(after >= _MIN_JOB_COUNT + 3 * before and after > later)
