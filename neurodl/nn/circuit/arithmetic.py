"""The gate operations of an arithmetic circuit, on probabilities or on log-probabilities.

`terms` has a row for each term of a layer and a column for each sample. `gate_ids` has each term's gate.
"""

import math

import numpy as np
import torch
from torch import Tensor

from neurodl.probability.graph.derivation_graph import FLOAT32_TOLERANCE

# A term is the product of two nodes. COMPLEMENT is 1 minus the sum of the terms, and CAPPED_SUM is min(sum, 1).
SUM, COMPLEMENT, CAPPED_SUM, MAXIMUM, MINIMUM = range(5)


class LinearArithmetic:
    zero, one = 0.0, 1.0
    multiply = staticmethod(torch.mul)

    def from_probabilities(self, probabilities: Tensor) -> Tensor:
        return probabilities

    def to_probabilities(self, values: Tensor) -> Tensor:
        return values

    def from_logs(self, logs: Tensor) -> Tensor:
        return logs.exp()

    def from_numpy(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def divide_values(self, values: Tensor, divisor: Tensor) -> Tensor:
        return values / divisor

    def sum_segments(self, terms: Tensor, gate_ids: Tensor, gate_count: int) -> Tensor:
        return terms.new_zeros(gate_count, terms.shape[1]).index_add_(0, gate_ids, terms)

    def compute_complement(self, values: Tensor) -> Tensor:
        return 1 - values

    def evaluate_gates(self, kind: int, terms: Tensor, gate_ids: Tensor, gate_count: int) -> Tensor:
        if kind in (MAXIMUM, MINIMUM):
            return _reduce_segments(terms, gate_ids, gate_count, "amax" if kind == MAXIMUM else "amin")
        has_single_terms = len(terms) == gate_count
        sums = terms if has_single_terms else self.sum_segments(terms, gate_ids, gate_count)
        if kind == SUM:
            return sums
        if kind == CAPPED_SUM:
            return self.clamp_rounding_error(torch.where(sums > self.one + _get_tolerance(sums), self.one, sums))
        if not has_single_terms:
            # A softmax sums to 1 up to rounding error, which must not make the outcome "no member" possible.
            excess = sums.detach() - self.one
            term_counts = torch.zeros_like(gate_ids[:gate_count]).index_add_(0, gate_ids, torch.ones_like(gate_ids))
            min_excess = -min(_get_tolerance(sums), FLOAT32_TOLERANCE) * (term_counts > 1)[:, None]
            sums = sums - torch.where((excess > min_excess) & (excess < _get_tolerance(sums)), excess, 0)
        return self.compute_complement(sums)

    def clamp_rounding_error(self, values: Tensor) -> Tensor:
        """Clamp `values` that rounding error has moved outside [0, 1], without changing their gradient."""
        detached, tolerance = values.detach(), _get_tolerance(values)
        return values + (detached.clamp(0, 1) - detached).clamp_(-tolerance, tolerance)


class LogArithmetic(LinearArithmetic):
    """Arithmetic in log space. No gradient passes through log(0), where it would be NaN."""

    zero, one = -math.inf, 0.0
    multiply = staticmethod(torch.add)

    def from_probabilities(self, probabilities: Tensor) -> Tensor:
        return _compute_safe_log(probabilities)

    def to_probabilities(self, values: Tensor) -> Tensor:
        return values.exp()

    def from_logs(self, logs: Tensor) -> Tensor:
        return logs

    def from_numpy(self, probabilities: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(probabilities)

    def divide_values(self, values: Tensor, divisor: Tensor) -> Tensor:
        return values - divisor

    def sum_segments(self, terms: Tensor, gate_ids: Tensor, gate_count: int) -> Tensor:
        maxima = _reduce_segments(terms.detach(), gate_ids, gate_count, "amax").nan_to_num_(neginf=0)
        scaled_terms = (terms - maxima.index_select(0, gate_ids)).exp()
        return _compute_safe_log(super().sum_segments(scaled_terms, gate_ids, gate_count)) + maxima

    def compute_complement(self, values: Tensor) -> Tensor:
        """Compute log(1 - exp(values)) as in Mächler, "Accurately computing log(1 - exp(-|a|))"."""
        is_above_half = values > -math.log(2)
        below_half_result = (-values.masked_fill(is_above_half, -1).exp()).log1p()
        return torch.where(is_above_half, _compute_safe_log(-values.expm1()), below_half_result)

    def clamp_rounding_error(self, values: Tensor) -> Tensor:
        return values - values.detach().clamp(0, _get_tolerance(values))


def _get_tolerance(values: Tensor) -> float:
    return 16 * torch.finfo(values.dtype).eps


def _compute_safe_log(values: Tensor) -> Tensor:
    is_zero = values < torch.finfo(values.dtype).tiny
    return values.masked_fill(is_zero, 1).log().masked_fill(is_zero, -math.inf)


def _reduce_segments(terms: Tensor, gate_ids: Tensor, gate_count: int, reduction: str) -> Tensor:
    # Torch divides the gradient among all elements that equal the result, so the initial value must equal none.
    initial = terms.new_full((gate_count, terms.shape[1]), math.nan)
    return initial.scatter_reduce(0, gate_ids[:, None].expand_as(terms), terms, reduction, include_self=False)
