"""The steps that the models of one training sample share, and the functions that workers run for them.

No fit receives a test row.
"""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import has_fit_parameter

from confssl.config.dataset import DatasetConfig, Knowledge
from confssl.core.cells import Cell, Outcome, Predictions
from confssl.core.errors import InputError
from confssl.core.metrics import Metric, compute_scores, scored
from confssl.core.protocols import Shared
from confssl.core.steps import Step, Timed, time_call
from confssl.data.sources import make_notes
from confssl.data.tables.measurements import Measurements
from confssl.data.tables.sampling import TrainingSample, draw_training_sample
from confssl.models.base import TableEstimator
from confssl.models.chi import HealthIndex
from confssl.models.guided import GuidedRegressor
from confssl.models.preprocessing.encoding import VariableEncoder, compute_class_edges, format_categories
from confssl.models.preprocessing.rows import EncodedRows
from confssl.models.pseudo_labels.labeller import Pool, PseudoLabeller
from confssl.models.rounds import PoolAssessment, SemiSupervised
from confssl.models.supervised import Learner, SemiSupervisedWrapper, Supervised, accepts_related, is_semi_supervised
from confssl.models.transfer.related_tables import Related, align_related_table, fit_related_model
from confssl.studies.ssl.config import POOL_CELL, SslConfig

_FITTED_COLUMNS = ("admitted", "pseudo_weight", "winner")
_MAX_POINTS, _MAX_VARIABLES, _MAX_CATEGORIES, _GRID_SIZE = 120, 12, 64, 30


def configure_estimator(
    estimator: BaseEstimator, spec: SslConfig, dataset_config: DatasetConfig, seed: int, **overrides: Any
) -> Any:
    """Apply the matrix's settings and `overrides`. A third-party estimator is wrapped, to get scaled inputs."""
    if not isinstance(estimator, TableEstimator):
        estimator = (SemiSupervisedWrapper if is_semi_supervised(estimator) else Supervised)(estimator)
    params = {
        "classes": spec.class_count,
        "knowledge": dataset_config.knowledge,
        "random_state": seed,
        "labeller": spec.labeller,
        "pool_size": dataset_config.pool,
        **({"pseudo_weight": spec.pseudo_weight} if spec.pseudo_weight else {}),
        **overrides,
    }
    return estimator.set_params(**{key: params[key] for key in estimator.get_params(deep=False).keys() & params})


