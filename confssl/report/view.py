"""A view: one data set's results in one study, with the tables and sentences that all studies share."""

import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import pandas as pd

from confssl.config.built_in import load_built_in_datasets
from confssl.config.dataset import DatasetConfig
from confssl.config.schema import WITHOUT_RELATED, StudySpec
from confssl.core.cells import DATA_CELL
from confssl.core.metrics import Metric
from confssl.report.elements import Column, Columns, DatasetSummary, Interval, Table, TableValue
from confssl.report.formatting import (
    format_count,
    format_p_statement,
    format_p_value,
    format_quantity,
    format_signed,
    join_names,
)
from confssl.report.statistics import Comparison, Estimate, compare_over_repeats, estimate_mean
from confssl.store.stored import StoredRun, StoredStudy, StudyMetadata

CONTROL = "itself without related tables"
"""The rival of a model that learns from related tables."""
COMMON_TERMS = {
    "MAE": "Mean absolute error, in the target's unit.",
    "MRE": "Mean relative error: the mean of the absolute errors, each as a percentage of the true value.",
    "related table": "Measurements of the same system on other hardware, another workload or an earlier release.",
    "adjusted p": "A p-value corrected for multiple comparisons by Holm's method.",
}
P_COLUMNS = (Column("p", format_p_value), Column("adjusted p", format_p_value))


