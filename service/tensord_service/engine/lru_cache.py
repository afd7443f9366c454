"""A thread-safe cache of at most `LIMIT` bytes, which evicts the least recently used entries first."""

import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

from cachetools import LRUCache

LIMIT = 64 << 20


class LruCache:
    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(LIMIT, itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries.get(key, (None,))[0]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        """Cache a value that takes about `size` bytes, unless it is too large for the whole cache."""
        if size <= LIMIT:
            with self._lock:
                self._entries[key] = value, size

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
