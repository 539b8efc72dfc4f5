"""Demand propagation: deciding which relations are materialized in full and which are specialized by magic sets.

A relation with `bound` columns is always on-demand. Any other relation is specialized if no root or clause needs all
of it, and each use binds some of its columns. The bound values must derive from constants or from a stored set,
unless the relation calls a model, in which case any binding counts.

Components are visited from the queries downwards, so all uses of a component are known when it is rewritten.
"""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import get_joins, get_variable_set, has_constant
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.closures import orient_closure
from neurodl.compiler.planner.demand import magic_sets
from neurodl.compiler.planner.demand.factoring import can_factor, factor_recursion
from neurodl.compiler.planner.demand.magic_sets import get_adorned_name, get_seeds_name, normalize_bound_terms
from neurodl.compiler.planner.demand.sips import Adornment, DemandTarget, RelationKind
from neurodl.ir.literals import Atom, RuleEvent
from neurodl.ir.terms import SAMPLE, Const, get_variables
from neurodl.plan.nodes import Clause, DemandAtom, PlanLiteral, get_recursive_atoms

_MAX_SEED_FACTS = 16
# A demand atom is evaluated inside its caller's step, so Python's stack limits the nesting depth.
_MAX_DEPTH = 40
_MAX_PATTERNS = 32

type Describer = Callable[[Atom], DemandTarget]


def propagate_demand(builder: PlanBuilder) -> None:
    _DemandPropagator(builder).rewrite_components()


