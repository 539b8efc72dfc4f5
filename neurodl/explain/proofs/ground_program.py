"""`GroundProgram`: the derivations of a fact as a hypergraph in CSR arrays, with two proof searches over it.

Facts, derivations and events are each numbered from 0. A derivation proves its head fact from its premises, which are
facts, and its events, which are the uncertain leaves.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from neurodl.columns.groups import group_rows
from neurodl.columns.index import CsrIndex
from neurodl.columns.table import Table
from neurodl.explain.instrumentation import InstrumentedProgram, Probe
from neurodl.explain.proofs.witnesses import Premise, ProofGoal, ProofLeaf, Witness, WitnessProbes
from neurodl.ir.terms import Const, Term
from neurodl.probability.provenances.dnf_store import FALSE_FORMULA, TRUE_FORMULA, DnfStore

UNPROVED = -1


class _Edges(CsrIndex):
    """Directed edges, indexed by their sources in `range(source_count)`."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray, source_count: int) -> None:
        super().__init__(sources, source_count)
        self.targets = targets[self.order]


class GroundProgram:
    """Built from evaluated probes. `heads` has the fact of each derivation, and `tags` the tag of each event."""

    def __init__(self, probes: InstrumentedProgram, witness_probes: WitnessProbes) -> None:
        self.probes, self._witnesses = probes, witness_probes.witnesses
        self.first_fact: dict[ProofGoal, int] = {}
        self.fact_count = 0
        for goal in witness_probes.goals:
            probes.sort_probe(goal.demand)
            self.first_fact[goal] = self.fact_count
            self.fact_count += goal.demand.table.size
        heads = []
        for witness in self._witnesses:
            probes.sort_probe(witness.probe)
            heads.append(self.find_facts(witness.probe, witness.goal, witness.head))
        self.heads = _concatenate_indices(heads)
        self._first_derivation = np.cumsum([0, *map(len, heads)]).tolist()
        self.derivation_counts = np.bincount(self.heads, minlength=self.fact_count)
        # For each item of a witness, its fact or event in each derivation. A certain leaf has no entry.
        self.targets: dict[Premise | ProofLeaf, np.ndarray] = {}
        self._leaves: dict[ProofLeaf, Witness] = {}
        self.tags = self._number_items()
        derivations, premises = self._get_edges(Premise)
        self._premises = _Edges(derivations, premises, len(self.heads))
        self._premise_users = _Edges(premises, derivations, self.fact_count)
        self._event_users, self._events = self._get_edges(ProofLeaf)

    def locate_derivation(self, derivation: int) -> tuple[Witness, int]:
        """Return the witness of `derivation`, and its row in the witness's probe."""
        index = bisect_right(self._first_derivation, derivation) - 1
        return self._witnesses[index], derivation - self._first_derivation[index]

    def find_first_use(self, event: int) -> tuple[Witness, int, ProofLeaf]:
        """Return the witness, row and leaf of the first occurrence of the input event `event`."""
        leaf = next(leaf for leaf in self._leaves if leaf.is_input and event in self.targets[leaf])
        return self._leaves[leaf], int((self.targets[leaf] == event).argmax()), leaf

    def get_input_events(self) -> np.ndarray:
        """Return the events of facts, tagged rules and predicates' answers, but not of negations and aggregates."""
        return np.unique(_concatenate_indices([self.targets[leaf] for leaf in self._leaves if leaf.is_input]))

    def find_facts(self, probe: Probe, goal: ProofGoal, args: Sequence[Term]) -> np.ndarray:
        """For each row of `probe`, return the number of the fact `args` of `goal`, or -1."""
        rows = self._join_probes(probe, goal.get_open_terms(args), goal.demand)
        return np.where(rows < 0, rows, rows + self.first_fact[goal])

    def find_shortest_proofs(self, allowed_mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each fact's derivation in a proof of minimum height, and that height, by breadth-first search.

        The proofs use only the events in `allowed_mask`. A fact without such a proof gets `UNPROVED`.
        """
        unproved_counts = self._premises.sizes.copy()
        unproved_counts[self._event_users[~allowed_mask[self._events]]] += 1
        derivations, heights = np.full(self.fact_count, UNPROVED), np.zeros(self.fact_count, dtype=np.int64)
        ready, height = (unproved_counts == 0).nonzero()[0], 0
        while len(ready := ready[derivations[self.heads[ready]] == UNPROVED]):
            self.probes.execution.check_limits("searching for a proof")
            facts, first_indices = np.unique(self.heads[ready], return_index=True)
            derivations[facts], heights[facts], height = ready[first_indices], height, height + 1
            users = self._get_users(facts)
            np.subtract.at(unproved_counts, users, 1)
            ready = np.sort(users[unproved_counts[users] == 0])
        return derivations, heights

    def compute_top_proofs(self, formulas: DnfStore, event_formulas: np.ndarray) -> np.ndarray:
        """Return each fact's formula, which holds its best proofs, by fixpoint iteration from `event_formulas`."""
        event_products = np.full(count := len(self.heads), TRUE_FORMULA)
        event_edges = _Edges(self._event_users, self._events, count)
        _conjoin_targets(formulas, event_products, np.arange(count), event_edges, event_formulas)
        fact_formulas = np.full(self.fact_count, FALSE_FORMULA)
        pending = (self._premises.sizes == 0).nonzero()[0]
        while len(pending):
            derived = event_products[pending]
            _conjoin_targets(formulas, derived, pending, self._premises, fact_formulas)
            facts, groups = np.unique(self.heads[pending], return_inverse=True)
            previous, groups = fact_formulas[facts], np.concatenate([np.arange(len(facts)), groups])
            fact_formulas[facts] = formulas.disjoin_formulas(np.concatenate([previous, derived]), groups, len(facts))
            changed_mask = formulas.get_digests(previous) != formulas.get_digests(fact_formulas[facts])
            pending = np.unique(self._get_users(facts[changed_mask]))
        return fact_formulas

    def _get_users(self, facts: np.ndarray) -> np.ndarray:
        """Return the derivations that have any of `facts` as a premise, once for each such premise."""
        return self._premise_users.targets[self._premise_users.get_positions(facts)]

    def _join_probes(self, probe: Probe, terms: Sequence[Term], target: Probe) -> np.ndarray:
        """For each row of `probe`, return the row of `target` that has the values of `terms`, or -1."""
        columns: dict[Term, np.ndarray] = dict(zip(probe.variables, probe.table.columns, strict=True))
        encode, row_count = self.probes.dictionary.encode_constants, probe.table.size
        search_keys = [
            encode([term.value], term.type).repeat(row_count) if isinstance(term, Const) else columns[term]
            for term in terms
        ]
        return find_rows(target.table, Table(search_keys, row_count))

    def _number_items(self) -> np.ndarray:
        """Fill `targets` and `_leaves`, and return the tag of each event."""
        provenance = self.probes.provenance
        # Event 0 is false. It serves the leaves whose rows were dropped as impossible.
        tags, event_count = [provenance.disjoin_groups(provenance.create_true_tags(0), _concatenate_indices([]), 1)], 1
        for witness in self._witnesses:
            for item in witness.items:
                if isinstance(item, Premise):
                    self.targets[item] = self.find_facts(witness.probe, item.goal, item.args)
                elif tag_probe := item.tag_probe:
                    if tag_probe is not witness.probe:
                        self.probes.sort_probe(tag_probe)
                    table, rows = tag_probe.table, self._join_probes(witness.probe, tag_probe.variables, tag_probe)
                    if table.tags is not None or (rows < 0).any():
                        self.targets[item], self._leaves[item] = np.where(rows < 0, 0, rows + event_count), witness
                        tags.append(provenance.create_true_tags(table.size) if table.tags is None else table.tags)
                        event_count += table.size
        if (event_tags := np.concatenate(tags)).dtype.kind == "i":
            # Integer tags are identifiers, so leaves with equal tags are the same event.
            event_tags, events = np.unique(event_tags, return_inverse=True)
            self.targets |= {leaf: events[self.targets[leaf]] for leaf in self._leaves}
        return event_tags

    def _get_edges(self, item_type: type) -> tuple[np.ndarray, np.ndarray]:
        """Return the edges from derivations to the targets of their items of `item_type`, as two arrays."""
        derivations, targets = [], []
        for witness, first_derivation in zip(self._witnesses, self._first_derivation, strict=False):
            for item in witness.items:
                if isinstance(item, item_type) and item in self.targets:
                    targets.append(self.targets[item])
                    derivations.append(first_derivation + np.arange(len(targets[-1])))
        return _concatenate_indices(derivations), _concatenate_indices(targets)


def _conjoin_targets(
    formulas: DnfStore, products: np.ndarray, sources: np.ndarray, edges: _Edges, target_formulas: np.ndarray
) -> None:
    """Conjoin each of `products`, in place, with the formulas of all targets of the corresponding source."""
    sizes = edges.sizes[sources]
    for offset in range(sizes.max(initial=0)):
        rows = (sizes > offset).nonzero()[0]
        targets = edges.targets[edges.starts[sources[rows]] + offset]
        products[rows] = formulas.conjoin_formulas(products[rows], target_formulas[targets])


def find_rows(table: Table, search_keys: Table) -> np.ndarray:
    """For each row of `search_keys`, return the index of the first equal row of `table`, or -1."""
    combined = [np.concatenate(pair) for pair in zip(table.columns, search_keys.columns, strict=True)]
    groups, first_row_indices = group_rows(combined, table.size + search_keys.size)
    rows = first_row_indices[groups[table.size :]]
    return np.where(rows < table.size, rows, -1)


def _concatenate_indices(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype=np.int64), *arrays])
