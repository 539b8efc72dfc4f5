"""The CSV and TSV reader.

Arrow parses the columns, with their final types if it can, and as text otherwise. Python's slower parser runs only to
locate errors, and to blank out lines that Arrow cannot skip, such as comments and repeated headers.
"""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
from msgspec import Struct
from pyarrow import csv as arrow_csv

from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.io.read.content import FileContent
from neurodl.io.read.formats.csv_dialect import HEAD_BYTES, detect_dialect
from neurodl.io.read.formats.csv_records import CsvError, CsvSyntax
from neurodl.io.read.tabular.arrow import collect_columns, convert_table, open_native_file
from neurodl.io.read.tabular.cells import NULL_TEXTS, CellColumn
from neurodl.io.read.tabular.grid import CellGrid, format_width_error
from neurodl.io.read.tabular.headers import ReadSpec, get_used_width, is_repeated_header
from neurodl.runtime.execution import Execution
from neurodl.values.number_parsing import find_decimal_marks
from neurodl.values.types import BITS, FLOATS, NUMBERS, TEXTS, Type

_TEXT = pa.string()
_ISO_TIME = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ][0-9:.]+(Z|[+-][0-9:]+)?)?"
# Without the option `comment`, such a line is an error. `#ff0000` and `#1` are data.
_POSSIBLE_COMMENT = r"#(?<![^\r\n]#)#*[ \t]+\S"
_COMMENT_HINT = 'If this line is a comment, set the `@file` option `comment = "#"`'
_TAIL_BYTES = 1 << 16


def _has_possible_comment(data: bytes) -> bool:
    return b"#" in data and re.search(_POSSIBLE_COMMENT.encode(), data) is not None


class _NotUnquotedAsciiError(Exception):
    pass


class _UnquotedAsciiContent(FileContent):
    """Assumes ASCII without quotes or comments, as in most large files, and checks that on each read to save a pass."""

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        data = super().read(start, stop)
        if b'"' in data or not data.isascii() or _has_possible_comment(data):
            raise _NotUnquotedAsciiError
        return data


class _StrayQuoteError(DataError):
    pass


def read_csv(content: FileContent, spec: ReadSpec, execution: Execution, delimiter: str = ",") -> CellGrid:
    """Read a CSV file. The option `deliminator` and dialect detection override the default `delimiter`."""
    encoding = spec.options.get("encoding")
    if not encoding and "comment" not in spec.options:
        with suppress(_NotUnquotedAsciiError):
            ascii_content = _UnquotedAsciiContent(content.path, content.data)
            return _CsvReader(ascii_content, spec, execution, CsvSyntax(delimiter, has_quotes=False)).read_grid()
    content = content.to_utf8(encoding, spec.warn)
    syntax = CsvSyntax(delimiter, has_quotes=any(b'"' in block for block in content.iter_blocks()))
    try:
        return _CsvReader(content, spec, execution, syntax).read_grid()
    except _StrayQuoteError:
        if spec.options.get("deliminator", delimiter) != "\t":
            raise
    # Standard TSV has no quoting, although spreadsheets write it.
    spec.warn(f"{spec.origin}: its quotes do not enclose cells, and were read as text")
    return _CsvReader(content, spec, execution, CsvSyntax("\t", has_quotes=False)).read_grid()


def read_tsv(content: FileContent, spec: ReadSpec, execution: Execution) -> CellGrid:
    return read_csv(content, spec, execution, "\t")


class _RowScan(Struct):
    # The number of each row that Arrow returns, and the errors of the nonempty rows that it skips.
    row_numbers: list[int] = []
    width_errors: list[tuple[int, str]] = []
    # The numbers of the rows that start with `#`.
    hash_row_numbers: set[int] = set()


