"""The report's page in a browser: collapsing, saving, and fitting the screen or the printed page."""

import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest

from confssl.report.charts import plot_bars
from confssl.report.document import build_document
from confssl.report.elements import Column, Document, Figure, Section, Table
from confssl.report.render import export_document, write_report
from confssl.studies.base import open_run
from tests.helpers import FILES_DIRECTORY

WIDE = Table("wide", "Wide", ["model", *(Column(f"m{i}") for i in range(24))], [["=a", *range(1200, 1224)]])
LONG = Table("long", "Long", ["action", "reason", Column("rows")], [["x" * 150, "a reason " * 30, 7]])
ROWS = pd.DataFrame({"model": ["a", "b"], "part": "p", "error": [1.0, 2.0]})
FIGURE = Figure(
    "errors", "Errors of each counterpart", plot_bars(ROWS, "error", "error axis", "part", side_by_side=False)
)
# Lists the elements that overflow their card or the page, or are scaled too small to read.
FIND_OVERFLOW = """() => [...document.querySelectorAll("main, table, td, .chart svg, p, h2")].filter(part => {
    if (!part.checkVisibility()) return false;
    const box = part.getBoundingClientRect(), card = (part.closest(".card") ?? document.body).getBoundingClientRect();
    return box.right > Math.min(card.right, innerWidth) + 1 || box.width < 0.7 * part.getAttribute("width");
}).map(part => part.closest(".card")?.textContent.trim().slice(0, 40) ?? part.tagName)"""


def open_page(page, document, directory, fragment=""):
    page.goto(write_report(document, directory).as_uri() + fragment)
    page.wait_for_selector("body[data-drawn]")


def make_long_document():
    terms = {"counterpart": "The same, without a pool.", "pool": "Unmeasured rows.", "unused": "Never shown."}
    details = [
        Section(f"d{i}", f"set {i} (simulated)", [f"First of {i}.", f"Second of {i}."], items=[FIGURE, WIDE])
        for i in range(59)
    ]
    overall = Section("all", "Overall", ["The leader."], items=[WIDE, LONG])
    return Document("many", [], [overall, *(replace(s, collapsed=True, terms=terms) for s in details)], "{}")


def test_collapsed_sections_are_drawn_once_opened_by_key_menu_or_link(page, tmp_path):
    open_page(page, make_long_document(), tmp_path)
    text = page.inner_text("main")
    assert ("First of 7." in text, "Second of 7." in text, page.locator(".chart svg").count()) == (True, False, 0)
    page.locator("#s9 > summary").press("Enter")
    page.wait_for_selector("#s9 .chart svg")
    assert page.locator("#s9 dt").all_inner_texts() == ["counterpart", "pool"]
    page.locator("nav summary").press("Enter")
    page.get_by_label("Find a section").fill("set 58")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_selector("#s60 .chart svg")
    assert page.locator(".chart svg").count() == 2
    page.goto("about:blank")
    open_page(page, make_long_document(), tmp_path, "#s30")
    assert page.locator("#s30 .chart svg").count() == 1
    assert page.problems == []


def test_tables_and_figures_are_saved_by_keyboard(page, tmp_path):
    document = Document("one", [], [Section("d", "set 1 (simulated)", items=[WIDE, FIGURE])], "{}")
    open_page(page, document, tmp_path)
    page.locator("nav summary").focus()
    for _ in range(5):
        page.keyboard.press("Tab")
        assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
        with page.expect_download() as download:
            page.keyboard.press("Enter")
        download.value.save_as(tmp_path / download.value.suggested_filename)
    for path in export_document(document, tmp_path / "export", ["csv", "markdown", "latex"]):
        assert (tmp_path / f"set-1-simulated-wide{path.suffix}").read_text() == path.read_text()
    svg = ElementTree.parse(tmp_path / "set-1-simulated-errors.svg").getroot()
    assert {"Errors of each counterpart", "set 1 (simulated)"} <= set(svg.itertext())
    assert svg[0].get("fill") == "white"
    png = (tmp_path / "set-1-simulated-errors.png").read_bytes()
    assert int.from_bytes(png[16:20], "big") == 4 * int(svg.get("width"))
    assert page.problems == []


@pytest.fixture
def stored_document():
    """A stored run's sections, and a collapsed one with tables that no page is wide enough for."""
    document = build_document(open_run(FILES_DIRECTORY / "v1/run"))
    extra = Section("extra", "Extra", items=[WIDE, LONG, FIGURE], collapsed=True)
    return replace(document, sections=[extra, *document.sections])


@pytest.mark.parametrize("width", [1024, 390])
def test_nothing_overflows_the_screen(page, stored_document, tmp_path, width):
    page.set_viewport_size({"width": width, "height": 800})
    open_page(page, stored_document, tmp_path, "#s1")
    assert page.evaluate(FIND_OVERFLOW) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert all(cell in page.inner_text("#s1") for cell in WIDE.rows[0])
    assert page.problems == []


def test_printing_shows_collapsed_sections_without_overflow(page, stored_document, tmp_path):
    open_page(page, stored_document, tmp_path)
    page.evaluate(f"addEventListener('afterprint', () => window.cut = ({FIND_OVERFLOW})(), true)")
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    assert page.evaluate("cut") == []
    assert page.locator("#s1").get_attribute("open") is None
    if not shutil.which("pdftotext"):
        pytest.skip("pdftotext is not on PATH")
    text = subprocess.check_output(["pdftotext", tmp_path / "report.pdf", "-"], text=True)
    assert all(expected in text for expected in ["error axis", *WIDE.rows[0]])
