"""Vectorized algorithms on the derivation graph: reachability, connected components and topological layers.

A literal is `2 * node`, plus 1 if it is negated.
"""

from collections.abc import Callable

import numpy as np
from msgspec import Struct

from neurodl.columns.index import CsrIndex
from neurodl.probability.graph.derivation_graph import EQUALS, LEAF, SUM, TRUE, DerivationGraph


def find_reachable(
    graph: DerivationGraph, nodes: np.ndarray, get_neighbors: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return a mask of `nodes` and all nodes reachable through `get_neighbors`, by breadth-first search."""
    seen = np.zeros(len(graph), dtype=bool)
    while len(nodes):
        nodes = graph.sort_unique(nodes)
        seen[nodes] = True
        nodes = get_neighbors(nodes)
        nodes = nodes[~seen[nodes]]
    return seen


def find_descendants(graph: DerivationGraph, nodes: np.ndarray) -> np.ndarray:
    """Return a mask of `nodes` and their descendants."""
    return find_reachable(graph, nodes, lambda nodes: graph.get_children(nodes) >> 1)


def union_sets(labels: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Vectorized union-find: merge the sets of each `left[i]` and `right[i]`. A label is its set's lowest item."""
    while True:
        left, right = labels[left], labels[right]
        unmerged = (left != right).nonzero()[0]
        if not len(unmerged):
            return labels
        left, right = left[unmerged], right[unmerged]
        np.minimum.at(labels, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(compressed := labels[labels], labels):
            labels = compressed


def label_components(graph: DerivationGraph, nodes: np.ndarray | None = None) -> np.ndarray:
    """Return a component label per node. Leaves of one variable, and the edges from `nodes`, connect components."""
    labels = np.arange(len(graph))
    leaves = graph.find_nodes(LEAF)
    labels[leaves] = graph.first_leaf[graph.value[leaves]]
    parents, children = graph.get_edges(nodes)
    is_nonconstant = children > TRUE
    return union_sets(labels, parents[is_nonconstant], children[is_nonconstant] >> 1)


class ParentIndex(CsrIndex):
    """Maps nodes to their incoming edges, each of which is a parent node and a child literal."""

    def __init__(self, graph: DerivationGraph, parents: np.ndarray, children: np.ndarray) -> None:
        super().__init__(children >> 1, len(graph))
        self.parents, self.children = parents[self.order], children[self.order]

    def get_parents(self, nodes: np.ndarray) -> np.ndarray:
        return self.parents[self.get_positions(nodes)]


class GateLayer(Struct, eq=False):
    """Gates whose children are in earlier layers or, on a cycle, in this layer."""

    gates: np.ndarray
    # For gates on or between cycles: the edges among them, none of which is negated.
    cycle_edges: ParentIndex | None = None


def compute_layers(graph: DerivationGraph) -> list[GateLayer]:
    """Return the nodes that have children in topological layers from the leaves up, by Kahn's algorithm."""
    parents, children = graph.get_edges()
    is_gate = graph.degree[children >> 1] > 0
    parents, children = parents[is_gate], children[is_gate]
    parent_index = ParentIndex(graph, parents, children)
    # Per gate: the number of children that are not in a layer yet.
    pending_counts = np.bincount(parents, minlength=len(graph))
    layers = []
    gates = ((pending_counts == 0) & (graph.degree > 0)).nonzero()[0]
    while len(gates) or (pending_counts > 0).any():
        if len(gates):
            layers.append(GateLayer(gates))
        else:
            layers.append(_find_cyclic_layer(graph, pending_counts > 0, parent_index))
            gates = layers[-1].gates
            pending_counts[gates] = 0
        gates = parent_index.get_parents(gates)
        np.subtract.at(pending_counts, gates, 1)
        gates = graph.sort_unique(gates[pending_counts[gates] == 0])
    return layers


def _find_cyclic_layer(graph: DerivationGraph, is_pending: np.ndarray, parent_index: ParentIndex) -> GateLayer:
    """Return the pending cycles that do not depend on another pending cycle through a negation or a sum."""
    parents, children = graph.get_edges(is_pending.nonzero()[0])
    is_nonmonotone = is_pending[children >> 1] & ((children & 1 == 1) | np.isin(graph.kind[parents], (SUM, EQUALS)))
    in_layer = is_pending & ~find_reachable(graph, parents[is_nonmonotone], parent_index.get_parents)
    parent_counts = np.bincount(children[in_layer[parents]] >> 1, minlength=len(graph))
    top_gates = (in_layer & (parent_counts == 0)).nonzero()[0]
    while len(top_gates):
        in_layer[top_gates] = False
        top_gates = graph.get_children(top_gates) >> 1
        np.subtract.at(parent_counts, top_gates, 1)
        top_gates = graph.sort_unique(top_gates[in_layer[top_gates] & (parent_counts[top_gates] == 0)])
    is_internal = in_layer[parents] & in_layer[children >> 1]
    return GateLayer(in_layer.nonzero()[0], ParentIndex(graph, parents[is_internal], children[is_internal]))
