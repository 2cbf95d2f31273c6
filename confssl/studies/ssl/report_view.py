"""The ssl study's results for one data set and training sample size, and the findings that follow from them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import nan
from pathlib import Path
from typing import Any

import pandas as pd

from confssl.core.explanation import Explanation
from confssl.core.metrics import ACCURACY, MAE, MRE, Metric
from confssl.report.elements import Column
from confssl.report.formatting import format_number, format_percent, format_signed, join_names, round_noise
from confssl.report.statistics import Comparison
from confssl.report.view import CONTROL, View, describe_related_tables, find_tied_models, list_related_learners
from confssl.studies.ssl.config import POOL_CELL, SslConfig

COUNTERPART, LABELLER = "its supervised counterpart", "its labeller"
_PUBLISHED_CONFIDENCES, _PUBLISHED_FRACTIONS = [0.90, 0.95, 0.99], [0.70, 0.80, 0.90, 0.95]


@dataclass(frozen=True)
class SslView(View[SslConfig]):
    labelled: float
    """The size of the training sample, as a row count or a fraction of the table."""

    test_description = (
        "By a paired t-test over independent random training samples. It tests whether the mean gain over all such "
        "samples from this table, scored on the table's other rows, is zero. It says nothing about configurations, "
        "workloads or systems outside the table."
    )

    @property
    def leaderboard_title(self) -> str:
        size = f"{100 * self.labelled:g}% of the" if self.labelled < 1 else f"{self.labelled:g}"
        return f"Performance prediction from {size} measurements"

    @property
    def labeller_name(self) -> str:
        return f"labeller ({self.spec.labeller})"

    @cached_property
    def published(self) -> dict[str, Any]:
        """The paper's results, if this is the paper's data set and task."""
        return self.load_published_results(Path(__file__).with_name("published.toml")) if self.spec.class_count else {}

    @cached_property
    def metric(self) -> Metric:
        return next(metric for metric in (ACCURACY, MRE, MAE) if self.cells[metric.name].notna().all())

    @cached_property
    def primary_cells(self) -> pd.DataFrame:
        cells, primary, settings = self.cells, self.spec.primary_setting, self.run.get_primary_settings(self.study.name)
        fractions = cells["model"].map(lambda model: settings.get(model, primary).get("fraction"))
        has_confidence = cells["confidence"].fillna(primary["confidence"]) == primary["confidence"]
        return cells[cells["fraction"].isna() | (has_confidence & (cells["fraction"] == fractions))]

    @cached_property
    def counterpart_scores(self) -> pd.DataFrame:
        """The score of each model's supervised counterpart, by repeat."""
        return self.pivot_scores(self.cells[self.cells["fraction"] == 0])

    @cached_property
    def labeller_scores(self) -> pd.Series:
        """The labeller's score on the whole test set, by repeat."""
        pools = self.get_details(POOL_CELL, labelled=self.labelled)
        scores = {pool["repeat"]: pool["thresholds"][0].get(self.metric.name) for pool in pools}
        return pd.Series(scores, dtype=float).reindex(self.scores.index)

    @cached_property
    def explanation(self) -> Explanation | None:
        """The explanation of repeat 0. Runs without a pool, and runs of format 1, have none."""
        stored = (pool.get("explanation") for pool in self.get_details(POOL_CELL, labelled=self.labelled, repeat=0))
        return next(map(Explanation.from_dict, filter(None, stored)), None)

    @cached_property
    def students(self) -> list[str]:
        """The models that learn from the labeller, if it was scored. Other models label the pool themselves."""
        weighted = set(self.primary_cells.loc[self.primary_cells["pseudo_weight"].notna(), "model"])
        return [model for model in self.scores.columns if model in weighted and self.labeller_scores.notna().any()]

    @property
    def required_scores(self) -> pd.DataFrame:
        controls = [self.controls[model] for model in self.scores if model in self.controls]
        labellers = [self.labeller_scores.rename(model) for model in self.students]
        return pd.concat([self.scores, self.counterpart_scores, *labellers, *controls], axis=1)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        rival_scores, pairs = {}, self.list_pairs(self.scores.columns)
        for model in self.scores.columns:
            for rival, scores in ((COUNTERPART, self.counterpart_scores), (CONTROL, self.controls)):
                if model in scores:
                    rival_scores[model, rival] = scores[model]
            if model in self.students:
                rival_scores[model, LABELLER] = self.labeller_scores
            rival_scores |= {pair: self.scores[pair[1]] for pair in pairs if pair[0] == model}
        return self.compare_scores(rival_scores)

    @property
    def gain_column(self) -> Column:
        return super().gain_column if self.metric is MAE else Column("gain (points)", format_signed)

    def convert_gain(self, gain: float) -> float:
        return 100 * gain if self.metric is ACCURACY else gain

    def get_published_accuracy(self, model: str, confidence: float, fraction: float) -> float:
        """Return the paper's accuracy, or NaN if it has none for this setting."""
        grid = self.published.get("accuracy", {}).get(model)
        if grid is None or confidence not in _PUBLISHED_CONFIDENCES or fraction not in _PUBLISHED_FRACTIONS:
            return nan
        return grid[_PUBLISHED_CONFIDENCES.index(confidence)][_PUBLISHED_FRACTIONS.index(fraction)]

    def format_score(self, score: float) -> str:
        return f"{round_noise(score):.3f}" if self.metric is ACCURACY and pd.notna(score) else format_number(score)

    def describe_score(self, score: float) -> str:
        text = self.format_score(score)
        if self.metric is ACCURACY:
            return f"{format_percent(float(text))} accuracy"
        return f"a mean relative error of {text}%" if self.metric is MRE else f"an MAE of {text}"

    def describe_gain(self, test: Comparison) -> str:
        return f"{self.format_gain(test.gain.mean)}{'' if self.metric is MAE else ' points'} {self.describe_test(test)}"


