"""The numeric tags of a program's facts and rules as trainable parameters, with one softmax per exclusion group."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from neurodl.api.program import Program
from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.parser import parse_source
from neurodl.diagnostics import DiagnosticReport
from neurodl.errors import DataError, Span, UsageError
from neurodl.ir import program as ir
from neurodl.ir.literals import Literal, RuleEvent
from neurodl.ir.terms import Const
from neurodl.nn.circuit.arithmetic import LogArithmetic
from neurodl.nn.slots import SlotTable
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.types import Type

# Fitted tags are written as multiples of 1 / _RESOLUTION, and never as 0 or 1.
_RESOLUTION = 10**6
# A tag of 0 or 1 is initialized at this distance from it, where it has a nonzero gradient.
_MARGIN = 1e-3


class _TagGroup(Struct):
    """One independent tag, or the tags of an exclusion group, in which a member may be untagged."""

    relations: list[str]
    # Per tag: the span of its row or rule, which identifies it in the checked program.
    spans: list[Span]
    tags: list[tree.SyntaxNode | None]
    # Whether these are the tags of a rule's heads, as opposed to the tag of the whole rule.
    is_head_group: bool = False


class LearnedTags(torch.nn.Module):
    """Each tag group is a softmax over its tags and, unless they sum to 1, its remainder.

    Only numeric literals in the program's own source are learned. Named constants stay fixed.
    """

    def __init__(self, program: Program, relations: Iterable[str] | None) -> None:
        super().__init__()
        self._program = program
        statements = [item.statement for item in parse_source(program.source, DiagnosticReport()).items]
        groups = [group for statement in statements for group in _iter_tag_groups(statement) if _is_learnable(group)]
        tagged_names = {name for group in groups for name in group.relations}
        relations = [relations] if isinstance(relations, str) else relations
        selected_names = tagged_names if relations is None else set(relations)
        for name in sorted(selected_names - tagged_names):
            raise UsageError(f"no fact or rule of `{name}` is tagged with a number; {suggest_name(name, tagged_names)}")
        self._groups = [group for group in groups if selected_names & set(group.relations)]
        if not self._groups:
            raise UsageError("there is no tag to learn: give a fact or a rule an initial value, as in `0.5::`")
        # Per outcome: its group and its initial value. Per slot: its outcome, and the number of slots that divide it.
        group_ids: list[int] = []
        initial_values: list[float] = []
        outcomes, share_counts = [], []
        for group_id, group in enumerate(self._groups):
            tag_values = [float(tag.value) for tag in group.tags if isinstance(tag, tree.Literal)]
            if not 0 <= min(tag_values) <= sum(tag_values) <= 1 + 1 / _RESOLUTION:
                raise DataError(f"{group.spans[0]}: initial tags and their sum in a group must be from 0 to 1")
            untagged_count, remainder_id = len(group.tags) - len(tag_values), len(initial_values) + len(tag_values)
            outcome_ids = iter(range(len(initial_values), remainder_id))
            outcomes += [next(outcome_ids) if tag else remainder_id for tag in group.tags]
            share_counts += [1 if tag else untagged_count for tag in group.tags]
            initial_values += tag_values
            if untagged_count or len(tag_values) == 1 or sum(tag_values) < 1 - 1 / _RESOLUTION:
                initial_values.append(1 - sum(tag_values))
            group_ids += [group_id] * (len(initial_values) - len(group_ids))
        self.logits = torch.nn.Parameter(torch.tensor(initial_values).clamp(min=_MARGIN).log())
        for name, values in (("_group_ids", group_ids), ("_outcomes", outcomes), ("_share_counts", share_counts)):
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def forward(self) -> Tensor:
        """Return the log-probability of each slot."""
        return self._compute_log_probabilities()[self._outcomes] - self._share_counts.to(self.logits).log()

    def _compute_log_probabilities(self) -> Tensor:
        totals = LogArithmetic().sum_segments(self.logits[:, None], self._group_ids, len(self._groups))
        return self.logits - totals[self._group_ids, 0]

    def text(self) -> str:
        """Return the program's source, with the learned values instead of the initial tags."""
        probabilities = self._compute_log_probabilities().detach().cpu().double().exp().numpy()
        group_ids = self._group_ids.cpu().numpy()
        quantized = np.maximum(np.rint(probabilities * _RESOLUTION), 1)
        largest = np.lexsort((probabilities, group_ids))[np.bincount(group_ids).cumsum() - 1]
        quantized[largest] += _RESOLUTION - np.bincount(group_ids, quantized)
        tags = [tag for group in self._groups for tag in group.tags]
        fitted = zip(tags, quantized[self._outcomes.cpu().numpy()] / _RESOLUTION, strict=True)
        text, fragments, position = self._program.source.text, [], 0
        for start, end, value in sorted((tag.span.start, tag.span.end, value) for tag, value in fitted if tag):
            fragments += [text[position:start], f"{value:.6f}".rstrip("0")]
            position = end
        return "".join([*fragments, text[position:]])

    def rewrite_program(self, program: ir.TypedProgram) -> ir.TypedProgram:
        """Return `program` with the learned tags replaced by the first encoded slots."""
        weights = iter(SlotTable.encode_slots(0, len(self._outcomes)).tolist())
        # Each row of a set has its own span, while all heads of a rule share the rule's span.
        weights_by_span: dict[tuple[Span, bool], list[float]] = {}
        for group in self._groups:
            for statement_span in group.spans:
                weights_by_span.setdefault((statement_span, group.is_head_group), []).append(next(weights))
        # The event of a rule's tag has a lower id than the event of its heads.
        rule_event_ids: dict[Span, int] = {}
        for literal in (literal for rule in program.rules for literal in rule.body if isinstance(literal, RuleEvent)):
            rule_event_ids[literal.span] = min(literal.event, rule_event_ids.get(literal.span, literal.event))
        statements = (item.statement for item in parse_source(self._program.source, DiagnosticReport()).items)
        tagged_rule_spans = {rule.span for rule in statements if isinstance(rule, tree.RuleStatement) and rule.tag}

        def replace_event_weights(literal: Literal) -> Literal:
            if isinstance(literal, RuleEvent):
                is_head_group = literal.span not in tagged_rule_spans or literal.event > rule_event_ids[literal.span]
                if new_weights := weights_by_span.get((literal.span, is_head_group)):
                    return replace(literal, weights=tuple(Const(weight, Type.F64) for weight in new_weights))
            return literal

        def replace_fact_weights(facts: ir.FactSet) -> ir.FactSet:
            if facts.weights is None or facts.spans is None:
                return facts
            pairs = zip(facts.spans, facts.weights, strict=True)
            return replace(facts, weights=[weights_by_span.get((span, False), [weight])[0] for span, weight in pairs])

        rules = tuple(replace(rule, body=tuple(map(replace_event_weights, rule.body))) for rule in program.rules)
        return replace(program, facts=tuple(map(replace_fact_weights, program.facts)), rules=rules)


def _iter_tag_groups(statement: tree.SyntaxNode) -> Iterator[_TagGroup]:
    if isinstance(statement, tree.SetStatement):
        for rows in [statement.rows] if statement.exclusive else [[row] for row in statement.rows]:
            yield _TagGroup([statement.name.text], [row.span for row in rows], [row.tag for row in rows])
    elif isinstance(statement, tree.RuleStatement):
        heads = statement.heads
        relations = [head.atom.name for head in heads]
        yield _TagGroup(relations, [statement.span], [statement.tag])
        yield _TagGroup(relations, [statement.span] * len(heads), [head.tag for head in heads], is_head_group=True)


def _is_learnable(group: _TagGroup) -> bool:
    tags = [tag for tag in group.tags if tag]
    return bool(tags) and all(isinstance(tag, tree.Literal) and type(tag.value) in (int, float) for tag in tags)
