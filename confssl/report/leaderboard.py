"""The leaderboard section: its tables, its figures, and the verdict that states them in sentences."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from math import ceil, isfinite, isnan
from operator import attrgetter

import pandas as pd

from confssl.core.metrics import Metric
from confssl.report import charts
from confssl.report.charts import COLOURS, Spec, build_chart, build_layer, encode_category, encode_tooltip
from confssl.report.elements import AnnotatedValue, Column, Columns, Figure, Interval, Section, Table, TableValue
from confssl.report.formatting import SIGNIFICANCE_LEVEL, format_count, format_p_statement, format_quantity, join_names
from confssl.report.ranking import BOOTSTRAP_RESAMPLES, Experiment, Ranking
from confssl.report.statistics import FAILED, MIN_DATASETS, PairTest
from confssl.report.view import P_COLUMNS, format_simulated_suffix

TERMS = {
    "mean rank": "A model's rank by error, averaged over the data sets. 1 is best, and ties share their mean rank.",
    "error ratio": "The geometric mean of a model's error divided by the lowest error on each data set. 1 is best.",
    "evaluation data set": "A data set on which no hyperparameter was chosen. The verdict is based on these.",
    "critical difference": "The smallest difference in mean rank that is significant by Nemenyi's test.",
}
_MAX_NAMED_DATASETS = 5
_format_decimal = "{:,.2f}".format
_RANKING_COLUMNS = (
    *(Column(title, _format_decimal) for title in ("mean rank", "error ratio", "95% interval")),
    Column("wins", format_count),
)
_TEXT_COLOUR = "#222222"


def build_leaderboard_section(experiment: Experiment) -> Section:
    """Rank and test the models. If only some data sets are for evaluation, the verdict is based on those."""
    overall = Ranking(experiment.results)
    name = "-".join(["leaderboard", experiment.study.name, *_format_axis_values(experiment).values()])
    title = _format_title(experiment) + format_simulated_suffix(experiment.views)
    exclusions = list(_describe_exclusions(experiment, overall))
    if not (experiment.results and overall.models):
        return Section(name, title, exclusions)
    rankings, leader_text = [overall], f"On {_describe_leader(overall)}"
    evaluation = [result for result in overall.ranked_results if result.view.dataset_config.role == "evaluation"]
    if 0 < len(evaluation) < len(overall.ranked_results):
        rankings.insert(0, Ranking(evaluation, "evaluation", list(overall.errors)))
        leader_text = f"On {_describe_leader(rankings[0])} On all {_describe_leader(overall)}"
    items: list[Table | Figure] = [*map(_build_ranking_table, rankings)]
    if len(overall.models) > 1:
        tested = [ranking for ranking in rankings if ranking.pair_tests]
        items += map(_plot_mean_ranks, tested)
        items += filter(None, map(_plot_error_ratios, tested))
        items += filter(None, [*map(_plot_pairwise_wins, tested), _plot_time(overall)])
    for ranking in rankings:
        items.append(_build_tests_table("rivals", "Each model against its own rivals", ranking, ranking.rival_tests))
    items.append(_build_errors_table(overall))
    items += [_build_tests_table("pairs", "Every pair", ranking, ranking.pair_tests) for ranking in rankings]
    findings = [leader_text, _describe_significance(rankings[0]), *_describe_rivals(rankings[0]), *exclusions]
    summary = [_build_terminal_table(rankings[0], overall)]
    return Section(name, title, [*filter(None, findings)], items=items, summary=summary, terms=TERMS)


def build_requested_tests_section(experiment: Experiment) -> Section:
    """List each data set's paired tests against the rivals in the matrix's `against`."""
    findings, sources = [], experiment.source_models
    for view in experiment.views:
        for test in view.comparisons:
            rival_models = sources.get(test.rival, [])
            if set(rival_models) & set(view.spec.against) and rival_models != sources.get(test.model):
                gain = f"{view.gain_column.title} {view.format_gain(test.gain.mean)} {view.describe_test(test)}"
                findings.append(f"{view.name}: {test.model} over {test.rival}, {gain}.")
    return Section("requested-tests", f"{_format_title(experiment)}: paired tests", findings)


def _format_axis_values(experiment: Experiment) -> dict[str, str]:
    values = experiment.axis_values.items()
    return {axis: f"{value:g}" if isinstance(value, float) else str(value) for axis, value in values}


def _format_title(experiment: Experiment) -> str:
    values = (f"{axis} = {value}" for axis, value in _format_axis_values(experiment).items())
    return experiment.views[0].leaderboard_title or ", ".join([f"Leaderboard of {experiment.study.name}", *values])


def _get_ranking_values(ranking: Ranking, model: str) -> list[TableValue]:
    row = ranking.table.loc[model]
    return [row["mean_rank"], row["error_ratio"], Interval(*ranking.intervals.loc[model]), row["wins"]]


def _build_ranking_table(ranking: Ranking) -> Table:
    rows = [[model, *_get_ranking_values(ranking, model), ranking.seconds[model]] for model in ranking.models]
    caption = (
        "The error ratio is the geometric mean of a model's error divided by the lowest on each data set. Its interval "
        f"is from {BOOTSTRAP_RESAMPLES:,} seeded bootstrap resamples of the data sets. A win is a data set on which no "
        "model has lower error. Seconds are per repeat on the median data set, including the shared work."
    )
    columns: Columns = ["model", *_RANKING_COLUMNS, Column.with_digits("seconds", 2)]
    return Table(f"ranking{ranking.suffix}", f"Ranking on {ranking.scope}", columns, rows, caption)


def _build_terminal_table(primary: Ranking, overall: Ranking) -> Table:
    """Tabulate the ranking on which the verdict is based, next to the ranking on all data sets."""
    table = replace(_build_ranking_table(primary), caption="")
    if primary is overall:
        return table
    rank, ratio, interval, wins = _RANKING_COLUMNS
    overall_columns = [replace(rank, title="all: rank"), replace(ratio, title="ratio"), wins]
    columns: Columns = ["model", replace(rank, title="rank"), ratio, interval, wins, *overall_columns]
    rows = [
        [model, *_get_ranking_values(primary, model), *overall.table.loc[model][["mean_rank", "error_ratio", "wins"]]]
        for model in primary.models
    ]
    return Table(table.name, f"{primary.scope}, and all {len(overall.errors)}", columns, rows)


def _build_errors_table(ranking: Ranking) -> Table:
    models = list(dict.fromkeys([*ranking.models, *ranking.all_errors]))
    has_roles = any(result.view.dataset_config.role for result in ranking.results)
    rows: list[list[TableValue]] = []
    for result in ranking.results:
        view, errors = result.view, result.errors[models]
        labels = [view.name, *[view.dataset_config.role or ""] * has_roles, _format_error_name(view.metric)]
        notes = ["failed" if error == FAILED else "n/a" if isnan(error) else "" for error in errors]
        rows.append([*labels, result.repeats, *map(AnnotatedValue, errors, notes, strict=True)])
    titles = ["data set", "role", "error"] if has_roles else ["data set", "error"]
    columns: Columns = [*titles, Column("repeats", format_count), *map(Column, models)]
    caption = "Means over the same repeats for every model of a data set. Lower is better."
    return Table("errors", "Errors by data set and model", columns, rows, caption)


def _format_error_name(metric: Metric) -> str:
    if not metric.higher_is_better:
        return metric.name
    return f"{metric.bounds[1]:g} - {metric.name}" if isfinite(metric.bounds[1]) else f"minus {metric.name}"


def _build_tests_table(name: str, title: str, ranking: Ranking, tests: list[PairTest]) -> Table:
    counts = [Column(outcome, format_count) for outcome in ("wins", "ties", "losses")]
    numbers = [*counts, Column("ratio", _format_decimal), *P_COLUMNS]
    columns: Columns = ["model", "against", "significantly better", *numbers]
    get_numbers = attrgetter("wins", "ties", "losses", "ratio", "p", "adjusted_p")
    rows = [[test.model, test.rival, test.winner or "", *get_numbers(test)] for test in tests]
    caption = (
        "Wins, ties and losses count data sets, and a failure is a loss. The ratio is the geometric mean of the "
        "model's error divided by the rival's. p is from Wilcoxon's signed-rank test on the log ratios, excluding "
        "ties, and is adjusted over this table by Holm's method."
    )
    title = f"{title} on {ranking.scope}"
    return Table(name + ranking.suffix, title, columns, rows, caption, collapsed=name == "pairs")


def _describe_leader(ranking: Ranking) -> str:
    """Return a sentence about the best mean rank, without its opening "On"."""
    ranks, ratios = ranking.table["mean_rank"], ranking.table["error_ratio"]
    leaders, rank = list(ranks.index[ranks == ranks.min()]), _format_decimal(ranks.min())
    if len(ranking.models) == 1:
        return f"{ranking.scope}, {leaders[0]} is the only model ranked."
    if len(leaders) > 1:
        return f"{ranking.scope}, {join_names(leaders)} share the best mean rank, {rank}."
    ratio = _format_decimal(ratios.iloc[0]) if isfinite(ratios.iloc[0]) else ""
    wins = format_quantity(int(ranking.table["wins"].iloc[0]), "win")
    results = join_names([f"mean rank {rank}", *[f"error ratio {ratio}"] * bool(ratio), wins])
    text = f"{ranking.scope}, {leaders[0]} ranks first, with {results}."
    if ratio and (lowest := _format_decimal(ratios.min())) != ratio:
        text += f" But {ratios.idxmin()} has the lowest error ratio, {lowest}."
    return text


def _describe_significance(ranking: Ranking) -> str:
    if len(ranking.models) < 2:
        return ""
    test, pairs, leader = ranking.rank_test, ranking.pair_tests, ranking.models[0]
    if isnan(test.p):
        return f"No difference across data sets is claimed: a test needs {MIN_DATASETS} of them."

    def join_models(models: list[str]) -> str:
        return "every other model" if len(models) == len(ranking.models) - 1 > 1 else join_names(models)

    text = f"On {ranking.scope}, the ranks differ by {test.name} ({format_p_statement(test.p)}), "
    if test.p >= SIGNIFICANCE_LEVEL:
        text = f"On {ranking.scope}, {test.name} shows no difference in rank ({format_p_statement(test.p)})."
    elif worse := join_models(test.list_worse_models(leader)):
        text += f"and Nemenyi's test puts {leader} ahead of {worse}."
    else:
        text += f"but Nemenyi's test shows no lead for {leader}."
    smallest_possible_p = len(pairs) * 2.0 ** (1 - len(ranking.errors))
    if smallest_possible_p >= SIGNIFICANCE_LEVEL and not any(pair.winner for pair in pairs):
        return f"{text} Wilcoxon's test, adjusted over {format_quantity(len(pairs), 'pair')}, needs more data sets."
    leader_pairs = [pair for pair in pairs if pair.model == leader]
    beaten = join_models([pair.rival for pair in leader_pairs if pair.winner == leader])
    outcome = f"beats {beaten}" if beaten else "is not shown to beat any model"
    text += f" By Wilcoxon's adjusted test, {leader} {outcome}"
    winners = [pair.rival for pair in leader_pairs if pair.winner == pair.rival]
    return f"{text}, and loses to {join_names(winners)}." if winners else f"{text}."


def _describe_rivals(ranking: Ranking) -> Iterator[str]:
    for rival, group in groupby(ranking.rival_tests, lambda test: test.rival):
        tests, records = list(group), []
        for test in tests:
            ratio = "" if isnan(test.ratio) else f"{_format_decimal(test.ratio)}× "
            records.append(f"{test.model} {ratio}({test.wins}-{test.ties}-{test.losses})")
        text = f"Error relative to {rival} (wins-ties-losses): {join_names(records)}."
        if better := [test.model for test in tests if test.winner == test.model]:
            text += f" Significantly better: {join_names(better)}."
        if worse := [test.model for test in tests if test.winner == rival]:
            text += f" Significantly worse: {join_names(worse)}."
        yield text if better or worse else f"{text} No difference is significant."


def _describe_exclusions(experiment: Experiment, ranking: Ranking) -> Iterator[str]:
    """Yield a sentence for each kind of result that was excluded or substituted."""
    if experiment.missing_datasets:
        yield f"Excluded, with no repeat on which to compare the models: {_join_datasets(experiment.missing_datasets)}."
    if not ranking.results:
        return
    names = {result.view.dataset: result.view.name for result in ranking.results}
    all_errors, errors = ranking.all_errors.rename(index=names), ranking.errors.rename(index=names)
    if unranked := [str(model) for model in all_errors if model not in errors]:
        yield f"Not ranked, because scores are missing on too many data sets: {join_names(unranked)}."
    if dropped := [name for name in all_errors.index if name not in errors.index]:
        unscored = [str(model) for model in errors if all_errors.loc[dropped, model].isna().any()]
        reason = f"{join_names(unscored)} gave no score there" if unscored else "every ranked model failed there"
        yield f"Excluded for all models, because {reason}: {_join_datasets(dropped)}."
    models_by_failures = defaultdict(list)
    for model in ranking.models:
        if datasets := tuple(errors.index[errors[model] == FAILED]):
            models_by_failures[datasets].append(model)
    for datasets, models in models_by_failures.items():
        yield f"{join_names(models)} failed on {_join_datasets(datasets)}: ranked last there, and given no error ratio."
    if zero := [names[name] for name in ranking.errors.index if name not in ranking.log_ratios.index]:
        yield f"Excluded from the error ratios, because the lowest error is not positive: {_join_datasets(zero)}."
    if ranking.floor and (below_floor := list(errors.index[errors.min(axis=1) < ranking.floor])):
        yield (
            f"In ratios, an error below {ranking.floor:g} is raised to that value. This applies to "
            f"{_join_datasets(below_floor)}, so the ratios depend on this floor. The ranks do not."
        )
    if simulated := [result.view.dataset for result in ranking.ranked_results if result.view.dataset_config.simulated]:
        yield f"Simulated, and therefore not evidence about any real system: {_join_datasets(simulated)}."


def _join_datasets(names: Sequence[str]) -> str:
    if len(names) <= _MAX_NAMED_DATASETS:
        return join_names(names)
    return join_names([*names[: _MAX_NAMED_DATASETS - 1], f"{len(names) - _MAX_NAMED_DATASETS + 1} more data sets"])


def _plot_mean_ranks(ranking: Ranking) -> Figure:
    """Draw Demšar's critical-difference diagram."""
    test, ranks = ranking.rank_test, ranking.rank_test.mean_ranks
    count, cliques = len(ranks), [] if isnan(test.p) else test.find_cliques()
    ticks = {"orient": "top", "values": list(range(1, count + 1, ceil(count / 15))), "format": "d", "grid": False}
    x: Spec = {"field": "rank", "type": "quantitative", "scale": {"domain": [1, count], "nice": False, "zero": False}}
    x["axis"] = ticks | {"title": "mean rank (1 is best)", "domainColor": _TEXT_COLOUR, "tickColor": _TEXT_COLOUR}
    y = {"field": "y", "type": "quantitative", "scale": None, "axis": None}
    end, label = {"field": "end"}, {"field": "label"}
    top, left_count = 22 + 8 * len(cliques), ceil(count / 2)
    rows = pd.DataFrame({"model": ranks.index, "rank": ranks.to_numpy()})
    is_left = rows.index < left_count
    rows["end"] = [1 if left else count for left in is_left]
    rows["y"] = [top + 20 * (index if index < left_count else count - 1 - index) for index in rows.index]
    rows["label"] = [f"{model} ({rank:.2f})" for model, rank in ranks.items()]
    rule: Spec = {"type": "rule", "color": _TEXT_COLOUR}
    text = {"type": "text", "color": _TEXT_COLOUR, "fontSize": 12}
    layers = [
        build_layer(rule, rows, x=x, y=y, y2={"value": 0}),
        build_layer(rule, rows, x=x, x2=end, y=y),
        build_layer(text | {"align": "right", "dx": -6}, rows[is_left], x=x | end, y=y, text=label),
        build_layer(text | {"align": "left", "dx": 6}, rows[~is_left], x=x | end, y=y, text=label),
    ]
    if cliques:
        bars = [(ranks.iloc[first], ranks.iloc[last], 12 + 8 * index) for index, (first, last) in enumerate(cliques)]
        bar = rule | {"strokeWidth": 4, "strokeCap": "round", "color": COLOURS[0]}
        layers.append(build_layer(bar, pd.DataFrame(bars, columns=["rank", "end", "y"]), x=x, x2=end, y=y))
    height, caption = top + 20 * (left_count - 1), f"With fewer than {MIN_DATASETS} data sets, no difference is tested."
    if not isnan(test.p):
        height, difference = height + 40, test.critical_difference
        span = pd.DataFrame([{"rank": 1, "end": 1 + difference, "y": height}])
        span["label"] = f"critical difference {difference:.2f}"
        tick = {"type": "tick", "color": _TEXT_COLOUR, "size": 8, "orient": "vertical", "opacity": 1}
        layers += [
            build_layer(rule | {"strokeWidth": 1.5}, span, x=x, x2=end, y=y),
            *(build_layer(tick, span, x=position, y=y) for position in (x, x | end)),
            build_layer(text | {"align": "left", "dy": -12, "fontSize": 11}, span, x=x, y=y, text=label),
        ]
        caption = (
            f"By {test.name}, {format_p_statement(test.p)}. A bar joins models that do not differ at the 5% level, by "
            f"that test followed by Nemenyi's, whose critical difference is {difference:.2f}."
        )
    spec = build_chart(layer=layers, width=300, height=height + 6)
    return Figure(f"ranks{ranking.suffix}", f"Mean ranks on {ranking.scope}", spec, caption)


