"""The workbook reader. calamine parses the cells; this module handles merged ranges, formulas and totals rows."""

import io
import re
import zlib
from collections.abc import Sequence
from itertools import chain, product, repeat
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

from python_calamine import CalamineError, CalamineWorkbook, CellError, MergedCellsNotSupported, SheetVisibleEnum

from neurodl.errors import DataError
from neurodl.io.read.content import FileContent
from neurodl.io.read.formats.sheet_metadata import CellRange, SheetMetadata, read_sheet_metadata
from neurodl.io.read.tabular.cell_parsing import format_cell
from neurodl.io.read.tabular.cells import CellColumn
from neurodl.io.read.tabular.grid import CellGrid, format_width_error, transpose_rows
from neurodl.io.read.tabular.headers import (
    MAX_HEADER_ROW,
    ReadSpec,
    choose_header,
    choose_table,
    find_header,
    find_name,
    get_used_width,
    is_repeated_header,
    select_columns,
)
from neurodl.runtime.execution import Execution
from neurodl.values.types import Type

_UNCOMPUTED_FORMULA = ValueError(
    "the cell holds a formula with no stored result; recalculate the workbook in a spreadsheet program and save it"
)


def read_xlsx(content: FileContent, spec: ReadSpec, execution: Execution) -> CellGrid:
    data = content.read()
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        name = _choose_sheet(book, spec)
        rows, merged_ranges = _read_sheet(book, name)
        metadata = read_sheet_metadata(data, name, execution)
        merged_ranges += metadata.get_merged_ranges()
        return _build_grid(rows, merged_ranges, metadata, spec)
    except (CalamineError, BadZipFile, ParseError, LookupError, ValueError, zlib.error) as error:
        raise DataError(f"cannot read {content.origin} as a workbook: {error}") from None


def _choose_sheet(book: CalamineWorkbook, spec: ReadSpec) -> str:
    """Unless a name selects a sheet, choose the visible sheet whose header fits, else the only one with rows."""
    sheets = book.sheet_names
    if "sheet" not in spec.options and len(sheets) > 1 and not find_name(sheets, spec.relation_name):
        sheets = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible] or sheets
        heads = {sheet: _get_head(*_read_sheet(book, sheet, MAX_HEADER_ROW), spec) for sheet in sheets}
        nonempty_sheets = [sheet for sheet, head in heads.items() if any(map(get_used_width, head))] or sheets[:1]
        sheets = [sheet for sheet in nonempty_sheets if _has_names(heads[sheet], spec)] or nonempty_sheets
    return choose_table(sheets, "sheet", spec)


def _has_names(head: list[list[str]], spec: ReadSpec) -> bool:
    header_index = find_header(head, spec)
    return header_index is not None and all(find_name(head[header_index], name) for name in spec.names)


def _read_sheet(
    book: CalamineWorkbook, name: str, row_limit: int | None = None
) -> tuple[list[list[Any]], list[CellRange]]:
    """Return the rows, including leading empty ones, and the merged ranges that have a value."""
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet, merged_ranges = book.get_sheet_by_name(name, load_merged_cells=False), []
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, nrows=row_limit, preserve_errors=True)
    return rows, sorted(
        ((top, left), end) for (top, left), end in merged_ranges if top < len(rows) and left < len(rows[top])
    )


def _get_texts(row: list[Any]) -> list[str]:
    return [str(cell) if isinstance(cell, CellError | ValueError) else format_cell(cell) for cell in row]


