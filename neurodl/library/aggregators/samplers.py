"""`uniform` and `categorical`: seeded sampling with replacement, by inverting each group's cumulative weights."""

import numpy as np

from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.library.aggregators.core.exact_arithmetic import reduce_groups
from neurodl.library.aggregators.core.inputs import compute_marginals, create_output
from neurodl.values.types import Type


def sample_uniform(tuples: AggregateInput) -> AggregateOutput:
    tuples = tuples.drop_impossible()
    return _sample_rows(tuples, np.ones(len(tuples.groups), dtype=np.int64))


def sample_categorical(tuples: AggregateInput) -> AggregateOutput:
    tuples, weights = compute_marginals(tuples, relative=True, allow_bounds=True)
    # With integer weights, one cumulative sum serves all groups without rounding errors between them.
    max_weights = reduce_groups(np.maximum, weights, tuples.groups, tuples.group_count, np.finfo(np.float64).tiny)
    integer_weights = np.ceil(weights / max_weights[tuples.groups] * 2**32).astype(np.int64)
    return _sample_rows(tuples, np.maximum(integer_weights, 1))


def _sample_rows(tuples: AggregateInput, integer_weights: np.ndarray) -> AggregateOutput:
    """Keep the `k` sampled tuples of each group. They depend only on the seed and its group's key and tuples."""
    from neurodl.values.hashing import hash_rows

    k = min(max(tuples.parameters["k"], 0), len(integer_weights))
    order = tuples.get_canonical_order()
    sizes = np.bincount(tuples.groups, minlength=tuples.group_count)
    keep_mask = sizes[tuples.groups] <= k
    sampled_groups = (sizes > k).nonzero()[0]
    groups, draw_indices = sampled_groups.repeat(k), np.tile(np.arange(k), len(sampled_groups))
    columns, types = [*(key[groups] for key in tuples.keys), draw_indices], [*tuples.key_types, Type.USIZE]
    hashes = hash_rows(tuples.execution.dictionary, columns, types, len(groups), tuples.execution.options.seed)
    cumulative_weights = np.concatenate([[0], integer_weights[order].cumsum()])
    ends = sizes.cumsum()
    low, high = cumulative_weights[ends - sizes][groups], cumulative_weights[ends][groups]
    samples = low + (hashes >> 1).astype(np.int64) % (high - low)
    keep_mask[order[cumulative_weights.searchsorted(samples, "right") - 1]] = True
    tuples = tuples.take_rows(keep_mask)
    return create_output(tuples.groups, tuples.vars, tuples.tags)
