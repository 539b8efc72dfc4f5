"""Formats a plan as the text that `neurodl plan` prints."""

from collections.abc import Iterator

from neurodl.ir.literals import Atom, Equal, PredicateCall, RuleEvent
from neurodl.ir.terms import Const, Expr, If, Var
from neurodl.plan import nodes
from neurodl.plan.early_stopping import StepStop, get_step_stop, has_one_clause
from neurodl.plan.knn_join import get_right_relation
from neurodl.plan.nodes import Clause, DemandAtom, Plan, PlanLiteral, RelationSpec, Stratum, get_literal_cost, is_join
from neurodl.plan.schedule import Step, get_schedule
from neurodl.values.text import format_constant


def format_plan(plan: Plan) -> str:
    lines = [f"rewritten: {note}" for note in plan.notes]
    for number, stratum in enumerate(plan.strata, 1):
        names = ", ".join(spec.name for spec in stratum.relations)
        lines.append(f"stratum {number}: {names}{' (in rounds)' if stratum.is_recursive else ''}")
        lines.extend(f"  {line}" for line in _format_stratum(stratum))
    lines.extend(f"evidence: {evidence.text}" for evidence in plan.evidence)
    lines.append(f"output: {', '.join(plan.outputs)}")
    return "\n".join(lines)


def _format_stratum(stratum: Stratum) -> Iterator[str]:
    for spec in stratum.relations:
        yield from _format_relation(spec)
    yield from (f"strategy: {_format_strategy(strategy)}" for strategy in stratum.strategies)
    yield from (f"stop: once every demanded row of {name} is derived" for name in stratum.goal_relations.values())
    for clause in stratum.clauses:
        yield f"{clause.relation}({_format_arguments(clause.head)})    // {clause.span}"
        yield from (f"  {line}" for line in _format_clause(clause, stratum))
    if aggregation := stratum.aggregation:
        name = aggregation.aggregator.name + "!" * aggregation.forced
        keys = f", grouped by its first {aggregation.key_count} column(s)" if aggregation.key_count else ""
        sources = " and ".join(filter(None, (aggregation.source, get_right_relation(aggregation))))
        yield f"{aggregation.relation} = {name} of {sources}{keys}    // {aggregation.span}"


def _format_strategy(strategy: nodes.StrategySpec) -> str:
    if isinstance(strategy, nodes.RenumberingSpec):
        return f"dense renumbering, if the values of {', '.join(strategy.read_columns)} are sparse"
    if isinstance(strategy, nodes.DoublingSpec):
        return f"path doubling along {_format_literal(strategy.edge_atom)}, if there are many small rounds"
    columns = ", ".join(f"column {column + 1} of {name}" for name, column in strategy.columns.items())
    return f"partitioning by {columns}, on threads{' or a cluster' * strategy.is_portable}, if a round is large"


def _format_relation(spec: RelationSpec) -> Iterator[str]:
    if spec.facts:
        yield f"{spec.name}: {sum(facts.size for facts in spec.facts)} fact(s)"
    if spec.input:
        yield f"{spec.name}: load the input `{spec.input}`"
    if spec.variant:
        yield f"{spec.name}: the entities of `{spec.variant}`"
    if spec.holds_failures:
        yield f"{spec.name}: the rows that `on_error` rejected"


def _format_clause(clause: Clause, stratum: Stratum) -> Iterator[str]:
    """Yield the steps of one possible join order, taking the first alternative at each choice."""
    schedule, specs = get_schedule(clause), {spec.name: spec for spec in stratum.relations}
    spec = specs[clause.relation]
    recursive_atoms = [atom for atom in clause.body if isinstance(atom, Atom) and atom.relation in specs]
    done_mask = 0
    if recursive_atoms:
        done_mask = schedule.get_first_step(clause.body.index(recursive_atoms[0])).done_mask
        yield f"scan the new rows of {', then of '.join(map(_format_literal, recursive_atoms))}"
    while steps := schedule.get_stage(done_mask).steps:
        alternatives = ", ".join(_format_literal(step.literal) for step in steps[1:])
        yield _format_step(steps[0]) + (f"    // or first {alternatives}, by size" if alternatives else "")
        if spec.stop and (stop := get_step_stop(spec, clause, steps[0], has_one_clause(spec, stratum.clauses))):
            yield f"  stop{_format_stop(spec.stop, stop, clause.head)}"
        done_mask = steps[0].done_mask


def _format_stop(condition: nodes.StopCondition, stop: StepStop, head: tuple[Expr, ...]) -> str:
    groups = f" for each ({_format_arguments(head[: condition.key_count])})" if condition.key_count else ""
    counts, kind = " or ".join(map(str, condition.thresholds)), condition.counted_rows
    if stop.order:
        order = ", ".join(
            ("hash({})" if key.is_hashed else "{} desc" if key.is_descending else "{}").format(
                format_expression(head[key.column])
            )
            for key in stop.order
        )
        return f"{groups}: once {counts} {kind} row(s) precede the remaining inputs, in the order of {order}"
    if condition.thresholds == (1,):
        return f"{groups}: at the first certain row"
    return f"{groups}: once it is known whether there are {counts or 0} rows"


def _format_step(step: Step) -> str:
    literal, text = step.literal, _format_literal(step.literal)
    if isinstance(literal, DemandAtom):
        return f"demand {text} for each distinct ({_format_arguments(literal.inputs)})"
    if get_literal_cost(literal) > 0:
        return f"call {text}, in batches of distinct inputs"
    if isinstance(literal, Atom) and is_join(literal):
        keys = [arg for arg in dict.fromkeys(literal.args) if arg in step.bound]
        conditions = _format_arguments((*keys, *step.comparisons))
        return f"join {text} on {conditions}" if conditions else f"scan {text}"
    if step.unknown:
        return f"bind {step.unknown.name} by {text}"
    verb = "call" if isinstance(literal, PredicateCall) else "draw" if isinstance(literal, RuleEvent) else "keep"
    return f"{verb} {text}"


def _format_literal(literal: PlanLiteral) -> str:
    if isinstance(literal, DemandAtom):
        return _format_literal(literal.atom)
    if isinstance(literal, Atom | PredicateCall):
        name = literal.relation if isinstance(literal, Atom) else literal.predicate.name
        return f"{'not ' * literal.negated}{name}({_format_arguments(literal.args)})"
    if isinstance(literal, Equal):
        return f"{format_expression(literal.left)} == {format_expression(literal.right)}"
    if isinstance(literal, RuleEvent):
        weights, keys = _format_arguments(literal.weights), _format_arguments(literal.key_variables)
        return f"an event of weight {weights} for each ({keys})"
    return format_expression(literal.condition)


def _format_arguments(exprs: tuple[Expr | None, ...]) -> str:
    return ", ".join("_" if expr is None else format_expression(expr) for expr in exprs)


def format_expression(expr: Expr) -> str:
    if isinstance(expr, Var):
        return expr.name
    if isinstance(expr, Const):
        return format_constant(expr.value, expr.type)
    if isinstance(expr, If):
        return "(if {} then {} else {})".format(*map(format_expression, (expr.condition, expr.then, expr.otherwise)))
    name, args = expr.function.name, [format_expression(arg) for arg in expr.args]
    if name == "as":
        return f"({args[0]} as {expr.type})"
    if name[0] == "$" or name[0].isalpha():
        return f"{name}({', '.join(args)})"
    return f"({f' {name} '.join(args)})" if len(args) > 1 else f"{name}{args[0]}"
