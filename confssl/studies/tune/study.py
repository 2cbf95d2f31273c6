"""The tune study, which runs any class with `ask` and `tell` against a table of measurements."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from inspect import Parameter, signature
from typing import ClassVar, Self

lazy import pandas as pd

from confssl.config.dataset import DatasetConfig
from confssl.config.schema import WITHOUT_RELATED, EstimatorConfig
from confssl.config.user_code import get_installed_version
from confssl.core.cells import DATA_CELL, Cell, compute_digest
from confssl.core.errors import InputError
from confssl.core.protocols import Model, Shared
from confssl.core.registry import get_import_path
from confssl.core.steps import DataStep, Step, group_cells
from confssl.studies.base import Study
from confssl.studies.tune.config import REGRET, TuneConfig
lazy from confssl.data.sources import Source
lazy from confssl.report.elements import Curves, Section
lazy from confssl.report.view import View
lazy from confssl.store.stored import StoredRun
lazy from confssl.studies.tune.report import build_curves, build_sections, build_views
lazy from confssl.studies.tune.tasks import TabularBenchmark, describe_benchmark, prepare_related_tables, score_search

_STUDY_ARGUMENTS = ("goal", "random_state", "knowledge", "related")


class TuneStudy(Study[TuneConfig]):
    """How few measurements does it take to find a good configuration?"""

    name = "tune"
    kind = "measurements"
    Spec = TuneConfig
    metrics = (REGRET,)
    rivals = ("random",)
    coordinates: ClassVar = {"labelled": "float64"}
    columns: ClassVar = {"best_value": "float64"}
    axes = ("labelled",)

    def preload(self, spec: TuneConfig) -> list[str]:
        return [
            "confssl.studies.tune.tasks",
            "confssl.models.tuner",
            "confssl.models.optimization.strategy",
            "lightgbm",
        ]

    def models(self, spec: TuneConfig) -> list[Model[TuneConfig]]:
        return [BenchmarkDetails(), *super().models(spec)]

    def models_on(self, spec: TuneConfig, card: DatasetConfig) -> list[Model[TuneConfig]]:
        models = self.models(spec)
        tuners = [model for model in models if isinstance(model, TunerModel) and card.related]
        return [*models, *(model.make_control() for model in tuners if "related" in model.argument_names)]

    def adapt(self, spec: TuneConfig, name: str, definition: EstimatorConfig) -> Model[TuneConfig]:
        return TunerModel(name, definition)

    def cells(self, spec: TuneConfig, source: Source) -> Iterator[Cell]:
        if not (goal := source.dataset_config.goal):
            raise InputError(
                f"datasets.{source.name}: tune needs a goal for the target {source.dataset_config.target!r}. "
                'Add goal = "minimise" or goal = "maximise".'
            )
        for model in self.models(spec):
            if goal == "maximise" and isinstance(model, TunerModel) and "goal" not in model.argument_names:
                raise InputError(
                    f"tune.models: {model.name} cannot be told to maximise on {source.name}. Give it a parameter goal."
                )
        for cell in super().cells(spec, source):
            if cell.scored or (cell.repeat, cell.coordinates["labelled"]) == (0, 1):
                yield replace(cell, settings=compute_digest(cell.settings, goal))

    def steps(self, spec: TuneConfig, data: DataStep, cells: Sequence[Cell]) -> Iterator[Step]:
        """Yield one step per search, which computes a repeat's cells for all numbers of measurements."""
        models = {(model.name, model.scored): model for model in self.models_on(spec, data.dataset_config)}
        for (_, name, scored), group in group_cells(cells, lambda cell: (cell.repeat, cell.model, cell.scored)).items():
            yield from models[name, scored].steps(Shared(spec, data, group[0].seed, self.metrics), group)

    def compared(self, table: pd.DataFrame) -> pd.DataFrame:
        """Compare every tenth measurement and the last separately, as the first few would dominate a mean."""
        counts = table["labelled"]
        rows = table[(counts % 10 == 0) | (counts == counts.max())]
        return rows.assign(model=rows["model"].astype(str) + rows["labelled"].map(" after {:g}".format).astype(str))

    def views(self, run: StoredRun) -> Iterable[View[TuneConfig]]:
        return build_views(run, self)

    def curves(self, run: StoredRun) -> Iterable[Curves]:
        return build_curves(run, self)

    def sections(self, run: StoredRun) -> Iterable[Section]:
        return build_sections(run, self)


