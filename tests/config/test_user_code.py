"""A stored cell or cache entry is keyed by the data and the code that actually produced it."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest

import confssl
from confssl import InputError
from confssl.api import execute_plan
from confssl.config.loader import load_matrix
from confssl.config.schema import EstimatorConfig
from confssl.config.user_code import UserModules, import_object
from confssl.core.console import create_console
from confssl.runner.cluster import ClusterOptions
from confssl.studies.planning import plan_run
from tests.helpers import drop_timings

MODEL = """
import importlib, json, sys
from pathlib import Path
from sklearn.dummy import DummyRegressor
{header}
class Model(DummyRegressor):
    def predict(self, X):
        {body}
        return super().predict(X) * 0 + LEVEL
"""
LAYOUTS = {
    "import": ("from levels import LEVEL", "", "levels.py"),
    "inside a function": ("", "from levels import LEVEL", "levels.py"),
    "through a package": ("from kit import LEVEL", "", "kit/inner/levels.py"),
    "a computed name": ("LEVEL = importlib.import_module('lev' + 'els').LEVEL", "", "levels.py"),
    "another directory": ("sys.path.append(str(Path(__file__).parent / 'lib'))", "from far import LEVEL", "lib/far.py"),
    "a data file": ("", "LEVEL = float(Path(__file__).with_name('level.txt').read_text()[8:])", "level.txt"),
    "in a subdirectory": ("", "LEVEL = float((Path(__file__).parent / 'in' / 'l.txt').read_text()[8:])", "in/l.txt"),
    "a name computed late": ("NAME = 'levels'", "LEVEL = importlib.import_module(NAME).LEVEL", "levels.py"),
}


@pytest.fixture
def matrix(matrix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    del matrix["ssl"]
    matrix["demand"]["models"] = ["mine.Model", "median"]
    return matrix


def write_file(path, text):
    """Give every version the same size and time, which Python's bytecode cache cannot distinguish."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    os.utime(path, (1e9, 1e9))


def get_model_error(cells):
    return cells.set_index("model")["mae"]["mine.Model"]


def run_plan(plan, client):
    with ExitStack() as stack:
        return execute_plan(plan, Path("out"), False, ClusterOptions(), client, create_console(True), stack).run.table


@pytest.mark.parametrize("layout", LAYOUTS)
def test_editing_imported_module_reruns_its_cells(matrix, client, layout):
    header, body, helper = LAYOUTS[layout]
    write_file("mine.py", MODEL.format(header=header, body=body))
    write_file("kit/__init__.py", "from .inner.levels import LEVEL")
    runs = []
    for level in ("1e8", "2e8", "2e8"):
        write_file(helper, f"LEVEL = {level}")
        write_file("plots.py", f"version = {len(runs)}")
        runs.append(confssl.run(matrix, out="out", client=client))
    assert get_model_error(runs[1]) - get_model_error(runs[0]) == pytest.approx(1e8)
    assert runs[0]["seconds"][0] == runs[1]["seconds"][0], "the median was not reused"
    pd.testing.assert_frame_equal(runs[1], runs[2])


def test_editing_nested_estimator_reruns_its_cells(matrix, client):
    inner = {"regressor": {"class": "inner.Model"}}
    matrix["estimators"] = {"mine.Model": {"class": "sklearn.compose.TransformedTargetRegressor", "params": inner}}
    errors = []
    for level in (1e8, 2e8):
        write_file("inner.py", MODEL.format(header=f"LEVEL = {level}", body=""))
        errors.append(get_model_error(confssl.run(matrix, out="out", client=client)))
    assert errors[1] - errors[0] == pytest.approx(1e8)


