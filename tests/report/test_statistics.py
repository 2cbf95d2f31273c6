import numpy as np
import pandas as pd
import pytest
from scipy import stats

from confssl.core.registry import SEMI_SUPERVISED, list_names
from confssl.report.statistics import adjust_p_values, compute_jackknife_log_ratios, estimate_mean
from confssl.studies.base import create_stored_run
from confssl.studies.ssl.report_view import COUNTERPART, SslView, list_findings

SSL_MODELS = list_names("ssl model")
GAINS = [0.031, -0.004, 0.052, 0.018, 0.027, 0.040]


def test_independent_samples_use_paired_t_test():
    actual, expected = estimate_mean(GAINS, 0), stats.ttest_1samp(GAINS, 0)
    assert (actual.p, actual.low, actual.high) == pytest.approx((expected.pvalue, *expected.confidence_interval()))


def test_dependent_repeats_use_corrected_test():
    # Calculated independently: the mean is 0.164 / 6, the variance 0.00037027, and t(5, 0.975) is 2.570582.
    error = (0.00037027 * (1 / 6 + 20 / 80)) ** 0.5
    actual = estimate_mean(GAINS, 20 / 80)
    assert actual.high == pytest.approx(0.164 / 6 + 2.570582 * error, rel=1e-4)
    assert actual.p == pytest.approx(2 * stats.t.sf(0.164 / 6 / error, 5), rel=1e-4)


def test_a_ratio_is_that_of_the_means_with_the_jackknife_variance():
    numerators, denominators = np.array([0.2, 0.01, 0.0024]), np.array([0.1, 0.06, 0.0491])
    leave_one_out = [np.log(np.delete(numerators, i).sum() / np.delete(denominators, i).sum()) for i in range(3)]
    values = compute_jackknife_log_ratios(numerators, denominators)
    assert np.exp(values.mean()) == pytest.approx(0.0708 / 0.0697)
    assert stats.sem(values) == pytest.approx(np.sqrt(2 * np.var(leave_one_out)))


def test_holm_adjustment_ignores_nan():
    np.testing.assert_allclose(adjust_p_values([0.01, 0.04, np.nan, 0.03, 0.005]), [0.03, 0.06, np.nan, 0.06, 0.02])


def test_one_repeat_or_two_equal_gains_are_not_significant():
    assert np.isnan(estimate_mean([0.3]).p)
    assert estimate_mean([0.01, 0.01]).p == 0.5
    assert estimate_mean([0, 0, 0]).p == 1


def simulate_view(rng, gain=0.0, repeats=10):
    """A whole matrix of equal models on 60 of 1,060 rows, but for `gain` in self-training.

    A training sample moves all models together, and each varies by 2 points of its own, as real ones do.
    """
    rows = []
    for repeat, level in enumerate(rng.normal(0.7, 0.04, repeats)):
        for model in SSL_MODELS:
            for confidence, fraction in [(0.95, 0.9), (np.nan, 0)] if model in SEMI_SUPERVISED else [(np.nan, np.nan)]:
                injected_gain = gain * (model == "self-training" and fraction > 0)
                rows.append(
                    (model, repeat, confidence, fraction, round(level + injected_gain + rng.normal(0, 0.02), 3))
                )
    cells = pd.DataFrame(rows, columns=["model", "repeat", "confidence", "fraction", "accuracy"])
    spec = {"models": SSL_MODELS, "confidence": [0.95], "fraction": [0.9]}
    manifest = {"matrix": {"ssl": spec, "datasets": {"t": {}}}}
    return SslView(
        (run := create_stored_run(manifest, [])),
        run.studies["ssl"],
        "t",
        cells.assign(train_rows=60, test_rows=1000, admitted=9, pseudo_weight=np.nan),
        60,
    )


def test_false_positive_rate_is_controlled():
    rng = np.random.default_rng(0)
    assert np.mean([any(test.is_significant for test in simulate_view(rng).comparisons) for _ in range(400)]) <= 0.06


def test_gain_of_five_points_is_detected():
    rng = np.random.default_rng(0)
    trials = [
        {(test.model, test.rival) for test in simulate_view(rng, 0.05).comparisons if test.is_significant}
        for _ in range(200)
    ]
    assert np.mean([("self-training", COUNTERPART) in pairs for pairs in trials]) >= 0.8


@pytest.mark.parametrize(
    ("gain", "repeats", "phrase"),
    [(0.1, 10, "helped self-training"), (-0.1, 10, "hurt self-training"), (0.2, 1, "no claim of significance")],
)
def test_findings_state_direction_of_effect(gain, repeats, phrase):
    text = " ".join(list_findings(simulate_view(np.random.default_rng(1), gain, repeats)))
    assert phrase in text
    assert text.startswith("self-training scored best") == (gain > 0)
    assert repeats > 1 or "helped" not in text
