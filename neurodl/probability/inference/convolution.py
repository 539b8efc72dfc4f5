"""Batched convolution: computes the distributions of many sums of independent discrete terms."""

from functools import reduce
from operator import or_

import numpy as np
from msgspec import Struct

from neurodl.columns.groups import argsort_rows, concatenate_ranges, group_rows, mark_run_starts
from neurodl.errors import LimitError
from neurodl.probability.graph.problem import MIN_PROBABILITY
from neurodl.runtime.execution import Execution

# The limit on the outcomes of one aggregate, summed over its groups.
MAX_OUTCOMES = 20_000_000
# Two terms with more pairs of outcomes than this are convolved separately, as dense arrays.
MIN_DENSE_PAIRS = 512
# A sum whose range of totals is wider than this is considered for `_sum_sequentially`.
MIN_WIDE_SPAN = 4096
OPERATION_NAME = "summing uncertain values"


class Distributions(Struct, eq=False):
    """Discrete distributions, with one row per outcome, sorted by term and value. Term ids start at 0."""

    term_ids: np.ndarray
    values: np.ndarray
    # None if only the support is needed.
    weights: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray | slice) -> Distributions:
        weights = None if self.weights is None else self.weights[rows]
        return Distributions(self.term_ids[rows], self.values[rows], weights)

    def merge_duplicates(self) -> Distributions:
        """Return the outcomes sorted, with the weights of duplicates added."""
        groups, first_indices = group_rows([self.term_ids, self.values], len(self.term_ids))
        weights = None if self.weights is None else np.maximum(np.bincount(groups, self.weights), MIN_PROBABILITY)
        return Distributions(self.term_ids[first_indices], self.values[first_indices], weights)


def sum_distributions(outcomes: Distributions, sum_ids: np.ndarray, execution: Execution) -> Distributions:
    """Return the distribution of each sum, with the sum's id as its term id. `sum_ids` is per term, and ascending."""
    starts, sizes, spans = _get_extents(outcomes)
    first_indices = mark_run_starts(sum_ids).nonzero()[0]
    sum_spans, outcome_counts = np.add.reduceat(spans, first_indices), np.add.reduceat(sizes, first_indices)
    # Tree reduction costs O(span**2), and sequential summation O(span * outcome count).
    max_outcome_bits = np.minimum(np.add.reduceat(np.log2(sizes), first_indices), np.log2(MAX_OUTCOMES))
    is_wide = (np.log2(sum_spans) <= max_outcome_bits) & (sum_spans > np.maximum(MIN_WIDE_SPAN, 4 * outcome_counts))
    if not is_wide.any():
        return _sum_by_tree_reduction(outcomes, sum_ids, execution)
    counts = np.diff(first_indices, append=len(sum_ids))
    is_narrow = ~is_wide.repeat(counts)
    renumbered = Distributions((is_narrow.cumsum() - 1)[outcomes.term_ids], outcomes.values, outcomes.weights)
    chunks = [_sum_by_tree_reduction(renumbered[is_narrow[outcomes.term_ids]], sum_ids[is_narrow], execution)]
    outcome_count = len(chunks[0].term_ids)
    for first, count in zip(first_indices[is_wide].tolist(), counts[is_wide].tolist(), strict=True):
        terms = [outcomes[starts[term] : starts[term] + sizes[term]] for term in range(first, first + count)]
        chunks.append(_sum_sequentially(terms, sum_ids[first], execution))
        outcome_count += len(chunks[-1].term_ids)
        check_outcome_count(outcome_count)
    return _concatenate_sorted(chunks)


