"""Measure how the time of `confssl fit` and `confssl init` scales with ten times the columns, on simulated tables."""

import os
from itertools import product
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from bench.peers.common import parse_options, print_against_target
from bench.peers.scale import measure_confssl


def simulate_table(rows: int, columns: int, kind: str) -> pd.DataFrame:
    """Four columns have an effect, and two of them interact."""
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(rows, columns)) if kind == "switches" else rng.random((rows, columns)).round(3)
    effect = 0.8 * x[:, 3] - 0.5 * x[:, 11] + 0.3 * x[:, 17] + 0.4 * x[:, 3] * x[:, 23]
    return pd.DataFrame(x).add_prefix("v").assign(y=100 * np.exp(effect + rng.normal(0, 0.02, rows)))


def time_commands(rows: int, columns: int, kind: str) -> dict[str, float]:
    name = f"{kind}-{rows}-{columns}"
    simulate_table(rows, columns, kind).to_csv(f"{name}.csv", index=False)
    outputs = {"fit": f"{name}.model", "init": f"{name}.toml"}
    return {
        subcommand: measure_confssl(subcommand, f"{name}.csv", "--target", "y", "--out", out)[0]
        for subcommand, out in outputs.items()
    }


def main() -> None:
    kinds = ["switches", "numbers"]
    arguments = parse_options(__doc__, kinds, data=False)
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["CONFSSL_CACHE"] = f"{directory}/cache"
        for kind, rows, columns in product(arguments.part or kinds, (100, 1000), (30, 200)):
            small, large = time_commands(rows, columns, kind), time_commands(rows, 10 * columns, kind)
            for subcommand in small:
                sizes = f"{rows:,} rows of {columns} and {10 * columns:,} {kind}"
                print(f"{subcommand}, {sizes}: {small[subcommand]:.1f} s and {large[subcommand]:.1f} s")
                print_against_target("time ratio", large[subcommand] / small[subcommand], maximum=12)


if __name__ == "__main__":
    main()
