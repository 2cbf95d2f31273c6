"""Ranks models across data sets, using only the repeats that all models have ended."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import exp, isfinite
from typing import Any

import numpy as np
import pandas as pd

from confssl.core.cells import NOT_APPLICABLE
from confssl.report.formatting import SIGNIFICANCE_LEVEL, format_quantity, round_noise
from confssl.report.statistics import FAILED, MIN_DATASETS, PairTest, RankTest, compare_across_datasets, run_rank_test
from confssl.report.view import View, group_finished_cells
from confssl.store.stored import StoredRun, StoredStudy, build_typed_frame

BOOTSTRAP_RESAMPLES = 10_000
_DTYPES = {"model": "object", "mean_rank": "float64", "error_ratio": "float64", "wins": "int64", "datasets": "int64"}

type SourceModels = Mapping[str, list[str]]
"""The matrix's models behind each ranked name. A view may rank several settings of a model under separate names."""


@dataclass(frozen=True)
class DatasetResult:
    """One data set's contribution to a leaderboard."""

    view: View[Any]
    errors: pd.Series
    """By model: the mean error, `FAILED`, or NaN if the model does not apply."""
    seconds: pd.Series
    """By model: the mean time of a repeat, including all the shared work that the model needs."""
    repeats: int


@dataclass(frozen=True)
class Experiment:
    """A study's results at one value of each of its axes. Each experiment has one leaderboard."""

    study: StoredStudy
    axis_values: Mapping[str, Any]
    source_models: SourceModels
    views: Sequence[View[Any]]
    results: list[DatasetResult]
    missing_datasets: list[str]
    """The data sets that have no repeat on which the models can be compared."""


@dataclass(frozen=True)
class Ranking:
    """Mean ranks, error ratios, wins and tests, on the data sets that all ranked models share."""

    results: Sequence[DatasetResult]
    role: str = ""
    """The role for which the data sets were selected, if any."""
    eligible_models: list[str] | None = None

    @property
    def scope(self) -> str:
        """Text such as "10 evaluation data sets"."""
        return format_quantity(len(self.errors), f"{self.role} data set".strip())

    @property
    def suffix(self) -> str:
        """The end of the names of its tables and figures."""
        return f"-{self.role}" if self.role else ""

    @property
    def models(self) -> list[str]:
        return list(self.table.index)

    @property
    def ranked_results(self) -> list[DatasetResult]:
        return [result for result in self.results if result.view.dataset in self.errors.index]

    @property
    def floor(self) -> float:
        """The value to which smaller errors are raised in a ratio."""
        return max((result.view.metric.floor for result in self.results), default=0.0)

    @cached_property
    def all_errors(self) -> pd.DataFrame:
        """The errors by data set and model, including those that are not ranked."""
        datasets = [result.view.dataset for result in self.results]
        return pd.DataFrame([result.errors for result in self.results], datasets)

    @cached_property
    def errors(self) -> pd.DataFrame:
        errors = drop_incomplete(self.all_errors[self.eligible_models] if self.eligible_models else self.all_errors)
        return errors[(errors < FAILED).any(axis=1)]

    @cached_property
    def ranks(self) -> pd.DataFrame:
        """Ties share the mean of their ranks, and a model that failed comes last."""
        return self.errors.rank(axis=1)

    @cached_property
    def log_ratios(self) -> pd.DataFrame:
        """The log of each error over its data set's lowest, where that is positive. Failed models are excluded."""
        floored = self.errors.clip(lower=self.floor)
        errors = floored.loc[floored.min(axis=1) > 0, (floored < FAILED).all()]
        return pd.DataFrame(np.log(errors.div(floored.min(axis=1)[errors.index], axis=0)))

    @cached_property
    def table(self) -> pd.DataFrame:
        """One row per model, best first."""
        columns = {
            "mean_rank": self.ranks.mean(),
            "error_ratio": np.exp(self.log_ratios.mean().reindex(self.errors.columns)),
            "wins": self.errors.eq(self.errors.min(axis=1), axis=0).sum(),
            "datasets": len(self.errors),
        }
        table = pd.DataFrame(columns).rename_axis("model")
        return table.dropna(subset="mean_rank").sort_values(["mean_rank", "error_ratio"], kind="stable")

    @cached_property
    def intervals(self) -> pd.DataFrame:
        """By model, `low` and `high` of the error ratio's 95% percentile bootstrap over the data sets."""
        bounds = pd.DataFrame(np.nan, self.table.index, ["low", "high"])
        if (count := len(self.log_ratios)) >= MIN_DATASETS and self.log_ratios.size:
            # scipy.stats.bootstrap draws other resamples, which would change the intervals of stored runs.
            weights = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), BOOTSTRAP_RESAMPLES)
            means, tail = weights / count @ self.log_ratios.to_numpy(), SIGNIFICANCE_LEVEL / 2
            bounds.loc[self.log_ratios.columns] = np.exp(np.quantile(means, [tail, 1 - tail], axis=0)).T
        return bounds

    @cached_property
    def seconds(self) -> pd.Series:
        """By model, the median over the data sets of the time of a repeat."""
        return pd.DataFrame([result.seconds for result in self.ranked_results]).median()

    @cached_property
    def rank_test(self) -> RankTest:
        return run_rank_test(self.ranks.to_numpy(), self.table["mean_rank"])

    @cached_property
    def pair_tests(self) -> list[PairTest]:
        """The tests of every pair of models, the better ranked first."""
        errors = {pair: self.errors[list(pair)].to_numpy() for pair in combinations(self.models, 2)}
        return compare_across_datasets(errors, self.floor)

    @cached_property
    def rival_tests(self) -> list[PairTest]:
        """The tests of each model against its unranked rivals, whose errors follow from the model's and its gain."""
        errors: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
        for result in self.ranked_results:
            for test in result.view.comparisons:
                if test.rival in result.errors or test.model not in self.errors:
                    continue
                error, gain, pair_errors = result.errors[test.model], test.gain.mean, errors[test.model, test.rival]
                if error < FAILED and test.gain.repeats == result.repeats:
                    rival = error * exp(min(gain, 700)) if result.view.gain_is_log_ratio else error + gain
                    pair_errors.append((error, round_noise(rival) if abs(rival) > 1e-10 * abs(error) else 0.0))
        for (model, _), pair_errors in errors.items():  # A model that failed loses to its rivals.
            pair_errors += [(FAILED, 0.0)] * int((self.errors[model] == FAILED).sum())
        order = sorted(errors, key=lambda pair: (pair[1], self.models.index(pair[0])))
        return compare_across_datasets({pair: np.array(errors[pair]) for pair in order if errors[pair]}, self.floor)


