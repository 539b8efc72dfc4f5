"""Lexical similarity without a model: TF-IDF vectors over words and character n-grams, and sparse top-k search.

Importing this package imports SciPy, so other packages import it on first use.
"""

from neurodl.lexical.search import SparseIndex, score_pairs
from neurodl.lexical.tfidf import TfidfVectorizer

__all__ = ["SparseIndex", "TfidfVectorizer", "score_pairs"]
