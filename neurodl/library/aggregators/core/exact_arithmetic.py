"""Exact grouped summation and fixed-point conversion. Exact results do not depend on the order of the rows."""

import math

import numpy as np

from neurodl.values.dictionary import build_integer_array

# A block of this many rows fits in the CPU cache while it is widened or split into slices.
_BLOCK_SIZE = 1 << 14


def get_max_magnitude(values: np.ndarray) -> int:
    """Return the largest absolute value among the integers `values`."""
    return max(int(values.max()), -int(values.min())) if len(values) else 0


def widen_integers(values: np.ndarray, bound: int) -> np.ndarray:
    """Convert `values` to int64 if `bound` fits in it, and to Python integers otherwise."""
    return values.astype(np.int64 if bound < 2**63 else object, copy=False)


def reduce_groups(
    operation: np.ufunc, values: np.ndarray, groups: np.ndarray, group_count: int, initial: object
) -> np.ndarray:
    results = np.full(group_count, initial, dtype=values.dtype)
    operation.at(results, groups, values)
    return results


def sum_integers(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return each group's exact sum. If int64 could overflow, the 32-bit halves are summed separately."""
    if values.dtype == object:
        return build_integer_array(reduce_groups(np.add, values, groups, group_count, 0))
    if (2**31 if values.dtype == np.int32 else get_max_magnitude(values)) * len(values) < 2**63:
        if group_count == 1:
            return values.sum(dtype=np.int64, keepdims=True)
        sums = np.zeros(group_count, dtype=np.int64)
        for start in range(0, len(values), _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            np.add.at(sums, groups[block], values[block].astype(np.int64, copy=False))
        return sums
    high, low = (
        reduce_groups(np.add, half.astype(np.int64), groups, group_count, 0).astype(object)
        for half in (values >> 32, values & 0xFFFFFFFF)
    )
    return build_integer_array((high << 32) + low)


def estimate_product_bits(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return the approximate binary logarithm of each group's product, ignoring signs and zeros."""
    return np.bincount(groups, np.log2(np.maximum(np.abs(values.astype(np.float64)), 1)), group_count)


def sum_floats(values: np.ndarray, groups: np.ndarray, group_count: int) -> np.ndarray:
    """Return each group's exact sum, rounded once to float64. The sum of opposite infinities is NaN.

    This is Demmel and Nguyen's reproducible summation, continued until no bits remain: the values are split into bit
    slices that are narrow enough to be summed without rounding.
    """
    values = values.astype(np.float64, copy=False)
    largest = max(values.max(initial=0), -values.min(initial=0))
    if largest == math.inf:
        infinite_mask = np.isinf(values)
        finite_sums = sum_floats(np.where(infinite_mask, 0, values), groups, group_count)
        infinite_sums = np.bincount(groups[infinite_mask], values[infinite_mask], group_count)
        return np.where(infinite_sums == 0, finite_sums, infinite_sums)
    max_exponent, slice_bits = math.frexp(largest)[1], 53 - len(values).bit_length()
    units = [2.0 ** max(power, -1074) for power in range(max_exponent - slice_bits, -1074 - slice_bits, -slice_bits)]
    slices: dict[float, np.ndarray] = {}
    for start in range(0, len(values), _BLOCK_SIZE):
        remainders, block_groups = values[start : start + _BLOCK_SIZE].copy(), groups[start : start + _BLOCK_SIZE]
        digits = np.empty_like(remainders)
        for unit in units:
            np.trunc(np.divide(remainders, unit, out=digits), out=digits)
            if unit in slices or digits.any():
                if unit not in slices:
                    slices[unit] = np.zeros(group_count)
                np.add.at(slices[unit], block_groups, digits)
                remainders -= np.multiply(digits, unit, out=digits)
            if not remainders.view(np.int64).any():
                break
    with np.errstate(over="ignore", invalid="ignore"):
        return _sum_correctly_rounded([slices[unit] * unit for unit in sorted(slices, reverse=True)], group_count)


def _sum_correctly_rounded(terms: list[np.ndarray], group_count: int) -> np.ndarray:
    """Return the elementwise sum of `terms`, correctly rounded as by `math.fsum`."""
    naive_sum = sum(terms, np.zeros(group_count))
    if len(terms) <= 2:
        return naive_sum
    finite_mask = np.isfinite(naive_sum)
    terms = [np.where(finite_mask, term, 0) for term in terms]
    changed = True
    while changed:
        changed = False
        for index in range(len(terms) - 1, 0, -1):
            high, low = terms[index - 1], terms[index]
            total = high + low
            virtual_low = total - high
            terms[index - 1], terms[index] = total, (high - (total - virtual_low)) + (low - virtual_low)
            changed = changed or not np.array_equal(total, high, equal_nan=True)
    # The first term is correctly rounded, unless the second is exactly half an ulp and the third breaks the tie.
    first, second, third = terms[:3]
    next_float = first + 2 * second
    round_away_mask = (next_float - first == 2 * second) & (np.sign(second) == np.sign(third))
    return np.where(finite_mask, np.where(round_away_mask, next_float, first), naive_sum)


def to_fixed_point(values: np.ndarray) -> tuple[np.ndarray, int]:
    """Return integers and a scale such that the finite `values` equal `integers * 2**scale`."""
    fractions, exponents = np.frexp(values.astype(np.float64))
    digits = np.ldexp(fractions, 53).astype(np.int64)
    nonzero_mask = digits != 0
    if not nonzero_mask.any():
        return digits, 0
    trailing_zeros = np.where(nonzero_mask, np.frexp(digits & -digits)[1] - 1, 0)
    scales = exponents + trailing_zeros - 53
    scale = int(scales[nonzero_mask].min())
    digits = widen_integers(digits >> trailing_zeros, 2 ** (int(exponents[nonzero_mask].max()) - scale))
    return digits << np.where(nonzero_mask, scales - scale, 0).astype(digits.dtype), scale


def from_fixed_point(digits: np.ndarray, scale: int) -> np.ndarray:
    if digits.dtype != object:
        with np.errstate(over="ignore"):
            return np.ldexp(digits.astype(np.float64), scale)
    # Python's integer division rounds correctly, but raises OverflowError if the quotient rounds to infinity.
    digits, divisor = digits << max(scale, 0), 1 << max(-scale, 0)
    overflow_mask = abs(digits) >= (2**1024 - 2**970) * divisor
    quotients = (np.where(overflow_mask, 0, digits) / divisor).astype(np.float64)
    return np.where(overflow_mask, np.where(digits > 0, math.inf, -math.inf), quotients)
