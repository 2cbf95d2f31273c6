import itertools
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from confssl import InputError, Tuner

LEVELS = {"threads": [1, 2, 4, 8, 16, 32], "codec": ["lz4", "zstd", "none"], "block": [0.1, 0.3, 0.7, 1.5]}
GRID = pd.DataFrame(itertools.product(*LEVELS.values()), columns=list(LEVELS))


def measure_seconds(rows):
    """A simulated system, best at 8 threads, zstd and 0.7."""
    codec = rows["codec"].map({"lz4": 1.3, "zstd": 1.0, "none": 2.0})
    return (64 / rows["threads"] + rows["threads"]) * codec * (1 + np.log(rows["block"] / 0.7) ** 2)


def run_search(tuner, measure, steps, count=1):
    for _ in range(steps):
        rows = tuner.ask(count)
        tuner.tell(rows, measure(rows))
    return tuner


@pytest.mark.parametrize(("goal", "sign"), [("minimise", 1), ("maximize", -1)])
def test_search_finds_optimum_in_third_of_table(goal, sign):
    tuner = run_search(Tuner(GRID, goal), lambda rows: sign * measure_seconds(rows), 12, 2)
    assert tuner.best.to_dict() == {"threads": 8, "codec": "zstd", "block": 0.7}
    assert (tuner.best.name, tuner.best_value) == (measure_seconds(GRID).idxmin(), sign * 16)
    assert list(tuner.history) == [*LEVELS, "value"] and tuner.history.index.is_unique


@pytest.mark.parametrize(
    "index", [[7] * 6, list("abcdef"), pd.MultiIndex.from_product([["x", "y"], [1, 1, 2]])], ids=str
)
def test_each_configuration_is_asked_once_with_its_index(index):
    table = pd.DataFrame({0: [1, 1, 2, None, None, 2], "mode": ["a", "a", None, "b", "b", "a"]}, index)
    tuner = Tuner(table)
    assert tuner.best is None and tuner.best_value is None and tuner.history.empty
    asked = pd.concat([tuner.ask(3), tuner.ask(3), tuner.ask()])
    expected = table.drop_duplicates()
    pd.testing.assert_frame_equal(asked.sort_values([0, "mode"]), expected.sort_values([0, "mode"]))
    tuner.tell(expected[:0:-1], [3, None, 1])
    assert tuner.best.name == expected.index[1]
    pd.testing.assert_frame_equal(tuner.pending, expected[:1])


def test_rows_are_matched_by_value():
    tuner = Tuner(GRID)
    tuner.tell(GRID[2:].astype({"threads": str, "block": "float32"}).assign(note="x"), measure_seconds(GRID[2:]))
    tuner.tell(GRID.iloc[1], np.inf)
    assert tuner.ask(5).index.tolist() == [0]
    assert tuner.history["value"].isna().sum() == 1


def test_best_is_legal_and_has_best_median():
    tuner = Tuner(GRID, knowledge={"constraints": ["threads <= 16"]})
    tuner.tell(GRID.iloc[[0, 0, 0, 1, 1, -1]], [1, 9, 9, 5, np.nan, 2])
    assert (tuner.best.name, tuner.best_value) == (1, 5)
    tuner.tell({"threads": 3, "codec": "gzip", "block": 0.2}, 4)
    assert tuner.best["codec"] == "gzip"
    assert sorted(tuner.ask(100).index) == list(range(2, 60))


def test_incumbent_ignores_runs_outside_constraints():
    table = pd.DataFrame(itertools.product([1, 8, 64], range(1, 17), range(10), range(4)), columns=["size", *"abc"])
    y = table.eval("size * (32 / a + a) * (1 + (b - 6) ** 2 / 20) * (1 + c / 5)")
    best_values = []
    for seed in range(5):
        tuner = Tuner(table, random_state=seed, knowledge={"constraints": ["size == 64"]})
        small_runs = table[table["size"] < 64].sample(10, random_state=seed)
        tuner.tell(small_runs, y[small_runs.index])
        best_values.append(run_search(tuner, lambda rows: y[rows.index], 12).best_value)
    assert np.median(best_values) < 1.1 * y[table["size"] == 64].min()


def test_series_of_values_is_aligned_or_rejected():
    tuner = Tuner(GRID)
    tuner.tell(GRID.loc[[5, 9]], pd.Series({9: 2.0, 5: 1.0}))
    tuner.tell(GRID.loc[[7, 1]], pd.Series([3.0, 4.0]))
    for rows, values in [([1, 0], pd.Series([1.0, 2.0])), ([3, 4], pd.Series({3: 1.0, 8: 2.0}))]:
        with pytest.raises(InputError, match="which row each belongs to"):
            tuner.tell(GRID.loc[rows], values)
    assert tuner.history["value"].to_dict() == {5: 1, 9: 2, 7: 3, 1: 4}


@pytest.mark.parametrize("levels", [LEVELS, {**LEVELS, "idle": range(1000)}], ids=["listed", "sampled"])
def test_pickle_and_history_resume_search(levels):
    tuner = run_search(Tuner(levels, random_state=3), measure_seconds, 2, 4)
    unpickled, replayed = pickle.loads(pickle.dumps(tuner)), Tuner(levels, random_state=3)
    replayed.tell(tuner.history, tuner.history["value"])
    assert (
        tuner.ask(2).to_numpy().tolist() == unpickled.ask(2).to_numpy().tolist() == replayed.ask(2).to_numpy().tolist()
    )


