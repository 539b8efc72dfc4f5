"""Traces a rule's stop, or a negation in a proof, down to the inputs that are missing or present.

A breadth-first search explores the subgoals, with one evaluation per level. A greedy set cover then selects the
branches of the explored tree that end for distinct reasons.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from neurodl.errors import Error, LimitError
from neurodl.explain.explanation import Explanation
from neurodl.explain.instrumentation import InstrumentedProgram
from neurodl.explain.model import ExplanationData, Stop
from neurodl.explain.proofs.prover import prove_fact
from neurodl.explain.subgoals import Subgoal, find_recursion_ends
from neurodl.explain.why_not.stop_finder import HEAD_MISMATCH, StopFinder
from neurodl.runtime.execution import Execution

# The search may take this long, plus twice the time that the explanation took before it.
_TIMEOUT_SECONDS = 10
_MAX_DEPTH = 24
# At this depth, a recursion is followed to its ends in one step.
_RECURSION_DEPTH = 16
# A level probes at most this many rules, and only `_MIN_WIDTH` subgoals once the search has `_MAX_RULES`.
_MAX_LEVEL_RULES, _MAX_RULES, _MIN_WIDTH = 48, 192, 2
_MAX_CAUSES_PER_STOP = 3
_MAX_STOPS_PER_CAUSE = 8
# After `_MIN_CAUSES`, a cause is shown only if it adds a reason.
_MIN_CAUSES, _MAX_CAUSES = 4, 32

# The location and text of the literal at which a branch ends, or the relation of a subgoal that holds.
type Reason = tuple[str, ...]


class DeadlineExecution(Execution):
    """An execution with a `deadline` for optional work. Unlike a timeout, it never triggers the process's watchdog."""

    deadline = math.inf

    def check_limits(self, operation_name: str) -> None:
        if time.perf_counter() > self.deadline:
            raise LimitError("it reached its time limit")
        super().check_limits(operation_name)


class _SubgoalNode:
    """An explored subgoal."""

    def __init__(self, subgoal: Subgoal, explanation: Explanation) -> None:
        self.subgoal, self.explanation = subgoal, explanation
        self.branches: list[_CauseBranch] = []

    @cached_property
    def reasons(self) -> set[Reason]:
        if not self.branches:
            return {(self.subgoal.relation,)}
        return set().union(*(branch.reasons for branch in self.branches))


class _CauseBranch:
    """The subgoals that explain one stop, or the negations of a proof. `causes` receives the selected ones."""

    def __init__(self, subgoals: Sequence[Subgoal], causes: list[ExplanationData], reason: Reason) -> None:
        self.subgoals, self.causes, self.reason = subgoals, causes, reason
        self.children: list[_SubgoalNode] = []

    @cached_property
    def reasons(self) -> set[Reason]:
        if not self.subgoals:
            return {self.reason}
        return set().union(*(child.reasons for child in self.children))


