"""The view of a relation through an atom: a selection and projection, with the join indexes that are built on it.

All atoms of the same shape share one view. As in a log-structured merge tree, a growing view has several index
segments of geometrically decreasing size, so that the cost of a round is proportional to its new rows.
"""

import threading
import weakref
from enum import Enum, auto
from functools import reduce

import numpy as np

from neurodl import tuning
from neurodl.columns.bitset_rows import pack_bitsets
from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.index import JoinIndex
from neurodl.columns.row_sets import RowSet
from neurodl.columns.table import Table, concatenate_tables
from neurodl.evaluator.storage.relations import StoredRelation, TaggedRelation
from neurodl.evaluator.storage.tagged_tables import merge_duplicates
from neurodl.foreign.provenance import Provenance
from neurodl.ir.literals import Atom
from neurodl.ir.terms import Const, Var

# Each index segment has at least this many times the rows of the next.
_SEGMENT_GROWTH = 4
# The start and end of a range of the view's rows, and the index on that range.
type _IndexSegment = tuple[int, int, JoinIndex]


class RowScope(Enum):
    OLD = auto()
    DELTA = auto()
    ALL = auto()


def get_view(relation: StoredRelation, atom: Atom, provenance: Provenance) -> AtomView:
    """Return the shared view for the shape of `atom`, in which a variable is the index of its first column."""
    shape = tuple(atom.args.index(arg) if isinstance(arg, Var) else arg for arg in atom.args)
    if shape not in relation.views:
        relation.views.setdefault(shape, AtomView(relation, shape, provenance))
    return relation.views[shape]


