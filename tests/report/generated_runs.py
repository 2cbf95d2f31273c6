"""Stored runs with synthetic scores."""

import numpy as np

from confssl.report.leaderboard import build_leaderboard_section
from confssl.report.ranking import list_experiments
from confssl.studies.base import create_stored_run

FAILED_STATUS, PENDING, INAPPLICABLE = "failed", "pending", "not applicable"


def make_run(scores, dataset_configs=None, counterparts=None, metrics=None, finished=True, against=()):
    """`scores` and `counterparts` give, by data set and model, a score or a status, or a list with one per repeat."""
    entries, counterparts = [], counterparts or {}
    models = list(dict.fromkeys(model for by_model in scores.values() for model in by_model))
    students = {model for by_model in counterparts.values() for model in by_model}
    for table, is_counterpart in ((scores, False), (counterparts, True)):
        for dataset, by_model in table.items():
            for model, values in by_model.items():
                for repeat, value in enumerate(values if isinstance(values, list) else [values]):
                    row = {"study": "ssl", "dataset": dataset, "model": model, "repeat": repeat, "labelled": 20.0}
                    if model in students:
                        row |= {"fraction": 0.0} if is_counterpart else {"fraction": 0.9, "confidence": 0.95}
                    if isinstance(value, str):
                        row["status"] = value
                    else:
                        row |= {"status": "ok", (metrics or {}).get(dataset, "mre"): value, "seconds": 1.0 + repeat}
                        row["shared_seconds"] = 10.0 * (model in students)
                    entries += [{"scored": True, "row": row, "detail": None}] * (row["status"] != PENDING)
    primary_settings = {model: {"fraction": 0.9, "confidence": 0.95} if model in students else {} for model in models}
    metadata = {"coordinates": {}, "columns": {}, "metrics": {"mre": "mre"}, "higher_is_better": []}
    metadata["models"] = {model: {"rivals": [], "declared": setting} for model, setting in primary_settings.items()}
    matrix = {
        "datasets": {name: (dataset_configs or {}).get(name, {}) for name in scores},
        "ssl": {"datasets": list(scores), "models": models, "against": list(against)},
    }
    return create_stored_run(
        {"matrix": matrix, "studies": {"ssl": metadata}, "skipped": {}, "finished": finished}, entries
    )


def label_errors(errors):
    return {f"d{i}": {f"m{j}": value for j, value in enumerate(row)} for i, row in enumerate(np.array(errors).tolist())}


def build_section(run):
    [experiment] = list_experiments(run)
    return build_leaderboard_section(experiment)


def get_table_rows(section, name):
    [table] = (item for item in section.items if item.name == name)
    return [dict(zip(table.headers, row, strict=True)) for row in table.rows]
