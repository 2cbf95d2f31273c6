"""GuidedRegressor against scikit-learn's Gaussian process, from 50 rows of each table of the suite."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import gmean
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from bench.peers.common import parse_options, print_against_target
from bench.peers.tables import draw_from_source, find_tables
from confssl import GuidedRegressor
from confssl.core.metrics import MRE
from confssl.core.steps import time_call
from confssl.data.tables.sampling import TrainingSample

MAX_TEST_ROWS = 2000
ROLES = ["development", "evaluation"]


def predict_with_peer(sample: TrainingSample, test: pd.DataFrame, seed: int) -> np.ndarray:
    """Use an ARD Matern 5/2 kernel plus noise, on the rank of each level and the log target.

    The optimiser is restarted twice, because its first run sometimes attributes everything to noise.
    """
    ranks = pd.get_dummies(pd.concat([sample.configurations, test])).astype(float).rank(method="dense") - 1
    x, x_test = np.split((ranks / ranks.max()).loc[:, ranks.max() > 0].to_numpy(), [len(sample.target)])
    kernel = ConstantKernel() * Matern(np.ones(x.shape[1]), (1e-2, 1e3), nu=2.5) + WhiteKernel(0.01)
    process = GaussianProcessRegressor(kernel, normalize_y=True, n_restarts_optimizer=2, random_state=seed)
    is_positive = sample.target > 0
    with warnings.catch_warnings(action="ignore"):
        return np.exp(process.fit(x[is_positive], np.log(sample.target[is_positive])).predict(x_test))


def run_trial(sample: TrainingSample, seed: int) -> dict[str, float]:
    test_rows = np.random.default_rng(seed).permutation(np.flatnonzero(sample.test_target > 0))[:MAX_TEST_ROWS]
    test, target = sample.test_configurations.iloc[test_rows], sample.test_target[test_rows]
    fit = time_call(GuidedRegressor(random_state=seed).fit, sample.configurations, sample.target, sample.groups)
    intervals = fit.value.predict_interval(test)
    return {
        "guided": MRE.score(target, intervals["predicted"].to_numpy()),
        "peer": MRE.score(target, predict_with_peer(sample, test, seed)),
        "coverage": 100 * np.mean((intervals["low"] <= target) & (target <= intervals["high"])),
        "seconds": fit.seconds,
    }


def measure_tables(data: Path, roles: list[str], labelled: int, repeats: int) -> pd.DataFrame:
    results = {}
    for name, source in find_tables(data, "suite").items():
        if (role := source.dataset_config.role) in roles:
            samples = draw_from_source(source, labelled, repeats)
            trials = pd.DataFrame(Parallel(2)(delayed(run_trial)(sample, seed) for sample, seed in samples))
            results[name] = {"role": role, **trials.mean(), "seconds": trials["seconds"].max()}
    return pd.DataFrame(results).T.infer_objects().eval("ratio = guided / peer")


def main() -> None:
    options = parse_options(__doc__, ROLES, repeats=10, labelled=50)
    results = measure_tables(options.data, options.part or ROLES, options.labelled, options.repeats)
    print(results.round(3).to_string())
    for role, ratios in results.groupby("role")["ratio"]:
        print_against_target(f"{role}: geometric mean of the error ratio to the peer", gmean(ratios), maximum=0.83)
    print_against_target("all: geometric mean of the error ratio to the peer", gmean(results["ratio"]), maximum=0.8)
    print_against_target("% of test rows inside the 90% interval", results["coverage"].mean(), minimum=87, maximum=93)
    print_against_target("seconds of the slowest fit", results["seconds"].max(), maximum=1)


if __name__ == "__main__":
    main()
