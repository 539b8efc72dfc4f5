"""The abstract syntax tree. Fields are in source order, and parentheses have no node."""

import re
from typing import Any

from msgspec import Struct

from neurodl.errors import Span
from neurodl.values.types import Type

_NAME_PATTERN = re.compile(r"[$\w.]*")


class SyntaxNode(Struct):
    span: Span


class NamedNode(SyntaxNode):
    """A node whose text starts with `name`, without the prefix that the name has inside a module."""

    name: str

    @property
    def name_span(self) -> Span:
        match = _NAME_PATTERN.match(self.span.source.text, self.span.start)
        assert match
        return Span(self.span.source, *match.span())


# Expressions


class Literal(SyntaxNode, gc=False):
    value: Any
    allowed_types: frozenset[Type]


class Name(SyntaxNode, gc=False):
    text: str


class Wildcard(SyntaxNode):
    pass


class Unary(SyntaxNode):
    operator: str
    operand: SyntaxNode


class Binary(SyntaxNode):
    left: SyntaxNode
    operator: str
    right: SyntaxNode


class Membership(SyntaxNode):
    """`subject in [elements]`, or `subject not in [elements]`."""

    subject: SyntaxNode
    is_negated: bool
    elements: list[SyntaxNode]


class Cast(SyntaxNode):
    operand: SyntaxNode
    type: Name


class Conditional(SyntaxNode):
    condition: SyntaxNode
    then: SyntaxNode
    otherwise: SyntaxNode


class CallNode(NamedNode):
    # `name` includes the `$`.
    args: list[SyntaxNode]


class AtomNode(NamedNode):
    """An atom if used as a formula, and a pattern if used as a value."""

    type_args: list[Name] | None
    args: list[SyntaxNode]


class New(SyntaxNode):
    term: AtomNode


class TypedName(SyntaxNode):
    name: Name
    type: Name


# Attributes


class Collection(SyntaxNode):
    kind: type[list] | type[tuple]
    values: list[SyntaxNode]


class ArgumentNode(SyntaxNode):
    """An argument of an attribute, a parameter of an aggregator, or a named argument of an atom."""

    name: Name | None
    value: SyntaxNode


class AttributeNode(SyntaxNode):
    name: str
    arguments: list[ArgumentNode]


# Formulas


class Not(SyntaxNode):
    operand: SyntaxNode


class And(SyntaxNode):
    """A conjunction, or a list of variables as in `(a, b) := max[a](x, y: ...)`."""

    operands: list[SyntaxNode]


class Or(SyntaxNode):
    operands: list[SyntaxNode]


class Implies(SyntaxNode):
    premise: SyntaxNode
    conclusion: SyntaxNode


class Range(SyntaxNode):
    subject: SyntaxNode
    low: SyntaxNode
    operator: str
    high: SyntaxNode


class Case(SyntaxNode):
    subject: SyntaxNode
    pattern: SyntaxNode


class AggregatorNode(NamedNode):
    """The `name!<parameters>[args]` before an aggregation's parenthesis."""

    bang: str | None
    parameters: list[ArgumentNode] | None
    args: list[SyntaxNode] | None


class AggregateNode(SyntaxNode):
    operator: AggregatorNode
    vars: SyntaxNode | None
    body: SyntaxNode
    groups: SyntaxNode | None
    group_body: SyntaxNode | None


class Assignment(SyntaxNode):
    results: SyntaxNode
    aggregate: AggregateNode


# Items


class Import(SyntaxNode):
    path: str
    alias: Name | None


class Alias(SyntaxNode):
    name: Name
    type: Name


class EnumMember(SyntaxNode):
    name: Name
    value: SyntaxNode | None


class Enum(SyntaxNode):
    name: Name
    members: list[EnumMember]


class ColumnNode(SyntaxNode):
    mode: str | None
    name: Name | None
    type: Name
    nullable: bool


class HeaderNode(NamedNode):
    """The name and columns of a relation, a variant or, if it has a `result`, a function."""

    columns: list[ColumnNode]
    result: Name | None = None


class DataType(SyntaxNode):
    name: Name
    variants: list[HeaderNode]


class TypeStatement(SyntaxNode):
    headers: list[HeaderNode]


class Extern(SyntaxNode):
    headers: list[HeaderNode]


class ConstDefinition(SyntaxNode):
    name: Name
    type: Name | None
    value: SyntaxNode


class ConstStatement(SyntaxNode):
    definitions: list[ConstDefinition]


class RowNode(SyntaxNode):
    tag: SyntaxNode | None
    values: list[SyntaxNode]


class SetStatement(SyntaxNode):
    name: Name
    rows: list[RowNode]
    exclusive: bool


class AggregateRule(SyntaxNode):
    name: Name
    aggregate: AggregateNode


class HeadNode(SyntaxNode):
    tag: SyntaxNode | None
    atom: AtomNode


class RuleStatement(SyntaxNode):
    """A rule, or a fact if `body` is None."""

    tag: SyntaxNode | None
    heads: list[HeadNode]
    exclusive: bool
    body: SyntaxNode | None


class SortKeyNode(SyntaxNode):
    column: Name
    # "asc" or "desc"
    direction: str | None
    # "first" or "last"
    null_position: str | None


class QueryStatement(SyntaxNode):
    subject: Name | AtomNode
    order: list[SortKeyNode] | None
    limit: SyntaxNode | None


class AssertStatement(SyntaxNode):
    formula: SyntaxNode


class EvidenceStatement(SyntaxNode):
    formula: SyntaxNode


class ItemNode(SyntaxNode):
    attributes: list[AttributeNode]
    statement: SyntaxNode


def get_definitions(statement: SyntaxNode) -> list[tuple[str, Span]]:
    """Return the name of each relation that `statement` declares or defines, with the span of that name."""
    match statement:
        case RuleStatement():
            return [(head.atom.name, head.atom.name_span) for head in statement.heads]
        case SetStatement() | AggregateRule():
            return [(statement.name.text, statement.name.span)]
        case TypeStatement():
            return [(header.name, header.name_span) for header in statement.headers if header.result is None]
    return []
