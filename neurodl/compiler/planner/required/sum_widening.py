"""Widening to 64 bits of an integer `sum` that no rule head stores, so that comparisons see its true value.

    big(k) = s := sum(v: sale(k, v)), s > 1000        big(k) = t := sum(v as i64: sale(k, v)), s == t, s > 1000

The plan stores an aggregation's result in a relation, but in the language it is an intermediate value, which may lie
outside its type. Precondition: the terms have at most 32 bits, so they are encoded as in i64, and their sum fits it.
"""

from msgspec.structs import replace

from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.ir.literals import Atom, Equal
from neurodl.plan.nodes import Clause, get_recursive_atoms
from neurodl.values.types import BITS, INTEGERS, Type

_NARROW_INTEGERS = {type_ for type_ in INTEGERS if BITS[type_] <= 32}


def widen_sums(builder: PlanBuilder) -> None:
    uses: dict[str, list[tuple[Clause, Atom]]] = {}
    for name, aggregation in builder.aggregations.items():
        if aggregation.aggregator.name == "sum" and builder.specs[name].types[-1] in _NARROW_INTEGERS:
            uses[name] = []
    for clause in builder.iter_clauses() if uses else ():
        for atom in get_recursive_atoms(clause, uses):
            uses[atom.relation].append((clause, atom))
    for name, sum_uses in uses.items():
        if any(atom.args[-1] in clause.head for clause, atom in sum_uses):
            continue
        aggregation = builder.aggregations[name]
        for relation, column in ((name, aggregation.key_count), (aggregation.source, aggregation.first_var_column)):
            types = builder.specs[relation].types
            builder.update_spec(relation, types=(*types[:column], Type.I64, *types[column + 1 :]))
        for clause, atom in sum_uses:
            if result := atom.args[-1]:
                wide = builder.create_variable(Type.I64)
                others = (literal for literal in clause.body if literal is not atom)
                clause.body = (*others, replace(atom, args=(*atom.args[:-1], wide)), Equal(result, wide, atom.span))
