"""The demand study's sections of the report: one per trace, with its findings, tables and figures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import nan
from pathlib import Path
from typing import Any

import pandas as pd

from confssl.core.cells import DATA_CELL, NOT_APPLICABLE
from confssl.core.trace import TARGETS, Target
from confssl.data.jobs.split import UNFINISHED_REASON
from confssl.report import charts
from confssl.report.charts import build_layer, choose_scale, encode_quantity, encode_series
from confssl.report.elements import AnnotatedValue, Column, Columns, Figure, Section, Table, TableValue
from confssl.report.formatting import format_count, format_number, format_ratio, join_names
from confssl.report.statistics import Comparison, compare_over_repeats, compute_jackknife_log_ratios
from confssl.report.view import COMMON_TERMS, View, find_tied_models, group_finished_cells
from confssl.store.stored import StoredRun, StoredStudy
from confssl.studies.demand.config import DEFAULT, DEFAULT_TREE, RULES, TREE, TUNED, DemandSpec

TERMS = {
    "fold": "A time-series fold: a split of the trace into training, validation and test sets. Fold 0 is the latest.",
    "validation set": "The jobs between the training and test sets, on which hyperparameters are selected.",
    "test set": "The last jobs of a fold, which are used only for scoring.",
    "validation MAE": "The MAE on the validation set. It is optimistic for the setting that was selected there.",
    "grid": "Every combination of depth and gain that was tried for the tree.",
    "relative_gain": "The minimum decrease in variance for a split, as a fraction of the training set's variance.",
    "min_info_gain": "The minimum decrease in variance for a split.",
    "advice": "A recommended request that should suffice for a stated proportion of jobs.",
    "pinball loss": "The error of a predicted quantile. For a high quantile, underestimates cost more.",
    **COMMON_TERMS,
}
_SET_NAMES = {"selection_mae": "validation set", "mae": "test set"}
_TEST_SET_NOTES = ("the test set", "the test part")
"""The reason in the note that counts the test jobs. Runs of confssl 0.1 store the second."""
_TERMINAL_DEPTHS, _MAX_TERMINAL_GAINS, _MAX_FOLD_COLUMNS = {0, 1, 2, 3, 5, 7, 10, 15, 20, 30}, 5, 12


@dataclass(frozen=True)
class DemandView(View[DemandSpec]):
    """Its repeats are time-series folds, of which fold 0 is the latest."""

    repeat_name = "fold"
    test_description = (
        "Ratios of the mean test MAEs; below 1 is better. By Nadeau and Bengio's corrected t-test over the time-series "
        "folds, on the log of the ratio with its jackknife variance. It applies to similar periods of this trace."
    )
    gain_is_log_ratio = True
    gain_column = Column("ratio of MAEs", format_ratio, "×")

    @property
    def leaderboard_title(self) -> str:
        return f"Job demand prediction: {self.spec.target}"

    @property
    def target(self) -> Target:
        return TARGETS[self.spec.target]

    @property
    def gain_name(self) -> str:
        return "relative gain" if self.spec.gains_are_relative else "gain"

    @property
    def processor(self) -> str:
        return self.get_data_detail().get("processor", "CPU")

    @property
    def reserved_unit(self) -> str:
        return f"{self.processor}-seconds" if self.target.is_time else self.target.reserved_unit

    @property
    def overlap(self) -> float:
        return self.spec.split[2] / self.spec.split[0]

    @cached_property
    def published(self) -> dict[str, Any]:
        """The paper's results, if this is the paper's data set and target."""
        path = Path(__file__).with_name("published.toml")
        return self.load_published_results(path) if self.target.is_allocation else {}

    @cached_property
    def grid(self) -> pd.DataFrame:
        """The tree's cells, with a column `gain` whose values are the same in every fold."""
        grid = self.cells[self.cells["max_depth"].notna()].astype({"max_depth": int, "selected": bool})
        return grid.assign(gain=grid[self.spec.gain_axis])

    @cached_property
    def selected_cells(self) -> pd.DataFrame:
        """The grid cell that each fold selected, latest first."""
        return self.grid[self.grid["selected"]].sort_values("repeat")

    @cached_property
    def selection_counts(self) -> list[tuple[tuple[int, float], int]]:
        """Each selected (depth, gain) with its count, most frequent first, and latest first among ties."""
        cells = self.selected_cells
        return Counter(zip(cells["max_depth"].tolist(), cells["gain"].tolist(), strict=True)).most_common()

    @cached_property
    def primary_cells(self) -> pd.DataFrame:
        """One row per model and fold. The tree appears twice: tuned, and at its default setting."""
        grid, selected = self.grid, self.selected_cells
        default = grid[(grid["max_depth"] == DEFAULT_TREE[0]) & (grid["min_info_gain"] == DEFAULT_TREE[1])]
        # Tuning takes the time of the whole grid, also if each cell was fitted separately.
        tuned = selected.assign(seconds=selected["repeat"].map(grid.groupby("repeat")["seconds"].sum()))
        frames = [tuned.assign(model=TUNED), default.assign(model=DEFAULT)]
        frames += [self.cells[self.cells["model"] == model] for model in self.models if model != TREE]
        return pd.concat([frame for frame in frames if len(frame)], ignore_index=True)

    @cached_property
    def scores(self) -> pd.DataFrame:
        return self.pivot_scores(self.primary_cells)[self.primary_cells["model"].unique()]

    @property
    def required_scores(self) -> pd.DataFrame:
        return self.scores.rename(columns={TUNED: TREE, DEFAULT: TREE})

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """The paired tests. They are of ratios, because one month's errors can be ten times another's."""
        pairs = [(get_ranked_name(model), get_ranked_name(rival)) for model, rival in self.list_pairs(self.models)]
        # A run of format 1 does not store the rivals that its models declare.
        pairs += [(TUNED, DEFAULT), *[("history", TUNED)] * ((TUNED, "history") not in pairs)]
        gains = {
            (model, rival): compute_jackknife_log_ratios(*self.scores[[rival, model]].dropna().to_numpy().T)
            for model, rival in pairs
            if {model, rival} <= {*self.scores}
        }
        return compare_over_repeats(gains, self.overlap)


