"""The leaderboard in a run directory, in its report and in the terminal."""

from xml.etree import ElementTree

import pandas as pd
import pytest

import confssl
from confssl.core.errors import InputError
from confssl.data.simulated_gateway import simulate_gateway
from confssl.report.document import build_document
from confssl.studies.base import open_run
from tests.helpers import write_toml


@pytest.fixture
def matrix(tmp_path):
    dataset_configs = {}
    for seed, name in enumerate("abcd"):
        simulate_gateway(60, seed).to_csv(path := tmp_path / f"{name}.csv", index=False)
        dataset_configs[name] = {"path": str(path), "target": "p", "simulated": True}
    estimators = {"=ridge": {"class": "sklearn.linear_model.Ridge"}, "mean": {"class": "sklearn.dummy.DummyRegressor"}}
    study = {"task": "regression", "labelled": 30, "repeats": 2, "models": list(estimators), "against": ["mean"]}
    return {"datasets": dataset_configs, "estimators": estimators, "ssl": {"datasets": list(dataset_configs), **study}}


def test_leaderboard_is_first_in_report_and_terminal_and_is_saved(matrix, client, cli, tmp_path):
    cells = confssl.run(matrix, out=tmp_path / "out", client=client)
    errors, saved = cells.pivot_table("mre", "dataset", "model"), pd.read_csv(tmp_path / "out/leaderboard.csv")
    assert saved["model"].tolist() == ["'=ridge", "mean"]
    assert saved["error_ratio"].tolist() == pytest.approx(errors.div(errors.min(axis=1), axis=0).prod() ** 0.25)
    sections = build_document(open_run(tmp_path / "out")).sections
    assert [section.collapsed for section in sections] == [False, True, True, True, True, False]

    printed = cli("run", write_toml(tmp_path / "m.toml", matrix), "--out", "out").stdout
    assert printed.lstrip().startswith("Performance prediction from 30 measurements (simulated)")
    assert (printed.count("=ridge over mean"), printed.count("scored best")) == (4, 0)

    (tmp_path / "out/leaderboard.csv").unlink()
    assert cli("report", "out", "--details", "--export", "svg").stdout.count("scored best") == 4
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out/leaderboard.csv"), saved)
    figures = list((tmp_path / "out/export").glob("*leaderboard*.svg"))
    assert len(figures) == 4
    for path in figures:
        text = " ".join(ElementTree.parse(path).getroot().itertext())
        assert all(word in text for word in ("=ridge", "simulated"))


def test_stale_leaderboard_is_deleted_and_foreign_file_is_kept(matrix, client, tmp_path):
    path = tmp_path / "out/leaderboard.csv"
    confssl.run(matrix, out=path.parent, client=client, only=["a", "b"])
    assert path.exists()
    confssl.run(matrix, out=path.parent, client=client, only=["a"], overwrite=True)
    assert not path.exists()
    path.write_text("mine")
    with pytest.raises(InputError, match=r"leaderboard\.csv"):
        confssl.run(matrix, out=path.parent, client=client)
    assert path.read_text() == "mine"
