"""Compares the history model with the reference rules and the tuned tree, on five real traces."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from scipy.stats import gmean

import confssl
from bench.peers.common import parse_options, print_against_target, require_success, time_cold_run
from confssl.store.stored import StoredRun
from confssl.studies.base import open_run
from confssl.studies.demand.config import RULES

TRACES = ["ricc", "metacentrum", "das2-fs1", "kth", "atlas"]


def run_study(data: Path, **settings: object) -> tuple[pd.DataFrame, StoredRun]:
    with TemporaryDirectory() as directory:
        cells = require_success(confssl.run({"demand": {"datasets": TRACES, **settings}}, data, directory, quiet=True))
        errors = cells[cells["selected"].fillna(True)].pivot(index="dataset", columns="model", values="mae")
        print(f"\nTest MAE, {settings}:", errors.round(4), sep="\n")
        return errors, open_run(Path(directory))


def main() -> None:
    data = parse_options(__doc__).data.absolute()
    errors, run = run_study(data, target="run_time")
    ratios = errors["history"] / errors[list(RULES)].min(axis=1)
    print_against_target("run time: geometric mean over the best rule", gmean(ratios), maximum=0.85)
    print_against_target(f"run time: worst trace, {ratios.idxmax()}", ratios.max(), maximum=1.02)
    for name in TRACES:
        advice, *others = run.get_details(name, "history")[0]["advice"]
        print(f"{name}:", pd.DataFrame([advice, *others]).to_string(index=False), sep="\n")
        # No advice is known to cover a killed job, so the quantile can be checked only on the others.
        covered = advice["covered"] / (1 - advice["killed"] / advice["jobs"])
        print_against_target(
            f"{name}: % covered by the advice, of the jobs not killed", 100 * covered, minimum=92, maximum=98
        )
        for other in others:
            print_against_target(
                f"{name}: pinball loss over that of {other['source']}", advice["pinball"] / other["pinball"], maximum=1
            )

    errors, _ = run_study(data, hide=["requested_cpus"])
    print_against_target(
        "hidden CPUs: geometric mean over user-last", gmean(errors["history"] / errors["user-last"]), maximum=0.87
    )
    print_against_target(
        "hidden CPUs: geometric mean over the tuned tree", gmean(errors["history"] / errors["tree"]), maximum=0.33
    )
    errors, _ = run_study(data, models=["history", "request"])
    print_against_target(
        "shown CPUs: largest excess over copying the request", (errors["history"] - errors["request"]).max(), maximum=0
    )

    matrix = '[demand]\ndatasets = ["ricc"]\ntarget = "run_time"\nmodels = ["history"]\n'
    print_against_target(
        "seconds of history's cell on RICC",
        run.table.query("dataset == 'ricc' and model == 'history'")["seconds"].item(),
        maximum=15,
    )
    print(f"As a whole command from a cold start: {time_cold_run(matrix, '--data', data):.1f} s")


if __name__ == "__main__":
    main()
