"""Makes `why` terminate on a recursive relation that is finite only because `min` or `max` prunes it.

The row is first searched for in the pruned relation. If it is not there and no rule can improve the value, the rules
get a bound that keeps only the rows whose value is no worse than the explained row's.
"""

from collections.abc import Mapping, Set

from msgspec.structs import replace

from neurodl.compiler.planner import find_unplanned_objectives
from neurodl.compiler.planner.required.aggregate_pushdown import Objective, is_additive
from neurodl.explain.instrumentation import InstrumentedProgram
from neurodl.ir.dependencies import find_reachable
from neurodl.ir.literals import Atom, Test
from neurodl.ir.program import Query, Rule, TypedProgram
from neurodl.ir.terms import Apply, Const, Expr, Var, get_variables
from neurodl.library.builtins import BINARY
from neurodl.plan.nodes import Clause, get_literal_variables, is_join
from neurodl.values.types import Type


def find_objectives(probes: InstrumentedProgram, relation: str, open_columns: Set[int]) -> dict[str, Objective]:
    """Return how a `min` or `max` prunes `relation` and its dependencies, or `{}` if none prunes a recursion."""
    program, options, inputs = probes.program, probes.execution.options, frozenset(probes.inputs)
    # A column that the fact fixes is a grouping key, unless its values are computed and so may be unbounded.
    keys = {
        (relation, column)
        for column in set(range(len(program.relations[relation].types))) - open_columns
        if all(
            rule.head[column] in get_literal_variables(*filter(is_join, rule.body))
            or not get_variables(rule.head[column])
            for rule in probes.rules[relation]
        )
    }
    extrema = [aggregation for aggregation in program.aggregations if aggregation.aggregator.extremum]
    # `min` goes first, because walks in a cyclic graph have a minimum length but no maximum.
    for aggregation in sorted(extrema, key=lambda aggregation: aggregation.aggregator.extremum == "max"):
        query_program = replace(program, queries=(Query(aggregation.relation, aggregation.relation, aggregation.span),))
        objectives = find_unplanned_objectives(query_program, inputs, options, keys, provenance=type(probes.provenance))
        if relation in objectives:
            names = find_reachable(probes.dependencies, [relation]) & objectives.keys()
            objectives = {name: objectives[name] for name in names}
            return objectives if any(objective.is_recursive for objective in objectives.values()) else {}
    return {}


def bound_program(
    probes: InstrumentedProgram, relation: str, objectives: Mapping[str, Objective], value: Const
) -> TypedProgram:
    """Return the program without the rows that are worse than `value`, unless such a row may derive a better one."""
    program, operator = probes.program, "<" if objectives[relation].is_min else ">"
    if any(aggregation.source in objectives for aggregation in program.aggregations):
        return program
    dependencies, rules, improvement_probes = find_reachable(probes.dependencies, [relation]), [], []
    for rule in program.rules:
        atoms = [atom for atom in rule.body if isinstance(atom, Atom) and atom.relation in objectives]
        if not atoms or rule.relation not in dependencies:
            rules.append(rule)
            continue
        if not (objective := objectives.get(rule.relation)):
            return program
        clause = Clause(rule.relation, rule.head, rule.body, rule.span)
        for previous in (atom.args[objectives[atom.relation].column] for atom in atoms):
            is_comparable = previous and previous.type is value.type
            if not (is_comparable and isinstance(previous, Var) and is_additive(clause, previous, objective)):
                return program
            if instance := probes.instantiate_rule(rule, (None,) * len(rule.head)):
                head, body = instance
                body.append(_create_comparison(head[objective.column], operator, previous, rule))
                improvement_probes.append(probes.add_probe((), body, rule.span, certain=True))
        bound = _create_comparison(rule.head[objective.column], f"{operator}=", value, rule)
        rules.append(replace(rule, body=(*rule.body, bound)))
    probes.evaluate()
    return program if any(probe.table.size for probe in improvement_probes) else replace(program, rules=tuple(rules))


def _create_comparison(left: Expr, operator: str, right: Expr, rule: Rule) -> Test:
    return Test(Apply(BINARY[operator], (left, right), Type.BOOL, rule.span), rule.span)
