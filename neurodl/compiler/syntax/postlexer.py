"""Lark's postlexer, which resolves synonyms and the tokens whose terminal depends on the tokens around them."""

from collections.abc import Iterator
from itertools import tee
from typing import override

from lark import Token
from lark.lark import PostLex

from neurodl.values.types import Type

KEYWORDS = frozenset(
    "import extern type const rel query bound free and or not implies where if then else exists forall in "  # noqa: SIM905
    "case is new as true false".split()
)
_SORT_KEYWORDS = ("asc", "desc", "nulls", "first", "last")
# These are not reserved: each is a `NAME`, which the parser retries as a keyword where it rejects a name.
SOFT_KEYWORDS = frozenset({"evidence", "assert", "order", "by", "limit", *_SORT_KEYWORDS})
_TYPE_NAMES = {type_.value for type_ in Type}
_TERMINAL_BY_TEXT = {
    **dict.fromkeys([*_TYPE_NAMES, "&str"], "BUILT_IN_TYPE"),
    "relation": "REL",
    "~": "NOT",
    "/\\": "AND",
    "\\/": "OR",
    "=>": "IMPLIES",
    **dict.fromkeys(SOFT_KEYWORDS, "NAME"),
}
_ALLOWED_AS_LABELS = (KEYWORDS | _TYPE_NAMES | {"relation"}) - {"true", "false"}
_BEFORE_OPERAND = ("(", "[", "==", "!=")
_AFTER_OPERAND = (",", ")", "]", ":", "==", "!=")
_RECLASSIFIED_TEXTS = {"<", *_TERMINAL_BY_TEXT, *_ALLOWED_AS_LABELS}
_PARAMETER_TERMINALS = {"NAME", "BUILT_IN_TYPE", "INTEGER", "FLOAT", "STRING", "CHAR", "TRUE", "FALSE"}


class TokenClassifier(PostLex):
    always_accept = ("SYNONYM", "UNCLOSED", "BAD_NAME", "UNKNOWN")

    @override
    def process(self, stream: Iterator[Token]) -> Iterator[Token]:
        # Calling `tee` on a tee gives a lookahead that does not advance it.
        [tokens] = tee(stream, 1)
        previous, in_order_by = Token("", ""), False
        for token in tokens:
            if token.value in _RECLASSIFIED_TEXTS:
                if in_order_by and previous.value in ("by", ",") and token.value in _ALLOWED_AS_LABELS:
                    # A column that is named like a keyword, as in `order by type`.
                    token.type = "NAME"
                else:
                    token.type = _classify_token(token, previous, tokens)
                    is_start = token.value == "by" and previous.value == "order"
                    in_order_by = is_start or (in_order_by and token.value in _SORT_KEYWORDS)
            previous = token
            yield token


def _classify_token(token: Token, previous: Token, following: Iterator[Token]) -> str:
    """Return the terminal of `token`. `following` is a tee of the remaining tokens, which is not advanced."""
    if token.value == "<":
        can_take_parameters = previous.type == "NAME" or previous.value in ("!", "exists", "forall")
        if can_take_parameters and _is_parameter_list(tee(following, 1)[0]):
            return "_OPEN_ANGLE"
    elif token.value == "in" and next(tee(following, 1)[0], "") == "[":
        return "_IN_LIST"
    elif token.value == "query" and (
        previous.value in _BEFORE_OPERAND or next(tee(following, 1)[0], "") in _AFTER_OPERAND
    ):
        # No item starts here, so it is a variable, as in `text_search[j](query, text: ...)`.
        return "NAME"
    elif token.value in _ALLOWED_AS_LABELS and previous.value in ("(", ",", "bound", "free"):  # noqa: SIM102
        # A column or an option may be named like a keyword, as in `p(query: String)`.
        if next(tee(following, 1)[0], "") in (":", "="):
            return "NAME"
    return _resolve_synonym(token)


def _resolve_synonym(token: Token) -> str:
    return _TERMINAL_BY_TEXT.get(token.value, token.type)


def _is_parameter_list(lookahead: Iterator[Token]) -> bool:
    """Return whether the `<` before `lookahead` is that of `range<u8>(` or `top<2>(`, not of `a < b, c > (d)`."""
    terminals = ((_resolve_synonym(token), token.value) for token in lookahead)
    kinds = (terminal if terminal in _PARAMETER_TERMINALS else text for terminal, text in terminals)
    inside = set()
    while (kind := next(kinds, "")) in _PARAMETER_TERMINALS or kind in (",", "=", "-"):
        inside.add(kind)
    if kind != ">" or (kind := next(kinds, "")) not in ("(", "["):
        return False
    if kind == "[" or "," not in inside or inside & {"BUILT_IN_TYPE", "STRING", "="}:
        return True
    # Only an aggregation continues with variables and a colon, as in `top<2, 3>(x, y: ...)`.
    return next((kind for kind in kinds if kind not in ("NAME", ",", "(")), "") == ":"
