"""Bit-parallel simulation: evaluates a derivation graph in many worlds at once, with one bit per world.

A literal is `2 * node`, plus 1 if it is negated.
"""

import numpy as np

from neurodl.columns.groups import concatenate_ranges, mark_run_starts
from neurodl.probability.graph.derivation_graph import AND, EMPTY, EQUALS, LEAF, OR, SUM, DerivationGraph
from neurodl.probability.graph.traversal import ParentIndex, compute_layers
from neurodl.runtime.execution import Execution

# The number of bits that are unpacked at a time.
BLOCK_BITS = 2**20
OPERATION_NAME = "computing probabilities"


def pack_bits(bits: np.ndarray) -> np.ndarray:
    """Pack rows of 8, 16, 32 or a multiple of 64 bools into rows of machine words."""
    packed_bytes = np.packbits(bits.ravel()).reshape(len(bits), bits.shape[1] // 8)
    return packed_bytes.view(f"u{min(packed_bytes.shape[1], 8)}")


def unpack_bits(words: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(words.ravel().view(np.uint8))
    return bits.reshape(len(words), 8 * words.itemsize * words.shape[1]).view(bool)


def split_into_blocks(row_count: int, bits_per_row: int) -> list[slice]:
    """Return slices of `row_count` rows, each with at most about `BLOCK_BITS` bits."""
    step = max(BLOCK_BITS // bits_per_row, 1)
    return [slice(start, start + step) for start in range(0, row_count, step)]


class BitParallelSimulator:
    def __init__(self, graph: DerivationGraph, execution: Execution, input_gates: np.ndarray = EMPTY) -> None:
        """`input_gates` have no children. Their values are passed to `__call__` after those of the leaves."""
        self._graph, self._execution = graph, execution
        self.leaves, self._sums = graph.find_nodes(LEAF), graph.find_nodes(SUM)
        self._inputs = np.append(self.leaves, input_gates)
        self._layers = compute_layers(graph)

    def __call__(self, input_words: np.ndarray) -> np.ndarray:
        """Return a row of words for each literal, given a row for each leaf and each input gate."""
        graph = self._graph
        values = np.zeros((2 * len(graph), input_words.shape[1]), dtype=input_words.dtype)
        values[2 * self._inputs] = input_words
        np.invert(values[::2], out=values[1::2])
        totals = np.zeros((len(self._sums), 8 * input_words.itemsize * input_words.shape[1]), dtype=np.int64)
        for layer in self._layers:
            self._execution.check_limits(OPERATION_NAME)
            if layer.cycle_edges is not None:
                self._iterate_to_fixpoint(layer.gates, layer.cycle_edges, values)
            elif len(self._sums):
                kinds = graph.kind[layer.gates]
                self._evaluate_boolean_gates(layer.gates[(kinds == AND) | (kinds == OR)], values)
                self._evaluate_sums(layer.gates[kinds == SUM], values, totals)
                self._evaluate_equalities(layer.gates[kinds == EQUALS], values, totals)
            else:
                self._evaluate_boolean_gates(layer.gates, values)
        return values

    def _evaluate_boolean_gates(self, gates: np.ndarray, values: np.ndarray) -> None:
        # By De Morgan's law, a negated AND is the OR of its negated children.
        is_and, degrees = self._graph.kind[gates] == AND, self._graph.degree[gates]
        children = self._graph.get_children(gates) ^ is_and.repeat(degrees)
        ends = degrees.cumsum()
        result = values.take(children[ends - degrees], axis=0)
        result |= values.take(children[ends - 1], axis=0)
        # Most gates have at most two children, and `reduceat` is slow on short segments.
        if len(wide_gates := (degrees > 2).nonzero()[0]):
            counts = degrees[wide_gates] - 2
            middle = children[concatenate_ranges(ends[wide_gates] - 1 - counts, counts)]
            result[wide_gates] |= np.bitwise_or.reduceat(values.take(middle, axis=0), counts.cumsum() - counts)
        literals = 2 * gates + is_and
        values[literals], values[literals ^ 1] = result, ~result

    def _iterate_to_fixpoint(self, gates: np.ndarray, cycle_edges: ParentIndex, values: np.ndarray) -> None:
        while len(gates):
            self._execution.check_limits(OPERATION_NAME)
            previous = values[2 * gates]
            self._evaluate_boolean_gates(gates, values)
            changed_gates = gates[(values[2 * gates] != previous).any(axis=1)]
            gates = self._graph.sort_unique(cycle_edges.get_parents(changed_gates))

    def _evaluate_sums(self, sums: np.ndarray, values: np.ndarray, totals: np.ndarray) -> None:
        parents, children = self._graph.get_edges(sums)
        rows, amounts = self._sums.searchsorted(parents), self._graph.get_amounts(sums)
        for block in split_into_blocks(len(rows), totals.shape[1]):
            starts = mark_run_starts(rows[block]).nonzero()[0]
            terms = unpack_bits(values[children[block]]) * amounts[block, None]
            totals[rows[block][starts]] += np.add.reduceat(terms, starts)

    def _evaluate_equalities(self, gates: np.ndarray, values: np.ndarray, totals: np.ndarray) -> None:
        rows = self._sums.searchsorted(self._graph.get_children(gates) >> 1)
        for block in split_into_blocks(len(gates), totals.shape[1]):
            result = pack_bits(totals[rows[block]] == self._graph.value[gates[block], None])
            values[2 * gates[block]], values[2 * gates[block] + 1] = result, ~result
