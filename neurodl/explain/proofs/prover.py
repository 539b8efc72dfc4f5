"""Selects the most probable proofs of a fact, and computes the inputs with the largest influence on its probability.

A top-k proofs search proposes sets of events. The run's own provenance ranks these sets, and each of the best becomes
the proof of minimum height that uses only its events.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, lru_cache

import numpy as np
from msgspec import Struct

from neurodl.columns.groups import group_rows
from neurodl.columns.table import Table
from neurodl.explain.explanation import Proof
from neurodl.explain.instrumentation import InstrumentedProgram
from neurodl.explain.model import ExplanationData, Influence, ProofData
from neurodl.explain.proofs.ground_program import UNPROVED, GroundProgram, find_rows
from neurodl.explain.proofs.step_builder import StepBuilder, set_probability
from neurodl.explain.proofs.witnesses import ProofGoal, WitnessProbes
from neurodl.explain.subgoals import Subgoal
from neurodl.foreign.provenance import Provenance, TagReport
from neurodl.foreign.rows import InputRows
from neurodl.ir.program import TypedProgram
from neurodl.ir.terms import Term
from neurodl.probability.graph.derivation_graph import LEAF
from neurodl.probability.provenances.dnf_store import FALSE_FORMULA, TRUE_FORMULA, DnfStore
from neurodl.probability.provenances.exact import ExactProvenance
from neurodl.probability.provenances.graph_provenance import GraphProvenance
from neurodl.runtime.execution import Execution

_MAX_INFLUENCES = 5
_MAX_BRIEF_STEPS, _BRIEF_LEAF_COUNT = 24, 5
# The search treats negations and aggregates as independent, so it proposes more proofs than are shown.
_EXTRA_PROOF_COUNT = 5
# A smaller relative change of the probability is a rounding error.
_INFLUENCE_TOLERANCE = 1e-10


class ProofOutcome(Struct):
    is_certain: bool
    # The derived atoms whose absence the proofs rely on.
    negated_subgoals: list[Subgoal] = []


def prove_fact(
    probes: InstrumentedProgram,
    relation: str,
    args: Sequence[Term | None],
    explanation: ExplanationData,
    is_brief: bool = False,
) -> ProofOutcome:
    """Fill in `explanation` for the rows of `relation` that match `args`, or for all rows if `args` is empty.

    With `is_brief`, `explanation` gets one proof of bounded size and no influences.
    """
    existence_probe = probes.add_existence_probe(relation, args)
    witnesses = WitnessProbes(probes, relation, args)
    probes.evaluate()
    table = existence_probe.table
    report = probes.report_tags(table)
    explanation.holds = bool(report.present.any())
    if probes.provenance.report_kind == "probability":
        value = float(report.values[0]) if explanation.holds else 0.0
        explanation.probability = None if np.isnan(value) else value
        if report.lower is not None and report.upper is not None and report.lower[0] < report.upper[0]:
            explanation.lower, explanation.upper = float(report.lower[0]), float(report.upper[0])
    if not explanation.holds:
        return ProofOutcome(is_certain=False)
    if is_brief:
        witnesses.check_derivation_count()
    prover = Prover(GroundProgram(probes, witnesses), witnesses.root)
    explanation.proofs = prover.find_proofs(1 if is_brief else probes.execution.options.k)
    if not explanation.proofs:
        explanation.notes.append("The search for its most probable proofs found none; a larger `-k` widens it.")
    elif is_brief and len(steps := explanation.proofs[0].steps) > _MAX_BRIEF_STEPS:
        leaves = [step for step in steps if not step.premises][:_BRIEF_LEAF_COUNT]
        steps[0].premises = list(range(1, len(leaves) + 1))
        explanation.proofs[0].steps = [steps[0], *leaves]
        explanation.notes.append(f"Its proof has {len(steps):,} steps, of which the first inputs are shown.")
    negated_subgoals = [*prover.step_builder.negated_subgoals]
    if table.tags is not None and explanation.probability != 1 and not is_brief:
        is_interval = explanation.probability is None and explanation.lower is not None
        influences = None if is_interval else prover.compute_influences(table.tags)
        explanation.influences = influences or []
        if influences is None:
            note = "The influences of its inputs are not shown, as only intervals are known for them."
            explanation.notes.append(note)
    return ProofOutcome(table.tags is None, negated_subgoals)


def prove_rows(
    program: TypedProgram,
    relation: str,
    rows: Table,
    loaders: Mapping[str, Callable[[], InputRows]],
    execution: Execution,
) -> Iterator[list[ProofData]]:
    """Yield the most probable proofs of each of `rows`, in order, from a single evaluation."""
    probes, declaration = InstrumentedProgram(program, loaders, execution), program.relations[relation]
    selection = probes.declare_relation(declaration.types, declaration.span, certain=True)
    probes.inputs[selection] = lambda: InputRows(rows.columns, rows.size, "")
    witnesses = WitnessProbes(probes, relation, selection=selection)
    probes.evaluate()
    witnesses.check_derivation_count()
    prover = Prover(GroundProgram(probes, witnesses), witnesses.root)
    for row in find_rows(witnesses.root.demand.table, rows).tolist():
        yield [] if row < 0 else prover.find_proofs(execution.options.k, slice(row, row + 1))


class Prover:
    """Searches `ground` for the proofs of the rows of `root`."""

    def __init__(self, ground: GroundProgram, root: ProofGoal) -> None:
        self._ground, self._provenance = ground, ground.probes.provenance
        self._roots = ground.first_fact[root] + np.arange(root.demand.table.size)
        report = self._provenance.report_tags(ground.tags)
        self._possible_mask = report.present
        self._has_probabilities = self._provenance.report_kind == "probability"
        self._weights = ground.probes.get_weights(report)
        self._shortest_proofs = ground.find_shortest_proofs(self._possible_mask)
        probabilities = report if self._has_probabilities else None
        self.step_builder = StepBuilder(ground, probabilities, self._shortest_proofs[0], self._select_derivation)
        self._certain_mask = self._possible_mask & (self._weights >= 1)
        if self._has_probabilities:
            # An interval may reach 1.
            self._certain_mask &= ~np.isnan(report.values)
        self._are_all_certain = (self._certain_mask == self._possible_mask).all()
        self._rank_member_proofs = cache(lambda member: self._rank_proofs(np.array([member])))
        # Consecutive rows often use the same events, or none.
        self._get_shortest_using = lru_cache(4)(self._find_shortest_using)

    def find_proofs(self, k: int, rows: slice = slice(None)) -> list[ProofData]:
        """Return up to `k` best proofs among the proofs of the root's `rows`."""
        roots = self._roots[rows]
        self.step_builder.start_explanation()
        if self._are_all_certain:
            return self._build_shortest_proof(roots, *self._shortest_proofs, None)
        proofs: list[ProofData] = []
        for report, events in self._rank_proofs(roots)[:k]:
            proofs += self._build_shortest_proof(roots, *self._get_shortest_using(events), report)
        return proofs

    def _rank_proofs(self, facts: np.ndarray) -> list[tuple[TagReport | None, tuple[int, ...]]]:
        """Return the probability and the events of each candidate proof of any of `facts`, the most probable first."""
        ranked = []
        for events in self._find_candidates(facts):
            report = self._provenance.report_tags(_conjoin_all(self._provenance, self._ground.tags[events]))
            if report.present[0]:
                has_probability = self._has_probabilities and len(events)
                ranked.append((report if has_probability else None, tuple(events.tolist())))
        get_weights = self._ground.probes.get_weights
        return sorted(ranked, key=lambda entry: -float(f"{get_weights(entry[0])[0] if entry[0] else 0:.12g}"))

    def _select_derivation(self, fact: int, member: int) -> int:
        """Return the derivation of `fact` in the most probable proof of the aggregate member `member`."""
        derivations = self._shortest_proofs[0]
        if not self._are_all_certain and self._ground.derivation_counts[fact] > 1:
            for _, events in self._rank_member_proofs(member)[:1]:
                derivations = self._get_shortest_using(events)[0]
        return int(derivations[fact])

    def compute_influences(self, tag: np.ndarray) -> list[Influence] | None:
        """Return the largest influences on the fact with `tag`, or None if only intervals are known for them."""
        exact, tags = self._provenance, self._ground.tags
        if type(exact) is not ExactProvenance:
            return []
        events = self._ground.get_input_events()
        events = events[(self._weights[events] > 0) & ~self._certain_mask[events]]
        if not len(events):
            return []
        leaves, effects = exact.compute_influence(int(tag[0]))
        leaf_indices = find_rows(Table([leaves], len(leaves)), Table([tags[events]], len(events)))
        strengths = np.append(np.nan_to_num(np.abs(effects)), 0)[leaf_indices]
        # An input that is not a leaf of the graph, such as a fact written twice, has no gradient and is always tried.
        strengths[exact.graph.kind[tags[events] >> 1] != LEAF] = 1
        events = events[np.argsort(-strengths.round(12), kind="stable")[: _MAX_INFLUENCES * 4]]
        conditions = np.concatenate([tags[events], exact.negate_tags(tags[events])])
        joint = exact.report_tags(exact.conjoin_tags([conditions, tag.repeat(len(conditions))])).values
        if np.isnan(joint).reshape(2, -1).any(axis=0).all():
            return None
        if_true, if_false = np.minimum(joint / exact.report_tags(conditions).values, 1).reshape(2, -1).tolist()
        influences = [
            Influence(self.step_builder.build_leaf_step(*self._ground.find_first_use(event)), true, false)
            for event, true, false in zip(events.tolist(), if_true, if_false, strict=True)
            if abs(true - false) > _INFLUENCE_TOLERANCE * max(true, false)
        ]
        influences.sort(
            key=lambda influence: (-float(f"{abs(influence.if_true - influence.if_false):.10g}"), influence.step.text)
        )
        return influences[:_MAX_INFLUENCES]

    def _find_shortest_using(self, events: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        allowed_mask = self._certain_mask.copy()
        allowed_mask[list(events)] = True
        return self._ground.find_shortest_proofs(allowed_mask)

    def _build_shortest_proof(
        self, roots: np.ndarray, derivations: np.ndarray, heights: np.ndarray, report: TagReport | None
    ) -> list[ProofData]:
        roots = roots[derivations[roots] != UNPROVED]
        if not len(roots):
            return []
        proof = Proof(self.step_builder.build_proof_steps(int(roots[heights[roots].argmin()]), derivations))
        if report:
            set_probability(proof, report, 0)
        return [proof]

    def _find_candidates(self, roots: np.ndarray) -> list[np.ndarray]:
        """Return the uncertain events of each proof that the top-k search proposes for any of `roots`."""
        formulas, events, fact_formulas = self._top_formulas
        groups = np.zeros(len(roots), dtype=np.int64)
        best = formulas.get_proofs(formulas.disjoin_formulas(fact_formulas[roots], groups, 1))
        return [events[best.literals[best.proof_ids == proof] >> 1] for proof in range(len(best.formula_ids))]

    @cached_property
    def _top_formulas(self) -> tuple[DnfStore, np.ndarray, np.ndarray]:
        """The formula store, the event of each of its variables, and the formula of each fact."""
        execution, certain = self._ground.probes.execution, self._certain_mask
        formulas = DnfStore(execution, execution.options.k + _EXTRA_PROOF_COUNT)
        events = (self._possible_mask & ~certain).nonzero()[0]
        groups = self._get_exclusion_groups(self._ground.tags[events])
        order = groups.argsort(kind="stable")
        events, event_formulas = events[order], np.where(certain, TRUE_FORMULA, FALSE_FORMULA)
        event_formulas[events] = formulas.add_events(self._weights[events], groups[order])
        return formulas, events, self._ground.compute_top_proofs(formulas, event_formulas)

    def _get_exclusion_groups(self, tags: np.ndarray) -> np.ndarray:
        """Return a group id for each of `tags`. Tags with equal ids are mutually exclusive."""
        if not isinstance(self._provenance, GraphProvenance):
            return np.arange(len(tags))
        graph, nodes = self._provenance.graph, tags >> 1
        members = (graph.kind[nodes] == LEAF) & (tags & 1 == 0)
        members[members] = graph.leaf_count[graph.value[nodes[members]]] > 1
        return group_rows([np.where(members, ~graph.value[nodes], nodes)], len(tags))[0]


def _conjoin_all(provenance: Provenance, tags: np.ndarray) -> np.ndarray:
    """Return the conjunction of `tags`, computed as a balanced tree."""
    tags = np.concatenate([provenance.create_true_tags(1), tags])
    while half := len(tags) // 2:
        tags = np.concatenate([provenance.conjoin_tags([tags[:half], tags[half : 2 * half]]), tags[2 * half :]])
    return tags
