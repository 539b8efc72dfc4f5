"""A hash-indexed, append-only store of entities: the values of algebraic data types, such as `Add(Const(1), x)`."""

import threading
from collections.abc import Sequence

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.row_sets import RowIdMap
from neurodl.columns.table import Table


class EntityStore:
    """For each variant (constructor), the distinct encoded rows `(entity, arguments...)`. It is thread-safe."""

    def __init__(self) -> None:
        # By variant: a map from entity to row id, and the rows in insertion order.
        self._variants: dict[str, tuple[RowIdMap, ColumnBuffer]] = {}
        self._lock = threading.Lock()

    def add_entities(self, variant: str, columns: Sequence[np.ndarray]) -> None:
        if not len(columns[0]):
            return
        with self._lock:
            if variant not in self._variants:
                self._variants[variant] = RowIdMap(1), ColumnBuffer(len(columns))
            row_id_map, rows = self._variants[variant]
            row_ids = row_id_map.insert_rows(columns[:1], len(columns[0]))
            new_indices = (row_ids >= rows.size).nonzero()[0]
            # An entity may occur in several input rows, of which only one is stored.
            first_indices = np.empty(row_id_map.rows.size - rows.size, dtype=np.int64)
            first_indices[row_ids[new_indices] - rows.size] = new_indices
            rows.append_rows([column.take(first_indices) for column in columns], len(first_indices))

    def get_rows_since(self, variant: str, start: int) -> Table | None:
        """Return the rows of `variant` from index `start` on, or None if there are none."""
        with self._lock:
            if variant not in self._variants or (rows := self._variants[variant][1]).size <= start:
                return None
            return Table(rows.slice_columns(start, rows.size), rows.size - start)

    def find_entities(self, variant: str, search_keys: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]] | None:
        """Return the indices of the `search_keys` that are entities of `variant`, and their argument columns.

        Return None if `variant` has no entities.
        """
        with self._lock:
            if variant not in self._variants:
                return None
            row_id_map, rows = self._variants[variant]
            row_ids = row_id_map.find_rows([search_keys], len(search_keys))
            matches = (row_ids >= 0).nonzero()[0]
            return matches, [column.take(row_ids[matches]) for column in rows.columns[1:]]
