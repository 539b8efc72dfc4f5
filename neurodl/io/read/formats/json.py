"""The JSON and JSON Lines reader: finds the list of rows in a document, and matches their keys to the columns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import msgspec

from neurodl.errors import DataError
from neurodl.io.read.content import FileContent
from neurodl.io.read.tabular.cells import CellColumn
from neurodl.io.read.tabular.grid import CellGrid, format_width_error, transpose_rows
from neurodl.io.read.tabular.headers import (
    ColumnSelection,
    ReadSpec,
    find_header,
    find_name,
    normalize_name,
    select_columns,
)
from neurodl.io.write.output import get_default_heading
from neurodl.runtime.execution import Execution
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.types import TEXTS

# For a smaller file, importing Arrow takes more time than its parser saves.
_MIN_ARROW_BYTES = 1 << 21
_SAMPLE_BYTES = 1 << 16
# Python's `json` writes NaN and Infinity, which are not valid JSON. Group 1 skips everything else, including strings.
_NONFINITE = rb'((?:[^"NI-]++|"(?:[^"\\\n]++|\\.)*+"|(?!NaN|-?Infinity).)*+)(NaN|-?Infinity|\Z)'
_NONFINITE_REPLACEMENTS = {b"NaN": b"null", b"Infinity": b'"inf"', b"-Infinity": b'"-inf"', b"": b""}


class _InvalidLine(msgspec.Struct):
    reason: str


class _NumberedRows:
    """The `rows` that are still valid, their one-based `numbers` in the file, and the `errors` of the others."""

    def __init__(self, rows: list[Any]) -> None:
        self.rows = rows
        self.numbers: Sequence[int] = range(1, len(rows) + 1)
        self.errors: list[tuple[int, str]] = []

    def reject_rows(self, reason_by_index: dict[int, str]) -> None:
        if reason_by_index:
            self.errors += [(self.numbers[index], reason) for index, reason in reason_by_index.items()]
            indices = [index for index in range(len(self.rows)) if index not in reason_by_index]
            self.rows, self.numbers = [self.rows[i] for i in indices], [self.numbers[i] for i in indices]

    def reject_ragged_rows(self, lists: list[Any], width: int) -> None:
        """Reject each row whose element of `lists` does not have `width` cells."""
        if set(map(len, lists)) - {width}:
            lengths = enumerate(map(len, lists))
            self.reject_rows({index: format_width_error(size, width) for index, size in lengths if size != width})

    def build_grid(self, selection: ColumnSelection, columns: list[CellColumn], header: list[str] | None) -> CellGrid:
        return CellGrid(selection, columns, len(self.rows), header, self.numbers.__getitem__, sorted(self.errors))


def read_json(content: FileContent, spec: ReadSpec, execution: Execution, is_json_lines: bool = False) -> CellGrid:
    content = content.to_utf8(spec.options.get("encoding"), execution.progress.warn_once)
    if content.size > _MIN_ARROW_BYTES and "keys" not in spec.options:
        # After any failure, the whole file is decoded row by row, which accepts more and locates errors.
        with suppress(ValueError, RecursionError, DataError):
            return _read_with_arrow(content, spec, execution)
    rows = _decode_documents(content.read(), content.origin, is_json_lines)
    if len(rows) == 1 and not is_json_lines:
        rows = _extract_rows(rows[0], spec)
    elif len(rows) == 1 and isinstance(rows[0], list) and set(map(type, rows[0])) == {dict}:
        rows = rows[0]
    return _build_grid(rows, spec)


def read_jsonl(content: FileContent, spec: ReadSpec, execution: Execution) -> CellGrid:
    return read_json(content, spec, execution, is_json_lines=True)


def _read_with_arrow(content: FileContent, spec: ReadSpec, execution: Execution) -> CellGrid:
    """Select the keys from the first records, and parse those columns. Raises ValueError if the records vary."""
    from neurodl.io.read.formats.json_arrow import infer_schema, parse_flat_records

    head = content.read(0, _SAMPLE_BYTES)
    head, is_list = head[: head.rfind(b"}") + 1], re.match(rb"\s*\[", head) is not None
    sample = msgspec.json.decode(head + b"]") if is_list else msgspec.json.Decoder().decode_lines(head)
    grid = _build_grid(sample, spec)
    if set(map(type, sample)) != {dict} or not grid.header or grid.row_errors:
        raise ValueError("the first rows are not all valid records")
    keys = [grid.header[index] for index in grid.selection.all_indices]
    schema = infer_schema(sample, keys, spec.columns)
    if _find_key_aliases(schema.names, spec):
        raise ValueError("several keys may name one column")
    columns, row_count = parse_flat_records(content, is_list, schema, keys, execution)
    defaults = zip(columns, _get_absent_values(spec), strict=False)
    has_empty_text = any(default == "" and None in cells.to_objects() for cells, default in defaults)
    if has_empty_text and any(b"null" in block for block in content.iter_blocks()):
        raise ValueError("Arrow does not distinguish a null from an absent key")
    return CellGrid(grid.selection, columns, row_count, grid.header, has_nulls=False)


def _decode_documents(data: bytes, origin: str, is_json_lines: bool) -> list[Any]:
    """Decode a sequence of JSON values. In JSON Lines, a malformed line becomes an `_InvalidLine`."""
    try:
        return msgspec.json.Decoder().decode_lines(data)
    except (msgspec.DecodeError, RecursionError) as error:
        standard_json = re.sub(_NONFINITE, lambda match: match[1] + _NONFINITE_REPLACEMENTS[match[2]], data)
        if standard_json != data:
            return _decode_documents(standard_json, origin, is_json_lines)
        # If values span several lines, there is no way to resume after an error.
        if not is_json_lines or not re.match(rb"\s*+(?![\[{]\s*\n)", data):
            offset, reason = _describe_error(error, data)
            line = data.count(b"\n", 0, offset) + 1
            raise DataError(f"{origin}, line {line}: {reason}") from None
    return [_decode_line(line, number) for number, line in enumerate(data.splitlines(), start=1) if line.strip()]


def _decode_line(line: bytes, number: int) -> Any:
    try:
        return msgspec.json.decode(line)
    except (msgspec.DecodeError, RecursionError) as error:
        return _InvalidLine(f"{_describe_error(error, line)[1]} on line {number}")


def _describe_error(error: Exception, data: bytes) -> tuple[int, str]:
    """Return the byte offset at which decoding failed, and a message."""
    match = re.search(r" \(byte ([0-9]+)\)$", str(error))
    offset = int(match[1]) if match else len(data.rstrip())
    if isinstance(error, RecursionError):
        return offset, "the JSON is nested too deeply"
    excerpt = data[max(offset - 30, 0) : offset + 15].decode(errors="ignore").strip()
    return offset, f"{str(error).removesuffix(match[0] if match else '')}, near {excerpt!r}"


def _extract_rows(document: Any, spec: ReadSpec) -> list[Any]:
    """Return the list that `document` is or contains. An object with the column names is one row, or the columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if name := spec.options.get("table"):
        if name not in lists:
            raise DataError(f"{spec.origin} has no list under {name!r}; {suggest_name(name, lists)}")
        return lists[name]
    if spec.relation_name in lists:
        return lists[spec.relation_name]
    if _has_column_keys(document, spec):
        if len(lists) == len(document) and len(set(map(len, lists.values()))) == 1:
            return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        # By default, pandas writes each column as an object that maps row indices to values.
        if all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in document.values()):
            indices = dict.fromkeys(chain.from_iterable(document.values()))
            return [{key: column.get(index) for key, column in document.items()} for index in indices]
        for key, items in lists.items():
            if items and isinstance(items[0], dict) and _has_column_keys(items[0], spec):
                raise DataError(
                    f"{spec.origin} is ambiguous: both its object and the items of {key!r} have the columns' keys. "
                    f'Set the `@file` option `table = "{key}"` for the items, or `format = "jsonl"` for the object'
                )
        return [document]
    if len(lists) > 1:
        raise DataError(f"{spec.origin} holds the lists {list(lists)}: name one with the `@file` option `table`")
    return next(iter(lists.values()), [document])


