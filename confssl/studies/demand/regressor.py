"""Any scikit-learn regressor as a model of demand, through dask-ml's `Incremental` and `ParallelPostFit`."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags
lazy import dask
lazy import dask.array as da
lazy from dask_ml.wrappers import Incremental, ParallelPostFit

from confssl.config.schema import EstimatorConfig
from confssl.core.cells import Cell, Outcome
from confssl.core.errors import InputError
from confssl.core.metrics import Metric
from confssl.core.steps import Step, Timed, time_call
from confssl.core.trace import POSITION, Trace
from confssl.data.jobs.split import ShardSplit, SplitSummary
from confssl.data.jobs.trace import sort_partitions
from confssl.data.task_graph import to_dataframe, to_delayed
from confssl.models.jobs.features import JobEncoding
from confssl.models.supervised import copy_with_seed
from confssl.studies.demand.config import DemandSpec
from confssl.studies.demand.history import Examples, HistorySteps, ShardFeatures
from confssl.studies.demand.tasks import TARGET, DemandModel, ShardPredictions, SharedSplit, score_predictions

BATCH_JOBS = 100_000
"""`partial_fit` gets the training jobs among this many positions at a time, and `predict` this many jobs."""
_BATCH = "_batch"
_PREDICTION_META = pd.DataFrame({"predicted": [], "seconds": []})


class Regressor(DemandModel):
    """Trains on the tree's features or, with ``inputs = "history"``, on exactly the examples of `history`."""

    def __init__(self, name: str, definition: EstimatorConfig) -> None:
        self.name, self.definitions = name, (definition,)
        self.estimator = definition.build()
        if isinstance(self.estimator, BaseEstimator) and is_classifier(self.estimator):
            raise InputError(f"{name} is a classifier, but the target of [demand] is numeric. Use a regressor.")
        self.rivals = ("history",) if definition.inputs else ()

    def inputs(self, spec: DemandSpec) -> object:
        return spec.exact_rows

    def steps(self, shared: SharedSplit, cells: Sequence[Cell]) -> Iterator[Step]:
        estimator = copy_with_seed(self.estimator, shared.seed)
        if self.definitions[0].inputs:
            history = shared.get_or_build(HistorySteps)
            fitted = shared.step(self.name, partial(_fit_to_history, estimator), history.examples)
            features = [shared.step(self.name, _get_held_out_features, shard) for shard in history.features]
        else:
            fit_state = shared.step(self.name, partial(_start_fit, estimator, shared.spec.exact_rows), shared.summary)
            for batches in shared.get_or_build(_sort_training_jobs):
                fit_state = shared.step(self.name, _Fit.add_jobs, fit_state, shared.encoding, batches)
            fitted = shared.step(self.name, _Fit.finish, fit_state, shared.encoding)
            encoded = shared.encode_jobs("features", "held_out")
            features = [shared.step("features", _select_features, shared.encoding, jobs) for jobs in encoded]
        # The feature columns depend on the data, so the metadata lists none.
        predictor = ParallelPostFit(to_delayed(fitted)[0], predict_meta=_PREDICTION_META)
        predictions = predictor.predict(to_dataframe(features, pd.DataFrame())).to_delayed(optimize_graph=False)
        shards = shared.each(self.name, _pair_predictions, list(predictions))
        yield shared.step(self.name, partial(_score_shards, shared.metrics), fitted, *shards, cells=cells)


@dataclass(frozen=True)
class _FittedEstimator:
    estimator: BaseEstimator
    fit_seconds: float
    takes_dataframe: bool = False
    fill_values: pd.Series | None = None
    """Replaces NaN in the history features, if the estimator accepts none."""

    def predict(self, x: pd.DataFrame) -> pd.DataFrame:
        """Return each row's prediction, and its share of the time."""
        predictions = time_call(self._predict_batches, x)
        return pd.DataFrame({"predicted": predictions.value, "seconds": predictions.seconds / max(len(x), 1)})

    def _predict_batches(self, x: pd.DataFrame) -> np.ndarray:
        x = x if self.fill_values is None else x.fillna(self.fill_values)
        batches = (x[start : start + BATCH_JOBS] for start in range(0, len(x), BATCH_JOBS))
        inputs = (batch.copy() if self.takes_dataframe else np.array(batch, dtype=float) for batch in batches)
        return np.concatenate([np.empty(0), *(np.ravel(self.estimator.predict(batch)) for batch in inputs)])


