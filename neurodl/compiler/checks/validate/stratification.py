"""Stratification check: no relation may depend on itself through negation or aggregation.

Those dependencies are the strict edges of the dependency graph. A strict edge inside a strongly connected component
is an error, which is reported with a shortest cycle through that edge.
"""

from collections import deque

from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.ir import dependencies
from neurodl.ir.dependencies import Dependencies, Dependency, find_reachable, get_adjacency_lists
from neurodl.ir.literals import PredicateCall
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedProgram

# A relation and one of its dependencies.
type Edge = tuple[str, Dependency]
_MAX_REPORTED_EDGES = 200


def check_stratification(program: TypedProgram, graph: Dependencies, report: DiagnosticReport) -> None:
    reporter = None
    graph = _add_demand_dependencies(program, graph)
    for component in dependencies.find_components(get_adjacency_lists(graph)):
        members = set(component)
        strict_edges = ((name, dependency) for name in component for dependency in graph[name] if dependency.is_strict)
        if edge := next((edge for edge in strict_edges if edge[1].relation in members), None):
            reporter = reporter or _CycleReporter(program, report)
            reporter.report_cycle([edge, *_find_shortest_path(graph, edge[1].relation, edge[0], members)])


def check_evidence(program: TypedProgram, graph: Dependencies, report: DiagnosticReport) -> None:
    """Report evidence that depends on an aggregator which reads marginals, since those are conditioned on it."""
    readers = [aggregation for aggregation in program.aggregations if aggregation.aggregator.reads_marginals]
    if not readers or not program.evidence:
        return
    adjacency_lists = get_adjacency_lists(graph)
    for evidence in program.evidence:
        needed = find_reachable(adjacency_lists, [evidence.relation])
        if reader := next((aggregation for aggregation in readers if aggregation.relation in needed), None):
            notes = [f"it is used at {reader.span}"]
            report.add(codes.EVIDENCE_ON_MARGINALS, evidence.span, name=reader.aggregator.name, notes=notes)


def _add_demand_dependencies(program: TypedProgram, graph: Dependencies) -> Dependencies:
    """Make each variant's table depend on the callers of the on-demand rules that create its entities.

    Such a rule creates an entity only when it is called, so the table is not complete before its callers are.
    """
    tables = [name for name, relation in program.relations.items() if relation.variant]
    if not tables:
        return graph
    callers: Dependencies = {name: [] for name, relation in program.relations.items() if relation.demand}
    for name in graph:
        for dependency in graph[name]:
            if dependency.relation in callers and name not in tables:
                callers[dependency.relation].append(Dependency(name, False, dependency.span))
    extended = dict(graph)
    for table in tables:
        creators = find_reachable(get_adjacency_lists(callers), (dependency.relation for dependency in graph[table]))
        extended[table] = graph[table] + [caller for name in callers if name in creators for caller in callers[name]]
    return extended


def _find_shortest_path(graph: Dependencies, start: str, goal: str, members: set[str]) -> list[Edge]:
    """Breadth-first search within `members`."""
    predecessors: dict[str, Edge | None] = {start: None}
    queue = deque([start])
    while goal not in predecessors:
        for dependency in graph[name := queue.popleft()]:
            if dependency.relation in members and dependency.relation not in predecessors:
                predecessors[dependency.relation] = name, dependency
                queue.append(dependency.relation)
    edges = []
    while edge := predecessors[goal]:
        edges.append(edge)
        goal = edge[0]
    return edges[::-1]


class _CycleReporter:
    def __init__(self, program: TypedProgram, report: DiagnosticReport) -> None:
        self._relations, self._report = program.relations, report
        self._aggregators = {node.relation: node.aggregator.name for node in program.aggregations}
        literals = (literal for rule in program.rules for literal in rule.body)
        calls = (call for rule in program.rules for call in dependencies.iter_rule_operations(rule))
        self._predicates = {call.span: call.predicate for call in literals if isinstance(call, PredicateCall)}
        self._functions = {call.span: call.function for call in calls}

    def report_cycle(self, cycle: list[Edge]) -> None:
        """Report a cycle whose first edge is strict, with a note for each edge between user-defined relations."""
        strict_span, cause = cycle[0][1].span, self._describe_edge(cycle[0])[1]
        names = [self._describe_relation(name) for name, _ in cycle]
        start = next((index for index in range(0, -len(cycle), -1) if names[index]), 0)
        cycle, names = cycle[start:] + cycle[:start], names[start:] + names[:start]
        subject = names[0] or "this"
        notes: list[str] = []
        source, verb, span = subject, None, None
        for edge, target in zip(cycle, [*names[1:], subject], strict=True):
            verb = verb or (self._describe_edge(edge)[0] if edge[1].is_strict else None)
            span = span or edge[1].span
            if target and len(notes) < _MAX_REPORTED_EDGES:
                notes.append(f"{source} {verb or 'uses'} {target}, at {span}")
                source, verb, span = target, None, None
        if (omitted_count := sum(map(bool, names)) - len(notes)) > 0:
            notes.append(f"and {omitted_count} more steps lead back to {subject}")
        self._report.add(codes.NOT_STRATIFIED, strict_span, name=subject, cause=cause, notes=notes)

    def _describe_relation(self, name: str) -> str | None:
        if variant := self._relations[name].variant:
            return f"the set of `{variant}` entities"
        return None if is_generated(name) else f"`{name}`"

    def _describe_edge(self, edge: Edge) -> tuple[str, str]:
        """Return why `edge` is strict, as a verb phrase and as a noun phrase."""
        name, dependency = edge
        if name in self._aggregators:
            return f"aggregates (`{self._aggregators[name]}`)", "aggregation"
        if foreign := self._predicates.get(dependency.span) or self._functions.get(dependency.span):
            if foreign.on_error == name:
                return f"collects the failures of `{foreign.name}` in", "`on_error`"
            return f"has `{foreign.name}` read all of", f"what `{foreign.name}` reads"
        return "negates", "negation"
