"""The tune study's sections of the report: regret against the number of measurements."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import nan
from typing import Literal

import numpy as np
import pandas as pd

from confssl.config.schema import WITHOUT_RELATED
from confssl.report.charts import plot_curves
from confssl.report.elements import (
    AnnotatedValue,
    Column,
    Columns,
    Curves,
    Figure,
    Interval,
    Point,
    Section,
    Table,
    TableValue,
)
from confssl.report.formatting import format_count, format_quantity, format_signed, join_names, round_noise
from confssl.report.ranking import drop_incomplete
from confssl.report.statistics import Comparison, Estimate, compute_stratified_margin
from confssl.report.view import (
    COMMON_TERMS,
    CONTROL,
    View,
    describe_related_tables,
    find_tied_models,
    format_simulated_suffix,
    group_finished_cells,
)
from confssl.store.stored import StoredRun, StoredStudy
from confssl.studies.tune.config import TuneConfig

TERMS = {
    "regret": "The distance from the best value found to the table's best, on a log scale: 0 is the best "
    "configuration, and 1 is the median one.",
    "measurement": "One evaluation: a tuner proposes a configuration, and receives its value from the table.",
    "error": "In this study, the mean regret of a model's searches on one data set.",
    "budget": "The maximum number of measurements per search.",
    "repeat": "One search by each model, from the same seed.",
    **COMMON_TERMS,
}
_MAX_CURVE_POINTS, _LINEAR_BELOW = 50, 0.01
_CHECKPOINTS, _MAX_CHECKPOINTS = (5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000), 3

type Subset = Literal["all", "evaluation", "related"]


@dataclass(frozen=True)
class TuneView(View[TuneConfig]):
    """One data set's searches. `cells` are those at the budget, and `all_cells` those at every step."""

    all_cells: pd.DataFrame

    test_description = (
        "By a paired t-test over independent searches, of the regret at the budget. A gain is the rival's regret minus "
        "the model's. It says nothing about systems outside the table."
    )
    gain_column = Column("gain", lambda gain: format_signed(gain, decimals=3) if round(gain, 12) else "0")

    @property
    def leaderboard_title(self) -> str:
        return f"Configuration tuning with {format_quantity(self.spec.budget, 'measurement')}"

    @property
    def tuners(self) -> list[str]:
        """The models, followed by their controls."""
        return [*self.models, *(model + WITHOUT_RELATED for model in self.controls.columns)]

    @cached_property
    def regrets(self) -> pd.DataFrame:
        """One row per model and repeat in `cells`, and one column per number of measurements."""
        cells = self.all_cells.merge(self.cells[["model", "repeat"]])
        regrets = cells.pivot(index=["model", "repeat"], columns="labelled", values="regret").rename(columns=int)
        return regrets.reindex(columns=range(1, self.spec.budget + 1))

    @cached_property
    def comparisons(self) -> list[Comparison]:
        rival_scores = {(model, rival): self.scores[rival] for model, rival in self.list_pairs(self.models)}
        rival_scores |= {(model, CONTROL): self.controls[model] for model in self.controls.columns}
        return self.compare_scores(rival_scores)

    def convert_interval(self, gain: Estimate) -> Interval:
        """Give no interval if no pair of searches differed, because that does not show that none would."""
        return Interval(nan, nan) if gain.low == gain.high else super().convert_interval(gain)


