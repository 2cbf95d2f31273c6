"""Compares the scores and times of two runs, and detects regressions."""

from math import nan
from typing import NamedTuple

import pandas as pd

from confssl.core.cells import KEY_COLUMNS
from confssl.core.errors import InputError
from confssl.report.elements import Column, Columns, Table, TableValue
from confssl.store.stored import StoredRun

_MIN_SLOWDOWN_SECONDS = 0.25
"""A smaller slowdown, summed over a model's cells, is treated as noise."""
_COLUMNS: Columns = (
    *("data set", "model", "metric"),
    *(Column.with_digits(title, 4) for title in ("before", "after")),
    Column("change", "{:+.1%}".format, "%"),
    *(Column(title, "{:.2f}".format) for title in ("seconds before", "seconds after")),
    Column("regression"),
)


class RunComparison(NamedTuple):
    table: Table
    remarks: list[str]
    regression_count: int


def compare_runs(before: StoredRun, after: StoredRun, tolerance: float, time_tolerance: float) -> RunComparison:
    """Compare each model on the cells that both runs have. Tolerances are fractions of the earlier error and time."""
    keys = [*KEY_COLUMNS, *(name for name in before.coordinates if name in after.coordinates)]
    cells = _select_cells(before).merge(_select_cells(after), on=keys, suffixes=("", "_after"))
    if cells.empty:
        raise InputError("the two runs have no cell in common. Compare runs of the same matrix.")
    rows = [
        [str(dataset), str(model), *_compare_model(before, str(study), group, tolerance, time_tolerance)]
        for (dataset, model, study), group in cells.groupby(["dataset", "model", "study"])
    ]
    caption = (
        f"Means over the cells of both runs. A regression is an error that rose by more than {tolerance:.1%}, a time "
        f"that rose by more than {time_tolerance:.0%}, or a new failure."
    )
    table = Table("changes", "Changes", _COLUMNS, rows, caption)
    return RunComparison(table, _list_differences(before, after, keys), sum(bool(row[-1]) for row in rows))


def _select_cells(run: StoredRun) -> pd.DataFrame:
    return pd.concat(study.compared(run.table[run.table["study"] == name]) for name, study in run.studies.items())


def _compare_model(
    run: StoredRun, study_name: str, cells: pd.DataFrame, tolerance: float, time_tolerance: float
) -> list[TableValue]:
    """Return one model's values of `_COLUMNS`, from "metric" on."""
    ok_before, ok_after = cells["status"] == "ok", cells["status_after"] == "ok"
    regressions = [f"{count} newly failed"] if (count := int((ok_before & ~ok_after).sum())) else []
    cells, metadata = cells[ok_before & ok_after], run.get_metadata(study_name)
    titles = metadata["metrics"]
    metric = next((name for name in titles if cells[name].notna().any()), next(iter(titles)))
    means, is_maximised = cells[[metric, f"{metric}_after"]].mean(), metric in metadata["higher_is_better"]
    error_before, error_after = (1 - means if is_maximised else means).tolist()
    # Work that the cells of a repeat share counts once.
    repeats = cells.groupby(["repeat", *run.studies[study_name].axes], dropna=False)
    shared_seconds = repeats[["shared_seconds", "shared_seconds_after"]].max().sum().to_numpy()
    seconds_before, seconds_after = cells[["seconds", "seconds_after"]].sum().to_numpy() + shared_seconds
    if error_after > error_before + abs(error_before) * tolerance + 1e-12:
        regressions.append("score")
    if seconds_after > max(seconds_before * (1 + time_tolerance), seconds_before + _MIN_SLOWDOWN_SECONDS):
        regressions.append("time")
    title = f"1 - {titles[metric]}" if is_maximised else titles[metric]
    change = error_after / error_before - 1 if error_before > 0 else nan
    return [title, error_before, error_after, change, seconds_before, seconds_after, ", ".join(regressions)]


def _list_differences(before: StoredRun, after: StoredRun, keys: list[str]) -> list[str]:
    """Describe how the runs' set-ups differ. Raise InputError if their scores are not comparable."""
    old, new, remarks = before.manifest, after.manifest, []
    for name, study in before.studies.items():
        old_spec, new_spec = old["matrix"][name], new["matrix"].get(name) or {}
        for key in (key for key in old_spec if key in new_spec and old_spec[key] != new_spec[key]):
            if key in study.question:
                raise InputError(
                    f"the runs differ in {name}.{key} ({old_spec[key]!r} and {new_spec[key]!r}), "
                    "so their scores cannot be compared."
                )
            remarks.append(f"{name}.{key} changed.")
    for name, checksum in old["data"].items():
        if new["data"].get(name, checksum) != checksum:
            remarks.append(f"The data of {name} changed.")
    for name, version in old["versions"].items():
        if new["versions"].get(name) != version:
            remarks.append(f"{name}: {version} became {new['versions'].get(name)}.")
    if (old["machine"], old["cluster"]) != (new["machine"], new["cluster"]):
        remarks.append("The machine or cluster differs, which alone can change times.")
    sides = before.table[keys].merge(after.table[keys], how="outer", indicator=True)["_merge"]
    for side, ordinal in (("left_only", "first"), ("right_only", "second")):
        if count := int((sides == side).sum()):
            remarks.append(f"{count:,} cells are only in the {ordinal} run, and were not compared.")
    return remarks
