"""Frontier dynamic programming (the forward-backward algorithm) over a variable order, for acyclic graphs.

After each variable, a state is the values of the nodes that later gates still need, packed into an integer. Equal
states are merged. The backward pass gives every root's posterior, so a chain takes linear time. Weights are in log
space, so the probability of the evidence cannot underflow.

A literal is `2 * node`, plus 1 if it is negated.
"""

import numpy as np
from msgspec import Struct

from neurodl.columns.groups import mark_run_starts
from neurodl.probability.graph.derivation_graph import AND, EQUALS, SUM
from neurodl.probability.graph.formula import Formula
from neurodl.probability.graph.problem import MIN_PROBABILITY, ImpossibleEvidenceError, Marginals
from neurodl.probability.inference.budget import BudgetExceededError, SolverBudget

# The bytes that may be stored for the backward pass, per state of the state limit.
BYTES_PER_STATE = 512
WORD_BITS = 62
MAX_BITS = 4096
# A gate with more children than the first limit consumes a child at once, unless its parents exceed the second.
MAX_BUFFERED_CHILDREN = 4
MAX_EAGER_PARENTS = 16


class _Transitions(Struct, eq=False):
    """The transitions from each state by each outcome of one variable, as arrays of shape (outcomes, states)."""

    # The index of the next state, or the state count if the evidence excludes the transition.
    targets: np.ndarray
    # The fraction of the next state's weight that this transition contributes.
    weight_fractions: np.ndarray
    # The root nodes that this variable completes, and their values, with one flattened row per node.
    nodes: list[int]
    values: np.ndarray


