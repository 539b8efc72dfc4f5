"""Vectorised arithmetic that is exact for integers and fails on NaN for floats.

Each integer operation uses interval arithmetic on its operands' bounds to check that every result fits in 64 bits.
If a result might not fit, the operation runs on Python integers.
"""

from collections.abc import Callable

import numpy as np

from neurodl.columns.groups import get_bounds
from neurodl.errors import DataError
from neurodl.foreign.function import KernelResult
from neurodl.foreign.signatures import CallSite
from neurodl.values.dictionary import find_out_of_range
from neurodl.values.text import format_constant
from neurodl.values.types import Type

_INT64 = np.dtype(np.int64)
_INT64_LIMIT = 2**63


def get_min_max(values: np.ndarray) -> tuple[int, int]:
    if len(values) == 1:
        return (value := values.item()), value
    return get_bounds(values)


def narrow_to_int64(values: np.ndarray) -> np.ndarray:
    """Convert `values` to int64 if they all fit."""
    if values.dtype is _INT64:
        return values
    low, high = get_min_max(values)
    return values.astype(_INT64) if low >= -_INT64_LIMIT and high < _INT64_LIMIT else values


def apply_exactly(
    low: int, high: int, operation: Callable[..., np.ndarray], left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Apply `operation` in a dtype that holds its operands and every result from `low` to `high`."""
    if low >= -_INT64_LIMIT and high < _INT64_LIMIT and left.dtype is _INT64 and right.dtype is _INT64:
        return operation(left, right)
    limits = (low, high, *get_min_max(left), *get_min_max(right))
    dtype = np.uint64 if min(limits) >= 0 and max(limits) < 2**64 else object
    return narrow_to_int64(operation(left.astype(dtype, copy=False), right.astype(dtype, copy=False)))


def add_integers(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    (left_low, left_high), (right_low, right_high) = get_min_max(left), get_min_max(right)
    return apply_exactly(left_low + right_low, left_high + right_high, np.add, left, right)


def subtract_integers(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    (left_low, left_high), (right_low, right_high) = get_min_max(left), get_min_max(right)
    return apply_exactly(left_low - right_high, left_high - right_low, np.subtract, left, right)


def multiply_integers(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    factors = get_min_max(right)
    corners = [end * factor for end in get_min_max(left) for factor in factors]
    return apply_exactly(min(corners), max(corners), np.multiply, left, right)


def negate_integers(values: np.ndarray) -> np.ndarray:
    return subtract_integers(np.zeros(1, dtype=_INT64), values)


def divide_integers(left: np.ndarray, right: np.ndarray) -> KernelResult:
    """Divide, truncating toward zero. Rows with a zero divisor fail."""
    return _apply_division(np.floor_divide, _divide_truncating, left, right)


def compute_remainders(left: np.ndarray, right: np.ndarray) -> KernelResult:
    """Return remainders with the sign of the dividend. Rows with a zero divisor fail."""
    return _apply_division(np.remainder, lambda a, b: a - _divide_truncating(a, b) * b, left, right)


def _apply_division(
    unsigned: Callable[..., np.ndarray], signed: Callable[..., np.ndarray], left: np.ndarray, right: np.ndarray
) -> KernelResult:
    (left_low, left_high), (right_low, right_high) = get_min_max(left), get_min_max(right)
    valid_mask = None
    if right_low <= 0 <= right_high and not right.all():
        valid_mask = right != 0
        right = np.where(valid_mask, right, 1)
    if left_low >= 0 and right_low >= 0:
        results = apply_exactly(0, left_high, unsigned, left, right)
    else:
        magnitude = max(-left_low, left_high)
        results = apply_exactly(-magnitude, magnitude, signed, left, right)
    return results, None if valid_mask is None else np.broadcast_to(valid_mask, results.shape)


def _divide_truncating(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    floors = left // right
    return floors + ((floors < 0) & (left % right != 0))


def require_in_range(call_site: CallSite, values: np.ndarray, type_: Type) -> None:
    """Raise `DataError` if any of `values` is outside the range of `type_`."""
    if (overflow_mask := find_out_of_range(values, type_)) is not None:
        value = format_constant(values.item(overflow_mask.argmax()), type_)
        raise DataError(f"{call_site.span}: overflow in `{call_site.span.text}`: {value} does not fit in {type_}")


def fail_on_nan(floats: np.ndarray) -> KernelResult:
    # `argmax` finds a NaN if there is one, and costs less than `isnan` with `any`.
    maximum = floats.item(floats.argmax())
    return floats, None if maximum == maximum else floats == floats


def simplify_mask(valid_mask: np.ndarray) -> np.ndarray | None:
    return None if valid_mask.all() else valid_mask
