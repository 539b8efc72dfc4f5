"""Aggregate pushdown: a `min` or `max` is pushed into the recursion that it reads, as subsumption.

    dist(y, d + w) = dist(x, d), edge(x, y, w)
    best(y, m) = m := min(d: dist(y, d))

A row of `dist` that is no better than an earlier row for the same `y` cannot improve the result, so the evaluator
drops it, and the recursion terminates even on a cyclic graph. Precondition: every use of the column ignores it,
passes it through nondecreasing operations to another such column or to the aggregator, or compares it with a bound
that a better value also satisfies. The evaluator applies subsumption only to relations that are certain at run time.

Another column, such as a route, is a *payload* if it is only passed on to the aggregator and the value column is
strictly monotone. Subsumption ignores payload columns when it compares rows, and keeps ties.
"""

from collections.abc import Container, Iterator
from itertools import chain

from msgspec import Struct
from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import exclude_literals, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.closures import orient_closure
from neurodl.compiler.planner.core.expressions import can_fail, inline_head_variables, uses_any
from neurodl.ir.literals import Atom, Equal, Test
from neurodl.ir.program import Aggregation
from neurodl.ir.terms import Apply, Const, Expr, If, Var, iter_operations, walk_expression
from neurodl.library.builtins import BINARY, CAST
from neurodl.plan.nodes import Clause, DemandAtom, PlanLiteral, get_atom
from neurodl.values.types import BITS, FLOATS, NUMBERS, Type

# DateTime is excluded, because adding a month can reverse the order of two values.
_ADDITIVE_TYPES = NUMBERS | {Type.DURATION}


class Objective(Struct, frozen=True):
    """The column of a relation in which only the minimum or the maximum matters."""

    column: int
    is_min: bool
    payload: tuple[int, ...] = ()
    # Whether the relation is recursive. A non-recursive relation only passes the column on.
    is_recursive: bool = False


class _RelationUse(Struct):
    """An atom on a relation. `literal` is that atom, or the demand atom that wraps it."""

    clause: Clause
    literal: PlanLiteral
    atom: Atom

    def is_demanded(self, column: int) -> bool:
        return isinstance(self.literal, DemandAtom) and self.literal.bound[column]


type Objectives = dict[str, Objective]


def push_down_extrema(builder: PlanBuilder) -> None:
    # If a closure keeps the aggregated column invariant, its minimum needs only one row per node.
    for source, objective in _get_aggregate_objectives(builder).items():
        for clause in builder.clauses[source]:
            value = clause.head[objective.column]
            for atom in clause.body:
                if isinstance(atom, Atom) and isinstance(value, Var) and value in atom.args:
                    orient_closure(builder, atom.relation, [atom.args.index(value)])
    # One witness decides a quantifier, so the minimum is sufficient.
    witnesses = {}
    for aggregation in builder.aggregations.values():
        if aggregation.aggregator.is_quantifier and aggregation.var_count:
            witnesses[aggregation.source] = _get_source_objective(aggregation)
    if not (objectives := find_objectives(builder) | witnesses):
        return
    graph = builder.build_graph()
    # `why` also reads an aggregator's source, to report the rows that were not the best.
    atoms = filter(None, map(get_atom, builder.iter_literals(graph.edges)))
    sources = {*_get_aggregate_objectives(builder), *witnesses}
    is_private = sources.isdisjoint({*builder.roots, *(atom.relation for atom in atoms)})
    for name, objective in objectives.items():
        if objective.is_recursive or (is_private and name not in graph.recursive):
            enable_subsumption(builder, name, objective)


def enable_subsumption(builder: PlanBuilder, name: str, objective: Objective) -> None:
    """Mark `name` for subsumption. Outside a recursion, this lets a range join produce only its best matches."""
    builder.update_spec(name, subsumption=(objective.column, objective.is_min), payload_columns=objective.payload)
    if objective.is_recursive:
        direction = "minimum" if objective.is_min else "maximum"
        builder.notes.append(f"{name} keeps only the rows with the {direction} in column {objective.column + 1}")


