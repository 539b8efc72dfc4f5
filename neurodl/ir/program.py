"""A type-checked program: its relations, and the facts, rules and aggregations that define them."""

from typing import Any

from msgspec import Struct

from neurodl.errors import Span
from neurodl.foreign.aggregator import Aggregator
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_nullable_indices, get_stored_types
from neurodl.foreign.predicate import Predicate
from neurodl.ir.literals import Literal
from neurodl.ir.terms import Expr
from neurodl.values.types import Type


class FileSpec(Struct, frozen=True):
    """An `@file` attribute with validated, canonically named `options`. `@files` sets the option `listing`."""

    path: str
    options: dict[str, Any]
    span: Span


class CommandLineArgument(Struct, frozen=True):
    """A `@cmd_arg` attribute."""

    flags: tuple[str, ...]
    # A constant, or None if the relation is empty by default.
    default: Any


class SchedulerSpec(Struct, frozen=True):
    name: str
    beam_size: int = 3


class TypedRelation(Struct, frozen=True):
    name: str
    # An undeclared column is named after a variable in a rule head.
    columns: tuple[Column, ...]
    span: Span
    # Whether a `type` item declares it.
    is_declared: bool = False
    file: FileSpec | None = None
    # For an on-demand relation, a mask of the bound columns.
    demand: tuple[bool, ...] | None = None
    scheduler: SchedulerSpec | None = None
    # If set, the relation is this variant's table (entity, arguments...), which grows as entities are created.
    variant: str | None = None
    # Whether it collects the failed calls of the predicates whose `on_error` names it.
    collects_failures: bool = False
    # Whether the tags of its derivations are ignored.
    certain: bool = False
    # The columns whose type the program leaves undetermined. The input rows may determine it.
    untyped_columns: tuple[int, ...] = ()
    argument: CommandLineArgument | None = None
    # Whether `why` added it to observe a rule. Failed operations in its rules are not reported.
    is_probe: bool = False

    @property
    def types(self) -> tuple[Type, ...]:
        """The types of a stored row: those of `columns`, and then a bool null flag for each nullable column."""
        return get_stored_types(self.columns)

    @property
    def nullable_indices(self) -> tuple[int, ...]:
        return get_nullable_indices(self.columns)


class FactSet(Struct, frozen=True):
    """Facts as one list of constants per column. A row whose weight is None is untagged."""

    relation: str
    columns: tuple[list[Any], ...]
    size: int
    span: Span
    weights: list[float | None] | None = None
    exclusive: bool = False
    # The location of each row in the source text.
    spans: list[Span] | None = None


class Rule(Struct, frozen=True):
    """One DNF branch of one head of the source rule at `span`. The order of `body` is irrelevant."""

    relation: str
    head: tuple[Expr, ...]
    body: tuple[Literal, ...]
    span: Span


class Aggregation(Struct, frozen=True):
    """The only definition of `relation`, whose columns are (keys..., results...).

    The columns of `source` are (keys..., args..., vars..., extras...). If `groups` is set, its tagged rows (keys...)
    are the groups. Otherwise the groups are the distinct keys in `source`, or a single group if there are no keys.
    """

    relation: str
    aggregator: Aggregator
    parameters: dict[str, Any]
    forced: bool
    source: str
    groups: str | None
    key_count: int
    arg_count: int
    var_count: int
    span: Span
    # For a total without `args`: the relations whose rows it counts, directly or through rules that keep every column.
    counted_relations: tuple[str, ...] = ()

    @property
    def comparator(self) -> Predicate | None:
        """The yes/no predicate on two values that the aggregator calls, if any."""
        return self.parameters.get("comparator")

    @property
    def first_var_column(self) -> int:
        """The index of the first of `vars` in `source`."""
        return self.key_count + self.arg_count


class SortKey(Struct, frozen=True):
    """One key of `order by`. `column` is an index, or None for the rows' probability."""

    column: int | None
    descending: bool = False
    nulls_first: bool = False


class Query(Struct, frozen=True):
    """An output of the program. A query that is an atom has a generated relation and rule.

    `order` and `limit` apply after evaluation, to the possible rows that reach `--min-probability`.
    """

    name: str
    relation: str
    span: Span
    file: FileSpec | None = None
    order: tuple[SortKey, ...] = ()
    limit: int | None = None
    # The index among the queries in the order in which they are written.
    position: int = 0


class Assertion(Struct, frozen=True):
    """The formula at `span` holds exactly when none of the generated `relations` has a possible row."""

    # Their rows are the counter-examples.
    relations: tuple[str, ...]
    span: Span


class Evidence(Struct, frozen=True):
    """An observation. The nullary `relation` holds exactly when the observed formula `text` holds."""

    relation: str
    text: str
    span: Span


class TypedProgram(Struct, frozen=True):
    relations: dict[str, TypedRelation]
    facts: tuple[FactSet, ...]
    rules: tuple[Rule, ...]
    aggregations: tuple[Aggregation, ...]
    # Sorted by name. Without a `query` item, every relation that is not hidden is queried.
    queries: tuple[Query, ...]
    evidence: tuple[Evidence, ...] = ()
    goal: str | None = None
    # The entities that constants create: for each variant, rows of constants (entity, arguments...).
    entities: dict[str, list[tuple[Any, ...]]] = {}
    # The types of each variant's arguments.
    variants: dict[str, tuple[Type, ...]] = {}
    # A run plans their relations as further queries. `why` ignores them, so that it can explain a counter-example.
    assertions: tuple[Assertion, ...] = ()
    # The predicates that attributes and extensions define, including those that no rule calls.
    predicates: dict[str, Predicate] = {}