def list_findings(view: SslView) -> list[str]:
    """State which model scored best, by how much and how significantly, and what helped or hurt."""
    if view.scores.columns.empty:
        return list(view.exclusions)
    requested = (test for test in view.comparisons if test.rival in view.spec.against)
    return [
        _describe_winners(view),
        *(f"The gain of {test.model} over {test.rival} is {view.describe_gain(test)}." for test in requested),
        *_describe_related_tables(view),
        *_describe_pseudo_labels(view),
        *_describe_labeller(view),
        *view.exclusions,
    ]


def _describe_winners(view: SslView) -> str:
    """Name the models, counterparts and labeller that the table shows with the best score."""
    models, counterparts = view.scores.mean(), view.counterpart_scores.mean()
    labeller = pd.Series({view.spec.labeller: view.labeller_scores.mean()} if view.students else {})
    best = max([*models, *counterparts, *labeller], key=lambda score: view.sign * score)
    winners = find_tied_models(models, best, view.format_score)
    for means, template in ((counterparts, "the supervised counterpart of {}"), (labeller, "the labeller ({})")):
        tied = find_tied_models(means, best, view.format_score)
        winners += [template.format(name) for name in tied if name not in winners]
    has_other_settings = len(view.primary_cells) + view.counterpart_scores.count().sum() < len(view.cells)
    text = re.sub("^the (?=supervised|labeller)", "The ", join_names(winners))
    text += f" scored best{' at the primary setting' * bool(has_other_settings)}, with {view.describe_score(best)}."
    if tests := view.get_comparisons("baseline"):
        largest = max(tests, key=lambda test: test.gain.mean)
        subject = "Its gain" if [largest.model] == winners else f"The gain of {largest.model}"
        text += f" {subject} over the baseline is {view.describe_gain(largest)}."
    return text


