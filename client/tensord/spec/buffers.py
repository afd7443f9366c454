"""A bounded pool of large buffers. Reuse matters because a new buffer's page faults cost more than a pass over it."""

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
    """Return an uninitialized array that starts on a cache line and shares no cache line with another array."""
    padded = np.empty(count * dtype.itemsize + 2 * ALIGNMENT, np.uint8)
    return np.frombuffer(padded, dtype, count, -padded.ctypes.data % ALIGNMENT)


class BufferPool:
    """Hands out aligned byte arrays, and keeps up to `limit` bytes of idle ones for reuse.

    There is no release method. A buffer returns to the pool when the last array or memoryview of it is gone, including
    one that a socket holds, so it is never reused while something still reads it. A reused buffer still holds its
    previous contents, so the caller must overwrite all of it.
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
        """Return an uninitialized byte array of this size, reusing an idle buffer if one fits."""
        if size < SMALLEST_POOLED:
            return np.empty(size, np.uint8)  # malloc reuses these itself, and aligns them for every dtype
        capacity = _size_class(size)
        with self._lock:
            self._collect()
            index = next((i for i in reversed(range(len(self._idle))) if self._idle[i].size == capacity), None)
            buffer = None if index is None else self._idle.pop(index)
        self._try_collect()
        if buffer is None:
            buffer = self.new_buffer(capacity)
        # The memoryview stops NumPy from collapsing chains of bases, so every view keeps `array` itself alive.
        array = np.frombuffer(buffer.data, np.uint8, size)
        weakref.finalize(array, self._release, buffer).atexit = False
        return array

    def new_buffer(self, size: int) -> Array:
        """Return a buffer that is not pooled. Its pages take memory only once they are written."""
        return aligned_empty(size, uint8)  # NumPy asks Linux for huge pages

    def trim(self, limit: int) -> int:
        """Free idle buffers until they total at most `limit` bytes, and return the bytes that remain idle."""
        with self._lock:
            self._collect(limit)
        self._try_collect()
        return self.idle_bytes

    def close(self) -> None:
        """Free the idle buffers now, and each buffer that is in use when it returns."""
        with self._lock:
            self._limit = 0
            self._collect()

    def _release(self, buffer: Array) -> None:
        self._returned.append(buffer)
        self._try_collect()

    def _try_collect(self) -> None:
        # The garbage collector can return a buffer on a thread that holds the lock, so never wait for it.
        while self._returned and self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self, limit: float = math.inf) -> None:
        """Move returned buffers to the idle list, and free the oldest beyond the limits. Call with the lock held."""
        while self._returned:
            if (buffer := self._returned.popleft()).size <= self._limit:
                self._idle.append(buffer)
        excess = sum(map(len, self._idle)) - min(limit, self._limit)
        while excess > 0 or len(self._idle) > self.max_idle_buffers:
            excess -= self._idle.pop(0).size


# If set, the pool from which an op takes the buffer of a result that goes into the reply. A worker process sets one
# whose memory the API process can read, so that the reply needs no copy.
reply_pool: ContextVar[BufferPool | None] = ContextVar("reply pool", default=None)


def _size_class(size: int) -> int:
    """Round a size up by at most an eighth, so that similar sizes share buffers. Untouched pages cost nothing."""
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step
