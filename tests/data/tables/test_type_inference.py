"""Labels that look like numbers, and the preservation of the spelling of cells."""

import io

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl import InputError
from confssl.config.dataset import DatasetConfig
from confssl.core.files import format_csv
from confssl.data.tables.measurements import load_measurements
from confssl.data.tables.reader import load_table
from tests.helpers import FILES_DIRECTORY

CASES = FILES_DIRECTORY / "cases" / "tables"
LEVELS = {
    "n": ["1", "2", "4", "20000000000"],
    "on": ["True", "False"],
    "id": ["007", "010"],
    "size": ["1e3", "2e3"],
    "rate": ["0.5", "1.0"],
}


def write_column(directory, cells, name="x"):
    rows = [f"{cell},{n},{n + 1}" for n, cell in enumerate(cells)]
    (directory / "t.csv").write_text("\n".join([f"{name},n,y", *rows]))
    return directory / "t.csv"


def round_trip_csv(table):
    return pd.read_csv(io.StringIO(format_csv(table)), dtype=str, keep_default_na=False)


@pytest.fixture(scope="module")
def versions():
    return confssl.fit(CASES / "versions.csv", "y")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model of simulated rows, saved and loaded again."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("spelling")
    table = pd.DataFrame({name: rng.choice(levels, 30) for name, levels in LEVELS.items()})
    table.assign(y=rng.uniform(1, 2, 30)).to_csv(directory / "t.csv", index=False)
    confssl.save_model(confssl.fit(directory / "t.csv", "y"), directory / "m")
    return confssl.load_model(directory / "m")


@pytest.mark.parametrize(
    "cells",
    [
        "1.1 1.10",
        "2.1 2.10 2.2 2.5",
        "1.8 1.9 1.10 1.11",
        "3.9 3.10",
        "3.8 3.10 3.12 null",
        "0.8 0.9 0.10 0.11",
        "1.2 1.19 1.20 1.21",
        "1.2 1.3 1.4 1.2.3",
        " ".join(f"1.2.{n}" for n in range(15)),
        "007 7 8",
        "9007199254740992 9007199254740993",
        "-9007199254740992 -9007199254740993 4",
    ],
)
def test_numeric_labels_stay_distinct(tmp_path, cells):
    assert load_table(write_column(tmp_path, cells.split() * 3), "y")["x"].tolist() == cells.split() * 3


@pytest.mark.parametrize(
    "cells",
    [
        "0.5 0.50 0.25",
        "1 1.0 2 2.0",
        "0.1 0.10 0.2 0.20 0.9",
        "1.5 1.50 2.5",
        "1.05 1.1 1.10",
        "1.10 1.20 1.30",
        "1.10 1.25 1.5 2",
        "1.1 1.10 1.37 1.82",
        "007 008 010",
        "1e3 1000",
    ],
)
def test_inconsistently_formatted_numbers_stay_numbers(tmp_path, cells):
    actual = load_table(write_column(tmp_path, cells.split() * 3), "y")["x"]
    assert actual.tolist() == [float(cell) for cell in cells.split()] * 3


def test_versions_with_decimal_comma_are_labels(tmp_path):
    assert load_table(write_column(tmp_path, ['"1,1"', '"1,10"'] * 3), "y")["x"].nunique() == 2
    assert load_table(write_column(tmp_path, ['"0,5"', '"0,50"'] * 3), "y")["x"].tolist() == [0.5] * 6


def test_column_name_or_role_decides_type(tmp_path):
    cells = ["1.7", "1.70", "1.71"] * 4
    assert load_table(write_column(tmp_path, cells, "rust_version"), "y")["rust_version"].nunique() == 3
    assert load_table(write_column(tmp_path, cells, "conversion"), "y")["conversion"].nunique() == 2
    assert load_table(write_column(tmp_path, ["1.1", "1.10", "1.9"] * 4), "x")["x"].nunique() == 2


