"""`min`, `max`, `argmin`, `argmax`, `exists` and `forall`, over certain and uncertain tuples."""

import numpy as np

from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.library.aggregators.core.exact_arithmetic import reduce_groups
from neurodl.library.aggregators.core.inputs import (
    create_output,
    get_run_first_rows,
    mark_row_changes,
    merge_duplicates,
)
from neurodl.library.aggregators.core.possible_worlds import conjoin_negations, scan_conjunction


def aggregate_extremum(is_max: bool, tuples: AggregateInput) -> AggregateOutput:
    extrema = _select_extrema(tuples, is_max)
    return create_output(extrema.groups, extrema.args + extrema.vars, extrema.tags)


def aggregate_arg_extremum(is_max: bool, tuples: AggregateInput) -> AggregateOutput:
    extrema = _select_extrema(tuples, is_max)
    return merge_duplicates(tuples, extrema.groups, extrema.args, extrema.tags)


def _select_extrema(tuples: AggregateInput, is_max: bool) -> AggregateInput:
    """Return the tuples that can be their group's extremum, each tagged with the condition that it is."""
    if tuples.tags is None:
        for index, type_ in enumerate(tuples.var_types):
            keys = tuples.execution.dictionary.get_sort_keys(tuples.vars[index], type_)
            limits = np.iinfo(keys.dtype)
            operation, initial = (np.maximum, limits.min) if is_max else (np.minimum, limits.max)
            extrema = reduce_groups(operation, keys, tuples.groups, tuples.group_count, initial)
            tuples = tuples.take_rows((keys == extrema[tuples.groups]).nonzero()[0])
        return tuples
    provenance = tuples.provenance
    order = tuples.argsort_by(tuples.get_var_keys(descending=is_max) + tuples.get_arg_keys())
    tags, tuples = tuples.tags[order], tuples.take_rows(order)
    none_before = scan_conjunction(provenance, provenance.negate_tags(tags), tuples.groups)
    # Tied tuples do not exclude each other, so each uses the prefix before the first tuple of its tie.
    first_tie = get_run_first_rows(mark_row_changes(tuples.groups, *tuples.vars))
    tuples.tags = provenance.conjoin_tags([tags, none_before[first_tie]])
    viable_mask = provenance.get_viable_mask(tuples.tags)
    return tuples if viable_mask is None else tuples.take_rows(viable_mask)


def aggregate_quantifier(result_if_nonempty: bool, tuples: AggregateInput) -> AggregateOutput:
    """Evaluate `exists` over its witnesses, or `forall` over its counterexamples."""
    provenance, group_count = tuples.provenance, tuples.group_count
    groups, nonempty_mask = np.arange(group_count), np.zeros(group_count, dtype=bool)
    nonempty_mask[tuples.groups] = True
    if tuples.tags is None:
        return create_output(groups, [(nonempty_mask == result_if_nonempty).astype(np.int64)])
    any_tags = provenance.disjoin_groups(tuples.tags, tuples.groups, group_count)
    # If disjunction is approximate, De Morgan's law does not hold, so the members are negated individually.
    if provenance.distributive:
        none_tags = provenance.negate_tags(any_tags)
    else:
        order = tuples.get_canonical_order()
        none_tags = conjoin_negations(provenance, tuples.tags[order], tuples.groups[order], group_count)
    nonempty = groups[nonempty_mask]
    results = np.array([result_if_nonempty, not result_if_nonempty], np.int64).repeat([len(nonempty), group_count])
    return create_output(np.concatenate([nonempty, groups]), [results], np.concatenate([any_tags[nonempty], none_tags]))
