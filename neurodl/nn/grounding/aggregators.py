"""Differentiable kernels for the aggregators that compute new events from their input's probabilities."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from neurodl.columns.groups import mark_run_starts
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.ir.program import Aggregation
from neurodl.library.aggregators import AGGREGATORS, marginals
from neurodl.library.aggregators.core.inputs import create_output, mark_row_changes
from neurodl.nn.provenances.exact import DifferentiableProvenance


def make_differentiable(aggregation: Aggregation) -> Aggregation:
    aggregator = aggregation.aggregator
    if aggregator.name not in _KERNELS or aggregator is not AGGREGATORS[aggregator.name]:
        return aggregation
    kernel = _KERNELS[aggregator.name]

    def dispatch_kernel(tuples: AggregateInput) -> AggregateOutput:
        return aggregator.kernel(tuples) if tuples.tags is None else kernel(tuples)

    return replace(aggregation, aggregator=replace(aggregator, kernel=dispatch_kernel))


def _compute_normalize(tuples: AggregateInput) -> AggregateOutput:
    return _normalize_weights(*_get_weights(tuples))


def _compute_softmax(tuples: AggregateInput) -> AggregateOutput:
    tuples, weights = _get_weights(tuples)
    return _normalize_weights(tuples, weights.exp())


def _normalize_weights(tuples: AggregateInput, weights: Tensor) -> AggregateOutput:
    group_ids = mark_run_starts(tuples.groups).cumsum() - 1
    tags = _create_events(tuples, weights / broadcast_group_sums(weights, group_ids), group_ids)
    return create_output(tuples.groups, tuples.vars, tags)


def _compute_disjunct(tuples: AggregateInput) -> AggregateOutput:
    # Called only to check that no group sums above 1.
    marginals.aggregate_disjunct(tuples)
    tuples, weights = _get_weights(tuples)
    group_ids = mark_row_changes(tuples.groups, *tuples.args).cumsum() - 1
    is_certain = (weights >= 1).to(weights)
    remainders = (1 - broadcast_group_sums(weights * (1 - is_certain), group_ids)).clamp(min=0)
    certain_counts = broadcast_group_sums(is_certain, group_ids).clamp(min=1)
    tags = _create_events(tuples, torch.where(weights >= 1, remainders / certain_counts, weights), group_ids)
    return create_output(tuples.groups, tuples.args + tuples.vars, tags)


def _get_weights(tuples: AggregateInput) -> tuple[AggregateInput, Tensor]:
    tuples = tuples.take_rows(tuples.get_canonical_order())
    assert isinstance(tuples.provenance, DifferentiableProvenance) and tuples.tags is not None
    weights = tuples.provenance.compute_probabilities(tuples.tags)
    return tuples.take_rows(np.array((weights > 0).tolist(), dtype=bool)), weights[weights > 0]


def broadcast_group_sums(weights: Tensor, group_ids: np.ndarray) -> Tensor:
    """Return, for each row of `weights`, the sum over the row's group."""
    index = torch.as_tensor(group_ids, device=weights.device)
    return torch.zeros_like(weights).index_add(0, index, weights)[index]


def _create_events(tuples: AggregateInput, weights: Tensor, group_ids: np.ndarray) -> np.ndarray:
    assert isinstance(tuples.provenance, DifferentiableProvenance)
    slots = tuples.provenance.slots
    encoded_slots = slots.add_slots([slots.batch.arithmetic.from_probabilities(weights)], len(group_ids))
    return tuples.provenance.create_events(encoded_slots, group_ids)


_KERNELS = {"normalize": _compute_normalize, "softmax": _compute_softmax, "disjunct": _compute_disjunct}
