"""Schedules the literals of a clause, lazily, as a graph of stages.

The best join order depends on the data, so a clause has no fixed order. For each bit mask of finished literals, a
stage gives either the next step or several joins for the evaluator to choose from. Filters come first, then joins,
cheap predicates and cross products, and finally blocking literals such as model calls, cheapest first.
"""

from collections.abc import Hashable, Iterable, Iterator, Set
from functools import partial
from itertools import chain
from typing import Any, Literal
from weakref import WeakKeyDictionary

from msgspec import Struct
from msgspec.structs import replace

from neurodl.ir import binding
from neurodl.ir.literals import Atom, Equal, PredicateCall, RuleEvent, Test
from neurodl.ir.terms import Apply, Expr, Var, get_variables
from neurodl.plan import nodes
from neurodl.plan.nodes import Clause, DemandAtom, PlanLiteral, get_literal_cost, get_literal_variables, is_join

_UNUSED_OUTPUT_WEIGHT = 10
_MAX_FIRST_STEPS = 8

# Joins on shared or compared variables, cross products, or a single step of any other kind.
type StageKind = Literal["join", "cross", "single"]


class Step(Struct, frozen=True):
    """The evaluation of one literal at one position in the join order."""

    # The literal's index in the body.
    index: int
    literal: PlanLiteral
    # The variables that are bound before this step.
    bound: frozenset[Var]
    # The bit mask of the literals that are finished after this step.
    done_mask: int
    # The names of the variables that later steps or the head need.
    live_names: tuple[str, ...]
    # For an equation that is not just a test: the variable that it binds.
    unknown: Var | None
    # Whether all input rows must arrive before it runs.
    is_blocking: bool
    # For a join: the later `<`, `<=`, `>` and `>=` tests between its outputs and the `bound` variables.
    comparisons: tuple[Apply, ...] = ()
    # The variables that later equations compute from both, which `comparisons` may also use.
    definitions: tuple[tuple[Var, Expr], ...] = ()
    # The later tests that use only its outputs.
    filters: tuple[Expr, ...] = ()
    # Whether the body uses its outputs only in `comparisons`, `definitions` and `filters`.
    only_compares: bool = False
    # Whether it has one output, whose only use is a `!=` with a bound value.
    only_differs: bool = False


class Stage(Struct, frozen=True):
    # The alternatives for the next step. It is empty when only the head remains.
    steps: tuple[Step, ...]
    kind: StageKind
    # Whether a bound variable is no longer needed, so that the frame may have duplicate rows.
    is_projected: bool
    pending_join_count: int


