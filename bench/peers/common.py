"""Helpers of the comparisons: option parsing, timing a cold command, and printing a figure beside its target."""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from confssl.core.steps import time_call

ROOT = Path(__file__).parents[2]
RELEASED = "13c7615"


def parse_options(
    description: str | None, parts: list[str] | None = None, data: bool = True, **defaults: int | str
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, required=True, help="the directory with the real data sets")
    if parts:
        parser.add_argument("--part", choices=parts, action="append", help="run this part only")
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default)
    return parser.parse_args()


def time_cold_run(matrix: str, *arguments: object, code: Path | None = None) -> float:
    """Time `confssl run` in a new process, with no cache or results. `code` is the directory with the package."""
    with TemporaryDirectory() as directory:
        Path(directory, "matrix.toml").write_text(matrix)
        command = [sys.executable, "-m", "confssl", "run", "matrix.toml", "--workers", "2", *map(str, arguments)]
        environment = os.environ | {"CONFSSL_CACHE": f"{directory}/cache"} | ({"PYTHONPATH": str(code)} if code else {})
        return time_call(
            subprocess.run, command, cwd=directory, env=environment, check=True, capture_output=True
        ).seconds


@contextmanager
def extract_release() -> Iterator[Path]:
    """Yield a temporary directory with the source of the released version."""
    with TemporaryDirectory() as directory:
        archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        for script in ROOT.glob("confssl/report/confssl-vega-*.js"):  # An installed release has it too.
            shutil.copy(script, Path(directory, "confssl/report"))
        yield Path(directory)


def require_success(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `cells`, or exit if one failed, as it would be fast and be missing from every mean."""
    if len(failed := cells[cells["status"] != "ok"]):
        raise SystemExit(f"{len(failed):,} cells failed: {failed['error'].iloc[0]}")
    return cells


def print_against_target(name: str, value: float, minimum: float | None = None, maximum: float | None = None) -> None:
    met = (minimum is None or value >= minimum) and (maximum is None or value <= maximum)
    bounds = [f"{word} {bound:g}" for word, bound in (("at least", minimum), ("at most", maximum)) if bound is not None]
    print(f"{name}: {value:.4g} (target: {' and '.join(bounds)}; {'met' if met else 'MISSED'})", flush=True)
