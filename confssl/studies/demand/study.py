"""The demand study."""

from collections.abc import Iterable
from typing import Any, ClassVar

lazy import pandas as pd

from confssl.config.schema import EstimatorConfig
from confssl.core.cells import Cell
from confssl.core.metrics import MAE, MRE, UNDERESTIMATED, WITHIN_2X
from confssl.core.protocols import Model, Shared
from confssl.studies.base import Study
from confssl.studies.demand.config import RULES, TUNED, DemandSpec, select_tree_setting
lazy from confssl.report.elements import Section
lazy from confssl.report.view import View
lazy from confssl.store.stored import StoredRun
lazy from confssl.studies.demand.regressor import Regressor
lazy from confssl.studies.demand.report import build_sections, build_views
lazy from confssl.studies.demand.tasks import SharedSplit, SplitDetail


class DemandStudy(Study[DemandSpec]):
    """Measures how well a job's resource demand can be predicted at its submission."""

    name = "demand"
    kind = "jobs"
    Spec = DemandSpec
    metrics = (MAE, MRE, WITHIN_2X, UNDERESTIMATED)
    rivals = RULES
    coordinates: ClassVar = {"max_depth": "Int64", "min_info_gain": "float64", "relative_gain": "float64"}
    columns: ClassVar = {"selection_mae": "float64", "selected": "boolean"}
    question = ("target",)

    def preload(self, spec: DemandSpec) -> list[str]:
        modules = {"tree": ["confssl.studies.demand.tree", "confssl.models.jobs.tree_growth"], "history": ["lightgbm"]}
        return ["confssl.studies.demand.tasks", *(name for model in spec.models for name in modules.get(model, ()))]

    def models(self, spec: DemandSpec) -> list[Model[DemandSpec]]:
        return [SplitDetail(), *super().models(spec)]

    def adapt(self, spec: DemandSpec, name: str, definition: EstimatorConfig) -> Model[DemandSpec]:
        return Regressor(name, definition)

    def shared(self, common: Shared[DemandSpec], cell: Cell) -> Any:
        return SharedSplit(common.spec, common.data, common.seed, common.metrics, cell.repeat)

    def annotated(self, table: pd.DataFrame) -> pd.DataFrame:
        """Set `selected` on the cell of each grid that has the lowest validation error."""
        is_grid_cell = table["max_depth"].notna() & (table["study"] == self.name)
        table.loc[is_grid_cell, "selected"] = False
        for _, grid in table[is_grid_cell & (table["status"] == "ok")].groupby(["dataset", "repeat"]):
            settings = list(zip(grid["max_depth"].tolist(), grid["min_info_gain"].tolist(), strict=True))
            best = select_tree_setting(dict(zip(settings, grid["selection_mae"].tolist(), strict=True)))
            table.loc[grid.index[settings.index(best)], "selected"] = True
        return table

    def compared(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add the selected tree as a separate model, as a mean over the grid would hide a change in it."""
        selected = table[table["selected"].fillna(False).astype(bool)]
        selected = selected.assign(model=TUNED, max_depth=pd.NA, min_info_gain=float("nan"), shared_seconds=0.0)
        return pd.concat([table, selected.astype({"max_depth": "Int64"})], ignore_index=True)

    def views(self, run: StoredRun) -> Iterable[View[DemandSpec]]:
        return build_views(run, self)

    def sections(self, run: StoredRun) -> Iterable[Section]:
        return build_sections(run, self)
