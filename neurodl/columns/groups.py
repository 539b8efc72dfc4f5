"""Sorting and grouping of rows by a combined integer key, and expansion of (start, count) ranges to indices."""

from collections.abc import Iterator, Sequence

import numpy as np

from neurodl import tuning


def get_bounds(column: np.ndarray) -> tuple[int, int]:
    """Return the minimum and maximum of `column`, or (0, 0) if it is empty."""
    if not len(column):
        return 0, 0
    # On short arrays these take a fraction of the time of `min` and `max`.
    return column.item(column.argmin()), column.item(column.argmax())


def get_chunks(row_count: int) -> list[slice]:
    """Return slices of `CHUNK_ROWS` rows. Working by chunk avoids large temporary arrays and their page faults."""
    return [slice(start, start + tuning.CHUNK_ROWS) for start in range(0, row_count, tuning.CHUNK_ROWS)]


def mark_run_starts(sorted_keys: np.ndarray) -> np.ndarray:
    """Return a mask of the indices at which a run of equal values starts."""
    starts = np.empty(len(sorted_keys), dtype=bool)
    starts[:1] = True
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=starts[1:])
    return starts


def is_increasing(column: np.ndarray) -> bool:
    """Return whether `column` is strictly increasing."""
    if len(column) < 2:
        return True
    # A short prefix is enough to reject most unsorted columns.
    prefix = column[:32]
    return bool((prefix[:-1] < prefix[1:]).all() and (column[:-1] < column[1:]).all())


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(starts[i], starts[i] + counts[i])` for all `i`."""
    ends = counts.cumsum()
    indices = (starts - ends + counts).repeat(counts)
    indices += np.arange(len(indices))
    return indices


def expand_ranges(starts: np.ndarray, counts: np.ndarray, chunk_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield arrays (i, index) for each index in the range (`starts[i]`, `counts[i]`), about `chunk_size` at a time."""
    ends = counts.cumsum()
    total = ends.item(-1)
    offsets = starts - ends
    offsets += counts
    boundaries = [len(counts)]
    if total > chunk_size + chunk_size // 2:
        end_rows = ends.searchsorted(np.arange(chunk_size, total, chunk_size)) + 1
        boundaries = list(dict.fromkeys([*end_rows.tolist(), len(counts)]))
    first_row = emitted_count = 0
    for end_row in boundaries:
        if pair_count := ends.item(end_row - 1) - emitted_count:
            # A pair's row is the number of rows that end before it. `repeat` is slower, and holds the GIL.
            chunk_ends = ends[first_row:end_row]
            rows = np.bincount(chunk_ends - emitted_count if emitted_count else chunk_ends)[:pair_count]
            rows[0] += first_row
            rows.cumsum(out=rows)
            indices = offsets.take(rows)
            indices += np.arange(emitted_count, emitted_count + pair_count)
            yield rows, indices
        first_row, emitted_count = end_row, emitted_count + pair_count


def argsort_rows(columns: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    """Return the indices that stably sort the rows in lexicographic order of their codes."""
    return _sort_keys(*_combine_columns(columns, row_count))[1]


def group_rows(columns: Sequence[np.ndarray], row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's group id, and each group's first row. Groups are the distinct rows, in sorted order."""
    return _group_keys(*_combine_columns(columns, row_count))


def _combine_columns(columns: Sequence[np.ndarray], row_count: int) -> tuple[np.ndarray, int]:
    """Return one key per row that sorts as the row does, and a `span` such that all keys are in `range(span)`."""
    keys, span = np.zeros(row_count, dtype=np.int64), 1
    for column in columns:
        low, high = get_bounds(column)
        if span * (high - low + 1) >= 2**63:
            keys, first_rows = _group_keys(keys, span)
            span = len(first_rows)
        if span * (high - low + 1) >= 2**63:
            order = column.argsort()
            ranks = mark_run_starts(column[order]).cumsum() - 1
            column, low, high = np.empty(row_count, dtype=np.int64), 0, ranks.item(-1)
            column[order] = ranks
        keys *= high - low + 1
        keys += column
        keys -= low
        span *= high - low + 1
    return keys, span


def _sort_keys(keys: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted keys and their original indices, overwriting `keys`."""
    row_bits = len(keys).bit_length()
    if span << row_bits >= 2**63:
        order = keys.argsort(kind="stable")
        return keys[order], order
    # `sort` is several times as fast as `argsort`, so the row index is stored in the key's low bits.
    keys <<= row_bits
    keys |= np.arange(len(keys))
    keys.sort()
    order = keys & ((1 << row_bits) - 1)
    keys >>= row_bits
    return keys, order


def _group_keys(keys: np.ndarray, span: int) -> tuple[np.ndarray, np.ndarray]:
    row_count = len(keys)
    if span <= row_count:
        first_row_by_key, chunks = np.full(span, row_count), get_chunks(row_count)
        for chunk in chunks:
            np.minimum.at(first_row_by_key, keys[chunk], np.arange(chunk.start, min(chunk.stop, row_count)))
        is_used = first_row_by_key < row_count
        group_id_by_key = is_used.cumsum() - 1
        for chunk in chunks:
            keys[chunk] = group_id_by_key.take(keys[chunk])
        return keys, first_row_by_key[is_used]
    sorted_keys, order = _sort_keys(keys, span)
    starts = mark_run_starts(sorted_keys)
    group_ids = np.empty(row_count, dtype=np.int64)
    group_ids[order] = starts.cumsum() - 1
    return group_ids, order[starts]
