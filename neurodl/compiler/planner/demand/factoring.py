"""Factoring of a demanded right-linear recursion, which avoids deriving results for intermediate subgoals.

    p(x, z) = edge(x, y), p(y, z)         #p.bf.reached(s, s) = #p.bf.seeds(s)
    p(x, z) = edge(x, z)                  #p.bf.reached(s, y) = #p.bf.reached(s, x), edge(x, y)
                                          #p.bf(s, z) = #p.bf.reached(s, x), edge(x, z)

For `p(1, _)`, magic sets would derive `p` from every node reachable from 1, which is quadratic (Naughton et al.,
"Argument reduction by factoring", 1989). Precondition: the relation is alone in its component, and each recursive
clause has one recursive atom, whose free columns reach the head unchanged and whose bound columns are stored values.
"""

from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import get_joined_variables
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.demand.magic_sets import declare_adorned_relation, normalize_bound_terms, select_bound
from neurodl.compiler.planner.demand.sips import Adornment
from neurodl.ir.binding import propagate_bindings
from neurodl.ir.literals import Atom
from neurodl.ir.terms import Term, Var, get_variables
from neurodl.plan.nodes import Clause, DemandAtom, count_occurrences, get_recursive_atoms


def can_factor(builder: PlanBuilder, relation: str, pattern: Adornment) -> bool:
    changes_bound_args = False
    for clause in builder.clauses[relation]:
        if atoms := get_recursive_atoms(clause, {relation}):
            if len(atoms) > 1 or not _is_right_linear(clause, atoms[0], pattern):
                return False
            changes_bound_args |= select_bound(clause.head, pattern) != select_bound(atoms[0].args, pattern)
    # Without a free column, magic sets derive at most one row per subgoal, so factoring gains nothing.
    return changes_bound_args and not all(pattern)


def _is_right_linear(clause: Clause, atom: Atom, pattern: Adornment) -> bool:
    counts = count_occurrences(clause)
    others = [literal for literal in clause.body if literal is not atom and not isinstance(literal, DemandAtom)]
    bound_args = [arg for arg in select_bound(clause.head, pattern) if isinstance(arg, Var)]
    stored = {*bound_args, *get_joined_variables(others)}
    for head, arg, is_bound in zip(clause.head, atom.args, pattern, strict=True):
        if is_bound and (arg is None or not stored >= set(get_variables(arg, head))):
            return False
        if not is_bound and not (isinstance(arg, Var) and arg == head and counts[arg] == 2):
            return False
    return not propagate_bindings(others, bound_args)[1]


def factor_recursion(builder: PlanBuilder, relation: str, pattern: Adornment) -> list[tuple[Clause, Atom]]:
    """Declare the factored relations, and return their clauses, each with its guard atom."""
    adorned, seeds = declare_adorned_relation(builder, relation, pattern)
    spec, span = builder.specs[seeds], builder.clauses[relation][0].span
    reached = builder.add_relation(f"{adorned}.reached", relation, spec.types * 2)
    start = tuple(map(builder.create_variable, spec.types))
    guarded = [(Clause(reached, start * 2, (), span), Atom(seeds, start, span))]
    for original in builder.clauses[relation]:
        clause, current_terms = normalize_bound_terms(builder, original, pattern)
        guard = Atom(reached, (*start, *current_terms), clause.span)
        if atoms := get_recursive_atoms(clause, {relation}):
            next_terms: list[Term] = [arg for arg in select_bound(atoms[0].args, pattern) if arg]
            body = tuple(literal for literal in clause.body if literal is not atoms[0])
            guarded.append((Clause(reached, (*start, *next_terms), body, clause.span, drop_on_overflow=True), guard))
        else:
            starts = iter(start)
            head = tuple(next(starts) if is_bound else arg for arg, is_bound in zip(clause.head, pattern, strict=True))
            guarded.append((replace(clause, relation=adorned, head=head), guard))
    return guarded