def get_ranked_name(model: str) -> str:
    return TUNED if model == TREE else model


def _add_article(model: str) -> str:
    return f"the {model}" if model in (TUNED, DEFAULT) else model


def list_findings(view: DemandView) -> list[str]:
    """Name the best model, and state the tests against the best rule, the default tree and requested rivals."""
    means = view.scores.mean()
    winners = join_names([*map(_add_article, find_tied_models(means, means.min(), format_number))])
    lowest = f"{format_number(means.min())} {view.target.unit}"
    findings = [f"For {view.spec.target}, {winners} had the lowest test MAE: {lowest}."]
    rules = means[means.index.isin(RULES)]
    for test in view.comparisons:
        model, rival, ratio = _add_article(test.model), _add_article(test.rival), view.format_gain(test.gain.mean)
        result = f"{model} has {ratio} the MAE of {rival} {view.describe_test(test)}."
        if len(rules) and test.rival == rules.idxmin():
            findings.append(f"Against the best simple rule, {result}")
        elif test.rival in map(get_ranked_name, view.spec.against):
            findings.append(result)
        elif test.rival == DEFAULT:
            effect = "lowered" if test.gain.mean > 0 else "raised"
            effect = "made no difference to" if ratio == view.format_gain(0) else effect
            findings.append(f"Tuning {effect} the mean test error: {result}")
    return [*findings, *view.exclusions]


def list_caveats(view: DemandView) -> Iterator[str]:
    """Yield the properties of the trace and the set-up that may make the scores optimistic."""
    if not (detail := view.get_data_detail()):
        return
    if detail["hindsight"]:
        yield (
            f"This set-up gives the tree fields that are unknown at submission ({', '.join(detail['hindsight'])}), "
            "so its error is not that of a forecast."
        )
    for job_count in (note["rows"] for note in detail["notes"] if note["reason"] == UNFINISHED_REASON):
        yield (
            f"{job_count:,} test jobs are missing, because they had not ended when the trace was exported. "
            "Long jobs are the most likely to be missing, which can lower every model's error."
        )
    if not detail["waits_recorded"]:
        yield "Waits are unrecorded, so a job is assumed to end at submission plus run time. That is optimistic."
    if view.target.is_allocation and not detail["requests_recorded"]:
        yield "Requests are unrecorded, so an earlier job's allocation is assumed to be known from its submission."


