"""Runs and models of the released format versions, from simulated data. Every release must open these files."""

import shutil

import pandas as pd
import pytest

import confssl
from confssl.studies.base import open_run
from tests.helpers import FILES_DIRECTORY, compute_frame

DEMAND_SECTIONS = ("Advice at the 95% quantile", "Actual and predicted")


@pytest.mark.parametrize(
    ("run", "expected_sections"),
    [
        ("v1/run", ("CHI curves", *DEMAND_SECTIONS)),
        ("v2/run", ("CHI curves", "without related", "regret", *DEMAND_SECTIONS)),
        ("v2/classification_run", ("CHI curves", "accuracy")),
    ],
)
def test_stored_run_opens_with_all_cells_and_sections(cli, tmp_path, run, expected_sections):
    expected = pd.read_parquet(FILES_DIRECTORY / run / "cells.parquet")
    actual = open_run(FILES_DIRECTORY / run).table[expected.columns]
    pd.testing.assert_frame_equal(actual.convert_dtypes(), expected.convert_dtypes(), check_dtype=False)
    cli("report", shutil.copytree(FILES_DIRECTORY / run, tmp_path / "run"))
    report = (tmp_path / "run/report.html").read_text()
    assert [section for section in expected_sections if section not in report] == []


@pytest.mark.parametrize(
    ("model", "rows", "expected"),
    [
        ("v1/table", "v1/rows.csv", "v1/table.csv"),
        ("v1/history", "v1/jobs.swf", "v1/history.csv"),
        ("v1/tree", "v1/jobs.swf", "v1/tree.csv"),
        *(
            (f"v2/{name}", rows, f"v2/{name}.expected.csv")
            for name, rows in {
                "table": "v2/new_rows.csv",
                "mixed": "v2/mixed_new.csv",
                "related": "v2/mixed_new.csv",
                "related_gateway": "v2/new_rows.csv",
                "history": "v2/jobs.swf",
                "history_cpus": "v2/jobs.swf",
                "tree": "v2/jobs.swf",
                "sacct_time": "cases/advice/new.txt",
            }.items()
        ),
    ],
)
def test_stored_model_reproduces_recorded_predictions(model, rows, expected):
    predictions = confssl.load_model(FILES_DIRECTORY / f"{model}.confssl").predict(FILES_DIRECTORY / rows)
    if not isinstance(predictions, pd.DataFrame):
        predictions = compute_frame(predictions)
    for column, values in pd.read_csv(FILES_DIRECTORY / expected).items():
        assert predictions[column].tolist() == pytest.approx(values.tolist(), rel=1e-6)
