"""Reverse-mode differentiation of the derivation graph, linearized around the marginals of its nodes.

The gradients are exact where a gate's children are independent or mutually exclusive, and for the expectation of a
sum. Any other function of a sum is replaced with its regression line. A literal is `2 * node`, plus 1 if it is negated.
"""

import numpy as np
from scipy.sparse import csr_array

from neurodl.probability.estimation.simulation import WORLD_COUNT, ConeSimulator
from neurodl.probability.graph.derivation_graph import EQUALS, LEAF, OR, SUM
from neurodl.probability.graph.traversal import compute_layers
from neurodl.probability.provenances.exact import ExactProvenance

_TOLERANCE = 1e-12


class LinearizedCone:
    """The roots are the tags of `simulator`, and `root_probabilities` their marginals."""

    def __init__(self, provenance: ExactProvenance, simulator: ConeSimulator) -> None:
        self._simulator, cone = simulator, simulator.cone
        # A SUM gate has no probability, so node 0 takes its place.
        graph, literals = cone.graph, np.append(0, 2 * cone.source_nodes) * (cone.graph.kind != SUM)
        marginals = provenance.get_marginals(literals, is_quick=True)
        self._probabilities = np.column_stack([marginals.p_true, marginals.p_false]).ravel()
        if not marginals.is_exact.all():
            hit_counts = sum(np.bitwise_count(bits).sum(axis=1, dtype=np.int64) for bits in simulator.simulate_worlds())
            self._probabilities = np.where(marginals.is_exact.repeat(2), self._probabilities, hit_counts / WORLD_COUNT)
        self.root_probabilities = self._probabilities[cone.roots]
        parents, children = graph.get_edges()
        derivatives = self._differentiate_edges(parents, children) * (1 - 2 * (children & 1))
        derivatives[self._mark_back_edges(parents, children >> 1)] = 0
        self._jacobian = csr_array((derivatives, (parents, children >> 1)), shape=(len(graph), len(graph)))
        self._jacobian.eliminate_zeros()

    def compute_gradients(self, coefficients: csr_array) -> csr_array:
        """Return the gradient of each row of `coefficients @ root_probabilities` by the simulator's `leaves`."""
        simulator, graph, roots = self._simulator, self._simulator.cone.graph, self._simulator.cone.roots
        selection = np.ones(len(simulator.cone_indices)), (graph.find_nodes(LEAF), simulator.cone_indices)
        to_leaves = csr_array(selection, shape=(len(graph), len(simulator.leaves)))
        signs = 1.0 - 2 * (roots & 1), (np.arange(len(roots)), roots >> 1)
        adjoints = coefficients @ csr_array(signs, shape=(len(roots), len(graph)))
        gradients = adjoints @ to_leaves
        while (adjoints := adjoints @ self._jacobian).nnz:
            gradients += adjoints @ to_leaves
        return gradients

    def _differentiate_edges(self, parents: np.ndarray, children: np.ndarray) -> np.ndarray:
        """Return the derivative of each parent by its child literal. The value of a SUM gate is its expectation."""
        graph, probabilities = self._simulator.cone.graph, self._probabilities
        kinds, is_or = graph.kind[parents], graph.kind[parents] == OR
        # By De Morgan's law, an OR gate is a negated conjunction of its negated children.
        products, factors = probabilities[2 * parents + is_or], probabilities[children ^ is_or]
        derivatives = np.minimum(products / np.maximum(factors, 1e-300), 1)
        overlaps = np.bincount(parents, probabilities[children])[parents] - probabilities[2 * parents]
        derivatives[is_or & (overlaps < _TOLERANCE + 1e-9 * probabilities[2 * parents])] = 1
        derivatives[kinds == SUM] = graph.get_amounts(graph.find_nodes(SUM))
        # Shifting the mean of a normal sum changes P(sum = total) by P(sum = total) * (total - mean) / variance.
        gates, sums = parents[kinds == EQUALS], children[kinds == EQUALS] >> 1
        masses, totals = probabilities[2 * gates], graph.value[gates]
        means, variances = self._compute_sum_moments(sums, totals, masses)
        derivatives[kinds == EQUALS] = masses * (totals - means) / np.maximum(variances, _TOLERANCE)
        return derivatives

    def _compute_sum_moments(
        self, sums: np.ndarray, totals: np.ndarray, masses: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and variance of each of `sums`. Unless `totals` cover it, assume independent terms."""
        graph = self._simulator.cone.graph
        parents, children = graph.get_edges(all_sums := graph.find_nodes(SUM))
        amounts, probabilities = graph.get_amounts(all_sums).astype(np.float64), self._probabilities[children]
        term_means = np.bincount(parents, amounts * probabilities)[sums]
        term_variances = np.bincount(parents, amounts**2 * probabilities * (1 - probabilities))[sums]
        is_covered = np.bincount(sums, masses)[sums] > 1 - 1e-6
        means = np.where(is_covered, np.bincount(sums, masses * totals)[sums], term_means)
        return means, np.where(is_covered, np.bincount(sums, masses * (totals - means) ** 2)[sums], term_variances)

    def _mark_back_edges(self, parents: np.ndarray, children: np.ndarray) -> np.ndarray:
        """Break the cycles: on a cycle, a gate depends only on the gates that are nearer to a leaf."""
        from scipy.sparse.csgraph import connected_components, dijkstra

        graph = self._simulator.cone.graph
        if all(layer.cycle_edges is None for layer in compute_layers(graph)):
            return np.zeros(len(parents), dtype=bool)
        edges = csr_array((np.ones(len(parents)), (children, parents)), shape=(len(graph), len(graph)))
        components = connected_components(edges, connection="strong")[1]
        heights = dijkstra(edges, indices=np.flatnonzero(graph.degree == 0), unweighted=True, min_only=True)
        return (components[parents] == components[children]) & (heights[children] >= heights[parents])
