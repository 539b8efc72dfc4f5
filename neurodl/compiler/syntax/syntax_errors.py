"""Messages for syntax errors: describes the tokens that the parser expected, and adds a hint for common mistakes."""

import re
from itertools import pairwise, takewhile

from neurodl.compiler.syntax.postlexer import KEYWORDS
from neurodl.compiler.syntax.tokens import END, ITEM_STARTS, LITERALS, Lexeme, is_line_start, iter_tokens
from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.diagnostics.report import format_list
from neurodl.errors import Source, Span

_CONSTANT_STARTS = LITERALS | {"+", "-"}
_VALUE_STARTS = _CONSTANT_STARTS | {"NAME", "FUNCTION", "_", "(", "!", "new", "if", "exists", "forall"}
_COMPARATORS = {"==", "!=", "<", "<=", ">", ">="}
_OPERATORS = _COMPARATORS | {"+", "-", "*", "/", "%", "&&", "||", "^", "?", "as", "in", "not", ":="}
_ITEMS = ITEM_STARTS | {"evidence", "assert"}
# (marker, phrase, kinds): if the parser accepts `marker`, the message has `phrase` in place of all of `kinds`.
_PHRASES = (
    ("case", "an atom or a comparison", _VALUE_STARTS | {"case", "not"}),
    ("new", "a value", _VALUE_STARTS),
    ("INTEGER", "a constant", _CONSTANT_STARTS | {"NAME"}),
    ("BUILT_IN_TYPE", "a type", {"BUILT_IN_TYPE", "NAME", "bound", "free"}),
    ("NAME", "a name", {"NAME", "FUNCTION", "exists", "forall"}),
    ("STRING", "a String", {"STRING"}),
    ("&&", "an operator", _OPERATORS),
    ("rel", "the next item", _ITEMS),
)
# Syntax of Souffle, Prolog and clingo. Each pattern is matched at the unexpected token.
_OTHER_LANGUAGE_HINTS = (
    (r"\.decl\b", "declare a relation with `type`, as in `type edge(a: i32, b: String)`"),
    (r"\.type\b", "name a type with `type`, as in `type Id = u32`"),
    (r"\.input\b", 'load a relation by putting `@file("edge.csv")` before its `type`'),
    (r"\.(output|printsize)\b|\?-|#show\b", "output a relation with `query`, as in `query path`"),
    (r"[.#]include\b", 'include another file with `import "other.ndl"`'),
    (r"\\\+", "negation is written `not p(x)`"),
    (r"\\==?|=\\=", "inequality is written `!=`"),
    (r"is\s+(not\s+)?(?i:null)\b", "test for a null with `x == null` or `x != null`"),
    (r"[%#]", "a comment starts with `//`"),
    (r"_\w", "a name starts with a letter; write `_` alone for any value"),
    (r"[“”‘’]", 'write straight quotes, as in "text"'),
)


def report_unexpected(source: Source, start: int, token: Lexeme, accepted: set[str], report: DiagnosticReport) -> None:
    """Report `token` in the item at offset `start`. `accepted` has the token kinds that are valid in its position."""
    kind, text = token.kind, token.text
    if kind == "UNCLOSED":
        category = {'"': "String", "'": "char", "/": "comment"}[text[0]]
        report.add(codes.UNCLOSED_TOKEN, Span(source, token.start, token.start + 1), category=category)
        return
    preceding = list(takewhile(lambda other: other.start < token.start, iter_tokens(source.text, start)))
    actual, span = f"`{text[:40]}`", Span(source, token.start, token.end)
    if len(text) == 1 and not text.isprintable():
        actual = f"the invisible character U+{ord(text):04X}"
    is_truncated = kind == END or (kind in ITEM_STARTS and preceding and is_line_start(source.text, token.start))
    if is_truncated:
        actual = "the end of the text" if kind == END else "the next item"
        span = Span(source, preceding[-1].end, preceding[-1].end) if preceding else span
    hint = _get_other_language_hint(source.text, preceding, token) or (
        _get_rule_hint([previous.kind for previous in preceding], kind, accepted)
        if is_truncated
        else _get_token_hint(source.text, preceding, token, accepted)
    )
    report.add(codes.UNEXPECTED_TOKEN, span, expected=_describe_expected(accepted, preceding), actual=actual, hint=hint)


def _describe_expected(accepted: set[str], preceding: list[Lexeme]) -> str:
    if not preceding and "rel" in accepted:
        return "an item (`rel`, `type`, `const`, `query`, `assert`, `evidence` or `import`)"
    remaining = accepted - {"_OPEN_ANGLE", ":-"}
    if ":=" in remaining:
        remaining -= {"="}
    if "&&" not in remaining:
        # The `?` of a nullable column is rarely the missing token.
        remaining -= {"?"}
    if preceding and preceding[-1].kind == ")" and "&&" in remaining:
        # A `)` usually ends an atom, which no operator can follow.
        remaining -= _OPERATORS | {"::"}
    phrases = []
    for marker, phrase, kinds in _PHRASES:
        if marker in remaining:
            phrases.append(phrase)
            remaining -= kinds
    symbols = ["`order by`" if kind == "order" else f"`{kind}`" for kind in sorted(remaining) if not kind.isupper()]
    return format_list(symbols + phrases, "or") or "a number"


