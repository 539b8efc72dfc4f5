"""Dictionary encoding of Arrow string columns, without a Python object for each occurrence of a text.

The bytes of a short text form a key of a few int64 words in a vectorised hash table. A chunk that contains a long
text is encoded with a Python dictionary instead.
"""

import numpy as np
import pyarrow as pa
from msgspec import Struct

from neurodl.columns.hash_table import HashTable
from neurodl.io.write.lines import PAD, gather_padded_slices
from neurodl.values.dictionary import ValueDictionary

_MAX_KEY_BYTES = 48
# The table grows as if every key of a batch were distinct, so large batches would waste memory.
_INSERT_BATCH_ROWS = 1 << 14


class TextLookup(Struct):
    """A chunk of `texts` with their keys, and their codes so far (-1 if unknown). A long text leaves both None."""

    texts: pa.Array
    keys: list[np.ndarray] | None = None
    codes: np.ndarray | None = None


class TextEncoder:
    """Any thread may call `look_up` while one thread calls `assign_codes`."""

    def __init__(self) -> None:
        self._table = HashTable(1, has_ids=True)
        self._long_texts = ValueDictionary()

    def look_up(self, texts: pa.Array) -> TextLookup:
        table = self._table
        _, offsets, data = texts.buffers()
        ends = np.frombuffer(offsets, "i8" if pa.types.is_large_string(texts.type) else "i4")
        ends = ends[texts.offset : texts.offset + len(texts) + 1]
        lengths = np.diff(ends)
        if (max_length := int(lengths.max())) > _MAX_KEY_BYTES:
            return TextLookup(texts)
        word_count = max(-(-max_length // 8), table.word_count)
        text = data[ends[0] : ends[-1]].to_pybytes() if max_length else b""
        matrix = gather_padded_slices(text, ends[:-1] - ends[0], lengths, 8 * word_count).view(np.int64)
        # Inversion makes the padding zero, so a key is widened by appending zero words.
        keys = [~word for word in matrix.T]
        if (keys[0] == -1).any():
            # The hash table reserves this word, which stands for eight NUL characters.
            return TextLookup(texts)
        codes = table.find_ids(keys) if word_count == table.word_count else np.full(len(texts), -1, dtype=np.int32)
        return TextLookup(texts, keys, codes)

    def assign_codes(self, lookup: TextLookup) -> np.ndarray:
        """Return each row's index in `get_texts()`. The indices of long texts are negative."""
        if lookup.keys is None or lookup.codes is None:
            return ~self._long_texts.intern_objects(lookup.texts.to_pylist()).astype(np.int32)
        if len(lookup.keys) > self._table.word_count:
            keys, codes = self._table.get_items()
            wider = HashTable(len(lookup.keys), has_ids=True)
            wider.insert_keys(_pad_keys(keys, wider.word_count), codes)
            self._table = wider
        new_rows = np.flatnonzero(lookup.codes < 0)
        for start in range(0, len(new_rows), _INSERT_BATCH_ROWS):
            rows = new_rows[start : start + _INSERT_BATCH_ROWS]
            keys = _pad_keys([word.take(rows) for word in lookup.keys], self._table.word_count)
            lookup.codes[rows] = self._table.insert_keys(keys)[1]
        return lookup.codes

    def get_texts(self) -> list[str | None]:
        """Return the text of each code. A short text appears twice if it also shared a chunk with a long one."""
        keys, codes = self._table.get_items()
        words = np.empty((self._table.size, len(keys)), dtype=np.int64)
        words[codes] = ~np.stack(keys, axis=1)
        matrix = words.view(np.uint8)
        used_mask = matrix != PAD
        ends = np.zeros(len(words) + 1, dtype=np.int64)
        np.cumsum(np.bitwise_count(used_mask.view(np.uint64)).sum(axis=1, dtype=np.int64), out=ends[1:])
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(matrix[used_mask])]
        short_texts = pa.Array.from_buffers(pa.large_string(), len(words), buffers).to_pylist()
        return short_texts + self._long_texts.get_objects(np.arange(len(self._long_texts))[::-1]).tolist()


def _pad_keys(keys: list[np.ndarray], word_count: int) -> list[np.ndarray]:
    return keys + [np.zeros_like(keys[0])] * (word_count - len(keys))
