import csv
import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import confssl
from confssl.report.compare import compare_runs
from confssl.report.document import build_document
from confssl.studies.base import open_run
from tests.helpers import FILES_DIRECTORY

SCRIPT, FORMULA, LATEX = "<script>alert(1)</script>", "=1+1", "a_b&c%"


@pytest.fixture(scope="module")
def run_directory(files, client, tmp_path_factory):
    """A run of both studies, in which every name needs escaping."""
    run_directory = tmp_path_factory.mktemp("report")
    table = pd.read_csv(files / "gateway.csv").rename(columns={"ar": SCRIPT, "di": FORMULA, "p": LATEX})
    table["nc"] = table["nc"].map(lambda cores: f"<img src=x onerror=alert({cores})>")
    table.to_csv(run_directory / "table.csv", index=False)
    dataset_config = {"path": str(run_directory / "table.csv"), "target": LATEX, "pool": 100, "title": SCRIPT}
    dataset_config["features"] = ["nc", SCRIPT, FORMULA]
    jobs = {"path": str(files / "jobs.swf")}
    matrix = {
        "datasets": {SCRIPT: dataset_config, FORMULA: jobs, LATEX: jobs},
        "ssl": {
            "datasets": [SCRIPT],
            "labelled": [30, 60],
            "repeats": 2,
            "models": ["chi", "bagging"],
            "labeller": "graph",
            "confidence": [0.9, 0.95],
            "fraction": [0.3, 0.9],
        },
        "demand": {"datasets": [FORMULA, LATEX], "target": "run_time", "repeats": 2},
    }
    confssl.run(matrix, out=run_directory / "run", client=client)
    return run_directory / "run"


def test_the_report_opens_offline_and_shows_names_as_text(run_directory, page):
    page.goto((run_directory / "report.html").as_uri())
    page.wait_for_selector("body[data-drawn]")
    page.locator("details.section").evaluate_all("sections => sections.forEach(section => section.open = true)")
    page.wait_for_function("!document.querySelector('.chart:empty') && document.body.dataset.drawn")
    assert page.locator(".chart svg.marks").count() == page.locator("figure").count() >= 17
    findings = page.inner_text("main")
    assert all(text in findings for text in (SCRIPT, FORMULA, LATEX, "scored best", "Tuning"))
    assert SCRIPT in page.locator("figure", has_text="CHI curves").first.locator("svg.marks").text_content()
    assert all(
        SCRIPT in page.locator("figure", has_text=f"{kind} of each option").first.text_content()
        for kind in ("Share", "Curve")
    )

    page.locator("figure", has_text="over the grid").first.locator(".mark-rect path").nth(40).hover(force=True)
    assert "selection_mae" in page.inner_text("#vg-tooltip-element")
    page.locator("figure", has_text="CHI curves").first.locator('path[aria-label*="<img"]').last.hover(force=True)
    assert "<img" in page.inner_text("#vg-tooltip-element")
    assert page.problems == []


def test_figures_show_bounded_bands_and_selected_cell_of_each_fold(run_directory):
    run = open_run(run_directory)
    items = {(section.name, item.name): item for section in build_document(run).sections for item in section.items}
    curve = items[SCRIPT, "learning-curve"].spec
    rows = pd.DataFrame(curve["data"]["values"]).dropna(subset="low")
    assert curve["layer"][0]["mark"]["type"] == "area"
    assert len(rows)
    assert rows.eval("0 <= low <= score <= high <= 1").all()
    assert rows["_x"].is_unique
    marked = {
        (int(fold), row["max_depth"], row["gain"])
        for row in items[FORMULA, "heat-map"].spec["data"]["values"]
        for fold in row["selected in fold"].replace(",", "").split()
    }
    selected = run.table[(run.table["dataset"] == FORMULA) & run.table["selected"].eq(True)]
    assert len(marked) == 2
    assert marked == set(selected[["repeat", "max_depth", "relative_gain"]].itertuples(index=False, name=None))


def test_names_are_not_formulas_in_the_csv(run_directory):
    with (run_directory / "cells.csv").open() as file:
        assert {row["dataset"] for row in csv.DictReader(file)} == {SCRIPT, "'=1+1", LATEX}
    assert FORMULA in set(pd.read_parquet(run_directory / "cells.parquet")["dataset"])


def test_exports_escape_names_and_omit_rows_on_request(run_directory, cli, tmp_path):
    cli("report", run_directory, "--to", "paper", *(f"--export={kind}" for kind in ("svg", "pdf", "latex", "markdown")))
    latex = (tmp_path / "paper" / "run-data-sets.tex").read_text().replace(r"\allowbreak{}", "")
    assert r"a\_b\&c\% & " in latex
    assert r"\textless{}script\textgreater{}" in latex
    assert r"\<script\>" in (tmp_path / "paper" / "run-data-sets.md").read_text()
    assert (tmp_path / "paper" / "1_1-heat-map.pdf").read_bytes().startswith(b"%PDF")
    assert "a_b&amp;c%" in (tmp_path / "paper" / "a_b_c-heat-map.svg").read_text()
    cli("report", run_directory, "--to", "public", "--export=svg", "--aggregates-only")
    assert list((tmp_path / "paper").glob("*-chi.svg"))
    assert not list((tmp_path / "public").glob("*-chi.svg"))


def copy_with_changes(run_directory, destination, model, change):
    shutil.copytree(run_directory, destination)
    entries = open_run(run_directory).entries
    for row in (entry["row"] for entry in entries if entry["scored"] and entry["row"]["model"] == model):
        row |= change(row)
    (destination / "journal.jsonl").write_text("\n".join(map(json.dumps, entries)))
    return destination


@pytest.mark.parametrize(
    ("model", "change", "expected"),
    [
        ("chi", lambda row: {"accuracy": row["accuracy"] - 0.05}, "score"),
        ("chi", lambda row: {"accuracy": row["accuracy"] + 0.05}, None),
        ("median", lambda row: {"mae": row["mae"] * 1.05}, "score"),
        ("median", lambda row: {"mae": row["mae"] * 1.01}, None),
        ("bagging", lambda row: {"seconds": row["seconds"] * 3 + 1}, "time"),
        ("chi", lambda row: {"status": "failed", "error": "injected"}, "4 newly failed"),
    ],
)
def test_compare_finds_regressions_beyond_the_tolerance(run_directory, tmp_path, model, change, expected):
    comparison = compare_runs(
        open_run(run_directory), open_run(copy_with_changes(run_directory, tmp_path / "b", model, change)), 0.02, 0.5
    )
    assert {row[-1] for row in comparison.table.rows} - {""} == {expected} - {None}


def test_compare_exits_with_1_on_a_regression(run_directory, cli, tmp_path):
    worse = copy_with_changes(run_directory, tmp_path / "worse", "tree", lambda row: {"mae": row["mae"] * 1.1})
    assert "+10.0%" in cli("compare", run_directory, worse, status=1).stdout
    cli("compare", run_directory, worse, "--tolerance", "0.2")
    assert "run.json" in cli("compare", run_directory, tmp_path, status=2).stderr


def test_report_command_imports_no_estimator_and_no_cluster(tmp_path):
    directory = shutil.copytree(FILES_DIRECTORY / "v2/run", tmp_path / "run")
    script = (
        "import sys; from pathlib import Path; from confssl.cli.results import report; "
        "report(Path(sys.argv[1])); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, directory], text=True).splitlines()[-1].split()
    assert [name for name in modules if name.startswith(("sklearn", "dask", "distributed", "confssl.models"))] == []
