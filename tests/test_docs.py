"""Runs each page's `python` and `sh` examples in order, with two repeats. One that its page says to save is saved."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

import confssl
from confssl.cli.app import app
from confssl.config.dataset import DatasetConfig
from confssl.config.loader import MatrixSettings
from confssl.config.schema import EstimatorConfig
from confssl.data.simulated_gateway import simulate_gateway
from confssl.studies.base import load_built_in_studies, open_run
from tests.helpers import FILES_DIRECTORY

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted((ROOT / "docs").glob("*.md"))
EXAMPLE = re.compile(
    r"(?:Save \w+ as `([^`]*)`(?:(?!```).)*?)?^```(python|sh|toml|csv)\n(.*?)^```", re.MULTILINE | re.DOTALL
)


@pytest.mark.parametrize(
    "path", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=lambda page: page.stem
)
def test_examples_run(path, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = ""
    for name, language, code in EXAMPLE.findall(path.read_text()):
        if name:
            Path(name).write_text(code)
        elif language == "python":
            exec(code, {"__name__": "example"})
        elif language == "sh":
            for line in code.splitlines():
                words = shlex.split(line.removeprefix("confssl "))
                repeat_option = ("--repeats", 2) if words[0] == "run" and "--repeats" not in words else ()
                printed += cli(*words, *repeat_option).stdout
    assert path.stem != "extending" or printed.count("teacher[gamma=0.5] over guided") == 2


def test_every_documented_command_parses():
    """This includes the commands that need the network, a cluster or the real data, and so cannot run here."""
    text = "\n".join(page.read_text() for page in [ROOT / "README.md", *PAGES])
    blocks = "\n".join(re.findall(r"^```(?:sh|console)\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    lines = re.findall(r"\bconfssl ([^&\n]+)", blocks)
    assert len(lines) > 15
    for name, *arguments in map(shlex.split, lines):
        get_command(app).commands[name].make_context(name, arguments)


def test_readme_table_example_runs(cli, tmp_path):
    simulate_gateway(20).rename(columns={"p": "throughput"}).to_csv(tmp_path / "runs.csv", index=False)
    init, run = re.search(r"confssl (init .*) && confssl (.*)", (ROOT / "README.md").read_text()).groups()
    cli(*init.split())
    assert "scored best" in cli(*run.split(), "--repeats", 1).stdout


def test_help_truncates_no_summary(cli):
    assert "..." not in cli("--help").stdout.split("Commands:")[1]


def test_reference_lists_every_key_and_column():
    text = (ROOT / "docs/reference.md").read_text()
    records = (
        MatrixSettings,
        DatasetConfig,
        EstimatorConfig,
        *(study.Spec for study in load_built_in_studies().values()),
    )
    names = [
        *open_run(FILES_DIRECTORY / "v1/run").columns,
        *(f.alias or key for r in records for key, f in r.model_fields.items()),
    ]
    assert [name for name in names if not re.search(rf"`\[?{name}\b", text)] == []


def read_prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates from the headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iter_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def test_links_resolve_to_page_and_heading():
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES]
        for target, anchor in iter_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken == []


def test_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(PAGES) - {target for target, _ in iter_links(index)} == {index}


def test_generated_pages_are_up_to_date():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["build_pages"]()
    stale = [path.name for path, text in pages.items() if path.read_text("utf-8") != text]
    assert stale == [], "run `python docs/generate.py`"


def test_api_page_describes_every_public_name_and_method():
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in confssl.__all__ if f"### {name}\n" not in text] == []
    assert re.findall(r"^- `.*: *$", text, re.MULTILINE) == []
