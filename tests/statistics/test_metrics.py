"""Binomial bounds, calibration error and the threshold for a precision."""

import numpy as np
import pytest
from scipy.stats import binomtest

from neurodl.statistics import binomial, metrics


@pytest.mark.parametrize(("success_count", "trial_count"), [(0, 5), (5, 5), (7, 40)])
def test_the_interval_is_clopper_pearson(success_count, trial_count):
    expected = binomtest(success_count, trial_count).proportion_ci()
    assert binomial.compute_interval(success_count, trial_count) == pytest.approx(expected)


def test_the_calibration_error_weighs_each_bin_by_its_size():
    confidences, correct_mask = np.array([1, 0.9, 0.95, 0.25]), np.array([True, False, True, True])
    assert metrics.compute_calibration_error(confidences, correct_mask) == pytest.approx((0.85 + 0.75) / 4)


def test_the_threshold_reaches_the_precision_in_the_population():
    # The precision above a threshold t is (1 + t) / 2, so a precision of 0.85 needs t >= 0.7.
    thresholds = []
    for generator in map(np.random.default_rng, range(100)):
        confidences = generator.random(1000)
        thresholds.append(metrics.find_threshold(confidences, generator.random(1000) < confidences, 0.85) or 1)
    assert np.mean(np.array(thresholds) < 0.7) <= 0.05 and np.median(thresholds) < 0.86


def test_a_few_correct_rows_certify_no_threshold():
    assert metrics.find_threshold(np.linspace(0.9, 1, 10), np.ones(10, dtype=bool), 0.9) is None
    assert metrics.find_threshold(np.linspace(0.9, 1, 40), np.ones(40, dtype=bool), 0.9) == 0.9
