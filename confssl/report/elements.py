"""The elements of a report, independent of its output format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import isfinite, nan
from typing import Any, NamedTuple

from confssl.report.formatting import format_number, format_percent


class Interval(NamedTuple):
    """The bounds of a confidence interval. An unknown bound is NaN."""

    low: float
    high: float


class AnnotatedValue(NamedTuple):
    """A number with a note, such as "*" or "failed", and a published value to show in brackets."""

    value: float
    note: str = ""
    published: float = nan


type TableValue = str | float | Interval | AnnotatedValue | None


@dataclass(frozen=True)
class Column:
    """A numeric table column. `formatter` is called with finite values only."""

    title: str
    formatter: Callable[[float], str] = format_number
    unit: str = ""
    """The unit that `formatter` appends, for the CSV header. With "%", the values are fractions."""
    published_format: str = "g"

    @classmethod
    def with_digits(cls, title: str, digits: int) -> Column:
        return cls(title, partial(format_number, digits=digits))

    @classmethod
    def with_percent(cls, title: str, decimals: int = 1) -> Column:
        return cls(title, partial(format_percent, decimals=decimals), "%")

    def format_value(self, value: TableValue) -> str:
        match value:
            case str():
                return value
            case Interval():
                return " to ".join(self.formatter(bound) for bound in value if isfinite(bound))
            case AnnotatedValue(number, note, published):
                brackets = f" ({published:{self.published_format}})" if isfinite(published) else ""
                return self.format_value(number) + note + brackets
        return self.formatter(value) if value is not None and isfinite(value) else ""


type Columns = Sequence[str | Column]


@dataclass(frozen=True)
class Table:
    """Rows of unformatted values. The leading columns, given as plain titles, hold the text that labels a row."""

    name: str
    title: str
    columns: Columns
    values: Sequence[Sequence[TableValue]]
    caption: str = ""
    collapsed: bool = False
    """Whether the page shows it only on request."""
    reveals_rows: bool = False
    """Whether individual data rows or users can be read from it."""

    @property
    def headers(self) -> list[str]:
        return [column if isinstance(column, str) else column.title for column in self.columns]

    @cached_property
    def label_count(self) -> int:
        return sum(isinstance(column, str) for column in self.columns)

    @cached_property
    def rows(self) -> list[list[str]]:
        """The values, formatted for display."""
        formatters = [str if isinstance(column, str) else column.format_value for column in self.columns]
        return [[formatter(value) for formatter, value in zip(formatters, row, strict=True)] for row in self.values]


@dataclass(frozen=True)
class Figure:
    """A chart, whose `spec` is in Vega-Lite."""

    name: str
    title: str
    spec: dict[str, Any]
    caption: str = ""
    reveals_rows: bool = False
    """Whether individual data rows can be read from it."""


@dataclass(frozen=True)
class Point:
    """A model's mean at `x`, with the bounds of its 95% interval if it has one."""

    model: str
    x: float
    mean: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Curves:
    """Each model's error as a function of `x`, for both the report and the dashboard."""

    title: str
    x_title: str
    y_title: str
    points: list[Point]
    linear_below: float
    """The y scale is logarithmic above this value and linear below, so that it includes 0."""

    @property
    def ticks(self) -> list[float]:
        """Round y values, from 0 to the first that no mean exceeds."""
        ticks, maximum = [0.0], max(point.mean for point in self.points)
        while len(ticks) < 2 or ticks[-1] < maximum:
            power, is_triple = divmod(len(ticks) - 1, 2)
            ticks.append(round(self.linear_below * 10**power * (3 if is_triple else 1), 12))
        return ticks


class DatasetSummary(NamedTuple):
    """One row of the table of data sets. A count that the study does not record is NaN or None."""

    name: str
    target: str
    variables: str
    checksum: str
    training_rows: float
    test_rows: float | None
    pool_rows: int | None = None


@dataclass(frozen=True)
class Section:
    """A part of the report. `name` begins the names of its exported files."""

    name: str
    title: str
    findings: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    items: Sequence[Table | Figure] = ()
    summary: Sequence[Table] = ()
    """The tables that the terminal shows above the findings."""
    dataset: DatasetSummary | None = None
    collapsed: bool = False
    """Whether the page shows only the title and the first finding until the section is opened."""
    terms: dict[str, str] = field(default_factory=dict)
    """Definitions of the study's terms. The page shows each where it is first used."""
    overview: bool = False
    """Whether it summarises all of a study's data sets, and therefore follows the leaderboard."""


@dataclass(frozen=True)
class Document:
    """A complete report. `matrix` is the resolved matrix as JSON."""

    title: str
    warnings: list[str]
    sections: list[Section]
    matrix: str
    brief: list[Section] = field(default_factory=list)
    """The sections that the terminal shows without `--details`."""
    leaderboard_csv: str | None = None
    """The ranking of the studies that have at least two data sets, if there are any."""
