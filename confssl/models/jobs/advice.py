"""Adjusts a prediction, and the advised request, by how similar jobs behaved at their limits."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from confssl.core.trace import TARGETS, Trace
from confssl.models.jobs.events import (
    MIN_LIMIT_INCREASE,
    Events,
    Lookback,
    compute_row_quantiles,
    exceeds_request,
    take_or_nan,
)
from confssl.models.jobs.features import HistoryEncoding

KILLED_REASON = "like jobs were killed at their limit"
OVERRUN_REASON = "like jobs were allowed more than they requested"
PREDICTION_REASON = "the prediction is above the request"
_INCREASE_AFTER_KILL, _OVERRUN_MARGIN = 1.5, 1.1
_MAX_INCIDENTS, _MAJORITY_WINDOW = 8, 5
_EXPECTED_INCIDENTS = 3.2
"""A rate is estimated over a window of similar jobs that would contain this many incidents at the tolerated rate."""


@dataclass(frozen=True)
class Incidents:
    """For each job, the latest similar jobs that were killed, or that overran: latest first, padded with NaN."""

    amounts: np.ndarray
    requests: np.ndarray
    jobs_since: np.ndarray
    """The number of similar jobs that have ended since each incident."""
    similar_job_counts: np.ndarray

    def is_majority(self) -> np.ndarray:
        """Return whether most of each job's latest similar jobs had an incident."""
        recent_counts = np.sum(self.jobs_since < _MAJORITY_WINDOW, axis=1)
        return 2 * recent_counts > np.minimum(self.similar_job_counts, _MAJORITY_WINDOW)

    def find_significant(self, quantile: float) -> np.ndarray:
        """Return a mask of the recent incidents, for the jobs whose incident rate exceeds `1 - quantile`."""
        window = _EXPECTED_INCIDENTS / (1 - quantile)
        is_recent = self.jobs_since < window
        is_frequent = is_recent.sum(axis=1) > (1 - quantile) * np.minimum(self.similar_job_counts, window) + 1e-9
        is_ongoing = self.jobs_since[:, 0] < window / 2
        return is_recent & ((is_frequent & is_ongoing) | (self.is_majority() & (quantile >= 0.5)))[:, None]


