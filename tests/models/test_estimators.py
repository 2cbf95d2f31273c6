import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from dask_ml.model_selection import GridSearchCV
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import BaggingRegressor, HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import confssl
from confssl.models.baseline import make_algorithms
from confssl.models.preprocessing.encoding import compute_class_edges
from confssl.models.supervised import Learner

SEMI_SUPERVISED_CLASSES = [confssl.SelfTraining, confssl.CoTraining, confssl.Bagging, confssl.AdaBoost]
ESTIMATORS = [
    *(estimator_class(pool_size=50) for estimator_class in SEMI_SUPERVISED_CLASSES),
    confssl.PseudoLabeller(pool_size=50),
    confssl.Baseline(),
    confssl.GuidedRegressor(),
    confssl.HealthIndex(),
    confssl.Supervised(),
    confssl.PrunedTreeRegressor(),
]


def get_class_name(estimator):
    return type(estimator).__name__


def test_every_exported_estimator_is_listed():
    exported = {export for export in confssl.__all__ if hasattr(getattr(confssl, export), "get_params")}
    assert exported == set(map(get_class_name, ESTIMATORS))


def test_grid_search_with_classes_scores_accuracy(gateway):
    search = GridSearchCV(
        confssl.SelfTraining(classes=4, pool_size=100), {"fraction": [0, 0.5]}, cv=2, scheduler="sync"
    )
    assert 0.4 < search.fit(*gateway).best_score_ <= 1
    assert set(search.predict(gateway[0])) == {0, 1, 2, 3}


@pytest.fixture(scope="module")
def pool(gateway):
    X, y = gateway
    return confssl.PseudoLabeller(pool_size=300).fit(X[:60], y[:60]).pool_


@pytest.mark.parametrize("classes", [None, 4])
@pytest.mark.parametrize("estimator_class", SEMI_SUPERVISED_CLASSES)
def test_checkpoint_equals_separate_fit(estimator_class, classes, gateway, pool):
    X, y = gateway
    model, fractions = estimator_class(classes=classes, pseudo_weight=0.3), [0.25, 0.3, 0.55]
    rounds = model.iter_checkpoints(
        X[:60], y[:60], None, pool, model.assess_pool(X[:60], y[:60], None, pool), fractions
    )
    for fraction, fit_checkpoint in zip(fractions, rounds, strict=True):
        separate = estimator_class(classes=classes, pseudo_weight=0.3, fraction=fraction).fit(X[:60], y[:60], pool=pool)
        checkpoint = fit_checkpoint()
        assert checkpoint.admitted_ == separate.admitted_ == round(fraction * (pool.confidence >= 0.95).sum())
        np.testing.assert_array_equal(checkpoint.predict_value(X), separate.predict_value(X))


@pytest.mark.parametrize("estimator_class", SEMI_SUPERVISED_CLASSES)
def test_rounding_errors_in_labels_do_not_change_predictions(estimator_class, gateway, pool):
    X, y = gateway
    noise = 1 + 1e-12 * np.random.default_rng(0).normal(size=len(pool.values))
    pools = [replace(pool, values=pool.values * factor, held_out=y[:60]) for factor in (1, noise)]
    first, second = (estimator_class().fit(X[:60], y[:60], pool=p) for p in pools)
    assert first.admitted_ > 0
    np.testing.assert_array_equal(first.predict(X), second.predict(X))


def test_precomputed_pool_equals_generated_pool(gateway, pool):
    X, y = gateway
    precomputed, generated = (
        confssl.Bagging(pool_size=300, pseudo_weight=0.3).fit(X[:60], y[:60], pool=p) for p in (pool, None)
    )
    np.testing.assert_array_equal(precomputed.predict(X), generated.predict(X))


@pytest.mark.parametrize("estimator_class", SEMI_SUPERVISED_CLASSES)
def test_supervised_counterpart_equals_fit_with_empty_pool(estimator_class, gateway):
    X, y = gateway
    counterpart, without_pool = (
        estimator_class(**settings).fit(X[:30], y[:30]) for settings in ({"fraction": 0}, {"pool_size": 0})
    )
    np.testing.assert_array_equal(counterpart.predict(X), without_pool.predict(X))