@pytest.mark.parametrize(("value", "edited"), [("levels", "deep.py"), ("w.txt", "w.txt"), (Path("w.txt"), "w.txt")])
def test_fingerprint_covers_modules_and_files_named_by_parameters(matrix, tmp_path, value, edited):
    """The file in the working directory is hashed, although one with the same name is beside the code."""
    write_file("code/mine.py", MODEL.format(header="", body="LEVEL = importlib.import_module(self.constant).LEVEL"))
    write_file("code/levels.py", "from deep import LEVEL")
    write_file("code/w.txt", "other")
    estimator, fingerprints = EstimatorConfig(class_path="mine.Model", params={"constant": value}), []
    for level in (1, 2, 2):
        write_file(f"code/{edited}" if edited.endswith(".py") else edited, f"LEVEL = {level}")
        with UserModules(tmp_path / "code"):
            fingerprints.append(estimator.compute_fingerprint())
    assert fingerprints[0] != fingerprints[1] == fingerprints[2]


def test_edit_after_start_does_not_affect_run(matrix, client):
    write_file("mine.py", MODEL.format(header="", body="from levels import LEVEL"))
    write_file("levels.py", "LEVEL = 1e8")
    plan = plan_run(load_matrix(matrix))
    write_file("levels.py", "LEVEL = 2e8")
    assert get_model_error(run_plan(plan, client)) == pytest.approx(1e8, rel=1e-3)


@pytest.mark.parametrize(("name", "study"), [("jobs", "demand"), ("gateway", "ssl")])
def test_data_replaced_after_start_is_neither_scored_nor_cached(matrix, client, name, study):
    dataset_config = matrix["datasets"][name]
    original = Path(dataset_config["path"]).read_text() + "\n"  # Not yet in the cache.
    write_file(path := Path(dataset_config["path"]).name, original)
    matrix = {"datasets": {name: dataset_config | {"path": path}}, study: {"datasets": [name], "repeats": 1}}
    matrix[study]["models"] = ["median" if study == "demand" else "chi"]
    plan = plan_run(load_matrix(matrix))
    write_file(path, original.replace("1", "3"))
    with pytest.raises(InputError, match="changed after the run began"):
        run_plan(plan, client)
    write_file(path, original)
    restored = run_plan(plan, client)
    matrix["datasets"][name] = dataset_config
    pd.testing.assert_frame_equal(drop_timings(restored), drop_timings(confssl.run(matrix, client=client)))


@pytest.mark.parametrize("added", ["models/deep/er/new.py", "new.py"])
def test_code_versions_cover_every_directory(tmp_path, added):
    def compute_fingerprint():
        script = "from confssl.config.user_code import get_code_versions; print(get_code_versions())"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)

    shutil.copytree(Path(confssl.__file__).parent, tmp_path / "confssl")
    write_file(tmp_path / "confssl" / added, "a = 1")
    before = compute_fingerprint()
    write_file(tmp_path / "confssl" / added, "a = 2")
    assert compute_fingerprint() != before


def test_snapshot_keeps_package_resources_and_restores_the_process(tmp_path):
    write_file(tmp_path / "kit/__init__.py", "")
    write_file(tmp_path / "kit/level.txt", "7")
    write_file(
        tmp_path / "kit/inner/reader.py",
        "from importlib.resources import files\nTEXT = (files('kit') / 'level.txt').read_text()",
    )
    original_path = list(sys.path)
    with UserModules(tmp_path):
        assert import_object("kit.inner.reader.TEXT") == "7"
        assert sys.modules["kit.inner.reader"].__file__ == str(tmp_path / "kit/inner/reader.py")
    assert sys.path == original_path
    assert not {"kit", "kit.inner", "kit.inner.reader"} & sys.modules.keys()


def test_later_snapshot_with_other_code_shadows_earlier_one(tmp_path):
    write_file(tmp_path / "levels.py", "LEVEL = 1")
    with UserModules(tmp_path) as first:
        import_object("levels.LEVEL")
        write_file(tmp_path / "levels.py", "LEVEL = 2")
        with UserModules(tmp_path) as second:
            assert import_object("levels.LEVEL") == 2
            assert (first.is_shadowed(), second.is_shadowed()) == (True, False)
        assert import_object("levels.LEVEL") == 1
