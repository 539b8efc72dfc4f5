"""The proof-based provenances, whose tag is the id of a DNF formula in a `DnfStore`.

A literal is `2 * event` in a proof and `2 * node` in the derivation graph, plus 1 if it is negated.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import group_rows
from neurodl.foreign.provenance import Provenance, TagReport
from neurodl.probability.graph.derivation_graph import FALSE, FLOAT32_TOLERANCE, TRUE
from neurodl.probability.provenances.dnf_store import FALSE_FORMULA, TRUE_FORMULA, DnfStore, SampledDnfStore
from neurodl.probability.provenances.exact import ExactProvenance
from neurodl.runtime.execution import Execution


class ProofSet(frozenset[frozenset[int]]):
    """The proofs of one tuple. Each is a set of tagged facts, which are numbered from 0."""

    def __repr__(self) -> str:
        proofs = (", ".join(map(str, proof)) for proof in sorted(map(sorted, self)))
        return "{" + ", ".join(f"{{{proof}}}" for proof in proofs) + "}"


class DnfProvenance(Provenance):
    def __init__(self, execution: Execution, k: int | None) -> None:
        super().__init__(execution)
        self.formulas = DnfStore(execution, k)

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        groups = np.arange(len(weights)) if groups is None else group_rows([groups], len(groups))[0]
        return self.formulas.add_events(weights, groups)

    def create_true_tags(self, count: int) -> np.ndarray:
        return np.full(count, TRUE_FORMULA)

    def conjoin_tags(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        table = np.stack(operands)
        if len(operands) > 2:
            # Each conjunction truncates to k proofs, so the order of the operands must not depend on the rule's body.
            table = np.take_along_axis(table, self.formulas.get_content_hashes(table).argsort(axis=0), axis=0)
        return reduce(self.formulas.conjoin_formulas, table)

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        return self.formulas.disjoin_formulas(tags, groups, count)

    def create_recursive_tags(self, count: int) -> np.ndarray:
        return np.full(count, FALSE_FORMULA)

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        """The recursion terminates, because a row changes only to better proofs, of which there are finitely many."""
        rows, groups = np.unique(rows, return_inverse=True)
        previous = stored[rows]
        groups = np.concatenate([np.arange(len(rows)), groups])
        stored[rows] = self.formulas.disjoin_formulas(np.concatenate([previous, derived]), groups, len(rows))
        return rows[self.formulas.get_digests(previous) != self.formulas.get_digests(stored[rows])]

    def get_viable_mask(self, tags: np.ndarray) -> np.ndarray:
        return tags != FALSE_FORMULA

    def get_priorities(self, stored: np.ndarray) -> np.ndarray:
        return -self.formulas.get_costs(stored)


class AllProofsProvenance(DnfProvenance):
    name, report_kind, supports_negation = "proofs", "proofs", False

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution, None)

    def report_tags(self, tags: np.ndarray) -> TagReport:
        proofs = self.formulas.get_proofs(tags)
        formulas = proofs.group_by_formula((proofs.literals >> 1).tolist(), len(tags))
        sets = (ProofSet(map(frozenset, formula)) for formula in formulas)
        return TagReport(self.get_viable_mask(tags), np.fromiter(sets, dtype=object, count=len(tags)))


class TopKProofsProvenance(DnfProvenance):
    """Keeps the `k` most probable proofs, and reports the exact probability of their disjunction."""

    name, distributive, drops_zero_weights = "topkproofs", False, True

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution, execution.options.k)
        self._exact = ExactProvenance(execution)
        # Per event: its literal in the derivation graph of `_exact`.
        self._leaves = ColumnBuffer(1)

    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        if groups is None:
            leaves = self._exact.create_events(weights)
        else:
            # A group that sums above 1 is not a distribution. Its members never share a proof, but they are counted as
            # independent events with probabilities below 1.
            exceeds_one = np.bincount(groups, weights)[groups] > 1 + FLOAT32_TOLERANCE
            leaves = np.empty(len(weights), dtype=np.int64)
            valid_groups = group_rows([groups[~exceeds_one]], len(groups) - exceeds_one.sum())[0]
            leaves[~exceeds_one] = self._exact.create_events(weights[~exceeds_one], valid_groups)
            leaves[exceeds_one] = self._exact.create_events(np.minimum(weights[exceeds_one], np.nextafter(1, 0)))
        self._leaves.append_rows([leaves], len(leaves))
        formulas = super().create_events(weights, groups)
        return np.select([leaves == FALSE, leaves == TRUE], [FALSE_FORMULA, TRUE_FORMULA], formulas)

    def name_events(self, tags: np.ndarray, names: Callable[[], np.ndarray]) -> None:
        self.formulas.set_event_hashes(tags, names().view(np.int64))

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        return self.formulas.negate_formulas(tags)

    def report_tags(self, tags: np.ndarray) -> TagReport:
        return self._exact.report_tags(self._to_graph_literals(tags))

    def get_relative_probabilities(self, tags: np.ndarray) -> np.ndarray | None:
        return self._exact.get_relative_probabilities(self._to_graph_literals(tags))

    def _to_graph_literals(self, tags: np.ndarray) -> np.ndarray:
        exact, (formulas, inverse) = self._exact, np.unique(tags, return_inverse=True)
        proofs = self.formulas.get_proofs(formulas)
        negations = self._leaves.columns[0][proofs.literals >> 1] ^ (~proofs.literals & 1)
        conjunctions = exact.negate_tags(exact.disjoin_groups(negations, proofs.proof_ids, len(proofs.formula_ids)))
        return exact.disjoin_groups(conjunctions, proofs.formula_ids, len(formulas))[inverse]


class SampledProofsProvenance(TopKProofsProvenance):
    name, drops_zero_weights = "diffsamplekproofs", False

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self.formulas = SampledDnfStore(execution, execution.options.k, execution.options.seed)


class TopBottomKClausesProvenance(TopKProofsProvenance):
    """Keeps a negation in conjunctive normal form (CNF) until it is combined with a DNF formula.

    The tag of a negation is the bitwise complement of the negated formula's id, and so is negative.
    """

    name = "topbottomkclauses"

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        return np.select([tags == FALSE_FORMULA, tags == TRUE_FORMULA], [TRUE_FORMULA, FALSE_FORMULA], ~tags)

    def conjoin_tags(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        table = np.stack(operands)
        is_cnf = ((table < 0) | (table == TRUE_FORMULA)).all(axis=0)
        count = int(is_cnf.sum())
        result = np.empty(len(is_cnf), dtype=np.int64)
        negations, rows = self.negate_tags(table[:, is_cnf].ravel()), np.tile(np.arange(count), len(operands))
        result[is_cnf] = self.negate_tags(self.formulas.disjoin_formulas(negations, rows, count))
        result[~is_cnf] = super().conjoin_tags(list(self._to_dnf(table[:, ~is_cnf])))
        return result

    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        is_nonfalse = tags != FALSE_FORMULA
        tags, groups = tags[is_nonfalse], groups[is_nonfalse]
        is_singleton = np.bincount(groups, minlength=count)[groups] == 1
        result = super().disjoin_groups(self._to_dnf(tags[~is_singleton]), groups[~is_singleton], count)
        result[groups[is_singleton]] = tags[is_singleton]
        return result

    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        return super().add_derivations(stored, rows, self._to_dnf(derived))

    def _to_graph_literals(self, tags: np.ndarray) -> np.ndarray:
        return super()._to_graph_literals(np.where(tags < 0, ~tags, tags)) ^ (tags < 0)

    def _to_dnf(self, tags: np.ndarray) -> np.ndarray:
        tags, negated = tags.copy(), tags < 0
        if negated.any():
            tags[negated] = self.formulas.negate_formulas(~tags[negated])
        return tags
