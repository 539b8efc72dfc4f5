"""Lark's tokens as plain tuples, for error messages, the formatter and the REPL."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from lark import TextSlice, Token

from neurodl.compiler.syntax.grammar import load_parser

END = "$END"
LITERALS = {"INTEGER", "FLOAT", "CHAR", "STRING", "PREFIXED_STRING", "true", "false"}
ITEM_STARTS = frozenset({"import", "extern", "type", "const", "rel", "query", "ATTRIBUTE", END})


class Lexeme(NamedTuple):
    """`kind` is the text of a keyword or a symbol (`not` for both `not` and `~`), or a terminal such as `NAME`."""

    kind: str
    text: str
    start: int
    end: int


def iter_tokens(text: str, start: int = 0) -> Iterator[Lexeme]:
    """Yield the tokens of `text` from the offset `start`, and then one of kind `END`."""
    end = start
    for token in load_parser().lex(TextSlice(text, start, len(text))):
        yield (lexeme := convert_token(token))
        end = lexeme.end
    yield Lexeme(END, "", end, end)


def convert_token(token: Token) -> Lexeme:
    kind = token.value if token.type == "UNKNOWN" else get_terminal_kind(token.type)
    return Lexeme(kind, token.value, token.start_pos or 0, token.end_pos or 0)


@cache
def get_terminal_kind(terminal: str) -> str:
    """Return the `Lexeme.kind` of the Lark terminal with this name."""
    if terminal in (END, "BUILT_IN_TYPE", "_OPEN_ANGLE"):
        return terminal
    if terminal == "_IN_LIST":
        return "in"
    pattern = load_parser().get_terminal(terminal).pattern
    return pattern.value if pattern.type == "str" else terminal


def is_line_start(text: str, offset: int) -> bool:
    """Return whether only white space precedes `offset` on its line."""
    return not text[text.rfind("\n", 0, offset) + 1 : offset].strip()
