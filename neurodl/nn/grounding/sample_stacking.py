"""Grounds many samples in one execution, by adding a sample column to each relation that depends on the inputs.

total(x + y) = a(x), b(y), fits(x)     becomes    total(s, x + y) = a(s, x), b(s, y), fits(x)
none() = not a(_)                      becomes    none(s) = #samples(s), not a(s, _)
"""

from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from neurodl.columns.groups import group_rows
from neurodl.foreign.attribute import Column
from neurodl.foreign.rows import InputRows
from neurodl.ir import program as ir
from neurodl.ir.dependencies import build_dependencies, find_reachable
from neurodl.ir.literals import Atom, PredicateCall
from neurodl.ir.terms import SAMPLE
from neurodl.runtime.options import Options

SAMPLES_RELATION = "#samples"


# The facts of each relation that has a sample column.
type StackedFacts = dict[str, list[ir.FactSet]]


def add_sample_column(
    program: ir.TypedProgram, inputs: Collection[str], options: Options
) -> tuple[ir.TypedProgram, StackedFacts | None]:
    """Return the stacked program and the facts removed from it, or (`program`, None) if samples could interfere."""
    stacked = _find_sample_dependent_relations(program, inputs)
    if _can_samples_interfere(program, stacked, options):
        return program, None
    facts: StackedFacts = {name: [] for name in stacked}
    shared_facts: list[ir.FactSet] = []
    for fact_set in program.facts:
        facts.get(fact_set.relation, shared_facts).append(fact_set)
    column, relations = Column(None, SAMPLE.type), dict(program.relations)
    for name in stacked:
        relation = relations[name]
        demand = relation.demand and (True, *relation.demand)
        relations[name] = replace(relation, columns=(column, *relation.columns), demand=demand)
    relations[SAMPLES_RELATION] = ir.TypedRelation(SAMPLES_RELATION, (column,), program.queries[0].span)
    aggregations = tuple(_add_sample_key(a) if a.relation in stacked else a for a in program.aggregations)
    rules = tuple(_add_sample_argument(r, stacked, relations) if r.relation in stacked else r for r in program.rules)
    program = replace(program, relations=relations, facts=tuple(shared_facts), rules=rules, aggregations=aggregations)
    return program, facts


def _find_sample_dependent_relations(program: ir.TypedProgram, inputs: Collection[str]) -> set[str]:
    dependents: dict[str, list[str]] = {name: [] for name in program.relations}
    for name, relation_dependencies in build_dependencies(program).items():
        for dependency in relation_dependencies:
            dependents[dependency.relation].append(name)
    # An aggregation's source and group relations share its key columns.
    for aggregation in program.aggregations:
        dependents[aggregation.relation] += filter(None, (aggregation.source, aggregation.groups))
    return find_reachable(dependents, [*inputs, *(query.relation for query in program.queries)])


def _can_samples_interfere(program: ir.TypedProgram, stacked: set[str], options: Options) -> bool:
    """Samples interfere through shared state, such as entities, a beam, a goal, or a seed derived from a group key."""
    relations = [program.relations[name] for name in stacked]
    calls = [literal for rule in program.rules for literal in rule.body if isinstance(literal, PredicateCall)]
    return (
        bool(program.evidence or options.sample or options.stop_at_goal or options.scheduler != "lfp")
        or any(r.variant or r.collects_failures or r.scheduler or r.file or r.argument for r in relations)
        or any(program.relations[query.relation].demand for query in program.queries)
        or any(stacked.intersection(call.predicate.reads) for call in calls)
        or any(a.relation in stacked and a.aggregator.is_random for a in program.aggregations)
    )


def _add_sample_key(aggregation: ir.Aggregation) -> ir.Aggregation:
    """An aggregation without groups must have a result for every sample, even if the sample has no input rows."""
    groups = aggregation.groups if aggregation.key_count or aggregation.groups else SAMPLES_RELATION
    return replace(aggregation, key_count=aggregation.key_count + 1, groups=groups)


def _add_sample_argument(rule: ir.Rule, stacked: set[str], relations: dict[str, ir.TypedRelation]) -> ir.Rule:
    body, is_sample_bound = list(rule.body), bool(relations[rule.relation].demand)
    for index, literal in enumerate(body):
        if isinstance(literal, Atom) and literal.relation in stacked:
            body[index] = replace(literal, args=(SAMPLE, *literal.args))
            is_sample_bound |= not (literal.negated or relations[literal.relation].demand)
    if not is_sample_bound:
        body.append(Atom(SAMPLES_RELATION, (SAMPLE,), rule.span))
    return replace(rule, head=(SAMPLE, *rule.head), body=tuple(body))


def stack_rows(chunks: Sequence[tuple[InputRows, np.ndarray]]) -> InputRows:
    """Concatenate a copy of each chunk's rows for each of its samples. Weights may have a row per sample."""
    sample_ids = np.concatenate([samples.repeat(rows.size) for rows, samples in chunks])
    copies = [[np.tile(column, len(samples)) for column in rows.columns] for rows, samples in chunks]
    first, columns = chunks[0][0], [sample_ids, *map(np.concatenate, zip(*copies, strict=True))]
    result = InputRows(columns, len(sample_ids), first.origin, are_records=first.are_records, copy_column_count=1)
    if any(rows.weights is not None for rows, _ in chunks):
        weights = [np.broadcast_to(np.nan if r.weights is None else r.weights, (len(s), r.size)) for r, s in chunks]
        result.weights = np.concatenate(weights, axis=None)
    if any(rows.groups is not None for rows, _ in chunks):
        groups = [np.tile(np.arange(r.size) if r.groups is None else r.groups, len(s)) for r, s in chunks]
        chunk_ids = np.arange(len(chunks)).repeat(list(map(len, groups)))
        result.groups = group_rows([chunk_ids, sample_ids, np.concatenate(groups)], result.size)[0]
    return result
