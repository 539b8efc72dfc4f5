"""Exact top-k search by the dot product of sparse non-negative vectors of at most unit length."""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

# Scores are rounded to multiples of 1 / _SCORE_SCALE, so that floating-point error does not break ties.
_SCORE_SCALE = 1e9
# The number of scores, or of matrix entries, that are processed at a time.
BLOCK_SIZE = 1 << 19
_INDEX_BITS = 32
_INDEX_MASK = (1 << _INDEX_BITS) - 1

# Parallel arrays: the query's row, the document's row, and their score.
type Matches = tuple[np.ndarray, np.ndarray, np.ndarray]


def score_pairs(left: csr_array, right: csr_array, left_rows: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
    """Return the score of each pair of rows. It equals the score from `SparseIndex`, which adds in the same order."""
    scores, ones = np.zeros(len(left_rows)), np.ones(left.shape[1])
    for block in _split_blocks(np.diff(left.indptr)[left_rows] + np.diff(right.indptr)[right_rows]):
        scores[block] = left[left_rows[block]].multiply(right[right_rows[block]]) @ ones
    return np.rint(scores * _SCORE_SCALE) / _SCORE_SCALE


class SparseIndex:
    """An inverted index of the rows of `documents`. Several threads may search it at once."""

    def __init__(self, documents: csr_array) -> None:
        self._postings = documents.T.tocsr()
        self._posting_counts = np.diff(self._postings.indptr)

    def find_top_k(self, queries: csr_array, k: int, get_mask: Callable[[slice], np.ndarray] | None = None) -> Matches:
        """Return each query's `k` best documents with a positive score, best first. Ties go to the lowest row.

        `get_mask` maps a slice of queries to a Boolean matrix (queries, documents) of the pairs that may match.
        """
        document_count = self._postings.shape[1]
        keys = np.zeros((queries.shape[0], k := min(k, document_count)), dtype=np.int64)
        total_postings = np.append(0, self._posting_counts[queries.indices].cumsum())[queries.indptr]
        for block in _split_blocks(np.diff(total_postings) + document_count) if k else ():
            scores = self._compute_scores(queries, block)
            if get_mask:
                scores *= get_mask(block)
            keys[block] = _select_top_k(scores, k)
        return unpack_keys(keys)

    def _compute_scores(self, queries: csr_array, block: slice) -> np.ndarray:
        """Concatenate each query's weighted posting lists, and let `toarray` add the entries of equal index.

        This is several times as fast as a sparse product, which builds a sparse result in two passes.
        """
        offsets = queries.indptr[block.start : block.stop + 1]
        entries = slice(offsets[0], offsets[-1])
        postings = self._postings[queries.indices[entries]]
        if len(offsets) == 2:
            # A single query needs no weighted copy. In a large corpus, every block is a single query.
            return (postings.T @ queries.data[entries])[None]
        postings.data *= queries.data[entries].repeat(np.diff(postings.indptr))
        shape = len(offsets) - 1, postings.shape[1]
        return csr_array((postings.data, postings.indices, postings.indptr[offsets - offsets[0]]), shape).toarray()


def _split_blocks(sizes: np.ndarray) -> list[slice]:
    """Return slices of consecutive items whose `sizes` add up to about `BLOCK_SIZE`."""
    starts = np.unique((sizes.cumsum() - sizes) // BLOCK_SIZE, return_index=True)[1].tolist()
    return list(map(slice, starts, [*starts[1:], len(sizes)]))


def _select_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the `k` highest keys of each row. They lie in the `k` segments of columns with the highest maxima."""
    row_count, column_count = scores.shape
    width = math.isqrt(column_count // k)
    starts = np.arange(0, column_count, width)
    starts = ~select_keys(np.maximum.reduceat(scores, starts, axis=1), starts, k) & _INDEX_MASK
    columns = (starts[:, :, None] + np.arange(width)).reshape(row_count, -1)
    candidates = np.take_along_axis(scores, np.minimum(columns, column_count - 1), axis=1) * (columns < column_count)
    return np.sort(select_keys(candidates, columns, k), axis=1)[:, ::-1]


def select_keys(scores: np.ndarray, columns: np.ndarray, k: int) -> np.ndarray:
    """Return each row's `k` highest keys, unordered. A key packs the rounded score and the complement of the column."""
    keys = np.rint(scores * _SCORE_SCALE).astype(np.int64) << _INDEX_BITS | ~columns & _INDEX_MASK
    return np.partition(keys, -k, axis=1)[:, -k:]


def unpack_keys(keys: np.ndarray) -> Matches:
    """Return the row, the column and the score of each key from `select_keys` whose score is positive."""
    rows, ranks = (keys > _INDEX_MASK).nonzero()
    keys = keys[rows, ranks]
    return rows, ~keys & _INDEX_MASK, (keys >> _INDEX_BITS) / _SCORE_SCALE
