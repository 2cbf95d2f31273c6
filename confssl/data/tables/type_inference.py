"""Inference of column types from all cells, and strict conversion to numbers.

Each block of a table is summarised by the regular expressions that its cells match. The profiles of the blocks add up
to that of the table, from which the types follow, so the types do not depend on the partitioning.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from confssl.core.errors import InputError
from confssl.core.files import ESCAPED_FORMULA, unescape_formula
from confssl.core.number_format import MAX_EXACT_INTEGER, has_float_collision
from confssl.data.io.cells import MISSING_VALUES, Cells, check_unique_names, normalize_name

type Conversions = dict[str, str]
"""For each column that becomes floats: its decimal mark, `_BOOLEAN` or `_STORED`."""
type ValueCounts = dict[str, Counter[str]]

_BOOLEAN, _STORED = "boolean", "stored"
_MISSING = "|".join([*map(re.escape, sorted(MISSING_VALUES)), r"[+-]?nan(?:\(\w*\))?"])
_GROUP_SEPARATORS = " '\u00a0\u202f\u2019"
_NUMBER = {
    mark: rf"[+-]?(?:(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other_mark}{_GROUP_SEPARATORS}]\d{{3}})+)(?:[{mark}]\d*)?"
    rf"|[{mark}]\d+)(?:e[+-]?\d+)?|inf|infinity)"
    for mark, other_mark in (".,", ",.")
}
_PATTERNS = {
    "boolean": "true|false",
    "point_number": _NUMBER["."],
    "comma_number": _NUMBER[","],
    "ambiguous": r"[+-]?[1-9]\d{0,2}[.,]\d{3}",
    "quantity": r"[$€£]? ?[+-]?[\d.,]*\d ?(?:[%$€£]|[a-zµ/]{1,5})?",
    # For labels, a decimal comma before one or two digits counts as a point.
    "label_syntax": r"\d+(?:\.\d+)*|\d+,\d\d?|-\d{16,}",
    "unusual_number": r"0\d+|-?\d{16,}|\d+\.\d+0|\d+,\d0|\d+\.\d+\.[\d.]+",
    "fraction": r"\d+\.0\d+|\d+,0\d",
}
_MAX_QUANTITY_LEVELS = 12
"""Values such as 4GB and 8GB are categories. More distinct ones than this are measurements with a unit."""
_VERSION_NAME = re.compile(r"(?i)((?<![a-z])(ver|rev)|(?<!con)(?<!in)version|release|revision)[ _]?(no|number|id)?$")
_GROUPED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_MAX_VERSION_LEVELS = 20
_MAX_MINOR_VERSION = 49


@dataclass(frozen=True)
class Table:
    """A table or one partition of it, indexed by line number."""

    values: pd.DataFrame
    """Floats, or Python strings with None for an empty cell."""
    written: pd.DataFrame
    """The cells as the file has them: strings, or the types that Parquet stores."""


class ColumnTypes:
    """The declared types of columns. Other columns are inferred from their cells if `infer`, and are otherwise text."""

    def __init__(
        self, target: str | None = None, text: Collection[str] = (), numbers: Collection[str] = (), infer: bool = True
    ) -> None:
        self.target, self._infer = target, infer
        self._text = set(map(normalize_name, text))
        self._numbers = set(map(normalize_name, filter(None, [target, *numbers])))

    def get_declared_type(self, name: str) -> Literal["text", "number"] | None:
        if (key := normalize_name(name)) in self._text:
            return "text"
        return "number" if key in self._numbers else None if self._infer else "text"


@dataclass(frozen=True)
class ColumnProfile:
    """For each class of cell, such as "word" or "ambiguous", the number of rows and the first example."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, tuple[int, str]] = field(default_factory=dict)
    """A line number and the cell on it."""
    distinct_sample: frozenset[str] = frozenset()
    is_stored_number: bool = False

    def __add__(self, later: Self) -> Self:
        counts, examples = self.counts + later.counts, later.examples | self.examples
        return replace(
            self, counts=counts, examples=examples, distinct_sample=self.distinct_sample | later.distinct_sample
        )

    def is_all(self, cell_class: str) -> bool:
        return self.counts[cell_class] == self.counts["present"]

    def get_decimal_mark(self) -> str | None:
        """Return the mark of the first cell that is a number with only one of them."""
        marks = [(self.examples[mark], mark) for mark in ".," if mark in self.examples]
        return min(marks)[1] if marks else None


def parse_cells(url: str, cells: Cells, decimal: str | None, types: ColumnTypes) -> Table:
    """Infer the types of a whole table, and convert it."""
    cells = drop_unnamed_columns(url, cells)
    profiles = profile_columns(cells, types)
    conversions = infer_types(url, profiles, lambda names: count_values(cells, names), decimal, cells.delimiter, types)
    return convert_cells(url, cells, conversions)