class AtomView:
    """The rows that match an atom's constants and repeated variables, with one column for each distinct variable.

    A growing view is updated when it is read. All methods are thread-safe.
    """

    def __init__(self, relation: StoredRelation, shape: tuple[int | Const | None, ...], provenance: Provenance) -> None:
        # The relation holds its views, so a strong reference would be a cycle that delays freeing both.
        self.relation: StoredRelation = weakref.proxy(relation)
        self._provenance = provenance
        encode = provenance.execution.dictionary.encode_constants
        constants = [(index, arg) for index, arg in enumerate(shape) if isinstance(arg, Const)]
        self._constants = {index: encode([arg.value], arg.type) for index, arg in constants}
        self._equal_columns = [(index, arg) for index, arg in enumerate(shape) if isinstance(arg, int) and arg != index]
        self._kept_columns = [index for index, arg in enumerate(shape) if arg == index]
        self._is_identity = len(self._kept_columns) == len(shape)
        self._has_wildcards = None in shape
        # Under a non-idempotent provenance, uncertain rows must merge under a wildcard, because certain rows do.
        merges_tags = provenance.distributive or not provenance.idempotent
        can_merge = not relation.is_tagged or (merges_tags and not relation.is_growing)
        self.is_distinct = can_merge or not self._has_wildcards
        self.scan_count = 0

        self._lock = threading.RLock()
        self._read_count = 0
        self._table: Table | None = None
        needs_set = relation.is_growing and can_merge and self._has_wildcards
        self._set = RowSet(len(self._kept_columns)) if needs_set else None
        self._buffer = self._set.rows if self._set else ColumnBuffer(len(self._kept_columns) + relation.is_tagged)
        # Maps the last two row counts of the relation that were read to the view's row counts.
        self._boundaries = {0: 0}
        # By key columns and bitset column.
        self._segments: dict[tuple[tuple[int, ...], int | None], tuple[threading.Lock, list[_IndexSegment]]] = {}
        self._member_set = RowSet(len(self._kept_columns))
        self._member_count = 0

    def _match_rows(self, table: Table) -> Table:
        columns = table.columns
        masks = [columns[index] == code for index, code in self._constants.items()]
        masks += [columns[index] == columns[other] for index, other in self._equal_columns]
        table = Table([columns[index] for index in self._kept_columns], table.size, table.tags)
        return table.take_rows(reduce(np.logical_and, masks).nonzero()[0]) if masks else table

    def get_range(self, scope: RowScope) -> tuple[int, int]:
        relation = self.relation
        if self._is_identity:
            delta_start, row_count = relation.delta_start, relation.size
        elif not relation.is_growing:
            delta_start = row_count = self._materialize_table().size
        else:
            with self._lock:
                delta_start, row_count = self._read_up_to(relation.delta_start), self._read_up_to(relation.size)
        return delta_start if scope is RowScope.DELTA else 0, delta_start if scope is RowScope.OLD else row_count

    def _materialize_table(self) -> Table:
        with self._lock:
            if self._table is None:
                table = self._match_rows(self.relation.slice_rows(0, self.relation.size))
                should_merge = self._has_wildcards and self.is_distinct
                self._table = merge_duplicates(table, self._provenance) if should_merge else table
        return self._table

    def _read_up_to(self, stop: int) -> int:
        """Return the number of the view's rows that come from the first `stop` rows of the relation."""
        if stop > self._read_count:
            table = self._match_rows(self.relation.slice_rows(self._read_count, stop))
            if table.size and self._set:
                self._set.add_rows(table.columns, table.size)
            elif table.size:
                self._buffer.append_table(table)
            self._boundaries = {self._read_count: self._boundaries[self._read_count], stop: self._buffer.size}
            self._read_count = stop
        return self._boundaries[stop]

    def slice_rows(self, start: int, stop: int) -> Table:
        if self._is_identity:
            return self.relation.slice_rows(start, stop)
        if not self.relation.is_growing:
            return self._materialize_table()
        return self._buffer.get_table(start, stop, self.relation.is_tagged)

    def scan_rows(self, scope: RowScope) -> Table:
        table = self.slice_rows(*self.get_range(scope))
        if scope is RowScope.DELTA and len(changed := self.relation.changed_rows):
            columns = [column.take(changed) for column in self.relation.get_table().columns]
            changed_table = self._match_rows(Table(columns, len(changed), changed))
            return concatenate_tables([table, changed_table]) if table.size else changed_table
        return table

    def resolve_tags(self, stored_tags: np.ndarray) -> np.ndarray:
        """Convert the `tags` of the view's tables, which are row indices for a `TaggedRelation`, to actual tags."""
        return self.relation.tags.take(stored_tags) if isinstance(self.relation, TaggedRelation) else stored_tags

    def get_indexes(self, keys: tuple[int, ...], scope: RowScope, bitset_column: int | None = None) -> list[JoinIndex]:
        """Return indexes on the columns `keys` that together hold the rows of `scope`."""
        (_, delta_start), (start, stop) = self.get_range(RowScope.OLD), self.get_range(scope)
        lock, segments = self._segments.setdefault((keys, bitset_column), (threading.Lock(), []))

        def add_segment(first: int, end: int) -> None:
            table = self.slice_rows(first, end)
            table = table if bitset_column is None else pack_bitsets(table, bitset_column)
            segments.append((first, end, JoinIndex(table, keys)))

        with lock:
            # The delta has its own segment, which is merged into the older ones a round later.
            first = segments[-1][1] if segments else 0
            if first == delta_start and len(segments) > 1 and _should_merge(segments[-2], first - segments[-1][0]):
                first = segments.pop()[0]
            if first < delta_start:
                while segments and _should_merge(segments[-1], delta_start - first):
                    first = segments.pop()[0]
                add_segment(first, delta_start)
            if stop > (segments[-1][1] if segments else 0):
                add_segment(delta_start, stop)
            return [index for first, end, index in segments if start <= first and end <= stop]

    def get_member_set(self) -> RowSet:
        """Return all rows of the view as a set, for joins that bind no variable."""
        with self._lock:
            start, stop = self._member_count, self.get_range(RowScope.ALL)[1]
            if stop > start:
                self._member_set.add_rows(self.slice_rows(start, stop).columns, stop - start)
                self._member_count = stop
        return self._member_set


def _should_merge(segment: _IndexSegment, row_count: int) -> bool:
    return segment[1] - segment[0] < _SEGMENT_GROWTH * max(row_count, tuning.SAMPLE_ROWS)