@pytest.mark.parametrize("learner", [Ridge(0.01), KNeighborsRegressor(), LogisticRegression()], ids=get_class_name)
@pytest.mark.parametrize("estimator_class", SEMI_SUPERVISED_CLASSES)
def test_rounds_accept_any_learner(estimator_class, learner, gateway, pool):
    X, y = gateway
    model = estimator_class(learner, classes=4, fraction=0.3, pseudo_weight=0.3).fit(X[:60], y[:60], pool=pool)
    assert model.admitted_ > 0
    assert model.score(X[60:], y[60:]) > 0.35


class SpyRidge(Ridge):
    calls = []  # noqa: RUF012

    def fit(self, X, y, sample_weight=None):
        self.calls.append((X, sample_weight))
        return super().fit(X, y, sample_weight)


def test_adaboost_reweights_only_pseudo_labelled_rows(gateway, pool):
    SpyRidge.calls.clear()
    confssl.AdaBoost(SpyRidge(), pseudo_weight=0.3).fit(gateway[0][:60], gateway[1][:60], pool=pool)
    weights = np.array([weights for _, weights in SpyRidge.calls])
    assert (weights[:, :60] == 1).all()
    assert (weights[0, 60:] == 0.3).all()
    assert weights[-1, 60:].std() > 0
    assert weights.max() <= 1


def test_proxy_is_used_only_for_row_selection(gateway, pool):
    SpyRidge.calls.clear()
    model = confssl.SelfTraining(SpyRidge(), pseudo_weight=0.3).fit(gateway[0][:60], gateway[1][:60], pool=pool)
    (last_proxy_rows, _), (final, weights) = SpyRidge.calls[-2:]
    assert 60 < len(last_proxy_rows) < 60 + 0.5 * model.admitted_
    assert len(final) == 60 + model.admitted_
    assert weights.tolist() == [1] * 60 + [0.3] * model.admitted_
    assert model.model_.estimator.get_params() == SpyRidge(random_state=model.seed_).get_params()


