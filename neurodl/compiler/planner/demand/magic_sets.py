"""The magic-set transformation of one component, which derives a relation only for the demanded values.

    p(x, z) = p(x, y), edge(y, z)         #p.bf(x, z) = #p.bf.seeds(x), #p.bf(x, y), edge(y, z)
    p(x, y) = edge(x, y)                  #p.bf(x, y) = #p.bf.seeds(x), edge(x, y)

An atom in the same component propagates demand through a clause for its seed (magic) relation. An atom of a lower
stratum becomes a `DemandAtom`, which runs that stratum to completion, so negation and aggregation remain stratified.
"""

from collections.abc import Callable, Sequence, Set
from itertools import compress
from typing import TypeGuard

from msgspec.structs import replace

from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import is_fallible
from neurodl.compiler.planner.demand.sips import Adornment, DemandTarget, RelationKind, SidewaysPassing
from neurodl.ir.binding import propagate_bindings
from neurodl.ir.literals import Atom, Equal, Literal, RuleEvent, Test
from neurodl.ir.names import derive_name
from neurodl.ir.terms import Const, Term, Var, get_variables
from neurodl.plan.nodes import Clause, DemandAtom, PlanLiteral, StopCondition, get_literal_cost, get_literal_variables


def select_bound[Item](items: Sequence[Item], pattern: Adornment) -> tuple[Item, ...]:
    return tuple(compress(items, pattern))


def get_adorned_name(builder: PlanBuilder, relation: str, pattern: Adornment) -> str:
    if relation in builder.on_demand:
        return relation
    return derive_name(relation, "".join("b" if is_bound else "f" for is_bound in pattern))


def get_seeds_name(builder: PlanBuilder, relation: str, pattern: Adornment) -> str:
    return derive_name(get_adorned_name(builder, relation, pattern), "seeds")


def declare_adorned_relation(builder: PlanBuilder, relation: str, pattern: Adornment) -> tuple[str, str]:
    """Add the adorned relation for `pattern` and its seed relation to one stratum, and return their names."""
    adorned, seeds = get_adorned_name(builder, relation, pattern), get_seeds_name(builder, relation, pattern)
    if adorned != relation:
        builder.add_relation(adorned, relation)
    builder.add_relation(seeds, relation, select_bound(builder.specs[relation].types, pattern), certain=True)
    if stop := builder.specs[relation].stop:
        # A stop condition holds for whole groups, so it is lost if the demand selects among the rows of a group.
        builder.update_spec(adorned, stop=StopCondition(len(pattern)) if any(pattern[stop.key_count :]) else stop)
        builder.update_spec(seeds, stop=StopCondition(sum(pattern)))
    builder.add_dependencies(seeds, adorned)
    builder.add_dependencies(adorned, seeds)
    return adorned, seeds


def normalize_bound_terms(builder: PlanBuilder, clause: Clause, pattern: Adornment) -> tuple[Clause, tuple[Term, ...]]:
    """Return a copy of `clause` with a variable or constant in each bound head column, and those terms."""
    head, body, terms = list(clause.head), list(clause.body), []
    for position in select_bound(range(len(pattern)), pattern):
        term = head[position]
        if not isinstance(term, Var | Const):
            term = builder.create_variable(term.type)
            body.append(Equal(term, head[position], clause.span))
            head[position] = term
        terms.append(term)
    return replace(clause, head=tuple(head), body=tuple(body)), tuple(terms)


