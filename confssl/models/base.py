"""The base class of the estimators for configuration tables: input validation, scaling and classes."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.metrics import r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags, check_random_state, check_scalar
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

from confssl.config.dataset import Knowledge
from confssl.core.errors import InputError
from confssl.core.threads import limit_threads
from confssl.models.preprocessing.encoding import Encoding, Scale, compute_class_edges
from confssl.models.preprocessing.rows import EncodedRows, Predictor

type KnowledgeLike = Knowledge | Mapping[str, Any] | None
type Table = pd.DataFrame | ArrayLike

# A fragment may contain the placeholders of later ones.
_DOCSTRING_FRAGMENTS = {
    "semi_supervised_sections": """confidence : float, default=0.95
    Pool rows whose confidence (equation 1 of the paper) is at least this are admitted.
fraction : float, default=0.9
    The fraction of the admitted rows that is used. With 0, the model is its supervised counterpart.
pseudo_weight : float, default=None
    The sample weight of a pseudo-labelled row, where a labelled row has 1. By default it is estimated: at most 0.5,
    and 0 unless the labeller has a lower out-of-fold error than the supervised counterpart.
{pool_parameters}
{common_parameters}

Attributes
----------
admitted_ : int
    The number of pseudo-labelled rows that were used.
pseudo_weight_ : float
    Their sample weight.
{common_attributes}

{classification_example}""",
    "classification_example": """Examples
--------
{example_data}
>>> {class_name}(classes=2).fit(X[::2], y[::2]).predict(X.iloc[[1, 19]])
array([0, 1])""",
    "learner_parameter": """learner : estimator, default=None
    Any regressor, or with `classes` any classifier. By default extra trees, or histogram boosting from 5,000
    labelled rows on.""",
    "pool_parameters": """labeller : {"guided", "graph"}, default="guided"
    What labels the pool: `GuidedRegressor`, or label propagation over a nearest-neighbour graph.
pool_size : int, default=3000
    The number of configurations to generate, in addition to those passed to `fit` as `unlabelled`.""",
    "common_parameters": """classes : int, default=None
    If set, `predict` returns the target's class, and `score` accuracy. `y` is the measured value either way.
knowledge : dict, default=None
    Declared ``variables``, ``constraints``, ``one_hot`` groups and ``views``, as in a data set configuration.
random_state : int, default=0
    Seeds every random choice.""",
    "common_attributes": """model_ : object
    Predicts the scaled target from the encoded variables.
edges_ : ndarray or None
    With `classes`, the quantiles of the target that separate the classes.
encoding_ : Encoding
    Maps the variables to [0, 1].
scale_ : Scale
    Maps the target to [0, 1].
knowledge_ : Knowledge
    The validated `knowledge`.
seed_ : int
    The seed that was drawn from `random_state`.
n_features_in_ : int
    The number of variables.
feature_names_in_ : ndarray of str
    Their names, if `X` had them.""",
    "example_data": """>>> import pandas as pd