def drop_incomplete(values: pd.DataFrame) -> pd.DataFrame:
    """Drop the data sets (rows) that lack a model (column) or, while that leaves half or fewer, drop the model."""
    while values.size and 2 * len(values.dropna()) <= len(values):
        values = values.drop(columns=values.isna().sum().idxmax())
    return values.dropna()


def build_leaderboard(run: StoredRun, experiments: Iterable[Experiment] | None = None) -> pd.DataFrame:
    """Return one row per experiment and model, best first. The run may be unfinished, and may have one data set.

    `error_ratio` is the geometric mean of a model's error over the lowest on each data set, and `wins` counts the
    data sets on which no model has lower error. A model that failed on a data set ranks last there, and has no ratio.
    """
    rows = [
        {"study": experiment.study.name, **experiment.axis_values, **row}
        for experiment in (list_experiments(run) if experiments is None else experiments)
        if experiment.results
        for row in Ranking(experiment.results).table.reset_index().to_dict("records")
    ]
    axes = {axis for study in run.built_in_studies for axis in study.axes}.union(*rows)
    axis_dtypes = {name: dtype for name, dtype in run.coordinates.items() if name in axes}
    return build_typed_frame(rows, {"study": "object", **axis_dtypes, **_DTYPES})


def list_datasets(run: StoredRun, study: StoredStudy) -> list[str]:
    """Return the study's data sets that were not skipped."""
    return [name for name in run.manifest["matrix"][study.name]["datasets"] if name not in run.manifest["skipped"]]


