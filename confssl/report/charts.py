"""Vega-Lite: building blocks of specs, and the script that draws them offline.

Users' text enters a spec only as data or as a title, never as a field name. Bundling the script takes over a second,
so the wheel includes it, and with another version of vl-convert it is cached. The wheel's build imports this module
without NumPy, pandas or Rich, so those imports must stay lazy.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

lazy import numpy as np
lazy import pandas as pd
lazy import vl_convert

from confssl.core.files import get_cache_directory, write_text
lazy from confssl.core.console import escape_control_codes
lazy from confssl.report.elements import Curves

type Spec = dict[str, Any]
# Okabe and Ito's palette, which is distinguishable with colour blindness.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8c8c8c", "#222222", "#b8a000"]
# One fewer than the colours, so that 72 series differ in colour or shape.
_SHAPES = ["circle", "square", "triangle-up", "diamond", "cross", "triangle-down", "triangle-left", "triangle-right"]
# These also differ in lightness, for greyscale printing.
_BAR_COLOURS = [COLOURS[0], "#f2c45f", COLOURS[7], COLOURS[4]]
_LABEL_STYLE = {"labelFontSize": 12, "labelLimit": 260, "titleFontWeight": "normal"}
_CONFIG = {
    "view": {"stroke": None},
    "axis": _LABEL_STYLE | {"gridColor": "#e9ecef", "titleFontSize": 12},
    "legend": _LABEL_STYLE | {"symbolLimit": 0},
    "header": {"labelFontSize": 12},
    "scale": {"bandWithNestedOffsetPaddingInner": 0.4},
    "title": {"fontSize": 12, "fontWeight": "normal"},
    "range": {"category": COLOURS, "symbol": _SHAPES},
}
_LICENCES_PATH = Path(__file__).with_name("vega-licences.txt")
"""The notices that every copy of the script must carry, and that bundling strips."""


def build_chart(rows: pd.DataFrame | None = None, **spec: Any) -> Spec:
    """Return a top-level spec of `rows`, with the common style and with control codes escaped."""
    return _escape_text(spec if rows is None else {"data": embed_data(rows), **spec}) | {"config": _CONFIG}


def _escape_text(node: Any) -> Any:
    """Escape control codes, and move the titles of x and y to their axes.

    Vega-Lite inserts a field's title into an expression without escaping it, but treats an axis title as text.
    """
    if isinstance(node, list):
        return [_escape_text(child) for child in node]
    if not isinstance(node, dict):
        return escape_control_codes(node) if isinstance(node, str) else node
    node = {key: _escape_text(child) for key, child in node.items()}
    for field in (node.get("encoding", {}).get(channel) for channel in "xy"):
        if field and field.get("title"):
            field["axis"] = field.get("axis", {}) | {"title": field.pop("title")}
    return node


def embed_data(rows: pd.DataFrame) -> Spec:
    """Return `rows` as inline data, with null for NaN."""
    records = rows.to_dict("records")
    return {"values": [{name: value if value == value else None for name, value in row.items()} for row in records]}


def build_layer(mark: Spec | str, rows: pd.DataFrame | None = None, where: Spec | str = "", **encoding: Any) -> Spec:
    """Return a layer. It has its own data if `rows` is given, and a filter if `where` is."""
    data = {} if rows is None else {"data": embed_data(rows)}
    return {**data, **({"transform": [{"filter": where}]} if where else {}), "mark": mark, "encoding": encoding}


def build_panel(rows: pd.DataFrame, layers: list[Spec], **encoding: Any) -> Spec:
    """Return one small chart of a grid of charts."""
    encoding["tooltip"] = encode_tooltip(rows)
    return {"data": embed_data(rows), "encoding": encoding, "layer": layers, "width": 155, "height": 140}


def choose_scale(values: pd.Series) -> str:
    return "log" if (values > 0).all() else "linear"


def encode_quantity(field: str, title: str | None, **scale: Any) -> Spec:
    defaults = {} if scale.get("type") == "log" else {"zero": False}
    return {"field": field, "type": "quantitative", "title": title, "scale": defaults | scale}


def encode_category(field: str, order: Sequence[str] | None = None) -> Spec:
    return {"field": field, "type": "nominal", "title": None, "sort": list(order) if order else None}


def encode_series(rows: pd.DataFrame, field: str, order: Sequence[str] = ()) -> Spec:
    """Encode a category for both colour and shape. The two share a legend only if their domain is explicit."""
    present = list(rows[field].unique())
    domain = list(dict.fromkeys([*(name for name in order if name in present), *present]))
    return encode_category(field) | {"scale": {"domain": domain}, "legend": {"symbolOpacity": 1, "symbolSize": 80}}


def encode_tooltip(rows: pd.DataFrame) -> list[Spec]:
    numeric = {"type": "quantitative", "format": ",.4~r"}
    return [{"field": name, **(numeric if pd.api.types.is_numeric_dtype(rows[name]) else {})} for name in rows]


def plot_lines(
    rows: pd.DataFrame, x: Spec, y: Spec, series: Spec, width: int = 440, facet: Spec | None = None, **line: Spec
) -> Spec:
    """Draw a line with points per series, in a band if `rows` has values in `low` and `high`.

    On an ordinal x, the series are side by side. `line` holds further encodings of the lines.
    """
    point = {"type": "point", "filled": True, "size": 45 if len(rows) < 300 else 20, "opacity": 1}
    layers = []
    if "low" in rows and rows["low"].notna().any():
        for mark in ({"type": "area", "opacity": 0.08}, {"type": "rule", "opacity": 0.5}):
            layers.append(_build_band(mark, y))
    layers.append(build_layer({"type": "line", "strokeWidth": 1.5}, y=y, **line))
    layers.append(
        build_layer(point, y=y, shape=series, tooltip=encode_tooltip(rows.drop(columns="_x", errors="ignore")))
    )
    offset = {"xOffset": encode_category(series["field"], series["scale"]["domain"])} if x["type"] == "ordinal" else {}
    plot: Spec = {"encoding": {"x": x, "color": series, **offset}, "layer": layers, "width": width, "height": 240}
    return build_chart(rows, facet=facet, spec=plot, columns=2) if facet else build_chart(rows, **plot)


def _build_band(mark: Spec, y: Spec, **encoding: Any) -> Spec:
    has_interval = {"field": "low", "valid": True}
    return build_layer(mark, where=has_interval, y=y | {"field": "low"}, y2={"field": "high"}, **encoding)


def plot_curves(curves: Curves) -> Spec:
    """Draw a line per model, with its own dash pattern, in the band of its interval."""
    rows = pd.DataFrame(map(vars, curves.points)).astype({"low": float, "high": float})
    model, ticks = encode_series(rows, "model"), curves.ticks
    model["legend"] = {"symbolType": "stroke", "symbolOpacity": 1, "symbolSize": 600, "symbolStrokeWidth": 2}
    x = encode_quantity("x", curves.x_title, nice=False) | {"axis": {"tickMinStep": 1, "format": ",d"}}
    y = encode_quantity("mean", curves.y_title, type="symlog", constant=curves.linear_below, domain=[0, ticks[-1]])
    y["axis"] = {"values": ticks, "format": ",~r"}
    fill = model | {"legend": None}
    layers = [
        _build_band({"type": "area", "opacity": 0.13, "clip": True}, y, fill=fill),
        build_layer({"type": "line", "strokeWidth": 2}, y=y, stroke=model, strokeDash=model),
        build_layer({"type": "circle", "size": 14, "opacity": 1}, y=y, fill=fill, tooltip=encode_tooltip(rows)),
    ]
    resolve = {"legend": {"fill": "independent"}}
    return build_chart(rows, encoding={"x": x}, layer=layers, resolve=resolve, width=460, height=280)


def dodge_series(rows: pd.DataFrame, x: Spec, series: str) -> tuple[pd.DataFrame, Spec]:
    """Return the rows and the x encoding with each series shifted slightly, so that equal points do not overlap."""
    is_log, values = x["scale"].get("type") == "log", rows[x["field"]].astype(float)
    position = pd.Series(np.log(values)) if is_log else values
    ticks = np.unique(position)
    spread = min(np.diff(ticks).min() * 0.6, np.ptp(ticks) * 0.12) if len(ticks) > 1 else 0
    codes, names = rows[series].factorize()
    position = position + spread * (codes - (len(names) - 1) / 2) / len(names)
    axis = {"values": sorted(set(values)), "format": ",.4~r", "labelOverlap": "greedy"}
    x = x | {"field": "_x", "axis": axis, "scale": x["scale"] | {"nice": False, "padding": 10}}
    return rows.assign(_x=np.exp(position) if is_log else position), x


def plot_bars(rows: pd.DataFrame, value: str, title: str, series: str, side_by_side: bool) -> Spec:
    """Draw horizontal bars from zero, one group per model."""
    encoding = {
        "y": encode_category("model"),
        "x": encode_quantity(value, title, zero=True) | {"axis": {"tickCount": 5}},
        "color": encode_category(series) | {"scale": {"range": _BAR_COLOURS}},
        "tooltip": encode_tooltip(rows),
        **({"yOffset": encode_category(series)} if side_by_side else {}),
    }
    return build_chart(rows, mark="bar", encoding=encoding, width=340, height={"step": 11 if side_by_side else 24})


def load_vega_script() -> str:
    """Return the script, which defines `window.vegaEmbed`, preceded by its licences."""
    return f"/*\n{_LICENCES_PATH.read_text(encoding='utf-8')}*/\n{_load_bundle()}"


def write_packaged_script() -> Path:
    """Write the script into the package directory, and return its path."""
    write_text(_get_packaged_path(), _build_bundle())
    return _get_packaged_path()


def _load_bundle() -> str:
    cache_path = get_cache_directory() / _get_packaged_path().name
    for path in (_get_packaged_path(), cache_path):
        with suppress(OSError):
            return path.read_text(encoding="utf-8")
    script = _build_bundle()
    with suppress(OSError):
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        write_text(cache_path, script)
    return script


def _build_bundle() -> str:
    return vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace("</script", r"<\/script")


@cache
def _get_packaged_path() -> Path:
    return Path(__file__).with_name(f"confssl-vega-{version('vl-convert-python')}.js")
