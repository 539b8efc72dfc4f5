"""`StepBuilder`: turns one selected derivation per fact into the `Step`s of a proof, by depth-first traversal.

Compiler-generated relations are inlined, so only the user's own relations appear. Below an aggregate, the proof
shows the most probable of its input tuples (*members*).
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.errors import Span
from neurodl.explain.literal_format import Binding, append_values, format_source, format_term, get_constants
from neurodl.explain.model import ProofData, Step, StepKind
from neurodl.explain.proofs.ground_program import UNPROVED, GroundProgram
from neurodl.explain.proofs.witnesses import MemberProbe, Premise, ProofLeaf, Witness
from neurodl.explain.subgoals import Subgoal, create_subgoal
from neurodl.foreign.approximations import ApproximationLog
from neurodl.foreign.nulls import restore_nulls
from neurodl.foreign.predicate import Predicate
from neurodl.foreign.provenance import TagReport
from neurodl.foreign.signatures import CallSite
from neurodl.ir.literals import Atom, Equal, PredicateCall, RuleEvent
from neurodl.ir.names import is_generated
from neurodl.ir.terms import Apply, Term, Var
from neurodl.library.aggregators.core.inputs import round_probabilities
from neurodl.values.python import to_python

_MAX_MEMBERS = 5
# Once members fill this many lines of an uncertain proof, each further aggregate shows only its most probable member.
_MAX_MEMBER_LINES = 10


def set_probability(target: Step | ProofData, report: TagReport, index: int) -> None:
    """Give `target` the probability at `index` of `report`, or its interval if only that is known."""
    if not np.isnan(report.values[index]):
        target.probability = float(report.values[index])
    elif report.lower is not None and report.upper is not None:
        target.lower, target.upper = float(report.lower[index]), float(report.upper[index])


class _FactNode(Struct, frozen=True):
    """A fact whose step is yet to be built."""

    fact: int
    # The nearest ancestor that is an aggregate's member. Each member has a most probable proof of its own.
    member: int | None = None
    is_optional: bool = False


class StepBuilder:
    """Builds the steps of proofs over the derivations in `ground`.

    `report` has the events' probabilities, if any. `any_derivations` has `UNPROVED` for each impossible fact.
    `select_derivation(fact, member)` returns the derivation of `fact` in the most probable proof of `member`.
    """

    def __init__(
        self,
        ground: GroundProgram,
        report: TagReport | None,
        any_derivations: np.ndarray,
        select_derivation: Callable[[int, int], int],
    ) -> None:
        self._ground, self._probes, self._formatter = ground, ground.probes, ground.probes.formatter
        self._report, self._any_derivations, self._select_derivation = report, any_derivations, select_derivation
        is_uncertain = report and (report.values[report.present] != 1).any()
        self._max_member_lines = _MAX_MEMBER_LINES if is_uncertain else math.inf
        self._get_fact_spans, self._find_facts = cache(self._build_fact_spans), cache(ground.find_facts)
        self.start_explanation()

    def start_explanation(self) -> None:
        """Reset the state that the proofs of one fact share."""
        self._shown_members: set[int] = set()
        # The derived atoms whose certain absence the proofs rely on.
        self.negated_subgoals: list[Subgoal] = []

    def build_proof_steps(self, fact: int, derivations: np.ndarray) -> list[Step]:
        """Return the steps of the proof of `fact` in preorder. `derivations` selects a derivation for each fact."""
        steps: list[Step] = []
        step_indices: dict[tuple[int, bool], int] = {}
        member_line_count = 0
        # Each entry has a node, the premises of its parent, and whether it is below a member.
        stack: list[tuple[_FactNode | Step, list[int], bool]] = [(_FactNode(fact), [], False)]
        while stack:
            self._probes.execution.check_limits("building a proof")
            node, premises, is_in_member = stack.pop()
            step: Step | None
            if isinstance(node, Step):
                step = node
            elif node.is_optional and member_line_count >= self._max_member_lines:
                continue
            elif (key := (node.fact, is_in_member := node.member is not None)) in step_indices:
                if step_indices[key] not in premises:
                    premises.append(step_indices[key])
                continue
            else:
                step, children = self._expand_node(node, derivations, is_root=not steps)
                if step:
                    step_indices[key] = len(steps)
                # The children of a generated relation, which has no step, go to its parent.
                stack += [(child, step.premises if step else premises, is_in_member) for child in reversed(children)]
            if step:
                premises.append(len(steps))
                steps.append(step)
                member_line_count += is_in_member * (1 + len((step.prompt or "").splitlines()))
        return steps

    def _expand_node(
        self, node: _FactNode, derivations: np.ndarray, is_root: bool
    ) -> tuple[Step | None, Sequence[_FactNode | Step]]:
        """Return the step for `node`, or None if it is inlined, and its children."""
        derivation = derivations[node.fact] if node.member is None else self._select_derivation(node.fact, node.member)
        witness, row = self._ground.locate_derivation(int(derivation))
        binding, name, rule = self._probes.decode_binding(witness.probe, row), witness.goal.relation, witness.rule
        children = [
            _FactNode(int(self._ground.targets[item][row]), node.member)
            if isinstance(item, Premise)
            else self.build_leaf_step(witness, row, item, binding)
            for item in witness.items
        ]
        if rule is None:
            [step] = children
            assert isinstance(step, Step)
            return step, self._expand_aggregate(step, witness, binding) if witness.goal.member_probes else []
        if not is_generated(name):
            # A fact with computed arguments is compiled to a rule that has only the head's equations.
            if all(isinstance(literal, Equal) and literal.span == rule.span for literal in rule.body):
                return self._build_row_step("fact", name, witness.head, binding, rule.span), children
            step = self._build_row_step("rule", name, witness.head, binding, rule.span)
        elif is_root and all(query.relation != name for query in self._probes.program.queries):
            step = self._create_step("rule", self._formatter.format_subgoal(name, witness.head, binding), rule.span)
        else:
            return None, children
        step.rule = format_source(rule.span)
        return step, children

    def _expand_aggregate(self, step: Step, witness: Witness, binding: Binding) -> list[_FactNode]:
        """Set `step.members`, and return the group and the members, unless an earlier step has listed them all."""
        aggregation = self._probes.aggregations[witness.goal.relation]
        members, *groups = (self._rank_members(probe, binding) for probe in witness.goal.member_probes)
        step.members = len(members)
        if not len(members):
            atom = Atom(aggregation.relation, witness.head, aggregation.span)
            self.negated_subgoals.append(create_subgoal(self._probes, atom, binding))
        members = members[: _get_max_members(aggregation.aggregator.name, get_constants(witness.head, binding)[-1])]
        facts = np.concatenate([*groups, members]).tolist()
        if self._shown_members.issuperset(facts):
            return []
        self._shown_members.update(facts)
        return [_FactNode(fact, fact, is_optional=index > len(groups)) for index, fact in enumerate(facts)]

    def _rank_members(self, member_probe: MemberProbe, binding: Binding) -> np.ndarray:
        """Return the facts that contribute to the result `binding`, by descending probability and then by value."""
        probes, probe = self._probes, member_probe.probe
        facts = self._find_facts(probe, member_probe.goal, member_probe.args)
        mask = facts >= 0
        for variable, column in zip(probe.variables, probe.table.columns, strict=True):
            if variable in binding:
                mask &= column == probes.dictionary.encode_constants([binding[variable]], variable.type)
        mask[mask] = self._any_derivations[facts[mask]] != UNPROVED
        report = probes.report_tags(probe.table.take_rows(mask.nonzero()[0]))
        facts, weights = facts[mask][report.present], probes.get_weights(report)[report.present]
        return facts[np.lexsort((facts, -round_probabilities(weights)))]

    def build_leaf_step(self, witness: Witness, row: int, leaf: ProofLeaf, binding: Binding | None = None) -> Step:
        """Return the step for `leaf` in the derivation `row` of `witness`, whose decoded row is `binding`."""
        literal, formatter = leaf.literal, self._formatter
        binding = binding or self._probes.decode_binding(witness.probe, row)
        if witness.rule is None:
            step = self._build_base_step(witness, binding)
        elif isinstance(literal, RuleEvent):
            text = f"the rule applies to {formatter.format_atom(witness.goal.relation, witness.head, binding)}"
            terms = [(key.name, key) for key in literal.key_variables if key not in witness.rule.head]
            step = self._create_step("chance", append_values(text, terms, binding), literal.span)
        elif isinstance(literal, Equal):
            assert isinstance(literal.left, Var) and isinstance(literal.right, Apply)
            args = [arg for arg in literal.right.args if isinstance(arg, Var)]
            call = formatter.format_atom(literal.right.function.name, args, binding)
            step = self._create_step("call", f"{call} == {format_term(literal.left, binding)}", literal.span)
        elif isinstance(literal, Atom) or literal.negated:
            step = self._create_step("negation", formatter.format_literal(literal, binding), literal.span)
        else:
            kind: StepKind = "model" if literal.predicate.explain else "call"
            named_args = [arg for arg in literal.args if arg]
            step = self._build_row_step(
                kind, literal.predicate.name, named_args, binding, literal.span, literal.predicate
            )
        if isinstance(literal, PredicateCall) and literal.predicate.explain:
            inputs = get_constants([arg for arg in compress(literal.args, literal.predicate.bound) if arg], binding)
            call_site = CallSite(self._probes.execution, literal.types, literal.span)
            reason = call_site.run.service(ApproximationLog).find_reason(literal.predicate.name, inputs)
            tables = map(self._get_rows, literal.predicate.reads)
            step.is_approximate, step.prompt = (
                bool(reason),
                reason or literal.predicate.explain(call_site, inputs, *tables),
            )
        event = self._ground.targets[leaf][row] if leaf in self._ground.targets else None
        if event is not None and self._report and self._report.values[event] != 1:
            set_probability(step, self._report, event)
        elif isinstance(literal, Atom) and literal.negated and self._probes.is_derived(literal.relation):
            self.negated_subgoals.append(create_subgoal(self._probes, literal, binding))
        return step

    def _build_base_step(self, witness: Witness, binding: Binding) -> Step:
        """Return the step for a row that no rule derives: a fact, an input row, an entity or an aggregate's result."""
        name = witness.goal.relation
        relation = self._probes.program.relations[name]
        if is_generated(name):
            text = self._formatter.format_literal(Atom(name, witness.head, relation.span), binding)
            return self._create_step("entity" if relation.variant else "aggregate", text, relation.span)
        if span := self._get_fact_spans(name).get(get_constants(witness.head, binding)):
            return self._build_row_step("fact", name, witness.head, binding, span)
        is_loaded = name in self._probes.inputs and not relation.collects_failures
        origin = self._probes.inputs[name]().origin if is_loaded else "the rejected rows"
        return self._build_row_step("input", name, witness.head, binding, origin)

    def _create_step(self, kind: StepKind, text: str, origin: Span | str) -> Step:
        location = self._formatter.format_location(origin) if isinstance(origin, Span) else origin
        return Step(kind=kind, text=text, place=location)

    def _build_row_step(
        self,
        kind: StepKind,
        name: str,
        args: Sequence[Term],
        binding: Binding,
        origin: Span | str,
        predicate: Predicate | None = None,
    ) -> Step:
        step = self._create_step(kind, self._formatter.format_atom(name, args, binding, predicate), origin)
        dictionary, step.relation = self._probes.dictionary, name
        stored_row = [
            to_python(dictionary, dictionary.encode_constants([value], arg.type), arg.type)[0]
            for arg, value in zip(args, get_constants(args, binding), strict=True)
        ]
        step.values = restore_nulls(stored_row, (predicate or self._probes.program.relations[name]).nullable_indices)
        return step

    def _get_rows(self, name: str) -> list[tuple[Any, ...]]:
        table, types = self._probes.tables[name], self._probes.program.relations[name].types
        return sorted(zip(*map(self._probes.dictionary.decode_constants, table.columns, types), strict=True))

    def _build_fact_spans(self, name: str) -> dict[tuple[Any, ...], Span]:
        """Return the span of each row of `name` that is a fact in the program's text."""
        program, dictionary = self._probes.program, self._probes.dictionary
        spans: dict[tuple[Any, ...], Span] = {}
        for facts in program.facts:
            if facts.relation == name:
                # The round trip rounds an f32 as evaluation does.
                columns = [
                    dictionary.decode_constants(dictionary.encode_constants(column, type_), type_)
                    for column, type_ in zip(facts.columns, program.relations[name].types, strict=True)
                ]
                rows = zip(*columns, strict=True) if columns else [()] * facts.size
                spans.update(zip(rows, facts.spans or [facts.span] * facts.size, strict=True))
        return spans


def _get_max_members(aggregator_name: str, result: Any) -> int:
    """Return how many members to show: no more than can hold together with `result`."""
    match aggregator_name, result:
        case "count", count:
            return min(count, _MAX_MEMBERS)
        case ("exists", False) | ("forall", True):
            return 0
        case "argmin" | "argmax", _:
            return 1
    return _MAX_MEMBERS
