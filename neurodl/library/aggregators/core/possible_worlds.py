"""Dynamic programming over the subsets of uncertain tuples, vectorised across groups, for any provenance."""

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple

from neurodl.columns.groups import argsort_rows, concatenate_ranges, group_rows, mark_run_starts
from neurodl.errors import LimitError
from neurodl.foreign.aggregator import AggregateInput
from neurodl.foreign.provenance import Provenance
from neurodl.library.aggregators.core.exact_arithmetic import get_max_magnitude, sum_integers, widen_integers
from neurodl.library.aggregators.core.inputs import get_group_positions
from neurodl.values.dictionary import ValueDictionary

# The limits on the outcomes of one folded group, and on those of all groups of an aggregate together.
MAX_OUTCOMES = 100_000
MAX_TOTAL_OUTCOMES = 20_000_000
# From this number of outcomes in a group, the expensive test for impossible outcomes is worth its cost.
_MIN_OUTCOMES_TO_PRUNE = 16


class Outcomes(Struct, eq=False):
    """Parallel arrays: group `groups[i]` has the value `values[i]` under the condition `tags[i]`."""

    groups: np.ndarray
    values: np.ndarray
    tags: np.ndarray

    def take_rows(self, rows: np.ndarray | None) -> Outcomes:
        return self if rows is None else Outcomes(self.groups[rows], self.values[rows], self.tags[rows])


def _concatenate_outcomes(chunks: list[Outcomes]) -> Outcomes:
    return Outcomes(*map(np.concatenate, zip(*map(astuple, chunks), strict=True)))


