"""The sideways information passing strategy (SIPS): a greedy order of a body that determines each atom's adornment."""

from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import compress

from msgspec import Struct

from neurodl.compiler.planner.core.bodies import get_variable_set, has_constant
from neurodl.compiler.planner.core.expressions import is_fallible
from neurodl.ir.binding import is_ready
from neurodl.ir.literals import Atom, Equal, Literal, RuleEvent
from neurodl.ir.terms import Const, Var, get_variables
from neurodl.plan.nodes import get_literal_cost

type Adornment = tuple[bool, ...]


class RelationKind(Enum):
    # The relation is read in full.
    MATERIALIZED = auto()
    # A few facts in the source text, which are as selective as constants.
    SMALL = auto()
    # A derived relation without model calls. Only constants, and values derived from them, are passed to it.
    DERIVED = auto()
    # The relation needs model calls, so every bound value is passed to it.
    COSTLY = auto()
    # The relation is declared with `bound` columns.
    ON_DEMAND = auto()


class DemandTarget(Struct, frozen=True):
    """The properties of an atom's relation that determine its adornment."""

    kind: RelationKind
    cost: float = 0.0
    # Whether the relation is in the same component as the clause's head.
    is_recursive: bool = False
    declared_pattern: Adornment = ()
    # For an aggregation, the number of group keys. Only those leading columns can be bound.
    key_count: int | None = None


class SidewaysPassing:
    """Yields the literals of a body in order, each with its adornment, or None if no bindings are passed to it."""

    def __init__(self, body: Iterable[Literal], guard: Atom | None, describe: Callable[[Atom], DemandTarget]) -> None:
        guard_variables = get_variables(*guard.args) if guard else ()
        self._is_guarded = guard is not None
        self._pending = [(literal, get_variable_set(literal)) for literal in body]
        self._describe = describe
        self._is_recursive = any(isinstance(atom, Atom) and describe(atom).is_recursive for atom, _ in self._pending)
        self._bound = set(guard_variables)
        # The variables that derive from constants or from the demand, and therefore have few values.
        self._selective = set(guard_variables)
        # The variables that hold stored or demanded values. Demand for any other variable could grow without bound.
        self._stored = set(guard_variables)
        # The stored variables whose values, and the values computed from them, are finite for any demand.
        self._finite: set[Var] = set()

    def __iter__(self) -> Iterator[tuple[Literal, Adornment | None]]:
        is_guarded = self._is_guarded
        while self._pending:
            ranks = (self._rank_literal(literal, variables) for literal, variables in self._pending)
            index, (_, pattern) = min(enumerate(ranks), key=lambda ranked: ranked[1][0])
            literal, variables = self._pending.pop(index)
            self._bind_variables(literal, variables)
            # Even without bound columns, a costly atom is deferred until the preceding literals produce a row.
            is_deferred = is_guarded and isinstance(literal, Atom) and self._can_defer(literal)
            yield literal, pattern if pattern is not None and (any(pattern) or is_deferred) else None
            is_guarded |= not isinstance(literal, RuleEvent)

    def _can_defer(self, atom: Atom) -> bool:
        target = self._describe(atom)
        return target.kind is RelationKind.COSTLY and not target.is_recursive

    def _get_pattern(self, atom: Atom, usable: set[Var]) -> Adornment:
        key_count = self._describe(atom).key_count
        return tuple(
            (isinstance(arg, Const) or arg in usable) and (key_count is None or position < key_count)
            for position, arg in enumerate(atom.args)
        )

    def _rank_literal(self, literal: Literal, variables: set[Var]) -> tuple[tuple[float, ...], Adornment | None]:
        """Return the rank of `literal`, where lower ranks go first, and its adornment if it is chosen next.

        The ranks are: 0 cheap constraints, 1 selective stored atoms, 2-3 derived atoms with selective arguments,
        4 other atoms, 5 on-demand atoms, 6-7 model calls, and 8-9 literals that cannot run yet or must run last.
        """
        if not is_ready(literal, self._bound) or isinstance(literal, RuleEvent):
            return (9,), None
        if not isinstance(literal, Atom):
            if get_literal_cost(literal):
                return (6, get_literal_cost(literal), not variables <= self._bound), None
            # A seed clause reports the failures in its prefix, so every join that can reject a row must go first.
            return (4, 2) if self._is_recursive and is_fallible(literal) else (0,), None
        target = self._describe(literal)
        bound_pattern = self._get_pattern(literal, self._bound)
        if target.kind is RelationKind.ON_DEMAND:
            if not all(compress(bound_pattern, target.declared_pattern)):
                return (8,), None
            # An atom whose outputs are already bound is a filter, and may keep the demand for the next atom finite.
            # Among equals, an atom that demands stored values goes first, because its demand is finite.
            is_computed = not all(compress(self._get_pattern(literal, self._stored), target.declared_pattern))
            has_free_outputs = bound_pattern == target.declared_pattern
            return (6 if target.cost else 5, target.cost, has_free_outputs, is_computed), target.declared_pattern
        if target.kind is RelationKind.COSTLY:
            pattern = self._get_pattern(literal, self._bound & self._stored) if target.is_recursive else bound_pattern
            return (6, target.cost, not all(bound_pattern)) if any(pattern) else (7,), pattern
        pattern = self._get_pattern(literal, self._selective & self._stored if target.is_recursive else self._selective)
        if target.kind is RelationKind.DERIVED and any(pattern):
            return (3 if target.is_recursive else 2, -sum(pattern)), pattern
        is_selective = any(pattern) or literal.negated or target.kind is RelationKind.SMALL
        return (1 if is_selective else 4, target.is_recursive), None

    def _bind_variables(self, literal: Literal, variables: set[Var]) -> None:
        inputs = variables & self._bound
        if not isinstance(literal, Atom):
            self._selective |= variables if inputs <= self._selective else set()
            self._finite |= variables if inputs <= self._finite else set()
        elif not literal.negated:
            kind = self._describe(literal).kind
            if kind is not RelationKind.ON_DEMAND:
                self._finite |= variables
            if has_constant(literal) or inputs & self._selective or kind is RelationKind.SMALL:
                self._selective |= variables
        match literal:
            case Equal(Var() | Const(), Var() | Const()) if inputs <= self._stored:
                self._stored |= variables
        self._stored |= self._finite
        self._bound |= variables
