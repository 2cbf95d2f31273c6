"""Names from users' files stay text in charts and in the terminal."""

import os
import pty
from xml.etree import ElementTree

import pandas as pd
import pytest

import confssl
from tests.helpers import write_toml

NAMES = ["cache\n(MB)", "dir\\", 'say "hi"', "\x1b[2Jgone\x07", "a\u2028b", "datum.x'+1"]


@pytest.fixture
def matrix(files, tmp_path):
    table = pd.read_csv(files / "gateway.csv")
    table["ms"] = table["ms"].map(dict(zip([1, 2, 4, 8], [*NAMES[:2], NAMES[3], "constructor"], strict=True)))
    table.rename(columns=dict(zip(table, NAMES, strict=False)) | {"p": "p\\\n/s"}).to_csv(
        tmp_path / "t.csv", index=False
    )
    dataset_config = {"path": str(tmp_path / "t.csv"), "target": "p\\\n/s", "pool": 50}
    ridges = {name: {"class": "sklearn.linear_model.Ridge"} for name in NAMES}
    study = {"labelled": 40, "repeats": 1, "models": ["bagging", *ridges], "labeller": "graph", "fraction": 0.1}
    return {"datasets": {NAMES[3]: dataset_config}, "estimators": ridges, "ssl": {"datasets": [NAMES[3]], **study}}


def test_every_chart_is_drawn_and_exported(matrix, client, cli, page, tmp_path):
    confssl.run(matrix, out=tmp_path / "out", client=client)
    page.goto((tmp_path / "out/report.html").as_uri())
    page.wait_for_selector("body[data-drawn]")
    assert page.locator(".chart svg.marks").count() == page.locator("figure").count() > 0
    assert page.problems == []
    cli("report", "out", "--export", "svg", "--export", "pdf")
    [curves] = (tmp_path / "out/export").glob("*-chi.svg")
    text = " ".join(ElementTree.parse(curves).getroot().itertext())
    assert all(name in text for name in ("(MB)", "dir\\", 'say "hi"', "\\x1b[2Jgone", "datum.x'+1"))


def test_no_control_code_reaches_the_terminal(matrix, cli, start, tmp_path):
    path = write_toml(tmp_path / "m.toml", matrix)
    pd.read_csv(tmp_path / "t.csv").assign(**{"id\x1b[31m": lambda t: "r" + t.index.astype(str)}).to_csv(
        tmp_path / "ids.csv", index=False
    )
    for result in (
        cli("run", path, "--dry-run"),
        cli("init", "ids.csv", "--target", "p\\\n/s"),
        cli("fit", "t.csv", "--target", "zzz", status=2),
    ):
        assert "\x1b" not in result.stdout + result.stderr
        assert "\\x1b[" in result.stdout + result.stderr

    confssl.save_model(confssl.fit(path), tmp_path / "model")
    pd.read_csv(tmp_path / "t.csv")[:3].assign(rs=3).to_csv(tmp_path / "new.csv", index=False)
    command, (screen, terminal) = ["suggest", "model", "--count", "1", "--candidates", "new.csv"], pty.openpty()
    with os.fdopen(screen, "rb") as screen, os.fdopen(terminal, "wb") as terminal:
        assert start("confssl", *command, stdout=terminal, fresh=True).wait() == 0
        assert b"\\x1b[2Jgone" in screen.read1()
    assert "\x1b[2Jgone" in cli(*command).stdout
