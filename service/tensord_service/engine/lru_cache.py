"""What is worth having again, for any thread. The entries that were used longest ago make room."""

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
        """`size` is about its bytes."""
        if size <= LIMIT:
            with self._lock:
                self._entries[key] = value, size

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
