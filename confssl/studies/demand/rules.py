"""The baseline rules that a model of demand has to beat."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from confssl.core.cells import NOT_APPLICABLE, Cell, Outcome
from confssl.core.metrics import Metric
from confssl.core.steps import Step, Timed
from confssl.core.trace import TARGETS, Trace
from confssl.data.jobs.split import ShardSplit, SplitSummary
from confssl.models.jobs.events import predict_user_last
from confssl.studies.demand.tasks import DemandModel, ShardPredictions, SharedSplit, score_predictions, sum_seconds


class Median(DemandModel):
    """Predicts the training median. A subclass overrides `predict_rows`, and the median replaces its NaNs."""

    def predict_rows(self, trace: Trace, split: ShardSplit, rows: np.ndarray) -> np.ndarray:
        """Return a prediction, or NaN, for each of `rows` of one shard."""
        return np.full(len(rows), np.nan)

    def steps(self, shared: SharedSplit, cells: Sequence[Cell]) -> Iterator[Step]:
        shards = shared.each(self.name, self._predict_shard, shared.summary)
        yield shared.step(self.name, partial(_score_shards, shared.metrics), *shards, cells=cells)

    def _predict_shard(self, trace: Trace, split: ShardSplit, summary: SplitSummary) -> ShardPredictions:
        predicted = self.predict_rows(trace, split, split.held_out)
        return ShardPredictions.create(trace, split, np.where(np.isnan(predicted), summary.median, predicted))


class Request(Median):
    """Predicts the user's request."""

    def predict_rows(self, trace: Trace, split: ShardSplit, rows: np.ndarray) -> np.ndarray:
        return trace.get_requests(split.fields.target, split.fields.hidden)[rows]

    def steps(self, shared: SharedSplit, cells: Sequence[Cell]) -> Iterator[Step]:
        [scoring] = super().steps(shared, ())
        has_requests = shared.each(self.name, self._has_test_requests)
        yield shared.step(self.name, _require_requests, shared.summary, scoring, *has_requests, cells=cells)

    def _has_test_requests(self, trace: Trace, split: ShardSplit) -> bool:
        return not np.isnan(self.predict_rows(trace, split, split.test)).all()


class UserLast(Median):
    """Predicts from the user's latest jobs."""

    def predict_rows(self, trace: Trace, split: ShardSplit, rows: np.ndarray) -> np.ndarray:
        return predict_user_last(trace, rows, split.fields.target, split.fields.hidden)


def _score_shards(metrics: Sequence[Metric], *shards: Timed[ShardPredictions]) -> list[Outcome]:
    return [score_predictions(metrics, [shard.value for shard in shards], sum_seconds(*shards))]


def _require_requests(summary: SplitSummary, outcomes: list[Outcome], *has_requests: Timed[bool]) -> list[Outcome]:
    if any(shard.value for shard in has_requests):
        return outcomes
    field = TARGETS[summary.fields.target].request_field
    reason = f"{field} is hidden" if field in summary.fields.hidden else f"{field} is not recorded"
    return [Outcome(status=NOT_APPLICABLE, detail={"reason": reason})]