def _has_column_keys(record: dict[str, Any], spec: ReadSpec) -> bool:
    return all(find_name(list(record), name) for name in spec.names)


def _build_grid(rows: list[Any], spec: ReadSpec) -> CellGrid:
    """Select the columns from `rows`, which must all have the shape of the first: object, list or scalar."""
    table = _NumberedRows(rows)
    shape_by_class = {
        class_: class_ if class_ in (dict, list, _InvalidLine) else None for class_ in set(map(type, rows))
    }
    shape = next((shape_by_class[type(row)] for row in rows if not isinstance(row, _InvalidLine)), None)
    if set(shape_by_class.values()) - {shape}:
        reason = "the rows must be all objects, all lists or all scalars"
        mismatches = ((index, row) for index, row in enumerate(rows) if shape_by_class[type(row)] is not shape)
        table.reject_rows({index: getattr(row, "reason", reason) for index, row in mismatches})
    if shape is dict:
        return _build_record_grid(table, spec)
    header = None
    if shape is None:
        table.rows = list(zip(table.rows))
    elif set(map(type, table.rows[0])) == {str} and find_header(table.rows[:1], spec) == 0:
        header, table.rows, table.numbers = table.rows[0], table.rows[1:], table.numbers[1:]
    width = len(header) if header else spec.width
    selection = select_columns(header or (None if table.rows else spec.names), width, spec)
    table.reject_ragged_rows(table.rows, width)
    return table.build_grid(selection, transpose_rows(table.rows, selection.all_indices), header)


