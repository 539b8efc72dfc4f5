"""Collects the rows of a non-recursive relation in a buffer, and deduplicates them at the end or when it is large."""

from copy import copy

from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.table import Table
from neurodl.evaluator.storage.tagged_tables import ensure_tags, merge_duplicates
from neurodl.foreign.provenance import Provenance


class RowCollector:
    def __init__(self, width: int, provenance: Provenance, is_tagged: bool) -> None:
        self._width, self._provenance, self._is_tagged = width, provenance, is_tagged
        # The only table so far, which is not copied unless a second one arrives.
        self._single_table: Table | None = None
        self.rows = ColumnBuffer(width + is_tagged)
        self._compaction_threshold = 2**24
        # The caller sets this if no row will be added twice.
        self.is_distinct = False

    def add_rows(self, table: Table) -> None:
        table = ensure_tags(table, self._provenance) if self._is_tagged else table
        if self._single_table is None and not self.rows.size:
            self._single_table = copy(table)
            return
        for chunk in filter(None, (self._single_table, table)):
            self.rows.append_table(chunk)
        self._single_table = None
        if self.rows.size > self._compaction_threshold and not self._is_tagged and not self.is_distinct:
            self._single_table = self.build_table()
            self._compaction_threshold = max(self._compaction_threshold, 3 * self._single_table.size)

    def build_table(self) -> Table:
        table, self._single_table = self._single_table or self._take_buffered(), None
        return table if self.is_distinct or not table.size else merge_duplicates(table, self._provenance, consume=True)

    def _take_buffered(self) -> Table:
        rows, self.rows = self.rows, ColumnBuffer(self._width + self._is_tagged)
        table = rows.get_table(has_tags=self._is_tagged) if rows.size else Table.create_empty(self._width)
        return ensure_tags(table, self._provenance) if self._is_tagged else table