@dataclass(frozen=True)
class _Fit:
    """A fit in progress, which receives the training jobs in submission order, one partition at a time."""

    estimator: BaseEstimator
    is_incremental: bool
    pending_jobs: tuple[pd.DataFrame, ...] = ()
    seconds: float = 0.0

    def add_jobs(self, encoding: Timed[JobEncoding], jobs: pd.DataFrame) -> _Fit:
        if not len(jobs):
            return self
        if not self.is_incremental:
            return replace(self, pending_jobs=(*self.pending_jobs, jobs))
        x, y = _convert_to_arrays(encoding.value, jobs)
        chunks = tuple(jobs.groupby(_BATCH).size().tolist())
        learner = Incremental(estimator := deepcopy(self.estimator), shuffle_blocks=False)
        learner.estimator_ = estimator  # Otherwise it would restart from an unfitted clone.
        arrays = da.from_array(x, (chunks, -1), name=False), da.from_array(y, (chunks,), name=False)
        with dask.config.set(scheduler="synchronous"):
            result = time_call(learner.partial_fit, *arrays)
        return replace(self, estimator=result.value.estimator_, seconds=self.seconds + result.seconds)

    def finish(self, encoding: Timed[JobEncoding]) -> _FittedEstimator:
        if self.is_incremental:
            return _FittedEstimator(self.estimator, self.seconds)
        estimator, (x, y) = deepcopy(self.estimator), _convert_to_arrays(encoding.value, pd.concat(self.pending_jobs))
        return _FittedEstimator(estimator, time_call(estimator.fit, x, y).seconds)


def _sort_training_jobs(shared: SharedSplit) -> list[Step]:
    partitions = [shared.step("features", _assign_batches, jobs) for jobs in shared.encode_jobs("features", "training")]
    meta = shared.get_encoded_meta().assign(**{_BATCH: 0}) if len(partitions) > 1 else pd.DataFrame()
    return sort_partitions(partitions, meta, [_BATCH, POSITION])


def _assign_batches(jobs: Timed[pd.DataFrame]) -> pd.DataFrame:
    return jobs.value.assign(**{_BATCH: jobs.value[POSITION].to_numpy(int) // BATCH_JOBS})


def _start_fit(estimator: BaseEstimator, exact_rows: int, summary: SplitSummary) -> _Fit:
    return _Fit(estimator, summary.sizes["training"] > exact_rows and hasattr(estimator, "partial_fit"))


def _convert_to_arrays(encoding: JobEncoding, jobs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return jobs[encoding.feature_names].to_numpy(float, copy=True), jobs[TARGET].to_numpy(float, copy=True)


def _select_features(encoding: Timed[JobEncoding], jobs: Timed[pd.DataFrame]) -> pd.DataFrame:
    return jobs.value[encoding.value.feature_names]


def _fit_to_history(estimator: BaseEstimator, examples: Timed[Examples]) -> _FittedEstimator:
    (x, y), estimator = examples.value.get_xy("regressor"), deepcopy(estimator)
    allows_nan = isinstance(estimator, BaseEstimator) and get_tags(estimator).input_tags.allow_nan
    fill_values = None if allows_nan else x.median().fillna(0)
    fit = time_call(estimator.fit, x if fill_values is None else x.fillna(fill_values), y)
    return _FittedEstimator(estimator, examples.seconds + fit.seconds, True, fill_values)


def _get_held_out_features(features: Timed[ShardFeatures]) -> pd.DataFrame:
    return features.value.held_out


def _pair_predictions(trace: Trace, split: ShardSplit, predictions: pd.DataFrame) -> Timed[ShardPredictions]:
    if len(predictions) != len(split.held_out):
        raise ValueError(f"the estimator returned {len(predictions)} predictions for {len(split.held_out)} jobs")
    paired = ShardPredictions.create(trace, split, predictions["predicted"].to_numpy())
    return Timed(paired, float(predictions["seconds"].sum()))


def _score_shards(
    metrics: Sequence[Metric], fitted: _FittedEstimator, *shards: Timed[Timed[ShardPredictions]]
) -> list[Outcome]:
    seconds = fitted.fit_seconds + sum(shard.value.seconds for shard in shards)
    return [score_predictions(metrics, [shard.value.value for shard in shards], seconds)]
