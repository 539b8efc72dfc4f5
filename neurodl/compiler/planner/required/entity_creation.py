"""Hoisting of entity creation out of a rule that also reads facts about the new entity.

    total(n) = text(s), e == $parse_entity(s), size(e, n)       #total.creates(e) = text(s), e == $parse_entity(s)

`size` has no row for the entity until the entity exists, and a rule does not run while one of its atoms is empty. So
a generated rule creates the entity first. The same applies to an entity that an on-demand atom creates. In the rule
of an on-demand relation, entities are created only for the demanded values.
"""

from itertools import compress

from neurodl.compiler.planner.core.bodies import drop_blocked, exclude_literals, get_joins, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import get_created_variants
from neurodl.compiler.planner.demand.magic_sets import declare_adorned_relation, normalize_bound_terms
from neurodl.ir.binding import propagate_bindings
from neurodl.ir.dependencies import find_reachable
from neurodl.ir.literals import Atom, Equal, Literal, RuleEvent, get_literal_variables
from neurodl.ir.terms import Var, get_variables
from neurodl.plan.nodes import Clause, DemandAtom
from neurodl.values.types import Type


def hoist_entity_creation(builder: PlanBuilder) -> None:
    if not (tables := [name for name, spec in builder.specs.items() if spec.variant]):
        return
    readers = find_reachable(builder.find_readers(), tables)
    for clause in builder.iter_clauses(sorted(readers)):
        for literal in clause.body:
            if not isinstance(literal, DemandAtom) and _get_created_entities(builder, literal):
                _hoist_creator(builder, clause, literal, readers)
    # An on-demand rule creates entities only when it is called, so a variant's table depends on the callers. A caller
    # that also reads the table joins its component. The checks reject negation and aggregation on that cycle.
    for table in tables:
        builder.add_dependencies(table, *builder.find_callers(builder.specs[table].dependencies))


def _hoist_creator(builder: PlanBuilder, clause: Clause, creator: Literal, readers: set[str]) -> None:
    """Add a rule that evaluates `creator` without the atoms on `readers` that look up its new entities."""
    guards = []
    if pattern := builder.on_demand.get(clause.relation):
        clause, terms = normalize_bound_terms(builder, clause, pattern)
        guards = [Atom(declare_adorned_relation(builder, clause.relation, pattern)[1], terms, clause.span)]
    others = [other for other in clause.body if other is not creator and not isinstance(other, DemandAtom | RuleEvent)]
    (inputs, variants), created = _get_creation_inputs(builder, creator), _get_created_entities(builder, creator)
    computations = exclude_literals(others, get_joins(others))

    def find_lookups(entities: list[Var]) -> list[Atom]:
        bound_before = propagate_bindings(computations, inputs)[0]
        aliases = {*entities, *propagate_bindings(computations, [*inputs, *entities])[0] - bound_before}
        atoms = (literal for literal in others if isinstance(literal, Atom))
        return [atom for atom in atoms if atom.relation in readers and aliases & get_variable_set(atom)]

    if not get_joins(find_lookups(created)):
        return
    # Lookups of the body's other new entities are dropped too, unless this entity is built from their results.
    all_created = [variable for literal in (creator, *others) for variable in _get_created_entities(builder, literal)]
    for entities in (all_created, created):
        lookups = find_lookups([variable for variable in entities if variable not in inputs])
        prefix = [*guards, *exclude_literals(others, lookups)]
        if propagate_bindings(prefix)[0] >= set(inputs):
            break
    else:
        return
    name, body = builder.generate_name(clause.relation, "creates"), drop_blocked([*prefix, creator])
    builder.define_relation(Clause(name, tuple(created), body, clause.span), clause.relation, certain=True)
    for table in [table for table, spec in builder.specs.items() if spec.variant in variants]:
        builder.add_dependencies(table, name)


def _get_creation_inputs(builder: PlanBuilder, literal: Literal) -> tuple[list[Var], set[str]]:
    """Return the variables that `literal` builds entities from (all, if it creates none), and its known variants."""
    if isinstance(literal, Atom) and not literal.negated and literal.relation in builder.on_demand:
        return get_variables(*compress(literal.args, builder.on_demand[literal.relation])), set()
    for side in (literal.left, literal.right) if isinstance(literal, Equal) else ():
        if variants := get_created_variants(side):
            return get_variables(side), variants
    return get_literal_variables(literal), set()


def _get_created_entities(builder: PlanBuilder, literal: Literal) -> list[Var]:
    inputs = _get_creation_inputs(builder, literal)[0]
    return [var for var in get_literal_variables(literal) if var.type is Type.ENTITY and var not in inputs]
