"""`confssl run` on tables of the suite with the compiled extra trees, and with scikit-learn's in their place."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.peers.common import ROOT, parse_options, print_against_target, time_cold_run

SKLEARN_MODULE = """
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import ExtraTreeRegressor

from confssl.models.ensemble.nodes import Nodes


class SklearnNodes(Nodes):
    def __init__(self, trees):
        vars(self).update(trees=trees, roots=np.arange(len(trees)))

    def predict_per_tree(self, x):
        x = np.ascontiguousarray(x, dtype=np.float32)
        return np.array([tree.predict(x, check_input=False) for tree in self.trees])


class ExtraTrees(RegressorMixin, BaseEstimator):
    def __init__(self, n_estimators=50, max_depth=None, random_state=None):
        self.n_estimators, self.max_depth, self.random_state = n_estimators, max_depth, random_state

    def fit(self, X, y, sample_weight=None):
        options = {"max_depth": self.max_depth, "random_state": self.random_state}
        if self.n_estimators == 1:
            trees = [ExtraTreeRegressor(**options).fit(X, y, sample_weight)]
        else:
            trees = ExtraTreesRegressor(self.n_estimators, **options).fit(X, y, sample_weight).estimators_
        self.nodes_ = SklearnNodes(trees)
        return self

    def predict(self, X):
        return self.nodes_.predict(X)
"""


def main() -> None:
    options = parse_options(__doc__, tables="apache,hsmgp,ss-a,ss-j", repeats=5)
    matrix = f"""
        [ssl]
        datasets = {json.dumps(options.tables.split(","))}
        task = "regression"
        labelled = [20, 50]
        confidence = 0.95
        fraction = 0.9
        repeats = {options.repeats}
    """
    arguments = "--data", options.data.resolve()
    with TemporaryDirectory() as directory:
        package = shutil.copytree(ROOT / "confssl", Path(directory, "confssl"))
        shutil.copytree(ROOT / "datasets", Path(directory, "datasets"))
        (package / "models/ensemble/extra_trees.py").write_text(SKLEARN_MODULE)
        (package / "models/ensemble/compiled_trees.py").write_text("")
        sklearn_seconds = time_cold_run(matrix, *arguments, code=Path(directory))
    seconds = time_cold_run(matrix, *arguments, code=ROOT)
    print(f"{seconds:.1f} s with the compiled trees, {sklearn_seconds:.1f} s with scikit-learn's")
    print_against_target("speed-up of the command", sklearn_seconds / seconds, minimum=1.5)


if __name__ == "__main__":
    main()
