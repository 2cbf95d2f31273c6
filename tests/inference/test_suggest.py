import itertools
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import confssl
from confssl import InputError, Tuner, suggest
from confssl.cli.app import app

GRID = pd.DataFrame(
    itertools.product([1, 2, 4, 8, 16, 32], ["-O1", "-O2", "-O3"], [True, False]), columns=["threads", "flag", "cache"]
)
MATRIX = """
[datasets.mine]
path = "runs.csv"
target = "seconds"
goal = "minimise"
constraints = ["threads > 1"]
[datasets.mine.variables]
threads = { range = [1, 32] }
flag = { levels = ["-O1", "-O2", "-O3"] }
cache = { levels = [true, false] }
"""


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate_seconds(threads, flag, cache):
    """The optimum is at 8 threads, -O2 and the cache enabled."""
    return (64 / threads + threads) * {"-O1": 1.6, "-O2": 1.0, "-O3": 1.2}[flag] * (1 if cache else 1.5)


def measure(rows):
    values = np.array([simulate_seconds(*row) for row in rows.itertuples(index=False)])
    return rows.assign(seconds=values, watts=values * np.random.default_rng(0).uniform(3, 3.3, len(rows)))


def run_step(text, name="runs.csv", **options):
    Path(name).write_text(text)
    return suggest(name, **{"minimise": "seconds", "count": 100, "as_text": True, **options})


