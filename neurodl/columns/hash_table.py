"""A vectorised open-addressing hash table, which looks up or inserts a whole batch of keys at a time.

A key is one or more int64 words, and a batch is one array per word. Collisions are resolved by quadratic
probing: each pass over the batch probes one slot per key, and only the keys that collided take another pass.
"""

import numpy as np

_GOLDEN_RATIO = np.array(0x9E3779B97F4A7C15 - 2**64, dtype=np.int64)
_HALF_WORD_BITS = np.array(32)
_EMPTY = -1
_NO_ROWS = np.empty(0, dtype=np.int64)
# Keys are rehashed in batches of this size, so that the temporary arrays stay in the CPU cache.
_REHASH_BATCH_SIZE = 2**16

# For each word of the key, an array with one entry per slot; and the id in each slot, if the table has ids.
type _Slots = tuple[list[np.ndarray], np.ndarray | None]


def hash_keys(words: list[np.ndarray], bits: int) -> np.ndarray:
    """Return a hash in `range(2**bits)` for each key."""
    hashes = words[0] * _GOLDEN_RATIO
    for word in words[1:]:
        hashes ^= hashes >> _HALF_WORD_BITS
        hashes += word
        hashes *= _GOLDEN_RATIO
    # Packed keys are regular enough to cluster after one round of mixing.
    hashes ^= hashes >> _HALF_WORD_BITS
    hashes *= _GOLDEN_RATIO
    unsigned = hashes.view(np.uint64)
    unsigned >>= np.uint64(64 - bits)
    return hashes


class HashTable:
    """A set of keys of `word_count` words. A key's first word must not be -1, which marks an empty slot.

    With `has_ids`, it also maps each key to an int32 id, and any thread may call `find_ids` while one thread
    calls `insert_keys`.
    """

    def __init__(self, word_count: int, has_ids: bool, key_count: int = 0) -> None:
        self.word_count, self.size = word_count, 0
        slot_count = 2 ** max((7 * key_count // 4).bit_length(), 8)
        other_words = (np.empty(slot_count, dtype=np.int64) for _ in range(1, word_count))
        ids = np.empty(slot_count, dtype=np.int32) if has_ids else None
        # One attribute, so that a concurrent reader sees either the old arrays or the new ones.
        self._slots: _Slots = [np.full(slot_count, _EMPTY), *other_words], ids

    def has_capacity(self, key_count: int) -> bool:
        return 5 * key_count <= 3 * len(self._slots[0][0])

    def clear_keys(self) -> None:
        self._slots[0][0].fill(_EMPTY)
        self.size = 0

    def contains_keys(self, words: list[np.ndarray]) -> np.ndarray:
        return _find_slots(self._slots[0], words)[0]

    def find_ids(self, words: list[np.ndarray]) -> np.ndarray:
        """Return the id of each key, or -1 for a key that is absent."""
        stored_words, ids = self._slots
        assert ids is not None
        is_present, slots = _find_slots(stored_words, words)
        return np.where(is_present, ids.take(slots), -1)

    def insert_keys(self, words: list[np.ndarray], new_ids: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return one row index for each key that was absent, and the id of every row (empty without ids).

        New keys get consecutive ids from `size`, in the order of those row indices, or else their `new_ids`.
        """
        if not self.has_capacity(key_count := self.size + len(words[0])):
            self._grow_table(key_count)
        stored_words, ids = self._slots
        first_words = stored_words[0]
        slot_claims = first_words if ids is None else ids
        final_slots = slots = hash_keys(words, len(first_words).bit_length() - 1)
        pending, probe_count, new_rows = None, 0, [_NO_ROWS]
        while True:
            slot_keys = first_words.take(slots)
            if len(rows := (slot_keys == _EMPTY).nonzero()[0]):
                # Each row writes its index to its empty slot. The row that reads its own index back gets the slot.
                claimed = slots.take(rows)
                slot_claims[claimed] = rows
                winning_rows = slot_claims.take(claimed).astype(np.int64, copy=False)
                inserted_rows = rows.compress(winning_rows == rows)
                new_rows.append(inserted_rows if pending is None else pending.take(inserted_rows))
                if ids is not None:
                    next_ids = np.arange(self.size, self.size + len(inserted_rows))
                    ids[slots.take(inserted_rows)] = next_ids if new_ids is None else new_ids.take(new_rows[-1])
                for stored, word in zip(stored_words[1:], words[1:], strict=True):
                    stored[claimed] = word.take(winning_rows)
                # The first word is written last, because it makes the slot visible to readers.
                slot_keys[rows] = first_words[claimed] = words[0].take(winning_rows)
                self.size += len(inserted_rows)
            retry_rows = (~_compare_keys(stored_words, slot_keys, slots, words)).nonzero()[0]
            if not len(retry_rows):
                return np.concatenate(new_rows), _NO_ROWS if ids is None else ids.take(final_slots)
            probe_count += 1
            pending = retry_rows if pending is None else pending.take(retry_rows)
            words, slots = _advance_probes(words, slots, retry_rows, probe_count, len(first_words))
            if ids is not None:
                final_slots[pending] = slots

    def get_items(self) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Return all keys, in no particular order, and their ids."""
        stored_words, ids = self._slots
        used = (stored_words[0] != _EMPTY).nonzero()[0]
        return [word.take(used) for word in stored_words], None if ids is None else ids.take(used)

    def _grow_table(self, key_count: int) -> None:
        words, ids = self.get_items()
        # Rehashing is as slow as inserting, so a small table grows by a larger factor.
        larger = HashTable(self.word_count, ids is not None, key_count * (3 if key_count < 2**19 else 1))
        for start in range(0, self.size, _REHASH_BATCH_SIZE):
            batch = slice(start, start + _REHASH_BATCH_SIZE)
            larger.insert_keys([word[batch] for word in words], None if ids is None else ids[batch])
        self._slots = larger._slots


def _find_slots(stored_words: list[np.ndarray], words: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the keys that are present, and the last slot that was probed for each key."""
    first_words = stored_words[0]
    final_slots = slots = hash_keys(words, len(first_words).bit_length() - 1)
    slot_keys = first_words.take(slots)
    is_present = is_equal = _compare_keys(stored_words, slot_keys, slots, words)
    pending, probe_count = None, 0
    while len(retry_rows := ((slot_keys != _EMPTY) > is_equal).nonzero()[0]):
        probe_count += 1
        pending = retry_rows if pending is None else pending.take(retry_rows)
        words, slots = _advance_probes(words, slots, retry_rows, probe_count, len(first_words))
        slot_keys = first_words.take(slots)
        is_present[pending] = is_equal = _compare_keys(stored_words, slot_keys, slots, words)
        final_slots[pending] = slots
    return is_present, final_slots


def _compare_keys(
    stored_words: list[np.ndarray], slot_keys: np.ndarray, slots: np.ndarray, words: list[np.ndarray]
) -> np.ndarray:
    is_equal = slot_keys == words[0]
    for index in range(1, len(words)):
        is_equal &= stored_words[index].take(slots) == words[index]
    return is_equal


def _advance_probes(
    words: list[np.ndarray], slots: np.ndarray, rows: np.ndarray, probe_count: int, slot_count: int
) -> tuple[list[np.ndarray], np.ndarray]:
    slots = slots.take(rows)
    slots += probe_count
    slots &= slot_count - 1
    return [word.take(rows) for word in words], slots
