"""Derives a `StopCondition` for each relation that calls a model, from the way in which the relation is read.

A relation is a set, so the default condition is that a row needs only one certain derivation. The source of an
aggregator, and a query with a limit, need fewer rows. A condition reaches the calls of lower relations through
semijoin reduction, which binds their inputs, and magic sets, which derive them for one batch of inputs at a time.
"""

from collections.abc import Iterator
from itertools import product, starmap, takewhile
from math import prod
from operator import add, mul, sub

from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import get_joins
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.dependency_graph import DependencyGraph
from neurodl.compiler.planner.core.expressions import is_fallible, is_pure_constraint
from neurodl.foreign.nulls import get_null_flag_indices
from neurodl.ir.literals import Equal, PredicateCall
from neurodl.ir.program import Aggregation, Query
from neurodl.ir.terms import Apply, Const, Expr, Var, iter_operations
from neurodl.plan import nodes
from neurodl.plan.early_stopping import MIN_LAZY_COST, has_one_clause
from neurodl.plan.nodes import Clause, OrderKey, StopCondition
from neurodl.values.types import INTEGERS

# By operator: the offsets from `c` of the counts `n` at which `n op c` differs from `n - 1 op c`.
_THRESHOLD_OFFSETS = {">=": (0,), "<": (0,), ">": (1,), "<=": (1,), "==": (0, 1), "!=": (0, 1)}
_ARITHMETIC = {"+": add, "-": sub, "*": mul}
_MAX_COMBINATIONS = 1000


def add_stop_conditions(builder: PlanBuilder) -> None:
    if builder.no_early_stopping or not builder.has_costly_literals():
        return
    graph = builder.build_graph()
    lazy_names = _find_lazy_relations(builder, graph)
    planner = _StopPlanner(builder, graph)
    for name in lazy_names:
        builder.update_spec(name, stop=StopCondition(builder.witness_keys.get(name, len(builder.specs[name].types))))
        for clause in () if name in graph.recursive else builder.clauses[name]:
            _lower_head_expressions(builder, clause)
        if name in builder.witness_keys or not has_one_clause(builder.specs[name], builder.clauses[name]):
            builder.searched.add(name)
    for name in lazy_names:
        if (aggregation := builder.aggregations.get(name)) and (stop := planner.find_aggregation_stop(aggregation)):
            builder.aggregations[name] = replace(aggregation, source=planner.apply_stop(aggregation.source, name, stop))
    for name in lazy_names:
        queries = [query for query in builder.program.queries if query.relation == name]
        if len(queries) == builder.roots.count(name) and (stop := _find_query_stop(builder, queries)):
            builder.roots = [root for root in builder.roots if root != name]
            builder.output_sources[name] = planner.apply_stop(name, None, stop)
            builder.roots.append(builder.output_sources[name])


def order_clauses_by_cost(builder: PlanBuilder) -> None:
    """Run the cheaper clauses of a relation first, since their rows spare the calls of the others."""

    def get_sort_key(clause: Clause) -> list[tuple[float, str]]:
        # The names make the order independent of the order of the rules.
        costs = ((nodes.get_literal_cost(literal), _get_callee_name(literal)) for literal in clause.body)
        return sorted((item for item in costs if item[0]), reverse=True)

    for name, clauses in builder.clauses.items():
        if builder.specs[name].stop:
            clauses.sort(key=get_sort_key)


def order_searches_first(builder: PlanBuilder) -> None:
    """Among the costly literals of a body, move those that read a search for the best rows to the front.

    In `latest(f, d), hit(f, i, d)`, both atoms filter the candidates of `hit`, but `latest` needs few calls per group.
    The schedule compares costs first, so this only breaks ties.
    """
    names = {name for name, spec in builder.specs.items() if spec.stop and spec.stop.order}
    if not names:
        return
    reads_search = builder.build_graph().propagate_max(names.__contains__)

    def get_sort_key(literal: nodes.PlanLiteral) -> bool:
        return not (isinstance(literal, nodes.DemandAtom) and reads_search.get(literal.atom.relation))

    for clause in builder.iter_clauses():
        costly_literals = iter(sorted(filter(nodes.get_literal_cost, clause.body), key=get_sort_key))
        clause.body = tuple(
            next(costly_literals) if nodes.get_literal_cost(literal) else literal for literal in clause.body
        )


