"""Fits any scikit-learn regressor or classifier, supervised or semi-supervised, to a configuration table."""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, signature
from typing import Any, Self

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier, LGBMModel, LGBMRegressor
from numpy.typing import ArrayLike
from sklearn import config_context, ensemble
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from confssl.core.errors import InputError
from confssl.core.threads import limit_threads
from confssl.models.base import KnowledgeLike, Table, TableEstimator, fill_docstring
from confssl.models.ensemble.extra_trees import ExtraTrees
from confssl.models.preprocessing.encoding import Scale, compute_class_edges
from confssl.models.preprocessing.rows import MIN_ROWS_FOR_BOOSTING, EncodedRows
from confssl.models.transfer.related_tables import Related, align_related_table, label_related_tables

_REGRESSION_FORESTS = (ensemble.ExtraTreesRegressor, ensemble.RandomForestRegressor)
_FORESTS = (ExtraTrees, *_REGRESSION_FORESTS, ensemble.ExtraTreesClassifier, ensemble.RandomForestClassifier)
_HISTOGRAM_BOOSTING = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
_PROXY_TREE_FRACTION, _PROXY_TOLERANCE_FACTOR = 0.16, 10


@dataclass(frozen=True)
class ClassBins:
    """The class edges on the scaled target, and the median of each class."""

    edges: np.ndarray
    centres: np.ndarray

    @classmethod
    def from_edges(cls, edges: np.ndarray, y: np.ndarray) -> Self:
        classes = np.searchsorted(edges, y)
        return cls(edges, np.array([np.median(y[classes == index]) for index in range(len(edges) + 1)]))

    def classify(self, y: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.edges, y)


