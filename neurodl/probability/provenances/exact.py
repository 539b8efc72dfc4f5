"""The default provenance: exact possible-worlds probabilities or guaranteed bounds, memoized per graph node.

A literal is `2 * node`, plus 1 if it is negated.
"""

from collections.abc import Callable, Sized

import numpy as np

from neurodl.columns.hash_table import hash_keys
from neurodl.foreign.prediction_log import PredictionLog
from neurodl.foreign.provenance import TagReport
from neurodl.probability.graph.derivation_graph import LEAF, TRUE, DerivationGraph
from neurodl.probability.graph.problem import MIN_PROBABILITY, ImpossibleEvidenceError, InferenceProblem, Marginals
from neurodl.probability.graph.traversal import find_descendants
from neurodl.probability.provenances.graph_provenance import GraphProvenance
from neurodl.runtime.execution import Execution

# Results are rounded so that 0.1 + 0.2 within one exclusion group meets a threshold of 0.3.
SIGNIFICANT_DIGITS = 14
# Bounds are widened by this amount to cover floating-point error.
BOUND_TOLERANCE = 1e-12


class ExactProvenance(GraphProvenance):
    name = "exact"
    has_exact_negation = drops_zero_weights = True

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        # The cached marginals of each node, conditioned on the first `_evidence_count` evidence literals.
        self._node_marginals, self._evidence_count = Marginals.create_unknown(0), 0

    def share_tags(self, earlier: Sized | None) -> Sized | None:
        # Subclasses store per-event state outside the graph, which could not be shared.
        if type(self) is not ExactProvenance:
            return None
        if isinstance(earlier, DerivationGraph):
            self.graph = earlier
        return self.graph

    def name_events(self, tags: np.ndarray, names: Callable[[], np.ndarray]) -> None:
        if (log := self.execution.service(PredictionLog)).is_enabled:
            log.event_hashes.append((tags, names()))

    def set_event_bounds(self, tags: np.ndarray, bounds: np.ndarray, origin: str) -> None:
        # Subclasses use only the weights, and cannot report intervals.
        if type(self) is not ExactProvenance:
            return super().set_event_bounds(tags, bounds, origin)
        is_leaf = tags > TRUE
        self.graph.leaf_bounds.append_rows([tags[is_leaf] >> 1, *bounds[is_leaf].T], int(is_leaf.sum()))

    def get_possible_mask(self, tags: np.ndarray) -> np.ndarray:
        marginals = self.get_marginals(tags, is_quick=True)
        return (marginals.p_true > 0) | ~marginals.is_exact

    def report_tags(self, tags: np.ndarray) -> TagReport:
        marginals, from_event_bounds = self.get_marginals(tags), None
        if self.graph.leaf_bounds.size:
            from neurodl.probability.inference.interval_propagation import propagate_leaf_bounds

            was_exact = marginals.is_exact.copy()
            propagate_leaf_bounds(InferenceProblem(self.graph, tags, self.evidence), marginals, self.create_solver())
            from_event_bounds = was_exact & ~marginals.is_exact
        p_true, p_false, is_exact = marginals.p_true, marginals.p_false, marginals.is_exact
        values, is_possible = np.where(p_false > 0, np.minimum(p_true, 1), 1), (p_true > 0) | ~is_exact
        # The probability of an input fact is returned without rounding.
        computed_rows = (values != self.graph.weight[tags >> 1]).nonzero()[0]
        values[computed_rows] = _round_to_significant_digits(values[computed_rows])
        if is_exact.all():
            return TagReport(is_possible, values)
        lower = np.where(is_exact, values, np.where(p_true > MIN_PROBABILITY, p_true * (1 - BOUND_TOLERANCE), 0))
        upper = np.where(is_exact, values, np.minimum(1 - p_false + BOUND_TOLERANCE, 1))
        return TagReport(is_possible, np.where(is_exact, values, np.nan), lower, upper, from_event_bounds)

    def get_relative_probabilities(self, tags: np.ndarray) -> np.ndarray | None:
        """Return P(tag | at least one of `tags` holds) for each tag, or NaN where inference exceeds the budget."""
        evidence = np.append(self.evidence, self.graph.add_disjunctions(tags, np.zeros_like(tags), 1))
        marginals = self.create_solver()(InferenceProblem(self.graph, tags, evidence))
        return np.where(marginals.is_exact, marginals.p_true, np.nan)

    def compute_influence(self, tag: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tags of the events that `tag` depends on, and P(tag | event) - P(tag | not event) for each.

        Both terms are conditioned on the evidence. The difference is 0 for an event that the evidence determines, and
        NaN where inference exceeds the budget.
        """
        graph, tags = self.graph, np.array([tag])
        prior = self.get_marginals(tags)
        events = 2 * (find_descendants(graph, tags >> 1) & (graph.kind == LEAF)).nonzero()[0]
        if not prior.is_exact[0]:
            return events, np.full(len(events), np.nan)
        if min(prior.p_true[0], prior.p_false[0]) <= MIN_PROBABILITY:
            return events, np.zeros(len(events))
        # Bayes' rule gives P(tag | event) for all events from just P(events | tag) and P(events | not tag).
        solve = self.create_solver()
        given_true = solve(InferenceProblem(graph, events, np.append(self.evidence, tag)))
        given_false = solve(InferenceProblem(graph, events, np.append(self.evidence, tag ^ 1)))
        joint_true = prior.p_true[0] * np.stack([given_true.p_true, given_true.p_false])
        joint_false = prior.p_false[0] * np.stack([given_false.p_true, given_false.p_false])
        with np.errstate(invalid="ignore"):
            p_given_event, p_given_no_event = joint_true / (joint_true + joint_false)
        influences = np.nan_to_num(p_given_event - p_given_no_event)
        return events, np.where(given_true.is_exact & given_false.is_exact, influences, np.nan)

    def get_marginals(self, tags: np.ndarray, is_quick: bool = False) -> Marginals:
        """Return the marginals of `tags`, and solve only the nodes that have no exact marginal in the cache."""
        graph = self.graph
        graph.commit_edges()
        has_new_evidence = len(self.evidence) > self._evidence_count
        if has_new_evidence or len(self._node_marginals.is_exact) < len(graph):
            previous, self._node_marginals = self._node_marginals, Marginals.create_unknown(2 * len(graph))
            if not has_new_evidence:
                self._node_marginals[np.arange(len(previous.is_exact))] = previous
        nodes = tags >> 1
        nodes = graph.sort_unique(nodes[~self._node_marginals.is_exact[nodes]])
        if len(nodes) or has_new_evidence:
            problem = InferenceProblem(graph, 2 * nodes, self.evidence)
            try:
                self._node_marginals[nodes] = self.create_solver(is_quick)(problem)
            except ImpossibleEvidenceError:
                raise self.create_evidence_error() from None
            self._evidence_count = len(self.evidence)
        return self._node_marginals.gather_literals(tags)


class ContentHashedProvenance(ExactProvenance):
    """Identifies events by content hashes, so that samples and ties do not depend on the order of creation."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self._event_hashes: list[tuple[np.ndarray, np.ndarray]] = []

    def name_events(self, tags: np.ndarray, names: Callable[[], np.ndarray]) -> None:
        self._event_hashes.append((tags >> 1, names().view(np.int64)))

    def hash_leaves(self, leaves: np.ndarray) -> np.ndarray:
        """Return a hash of each leaf's row and weight."""
        hashes = np.zeros(len(self.graph), dtype=np.int64)
        for nodes, event_hashes in self._event_hashes:
            hashes[nodes] = event_hashes
        return hash_keys([hashes[leaves], self.graph.weight[leaves].view(np.int64)], 64)


def _round_to_significant_digits(values: np.ndarray) -> np.ndarray:
    """Round `values` to `SIGNIFICANT_DIGITS` where the scale is an exact float. Underflowed values become 0."""
    decimal_count = SIGNIFICANT_DIGITS - 1 - np.floor(np.log10(np.maximum(values, MIN_PROBABILITY)))
    scales = 10.0 ** np.minimum(decimal_count, 22)
    return np.where(decimal_count <= 22, np.rint(values * scales) / scales, np.where(values > 1e-318, values, 0))
