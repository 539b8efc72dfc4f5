"""Differentiable top-k provenances, which select `k` proofs per sample and compute their exact probability.

A literal is `2 * event` in a proof and `2 * node` in the derivation graph, plus 1 if it is negated.
"""

from collections.abc import Callable

import numpy as np
import torch

from neurodl.nn.circuit.layered_circuit import ArithmeticCircuit
from neurodl.nn.circuit.shannon_expansion import MAX_EXPANDED_PROOFS, add_shannon_expansions
from neurodl.nn.lru_cache import LruCache
from neurodl.nn.provenances.exact import DifferentiableExact, DifferentiableProvenance
from neurodl.probability.graph.derivation_graph import FALSE, TRUE
from neurodl.probability.provenances.dnf_store import FALSE_FORMULA, TRUE_FORMULA, SampledDnfStore
from neurodl.probability.provenances.proofs import DnfProvenance, TopBottomKClausesProvenance, TopKProofsProvenance
from neurodl.runtime.execution import Execution


class DifferentiableTopK(DifferentiableProvenance, TopKProofsProvenance):
    """Proofs of probability 0 are kept if there are fewer than `k` better ones, because they have gradients."""

    _exact: DifferentiableExact

    def __init__(self, execution: Execution, circuits: LruCache[ArithmeticCircuit]) -> None:
        super().__init__(execution)
        self._exact = DifferentiableExact(execution, circuits)
        self.slots = self._exact.slots
        self.slots.depends_on_values = True

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        probabilities, leaf_groups = self.slots.resolve_weights(weights), groups
        if groups is not None:
            # The members of a group that sums above 1 never share a proof, but are counted as independent.
            exceeds_one = np.bincount(groups, probabilities)[groups] > 1 + self.slots.batch.tolerance
            leaf_groups = (exceeds_one | (np.diff(groups, prepend=-1) > 0)).cumsum() - 1
        leaves = self._exact.create_events(weights, leaf_groups)
        self._leaves.append_rows([leaves], len(leaves))
        proofs = DnfProvenance.create_events(self, probabilities, groups)
        return np.select([leaves == FALSE, leaves == TRUE], [FALSE_FORMULA, TRUE_FORMULA], proofs)

    def get_possible_mask(self, tags: np.ndarray) -> np.ndarray:
        return self.report_tags(tags).present if self.prunes_by_value else self.get_viable_mask(tags)

    def compile_circuit(self, tags: np.ndarray) -> ArithmeticCircuit:
        # Under `DifferentiableKClauses`, a negative tag is the bitwise complement of the negated formula.
        distinct, inverse = np.unique(tags, return_inverse=True)
        proofs, graph = self.formulas.get_proofs(np.maximum(distinct, ~distinct)), self._exact.graph
        if np.bincount(proofs.formula_ids).max(initial=0) > MAX_EXPANDED_PROOFS:
            return self._exact.compile_circuit(self._to_graph_literals(tags))
        proofs.literals = self._leaves.columns[0][proofs.literals >> 1] ^ (proofs.literals & 1)
        variables, weights = np.arange(len(graph.leaf_count)), np.zeros(len(graph), dtype=np.int64)
        builder, weights[graph.get_leaves(variables)], remainders = self._exact.create_builder(variables)
        roots = add_shannon_expansions(builder, graph, weights, remainders, proofs, distinct < 0)
        return builder.build_circuit(roots[inverse])

    def get_slot_proofs(self, tags: np.ndarray) -> list[list[list[tuple[bool, int]]]]:
        """Return each tag's proofs, most probable first, as lists of (is_true, slot). A constant has slot -1."""
        proofs = self.formulas.get_proofs(tags)
        slots = self._exact.get_leaf_slots(self._leaves.columns[0][proofs.literals >> 1] >> 1)
        facts = zip((proofs.literals & 1 == 0).tolist(), slots.tolist(), strict=True)
        return proofs.group_by_formula(list(facts), len(tags))


class DifferentiableKClauses(DifferentiableTopK, TopBottomKClausesProvenance):
    """The differentiable form of `topbottomkclauses`."""


class DifferentiableSampleK(DifferentiableTopK):
    def __init__(self, execution: Execution, circuits: LruCache[ArithmeticCircuit]) -> None:
        super().__init__(execution, circuits)
        self.formulas = SampledDnfStore(execution, execution.options.k, int(torch.randint(2**62, (), device="cpu")))

    def name_events(self, tags: np.ndarray, names: Callable[[], np.ndarray]) -> None:
        """Ignore the content hashes: all samples of a batch would share them, and so would sample the same proofs."""
