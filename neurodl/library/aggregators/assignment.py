"""`max_weight_matching`: the Hungarian method on SciPy's sparse graphs, with many augmenting paths per phase.

SciPy's own sparse solver takes time quadratic in the number of vertices, however few edges there are.
"""

import math

import numpy as np

from neurodl.columns.groups import argsort_rows, group_rows
from neurodl.errors import DataError
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.library.aggregators.core.exact_arithmetic import reduce_groups
from neurodl.library.aggregators.core.inputs import create_output, mark_row_changes
from neurodl.runtime.execution import Execution

# Weights are scaled to integers of this many bits, so that all arithmetic on them is exact in float64.
_WEIGHT_BITS = 50


def aggregate_max_weight_matching(tuples: AggregateInput) -> AggregateOutput:
    """Select the matched tuples. They are sorted by value first, so that row order cannot decide a tie."""
    tuples, execution = tuples.drop_impossible(), tuples.execution
    weights = execution.dictionary.decode_values(tuples.vars[0], tuples.var_types[0]).astype(np.float64)
    if (weights == math.inf).any():
        raise DataError(f"{tuples.span}: a weight of `max_weight_matching` is infinite; filter out the infinite values")
    tuples, weights = tuples.take_rows(weights > 0), weights[weights > 0]
    keys = map(execution.dictionary.get_sort_keys, tuples.keys, tuples.key_types)
    group_ranks = group_rows(list(keys), tuples.group_count)[0][tuples.groups]
    left, right = (group_rows([group_ranks, key], len(weights))[0] for key in tuples.get_arg_keys())
    # Only the heaviest tuple of each pair is an edge.
    edges = argsort_rows([left, right, *tuples.get_var_keys(descending=True)], len(weights))
    edges = edges[mark_row_changes(left[edges], right[edges])]
    if len(edges):
        exponents = np.frexp(reduce_groups(np.maximum, weights, tuples.groups, tuples.group_count, 0))[1]
        weights = np.ceil(np.ldexp(weights, _WEIGHT_BITS - exponents[tuples.groups]))
        edges = edges[_find_matching(left[edges], right[edges], weights[edges], execution)]
    tuples = tuples.take_rows(edges)
    return create_output(tuples.groups, tuples.args + tuples.vars, tuples.tags)


def _find_matching(left: np.ndarray, right: np.ndarray, weights: np.ndarray, execution: Execution) -> np.ndarray:
    """Return a mask of the edges in a maximum-weight matching. Each side's vertices are numbered from 0.

    Every left vertex gets a private right vertex at weight 0, and is matched in the end. The duals of an edge's
    vertices sum to at least its weight, with equality if it is matched, and a free right vertex has the dual 0.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import dijkstra, maximum_flow

    edge_count, left_count = len(left), int(left.max()) + 1
    vertex_count = 2 * left_count + int(right.max()) + 1
    left = np.append(left, np.arange(left_count)).astype(np.int32)
    right = np.append(right + 2 * left_count, np.arange(left_count, 2 * left_count)).astype(np.int32)
    weights = np.append(weights, np.zeros(left_count))
    duals = reduce_groups(np.maximum, weights, left, vertex_count, 0)
    is_left, is_matched = np.arange(vertex_count) < left_count, np.zeros(len(left), dtype=bool)
    source, sink, shape = vertex_count, vertex_count + 1, (vertex_count + 2,) * 2
    while np.count_nonzero(is_matched) < left_count:
        execution.check_limits("computing a maximum-weight matching")
        is_free = np.ones(vertex_count, dtype=bool)
        is_free[left[is_matched]] = is_free[right[is_matched]] = False
        free_left, free_right = (is_free & is_left).nonzero()[0], (is_free & ~is_left).nonzero()[0]
        # Arcs point away from the free right vertices. Shifting the duals by the distances from those vertices gives
        # every free left vertex an augmenting path without slack.
        tails, heads = np.where(is_matched, left, right), np.where(is_matched, right, left)
        slacks = duals[left] + duals[right] - weights
        distances = dijkstra(csr_array((slacks, (tails, heads)), shape), indices=free_right, min_only=True)
        duals += np.where(is_left, -1, 1) * distances[:vertex_count]
        tight = (duals[left] + duals[right] == weights).nonzero()[0]
        # A maximum flow selects vertex-disjoint paths.
        arcs = (
            np.concatenate([tails[tight], np.full(len(free_right), source), free_left]).astype(np.int32),
            np.concatenate([heads[tight], free_right, np.full(len(free_left), sink)]).astype(np.int32),
        )
        flow = maximum_flow(csr_array((np.ones(len(arcs[0]), np.int32), arcs), shape), source, sink).flow
        is_matched[tight] ^= flow[tails[tight], heads[tight]] > 0
    return is_matched[:edge_count]