def find_objectives(builder: PlanBuilder, keys: Container[tuple[str, int]] = ()) -> Objectives:
    """Return the objective of each relation that has one. The (relation, column) pairs in `keys` are never payloads."""
    if not (objectives := _get_aggregate_objectives(builder)):
        return {}
    graph, side_effect_relations = builder.build_graph(), builder.find_side_effect_relations()
    uses: dict[str, list[_RelationUse]] = {name: [] for name in graph.edges}
    for clause in builder.iter_clauses(graph.edges):
        for literal in clause.body:
            if atom := get_atom(literal):
                uses[atom.relation].append(_RelationUse(clause, literal, atom))
    pinned = builder.find_pinned_relations(graph) | builder.sampled
    for aggregation in builder.aggregations.values():
        pinned.update(filter(None, (aggregation.source, aggregation.groups)))

    for component in reversed(graph.components):
        candidates = _find_candidates({name: uses[name] for name in component if name not in pinned}, objectives)
        for name, objective in list(candidates.items()):
            if builder.specs[name].types[objective.column] not in _ADDITIVE_TYPES:
                del candidates[name]
        while failed := [name for name in candidates if not _are_uses_monotone(uses[name], objectives | candidates)]:
            for name in failed:
                del candidates[name]
        for name, objective in candidates.items():
            others = () if name in side_effect_relations else range(len(builder.specs[name].types))
            payload = tuple(column for column in others if column != objective.column and (name, column) not in keys)
            objectives[name] = replace(objective, payload=payload, is_recursive=name in graph.recursive)
        while any(_narrow_payload(name, uses[name], objectives) for name in candidates):
            pass
    return objectives


def _get_source_objective(aggregation: Aggregation) -> Objective:
    """Return the objective on the first `vars` column. The `args` and the other `vars` are its payload."""
    column = aggregation.first_var_column
    payload = tuple(index for index in range(aggregation.key_count, column + aggregation.var_count) if index != column)
    return Objective(column, aggregation.aggregator.extremum != "max", payload)


def _get_aggregate_objectives(builder: PlanBuilder) -> Objectives:
    extrema = (aggregation for aggregation in builder.aggregations.values() if aggregation.aggregator.extremum)
    return {aggregation.source: _get_source_objective(aggregation) for aggregation in extrema}


def _find_candidates(uses: dict[str, list[_RelationUse]], objectives: Objectives) -> Objectives:
    """Return, for each relation in `uses`, a column that some clause passes monotonically to an objective."""
    candidates: Objectives = {}
    candidate_count = -1
    while candidate_count < len(candidates):
        candidate_count = len(candidates)
        for use in chain(*uses.values()):
            target = objectives.get(use.clause.relation) or candidates.get(use.clause.relation)
            if target is None or use.atom.relation in candidates:
                continue
            for column, arg in enumerate(use.atom.args):
                if isinstance(arg, Var) and _is_monotone_use(use, arg, target):
                    increasing, _ = _find_increasing_variables(use.clause, arg, target.is_min)
                    if uses_any(use.clause.head[target.column], increasing):
                        candidates[use.atom.relation] = Objective(column, target.is_min)
    return candidates


def _narrow_payload(name: str, uses: list[_RelationUse], objectives: Objectives) -> bool:
    """Keep the payload columns of `name` that every use preserves or ignores. Return whether any was removed."""
    objective = objectives[name]
    payload = tuple(i for i in objective.payload if all(_is_payload_preserved(use, i, objectives) for use in uses))
    objectives[name] = replace(objective, payload=payload)
    return payload != objective.payload


def _is_payload_preserved(use: _RelationUse, column: int, objectives: Objectives) -> bool:
    objective, target = objectives[use.atom.relation], objectives.get(use.clause.relation)
    arg, value = use.atom.args[column], use.atom.args[objective.column]
    if arg is None:
        return True
    if not (isinstance(arg, Var) and isinstance(value, Var) and target and target.is_min == objective.is_min):
        return False
    # Rounding can make a worse value tie with a better one.
    if value.type in FLOATS or not is_additive(use.clause, value, target) or use.is_demanded(column):
        return False
    clause = inline_head_variables(use.clause)
    others = (literal for literal in clause.body if literal is not use.literal)
    if use.atom.args.count(arg) > 1 or arg in get_variable_set(*others):
        return False
    outputs = {index: expr for index, expr in enumerate(clause.head) if uses_any(expr, {arg})}
    return outputs.keys() <= set(target.payload) and not any(map(can_fail, iter_operations(*outputs.values())))


def is_additive(clause: Clause, variable: Var, objective: Objective) -> bool:
    """Whether the head's objective column is the monotonically used `variable` plus or minus other terms."""
    increasing, equations = _find_increasing_variables(clause, variable, objective.is_min)
    value, sides = clause.head[objective.column], (side for equal in equations for side in (equal.left, equal.right))
    nodes = [node for expr in (value, *sides) for node in walk_expression(expr) if uses_any(node, increasing)]
    return uses_any(value, increasing) and all(
        isinstance(node, Var) or (isinstance(node, Apply) and node.function.name in ("+", "-")) for node in nodes
    )


