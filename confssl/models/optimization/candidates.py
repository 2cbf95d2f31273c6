"""Tables of candidates: the canonical form of their rows, their hashes, and their feasibility."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from confssl.config.dataset import Knowledge
from confssl.config.expressions import Expression
from confssl.core.errors import InputError, suggest_choice
from confssl.models.preprocessing.encoding import factorize_categories, format_categories, has_inexact_integers

_NUMERIC_DTYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean")
_FLOAT32_TOLERANCE = 1e-7


@dataclass(frozen=True)
class Schema:
    """Converts rows to a canonical form in which 4, 4.0 and "4" are equal: floats or text, with NaN if missing."""

    levels: Mapping[str, np.ndarray | None]
    """The sorted levels of each numeric variable, and None for each text variable."""

    @classmethod
    def from_columns(cls, columns: Mapping[str, pd.Series]) -> Self:
        numeric = {name: np.unique(_to_floats(c.dropna())) for name, c in columns.items() if is_numeric_column(c)}
        return cls({name: numeric.get(name) for name in columns})

    def check_names(self, knowledge: Knowledge) -> None:
        for name in knowledge.list_columns():
            if name not in self.levels:
                raise InputError(f"knowledge: there is no variable {name!r}. {suggest_choice(name, self.levels)}")

    def normalise(self, rows: pd.DataFrame, origin: str) -> pd.DataFrame:
        """Return the variables of `rows` in canonical form. `origin` prefixes error messages."""
        rows, columns = normalise_column_names(rows, origin), {}
        for name, levels in self.levels.items():
            if name not in rows:
                raise InputError(f"{origin}: there is no column {name!r}. Give a value for every variable.")
            try:
                column = rows[name]
                columns[name] = _normalise_text(column) if levels is None else _normalise_numbers(column, levels)
            except (TypeError, ValueError) as error:
                expected = "scalars" if levels is None else "finite numbers or missing values"
                raise InputError(f"{origin}: {name!r} must hold {expected}: {error}.") from error
        return pd.DataFrame(columns)


@dataclass(frozen=True)
class Candidates:
    """Distinct legal configurations: as the user gave them, in canonical form, and as hashes."""

    rows: pd.DataFrame
    normalised: pd.DataFrame
    hashes: pd.Index

    @classmethod
    def from_rows(cls, rows: pd.DataFrame, schema: Schema, knowledge: Knowledge) -> Self:
        """Keep the first row of each legal configuration."""
        normalised = schema.normalise(rows, "candidates")
        hashes = pd.Index(hash_rows(normalised))
        mask = is_legal(normalised, knowledge) & ~hashes.duplicated()
        if not mask.any():
            raise InputError("no candidate meets the constraints, one_hot groups, levels and ranges. Check them.")
        return cls(rows[mask].copy(), normalised[mask].reset_index(drop=True), hashes[mask])


def normalise_column_names(table: pd.DataFrame, origin: str) -> pd.DataFrame:
    """Return `table` with strings as column names, which must be unique."""
    table = table.set_axis([str(name) for name in table.columns], axis=1)
    if table.columns.has_duplicates:
        raise InputError(f"{origin}: two columns are named {table.columns[table.columns.duplicated()][0]!r}.")
    return table


def is_numeric_column(column: pd.Series) -> bool:
    """Return whether `column`, of any dtype, holds numbers or booleans that stay distinct as floats."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.categories.to_series()
    return pd.api.types.infer_dtype(column) in _NUMERIC_DTYPES and not has_inexact_integers(column)


def hash_rows(normalised: pd.DataFrame) -> np.ndarray:
    """Return a 64-bit hash of each row of a table in canonical form."""
    hashes = np.zeros(len(normalised), np.uint64)
    for _, column in normalised.items():
        values = column.to_numpy()
        values, codes = factorize_categories(column) if values.dtype == object else (values, slice(None))
        hashes = pd.util.hash_array(hashes + pd.util.hash_array(values, categorize=False)[codes])
    return hashes


def is_legal(normalised: pd.DataFrame, knowledge: Knowledge) -> np.ndarray:
    """Return a mask of the rows that satisfy the declared constraints, one-hot groups, levels and ranges."""
    legal = np.ones(len(normalised), dtype=bool)
    for constraint in knowledge.constraints:
        legal &= np.asarray(Expression(constraint)(normalised), dtype=bool)
    for group in knowledge.one_hot:
        switches = normalised[list(group)]
        legal &= (((switches == 1).sum(axis=1) == 1) & switches.fillna(0).isin([0, 1]).all(axis=1)).to_numpy()
    for name, variable in knowledge.variables.items():
        column, missing = normalised[name], normalised[name].isna().to_numpy()
        if variable.levels:
            levels = [_format_level(level, column) for level in variable.get_original("levels")]
            legal &= np.isin(format_categories(column), levels) | missing
        if variable.range and column.dtype != object:
            legal &= column.between(*variable.range).to_numpy() | missing
    return legal


def snap_to_levels(values: np.ndarray, levels: np.ndarray, tolerance: float) -> np.ndarray:
    """Replace each value that is within a relative `tolerance` of a non-integer among the sorted `levels` by it."""
    if (levels == levels.round()).all():
        return values
    nearest = levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, values)]
    is_close = (np.abs(values - nearest) <= tolerance * np.abs(nearest)) & (nearest != nearest.round())
    return np.where(is_close, nearest, values)


def _format_level(level: object, column: pd.Series) -> str:
    """Return the category name that the declared `level` has in `column`."""
    value = float(level) if isinstance(level, bool) and column.dtype != object else level
    return format_categories(pd.Series([value], dtype=object))[0]


def _normalise_text(column: pd.Series) -> pd.Series:
    names, codes = factorize_categories(column)
    return pd.Series(np.where(names == "", np.nan, names)[codes], dtype=object)


def _normalise_numbers(column: pd.Series, levels: np.ndarray) -> np.ndarray:
    values = _to_floats(column)
    if (infinite := np.flatnonzero(np.isinf(values))).size:
        raise ValueError(f"row {infinite[0]} is {values[infinite[0]]}")
    values = snap_to_levels(values, levels, _FLOAT32_TOLERANCE)
    # -0.0 and NaN payloads would give equal values different hashes.
    return np.where(np.isnan(values), np.nan, values + 0.0)


def _to_floats(column: pd.Series) -> np.ndarray:
    return np.where(column.isna(), np.nan, column.to_numpy(object)).astype(float)
