"""The Configuration Health Index as an estimator."""

import numpy as np
import pandas as pd

from confssl.models.base import TableEstimator, fill_docstring
from confssl.models.ensemble.curves import Curves, fit_curves
from confssl.models.preprocessing.rows import EncodedRows


@fill_docstring
class HealthIndex(TableEstimator):
    """Predicts from one fitted curve per variable: rising, falling, peaked, a valley, or a factor per category.

    This reconstructs the index of Sondur and Kant (ACM TOMPECS 2022) from its textual description.

    Parameters
    ----------
    {common_parameters}

    Attributes
    ----------
    shapes_ : dict of str to str
        Each variable's declared or selected shape; "flat" if it has no effect.
    influence_ : dict of str to float
        Each variable's share of the variation in the prediction.
    {common_attributes}

    Examples
    --------
    >>> import pandas as pd
    >>> X = pd.DataFrame({"cores": [1, 2, 4, 8] * 2, "size": [10] * 4 + [20] * 4})
    >>> HealthIndex().fit(X, 100 * X["cores"] ** 0.5 / X["size"]).shapes_
    {'cores': 'rising', 'size': 'falling'}
    """

    model_: Curves

    def _fit_rows(self, rows: EncodedRows) -> Curves:
        curves = fit_curves(self.encoding_, rows)
        self.shapes_ = dict(zip(self.encoding_.names, curves.shapes, strict=True))
        self.influence_ = dict(zip(self.encoding_.names, curves.compute_influence(rows.x).tolist(), strict=True))
        self._mean_effects = curves.compute_effects(rows.x).mean(axis=0)
        return curves

    def compute_partial_residuals(self, X: pd.DataFrame, y: np.ndarray) -> pd.DataFrame:
        """Return, for each variable, `y` with all other variables' effects set to their training means."""
        effects = self.model_.compute_effects(self._encode_table(X)) - self._mean_effects
        adjusted = self.scale_.transform(y)[:, None] - (effects.sum(axis=1, keepdims=True) - effects)
        return pd.DataFrame(self.scale_.inverse_transform(adjusted), columns=self.encoding_.names)
