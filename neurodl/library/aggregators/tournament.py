"""`sort_by`: a tournament sort with a comparator that is costly, such as a model, and may be inconsistent.

Each group has a winner tree over its distinct values, which finds the first in n - 1 comparisons and each further one
in at most log2(n). One round compares a whole level of all trees. The leaves are in the order of a content hash, which
also orders the two values of a comparison, so no answers can make the result depend on the order of the rows.
"""

from collections.abc import Callable

import numpy as np

from neurodl.columns.groups import concatenate_ranges, group_rows
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.library.aggregators.core import inputs
from neurodl.values.hashing import get_hash_sort_keys

# Maps two columns of encoded values to a mask of the rows in which the first value precedes the second.
type Comparator = Callable[[np.ndarray, np.ndarray], np.ndarray]


def aggregate_sort_by(tuples: AggregateInput) -> AggregateOutput:
    tuples, execution = tuples.drop_impossible(), tuples.execution
    [values], [type_], k = tuples.vars, tuples.var_types, tuples.parameters["k"]
    k = len(values) if k is None else min(k, len(values))
    hashes = get_hash_sort_keys(execution.dictionary, values, type_, execution.options.seed)
    leaf_ids, first_rows = group_rows([tuples.groups, hashes, values], len(values))
    trees = _WinnerTrees(values[first_rows], tuples.groups[first_rows], tuples.parameters["comparator"])
    # A value that was not extracted ranks last, after at least `k` tuples.
    ranks, tuple_counts = np.full(len(first_rows), k), np.bincount(leaf_ids)
    remaining_counts = np.minimum(np.bincount(tuples.groups, minlength=tuples.group_count), k)
    initial_call_count, groups = execution.stats.model_calls, remaining_counts.nonzero()[0]
    trees.play_all(groups)
    for rank in range(k):
        if execution.options.dry_run and execution.stats.model_calls > initial_call_count:
            with execution.stats.count_optional_calls():
                trees.request_worst_case(groups, remaining_counts[groups] - 1)
            k = 0
            break
        leaves = trees.get_winners(groups)
        ranks[leaves] = rank
        remaining_counts[groups] -= tuple_counts[leaves]
        is_active = remaining_counts[groups] > 0
        if not len(groups := groups[is_active]):
            break
        execution.check_limits(execution.operation_name)
        trees.remove_leaves(groups, leaves[is_active])
    order = tuples.argsort_by([ranks[leaf_ids], *tuples.get_arg_keys()])
    positions = inputs.get_group_positions(tuples.groups[order])
    tuples = tuples.take_rows(order[positions < k])
    return inputs.create_output(tuples.groups, [positions[positions < k], *tuples.args, *tuples.vars], tuples.tags)


class _WinnerTrees:
    """All trees in one array. A group of n values has nodes 1 to 2n - 1, and node i has children 2i and 2i + 1."""

    def __init__(self, values: np.ndarray, groups: np.ndarray, compare: Comparator) -> None:
        self._values, self._compare, self._sizes = values, compare, np.bincount(groups)
        self._offsets = self._sizes.cumsum() - self._sizes
        # By node: the index of the first value below it, or -1 if none is left.
        self._winners, leaves = np.full(2 * len(values), -1), np.arange(len(values))
        self._winners[self._offsets[groups] + self._sizes[groups] + leaves] = leaves

    def get_winners(self, groups: np.ndarray) -> np.ndarray:
        return self._winners[2 * self._offsets[groups] + 1]

    def play_all(self, groups: np.ndarray) -> None:
        sizes = self._sizes[groups]
        for level in reversed(range(int(sizes.max(initial=1) - 1).bit_length())):
            counts = (sizes - 2**level).clip(0, 2**level)
            self._play_nodes(groups.repeat(counts), concatenate_ranges(np.full(len(groups), 2**level), counts))

    def remove_leaves(self, groups: np.ndarray, leaves: np.ndarray) -> None:
        nodes = self._sizes[groups] + leaves - self._offsets[groups]
        self._winners[2 * self._offsets[groups] + nodes] = -1
        while (has_parent := nodes > 1).any():
            groups, nodes = groups[has_parent], nodes[has_parent] // 2
            self._play_nodes(groups, nodes)

    def _play_nodes(self, groups: np.ndarray, nodes: np.ndarray) -> None:
        bases = 2 * self._offsets[groups]
        first, second = np.sort([self._winners[bases + 2 * nodes + child] for child in (0, 1)], axis=0)
        if len(rows := (first >= 0).nonzero()[0]):
            rows = rows[self._compare(self._values[first[rows]], self._values[second[rows]])]
        second[rows] = first[rows]
        self._winners[bases + nodes] = second

    def request_worst_case(self, groups: np.ndarray, removal_counts: np.ndarray) -> None:
        """For a dry run: request as many new comparisons as `removal_counts` further winners can need."""
        sizes = self._sizes[groups]
        depths = np.ceil(np.log2(sizes)).astype(np.int64)
        counts = np.minimum(removal_counts * (depths - 1).clip(0), (sizes - 1) * (sizes - 2) // 2)
        if len(pairs := concatenate_ranges(np.zeros_like(counts), counts)):
            # These enumerate the pairs with `first > second`, which no tree compares.
            first, offsets = ((1 + np.sqrt(1 + 8 * pairs)) // 2).astype(np.int64), self._offsets[groups].repeat(counts)
            self._compare(self._values[offsets + first], self._values[offsets + pairs - first * (first - 1) // 2])
