"""The derivation graph: a Boolean circuit over random events, stored as append-only column arrays.

A literal is `2 * node`, plus 1 if it is negated. A cycle denotes its least fixpoint, and never passes through a
negated literal or a SUM gate.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import argsort_rows, concatenate_ranges, group_rows, mark_run_starts

# A SUM gate adds the amounts of its true children. Its only parents are EQUALS gates, one per total.
LEAF, AND, OR, SUM, EQUALS = range(5)
# Node 0 is an OR gate without children, so its two literals are the constants.
FALSE, TRUE = 0, 1
EMPTY = np.empty(0, dtype=np.int64)
# The rounding error in the sum of an exclusion group of float32 weights, such as a network's softmax.
FLOAT32_TOLERANCE = 1e-6


class DerivationGraph:
    """Nodes are leaves or gates. Each leaf belongs to a random variable, which makes at most one of its leaves true."""

    kind: np.ndarray
    degree: np.ndarray
    # A leaf's variable, an EQUALS gate's total, or the offset of a SUM gate's amounts.
    value: np.ndarray
    # A leaf's probability, which is never 0.
    weight: np.ndarray
    # Per variable: the range of its consecutive leaves, and the probability that none of them is true.
    first_leaf: np.ndarray
    leaf_count: np.ndarray
    remainder: np.ndarray

    def __init__(self) -> None:
        self._nodes, self._variables = ColumnBuffer(5), ColumnBuffer(3)
        self._children, self._amounts = ColumnBuffer(1), ColumnBuffer(1)
        self._pending_edges: list[tuple[np.ndarray, np.ndarray]] = []
        # Rows (leaf, lower, upper, unassigned) for the leaves whose weights are estimates.
        self.leaf_bounds = ColumnBuffer(4)
        self._append_variables(EMPTY, EMPTY, np.empty(0))
        self.add_empty_gates(1)

    def __len__(self) -> int:
        return self._nodes.size

    def find_nodes(self, kind: int) -> np.ndarray:
        return (self.kind == kind).nonzero()[0]

    def get_children(self, nodes: np.ndarray) -> np.ndarray:
        """Return the child literals of `nodes`, concatenated."""
        return self._children.columns[0][concatenate_ranges(self._start[nodes], self.degree[nodes])]

    def get_edges(self, nodes: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the parent node and the child literal of each edge from `nodes`, or from all nodes."""
        if nodes is None:
            nodes = self.degree.nonzero()[0]
        return nodes.repeat(self.degree[nodes]), self.get_children(nodes)

    def get_amounts(self, sums: np.ndarray) -> np.ndarray:
        """Return the amount of each literal in `get_children(sums)`."""
        return self._amounts.columns[0][concatenate_ranges(self.value[sums], self.degree[sums])]

    def get_leaves(self, variables: np.ndarray) -> np.ndarray:
        return concatenate_ranges(self.first_leaf[variables], self.leaf_count[variables])

    def to_arrays(self) -> list[np.ndarray]:
        """Return arrays that are equal for graphs with the same nodes, edges and weights."""
        amounts = self.get_amounts(self.find_nodes(SUM))
        return [self.kind, self.degree, self.value, self.weight, self.remainder, self.get_edges()[1], amounts]

    def add_variables(self, weights: np.ndarray, leaf_counts: np.ndarray, remainders: np.ndarray) -> np.ndarray:
        """Add variables with `leaf_counts` leaves each, and return the literals of the leaves."""
        variables = len(self.first_leaf) + np.arange(len(remainders))
        self._append_variables(len(self) + leaf_counts.cumsum() - leaf_counts, leaf_counts, remainders)
        return self._append_nodes(len(weights), LEAF, value=variables.repeat(leaf_counts), weight=weights)

    def add_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Add a variable per exclusion group, or per weight, and return the literals. 0 and 1 become constants."""
        remainders = 1 - weights if groups is None else _compute_remainders(weights, groups)
        groups = np.arange(len(weights)) if groups is None else groups
        is_possible = weights > 0
        leaf_counts = np.bincount(groups[is_possible], minlength=len(remainders))
        is_uncertain = leaf_counts + (remainders > 0) > 1
        is_leaf = is_possible & is_uncertain[groups]
        literals = np.where(is_possible, TRUE, FALSE)
        literals[is_leaf] = self.add_variables(weights[is_leaf], leaf_counts[is_uncertain], remainders[is_uncertain])
        return literals

    def add_gates(
        self, kind: int | np.ndarray, degrees: np.ndarray, children: np.ndarray, value: np.ndarray | int = 0
    ) -> np.ndarray:
        starts = _append_segments(self._children, degrees, children)
        return self._append_nodes(len(degrees), kind, starts, degrees, value)

    def add_sums(self, degrees: np.ndarray, children: np.ndarray, amounts: np.ndarray) -> np.ndarray:
        return self.add_gates(SUM, degrees, children, _append_segments(self._amounts, degrees, amounts))

    def copy_subgraph(
        self, nodes: np.ndarray, children: np.ndarray, copy_ids: np.ndarray | None = None
    ) -> DerivationGraph:
        """Return a graph of `nodes`, renumbered from 1, whose child literals are `children`.

        The leaves of a variable must be adjacent and ascending in `nodes`. Omitted leaves are added to the variable's
        remainder. A variable is copied once for each distinct value of `copy_ids`, which is per node.
        """
        copy = DerivationGraph()
        kind, degree, value, weight = (a[nodes] for a in (self.kind, self.degree, self.value, self.weight))
        leaves = (kind == LEAF).nonzero()[0]
        variables = value[leaves]
        starts = mark_run_starts(variables)
        if copy_ids is not None:
            starts |= mark_run_starts(copy_ids[leaves])
        value[leaves] = starts.cumsum() - 1
        starts = starts.nonzero()[0]
        leaf_counts = np.diff(starts, append=len(leaves))
        remainders = self.compute_none_probabilities(nodes[leaves], leaf_counts)
        copy._append_variables(leaves[starts] + 1, leaf_counts, remainders)
        sums = (kind == SUM).nonzero()[0]
        if len(sums):
            value[sums] = _append_segments(copy._amounts, degree[sums], self.get_amounts(nodes[sums]))
        copy._append_nodes(len(nodes), kind, _append_segments(copy._children, degree, children), degree, value, weight)
        return copy

    def compute_none_probabilities(self, leaves: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return the probability that no leaf is true, for each segment of `counts` leaves of one variable."""
        starts = counts.cumsum() - counts
        variables = self.value[leaves[starts]]
        is_partial, remainders = counts < self.leaf_count[variables], self.remainder[variables]
        if not is_partial.any():
            return remainders
        probabilities = np.where(is_partial, 1 - np.add.reduceat(self.weight[leaves], starts), remainders)
        # `1 - sum` loses precision when it is small, so add the weights of the other outcomes instead.
        segments = (is_partial & (probabilities < 0.25)).nonzero()[0]
        if len(segments):
            variables, counts = variables[segments], counts[segments]
            leaf_counts = self.leaf_count[variables]
            weights, offsets = self.weight[self.get_leaves(variables)], leaf_counts.cumsum() - leaf_counts
            listed_leaves = leaves[concatenate_ranges(starts[segments], counts)]
            weights[listed_leaves + (offsets - self.first_leaf[variables]).repeat(counts)] = 0
            probabilities[segments] = self.remainder[variables] + np.add.reduceat(weights, offsets)
        return probabilities

    def add_conjunctions(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        table = np.stack(operands, axis=1)
        is_needed = table != TRUE
        # If at most one operand is not TRUE, the highest literal is the result.
        result = np.maximum.reduce(operands)
        is_false = np.minimum.reduce(operands) == FALSE
        rows = (np.add.reduce([operand > TRUE for operand in operands]) > 1).nonzero()[0]
        if len(rows):
            table, is_needed = table[rows], is_needed[rows]
            for index in range(1, len(operands)):
                previous, literals = table[:, index - 1], table[:, index]
                is_false[rows] |= self._are_exclusive(previous, literals)
                is_needed[:, index] &= previous != literals
            degrees = np.add.reduce(list(is_needed.T))
            needs_gate = (degrees > 1) & ~is_false[rows]
            result[rows[needs_gate]] = self.add_gates(AND, degrees[needs_gate], table[is_needed & needs_gate[:, None]])
        result[is_false] = FALSE
        return result

    def add_disjunctions(self, literals: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        result = np.full(count, FALSE)
        result[groups[literals == TRUE]] = TRUE
        is_needed = (literals > TRUE) & (result[groups] == FALSE)
        literals, groups = literals[is_needed], groups[is_needed]
        result[groups] = literals
        degrees = np.bincount(groups, minlength=count)
        needs_gate = degrees > 1
        has_gate = needs_gate[groups]
        literals, groups = literals[has_gate], groups[has_gate]
        if len(groups):
            result[needs_gate] = self.add_gates(OR, degrees[needs_gate], literals[argsort_rows([groups], len(groups))])
        return result

    def add_empty_gates(self, count: int) -> np.ndarray:
        """Add `count` OR gates, whose children `add_pending_edges` supplies later, and return their literals."""
        return self._append_nodes(count, OR)

    def add_pending_edges(self, parents: np.ndarray, children: np.ndarray) -> None:
        """Add `children` to literals from `add_empty_gates`. The edges take effect at the next `commit_edges`."""
        self._pending_edges.append((parents >> 1, children.copy()))

    def commit_edges(self) -> None:
        if not self._pending_edges:
            return
        parents, children = (np.concatenate(chunks) for chunks in zip(*self._pending_edges, strict=True))
        self._pending_edges = []
        old_parents, old_children = self.get_edges(self.sort_unique(parents[self.degree[parents] > 0]))
        parents, children = np.append(old_parents, parents), np.append(old_children, children)
        first_indices = group_rows([parents, children], len(parents))[1]
        parents, children = parents[first_indices], children[first_indices]
        starts = mark_run_starts(parents).nonzero()[0]
        self.set_children(parents[starts], np.diff(starts, append=len(parents)), children)

    def set_children(self, gates: np.ndarray, degrees: np.ndarray, children: np.ndarray) -> None:
        self._start[gates] = _append_segments(self._children, degrees, children)
        self.degree[gates] = degrees

    @contextmanager
    def hide_children(self, nodes: np.ndarray) -> Iterator[None]:
        """Remove the children of `nodes` for the duration of the context."""
        degrees, self.degree[nodes] = self.degree[nodes], 0
        try:
            yield
        finally:
            self.degree[nodes] = degrees

    def replace_nodes(self, nodes: np.ndarray, literals: np.ndarray) -> None:
        """Make each node equivalent to its literal. Either all or none of a variable's leaves must be replaced."""
        self.kind[nodes] = OR
        self.set_children(nodes, np.ones(len(nodes), dtype=np.int64), literals)

    def sort_unique(self, nodes: np.ndarray) -> np.ndarray:
        """Return the distinct `nodes` in ascending order."""
        if 8 * len(nodes) > len(self):
            seen = np.zeros(len(self), dtype=bool)
            seen[nodes] = True
            return seen.nonzero()[0]
        nodes = np.sort(nodes)
        return nodes[mark_run_starts(nodes)]

    def _are_exclusive(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return a mask of the pairs that are complementary literals, or different leaves of one variable."""
        left_nodes, right_nodes = left >> 1, right >> 1
        are_leaves = (self.kind[left_nodes] == LEAF) & (self.kind[right_nodes] == LEAF) & ((left | right) & 1 == 0)
        have_same_variable = are_leaves & (self.value[left_nodes] == self.value[right_nodes])
        return (left == right ^ 1) | (have_same_variable & (left_nodes != right_nodes))

    def _append_variables(self, first_leaves: np.ndarray, leaf_counts: np.ndarray, remainders: np.ndarray) -> None:
        self._variables.append_rows([first_leaves, leaf_counts, remainders], len(remainders))
        self.first_leaf, self.leaf_count, self.remainder = self._variables.slice_columns(0, self._variables.size)

    def _append_nodes(
        self,
        count: int,
        kind: int | np.ndarray,
        start: np.ndarray | int = 0,
        degree: np.ndarray | int = 0,
        value: np.ndarray | int = 0,
        weight: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        first_node, integers = len(self), (np.asarray(column, np.int64) for column in (start, degree, value))
        self._nodes.append_rows([np.asarray(kind, np.int8), np.asarray(weight), *integers], count)
        self.kind, self.weight, self._start, self.degree, self.value = self._nodes.slice_columns(0, first_node + count)
        return np.arange(2 * first_node, 2 * (first_node + count), 2)


def _append_segments(buffer: ColumnBuffer, lengths: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Append `items` to `buffer`, and return the offset of each segment of the given `lengths`."""
    starts = buffer.size + lengths.cumsum() - lengths
    buffer.append_rows([items.astype(np.int64, copy=False)], len(items))
    return starts


def _compute_remainders(weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the probability that no member of each group holds, or 0 if it is within rounding error of 0."""
    sizes = np.bincount(groups)
    remainders = 1 - np.bincount(groups, weights)
    float64_counts = np.bincount(groups, weights != weights.astype(np.float32))
    tolerances = np.where(float64_counts > 0, sizes * np.finfo(np.float64).eps, FLOAT32_TOLERANCE)
    return np.where(remainders > np.where(sizes > 1, tolerances, 0), remainders, 0.0)
