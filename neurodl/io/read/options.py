"""Compile-time validation of the options of `@file` and `@files`."""

import codecs
from collections.abc import Sequence
from typing import Any

from neurodl.foreign.attribute import Column, Rejected
from neurodl.foreign.nulls import get_stored_types
from neurodl.io.read.tabular.cell_parsing import parse_cell
from neurodl.io.read.tabular.headers import MAX_HEADER_ROW
from neurodl.runtime.option_table import BOOLEAN, NAME, OptionTable, OptionType, is_list, is_name, one_of, parse_options
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.types import INTEGERS, Type

_ALIASES = {"has_header": "header", "delimiter": "deliminator"}


def _is_name_list(value: Any) -> bool:
    return is_list(value) and all(isinstance(name, str) for name in value)


def _is_delimiter(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value.isascii() and value not in '"\r\n\0'


def _is_encoding(value: Any) -> bool:
    try:
        codecs.lookup(value)
        "".encode(value)
    except LookupError, TypeError, ValueError:
        return False
    return True


def _is_pair_list(value: Any) -> bool:
    return isinstance(value, list) and all(is_list(x) and len(x) == 2 and isinstance(x[0], str) for x in value)


_WRITE_OPTIONS: OptionTable = {
    "deliminator": OptionType(_is_delimiter, 'one ASCII character, such as ";" or "\\t"'),
    "header": OptionType(
        lambda value: isinstance(value, bool) or (isinstance(value, int) and 1 <= value <= MAX_HEADER_ROW),
        f"`true`, `false` or the header's row number, from 1 to {MAX_HEADER_ROW}",
    ),
}
_LISTING_OPTIONS: OptionTable = {
    "on_error": NAME,
    "encoding": OptionType(_is_encoding, 'the name of a text encoding, such as "shift_jis"'),
    "skip_scanned_pages": BOOLEAN,
}
_READ_OPTIONS: OptionTable = {
    **_WRITE_OPTIONS,
    **_LISTING_OPTIONS,
    **dict.fromkeys(("footer", "has_probability", "row_number"), BOOLEAN),
    **dict.fromkeys(("sheet", "table"), NAME),
    "comment": OptionType(lambda value: value is False or is_name(value), 'a line prefix, such as "#", or `false`'),
    "fields": OptionType(_is_name_list, 'a list of column names, such as ["id", "text"]'),
    "keys": OptionType(
        lambda value: _is_name_list(value) and len(value) > 0,
        "a column name, or a list of them",
        convert=lambda value: [value] if isinstance(value, str) else value,
    ),
    "missing": OptionType(_is_pair_list, 'a list of (column, value) pairs, such as [("weight", 0.0)]'),
    "decimal": OptionType(lambda value: value in (".", ","), '"." or ","'),
    "date_order": OptionType(lambda value: value in ("dmy", "mdy"), '"dmy" or "mdy"'),
    "format": one_of(("csv", "tsv", "parquet", "json", "jsonl", "xlsx", "sqlite", "duckdb")),
}


def check_options(options: dict[str, Any], columns: Sequence[Column], is_output: bool) -> dict[str, Any]:
    """Return the canonical options of `@file` on a relation with `columns`, or on a query if `is_output`."""
    if is_output:
        return parse_options(options, _WRITE_OPTIONS, "`@file` on a query", Rejected, _ALIASES)
    parsed = parse_options(options, _READ_OPTIONS, "`@file` on a relation", Rejected, _ALIASES)
    _check_column_options(parsed, columns)
    if "missing" in parsed:
        parsed["missing"] = dict(_parse_fill_value(name, value, parsed, columns) for name, value in parsed["missing"])
    return parsed


def check_listing_options(options: dict[str, Any], columns: Sequence[Column]) -> dict[str, Any]:
    """Return the options of `@files`, with `listing` set so that `FileSource` gives one row per file."""
    from neurodl.io.read.listing import can_list

    parsed = parse_options(options, _LISTING_OPTIONS, "`@files`", Rejected)
    if not can_list(get_stored_types(columns)):
        raise Rejected(
            "`@files` needs the columns `(path: String)`, `(path: String, text: String)` "
            "or `(path: String, img: Tensor)`",
            "to read the rows of a table, write `@file`",
        )
    return parsed | {"listing": True}


def _check_column_options(options: dict[str, Any], columns: Sequence[Column]) -> None:
    types = [column.type for column in columns]
    if options.get("row_number") and (not types or types.pop(0) not in INTEGERS or columns[0].nullable):
        raise Rejected("with `row_number`, the relation's first column must be an integer, without `?`")
    if options.get("header") is False and ("keys" in options or "fields" in options):
        raise Rejected("`keys` and `fields` name the columns of a header, but `header` is false")
    if "keys" in options:
        if types[len(options["keys"]) :] != [Type.SYMBOL, Type.STRING] or columns[-2].nullable:
            raise Rejected(
                "with `keys`, the relation has one column per key, then a `Symbol` and a `String`",
                "the last two hold each cell's column name and its text",
            )
    elif "fields" in options and len(options["fields"]) != len(types):
        raise Rejected(f"`fields` names {len(options['fields'])} columns, but {len(types)} are to be read")


def _parse_fill_value(name: str, value: Any, options: dict[str, Any], columns: Sequence[Column]) -> tuple[int, Any]:
    """Return the index of the column `name`, and `value` as a constant of its type."""
    index_by_name = {field: index for index, field in enumerate(options.get("keys", options.get("fields", ())))}
    index_by_name = {field: index + bool(options.get("row_number")) for field, index in index_by_name.items()}
    index_by_name |= {column.name: index for index, column in enumerate(columns) if column.name}
    if name not in index_by_name:
        raise Rejected(f"`missing` names `{name}`, which is not a column", suggest_name(name, index_by_name))
    column = columns[index_by_name[name]]
    if column.type in (Type.DATETIME, Type.DURATION) and type(value) is int:
        return index_by_name[name], value
    try:
        return index_by_name[name], parse_cell(value, column)
    except ValueError as error:
        raise Rejected(f"the `missing` value of `{name}` does not fit: {error}") from None
