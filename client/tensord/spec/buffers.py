"""A bounded pool of large buffers. Page faults on a fresh buffer cost more than a scan of it."""

import math
import threading
import weakref
from collections import deque
from contextvars import ContextVar

import numpy as np

from tensord.spec.dtypes import Array, DType, uint8

ALIGNMENT = 64
SMALLEST_POOLED = 256 << 10


def aligned_empty(count: int, dtype: DType) -> Array:
    """An array that starts a cache line, and shares its last one with no other."""
    spare = np.empty(count * dtype.itemsize + 2 * ALIGNMENT, np.uint8)
    return np.frombuffer(spare, dtype, count, -spare.ctypes.data % ALIGNMENT)


class BufferPool:
    """Lends aligned byte arrays, and keeps at most `limit` bytes of idle ones.

    Nobody gives a buffer back. It returns by itself when the last array or memoryview of it is gone, a socket's
    included, so it cannot be lent while something still reads it. It holds what its last user wrote: fill all of it.
    """

    max_idle_buffers = math.inf

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: list[Array] = []  # oldest first
        self._returned: deque[Array] = deque()
        self._lock = threading.Lock()

    @property
    def idle_bytes(self) -> int:
        return sum(map(len, (*self._idle, *self._returned)))

    def take(self, size: int) -> Array:
        if size < SMALLEST_POOLED:
            return np.empty(size, np.uint8)  # malloc reuses these itself, and aligns them for every dtype
        capacity = _size_class(size)
        with self._lock:
            self._settle()
            found = next((i for i in reversed(range(len(self._idle))) if self._idle[i].size == capacity), None)
            block = None if found is None else self._idle.pop(found)
        self._try_to_settle()
        if block is None:
            block = self.new_buffer(capacity)
        # The memoryview stops NumPy from collapsing chains of bases, so every view keeps `lease` itself alive.
        lease = np.frombuffer(block.data, np.uint8, size)
        weakref.finalize(lease, self._give_back, block).atexit = False
        return lease

    def new_buffer(self, size: int) -> Array:
        """Return a buffer that is not pooled. Its pages take memory only once they are written."""
        return aligned_empty(size, uint8)  # NumPy asks Linux for huge pages

    def trim(self, limit: int) -> int:
        """Free idle buffers until they hold at most this much. Gives what they hold."""
        with self._lock:
            self._settle(limit)
        self._try_to_settle()
        return self.idle_bytes

    def close(self) -> None:
        """Free the idle buffers, and each lent one when it returns."""
        with self._lock:
            self._limit = 0
            self._settle()

    def _give_back(self, block: Array) -> None:
        self._returned.append(block)
        self._try_to_settle()

    def _try_to_settle(self) -> None:
        # The garbage collector can return a buffer on a thread that holds the lock, so never wait for it.
        while self._returned and self._lock.acquire(blocking=False):
            try:
                self._settle()
            finally:
                self._lock.release()

    def _settle(self, limit: float = math.inf) -> None:
        while self._returned:
            if (block := self._returned.popleft()).size <= self._limit:
                self._idle.append(block)
        excess = sum(map(len, self._idle)) - min(limit, self._limit)
        while excess > 0 or len(self._idle) > self.max_idle_buffers:
            excess -= self._idle.pop(0).size


# While an op computes a result that goes into the reply, this pool serves its buffers, if it is set. A worker process
# has one whose memory the API process can read, so that the reply needs no copy.
reply_pool: ContextVar[BufferPool | None] = ContextVar("reply pool", default=None)


def _size_class(size: int) -> int:
    """Round up by at most an eighth, so that near sizes share buffers. Pages that are never touched cost nothing."""
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step
