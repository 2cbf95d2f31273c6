"""Reads the sentences and tables of simulated results, and checks them against each other."""

import re
from itertools import product

import numpy as np
import pytest

from confssl.report.elements import Table
from confssl.report.formatting import format_p_value, format_ratio, format_signed
from confssl.studies.base import create_stored_run
from confssl.studies.demand import report as demand
from confssl.studies.demand.report import list_findings as list_demand_findings
from confssl.studies.ssl.report import build_primary_table, build_scores_table
from confssl.studies.ssl.report_view import COUNTERPART
from confssl.studies.ssl.report_view import list_findings as list_ssl_findings

STUDENTS = ["bagging", "self-training"]
NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?"


def make_entry(study, model, repeat, detail=None, **values):
    row = {"study": study, "dataset": "t", "model": model, "repeat": repeat, "status": "ok", "seconds": 1.0}
    return {"row": row | {"train_rows": 60, "test_rows": 240} | values, "scored": not detail, "detail": detail}


def make_view(study, spec, entries):
    run = create_stored_run({"matrix": {study: {"datasets": ["t"], **spec}, "datasets": {"t": {}}}}, entries)
    return next(iter(run.studies[study].views(run)), None)


def make_ssl_entries(models, repeats, get_score, metric="accuracy", labelled=60, **columns):
    """`score` is called for each model or the pool, at each fraction and repeat."""
    for repeat, model in product(range(repeats), [*models, "pool"]):
        common = {"labelled": labelled, **columns}
        if model == "pool":
            yield make_entry("ssl", model, repeat, {"thresholds": [{metric: get_score(model, None, repeat)}]}, **common)
            continue
        for fraction in (0, 0.5, 0.9) if model in STUDENTS else (None,):
            pooled = {"confidence": 0.95, "admitted": 9, "pseudo_weight": 0.5} if fraction else {}
            values = {metric: get_score(model, fraction, repeat), "fraction": fraction}
            yield make_entry("ssl", model, repeat, **common, **pooled, **values)


def make_ssl_view(models, entries):
    return make_view("ssl", {"models": models, "confidence": [0.95], "fraction": [0.5, 0.9]}, list(entries))


def make_demand_view(rules, repeats, get_errors, select=list):
    """`errors` gives the test and selection MAE of each rule or depth in each fold."""
    entries = []
    for repeat, model in product(range(repeats), [*rules, 1, 5, 9]):
        values = dict(zip(("mae", "selection_mae"), get_errors(model, repeat), strict=True))
        cell = {} if model in rules else {"max_depth": model, "min_info_gain": 0.0}
        entries.append(make_entry("demand", model if model in rules else "tree", repeat, **values, **cell))
    return make_view("demand", {"models": ["tree", *rules], "target": "run_time"}, select(entries))


def parse_number(text):
    return float(re.search(NUMBER, text)[0].replace(",", ""))


def parse_rounding_range(text):
    """Return the range of values that round to this number."""
    half = 0.5001 * 10.0 ** -len(re.search(NUMBER, text)[0].partition(".")[2]) if parse_number(text) else 5e-4
    return parse_number(text) - half, parse_number(text) + half


def split_names(text):
    return re.split(", | and ", text)


def index_rows(table: Table, labels=1):
    return {row[0] if labels == 1 else tuple(row[:labels]): row[labels:] for row in table.rows}


def is_significant(row):
    return bool(row[-1]) and (row[-1].startswith("<") or parse_number(row[-1]) < 0.05)


def check_significance(text, row):
    assert text.startswith(row[0])
    assert row[1] in text
    assert ("one repeat" in text) == (row[2] == "1")
    assert bool(re.search(r"(; |\()significant", text)) == is_significant(row)


def drop_entries(rng, entries):
    """Drop some cells, as if they had failed or the run had been interrupted."""
    entries, failure_rate = list(entries), rng.choice([0, 0.03, 0.3])
    return [entry for entry in entries[: int(len(entries) * rng.choice([1, 1, 0.7]))] if rng.random() >= failure_rate]


