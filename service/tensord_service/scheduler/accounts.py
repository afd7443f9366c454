"""The memory accounts: one for the host, and one for each device that has memory of its own."""

from collections.abc import Iterable
from typing import Any

from tensord_service.backends.cluster import NAME as CLUSTER
from tensord_service.container import default_memory_limit
from tensord_service.scheduler.resources import Memory, Reclaimer
from tensord_service.settings import Settings

HOST = "cpu"


class MemoryAccounts(dict[str, Memory]):
    """The `Memory` of the host and of each device with its own memory, by the device's name."""

    def __init__(self, settings: Settings, reclaimer: Reclaimer) -> None:
        self.settings, self._reclaimer = settings, reclaimer
        self.host = self.open(HOST, int(settings.memory_limit or default_memory_limit()))

    def open(self, name: str, capacity: int) -> Memory:
        """Create or update a device's account, deriving its limit and its quota from the device's capacity."""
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
        """Add the memory usage to descriptions of devices. Each description comes with the name of its memory."""
        descriptions = []
        for entry, name in devices:
            memory = self[name]
            usage = {"used": memory.used(), "quota": memory.quota, "yours": memory.used(tenant)}
            pooled = {"pooled": memory.reclaimer.idle_bytes(memory)} if entry["name"] == HOST else {}
            descriptions.append({**entry, "memory": {**entry["memory"], "limit": memory.limit, **usage, **pooled}})
        return descriptions
