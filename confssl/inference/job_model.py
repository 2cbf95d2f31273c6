"""The model of a job trace: fitting with the demand study's steps, prediction for a file, and advice for one job."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
lazy import dask.dataframe as dd

from confssl.config.dataset import DatasetConfig
from confssl.core.cells import Outcome
from confssl.core.errors import InputError
from confssl.core.metrics import MAE
from confssl.core.protocols import BLOCKSIZE
from confssl.core.steps import DataStep, Step, Timed
from confssl.core.threads import create_thread_pool
from confssl.core.trace import CONTEXT, POSITION, SLICE, TARGETS, Trace
from confssl.data.io.filesystem import Paths, list_trace_files, resolve_url
from confssl.data.jobs.fields import LINE, MALFORMED, SKIPPED, select_feature_fields, select_post_submission_fields
from confssl.data.jobs.swf import read_start_time
from confssl.inference.sbatch import Advice, advise_job
from confssl.models.jobs.advice import LimitHistory
from confssl.models.jobs.deep_tree import SelectedTree
from confssl.models.jobs.events import select_users
from confssl.models.jobs.features import HistoryEncoding
from confssl.models.jobs.history import Advisor, HistoryRegressor
lazy from confssl.data.jobs.split import ShardSplit
lazy from confssl.data.jobs.trace import (
    Shard,
    TraceStep,
    build_shard_steps,
    concatenate_lines,
    create_trace,
    expand_shard,
    get_line_numbers,
    sort_partitions,
)
lazy from confssl.data.loading import scan_dataset
lazy from confssl.data.task_graph import compute_steps, to_dataframe
lazy from confssl.studies.demand.config import DemandSpec
lazy from confssl.studies.demand.history import HistorySteps
lazy from confssl.studies.demand.tasks import SharedSplit
lazy from confssl.studies.demand.tree import Scores, TreeSteps, select_setting

IS_ADVISOR_EXAMPLE = "_is_advisor_example"
"""Column of the saved jobs that marks those on which the advisor was trained."""
MAX_BATCH_JOBS = 250_000
_SINGLE_SHARD_TASKS = 4
"""Each batch scans its whole shard, so a file of one partition is divided among only a few tasks."""
_FILE_ORDER = "_file_order"
"""A copy of `LINE` that survives the shuffles. It is negative for the model's saved jobs."""
_JOB_KEY = ["job_id", "submit_time"]
_NAME = "jobs"
MAX_SAVED_JOBS = 500_000


