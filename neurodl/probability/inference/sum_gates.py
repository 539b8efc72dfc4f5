"""SUM gates for uncertain counts and sums: their construction, and inference by convolution of independent terms.

A literal is `2 * node`, plus 1 if it is negated.
"""

import numpy as np

from neurodl.columns.groups import group_rows, mark_run_starts
from neurodl.probability.graph.derivation_graph import EQUALS, FALSE, LEAF, SUM, TRUE, DerivationGraph
from neurodl.probability.graph.problem import InferenceProblem, Marginals, SolveFunction, substitute_literals
from neurodl.probability.graph.traversal import find_descendants, find_reachable, label_components
from neurodl.probability.inference.convolution import Distributions, sum_distributions
from neurodl.probability.inference.independence import IndependentBlocks
from neurodl.runtime.execution import Execution


def add_sum_gates(
    graph: DerivationGraph, tags: np.ndarray, amounts: np.ndarray, groups: np.ndarray, count: int, execution: Execution
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Add gates for each possible total of each group's true `tags`. Return (groups, totals, tags)."""
    rows, first_indices = group_rows([groups, tags], len(groups))
    merged_amounts = np.zeros(len(first_indices), dtype=np.int64)
    np.add.at(merged_amounts, rows, amounts)
    literals, groups = tags[first_indices], groups[first_indices]
    certain_totals = np.zeros(count, dtype=np.int64)
    certain_totals[groups[literals == TRUE]] = merged_amounts[literals == TRUE]
    is_uncertain = (literals > TRUE) & (merged_amounts != 0)
    literals, amounts, groups = literals[is_uncertain], merged_amounts[is_uncertain], groups[is_uncertain]

    # The leaves of one variable are mutually exclusive, so they are the outcomes of one term.
    is_leaf = (graph.kind[literals >> 1] == LEAF) & (literals & 1 == 0)
    terms, first_indices = group_rows([groups, np.where(is_leaf, ~graph.value[literals >> 1], literals)], len(groups))
    zeros = np.zeros(len(first_indices), dtype=np.int64)
    outcomes = Distributions(np.append(terms, np.arange(len(first_indices))), np.append(amounts, zeros))
    totals = sum_distributions(outcomes.merge_duplicates(), groups[first_indices], execution)

    degrees = np.bincount(groups, minlength=count)
    sums = np.zeros(count, dtype=np.int64)
    sums[degrees > 0] = graph.add_sums(degrees[degrees > 0], literals, amounts)
    tags = graph.add_gates(EQUALS, np.ones_like(totals.term_ids), sums[totals.term_ids], totals.values)
    certain_groups = (degrees == 0).nonzero()[0]
    groups = np.append(totals.term_ids, certain_groups)
    values = np.append(totals.values, np.zeros_like(certain_groups)) + certain_totals[groups]
    return groups, values, np.append(tags, np.full(len(certain_groups), TRUE))


def solve_by_convolution(problem: InferenceProblem, solve: SolveFunction, execution: Execution) -> Marginals:
    """Return the priors of the roots whose sums can be replaced with independent variables; others stay unknown.

    A sum can be replaced if its inputs form independent blocks, and have no other path to the root.
    """
    graph, marginals = problem.graph, Marginals.create_unknown(len(problem.roots))
    is_above_sums = find_reachable(
        graph, problem.roots >> 1, lambda nodes: graph.get_children(nodes[graph.kind[nodes] != SUM]) >> 1
    )
    sums = (is_above_sums & (graph.kind == SUM)).nonzero()[0]
    regions = label_components(graph, (is_above_sums & (graph.kind != SUM)).nonzero()[0])
    sources = label_components(graph, find_descendants(graph, sums).nonzero()[0])
    variables = graph.first_leaf[graph.sort_unique(graph.value[is_above_sums & (graph.kind == LEAF)])]
    terminals = np.append(sums, variables)
    pairs = group_rows([regions[terminals], sources[terminals]], len(terminals))[0]
    is_usable = np.zeros(len(graph), dtype=bool)
    is_usable[regions[sums]] = True
    is_usable[regions[terminals[np.bincount(pairs)[pairs] > 1]]] = False
    sums = sums[is_usable[regions[sums]]]
    if not len(sums):
        return marginals
    outcomes = _compute_sum_distributions(problem.extract_subproblem(2 * sums), solve, execution)
    is_solved = np.bincount(outcomes.term_ids, minlength=len(sums)) > 0
    is_usable[regions[sums[~is_solved]]] = False
    rows = is_usable[regions[problem.roots >> 1]].nonzero()[0]
    if len(rows):
        usable_problem = InferenceProblem(graph, problem.roots[rows]).extract_cone()
        marginals[rows] = solve(_substitute_sums(usable_problem, sums, outcomes))
    return marginals


def _compute_sum_distributions(problem: InferenceProblem, solve: SolveFunction, execution: Execution) -> Distributions:
    """Return the distribution of each root, which is a SUM gate. A sum without independent blocks has no rows."""
    graph, blocks = problem.graph, IndependentBlocks(problem.graph)
    root_indices = blocks.is_separable[problem.roots >> 1].nonzero()[0]
    sums = problem.roots[root_indices] >> 1
    literals, amounts = graph.get_children(sums), graph.get_amounts(sums)
    terms, first_indices = blocks.get_block_ids(sums)
    sum_ids = root_indices.repeat(graph.degree[sums])[first_indices]
    is_single = np.bincount(terms)[terms] == 1
    groups, example_indices = group_rows([terms[~is_single]], len(terms) - is_single.sum())
    shared_terms = terms[~is_single][example_indices]
    block_literals, block_amounts = literals[~is_single], amounts[~is_single]
    groups, totals, tags = add_sum_gates(graph, block_literals, block_amounts, groups, len(shared_terms), execution)
    terms = np.concatenate([terms[is_single], terms[is_single], shared_terms[groups]])
    values = np.concatenate([amounts[is_single], 0 * amounts[is_single], totals])
    marginals = solve(InferenceProblem(graph, np.concatenate([literals[is_single], literals[is_single] ^ 1, tags])))
    is_unsolved = np.zeros(len(problem.roots), dtype=bool)
    is_unsolved[sum_ids[terms[~marginals.is_exact]]] = True
    keep_mask = ~is_unsolved[sum_ids]
    outcomes = Distributions((keep_mask.cumsum() - 1)[terms], values, marginals.p_true)
    outcomes = outcomes[keep_mask[terms] & (marginals.p_true > 0)].merge_duplicates()
    return sum_distributions(outcomes, sum_ids[keep_mask], execution)


def _substitute_sums(problem: InferenceProblem, sums: np.ndarray, outcomes: Distributions) -> InferenceProblem:
    """Replace each of the `sums`, which are source nodes of `problem`, with a variable if it has `outcomes`."""
    assert outcomes.weights is not None
    graph = problem.graph
    leaf_counts = np.diff(mark_run_starts(outcomes.term_ids).nonzero()[0], append=len(outcomes.term_ids))
    leaves = graph.add_variables(outcomes.weights, leaf_counts, np.zeros(len(leaf_counts)))
    leaves[(leaf_counts == 1).repeat(leaf_counts)] = TRUE
    equality_gates = graph.find_nodes(EQUALS)
    compared_sums = problem.source_nodes[(graph.get_children(equality_gates) >> 1) - 1]
    is_replaced = np.isin(compared_sums, sums[outcomes.term_ids])
    equality_gates, compared_sums = equality_gates[is_replaced], compared_sums[is_replaced]
    keys = [np.append(sums[outcomes.term_ids], compared_sums), np.append(outcomes.values, graph.value[equality_gates])]
    groups, first_indices = group_rows(keys, len(keys[0]))
    substitution = np.arange(0, 2 * len(graph), 2)
    leaves_or_false = np.append(leaves, np.full(len(equality_gates), FALSE))
    substitution[equality_gates] = leaves_or_false[first_indices[groups[len(leaves) :]]]
    graph.set_children(np.arange(len(graph)), graph.degree, substitute_literals(substitution, graph.get_edges()[1]))
    return InferenceProblem(graph, substitute_literals(substitution, problem.roots))
