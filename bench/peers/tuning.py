"""The time of a tuner's step against Optuna's, and the measurements that related tables save. All are minimised.

The regret on the suite comes from the tune study.
"""

from collections.abc import Iterator
from itertools import islice, takewhile
from pathlib import Path

import numpy as np
import pandas as pd

from bench.peers.common import parse_options, print_against_target
from confssl import Tuner
from confssl.config.dataset import Knowledge
from confssl.core.steps import time_call
from confssl.models.transfer.related_tables import Related, fit_related_models
from confssl.studies.tune.optuna_tuners import OptunaGp, OptunaTpe
from confssl.studies.tune.tasks import TabularBenchmark, run_search

TRANSFER_BUDGET, BUDGET = 10, 30


def read_environments(file: Path) -> list[TabularBenchmark]:
    """Return each environment's configurations with their median values. Values of 0 or less are failed runs."""
    table = pd.read_csv(file)
    names = list(table.filter(regex=r"^env\d+$"))
    settings = [name for name in table if name not in names]
    medians = [table[table[name] > 0].groupby(settings)[name].median() for name in names]
    return [
        TabularBenchmark(values.index.to_frame(index=False), values.to_numpy(), maximise=False) for values in medians
    ]


def time_slowest_step(tuner_class: type, benchmark: TabularBenchmark) -> float:
    """Return the time of the slowest step. Each is a median over three searches, which excludes import time."""
    searches = [run_search(tuner_class(benchmark.candidates, random_state=seed), benchmark) for seed in range(3)]
    return np.median([[time_call(next, search).seconds for _ in range(BUDGET)] for search in searches], axis=0).max()


def list_regrets(benchmark: TabularBenchmark, related: Related, budget: int, seed: int) -> list[float]:
    """Return the regret of each measurement, which is 0 once the optimum is found."""
    tuner = Tuner(benchmark.candidates, random_state=seed, related=related)
    regrets = list(takewhile(bool, map(benchmark.compute_regrets().item, islice(run_search(tuner, benchmark), budget))))
    return regrets + [0.0] * (budget - len(regrets))


def compare_regrets(file: Path, repeats: int) -> Iterator[dict[str, float]]:
    """Yield the regrets with each environment as the new one, and all rows of the others as related tables."""
    benchmarks = read_environments(file)
    models = fit_related_models(
        [(other.candidates, other.values) for other in benchmarks], benchmarks[0].candidates, Knowledge()
    )
    for new, seed in np.ndindex(len(benchmarks), repeats):
        benchmark = benchmarks[new].shuffle(seed)
        without_related, with_related = (
            list_regrets(benchmark, (), BUDGET, seed),
            list_regrets(benchmark, models[:new] + models[new + 1 :], TRANSFER_BUDGET, seed),
        )
        yield {
            f"{TRANSFER_BUDGET} without": min(without_related[:TRANSFER_BUDGET]),
            f"{BUDGET} without": min(without_related),
            f"{TRANSFER_BUDGET} with": min(with_related),
        }


def main() -> None:
    options = parse_options(__doc__, all_parts := ["step", "optuna", "related"], repeats=10)
    parts, directory = options.part or all_parts, options.data / "related"
    benchmark = read_environments(directory / "deeparch.csv")[0]
    if "step" in parts:
        print_against_target(
            f"slowest step with {len(benchmark.values):,} candidates, in s",
            time_slowest_step(Tuner, benchmark),
            maximum=0.1,
        )
    if "optuna" in parts:
        for tuner_class in (OptunaTpe, OptunaGp):
            print(f"slowest step of {tuner_class.sampler}, in s: {time_slowest_step(tuner_class, benchmark):.3g}")
    if "related" in parts:
        files = sorted(directory.glob("*.csv"))
        table = pd.DataFrame({file.stem: pd.DataFrame(compare_regrets(file, options.repeats)).mean() for file in files})
        table["mean"] = mean = table.mean(axis=1)
        print("Mean regret, by measurements and related tables:", table.round(3), sep="\n")
        print_against_target(
            f"with them at {TRANSFER_BUDGET}, against {BUDGET} without",
            mean[f"{TRANSFER_BUDGET} with"],
            maximum=mean[f"{BUDGET} without"],
        )


if __name__ == "__main__":
    main()
