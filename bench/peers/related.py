"""What related tables save, by SeMPL's protocol: all rows of the other environments, and a few of the new one.

An error is the mean over environments of the median over repeats of the mean relative error, in %.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import gmean

from bench.peers.common import parse_options, print_against_target
from confssl import GuidedRegressor
from confssl.config.dataset import Knowledge
from confssl.models.transfer.related_tables import RelatedModel, fit_related_models

# Labelled rows, and the published error (Gong and Chen, FSE 2024).
SEMPL = {
    "deeparch": (12, 67.21),
    "exastencils": (106, 3.18),
    "imagemagick": (11, 5.66),
    "sac": (58, 433.72),
    "storm": (158, 109.77),
}
SUBSAMPLE_ROWS = 200
type Models = dict[str, tuple[RelatedModel, ...]]


def read_environments(file: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    table = pd.read_csv(file)
    targets = table.filter(regex=r"^env\d+$")
    return table.drop(columns=targets.columns), targets


def fit_environment_models(X: pd.DataFrame, targets: pd.DataFrame, seed: int) -> Models:
    """Fit each environment to all its rows, to a subsample, and to its shuffled targets."""
    rng, columns = np.random.default_rng(seed), targets.to_numpy().T
    subsamples = [rng.permutation(len(X))[:SUBSAMPLE_ROWS] for _ in columns]
    tables = {
        "all": [(X, y) for y in columns],
        "subsampled": [(X.iloc[rows], y[rows]) for rows, y in zip(subsamples, columns, strict=True)],
        "shuffled": [(X, rng.permutation(y)) for y in columns],
    }
    return {kind: fit_related_models(pairs, X, Knowledge()) for kind, pairs in tables.items()}


def predict_with_linear_map(
    related: tuple[RelatedModel, ...], X: pd.DataFrame, y: np.ndarray, test: pd.DataFrame
) -> np.ndarray:
    """The control: a linear map, on log scales, of the related table that fits the labelled rows best."""
    lines = [np.polyfit(model.predict(X), np.log(y), 1, full=True) for model in related]
    best = int(np.argmin([line[1].sum() for line in lines]))
    return np.exp(np.polyval(lines[best][0], related[best].predict(test)))


def run_trial(X: pd.DataFrame, y: np.ndarray, labelled: int, models: Models, seed: int) -> dict[str, float]:
    train_rows = np.random.default_rng(seed).permutation(len(y))[:labelled]
    is_test = ~pd.MultiIndex.from_frame(X).isin(pd.MultiIndex.from_frame(X.iloc[train_rows]))
    rows, test, target = (X.iloc[train_rows], y[train_rows]), X[is_test], y[is_test]
    results = {"rescaled": 100 * np.mean(np.abs(predict_with_linear_map(models["all"], *rows, test) / target - 1))}
    for kind, related in {"without": (), **models}.items():
        intervals = GuidedRegressor(random_state=seed).fit(*rows, related=related).predict_interval(test)
        results[kind] = 100 * np.mean(np.abs(intervals["predicted"] / target - 1))
        results[f"coverage {kind}"] = 100 * np.mean((intervals["low"] <= target) & (target <= intervals["high"]))
    return results


def evaluate_environments(file: Path, labelled: int, repeats: int, seed: int, jobs: int) -> Iterator[pd.Series]:
    """Yield the errors with each environment as the new one. Targets of 0 or less are neither labelled nor scored."""
    X, targets = read_environments(file)
    models = fit_environment_models(X, targets, seed)
    for new, y in enumerate(targets.to_numpy().T):
        others = {kind: (*group[:new], *group[new + 1 :]) for kind, group in models.items()}
        seeds = range(seed + new * repeats, seed + (new + 1) * repeats)
        trials = pd.DataFrame(
            Parallel(jobs)(delayed(run_trial)(X[y > 0], y[y > 0], labelled, others, s) for s in seeds)
        )
        yield trials.agg({name: "mean" if name.startswith("coverage") else "median" for name in trials})


def main() -> None:
    options, results = parse_options(__doc__, list(SEMPL), repeats=30, seed=0, jobs=2), {}
    for name in options.part or SEMPL:
        labelled, published = SEMPL[name]
        errors = evaluate_environments(
            options.data / "related" / f"{name}.csv", labelled, options.repeats, options.seed, options.jobs
        )
        results[name] = means = pd.DataFrame(errors).mean()
        print(f"{name}: " + ", ".join(f"{kind} {value:.2f}" for kind, value in means.items()))
        print_against_target(f"{name}: error, against SeMPL's", means["all"], maximum=published)
        print_against_target(
            f"{name}: error over that without related tables", means["all"] / means["without"], maximum=1.03
        )
    table = pd.DataFrame(results).T
    ratios = table.div(table["without"], axis=0).apply(gmean)
    print_against_target(
        f"geometric mean of that ratio, against {ratios['rescaled']:.3f} for the control", ratios["all"], maximum=0.55
    )
    print_against_target(f"with {SUBSAMPLE_ROWS} rows of each related table", ratios["subsampled"], maximum=0.75)
    print_against_target("with their targets shuffled", ratios["shuffled"], maximum=1.03)
    coverage = table.mean()
    name = f"% of test rows inside the 90% interval, against {coverage['coverage without']:.1f} without related tables"
    print_against_target(name, coverage["coverage all"], minimum=87, maximum=93)


if __name__ == "__main__":
    main()
