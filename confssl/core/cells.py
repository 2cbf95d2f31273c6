"""A cell of the matrix and its outcome: the records that studies, the runner, the store and the report exchange."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

lazy import numpy as np

Value = str | int | float | bool | None
Coordinates = Mapping[str, str | int | float]
"""A cell's position on its study's axes, such as ``{"max_depth": 5}``."""
Status = Literal["ok", "failed", "timeout", "not applicable"]

KEY_COLUMNS = ("study", "dataset", "model", "repeat")
DATA_CELL = "data"
"""The model name of the unscored cell that records a data set's row counts."""
NOT_APPLICABLE: Status = "not applicable"
"""The status of a model that needs what the data lacks. Such a cell is stored, but has no result row."""
MAX_PREDICTIONS = 10_000


def compute_digest(*parts: object) -> str:
    """Return a short hash of JSON-compatible values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:20]


@dataclass(frozen=True, eq=False)
class Cell:
    """One model at one setting, on one repeat of one data set."""

    study: str
    dataset: str
    model: str
    repeat: int
    coordinates: Coordinates
    seed: int
    """The same for every model of a repeat, so that comparisons are paired."""
    settings: str
    """A digest of the matrix's values for this cell, other than its coordinates."""
    inputs: str
    """A digest of the data and the code. When it changes, the cell runs again."""
    scored: bool = True
    """False for a cell that only collects detail for the report, and has no result row."""
    declared: bool = False
    """Whether this is its model's primary setting, on which claims are based and whose predictions are stored."""

    @cached_property
    def identity(self) -> str:
        return compute_digest(self.row(), self.settings, self.scored)

    def row(self) -> dict[str, Value]:
        """Return the columns that identify this cell."""
        return {**{key: getattr(self, key) for key in KEY_COLUMNS}, **self.coordinates}


@dataclass(frozen=True)
class Predictions:
    """The index, the true value and the prediction of each test row."""

    row: np.ndarray
    truth: np.ndarray
    predicted: np.ndarray

    def sampled(self, seed: int) -> Self:
        """Return at most 10,000 rows, which are the same for every model with this seed and test set."""
        if len(self.row) <= MAX_PREDICTIONS:
            return self
        indices = np.sort(np.random.default_rng(seed).choice(len(self.row), MAX_PREDICTIONS, replace=False))
        return type(self)(self.row[indices], self.truth[indices], self.predicted[indices])


@dataclass(frozen=True)
class Outcome:
    """The result of a cell."""

    values: Mapping[str, Value] = field(default_factory=dict)
    """Its metrics, and its study's other columns."""
    seconds: float | None = None
    shared_seconds: float | None = None
    """The time of the work that it shares with other cells."""
    predictions: Predictions | None = None
    detail: Mapping[str, Any] | None = None
    """JSON for its study's sections of the report."""
    status: Status = "ok"
    error: str | None = None
