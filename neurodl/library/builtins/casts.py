"""The cast operator `value as Type`: which casts exist, and their kernels."""

import math
from functools import partial
from typing import Any

import numpy as np

from neurodl.foreign.function import Function, KernelResult
from neurodl.foreign.signatures import CallSite, Generic, Signature
from neurodl.library.builtins.kernels.arithmetic import get_min_max, narrow_to_int64, simplify_mask
from neurodl.library.builtins.kernels.distinct import apply_distinct
from neurodl.values.dictionary import build_integer_array, find_out_of_range
from neurodl.values.text import get_formatter, parse_constant
from neurodl.values.types import ANY, FLOATS, INTEGERS, NUMBERS, RANGES, TEXTS, Type

_NUMBER_SOURCE_TYPES = NUMBERS | {Type.STRING, Type.CHAR}


def can_cast(source: Type, target: Type) -> bool:
    if target in NUMBERS:
        return source in _NUMBER_SOURCE_TYPES
    return target is Type.STRING or (source is target and target in (Type.BOOL, Type.CHAR))


def _cast_values(call_site: CallSite, values: np.ndarray) -> KernelResult:
    source, target = call_site.types[0], call_site.types[-1]
    if target not in NUMBERS:
        if source in TEXTS or source is target:
            return values, None
        return apply_distinct(get_formatter(source, quoted=False), call_site, values)
    if source in TEXTS:
        # A single character parses as a number exactly when it is a digit.
        return apply_distinct(_PARSERS[target], call_site, values)
    if target in FLOATS:
        if values.dtype == object:
            values = np.array([_convert_to_float(number, target) for number in values])
        return values.astype(np.float32 if target is Type.F32 else np.float64, copy=False), None
    if source in FLOATS:
        return _truncate_floats(values, target)
    overflow_mask = find_out_of_range(values, target)
    return narrow_to_int64(values), None if overflow_mask is None else ~overflow_mask


def _parse_number(text: str, target: Type) -> Any:
    try:
        return parse_constant(text, target)
    except ValueError:
        return None


# One function for each target type, because results are memoized by function.
_PARSERS = {target: partial(_parse_number, target=target) for target in NUMBERS}


def _convert_to_float(number: int, target: Type) -> float:
    magnitude, excess_bits = abs(number), number.bit_length() - 53
    if target is Type.F32 and excess_bits > 0:
        # Rounding to odd avoids a double-rounding error in the later conversion to single precision.
        magnitude = (magnitude >> excess_bits | bool(magnitude % (1 << excess_bits))) << excess_bits
    try:
        return float(magnitude if number >= 0 else -magnitude)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _truncate_floats(floats: np.ndarray, target: Type) -> KernelResult:
    low, high = RANGES[target]
    truncated = np.trunc(floats, dtype=np.float64)
    valid_mask = (truncated >= float(low)) & (truncated < float(high + 1))
    truncated[~valid_mask] = 0
    lowest, highest = get_min_max(truncated)
    if lowest >= -(2**63) and highest < 2**63:
        return truncated.astype(np.int64), simplify_mask(valid_mask)
    return build_integer_array(list(map(int, truncated))), simplify_mask(valid_mask)


def _wrap_to_i64(call_site: CallSite, values: np.ndarray) -> KernelResult:
    if values.dtype == object:
        values = (values + 2**63) % 2**64 - 2**63
    return values.astype(np.int64, copy=False), None


# For the planner's join keys: the low 64 bits of an integer, in two's complement.
LOW_BITS = Function("low_bits", (Signature((Generic("", INTEGERS),), Type.I64),), _wrap_to_i64)

CAST = Function(
    "as",
    (
        Signature((Generic("", _NUMBER_SOURCE_TYPES),), Generic("", NUMBERS)),
        Signature((Generic("", ANY),), Type.STRING),
        Signature((Type.BOOL,), Type.BOOL),
        Signature((Type.CHAR,), Type.CHAR),
    ),
    _cast_values,
    "The value converted to another type",
    can_speculate=True,
)