def _get_other_language_hint(text: str, preceding: list[Lexeme], token: Lexeme) -> str | None:
    # After an atom, `%` and `?-` parse as operators, so the parser fails at a later token.
    offsets = [
        operator.start
        for index, (closing, operator) in enumerate(pairwise(preceding), 1)
        if closing.kind == ")"
        and (text.startswith("?-", operator.start) or (operator.kind == "%" and index == len(preceding) - 2))
    ]
    for offset in (token.start, *offsets):
        for pattern, hint in _OTHER_LANGUAGE_HINTS:
            if re.compile(pattern).match(text, offset):
                return hint
    return None


def _get_token_hint(text: str, preceding: list[Lexeme], token: Lexeme, accepted: set[str]) -> str | None:
    kind, lexeme, start, _ = token
    kinds = [previous.kind for previous in preceding]
    last = kinds[-1] if kinds else ""
    is_adjacent = bool(preceding) and preceding[-1].end == start
    if is_adjacent and last == "INTEGER" and kind == "NAME":
        return "a number has no suffix or separator, and a float has a point: `1.0e3`"
    if kind == "." and (text[start + 1 : start + 2].isdigit() or (last == "INTEGER" and "rel" not in accepted)):
        return "a float has digits on both sides of its point: `0.5`, `2.0`"
    if kind == ".":
        return "items have no terminator: remove the `.`"
    if kind == ";" and "rel" in accepted:
        return "items have no terminator, and a disjunction is written `or`"
    if kind in (",", ";") and "}" in accepted:
        return "use either `,` (independent) or `;` (mutually exclusive) within one pair of braces"
    if kinds[:1] == ["query"] and "rel" in accepted and (kind == "(" or "\n" not in text[preceding[0].start : start]):
        return "a query has the form `query name order by column desc, column limit 10`, with no expressions"
    if "rel" in accepted and kind in ("NAME", "FLOAT", "INTEGER") and not is_adjacent:
        if "and" not in accepted or "\n" in text[preceding[-1].end : start]:
            return "a fact or a rule starts with `rel`" + ("; `and` continues a body" * ("or" in accepted))
        return "join the literals of a body with `and`"
    if kind == "if" and last in _OPERATORS | {"!"}:
        return "a conditional needs parentheses to be an operand"
    if (lexeme in KEYWORDS or kind in ("rel", "BUILT_IN_TYPE")) and "NAME" in accepted:
        return f"`{lexeme}` is a reserved word, so it cannot be a name"
    return _get_rule_hint(kinds, kind, accepted)


def _get_rule_hint(kinds: list[str], kind: str, accepted: set[str]) -> str | None:
    """Return a hint for an unexpected `kind` after `kinds` in a `rel` item, whose neck is its `=` or `:-`."""
    if "rel" not in kinds:
        return None
    kinds = kinds[kinds.index("rel") + 1 :]
    neck_indices = [index for index, other in enumerate(kinds) if other in ("=", ":-")]
    if kinds[:1] == ["NAME"] and neck_indices[:1] == [1]:
        if kinds[2:3] != ["{"]:
            return "a set is written in braces, and a head without columns as `name()`"
        if kind in _OPERATORS | {"FUNCTION", "new", "("}:
            return "a set holds only literals and constants; write a fact of its own for an expression"
    elif not neck_indices:
        if kinds[-1:] == ["NAME"] and kind in _ITEMS and "::" in accepted:
            return "a fact without columns is written `name()`"
    elif (kind, kinds[-1]) in (("<", "="), (">", "<")):
        return "the comparisons are `==`, `!=`, `<`, `<=`, `>` and `>=`"
    elif kind == "is" or (len(neck_indices) > 1 and neck_indices[-1] >= len(kinds) - 2):
        return "compare or bind with `==`; an aggregation is written `n := count(x: p(x))`"
    elif kind in _COMPARATORS and "&&" in accepted:
        return "comparisons do not chain: join them with `and`"
    elif kind == "implies" and "implies" in kinds:
        return "`implies` does not chain: add parentheses"
    elif kind in (",", "and", "or", "implies") and accepted & {",", "and"}:
        return "`,` cannot be mixed with `and`, `or` or `implies`: add parentheses, or write `and` throughout"
    elif kind == ":" and "NAME" in kinds[-1:]:
        return "an aggregation gives its result a name, as in `n := count(x: p(x))`"
    return None
