"""The base class of differentiable provenances, and `exact`, whose graph is independent of the slots' values.

A literal is `2 * node`, plus 1 if it is negated.
"""

from abc import abstractmethod

import numpy as np
from torch import Tensor

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import concatenate_ranges
from neurodl.foreign.provenance import Provenance, TagReport
from neurodl.nn.circuit.arithmetic import COMPLEMENT, SUM
from neurodl.nn.circuit.bdd_conversion import add_bdd_gates
from neurodl.nn.circuit.layered_circuit import ArithmeticCircuit, CircuitBuilder
from neurodl.nn.lru_cache import LruCache
from neurodl.nn.slots import SlotTable
from neurodl.probability.graph.derivation_graph import LEAF, TRUE
from neurodl.probability.graph.problem import InferenceProblem
from neurodl.probability.provenances.exact import ExactProvenance
from neurodl.runtime.execution import Execution


class DifferentiableProvenance(Provenance):
    """A provenance whose weights may be encoded slots, and whose tags compile to an arithmetic circuit."""

    slots: SlotTable
    # Set if an aggregator treats every possible tuple as present, so that a weight of 0 changes its result.
    prunes_by_value = False

    @abstractmethod
    def compile_circuit(self, tags: np.ndarray) -> ArithmeticCircuit:
        """Return a circuit from the current slots to the values of `tags`."""

    def compute_probabilities(self, tags: np.ndarray) -> Tensor:
        """Return the probabilities of `tags` for the current slot values, with gradients."""
        slots, slots.depends_on_values = self.slots, True
        arithmetic = slots.batch.arithmetic
        return arithmetic.to_probabilities(self.compile_circuit(tags)(slots.get_values()[:, None], arithmetic)[:, 0])

    def report_tags(self, tags: np.ndarray) -> TagReport:
        values = np.clip(self.compute_probabilities(tags).tolist(), 0, 1)
        return TagReport(values > 0, values)


class DifferentiableExact(DifferentiableProvenance, ExactProvenance):
    def __init__(self, execution: Execution, circuits: LruCache[ArithmeticCircuit]) -> None:
        super().__init__(execution)
        self.slots, self._circuits = execution.service(SlotTable), circuits
        # Rows (leaf, slot) for the leaves whose weights are slots.
        self._slot_leaves = ColumnBuffer(2)

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """In each exclusion group, either all or none of the `weights` are encoded slots."""
        slots, tags = self.slots.decode_slots(weights), np.empty(len(weights), dtype=np.int64)
        groups = np.arange(len(weights)) if groups is None else groups
        if (is_constant := slots < 0).any():
            constant_groups = np.unique(groups[is_constant], return_inverse=True)[1]
            tags[is_constant] = super().create_events(weights[is_constant], constant_groups)
        if not is_constant.all():
            # The values are arbitrary, but every outcome must be possible, including that no member holds.
            leaf_counts = np.unique(groups[~is_constant], return_counts=True)[1]
            uniform = 1 / (leaf_counts + 1)
            tags[~is_constant] = leaves = self.graph.add_variables(uniform.repeat(leaf_counts), leaf_counts, uniform)
            self._slot_leaves.append_rows([leaves >> 1, slots[~is_constant]], len(leaves))
        return tags

    def get_possible_mask(self, tags: np.ndarray) -> np.ndarray:
        return self.report_tags(tags).present if self.prunes_by_value else super().get_possible_mask(tags)

    def get_leaf_slots(self, nodes: np.ndarray) -> np.ndarray:
        """Return the slot of each leaf in `nodes`, or -1 if its weight is a constant."""
        slots = np.full(len(self.graph), -1)
        (leaves, leaf_slots) = self._slot_leaves.slice_columns(0, self._slot_leaves.size)
        slots[leaves] = leaf_slots
        return slots[nodes]

    def create_builder(self, variables: np.ndarray) -> tuple[CircuitBuilder, np.ndarray, np.ndarray]:
        """Return a new builder, its nodes for the leaves of `variables`, and its nodes for their remainders."""
        graph = self.graph
        leaves, leaf_counts = graph.get_leaves(variables), graph.leaf_count[variables]
        builder = CircuitBuilder(np.append(graph.weight[leaves], graph.remainder[variables]), self.slots.count)
        slots, remainders = self.get_leaf_slots(leaves), builder.add_gates(COMPLEMENT, len(variables))
        weights = builder.get_weight_nodes(slots)
        builder.add_terms(remainders.repeat(leaf_counts), weights)
        constant_variables = (slots[leaf_counts.cumsum() - leaf_counts] < 0).nonzero()[0]
        remainders[constant_variables] = builder.get_constant_nodes(len(leaves) + constant_variables)
        return builder, weights, remainders

    def compile_circuit(self, tags: np.ndarray) -> ArithmeticCircuit:
        graph = self.graph
        graph.commit_edges()
        if is_conditional := bool(len(self.evidence)):
            observed = graph.add_disjunctions(self.evidence ^ 1, np.zeros_like(self.evidence), 1) ^ 1
            tags = graph.add_conjunctions([np.append(tags, TRUE), observed.repeat(len(tags) + 1)])
        problem = InferenceProblem(graph, tags).extract_subproblem(tags)
        cone = problem.graph
        leaves = problem.source_nodes[cone.find_nodes(LEAF) - 1]
        # The variables of the cone, with all of their leaves, including leaves outside the cone.
        variables = graph.value[problem.source_nodes[cone.first_leaf - 1]]
        all_leaves, leaf_counts = graph.get_leaves(variables), graph.leaf_count[variables]
        slots, is_outside = self.get_leaf_slots(all_leaves), ~np.isin(all_leaves, leaves)
        serialized = [array.tobytes() for array in (*cone.to_arrays(), problem.roots, slots, leaf_counts, is_outside)]
        key = is_conditional, self.slots.count, *serialized
        if (circuit := self._circuits.get(key)) is None:
            builder, weights, none_nodes = self.create_builder(variables)
            # Add the leaves outside the cone to the remainder, because `1 - leaves inside` would lose precision.
            remainders = builder.add_gates(SUM, len(leaf_counts))
            builder.add_terms(remainders, none_nodes)
            builder.add_terms(remainders.repeat(leaf_counts)[is_outside], weights[is_outside])
            outcome_offsets = (cone.leaf_count + 1).cumsum() - cone.leaf_count - 1
            outcomes = remainders.repeat(cone.leaf_count + 1)
            outcomes[concatenate_ranges(outcome_offsets, cone.leaf_count)] = weights[~is_outside]
            roots = add_bdd_gates(builder, problem, outcomes, outcome_offsets, self.execution)
            circuit = builder.build_circuit(roots, is_conditional)
            self._circuits.put_entry(key, circuit, circuit.nbytes + sum(map(len, serialized)))
        return circuit