def _get_head(rows: list[list[Any]], merged_ranges: list[CellRange], spec: ReadSpec) -> list[list[str]]:
    """Return the first rows as text. A header that spans several rows is collapsed into its last one."""
    head = list(map(_get_texts, rows[:MAX_HEADER_ROW]))
    merged_ranges = [((top, left), end) for (top, left), end in merged_ranges if top < len(head)]
    header_index = find_header(head, spec)
    for (top, left), (bottom, _) in merged_ranges:
        if top == bottom or bottom >= len(head) or (header_index is not None and header_index < top):
            continue
        levels = [list(row) for row in head[top : bottom + 1]]
        for (start_row, start_column), (_, end_column) in merged_ranges:
            if top <= start_row <= bottom:
                row = levels[start_row - top]
                for column in range(start_column, min(end_column + 1, len(row))):
                    row[column] = row[start_column]
        header = [_join_headings(headings, spec.names) for headings in zip(*levels, strict=True)]
        collapsed = [*head[:top], *[[]] * (bottom - top), header, *head[bottom + 1 :]]
        # A tall cell beside the table, such as a note, says nothing about the header's height.
        is_selected = not _has_names(collapsed, spec) or any(find_name([header[left]], name) for name in spec.names)
        if is_selected and find_header(collapsed, spec) == bottom:
            return collapsed
    return head


def _join_headings(headings: Sequence[str], names: list[str]) -> str:
    """Return the one of a column's stacked headings that is in `names`, else their concatenation."""
    levels = [heading for heading in headings if heading.strip()]
    candidates = [" ".join(levels), *reversed(levels)]
    return next((text for text in candidates if any(find_name([text], name) for name in names)), candidates[0])


def _build_grid(
    rows: list[list[Any]], merged_ranges: list[CellRange], metadata: SheetMetadata, spec: ReadSpec
) -> CellGrid:
    formula_ranges = list(metadata.find_uncomputed_formulas())
    _extend_rows(rows, formula_ranges, merged_ranges, spec.width)
    head = _get_head(rows, merged_ranges, spec)
    header_index = choose_header(head, spec)
    start = 0 if header_index is None else header_index + 1
    row_indices = {
        index
        for index, row in enumerate(rows[start:], start)
        # The last cell decides for most rows.
        if row and (type(row[-1]) is not str or row[-1].strip() or get_used_width(list(map(str, row))))
    }
    width = len(rows[0]) if rows else spec.width
    # A table need not start in the first column.
    margin, max_margin = 0, width - (spec.width if header_index is None else 1)
    while (
        margin < max_margin
        and (header_index is None or not head[header_index][margin])
        and all(rows[index][margin] == "" for index in row_indices)
    ):
        margin += 1
    header = None if header_index is None else head[header_index][margin:]
    selection = select_columns(header, get_used_width(header or ()) or spec.width, spec)
    column_indices = [margin + index for index in selection.all_indices]

    end, row_errors = max(column_indices, default=margin - 1) + 1, {}
    for index in row_indices if not selection.is_by_name and width != end else ():
        if (length := get_used_width(list(map(str, rows[index])))) > end or width < end:
            row_errors[index] = format_width_error(length - margin, end - margin)
    for (top, left), (bottom, right) in formula_ranges:
        for index, column in product(range(top, bottom + 1), range(left, right + 1)):
            rows[index][column] = _UNCOMPUTED_FORMULA
            if index >= start and column in column_indices:
                row_indices.add(index)
    _format_text_columns(rows, column_indices[: len(selection.value_indices)], metadata, spec)
    row_indices |= _fill_merged_ranges(rows, merged_ranges, start, column_indices)
    if header_index is not None:
        row_indices -= _find_repeated_headers(rows, row_indices, head[header_index], spec)
    row_indices -= _find_total_rows(row_indices, column_indices, metadata, spec)
    data_indices = sorted(row_indices - row_errors.keys()) if width >= end else []
    data_rows = [rows[index] for index in data_indices]
    return CellGrid(
        selection=selection,
        columns=list(map(_convert_errors, transpose_rows(data_rows, column_indices))),
        row_count=len(data_rows),
        header=header,
        get_row_number=lambda row: data_indices[row] + 1,
        row_errors=[(index + 1, row_errors[index]) for index in sorted(row_errors.keys() & row_indices)],
        last_row=list(map(str, data_rows[-1])) if data_rows else (),
        has_nulls=False,
        has_empty_strings=False,
    )


