"""Compare active learning by `suggest` with random sampling, from 30 rows to 60."""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import gmean

from bench.peers.common import parse_options, print_against_target
from bench.peers.tables import CLASSIFICATION_TABLES, draw_samples
from confssl import GuidedRegressor
from confssl.config.dataset import DatasetConfig
from confssl.data.tables.measurements import Measurements
from confssl.data.tables.sampling import TrainingSample
from confssl.inference.fit import fit_table
from confssl.studies.ssl.config import SslConfig

INITIAL_COUNT, BATCH_SIZE, BATCH_COUNT = 30, 10, 3


def run_trial(sample: TrainingSample, seed: int) -> dict[str, float]:
    """Both strategies start from the same rows, select from the training set, and are scored on the test set."""
    rows, target, groups = sample.configurations, sample.target, sample.groups
    order = np.random.default_rng(seed).permutation(np.unique(groups))
    selected = list(order[:INITIAL_COUNT])
    for _ in range(BATCH_COUNT):
        is_training = np.isin(groups, selected)
        measured = Measurements(rows[is_training], target[is_training], groups[is_training], rows[:0], [])
        model = fit_table(measured, SslConfig(datasets=["t"]), DatasetConfig(path="", target="target"), seed)
        selected += model.to_measure(BATCH_SIZE, candidates=rows.assign(group=groups))["group"].tolist()
    errors = {}
    for name, training_groups in {"suggested": selected, "random": order[: len(selected)]}.items():
        is_training = np.isin(groups, training_groups)
        predicted = (
            GuidedRegressor(random_state=seed)
            .fit(rows[is_training], target[is_training])
            .predict(sample.test_configurations)
        )
        errors[name] = 100 * np.mean(np.abs(predicted / sample.test_target - 1))
    return errors


def main() -> None:
    arguments = parse_options(__doc__, repeats=8)
    trials = {
        name: Parallel(2)(
            delayed(run_trial)(*item) for item in draw_samples(arguments.data, name, 0.75, arguments.repeats)
        )
        for name in [*CLASSIFICATION_TABLES, "x264"]
    }
    errors = pd.DataFrame({name: pd.DataFrame(item).mean() for name, item in trials.items()})
    print("Mean relative error, in %:", errors.round(2), sep="\n")
    print_against_target(
        "geometric mean of suggested over random", gmean(errors.loc["suggested"] / errors.loc["random"]), maximum=1
    )


if __name__ == "__main__":
    main()
