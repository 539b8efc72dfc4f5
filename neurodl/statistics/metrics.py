"""Metrics of scored predictions. Each has a `confidence` in [0, 1], and `correct_mask` says whether it is right."""

import numpy as np

from neurodl.statistics.binomial import compute_lower_bound

_BIN_COUNT = 10
_BOOTSTRAP_SAMPLES = 200
_MAX_START_COUNT, _TESTS_PER_START = 8, 8


def bin_predictions(confidences: np.ndarray, correct_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the size, the mean confidence and the accuracy of each non-empty bin of equal width."""
    bins = np.unique(np.minimum(confidences * _BIN_COUNT, _BIN_COUNT - 1).astype(int), return_inverse=True)[1]
    sizes = np.bincount(bins)
    return sizes, np.bincount(bins, confidences) / sizes, np.bincount(bins, correct_mask) / sizes


def compute_calibration_error(confidences: np.ndarray, correct_mask: np.ndarray) -> float:
    """Return the expected calibration error: the mean distance between a bin's confidence and its accuracy."""
    sizes, mean_confidences, accuracies = bin_predictions(confidences, correct_mask)
    return float(sizes @ np.abs(mean_confidences - accuracies) / len(confidences))


def bootstrap_calibration_error(confidences: np.ndarray, correct_mask: np.ndarray, seed: int) -> tuple[float, float]:
    """Return a 95% interval. By the triangle inequality, the error of the estimate is at most that of its bins."""
    order, generator = np.lexsort([correct_mask, confidences]), np.random.default_rng(seed)
    bins = np.minimum(confidences[order] * _BIN_COUNT, _BIN_COUNT - 1).astype(int)
    residuals, count = confidences[order] - correct_mask[order], len(order)
    deviations = [
        np.abs(np.bincount(bins, residuals * (generator.poisson(size=count) - 1))).sum() / count
        for _ in range(_BOOTSTRAP_SAMPLES)
    ]
    # The bootstrap sees no variance in a few equal rows. The rule of three bounds the rate of what they lack.
    radius, estimate = (
        max(np.quantile(deviations, 0.95), 3 / count),
        compute_calibration_error(confidences, correct_mask),
    )
    return float(max(estimate - radius, 0)), float(min(estimate + radius, 1))


def count_by_threshold(confidences: np.ndarray, correct_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct confidences in descending order, and how many predictions and correct ones reach each."""
    negated, indices, sizes = np.unique(-confidences, return_inverse=True, return_counts=True)
    return -negated, sizes.cumsum(), np.bincount(indices, correct_mask).cumsum()


def find_threshold(confidences: np.ndarray, correct_mask: np.ndarray, min_precision: float) -> float | None:
    """Return the lowest threshold at which the precision is at least `min_precision` with 95% confidence, if any.

    Testing every threshold at 5% would select a lucky one. This is a fixed-sequence test from strict thresholds to
    lenient ones, with the 5% divided among several starts, so that one early failure does not end it.
    """
    thresholds, counts, correct_counts = count_by_threshold(confidences, correct_mask)
    # The starts and the tested thresholds depend only on the confidences. Fewer rows than `min_count` cannot pass.
    start_count = int(np.clip(len(confidences) * -np.log(min_precision) / 6, 1, _MAX_START_COUNT))
    min_count = np.log(0.05 / start_count) / np.log(min_precision)
    if len(confidences) < min_count:
        return None
    indices = counts.searchsorted(np.geomspace(min_count, len(confidences), _TESTS_PER_START * start_count + 1) - 1e-6)
    budgets = np.bincount(indices[:-1:_TESTS_PER_START], minlength=len(counts)) * 0.05 / start_count
    best_threshold, budget = None, 0.0
    for index in np.unique(indices).tolist():
        if (budget := budget + budgets[index]) > 0:
            if compute_lower_bound(correct_counts[index], counts[index], budget) >= min_precision:
                best_threshold = float(thresholds[index])
            else:
                budget = 0.0
    return best_threshold