def run_command(*arguments, status=0):
    result = CliRunner().invoke(app, ["suggest", *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_shell_loop_from_header_only_log_finds_optimum():
    Path("matrix.toml").write_text(MATRIX)
    lines = ["threads,flag,cache,seconds,watts"]
    for _ in range(9):
        Path("runs.csv").write_text("\n".join(lines) + "\n")
        result = run_command("matrix.toml", "--minimise", "--count", "3", "--shell")
        for threads, flag, cache in map(shlex.split, result.stdout.splitlines()):
            value = simulate_seconds(int(threads), flag, {"true": True, "false": False}[cache])
            lines.append(
                f"{threads},{flag},{cache}," + ("timeout,timeout" if int(threads) > 24 else f"{value},{value * 3}")
            )
    runs = pd.read_csv("runs.csv")
    assert not runs.duplicated(list(GRID)).any() and runs["threads"].min() > 1
    best = suggest("matrix.toml")
    assert best.best_value < 16.7 and best.best["flag"] == "-O2" and best.summary in result.stderr
    assert "flag=-O2, cache=true" in best.summary and "failed" in best.summary and "watts is left out" in best.summary


@pytest.mark.parametrize("layout", ["filled in", "appended", "apart"])
def test_file_based_search_matches_tuner(layout):
    tuner, runs = Tuner(GRID, "maximise"), measure(GRID)[:0]
    GRID.to_csv("all.csv", index=False)
    for _ in range(4):
        table = runs.reindex(GRID.index).assign(**GRID) if layout == "filled in" else pd.concat([GRID, runs])
        (runs if layout == "apart" else table).to_csv("runs.csv", index=False)
        suggestion = suggest(
            "runs.csv", maximise="Seconds", count=4, candidates="all.csv" if layout == "apart" else None
        )
        rows = tuner.ask(4)
        assert suggestion.rows.astype(str).to_numpy().tolist() == rows.astype(str).to_numpy().tolist()
        runs = pd.concat([runs, measure(rows)])
        tuner.tell(rows, runs["seconds"][-4:])


def test_failed_and_running_rows_are_not_suggested():
    cells = ["failed", "Timeout after 60 s", "inf", "NaN", "OOM", "exit 137", "-1", "running", "", "todo", "3,5", "9"]
    suggestion = run_step("n;seconds\n" + "".join(f"{n:02};{cell}\n" for n, cell in enumerate(cells)))
    assert sorted(suggestion.rows["n"]) == ["08", "09"]
    assert "3.5, with n=10 (2 measured, 7 failed, 1 running)" in suggestion.summary


@pytest.mark.parametrize(
    ("name", "success", "failure"), [("status", "ok", "crashed"), ("exit_code", 0, 1), ("ok", "yes", "no")]
)
def test_status_column_marks_failures(name, success, failure):
    suggestion = run_step(f"n,{name},seconds\n1,{failure},0.1\n2,{failure},\n3,{success},5\n4,,\n")
    assert (suggestion.rows.to_dict("list"), suggestion.best_value) == ({"n": ["4"]}, 5)


def test_optional_or_status_like_setting_is_kept():
    suggestion = run_step(
        "codec,level,timeout,seconds\ngzip,1,0,3\ngzip,1,1,4\ngzip,9,0,5\ngzip,9,1,6\nnone,,0,\nnone,,1,\n"
    )
    assert list(suggestion.rows) == ["codec", "level", "timeout"] and len(suggestion.rows) == 2


def test_labels_stay_text_and_plain_numbers_are_parsed():
    suggestion = run_step("version,n,seconds\n1.9,1,3\n1.10,2,4\n1.1,4,\n", as_text=False)
    assert suggestion.rows.to_dict("records") == [{"version": "1.1", "n": 4}]


def test_second_output_is_not_setting():
    table = measure(GRID)[["watts", *GRID, "seconds"]]
    assert list(run_step(table[3:].to_csv(index=False)).rows) == list(GRID)
    assert list(run_step(table.assign(seconds=None).to_csv(index=False)).rows) == list(GRID)
    with pytest.raises(InputError, match="if 'watts' is a setting"):
        run_step(table[::7].to_csv(index=False))
    assert len(run_step(table[::7].to_csv(index=False), drop=["watts"]).rows) == len(GRID) - 6


def test_identifier_is_returned_and_where_restricts_search():
    suggestion = run_step(GRID.rename_axis("id").to_csv(), where="threads == 4 and cache")
    assert sorted(suggestion.rows["id"]) == ["12", "14", "16"] and suggestion.best is None
    Path("matrix.toml").write_text(MATRIX.replace("[1, 32]", "[1, 100000]").replace("runs.csv", "later.csv"))
    assert set(suggest("matrix.toml", where="threads == 7777", count=9).rows["threads"]) == {7777}


def test_related_tables_are_passed_to_tuner():
    other = measure(GRID)
    other.to_csv("other.csv", index=False)
    GRID.to_csv("runs.csv", index=False)
    matrix = (
        MATRIX.partition("constraints")[0] + 'related = "old"\n[datasets.old]\npath = "other.csv"\ntarget = "seconds"'
    )
    Path("matrix.toml").write_text(matrix)
    expected = Tuner(GRID, related=[(GRID, other["seconds"])]).ask(3)["threads"].tolist()
    assert suggest("runs.csv", minimise="seconds", related="other.csv", count=3).rows["threads"].tolist() == expected
    assert suggest("matrix.toml", count=3).rows["threads"].tolist() == expected


def test_related_target_in_same_file_is_not_setting():
    """Rounded to a few values, the related target resembles a setting."""
    old = (measure(GRID)["seconds"] / 40).round() + 1
    GRID.assign(old=old, seconds=np.nan).to_csv("runs.csv", index=False)
    matrix = MATRIX.partition("constraints")[0] + 'related = "old"\n[datasets.old]\npath = "runs.csv"\ntarget = "old"'
    Path("matrix.toml").write_text(matrix)
    assert list(suggest("matrix.toml").rows) == list(GRID)


def test_search_from_parquet_file_and_saved_model():
    table = measure(GRID).drop(columns="watts")
    table.assign(seconds=table["seconds"].where(table.index > 1, [np.inf, *[np.nan] * 35])).to_parquet("runs.parquet")
    assert suggest("runs.parquet", minimise="seconds", count=5).rows.to_numpy().tolist() == [[1, "-O1", False]]
    table[1:].to_csv("runs.csv", index=False)
    confssl.save_model(confssl.fit("runs.csv", "seconds"), "model")
    result = run_command("model", "--minimize")
    assert result.stdout == "threads,flag,cache\n1,'-O1,True\n" and "as the model estimates it" in result.stderr


def test_command_exits_with_1_when_exhausted_and_protects_inputs():
    Path("runs.csv").write_text("threads,seconds\n1,5\n2,failed\n")
    assert "No candidate is left" in run_command("runs.csv", "--maximise", "--target", "seconds", status=1).stderr
    Path("matrix.toml").write_text(MATRIX)
    with pytest.raises(InputError, match=r"runs\.csv"):
        run_command("matrix.toml", "--out", "runs.csv", "--overwrite")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("n,secnds\n1,\n", {}, "Did you mean 'secnds'"),
        ("n,seconds\n1,12.5s\n2,\n3,4\n", {}, "line 2"),
        ("n,seconds\n1,fast\n2,slow\n", {}, "must be a measured number"),
        ("n,time\n1,41.5\n2,\n3,12.8\n", {}, "'time' looks like an output"),
        ("n,time\n1,41.5\n2,20.3\n3,12.8\n", {}, "'time' looks like an output"),
        ("n,flag,time\n1,a,40\n1,b,20\n2,a,20\n2,b,10\n", {}, "'time' looks like an output"),
        (f"n,seconds\n{2**60},3\n{2**60 + 1},\n-5,\n", {}, "equal as floats"),
        ("n,seconds\n", {}, "which values 'n' can take"),
        ("n,seconds\n1,\n", {"maximise": "seconds"}, "not both"),
        ("n,seconds\n1,\n", {"minimise": True}, "name the column"),
        ("n,seconds\n1,\n", {"where": "m > 1"}, "no setting 'm'"),
        ("n,seconds\n1,\n", {"where": "n > 1"}, "no candidate meets"),
        ("n,seconds\n1,\n", {"drop": ["m"]}, "no column is named 'm'"),
        ("n,seconds\n1,\n", {"related": ["runs.csv"]}, "nothing to learn from"),
    ],
)
def test_invalid_input_raises_specific_error(text, options, message):
    with pytest.raises(InputError, match=message):
        run_step(text, **options)