def _encode_ratio(maximum: float, title: str) -> Spec:
    """Encode the error ratio from 1, with ticks that suit both small and large ratios."""
    scale = {"type": "log" if maximum > 3 else "linear", "domainMin": 1, "domainMax": max(maximum**1.06, 1.01)}
    axis = {"values": [1, 1.5, 2, 3, 5, 10, 20, 50, 100], "format": "~g"} if 3 < maximum < 100 else {"tickCount": 5}
    return charts.encode_quantity("ratio", title, nice=False, padding=0, **scale) | {"axis": axis}


def _plot_error_ratios(ranking: Ranking) -> Figure | None:
    rows = ranking.intervals.assign(ratio=ranking.table["error_ratio"]).dropna(subset="ratio").reset_index()
    if rows.empty:
        return None
    x = _encode_ratio(rows[["ratio", "high"]].max().max(), "error over the lowest on each data set (geometric mean)")
    y = encode_category("model", list(rows["model"])) | {"axis": {"labelLimit": 320, "grid": True}}
    point = {"type": "circle", "size": 60, "opacity": 1, "color": COLOURS[0]}
    layers = [build_layer(point, rows, x=x, y=y, tooltip=encode_tooltip(rows))]
    caption = "A model with a ratio of 1 has the lowest error on every data set."
    if rows["low"].notna().any():
        line = {"type": "rule", "strokeWidth": 2, "color": COLOURS[0]}
        layers.append(build_layer(line, rows, x=x | {"field": "low"}, x2={"field": "high"}, y=y))
        caption += " Lines are 95% bootstrap intervals over the data sets."
    spec = build_chart(layer=layers, width=340, height={"step": 22})
    return Figure(f"ratios{ranking.suffix}", f"Error ratios on {ranking.scope}", spec, caption)


