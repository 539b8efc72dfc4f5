"""Local rewrites of single clauses: constant propagation, range tests, and the normalisation of costly calls."""

from collections.abc import Mapping
from itertools import chain, compress

from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import get_joins
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import build_condition, iter_definitions, substitute_in_atom
from neurodl.ir.binding import propagate_bindings
from neurodl.ir.literals import Atom, Equal, PredicateCall, Test
from neurodl.ir.terms import Apply, Const, Var
from neurodl.library.builtins import BINARY, UNARY
from neurodl.library.builtins.numeric import INCLUSIVE_RANGE, RANGE
from neurodl.plan.nodes import Clause, DemandAtom, PlanLiteral, count_occurrences, get_expression_cost, get_literal_cost


def simplify_clauses(builder: PlanBuilder) -> None:
    for clause in builder.iter_clauses():
        _substitute_constants(clause)
        _convert_ranges_to_tests(clause, builder)
        _lower_costly_heads(clause, builder)
        _split_costly_conjunctions(clause)


def _substitute_constants(clause: Clause) -> None:
    """`p(x, y), x == 4` becomes `p(4, y), x == 4`, so that the constant can be pushed down."""
    if values := {variable: value for variable, value, _ in iter_definitions(clause.body) if isinstance(value, Const)}:
        _substitute_in_atoms(clause, values)


def _substitute_in_atoms(clause: Clause, values: Mapping[Var, Const | None]) -> None:
    def rewrite_literal(literal: PlanLiteral) -> PlanLiteral:
        if isinstance(literal, DemandAtom):
            return replace(literal, atom=substitute_in_atom(literal.atom, values))
        return substitute_in_atom(literal, values) if isinstance(literal, Atom) else literal

    clause.body = tuple(map(rewrite_literal, clause.body))


def _convert_ranges_to_tests(clause: Clause, builder: PlanBuilder) -> None:
    """`p(x), x in a..b` becomes `p(x), a <= x, x < b`, so that a range that binds nothing is not enumerated."""
    pattern = builder.on_demand.get(clause.relation, ())
    demanded = [arg for arg in compress(clause.head, pattern) if isinstance(arg, Var)]
    for call in clause.body:
        if not isinstance(call, PredicateCall) or call.predicate not in (RANGE, INCLUSIVE_RANGE):
            continue
        (low, high, value), span = call.args, call.span
        others = [literal for literal in clause.body if literal is not call]
        atoms = (atom for atom in get_joins(others) if atom.relation not in builder.on_demand)
        bound = propagate_bindings([*atoms, *(equal for equal in others if isinstance(equal, Equal))], demanded)[0]
        if low and high and value and (call.negated or isinstance(value, Const) or value in bound):
            upper_test = build_condition("<" if call.predicate is RANGE else "<=", span, value, high)
            condition = build_condition("&&", span, build_condition(">=", span, value, low), upper_test)
            clause.body = (*others, Test(build_condition("!", span, condition) if call.negated else condition, span))


def _lower_costly_heads(clause: Clause, builder: PlanBuilder) -> None:
    """`h($gpt(x)) = p(x)` becomes `h(y) = p(x), y == $gpt(x)`, so that the call is batched like any other."""
    for position, expr in enumerate(clause.head):
        if get_expression_cost(expr):
            result = builder.create_variable(expr.type)
            clause.head = (*clause.head[:position], result, *clause.head[position + 1 :])
            clause.body = (*clause.body, Equal(result, expr, clause.span))


def _split_costly_conjunctions(clause: Clause) -> None:
    """`(a && $f(x)) == true` becomes `a, $f(x)`, so that `a` filters the input of every call in the body."""
    if any(map(get_literal_cost, clause.body)):
        groups = (_split_conjuncts(literal) if get_literal_cost(literal) else [literal] for literal in clause.body)
        clause.body = tuple(chain(*groups))


def _split_conjuncts(literal: PlanLiteral, truth: bool = True) -> list[PlanLiteral]:
    """Return literals whose conjunction holds exactly when `literal` has the value `truth`."""
    match literal:
        case Equal(other, Const(bool(expected))) | Equal(Const(bool(expected)), other):
            return _split_conjuncts(Test(other, literal.span), expected)
        case Test(Apply(function, (operand,))) if function is UNARY["!"]:
            return _split_conjuncts(Test(operand, literal.span), not truth)
        case Test(Apply(function, operands)) if function is BINARY["&&" if truth else "||"]:
            return list(chain(*(_split_conjuncts(Test(operand, literal.span), truth) for operand in operands)))
        case Test(condition) if not truth:
            return [Test(build_condition("!", literal.span, condition), literal.span)]
    return [literal]


def eliminate_singleton_variables(builder: PlanBuilder) -> None:
    """`h(x) = p(x, y)` becomes `h(x) = p(x, _)`, so that a column that nothing reads is projected away first."""
    for clause in builder.iter_clauses():
        if wildcards := {variable: None for variable, count in count_occurrences(clause).items() if count == 1}:
            _substitute_in_atoms(clause, wildcards)
