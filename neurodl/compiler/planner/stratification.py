"""Groups the planned relations into strata: the strongly connected components of their dependency graph, in order."""

from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.strategy_selection import select_strategies
from neurodl.ir.dependencies import find_reachable
from neurodl.ir.literals import Atom
from neurodl.ir.names import is_generated
from neurodl.ir.terms import Var
from neurodl.plan.nodes import (
    Clause,
    DemandAtom,
    PartitioningSpec,
    Stratum,
    count_occurrences,
    get_recursive_atoms,
    is_join,
)


def build_strata(builder: PlanBuilder) -> tuple[Stratum, ...]:
    graph = builder.build_graph()
    if builder.goal:
        _merge_goal_stratum(builder, builder.goal, graph.edges)
    seeds = _find_seed_relations(builder, graph.edges)
    strata = []
    for component in graph.components:
        specs = tuple(builder.specs[name] for name in component)
        clauses = tuple(builder.iter_clauses(component))
        aggregation = next((builder.aggregations[name] for name in component if name in builder.aggregations), None)
        is_recursive = component[0] in graph.recursive
        seed_relations = tuple(name for name in component if name in seeds)
        strategies = tuple(select_strategies(builder, component)) if is_recursive and not seed_relations else ()
        partition_columns = next((spec.columns for spec in strategies if isinstance(spec, PartitioningSpec)), None)
        bitset_columns = partition_columns or _choose_bitset_columns(clauses, set(component))
        goals = dict(_iter_goal_relations(builder, seed_relations, set(component)))
        strata.append(
            Stratum(specs, clauses, aggregation, is_recursive, strategies, bitset_columns, seed_relations, goals)
        )
    return _add_releases(strata, graph.edges, set(builder.roots))


def _find_seed_relations(builder: PlanBuilder, names: Iterable[str]) -> set[str]:
    """Return the seed relations of the demand atoms in the clauses of `names`."""
    return {literal.seed_relation for literal in builder.iter_literals(names) if isinstance(literal, DemandAtom)}


def _iter_goal_relations(
    builder: PlanBuilder, seed_names: Iterable[str], members: set[str]
) -> Iterator[tuple[str, str]]:
    """Yield each seed relation that binds all columns of a recursion over model calls, with its adorned relation."""
    for seeds in (builder.specs[name] for name in seed_names):
        adorned = builder.specs[seeds.dependencies[0]]
        # The rows of a declared on-demand relation can be queried, and so include those of the nested demands.
        if adorned.stop and seeds.types == adorned.types and not adorned.subsumption and is_generated(adorned.name):
            atoms = (atom for clause in builder.clauses[adorned.name] for atom in get_recursive_atoms(clause, members))
            if any(atom.relation != seeds.name for atom in atoms):
                yield seeds.name, adorned.name


def _add_releases(strata: list[Stratum], graph: dict[str, list[str]], roots: set[str]) -> tuple[Stratum, ...]:
    """Liveness analysis: record on each stratum the relations that no later stratum or root needs."""
    # An on-demand stratum needs its inputs until the end, because it can be resumed.
    live = roots.union(
        *(graph[spec.name] for stratum in strata if stratum.seed_relations for spec in stratum.relations)
    )
    for index in reversed(range(len(strata))):
        used = {name for spec in strata[index].relations for name in (spec.name, *graph[spec.name])}
        strata[index] = replace(strata[index], released_relations=tuple(sorted(used - live)))
        live |= used
    return tuple(strata)


def _merge_goal_stratum(builder: PlanBuilder, goal: str, graph: dict[str, list[str]]) -> None:
    """Add edges that put `goal` in one stratum with its monotone dependencies, so that it is tested in each round."""
    dependencies = find_reachable(graph, [goal])
    complete = [
        dependency for name in dependencies for dependency, is_strict in builder.iter_dependencies(name) if is_strict
    ]
    complete += _find_seed_relations(builder, dependencies)
    for name in sorted(dependencies - find_reachable(graph, complete)):
        if builder.clauses[name]:
            graph[name].append(goal)


def _choose_bitset_columns(clauses: tuple[Clause, ...], members: set[str]) -> dict[str, int]:
    """Return, for each relation, the head column that its joins most often copy from one atom without reading it."""
    votes: dict[str, Counter[int]] = {}
    for clause in clauses:
        atoms = [literal for literal in clause.body if isinstance(literal, Atom) and is_join(literal)]
        if len(atoms) < 2:
            continue
        counts = count_occurrences(clause)
        for position, variable in enumerate(clause.head):
            for atom in atoms:
                if isinstance(variable, Var) and counts[variable] == 2 and variable in atom.args:
                    votes.setdefault(clause.relation, Counter())[position] += 4 if atom.relation in members else 1
    return {name: max(counter, key=lambda position: (counter[position], position)) for name, counter in votes.items()}
