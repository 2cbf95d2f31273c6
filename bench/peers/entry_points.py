"""Every reader, estimator and advising command on a small and a large input, beside the usual way to do the same.

--inputs is small, large or all.
"""

import csv
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.dataframe as dd
import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.tree import DecisionTreeRegressor

import confssl
from bench.peers.common import parse_options
from bench.tracked.common import write_sacct, write_series
from confssl.core.steps import time_call
from confssl.core.threads import limit_threads
from confssl.data.jobs.fields import SWF_FIELDS
from confssl.data.simulated_gateway import simulate_gateway
from confssl.data.simulated_jobs import simulate_jobs
from confssl.studies.tune.optuna_tuners import OptunaGp

Work = Callable[[], object]
Sizes = Callable[..., tuple]
"""Selects among the sizes of a part's inputs, of which the first is the small one."""
FIT_SCRIPT = """
import joblib, pandas
from sklearn.ensemble import RandomForestRegressor
X = pandas.read_csv("runs.csv")
y = X.pop("p")
joblib.dump(RandomForestRegressor().fit(X, y), "forest.joblib")
"""
PREDICT_SCRIPT = """
import joblib, pandas
X = pandas.read_csv("new.csv")
X.assign(predicted=joblib.load("forest.joblib").predict(X)).to_csv("theirs.csv", index=False)
"""
SEARCH_SCRIPT = """
import numpy, pandas, scipy.stats
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
table = pandas.read_csv("search.csv")
y, ran = numpy.log(table["p"].dropna()), table.pop("p").notna()
X = (table - table.min()) / (table.max() - table.min())
kernel = ConstantKernel() * Matern(numpy.ones(X.shape[1]), nu=2.5) + WhiteKernel()
mean, spread = GaussianProcessRegressor(kernel, normalize_y=True).fit(X[ran], y).predict(X[~ran], return_std=True)
z = (y.min() - mean) / spread
print(table[~ran].iloc[(spread * (z * scipy.stats.norm.cdf(z) + scipy.stats.norm.pdf(z))).argmax()])
"""
EXPLAIN_SCRIPT = """
import joblib, pandas
from sklearn.inspection import permutation_importance
X = pandas.read_csv("runs.csv")
y = X.pop("p")
print(permutation_importance(joblib.load("forest.joblib"), X, y, max_samples=min(len(X), 2000)).importances_mean)
"""
RELATED_SCRIPT = """
import joblib, pandas
from sklearn.ensemble import RandomForestRegressor
X, other = pandas.read_csv("runs.csv"), pandas.read_csv("other.csv")
y = X.pop("p")
prior = RandomForestRegressor().fit(other[X.columns], other["p"])
joblib.dump((prior, RandomForestRegressor().fit(X.assign(prior=prior.predict(X)), y)), "forests.joblib")
"""
JOB_NAMES = {"job_id": "job", "user": "user", "group": "account", "state": "state"}
JOB_TIMES = {"submit_time": "submit", "start_time": "start", "end_time": "end"}
JOB_FIELDS = JOB_NAMES | JOB_TIMES | {"requested_time": "limit", "requested_cpus": "cpus"}


def time_best(*works: Work) -> list[float]:
    """Return the minimum time of each callable over up to five interleaved calls, within four seconds each."""
    rounds = [[time_call(work).seconds for work in works]]
    while len(rounds) < 5 and np.sum(rounds) < 4 * len(works):
        rounds.append([time_call(work).seconds for work in works])
    return np.min(rounds, axis=0).tolist()


def print_timing(name: str, rows: int, our_call: Work, peer: str = "", peer_call: Work | None = None) -> None:
    seconds, *other = time_best(*filter(None, [our_call, peer_call]))
    beside = [
        f"; {peer_seconds / seconds:.2f} times as fast as {peer} ({1000 * (seconds - peer_seconds):+.0f} ms)"
        for peer_seconds in other
    ]
    print(f"{name}, {rows:,} rows: {seconds:.3f} s{''.join(beside)}", flush=True)


