"""Inference by enumeration: evaluates many small components together, in all of their joint outcomes.

A literal is `2 * node`, plus 1 if it is negated.
"""

from collections.abc import Iterator

import numpy as np

from neurodl.columns.groups import argsort_rows, group_rows, mark_run_starts
from neurodl.probability.graph.problem import MIN_PROBABILITY, ImpossibleEvidenceError, InferenceProblem, Marginals
from neurodl.probability.graph.simulation import BitParallelSimulator, pack_bits, split_into_blocks, unpack_bits
from neurodl.probability.graph.traversal import label_components
from neurodl.runtime.execution import Execution

# The limits on nodes * outcomes, for one batch of components and for one component.
BATCH_BITS = 2**23
COMPONENT_BITS = 2**28


class TruthTableSolver:
    """Groups the components of `problem` that have at most `2**max_bits` outcomes into truth tables."""

    def __init__(self, problem: InferenceProblem, max_bits: int, execution: Execution) -> None:
        self._problem, self._execution = problem, execution
        graph = problem.graph
        self.components = label_components(graph)
        sizes = np.bincount(self.components, minlength=len(graph))
        labels = sizes.nonzero()[0]
        radices = np.log2(graph.leaf_count + (graph.remainder > 0))
        required_bits = np.bincount(self.components[graph.first_leaf], radices, len(graph))[labels]
        required_bits = np.clip(np.ceil(required_bits - 1e-9), 3, max_bits + 1).astype(np.int64)
        costs = sizes[labels] << required_bits
        is_small = (required_bits <= max_bits) & (costs <= COMPONENT_BITS) & (labels > 0)
        labels, required_bits, costs = labels[is_small], required_bits[is_small], costs[is_small]
        order = argsort_rows([required_bits], len(required_bits))
        batches = np.full(len(graph), -1)
        batches[labels[order]] = costs[order].cumsum() // BATCH_BITS * (max_bits + 1) + required_bits[order]
        self._batches = batches[self.components]
        self._max_bits = max_bits
        # Per node: whether its component is too large for a truth table.
        self.is_too_large = self._batches < 0
        self.is_too_large[0] = False

    def __iter__(self) -> Iterator[tuple[np.ndarray, TruthTable]]:
        """Yield the indices of the roots and the truth table of each batch of components."""
        for rows, subproblem in self._problem.iter_subproblems(self._batches):
            labels = group_rows([self.components[subproblem.source_nodes]], len(subproblem.source_nodes))[0]
            width = 1 << int(self._batches[subproblem.source_nodes[0]]) % (self._max_bits + 1)
            yield rows, TruthTable(subproblem, np.append(0, labels), width, self._execution)

    def compute_marginals(self) -> Marginals:
        """Return the marginals of the roots. Roots in components that are too large stay unknown."""
        marginals = Marginals.from_constants(self._problem.roots)
        for rows, table in self:
            marginals[rows] = table.compute_marginals()
        return marginals


class TruthTable:
    """A batch of components. An outcome's index is a mixed-radix number with one digit per variable."""

    def __init__(self, problem: InferenceProblem, labels: np.ndarray, width: int, execution: Execution) -> None:
        self.problem, self._labels = problem, labels
        graph = problem.graph
        component_count = labels.max() + 1
        radices = graph.leaf_count + (graph.remainder > 0)
        component_ids = labels[graph.first_leaf]
        order = argsort_rows([component_ids], len(component_ids))
        first_indices = mark_run_starts(component_ids[order]).nonzero()[0]
        counts = np.diff(first_indices, append=len(order))
        variables_by_rank = [order[first_indices[counts > rank] + rank] for rank in range(counts.max(initial=0))]
        strides, outcome_counts = np.empty_like(radices), np.ones(component_count, dtype=np.int64)
        for variables in variables_by_rank:
            strides[variables] = outcome_counts[component_ids[variables]]
            outcome_counts[component_ids[variables]] *= radices[variables]
        # Most variables share their (stride, radix), so digits are computed once per distinct pair.
        shapes, example_indices = group_rows([strides, radices], len(radices))
        digits = np.arange(width) // strides[example_indices, None] % radices[example_indices, None]

        simulator = BitParallelSimulator(graph, execution)
        self._leaves = leaves = simulator.leaves
        variables = graph.value[leaves]
        leaf_offsets = leaves - graph.first_leaf[variables]
        mask_ids, example_indices = group_rows([shapes[variables], leaf_offsets], len(leaves))
        masks = [
            pack_bits(digits[shapes[variables[example_indices[block]]]] == leaf_offsets[example_indices[block], None])
            for block in split_into_blocks(max(len(example_indices), 1), width)
        ]
        self._values = simulator(np.concatenate(masks).take(mask_ids, axis=0))

        self._evidence_mask = pack_bits(np.arange(width) < outcome_counts[:, None])
        problem.apply_evidence(self._values, labels, self._evidence_mask)
        if not self._evidence_mask.any(axis=1).all():
            raise ImpossibleEvidenceError

        offsets = (graph.leaf_count + 1).cumsum() - graph.leaf_count - 1
        log_weights = np.empty(len(leaves) + len(radices))
        log_weights[offsets[variables] + leaf_offsets] = np.log(graph.weight[leaves])
        log_weights[offsets + graph.leaf_count] = np.log(np.maximum(graph.remainder, MIN_PROBABILITY))
        self._log_weights = np.where(unpack_bits(self._evidence_mask), 0.0, -np.inf)
        for variables in variables_by_rank:
            outcomes = digits[shapes[variables]] + offsets[variables, None]
            self._log_weights[component_ids[variables]] += log_weights.take(outcomes)

    def compute_marginals(self) -> Marginals:
        weights = np.exp(self._log_weights - self._log_weights.max(axis=1, keepdims=True))
        roots = self.problem.roots
        totals = np.empty((2, len(roots)))
        for block in split_into_blocks(len(roots), 8 * weights.shape[1]):
            labels = self._labels[roots[block] >> 1]
            root_weights, outcome_mask = weights.take(labels, axis=0), self._evidence_mask.take(labels, axis=0)
            for negated in (0, 1):
                words = self._values.take(roots[block] ^ negated, axis=0) & outcome_mask
                total = np.einsum("ro,ro->r", unpack_bits(words), root_weights)
                totals[negated, block] = np.where(words.any(axis=1), np.maximum(total, MIN_PROBABILITY), 0)
        normalized = np.maximum(totals / totals.sum(axis=0), MIN_PROBABILITY)
        return Marginals.create_exact(*np.where(totals > MIN_PROBABILITY, normalized, totals))

    def find_mpe(self) -> np.ndarray:
        """Return the leaves that are true in the most probable outcome of each component."""
        outcomes = self._log_weights.argmax(axis=1)[self._labels[self._leaves]]
        packed_bytes = self._values.view(np.uint8)[2 * self._leaves, outcomes // 8]
        return self._leaves[packed_bytes >> (7 - outcomes % 8) & 1 == 1]
