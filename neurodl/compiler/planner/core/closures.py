"""Analysis of transitive closures: recognising relational composition, and choosing left or right linearity."""

from collections.abc import Collection, Sequence

from neurodl.compiler.planner.core.bodies import get_joins, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.expressions import inline_head_variables, substitute_in_atom, substitute_variables
from neurodl.ir.literals import Atom
from neurodl.ir.terms import Apply, Expr, Var, get_variables
from neurodl.plan.nodes import get_recursive_atoms
from neurodl.values.types import INTEGERS

type Row = Sequence[Expr | None]


def find_invariant_columns(builder: PlanBuilder, name: str) -> set[int]:
    """Return the columns that every recursive atom of `name` passes to its clause's head unchanged."""
    columns = set(range(len(builder.specs[name].types)))
    for clause in builder.clauses[name]:
        for atom in get_recursive_atoms(clause, {name}):
            columns = {column for column in columns if atom.args[column] == clause.head[column]}
    return columns


def orient_closure(builder: PlanBuilder, name: str, columns: Collection[int]) -> None:
    """If `name` is a transitive closure, make it left- or right-linear, whichever keeps more `columns` invariant."""
    spec, clauses = builder.specs[name], builder.clauses[name]
    can_rewrite = builder.can_change_rounds and builder.is_rewritable(name) and name not in builder.pruned
    if len(clauses) != 2 or spec.facts or spec.input or not can_rewrite:
        return
    base_clause, recursive_clause = sorted(clauses, key=lambda clause: len(clause.body))
    clause = inline_head_variables(recursive_clause)
    atoms = get_joins((*base_clause.body, *clause.body))
    if (len(base_clause.body), len(clause.body), len(atoms)) != (1, 2, 3):
        return
    base, (step, recursive) = atoms[0], sorted(atoms[1:], key=lambda atom: atom.relation == name)
    if recursive.relation != name or base.relation == name or base.relation in builder.on_demand:
        return
    if (renaming := _find_renaming(base, step)) is None:
        return
    # The row that the base clause would derive from the step atom.
    head, row = clause.head, [substitute_variables(expr, renaming) for expr in base_clause.head]
    unused = get_variable_set(step) - set(get_variables(*row))
    if unused & get_variable_set(recursive) or not is_composition(head, recursive.args, row):
        return
    if sum(head[i] == row[i] for i in columns) > sum(head[i] == recursive.args[i] for i in columns):
        swap = {
            old: new
            for expr, old, new in zip(head, recursive.args, row, strict=True)
            if isinstance(expr, Var) and isinstance(old, Var) and isinstance(new, Var)
        }
        inverse = {new: old for old, new in swap.items()}
        recursive_clause.head = head
        recursive_clause.body = substitute_in_atom(recursive, swap), substitute_in_atom(step, inverse)


def _find_renaming(source: Atom, target: Atom) -> dict[Var, Var] | None:
    """Return the injective renaming of variables that maps `source` to `target`, or None."""
    if source.relation != target.relation:
        return None
    pairs = zip(source.args, target.args, strict=True)
    renaming = {old: new for old, new in pairs if isinstance(old, Var) and isinstance(new, Var)}
    is_injective = len(set(renaming.values())) == len(renaming) == len(get_variables(*source.args))
    return renaming if is_injective and substitute_in_atom(source, renaming).args == target.args else None


def is_composition(head: Row, first: Row, second: Row) -> bool:
    """Whether `head` is the relational composition of `first` and `second`, in either order."""
    columns = list(zip(head, first, second, strict=True))
    endpoints = [column for column in columns if not _is_accumulator(*column)]
    terms = [term for column in columns if _is_accumulator(*column) for term in get_variables(*column[1:])]
    rows = list(zip(*endpoints, strict=True))
    if not all(isinstance(arg, Var) for row in rows for arg in row) or any(len(set(row)) < len(row) for row in rows):
        return False
    if len(set(terms)) < len(terms) or any(term in row for term in terms for row in rows):
        return False
    # Where the head takes a column from one row, the other row must have the join variable.
    from_first = {right for head_arg, left, right in endpoints if head_arg == left != right}
    from_second = {left for head_arg, left, right in endpoints if head_arg == right != left}
    covers_head = all(head_arg in pair for head_arg, *pair in endpoints)
    return covers_head and bool(from_first) and from_first == from_second and from_first.isdisjoint(head)


def _is_accumulator(expr: Expr | None, first: Expr | None, second: Expr | None) -> bool:
    """Whether `expr` combines distinct `first` and `second` by an exact, associative, commutative operation."""
    if not isinstance(expr, Apply) or first == second or expr.args not in ((first, second), (second, first)):
        return False
    return expr.function.name in ("$min", "$max") or (expr.function.name in ("+", "*") and expr.type in INTEGERS)
