"""Population gathering, which gives a predicate with `needs_all_inputs` the inputs of all its uses in one batch.

    match(a, b) = left(a), right(b), same(a, b)       #same.inputs(a, b) = left(a), right(b)
                                                      #same.answers(a, b) = #same.inputs(a, b), same(a, b)
                                                      match(a, b) = left(a), right(b), #same.answers(a, b)

The batch is then independent of the order of the rules, of the queries, and of the probes that `why` adds. A predicate
keeps its calls if some of its inputs are known only during a recursion through it, or from an on-demand relation.
"""

from itertools import compress
from typing import Any

from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import drop_blocked, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.dependency_graph import DependencyGraph
from neurodl.ir.binding import get_call_inputs, propagate_bindings
from neurodl.ir.literals import Atom, PredicateCall, RuleEvent
from neurodl.plan.nodes import Clause, PlanLiteral, RelationSpec, get_literal_cost


def gather_populations(builder: PlanBuilder) -> None:
    calls = (literal for literal in builder.iter_literals() if isinstance(literal, PredicateCall))
    for name in sorted({call.predicate.name for call in calls if call.predicate.needs_all_inputs}):
        if _find_calls(builder, name, builder.build_graph()):
            _gather_population(builder, name)


def _is_call_of(name: str, literal: PlanLiteral) -> bool:
    return isinstance(literal, PredicateCall) and literal.predicate.name == name


def _find_calls(builder: PlanBuilder, name: str, graph: DependencyGraph) -> list[tuple[Clause, PredicateCall]]:
    literals = ((clause, literal) for clause in builder.iter_clauses(graph.edges) for literal in clause.body)
    return [(clause, call) for clause, call in literals if isinstance(call, PredicateCall) and _is_call_of(name, call)]


def _gather_population(builder: PlanBuilder, name: str) -> None:
    graph = DependencyGraph({key: [edge for edge, _ in builder.iter_dependencies(key)] for key in builder.specs})
    uses, costs = _find_calls(builder, name, graph), builder.compute_costs(graph)
    callers = {clause.relation for clause, _ in uses}
    depends_on_call = graph.propagate_max(callers.__contains__)
    unavailable = {relation for relation in graph.edges if depends_on_call[relation]} | builder.on_demand.keys()
    sources = [(clause, call) for clause, call in uses if not builder.specs[clause.relation].is_probe]
    inputs, answers, input_clauses = f"#{name}.inputs", f"#{name}.answers", []
    for clause, call in sources:
        if (body := _select_input_literals(clause, call, unavailable, costs)) is None:
            return
        head = tuple(arg for arg in compress(call.args, call.predicate.bound) if arg)
        input_clauses.append(Clause(inputs, head, body, clause.span, drop_on_overflow=True))
    if not sources:
        return
    call = min((call for _, call in sources), key=lambda call: (call.span.source.name, call.span.start))
    columns, label = tuple(map(builder.create_variable, call.types)), f"`{name}`"
    bound_columns = tuple(compress(columns, call.predicate.bound))
    input_types = tuple(column.type for column in bound_columns)
    # The original rules report the failed operations, so this relation is silent, as a probe is.
    builder.specs[inputs] = RelationSpec(inputs, label, input_types, call.span, is_certain=True, is_probe=True)
    builder.specs[answers] = RelationSpec(answers, label, call.types, call.span)
    body = Atom(inputs, bound_columns, call.span), replace(call, args=columns, negated=False)
    builder.clauses |= {inputs: input_clauses, answers: [Clause(answers, columns, body, call.span)]}
    builder.roots.append(answers)
    for clause, call in uses:
        atom = Atom(answers, call.args, call.span, negated=call.negated)
        clause.body = tuple(atom if literal is call else literal for literal in clause.body)


def _select_input_literals(
    clause: Clause, call: PredicateCall, unavailable: set[str], costs: dict[str, float]
) -> tuple[PlanLiteral, ...] | None:
    """Return the literals of `clause` that run before `call`, or None if they cannot bind its inputs."""
    inputs = set(get_call_inputs(call))
    literals: list[Any] = [
        literal
        for literal in clause.body
        if not (isinstance(literal, RuleEvent) or _is_call_of(call.predicate.name, literal))
        and not (isinstance(literal, Atom) and literal.relation in unavailable)
    ]

    def is_cheaper(literal: PlanLiteral) -> bool:
        cost = costs[literal.relation] if isinstance(literal, Atom) else get_literal_cost(literal)
        return cost < call.predicate.cost or not get_variable_set(literal) >= inputs

    bodies = drop_blocked(list(filter(is_cheaper, literals))), drop_blocked(literals)
    return next((body for body in bodies if propagate_bindings(body)[0] >= inputs), None)