@pytest.mark.parametrize("seed", range(60))
def test_ssl_sentences_agree_with_their_tables(seed):
    rng, metric = np.random.default_rng(seed), ["accuracy", "mre", "mae"][seed % 3]
    models = [model for model in ["baseline", "chi", *STUDENTS] if rng.random() < 0.75] or ["chi"]
    levels, noise, steps = {}, rng.choice([0, 1e-4, 0.02, 0.4]), rng.choice([4, 16, 10**6])

    def get_score(model, fraction, repeat):
        level = levels.setdefault((model, fraction), rng.choice([0, 0.5, 0.5003, 0.8, 1]))
        return round(np.clip(rng.normal(level, noise), 0, 1) * steps) / steps

    view = make_ssl_view(
        models, drop_entries(rng, make_ssl_entries(models, rng.choice([1, 2, 3, 8]), get_score, metric))
    )
    if view is None or view.scores.columns.empty:
        return
    text, table, tests = (
        " ".join(list_ssl_findings(view)),
        build_scores_table(view),
        index_rows(view.build_comparisons_table(), 2),
    )
    displayed = {}
    for model, (_, supervised, _, primary) in index_rows(table).items():
        name = (
            f"the supervised counterpart of {model}"
            if model in STUDENTS
            else f"the {model}"
            if "labeller" in model
            else model
        )
        displayed |= {key: cell for key, cell in ((name, supervised), (model, primary)) if cell}
    assert "*" not in "".join(displayed.values())
    unit, sign = (100, 1) if metric == "accuracy" else (1, -1)

    winners, level = re.match(rf"(.*?) scored best.*?, with \D*({NUMBER})", text).groups()
    best = sign * max(sign * parse_number(cell) for cell in displayed.values())
    assert {parse_number(displayed[name]) for name in split_names(re.sub("^The ", "the ", winners))} == {best}
    assert parse_number(level) == pytest.approx(unit * best)
    assert {model for model in models if model in displayed and parse_number(displayed[model]) == best} <= set(
        split_names(winners)
    )
    assert ("baseline" in text.partition("Excluded")[0]) <= ("baseline" in displayed)

    for (model, rival), row in tests.items():
        rival_value = displayed[
            {COUNTERPART: f"the supervised counterpart of {model}", "its labeller": "the labeller (guided)"}.get(
                rival, rival
            )
        ]
        bounds = [
            sign * unit * (model_value - other)
            for model_value, other in product(parse_rounding_range(displayed[model]), parse_rounding_range(rival_value))
        ]
        assert parse_rounding_range(row[0])[0] <= max(bounds)
        assert min(bounds) <= parse_rounding_range(row[0])[1]
        assert f"Mean of {row[2]} repeat" in table.caption
        assert metric != "accuracy" or all(abs(parse_number(bound)) <= 100 for bound in re.findall(NUMBER, row[1]))
        if rival == COUNTERPART:
            assert (f"helped {model}" in text) == (is_significant(row) and parse_number(row[0]) > 0)
            assert (f"hurt {model}" in text) == (is_significant(row) and parse_number(row[0]) < 0)
    for model, gain in re.findall(r"(?:Its gain|The gain of (\S+)) over the baseline is (.*?\))", text):
        check_significance(gain, tests[model or winners, "baseline"])
    for model, gain in re.findall(r"(\S+): against its supervised counterpart, (.*?\))", text):
        check_significance(gain, tests[model, COUNTERPART])
    for prefix, rival in (("pseudo-labels were", COUNTERPART), ("Against it, the gains were", "its labeller")):
        for gains in re.findall(rf"{prefix}: (.*?)\. ", text):
            assert all(tests[model, rival][0] == gain for model, gain in map(str.split, split_names(gains)))
    for students in re.findall(r"So for (.*?), the gain over", text):
        assert all(
            parse_number(tests[m, COUNTERPART][0]) > 0 >= parse_number(tests[m, "its labeller"][0])
            for m in split_names(students)
        )
    for model, (mean, interval, *_) in index_rows(build_primary_table(view)).items():
        assert mean == displayed[model]
        assert all(0 <= parse_number(bound) <= (1 if sign > 0 else np.inf) for bound in re.findall(NUMBER, interval))