@pytest.mark.parametrize(
    "learner",
    [LogisticRegression(), HistGradientBoostingClassifier(max_iter=12), BaggingRegressor(), MLPRegressor(max_iter=9)],
    ids=get_class_name,
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_checkpoint_equals_separate_fit_with_any_learner(learner, gateway, pool):
    X, y = gateway[0][:60], gateway[1][:60]
    model = confssl.CoTraining(learner, classes=4, pseudo_weight=0.3, fraction=0.25)
    first, _ = model.iter_checkpoints(X, y, None, pool, model.assess_pool(X, y, None, pool), [0.25, 0.4])
    np.testing.assert_array_equal(first().predict(gateway[0]), clone(model).fit(X, y, pool=pool).predict(gateway[0]))


def test_proxy_loosens_only_stopping_tolerance():
    learners = LogisticRegression(tol=0.001), QuadraticDiscriminantAnalysis(tol=0.001)
    assert [Learner(learner, None).make_proxy().template.tol for learner in learners] == [0.01, 0.001]


def test_co_training_uses_declared_views(gateway, pool):
    SpyRidge.calls.clear()
    views = [["nc", "cs"], ["mc", "bw", "di"], ["ar"]]
    confssl.CoTraining(SpyRidge(), pseudo_weight=0.3, knowledge={"views": views}).fit(
        gateway[0][:60], gateway[1][:60], pool=pool
    )
    assert {x.shape[1] for x, _ in SpyRidge.calls[:-1]} == {1, 2, 3}
    assert SpyRidge.calls[-1][0].shape[1] == 8


def test_baseline_compares_twenty_algorithms_and_selects_smooth_model():
    assert min(len(make_algorithms(2, is_classification)) for is_classification in (False, True)) >= 20
    classifiers = [key for key, algorithm in make_algorithms(2, True).items() if is_classifier(algorithm.estimator)]
    x = np.random.default_rng(0).uniform(1, 50, (60, 3))
    for classes in (None, 4):
        model = confssl.Baseline(classes=classes).fit(x[:40], x[:40].prod(axis=1))
        assert len(model.losses_) >= 20
        assert model.winner_ not in ("extra trees", "random forest", "decision tree", *classifiers)
        assert model.score(x[40:], x[40:].prod(axis=1)) >= 0.9


def test_chi_infers_shapes_and_keeps_declared_ones():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({name: rng.choice([1, 2, 4, 8, 16, 32], 300) for name in ("up", "down", "peak")})
    X["disk"] = rng.choice(["hdd", "ssd"], 300)
    y = X["up"] / (X["up"] + 3) / X["down"] ** 0.5 * X["peak"] / (1 + X["peak"] ** 2 / 36) * (1 + (X["disk"] == "ssd"))
    chi = confssl.HealthIndex().fit(X, y)
    assert chi.shapes_ == {"up": "rising", "down": "falling", "peak": "peaked", "disk": "category"}
    assert np.median(np.abs(chi.predict(X) / y - 1)) < 0.05
    forced = confssl.HealthIndex(knowledge={"variables": {"peak": {"shape": "rising"}}}).fit(X, y)
    grid = X.iloc[[0] * 6].assign(peak=[1, 2, 4, 8, 16, 32])
    assert (np.diff(forced.predict(grid)) >= 0).all()


def test_class_edges_are_distinct_quantiles():
    assert compute_class_edges(np.arange(1.0, 9), 4).tolist() == [2.75, 4.5, 6.25]
    assert compute_class_edges(np.array([0.0] * 6 + [4, 8]), 4).tolist() == [2.0]
    with pytest.raises(confssl.InputError, match="one class"):
        compute_class_edges(np.ones(5), 4)


def test_large_inputs_use_histogram_boosting():
    x = np.random.default_rng(0).uniform(1, 9, (5500, 3))
    y = x[:, 0] * np.maximum(x[:, 1], 4)
    pool = confssl.PseudoLabeller(pool_size=100).fit(x[:5000], y[:5000]).pool_
    for estimator_class in SEMI_SUPERVISED_CLASSES:
        model = estimator_class(classes=4, fraction=0.1, pseudo_weight=0.3).fit(x[:5000], y[:5000], pool=pool)
        assert model.score(x[5000:], y[5000:]) > 0.9
    assert type(confssl.Supervised().fit(x, y).model_.estimator).__name__ == "LGBMRegressor"


@pytest.mark.parametrize("classes", [None, 4])
@pytest.mark.parametrize("estimator_class", SEMI_SUPERVISED_CLASSES)
def test_pseudo_weight_depends_on_out_of_fold_error(estimator_class, classes, gateway, pool):
    X, y = gateway[0][:60], gateway[1][:60]
    inaccurate, accurate = (
        estimator_class(classes=classes, fraction=0.1).fit(X, y, pool=replace(pool, held_out=h)) for h in (y[::-1], y)
    )
    assert (inaccurate.pseudo_weight_, inaccurate.admitted_, accurate.pseudo_weight_) == (0, 0, 0.5)
    np.testing.assert_array_equal(
        inaccurate.predict(gateway[0]), estimator_class(classes=classes, fraction=0).fit(X, y).predict(gateway[0])
    )


@pytest.mark.parametrize("scoring", ["neg_mean_absolute_error", "r2"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_scorer_is_rejected_when_classes_is_set(gateway, scoring, wrapped):
    X, y = gateway[0], gateway[1].round()
    model = confssl.HealthIndex(classes=4)
    model = make_pipeline(FunctionTransformer(), model) if wrapped else model
    assert not is_regressor(model)
    with pytest.raises(AttributeError, match="Leave scoring unset"):
        cross_val_score(model, X, y, scoring=scoring, error_score="raise")
    assert 0.5 < cross_val_score(model, X, y).mean() <= 1


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_class_name)
def test_docstring_lists_parameters_attributes_and_example(estimator, gateway):
    fitted = clone(estimator).fit(gateway[0][:20], gateway[1][:20])
    attributes = {key for key in vars(fitted) if key.endswith("_") and not key.startswith("_")}
    documented = set(re.findall(r"^ *(\w+) : ", type(estimator).__doc__, re.MULTILINE))
    assert documented == attributes | set(estimator.get_params())
    assert f"{get_class_name(estimator)}(" in type(estimator).__doc__.partition("Examples")[2]
