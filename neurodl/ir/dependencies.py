"""The dependency graph of a program's relations, with Tarjan's strongly connected components and reachability."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from neurodl.errors import Span
from neurodl.ir.literals import Atom, PredicateCall, get_expressions
from neurodl.ir.program import Rule, TypedProgram
from neurodl.ir.terms import Apply, iter_operations


class Dependency(Struct, frozen=True):
    relation: str
    # Whether `relation` must be complete first: it is negated, aggregated, or passed whole to a predicate.
    is_strict: bool
    span: Span


type Dependencies = dict[str, list[Dependency]]


def build_dependencies(program: TypedProgram) -> Dependencies:
    """Return the dependencies of every relation. A list may name a relation more than once.

    A variant's table depends on the relations whose rules create its entities, and an `on_error` relation depends on
    the relations whose rules call its predicate or function.
    """
    graph: Dependencies = {name: [] for name in program.relations}
    variant_tables = {relation.variant: name for name, relation in program.relations.items() if relation.variant}
    has_implicit_edges = variant_tables or any(relation.collects_failures for relation in program.relations.values())
    for rule in program.rules:
        edges = graph[rule.relation]
        for literal in rule.body:
            if isinstance(literal, Atom):
                edges.append(Dependency(literal.relation, literal.negated, literal.span))
            elif isinstance(literal, PredicateCall):
                edges.extend(Dependency(name, True, literal.span) for name in literal.predicate.reads)
                if literal.predicate.on_error in graph:
                    graph[literal.predicate.on_error].append(Dependency(rule.relation, True, literal.span))
        for operation in iter_rule_operations(rule) if has_implicit_edges else ():
            for variant in sorted(operation.function.creates & variant_tables.keys()):
                graph[variant_tables[variant]].append(Dependency(rule.relation, False, operation.span))
            if operation.function.on_error in graph:
                graph[operation.function.on_error].append(Dependency(rule.relation, True, operation.span))
    for aggregation in program.aggregations:
        edges = graph[aggregation.relation]
        edges.append(Dependency(aggregation.source, True, aggregation.span))
        if aggregation.groups is not None:
            edges.append(Dependency(aggregation.groups, True, aggregation.span))
        if comparator := aggregation.comparator:
            edges.extend(Dependency(name, True, aggregation.span) for name in comparator.reads)
    return graph


def find_strict_dependents(program: TypedProgram, graph: Dependencies) -> dict[str, Span]:
    """Map each relation to a negation, aggregate, evidence or assertion that depends on it, directly or indirectly.

    The whole program counts, so the result does not depend on the queries.
    """
    queue = [(evidence.relation, evidence.span) for evidence in program.evidence]
    queue += [(name, assertion.span) for assertion in program.assertions for name in assertion.relations]
    for name, edges in graph.items():
        if not (program.relations[name].is_probe or program.relations[name].collects_failures):
            queue += [(edge.relation, edge.span) for edge in edges if edge.is_strict]
    dependents: dict[str, Span] = {}
    # The list grows during the loop, which makes this a breadth-first search.
    for name, span in queue:
        if name not in dependents:
            dependents[name] = span
            queue += [(edge.relation, span) for edge in graph.get(name, ())]
    return dependents


def find_calibrated_inputs(program: TypedProgram, relation: str) -> dict[str, bool]:
    """Map each calibrated predicate that `relation` depends on to whether its full distribution reaches it."""
    # An edge is (relation or predicate, whether it preserves tags).
    edges: dict[str, list[tuple[str, bool]]] = {name: [] for name in program.relations}
    for rule in program.rules:
        keeps_tags = not program.relations[rule.relation].certain
        for literal in rule.body:
            if isinstance(literal, Atom):
                edges[rule.relation].append((literal.relation, keeps_tags))
            elif isinstance(literal, PredicateCall):
                edges[rule.relation].append((literal.predicate.name, keeps_tags and literal.predicate.uncertain))
    for aggregation in program.aggregations:
        keeps_tags = not (aggregation.forced or aggregation.aggregator.certain)
        edges[aggregation.relation] += [(name, keeps_tags) for name in (aggregation.source, aggregation.groups) if name]
        if comparator := aggregation.comparator:
            edges[aggregation.relation].append((comparator.name, False))
    names = find_reachable({name: [edge[0] for edge in targets] for name, targets in edges.items()}, [relation])
    tagged_graph = {name: [target for target, keeps_tags in targets if keeps_tags] for name, targets in edges.items()}
    tagged_names = find_reachable(tagged_graph, [relation])
    return {
        name: name in tagged_names and not predicate.is_truncated
        for name, predicate in sorted(program.predicates.items())
        if predicate.is_calibrated and name in names
    }


def get_adjacency_lists(graph: Dependencies) -> dict[str, list[str]]:
    """Return `graph` in the form that `find_components` and `find_reachable` take."""
    return {name: [edge.relation for edge in edges] for name, edges in graph.items()}


def iter_rule_operations(rule: Rule) -> Iterator[Apply]:
    return iter_operations(*rule.head, *(expr for literal in rule.body for expr in get_expressions(literal)))


def find_components[Node](graph: Mapping[Node, Iterable[Node]]) -> list[list[Node]]:
    """Return the strongly connected components in dependency order, by an iterative Tarjan's algorithm.

    A successor that is not a key of `graph` is ignored.
    """
    components: list[list[Node]] = []
    # A node's position on `stack` serves as its index. Its `lowlink` is deleted when its component is complete.
    stack: list[Node] = []
    lowlink: dict[Node, int] = {}
    visited: set[Node] = set()
    call_stack: list[tuple[Node, int, Iterator[Node]]] = []

    def push_node(node: Node) -> None:
        visited.add(node)
        lowlink[node] = len(stack)
        call_stack.append((node, len(stack), iter(graph[node])))
        stack.append(node)

    for root in graph:
        if root not in visited:
            push_node(root)
        while call_stack:
            node, index, successors = call_stack[-1]
            for successor in successors:
                if successor in lowlink:
                    lowlink[node] = min(lowlink[node], lowlink[successor])
                elif successor not in visited and successor in graph:
                    push_node(successor)
                    break
            else:
                call_stack.pop()
                if lowlink[node] < index:
                    parent = call_stack[-1][0]
                    lowlink[parent] = min(lowlink[parent], lowlink[node])
                    continue
                components.append(stack[index:])
                del stack[index:]
                for member in components[-1]:
                    del lowlink[member]
    return components


def find_reachable(graph: Mapping[str, Iterable[str]], roots: Iterable[str]) -> set[str]:
    """Return the nodes that are reachable from `roots`, including the roots."""
    reachable = set(roots)
    pending = list(reachable)
    while pending:
        for successor in graph.get(pending.pop(), ()):
            if successor not in reachable:
                reachable.add(successor)
                pending.append(successor)
    return reachable
