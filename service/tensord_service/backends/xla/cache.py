"""A least-recently-used cache of executables, keyed by their graphs.

It limits their number, their memory and the process's memory mappings. XLA maps a few pages for each kernel of an
executable, and crashes when Linux refuses a mapping past `vm.max_map_count`.
"""

import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensord_service.container import default_memory_limit

CAPACITY = 256
_POLL_SECONDS = 0.02


@dataclass(eq=False)
class Entry:
    """A handle to an executable, which callers may keep. Eviction empties it, and `Cache.load` fills it again."""

    build: Callable[[], Any]
    size: int  # An estimate, in bytes.
    mappings: int = 0  # The number of mappings that the process gained during the build.
    value: Any = None
    building: threading.Lock = field(default_factory=threading.Lock)


class Cache:
    def __init__(self, capacity: int = CAPACITY, max_bytes: int | None = None) -> None:
        self._capacity = capacity
        self._max_bytes = max_bytes or default_memory_limit() // 8
        # This limit is for the whole process.
        self.max_mappings = int(_read_proc("sys/vm/max_map_count") or 65530) // 2
        self._entries = weakref.WeakValueDictionary[Hashable, Entry]()
        self._loaded = OrderedDict[Entry, None]()
        self._hits, self._misses, self._seconds = 0, 0, 0.0
        self._lock = threading.Lock()

    def entry(self, key: Hashable, create: Callable[[], Entry]) -> Entry:
        """Return the entry for a key, creating it if needed. This does not build its executable."""
        with self._lock:
            return self._entries.get(key) or self._entries.setdefault(key, create())

    def load(self, entry: Entry, check: Callable[[], None]) -> tuple[Any, float | None]:
        """Return the entry's value, and the seconds that building it took, or None for a hit.

        The build runs on the calling thread. Others that want the same entry wait for it, and one of them takes over
        if it fails. `check` raises if the caller has given up, which ends its wait and keeps it from starting a build.
        """
        while True:
            check()
            with self._lock:
                if entry in self._loaded:
                    self._hits += 1
                    self._loaded.move_to_end(entry)
                    return entry.value, None
                if entry.building.acquire(blocking=False):
                    break
            time.sleep(_POLL_SECONDS)

        try:
            built = self._build(entry)
        finally:
            entry.building.release()
        check()  # The entry stays cached, but a caller that has given up should not run it.
        return built

    def _build(self, entry: Entry) -> tuple[Any, float]:
        before, started = count_mappings(), time.perf_counter()
        value = entry.build()
        seconds, mappings = time.perf_counter() - started, count_mappings()

        with self._lock:
            self._misses, self._seconds = self._misses + 1, self._seconds + seconds
            entry.value, entry.mappings, self._loaded[entry] = value, max(mappings - before, 1), None
            size, evicted = sum([loaded.size for loaded in self._loaded]), []
            while len(self._loaded) > 1 and (
                len(self._loaded) > self._capacity or size > self._max_bytes or mappings > self.max_mappings
            ):
                oldest, _ = self._loaded.popitem(last=False)
                size, mappings = size - oldest.size, mappings - oldest.mappings
                evicted.append(oldest.value)  # It is freed outside the lock, since unloading code takes time.
                oldest.value = None
        return value, seconds

    def describe(self) -> dict[str, float]:
        with self._lock:
            counts = {"count": len(self._loaded), "capacity": self._capacity}
            return {**counts, "hits": self._hits, "misses": self._misses, "compile_seconds": self._seconds}

    def clear(self) -> None:
        with self._lock:
            while self._loaded:
                self._loaded.popitem()[0].value = None


def count_mappings() -> int:
    """Return the number of this process's memory mappings, or 0 on a system that does not limit them."""
    return _read_proc("self/maps").count(b"\n")


def _read_proc(name: str) -> bytes:
    try:
        return Path("/proc", name).read_bytes()
    except (FileNotFoundError, PermissionError):
        return b""