def test_related_table_is_used_in_sampled_space_and_reserved_rows_are_skipped():
    other = GRID.sample(50, random_state=0)
    tuner = Tuner({**LEVELS, "idle": range(1000)}, related=[(other, 3 * measure_seconds(other))])
    assert measure_seconds(pickle.loads(pickle.dumps(tuner)).ask()).item() <= 21
    tuner = Tuner(GRID)
    tuner.reserve(GRID[1:])
    assert tuner.ask(2).index.tolist() == [0] and len(tuner.pending) == len(GRID)


def test_declared_levels_keep_types_and_constraints():
    knowledge = {
        "variables": {
            "cache": {"levels": [True, False]},
            "nodes": {"range": [1, 3]},
            "total": {"formula": "2 * nodes"},
        },
        "one_hot": [["ssd", "disk"]],
        "constraints": ["total < 6", "not (cache and ssd)"],
    }
    rows = Tuner({"limit": [None, 5], "mode": ["auto", 2, None], "site": "here"}, knowledge=knowledge).ask(1000)
    assert len(rows.drop_duplicates()) == len(rows) == 2 * 3 * 2 * 3
    assert set(map(repr, rows["limit"])) == {"None", "5"} and set(rows["mode"]) == {"auto", 2, None}
    assert "".join(rows[name].dtype.kind for name in ("cache", "nodes", "total", "ssd")) == "biii"
    assert (rows["total"] == 2 * rows["nodes"]).all() and (rows["ssd"] + rows["disk"] == 1).all()
    with pytest.raises(InputError, match="total has a formula"):
        Tuner({"total": [2, 4]}, knowledge=knowledge)


def test_search_handles_forty_switches_under_tight_constraint():
    names = [f"s{number}" for number in range(40)]
    tuner = Tuner(dict.fromkeys(names, (0, 1)), knowledge={"constraints": [" + ".join(names) + " <= 4"]})
    runs = run_search(tuner, lambda rows: 20 - 4 * rows["s3"] - 3 * rows["s17"] - 2 * rows["s31"], 9, 5).history
    assert runs[names].sum(axis=1).max() <= 4 and not runs.duplicated().any() and runs.index.is_unique
    assert tuner.best_value <= 13


def test_sampler_finds_legal_rows_when_rejection_sampling_fails():
    pairs = [f"s{number} != s{number + 1}" for number in range(0, 50, 2)]
    rows = Tuner({f"s{number}": [False, True] for number in range(50)}, knowledge={"constraints": pairs}).ask(4)
    assert len(rows.drop_duplicates()) == 4 and all(rows.eval(pair).all() for pair in pairs)


def test_search_converges_on_continuous_ranges():
    ranges = {"x": {"range": [0, 1]}, "y": {"range": [-5.0, 5.0]}, "size": {"range": [16, 65536]}}

    def measure_distance(rows):
        return 1 + (rows["x"] - 0.3) ** 2 + (rows["y"] / 10 - 0.2) ** 2 + (np.log2(rows["size"] / 500) / 12) ** 2

    tuner = run_search(Tuner(knowledge={"variables": ranges}), measure_distance, 15, 2)
    assert tuner.best_value < 1.01 and isinstance(tuner.best["size"], int)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Tuner(GRID, "lowest"), "'minimise' or 'maximise'"),
        (lambda: Tuner(GRID[:0]), "no rows"),
        (lambda: Tuner(), "there are no candidates"),
        (lambda: Tuner("runs.csv"), "DataFrame or a dict"),
        (lambda: Tuner({"a": []}), "one or more"),
        (lambda: Tuner(GRID, random_state=-1), "random_state"),
        (lambda: Tuner(GRID[["block", "block"]]), "two columns"),
        (lambda: Tuner(GRID.assign(block=np.inf)), "'block' must hold finite"),
        (lambda: Tuner(GRID, knowledge={"constraints": ["thread < 4"]}), "Did you mean 'threads'"),
        (lambda: Tuner(LEVELS, knowledge={"constraints": ["threads < 0"]}), "no candidate meets"),
        (lambda: Tuner(knowledge={"variables": {"a": {"shape": "rising"}}}), "levels or its range"),
        (lambda: Tuner(GRID, related=(GRID, measure_seconds(GRID))), "not a pair of a table"),
        (lambda: Tuner(GRID).ask(0), "count"),
        (lambda: Tuner(GRID).tell([0, 1], [1, 2]), "rows must be a DataFrame"),
        (lambda: Tuner(GRID).tell(GRID[:2], [1]), "each of the 2 rows"),
        (lambda: Tuner(GRID).tell(GRID[:1], ["slow"]), "NaN for a failed run"),
        (lambda: Tuner(GRID).tell({"threads": 1}, 1), "no column 'codec'"),
        (lambda: Tuner(GRID).tell(GRID[:1].assign(threads="all"), 1), "'threads' must hold finite numbers"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_importing_tuner_loads_no_heavy_library():
    code = "import sys; from confssl import Tuner; assert not {'sklearn', 'scipy', 'dask'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
