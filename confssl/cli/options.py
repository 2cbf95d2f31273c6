"""The options that several commands share, and the handling of their output files."""

import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option
lazy import pandas as pd

from confssl.core.console import escape_control_codes
from confssl.core.errors import InputError
lazy from confssl.core.files import atomic_write, check_not_input, format_csv, translate_write_errors

Data = Annotated[str | None, Option(metavar="DIR", help="The directory or URL of the data sets.  [default: data]")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Connect to this Dask scheduler.")]


def check_output_path(
    path: Path | None, overwrite: bool, list_inputs: Callable[[], Iterable[str]], option: str = "--out"
) -> None:
    """Raise if `path` is an input, exists without `overwrite`, or has no parent directory."""
    if path is None:
        return
    if path.exists():
        check_not_input(path, list_inputs())
        if path.is_dir() or not overwrite:
            raise InputError(f"{path} exists. Choose another {option}, or pass --overwrite.")
    if not path.parent.is_dir():
        raise InputError(f"{option} {path}: the directory {path.parent} does not exist.")


def write_csv(partitions: Iterable[pd.DataFrame], path: Path | None) -> None:
    """Write `partitions` as one table to `path`, or to standard output if that is None."""
    with translate_write_errors(path or "the output"), ExitStack() as stack:
        file = sys.stdout
        if path:
            file = stack.enter_context(stack.enter_context(atomic_write(path)).open("w", encoding="utf-8"))
        for index, partition in enumerate(partitions):
            text = format_csv(partition, header=index == 0)
            file.write(escape_control_codes(text) if file.isatty() else text)
