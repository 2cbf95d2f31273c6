"""Compare `explain` on 50 rows, and a random forest's permutation importance, with the full table's indices."""

import time

import numpy as np
import pandas as pd
from scipy.stats import gmean, spearmanr
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor

from bench.peers.common import parse_options, print_against_target
from confssl import GuidedRegressor
from confssl.config.dataset import Knowledge
from confssl.core.explanation import Explanation
from confssl.models.inspection.options import list_options
from confssl.models.optimization.space import infer_space
from confssl.models.preprocessing.encoding import Encoding

MIN_PAIRED_FRACTION, PERMUTATION_COUNT, MIN_LARGE_SHARE = 0.05, 20, 0.01


def predict_permuted(
    model: RandomForestRegressor, X: pd.DataFrame, columns: list[str], permutation_count: int
) -> np.ndarray:
    """Predict with `columns` permuted jointly. The result has a row for each permutation."""
    rng, copies = np.random.default_rng(0), pd.concat([X] * permutation_count)
    copies[columns] = X[columns].to_numpy()[np.concatenate([rng.permutation(len(X)) for _ in range(permutation_count)])]
    return model.predict(copies).reshape(permutation_count, -1)


def compute_true_shares(X: pd.DataFrame, y: pd.Series) -> pd.DataFrame:
    """Compute the `columns` and `share` of each option, from the rows that differ only in that option.

    Where under 5% of the rows have such a partner, the share is that of extra trees fitted to all rows.
    """
    records, trees = [], None
    for option in list_options(infer_space(X, Encoding.fit(X, Knowledge()), Knowledge())):
        columns = list(option.levels)
        groups = y.groupby([X[name] for name in X if name not in columns] or np.zeros(len(X)))
        if paired := (groups.transform("size") > 1).mean() >= MIN_PAIRED_FRACTION:
            variance = np.square(y - groups.transform("mean")).mean()
        else:
            trees = trees or ExtraTreesRegressor(min_samples_leaf=2, random_state=0).fit(X, y)
            variance = np.square(predict_permuted(trees, X, columns, 1) - trees.predict(X)).mean() / 2
        records.append({"columns": columns, "share": variance / y.var(ddof=0), "paired": paired})
    return pd.DataFrame(records)


def compute_pair_and_curve_coverage(explanation: Explanation, X: pd.DataFrame, y: pd.Series) -> dict[str, float]:
    """Compute the coverage of the intervals of pairs and curves, for the columns that vary independently."""

    def compute_conditional_variance(*columns: str) -> float:
        groups = target.groupby([X[name] for name in X if name not in columns] or np.zeros(len(X)))
        return np.square(target - groups.transform("mean")).mean() / target.var(ddof=0)

    target = pd.Series(np.log(y)) if explanation.log else y
    free = [name for name in X if len(X.drop(columns=name).drop_duplicates()) * X[name].nunique() <= 1.01 * len(X)]
    pairs = explanation.pairs[explanation.pairs["option"].isin(free) & explanation.pairs["other"].isin(free)]
    shares = [
        compute_conditional_variance(a) + compute_conditional_variance(b) - compute_conditional_variance(a, b)
        for a, b in pairs[["option", "other"]].values
    ]
    curves = explanation.curves[explanation.curves["option"].isin(free) & (y.min() > 0)]
    level_means = pd.Series(
        [gmean(y[X[name] == level]) for name, level in curves[["option", "level"]].values], curves.index
    )
    level_means *= (curves["predicted"] / level_means).groupby(curves["option"]).transform(gmean)
    return {
        f"{name} coverage": ((table["low"] - 1e-9 <= truth) & (truth <= table["high"])).mean()
        for name, table, truth in (("pairs", pairs, shares), ("curves", curves, level_means))
    }


def run_trial(X: pd.DataFrame, y: pd.Series, truth: pd.DataFrame, rows: int, seed: int, log: bool) -> dict[str, float]:
    """Match each true option to the largest estimated share that includes one of its columns, or else to 0."""
    training_rows = np.random.default_rng(seed).permutation(len(X))[:rows]
    full_table, X, y = (X, y), X.iloc[training_rows], y.iloc[training_rows]
    model = GuidedRegressor(random_state=seed).fit(X, y)
    start = time.process_time()
    explanation = model.explain(log=log)
    seconds, shares = time.process_time() - start, explanation.shares.dropna(subset="share")
    option_columns = shares["option"].str.split(" | ", regex=False).map(set)
    estimates = pd.DataFrame(
        [
            next(iter(shares[option_columns.map(set(columns).intersection).map(bool)].to_dict("records")), {})
            for columns in truth["columns"]
        ]
    )
    is_covered = (estimates["low"] <= truth["share"]) & (truth["share"] <= estimates["high"])
    target = (np.log(y) if log else y).to_numpy()
    forest = RandomForestRegressor(random_state=seed).fit(X, target)
    importances = [
        np.square(predict_permuted(forest, X, columns, PERMUTATION_COUNT) - target).mean()
        for columns in truth["columns"]
    ]
    return {
        "options": len(truth),
        "unpaired": (~truth["paired"]).sum(),
        # Equal shares have no correlation, and would be left out of the mean.
        "rank": np.nan_to_num(spearmanr(truth["share"], estimates["share"].fillna(0)).statistic),
        "forest's rank": np.nan_to_num(spearmanr(truth["share"], importances).statistic),
        "error": (estimates["share"].fillna(0) - truth["share"]).abs().mean(),
        "coverage": is_covered.mean(),
        "coverage of shares >= 1%": is_covered[truth["share"] >= MIN_LARGE_SHARE].mean(),
        "width": (estimates["high"] - estimates["low"]).mean(),
        **compute_pair_and_curve_coverage(explanation, *full_table),
        "CPU seconds": seconds,
    }


def main() -> None:
    arguments = parse_options(__doc__, ["development", "evaluation"], repeats=5, rows=50, scale="linear")
    index, log = pd.read_csv(arguments.data / "suite/index.tsv", sep="\t").fillna(""), arguments.scale == "log"
    results = {}
    for entry in index[index["role"].isin(arguments.part or index["role"])].to_dict("records"):
        table = pd.read_csv(arguments.data / "suite" / entry["file"]).rename(columns=str.strip)
        inputs = [name for name in table if name not in (entry["target"], *entry["other_outputs"].split())]
        table = table.groupby(inputs, as_index=False)[entry["target"]].median()
        X, y = table[inputs], table[entry["target"]]
        if log and y.min() <= 0:
            continue
        truth = compute_true_shares(X, pd.Series(np.log(y)) if log else y)
        trials = [run_trial(X, y, truth, arguments.rows, seed, log) for seed in range(arguments.repeats)]
        results[entry["role"], entry["file"].removesuffix(".csv")] = pd.DataFrame(trials).mean()
    means = pd.DataFrame(results).T
    print(means.round(3).to_string(), means.groupby(level=0).mean().round(3).to_string(), sep="\n\n")
    print_against_target("mean rank correlation", means["rank"].mean(), minimum=0.8)
    print_against_target("coverage of the 90% intervals", means["coverage"].mean(), minimum=0.8)


if __name__ == "__main__":
    main()