@dataclass(frozen=True)
class JobModel:
    """A model of a job trace, as `fit` and `load_model` return it.

    Attributes
    ----------
    summary : str
        What ``confssl fit`` prints: the model, and its error on the test set.
    """

    format: str
    columns: tuple[str, ...]
    history_encoding: HistoryEncoding
    predictor: HistoryRegressor | SelectedTree
    advisor: Advisor
    jobs: pd.DataFrame
    """The trace's latest jobs, which are the history of new ones."""
    seed: int
    summary: str
    fields: dict[str, Any] | None = None
    """For a job table, the `fields` configuration with which new jobs are read."""
    decimal: Literal[".", ","] | None = None
    start_time: int | None = None
    """The `UnixStartTime` of an SWF trace, if it has one."""

    def predict(
        self, path: Paths, quantile: float | None = None, blocksize: int = BLOCKSIZE, encoding: str | None = None
    ) -> dd.DataFrame:
        """Return one row per job of the file, in file order, with `predicted`, the `advised` request and a `reason`.

        The reason is empty unless the advice exceeds the request, or kills raise it where there is no request.
        Jobs in the file that have ended count as history for its later ones. An SWF file may have a different
        `UnixStartTime` from the model's trace. `encoding` is the file's text encoding, which by default is detected.
        """
        keys = {"format": self.format, "columns": self.columns, "fields": self.fields, "decimal": self.decimal}
        url, config = resolve_url(path), DatasetConfig.parse({"path": "", "encoding": encoding, **keys}, "the model")
        lines, start_time = scan_dataset(url, config, blocksize), find_start_time(url, config)
        offset = 0 if start_time is None or self.start_time is None else start_time - self.start_time
        lines = _shift_times(lines, offset, "submit_time", "end_time")
        return _shift_times(predict_lines(self._refit_advisor(quantile), url, config, lines), -offset, "submit_time")

    def advise(self, script: str | Path = "", quantile: float | None = None, **options: object) -> Advice:
        """Return the advice for one job that has not been submitted yet.

        Parameters
        ----------
        script : str or Path
            A batch script's text, or its `Path`.
        quantile : float or None
            The fraction of jobs that the advice covers. By default, that of the fit.
        **options
            sbatch's options, as in ``time="2:00:00", cpus_per_task=4``, which override the script's.
            Also `user` and `submit_time`.
        """
        overrides = {name: str(value) for name, value in options.items() if value is not None}
        return advise_job(self._refit_advisor(quantile), script, overrides)

    @property
    def history(self) -> pd.DataFrame:
        """The saved jobs, with the columns that their reader returned."""
        return self.jobs.drop(columns=IS_ADVISOR_EXAMPLE)

    @property
    def by_user(self) -> bool:
        """Whether a job's history is that of its user, rather than of all users."""
        return "user" in self.history_encoding.visible_fields

    @property
    def identifying_fields(self) -> list[str]:
        """The job fields that are copied into the predictions."""
        return ["job_id", "user", "submit_time", TARGETS[self.history_encoding.target].request_field]

    def predict_rows(self, trace: Trace, rows: np.ndarray) -> pd.DataFrame:
        """Predict and advise for `rows` of a trace or shard that contains their history."""
        trace, rows = select_users(trace, rows) if self.by_user else (trace, rows)
        jobs, x = trace.jobs[self.identifying_fields].take(rows), self.history_encoding.transform(trace, rows)
        model, advised = self.predictor, self.advisor.predict(x)
        predicted = model.predict(x) if isinstance(model, HistoryRegressor) else model.predict(trace.jobs, rows)
        if self.history_encoding.kill_rule is None:
            return jobs.assign(predicted=predicted, advised=advised, reason="")
        history = LimitHistory.compute(self.history_encoding, trace, rows)
        predicted = history.adjust_predictions(predicted) if isinstance(model, HistoryRegressor) else predicted
        advised, reasons = history.advise_requests(advised, predicted, self.advisor.quantile)
        return jobs.assign(predicted=predicted, advised=advised, reason=reasons)

    def _refit_advisor(self, quantile: float | None) -> Self:
        if quantile is None or quantile == self.advisor.quantile:
            return self
        if not 0 < quantile < 1:
            raise InputError(f"quantile must lie between 0 and 1, but got {quantile:g}.")
        trace, rows = Trace("", self.jobs, []), np.flatnonzero(self.jobs[IS_ADVISOR_EXAMPLE])
        x, y = self.history_encoding.transform(trace, rows), trace[self.history_encoding.target][rows]
        with create_thread_pool() as pool:
            advisor = Advisor.fit(x, y, quantile, self.seed, pool.map)
        is_format_1 = self.history_encoding.kill_rule is None
        return replace(self, advisor=replace(advisor, cold_start_minimum=0) if is_format_1 else advisor)


def find_start_time(url: str, config: DatasetConfig) -> int | None:
    """Return the Unix time from which the trace at `url` counts its seconds, if it declares one."""
    return read_start_time(list(list_trace_files(url)), config.encoding) if config.format == "swf" else None


def _shift_times(jobs: dd.DataFrame, seconds: int, *fields: str) -> dd.DataFrame:
    return jobs.assign(**{field: jobs[field] + seconds for field in fields}) if seconds else jobs


def predict_lines(model: JobModel, url: str, config: DatasetConfig, lines: dd.DataFrame) -> dd.DataFrame:
    """Return one row for each job among a reader's `lines`, in file order."""
    # The saved and the new jobs are shuffled together, so they need the same columns and dtypes.
    schema = pd.concat([model.history[:0], _extract_jobs(url, pd.DataFrame(), 0, dd.utils.make_meta(lines))])
    model_step = _create_step(partial(_get_model, model))
    line_partitions = enumerate(lines.to_delayed(optimize_graph=False))
    partitions = [_create_step(partial(_extract_jobs, url, schema, index), part) for index, part in line_partitions]
    overlaps = (_create_step(_find_overlap, model_step, jobs) for jobs in partitions)
    partitions.insert(0, _create_step(partial(_select_saved_jobs, url, schema), model_step, *overlaps))
    traces = [_create_step(_create_trace, jobs) for jobs in partitions] if lines.npartitions > 1 else []
    data = TraceStep(
        "predict",
        _NAME,
        _create_trace,
        tuple(partitions),
        dataset_config=config,
        partitions=tuple(traces),
        schema=_create_trace(schema),
    )
    meta = schema[model.identifying_fields].assign(predicted=0.0, advised=0.0, reason="", **{_FILE_ORDER: 0})
    task_count = 1 if traces else _SINGLE_SHARD_TASKS
    results = [
        _create_step(partial(_predict_shard, meta, index, task_count), model_step, shard)
        for shard in build_shard_steps(data, model.by_user)
        for index in range(task_count)
    ]
    meta, results = meta.drop(columns=_FILE_ORDER), sort_partitions(results, meta, [_FILE_ORDER])
    return to_dataframe([_create_step(partial(_conform_to_meta, meta), result) for result in results], meta)


