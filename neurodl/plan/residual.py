"""The residual clause of a failed operation: the literals that can still be evaluated without its result.

A failure counts only for the rows that satisfy the residual, so errors and warnings do not depend on the join order.
"""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from neurodl.errors import Span
from neurodl.ir.literals import Equal, PredicateCall, RuleEvent, Test
from neurodl.ir.terms import Const, Var, get_variables, iter_operations
from neurodl.plan import nodes
from neurodl.plan.nodes import Clause, PlanLiteral, get_literal_variables
from neurodl.plan.schedule import Step, is_literal_ready
from neurodl.values.types import Type


class ResidualClause(Struct, frozen=True):
    # Its literals keep their original indices. A skipped literal is replaced by `true`.
    clause: Clause
    # The bit mask of the literals that need not run.
    done_mask: int
    # A negated literal of the clause that needs the missing value.
    negation_span: Span | None


def build_residual(
    clause: Clause, step: Step | None, marker: Var, retained: Sequence[Var], include_costly: bool
) -> ResidualClause:
    """Build the residual of a failure in `step`, or in the head if that is None.

    A literal that needs the missing value is skipped, unless another literal binds that value. The head of the
    residual is `marker`, which the caller binds, then `retained`, then the other head variables that are bound.
    """
    body, true_test = list(clause.body), Test(Const(True, Type.BOOL), clause.span)
    done_mask = step.done_mask if step else (1 << len(body)) - 1
    bound_variables = set(step.bound if step else get_literal_variables(*body))
    if step:
        body[step.index] = true_test
        body += [
            Equal(Var(f"#head{index}", expr.type), expr, clause.span)
            for index, expr in enumerate(clause.head)
            if not isinstance(expr, Var | Const)
        ]
    pending = {index: literal for index, literal in enumerate(body) if not done_mask >> index & 1}

    def find_blocked(candidates: dict[int, PlanLiteral], bound: set[Var]) -> dict[int, PlanLiteral]:
        """Return the `candidates` that never become ready. `bound` gains the variables of the others."""
        while ready := [index for index, literal in candidates.items() if is_literal_ready(literal, bound)]:
            bound.update(get_literal_variables(*map(candidates.pop, ready)))
        return candidates

    blocked = [*find_blocked(dict(pending), set(bound_variables)).values(), *([step.literal] if step else [])]
    atoms = [literal if isinstance(literal, PredicateCall) else nodes.get_atom(literal) for literal in blocked]
    negation = min((atom.span for atom in atoms if atom and atom.negated), key=lambda span: span.start, default=None)
    allowed = {
        index: literal
        for index, literal in pending.items()
        if not _has_effect(literal) and (include_costly or negation or not nodes.get_literal_cost(literal))
    }
    for index in (pending.keys() - allowed.keys()) | find_blocked(allowed, bound_variables).keys():
        body[index], done_mask = true_test, done_mask | 1 << index
    done_mask |= 1 << len(body)
    body.append(Equal(marker, marker, clause.span))
    head = dict.fromkeys([marker, *retained, *filter(bound_variables.__contains__, get_variables(*clause.head))])
    return ResidualClause(replace(clause, head=tuple(head), body=tuple(body)), done_mask, negation)


def _has_effect(literal: PlanLiteral) -> bool:
    operations = iter_operations(*nodes.get_literal_expressions(literal))
    return isinstance(literal, RuleEvent) or any(operation.function.creates for operation in operations)