def make_python_call(*arguments: str) -> Work:
    return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)


def make_command(line: str) -> Work:
    return make_python_call("-m", "confssl", *line.split())


def make_compute_call(read: Callable[..., dd.DataFrame], *arguments: object, **settings: object) -> Work:
    return lambda: read(*arguments, **settings).compute()


def parse_sacct_times(path: str) -> dd.DataFrame:
    """Times only. The peer neither converts sizes nor counts steps to their jobs."""
    lines = dd.read_csv(path, sep="|", dtype=str)
    timestamps = {name: dd.to_datetime(lines[name], format="ISO8601") for name in ("Submit", "Start")}
    return lines.assign(**timestamps, **{name: dd.to_timedelta(lines[name]) for name in ("Elapsed", "Timelimit")})


def parse_job_times(lines: dd.DataFrame) -> dd.DataFrame:
    """Waits and run times only. The peer does not interpret states, nor forget what an unfinished job has used."""
    seconds = {"wait": lines["start"] - lines["submit"], "run": lines["end"] - lines["start"]}
    return lines.assign(**{name: span.dt.total_seconds() for name, span in seconds.items()})


def simulate_job_table(rows: int) -> pd.DataFrame:
    jobs = pd.read_csv(StringIO(simulate_jobs(rows)), sep=" ", comment=";", names=SWF_FIELDS)
    timestamps = jobs[["submit_time", "wait_time", "run_time"]].cumsum(axis=1).set_axis(JOB_TIMES.values(), axis=1)
    return timestamps.apply(pd.to_datetime, unit="s", origin="2024-01-01").assign(
        job=jobs["job_id"],
        user="user" + jobs["user"].astype(str),
        account="project" + jobs["group"].astype(str),
        state=np.where(jobs["status"] == 1, "COMPLETED", "FAILED"),
        limit=jobs["requested_time"],
        cpus=jobs["requested_cpus"],
    )


def time_table_readers(sizes: Sizes) -> None:
    for rows in sizes(2000, 500_000):
        table = simulate_gateway(min(rows, 200_000)).sample(rows, replace=True, random_state=0)
        rng = np.random.default_rng(0)
        text = table.assign(codec=rng.choice(["lz4", "zstd", "no codec"], rows), host=rng.integers(900, size=rows))
        text["host"] = "node" + text["host"].astype(str)
        switches = pd.DataFrame(np.random.default_rng(1).integers(2, size=(rows, 40))).add_prefix("option")
        forms = {
            "t.csv": (table, {}, {}),
            "t.csv.gz": (table, {}, {"blocksize": None}),
            "decimal_commas.csv": (table, {"sep": ";", "decimal": ","}, {"sep": ";", "decimal": ","}),
            "quoted_text.csv": (text, {"quoting": csv.QUOTE_NONNUMERIC}, {}),
            "switches.csv": (switches.assign(p=table["p"].to_numpy()), {}, {}),
        }
        for path, (frame, writing, reading) in forms.items():
            frame.to_csv(path, index=False, **writing)
            peer_call = make_compute_call(dd.read_csv, path, **reading)
            print_timing(
                f"read_table of {path}", rows, make_compute_call(confssl.read_table, path), "dd.read_csv", peer_call
            )
        text.to_parquet(path := "t.parquet", index=False)
        peer_call = make_compute_call(dd.read_parquet, path)
        print_timing(
            f"read_table of {path}", rows, make_compute_call(confssl.read_table, path), "dd.read_parquet", peer_call
        )
    for rows in filter(None, sizes(None, 2_000_000)):  # Of several partitions, which no small table has.
        simulate_gateway(200_000).sample(rows, replace=True, random_state=0).to_csv(path := "t.csv", index=False)
        peer_call = make_compute_call(dd.read_csv, path)
        print_timing(
            f"read_table of {path}", rows, make_compute_call(confssl.read_table, path), "dd.read_csv", peer_call
        )