def _build_record_grid(table: _NumberedRows, spec: ReadSpec) -> CellGrid:
    rows = table.rows
    keys = list(dict.fromkeys(chain.from_iterable(rows)))
    if keys[:1] == ["tuple"] and all(isinstance(row.get("tuple"), list) for row in rows):
        return _build_result_grid(table, spec)
    similar_keys = _find_key_aliases(keys, spec)
    # Keys that occur together in one record are different columns.
    aliases = {
        key: [alias for alias in candidates if not any(alias in row and key in row for row in rows)]
        for key, candidates in similar_keys.items()
    }
    keys = [key for key in keys if not any(key in others for others in aliases.values())]
    selection = _select_keys(keys, spec)
    column_keys = [[keys[index], *aliases.get(keys[index], ())] for index in selection.all_indices]
    for key, *key_aliases in column_keys:
        for other in set(similar_keys.get(key, ())) - set(key_aliases):
            if any(other in row and key not in row for row in rows):
                raise DataError(
                    f"{spec.origin}: some records have both {key!r} and {other!r}, and others only {other!r}, so it is "
                    "ambiguous whether the two keys are one column. Rename one of them"
                )
    selected_keys = set(chain.from_iterable(column_keys))
    is_untagged = selection.tag_index is None and "has_probability" not in spec.options
    if is_untagged and set(keys) - selected_keys == {"lower", "upper"} and all(map(_has_bounds, rows)):
        raise DataError(
            f"{spec.origin}: the rows have the bounds `lower` and `upper`, but no probability. "
            "Set the `@file` option `has_probability = false` to read them as certain"
        )
    # In a column that is not text, an empty cell is already an error unless `missing` gives it a value.
    if "missing" not in spec.options and all(column.nullable or column.type in TEXTS for column in spec.columns):
        indices, expected = _find_unrelated_records(rows, selected_keys), sorted(selected_keys)
        table.reject_rows({i: f"expected a key among {expected}, got {list(rows[i])[:30]}" for i in indices})
    absent_values = _get_absent_values(spec)
    columns = [_get_column(table.rows, next(absent_values), names) for names in column_keys]
    return table.build_grid(selection, columns, keys)


