"""`confssl.run`: from a matrix to stored results and their report."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

lazy import pandas as pd
lazy from distributed import Client
lazy from rich.console import Console

# Everything else is lazy, so that the workers start importing first, and a finished run never imports Dask.
from confssl.config.dataset import TABLE_FORMAT
from confssl.config.loader import Matrix, MatrixLike, PathLike, load_matrix
from confssl.core.cells import Outcome
from confssl.core.console import create_console
from confssl.core.errors import RunError
from confssl.core.files import translate_write_errors
from confssl.core.steps import Step
from confssl.runner.cluster import ClusterOptions, get_cluster_size, get_dashboard_link, open_client, start_fork_server
from confssl.runner.compat import PerformanceRecorder
from confssl.store.stored import CELLS_PARQUET, DASK_REPORT, StoredRun
lazy from confssl.config.user_code import hash_package
lazy from confssl.dashboard.live_page import LivePage
lazy from confssl.report.document import build_document, write_leaderboard
lazy from confssl.report.elements import Document
lazy from confssl.report.render import write_report
lazy from confssl.runner.executor import Executor, FutureRetainer
lazy from confssl.runner.guard import Guard
lazy from confssl.runner.progress import CellCounts, ProgressTracker, display_progress
lazy from confssl.runner.workers import WorkerSettings, check_cluster, register_plugin, upload_user_modules
lazy from confssl.store.run_directory import RunDirectory, check_output_directory, lock_directory, write_tracked_file
lazy from confssl.studies.base import create_run_manifest, create_stored_run
lazy from confssl.studies.planning import RunPlan, create_steps, plan_run


@dataclass(frozen=True)
class RunResult:
    run: StoredRun
    document: "Document | None"  # noqa: UP037 (a dataclass would evaluate it, and import the report)
    """The report, if one was written."""
    used_cluster: bool


def run(
    matrix: MatrixLike = "demo",
    data: PathLike | None = None,
    out: PathLike | None = None,
    client: Client | None = None,
    *,
    only: Sequence[str] = (),
    repeats: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    overwrite: bool = False,
    quiet: bool = False,
) -> pd.DataFrame:
    """Run a matrix, and return one row per cell. A cell that fails is a row with its reason.

    Parameters
    ----------
    matrix
        "demo", "paper", "suite", "tuning", a TOML file, or a dictionary with the same keys.
    data
        The directory or URL in which data sets are looked up.
    out
        The directory for the results and the report. Cells that are already there are reused.
        Without it, nothing is saved.
    client
        A `distributed.Client` to run on. Otherwise `scheduler` is joined, or a local cluster of `workers` started.
    only, repeats, overwrite
        As the options of ``confssl run``.
    quiet
        Print neither the dashboard's link nor progress.

    Raises
    ------
    InputError
        For invalid input. The message names the file and the key or line, and gives a hint.
    RunError
        If the scheduler is lost or the results cannot be written.
    """
    loaded = load_matrix(matrix, data, [only] if isinstance(only, str) else only, repeats)
    options = ClusterOptions(workers=workers, scheduler=scheduler)
    output_directory = None if out is None else Path(out).expanduser()
    if client is None:
        preload_workers(loaded, options, output_directory)
    plan, console = plan_run(loaded, data), create_console(quiet)
    with ExitStack() as stack:
        return execute_plan(plan, output_directory, overwrite, options, client, console, stack).run.table


def preload_workers(matrix: Matrix, options: ClusterOptions, output_directory: Path | None = None) -> None:
    """Start importing the modules of local workers, unless the run joins a scheduler or may be finished already."""
    if not options.scheduler and not (output_directory and (output_directory / CELLS_PARQUET).exists()):
        modules = ["confssl.runner.guard", "confssl.data.loading", *_list_study_modules(matrix)]
        if any(dataset.format != TABLE_FORMAT for dataset in matrix.all_datasets.values()):
            modules.append("dask.dataframe")
        start_fork_server(modules)


def execute_plan(
    plan: RunPlan,
    output_directory: Path | None,
    overwrite: bool,
    options: ClusterOptions,
    client: Client | None,
    console: Console,
    stack: ExitStack,
) -> RunResult:
    """Compute the cells that `output_directory` lacks, and write the report. `stack` closes a local cluster."""
    for name, reason in plan.skipped.items():
        console.print(f"Skipped {name}: {reason}")
    matrix, cell_count = plan.matrix, sum(cell.scored for cell in plan.cells)
    with lock_directory(output_directory) if output_directory else nullcontext(), matrix.user_modules:
        if output_directory:
            check_output_directory(output_directory, plan.urls)
        checksums = {name: source.content_hash for name, source in plan.all_sources.items()}
        manifest = create_run_manifest(matrix, checksums, plan.skipped, cell_count)
        directory = RunDirectory(output_directory, manifest, plan.cells, overwrite)
        stored = create_stored_run(directory.manifest, directory.entries, [study for study, _ in matrix.studies])
        page = document = None
        if directory.select_pending(plan.cells):
            try:
                page = _compute_pending(plan, directory, stored, options, client, console, stack)
            except RunError as error:
                raise RunError(f"{error} {format_resume_hint(output_directory)}".rstrip()) from error
        else:
            console.print(str(CellCounts(reused=cell_count)))
        stored = directory.finish(stored)
        if page:
            page.finish(stored, outlives_client=bool(client or options.scheduler))
        if output_directory:
            with translate_write_errors(output_directory):
                write_report(document := build_document(stored), output_directory)
                write_leaderboard(document, output_directory)
    return RunResult(stored, document, page is not None)


def format_resume_hint(directory: Path | None) -> str:
    """Return the hint that follows the message of an interrupted run."""
    return f"Finished cells are saved in {directory}. Run the same command again to resume." if directory else ""


def record_outcomes(
    directory: RunDirectory,
    tracker: ProgressTracker,
    refresh_display: Callable[[], None],
    outcomes_by_step: Mapping[Step, Sequence[Outcome]],
) -> None:
    """Save and count the outcomes of steps that have ended."""
    cells = [cell for step in outcomes_by_step for cell in step.cells]
    directory.add_outcomes(cells, [outcome for outcomes in outcomes_by_step.values() for outcome in outcomes])
    for step, outcomes in outcomes_by_step.items():
        tracker.add_outcomes(step.cells, outcomes)
    refresh_display()


def _compute_pending(
    plan: RunPlan,
    directory: RunDirectory,
    stored: StoredRun,
    options: ClusterOptions,
    client: Client | None,
    console: Console,
    stack: ExitStack,
) -> LivePage:
    matrix, user_modules = plan.matrix, plan.matrix.user_modules
    if is_local := not (client or options.scheduler):
        preload_workers(matrix, options)
    steps = create_steps(plan, directory.select_pending(plan.cells))
    client = client or stack.enter_context(open_client(options))
    tracker = ProgressTracker(plan.cells, steps)
    simulated = [name for name in plan.sources if matrix.settings.datasets[name].simulated]
    page = stack.enter_context(LivePage(client, tracker, stored, simulated))
    console.print(f"Dashboard: {page.get_link(get_dashboard_link(client, options)) or 'none'}")
    packages = {} if is_local else {name: hash_package(name) for name in user_modules.packages}
    if not is_local:
        check_cluster(client, plan.urls, sorted(packages), console.print)
    kind, initial_size = "local" if is_local else "external", get_cluster_size(client)
    directory.manifest["cluster"] = {"kind": kind, **initial_size}
    guard = Guard(matrix.settings.timeout, user_modules.token, packages, _list_study_modules(matrix))
    recorder = PerformanceRecorder(client) if directory.path else None
    with (
        nullcontext() if is_local else register_plugin(client, WorkerSettings()),
        upload_user_modules(client, user_modules),
        display_progress(console, tracker) as refresh_display,
    ):
        retainer = stack.enter_context(FutureRetainer(client))
        executor = Executor(client, guard, retainer, partial(record_outcomes, directory, tracker, refresh_display))
        page.find_step = executor.graph.find_step
        executor.execute(steps)
        # An adaptive cluster has only begun to grow when the run starts.
        if (size := get_cluster_size(client))["threads"] > initial_size["threads"]:
            directory.manifest["cluster"] = {"kind": kind, **size}
    if recorder and directory.path:
        try:
            write_tracked_file(directory.path / DASK_REPORT, recorder.render())
        except Exception as error:  # For example, the scheduler lacks Bokeh. The run's own report is still written.
            console.print(f"Dask's performance report was not saved: {error}")
    return page


def _list_study_modules(matrix: Matrix) -> list[str]:
    return [module for study, spec in matrix.studies for module in study.preload(spec)]
