"""Linearization: a relation that is composed with itself is rewritten to grow by one base step per round.

    p(x, z, a + b) = p(x, y, a), p(y, z, b)        #p.step(x, y, a) = base(x, y, a)
    p(x, y, a) = base(x, y, a)                     p(x, y, a) = #p.step(x, y, a)
                                                   p(x, z, a + b) = p(x, y, a), #p.step(y, z, b)

This is sound because composition is associative. Precondition: the relation has one recursive clause, whose body is
just the two atoms. `x`, `y` and `z` may each span several columns. Any other column must hold the same variable in the
head and both atoms, or an accumulator with an associative and commutative operation.
"""

from msgspec.structs import replace

from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.core.closures import is_composition
from neurodl.compiler.planner.core.expressions import inline_head_variables
from neurodl.plan.nodes import get_recursive_atoms


def linearize_closures(builder: PlanBuilder) -> None:
    for name, *others in builder.build_graph().components:
        recursive = [clause for clause in builder.clauses[name] if get_recursive_atoms(clause, {name})]
        if others or len(recursive) != 1 or not builder.is_rewritable(name):
            continue
        clause = inline_head_variables(recursive[0])
        atoms = get_recursive_atoms(clause, {name})
        if len(atoms) == len(clause.body) == 2 and is_composition(clause.head, atoms[0].args, atoms[1].args):
            builder.split_base_facts(name)
            builder.clauses[name].remove(recursive[0])
            step = builder.add_relation(f"#{name}.step", name)
            builder.clauses[step] = [replace(base_clause, relation=step) for base_clause in builder.clauses[name]]
            clause.body = (atoms[0], replace(atoms[1], relation=step))
            builder.clauses[name] = [builder.create_copy_clause(name, step, clause.span), clause]
            builder.notes.append(f"{name} is a nonlinear closure, and is evaluated as a linear recursion")
