"""Encoding of configurations and targets as numbers in [0, 1], and binning of a target into classes."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import numpy as np
import pandas as pd

from confssl.config.dataset import Knowledge, Variable
from confssl.core.errors import InputError, suggest_choice
from confssl.core.number_format import MAX_EXACT_INTEGER, has_float_collision

WIDE_TABLE_THRESHOLD = 64
"""In a table with more variables, only selected ones get a curve or a kernel term."""
HIGH_CARDINALITY_THRESHOLD = 64
"""A variable with more categories has its effects fitted separately from the curves."""
_MAX_ONE_HOT_CATEGORIES = 128
_DIGIT_BASE = 16
_MIN_ROWS_FOR_HASHING = 1000
_MAX_EXTRAPOLATION = 0.5
_MIN_RATIO_FOR_LOG = 4
_MAX_EXPONENT = 700


@dataclass(frozen=True)
class Scale:
    """Maps [low, high] to [0, 1], either linearly or after a logarithm."""

    low: float
    high: float
    shift: float | None
    """The offset that is added before the logarithm, or None for a linear scale."""

    @classmethod
    def from_feature(cls, values: np.ndarray, declared: str | None = None) -> Self:
        """Use the `declared` scale, or else a logarithm if `values` span a factor of 4 or are skewed from 0."""
        low, high = values.min(), values.max()
        is_multiplicative = high >= _MIN_RATIO_FOR_LOG * low if low > 0 else low == 0 and _is_right_skewed(values)
        return cls._fit(values, declared == "log" or (declared is None and is_multiplicative))

    @classmethod
    def from_target(cls, values: np.ndarray) -> Self:
        """Use a logarithm if `values` are positive or are skewed from 0."""
        return cls._fit(values, values.min() > 0 or (values.min() == 0 and _is_right_skewed(values)))

    @classmethod
    def _fit(cls, values: np.ndarray, log: bool) -> Self:
        low, high = float(values.min()), float(values.max())
        if not log or low == high:
            return cls(low, high, None)
        return cls(low, high, 0.0 if low > 0 else float(np.quantile(values[values > low] - low, 0.1)) - low)

    def transform(self, values: np.ndarray) -> np.ndarray:
        start, span = self._get_start_and_span()
        return (self._apply_log(values) - start) / span

    def inverse_transform(self, scaled: np.ndarray) -> np.ndarray:
        start, span = self._get_start_and_span()
        unscaled = scaled * span + start
        if self.shift is None:
            return unscaled
        return np.maximum(np.exp(np.minimum(unscaled, _MAX_EXPONENT)) - self.shift, min(self.low, 0))

    def _apply_log(self, values: np.ndarray) -> np.ndarray:
        if self.shift is None:
            return values
        return np.log(np.maximum(values + self.shift, (self.low + self.shift) / 100))

    def _get_start_and_span(self) -> tuple[float, float]:
        start, stop = self._apply_log(np.array([self.low, self.high]))
        return start, (stop - start) or 1.0


def _is_right_skewed(values: np.ndarray) -> bool:
    distinct = np.unique(values)
    return len(distinct) > 2 and bool(((distinct - distinct.mean()) ** 3).mean() > distinct.std() ** 3)


def compute_class_edges(target: np.ndarray, class_count: int) -> np.ndarray:
    """Return the quantiles that separate classes of equal size. Ties share a class, which may leave fewer classes."""
    distinct = np.unique(target)
    if len(distinct) < 2:
        raise InputError(f"the labelled rows all have the target {distinct[0]:g}, which makes one class. Label more.")
    quantiles = np.quantile(target, np.arange(1, class_count) / class_count)
    below = np.minimum(np.searchsorted(distinct, quantiles, side="right") - 1, len(distinct) - 2)
    # An edge that equals a measured value moves to the next midpoint, so that rounding cannot change a class.
    is_between = (distinct[below] < quantiles) & (quantiles < distinct[below + 1])
    edges = np.where(is_between, quantiles, (distinct[below] + distinct[below + 1]) / 2)
    return edges[np.unique(below, return_index=True)[1]]


def clip_extrapolation(x: np.ndarray) -> np.ndarray:
    """Clip encoded values to at most half the measured range beyond either end of it."""
    return x.clip(-_MAX_EXTRAPOLATION, 1 + _MAX_EXTRAPOLATION)


def split_by_variable(x: np.ndarray, variable_indices: np.ndarray) -> list[np.ndarray]:
    """Return each variable's block of encoded columns."""
    return np.split(x, np.flatnonzero(np.diff(variable_indices)) + 1, axis=1)


def find_levels(block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows of one variable's encoded columns, and each row's index among them."""
    keys = block[:, 0] if block.shape[1] == 1 else block @ _get_hash_weights(block.shape[1])
    if len(keys) < _MIN_ROWS_FOR_HASHING:
        _, representatives, codes = np.unique(keys, return_index=True, return_inverse=True)
    else:
        codes, distinct = pd.factorize(keys, use_na_sentinel=False)
        representatives = np.empty(len(distinct), dtype=int)
        representatives[codes] = np.arange(len(codes))
    return block[representatives], codes


@cache
def _get_hash_weights(width: int) -> np.ndarray:
    return 1 + np.random.default_rng(0).random(width)


def format_categories(column: pd.Series) -> np.ndarray:
    """Return the values as text, in which 4, 4.0 and "4" are equal, and a missing value is ""."""
    names, codes = factorize_categories(column)
    return names[codes]


def factorize_categories(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values as `format_categories` writes them, and each row's index among them."""
    codes, distinct = pd.factorize(column)
    names = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in distinct]
    return np.array([*names, *[""] * bool((codes < 0).any())], dtype=object), codes


