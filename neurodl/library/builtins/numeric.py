"""The numeric built-ins: rounding, powers, elementary functions, integer ranges and `float_eq`."""

from functools import partial, reduce
from math import log2

import numpy as np
from msgspec.structs import replace

from neurodl.columns.groups import concatenate_ranges
from neurodl.errors import LimitError
from neurodl.foreign.function import FailureKind, Function, KernelResult
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.signatures import CallSite, Generic, Signature
from neurodl.library.builtins.kernels import arithmetic, rounding
from neurodl.library.builtins.kernels.arithmetic import apply_exactly, fail_on_nan, get_min_max, simplify_mask
from neurodl.values.text import format_constant
from neurodl.values.types import FLOATS, INTEGERS, NUMBERS, TEXTS, Type

MAX_POWER_BITS = 16_384
MAX_RANGE_VALUES = 200_000_000


def _compute_abs(call_site: CallSite, values: np.ndarray) -> KernelResult:
    if values.dtype == np.int64 and get_min_max(values)[0] == -(2**63):
        values = values.astype(object)
    return np.abs(values), None


def _round_numbers(operation: np.ufunc, call_site: CallSite, values: np.ndarray) -> KernelResult:
    return operation(values) if call_site.types[-1] in FLOATS else values, None


def _round_to_digits(
    to_nearest: bool, call_site: CallSite, values: np.ndarray, digits: np.ndarray | None = None
) -> KernelResult:
    """Round to `digits` decimal places: to the nearest with halves away from zero, or else toward zero."""
    round_values = rounding.round_floats if call_site.types[-1] in FLOATS else rounding.round_integers
    return round_values(values, np.zeros(1) if digits is None else digits.astype(np.float64), to_nearest), None


def _compute_square_root(call_site: CallSite, values: np.ndarray) -> KernelResult:
    return fail_on_nan(np.sqrt(values if values.dtype.kind == "f" else values.astype(np.float64)))


def _compute_sign(call_site: CallSite, values: np.ndarray) -> KernelResult:
    signs = np.sign(values)
    return signs if call_site.types[-1] in FLOATS else signs.astype(np.int64, copy=False), None


