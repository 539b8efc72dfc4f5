"""Sort-based removal of duplicate rows: each row is packed into one key, and the keys are sorted and unpacked."""

from collections.abc import Callable, Sequence

import numpy as np

from neurodl import tuning
from neurodl.columns.groups import get_chunks, group_rows, is_increasing, mark_run_starts
from neurodl.columns.hash_table import hash_keys
from neurodl.columns.key_packing import KeyPacking
from neurodl.columns.row_sets import sort_unique_keys
from neurodl.columns.table import Table

# Calls a function on each slice, possibly in parallel.
type ChunkExecutor = Callable[[Callable[[slice], None], Sequence[slice]], None]


def _run_sequentially(function: Callable[[slice], None], chunks: Sequence[slice]) -> None:
    for chunk in chunks:
        function(chunk)


def deduplicate_rows(table: Table, executor: ChunkExecutor = _run_sequentially, consume: bool = False) -> Table:
    """Return the distinct rows of an untagged `table`. With `consume`, its columns may be cleared to save memory."""
    if table.size < 2 or not table.columns:
        return Table(table.columns, min(table.size, 1))
    if is_increasing(table.columns[0]):
        return table
    packing = KeyPacking.from_columns(table.columns)
    if any(map(_is_dense_unique, table.columns, packing.bounds)):
        return table
    is_packed = packing.span < 2**63
    keys = np.empty(table.size, dtype=np.int64)

    def pack_chunk(chunk: slice) -> None:
        words = packing.pack_rows([column[chunk] for column in table.columns], len(keys[chunk]))
        keys[chunk] = words[0] if is_packed else hash_keys(words, 63)

    executor(pack_chunk, get_chunks(table.size))
    if is_packed and consume:
        table.columns = []
    if packing.span <= 2**31 or table.size <= 4 * tuning.CHUNK_ROWS:
        keys = sort_unique_keys(keys, packing.span if is_packed else 2**63)
    else:
        keys = _sort_unique_in_halves(keys, executor)
    if not is_packed:
        # Wide rows are slow to sort and rarely have duplicates. Distinct hashes prove that there are none.
        return table if len(keys) == table.size else table.take_rows(np.sort(group_rows(table.columns, table.size)[1]))
    return unpack_keys(keys, packing, executor)


def unpack_keys(keys: np.ndarray, packing: KeyPacking, executor: ChunkExecutor = _run_sequentially) -> Table:
    """Return the rows of the single-word `keys`, overwriting `keys`."""
    columns = [np.empty(len(keys), dtype=column.dtype) for column in packing.unpack_keys(keys[:0])]

    def unpack_chunk(chunk: slice) -> None:
        for column, values in zip(columns, packing.unpack_keys(keys[chunk]), strict=True):
            column[chunk] = values

    executor(unpack_chunk, get_chunks(len(keys)))
    return Table(columns, len(keys))


def _is_dense_unique(column: np.ndarray, bounds: tuple[int, int]) -> bool:
    """Return whether `column` is dense and has no duplicates, as an id column does. Its table then needs no sort."""
    low, high = bounds
    if not tuning.LARGE_ROWS <= len(column) <= high - low + 1 <= 8 * len(column):
        return False
    seen = np.zeros(high - low + 1, dtype=bool)
    for chunk in get_chunks(len(column)):
        seen[np.subtract(column[chunk], low, dtype=np.int64)] = True
        if not chunk.start and np.count_nonzero(seen) < len(column[chunk]):
            return False
    return np.count_nonzero(seen) == len(column)


def _sort_unique_in_halves(keys: np.ndarray, executor: ChunkExecutor) -> np.ndarray:
    middle = len(keys) // 2
    keys.partition(middle)
    executor(lambda chunk: keys[chunk].sort(), [slice(middle), slice(middle, None)])
    return deduplicate_sorted(keys)


def deduplicate_sorted(keys: np.ndarray) -> np.ndarray:
    """Move the distinct values of the sorted `keys` to the front in place, and return that prefix."""
    unique_count = 0
    for chunk in get_chunks(len(keys)):
        values = keys[chunk]
        starts = mark_run_starts(values)
        starts[0] = not unique_count or values[0] != keys[unique_count - 1]
        count = int(np.count_nonzero(starts))
        if unique_count < chunk.start or count < len(values):
            keys[unique_count : unique_count + count] = values.compress(starts)
        unique_count += count
    return keys[:unique_count]
