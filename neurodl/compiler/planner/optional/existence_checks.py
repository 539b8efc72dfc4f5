"""Extraction of existence checks: literals that are independent of the rest of a rule are evaluated once.

    h(x) = a(x), b(y), y > 5        #h.exists() = b(y), y > 5
                                    h(x) = a(x), #h.exists()

Precondition: the literals share no variable with the head or the rest of the body, and read only complete relations.
The variable `SAMPLE` (the sample index in a batch) does not count as shared, so the check runs once per sample.
"""

from neurodl.compiler.planner.core.bodies import exclude_literals, get_joined_variables, get_joins, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import is_fallible, is_pure_constraint
from neurodl.ir.literals import Atom
from neurodl.ir.terms import SAMPLE, get_variables
from neurodl.plan.nodes import Clause, PlanLiteral, find_connected_variables


def extract_existence_checks(builder: PlanBuilder) -> None:
    for component in builder.build_graph().components:
        incomplete = {*component, *builder.on_demand}
        for clause in builder.iter_clauses(component):
            while literals := _find_independent_literals(clause, incomplete):
                name = builder.generate_name(clause.relation, "exists")
                keys = (SAMPLE,) * (SAMPLE in get_variable_set(*literals))
                builder.define_relation(Clause(name, keys, literals, clause.span), clause.relation)
                clause.body = (*exclude_literals(clause.body, literals), Atom(name, keys, clause.span))


def _find_independent_literals(clause: Clause, incomplete: set[str]) -> tuple[PlanLiteral, ...]:
    """Return a connected component of the body that forms a cross product with the rest and can be extracted."""
    if len(get_joins(clause.body)) < 2:
        return ()
    variable_sets = [get_variable_set(literal) - {SAMPLE} for literal in clause.body]
    seen = find_connected_variables(set(get_variables(*clause.head)) - {SAMPLE}, variable_sets)
    for variables in variable_sets:
        if variables <= seen:
            continue
        connected = find_connected_variables(variables, variable_sets)
        seen |= connected
        literals = tuple(literal for literal in clause.body if get_variable_set(literal) & connected)
        is_cross_product = get_joined_variables(clause.body) - connected - {SAMPLE}
        binds_sample = SAMPLE not in get_variable_set(*literals) - get_joined_variables(literals)
        if is_cross_product and binds_sample and all(_can_extract(literal, incomplete) for literal in literals):
            return literals
    return ()


def _can_extract(literal: PlanLiteral, incomplete: set[str]) -> bool:
    if isinstance(literal, Atom):
        return literal.relation not in incomplete
    return is_pure_constraint(literal) and not is_fallible(literal)