@dataclass(frozen=True)
class FittedLearner:
    """Predicts the scaled target. For a classifier, `bins` is set and the prediction is the centre of the class."""

    estimator: BaseEstimator
    bins: ClassBins | None

    def predict(self, x: np.ndarray) -> np.ndarray:
        predictions = np.ravel(self.estimator.predict(x))
        return predictions if self.bins is None else self.bins.centres[predictions]

    def predict_with_certainty(self, x: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return predictions, and scores that rank them: probability, agreement of trees, or proximity to `labels`."""
        if self.bins is not None and hasattr(self.estimator, "predict_proba"):
            probabilities = self.estimator.predict_proba(x)
            return self.bins.centres[self.estimator.classes_[probabilities.argmax(axis=1)]], probabilities.max(axis=1)
        if isinstance(self.estimator, ExtraTrees):
            per_tree = self.estimator.nodes_.predict_per_tree(x)
        elif isinstance(self.estimator, _REGRESSION_FORESTS):
            x = x.astype(np.float32)
            per_tree = np.array([tree.predict(x, check_input=False) for tree in self.estimator.estimators_])
        else:
            predictions = self.predict(x)
            return predictions, -np.abs(predictions - labels)
        return per_tree.mean(axis=0), -per_tree.std(axis=0)


@dataclass(frozen=True)
class Learner:
    """An unfitted estimator, of which `fit` fits seeded copies."""

    template: BaseEstimator
    bins: ClassBins | None
    uses_sample_weight: bool = True
    """If False, or if the estimator takes no sample weights, a row of weight w is included with probability w."""

    def fit(
        self,
        rows: EncodedRows,
        seed: int,
        weights: np.ndarray | None = None,
        unlabelled: np.ndarray | None = None,
        related: Sequence[tuple[np.ndarray, np.ndarray]] = (),
    ) -> FittedLearner:
        """Fit a copy. `unlabelled` rows are passed as that argument if its `fit` has one, or else with the label -1."""
        if type(self.template) is ExtraTrees and self.template.random_state is None:
            # The introspection below takes longer than growing one of these trees.
            trees = ExtraTrees(self.template.n_estimators, self.template.max_depth, seed)
            return FittedLearner(trees.fit(rows.x, rows.z, weights), None)
        estimator, options = copy_with_seed(self.template, seed), dict[str, Any]()
        if is_classifier(estimator) and self.bins is None:
            raise InputError(f"{type(estimator).__name__} is a classifier, and the task is regression.")
        bins, parameters = self.bins if is_classifier(estimator) else None, signature(estimator.fit).parameters
        if weights is not None and self.uses_sample_weight and "sample_weight" in parameters:
            options["sample_weight"] = weights
        elif weights is not None:
            rows = rows[np.random.default_rng(seed).random(len(rows)) < weights]
        x, y = rows.x, rows.z if bins is None else bins.classify(rows.z)
        if "unlabelled" in parameters:
            if unlabelled is not None or parameters["unlabelled"].default is Parameter.empty:
                options["unlabelled"] = x[:0] if unlabelled is None else unlabelled
        elif unlabelled is not None:
            x, y = np.vstack([x, unlabelled]), np.append(y, np.full(len(unlabelled), -1))
        if "related" in parameters and (related or parameters["related"].default is Parameter.empty):
            options["related"] = list(related)
        with config_context(assume_finite=True):
            estimator.fit(x, y, **options)
        return FittedLearner(estimator, bins)

    def make_proxy(self) -> Learner:
        """Return a cheaper approximation for ranking pool rows, with fewer trees or a looser stopping tolerance."""
        params, changes = self.template.get_params(deep=False), dict[str, float]()
        count_name = "max_iter" if isinstance(self.template, _HISTOGRAM_BOOSTING) else "n_estimators"
        if isinstance(tree_count := params.get(count_name), int):
            rate = params.get("learning_rate")
            changes[count_name] = max(round(tree_count * _PROXY_TREE_FRACTION), 1 if rate else min(tree_count, 8))
            if rate:
                changes["learning_rate"] = min(rate / _PROXY_TREE_FRACTION, max(rate, 0.4))
        elif params.get("tol") and "max_iter" in params:  # Without iterations, tol may be a rank threshold.
            changes["tol"] = params["tol"] * _PROXY_TOLERANCE_FACTOR
        is_fast = isinstance(self.template, (*_FORESTS, LGBMModel))  # Others subsample the rows by weight.
        return Learner(clone(self.template).set_params(**changes), self.bins, uses_sample_weight=is_fast)

    def resume_from(self, fitted: FittedLearner) -> Self:
        """Return a learner that warm-starts from the coefficients of `fitted`, if that is a linear model."""
        if hasattr(fitted.estimator, "coef_") and hasattr(fitted.estimator, "warm_start"):
            return replace(self, template=copy.copy(fitted.estimator).set_params(warm_start=True))
        return self


@fill_docstring
class Supervised(TableEstimator):
    """Fits any learner to the scaled inputs: a regressor to the scaled target, a classifier to its classes.

    Parameters
    ----------
    {learner_parameter}
    {common_parameters}

    Attributes
    ----------
    {common_attributes}

    {classification_example}
    """

    def __init__(
        self,
        learner: BaseEstimator | None = None,
        *,
        classes: int | None = None,
        knowledge: KnowledgeLike = None,
        random_state: int | None = 0,
    ):
        super().__init__(classes=classes, knowledge=knowledge, random_state=random_state)
        self.learner = learner

    def fit(self, X: Table, y: ArrayLike, groups: ArrayLike | None = None, *, related: Related | None = None) -> Self:
        """Learn `y` from `X`. A learner whose `fit` takes `related` gets those tables, scaled as `X` and `y` are."""
        with limit_threads():
            rows = self._fit_preprocessing(X, y, groups)
            self.model_ = self._learner(rows).fit(rows, self.seed_, related=self._encode_related(related, X))
        return self

    def _learner(self, rows: EncodedRows, default: BaseEstimator | None = None) -> Learner:
        """Wrap `learner`, or else `default`, or else the default for this number of labelled `rows`.

        Users' overrides of `SemiSupervised._train` call this, so its name is fixed.
        """
        bins = None if self.edges_ is None else ClassBins.from_edges(self.scale_.transform(self.edges_), rows.z)
        if self.learner is not None:
            return Learner(clone(self.learner), bins)
        if default is None:
            # With few rows, regressing and then binning is more accurate than classifying.
            default = ExtraTrees() if len(rows) < MIN_ROWS_FOR_BOOSTING else make_boosting(bins is not None)
        return Learner(default, bins)

    def _uses_related(self) -> bool:
        return self.learner is not None and has_fit_parameter(self.learner, "related")

    def _encode_related(self, related: Related | None, X: Table) -> list[tuple[np.ndarray, np.ndarray]]:
        """Encode each related table as `X` is. Each target gets its own scale, or for a classifier its own classes."""
        if not related:
            return []
        if not self._uses_related():
            raise InputError(f"the fit of learner={self.learner!r} takes no related tables. Use GuidedRegressor.")
        reference, encoded = self._validate_table(X), []
        numeric_names = [variable.name for variable in self.encoding_.variables if variable.scale]
        for label, pair in label_related_tables(related):
            table, target = align_related_table(label, pair, reference)
            numbers = {name: pd.to_numeric(table[name], errors="coerce") for name in numeric_names if name in table}
            x = self.encoding_.encode(table.assign(**numbers).reindex(columns=reference.columns))
            if self.classes and is_classifier(self.learner):
                encoded.append((x, np.searchsorted(compute_class_edges(target, self.classes), target)))
            else:
                encoded.append((x, Scale.from_target(target).transform(target)))
        return encoded


class SemiSupervisedWrapper(Supervised):
    """Fits a user's semi-supervised `learner` to the scaled inputs, and to unlabelled rows on the same scale."""

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        unlabelled: Table | None = None,
        *,
        related: Related | None = None,
    ) -> Self:
        """Fit the learner. Without `unlabelled`, the result is its supervised counterpart."""
        with limit_threads(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "y contains no unlabeled samples")
            rows = self._fit_preprocessing(X, y, groups)
            pool = self._encode_table(unlabelled) if unlabelled is not None and np.shape(unlabelled)[0] else None
            fitted = self._learner(rows).fit(rows, self.seed_, None, pool, self._encode_related(related, X))
        self.model_, self.admitted_ = fitted, 0 if pool is None else getattr(fitted.estimator, "admitted_", None)
        return self