def _lower_head_expressions(builder: PlanBuilder, clause: Clause) -> None:
    """`h(x / 10) = p(x), call(x)` becomes `h(y) = p(x), call(x), y == x / 10`, so that `y` is known before the call."""
    if clause.relation in builder.on_demand:
        return
    for position, expr in enumerate(clause.head):
        if not isinstance(expr, Var | Const):
            variable = builder.create_variable(expr.type)
            # In the body, a failure would also be reported for the rows that the call rejects.
            if is_pure_constraint(equal := Equal(variable, expr, clause.span)) and not is_fallible(equal):
                clause.head = (*clause.head[:position], variable, *clause.head[position + 1 :])
                clause.body += (equal,)


def _get_callee_name(literal: nodes.PlanLiteral) -> str:
    if isinstance(literal, PredicateCall):
        return literal.predicate.name
    return atom.relation if (atom := nodes.get_atom(literal)) else ""


def _find_lazy_relations(builder: PlanBuilder, graph: DependencyGraph) -> dict[str, None]:
    """Return the ordered set of relations that depend on model calls, of which nothing but the answers is observed."""

    def needs_all_calls(name: str) -> bool:
        calls = (literal for literal in builder.iter_literals([name]) if isinstance(literal, PredicateCall))
        exprs = (expr for clause in builder.clauses[name] for expr in nodes.get_clause_expressions(clause))
        has_side_effects = any(operation.function.has_side_effects for operation in iter_operations(*exprs))
        return has_side_effects or any(call.predicate.needs_all_inputs for call in calls)

    costs, is_eager = builder.compute_costs(graph), graph.propagate_max(needs_all_calls)
    # The rows of an `on_error` relation or a variant's table depend on which derivations of these were attempted.
    observed = {dependency for name in graph.edges for dependency in builder.specs[name].dependencies}
    return {
        name: None
        for name in graph.edges
        if costs[name] >= MIN_LAZY_COST and not is_eager[name] and name not in observed
    }


def _find_query_stop(builder: PlanBuilder, queries: list[Query]) -> StopCondition | None:
    """Return the condition of all `queries` of one relation, if they have limits and agree on an order by values."""
    limits = [query.limit for query in queries if query.limit is not None]
    if len(limits) < len(queries) or len({query.order for query in queries}) != 1:
        return None
    relation, order = builder.program.relations[queries[0].relation], []
    if relation.demand:
        return None
    null_flags = get_null_flag_indices(relation.columns)
    for key in queries[0].order:
        if key.column is None:
            return None
        if key.column in null_flags:
            order.append(OrderKey(null_flags[key.column], is_descending=key.nulls_first))
        order.append(OrderKey(key.column, is_descending=key.descending))
    # The other columns break ties, up to the first that can be null.
    columns = takewhile(lambda column: column not in null_flags, range(len(relation.columns))) if order else ()
    order += [OrderKey(column) for column in columns]
    order = order or [OrderKey(column, is_hashed=True) for column in range(len(relation.types))]
    return StopCondition(0, (max(limits),), tuple(order), "reported")


