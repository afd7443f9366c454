"""The memory accounts: one for the host, and one for each device that has memory of its own."""

from collections.abc import Iterable
from typing import Any

from tensord_service.backends.cluster import NAME as CLUSTER
from tensord_service.container import default_memory_limit
from tensord_service.scheduler.resources import Memory, Reclaimer
from tensord_service.settings import Settings

HOST = "cpu"


class MemoryAccounts(dict[str, Memory]):
    """Each account by its device's name. `reclaimer` has the tensors and the idle buffers that the accounts count."""

    def __init__(self, settings: Settings, reclaimer: Reclaimer) -> None:
        self.settings, self._reclaimer = settings, reclaimer
        self.host = self.open(HOST, int(settings.memory_limit or default_memory_limit()))

    def open(self, name: str, capacity: int) -> Memory:
        """Return a device's account, with the limit and the quota that follow from its present capacity."""
        settings, limit = self.settings, capacity
        quota: int | None = None
        if name == HOST:
            quota = settings.memory_quota
        elif name != CLUSTER:
            limit = min(int(settings.device_memory_limit or capacity * 9 // 10), capacity)
            quota = settings.device_memory_quota

        quota = settings.tenant_quota(limit, quota)
        memory = self.setdefault(name, Memory(name, limit, quota, self._reclaimer))
        memory.capacity, memory.limit, memory.quota = capacity, limit, quota
        return memory

    def add_usage(self, devices: Iterable[tuple[dict[str, Any], str]], tenant: str) -> list[dict[str, Any]]:
        """Add to each device's description the figures of the memory that is named beside it."""
        described = []
        for entry, name in devices:
            memory = self[name]
            used = {"used": memory.used(), "quota": memory.quota, "yours": memory.used(tenant)}
            pooled = {"pooled": memory.reclaimer.idle_bytes(memory)} if entry["name"] == HOST else {}
            described.append({**entry, "memory": {**entry["memory"], "limit": memory.limit, **used, **pooled}})
        return described