@dataclass(frozen=True)
class SharedSample(Shared[SslConfig]):
    """What a model of the ssl study gets as `shared`. Each property is a step that runs once for all models."""

    labelled: float
    repeat: int
    control_of: SharedSample | None = None
    """If this withholds the related tables, the instance that provides them."""

    @cached_property
    def without_related(self) -> SharedSample:
        return replace(self, control_of=self)

    @cached_property
    def sample(self) -> Step:
        """The step whose result is the `TrainingSample`."""
        if self.control_of:
            return self.control_of.sample
        work = partial(draw_training_sample, self.data.dataset, labelled=self.labelled, seed=self.seed)
        return self.step("split", work, self.data)

    @cached_property
    def pool(self) -> Step:
        """The step whose result is the pseudo-labelled `Pool`, as a `Timed` value."""
        return self.step(POOL_CELL, extract_pool, self.labeller)

    @cached_property
    def unlabelled(self) -> Step:
        """The step whose result is the pool's configurations, for models that label them themselves."""
        return self.step(POOL_CELL, partial(generate_unlabelled, self.configure(PseudoLabeller())), self.sample)

    @cached_property
    def encoded(self) -> Step:
        knowledge = self.data.dataset_config.knowledge
        encoder = EncodedSample(classes=self.spec.class_count, knowledge=knowledge, random_state=self.seed)
        return self.step("encode", partial(encode_sample, encoder), self.sample)

    @cached_property
    def guided(self) -> Step:
        guided = self.configure(GuidedRegressor())
        return self.step("guided", partial(fit_estimator, guided), self.sample, *self.plan_related(guided))

    @cached_property
    def guided_predictions(self) -> Step:
        return self.step("guided", predict_test_set, self.sample, self.guided)

    @cached_property
    def labeller(self) -> Step:
        work = partial(fit_labeller, self.configure(PseudoLabeller()))
        return self.step(POOL_CELL, work, self.sample, *([self.guided] if self.spec.labeller == "guided" else []))

    @property
    def related_tables(self) -> list[Step]:
        """The step that aligns the related tables with the data set, if there are any. All samples share it."""
        if self.control_of or not (related := self.data.related):
            return []
        labels = [f"datasets.{self.data.dataset}.related: {other.dataset!r}" for other in related]
        work = partial(align_related_tables, labels)
        return [self.data.get_or_create("related tables", lambda: self.step("related", work, self.data, *related))]

    def configure(self, estimator: BaseEstimator, **overrides: Any) -> Any:
        return configure_estimator(estimator, self.spec, self.data.dataset_config, self.seed, **overrides)

    def plan_fit(self, name: str, estimator: TableEstimator, cells: Sequence[Cell]) -> Step:
        """Fit `estimator` to the labelled rows alone, and score it."""
        is_guided = type(estimator) is GuidedRegressor
        if is_guided and estimator.get_params() == self.configure(GuidedRegressor()).get_params():
            work = partial(score_fitted, self.metrics)
            return self.step(name, work, self.sample, self.guided, self.guided_predictions, cells=cells)
        work = partial(fit_and_score, self.metrics, estimator)
        return self.step(name, work, self.sample, *self.plan_related(estimator), cells=cells)

    def plan_related(self, estimator: TableEstimator) -> list[Step]:
        """Return the step that provides `related` to `estimator`, if any. Guided fits share models of those tables."""
        if not ((tables := self.related_tables) and accepts_related(estimator)):
            return []
        if type(estimator).fit is not GuidedRegressor.fit:
            return tables
        work = partial(fit_related_tables, self.data.dataset_config.knowledge)
        return [self.data.get_or_create("related models", lambda: self.step("related", work, *tables))]


class EncodedSample(Supervised):
    """The part of a `Supervised` fit that does not depend on the learner, and takes longer than many learners do."""

    def encode(self, sample: TrainingSample) -> Self:
        self.rows_ = self._fit_preprocessing(sample.configurations, sample.target, sample.groups)
        self.bins_ = self._learner(self.rows_).bins
        self.test_x_ = self._encode_table(sample.test_configurations)
        self.test_rows_, self.truth_ = sample.test_rows, to_scored_values(self, sample.test_target)
        return self

    def predict_with(self, learner: BaseEstimator) -> np.ndarray:
        """Return what ``Supervised(learner)`` predicts for the test set. The learner may modify its inputs."""
        rows = EncodedRows(np.copy(self.rows_.x), np.copy(self.rows_.z), self.rows_.groups)
        fitted = Learner(learner, self.bins_).fit(rows, self.seed_)
        return self.scale_.inverse_transform(fitted.predict(np.copy(self.test_x_)))

    def _validate_table(self, X: Any, reset: bool = False) -> pd.DataFrame:
        return X  # The reader has validated it.

    def __sizeof__(self) -> int:
        return self.rows_.x.nbytes + self.test_x_.nbytes


def to_scored_values(model: TableEstimator, values: np.ndarray) -> np.ndarray:
    """Return `values`, or if `model` has classes, the class of each finite value and NaN for the others."""
    return values if model.edges_ is None else np.where(np.isfinite(values), model.classify(values), np.nan)


def encode_sample(encoder: EncodedSample, sample: TrainingSample) -> Timed[EncodedSample]:
    return time_call(copy.copy(encoder).encode, sample)


