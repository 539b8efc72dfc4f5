"""`CellColumn`, one column of a file or a dataframe, and its conversion to a column of encoded values.

Numeric columns are converted with array operations. Other columns are parsed once per distinct cell.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from types import NoneType
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from neurodl.columns.groups import get_bounds
from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import replace_nulls
from neurodl.io.read.tabular.cell_parsing import CellFormat, format_cell, infer_cell_format, parse_cell
from neurodl.io.write import FORMULA_PATTERN
from neurodl.values.dictionary import ValueDictionary, find_out_of_range
from neurodl.values.python import ValueConversionError, from_python, infer_value_type, is_missing_value
from neurodl.values.types import BITS, FLOATS, INTEGERS, NUMBERS, TEXTS, Type

# In a nullable column that is not text, these are nulls, in any letter case.
NULL_TEXTS = ("", "NA", "N/A", "NaN", "null")
_LOWER_NULL_TEXTS = frozenset(map(str.lower, NULL_TEXTS))


class CellColumn(Struct, eq=False):
    """`values` is a NumPy array, or a list of Python objects in which None is an empty cell."""

    values: np.ndarray | list[Any]
    # If the column is dictionary-encoded, each row's index in `values`.
    codes: np.ndarray | None = None
    # If `values` is an array, which of its elements are empty cells.
    empty_mask: np.ndarray | None = None

    def expand_to_rows(self, per_value: np.ndarray) -> np.ndarray:
        """Turn an array with one element per item of `values` into one with an element per row."""
        if self.codes is None:
            return per_value
        if per_value.dtype == self.codes.dtype and len(per_value) and (np.diff(per_value) == 1).all():
            # Strings that are all new to the dictionary get consecutive codes, which need no gather.
            return self.codes + per_value[0] if per_value[0] else self.codes
        return per_value[self.codes]

    def take_rows(self, row_indices: np.ndarray) -> CellColumn:
        if isinstance(self.values, np.ndarray) and self.codes is None:
            empty_mask = None if self.empty_mask is None else self.empty_mask[row_indices]
            return CellColumn(self.values[row_indices], empty_mask=empty_mask)
        return CellColumn(self.values, self.expand_to_rows(np.arange(len(self.values)))[row_indices], self.empty_mask)

    def clear_values(self, mask: np.ndarray) -> CellColumn:
        """Return the column with empty cells in place of the `values` under `mask`, which includes all empty ones."""
        if isinstance(self.values, np.ndarray):
            return CellColumn(self.values, self.codes, mask)
        return CellColumn(replace_nulls(list(self.values), mask), self.codes)

    def to_objects(self) -> list[Any]:
        if isinstance(self.values, list):
            return self.values
        values = self.values
        if values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] == "ns":
            values = values.astype(f"{values.dtype.kind}8[us]")
        objects = values.astype(object)
        if values.dtype.kind in "mM" and int in set(map(type, objects)):
            # NumPy returns an int for a time that `datetime` cannot hold, such as a database's `infinity`.
            objects[[type(item) is int for item in objects]] = ValueError("the time is out of range")
        if self.empty_mask is not None:
            objects[self.empty_mask] = None
        return objects.tolist()


def find_nulls(cells: CellColumn, column: Column, keeps_empty_text: bool = True) -> np.ndarray:
    """Return a mask of the `cells.values` that are null in the nullable `column`."""
    values = cells.values
    if isinstance(values, np.ndarray):
        return values != values if cells.empty_mask is None else (values != values) | cells.empty_mask
    classes, objects = set(map(type, values)), np.fromiter(values, dtype=object, count=len(values))
    if classes <= {NoneType, bool, int, float, str}:
        null_mask = np.equal(objects, None) | (objects != objects)
    else:
        null_mask = np.fromiter(map(is_missing_value, values), dtype=bool, count=len(values))
    if str not in classes or (keeps_empty_text and column.type in (Type.STRING, Type.SYMBOL)):
        return null_mask
    if column.type in TEXTS:
        return null_mask | np.array([type(value) is str and not value for value in values])
    null_texts = _LOWER_NULL_TEXTS - {name.lower() for name, _ in column.members}
    return null_mask | np.array([type(value) is str and value.strip().lower() in null_texts for value in values])


def encode_objects(dictionary: ValueDictionary, objects: Sequence[Any] | np.ndarray, type_: Type) -> np.ndarray:
    """Encode Python or NumPy values, as int32 if they fit. Raises `ValueConversionError`."""
    is_integer_array = isinstance(objects, np.ndarray) and objects.ndim == 1 and objects.dtype.kind == "i"
    if is_integer_array and BITS.get(type_, 128) < 128 and find_out_of_range(np.asarray(objects), type_) is None:
        return _narrow_to_int32(np.asarray(objects))
    if type_ is Type.TENSOR:
        from neurodl.images import Image

        return from_python(dictionary, objects, type_, Image)
    encoded = from_python(dictionary, objects, type_)
    return encoded if type_ is Type.F64 else _narrow_to_int32(encoded)


def _narrow_to_int32(encoded: np.ndarray) -> np.ndarray:
    if encoded.itemsize > 4:
        low, high = get_bounds(encoded)
        if low < -(2**31) or high >= 2**31:
            return encoded
    return encoded.astype(np.int32, copy=False)


def infer_column_type(cells: CellColumn, parse_numbers: bool = False) -> Type | None:
    """Return the type that suits `cells`. With `parse_numbers`, strings that are all numbers count as numbers."""
    values = cells.values
    if isinstance(values, np.ndarray) and values.dtype != object:
        inferred = infer_value_type(values[0]) if len(values) else None
        return Type.I64 if inferred in INTEGERS and inferred is not Type.U64 else inferred
    examples = (item for item in dict(zip(map(type, values), values, strict=True)).values() if item is not None)
    types = {Type.I64 if inferred in INTEGERS else inferred for inferred in map(infer_value_type, examples)}
    if types == {Type.I64} and max(map(abs, filter(None, values)), default=0) >= 2**63:
        return Type.I128
    if len(types) > 1:
        return Type.F64 if types <= NUMBERS else Type.STRING
    if parse_numbers and types == {Type.STRING}:
        joined = "\0".join(filter(None, values)) + "\0"
        for type_, fraction in ((Type.I64, ""), (Type.F64, r"(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?)?")):
            if re.fullmatch(f"(?:-?(?:0|[1-9][0-9]{{0,17}}){fraction}\0)*+", joined):
                return type_
    return types.pop() if types else None


def encode_cells(
    cells: CellColumn, column: Column, cell_format: CellFormat, fill_value: Any, dictionary: ValueDictionary
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the encoded column, and the error of each invalid row by index. `fill_value` replaces empty cells."""
    type_ = column.type
    if type_ in (Type.STRING, Type.SYMBOL):
        return _encode_cell_by_cell(cells, column, cell_format, fill_value, dictionary)
    with suppress(ValueConversionError, OverflowError):
        nonempty = get_nonempty_numbers(cells, type_)
        if nonempty is not None and nonempty.empty_mask is None:
            return cells.expand_to_rows(encode_objects(dictionary, nonempty.values, type_)), {}
        if nonempty is not None and nonempty.empty_mask is not None and fill_value is not None:
            encoded = np.full(len(nonempty.empty_mask), dictionary.encode_constants([fill_value], type_)[0])
            encoded[~nonempty.empty_mask] = encode_objects(dictionary, nonempty.values, type_)
            return cells.expand_to_rows(encoded), {}
    return _encode_cell_by_cell(cells, column, cell_format, fill_value, dictionary)