def list_remarks(view: DemandView) -> list[str]:
    """Describe the source of the data and the set-up of the study."""
    remarks = view.describe_source()
    if detail := view.get_data_detail():
        remarks.append(f"The tree's features: {', '.join(detail['features']) or 'none'}.")
    for request in view.get_details("request", status=NOT_APPLICABLE)[:1]:
        remarks.append(f"The rule request does not apply: {request['reason']}.")
    if view.published:
        remarks.append(
            "Differences from the paper: it states neither its features nor its split, and Spark tries 32 bins per "
            "feature, whereas these splits are exact. Its tuned MAE is the minimum on its validation set, so it "
            "corresponds to the validation MAE here, and not to the test MAE."
        )
    return remarks


def build_views(run: StoredRun, study: StoredStudy) -> Iterator[DemandView]:
    for dataset, cells in group_finished_cells(run, study.name):
        yield DemandView(run, study, dataset, cells).align_repeats()


def build_sections(run: StoredRun, study: StoredStudy) -> Iterator[Section]:
    for view in run.get_views(study):
        models = build_models_table(view)
        items: list[Table | Figure] = [models, view.build_added_metrics_table(), _build_published_table(view)]
        items += [_plot_models(view), *_plot_grid(view), *_plot_predictions(view)]
        items += [build_advice_table(view), _build_unused_table(view), build_folds_table(view)]
        items += [build_selected_table(view), view.build_comparisons_table(), view.build_row_counts_table()]
        items.append(_build_grid_table(view))
        findings, summary = [*list_findings(view), *list_caveats(view)], [*_build_terminal_grid(view), models]
        dataset = view.summarise_dataset(view.spec.target)
        yield Section(view.dataset, view.name, findings, list_remarks(view), items, summary, dataset, terms=TERMS)


def build_models_table(view: DemandView) -> Table:
    names = ["mae", "selection_mae", "mre", "within_2x", "underestimated", "seconds", "shared_seconds"]
    means = view.primary_cells.groupby("model", sort=False)[names].mean()
    means = means.assign(mre=means["mre"] / 100, seconds=means["seconds"] + means["shared_seconds"])[names[:-1]]
    columns: Columns = [
        *("model", Column("test MAE"), Column("validation MAE"), Column.with_percent("MRE", 0)),
        *(Column.with_percent("within 2×"), Column.with_percent("too low"), Column.with_digits("seconds", 2)),
    ]
    caption = f"Means over {len(view.scores)} time-series folds." if len(view.scores) > 1 else "One time-series fold."
    if view.selection_counts:
        ((depth, gain), count), *others = view.selection_counts
        setting = f"depth {depth}, {view.gain_name} {gain:g}"
        if not others:
            caption += f" Selected{' in every fold' * (count > 1)}: {setting}."
        elif others[0][1] < count:
            caption += f" Selected most often, in {count} of {len(view.selected_cells)} folds: {setting}."
        else:
            caption += f" The folds selected {len(others) + 1} different cells."
    return Table("models", f"Error in {view.spec.target} ({view.target.unit})", columns, [*means.itertuples()], caption)


def build_selected_table(view: DemandView) -> Table:
    rows = view.selected_cells[["repeat", "max_depth", "gain", "selection_mae", "mae"]].itertuples(index=False)
    settings = [Column("depth", format_count), Column(view.gain_name, "{:g}".format)]
    columns: Columns = ["fold", *settings, Column("validation MAE"), Column("test MAE")]
    caption = "The cell with the lowest validation MAE is that fold's tuned tree. Fold 0 is the latest period."
    return Table("selected", "The selected cell in each fold", columns, [*rows], caption)


