"""Differentiable semiring provenances, which record their arithmetic as an acyclic derivation graph.

A literal is `2 * node`, plus 1 if it is negated.
"""

from collections.abc import Sequence

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.nn.circuit.arithmetic import CAPPED_SUM, COMPLEMENT, MAXIMUM, MINIMUM, SUM
from neurodl.nn.circuit.layered_circuit import ONE, ZERO, ArithmeticCircuit, CircuitBuilder
from neurodl.nn.provenances.exact import DifferentiableProvenance
from neurodl.nn.slots import SlotTable
from neurodl.probability import create_provenance
from neurodl.probability.graph.derivation_graph import AND, FALSE, LEAF, OR, TRUE, DerivationGraph
from neurodl.runtime.execution import Execution

# Operations that are not gate kinds: the product, and 1 minus the product of the complements.
PRODUCT, NOISY_OR = -1, -2


class DifferentiableSemiring(DifferentiableProvenance):
    """Tags are literals of an acyclic graph, in which a recursion is unrolled round by round.

    The number of rounds depends on the values, so the non-differentiable provenance computes the values alongside.
    """

    def __init__(self, execution: Execution, plus: int, times: int) -> None:
        super().__init__(execution)
        self.slots = execution.service(SlotTable)
        self._numeric = create_provenance(execution)
        self.distributive, self.idempotent = self._numeric.distributive, self._numeric.idempotent
        self._plus, self._times, self._graph = plus, times, DerivationGraph()
        # Per node: its value for the current slots.
        self._node_values = ColumnBuffer(1)
        self._node_values.append_rows([np.zeros(1)], 1)

    def _get_values(self, tags: np.ndarray) -> np.ndarray:
        return np.abs((tags & 1) - self._node_values.columns[0][tags >> 1])

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        tags, is_uncertain = (weights == 1) * TRUE, (weights > 0) & (weights < 1)
        weights = weights[is_uncertain]
        tags[is_uncertain] = self._graph.add_variables(weights, np.ones(len(weights), np.int64), 1 - weights)
        self._node_values.append_rows([self.slots.resolve_weights(weights)], len(weights))
        return tags

    def create_true_tags(self, count: int) -> np.ndarray:
        return np.full(count, TRUE)

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        return tags ^ 1

    def conjoin_tags(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        table = np.stack(operands, axis=1)
        result, degrees = np.where(table.min(axis=1) == FALSE, FALSE, table.max(axis=1)), (table > TRUE).sum(1)
        needs_gate = (degrees > 1) & (result != FALSE)
        table = table[needs_gate]
        result[needs_gate] = self._graph.add_gates(AND, degrees[needs_gate], table[table > TRUE])
        self._node_values.append_rows([self._numeric.conjoin_tags(list(self._get_values(table.T)))], len(table))
        return result

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        previous_size = len(self._graph)
        result = self._graph.add_disjunctions(tags, groups, count)
        values = self._numeric.disjoin_groups(self._get_values(tags), groups, count)
        self._node_values.append_rows([values[result >= 2 * previous_size]], len(self._graph) - previous_size)
        return result

    def create_recursive_tags(self, count: int) -> np.ndarray:
        return np.full(count, FALSE)

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        """A maximum converges on a cycle. A sum does not, so only its first nonzero value is propagated."""
        self.slots.depends_on_values = True
        if self._plus == MAXIMUM:
            is_better = (self._get_values(derived) > self._get_values(stored[rows])) | (stored[rows] == FALSE)
            rows, derived = rows[is_better], derived[is_better]
        rows, groups = np.unique(rows, return_inverse=True)
        previous = stored[rows]
        groups = np.append(np.arange(len(rows)), groups)
        stored[rows] = self.disjoin_groups(np.append(previous, derived), groups, len(rows))
        if self._plus == MAXIMUM:
            return rows[self._get_values(stored[rows]) > self._get_values(previous)]
        return rows[(self._get_values(previous) == 0) & (self._get_values(stored[rows]) > 0)]

    def get_viable_mask(self, tags: np.ndarray) -> np.ndarray:
        return tags != FALSE

    def get_possible_mask(self, tags: np.ndarray) -> np.ndarray:
        self.slots.depends_on_values |= self.prunes_by_value
        return self._get_values(tags) > 0 if self.prunes_by_value else self.get_viable_mask(tags)

    def get_priorities(self, stored: np.ndarray) -> np.ndarray:
        return self._get_values(stored)

    def compile_circuit(self, tags: np.ndarray) -> ArithmeticCircuit:
        graph, is_noisy_or = self._graph, self._plus == NOISY_OR
        leaves = graph.find_nodes(LEAF)
        builder = CircuitBuilder(graph.weight[leaves], self.slots.count)
        # Per node, one literal is computed from the children, and the other is its complement.
        is_flipped = is_noisy_or & (graph.kind == OR)
        computed_literals = 2 * np.arange(len(graph)) + is_flipped
        kinds = np.full(2 * len(graph), COMPLEMENT)
        or_kind = PRODUCT if is_noisy_or else self._plus
        kinds[computed_literals] = np.select([graph.kind == LEAF, graph.kind == AND], [SUM, self._times], or_kind)
        nodes = builder.add_gates(np.where(kinds == PRODUCT, SUM, kinds), len(kinds))
        nodes[:2] = ZERO, ONE
        builder.add_terms(nodes[computed_literals[1:] ^ 1], nodes[computed_literals[1:]])
        parents, children = graph.get_edges()
        gates, terms = nodes[computed_literals[parents]], nodes[children ^ is_flipped[parents]]
        is_product = kinds[computed_literals[parents]] == PRODUCT
        builder.add_terms(gates[~is_product], terms[~is_product])
        builder.add_products(gates[is_product], terms[is_product])
        builder.add_terms(nodes[2 * leaves], builder.get_weight_nodes(self.slots.decode_slots(graph.weight[leaves])))
        return builder.build_circuit(nodes[tags])


# The operations for disjunction and conjunction.
SEMIRINGS = {
    "diffminmaxprob": (MAXIMUM, MINIMUM),
    "diffaddmultprob": (CAPPED_SUM, PRODUCT),
    "diffmaxmultprob": (MAXIMUM, PRODUCT),
    "diffnandmultprob": (NOISY_OR, PRODUCT),
    "diffnandminprob": (NOISY_OR, MINIMUM),
}
SEMIRINGS |= {f"{name}2": SEMIRINGS[name] for name in SEMIRINGS if name.endswith("multprob")}
