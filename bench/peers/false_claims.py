"""The false positive rate and the power of the paired test, on real training samples from real tables.

A regression tree is compared with three nearest neighbours on many samples. The gains minus their mean keep their real
skew and discreteness, and have a mean of exactly zero. Samples are independent, so a run is a few of them at random.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

from bench.peers.common import parse_options, print_against_target
from confssl.core.metrics import ACCURACY, MRE
from confssl.models.preprocessing.encoding import compute_class_edges
from confssl.report.formatting import SIGNIFICANCE_LEVEL
from confssl.report.statistics import estimate_mean

DEVELOPMENT_TABLES = ["SS-I.csv", "SS-M.csv", "SS-A.csv", "BDBC.csv"]
TRAINING_FRACTIONS = [0.02, 0.1, 0.2, 0.21, 0.5, 0.8]
SMALL_TABLE_ROWS = 200


def load_table(data_directory: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    suite = data_directory / "suite"
    entry = pd.read_csv(suite / "index.tsv", sep="\t", index_col="file").fillna("").loc[name]
    table = pd.read_csv(suite / name).rename(columns=str.strip).drop(columns=entry["other_outputs"].split())
    table = table[table[entry["target"]] > 0]
    target = table.pop(entry["target"]).to_numpy(float)
    return table.rank(pct=True).to_numpy(), target


def sample_gains(x: np.ndarray, y: np.ndarray, fraction: float, rng: np.random.Generator) -> list[float]:
    """Return the tree's gain in accuracy and in relative error, for one training sample."""
    train, test = np.split(rng.permutation(len(y)), [round(fraction * len(y))])
    edges, scores = compute_class_edges(y[train], 4), []
    for learner in (DecisionTreeRegressor(random_state=0), KNeighborsRegressor(3)):
        pair = y[test], np.exp(learner.fit(x[train], np.log(y[train])).predict(x[test]))
        scores.append([ACCURACY.score(*np.searchsorted(edges, pair)), -MRE.score(*pair)])
    return np.subtract(*scores).tolist()


def compute_rejection_rate(runs: np.ndarray, overlap: float = 0.0) -> float:
    """Return the percentage of `runs` whose mean gain is significant."""
    return 100 * float(np.mean([estimate_mean(run, overlap).p < SIGNIFICANCE_LEVEL for run in runs]))


def measure_rates(gains: np.ndarray, null_runs: np.ndarray, fraction: float) -> dict[str, float]:
    return {
        "false positives": compute_rejection_rate(null_runs),
        "power at 1 sd": compute_rejection_rate(null_runs + gains.std()),
        "power at the real gain": compute_rejection_rate(null_runs + gains.mean()),
        "the same, by Nadeau and Bengio": compute_rejection_rate(null_runs + gains.mean(), (1 - fraction) / fraction),
    }


def main() -> None:
    options, rng = parse_options(__doc__, draws=200, runs=1000, small_tables=40), np.random.default_rng(0)
    within_table, beyond_table = [], []
    for name in DEVELOPMENT_TABLES:
        x, y = load_table(options.data, name)
        for fraction in TRAINING_FRACTIONS:
            samples = np.array([sample_gains(x, y, fraction, rng) for _ in range(options.draws)])
            for metric, gains in zip((ACCURACY.name, MRE.name), samples.T, strict=True):
                for repeats in (5, 10):
                    rates = measure_rates(gains, rng.choice(gains - gains.mean(), (options.runs, repeats)), fraction)
                    within_table.append(
                        {"table": name, "fraction": fraction, "metric": metric, "repeats": repeats} | rates
                    )
        # A small table is a sample of the large one, which represents the system. The test makes no claim about that.
        for fraction in TRAINING_FRACTIONS[1:]:
            subsets = (rng.choice(len(y), SMALL_TABLE_ROWS, replace=False) for _ in range(options.small_tables))
            runs = np.array([[sample_gains(x[rows], y[rows], fraction, rng)[0] for _ in range(5)] for rows in subsets])
            beyond_table.append({"fraction": fraction, "false positives": compute_rejection_rate(runs - runs.mean())})
    table = pd.DataFrame(within_table)
    means = table.groupby(["metric", "repeats", "fraction"]).mean(numeric_only=True)
    print("Runs with a significant gain, in %:", means.round(1).to_string(), sep="\n")
    print("If misread as a claim beyond the table, in %:")
    print(pd.DataFrame(beyond_table).groupby("fraction").mean())
    print("The worst case:", table.loc[table["false positives"].idxmax()].to_dict())
    for metric, rate in table.groupby("metric")["false positives"].mean().items():
        print_against_target(f"{metric}: false positives, in %", rate, maximum=6)


if __name__ == "__main__":
    main()
