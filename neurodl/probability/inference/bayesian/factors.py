"""Converts a derivation graph without cycles or SUM gates to the factors of a Bayesian network.

A factor is a set of gates with the variables that only they use, such as all the rules for one attribute. Its value is
the joint truth value of its nodes that other factors read. Any partition into factors is correct; a good one keeps
mutually exclusive rows together, so that each factor has few values.

A literal is `2 * node`, plus 1 if it is negated.
"""

import math
from functools import partial, reduce

import numpy as np

from neurodl.columns.groups import concatenate_ranges, group_rows
from neurodl.ir.dependencies import find_components
from neurodl.probability.graph.derivation_graph import AND, LEAF
from neurodl.probability.graph.formula import Formula, find_representative
from neurodl.probability.graph.problem import MIN_PROBABILITY, ImpossibleEvidenceError, Marginals
from neurodl.probability.inference.budget import BudgetExceededError

# The limits on one factor's case count, and on its case count times its node count.
MAX_CASES = 2**16
MAX_CELLS = 2**26
# A table with more axes than this would be too large, unless most axes had length 1.
MAX_AXES = 30
# Per node or literal: an array of three-valued truth values.
type _TruthValues = dict[int, np.ndarray]


def partition_nodes(formula: Formula) -> list[list[int]]:
    """Return the nodes of each factor, in topological order from the leaves up."""
    kind, children, parents = formula.kind, formula.children, formula.parents
    gates = [scc[0] for scc in formula.sccs]
    representatives = list(range(len(formula)))
    find_root = partial(find_representative, representatives)

    def build_input_graph() -> dict[int, set[int]]:
        input_graph: dict[int, set[int]] = {find_root(node): set() for node in range(len(formula))}
        for gate in gates:
            input_graph[find_root(gate)].update(find_root(child >> 1) for child in children[gate])
        return input_graph

    # A variable whose leaves each have one parent is a row of a probability table. Merge it with those parents.
    table_row_gates: set[int] = set()
    for leaves in formula.leaves:
        parent_gates = [parent for leaf in leaves for parent in parents[leaf]]
        if any(len(parents[leaf]) > 1 for leaf in leaves):
            parent_gates = []
        table_row_gates.update(parent_gates)
        for node in (*leaves, *parent_gates):
            representatives[find_root(node)] = find_root(leaves[0])
    # Merge an AND gate into the only factor that reads it, unless it links one table row directly to the next.
    table_derived_gates = set(table_row_gates)
    for gate in gates:
        if gate in table_derived_gates and kind[gate] == AND:
            table_derived_gates.update(parents[gate])
    for gate in reversed(gates):
        is_chained = gate in table_derived_gates and any(kind[p] == AND and p in table_row_gates for p in parents[gate])
        if kind[gate] == AND and not is_chained and len(parent_factors := set(map(find_root, parents[gate]))) == 1:
            representatives[find_root(gate)] = parent_factors.pop()
    # Merge factors on a cycle. Also merge factors with the same inputs and a common reader, because they may be values
    # of one attribute that share no table row.
    sources = build_input_graph()
    for factor, *others in find_components(sources):
        for other in others:
            sources[factor] |= sources[other]
            representatives[other] = factor
        factor_by_inputs: dict[frozenset[int], int] = {}
        for source in set(map(find_root, sources[factor])) - {factor}:
            if 0 < len(sources[source]) < MAX_AXES:
                inputs = frozenset(map(find_root, sources[source]))
                representatives[source] = factor_by_inputs.setdefault(inputs, source)
        sources[factor] = set(map(find_root, sources[factor])) - {factor}
    members: dict[int, list[int]] = {}
    for node in (*(node for node in range(len(formula)) if not children[node]), *gates):
        members.setdefault(find_root(node), []).append(node)
    return [members[factor] for (factor,) in find_components(build_input_graph())]


def _check_size(case_count: float, node_count: int) -> None:
    if case_count > MAX_CASES or case_count * node_count > MAX_CELLS:
        raise BudgetExceededError


