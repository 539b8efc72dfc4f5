"""The base class of the provenances whose tags are literals of the derivation graph.

A literal is `2 * node`, plus 1 if it is negated.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from neurodl.errors import DataError
from neurodl.foreign.provenance import Provenance
from neurodl.probability.graph.derivation_graph import AND, EMPTY, FALSE, OR, TRUE, DerivationGraph
from neurodl.probability.graph.problem import ImpossibleEvidenceError, InferenceProblem, SolveFunction
from neurodl.runtime.execution import Execution

# The maximum depth to which `get_priorities` propagates probabilities through new gates.
MAX_PRIORITY_ROUNDS = 32
# The totals of a sum with at most this many terms can be enumerated, regardless of the amounts.
MAX_ENUMERATED_TERMS = 16


class GraphProvenance(Provenance):
    possible_worlds = True

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self.evidence = EMPTY
        self.evidence_texts: list[str] = []
        # Per node: the probability of its best derivation at the last call of `get_priorities`.
        self._best_probabilities = np.zeros(1)

    @cached_property
    def graph(self) -> DerivationGraph:
        return DerivationGraph()

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        return self.graph.add_events(weights, groups)

    def create_true_tags(self, count: int) -> np.ndarray:
        return np.full(count, TRUE)

    def conjoin_tags(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        return self.graph.add_conjunctions(operands)

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        return self.graph.add_disjunctions(tags, groups, count)

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        return tags ^ 1

    def create_recursive_tags(self, count: int) -> np.ndarray:
        return self.graph.add_empty_gates(count)

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        self.graph.add_pending_edges(stored[rows], derived)
        return rows[:0]

    def sum_subsets(
        self, tags: np.ndarray, amounts: np.ndarray, groups: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        from neurodl.probability.inference.convolution import MAX_OUTCOMES
        from neurodl.probability.inference.sum_gates import add_sum_gates

        if amounts.dtype == object:
            return None
        max_magnitudes = np.bincount(groups, np.abs(amounts.astype(np.float64)), count)
        limits = np.where(np.bincount(groups, minlength=count) <= MAX_ENUMERATED_TERMS, 2.0**61, MAX_OUTCOMES)
        if (max_magnitudes >= limits).any():
            return None
        return add_sum_gates(self.graph, tags, amounts.astype(np.int64), groups, count, self.execution)

    def get_priorities(self, stored: np.ndarray) -> np.ndarray:
        graph, previous_size = self.graph, len(self._best_probabilities)
        graph.commit_edges()
        new_values = np.where(graph.kind[previous_size:] > OR, 1, graph.weight[previous_size:])
        best = self._best_probabilities = np.append(self._best_probabilities, new_values)
        gates = graph.sort_unique(np.append(np.arange(previous_size, len(graph)), stored >> 1))
        gates = gates[(graph.degree[gates] > 0) & (graph.kind[gates] <= OR)]
        children, starts = graph.get_children(gates), graph.degree[gates].cumsum() - graph.degree[gates]
        for _ in range(MAX_PRIORITY_ROUNDS):
            child_values = np.abs((children & 1) - best[children >> 1])
            products, maxima = np.multiply.reduceat(child_values, starts), np.maximum.reduceat(child_values, starts)
            updated = np.where(graph.kind[gates] == AND, products, maxima)
            if np.array_equal(updated, best[gates]):
                break
            best[gates] = updated
        return np.abs((stored & 1) - best[stored >> 1])

    def get_viable_mask(self, tags: np.ndarray) -> np.ndarray | None:
        return None if tags.all() else tags != FALSE

    def add_evidence(self, tags: np.ndarray, text: str) -> None:
        self.evidence = np.append(self.evidence, tags[0])
        self.evidence_texts.append(text)

    def create_solver(self, is_quick: bool = False) -> SolveFunction:
        """Return a solver with a new budget. It is imported here, because plain Datalog never needs it."""
        from neurodl.probability.inference.solver import MarginalSolver

        return MarginalSolver(self.execution, is_quick).compute_marginals

    def is_contradictory(self, evidence: np.ndarray) -> bool:
        try:
            self.create_solver()(InferenceProblem(self.graph, EMPTY, evidence))
        except ImpossibleEvidenceError:
            return True
        return False

    def create_evidence_error(self) -> DataError:
        """Return an error that names the first observation that makes the evidence impossible."""
        evidence = self.evidence
        index = bisect_left(range(len(evidence) - 1), True, key=lambda i: self.is_contradictory(evidence[: i + 1]))
        is_impossible_alone = not index or self.is_contradictory(evidence[index : index + 1])
        suffix = "" if is_impossible_alone else ", given the evidence before it"
        return DataError(f"the evidence `{self.evidence_texts[index]}` is impossible{suffix}")