@dataclass(frozen=True)
class LimitHistory:
    """For each job, the kills and overruns that were known at its submission. Hidden requests have no effect."""

    target: str
    requests: np.ndarray
    kills: Incidents
    """The amount is what the job had received when it was killed."""
    overruns: Incidents
    """Jobs that used more than they requested and were not killed. The amount is their usage."""
    max_overrun_allocation: np.ndarray
    max_same_name_usage: np.ndarray
    """The maximum over the user's latest jobs of this name and size, under any request. NaN without a name."""

    @classmethod
    def compute(cls, encoding: HistoryEncoding, trace: Trace, rows: np.ndarray) -> Self:
        """Compute the history of `rows` from the earlier jobs of `trace`."""
        assert encoding.kill_rule
        target, requests = encoding.target, encoding.get_requests(trace)
        allocations = trace.get_allocations(target) if encoding.request_field else np.full(len(trace), np.nan)
        used, is_killed = trace.get_valid_targets(target), encoding.kill_rule.find_killed(trace, requests)
        # Memory is sampled, so the last recorded usage may be far below the limit that killed the job.
        received = np.where(is_killed, np.fmax(used, np.fmax(requests, allocations)), used)
        known_times = encoding.get_start_times(trace) if TARGETS[target].is_allocation else trace.get_end_times()
        known_times = np.where(np.isnan(received) | trace.is_invalid, np.nan, known_times)
        similar = _SimilarJobs(encoding, trace, known_times, rows)
        kills = similar.find_latest(is_killed)
        overruns = similar.find_latest(~is_killed & encoding.kill_rule.find_overruns(trace, requests))
        has_name = trace.jobs["executable"].notna().to_numpy()[rows] & ("executable" in encoding.visible_fields)
        same_name_usage = take_or_nan(received, similar.same_name.get_latest_jobs(_MAX_INCIDENTS))

        def describe_incidents(jobs: np.ndarray) -> Incidents:
            jobs_since = similar.count_jobs_since(jobs)
            return Incidents(take_or_nan(received, jobs), take_or_nan(requests, jobs), jobs_since, similar.counts)

        return cls(
            target,
            requests[rows],
            describe_incidents(kills),
            describe_incidents(overruns),
            np.fmax.reduce(take_or_nan(allocations, overruns), axis=1),
            np.where(has_name, np.fmax.reduce(same_name_usage, axis=1), np.nan),
        )

    def adjust_predictions(self, predictions: np.ndarray) -> np.ndarray:
        """Cap `predictions` at the request, or use similar jobs' median usage where the request is not enforced."""
        recent_usage = np.where(self.overruns.jobs_since < _MAJORITY_WINDOW, self.overruns.amounts, np.nan)
        median_usage = compute_row_quantiles(recent_usage, [0.5])[0]
        is_unenforced = self.overruns.is_majority() & self._exceeds_request(median_usage)
        # A prediction slightly above the request is noise, unless the jobs are killed, and so end slightly late.
        is_uncapped = self._exceeds_request(predictions) | self.kills.is_majority()
        capped = np.fmin(predictions, self.requests)
        return np.select([is_unenforced, is_uncapped], [median_usage, predictions], capped)

    def advise_requests(
        self, estimates: np.ndarray, predictions: np.ndarray, quantile: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn `estimates` of `quantile` into advised requests, with a reason wherever the user's is not the cap."""
        kill_limit, overrun_need = self._find_kill_limit(quantile), self._estimate_overrun_need(quantile)
        # If similar jobs never complete, only the user can tell how much more they need.
        user_floor = np.where(self.kills.is_majority() & (kill_limit > 0), self.requests, np.nan)
        needed = np.fmax.reduce([estimates, predictions, _INCREASE_AFTER_KILL * kill_limit, user_floor, overrun_need])
        conditions = {
            KILLED_REASON: (kill_limit > 0) & ~(self.requests >= MIN_LIMIT_INCREASE * kill_limit),
            OVERRUN_REASON: overrun_need > self.requests,
            PREDICTION_REASON: predictions > self.requests,
        }
        reasons = np.select(list(conditions.values()), list(conditions), "")
        # One more CPU or GPU already counts as an increase.
        minimum = self.requests * (1 if TARGETS[self.target].unit in ("CPUs", "GPUs") else MIN_LIMIT_INCREASE)
        same_name_usage = np.where(conditions[KILLED_REASON], self.max_same_name_usage, np.nan)
        raised = np.fmax.reduce([needed, minimum, same_name_usage])
        return np.where(reasons == "", np.fmin(np.ceil(needed), self.requests), np.ceil(raised)), reasons

    def _exceeds_request(self, amounts: np.ndarray) -> np.ndarray:
        return exceeds_request(self.target, amounts, self.requests)

    def _find_kill_limit(self, quantile: float) -> np.ndarray:
        # A job that requests less than the killed ones is other work, unless it has their name and most were killed.
        is_same_work = ~np.isnan(self.max_same_name_usage) & self.kills.is_majority()
        is_other_work = (self.kills.requests > self.requests[:, None]) & ~is_same_work[:, None]
        is_relevant = self.kills.find_significant(quantile) & ~is_other_work
        return np.fmax.reduce(np.where(is_relevant, self.kills.amounts, np.nan), axis=1)

    def _estimate_overrun_need(self, quantile: float) -> np.ndarray:
        amounts = np.where(self.overruns.find_significant(quantile), self.overruns.amounts, np.nan)
        used = compute_row_quantiles(amounts, [quantile])[0]
        needed = np.fmin(_OVERRUN_MARGIN * used, np.maximum(self.max_overrun_allocation, used))
        return np.where((needed > self.requests) & ~self._exceeds_request(used), self.requests, needed)


class _SimilarJobs:
    """The user's identical submissions or, if there are none, those of the same name and size, or the same request."""

    def __init__(self, encoding: HistoryEncoding, trace: Trace, known_times: np.ndarray, rows: np.ndarray) -> None:
        self._trace, self._known_times, self._rows = trace, known_times, rows
        request = [encoding.request_field] if encoding.request_field else []
        self._groupings = [
            encoding.group_similar_jobs(trace, "identical", *request),
            encoding.group_similar_jobs(trace, "namesakes"),
            encoding.group_similar_jobs(trace, "user", *request),
        ]
        events = Events(trace, known_times)
        self._lookbacks = [Lookback(events, groups, rows) for groups in self._groupings]
        self.same_name = self._lookbacks[1]
        counts = np.array([lookback.counts for lookback in self._lookbacks])
        levels = np.argmax(counts > 0, axis=0)
        self._indices_by_level = [np.flatnonzero(levels == level) for level in range(len(counts))]
        self.counts = np.choose(levels, counts)

    def find_latest(self, mask: np.ndarray) -> np.ndarray:
        """Return each row's latest similar jobs among those in `mask`, padded with -1."""
        events = Events(self._trace, np.where(mask, self._known_times, np.nan))
        jobs = np.empty((len(self._rows), _MAX_INCIDENTS), dtype=int)
        for groups, indices in zip(self._groupings, self._indices_by_level, strict=True):
            jobs[indices] = Lookback(events, groups, self._rows[indices]).get_latest_jobs(_MAX_INCIDENTS)
        return jobs

    def count_jobs_since(self, jobs: np.ndarray) -> np.ndarray:
        """Count the similar jobs that have ended since each of `jobs`, a result of `find_latest`."""
        counts = np.full(jobs.shape, np.nan)
        for lookback, level_indices in zip(self._lookbacks, self._indices_by_level, strict=True):
            if len(indices := level_indices[jobs[level_indices, 0] >= 0]):
                counts[indices] = lookback.take(indices).count_events_since(jobs[indices])
        return counts
