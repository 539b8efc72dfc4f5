"""A non-recursive parser for entity terms in strings, such as `Pair(1, Leaf())`."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from neurodl.values.text import parse_constant, unescape_string
from neurodl.values.types import FLOATS, INTEGERS, Type

_TOKEN_PATTERN = r'''(?sx)\s*+(?:
    (?P<open>[A-Za-z][A-Za-z0-9_.]*+)\s*\( | (?P<close>\)) | (?P<comma>,)
  | (?P<number>[+-]?[0-9]+(?:\.[0-9]+(?:[eE][+-]?[0-9]+)?)?) | (?P<bool>true|false)
  | """(?P<long>(?:\\.|(?!""")[^\\])*+)""" | "(?P<string>(?:\\.|[^"\\])*+)" | '(?P<char>\\.|[^'\\])'
  | s"(?P<symbol>[^"]*)" | t"(?P<datetime>[^"]*)" | d"(?P<duration>[^"]*)" | (?P<other>\S)
)'''
_LITERAL_TYPES = {
    "number": INTEGERS | FLOATS,
    "bool": {Type.BOOL},
    "long": {Type.STRING},
    "string": {Type.STRING},
    "char": {Type.CHAR},
    "symbol": {Type.SYMBOL},
    "datetime": {Type.DATETIME},
    "duration": {Type.DURATION},
}


class TermNode(Struct, eq=False, gc=False):
    variant: str
    # Each argument is a constant or the `TermNode` of a subterm.
    arguments: list[Any]
    height: int = 0
    # The entity id, which is set when the entity is created.
    entity: int = 0


def parse_term(text: str, variants: Mapping[str, tuple[Type, ...]]) -> list[TermNode]:
    """Return the nodes of the term in postorder, or `[]` if `text` is not a well-typed term."""
    nodes: list[TermNode] = []
    stack: list[TermNode] = []
    after_argument = False
    for token in re.finditer(_TOKEN_PATTERN, text.rstrip()):
        kind = token.lastgroup or "other"
        if kind == "comma" and stack and after_argument:
            after_argument = False
            continue
        if kind == "close" and stack:
            nodes.append(node := stack.pop())
            if len(node.arguments) != len(variants[node.variant]):
                return []
            if stack:
                stack[-1].arguments.append(node)
                stack[-1].height = max(stack[-1].height, node.height + 1)
            after_argument = True
            continue

        expected_types = variants[stack[-1].variant][len(stack[-1].arguments) :] if stack else (Type.ENTITY,)
        if after_argument or not expected_types:
            return []
        if kind == "open" and expected_types[0] is Type.ENTITY and token[kind] in variants:
            stack.append(TermNode(token[kind], []))
        elif expected_types[0] in _LITERAL_TYPES.get(kind, ()):
            has_escapes = expected_types[0] is Type.STRING or expected_types[0] is Type.CHAR
            try:
                value = parse_constant(unescape_string(token[kind]) if has_escapes else token[kind], expected_types[0])
            except ValueError:
                return []
            stack[-1].arguments.append(value)
            after_argument = True
        else:
            return []
    return [] if stack else nodes