def get_nonempty_numbers(cells: CellColumn, type_: Type) -> CellColumn | None:
    """Return the nonempty values as an array, with the mask of the empty cells, or None if any needs parsing."""
    values, empty_mask = cells.values, cells.empty_mask
    if isinstance(values, list):
        classes = set(map(type, values))
        if type_ is Type.TENSOR:
            return cells if classes <= {list, np.ndarray} else None
        number_classes = {int, float, Decimal} if type_ in FLOATS else {int, float}
        has_empty_cells, classes = NoneType in classes, classes - {NoneType}
        if not classes or not (classes <= number_classes or classes == {bool}):
            return None
        if has_empty_cells:
            empty_mask = np.array([value is None for value in values])
            values = [value for value in values if value is not None]
        values = np.fromiter(values, classes.pop() if classes in ({int}, {bool}) else float, len(values))
    elif empty_mask is not None:
        values = values[~empty_mask]
    # A spreadsheet holds every number as a float.
    if type_ in INTEGERS and values.dtype.kind == "f" and (np.abs(values) < 2**53).all():
        integers = values.astype(np.int64)
        return CellColumn(integers, empty_mask=empty_mask) if (integers == values).all() else None
    return CellColumn(values, empty_mask=empty_mask)


def _encode_cell_by_cell(
    cells: CellColumn, column: Column, cell_format: CellFormat, fill_value: Any, dictionary: ValueDictionary
) -> tuple[np.ndarray, dict[int, str]]:
    values, type_ = cells.to_objects(), column.type
    is_text = type_ in (Type.STRING, Type.SYMBOL)
    classes = set(map(type, values))
    if cell_format.escapes_formulas and classes <= {str, NoneType} and "'" in "".join(filter(None, values)):
        is_escaped = re.compile("'" + FORMULA_PATTERN).match
        values = [value[1:] if type(value) is str and is_escaped(value) else value for value in values]
    if is_text and classes <= ({str, NoneType} if fill_value == "" else {str} if fill_value is None else set()):
        texts = values if classes == {str} else [value or "" for value in values]
        return cells.expand_to_rows(_narrow_to_int32(dictionary.intern_objects(texts))), {}

    cell_format = infer_cell_format(cell_format, (value for value in values if type(value) is str), type_)
    constants, reasons = [], {}
    for index, value in enumerate(values):
        try:
            if value is None or (type(value) is str and not (value if type_ in TEXTS else value.strip())):
                is_empty_text = is_text and value == "" and fill_value is None
                constants.append("" if is_empty_text else _require_fill_value(fill_value, column))
            elif type_ is Type.TENSOR:
                constants.append(_parse_tensor_cell(value, cell_format, dictionary))
            else:
                constants.append(parse_cell(value, column, cell_format))
        except (ValueError, DataError) as error:
            reasons[index] = str(error)
            if type_ not in TEXTS and str(value).strip().lower() in _LOWER_NULL_TEXTS - {""} and value is not None:
                reasons[index] += f"; to read it as a null, declare the column as `{type_}?`"
    valid_mask = np.ones(len(values), dtype=bool)
    valid_mask[list(reasons)] = False
    encoded = np.zeros(len(values), dtype=np.int64)
    encoded[valid_mask] = dictionary.encode_constants(constants, type_)
    encoded = cells.expand_to_rows(encoded if type_ is Type.F64 else _narrow_to_int32(encoded))
    if not reasons:
        return encoded, {}
    value_indices = cells.expand_to_rows(np.arange(len(values)))
    invalid_rows = np.flatnonzero(~valid_mask[value_indices]).tolist()
    return encoded, {row: reasons[value_indices.item(row)] for row in invalid_rows}


def _require_fill_value(fill_value: Any, column: Column) -> Any:
    if fill_value is None:
        option = f'`missing = [("{column.name}", ...)]`' if column.name else "`missing`, once the column has a name"
        raise ValueError(
            f"the cell is {'null' if column.type in (Type.STRING, Type.SYMBOL) else 'empty'}, but its type is "
            f"{column.type}; declare it as `{column.type}?`, or set the `@file` option {option}"
        )
    return fill_value


def _parse_tensor_cell(cell: Any, cell_format: CellFormat, dictionary: ValueDictionary) -> Any:
    """Convert a list of numbers, or the path of an image, to a `Tensor`."""
    if isinstance(cell, str) and re.fullmatch(r"\[[][\s0-9eE.,+-]*\]", cell):
        cell = msgspec.json.decode(cell)
    elif not isinstance(cell, list | np.ndarray):
        path = Path(format_cell(cell))
        if cell_format.policy:
            cell_format.policy.require_file_access(path)
        path = cell_format.image_directory / path if os.path.exists(cell_format.image_directory / path) else path
        cell = cell_format.policy.check_readable(path) if cell_format.policy else path
    return dictionary.decode_constants(encode_objects(dictionary, [cell], Type.TENSOR), Type.TENSOR)[0]
