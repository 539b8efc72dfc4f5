"""The planner: it runs a fixed sequence of rewrite passes over a checked program, and stratifies the result."""

from collections.abc import Callable, Container, Hashable, Mapping

from msgspec import Struct

from neurodl.compiler.planner.core.builder import PlanBuilder, can_change_rounds
from neurodl.compiler.planner.demand.propagation import propagate_demand
from neurodl.compiler.planner.model_calls import populations, semijoin_reduction, stop_conditions
from neurodl.compiler.planner.optional import (
    computed_keys,
    existence_checks,
    knn_join,
    linearization,
    partial_aggregation,
)
from neurodl.compiler.planner.required import (
    aggregate_pushdown,
    branch_guards,
    entity_creation,
    predicate_pushdown,
    simplification,
    sum_widening,
)
from neurodl.compiler.planner.required.aggregate_pushdown import Objective
from neurodl.compiler.planner.stratification import build_strata
from neurodl.foreign.provenance import Provenance
from neurodl.ir.literals import Literal
from neurodl.ir.program import Rule, TypedProgram
from neurodl.plan.nodes import Plan
from neurodl.runtime.options import Options


class PlannerPass(Struct, frozen=True):
    rewrite: Callable[[PlanBuilder], None]
    # Whether it only saves time or model calls. The other passes define a program's rows, errors or termination.
    is_optional: bool = False
    # Whether it can change the round in which a recursion derives a row. It is skipped if results depend on that.
    changes_rounds: bool = False


PASSES = (
    PlannerPass(entity_creation.hoist_entity_creation),
    PlannerPass(branch_guards.guard_costly_branches, changes_rounds=True),
    PlannerPass(simplification.simplify_clauses),
    PlannerPass(populations.gather_populations),
    PlannerPass(partial_aggregation.split_long_sums, is_optional=True, changes_rounds=True),
    PlannerPass(sum_widening.widen_sums),
    PlannerPass(linearization.linearize_closures, is_optional=True, changes_rounds=True),
    PlannerPass(knn_join.plan_knn_joins, is_optional=True),
    PlannerPass(stop_conditions.add_stop_conditions, is_optional=True),
    PlannerPass(semijoin_reduction.reduce_by_semijoins, is_optional=True),
    PlannerPass(propagate_demand),
    PlannerPass(semijoin_reduction.drop_unused_domains, is_optional=True),
    PlannerPass(simplification.eliminate_singleton_variables),
    PlannerPass(predicate_pushdown.push_down_predicates, changes_rounds=True),
    PlannerPass(aggregate_pushdown.push_down_extrema, changes_rounds=True),
    PlannerPass(existence_checks.extract_existence_checks, is_optional=True, changes_rounds=True),
    PlannerPass(computed_keys.precompute_join_keys, is_optional=True, changes_rounds=True),
    PlannerPass(stop_conditions.order_searches_first, is_optional=True),
    PlannerPass(stop_conditions.order_clauses_by_cost, is_optional=True),
)


def plan_program(
    program: TypedProgram,
    inputs: frozenset[str],
    options: Options,
    pruned: Mapping[str, Objective] = {},
    *,
    provenance: type[Provenance],
    witness_keys: Mapping[str, int] = {},
) -> Plan:
    """Plan `program`. `inputs` names the relations that will receive rows from files or from Python.

    `pruned` names outputs of which only the best rows are needed, and only those that the other rules read.
    `witness_keys` names outputs that need one row for each value of so many leading columns, if others cost calls.
    """
    builder = PlanBuilder(program, inputs, options, provenance)
    builder.pruned, builder.witness_keys = frozenset(pruned), witness_keys
    for planner_pass in PASSES:
        if builder.can_change_rounds or not planner_pass.changes_rounds:
            planner_pass.rewrite(builder)
    for name, objective in pruned.items():
        aggregate_pushdown.enable_subsumption(builder, name, objective)
    if options.dry_run:
        from neurodl.compiler.planner.model_calls.dry_run import insert_placeholders

        insert_placeholders(builder)
    strata, notes = build_strata(builder), tuple(builder.notes)
    outputs = tuple(query.relation for query in program.queries)
    return Plan(
        strata,
        outputs,
        program.evidence,
        builder.goal,
        program.entities,
        program.variants,
        notes,
        builder.output_sources,
    )


def find_unplanned_objectives(
    program: TypedProgram,
    inputs: frozenset[str],
    options: Options,
    keys: Container[tuple[str, int]] = (),
    *,
    provenance: type[Provenance],
) -> dict[str, Objective]:
    """Return the relations of which the queries need only the minimum or maximum, before any other rewrite."""
    builder = PlanBuilder(program, inputs, options, provenance)
    simplification.eliminate_singleton_variables(builder)
    return aggregate_pushdown.find_objectives(builder, keys) if builder.can_change_rounds else {}


def find_rule_guards(
    program: TypedProgram, inputs: frozenset[str], options: Options, *, provenance: type[Provenance]
) -> dict[Rule, list[Literal]]:
    """Return the literals that the planner adds to rules so that they skip the rows that a cheaper branch derives."""
    builder = PlanBuilder(program, inputs, options, provenance)
    rules = {(rule.relation, id(rule.body)): rule for rule in program.rules}
    guards: dict[Rule, list[Literal]] = {}
    for clause, guard in branch_guards.find_branch_guards(builder):
        guards.setdefault(rules[clause.relation, id(clause.body)], []).append(guard)
    return guards


def get_plan_key(options: Options, *, provenance: type[Provenance]) -> Hashable:
    """Return a cache key that covers everything a plan depends on, apart from the program and its inputs."""
    properties = provenance.has_exact_negation, provenance.drops_zero_weights, can_change_rounds(options, provenance)
    return frozenset(options.sample), options.stop_at_goal, options.dry_run, options.no_early_stopping, properties
