"""Expands a matrix into its data sources and cells, and pending cells into steps."""

from collections.abc import Iterable
from dataclasses import dataclass

from confssl.config.loader import Matrix, PathLike
from confssl.core.cells import Cell
from confssl.core.errors import InputError
from confssl.core.steps import Step, group_cells
from confssl.data.sources import Source, find_sources
lazy from confssl.data.loading import build_data_step

MAX_CELLS = 1_000_000


@dataclass(frozen=True)
class RunPlan:
    """A matrix whose data has been located and whose cells have been listed."""

    matrix: Matrix
    sources: dict[str, Source]
    skipped: dict[str, str]
    """The reason for each data set that cannot be used."""
    cells: list[Cell]

    @property
    def all_sources(self) -> dict[str, Source]:
        """Every data set that is read, including the related ones."""
        return {other.name: other for source in self.sources.values() for other in source.related} | self.sources

    @property
    def urls(self) -> list[str]:
        """The location of every data set that is not simulated."""
        return [source.url for source in self.all_sources.values() if source.url]


def plan_run(matrix: Matrix, data: PathLike | None = None) -> RunPlan:
    """Locate the matrix's models and data, and list its cells."""
    with matrix.user_modules:
        if (count := sum(study.count(spec) for study, spec in matrix.studies)) > MAX_CELLS:
            raise InputError(f"{count:,} cells are more than the limit of {MAX_CELLS:,}. Split the matrix.")
        sources, skipped = find_sources(matrix, data)
        cells = [
            cell
            for study, spec in matrix.studies
            for name in spec.datasets
            if name in sources
            for cell in study.cells(spec, sources[name])
        ]
    return RunPlan(matrix, sources, skipped, cells)


def create_steps(plan: RunPlan, cells: Iterable[Cell]) -> list[Step]:
    """Return the steps that compute `cells`. Shared work is among their dependencies."""
    studies, data_steps = {study.name: (study, spec) for study, spec in plan.matrix.studies}, {}
    steps: list[Step] = []
    for (name, dataset), group in group_cells(cells, lambda cell: (cell.study, cell.dataset)).items():
        if dataset not in data_steps:
            data_steps[dataset] = build_data_step(plan.sources[dataset], plan.matrix.settings.blocksize)
        study, spec = studies[name]
        steps += study.steps(spec, data_steps[dataset], group)
    return steps
