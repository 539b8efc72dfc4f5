"""The kernel classifier over arrays."""

import numpy as np
import pytest

from neurodl.models.inference.classification import Featurizer, KernelClassifier, fit_classifier, kernel_ridge


def generate_rows(row_count, seed):
    """Return an informative number, three irrelevant numbers, noisy labels, and the true probability of label 1."""
    generator = np.random.default_rng(seed)
    blocks = list(generator.normal(size=(4, row_count)))
    probabilities = 1 / (1 + np.exp(2 - 2 * blocks[0]))
    return blocks, (generator.random(row_count) < probabilities).astype(int), probabilities


@pytest.mark.parametrize("shard_rows", [600, 250])
def test_probabilities_approach_the_true_ones(shard_rows, monkeypatch):
    monkeypatch.setattr(kernel_ridge, "MAX_SHARD_ROWS", shard_rows)
    monkeypatch.setattr(kernel_ridge, "_SEARCH_ROWS", 300)
    (blocks, labels, _), (new_blocks, _, expected) = generate_rows(600, 0), generate_rows(500, 1)
    featurizer, features = Featurizer.fit_transform(blocks)
    classifier = KernelClassifier(fit_classifier(features, featurizer.block_sizes, labels, 2), features)
    probabilities, _ = classifier.predict_probabilities(featurizer.transform_blocks(new_blocks))
    assert np.abs(probabilities[:, 1] - expected).mean() < 0.06


def test_leave_one_out_residuals_equal_those_of_separate_fits():
    generator = np.random.default_rng(2)
    features, targets = generator.normal(size=(2, 12, 3)).astype(np.float32)
    _, residuals, _ = kernel_ridge._solve_ridge(features, targets, 0.5, held_out_count=4)
    kernel = np.exp(-np.square(features[:, None] - features).sum(axis=2))
    for row, residual in zip(range(8, 12), residuals, strict=True):
        others = np.delete(np.arange(12), row)
        coefficients = np.linalg.solve(kernel[np.ix_(others, others)] + 0.5 * np.eye(11), targets[others])
        assert residual == pytest.approx(targets[row] - kernel[row, others] @ coefficients, abs=1e-4)


def test_degenerate_columns_yield_finite_features():
    blocks = [np.ones(3), np.array([-np.inf, 0, np.inf]), np.zeros((3, 4)), ["", "?", ""]]
    featurizer, features = Featurizer.fit_transform(blocks)
    assert np.isfinite(features).all() and np.array_equal(featurizer.transform_blocks(blocks), features)
