"""Mixed-radix packing of a row into as few int64 words as the value ranges of its columns allow."""

from collections.abc import Sequence

import numpy as np

from neurodl.columns.groups import get_bounds

_WORD_LIMIT = 2**63


def _wrap_to_int64(value: int) -> np.ndarray:
    """Reduce `value` modulo 2**64. Intermediate results of packing may wrap, but the final key is exact."""
    return np.array((value + _WORD_LIMIT) % (2 * _WORD_LIMIT) - _WORD_LIMIT, dtype=np.int64)


class KeyPacking:
    """Packs rows whose columns lie within `bounds`, a (minimum, maximum) per column. Keys sort as the rows do."""

    def __init__(self, bounds: Sequence[tuple[int, int]]) -> None:
        self.bounds = bounds
        # The number of possible rows. If it is below 2**63, a key is a single word in `range(span)`.
        self.span = 1
        groups: list[list[int]] = []
        word_span = _WORD_LIMIT
        for column_index, (low, high) in enumerate(bounds):
            self.span *= high - low + 1
            word_span *= high - low + 1
            if word_span >= _WORD_LIMIT:
                groups.append([])
                word_span = high - low + 1
            groups[-1].append(column_index)
        self._word_layouts = [self._build_layout(group) for group in groups]
        # The first word must not be negative, so a zero word precedes a first column that needs all 64 bits.
        self._is_padded = not bounds or bounds[0][1] - bounds[0][0] >= _WORD_LIMIT
        self.word_count = len(groups) + self._is_padded

    def _build_layout(self, group: list[int]) -> tuple[int, list[tuple[int, np.ndarray]], np.ndarray]:
        offset, radixes = 0, []
        for column_index in group:
            low, high = self.bounds[column_index]
            offset = offset * (high - low + 1) + low
            radixes.append((column_index, _wrap_to_int64(high - low + 1)))
        return group[0], radixes[1:], _wrap_to_int64(offset)

    @staticmethod
    def from_columns(columns: Sequence[np.ndarray]) -> KeyPacking:
        return KeyPacking([get_bounds(column) for column in columns])

    def widen_to_cover(self, columns: Sequence[np.ndarray]) -> KeyPacking:
        """Return `self` if all rows are within its bounds, or else a packing that covers them with a margin."""
        for column, (low, high) in zip(columns, self.bounds, strict=True):
            if column.item(column.argmin()) < low or column.item(column.argmax()) > high:
                return KeyPacking(list(map(_widen_bounds, self.bounds, map(get_bounds, columns))))
        return self

    def add_margin(self) -> KeyPacking:
        """Return a packing with wider bounds on both sides, or `self` if that would need another word."""
        bounds = [_widen_bounds(old, (old[0] - (old[0] != 0), old[1] + 1)) for old in self.bounds]
        wider = KeyPacking(bounds) if all(low >= -_WORD_LIMIT and high < _WORD_LIMIT for low, high in bounds) else self
        return wider if wider.word_count == self.word_count else self

    def get_in_bounds_mask(self, columns: Sequence[np.ndarray]) -> np.ndarray | None:
        """Return a mask of the rows that are within the bounds, or None if all are."""
        mask = None
        for column, (low, high) in zip(columns, self.bounds, strict=True):
            if column.item(column.argmin()) < low or column.item(column.argmax()) > high:
                in_bounds = (column >= low) & (column <= high)
                mask = in_bounds if mask is None else mask & in_bounds
        return mask

    def pack_rows(self, columns: Sequence[np.ndarray], row_count: int) -> list[np.ndarray]:
        """Return one new int64 array for each word of the key. There is at least one word."""
        words = []
        for first, radixes, offset in self._word_layouts:
            word = columns[first].astype(np.int64)
            for column_index, radix in radixes:
                word *= radix
                word += columns[column_index]
            word -= offset
            words.append(word)
        return [np.zeros(row_count, dtype=np.int64), *words] if self._is_padded else words

    def unpack_keys(self, keys: np.ndarray) -> list[np.ndarray]:
        """Return the columns of single-word `keys`, overwriting `keys`. A column is int32 if its bounds allow."""
        columns = []
        for column_index in range(len(self.bounds) - 1, -1, -1):
            low, high = self.bounds[column_index]
            column = keys
            if column_index:
                keys = keys // (high - low + 1)
                column -= keys * (high - low + 1)
            if low:
                column += low
            columns.append(column.astype(np.int32) if low >= -(2**31) and high < 2**31 else column)
        return columns[::-1]


def _widen_bounds(old: tuple[int, int], new: tuple[int, int]) -> tuple[int, int]:
    # Geometric growth keeps the number of repackings logarithmic.
    margin = (old[1] - old[0]) // 2 + 16
    low = old[0] if new[0] >= old[0] else min(new[0], max(old[0] - margin, 0 if new[0] >= 0 else -_WORD_LIMIT))
    high = old[1] if new[1] <= old[1] else max(new[1], min(old[1] + margin, _WORD_LIMIT - 1))
    return low, high
