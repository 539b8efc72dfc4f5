"""Partial aggregation of a long sum: terms are added pairwise, so equal partial sums merge before the next join.

    t(k, x + y + z) = a(k, x), b(k, y), c(k, z)        #t.sum1(k, x + y) = a(k, x), b(k, y)
                                                       t(k, s + z) = #t.sum1(k, s), c(k, z)

Precondition: the sum is of integers, its partial sums fit in 128 bits, and at least three connected components of
the body contribute terms. A component shares only the key variables, which all components have, with the rest of the
rule. It binds its variables from complete relations, and creates no event and calls no model.
"""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import exclude_literals, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import is_fallible, map_expressions, map_operands
from neurodl.errors import Span
from neurodl.ir.binding import propagate_bindings
from neurodl.ir.literals import Atom, Equal, PredicateCall, RuleEvent
from neurodl.ir.terms import SAMPLE, Apply, Const, Expr, If, Var, get_variables, iter_operations
from neurodl.library.builtins import BINARY, CAST, UNARY
from neurodl.library.builtins.failures import find_fallible_operations
from neurodl.plan.nodes import (
    Clause,
    DemandAtom,
    PlanLiteral,
    get_clause_expressions,
    get_expression_cost,
    get_literal_cost,
)
from neurodl.values.types import INTEGERS, RANGES, Type

# A constant factor and the expression that it multiplies.
type SumTerm = tuple[int, Expr]


class _TermGroup(Struct, eq=False):
    """A connected component of a body, with the terms that it contributes to the sum."""

    variables: set[Var]
    literals: list[PlanLiteral]
    terms: list[SumTerm]


def split_long_sums(builder: PlanBuilder) -> None:
    clauses = builder.iter_clauses(name for name in builder.clauses if name not in builder.on_demand)
    if not (candidates := [clause for clause in clauses if len(clause.body) > 2 and any(_find_long_sums(clause))]):
        return
    components = {name: component for component in builder.build_graph().components for name in component}
    for clause in (clause for clause in candidates if clause.relation in components):
        incomplete = {*components[clause.relation], *builder.on_demand}
        while any(_split_sum(builder, clause, total, incomplete) for total in _find_long_sums(clause)):
            builder.notes.append(f"a sum in the rule at {clause.span} is split into partial sums")


def _find_long_sums(clause: Clause) -> Iterator[Apply]:
    """Yield the integer sums in `clause` that have at least three terms, outermost first."""
    operations = iter_operations(*get_clause_expressions(clause))
    return (node for node in operations if node.type in INTEGERS and len(_flatten_sum(node)) > 2)


def _flatten_sum(expr: Expr) -> list[SumTerm]:
    terms: list[SumTerm] = []
    pending = [(1, expr)]
    while pending:
        factor, node = pending.pop()
        match node:
            case Apply(function, (left, right)) if function in (BINARY["+"], BINARY["-"]):
                pending += [(factor if function is BINARY["+"] else -factor, right), (factor, left)]
            case Apply(function, (Const(multiplier), other) | (other, Const(multiplier))) if function is BINARY["*"]:
                pending.append((factor * multiplier, other))
            case Apply(function, (operand,)) if function is UNARY["-"]:
                pending.append((-factor, operand))
            case _:
                terms.append((factor, node))
    return terms


def _split_sum(builder: PlanBuilder, clause: Clause, total: Apply, incomplete: set[str]) -> bool:
    """Move all but the last component of `total` into a chain of partial sums. Return whether that was possible."""
    terms, summed = _flatten_sum(total), set(get_variables(total))
    if len(summed) < 3 or any(abs(factor) >= 2**63 for factor, _ in terms):
        return False
    head, body = _replace_in_clause(clause.head, clause.body, total, Const(0, total.type))
    others = [literal for literal, replacement in zip(clause.body, body, strict=True) if literal == replacement]
    outer_variables = {*get_variables(*head), *get_variable_set(*exclude_literals(body, others))}
    keys = _find_keys(others, summed)
    groups = [
        group
        for group in _find_term_groups(others, terms, set(keys))
        if group.terms and not group.variables & outer_variables and _is_independent(group, keys, incomplete)
    ]
    # Small factors come first, because their partial sums have the fewest distinct values.
    groups.sort(key=lambda group: max(abs(factor) for factor, _ in group.terms))
    magnitude = sum(abs(factor) * _get_magnitude_bound(expr) for group in groups for factor, expr in group.terms)
    if len(groups) < 3 or magnitude >= 2**127:
        return False

    sum_type = Type.I64 if magnitude < 2**63 else Type.I128
    filters = [other for other in others if get_variable_set(other) <= set(keys) and _can_move(other, incomplete)]
    prefix, running_terms = [*filters, *groups[0].literals], groups[0].terms
    for group in groups[1:-1]:
        partial_sum = builder.create_variable(sum_type)
        name = f"#{clause.relation}.sum{partial_sum.name[2:]}"
        head = (*keys, _build_sum([*running_terms, *group.terms], sum_type, total.span))
        builder.define_relation(Clause(name, head, (*prefix, *group.literals), clause.span), clause.relation)
        prefix, running_terms = [Atom(name, (*keys, partial_sum), clause.span)], [(1, partial_sum)]
    moved_ids = {id(item) for group in groups[:-1] for item in (*group.literals, *group.terms, *filters)}
    final_terms = [*running_terms, *(term for term in terms if id(term) not in moved_ids)]
    remaining = [literal for literal in clause.body if id(literal) not in moved_ids]
    final_sum = _build_sum(final_terms, total.type, total.span)
    clause.head, body = _replace_in_clause(clause.head, remaining, total, final_sum)
    clause.body = (*prefix, *body)
    return True