class TunerModel(Model[TuneConfig]):
    """Runs a tuner. `argument_names` are those of the study's arguments that its constructor accepts."""

    is_control = False

    def __init__(self, name: str, definition: EstimatorConfig) -> None:
        definition.reject_inputs(name)
        if key := next((key for key in _STUDY_ARGUMENTS if key in definition.params), None):
            raise InputError(f"estimators.{name}: {key} is set by the data set configuration or the seed. Remove it.")
        self.name, self.definition = name, definition
        self.definitions = () if definition.is_built_in else (definition,)
        self.argument_names: Sequence[str] = _STUDY_ARGUMENTS
        # The built-in tuner is known to be valid, so a finished run need not import it.
        if not (definition.is_built_in and definition.class_path == get_import_path("tune model", "guided")):
            self._inspect_class(definition.load())

    def make_control(self) -> Self:
        """Return the same tuner with the related tables withheld."""
        control = copy(self)
        control.name, control.is_control = self.name + WITHOUT_RELATED, True
        return control

    def settings(self, spec: TuneConfig) -> object:
        return None

    def inputs(self, spec: TuneConfig) -> object:
        # A new budget reruns the search, so that no regret curve combines two searches.
        return spec.budget, [get_installed_version(package) for package in self.packages]

    def steps(self, shared: Shared[TuneConfig], cells: Sequence[Cell]) -> Iterator[Step]:
        config, needs = shared.data.dataset_config, [_plan_benchmark(shared)]
        arguments = {"goal": config.goal, "random_state": shared.seed, "knowledge": config.knowledge}
        accepted = {name: value for name, value in arguments.items() if name in self.argument_names}
        factory = partial(self.definition.load(), **self.definition.build_arguments(), **accepted)
        if self.is_control:
            factory = partial(factory, related=[])
        elif "related" in self.argument_names:
            prepare = partial(prepare_related_tables, [str(config.target), *config.drop])
            related = shared.step("related", prepare, *shared.data.related)
            needs.append(shared.data.get_or_create("tune related tables", lambda: related))
        counts = [int(cell.coordinates["labelled"]) for cell in cells]
        work = partial(score_search, factory, shared.seed, shared.spec.budget, counts)
        yield shared.step(self.name, work, *needs, cells=cells)

    def _inspect_class(self, cls: object) -> None:
        if not (isinstance(cls, type) and all(callable(getattr(cls, name, None)) for name in ("ask", "tell"))):
            raise InputError(f"tune.models: {self.name} is not a class with the methods ask and tell.")
        parameters = signature(cls).parameters
        has_kwargs = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values())
        self.argument_names = [name for name in _STUDY_ARGUMENTS if has_kwargs or name in parameters]
        try:
            signature(cls).bind("candidates", **dict.fromkeys([*self.argument_names, *self.definition.params]))
        except TypeError as error:
            raise InputError(
                f"tune.models: {self.name} cannot be constructed from the candidates and its params: {error}."
            ) from error
        self.packages = getattr(cls, "required_packages", ())
        if missing := [package for package in self.packages if not find_spec(package)]:
            raise InputError(
                f"tune.models: {self.name} needs {' and '.join(missing)}. "
                f"Run `pip install {' '.join(missing)}`, or remove the model."
            )


class BenchmarkDetails(Model[TuneConfig]):
    """Describes the table for the report."""

    name, scored = DATA_CELL, False

    def settings(self, spec: TuneConfig) -> object:
        return None

    def steps(self, shared: Shared[TuneConfig], cells: Sequence[Cell]) -> Iterator[Step]:
        yield shared.step("candidates", describe_benchmark, shared.data, _plan_benchmark(shared), cells=cells)


def _plan_benchmark(shared: Shared[TuneConfig]) -> Step:
    """Return the step whose result is the `TabularBenchmark`. All repeats share it."""
    data, config = shared.data, shared.data.dataset_config
    work = partial(TabularBenchmark.from_measurements, data.dataset, config.knowledge, config.goal == "maximise")
    return data.get_or_create(TabularBenchmark, lambda: shared.step("candidates", work, data))
