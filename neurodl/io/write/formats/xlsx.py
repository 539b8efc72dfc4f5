"""The Excel writer, which gives each relation one sheet."""

import io
import math
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, BinaryIO

import numpy as np
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from neurodl.errors import DataError
from neurodl.io.write import WriteOptions
from neurodl.io.write.cells import format_for_storage, format_tag
from neurodl.io.write.lines import widen_floats
from neurodl.io.write.output import OutputRelation
from neurodl.values.types import DAY, FLOATS, INTEGERS, SECOND, Type

_MAX_ROWS = 1_048_575
_MAX_TEXT_LENGTH = 32_767
_MAX_NAME_LENGTH = 31
# 1 March 1900. Excel treats 1900 as a leap year, so earlier dates are off by one.
_MIN_DATE = -25_508 * DAY


class _ExactFloat(float):
    """A float that prints with all its digits. XlsxWriter formats 16 digits, and a double may need 17."""

    def __format__(self, spec: str) -> str:
        return repr(self)


def write_xlsx(outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    for output in outputs:
        if len(output) > _MAX_ROWS:
            raise DataError(
                f"`{output.name}` has {len(output):,} rows, and a sheet holds only {_MAX_ROWS:,}: write CSV or Parquet"
            )
    settings = {"constant_memory": True, "use_zip64": True, "default_date_format": "yyyy-mm-dd hh:mm:ss"}
    # XlsxWriter needs a seekable stream, unlike gzip's, and leaves its archive open after a failed write.
    archive = io.BytesIO()
    try:
        with xlsxwriter.Workbook(archive, settings) as book:
            for output in outputs:
                _add_sheet(book, output, options)
    except FileCreateError as error:
        raise error.args[0] from None
    stream.write(archive.getbuffer())


def _add_sheet(book: xlsxwriter.Workbook, output: OutputRelation, options: WriteOptions) -> None:
    columns = [_convert_column(output, index, options.enum_names) for index in range(len(output.schema))]
    if output.shows_tags:
        columns += [list(map(_convert_tag, tags.tolist())) for tags in output.get_tag_columns().values()]
    sheet = book.add_worksheet(_choose_sheet_name(output.name, [other.get_name() for other in book.worksheets()]))
    header_row_count = int(options.has_header(output))
    bold = book.add_format({"bold": True})
    for index, (heading, cells) in enumerate(zip(output.get_headings(), columns, strict=True)):
        sheet.set_column(index, index, min(60, 2 + max(len(str(cell)) for cell in (heading, *cells[:100]))))
        if header_row_count:
            sheet.write_string(0, index, heading, bold)
    sheet.freeze_panes(header_row_count, 0)
    # The generic `sheet.write` would turn some strings into formulas or links.
    writers = {
        str: sheet.write_string,
        int: sheet.write_number,
        _ExactFloat: sheet.write_number,
        bool: sheet.write_boolean,
        datetime: sheet.write_datetime,
        type(None): sheet.write_blank,
    }
    for row_index, row in enumerate(zip(*columns, strict=True), start=header_row_count):
        for index, cell in enumerate(row):
            if type(cell) is str and cell.startswith("<r>") and cell.endswith("</r>"):
                # XlsxWriter would copy this string into the file as XML, so it is written in three fragments.
                sheet.write_rich_string(row_index, index, cell[:1], cell[1:2], cell[2:])
            else:
                writers[type(cell)](row_index, index, cell)


def _choose_sheet_name(name: str, existing_names: list[str]) -> str:
    name = re.sub(r"[\[\]:*?/\\'\0-\x1f]", "_", name)[:_MAX_NAME_LENGTH]
    # Excel reserves the sheet name History.
    if name.lower() in ("history", *map(str.lower, existing_names)):
        suffix = f" ({len(existing_names) + 1})"
        return name[: _MAX_NAME_LENGTH - len(suffix)] + suffix
    return name


def _convert_column(output: OutputRelation, index: int, enum_names: bool) -> list[Any]:
    constants, type_, codes = output.factorize_column(index, enum_names)
    if type_ is Type.F32:
        constants = widen_floats(np.array(constants, dtype=np.float32)).tolist()
    cells = [_convert_value(constant, type_) for constant in constants]
    if any(isinstance(cell, str) and len(cell.encode("utf-16-le")) > 2 * _MAX_TEXT_LENGTH for cell in cells):
        raise DataError(
            f"`{output.name}` has a string that exceeds the limit of {_MAX_TEXT_LENGTH:,} characters for a sheet's "
            "cell: write CSV or Parquet"
        )
    return np.array([*cells, None], dtype=object)[codes].tolist()


def _convert_value(constant: Any, type_: Type) -> Any:
    """Return the cell for `constant`, which is text if a sheet cannot store the value exactly."""
    if type_ is Type.BOOL or (type_ in INTEGERS and abs(constant) < 10**15):
        return constant
    if type_ in FLOATS and math.isfinite(constant):
        return _ExactFloat(constant)
    if type_ is Type.DATETIME and constant >= _MIN_DATE and not constant % SECOND:
        return datetime(1970, 1, 1) + timedelta(seconds=constant // SECOND)
    return format_for_storage(constant, type_).encode(errors="backslashreplace").decode()


def _convert_tag(tag: Any) -> Any:
    if isinstance(tag, float):
        return None if math.isnan(tag) else _convert_value(tag, Type.F64)
    return tag if isinstance(tag, int) else format_tag(tag)
