"""Append-only columns with geometric growth."""

from collections.abc import Sequence

import numpy as np

from neurodl.columns.table import Table


class ColumnBuffer:
    """A growing table. A slice from `slice_columns` stays valid, even while another thread appends rows."""

    __slots__ = ("_capacity", "columns", "expected_rows", "size")

    def __init__(self, width: int) -> None:
        # Only the first `size` entries of each column are valid.
        self.columns: list[np.ndarray] = [np.empty(0, dtype=np.int32)] * width
        self.size = 0
        self._capacity = 0
        # The minimum capacity of the next allocation.
        self.expected_rows = 0

    def append_rows(self, columns: Sequence[np.ndarray], row_count: int) -> None:
        start = self.size
        stop = start + row_count
        if stop > self._capacity or not self._capacity:
            # Capacity that is never written takes no physical memory, so it can be generous.
            self._capacity = max(stop + stop // 2, 4 * start, self.expected_rows, 64)
            for column_index, column in enumerate(columns):
                self._reallocate_column(column_index, column.dtype)
        for column_index, column in enumerate(columns):
            target = self.columns[column_index]
            if column.dtype != target.dtype and not np.can_cast(column.dtype, target.dtype):
                target = self._reallocate_column(column_index, column.dtype)
            target[start:stop] = column
        self.size = stop

    def _reallocate_column(self, column_index: int, dtype: np.dtype) -> np.ndarray:
        old_column = self.columns[column_index]
        new_column = np.empty(self._capacity, dtype=np.promote_types(old_column.dtype, dtype) if self.size else dtype)
        new_column[: self.size] = old_column[: self.size]
        self.columns[column_index] = new_column
        return new_column

    def slice_columns(self, start: int, stop: int) -> list[np.ndarray]:
        return [column[start:stop] for column in self.columns]

    def append_table(self, table: Table) -> None:
        """Append the rows of `table`, with its tags, if any, as the last column."""
        self.append_rows(table.columns if table.tags is None else [*table.columns, table.tags], table.size)

    def get_table(self, start: int = 0, stop: int | None = None, has_tags: bool = False) -> Table:
        stop = self.size if stop is None else stop
        columns = self.slice_columns(start, stop)
        return Table(columns[:-1], stop - start, columns[-1]) if has_tags else Table(columns, stop - start)