def _compute_extremum(operation: np.ufunc, call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    if not arguments:
        return call_site.run.dictionary.from_constants([0], call_site.types[-1]), np.zeros(1, dtype=bool)
    if call_site.types[-1] in TEXTS:
        dictionary = call_site.run.dictionary
        return dictionary.intern_objects(reduce(operation, map(dictionary.get_objects, arguments)).tolist()), None
    combine = operation if call_site.types[-1] in FLOATS else partial(apply_exactly, 0, 0, operation)
    return reduce(combine, arguments), None


def _apply_real_function(operation: np.ufunc, call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    # NumPy's float32 routines can be off by a few ulps, so compute in float64 and round.
    return fail_on_nan(operation(*arguments, dtype=np.float64).astype(arguments[0].dtype, copy=False))


def _compute_logarithm(operation: np.ufunc, call_site: CallSite, values: np.ndarray) -> KernelResult:
    return _apply_real_function(operation, call_site, values)[0], simplify_mask(values > 0)


def _compute_power(call_site: CallSite, bases: np.ndarray, exponents: np.ndarray) -> KernelResult:
    valid_mask = None
    if get_min_max(exponents)[0] < 0:  # The exact result of a subtraction, which no u32 can hold.
        bases, exponents = np.broadcast_arrays(bases, exponents)
        valid_mask = exponents >= 0
        exponents = np.where(valid_mask, exponents, 0)
    low, high = get_min_max(bases)
    base, exponent = max(-low, high), get_min_max(exponents)[1]
    if base > 1 and base.bit_length() * exponent > MAX_POWER_BITS:
        _check_powers(call_site, *np.broadcast_arrays(bases, exponents))
    magnitude = base ** min(exponent, 64) + 1
    return apply_exactly(-magnitude if low < 0 else 0, magnitude, np.power, bases, exponents), valid_mask


def _check_powers(call_site: CallSite, bases: np.ndarray, exponents: np.ndarray) -> None:
    for base, exponent in set(zip(bases.tolist(), exponents.tolist(), strict=True)):
        if abs(base) > 1 and exponent > MAX_POWER_BITS / log2(abs(base)):
            operands = ", ".join(format_constant(number, Type.I128) for number in (base, exponent))
            raise LimitError(
                f"{call_site.span}: $pow({operands}) exceeds the limit of {MAX_POWER_BITS:,} bits for a power; "
                "use `$powf` on floats instead"
            )


def _generate_ranges(call_site: CallSite, starts: np.ndarray, stops: np.ndarray) -> Answers:
    counts = np.maximum(arithmetic.subtract_integers(stops, starts), 0)
    if get_min_max(counts)[1] > MAX_RANGE_VALUES or counts.sum() > MAX_RANGE_VALUES:
        raise LimitError(
            f"{call_site.span}: this range yields {sum(counts.tolist()):,} values in one batch, "
            f"and the limit is {MAX_RANGE_VALUES:,}"
        )
    rows, offsets = expand_counts(call_site, counts.astype(np.int64, copy=False))
    return Answers(rows, [arithmetic.add_integers(starts[rows], offsets)])


def _generate_inclusive_ranges(call_site: CallSite, starts: np.ndarray, ends: np.ndarray) -> Answers:
    return _generate_ranges(call_site, starts, arithmetic.add_integers(ends, np.ones(1, dtype=np.int64)))


def expand_counts(call_site: CallSite, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row index repeated `counts[row]` times, and the offset of each repetition from 0."""
    # Two int64 columns here, and two more in the caller.
    call_site.run.check_allocation(int(counts.sum()) * 32)
    return np.arange(len(counts)).repeat(counts), concatenate_ranges(np.zeros_like(counts), counts)


def _compare_floats(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> Answers:
    return Answers((np.abs(left - right) < 0.001).nonzero()[0], [])


_N, _I, _F = Generic("N", NUMBERS), Generic("I", INTEGERS), Generic("F", FLOATS)
_UNARY_NUMBER = (Signature((_N,), _N),)
_NUMBER_AND_DIGITS = (Signature((_N, Generic("", INTEGERS)), _N, optional=1),)
_POWER_DOC = f"The exact power. A result of more than {MAX_POWER_BITS:,} bits stops the run"


def _define_rounding(name: str, operation: np.ufunc, doc: str) -> Function:
    return Function(name, _UNARY_NUMBER, partial(_round_numbers, operation), doc, can_speculate=True)


def _define_extremum(name: str, operation: np.ufunc, doc: str) -> Function:
    ordered = Generic("T", NUMBERS | {Type.STRING, Type.CHAR})
    signatures, kernel = (Signature((), ordered, rest=ordered),), partial(_compute_extremum, operation)
    return Function(name, signatures, kernel, doc, failure_kind=FailureKind.ARITHMETIC, can_speculate=True)


def _define_real(name: str, operation: np.ufunc, doc: str, is_partial: bool = False) -> Function:
    kernel = partial(
        _compute_logarithm if operation in (np.log, np.log2, np.log10) else _apply_real_function, operation
    )
    return Function(name, (Signature((_F,) * operation.nin, _F),), kernel, doc, is_partial=is_partial)


FUNCTIONS = (
    Function("$abs", _UNARY_NUMBER, _compute_abs, "The absolute value", never_fails=True, can_speculate=True),
    Function("$sign", _UNARY_NUMBER, _compute_sign, "-1, 0 or 1"),
    _define_rounding("$floor", np.floor, "Rounds down. An integer is unchanged"),
    _define_rounding("$ceil", np.ceil, "Rounds up. An integer is unchanged"),
    Function(
        "$round",
        _NUMBER_AND_DIGITS,
        partial(_round_to_digits, True),
        "Rounds to a number of decimal places, which is 0 by default and may be negative. Halves round away from zero",
    ),
    Function("$trunc", _NUMBER_AND_DIGITS, partial(_round_to_digits, False), "Like `$round`, but rounds toward zero"),
    _define_extremum("$min", np.minimum, "The smallest argument. Fails without arguments"),
    _define_extremum("$max", np.maximum, "The largest argument. Fails without arguments"),
    Function("$pow", (Signature((_I, Type.U32), _I),), _compute_power, _POWER_DOC, is_partial=True),
    _define_real("$powf", np.power, "The power. Fails if the result is not a real number", is_partial=True),
    Function(
        "$sqrt",
        (Signature((_F,), _F), Signature((_I,), Type.F64)),
        _compute_square_root,
        "The square root. Fails if the argument is negative",
        is_partial=True,
    ),
    _define_real("$exp", np.exp, "e raised to the argument"),
    _define_real("$exp2", np.exp2, "2 raised to the argument"),
    _define_real("$log", np.log, "The natural logarithm. Fails unless the argument is positive", is_partial=True),
    _define_real("$log2", np.log2, "The binary logarithm. Fails unless the argument is positive", is_partial=True),
    _define_real("$log10", np.log10, "The decimal logarithm. Fails unless the argument is positive", is_partial=True),
    _define_real("$sin", np.sin, "The sine of an angle in radians", is_partial=True),
    _define_real("$cos", np.cos, "The cosine of an angle in radians", is_partial=True),
    _define_real("$tan", np.tan, "The tangent of an angle in radians", is_partial=True),
    _define_real("$asin", np.arcsin, "The inverse sine. Fails outside -1 to 1", is_partial=True),
    _define_real("$acos", np.arccos, "The inverse cosine. Fails outside -1 to 1", is_partial=True),
    _define_real("$atan", np.arctan, "The inverse tangent"),
    _define_real("$atan2", np.arctan2, "The angle of the point (x, y). The first argument is y"),
)


RANGE = Predicate(
    "range",
    (_I, _I, _I),
    (True, True, False),
    _generate_ranges,
    f"Each integer in the half-open range. More than {MAX_RANGE_VALUES:,} values in one batch stop the run",
    type_parameters=("I",),
)
# `x in low..=high` is not `range` up to `high + 1`, because that bound may lie outside the type.
INCLUSIVE_RANGE = replace(RANGE, name="inclusive_range", kernel=_generate_inclusive_ranges, doc="")


PREDICATES = (
    RANGE,
    Predicate("float_eq", (_F, _F), (True, True), _compare_floats, "Holds if they differ by less than 0.001", ("F",)),
)