def test_ambiguous_versions_are_rejected_unless_declared(tmp_path):
    path = str(write_column(tmp_path, ["1.1", "1.2", "1.3"] * 4 + ["1.20"]))
    with pytest.raises(InputError, match=r"'x' has both 1\.2 and 1\.20, which may be one number or two versions"):
        load_table(path, "y")
    for shape, levels in (("category", 4), ("rising", 3)):
        config = DatasetConfig(path=path, target="y", variables={"x": {"shape": shape}})
        assert load_measurements(path, config).configurations["x"].nunique() == levels


def test_typo_among_numbers_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"holds numbers, but here it has '0\.5\.1'"):
        load_table(write_column(tmp_path, ["0.5", "0.7"] * 5 + ["0.5.1"]), "y")


def test_versions_get_distinct_predictions(versions, tmp_path):
    new = CASES / "versions_new.csv"
    for rows in (new, pd.read_csv(new, dtype=str)):
        predictions = versions.predict(rows)
        assert predictions["opt"].tolist() == ["1.1", "1.9", "1.10", "1.11"]
        assert predictions["predicted"][[0, 2]].tolist() == pytest.approx([364, 1456], rel=0.1)
    (tmp_path / "one.csv").write_text("threads,batch,opt\n4,20,1.10\n")
    assert versions.predict(tmp_path / "one.csv")["predicted"].item() == pytest.approx(1456, rel=0.1)


def test_number_matches_label_only_if_unique(versions, tmp_path):
    rows = pd.read_csv(CASES / "versions_new.csv")
    rows.to_parquet(tmp_path / "new.parquet")
    for source in (rows, tmp_path / "new.parquet"):
        with pytest.raises(InputError, match=r"could be 1\.1 or 1\.10"):
            versions.predict(source)
    python = confssl.fit(write_column(tmp_path, ["3.9", "3.10"] * 6), "y")
    assert python.predict(pd.DataFrame({"x": [3.10], "n": 3}))["extrapolated"].item() == ""


def test_labels_must_be_compared_in_quotes(versions):
    assert set(versions.to_measure(3, where="opt == '1.10'")["opt"]) == {"1.10"}
    with pytest.raises(InputError, match="holds labels"):
        versions.to_measure(3, where="opt >= 1.9")
    with pytest.raises(InputError, match="holds labels"):
        load_measurements(str(CASES / "versions.csv"), DatasetConfig(path="t.csv", target="y", keep="opt != 1.9"))


def test_cell_spelling_is_preserved(model, tmp_path):
    text = "n,on,id,size,rate,note\n9007199254740993,True,007,1e3,1.10,null\n4,false,8,null,-,1.0\n"
    (tmp_path / "new.csv").write_text(text)
    expected = pd.read_csv(tmp_path / "new.csv", dtype=str, keep_default_na=False)
    predictions = model.predict(tmp_path / "new.csv")
    pd.testing.assert_frame_equal(round_trip_csv(predictions)[list(expected)], expected)
    chosen = round_trip_csv(model.to_measure(2, candidates=tmp_path / "new.csv"))[list(expected)]
    pd.testing.assert_frame_equal(chosen.sort_values("id", ignore_index=True), expected)
    assert model.predict(expected)["predicted"].tolist() == predictions["predicted"].tolist()


def test_plain_numbers_stay_numbers_in_python(model, tmp_path):
    (tmp_path / "new.csv").write_text("n,on,id,size,rate\n4,1,7,1000,1.0\n2,0,,1500.5,0.5\n")
    predictions = model.predict(tmp_path / "new.csv")
    assert predictions.dtypes[:5].tolist() == ["int64", "int64", "Int64", "float64", "float64"]
    assert (predictions["n"] * predictions["rate"]).tolist() == [4, 1]
    text = format_csv(model.predict(tmp_path / "new.csv", as_text=True)[list(LEVELS)])
    assert text == (tmp_path / "new.csv").read_text()


