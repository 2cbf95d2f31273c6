"""RICC's grid beside dask-ml's GridSearchCV over scikit-learn trees, on the same two workers.

It also times one deep tree against scikit-learn's. `--peer-depths 0` skips GridSearchCV.
"""

import warnings
from statistics import median

import numpy as np
import pandas as pd
from dask_ml.model_selection import GridSearchCV
from distributed import Client, Worker, get_worker
from sklearn.model_selection import PredefinedSplit
from sklearn.tree import DecisionTreeRegressor

from bench.peers.common import parse_options, print_against_target, time_cold_run
from confssl.config.dataset import DatasetConfig
from confssl.config.loader import load_matrix
from confssl.core.cells import Outcome
from confssl.core.steps import DataStep, time_call
from confssl.core.trace import POSITION, Trace
from confssl.data.loading import load_dataset
from confssl.data.task_graph import compute_steps, to_delayed
from confssl.models.jobs.tree_growth import grow_tree
from confssl.runner.cluster import ClusterOptions, open_client, start_fork_server
from confssl.studies.demand.config import DemandSpec
from confssl.studies.demand.study import DemandStudy
from confssl.studies.demand.tasks import TARGET, SharedSplit
from confssl.studies.demand.tree import TreeSteps
from confssl.studies.planning import plan_run

MATRIX = '[demand]\ndatasets = ["ricc"]\nfeatures = "all"\nsplit = [0.9, 0.05, 0.05]\nmodels = ["tree"]\n'
MAX_DEPTH = 30


def _store_trace(trace: Trace, dask_worker: Worker) -> None:
    dask_worker.loaded_trace = trace


def _get_stored_trace() -> Trace:
    return get_worker().loaded_trace


def time_loaded_grid(client: Client, spec: DemandSpec, config: DatasetConfig) -> float:
    """Time the grid from the trace, which both workers hold, to the outcomes of all cells."""

    def compute_grid() -> list[Outcome]:
        data = DataStep("read", "ricc", _get_stored_trace, dataset_config=config)
        outcomes = TreeSteps(SharedSplit(spec, data, 0, DemandStudy.metrics, 0)).build_outcome_step(spec.grid)
        return client.compute(to_delayed(outcomes)[0]).result()

    assert len(compute_grid()) == len(spec.grid)  # This also imports the modules on the workers.
    return median(time_call(compute_grid).seconds for _ in range(5))


def encode_features(spec: DemandSpec, config: DatasetConfig, trace: Trace) -> tuple[pd.DataFrame, np.ndarray, int]:
    """Return the features and targets of the training and validation jobs, and the number of training jobs."""
    shared = SharedSplit(spec, DataStep("read", "ricc", lambda: trace, dataset_config=config), 0, [], 0)
    summary, encoding, jobs = compute_steps(shared.summary, shared.encoding, *shared.encode_jobs("x", "before_test"))
    training_count = int((jobs.value[POSITION] < summary.boundaries.validation).sum())
    return jobs.value[encoding.value.feature_names], jobs.value[TARGET].to_numpy(float), training_count


def time_grid_search(
    client: Client, spec: DemandSpec, max_depth: int, x: pd.DataFrame, y: np.ndarray, training_count: int
) -> float:
    """Time GridSearchCV on features that are already encoded."""
    warnings.filterwarnings("ignore", "Sending large graph")
    search = GridSearchCV(
        DecisionTreeRegressor(random_state=0),
        {"max_depth": range(1, max_depth + 1), "min_impurity_decrease": spec.gains},
        cv=PredefinedSplit(np.repeat([-1, 0], [training_count, len(y) - training_count])),
        scoring="neg_mean_absolute_error",
        refit=False,
        scheduler=client,
    )
    return time_call(search.fit, x.to_numpy(np.float32), y).seconds


def compare_single_tree(x: pd.DataFrame, y: np.ndarray) -> None:
    seconds = time_call(grow_tree, [column.to_numpy() for _, column in x.items()], y, MAX_DEPTH).seconds
    peer_seconds = time_call(DecisionTreeRegressor(max_depth=MAX_DEPTH).fit, x.to_numpy(np.float32), y).seconds
    print(f"One tree of depth {MAX_DEPTH}: {seconds:.2f} s, and {peer_seconds:.2f} s with scikit-learn")


def main() -> None:
    options = parse_options(__doc__, peer_depths=MAX_DEPTH, commands=3)
    data = options.data.absolute()
    plan = plan_run(load_matrix("paper", data, ["ricc"]), data)
    spec, source = plan.matrix.studies[0][1], plan.sources["ricc"]
    trace = load_dataset("ricc", source.url, source.dataset_config)
    x, y, training_count = encode_features(spec, source.dataset_config, trace)
    compare_single_tree(x[:training_count], y[:training_count])

    start_fork_server(DemandStudy().preload(spec))
    with open_client(ClusterOptions(workers=2, dashboard="0")) as client:
        client.run(_store_trace, trace)
        loaded_seconds = time_loaded_grid(client, spec, source.dataset_config)
        peer_seconds = options.peer_depths and time_grid_search(client, spec, options.peer_depths, x, y, training_count)
    cold_seconds = median(time_cold_run(MATRIX, "--data", data) for _ in range(options.commands))

    print(f"confssl: {loaded_seconds:.2f} s with the data loaded, {cold_seconds:.2f} s as a cold command")
    if peer_seconds:
        print(f"GridSearchCV, to depth {options.peer_depths}: {peer_seconds:.1f} s")
    if options.peer_depths == MAX_DEPTH:
        print_against_target("speed-up with the data loaded", peer_seconds / loaded_seconds, minimum=100)
        print_against_target("speed-up as a cold command", peer_seconds / cold_seconds, minimum=30)


if __name__ == "__main__":
    main()
