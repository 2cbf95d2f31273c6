"""The `confssl` command: its list of subcommands, the two for built-in data sets, and the exit status of errors."""

import sys
from collections import defaultdict
from importlib import import_module
from io import TextIOWrapper
from itertools import pairwise
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from confssl.cli import inference, results, run
from confssl.cli.options import Data
from confssl.core import __version__
from confssl.core.console import print_message
from confssl.core.errors import InputError, RunError
lazy from confssl.config.built_in import (
    DEFAULT_DATA_DIRECTORY,
    list_built_in_matrices,
    list_matrix_datasets,
    load_built_in_datasets,
)
lazy from confssl.config.dataset import DatasetConfig
lazy from confssl.data.io.fetch import fetch_all
lazy from confssl.data.sources import can_fetch, diagnose_data, locate_data


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject a repeated single-value option, of which Typer would silently use the last value."""
        # An option whose metavar is in brackets may be given without a value.
        optional = {name for param in self.params if (param.metavar or "").startswith("[") for name in param.opts}
        pairs = pairwise([*args, "--"])
        args = [f"{arg}=" if arg in optional and next_arg.startswith("--") else arg for arg, next_arg in pairs]
        options = self.make_parser(ctx).parse_args(list(args))[2]
        for option in options:
            if options.count(option) > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(f"{option.opts[0]} is given more than once. It takes one value.")
        return super().parse_args(ctx, args)


def datasets(data: Data = None) -> None:
    """List the built-in data sets, and where to get them."""
    configs, names_by_credit = load_built_in_datasets(), defaultdict(list)
    for name, config in configs.items():
        names_by_credit[config.credit].append(name)
    for credit, names in sorted(names_by_credit.items(), key=lambda item: (not item[0], len(item[1]) > 2, item[1])):
        print_message(credit or "Simulated when they run.")
        for name in names:
            role = f" ({configs[name].role})" if configs[name].role else ""
            print_message(f"  {name}: {configs[name].title}{role}.{_describe_availability(name, configs[name], data)}")
    matrices = [
        name
        for name, path in list_built_in_matrices().items()
        if any(configs[dataset].source for dataset in list_matrix_datasets(path))
    ]
    print_message(f"\n`confssl fetch NAME` downloads a data set, or all those of a matrix: {' or '.join(matrices)}.")


def fetch(
    names: Annotated[
        list[str], Argument(metavar="NAME...", help="Built-in data sets or matrices, as `confssl datasets` lists them.")
    ],
    data: Annotated[str | None, Option(metavar="DIR", help="The directory to save them in.  [default: data]")] = None,
    mirror: Annotated[
        str | None, Option(metavar="URL", help="Download from this copy of a data directory instead of the archives.")
    ] = None,
) -> None:
    """Download public data sets."""
    fetch_all(names, data or DEFAULT_DATA_DIRECTORY, mirror, print_message)


def _describe_availability(name: str, config: DatasetConfig, data_directory: str | None) -> str:
    if config.simulated:
        return ""
    url = locate_data(config, data_directory or DEFAULT_DATA_DIRECTORY)
    if url is None and can_fetch(config):
        return " Not fetched."
    reason = diagnose_data(name, config, url)
    return f"\n    {reason}" if reason else f" Found at {url}"


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    run.run,
    results.report,
    results.compare,
    datasets,
    fetch,
    inference.init,
    inference.fit,
    inference.predict,
    inference.augment,
    inference.suggest,
    inference.explain,
):
    # `predict` parses sbatch options itself, as it does those in a script.
    app.command(cls=_Command, context_settings={"ignore_unknown_options": command is inference.predict})(command)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"confssl {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Benchmark predictions of performance, and of the resources that jobs need, on a Dask cluster."""


def main() -> None:
    """Run the command. InputError ends it with status 2, and RunError with status 1."""
    import_module("confssl.runner.gc_settings")
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Batch jobs often run in an ASCII locale.
    try:
        app(prog_name="confssl")
    except (InputError, RunError) as error:
        print_message(f"Error: {error}", sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
