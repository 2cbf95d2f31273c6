"""Renders a document as one HTML file that needs no network, as text in the terminal, or as a file per item."""

import base64
import gzip
import json
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Sequence
from math import ceil, isfinite, nan
from pathlib import Path
from typing import Any

import rich.box
import rich.table
from rich.console import Console
lazy import jinja2
lazy import pandas as pd
lazy import vl_convert

from confssl.core.console import escape_control_codes
from confssl.core.files import format_csv
from confssl.report.charts import Spec, load_vega_script
from confssl.report.elements import AnnotatedValue, Column, Document, Figure, Interval, Section, Table
from confssl.report.formatting import round_noise
from confssl.store.run_directory import check_replaceable, write_tracked_file
from confssl.store.stored import DASK_REPORT, REPORT

_PNG_SCALE = 4
"""Gives over 300 dpi for a figure as wide as a column of text."""
_FIGURE_OPTIONS: dict[str, dict[str, Any]] = {"svg": {}, "pdf": {}, "png": {"scale": _PNG_SCALE}}
# pandas' escape="latex" leaves <, >, | and the mathematical signs unescaped, and cannot be applied before wrapping.
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
        **{"<": r"\textless{}", ">": r"\textgreater{}", "\n": " "},
        **{"×": r"$\times$", "≤": r"$\leq$", "≥": r"$\geq$", "\N{MINUS SIGN}": "$-$"},
        # After a row's \\, a bracket or an asterisk would be read as its argument.
        **{"[": "{[}", "]": "{]}", "*": "{*}"},
    }
)
# The page embeds every table's exports, and took twice as long to render with pandas' LaTeX and Markdown writers.
_LATEX_FLOAT = (
    "\\begin{table}[htbp]\n\\centering\n\\caption{%s}\n\\footnotesize\\setlength{\\tabcolsep}{4pt}\n"
    "\\begin{tabular}{%s}\n\\toprule\n%s\\midrule\n%s\\bottomrule\n\\end{tabular}\n\\end{table}\n"
)
# The article class has the smallest text area of the usual ones, 345 by 550 points. Sizes are at \footnotesize.
_POINTS_PER_CHARACTER, _PAGE_CHARACTERS, _GAP_CHARACTERS, _PAGE_LINES = 4.6, 74, 2, 42
_MIN_WRAPPED_CHARACTERS = 6


def write_report(document: Document, directory: Path) -> Path:
    """Write report.html, with a link to Dask's performance report if `directory` has one."""
    dask_report = DASK_REPORT if (directory / DASK_REPORT).exists() else None
    write_tracked_file(directory / REPORT, render_page(document, dask_report))
    return directory / REPORT


