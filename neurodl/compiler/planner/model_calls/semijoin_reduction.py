"""Semijoin reduction, which lets a filter in one rule avoid model calls in another.

    h(m, y) = mountain(m), height(m, y)       #h.domain(m) = mountain(m)
    tall(y) = h(m, y), m != "K2"              tall(y) = #h.domain(m), m != "K2", h(m, y)

The *domain* of `h` is the superset of its rows that its cheap literals allow, so the added atom changes no result.
It binds `m` before `h` is read, and demand propagation then derives `h` only for the values that pass the filter. An
aggregation's domain covers its group keys, and a recursion's covers the columns in which it computes no new values.
A domain also lists the candidates of a search, which the evaluator demands in batches until its stop condition holds.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from neurodl.compiler.planner.core import bodies, expressions
from neurodl.compiler.planner.core.bodies import get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import get_created_variants, is_fallible, uses_any
from neurodl.ir.binding import get_call_inputs, propagate_bindings
from neurodl.ir.literals import Atom, Literal, PredicateCall, RuleEvent, Test
from neurodl.ir.program import Aggregation
from neurodl.ir.terms import Const, Var, get_variables
from neurodl.plan.nodes import (
    Clause,
    DemandAtom,
    PlanLiteral,
    StopCondition,
    count_occurrences,
    find_connected_variables,
    get_literal_cost,
    get_recursive_atoms,
)
from neurodl.values.types import Type

# As in `PlanBuilder.domains`.
type Domains = dict[str, tuple[str, list[int]]]


def reduce_by_semijoins(builder: PlanBuilder) -> None:
    if not builder.has_costly_literals():
        return
    for clause in builder.iter_clauses() if builder.provenance.drops_zero_weights else ():
        _add_zero_tag_tests(clause)
    _expose_aggregation_keys(builder)
    graph = builder.build_graph()
    costs, roots = builder.compute_costs(graph), set(builder.roots)
    domains = builder.domains
    for component in graph.components:
        if not costs[component[0]]:
            continue
        # A further relation would change the round in which a recursion derives a row.
        for clause in builder.iter_clauses(component) if builder.can_change_rounds else ():
            clause.body = tuple(_project_inputs(builder, clause, literal, costs, domains) for literal in clause.body)
        if roots.isdisjoint(component) and all(map(builder.is_rewritable, component)):
            if component[0] in builder.aggregations:
                _define_key_domain(builder, component[0], costs, domains)
            elif builder.can_change_rounds or component[0] not in graph.recursive:
                _define_domains(builder, component, costs, domains)
        dependencies = {name for member in component for name, _ in builder.iter_dependencies(member)} - set(component)
        lower_domains = {name: domains[name] for name in dependencies if name in domains}
        for clause in builder.iter_clauses(component):
            # A base clause that copies a whole relation needs every call, and demanding it would slow the recursion.
            is_copy = component[0] in graph.recursive and len(clause.body) == 1
            _add_domain_atoms(
                builder, clause, costs, lower_domains, clause.relation in builder.searched and not is_copy
            )


def drop_unused_domains(builder: PlanBuilder) -> None:
    """Remove the domain atoms of the relations that demand propagation has materialized."""
    for clause in builder.iter_clauses() if builder.domains else ():
        redundant = [domain for _, domain in _iter_domain_atoms(clause, builder.domains)]
        clause.body = bodies.exclude_literals(clause.body, redundant)


def _project_inputs(
    builder: PlanBuilder, clause: Clause, atom: PlanLiteral, costs: dict[str, float], domains: Domains
) -> PlanLiteral:
    """If `clause` ignores a column of the domain of `atom`, return an atom on a projection, which needs one witness.

    good(m) = film(m), hit(m, _)          good(m) = film(m), #hit.witness(m)
                                          #hit.witness(m) = #hit.domain(m, id), hit(m, id)
    """
    if not (isinstance(atom, Atom) and atom.relation in domains and builder.specs[atom.relation].stop):
        return atom
    types, occurrences = builder.specs[atom.relation].types, count_occurrences(clause)
    head = tuple(variable for variable in get_variables(*atom.args) if occurrences[variable] > 1)
    args = tuple(arg or builder.create_variable(type_) for arg, type_ in zip(atom.args, types, strict=True))
    if all(isinstance(args[column], Const) or args[column] in head for column in domains[atom.relation][1]):
        return atom
    name = builder.generate_name(atom.relation, "witness")
    projection = Clause(name, head, (Atom(atom.relation, args, atom.span),), clause.span)
    builder.update_spec(builder.define_relation(projection, atom.relation), stop=StopCondition(len(head)))
    costs[name] = costs[atom.relation]
    _define_domains(builder, [name], costs, domains)
    _add_domain_atoms(builder, projection, costs, domains, is_searched=True)
    return replace(atom, relation=name, args=head)


def _add_zero_tag_tests(clause: Clause) -> None:
    """Test that the rule's tag is nonzero. The test can run before a model call, whereas the event is created last."""
    for event in clause.body:
        if isinstance(event, RuleEvent) and (tag := event.weights[event.member]):
            zero = Const(False if tag.type is Type.BOOL else 0, tag.type)
            if tag == zero or not isinstance(tag, Const):
                clause.body += (Test(expressions.build_condition("!=", event.span, tag, zero), event.span),)