def build_folds_table(view: DemandView) -> Table:
    rows, shown = [], view.scores.head(_MAX_FOLD_COLUMNS)
    for model in view.scores.columns if len(view.scores) > 1 else ():
        score = view.estimate_score(view.scores[model])
        rows.append([model, score.mean, score.interval, *shown[model]])
    columns: Columns = ["model", *map(Column, ["mean", "95% interval", *(f"fold {repeat}" for repeat in shown.index)])]
    caption = "Fold 0 is the latest period."
    caption += f" The mean is over all {len(view.scores)} folds." * (len(view.scores) > len(shown))
    return Table("origins", "Test MAE in each fold", columns, rows, caption)


def _build_grid_table(view: DemandView, depths: Sequence[int] = (), gains: Sequence[float] = ()) -> Table:
    """Tabulate the validation MAE by depth and gain, all by default, as in Table 2 of Than and Thein."""
    errors = view.grid.groupby(["max_depth", "gain"])["selection_mae"]
    means, is_partial = errors.mean().to_dict(), (errors.count() < len(view.scores)).to_dict()
    published_rows = enumerate(view.published.get("grid", []))
    published = {(depth, index / 10): mae for depth, row in published_rows for index, mae in enumerate(row)}
    depths, gains = depths or sorted({depth for depth, _ in means}), gains or sorted({gain for _, gain in means})

    def get_value(cell: tuple[int, float]) -> AnnotatedValue:
        return AnnotatedValue(means.get(cell, nan), "*" * is_partial.get(cell, False), published.get(cell, nan))

    rows: list[list[TableValue]] = [[depth, *(get_value((depth, gain)) for gain in gains)] for depth in depths]
    caption = f"Columns are values of {view.spec.gain_axis}."
    caption += " The paper's results are in brackets." * bool(published)
    caption += f" Means over {len(view.scores)} folds, each of which selects its own cell." * (len(view.scores) > 1)
    caption += " * marks a mean of fewer folds." * any(is_partial.values())
    columns: Columns = ["depth", *(Column(f"{gain:g}") for gain in gains)]
    return Table("grid", "Validation MAE by depth and gain", columns, rows, caption, collapsed=True)


def _build_terminal_grid(view: DemandView) -> Iterator[Table]:
    """Yield as much of the grid as fits a terminal, including the most often selected cell."""
    if view.selection_counts:
        (depth, gain), depths = view.selection_counts[0][0], set(view.spec.max_depth)
        depths = depths & _TERMINAL_DEPTHS if len(depths) > len(_TERMINAL_DEPTHS) else depths
        gains = sorted(view.spec.gains)[:_MAX_TERMINAL_GAINS]
        yield _build_grid_table(view, sorted({*depths, depth}), sorted({*gains, gain}))


def _build_published_table(view: DemandView) -> Table:
    cells, published, shares, rows = view.primary_cells, view.published, view.spec.split[1:], []
    for name, key, tree_cells in (
        ("depth 0", "depth_0", view.grid[view.grid["max_depth"] == 0]),
        (DEFAULT, "default", cells[cells["model"] == DEFAULT]),
        (TUNED, "tuned", cells[cells["model"] == TUNED]),
    ):
        if published and len(tree_cells):
            validation, test = tree_cells[list(_SET_NAMES)].mean()
            pooled = (validation * shares[0] + test * shares[1]) / sum(shares)
            rows.append([name, published[key], validation, test, pooled])
    columns = [Column.with_digits(title, 4) for title in ("validation set", "test set", "both sets")]
    caption = "The paper selected depth {}, gain {:g}.".format(*published["setting"]) if published else ""
    return Table("published", "Comparison with the paper", ["tree", Column("paper", str), *columns], rows, caption)


