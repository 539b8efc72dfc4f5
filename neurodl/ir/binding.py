"""Binding analysis: when a literal can be evaluated, and which variables it then binds."""

from collections.abc import Iterable, Set

from msgspec import Struct

from neurodl.ir.literals import Atom, Equal, Literal, PredicateCall, get_literal_variables
from neurodl.ir.terms import Apply, Const, Expr, Var, get_variables
from neurodl.values.types import FLOATS, MONTH, NUMBERS, Type

_SOLVABLE_TYPES = NUMBERS | {Type.DATETIME, Type.DURATION}


class InverseStep(Struct, frozen=True):
    """How to undo one `+` or `-`: add or subtract `term` on the other side, and then negate that side if `negates`."""

    operation: Apply
    # The operand that contains the unknown, and the bound operand, which is None for a unary operator.
    operand: Expr
    term: Expr | None
    adds_term: bool
    negates: bool


def isolate_unknown(expr: Expr, bound: Set[Var]) -> tuple[Expr, list[InverseStep]]:
    """Strip each outer `+` and `-` in which only one operand has unbound variables. Return the rest, and the steps."""
    steps = []
    while isinstance(expr, Apply) and expr.function.name in ("+", "-") and expr.type in _SOLVABLE_TYPES:
        indices = [index for index, arg in enumerate(expr.args) if not bound >= set(get_variables(arg))]
        if len(indices) != 1:
            break
        index, is_minus = indices[0], expr.function.name == "-"
        term = expr.args[1 - index] if len(expr.args) == 2 else None
        negates = is_minus and index == len(expr.args) - 1
        steps.append(InverseStep(expr, expr.args[index], term, is_minus and not negates, negates))
        expr = expr.args[index]
    return expr, steps


def find_unknown(equal: Equal, bound: Set[Var], exact: bool = True) -> Var | None:
    """Return the variable that `equal` binds: its only unknown, which must occur once, under only `+` and `-`.

    If `exact`, inverting those operations must also give a unique solution.
    """
    unbound_sides = [side for side in (equal.left, equal.right) if not bound >= set(get_variables(side))]
    if len(unbound_sides) != 1:
        return None
    unknown, steps = isolate_unknown(unbound_sides[0], bound)
    is_invertible = not exact or all(has_exact_inverse(step.operation) for step in steps)
    return unknown if isinstance(unknown, Var) and is_invertible else None


def has_exact_inverse(operation: Apply) -> bool:
    """Whether a `+` or `-` is invertible. Floats round, and adding months clamps several days to one."""
    if len(operation.args) == 1:
        return True
    if any(arg.type is Type.DATETIME for arg in operation.args):
        return any(
            isinstance(arg, Const) and arg.type is Type.DURATION and abs(arg.value) < MONTH // 2
            for arg in operation.args
        )
    return operation.type not in FLOATS


def get_call_inputs(call: PredicateCall) -> list[Var]:
    return get_variables(*(arg for arg, is_bound in zip(call.args, call.predicate.bound, strict=True) if is_bound))


def is_ready(literal: Literal, bound: Set[Var]) -> bool:
    """Whether `literal` can be evaluated given the `bound` variables. Evaluating it binds all its variables."""
    if isinstance(literal, Atom) and not literal.negated:
        return True
    if isinstance(literal, PredicateCall) and not literal.negated:
        return bound >= set(get_call_inputs(literal))
    if isinstance(literal, Equal) and find_unknown(literal, bound):
        return True
    return bound >= set(get_literal_variables(literal))


def is_solvable(literal: Literal, bound: Set[Var]) -> bool:
    """Like `is_ready`, but also true for an equation whose inverse is inexact."""
    return is_ready(literal, bound) or (isinstance(literal, Equal) and bool(find_unknown(literal, bound, exact=False)))


def propagate_bindings(literals: Iterable[Literal], bound: Iterable[Var] = ()) -> tuple[set[Var], list[Literal]]:
    """Return the variables that `literals` bind transitively, and the literals that never become ready."""
    bound_variables, pending = set(bound), list(literals)
    while True:
        blocked = []
        for literal in pending:
            if is_ready(literal, bound_variables):
                bound_variables.update(get_literal_variables(literal))
            else:
                blocked.append(literal)
        if len(blocked) == len(pending):
            return bound_variables, blocked
        pending = blocked
