"""The commands that read stored runs: `report` and `compare`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from confssl.core.console import create_console, print_message
lazy from confssl.core.files import translate_write_errors
lazy from confssl.report.compare import compare_runs
lazy from confssl.report.document import build_document, write_leaderboard
lazy from confssl.report.render import export_document, print_summary, print_table, write_report
lazy from confssl.store.stored import LEADERBOARD
lazy from confssl.studies.base import open_run

Details = Annotated[bool, Option("--details", help="Print each data set's tables and findings too.")]


class ExportFormat(StrEnum):
    svg = "svg"
    pdf = "pdf"
    png = "png"
    csv = "csv"
    latex = "latex"
    markdown = "markdown"


def report(
    directory: Annotated[Path, Argument(metavar="DIR", help="A run directory. The run may be unfinished.")],
    formats: Annotated[
        list[ExportFormat] | None,
        Option("--export", help="Also write figures or tables in this format. May be repeated."),
    ] = None,
    export_directory: Annotated[
        Path | None, Option("--to", metavar="DIR", help="The directory for exports.  [default: DIR/export]")
    ] = None,
    aggregates_only: Annotated[
        bool, Option("--aggregates-only", help="Export nothing that shows individual rows or users.")
    ] = False,
    details: Details = False,
) -> None:
    """Write report.html from a run's stored cells."""
    run = open_run(directory)
    document, export_directory = build_document(run), export_directory or directory / "export"
    if details or document.leaderboard_csv is not None:
        console = create_console(stderr=False)
        print_summary(console, document.sections if details else document.brief)
        console.print("", *document.warnings, sep="\n")
    with translate_write_errors(directory):
        if run.manifest["finished"] and not (directory / LEADERBOARD).exists():
            write_leaderboard(document, directory)
        print_message(f"Report: {write_report(document, directory)}")
    if formats:
        with translate_write_errors(export_directory):
            paths = export_document(document, export_directory, formats, aggregates_only)
            print_message(f"Exported {len(paths)} files to {export_directory}")


def compare(
    before: Annotated[Path, Argument(metavar="BEFORE", help="The directory of the earlier run.")],
    after: Annotated[Path, Argument(metavar="AFTER", help="The directory of the later run.")],
    tolerance: Annotated[float, Option(min=0, help="The fraction by which an error may rise.")] = 0.02,
    time_tolerance: Annotated[float, Option(min=0, help="The fraction by which a time may rise.")] = 0.5,
) -> None:
    """Show what changed in score and time between two runs. Exits with 1 on a regression."""
    comparison = compare_runs(open_run(before), open_run(after), tolerance, time_tolerance)
    console = create_console(stderr=False)
    print_table(console, comparison.table)
    for remark in comparison.remarks:
        console.print(remark)
    console.print(f"Regressions: {comparison.regression_count}")
    raise typer.Exit(int(comparison.regression_count > 0))
