"""All that Dask holds on a worker. Chunks go to disk when memory is short; kept tensors stay on their devices."""

import contextlib
import itertools
import math
import shutil
import time
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any

import numpy as np
from distributed.spill import SpillBuffer

from tensord_service.backends.cluster.tasks import Bench
from tensord_service.cluster.remote.host import Done, Resident
from tensord_service.cluster.remote.payloads import Order
from tensord_service.scheduler.resources import Memory

_RETRY_SECONDS = 5


class Shelf(MutableMapping[Any, object]):
    def __init__(self, folder: Path, memory: Memory, disk: int) -> None:
        self._memory, self._pinned = memory, dict[Any, object]()
        self._folder, self._chunks = folder, SpillBuffer(str(folder), self._room(), disk)
        self.is_damaged = False  # once a chunk could not be read back
        self._failed_at = -math.inf

    def give_way(self) -> None:
        """To the programs that run here, and to what they keep. After the disk has refused, it waits a while."""
        fast = self._chunks.fast
        fast.n = self._room()
        while fast.total_weight > fast.n and time.monotonic() > self._failed_at + _RETRY_SECONDS:
            if self._chunks.evict() < 0:
                self._failed_at = time.monotonic()
        self._note_whether_full()

    def close(self) -> None:
        self._pinned.clear()
        self._chunks.fast.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def describe(self) -> dict[str, int]:
        return {"memory": int(self._chunks.fast.total_weight), "disk": self._chunks.spilled_total.disk}

    def _note_whether_full(self) -> None:
        Bench.here.is_full = self._chunks.fast.total_weight > self._chunks.fast.n + self._memory.limit // 8

    def _room(self) -> int:
        """The other half is for chunks on their way, and for the tasks that work on them."""
        return max(min(self._memory.limit // 2, self._memory.limit - self._memory.used()), 0)

    def __getitem__(self, key: Any) -> object:
        """A chunk that is read from the disk stays there, so no other need be written to make room for it."""
        if key in self._pinned:
            return self._pinned[key]
        if key in self._chunks.fast:
            return self._chunks.fast[key]
        try:
            return self._chunks.slow[key]
        except Exception:
            self.is_damaged |= key in self._chunks
            raise

    def __setitem__(self, key: Any, value: object) -> None:
        if isinstance(value, np.ndarray) and not value.flags.aligned:
            value = value.copy()  # as it came, after a message's header; or else each task would copy it
        (self._pinned if isinstance(value, Resident | Done | Order) else self._chunks)[key] = value
        self._note_whether_full()

    def __delitem__(self, key: Any) -> None:
        with contextlib.suppress(FileNotFoundError):
            del (self._pinned if key in self._pinned else self._chunks)[key]
        self._note_whether_full()

    def __contains__(self, key: object) -> bool:
        return key in self._pinned or key in self._chunks

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain(self._pinned, self._chunks)

    def __len__(self) -> int:
        return len(self._pinned) + len(self._chunks)
