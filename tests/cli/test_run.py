import pytest

import confssl
from confssl.cli.run import validate_plan
from confssl.config.loader import load_matrix
from confssl.data.simulated_gateway import simulate_gateway
from confssl.data.simulated_jobs import simulate_jobs
from confssl.studies.planning import plan_run

EXPECTED_REASONS = {
    "thirty": "asks for 40 of its 30 configurations",
    "five": "only 5 different configurations",
    "flat": "one class",
    "brief": "too few jobs",
}


@pytest.fixture
def short_matrix(matrix, tmp_path):
    """A matrix with four data sets that have too few rows, followed by two that have enough."""
    flat = simulate_gateway(2000).assign(p=[2] + [1] * 1999)
    for name, table in {"thirty": simulate_gateway(30), "five": simulate_gateway(5), "flat": flat}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
        matrix["datasets"][name] = {"path": str(tmp_path / f"{name}.csv"), "target": "p", "pool": 50}
    (tmp_path / "brief.swf").write_text(simulate_jobs(9))
    matrix["datasets"]["brief"] = {"path": str(tmp_path / "brief.swf")}
    matrix["ssl"] |= {"datasets": ["thirty", "five", "flat", "gateway"], "labelled": [20, 40], "models": ["chi"]}
    matrix["demand"] |= {"datasets": ["brief", "jobs"], "models": ["median"]}
    return matrix


def test_short_dataset_fails_only_its_cells(short_matrix, client, tmp_path):
    table = confssl.run(short_matrix, out=tmp_path / "out", client=client, quiet=True)
    passed = table[table["status"] == "ok"]
    assert sorted(passed["dataset"]) == ["gateway", "gateway", "jobs", "thirty"]
    for name, reason in EXPECTED_REASONS.items():
        assert set(table.loc[table["dataset"] == name, "error"].dropna().str.contains(reason)) == {True}
    assert EXPECTED_REASONS["thirty"] in (tmp_path / "out/report.html").read_text()


def test_dry_run_lists_each_short_dataset(short_matrix, capsys):
    short_matrix["ssl"]["models"] = ["sklearn.dummy.DummyRegressor"]
    validate_plan(plan_run(load_matrix(short_matrix)))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(EXPECTED_REASONS)
    for line, (name, reason) in zip(lines, EXPECTED_REASONS.items(), strict=True):
        assert line.startswith(f"Too short: {name}.")
        assert reason in line


def test_dry_run_fits_model_on_next_sufficient_table(short_matrix):
    short_matrix["estimators"] = {"mine": {"class": "sklearn.svm.SVR", "params": {"C": -1}}}
    short_matrix["ssl"] |= {"models": ["mine"], "labelled": 40}
    with pytest.raises(confssl.InputError, match="mine fails on gateway"):
        validate_plan(plan_run(load_matrix(short_matrix)))


def test_malformed_input_stops_run(short_matrix, client, tmp_path):
    with pytest.raises(confssl.InputError, match="Label at least 8"):
        confssl.run(short_matrix | {"ssl": short_matrix["ssl"] | {"labelled": 5}}, client=client, quiet=True)
    simulate_gateway(5).assign(p="fast").to_csv(tmp_path / "five.csv", index=False)
    with pytest.raises(confssl.InputError, match="must be a measured number"):
        confssl.run(short_matrix, client=client, quiet=True)
