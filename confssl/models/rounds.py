"""The round loop of all semi-supervised models, which adds a tenth of the pseudo-labelled rows in each round."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_scalar

from confssl.core.metrics import MRE
from confssl.core.threads import limit_threads
from confssl.models.base import KnowledgeLike, Table, fill_docstring
from confssl.models.ensemble.weighted_ensemble import WeightedEnsemble
from confssl.models.preprocessing.encoding import Scale
from confssl.models.preprocessing.rows import EncodedRows, Predictor
from confssl.models.pseudo_labels.labeller import Labeller, Pool, PseudoLabeller
from confssl.models.supervised import ClassBins, FittedLearner, Learner, Supervised
from confssl.models.transfer.related_tables import Related

ROUND_COUNT = 10
MAX_PSEUDO_WEIGHT = 0.5
_T_STATISTIC_FOR_MAX_WEIGHT = 2.0
_MAX_REVISION_RATE = 0.5
_TREE_MEMBER_COUNT, _OTHER_MEMBER_COUNT = 50, 10
_STABLE_DECIMALS = 4
"""Labels and weights are rounded to this precision, as trees break ties by last digits that vary between CPUs."""


@dataclass(frozen=True)
class TrainingSet:
    """The rows of a semi-supervised model after some of its rounds. Users' overrides of `_train` use these names."""

    real: EncodedRows
    pseudo: EncodedRows
    weight: float
    """The sample weight of a pseudo-labelled row, where a real one has 1."""
    picked_by: np.ndarray
    """For each pseudo-labelled row, the index of the view that selected it."""

    @classmethod
    def from_labelled(cls, real: EncodedRows, weight: float = 0.0) -> Self:
        return cls(real, real[:0], weight, np.empty(0, dtype=int))

    def extend(self, queue: EncodedRows, view_indices: np.ndarray, size: int) -> Self:
        """Return a copy with rows from the head of `queue`, up to `size` pseudo-labelled rows in total."""
        count = size - len(self.pseudo)
        picked_by = np.append(self.picked_by, view_indices[:count])
        return replace(self, pseudo=self.pseudo + queue[:count], picked_by=picked_by)

    def joined(self) -> tuple[EncodedRows, np.ndarray | None]:
        """Return all rows, the real ones first, and their sample weights, or None if all rows are real."""
        if not len(self.pseudo):
            return self.real, None
        return self.real + self.pseudo, np.repeat([1.0, self.weight], [len(self.real), len(self.pseudo)])


@dataclass(frozen=True)
class PoolAssessment:
    """What cross-validation on the labelled rows determines. It is the same for every confidence and fraction."""

    weight: float
    """The sample weight of a pseudo-labelled row, where a real one has 1."""
    views: list[np.ndarray]
    revision_rates: list[float]
    """How far each view moves the labels of the rows that it selects towards its own predictions."""