def parse_frame(url: str, frame: pd.DataFrame, decimal: str | None, types: ColumnTypes) -> pd.DataFrame:
    """Convert the values of `frame` as if they had been read from a CSV file."""
    values = parse_cells(url, Cells.from_frame(frame), decimal, types).values
    return values.set_axis(frame.index).set_axis(frame.columns, axis=1)


def drop_unnamed_columns(url: str, cells: Cells) -> Cells:
    """Drop empty unnamed columns, and an unnamed first column, which is the row index that pandas and R write."""
    check_unique_names(url, cells.header)
    for index, (name, column) in enumerate(zip(cells.header, cells.columns, strict=True)):
        if index and not name and pc.any(pc.not_equal(column.cast(pa.string()), "")).as_py():
            raise InputError(f"{url}: column {index + 1} has values but no name in the header. Name it.")
    cells = cells.select(filter(None, cells.header))
    return cells if cells.stored_types else replace(cells, header=list(map(unescape_formula, cells.header)))


def profile_columns(cells: Cells, types: ColumnTypes) -> dict[str, ColumnProfile]:
    """Return the profile of each column that is neither declared nor stored as text."""
    profiles = {}
    for name, column in zip(cells.header, cells.columns, strict=True):
        if types.get_declared_type(name) == "text":
            continue
        if name not in cells.stored_types:
            profiles[name] = _profile_strings(column, cells.line_numbers)
        elif _is_numeric(column.type):
            extremes = pc.min_max(column).as_py().values() if pa.types.is_integer(column.type) else ()
            inexact_count = sum(abs(value or 0) >= MAX_EXACT_INTEGER for value in extremes)
            profiles[name] = ColumnProfile(Counter(inexact=inexact_count), is_stored_number=True)
    return profiles


def count_values(cells: Cells, names: Collection[str]) -> ValueCounts:
    """Count the values that are not missing in each of the columns `names`."""
    counts = {}
    for name in names:
        values = _normalize(cells.columns[cells.header.index(name)].cast(pa.string()).drop_null())
        distinct, frequencies = values.filter(~_match(values, _MISSING)).value_counts().flatten()
        counts[name] = Counter(dict(zip(distinct.to_pylist(), frequencies.to_pylist(), strict=True)))
    return counts


def infer_types(
    url: str,
    profiles: Mapping[str, ColumnProfile],
    get_value_counts: Callable[[Collection[str]], ValueCounts],
    decimal: str | None,
    delimiter: str | None,
    types: ColumnTypes,
) -> Conversions:
    """Decide which columns are numbers. `get_value_counts` is called only for columns that may be labels."""
    doubtful_names = [
        name
        for name, profile in profiles.items()
        if not types.get_declared_type(name) and (profile.counts["inexact"] or _may_be_labels(name, profile))
    ]
    value_counts = get_value_counts(doubtful_names) if doubtful_names else {}
    conversions, numeric_profiles = {}, {}
    for name, profile in profiles.items():
        if profile.is_stored_number:
            if not has_float_collision(map(int, value_counts.get(name, ()))):
                conversions[name] = _STORED
        elif profile.is_all("boolean"):
            conversions[name] = _BOOLEAN
        elif name in value_counts and are_labels(url, name, value_counts[name]):
            continue
        elif _has_numbers(url, name, profile):
            numeric_profiles[name] = profile
    return conversions | _choose_decimal_marks(url, numeric_profiles, decimal, delimiter)


def convert_cells(url: str, cells: Cells, conversions: Conversions) -> Table:
    """Convert the columns in `conversions` to floats, and the others to Python strings."""
    index, values, written = pd.Index(cells.line_numbers), {}, {}
    for name, column in zip(cells.header, cells.columns, strict=True):
        is_stored = name in cells.stored_types
        written[name] = series = _convert_stored(column) if is_stored else pd.Series(pd.arrays.ArrowStringArray(column))
        if is_stored and name in conversions:
            values[name] = series.astype(float)
        elif is_stored:
            values[name] = series.astype(str).astype(object).where(series.notna(), None)
        elif name in conversions:
            values[name] = _parse_numbers(url, name, column, cells.line_numbers, conversions[name])
        else:
            values[name] = to_python_strings(series)
    return Table(pd.DataFrame(values).set_axis(index), pd.DataFrame(written).set_axis(index))


