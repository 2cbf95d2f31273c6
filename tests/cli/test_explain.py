"""End-to-end tests of `confssl explain`."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import confssl
from tests.helpers import FILES_DIRECTORY

INJECTED_MARKUP = '=<img src=x onerror="alert(1)">'


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explain")
    table = pd.DataFrame(
        product([1, 2, 4, 8], [True, False], ["a'b", INJECTED_MARKUP], [1]),
        columns=["cores", "cache", INJECTED_MARKUP, "os"],
    )
    table["seconds"] = 100 / table["cores"] * np.where(table["cache"], 0.5, 1)
    table.to_csv(directory / "runs.csv", index=False)
    confssl.save_model(confssl.fit(directory / "runs.csv", "seconds"), directory / "model.confssl")
    return directory / "model.confssl"


def test_terminal_csv_and_page_agree(model_path, cli, page, tmp_path):
    printed = cli("explain", model_path, "--out", "shares.csv", "--page", "why.html").stdout
    table = pd.read_csv(tmp_path / "shares.csv")
    options = table[table["kind"] == "option"]
    assert options["option"].tolist() == ["cores", "cache", f"'{INJECTED_MARKUP}", "os"]
    assert table.query("kind == 'curve' and option == 'cache'")["level"].tolist() == ["False", "True"]
    assert options["share"].tolist() == pytest.approx(
        confssl.load_model(model_path).explain().shares["share"], nan_ok=True
    )
    page.goto((tmp_path / "why.html").as_uri())
    page.wait_for_selector("body[data-drawn]")
    assert page.locator(".chart svg.marks").count() == 2
    assert page.problems == []
    for text in (printed, page.locator("main").text_content()):
        assert all(
            part in text for part in (f"{options['share'][0]:.1%}", "never varied", INJECTED_MARKUP, "Strongest pairs")
        )


def test_existing_files_are_not_overwritten(model_path, cli, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    assert "another --page" in cli("explain", model_path, "--page", "mine.html", status=2).stderr
    cli("explain", model_path, "--page", model_path, "--overwrite", status=2)
    assert (tmp_path / "mine.html").read_text() == "mine"


def test_format_1_model_is_explained():
    explanation = confssl.load_model(FILES_DIRECTORY / "v1/table.confssl").explain()
    assert explanation.shares["share"].between(explanation.shares["low"], explanation.shares["high"]).all()
    assert explanation.shares["option"][0] == "ar"


def test_job_model_is_rejected(cli):
    assert "is a model of jobs" in cli("explain", FILES_DIRECTORY / "v1/tree.confssl", status=2).stderr
