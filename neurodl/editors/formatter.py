"""A token-based formatter. It changes only white space, and preserves the line breaks within an item."""

import re

from msgspec import Struct

from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.parser import parse_source
from neurodl.compiler.syntax.tokens import END, LITERALS, Lexeme, iter_tokens
from neurodl.diagnostics import DiagnosticReport
from neurodl.errors import Error, Source

_INDENT = "  "
_BYTE_ORDER_MARK = "\ufeff"
_NEWLINE = re.compile(r"\r\n?|\n")
_COMMENT = re.compile(r"(//[^\n]*|/\*.*?\*/)", re.DOTALL)

# A token's role is its kind, except for the symbols with two meanings: see `_Formatter._get_role`.
_OPENERS = {"(", "[", "{", "_OPEN_ANGLE"}
_CLOSERS = {")", "]", "}", "close angle"}
_OPERAND_ENDS = {"NAME", "BUILT_IN_TYPE", "_", ")", *LITERALS}
_AGGREGATORS = {"NAME", "exists", "forall"}
# The roles that an argument list follows without a space.
_CALLEE_ROLES = {*_AGGREGATORS, "FUNCTION", "ATTRIBUTE", "bang", "close angle", "]"}
_NO_SPACE_AFTER = {*_OPENERS, "prefix", "::", "..", "..="}
_NO_SPACE_BEFORE = {*_CLOSERS, "_OPEN_ANGLE", "bang", "nullable", ",", ";", ":", "::", "..", "..="}


def normalize_newlines(text: str) -> str:
    """Convert line endings to line feeds, as reading a file in text mode does."""
    return _NEWLINE.sub("\n", text)


def format_source(source: Source) -> str:
    """Return the formatted text, with the same byte-order mark and line endings, or raise `CompileError`."""
    text = normalize_newlines(source.text.removeprefix(_BYTE_ORDER_MARK))
    report = DiagnosticReport()
    items = parse_source(Source(source.name, text), report).items
    report.raise_if_errors()
    formatted = _Formatter(text, items).format_tokens()
    # Equal token sequences have the same meaning.
    if [token[:2] for token in iter_tokens(formatted)] != [token[:2] for token in iter_tokens(text)]:
        raise Error(f"{source.name} was not modified: formatting it would change its meaning")
    newline = _NEWLINE.search(source.text)
    byte_order_mark = _BYTE_ORDER_MARK if source.text.startswith(_BYTE_ORDER_MARK) else ""
    return byte_order_mark + formatted.replace("\n", newline[0] if newline else "\n")


class _OpenBracket(Struct):
    role: str
    # The indentation level of the line on which it opens.
    indent: int
    # The number of `?` tokens inside it whose `:` has not been reached.
    open_conditionals: int = 0


class _Formatter:
    def __init__(self, text: str, items: list[tree.ItemNode]) -> None:
        self._text = text
        self._item_starts = {item.span.start for item in items}
        self._statements = {item.statement.span.start: item.statement for item in items}
        self._attribute_starts = {attribute.span.start for item in items for attribute in item.attributes}
        self._output: list[str] = []
        # The first entry represents the item, whose continuation lines are indented.
        self._brackets = [_OpenBracket("", 0)]
        self._indent = 0
        self._line_has_code = False
        self._is_declaration = False

    def format_tokens(self) -> str:
        previous, end, in_query = "", 0, False
        for token in iter_tokens(self._text):
            kind, lexeme, start, _ = token
            if start in self._statements:
                in_query = isinstance(self._statements[start], tree.QueryStatement)
                self._is_declaration = kind in ("type", "extern")
            role = self._get_role(token, previous)
            gap = self._text[end:] if kind == END else self._text[end:start]
            is_outermost = kind == END or start in self._statements or start in self._attribute_starts
            indent = 0 if is_outermost else self._brackets[-1].indent + 1
            if in_query and previous == "prefix" and kind in ("INTEGER", "FLOAT"):
                # A query's output name includes the exact text of a signed number.
                self._output.append(gap)
            else:
                last_gap, after_comment = self._write_comments(gap, indent)
                if kind == END:
                    break
                if "\n" in last_gap or not self._output or (start in self._item_starts and self._line_has_code):
                    self._start_line(last_gap, indent - (role in _CLOSERS))
                elif _needs_space("comment" if after_comment else previous, role):
                    self._output.append(" ")
            self._output.append(lexeme)
            self._line_has_code = True
            if role in _OPENERS:
                self._brackets.append(_OpenBracket(role, self._indent))
            elif role in _CLOSERS:
                self._indent = min(self._indent, self._brackets.pop().indent)
            previous, end = role, token.end
        return "".join(self._output) + "\n" * bool(self._output)

    def _get_role(self, token: Lexeme, previous: str) -> str:
        kind, lexeme, start, _ = token
        bracket = self._brackets[-1]
        if kind == "NAME" and start in self._statements:
            return "keyword"
        if kind == "!":
            return "bang" if previous in _AGGREGATORS else "prefix"
        if lexeme == "~" or (kind in ("+", "-") and previous not in _OPERAND_ENDS):
            return "prefix"
        if kind == ">" and bracket.role == "_OPEN_ANGLE":
            return "close angle"
        if kind == "?" and self._is_declaration:
            return "nullable"
        if kind == "?":
            bracket.open_conditionals += 1
        elif kind == ":" and bracket.open_conditionals:
            bracket.open_conditionals -= 1
            return "else"
        return kind

    def _write_comments(self, gap: str, indent: int) -> tuple[str, bool]:
        """Write the comments in `gap`. Return the white space after the last one, and whether there was any."""
        *fragments, rest = _COMMENT.split(gap)
        for whitespace, comment in zip(fragments[::2], fragments[1::2], strict=True):
            if "\n" in whitespace or not self._output:
                self._start_line(whitespace, indent)
            else:
                # Comments at the ends of lines may have been aligned.
                self._output.append(" " * max(1, len(whitespace) if comment.startswith("//") else 1))
            self._output.append(comment.rstrip(" \t"))
        return rest, bool(fragments)

    def _start_line(self, gap: str, indent: int) -> None:
        if self._output:
            self._output.append("\n\n" if gap.count("\n") > 1 else "\n")
        self._output.append(_INDENT * indent)
        self._indent, self._line_has_code = indent, False


def _needs_space(left: str, right: str) -> bool:
    if right in ("(", "[") and left in _CALLEE_ROLES:
        return False
    return left not in _NO_SPACE_AFTER and right not in _NO_SPACE_BEFORE
