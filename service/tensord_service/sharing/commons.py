"""All that a service's requests share."""

import secrets
import time
from typing import Any, NamedTuple

from tensord.spec.buffers import BufferPool
from tensord_service.backends import Device, installed
from tensord_service.backends.cpu.threads import usable_cores
from tensord_service.runtime.runner import Runner
from tensord_service.runtime.workers import Workers
from tensord_service.settings import Settings
from tensord_service.sharing.admission import Admission, Memory, Resource
from tensord_service.sharing.container import default_memory_limit
from tensord_service.sharing.leases import Leases
from tensord_service.sharing.loaded import Loaded
from tensord_service.sharing.receipts import Receipts
from tensord_service.storage.store import Store

DEFAULT_TENANT = "default"
IDLE_SECONDS = 10.0  # after which a card's pooled memory goes back
_SMALL_PLACES = 8


class Tenant(NamedTuple):
    name: str
    leases: Leases
    receipts: Receipts


class Commons:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.store = Store(settings.data_dir.expanduser(), lambda disk: settings.share(disk, settings.disk_quota))
        self.pool, self.loaded, self.admission = BufferPool(settings.pool_size), Loaded(), Admission(settings.max_queue)
        try:
            self.runner = Runner(installed.backends(self.pool, settings.threads))
            self.runner.modes.load_plug_ins()
        except BaseException:
            self.store.close()
            raise
        limit = int(settings.memory_limit or default_memory_limit())
        self.host = Memory("cpu", limit, settings.share(limit, settings.memory_quota), self.loaded.evict, self._trim)
        # Bodies that wait for their turn may not take all the memory that they will need to run.
        self.uploads = self._resource("uploads", max(limit // 2, 1))
        self.uploads.is_held_while_waiting = True
        self.places = self._resource("places", settings.max_running or usable_cores() + 2)
        self.small_places = self._resource("small places", _SMALL_PLACES)
        self.workers = Workers(settings.max_queue + self.places.limit + _SMALL_PLACES, settings.limits)
        self.is_stopping = False  # once the time for running requests is up
        self._homes: dict[str, Memory] = {"cpu": self.host}
        self._last_used: dict[Memory, float] = {}
        self._tenants: dict[str, Tenant] = {}
        self._start = secrets.token_urlsafe(6)

    def tenant(self, name: str) -> Tenant:
        if name not in self._tenants:
            leases = Leases(self.settings.lease_seconds, self.settings.max_refs, self._start)
            self._tenants.setdefault(name, Tenant(name, leases, Receipts()))
        return self._tenants[name]

    def home(self, device: str) -> Memory:
        """The memory that a device's tensors lie in."""
        if device in self._homes:
            return self._homes[device]
        found, settings = self.runner.device(device), self.settings
        if (capacity := found.capacity()) is None:
            return self._homes.setdefault(found.name, self.host)
        limit = min(int(settings.device_memory_limit or capacity * 9 // 10), capacity)
        quota = settings.share(limit, settings.device_memory_quota)
        # A card's pool gives way by itself when the card is full.
        return self._homes.setdefault(found.name, Memory(found.name, limit, quota, self.loaded.evict, lambda _: None))

    def memories(self) -> list[Memory]:
        return list(dict.fromkeys(list(self._homes.values())))

    def mark_used(self, memory: Memory) -> None:
        self._last_used[memory] = time.monotonic()

    def describe(self, device: Device, tenant: str) -> dict[str, Any]:
        entry, home = device.describe(), self.home(device.name)
        entry["memory"] |= {"limit": home.limit, "used": home.used(), "quota": home.quota, "yours": home.used(tenant)}
        return entry

    def tidy(self) -> None:
        """Every few seconds, on a thread."""
        for tenant in list(self._tenants.values()):
            tenant.leases.sweep()
        for memory in self.memories()[1:]:
            if not memory.claimed and time.monotonic() - self._last_used.get(memory, 0) >= IDLE_SECONDS:
                self.runner.device(memory.name).trim(0)

    def close(self) -> None:
        self.is_stopping = True
        self.workers.close()
        for tenant in self._tenants.values():
            tenant.leases.clear()
        self.loaded.clear()
        self.runner.close()
        self.pool.close()
        self.store.close()

    def _resource(self, name: str, limit: int) -> Resource:
        return Resource(name, limit, self.settings.share(limit))

    def _trim(self, limit: int) -> None:
        for name, home in list(self._homes.items()):
            if home is self.host:
                limit -= self.runner.device(name).trim(max(limit, 0))