def score_learner(metrics: Sequence[Metric], learner: BaseEstimator, encoded: Timed[EncodedSample]) -> list[Outcome]:
    """Fit and score a plain estimator. Its time includes the encoding, as that of any other model does."""
    sample = encoded.value
    predicted = time_call(sample.predict_with, learner)
    predictions = Predictions(sample.test_rows_, sample.truth_, to_scored_values(sample, predicted.value))
    return [scored(metrics, predictions, encoded.seconds + predicted.seconds, train_rows=len(sample.rows_))]


def align_related_tables(labels: Sequence[str], table: Measurements, *related: Measurements) -> Timed[Related]:
    """Align the `related` tables with `table`, of which only the column names and types are read."""
    header, pairs = table.configurations.iloc[:0], [(other.configurations, other.target) for other in related]
    return time_call(list, map(partial(align_related_table, new_table=header), labels, pairs, strict=True))


def fit_related_tables(knowledge: Knowledge, tables: Timed[list[tuple[pd.DataFrame, np.ndarray]]]) -> Timed[Related]:
    return time_call(list, (fit_related_model(*pair, knowledge) for pair in tables.value))


def fit_estimator(
    estimator: TableEstimator, sample: TrainingSample, related: Timed[Related] | None = None, **options: object
) -> Timed[Any]:
    """Fit a clone. Its time includes that of modelling the `related` tables, as it would outside a run."""
    options |= {"related": related.value} if related else {}
    fitted = time_call(clone(estimator).fit, sample.configurations, sample.target, sample.groups, **options)
    return Timed(fitted.value, fitted.seconds + (related.seconds if related else 0))


def predict_test_set(sample: TrainingSample, fitted: Timed[TableEstimator]) -> Timed[np.ndarray]:
    return time_call(fitted.value.predict_value, sample.test_configurations)


def score_fitted(
    metrics: Sequence[Metric],
    sample: TrainingSample,
    fitted: Timed[TableEstimator],
    predicted: Timed[np.ndarray] | None = None,
    shared_seconds: float = 0.0,
) -> list[Outcome]:
    model, predicted = fitted.value, predicted or predict_test_set(sample, fitted)
    truth, values = to_scored_values(model, sample.test_target), to_scored_values(model, predicted.value)
    predictions, seconds = Predictions(sample.test_rows, truth, values), fitted.seconds + predicted.seconds
    columns = {column: getattr(model, f"{column}_", None) for column in _FITTED_COLUMNS}
    outcome = scored(metrics, predictions, seconds, shared_seconds, train_rows=len(sample.target), **columns)
    trust = model.trust_.tolist() if isinstance(model, GuidedRegressor) and hasattr(model, "trust_") else None
    return [replace(outcome, detail={"trust": trust}) if trust else outcome]


def fit_and_score(
    metrics: Sequence[Metric], estimator: TableEstimator, sample: TrainingSample, related: Timed[Related] | None = None
) -> list[Outcome]:
    return score_fitted(metrics, sample, fit_estimator(estimator, sample, related))


def generate_unlabelled(labeller: PseudoLabeller, sample: TrainingSample) -> Timed[pd.DataFrame]:
    """Generate the pool's configurations without labelling them."""
    generate = clone(labeller).configurations
    return time_call(generate, sample.configurations, sample.target, sample.groups, sample.unlabelled)


def score_with_unlabelled(
    metrics: Sequence[Metric],
    estimator: TableEstimator,
    sample: TrainingSample,
    unlabelled: Timed[pd.DataFrame],
    related: Timed[Related] | None = None,
) -> list[Outcome]:
    fitted = fit_estimator(estimator, sample, related, unlabelled=unlabelled.value)
    return score_fitted(metrics, sample, fitted, shared_seconds=unlabelled.seconds)


def fit_labeller(
    labeller: PseudoLabeller, sample: TrainingSample, guided: Timed[GuidedRegressor] | None = None
) -> Timed[PseudoLabeller]:
    fitted = fit_estimator(labeller, sample, unlabelled=sample.unlabelled, guided=guided and guided.value)
    return Timed(fitted.value, fitted.seconds + (guided.seconds if guided else 0))


