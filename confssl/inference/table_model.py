"""The saved model of a configuration table: predictions, suggestions and explanations for the user's rows."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from confssl.config.dataset import Knowledge
from confssl.config.expressions import Expression
from confssl.core.errors import InputError, suggest_choice
from confssl.core.explanation import Explanation
from confssl.core.number_format import Spellings, apply_spellings, convert_plain_numbers
from confssl.core.protocols import BLOCKSIZE
from confssl.data.io.cells import normalize_name
from confssl.data.io.filesystem import PathLike, resolve_url
from confssl.data.tables.measurements import check_finite, check_labels, is_quoted, match_columns
from confssl.data.tables.reader import iter_table_partitions
from confssl.data.tables.runs import get_original_cells
from confssl.data.tables.type_inference import ColumnTypes, parse_frame
from confssl.models.ensemble.weighted_ensemble import Forecast
from confssl.models.inspection.explainer import explain
from confssl.models.optimization.space import infer_space, perturb_configurations
from confssl.models.preprocessing.encoding import VariableEncoder

type Rows = pd.DataFrame | PathLike
type _CellsAndFeatures = tuple[pd.DataFrame, pd.DataFrame]
"""All cells of some rows as the user wrote them, and the model's features parsed from them."""
_GENERATED_CANDIDATE_COUNT = 20_000


