"""Blocking: selects, from a set of pairs of texts, those in which one text is among the other's most similar."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.sparse import csr_array

from neurodl.lexical.search import BLOCK_SIZE, select_keys, unpack_keys
from neurodl.lexical.tfidf import TfidfVectorizer

# The weight of the embeddings' cosine in a similarity. The cosine of the TF-IDF vectors has the remaining weight.
_EMBEDDING_WEIGHT = 1 / 3
# A block scores each of its rows against the neighbours of all of them, so this bounds the scores per edge.
_MAX_BLOCK_ROWS = 64


class PairGraph:
    """An undirected graph over `texts`, with an edge for each pair of indices in `left` and `right`."""

    def __init__(self, texts: list[str], left: np.ndarray, right: np.ndarray) -> None:
        self.texts, self._left, self._right = texts, left, right
        self._adjacency = self._build_adjacency(left, right)

    def keeps_all_pairs(self, k: int) -> bool:
        """Return whether each pair has a text with at most `k` neighbours, so that similarities do not matter."""
        exceeds_k = np.diff(self._adjacency.indptr) > k
        return not (exceeds_k[self._left] & exceeds_k[self._right]).any()

    def mark_nearest_pairs(self, embeddings: np.ndarray, k: int, check_limits: Callable[[str], None]) -> np.ndarray:
        """Return a mask of the pairs in which one text is among the `k` most similar neighbours of the other.

        `embeddings` has a unit vector for each text. Ties go to the lowest index.
        """
        vectors, edges = TfidfVectorizer.fit_transform(self.texts)[1], []
        for rows in self._iter_blocks():
            check_limits("ranking candidate pairs")
            block = self._adjacency[rows]
            neighbours, columns = np.unique(block.indices.astype(np.int64), return_inverse=True)
            is_edge = csr_array((block.data, columns, block.indptr)).toarray()
            scores = (1 - _EMBEDDING_WEIGHT) * (vectors[neighbours] @ vectors[rows].T).toarray().T
            scores += _EMBEDDING_WEIGHT * (embeddings[rows] @ embeddings[neighbours].T)
            # A similarity is at least -1, so only the pairs that are not edges have a score of 0.
            keys = select_keys((scores + 1.001) * is_edge / 2, neighbours, min(k, len(neighbours)))
            sources, targets, _ = unpack_keys(keys)
            edges.append((sources + rows.start, targets))
        nearest = self._build_adjacency(*map(np.concatenate, zip(*edges, strict=True)))
        return nearest[self._left, self._right]

    def _build_adjacency(self, sources: np.ndarray, targets: np.ndarray) -> csr_array:
        matrix = csr_array((np.ones(len(sources), bool), (sources, targets)), shape=(len(self.texts),) * 2)
        return matrix + matrix.T

    def _iter_blocks(self) -> Iterator[slice]:
        """Yield slices of rows that have at most `BLOCK_SIZE` scores, unless they are a single row."""
        offsets, text_count, start = self._adjacency.indptr, len(self.texts), 0
        while start < text_count:
            size = min(_MAX_BLOCK_ROWS, text_count - start)
            while size > 1 and size * min(int(offsets[start + size] - offsets[start]), text_count) > BLOCK_SIZE:
                size //= 2
            yield slice(start, start + size)
            start += size
