"""Every built-in study, reader, metric and model, by name. Each is imported on first use.

Wherever a matrix takes one of these names, it also takes an import path.
"""

from collections.abc import Iterable

from confssl.core.errors import InputError, suggest_choice

# Separate from the other models of tables, so that a finished run is recognised without loading scikit-learn.
SEMI_SUPERVISED = {
    "self-training": "confssl.models.self_training.SelfTraining",
    "co-training": "confssl.models.co_training.CoTraining",
    "bagging": "confssl.models.bagging.Bagging",
    "adaboost": "confssl.models.adaboost.AdaBoost",
}
REGISTRY = {
    "study": {
        "ssl": "confssl.studies.ssl.study.SslStudy",
        "demand": "confssl.studies.demand.study.DemandStudy",
        "tune": "confssl.studies.tune.study.TuneStudy",
    },
    "format": {
        "table": "confssl.data.tables.measurements.TableReader",
        "swf": "confssl.data.jobs.swf.SwfReader",
        "sacct": "confssl.data.jobs.sacct.reader.SacctReader",
        "jobs": "confssl.data.jobs.job_table.JobTableReader",
        "bitbrains": "confssl.data.series.bitbrains.BitbrainsReader",
        "supercloud": "confssl.data.series.supercloud.SupercloudReader",
    },
    "metric": {
        "accuracy": "confssl.core.metrics.ACCURACY",
        "mae": "confssl.core.metrics.MAE",
        "mre": "confssl.core.metrics.MRE",
        "rmse": "confssl.core.metrics.RMSE",
        "within_2x": "confssl.core.metrics.WITHIN_2X",
        "underestimated": "confssl.core.metrics.UNDERESTIMATED",
    },
    "ssl model": {
        "baseline": "confssl.models.baseline.Baseline",
        "chi": "confssl.models.chi.HealthIndex",
        "guided": "confssl.models.guided.GuidedRegressor",
        **SEMI_SUPERVISED,
    },
    "demand model": {
        "tree": "confssl.studies.demand.tree.Tree",
        "history": "confssl.studies.demand.history.History",
        "median": "confssl.studies.demand.rules.Median",
        "request": "confssl.studies.demand.rules.Request",
        "user-last": "confssl.studies.demand.rules.UserLast",
    },
    "tune model": {
        "guided": "confssl.models.tuner.Tuner",
        "random": "confssl.models.tuner.RandomSearch",
        "optuna-tpe": "confssl.studies.tune.optuna_tuners.OptunaTpe",
        "optuna-gp": "confssl.studies.tune.optuna_tuners.OptunaGp",
    },
}


def list_names(kind: str) -> tuple[str, ...]:
    """Return the registered names of one kind."""
    return tuple(REGISTRY.get(kind, ()))


def get_import_path(kind: str, name: str, others: Iterable[str] = ()) -> str:
    """Return the import path of a name. `others` are further names to suggest for a misspelt one."""
    if name in list_names(kind):
        return REGISTRY[kind][name]
    if "." not in name:
        raise InputError(f"unknown {kind.split()[-1]} {name!r}. {suggest_choice(name, [*list_names(kind), *others])}")
    return name