@dataclass(frozen=True)
class TableModel:
    """A model of a table of configurations, as `fit` and `load_model` return it.

    Its methods accept rows as a DataFrame, or as the path of a file. `encoding` overrides a file's text encoding.

    Attributes
    ----------
    target : str
        The column that it predicts.
    measured : DataFrame
        The configurations that it was fitted to.
    summary : str
        The output of ``confssl fit``: the out-of-fold error, and the rows and columns that were excluded.
    """

    target: str
    forecast: Forecast
    knowledge: dict[str, Any]
    measured: pd.DataFrame
    unmeasured: pd.DataFrame
    """The rows whose target was empty."""
    decimal: str | None
    summary: str
    spellings: Spellings = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    """The features that appear to be measured outputs, for which no candidate values may be generated."""

    def predict(
        self, rows: Rows, level: float = 0.9, *, as_text: bool = False, encoding: str | None = None
    ) -> pd.DataFrame:
        """Return the rows with `predicted`, the interval from `low` to `high`, and the `extrapolated` variables.

        A file's cells are returned as written. Unless `as_text`, a variable written as plain numbers is numeric.
        """
        cells, features = self._read_rows(rows, encoding)
        predictions = append_columns(self._format_rows(cells, rows, as_text), self._predict_features(features, level))
        # A file's rows are indexed by line number, which would not align with the index that pandas gives the file.
        return predictions if isinstance(rows, pd.DataFrame) else predictions.reset_index(drop=True)

    def predict_parts(
        self, path: PathLike, level: float = 0.9, blocksize: int = BLOCKSIZE, *, encoding: str | None = None
    ) -> Iterator[pd.DataFrame]:
        """Yield the result of `predict` with `as_text`, for about `blocksize` bytes of the file at a time."""
        start = 0
        for cells, features in self._iter_partitions(path, blocksize, encoding):
            predictions = append_columns(cells, self._predict_features(features, level))
            yield predictions.set_axis(pd.RangeIndex(start, start := start + len(features)))

    def cheapest(
        self,
        cost: str,
        at_least: float | None = None,
        at_most: float | None = None,
        confidence: float = 0.9,
        count: int = 1,
        where: str | None = None,
        candidates: Rows | None = None,
        *,
        as_text: bool = False,
        encoding: str | None = None,
    ) -> pd.DataFrame:
        """Return the cheapest configurations whose bound at `confidence` meets the goal. The result may be empty.

        `cost` and `where` are expressions over the variables. `cost` may also use ``predicted``.
        """
        if (at_least is None) == (at_most is None):
            raise InputError(f"pass exactly one of --at-least and --at-most as the goal for {self.target}.")
        if not 0.5 < confidence < 1:
            raise InputError(f"confidence must be between 0.5 and 1, not {confidence:g}.")
        rows = self._generate_candidates(where) if candidates is None else candidates
        cells, features = self._filter_candidates(rows, where, encoding)
        # Each bound of an interval of level 2c - 1 holds with confidence c.
        results = self.forecast.predict_interval(features, 2 * confidence - 1)
        meets_goal = results["low"] >= at_least if at_most is None else results["high"] <= at_most
        results["cost"] = self._evaluate(cost, cells, features, results[["predicted"]])
        results["measured"] = self._is_measured(features)
        if not is_numeric_dtype(results["cost"]):
            raise InputError(f"cost must evaluate to a number, but {cost!r} evaluates to text.")
        # The intervals are calibrated only inside the measured range.
        results = results[meets_goal & (np.asarray(self.forecast.list_extrapolated(features)) == "")]
        best = results.sort_values(["cost", "predicted"], ascending=[True, at_most is not None]).head(count)
        formatted = self._format_rows(cells.loc[best.index], candidates, as_text)
        return append_columns(formatted, best).reset_index(drop=True)

    def to_measure(
        self,
        count: int = 10,
        where: str | None = None,
        candidates: Rows | None = None,
        *,
        as_text: bool = False,
        encoding: str | None = None,
    ) -> pd.DataFrame:
        """Return the unmeasured configurations that would reduce the model's uncertainty most, best first."""
        rows = candidates
        if rows is None:
            rows = self.unmeasured if len(self.unmeasured) else self._generate_candidates(where)
        cells, features = self._filter_candidates(rows, where, encoding)
        unmeasured = features[~self._is_measured(features)].drop_duplicates()
        if unmeasured.empty:
            raise InputError("every candidate has been measured. Declare wider ranges or levels, or pass --candidates.")
        selected = unmeasured.iloc[self.forecast.select_informative(unmeasured, count)]
        formatted = self._format_rows(cells.loc[selected.index], candidates, as_text)
        return append_columns(formatted, self.forecast.predict_interval(selected, 0.9)).reset_index(drop=True)

    def explain(self, *, log: bool = False) -> Explanation:
        """Compute each option's share of the target's variance, the pairs and the curves, with 90% intervals.

        All valid configurations have equal weight. With `log`, the variance is that of the target's logarithm.
        """
        explanation = explain(self.forecast, self._knowledge, self.measured, self.unmeasured, log)
        levels = map(self._format_level, explanation.curves["option"], explanation.curves["level"], strict=True)
        return replace(explanation, curves=explanation.curves.assign(level=pd.Series(levels, dtype=object)))

    @property
    def _knowledge(self) -> Knowledge:
        return Knowledge.parse(self.knowledge, "the model")

    @property
    def _numeric_names(self) -> list[str]:
        return [variable.name for variable in self.forecast.encoding.variables if variable.scale]

    @property
    def _column_types(self) -> ColumnTypes:
        return ColumnTypes(numbers=self._numeric_names, infer=False)

    def _read_rows(self, rows: Rows, encoding: str | None) -> _CellsAndFeatures:
        if isinstance(rows, pd.DataFrame):
            return rows, self._parse_features("the rows", rows, rows)
        [partition] = self._iter_partitions(rows, sys.maxsize, encoding)
        return partition

    def _iter_partitions(self, path: PathLike, blocksize: int, encoding: str | None) -> Iterator[_CellsAndFeatures]:
        url, known_column = resolve_url(path), self.forecast.encoding.names[0]
        for table in iter_table_partitions(url, known_column, self.decimal, self._column_types, blocksize, encoding):
            cells = get_original_cells(table)
            yield cells, self._parse_features(url, cells, table.values)

    def _parse_features(self, origin: str, cells: pd.DataFrame, values: pd.DataFrame) -> pd.DataFrame:
        names = self.forecast.encoding.names
        columns, originals = (dict(match_columns(origin, frame, names)[names].items()) for frame in (values, cells))
        if unparsed := {name: columns[name] for name in self._numeric_names if not is_numeric_dtype(columns[name])}:
            columns.update(parse_frame(origin, pd.DataFrame(unparsed), self.decimal, self._column_types).items())
        for variable in self.forecast.encoding.variables:
            name, column = variable.name, columns[variable.name]
            if variable.scale is None:
                if originals[name].dtype.kind in "iuf":
                    columns[name] = _match_categories(origin, variable, originals[name])
            elif is_numeric_dtype(column):
                columns[name] = column.astype(float)
            else:
                line, text = next(column[pd.to_numeric(column, errors="coerce").isna() & column.notna()].items())
                raise InputError(f"{origin}, line {line}: {name!r} must be a number, not {text!r}.")
        features = pd.DataFrame({name: column.to_numpy() for name, column in columns.items()}, values.index)
        check_finite(origin, features)
        return features

    def _predict_features(self, features: pd.DataFrame, level: float) -> pd.DataFrame:
        intervals = self.forecast.predict_interval(features, level)
        return intervals.assign(extrapolated=self.forecast.list_extrapolated(features))

    def _format_level(self, option: str, level: float | str) -> float | str:
        """Replace a Boolean level by its spelling in the training table, such as True."""
        spelling = "" if isinstance(level, str) else self.spellings.get(option, {}).get(f"{level:g}", "")
        return spelling if spelling.isalpha() else level

    def _format_rows(self, cells: pd.DataFrame, source: Rows | None, as_text: bool) -> pd.DataFrame:
        """Keep the format of rows from `source`. Generated rows get the format of the training table."""
        if source is None:
            return apply_spellings(cells, self.spellings, as_text)
        if as_text or isinstance(source, pd.DataFrame):
            return cells
        numeric_names = set(map(normalize_name, self._numeric_names))
        numbers = {name: convert_plain_numbers(cells[name]) for name in cells if normalize_name(name) in numeric_names}
        return pd.DataFrame(dict(cells.items()) | numbers)

    def _generate_candidates(self, where: str | None) -> pd.DataFrame:
        """Return the known configurations, followed by new valid ones."""
        if self.outputs:
            raise InputError(
                f"{self.outputs[0]!r} looks like a second output, so no values can be generated for it. Add it to "
                "`drop` or, if it is a setting, declare it under `variables`, and fit again."
            )
        known, knowledge = pd.concat([self.measured, self.unmeasured]), self._knowledge
        if where:
            self._evaluate(where, known)  # Raises for an unknown variable.
            # Filtering by a narrow condition only after sampling would leave too few candidates.
            knowledge = knowledge.model_copy(update={"constraints": (*knowledge.constraints, where)})
        space = infer_space(known, self.forecast.encoding, knowledge)
        generated = perturb_configurations(space, dict.fromkeys(known, 1.0), _GENERATED_CANDIDATE_COUNT, 0)
        return pd.concat([known, generated])

    def _filter_candidates(self, rows: Rows, where: str | None, encoding: str | None) -> _CellsAndFeatures:
        """Return the cells and features of the rows that satisfy `where` and the declared constraints."""
        cells, features = (frame.reset_index(drop=True) for frame in self._read_rows(rows, encoding))
        is_valid = np.ones(len(features), dtype=bool)
        for condition in filter(None, [where, *self._knowledge.constraints]):
            is_valid &= np.asarray(self._evaluate(condition, cells, features), dtype=bool)
        if not is_valid.any():
            raise InputError("no candidate meets the constraints and --where.")
        return cells[is_valid], features[is_valid]

    def _is_measured(self, features: pd.DataFrame) -> np.ndarray:
        keys = np.zeros(len(features) + len(self.measured), dtype=np.int64)
        for variable in self.forecast.encoding.variables:
            values = np.concatenate([variable.get_values(rows[variable.name]) for rows in (features, self.measured)])
            codes, levels = pd.factorize(values, use_na_sentinel=False)
            keys = pd.factorize(keys * len(levels) + codes)[0]
        return np.isin(keys[: len(features)], keys[len(features) :])

    def _evaluate(self, text: str, *tables: pd.DataFrame) -> Any:
        """Evaluate the expression `text`, taking each column from the last of `tables` that has it."""
        expression, columns = Expression(text), {}
        check_labels(expression, self.measured)
        available = {name: column for table in tables for name, column in table.items()}
        for name in expression.names:
            if (column := available.get(name)) is None:
                raise InputError(f"{text!r}: there is no variable {name!r}. {suggest_choice(name, available)}")
            # Columns that are not features, such as a price, were read as text.
            numbers = pd.to_numeric(column, errors="coerce").astype(float)
            is_label = column.dtype.kind == "O" and is_quoted(expression, pd.concat([column, self.measured.get(name)]))
            columns[name] = column if is_label or numbers.count() < column.count() else numbers
        return expression(columns)


def append_columns(table: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Append the columns of `results` to `table`, with the prefix ``model_`` on those whose names collide."""
    while collisions := results.columns.intersection(table.columns).tolist():
        results = results.rename(columns={name: f"model_{name}" for name in collisions})
    return pd.concat([table, results.set_axis(table.index)], axis=1)


def _match_categories(origin: str, variable: VariableEncoder, numbers: pd.Series) -> pd.Series:
    """Map each number to the category with that numeric value. Raise if there are several, such as 1.1 and 1.10."""
    categories = np.array(variable.categories, object)
    category_values = pd.to_numeric(categories, errors="coerce")
    codes, distinct_numbers = pd.factorize(numbers)
    labels = []
    for number in distinct_numbers.tolist():
        matches = categories[category_values == number].tolist()
        if len(matches) > 1:
            raise InputError(
                f"{origin}: {variable.name!r} is the number {number}, which could be {' or '.join(matches)}. "
                "Pass the column as text: pass the file's path, or read it with dtype=str."
            )
        labels.append(matches[0] if matches else number)
    return pd.Series(np.array([*labels, None], object)[codes], numbers.index, object)
