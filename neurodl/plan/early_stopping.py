"""Which parts of a relation's `StopCondition` apply at one costly step of a clause."""

from collections.abc import Iterable
from itertools import takewhile

from msgspec import Struct

from neurodl.ir.terms import Const
from neurodl.plan.nodes import Clause, OrderKey, RelationSpec, get_literal_cost
from neurodl.plan.schedule import Step

# In seconds per row. Below this cost, which is that of a Python function, batching is slower than the calls.
MIN_LAZY_COST = 1e-4


class StepStop(Struct, frozen=True):
    # The leading keys of `StopCondition.order` that are known before the step.
    order: tuple[OrderKey, ...]
    # Whether the whole head row is known before the step, so that each input row derives at most that row.
    is_head_bound: bool


def has_one_clause(spec: RelationSpec, clauses: Iterable[Clause]) -> bool:
    """Return whether a single one of `clauses` derives all rows of `spec`."""
    return not (spec.facts or spec.input) and sum(clause.relation == spec.name for clause in clauses) == 1


def get_step_stop(spec: RelationSpec, clause: Clause, step: Step, is_only_clause: bool) -> StepStop | None:
    """Return None unless the variables that are bound before `step` suffice to test `spec.stop`, and it can hold."""
    if not (stop := spec.stop) or get_literal_cost(step.literal) < MIN_LAZY_COST:
        return None
    if is_only_clause and step.bound.issubset(clause.head[: stop.key_count]):
        # Each input row is the only one of its group.
        return None
    is_bound = [isinstance(term, Const) or term in step.bound for term in clause.head]
    order = tuple(takewhile(lambda key: is_bound[key.column], stop.order))
    if not all(is_bound[: stop.key_count]) or (stop.order and not order):
        return None
    return StepStop(order, all(is_bound))
