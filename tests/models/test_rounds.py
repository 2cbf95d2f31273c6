import numpy as np
import pytest
from sklearn.linear_model import Ridge

from confssl.models.preprocessing.encoding import Scale
from confssl.models.preprocessing.rows import EncodedRows
from confssl.models.rounds import MAX_PSEUDO_WEIGHT, SemiSupervised, estimate_pseudo_weight
from confssl.models.supervised import ClassBins


def compute_weight(truth, labeller, counterpart, edge=None):
    scale = Scale.from_target(truth)
    rows = EncodedRows(truth[:, None], scale.transform(truth), np.arange(len(truth)))
    bins = edge and ClassBins.from_edges(scale.transform(np.array([edge])), rows.z)
    return estimate_pseudo_weight(rows, scale.transform(labeller), scale.transform(counterpart), bins, scale)


def test_classification_weight_uses_misclassification():
    truth = np.tile([9.9, 10.1], 20)
    close, same_class = truth[::-1], np.tile([5.0, 20.0], 20)
    assert (compute_weight(truth, close, same_class, edge=10), compute_weight(truth, same_class, close, edge=10)) == (
        0,
        MAX_PSEUDO_WEIGHT,
    )
    assert compute_weight(truth, close, same_class) == MAX_PSEUDO_WEIGHT


@pytest.mark.parametrize("zero_count", [0, 5])
def test_regression_weight_uses_relative_error(zero_count):
    # A factor of 0.5 has a larger log error than one of 1.7, but a smaller relative error.
    truth = np.r_[np.zeros(zero_count), np.geomspace(1, 1000, 30)]
    low, high = truth / 2 + (truth == 0), truth * 1.7
    assert (compute_weight(truth, low, high), compute_weight(truth, high, low)) == (MAX_PSEUDO_WEIGHT, 0)


class DelegatingOverride(SemiSupervised):
    def _train(self, training, labelled):
        rows, weights = training.joined()
        return self._learner(labelled).fit(rows, self.seed_, weights)


class ArrayOverride(SemiSupervised):
    def _train(self, training, labelled):
        assert len(training.picked_by) == len(training.pseudo) and set(training.real.groups) <= set(labelled.groups)
        rows = training.real + training.pseudo
        weights = np.repeat([1, training.weight], [len(training.real), len(training.pseudo)])
        return Ridge().fit(rows.x, rows.z, weights)


@pytest.mark.parametrize("estimator_class", [DelegatingOverride, ArrayOverride])
def test_override_of_train_can_use_released_names(estimator_class, gateway):
    X, y = gateway
    params = {"labeller": "graph", "pool_size": 50, "pseudo_weight": 0.3}
    model, expected = (cls(Ridge(), **params).fit(X[:40], y[:40]) for cls in (estimator_class, SemiSupervised))
    assert model.admitted_ > 0
    np.testing.assert_allclose(model.predict(X), expected.predict(X))
