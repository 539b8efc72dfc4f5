"""Kernel ridge classification with a Gaussian kernel, calibrated on exact leave-one-out (LOO) predictions.

The scores are `prior + K(x, examples) @ coefficients`, where `(K + ridge * I) @ coefficients = one_hot - prior`. The
LOO residual of example `i` is `coefficients[i] / inverse(K + ridge * I)[i, i]`, so it needs no second fit.
"""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from neurodl.errors import ModelError
from neurodl.models.inference.classification.features import compute_squared_distances
from neurodl.statistics.calibration import fit_inverse_temperature

# Increase this when the features or the fit change, to invalidate the cached fits.
FIT_VERSION = 3
# A fit costs cubic time and quadratic memory, so more examples are split into shards whose scores are averaged.
MAX_SHARD_ROWS = 16_000
_SEARCH_ROWS = 1000
_CALIBRATION_ROWS = 2000
_KERNEL_CELLS_PER_CHUNK = 1 << 22
_MIN_RIDGE = 0.03
# If the LOO predictions are no better than chance, the probabilities are nearly uniform but keep their order.
_MIN_INVERSE_TEMPERATURE = 0.05
# A score estimates a probability, but can be negative. Its logit is logarithmic above this value and linear below.
_LINEAR_SCORE_LIMIT = 1 / 15
# The search multiplies one hyperparameter at a time by one of these factors.
_STEP_FACTORS = (4, 1 / 4, 16, 1 / 16)
_MAX_MULTIPLIER = 256
_MAX_SEARCH_ROUNDS = 3
# So that the search does not fit noise, a step must gain one standard error, or two on fewer rows than this.
_SMALL_SAMPLE_ROWS = 100
# An input is more probably novel than not if its nearest example is farther than this quantile among the examples.
_NOVELTY_QUANTILE = 0.95
# The log-odds that an input at the median distance is not novel.
_MEDIAN_NOVELTY_LOGIT = 5


class ClassifierFit(Struct, frozen=True):
    """The fitted parameters, which msgspec can store as JSON."""

    feature_scales: list[float]
    prior: list[float]
    # A matrix (examples, labels) of little-endian float32.
    coefficients: bytes
    inverse_temperature: float
    # The median and the `_NOVELTY_QUANTILE` of the squared distance from an example to its nearest neighbour.
    neighbour_distances: tuple[float, float]


