"""The influence of an event: the expected squared change in the queries' results if its truth becomes known."""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.sparse import csr_array

from neurodl.columns.groups import group_rows
from neurodl.columns.table import Table
from neurodl.foreign.prediction_log import MarginalSums, PredictionLog
from neurodl.io.write.sorting import sort_table
from neurodl.ir.literals import Atom, Equal
from neurodl.ir.program import TypedProgram
from neurodl.ir.terms import Var, get_variables
from neurodl.probability.estimation.sensitivity import LinearizedCone
from neurodl.probability.estimation.simulation import ConeSimulator, get_event_hashes
from neurodl.probability.graph.derivation_graph import TRUE
from neurodl.probability.provenances.exact import ExactProvenance
from neurodl.values.types import NUMBERS

# More results than this are merged with random signs (a CountSketch), which preserves sums of squares on average.
_SKETCH_SIZE = 256
_MAX_BALANCE_FACTOR = 3


def compute_influences(program: TypedProgram, tables: Mapping[str, Table], provenance: ExactProvenance) -> np.ndarray:
    """Return, for each node of the graph that is a leaf, the influence of its variable.

    A row counts by its probability. An uncertain number counts by its mean, relative to its standard deviation.
    """
    execution, influences = provenance.execution, np.zeros(len(provenance.graph))
    event_hashes = get_event_hashes(provenance)
    for sums in (*_iter_query_results(program, tables, provenance), *execution.service(PredictionLog).marginal_sums):
        if not (sums.tags > TRUE).any():
            continue
        execution.check_limits("ranking the model's answers")
        simulator = ConeSimulator(provenance, sums.tags, event_hashes)
        if not len(simulator.leaves):
            continue
        group_count = sums.groups.max() + 1
        signs = np.random.default_rng(execution.options.seed).choice([-1.0, 1.0], group_count)[sums.groups]
        values = (
            signs if sums.values is None else signs * np.nan_to_num(sums.values.astype(np.float64), posinf=0, neginf=0)
        )
        coefficients = csr_array((values, (sums.groups % _SKETCH_SIZE, np.arange(len(values)))))
        gradients = LinearizedCone(provenance, simulator).compute_gradients(coefficients)
        weights = csr_array((simulator.weights, (np.arange(len(simulator.leaves)), simulator.variables)))
        variances = (gradients.power(2) @ weights - (gradients @ weights).power(2)).maximum(0)
        if sums.values is not None and (total := variances.sum()):
            variances = (_balance_groups(variances) if group_count > 1 else variances) * (group_count / total)
        influences[simulator.leaves] += variances.sum(axis=0)[simulator.variables]
    return influences


def _balance_groups(variances: csr_array) -> csr_array:
    """Reassign the entries of `variances` (groups, variables), so that a prefix takes an equal share of each group.

    A model's bias is common to all groups. Removing it from only some of them, such as the smallest, would distort
    their order. The order within a group is unchanged, and each entry changes by at most `_MAX_BALANCE_FACTOR`.
    """
    variances.eliminate_zeros()
    rows = np.arange(variances.shape[0]).repeat(np.diff(variances.indptr))
    shares = variances.data / np.bincount(rows, variances.data)[rows]
    # In float32, rounding errors do not break ties. The variable indices are ordered by content hash.
    order = np.lexsort([variances.indices, -shares.astype(np.float32), rows])
    midpoints = shares[order].cumsum() - shares[order] / 2 - (np.cumsum(np.diff(rows, prepend=-1) > 0) - 1)
    order = order[np.lexsort([-variances.data[order].astype(np.float32), midpoints.round(6)])]
    original = variances.data[order]
    variances.data[order] = np.sort(original)[::-1].clip(original / _MAX_BALANCE_FACTOR, original * _MAX_BALANCE_FACTOR)
    return variances


def _iter_query_results(
    program: TypedProgram, tables: Mapping[str, Table], provenance: ExactProvenance
) -> Iterator[MarginalSums]:
    dictionary, aggregate_columns = provenance.execution.dictionary, _find_aggregate_columns(program)
    for query in program.queries:
        relation, table = program.relations[query.relation], tables[query.relation]
        if table.tags is None or not table.size:
            continue
        table = sort_table(table, list(relation.types), dictionary)
        assert table.tags is not None
        indices = [index for index in range(len(table.columns)) if (relation.name, index) in aggregate_columns]
        keys = [column for index, column in enumerate(table.columns) if index not in indices]
        groups, first_rows = group_rows(keys, table.size)
        if len(first_rows) == table.size:
            yield MarginalSums(table.tags, np.arange(table.size))
        for index in indices if len(first_rows) < table.size else ():
            values = dictionary.decode_values(table.columns[index], relation.types[index])
            yield MarginalSums(table.tags, first_rows.argsort().argsort()[groups], values)


def _find_aggregate_columns(program: TypedProgram) -> set[tuple[str, int]]:
    """Return each (relation, column index) whose numbers are computed from a count, a sum or a similar aggregate."""
    columns: set[tuple[str, int]] = {
        (aggregation.relation, len(program.relations[aggregation.relation].columns) - 1)
        for aggregation in program.aggregations
        if aggregation.aggregator.over_worlds and not aggregation.aggregator.full_form
    }
    previous_size = -1
    while previous_size < (previous_size := len(columns)):
        for rule in program.rules:
            atoms = [literal for literal in rule.body if isinstance(literal, Atom) and not literal.negated]
            args = [(arg, (atom.relation, index) in columns) for atom in atoms for index, arg in enumerate(atom.args)]
            computed = {arg for arg, is_aggregate in args if is_aggregate and isinstance(arg, Var)}
            equations = [get_variables(item.left, item.right) for item in rule.body if isinstance(item, Equal)]
            for variables in equations * len(equations):
                if not computed.isdisjoint(variables):
                    computed |= set(variables) - {arg for arg, _ in args}
            indices = (index for index, expr in enumerate(rule.head) if not computed.isdisjoint(get_variables(expr)))
            columns |= {(rule.relation, index) for index in indices}
    return {(name, index) for name, index in columns if program.relations[name].types[index] in NUMBERS}
