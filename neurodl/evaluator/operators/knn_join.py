"""An exact k-nearest-neighbour join, as blocked matrix products that keep about the `k` best scores of each row."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce

import numpy as np

from neurodl.columns.groups import argsort_rows, group_rows
from neurodl.columns.index import CsrIndex
from neurodl.columns.table import Table
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.storage.tagged_tables import filter_table, zip_tables
from neurodl.plan.knn_join import KnnJoin
from neurodl.runtime.execution import Execution
from neurodl.values.vectors import get_tensor_arrays, normalize_vectors

# The maximum rows and entries of one block of the score matrix.
BLOCK_ROWS = 1024
BLOCK_CELLS = 1 << 22
# With fewer pairs, returning all of them is faster than setting up a matrix product.
MIN_PRODUCT_PAIRS = 1024

_OPERATORS = {"!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

type RowPairs = tuple[np.ndarray, np.ndarray]
# The sort keys of the left rows, a comparison operator, and the sort keys of the right rows.
type RankComparison = tuple[np.ndarray, Callable[[np.ndarray, np.ndarray], np.ndarray], np.ndarray]


def evaluate_knn_join(node: KnnJoin, left: Table, right: Table, context: EvaluationContext) -> Table:
    provenance = context.provenance
    left, right = (
        filter_table(side, provenance.get_possible_mask(side.tags)) if side.tags is not None and side.size else side
        for side in (left, right)
    )
    if not (left.size and right.size):
        return Table.create_empty(len(context.specs[node.relation].types))
    left_rows, right_rows = map(np.concatenate, zip(*_iter_pairs(node, left, right, context), strict=True))
    if node.corpus_side is not None:
        # A pair that only supplies the corpus may also be among the best.
        distinct = group_rows([left_rows, right_rows], len(left_rows))[1]
        left_rows, right_rows = left_rows[distinct], right_rows[distinct]
    return zip_tables(left.take_rows(left_rows), right.take_rows(right_rows), provenance)


def _can_prune_by_cosine(node: KnnJoin, left: Table, right: Table, context: EvaluationContext) -> bool:
    """Return whether a pair can be dropped when its left row has `k` other pairs with a higher cosine."""
    tagged_count = (left.tags is not None) + (right.tags is not None)
    if node.uses_soft_eq and (tagged_count or context.plan.evidence or context.provenance.report_kind != "probability"):
        return False
    # If both sides are uncertain, the two rows of a pair may be mutually exclusive.
    return tagged_count < 2 and all(
        len(columns) == len(side.columns)
        or len(group_rows([side.columns[index] for index in columns], side.size)[1]) == side.size
        for side, columns in zip((left, right), node.identity_columns, strict=True)
    )


def _iter_pairs(node: KnnJoin, left: Table, right: Table, context: EvaluationContext) -> Iterator[RowPairs]:
    """Yield the candidate pairs as arrays of left and right row indices.

    Rows are paired within a *bucket*, which has one tensor shape and join key. The right rows of a bucket are split
    into *cells* by group key, and each left row needs `k` neighbours in each cell.
    """
    execution, k, types = context.execution, node.parameters["k"], context.specs[node.source].types

    def concatenate_columns(left_column: int, right_column: int) -> np.ndarray:
        return np.concatenate([left.columns[left_column], right.columns[right_column]])

    operands = concatenate_columns(*node.compared_columns)
    if node.corpus_side is None:
        arrays, shapes = get_tensor_arrays(execution.dictionary, operands)
    else:
        shapes = np.zeros_like(operands)
    join_keys = [concatenate_columns(*columns) for columns in node.join_columns]
    bucket_ids, first_rows = group_rows([shapes, *join_keys], len(shapes))
    left_buckets, right_buckets = np.split(bucket_ids, [left.size])
    group_keys = [right.columns[column] for column in node.right_group_columns]
    cell_ids, cell_first_rows = group_rows([right_buckets, *group_keys], right.size)
    buckets, cells = CsrIndex(left_buckets, len(first_rows)), CsrIndex(cell_ids, len(cell_first_rows))
    cell_buckets = right_buckets[cell_first_rows]
    is_large = (cells.sizes > k) & (cells.sizes * buckets.sizes[cell_buckets] >= MIN_PRODUCT_PAIRS)
    is_large &= k > 0 and _can_prune_by_cosine(node, left, right, context)

    # A small cell yields all its pairs.
    small_rows = (~is_large[cell_ids] & (k > 0)).nonzero()[0]
    small_buckets = right_buckets[small_rows]
    yield buckets.order[buckets.get_positions(small_buckets)], small_rows.repeat(buckets.sizes[small_buckets])

    comparisons: list[RankComparison] = []
    for left_column, name, right_column in node.comparisons:
        ranks = execution.dictionary.get_sort_keys(concatenate_columns(left_column, right_column), types[left_column])
        comparisons.append((ranks[: left.size], _OPERATORS[name], ranks[left.size :]))
    if node.corpus_side is not None:
        from neurodl.evaluator.operators.text_join import iter_text_pairs

        right_types = context.specs[node.right_relation].types
        keys = [execution.dictionary.get_sort_keys(right.columns[i], right_types[i]) for i in node.right_order_columns]
        ordered_rows = np.split(argsort_rows([cell_ids, *keys], right.size), cells.starts[1:])
        large_cells = [(buckets.get_rows(cell_buckets[cell]), ordered_rows[cell]) for cell in is_large.nonzero()[0]]
        sides = np.split(operands, [left.size]), (left_buckets, right_buckets)
        test_pairs = partial(_test_pairs, comparisons) if comparisons else None
        yield from iter_text_pairs(*sides, node.corpus_side, large_cells, k, test_pairs, execution)
        return
    if shapes.any():
        key_ids = group_rows(join_keys, len(shapes))[0][first_rows]
        yield from _pair_unequal_shapes(buckets, right_buckets, key_ids, comparisons, execution)
    get_left_vectors = lru_cache(1)(lambda bucket: normalize_vectors(arrays[buckets.get_rows(bucket)], np.float32))
    for cell in is_large.nonzero()[0]:
        left_rows, right_rows = buckets.get_rows(cell_buckets[cell]), cells.get_rows(cell)
        vectors = normalize_vectors(arrays[left.size + right_rows], np.float32)
        if (is_zero := np.isnan(vectors[:, 0])).any():
            vectors, right_rows = vectors[~is_zero], right_rows[~is_zero]
        for start in range(0, len(left_rows), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            tests = [(lefts[left_rows[block]], test, rights[right_rows]) for lefts, test, rights in comparisons]
            rows, columns = _find_top_k(get_left_vectors(cell_buckets[cell])[block], vectors, k, tests, execution)
            yield left_rows[block][rows], right_rows[columns]


def _test_pairs(tests: list[RankComparison], left_rows: np.ndarray, right_rows: np.ndarray) -> np.ndarray:
    return reduce(operator.and_, (test(lefts[left_rows], rights[right_rows]) for lefts, test, rights in tests))


def _pair_unequal_shapes(
    buckets: CsrIndex, right_buckets: np.ndarray, key_ids: np.ndarray, tests: list[RankComparison], execution: Execution
) -> Iterator[RowPairs]:
    """Pair each left row with one matching right row of another shape, so that the aggregator reports the mismatch.

    `key_ids` identifies the join key of each bucket.
    """
    has_several_shapes = np.bincount(key_ids)[key_ids] > 1
    for bucket in (has_several_shapes & (buckets.sizes > 0)).nonzero()[0]:
        right_rows = ((key_ids[right_buckets] == key_ids[bucket]) & (right_buckets != bucket)).nonzero()[0]
        for row in buckets.get_rows(bucket) if len(right_rows) else ():
            execution.check_limits("finding nearest neighbours")
            matches = right_rows[_test_pairs(tests, row, right_rows)] if tests else right_rows
            yield np.full(min(len(matches), 1), row), matches[:1]


def _find_top_k(
    left: np.ndarray, right: np.ndarray, k: int, tests: Sequence[RankComparison], execution: Execution
) -> RowPairs:
    """Return, for each left vector, the right vectors that score at least its `k`th best, up to rounding error."""
    # The error of a float32 product of unit vectors is under half of this, so no true neighbour or tie is lost.
    tolerance = (left.shape[1] + 8) * float(np.finfo(np.float32).eps) * 2
    thresholds = np.full(len(left), -2, dtype=np.float32)
    rows, columns, top_scores = np.zeros(0, dtype=np.int64), np.zeros(0, dtype=np.int64), thresholds[:0]
    block_size = max(BLOCK_CELLS // len(left), k)
    buffer = np.empty(len(left) * min(block_size, len(right)), dtype=np.float32)
    for start in range(0, len(right), block_size):
        execution.check_limits("finding nearest neighbours")
        right_block = right[start : start + block_size]
        scores = np.matmul(left, right_block.T, out=buffer[: len(left) * len(right_block)].reshape(len(left), -1))
        for left_ranks, test, right_ranks in tests:
            np.putmask(scores, ~test(left_ranks[:, None], right_ranks[start : start + block_size]), -np.inf)
        hits = scores >= thresholds[:, None]
        # After the first block, the thresholds usually leave so few hits that no partition is needed.
        if np.count_nonzero(hits) > 4 * k * len(left):
            thresholds = np.fmax(thresholds, np.partition(scores, -k, axis=1)[:, -k] - tolerance)
            hits = scores >= thresholds[:, None]
        indices = np.flatnonzero(hits)
        rows = np.concatenate([rows, indices // len(right_block)])
        columns = np.concatenate([columns, indices % len(right_block) + start])
        top_scores = np.concatenate([top_scores, scores.ravel()[indices]])

        order, sizes = np.lexsort((top_scores, rows)), np.bincount(rows, minlength=len(left))
        has_k_matches = sizes >= k
        kth_scores = top_scores[order[sizes.cumsum()[has_k_matches] - k]]
        thresholds[has_k_matches] = np.fmax(thresholds[has_k_matches], kth_scores - tolerance)
        keep_mask = top_scores >= thresholds[rows]
        rows, columns, top_scores = rows[keep_mask], columns[keep_mask], top_scores[keep_mask]
    return rows, columns
