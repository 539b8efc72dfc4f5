"""Group-by aggregation: assigns the source rows to groups, calls the aggregator's kernel, and attaches the keys."""

from functools import partial

import numpy as np
from msgspec.structs import replace

from neurodl.columns.groups import group_rows
from neurodl.columns.row_sets import RowIdMap
from neurodl.columns.table import Table
from neurodl.errors import ModelError
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.operators.calls import CallMemoTable
from neurodl.evaluator.storage.tagged_tables import ensure_tags, filter_table, zip_tables
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput, Aggregator
from neurodl.ir.literals import PredicateCall
from neurodl.ir.program import Aggregation


def can_be_tagged(
    aggregation: Aggregation, context: EvaluationContext, is_source_tagged: bool, are_groups_tagged: bool
) -> bool:
    aggregator = aggregation.aggregator
    is_uncertain = (is_source_tagged and not aggregation.forced) or aggregator.creates_events
    return context.tracks_tags and (are_groups_tagged or (is_uncertain and not aggregator.certain))


def evaluate_aggregation(
    aggregation: Aggregation, source: Table, groups: Table | None, context: EvaluationContext
) -> Table:
    """Return the rows (keys..., results...). Without explicit `groups`, each key in `source` is a group."""
    aggregator, provenance, key_count = aggregation.aggregator, context.provenance, aggregation.key_count
    if source.tags is not None:
        ignores_tags = not provenance.supports_negation or (aggregation.forced and not aggregator.reads_marginals)
        if source.size and (ignores_tags or aggregation.forced or not aggregator.over_worlds):
            source = filter_table(source, provenance.get_possible_mask(source.tags))
        if ignores_tags or not source.size:
            source = Table(source.columns, source.size)
    has_implicit_groups = groups is None and key_count > 0
    source, group_ids, groups = _assign_groups(source, groups, key_count)
    if not groups.size:
        return Table.create_empty(len(context.specs[aggregation.relation].types))

    types, result_spec = context.specs[aggregation.source].types, context.specs[aggregation.relation]
    args_end = key_count + aggregation.arg_count
    vars_end = args_end + aggregation.var_count
    parameters = aggregation.parameters
    if predicate := aggregation.comparator:
        call = PredicateCall(predicate, (None, None), (types[args_end],) * 2, aggregation.span)
        parameters = parameters | {"comparator": partial(_compare_values, call, context)}
    kernel_input = AggregateInput(
        execution=context.execution,
        provenance=provenance,
        span=aggregation.span,
        parameters=parameters,
        groups=group_ids,
        group_count=groups.size,
        args=source.columns[key_count:args_end],
        vars=source.columns[args_end:vars_end],
        extras=source.columns[vars_end:],
        arg_types=types[key_count:args_end],
        var_types=types[args_end:vars_end],
        tags=source.tags,
        forced=aggregation.forced,
        keys=groups.columns,
        key_types=types[:key_count],
        extra_types=types[vars_end:],
        result_types=result_spec.types[key_count:],
        dependent=result_spec.dependent_span,
    )
    output = aggregator.kernel(kernel_input)
    if has_implicit_groups and kernel_input.tags is not None and aggregator.over_worlds and not aggregation.forced:
        output = _exclude_empty_worlds(aggregator, kernel_input, output)
    return zip_tables(groups.take_rows(output.groups), output.results, provenance)


def _compare_values(call: PredicateCall, context: EvaluationContext, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return a mask of the pairs for which the predicate of `call` more probably holds than not."""
    pair_ids, first_rows = group_rows([left, right], len(left))
    answers = CallMemoTable(call, context).request_answers(Table([left, right], len(left)).take_rows(first_rows))
    if answers.failures:
        raise ModelError(f"{call.span}: the comparator `{call.predicate.name}` failed: {answers.failures[0][1]}")
    probabilities = np.zeros(len(first_rows))
    probabilities[answers.rows] = 1 if answers.probabilities is None else answers.probabilities
    return probabilities[pair_ids] > 0.5


def _assign_groups(source: Table, groups: Table | None, key_count: int) -> tuple[Table, np.ndarray, Table]:
    """Return the source rows that belong to a group, the group id of each, and the table of group keys."""
    if groups is None and not key_count:
        return source, np.zeros(source.size, dtype=np.int64), Table([], 1)
    if groups is None:
        group_ids, first_rows = group_rows(source.columns[:key_count], source.size)
        return source, group_ids, Table(source.columns[:key_count], source.size).take_rows(first_rows)
    if not groups.size or not source.size:
        return source, np.zeros(0, dtype=np.int64), groups
    id_map = RowIdMap(key_count)
    groups = groups.take_rows(id_map.insert_rows(groups.columns, groups.size).argsort())
    group_ids = id_map.find_rows(source.columns[:key_count], source.size)
    return filter_table(source, group_ids >= 0), group_ids[group_ids >= 0], groups


def _exclude_empty_worlds(aggregator: Aggregator, rows: AggregateInput, output: AggregateOutput) -> AggregateOutput:
    """Restrict each result to the worlds in which its group has a row, because an implicit group exists only there."""
    no_columns = {name: [column[:0] for column in getattr(rows, name)] for name in ("args", "vars", "extras")}
    keys = [column[:1] for column in rows.keys]
    empty_group = replace(rows, groups=rows.groups[:0], group_count=1, keys=keys, tags=None, **no_columns)
    empty_result = aggregator.kernel(empty_group).results
    if not empty_result.size or rows.tags is None:
        return output
    provenance, results = rows.provenance, ensure_tags(output.results, rows.provenance)
    # Only a result that equals that of an empty group can come from a world in which the group is empty.
    mask = np.logical_and.reduce(list(map(np.equal, results.columns, empty_result.columns)))
    if aggregator.identifies_empty_input:
        return AggregateOutput(output.groups[~mask], filter_table(results, ~mask))
    assert results.tags is not None
    tags = results.tags.copy()
    if mask.any():
        nonempty_tags = provenance.disjoin_groups(rows.tags, rows.groups, rows.group_count)
        tags[mask] = provenance.conjoin_tags([tags[mask], nonempty_tags[output.groups[mask]]])
    return AggregateOutput(output.groups, Table(results.columns, results.size, tags))
