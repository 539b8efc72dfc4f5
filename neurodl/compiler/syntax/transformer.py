"""Lark's inline transformer, which builds the syntax tree during parsing.

Lark gives an inline transformer no positions, so each callback returns its value together with its start offset,
and takes the source and the end offset from the current `ParseState`.
"""

from bisect import bisect_right
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from lark import Transformer
from msgspec import Struct

from neurodl.compiler.syntax import tree
from neurodl.diagnostics import codes
from neurodl.errors import Source, Span
from neurodl.values.text import unescape_string
from neurodl.values.types import FLOATS, NUMBERS, SIGNED, Type

_SIGNED_TYPES = SIGNED | FLOATS
_BOOL, _CHAR, _STRING = (frozenset({type_}) for type_ in (Type.BOOL, Type.CHAR, Type.STRING))
# No type holds a longer integer, and Python converts long ones in quadratic time.
_MAX_DIGITS = 310


class InvalidLiteralError(Exception):
    """A token has the form of a literal but no value, such as the char `'ab'`."""

    def __init__(self, kind: codes.DiagnosticKind, span: Span, **fields: Any) -> None:
        self.kind, self.span, self.fields = kind, span, fields


class ParseState(Struct):
    source: Source
    items: list[tree.ItemNode] = []
    # The end offset of the last token that the parser accepted.
    end: int = 0
    # The start offsets of the current item's unreduced symbols. Their number grows with the nesting depth.
    open_starts: list[int] = []


# All threads share one parser and its transformer.
CURRENT_STATE: ContextVar[ParseState] = ContextVar("CURRENT_STATE")


class _Reduction(Struct, gc=False):
    """The result of a callback. It has the attribute names of `lark.Token`, so both can be children."""

    value: Any
    start_pos: int


def _create_callback(build: Callable[..., Any], *, skips_first: bool = False, is_chain: bool = False) -> Any:
    """Return a callback that calls `build(span, *values)` with the values of its children.

    `skips_first` omits a leading keyword or bracket. `is_chain` marks a left-associative operator.
    """

    def reduce_children(children: list[Any]) -> _Reduction:
        state = CURRENT_STATE.get()
        start = state.end
        for child in children:
            if child is not None:
                start = child.start_pos
                break
        # Each link of `a + b + c` deepens the tree, so it keeps an entry.
        del state.open_starts[bisect_right(state.open_starts, children[1].start_pos if is_chain else start) :]
        values = [None if child is None else child.value for child in children]
        return _Reduction(build(Span(state.source, start, state.end), *values[skips_first:]), start)

    return staticmethod(reduce_children)


def _create_token_callback(build: Callable[[Span, str], tree.SyntaxNode]) -> Any:
    """Return a callback that calls `build(span, text)`, for an alternative that consists of one token."""

    def reduce_token(children: list[Any]) -> _Reduction:
        [token] = children
        span = Span(CURRENT_STATE.get().source, token.start_pos, token.end_pos)
        return _Reduction(build(span, token.value), token.start_pos)

    return staticmethod(reduce_token)


def _start_list(children: list[Any]) -> _Reduction:
    """This callback and `_append_element` run once per list element, so they do not build a span."""
    [element] = children
    return _Reduction([element.value], element.start_pos)


def _append_element(children: list[Any]) -> _Reduction:
    elements, _, element = children
    open_starts = CURRENT_STATE.get().open_starts
    del open_starts[bisect_right(open_starts, elements.start_pos) :]
    elements.value.append(element.value)
    return elements


def _add_item(span: Span, *children: Any) -> None:
    state = CURRENT_STATE.get()
    state.items.append(tree.ItemNode(span, list(children[:-1]), children[-1]))
    state.open_starts.clear()


def _unquote_string(text: str) -> str:
    quotes = 3 if text.startswith('"""') else 1
    return unescape_string(text[quotes:-quotes])


def _build_integer(span: Span, text: str) -> tree.Literal:
    if len(text) > _MAX_DIGITS:
        raise InvalidLiteralError(codes.OUT_OF_RANGE, span, type="any type")
    return tree.Literal(span, int(text), NUMBERS)


def _build_char(span: Span, text: str) -> tree.Literal:
    if len(char := _unquote_string(text)) != 1:
        raise InvalidLiteralError(codes.BAD_CHAR, span)
    return tree.Literal(span, char, _CHAR)


def _build_prefixed_string(span: Span, text: str) -> tree.Literal:
    if text[0] == "s":
        return tree.Literal(span, text[2:-1], frozenset({Type.SYMBOL}))
    from neurodl.values.times import parse_datetime_literal, parse_duration

    type_, parse = (Type.DATETIME, parse_datetime_literal) if text[0] == "t" else (Type.DURATION, parse_duration)
    try:
        return tree.Literal(span, parse(text[2:-1]), frozenset({type_}))
    except ValueError as error:
        raise InvalidLiteralError(codes.BAD_TIME, span, type=type_, reason=str(error)) from None