def _expose_aggregation_keys(builder: PlanBuilder) -> None:
    """Rewrite the aggregations over model calls so that filters on their results can reach their sources."""
    graph = builder.build_graph()
    costs = builder.compute_costs(graph)
    reader_counts = Counter(dependency for dependencies in graph.edges.values() for dependency in set(dependencies))
    for aggregation in list(builder.aggregations.values()):
        source = aggregation.source
        if not costs.get(source) or reader_counts[source] > 1 or source in builder.roots:
            continue
        if aggregation.groups and aggregation.groups not in builder.on_demand:
            builder.clauses[source] = restrict_to_groups(builder, aggregation)
        elif not aggregation.groups and aggregation.aggregator.name == "probability":
            _group_each_tuple(builder, aggregation)


def restrict_to_groups(builder: PlanBuilder, aggregation: Aggregation) -> list[Clause]:
    """Return the clauses of the source of `aggregation`, restricted to its explicit groups if it has any."""
    if not (groups := aggregation.groups):
        return builder.clauses[aggregation.source]
    copy = builder.create_copy_clause(builder.generate_name(aggregation.relation, "keys"), groups, aggregation.span)
    group_keys, clauses = builder.define_relation(copy, groups, certain=True), []
    for clause in builder.clauses[aggregation.source]:
        keys = tuple(key if isinstance(key, Var) else None for key in clause.head[: aggregation.key_count])
        clauses.append(replace(clause, body=(*clause.body, Atom(group_keys, keys, clause.span))))
    return clauses


def _group_each_tuple(builder: PlanBuilder, aggregation: Aggregation) -> None:
    """Make all columns of a `probability` aggregation group keys, since each marginal is computed separately."""
    name, keys = aggregation.relation, aggregation.key_count
    columns = tuple(map(builder.create_variable, builder.specs[name].types))
    reordered = (*columns[:keys], *columns[keys + 1 :], columns[keys])
    per_tuple = builder.add_relation(f"#{name}.per_tuple", name, (column.type for column in reordered))
    del builder.aggregations[name]
    builder.aggregations[per_tuple] = replace(aggregation, relation=per_tuple, key_count=len(columns) - 1, var_count=0)
    builder.clauses[name] = [Clause(name, columns, (Atom(per_tuple, reordered, aggregation.span),), aggregation.span)]


def _iter_domain_atoms(clause: Clause, domains: Domains) -> Iterator[tuple[Atom, Atom]]:
    """Yield each join of `clause` on a relation that has a domain, with the corresponding atom on that domain."""
    for atom in bodies.get_joins(clause.body):
        if atom.relation in domains:
            name, columns = domains[atom.relation]
            yield atom, Atom(name, tuple(atom.args[column] for column in columns), atom.span)


def get_cheap_literals(builder: PlanBuilder, body: Iterable[PlanLiteral], costs: dict[str, float]) -> list[Literal]:
    """Return literals that hold for every row of `body`, and for every row on which it reports a failure."""
    return [
        literal
        for literal in map(expressions.accept_failures, body)
        if not (isinstance(literal, DemandAtom | RuleEvent) or get_literal_cost(literal) or is_fallible(literal))
        and not (isinstance(literal, Atom) and (costs.get(literal.relation) or literal.relation in builder.on_demand))
    ]


def _define_domains(builder: PlanBuilder, component: list[str], costs: dict[str, float], domains: Domains) -> None:
    """Define the domains of `component`, over the columns that every clause can derive without a costly literal."""

    def build_body(clause: Clause) -> tuple[Literal, ...]:
        domain_atoms = (atom for _, atom in _iter_domain_atoms(clause, domains))
        return bodies.drop_blocked([*get_cheap_literals(builder, clause.body, costs), *domain_atoms])

    for name in component:
        builder.split_base_facts(name)
        column_sets = (_find_call_input_columns(builder, clause, costs) for clause in builder.clauses[name])
        columns = sorted(set().union(*column_sets))
        if columns or not builder.specs[name].types:
            domains[name] = f"#{name}.domain", columns
    while any(
        _restrict_columns(domains, clause.relation, _find_derivable_columns(clause, build_body(clause), component))
        for clause in builder.iter_clauses(component)
    ):
        pass
    for name in filter(domains.__contains__, component):
        domain, columns = domains[name]
        builder.add_relation(domain, name, (builder.specs[name].types[column] for column in columns), certain=True)
        for clause in builder.clauses[name]:
            head = tuple(clause.head[column] for column in columns)
            builder.clauses[domain].append(Clause(domain, head, build_body(clause), clause.span, drop_on_overflow=True))