def build_advice_table(view: DemandView) -> Table:
    """Tabulate the replay of each source of requests, as means over the same folds."""
    folds = [cell["advice"] for cell in view.get_aligned_details("history") if "advice" in cell]
    # A fold whose test jobs have no request lacks that row, and the rows must be comparable.
    complete_folds = [records for records in folds if len(records) == max(map(len, folds))]
    replays = [record for records in complete_folds for record in records]
    names = ["source", "covered", "overruns", "killed", "killed_given_more", "reserved", "pinball"]
    means = pd.DataFrame(replays, columns=names).set_index("source").astype(float).groupby("source", sort=False).mean()
    means["saved"] = 1 - means["reserved"] / (means["reserved"].get("the user's request") or nan)
    # Runs of format 1 neither counted killed jobs separately nor weighted jobs by size.
    is_weighted = all("killed" in replay for replay in replays)
    columns = {"covered": Column.with_percent("jobs covered"), "overruns": Column.with_digits("jobs that overrun", 1)}
    caption = "Replayed on the test set. A job overruns if it needs more than was reserved. "
    if len(complete_folds) < len(folds):
        caption += f"Means over the {len(complete_folds)} of {len(folds)} folds that record requests. "
    elif len(folds) > 1:
        caption += f"Means over {len(folds)} folds. "
    if is_weighted and means["killed"].any():
        columns["killed"] = Column.with_digits("of them, killed at their limit", 1)
        columns["killed_given_more"] = Column.with_digits("of those, given clearly more", 1)
        caption += (
            "The need of a job that was killed at its limit is unknown, so it overruns every request, even one that is "
            "clearly more (by a quarter), and the pinball loss excludes it. "
        )
    if is_weighted:
        amount, weight = view.reserved_unit, f"{view.processor}s" if view.target.is_time else "run time"
        caption += f"Savings are relative to the user's request, and weight each job by its {weight}."
    else:
        amount = "time" if view.target.is_time else "amount"
        caption += (
            "Savings are relative to the user's request, and are not weighted by job size. This run is from an earlier "
            "version, which assumed that a job killed at its limit needed only that limit, so it may overstate the "
            "jobs covered. Run it again to correct that."
        )
    columns |= {"saved": Column.with_percent(f"reserved {amount} saved"), "pinball": Column("pinball loss")}
    title = f"Advice at the {100 * view.spec.quantile:g}% quantile"
    return Table("advice", title, ["request", *columns.values()], [*means[list(columns)].itertuples()], caption)


def _build_unused_table(view: DemandView) -> Table:
    """Tabulate what was requested and not used, by all jobs and by the users with the largest unused amounts."""
    users, rows = view.get_data_detail().get("unused", []), []
    for user in users:
        label = "all jobs" if user["user"] is None else f"user {user['user']}"
        shares = [user["unused"] / total if total else None for total in (user["requested"], users[0]["unused"])]
        rows.append([label, user["jobs"], user["requested"], user["unused"], *shares])
    columns = [Column.with_digits(title, 1) for title in ("jobs", "requested", "not used")]
    columns += map(Column.with_percent, ("share of their request", "share of all not used"))
    caption = f"In {view.reserved_unit}, over all jobs of the trace that record both a request and a usage."
    return Table("unused", "Requested and not used", ["owner", *columns], rows, caption, reveals_rows=True)


def _melt_errors(errors: pd.DataFrame, key: str) -> pd.DataFrame:
    return errors.rename(columns=_SET_NAMES).melt(key, list(_SET_NAMES.values()), var_name="set", value_name="MAE")


def _plot_models(view: DemandView) -> Figure:
    means = view.primary_cells.groupby("model", sort=False, as_index=False)[list(_SET_NAMES)].mean()
    rows = _melt_errors(means, "model")
    for model, key in ((TUNED, "tuned"), (DEFAULT, "default")) if view.published else ():
        rows.loc[len(rows)] = [model, "the paper", view.published[key]]
    spec = charts.plot_bars(rows, "MAE", f"MAE ({view.target.unit})", "set", side_by_side=True)
    return Figure("models", "MAE of the default tree, the tuned tree and the other models", spec)


