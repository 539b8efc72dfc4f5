"""Guards on the costly or fallible branches of an `or`, which exclude the rows that a cheap branch derives.

    spam(t) = mail(t), listed(t)              spam(t) = mail(t), listed(t)
    spam(t) = mail(t), looks_spam(t)          spam(t) = mail(t), looks_spam(t), not listed(t)

Precondition: the literals that only the cheap branch has can be negated. They are tests that cannot fail or, if the
provenance has exact negation, a single atom of a complete relation.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations

from msgspec.structs import replace

from neurodl.compiler.planner.core import expressions
from neurodl.compiler.planner.core.bodies import exclude_literals, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import build_condition, is_fallible, is_pure_constraint
from neurodl.errors import Span
from neurodl.ir.literals import Atom, Test
from neurodl.plan.nodes import Clause, PlanLiteral, get_literal_cost

# The branches of a rule are compared pairwise, so the work is quadratic.
_MAX_BRANCHES = 32


def guard_costly_branches(builder: PlanBuilder) -> None:
    for clause, guard in list(find_branch_guards(builder)):
        clause.body += (guard,)


def find_branch_guards(builder: PlanBuilder) -> Iterator[tuple[Clause, Atom | Test]]:
    """Yield each costly branch with a guard that can be added to its body."""
    literals = builder.iter_literals(name for name, clauses in builder.clauses.items() if len(clauses) > 1)
    if not builder.can_change_rounds or not (builder.has_costly_literals() or is_fallible(*literals)):
        return
    graph = builder.build_graph()
    costs = builder.compute_costs(graph)

    def is_costly(literal: PlanLiteral) -> bool:
        cost = costs[literal.relation] if isinstance(literal, Atom) else get_literal_cost(literal)
        return bool(cost) or is_fallible(literal)

    for component in graph.components:
        branches_by_rule: dict[tuple[str, Span], list[Clause]] = {}
        for clause in builder.iter_clauses(component):
            branches_by_rule.setdefault((clause.relation, clause.span), []).append(clause)
        for branches in branches_by_rule.values():
            for costly, cheap in permutations(branches, 2) if len(branches) <= _MAX_BRANCHES else ():
                cheap_only = exclude_literals(cheap.body, costly.body)
                if not cheap_only or any(map(is_costly, cheap_only)) or cheap.head != costly.head:
                    continue
                saves_work = any(map(is_costly, exclude_literals(costly.body, cheap.body)))
                is_bound = get_variable_set(*cheap_only) <= get_variable_set(*costly.body)
                if saves_work and is_bound and (guard := _negate_literals(builder, cheap_only, component)):
                    yield costly, guard


def _negate_literals(builder: PlanBuilder, literals: Sequence[PlanLiteral], component: list[str]) -> Atom | Test | None:
    if len(literals) == 1 and isinstance(atom := literals[0], Atom):
        is_complete = atom.relation not in component and atom.relation not in builder.on_demand
        can_negate = is_complete and builder.provenance.has_exact_negation
        return replace(atom, negated=not atom.negated) if can_negate else None
    tests = list(filter(is_pure_constraint, literals))
    if len(tests) < len(literals):
        return None
    span = tests[0].span
    negation = build_condition("!", span, build_condition("&&", span, *map(expressions.get_condition, tests)))
    # A search without a match makes the cheap branch false, so the guard must then be true.
    return expressions.build_test_or_failure(negation, span)
