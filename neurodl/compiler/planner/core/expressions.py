"""Analyses and substitutions on the expressions of clauses."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import reduce
from itertools import islice
from typing import TypeGuard

from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import exclude_literals
from neurodl.errors import Span
from neurodl.ir.literals import Atom, Equal, PredicateCall, Test
from neurodl.ir.terms import Apply, Const, Expr, If, Term, Var, get_variables, iter_operations, walk_expression
from neurodl.library.builtins import BINARY, TRY, UNARY
from neurodl.library.builtins.failures import find_fallible_operations
from neurodl.plan.nodes import Clause, PlanLiteral, count_occurrences, get_literal_cost, get_literal_expressions
from neurodl.values.types import INTEGERS, Type

# Repeated substitution can grow an expression exponentially.
_MAX_EXPRESSION_NODES = 100


def get_created_variants(*exprs: Expr | None) -> set[str]:
    """Return the variants whose entities `exprs` may create."""
    return {variant for node in iter_operations(*exprs) for variant in node.function.creates}


def uses_any(expr: Expr, variables: Set[Var]) -> bool:
    return not variables.isdisjoint(get_variables(expr))


def is_pure_constraint(literal: PlanLiteral) -> TypeGuard[Equal | Test]:
    """Whether `literal` is a test or an equation that has no cost and no side effect."""
    if not isinstance(literal, Equal | Test):
        return False
    return not get_literal_cost(literal) and not get_created_variants(*get_literal_expressions(literal))


def is_fallible(*literals: PlanLiteral) -> bool:
    """Whether any of `literals` can cause an error or a warning. Such a literal must stay in its clause."""
    return any(
        (isinstance(literal, PredicateCall) and literal.predicate.can_fail)
        or any(find_fallible_operations(*get_literal_expressions(literal)))
        for literal in literals
    )


def build_condition(operator: str, span: Span, *operands: Expr) -> Expr:
    """Apply the bool `operator` to `operands`. A binary operator is folded from the left over any number of them."""
    if operator == "!":
        return Apply(UNARY["!"], operands, Type.BOOL, span)
    return reduce(lambda left, right: Apply(BINARY[operator], (left, right), Type.BOOL, span), operands)


def get_condition(literal: Equal | Test) -> Expr:
    if isinstance(literal, Test):
        return literal.condition
    return build_condition("==", literal.span, literal.left, literal.right)


def build_test_or_failure(condition: Expr, span: Span) -> Test:
    """Return a test that passes the rows on which `condition` is true or fails."""
    return Test(Apply(TRY, (condition, Const(True, Type.BOOL)), Type.BOOL, span), span)


def accept_failures[T: PlanLiteral](literal: T) -> T | Test:
    """Return a prefilter that also passes the rows on which a constraint fails, so that the original reports them."""
    if isinstance(literal, Equal | Test) and is_fallible(literal):
        return build_test_or_failure(get_condition(literal), literal.span)
    return literal


def can_fail(operation: Apply) -> bool:
    """Whether `operation` might fail in any way but an overflow. Unlike `is_fallible`, this counts failed searches."""
    match operation.function.name, operation.args:
        case "+" | "as", _ if operation.type is Type.STRING:
            return False
        case "+" | "-" | "*", _:
            return operation.type not in INTEGERS
        case "$format", (Const(), *_):
            return False
    return not operation.function.never_fails


def is_small(literal: PlanLiteral) -> bool:
    exprs = filter(None, get_literal_expressions(literal))
    return not any(any(islice(walk_expression(expr), _MAX_EXPRESSION_NODES, None)) for expr in exprs)


def map_operands(expr: Expr, transform: Callable[[Expr], Expr]) -> Expr:
    if isinstance(expr, Apply):
        return replace(expr, args=tuple(map(transform, expr.args)))
    if isinstance(expr, If):
        return If(transform(expr.condition), transform(expr.then), transform(expr.otherwise), expr.type)
    return expr


def map_expressions[T: PlanLiteral](literal: T, transform: Callable[[Expr], Expr]) -> T:
    """Apply `transform` to the expressions of a test or an equation. Return any other literal unchanged."""
    if isinstance(literal, Equal):
        return replace(literal, left=transform(literal.left), right=transform(literal.right))
    return replace(literal, condition=transform(literal.condition)) if isinstance(literal, Test) else literal


def substitute_variables(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    if isinstance(expr, Var):
        return values.get(expr, expr)
    return map_operands(expr, lambda operand: substitute_variables(operand, values))


def substitute_in_constraint[T: PlanLiteral](literal: T, values: Mapping[Var, Expr]) -> T:
    return map_expressions(literal, lambda expr: substitute_variables(expr, values))


def substitute_in_atom(atom: Atom, values: Mapping[Var, Term | None]) -> Atom:
    return replace(atom, args=tuple(values.get(arg, arg) if isinstance(arg, Var) else arg for arg in atom.args))


def iter_definitions(body: Iterable[PlanLiteral]) -> Iterator[tuple[Var, Expr, Equal]]:
    """Yield each variable that is one whole side of an equation, with the other side and the equation."""
    for equal in body:
        if isinstance(equal, Equal):
            for side, other in ((equal.left, equal.right), (equal.right, equal.left)):
                if isinstance(side, Var):
                    yield side, other, equal


def inline_head_variables(clause: Clause) -> Clause:
    """Return a copy of `clause` in which `h(c) = ..., c == a + b` becomes `h(a + b) = ...`."""
    counts = count_occurrences(clause)
    values: dict[Var, Expr] = {}
    inlined = []
    for variable, value, equal in iter_definitions(clause.body):
        if counts[variable] == 2 and variable in clause.head and not get_created_variants(value):
            values[variable] = value
            inlined.append(equal)
    head = tuple(values.get(expr, expr) if isinstance(expr, Var) else expr for expr in clause.head)
    return replace(clause, head=head, body=exclude_literals(clause.body, inlined))
