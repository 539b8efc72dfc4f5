"""The data types of a plan: strata, their relations, clauses and strategies; and functions that inspect clauses."""

import typing
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence, Set
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from neurodl.errors import Span
from neurodl.ir import literals
from neurodl.ir.literals import Atom, Literal, PredicateCall
from neurodl.ir.program import Aggregation, Evidence, FactSet, SchedulerSpec
from neurodl.ir.terms import Expr, Term, Var, get_variables, iter_operations, walk_expression
from neurodl.values.types import Type


class DemandAtom(Struct, frozen=True):
    """An atom of an on-demand relation in a lower stratum. Its `bound` arguments are added to `seed_relation` first."""

    atom: Atom
    bound: tuple[bool, ...]
    seed_relation: str
    cost: float

    @property
    def inputs(self) -> tuple[Term, ...]:
        return tuple(arg for arg, bound in zip(self.atom.args, self.bound, strict=True) if bound and arg)


type PlanLiteral = Literal | DemandAtom


class Clause(Struct, eq=False, weakref=True):
    """A rule after the planner's rewrites. `span` is the location of the user's rule."""

    relation: str
    head: tuple[Expr, ...]
    body: tuple[PlanLiteral, ...]
    span: Span
    # Whether a head value outside its type drops the row instead of raising, as it does for a demand seed.
    drop_on_overflow: bool = False


class OrderKey(Struct, frozen=True):
    column: int
    is_descending: bool = False
    # Whether the column sorts by `get_hash_sort_keys` instead of by value.
    is_hashed: bool = False


class StopCondition(Struct, frozen=True):
    """When a relation needs no further model calls for a *group*, the rows that agree in the first `key_count` columns.

    Without `order`, readers distinguish only which `thresholds` the group's number of rows reaches. With `order`, they
    need only its first `thresholds[0]` rows, and those that tie with them.
    """

    key_count: int
    # Ascending.
    thresholds: tuple[int, ...] = (1,)
    order: tuple[OrderKey, ...] = ()
    # When a row counts. It is "reported" if the provenance outputs it, and it reaches `Options.min_probability`.
    counted_rows: typing.Literal["certain", "possible", "reported"] = "certain"


class RelationSpec(Struct, frozen=True):
    """A relation's schema, the sources of its base facts, and how it is stored."""

    name: str
    # Its name in messages.
    label: str
    types: tuple[Type, ...]
    span: Span
    facts: tuple[FactSet, ...] = ()
    # The key of its external rows among the inputs, if it has any.
    input: str | None = None
    is_certain: bool = False
    scheduler: SchedulerSpec | None = None
    variant: str | None = None
    holds_failures: bool = False
    # Relations that must be computed first, although none of its clauses reads them.
    dependencies: tuple[str, ...] = ()
    # (column, is_min) if only the rows with the minimum or maximum of that column for their key are needed.
    subsumption: tuple[int, bool] | None = None
    # Columns that are not part of that key. If there are any, all rows that tie for the best value are needed.
    payload_columns: tuple[int, ...] = ()
    # A negation or aggregate that depends on this relation, which makes an arithmetic failure fatal.
    dependent_span: Span | None = None
    # Whether failed operations in its clauses are not reported, as for the relations that `why` adds.
    is_probe: bool = False
    # Set if it depends on model calls, and may skip those that its readers do not need.
    stop: StopCondition | None = None


class RenumberingSpec(Struct, frozen=True):
    """The recursive clauses only copy codes and compare them for equality, so the codes may be renumbered densely."""

    # For each relation of a lower stratum that they read, the columns that they use.
    read_columns: dict[str, set[int]]


class PartitioningSpec(Struct, frozen=True):
    """Rows with different values in the partition column never join, so each partition is an independent fixpoint."""

    # For each relation, a column that every recursive clause copies unchanged from body to head.
    columns: dict[str, int]
    # Whether duplicates in the delta are harmless, because the clauses read nothing else of the relation.
    allows_lazy_deduplication: bool
    # Whether a Ray worker, which has no models, files or value dictionary, can run the recursive clauses.
    is_portable: bool


class DoublingSpec(Struct, frozen=True):
    """The only recursive clause follows `edge_atom`, so one round may follow a path of many edges."""

    edge_atom: Atom
    # Reads the jump relation: `node_width` columns for a path's start, as many for its end, and then its increments.
    jump_atom: Atom
    node_width: int
    # The recursive clause, rewritten to follow `jump_atom`.
    jump_clause: Clause
    # Derives the jump relation for paths of one edge.
    step_clause: Clause


type StrategySpec = RenumberingSpec | PartitioningSpec | DoublingSpec


