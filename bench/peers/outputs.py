"""Count how often `infer_column_roles` misclassifies an output as a setting, or a setting as an output.

Columns get neutral names and a random order, so that only their values are evidence.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from bench.peers.common import parse_options
from confssl.config.dataset import DatasetConfig
from confssl.data.tables.column_roles import infer_column_roles
from confssl.data.tables.reader import load_table
from confssl.data.tables.runs import Runs
from confssl.data.tables.type_inference import Table

Sampler = Callable[[int, np.random.Generator], pd.DataFrame]
Case = tuple[str, Sampler, list[str]]
SIZES = (20, 30, 50, 100, 2000)
CONFIGS = {
    "machine.data": (["prp", "erp"], ["model_name"]),
    "sort.tsv": (["gross_runtime"], []),
    "grep.tsv": (["gross_runtime"], []),
    "Dune_AllNumeric.csv": (["performance"], []),
}


def sample_rows(table: pd.DataFrame, rounded: list[str], rows: int, rng: np.random.Generator) -> pd.DataFrame:
    return table.sample(min(rows, len(table)), random_state=rng).round(dict.fromkeys(rounded, 0))


def iter_real_cases(data: Path, role: str) -> Iterator[Case]:
    index = pd.read_csv(data / "suite" / "index.tsv", sep="\t", keep_default_na=False)
    for entry in index[index["role"] == role].to_dict("records"):
        table, outputs = load_table(data / "suite" / entry["file"]), [entry["target"], *entry["other_outputs"].split()]
        yield entry["file"], partial(sample_rows, table, []), outputs
        if len(outputs) > 1:
            yield f"{entry['file']}, rounded", partial(sample_rows, table, outputs), outputs
    for file, (outputs, names) in CONFIGS.items() if role == "development" else ():
        yield file, partial(sample_rows, load_table(data / "configs" / file).drop(columns=names), []), outputs


def simulate_design(
    kind: str, discrete: int, continuous: int, noise: float | None, rows: int, rng: np.random.Generator
) -> pd.DataFrame:
    shape = (4 * rows, continuous)
    u = rng.random(shape)
    if kind == "hypercube":
        u = (rng.random((rows, continuous)).argsort(axis=0) + u[:rows]) / rows
    elif kind == "normal":
        u = rng.normal(0.5, 0.2, shape)
    elif kind == "constrained":
        u = u[u[:, 0] <= u[:, 1]]
    u = u[:rows]
    x = 100**u if kind == "log-uniform" else (1 + 63 * u).round() if kind == "whole" else 1 + 9 * u
    levels = rng.integers(4, size=(rows, discrete))
    table, position = pd.DataFrame(np.hstack([2.0**levels, x])).rename(columns=str), np.hstack([levels / 3, u])

    def simulate_output(noise: float) -> np.ndarray:
        effects = position @ rng.normal(0, 1, position.shape[1]) + position[:, 0] * position[:, -1]
        return 100 * np.exp(effects / effects.std() * 0.6 + rng.normal(0, noise, rows))

    return table.assign(y=simulate_output(0.05), **({} if noise is None else {"z": simulate_output(noise)}))


def iter_simulated_cases() -> Iterator[Case]:
    for kind in ("hypercube", "uniform", "log-uniform", "whole", "normal", "constrained"):
        for discrete, continuous in ((0, 2), (0, 6), (4, 1), (4, 2))[: 2 if kind == "constrained" else 4]:
            yield f"{kind} {discrete}+{continuous}", partial(simulate_design, kind, discrete, continuous, None), ["y"]
    for discrete, continuous in ((5, 0), (4, 2), (0, 5)):
        for noise in (0.05, 0.4):
            name = f"uniform {discrete}+{continuous}, noise {noise}"
            yield name, partial(simulate_design, "uniform", discrete, continuous, noise), ["y", "z"]


def count_outcomes(table: pd.DataFrame, outputs: list[str], rng: np.random.Generator) -> Counter[str]:
    names = {name: f"c{number}" for number, name in enumerate(rng.permutation(table.columns))}
    target, *others = (names[name] for name in rng.permutation(outputs))
    table = table[list(names)].rename(columns=names)
    runs = Runs.from_table("table", target, Table(table, table))
    roles = infer_column_roles(runs, DatasetConfig(path="", target=target))
    misclassified = set(roles.excluded) - set(others)
    return Counter(
        samples=1,
        samples_with_outputs=bool(others),
        output_kept=bool(set(others) - set(roles.excluded)),
        output_ambiguous=bool(set(others) & set(roles.ambiguous)),
        setting_dropped=bool(misclassified - set(roles.ambiguous)),
        setting_ambiguous=bool(misclassified & set(roles.ambiguous)),
    )


def count_errors(cases: Iterator[Case], sample_count: int) -> None:
    print(
        "Samples with an output kept / an output ambiguous / a setting dropped / a setting ambiguous, at", SIZES, "rows"
    )
    totals: dict[int, Counter[str]] = {rows: Counter() for rows in SIZES}
    for name, sampler, outputs in cases:
        cells = []
        for rows in SIZES:
            rng, counts = np.random.default_rng(rows), Counter[str]()
            for _ in range(sample_count if rows <= 100 else 4):
                counts.update(count_outcomes(sampler(rows, rng), outputs, rng))
            totals[rows].update(counts)
            cells.append("/".join(str(int(count)) for count in list(counts.values())[2:]))
        print(f"{name:32}", *(f"{cell:>12}" for cell in cells), flush=True)
    for rows, counts in totals.items():
        print(rows, dict(counts))


def main() -> None:
    arguments = parse_options(__doc__, parts := ["development", "evaluation", "simulated"], draws=40)
    for part in arguments.part or parts:
        print(f"The {part} tables")
        count_errors(
            iter_simulated_cases() if part == "simulated" else iter_real_cases(arguments.data, part), arguments.draws
        )


if __name__ == "__main__":
    main()
