"""The tables, figures and findings of a model's explanation."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import pandas as pd

from confssl.core.explanation import Explanation
from confssl.report import charts
from confssl.report.charts import COLOURS, Spec, build_chart, build_layer, encode_category, encode_quantity
from confssl.report.elements import Column, Columns, Document, Figure, Interval, Section, Table

TERMS = {
    "total effect": "The fraction of the target's variance that remains when every other option is fixed.",
    "interaction": "A dependence of one option's effect on the value of another option.",
}
_MAX_OPTIONS, _MAX_PAIRS, _MAX_CURVES, _MAX_CATEGORIES, _MAX_TICKS, _MAX_NAMED_SWITCHES = 24, 5, 12, 24, 8, 3
_NEGLIGIBLE_SHARE = 0.01
_SHARE_COLUMNS = (Column.with_percent("share"), Column.with_percent("90% interval"))


def build_explanation_document(explanation: Explanation, target: str, summary: str) -> Document:
    """Return a standalone page. `summary` describes the model's training data."""
    tables = [table for table in build_explanation_tables(explanation, target) if table.values]
    curve_rows = [
        [row["option"], _format_level(row["level"]), row["predicted"], Interval(row["low"], row["high"])]
        for row in explanation.curves.to_dict("records")
    ]
    columns: Columns = ["option", "level", Column("typical"), Column("90% interval")]
    curves = [Table("curves", "Values of the curves", columns, curve_rows, collapsed=True)] if curve_rows else []
    section = Section(
        "explanation",
        f"The options of {target}",
        findings=_list_findings(explanation, target),
        remarks=[f"A model of {summary}"],
        items=[*plot_explanation(explanation, target), *tables, *curves],
        summary=tables,
        terms=TERMS,
    )
    return Document(f"effects of the options on {target}", [], [section], "")


def build_explanation_tables(explanation: Explanation, target: str, caption_prefix: str = "") -> list[Table]:
    """Tabulate each option's share of the variance, and the strongest interactions."""
    labels = ["option", "note"] if any(explanation.shares["note"]) else ["option"]
    shares = [
        [*(row[label] for label in labels), row["share"], Interval(row["low"], row["high"])]
        for row in explanation.shares.to_dict("records")
    ]
    pairs = [
        [_abbreviate(row["option"]), _abbreviate(row["other"]), row["share"], Interval(row["low"], row["high"])]
        for row in explanation.pairs.head(_MAX_PAIRS).to_dict("records")
    ]
    caption, is_long = caption_prefix + _describe_shares(explanation, target), len(shares) > _MAX_OPTIONS
    pairs_caption = (
        f"{caption_prefix}The share of the variance due to the interaction. Each option's share includes it."
    )
    return [
        Table("shares", "Share of each option", [*labels, *_SHARE_COLUMNS], shares, caption, collapsed=is_long),
        Table("pairs", "Strongest pairs", ["option", "with", *_SHARE_COLUMNS], pairs, pairs_caption),
    ]


def plot_explanation(explanation: Explanation, target: str, caption_prefix: str = "") -> list[Figure]:
    """Draw each option's share of the variance, and its effect curve."""
    shares = explanation.shares.dropna(subset="share").head(_MAX_OPTIONS)
    if shares.empty:
        return []
    panels = [
        _plot_curve(explanation.curves, option, target) | {"title": f"share: {share:.1%}"}
        for option, share in shares[["option", "share"]].head(_MAX_CURVES).itertuples(index=False)
    ]
    shares_caption = f"{caption_prefix}{_describe_shares(explanation, target)} Lines are 90% intervals."
    caption = (
        f"{caption_prefix}The typical {target} at each level, over all values of the other options. The 90% intervals "
        "are for comparing an option's levels. An option with a flat curve and a large share acts through interactions."
    )
    return [
        Figure("shares", "Share of each option", _plot_shares(shares), shares_caption),
        Figure("curves", "Curve of each option", build_chart(concat=panels, columns=3), caption, reveals_rows=True),
    ]


def _describe_shares(explanation: Explanation, target: str) -> str:
    return (
        f"Each option's total effect, as a share of the variance of {'the logarithm of ' * explanation.log}{target} "
        "over the legal configurations. An interaction counts for each of its options, so shares may add up to more "
        "than 100%."
    )