def _create_step(work: Callable[..., Any], *needs: Any) -> Step:
    return Step("predict", _NAME, work, needs)


def _get_model(model: JobModel) -> JobModel:
    return model


def _create_trace(*partitions: pd.DataFrame) -> Trace:
    return create_trace(_NAME, partitions)


def _extract_jobs(url: str, schema: pd.DataFrame, index: int, partition: pd.DataFrame) -> pd.DataFrame:
    lines = concatenate_lines(url, [partition])
    for reason in lines[SKIPPED].dropna().unique():
        if reason.startswith(MALFORMED):
            raise InputError(f"{url}: a line is {reason}. Fix or remove it.")
    jobs = lines[lines.pop(SKIPPED).isna()]
    if (lacks_time := ~np.isfinite(jobs["submit_time"])).any():
        raise InputError(f"{url}: job {jobs['job_id'][lacks_time].iloc[0]} has no submission time.")
    return _assign_order(schema, jobs, get_line_numbers(jobs, index))


def _assign_order(schema: pd.DataFrame, jobs: pd.DataFrame, order: np.ndarray) -> pd.DataFrame:
    return pd.concat([schema, jobs.assign(**{LINE: order, _FILE_ORDER: order})], ignore_index=True)


@dataclass(frozen=True)
class _Overlap:
    """How one partition of the file overlaps the model's saved jobs."""

    job_count: int
    early_count: int
    """The jobs that the model does not have, although they were submitted during its trace."""
    repeated_rows: np.ndarray
    """The saved jobs that are also in the partition."""


def _find_overlap(model: JobModel, jobs: pd.DataFrame) -> _Overlap:
    first, last = model.jobs["submit_time"].iloc[[0, -1]]
    overlapping = jobs.loc[jobs["submit_time"].between(first, last), _JOB_KEY]
    rows = np.flatnonzero(model.jobs["submit_time"].isin(overlapping["submit_time"]))
    saved_keys, new_keys = (pd.MultiIndex.from_frame(keys) for keys in (model.jobs[_JOB_KEY].take(rows), overlapping))
    early_count = np.count_nonzero((overlapping["submit_time"] < last) & ~new_keys.isin(saved_keys))
    return _Overlap(len(jobs), int(early_count), rows[saved_keys.isin(new_keys)])


def _select_saved_jobs(url: str, schema: pd.DataFrame, model: JobModel, *overlaps: _Overlap) -> pd.DataFrame:
    """Validate the whole file, and return the saved jobs of which it has no newer record."""
    if not (job_count := sum(overlap.job_count for overlap in overlaps)):
        raise InputError(f"{url}: the file holds no jobs.")
    if sum(overlap.early_count for overlap in overlaps) > job_count / 2:
        raise InputError(
            f"{url}: most of its jobs are new, but were submitted before the model's trace ends, at "
            f"{model.jobs['submit_time'].iloc[-1]:.0f}. Give submit_time on the same clock as that trace."
        )
    jobs = model.history.drop(index=np.concatenate([overlap.repeated_rows for overlap in overlaps]))
    return _assign_order(schema, jobs, np.arange(-len(jobs), 0))


def _predict_shard(meta: pd.DataFrame, index: int, count: int, model: JobModel, shard: Trace | Shard) -> pd.DataFrame:
    """Predict for part `index` of `count` of the shard's new jobs."""
    trace = expand_shard(shard)
    order = trace.jobs[_FILE_ORDER].to_numpy()
    rows = np.array_split(np.flatnonzero(~trace.is_context & (order >= 0)), count)[index]
    batches = (rows[start : start + MAX_BATCH_JOBS] for start in range(0, len(rows), MAX_BATCH_JOBS))
    results = (model.predict_rows(trace, batch).assign(**{_FILE_ORDER: order[batch]}) for batch in batches)
    return pd.concat([meta, *results], ignore_index=True)


