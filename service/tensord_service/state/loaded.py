"""A cache of the stored tensors that have been loaded into memory. They count against their tenant's quota."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from tensord_service.dispatch.tensor import Tensor
from tensord_service.state.storage.entries import Entry


class _LoadedTensor(NamedTuple):
    tensor: Tensor
    entry: Entry  # kept alive, so that all requests share its `loading` lock
    memory: str


class LoadedTensors:
    """A least-recently-used cache. A pinned tensor is never evicted, since the request that reads it keeps it alive."""

    def __init__(self) -> None:
        self._tensors: OrderedDict[tuple[str, str], _LoadedTensor] = OrderedDict()  # by version and device
        self._devices: set[str] = set()
        self._pins = Counter[str]()  # by version
        self._evictable = Counter[tuple[str, str | None]]()  # bytes by memory and tenant; None totals all tenants
        self._lock = threading.Lock()

    def find(self, entry: Entry, device: str) -> Tensor | None:
        with self._lock:
            if (loaded := self._tensors.get((entry.version, device))) is None:
                return None
            self._tensors.move_to_end((entry.version, device))
            return loaded.tensor

    def add(self, entry: Entry, tensor: Tensor, memory: str) -> None:
        """Cache a tensor, unless its version is stale. The caller must have pinned the entry."""
        with self._lock:
            if not entry.is_stale:
                self._devices.add(tensor.device)
                self._tensors[entry.version, tensor.device] = _LoadedTensor(tensor, entry, memory)

    def pin(self, entries: Iterable[Entry], change: int = 1) -> None:
        """Note that one more request reads these versions, or with -1 that one has ended."""
        with self._lock:
            for entry in entries:
                copies = [self._tensors.get((entry.version, device)) for device in self._devices]
                self._count_evictable(copies, -1)
                self._pins[entry.version] += change
                if not self._pins[entry.version]:
                    del self._pins[entry.version]
                self._count_evictable(copies, 1)

    def drop(self, entries: Iterable[Entry]) -> None:
        """Remove versions that are stale."""
        with self._lock:
            dropped = [
                self._tensors.pop((entry.version, device), None) for entry in entries for device in self._devices
            ]
            self._count_evictable(dropped, -1)

    def evictable(self, memory: str, tenant: str | None) -> int:
        return self._evictable[memory, tenant]

    def evict(self, memory: str, tenant: str | None) -> bool:
        """Drop the tensor that has been unused longest, and return whether there was one."""
        with self._lock:
            for key, loaded in self._tensors.items():
                if loaded.memory == memory and tenant in (None, loaded.entry.tenant) and key[0] not in self._pins:
                    self._count_evictable([self._tensors.pop(key)], -1)
                    return True
        return False

    def clear(self) -> None:
        with self._lock:
            self._tensors.clear()
            self._evictable.clear()

    def _count_evictable(self, copies: Iterable[_LoadedTensor | None], sign: int) -> None:
        """Add the unpinned ones of these tensors to the evictable bytes, or with -1 subtract them."""
        for loaded in copies:
            if loaded and loaded.entry.version not in self._pins:
                for tenant in (loaded.entry.tenant, None):
                    self._evictable[loaded.memory, tenant] += sign * loaded.entry.nbytes