def _build_unary(span: Span, operator: str, operand: tree.SyntaxNode) -> tree.SyntaxNode:
    """Fold a sign into the numeric literal after it, so that `-128` fits an `i8`."""
    if operator != "!" and isinstance(operand, tree.Literal) and operand.span.text[0].isdigit():
        value, types = -operand.value if operator == "-" else operand.value, operand.allowed_types
        return tree.Literal(span, value, types & _SIGNED_TYPES if value < 0 else types)
    return tree.Unary(span, operator, operand)


class TreeBuilder(Transformer):
    """One callback for each alias in `grammar.lark`."""

    # Lists. The rows of a set and the heads of a rule are paired with whether they are mutually exclusive.
    empty = _create_callback(lambda span: [])
    first = staticmethod(_start_list)
    first_two = _create_callback(lambda span, first, _, second: [first, second])
    pair = _create_callback(lambda span, first, second: [first, second])
    append = staticmethod(_append_element)
    no_rows = _create_callback(lambda span: ([], False))
    independent = _create_callback(lambda span, nodes: (nodes, False))
    exclusive = _create_callback(lambda span, nodes: (nodes, True))
    one_exclusive = _create_callback(lambda span, node: ([node], True))

    # Attributes
    attribute = _create_callback(lambda span, name, args: tree.AttributeNode(span, name[1:], args or []))
    argument = _create_callback(tree.ArgumentNode)
    list_value = _create_callback(lambda span, _, values: tree.Collection(span, list, values))
    tuple_value = _create_callback(lambda span, _, values: tree.Collection(span, tuple, values))

    # Items
    item = _create_callback(_add_item)
    import_ = _create_callback(lambda span, _, path, alias: tree.Import(span, _unquote_string(path), alias))
    alias = _create_callback(tree.Alias, skips_first=True)
    enum = _create_callback(tree.Enum, skips_first=True)
    member = _create_callback(tree.EnumMember)
    data_type = _create_callback(tree.DataType, skips_first=True)
    declaration = _create_callback(tree.TypeStatement, skips_first=True)
    function_declaration = _create_callback(lambda span, _, header: tree.TypeStatement(span, [header]))
    extern = _create_callback(tree.Extern, skips_first=True)
    header = _create_callback(tree.HeaderNode)
    column = _create_callback(
        lambda span, mode, name, type_, mark: tree.ColumnNode(span, mode, name, type_, bool(mark))
    )
    constants = _create_callback(tree.ConstStatement, skips_first=True)
    definition = _create_callback(tree.ConstDefinition)
    set = _create_callback(lambda span, _, name, rows: tree.SetStatement(span, name, *rows))
    row = _create_callback(lambda span, tag, _, values: tree.RowNode(span, tag, values))
    bare_row = _create_callback(lambda span, tag, value: tree.RowNode(span, tag, [value]))
    aggregate_rule = _create_callback(tree.AggregateRule, skips_first=True)
    rule = _create_callback(lambda span, _, tag, head, body: tree.RuleStatement(span, tag, head[0], head[1], body))
    plain_head = _create_callback(lambda span, atom: tree.HeadNode(span, None, atom))
    tagged_head = _create_callback(tree.HeadNode)
    query = _create_callback(tree.QueryStatement, skips_first=True)
    sort_key = _create_callback(tree.SortKeyNode)
    assert_ = _create_callback(tree.AssertStatement, skips_first=True)
    evidence = _create_callback(tree.EvidenceStatement, skips_first=True)

    # Formulas
    and_ = _create_callback(tree.And)
    or_ = _create_callback(tree.Or)
    implies = _create_callback(tree.Implies)
    not_ = _create_callback(tree.Not, skips_first=True)
    range = _create_callback(tree.Range)
    case = _create_callback(tree.Case, skips_first=True)
    assignment = _create_callback(tree.Assignment)
    aggregate = _create_callback(lambda span, name, scope, *where: tree.AggregateNode(span, name, *scope, *where))
    operator = _create_callback(tree.AggregatorNode)
    atom = _create_callback(tree.AtomNode)

    # Expressions
    conditional = _create_callback(tree.Conditional)
    if_then_else = _create_callback(tree.Conditional, skips_first=True)
    binary = _create_callback(tree.Binary, is_chain=True)
    membership = _create_callback(lambda span, left, not_, right: tree.Membership(span, left, bool(not_), right))
    cast = _create_callback(tree.Cast, is_chain=True)
    unary = _create_callback(_build_unary)
    wildcard = _create_callback(tree.Wildcard, skips_first=True)
    call = _create_callback(tree.CallNode)
    new = _create_callback(tree.New, skips_first=True)
    parenthesized = _create_callback(lambda span, _, node: node)
    typed_name = _create_callback(tree.TypedName, skips_first=True)
    name = _create_token_callback(tree.Name)
    boolean = _create_token_callback(lambda span, text: tree.Literal(span, text == "true", _BOOL))
    integer = _create_token_callback(_build_integer)
    float = _create_token_callback(lambda span, text: tree.Literal(span, float(text), FLOATS))
    char = _create_token_callback(_build_char)
    string = _create_token_callback(lambda span, text: tree.Literal(span, _unquote_string(text), _STRING))
    prefixed_string = _create_token_callback(_build_prefixed_string)
