"""The paper's oracle: the best of many supervised algorithms."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from sklearn import config_context, ensemble, linear_model, naive_bayes, neighbors, svm, tree
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, SplineTransformer, StandardScaler

from confssl.models.base import TableEstimator, fill_docstring
from confssl.models.preprocessing.rows import EncodedRows
from confssl.models.supervised import ClassBins, FittedLearner, Learner

_MAX_SELECTION_ROWS = 6000
_SELECTION_TREE_COUNT, _FINAL_TREE_COUNT = 25, 100
_MIN_GROUPS_FOR_ELIMINATION, _FINALIST_COUNT = 100, 5


class Algorithm(NamedTuple):
    estimator: BaseEstimator
    max_rows: int = 10**9
    """An algorithm of superlinear cost is fitted to a sample of this size."""


@fill_docstring
class Baseline(TableEstimator):
    """Chooses among 23 algorithms (20 without classes) by cross-validation on the labelled rows.

    With classes, regressors compete too, and their output is binned. To bound the cost, at most 6,000 rows are
    used for the selection, and once 100 configurations have been scored, only the best five algorithms continue.

    Parameters
    ----------
    {common_parameters}

    Attributes
    ----------
    winner_ : str
        The name of the chosen algorithm.
    losses_ : dict of str to float
        The mean loss of each algorithm that ran all folds.
    {common_attributes}

    {classification_example}
    """

    def _fit_rows(self, rows: EncodedRows) -> FittedLearner:
        bins = None if self.edges_ is None else ClassBins.from_edges(self.scale_.transform(self.edges_), rows.z)
        sample, sorted_target = rows.subsample(_MAX_SELECTION_ROWS, self.seed_), np.sort(rows.z)
        algorithms = make_algorithms(_SELECTION_TREE_COUNT, bins is not None)
        losses, is_scored = dict.fromkeys(algorithms, 0.0), np.zeros(len(sample), dtype=bool)
        for fold in sample.split_folds(self.seed_):
            for name in list(losses):
                try:
                    predicted = self._fit_algorithm(algorithms[name], sample[~fold], bins).predict(sample.x[fold])
                    losses[name] += _compute_loss(predicted, sample.z[fold], sorted_target, bins)
                except ValueError, np.linalg.LinAlgError:
                    del losses[name]  # It has too few rows or classes. Trees can always be fitted.
            is_scored |= fold
            if len(np.unique(sample.groups[is_scored])) >= _MIN_GROUPS_FOR_ELIMINATION:
                losses = dict(sorted(losses.items(), key=lambda item: item[1])[:_FINALIST_COUNT])
        self.losses_ = {name: loss / len(sample) for name, loss in losses.items()}
        self.winner_ = min(losses, key=losses.__getitem__)
        return self._fit_algorithm(make_algorithms(_FINAL_TREE_COUNT, bins is not None)[self.winner_], rows, bins)

    def _fit_algorithm(self, algorithm: Algorithm, rows: EncodedRows, bins: ClassBins | None) -> FittedLearner:
        with warnings.catch_warnings(), config_context(skip_parameter_validation=True):
            warnings.simplefilter("ignore", ConvergenceWarning)
            return Learner(algorithm.estimator, bins).fit(rows.subsample(algorithm.max_rows, self.seed_), self.seed_)


def make_algorithms(tree_count: int, is_classification: bool) -> dict[str, Algorithm]:
    """Return 15 regressors, and either 8 classifiers or 5 more regressors."""
    standardise_target = partial(TransformedTargetRegressor, transformer=StandardScaler(), check_inverse=False)
    ridge = linear_model.RidgeCV(np.logspace(-4, 2, 13))
    kernel = ConstantKernel() * Matern(2.0, nu=2.5) + WhiteKernel(0.05)
    boosting = ensemble.GradientBoostingRegressor(n_estimators=60, learning_rate=0.15)
    histogram = ensemble.HistGradientBoostingRegressor(max_iter=2 * tree_count, min_samples_leaf=5, max_leaf_nodes=16)
    network = MLPRegressor(hidden_layer_sizes=(24,), solver="lbfgs", alpha=0.1, max_iter=100)
    regressors = {
        "extra trees": Algorithm(ensemble.ExtraTreesRegressor(tree_count), 100_000),
        "random forest": Algorithm(ensemble.RandomForestRegressor(tree_count), 100_000),
        "gradient boosting": Algorithm(boosting, 100_000),
        "histogram boosting": Algorithm(histogram),
        "decision tree": Algorithm(tree.DecisionTreeRegressor(min_samples_leaf=2)),
        "Gaussian process": Algorithm(GaussianProcessRegressor(kernel, normalize_y=True), 250),
        "support vectors": Algorithm(standardise_target(svm.SVR(C=3, epsilon=0.05)), 10_000),
        "kernel ridge": Algorithm(standardise_target(KernelRidge(alpha=0.03, kernel="laplacian")), 4000),
        "ridge": Algorithm(ridge),
        "quadratic ridge": Algorithm(make_pipeline(PolynomialFeatures(2), ridge), 20_000),
        "splines": Algorithm(make_pipeline(SplineTransformer(4, 2), ridge), 100_000),
        "lasso": Algorithm(linear_model.Lasso(1e-3)),
        "Huber": Algorithm(linear_model.HuberRegressor(), 100_000),
        "nearest neighbours": Algorithm(neighbors.KNeighborsRegressor(3, weights="distance"), 100_000),
        "neural network": Algorithm(standardise_target(network), 20_000),
    }
    if not is_classification:
        adaboost = ensemble.AdaBoostRegressor(tree.DecisionTreeRegressor(max_depth=6), n_estimators=tree_count // 2)
        return regressors | {
            "least squares": Algorithm(linear_model.LinearRegression()),
            "Bayesian ridge": Algorithm(linear_model.BayesianRidge()),
            "elastic net": Algorithm(make_pipeline(PolynomialFeatures(2), linear_model.ElasticNet(1e-3)), 20_000),
            "linear support vectors": Algorithm(svm.LinearSVR(), 100_000),
            "AdaBoost.R2": Algorithm(adaboost, 20_000),
        }
    # Multiplying the inputs by sqrt(3) is equivalent to C=3, a parameter that changes in scikit-learn 1.10.
    rescale = FunctionTransformer(partial(np.multiply, np.sqrt(3)))
    return regressors | {
        "logistic regression": Algorithm(make_pipeline(StandardScaler(), rescale, linear_model.LogisticRegression())),
        "linear discriminant": Algorithm(LinearDiscriminantAnalysis("lsqr", 0.1)),
        "naive Bayes": Algorithm(naive_bayes.GaussianNB(var_smoothing=1e-2)),
        "random forest classifier": Algorithm(ensemble.RandomForestClassifier(tree_count), 100_000),
        "extra trees classifier": Algorithm(ensemble.ExtraTreesClassifier(tree_count, max_features=None), 100_000),
        "decision tree classifier": Algorithm(tree.DecisionTreeClassifier()),
        "support vector classifier": Algorithm(svm.SVC(C=10), 10_000),
        "nearest neighbour classifier": Algorithm(neighbors.KNeighborsClassifier(3, weights="distance"), 100_000),
    }


def _compute_loss(predicted: np.ndarray, y: np.ndarray, sorted_target: np.ndarray, bins: ClassBins | None) -> float:
    if not np.isfinite(predicted).all():
        raise ValueError("the predictions are not finite.")
    if bins is None:
        return float(np.abs(predicted - y).sum())
    # On a few dozen rows the misclassification count is mostly noise, so the distance in rank is added.
    predicted_ranks, true_ranks = np.searchsorted(sorted_target, [predicted, y])
    distance = np.abs(predicted_ranks - true_ranks) / len(sorted_target)
    return float(((bins.classify(predicted) != bins.classify(y)) + len(bins.centres) * distance).sum())