def test_parquet_cells_keep_their_type(model, tmp_path):
    rows = pd.DataFrame({"n": [2**53 + 1, 4], "on": [True, False], "id": "007", "size": 1000, "rate": np.float32(0.7)})
    rows.assign(seed=pd.array([2**60 + 1, None])).to_parquet(tmp_path / "new.parquet")
    lines = format_csv(model.predict(tmp_path / "new.parquet").iloc[:, :6]).splitlines()
    assert lines[1:] == [f"{2**53 + 1},True,007,1000,0.7,{2**60 + 1}", "4,False,007,1000,0.7,"]


def test_suggestions_use_spelling_of_table(model):
    for rows in (model.to_measure(9, as_text=True), model.cheapest("n * size", at_least=0.1, count=9, as_text=True)):
        assert len(rows) == 9
        assert all(set(round_trip_csv(rows)[name]) <= set(levels) for name, levels in LEVELS.items())
    assert model.to_measure(3).dtypes[["n", "rate"]].tolist() == ["int64", "float64"]


def test_predictions_with_decimal_commas_round_trip(model, tmp_path):
    (tmp_path / "new.csv").write_text("n;on;id;size;rate\n4;True;007;1.000;0,5\n2;False;010;2.000;0,75\n")
    predictions = model.predict(tmp_path / "new.csv")
    assert predictions["rate"].tolist() == ["0,5", "0,75"]
    (tmp_path / "out.csv").write_text(format_csv(predictions))
    with pytest.raises(InputError, match=r"'1\.000' in column 'size' may have a decimal mark"):
        load_table(tmp_path / "out.csv", "predicted")
    reloaded = load_table(tmp_path / "out.csv", "predicted", ",")
    assert reloaded[["size", "rate"]].to_numpy().tolist() == [[1000, 0.5], [2000, 0.75]]
    assert reloaded["predicted"].tolist() == predictions["predicted"].tolist()


def test_escaped_text_round_trips(tmp_path):
    table = pd.DataFrame({"flag": ["'-x", "-x", "''=1"], "y": ["-1 234", "-", "-1."]})
    (tmp_path / "t.csv").write_text(format_csv(table))
    actual = load_table(tmp_path / "t.csv", "y")
    assert actual["flag"].tolist() == table["flag"].tolist()
    np.testing.assert_array_equal(actual["y"], [-1234, np.nan, -1])


def test_measured_row_with_missing_setting_counts_as_measured(tmp_path):
    path = write_column(tmp_path, ["null", "1", "2"] * 4)
    with pytest.raises(InputError, match="every candidate has been measured"):
        confssl.fit(path, "y").to_measure(candidates=path)


def test_commands_write_spelling_of_table(cli, tmp_path):
    rows = [f"{n}.0,{n % 3 == 0},{n % 4},{n + 1}" for n in range(14)]
    (tmp_path / "t.csv").write_text("\n".join(["x,on,n,y", *rows]))
    cli("fit", "t.csv", "--target", "y")
    for command in ("predict model.confssl t.csv", "suggest model.confssl", "augment t.csv --target y"):
        lines = pd.Series(cli(*command.split()).stdout.splitlines()[1:])
        assert set(lines.str.match(r"\d+\.0,(True|False),\d,")) == {True}


@pytest.mark.parametrize(
    ("usual", "last", "expected"),
    [("{}", "007", "007"), ("{}.5", "NA", None), ("{},5", "1.234,5", 1234.5), ("n{}", "'-O2", "-O2")],
)
def test_last_of_many_distinct_cells_determines_type(tmp_path, usual, last, expected):
    cells = [*(usual.format(number) for number in range(1100)), last]
    (path := tmp_path / "t.csv").write_text("\n".join(["x;y", *(f"{cell};1" for cell in cells)]))
    actual = load_table(path, "y")["x"].iloc[-1]
    assert pd.isna(actual) if expected is None else actual == expected
