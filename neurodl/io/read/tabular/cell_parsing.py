"""Parsing one cell into a constant, under a file's number and date conventions. An ambiguous cell is an error."""

import re
from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, structs

from neurodl.foreign.attribute import Column
from neurodl.runtime.policy import AccessPolicy
from neurodl.values.date_parsing import find_date_orders, parse_datetime_text
from neurodl.values.number_parsing import AmbiguousValueError, find_decimal_marks, normalize_number
from neurodl.values.python import Duration
from neurodl.values.text import format_constant, parse_constant
from neurodl.values.times import to_nanoseconds
from neurodl.values.types import FLOATS, INTEGERS, MONTH, NUMBERS, TEXTS, Type

_BOOLEAN_ALIASES = dict.fromkeys(("yes", "y", "t", "1"), "true") | dict.fromkeys(("no", "n", "f", "0"), "false")
# From this size, a spreadsheet displays an integer with an exponent, and exports only the displayed digits.
_MIN_ROUNDED_INTEGER = 10**11
_AMBIGUITY_HINTS = {
    "decimal_mark": '. Set the `@file` option `decimal = "."` or `decimal = ","`',
    "date_order": '. Set the `@file` option `date_order = "dmy"` or `date_order = "mdy"`',
}


class CellFormat(Struct, frozen=True):
    """A file's conventions for writing values. None means that the convention is not known."""

    decimal_mark: str | None = None
    # Whether `1.200` may mean 1200, as it does in many semicolon-delimited files.
    has_ambiguous_points: bool = False
    date_order: str | None = None
    # Whether a cell that looks like a formula has a leading apostrophe, which is removed.
    escapes_formulas: bool = False
    # Where the path of an image is looked up first.
    image_directory: Path = Path()
    policy: AccessPolicy | None = None


def infer_cell_format(cell_format: CellFormat, texts: Iterable[str], type_: Type) -> CellFormat:
    """Add what a column's `texts` show to `cell_format`: `2,5` shows the decimal mark, `25/12/2030` the order."""
    if type_ in NUMBERS and cell_format.decimal_mark is None:
        marks = find_decimal_marks(texts)
        if len(marks) == 1:
            return structs.replace(cell_format, decimal_mark=marks.pop())
        return structs.replace(cell_format, has_ambiguous_points=cell_format.has_ambiguous_points or bool(marks))
    if type_ is Type.DATETIME and cell_format.date_order is None and len(orders := find_date_orders(texts)) == 1:
        return structs.replace(cell_format, date_order=orders.pop())
    return cell_format


def parse_cell(cell: Any, column: Column, cell_format: CellFormat = CellFormat()) -> Any:  # noqa: B008
    """Convert a nonempty cell to a constant of the type of `column`. Raises ValueError."""
    type_ = column.type
    text = format_cell(cell)
    if type_ in TEXTS:
        return parse_constant(text, type_)
    text = text.strip()
    if column.members and not text.isdigit():
        return _parse_enum_member(text, column)
    try:
        if type_ is Type.DATETIME:
            return parse_datetime_text(text, cell_format.date_order)
        if type_ in NUMBERS and isinstance(cell, str) and not text.isdigit():
            ambiguous_point = cell_format.has_ambiguous_points or type_ in INTEGERS
            text = normalize_number(text, cell_format.decimal_mark, ambiguous_point=ambiguous_point)
    except AmbiguousValueError as error:
        raise ValueError(f"{error}{_AMBIGUITY_HINTS.get(error.parameter or '', '')}") from None
    if type_ is Type.BOOL:
        text = _BOOLEAN_ALIASES.get(text.lower(), text)
    elif type_ in INTEGERS and re.fullmatch(r"0[xX][0-9a-fA-F]{1,32}", text):
        text = str(int(text, 16))
    elif type_ in INTEGERS and isinstance(cell, float) and abs(cell) >= 2**53:
        raise ValueError(f"{cell!r} is not a value of type {type_}: a float this large may have lost digits")
    if type_ in INTEGERS and not text.isdigit():
        text = _normalize_integer(text)
    constant = parse_constant(text, type_)
    if type_ in FLOATS and abs(constant) == float("inf") and "inf" not in text.lower():
        raise ValueError(f"{text!r} lies outside the range of {type_}")
    return constant


def format_cell(cell: Any) -> str:
    """Return the text that a typed cell would have in a CSV file. A cell that is an exception raises ValueError."""
    if isinstance(cell, str):
        return cell
    if isinstance(cell, bool | float):
        return format_constant(cell, Type.BOOL if isinstance(cell, bool) else Type.F64)
    if isinstance(cell, date | time):
        return cell.isoformat(" ") if isinstance(cell, datetime) else cell.isoformat()
    if isinstance(cell, timedelta | Duration):
        months, fixed_time = (cell.months, cell.time) if isinstance(cell, Duration) else (0, cell)
        return format_constant(months * MONTH + to_nanoseconds(fixed_time), Type.DURATION, quoted=False)
    if isinstance(cell, bytes):
        return cell.decode()
    if isinstance(cell, list | dict | np.ndarray):
        return msgspec.json.encode(cell.tolist() if isinstance(cell, np.ndarray) else cell).decode()
    if isinstance(cell, Exception):
        raise ValueError(str(cell))
    return format(cell, "f") if isinstance(cell, Decimal) else str(cell)


def _normalize_integer(text: str) -> str:
    """Return the digits of an integer that is written as `12.00` or `1e+05`, and other text unchanged."""
    if re.fullmatch(r"[-+]?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]{1,3}", text):
        number = Decimal(text)
        return str(int(number)) if abs(number) < _MIN_ROUNDED_INTEGER and number == int(number) else text
    return re.sub(r"^(-?[0-9]+)\.0+$", r"\1", text)


def _parse_enum_member(text: str, column: Column) -> int:
    members = dict(column.members)
    matching_names = [text] if text in members else [name for name in members if name.lower() == text.lower()]
    if len(matching_names) != 1:
        raise ValueError(f"{text!r} is none of {', '.join(members)}")
    return members[matching_names[0]]