def accepts_related(estimator: BaseEstimator) -> bool:
    """Return whether `estimator` can learn from related tables."""
    if not has_fit_parameter(estimator, "related"):
        return False
    return estimator._uses_related() if isinstance(estimator, Supervised) else True


def is_semi_supervised(estimator: BaseEstimator) -> bool:
    """Return whether its `fit` takes `unlabelled`, or it is one of scikit-learn's that take rows labelled -1."""
    final = estimator[-1] if isinstance(estimator, Pipeline) else estimator
    is_sklearn = any(base.__module__.startswith("sklearn.semi_supervised") for base in type(final).__mro__)
    return is_sklearn or has_fit_parameter(estimator, "unlabelled")


def make_boosting(is_classification: bool, **params: Any) -> BaseEstimator:
    """Return LightGBM's estimator. scikit-learn's histogram boosting is slow to bin weighted rows."""
    estimator_class = LGBMClassifier if is_classification else LGBMRegressor
    return estimator_class(n_jobs=1, deterministic=True, force_row_wise=True, verbose=-1, **params)


def copy_with_seed(estimator: BaseEstimator, seed: int) -> BaseEstimator:
    """Return a deep copy of `estimator`, in which every `random_state` that is None is `seed`."""
    estimator = copy.deepcopy(estimator)
    for component in [estimator, *estimator.get_params().values()]:
        if hasattr(component, "get_params") and getattr(component, "random_state", 0) is None:
            component.random_state = seed
    return estimator
