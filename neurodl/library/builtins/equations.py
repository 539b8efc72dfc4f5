"""Symbolic solution of an equation for a variable under `+` and `-`, including inexact inverses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress

from neurodl.ir.binding import find_unknown, has_exact_inverse, is_ready, isolate_unknown
from neurodl.ir.literals import Atom, Equal, Literal, PredicateCall, get_literal_variables
from neurodl.ir.program import TypedRelation
from neurodl.ir.terms import Apply, Const, Expr, Var, get_variables, iter_operations
from neurodl.library.builtins import BINARY, PREDICATES, TRY
from neurodl.plan.formatting import format_expression
from neurodl.values.types import DAY, Type

# Adding months maps up to four days to the last day of a month, and its inverse can land three days earlier.
_DAYS_PER_MONTH_SHIFT = 6
_DAY_OFFSET_PREFIX = "#days."


def solve_equation(equal: Equal, unknown: Var) -> Expr:
    """Return the expression for `unknown`, which occurs once in `equal`, under only `+` and `-`."""
    side, result = (equal.left, equal.right) if unknown in get_variables(equal.left) else (equal.right, equal.left)
    for step in isolate_unknown(side, set(get_variables(side)) - {unknown})[1]:
        type_, span = step.operand.type, step.operation.span
        if step.term is None:
            result = Apply(step.operation.function, (result,), type_, span)
        else:
            operands = (step.term, result) if step.negates else (result, step.term)
            result = Apply(BINARY["+" if step.adds_term else "-"], operands, type_, span)
    return result


def add_inexact_inverses(
    body: Sequence[Literal], bound: Iterable[Var], relations: Mapping[str, TypedRelation]
) -> tuple[Literal, ...]:
    """Add literals that generate candidates for each variable that only an inexact inverse can bind.

    The original equation stays as the test of the candidates, so no later stage solves an equation inexactly.
    """
    sides = [side for literal in body if isinstance(literal, Equal) for side in (literal.left, literal.right)]
    if all(has_exact_inverse(node) for node in iter_operations(*sides) if node.function.name in ("+", "-")):
        return tuple(body)
    result, bound_variables, pending = list(body), set(bound), list(body)

    def can_run(literal: Literal) -> bool:
        inputs = compress(literal.args, relations[literal.relation].demand or ()) if isinstance(literal, Atom) else ()
        return is_ready(literal, bound_variables) and bound_variables.issuperset(get_variables(*inputs))

    while any(isinstance(literal, Equal) for literal in pending):
        ready = list(filter(can_run, pending))
        if not ready:
            solutions = [
                (unknown, solve_equation(equal, unknown))
                for equal in pending
                if isinstance(equal, Equal) and (unknown := find_unknown(equal, bound_variables, exact=False))
            ]
            if solutions:
                # The choice must not depend on the order of the literals.
                unknown, inverse = min(solutions, key=lambda pair: (pair[0].name, format_expression(pair[1])))
                result += _generate_candidates(unknown, inverse)
                bound_variables.add(unknown)
                continue
            # An on-demand atom whose bound column nothing else binds.
            ready = [literal for literal in pending if is_ready(literal, bound_variables)]
            if not ready:
                break
        bound_variables.update(get_literal_variables(*ready))
        ready_ids = set(map(id, ready))
        pending = [literal for literal in pending if id(literal) not in ready_ids]
    return tuple(result)


def _generate_candidates(unknown: Var, inverse: Expr) -> Iterator[Literal]:
    assert isinstance(inverse, Apply)
    span = inverse.span
    if unknown.type is not Type.DATETIME:
        yield Equal(unknown, inverse, span)
        return
    earliest = Var(f"#earliest.{unknown.name}", Type.DATETIME)
    day_count = Var(_DAY_OFFSET_PREFIX + unknown.name, Type.I32)
    shift_count = sum(operation.type is Type.DATETIME for operation in iter_operations(inverse))
    limits = Const(0, Type.I32), Const(_DAYS_PER_MONTH_SHIFT * shift_count, Type.I32)
    offset = Apply(BINARY["*"], (Const(DAY, Type.DURATION), day_count), Type.DURATION, span)
    candidate = Apply(BINARY["+"], (earliest, offset), Type.DATETIME, span)
    yield Equal(earliest, inverse, span)
    yield PredicateCall(PREDICATES["range"], (*limits, day_count), (Type.I32,) * 3, span)
    # A candidate outside the years 1 to 9999 is not a solution.
    yield Equal(unknown, Apply(TRY, (candidate,), Type.DATETIME, span), span)


def is_candidate_range(literal: Literal) -> bool:
    """Whether `literal` is the range of day offsets that `add_inexact_inverses` generates to solve for a DateTime."""
    variables = get_literal_variables(literal) if isinstance(literal, PredicateCall) else ()
    return any(variable.name.startswith(_DAY_OFFSET_PREFIX) for variable in variables)