def to_python_strings(cells: pd.Series) -> pd.Series:
    """Convert text cells to Python strings without formula escapes, and empty cells to None."""
    codes, distinct = pd.factorize(cells)
    strings = np.array([*(unescape_formula(str(cell)) or None for cell in distinct.tolist()), None], object)
    return pd.Series(strings[codes], cells.index, object)


def are_labels(location: str, name: str, value_counts: Mapping[str, int]) -> bool:
    """Return whether converting these values to numbers would merge or misorder them, as with versions 1.1 and 1.10."""
    values = pa.array(list(value_counts), pa.string())
    if not _may_be_labels(name, _profile_strings(values, np.arange(len(values)), skip_missing=False)):
        return False
    counts = Counter[str]()
    for value, count in value_counts.items():
        counts[value.replace(",", ".")] += count
    is_named_version = bool(_VERSION_NAME.search(name))
    dotted_count = sum(
        n for value, n in counts.items() if value.count(".") > 1 and not _GROUPED_THOUSANDS.fullmatch(value)
    )
    if dotted_count:
        # A single such cell among numbers is a typing error.
        is_repeated = dotted_count > 1 and len(counts) <= _MAX_VERSION_LEVELS
        return is_named_version or 2 * dotted_count >= counts.total() or is_repeated
    if any(value.count(".") > 1 for value in counts):
        return False
    if not any("." in value for value in counts):
        return len(set(map(float, counts))) < len(counts)
    return _are_versions(location, name, counts, is_named_version)


def _may_be_labels(name: str, profile: ColumnProfile) -> bool:
    # A minor version has no leading zero, which rules out most columns of decimals.
    has_fractions = profile.counts["fraction"] and not _VERSION_NAME.search(name)
    return bool(profile.counts["unusual_number"] and profile.is_all("label_syntax") and not has_fractions)


def _are_versions(location: str, name: str, counts: Counter[str], is_named_version: bool) -> bool:
    """Decide for values of the form major.minor. A minor version is a small counter that continues from 9 to 10."""
    parts = {value: (int(value.partition(".")[0]), int(value.partition(".")[2] or 0)) for value in counts}
    versions = set(parts.values())
    zero_ended = [value for value, (_, minor) in parts.items() if minor and minor % 10 == 0]
    collisions = [value for value in zero_ended if value.rstrip("0") in counts]
    if is_named_version:
        return bool(collisions) or sorted(counts, key=float) != sorted(counts, key=parts.__getitem__)
    if not zero_ended or max(minor for _, minor in versions) > _MAX_MINOR_VERSION:
        return False
    # Decimals that people choose are round: 1.15 or 1.25, but seldom 1.11.
    has_counter = any(minor > 10 and minor % 5 for _, minor in versions)
    majors = {parts[value][0] for value in zero_ended}
    nears_ten = any((major, minor) in versions for major in majors for minor in (6, 7, 8, 9))
    are_fractions = majors == {0}
    if has_counter and nears_ten and (not are_fractions or 2 * len(counts) <= counts.total() or (0, 9) in versions):
        return True
    if not are_fractions and any({(major, 9), (major, 10)} <= versions for major in majors):
        return True
    if not collisions or len(counts) > _MAX_VERSION_LEVELS or (are_fractions and not has_counter and len(counts) > 2):
        return False
    are_repeated = all(min(counts[value], counts[value.rstrip("0")]) > 1 for value in collisions)
    if are_repeated and not are_fractions and (has_counter or all(parts[value][1] == 10 for value in zero_ended)):
        return True
    raise InputError(
        f"{location}: column {name!r} has both {collisions[0].rstrip('0')} and {collisions[0]}, which may be one "
        'number or two versions. Write the number one way, or declare the variable with shape = "category".'
    )


def _profile_strings(column: pa.Array, line_numbers: np.ndarray, skip_missing: bool = True) -> ColumnProfile:
    encoded = column.dictionary_encode()
    codes, values = encoded.indices.to_numpy(), _normalize(encoded.dictionary)
    is_present = ~(_match(values, _MISSING) & skip_missing)
    masks = {cell_class: _match(values, pattern) for cell_class, pattern in _PATTERNS.items()}
    has_point, has_comma = masks.pop("point_number"), masks.pop("comma_number")
    masks |= {
        "present": is_present,
        "word": is_present & ~has_point & ~has_comma,
        ".": has_point & ~has_comma,
        ",": has_comma & ~has_point,
        "ambiguous_comma": masks["ambiguous"] & np.asarray(pc.match_substring(values, ",")),
    }
    frequencies = np.bincount(codes, minlength=len(values))
    counts = Counter({cell_class: int(frequencies[mask].sum()) for cell_class, mask in masks.items()})
    # The dictionary is in order of first occurrence.
    first_rows = {cell_class: (codes == mask.argmax()).argmax() for cell_class, mask in masks.items() if mask.any()}
    examples = {cell_class: (int(line_numbers[row]), column[row].as_py()) for cell_class, row in first_rows.items()}
    distinct_sample = values.filter(is_present).unique()[: _MAX_QUANTITY_LEVELS + 1]
    return ColumnProfile(counts, examples, frozenset(distinct_sample.to_pylist()))