@pytest.mark.parametrize("first", [2**60, -(2**60)])
def test_large_integers_are_distinct_levels(first):
    masks = [first, first + 1, first + 2]
    rows = run_step(f"mask,seconds\n{first},3\n{masks[1]},\n{masks[2]},\n").rows
    assert sorted(map(int, rows["mask"])) == masks[1:]
    Path("matrix.toml").write_text(f'[datasets.a]\npath = "new.csv"\ntarget = "y"\nvariables.mask.levels = {masks}')
    assert sorted(map(int, suggest("matrix.toml", minimise=True, count=3).rows["mask"])) == masks
    for candidates in ({"mask": masks}, pd.DataFrame({"mask": masks})):
        tuner = Tuner(candidates)
        tuner.tell(pd.DataFrame({"mask": masks[1:2]}), [1.0])
        assert sorted(tuner.ask(3)["mask"]) == masks[::2]


@pytest.mark.parametrize(
    ("header", "rows", "formula"),
    [
        ("nodes,slots", "1,4 2,8 4,16 8,32", "'slots' is 4 \\* nodes"),
        ("nodes,cores,slots", "1,4,4 2,4,8 2,8,16 4,8,32 8,8,64", "'slots' is nodes \\* cores"),
        ("readers,writers,threads", "1,1,2 2,2,4 6,2,8 8,8,16 2,8,10", "'threads' is readers \\+ writers"),
    ],
)
def test_unconfirmed_formula_raises(header, rows, formula):
    text = f"{header},seconds\n" + "".join(f"{row},{9.5 - index}\n" for index, row in enumerate(rows.split()))
    with pytest.raises(InputError, match=formula):
        run_step(text)
    assert len(run_step(text + ",".join(["8"] * len(header.split(","))) + ",2.5\n", count=1).rows) == 1


@pytest.mark.parametrize("success", ["COMPLETE", "OK."])
def test_result_with_unsuccessful_status_is_not_best(success):
    suggestion = run_step(f"n,seconds,state\n1,9,{success}\n2,3,PRUNED\n4,,FAIL\n8,,RUNNING\n16,,WAITING\n")
    assert (suggestion.rows.to_dict("list"), suggestion.best_value) == ({"n": ["16"]}, 9)
    assert "(1 measured, 2 failed, 1 running)" in suggestion.summary
    assert "A state of 'PRUNED' is treated as a failed run." in suggestion.summary


def test_dataframe_source_raises():
    with pytest.raises(InputError, match=r"not a DataFrame.*confssl\.Tuner"):
        suggest(GRID, minimise="seconds")
