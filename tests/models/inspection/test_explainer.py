"""Explanations of simulated systems whose indices are known."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest

from confssl import GuidedRegressor, InputError
from confssl.core.explanation import Explanation


def make_grid(**levels):
    return pd.DataFrame(product(*levels.values()), columns=list(levels))


def fit_sample(X, system, row_count=50, **knowledge):
    X = X.sample(min(row_count, len(X)), random_state=0)
    return GuidedRegressor(knowledge=knowledge).fit(X, system(X))


def compute_exact_share(X, y, *columns):
    means = y.groupby([X[name] for name in X if name not in columns], dropna=False).transform("mean")
    return np.square(y - means).mean() / y.var(ddof=0)


def get_shares(explanation):
    return explanation.shares.set_index("option")


@pytest.fixture(scope="module")
def interaction_model():
    """The interaction of a and b has 4/5 of the variance, c has a main effect, and d has no effect."""
    X = make_grid(a=[-1, 1], b=[-1, 1], c=[-1, 1], d=[1, 2, 3, 4, 5], e=["x", "y"], fixed=[7])
    return fit_sample(X, lambda X: 10 + 2 * X["a"] * X["b"] + X["c"])


def test_pure_interaction_counts_for_both_options(interaction_model):
    explanation = interaction_model.explain()
    shares, expected = get_shares(explanation), pd.Series({"a": 0.8, "b": 0.8, "c": 0.2, "d": 0, "e": 0})
    assert shares.loc[expected.index, "share"].tolist() == pytest.approx(expected.tolist(), abs=0.02)
    assert expected.between(shares.loc[expected.index, "low"], shares.loc[expected.index, "high"]).all()
    assert shares.loc[["d", "e"], "high"].between(0.001, 0.05).all()
    assert shares.loc["fixed", "note"] == "never varied"
    assert np.isnan(shares.loc["fixed", "share"])
    assert set(explanation.pairs.loc[0, ["option", "other"]]) == {"a", "b"}
    assert explanation.pairs["share"][:2].tolist() == pytest.approx([0.8, 0], abs=0.02)
    curves = explanation.curves.set_index(["option", "level"])["predicted"]
    assert curves["a"].tolist() == pytest.approx([(7 * 9 * 11 * 13) ** 0.25] * 2, rel=0.02)
    assert curves["c"].tolist() == pytest.approx([(7 * 11) ** 0.5, (9 * 13) ** 0.5], rel=0.02)


def test_explanation_is_deterministic_and_round_trips_through_json(interaction_model):
    restored = Explanation.from_dict(json.loads(json.dumps(interaction_model.explain().to_dict(), allow_nan=False)))
    pd.testing.assert_frame_equal(restored.to_frame(), interaction_model.explain().to_frame(), check_dtype=False)


def test_sampled_space_gives_linear_and_log_indices():
    X = make_grid(**{name: [1, 2, 4, 8, 16, 32] for name in "abcde"})
    y = X["a"] * X["b"] ** 0.5
    model = fit_sample(X, lambda X: y[X.index])
    for log, target in ((False, y), (True, np.log(y))):
        shares = get_shares(model.explain(log=log))
        for name in "abc":
            assert shares.loc[name, "low"] <= round(compute_exact_share(X, target, name), 9) <= shares.loc[name, "high"]
            assert shares.loc[name, "share"] == pytest.approx(compute_exact_share(X, target, name), abs=0.06)


def test_fewer_rows_give_wider_intervals():
    X = make_grid(**{name: [1, 2, 3] for name in "abcde"})
    y = 5 + X["a"] * X["b"] + np.random.default_rng(0).normal(0, 0.2, len(X))
    small_sample, large_sample = (get_shares(fit_sample(X, lambda X: y[X.index], rows).explain()) for rows in (9, 80))
    assert (
        (small_sample["high"] - small_sample["low"])
        > 2 * (large_sample["high"] - large_sample["low"])[small_sample.index]
    ).all()


def test_only_valid_configurations_are_compared(monkeypatch):
    X = make_grid(
        codec=["gzip", "lzo", "zstd"],
        nodes=[1, 2, 3, 4],
        cores=[1, 2, 4],
        cache=[0, 1],
        size=[1.0, 4.0, 8.0],
        idle=[0, 1],
    )
    X = pd.get_dummies(X.query("nodes + cores <= 6"), prefix="", prefix_sep="", dtype=int)
    X = X.assign(slots=X["nodes"] * X["cores"], size=X["size"].where(X["cache"] == 1))
    y = (1 + X["zstd"]) * (1 + 4 / X["slots"]) * (1 + X["size"].fillna(0) / 8)
    model = fit_sample(X, lambda X: y[X.index], 90, constraints=["nodes + cores <= 6"])
    encoded_rows, encode = [], type(model.encoding_).encode
    monkeypatch.setattr(
        type(model.encoding_), "encode", lambda self, rows: encoded_rows.append(rows) or encode(self, rows)
    )
    explanation = model.explain()
    assert (
        pd.concat(encoded_rows).merge(X.drop_duplicates().astype(float), how="left", indicator=True)["_merge"] == "both"
    ).all()
    shares = get_shares(explanation)
    assert shares.loc["slots", "note"] == "follows from nodes, cores"
    assert shares.loc["idle", "share"] < 0.005 < shares.loc["size", "share"]
    assert shares.loc["nodes", "share"] == pytest.approx(compute_exact_share(X, y, "nodes", "slots"), abs=0.04)
    codecs = explanation.curves[explanation.curves["option"] == "gzip | lzo | zstd"].set_index("level")["predicted"]
    assert (codecs / codecs["gzip"]).to_dict() == pytest.approx({"gzip": 1, "lzo": 1, "zstd": 2}, rel=0.03)


def test_unmeasured_levels_have_wide_intervals():
    X = make_grid(disk=["hdd", "ssd"], size=range(1, 16), mode=["a"])
    levels = {"disk": {"levels": ["hdd", "ssd", "tape"]}, "mode": {"levels": ["a", "b"]}}
    explanation = fit_sample(X, lambda X: X["size"] * np.where(X["disk"] == "hdd", 3, 1), variables=levels).explain()
    assert get_shares(explanation)["note"].to_dict() == {
        "size": "",
        "disk": "1 of 3 levels not measured",
        "mode": "never varied",
    }
    disks = explanation.curves[explanation.curves["option"] == "disk"].set_index("level")
    interval_width = np.log(disks["high"] / disks["low"])
    assert interval_width["tape"] > 0.5 > 5 * interval_width["ssd"]


def test_influential_options_are_found_in_wide_table():
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(60, 120))).add_prefix("v")
    explanation = fit_sample(X, lambda X: np.exp(X["v100"] + X["v7"] / 2), 60).explain(log=True)
    assert explanation.shares["option"][:2].tolist() == ["v100", "v7"]
    assert explanation.shares["share"][:3].tolist() == pytest.approx([0.8, 0.2, 0], abs=0.05)
    assert explanation.shares["high"].notna().sum() == 120


def test_single_option_has_all_variance_and_no_pairs():
    explanation = GuidedRegressor().fit(np.arange(8.0)[:, None], np.arange(8.0) - 3).explain()
    assert explanation.shares["share"].tolist() == pytest.approx([1])
    assert explanation.pairs.empty


@pytest.mark.parametrize(
    ("target", "log", "message"), [([2] * 6, False, "the same for every"), (range(6), True, "no logarithm")]
)
def test_unexplainable_target_raises(target, log, message):
    with pytest.raises(InputError, match=message):
        GuidedRegressor().fit(make_grid(a=[1, 2, 3], b=[0, 1]), list(target)).explain(log=log)
