"""Plans path doubling, for a linear recursion whose only recursive clause follows a fixed edge relation.

    p(k, z, d + w) = p(k, y, d), edge(y, z, w), not closed(z)

becomes a step clause and a jump clause, so that the evaluator can replace `#jump` with its composition with itself:

    #jump(y, z, w) = edge(y, z, w), not closed(z)
    p(k, z, d + i) = p(k, y, d), #jump(y, z, i)

Each column must stay unchanged (`k`), move along the edge (`y` to `z`), or be a running total of integers (`d`). The
edge atom must bind every variable of the other literals, and no literal may have a side effect.
"""

from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.ir.literals import Atom, Equal, Test
from neurodl.ir.terms import Apply, Const, Expr, Var, get_variables, iter_operations
from neurodl.library.builtins import BINARY
from neurodl.plan.nodes import Clause, DoublingSpec, get_clause_expressions, is_join
from neurodl.values.types import INTEGERS


def _is_pure(clause: Clause) -> bool:
    operations = iter_operations(*get_clause_expressions(clause))
    has_effect = any(node.function.cost or node.function.creates for node in operations)
    return not has_effect and all(isinstance(literal, Atom | Equal | Test) for literal in clause.body)


def plan_path_doubling(builder: PlanBuilder, clause: Clause, recursive_atom: Atom) -> DoublingSpec | None:
    others = tuple(literal for literal in clause.body if literal is not recursive_atom)
    step_variables, sources = get_variable_set(*others), get_variables(*recursive_atom.args)
    edge_atom = next((atom for atom in filter(is_join, others) if get_variable_set(atom) == step_variables), None)
    if not _is_pure(clause) or not isinstance(edge_atom, Atom) or tuple(sources) != recursive_atom.args:
        return None
    head, starts, ends, increments = list(clause.head), [], [], {}
    for index, (source, target) in enumerate(zip(sources, clause.head, strict=True)):
        if source in step_variables and isinstance(target, Var) and target in step_variables:
            starts.append(source)
            ends.append(target)
        elif source in step_variables:
            return None
        elif source != target:
            increment = _get_increment(target, source)
            if increment is None or not step_variables.issuperset(get_variables(increment)):
                return None
            increments[variable := builder.create_variable(source.type)] = increment
            head[index] = Apply(BINARY["+"], (source, variable), source.type, clause.span)
    # A jump could skip over an intermediate row that would have been dropped for overflow.
    if increments and clause.drop_on_overflow:
        return None
    if not starts or len({*starts, *ends}) < 2 * len(starts):
        return None
    jump_atom = Atom("#jump", (*starts, *ends, *increments), edge_atom.span)
    jump_clause = replace(clause, head=tuple(head), body=(recursive_atom, jump_atom))
    step_clause = Clause(jump_atom.relation, (*starts, *ends, *increments.values()), others, clause.span)
    return DoublingSpec(edge_atom, jump_atom, len(starts), jump_clause, step_clause)


def _get_increment(expr: Expr, total: Var) -> Expr | None:
    """Return `increment` if `expr` equals `total + increment`, or else None."""
    if expr == total:
        return Const(0, total.type)
    if isinstance(expr, Apply) and expr.type in INTEGERS and len(expr.args) == 2:
        for index in {"+": (0, 1), "-": (0,)}.get(expr.function.name, ()):
            if increment := _get_increment(expr.args[index], total):
                return replace(expr, args=(*expr.args[:index], increment, *expr.args[index + 1 :]))
    return None
