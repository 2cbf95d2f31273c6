import pandas as pd
import pytest

import confssl
from confssl.config.dataset import DatasetConfig
from confssl.data.loading import load_dataset
from confssl.data.tables.sampling import draw_training_sample


def test_repeated_runs_stay_in_one_set(files, tmp_path):
    table = pd.read_csv(files / "gateway.csv")
    pd.concat([table, table.assign(p=table["p"] + 1)]).to_csv(tmp_path / "twice.csv", index=False)
    measurements = load_dataset("", str(tmp_path / "twice.csv"), DatasetConfig(path="", target="p"))
    sample = draw_training_sample("", measurements, 60, 0)
    assert len(sample.target) == 120
    assert sample.configurations.merge(sample.test_configurations).empty


def test_test_set_excludes_configuration_shared_with_labelled_group(files, tmp_path):
    table, config = pd.read_csv(files / "gateway.csv"), DatasetConfig(path="", target="p", group="host")
    shared = pd.concat([table[:1].assign(host=host) for host in range(20)])
    pd.concat([table[1:].assign(host=table.index[1:] % 20), shared]).to_csv(tmp_path / "some.csv", index=False)
    sample = draw_training_sample("", load_dataset("", str(tmp_path / "some.csv"), config), 15, 0)
    assert sample.configurations.merge(sample.test_configurations).empty
    assert (sample.excluded_row_count, len(sample.target) + len(sample.test_target)) == (5, 214)
    pd.concat([table.assign(host=host) for host in range(20)]).to_csv(tmp_path / "all.csv", index=False)
    with pytest.raises(confssl.InputError, match="none is left to test on"):
        draw_training_sample("", load_dataset("", str(tmp_path / "all.csv"), config), 15, 0)