>>> X = pd.DataFrame([(c, m) for c in (1, 2, 4, 8, 16) for m in (4, 8, 16, 32)], columns=["cores", "memory"])
>>> y = X["cores"] * X["memory"] ** 0.5""",
}


def fill_docstring[T: type](estimator_class: T) -> T:
    """Class decorator: replace placeholders such as ``{common_parameters}`` by the text that estimators share."""
    for name, text in (_DOCSTRING_FRAGMENTS | {"class_name": estimator_class.__name__}).items():
        estimator_class.__doc__ = (estimator_class.__doc__ or "").replace(f"{{{name}}}", text)
    return estimator_class


class TableEstimator(BaseEstimator):
    """Learns a measured target from configurations, whose columns may hold numbers, text and missing values.

    A subclass implements `_fit_rows`, which receives the encoded variables and the scaled target.
    """

    def __init__(self, *, classes: int | None = None, knowledge: KnowledgeLike = None, random_state: int | None = 0):
        self.classes = classes
        self.knowledge = knowledge
        self.random_state = random_state

    def fit(self, X: Table, y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Learn `y`, of shape (n_samples,), from `X`, of shape (n_samples, n_variables).

        Rows that share a value of `groups`, or else a configuration, are held out together.
        """
        with limit_threads():
            self.model_ = self._fit_rows(self._fit_preprocessing(X, y, groups))
        return self

    def predict(self, X: Table) -> np.ndarray:
        """Predict the target in its original units, or with `classes` its class number."""
        values = self.predict_value(X)
        return values if self.edges_ is None else self.classify(values)

    def predict_value(self, X: Table) -> np.ndarray:
        """Predict the target in its original units, even if `classes` is set."""
        x = self._encode_table(X)
        return self.scale_.inverse_transform(self.model_.predict(x))

    def classify(self, y: ArrayLike) -> np.ndarray:
        """Return the class of each measured value."""
        if self.edges_ is None:
            raise ValueError("classify needs an estimator with classes set, but classes is None.")
        return np.searchsorted(self.edges_, np.asarray(y, dtype=float))

    def score(self, X: Table, y: ArrayLike) -> float:
        """Return R², or with `classes` the accuracy. `y` is the measured value either way."""
        predicted = self.predict(X)
        return float(r2_score(y, predicted) if self.edges_ is None else np.mean(predicted == self.classify(y)))

    @property
    def classes_(self) -> NoReturn:
        """Rejects scikit-learn's scorers, which read this before they compare a classifier's output with `y`."""
        raise AttributeError(
            "with classes set, predict returns class numbers while y is the measured value, so a scorer would compare "
            "the two. Leave scoring unset, which gives accuracy, or leave classes out."
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        if self.classes is None:
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        elif hasattr(self, "edges_"):
            # Only once fitted: a search would otherwise stratify its folds by the continuous y.
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        tags.target_tags.required = True
        tags.input_tags.allow_nan = True
        return tags

    def _fit_rows(self, rows: EncodedRows) -> Predictor:
        raise NotImplementedError

    def _fit_preprocessing(self, X: Table, y: ArrayLike, groups: ArrayLike | None) -> EncodedRows:
        """Validate the inputs, fit the encoding, the target's scale and the class edges, and apply them."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        table = self._validate_table(X, reset=True)
        target = column_or_1d(check_array(y, ensure_2d=False, dtype=float, input_name="y"), warn=True)
        check_consistent_length(table, target, groups)
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        self.knowledge_ = Knowledge.parse(self.knowledge or {}, "knowledge")
        self.encoding_ = Encoding.fit(table, self.knowledge_)
        self.scale_ = Scale.from_target(target)
        self.edges_ = None
        if self.classes is not None:
            self.edges_ = compute_class_edges(target, check_scalar(self.classes, "classes", Integral, min_val=2))
        x = self.encoding_.encode(table)
        keys = x if groups is None else pd.factorize(np.asarray(groups))[0]
        group_indices = np.unique(keys, axis=0, return_inverse=True)[1]
        if group_indices.max() < 1:
            raise InputError("X has only one sample or configuration to learn from. Measure more.")
        return EncodedRows(x, self.scale_.transform(target), group_indices)

    def _validate_table(self, X: Table, reset: bool = False) -> pd.DataFrame:
        """Return `X` as a DataFrame with the fitted column names. With `reset`, record those names."""
        if isinstance(X, pd.DataFrame):
            floats = X.select_dtypes("floating")
            if (infinite := np.isinf(floats.to_numpy(float, na_value=np.nan)).any(axis=0)).any():
                name = floats.columns[infinite][0]
                raise InputError(f"X contains infinity, in column {name!r}. Give a number, or NaN for a missing value.")
            table = validate_data(self, X, reset=reset, skip_check_array=True)
        else:
            table = pd.DataFrame(validate_data(self, X, reset=reset, ensure_all_finite="allow-nan"))
        names = getattr(self, "feature_names_in_", [f"x{index}" for index in range(table.shape[1])])
        return table.set_axis(list(names), axis=1)

    def _encode_table(self, X: Table) -> np.ndarray:
        check_is_fitted(self, "encoding_")
        return self.encoding_.encode(self._validate_table(X))