class CauseSearch:
    """Adds causes to explanations until a deadline. `create_probes` returns a new program for each evaluation."""

    def __init__(self, create_probes: Callable[[], InstrumentedProgram], execution: DeadlineExecution) -> None:
        self._create_probes, self._rules = create_probes, create_probes().rules
        self._visited: set[Subgoal] = set()
        self._shown_reasons: set[Reason] = set()
        self._rule_count = self._cause_count = 0
        now = time.perf_counter()
        execution.deadline = now + _TIMEOUT_SECONDS + 2 * (now - execution.start_time)

    def explain_stops(self, explanation: Explanation, stops: Sequence[tuple[Stop, list[Subgoal]]]) -> None:
        self._find_causes(explanation, _add_stops(explanation, stops))

    def explain_negations(self, explanation: Explanation, subgoals: Sequence[Subgoal]) -> None:
        self._find_causes(explanation, [_CauseBranch(subgoals, explanation.causes, ())])

    def _find_causes(self, explanation: Explanation, branches: list[_CauseBranch]) -> None:
        with _note_errors(explanation):
            level = branches
            for depth in range(_MAX_DEPTH):
                if not (nodes := self._explore_level(level)):
                    break
                if depth == _RECURSION_DEPTH:
                    self._skip_recursions(nodes)
                level = [branch for node in nodes for branch in node.branches]
            else:
                for node in nodes:
                    if any(branch.subgoals for branch in node.branches):
                        node.explanation.notes.append(f"The search for causes stops at {_MAX_DEPTH} levels.")
                for branch in level:
                    branch.subgoals = ()
        for branch in branches:
            self._select_causes(branch)

    def _explore_level(self, level: Sequence[_CauseBranch]) -> list[_SubgoalNode]:
        """Evaluate the first subgoals of each branch in `level`, and add them as its children."""
        candidates = sorted(
            ((index, subgoal, branch) for branch in level for index, subgoal in enumerate(branch.subgoals)),
            key=lambda candidate: candidate[0],
        )
        max_rule_count = min(self._rule_count + _MAX_LEVEL_RULES, _MAX_RULES)
        selected: list[tuple[Subgoal, _CauseBranch]] = []
        for _, subgoal, branch in candidates:
            if subgoal not in self._visited and (len(selected) < _MIN_WIDTH or self._rule_count < max_rule_count):
                self._visited.add(subgoal)
                self._rule_count += len(self._rules[subgoal.relation])
                selected.append((subgoal, branch))
        if not selected:
            return []
        probes = self._create_probes()
        probed = [
            (probes.add_existence_probe(goal.relation, goal.args), StopFinder(probes, goal.relation, goal.args))
            for goal, _ in selected
        ]
        probes.evaluate()
        nodes = []
        for (subgoal, branch), (existence_probe, stop_finder) in zip(selected, probed, strict=True):
            holds = bool(probes.report_tags(existence_probe.table).present.any())
            fact = probes.formatter.format_subgoal(subgoal.relation, subgoal.args, {})
            node = _SubgoalNode(subgoal, Explanation(fact=fact, holds=holds))
            if not holds:
                stops = stop_finder.find_stops()
                stops = [entry for entry in stops if entry[0].reason != HEAD_MISMATCH] or stops
                node.branches = _add_stops(node.explanation, stops[:_MAX_STOPS_PER_CAUSE])
                if (omitted_count := len(stops) - _MAX_STOPS_PER_CAUSE) > 0:
                    node.explanation.notes.append(f"{omitted_count:,} more rules are not shown.")
            branch.children.append(node)
            nodes.append(node)
        return nodes

    def _skip_recursions(self, nodes: Sequence[_SubgoalNode]) -> None:
        """Replace the recursive subgoals of the first `nodes` by the subgoals at which their recursion ends."""
        for node in nodes[:_MIN_WIDTH]:
            for branch in node.branches:
                if any(subgoal.relation == node.subgoal.relation for subgoal in branch.subgoals):
                    ends = find_recursion_ends(self._create_probes(), node.subgoal, _MAX_CAUSES_PER_STOP)
                    branch.subgoals = [end for end in ends if end != node.subgoal] or branch.subgoals
                    break

    def _select_causes(self, branch: _CauseBranch) -> None:
        """Fill `branch.causes` with the children that add the most reasons."""
        children = [*branch.children]
        while children and len(branch.causes) < _MAX_CAUSES_PER_STOP and self._cause_count < _MAX_CAUSES:
            node = max(children, key=lambda child: len(child.reasons - self._shown_reasons))
            if node.reasons <= self._shown_reasons and self._cause_count >= _MIN_CAUSES:
                break
            children.remove(node)
            node = self._skip_repeats(node)
            self._cause_count += 1
            branch.causes.append(node.explanation)
            if not node.branches:
                self._shown_reasons |= node.reasons
            if node.explanation.holds:
                self._add_proof(node)
            self._shown_reasons |= {child_branch.reason for child_branch in node.branches if not child_branch.subgoals}
            for child_branch in node.branches:
                self._select_causes(child_branch)

    def _skip_repeats(self, node: _SubgoalNode) -> _SubgoalNode:
        """Follow a recursion from `node`, and return the first node that itself has a reason not yet shown."""
        first_node = node
        while self._cause_count >= _MIN_CAUSES:
            branches = [branch for branch in node.branches if branch.reasons - self._shown_reasons]
            children = [
                child
                for branch in branches
                for child in branch.children
                if child.reasons >= branch.reasons - self._shown_reasons
            ]
            if len(branches) != 1 or not children or children[0].subgoal.relation != node.subgoal.relation:
                break
            node = children[0]
        if node is not first_node:
            node.explanation.notes.append(f"The recursion leads here from {first_node.explanation.fact}.")
        return node

    def _add_proof(self, node: _SubgoalNode) -> None:
        subgoal, explanation = node.subgoal, node.explanation
        with _note_errors(explanation):
            outcome = prove_fact(self._create_probes(), subgoal.relation, subgoal.args, explanation, is_brief=True)
            self.explain_negations(explanation, outcome.negated_subgoals)


def _add_stops(explanation: Explanation, stops: Sequence[tuple[Stop, list[Subgoal]]]) -> list[_CauseBranch]:
    explanation.stops = [stop for stop, _ in stops]
    return [_CauseBranch(subgoals, stop.causes, (stop.place, stop.part)) for stop, subgoals in stops]


@contextmanager
def _note_errors(explanation: Explanation) -> Iterator[None]:
    """Turn an `Error` into a note, since the verdict is already known and only the causes are incomplete."""
    try:
        yield
    except Error as error:
        explanation.notes.append(f"The search for causes stopped: {str(error).rstrip('.')}.")