class Stratum(Struct, frozen=True):
    """Relations that are computed together, after all relations that they depend on."""

    relations: tuple[RelationSpec, ...]
    clauses: tuple[Clause, ...]
    # It runs after the clauses, on the rows that they have added.
    aggregation: Aggregation | None
    # Whether it needs rounds, because it reads its own relations or is resumed for new seeds.
    is_recursive: bool
    # The strategies that are sound if no row is uncertain, outermost first. The evaluator applies them by data size.
    strategies: tuple[StrategySpec, ...]
    # For each relation, the column to pack into bitsets: one that its clauses copy from an atom without reading it.
    bitset_columns: dict[str, int]
    # If it is on-demand: the relations to which higher strata add the argument values that they need.
    seed_relations: tuple[str, ...]
    # By seed relation: the relation in which each seed is a whole row. Model calls stop once all seeds are derived.
    goal_relations: dict[str, str] = {}
    # The relations that can be freed once it is complete.
    released_relations: tuple[str, ...] = ()


class Plan(Struct, frozen=True):
    # In dependency order.
    strata: tuple[Stratum, ...]
    outputs: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    # Under `--stop-at-goal`: the relation whose first row ends the recursion.
    goal: str | None = None
    # By variant name: the constant entities, and the types of the fields.
    entities: dict[str, list[tuple[Any, ...]]] = {}
    variants: dict[str, tuple[Type, ...]] = {}
    # A description of each rewrite that the planner applied.
    notes: tuple[str, ...] = ()
    # For an output with a limit: the relation that has enough of its rows.
    output_sources: dict[str, str] = {}


def get_key_columns(spec: RelationSpec) -> list[int]:
    """Return the key of a relation with subsumption: a row can subsume only rows that agree in these columns."""
    assert spec.subsumption is not None
    return [column for column in range(len(spec.types)) if column not in (spec.subsumption[0], *spec.payload_columns)]


def get_atom(literal: PlanLiteral) -> Atom | None:
    return literal.atom if isinstance(literal, DemandAtom) else literal if isinstance(literal, Atom) else None


def get_atoms(clause: Clause) -> list[Atom]:
    return [atom for literal in clause.body if (atom := get_atom(literal))]


def get_recursive_atoms(clause: Clause, relations: Container[str]) -> list[Atom]:
    return [atom for atom in get_atoms(clause) if atom.relation in relations]


def drop_base_clauses(stratum: Stratum) -> Stratum:
    """Return `stratum` with only its recursive clauses."""
    names = {spec.name for spec in stratum.relations}
    return replace(stratum, clauses=tuple(clause for clause in stratum.clauses if get_recursive_atoms(clause, names)))


def is_join(literal: PlanLiteral) -> bool:
    return isinstance(literal, Atom) and not literal.negated


def get_literal_expressions(literal: PlanLiteral) -> tuple[Expr | None, ...]:
    return literals.get_expressions(literal.atom if isinstance(literal, DemandAtom) else literal)


def get_clause_expressions(clause: Clause) -> list[Expr]:
    """Return the top-level expressions of the head and the body."""
    return [*clause.head, *(expr for literal in clause.body for expr in get_literal_expressions(literal) if expr)]


def walk_clause(clause: Clause) -> Iterator[Expr]:
    """Yield every subexpression of the head and the body."""
    return (node for expr in get_clause_expressions(clause) for node in walk_expression(expr))


def get_literal_variables(*literals: PlanLiteral) -> list[Var]:
    return get_variables(*(expr for literal in literals for expr in get_literal_expressions(literal)))


def find_connected_variables(
    start_variables: Iterable[Var], variable_sets: Sequence[Set[Var]], ignored: Set[Var] = frozenset()
) -> set[Var]:
    """Return the variables that a chain of overlapping `variable_sets` connects to `start_variables`."""
    connected, previous_count = set(start_variables), -1
    while previous_count < len(connected):
        previous_count = len(connected)
        connected.update(*(variable_set for variable_set in variable_sets if (variable_set - ignored) & connected))
    return connected


def count_occurrences(clause: Clause) -> Counter[Var]:
    return Counter(node for node in walk_clause(clause) if isinstance(node, Var))


def get_expression_cost(*exprs: Expr | None) -> float:
    return sum(operation.function.cost for operation in iter_operations(*exprs))


def get_literal_cost(literal: PlanLiteral) -> float:
    """Return the estimated seconds per row, which is 0 for a literal that needs only array operations."""
    if isinstance(literal, DemandAtom):
        return literal.cost
    if isinstance(literal, PredicateCall):
        return literal.predicate.cost
    return 0.0 if isinstance(literal, Atom) else get_expression_cost(*get_literal_expressions(literal))
