"""Propagates probability intervals from leaves to roots with three-valued logic.

Each variable with intervals is split into two independent variables. A flag, true with the `unassigned` probability,
makes the outcome undetermined; otherwise the outcome is drawn in proportion to the lower bounds. Each literal then
gets a "definite" literal, which holds if the literal holds for every choice of the undetermined outcomes. The ordinary
solver computes the probabilities of the definite literals, which are the bounds.

A literal is `2 * node`, plus 1 if it is negated.
"""

import numpy as np

from neurodl.columns.groups import mark_run_starts
from neurodl.probability.graph.derivation_graph import FALSE, LEAF, SUM, DerivationGraph
from neurodl.probability.graph.problem import InferenceProblem, Marginals, SolveFunction
from neurodl.probability.graph.traversal import ParentIndex, find_reachable, label_components

# The relative difference below which two bounds are equal up to rounding.
_TOLERANCE = 1e-11


def propagate_leaf_bounds(problem: InferenceProblem, marginals: Marginals, solve: SolveFunction) -> None:
    """Replace the `marginals` of the roots that depend on estimated leaves with bounds."""
    # Every possible outcome has a positive estimate, so certain and impossible roots need no bounds.
    rows = (~marginals.is_exact | ((marginals.p_true > 0) & (marginals.p_false > 0))).nonzero()[0]
    cone = InferenceProblem(problem.graph, problem.roots[rows], problem.evidence).extract_cone()
    bounded_nodes, *bounds = problem.graph.leaf_bounds.slice_columns(0, problem.graph.leaf_bounds.size)
    _, cone_indices, bound_indices = np.intersect1d(cone.source_nodes, bounded_nodes, True, return_indices=True)
    if not len(cone_indices):
        return
    graph, evidence, leaves = cone.graph, cone.evidence, cone_indices + 1
    parents = ParentIndex(graph, *graph.get_edges())
    is_affected, labels = find_reachable(graph, leaves, parents.get_parents), label_components(graph)
    affected_evidence = evidence[is_affected[evidence >> 1]]
    is_selected = is_affected[cone.roots >> 1] | np.isin(labels[cone.roots >> 1], labels[affected_evidence >> 1])
    rows, roots = rows[is_selected], cone.roots[is_selected]
    if not len(rows):
        return
    leaf_bounds = [column[bound_indices] for column in bounds]
    definite = _add_definite_literals(graph, leaves, leaf_bounds, is_affected, parents)

    # Given that the evidence may hold: the minimum weight of each side, and the maximum weight of its complement.
    sides = np.append(roots, roots ^ 1)
    violations = graph.add_disjunctions(definite[affected_evidence] ^ 1, labels[affected_evidence >> 1], len(labels))
    queries = np.append(graph.add_conjunctions([definite[sides], violations[labels[sides >> 1]] ^ 1]), definite[sides])
    distinct_queries, query_indices = np.unique(queries, return_inverse=True)
    solved = solve(InferenceProblem(graph, distinct_queries, definite[evidence ^ 1] ^ 1))[query_indices]
    min_weights = solved.p_true[: len(sides)]
    max_other_weights = np.where(solved.is_exact, solved.p_false, 1 - solved.p_true)[len(sides) :]
    with np.errstate(invalid="ignore"):
        p_true, p_false = np.nan_to_num(min_weights / (min_weights + max_other_weights)).reshape(2, -1)
    is_interval = (1 - p_true - p_false >= _TOLERANCE * np.minimum(p_true, p_false)) | ~marginals.is_exact[rows]
    is_interval |= np.minimum(p_true, p_false) == 0
    marginals[rows[is_interval]] = Marginals(p_true, p_false, np.zeros(len(rows), dtype=bool))[is_interval]


def _add_definite_literals(
    graph: DerivationGraph, leaves: np.ndarray, bounds: list[np.ndarray], is_affected: np.ndarray, parents: ParentIndex
) -> np.ndarray:
    """Return the definite literal of each literal. `is_affected` is a mask of the `leaves` and their ancestors."""
    definite = np.arange(2 * len(graph))
    is_above_sum = find_reachable(graph, (is_affected & (graph.kind == SUM)).nonzero()[0], parents.get_parents)
    gates = (is_affected & ~is_above_sum & (graph.kind != LEAF)).nonzero()[0]
    sum_ancestors = (is_above_sum & (graph.kind != SUM)).nonzero()[0]
    affected_edges = graph.get_edges(is_affected.nonzero()[0])

    lower, upper, unassigned = bounds
    is_first = mark_run_starts(graph.value[leaves])
    groups = is_first.cumsum() - 1
    flags = graph.add_events(unassigned[is_first])[groups]
    weights = np.divide(lower, 1 - unassigned, out=np.zeros(len(lower)), where=unassigned < 1)
    outcomes = graph.add_events(weights, groups)
    graph.replace_nodes(leaves, outcomes)
    definite[2 * leaves] = graph.add_conjunctions([outcomes, flags ^ 1])
    # If the flag is set, a leaf may hold never, only if it is the drawn outcome, or always.
    definite[2 * leaves + 1] = np.where(upper <= lower * (1 + _TOLERANCE), definite[2 * leaves], outcomes) ^ 1
    may_grow = upper > weights * (1 + _TOLERANCE)
    definite[2 * leaves[may_grow] + 1] = graph.add_conjunctions([outcomes[may_grow] ^ 1, flags[may_grow] ^ 1])

    # Each gate is copied twice, for "definitely holds" and "may hold". Both copies keep its cycles.
    copies = 2 * (len(graph) + np.arange(2 * len(gates)))
    definite[2 * gates], definite[2 * gates + 1] = copies[: len(gates)], copies[len(gates) :] ^ 1
    children = graph.get_children(gates)
    kinds, degrees = np.tile(graph.kind[gates], 2), np.tile(graph.degree[gates], 2)
    graph.add_gates(kinds, degrees, np.append(definite[children], definite[children ^ 1] ^ 1))

    # Above a sum, a gate is determined only if no flag below it is set. That keeps the sum's terms independent.
    if len(sum_ancestors):
        any_flag = np.full(len(is_affected), FALSE)
        inner_nodes = graph.sort_unique(affected_edges[0])
        any_flag[inner_nodes], any_flag[leaves] = graph.add_empty_gates(len(inner_nodes)), flags
        has_flag = is_affected[affected_edges[1] >> 1]
        graph.add_pending_edges(any_flag[affected_edges[0][has_flag]], any_flag[affected_edges[1][has_flag] >> 1])
        graph.commit_edges()
        literals = np.append(2 * sum_ancestors, 2 * sum_ancestors + 1)
        definite[literals] = graph.add_conjunctions([literals, any_flag[literals >> 1] ^ 1])
    return definite