def _plot_pairwise_wins(ranking: Ranking) -> Figure:
    records = [
        (model, rival, (wins + test.ties / 2) / len(ranking.errors), f"{wins}{'*' * (test.winner == model)}")
        for test in ranking.pair_tests
        for model, rival, wins in ((test.model, test.rival, test.wins), (test.rival, test.model, test.losses))
    ]
    rows = pd.DataFrame(records, columns=["model", "against", "share", "wins"])
    axis = {"labelLimit": 320, "ticks": False, "domain": False, "labelPadding": 4}
    x = encode_category("against", ranking.models) | {"axis": axis | {"labelAngle": -40}}
    y = encode_category("model", ranking.models) | {"axis": axis}
    scale = {"domain": [0, 0.5, 1], "range": ["#e69f00", "#f7f7f7", "#56b4e9"], "interpolate": "rgb"}
    colour = {"field": "share", "type": "quantitative", "scale": scale, "legend": None}
    layers = [
        build_layer({"type": "rect", "stroke": "white"}, x=x, y=y, color=colour, tooltip=encode_tooltip(rows)),
        build_layer({"type": "text", "color": _TEXT_COLOUR}, x=x, y=y, text={"field": "wins"}),
    ]
    spec = build_chart(rows, layer=layers, width={"step": 36}, height={"step": 24})
    caption = (
        "The number of data sets on which the row's model has lower error than the column's. An asterisk marks a model "
        "that is better by Wilcoxon's signed-rank test, adjusted over all pairs by Holm's method."
    )
    return Figure(f"wins{ranking.suffix}", f"Pairwise wins on {ranking.scope}", spec, caption)


