"""Traces of millions of jobs on two workers of 4 GB: scaling, exactness, a killed worker, and Spark MLlib.

`tenfold` and `hundredfold` also time the released version. `spark` needs pyspark and Java. With `--directory`, the
generated traces are kept for the next run. `--jobs` repeats only the first jobs of RICC, for a quick check.
"""

import compileall
import gzip
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
from pyarrow import csv

from bench.peers.common import extract_release, parse_options, print_against_target, require_success
from bench.peers.sacct_export import write_export
from bench.tracked.demo import ResourceUsage, measure_command
from confssl.core.steps import time_call

RUN_TIME = 'target = "run_time"'
PAPER_GRID = 'features = "all"\nsplit = [0.9, 0.05, 0.05]\nmodels = ["tree"]'


def write_repeated_ricc(fields: np.ndarray, copies: int) -> tuple[Path, int]:
    """Write consecutive copies of RICC, with run times jittered by 10%. Return the path and the number of jobs."""
    path, rng = Path(f"ricc{copies}x{len(fields)}.swf"), np.random.default_rng(0)
    if not path.exists():
        with (partial_path := path.with_suffix(".partial")).open("wb") as file:
            for copy in range(copies):
                jobs = fields + copy * np.r_[fields[-1, :2], [0] * 16]
                jittered = np.ceil(jobs[:, 3] * rng.uniform(0.9, 1.1, len(jobs)))
                jobs[:, 3] = np.where(jobs[:, 3] > 0, jittered, jobs[:, 3])
                table = pa.table(list(jobs.T.copy()), list(map(str, range(18))))
                csv.write_csv(table, file, csv.WriteOptions(include_header=False, delimiter=" "))
        partial_path.rename(path)
    return path, copies * len(fields)


def measure_cold_command(name: str, arguments: str, **environment: str) -> ResourceUsage:
    """Run a confssl command with an empty cache."""
    with TemporaryDirectory() as cache:
        variables = [f"{key}={value}" for key, value in {"CONFSSL_CACHE": cache, **environment}.items()]
        command = ["env", *variables, sys.executable, "-P", "-m", "confssl", *arguments.split()]
        seconds, client_bytes, total_bytes = measure_command(command)
    print(f"{name}: {seconds:.1f} s; client {client_bytes / 1e6:.0f} MB, total {total_bytes / 1e9:.1f} GB", flush=True)
    return seconds, client_bytes, total_bytes


def write_matrix(name: str, trace: Path, study: str) -> str:
    dataset = f'path = "{trace}"\nformat = "{trace.suffix[1:]}"'
    Path(f"{name}.toml").write_text(f'[datasets.jobs]\n{dataset}\n[demand]\ndatasets = ["jobs"]\n{study}\n')
    return f"{name}.toml"


def measure_run(name: str, trace: Path, study: str, **environment: str) -> tuple[ResourceUsage, pd.DataFrame]:
    """Return the resource usage of a cold run, and its scores."""
    shutil.rmtree(name, ignore_errors=True)
    arguments = f"run {write_matrix(name, trace, study)} --out {name} --workers 2 --memory-limit 4GB --dashboard 0"
    usage, cells = measure_cold_command(name, arguments, **environment), pd.read_parquet(f"{name}/cells.parquet")
    return usage, require_success(cells).drop(columns=["seconds", "shared_seconds"])


def time_released_run(name: str, trace: Path, study: str) -> float:
    with extract_release() as source:
        compileall.compile_dir(source / "confssl", quiet=1)
        return measure_run(f"{name}_released", trace, study, PYTHONPATH=str(source))[0][0]


def kill_worker(delay: float) -> None:
    """Kill the largest subprocess of the running command. Raise if the command has ended."""
    time.sleep(delay)
    processes = [process for command in psutil.Process().children() for process in command.children(recursive=True)]
    max(processes, key=lambda process: process.memory_info().rss).kill()


def run_tenfold(fields: np.ndarray) -> None:
    trace = write_repeated_ricc(fields, 10)[0]
    seconds = measure_run("tenfold", trace, RUN_TIME)[0][0]
    print_against_target("ratio to the release", seconds / time_released_run("tenfold", trace, RUN_TIME), maximum=1.5)


