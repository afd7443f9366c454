"""Buffers that one process lends to another without a copy. A pool serves one tenant, and no other ever maps it."""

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
_MAPPINGS = 8  # that a borrower keeps for reuse, since mapping a buffer's pages again costs as much as copying them
_unwanted = queue.SimpleQueue[tuple[int, mmap.mmap]]()  # safe to use from a finalizer


class Loan(NamedTuple):
    """Part of a shared segment. The borrower gives `id` back when it has no view of that part left."""

    id: int
    segment: str
    offset: int
    size: int


class _Segment(NamedTuple):
    name: str
    descriptor: int
    size: int


class SharedPool(BufferPool):
    """A pool whose large buffers are anonymous files. A lent buffer is not reused until it has been given back.

    Each file takes descriptors. So once it has many, a new buffer is private unless it has `always_shared_from` bytes.
    """

    max_idle_buffers = _MAPPINGS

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
        """Return what to put in a message for these bytes, and the descriptor to send with it."""
        if (found := self.locate(data)) is None:
            return pickle.PickleBuffer(data), NO_DESCRIPTOR
        (segment, offset), id = found, next(self._ids)
        self._loans[id] = memoryview(data)
        return Loan(id, segment.name, offset, len(data)), segment.descriptor

    def take_back(self, id: int) -> None:
        self._loans.pop(id, None)

    def take_back_all(self) -> None:
        self._loans.clear()

    def _destroy(self, address: int, mapping: mmap.mmap) -> None:
        _unwanted.put((self._segments.pop(address).descriptor, mapping))


class Borrower:
    """`give_back` is called with a loan's id, on any thread and even from the garbage collector."""

    def __init__(self, give_back: Callable[[int], None]) -> None:
        self._give_back = give_back
        self._mappings: LRUCache[str, mmap.mmap] = LRUCache(_MAPPINGS)
        self._lock = threading.Lock()

    def forget(self, keeping: int = 0) -> None:
        while len(self._mappings) > keeping:
            _unwanted.put((NO_DESCRIPTOR, self._mappings.popitem()[1]))

    def borrow(self, lent: Any, descriptor: int) -> memoryview:
        """Return the bytes that `SharedPool.lend` described, and close the descriptor."""
        if type(lent) is not Loan:
            return memoryview(lent)
        try:
            if descriptor == NO_DESCRIPTOR:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            with self._lock:
                if (mapping := self._mappings.get(lent.segment)) is None:
                    self.forget(keeping=_MAPPINGS - 1)
                    mapping = self._mappings[lent.segment] = mmap.mmap(descriptor, 0)
        except OSError:
            self._give_back(lent.id)
            raise
        finally:
            if descriptor != NO_DESCRIPTOR:
                os.close(descriptor)
        # The memoryview stops NumPy from collapsing chains of bases, so every view keeps `array` itself alive.
        array = np.frombuffer(mapping, np.uint8, lent.size, lent.offset)
        weakref.finalize(array, self._give_back, lent.id).atexit = False
        return array.data


def start_freeing() -> None:
    """Start the thread that frees this process's segments. A gigabyte takes it a quarter of a second."""

    def free() -> None:
        while True:
            descriptor, mapping = _unwanted.get()
            if descriptor != NO_DESCRIPTOR:
                os.ftruncate(descriptor, 0)  # this frees the pages, even though the borrower may still map them
                os.close(descriptor)
            del mapping

    threading.Thread(target=free, name="tensord-freeing", daemon=True).start()


def _anonymous_file() -> int:
    """Neither kind lies in /dev/shm, which a container limits to 64 MiB."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("tensord")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
