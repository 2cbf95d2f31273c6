"""Bagging (Breiman, Machine Learning 1996) with pseudo-labelled rows."""

from dataclasses import replace

import numpy as np

from confssl.models.base import fill_docstring
from confssl.models.ensemble.extra_trees import ExtraTrees
from confssl.models.preprocessing.rows import MIN_ROWS_FOR_BOOSTING, EncodedRows, Predictor
from confssl.models.rounds import SemiSupervised, TrainingSet, combine_members, list_member_seeds
from confssl.models.supervised import make_boosting


@fill_docstring
class Bagging(SemiSupervised):
    """Averages members that each see a bootstrap of the labelled rows, and a random half of the pseudo-labelled ones.

    Parameters
    ----------
    learner : estimator, default=None
        Any regressor, or with `classes` any classifier. By default one randomised tree.
    {semi_supervised_sections}
    """

    def _train(self, training: TrainingSet, labelled: EncodedRows) -> Predictor:
        is_small, is_classification = len(labelled) < MIN_ROWS_FOR_BOOSTING, self.edges_ is not None
        default = ExtraTrees(1) if is_small else make_boosting(is_classification, n_estimators=25, learning_rate=0.25)
        learner, members = self._learner(labelled, default), []
        for seed in list_member_seeds(self.seed_, single_trees=is_small and self.learner is None):
            rng = np.random.default_rng(seed)
            real = training.real[rng.integers(len(training.real), size=len(training.real))]
            pseudo = training.pseudo[np.flatnonzero(rng.random(len(training.pseudo)) < 0.5)]
            rows, weights = replace(training, real=real, pseudo=pseudo).joined()
            members.append(learner.fit(rows, seed, weights))
        return combine_members(members, np.ones(len(members)))