def _restrict_columns(domains: Domains, name: str, allowed: set[int]) -> bool:
    """Restrict the domain of `name` to the `allowed` columns, and return whether it changed."""
    if name not in domains or allowed.issuperset(domains[name][1]):
        return False
    domain, columns = domains.pop(name)
    if remaining := [column for column in columns if column in allowed]:
        domains[name] = domain, remaining
    return True


def _find_call_input_columns(builder: PlanBuilder, clause: Clause, costs: dict[str, float]) -> set[int]:
    """Return the head columns connected to the inputs of costly literals. Others would only add a cross product."""
    inputs: set[Var] = set()
    cheap = get_cheap_literals(builder, clause.body, costs)
    for literal in bodies.exclude_literals(clause.body, cheap):
        if not isinstance(literal, RuleEvent):
            inputs.update(get_call_inputs(literal) if isinstance(literal, PredicateCall) else get_variable_set(literal))
    connected = find_connected_variables(inputs, list(map(get_variable_set, cheap)))
    return {index for index, expr in enumerate(clause.head) if uses_any(expr, connected) or not get_variables(expr)}


def _find_derivable_columns(clause: Clause, body: Sequence[Literal], component: list[str]) -> set[int]:
    """Return the head columns that `body` binds. A recursion must bind them to stored values, to stay finite."""
    head = enumerate(clause.head)
    if get_recursive_atoms(clause, component):
        stored = bodies.get_joined_variables(body)
        return {index for index, expr in head if isinstance(expr, Const) or expr in stored}
    bound = propagate_bindings(body)[0]
    return {index for index, expr in head if bound >= set(get_variables(expr)) and not get_created_variants(expr)}


def _define_key_domain(builder: PlanBuilder, name: str, costs: dict[str, float], domains: Domains) -> None:
    aggregation = builder.aggregations[name]
    origin = aggregation.groups or aggregation.source
    if origin in domains:
        origin, columns = domains[origin]
    elif not costs[origin] and origin not in builder.on_demand:
        columns = list(range(len(builder.specs[origin].types)))
    else:
        return
    if keys := [column for column in columns if column < aggregation.key_count]:
        clause = builder.create_copy_clause(f"#{name}.domain", origin, aggregation.span)
        clause.head = clause.head[: len(keys)]
        domains[name] = builder.define_relation(clause, name, certain=True), keys


def _add_domain_atoms(
    builder: PlanBuilder, clause: Clause, costs: dict[str, float], domains: Domains, is_searched: bool
) -> None:
    """Add a domain atom to `clause` wherever it binds a variable that a filter or a search could restrict."""
    bound = propagate_bindings(get_cheap_literals(builder, clause.body, costs))[0]
    body, candidates, stop = clause.body, set(bound), builder.specs[clause.relation].stop
    for atom, domain in _iter_domain_atoms(clause, domains):
        others = [literal for literal in body if literal is not atom and not isinstance(literal, RuleEvent)]
        shared = get_variable_set(*others) | {arg for arg in get_variables(*atom.args) if atom.args.count(arg) > 1}
        variables = get_variable_set(domain)
        if not variables & (shared - bound):
            if not is_searched or variables <= candidates:
                continue
            if candidates and variables.isdisjoint(candidates):
                # A cross product of candidates pays off only if the result is one too, of which few rows are needed.
                joined = get_variable_set(*(other for other in others if not isinstance(other, Test)))
                if stop == StopCondition(len(clause.head)) or joined & get_variable_set(atom):
                    continue
                clause.body += _build_emptiness_guard(builder, clause, atom, costs, domains)
        clause.body += (domain,)
        candidates |= variables


def _build_emptiness_guard(
    builder: PlanBuilder, clause: Clause, atom: Atom, costs: dict[str, float], domains: Domains
) -> tuple[PlanLiteral, ...]:
    """Return a test that `atom` has a row. Without one, a search would try every pair of a cross product."""
    guard = _project_inputs(builder, Clause(clause.relation, (), (atom,), clause.span), atom, costs, dict(domains))
    if guard is atom or not isinstance(guard, Atom) or not builder.can_change_rounds:
        return ()
    builder.update_spec(guard.relation, is_certain=True)
    return (guard,)
