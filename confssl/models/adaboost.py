"""AdaBoost with pseudo-labelled rows: SAMME (Hastie et al., 2009) for classes, R2 (Drucker, 1997) for values."""

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.tree import ExtraTreeClassifier

from confssl.models.base import fill_docstring
from confssl.models.ensemble.extra_trees import ExtraTrees
from confssl.models.preprocessing.rows import MIN_ROWS_FOR_BOOSTING, EncodedRows, Predictor
from confssl.models.rounds import SemiSupervised, TrainingSet, combine_members, list_member_seeds
from confssl.models.supervised import make_boosting

_MIN_ERROR, _MAX_DEPTH = 1e-3, 12


@fill_docstring
class AdaBoost(SemiSupervised):
    """Boosts over the labelled and the pseudo-labelled rows, reweighting only the latter.

    Labelled rows keep weight 1, and no pseudo-labelled row exceeds it.

    Parameters
    ----------
    learner : estimator, default=None
        Any regressor, or with `classes` any classifier. By default a randomised tree, so that the supervised
        counterpart, which has nothing to reweight, is still an ensemble.
    {semi_supervised_sections}
    """

    def _train(self, training: TrainingSet, labelled: EncodedRows) -> Predictor:
        is_small, real_count = len(labelled) < MIN_ROWS_FOR_BOOSTING, len(training.real)
        learner = self._learner(labelled, self._make_weak_learner(is_small))
        rows, weights = training.joined()
        members, member_weights = [], []
        for seed in list_member_seeds(self.seed_, single_trees=is_small and self.learner is None):
            members.append(learner.fit(rows, seed, weights))
            predicted = members[-1].predict(rows.x)
            if learner.bins is None:
                residuals = np.abs(predicted - rows.z)
                losses, other_class_count = residuals / (residuals.max() + 1e-12), 1
            else:
                losses = learner.bins.classify(predicted) != learner.bins.classify(rows.z)
                other_class_count = len(learner.bins.edges)
            error = np.clip(np.average(losses, weights=weights), _MIN_ERROR, 1 - _MIN_ERROR)
            # A member that is no better than chance gets a negligible weight, and changes no sample weight.
            member_weights.append(max(np.log((1 - error) / error * other_class_count), 1e-9))
            if weights is not None:
                boosted = weights[real_count:] * np.exp(member_weights[-1] * losses[real_count:])
                weights = np.append(weights[:real_count], np.clip(boosted * training.weight / boosted.mean(), 1e-6, 1))
        return combine_members(members, np.array(member_weights))

    def _make_weak_learner(self, is_small: bool) -> BaseEstimator:
        if not is_small:
            return make_boosting(self.edges_ is not None, n_estimators=15, learning_rate=0.3, colsample_bytree=0.7)
        if self.edges_ is None:
            return ExtraTrees(1, _MAX_DEPTH)
        return ExtraTreeClassifier(max_depth=_MAX_DEPTH, max_features=None)
