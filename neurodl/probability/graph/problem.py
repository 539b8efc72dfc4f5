"""Inference problems and their marginals. Subproblems are extracted as cones of influence, with constants folded.

A literal is `2 * node`, plus 1 if it is negated.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from msgspec import Struct

from neurodl.columns.groups import argsort_rows, mark_run_starts
from neurodl.probability.graph.derivation_graph import AND, EMPTY, FALSE, OR, TRUE, DerivationGraph
from neurodl.probability.graph.traversal import ParentIndex, find_descendants

# Replaces any probability that underflows, so that only an impossible literal has probability 0.
MIN_PROBABILITY = float(np.finfo(np.float64).smallest_subnormal)


class ImpossibleEvidenceError(Exception):
    """No possible world satisfies the evidence."""


class Marginals(Struct, eq=False):
    """The probabilities that literals are true and false. Where not `is_exact`, both are lower bounds.

    Neither is computed from the other, so that both keep their precision near 0.
    """

    p_true: np.ndarray
    p_false: np.ndarray
    is_exact: np.ndarray

    @staticmethod
    def create_unknown(count: int) -> Marginals:
        return Marginals(np.zeros(count), np.zeros(count), np.zeros(count, dtype=bool))

    @staticmethod
    def create_exact(p_true: np.ndarray, p_false: np.ndarray) -> Marginals:
        return Marginals(p_true, p_false, np.ones(len(p_true), dtype=bool))

    @staticmethod
    def from_constants(literals: np.ndarray) -> Marginals:
        """Return marginals that are exact for the constant `literals`, and unknown for the others."""
        return Marginals(1.0 * (literals == TRUE), 1.0 * (literals == FALSE), literals <= TRUE)

    def __getitem__(self, rows: np.ndarray) -> Marginals:
        return Marginals(self.p_true[rows], self.p_false[rows], self.is_exact[rows])

    def __setitem__(self, rows: np.ndarray, other: Marginals) -> None:
        self.p_true[rows], self.p_false[rows], self.is_exact[rows] = other.p_true, other.p_false, other.is_exact

    def negate_where(self, mask: np.ndarray) -> Marginals:
        p_true, p_false = np.where(mask, self.p_false, self.p_true), np.where(mask, self.p_true, self.p_false)
        return Marginals(p_true, p_false, self.is_exact)

    def gather_literals(self, literals: np.ndarray) -> Marginals:
        """Return the marginals of `literals`, given that `self` is indexed by node."""
        return self[literals >> 1].negate_where(literals & 1)

    def tighten_bounds(self, rows: np.ndarray, other: Marginals) -> None:
        """Update `rows` to the tighter of their current bounds and those in `other`."""
        old = self[rows]
        if not (old.p_true.any() or old.p_false.any()):
            self[rows] = other
            return
        p_true, p_false = np.maximum(old.p_true, other.p_true), np.maximum(old.p_false, other.p_false)
        new = Marginals(p_true, p_false, other.is_exact.copy())
        for source in (other, old):
            new[source.is_exact] = source[source.is_exact]
        self[rows] = new


class InferenceProblem(Struct, eq=False):
    """A query for the marginals of the `roots`, conditioned on all of the `evidence`. Both are literals of `graph`."""

    graph: DerivationGraph
    roots: np.ndarray
    evidence: np.ndarray = EMPTY
    # `source_nodes[node - 1]` is the node of the original graph that `node` was copied from.
    source_nodes: np.ndarray = EMPTY

    def extract_subproblem(self, roots: np.ndarray, evidence: np.ndarray = EMPTY) -> InferenceProblem:
        """Return a problem for `roots` and `evidence` in a new, minimal graph, with constants folded."""
        cone = InferenceProblem(self.graph, roots, evidence).extract_cone()
        if not (cone.graph.get_edges()[1] <= TRUE).any():
            return cone
        substitution = _fold_constants(cone.graph)
        roots, evidence = (substitute_literals(substitution, literals) for literals in (cone.roots, cone.evidence))
        folded = InferenceProblem(cone.graph, roots, evidence).extract_cone()
        folded.source_nodes = cone.source_nodes[folded.source_nodes - 1]
        return folded

    def get_leaf_priors(self, leaves: np.ndarray) -> Marginals:
        """Return the marginals of `leaves`, ignoring the evidence."""
        p_false = self.graph.compute_none_probabilities(leaves, np.ones_like(leaves))
        return Marginals.create_exact(self.graph.weight[leaves], p_false)

    def apply_evidence(self, values: np.ndarray, labels: np.ndarray, masks: np.ndarray) -> None:
        """AND each evidence literal's row of `values` into its component's row of `masks`. `labels` is per node."""
        evidence = self.evidence[labels[self.evidence >> 1].argsort(kind="stable")]
        starts = mark_run_starts(labels[evidence >> 1]).nonzero()[0]
        masks[labels[evidence[starts] >> 1]] &= np.bitwise_and.reduceat(values[evidence], starts)

    def extract_cone(self) -> InferenceProblem:
        """Return this problem in a new graph that has only the descendants of the roots and the evidence."""
        is_needed = find_descendants(self.graph, np.concatenate([self.roots, self.evidence]) >> 1)
        is_needed[0] = False
        return self._copy_nodes(is_needed.nonzero()[0], self.roots, self.evidence, np.empty(len(self.graph), np.int64))

    def iter_subproblems(self, labels: np.ndarray) -> Iterator[tuple[np.ndarray, InferenceProblem]]:
        """Yield the indices of the roots and the subproblem for each label of `labels`, which is per node.

        No edge may connect two labels. Node 0 and the nodes with negative labels are omitted.
        """
        labels[0] = -1
        new_literals = np.empty(len(self.graph), dtype=np.int64)
        roots, evidence = _group_by_label(labels[self.roots >> 1]), _group_by_label(labels[self.evidence >> 1])
        for label, nodes in _group_by_label(labels).items():
            rows, observed = roots.get(label, EMPTY), self.evidence[evidence.get(label, EMPTY)]
            yield rows, self._copy_nodes(nodes, self.roots[rows], observed, new_literals)

    def _copy_nodes(
        self, nodes: np.ndarray, roots: np.ndarray, evidence: np.ndarray, new_literals: np.ndarray
    ) -> InferenceProblem:
        new_literals[0], new_literals[nodes] = 0, np.arange(2, 2 * len(nodes) + 2, 2)
        renumber = partial(substitute_literals, new_literals)
        graph = self.graph.copy_subgraph(nodes, renumber(self.graph.get_children(nodes)))
        return InferenceProblem(graph, renumber(roots), renumber(evidence), nodes)


type SolveFunction = Callable[[InferenceProblem], Marginals]


def substitute_literals(substitution: np.ndarray, literals: np.ndarray) -> np.ndarray:
    """Replace the node of each of the `literals` with its literal in `substitution`, keeping the sign."""
    return substitution[literals >> 1] ^ (literals & 1)


def _group_by_label(labels: np.ndarray) -> dict[int, np.ndarray]:
    rows = (labels >= 0).nonzero()[0]
    rows = rows[argsort_rows([labels[rows]], len(rows))]
    starts = mark_run_starts(labels[rows]).nonzero()[0]
    return dict(zip(labels[rows[starts]].tolist(), np.split(rows, starts[1:]), strict=False))


def _fold_constants(graph: DerivationGraph) -> np.ndarray:
    """Remove constant children from AND and OR gates. Return the literal that each node is equivalent to."""
    parent_index = ParentIndex(graph, *graph.get_edges(np.isin(graph.kind, (AND, OR)).nonzero()[0]))
    substitution, remaining_degrees = np.arange(0, 2 * len(graph), 2), graph.degree.copy()
    nodes = np.zeros(1, dtype=np.int64)
    while len(nodes):
        edges = parent_index.get_positions(nodes)
        gates, literals = parent_index.parents[edges], parent_index.children[edges]
        is_pending = substitution[gates] > TRUE
        gates, values = gates[is_pending], substitute_literals(substitution, literals[is_pending])
        np.subtract.at(remaining_degrees, gates, 1)
        is_decisive = (values == TRUE) == (graph.kind[gates] == OR)
        for is_constant in (remaining_degrees[gates] == 0, is_decisive):
            substitution[gates[is_constant]] = values[is_constant]
        nodes = graph.sort_unique(gates[substitution[gates] <= TRUE])
    gates = ((remaining_degrees < graph.degree) & (substitution > TRUE)).nonzero()[0]
    children = graph.get_children(gates)
    graph.set_children(gates, remaining_degrees[gates], children[substitution[children >> 1] > TRUE])
    constants = (substitution <= TRUE).nonzero()[0][1:]
    graph.replace_nodes(constants, substitution[constants])
    return substitution
