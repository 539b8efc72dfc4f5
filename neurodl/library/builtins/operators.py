"""The unary and binary operators. Each is a `Function` whose kernel dispatches on the types of its call site."""

from collections.abc import Callable, Iterable
from functools import cache, partial

import numpy as np

from neurodl.columns.groups import group_rows
from neurodl.foreign.function import FailureKind, Function, KernelResult
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.signatures import CallSite, Generic, ParameterType, Signature
from neurodl.library.builtins import dates
from neurodl.library.builtins.kernels import arithmetic
from neurodl.library.builtins.kernels.arithmetic import fail_on_nan
from neurodl.library.builtins.strings import concatenate_strings
from neurodl.library.builtins.tensors import apply_elementwise
from neurodl.values.types import ANY, FLOATS, INTEGERS, NUMBERS, Type


def _add_values(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> KernelResult:
    result_type = call_site.types[-1]
    if result_type in INTEGERS:
        return arithmetic.add_integers(left, right), None
    if result_type in FLOATS:
        return fail_on_nan(left + right)
    if result_type is Type.STRING:
        return concatenate_strings(call_site, left, right)
    if result_type is Type.TENSOR:
        return apply_elementwise(np.add, call_site, left, right)
    if result_type is Type.DURATION:
        return dates.check_durations(arithmetic.add_integers(left, right))
    datetimes, durations = (left, right) if call_site.types[0] is Type.DATETIME else (right, left)
    return dates.add_durations(datetimes, durations), None


def _subtract_values(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> KernelResult:
    result_type = call_site.types[-1]
    if result_type in INTEGERS:
        return arithmetic.subtract_integers(left, right), None
    if result_type in FLOATS:
        return fail_on_nan(left - right)
    if result_type is Type.TENSOR:
        return apply_elementwise(np.subtract, call_site, left, right)
    if result_type is Type.DURATION:
        return dates.check_durations(arithmetic.subtract_integers(left, right))
    return dates.add_durations(left, arithmetic.negate_integers(right)), None


def _multiply_values(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> KernelResult:
    result_type = call_site.types[-1]
    if result_type in INTEGERS:
        return arithmetic.multiply_integers(left, right), None
    if result_type in FLOATS:
        return fail_on_nan(left * right)
    if result_type is Type.TENSOR:
        return apply_elementwise(np.multiply, call_site, left, right)
    durations, factors = (left, right) if call_site.types[0] is Type.DURATION else (right, left)
    return dates.multiply_durations(durations, factors)


def _divide_values(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> KernelResult:
    result_type = call_site.types[-1]
    if result_type in FLOATS:
        return fail_on_nan(left / right)
    return arithmetic.divide_integers(left, right) if result_type in INTEGERS else dates.divide_durations(left, right)


def _compute_remainder(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> KernelResult:
    if call_site.types[-1] in FLOATS:
        return fail_on_nan(np.fmod(left, right))
    return arithmetic.compute_remainders(left, right)


def _negate_values(call_site: CallSite, values: np.ndarray) -> KernelResult:
    return -values if call_site.types[-1] in FLOATS else arithmetic.negate_integers(values), None


def _return_operand(call_site: CallSite, values: np.ndarray) -> KernelResult:
    return values, None


def _apply_test(operation: np.ufunc, call_site: CallSite, *operands: np.ndarray) -> KernelResult:
    return operation(*operands), None


def _compare_values(operation: np.ufunc, call_site: CallSite, left: np.ndarray, right: np.ndarray) -> KernelResult:
    get_comparable, type_ = call_site.run.dictionary.get_comparable_values, call_site.types[0]
    return operation(get_comparable(left, type_), get_comparable(right, type_)), None


def _test_membership(call_site: CallSite, values: np.ndarray, *elements: np.ndarray) -> KernelResult:
    is_member, constants = np.zeros(1, dtype=bool), [values[:0]]
    for element in elements:
        if len(element) == 1 and element.dtype == values.dtype:
            constants.append(element)
        else:
            is_member = is_member | (values == element)
    return is_member | np.isin(values, np.concatenate(constants)), None


def _generate_elements(call_site: CallSite, *elements: np.ndarray) -> Answers:
    if not elements:
        return Answers(np.zeros(0, dtype=np.int64), [call_site.run.dictionary.from_constants([], call_site.types[0])])
    # NumPy would combine int64 and uint64 as floats.
    dtype = object if len({element.dtype for element in elements}) > 1 else None
    values, rows = np.stack(elements, axis=1, dtype=dtype).ravel(), np.arange(len(elements[0])).repeat(len(elements))
    distinct = np.sort(group_rows([rows, np.unique(values, return_inverse=True)[1]], len(rows))[1])
    return Answers(rows[distinct], [values[distinct]])


@cache
def create_element_predicate(element_count: int) -> Predicate:
    """Return the predicate `in(x, elements...)`, which binds `x` to each of its other arguments."""
    return Predicate("in", (_EQUATABLE,) * (element_count + 1), (False, *[True] * element_count), _generate_elements)


_N = Generic("N", NUMBERS)
_SIGNED = Generic("T", NUMBERS | {Type.DURATION})
_EQUATABLE = Generic("T", ANY - {Type.TENSOR})
_ORDERED = Generic("T", NUMBERS | {Type.DATETIME, Type.DURATION, Type.STRING, Type.CHAR})
_DATETIME, _DURATION, _TENSOR, _BOOL = Type.DATETIME, Type.DURATION, Type.TENSOR, Type.BOOL

# Each overload lists its operand types and then its result type.
_TENSORS = ((_TENSOR, _TENSOR, _TENSOR), (_TENSOR, Type.F64, _TENSOR), (Type.F64, _TENSOR, _TENSOR))
_ADDITIVE = ((_N, _N, _N), (_DATETIME, _DURATION, _DATETIME), (_DURATION, _DURATION, _DURATION), *_TENSORS)
_ADDITION = (*_ADDITIVE, (_DURATION, _DATETIME, _DATETIME), (Type.STRING, Type.STRING, Type.STRING))
_SCALING = ((_N, _N, _N), (_DURATION, Type.I32, _DURATION))
_MULTIPLICATION = (*_SCALING, (Type.I32, _DURATION, _DURATION), *_TENSORS)
_SHORT_CIRCUIT_DOC = "An operand that the result does not depend on neither fails nor calls a model"


def _define_operator(
    name: str, overloads: Iterable[tuple[ParameterType, ...]], kernel: Callable[..., KernelResult], doc: str
) -> Function:
    signatures = tuple(Signature(types[:-1], types[-1]) for types in overloads)
    return Function(name, signatures, kernel, doc, failure_kind=FailureKind.ARITHMETIC, can_speculate=True)


def _define_test(name: str, operand: ParameterType, operation: np.ufunc, doc: str) -> Function:
    signatures = (Signature((operand,) * operation.nin, _BOOL),)
    kernel = partial(_compare_values if operand is _ORDERED else _apply_test, operation)
    return Function(name, signatures, kernel, doc, never_fails=True, can_speculate=True)


BINARY = {
    function.name: function
    for function in (
        _define_operator("+", _ADDITION, _add_values, "The sum, or the concatenation of two strings"),
        _define_operator("-", (*_ADDITIVE, (_DATETIME, _DATETIME, _DURATION)), _subtract_values, "The difference"),
        _define_operator("*", _MULTIPLICATION, _multiply_values, "The product"),
        _define_operator("/", _SCALING, _divide_values, "The quotient. For integers it truncates, and fails on 0"),
        _define_operator("%", [(_N,) * 3], _compute_remainder, "The remainder, with the dividend's sign. Fails on 0"),
        _define_test("==", _EQUATABLE, np.equal, "Equal"),
        _define_test("!=", _EQUATABLE, np.not_equal, "Not equal"),
        _define_test("<", _ORDERED, np.less, "Less than"),
        _define_test("<=", _ORDERED, np.less_equal, "Less than or equal"),
        _define_test(">", _ORDERED, np.greater, "Greater than"),
        _define_test(">=", _ORDERED, np.greater_equal, "Greater than or equal"),
        _define_test("&&", _BOOL, np.logical_and, f"Logical and. {_SHORT_CIRCUIT_DOC}"),
        _define_test("||", _BOOL, np.logical_or, f"Logical or. {_SHORT_CIRCUIT_DOC}"),
        _define_test("^", _BOOL, np.logical_xor, "Exclusive or"),
    )
}

# `x in [elements...]`
MEMBERSHIP = Function(
    "in", (Signature((_EQUATABLE,), _BOOL, rest=_EQUATABLE),), _test_membership, never_fails=True, can_speculate=True
)

UNARY = {
    "-": _define_operator("-", [(_SIGNED, _SIGNED)], _negate_values, "The negated operand"),
    "+": _define_operator("+", [(_SIGNED, _SIGNED)], _return_operand, "The unchanged operand"),
    "!": _define_test("!", _BOOL, np.logical_not, "Logical not"),
}
