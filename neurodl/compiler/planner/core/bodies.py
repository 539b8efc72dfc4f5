"""Queries over rule bodies: their joins, their variables, and the subsets that can be evaluated alone."""

from collections.abc import Container, Iterable, Sequence

from neurodl.ir.binding import propagate_bindings
from neurodl.ir.literals import Atom, Literal
from neurodl.ir.terms import Const, Var
from neurodl.plan.nodes import PlanLiteral, get_literal_variables


def get_variable_set(*literals: PlanLiteral) -> set[Var]:
    return set(get_literal_variables(*literals))


def get_joins(literals: Iterable[PlanLiteral]) -> list[Atom]:
    """Return the positive atoms among `literals`."""
    return [literal for literal in literals if isinstance(literal, Atom) and not literal.negated]


def get_joined_variables(literals: Iterable[PlanLiteral]) -> set[Var]:
    """Return the variables that take their values from stored rows."""
    return get_variable_set(*get_joins(literals))


def has_constant(atom: Atom) -> bool:
    return any(isinstance(arg, Const) for arg in atom.args)


def exclude_literals[T: PlanLiteral](literals: Iterable[T], excluded: Container[PlanLiteral]) -> tuple[T, ...]:
    return tuple(literal for literal in literals if literal not in excluded)


def drop_blocked(literals: Sequence[Literal]) -> tuple[Literal, ...]:
    """Return `literals` without those whose inputs the others do not bind."""
    return exclude_literals(literals, propagate_bindings(literals)[1])
