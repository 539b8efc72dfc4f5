"""The storage of a relation: complete, or growing by rounds with a delta for semi-naive evaluation."""

from typing import Any

import numpy as np

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.key_packing import KeyPacking
from neurodl.columns.row_sets import RowIdMap, RowSet
from neurodl.columns.table import Table, concatenate_tables
from neurodl.evaluator.storage.tagged_tables import ensure_tags
from neurodl.foreign.provenance import Provenance

_NO_ROWS = np.empty(0, dtype=np.int64)


class StoredRelation:
    """Distinct rows. Those before `delta_start` are old, and those from there to `size` are the delta."""

    is_growing = allows_duplicates = False

    def __init__(self, table: Table) -> None:
        self._table = table
        self.size = self.delta_start = table.size
        self.is_tagged = table.tags is not None
        # The indices of old rows whose tags changed in the last round, which also belong to the delta.
        self.changed_rows = _NO_ROWS
        self.views: dict[Any, Any] = {}

    def slice_rows(self, start: int, stop: int) -> Table:
        return self._table if stop - start == self.size else self._table.slice_rows(start, stop)

    def get_table(self, start: int = 0) -> Table:
        """Return the rows from index `start` on, with their tags."""
        return self.slice_rows(start, self.size)


class SemiNaiveRelation(StoredRelation):
    """A growing relation. Rows from `add_rows` are invisible until `advance_round` makes the new ones the delta."""

    is_growing = True

    def __init__(self, width: int, row_set: RowSet | None = None) -> None:
        super().__init__(Table.create_empty(width))
        self._set = row_set or RowSet(width)
        self._rows = self._set.rows
        self._previous_delta_start = 0

    def add_rows(self, table: Table) -> None:
        self._set.add_rows(table.columns, table.size)

    def contains_rows(self, table: Table) -> np.ndarray:
        return self._set.contains_rows(table.columns, table.size)

    def advance_round(self) -> int:
        """End the round, and return the size of the new delta."""
        self._previous_delta_start, self.delta_start, self.size = self.delta_start, self.size, self._rows.size
        return self.size - self.delta_start

    @property
    def has_delta(self) -> bool:
        return self.size > self.delta_start or len(self.changed_rows) > 0

    @property
    def hashed_packing(self) -> KeyPacking | None:
        return self._set.hashed_packing

    def extend_delta(self) -> None:
        """Merge the previous delta into the current one. No view may have an index on this relation."""
        self.delta_start = self._previous_delta_start

    def slice_rows(self, start: int, stop: int) -> Table:
        return self._rows.get_table(start, stop)


class TaggedRelation(SemiNaiveRelation):
    """A growing relation whose tags change, so `slice_rows` returns indices into `tags` instead of the tags."""

    def __init__(self, width: int, provenance: Provenance) -> None:
        super().__init__(width)
        self.is_tagged = True
        self._provenance = provenance
        self._row_ids = RowIdMap(width)
        self._rows = self._row_ids.rows
        self._tags = ColumnBuffer(1)
        self._pending: list[Table] = []

    @property
    def tags(self) -> np.ndarray:
        return self._tags.columns[0][: self._tags.size] if self._tags.size else self._provenance.create_true_tags(0)

    def add_rows(self, table: Table) -> None:
        self._pending.append(ensure_tags(table, self._provenance))

    def advance_round(self) -> int:
        self.changed_rows = _NO_ROWS
        if self._pending:
            table = concatenate_tables(self._pending)
            self._pending.clear()
            assert table.tags is not None
            row_ids = self._row_ids.insert_rows(table.columns, table.size)
            if new_count := self._rows.size - self.size:
                self._tags.append_rows([self._provenance.create_recursive_tags(new_count)], new_count)
            changed = self._provenance.add_derivations(self.tags, row_ids, table.tags)
            self.changed_rows = changed[changed < self.size]
        return super().advance_round() + len(self.changed_rows)

    def slice_rows(self, start: int, stop: int) -> Table:
        return Table(self._rows.slice_columns(start, stop), stop - start, np.arange(start, stop))

    def get_table(self, start: int = 0) -> Table:
        return Table(self._rows.slice_columns(start, self.size), self.size - start, self.tags[start:])