def _are_uses_monotone(uses: list[_RelationUse], objectives: Objectives) -> bool:
    for use in uses:
        objective, target = objectives[use.atom.relation], objectives.get(use.clause.relation)
        if (arg := use.atom.args[objective.column]) is None:
            continue
        if not isinstance(arg, Var) or use.atom.negated or use.atom.args.count(arg) > 1:
            return False
        if target is None or target.is_min != objective.is_min:
            # The head has no matching objective, so none of its columns may depend on `arg`.
            target = Objective(-1, objective.is_min)
        if use.is_demanded(objective.column) or not _is_monotone_use(use, arg, target):
            return False
    return True


def _find_increasing_variables(clause: Clause, variable: Var, is_min: bool) -> tuple[set[Var], list[Equal]]:
    """Return `variable` and the variables that equations define as nondecreasing in it, and those equations."""
    increasing, equations = {variable}, list[Equal]()
    definitions = [item for literal in clause.body for item in _iter_solutions(literal, is_min)]
    for _ in clause.body:
        for result, expr, equal in definitions:
            is_new = result not in increasing and equal not in equations
            if is_new and uses_any(expr, increasing) and _is_nondecreasing(expr, increasing):
                increasing.add(result)
                equations.append(equal)
    return increasing, equations


def _iter_solutions(equal: PlanLiteral, is_min: bool) -> Iterator[tuple[Var, Expr, Equal]]:
    """Yield the variables that `equal` defines. For `v == n - k`, as in `p(n - 1)`, that includes `n` as `v + k`."""
    if not isinstance(equal, Equal):
        return
    for side, other in ((equal.left, equal.right), (equal.right, equal.left)):
        match side:
            case Var():
                yield side, other, equal
            # A solution outside its type's range fails, which must not happen only to the better value.
            case Apply(function, (Var() as minuend, term)) if is_min and function is BINARY["-"]:
                if BITS.get(side.type, 0) >= 32:
                    yield minuend, replace(side, function=BINARY["+"], args=(other, term)), equal


def _is_monotone_use(use: _RelationUse, variable: Var, objective: Objective) -> bool:
    """Whether a better `variable` derives the same head row, with an equal or better value in the objective column."""
    increasing, equations = _find_increasing_variables(use.clause, variable, objective.is_min)
    if any(arg in increasing and arg != variable for arg in use.atom.args):
        return False
    for literal in exclude_literals(use.clause.body, equations):
        is_bound = isinstance(literal, Test) and _is_monotone_bound(literal.condition, increasing, objective.is_min)
        if literal is not use.literal and increasing & get_variable_set(literal) and not is_bound:
            return False
    return all(
        _is_nondecreasing(expr, increasing) if index == objective.column else not uses_any(expr, increasing)
        for index, expr in enumerate(use.clause.head)
    )


def _is_nondecreasing(expr: Expr, increasing: set[Var]) -> bool:
    """Whether `expr` is nondecreasing in the `increasing` variables."""
    if isinstance(expr, Var) or not uses_any(expr, increasing):
        return True
    match expr:
        case If(condition, then, otherwise) if not uses_any(condition, increasing):
            return _is_nondecreasing(then, increasing) and _is_nondecreasing(otherwise, increasing)
        case Apply(function, args, type_) if type_ in _ADDITIVE_TYPES and function.name in ("+", "$min", "$max"):
            return all(_is_nondecreasing(arg, increasing) for arg in args)
        case Apply(function, (left, right), type_) if type_ in _ADDITIVE_TYPES and function is BINARY["-"]:
            return _is_nondecreasing(left, increasing) and not uses_any(right, increasing)
        case Apply(function, (scaled, Const(factor)), type_) if type_ in NUMBERS and function.name in ("*", "/"):
            return factor > 0 and _is_nondecreasing(scaled, increasing)
        case Apply(function, (Const(factor), scaled), type_) if type_ in NUMBERS and function is BINARY["*"]:
            return factor > 0 and _is_nondecreasing(scaled, increasing)
        case Apply(function, (number,), type_) if function is CAST and type_ in FLOATS:
            return number.type in NUMBERS and _is_nondecreasing(number, increasing)
    return False


def _is_monotone_bound(condition: Expr, increasing: set[Var], is_min: bool) -> bool:
    """Whether `condition` remains true when the `increasing` variables improve."""
    if not isinstance(condition, Apply) or condition.function.name not in ("<", "<=", ">", ">="):
        return False
    varying, fixed = condition.args if (condition.function.name[0] == "<") == is_min else condition.args[::-1]
    return _is_nondecreasing(varying, increasing) and not uses_any(fixed, increasing)
