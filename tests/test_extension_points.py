"""A model, a reader, a metric and a study are each one new file, with at most one line in the registry."""

import ast
import re
from pathlib import Path

import pandas as pd
import pytest

import confssl
from confssl.config.user_code import import_object
from confssl.core import registry
from confssl.models.rounds import SemiSupervised
from tests.helpers import read_report, read_swf_fields, run_successfully

PACKAGE = Path(confssl.__file__).parent
TABLE_MODEL = """
from confssl.models.rounds import SemiSupervised
class Halves(SemiSupervised):
    def _views(self, real):
        return [list(range(4)), list(range(4, real.x.shape[1]))]
"""
DEMAND_MODEL = """
from confssl.studies.demand.rules import Median
class Hour(Median):
    def predict_rows(self, trace, split, rows):
        return trace["submit_time"][rows] * 0 + 3600
"""
READER = """
import dask.dataframe as dd
import confssl
class Pbs(confssl.Reader):
    kind = "jobs"
    def scan(self, url, card):
        return dd.read_csv(url).rename(columns={"qtime": "submit_time", "walltime": "run_time"})
"""
METRIC = """
import confssl
WORST = confssl.Metric("worst", "largest error", lambda truth, predicted: abs(truth - predicted).max())
"""
STUDY = """
import numpy as np
import confssl
from confssl.core.metrics import MAE
class Spec(confssl.StudySpec):
    models: tuple[str, ...] = ("added.Constant",)
    levels: tuple[float, ...] = (1.0,)
class Toy(confssl.Study):
    name, kind, Spec, metrics, coordinates = "toy", "measurements", Spec, [MAE], {"level": "float64"}
class Constant(confssl.Model):
    def variants(self, spec):
        return [{"level": level} for level in spec.levels]
    def steps(self, shared, cells):
        def score(table):
            answers = (np.full(200, cell.coordinates["level"]) for cell in cells)
            return [confssl.scored([MAE], confssl.Predictions(np.arange(200), table.target, a), 0.0) for a in answers]
        yield shared.step(self.name, score, shared.data, cells=cells)
"""


@pytest.fixture(params=["by import path", "by name"])
def add_module(request, tmp_path, monkeypatch):
    """A function that writes the module, and returns the name to use in the matrix."""
    monkeypatch.chdir(tmp_path)

    def write(kind, name, attribute, source):
        Path("added.py").write_text(source)
        if request.param == "by import path":
            return f"added.{attribute}"
        monkeypatch.setitem(registry.REGISTRY[kind], name, f"added.{attribute}")
        return name

    return write


def run_and_read(matrix, client):
    run_successfully(matrix, client, out="out")
    return pd.read_parquet("out/cells.parquet"), read_report("out").partition("<script>")[0]


def test_table_model_can_be_added(matrix, client, add_module):
    del matrix["demand"]
    name = add_module("ssl model", "halves", "Halves", TABLE_MODEL)
    matrix["datasets"]["gateway"]["views"] = [["nc", "cs", "mc", "bw"], ["di", "ar", "rs", "ms"]]
    matrix["ssl"] |= {"models": [name, "co-training"], "pseudo_weight": 0.3}
    cells, report = run_and_read(matrix, client)
    expected, actual = (
        cells[cells["model"] == model][["fraction", "admitted", "mae"]] for model in ("co-training", name)
    )
    assert actual.values.tolist() == expected.values.tolist()
    assert actual["admitted"].max() > 0
    assert f"<td>{name}</td><td>its supervised counterpart</td>" in report


def test_demand_model_can_be_added(matrix, client, files, add_module):
    del matrix["ssl"]
    matrix["demand"]["models"] = [name := add_module("demand model", "hour", "Hour", DEMAND_MODEL), "median"]
    cells, report = run_and_read(matrix, client)
    expected = (read_swf_fields(files / "jobs.swf")["run_time"][2700:] - 3600).abs().mean()
    assert cells.set_index("model")["mae"][name] == pytest.approx(expected)
    assert f"<td>{name}</td><td>median</td>" in report


def test_reader_can_be_added(matrix, client, files, add_module):
    del matrix["ssl"]
    fields = read_swf_fields(files / "jobs.swf").rename(columns={"submit_time": "qtime", "run_time": "walltime"})
    fields[["qtime", "wait_time", "walltime", "user", "requested_time"]].to_csv("log", index=False)
    matrix["datasets"]["log"] = {"path": "log", "format": add_module("format", "pbs", "Pbs", READER)}
    matrix["demand"]["datasets"] = ["jobs", "log"]
    cells, report = run_and_read(matrix, client)
    errors = cells.query("model == 'user-last'")["mae"]
    assert errors.nunique() == 1 < len(errors)
    assert "<h2>log</h2>" in report


def test_metric_can_be_added(matrix, client, add_module):
    name = add_module("metric", "worst", "WORST", METRIC)
    matrix["ssl"] |= {"models": ["chi"], "task": "regression", "metrics": [name, "rmse"]}
    matrix["demand"] |= {"models": ["tree", "median"], "metrics": [name]}
    cells, report = run_and_read(matrix, client)
    predictions = pd.read_parquet("out/predictions.parquet").eval("error = abs(truth - predicted)")
    primary = cells[cells["selected"].fillna(True)].set_index("model")
    assert primary["worst"].to_dict() == pytest.approx(predictions.groupby("model")["error"].max().to_dict())
    assert primary["mae"]["chi"] < primary["rmse"]["chi"] < primary["worst"]["chi"]
    assert report.count("largest error") == 2


def test_study_can_be_added(matrix, client, cli, gateway, add_module):
    name = add_module("study", "toy", "Toy", STUDY)
    matrix = {"datasets": matrix["datasets"], name: {"datasets": ["gateway"], "levels": [0, 1000]}}
    cells, report = run_and_read(matrix, client)
    assert cells[["study", "level"]].values.tolist() == [["toy", 0], ["toy", 1000]]
    assert cells["mae"].tolist() == pytest.approx([abs(gateway[1] - level).mean() for level in (0, 1000)])
    assert "toy: gateway (simulated)" in report
    Path("added.py").write_text("raise SystemExit('a stored run had this imported')")
    cli("report", "out")
    assert "added.Constant" in read_report("out")
    assert "Regressions: 0" in cli("compare", "out", "out").stdout


def test_registry_lists_all_semi_supervised_models():
    subclasses = {
        name for name, path in registry.REGISTRY["ssl model"].items() if issubclass(import_object(path), SemiSupervised)
    }
    assert subclasses == set(registry.SEMI_SUPERVISED)


def test_harness_names_no_study_model_or_format():
    names = {name for kind in registry.REGISTRY for name in registry.list_names(kind) if kind != "metric"}
    # These are everyday words too.
    pattern = re.compile(rf"\b({'|'.join(names - {'table', 'jobs', 'median', 'request', 'random'})})\b", re.IGNORECASE)
    paths = [
        path for part in ("runner", "store", "report", "dashboard", "cli") for path in (PACKAGE / part).rglob("*.py")
    ]
    assert [(path.name, word) for path in paths for word in pattern.findall(path.read_text())] == []


def test_packages_are_small_and_no_module_only_re_exports():
    for directory in (path.parent for path in PACKAGE.rglob("__init__.py")):
        assert len(list(directory.glob("*.py"))) <= 18, directory
    for path in (path for path in PACKAGE.rglob("*.py") if path.name != "__init__.py"):
        statements = ast.parse(path.read_text()).body[1:]
        assert not all(isinstance(statement, ast.Import | ast.ImportFrom) for statement in statements), path
