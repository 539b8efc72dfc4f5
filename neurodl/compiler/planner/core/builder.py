"""`PlanBuilder`: the mutable relations, clauses and aggregations that the passes rewrite, and queries over them."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from string import digits
from typing import Any

from msgspec.structs import replace

from neurodl.compiler.planner.core.dependency_graph import DependencyGraph
from neurodl.errors import Span
from neurodl.foreign.function import FailureKind
from neurodl.foreign.provenance import Provenance
from neurodl.ir.dependencies import build_dependencies, find_reachable, find_strict_dependents
from neurodl.ir.literals import Atom, PredicateCall
from neurodl.ir.names import derive_name, is_generated
from neurodl.ir.program import FactSet, TypedProgram
from neurodl.ir.terms import Var
from neurodl.library.builtins.failures import find_fallible_operations, get_failure_kind
from neurodl.plan.knn_join import get_right_relation
from neurodl.plan.nodes import Clause, PlanLiteral, RelationSpec, get_atom, get_clause_expressions, get_literal_cost
from neurodl.runtime.options import Options
from neurodl.values.types import Type


class PlanBuilder:
    def __init__(
        self, program: TypedProgram, inputs: frozenset[str], options: Options, provenance: type[Provenance]
    ) -> None:
        self.program, self.provenance = program, provenance
        self.specs = {spec.name: spec for spec in _build_relation_specs(program, inputs)}
        self.clauses: dict[str, list[Clause]] = {name: [] for name in self.specs}
        for rule in program.rules:
            is_probe = self.specs[rule.relation].is_probe
            self.clauses[rule.relation].append(Clause(rule.relation, rule.head, rule.body, rule.span, is_probe))
        self.aggregations = {aggregation.relation: aggregation for aggregation in program.aggregations}
        # The mask of bound columns of each relation that is declared on-demand.
        self.on_demand = {name: relation.demand for name, relation in program.relations.items() if relation.demand}
        self.goal = program.goal if options.stop_at_goal else None
        self.no_early_stopping = options.no_early_stopping
        self.sampled = frozenset(options.sample)
        # Whether a pass may change the round in which a recursion derives a row.
        self.can_change_rounds = can_change_rounds(options, self.provenance)
        # Outputs of which only the rows that clauses read are needed. Their clauses must not be reoriented.
        self.pruned: frozenset[str] = frozenset()
        # As in `plan_program`.
        self.witness_keys: Mapping[str, int] = {}
        # As in `Plan`.
        self.output_sources: dict[str, str] = {}
        # The relations whose stop condition can skip whole rows of the relations that they read.
        self.searched: set[str] = set()
        # For each relation that has a domain: the domain's name, and the columns that it covers.
        self.domains: dict[str, tuple[str, list[int]]] = {}
        self.notes: list[str] = []
        self._variable_count = 0

        # The relations to materialize. Evidence comes first, because aggregators that read marginals need it.
        self.roots = [evidence.relation for evidence in program.evidence]
        outputs = [query.relation for query in program.queries] + [self.goal] * (self.goal is not None)
        self.roots += [*self.find_callers(outputs), *filter(None, outputs)]

    def iter_clauses(self, names: Iterable[str] | None = None) -> Iterator[Clause]:
        """Yield the clauses of the relations `names`, or of all relations."""
        return (clause for name in (self.clauses if names is None else names) for clause in self.clauses[name])

    def iter_literals(self, names: Iterable[str] | None = None) -> Iterator[PlanLiteral]:
        return (literal for clause in self.iter_clauses(names) for literal in clause.body)

    def iter_dependencies(self, name: str) -> Iterator[tuple[str, bool]]:
        """Yield each relation that `name` reads, and whether that relation must be complete first."""
        spec = self.specs[name]
        yield from ((dependency, spec.holds_failures) for dependency in spec.dependencies)
        for literal in self.iter_literals([name]):
            if atom := get_atom(literal):
                yield atom.relation, atom.negated
            elif isinstance(literal, PredicateCall):
                yield from ((dependency, True) for dependency in literal.predicate.reads)
        if aggregation := self.aggregations.get(name):
            inputs = aggregation.source, aggregation.groups, get_right_relation(aggregation)
            yield from ((dependency, True) for dependency in inputs if dependency)
            yield from (
                (dependency, True) for dependency in (aggregation.comparator.reads if aggregation.comparator else ())
            )

    def find_readers(self) -> dict[str, list[str]]:
        """Return, for each relation, the relations that read it directly."""
        readers: dict[str, list[str]] = {name: [] for name in self.specs}
        for name in self.specs:
            for dependency, _ in self.iter_dependencies(name):
                readers[dependency].append(name)
        return readers

    def build_graph(self) -> DependencyGraph:
        """Return the dependency graph of the relations that the roots need. The roots come first."""
        edges = {name: [dependency for dependency, _ in self.iter_dependencies(name)] for name in self.specs}
        reachable = find_reachable(edges, self.roots)
        return DependencyGraph({name: edges[name] for name in (*self.roots, *edges) if name in reachable})

    def has_costly_literals(self) -> bool:
        return any(map(self._get_max_cost, self.specs))

    def _get_max_cost(self, name: str) -> float:
        if (aggregation := self.aggregations.get(name)) and aggregation.comparator:
            return aggregation.comparator.cost
        return max(map(get_literal_cost, self.iter_literals([name])), default=0)

    def compute_costs(self, graph: DependencyGraph) -> dict[str, float]:
        """Return, for each relation, the highest cost of a literal in it or in its transitive dependencies."""
        return graph.propagate_max(self._get_max_cost)

    def find_pinned_relations(self, graph: DependencyGraph) -> set[str]:
        """Return the relations that need all their rows, regardless of the atoms and aggregations that read them."""
        calls = (literal for literal in self.iter_literals(graph.edges) if isinstance(literal, PredicateCall))
        knn_inputs = filter(None, map(get_right_relation, self.aggregations.values()))
        predicates = [call.predicate for call in calls]
        predicates += filter(None, (aggregation.comparator for aggregation in self.aggregations.values()))
        return {*self.roots, *knn_inputs, *(name for predicate in predicates for name in predicate.reads)}

    def has_fatal_operation(self, name: str) -> bool:
        """Whether the clauses of `name` have an operation whose failure stops the run.

        Overflows are excluded, and so is the NaN that `+`, `-` and `*` produce from infinities.
        """
        spec = self.specs[name]
        for clause in () if spec.is_probe else self.clauses[name]:
            for operation in find_fallible_operations(*get_clause_expressions(clause)):
                kind = get_failure_kind(operation)
                is_arithmetic = kind is FailureKind.ARITHMETIC and operation.function.name not in "+-*"
                if kind is FailureKind.TEXT_CAST or (is_arithmetic and spec.dependent_span):
                    return True
        return False

    def find_eager_relations(self, graph: DependencyGraph) -> set[str]:
        """Return the source relations to materialize, so that the queries do not affect whether they stop the run.

        A relation that depends on a model or a recursion is excluded, because it may be costly or infinite.
        """
        fatal = {name for name in graph.edges if self.has_fatal_operation(name)}
        if not fatal:
            return set()
        costs = self.compute_costs(graph)
        is_unbounded = graph.propagate_max(lambda name: name in graph.recursive or name in self.on_demand)
        generated_edges = {name: list(filter(is_generated, edges)) for name, edges in graph.edges.items()}
        return {
            name
            for name in graph.edges
            if not (is_generated(name) or costs[name] or is_unbounded[name])
            and not fatal.isdisjoint(find_reachable(generated_edges, [name]))
        }

    def find_side_effect_relations(self) -> set[str]:
        """Return the relations that are needed for their side effects: creating entities or recording failed calls."""
        return set(chain(*(spec.dependencies for spec in self.specs.values() if spec.variant or spec.holds_failures)))

    def add_relation(self, name: str, template: str, types: Iterable[Type] | None = None, certain: bool = False) -> str:
        """Add an empty relation. It inherits its label in messages, and by default its types, from `template`."""
        spec = self.specs[template]
        inherited: dict[str, Any] = {"dependent_span": spec.dependent_span, "is_probe": spec.is_probe}
        types, certain = spec.types if types is None else tuple(types), certain or spec.is_certain
        self.specs[name] = RelationSpec(name, spec.label, types, spec.span, is_certain=certain, **inherited)
        self.clauses[name] = []
        return name

    def define_relation(self, clause: Clause, template: str, certain: bool = False) -> str:
        """Add the relation that `clause` alone defines, with the types of its head."""
        self.add_relation(clause.relation, template, (expr.type for expr in clause.head), certain)
        self.clauses[clause.relation].append(clause)
        return clause.relation

    def update_spec(self, name: str, **changes: Any) -> None:
        self.specs[name] = replace(self.specs[name], **changes)

    def add_dependencies(self, name: str, *dependencies: str) -> None:
        self.update_spec(name, dependencies=tuple(dict.fromkeys([*self.specs[name].dependencies, *dependencies])))

    def generate_name(self, owner: str, role: str) -> str:
        """Return an unused name. Its only number is a suffix, which the stratum cache ignores in comparisons."""
        return derive_name(owner.rstrip(digits), f"{role}{len(self.specs)}")

    def create_variable(self, type_: Type) -> Var:
        self._variable_count += 1
        return Var(f"#p{self._variable_count}", type_)

    def create_copy_clause(self, target: str, source: str, span: Span) -> Clause:
        """Return `target(x...) = source(x...)`. Statistics attribute its work to the rule or aggregation at `span`."""
        columns = tuple(map(self.create_variable, self.specs[source].types))
        return Clause(target, columns, (Atom(source, columns, span),), span)

    def split_base_facts(self, name: str) -> None:
        """Move the facts and input rows of `name` to a new relation, so that only clauses define `name`."""
        spec = self.specs[name]
        if spec.facts or spec.input:
            base = self.add_relation(f"#{name}.facts", name)
            self.update_spec(base, facts=spec.facts, input=spec.input)
            self.update_spec(name, facts=(), input=None)
            self.clauses[name].append(self.create_copy_clause(name, base, self.clauses[name][0].span))

    def is_extensional(self, name: str) -> bool:
        """Whether `name` consists only of facts and input rows."""
        return not (self.clauses[name] or name in self.aggregations or self.specs[name].dependencies)

    def is_rewritable(self, name: str) -> bool:
        """Whether only the rows of `name` matter, and they depend only on its definition."""
        spec = self.specs[name]
        special = spec.variant or spec.holds_failures or spec.scheduler or name == self.goal
        return not special and name not in self.sampled and name not in self.on_demand

    def find_callers(self, names: Iterable[str | None]) -> list[str]:
        """Return the ordinary relations that call the on-demand relations among `names`, directly or indirectly."""
        if not (demanded := [name for name in names if name in self.on_demand]):
            return []
        callers = {name: readers for name, readers in self.find_readers().items() if name in self.on_demand}
        return sorted(find_reachable(callers, demanded) - callers.keys())


def can_change_rounds(options: Options, provenance: type[Provenance]) -> bool:
    """Whether the results are independent of the round in which a recursion derives each row."""
    return options.iteration_limit is None and not options.stop_at_goal and provenance.idempotent


def _build_relation_specs(program: TypedProgram, inputs: frozenset[str]) -> Iterator[RelationSpec]:
    facts: dict[str, list[FactSet]] = {}
    for fact_set in program.facts:
        facts.setdefault(fact_set.relation, []).append(fact_set)
    edges = build_dependencies(program)
    dependents = find_strict_dependents(program, edges)
    for name, relation in program.relations.items():
        implicit_edges = edges[name] if relation.variant or relation.collects_failures else ()
        yield RelationSpec(
            name,
            f"the rule at {relation.span}" if is_generated(name) else f"`{name}`",
            relation.types,
            relation.span,
            facts=tuple(facts.get(name, ())),
            input=name if name in inputs else None,
            is_certain=relation.certain,
            scheduler=relation.scheduler,
            variant=relation.variant,
            holds_failures=relation.collects_failures,
            dependencies=tuple(dict.fromkeys(edge.relation for edge in implicit_edges)),
            dependent_span=dependents.get(name),
            is_probe=relation.is_probe,
        )
