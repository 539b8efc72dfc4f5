"""Incremental binding analysis: a worklist that finds which literals of a conjunction can run, and what they bind."""

from collections.abc import Iterable, Mapping

from neurodl.ir.binding import get_call_inputs, is_solvable
from neurodl.ir.literals import Atom, Equal, Literal, PredicateCall, get_literal_variables
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedRelation
from neurodl.ir.terms import Var, get_variables


class BindingAnalysis:
    """A literal is blocked until its inputs are bound. The inputs of an on-demand atom are its bound columns."""

    def __init__(self, literals: list[Literal], relations: Mapping[str, TypedRelation]) -> None:
        self.literals = literals
        self.bound: set[Var] = set()
        # The indices of the blocked literals, as an ordered set.
        self.blocked = dict.fromkeys(range(len(literals)))
        self._relations = relations
        self._literal_variables = [get_literal_variables(literal) for literal in literals]
        self._indices_by_variable: dict[Var, list[int]] = {}
        for index, literal_variables in enumerate(self._literal_variables):
            for variable in literal_variables:
                self._indices_by_variable.setdefault(variable, []).append(index)
        self._propagate_bindings(list(reversed(self.blocked)))

    def bind_variables(self, variables: Iterable[Var]) -> None:
        self._propagate_bindings(self._mark_bound(variables))

    def replace_literal(self, index: int, replacement: Literal) -> None:
        """Replace a blocked literal by one with the same variables, which may be able to run."""
        self.literals[index] = replacement
        self._propagate_bindings([index])

    def unblock_literal(self, index: int, replacement: Literal | None = None) -> None:
        """Treat a blocked literal, or a `replacement` with the same variables, as able to run."""
        self.literals[index] = replacement or self.literals[index]
        del self.blocked[index]
        self.bind_variables(self._literal_variables[index])

    def get_demanded_columns(self, atom: Atom) -> list[int]:
        return [index for index, is_bound in enumerate(self._relations[atom.relation].demand or ()) if is_bound]

    def find_unbound_roots(self) -> dict[Var, Literal]:
        """Return the unbound variables that no blocked literal could bind, each with a literal that needs it."""
        blocked = [self.literals[index] for index in self.blocked]
        # Negations come last: a variable that occurred only in a negation would be a wildcard.
        blocked.sort(key=lambda literal: isinstance(literal, Atom | PredicateCall) and literal.negated)
        needed: dict[Var, Literal] = {}
        derivable: set[Var] = set()
        for literal in blocked:
            inputs = variables = get_literal_variables(literal)
            if isinstance(literal, PredicateCall) and not literal.negated:
                inputs = get_call_inputs(literal)
                derivable.update(set(variables) - set(inputs))
            elif isinstance(literal, Equal):
                derivable.update(side for side in (literal.left, literal.right) if isinstance(side, Var))
            for variable in inputs:
                if variable not in self.bound:
                    needed.setdefault(variable, literal)
        named = [variable for variable in needed if not is_generated(variable.name)] or list(needed)
        roots = [variable for variable in named if variable not in derivable] or named[:1]
        return {variable: needed[variable] for variable in roots}

    def _mark_bound(self, variables: Iterable[Var]) -> list[int]:
        """Return the indices of the literals that use a newly bound variable."""
        newly_bound = [variable for variable in variables if variable not in self.bound]
        self.bound.update(newly_bound)
        return list({index: None for variable in newly_bound for index in self._indices_by_variable.get(variable, ())})

    def _propagate_bindings(self, worklist: list[int]) -> None:
        while worklist:
            index = worklist.pop()
            if index in self.blocked and self._can_run(self.literals[index]):
                del self.blocked[index]
                worklist += self._mark_bound(self._literal_variables[index])

    def _can_run(self, literal: Literal) -> bool:
        if isinstance(literal, Atom) and (columns := self.get_demanded_columns(literal)):  # noqa: SIM102
            if not self.bound.issuperset(get_variables(*(literal.args[column] for column in columns))):
                return False
        return is_solvable(literal, self.bound)