class _Frontier:
    """Propagates values up through the gates, and packs the values that are still needed into the states."""

    def __init__(self, formula: Formula) -> None:
        self._formula = formula
        self._pending_child_counts = [len(children) for children in formula.children]
        # Per node: the incoming edges that have not propagated its value yet, as (parent, literal, amount).
        self._pending_edges: list[dict[int, tuple[int, int, int]]] = [{} for _ in formula.kind]
        self._first_edge = []
        edge = 0
        for gate, children in enumerate(formula.children):
            self._first_edge.append(edge)
            for child, amount in zip(children, formula.amounts.get(gate, children), strict=True):
                self._pending_edges[child >> 1][edge] = gate, child, amount
                edge += 1
        sums = formula.amounts.items()
        self._min_totals = {gate: sum(min(amount, 0) for amount in amounts) for gate, amounts in sums}
        self._masks = {gate: (1 << sum(map(abs, amounts)).bit_length()) - 1 for gate, amounts in sums}
        self._root_nodes = {literal >> 1 for literal in formula.roots}
        # Per node: the (offset, mask) of its bits. An AND stores its negation, and a SUM its total minus its minimum.
        self._bit_fields: dict[int, tuple[int, int]] = {}
        self._used_bits = 0
        self.states = np.zeros(1, dtype=np.int64)
        self._constants = formula.find_constant_gates()

    def assign_variable(self, variable: int, byte_limit: int) -> np.ndarray:
        """Return the next state per outcome and state. Also set `evidence_mask` and `root_values`, likewise indexed."""
        outcome_count = len(self._formula.outcomes[variable])
        self._remaining_nodes = byte_limit // (outcome_count * len(self.states))
        self._values: dict[int, np.ndarray] = {}
        self._changed: dict[int, None] = {}
        self.evidence_mask: np.ndarray | None = None
        self.root_values: dict[int, np.ndarray] = {}
        self._ready: list[int] = []
        while self._constants:
            self._complete_node(self._constants.pop(), np.zeros(1, dtype=bool))
        outcomes = np.arange(outcome_count)[:, None]
        for member, leaf in enumerate(self._formula.leaves[variable]):
            self._complete_node(leaf, outcomes == member)
        while self._ready:
            gate = self._ready.pop()
            for edge, child in enumerate(self._formula.children[gate], self._first_edge[gate]):
                if edge in self._pending_edges[child >> 1]:
                    self._propagate_edge(child >> 1, edge)
            self._complete_node(gate, self._read_node(gate))
        return self._pack_states(outcome_count)

    def _read_node(self, node: int) -> np.ndarray:
        value = self._values.get(node)
        if value is None:
            offset, mask = self._bit_fields[node]
            if self._formula.kind[node] == SUM:
                value = (self.states >> offset & mask).astype(np.int64)
            else:
                value = (self.states & 1 << offset).astype(bool)
            self._values[node] = value
        return value

    def _read_literal(self, literal: int) -> np.ndarray:
        value = self._read_node(literal >> 1)
        return value if literal & 1 == (self._formula.kind[literal >> 1] == AND) else ~value

    def _complete_node(self, node: int, value: np.ndarray) -> None:
        self._remaining_nodes -= 1
        if self._remaining_nodes < 0:
            raise BudgetExceededError
        self._values[node], self._changed[node] = value, None
        if node in self._root_nodes:
            self.root_values[node] = self._read_literal(2 * node)
        for literal in self._formula.evidence_by_node.get(node, ()):
            truth = self._read_literal(literal)
            self.evidence_mask = truth if self.evidence_mask is None else self.evidence_mask & truth
        pending_edges, pending_child_counts = self._pending_edges[node], self._pending_child_counts
        has_one_parent, has_many_parents = len(pending_edges) == 1, len(pending_edges) > MAX_EAGER_PARENTS
        for edge, (parent, _, _) in list(pending_edges.items()):
            pending_child_counts[parent] -= 1
            if not pending_child_counts[parent]:
                self._ready.append(parent)
            elif edge in pending_edges and (
                has_one_parent
                or parent in self._bit_fields
                or parent in self._values
                or (len(self._formula.children[parent]) > MAX_BUFFERED_CHILDREN and not has_many_parents)
            ):
                self._propagate_edge(node, edge, flush_last_edge=False)
        if len(pending_edges) == 1:
            self._propagate_edge(node, next(iter(pending_edges)))

    def _propagate_edge(self, node: int, edge: int, flush_last_edge: bool = True) -> None:
        """Fold the value of `node` into the parent of `edge`, and then into its last parent if only one remains."""
        pending_edges = self._pending_edges[node]
        parent, literal, amount = pending_edges.pop(edge)
        kind = self._formula.kind[parent]
        has_partial_value = parent in self._values or parent in self._bit_fields
        if kind == EQUALS:
            value = self._read_node(node) == self._formula.value[parent] - self._min_totals[node]
        elif kind == SUM:
            partial_total = self._read_node(parent) if has_partial_value else -self._min_totals[parent]
            value = partial_total + amount * self._read_literal(literal)
        else:
            value = self._read_literal(literal ^ (kind == AND))
            if has_partial_value:
                value = value | self._read_node(parent)
        self._values[parent], self._changed[parent], self._changed[node] = value, None, None
        if flush_last_edge and len(pending_edges) == 1:
            self._propagate_edge(node, next(iter(pending_edges)))

    def _pack_states(self, outcome_count: int) -> np.ndarray:
        for node in self._changed:
            if node in self._bit_fields:
                offset, mask = self._bit_fields.pop(node)
                self._used_bits &= ~(mask << offset)
        kept_bits = self._used_bits
        live_nodes = [node for node in self._changed if self._pending_child_counts[node] or self._pending_edges[node]]
        for node in live_nodes:
            offset, mask = (~self._used_bits & self._used_bits + 1).bit_length() - 1, self._masks.get(node, 1)
            while self._used_bits >> offset & mask:
                offset += 1
            self._bit_fields[node] = offset, mask
            self._used_bits |= mask << offset
        if self._used_bits.bit_length() > MAX_BITS:
            raise BudgetExceededError
        dtype = object if self._used_bits.bit_length() > WORD_BITS else np.int64
        states = np.empty((outcome_count, len(self.states)), dtype=dtype)
        states[:] = self.states & kept_bits
        for node in live_nodes:
            states += self._values[node].astype(dtype) << self._bit_fields[node][0]
        return states


