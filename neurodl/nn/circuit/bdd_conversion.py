"""Compiles a derivation graph to BDDs, and converts them to an arithmetic circuit for the exact probabilities.

A BDD encodes one exclusion group in several levels. These levels become a single sum over the group's outcomes, so
that the circuit is a polynomial in the weights, with correct values and gradients at 0 and 1.

A literal is `2 * node`, plus 1 if it is negated.
"""

from contextlib import suppress

import numpy as np

from neurodl.columns.groups import concatenate_ranges, group_rows
from neurodl.errors import LimitError
from neurodl.nn.circuit.arithmetic import SUM
from neurodl.nn.circuit.layered_circuit import ONE, ZERO, CircuitBuilder
from neurodl.probability.graph.derivation_graph import TRUE
from neurodl.probability.graph.formula import Formula
from neurodl.probability.graph.problem import InferenceProblem
from neurodl.probability.inference.bdd.bdd_compiler import BddCompiler, run_on_bdds
from neurodl.probability.inference.bdd.weighted_model_counting import BddArrays
from neurodl.probability.inference.budget import BudgetExceededError, SolverBudget
from neurodl.probability.inference.variable_ordering import choose_variable_order
from neurodl.runtime.execution import Execution

# BDD node limits, tried in ascending order, because a small manager is much faster to allocate.
_NODE_LIMITS = (2**12, 2**17, 2**22)
_ORDERING_SECONDS = 1.0
_FALSE_EDGE = 1


def add_bdd_gates(
    builder: CircuitBuilder, problem: InferenceProblem, outcomes: np.ndarray, offsets: np.ndarray, execution: Execution
) -> np.ndarray:
    """Add gates for the roots of `problem` to `builder`, and return the node of each root.

    From `offsets[variable]` on, `outcomes` has the nodes for the variable's leaves, then for its remainder.
    """
    if (problem.roots <= TRUE).all():
        return np.where(problem.roots == TRUE, ONE, ZERO)
    nodes, level_splits = _compile_bdds(problem, execution)
    variables, starts, _, stops = level_splits.T
    # Per level: the top level of its variable.
    top_levels = np.maximum.accumulate(np.where(np.diff(variables, prepend=-1) != 0, np.arange(len(level_splits)), 0))
    gates = builder.add_gates(SUM, 2 * len(nodes.levels))
    gates[:2] = ONE, ZERO
    seen = np.arange(len(gates)) <= _FALSE_EDGE
    terms, frontier = [np.empty((4, 0), dtype=np.int64)], nodes.roots
    while len(frontier := np.unique(frontier[~seen[frontier]])):
        execution.check_limits("compiling a circuit")
        seen[frontier] = True
        split_levels = top_levels[nodes.levels[frontier >> 1]]
        paths = np.stack([frontier, frontier, split_levels, starts[split_levels], stops[split_levels]])
        branch_terms = _follow_variable_levels(nodes, level_splits, paths)
        branch_terms[2:] += offsets[variables[nodes.levels[branch_terms[0] >> 1]]]
        terms.append(branch_terms)
        frontier = branch_terms[1]
    source_edges, children, starts, stops = np.concatenate(terms, axis=1)
    spans, first_indices = group_rows([starts, stops], len(starts))
    masses, lengths = builder.add_gates(SUM, len(first_indices)), (stops - starts)[first_indices]
    builder.add_terms(masses.repeat(lengths), outcomes[concatenate_ranges(starts[first_indices], lengths)])
    builder.add_terms(gates[source_edges], masses[spans], gates[children])
    return gates[nodes.roots]


def _follow_variable_levels(nodes: BddArrays, level_splits: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """Follow edges through the levels of their variable, which bisect its range of outcomes in preorder.

    `paths` has the rows (first edge, current edge, level, start, stop). The result has the same rows except the level,
    with a column for each range of outcomes that leaves the variable by an edge other than false.
    """
    branch_terms = []
    while paths.shape[1]:
        paths = paths[:, paths[1] != _FALSE_EDGE]
        level = nodes.levels[paths[1] >> 1]
        is_same_variable = (level >= paths[2]) & (level < paths[2] + paths[4] - paths[3] - 1)
        branch_terms.append(paths[:, ~is_same_variable][[0, 1, 3, 4]])
        source_edges, edges, split_levels, starts, stops = paths[:, is_same_variable]
        low, high = np.where(level[is_same_variable] == split_levels, nodes.branches[edges >> 1].T ^ (edges & 1), edges)
        middles = level_splits[split_levels, 2]
        low_paths = [source_edges, low, split_levels + 1, starts, middles]
        high_paths = [source_edges, high, split_levels + middles - starts, middles, stops]
        paths = np.concatenate([low_paths, high_paths], axis=1)
    return np.concatenate(branch_terms, axis=1)


def _compile_bdds(problem: InferenceProblem, execution: Execution) -> tuple[BddArrays, np.ndarray]:
    formula, budget = Formula(problem), SolverBudget(execution)
    budget.extend_deadline(len(formula))
    order = choose_variable_order(formula, _ORDERING_SECONDS, budget.check_limits)
    for node_limit in _NODE_LIMITS:
        if node_limit >= 8 * len(formula) or node_limit == _NODE_LIMITS[-1]:
            with suppress(BudgetExceededError):
                return run_on_bdds(BddCompiler.export_roots, formula, order, node_limit, budget)
    raise LimitError(
        'the exact circuit exceeds the size or time limit; simplify the program, or use `provenance="difftopkproofs"`'
    )
