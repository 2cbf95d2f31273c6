"""Ranks, ratios and tests, checked against SciPy and against manual calculations."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from confssl.report.leaderboard import build_leaderboard_section
from confssl.report.ranking import Ranking, build_leaderboard, list_experiments
from confssl.report.statistics import adjust_p_values
from confssl.studies.base import create_stored_run, open_run
from tests.helpers import FILES_DIRECTORY
from tests.report.generated_runs import (
    FAILED_STATUS,
    INAPPLICABLE,
    PENDING,
    build_section,
    get_table_rows,
    label_errors,
    make_run,
)


def compute_leaderboard(scores, **options):
    table = build_leaderboard(make_run(scores, **options)).set_index("model")
    return (
        table[["mean_rank", "error_ratio", "wins", "datasets"]].round(6).astype(object).fillna("none").T.to_dict("list")
    )


def rank_errors(errors):
    [experiment] = list_experiments(make_run(label_errors(errors)))
    return Ranking(experiment.results)


@pytest.mark.parametrize(("datasets", "decimals"), [(20, 9), (8, 1)])
def test_ranks_and_tests_agree_with_scipy(datasets, decimals):
    errors = np.random.default_rng(0).lognormal([0, 0.1, 0.3, 1], 0.25, (datasets, 4)).round(decimals)
    ranking, names = rank_errors(errors), ["m0", "m1", "m2", "m3"]
    table, ratios = ranking.table.loc[names], errors / errors.min(axis=1, keepdims=True)
    assert table["mean_rank"].tolist() == pytest.approx(stats.rankdata(errors, axis=1).mean(axis=0))
    assert table["error_ratio"].tolist() == pytest.approx(stats.gmean(ratios))
    assert table["wins"].tolist() == (ratios == 1).sum(axis=0).tolist()
    assert ranking.rank_test.p == pytest.approx(stats.friedmanchisquare(*errors.T).pvalue)
    # Demšar's table 5 gives 2.569 for four models.
    assert ranking.rank_test.critical_difference == pytest.approx(2.569 * np.sqrt(20 / 6 / datasets), rel=1e-3)
    logs = dict(zip(names, np.log(errors).T, strict=True))
    expected = [stats.wilcoxon((logs[pair.model] - logs[pair.rival]).round(12)).pvalue for pair in ranking.pair_tests]
    assert [pair.p for pair in ranking.pair_tests] == pytest.approx(expected)
    assert [pair.adjusted_p for pair in ranking.pair_tests] == pytest.approx(adjust_p_values(expected))
    bounds = stats.bootstrap([ratios[:, 3]], stats.gmean, method="percentile", rng=0).confidence_interval
    assert ranking.intervals.loc["m3"].tolist() == pytest.approx(bounds, rel=0.02)


def test_tied_gains_are_tested_exactly():
    gains = np.array([1, 1, -1, 2, 2, 3, -2, 0, 3])
    [pair] = rank_errors(np.column_stack([np.ones(len(gains)), 2.0**gains])).pair_tests
    assert (pair.wins, pair.ties, pair.losses) == (6, 1, 2)
    assert pair.p == pytest.approx(stats.wilcoxon(gains).pvalue)


def test_five_wins_among_many_ties_are_not_significant():
    ranking = rank_errors([[1, 2 + i] for i in range(5)] + [[1, 1]] * 10)
    assert (ranking.pair_tests[0].p, ranking.rank_test.p, ranking.rank_test.find_cliques()) == (
        0.0625,
        0.0625,
        [(0, 1)],
    )


def test_errors_are_means_over_repeats_in_metric_of_each_dataset():
    scores = {"x": {"a": [1, 3], "b": [8, 8]}, "y": {"a": [0.7, 0.9], "b": [0.9, 0.9]}, "z": {"a": 5, "b": 5}}
    assert compute_leaderboard(scores, metrics={"y": "accuracy", "z": "mae"}) == {
        "a": [1.5, round(2 ** (1 / 3), 6), 2, 3],
        "b": [1.5, round(4 ** (1 / 3), 6), 2, 3],
    }


@pytest.mark.parametrize("outcomes", [[1, FAILED_STATUS], [FAILED_STATUS, FAILED_STATUS], [1, "timeout"]])
def test_a_failure_ranks_last_and_has_no_ratio(outcomes):
    scores = {"x": {"a": [1, 1], "b": [2, 2]}, "y": {"a": outcomes, "b": [2, 2]}}
    assert compute_leaderboard(scores) == {"b": [1.5, round(2**0.5, 6), 1, 2], "a": [1.5, "none", 1, 2]}
    assert "a failed on y: ranked last there, and given no error ratio." in build_section(make_run(scores)).findings


def test_repeat_or_dataset_on_which_all_models_failed_is_excluded():
    scores = {
        "x": {"a": [1, FAILED_STATUS], "b": [2, FAILED_STATUS]},
        "short": {"a": FAILED_STATUS, "b": FAILED_STATUS},
    }
    assert compute_leaderboard(scores) == {"a": [1, 1, 1, 1], "b": [2, 2, 0, 1]}
    assert "compare the models: short." in build_section(make_run(scores)).findings[-1]


def test_an_unfinished_run_uses_only_what_all_models_finished():
    scores = {"x": {"a": [1, 100], "b": [2, PENDING]}, "y": {"a": [1, 1], "b": [PENDING, PENDING]}}
    assert compute_leaderboard(scores, finished=False) == {"a": [1, 1, 1, 1], "b": [2, 2, 0, 1]}
    assert compute_leaderboard({"x": {"a": 1, "b": PENDING}}, finished=False) == {}


def test_inapplicable_model_excludes_datasets_or_is_unranked():
    scores = label_errors([[1, 2, 4]] * 3)
    scores["d0"]["m2"] = INAPPLICABLE
    assert compute_leaderboard(scores) == {"m0": [1, 1, 2, 2], "m1": [2, 2, 0, 2], "m2": [3, 4, 0, 2]}
    assert "Excluded for all models, because m2 gave no score there: d0." in build_section(make_run(scores)).findings
    scores["d1"]["m2"] = INAPPLICABLE
    assert compute_leaderboard(scores) == {"m0": [1, 1, 3, 3], "m1": [2, 2, 0, 3]}
    assert build_section(make_run(scores)).findings[-1].endswith("too many data sets: m2.")


def test_a_zero_error_is_ranked_but_gives_no_ratio():
    scores = label_errors([[0, 1], [3, 1]])
    assert compute_leaderboard(scores) == {"m1": [1.5, 1, 1, 2], "m0": [1.5, 3, 1, 2]}
    assert build_section(make_run(scores)).findings[-1].endswith("not positive: d0.")


def test_supervised_counterpart_is_unranked_rival_and_shared_time_is_included():
    scores = {f"d{i}": {"a": [1.0 + i] * 2, "b": [9, 9]} for i in range(7)}
    section = build_section(
        make_run(scores, counterparts={name: {"a": [2 * by_model["a"][0]] * 2} for name, by_model in scores.items()})
    )
    assert [(row["model"], row["seconds"]) for row in get_table_rows(section, "ranking")] == [("a", "12"), ("b", "1.5")]
    assert section.findings[2] == (
        "Error relative to its supervised counterpart (wins-ties-losses): a 0.50× (7-0-0). Significantly better: a."
    )


def test_verdict_uses_evaluation_datasets():
    scores = label_errors([[1, 2]] * 2 + [[2, 1]] * 8)
    dataset_configs = {name: {"role": "evaluation" if name < "d2" else "development"} for name in scores}
    dataset_configs["d9"]["simulated"] = True
    section = build_section(make_run(scores, dataset_configs))
    assert section.findings[0].startswith("On 2 evaluation data sets, m0 ranks first")
    assert section.findings[1].startswith("No difference across data sets is claimed")
    assert section.title.endswith("(partly simulated)")
    assert get_table_rows(section, "errors")[-1]["data set"] == "d9 (simulated)"
    assert next(iter(compute_leaderboard(scores, dataset_configs=dataset_configs).items())) == (
        "m1",
        [1.2, round(2**0.2, 6), 8, 10],
    )


def test_unknown_study_is_ranked_from_stored_metadata():
    run = make_run(label_errors([[0.5, 0.75], [0.1, 0.2]]), metrics={"d0": "gain", "d1": "gain"})
    metadata = {"metrics": {"gain": "gain"}, "higher_is_better": ["gain"], "coordinates": {"labelled": "float64"}}
    manifest = run.manifest | {"studies": {"mine": run.manifest["studies"]["ssl"] | metadata}}
    manifest["matrix"]["mine"] = manifest["matrix"].pop("ssl")
    entries = [entry | {"row": entry["row"] | {"study": "mine"}} for entry in run.entries]
    table = build_leaderboard(create_stored_run(manifest, entries))
    assert table[["study", "labelled", "model", "wins"]].values.tolist() == [
        ["mine", 20, "m1", 2],
        ["mine", 20, "m0", 0],
    ]


def test_failure_of_model_applies_to_its_derived_names():
    run = open_run(FILES_DIRECTORY / "v1/run")
    datasets = run.manifest["matrix"]["demand"]["datasets"]
    run.manifest["matrix"]["datasets"]["other"] = run.manifest["matrix"]["datasets"][datasets[0]]
    datasets.append("other")
    for entry in [entry for entry in run.entries if entry["row"]["study"] == "demand"]:
        status = {"status": FAILED_STATUS} if entry["row"]["model"] == "tree" else {}
        run.entries.append(entry | {"row": entry["row"] | {"dataset": "other"} | status})
    section = build_leaderboard_section(*list_experiments(run, min_datasets=2))
    assert [row["tuned tree"] == "failed" for row in get_table_rows(section, "errors")] == [False, True]
    assert any(text.startswith("tuned tree and default tree failed on other") for text in section.findings)


def test_a_run_of_format_1_is_ranked_at_any_stage():
    run = open_run(FILES_DIRECTORY / "v1/run")
    table = build_leaderboard(run)
    assert list(table) == ["study", "labelled", "model", "mean_rank", "error_ratio", "wins", "datasets"]
    assert {"tuned tree", "default tree"} < set(table["model"])
    assert "tree" not in set(table["model"])
    for count in range(0, len(run.entries), max(len(run.entries) // 8, 1)):
        partial = replace(run, manifest=run.manifest | {"finished": None}, entries=run.entries[:count])
        assert list(build_leaderboard(partial)) == list(table)