@fill_docstring
class SemiSupervised(Supervised):
    """Learns from the labelled rows and from a pool of pseudo-labelled ones, which are added in order of confidence.

    A subclass overrides `_views`, to have learners select the rows, or `_train`, to fit another final model.

    Parameters
    ----------
    {learner_parameter}
    {semi_supervised_sections}
    """

    def __init__(
        self,
        learner: BaseEstimator | None = None,
        *,
        confidence: float = 0.95,
        fraction: float = 0.9,
        pseudo_weight: float | None = None,
        labeller: Labeller = "guided",
        pool_size: int = 3000,
        classes: int | None = None,
        knowledge: KnowledgeLike = None,
        random_state: int | None = 0,
    ):
        super().__init__(learner, classes=classes, knowledge=knowledge, random_state=random_state)
        self.confidence = confidence
        self.fraction = fraction
        self.pseudo_weight = pseudo_weight
        self.labeller = labeller
        self.pool_size = pool_size

    def fit(
        self,
        X: Table,
        y: ArrayLike,
        groups: ArrayLike | None = None,
        unlabelled: Table | None = None,
        pool: Pool | None = None,
        *,
        related: Related | None = None,
    ) -> Self:
        """Learn `y` from the labelled rows `X`, and from a pool of pseudo-labelled ones.

        `unlabelled` rows join the pool. A precomputed `pool`, made from the same labelled rows, is used as it is.
        `groups` and `related` are as for `GuidedRegressor`, and the related tables are passed to the labeller.
        """
        check_scalar(self.confidence, "confidence", Real, min_val=0, max_val=1)
        check_scalar(self.fraction, "fraction", Real, min_val=0, max_val=1)
        with limit_threads():
            real = self._fit_preprocessing(X, y, groups)
            if self.fraction == 0:
                return self._fit_final_model(TrainingSet.from_labelled(real), self.fraction)
            if pool is None:
                params = {name: getattr(self, name) for name in PseudoLabeller().get_params()}
                pool = PseudoLabeller(**params).fit(X, y, groups, unlabelled, related=related).pool_
            [(training, _)] = self._run_rounds(real, pool, self._cross_validate(real, pool), [self.fraction])
            return self._fit_final_model(training, self.fraction)

    def assess_pool(self, X: Table, y: ArrayLike, groups: ArrayLike | None, pool: Pool) -> PoolAssessment:
        """Run the part of `fit` that all confidences and fractions share."""
        return self._cross_validate(self._fit_preprocessing(X, y, groups), pool)

    def iter_checkpoints(
        self,
        X: Table,
        y: ArrayLike,
        groups: ArrayLike | None,
        pool: Pool,
        assessment: PoolAssessment,
        fractions: Iterable[float],
    ) -> Iterator[Callable[[], Self]]:
        """Run the rounds once. At each of `fractions`, in ascending order, yield a function that fits that model."""
        for training, fraction in self._run_rounds(self._fit_preprocessing(X, y, groups), pool, assessment, fractions):
            yield partial(copy.copy(self)._fit_final_model, training, fraction)

    def _views(self, real: EncodedRows) -> list[np.ndarray]:
        """Return the columns of `real.x` for each learner that selects rows. With none, confidence selects them."""
        return []

    def _train(self, training: TrainingSet, labelled: EncodedRows) -> Predictor:
        """Fit a model to `training`, which may be a fold. Its hyperparameters may depend on all `labelled` rows."""
        rows, weights = training.joined()
        return self._learner(labelled).fit(rows, self.seed_, weights)

    def _uses_related(self) -> bool:
        return self.labeller == "guided" and self.fraction > 0

    def _cross_validate(self, real: EncodedRows, pool: Pool) -> PoolAssessment:
        learner, labeller, weight = self._learner(real), self.scale_.transform(pool.held_out), self.pseudo_weight
        if weight is None:
            counterpart = real.predict_out_of_fold(
                lambda fold: self._train(TrainingSet.from_labelled(fold), real), self.seed_
            )
            weight = estimate_pseudo_weight(real, labeller, counterpart, learner.bins, self.scale_)
        check_scalar(weight, "pseudo_weight", Real, min_val=0, max_val=1)
        fit_proxy, views = partial(learner.make_proxy().fit, seed=self.seed_), self._views(real) if weight else []
        predictions = (real.select_columns(view).predict_out_of_fold(fit_proxy, self.seed_) for view in views)
        return PoolAssessment(weight, views, [_estimate_revision_rate(real, labeller, p) for p in predictions])

    def _fit_final_model(self, training: TrainingSet, fraction: float) -> Self:
        self.fraction = fraction
        self.model_ = self._train(training, training.real)
        self.admitted_, self.pseudo_weight_ = len(training.pseudo), training.weight
        return self

    def _run_rounds(
        self, real: EncodedRows, pool: Pool, assessment: PoolAssessment, fractions: Iterable[float]
    ) -> Iterator[tuple[TrainingSet, float]]:
        """Yield the training set at each of `fractions`, in ascending order."""
        order, fractions = np.argsort(-pool.confidence, kind="stable"), sorted(fractions)
        admitted = order[(pool.confidence[order] >= self.confidence) & (assessment.weight > 0)]
        labels = self.scale_.transform(pool.values[admitted]).round(_STABLE_DECIMALS)
        remaining = EncodedRows(self.encoding_.encode(pool.configurations.iloc[admitted]), labels, admitted)
        training = TrainingSet.from_labelled(real, assessment.weight)
        proxies = [self._learner(real).make_proxy()] * len(assessment.views)
        for round_number in range(1, ROUND_COUNT + 1):
            queue, view_indices = self._rank_rows(training, remaining, proxies, assessment)
            # A checkpoint is a branch, so a fraction between two rounds does not affect the later ones.
            while fractions[0] <= round_number / ROUND_COUNT:
                yield training.extend(queue, view_indices, round(fractions[0] * len(admitted))), fractions.pop(0)
                if not fractions:
                    return
            training = training.extend(queue, view_indices, round(round_number / ROUND_COUNT * len(admitted)))
            remaining = remaining[~np.isin(remaining.groups, training.pseudo.groups)]

    def _rank_rows(
        self, training: TrainingSet, remaining: EncodedRows, proxies: list[Learner], assessment: PoolAssessment
    ) -> tuple[EncodedRows, np.ndarray]:
        """Return the `remaining` rows by their best rank in any view, with revised labels, and that view's index.

        Each element of `proxies` is replaced by its successor for the next round.
        """
        if not (views := assessment.views) or not len(remaining):
            return remaining, np.zeros(len(remaining), dtype=int)
        ranks, labels = [], []
        for index, (view, rate) in enumerate(zip(views, assessment.revision_rates, strict=True)):
            # A single view learns from its own selections. Several learn only from each other's.
            pseudo = training.pseudo[(training.picked_by != index) | (len(views) == 1)]
            rows, weights = replace(training, pseudo=pseudo).joined()
            fitted = proxies[index].fit(rows.select_columns(view), self.seed_, weights)
            proxies[index] = proxies[index].resume_from(fitted)
            predicted, certainty = fitted.predict_with_certainty(remaining.x[:, view], remaining.z)
            ranks.append(np.argsort(np.argsort(-certainty, kind="stable")))
            labels.append(remaining.z + rate * (predicted - remaining.z))
        order = np.argsort(np.min(ranks, axis=0), kind="stable")
        view_indices = np.argmin(ranks, axis=0)[order]
        queue = EncodedRows(remaining.x[order], np.array(labels)[view_indices, order], remaining.groups[order])
        return queue, view_indices


