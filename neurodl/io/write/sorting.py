"""Lexicographic sorting of a result's rows by value, on sort keys that are packed into one integer per row."""

from collections.abc import Sequence

import numpy as np

from neurodl.columns.groups import argsort_rows, get_bounds, is_increasing, mark_run_starts
from neurodl.columns.table import Table
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_comparison_order, get_stored_types
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.types import Type


def sort_rows(table: Table, schema: Sequence[Column], dictionary: ValueDictionary) -> Table:
    """Sort the stored rows of a relation in ascending order, with nulls last."""
    order, types = get_comparison_order(schema), get_stored_types(schema)
    table = Table([table.columns[index] for index in order], table.size, table.tags)
    table = sort_table(table, [types[index] for index in order], dictionary)
    return Table([table.columns[order.index(index)] for index in range(len(order))], table.size, table.tags)


def sort_table(table: Table, types: list[Type], dictionary: ValueDictionary) -> Table:
    """Return `table` with its rows in ascending order of their values. `types` has the type of each column."""
    if table.size < 2:
        return table
    keys_by_column = map(dictionary.get_sort_keys, table.columns, types, strict=True)
    # Rows that keep the order of an id column need no keys for their other columns.
    if is_increasing(first_keys := next(keys_by_column)):
        return table
    key_columns = [first_keys, *keys_by_column]
    ranges = [get_bounds(key_column) for key_column in key_columns]
    widths = [(high - low).bit_length() for low, high in ranges]
    # Unpacking maps each sort key back to its encoded value through a lookup array, which must be small.
    is_reversible = all(
        key_column is encoded or high - low <= table.size
        for key_column, encoded, (low, high) in zip(key_columns, table.columns, ranges, strict=True)
    )
    if table.tags is not None or sum(widths) > 63 or not is_reversible:
        return table.take_rows(_argsort_rows(key_columns, ranges, table.size))

    # Sorting the packed rows and unpacking them is several times as fast as an argsort and a gather.
    keys: np.ndarray = np.zeros(table.size, dtype=np.int32 if sum(widths) < 32 else np.int64)
    for key_column, (low, _), width in zip(key_columns, ranges, widths, strict=True):
        keys <<= width
        np.add(keys, key_column, out=keys, casting="unsafe")
        keys -= np.int64(low).astype(keys.dtype)
    if (keys[1:] > keys[:-1]).all():
        return table
    keys.sort()
    columns = []
    for key_column, encoded, (low, high), width in reversed(
        list(zip(key_columns, table.columns, ranges, widths, strict=True))
    ):
        offsets = np.empty(table.size, dtype=encoded.dtype)
        np.bitwise_and(keys, (1 << width) - 1, out=offsets, casting="unsafe")
        keys >>= width
        if key_column is encoded:
            offsets += low
            columns.append(offsets)
        else:
            encoded_by_rank = np.empty(high - low + 1, dtype=encoded.dtype)
            encoded_by_rank[key_column - low] = encoded
            columns.append(encoded_by_rank[offsets])
    return Table(columns[::-1], table.size)


def _argsort_rows(key_columns: list[np.ndarray], ranges: list[tuple[int, int]], row_count: int) -> np.ndarray:
    """Sort by the leading bits of the packed keys, then compare only the tied rows in full."""
    keys, free_bits = np.zeros(row_count, dtype=np.uint64), 62 - row_count.bit_length()
    for key_column, (low, high) in zip(key_columns, ranges, strict=True):
        width = (high - low).bit_length()
        if bit_count := min(width, free_bits):
            keys <<= bit_count
            keys |= np.subtract(key_column, low, dtype=np.int64).view(np.uint64) >> (width - bit_count)
            free_bits -= bit_count
    rows = argsort_rows([keys.view(np.int64)], row_count)
    if not free_bits:
        starts = mark_run_starts(keys[rows])
        tied = np.flatnonzero(~(starts & np.roll(starts, -1)))
        tied_rows = rows[tied]
        rows[tied] = tied_rows[argsort_rows([key_column[tied_rows] for key_column in key_columns], len(tied_rows))]
    return rows