def _find_repeated_headers(rows: list[list[Any]], row_indices: set[int], header: list[str], spec: ReadSpec) -> set[int]:
    column = next((index for index, heading in enumerate(header) if heading), 0)
    sample_rows = [_get_texts(rows[index]) for index in sorted(row_indices)[:MAX_HEADER_ROW]]
    return {
        index
        for index in row_indices
        if rows[index][column] in header
        and is_repeated_header(_get_texts(rows[index]), index + 1, header, sample_rows, spec)
    }


def _extend_rows(
    rows: list[list[Any]], formula_ranges: list[CellRange], merged_ranges: list[CellRange], max_extra_width: int
) -> None:
    """calamine omits trailing rows and columns without values, which formulas and merged ranges may occupy."""
    width = len(rows[0]) if rows else 0
    merged_widths = [min(right + 1, width + max_extra_width) for _, (_, right) in merged_ranges]
    new_width = max([width, *merged_widths, *(right + 1 for _, (_, right) in formula_ranges)])
    for row in rows if new_width > width else ():
        row += [""] * (new_width - width)
    height = max((bottom + 1 for _, (bottom, _) in formula_ranges), default=0)
    rows += [[""] * new_width for _ in range(height - len(rows))]


def _fill_merged_ranges(
    rows: list[list[Any]], merged_ranges: list[CellRange], start: int, column_indices: list[int]
) -> set[int]:
    """Copy each merged value to its whole range. Return the indices of the rows that become distinct records."""
    filled_rows = set()
    for (top, left), (bottom, right) in merged_ranges:
        if top >= start and rows[top][left] != "":
            for index, row in enumerate(rows[top : bottom + 1], top):
                row[left : right + 1] = [rows[top][left]] * len(row[left : right + 1])
                if index > top and any(left <= column <= right for column in column_indices):
                    filled_rows.add(index)
    # A record whose cells are all merged down is one record.
    return {index for index in filled_rows if rows[index] != rows[index - 1]}


def _find_total_rows(
    row_indices: set[int], column_indices: list[int], metadata: SheetMetadata, spec: ReadSpec
) -> set[int]:
    """Return a table's Total Row, each row of subtotals, and a last row that sums all the others."""
    total_rows = {
        row
        for (row, left), (_, right) in metadata.get_table_total_rows()
        if any(left <= column <= right for column in column_indices)
    }
    first_row, last_row = min(row_indices, default=0), max(row_indices, default=0)
    formula_rows = {
        row
        for (row, column), start_row, is_subtotal in metadata.find_column_totals()
        if (column in column_indices if is_subtotal else start_row <= first_row < row == last_row)
    }
    if "footer" in spec.options:
        total_rows.discard(last_row)
        formula_rows.discard(last_row)
    if skipped_rows := sorted(formula_rows & row_indices - total_rows):
        numbers = ", ".join(str(row + 1) for row in skipped_rows[:10]) + ", ..." * (len(skipped_rows) > 10)
        spec.warn(f"{spec.origin}: skipped row {numbers}, where a formula sums the rows above")
    return total_rows | formula_rows


def _format_text_columns(
    rows: list[list[Any]], column_indices: list[int], metadata: SheetMetadata, spec: ReadSpec
) -> None:
    """Replace the formatted numbers that are read as text with the text that the sheet displays."""
    # With `keys`, there are more columns than types, and the others are read as text.
    types = chain((column.type for column in spec.columns), repeat(Type.STRING))
    for column, type_ in zip(column_indices, types, strict=False):
        if type_ not in (Type.STRING, Type.SYMBOL) or not rows or column >= len(rows[0]):
            continue
        numbers = {index: row[column] for index, row in enumerate(rows) if type(row[column]) in (int, float)}
        for index, text in metadata.format_column(column, numbers).items() if numbers else ():
            # As in a CSV file, only a leading zero makes a column of undeclared type a `String`.
            if "infer_types" not in spec.options or re.match("0[0-9]", text):
                rows[index][column] = text


def _convert_errors(cells: CellColumn) -> CellColumn:
    if CellError in set(map(type, cells.values)):
        cells.values = [
            ValueError(f"the cell holds the error {cell.value}") if isinstance(cell, CellError) else cell
            for cell in cells.values
        ]
    return cells