@pytest.mark.parametrize("seed", range(60))
def test_demand_sentences_agree_with_their_tables(seed):
    rng = np.random.default_rng(seed)
    rules, scales = [rule for rule in ("median", "request") if rng.random() < 0.7], 10.0 ** rng.integers(-2, 4, 14)

    def get_errors(model, repeat):
        return scales[repeat] * (rng.lognormal(size=2) if seed % 2 else rng.choice([0, 1, 1, 1.001, 2], 2))

    view = make_demand_view(rules, rng.choice([1, 2, 3, 14]), get_errors, lambda entries: drop_entries(rng, entries))
    if view is None:
        return
    text, table, tests = (
        " ".join(list_demand_findings(view)),
        demand.build_models_table(view),
        index_rows(view.build_comparisons_table(), 2),
    )
    text, displayed = (
        re.sub(r"the (\w+ tree)", r"\1", text),
        {model: row[0] for model, row in index_rows(table).items()},
    )
    winners, level = re.match(rf"For run_time, (.*?) had the lowest test MAE: ({NUMBER})", text).groups()
    assert parse_number(level) == min(map(parse_number, displayed.values()))
    assert set(split_names(winners)) == {model for model, cell in displayed.items() if cell == level}
    for (model, rival), row in tests.items():
        assert int(row[2]) == len(view.scores)
        assert "-" not in row[1]
        if parse_number(displayed[rival]) and row[0][0].isdigit():
            assert parse_number(row[0]) == pytest.approx(
                parse_number(displayed[model]) / parse_number(displayed[rival]), rel=0.016
            )
    for prefix, model, gain, rival, significance in re.findall(
        r"(rule,|error:) (.*?) has (.*?×) the MAE of (.*?) (\(.*?\))", text
    ):
        check_significance(gain + significance, tests[model, rival])
        assert prefix != "rule," or parse_number(displayed[rival]) == min(
            parse_number(displayed[rule]) for rule in rules if rule in displayed
        )
    for effect in re.findall(r"Tuning (\w+)", text):
        gain = tests["tuned tree", "default tree"][0]
        assert effect == ("made" if parse_number(gain) == 1 else "lowered" if parse_number(gain) < 1 else "raised")
    depths = [row[1] for row in demand.build_selected_table(view).rows]
    for depth in re.findall(r"depth (\d+)", table.caption):
        assert all(depths.count(depth) > depths.count(other) for other in set(depths) - {depth})
        assert ("most often" in table.caption) == (len(set(depths)) > 1)
    for model, (mean, interval, *_) in index_rows(demand.build_folds_table(view)).items():
        assert mean == displayed[model]
        assert "-" not in interval


def test_ratio_matches_table_and_tied_selections_name_no_mode():
    model_value, rival_value = [0.21, 0.0012, 0.0012], [0.1, 0.06, 0.0491]
    view = make_demand_view(
        ["request"], 3, lambda m, r: (rival_value[r], 1) if m == "request" else (model_value[r], m != [1, 5, 9][r])
    )
    assert "the tuned tree has 1.02× the MAE of request" in " ".join(list_demand_findings(view))
    assert demand.build_models_table(view).caption.endswith("The folds selected 3 different cells.")
    assert [row[1] for row in demand.build_selected_table(view).rows] == ["1", "5", "9"]


def get_injected_score(model, fraction, repeat):
    return 0.85 if model == "pool" else 0.8 + [0.01, -0.01, 0.005, 0, -0.005][repeat] if fraction else 0.7


def test_gain_due_to_labeller_is_attributed_to_it():
    text = " ".join(list_ssl_findings(make_ssl_view(["bagging"], make_ssl_entries(["bagging"], 5, get_injected_score))))
    assert text.startswith("The labeller (guided) scored best")
    assert all(
        phrase in text for phrase in ("helped bagging", "bagging -5.0", "supervised counterpart is due to the labeller")
    )


def test_p_value_is_independent_of_labelled_fraction():
    views = (
        make_ssl_view(
            ["bagging"],
            make_ssl_entries(["bagging"], 5, get_injected_score, labelled=n / 100, train_rows=n, test_rows=100 - n),
        )
        for n in (2, 20, 21, 80)
    )
    assert len({view.comparisons[0].gain.p for view in views}) == 1


def test_mostly_failed_model_is_excluded_and_others_keep_their_repeats():
    entries = make_ssl_entries(["chi", "bagging"], 5, get_injected_score)
    view = make_ssl_view(
        ["chi", "bagging"], [e for e in entries if e["row"]["model"] != "chi" or not e["row"]["repeat"]]
    )
    assert view.scores.count().to_dict() == {"bagging": 5}
    assert "Excluded for too few finished repeats: chi." in list_ssl_findings(view)


def test_rounding_preserves_significance_and_sign():
    assert (format_p_value(0.0497), format_signed(-0.004), format_signed(-1e-17), format_ratio(0.9996)) == (
        "< 0.05",
        "-0.004",
        "+0.0",
        "0.9996×",
    )
