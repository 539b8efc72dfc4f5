"""Generates program text from the arguments of `add_relation` and `add_rule`."""

import os
import re
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from msgspec import Struct, structs

from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.parser import parse_source
from neurodl.diagnostics import DiagnosticReport
from neurodl.errors import Source, UsageError
from neurodl.foreign.attribute import Column
from neurodl.scallopy.types import format_column_type
from neurodl.values.text import format_constant
from neurodl.values.types import Type

# The prefix of the helper relations that scallopy generates.
HELPER_PREFIX = "scallopy__"


class CSVFileOptions(Struct):
    """A file for `load_csv`, with the options of `@file`."""

    path: str | os.PathLike[str]
    deliminator: str | None = None
    has_header: bool = False
    has_probability: bool = False
    keys: str | list[str] | None = None
    fields: list[str] | None = None


def format_literal(value: Any) -> str:
    if isinstance(value, str):
        return format_constant(value, Type.STRING)
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, bool | np.bool_ | Integral):
        return str(value).lower()
    if not np.isfinite(value):
        raise UsageError(f"expected a finite number, but got {value}")
    return np.format_float_positional(float(value), trim="0")


def format_declaration(name: str, types: Any, csv: CSVFileOptions | str | os.PathLike[str] | None = None) -> str:
    columns = types if isinstance(types, tuple | list) else (types,)
    text = f"type {name}({', '.join(format_column_type(type_, f'a column of `{name}`') for type_ in columns)})"
    if csv is None:
        return text
    options = structs.asdict(csv if isinstance(csv, CSVFileOptions) else CSVFileOptions(csv))
    arguments = [format_literal(os.path.abspath(options.pop("path")))]
    arguments += [f"{option} = {format_literal(value)}" for option, value in options.items() if value]
    return f"@file({', '.join(arguments)})\n{text}"


def format_input_rule(helper_name: str, name: str, columns: Sequence[Column], entity_columns: Sequence[int]) -> str:
    """Return a helper relation and a rule that copies it to `name`, parsing the text in `entity_columns`."""
    variables = [f"{HELPER_PREFIX}{index}" for index in range(len(columns))]
    head, helper_columns = list(variables), list(columns)
    for index in entity_columns:
        head[index] = f"$parse_entity({variables[index]})"
        helper_columns[index] = structs.replace(columns[index], type=Type.STRING)
    rule = f"rel {name}({', '.join(head)}) = {helper_name}({', '.join(variables)})"
    return f"@hidden {format_declaration(helper_name, helper_columns)} {rule}"


def format_rule(text: str, tag: Any, demand: str | None) -> str:
    """Return the item for the rule `text`. `tag` is a number, a bool or None, and `demand` a pattern such as `bf`."""
    text = re.sub(r"^\s*@tagged\b", "", text)
    attribute = "" if demand is None else f"@demand({format_literal(demand)}) "
    return f"{attribute}rel {'' if tag is None else format_literal(tag) + '::'}{text}"


def add_guard_atom(text: str, helper_name: str) -> str:
    """Return the rule `text` with the atom `helper_name()` added to its body, and the declaration of that relation."""
    statement = parse_statements(text)[0]
    if not isinstance(statement, tree.RuleStatement):
        raise UsageError(f"only a rule with a head of atoms can have a tag, unlike `{text}`")
    end, helper_declaration = statement.span.end, f" @hidden type {helper_name}()"
    if statement.body is None:
        return f"{text[:end]} = {helper_name}(){helper_declaration}"
    # The body's span excludes enclosing parentheses, so search for the separator instead.
    head_end = statement.heads[-1].atom.span.end
    separator = re.compile(r"=|:-").search(text, head_end)
    assert separator
    return f"{text[: separator.end()]} ({text[separator.end() : end]}) and {helper_name}(){helper_declaration}"


def parse_statements(text: str) -> list[tree.SyntaxNode]:
    report = DiagnosticReport()
    items = parse_source(Source("<text>", text), report).items
    report.raise_if_errors()
    return [item.statement for item in items]