def _plot_time(ranking: Ranking) -> Figure | None:
    rows = pd.DataFrame({"ratio": ranking.table["error_ratio"], "seconds": ranking.seconds}).loc[ranking.models]
    rows = rows[rows["seconds"] > 0].dropna().rename_axis("model").reset_index()
    if rows.empty:
        return None
    by_time = rows.sort_values(["seconds", "ratio"])
    pareto_front = by_time[by_time["ratio"] == by_time["ratio"].cummin()]
    x = charts.encode_quantity("seconds", "seconds per repeat (median data set)", type="log")
    x["axis"] = {"format": "~g", "tickCount": 4, "grid": False}
    y, models = _encode_ratio(rows["ratio"].max(), "error ratio"), charts.encode_series(rows, "model")
    line = {"type": "line", "interpolate": "step-after", "color": "#8c8c8c", "strokeDash": [4, 3], "strokeWidth": 1}
    point = {"type": "point", "size": 90, "strokeWidth": 2, "opacity": 1}
    layers = [
        build_layer(line, pareto_front, x=x, y=y),
        build_layer(point, rows, x=x, y=y, color=models, shape=models, tooltip=encode_tooltip(rows)),
    ]
    caption = (
        "A model's time includes all the shared work that it needs, as if it ran alone. The dashed line is the Pareto "
        "front: the lowest error ratio within each time."
    )
    spec = build_chart(layer=layers, width=340, height=230)
    return Figure(f"time{ranking.suffix}", f"Error against time on {ranking.scope}", spec, caption)
