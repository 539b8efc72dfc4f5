"""Formulas in disjunctive normal form (DNF), stored in flat arrays, with batched top-k operations.

A literal is `2 * event`, plus 1 if it is negated. A proof is a consistent set of literals. A formula is the integer id
of a list of proofs, sorted by descending probability.
"""

from itertools import pairwise

import numpy as np
from msgspec import Struct

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import concatenate_ranges, group_rows, mark_run_starts
from neurodl.errors import LimitError
from neurodl.runtime.execution import Execution
from neurodl.values.hashing import apply_splitmix64

# The formula without proofs, and the formula whose only proof is empty.
FALSE_FORMULA, TRUE_FORMULA = 0, 1

MAX_LITERALS = 50_000_000
# Conjunctions are multiplied out in blocks of about this many literals.
_BLOCK_LITERALS = 1 << 20
# A proof's cost is its negative log probability, in this unit. Sums of integers do not depend on their order.
_COST_UNIT = 2.0**-32


class ProofBatch(Struct, eq=False):
    """Proofs as flat arrays: `formula_ids` is per proof, and `proof_ids` is per element of `literals`."""

    formula_ids: np.ndarray
    proof_ids: np.ndarray
    literals: np.ndarray

    def group_by_formula[Item](self, items: list[Item], formula_count: int) -> list[list[list[Item]]]:
        """Nest `items`, which has one item per literal, by formula and then by proof."""
        proof_starts = self.proof_ids.searchsorted(np.arange(len(self.formula_ids) + 1)).tolist()
        formula_starts = self.formula_ids.searchsorted(np.arange(formula_count + 1)).tolist()
        proofs = [items[start:stop] for start, stop in pairwise(proof_starts)]
        return [proofs[start:stop] for start, stop in pairwise(formula_starts)]


