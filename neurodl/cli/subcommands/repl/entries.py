"""Splits REPL input into entries (items, queries and commands), using the parser to detect incomplete text."""

import re
from collections.abc import Iterable, Iterator

from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.parser import parse_source
from neurodl.compiler.syntax.tokens import END, ITEM_STARTS, iter_tokens
from neurodl.diagnostics import CompileError, DiagnosticReport
from neurodl.errors import Source

_WHY_PATTERN = re.compile(r"\s*why\b(?!\()")
_DEPTH_CHANGE = {"(": 1, "[": 1, "{": 1, ")": -1, "]": -1, "}": -1}
_REL_STATEMENTS = (tree.RuleStatement, tree.SetStatement)
_CONTINUATION_TOKENS = {"and", "or", "implies", "=", ":-", ",", "|"}


def is_command(entry: str) -> bool:
    return bool(re.match(r"\s*:[a-z]", entry))


def parse_why_fact(entry: str) -> str | None:
    return entry[match.end() :].strip() if (match := _WHY_PATTERN.match(entry)) else None


def starts_with_item(entry: str) -> bool:
    """Return whether `entry` starts like an item of a program file, and is not a query without its keyword."""
    stream = iter_tokens(entry)
    kind, text, _, _ = next(stream)
    return kind in ITEM_STARTS or (text in ("evidence", "assert") and next(stream)[0] != END)


def has_only_rel_items(entry: str) -> bool:
    if is_command(entry) or not starts_with_item(entry):
        return False
    try:
        parsed = parse_source(Source("", entry), DiagnosticReport())
    except CompileError:
        return False
    are_rel_items = all(not item.attributes and isinstance(item.statement, _REL_STATEMENTS) for item in parsed.items)
    return are_rel_items and not parsed.skipped_spans


def is_incomplete(entry: str) -> bool:
    """Return whether the only syntax error of `entry` is that it ends too early."""
    if is_command(entry):
        return False
    text = parse_why_fact(entry) or entry
    token_list = list(iter_tokens(text))
    if len(token_list) > 1 and token_list[-2][0] == "UNCLOSED":
        return token_list[-2][1].startswith(('"', "/*"))
    try:
        parsed = parse_source(Source("", text), DiagnosticReport(), None if starts_with_item(text) else "query")
    except CompileError:
        return False
    return parsed.is_truncated and len(parsed.skipped_spans) == 1


def split_entries(lines: Iterable[str]) -> Iterator[str]:
    """Yield the entries of a script: a query at once, and an item once the next line does not continue it."""
    pending_lines: list[str] = []
    depth, is_query = 0, False
    for line in (line.rstrip("\r\n") for line in lines):
        kinds = [token[0] for token in iter_tokens(line)]
        continues = kinds[0] in _CONTINUATION_TOKENS or kinds[0] == END
        # Tracking the bracket depth avoids parsing all pending lines at each line of a long set, which is quadratic.
        is_nested = depth > 0 and kinds[0] not in ITEM_STARTS and not is_command(line)
        if pending_lines and not (continues or is_nested or _is_continuation("\n".join(pending_lines), line)):
            yield "\n".join(pending_lines)
            pending_lines, depth = [], 0
        if not pending_lines:
            is_query = kinds[0] == "query" or not (kinds[0] in ITEM_STARTS or starts_with_item(line))
        if pending_lines or line.strip():
            pending_lines.append(line)
            depth += sum(_DEPTH_CHANGE.get(kind, 0) for kind in kinds)
        if pending_lines and is_query and not is_incomplete("\n".join(pending_lines)):
            yield "\n".join(pending_lines)
            pending_lines, depth = [], 0
    if pending_lines:
        yield "\n".join(pending_lines)


def _is_continuation(entry: str, line: str) -> bool:
    """Return whether `line` continues `entry`, rather than starting a new entry after a malformed one."""
    joined = f"{entry}\n{line}"
    if not is_incomplete(entry):
        return False
    if is_incomplete(joined) or not (starts_with_item(line) or is_command(line)):
        return True
    return not parse_source(Source("", joined), DiagnosticReport()).skipped_spans