def time_job_readers(sizes: Sizes) -> None:
    swf = {"sep": r"\s+", "comment": ";", "header": None, "na_values": -1, "dtype": float}
    for rows in sizes(2000, 500_000, 2_000_000):
        Path("jobs.swf").write_text(simulate_jobs(rows))
        peer_call = make_compute_call(dd.read_csv, "jobs.swf", **swf)
        print_timing("read_swf", rows, make_compute_call(confssl.read_swf, "jobs.swf"), "dd.read_csv", peer_call)
    for rows in sizes(2000, 500_000):
        write_sacct(Path("sacct.txt"), rows)
        peer_call = make_compute_call(parse_sacct_times, "sacct.txt")
        print_timing("read_sacct", rows, make_compute_call(confssl.read_sacct, "sacct.txt"), "dd.read_csv", peer_call)
        simulate_job_table(rows).to_csv("jobs.csv", index=False)
        types = {"dtype": dict.fromkeys(JOB_NAMES.values(), str), "parse_dates": list(JOB_TIMES.values())}
        peer_call = make_compute_call(lambda types=types: parse_job_times(dd.read_csv("jobs.csv", **types)))
        print_timing(
            "read_jobs", rows, make_compute_call(confssl.read_jobs, "jobs.csv", JOB_FIELDS), "dd.read_csv", peer_call
        )


def time_series_readers(sizes: Sizes) -> None:
    for rows in sizes(2000, 500_000):
        (directory := Path(f"series{rows}")).mkdir()
        write_series(directory, rows)
        peers = {
            "read_supercloud": make_compute_call(dd.read_csv, directory / "*-timeseries.csv"),
            "read_bitbrains": make_compute_call(dd.read_csv, directory / "2013-7/*.csv", sep=";"),
        }
        for name, peer_call in peers.items():
            print_timing(name, rows, make_compute_call(getattr(confssl, name), directory), "dd.read_csv", peer_call)


