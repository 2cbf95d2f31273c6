"""Validation of related tables, alignment of their columns with the new table's, and one model for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from confssl.config.dataset import Knowledge, Variable
from confssl.core.errors import InputError
from confssl.core.threads import limit_threads
from confssl.models.ensemble.curves import Curves, fit_curves
from confssl.models.ensemble.nodes import BoostedTrees, Nodes
from confssl.models.gaussian_process.additive_kernel import fit_additive_process
from confssl.models.gaussian_process.posterior import GaussianProcess
from confssl.models.preprocessing.encoding import Encoding, Scale, VariableEncoder, format_categories, is_numeric
from confssl.models.preprocessing.rows import MIN_ROWS_FOR_BOOSTING, EncodedRows
lazy from confssl.models.ensemble.extra_trees import ExtraTrees

type RelatedTable = tuple[pd.DataFrame | ArrayLike, ArrayLike]
type Related = Sequence[RelatedTable | RelatedModel]
_MAX_TREES, _MAX_LEAVES = 30, 200_000
_MAX_ROWS_FOR_SIGNAL_TEST, _MIN_SIGNAL_Z_SCORE = 2000, 2.5


@dataclass(frozen=True)
class RelatedModel:
    """Predicts a related table's standardised (log) target, and interpolates it at the table's own configurations."""

    encoding: Encoding
    """Of the variables that the table shares with the new one."""
    smooth_model: GaussianProcess | BoostedTrees
    smooth_weight: float
    residual_trees: Nodes
    curves: Curves
    log_std: float
    """The standard deviation of the target's logarithm, or 0 if the target is not positive."""
    has_signal: bool
    """Whether the table's out-of-fold predictions are better than chance."""

    def predict(self, table: pd.DataFrame) -> np.ndarray:
        x = self.encoding.encode(table)
        return self.smooth_weight * self.smooth_model.predict(x) + self.residual_trees.predict(x)

    def compute_effects(self, table: pd.DataFrame) -> np.ndarray:
        """Return each shared variable's main effect at each row."""
        return self.curves.compute_effects(self.encoding.encode(table))


def fit_related_models(
    related: Related | None, new_table: pd.DataFrame, knowledge: Knowledge
) -> tuple[RelatedModel, ...]:
    """Fit a model to each related table, on the variables that it shares with `new_table`. Keep any fitted model.

    Only the column names and types of `new_table` are used, so the models serve every training sample of it.
    """
    return tuple(
        item
        if isinstance(item, RelatedModel)
        else fit_related_model(*align_related_table(label, item, new_table), knowledge)
        for label, item in label_related_tables(related)
    )


def label_related_tables(related: Related | None) -> list[tuple[str, Any]]:
    """Pair each related table with its label in error messages."""
    if related is not None and not isinstance(related, list | tuple):
        raise InputError(f"related must be a list of pairs, [(X_other, y_other), ...], not a {type(related).__name__}.")
    return [(f"related[{index}]", item) for index, item in enumerate(related or ())]