def _plot_grid(view: DemandView) -> Iterator[Figure]:
    if not view.selection_counts:
        return
    means = view.grid.groupby(["max_depth", "gain"], as_index=False)[list(_SET_NAMES)].mean()
    (_, gain), _ = view.selection_counts[0]
    rows = _melt_errors(means[means["gain"] == gain], "max_depth")
    y = encode_quantity("MAE", f"MAE ({view.target.unit})", type=choose_scale(rows["MAE"]), nice=False)
    spec = charts.plot_lines(rows, encode_quantity("max_depth", "max_depth"), y, encode_series(rows, "set"), width=340)
    yield Figure("depth", "MAE against depth", spec, f"At the selected {view.spec.gain_axis}, {gain:g}.")
    yield _plot_heat_map(view, means)


def _plot_heat_map(view: DemandView, means: pd.DataFrame) -> Figure:
    repeats = view.selected_cells.groupby(["max_depth", "gain"])["repeat"]
    folds = repeats.agg(lambda values: ", ".join(str(int(value)) for value in values)).rename("selected in fold")
    means = means.join(folds, on=["max_depth", "gain"]).fillna({folds.name: ""})
    rows = means.assign(mark=means[folds.name].str.replace(r",.*", "+", regex=True))  # A cell fits one number.
    scale = {"type": choose_scale(rows["selection_mae"]), "scheme": "viridis", "reverse": True}
    fill = encode_quantity("selection_mae", f"MAE ({view.target.unit})", **scale) | {"legend": {"format": ",.3~r"}}
    circle = {"type": "point", "shape": "circle", "size": 330, "fill": "white", "stroke": "black", "opacity": 1}
    encoding = {
        "x": {"field": "max_depth", "type": "ordinal", "axis": {"labelAngle": 0, "labelOverlap": True}},
        "y": {"field": "gain", "type": "ordinal", "title": view.spec.gain_axis},
        "tooltip": charts.encode_tooltip(means),
    }
    layers = [
        build_layer("rect", color=fill),
        build_layer(circle | {"strokeWidth": 1.2}, where="datum.mark != ''"),
        build_layer({"type": "text", "fontSize": 11}, where="datum.mark != ''", text={"field": "mark"}),
    ]
    width = min(26 * rows["max_depth"].nunique(), 540)
    spec = charts.build_chart(rows, encoding=encoding, layer=layers, width=width, height={"step": 21})
    legend = "".join(f"; {text.split(',')[0]}+ is folds {text}" for text in folds if "," in text)
    caption = f"Means over the folds. A circle marks the cell that each fold selected, with that fold's number{legend}."
    return Figure("heat-map", "Validation MAE over the grid", spec, caption)


def _plot_predictions(view: DemandView) -> Iterator[Figure]:
    """Draw the actual and predicted demand over the latest test set."""
    for detail in view.get_details(DATA_CELL, repeat=0):
        [test_jobs] = (note["rows"] for note in detail["notes"] if note["reason"] in _TEST_SET_NOTES)
        series, jobs_per_point = {"actual": detail["series"]}, test_jobs // len(detail["series"])
        for model in (model for model in view.models if model != "median"):
            cells = view.get_details(model, repeat=0)
            series |= {get_ranked_name(model): cell["series"] for cell in cells if "series" in cell}
        records = [
            (name, 100 * (index + 0.5) / len(values), value)
            for name, values in series.items()
            for index, value in enumerate(values)
        ]
        rows = pd.DataFrame(records, columns=["series", "position", "mean"])
        x = encode_quantity("position", "% of the test set, in time order")
        title = f"{view.spec.target} ({view.target.unit})"
        y = encode_quantity("mean", title, type=choose_scale(rows["mean"]), nice=False)
        line_width = {"condition": {"test": "datum.series == 'actual'", "value": 3.5}, "value": 1.2}
        spec = charts.plot_lines(rows, x, y, encode_series(rows, "series"), width=520, strokeWidth=line_width)
        caption = (
            f"The latest fold. Each point is the mean of about {jobs_per_point:,} consecutive jobs, whose errors "
            "partly cancel."
        )
        yield Figure("actual-predicted", "Actual and predicted demand", spec, caption, reveals_rows=jobs_per_point < 10)
