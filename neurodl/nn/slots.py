"""Slots: the inputs of an arithmetic circuit, which are the samples' probabilities and the learned probabilities."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from neurodl.nn.circuit.arithmetic import LinearArithmetic
from neurodl.runtime.execution import Execution


class ModelQuery(Struct, frozen=True):
    """An input of a predicate in training. `score_inputs` maps a list of inputs to their log-probabilities."""

    score_inputs: Callable[[list], Sequence[Tensor]]
    input: Hashable


# Slot values that are appended after the samples' input slots.
type ExtraSlots = Tensor | ModelQuery


class BatchContext:
    """The arithmetic, dtypes and model results that the samples of one call share."""

    def __init__(self, arithmetic: LinearArithmetic, input_template: Tensor) -> None:
        """`input_template` has the inputs' device and dtype. Sums need at least float32 for precision."""
        self.arithmetic, self.input_template = arithmetic, input_template
        self.compute_template = input_template.to(torch.promote_types(input_template.dtype, torch.float32))
        # How far the sum of an exclusion group may exceed 1 through rounding error or finite differences.
        self.tolerance = max(1e-3, 4 * torch.finfo(input_template.dtype).eps)
        self._query_results: dict[ModelQuery, Tensor] = {}

    def resolve_slots(self, extra_slots: Sequence[ExtraSlots]) -> list[Tensor]:
        """Return the values of `extra_slots`. Each model scores all of its new queries in one batch."""
        pending_queries: dict[Callable[[list], Sequence[Tensor]], list[ModelQuery]] = {}
        for query in dict.fromkeys(extra for extra in extra_slots if isinstance(extra, ModelQuery)):
            if query not in self._query_results:
                pending_queries.setdefault(query.score_inputs, []).append(query)
        for score_inputs, queries in pending_queries.items():
            results = score_inputs([query.input for query in queries])
            for query, log_probabilities in zip(queries, results, strict=True):
                # Cast before the move, so that no float64 reaches MPS, in the backward pass either.
                log_probabilities = log_probabilities.to(self.compute_template.dtype).to(self.compute_template.device)
                self._query_results[query] = self.arithmetic.from_logs(log_probabilities)
        return [self._query_results[extra] if isinstance(extra, ModelQuery) else extra for extra in extra_slots]


class SlotTable:
    """The slots of one execution, and the only code that encodes a slot's index as a weight or decodes it.

    Loaders, tagged rules, aggregators and model predicates all pass weights to a provenance as float64 arrays. So slot
    `i` is passed as the weight `(i + 1) * 2**-1000`, which is exact, passes every check on probabilities and on the
    sums of groups, and is far below any real probability. An encoded slot must be copied, and never used in arithmetic.
    """

    _UNIT = 2.0**-1000
    batch: BatchContext

    def __init__(self, execution: Execution) -> None:
        self.count = 0
        self.extra_slots: list[ExtraSlots] = []
        # Whether the grounding has read the slots' values, and so is valid only for these samples.
        self.depends_on_values = False
        self._values: list[Tensor] = []

    @classmethod
    def encode_slots(cls, start: int, count: int) -> np.ndarray:
        return np.arange(start + 1, start + count + 1) * cls._UNIT

    def set_inputs(self, batch: BatchContext, input_values: Tensor) -> None:
        self.batch, self._values, self.count = batch, [input_values], len(input_values)

    def add_slots(self, extra_slots: Sequence[ExtraSlots], count: int) -> np.ndarray:
        """Append `extra_slots`, which hold `count` values in total, and return their encoded slots."""
        self.extra_slots += extra_slots
        self.count += count
        return self.encode_slots(self.count - count, count)

    def decode_slots(self, weights: np.ndarray) -> np.ndarray:
        """Return the slot that each of the `weights` encodes, or -1 for an ordinary probability."""
        multiples = np.where(weights <= self.count * self._UNIT, weights / self._UNIT, 0)
        return np.where(multiples == np.rint(multiples), multiples, 0).astype(np.int64) - 1

    def get_values(self) -> Tensor:
        self._values += self.batch.resolve_slots(self.extra_slots[len(self._values) - 1 :])
        return torch.cat(self._values)

    def resolve_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return `weights` with each encoded slot replaced by its current probability."""
        slots, probabilities = self.decode_slots(weights), weights.copy()
        if (slots >= 0).any():
            # Inside a `torch.func` transform, a tensor has no storage that NumPy could share.
            values = self.get_values()[slots[slots >= 0]].tolist()
            probabilities[slots >= 0] = np.clip(np.exp(values) if self.batch.arithmetic.one == 0 else values, 0, 1)
        return probabilities
