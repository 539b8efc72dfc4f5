"""`string_join`, over certain tuples and by dynamic programming over the possible worlds of uncertain ones."""

from itertools import pairwise

import numpy as np

from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.library.aggregators.core.inputs import (
    create_output,
    get_group_positions,
    mark_row_changes,
    merge_duplicates,
)
from neurodl.library.aggregators.core.possible_worlds import Outcomes, fold_choices, fold_subsets, scan_conjunction


def aggregate_string_join(tuples: AggregateInput) -> AggregateOutput:
    """Join the strings of each group in order. With the parameter `all`, each slot must have exactly one string."""
    separator, is_one_per_slot = tuples.parameters["separator"], tuples.parameters["all"]
    tuples = tuples.drop_impossible() if is_one_per_slot else tuples
    tuples = tuples.take_rows(tuples.get_canonical_order())
    dictionary, groups = tuples.execution.dictionary, tuples.groups
    texts = dictionary.get_objects(tuples.vars[0])
    # A slot is the set of tuples that have the same group and the same `args`.
    slot_starts = mark_row_changes(groups, *tuples.args)
    if tuples.tags is None:
        strings, offsets = texts.tolist(), groups.searchsorted(np.arange(tuples.group_count + 1)).tolist()
        codes = dictionary.intern_objects([separator.join(strings[start:stop]) for start, stop in pairwise(offsets)])
        valid_mask = np.ones(tuples.group_count, dtype=bool)
        if is_one_per_slot:
            valid_mask[groups[~slot_starts]] = False
        return create_output(valid_mask.nonzero()[0], [codes[valid_mask]])
    # Prefixing each string with the separator turns joining into concatenation. The first prefix is removed below.
    members = Outcomes(groups, np.array([separator], dtype=object) + texts, tuples.tags)
    if is_one_per_slot:
        joins = _join_one_per_slot(tuples, members, slot_starts)
    else:
        joins = fold_subsets(tuples, members, np.add, "")
    codes = dictionary.intern_objects([text[len(separator) :] for text in joins.values.tolist()])
    return merge_duplicates(tuples, joins.groups, [codes], joins.tags)


def _join_one_per_slot(tuples: AggregateInput, members: Outcomes, slot_starts: np.ndarray) -> Outcomes:
    """Return the joined strings of the worlds in which exactly one member of each slot is true."""
    provenance, slots = tuples.provenance, slot_starts.cumsum() - 1
    negated_tags = provenance.negate_tags(members.tags)
    none_before = scan_conjunction(provenance, negated_tags, slots)
    none_after = scan_conjunction(provenance, negated_tags[::-1], slots[::-1])[::-1]
    only_member_tags = provenance.conjoin_tags([members.tags, none_before, none_after])
    steps = get_group_positions(members.groups[slot_starts])[slots]
    return fold_choices(tuples, Outcomes(members.groups, members.values, only_member_tags), steps, np.add, "")
