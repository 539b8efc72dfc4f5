"""Independence decomposition: a gate whose children share no variable is solved by the product rule.

A literal is `2 * node`, plus 1 if it is negated.
"""

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import argsort_rows, concatenate_ranges, group_rows, mark_run_starts
from neurodl.probability.graph.derivation_graph import AND, EMPTY, EQUALS, LEAF, SUM, DerivationGraph
from neurodl.probability.graph.problem import MIN_PROBABILITY, InferenceProblem, Marginals, SolveFunction
from neurodl.probability.graph.traversal import compute_layers, find_descendants, label_components, union_sets

# Only this many top layers are analysed, because frontier DP solves a long chain faster.
MAX_DEPTH = 64
# The analysis stops after BASE_RANGE_LIMIT + RANGES_PER_EDGE * edge count ranges of variables.
RANGES_PER_EDGE = 16
BASE_RANGE_LIMIT = 2**22


class IndependentBlocks:
    """Partitions each gate's children into blocks that are mutually independent given the evidence."""

    def __init__(self, graph: DerivationGraph, evidence: np.ndarray = EMPTY) -> None:
        self.graph = graph
        self._starts = graph.degree.cumsum() - graph.degree
        # Per edge: the first edge of its block. A gate that was not analysed has one block.
        self._labels = self._starts.repeat(graph.degree)
        # Per node: whether it has several blocks, or only one child.
        self.is_separable = np.zeros(len(graph), dtype=bool)
        all_layers = compute_layers(graph)
        self.layers = [layer for layer in all_layers[-MAX_DEPTH:] if layer.cycle_edges is None]
        opaque = [layer.gates for layer in all_layers[:-MAX_DEPTH]]
        opaque += [layer.gates for layer in all_layers[-MAX_DEPTH:] if layer.cycle_edges is not None]
        self._assign_blocks(np.concatenate([*opaque, graph.find_nodes(EQUALS), evidence >> 1]))

    def get_block_ids(self, gates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the block id, from 0, of each edge from `gates`, and the first edge of each block."""
        labels = self._labels[concatenate_ranges(self._starts[gates], self.graph.degree[gates])]
        return group_rows([labels], len(labels))

    def _assign_blocks(self, opaque: np.ndarray) -> None:
        """Compute the atoms below each gate as ranges of atom ids. Children whose ranges overlap share a block."""
        graph, size = self.graph, len(self.graph)
        is_terminal = graph.kind == LEAF
        is_terminal[opaque] = True
        atoms = label_components(graph, find_descendants(graph, opaque).nonzero()[0])
        atom_ids = self._number_atoms(is_terminal, atoms)
        atom_ranges = ColumnBuffer(2)
        atom_ranges.append_rows([atom_ids, atom_ids + 1], size)
        starts, counts = np.arange(size), 1 * is_terminal
        remaining_ranges = BASE_RANGE_LIMIT + RANGES_PER_EDGE * len(self._labels)
        for layer in self.layers:
            gates = layer.gates[graph.kind[layer.gates] != EQUALS]
            parents, children = graph.get_edges(gates)
            children >>= 1
            remaining_ranges -= counts[children].sum()
            if remaining_ranges < 0:
                return
            edges = np.arange(len(children)).repeat(counts[children])
            rows, offsets = concatenate_ranges(starts[children], counts[children]), parents[edges] * (size + 1)
            lows, highs = atom_ranges.columns
            order = argsort_rows([offsets + lows[rows]], len(rows))
            edges, rows = edges[order], rows[order]
            low, high = offsets + lows[rows], np.maximum.accumulate(offsets + highs[rows])
            overlaps = (low[1:] < high[:-1]).nonzero()[0]
            labels = union_sets(np.arange(len(children)), edges[overlaps], edges[overlaps + 1])
            edge_indices = concatenate_ranges(self._starts[gates], graph.degree[gates])
            self._labels[edge_indices] = edge_indices[labels]
            self.is_separable[parents[edge_indices[labels] != self._starts[parents]]] = True
            self.is_separable[gates[graph.degree[gates] == 1]] = True

            is_range_start = low > np.append(-1, high[:-1])
            counts[gates] = np.bincount(gates.searchsorted(parents[edges[is_range_start]]), minlength=len(gates))
            starts[gates] = atom_ranges.size + counts[gates].cumsum() - counts[gates]
            merged_lows, merged_highs = (low - offsets)[is_range_start], (high - offsets)[np.roll(is_range_start, -1)]
            atom_ranges.append_rows([merged_lows, merged_highs], len(merged_lows))

    def _number_atoms(self, is_terminal: np.ndarray, atoms: np.ndarray) -> np.ndarray:
        """Return the atom id of each terminal node. An atom is a variable, or the component below an opaque gate.

        Ids are assigned depth first, in the spanning forest that links each node to its first parent, so that the
        atoms below a gate tend to form few ranges.
        """
        graph, size = self.graph, len(self.graph)
        is_gate = np.zeros(size, dtype=bool)
        for layer in self.layers:
            is_gate[layer.gates] = True
        parents, children = graph.get_edges(is_gate.nonzero()[0])
        first_parents = np.full(size, size)
        levels = [(~is_gate).nonzero()[0], *(layer.gates for layer in self.layers)]
        np.minimum.at(first_parents, children >> 1, parents)
        subtree_sizes, positions = np.ones(size + 1, dtype=np.int64), np.zeros(size + 1, dtype=np.int64)
        for nodes in levels:
            np.add.at(subtree_sizes, first_parents[nodes], subtree_sizes[nodes])
        order = argsort_rows([first_parents], size)
        offsets = subtree_sizes[order].cumsum() - subtree_sizes[order]
        positions[order] = offsets - np.maximum.accumulate(offsets * mark_run_starts(first_parents[order]))
        for nodes in reversed(levels):
            positions[nodes] += positions[first_parents[nodes]]
        earliest, atom_ids = np.full(size, size), np.zeros(size, dtype=np.int64)
        atoms = atoms[is_terminal]
        np.minimum.at(earliest, atoms, positions[:-1][is_terminal])
        atom_ids[is_terminal] = group_rows([earliest[atoms], atoms], len(atoms))[0]
        return atom_ids


def solve_by_decomposition(problem: InferenceProblem, solve: SolveFunction) -> Marginals:
    """Return the marginals of the roots. `solve` computes those of the literals that cannot be decomposed."""
    graph = problem.graph
    blocks = IndependentBlocks(graph, problem.evidence)
    is_separable = blocks.is_separable & (graph.kind != SUM)
    is_needed = np.zeros(len(graph), dtype=bool)
    is_needed[problem.roots >> 1] = True
    steps = []
    for layer in reversed(blocks.layers):
        gates = layer.gates[is_needed[layer.gates] & is_separable[layer.gates]]
        if len(gates):
            steps.append(_split_into_terms(blocks, gates))
            terms = steps[-1][2] >> 1
            is_needed[terms[terms < len(is_needed)]] = True
    irreducible = np.append((is_needed & ~is_separable).nonzero()[0], np.arange(len(is_needed), len(graph)))
    marginals = Marginals.create_unknown(len(graph))
    marginals[irreducible] = solve(InferenceProblem(graph, 2 * irreducible, problem.evidence))
    for gates, starts, terms in reversed(steps):
        disjunctions = _disjoin_independent(marginals.gather_literals(terms), starts)
        marginals[gates] = disjunctions.negate_where(graph.kind[gates] == AND)
    return marginals.gather_literals(problem.roots)


def _split_into_terms(blocks: IndependentBlocks, gates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (gates, starts, terms): each OR gate, or negated AND gate, as a disjunction of independent terms."""
    graph = blocks.graph
    parents, children = graph.get_edges(gates)
    groups, first_edges = blocks.get_block_ids(gates)
    terms = graph.add_disjunctions(children ^ (graph.kind[parents] == AND), groups, len(first_edges))
    return gates, mark_run_starts(parents[first_edges]).nonzero()[0], terms


def _disjoin_independent(terms: Marginals, starts: np.ndarray) -> Marginals:
    """Return the marginals of the disjunction of each segment of independent `terms`."""
    with np.errstate(divide="ignore"):
        p_true = -np.expm1(np.add.reduceat(np.log1p(-np.minimum(terms.p_true, 1)), starts))
    p_false = np.multiply.reduceat(terms.p_false, starts)
    p_false[(p_false == 0) & (np.minimum.reduceat(terms.p_false, starts) > 0)] = MIN_PROBABILITY
    has_underflowed = np.maximum.reduceat(terms.p_true, starts) <= MIN_PROBABILITY
    p_true = np.where(has_underflowed, np.minimum(p_true, MIN_PROBABILITY), p_true)
    is_certain = np.logical_or.reduceat(terms.is_exact & (terms.p_false == 0), starts)
    return Marginals(p_true + 0.0, p_false, np.logical_and.reduceat(terms.is_exact, starts) | is_certain)
