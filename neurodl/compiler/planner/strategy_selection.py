"""Tests the preconditions of the strategies that can speed up a recursive stratum, and lists those that are sound."""

from collections.abc import Iterator

from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.path_doubling import plan_path_doubling
from neurodl.ir.literals import Atom, PredicateCall, RuleEvent, Test
from neurodl.ir.terms import Apply, Var, iter_operations
from neurodl.plan import nodes
from neurodl.plan.nodes import Clause, DemandAtom, PartitioningSpec, PlanLiteral, RelationSpec, RenumberingSpec
from neurodl.values.dictionary import INTERNED_TYPES
from neurodl.values.types import Type

# The recursive clauses of a stratum, each with its recursive atoms.
type _Recursion = dict[Clause, list[Atom]]

_DRIVER_ONLY_TYPES = INTERNED_TYPES | {Type.ENTITY}


def select_strategies(builder: PlanBuilder, names: list[str]) -> Iterator[nodes.StrategySpec]:
    """Yield the strategies, outermost first, for the recursive relations `names`, which must not be on-demand."""
    specs, members = [builder.specs[name] for name in names], set(names)
    clauses = builder.iter_clauses(names)
    recursion = {clause: atoms for clause in clauses if (atoms := nodes.get_recursive_atoms(clause, members))}
    if any(spec.variant for spec in specs):
        return
    has_subsumption = any(spec.subsumption for spec in specs)
    if not has_subsumption and all(map(_only_compares_codes, recursion)):
        read_columns: dict[str, set[int]] = {}
        for atom in (atom for clause in recursion for atom in nodes.get_atoms(clause) if atom.relation not in members):
            read_columns.setdefault(atom.relation, set()).update(index for index, arg in enumerate(atom.args) if arg)
        if read_columns:
            yield RenumberingSpec(read_columns)
    if not builder.can_change_rounds:
        return
    # A partition drops the subsumed rows that it starts with, which `why` needs if the relation is an output.
    keeps_subsumed = any(spec.subsumption and spec.name in builder.roots for spec in specs)
    is_stateful = any(_is_stateful(literal) for clause in recursion for literal in clause.body)
    is_linear = len(names) == 1 and all(len(atoms) == 1 for atoms in recursion.values())
    if not (keeps_subsumed or is_stateful) and (columns := _find_partition_columns(specs, recursion)):
        yield PartitioningSpec(columns, is_linear and not has_subsumption, all(map(_is_portable, recursion)))
    if is_linear and len(recursion) == 1:
        [(clause, [atom])] = recursion.items()
        if doubling := plan_path_doubling(builder, clause, atom):
            yield doubling


def _only_compares_codes(clause: Clause) -> bool:
    """Return whether `clause` only copies its variables and tests them for equality."""
    # A bool is decoded by whether its code is zero, which renumbering changes.
    if any(variable.type is Type.BOOL for variable in nodes.get_literal_variables(*clause.body)):
        return False
    terms = list(clause.head)
    for literal in clause.body:
        if isinstance(literal, Atom):
            terms += filter(None, literal.args)
        elif isinstance(literal, Test) and isinstance(test := literal.condition, Apply) and test.function.name == "!=":
            terms += test.args
        else:
            return False
    return all(isinstance(term, Var) for term in terms)


def _is_stateful(literal: PlanLiteral) -> bool:
    """Return whether `literal` memoizes results or events, which concurrent partitions cannot share."""
    is_uncertain_call = isinstance(literal, PredicateCall) and literal.predicate.uncertain
    return is_uncertain_call or isinstance(literal, DemandAtom | RuleEvent) or nodes.get_literal_cost(literal) > 0


def _is_portable(clause: Clause) -> bool:
    """Return whether a clause without stateful literals can run without the driver's files and value dictionary."""
    types = {type_ for literal in clause.body if isinstance(literal, PredicateCall) for type_ in literal.types}
    for operation in iter_operations(*nodes.get_clause_expressions(clause)):
        if operation.function.name not in ("==", "!="):
            types |= {operation.type, *(arg.type for arg in operation.args)}
    return not nodes.get_expression_cost(*clause.head) and types.isdisjoint(_DRIVER_ONLY_TYPES)


def _find_partition_columns(specs: list[RelationSpec], recursion: _Recursion) -> dict[str, int] | None:
    """Return a column of each relation that every recursive clause copies from its recursive atoms to its head."""
    # Rows that may subsume one another must be in the same partition.
    compared = {
        (spec.name, column)
        for spec in specs
        if spec.subsumption
        for column in (spec.subsumption[0], *spec.payload_columns)
    }
    pairs = [(clause, atom) for clause, atoms in recursion.items() for atom in atoms]
    for candidate in range(len(specs[0].types)):
        columns, previous_count = {specs[0].name: candidate}, 0
        while previous_count < len(columns):
            previous_count = len(columns)
            for clause, atom in pairs:
                term = clause.head[columns[clause.relation]] if clause.relation in columns else None
                if isinstance(term, Var) and term in atom.args:
                    columns.setdefault(atom.relation, atom.args.index(term))
        if (
            len(columns) == len(specs)
            and compared.isdisjoint(columns.items())
            and all(
                atom.args[columns[atom.relation]] == clause.head[columns[clause.relation]] for clause, atom in pairs
            )
        ):
            return columns
    return None