def _find_keys(literals: Sequence[PlanLiteral], summed: set[Var]) -> list[Var]:
    """Return the other variables that occur in every atom or call that binds a `summed` variable."""
    variable_lists = (get_variables(*literal.args) for literal in literals if isinstance(literal, Atom | PredicateCall))
    binders = [variables for variables in variable_lists if summed.intersection(variables)]
    keys = [key for key in next(iter(binders), ()) if key not in summed and all(key in binder for binder in binders)]
    # A component that is common to all samples of a batch lacks this key, and stays in the clause.
    return keys + [SAMPLE] * (SAMPLE not in keys and any(SAMPLE in binder for binder in binders))


def _find_term_groups(literals: Sequence[PlanLiteral], terms: Sequence[SumTerm], keys: set[Var]) -> list[_TermGroup]:
    """Partition `literals` and `terms` into components that are connected by variables other than `keys`."""
    groups: list[_TermGroup] = []
    singletons = [_TermGroup(get_variable_set(literal) - keys, [literal], []) for literal in literals]
    for new in (*singletons, *(_TermGroup(set(get_variables(term[1])), [], [term]) for term in terms)):
        for old in [group for group in groups if group.variables & new.variables]:
            groups.remove(old)
            new = _TermGroup(old.variables | new.variables, old.literals + new.literals, old.terms + new.terms)
        groups.append(new)
    return [group for group in groups if group.variables]


def _can_move(literal: PlanLiteral, incomplete: set[str]) -> bool:
    if isinstance(literal, Atom):
        return literal.relation not in incomplete
    has_events = isinstance(literal, RuleEvent) or (isinstance(literal, PredicateCall) and literal.predicate.uncertain)
    return not (has_events or get_literal_cost(literal) or is_fallible(literal))


def _is_independent(group: _TermGroup, keys: Sequence[Var], incomplete: set[str]) -> bool:
    # Equations are excluded, because a variable that one binds may hold a value outside its type.
    if any(isinstance(literal, Equal) or not _can_move(literal, incomplete) for literal in group.literals):
        return False
    bound, blocked = propagate_bindings(literal for literal in group.literals if not isinstance(literal, DemandAtom))
    fits = all(_get_magnitude_bound(expr) < 2**127 for _, expr in group.terms)
    return fits and not blocked and bound >= {*group.variables, *keys}


def _get_magnitude_bound(expr: Expr) -> int:
    """Return an upper bound on the absolute value of `expr`, or 2**128 if none is known."""
    match expr:
        case Const(value):
            return abs(value)
        case If(test, then, otherwise) if not (get_expression_cost(expr) or any(find_fallible_operations(test))):
            return max(_get_magnitude_bound(then), _get_magnitude_bound(otherwise))
        case Apply(function, (left, right)) if function is BINARY["*"]:
            return _get_magnitude_bound(left) * _get_magnitude_bound(right)
        case Apply(function, (Var() as operand,)) if function is CAST and operand.type in INTEGERS:
            return RANGES[expr.type][1] + 1
    return RANGES[expr.type][1] + 1 if isinstance(expr, Var) else 2**128


def _build_sum(terms: Sequence[SumTerm], type_: Type, span: Span) -> Expr:
    total: Expr | None = None
    for factor, expr in terms:
        if abs(factor) != 1:
            expr = Apply(BINARY["*"], (Const(abs(factor), Type.I64), expr), type_, span)
        if total is not None or factor < 0:
            total = Apply(BINARY["-" if factor < 0 else "+"], (total or Const(0, type_), expr), type_, span)
        else:
            total = expr
    assert total is not None
    return total


def _replace_in_clause(
    head: Sequence[Expr], body: Sequence[PlanLiteral], old: Expr, new: Expr
) -> tuple[tuple[Expr, ...], list[PlanLiteral]]:
    def replace_node(expr: Expr) -> Expr:
        if isinstance(expr, If):
            # A branch is evaluated only if it is selected, so a sum inside a branch must not be moved.
            return replace(expr, condition=replace_node(expr.condition))
        return new if expr is old else map_operands(expr, replace_node)

    return tuple(map(replace_node, head)), [map_expressions(literal, replace_node) for literal in body]
