"""Whole commands against their budgets, and their growth with ten times the rows, pool or cells."""

import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.peers.common import parse_options, print_against_target
from bench.tracked.demo import ResourceUsage, measure_command
from confssl.data.simulated_gateway import simulate_gateway


def measure_confssl(*arguments: object) -> ResourceUsage:
    return measure_command([sys.executable, "-m", "confssl", *map(str, arguments)])


def measure_run(name: str, matrix: str, *arguments: object) -> ResourceUsage:
    Path(f"{name}.toml").write_text(matrix)
    return measure_confssl("run", f"{name}.toml", "--workers", 2, *arguments)


def print_growth(label: str, small: ResourceUsage, large: ResourceUsage) -> None:
    times, sizes = f"{small[0]:.1f} s to {large[0]:.1f} s", f"{small[2] / 1e9:.2f} GB to {large[2] / 1e9:.2f} GB"
    print(f"10x {label}: {times}; all processes {sizes}; the client {large[1] / 1e6:.0f} MB")
    print_against_target("times the time", large[0] / small[0], maximum=13)


def measure_budgets(data: Path) -> None:
    print_against_target("seconds of --help", min(measure_confssl("--help")[0] for _ in range(5)), maximum=0.3)
    print_against_target("seconds of demo", measure_confssl("run", "demo", "--workers", 2)[0], maximum=25)
    paper = ("run", "paper", "--data", data, "--repeats", 1, "--workers", 2)
    print_against_target("seconds of paper, one repeat", measure_confssl(*paper)[0], maximum=300)
    print_against_target("seconds of its rerun", measure_confssl(*paper)[0], maximum=5)

    journal = Path("results/paper/journal.jsonl")
    entries = [json.loads(line) for line in journal.read_text().splitlines()]
    copies = (entry | {"row": entry["row"] | {"repeat": repeat}} for repeat in range(68) for entry in entries)
    journal.write_text("\n".join(map(json.dumps, copies)))
    print_against_target(
        f"seconds of a report over {68 * sum(e['scored'] for e in entries):,} cells",
        measure_confssl("report", "results/paper")[0],
        maximum=10,
    )


def measure_samples(data: Path) -> None:
    """Here the evidence gives pseudo-labels no weight, which skips the rounds. A fixed weight runs them all."""
    for name, setting in {"default": "", "fixed_weight": "pseudo_weight = 0.5"}.items():
        matrix = f'[ssl]\ndatasets = ["bitbrains-samples"]\nrepeats = 1\n{setting}'
        seconds = measure_run(name, matrix, "--data", data)[0]
        print_against_target(f"seconds of the ssl matrix on bitbrains-samples, {name}", seconds, maximum=300)


def measure_gateway_run(
    name: str, rows: int = 500, pool: int = 1000, repeats: int = 1, extra_keys: str = ""
) -> ResourceUsage:
    """The ssl study on a simulated table. `extra_keys` holds further keys of the study."""
    simulate_gateway(rows).to_csv(f"{name}.csv", index=False)
    dataset_config = f'[datasets.t]\npath = "{name}.csv"\ntarget = "p"\npool = {pool}'
    return measure_run(
        name, f'{dataset_config}\n[ssl]\ndatasets = ["t"]\nconfidence = 0.95\nrepeats = {repeats}\n{extra_keys}'
    )


def measure_tables(_: Path) -> None:
    small = measure_gateway_run("small")
    for label, key, size in (("rows", "rows", 500), ("pool", "pool", 1000), ("cells", "repeats", 1)):
        # The first step is mostly start-up, so the second is more informative.
        sizes = [size, 10 * size, 100 * size]
        runs = [small, *(measure_gateway_run(f"{key}{larger}", **{key: larger}) for larger in sizes[1:])]
        for start, before, after in zip(sizes, runs, runs[1:], strict=False):
            print_growth(f"{label}, from {key} = {start:,}", before, after)


def measure_batching(_: Path) -> None:
    """The same cheap cells with and without batches. Batching replaces plain Dask tasks, so it must be 1.5x faster."""
    models = '["sklearn.linear_model.Ridge", "sklearn.linear_model.Lasso", "sklearn.tree.DecisionTreeRegressor"]'
    batched = measure_gateway_run("cheap", repeats=2000, extra_keys=f'task = "regression"\nmodels = {models}')[0]
    program = "from confssl.cli import app; from confssl.runner import batching; batching.MIN_REPEATS = 1e9; app.main()"
    command = [sys.executable, "-c", program, "run", "cheap.toml", "--workers", "2", "--out", "unbatched"]
    print_against_target("time without batches over time with them", measure_command(command)[0] / batched, minimum=1.5)


def main() -> None:
    parts = {
        "budgets": measure_budgets,
        "samples": measure_samples,
        "tables": measure_tables,
        "batching": measure_batching,
    }
    arguments = parse_options(__doc__, list(parts))
    data = arguments.data.absolute()
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        for name in arguments.part or parts:
            os.environ["CONFSSL_CACHE"] = f"{directory}/cache-{name}"
            parts[name](data)


if __name__ == "__main__":
    main()