def list_experiments(run: StoredRun, min_datasets: int = 1) -> Iterator[Experiment]:
    """Yield the experiments of every study that has at least `min_datasets`, sorted by their axis values."""
    for study in run.studies.values():
        if len(list_datasets(run, study)) < min_datasets:
            continue
        axes, views_by_values = _infer_axes(run, study), defaultdict(list)
        for view in run.get_views(study) or _build_generic_views(run, study, axes):
            if len(view.cells):
                views_by_values[tuple(view.cells[axis].head(1).item() for axis in axes)].append(view)
        for values in sorted(views_by_values):
            yield _build_experiment(run, study, dict(zip(axes, values, strict=True)), views_by_values[values])


def _infer_axes(run: StoredRun, study: StoredStudy) -> Sequence[str]:
    """Without the study's code, its axes are the coordinates that every cell has and no primary setting fixes."""
    if study.metrics:
        return study.axes
    fixed = {coordinate for setting in run.get_primary_settings(study.name).values() for coordinate in setting}
    cells = run.table[run.table["study"] == study.name]
    coordinates = run.get_metadata(study.name)["coordinates"]
    return [name for name in coordinates if name not in fixed and cells[name].notna().all()]


def _build_generic_views(run: StoredRun, study: StoredStudy, axes: Sequence[str]) -> Iterator[View[Any]]:
    if run.get_metadata(study.name)["metrics"]:
        for dataset, cells in group_finished_cells(run, study.name):
            for _, group in cells.groupby(["dataset", *axes]):
                yield View(run, study, dataset, group)


def _build_experiment(
    run: StoredRun, study: StoredStudy, axis_values: Mapping[str, Any], views: Sequence[View[Any]]
) -> Experiment:
    sources, rows, key = _find_source_models(views), defaultdict(list), {"study": study.name, **axis_values}.items()
    for entry in run.entries:
        if entry["scored"] and key <= entry["row"].items():
            rows[entry["row"]["dataset"]].append(entry["row"])
    results = [result for view in views if (result := _compute_result(view, sources, rows[view.dataset]))]
    compared = {result.view.dataset for result in results}
    missing = [name for name in list_datasets(run, study) if name not in compared]
    return Experiment(study, axis_values, sources, views, results, missing)


def _find_source_models(views: Sequence[View[Any]]) -> SourceModels:
    models, ranked_names = views[0].spec.models, dict.fromkeys(str(name) for view in views for name in view.scores)
    derived_names = [name for name in ranked_names if name not in models]
    finished = {model for view in views for model in view.models}
    replaced = [model for model in models if derived_names and model in finished and model not in ranked_names]
    return dict.fromkeys(derived_names, replaced) | {model: [model] for model in models if model not in replaced}


def _find_unscored(view: View[Any], sources: SourceModels, rows: Sequence[dict[str, Any]]) -> tuple[set[str], set[str]]:
    """Return the names that failed, and those that do not apply, in a repeat that some model finished."""
    primary = view.run.get_primary_settings(view.study.name)
    feasible_repeats = {row["repeat"] for row in rows if row["status"] == "ok"}
    failed, inapplicable = set(), set()
    for row in (row for row in rows if row["status"] != "ok" and row["repeat"] in feasible_repeats):
        for name in (name for name, models in sources.items() if row["model"] in models):
            if row["status"] == NOT_APPLICABLE:
                inapplicable.add(name)
            elif name not in view.scores or primary.get(row["model"], {}).items() <= row.items():
                failed.add(name)
    return failed, inapplicable


def _compute_result(view: View[Any], sources: SourceModels, rows: Sequence[dict[str, Any]]) -> DatasetResult | None:
    models, best_score = list(sources), view.metric.bounds[1]
    failed, inapplicable = _find_unscored(view, sources, rows)
    errors = view.scores.reindex(columns=[model for model in models if model not in failed])
    if view.metric.higher_is_better:
        errors = (best_score if isfinite(best_score) else 0) - errors
    absent = errors.columns[errors.isna().all()]
    if not view.run.manifest["finished"] and not set(absent) <= inapplicable:
        return None
    errors = errors.drop(columns=absent).dropna()
    if errors.empty:
        return None
    means = errors.mean().map(round_noise).reindex(models)
    cells = view.primary_cells[view.primary_cells["repeat"].isin(errors.index)]
    seconds = (cells["seconds"] + cells["shared_seconds"].fillna(0)).groupby(cells["model"]).mean()
    return DatasetResult(view, means.mask(means.index.isin(failed), FAILED), seconds.reindex(models), len(errors))
