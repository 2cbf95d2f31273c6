"""Over generated results, every sentence of a verdict agrees with the tables of its section."""

import json
import re

import numpy as np
import pytest

from confssl.report.elements import Figure
from tests.report.generated_runs import (
    FAILED_STATUS,
    INAPPLICABLE,
    PENDING,
    build_section,
    get_table_rows,
    make_run,
)


def generate_run(rng):
    datasets, models, repeats = rng.choice([2, 4, 7, 12, 16]), rng.integers(2, 6), rng.integers(1, 3)
    errors = rng.lognormal(rng.normal(0, rng.choice([0, 0.3, 2]), models + 1), 0.3, (repeats, datasets, models + 1))
    cells = errors.round(rng.choice([0, 1, 6, 6])).astype(object)
    finished, failure_rate = rng.random() < 0.7, rng.choice([0, 0.03])
    cells[rng.random(cells.shape) < failure_rate] = FAILED_STATUS
    cells[(rng.random(cells.shape) < 0.03) & (not finished)] = PENDING
    cells[:, rng.random(datasets) < failure_rate * 10, 1] = INAPPLICABLE
    scores = {f"d{i}": {f"m{j}": cells[:, i, j].tolist() for j in range(models)} for i in range(datasets)}
    counterparts = {f"d{i}": {"m0": cells[:, i, -1].tolist()} for i in range(datasets)}
    roles = ["evaluation", "development"] if rng.random() < 0.4 else [None]
    return make_run(scores, {name: {"role": rng.choice(roles)} for name in scores}, counterparts, finished=finished)


def parse_models(text, others=()):
    return set(others) if "every other" in text else set(re.findall(r"\bm\d", text))


def is_significant(p):
    return bool(p) and (p.startswith("<") or float(p) < 0.05)


def check_leader_sentence(section, text):
    for count, role, rest in re.findall(r"On (?:all )?(\d+) (evaluation )?data sets?, (.*?)(?= On |$)", text):
        rows = get_table_rows(section, "ranking-evaluation" if role else "ranking")
        best = min(rows, key=lambda row: float(row["mean rank"]))
        leaders = {row["model"] for row in rows if row["mean rank"] == best["mean rank"]}
        claim, _, caveat = rest.partition(" But ")
        assert parse_models(claim) == leaders
        assert sum(float(row["mean rank"]) for row in rows) == pytest.approx(len(rows) * (len(rows) + 1) / 2, abs=0.03)
        assert int(count) <= sum(int(row["wins"]) for row in rows)
        if "ranks first" in claim:
            displayed = [best["mean rank"], best["error ratio"], best["wins"]]
            assert re.findall(r" (\d[\d.,]*\d|\d)\b", claim) == list(filter(None, displayed))
        if caveat:
            lowest = min((row for row in rows if row["error ratio"]), key=lambda row: float(row["error ratio"]))
            assert caveat.endswith(f" {lowest['error ratio']}.")
        for row in rows:
            assert 1 <= float(row["mean rank"]) <= len(rows)
            assert 0 <= int(row["wins"]) <= int(count)
            if row["95% interval"]:
                low, high = map(float, row["95% interval"].split(" to "))
                assert 1 <= low <= float(row["error ratio"]) <= high


def check_significance_sentence(section, suffix, text):
    ranking, pairs = get_table_rows(section, f"ranking{suffix}"), get_table_rows(section, f"pairs{suffix}")
    leader, others = ranking[0]["model"], [row["model"] for row in ranking[1:]]
    [count] = {sum(int(row[column]) for column in ("wins", "ties", "losses")) for row in pairs}
    assert all(bool(row["significantly better"]) == is_significant(row["adjusted p"]) for row in pairs)
    assert text.startswith("No difference") == (count < 6)
    beaten = {row["against"] for row in pairs if row["significantly better"] == leader}
    claim = re.search(rf"{leader} beats (.*?)(, and loses|\.$)", text)
    assert (parse_models(claim[1], others) if claim else set()) == beaten
    if count >= 6:
        [diagram] = (item for item in section.items if item.name == f"ranks{suffix}")
        p, difference = re.search(r"p (?:= )?([^A]+)\. A bar.* is ([\d.]+)\.$", diagram.caption).groups()
        assert p in text
        assert ("ranks differ" in text) == is_significant(p)
        if claim := re.search(r"ahead of (.*?)\. ", text):
            for row in ranking[1:]:
                excess = float(row["mean rank"]) - float(ranking[0]["mean rank"]) - float(difference)
                assert abs(excess) < 0.015 or (row["model"] in parse_models(claim[1], others)) == (excess > 0)


def test_verdict_agrees_with_tables():
    rng, all_findings = np.random.default_rng(0), ""
    for _ in range(20):
        section = build_section(generate_run(rng))
        all_findings += " ".join(section.findings)
        json.dumps([item.spec for item in section.items if isinstance(item, Figure)], allow_nan=False)
        if not section.items:
            continue
        suffix = "-evaluation" * section.items[0].name.endswith("evaluation")
        check_leader_sentence(section, section.findings[0])
        if len(section.items[0].rows) > 1:
            check_significance_sentence(section, suffix, section.findings[1])
        for row in get_table_rows(section, f"rivals{suffix}"):
            [text] = (
                text for text in section.findings if text.startswith("Error relative to its supervised counterpart")
            )
            assert f"{row['ratio'] and row['ratio'] + '× '}({row['wins']}-{row['ties']}-{row['losses']})" in text
            assert ("Significantly better" in text) == (row["significantly better"] == row["model"])
            assert ("Significantly worse" in text) == (row["significantly better"] == row["against"])
        for text in (text for text in section.findings if "ranked last" in text):
            for row in (
                row for row in get_table_rows(section, "errors") if row["data set"] in re.findall(r"d\d+", text)
            ):
                assert {row[model] for model in parse_models(text)} == {"failed"}
    assert all(
        phrase in all_findings for phrase in ("ahead of m", "beats m", "no difference", "ranked last", "evaluation")
    )
    assert not re.search(r"\b(nan|inf)\b", all_findings)