def scan_conjunction(provenance: Provenance, tags: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the exclusive prefix conjunction of `tags` within each group. A group's rows must be contiguous.

    This is the Brent-Kung scan: two conjunctions per row, in a logarithmic number of steps.
    """
    positions = get_group_positions(groups)
    result = np.roll(tags, 1)
    first_rows = (positions == 0).nonzero()[0]
    result[first_rows] = provenance.create_true_tags(len(first_rows))
    strides = [1 << level for level in range(int(positions.max(initial=0)).bit_length())]
    lowest_bit = positions & -positions
    steps = [(stride, lowest_bit > stride) for stride in strides]
    steps += [(stride, (lowest_bit == stride) & (positions > stride)) for stride in reversed(strides)]
    for stride, mask in steps:
        if len(rows := mask.nonzero()[0]):
            result[rows] = provenance.conjoin_tags([result[rows - stride], result[rows]])
    return result


def conjoin_negations(provenance: Provenance, tags: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return each group's conjunction of negated `tags`, by pairwise reduction. Its rows must be contiguous."""
    tags = provenance.negate_tags(tags)
    while len(odd_rows := (get_group_positions(groups) & 1).nonzero()[0]):
        tags[odd_rows - 1] = provenance.conjoin_tags([tags[odd_rows - 1], tags[odd_rows]])
        tags, groups = np.delete(tags, odd_rows), np.delete(groups, odd_rows)
    result = provenance.create_true_tags(group_count).copy()
    result[groups] = tags
    return result


def get_certain_mask(provenance: Provenance, tags: np.ndarray) -> np.ndarray:
    uncertain_mask = provenance.get_viable_mask(provenance.negate_tags(tags))
    return np.zeros(len(tags), dtype=bool) if uncertain_mask is None else ~uncertain_mask


def sum_subsets(tuples: AggregateInput, members: Outcomes) -> Outcomes:
    """Return every possible sum of each group's integer `members`, which are in canonical order."""
    provenance, group_count = tuples.provenance, tuples.group_count
    certain_mask = get_certain_mask(provenance, members.tags)
    certain_sums = sum_integers(members.values[certain_mask], members.groups[certain_mask], group_count)
    members = members.take_rows(~certain_mask & (members.values != 0))
    divisor = abs(int(np.gcd.reduce(members.values))) if len(members.values) else 1
    amounts = members.values // divisor
    max_totals = sum_integers(np.abs(amounts), members.groups, group_count)
    members = Outcomes(members.groups, widen_integers(amounts, get_max_magnitude(max_totals)), members.tags)
    provenance_sums = provenance.sum_subsets(members.tags, members.values, members.groups, group_count)
    totals = fold_subsets(tuples, members, np.add, 0) if provenance_sums is None else Outcomes(*provenance_sums)
    bound = (get_max_magnitude(max_totals) + 1) * divisor + get_max_magnitude(certain_sums)
    totals.values = widen_integers(totals.values, bound) * divisor + widen_integers(certain_sums, bound)[totals.groups]
    return totals


def fold_subsets(tuples: AggregateInput, members: Outcomes, operation: np.ufunc, identity: object) -> Outcomes:
    """Return every result of folding `operation` over a subset of a group's `members`, in canonical order."""
    provenance = tuples.provenance
    # Adjacent certain members are combined first, so the number of steps follows the number of uncertain ones.
    certain_mask = get_certain_mask(provenance, members.tags)
    starts = (mark_run_starts(members.groups) | ~certain_mask | ~np.roll(certain_mask, 1)).nonzero()[0]
    present = Outcomes(members.groups[starts], operation.reduceat(members.values, starts), members.tags[starts])
    absent = Outcomes(present.groups, np.full_like(present.values, identity), provenance.negate_tags(present.tags))
    steps = np.tile(get_group_positions(present.groups), 2)
    return fold_choices(tuples, _concatenate_outcomes([present, absent]), steps, operation, identity)


def fold_choices(
    tuples: AggregateInput, choices: Outcomes, steps: np.ndarray, operation: np.ufunc, identity: object
) -> Outcomes:
    """Return every result of folding `operation` over one of a group's `choices` from each of its `steps`."""
    order = argsort_rows([steps, choices.groups], len(steps))
    choices, steps = choices.take_rows(order), steps[order]
    batches = [np.ones(tuples.group_count, dtype=bool)]
    if len(steps) and steps[-1] >= MAX_OUTCOMES.bit_length():
        # The longest group is folded first and alone, so that an exceeded limit is detected quickly.
        longest_group_mask = np.arange(tuples.group_count) == choices.groups[-1]
        batches = [longest_group_mask, ~longest_group_mask]
    finished = []
    for batch in batches:
        groups, rows = batch.nonzero()[0], batch[choices.groups].nonzero()[0]
        values = np.full(len(groups), identity, dtype=choices.values.dtype)
        state = Outcomes(groups, values, tuples.provenance.create_true_tags(len(groups)))
        prune_threshold, finished_count = _MIN_OUTCOMES_TO_PRUNE, 0
        for step_rows in np.split(rows, mark_run_starts(steps[rows]).nonzero()[0][1:]):
            tuples.execution.check_limits(f"computing the aggregate at {tuples.span}")
            state, completed = _fold_step(tuples, state, choices.take_rows(step_rows), operation)
            finished.append(completed)
            finished_count += len(completed.groups)
            if _get_max_group_size(state) >= prune_threshold:
                state = state.take_rows(tuples.provenance.get_possible_mask(state.tags))
                prune_threshold = min(max(2 * _get_max_group_size(state), _MIN_OUTCOMES_TO_PRUNE), MAX_OUTCOMES + 1)
                if _get_max_group_size(state) > MAX_OUTCOMES:
                    raise _create_limit_error(tuples, f"{MAX_OUTCOMES:,} outcomes")
            if finished_count + len(state.groups) > MAX_TOTAL_OUTCOMES:
                raise _create_limit_error(tuples, f"{MAX_TOTAL_OUTCOMES:,} outcomes over all its groups")
        finished.append(state)
    return _concatenate_outcomes(finished)


def _fold_step(
    tuples: AggregateInput, state: Outcomes, choices: Outcomes, operation: np.ufunc
) -> tuple[Outcomes, Outcomes]:
    """Return the outcomes after one more step, sorted by group, and the outcomes of the finished groups."""
    provenance = tuples.provenance
    starts = choices.groups.searchsorted(state.groups)
    choice_counts = choices.groups.searchsorted(state.groups, "right") - starts
    if choice_counts.sum() > 2 * MAX_TOTAL_OUTCOMES:
        raise _create_limit_error(tuples, f"{MAX_TOTAL_OUTCOMES:,} outcomes over all its groups")
    before = state.take_rows(np.arange(len(choice_counts)).repeat(choice_counts))
    chosen = choices.take_rows(concatenate_ranges(starts, choice_counts))
    with np.errstate(all="ignore"):
        values = operation(before.values, chosen.values)
    after = Outcomes(before.groups, values, provenance.conjoin_tags([before.tags, chosen.tags]))
    after = after.take_rows(provenance.get_viable_mask(after.tags))
    outcome_ids, first_rows = group_rows([after.groups, _get_equality_keys(after.values)], len(after.groups))
    tags = provenance.disjoin_groups(after.tags, outcome_ids, len(first_rows))
    return Outcomes(after.groups[first_rows], after.values[first_rows], tags), state.take_rows(choice_counts == 0)


def _get_equality_keys(values: np.ndarray) -> np.ndarray:
    """Return integers that are equal exactly where `values` are equal."""
    if values.dtype == object:
        return ValueDictionary().intern_objects(values.tolist())
    return values.view(f"i{values.itemsize}")


def _get_max_group_size(state: Outcomes) -> int:
    return int(np.diff(mark_run_starts(state.groups).nonzero()[0], append=len(state.groups)).max(initial=0))


def _create_limit_error(tuples: AggregateInput, limit: str) -> LimitError:
    return LimitError(
        f"{tuples.span}: this aggregate over uncertain tuples has more than {limit}. Take an expectation "
        "with `weighted_sum!`, make the model's answers certain with `decide = true`, or estimate it with "
        "`--provenance sample`"
    )
