"""The storage of nullable columns.

A row with nullable columns is stored as its declared columns, followed by one bool *null flag* for each nullable
column. Where the flag is true, the declared column holds the *fill value* of its type, so equal rows are stored alike.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurodl.foreign.attribute import Column
from neurodl.values.tensor import Tensor
from neurodl.values.types import FLOATS, Type

# The null flag of the variable `x` is the variable `x?`.
NULL_FLAG_SUFFIX = "?"
_FILL_VALUES = {
    **dict.fromkeys(FLOATS, 0.0),
    Type.BOOL: False,
    Type.STRING: "",
    Type.SYMBOL: "",
    Type.CHAR: " ",
    Type.TENSOR: Tensor(np.zeros(0)),
}


def get_fill_value(type_: Type) -> Any:
    return _FILL_VALUES.get(type_, 0)


def get_nullable_indices(columns: Sequence[Column]) -> tuple[int, ...]:
    return tuple(index for index, column in enumerate(columns) if column.nullable)


def get_null_flag_indices(columns: Sequence[Column]) -> dict[int, int]:
    """Map the index of each nullable column to the index of its null flag in a stored row."""
    return {index: flag_index for flag_index, index in enumerate(get_nullable_indices(columns), len(columns))}


def get_stored_types(columns: Sequence[Column]) -> tuple[Type, ...]:
    return *(column.type for column in columns), *(Type.BOOL for column in columns if column.nullable)


def get_comparison_order(columns: Sequence[Column]) -> list[int]:
    """Return the indices of a stored row in the order of comparison. A flag precedes its column, so nulls sort last."""
    flag_indices = get_null_flag_indices(columns)
    return [key for index in range(len(columns)) for key in (flag_indices.get(index), index) if key is not None]


def restore_nulls(stored_row: Sequence[Any], nullable_indices: Sequence[int]) -> tuple[Any, ...]:
    """Return the declared columns of `stored_row`, with None in each one whose flag is true."""
    row = list(stored_row[: len(stored_row) - len(nullable_indices)])
    for index, is_null in zip(nullable_indices, stored_row[len(row) :], strict=True):
        if is_null:
            row[index] = None
    return tuple(row)


def replace_nulls(values: list[Any], null_mask: np.ndarray | None, null: Any = None) -> list[Any]:
    """Set the elements of `values` under `null_mask` to `null`, in place, and return `values`."""
    for index in () if null_mask is None else np.flatnonzero(null_mask).tolist():
        values[index] = null
    return values


def get_null_sort_key(row: Sequence[Any]) -> tuple[Any, ...]:
    """Return a key that sorts rows of Python values as results are sorted, with None last."""
    return tuple((value is None, value) for value in row)