class Factor:
    """A conditional probability table, computed by evaluating the factor's gates in every case.

    A case is an assignment to the parent factors, plus an outcome for each variable that is relevant under it. Truth
    values are three-valued int8: 1, -1, or 0 if the value depends on a variable without an outcome.
    """

    def __init__(self, formula: Formula, nodes: list[int], factor_by_node: dict[int, Factor]) -> None:
        """Raise `BudgetExceededError` if the table is too large. `factor_by_node` must have the inputs of `nodes`."""
        self._formula, node_set = formula, set(nodes)
        self._gates = [node for node in nodes if formula.kind[node] != LEAF]
        self.variables = sorted({formula.value[node] for node in nodes if formula.kind[node] == LEAF})
        self._outcomes = [formula.outcomes[variable] for variable in self.variables]
        input_nodes = {child >> 1 for gate in self._gates for child in formula.children[gate]} - node_set
        self.parents = list(dict.fromkeys(factor_by_node[node] for node in sorted(input_nodes)))
        shape = [parent.size for parent in self.parents]
        if len(shape) >= MAX_AXES:
            raise BudgetExceededError
        _check_size(assignment_count := math.prod(shape), len(nodes))
        parent_values = dict(zip(self.parents, np.indices(shape).reshape(len(shape), assignment_count), strict=True))
        input_factors = {node: factor_by_node[node] for node in input_nodes}
        input_values = {node: factor.node_values[node][parent_values[factor]] for node, factor in input_factors.items()}

        exported_nodes = [node for node in nodes if not node_set.issuperset(formula.parents[node])]
        observed = [literal for node in nodes for literal in formula.evidence_by_node.get(node, ())]
        self._query_nodes = [node for node in nodes if node in formula.query_nodes]
        query_gates = formula.query_nodes.intersection(self._gates)
        required_nodes = {*exported_nodes, *(literal >> 1 for literal in observed), *query_gates}
        is_relevant = self._find_relevant_variables(input_values, assignment_count, required_nodes)
        assignments, case_outcomes = self._enumerate_cases(is_relevant, len(nodes))
        case_inputs = {node: truth[assignments] for node, truth in input_values.items()}
        truth_values = self._evaluate_gates(case_inputs, case_outcomes)
        is_consistent = np.ones(len(assignments), dtype=bool)
        for literal in observed:
            is_consistent &= truth_values[literal] > 0
        if not is_consistent.any():
            raise ImpossibleEvidenceError
        exported_values = {node: truth_values[2 * node][is_consistent] for node in exported_nodes}
        values, first_indices = group_rows(list(exported_values.values()), int(is_consistent.sum()))
        self.size: int = len(first_indices)
        # For each node that another factor reads: its truth value under each value of this factor.
        self.node_values: _TruthValues = {node: truth[first_indices] for node, truth in exported_values.items()}
        self._shape = (*shape, self.size)
        _check_size(assignment_count, self.size)
        # Per case: its table cell, each variable's outcome or -1, and the truth value of each query node.
        self._cells = assignments[is_consistent] * self.size + values
        self._case_outcomes = case_outcomes[:, is_consistent]
        self._query_values = [truth_values[2 * node][is_consistent] for node in self._query_nodes]

    def _evaluate_gates(self, input_values: _TruthValues, case_outcomes: np.ndarray) -> _TruthValues:
        """Return the truth values of each literal."""
        formula, truth_values, all_false = self._formula, {}, np.full(case_outcomes.shape[1], -1)
        for node, truth in input_values.items():
            truth_values[2 * node], truth_values[2 * node + 1] = truth, -truth
        for variable, row in zip(self.variables, case_outcomes, strict=True):
            leaves = formula.leaves[variable]
            table = 2 * (row == np.arange(len(leaves))[:, None]).view(np.int8) - (row >= 0)
            for leaf, truth, negation in zip(leaves, table, -table, strict=True):
                truth_values[2 * leaf], truth_values[2 * leaf + 1] = truth, negation
        for gate in self._gates:
            operands = [truth_values[child] for child in formula.children[gate]] or [all_false]
            truth = reduce(np.minimum if formula.kind[gate] == AND else np.maximum, operands)
            truth_values[2 * gate], truth_values[2 * gate + 1] = truth, -truth
        return truth_values

    def _find_relevant_variables(
        self, input_values: _TruthValues, assignment_count: int, required_nodes: set[int]
    ) -> np.ndarray:
        """Return a mask of shape (variables, parent assignments): whether a required node depends on the variable."""
        formula, no_outcomes = self._formula, np.full((len(self.variables), assignment_count), -1, dtype=np.int8)
        truth_values = self._evaluate_gates(input_values, no_outcomes)
        needed = dict.fromkeys(required_nodes, np.ones(assignment_count, dtype=bool))
        for gate in reversed(self._gates):
            if gate in needed:
                pending = needed[gate] & (truth_values[2 * gate] == 0)
                for child in formula.children[gate]:
                    if (node := child >> 1) not in input_values:
                        needed[node] = needed[node] | pending if node in needed else pending
        is_relevant = np.zeros((len(self.variables), assignment_count), dtype=bool)
        for row, variable in zip(is_relevant, self.variables, strict=True):
            for leaf in formula.leaves[variable]:
                row |= needed.get(leaf, False)
        return is_relevant

    def _enumerate_cases(self, is_relevant: np.ndarray, node_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each case's parent assignment, and an array of shape (variables, cases) with the outcomes."""
        radices = np.where(is_relevant, np.array(list(map(len, self._outcomes)), dtype=np.int32)[:, None], 1)
        _check_size(np.exp2(np.log2(radices).sum(axis=0).clip(max=64)).sum(), node_count)
        counts = radices.prod(axis=0)
        assignments = np.arange(len(counts)).repeat(counts)
        case_indices = concatenate_ranges(np.zeros_like(counts), counts)
        strides = radices.cumprod(axis=0, dtype=np.int32) // radices
        case_outcomes = case_indices.astype(np.int32) // strides[:, assignments] % radices[:, assignments]
        return assignments, np.where(is_relevant[:, assignments], case_outcomes, -1)

    def build_log_table(self, combine: np.ufunc) -> np.ndarray:
        """Return the log weight of each value (last axis), given the values of the parents (other axes).

        `combine` is `np.logaddexp` for marginals, or `np.maximum` for the most probable explanation.
        """
        self._case_log_weights = np.zeros(len(self._cells))
        for outcomes, row in zip(self._outcomes, self._case_outcomes, strict=True):
            log_weights = np.log(outcomes)
            self._case_log_weights += np.append(log_weights - combine.reduce(log_weights), 0)[row]
        self._log_table = np.full(math.prod(self._shape), -np.inf)
        combine.at(self._log_table, self._cells, self._case_log_weights)
        return self._log_table.reshape(self._shape)

    def write_marginals(self, belief: np.ndarray, marginals: Marginals) -> None:
        """Write the query nodes' entries of `marginals`. `belief` has the log posterior of each table cell."""
        if not self._query_nodes:
            return
        log_weights = belief.ravel()[self._cells] - self._log_table[self._cells] + self._case_log_weights
        weights, possible = np.exp(log_weights - log_weights.max()), log_weights > -np.inf
        truth_values = np.array(self._query_values)
        # Only a leaf can be undetermined. Its variable is then irrelevant, and keeps its prior distribution.
        priors = Marginals.create_unknown(len(truth_values))
        if len(rows := (truth_values == 0).any(axis=1).nonzero()[0]):
            priors[rows] = self._formula.problem.get_leaf_priors(np.array(self._query_nodes)[rows])
        sides = []
        for sign, prior in ((1, priors.p_true), (-1, priors.p_false)):
            case_probabilities = np.where(truth_values == 0, prior[:, None], truth_values == sign)
            side = np.maximum(case_probabilities @ weights / weights.sum(), MIN_PROBABILITY)
            sides.append(np.where(((case_probabilities > 0) & possible).any(axis=1), side, 0))
        marginals[np.array(self._query_nodes)] = Marginals.create_exact(*sides)

    def find_mpe(self, values: list[int]) -> list[int]:
        """Return each variable's most probable outcome. `values` has the parents' values, then this factor's."""
        cell = np.ravel_multi_index(values, self._shape)
        case = np.where(self._cells == cell, self._case_log_weights, -np.inf).argmax()
        case_outcomes = zip(self._case_outcomes[:, case].tolist(), self._outcomes, strict=True)
        return [outcome if outcome >= 0 else outcomes.index(max(outcomes)) for outcome, outcomes in case_outcomes]
