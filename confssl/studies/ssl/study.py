"""The ssl study, and its ways of running an estimator: without a pool, in rounds, or with unlabelled rows."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from inspect import signature
from itertools import product
from typing import Any, ClassVar

lazy import pandas as pd
lazy from sklearn.base import BaseEstimator, clone, is_classifier
lazy from sklearn.utils.validation import has_fit_parameter

from confssl.config.dataset import DatasetConfig
from confssl.config.schema import WITHOUT_RELATED, EstimatorConfig
from confssl.core.cells import DATA_CELL, Cell, Coordinates
from confssl.core.errors import InputError
from confssl.core.metrics import ACCURACY, MAE, MRE
from confssl.core.protocols import Model, Shared
from confssl.core.registry import SEMI_SUPERVISED, list_names
from confssl.core.steps import Step, group_cells
from confssl.studies.base import Study
from confssl.studies.ssl.config import POOL_CELL, SslConfig
lazy from confssl.models.base import TableEstimator
lazy from confssl.models.chi import HealthIndex
lazy from confssl.models.rounds import SemiSupervised
lazy from confssl.models.supervised import accepts_related, is_semi_supervised
lazy from confssl.report.elements import Section
lazy from confssl.report.view import View
lazy from confssl.store.stored import StoredRun
lazy from confssl.studies.ssl import tasks
lazy from confssl.studies.ssl.report import build_sections, build_views
lazy from confssl.studies.ssl.tasks import SharedSample

_SUPERVISED_COUNTERPART: Coordinates = {"fraction": 0.0}
_POOL_AXES = ("confidence", "fraction")


class SslStudy(Study[SslConfig]):
    """With few measured configurations, which model predicts best, and do pseudo-labels help?"""

    name = "ssl"
    kind = "measurements"
    Spec = SslConfig
    metrics = (ACCURACY, MAE, MRE)
    rivals = ("baseline",)
    coordinates: ClassVar = dict.fromkeys(("labelled", *_POOL_AXES), "float64")
    columns: ClassVar = {"admitted": "Int64", "pseudo_weight": "float64", "winner": "object"}
    axes = ("labelled",)
    question = ("task", "classes")

    def preload(self, spec: SslConfig) -> list[str]:
        grows_trees = not {"guided", *SEMI_SUPERVISED}.isdisjoint(spec.models)
        return ["confssl.studies.ssl.tasks", *["confssl.models.ensemble.compiled_trees"] * grows_trees]

    def models(self, spec: SslConfig) -> list[Model[SslConfig]]:
        return [SampleDetails(), *super().models(spec)]

    def models_on(self, spec: SslConfig, card: DatasetConfig) -> list[Model[SslConfig]]:
        models = self.models(spec)
        estimators = [model for model in models if isinstance(model, SupervisedModel | RoundsModel) and card.related]
        return [*models, *(WithoutRelated(model) for model in estimators if model.uses_related(spec))]

    def adapt(self, spec: SslConfig, name: str, definition: EstimatorConfig) -> Model[SslConfig]:
        definition.reject_inputs(name)
        if definition.is_built_in and name not in spec.estimators and "." not in name:  # No need to import it yet.
            return RoundsModel(spec, name, definition) if name in SEMI_SUPERVISED else SupervisedModel(name, definition)
        estimator = definition.build()
        if is_classifier(estimator) and not spec.class_count:
            raise InputError(f'{name} is a classifier, and the task is regression. Set task = "classification".')
        if isinstance(estimator, SemiSupervised):
            _reject_params(name, definition, [*_POOL_AXES, "labeller", "pool_size"])
            return RoundsModel(spec, name, definition)
        if not is_semi_supervised(estimator):
            return SupervisedModel(name, definition)
        _reject_params(name, definition, _POOL_AXES)
        return UnlabelledRowsModel(name, definition, [axis for axis in _POOL_AXES if axis in estimator.get_params()])

    def shared(self, common: Shared[SslConfig], cell: Cell) -> SharedSample:
        inapplicable = MRE if common.spec.class_count else ACCURACY
        metrics = [metric for metric in common.metrics if metric is not inapplicable]
        labelled = float(cell.coordinates["labelled"])
        return SharedSample(common.spec, common.data, common.seed, metrics, labelled, cell.repeat)

    def compared(self, table: pd.DataFrame) -> pd.DataFrame:
        """Name each supervised counterpart as a separate model, as a mean over all cells would hide its change."""
        names = table["model"]
        return table.assign(model=names.where(table["fraction"] != 0, names + " (supervised counterpart)"))

    def views(self, run: StoredRun) -> Iterable[View[SslConfig]]:
        return build_views(run, self)

    def sections(self, run: StoredRun) -> Iterable[Section]:
        return build_sections(run, self)


class SupervisedModel(Model[SslConfig]):
    """Runs an estimator that learns from the labelled rows alone."""

    def __init__(self, name: str, definition: EstimatorConfig) -> None:
        self.name, self.definition = name, definition
        self.definitions = () if definition.is_built_in else (definition,)

    def uses_related(self, spec: SslConfig) -> bool:
        if self.definition.is_built_in and self.name in list_names("ssl model"):
            return self.name == "guided"
        return accepts_related(self.definition.build())

    def settings(self, spec: SslConfig) -> object:
        return spec.class_count

    def steps(self, shared: SharedSample, cells: Sequence[Cell]) -> Iterator[Step]:
        if (learner := shared.data.get_or_create(("plain estimator", self.name), self._build_plain_estimator)) is None:
            yield shared.plan_fit(self.name, _build_estimator(shared, self.definition), cells)
        else:
            work = partial(tasks.score_learner, shared.metrics, learner)
            yield shared.step(self.name, work, shared.encoded, cells=cells)

    def _build_plain_estimator(self) -> BaseEstimator | None:
        """Return the estimator if it needs only the encoded labelled rows, which all such estimators share."""
        estimator = self.definition.build()
        return None if isinstance(estimator, TableEstimator) or has_fit_parameter(estimator, "related") else estimator


class RoundsModel(Model[SslConfig]):
    """Runs a subclass of `SemiSupervised`. Its cells share the pool, its assessment, and each confidence's rounds."""

    def __init__(self, spec: SslConfig, name: str, definition: EstimatorConfig) -> None:
        self.name, self.definition, self.learner = name, definition, None
        if spec.learner:
            if "." not in spec.learner and spec.learner not in spec.estimators:
                raise InputError(f"ssl.learner must be an import path or a key of [estimators], not {spec.learner!r}.")
            self.learner = spec.definition("ssl", spec.learner)
            self.learner.build()  # Bad parameters are reported before the run starts.
        self.definitions = tuple(config for config in (definition, self.learner) if config and not config.is_built_in)

    def uses_related(self, spec: SslConfig) -> bool:
        """Related tables reach it through the guided labeller, unless its `fit` takes neither `pool` nor `related`."""
        if spec.labeller != "guided" or self.name in SEMI_SUPERVISED:
            return spec.labeller == "guided"
        return bool({"pool", "related"} & set(signature(self.definition.build().fit).parameters))

    def variants(self, spec: SslConfig) -> list[Coordinates]:
        settings = product(spec.confidence, spec.fraction)
        return [_SUPERVISED_COUNTERPART, *(dict(zip(_POOL_AXES, values, strict=True)) for values in settings)]

    def declared(self, spec: SslConfig) -> Coordinates:
        return spec.primary_setting

    def details(self, spec: SslConfig) -> list[Model[SslConfig]]:
        return [PoolDetails()]

    def settings(self, spec: SslConfig) -> object:
        return spec.class_count, spec.labeller, spec.pseudo_weight

    def steps(self, shared: SharedSample, cells: Sequence[Cell]) -> Iterator[Step]:
        estimator, inputs = _build_estimator(shared, self.definition, self.learner), (shared.sample, shared.pool)
        by_confidence = group_cells(cells, lambda cell: cell.coordinates.get("confidence"))
        if counterpart_cells := by_confidence.pop(None, None):
            yield shared.plan_fit(self.name, clone(estimator).set_params(fraction=0.0), counterpart_cells)
        assessment = shared.step(self.name, partial(tasks.assess_pool, estimator), *inputs)
        for confidence, group in by_confidence.items():
            variant = clone(estimator).set_params(confidence=confidence)
            ordered = sorted(group, key=lambda cell: cell.coordinates["fraction"])
            fractions = [float(cell.coordinates["fraction"]) for cell in ordered]
            if type(estimator).fit is SemiSupervised.fit:
                work = partial(tasks.score_checkpoints, shared.metrics, variant, fractions)
                yield shared.step(self.name, work, *inputs, assessment, cells=ordered)
            else:  # Checkpoints would bypass the overridden `fit`.
                work = partial(tasks.score_separate_fits, shared.metrics, variant, fractions)
                yield shared.step(self.name, work, *inputs, *shared.plan_related(variant), cells=ordered)


