"""A bitmap over the integer keys in `range(span)`, either flat or paged."""

import numpy as np

_BIT_MASKS = np.array([1 << bit for bit in range(8)], dtype=np.uint8)
_KEY_TO_BYTE_SHIFT, _BIT_INDEX_MASK = np.array(3), np.array(7)
# A page is one CPU cache line.
_PAGE_BYTES = 64
_KEY_TO_PAGE_SHIFT, _PAGE_TO_BYTE_SHIFT = np.array(9), np.array(6)
_PAGE_OFFSET_MASK = np.array(_PAGE_BYTES - 1)
# The page table's cost in bytes for each key of the span.
PAGED_BYTES_PER_KEY = 4 / (8 * _PAGE_BYTES)


class Bitmap:
    """A set of keys at one bit each. A paged bitmap allocates only the pages that hold a key.

    `reset_span` keeps the allocated memory, because the page faults of new memory are slow.
    """

    def __init__(self) -> None:
        self._bytes = np.zeros(0, dtype=np.uint8)
        self._used_bytes = 0
        # Maps a logical page to a page of `_bytes`. Page 0 stays empty, and stands for every unallocated page.
        self._page_table: np.ndarray | None = None

    def reset_span(self, span: int, is_paged: bool) -> None:
        self._bytes[: self._used_bytes] = 0
        self._used_bytes = 0
        self._page_table = np.zeros(span // (8 * _PAGE_BYTES) + 1, dtype=np.int32) if is_paged else None
        self._allocate_bytes(_PAGE_BYTES if is_paged else span // 8 + 1)

    def _allocate_bytes(self, byte_count: int) -> None:
        if self._used_bytes + byte_count > len(self._bytes):
            old_bytes, self._bytes = self._bytes, np.zeros(4 * self._used_bytes + 2 * byte_count, dtype=np.uint8)
            self._bytes[: self._used_bytes] = old_bytes[: self._used_bytes]
        self._used_bytes += byte_count

    def contains_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return a nonzero byte for each key that is present. The result is undefined outside the span."""
        offsets = keys >> _KEY_TO_BYTE_SHIFT
        if self._page_table is not None:
            offsets = _translate_offsets(offsets, self._page_table.take(keys >> _KEY_TO_PAGE_SHIFT, mode="clip"))
        bits = self._bytes.take(offsets, mode="clip")
        bits &= _BIT_MASKS.take(keys & _BIT_INDEX_MASK)
        return bits

    def add_keys(self, keys: np.ndarray) -> None:
        """Add `keys`, which must be distinct and absent."""
        offsets = keys >> _KEY_TO_BYTE_SHIFT
        if self._page_table is not None:
            offsets = _translate_offsets(offsets, self._allocate_pages(self._page_table, keys >> _KEY_TO_PAGE_SHIFT))
        # Addition sets a bit that is known to be clear, and `np.add.at` is much faster than `np.bitwise_or.at`.
        np.add.at(self._bytes, offsets, _BIT_MASKS.take(keys & _BIT_INDEX_MASK))

    def _allocate_pages(self, page_table: np.ndarray, pages: np.ndarray) -> np.ndarray:
        page_indices = page_table.take(pages)
        missing = (page_indices == 0).nonzero()[0]
        if len(missing):
            pages = pages.take(missing)
            page_table[pages] = missing
            new_pages = pages.compress(page_table.take(pages) == missing)
            first_page = self._used_bytes // _PAGE_BYTES
            page_table[new_pages] = np.arange(first_page, first_page + len(new_pages))
            self._allocate_bytes(len(new_pages) * _PAGE_BYTES)
            page_indices[missing] = page_table.take(pages)
        return page_indices


def _translate_offsets(offsets: np.ndarray, page_indices: np.ndarray) -> np.ndarray:
    offsets &= _PAGE_OFFSET_MASK
    offsets |= np.left_shift(page_indices, _PAGE_TO_BYTE_SHIFT, dtype=np.int64)
    return offsets
