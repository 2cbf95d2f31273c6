"""Encoded training rows, and their cross-validation folds."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
lazy from sklearn.model_selection import KFold

MIN_ROWS_FOR_BOOSTING = 5000
"""From this many labelled rows on, the default learners are histogram gradient boosting."""
_MAX_GROUPS_FOR_FIVE_FOLDS = 300


def split_into_blocks(x: np.ndarray, max_rows: int) -> list[np.ndarray]:
    """Split `x` into one or more blocks of about equal size, each of at most `max_rows` rows."""
    return [x] if len(x) < max_rows else np.array_split(x, len(x) // max(max_rows, 1) + 1)


class Predictor(Protocol):
    def predict(self, x: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class EncodedRows:
    x: np.ndarray
    """The encoded variables, of shape (n_rows, n_columns)."""
    z: np.ndarray
    """The scaled target. Users' overrides of `SemiSupervised._train` read `x`, `z` and `groups`."""
    groups: np.ndarray
    """Rows of one group are always in the same fold."""

    def __len__(self) -> int:
        return len(self.z)

    def __getitem__(self, index: np.ndarray | slice) -> Self:
        return type(self)(self.x[index], self.z[index], self.groups[index])

    def __add__(self, other: Self) -> Self:
        return type(self)(
            np.vstack([self.x, other.x]), np.append(self.z, other.z), np.append(self.groups, other.groups)
        )

    @property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    def select_columns(self, columns: np.ndarray) -> Self:
        return replace(self, x=self.x[:, columns])

    def split_folds(
        self, seed: int, fold_count: int | None = None, strata: np.ndarray | None = None
    ) -> list[np.ndarray]:
        """Return each fold's mask of validation rows. The default is 5 folds, or 3 for over 300 groups.

        With `strata`, one per row, the groups of each stratum are assigned to the folds in turn. scikit-learn's
        stratified splitters reject strata that have fewer members than there are folds.
        """
        distinct, first_rows, group_indices = np.unique(self.groups, return_index=True, return_inverse=True)
        fold_count = min(fold_count or (3 if len(distinct) > _MAX_GROUPS_FOR_FIVE_FOLDS else 5), len(distinct))
        if strata is None:
            splits = KFold(fold_count, shuffle=True, random_state=seed).split(distinct)
            return [np.isin(group_indices, validation_groups) for _, validation_groups in splits]
        order = np.lexsort((np.random.default_rng(seed).permutation(len(distinct)), strata[first_rows]))
        return [np.isin(group_indices, order[fold::fold_count]) for fold in range(fold_count)]

    def predict_out_of_fold(self, fit: Callable[[Self], Predictor], seed: int) -> np.ndarray:
        """Predict each row with a model that `fit` made without the row's group."""
        predictions = np.empty(len(self))
        for fold in self.split_folds(seed):
            predictions[fold] = fit(self[~fold]).predict(self.x[fold])
        return predictions

    def subsample(self, max_rows: int, seed: int) -> Self:
        if len(self) <= max_rows:
            return self
        return self[np.sort(np.random.default_rng(seed).permutation(len(self))[:max_rows])]

    def average_duplicates(self) -> Self:
        """Return one row per configuration, with the mean target of its runs."""
        x, first_rows, inverse = np.unique(self.x, axis=0, return_index=True, return_inverse=True)
        return type(self)(x, np.bincount(inverse, self.z) / np.bincount(inverse), self.groups[first_rows])

    def standardise(self) -> tuple[Self, float, float]:
        """Return the rows with a standardised target, and the target's original mean and standard deviation."""
        mean, std = float(self.z.mean()), float(self.z.std()) + 1e-12
        return replace(self, z=(self.z - mean) / std), mean, std

    def average_by_group(self, values: np.ndarray) -> np.ndarray:
        group_indices = np.unique(self.groups, return_inverse=True)[1]
        return np.bincount(group_indices, values) / np.bincount(group_indices)