def align_related_table(label: str, pair: RelatedTable, new_table: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the successful runs of `pair`, in the columns that it shares with `new_table` and under their names."""
    if not (isinstance(pair, list | tuple) and len(pair) == 2 and np.ndim(pair[0]) == 2):
        raise InputError(f"{label} is not a pair of a table and its target. Give related=[(X_other, y_other), ...].")
    table = _select_shared_columns(label, pair[0], new_table)
    try:
        target = pd.Series(np.ravel(pair[1])).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{label}: the target must be numbers, or NaN where it is missing: {error}.") from None
    if len(target) != len(table):
        raise InputError(f"{label} has {len(table):,} rows and {len(target):,} targets. Give one target for each row.")
    is_successful = _is_successful_run(target)
    table, target = table[is_successful].reset_index(drop=True), target[is_successful]
    if not (table.nunique(dropna=False) > 1).any():
        raise InputError(
            f"{label}: its rows with a target differ in none of the variables {', '.join(map(str, new_table))}. "
            "Name its columns as in the new table, or leave it out."
        )
    return table, target


def fit_related_model(table: pd.DataFrame, target: np.ndarray, knowledge: Knowledge) -> RelatedModel:
    """Fit the model of a table that `align_related_table` returned."""
    varying = table.columns[table.nunique(dropna=False) > 1]
    encoding = Encoding(tuple(_fit_encoder(name, table[name], knowledge.get_variable(name)) for name in varying))
    y = Scale.from_target(target).transform(target)
    rows = EncodedRows(encoding.encode(table), (y - y.mean()) / (y.std() or 1), np.arange(len(y))).average_duplicates()
    model: GaussianProcess | BoostedTrees
    with limit_threads():
        if len(rows) < MIN_ROWS_FOR_BOOSTING and not encoding.is_wide:
            model, weight = fit_additive_process("matern", encoding.variable_indices, rows, 0), 0.5
        else:
            model, weight = BoostedTrees.fit(rows.x, rows.z, num_iterations=200, min_data_in_leaf=5, seed=0), 1.0
        sample = rows.subsample(_MAX_LEAVES, 0)
        trees = ExtraTrees(min(_MAX_TREES, _MAX_LEAVES // len(sample)), random_state=0)
        trees.fit(sample.x, sample.z - weight * model.predict(sample.x))
        curves = fit_curves(encoding, rows.subsample(MIN_ROWS_FOR_BOOSTING, 0))
        has_signal = _has_signal(rows.subsample(_MAX_ROWS_FOR_SIGNAL_TEST, 0))
    log_std = float(np.log(target).std()) if target.min() > 0 else 0.0
    return RelatedModel(encoding, model, weight, trees.nodes_, curves, log_std, has_signal)


def _has_signal(rows: EncodedRows) -> bool:
    """Whether out-of-fold predictions correlate significantly with the target."""
    if len(rows) < _MIN_SIGNAL_Z_SCORE**2:
        return False
    predictions = rows.predict_out_of_fold(lambda train: ExtraTrees(10, random_state=0).fit(train.x, train.z), 0)
    covariance = np.cov(predictions, rows.z, ddof=0)[0, 1]
    return bool(covariance * np.sqrt(len(rows)) > _MIN_SIGNAL_Z_SCORE * predictions.std() * rows.z.std())


def _fit_encoder(name: str, column: pd.Series, declared: Variable) -> VariableEncoder:
    """Ignore a declared curve, which describes the new system and need not hold for the related one."""
    if declared.shape == "category" or not is_numeric(column):
        return VariableEncoder.fit(name, column, Variable(shape="category"))
    return VariableEncoder.fit(name, column, Variable(scale=declared.scale))


def _is_successful_run(target: np.ndarray) -> np.ndarray:
    """Mark the finite targets. Among mostly positive ones, 0 and a single negative sentinel mark failed runs."""
    is_finite = np.isfinite(target)
    is_positive = is_finite & (target > 0)
    sentinels = np.unique(target[is_finite & (target < 0)])
    return is_positive if len(sentinels) <= 1 and 2 * is_positive.sum() > is_finite.sum() else is_finite


def _select_shared_columns(label: str, X: pd.DataFrame | ArrayLike, new_table: pd.DataFrame) -> pd.DataFrame:
    table = X if isinstance(X, pd.DataFrame) else pd.DataFrame(np.asarray(X)).infer_objects()
    is_unnamed = list(new_table) == [f"x{index}" for index in range(new_table.shape[1])]
    if not all(isinstance(name, str) for name in table) or (is_unnamed and not set(table) & set(new_table)):
        if table.shape[1] != new_table.shape[1]:
            raise InputError(
                f"{label} has {table.shape[1]} columns and the new table {new_table.shape[1]}. "
                "Give both as dataframes with named columns, so that the shared columns can be matched by name."
            )
        table = table.set_axis(new_table.columns, axis=1)
    if table.columns.has_duplicates:
        raise InputError(f"{label} has two columns named {table.columns[table.columns.duplicated()][0]!r}. Rename one.")
    casefolded = {str(name).strip().casefold(): name for name in table}
    matches = {name: name if name in table else casefolded.get(str(name).strip().casefold()) for name in new_table}
    columns = {name: _cast_like(table[match], new_table[name]) for name, match in matches.items() if match is not None}
    return pd.DataFrame(columns, index=table.index)


def _cast_like(column: pd.Series, new_column: pd.Series) -> np.ndarray:
    """Return numbers if both columns are numeric, and otherwise category names."""
    if is_numeric(new_column):
        numbers = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
        if np.array_equal(np.isnan(numbers), column.isna()):
            return np.where(np.isinf(numbers), np.nan, numbers)
    return format_categories(column)
