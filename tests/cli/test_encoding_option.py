"""`--encoding` reaches every file that a command reads. The default would decode these files as Windows-1252."""

import tomllib
from itertools import product

import pandas as pd
import pytest
from typer.testing import CliRunner

import confssl
from confssl.cli.app import app

SITES = ["Łódź", "Plzeň", "Győr"]


@pytest.fixture(autouse=True)
def _write_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.DataFrame(product(SITES, [1, 2, 4, 8, 16]), columns=["site", "cores"])
    table.to_csv("all.csv", index=False, encoding="cp1250")
    table["seconds"] = 64 / table["cores"] * table["site"].map(dict(zip(SITES, [1, 2, 3], strict=True)))
    table[1:].to_csv("runs.csv", index=False, encoding="cp1250")


def run_command(command):
    result = CliRunner().invoke(app, [*command.split(), "--encoding", "cp1250"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_init_writes_encoding_to_matrix(tmp_path):
    run_command("init runs.csv --target seconds")
    text = (tmp_path / "runs.toml").read_text(encoding="utf-8")
    assert tomllib.loads(text)["datasets"]["runs"]["encoding"] == "cp1250"
    assert all(site in text for site in SITES)


def test_saved_model_is_fitted_and_applied_with_encoding():
    run_command("fit runs.csv --target seconds")
    assert set(confssl.load_model("model.confssl").measured["site"]) == set(SITES)
    assert all(site in run_command("predict model.confssl all.csv") for site in SITES)
    assert "Łódź,1," in run_command("suggest model.confssl --candidates all.csv")
    assert "Łódź," in run_command("suggest model.confssl --candidates all.csv --cost cores --at-most 12")


def test_augment_and_search_use_encoding():
    assert "Łódź,1," in run_command("augment runs.csv --target seconds")
    assert run_command("suggest runs.csv --minimise seconds --candidates all.csv") == "site,cores\nŁódź,1\n"


@pytest.mark.parametrize(
    "command",
    ["init runs.csv --target seconds", "fit runs.csv --target seconds", "suggest runs.csv --minimise seconds"],
)
def test_unknown_encoding_raises(command):
    with pytest.raises(confssl.InputError, match="cp9999"):
        CliRunner().invoke(app, [*command.split(), "--encoding", "cp9999"], catch_exceptions=False)
