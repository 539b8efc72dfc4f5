"""Arithmetic circuits as layers of index arrays, evaluated with gather and scatter operations on a whole batch."""

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import argsort_rows, group_rows, mark_run_starts
from neurodl.errors import DataError
from neurodl.nn.circuit.arithmetic import SUM, LinearArithmetic
from neurodl.probability.graph.derivation_graph import EMPTY, DerivationGraph
from neurodl.probability.graph.traversal import compute_layers, find_descendants

# The input nodes are these two constants, then the other constants, then the slots.
ZERO, ONE = 0, 1


class _CircuitLayer(Struct, eq=False):
    """Gates of one kind. A layer sends its values directly to the layers that read them.

    Each layer has four index arrays: per term, its gate and the indices of its two factors among the received values;
    then the gates to send. An empty array means the identity or, for the second factors, that there are none.
    """

    kind: int
    size: int
    # The number of values that are sent to each of the `receivers`.
    send_counts: list[int]
    receivers: list[int]


class ArithmeticCircuit:
    """The first layer is the inputs, and the last is the roots. If `is_conditional`, the last root is the evidence.

    The circuit stores no tensors, because a tensor is tied to the device, inference mode and transform of one call.
    """

    def __init__(
        self, layers: list[_CircuitLayer], indices: list[np.ndarray], constants: np.ndarray, is_conditional: bool
    ) -> None:
        self._layers, self._constants, self._is_conditional = layers, constants, is_conditional
        self._indices, self._lengths = np.concatenate(indices), list(map(len, indices))

    @property
    def nbytes(self) -> int:
        return self._indices.nbytes + self._constants.nbytes

    def __call__(self, slots: Tensor, arithmetic: LinearArithmetic) -> Tensor:
        """Map `slots` of shape (slots, samples) to values of shape (roots, samples)."""
        layers, indices = self._layers, torch.from_numpy(self._indices).to(slots.device).split(self._lengths)
        values = slots
        if len(self._constants):
            constants = torch.from_numpy(arithmetic.from_numpy(self._constants)).to(slots)
            values = torch.cat([constants[:, None].expand(-1, slots.shape[1]), slots])
        inboxes: list[list[Tensor]] = [[] for _ in layers]
        for index, (layer, inbox) in enumerate(zip(layers, inboxes, strict=True)):
            gate_ids, left, right, send_indices = indices[4 * index : 4 * index + 4]
            if inbox:
                operands = inbox[0] if len(inbox) == 1 else torch.cat(inbox)
                inbox.clear()
                terms = operands.index_select(0, left) if left.numel() else operands
                if right.numel():
                    terms = arithmetic.multiply(terms, operands.index_select(0, right))
                values = arithmetic.evaluate_gates(layer.kind, terms, gate_ids, layer.size)
            sent = values.index_select(0, send_indices) if send_indices.numel() else values
            chunks = sent.split(layer.send_counts) if len(layer.send_counts) > 1 else [sent]
            for receiver, chunk in zip(layer.receivers, chunks, strict=False):
                inboxes[receiver].append(chunk)
        if self._is_conditional:
            if not values.is_meta and (values[-1] <= arithmetic.zero).any():
                raise DataError("the evidence is impossible for a sample of this batch")
            values = arithmetic.divide_values(values[:-1], values[-1:])
        return arithmetic.clamp_rounding_error(values) if layers[-1].size else values[:0]


