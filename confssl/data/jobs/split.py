"""Splits a trace by time into training, validation and test sets, one shard at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Self

import numpy as np
import pandas as pd

from confssl.core.errors import InputError, InsufficientDataError, suggest_choice
from confssl.core.trace import DECLARED_PREFIX, TARGETS, Trace, compute_quantile, merge_value_counts
from confssl.data.jobs.fields import get_hidden_fields, select_feature_fields, select_post_submission_fields
from confssl.data.sources import Note, make_notes, merge_notes

UNFINISHED_REASON = "a test job that had not ended when the trace was taken"
MIN_TRAINING_JOBS = 10
_SET_NAMES = ("training", "validation", "test")


@dataclass(frozen=True)
class FieldRoles:
    """The target, and the fields that models may and may not see."""

    target: str
    features: list[str]
    hidden: set[str]

    @classmethod
    def resolve(cls, trace: Trace, target: str, features: str | Sequence[str], hide: Sequence[str]) -> Self:
        """Apply the matrix keys `target`, `features` and `hide` to the columns of `trace`."""
        hidden = get_hidden_fields(trace.computed_from, target, hide)
        names = select_feature_fields(features, hidden, trace.jobs.columns)
        for name in (*names, *hide):
            if name.startswith(DECLARED_PREFIX) and name not in trace.jobs:
                hint = suggest_choice(name, trace.jobs.columns)
                raise InputError(f"{trace.name}: its jobs have no field {name!r}. {hint}")
        return cls(target, names, hidden)


@dataclass(frozen=True)
class SplitBoundaries:
    """The positions at which the validation set starts, the test set starts and the test set stops.

    All three are equal for a saved model that is trained on all jobs.
    """

    validation: int
    test: int
    stop: int

    @classmethod
    def for_fold(cls, trace: Trace, proportions: Sequence[float], fold: int) -> Self:
        """Fold 0 tests on the end of the trace. Each later fold stops where the previous test set starts."""
        # Positions are counted before cleaning, so that no test target can move a boundary.
        training, _, test = proportions
        stop = trace.total_job_count or len(trace)
        for _ in range(fold):
            stop = int(stop * (1 - test) + 1e-6)
        return cls(int(stop * training + 1e-6), int(stop * (1 - test) + 1e-6), stop)

    def find_test_start(self, trace: Trace) -> float:
        """Return the submission time of the first test job, or -inf if that job is in another shard."""
        if self.validation == self.stop:
            return np.inf
        return float(trace["submit_time"][trace.positions == self.test].max(initial=-np.inf))


@dataclass(frozen=True)
class ShardSplit:
    """The indices of a shard's rows in each set, after cleaning."""

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    fields: FieldRoles
    boundaries: SplitBoundaries
    notes: list[Note]

    def __sizeof__(self) -> int:
        return self.training.nbytes + self.validation.nbytes + self.test.nbytes

    @property
    def before_test(self) -> np.ndarray:
        """The training rows, then the validation rows."""
        return np.append(self.training, self.validation)

    @property
    def held_out(self) -> np.ndarray:
        """The validation rows, then the test rows."""
        return np.append(self.validation, self.test)

    @property
    def all_rows(self) -> np.ndarray:
        """The rows of all three sets, in order."""
        return np.append(self.training, self.held_out)


def split_shard(
    trace: Trace,
    fields: FieldRoles,
    boundaries: SplitBoundaries,
    test_start: float,
    inlier_range: tuple[float, float] | None = None,
) -> ShardSplit:
    """Split and clean one shard. Training jobs whose log target is outside `inlier_range` are dropped."""
    target, positions = TARGETS[fields.target], trace.positions
    values, in_fold = trace.get_valid_targets(target.name), ~trace.is_context & (positions < boundaries.stop)
    is_usable, is_missing = in_fold & ~np.isnan(values), in_fold & np.isnan(trace[target.name])
    is_unfinished = is_missing & (positions >= boundaries.test) & np.isnan(trace["status"])
    is_unfinished &= np.isnan(trace["run_time"])
    dropped = {
        "later than this repeat's test set": ~trace.is_context & ~in_fold,
        UNFINISHED_REASON: is_unfinished,
        f"no {target.name}": is_missing & ~is_unfinished,
        "a negative or infinite value, or no CPUs": in_fold & ~is_usable & ~is_missing,
    }
    # A target that is not yet known when the test set starts would leak the future into the model.
    if not (target.is_allocation and select_post_submission_fields(fields.features)):
        event = "started" if target.is_allocation else "ended"
        known_times = trace.get_start_times() if target.is_allocation else trace.get_end_times()
        is_late = is_usable & (positions < boundaries.test) & ~(known_times <= test_start)
        dropped[f"not {event} when the test set begins"] = is_late
        is_usable &= ~is_late
    if inlier_range:
        logs = np.log1p(values)
        is_outlier = (logs < inlier_range[0]) | (logs > inlier_range[1])
        is_outlier &= is_usable & (positions < boundaries.validation)
        dropped["an outlier of the training set"] = is_outlier
        is_usable &= ~is_outlier
    rows = np.flatnonzero(is_usable)
    set_starts = np.searchsorted(positions[rows], [boundaries.validation, boundaries.test])
    training, validation, test = np.split(rows, set_starts)
    notes = [note for reason, mask in dropped.items() for note in make_notes("dropped", int(mask.sum()), reason)]
    return ShardSplit(training, validation, test, fields, boundaries, notes)


