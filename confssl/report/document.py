"""Assembles a stored run's sections into a document."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter
from pathlib import Path

from confssl.core.files import format_csv
from confssl.report.elements import Column, Columns, Document, Figure, Section, Table
from confssl.report.formatting import format_count
from confssl.report.leaderboard import build_leaderboard_section, build_requested_tests_section
from confssl.report.ranking import build_leaderboard, list_datasets, list_experiments
from confssl.report.view import View, group_finished_cells
from confssl.store.run_directory import write_tracked_file
from confssl.store.stored import LEADERBOARD, StoredRun, StoredStudy

_MAX_TERMINAL_DATASETS = 3
"""The terminal prints each data set's findings only for a study with at most this many."""


def build_document(run: StoredRun) -> Document:
    """Return the leaderboards, the overviews, the sections of each data set and the run's provenance, in that order."""
    all_experiments = list(list_experiments(run, min_datasets=2))
    leaderboards, overviews, details, brief = list[Section](), list[Section](), list[Section](), list[Section]()
    for study in run.studies.values():
        sections = [*map(_drop_empty_tables, list(study.sections(run)) or _build_generic_sections(run, study))]
        experiments = [experiment for experiment in all_experiments if experiment.study is study]
        # A leaderboard uses the definitions of its own study.
        terms = {term: definition for section in sections for term, definition in section.terms.items()}
        for section in map(build_leaderboard_section, experiments):
            leaderboards.append(_drop_empty_tables(replace(section, terms=terms | section.terms)))
        overviews += [section for section in sections if section.overview]
        sections = [section for section in sections if not section.overview]
        details += [replace(section, collapsed=True) for section in sections] if experiments else sections
        if not experiments:
            brief += sections
        elif len(list_datasets(run, study)) <= _MAX_TERMINAL_DATASETS:
            brief += [replace(section, summary=[]) for section in sections]
        else:
            brief += map(build_requested_tests_section, experiments)
    failures = _build_failures_table(run)
    tables = [_build_datasets_table(details), failures, _build_provenance_table(run)]
    run_section = _drop_empty_tables(Section("run", "This run", items=tables, summary=[failures]))
    return Document(
        title=run.manifest["name"],
        warnings=_list_warnings(run),
        sections=[*leaderboards, *overviews, *details, run_section],
        matrix=json.dumps(run.manifest["matrix"], indent=1),
        brief=[*leaderboards, *overviews, *brief, run_section],
        leaderboard_csv=format_csv(build_leaderboard(run, all_experiments)) if all_experiments else None,
    )


def write_leaderboard(document: Document, directory: Path) -> None:
    """Write leaderboard.csv, if the run has a leaderboard."""
    if document.leaderboard_csv is not None:
        write_tracked_file(directory / LEADERBOARD, document.leaderboard_csv)


def _build_generic_sections(run: StoredRun, study: StoredStudy) -> Iterator[Section]:
    """Yield the mean of every metric by model and setting, for a study that defines no sections."""
    titles = {**run.get_metadata(study.name)["metrics"], "seconds": "seconds"}
    for dataset, cells in group_finished_cells(run, study.name):
        keys = ["model", *(name for name in run.coordinates if cells[name].notna().any())]
        means = cells.groupby(keys, dropna=False, as_index=False)[list(titles)].mean()
        means[keys] = means[keys].astype(object).fillna("")
        columns: Columns = [*keys, *map(Column, titles.values())]
        table = Table("scores", "Scores", columns, means.to_numpy().tolist(), "Means over the repeats.")
        view: View = View(run, study, dataset, cells)
        title = f"{study.name}: {view.name}"
        yield Section(f"{study.name}-{dataset}", title, [], view.describe_source(), items=[table], summary=[table])


def _drop_empty_tables(section: Section) -> Section:
    items = [item for item in section.items if isinstance(item, Figure) or item.values]
    return replace(section, items=items, summary=[table for table in section.summary if table.values])


def _list_warnings(run: StoredRun) -> list[str]:
    warnings = []
    if not run.manifest["finished"]:
        ended, total = sum(entry["scored"] for entry in run.entries), run.manifest["cells"]
        warnings.append(f"This run has not finished: {ended:,} of {total:,} cells have ended, so findings may change.")
    if failed := int((run.table["status"] != "ok").sum()):
        warnings.append(f"{failed:,} cells failed. The results use the remaining cells.")
    return warnings + [f"{name} was skipped: {reason}" for name, reason in run.manifest["skipped"].items()]


def _build_failures_table(run: StoredRun) -> Table:
    get_failure = itemgetter("dataset", "model", "status", "error")
    counts = Counter(get_failure(entry["row"]) for entry in run.entries if "error" in entry["row"])
    columns: Columns = ["data set", "model", "status", "reason", Column("cells", format_count)]
    return Table("failures", "Failed cells", columns, [[*failure, count] for failure, count in sorted(counts.items())])


def _build_datasets_table(sections: list[Section]) -> Table:
    summaries = {section.dataset.name: section.dataset for section in sections if section.dataset}
    counts = [Column(title, format_count) for title in ("training rows", "test rows", "pool")]
    columns: Columns = ["data set", "target", "variables", "checksum", *counts]
    return Table("data-sets", "Data sets", columns, [*summaries.values()])


def _build_provenance_table(run: StoredRun) -> Table:
    manifest, cluster = run.manifest, run.manifest["cluster"]
    properties = {
        "started": manifest["started"],
        "finished": manifest["finished"],
        "machine": manifest["machine"],
        "cluster": "{kind}, {workers} workers, {threads} threads".format(**cluster) if cluster else None,
        "seed": str(manifest["matrix"]["seed"]),
        **manifest["versions"],
    }
    return Table("provenance", "Provenance", ["property", "value"], [item for item in properties.items() if item[1]])
