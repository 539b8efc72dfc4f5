"""Failure analysis of expressions: which operations can fail, how a failure is classified and described, and `$try`."""

import math
from collections.abc import Iterator
from typing import Any

from neurodl.foreign.function import FailureKind, Function, KernelResult
from neurodl.foreign.signatures import CallSite, Generic, Signature
from neurodl.ir.terms import Apply, Const, Expr, If
from neurodl.library.builtins.formatting import get_pattern_error
from neurodl.values.tensor import Tensor
from neurodl.values.text import format_constant
from neurodl.values.times import MAX_FIXED_TIME
from neurodl.values.types import ANY, DAY, FLOATS, INTEGERS, RANGES, TEXTS, Type

_MAX_VALUE_LENGTH = 200


def _reject_direct_call(call_site: CallSite, *arguments: Any) -> KernelResult:
    raise AssertionError("the evaluator computes `$try` itself, because the operand may have no value")


_T = Generic("T", ANY)
TRY = Function(
    "$try",
    (Signature((_T, _T), _T, optional=1),),
    _reject_direct_call,
    "The first argument, or the second if the first fails or overflows. Without a second, the derivation is dropped",
)


def get_constant_argument_error(operation: Apply) -> str | None:
    """Return the reason why the constant arguments of `operation` fail its `argument_check`, if they do."""
    if not (check := operation.function.argument_check):
        return None
    constants = [arg.value for arg in operation.args[check.arguments] if isinstance(arg, Const)]
    is_constant = len(constants) == len(operation.args[check.arguments]) and None not in constants
    return check.get_error(*constants) if is_constant else None


def _can_fail_argument_check(operation: Apply) -> bool:
    if not (check := operation.function.argument_check):
        return False
    is_constant = all(isinstance(arg, Const) for arg in operation.args[check.arguments])
    return not is_constant or get_constant_argument_error(operation) is not None


def get_failure_kind(operation: Apply) -> FailureKind:
    function = operation.function
    if function.describe_failure or function.is_partial or _can_fail_argument_check(operation):
        return FailureKind.ARITHMETIC
    if function.name == "as":
        source = operation.args[0].type
        if source in TEXTS:
            return FailureKind.TEXT_CAST
        return FailureKind.OVERFLOW if source in INTEGERS else FailureKind.ARITHMETIC
    return FailureKind.OVERFLOW if operation.type is Type.DURATION and function.name in "+-*" else function.failure_kind


def find_fallible_operations(*exprs: Expr | None) -> Iterator[Apply]:
    """Yield the operations outside `$try` that can cause an error or a warning other than an arithmetic overflow."""
    pending = list(exprs)
    while pending:
        match expr := pending.pop():
            case If():
                pending += expr.condition, expr.then, expr.otherwise
            case Apply(function, args):
                pending += args[1:] if function.name == TRY.name else args
                if _is_fallible(expr):
                    yield expr


def _is_fallible(operation: Apply) -> bool:
    result_type = operation.type
    if operation.function.describe_failure or _can_fail_argument_check(operation):
        return True
    match operation.function.name, operation.args:
        case "as", (operand,) if operand.type in INTEGERS and result_type in INTEGERS:
            (low, high), (target_low, target_high) = RANGES[operand.type], RANGES[result_type]
            return low < target_low or high > target_high or isinstance(operand, Apply)
        case "as", (operand,):
            return result_type in INTEGERS or (result_type in FLOATS and operand.type in TEXTS)
        case (("+" | "-" | "*"), (left, right)) if result_type in FLOATS:
            return not (_is_finite_nonzero(left) or _is_finite_nonzero(right))
        case (("+" | "-" | "*"), _):
            return result_type is Type.TENSOR
        case (("/" | "%") as name, (_, divisor)):
            return not _is_finite_nonzero(divisor) or (name == "%" and result_type in FLOATS)
        case ("$format", (Const(), *_)) | ("$pow", (_, Const())):
            return False
    return operation.function.is_partial


def _is_finite_nonzero(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value != 0 and math.isfinite(expr.value)


def describe_failure(operation: Apply, operands: list[Any]) -> str:
    """Return the reason why the built-in `operation` failed on the constants `operands`."""
    name, result_type = operation.function.name, operation.type
    types = [arg.type for arg in operation.args]
    texts = list(map(format_operand, operands, types))
    if name in ("/", "%") and operands[1] == 0:
        return "division by zero"
    if name == "as" and types[0] in TEXTS:
        return f"the text {texts[0]} is not a number of type {result_type}"
    if result_type is Type.DURATION:
        return f"overflow: a Duration holds at most {MAX_FIXED_TIME // DAY:,} days"
    for value, text, type_ in zip(operands, texts, [result_type] if name == "as" else types, strict=True):
        low, high = RANGES.get(type_, (None, None))
        if low is not None and (name == "as" or not low <= value <= high):
            return f"overflow: the value {text} does not fit in {type_}"
    if name == "$format":
        return f"the pattern {texts[0]} cannot format its arguments: {get_pattern_error(operands[0], types[1:])}"
    if len(shapes := [value.array.shape for value in operands if isinstance(value, Tensor)]) == 2:
        return f"the result is undefined for tensors of shapes {shapes[0]} and {shapes[1]}"
    return f"the result is undefined for {' and '.join(texts) or 'no arguments'}"


def format_operand(value: Any, type_: Type) -> str:
    text = format_constant(value, type_)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."
