"""Tables as CSV, Markdown and LaTeX."""

import shutil
import subprocess
from math import nan

import pytest

from confssl.report.document import build_document
from confssl.report.elements import AnnotatedValue, Column, Interval, Table
from confssl.report.formatting import format_p_value, format_ratio
from confssl.report.render import render_csv, render_latex, render_markdown
from confssl.studies.base import open_run
from tests.helpers import FILES_DIRECTORY


@pytest.mark.parametrize(
    ("column", "values", "displayed", "expected_lines"),
    [
        (Column("x"), [1234.4, -0.5], ["1,234", "-0.500"], ["x", "1234.4", "-0.5"]),
        (Column.with_percent("x"), [0.125, None], ["12.5%", ""], ["x (%)", "12.5", ""]),
        (
            Column("x", format_ratio, "×"),
            [Interval(0.25, 1100), Interval(nan, nan)],
            ["0.250× to over 1,000×", ""],
            ["x low (×),x high (×)", "0.25,1100", ","],
        ),
        (Column("x"), [Interval(-1.5, 2), None], ["-1.50 to 2.00", ""], ["x low,x high", "-1.5,2", ","]),
        (
            Column("x", format_p_value),
            [0.0002, AnnotatedValue(0.25, "*")],
            ["< 0.001", "0.250*"],
            ["x,x note", "0.0002,", "0.25,*"],
        ),
        (
            Column("x"),
            [AnnotatedValue(0.8, published=0.9), AnnotatedValue(nan, published=0.7)],
            ["0.800 (0.9)", " (0.7)"],
            ["x,x in brackets", "0.8,0.9", ",0.7"],
        ),
        (Column("=x"), [AnnotatedValue(nan, "=1+1"), 1000], ["=1+1", "1,000"], ["'=x,'=x note", ",'=1+1", "1000,"]),
    ],
)
def test_csv_has_unformatted_numbers_and_keeps_names_as_text(column, values, displayed, expected_lines):
    table = Table("t", "T", ["name", column], [["=A1", values[0]], ["5%", values[1]]])
    assert [row[1] for row in table.rows] == displayed
    labels = ["name", "'=A1", "5%"]
    assert render_csv(table).splitlines() == [",".join(pair) for pair in zip(labels, expected_lines, strict=True)]


def test_markdown_escapes_names_and_does_not_reformat_numbers():
    table = Table("t", "T", ["a|b", Column("x"), Column("x")], [["1e3", 1, 2], ["<b>\n*", 0.5, None]])
    lines = [" ".join(line.split()) for line in render_markdown(table, "s_1").splitlines()]
    assert lines[:3] == [r"**s\_1: T**", "", r"| a\|b | x | x |"]
    assert lines[4:] == ["| 1e3 | 1.00 | 2.00 |", r"| \<b\> \* | 0.500 | |"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_latex_tables_compile_and_fit_the_page(tmp_path):
    documents = [build_document(open_run(FILES_DIRECTORY / run)) for run in ("v1/run", "v2/run")]
    items = [item for document in documents for section in document.sections for item in section.items]
    wide_column = Column("a long header", "{:,.1f}×".format)
    tables = [
        *(item for item in items if isinstance(item, Table)),
        Table("wide", "Wide", ["model", *[wide_column] * 20], [["[a]_b", *[1234.5] * 20]] * 90),
        Table("text", "Text", ["action", "reason"], [["/a/path_" * 30, "a reason, " * 40]] * 12),
        Table("capitals", "Capitals", ["option", *[Column("MAX_WAL")] * 9], [["SQLITE_DEFAULT_MEM" * 3, *[1] * 9]]),
        Table(
            "pair", "Pair", ["option", "with", Column("share")], [["SQLITE_OMIT_QUICKBALANCE", "TEMP_STORE " * 6, 1]]
        ),
        Table("tall", "Tall", [*"abcd", *[Column("rows")] * 3], [["a name " * 3] * 3 + ["an_option, " * 90, 1, 2, 3]]),
    ]
    body = "\\clearpage\n".join(render_latex(table, "a_b") for table in tables)
    (tmp_path / "t.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    log = subprocess.check_output(["pdflatex", "-interaction=nonstopmode", "t.tex"], cwd=tmp_path, errors="replace")
    assert [line for line in log.splitlines() if "Overfull" in line or "too large" in line] == []
