"""The semi-supervised models against scikit-learn's classifiers, their counterparts and their labeller."""

import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.ensemble import ExtraTreesRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.semi_supervised import SelfTrainingClassifier

import confssl
from bench.peers.common import parse_options, print_against_target, require_success
from bench.peers.tables import CLASSIFICATION_TABLES, build_matrix, draw_samples
from confssl.core.registry import SEMI_SUPERVISED
from confssl.data.tables.sampling import TrainingSample
from confssl.report.statistics import estimate_mean

PRIMARY_SETTING = {"confidence": 0.95, "fraction": 0.9}


def score_peers(sample: TrainingSample, seed: int) -> dict[str, float]:
    """Each gets our log-scaled inputs, and the raw ones too. Self-training may see every unmeasured configuration."""
    warnings.simplefilter("ignore")
    scaled = confssl.HealthIndex(classes=4).fit(sample.configurations, sample.target)
    rows, labelled = pd.concat([sample.configurations, sample.test_configurations]), len(sample.target)
    classes, truth = scaled.classify(sample.target), scaled.classify(sample.test_target)
    accuracy = {}
    for inputs, x in {"raw": pd.get_dummies(rows).to_numpy(float), "scaled": scaled.encoding_.encode(rows)}.items():
        x_train, x_test = x[:labelled], x[labelled:]
        forest = RandomForestClassifier(random_state=seed)
        logistic = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        trees = ExtraTreesRegressor(random_state=seed).fit(x_train, np.log(sample.target))
        predictions = {
            "logistic": logistic.fit(x_train, classes).predict(x_test),
            "forest": forest.fit(x_train, classes).predict(x_test),
            "extra trees": scaled.classify(np.exp(trees.predict(x_test))),
            "self-training": SelfTrainingClassifier(forest).fit(x, np.r_[classes, [-1] * len(truth)]).predict(x_test),
        }
        accuracy |= {f"{name}, {inputs}": 100 * np.mean(predicted == truth) for name, predicted in predictions.items()}
    return accuracy


def main() -> None:
    options = parse_options(__doc__, repeats=10, counterpart_repeats=30)
    semi_supervised = {"models": list(SEMI_SUPERVISED), "repeats": options.counterpart_repeats, **PRIMARY_SETTING}
    matrices = [
        build_matrix(CLASSIFICATION_TABLES, labelled=60, **semi_supervised),
        build_matrix(["bitbrains", "machine"], **semi_supervised),
        build_matrix(CLASSIFICATION_TABLES, labelled=60, models=["baseline"], repeats=options.repeats),
    ]
    cells = pd.concat([require_success(confssl.run(matrix, options.data, quiet=True)) for matrix in matrices])
    is_counterpart = cells["fraction"] == 0
    scores, counterparts = (
        100 * cells[rows].pivot(index=["dataset", "repeat"], columns="model", values="accuracy")
        for rows in (~is_counterpart, is_counterpart)
    )

    gains = (scores[counterparts.columns] - counterparts).groupby("dataset")
    print("Gain over the supervised counterpart, in points:", gains.mean().round(1), sep="\n")
    upper_bounds = gains.agg(lambda gain: estimate_mean(gain).high)
    print_against_target(
        f"lowest upper end of a 95% interval, at {upper_bounds.stack().idxmin()}",
        upper_bounds.min(axis=None),
        minimum=-1,
    )

    guided = confssl.run(
        build_matrix(CLASSIFICATION_TABLES, labelled=60, models=["guided"], repeats=options.counterpart_repeats),
        options.data,
        quiet=True,
    )
    labeller = 100 * require_success(guided).set_index(["dataset", "repeat"])["accuracy"]
    over_labeller = (
        scores.loc[CLASSIFICATION_TABLES, counterparts.columns].sub(labeller, axis=0).groupby("dataset").mean()
    )
    print("Gain over the labeller alone, in points:", over_labeller.round(1), sep="\n")

    trials = {
        name: Parallel(2)(delayed(score_peers)(*pair) for pair in draw_samples(options.data, name, 60, options.repeats))
        for name in CLASSIFICATION_TABLES
    }
    peer_scores = pd.DataFrame({name: pd.DataFrame(trial).mean() for name, trial in trials.items()})
    means = scores.query("repeat < @options.repeats").groupby("dataset").mean().loc[CLASSIFICATION_TABLES].T
    print("Accuracy, in %:", pd.concat([peer_scores, means]).round(1), sep="\n")
    for model, lead in (means - peer_scores.max()).mean(axis=1).items():
        print_against_target(
            f"{model}: points above the best peer of each table", lead, minimum=-2 if model == "baseline" else 5
        )
    labeller_means = labeller.groupby("dataset").head(options.repeats).groupby("dataset").mean()
    print(f"the labeller alone: points above the best peer: {(labeller_means - peer_scores.max()).mean():.4g}")


if __name__ == "__main__":
    main()
