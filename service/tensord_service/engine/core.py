"""All that a service's requests share."""

import contextlib
import secrets
import time
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from tensord.spec.buffers import BufferPool
from tensord.spec.errors import DeviceError, StartupError
from tensord_service.backends import Device, installed
from tensord_service.backends.cluster.backend import NAME as CLUSTER
from tensord_service.backends.cluster.spool import Spool
from tensord_service.container import default_memory_limit, usable_cores
from tensord_service.engine.recent import Recent
from tensord_service.engine.runner import Runner
from tensord_service.engine.workers import Workers
from tensord_service.scheduler.admission import Admission, Memory, Resource
from tensord_service.settings import Settings
from tensord_service.state.leases import Leases
from tensord_service.state.loaded import Loaded
from tensord_service.state.receipts import Receipts
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.store import Store

if TYPE_CHECKING:
    from tensord_service.backends.cluster.device import ClusterDevice
    from tensord_service.cluster.remote.routing import Router

DEFAULT_TENANT = "default"
IDLE_SECONDS = 10.0  # after which a card's pooled memory goes back
_SMALL_PLACES, _REMOTE_PLACES = 8, 256


class Tenant(NamedTuple):
    name: str
    leases: Leases
    receipts: Receipts


class Engine:
    """A worker has its own, with no store and no router."""

    def __init__(self, settings: Settings, *, is_worker: bool = False) -> None:
        self.settings = settings
        self.pool, self.loaded, self.admission = BufferPool(settings.pool_size), Loaded(), Admission(settings.max_queue)
        self.templates = Recent()
        self.router: Router | None = None
        with contextlib.ExitStack() as opened:
            if not is_worker:
                self.store = Store(
                    settings.data_dir.expanduser(), lambda disk: settings.share(disk, settings.disk_quota)
                )
                opened.callback(self.store.close)
            cluster = self._join(settings.scheduler, opened) if settings.scheduler else None
            self.runner = Runner(installed.backends(self.pool, settings.threads, cluster))
            self.plans = self.runner.plans
            self.runner.modes.load_plug_ins()
            if cluster:
                from tensord_service.cluster.remote import routing

                self.router = routing.Router(self, cluster.link, cluster.spool)
            self._opened = opened.pop_all()
        limit = int(settings.memory_limit or default_memory_limit())
        self.host = Memory("cpu", limit, settings.share(limit, settings.memory_quota), self.loaded.evict, self._trim)
        # Bodies that wait for their turn may not take all the memory that they will need to run.
        self.uploads = self._resource("uploads", max(limit // 2, 1))
        self.uploads.is_held_while_waiting = True
        self.places = self._resource("places", settings.max_running or usable_cores() + 2)
        self.small_places = self._resource("small places", _SMALL_PLACES)
        self.remote_places = self._resource("remote places", _REMOTE_PLACES)
        places = self.places.limit + _SMALL_PLACES + _REMOTE_PLACES * bool(cluster)
        self.workers = Workers(settings.max_queue + places, settings.limits)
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
        if (found := self.runner.device(device)).capacity() is None:
            return self._homes.setdefault(found.name, self.host)
        # A card's pool gives way by itself when the card is full.
        memory = Memory(found.name, *self._bounds(found), self.loaded.evict, lambda _: None)
        return self._homes.setdefault(found.name, memory)

    def resize(self, device: str) -> None:
        """Workers come and go."""
        memory = self.home(device)
        memory.limit, memory.quota = self._bounds(self.runner.device(device))

    def follow(self, policy: Mapping[str, Any]) -> None:
        """On a worker: take the API server's limits and quotas."""
        if policy != self.settings.policy:
            self.settings = settings = self.settings.model_copy(update=policy)
            self.host.quota = settings.share(self.host.limit, settings.memory_quota)
            for places in (self.places, self.small_places):
                places.quota = settings.share(places.limit)
            for memory in self.memories()[1:]:
                self.resize(memory.name)

    def forget(self, entries: Collection[Entry]) -> None:
        """No name stands for these versions any more."""
        self.loaded.drop(entries)
        if self.router:
            self.router.sender.forget(entries)

    def memories(self) -> list[Memory]:
        return list(dict.fromkeys(list(self._homes.values())))

    def mark_used(self, memory: Memory) -> None:
        self._last_used[memory] = time.monotonic()

    def describe_all(self, tenant: str) -> list[dict[str, Any]]:
        """The devices that work here. It waits for each card."""
        described = []
        for device in self.runner.devices():
            with contextlib.suppress(DeviceError):  # such as a card that another program holds
                entry, home = device.describe(), self.home(device.name)
                if device.name == CLUSTER:
                    self.resize(CLUSTER)
                shares = {"limit": home.limit, "used": home.used(), "quota": home.quota, "yours": home.used(tenant)}
                described.append({**entry, "memory": entry["memory"] | shares})
        return described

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
        self._opened.close()

    def _join(self, scheduler: str, opened: contextlib.ExitStack) -> "ClusterDevice":
        try:
            from tensord_service.backends.cluster.device import ClusterDevice
            from tensord_service.backends.cluster.link import Link
        except ModuleNotFoundError as error:
            advice = "in tensord's checkout run: pip install '.[cluster]'"
            raise StartupError(f"--scheduler needs the package {error.name}; {advice}") from None
        settings = self.settings
        opened.callback((link := Link(scheduler, settings.cluster_tls)).close)
        return ClusterDevice(link, Spool(settings.data_dir.expanduser() / "spool", self.store.lend), settings)

    def _bounds(self, device: Device) -> tuple[int, int]:
        """A memory's limit, and a tenant's quota."""
        capacity, settings = device.capacity() or 0, self.settings
        if device.name == CLUSTER:
            return capacity, settings.share(capacity)
        limit = min(int(settings.device_memory_limit or capacity * 9 // 10), capacity)
        return limit, settings.share(limit, settings.device_memory_quota)

    def _resource(self, name: str, limit: int) -> Resource:
        return Resource(name, limit, self.settings.share(limit))

    def _trim(self, limit: int) -> None:
        for name, home in list(self._homes.items()):
            if home is self.host:
                limit -= self.runner.device(name).trim(max(limit, 0))