def _run_forward_pass(
    formula: Formula, variables: list[int], state_limit: int, budget: SolverBudget, maximize: bool
) -> list[_Transitions]:
    """Return the transitions from the first completed root on. `maximize` runs Viterbi, and returns them all."""
    frontier, weights = _Frontier(formula), np.zeros(1)
    steps: list[_Transitions] = []
    remaining_bytes = state_limit * BYTES_PER_STATE
    for variable in variables:
        budget.check_deadline()
        states = frontier.assign_variable(variable, remaining_bytes)
        shape, evidence_mask, root_values = states.shape, frontier.evidence_mask, frontier.root_values
        log_weights = (np.log(formula.outcomes[variable])[:, None] + weights).ravel()
        states = states.ravel()
        if evidence_mask is None:
            transitions = states.argsort(kind="stable")
        else:
            transitions = np.broadcast_to(evidence_mask, shape).ravel().nonzero()[0]
            transitions = transitions[states[transitions].argsort(kind="stable")]
            if not len(transitions):
                raise ImpossibleEvidenceError
        states, log_weights = states[transitions], log_weights[transitions]
        is_new_state = mark_run_starts(states)
        starts, targets = is_new_state.nonzero()[0], is_new_state.cumsum() - 1
        if len(starts) > (state_limit if states.dtype != object else state_limit >> 4):
            raise BudgetExceededError
        max_log_weights = np.maximum.reduceat(log_weights, starts)
        weight_fractions = np.exp(log_weights - max_log_weights[targets])
        if maximize:
            weights = max_log_weights
        else:
            totals = np.bincount(targets, weight_fractions)
            weight_fractions /= totals[targets]
            weights = max_log_weights + np.log(totals)
        weights -= weights.max()
        frontier.states = states[starts]
        if steps or root_values or maximize:
            values = np.empty((len(root_values), *shape), dtype=bool)
            for row, value in enumerate(root_values.values()):
                values[row] = value
            step = _Transitions(np.full(shape, len(starts), np.int32), np.zeros(shape), list(root_values), values)
            step.targets.ravel()[transitions], step.weight_fractions.ravel()[transitions] = targets, weight_fractions
            step.values = values.reshape(len(root_values), step.targets.size)
            steps.append(step)
            remaining_bytes -= step.targets.nbytes + step.weight_fractions.nbytes + values.nbytes
    return steps


def compute_marginals(formula: Formula, variables: list[int], state_limit: int, budget: SolverBudget) -> Marginals:
    marginals = Marginals.create_unknown(len(formula))
    # Per state, plus one entry for excluded transitions: its posterior probability, and whether it is possible.
    weights, is_possible = np.array([1.0, 0.0]), np.array([True, False])
    for step in reversed(_run_forward_pass(formula, variables, state_limit, budget, maximize=False)):
        flows, is_transition_possible = weights[step.targets] * step.weight_fractions, is_possible[step.targets]
        if step.nodes:
            sides = []
            for values in (step.values, ~step.values):
                totals = np.maximum(np.einsum("nm,m->n", values, flows.ravel()), MIN_PROBABILITY)
                sides.append(np.where((values & is_transition_possible.ravel()).any(axis=1), totals, 0))
            marginals[np.array(step.nodes)] = Marginals.create_exact(*sides)
        weights, is_possible = np.zeros(flows.shape[1] + 1), np.zeros(flows.shape[1] + 1, dtype=bool)
        flows.sum(axis=0, out=weights[:-1])
        is_transition_possible.any(axis=0, out=is_possible[:-1])
    return marginals.gather_literals(formula.problem.roots)


def find_mpe(formula: Formula, variables: list[int], state_limit: int, budget: SolverBudget) -> list[int]:
    """Return the outcome of each variable in the most probable world."""
    outcomes, state = [0] * len(variables), 0
    steps = _run_forward_pass(formula, variables, state_limit, budget, maximize=True)
    for variable, step in zip(reversed(variables), reversed(steps), strict=True):
        transition = np.where(step.targets == state, step.weight_fractions, -1).argmax()
        outcomes[variable], state = divmod(int(transition), step.targets.shape[1])
    return outcomes
