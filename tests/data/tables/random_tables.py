"""Seeded tables in which a few cells, anywhere, decide a column's type or cause an error."""

import gzip
from decimal import Decimal

import numpy as np
import pandas as pd

COLUMN_VALUES = [
    (["1", "2", "16", "300"], ["007", "7", "1,5", "NA", "1 000", "-nan", "auto", "1.234", "true"]),
    (["1.8", "1.9", "1.11", "2.0"], ["1.10", "1.1", "1.2.3", "1.05", ""]),
    (["0.5", "1.25", "1e-3", ""], ["0.50", "1,234", "1,234.5", "\u22122", "?"]),
    (["1,5", "2,25", "3", "-"], ["1.234", "1.234,5", "1,10"]),
    (["1.250", "2.500", "4"], ["0.5", "0,5", "1,250"]),
    (["true", "False", ""], ["1", "maybe"]),
    (["ssd", "hdd", "l z", "3", "mean"], ["café", "two\nlines", 'say "a;b,c"\n\n"', '5" disk', "'-O2", "Total"]),
    ([f"{n}GB" for n in range(12)], ["12GB", "13", "big"]),
    ([""], ["4", "x"]),
]
IRREGULAR_LINES = ["", "# rerun", "{header}", "{rule}", "{header}", "", "1", '"open']


def write_text(directory, seed):
    """Write a CSV file whose target is y."""
    rng = np.random.default_rng(seed)

    def choose(options):
        return options[rng.integers(len(options))]

    rows, delimiter = int(rng.integers(12, 90)), choose(",,;\t|")
    columns = {}
    for name in rng.permutation(["a", "b", "version", "größe"])[: rng.integers(1, 4)]:
        common, rare = choose(COLUMN_VALUES)
        columns[name] = [choose(common) for _ in range(rows)]
        for _ in range(rng.integers(3)):
            columns[name][choose([-1, rng.integers(rows)])] = choose(rare)
    columns |= {"n": [str(n % 23) for n in range(rows)], "y": [str(n) for n in rng.permutation(rows)]}
    always_quote, padding = rng.random() < 0.2, " " * (rng.random() < 0.15)

    def quote_cell(cell):
        needs_quotes = always_quote or delimiter in cell or "\n" in cell
        return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell

    header = delimiter.join(columns)
    lines = [(delimiter + padding).join(map(quote_cell, row)) for row in zip(*columns.values(), strict=True)]
    for _ in range(choose([0, 0, 1])):
        irregular_line = choose(IRREGULAR_LINES).format(header=header, rule=delimiter.join("-" * len(columns)))
        lines.insert(rng.integers(rows + 1), irregular_line)
    title = choose([[], ["Results of March", ""], ['"A title', 'on two lines"']])
    text = "\n".join([*title, header, *lines]) + choose(["", "\n", "\n\n"])
    encoding = choose(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
    content = text.replace("\n", choose(["\n", "\r\n", "\r"])).encode(encoding, "replace")
    path = directory / choose(["t.csv", "t.csv", "t.csv.gz"])
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_parquet(directory, seed):
    rng, rows = np.random.default_rng(seed), 40
    is_late, counts = np.arange(rows) >= rng.integers(25, rows + 1), rng.integers(5, size=rows)
    columns = {
        "gap": pd.Series(counts, dtype=object).mask(is_late, None),
        "late": pd.Series(counts, dtype=object).where(is_late, None),
        "nullable": pd.Series(counts, dtype="Int64").mask(is_late),
        "switch": pd.Series(counts > 2, dtype=object).mask(is_late, None),
        "flag": counts > 1,
        "word": pd.Series(counts.astype(str)).where(is_late),
        "level": pd.Categorical(counts.astype(str)),
        "price": pd.Series([Decimal(int(n)) / 4 for n in counts]).where(is_late, None),
        "day": pd.to_datetime(counts, unit="D") + pd.to_timedelta(is_late * rng.choice([1, 1000, 10**6]), unit="us"),
        "serial": 2**60 + 1024 * counts + is_late,
    }
    table = pd.DataFrame({name: columns[name] for name in rng.permutation(list(columns))[:5].tolist()})
    table = table.assign(n=np.arange(rows) % 23, y=rng.random(rows))
    options, path = {"row_group_size": int(rng.integers(5, 20))}, directory / "t.parquet"
    if seed % 3 == 0:
        table.set_axis(pd.RangeIndex(2, 2 + 2 * rows, 2, name="nodes" if seed % 2 else None)).to_parquet(
            path, **options
        )
    elif seed % 3 == 1:
        table.set_index("n").to_parquet(path, **options)
    else:
        for index, version in enumerate(["1.8", "1.9", "1.10" if seed % 2 else "2.5", "__HIVE_DEFAULT_PARTITION__"]):
            (path / f"version={version}").mkdir(parents=True)
            part = table[10 * index : 10 * index + 10].drop(columns=table.columns[: int(index == 1)])
            part.to_parquet(path / f"version={version}" / "0.parquet", **options)
    return path
