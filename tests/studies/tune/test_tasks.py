"""What a tuner receives, and how its search is scored."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest

import confssl
from confssl.config.dataset import Knowledge
from confssl.config.loader import load_matrix
from confssl.core.errors import InputError, InsufficientDataError
from confssl.studies.planning import plan_run
from confssl.studies.tune import study
from confssl.studies.tune.optuna_tuners import OptunaTpe, encode_parameters
from confssl.studies.tune.tasks import TabularBenchmark
from tests.helpers import compute_outcomes_locally
from tests.studies.tune.tuners import InOrder

CALLS = []
TUNERS_MODULE = "tests.studies.tune.tuners"
needs_optuna = pytest.mark.skipif(not find_spec("optuna"), reason="Optuna is not installed")


class Spy(InOrder):
    def __init__(self, candidates, **arguments):
        super().__init__(candidates, arguments["goal"])
        CALLS.append((candidates, arguments))

    def tell(self, rows, values):
        CALLS.append((rows, values))


def compute_cells(matrix, **keys):
    """The cells, computed in this process."""
    pairs = compute_outcomes_locally(matrix | {"tune": matrix["tune"] | keys})
    return pd.DataFrame(cell.row() | outcome.values for cell, outcome in pairs if cell.scored)


def record_calls(matrix, table, **keys):
    table.to_csv("system.csv", index=False)
    CALLS.clear()
    compute_cells(matrix, **{"models": [f"{__name__}.Spy"], "repeats": 1} | keys)
    return list(CALLS)


def test_tuner_receives_only_variables_and_requested_values(tuning, table):
    (candidates, arguments), *told = record_calls(tuning, table)
    assert list(candidates) == ["threads", "level", "cache"]
    assert not candidates.attrs
    assert arguments.keys() <= {"goal", "random_state", "knowledge", "related"}
    assert not arguments.get("related")
    assert len(told) == 8
    for position, (rows, values) in enumerate(told):
        assert rows.equals(candidates.iloc[[position]])
        assert values.tolist() == pytest.approx(rows.merge(table)["seconds"].tolist())
        assert values.base is None


def test_candidate_order_and_index_do_not_leak_values(tuning, table):
    candidates = record_calls(tuning, table)[0][0]
    assert candidates.index.equals(pd.RangeIndex(60))
    # Neither another order of the file, nor other values, nor how often a configuration was run changes them.
    others = table[::-1], table.assign(seconds=table["seconds"].to_numpy()[::-1]), pd.concat([table[:5], table])
    for other in others:
        pd.testing.assert_frame_equal(record_calls(tuning, other)[0][0], candidates)
    assert not record_calls(tuning | {"seed": 1}, table)[0][0].equals(candidates)


@pytest.mark.parametrize("model", ["guided", "random", pytest.param("optuna-tpe", marks=needs_optuna)])
def test_unrequested_values_do_not_affect_choices(model, tuning, table, monkeypatch):
    tuner = load_matrix(tuning).studies[0][1].definition("tune", model).load()
    told, tell = [], tuner.tell
    monkeypatch.setattr(tuner, "tell", lambda self, rows, values: (told.append(rows), tell(self, rows, values)))

    def record_choices(table):
        table.to_csv("system.csv", index=False)
        told.clear()
        compute_cells(tuning, models=[model], repeats=1, budget=14)
        return pd.concat(told)

    before = record_choices(table)
    asked = table.merge(before, how="left", indicator=True)["_merge"] == "both"
    changed = table.assign(seconds=table["seconds"].where(asked, -table["rate"]))
    assert record_choices(changed.sort_values("seconds")).equals(before)
    assert model == "random" or not record_choices(table.assign(seconds=table["rate"])).equals(before)


@pytest.mark.parametrize(("target", "goal", "sign"), [("seconds", "minimise", 1), ("rate", "maximise", -1)])
def test_regret_matches_definition_with_median_per_configuration(target, goal, sign, tuning, table):
    tuning["datasets"]["system"] |= {
        "target": target,
        "goal": goal,
        "features": ["threads", "level", "cache"],
        "drop": [],
    }
    outliers = table.assign(**{target: table[target] * np.linspace(0.01, 100, 60)})
    _, *told = record_calls(tuning, pd.concat([outliers, table, table]))
    cells = compute_cells(tuning, models=[f"{TUNERS_MODULE}.InOrder"], repeats=1)
    logs = sign * np.log(table[target])
    running_best = np.minimum.accumulate([sign * np.log(rows.merge(table)[target].item()) for rows, _ in told])
    assert cells["labelled"].tolist() == list(range(1, 9))
    assert cells["regret"].tolist() == pytest.approx((running_best - logs.min()) / (logs.median() - logs.min()))
    assert cells["best_value"].tolist() == pytest.approx(np.exp(sign * running_best))


@pytest.mark.parametrize(
    ("values", "maximise", "expected"),
    [
        ([-1, 0, 1, 3, 7], False, [0, 0.5, 1, 2, 4]),
        ([0, 4, 8], True, [2, 1, 0]),
        ([1, 1, 1, 1, 2, 4, 8], False, [0, 0, 0, 0, 0.5, 1, 1.5]),
    ],
)
def test_regret_is_finite_for_nonpositive_values_and_optimal_median(values, maximise, expected):
    assert TabularBenchmark(pd.DataFrame(), np.array(values, dtype=float), maximise).compute_regrets() == pytest.approx(
        expected
    )


def test_candidates_are_legal_and_search_stops_when_exhausted(tuning, table):
    tuning["datasets"]["system"] |= {"constraints": ["threads > 4"], "variables": {"level": {"range": [4, 5]}}}
    cells = compute_cells(tuning, budget=10, repeats=1).query("labelled >= 8")
    assert cells[["regret", "train_rows"]].values.tolist() == [[0, 8]] * 6
    assert cells["best_value"].tolist() == pytest.approx(
        [table.query("threads > 4 and level >= 4")["seconds"].min()] * 6
    )
    tuning["datasets"]["system"]["constraints"] = ["threads > 99"]
    with pytest.raises(InsufficientDataError, match="nothing to find"):
        compute_cells(tuning)


def test_search_handles_text_and_missing_values(tuning, table):
    table.assign(cache=table["cache"].map({0: "", 1: "lru"}), level=table["level"].replace(0, np.nan)).to_csv(
        "system.csv", index=False
    )
    cells = compute_cells(tuning, models=["random", *["optuna-tpe"] * bool(find_spec("optuna"))], budget=60, repeats=1)
    assert (cells.query("labelled == 60")[["regret", "train_rows"]] == [0, 60]).all(axis=None)


@pytest.mark.parametrize(
    ("config", "keys", "message"),
    [
        ({"goal": None}, {}, 'datasets.system: .* Add goal = "minimise"'),
        ({"goal": "less"}, {}, "'minimise' or 'maximise', not 'less'"),
        ({"goal": "maximise"}, {"models": [f"{TUNERS_MODULE}.Minimiser"]}, "cannot be told to maximise"),
        ({}, {"models": ["sklearn.svm.SVR"]}, "not a class with the methods ask and tell"),
        ({}, {"models": [f"{TUNERS_MODULE}.Faulty"]}, "missing a required argument: 'fault'"),
        ({}, {"models": ["optuna-tp"]}, "Did you mean 'optuna-tpe'"),
        ({}, {"models": ["optuna-gp"]}, "optuna-gp needs torch. Run `pip install torch`"),
        ({}, {"metrics": ["rmse"]}, "tune.metrics: a search makes no predictions"),
        ({}, {"budget": 0}, "tune.budget"),
    ],
)
def test_invalid_input_is_rejected_before_run(config, keys, message, tuning, monkeypatch):
    monkeypatch.setattr(study, "find_spec", lambda package: package != "torch")
    tuning["datasets"]["system"] |= config
    tuning["tune"] |= keys
    with pytest.raises(InputError, match=message):
        plan_run(load_matrix(tuning))


def test_optuna_parameters_are_ranks_and_categories(table):
    codec = pd.get_dummies(pd.Series(["a", "b", "c"]), dtype=float)
    rows = table[["threads", "level", "cache"]].merge(codec, how="cross").assign(root=1)
    levels, ordered = encode_parameters(rows, Knowledge.parse({"variables": {"level": {"shape": "category"}}}, ""))
    assert list(zip(levels.max(axis=0) + 1, ordered, strict=True)) == [(3, False), (5, True), (6, False), (2, False)]
    assert (2 ** levels[:, 1] == rows["threads"]).all()


@needs_optuna
def test_optuna_is_told_measured_point_and_log_of_positive_values(table):
    candidates = (
        table[["threads", "level"]].drop_duplicates().query("threads != level").sort_values(["threads", "level"])
    )
    tuner = OptunaTpe(candidates, random_state=0)

    def list_trials():
        completed = (trial for trial in tuner._study.trials if trial.value is not None)
        return np.array([[2 ** trial.params["x0"], trial.params["x1"], trial.value] for trial in completed])

    rows = pd.concat([tuner.ask(3), tuner.ask(len(candidates) - 3)])
    assert sorted(rows.index) == sorted(candidates.index)
    values = np.arange(len(rows) - 1.0, -1, -1)
    tuner.tell(rows[:-1], values[:-1])
    assert list_trials() == pytest.approx(np.column_stack([rows[:-1], np.log(values[:-1])]))
    tuner.tell(rows[-1:], values[-1:])
    assert list_trials() == pytest.approx(np.column_stack([rows, values]))


def test_init_marks_guessed_goal(tuning, table):
    table.drop(columns="seconds").rename(columns={"rate": "ops_per_second"}).to_csv("runs.csv", index=False)
    path, _ = confssl.init("runs.csv", "ops_per_second")
    assert 'goal = "maximise"  # Inferred from the target' in path.read_text()


def test_suite_goals_match_index(shared):
    goals = pd.read_csv(shared / "data/suite/index.tsv", sep="\t", index_col="file")["goal"]
    configs = load_matrix("tuning").settings.datasets.values()
    assert {config.path.removeprefix("suite/"): config.goal for config in configs} == goals.to_dict()


def test_related_table_in_same_file_does_not_leak_and_control_gets_none(tuning, table):
    tuning["datasets"]["system"]["related"] = ["old"]
    tuning["datasets"]["old"] = {"path": "system.csv", "target": "before"}
    table["before"] = table["threads"] + table["level"]

    def record_related(table):
        return sorted(
            (call["related"] for _, call in record_calls(tuning, table, budget=1) if isinstance(call, dict)), key=len
        )

    control, [(rows, values)] = record_related(table)
    assert control == []
    assert list(rows) == ["threads", "level", "cache"]
    assert values.tolist() == (rows["threads"] + rows["level"]).tolist()
    assert record_related(table[::-1])[1][0][0].equals(rows)