class _CsvReader:
    def __init__(self, content: FileContent, spec: ReadSpec, execution: Execution, default_syntax: CsvSyntax) -> None:
        self.content, self.spec, self.execution = content, spec, execution
        self.dialect = detect_dialect(content.read(0, HEAD_BYTES), spec, default_syntax)
        self.syntax = self.dialect.syntax
        self.has_ambiguous_points = self._may_have_decimal_commas()
        self.has_ragged_rows = self.is_filtered = False
        self.comment_errors: list[tuple[int, str]] = []
        if self.syntax.has_padding or self._may_have_comments():
            self._filter_records()
        elif self.syntax.has_quotes and not self._has_balanced_quotes():
            deque(self._iter_records(strict=True), maxlen=0)

    def read_grid(self) -> CellGrid:
        dialect, indices = self.dialect, self.dialect.selection.all_indices
        # After the header's last name, or after the relation's last column, a row may have only empty cells.
        used_width = max(get_used_width(dialect.header or ()), max(indices, default=-1) + 1)
        trailing_indices = list(range(used_width, dialect.width))
        if typed_result := self._parse_typed_columns(trailing_indices):
            (columns, row_count), trailing_indices = typed_result, []
        else:
            try:
                columns, row_count = self._parse_columns(dict.fromkeys(indices + trailing_indices or [0], _TEXT))
            except pa.ArrowException as error:
                raise DataError(f"cannot read {self.spec.origin}: {error}") from None
        selected, trailing = [columns[index] for index in indices], [columns[index] for index in trailing_indices]
        if not self.is_filtered and (self._may_repeat_header(selected) or self._may_have_whitespace_lines(selected)):
            self._filter_records()
            return self.read_grid()

        drop_mask = self._find_empty_rows(selected + trailing, row_count)
        unselected_types = {index: _TEXT for index in range(used_width) if index not in indices}
        if unselected_types and drop_mask.any():
            drop_mask &= self._find_empty_rows(list(self._parse_columns(unselected_types)[0].values()), row_count)
        if self.spec.columns and all(column.nullable for column in self.spec.columns):
            # A row of nulls is valid data.
            drop_mask.fill(False)
        row_errors = self.comment_errors + (self._row_scan.width_errors if self.has_ragged_rows else [])
        if trailing:
            overlong_mask = ~self._find_empty_rows(trailing, row_count)
            reason = format_width_error(dialect.width, used_width)
            row_errors += [(self._row_scan.row_numbers[row], reason) for row in np.flatnonzero(overlong_mask).tolist()]
            drop_mask |= overlong_mask
        row_indices = np.flatnonzero(~drop_mask) if drop_mask.any() else None
        return CellGrid(
            selection=dialect.selection,
            columns=selected if row_indices is None else [cells.take_rows(row_indices) for cells in selected],
            row_count=row_count if row_indices is None else len(row_indices),
            header=dialect.header,
            get_row_number=lambda row: self._row_scan.row_numbers[row if row_indices is None else row_indices[row]],
            row_errors=sorted(row_errors),
            last_row=self._read_last_row(),
            get_hint=self._get_comment_hint,
            has_ambiguous_points=self.has_ambiguous_points,
            is_untyped=True,
            has_nulls=False,
            # With one column, a null cannot be unquoted, because that is an empty line.
            has_empty_strings=dialect.width > 1 and not dialect.quotes_all_cells,
        )

    def _may_have_comments(self) -> bool:
        blocks = self.content.iter_blocks(self.dialect.data_offset)
        if "comment" in self.spec.options:
            prefix = self.syntax.comment_prefix
            return prefix is not None and any(prefix.encode() in block for block in blocks)
        return not isinstance(self.content, _UnquotedAsciiContent) and any(map(_has_possible_comment, blocks))

    @cached_property
    def _heading_variants(self) -> set[str]:
        """The cells that a repeated header may have. The first may follow the byte-order mark of an appended file."""
        return {
            template.format(change_case(heading))
            for heading in filter(str.strip, self.dialect.header or ())
            for change_case in (str, str.strip, str.lower, str.upper, str.title, str.capitalize)
            for template in ("{}", "\ufeff{}", '\ufeff"{}"')
        }

    def _may_repeat_header(self, columns: list[CellColumn]) -> bool:
        if not self._heading_variants or self.has_ragged_rows:
            return bool(self._heading_variants)
        is_all_text = all(isinstance(cells.values, list) for cells in columns)
        return is_all_text and any(not self._heading_variants.isdisjoint(cells.values) for cells in columns[:2])

    def _may_have_whitespace_lines(self, columns: list[CellColumn]) -> bool:
        """Whether a one-column table has a cell of spaces, which Arrow cannot distinguish from a line of spaces."""
        texts = (cells.values for cells in columns if self.dialect.width == 1 and isinstance(cells.values, list))
        return any(any(map(str.isspace, filter(None, values))) for values in texts)

    def _filter_records(self) -> None:
        """Replace comments, repeated headers and whitespace with empty lines, so that the rows keep their numbers."""
        spec, dialect = self.spec, self.dialect
        output = io.StringIO()
        writer = csv.writer(output, delimiter=self.syntax.delimiter)
        rejects_comments = "comment" not in self.spec.options
        for row_number, row, text in self._iter_records(strict=True):
            has_heading = not self._heading_variants.isdisjoint(row)
            if has_heading and is_repeated_header(row, row_number, dialect.header or [], dialect.sample_rows, spec):
                spec.warn(f"{spec.origin}: skipped the rows that repeat the header")
                row = []
            elif rejects_comments and text[0] == "#" and re.match(_POSSIBLE_COMMENT, text):
                reason = f"{text.strip()[:80]!r} is ambiguous. {_COMMENT_HINT}; if it is data, `comment = false`"
                self.comment_errors.append((row_number, reason))
                row = []
            elif len(row) == 1 and text.isspace():
                row = []
            # Arrow cannot skip the space after a delimiter, and would read a quote after that space as text.
            if self.syntax.has_padding or not row:
                writer.writerow(row)
            else:
                output.write(text)
        prefix = self.content.read(0, self.dialect.data_offset)
        self.content = FileContent(self.content.path, prefix + output.getvalue().encode())
        self.syntax = CsvSyntax(self.syntax.delimiter, self.syntax.has_quotes or self.syntax.has_padding)
        self.is_filtered, self.has_ragged_rows = True, False

    def _read_last_row(self) -> list[str]:
        tail = self.content.read(max(self.dialect.data_offset, self.content.size - _TAIL_BYTES))
        lines = tail.decode(errors="ignore").rstrip(f"{self.syntax.delimiter} \t\r\n").splitlines()[-1:]
        return [cell for row, _ in self.syntax.split_records(lines) for cell in row]

    def _may_have_decimal_commas(self) -> bool:
        dialect = self.dialect
        if self.syntax.delimiter == ";" and "deliminator" not in self.spec.options:
            return True
        if self.syntax.delimiter != ",":
            return any(re.fullmatch(r"-?[0-9.]+,[0-9]+", cell) for row in dialect.sample_rows for cell in row)
        return any(
            find_decimal_marks(row[index] for row in dialect.sample_rows) == {","}
            for index, column in zip(dialect.selection.value_indices, self.spec.columns, strict=False)
            if column.type in NUMBERS and self.syntax.has_quotes
        )

    def _parse_typed_columns(self, trailing_indices: list[int]) -> tuple[dict[int, CellColumn], int] | None:
        """Return None if Arrow cannot convert a cell, or a row has the wrong number of fields."""
        narrow_types, decimal_mark = self._choose_arrow_types()
        narrow_types |= dict.fromkeys(trailing_indices, pa.null())
        wide_types = {index: pa.int64() if type_ == pa.int32() else type_ for index, type_ in narrow_types.items()}
        column_by_index = dict(zip(self.dialect.selection.value_indices, self.spec.columns, strict=False))
        nullable = [
            index for index, column in column_by_index.items() if column.nullable and wide_types[index] != _TEXT
        ]
        attempts = [(narrow_types, []), (wide_types, nullable)]
        for types, separate_indices in attempts[: 1 + (attempts[0] != attempts[1])]:
            with suppress(pa.ArrowInvalid):
                # Arrow's null texts apply to all columns, so the columns that may hold `NA` are parsed separately.
                other_types = {index: type_ for index, type_ in types.items() if index not in separate_indices}
                columns, row_count = self._parse_columns(other_types, decimal_mark)
                if separate_types := {index: types[index] for index in separate_indices}:
                    separate_columns, row_count = self._parse_columns(separate_types, decimal_mark, NULL_TEXTS)
                    columns |= separate_columns
                return None if any(map(self._may_be_misread, columns.values())) else (columns, row_count)
        return None

    def _choose_arrow_types(self) -> tuple[dict[int, pa.DataType], str]:
        """Return the Arrow type of each column and the decimal mark, judged from the sample rows."""
        selection, options = self.dialect.selection, self.spec.options
        columns: Sequence[Column] = self.spec.columns[: -2 if "keys" in options else None]
        column_by_index = dict(zip(selection.value_indices, columns, strict=False))
        if selection.tag_index is not None:
            column_by_index[selection.tag_index] = Column(None, Type.F64)
        types = dict.fromkeys(selection.all_indices, _TEXT)
        decimal_mark = options.get("decimal", None if self.has_ambiguous_points else ".")
        for index, column in column_by_index.items():
            sample = [row[index] for row in self.dialect.sample_rows]
            if selection.all_indices.count(index) > 1 or column.members:
                continue
            if BITS.get(column.type, 128) < 128:
                types[index] = pa.int32() if all(len(cell) < 10 for cell in sample) else pa.int64()
            elif column.type in FLOATS:
                sample_mark = marks.pop() if len(marks := find_decimal_marks(sample)) == 1 else None
                decimal_mark = decimal_mark or sample_mark
                if decimal_mark and (not self.has_ambiguous_points or sample_mark == decimal_mark):
                    types[index] = pa.float64()
            elif column.type is Type.DATETIME and sample and (match := re.fullmatch(_ISO_TIME, sample[0])):
                types[index] = pa.timestamp("ns", "UTC" if match[1] else None)
        return types, decimal_mark or "."

    def _parse_columns(
        self, types: dict[int, pa.DataType], decimal_mark: str | None = None, null_texts: Sequence[str] = ()
    ) -> tuple[dict[int, CellColumn], int]:
        """Return the columns and the row count. Without `decimal_mark`, ragged rows are skipped instead of raising."""
        dialect, skips_ragged_rows = self.dialect, decimal_mark is None
        byte_count = self.content.size - dialect.data_offset
        if not types or not byte_count:
            return {index: CellColumn([]) for index in types}, int(not types and byte_count > 0)
        thread_count = self.execution.options.threads or pa.cpu_count()
        parse_options = arrow_csv.ParseOptions(
            delimiter=self.syntax.delimiter,
            quote_char='"' if self.syntax.has_quotes else False,
            newlines_in_values=self.syntax.has_quotes,
            invalid_row_handler=self._skip_ragged_row if skips_ragged_rows else None,
        )
        convert_options = arrow_csv.ConvertOptions(
            include_columns=list(map(str, types)),
            column_types={str(index): type_ for index, type_ in types.items()},
            decimal_point=decimal_mark or ".",
            check_utf8=False,
            null_values=["", *null_texts, *map(str.lower, null_texts), *map(str.upper, null_texts)],
            strings_can_be_null=True,
            quoted_strings_can_be_null=bool(null_texts),
        )

        def parse_source(source: pa.NativeFile, size: int, use_threads: bool = False) -> pa.Table:
            self.execution.check_limits(f"reading {self.content.origin}")
            read_options = arrow_csv.ReadOptions(
                column_names=list(map(str, range(dialect.width))),
                use_threads=use_threads,
                block_size=min(size + 1, 1 << 23 if use_threads else 1 << 28),
            )
            return arrow_csv.read_csv(source, read_options, parse_options, convert_options)

        def parse_block(block: tuple[int, int]) -> pa.Table:
            return parse_source(pa.BufferReader(self.content.read(*block)), block[1] - block[0])

        if self.syntax.has_quotes:
            # A line break may be inside quotes, so only Arrow can split the file into blocks.
            with open_native_file(self.content) as source:
                source.seek(dialect.data_offset)
                table = parse_source(source, byte_count, use_threads=not skips_ragged_rows and thread_count > 1)
            columns, row_count = convert_table(table, thread_count)
            del table
        else:
            blocks = self.content.split_blocks(dialect.data_offset)
            columns, row_count = collect_columns(parse_block, blocks, list(types.values()), thread_count)
        pa.default_memory_pool().release_unused()
        return dict(zip(types, columns, strict=True)), row_count

    def _may_be_misread(self, cells: CellColumn) -> bool:
        """Whether Arrow may have read `1e999` as infinity or `0xFFFFFFFF` as -1, both of which must be errors."""
        values = cells.values
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "if":
            return False
        if values.dtype.kind == "f":
            return bool(np.isinf(values).any())
        return values.min() < 0 and self._has_hexadecimals

    @cached_property
    def _has_hexadecimals(self) -> bool:
        blocks = self.content.iter_blocks(self.dialect.data_offset)
        return any(prefix[1:] in block and prefix in block for block in blocks for prefix in (b"0x", b"0X"))

    def _skip_ragged_row(self, row: arrow_csv.InvalidRow) -> str:
        self.has_ragged_rows |= bool(row.text.strip(f'{self.syntax.delimiter} \t"'))
        return "skip"

    def _find_empty_rows(self, columns: list[CellColumn], row_count: int) -> np.ndarray:
        """Return a mask of the rows that are empty in all `columns`. If all are text, `""` and spaces are values."""
        is_all_text = all(column.type in TEXTS for column in self.spec.columns)
        empty_rows = np.full(row_count, bool(columns))
        # Numeric columns go first: they are faster to test, and usually rule out every row.
        for cells in sorted(columns, key=lambda cells: isinstance(cells.values, list)):
            if not empty_rows.any():
                break
            is_numeric = isinstance(cells.values, np.ndarray)
            if cells.empty_mask is None if is_numeric else is_all_text and None not in cells.values:
                empty_rows.fill(False)
            elif is_numeric:
                empty_rows &= cells.empty_mask
            else:
                empty_values = [value is None or not (is_all_text or value.strip()) for value in cells.values]
                empty_rows &= any(empty_values) and cells.expand_to_rows(np.array(empty_values))
        return empty_rows

    def _iter_records(self, strict: bool = False) -> Iterator[tuple[int, list[str], str]]:
        """Yield (row number, cells, source text). `strict` reports a stray quote, which Arrow would misread."""
        stream = io.TextIOWrapper(io.BytesIO(self.content.read(self.dialect.data_offset)), "utf-8", newline="")
        row_number = self.dialect.skipped_row_count + 1
        try:
            for row, text in self.syntax.split_records(stream, strict):
                yield row_number, row, text
                row_number += 1
        except CsvError:
            raise _StrayQuoteError(
                f"{self.spec.origin}, row {row_number}: a cell starts with a quote, but does not end with one. "
                'Put such a cell in quotes, and double the quotes in it: `"""Yes"", she said"`'
                + self._get_comment_hint(row_number)
            ) from None

    def _get_comment_hint(self, row_number: int) -> str:
        return f". {_COMMENT_HINT}" if row_number in self._row_scan.hash_row_numbers else ""

    @cached_property
    def _row_scan(self) -> _RowScan:
        """Arrow does not report row numbers, so an error needs this second pass."""
        scan, width = _RowScan(), self.dialect.width
        for row_number, row, text in self._iter_records():
            if text[0] == "#" and "comment" not in self.spec.options:
                scan.hash_row_numbers.add(row_number)
            if len(row) == width:
                scan.row_numbers.append(row_number)
            elif get_used_width(row):
                scan.width_errors.append((row_number, f"{format_width_error(len(row), width)}: {text.rstrip()[:80]!r}"))
        return scan

    def _has_balanced_quotes(self) -> bool:
        """Whether the quotes alternately open and close a cell. A doubled quote counts as closing and reopening."""
        is_boundary, quote_count = np.zeros(256, dtype=bool), 0
        is_boundary[list(f'"\r\n{self.syntax.delimiter}'.encode())] = True
        for block in self.content.iter_blocks(self.dialect.data_offset):
            text = np.frombuffer(b"\n%b\n" % block, np.uint8)
            quotes = np.flatnonzero(text == ord('"'))
            starts, ends = quotes[quote_count % 2 :: 2], quotes[1 - quote_count % 2 :: 2]
            if not (is_boundary[text[starts - 1]].all() and is_boundary[text[ends + 1]].all()):
                return False
            quote_count += len(quotes)
        return quote_count % 2 == 0
