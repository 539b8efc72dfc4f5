"""Finite-sample (Clopper-Pearson) confidence bounds on a binomial proportion."""

import numpy as np
from numpy.typing import ArrayLike


def compute_lower_bound(success_count: ArrayLike, trial_count: ArrayLike, error_probability: float) -> np.ndarray:
    """Return, elementwise, a bound that exceeds the true proportion with at most `error_probability`."""
    from scipy.special import betaincinv

    successes = np.asarray(success_count, dtype=np.float64)
    bounds = betaincinv(np.maximum(successes, 1), np.asarray(trial_count) - successes + 1, error_probability)
    return np.where(successes > 0, bounds, 0.0)


def compute_interval(success_count: int, trial_count: int, confidence: float = 0.95) -> tuple[float, float]:
    """Return the two-sided interval, which is (0, 1) without trials."""
    counts = [success_count, trial_count - success_count]
    lower, failure_lower = compute_lower_bound(counts, trial_count, (1 - confidence) / 2).tolist()
    return lower, 1 - failure_lower