class _DemandPropagator:
    def __init__(self, builder: PlanBuilder) -> None:
        self._builder = builder
        self._graph = builder.build_graph()
        self._costs = builder.compute_costs(self._graph)
        self._materialized = builder.find_pinned_relations(self._graph) | builder.find_eager_relations(self._graph)
        self._demanded_patterns: dict[str, dict[Adornment, None]] = {}
        self._depths: dict[str, int] = {}
        self._declared_seeds: set[str] = set()
        # For each seed relation, its demand atoms and their clauses.
        self._demand_atoms: dict[str, list[tuple[Clause, DemandAtom]]] = {}
        # The seed relations that clauses fill in advance, and the subset that receives no further seeds.
        self._precomputed_seeds: set[str] = set()
        self._complete_seeds: set[str] = set()
        self._depends_on_recursion = self._graph.propagate_max(self._graph.recursive.__contains__)
        # Specializing a nonlinear recursion for several patterns can cost more than materializing it.
        cycles = {name: cycle for cycle in map(set, self._graph.components) for name in cycle}
        self._depends_on_nonlinear_recursion = self._graph.propagate_max(
            lambda name: any(len(get_recursive_atoms(clause, cycles[name])) > 1 for clause in builder.clauses[name])
        )

    def rewrite_components(self) -> None:
        for component in reversed(self._graph.components):
            clauses = self._specialize_component(component) if self._can_specialize(component) else None
            depth = 0 if clauses is None else max(self._depths.get(name, 0) for name in component) + 1
            if clauses is None:
                clauses = self._rewrite_materialized(component)
            self._add_clauses(clauses, depth)
        for clause in self._builder.iter_clauses():
            clause.body = tuple(map(self._resolve_demand_atom, clause.body))

    def _describe_relation(self, component: set[str], is_specializing: bool, atom: Atom) -> DemandTarget:
        builder, name = self._builder, atom.relation
        is_recursive, cost = name in component, self._costs.get(name, 0.0)
        if name in builder.on_demand:
            return DemandTarget(RelationKind.ON_DEMAND, cost, is_recursive, builder.on_demand[name])
        spec = builder.specs[name]
        if builder.is_extensional(name):
            is_small = not spec.input and 0 < sum(facts.size for facts in spec.facts) <= _MAX_SEED_FACTS
            return DemandTarget(RelationKind.SMALL if is_small else RelationKind.MATERIALIZED)
        if (is_recursive and not is_specializing) or name in self._materialized:
            return DemandTarget(RelationKind.MATERIALIZED)
        if not cost and not self._depends_on_recursion[name] and not self._graph.recursive.isdisjoint(component):
            # Materializing the relation once is cheaper than demanding it in every round of the recursion.
            return DemandTarget(RelationKind.MATERIALIZED)
        kind, aggregation = RelationKind.COSTLY if cost else RelationKind.DERIVED, builder.aggregations.get(name)
        if aggregation and aggregation.aggregator.reads_all_groups:
            return DemandTarget(kind, cost, is_recursive, key_count=0)
        return DemandTarget(kind, cost, is_recursive, key_count=aggregation.key_count if aggregation else None)

    def _can_specialize(self, component: list[str]) -> bool:
        builder = self._builder
        return (
            any(name in self._demanded_patterns for name in component)
            and (builder.can_change_rounds or component[0] not in self._graph.recursive)
            and all(name not in self._materialized and builder.is_rewritable(name) for name in component)
            and all(self._depths.get(name, 0) < _MAX_DEPTH for name in component)
        )

    def _rewrite_materialized(self, component: list[str]) -> list[Clause]:
        """Return the clauses of a `component` whose relations are materialized, unless they are declared on-demand."""
        builder, rewritten = self._builder, []
        describe = partial(self._describe_relation, set(component), False)
        for name in component:
            if pattern := builder.on_demand.get(name):
                self._declared_seeds.add(magic_sets.declare_adorned_relation(builder, name, pattern)[1])
            for clause in builder.clauses[name]:
                # A fact is present whether or not it is demanded.
                is_fact = all(isinstance(literal, RuleEvent) for literal in clause.body)
                if pattern and (not is_fact or get_variables(*clause.head)):
                    clause, terms = normalize_bound_terms(builder, clause, pattern)
                    guard = Atom(get_seeds_name(builder, name, pattern), terms, clause.span)
                    rewritten += magic_sets.rewrite_clause(builder, clause, guard, describe)[0]
                else:
                    describe_with_seed = self._mark_seed_atom(clause, describe)
                    rewritten += magic_sets.rewrite_clause(builder, clause, None, describe_with_seed)[0]
            self._materialized.update(builder.specs[name].dependencies)
            if aggregation := builder.aggregations.get(name):
                self._materialized.update(filter(None, (aggregation.source, aggregation.groups)))
        builder.clauses.update({name: [] for name in component})
        return rewritten

    def _mark_seed_atom(self, clause: Clause, describe: Describer) -> Describer:
        """Return `describe`, changed so that a stored unary atom can seed a linear recursion if no constant does."""
        atoms = [literal for literal in clause.body if isinstance(literal, Atom)]
        has_constants = any(describe(atom).kind is RelationKind.SMALL or has_constant(atom) for atom in atoms)
        if has_constants or clause.relation in self._graph.recursive:
            return describe
        derived = (atom for atom in atoms if describe(atom).kind is RelationKind.DERIVED)
        recursive_atoms = [atom for atom in derived if self._depends_on_recursion[atom.relation]]
        if not recursive_atoms or any(self._depends_on_nonlinear_recursion[atom.relation] for atom in recursive_atoms):
            return describe
        demanded = get_variable_set(*recursive_atoms) - {SAMPLE}
        unary_atoms = (atom for atom in get_joins(atoms) if len(atom.args) == 1 and atom.args[0] in demanded)
        seed_atom = next((atom for atom in unary_atoms if self._builder.is_extensional(atom.relation)), None)
        return lambda atom: DemandTarget(RelationKind.SMALL) if atom is seed_atom else describe(atom)

    def _specialize_component(self, component: list[str]) -> list[Clause] | None:
        """Return a copy of the clauses of `component` for each demanded pattern, or None if it must be materialized."""
        builder, describe = self._builder, partial(self._describe_relation, set(component), True)
        for name in component:
            builder.split_base_facts(name)
        pending: list[tuple[str, Adornment | None]] = [
            (name, pattern) for name in component for pattern in self._demanded_patterns.get(name, ())
        ]
        copies: dict[str, tuple[str, Adornment]] = {}
        rewritten: list[Clause] = []
        while pending:
            name, pattern = pending.pop()
            if pattern is None or len(copies) > _MAX_PATTERNS * len(component):
                return None
            if get_seeds_name(builder, name, pattern) in copies:
                continue
            copies[get_seeds_name(builder, name, pattern)] = name, pattern
            for clause, guard in self._get_guarded_clauses(name, pattern, is_only_member=len(component) == 1):
                clauses, demands = magic_sets.rewrite_clause(builder, clause, guard, describe)
                rewritten += clauses
                pending += demands
        self._declared_seeds.update(copies)
        if not self._costs[component[0]]:
            rewritten += self._precompute_seeds(copies, rewritten)
        builder.notes += [
            f"{name} is derived only for the demanded values, as {get_adorned_name(builder, name, pattern)}"
            for name, pattern in copies.values()
        ]
        return rewritten

    def _precompute_seeds(self, copies: dict[str, tuple[str, Adornment]], rewritten: list[Clause]) -> list[Clause]:
        """Return seed clauses if all seeds are known before the callers run, which makes `copies` ordinary strata."""
        builder = self._builder
        uses = (use for seeds in copies for use in self._demand_atoms.get(seeds, ()))
        clauses = [magic_sets.build_seed_clause(builder, *use, self._complete_seeds) for use in uses]
        if None in clauses:
            return []
        for seeds, (name, pattern) in copies.items():
            for relation in (seeds, get_adorned_name(builder, name, pattern)):
                builder.update_spec(relation, dependencies=())
        self._precomputed_seeds.update(copies)
        self._complete_seeds.update(copies.keys() - {clause.relation for clause in rewritten})
        return list(filter(None, clauses))

    def _get_guarded_clauses(self, name: str, pattern: Adornment, is_only_member: bool) -> list[tuple[Clause, Atom]]:
        builder = self._builder
        if name in builder.aggregations:
            return magic_sets.specialize_aggregation(builder, name, pattern)
        atoms = [demand.atom for _, demand in self._demand_atoms.get(get_seeds_name(builder, name, pattern), ())]
        bound_columns = magic_sets.select_bound(range(len(pattern)), pattern)
        # There is one search per value of an invariant column, so a column bound to a constant is the best choice.
        constant_columns = [i for i in bound_columns if all(isinstance(atom.args[i], Const) for atom in atoms)]
        orient_closure(builder, name, bound_columns)
        if all(pattern):
            orient_closure(builder, name, constant_columns)
        if is_only_member and not self._costs[name] and can_factor(builder, name, pattern):
            return factor_recursion(builder, name, pattern)
        copy, seeds = magic_sets.declare_adorned_relation(builder, name, pattern)
        normalized = (normalize_bound_terms(builder, clause, pattern) for clause in builder.clauses[name])
        return [(replace(clause, relation=copy), Atom(seeds, terms, clause.span)) for clause, terms in normalized]

    def _add_clauses(self, clauses: list[Clause], depth: int) -> None:
        """Add `clauses` to the plan, and record their demands on lower relations."""
        for clause in clauses:
            self._builder.clauses[clause.relation].append(clause)
            for literal in clause.body:
                if isinstance(literal, DemandAtom):
                    name = literal.atom.relation
                    self._demand_atoms.setdefault(literal.seed_relation, []).append((clause, literal))
                    self._demanded_patterns.setdefault(name, {})[literal.bound] = None
                    self._depths[name] = max(self._depths.get(name, 0), depth)
                elif isinstance(literal, Atom):
                    self._materialized.add(literal.relation)

    def _resolve_demand_atom(self, literal: PlanLiteral) -> PlanLiteral:
        """Redirect a demand atom to its specialized relation, or turn it into a plain atom if there is none."""
        if not isinstance(literal, DemandAtom):
            return literal
        if literal.seed_relation not in self._declared_seeds:
            return literal.atom
        atom = replace(literal.atom, relation=get_adorned_name(self._builder, literal.atom.relation, literal.bound))
        return atom if literal.seed_relation in self._precomputed_seeds else replace(literal, atom=atom)
