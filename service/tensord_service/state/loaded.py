"""Stored tensors that are in memory. They count as their tenant's, and the one unused longest leaves first."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tensord_service.dispatch.tensor import Tensor
from tensord_service.state.storage.entries import Entry


class _Loaded(NamedTuple):
    tensor: Tensor
    entry: Entry  # whose lock keeps two requests from loading it twice
    memory: str


class Loaded:
    def __init__(self) -> None:
        self._tensors: OrderedDict[tuple[str, str], _Loaded] = OrderedDict()
        self._devices: set[str] = set()
        self._lock = threading.Lock()

    def find(self, entry: Entry, device: str) -> Tensor | None:
        with self._lock:
            if (found := self._tensors.get((entry.file, device))) is None:
                return None
            self._tensors.move_to_end((entry.file, device))
            return found.tensor

    def add(self, entry: Entry, tensor: Tensor, memory: str) -> None:
        with self._lock:
            if not entry.is_gone:
                self._devices.add(tensor.device)
                self._tensors[entry.file, tensor.device] = _Loaded(tensor, entry, memory)

    def drop(self, entries: Iterable[Entry]) -> None:
        """For versions that no name stands for any more."""
        with self._lock:
            dropped = [self._tensors.pop((entry.file, device), None) for entry in entries for device in self._devices]
        del dropped

    def evictable(self, memory: str, tenant: str | None) -> int:
        if not self._tensors:
            return 0
        with self._lock:
            return sum([self._tensors[key].entry.nbytes for key in self._unused(memory, tenant)])

    def evict(self, memory: str, tenant: str | None) -> bool:
        """Drop the tensor that has been unused longest, and return whether there was one."""
        with self._lock:
            key = next(self._unused(memory, tenant), None)
            return key is not None and self._tensors.pop(key) is not None

    def clear(self) -> None:
        with self._lock:
            self._tensors.clear()

    def _unused(self, memory: str, tenant: str | None) -> Iterator[tuple[str, str]]:
        """Dropping a tensor that a request is using would free nothing."""
        for key, loaded in self._tensors.items():
            if loaded.memory == memory and tenant in (None, loaded.entry.tenant) and not loaded.entry.users:
                yield key
