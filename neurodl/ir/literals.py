"""The literals of a rule body. An argument that is `None` is a wildcard."""

from msgspec import Struct

from neurodl.errors import Span
from neurodl.foreign.predicate import Predicate
from neurodl.ir.terms import Expr, Term, Var, get_variables
from neurodl.values.types import Type


class Atom(Struct, frozen=True):
    """A match against a relation. If it is negated, the rest of the body binds all its variables."""

    relation: str
    args: tuple[Term | None, ...]
    span: Span
    negated: bool = False


class PredicateCall(Struct, frozen=True):
    """A call to a foreign predicate. If it is negated, the rest of the body binds all its variables."""

    predicate: Predicate
    args: tuple[Term | None, ...]
    types: tuple[Type, ...]
    span: Span
    negated: bool = False


class Equal(Struct, frozen=True):
    """An equation: a test if all its variables are bound, and otherwise solved for its single unknown."""

    left: Expr
    right: Expr
    span: Span


class Test(Struct, frozen=True):
    """A bool expression that must be true."""

    condition: Expr
    span: Span


class RuleEvent(Struct, frozen=True):
    """The random event of a tagged rule or a disjunctive head. There is one for each value of `key_variables`.

    `weights` has one number or bool for each member of the exclusion group (None if untagged), and `member` is this
    rule's index in it. Rules with equal `event` and `key_variables` share their events.
    """

    event: int
    key_variables: tuple[Var, ...]
    weights: tuple[Expr | None, ...]
    member: int
    # Seeds random sampling of the events. It is independent of formatting and of the order of rules and literals.
    name: str
    span: Span


type Literal = Atom | PredicateCall | Equal | Test | RuleEvent


def get_expressions(literal: Literal) -> tuple[Expr | None, ...]:
    match literal:
        case Atom() | PredicateCall():
            return literal.args
        case Equal():
            return literal.left, literal.right
        case Test():
            return (literal.condition,)
        case RuleEvent():
            return *literal.key_variables, *literal.weights


def get_literal_variables(*literals: Literal) -> list[Var]:
    return get_variables(*(expr for literal in literals for expr in get_expressions(literal)))
