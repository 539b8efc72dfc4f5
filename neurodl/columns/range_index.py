"""A range index, which narrows the matches of a `JoinIndex` by upper and lower bounds on further columns.

The rows of each key are sorted by one column, on which binary search is exact. For each other column, the prefix
maxima and suffix minima trim both ends of a range. That removes most rows if the columns are correlated, as the two
ends of short intervals are. A hierarchy of zone maps (the minimum or maximum of each block) skips blocks in between.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np

from neurodl import tuning
from neurodl.columns.groups import argsort_rows, expand_ranges

# A column's sorted distinct values, and each row's rank among them.
type RankedColumn = tuple[np.ndarray, np.ndarray]
# A column index, the rank of the bound for each probing row, and whether it is an upper bound.
type RankBound = tuple[int, np.ndarray, bool]

# A block of a zone map covers 2**_FAN_OUT_BITS blocks of the level below.
_FAN_OUT_BITS = 3
# With more sorted keys than this for each search key, copying them to a list takes longer than the searches.
_MAX_KEYS_PER_SEARCH = 64


class RangeIndex:
    """Sorts on the column with the most distinct values among the first `candidate_count` of `columns`.

    `group_starts` comes from `JoinIndex.get_group_starts`. Rows outside `mask`, if it is given, never match.
    """

    def __init__(
        self, group_starts: np.ndarray, columns: Sequence[RankedColumn], candidate_count: int, mask: np.ndarray | None
    ) -> None:
        self._values, ranks = zip(*columns, strict=True)
        self._sort_column = max(range(candidate_count), key=lambda column: len(self._values[column]))
        # The sentinel is above every rank, so an excluded row sorts after the other rows of its key.
        self._sentinel_rank, self._has_excluded_rows = len(group_starts), mask is not None
        if mask is not None:
            ranks[self._sort_column][~mask] = self._sentinel_rank
        # Maps a position in this index to a position in the `JoinIndex`.
        self._order = argsort_rows([group_starts, ranks[self._sort_column]], len(group_starts))
        self._ranks = [values.take(self._order) for values in ranks]
        # The offset increases from key to key, so one binary search serves all keys.
        keys = [group_starts * (self._sentinel_rank + 1) + values for values in self._ranks]
        self._prefix_max = [np.maximum.accumulate(values) for values in keys]
        self._suffix_min = [np.minimum.accumulate(values[::-1])[::-1].copy() for values in keys]
        # By column, bound direction and level: the minimum or maximum rank in each block.
        self._zone_maps: dict[tuple[int, bool, int], np.ndarray] = {}

    def rank_bound(self, column: int, bound_values: np.ndarray, is_upper: bool, is_strict: bool) -> RankBound:
        """Convert `bound_values` to ranks `r`. A row meets an upper bound if its rank < r, and a lower one if >= r."""
        values = self._values[column]
        if values.dtype != bound_values.dtype and values.dtype.kind != "f":
            # NumPy would compare int64 with uint64 as floats.
            values, bound_values = values.astype(object), bound_values.astype(object)
        return column, _search_sorted(values, bound_values, "left" if is_upper == is_strict else "right"), is_upper

    def narrow_ranges(
        self, starts: np.ndarray, counts: np.ndarray, bounds: Sequence[RankBound]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the starts and ends of the subranges outside which no row satisfies `bounds`."""
        lows, highs, key_offsets = starts, starts + counts, starts * (self._sentinel_rank + 1)
        if self._has_excluded_rows:
            excluded_starts = self._prefix_max[self._sort_column].searchsorted(key_offsets + self._sentinel_rank)
            highs = np.minimum(highs, excluded_starts)
        for column, ranks, is_upper in bounds:
            keys = (self._suffix_min if is_upper else self._prefix_max)[column]
            ends = _search_sorted(keys, key_offsets + ranks)
            lows, highs = (lows, np.minimum(highs, ends)) if is_upper else (np.maximum(lows, ends), highs)
        return lows, np.maximum(lows, highs)

    def narrow_to_extreme(self, lows: np.ndarray, highs: np.ndarray, is_min: bool) -> tuple[np.ndarray, np.ndarray]:
        """Narrow each range to the rows that tie for the minimum or maximum of the sort column."""
        keys = self._prefix_max[self._sort_column]
        if is_min:
            return lows, np.minimum(highs, keys.searchsorted(keys.take(lows, mode="clip"), "right"))
        return np.maximum(lows, keys.searchsorted(keys.take(highs - 1, mode="clip"))).clip(max=highs), highs

    def iter_pairs(
        self, lows: np.ndarray, highs: np.ndarray, bounds: Sequence[RankBound]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield arrays (range id, `JoinIndex` position), skipping the blocks in which no row satisfies `bounds`."""
        bounds, counts = [bound for bound in bounds if bound[0] != self._sort_column], highs - lows
        has_long_ranges = bounds and counts.sum() >= 4 * tuning.RANGE_JOIN_FAN_OUT * len(counts)
        levels = (int(counts.max()).bit_length() - 1) // _FAN_OUT_BITS if has_long_ranges else 0
        return self._descend_zone_maps(np.arange(len(counts)), lows, highs, bounds, max(levels, 0))

    def _descend_zone_maps(
        self, rows: np.ndarray, lows: np.ndarray, highs: np.ndarray, bounds: Sequence[RankBound], level: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        shift = _FAN_OUT_BITS * level
        counts = (((highs - 1) >> shift) - (lows >> shift) + 1) * (lows < highs) if level else highs - lows
        for range_ids, blocks in expand_ranges(lows >> shift, counts, tuning.CHUNK_ROWS):
            if not level:
                yield rows.take(range_ids), self._order.take(blocks)
                continue
            for column, ranks, is_upper in bounds:
                extremes = self._get_zone_map(column, is_upper, level).take(blocks)
                selected = ((extremes < ranks.take(rows.take(range_ids))) == is_upper).nonzero()[0]
                range_ids, blocks = range_ids.take(selected), blocks.take(selected)
            if len(range_ids):
                starts = np.maximum(lows.take(range_ids), blocks << shift)
                stops = np.minimum(highs.take(range_ids), (blocks + 1) << shift)
                yield from self._descend_zone_maps(rows.take(range_ids), starts, stops, bounds, level - 1)

    def _get_zone_map(self, column: int, is_upper: bool, level: int) -> np.ndarray:
        if (column, is_upper, level) not in self._zone_maps:
            children = self._get_zone_map(column, is_upper, level - 1) if level > 1 else self._ranks[column]
            blocks = np.arange(0, len(children), 2**_FAN_OUT_BITS)
            extreme = np.minimum if is_upper else np.maximum
            self._zone_maps[column, is_upper, level] = extreme.reduceat(children, blocks)
        return self._zone_maps[column, is_upper, level]


def _search_sorted(
    sorted_keys: np.ndarray, search_keys: np.ndarray, side: Literal["left", "right"] = "left"
) -> np.ndarray:
    if sorted_keys.dtype == object and len(sorted_keys) <= _MAX_KEYS_PER_SEARCH * len(search_keys):
        # `bisect` compares Python objects about twice as fast as NumPy does.
        search = partial(bisect_left if side == "left" else bisect_right, sorted_keys.tolist())
        return np.fromiter(map(search, search_keys.tolist()), np.int64, len(search_keys))
    if len(sorted_keys) <= tuning.CHUNK_ROWS:
        return sorted_keys.searchsorted(search_keys, side)
    # With sorted keys, consecutive searches follow similar paths, which are still in the CPU cache.
    order, indices = search_keys.argsort(), np.empty(len(search_keys), dtype=np.int64)
    indices[order] = sorted_keys.searchsorted(search_keys.take(order), side)
    return indices