def extract_pool(labeller: Timed[PseudoLabeller]) -> Timed[Pool]:
    """Return the pool alone, which is much cheaper to transfer between workers than its labeller."""
    return Timed(labeller.value.pool_, labeller.seconds)


def assess_pool(estimator: SemiSupervised, sample: TrainingSample, pool: Timed[Pool]) -> Timed[PoolAssessment]:
    return time_call(clone(estimator).assess_pool, sample.configurations, sample.target, sample.groups, pool.value)


def score_separate_fits(
    metrics: Sequence[Metric],
    estimator: SemiSupervised,
    fractions: Sequence[float],
    sample: TrainingSample,
    pool: Timed[Pool],
    related: Timed[Related] | None = None,
) -> list[Outcome]:
    """Call `fit` once per fraction. An estimator whose `fit` takes no `pool` generates the same one itself."""
    inputs = {"unlabelled": sample.unlabelled, "pool": pool.value} | ({"related": related.value} if related else {})
    options, outcomes = {name: value for name, value in inputs.items() if has_fit_parameter(estimator, name)}, []
    for fraction in fractions:
        fit = clone(estimator).set_params(fraction=fraction).fit
        fitted = time_call(fit, sample.configurations, sample.target, sample.groups, **options)
        outcomes += score_fitted(metrics, sample, fitted, shared_seconds=pool.seconds if "pool" in options else 0.0)
    return outcomes


def score_checkpoints(
    metrics: Sequence[Metric],
    estimator: SemiSupervised,
    fractions: Sequence[float],
    sample: TrainingSample,
    pool: Timed[Pool],
    assessment: Timed[PoolAssessment],
) -> list[Outcome]:
    """Score each fraction from one run of the rounds. Its time is that of its rounds and of its final fit."""
    checkpoints = clone(estimator).iter_checkpoints(
        sample.configurations, sample.target, sample.groups, pool.value, assessment.value, fractions
    )
    outcomes, round_seconds, shared_seconds = [], 0.0, pool.seconds + assessment.seconds
    # With a weight of 0 no row is added, and every fraction has the same model.
    copy_count = 1 if assessment.value.weight else len(fractions)
    for _ in fractions[::copy_count]:
        checkpoint = time_call(next, checkpoints)
        round_seconds += checkpoint.seconds
        final = time_call(checkpoint.value)
        fitted = Timed(final.value, round_seconds + final.seconds)
        outcomes += score_fitted(metrics, sample, fitted, shared_seconds=shared_seconds) * copy_count
    return outcomes


def describe_sample(
    class_count: int | None,
    measurements: Measurements,
    sample: TrainingSample,
    related: Timed[list[tuple[pd.DataFrame, np.ndarray]]] | None = None,
) -> list[Outcome]:
    reason = "from this repeat's test set, as a labelled group has the same configuration"
    detail = {
        "notes": measurements.notes + make_notes("dropped", sample.excluded_row_count, reason),
        "features": list(sample.configurations),
        "labelled_share": len(np.unique(sample.groups)) / len(measurements.distinct_groups),
        "edges": compute_class_edges(sample.target, class_count).tolist() if class_count else None,
    }
    if related:
        detail["related"] = [{"rows": len(table), "features": list(table)} for table, _ in related.value]
    return [Outcome(detail=detail)]


