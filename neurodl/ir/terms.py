"""Typed expression trees, and their traversal."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from neurodl.errors import Span
from neurodl.foreign.function import Function
from neurodl.values.types import Type


class Var(Struct, frozen=True):
    name: str
    type: Type


class Const(Struct, frozen=True):
    # The value is within the range of `type`.
    value: Any
    type: Type


class Apply(Struct, frozen=True):
    """The application of a function, operator, cast or `new`."""

    function: Function
    args: tuple[Expr, ...]
    type: Type
    span: Span


class If(Struct, frozen=True):
    condition: Expr
    then: Expr
    otherwise: Expr
    type: Type


type Term = Var | Const
type Expr = Var | Const | Apply | If

# The sample index when a batch of samples is evaluated at once. It does not count as connecting literals.
SAMPLE = Var("#sample", Type.I64)


def walk_expression(expr: Expr) -> Iterator[Expr]:
    """Yield `expr` and its subexpressions in preorder."""
    pending = [expr]
    while pending:
        yield (expr := pending.pop())
        if isinstance(expr, Apply):
            pending.extend(reversed(expr.args))
        elif isinstance(expr, If):
            pending.extend((expr.otherwise, expr.then, expr.condition))


def iter_operations(*exprs: Expr | None) -> Iterator[Apply]:
    return (node for expr in exprs if expr for node in walk_expression(expr) if isinstance(node, Apply))


def get_variables(*exprs: Expr | None) -> list[Var]:
    """Return the distinct variables of `exprs` in order of first occurrence."""
    return list({node: None for expr in exprs if expr for node in walk_expression(expr) if isinstance(node, Var)})
