"""The steps that all models of one split share: splitting, encoding, scoring and the description of the data."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import attrgetter, itemgetter
from typing import Any, Self

import numpy as np
import pandas as pd

from confssl.core.cells import DATA_CELL, Cell, Outcome, Predictions
from confssl.core.metrics import MAE, Metric, compute_scores, scored
from confssl.core.protocols import Model, Shared
from confssl.core.steps import DelayedValue, Step, Timed, time_call
from confssl.core.trace import POSITION, TARGETS, Trace, mask_unset
from confssl.data.jobs.fields import select_post_submission_fields
from confssl.data.jobs.split import FieldRoles, ShardSplit, ShardStatistics, SplitBoundaries, SplitSummary, split_shard
from confssl.data.jobs.trace import Shard, TraceStep, build_shard_steps, expand_shard, narrow_dtypes
from confssl.data.sources import make_notes
from confssl.models.jobs.features import PLACEHOLDER_FEATURE, JobEncoding
from confssl.studies.demand.config import DemandSpec

TARGET = "_target"
"""The target column of encoded jobs."""
_SERIES_POINTS = 100
_MAX_LISTED_USERS = 10


@dataclass(frozen=True)
class SharedSplit(Shared[DemandSpec]):
    """One time-series fold. A model processes one shard at a time through `each`. `data` is the whole `Trace`."""

    repeat: int
    _builders: dict[Callable[..., Any], Any] = field(default_factory=dict, init=False)

    @cached_property
    def shards(self) -> list[Step]:
        """One step per shard. Folds with the same grouping share them."""
        by_user = "user" not in self.spec.hide and (isinstance(self.spec.features, str) or "user" in self.spec.features)
        return self.data.get_or_create(("shards", by_user), partial(build_shard_steps, self.data, by_user))

    @property
    def summary(self) -> Step:
        """The step whose result is the `SplitSummary`."""
        return self._split_steps[1]

    def each(self, name: str, work: Callable[..., Any], *needs: Step | Sequence[Step | DelayedValue]) -> list[Step]:
        """Return one step per shard, whose result is `work(trace, split, *needs)` as a `Timed`.

        `trace` is the shard and `split` its `ShardSplit`. A dependency that is a list has one entry per shard.
        """
        shard_needs = ([need] * len(self.shards) if isinstance(need, Step) else need for need in needs)
        inputs = zip(self.shards, self._split_steps[0], *shard_needs, strict=True)
        return [self.step(name, partial(_call_on_shard, work), *shard_inputs) for shard_inputs in inputs]

    def get_or_build[T](self, build: Callable[[SharedSplit], T]) -> T:
        """Return `build(self)`, which is called only once for all models."""
        if build not in self._builders:
            self._builders[build] = build(self)
        return self._builders[build]

    @cached_property
    def encoding(self) -> Step:
        """The step whose result is the timed `JobEncoding` of the whole training set."""
        return self.step("features", _merge_encoding, self.summary, *self.each("features", _count_field_values))

    def encode_jobs(self, name: str, rows: str) -> list[Step]:
        """Return one step per shard, whose timed result is the encoded jobs of the `ShardSplit` attribute `rows`."""
        return self.each(name, partial(_encode_shard, attrgetter(rows)), self.encoding)

    def get_encoded_meta(self) -> pd.DataFrame:
        """Return Dask's metadata for the results of `encode_jobs` on a partitioned trace."""
        assert isinstance(self.data, TraceStep)
        fields = _resolve_fields(self.spec, self.data.schema)
        return pd.DataFrame(columns=[*fields.features, PLACEHOLDER_FEATURE, TARGET, POSITION], dtype=int)

    @cached_property
    def _split_steps(self) -> tuple[list[Step], Step]:
        """The steps of each shard's `ShardSplit`, and of the `SplitSummary`."""
        times = [self.step("split", partial(_find_test_start, self.spec, self.repeat), shard) for shard in self.shards]
        test_start = self.step("split", partial(max, -np.inf), *times)
        splits, summary = self._build_split_steps(test_start)
        if self.spec.drop_outliers:
            return self._build_split_steps(test_start, self.step("split", attrgetter("inlier_range"), summary))
        return splits, summary

    def _build_split_steps(self, *needs: Step) -> tuple[list[Step], Step]:
        work = partial(_split_and_summarise, self.spec, self.repeat)
        pairs = [self.step("split", work, shard, *needs) for shard in self.shards]
        splits, statistics = ([self.step("split", itemgetter(i), pair) for pair in pairs] for i in (0, 1))
        return splits, self.step("split", partial(SplitSummary.merge, self.repeat), *statistics)


