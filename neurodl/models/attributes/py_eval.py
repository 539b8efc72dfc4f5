"""`@py_eval`: evaluates arithmetic in Python syntax by interpreting its AST. The text is never executed."""

import ast
import math
import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from neurodl.foreign.attribute import Declaration, Rejected
from neurodl.foreign.function import Function, KernelResult
from neurodl.foreign.signatures import CallSite, Signature
from neurodl.runtime.option_table import BOOLEAN, parse_options
from neurodl.values.types import FLOATS, INTEGERS, NUMBERS, RANGES, Type

MAX_CHARACTERS = 2000
MAX_BITS = 4096

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def py_eval(declaration: Declaration) -> list[Function]:
    if declaration.arguments:
        raise Rejected("`@py_eval` takes its options by name", "as in `suppress_warning = false`")
    options = parse_options(
        declaration.options, {"suppress_warning": BOOLEAN, "debug": BOOLEAN}, "`@py_eval`", Rejected
    )
    header, *other_headers = declaration.headers
    if other_headers or header.result is None or [column.type for column in header.columns] != [Type.STRING]:
        raise Rejected("`@py_eval` goes on one function of one String", "as in `type $calc(String) -> f64`")
    if header.result not in NUMBERS | {Type.BOOL, Type.STRING}:
        raise Rejected(f"the result of `@py_eval` must be a number, a bool or a String, not a {header.result}")
    warns = options.get("debug", False) or not options.get("suppress_warning", True)
    kernel, signature = partial(_evaluate_column, header.name, warns), Signature((Type.STRING,), header.result)
    return [Function(header.name, (signature,), kernel, cost=2e-5, describe_failure=_describe_failure)]


def _evaluate_column(name: str, warns: bool, call_site: CallSite, texts: np.ndarray) -> KernelResult:
    type_ = call_site.types[-1]
    codes, inverse = np.unique(texts, return_inverse=True)
    results, success_mask = [], np.ones(len(codes), dtype=bool)
    for index, text in enumerate(call_site.run.dictionary.get_objects(codes)):
        if index % 1024 == 0:
            call_site.run.check_limits(f"evaluating `{name}`")
        try:
            results.append(_convert_result(evaluate_arithmetic(text), type_))
        except ValueError as error:
            results.append("" if type_ is Type.STRING else 0)
            success_mask[index] = False
            if warns:
                call_site.run.progress.warn_once(f"{call_site.span}: warning: `{name}` fails on {text[:80]!r}: {error}")
    values = call_site.run.dictionary.from_constants(results, type_)
    if type_ in FLOATS:
        success_mask &= np.isfinite(values)
    return values[inverse], None if success_mask.all() else success_mask[inverse]


def _describe_failure(call_site: CallSite, texts: np.ndarray) -> str:
    try:
        _convert_result(evaluate_arithmetic(call_site.run.dictionary.get_objects(texts)[0]), call_site.types[-1])
    except ValueError as error:
        return str(error)
    return f"the result does not fit in {call_site.types[-1]}"


def evaluate_arithmetic(text: str) -> int | float:
    """Raise `ValueError` unless `text` is arithmetic within `MAX_CHARACTERS` and `MAX_BITS`."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_CHARACTERS:,} characters")
    # Strings and keywords are rejected first, because `ast.parse` prints warnings for `1if` or `"\d"`.
    if re.match(r"""(?:#.*+|[^#])*?(['"]|and|or|i[fns]|else|not)""", text):
        raise ValueError("it is not arithmetic")
    try:
        return _evaluate_node(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError, RecursionError, MemoryError:
        raise ValueError("it is not an expression, or is nested too deeply") from None
    except ArithmeticError as error:
        raise ValueError(error.args[-1]) from None


def _evaluate_node(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value=int() | float() as number):
            return _check_magnitude(number)
        case ast.UnaryOp(op, operand):
            return _apply_operator(op, _evaluate_node(operand))
        case ast.BinOp(left, op, right):
            return _apply_operator(op, _evaluate_node(left), _evaluate_node(right))
        case ast.Compare(left, ops, comparators):
            values = [_evaluate_node(operand) for operand in (left, *comparators)]
            return all(map(_apply_operator, ops, values, values[1:]))
    raise ValueError("it is not arithmetic")


def _apply_operator(op: ast.AST, *operands: int | float) -> int | float:
    if type(op) not in _OPERATORS:
        raise ValueError("it is not arithmetic")
    if isinstance(op, ast.Pow) and operands[0] and operands[1] * math.log2(abs(operands[0])) > MAX_BITS:
        raise ValueError("a number in it is too large")
    return _check_magnitude(_OPERATORS[type(op)](*operands))


def _check_magnitude(number: Any) -> int | float:
    if isinstance(number, complex):
        raise ValueError("it has no real value")
    if number.bit_length() > MAX_BITS if isinstance(number, int) else not math.isfinite(number):
        raise ValueError("a number in it is too large")
    return number


def _convert_result(number: int | float, type_: Type) -> Any:
    if type_ is Type.STRING:
        return str(number)
    if isinstance(number, bool) == (type_ is Type.BOOL):
        if type_ is Type.BOOL:
            return number
        if type_ in INTEGERS and number == int(number) and RANGES[type_][0] <= number <= RANGES[type_][1]:
            return int(number)
        if type_ in FLOATS and abs(number) < 1e308:
            return float(number)
    raise ValueError(f"its value is not a valid {type_}")
