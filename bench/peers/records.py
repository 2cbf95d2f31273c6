"""GuidedRegressor against the best published errors, and the coverage of its 90% intervals."""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import gmean
from sklearn.ensemble import ExtraTreesRegressor

from bench.peers.common import parse_options, print_against_target
from bench.peers.tables import draw_samples
from confssl import GuidedRegressor, Supervised
from confssl.core.steps import time_call
from confssl.data.tables.sampling import TrainingSample

# Labelled rows, the record's mean relative error in %, and the statistic over its 30 repeats.
RECORDS = {
    "hsmgp": (77, 4.66, "median"),  # DaL, FSE 2023
    "Dune": (49, 13.43, "mean"),  # HINNPerf
    "x264": (32, 3.00, "mean"),  # HINNPerf
    "Lrzip": (127, 17.95, "median"),  # DaL with trees, FSE 2023
}
OTHER_SAMPLE_SIZES = {"SS-I": 60, "sort": 60, "grep": 60, "machine": 0.8, "bitbrains": 0.8}


def run_trial(sample: TrainingSample, seed: int) -> dict[str, float]:
    fit = time_call(GuidedRegressor(random_state=seed).fit, sample.configurations, sample.target, sample.groups)
    intervals, target = fit.value.predict_interval(sample.test_configurations), sample.test_target
    peer = Supervised(ExtraTreesRegressor(), random_state=seed).fit(sample.configurations, sample.target)
    predictions = {"guided": intervals["predicted"], "extra trees": peer.predict(sample.test_configurations)}
    return {
        **{
            name: 100 * np.mean(np.abs(values - target)[target > 0] / target[target > 0])
            for name, values in predictions.items()
        },
        "coverage": 100 * np.mean((intervals["low"] <= target) & (target <= intervals["high"])),
        "seconds": fit.seconds,
    }


def main() -> None:
    options, ratios, slowest_seconds = parse_options(__doc__, repeats=30, other_repeats=10), [], 0.0
    sizes = {name: (record[0], options.repeats) for name, record in RECORDS.items()}
    for name, (labelled, repeats) in (
        sizes | {name: (size, options.other_repeats) for name, size in OTHER_SAMPLE_SIZES.items()}
    ).items():
        trials = pd.DataFrame(
            Parallel(2)(
                delayed(run_trial)(*arguments) for arguments in draw_samples(options.data, name, labelled, repeats)
            )
        )
        if name in RECORDS:
            _, record, statistic = RECORDS[name]
            errors = trials.agg(statistic)
            print_against_target(
                f"{name}: {statistic} error, against {errors['extra trees']:.2f} for extra trees",
                errors["guided"],
                maximum=record,
            )
            ratios.append(errors["guided"] / record)
            slowest_seconds = max(slowest_seconds, trials["seconds"].max())
        print_against_target(
            f"{name}: % of test rows inside the 90% interval", trials["coverage"].mean(), minimum=85, maximum=95
        )
    print_against_target("geometric mean of our error over the record", gmean(ratios), maximum=0.68)
    print_against_target("seconds of the slowest fit", slowest_seconds, maximum=3)


if __name__ == "__main__":
    main()
