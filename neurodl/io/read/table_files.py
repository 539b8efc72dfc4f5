"""Reading one table file: detects its format, calls that reader, and encodes the cells as a relation's rows."""

import re
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import islice

import numpy as np
from msgspec import Struct

from neurodl.columns.table import Table
from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_fill_value, get_nullable_indices
from neurodl.io.read.content import FileContent
from neurodl.io.read.tabular.cell_parsing import CellFormat
from neurodl.io.read.tabular.cells import CellColumn, encode_cells, find_nulls, infer_column_type
from neurodl.io.read.tabular.footers import check_total, drop_footer, find_total_label
from neurodl.io.read.tabular.grid import CellGrid
from neurodl.io.read.tabular.headers import ReadSpec
from neurodl.io.write import TSV_EXTENSIONS, get_extension
from neurodl.runtime.execution import Execution
from neurodl.values.number_parsing import find_decimal_marks
from neurodl.values.types import NUMBERS, Type

# For each format: the module that defines `read_<format>`, the extensions, and a pattern for the magic number.
_READERS = {
    "parquet": ("parquet", (".parquet", ".pq"), rb"PAR1[\0-\x1f]"),
    "xlsx": ("workbook", (".xlsx", ".xlsm", ".xls", ".ods"), rb"PK\x03\x04|\xd0\xcf\x11\xe0"),
    "sqlite": ("databases", (".sqlite", ".sqlite3", ".db"), rb"SQLite format 3\0"),
    "duckdb": ("databases", (".duckdb", ".ddb"), rb"(?s).{8}DUCK..\0\0"),
    "csv": ("csv", (".csv",), None),
    "tsv": ("csv", TSV_EXTENSIONS, None),
    "json": ("json", (".json",), None),
    "jsonl": ("json", (".jsonl", ".ndjson"), None),
}


class EncodedFile(Struct):
    # The valid rows. Their tags are the probabilities that the file gives, if any.
    table: Table
    # The index of each of those rows among the file's `row_count` data rows. Filled only if it is needed.
    row_indices: np.ndarray
    row_count: int
    # The (location, reason) pair of each invalid row.
    failures: list[tuple[str, str]]


def is_table_file(name: str) -> bool:
    return any(get_extension(name) in extensions for _, extensions, _ in _READERS.values())


def read_grid(content: FileContent, spec: ReadSpec, execution: Execution) -> CellGrid:
    content = content.decompress_content()
    if not content.size:
        spec.warn(f"{spec.origin} is an empty file")
    name = spec.options.get("format") or _detect_format(content)
    module = import_module(f"{__package__}.formats.{_READERS[name][0]}")
    grid = getattr(module, f"read_{name}")(content, spec, execution)
    return drop_footer(grid) if spec.options.get("footer") else grid


def _detect_format(content: FileContent) -> str:
    """Return the format by magic number, else by extension, else "json" if it looks like JSON, else "csv"."""
    head, extension = content.read(0, 64), get_extension(str(content.path))
    names = [name for name, (_, _, pattern) in _READERS.items() if pattern and re.match(pattern, head)]
    names += [name for name, (_, extensions, _) in _READERS.items() if extension in extensions]
    return names[0] if names else "json" if re.match(rb'\s*(\[\s*[\[\]{"]|\{\s*")', head) else "csv"


def infer_column_types(grid: CellGrid, spec: ReadSpec) -> list[Type | None]:
    """Infer a type for each column of `grid`. Raises DataError if the first row seems to be an undetected header."""
    types = [infer_column_type(cells, parse_numbers=grid.is_untyped) for cells in grid.columns[: len(spec.columns)]]
    if grid.is_untyped and grid.header is None and grid.row_count > 1 and "header" not in spec.options:
        for cells, type_ in zip(grid.columns, types, strict=False):
            value_indices = cells.expand_to_rows(np.arange(len(cells.values)))
            first_cell = cells.values[value_indices[0]] or ""
            later_cells = CellColumn([cells.values[index] for index in np.unique(value_indices[1:]).tolist()])
            is_heading = type_ is Type.STRING and any(map(str.isalpha, first_cell))
            if is_heading and infer_column_type(later_cells, parse_numbers=True) in NUMBERS:
                raise DataError(
                    f"{spec.origin} seems to start with a header, as {first_cell!r} is above numbers. Declare its "
                    f"names as the columns: `type {spec.relation_name}(name: String, ...)`"
                )
    return types


