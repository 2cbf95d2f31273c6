"""The ssl matrix on bitbrains against a joblib loop over its cells, and on two workers against one."""

import warnings
from statistics import median

import numpy as np
import pandas as pd
from distributed import Client, get_task_stream
from joblib import Parallel, delayed
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.semi_supervised import SelfTrainingClassifier
from sklearn.tree import DecisionTreeClassifier

import confssl
from bench.peers.common import parse_options, print_against_target, require_success
from bench.peers.tables import draw_samples
from confssl.config.loader import load_matrix
from confssl.core.steps import time_call
from confssl.core.threads import limit_threads
from confssl.data.tables.sampling import TrainingSample
from confssl.runner.cluster import ClusterOptions, open_client, start_fork_server
from confssl.studies.planning import plan_run
from confssl.studies.ssl.tasks import configure_estimator

MATRIX = {"ssl": {"datasets": ["bitbrains"], "repeats": 1}}
LEARNERS = [
    *(ExtraTreesClassifier(), RandomForestClassifier(), HistGradientBoostingClassifier(max_iter=30)),
    *(LogisticRegression(), KNeighborsClassifier(), DecisionTreeClassifier(), GaussianNB()),
]


def run_matrix(data: object, **settings: object) -> pd.DataFrame:
    return require_success(confssl.run(MATRIX, data, quiet=True, **settings))


def fit_and_score(estimator: confssl.Supervised, sample: TrainingSample) -> float:
    return estimator.fit(sample.configurations, sample.target, sample.groups).score(
        sample.test_configurations, sample.test_target
    )


def compare_with_joblib(data: object, sample: TrainingSample) -> None:
    """confssl's time includes starting the cluster and loading the trace. The loop's does not."""
    subject, prepared = time_call(run_matrix, data, workers=2), plan_run(load_matrix(MATRIX, data), data)
    spec, source = prepared.matrix.studies[0][1], prepared.sources["bitbrains"]
    estimators = [
        configure_estimator(
            spec.definition("ssl", cell["model"]).build(), spec, source.dataset_config, source.get_seed(0)
        ).set_params(**cell[["confidence", "fraction"]].dropna())
        for _, cell in subject.value.iterrows()
    ]
    loop = time_call(Parallel(2), (delayed(fit_and_score)(estimator, sample) for estimator in estimators))
    print_against_target(
        "largest difference in a score", np.abs(subject.value["accuracy"].to_numpy() - loop.value).max(), maximum=0
    )
    print_against_target(
        f"times faster than the loop's {loop.seconds:.0f} s", loop.seconds / subject.seconds, minimum=3
    )


def compare_with_self_training(sample: TrainingSample) -> None:
    labeller = confssl.PseudoLabeller(classes=4, pool_size=3504).fit(sample.configurations, sample.target)
    x = labeller.encoding_.encode(pd.concat([sample.configurations, labeller.pool_.configurations]))
    classes = np.r_[labeller.classify(sample.target), [-1] * len(labeller.pool_.values)]
    warnings.simplefilter("ignore")
    for learner in LEARNERS:
        peer = SelfTrainingClassifier(learner, criterion="k_best", k_best=350, max_iter=9)
        # The weight is fixed so that all nine rounds run, whatever its estimate would be.
        subject = confssl.SelfTraining(learner, classes=4, confidence=0, fraction=0.9, pseudo_weight=0.5)
        ratios = (
            time_call(peer.fit, x, classes).seconds
            / time_call(subject.fit, sample.configurations, sample.target, pool=labeller.pool_).seconds
            for _ in range(9)
        )
        print_against_target(
            f"times as fast as SelfTrainingClassifier, with {type(learner).__name__}", median(ratios), minimum=1
        )


def measure_worker_scaling(data: object, repeats: int) -> None:
    seconds = {}
    for workers in (1, 2):
        with open_client(ClusterOptions(workers=workers, dashboard="0")) as client, get_task_stream(client) as stream:
            seconds[workers] = time_call(run_matrix, data, client=client, repeats=repeats).seconds
    busy = sum(
        span["stop"] - span["start"]
        for task in stream.data
        for span in task["startstops"]
        if span["action"] == "compute"
    )
    print_against_target("times faster on two workers", seconds[1] / seconds[2], minimum=1.7)
    print_against_target("% of the time that they are busy", 100 * busy / (2 * seconds[2]), minimum=90)


def compare_with_stock_workers(data: object) -> None:
    """Workers as Dask starts them, which is how they run on a cluster."""

    def time_warm_run(client: Client) -> float:
        return [time_call(run_matrix, data, client=client).seconds for _ in range(2)][-1]

    with open_client(ClusterOptions(workers=2, dashboard="0")) as client:
        local = time_warm_run(client)
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        stock = time_warm_run(client)
    print(f"Dask's own workers take {stock / local:.2f} times as long as the local cluster", flush=True)


def main() -> None:
    options = parse_options(__doc__, repeats=2)
    start_fork_server(["confssl.data.loading", "confssl.studies.ssl.tasks", "dask.dataframe"])
    [(sample, _)] = draw_samples(options.data, "bitbrains", 0.8, 1)
    with limit_threads():
        compare_with_self_training(sample)
    compare_with_joblib(options.data, sample)
    measure_worker_scaling(options.data, options.repeats)
    compare_with_stock_workers(options.data)


if __name__ == "__main__":
    main()
