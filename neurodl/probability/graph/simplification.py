"""Rewrites that simplify an inference problem: evidence propagation, leaf merging and duplication of small cones.

A literal is `2 * node`, plus 1 if it is negated.
"""

import numpy as np

from neurodl.columns.groups import group_rows, mark_run_starts
from neurodl.columns.hash_table import hash_keys
from neurodl.probability.graph.derivation_graph import AND, EMPTY, FALSE, LEAF, OR, TRUE, DerivationGraph
from neurodl.probability.graph.problem import ImpossibleEvidenceError, InferenceProblem


def split_conjuncts(graph: DerivationGraph, evidence: np.ndarray) -> np.ndarray:
    """Return `evidence` with conjunctions split, so that independent observations form separate components."""
    seen = np.zeros(2 * len(graph), dtype=bool)
    conjunct_chunks = [EMPTY]
    while len(evidence):
        evidence = np.sort(evidence)
        evidence = evidence[mark_run_starts(evidence)]
        seen[evidence] = True
        nodes, negated = evidence >> 1, evidence & 1
        is_conjunction = graph.kind[nodes] == np.where(negated, OR, AND)
        conjunct_chunks.append(evidence[~is_conjunction])
        nodes, negated = nodes[is_conjunction], negated[is_conjunction]
        evidence = graph.get_children(nodes) ^ negated.repeat(graph.degree[nodes])
        evidence = evidence[~seen[evidence]]
    if seen[FALSE]:
        raise ImpossibleEvidenceError
    return np.concatenate(conjunct_chunks)


def propagate_evidence(problem: InferenceProblem) -> InferenceProblem:
    """Return `problem` in a new graph, in which each variable that the evidence determines is a constant."""
    problem = problem.extract_subproblem(problem.roots, split_conjuncts(problem.graph, problem.evidence))
    graph, evidence = problem.graph, problem.evidence
    observed = evidence[graph.kind[evidence >> 1] == LEAF]
    observed = observed[(observed & 1 == 0) | (graph.leaf_count[graph.value[observed >> 1]] == 1)]
    if len(observed):
        observed_literals = np.zeros(len(graph.first_leaf), dtype=np.int64)
        observed_literals[graph.value[observed >> 1]] = observed
        leaves = graph.get_leaves(observed_literals.nonzero()[0])
        graph.replace_nodes(leaves, np.where(observed_literals[graph.value[leaves]] == 2 * leaves, TRUE, FALSE))
        problem = problem.extract_subproblem(problem.roots, evidence)
    problem.evidence = split_conjuncts(problem.graph, problem.evidence)
    return problem


def merge_equivalent_leaves(problem: InferenceProblem) -> InferenceProblem:
    """Merge the leaves of a variable that no gate distinguishes, such as all totals above a threshold.

    This modifies `problem.graph`, which the caller must not use afterwards.
    """
    graph = problem.graph
    parents, children = graph.get_edges()
    signatures = np.zeros(len(graph), dtype=np.int64)
    np.add.at(signatures, children >> 1, hash_keys([parents, children & 1], 64))
    distinguished = children[(graph.kind[parents] != OR) | (children & 1 == 1)]
    distinguished = np.concatenate([distinguished, problem.roots, problem.evidence]) >> 1
    signatures[distinguished] = distinguished
    leaves = graph.find_nodes(LEAF)
    groups, first_indices = group_rows([graph.value[leaves], signatures[leaves]], len(leaves))
    weights = np.bincount(groups, graph.weight[leaves])
    graph.weight[leaves] = 0
    graph.weight[leaves[first_indices]] = weights
    keep_mask = (graph.kind[children >> 1] != LEAF) | (graph.weight[children >> 1] > 0)
    degrees = np.bincount(parents[keep_mask], minlength=len(graph))
    graph.set_children(np.arange(len(graph)), degrees, children[keep_mask])
    return problem.extract_cone()


def copy_small_cones(problem: InferenceProblem, max_edge_count: int) -> tuple[np.ndarray, InferenceProblem]:
    """Return the indices of the roots with at most `max_edge_count` edges below, and a disjoint copy of each cone."""
    graph, node_count = problem.graph, len(problem.graph)
    # The key of a copied node is `root_index * node_count + node`.
    seen = frontier = np.arange(len(problem.roots)) * node_count + (problem.roots >> 1)
    edge_counts = np.zeros(len(problem.roots), dtype=np.int64)
    while len(frontier):
        root_indices, nodes = np.divmod(frontier, node_count)
        np.add.at(edge_counts, root_indices, graph.degree[nodes])
        is_small = edge_counts[root_indices] <= max_edge_count
        root_indices, nodes = root_indices[is_small], nodes[is_small]
        frontier = np.sort((root_indices * node_count).repeat(graph.degree[nodes]) + (graph.get_children(nodes) >> 1))
        is_new = seen.take(seen.searchsorted(frontier), mode="clip") != frontier
        frontier = frontier[mark_run_starts(frontier) & is_new]
        seen = np.sort(np.concatenate([seen, frontier]), kind="stable")
    seen = seen[(edge_counts[seen // node_count] <= max_edge_count) & (seen % node_count > 0)]
    root_indices, nodes = np.divmod(seen, node_count)

    def map_literals(root_indices: np.ndarray, literals: np.ndarray) -> np.ndarray:
        new_nodes = seen.searchsorted(root_indices * node_count + (literals >> 1)) + 1
        return np.where(literals > TRUE, 2 * new_nodes + (literals & 1), literals)

    rows = (edge_counts <= max_edge_count).nonzero()[0]
    children = map_literals(root_indices.repeat(graph.degree[nodes]), graph.get_children(nodes))
    copy = graph.copy_subgraph(nodes, children, root_indices)
    return rows, InferenceProblem(copy, map_literals(rows, problem.roots[rows]))