def encode_grid(
    grid: CellGrid, spec: ReadSpec, content: FileContent, raw_csv: bool, execution: Execution
) -> EncodedFile:
    """Convert the cells to the column types of `spec`. An invalid row raises DataError, unless `on_error` is set."""
    options, selection, dictionary = spec.options, grid.selection, execution.dictionary
    cell_format = CellFormat(
        decimal_mark=options.get("decimal"),
        has_ambiguous_points=grid.has_ambiguous_points or _has_decimal_commas(grid, spec),
        date_order=options.get("date_order"),
        escapes_formulas=grid.is_untyped and not raw_csv,
        image_directory=content.path.parent,
        policy=execution.policy,
    )
    columns, keys = list(spec.columns), options.get("keys")
    if keys is not None:
        columns[-2:] = columns[-1:] * (len(selection.value_indices) - len(keys))
    has_row_numbers, encoded_columns = options.get("row_number", False), []
    null_flags: list[np.ndarray] = []
    cell_errors: dict[int, tuple[int, str]] = {}
    for index, column in enumerate(columns if selection.tag_index is None else [*columns, Column(None, Type.F64)]):
        is_tag = index == len(columns)
        fill_value = None if is_tag else options.get("missing", {}).get(index + has_row_numbers)
        cells = _convert_booleans_to_floats(grid.columns[index]) if is_tag else grid.columns[index]
        if column.nullable:
            null_mask = find_nulls(cells, column, grid.has_empty_strings)
            # The option `missing` replaces each null by a value.
            null_flags.append(cells.expand_to_rows(null_mask & (fill_value is None)).astype(np.int32))
            cells = cells.clear_values(null_mask)
            fill_value = get_fill_value(column.type) if fill_value is None else fill_value
        elif fill_value is None and column.type in (Type.STRING, Type.SYMBOL) and not grid.has_nulls:
            fill_value = ""
        encoded, reasons = encode_cells(cells, column, cell_format, fill_value, dictionary)
        encoded_columns.append(encoded)
        for row, reason in reasons.items():
            reason = "its probability is missing" if is_tag and "empty" in reason else reason
            cell_errors.setdefault(row, (selection.all_indices[index], reason))
        execution.check_limits(f"reading {content.origin}")

    if "footer" not in options and grid.row_count and (label := find_total_label(grid)):
        for encoded, column in zip(encoded_columns, columns, strict=False):
            if column.type in NUMBERS and not column.members:
                check_total(label, dictionary.decode_values(encoded, column.type), content.origin)
    failures = _iter_failures(grid, cell_errors, spec)
    if "on_error" not in options and (failure := next(failures, None)):
        raise DataError(": ".join(failure))

    tags = None if selection.tag_index is None else dictionary.decode_values(encoded_columns.pop(), Type.F64)
    table = Table(encoded_columns + null_flags, grid.row_count, tags)
    row_indices = np.arange(grid.row_count if has_row_numbers or cell_errors or keys is not None else 0)
    if cell_errors:
        row_indices = np.delete(row_indices, list(cell_errors))
        table = table.take_rows(row_indices)
    if keys is not None:
        headings = [grid.header[index] for index in selection.value_indices[len(keys) :]] if grid.header else []
        table = _unpivot_table(table, spec.columns, dictionary.intern_objects(headings))
        row_indices = np.tile(row_indices, len(headings))
    return EncodedFile(table, row_indices, grid.row_count, list(failures))


def _iter_failures(
    grid: CellGrid, cell_errors: dict[int, tuple[int, str]], spec: ReadSpec
) -> Iterator[tuple[str, str]]:
    """Yield (location, reason) pairs. `cell_errors` maps a row's index to a file column's index and a reason."""
    for row_number, reason in grid.row_errors:
        yield f"{spec.origin}, row {row_number}", reason + grid.get_hint(row_number)
    for row, (column_index, reason) in sorted(cell_errors.items()):
        heading = f"`{grid.header[column_index].strip()}`" if grid.header else column_index + 1
        hint = grid.get_hint(row_number := grid.get_row_number(row))
        if not hint and row == 0 and grid.header is None and "header" not in spec.options:
            hint = (
                f". If this row is a header, give the columns of `{spec.relation_name}` its names, "
                "or set the `@file` option `header = true`"
            )
        yield f"{spec.origin}, row {row_number}, column {heading}", reason + hint


def _has_decimal_commas(grid: CellGrid, spec: ReadSpec) -> bool:
    """Whether any numeric column has a cell such as `2,5`, which makes `1.200` ambiguous in the others."""
    return grid.is_untyped and any(
        type(value) is str and "," in value and find_decimal_marks([value]) == {","}
        for cells, column in zip(grid.columns, spec.columns, strict=False)
        if column.type in NUMBERS and isinstance(cells.values, list)
        for value in cells.values
    )


def _convert_booleans_to_floats(cells: CellColumn) -> CellColumn:
    if isinstance(cells.values, np.ndarray) and cells.values.dtype != bool:
        return cells
    float_by_text = {"true": 1.0, "false": 0.0}
    return CellColumn([float_by_text.get(str(value).lower(), value) for value in cells.to_objects()], cells.codes)


def _unpivot_table(table: Table, columns: Sequence[Column], headings: np.ndarray) -> Table:
    """Return a row with the `columns` (keys..., heading, text) for each cell that is not a key."""
    key_count, stored_columns = len(columns) - 2, iter(table.columns)
    keys, texts = list(islice(stored_columns, key_count)), list(islice(stored_columns, len(headings)))
    key_flags = list(islice(stored_columns, len(get_nullable_indices(columns[:key_count]))))
    result = Table(keys + key_flags, table.size, table.tags).take_rows(np.tile(np.arange(table.size), len(headings)))
    result.columns[key_count:key_count] = [headings.repeat(table.size), np.concatenate([headings[:0], *texts])]
    if columns[-1].nullable:
        result.columns.append(np.concatenate([headings[:0], *stored_columns]))
    return result