def _has_numbers(url: str, name: str, profile: ColumnProfile) -> bool:
    """Return whether a column is numbers and not categories. Raise if it is mostly numbers, or numbers with units."""
    if not profile.counts["word"]:
        return True
    are_measurements = profile.is_all("quantity") and len(profile.distinct_sample) > _MAX_QUANTITY_LEVELS
    if 2 * profile.counts["word"] > profile.counts["present"] and not are_measurements:
        return False
    line_number, word = profile.examples["word"]
    raise InputError(
        f"{url}, line {line_number}: column {name!r} holds numbers, but here it has {word!r}. "
        "Write a plain number or leave the cell empty. "
        'If these are labels, declare the variable with shape = "category".'
    )


def _choose_decimal_marks(
    url: str, profiles: Mapping[str, ColumnProfile], decimal: str | None, delimiter: str | None
) -> Conversions:
    """Return the mark that each column's own cells prove, or else the mark of the table."""
    proven_marks = {name: mark for name, profile in profiles.items() if (mark := profile.get_decimal_mark())}
    table_marks = {decimal} if decimal else set(proven_marks.values())
    # Marks may differ between columns, as when predictions are added to a user's table, unless a cell is ambiguous.
    for name, mark in proven_marks.items():
        if (other_marks := table_marks - {mark}) and profiles[name].counts["ambiguous"]:
            proven_marks[name] = other_marks.pop()
    if len(table_marks) == 1:
        return dict.fromkeys(profiles, table_marks.pop()) | proven_marks
    # Only semicolons or decimal commas indicate a locale in which a point may separate thousands.
    cell_class = "ambiguous" if delimiter == ";" or table_marks else "ambiguous_comma"
    for name, profile in profiles.items():
        if name not in proven_marks and (example := profile.examples.get(cell_class)):
            raise InputError(
                f"{url}, line {example[0]}: {example[1]!r} in column {name!r} may have a decimal mark or a thousands "
                'separator. Set decimal = "," or decimal = "." for this data set.'
            )
    return dict.fromkeys(profiles, ".") | proven_marks


def _parse_numbers(url: str, name: str, column: pa.Array, line_numbers: np.ndarray, conversion: str) -> np.ndarray:
    encoded = column.dictionary_encode()
    codes, values = encoded.indices.to_numpy(), _normalize(encoded.dictionary)
    is_missing = _match(values, _MISSING)
    if conversion == _BOOLEAN:
        return np.where(is_missing, np.nan, np.asarray(pc.equal(values, "true")))[codes]
    if (is_invalid := ~is_missing & ~_match(values, _NUMBER[conversion])).any():
        row = is_invalid[codes].argmax()
        raise InputError(
            f"{url}, line {line_numbers[row]}: {column[row].as_py()!r} in column {name!r} is not a number with the "
            f"decimal mark {conversion!r}, which the table uses elsewhere. Write all numbers alike."
        )
    values = pc.replace_substring_regex(values, f"[{'.' if conversion == ',' else ','}{_GROUP_SEPARATORS}]", "")
    return np.asarray(pc.if_else(is_missing, "nan", pc.replace_substring(values, ",", ".")).cast(pa.float64()))[codes]


def _convert_stored(column: pa.Array) -> pd.Series:
    """Convert a Parquet column to numbers, booleans or strings."""
    if pa.types.is_decimal(column.type):
        return column.cast(pa.string()).cast(pa.float64()).to_pandas()
    if _is_numeric(column.type):
        series = pd.Series(pd.arrays.ArrowExtensionArray(column))
        return series.convert_dtypes() if column.null_count and series.dtype.kind != "f" else column.to_pandas()
    return column.to_pandas().astype("str")


def _is_numeric(data_type: pa.DataType) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal)
    return any(test(data_type) for test in tests)


def _normalize(values: pa.Array) -> pa.Array:
    """Convert to lower case, replace the Unicode minus sign, and remove formula escapes."""
    values = pc.replace_substring(pc.utf8_lower(values), "\u2212", "-")
    has_escapes = pc.any(pc.starts_with(values, "'")).as_py()
    return pc.replace_substring_regex(values, ESCAPED_FORMULA, r"\1") if has_escapes else values


def _match(values: pa.Array, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(values, f"^(?:{pattern})$"))