def _conform_to_meta(meta: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    return results[meta.columns].astype(meta.dtypes)


def fit_jobs(
    data: DataStep, url: str | None, spec: DemandSpec, model: str, seed: int, all_jobs: bool = False
) -> JobModel:
    """Fit the model that the study scores or, with `all_jobs`, refit its selected setting to the whole trace."""
    scored, config = SharedSplit(spec, data, seed, [MAE], 0), data.dataset_config
    saved = replace(scored, spec=spec.model_copy(update={"split": (1.0, 0.0, 0.0)})) if all_jobs else scored
    history = saved.get_or_build(HistorySteps)
    latest_jobs = saved.each("history", _select_latest_jobs)
    steps = scored.summary, history.encoding, history.examples, history.advisor
    predictor_step = (_build_history_step if model == "history" else _build_tree_step)(scored, saved)
    split, encoding, examples, advisor, (predictor, name, error), *shards = compute_steps(
        *steps, predictor_step, *latest_jobs
    )
    jobs = pd.concat(shard.value for shard in shards).sort_index()
    count = f"{split.boundaries.stop:,} {'simulated ' * config.simulated}jobs"
    test_set = f"the latest {split.sizes['test']:,}"
    summary = f"{spec.target} by {name}, from " + (
        f"all {count}. A fit that held out {test_set} had an MAE of {error:.6g} on them."
        if all_jobs
        else f"{count}. On {test_set}, the MAE is {error:.6g}. Those are held out; --all-jobs learns from them too."
    )
    is_example = jobs.index.isin(examples.value.jobs.query("advisor")["position"])
    jobs = jobs.assign(**{IS_ADVISOR_EXAMPLE: is_example}).reset_index(drop=True)
    fields = config.fields and config.fields.make_outcomes_optional().model_dump(mode="json", exclude_defaults=True)
    reader_options = fields, config.decimal, find_start_time(url, config) if url else None
    return JobModel(
        config.format, config.columns, encoding, predictor, advisor.value, jobs, seed, summary, *reader_options
    )


def _build_history_step(scored: SharedSplit, saved: SharedSplit) -> Step:
    scored_steps, saved_steps = scored.get_or_build(HistorySteps), saved.get_or_build(HistorySteps)
    scoring = scored_steps.build_scoring_step(with_advice=False)
    return saved.step("history", _describe_history, scoring, scored_steps.regressor, saved_steps.regressor)


def _describe_history(
    outcomes: list[Outcome], scored: Timed[HistoryRegressor], saved: Timed[HistoryRegressor]
) -> tuple[HistoryRegressor, str, object]:
    """Return the predictor with the selected number of rounds, its name and its test error."""
    return replace(saved.value, rounds=scored.value.rounds), "history", outcomes[0].values["mae"]


def _build_tree_step(scored: SharedSplit, saved: SharedSplit) -> Step:
    spec = scored.spec
    if unknown := select_post_submission_fields(select_feature_fields(spec.features, {spec.target, *spec.hide})):
        raise InputError(f'a new job has no {unknown[0]} yet. To fit a tree for new jobs, set features = "submit".')
    scored_steps = TreeSteps(scored, keep_subtrees=saved is scored)
    saved_steps = scored_steps if saved is scored else TreeSteps(saved, keep_subtrees=True)
    return saved.step("tree", _describe_tree, scored_steps.scores, saved_steps.build_model_step(scored_steps.scores))


def _describe_tree(scores: Timed[Scores], tree: SelectedTree) -> tuple[SelectedTree, str, float | None]:
    """Return the predictor, its name and its test error."""
    depth, gain = setting = select_setting(scores.value)
    return tree, f"tree of depth {depth} and gain {gain:g}", scores.value[setting]["mae"]


def _select_latest_jobs(trace: Trace, _split: ShardSplit) -> pd.DataFrame:
    is_saved = ~trace.is_context & (trace.positions >= (trace.total_job_count or len(trace)) - MAX_SAVED_JOBS)
    jobs = trace.jobs.drop(columns=[POSITION, SLICE, CONTEXT, LINE], errors="ignore")
    return jobs[is_saved].set_axis(trace.positions[is_saved])
