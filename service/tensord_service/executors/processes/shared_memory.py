"""Shared-memory buffers, which one process lends to another without a copy.

Each pool serves one tenant, so no worker process ever maps a buffer that has held another tenant's data.
"""

import errno
import itertools
import math
import mmap
import os
import pickle
import queue
import secrets
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from tensord.spec.buffers import SMALLEST_POOLED, BufferPool
from tensord.spec.dtypes import Array
from tensord_service.executors.processes.channel import NO_DESCRIPTOR

_MANY_SEGMENTS = 24
_CACHED_MAPPINGS = 8  # a borrower keeps these, since mapping a buffer's pages again costs as much as copying them
_to_free = queue.SimpleQueue[tuple[int, mmap.mmap]]()  # safe to use from a finalizer


class Loan(NamedTuple):
    """Part of a shared segment that has been lent. The borrower returns `id` once it has no view of that part left."""

    id: int
    segment: str
    offset: int
    size: int


class _Segment(NamedTuple):
    name: str
    descriptor: int
    size: int


class SharedPool(BufferPool):
    """A pool whose large buffers are anonymous files. A lent buffer is not reused until its loan has ended.

    Each file uses up descriptors. Once the pool has many, a new buffer is therefore private memory, unless it has at
    least `always_shared_from` bytes.
    """

    max_idle_buffers = _CACHED_MAPPINGS

    def __init__(self, limit: int, always_shared_from: float = math.inf) -> None:
        super().__init__(limit)
        self._always_shared_from = always_shared_from
        self._segments: dict[int, _Segment] = {}  # by address
        self._loans: dict[int, memoryview] = {}
        self._ids = itertools.count()

    @property
    def lent_bytes(self) -> int:
        return sum(map(len, list(self._loans.values())))

    def new_buffer(self, size: int) -> Array:
        if len(self._segments) >= _MANY_SEGMENTS and size < self._always_shared_from:
            return super().new_buffer(size)
        descriptor = NO_DESCRIPTOR
        try:
            descriptor = _anonymous_file()
            os.ftruncate(descriptor, size)
            mapping = mmap.mmap(descriptor, size)
        except OSError:  # a limit on descriptors or on the size of files; the bytes then travel inside the message
            if descriptor != NO_DESCRIPTOR:
                os.close(descriptor)
            return super().new_buffer(size)
        buffer = np.frombuffer(mapping, np.uint8)
        self._segments[buffer.ctypes.data] = _Segment(secrets.token_hex(8), descriptor, size)
        weakref.finalize(buffer, self._destroy, buffer.ctypes.data, mapping).atexit = False
        return buffer

    def locate(self, data: bytes | memoryview) -> tuple[_Segment, int] | None:
        """Return the segment that holds these bytes, and their offset in it."""
        if len(data) >= SMALLEST_POOLED:
            address = np.frombuffer(data, np.uint8).ctypes.data
            for start, segment in list(self._segments.items()):
                if start <= address < start + segment.size:
                    return segment, address - start
        return None

    def lend(self, data: bytes | memoryview) -> tuple[Any, int]:
        """Return a loan of these bytes and the descriptor to send with it.

        Bytes that are not shared are sent by value.
        """
        if (location := self.locate(data)) is None:
            return pickle.PickleBuffer(data), NO_DESCRIPTOR
        (segment, offset), id = location, next(self._ids)
        self._loans[id] = memoryview(data)
        return Loan(id, segment.name, offset, len(data)), segment.descriptor

    def end_loan(self, id: int) -> None:
        self._loans.pop(id, None)

    def end_all_loans(self) -> None:
        self._loans.clear()

    def _destroy(self, address: int, mapping: mmap.mmap) -> None:
        _to_free.put((self._segments.pop(address).descriptor, mapping))


class Borrower:
    """Maps the buffers that another process lends.

    `on_return` is called with a loan's id once its last view is gone. That can happen on any thread, and inside the
    garbage collector.
    """

    def __init__(self, on_return: Callable[[int], None]) -> None:
        self._on_return = on_return
        self._mappings: LRUCache[str, mmap.mmap] = LRUCache(_CACHED_MAPPINGS)
        self._lock = threading.Lock()

    def unmap(self, keep: int = 0) -> None:
        """Drop the least recently used mappings, until `keep` are left."""
        while len(self._mappings) > keep:
            _to_free.put((NO_DESCRIPTOR, self._mappings.popitem()[1]))

    def borrow(self, loan: Any, descriptor: int) -> memoryview:
        """Return the bytes that `SharedPool.lend` described, and close the descriptor."""
        if type(loan) is not Loan:
            return memoryview(loan)
        try:
            if descriptor == NO_DESCRIPTOR:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            with self._lock:
                if (mapping := self._mappings.get(loan.segment)) is None:
                    self.unmap(keep=_CACHED_MAPPINGS - 1)
                    mapping = self._mappings[loan.segment] = mmap.mmap(descriptor, 0)
        except OSError:
            self._on_return(loan.id)
            raise
        finally:
            if descriptor != NO_DESCRIPTOR:
                os.close(descriptor)
        # The memoryview stops NumPy from collapsing chains of bases, so every view keeps `array` itself alive.
        array = np.frombuffer(mapping, np.uint8, loan.size, loan.offset)
        weakref.finalize(array, self._on_return, loan.id).atexit = False
        return array.data


def start_freeing_thread() -> None:
    """Start the thread that frees this process's segments, since freeing a gigabyte takes a quarter of a second."""

    def free() -> None:
        while True:
            descriptor, mapping = _to_free.get()
            if descriptor != NO_DESCRIPTOR:
                os.ftruncate(descriptor, 0)  # this frees the pages, even though the borrower may still map them
                os.close(descriptor)
            del mapping

    threading.Thread(target=free, name="tensord-freeing", daemon=True).start()


def _anonymous_file() -> int:
    """Create a file with no name. It is never in /dev/shm, which a container limits to 64 MiB."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tensord")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
