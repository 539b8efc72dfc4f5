"""`Subgoal`: an atom that the search for causes explains in turn, and a shortcut to the end of a long recursion."""

from msgspec import Struct

from neurodl.explain.instrumentation import InstrumentedProgram
from neurodl.explain.literal_format import Binding
from neurodl.ir.binding import propagate_bindings
from neurodl.ir.literals import Atom, RuleEvent, get_literal_variables
from neurodl.ir.terms import Const, Term, Var, get_variables


class Subgoal(Struct, frozen=True):
    """An atom of constants, wildcards (None) and variables that occur more than once."""

    relation: str
    args: tuple[Term | None, ...]


def create_subgoal(probes: InstrumentedProgram, atom: Atom, binding: Binding) -> Subgoal:
    """Return `atom` under `binding`. The subgoal of an aggregate is its input for the same keys."""
    name, args = atom.relation, atom.args
    if aggregation := probes.aggregations.get(name):
        name = aggregation.source
        wildcard_count = len(probes.program.relations[name].columns) - aggregation.key_count
        args = (*args[: aggregation.key_count], *[None] * wildcard_count)

    def substitute_value(arg: Term | None) -> Term | None:
        if isinstance(arg, Var) and arg in binding:
            return Const(binding[arg], arg.type)
        return arg if isinstance(arg, Const) or args.count(arg) > 1 else None

    return Subgoal(name, tuple(map(substitute_value, args)))


def find_recursion_ends(probes: InstrumentedProgram, subgoal: Subgoal, max_count: int) -> list[Subgoal]:
    """Follow the recursive rules from `subgoal` in one evaluation, and return the subgoals with no successor.

    Only rules whose next subgoal comes from stored rows are followed, so that the evaluation terminates.
    """
    relation = probes.program.relations[subgoal.relation]
    indices = [index for index, arg in enumerate(subgoal.args) if isinstance(arg, Const)]
    span, types = relation.span, [relation.types[index] for index in indices]
    visited, has_successor = (probes.declare_relation(types, span, certain=True) for _ in range(2))
    probes.add_rule(visited, [arg for arg in subgoal.args if isinstance(arg, Const)], [], span)
    for rule in probes.rules[relation.name]:
        instance = probes.instantiate_rule(rule, (None,) * len(rule.head))
        assert instance
        head, body = instance
        atoms = [literal for literal in body if isinstance(literal, Atom) and not literal.negated]
        if not (recursive_atoms := [atom for atom in atoms if atom.relation == relation.name]):
            continue
        atoms.remove(recursive_atom := recursive_atoms[-1])
        current = Atom(visited, tuple(head[index] for index in indices), span)
        successor = [arg for index in indices if (arg := recursive_atom.args[index])]
        body = [literal for literal in body if literal is not recursive_atom and not isinstance(literal, RuleEvent)]
        unready_literals = propagate_bindings([current, *body])[1]
        literals = [literal for literal in (current, *body) if literal not in unready_literals]
        stored_variables = set(get_literal_variables(current, *atoms))
        is_stored = len(successor) == len(indices) and stored_variables.issuperset(get_variables(*successor))
        if is_stored and not any(map(probes.may_call_model, literals)):
            probes.add_rule(visited, successor, literals, span)
            probes.add_rule(has_successor, [head[index] for index in indices], literals, span)
    columns = tuple(map(probes.create_variable, types))
    body = [Atom(visited, columns, span), Atom(has_successor, columns, span, negated=True)]
    ends = probes.add_probe(columns, body, span, certain=True)
    probes.evaluate()
    probes.sort_probe(ends)
    args = dict(enumerate(subgoal.args)) | dict(zip(indices, columns, strict=True))
    atom, rows = Atom(relation.name, tuple(args.values()), span), range(min(ends.table.size, max_count))
    return [create_subgoal(probes, atom, probes.decode_binding(ends, row)) for row in rows]
