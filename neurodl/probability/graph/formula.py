"""An inference problem as Python adjacency lists, for the solvers that process one gate at a time.

A literal is `2 * node`, plus 1 if it is negated.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from neurodl.ir.dependencies import find_components
from neurodl.probability.graph.derivation_graph import LEAF, OR, SUM
from neurodl.probability.graph.problem import InferenceProblem


class Formula:
    def __init__(self, problem: InferenceProblem) -> None:
        graph = problem.graph
        self.problem = problem
        self.roots: list[int] = problem.roots.tolist()
        self.evidence: list[int] = problem.evidence.tolist()
        self.kind: list[int] = graph.kind.tolist()
        self.value: list[int] = graph.value.tolist()
        literals = graph.get_edges()[1].tolist()
        self.children = [literals[start:stop] for start, stop in pairwise([0, *graph.degree.cumsum().tolist()])]
        sums = graph.find_nodes(SUM)
        amounts = (chunk.tolist() for chunk in np.split(graph.get_amounts(sums), graph.degree[sums].cumsum()[:-1]))
        self.amounts: dict[int, list[int]] = dict(zip(sums.tolist(), amounts, strict=False))
        weights = graph.weight.tolist()
        # Per variable: its leaves, and each outcome's probability. A nonzero remainder is an extra, last outcome.
        self.leaves = list(map(range, graph.first_leaf.tolist(), (graph.first_leaf + graph.leaf_count).tolist()))
        self.outcomes: list[list[float]] = [
            weights[leaves.start : leaves.stop] + [remainder] * (remainder > 0)
            for leaves, remainder in zip(self.leaves, graph.remainder.tolist(), strict=True)
        ]

    def __len__(self) -> int:
        return len(self.kind)

    @cached_property
    def parents(self) -> list[list[int]]:
        """The parents of each node, with one entry per edge."""
        parents: list[list[int]] = [[] for _ in self.kind]
        for node, children in enumerate(self.children):
            for child in children:
                parents[child >> 1].append(node)
        return parents

    @cached_property
    def sccs(self) -> list[list[int]]:
        """The strongly connected components of the gates that have children, sorted from the leaves up."""
        gates = (node for node, children in enumerate(self.children) if children)
        return find_components({gate: [child >> 1 for child in self.children[gate]] for gate in gates})

    @cached_property
    def is_cyclic(self) -> bool:
        return any(self.is_cycle(scc) for scc in self.sccs)

    @cached_property
    def query_nodes(self) -> set[int]:
        """The nodes of the roots and of the evidence."""
        return {literal >> 1 for literal in self.roots + self.evidence}

    @cached_property
    def evidence_by_node(self) -> dict[int, list[int]]:
        """The evidence literals of each node."""
        evidence_by_node: dict[int, list[int]] = {}
        for literal in self.evidence:
            evidence_by_node.setdefault(literal >> 1, []).append(literal)
        return evidence_by_node

    def is_linear(self, scc: list[int]) -> bool:
        """Return whether each AND gate of `scc` has exactly one child in `scc`."""
        cycle_nodes, conjunctions = set(scc), (gate for gate in scc if self.kind[gate] != OR)
        return all(sum(child >> 1 in cycle_nodes for child in self.children[gate]) == 1 for gate in conjunctions)

    def is_cycle(self, scc: list[int]) -> bool:
        return len(scc) > 1 or 2 * scc[0] in self.children[scc[0]]

    def find_constant_gates(self) -> list[int]:
        """Return the gates without children, all of which are false."""
        return [node for node, kind in enumerate(self.kind) if kind != LEAF and not self.children[node]]


def find_representative(representatives: list[int], node: int) -> int:
    """The find operation of union-find, with path halving. `representatives` has each node's parent in its set."""
    while representatives[node] != node:
        representatives[node] = representatives[representatives[node]]
        node = representatives[node]
    return node