class UnlabelledRowsModel(SupervisedModel):
    """Runs a semi-supervised estimator that labels the pool itself. `axes` are those that it has as parameters."""

    def __init__(self, name: str, definition: EstimatorConfig, axes: Sequence[str]) -> None:
        super().__init__(name, definition)
        self.axes = axes

    def variants(self, spec: SslConfig) -> list[Coordinates]:
        settings = product(*(getattr(spec, axis) for axis in self.axes))
        variants = ({"fraction": 1.0} | dict(zip(self.axes, values, strict=True)) for values in settings)
        return [_SUPERVISED_COUNTERPART, *variants]

    def declared(self, spec: SslConfig) -> Coordinates:
        return {"fraction": 1.0} | {axis: spec.primary_setting[axis] for axis in self.axes}

    def steps(self, shared: SharedSample, cells: Sequence[Cell]) -> Iterator[Step]:
        for cell in cells:
            if cell.coordinates["fraction"] == 0:
                yield shared.plan_fit(self.name, _build_estimator(shared, self.definition), [cell])
            else:
                params = self.definition.params | {axis: cell.coordinates[axis] for axis in self.axes}
                estimator = _build_estimator(shared, self.definition.model_copy(update={"params": params}))
                related = shared.plan_related(estimator)
                work = partial(tasks.score_with_unlabelled, shared.metrics, estimator)
                yield shared.step(self.name, work, shared.sample, shared.unlabelled, *related, cells=[cell])


