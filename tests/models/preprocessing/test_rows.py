import numpy as np
import pytest

from confssl.models.preprocessing.rows import EncodedRows

GROUPS = np.arange(60) % 20
ROWS = EncodedRows(np.zeros((60, 1)), np.zeros(60), GROUPS)


@pytest.mark.parametrize("strata", [None, GROUPS // 2], ids=["plain", "stratified"])
def test_folds_partition_rows_without_splitting_groups(strata):
    folds = ROWS.split_folds(0, strata=strata)
    assert (np.sum(folds, axis=0) == 1).all()
    assert [ROWS[fold].group_count for fold in folds] == [4] * 5


def test_stratified_folds_leave_every_stratum_in_training_set():
    strata = GROUPS // 2
    assert all(set(strata[~fold]) == set(strata) for fold in ROWS.split_folds(0, strata=strata))