def has_inexact_integers(column: pd.Series) -> bool:
    """Whether the column has distinct integers that are equal as floats."""
    if column.dtype.kind in "iu":
        column = column[np.abs(column.to_numpy(float, na_value=0)) >= MAX_EXACT_INTEGER]
    return column.dtype.kind not in "fb" and has_float_collision(column.unique())


def is_numeric(column: pd.Series) -> bool:
    """Whether the column is a quantity. Integers that are inexact as floats, such as bit masks, are categories."""
    return pd.api.types.is_numeric_dtype(column) and not has_inexact_integers(column)


def decode_categories(block: np.ndarray, category_count: int) -> np.ndarray:
    """Return the category index of each encoded row, or -1 for an unseen category."""
    column_values = np.arange(category_count)
    if block.shape[1] != category_count:
        column_values = np.outer(_get_digit_weights(category_count), np.arange(_DIGIT_BASE)).ravel()
    return np.where(block.any(axis=1), block @ column_values, -1).astype(int)


def _get_digit_weights(category_count: int) -> np.ndarray:
    return _DIGIT_BASE ** np.arange(len(np.base_repr(category_count - 1, _DIGIT_BASE)))


@dataclass(frozen=True)
class VariableEncoder:
    """Encodes one variable: a number on its scale, or a category as one-hot columns.

    A number with missing training values gets an indicator as a second column. Over 128 categories are numbered,
    and each hexadecimal digit is one-hot, which keeps them distinct in a few dozen columns.
    """

    name: str
    shape: str | None
    scale: Scale | None
    """None for a categorical variable."""
    fill_value: float
    """The median, which replaces a missing number."""
    categories: tuple[str, ...]
    has_missing: bool | None = None
    """Whether a training row lacked the number. None for a category, and in model files of format 1."""

    @classmethod
    def fit(cls, name: str, column: pd.Series, declared: Variable) -> Self:
        if declared.shape == "category" or not is_numeric(column):
            if declared.shape not in (None, "category") or declared.range or declared.scale:
                content = "integers too long for a float" if has_inexact_integers(column) else "text"
                raise InputError(f"variables.{name}: this column holds {content}, so it has no curve, range or scale.")
            return cls(name, "category", None, 0.0, tuple(np.unique(factorize_categories(column)[0])))
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
        missing = np.isnan(numbers)
        values = np.zeros(1) if missing.all() else numbers[~missing]
        median = float(np.sort(values)[(len(values) - 1) // 2])
        return cls(name, declared.shape, Scale.from_feature(values, declared.scale), median, (), bool(missing.any()))

    @property
    def width(self) -> int:
        """The number of encoded columns."""
        if len(self.categories) > _MAX_ONE_HOT_CATEGORIES:
            return _DIGIT_BASE * len(_get_digit_weights(len(self.categories)))
        return len(self.categories) or 1 + bool(self.has_missing)

    def get_values(self, column: pd.Series) -> np.ndarray:
        """Return the column in its original units. A missing number is NaN if `has_missing`, else `fill_value`."""
        if self.scale is None:
            return format_categories(column)
        numbers = column.to_numpy(dtype=float, na_value=np.nan)
        return numbers if self.has_missing else np.where(np.isnan(numbers), self.fill_value, numbers)

    def encode(self, column: pd.Series) -> np.ndarray:
        if self.scale is None:
            codes, count = self._get_codes(column)[:, None], len(self.categories)
            if count <= _MAX_ONE_HOT_CATEGORIES:
                return codes == np.arange(count)
            digits = [codes // weight % _DIGIT_BASE == np.arange(_DIGIT_BASE) for weight in _get_digit_weights(count)]
            return np.hstack(digits) & (codes >= 0)
        values = self.get_values(column)[:, None]
        missing = np.isnan(values)
        scaled = self.scale.transform(np.where(missing, self.fill_value, values)) * (self.scale.high > self.scale.low)
        return np.hstack([scaled, missing]) if self.has_missing else scaled

    def is_unseen(self, column: pd.Series) -> np.ndarray:
        """Mark new categories, numbers outside the training range, and missing values if training had none."""
        if self.scale is None:
            return self._get_codes(column) < 0
        values = self.get_values(column)
        outside = (values < self.scale.low) | (values > self.scale.high)
        return outside | column.isna().to_numpy() if self.has_missing is False else outside

    def _get_codes(self, column: pd.Series) -> np.ndarray:
        names, codes = factorize_categories(column)
        return pd.Index(self.categories, dtype=object).get_indexer(pd.Index(names, dtype=object))[codes]


@dataclass(frozen=True)
class Encoding:
    """Encodes a table of configurations, with one encoder per variable."""

    variables: tuple[VariableEncoder, ...]

    @classmethod
    def fit(cls, table: pd.DataFrame, knowledge: Knowledge) -> Self:
        for name in knowledge.list_columns():
            if name not in table:
                raise InputError(f"there is no variable {name!r}. {suggest_choice(name, table.columns)}")
        return cls(tuple(VariableEncoder.fit(name, table[name], knowledge.get_variable(name)) for name in table))

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def variable_indices(self) -> np.ndarray:
        """The index of each encoded column's variable."""
        return np.repeat(np.arange(len(self.variables)), [variable.width for variable in self.variables])

    @property
    def is_wide(self) -> bool:
        return len(self.variables) > WIDE_TABLE_THRESHOLD

    def encode(self, table: pd.DataFrame) -> np.ndarray:
        columns = np.vstack([variable.encode(table[variable.name]).T for variable in self.variables], dtype=float)
        return np.ascontiguousarray(columns.T)
