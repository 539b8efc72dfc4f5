"""Edit distances and similarities of strings, which RapidFuzz computes on Unicode characters."""

from functools import partial

import numpy as np

from neurodl.foreign.function import Function, KernelResult
from neurodl.foreign.signatures import CallSite, Signature
from neurodl.library.builtins.kernels.distinct import deduplicate_rows, scatter_results, to_constant_columns
from neurodl.values.types import Type


def _compare_strings(metric_name: str, call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    from rapidfuzz import distance, process

    metric, (rows, inverse) = getattr(distance, metric_name), deduplicate_rows(arguments)
    left, right = to_constant_columns(call_site, rows)
    if call_site.types[-1] is Type.USIZE:
        return scatter_results((process.cpdist(left, right, scorer=metric.distance, dtype=np.int64), None), inverse)
    scores = process.cpdist(left, right, scorer=metric.similarity, dtype=np.float64)
    # As in DuckDB, two empty strings have no similarity.
    scores[rows[0] == call_site.run.dictionary.intern_objects([""])] = 0
    return scatter_results((scores, None), inverse)


FUNCTIONS = tuple(
    Function(name, (Signature((Type.STRING,) * 2, type_),), partial(_compare_strings, metric), doc, never_fails=True)
    for name, metric, type_, doc in [
        ("$levenshtein", "Levenshtein", Type.USIZE, "The fewest insertions, deletions and substitutions of characters"),
        ("$damerau_levenshtein", "DamerauLevenshtein", Type.USIZE, "Like `$levenshtein`, with transpositions"),
        ("$jaro_similarity", "Jaro", Type.F64, "The Jaro similarity, from 0 to 1. It is 0 if a string is empty"),
        ("$jaro_winkler_similarity", "JaroWinkler", Type.F64, "Like `$jaro_similarity`, with a bonus for a prefix"),
    ]
)