def rewrite_clause(
    builder: PlanBuilder, clause: Clause, guard: Atom | None, describe: Callable[[Atom], DemandTarget]
) -> tuple[list[Clause], list[tuple[str, Adornment | None]]]:
    """Return `clause` with its `guard` and adorned atoms, followed by its seed clauses.

    Also return its demands on the relations of its own component, each with a pattern, or None for all rows.
    """
    literals: list[Literal] = [literal for literal in clause.body if not isinstance(literal, DemandAtom)]
    kinds = [describe(literal).kind for literal in literals if isinstance(literal, Atom)]
    body: list[PlanLiteral] = [guard] if guard else []
    if all(kind in (RelationKind.MATERIALIZED, RelationKind.SMALL) for kind in kinds):
        return [replace(clause, body=(*body, *literals))], []
    seed_clauses, is_guard_implied = [], False
    recursive_atoms: list[tuple[Atom, Adornment]] = []
    demands: list[tuple[str, Adornment | None]] = []
    for literal, pattern in SidewaysPassing(literals, guard, describe):
        if isinstance(literal, Atom) and describe(literal).is_recursive:
            demands.append((literal.relation, pattern))
        if not isinstance(literal, Atom) or pattern is None:
            body.append(literal)
            continue
        target, seeds = describe(literal), get_seeds_name(builder, literal.relation, pattern)
        if not target.is_recursive:
            body.append(DemandAtom(literal, pattern, seeds, target.cost))
            continue
        bound_args = select_bound(literal.args, pattern)
        if guard is None or (seeds, bound_args) != (guard.relation, guard.args):
            head = tuple(filter(None, bound_args))
            prefix = _get_seed_prefix(body, recursive_atoms, head)
            seed_clauses.append(Clause(seeds, head, prefix, clause.span, drop_on_overflow=True))
        elif target.kind is not RelationKind.ON_DEMAND:
            # The adorned relation holds only demanded rows, so this atom makes the guard redundant.
            is_guard_implied = True
        atom = replace(literal, relation=get_adorned_name(builder, literal.relation, pattern))
        recursive_atoms.append((atom, pattern))
        body.append(atom)
    return [replace(clause, body=tuple(body[is_guard_implied:])), *seed_clauses], demands


def _get_seed_prefix(
    body: list[PlanLiteral], recursive_atoms: list[tuple[Atom, Adornment]], head: tuple[Term, ...]
) -> tuple[PlanLiteral, ...]:
    """Return `body` without the recursive atoms whose outputs are unused, since waiting for them would add rounds."""
    prefix = [literal for literal in body if not isinstance(literal, RuleEvent)]
    for atom, pattern in reversed(recursive_atoms):
        others = [literal for literal in prefix if literal is not atom]
        results = [arg for arg, bound in zip(atom.args, pattern, strict=True) if not bound and arg]
        used = {*get_literal_variables(*others), *head}
        if results and all(isinstance(arg, Var) and arg not in used for arg in results):
            prefix = others
    return tuple(prefix)


def build_seed_clause(builder: PlanBuilder, clause: Clause, demand: DemandAtom, complete: Set[str]) -> Clause | None:
    """Return a clause for the seeds of `demand`, or None unless stored and `complete` relations determine them."""

    def is_available(literal: PlanLiteral) -> TypeGuard[Literal]:
        if isinstance(literal, Atom):
            return literal.relation in complete or builder.is_extensional(literal.relation)
        return isinstance(literal, Equal | Test) and not get_literal_cost(literal) and not is_fallible(literal)

    prefix, inputs = clause.body[: clause.body.index(demand)], set(get_variables(*demand.inputs))
    bound, blocked = propagate_bindings(filter(is_available, prefix))
    # Omitting a derived atom could remove the only literal that keeps the demand small.
    if not all(map(is_available, prefix)) or blocked or not bound >= inputs:
        if inputs:
            return None
        prefix = ()
    return Clause(demand.seed_relation, demand.inputs, prefix, clause.span, drop_on_overflow=True)


def specialize_aggregation(builder: PlanBuilder, relation: str, pattern: Adornment) -> list[tuple[Clause, Atom]]:
    """Restrict an aggregation to the demanded groups. Return the clauses that select its input, with their guards."""
    aggregation = builder.aggregations[relation]
    adorned, seeds = declare_adorned_relation(builder, relation, pattern)
    guarded = []
    names: dict[str, str] = {}
    for source in filter(None, (aggregation.source, aggregation.groups)):
        names[source] = builder.add_relation(f"{adorned}.{len(names)}", source)
        clause = builder.create_copy_clause(names[source], source, aggregation.span)
        guarded.append((clause, Atom(seeds, select_bound(get_variables(*clause.head), pattern), clause.span)))
    source, groups = names[aggregation.source], aggregation.groups and names[aggregation.groups]
    builder.aggregations[adorned] = replace(aggregation, relation=adorned, source=source, groups=groups)
    return guarded
