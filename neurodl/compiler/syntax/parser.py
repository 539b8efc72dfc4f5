"""Parses source text with Lark's interactive LALR parser, and recovers from a syntax error at the next item."""

from collections.abc import Iterator
from itertools import chain

from lark import Token, UnexpectedToken
from msgspec import Struct, structs

from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.grammar import load_parser
from neurodl.compiler.syntax.postlexer import SOFT_KEYWORDS
from neurodl.compiler.syntax.tokens import END, ITEM_STARTS, convert_token, get_terminal_kind, is_line_start
from neurodl.compiler.syntax.transformer import CURRENT_STATE, InvalidLiteralError, ParseState
from neurodl.diagnostics import DiagnosticReport, codes, limits
from neurodl.errors import Source, Span

# An item with this many unreduced symbols is far beyond `limits.MAX_DEPTH`, so parsing stops to save memory.
_MAX_OPEN_SYMBOLS = 2**14


class ParseResult(Struct):
    items: list[tree.ItemNode]
    # The text that was skipped because of errors.
    skipped_spans: list[Span]
    # Whether the text ends in the middle of an item.
    is_truncated: bool = False


class _TooDeepError(Exception):
    """Stops parsing at an item that exceeds `_MAX_OPEN_SYMBOLS`."""


def parse_source(source: Source, report: DiagnosticReport, keyword: str | None = None) -> ParseResult:
    """Parse `source`, and add its syntax errors to `report`.

    With a `keyword`, the text must be one item without that leading keyword, such as the value of `--query`.
    """
    if not _check_source_text(source, report):
        return ParseResult([], [Span(source, 0, 0)])
    result, state = ParseResult([], []), ParseState(source)
    tokens = _iter_lark_tokens(state, keyword)
    context_token = CURRENT_STATE.set(state)
    try:
        next_token = next(tokens)
        while (token := _parse_items(state, chain([next_token], tokens), report)) is not None:
            result.is_truncated = token.type == END
            item_start = _get_item_start(state, token)
            next_token = _skip_to_next_item(source, item_start, token, tokens)
            result.skipped_spans.append(Span(source, item_start, next_token.start_pos or 0))
            state.open_starts.clear()
    except _TooDeepError:
        return ParseResult([], [Span(source, state.open_starts[0], state.open_starts[0])])
    finally:
        CURRENT_STATE.reset(context_token)
    for item in state.items:
        if node := _find_too_deep_node(item):
            report.add(codes.TOO_DEEP, node.span, limit=limits.MAX_DEPTH)
            result.skipped_spans.append(item.span)
        else:
            result.items.append(item)
    if keyword and len(state.items) > 1:
        span = state.items[1].span
        report.add(codes.UNEXPECTED_TOKEN, span, expected="the end of the text", actual="another item")
        result.items = []
    return result


def _iter_lark_tokens(state: ParseState, keyword: str | None) -> Iterator[Token]:
    """Yield an empty token for `keyword`, the tokens of the source, and `END` at the end of the last token."""
    if keyword:
        yield Token(keyword.upper(), "", 0, end_pos=0)
    token = None
    for token in load_parser().lex(state.source.text):
        yield token
    end = 0 if token is None else token.end_pos
    yield Token(END, "", end, end_pos=end)


def _parse_items(state: ParseState, tokens: Iterator[Token], report: DiagnosticReport) -> Token | None:
    """Add items to `state` up to the first error. Return the token at that error, or None if there is none."""
    parser, open_starts = load_parser().parse_interactive(), state.open_starts
    for token in tokens:
        try:
            try:
                parser.feed_token(token)
            except UnexpectedToken:
                if token.value not in SOFT_KEYWORDS:
                    raise
                parser.feed_token(token.update(token.value.upper()))
        except UnexpectedToken:
            from neurodl.compiler.syntax.syntax_errors import report_unexpected

            accepted = set(map(get_terminal_kind, parser.accepts()))
            item_start = _get_item_start(state, token)
            report_unexpected(state.source, item_start, convert_token(token), accepted, report)
            return token
        except InvalidLiteralError as error:
            report.add(error.kind, error.span, **error.fields)
            return token
        state.end = token.end_pos or 0
        open_starts.append(token.start_pos or 0)
        if len(open_starts) > _MAX_OPEN_SYMBOLS:
            span = Span(state.source, open_starts[-1], state.end)
            report.add(codes.TOO_DEEP, span, limit=limits.MAX_DEPTH)
            raise _TooDeepError
    return None


def _get_item_start(state: ParseState, token: Token) -> int:
    return state.open_starts[0] if state.open_starts else token.start_pos or 0


def _skip_to_next_item(source: Source, item_start: int, token: Token, tokens: Iterator[Token]) -> Token:
    """Return the first token, from `token` on, that starts another item."""
    start = token.start_pos or 0
    # A keyword in the middle of a line is more likely a misplaced name than the start of an item.
    if token.type != END and (start == item_start or not is_line_start(source.text, start)):
        token = next(tokens)
    while get_terminal_kind(token.type) not in ITEM_STARTS:
        token = next(tokens)
    return token


def _check_source_text(source: Source, report: DiagnosticReport) -> bool:
    """Report a text that is too long or has a lone surrogate. Return whether it can be parsed."""
    if len(source.text) > limits.MAX_CHARACTERS:
        report.add(codes.TOO_LONG, Span(source, 0, 0), limit=limits.MAX_CHARACTERS)
        return False
    try:
        source.text.encode()
    except UnicodeEncodeError as error:
        report.add(codes.NOT_UNICODE, Span(source, error.start, error.end))
        return False
    return True


def _find_too_deep_node(item: tree.ItemNode) -> tree.SyntaxNode | None:
    """Return a node of `item` that is deeper than `limits.MAX_DEPTH`, if there is one."""
    if item.span.end - item.span.start <= limits.MAX_DEPTH:
        return None
    # The rows of a set hold only constants, which cannot nest.
    is_set = isinstance(item.statement, tree.SetStatement)
    roots = item.attributes if is_set else [*item.attributes, item.statement]
    # The rule, its head and the head's atom do not count as nesting.
    stack: list[tuple[tree.SyntaxNode, int]] = [(root, -3) for root in roots]
    while stack:
        node, depth = stack.pop()
        if depth > limits.MAX_DEPTH:
            return node
        depth += limits.AGGREGATION_DEPTH if isinstance(node, tree.AggregateNode) else 1
        for field in structs.astuple(node):
            if isinstance(field, tree.SyntaxNode):
                stack.append((field, depth))
            elif isinstance(field, list):
                stack += [(child, depth) for child in field]
    return None