class ClauseSchedule:
    def __init__(self, clause: Clause) -> None:
        # No reference to `clause` itself is kept, so that `_schedules` can drop both.
        self._body = clause.body
        self._variables = [frozenset(get_literal_variables(literal)) for literal in clause.body]
        self._costs = [get_literal_cost(literal) for literal in clause.body]
        self._head_variables = frozenset(get_variables(*clause.head))
        self._has_tests = any(isinstance(literal, Test) for literal in clause.body)
        self._stages: dict[int, Stage] = {}
        self._first_steps: dict[int, Step] = {}
        # A cache of the residual clauses of its failed operations.
        self.residuals: dict[Hashable, Any] = {}
        self.occurrences = nodes.count_occurrences(clause)
        self.join_indices = [index for index, literal in enumerate(clause.body) if is_join(literal)]
        self.has_blocking_steps = any(map(self._is_blocking, range(len(clause.body))))
        # Whether distinct bindings of the body give distinct head rows.
        has_calls = any(isinstance(literal, PredicateCall) for literal in clause.body)
        self.is_injective = not has_calls and all(variable in clause.head for variable in self.occurrences)

    def get_stage(self, done_mask: int) -> Stage:
        if done_mask not in self._stages:
            self._stages[done_mask] = self._build_stage(done_mask)
        return self._stages[done_mask]

    def get_first_step(self, index: int) -> Step:
        """Return the step that starts the clause by scanning the atom at `index`."""
        if index not in self._first_steps:
            self._first_steps[index] = self._build_step(index, 0, frozenset())
        return self._first_steps[index]

    def _get_pending(self, done_mask: int) -> list[int]:
        return [index for index in range(len(self._costs)) if not done_mask >> index & 1]

    def _get_variables(self, indices: Iterable[int]) -> frozenset[Var]:
        return frozenset().union(*(self._variables[index] for index in indices))

    def _is_blocking(self, index: int) -> bool:
        return self._costs[index] > 0 or isinstance(self._body[index], DemandAtom)

    def _build_stage(self, done_mask: int) -> Stage:
        body, pending = self._body, self._get_pending(done_mask)
        bound = self._get_variables(index for index in range(len(body)) if done_mask >> index & 1)
        joins = [index for index in pending if is_join(body[index])]
        ready = [index for index in pending if not is_join(body[index]) and is_literal_ready(body[index], bound)]
        needed = self._head_variables | self._get_variables(pending)

        def create_stage(kind: StageKind, indices: list[int]) -> Stage:
            steps = tuple(self._build_step(index, done_mask, bound) for index in indices)
            return Stage(steps, kind, not bound <= needed, len(joins))

        cheap = [index for index in ready if not self._is_blocking(index)]
        filter_candidates = chain(
            (index for index in cheap if isinstance(body[index], Test | Equal) and self._variables[index] <= bound),
            (index for index in joins if self._variables[index] <= bound),
            (index for index in cheap if isinstance(body[index], Atom)),
            (index for index in cheap if self._binds_needed_variable(index, pending, bound)),
        )
        if (filter_index := next(filter_candidates, None)) is not None:
            return create_stage("single", [filter_index])
        if connected := [index for index in joins if self._variables[index] & bound]:
            return create_stage("join", connected)
        if calls := [index for index in cheap if isinstance(body[index], PredicateCall)]:
            return create_stage("single", [min(calls, key=lambda index: not self._variables[index] <= bound)])
        blocking = sorted(filter(self._is_blocking, ready), key=partial(self._rank_blocking_literal, pending, bound))
        if cross_joins := self._select_cross_joins(joins, pending, bound, bool(blocking)):
            if range_joins := [index for index in cross_joins if self._build_step(index, done_mask, bound).comparisons]:
                return create_stage("join", range_joins)
            return create_stage("cross", cross_joins if done_mask else self._select_first_joins(cross_joins))
        remaining = sorted(cheap, key=lambda index: isinstance(body[index], RuleEvent)) + blocking
        assert remaining or not pending, "the clause has a literal that never becomes ready"
        return create_stage("single", remaining[:1])

    def _select_first_joins(self, indices: list[int]) -> list[int]:
        """Keep the atoms that lead to the fewest cross products. Scanning `c(x * y)` binds neither `x` nor `y`."""
        if len(indices) > _MAX_FIRST_STEPS or not any(isinstance(literal, Equal) for literal in self._body):
            return indices
        cross_counts = dict.fromkeys(indices, 0)
        for index in indices:
            done_mask = 1 << index
            while (stage := self.get_stage(done_mask)).steps:
                cross_counts[index] += stage.kind == "cross"
                done_mask = stage.steps[0].done_mask
        return [index for index in indices if cross_counts[index] == min(cross_counts.values())]

    def _rank_blocking_literal(self, pending: list[int], bound: frozenset[Var], index: int) -> tuple[float, bool, bool]:
        """Return a sort key: the cost, with a penalty for a call that cannot reduce the input of any other literal."""
        literal, new_variables = self._body[index], self._variables[index] - bound
        others = (self._variables[other] for other in pending if other != index)
        tests_output = isinstance(literal, PredicateCall) and any(
            arg and arg not in new_variables and not is_input
            for arg, is_input in zip(literal.args, literal.predicate.bound, strict=True)
        )
        is_output_unused = bool(new_variables) and not tests_output and all(map(new_variables.isdisjoint, others))
        # An on-demand relation has no penalty, because its rules may filter rows.
        weight = _UNUSED_OUTPUT_WEIGHT if is_output_unused and not isinstance(literal, DemandAtom) else 1
        return self._costs[index] * weight, is_output_unused, bool(new_variables)

    def _binds_needed_variable(self, index: int, pending: list[int], bound: frozenset[Var]) -> bool:
        """Return whether the literal at `index` is an equation that binds a variable of another pending literal."""
        literal = self._body[index]
        unknown = binding.find_unknown(literal, bound) if isinstance(literal, Equal) else None
        return any(unknown in self._variables[other] for other in pending if other != index)

    def _select_cross_joins(self, joins: list[int], pending: list[int], bound: Set[Var], can_call: bool) -> list[int]:
        """Defer the `joins` that only look up the output of a blocking literal. If `can_call`, one is ready."""
        inputs = {index: get_input_variables(self._body[index]) for index in pending if self._is_blocking(index)}
        if not inputs:
            return joins
        outputs = frozenset().union(*(self._variables[index] - inputs[index] for index in inputs))
        required = bound if can_call else frozenset().union(*inputs.values()) - outputs
        cheap = [self._variables[index] for index in pending if index not in inputs]

        # An independent demand can wait, so that the rows of the ready literal do not multiply before it filters them.
        demands = (index for index in inputs if can_call and isinstance(self._body[index], DemandAtom))
        deferrable = outputs.union(*(inputs[index] for index in demands)) - bound

        def can_defer(index: int) -> bool:
            connected = nodes.find_connected_variables(self._variables[index], cheap, bound)
            return bool(connected & deferrable) and connected.isdisjoint(required)

        immediate = [index for index in joins if not can_defer(index)]
        return immediate if immediate or can_call else joins

    def _build_step(self, index: int, done_mask: int, bound: frozenset[Var]) -> Step:
        literal, done_mask = self._body[index], done_mask | 1 << index
        needed = self._head_variables | self._get_variables(self._get_pending(done_mask))
        live_names = sorted(variable.name for variable in (bound | self._variables[index]) & needed)
        unknown = binding.find_unknown(literal, bound) if isinstance(literal, Equal) else None
        step = Step(index, literal, bound, done_mask, tuple(live_names), unknown, self._is_blocking(index))
        return self._add_comparisons(step) if bound and self._has_tests and is_join(literal) else step

    def _add_comparisons(self, step: Step) -> Step:
        """Add the information with which a range join, or a join on `!=`, can skip matches."""
        bound, outputs = step.bound, self._variables[step.index] - step.bound
        pending = [(self._body[index], self._variables[index]) for index in self._get_pending(step.done_mask)]
        definitions = {
            name: value
            for literal, _ in pending
            if isinstance(literal, Equal)
            for name, value in ((literal.left, literal.right), (literal.right, literal.left))
            if isinstance(name, Var) and name not in outputs | bound and _links_variables(value, outputs, bound)
        }
        defined = frozenset(definitions)
        consumers = [literal for literal, variables in pending if variables & (outputs | defined)]
        conditions = [literal.condition for literal in consumers if isinstance(literal, Test)]
        tests = [test for condition in conditions for test in _iter_conjuncts(condition)]
        comparisons = tuple(
            test
            for test in tests
            if isinstance(test, Apply)
            and _is_ordering(test)
            and (variables := set(get_variables(test))) <= outputs | bound | defined
            and (variables & defined or _links_variables(test, outputs, bound))
        )
        filters = tuple(test for test in tests if outputs.issuperset(get_variables(test)))
        has_only_tests = len(consumers) == len(conditions) + len(definitions)
        has_one_use = len(consumers) == len(tests) == len(outputs) == 1 and outputs.isdisjoint(self._head_variables)
        return replace(
            step,
            comparisons=comparisons,
            definitions=tuple(definitions.items()),
            filters=filters,
            only_compares=has_only_tests and len(tests) == len(comparisons) + len(filters),
            only_differs=has_one_use and _is_inequality(tests[0], outputs, bound),
        )