def render_page(document: Document, dask_report: str | None = None) -> str:
    loader = jinja2.PackageLoader("confssl.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.tests["figure"] = lambda item: isinstance(item, Figure)
    payload = [[_serialise_item(item, section) for item in section.items] for section in document.sections]
    return environment.get_template("report.html.jinja").render(
        document=document,
        all_terms={term: text for section in document.sections[::-1] for term, text in section.terms.items()},
        glossary=set(),
        define_new_terms=_define_new_terms,
        collect_texts=_collect_texts,
        payload=base64.b64encode(gzip.compress(json.dumps(payload).encode(), compresslevel=6, mtime=0)).decode(),
        png_scale=_PNG_SCALE,
        dask_report=dask_report,
        vega=load_vega_script(),
    )


def _serialise_item(item: Table | Figure, section: Section) -> dict[str, Any]:
    """Return what report.js needs to draw and save an item."""
    name = f"{_slugify(section.title)}-{item.name}".replace("_", "-").strip("-")
    if isinstance(item, Table):
        return {"name": name, "files": _render_files(item, section.title, ["csv", "markdown", "latex"])}
    return {"name": name, "spec": item.spec, "heading": _build_figure_heading(item, section.title)}


def _define_new_terms(glossary: set[tuple[str, str]], terms: dict[str, str], texts: Iterable[str]) -> dict[str, str]:
    """Return, and add to `glossary`, the other terms that occur in `texts` or in the definitions of those.

    `glossary` holds each term with its definition, because two studies may define one term differently.
    """
    text = "\n".join(texts).lower()
    new_terms = {
        term: definition
        for term, definition in terms.items()
        if (term, definition) not in glossary and re.search(rf"\b{re.escape(term.lower())}(s|led)?\b", text)
    }
    glossary.update(new_terms.items())
    return new_terms | _define_new_terms(glossary, terms, new_terms.values()) if new_terms else {}


def _collect_texts(item: Table | Figure) -> set[str]:
    """Return the texts of an item in which a glossary term may occur."""
    if isinstance(item, Figure):
        return {item.title, item.caption, *_collect_strings(item.spec)}
    return {item.title, item.caption, *item.headers, *(text for row in item.rows for text in row[: item.label_count])}


def _collect_strings(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _collect_strings(child)


def print_table(console: Console, table: Table, section_title: str = "") -> None:
    rich_table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(table.headers):
        rich_table.add_column(header, justify="left" if index < table.label_count else "right", overflow="fold")
    for row in table.rows:
        rich_table.add_row(*row)
    console.print("\n" + ": ".join(filter(None, [section_title, table.title])), style="bold")
    console.print(rich_table, soft_wrap=False)
    if table.caption:
        console.print(table.caption, style="dim")


def print_summary(console: Console, sections: list[Section]) -> None:
    """Print each section's summary tables and findings."""
    for section in sections:
        for table in section.summary:
            print_table(console, table, section.title)
        if section.findings and not section.summary:
            console.print(f"\n{section.title}", style="bold")
        for finding in section.findings:
            console.print(f"- {finding}")


def export_document(
    document: Document, directory: Path, formats: Collection[str], aggregates_only: bool = False
) -> list[Path]:
    """Write every table and figure in `formats`. With `aggregates_only`, skip those that reveal individual rows."""
    files: dict[str, str | bytes] = {}
    stems: set[str] = set()
    for index, section in enumerate(document.sections):
        stem = _slugify(section.name)
        stem = f"{stem}_{index}" if stem in stems or not stem else stem
        stems.add(stem)
        for item in section.items:
            if not (aggregates_only and item.reveals_rows):
                for suffix, content in _render_files(item, section.title, formats).items():
                    files[f"{stem}-{item.name}.{suffix}"] = content
    check_replaceable(directory, files, "Move it, or choose another --to.")
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_tracked_file(directory / name, content, durable=False)
    return [directory / name for name in files]


def _slugify(text: str) -> str:
    return re.sub(r"[^a-z0-9.-]+", "_", text.lower()).strip("._-")


def _build_figure_heading(figure: Figure, section_title: str) -> Spec:
    """Return what a figure's spec needs outside the page. The subtitle names the data set, and any "simulated"."""
    title = textwrap.wrap(escape_control_codes(figure.title), 70)
    subtitle = textwrap.wrap(escape_control_codes(section_title), 80)
    style = {"anchor": "start", "fontSize": 14, "fontWeight": "bold", "subtitleFontSize": 12, "offset": 12}
    return {"title": {"text": title, "subtitle": subtitle, **style}, "background": "white", "padding": 10}


def _render_files(item: Table | Figure, section_title: str, formats: Collection[str]) -> dict[str, str | bytes]:
    """Return the item in each of `formats` that applies to it, by file suffix."""
    if isinstance(item, Figure):
        spec = item.spec | _build_figure_heading(item, section_title)
        selected = {name: options for name, options in _FIGURE_OPTIONS.items() if name in formats}
        return {name: getattr(vl_convert, f"vegalite_to_{name}")(spec, **options) for name, options in selected.items()}
    texts = {}
    if "csv" in formats:
        texts["csv"] = render_csv(item)
    if "markdown" in formats:
        texts["md"] = render_markdown(item, section_title)
    if "latex" in formats:
        texts["tex"] = render_latex(item, section_title)
    return {suffix: escape_control_codes(text) for suffix, text in texts.items()}


def render_csv(table: Table) -> str:
    """Return a header and unrounded numbers. Intervals, notes and published values have their own columns."""
    columns: list[tuple[str, Sequence[Any]]] = []
    for column, *values in zip(table.columns, *table.values, strict=True):
        columns += [(column, [*map(str, values)])] if isinstance(column, str) else _split_column(column, values)
    titles, data = zip(*columns, strict=True)
    # By position, because two columns may have the same title.
    return format_csv(pd.DataFrame(dict(enumerate(data))).set_axis(titles, axis=1))


def _split_column(column: Column, values: Sequence[Any]) -> Iterator[tuple[str, Sequence[Any]]]:
    unit, scale = f" ({column.unit})" if column.unit else "", 100 if column.unit == "%" else 1

    def convert(numbers: Sequence[float | None]) -> list[float]:
        return [round_noise(scale * number) if number is not None and isfinite(number) else nan for number in numbers]

    if any(isinstance(value, Interval) for value in values):
        lows, highs = zip(*(value or (nan, nan) for value in values), strict=True)
        yield f"{column.title} low{unit}", convert(lows)
        yield f"{column.title} high{unit}", convert(highs)
        return
    annotated = (value if isinstance(value, AnnotatedValue) else AnnotatedValue(value) for value in values)
    numbers, notes, published = zip(*annotated, strict=True)
    yield column.title + unit, convert(numbers)
    if any(notes):
        yield f"{column.title} note", notes
    if any(map(isfinite, published)):
        yield f"{column.title} in brackets", convert(published)


def render_markdown(table: Table, section_title: str) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", escape_control_codes(text)).replace("\n", " ")

    header, *rows = ([*map(escape, row)] for row in (table.headers, *table.rows))
    alignments = [":--" if isinstance(column, str) else "--:" for column in table.columns]
    body = "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows))
    return f"**{escape(section_title)}: {escape(table.title)}**\n\n{body}\n\n{escape(table.caption)}".rstrip() + "\n"


def render_latex(table: Table, section_title: str) -> str:
    """Return one float if the table fits a page. Otherwise wrap long text, and continue in further floats."""
    widths, floats = _choose_column_widths(table), []
    caption = f"{section_title}: {table.title}. {table.caption}".strip()
    labels, numbers = range(table.label_count), range(table.label_count, len(widths))
    free_width = _PAGE_CHARACTERS - _sum_widths(widths[: table.label_count])
    for group in _split_to_fit([widths[index] + _GAP_CHARACTERS for index in numbers], free_width):
        block = [*labels, *numbers[group]]
        header, *rows = (
            " & ".join(_format_latex_cell(row[index], widths[index], index in labels) for index in block) + " \\\\\n"
            for row in (table.headers, *table.rows)
        )
        alignments = "l" * len(labels) + "r" * len(numbers[group])
        heights = [max(_count_lines(row[index], widths[index]) for index in block) for row in table.rows]
        for page in _split_to_fit(heights, _PAGE_LINES):
            floats.append(_LATEX_FLOAT % (caption.translate(_LATEX_ESCAPES), alignments, header, "".join(rows[page])))
            caption = f"{section_title}: {table.title} (continued)."
    return "".join(["% Needs \\usepackage{booktabs}\n", *floats])


def _count_characters(text: str) -> int:
    """Return the length of `text`, counting a capital letter as one and a half."""
    return len(text) + ceil(sum(map(str.isupper, text)) / 2)


def _choose_column_widths(table: Table) -> list[int]:
    """Return widths in characters. If needed, headers and labels wrap until any number fits beside the labels."""
    columns = list(zip(table.headers, *table.rows, strict=True))
    unwrapped = [max(map(_count_characters, texts)) for texts in columns]
    if _sum_widths(unwrapped) <= _PAGE_CHARACTERS:
        return unwrapped
    widths = [max(map(_count_characters, ["-", *title.split(), *texts])) for title, *texts in columns]
    widths = [min(width, _PAGE_CHARACTERS // 2) for width in widths]
    labels, numbers = widths[: table.label_count], widths[table.label_count :]
    reserved = min(_sum_widths(numbers), max([_PAGE_CHARACTERS // 3, *numbers]) + _GAP_CHARACTERS)
    while _sum_widths(labels) + reserved > _PAGE_CHARACTERS and max(labels) > _MIN_WRAPPED_CHARACTERS:
        # Longer text keeps a wider column, so that its rows still fit the page's height.
        candidates = (index for index, width in enumerate(labels) if width > _MIN_WRAPPED_CHARACTERS)
        labels[max(candidates, key=lambda index: labels[index] ** 2 / unwrapped[index])] -= 1
    return [*labels, *numbers]


def _sum_widths(widths: Sequence[int]) -> int:
    return sum(widths) + _GAP_CHARACTERS * len(widths)


def _split_to_fit(sizes: Sequence[int], capacity: int) -> Iterator[slice]:
    """Yield consecutive ranges whose `sizes` sum to at most `capacity`. A larger item has a range of its own."""
    start = 0
    for index in range(1, len(sizes)):
        if sum(sizes[start : index + 1]) > capacity:
            yield slice(start, index)
            start = index
    yield slice(start, None)


def _count_lines(text: str, width: int) -> int:
    length = _count_characters(text)
    return 1 if length <= width else ceil(1.2 * length / width)


def _format_latex_cell(text: str, width: int, is_label: bool) -> str:
    """Escape `text`, and wrap it if it exceeds `width`. TeX cannot hyphenate a path, so long words get breakpoints."""
    if _count_characters(text) <= width:
        return text.translate(_LATEX_ESCAPES)
    part_length = max(width // 2, 1)
    words = (textwrap.wrap(word, part_length) if _count_characters(word) >= width else [word] for word in text.split())
    body = " ".join(r"\allowbreak{}".join(part.translate(_LATEX_ESCAPES) for part in word) for word in words)
    alignment = r"\raggedright" if is_label else r"\raggedleft"
    return rf"\parbox[t]{{{width * _POINTS_PER_CHARACTER:.0f}pt}}{{{alignment} {body}\strut}}"