@dataclass(frozen=True)
class ShardStatistics:
    """One shard's contribution to a `SplitSummary`."""

    name: str
    trace_notes: list[Note]
    fields: FieldRoles
    boundaries: SplitBoundaries
    notes: list[Note]
    sizes: dict[str, int]
    recorded_fields: set[str]
    training_fields: set[str]
    processors: set[str]
    target_counts: pd.Series
    """The `value_counts` of the training targets."""
    target_extremes: set[float]
    """The minimum and maximum target of all valid jobs."""

    @classmethod
    def compute(cls, trace: Trace, split: ShardSplit) -> Self:
        """Reduce one shard to its counts."""
        targets, earlier = pd.Series(trace.get_valid_targets(split.fields.target)), split.before_test
        is_present = {str(field): column.notna().to_numpy() for field, column in trace.jobs.items()}
        values, counts = np.unique(targets.to_numpy()[split.training], return_counts=True)
        return cls(
            trace.name,
            trace.notes,
            split.fields,
            split.boundaries,
            split.notes,
            {name: len(getattr(split, name)) for name in _SET_NAMES},
            {field for field, mask in is_present.items() if mask.any()},
            {field for field, mask in is_present.items() if mask[split.training].any()},
            {kind for kind in ("CPU", "GPU") if not np.isnan(trace.get_processor_counts(kind)[earlier]).all()},
            pd.Series(counts, values),
            set(targets.agg(["min", "max"]).dropna()),
        )


@dataclass(frozen=True)
class SplitSummary:
    """Statistics of the whole split, reduced over all shards. Those of the target come from the training set."""

    fields: FieldRoles
    boundaries: SplitBoundaries
    notes: list[Note]
    sizes: dict[str, int]
    """The number of jobs in "training", "validation" and "test"."""
    recorded_fields: set[str]
    """The fields that any job has."""
    training_fields: set[str]
    """The fields that any training job has."""
    processor: str
    """"GPU" if the jobs before the test set record only GPUs, and otherwise "CPU"."""
    median: float
    mean: float
    variance: float
    maximum: float
    inlier_range: tuple[float, float]
    """Three standard deviations around the mean of `log1p(target)`, as demand is skewed."""

    @classmethod
    def merge(cls, fold: int, *shards: ShardStatistics) -> Self:
        """Combine the statistics of all shards. Raise if there is nothing to train or test on."""
        sizes = {name: sum(shard.sizes[name] for shard in shards) for name in _SET_NAMES}
        recorded_fields = {field for shard in shards for field in shard.recorded_fields}
        counts = merge_value_counts(shard.target_counts for shard in shards)
        _validate_split(shards, fold, sizes, recorded_fields, counts)
        notes = shards[0].trace_notes + sorted(merge_notes(shard.notes for shard in shards), key=itemgetter("reason"))
        notes += [entry for name, size in sizes.items() for entry in make_notes("used", size, f"the {name} set")]
        values = counts.index.to_numpy()
        log_mean, log_variance = _compute_moments(np.log1p(values), counts.to_numpy())
        return cls(
            shards[0].fields,
            shards[0].boundaries,
            notes,
            sizes,
            recorded_fields,
            {field for shard in shards for field in shard.training_fields},
            "GPU" if {kind for shard in shards for kind in shard.processors} == {"GPU"} else "CPU",
            compute_quantile(counts, 0.5),
            *_compute_moments(values, counts.to_numpy()),
            float(values[-1]),
            (log_mean - 3 * log_variance**0.5, log_mean + 3 * log_variance**0.5),
        )


def _compute_moments(values: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    mean = float(np.average(values, weights=counts))
    return mean, float(np.average((values - mean) ** 2, weights=counts))


def _validate_split(
    shards: Sequence[ShardStatistics], fold: int, sizes: dict[str, int], recorded_fields: set[str], counts: pd.Series
) -> None:
    name, target, boundaries = shards[0].name, shards[0].fields.target, shards[0].boundaries
    if target not in recorded_fields:
        alternatives = ", ".join(other for other in TARGETS if other in recorded_fields)
        raise InputError(
            f"{name}: the trace does not record {target}. "
            f"Remove it from [demand], or choose a target that it records: {alternatives or 'none'}."
        )
    training, validation, test = sizes.values()
    if training < MIN_TRAINING_JOBS or (boundaries.validation < boundaries.stop and not (validation and test)):
        raise InsufficientDataError(
            f"{name}: too few jobs with {target}: repeat {fold} has {training} training, "
            f"{validation} validation and {test} test jobs. Use a longer trace, or fewer repeats."
        )
    if len(counts) == 1:
        varies_elsewhere = len({value for shard in shards for value in shard.target_extremes}) > 1
        raise (InsufficientDataError if varies_elsewhere else InputError)(
            f"{name}: {target} is {counts.index[0]:g} for every training job, so there is nothing to predict. "
            "Choose another target."
        )
