"""CSV dialect detection: infers the delimiter, the header and the start of the data from a file's first rows."""

import io
import re
from itertools import islice

from msgspec import Struct, structs

from neurodl.errors import DataError
from neurodl.io.read.formats.csv_records import CsvSyntax
from neurodl.io.read.tabular.headers import (
    MAX_HEADER_ROW,
    ColumnSelection,
    ReadSpec,
    choose_header,
    find_header,
    find_name,
    get_used_width,
    select_columns,
)

_DELIMITERS = ",;\t|"
HEAD_BYTES = 1 << 20


class CsvDialect(Struct, frozen=True, kw_only=True):
    syntax: CsvSyntax
    header: list[str] | None
    selection: ColumnSelection
    # The number of cells in each row.
    width: int
    # The number of bytes and of rows that precede the data.
    data_offset: int
    skipped_row_count: int
    # The first data rows that have `width` cells.
    sample_rows: list[list[str]]
    # Whether every cell of the first row is quoted, in which case `""` is probably how the file writes a null.
    quotes_all_cells: bool


def detect_dialect(head: bytes, spec: ReadSpec, syntax: CsvSyntax) -> CsvDialect:
    """Infer the dialect from `head`, the file's first bytes in UTF-8. `syntax` has the default delimiter."""
    if head.count(0, 0, 200) * 4 > len(head[:200]) > 8:
        raise DataError(
            f'{spec.origin} is not text. If it is UTF-16 with no byte-order mark, set `encoding = "utf-16-le"`'
        )
    lines = list(islice(io.StringIO(head.decode(errors="ignore"), newline=""), 40 * MAX_HEADER_ROW))
    if lines and re.fullmatch(r"```\w*\s*", lines[0]):
        raise DataError(f"{spec.origin} starts with a Markdown code fence; remove the fences around the table")
    delimiter, offset = spec.options.get("deliminator"), 0
    # Excel takes the delimiter from such a line, and does not count it as a row.
    if lines and (declaration := re.fullmatch(r"sep=([ -~\t])[\r\n]+", lines[0])):
        delimiter, offset = delimiter or declaration[1], len(lines.pop(0))
    syntax = structs.replace(syntax, comment_prefix=spec.options.get("comment") or None)
    syntax = structs.replace(syntax, delimiter=delimiter or _detect_delimiter(lines, spec, syntax))

    rows, texts = _split_first_records(lines, syntax)
    header_index = choose_header(rows, spec)
    header, skipped_row_count = (None, 0) if header_index is None else (rows[header_index], header_index + 1)
    if _has_padding(rows, texts, header_index, syntax.delimiter) and (header or "deliminator" not in spec.options):
        syntax = structs.replace(syntax, has_padding=True)
        rows, texts = _split_first_records(lines, syntax)
        header = None if header_index is None else rows[header_index]
    selection = select_columns(header, get_used_width(header or ()) or spec.width, spec)
    data_rows = [row for row in rows[skipped_row_count:] if get_used_width(row)]
    width = max(get_used_width(header or ()), max(selection.all_indices, default=-1) + 1)
    # Rows may end in empty cells, as they do when a sheet was once wider.
    if data_rows and (get_used_width(data_rows[0]) <= width or len(data_rows[0]) == len(header or ())):
        width = max(width, len(data_rows[0]))
    return CsvDialect(
        syntax=syntax,
        header=header,
        selection=selection,
        width=width,
        data_offset=offset + len("".join(texts[:skipped_row_count]).encode()),
        skipped_row_count=skipped_row_count,
        sample_rows=[row for row in data_rows if len(row) == width],
        quotes_all_cells=bool(texts) and texts[header_index or 0].count('"') >= 2 * len(rows[header_index or 0]),
    )


def _has_padding(rows: list[list[str]], texts: list[str], header_index: int | None, delimiter: str) -> bool:
    """Whether an unquoted space follows each delimiter of the header or, without one, of several rows."""
    nonempty_indices = [index for index, row in enumerate(rows) if get_used_width(row)]
    if header_index is None and len(nonempty_indices) < 2:
        return False
    return all(
        rows[index][1:] and f"{delimiter} " in texts[index] and all(cell.startswith(" ") for cell in rows[index][1:])
        for index in (nonempty_indices if header_index is None else [header_index])
    )


def _split_first_records(lines: list[str], syntax: CsvSyntax) -> tuple[list[list[str]], list[str]]:
    """Return the cells and the source texts of the first records. Comments do not count toward the limit."""
    rows, texts, row_count = [], [], 0
    for row, text in syntax.split_records(lines):
        rows.append(row)
        texts.append(text)
        row_count += bool(row) and not text.startswith("#")
        if row_count == MAX_HEADER_ROW:
            break
    return rows, texts


def _detect_delimiter(lines: list[str], spec: ReadSpec, syntax: CsvSyntax) -> str:
    """Return the delimiter that gives a header with the most column names, else one that gives the expected width."""
    default = syntax.delimiter
    text = "".join(text for row, text in zip(*_split_first_records(lines, syntax), strict=True) if row)
    candidates = [default, *(delimiter for delimiter in _DELIMITERS if delimiter != default and delimiter in text)]
    if len(candidates) == 1:
        return default
    scores, consistent_delimiters = {}, []
    for delimiter in candidates:
        rows = _split_first_records(lines, structs.replace(syntax, delimiter=delimiter))[0]
        header = [] if (header_index := find_header(rows, spec)) is None else rows[header_index]
        has_tag_column = get_used_width(header) > spec.width and "probability" in header
        scores[delimiter] = sum(bool(find_name(header, name)) for name in spec.names) + has_tag_column
        has_width = all(get_used_width(row) <= spec.width <= len(row) for row in rows if get_used_width(row))
        if has_width and (delimiter == default or spec.width > 1):
            consistent_delimiters.append(delimiter)
    if max(scores.values()):
        return max(candidates, key=scores.__getitem__)
    if consistent_delimiters[:2] == [",", ";"] and not re.search(r"(?<![0-9]),|,(?![0-9])", text):
        raise DataError(
            f"{spec.origin} is ambiguous: its rows fit `{spec.relation_name}` with either commas or semicolons as the "
            'delimiter. Set the `@file` option `deliminator = ","` or `deliminator = ";"`'
        )
    return consistent_delimiters[0] if consistent_delimiters else default