def _get_extents(outcomes: Distributions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each term's first row, row count and span of values."""
    sizes = np.bincount(outcomes.term_ids)
    starts = sizes.cumsum() - sizes
    return starts, sizes, outcomes.values[starts + sizes - 1] - outcomes.values[starts] + 1.0


def _concatenate_sorted(chunks: list[Distributions]) -> Distributions:
    terms, values = np.concatenate([c.term_ids for c in chunks]), np.concatenate([c.values for c in chunks])
    weights = [chunk.weights for chunk in chunks if chunk.weights is not None]
    return Distributions(terms, values, np.concatenate(weights) if weights else None)[argsort_rows([terms], len(terms))]


def check_outcome_count(outcome_count: float) -> None:
    if outcome_count > MAX_OUTCOMES:
        raise LimitError(
            f"a sum or count of uncertain tuples has more than {MAX_OUTCOMES:,} outcomes. Compute an expectation with "
            "`weighted_sum!`, make model answers certain with `decide = true`, or estimate with `--provenance sample`"
        )


def _sum_sequentially(terms: list[Distributions], sum_id: int, execution: Execution) -> Distributions:
    # `reachable` is a bitset of the possible totals. `weights[0]` belongs to the total `offset`.
    reachable, weights, offset = 1, np.ones(1), 0
    for term in terms:
        execution.check_limits(OPERATION_NAME)
        shifts = (term.values - term.values[0]).tolist()
        reachable = reduce(or_, (reachable << shift for shift in shifts))
        if term.weights is not None:
            previous_weights, weights = weights, np.zeros(len(weights) + shifts[-1])
            for shift, weight in zip(shifts, term.weights.tolist(), strict=True):
                weights[shift : shift + len(previous_weights)] += weight * previous_weights
            keep_mask = weights >= np.finfo(np.float64).smallest_normal
            start = int(keep_mask.argmax())
            weights, offset = weights[start : len(keep_mask) - keep_mask[::-1].argmax()], offset + start
    bitset_bytes = np.frombuffer(reachable.to_bytes(reachable.bit_length() // 8 + 1, "little"), dtype=np.uint8)
    totals = np.unpackbits(bitset_bytes, bitorder="little").nonzero()[0]
    result = Distributions(np.full(len(totals), sum_id), totals + sum(term.values[0] for term in terms))
    if terms[0].weights is not None:
        result.weights = _gather_weights(totals, weights, offset)
    return result


def _gather_weights(totals: np.ndarray, window: np.ndarray, offset: int) -> np.ndarray:
    """Return the weight of each total. `window` starts at the total `offset`; weights outside it have underflowed."""
    in_window = (totals >= offset) & (totals < offset + len(window))
    return np.maximum(window.take(totals - offset, mode="clip") * in_window, MIN_PROBABILITY)


def _sum_by_tree_reduction(outcomes: Distributions, sum_ids: np.ndarray, execution: Execution) -> Distributions:
    while True:
        is_first = mark_run_starts(sum_ids)
        if is_first.all():
            return Distributions(sum_ids[outcomes.term_ids], outcomes.values, outcomes.weights)
        indices = np.arange(len(sum_ids))
        is_second = (indices - np.maximum.accumulate(indices * is_first)) & 1 == 1
        outcomes, sum_ids = _sum_adjacent_pairs(outcomes, is_second, execution), sum_ids[~is_second]


def _sum_adjacent_pairs(outcomes: Distributions, is_second: np.ndarray, execution: Execution) -> Distributions:
    """Add each term that is marked in `is_second` to the term before it."""
    starts, sizes, spans = _get_extents(outcomes)
    result_ids = (~is_second).cumsum() - 1
    is_unpaired = ~is_second & ~np.roll(is_second, -1)
    right_terms = is_second.nonzero()[0]
    left_terms = right_terms - 1
    pair_counts, pair_spans = sizes[left_terms] * sizes[right_terms], spans[left_terms] + spans[right_terms]
    is_dense = (pair_counts > MIN_DENSE_PAIRS) & (pair_spans < np.minimum(pair_counts, MAX_OUTCOMES))
    check_outcome_count((pair_counts[~is_dense].sum() + pair_spans[is_dense].sum()) / 2)
    rows = concatenate_ranges(starts[left_terms[~is_dense]], sizes[left_terms[~is_dense]])
    right_term_ids = outcomes.term_ids[rows] + 1
    left = outcomes[rows.repeat(sizes[right_term_ids])]
    right = outcomes[concatenate_ranges(starts[right_term_ids], sizes[right_term_ids])]
    weights = None if left.weights is None else left.weights * right.weights
    sparse_sums = Distributions(left.term_ids, left.values + right.values, weights).merge_duplicates()
    chunks = [outcomes[is_unpaired[outcomes.term_ids]], sparse_sums]
    for term in left_terms[is_dense].tolist():
        execution.check_limits(OPERATION_NAME)
        middle = starts[term + 1]
        chunks.append(_convolve_pair(outcomes[starts[term] : middle], outcomes[middle : middle + sizes[term + 1]]))
    result = _concatenate_sorted(chunks)
    result.term_ids = result_ids[result.term_ids]
    return result


def _convolve_pair(left: Distributions, right: Distributions) -> Distributions:
    offsets = [operand.values - operand.values[0] for operand in (left, right)]
    span = int(offsets[0][-1] + offsets[1][-1]) + 1
    if len(left.values) + len(right.values) > span and all(p[-1] < len(p) for p in offsets):
        reachable = np.arange(span)
    else:
        # The FFT convolves integer counts, so rounding at 0.5 recovers the exact support.
        fft_size = 1 << span.bit_length()
        a, b = (np.fft.rfft(np.bincount(operand), fft_size) for operand in offsets)
        reachable = (np.fft.irfft(a * b, fft_size) > 0.5).nonzero()[0]
    result = Distributions(np.full(len(reachable), left.term_ids[0]), reachable + left.values[0] + right.values[0])
    if left.weights is not None and right.weights is not None:
        # Underflowed tails make up most of a long sum and contribute nothing, so they are trimmed.
        dense_weights, offset = [], 0
        for operand, weights in zip(offsets, (left.weights, right.weights), strict=True):
            keep_mask = weights > MIN_PROBABILITY
            dense_weights.append(np.bincount(operand[keep_mask] - operand[keep_mask][0], weights[keep_mask]))
            offset += operand[keep_mask][0]
        result.weights = _gather_weights(reachable, np.convolve(dense_weights[0], dense_weights[1]), offset)
    return result