@dataclass(frozen=True)
class RegretSummary:
    """The mean regret of `models`, each of which has searches in every one of `views`."""

    views: Sequence[TuneView]
    models: list[str]
    subset: Subset = "all"

    @property
    def budget(self) -> int:
        return self.views[0].spec.budget

    @property
    def scope(self) -> str:
        """Text such as "10 evaluation data sets"."""
        if len(self.views) == 1:
            return self.views[0].name
        text = format_quantity(len(self.views), "evaluation data set" if self.subset == "evaluation" else "data set")
        return text + " with related tables" * (self.subset == "related") + format_simulated_suffix(self.views)

    @cached_property
    def means(self) -> pd.DataFrame:
        """By model and number of measurements, with equal weights for the data sets."""
        means = np.vectorize(round_noise)(self._aggregate_repeats("mean").mean(axis=0))
        return pd.DataFrame(means, self.models, range(1, self.budget + 1))

    @cached_property
    def bounds(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The bounds of each mean's 95% interval over the searches, for these data sets only."""
        margin = compute_stratified_margin(self._aggregate_repeats("var"), self._aggregate_repeats("count"))
        return (self.means - margin).clip(lower=0), self.means + margin

    @property
    def leaders(self) -> list[str]:
        final = self.means[self.budget]
        return find_tied_models(final, final.min(), _format_regret)

    @property
    def curves(self) -> Curves:
        counts = np.unique(np.linspace(1, self.budget, _MAX_CURVE_POINTS).round()).astype(int).tolist()
        values = np.stack([frame.to_numpy() for frame in (self.means, *self.bounds)], axis=-1)
        by_model = zip(self.models, np.where(np.isnan(values), np.array(None), values).tolist(), strict=True)
        points = [Point(model, count, *rows[count - 1]) for model, rows in by_model for count in counts]
        return Curves(f"Regret on {self.scope}", "measurements", "mean regret", points, _LINEAR_BELOW)

    def count_measurements_to_match(self, model: str, rival: str) -> int | None:
        """Return the first count at which `model`'s mean regret is at most `rival`'s at the budget."""
        is_reached = self.means.loc[model] <= self.means[self.budget][rival]
        return int(is_reached.idxmax()) if is_reached.any() else None

    def _aggregate_repeats(self, statistic: str) -> np.ndarray:
        """Return a statistic of the regrets over the repeats, of shape (data sets, models, budget)."""
        return np.array([view.regrets.groupby("model").agg(statistic).reindex(self.models) for view in self.views])


def build_views(run: StoredRun, study: StoredStudy) -> Iterator[TuneView]:
    budget = run.manifest["matrix"][study.name]["budget"]
    for dataset, cells in group_finished_cells(run, study.name):
        if len(final_cells := cells[cells["labelled"] == budget]):
            yield TuneView(run, study, dataset, final_cells, cells).align_repeats()


def build_curves(run: StoredRun, study: StoredStudy) -> list[Curves]:
    return [summary.curves for summary in _summarise_views(run.get_views(study))]


def build_sections(run: StoredRun, study: StoredStudy) -> Iterator[Section]:
    views = run.get_views(study)
    if len(views) > 1 and (summaries := _summarise_views(views)):
        yield _build_overview(summaries, views)
    yield from map(_build_section, views)


def _summarise_views(views: Sequence[TuneView]) -> list[RegretSummary]:
    """Summarise all data sets and, if they are proper subsets, those for evaluation and those with controls."""
    finished = pd.DataFrame([dict.fromkeys(view.models, 1.0) for view in views])
    models = [model for view in views[:1] for model in view.spec.models if model in finished]
    finished = drop_incomplete(finished[models])
    if finished.empty:
        return []
    models, complete = list(finished.columns), [views[index] for index in finished.index]
    subsets: dict[Subset, list[TuneView]] = {
        "evaluation": [view for view in complete if view.dataset_config.role == "evaluation"],
        "all": complete,
        "related": [view for view in complete if len(view.controls.columns)],
    }
    summaries = []
    for subset, members in subsets.items():
        if subset == "all" or 0 < len(members) < len(complete):
            controls = [model + WITHOUT_RELATED for model in models if all(model in view.controls for view in members)]
            summaries.append(RegretSummary(members, [*models, *controls], subset))
    return summaries


def _build_overview(summaries: Sequence[RegretSummary], views: Sequence[TuneView]) -> Section:
    overall = next(summary for summary in summaries if summary.subset == "all")
    findings, included = [*map(_describe_summary, summaries)], {view.dataset for view in overall.views}
    if with_related := [view for view in overall.views if view.dataset_config.related]:
        findings.append(describe_related_tables(with_related, by_name=False))
    if models := [model for model in views[0].spec.models if model not in overall.models]:
        findings.append(f"Excluded, because searches are missing on too many data sets: {join_names(models)}.")
    if names := [view.name for view in views if view.dataset not in included]:
        findings.append(f"Excluded, because a model has too few finished searches there: {join_names(names)}.")
    if names := [view.name for view in overall.views if len(view.scores) < view.spec.repeats]:
        findings.append(
            f"Only the repeats that every model finished are used, which omits some on {join_names(names)}."
        )
    tables = [*map(_build_regret_table, summaries)]
    items: list[Table | Figure] = [*map(_plot_regret, summaries), *tables, *map(_build_matching_table, summaries)]
    title = "Regret against measurements"
    return Section("tune-overview", title, findings, items=items, summary=tables, terms=TERMS, overview=True)


def _build_section(view: TuneView) -> Section:
    summary = RegretSummary([view], view.tuners)
    regrets = _build_regret_table(summary)
    items: list[Table | Figure] = [_plot_regret(summary), _build_values_table(view), regrets]
    items += [view.build_comparisons_table(), replace(view.build_row_counts_table(), caption="")]
    dataset, matrix = None, view.run.manifest["matrix"]
    # Another study of the same data set describes it better, because it has a test set.
    if not any(view.dataset in matrix[name]["datasets"] for name in view.run.studies if name != view.study.name):
        dataset = view.summarise_dataset(str(view.dataset_config.target))
        dataset = dataset._replace(training_rows=int(view.cells["train_rows"].max()), test_rows=None)
    findings, remarks = [*_list_findings(summary)], [*view.describe_source(), *_list_remarks(view)]
    title = f"{view.name}, tuned"
    return Section(f"tune-{view.dataset}", title, findings, remarks, items, [regrets], dataset, terms=TERMS)


def _format_regret(regret: float) -> str:
    """Format to three decimals. Only a regret of exactly 0 is shown as 0."""
    return "0" if regret == 0 else "< 0.001" if regret < 0.0005 else f"{round_noise(regret):,.3f}"


def _describe_leaders(summary: RegretSummary) -> str:
    """Return the end of a sentence that states each model's regret at the budget."""
    final, leaders = summary.means[summary.budget].sort_values(), summary.leaders
    lowest, is_tied = _format_regret(final.min()), len(leaders) > 1
    others = [f"{_format_regret(regret)} for {model}" for model, regret in final.items() if model not in leaders]
    if not others:
        return f"{join_names(leaders)} {'each have' if is_tied else 'has'} a mean regret of {lowest}."
    verb = "share" if is_tied else "has"
    return f"{join_names(leaders)} {verb} the lowest mean regret, {lowest}, against {join_names(others)}."


def _describe_summary(summary: RegretSummary) -> str:
    budget, (leader, *tied) = summary.budget, summary.leaders
    text = f"On {summary.scope}, after {format_quantity(budget, 'measurement')}, {_describe_leaders(summary)}"
    rivals = [model for model in summary.models if model != leader]
    counts = [f"{summary.count_measurements_to_match(leader, rival)} to match {rival}" for rival in rivals]
    return f"{text} Of those {budget}, {leader} needs {join_names(counts)}." if counts and not tied else text


def _list_findings(summary: RegretSummary) -> Iterator[str]:
    [view] = summary.views
    yield f"After {format_quantity(summary.budget, 'measurement')}, {_describe_leaders(summary)}"
    if view.dataset_config.related:
        yield describe_related_tables([view])
    for test in view.comparisons:
        if test.gain.low == test.gain.high:
            yield f"The regret of {test.model} equals that of {test.rival} in all {test.gain.repeats} repeats."
        else:
            gain = f"{view.format_gain(test.gain.mean)} {view.describe_test(test)}"
            yield f"The gain of {test.model} over {test.rival} is {gain}."
    yield from view.exclusions


def _list_remarks(view: TuneView) -> Iterator[str]:
    """Describe the parts of the set-up that a reader must know before quoting the results."""
    if not (detail := view.get_data_detail()):
        return
    yield (
        f"The goal is to {view.dataset_config.goal} {view.dataset_config.target}. A measurement is a lookup "
        f"in the table's {detail['configurations']:,} configurations, each with the median of its rows, so it "
        "has no noise."
    )
    if not detail["on_log_scale"]:
        yield "Some values are 0 or less, so regret is on a linear scale here."
    if detail["median_is_best"]:
        yield "Most configurations have the best value, so a regret of 1 is the median of the others here."
    if detail["configurations"] < view.spec.budget:
        yield f"Every search stopped after measuring all {detail['configurations']} configurations."


def _plot_regret(summary: RegretSummary) -> Figure:
    curves = summary.curves
    caption = (
        "The mean over the searches, with its 95% interval where they differ. "
        f"The scale is logarithmic, but linear below {curves.linear_below:g}, so that it includes 0."
    )
    return Figure(f"curves-{summary.subset}", curves.title, plot_curves(curves), caption)


def _build_regret_table(summary: RegretSummary) -> Table:
    budget, rows = summary.budget, []
    counts = [*[count for count in _CHECKPOINTS if count < budget][-_MAX_CHECKPOINTS:], budget]
    for model in summary.models:
        final = np.concatenate([view.regrets[budget].loc[model] for view in summary.views])
        interval = Interval(*(bound[budget][model] for bound in summary.bounds))
        rows.append([model, *summary.means.loc[model][counts], interval, (final == 0).sum(), len(final)])
    titles = [*(f"after {count}" for count in counts), "95% interval"]
    columns: list[str | Column] = ["model", *(Column(title, _format_regret) for title in titles)]
    columns += [Column("found the best", format_count), Column("searches", format_count)]
    caption = "Mean regret by number of measurements. The interval is that of the last mean, over the searches."
    if len(summary.views) == 1 and summary.subset == "all":
        return Table("regret", "Regret", columns, rows, caption)
    caption += " The data sets have equal weights, and the interval applies to these data sets only."
    return Table(f"regret-{summary.subset}", f"Regret on {summary.scope}", columns, rows, caption)


def _build_matching_table(summary: RegretSummary) -> Table:
    def get_value(model: str, rival: str) -> TableValue:
        return summary.count_measurements_to_match(model, rival) or AnnotatedValue(nan, "more")

    models = summary.models if len(summary.models) > 1 else []
    rows = [[model, *(None if model == rival else get_value(model, rival) for rival in models)] for model in models]
    caption = (
        "The number of measurements after which the row's model reaches the mean regret that the column's has after "
        f"{summary.budget}. These are read from the means, and are not tested."
    )
    columns: Columns = ["model", *(Column(model, format_count) for model in models)]
    title = f"Measurements to match each model on {summary.scope}"
    return Table(f"needed-{summary.subset}", title, columns, rows, caption)


def _build_values_table(view: TuneView) -> Table:
    medians, detail = view.cells.groupby("model")["best_value"].median(), view.get_data_detail()
    rows = [[f"found by {model}", medians[model]] for model in view.tuners]
    rows += [[f"the table's {key}", detail[key]] for key in ("best", "median") if detail]
    columns: Columns = ["value", Column.with_digits(str(view.dataset_config.target), 4)]
    caption = "For a model, the median over its searches of the best value that each found."
    return Table("values", "Best values, in the target's unit", columns, rows, caption)