class DemandModel(Model[DemandSpec]):
    """A model whose cells depend on no matrix key other than those of the split."""

    def settings(self, spec: DemandSpec) -> object:
        return spec.split_settings, False  # The second entry keeps the identities of stored cells.


def _call_on_shard(work: Callable[..., Any], shard: Trace | Shard, *needs: Any) -> Timed[Any]:
    return time_call(work, expand_shard(shard), *needs)


def _resolve_fields(spec: DemandSpec, trace: Trace) -> FieldRoles:
    return FieldRoles.resolve(trace, spec.target, spec.features, spec.hide)


def _find_test_start(spec: DemandSpec, fold: int, shard: Trace | Shard) -> float:
    trace = expand_shard(shard, "submit_time", POSITION)
    return SplitBoundaries.for_fold(trace, spec.split, fold).find_test_start(trace)


def _split_and_summarise(
    spec: DemandSpec, fold: int, shard: Trace | Shard, *limits: Any
) -> tuple[ShardSplit, ShardStatistics]:
    trace = expand_shard(shard)
    split = split_shard(trace, _resolve_fields(spec, trace), SplitBoundaries.for_fold(trace, spec.split, fold), *limits)
    return split, ShardStatistics.compute(trace, split)


def _count_field_values(trace: Trace, split: ShardSplit) -> dict[str, pd.DataFrame]:
    return JobEncoding.count_values(trace, split.training, split.fields.features)


def _merge_encoding(_summary: SplitSummary, *shards: Timed[dict[str, pd.DataFrame]]) -> Timed[JobEncoding]:
    """Learn the encoding. The dependency on the summary rejects an unusable split before any model runs."""
    encoding = time_call(JobEncoding.from_counts, *(shard.value for shard in shards))
    return Timed(encoding.value, sum_seconds(encoding, *shards))


def _encode_shard(
    get_rows: Callable[[ShardSplit], np.ndarray], trace: Trace, split: ShardSplit, encoding: Timed[JobEncoding]
) -> pd.DataFrame:
    """Return the features, `TARGET` and `POSITION` of some jobs. Features outside the encoding are 0."""
    rows = get_rows(split)
    jobs = encoding.value.transform(trace.jobs, rows)
    jobs = narrow_dtypes(jobs.assign(**{TARGET: trace[split.fields.target][rows], POSITION: trace.positions[rows]}))
    columns = [*split.fields.features, PLACEHOLDER_FEATURE, TARGET, POSITION]
    return jobs.assign(**{name: np.zeros(len(jobs), np.int8) for name in columns if name not in jobs})[columns]


def sum_seconds(*results: Timed[Any]) -> float:
    """Return the total time of `results`."""
    return sum(result.seconds for result in results)


@dataclass(frozen=True)
class ShardPredictions:
    """A model's predictions for one shard. They are gathered for scoring, so that any metric can be used."""

    validation: Predictions
    test: Predictions
    training_row_count: int

    @classmethod
    def create(cls, trace: Trace, split: ShardSplit, predicted: np.ndarray) -> Self:
        """Pair the predictions for `split.held_out` with their positions and targets."""
        rows, boundary = split.held_out, len(split.validation)
        columns = trace.positions[rows], trace[split.fields.target][rows], np.asarray(predicted, dtype=float)
        validation, test = ([column[part] for column in columns] for part in (slice(boundary), slice(boundary, None)))
        return cls(Predictions(*validation), Predictions(*test), len(split.training))

    def __sizeof__(self) -> int:
        return 24 * (len(self.validation.row) + len(self.test.row))


def concatenate_predictions(shards: Sequence[Predictions]) -> Predictions:
    """Concatenate in submission order, so that no floating-point sum depends on the partitioning."""
    order = np.argsort(np.concatenate([shard.row for shard in shards]), kind="stable")
    return Predictions(*(np.concatenate([vars(shard)[name] for shard in shards])[order] for name in vars(shards[0])))