class DnfStore:
    """An append-only store of formulas. If `k` is given, each keeps only its `k` most probable minimal proofs."""

    def __init__(self, execution: Execution, k: int | None) -> None:
        self._execution, self._k = execution, k
        self._events, self._proofs, self._formulas = ColumnBuffer(3), ColumnBuffer(2), ColumnBuffer(5)
        self._literals = ColumnBuffer(1)
        empty, constants = np.empty(0, dtype=np.int64), np.array([FALSE_FORMULA, TRUE_FORMULA])
        self._append_events(np.empty(0), empty)
        self._append_proofs(np.zeros(1, dtype=np.int64), empty)
        self._append_formulas(0 * constants, constants, constants, 0 * constants, np.array([np.inf, 0]))

    def _append_events(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Append events, and return their literals. The members of an exclusion group must be consecutive."""
        literals = 2 * (self._events.size + np.arange(len(weights)))
        self._events.append_rows([weights, self._events.size + groups, literals], len(weights))
        self._weight, self._group, self._event_hash = self._events.columns
        return literals

    def _append_proofs(self, lengths: np.ndarray, literals: np.ndarray) -> None:
        self._proofs.append_rows([self._literals.size + lengths.cumsum() - lengths, lengths], len(lengths))
        self._literals.append_rows([literals], len(literals))
        self._proof_start, self._proof_length = self._proofs.columns

    def _append_formulas(self, *columns: np.ndarray) -> None:
        self._formulas.append_rows(columns, len(columns[0]))
        self._first_proof, self._proof_count, self._digest, self._content_hash, self._cost = self._formulas.columns

    def get_digests(self, formulas: np.ndarray) -> np.ndarray:
        """Return hashes that are equal for formulas with the same proofs."""
        return self._digest[formulas]

    def get_content_hashes(self, formulas: np.ndarray) -> np.ndarray:
        """Like `get_digests`, but based on the events' content hashes, and so independent of their creation order."""
        return self._content_hash[formulas]

    def get_costs(self, formulas: np.ndarray) -> np.ndarray:
        """Return the cost of each formula's most probable proof."""
        return self._cost[formulas]

    def add_events(self, weights: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Add events, and return a formula for each. `groups` is ascending, and less than `len(weights)`."""
        indices, literals = np.arange(len(weights)), self._append_events(weights, groups)
        return self._store_best_proofs(ProofBatch(indices, indices, literals), len(weights), self._k)

    def set_event_hashes(self, formulas: np.ndarray, content_hashes: np.ndarray) -> None:
        """Set the tie-breaking hashes of the events in `formulas`, each of which is a constant or a single event."""
        proofs = self.get_proofs(formulas)
        formula_ids = proofs.formula_ids[proofs.proof_ids]
        self._event_hash[proofs.literals >> 1] = self._content_hash[formulas[formula_ids]] = content_hashes[formula_ids]

    def get_proofs(self, formulas: np.ndarray) -> ProofBatch:
        """Return the proofs of `formulas`, in order. The result's `formula_ids` are indices into `formulas`."""
        sizes = self._proof_count[formulas]
        proof_indices = concatenate_ranges(self._first_proof[formulas], sizes)
        return ProofBatch(np.arange(len(formulas)).repeat(sizes), *self._get_literals(proof_indices))

    def disjoin_formulas(self, formulas: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        is_nonfalse = formulas != FALSE_FORMULA
        formulas, groups = formulas[is_nonfalse], groups[is_nonfalse]
        result = np.full(count, FALSE_FORMULA)
        result[groups] = formulas
        has_siblings = np.bincount(groups, minlength=count)[groups] > 1
        if has_siblings.any():
            formulas, groups = formulas[has_siblings], groups[has_siblings]
            formula_ids, first_indices = group_rows([groups], len(groups))
            proofs = self.get_proofs(formulas)
            proofs.formula_ids = formula_ids[proofs.formula_ids]
            result[groups[first_indices]] = self._store_best_proofs(proofs, len(first_indices), self._k)
        return result

    def conjoin_formulas(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        lower, higher = np.minimum(left, right), np.maximum(left, right)
        result = np.where(lower == FALSE_FORMULA, FALSE_FORMULA, higher)
        rows = (lower > TRUE_FORMULA).nonzero()[0]
        if not len(rows):
            return result
        pairs, first_indices = group_rows([lower[rows], higher[rows]], len(rows))
        left, right = lower[rows[first_indices]], higher[rows[first_indices]]
        literal_counts = self._count_literals(left) * self._proof_count[right]
        literal_counts += self._count_literals(right) * self._proof_count[left]
        self._check_size(int(literal_counts.max()))
        block_starts = mark_run_starts(literal_counts.cumsum() // _BLOCK_LITERALS).nonzero()[0]
        blocks = np.split(np.arange(len(left)), block_starts[1:])
        result[rows] = np.concatenate([self._multiply_out(left[block], right[block]) for block in blocks])[pairs]
        return result

    def negate_formulas(self, formulas: np.ndarray) -> np.ndarray:
        """Return the negations of `formulas`: by De Morgan's laws one clause per proof, multiplied out to DNF."""
        distinct, inverse = np.unique(formulas, return_inverse=True)
        proofs = self.get_proofs(distinct)
        negated_literals = ProofBatch(proofs.proof_ids, np.arange(len(proofs.literals)), proofs.literals ^ 1)
        clauses = self._store_best_proofs(negated_literals, len(proofs.formula_ids), None)
        sizes = self._proof_count[distinct]
        starts, result = sizes.cumsum() - sizes, np.full(len(distinct), TRUE_FORMULA)
        for index in range(sizes.max(initial=0)):
            rows = (sizes > index).nonzero()[0]
            result[rows] = self.conjoin_formulas(result[rows], clauses[starts[rows] + index])
        # A single clause has not been through a conjunction, and so has not been truncated to `k` proofs yet.
        rows = (sizes == 1).nonzero()[0]
        result[rows] = self._store_best_proofs(self.get_proofs(result[rows]), len(rows), self._k)
        return result[inverse]

    def _hash_literals(self, literals: np.ndarray) -> np.ndarray:
        return self._event_hash[literals >> 1] ^ (literals & 1)

    def _get_literals(self, proofs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        lengths = self._proof_length[proofs]
        self._check_size(int(lengths.sum()))
        literals = self._literals.columns[0][concatenate_ranges(self._proof_start[proofs], lengths)]
        return np.arange(len(proofs)).repeat(lengths), literals

    def _count_literals(self, formulas: np.ndarray) -> np.ndarray:
        """Return the number of literals in each formula. No formula may be `FALSE_FORMULA`."""
        first = self._first_proof[formulas]
        last = first + self._proof_count[formulas] - 1
        return self._proof_start[last] + self._proof_length[last] - self._proof_start[first]

    def _multiply_out(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        widths = self._proof_count[right]
        sizes = self._proof_count[left] * widths
        formula_ids = np.arange(len(left)).repeat(sizes)
        rows, columns = np.divmod(concatenate_ranges(np.zeros_like(sizes), sizes), widths[formula_ids])
        left_literals = self._get_literals(self._first_proof[left][formula_ids] + rows)
        right_literals = self._get_literals(self._first_proof[right][formula_ids] + columns)
        proofs = ProofBatch(formula_ids, *map(np.append, left_literals, right_literals))
        return self._store_best_proofs(proofs, len(left), self._k)

    def _store_best_proofs(self, proofs: ProofBatch, count: int, k: int | None) -> np.ndarray:
        """Store and return `count` formulas of the consistent, distinct `proofs`; with `k`, the top-k minimal ones."""
        self._execution.check_limits("combining proofs")
        formula_ids, proof_count = proofs.formula_ids, len(proofs.formula_ids)
        proof_ids, literals, costs, is_consistent = self._simplify_proofs(proofs)
        lengths = np.bincount(proof_ids, minlength=proof_count)
        starts = lengths.cumsum() - lengths
        hashes = _hash_sets(literals, proof_ids, proof_count)
        content_hashes = _hash_sets(self._hash_literals(literals), proof_ids, proof_count)
        # This order puts a proof before its supersets, and makes equal proofs adjacent.
        order = np.lexsort((hashes, content_hashes, lengths, costs, formula_ids))
        order = order[is_consistent[order]]
        order = order[mark_run_starts(formula_ids[order]) | mark_run_starts(hashes[order])]
        if k is not None:
            order = _select_top_minimal(ProofBatch(formula_ids, proof_ids, literals), starts, lengths, order, k)
        formula_ids, lengths = formula_ids[order], lengths[order]
        sizes = np.bincount(formula_ids, minlength=count)
        first_indices = sizes.cumsum() - sizes
        best_costs = np.full(count, np.inf)
        is_nonempty = sizes > 0
        best_costs[is_nonempty] = costs[order[first_indices[is_nonempty]]]
        result, first_indices = self._formulas.size + np.arange(count), self._proofs.size + first_indices
        self._append_proofs(lengths, literals[concatenate_ranges(starts[order], lengths)])
        digests, formula_hashes = (_hash_sets(column[order], formula_ids, count) for column in (hashes, content_hashes))
        self._append_formulas(first_indices, sizes, digests, formula_hashes, best_costs)
        result[formula_ids[(lengths == 0) & (sizes[formula_ids] == 1)]] = TRUE_FORMULA
        result[sizes == 0] = FALSE_FORMULA
        return result

    def _simplify_proofs(self, proofs: ProofBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return `proof_ids` and `literals`, sorted and minimized, and each proof's cost and consistency."""
        proof_count = len(proofs.formula_ids)
        distinct = group_rows([proofs.proof_ids, proofs.literals], len(proofs.literals))[1]
        proof_ids, literals = proofs.proof_ids[distinct], proofs.literals[distinct]
        events, is_positive, is_proof_start = literals >> 1, literals & 1 == 0, mark_run_starts(proof_ids)
        # A segment is the literals of one proof that belong to one exclusion group.
        is_segment_start = is_proof_start | mark_run_starts(self._group[events])
        segment_ids = is_segment_start.cumsum() - 1
        positive_counts = np.bincount(segment_ids, is_positive)
        is_conflict = (positive_counts[segment_ids] > 1) | ~(is_proof_start | mark_run_starts(events))
        is_consistent = np.bincount(proof_ids[is_conflict], minlength=proof_count) == 0
        is_needed = is_positive | (positive_counts[segment_ids] == 0)
        mass = np.bincount(segment_ids, self._weight[events] * is_needed)
        probabilities = np.clip(np.where(positive_counts > 0, mass, 1 - mass), 1e-300, 1)
        costs = np.bincount(proof_ids[is_segment_start], np.rint(-np.log(probabilities) / _COST_UNIT), proof_count)
        return proof_ids[is_needed], literals[is_needed], costs, is_consistent

    def _check_size(self, literal_count: int) -> None:
        if literal_count > MAX_LITERALS:
            raise LimitError(
                f"the proofs of one operation have more than {MAX_LITERALS:,} facts in total; keep fewer with "
                "`--provenance topkproofs` and a small `-k`, or use `--provenance exact`"
            )


class SampledDnfStore(DnfStore):
    """Samples `k` proofs by probability, without replacement, by adding Gumbel noise to their costs.

    The noise is a hash of the proof and the seed, so that a recursion terminates.
    """

    def __init__(self, execution: Execution, k: int, seed: int) -> None:
        super().__init__(execution, k)
        self._hash_salt = int(np.random.default_rng(seed).integers(2**62))

    def _simplify_proofs(self, proofs: ProofBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        proof_ids, literals, costs, is_consistent = super()._simplify_proofs(proofs)
        hashes = _hash_sets(self._hash_literals(literals) + self._hash_salt, proof_ids, len(costs)).view(np.uint64)
        noise = np.log(-np.log(((hashes >> 12) + 0.5) * 2.0**-52))
        # The empty proof always holds, so it sorts first.
        return proof_ids, literals, np.where(hashes == 0, -np.inf, costs + noise / _COST_UNIT), is_consistent


def _select_top_minimal(
    proofs: ProofBatch, starts: np.ndarray, lengths: np.ndarray, order: np.ndarray, k: int
) -> np.ndarray:
    """Return each formula's first `k` proofs in `order` that are not supersets of an earlier proof."""
    formula_ids, literals = proofs.formula_ids, proofs.literals
    span = int(literals.max(initial=0)) + 1
    keys = np.append(proofs.proof_ids * span + literals, np.iinfo(np.int64).max)
    # A one-word Bloom filter per proof rejects most subset tests without comparing literals.
    bloom_filters = np.zeros(len(formula_ids), dtype=np.int64)
    np.bitwise_or.at(bloom_filters, proofs.proof_ids, 1 << (literals % 63))
    keep_mask, candidates = np.zeros(len(formula_ids), dtype=bool), order
    for _ in range(k):
        is_best = mark_run_starts(formula_ids[candidates])
        keep_mask[candidates[is_best]] = True
        best_proofs, candidates = candidates[is_best][is_best.cumsum() - 1][~is_best], candidates[~is_best]
        if not len(candidates):
            break
        indices = (bloom_filters[best_proofs] & ~bloom_filters[candidates] == 0).nonzero()[0]
        sizes = lengths[best_proofs[indices]]
        best_literals = literals[concatenate_ranges(starts[best_proofs[indices]], sizes)]
        search_keys = candidates[indices].repeat(sizes) * span + best_literals
        non_supersets = np.arange(len(indices)).repeat(sizes)[keys[keys.searchsorted(search_keys)] != search_keys]
        candidates = np.delete(candidates, np.delete(indices, non_supersets))
    return order[keep_mask[order]]


def _hash_sets(members: np.ndarray, set_ids: np.ndarray, count: int) -> np.ndarray:
    """Return an order-independent hash of each set: the sum of its members' SplitMix64 hashes."""
    hashes = np.zeros(count, dtype=np.int64)
    np.add.at(hashes, set_ids, apply_splitmix64(members.view(np.uint64).copy()).view(np.int64))
    return hashes