def _get_absent_values(spec: ReadSpec) -> Iterator[str | None]:
    """Yield the cell of an absent key for each selected column: empty in a plain String column, and otherwise null."""
    values = ["" if column.type in TEXTS and not column.nullable else None for column in spec.columns]
    return chain(values[:-2], repeat(values[-1])) if "keys" in spec.options else chain(values, repeat(None))


def _has_bounds(row: dict[str, Any]) -> bool:
    return all(isinstance(bound := row.get(key, 0.0), float) and 0 <= bound <= 1 for key in ("lower", "upper"))


def _get_column(rows: list[dict[str, Any]], absent_value: str | None, keys: list[str]) -> CellColumn:
    values: list[Any] = [absent_value] * len(rows)
    for key in keys:
        values = list(map(dict.get, rows, repeat(key), values))
    return CellColumn(values)


def _build_result_grid(table: _NumberedRows, spec: ReadSpec) -> CellGrid:
    """Read neurodl's own JSON output, whose rows are `{"tuple": [...], "probability": p}`."""
    for number, row in zip(table.numbers, table.rows, strict=True):
        if "lower" in row and "probability" not in row:
            raise DataError(f"{spec.origin}, row {number}: the row has bounds, but no probability")
    width = len(spec.columns)
    table.reject_ragged_rows([row["tuple"] for row in table.rows], width)
    columns, tag_index = transpose_rows([row["tuple"] for row in table.rows], range(width)), None
    tags = [row.get("probability", 1.0) for row in table.rows]
    if spec.options.get("has_probability") is not False and any(tag != 1 for tag in tags):
        columns, tag_index = [*columns, CellColumn(tags)], width
    return table.build_grid(ColumnSelection(list(range(width)), tag_index), columns, None)


def _find_key_aliases(keys: list[str], spec: ReadSpec) -> dict[str, list[str]]:
    """Map a key to the other `keys` that are variants of the same name, as `Note` is of `note`."""
    names = spec.names
    normalized_names = set(map(normalize_name, [*names, "probability"]))
    groups = defaultdict(list)
    for key in keys:
        # Among the keys that no column names, punctuation may matter: `C`, `C#` and `C++`.
        name = normalize_name(key)
        groups[name if name in normalized_names else key.strip().casefold()].append(key)
    aliases = {}
    for group in groups.values():
        exact_keys = [key for key in group if key in names]
        if len(group) > 1 and len(exact_keys) < 2:
            primary_key = (exact_keys or group)[0]
            aliases[primary_key] = [key for key in group if key != primary_key]
    return aliases


def _select_keys(keys: list[str], spec: ReadSpec) -> ColumnSelection:
    """Like `select_columns`, but named columns are not read by position, because keys have no meaningful order."""
    selection = select_columns(keys, len(keys), spec)
    has_default_keys = all(
        keys[key_index] == get_default_heading(index) for index, key_index in enumerate(selection.value_indices)
    )
    has_named_columns = any(column.name for column in spec.columns)
    if has_named_columns and not (selection.is_by_name or has_default_keys or spec.options.get("header")):
        raise DataError(
            f"{spec.origin}: the records have the keys {', '.join(map(repr, keys[:30]))}, but "
            f"`{spec.relation_name}` has the columns {', '.join(f'`{name}`' for name in spec.names)}. Rename the "
            "columns, or list the keys to read with the `@file` option `fields = [...]`"
        )
    return selection


def _find_unrelated_records(rows: list[dict[str, Any]], column_keys: set[str]) -> list[int]:
    """Return the indices of the `rows` that share no key with any row that has one of `column_keys`."""
    indices = [index for index, row in enumerate(rows) if column_keys.isdisjoint(row)] if column_keys else []
    if not indices:
        return []
    known_keys = set().union(*(row for row in rows if not column_keys.isdisjoint(row)))
    # A record that shares a key with the others, such as an id, only omits its optional values.
    return [index for index in indices if rows[index] and known_keys.isdisjoint(rows[index])]