def _list_findings(explanation: Explanation, target: str) -> list[str]:
    shares, findings = explanation.shares.dropna(subset="share"), []
    for row in shares.head(1).to_dict("records"):
        option = _abbreviate(row["option"])
        findings.append(f"{option} has the largest share of the variance of {target}: {_format_share(row)}.")
    for row in explanation.pairs.head(1).to_dict("records"):
        if row["share"] >= _NEGLIGIBLE_SHARE:
            names = f"{_abbreviate(row['option'])} with {_abbreviate(row['other'])}"
            findings.append(f"The strongest interaction is of {names}: {_format_share(row)}.")
    if count := int(((shares["low"] < _NEGLIGIBLE_SHARE) & (shares["high"] > 10 * _NEGLIGIBLE_SHARE)).sum()):
        findings.append(
            f"The data does not determine the share of {count} of the {len(shares)} options: one under "
            f"{_NEGLIGIBLE_SHARE:.0%} and one over {10 * _NEGLIGIBLE_SHARE:.0%} are both plausible."
        )
    return findings or ["No option can be changed alone, so none has a share."]


def _format_share(row: Mapping[Any, Any]) -> str:
    return f"{row['share']:.1%} ({row['low']:.1%} to {row['high']:.1%})"


def _format_level(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _abbreviate(option: str) -> str:
    """Shorten a long one-hot group to its first switches. The table of shares lists all of them."""
    names = option.split(" | ")
    return option if len(names) <= _MAX_NAMED_SWITCHES else " | ".join([*names[:2], "..."])


def _choose_scale(minimum: float, maximum: float) -> str:
    return "log" if 0 < 16 * minimum <= maximum else "linear"


def _plot_shares(shares: pd.DataFrame) -> Spec:
    rows = shares[["option", "share", "low", "high"]]
    x = encode_quantity("share", "share of the variance", zero=True) | {"axis": {"format": ".0%", "tickCount": 5}}
    layers = [
        build_layer({"type": "bar", "color": COLOURS[4]}, x=x),
        build_layer({"type": "rule", "strokeWidth": 1.5}, x=x | {"field": "low"}, x2={"field": "high"}),
    ]
    encoding = {"y": encode_category("option"), "tooltip": charts.encode_tooltip(rows)}
    return build_chart(rows, encoding=encoding, layer=layers, width=340, height={"step": 24})


def _plot_curve(curves: pd.DataFrame, option: str, target: str) -> Spec:
    # All panels have the same y domain, so that a small effect looks small.
    domain = [float(curves["low"].min()), float(curves["high"].max())]
    y = encode_quantity("predicted", target, type=_choose_scale(*domain), domain=domain, nice=False, padding=5)
    y["axis"] = {"tickCount": 4, "grid": False, "labelOverlap": True}
    low, high = y | {"field": "low"}, {"field": "high"}
    rows = curves[curves["option"] == option].drop(columns="option")
    if len(rows) > 2 and all(isinstance(level, Real) for level in rows["level"]):
        rows = rows.astype({"level": float})
        scale = _choose_scale(rows["level"].min(), rows["level"].max())
        x = encode_quantity("level", option, type=scale, nice=False, padding=6)
        labels = "format(datum.value, abs(datum.value) < 1 ? '.3~g' : '.3~s')"
        ticks = {"values": rows["level"].tolist()} if len(rows) <= _MAX_TICKS else {"tickCount": 4}
        x["axis"] = {"labelOverlap": "greedy", "labelSeparation": 4, "grid": False, "labelExpr": labels, **ticks}
        layers = [build_layer({"type": "area", "opacity": 0.2}, y=low, y2=high), build_layer("line", y=y)]
    else:
        extremes = (rows["predicted"] - rows["predicted"].median()).abs().nlargest(_MAX_CATEGORIES).index
        rows = rows[rows.index.isin(extremes)].assign(level=lambda frame: frame["level"].map(_format_level))
        axis = {"labelAngle": 0 if rows["level"].str.len().sum() <= 16 else -45, "labelLimit": 110, "titleLimit": 170}
        x = encode_category("level") | {"title": option, "axis": axis}
        layers = [build_layer({"type": "rule", "color": COLOURS[0]}, y=low, y2=high)]
    layers.append(build_layer({"type": "point", "filled": True, "opacity": 1}, y=y))
    return charts.build_panel(rows, layers, x=x, color={"value": COLOURS[0]})
