"""A least-recently-used (LRU) cache with a limit in bytes, which `functools.lru_cache` does not offer."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

_MAX_BYTES = 2**28
# Each entry counts as at least this size, which limits a cache to 4,096 entries.
_MIN_ENTRY_BYTES = 2**16


class LruCache[Value]:
    """Thread-safe. A copy or a pickle of the cache is empty."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._byte_count, self._lock = 0, threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put_entry(self, key: Hashable, value: Value, byte_count: int = 0) -> None:
        """Store `value`, and evict the least recently used entries. The new entry is kept regardless of its size."""
        with self._lock:
            byte_count = max(byte_count, _MIN_ENTRY_BYTES)
            self._byte_count += byte_count - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, byte_count
            while self._byte_count > _MAX_BYTES and len(self._entries) > 1:
                self._byte_count -= self._entries.popitem(last=False)[1][1]

    def __reduce__(self) -> tuple[Any, ...]:
        return LruCache, ()
