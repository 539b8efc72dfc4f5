"""Calibration by Bayesian multinomial logistic regression: temperature scaling, optionally with a bias per class.

Distributions are in long format: `rows` holds the ascending input index of each outcome, without gaps.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# The prior standard deviation of a class's bias, in logits, that lets the data determine it.
WEAK_BIAS_SCALE = 2.0
# Added to a probability before its logarithm, so that an outcome that the model excludes can be corrected.
_PROBABILITY_OFFSET = 1e-6
# The prior standard deviation of the inverse temperature, around 1, for a model's raw scores.
_INVERSE_TEMPERATURE_SCALE = 3.0
_MAX_BIAS_COUNT = 256
# Leverages and importance resampling apply up to this many outcomes.
_MAX_DENSE_OUTCOMES = 1000
# The proposals are wider than the Laplace approximation.
_PROPOSAL_COUNT, _PROPOSAL_SCALE = 4, 1.15


class Outcomes(Struct, eq=False):
    """The predicted distributions of some inputs. `correct_mask` marks the true outcomes, where they are known."""

    rows: np.ndarray
    classes: Sequence[Hashable]
    probabilities: np.ndarray
    correct_mask: np.ndarray | None = None

    def index_classes(self) -> dict[Hashable, int]:
        """Number the most frequent classes, which get a bias each."""
        return {key: index for index, (key, _) in enumerate(Counter(self.classes).most_common(_MAX_BIAS_COUNT))}

    def build_features(self, class_indices: dict[Hashable, int]) -> csr_array:
        """Return a row per outcome, with its log-probability and then an indicator for each of `class_indices`."""
        from scipy.sparse import csr_array, hstack

        indices, count = np.array([class_indices.get(key, -1) for key in self.classes], dtype=np.int64), len(self.rows)
        entries = (indices >= 0).astype(np.float64), np.maximum(indices, 0), np.arange(count + 1)
        indicators = csr_array(entries, shape=(count, max(len(class_indices), 1)))
        return hstack([csr_array(np.log(self.probabilities + _PROBABILITY_OFFSET)[:, None]), indicators], format="csr")


class Posterior(Struct, eq=False):
    """The Laplace approximation of the posterior of a regression's coefficients."""

    mode: np.ndarray
    precision: np.ndarray
    log_evidence: float
    # Maps a matrix with a column of coefficients per sample to their unnormalized log densities.
    compute_log_density: Callable[[np.ndarray], np.ndarray] | None = None

    def draw_samples(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Return `count` samples as the columns of a matrix.

        The posterior of few rows is skewed, so each sample is resampled by importance from several normal proposals.
        """
        proposal_count = _PROPOSAL_COUNT if self.compute_log_density else 1
        normals = generator.standard_normal((len(self.mode), count * proposal_count))
        samples = self.mode[:, None] + _PROPOSAL_SCALE * np.linalg.solve(np.linalg.cholesky(self.precision).T, normals)
        if not self.compute_log_density:
            return samples
        scores = (
            self.compute_log_density(samples) + (normals**2).sum(axis=0) / 2 + generator.gumbel(size=normals.shape[1])
        )
        return samples[:, scores.reshape(count, -1).argmax(axis=1) + np.arange(count) * proposal_count]


def compute_log_softmax(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Normalize `logits` along the first axis, within each row."""
    from scipy.sparse import csr_array

    # On a matrix, a sparse product is many times faster than `reduceat`. The shift and the clip prevent overflow.
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    segments = csr_array((np.ones(len(rows)), np.arange(len(rows)), np.append(starts, len(rows))))
    shifted = np.minimum(logits - logits[starts[rows]], 600)
    shifted -= np.log(segments @ np.exp(shifted))[rows]
    return shifted


def fit_posterior(
    features: csr_array, rows: np.ndarray, correct_mask: np.ndarray, scales: np.ndarray, pseudo_row_count: int
) -> Posterior:
    """Fit a softmax over `features @ coefficients`. The prior is normal around (1, 0, 0, ...), with `scales`.

    As in Platt scaling, `pseudo_row_count` rows with uniform labels keep a few correct answers from yielding certainty.
    """
    from scipy.optimize import minimize
    from scipy.sparse import csr_array

    prior_mean, prior_precision, sizes = np.eye(1, len(scales))[0], scales**-2.0, np.bincount(rows)
    if not len(rows):
        return Posterior(prior_mean, np.diag(prior_precision), 0.0)

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities, deviations = compute_log_softmax(features @ coefficients, rows), coefficients - prior_mean
        gradient = (np.exp(log_probabilities) - targets) @ features + prior_precision * deviations
        return prior_precision @ deviations**2 / 2 - targets @ log_probabilities, gradient

    def compute_hessian(coefficients: np.ndarray) -> np.ndarray:
        probabilities = np.exp(compute_log_softmax(features @ coefficients, rows))
        means = csr_array((probabilities, np.arange(len(rows)), np.append(0, sizes.cumsum()))) @ features
        covariance = features.T @ (features * probabilities[:, None]) - means.T @ means
        return covariance.toarray() + np.diag(prior_precision)

    def compute_log_density(samples: np.ndarray) -> np.ndarray:
        return (
            targets @ compute_log_softmax(features @ samples, rows)
            - prior_precision @ (samples - prior_mean[:, None]) ** 2 / 2
        )

    # As in Firth's correction, the pseudo-rows go where the leverage is, such as to the rows of a rare class.
    leverages = np.ones(len(sizes))
    if len(rows) <= _MAX_DENSE_OUTCOMES and len(scales) > 1:
        dense = features.toarray()
        centered = dense - (np.add.reduceat(dense, sizes.cumsum() - sizes) / sizes[:, None])[rows]
        leverages = (
            np.bincount(rows, (centered * np.linalg.solve(compute_hessian(0 * scales), centered.T).T).sum(axis=1))
            + 1e-12
        )
    pseudo_counts = (pseudo_row_count * leverages / leverages.sum())[rows]
    targets = (correct_mask + pseudo_counts / sizes[rows]) / (1 + pseudo_counts)
    options = {"initial_trust_radius": 10.0}
    result = minimize(compute_loss, 0 * scales, jac=True, hess=compute_hessian, method="trust-exact", options=options)
    log_evidence = -result.fun - np.log(scales).sum() - np.linalg.slogdet(result.hess)[1] / 2
    return Posterior(
        result.x, result.hess, log_evidence, compute_log_density if len(rows) <= _MAX_DENSE_OUTCOMES else None
    )


def fit_inverse_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor of `logits`, a matrix (rows, classes), that minimizes the log loss of the indices `labels`."""
    from scipy.sparse import csr_array

    rows, correct_mask = np.arange(len(logits)).repeat(logits.shape[1]), labels[:, None] == np.arange(logits.shape[1])
    features = csr_array(logits.reshape(-1, 1), dtype=np.float64)
    return float(fit_posterior(features, rows, correct_mask.ravel(), np.array([1e3]), pseudo_row_count=2).mode[0])


class Calibrator:
    """Bias-corrected temperature scaling. The marginal likelihood of `sample` decides how far the biases shrink."""

    def __init__(self, sample: Outcomes) -> None:
        assert sample.correct_mask is not None
        self._class_indices = sample.index_classes()
        features = sample.build_features(self._class_indices)
        candidates = (
            np.append(_INVERSE_TEMPERATURE_SCALE, np.full(features.shape[1] - 1, scale))
            for scale in (0.5, WEAK_BIAS_SCALE)
        )
        posteriors = [
            fit_posterior(features, sample.rows, sample.correct_mask, scales, pseudo_row_count=1)
            for scales in candidates
        ]
        self._coefficients = max(posteriors, key=lambda posterior: posterior.log_evidence).mode

    def calibrate_probabilities(self, outcomes: Outcomes) -> np.ndarray:
        logits = outcomes.build_features(self._class_indices) @ self._coefficients
        return np.exp(compute_log_softmax(logits, outcomes.rows))