def time_estimators(sizes: Sizes) -> None:
    """Each is fitted, and then predicts 10,000 rows."""
    kernel = ConstantKernel() * Matern(np.ones(8), nu=2.5) + WhiteKernel()
    process = make_pipeline(MinMaxScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
    for rows in sizes(100, 1000, 20_000):
        X = simulate_gateway(rows + 10_000, seed=2)
        y = X.pop("p")

        def make_fit_call(model: object, X: pd.DataFrame = X, y: pd.Series = y, rows: int = rows) -> Work:
            return lambda: model.fit(X[:rows], y[:rows]).predict(X[rows:])

        peers = {
            "PrunedTreeRegressor": ("DecisionTreeRegressor", make_fit_call(DecisionTreeRegressor(max_depth=5))),
            "Supervised": ("ExtraTreesRegressor", make_fit_call(ExtraTreesRegressor(50))),
            "GuidedRegressor": ("one GaussianProcessRegressor", make_fit_call(process) if rows <= 1000 else None),
        }
        with limit_threads():
            for name in (name for name in confssl.__all__ if hasattr(getattr(confssl, name), "get_params")):
                print_timing(name, rows, make_fit_call(getattr(confssl, name)()), *peers.get(name, ()))


def time_tuner(sizes: Sizes) -> None:
    """A new tuner is told some measurements, and asked for the next among all rows."""
    for rows, told in sizes((200, 30), (20_000, 30), (100_000, 500)):
        X = simulate_gateway(rows, seed=2)
        y = X.pop("p")

        def run_step(kind: type, X: pd.DataFrame = X, y: pd.Series = y[:told]) -> None:
            tuner = kind(X, random_state=0)
            tuner.tell(X[: len(y)], y)
            tuner.ask()

        peer_call = partial(run_step, OptunaGp) if all(map(find_spec, OptunaGp.required_packages)) else None
        with limit_threads():
            print_timing(
                f"a step of Tuner after {told}", rows, partial(run_step, confssl.Tuner), "Optuna's GPSampler", peer_call
            )


def time_search_commands(sizes: Sizes) -> None:
    """The search has 30 measurements, and the table that has a related one 50."""
    for rows in sizes(100, 20_000):
        table = simulate_gateway(rows, seed=2)
        table.assign(p=table["p"][:30]).to_csv("search.csv", index=False)
        our_call, peer_call = make_command("suggest search.csv --minimise p"), make_python_call("-c", SEARCH_SCRIPT)
        print_timing("suggest --minimise", rows, our_call, "a script with one Gaussian process", peer_call)
        table.assign(p=table["p"] ** 0.9).to_csv("other.csv", index=False)
        simulate_gateway(50, seed=3).to_csv("runs.csv", index=False)
        our_call = make_command("fit runs.csv --target p --related other.csv --overwrite")
        print_timing(
            "fit --related",
            rows,
            our_call,
            "a script that stacks two random forests",
            make_python_call("-c", RELATED_SCRIPT),
        )


def time_table_commands(sizes: Sizes) -> None:
    for rows, new in sizes((100, 100), (20_000, 200_000)):
        simulate_gateway(rows, seed=2).to_csv("runs.csv", index=False)
        simulate_gateway(new, seed=3).drop(columns="p").to_csv("new.csv", index=False)
        print_timing("init", rows, lambda: (make_command("init runs.csv --target p")(), Path("runs.toml").unlink()))
        fit, predict = make_command("fit runs.csv --target p --overwrite"), "predict model.confssl new.csv"
        print_timing("fit", rows, fit, "a script that fits a random forest", make_python_call("-c", FIT_SCRIPT))
        our_call = make_command(f"{predict} --out ours.csv --overwrite")
        print_timing("predict", new, our_call, "a script that applies it", make_python_call("-c", PREDICT_SCRIPT))
        peer_call = make_python_call("-c", EXPLAIN_SCRIPT)
        print_timing(
            "explain", rows, make_command("explain model.confssl"), "that forest's permutation importance", peer_call
        )
        print_timing("suggest", rows, make_command("suggest model.confssl"))
        print_timing("suggest with a goal", rows, make_command("suggest model.confssl --cost nc --at-least 500"))
        print_timing("augment", rows, make_command("augment runs.csv --target p"))


def time_job_commands(sizes: Sizes) -> None:
    for rows, new in sizes((5000, 100), (500_000, 500_000)):
        lines = simulate_jobs(rows + new, seed=2).splitlines()
        Path("jobs.swf").write_text("\n".join(lines[:-new]))
        Path("new.swf").write_text("\n".join(lines[-new:]))
        print_timing("fit to jobs", rows, make_command("fit jobs.swf --overwrite"))
        print_timing("predict jobs", new, make_command("predict model.confssl new.swf"))


def time_run_commands(_sizes: Sizes) -> None:
    make_command("run demo --repeats 1")()
    lines = ["datasets", "run demo --dry-run", "run demo --repeats 1", "report results/demo"]
    for line in (*lines, "compare results/demo results/demo", "report results/demo --export svg --export latex"):
        print(f"{line}: {time_best(make_command(line))[0]:.2f} s", flush=True)


def main() -> None:
    in_python = (time_table_readers, time_job_readers, time_series_readers, time_estimators, time_tuner)
    parts = {
        part.__name__.removeprefix("time_"): part
        for part in (*in_python, time_table_commands, time_search_commands, time_job_commands, time_run_commands)
    }
    options = parse_options(__doc__, list(parts), data=False, inputs="all")
    chosen = {"small": slice(1), "large": slice(1, None), "all": slice(None)}[options.inputs]
    with TemporaryDirectory() as directory:
        os.chdir(directory)
        for name in options.part or parts:
            parts[name](lambda *sizes: sizes[chosen])


if __name__ == "__main__":
    main()