class WithoutRelated(Model[SslConfig]):
    """The control for related tables: a model's primary setting, with those tables withheld."""

    def __init__(self, model: Model[SslConfig]) -> None:
        self.model, self.name, self.definitions = model, model.name + WITHOUT_RELATED, model.definitions

    def variants(self, spec: SslConfig) -> list[Coordinates]:
        return [self.model.declared(spec) or {}]

    def settings(self, spec: SslConfig) -> object:
        return self.model.settings(spec)

    def steps(self, shared: SharedSample, cells: Sequence[Cell]) -> Iterable[Step]:
        return self.model.steps(shared.without_related, cells)


class SampleDetails(Model[SslConfig]):
    """Describes the training sample for the report."""

    name, scored = DATA_CELL, False

    def settings(self, spec: SslConfig) -> object:
        return spec.class_count

    def steps(self, shared: SharedSample, cells: Sequence[Cell]) -> Iterator[Step]:
        work = partial(tasks.describe_sample, shared.spec.class_count)
        yield shared.step("split", work, shared.data, shared.sample, *shared.related_tables, cells=cells)


class PoolDetails(Model[SslConfig]):
    """Describes the pseudo-labels for the report. The first repeat also gets CHI's curves and the explanation."""

    name, scored = POOL_CELL, False

    def settings(self, spec: SslConfig) -> object:
        return spec.class_count, spec.labeller

    def inputs(self, spec: SslConfig) -> object:
        return spec.confidence

    def steps(self, shared: SharedSample, cells: Sequence[Cell]) -> Iterator[Step]:
        chi, guided = (shared.configure(HealthIndex()), [shared.guided]) if shared.repeat == 0 else (None, [])
        work = partial(tasks.describe_pool, shared.metrics, chi, shared.spec.confidence)
        if shared.spec.labeller == "guided":
            labels = shared.guided_predictions
        else:
            labels = shared.step(POOL_CELL, tasks.predict_test_set, shared.sample, shared.labeller)
        yield shared.step(POOL_CELL, work, shared.sample, shared.labeller, labels, *guided, cells=cells)


def _build_estimator(shared: SharedSample, definition: EstimatorConfig, learner: EstimatorConfig | None = None) -> Any:
    """Build a model's estimator. Its own parameters, other than `classes`, override the study's."""
    estimator = definition.build()
    overrides = {"learner": learner.build()} if learner else {}
    if isinstance(estimator, TableEstimator):
        keys = definition.params.keys() - {"classes"}
        overrides |= {key: value for key, value in estimator.get_params(deep=False).items() if key in keys}
    return shared.configure(estimator, **overrides)


def _reject_params(name: str, definition: EstimatorConfig, keys: Iterable[str]) -> None:
    if key := next((key for key in keys if key in definition.params), None):
        raise InputError(f"estimators.{name}: {key} is the same for every model. Set it under [ssl] or [datasets].")
