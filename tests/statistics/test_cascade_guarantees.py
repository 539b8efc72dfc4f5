"""The guarantees of `run_cascade`, on arrays."""

import numpy as np
import pytest

from benchmarks.models.cascades import GUARANTEES, simulate_cascade
from neurodl.statistics.cascade import Guarantee, _Certifier, _draw_sample


@pytest.mark.parametrize("name", GUARANTEES)
@pytest.mark.parametrize(
    ("proxy", "input_count", "seed_count"), [("overconfident", 128, 200), ("useless", 128, 20), ("calibrated", 400, 10)]
)
def test_guarantee_is_violated_no_more_often_than_confidence_allows(name, proxy, input_count, seed_count):
    guarantee = Guarantee(**dict.fromkeys(GUARANTEES[name], 0.9), confidence=0.8)
    results = [simulate_cascade(guarantee, proxy, input_count, seed) for seed in range(seed_count)]
    call_shares, violations = np.array(results).T
    assert violations.mean() <= 0.2
    assert proxy != "calibrated" or call_shares.min() < 1


def test_bound_holds_under_repeated_checks_if_errors_have_low_weights():
    errors, weights = (np.arange(200) < 30)[None].astype(float), np.where(np.arange(200) < 30, 0.5, 1.0)
    rejection_count = 0
    for seed in range(200):
        certifier, found_count = _Certifier(), 0
        certifier.level = 0.2
        drawn, probabilities = _draw_sample(weights, 100, np.random.default_rng(seed))
        for batch in np.split(np.arange(100), 20):
            certifier.add_errors(errors[:, drawn[batch]], np.full((1, 5), 0.001), probabilities[batch])
            found_count += errors[0, drawn[batch]].sum()
            # The budget equals the remaining errors, so a certification is wrong.
            if certifier.compute_deficits(np.array([30 - found_count]))[0] <= 0:
                rejection_count += 1
                break
    assert 0 < rejection_count <= 0.2 * 200


def test_significance_levels_sum_to_less_than_the_allowed_probability():
    levels = Guarantee(min_accuracy=0.9, confidence=0.9).iter_significance_levels()
    assert 0.099 < sum(next(levels) for _ in range(1000)) < 0.1
