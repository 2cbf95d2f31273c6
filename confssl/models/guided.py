"""Regression from few measurements, guided by the Configuration Health Index."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from confssl.core.explanation import Explanation
from confssl.core.threads import limit_threads
from confssl.models.base import Table, TableEstimator, fill_docstring
from confssl.models.ensemble.weighted_ensemble import (
    Forecast,
    WeightedEnsemble,
    estimate_unseen_category_stds,
    fit_ensemble,
    refit_ensemble,
)
from confssl.models.inspection.explainer import explain
from confssl.models.preprocessing.rows import EncodedRows, Predictor
from confssl.models.transfer.ensemble import TransferEncoding, fit_transfer
from confssl.models.transfer.related_tables import Related, fit_related_models

_RESIDUAL_PROBABILITIES = np.linspace(0, 1, 1001)


@fill_docstring
class GuidedRegressor(TableEstimator):
    """Predicts from few measurements, with intervals, by an ensemble of `HealthIndex` corrections and other learners.

    The members are Gaussian processes and extra trees, or boosting from 5,000 rows on, weighted by out-of-fold error.

    Parameters
    ----------
    {common_parameters}

    Attributes
    ----------
    shares_ : dict of str to float
        Each member's weight in the ensemble. Those that use related tables count as one, ``related``.
    trust_ : ndarray of shape (n_related,)
        The reliance on each related table, from 0 to 1: the posterior probability that the table is useful, times the
        weight of ``related``. If all are 0, the model equals the one without related tables.
    held_out_ : ndarray of shape (n_samples,)
        Each row's out-of-fold prediction, on the scale of `scale_`.
    configurations_ : DataFrame
        The training rows.
    forecast_ : Forecast
        The model with its intervals, as plain data that can be saved.
    {common_attributes}

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame([(c, s) for c in (1, 2, 4, 8, 16) for s in (1, 3, 9, 27)], columns=["cores", "size"])
    >>> model = GuidedRegressor().fit(X.drop(10), (100 * X["size"] / X["cores"]).drop(10))
    >>> bool(abs(model.predict(X.loc[[10]]).item() - 225) < 5)
    True
    """

    model_: WeightedEnsemble[Any]

    def fit(self, X: Table, y: ArrayLike, groups: ArrayLike | None = None, *, related: Related | None = None) -> Self:
        """Learn `y`, of shape (n_samples,), from `X`, of shape (n_samples, n_variables).

        Rows that share a value of `groups`, or else a configuration, are held out together.

        `related` is a list of pairs ``(X_other, y_other)``: the same system on other hardware, another workload or an
        earlier release. Their columns are matched by name. Their rows and the units of their targets may differ.
        """
        with limit_threads():
            rows, table = self._fit_preprocessing(X, y, groups), self._validate_table(X)
            related_models = fit_related_models(related, table, self.knowledge_)
            self.configurations_, self.trust_ = table.copy(), np.zeros(len(related_models))
            self.model_, moments = fit_ensemble(self.encoding_, rows, self.seed_)
            names = [member.name for member in self.model_.members]
            self.shares_ = dict(zip(names, self.model_.weights.tolist(), strict=True))
            unseen_category_stds = estimate_unseen_category_stds(self.encoding_, self.model_, rows, self.seed_)
            if related_models:
                encoding = TransferEncoding(self.encoding_.variables, related_models)
                rows = replace(rows, x=encoding.encode(table))
                if transfer := fit_transfer(encoding, self.scale_, rows, self.model_, moments, self.seed_):
                    ensemble, moments, inclusion_probabilities = transfer
                    self.encoding_, self.model_ = encoding, ensemble.drop_unused_members()
                    self.shares_ = {name: share * float(ensemble.weights[0]) for name, share in self.shares_.items()}
                    self.shares_["related"] = 1 - float(ensemble.weights[0])
                    self.trust_ = self.shares_["related"] * inclusion_probabilities
        self.held_out_, variances = moments
        residuals = np.abs(self.held_out_ - rows.z) / np.sqrt(variances)
        # A new residual is below the k-th of n with probability k / (n + 1), which is Weibull's plotting position.
        quantiles = np.quantile(residuals, _RESIDUAL_PROBABILITIES, method="weibull")
        self.forecast_ = Forecast(self.encoding_, self.scale_, self.model_, quantiles, unseen_category_stds)
        return self

    def predict_interval(self, X: Table, level: float = 0.9) -> pd.DataFrame:
        """Return the columns predicted, low and high. The widths are calibrated on out-of-fold residuals.

        For an unmeasured category, they grow by as much as the measured categories differ.
        """
        check_is_fitted(self, "forecast_")
        return self.forecast_.predict_interval(self._validate_table(X), level)

    def explain(self, unmeasured: Table | None = None, *, log: bool = False) -> Explanation:
        """Return each option's share of the target's variance, the strongest pairs and the curves, with 90% intervals.

        All valid configurations have equal weight. Levels and ties between options are as declared, or else inferred
        from the training rows and the `unmeasured` ones. With `log`, the variance is that of the target's logarithm.
        """
        check_is_fitted(self, "forecast_")
        unmeasured = None if unmeasured is None else self._validate_table(unmeasured)
        return explain(self.forecast_, self.knowledge_, self.configurations_, unmeasured, log)


def refit_guided_model(guided: GuidedRegressor, rows: EncodedRows) -> Predictor:
    """Fit the members of `guided` to other `rows` of its encoding, and keep their weights."""
    if isinstance(guided.encoding_, TransferEncoding):
        return replace(guided.model_, members=tuple(item.refit(rows, guided.seed_) for item in guided.model_.members))
    return refit_ensemble(guided.model_, guided.encoding_, rows, guided.seed_)
