"""The part of a kNN join that is specific to `text_search`: it finds the corpus, and searches an inverted index."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from neurodl.columns.groups import concatenate_ranges
from neurodl.columns.index import CsrIndex
from neurodl.evaluator.threads import get_thread_count, run_in_threads
from neurodl.lexical import SparseIndex
from neurodl.lexical.corpus import CorpusCache
from neurodl.runtime.execution import Execution

# The number of queries that a thread takes at a time.
BATCH_ROWS = 256
_MAX_PROBED_PAIRS = 1 << 20

type RowPairs = tuple[np.ndarray, np.ndarray]
# Maps left and right rows, which are broadcast together, to a mask of the pairs that satisfy the join's comparisons.
type PairTest = Callable[[np.ndarray, np.ndarray], np.ndarray]


def iter_text_pairs(
    texts: Sequence[np.ndarray],
    buckets: Sequence[np.ndarray],
    corpus_side: int,
    cells: list[RowPairs],
    k: int,
    test_pairs: PairTest | None,
    execution: Execution,
) -> Iterator[RowPairs]:
    """Yield each left row of `cells` with its `k` best right rows. Ties go to the earliest row of the cell.

    `texts` and `buckets` have a column for each side. The aggregator takes its corpus from the pairs that it receives,
    so every row of `corpus_side` that has a pair at all is also yielded once.
    """
    witnesses = _find_witnesses(buckets, corpus_side, test_pairs, execution)
    yield witnesses
    corpus_rows = witnesses[corpus_side]
    if not (cells and len(corpus_rows)):
        return
    cache = execution.service(CorpusCache)
    queries, (corpus, indices) = cache.vectorize_columns(texts[1 - corpus_side], texts[corpus_side][corpus_rows])
    # A row without a pair gets an arbitrary vector, since `test_pairs` rejects all its pairs.
    vector_by_row = np.zeros(len(texts[corpus_side]), dtype=np.int64)
    vector_by_row[corpus_rows] = indices
    sides = queries, (corpus, vector_by_row)
    (left_vectors, left_indices), (right_vectors, right_indices) = sides if corpus_side else sides[::-1]

    def search_cell(left_rows: np.ndarray, right_rows: np.ndarray) -> list[RowPairs]:
        index, results = SparseIndex(right_vectors[right_indices[right_rows]]), []

        def search_batch(rows: np.ndarray) -> None:
            execution.check_limits("searching texts")
            get_mask = (lambda block: test_pairs(rows[block, None], right_rows)) if test_pairs else None
            query_rows, columns, _ = index.find_top_k(left_vectors[left_indices[rows]], k, get_mask)
            results.append((rows[query_rows], right_rows[columns]))

        batches = np.split(left_rows, range(BATCH_ROWS, len(left_rows), BATCH_ROWS))
        run_in_threads(search_batch, batches, min(get_thread_count(execution), len(batches)), execution)
        return results

    for cell in cells:
        yield from search_cell(*cell)


def _find_witnesses(
    buckets: Sequence[np.ndarray], side: int, test_pairs: PairTest | None, execution: Execution
) -> RowPairs:
    """Return one pair for each row of `side` that has any, by probing the other side in batches of doubling size."""
    # In a random order, a comparison such as `a < b` finds a partner after few probes.
    shuffled = np.random.default_rng(0).permutation(len(buckets[1 - side]))
    index = CsrIndex(buckets[1 - side][shuffled], max(int(column.max()) for column in buckets) + 1)
    starts, sizes = index.starts[buckets[side]], index.sizes[buckets[side]]
    partners, offset, width = np.full(len(sizes), -1), 0, 1
    pending = sizes.nonzero()[0]
    while len(pending):
        execution.check_limits("searching texts")
        counts = np.minimum(sizes[pending] - offset, width)
        rows, others = (
            pending.repeat(counts),
            shuffled[index.order[concatenate_ranges(starts[pending] + offset, counts)]],
        )
        mask = slice(None) if test_pairs is None else test_pairs(others, rows) if side else test_pairs(rows, others)
        partners[rows[mask]] = others[mask]
        offset, width = offset + width, min(2 * width, _MAX_PROBED_PAIRS // len(pending) + 1)
        pending = pending[(partners[pending] < 0) & (sizes[pending] > offset)]
    rows = (partners >= 0).nonzero()[0]
    return (partners[rows], rows) if side else (rows, partners[rows])
