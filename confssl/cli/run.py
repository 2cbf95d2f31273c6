"""`confssl run`, and its dry run, which checks the data and the user's models in this process and lists the cells."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any
lazy from concurrent.futures import wait

import typer
from typer import Argument, Option

from confssl.cli.options import Data, Scheduler
from confssl.cli.results import Details
from confssl.core.console import create_console, print_message
from confssl.core.errors import InputError, InsufficientDataError
lazy from confssl.api import execute_plan, format_resume_hint, preload_workers
lazy from confssl.config.built_in import load_built_in_datasets
lazy from confssl.config.dataset import TABLE_FORMAT
lazy from confssl.config.loader import load_matrix
lazy from confssl.core.cells import DATA_CELL, Cell
lazy from confssl.core.protocols import BLOCKSIZE
lazy from confssl.core.steps import DataStep, Step, group_cells
lazy from confssl.core.threads import start_daemon_thread
lazy from confssl.data.io.filesystem import list_files
lazy from confssl.data.loading import build_data_step, load_dataset
lazy from confssl.data.sources import Source, get_reader
lazy from confssl.data.task_graph import compute_steps
lazy from confssl.report.elements import Column, Table
lazy from confssl.report.formatting import format_count
lazy from confssl.report.render import print_summary, print_table
lazy from confssl.runner.cluster import ClusterOptions
lazy from confssl.store.journal import ArrayStore, read_journal
lazy from confssl.store.run_directory import select_reusable_entries
lazy from confssl.store.stored import JOURNAL
lazy from confssl.studies.planning import RunPlan, plan_run

type StepFactory = Callable[[DataStep, Sequence[Cell]], Any]

_FIT_TIMEOUT_SECONDS = 3
"""A model that is still fitting after this time has accepted its parameters."""
_MAX_TRACE_BYTES = 1 << 20
_MAX_TABLE_PARTITIONS = 8


def run(
    matrix: Annotated[str, Argument(help="A TOML file, or demo, suite, tuning or paper.")] = "demo",
    data: Data = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The output directory.  [default: results/MATRIX]")] = None,
    only: Annotated[
        list[str] | None, Option(metavar="DATASET", help="Run this data set only. May be repeated.")
    ] = None,
    repeats: Annotated[int | None, Option(min=1, metavar="N", help="Repeats of every study.")] = None,
    workers: Annotated[int | None, Option(min=1, metavar="N", help="Local workers.  [default: one per core]")] = None,
    memory_limit: Annotated[str | None, Option(metavar="SIZE", help="Memory per local worker, such as 4GB.")] = None,
    scheduler: Scheduler = None,
    dashboard: Annotated[
        str | None, Option(metavar="ADDRESS", help="Where the local dashboard listens.  [default: 127.0.0.1:8787]")
    ] = None,
    keep_open: Annotated[bool, Option("--keep-open", help="Keep the dashboard after the run, until Ctrl-C.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Let this matrix replace a different one in --out.")] = False,
    details: Details = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the matrix and list its cells, without running them.")
    ] = False,
) -> None:
    """Run a matrix of cells, or resume one that was stopped."""
    if scheduler and (workers or memory_limit or dashboard):
        raise InputError(
            "--workers, --memory-limit and --dashboard set up a local cluster. Leave them out with --scheduler."
        )
    loaded = load_matrix(matrix, data, only or (), repeats)
    out = out or Path("results", re.sub(r"[^\w.-]", "_", "-".join([loaded.name, *sorted(only or ())])))
    if dry_run:
        _print_dry_run(plan_run(loaded, data), out)
        return
    options = ClusterOptions(workers=workers, memory_limit=memory_limit, dashboard=dashboard, scheduler=scheduler)
    preload_workers(loaded, options, out)
    plan, stderr, stdout = plan_run(loaded, data), create_console(), create_console(stderr=False)
    with ExitStack() as stack:
        try:
            result = execute_plan(plan, out, overwrite, options, None, stderr, stack)
        except KeyboardInterrupt:
            stderr.print(f"Stopped. {format_resume_hint(out)}")
            raise typer.Exit(130) from None
        assert result.document
        print_summary(stdout, result.document.sections if details else result.document.brief)
        stdout.print(f"\nReport: {out / 'report.html'}")
        if keep_open and result.used_cluster:
            stderr.print("The dashboard stays open. Press Ctrl-C to close it.")
            with suppress(KeyboardInterrupt):
                threading.Event().wait()
    raise typer.Exit(int(any("error" in entry["row"] for entry in result.run.entries)))


def _print_dry_run(plan: RunPlan, output_directory: Path) -> None:
    """Validate `plan`, and print how many cells it has and how many of them `output_directory` holds."""
    with plan.matrix.user_modules:
        validate_plan(plan)
    console, cells = create_console(stderr=False), [cell for cell in plan.cells if cell.scored]
    entries = select_reusable_entries(read_journal(output_directory / JOURNAL), ArrayStore(output_directory), cells)
    identities = {entry["identity"] for entry in entries}
    counts = Counter((cell.study, cell.dataset, cell.model) for cell in cells)
    stored_counts = Counter((cell.study, cell.dataset, cell.model) for cell in cells if cell.identity in identities)
    columns: list[str | Column] = [
        "study",
        "data set",
        "model",
        Column("cells", format_count),
        Column("stored", format_count),
    ]
    rows: list[list[str | float]] = [[*key, count, stored_counts[key]] for key, count in counts.items()]
    caption = f"{len(cells):,} cells, of which {len(identities):,} are already in {output_directory}."
    print_table(console, Table("cells", "Cells", columns, rows, caption))
    for name, reason in plan.skipped.items():
        console.print(f"Skipped {name}: {reason}")


def validate_plan(plan: RunPlan) -> None:
    """Sample or split each small data set, and fit each of the user's models once.

    Print each data set that has too few rows. Raise InputError for invalid data or parameters.
    """
    cells_by_dataset = group_cells(plan.cells, lambda cell: (cell.study, cell.dataset))
    for study, spec in plan.matrix.studies:
        untested, create_steps = {m.name for m in study.models(spec) if m.definitions}, partial(study.steps, spec)
        for source in (plan.sources[name] for name in spec.datasets if name in plan.sources):
            cells, data = cells_by_dataset[study.name, source.name], _create_cached_data_step(source)
            try:
                reasons = _list_size_errors(create_steps, data, cells) if data else []
            except InsufficientDataError as error:
                print_message(f"Too short: {source.name}. All its cells will fail: {error}")
                continue
            for reason in reasons:
                print_message(f"Too short: {source.name}. These cells will fail: {reason}")
            data_name = source.name
            if not (data and source.dataset_config.format == TABLE_FORMAT):
                data, data_name = _create_simulated_data_step(source), "simulated data"
            for cell in cells:
                if cell.model in untested and cell.declared and cell.repeat == 0:
                    with suppress(InsufficientDataError):
                        _check_model(create_steps, data, cell, data_name)
                        untested.remove(cell.model)


def _create_cached_data_step(source: Source) -> DataStep | None:
    """Return a step that reads the data only once, or None for a large table and for a large or simulated trace."""
    if source.dataset_config.format == TABLE_FORMAT:
        step = build_data_step(source, BLOCKSIZE)
        if len(step.needs) > _MAX_TABLE_PARTITIONS:
            return None
        related = tuple(other for other in step.related if other.dataset_config.format == TABLE_FORMAT)
        return replace(step, work=cache(lambda: _compute_serially(step)[0]), needs=(), related=related)
    if source.url and sum(list_files(source.url).values()) <= _MAX_TRACE_BYTES:
        read = cache(partial(load_dataset, source.name, source.url, source.dataset_config))
        return DataStep("read", source.name, read, dataset_config=source.dataset_config)
    return None


def _create_simulated_data_step(source: Source) -> DataStep:
    kind, configs = get_reader(source.dataset_config).kind, load_built_in_datasets().values()
    config = next(config for config in configs if config.simulated and get_reader(config).kind == kind)
    return build_data_step(replace(source, dataset_config=config, snapshot=None, related=()), BLOCKSIZE)


def _list_size_errors(create_steps: StepFactory, data: DataStep, cells: Sequence[Cell]) -> list[str]:
    """Return the distinct reasons why training samples or splits of the data cannot be made."""
    data.work()
    reasons = []
    for cell in (cell for cell in cells if cell.model == DATA_CELL and not cell.scored):
        try:
            _compute_serially(*create_steps(data, [cell]))
        except InsufficientDataError as error:
            reasons.append(str(error).removeprefix(f"{data.dataset}: "))
    return list(dict.fromkeys(reasons))


def _check_model(create_steps: StepFactory, data: DataStep, cell: Cell, data_name: str) -> None:
    future = start_daemon_thread(partial(copy_context().run, lambda: _compute_serially(*create_steps(data, [cell]))))
    if wait([future], _FIT_TIMEOUT_SECONDS).done and (error := future.exception()):
        if isinstance(error, InsufficientDataError):
            raise error
        raise InputError(f"{cell.model} fails on {data_name}: {type(error).__name__}: {error}") from error


def _compute_serially(*steps: Step) -> tuple[Any, ...]:
    return compute_steps(*steps, scheduler="synchronous")
