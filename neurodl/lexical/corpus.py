"""The TF-IDF vectors of a `text_search`, which its kNN join and its aggregator share."""

import numpy as np
from scipy.sparse import csr_array

from neurodl.lexical.tfidf import TfidfVectorizer
from neurodl.runtime.execution import Execution

# A matrix with one vector per distinct text, and the row in it of each element of a column.
type ColumnVectors = tuple[csr_array, np.ndarray]


class CorpusCache:
    """An execution service that keeps the most recently fitted corpus."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._entry: tuple[np.ndarray, TfidfVectorizer, csr_array] | None = None

    def vectorize_columns(self, queries: np.ndarray, texts: np.ndarray) -> tuple[ColumnVectors, ColumnVectors]:
        """Return the vectors of two columns of string codes. The corpus is the set of distinct `texts`."""
        self._execution.check_limits("indexing texts")
        dictionary = self._execution.dictionary
        query_codes, query_rows = np.unique(queries, return_inverse=True)
        text_codes, text_rows = np.unique(texts, return_inverse=True)
        if (entry := self._entry) is None or not np.array_equal(entry[0], text_codes):
            entry = self._entry = (
                text_codes,
                *TfidfVectorizer.fit_transform(dictionary.get_objects(text_codes).tolist()),
            )
        query_vectors = entry[1].transform_texts(dictionary.get_objects(query_codes).tolist())
        return (query_vectors, query_rows), (entry[2], text_rows)