def describe_pool(
    metrics: Sequence[Metric],
    chi: HealthIndex | None,
    thresholds: Sequence[float],
    sample: TrainingSample,
    fitted: Timed[PseudoLabeller],
    test_labels: Timed[np.ndarray],
    guided: Timed[GuidedRegressor] | None = None,
) -> list[Outcome]:
    """Score the labeller on the test rows whose confidence passes each threshold. Nothing is selected by these scores.

    With `chi`, the detail includes its curves, and with `guided`, its explanation.
    """
    labeller, pool = fitted.value, fitted.value.pool_
    confidence, threshold_scores = labeller.confidence(sample.test_configurations), []
    truth, predicted = to_scored_values(labeller, sample.test_target), to_scored_values(labeller, test_labels.value)
    for threshold in sorted({0.0, *thresholds}):
        passes, pool_rows = confidence >= threshold, int((pool.confidence >= threshold).sum())
        scores = compute_scores(metrics, truth[passes], predicted[passes]) if passes.any() else {}
        threshold_scores.append(
            {"threshold": threshold, "pool_rows": pool_rows, "test_share": float(passes.mean()), **scores}
        )
    curves, explanation = [], None
    if chi:
        curves = compute_curves(clone(chi).fit(sample.configurations, sample.target, sample.groups), sample, pool)
    if guided:
        with suppress(InputError):  # A constant target has no explanation, but is still scored.
            explanation = guided.value.explain(sample.unlabelled if len(sample.unlabelled) else None).to_dict()
    return [Outcome(detail={"thresholds": threshold_scores, "curves": curves, "explanation": explanation})]


def compute_curves(chi: HealthIndex, sample: TrainingSample, pool: Pool) -> list[dict[str, Any]]:
    """Return CHI's curve for each of the most influential variables, with partial residuals of real and pool rows."""
    variables = sorted(chi.encoding_.variables, key=lambda variable: -chi.influence_[variable.name])[:_MAX_VARIABLES]
    table, curves = sample.configurations, []
    for variable in (variable for variable in variables if table[variable.name].nunique(dropna=False) > 1):
        grid = _make_grid(variable, table[variable.name])
        grid_rows = table.iloc[np.zeros(len(grid), dtype=int)].assign(**{variable.name: grid})
        curves.append(
            {
                "variable": variable.name,
                "shape": "category" if _is_flag(variable) else chi.shapes_[variable.name],
                "log": variable.scale is not None and variable.scale.shift is not None,
                "curve": _compute_points(chi, variable, grid, grid_rows, chi.predict_value(grid_rows)),
                "real": _compute_points(chi, variable, grid, table, sample.target),
                "pseudo": _compute_points(chi, variable, grid, pool.configurations, pool.values),
            }
        )
    return curves


def _is_flag(variable: VariableEncoder) -> bool:
    """Return whether a numeric variable is either missing or has its one value. It is plotted as two categories."""
    return bool(variable.has_missing and variable.scale and variable.scale.low == variable.scale.high)


def _make_grid(variable: VariableEncoder, column: pd.Series) -> np.ndarray:
    """Return the values at which a curve is plotted. Of many categories, these are the most frequent."""
    if variable.scale is None:
        return np.sort(pd.Series(variable.get_values(column)).value_counts().index[:_MAX_CATEGORIES].to_numpy(object))
    if _is_flag(variable):
        return np.array([variable.fill_value, np.nan])
    return variable.scale.inverse_transform(np.linspace(0, 1, _GRID_SIZE))


def _compute_points(
    chi: HealthIndex, variable: VariableEncoder, grid: np.ndarray, table: pd.DataFrame, target: np.ndarray
) -> list[tuple[Any, float]]:
    values = variable.get_values(table[variable.name])
    if _is_flag(variable):
        values = np.where(np.isnan(values), "absent", format_categories(pd.Series(values)))
    # A missing value has no position on a numeric axis.
    if not len(indices := np.flatnonzero(pd.notna(values) if variable.scale else np.isin(values, grid))):
        return []
    indices = indices[np.unique(np.linspace(0, len(indices) - 1, _MAX_POINTS).astype(int))]
    partial_residuals = chi.compute_partial_residuals(table.iloc[indices], target[indices])[variable.name]
    return list(zip(values[indices].tolist(), partial_residuals.tolist(), strict=True))