def run_killed(fields: np.ndarray) -> None:
    trace = write_repeated_ricc(fields, 10)[0]
    usage, scores = measure_run("undisturbed", trace, RUN_TIME)
    with ThreadPoolExecutor() as pool:
        killer = pool.submit(kill_worker, usage[0] / 2)
        pd.testing.assert_frame_equal(measure_run("killed", trace, RUN_TIME)[1], scores, check_exact=True)
        killer.result()
    print("Killing a worker midway changed no score.")


def run_hundredfold(fields: np.ndarray) -> None:
    traces = {copies: write_repeated_ricc(fields, copies)[0] for copies in (10, 100)}
    small, large = (measure_run(f"times{copies}", trace, RUN_TIME)[0] for copies, trace in traces.items())
    released_seconds = time_released_run("times100", traces[100], RUN_TIME)
    print_against_target("ratio to the release", large[0] / released_seconds, maximum=1.5)
    print_against_target("time ratio for 10 times the jobs", large[0] / small[0], maximum=12)
    print_against_target("client memory in MB", large[1] / 1e6, maximum=600)


def run_exactness(fields: np.ndarray) -> None:
    trace, study = write_repeated_ricc(fields, 3)[0], f'{RUN_TIME}\nmodels = ["tree"]'
    exact, large = (measure_run(f"rows{rows}", trace, f"{study}\nexact_rows = {rows}")[1] for rows in (10**7, 10**5))
    deviations = 100 * (large["mae"] / exact["mae"] - 1).abs()
    is_strict = (exact["max_depth"] <= 8) | exact["selected"] | large["selected"]
    print_against_target("% from the exact tree, to depth 8 and selected", deviations[is_strict].max(), maximum=2)
    print_against_target("% from the exact tree, in any cell", deviations.max(), maximum=6)


def run_sacct(_: np.ndarray) -> None:
    if not (path := Path("simulated.sacct")).exists():
        write_export(path, 10_000_000)
    print_against_target("client memory in MB", measure_run("sacct", path, RUN_TIME)[0][1] / 1e6, maximum=600)


def run_predict(fields: np.ndarray) -> None:
    matrix = write_matrix("once", write_repeated_ricc(fields, 1)[0], RUN_TIME)
    measure_cold_command("fit", f"fit {matrix} --out once.model --overwrite")
    trace, job_count = write_repeated_ricc(fields, 23)
    usage = measure_cold_command(f"predict {job_count:,} jobs", f"predict once.model {trace} --out out.csv --overwrite")
    with Path("out.csv").open("rb") as lines:
        assert sum(1 for _ in lines) == job_count + 1
    print_against_target("total memory in GB", usage[2] / 1e9, maximum=8)


def run_spark(fields: np.ndarray) -> None:
    trace, job_count = write_repeated_ricc(fields, 10)
    command = [sys.executable, Path(__file__).with_name("spark_tree.py"), trace, str(int(0.9 * job_count))]
    environment = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1"}
    peer = time_call(subprocess.run, command, check=True, capture_output=True, env=environment)
    print(f"Spark's deepest tree: {peer.seconds:.1f} s, {peer.value.stdout.decode().strip()}")
    seconds = measure_run("grid", trace, PAPER_GRID)[0][0]
    print_against_target("speed-up of the whole grid", peer.seconds / seconds, minimum=2)


def main() -> None:
    functions = (run_tenfold, run_killed, run_hundredfold, run_exactness, run_sacct, run_predict, run_spark)
    parts = {function.__name__.removeprefix("run_"): function for function in functions}
    options = parse_options(__doc__, list(parts), directory="", jobs=0)
    lines = gzip.decompress((options.data / "RICC-2010-2.swf.gz").read_bytes()).splitlines()
    fields = np.loadtxt(lines, np.int64, comments=";")[: options.jobs or None]
    import_module("confssl.models.jobs.tree_growth")  # Numba compiles once per installation, which is not timed.
    with TemporaryDirectory() as directory, chdir(options.directory or directory):
        for name in options.part or parts:
            parts[name](fields)


if __name__ == "__main__":
    main()
