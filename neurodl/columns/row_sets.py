"""Growing sets of rows: `RowSet` tests membership, and `RowIdMap` also assigns an id to each row.

Each row is packed into an integer key. Dense keys address a bitmap or an array directly, and sparse keys go to a hash
table. When new rows fall outside the packing's bounds, all keys are repacked and that choice is made again.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from neurodl import tuning
from neurodl.columns.bitmaps import PAGED_BYTES_PER_KEY, Bitmap
from neurodl.columns.buffer import ColumnBuffer
from neurodl.columns.groups import is_increasing, mark_run_starts
from neurodl.columns.hash_table import HashTable
from neurodl.columns.key_packing import KeyPacking
from neurodl.columns.table import MAX_ROWS, TooManyRowsError


class _KeyedRows(ABC):
    """`rows` holds each distinct row once, in insertion order. Every batch must have at least one row."""

    # The cost of direct addressing in bytes for each possible key.
    _BYTES_PER_KEY: float
    _HAS_IDS: bool

    def __init__(self, width: int) -> None:
        self.rows = ColumnBuffer(width)
        self._expected_rows = 0
        self._packing: KeyPacking | None = None
        self._hash_table: HashTable | None = None

    @property
    def hashed_packing(self) -> KeyPacking | None:
        """The key packing, if the keys are single words and are in the hash table."""
        return self._packing if self._hash_table and self._packing and self._packing.span < 2**63 else None

    def clear_rows(self) -> None:
        """Remove all rows, but keep the memory for about as many again, to avoid page faults."""
        self._expected_rows, self.rows.size, self._packing = self.rows.size, 0, None

    def _iter_key_chunks(
        self, columns: Sequence[np.ndarray], row_count: int
    ) -> Iterator[tuple[Sequence[np.ndarray], list[np.ndarray]]]:
        """Repack if the new rows require it, and yield them with their keys in cache-sized chunks."""
        packing = KeyPacking.from_columns(columns) if self._packing is None else self._packing.widen_to_cover(columns)
        if packing is not self._packing or (self._hash_table is not None and self._is_dense(packing, row_count)):
            packing = self._repack_rows(packing, row_count)
        if row_count <= 2 * tuning.CHUNK_ROWS:
            yield columns, packing.pack_rows(columns, row_count)
            return
        for start in range(0, row_count, tuning.CHUNK_ROWS):
            chunk = [column[start : start + tuning.CHUNK_ROWS] for column in columns]
            yield chunk, packing.pack_rows(chunk, min(tuning.CHUNK_ROWS, row_count - start))

    def _repack_rows(self, packing: KeyPacking, incoming_rows: int) -> KeyPacking:
        if self._is_dense(packing, incoming_rows):
            self._hash_table = None
            self._reset_direct_table(packing.span, incoming_rows)
        else:
            # Wider bounds cost a hash table nothing, and avoid a later repacking.
            packing = packing.add_margin()
            self._reset_direct_table(0, 0)
            table, key_count = self._hash_table, self.rows.size + incoming_rows
            if table and table.word_count == packing.word_count and table.has_capacity(key_count):
                table.clear_keys()
            else:
                self._hash_table = HashTable(packing.word_count, self._HAS_IDS, key_count)
        self._packing = packing
        for start in range(0, self.rows.size, tuning.CHUNK_ROWS):
            stop = min(start + tuning.CHUNK_ROWS, self.rows.size)
            self._reinsert_keys(packing.pack_rows(self.rows.slice_columns(start, stop), stop - start), start)
        return packing

    def _is_dense(self, packing: KeyPacking, incoming_rows: int) -> bool:
        return packing.span < 2**62 and packing.span * self._BYTES_PER_KEY <= self._get_byte_budget(incoming_rows)

    def _get_byte_budget(self, incoming_rows: int, fraction: float = 1) -> float:
        row_count = max(self.rows.size + incoming_rows, self._expected_rows)
        return tuning.DIRECT_BYTES + fraction * tuning.DIRECT_BYTES_PER_ROW * row_count

    @abstractmethod
    def _reset_direct_table(self, span: int, incoming_rows: int) -> None: ...

    @abstractmethod
    def _reinsert_keys(self, words: list[np.ndarray], start: int) -> None:
        """Insert `words`, the keys of the stored rows from index `start` on, after a repacking."""


class RowSet(_KeyedRows):
    # The factor allows for the pages, which cost more than the page table unless the keys are clustered.
    _BYTES_PER_KEY, _HAS_IDS = 4 * PAGED_BYTES_PER_KEY, False

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self._bitmap = Bitmap()

    def _reset_direct_table(self, span: int, incoming_rows: int) -> None:
        self._bitmap.reset_span(span, is_paged=span // 8 > self._get_byte_budget(incoming_rows, fraction=1 / 16))

    def _reinsert_keys(self, words: list[np.ndarray], start: int) -> None:
        if self._hash_table:
            self._hash_table.insert_keys(words)
        else:
            self._bitmap.add_keys(words[0])

    def add_rows(self, columns: Sequence[np.ndarray], row_count: int) -> None:
        for chunk, words in self._iter_key_chunks(columns, row_count):
            if self._hash_table is None:
                self._add_to_bitmap(chunk, words[0])
            else:
                new_rows = self._hash_table.insert_keys(words)[0]
                if len(new_rows) < len(words[0]):
                    chunk = [column.take(new_rows) for column in chunk]
                self.rows.append_rows(chunk, len(new_rows))

    def _add_to_bitmap(self, columns: Sequence[np.ndarray], keys: np.ndarray) -> None:
        assert self._packing is not None
        bits = self._bitmap.contains_keys(keys)
        known_count = np.count_nonzero(bits)
        if not known_count and is_increasing(keys):
            self._bitmap.add_keys(keys)
            self.rows.append_rows(columns, len(keys))
        elif known_count < len(keys):
            keys = sort_unique_keys(keys.compress(bits == 0) if known_count else keys, self._packing.span)
            self._bitmap.add_keys(keys)
            self.rows.append_rows(self._packing.unpack_keys(keys), len(keys))

    def contains_rows(self, columns: Sequence[np.ndarray], row_count: int) -> np.ndarray:
        if self._packing is None:
            return np.zeros(row_count, dtype=bool)
        words = self._packing.pack_rows(columns, row_count)
        table = self._hash_table
        is_present = table.contains_keys(words) if table else self._bitmap.contains_keys(words[0]) != 0
        in_bounds = self._packing.get_in_bounds_mask(columns)
        return is_present if in_bounds is None else is_present & in_bounds


class RowIdMap(_KeyedRows):
    """Maps each distinct row to its id, which is its index in `rows`."""

    _BYTES_PER_KEY, _HAS_IDS = 4, True

    def _reset_direct_table(self, span: int, incoming_rows: int) -> None:
        # Entries are `id + 1`, so that untouched zero pages mean "absent" and take no physical memory.
        self._direct_table = np.zeros(span, dtype=np.int32)

    def _reinsert_keys(self, words: list[np.ndarray], start: int) -> None:
        row_ids = np.arange(start, start + len(words[0]))
        if self._hash_table:
            self._hash_table.insert_keys(words, row_ids)
        else:
            self._direct_table[words[0]] = row_ids + 1

    def insert_rows(self, columns: Sequence[np.ndarray], row_count: int) -> np.ndarray:
        """Insert the rows that are absent, and return the id of every row."""
        results = []
        for chunk, words in self._iter_key_chunks(columns, row_count):
            table = self._hash_table
            new_rows, row_ids = table.insert_keys(words) if table else self._insert_directly(words[0])
            if self.rows.size + len(new_rows) > MAX_ROWS:
                raise TooManyRowsError
            if len(new_rows):
                self.rows.append_rows([column.take(new_rows) for column in chunk], len(new_rows))
            results.append(row_ids.astype(np.int64, copy=False))
        return results[0] if len(results) == 1 else np.concatenate(results)

    def _insert_directly(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what `HashTable.insert_keys` would, using the direct-address table."""
        table, first_entry = self._direct_table, self.rows.size + 1
        if len(new_rows := (table.take(keys) == 0).nonzero()[0]):
            # Of the rows with equal keys, the one that reads its own index back is inserted.
            new_keys = keys.take(new_rows)
            table[new_keys] = new_rows
            new_rows = new_rows.compress(table.take(new_keys) == new_rows)
            table[keys.take(new_rows)] = np.arange(first_entry, first_entry + len(new_rows))
        return new_rows, np.subtract(table.take(keys), 1, dtype=np.int64)

    def find_rows(self, columns: Sequence[np.ndarray], row_count: int) -> np.ndarray:
        """Return the id of each row, or -1 for a row that is absent."""
        if self._packing is None:
            return np.full(row_count, -1)
        words, table = self._packing.pack_rows(columns, row_count), self._hash_table
        row_ids = table.find_ids(words) if table else self._direct_table.take(words[0], mode="clip") - 1
        if (in_bounds := self._packing.get_in_bounds_mask(columns)) is not None:
            row_ids[~in_bounds] = -1
        return row_ids.astype(np.int64)


def sort_unique_keys(keys: np.ndarray, span: int) -> np.ndarray:
    """Return the distinct `keys` as sorted int64. They must be in `range(span)`, and are overwritten."""
    if len(keys) < 2:
        return keys
    if span <= 4 * len(keys):
        is_present = np.zeros(span, dtype=bool)
        is_present[keys] = True
        return is_present.nonzero()[0]
    if span <= 2**31 and len(keys) > 256:
        # Sorting int32 is twice as fast as sorting int64.
        keys = keys.astype(np.int32)
    keys.sort()
    starts = mark_run_starts(keys)
    if np.count_nonzero(starts) < len(keys):
        keys = keys.compress(starts)
    return keys.astype(np.int64, copy=False)