class KernelClassifier:
    """Predicts in float64, so that rounding does not make a row's probabilities depend on its batch."""

    def __init__(self, fit: ClassifierFit, example_features: np.ndarray) -> None:
        self._fit = fit
        self._features = example_features * fit.feature_scales
        self._coefficients = np.frombuffer(fit.coefficients, "<f4").reshape(len(example_features), -1).astype(float)

    def predict_probabilities(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distribution over labels of each row, and the probability that it is unlike all examples."""
        fit, chunk_size = self._fit, max(_KERNEL_CELLS_PER_CHUNK // len(self._features), 256)
        scores, nearest_distances = np.empty((len(features), len(fit.prior))), np.empty(len(features))
        for start in range(0, len(features), chunk_size):
            chunk = slice(start, start + chunk_size)
            distances = compute_squared_distances(features[chunk] * fit.feature_scales, self._features)
            nearest_distances[chunk] = distances.min(axis=1)
            scores[chunk] = _apply_kernel(distances) @ self._coefficients + fit.prior
        probabilities = np.exp(compute_log_softmax(_convert_to_logits(scores) * fit.inverse_temperature))
        median, threshold = fit.neighbour_distances
        # Few examples determine the threshold only roughly, so the transition is then wider.
        width = max(threshold - median, 0.05, len(self._features) ** -0.5)
        # Dense examples have a threshold below `width`, which would put every input inside the transition.
        novelty_logits = _MEDIAN_NOVELTY_LOGIT * (nearest_distances - max(threshold, width)) / width
        return probabilities, (1 + np.tanh(novelty_logits / 2)) / 2


def fit_classifier(
    features: np.ndarray,
    block_sizes: Sequence[int],
    labels: np.ndarray,
    label_count: int,
    *,
    synthetic_count: int = 0,
    check_limits: Callable[[int], None] = lambda byte_count: None,
) -> ClassifierFit:
    """Fit a classifier to `labels`, which are indices. Equal arrays give equal fits, so sort the rows by content.

    The first `synthetic_count` rows, such as the labels' names, are fitted but never used for calibration.
    `check_limits` is called before each factorization, with the bytes of its kernel matrix.
    """
    real_rows = synthetic_count + np.random.default_rng(0).permutation(len(labels) - synthetic_count)
    prior = np.bincount(labels, minlength=label_count) / len(labels)
    targets = np.tile(-prior.astype(np.float32), (len(labels), 1))
    targets[np.arange(len(labels)), labels] += 1

    def fit_rows(rows: np.ndarray, held_out_count: int, multipliers: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the coefficients of `rows`, and the LOO scores and neighbour distances of their last rows."""
        check_limits(4 * len(rows) ** 2)
        scaled = (features[rows] * np.sqrt(multipliers[:-1]).repeat(block_sizes)).astype(np.float32)
        return _solve_ridge(scaled, targets[rows], _MIN_RIDGE * multipliers[-1], held_out_count)

    def calibrate_residuals(rows: np.ndarray, residuals: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the inverse temperature for the LOO `residuals` of `rows`, and the log loss of each row."""
        logits = _convert_to_logits(targets[rows] + prior - residuals)
        inverse_temperature = max(fit_inverse_temperature(logits, labels[rows]), _MIN_INVERSE_TEMPERATURE)
        log_probabilities = compute_log_softmax(logits * inverse_temperature)
        return inverse_temperature, -log_probabilities[np.arange(len(rows)), labels[rows]]

    sample = real_rows[:_SEARCH_ROWS]
    search_rows = np.append(np.arange(synthetic_count if synthetic_count <= _SEARCH_ROWS else 0), sample)
    multipliers = _search_multipliers(
        lambda candidate: calibrate_residuals(sample, fit_rows(search_rows, len(sample), candidate)[1])[1],
        len(block_sizes),
    )
    shard_count = -(-len(real_rows) // MAX_SHARD_ROWS)
    coefficients = np.zeros(targets.shape, "<f4")
    for shard in np.array_split(real_rows, shard_count):
        rows, held_out_rows = np.append(np.arange(synthetic_count), shard), shard[-_CALIBRATION_ROWS:]
        shard_coefficients, residuals, distances = fit_rows(rows, len(held_out_rows), multipliers)
        coefficients[rows] += shard_coefficients / shard_count
    # The last shard alone is calibrated. The average of the shards is at least as accurate, so this is conservative.
    return ClassifierFit(
        np.sqrt(multipliers[:-1]).repeat(block_sizes).tolist(),
        prior.tolist(),
        coefficients.tobytes(),
        calibrate_residuals(held_out_rows, residuals)[0],
        (float(np.median(distances)), float(np.quantile(distances, _NOVELTY_QUANTILE))),
    )


def _solve_ridge(
    features: np.ndarray, targets: np.ndarray, ridge: float, held_out_count: int
) -> tuple[np.ndarray, ...]:
    """Return the coefficients, and the LOO residuals and neighbour distances of the last `held_out_count` rows."""
    from scipy.linalg import lapack

    held_out = slice(len(features) - held_out_count, None)
    distances = compute_squared_distances(features, features)
    np.fill_diagonal(distances, np.inf)
    neighbour_distances = distances[held_out].min(axis=1).clip(0, 1e6)
    kernel = _apply_kernel(distances)
    np.fill_diagonal(kernel, 1 + ridge)
    # The transpose has Fortran order, so LAPACK factorizes it in place.
    factor, status = lapack.spotrf(kernel.T, lower=True, clean=False, overwrite_a=True)
    if status:
        raise ModelError("cannot fit a classifier: its kernel matrix is not positive definite")
    coefficients, _ = lapack.spotrs(factor, targets, lower=True)
    # The trailing diagonal of the inverse kernel matrix depends only on the trailing block of its Cholesky factor.
    inverse_block, _ = lapack.strtri(np.tril(factor[held_out, held_out]), lower=True)
    return coefficients, coefficients[held_out] / np.square(inverse_block).sum(axis=0)[:, None], neighbour_distances


def _apply_kernel(distances: np.ndarray) -> np.ndarray:
    """Convert squared `distances` to kernel values in place. The upper limit avoids slow subnormal numbers."""
    return np.exp(np.negative(distances.clip(0, 20, out=distances), out=distances), out=distances)


def _search_multipliers(compute_losses: Callable[[np.ndarray], np.ndarray], block_count: int) -> np.ndarray:
    """Return a multiplier for the squared distances of each block, and one for the ridge, by coordinate search."""
    multipliers = np.ones(block_count + 1)
    losses = compute_losses(multipliers)
    min_standard_errors = 2 if len(losses) < _SMALL_SAMPLE_ROWS else 1
    for _ in range(_MAX_SEARCH_ROUNDS if len(losses) > 1 else 0):
        previous = multipliers
        for index in range(block_count + 1):
            for factor in _STEP_FACTORS:
                candidate = multipliers.copy()
                candidate[index] *= factor
                if candidate[index] > _MAX_MULTIPLIER or candidate[-1] < 1:
                    continue
                gains = losses - compute_losses(candidate)
                if gains.mean() > min_standard_errors * gains.std(ddof=1) / np.sqrt(len(gains)) + 1e-3:
                    multipliers, losses = candidate, losses - gains
                    break
        if multipliers is previous:
            break
    return multipliers


def _convert_to_logits(scores: np.ndarray) -> np.ndarray:
    return np.arcsinh(scores / _LINEAR_SCORE_LIMIT)


def compute_log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