def _describe_related_tables(view: SslView) -> Iterator[str]:
    if not view.dataset_config.related:
        return
    text, learners = describe_related_tables([view]), list_related_learners([view])
    if students := [model for model in view.students if model in learners]:
        text += f" That data reaches {join_names(students)} only as pseudo-labels, which supervised counterparts lack."
    yield text
    for test in view.get_comparisons(CONTROL):
        score = view.describe_score(view.controls[test.model].mean())
        yield f"Without related tables, {test.model} has {score}, so their gain is {view.describe_gain(test)}."


def _list_gains(view: SslView, tests: list[Comparison]) -> str:
    return join_names([f"{test.model} {view.format_gain(test.gain.mean)}" for test in tests])


def _describe_pseudo_labels(view: SslView) -> Iterator[str]:
    tests = view.get_comparisons(COUNTERPART)
    baseline_tests = {test.model: test for test in view.get_comparisons("baseline")}
    # An estimator that does not report how many pseudo-labelled rows it used was given all of them.
    admitted = view.primary_cells["admitted"].fillna(1).groupby(view.primary_cells["model"]).sum()
    for test in (test for test in tests if admitted[test.model] and test.is_significant):
        effect = "helped" if test.is_significant_gain else "hurt"
        text = f"Pseudo-labels {effect} {test.model}: against {COUNTERPART}, {view.describe_gain(test)}."
        if test.is_significant_gain and (baseline := baseline_tests.get(test.model)):
            text += f" It {'also beat' if baseline.is_significant_gain else 'was not shown to beat'} the baseline."
        yield text
    if inconclusive := [test for test in tests if admitted[test.model] and not test.is_significant]:
        is_single = all(test.gain.repeats < 2 for test in inconclusive)
        verdict = "With one repeat, none can be tested." if is_single else "None is significant."
        gains = _list_gains(view, inconclusive)
        yield f"Against the supervised counterparts, the gains from pseudo-labels were: {gains}. {verdict}"
    if unused := [test.model for test in tests if not admitted[test.model]]:
        yield (
            f"{join_names(unused)} used no pseudo-labels: none was admitted, or the labeller did not beat the "
            "supervised counterpart on held-out labelled rows."
        )


def _describe_labeller(view: SslView) -> Iterator[str]:
    """State whether learning from the labeller is better than using its predictions directly."""
    if not (tests := view.get_comparisons(LABELLER)):
        return
    text = f"The {view.labeller_name} alone has {view.describe_score(view.labeller_scores.mean())}."
    text += f" Against it, the gains were: {_list_gains(view, tests)}."
    better = [test.model for test in tests if test.is_significant_gain]
    text += f" {join_names(better)} beat it significantly." if better else " No model was shown to beat it."
    if worse := [test.model for test in tests if test.is_significant and not test.is_significant_gain]:
        text += f" {join_names(worse)} did significantly worse."
    helped = {test.model for test in view.get_comparisons(COUNTERPART) if test.is_significant_gain}
    if models := [test.model for test in tests if test.model in helped and test.gain.mean <= 0]:
        text += f" So for {join_names(models)}, the gain over the supervised counterpart is due to the labeller."
    yield text


def list_remarks(view: SslView) -> list[str]:
    """Describe the parts of the set-up that a reader must know before quoting the results."""
    remarks, detail = view.describe_source(), view.get_data_detail(labelled=view.labelled)
    if edges := detail.get("edges"):
        remarks.append(
            f"The {len(edges) + 1} classes are quantiles of {view.dataset_config.target} in the training sample; "
            f"in repeat {detail['repeat']} their boundaries are {join_names([*map(format_number, edges)])}."
        )
    if view.published:
        row_count = int(view.cells[["train_rows", "test_rows"]].iloc[0].sum())
        remarks.append(
            f"Differences from the paper: it has {view.published['rows']:,} rows and this run has {row_count:,}. It "
            "reports one split, and does not state how it defined the classes, their number, or its learners. Its CHI, "
            "pool and labeller are reconstructed here. Its results are therefore not comparable cell by cell."
        )
    return remarks