@dataclass(frozen=True)
class View[SpecT: StudySpec]:
    """The finished `cells` of one data set. A study's subclass adds the comparisons of its models."""

    run: StoredRun
    study: StoredStudy
    dataset: str
    cells: pd.DataFrame
    control_cells: pd.DataFrame | None = field(default=None, kw_only=True)
    """The finished cells of the models without related tables, if `cells` does not include them."""
    exclusions: tuple[str, ...] = field(default=(), kw_only=True)
    """Sentences about the finished cells that `align_repeats` removed."""

    repeat_name: ClassVar[str] = "repeat"
    test_description: ClassVar[str] = ""
    gain_is_log_ratio: ClassVar[bool] = False
    """Whether a gain is the log of the rival's error over the model's, and not their difference."""

    @cached_property
    def dataset_config(self) -> DatasetConfig:
        # Not validated, because the release that wrote it may have accepted other values.
        return DatasetConfig.model_construct(**self.run.manifest["matrix"]["datasets"][self.dataset])

    @cached_property
    def spec(self) -> SpecT:
        return cast(SpecT, self.study.Spec.model_construct(**self.run.manifest["matrix"][self.study.name]))

    @property
    def metadata(self) -> StudyMetadata:
        return self.run.get_metadata(self.study.name)

    @property
    def name(self) -> str:
        """The data set's name, marked if the data is simulated."""
        needs_mark = self.dataset_config.simulated and "simulated" not in self.dataset.lower()
        return f"{self.dataset} (simulated)" if needs_mark else self.dataset

    @property
    def leaderboard_title(self) -> str | None:
        """The title of the leaderboard that includes this view. By default it is made from the study's axes."""
        return None

    @property
    def related_names(self) -> list[str]:
        configs = self.run.manifest["matrix"]["datasets"]
        return [name + " (simulated)" * configs[name]["simulated"] for name in self.dataset_config.related]

    @property
    def models(self) -> list[str]:
        present = set(self.cells["model"])
        return [model for model in self.spec.models if model in present]

    @cached_property
    def metric(self) -> Metric:
        """The metric by which models are ranked and tested: the first that has a value."""
        stored = [
            Metric(name, title, np.subtract, higher_is_better=name in self.metadata["higher_is_better"])
            for name, title in self.metadata["metrics"].items()
        ]
        metrics = [*self.study.metrics, *stored]
        return next((metric for metric in metrics if self.cells[metric.name].notna().any()), metrics[0])

    @property
    def sign(self) -> int:
        return 1 if self.metric.higher_is_better else -1

    @property
    def overlap(self) -> float:
        """Nadeau and Bengio's correction term for dependent repeats, or 0 for independent ones."""
        return 0.0

    @cached_property
    def primary_cells(self) -> pd.DataFrame:
        """One row per model and repeat, at the primary setting. Coordinates that it does not fix are averaged."""
        cells, columns = self.cells, [*self.metadata["metrics"], "seconds", "shared_seconds"]
        for model, setting in self.run.get_primary_settings(self.study.name).items():
            for coordinate, value in setting.items():
                cells = cells[(cells["model"] != model) | cells[coordinate].isin([value])]
        return cells.groupby(["model", "repeat"], as_index=False)[columns].mean()

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The metric at the primary settings, by repeat and model."""
        scores = self.pivot_scores(self.primary_cells)
        return scores[[model for model in self.models if model in scores]]

    @cached_property
    def controls(self) -> pd.DataFrame:
        """Each model's score without the related tables, by repeat."""
        cells = self.cells if self.control_cells is None else self.control_cells
        present = set(cells["model"])
        names = {model + WITHOUT_RELATED: model for model in self.models if model + WITHOUT_RELATED in present}
        if not names:
            return pd.DataFrame(index=self.scores.index)
        return self.pivot_scores(cells[cells["model"].isin(names)])[list(names)].rename(columns=names)

    @property
    def required_scores(self) -> pd.DataFrame:
        """Every score that a comparison needs, by repeat. Each column is named after the model that needs it."""
        return pd.concat([self.scores, self.controls], axis=1)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return []

    @property
    def gain_column(self) -> Column:
        """The title and format of the values that `convert_gain` returns."""
        return Column("gain", partial(format_signed, digits=3, decimals=0))

    def pivot_scores(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Return the metric of `cells`, by repeat and model."""
        scores = cells.pivot(index="repeat", columns="model", values=self.metric.name).astype(float)
        return scores.reindex(np.unique(self.cells["repeat"]))

    def estimate_score(self, scores: pd.Series) -> Estimate:
        """Return the mean of `scores`, with a 95% interval inside the metric's bounds."""
        return estimate_mean(scores.dropna().to_numpy(), self.overlap).clip(*self.metric.bounds)

    def align_repeats(self) -> Self:
        """Keep only the repeats that every model finished, so that any two means are comparable.

        A model that would cost the others more than half of their repeats is excluded instead.
        """
        finished = self.required_scores.notna().T.groupby(level=0, sort=False).all().T
        if finished.all(axis=None):
            return self
        counts, is_common, excluded = finished.sum(), pd.Series(True, finished.index), []
        for model in counts.sort_values(ascending=False, kind="stable").index:
            if 2 * (is_common & finished[model]).sum() >= counts.max():
                is_common &= finished[model]
            else:
                excluded.append(str(model))
        if not is_common.any():
            # No model is complete in any repeat, so only the most complete repeat is kept.
            is_common[self.required_scores.count(axis=1).idxmax()] = True
        exclusions = [f"Excluded for too few finished {self.repeat_name}s: {join_names(excluded)}."] if excluded else []
        if not is_common.all():
            started = format_quantity(len(is_common), self.repeat_name)
            exclusions.append(f"All results use the {is_common.sum()} of {started} that every model shown finished.")
        is_kept = self.cells["repeat"].map(is_common) & ~self.cells["model"].isin(excluded)
        return replace(self, cells=self.cells[is_kept], exclusions=tuple(exclusions))

    def get_details(self, model: str, **coordinates: object) -> list[dict[str, Any]]:
        return self.run.get_details(self.dataset, model, study=self.study.name, **coordinates)

    def get_aligned_details(self, model: str, **coordinates: object) -> list[dict[str, Any]]:
        """Return the details of the repeats that are in `cells`."""
        repeats = set(self.cells["repeat"])
        return [detail for detail in self.get_details(model, **coordinates) if detail["repeat"] in repeats]

    def get_data_detail(self, **coordinates: object) -> dict[str, Any]:
        """Return the first repeat's description of the data, or an empty dictionary if none has finished."""
        return next(iter(self.get_details(DATA_CELL, **coordinates)), {})

    def load_published_results(self, path: Path) -> dict[str, Any]:
        """Return this data set's table in the TOML file `path`, if it is the built-in data set of that name."""
        built_in = load_built_in_datasets().get(self.dataset)
        if not built_in or built_in.source != self.dataset_config.source:
            return {}
        return tomllib.loads(path.read_text(encoding="utf-8")).get(self.dataset, {})

    def list_pairs(self, models: Iterable[str]) -> list[tuple[str, str]]:
        """Pair each of `models` with its rivals among them: the study's, its own, and those in `against`."""
        models, pairs = list(models), []
        for model in models:
            rivals = [] if model in self.study.rivals else list(self.study.rivals)
            rivals += self.metadata["models"][model]["rivals"] if model in self.metadata["models"] else []
            pairs += [(model, rival) for rival in rivals]
        # These come last, so that a pair that occurs in both directions has the direction that the user requested.
        pairs += [(model, rival) for model in models for rival in self.spec.against]
        unique = {frozenset((model, rival)): (model, rival) for model, rival in pairs if rival != model}
        return [(model, rival) for model, rival in unique.values() if rival in models]

    def compare_scores(self, rival_scores: Mapping[tuple[str, str], pd.Series]) -> list[Comparison]:
        """Test the difference from the rival's scores for each (model, rival) pair, as one family."""
        gains = {pair: self.sign * (self.scores[pair[0]] - scores).to_numpy() for pair, scores in rival_scores.items()}
        minimum, maximum = self.metric.bounds
        return compare_over_repeats(gains, self.overlap, maximum - minimum)

    def get_comparisons(self, rival: str) -> list[Comparison]:
        return [comparison for comparison in self.comparisons if comparison.rival == rival]

    def convert_gain(self, gain: float) -> float:
        """Convert a tested gain to the scale on which it is reported."""
        return float(np.exp(np.minimum(-gain, 700))) if self.gain_is_log_ratio else gain

    def convert_interval(self, gain: Estimate) -> Interval:
        return Interval(*sorted([self.convert_gain(gain.low), self.convert_gain(gain.high)]))

    def format_gain(self, gain: float) -> str:
        return self.gain_column.format_value(self.convert_gain(gain))

    def describe_test(self, comparison: Comparison) -> str:
        """Return the interval and the significance of a comparison, in brackets."""
        interval = self.gain_column.format_value(self.convert_interval(comparison.gain))
        repeats = comparison.gain.repeats
        verdict = "significant" if comparison.is_significant else "not significant"
        text = f"{verdict} over {repeats} repeats, adjusted {format_p_statement(comparison.adjusted_p)}"
        if repeats < 2:
            text = "one repeat, so no claim of significance"
        return f"(95% interval {interval}; {text})" if interval else f"({text})"

    def describe_source(self) -> list[str]:
        """Return a remark with the data set's title and credit, if it has any."""
        config = self.dataset_config
        simulated = "This data is simulated, and does not describe any real system." if config.simulated else ""
        text = " ".join(filter(None, [config.title and f"{config.title}.", simulated, config.credit]))
        return [text] if text else []

    def summarise_dataset(self, target: str, pool_rows: int | None = None) -> DatasetSummary:
        variables = ", ".join(self.get_data_detail().get("features", ()))
        checksum = self.run.manifest["data"][self.dataset][:12]
        training_rows, test_rows = self.cells[["train_rows", "test_rows"]].astype(float).iloc[0]
        return DatasetSummary(self.name, target, variables, checksum, training_rows, test_rows, pool_rows)

    def build_comparisons_table(self) -> Table:
        gain_columns = [self.gain_column, replace(self.gain_column, title="95% interval")]
        columns: Columns = ["model", "against", *gain_columns, Column("repeats", format_count), *P_COLUMNS]
        rows: list[list[TableValue]] = []
        for test in self.comparisons:
            gain, interval = self.convert_gain(test.gain.mean), self.convert_interval(test.gain)
            rows.append([test.model, test.rival, gain, interval, test.gain.repeats, test.gain.p, test.adjusted_p])
        caption = f"{self.test_description} p is adjusted over this table by Holm's method; the intervals are not."
        return Table("comparisons", "Paired comparisons", columns, rows, caption)

    def build_added_metrics_table(self) -> Table:
        """Tabulate the metrics that the matrix adds to those of the study."""
        built_in = {metric.name for metric in self.study.metrics}
        titles = {name: title for name, title in self.metadata["metrics"].items() if name not in built_in}
        rows = list(self.primary_cells.groupby("model", sort=False)[list(titles)].mean().itertuples()) if titles else []
        columns: Columns = ["model", *map(Column, titles.values())]
        return Table("metrics", "Additional metrics", columns, rows, "Means over the repeats, on the test set.")

    def build_row_counts_table(self) -> Table:
        detail = self.get_data_detail()
        rows = [[note["action"], note["reason"], note["rows"]] for note in detail.get("notes", ())]
        caption = f"For {self.repeat_name} {detail['repeat']}." if detail else ""
        columns: Columns = ["action", "reason", Column("rows", format_count)]
        return Table("rows", "Rows read, dropped and filled", columns, rows, caption)


def group_finished_cells(run: StoredRun, study_name: str) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each data set that has finished cells in a study, with those cells, in the matrix's order."""
    table = run.table
    finished = dict(list(table[(table["status"] == "ok") & (table["study"] == study_name)].groupby("dataset")))
    return ((name, finished[name]) for name in run.manifest["matrix"][study_name]["datasets"] if name in finished)


def find_tied_models(means: pd.Series, score: float, formatter: Callable[[float], str]) -> list[str]:
    """Return the models whose mean is displayed as the same number as `score`."""
    return [str(model) for model, mean in means.items() if formatter(mean) == formatter(score)]


def format_simulated_suffix(views: Iterable[View[Any]]) -> str:
    """Return the suffix of a title that covers all of `views`, if any has simulated data."""
    simulated = [view.dataset_config.simulated for view in views]
    return " (simulated)" if all(simulated) else " (partly simulated)" if any(simulated) else ""


def list_related_learners(views: Sequence[View[Any]]) -> list[str]:
    """Return the models that learnt from related tables, which are those that ran with a control."""
    table, datasets = views[0].run.table, [view.dataset for view in views]
    names = set(table.loc[(table["study"] == views[0].study.name) & table["dataset"].isin(datasets), "model"])
    return [model for model in views[0].models if model + WITHOUT_RELATED in names]


def describe_related_tables(views: Sequence[View[Any]], by_name: bool = True) -> str:
    """State which models learnt from the related tables of `views`. With `by_name`, there is one view."""
    names, learners = views[0].related_names, list_related_learners(views)
    tables = f"the related table{'s' * (len(names) > 1)} {join_names(names)}"
    if not by_name:
        tables = f"the related tables of {format_quantity(len(views), 'data set')}"
    if not learners:
        return f"No result shown is known to use {tables}."
    text = f"{join_names(learners)} also learnt from all rows of {tables}."
    if others := [model for model in views[0].models if model not in learners]:
        pronoun = "it" if len(others) == 1 else "them"
        text += f" {join_names(others)} did not, so a gain over {pronoun} includes the gain from that data."
    return text