class CircuitBuilder:
    """Builds an `ArithmeticCircuit`. Terms may be added in any order, but must not form a cycle."""

    def __init__(self, constants: np.ndarray, slot_count: int) -> None:
        self._constants = np.concatenate([[0.0, 1.0], constants])
        self._input_count = len(self._constants) + slot_count
        # Per node: its kind. Per term: its gate and its two factors.
        self._kinds, self._terms = ColumnBuffer(1), ColumnBuffer(3)
        self.add_gates(-1, self._input_count)

    def get_constant_nodes(self, positions: np.ndarray) -> np.ndarray:
        return positions + 2

    def get_weight_nodes(self, slots: np.ndarray) -> np.ndarray:
        """Return the input node of each of the `slots`. Where `slots[i]` is -1, return the node of constant `i`."""
        return np.where(slots < 0, self.get_constant_nodes(np.arange(len(slots))), slots + len(self._constants))

    def add_gates(self, kind: int | np.ndarray, count: int) -> np.ndarray:
        self._kinds.append_rows([np.broadcast_to(np.int8(kind), count)], count)
        return np.arange(self._kinds.size - count, self._kinds.size)

    def add_terms(self, gates: np.ndarray, left: np.ndarray, right: np.ndarray | int = ONE) -> None:
        """Add the term `left[i] * right[i]` to `gates[i]`."""
        self._terms.append_rows([gates, left, np.broadcast_to(right, len(gates))], len(gates))

    def add_products(self, gates: np.ndarray, factors: np.ndarray) -> None:
        """Make each SUM gate the product of the `factors` in its run of equal `gates`.

        Factors are multiplied in pairs, because the higher derivatives of torch's product reductions fail at 0.
        """
        while len(gates):
            starts = mark_run_starts(gates)
            is_even = (np.arange(len(gates)) - starts.nonzero()[0][starts.cumsum() - 1]) % 2 == 0
            right = np.where(np.roll(starts, -1), ONE, np.roll(factors, -1))[is_even]
            gates, left, starts = gates[is_even], factors[is_even], starts[is_even]
            is_intermediate = ~(starts & np.roll(starts, -1))
            pairs = gates.copy()
            pairs[is_intermediate] = self.add_gates(SUM, is_intermediate.sum())
            self.add_terms(pairs, left, right)
            gates, factors = gates[is_intermediate], pairs[is_intermediate]

    def build_circuit(self, roots: np.ndarray, is_conditional: bool = False) -> ArithmeticCircuit:
        gate_ids, left, right, roots = self._resolve_aliases(roots)
        layer_ids, positions, sizes, kinds = self._assign_layers(gate_ids, left, right, roots)
        keep_mask = layer_ids[gate_ids] > 0
        # The roots are the terms of an extra, last layer.
        term_layers = np.append(layer_ids[gate_ids[keep_mask]], np.full(len(roots), len(sizes)))
        gate_ids = np.append(positions[gate_ids[keep_mask]], np.arange(len(roots)))
        left, right = np.append(left[keep_mask], roots), np.append(right[keep_mask], np.full(len(roots), ONE))
        sizes, kinds = [*sizes, len(roots)], [*kinds, SUM]
        order = argsort_rows([term_layers, gate_ids], len(term_layers))
        term_layers, gate_ids, left, right = term_layers[order], gate_ids[order], left[order], right[order]
        has_products = np.bincount(term_layers, right != ONE, len(sizes)) > 0

        # A delivery is a pair of a layer and a node that it reads. Deliveries are numbered in order of arrival.
        has_right = has_products[term_layers]
        receivers, nodes = np.append(term_layers, term_layers[has_right]), np.append(left, right[has_right])
        deliveries, first_indices = group_rows([receivers, layer_ids[nodes], positions[nodes]], len(nodes))
        deliveries -= receivers[first_indices].searchsorted(receivers)
        left, right[has_right] = deliveries[: len(term_layers)], deliveries[len(term_layers) :]
        receivers, nodes = receivers[first_indices], nodes[first_indices]
        order = argsort_rows([layer_ids[nodes]], len(nodes))
        receivers, senders, sent = receivers[order], layer_ids[nodes[order]], positions[nodes[order]]

        constants = self._constants
        if (sent[senders == 0] >= len(constants)).all():
            # Omit unused constants: in a small circuit, the overhead of each tensor operation dominates.
            sent[senders == 0] -= len(constants)
            sizes[0], constants = sizes[0] - len(constants), constants[:0]
        layers = []
        indices: list[np.ndarray] = []
        term_starts, sent_starts = (ids.searchsorted(np.arange(len(sizes) + 1)) for ids in (term_layers, senders))
        for index, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
            terms, sends = slice(*term_starts[index : index + 2]), slice(*sent_starts[index : index + 2])
            starts = mark_run_starts(receivers[sends]).nonzero()[0]
            counts = np.diff(starts, append=len(sent[sends])).tolist()
            layers.append(_CircuitLayer(kind, size, counts, receivers[sends][starts].tolist()))
            is_identity = not has_products[index] and np.array_equal(left[terms], np.arange(len(left[terms])))
            indices += gate_ids[terms], EMPTY if is_identity else left[terms]
            sends_all = counts == [size]
            indices += right[terms] if has_products[index] else EMPTY, EMPTY if sends_all else sent[sends]
        return ArithmeticCircuit(layers, indices, constants, is_conditional)

    def _resolve_aliases(self, roots: np.ndarray) -> list[np.ndarray]:
        """Return the terms and `roots` with each empty sum replaced by 0, and each sum of one node by that node."""
        [kinds] = self._kinds.slice_columns(0, self._kinds.size)
        gate_ids, left, right = self._terms.slice_columns(0, self._terms.size)
        degrees = np.bincount(gate_ids, minlength=len(kinds))
        aliases = np.where((kinds == SUM) & (degrees == 0), ZERO, np.arange(len(kinds)))
        is_alias = (kinds[gate_ids] == SUM) & (degrees[gate_ids] == 1) & ((left == ONE) | (right == ONE))
        aliases[gate_ids[is_alias]] = (left + right - ONE)[is_alias]
        while not np.array_equal(resolved := aliases[aliases], aliases):
            aliases = resolved
        return [gate_ids[~is_alias], aliases[left[~is_alias]], aliases[right[~is_alias]], aliases[roots]]

    def _assign_layers(
        self, gate_ids: np.ndarray, left: np.ndarray, right: np.ndarray, roots: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[int], list[int]]:
        """Return each reachable node's layer and position in the layer, and each layer's size and kind."""
        [kinds], graph = self._kinds.slice_columns(0, self._kinds.size), DerivationGraph()
        graph.add_empty_gates(len(kinds) - 1)
        graph.add_pending_edges(2 * np.tile(gate_ids, 2), 2 * np.append(left, right))
        graph.commit_edges()
        layer_ids, positions = np.zeros(len(kinds), dtype=np.int64), np.arange(len(kinds))
        sizes, layer_kinds = [self._input_count], [SUM]
        with graph.hide_children((~find_descendants(graph, roots)).nonzero()[0]):
            for layer in compute_layers(graph):
                for kind in np.unique(kinds[layer.gates]).tolist():
                    gates = layer.gates[kinds[layer.gates] == kind]
                    layer_ids[gates], positions[gates] = len(sizes), np.arange(len(gates))
                    sizes.append(len(gates))
                    layer_kinds.append(kind)
        return layer_ids, positions, sizes, layer_kinds
