"""Computed join keys: one side of an equation between two atoms is stored as a column, to allow an index join.

    h(x, y) = a(x), b(y), y == x / 2        #h.keyed(x, y) = a(x), y == x / 2
                                            h(x, y) = #h.keyed(x, y), b(y)

The equation cannot be solved for `x`, so a join that starts from `b` would be a cross product. Precondition: one
side is a cheap function of one atom, and no chain of joins connects that atom to the other side. An alias, such as
`u` in `u == x / 2, u == y`, is inlined first.
"""

from msgspec.structs import replace

from neurodl.compiler.planner.core import expressions
from neurodl.compiler.planner.core.bodies import get_joined_variables, get_joins, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import build_condition, is_fallible, is_pure_constraint, is_small
from neurodl.errors import Span
from neurodl.ir.binding import find_unknown
from neurodl.ir.literals import Atom, Equal
from neurodl.ir.terms import Apply, Const, Expr, Var, get_variables
from neurodl.library.builtins import TRY
from neurodl.library.builtins.casts import LOW_BITS
from neurodl.library.builtins.failures import find_fallible_operations
from neurodl.plan.nodes import Clause, find_connected_variables
from neurodl.values.types import INTEGERS, Type


def precompute_join_keys(builder: PlanBuilder) -> None:
    for component in builder.build_graph().components:
        members = set(component)
        for clause in list(builder.iter_clauses(component)):
            if len(get_joins(clause.body)) > 1:
                _inline_aliases(clause)
                for equal in clause.body:
                    if is_pure_constraint(equal) and isinstance(equal, Equal) and equal in clause.body:
                        _add_join_key(builder, clause, equal, members)


def _inline_aliases(clause: Clause) -> None:
    """Rewrite each equation between disconnected atoms so that it mentions only variables that atoms bind."""
    stored = get_joined_variables(clause.body)
    pending = [literal for literal in clause.body if is_pure_constraint(literal) and isinstance(literal, Equal)]
    values: dict[Var, Expr] = {}
    pending_count = len(pending) + 1
    while len(pending) < pending_count:
        pending_count = len(pending)
        for equal in pending[:]:
            inlined = expressions.substitute_in_constraint(equal, values)
            alias = find_unknown(inlined, stored)
            if not is_small(inlined):
                pending.remove(equal)
            elif alias and alias in (inlined.left, inlined.right):
                values[alias] = inlined.right if alias == inlined.left else inlined.left
                pending.remove(equal)
            elif stored >= get_variable_set(inlined):
                pending.remove(equal)
                if _are_disconnected(clause, inlined.left, inlined.right):
                    clause.body = tuple(inlined if literal is equal else literal for literal in clause.body)


def _add_join_key(builder: PlanBuilder, clause: Clause, equal: Equal, members: set[str]) -> None:
    sides = equal.left, equal.right
    if any(isinstance(side, Const) for side in sides) or not _are_disconnected(clause, *sides):
        return
    computed = [side for side in sides if not isinstance(side, Var)]
    binding_atoms = [_find_binding_atom(builder, clause, side, members) for side in computed]
    solvable = (find_unknown(equal, set(get_variables(*sides)) - set(get_variables(side))) for side in computed)
    if not any(binding_atoms) or all(solvable):
        return
    recursive = [literal for literal in clause.body if isinstance(literal, Atom) and literal.relation in members]
    if len(computed) == 1 and recursive == binding_atoms:
        # Each round starts from the delta of that atom anyway.
        return
    for side, atom in zip(computed, binding_atoms, strict=True):
        if atom and any(find_fallible_operations(side)):
            _add_failure_clause(builder, clause, atom, side, equal.span)
    key = next((side for side in sides if isinstance(side, Var)), None)
    if key is None and equal.left.type in INTEGERS:
        # Equal values may both lie outside their type: join on the low bits, and keep the test.
        key = builder.create_variable(Type.I64)
        computed = [Apply(LOW_BITS, (side,), Type.I64, equal.span) for side in computed]
    else:
        key = key or builder.create_variable(equal.left.type)
        clause.body = tuple(literal for literal in clause.body if literal is not equal)
    for side, atom in zip(computed, binding_atoms, strict=True):
        if atom:
            _add_keyed_relation(builder, clause, atom, key, Apply(TRY, (side,), side.type, equal.span))
        else:
            clause.body += (Equal(key, side, equal.span),)


def _add_failure_clause(builder: PlanBuilder, clause: Clause, atom: Atom, side: Expr, span: Span) -> None:
    """Add a copy of `clause` that reports the rows of `atom` on which `side` fails. The keyed relation omits them."""
    name, columns = builder.generate_name(clause.relation, "failing"), tuple(get_variables(*atom.args))
    has_failed = expressions.build_test_or_failure(build_condition("!=", span, side, side), span)
    failing = Clause(name, columns, (atom, has_failed), clause.span, drop_on_overflow=True)
    builder.define_relation(failing, atom.relation)
    body = tuple(Atom(name, columns, atom.span) if literal is atom else literal for literal in clause.body)
    builder.clauses[clause.relation].append(replace(clause, body=body))


def _add_keyed_relation(builder: PlanBuilder, clause: Clause, atom: Atom, key: Var, value: Apply) -> None:
    """Replace `atom` and its tests by a relation that has `value` in an additional column `key`."""
    constraints = (literal for literal in clause.body if is_pure_constraint(literal) and not is_fallible(literal))
    tests = [literal for literal in constraints if get_variable_set(literal) <= get_variable_set(atom)]
    name, columns = builder.generate_name(clause.relation, "keyed"), (*get_variables(*atom.args), key)
    body = (atom, *tests, Equal(key, value, value.span))
    builder.define_relation(Clause(name, columns, body, clause.span, drop_on_overflow=True), atom.relation)
    keyed = Atom(name, columns, atom.span)
    clause.body = tuple(keyed if literal is atom else literal for literal in clause.body if literal not in tests)


def _are_disconnected(clause: Clause, left: Expr, right: Expr) -> bool:
    """Whether atoms bind both `left` and `right`, and no chain of joins connects the two."""
    joins = list(map(get_variable_set, get_joins(clause.body)))
    connected, others = find_connected_variables(get_variables(left), joins), set(get_variables(right))
    return bool(connected and others) and connected.isdisjoint(others) and connected | others <= set().union(*joins)


def _find_binding_atom(builder: PlanBuilder, clause: Clause, side: Expr, members: set[str]) -> Atom | None:
    """Return an atom that binds all variables of `side`. A lower on-demand relation may grow, so it is excluded."""
    atoms = get_joins(clause.body)
    usable = (atom for atom in atoms if atom.relation in members or atom.relation not in builder.on_demand)
    return next((atom for atom in usable if get_variable_set(atom).issuperset(get_variables(side))), None)
