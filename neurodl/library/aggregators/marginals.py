"""`probability`, `normalize`, `softmax` and `disjunct`, which turn marginals into values or into new events."""

import numpy as np

from neurodl.columns.groups import mark_run_starts
from neurodl.errors import DataError
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.library.aggregators.core.exact_arithmetic import sum_floats
from neurodl.library.aggregators.core.inputs import (
    compute_marginals,
    create_output,
    mark_row_changes,
    round_probabilities,
)
from neurodl.values.types import Type

# The amount by which f32 rounding can make the probabilities of an exclusion group exceed 1.
_TOLERANCE = 1e-6


def aggregate_probability(tuples: AggregateInput) -> AggregateOutput:
    tuples, marginals = compute_marginals(tuples)
    encoded = tuples.execution.dictionary.encode_values(round_probabilities(marginals), Type.F64)
    return create_output(tuples.groups, [encoded, *tuples.vars])


def aggregate_normalize(tuples: AggregateInput) -> AggregateOutput:
    return _normalize_groups(*_compute_ordered_marginals(tuples, relative=True))


def aggregate_softmax(tuples: AggregateInput) -> AggregateOutput:
    tuples, weights = _compute_ordered_marginals(tuples)
    return _normalize_groups(tuples, np.exp(weights))


def aggregate_disjunct(tuples: AggregateInput) -> AggregateOutput:
    tuples, weights = _compute_ordered_marginals(tuples)
    if tuples.provenance.report_kind not in ("probability", "proofs"):
        return create_output(tuples.groups, tuples.args + tuples.vars, tuples.tags)
    starts = mark_row_changes(tuples.groups, *tuples.args)
    exclusion_groups, count = starts.cumsum() - 1, int(starts.sum())
    # As in a set of facts, the certain members divide the remaining probability equally.
    certain_mask = weights >= 1
    uncertain_mass = sum_floats(np.where(certain_mask, 0, weights), exclusion_groups, count)
    if tuples.provenance.possible_worlds and uncertain_mass.max(initial=0) > 1 + _TOLERANCE:
        raise DataError(
            f"{tuples.span}: the probabilities of an exclusion group of `disjunct` sum to "
            f"{uncertain_mass.max():.6g}, which is above 1; use `normalize` to rescale them"
        )
    certain_counts = np.bincount(exclusion_groups[certain_mask], minlength=count)
    remainders = np.maximum(1 - uncertain_mass, 0) / np.maximum(certain_counts, 1)
    tags = _create_events(tuples, np.where(certain_mask, remainders[exclusion_groups], weights), exclusion_groups)
    return create_output(tuples.groups, tuples.args + tuples.vars, tags)


def _compute_ordered_marginals(tuples: AggregateInput, relative: bool = False) -> tuple[AggregateInput, np.ndarray]:
    return compute_marginals(tuples.take_rows(tuples.get_canonical_order()), relative)


def _normalize_groups(tuples: AggregateInput, weights: np.ndarray) -> AggregateOutput:
    if tuples.provenance.report_kind != "probability":
        return create_output(tuples.groups, tuples.vars, tuples.tags)
    masses = sum_floats(weights, tuples.groups, tuples.group_count)[tuples.groups]
    probabilities = np.divide(weights, masses, out=np.zeros(len(weights)), where=masses > 0)
    exclusion_groups = mark_run_starts(tuples.groups).cumsum() - 1
    return create_output(tuples.groups, tuples.vars, _create_events(tuples, probabilities, exclusion_groups))


def _create_events(tuples: AggregateInput, weights: np.ndarray, exclusion_groups: np.ndarray) -> np.ndarray:
    def hash_events() -> np.ndarray:
        from neurodl.values.hashing import hash_rows

        columns = [*(key[tuples.groups] for key in tuples.keys), *tuples.args, *tuples.vars]
        types = tuples.key_types + tuples.arg_types + tuples.var_types
        return hash_rows(tuples.execution.dictionary, columns, types, len(weights), 0)

    tags = tuples.provenance.create_events(weights, exclusion_groups)
    tuples.provenance.name_events(tags, hash_events)
    return tags
