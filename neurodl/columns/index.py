"""Indexes in compressed sparse row (CSR) layout: the rows are sorted so that each key has one contiguous range."""

from collections.abc import Hashable, Sequence
from functools import reduce

import numpy as np

from neurodl import tuning
from neurodl.columns.groups import argsort_rows, concatenate_ranges, get_bounds, mark_run_starts
from neurodl.columns.range_index import RangeIndex
from neurodl.columns.row_sets import RowIdMap
from neurodl.columns.table import MAX_ROWS, Table, TooManyRowsError

_START_SHIFT, _COUNT_MASK = np.array(32), np.array(2**32 - 1)


class CsrIndex:
    """The rows of each group, for `group_ids` in `range(group_count)`.

    `order` lists the row indices sorted by group. Group `g` has the `sizes[g]` positions from `starts[g]` in it.
    """

    def __init__(self, group_ids: np.ndarray, group_count: int) -> None:
        self.order = argsort_rows([group_ids], len(group_ids))
        self.sizes = np.bincount(group_ids, minlength=group_count)
        self.starts = self.sizes.cumsum() - self.sizes

    def get_positions(self, groups: np.ndarray) -> np.ndarray:
        """Return the positions in `order` of the rows of each of `groups`, concatenated."""
        return concatenate_ranges(self.starts[groups], self.sizes[groups])

    def get_rows(self, group: int) -> np.ndarray:
        return self.order[self.starts[group] :][: self.sizes[group]]


class JoinIndex:
    """An index of a non-empty `table` on any `key_columns`. A single dense key is addressed directly.

    Slots are numbered from 1. Slot 0 and the last slot are empty, and every absent key maps to one of them.
    """

    def __init__(self, table: Table, key_columns: Sequence[int]) -> None:
        if table.size > MAX_ROWS:
            raise TooManyRowsError
        self.size = table.size
        self._table = table
        self._columns: dict[int, np.ndarray] = {}
        # The range indexes that have been built on this index, by their sort columns and filters.
        self.range_indexes: dict[Hashable, RangeIndex] = {}
        columns = [table.columns[column_index] for column_index in key_columns]
        is_sorted = not columns or (len(columns) == 1 and (columns[0][:-1] <= columns[0][1:]).all())
        self._order = None if is_sorted else argsort_rows(columns, table.size)
        sorted_keys = [self.get_column(column_index) for column_index in key_columns]
        is_start = reduce(np.logical_or, map(mark_run_starts, sorted_keys)) if sorted_keys else np.ones(1)
        group_starts = is_start.nonzero()[0]
        unique_keys = [column.take(group_starts) for column in sorted_keys]
        self.is_unique = len(group_starts) == table.size

        self._key_ids: RowIdMap | None = None
        low, high = get_bounds(unique_keys[0]) if len(key_columns) == 1 else (-(2**63), 2**63)
        if low > -(2**63) and 8 * (high - low) <= tuning.DIRECT_BYTES + tuning.DIRECT_BYTES_PER_ROW * table.size:
            self._offset = np.array(low - 1)
            slots, slot_count = unique_keys[0] - self._offset, high - low + 1
        else:
            self._key_ids = RowIdMap(len(key_columns))
            slots, slot_count = (self._key_ids.insert_rows(unique_keys, len(group_starts)) + 1, len(group_starts))
        # A slot stores `(start << 32) + count` in one word, so that a probe has one cache miss.
        self._packed_ranges = np.zeros(slot_count + 2, dtype=np.int64)
        packed_ranges = group_starts * _COUNT_MASK
        packed_ranges[:-1] += group_starts[1:]
        packed_ranges[-1] += table.size
        self._packed_ranges[slots] = packed_ranges

    def find_ranges(self, columns: Sequence[np.ndarray], row_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and the count of the matching rows for each key in `columns`."""
        slots = columns[0] - self._offset if self._key_ids is None else self._key_ids.find_rows(columns, row_count) + 1
        starts = self._packed_ranges.take(slots, mode="clip")
        counts = starts & _COUNT_MASK
        starts >>= _START_SHIFT
        return starts, counts

    def get_group_starts(self) -> np.ndarray:
        """Return, for each position in the index, the position of the first row with the same key."""
        group_starts, starts = np.zeros(self.size, dtype=np.int64), self._packed_ranges >> _START_SHIFT
        group_starts[starts] = starts
        return np.maximum.accumulate(group_starts)

    def get_column(self, column_index: int) -> np.ndarray:
        """Return a column in index order, or the tags if `column_index` is -1."""
        if column_index not in self._columns:
            column = self._table.tags if column_index < 0 else self._table.columns[column_index]
            assert column is not None
            self._columns[column_index] = column if self._order is None else column.take(self._order)
        return self._columns[column_index]
