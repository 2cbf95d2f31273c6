"""Runs of the tune study, and their report."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import confssl
from confssl.report.compare import compare_runs
from confssl.report.document import build_document
from confssl.report.ranking import build_leaderboard
from confssl.studies.base import create_stored_run, open_run
from tests.helpers import drop_timings
from tests.studies.tune.test_tasks import TUNERS_MODULE, compute_cells

FAULTS = {
    "twice": "a row twice",
    "unknown": "not among the candidates",
    "altered": "not among the candidates",
    "many": "returned 2 rows",
    "none": "returned 0 rows",
    "nothing": "returned NoneType",
    "raising": "no",
}
USER_MODULE = f"""
from {TUNERS_MODULE} import InOrder
class Mine(InOrder):
    def __init__(self, candidates, goal, backwards):
        super().__init__(candidates, goal, backwards)
        with open(".".join([STEM, "log"]), "a") as log:
            log.write("made ")
"""


def test_protocol_violation_fails_only_that_tuner(tuning, client):
    expected = compute_cells(tuning, models=["random"])
    tuning["estimators"] = {"bad": {"class": f"{TUNERS_MODULE}.Faulty", "sweep": {"fault": list(FAULTS)}}}
    tuning["tune"]["models"] = ["bad", f"{TUNERS_MODULE}.Mutating", "random"]
    cells = confssl.run(tuning, out="out", client=client).set_index("model")
    for fault, message in FAULTS.items():
        rows = cells.loc[f"bad[fault={fault}]"]
        assert rows["status"].tolist() == ["failed"] * 16
        assert rows["error"].str.contains(message).all()
        assert rows["regret"].isna().all()
    for model in ("random", f"{TUNERS_MODULE}.Mutating"):
        assert cells.loc[model, "regret"].tolist() == expected["regret"].tolist()


def test_search_runs_once_per_repeat_and_resumes(tuning, client, tmp_path):
    # A literal file name in the code would be fingerprinted as one of its inputs.
    Path("mine.py").write_text(USER_MODULE.replace("STEM", repr(str(tmp_path / "made"))))
    tuning["estimators"] = {"mine": {"class": "mine.Mine", "sweep": {"backwards": [True]}}}
    tuning["tune"] |= {"models": ["guided", "random", "mine"], "repeats": 1}
    confssl.run(tuning, out="out", client=client)
    cells = confssl.run(tuning, out="out", client=client, repeats=2)
    assert drop_timings(confssl.run(tuning, out="out", client=client, repeats=2)).equals(drop_timings(cells))
    assert Path("made.log").read_text() == "made made "
    local_cells = compute_cells(tuning, models=["random", "guided"], repeats=2)
    assert len(cells.merge(local_cells, on=["model", "repeat", "labelled", "regret"])) == 32
    tuning["datasets"]["system"]["goal"] = "maximise"
    with pytest.raises(confssl.InputError, match="a different matrix"):
        confssl.run(tuning, out="out", client=client, repeats=2)


def test_compare_uses_every_tenth_and_last_measurement(tuning, client):
    tuning["tune"] |= {"models": ["random"], "budget": 12}
    cells = confssl.run(tuning, out="out", client=client)
    rows = compare_runs(run := open_run(Path("out")), run, 0, 0).table.rows
    assert [row[1] for row in rows] == ["random after 10", "random after 12"]
    means = cells.groupby("labelled")["regret"].mean()
    assert [float(row[3]) for row in rows] == pytest.approx([means[10], means[12]], abs=1e-3)


@pytest.fixture
def six_table_run(tuning, table, client, capsys):
    """A run on six tables, of which the smallest is measured exhaustively."""
    for number in range(6):
        table[number :: 5 if number == 0 else 1].to_csv(f"t{number}.csv", index=False)
    config = tuning["datasets"]["system"]
    tuning["datasets"]["system"] = {key: config[key] for key in config.keys() - {"path"}} | {"each": "t?.csv"}
    tuning["estimators"] = {"<b>first": {"class": f"{TUNERS_MODULE}.InOrder"}}
    tuning["tune"] |= {"models": ["<b>first", "random"], "budget": 12, "repeats": 4}
    cells = confssl.run(tuning, out="out", client=client)
    return cells, re.search(r"Dashboard: (\S+)", capsys.readouterr().err)[1]


def test_report_and_dashboard_match_cells(six_table_run, page):
    cells, link = six_table_run
    last = cells.query("labelled == 12").pivot(index=["dataset", "repeat"], columns="model", values="regret")
    means, sections = (
        last.groupby("dataset").mean(),
        {s.name: s for s in build_document(open_run(Path("out"))).sections},
    )

    standings, floored = pd.read_csv("out/leaderboard.csv", index_col="model"), means.clip(lower=0.001)
    assert means.loc["t0"].tolist() == [0, 0]
    assert standings[["labelled", "datasets"]].values.tolist() == [[12, 6]] * 2
    assert standings["error_ratio"].to_dict() == pytest.approx(
        floored.div(floored.min(axis=1), axis=0).apply(stats.gmean).to_dict()
    )
    assert any("below 0.001 is raised to that value" in text for text in sections["leaderboard-tune-12"].findings)
    assert all(" to " in row[3] for row in sections["leaderboard-tune-12"].items[0].rows)

    overview = sections["tune-overview"]
    for model, *_, regret, _, optimum_count, searches in overview.summary[0].rows:
        assert (regret, optimum_count, searches) == (f"{means[model].mean():.3f}", str((last[model] == 0).sum()), "24")
        assert regret in overview.findings[0]
    tied = sections["tune-t0"]
    assert "The regret of <b>first equals that of random in all 4 repeats." in tied.findings
    assert next(item for item in tied.items if item.name == "comparisons").rows[0][2:4] == ["0", ""]
    items = {item.name: item for item in sections["tune-t1"].items}
    rows = last.loc["t1"]
    assert items["comparisons"].rows[0][:2] == ["<b>first", "random"]
    assert float(items["comparisons"].rows[0][2]) == pytest.approx((rows["random"] - rows["<b>first"]).mean(), abs=5e-4)
    assert items["comparisons"].rows[0][5] == f"{stats.ttest_rel(rows['random'], rows['<b>first']).pvalue:.3f}"
    point = items["curves-all"].spec["data"]["values"][-1]
    assert point["high"] == pytest.approx(stats.ttest_1samp(rows["random"], 0).confidence_interval().high)

    page.goto(link)
    page.locator("#curves polyline").nth(1).wait_for(state="attached")
    assert page.locator("#curves li").all_inner_texts() == [f"{m}: {mean:.3f}" for m, mean in means.mean().items()]
    page.goto(Path("out/report.html").absolute().as_uri())
    page.wait_for_selector("body[data-drawn]")
    assert page.locator("figure", has_text="Regret on 6 data sets (simulated)").locator(".mark-line path").count() == 2
    assert page.locator("figure", has_text="Regret on 6").locator(".role-legend-label").all_text_contents() == list(
        means
    )
    assert "regret" in page.locator("#findings dt").all_inner_texts()
    assert page.problems == []

    # During a run, any prefix of the journal must be reportable.
    run = open_run(Path("out"))
    for count in np.linspace(0, len(run.entries), 6, dtype=int):
        partial_run = create_stored_run(run.manifest | {"finished": None}, run.entries[:count])
        assert build_leaderboard(partial_run)["error_ratio"].notna().all()
        assert all(
            np.isfinite(p.mean) for curves in partial_run.studies["tune"].curves(partial_run) for p in curves.points
        )
        build_document(partial_run)


def test_model_with_related_tables_is_compared_with_control(tuning, table, client):
    expected = compute_cells(tuning, models=["guided"], budget=4)
    table.assign(seconds=3 * table["seconds"]).to_csv("old.csv", index=False)
    config = tuning["datasets"]["system"]
    tuning["datasets"] |= {"system": config | {"related": ["old"]}, "old": config | {"path": "old.csv"}}
    tuning["tune"] |= {"datasets": ["system", "old"], "budget": 4}
    cells = (
        confssl.run(tuning, out="out", client=client)
        .set_index(["dataset", "model"])["regret"]
        .sort_index(kind="stable")
    )
    assert cells["system", "guided without related"].tolist() == expected["regret"].tolist()
    assert cells["system", "guided"].mean() < expected["regret"].mean()
    assert set(cells["old"].index) == {"guided", "random"}
    sections = {section.name: section for section in build_document(open_run(Path("out"))).sections}
    findings = " ".join(sections["tune-system"].findings)
    assert "guided also learnt from all rows of the related table old (simulated). random did not" in findings
    assert "The gain of guided over itself without related tables is +" in findings
    assert [len(table.rows) for table in sections["tune-overview"].summary] == [2, 3]
