"""TF-IDF vectors of texts, as the rows of a sparse matrix."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count, repeat

import numpy as np
from msgspec import Struct
from scipy.sparse import csr_array

from neurodl.lexical.features import extract_features, split_tokens


class TfidfVectorizer(Struct, frozen=True, eq=False):
    """The statistics of a corpus. No vector depends on the order of the corpus or on the other texts of a call.

    A feature's weight is `(1 + log(tf)) * (1 + log((1 + text_count) / (1 + df)))`, and a vector has unit length.
    """

    # The column of each feature, in sorted order.
    vocabulary: dict[str, int]
    document_frequencies: np.ndarray
    text_count: int

    @classmethod
    def fit_transform(cls, texts: Sequence[str]) -> tuple[TfidfVectorizer, csr_array]:
        """Return the vectorizer of the corpus `texts`, and the vector of each text."""
        counts, features = _count_features(texts)
        frequencies = np.bincount(counts.indices, minlength=len(features))
        vectorizer = cls(dict(zip(features, count())), frequencies, len(texts))
        return vectorizer, vectorizer._weight_counts(counts, frequencies)

    def transform_texts(self, texts: Sequence[str]) -> csr_array:
        """Return the vectors of `texts`. A feature outside the vocabulary has no column, but counts in the length."""
        counts, features = _count_features(texts)
        columns = np.fromiter(map(self.vocabulary.get, features, repeat(-1)), np.int32, len(features))
        vectors = self._weight_counts(counts, np.append(self.document_frequencies, 0)[columns])
        vectors.data[columns[vectors.indices] < 0] = 0
        vectors.eliminate_zeros()
        shape = len(texts), len(self.vocabulary)
        return csr_array((vectors.data, columns[vectors.indices], vectors.indptr), shape=shape)

    def _weight_counts(self, counts: csr_array, frequencies: np.ndarray) -> csr_array:
        """Convert `counts` to unit vectors in place, given the document frequency of each column."""
        weights = np.log(counts.data, out=counts.data)
        weights += 1
        weights *= (1 + np.log((1 + self.text_count) / (1 + frequencies)))[counts.indices]
        squares = csr_array((np.square(weights), counts.indices, counts.indptr), shape=counts.shape)
        weights /= np.sqrt(squares @ np.ones(counts.shape[1])).repeat(np.diff(counts.indptr))
        return counts


def _count_features(texts: Sequence[str]) -> tuple[csr_array, list[str]]:
    """Return the count of each feature in each text, with sorted indices, and the sorted features."""
    token_counts, tokens = _count_terms(texts, split_tokens)
    feature_counts, features = _count_terms(tokens, extract_features)
    order = sorted(range(len(features)), key=features.__getitem__)
    # Transposing sorts the indices in linear time.
    counts = (feature_counts.T.tocsr()[order] @ token_counts.T.tocsr()).T.tocsr()
    return counts, list(map(features.__getitem__, order))


def _count_terms(texts: Iterable[str], split_text: Callable[[str], list[str]]) -> tuple[csr_array, list[str]]:
    """Return a matrix with an entry of 1 for each occurrence of a term in a text, and the term of each column."""
    column_by_term: dict[str, int] = defaultdict(count().__next__)
    get_column, offsets = column_by_term.__getitem__, [0]
    columns: list[int] = []
    for terms in map(split_text, texts):
        columns += map(get_column, terms)
        offsets.append(len(columns))
    entries = np.ones(len(columns)), np.array(columns, np.int32), np.array(offsets, np.int32)
    return csr_array(entries, shape=(len(offsets) - 1, len(column_by_term))), list(column_by_term)