_schedules: WeakKeyDictionary[Clause, ClauseSchedule] = WeakKeyDictionary()


def get_schedule(clause: Clause) -> ClauseSchedule:
    """Return the schedule of `clause`, which is memoized for as long as the clause exists."""
    return _schedules.get(clause) or _schedules.setdefault(clause, ClauseSchedule(clause))


def _is_ordering(test: Apply) -> bool:
    if test.function.name == "!" and isinstance(test.args[0], Apply):
        test = test.args[0]
    return test.function.name in ("<", "<=", ">", ">=")


def _links_variables(expr: Expr, new_variables: frozenset[Var], bound: frozenset[Var]) -> bool:
    """Return whether `expr` uses variables of both `new_variables` and `bound`, and no others."""
    used_variables = set(get_variables(expr))
    return used_variables <= new_variables | bound and bool(used_variables & new_variables and used_variables & bound)


def _is_inequality(test: Expr, outputs: frozenset[Var], bound: frozenset[Var]) -> bool:
    """Return whether `test` is a `!=` between one of `outputs` and an expression over `bound`."""
    if not isinstance(test, Apply) or test.function.name != "!=":
        return False
    return any(side in outputs and bound >= set(get_variables(other)) for side, other in (test.args, test.args[::-1]))


def _iter_conjuncts(condition: Expr) -> Iterator[Expr]:
    if isinstance(condition, Apply) and condition.function.name == "&&":
        for side in condition.args:
            yield from _iter_conjuncts(side)
    else:
        yield condition


def get_input_variables(literal: PlanLiteral) -> frozenset[Var]:
    """Return the variables that must be bound before a blocking literal can run."""
    if isinstance(literal, DemandAtom) and not literal.atom.negated:
        return frozenset(get_variables(*literal.inputs))
    if isinstance(literal, PredicateCall) and not literal.negated:
        return frozenset(binding.get_call_inputs(literal))
    if isinstance(literal, Equal):
        sides = [side for side in (literal.left, literal.right) if not isinstance(side, Var)]
        return frozenset(get_variables(*sides))
    return frozenset(get_literal_variables(literal))


def is_literal_ready(literal: PlanLiteral, bound: Set[Var]) -> bool:
    if isinstance(literal, DemandAtom):
        return get_input_variables(literal) <= bound
    return binding.is_ready(literal, bound)
