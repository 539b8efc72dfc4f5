"""Converts embeddings, texts and numbers to one dense matrix, in which Euclidean distance measures dissimilarity."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

# One value per row: a matrix of vectors, an array of numbers, or texts, which become lexical features.
type Block = np.ndarray | Sequence[str]
type _Transform = Callable[[Block], np.ndarray]

# The mean squared distance between two examples.
_MEAN_SQUARED_DISTANCE = 2.0
# The weight of a lexical block in that distance. Every other block has weight 1.
_LEXICAL_WEIGHT = 0.25
_LEXICAL_DIMENSIONS = 256
_MAX_MAGNITUDE = 1e300


class Featurizer(Struct, frozen=True):
    """The scaling that was fitted to the examples. The features of a row do not depend on the other rows of a call."""

    transforms: list[_Transform]
    block_sizes: list[int]
    means: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit_transform(cls, blocks: Sequence[Block]) -> tuple[Featurizer, np.ndarray]:
        """Return the featurizer of the examples `blocks`, and their features."""
        transforms = list(map(_fit_transform_function, blocks))
        matrices = [transform(block) for transform, block in zip(transforms, blocks, strict=True)]
        weights = np.array([1 if isinstance(block, np.ndarray) else _LEXICAL_WEIGHT for block in blocks])
        variances = np.array([matrix.var(axis=0).sum() for matrix in matrices])
        # A constant block has no information, and its variance is only rounding error.
        weights = weights * (variances > 1e-12)
        scales = np.sqrt(_MEAN_SQUARED_DISTANCE / 2 * weights / (weights.sum() or 1) / variances.clip(1e-12))
        block_sizes, features = [matrix.shape[1] for matrix in matrices], np.hstack(matrices)
        featurizer = cls(transforms, block_sizes, features.mean(axis=0), scales.repeat(block_sizes))
        return featurizer, featurizer._standardize_features(features)

    def transform_blocks(self, blocks: Sequence[Block]) -> np.ndarray:
        matrices = [transform(block) for transform, block in zip(self.transforms, blocks, strict=True)]
        return self._standardize_features(np.hstack(matrices))

    def _standardize_features(self, features: np.ndarray) -> np.ndarray:
        features -= self.means
        features *= self.scales
        return features


def _fit_transform_function(block: Block) -> _Transform:
    if not isinstance(block, np.ndarray):
        return _fit_lexical_hashing(block)
    return _fit_number_scaling(block) if block.ndim == 1 else normalize_vectors


def normalize_vectors(block: Block) -> np.ndarray:
    vectors = np.asarray(block, dtype=np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)


def _fit_number_scaling(numbers: np.ndarray) -> _Transform:
    """Map a number to the sum of its quantile, which resists outliers, and its linear position, which keeps gaps.

    A number outside the range of the examples is clamped to that range.
    """
    knots, counts = np.unique(numbers.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE), return_counts=True)
    positions = (counts.cumsum() - counts / 2) / len(numbers) + (knots - knots[0]) / (np.ptp(knots) or 1)
    return lambda block: np.interp(np.asarray(block, dtype=np.float64), knots, positions)[:, None]


def _fit_lexical_hashing(texts: Sequence[str]) -> _Transform:
    """Fold TF-IDF vectors into a few dense columns with random signs, which approximately preserves distances."""
    from scipy.sparse import csr_array

    from neurodl.lexical import TfidfVectorizer

    vectorizer, _ = TfidfVectorizer.fit_transform(texts)
    # Columns are assigned in order of frequency, so the most frequent features do not collide.
    feature_indices = np.argsort(-vectorizer.document_frequencies, kind="stable")
    columns = np.arange(len(feature_indices)) % _LEXICAL_DIMENSIONS
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(columns))
    projection = csr_array((signs, (feature_indices, columns)), shape=(len(columns), _LEXICAL_DIMENSIONS))

    def transform_texts(block: Block) -> np.ndarray:
        vectors = vectorizer.transform_texts(list(block))
        # The last column is the length of the features that no example has. It makes such a text distant from all.
        unknown_lengths = np.sqrt((1 - (vectors * vectors).sum(axis=1)).clip(0).round(9))
        return np.column_stack([(vectors @ projection).toarray(), unknown_lengths])

    return transform_texts


def compute_squared_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    distances = left @ right.T
    distances *= -2
    distances += np.einsum("ij,ij->i", left, left)[:, None]
    distances += np.einsum("ij,ij->i", right, right)
    return distances


def find_nearest_rows(
    queries: np.ndarray, features: np.ndarray, k: int, mask: np.ndarray | None = None
) -> list[np.ndarray]:
    """Return the indices of the `k` rows of `features` that are nearest to each query, nearest first.

    `mask` has shape (queries, features) and selects the eligible pairs. Ties go to the lowest index.
    """
    distances = np.where(True if mask is None else mask, compute_squared_distances(queries, features).round(9), np.inf)
    k = min(k, len(features))
    limits = np.partition(distances, k - 1, axis=1)[:, k - 1].clip(max=_MAX_MAGNITUDE)
    candidates = (np.flatnonzero(row <= limit) for row, limit in zip(distances, limits, strict=True))
    return [
        indices[row[indices].argsort(kind="stable")[:k]] for row, indices in zip(distances, candidates, strict=True)
    ]