class _StopPlanner:
    def __init__(self, builder: PlanBuilder, graph: DependencyGraph) -> None:
        self._builder, self._graph = builder, graph
        self._pinned = builder.find_pinned_relations(graph)
        self._readers: dict[str, set[str]] = {name: set() for name in graph.edges}
        for name, dependencies in graph.edges.items():
            for dependency in dependencies:
                self._readers[dependency].add(name)

    def apply_stop(self, name: str, reader: str | None, stop: StopCondition) -> str:
        """Return the relation that has `stop`: `name`, or a copy of it if anything but `reader` needs its rows."""
        builder = self._builder
        # A probe of `why` only reports the rows that the evaluation has used.
        others = [other for other in self._readers[name] - {reader} if not builder.specs[other].is_probe]
        if others or name in builder.roots or not builder.is_rewritable(name) or name in builder.aggregations:
            clause = builder.create_copy_clause(builder.generate_name(name, "needed"), name, builder.specs[name].span)
            name = builder.define_relation(clause, name)
        builder.update_spec(name, stop=stop)
        builder.searched.add(name)
        return name

    def find_aggregation_stop(self, aggregation: Aggregation) -> StopCondition | None:
        aggregator, key_count, first_var = aggregation.aggregator, aggregation.key_count, aggregation.first_var_column
        var_columns = range(first_var, first_var + aggregation.var_count)
        if not self._builder.specs[aggregation.source].stop:
            return None
        if aggregator.is_quantifier:
            return StopCondition(key_count)
        if aggregator.extremum:
            order = tuple(OrderKey(column, is_descending=aggregator.extremum == "max") for column in var_columns)
            return StopCondition(key_count, order=order)
        if aggregator.selects_by_hash:
            order = tuple(OrderKey(column, is_hashed=True) for column in var_columns)
            return StopCondition(key_count, (aggregation.parameters["k"],), order, "possible")
        if aggregator.name != "count" or None in (
            thresholds := {*self._iter_thresholds(aggregation.relation, key_count)}
        ):
            return None
        # An implicit group exists only if it has a row.
        thresholds.add(int(key_count > 0 and not aggregation.groups))
        return StopCondition(key_count, tuple(sorted(count for count in thresholds if count and 0 < count < 2**62)))

    def _iter_thresholds(self, name: str, column: int) -> Iterator[int | None]:
        """Yield the values of the count in `column` at which a reader's result may change, or None for any value."""
        builder, readers = self._builder, self._readers[name]
        is_observed = name in self._pinned or name in self._graph.recursive or not builder.is_rewritable(name)
        if is_observed or not readers.isdisjoint(builder.aggregations):
            yield None
            return
        for clause in builder.iter_clauses(readers):
            for count in (atom.args[column] for atom in nodes.get_atoms(clause) if atom.relation == name):
                if isinstance(count, Const):
                    yield from (count.value, count.value + 1)
                elif count:
                    yield from self._iter_variable_thresholds(clause, count)

    def _find_values(self, clause: Clause, expr: Expr) -> set[int] | None:
        """Return a superset of the values of the integer `expr` in `clause`, if the source text determines one."""
        match expr:
            case Const():
                return {expr.value}
            case Apply(function, (left, right)) if function.name in _ARITHMETIC and expr.type in INTEGERS:
                operands = [self._find_values(clause, operand) or () for operand in (left, right)]
                if 0 < prod(map(len, operands)) <= _MAX_COMBINATIONS:
                    return set(starmap(_ARITHMETIC[function.name], product(*operands)))
            case Var():
                for atom in get_joins(clause.body):
                    spec = self._builder.specs[atom.relation]
                    if expr in atom.args and self._builder.is_extensional(spec.name) and not spec.input:
                        return {value for facts in spec.facts for value in facts.columns[atom.args.index(expr)]}
        return None

    def _iter_variable_thresholds(self, clause: Clause, count: Var) -> Iterator[int | None]:
        comparisons: list[tuple[str, tuple[Expr, ...]]] = [
            ("==", (equal.left, equal.right)) for equal in clause.body if isinstance(equal, Equal)
        ]
        comparisons += [
            (node.function.name, node.args) for node in nodes.walk_clause(clause) if isinstance(node, Apply)
        ]
        use_count = nodes.count_occurrences(clause)[count] - 1
        for operator, operands in comparisons:
            if operator in _THRESHOLD_OFFSETS and count in operands:
                is_left = operands[0] == count
                if (values := self._find_values(clause, operands[is_left])) is not None:
                    use_count -= 1
                    for offset in _THRESHOLD_OFFSETS[operator]:
                        yield from (value + (offset if is_left else 1 - offset) for value in values)
        for column in (column for column, expr in enumerate(clause.head) if expr == count):
            use_count -= 1
            yield from self._iter_thresholds(clause.relation, column)
        if use_count:
            yield None
