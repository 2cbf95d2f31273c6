"""What conversion to floats loses: the user's spelling (4 and not 4.0, True and not 1), and large integers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

lazy import numpy as np
lazy import pandas as pd

type Spellings = dict[str, dict[str, str]]
"""For each column, a mapping from the shortest form of a number to the user's spelling, where they differ."""

MAX_EXACT_INTEGER = 2**53
"""A float64 represents every integer up to this one exactly."""
_MAX_SPELLINGS, _MAX_COUNTED_SPELLINGS = 2000, 20_000
_NEGATIONS = {"true": "false", "True": "False", "TRUE": "FALSE"}
_NEGATIONS |= {false: true for true, false in _NEGATIONS.items()}


def has_float_collision(values: Iterable[object]) -> bool:
    """Return whether two different integers among `values` convert to the same float."""
    large = {int(value) for value in values if isinstance(value, Integral) and abs(int(value)) >= MAX_EXACT_INTEGER}
    return len(set(map(float, large))) < len(large)


def count_spellings(values: pd.DataFrame, written: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the `number` and `count` of the most frequent spellings in each numeric column, in order of occurrence."""
    counts_by_column = {}
    for name, column in values.items():
        if column.dtype.kind != "f" or written[name].dtype == float:
            continue
        codes, spellings = pd.factorize(written[name])
        counts = np.bincount(codes + 1, minlength=1)[1:]
        top = np.sort(np.argsort(counts, kind="stable")[-_MAX_COUNTED_SPELLINGS:])
        numbers = np.empty(len(spellings) + 1)
        numbers[codes] = column
        counts_by_column[name] = pd.DataFrame({"number": numbers[top], "count": counts[top]}, spellings[top])
    return counts_by_column


def merge_spellings(partitions: Sequence[Mapping[str, pd.DataFrame]]) -> Spellings:
    """Choose the spellings from the results of `count_spellings` for each partition."""
    spellings: Spellings = {}
    for name, counts in partitions[0].items():
        if len(partitions) > 1:
            groups = pd.concat([partition[name] for partition in partitions]).groupby(level=0, sort=False)
            counts = groups.agg({"number": "first", "count": "sum"})
        order = np.argsort(counts["count"].to_numpy(), kind="stable")[-_MAX_SPELLINGS:]
        numbers, texts = counts["number"].to_numpy()[order].tolist(), counts.index[order].tolist()
        most_frequent = dict(zip(map(_format_shortest, numbers), map(str, texts), strict=True))
        if custom := {key: text for key, text in most_frequent.items() if text != key and _is_unambiguous(text, key)}:
            spellings[name] = custom
            for key, other_key in (("0", "1"), ("1", "0")):
                if custom.get(key) in _NEGATIONS:
                    custom.setdefault(other_key, _NEGATIONS[custom[key]])
    return spellings


def apply_spellings(rows: pd.DataFrame, spellings: Spellings, as_text: bool = False) -> pd.DataFrame:
    """Format the float columns of `rows` with `spellings`. Unless `as_text`, plainly written numbers stay numbers."""
    columns = dict(rows.items())
    for name, column in rows.items():
        if column.dtype.kind == "f":
            text = _format_column(column, spellings.get(name, {}))
            columns[name] = text if as_text else convert_plain_numbers(text)
    return pd.DataFrame(columns, rows.index)


def convert_plain_numbers(cells: pd.Series) -> pd.Series:
    """Convert text to integers or floats if every cell is exactly how Python formats its number."""
    if pd.api.types.is_numeric_dtype(cells):
        return cells
    codes, texts = pd.factorize(cells)
    try:
        numbers = [int(text) if text.lstrip("-").isdecimal() else float(text) for text in texts]
    except ValueError:
        return cells
    if list(map(str, numbers)) != list(texts) or "nan" in texts:
        return cells
    integers = [number for number in numbers if isinstance(number, int)]
    are_integers = bool(integers) and len(integers) == len(numbers)
    if max(map(abs, integers), default=0) >= (2**63 if are_integers else MAX_EXACT_INTEGER):
        return cells
    dtype = ("Int64" if (codes < 0).any() else "int64") if are_integers else "float64"
    return pd.Series(pd.array(numbers, dtype).take(codes, allow_fill=True), cells.index, dtype)


def _format_column(column: pd.Series, spellings: Mapping[str, str]) -> pd.Series:
    mark = "," if any("," in text for text in spellings.values()) else "."
    codes, numbers = pd.factorize(column, use_na_sentinel=False)
    texts = [spellings.get(key, key.replace(".", mark)) or None for key in map(_format_shortest, numbers.tolist())]
    return pd.Series(np.array(texts, object)[codes], column.index, object)


def _format_shortest(number: float) -> str:
    return "" if math.isnan(number) else repr(number).removesuffix(".0")


def _is_unambiguous(text: str, shortest: str) -> bool:
    """Return False for a number with thousands separators, which could be misread outside its table."""
    try:
        return (
            not shortest or text.isalpha() or math.isclose(float(text.replace(",", ".")), float(shortest), rel_tol=1e-6)
        )
    except ValueError:
        return False
