"""Draws a training sample from a table of measurements. The other rows are its test set."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from confssl.core.errors import InputError, InsufficientDataError
from confssl.data.tables.measurements import Measurements

_MIN_TRAINING_GROUPS = 8


@dataclass(frozen=True)
class TrainingSample:
    """The labelled and unlabelled rows that models may learn from, and the test set on which they are scored."""

    configurations: pd.DataFrame
    target: np.ndarray
    groups: np.ndarray
    unlabelled: pd.DataFrame
    test_configurations: pd.DataFrame
    test_target: np.ndarray
    test_rows: np.ndarray
    """The test rows' numbers in the data set."""
    excluded_row_count: int = 0
    """Rows in neither set: their group is not labelled, but a labelled group has the same configuration."""


def draw_training_sample(name: str, measurements: Measurements, labelled: float, seed: int) -> TrainingSample:
    """Label `labelled` whole groups, or that fraction of them if it is below 1.

    No test row has a labelled configuration. With the same `seed`, a larger sample contains every smaller one.
    """
    groups = np.random.default_rng(seed).permutation(measurements.distinct_groups)
    group_count = round(labelled * len(groups)) if labelled < 1 else int(labelled)
    if not _MIN_TRAINING_GROUPS <= group_count < len(groups):
        raise (InputError if 1 <= labelled < _MIN_TRAINING_GROUPS else InsufficientDataError)(
            f"{name}: labelled = {labelled:g} asks for {group_count} of its {len(groups)} configurations. "
            f"Label at least {_MIN_TRAINING_GROUPS}, and leave some to test on."
        )
    rows, target = measurements.configurations, measurements.target
    is_training = np.isin(measurements.groups, groups[:group_count])
    is_test = ~np.isin(measurements.configuration_numbers, measurements.configuration_numbers[is_training])
    if not is_test.any():
        raise InsufficientDataError(
            f"{name}: the labelled groups contain every configuration, so none is left to test on. Remove the key "
            "group, to split by configuration, or add the columns that distinguish the groups."
        )
    if np.ptp(target[is_training]) == 0:
        raise InsufficientDataError(
            f"{name}: the labelled rows all have the target {target[is_training][0]:g}, "
            "which makes one class and leaves nothing to learn. Increase labelled."
        )
    return TrainingSample(
        rows[is_training].reset_index(drop=True),
        target[is_training],
        pd.factorize(measurements.groups[is_training])[0],
        measurements.unlabelled,
        rows[is_test].reset_index(drop=True),
        target[is_test],
        np.flatnonzero(is_test) if measurements.row_numbers is None else measurements.row_numbers[is_test],
        int((~is_training & ~is_test).sum()),
    )
