"""Bitset compression of a table: up to 64 rows that differ only in one column become one row.

In the packed table that column holds `code >> 6`, and an extra last column holds a mask with the bit `code & 63` set
for each original row. A join that only copies the column to the head then processes 64 rows at a time.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from neurodl import tuning
from neurodl.columns.groups import argsort_rows, mark_run_starts
from neurodl.columns.row_sets import RowIdMap
from neurodl.columns.table import Table

_BIT_MASKS = np.int64(1) << np.arange(64)


def is_bitset_profitable(fan_out: float, row_count: int, bitset_count: int) -> bool:
    """Return whether packing `row_count` rows into `bitset_count` speeds up a join with this `fan_out`."""
    return row_count >= bitset_count * max(tuning.BITSET_GAIN / max(fan_out, 1), min(tuning.BITSET_GAIN, 2))


def pack_bitsets(table: Table, column_index: int) -> Table:
    """Pack the column `column_index` of `table`, which must be non-empty, untagged and without duplicates."""
    columns = list(table.columns)
    bits = _BIT_MASKS.take(columns[column_index] & 63)
    columns[column_index] = columns[column_index] >> 6
    id_map = RowIdMap(len(columns))
    row_ids = id_map.insert_rows(columns, table.size)
    bitset_count = id_map.rows.size
    masks = np.zeros(bitset_count, dtype=np.int64)
    np.add.at(masks, row_ids, bits)
    return Table([*id_map.rows.slice_columns(0, bitset_count), masks], bitset_count)


def get_lowest_codes(column: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Return the lowest original code in each packed row."""
    return column << 6 | (masks[:, None] & _BIT_MASKS != 0).argmax(axis=1)


class BitsetUnpacker:
    """Unpacks bitset rows, and omits every row that it has already returned."""

    def __init__(self, width: int, column_index: int) -> None:
        self._column_index = column_index
        self._row_ids = RowIdMap(width)
        self._emitted_masks = np.zeros(0, dtype=np.int64)

    def iter_new_rows(self, columns: Sequence[np.ndarray], masks: np.ndarray) -> Iterator[Table]:
        """Yield the new rows in chunks, because unpacking can multiply the row count by 64."""
        row_ids = self._row_ids.insert_rows(columns, len(masks))
        if (id_count := self._row_ids.rows.size) > len(self._emitted_masks):
            self._emitted_masks = np.concatenate([self._emitted_masks, np.zeros(id_count, dtype=np.int64)])
        masks = masks & ~self._emitted_masks.take(row_ids)
        rows = (masks != 0).nonzero()[0]
        if not len(rows):
            return
        rows = rows.take(argsort_rows([row_ids.take(rows)], len(rows)))
        starts = mark_run_starts(row_ids.take(rows)).nonzero()[0]
        masks = np.bitwise_or.reduceat(masks.take(rows), starts)
        rows = rows.take(starts)
        self._emitted_masks[row_ids.take(rows)] |= masks
        chunk_size = tuning.CHUNK_ROWS // 4 + 1
        for start in range(0, len(rows), chunk_size):
            yield self._unpack_rows(columns, rows[start : start + chunk_size], masks[start : start + chunk_size])

    def _unpack_rows(self, columns: Sequence[np.ndarray], rows: np.ndarray, masks: np.ndarray) -> Table:
        bits = np.unpackbits(masks.astype("<i8", copy=False).view(np.uint8), bitorder="little")
        bit_indices = bits.view(bool).nonzero()[0]
        rows = rows.take(bit_indices >> 6)
        unpacked = [column.take(rows) for column in columns]
        unpacked[self._column_index] <<= 6
        unpacked[self._column_index] |= bit_indices.astype(np.uint8) & 63
        return Table(unpacked, len(rows))
