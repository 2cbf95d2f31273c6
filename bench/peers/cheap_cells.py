"""Thousands of cheap cells as a whole command with its report: `confssl run` against `benchopt run`.

Both get the same tables, training samples, estimators and scores, two processes, and an empty cache. benchopt is
given its tables parsed, as NumPy files, and saves no predictions. Install it, with scikit-learn, in any environment.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from bench.peers.common import parse_options, print_against_target
from confssl.config.loader import load_matrix
from confssl.core.steps import time_call
from confssl.data.loading import load_dataset
from confssl.studies.planning import plan_run

SMALLEST_TABLES = "apache,ss-b,ss-e,ss-m,ss-o,llvm,ss-i,ss-a"
MODELS = {
    "regression": [
        "sklearn.linear_model.Ridge",
        "sklearn.neighbors.KNeighborsRegressor",
        "sklearn.tree.DecisionTreeRegressor",
        "sklearn.linear_model.Lasso",
    ],
    "classification": [
        "sklearn.naive_bayes.GaussianNB",
        "sklearn.tree.DecisionTreeClassifier",
        "sklearn.svm.SVC",
    ],
}
DATASET = """
from pathlib import Path

import numpy as np
from benchopt import BaseDataset


class Dataset(BaseDataset):
    name = "table"
    parameters = {{"table": {tables}}}

    def get_data(self):
        with np.load(Path(__file__).with_name(f"{{self.table}}.npz")) as arrays:
            return dict(arrays)
"""
OBJECTIVE = """
import numpy as np
from benchopt import BaseObjective

LABELLED, BY_CLASS = {labelled}, {by_class}


class Seeds:
    def __init__(self, seeds):
        self.seeds = seeds

    def split(self, *arrays):
        return iter(self.seeds)


class Objective(BaseObjective):
    name = "few labelled rows"
    sampling_strategy = "run_once"

    def set_data(self, X, y, groups, seeds):
        self.X, self.y, self.groups, self.cv = X, y, groups, Seeds(seeds)

    def split(self, seed, X, y, groups):
        train = np.isin(groups, np.random.default_rng(seed).permutation(np.unique(groups))[:LABELLED])
        return X[train], X[~train], y[train], y[~train]

    def get_objective(self):
        X, X_test, y, self.y_test = self.get_split(self.X, self.y, self.groups)
        low, span = X.min(axis=0), np.where(np.ptp(X, axis=0), np.ptp(X, axis=0), 1)
        self.X_test, self.edges = (X_test - low) / span, np.quantile(y, [0.25, 0.5, 0.75]) if BY_CLASS else None
        return dict(X=(X - low) / span, y=np.searchsorted(self.edges, y) if BY_CLASS else np.log1p(y))

    def evaluate_result(self, model):
        predicted, truth = model.predict(self.X_test), self.y_test
        if BY_CLASS:
            errors = np.abs(predicted - np.searchsorted(self.edges, truth))
            return dict(value=np.mean(errors > 0), mae=errors.mean(), test_rows=len(truth))
        errors = np.abs(np.expm1(predicted) - truth)
        return dict(value=np.mean(100 * errors[truth > 0] / truth[truth > 0]), mae=errors.mean(), test_rows=len(truth))

    def get_one_result(self):
        return dict(model=None)
"""
SOLVER = """
from benchopt import BaseSolver
from {module} import {name}


class Solver(BaseSolver):
    name = "{name}"

    def set_objective(self, X, y):
        self.X, self.y = X, y

    def run(self, _):
        self.model = {name}().fit(self.X, self.y)

    def get_result(self):
        return dict(model=self.model)
"""


def write_benchmark(directory: Path, matrix: Path, data: Path) -> None:
    """Write the matrix's ssl study as a benchopt benchmark."""
    plan = plan_run(load_matrix(matrix, data), data)
    [(_, spec)] = plan.matrix.studies
    for part in ("datasets", "solvers"):
        (directory / part).mkdir(parents=True)
    for name, source in plan.sources.items():
        table, seeds = (
            load_dataset(name, source.url, source.dataset_config),
            [*map(source.get_seed, range(spec.repeats))],
        )
        x = pd.get_dummies(table.configurations).to_numpy(float)
        np.savez(directory / f"datasets/{name}.npz", X=x, y=table.target, groups=table.groups, seeds=seeds)
    (directory / "datasets/table.py").write_text(DATASET.format(tables=[*plan.sources]))
    objective = OBJECTIVE.format(labelled=int(spec.labelled[0]), by_class=spec.task == "classification")
    (directory / "objective.py").write_text(objective)
    for module, _, name in (model.rpartition(".") for model in spec.models):
        (directory / f"solvers/{name.lower()}.py").write_text(SOLVER.format(module=module, name=name))


def time_command(directory: Path, *command: object) -> float:
    environment = os.environ | {"CONFSSL_CACHE": str(directory / "cache")}
    result = time_call(
        subprocess.run, [*map(str, command)], cwd=directory, env=environment, capture_output=True, text=True
    )
    if result.value.returncode:
        raise SystemExit(result.value.stdout[-2000:] + result.value.stderr[-2000:])
    return result.seconds


def check_same_cells(directory: Path, count: int) -> None:
    """Both must have scored every cell, on test sets of the same sizes, and written a report."""
    ours = pd.read_parquet(directory / "out/cells.parquet").query("status == 'ok'")
    theirs = pd.read_parquet(directory / "benchmark/outputs/cells.parquet").dropna(subset="objective_value")
    our_cells = zip(
        ours["dataset"], ours["model"].str.split(".").str[-1], ours["repeat"], ours["test_rows"], strict=True
    )
    their_cells = theirs[["p_dataset_table", "solver_name", "idx_rep", "objective_test_rows"]].itertuples(False, None)
    if len(ours) != count or sorted(our_cells) != sorted(their_cells):
        raise SystemExit(f"of {count:,} cells, confssl did {len(ours):,} and benchopt {len(theirs):,}, or other ones")
    if not ((directory / "out/report.html").exists() and any(directory.glob("benchmark/outputs/*.html"))):
        raise SystemExit("a report is missing")


def main() -> None:
    arguments = parse_options(
        __doc__, benchopt="benchopt", tables=SMALLEST_TABLES, task="regression", labelled=50, repeats=200, runs=3
    )
    study = {"datasets": arguments.tables.split(","), "models": MODELS[arguments.task]}
    study |= {"task": arguments.task, "labelled": arguments.labelled, "repeats": arguments.repeats}
    count, data, ratios = (
        len(study["datasets"]) * len(study["models"]) * arguments.repeats,
        arguments.data.resolve(),
        [],
    )
    for _ in range(arguments.runs):
        with TemporaryDirectory() as name:
            matrix = (directory := Path(name)) / "matrix.toml"
            matrix.write_text("[ssl]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in study.items()))
            write_benchmark(directory / "benchmark", matrix, data)
            flags = "--data", data, "--out", "out", "--workers", 2, "--dashboard", 0
            ours = time_command(directory, sys.executable, "-m", "confssl", "run", matrix, *flags)
            flags = "--n-jobs", 2, "--n-repetitions", arguments.repeats, "--output", "cells", "--no-display"
            theirs = time_command(directory, arguments.benchopt, "run", "benchmark", *flags)
            check_same_cells(directory, count)
        print(f"{count:,} cells: confssl {ours:.1f} s, benchopt {theirs:.1f} s", flush=True)
        ratios.append(theirs / ours)
    print_against_target("benchopt's time over confssl's, median", median(ratios), minimum=3.5)


if __name__ == "__main__":
    main()
