"""The search, on simulated systems whose best configuration is known."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from confssl.config.dataset import Knowledge
from confssl.models.optimization.strategy import BayesianSearch
from confssl.models.transfer.related_tables import fit_related_models

NO_ROWS = np.arange(0)
GRID = pd.DataFrame(
    product([1, 2, 4, 8, 16, 32], range(7), ["lz4", "none", "zstd"], [0, 1], [0, 1]),
    columns=["threads", "level", "codec", "cache", "idle"],
)
SECONDS = (
    (64 / GRID["threads"] + GRID["threads"])
    * (1 + (GRID["level"] - 2) ** 2 / 8)
    * GRID["codec"].map({"lz4": 1.3, "none": 2, "zstd": 1})
    * (1.5 - GRID["cache"] / 2)
).to_numpy()


def make_search(table=GRID, seed=0, related=(), **shapes):
    knowledge = Knowledge(variables={name: {"shape": shape} for name, shape in shapes.items()})
    return BayesianSearch(table, knowledge, related, seed)


def run_search(search, values, budget, batch_size=1, maximise=False):
    measured = NO_ROWS
    while len(measured) < budget:
        is_available = ~np.isin(np.arange(len(values)), measured)
        chosen = search.choose(measured, values[measured], NO_ROWS, is_available, batch_size, maximise)
        assert len(set(chosen)) == batch_size
        assert is_available[chosen].all()
        measured = np.append(measured, chosen)
    return measured


def compute_mean_regret(budget, batch_size=1, **search_options):
    """Return the relative excess time of the best configuration found, averaged over four seeds."""
    best_seconds = [
        SECONDS[run_search(make_search(seed=seed, **search_options), SECONDS, budget, batch_size)].min()
        for seed in range(4)
    ]
    return np.mean(best_seconds) / SECONDS.min() - 1


@pytest.mark.parametrize("batch_size", [1, 4])
def test_search_approaches_optimum_in_24_of_504_rows(batch_size):
    assert compute_mean_regret(24, batch_size) < 0.05


@pytest.mark.parametrize("values", [1 / SECONDS, -SECONDS, 100 - SECONDS], ids=["rate", "negative", "either sign"])
def test_search_maximises(values):
    assert SECONDS[run_search(make_search(), values, 24, maximise=True)].min() < 1.15 * SECONDS.min()


def test_choice_depends_only_on_arguments_and_seed():
    measured = run_search(used_search := make_search(), SECONDS, 8)
    arguments = measured, SECONDS[measured], np.array([3]), ~np.isin(GRID.index, [*measured, 3]), 3, False
    assert used_search.choose(*arguments).tolist() == make_search().choose(*arguments).tolist()
    assert set(run_search(make_search(seed=1), SECONDS, 4)) != set(measured[:4])


def test_initial_rows_cover_every_switch_value_and_category():
    first = GRID.iloc[run_search(make_search(), SECONDS, 4, batch_size=4)]
    assert first[["codec", "cache", "idle"]].nunique().tolist() == [3, 2, 2]


def test_batch_and_pending_rows_repel_later_choices():
    line = pd.DataFrame({"x": np.linspace(0, 1, 400)})
    measured = np.array([0, 100, 200, 300, 399])
    search, is_available, values = make_search(line), ~np.isin(line.index, measured), np.array([3.0, 1, 3, 1, 3])
    batch = search.choose(measured, values, NO_ROWS, is_available, 3, False)
    assert np.diff(np.sort(batch)).min() > 10
    is_available[batch[0]] = False
    assert abs(search.choose(measured, values, batch[:1], is_available, 1, False) - batch[0]) > 10


@pytest.mark.parametrize("maximise", [False, True])
def test_declared_shapes_determine_first_row(maximise):
    shapes = {"cache": "rising", "threads": "falling", "level": "peaked" if maximise else "valley"}
    first = GRID.iloc[run_search(make_search(**shapes), SECONDS, 1, maximise=maximise)[0]]
    assert first[["cache", "threads", "level"]].tolist() == ([1, 1, 3] if maximise else [0, 32, 3])


def test_correct_shapes_reduce_regret_and_incorrect_ones_are_overridden():
    assert compute_mean_regret(6, cache="falling", threads="valley", level="valley") < compute_mean_regret(6) / 2
    assert compute_mean_regret(24, cache="rising", threads="peaked", level="falling") < 0.1


def test_related_tables_reduce_regret_and_misleading_ones_are_overridden():
    rows = np.random.default_rng(0).permutation(len(GRID))[:120]
    table, other = GRID.iloc[rows].drop(columns="idle"), 3 * SECONDS[rows] ** 0.8
    informative, opposite, shuffled = fit_related_models(
        [(table, other), (table, 1 / other), (table, other[::-1])], GRID, Knowledge()
    )
    assert compute_mean_regret(3, related=[informative]) < compute_mean_regret(3) / 4
    assert compute_mean_regret(8, related=[shuffled, informative]) < compute_mean_regret(8) / 2
    assert compute_mean_regret(20, related=[opposite]) < 0.1
    assert compute_mean_regret(6, related=[shuffled]) == compute_mean_regret(6)


def test_search_avoids_failing_region_but_explores_its_boundary():
    fails = (GRID["threads"] > 8) | (GRID["level"] < 2)
    measured = np.array([run_search(make_search(seed=seed), np.where(fails, np.nan, SECONDS), 30) for seed in range(4)])
    assert fails.to_numpy()[measured[:, 10:]].mean() < fails.mean() / 2
    assert np.where(fails, np.inf, SECONDS)[measured].min(axis=1).mean() < 1.1 * SECONDS.min()


def test_search_finds_successful_runs_when_every_corner_fails():
    succeeds = GRID["threads"].between(4, 8) & GRID["level"].between(2, 4)
    assert succeeds[run_search(make_search(), np.where(succeeds, SECONDS, np.nan), 24)].sum() >= 4


@pytest.mark.parametrize(
    "values",
    [[0.0], [7.0], [np.nan], [np.inf, -np.inf, 1, 2], [0, 0, 0, 5], [-1, 0, 1e12], [1e-300, 1e300], [-1e300, 1e300]],
)
def test_search_accepts_constant_extreme_and_non_finite_values(values):
    run_search(make_search(), np.resize(np.array(values, float), len(GRID)), 12, batch_size=3)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"same": [1] * 12}),
        pd.DataFrame({"missing": [np.nan, 1, 2, 4] * 3, "empty": np.nan, "text": ["a", None, "b"] * 4}),
        pd.DataFrame(np.eye(12, dtype=bool)).add_prefix("one_hot"),
        pd.DataFrame(np.random.default_rng(0).random((12, 300))).add_prefix("x"),
    ],
    ids=["constant", "missing", "one-hot", "wide"],
)
def test_search_exhausts_degenerate_tables(table):
    assert sorted(run_search(make_search(table), np.arange(12.0), 12, batch_size=3)) == list(range(12))


def test_repeated_runs_are_aggregated_by_median():
    measured = run_search(search := make_search(), SECONDS, 8)
    is_available, values = ~np.isin(GRID.index, measured), SECONDS[measured]
    first, second = (
        search.choose(
            np.tile(measured, 3), np.concatenate([values, values, third_run]), NO_ROWS, is_available, 3, False
        )
        for third_run in (values, values[::-1] * 1000)
    )
    assert first.tolist() == second.tolist()


def test_search_handles_long_history_and_large_batch():
    measured = np.flatnonzero(SECONDS.min() < SECONDS)[::2]
    chosen = make_search().choose(measured, SECONDS[measured], NO_ROWS, ~np.isin(GRID.index, measured), 230, False)
    assert len(set(chosen) - set(measured)) == 230
    assert SECONDS[chosen[:3]].min() == SECONDS.min()