def downsample_series(values: np.ndarray) -> list[float]:
    """Return the means of consecutive groups of test jobs, for the report's chart."""
    return [float(group.mean()) for group in np.array_split(values, min(_SERIES_POINTS, len(values)))]


def score_predictions(metrics: Sequence[Metric], shards: Sequence[ShardPredictions], seconds: float) -> Outcome:
    """Return the outcome of the cell that made these predictions in `seconds`."""
    validation = concatenate_predictions([shard.validation for shard in shards])
    validation_mae = compute_scores([MAE], validation.truth, validation.predicted)["mae"]
    test = concatenate_predictions([shard.test for shard in shards])
    training_row_count = sum(shard.training_row_count for shard in shards)
    outcome = scored(metrics, test, seconds, selection_mae=validation_mae, train_rows=training_row_count)
    return replace(outcome, detail={"series": downsample_series(test.predicted)})


class SplitDetail(Model[DemandSpec]):
    """Describes the split for the report: row counts, features, and the resources that were requested but not used."""

    name, scored = DATA_CELL, False

    def settings(self, spec: DemandSpec) -> object:
        return spec.split_settings

    def steps(self, shared: SharedSplit, cells: Sequence[Cell]) -> Iterator[Step]:
        shards = shared.each("split", _describe_shard, shared.summary)
        yield shared.step("split", _describe_split, shared.summary, *shards, cells=cells)


@dataclass(frozen=True)
class _ShardDetail:
    missing_counts: pd.Series
    """For each feature, the number of jobs in the three sets that lack it."""
    test: Predictions
    usage_by_user: pd.DataFrame | None
    """`jobs`, and the weighted amounts `requested` and `unused`. None if the target is an allocation."""


def _describe_shard(trace: Trace, split: ShardSplit, summary: SplitSummary) -> _ShardDetail:
    target, rows, truth = TARGETS[split.fields.target], split.all_rows, trace[split.fields.target][split.test]
    missing_counts = {name: trace.jobs[name].isna().to_numpy()[rows].sum() for name in split.fields.features}
    usage_by_user = None
    if not target.is_allocation:
        weights = trace.get_job_weights(target.name, summary.processor)
        requested = mask_unset(trace[target.request_field]) * weights
        unused = np.maximum(requested - trace.get_valid_targets(target.name) * weights, 0)
        is_counted = ~trace.is_context & ~np.isnan(unused)
        usage = pd.DataFrame({"jobs": 1, "requested": requested, "unused": unused})[is_counted]
        usage_by_user = usage.groupby(trace.jobs["user"][is_counted], dropna=False).sum()
    test = Predictions(trace.positions[split.test], truth, truth)
    return _ShardDetail(pd.Series(missing_counts, dtype=int), test, usage_by_user)


def _describe_split(summary: SplitSummary, *timed_shards: Timed[_ShardDetail]) -> list[Outcome]:
    shards, target = [shard.value for shard in timed_shards], TARGETS[summary.fields.target]
    features = [name for name in summary.fields.features if name in summary.training_fields]
    missing_counts, notes = pd.DataFrame(shard.missing_counts for shard in shards).sum(), list(summary.notes)
    for name in features:
        reason = f"{name} is missing, and takes the training set's most common value"
        notes += make_notes("filled", missing_counts[name], reason)
    detail = {
        "notes": notes,
        "features": features,
        "hindsight": select_post_submission_fields(features),
        "waits_recorded": "wait_time" in summary.recorded_fields,
        "requests_recorded": target.request_field in summary.recorded_fields,
        "series": downsample_series(concatenate_predictions([shard.test for shard in shards]).truth),
        "processor": summary.processor,
        "unused": [] if target.is_allocation else _list_unused_resources(shards),
    }
    return [Outcome(detail=detail)]


def _list_unused_resources(shards: Sequence[_ShardDetail]) -> list[dict[str, str | float | None]]:
    """Return the totals of the whole trace, with user None, and then those of the users with most unused."""
    users = pd.concat(shard.usage_by_user for shard in shards).groupby(level=0, dropna=False).sum()
    top_users = users[users.index.notna()].sort_values("unused", ascending=False, kind="stable").head(_MAX_LISTED_USERS)
    rows = [{"user": str(user), **row} for user, row in top_users.to_dict("index").items()]
    return [{"user": None, **users.sum().to_dict()}, *rows] if len(users) else []