def estimate_pseudo_weight(
    rows: EncodedRows, labeller: np.ndarray, counterpart: np.ndarray, bins: ClassBins | None, scale: Scale
) -> float:
    """Compare the out-of-fold predictions of the `labeller` and of the supervised `counterpart`.

    The weight is 0 unless the labeller has the lower error, and 0.5 once the difference is two standard errors.
    The error is the study's: misclassification, or else the relative error, which is undefined for a target of 0.
    """
    if bins is not None:
        errors = [bins.classify(predicted) != bins.classify(rows.z) for predicted in (counterpart, labeller)]
    else:
        # A measured 0 does not survive the round trip through the scale exactly.
        truth = np.where(np.abs(rows.z - scale.transform(np.zeros(1))) < 1e-12, 0, scale.inverse_transform(rows.z))
        errors = [MRE.function(truth, scale.inverse_transform(predicted)) for predicted in (counterpart, labeller)]
    gains = errors[0].astype(float) - errors[1]
    is_defined = np.isfinite(gains)
    gains = rows[is_defined].average_by_group(gains[is_defined])
    if len(gains) < 2:
        return 0.0
    t_statistic = gains.mean() / (gains.std(ddof=1) / np.sqrt(len(gains)) + 1e-12)
    return MAX_PSEUDO_WEIGHT * float(np.clip(t_statistic / _T_STATISTIC_FOR_MAX_WEIGHT, 0, 1).round(_STABLE_DECIMALS))


def _estimate_revision_rate(rows: EncodedRows, labeller: np.ndarray, learner: np.ndarray) -> float:
    """Estimate by least squares how far a label should move from the `labeller`'s prediction to the `learner`'s."""
    difference = learner - labeller
    rate = difference @ (rows.z - labeller) / (difference @ difference + 1e-12)
    return float(np.clip(rate, 0, _MAX_REVISION_RATE).round(_STABLE_DECIMALS))


def list_member_seeds(first_seed: int, single_trees: bool) -> range:
    """Return one seed per member of an ensemble: 50 for single trees, and 10 for any other learner."""
    return range(first_seed, first_seed + (_TREE_MEMBER_COUNT if single_trees else _OTHER_MEMBER_COUNT))


def combine_members(members: list[FittedLearner], weights: np.ndarray) -> Predictor:
    """Return the weighted mean of regressors, or the weighted vote of classifiers."""
    if members[0].bins is None:
        return WeightedEnsemble(tuple(members), weights / weights.sum())
    return _MajorityVote(tuple(members), weights)


class _MajorityVote(WeightedEnsemble[Any]):
    def predict(self, x: np.ndarray) -> np.ndarray:
        predictions, centres = np.array([member.predict(x) for member in self.members]), self.members[0].bins.centres
        return centres[np.argmax([self.weights @ (predictions == centre) for centre in centres], axis=0)]
