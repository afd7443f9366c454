"""The resources that requests compete for: memory and slots."""

from collections import Counter
from typing import Protocol

from tensord.spec.errors import BusyError, QuotaError, TensordError, TooLargeError
from tensord_service.dispatch.allocations import MemoryCounter

HEADROOM = 32 << 20  # by which small claims may pass a memory's limit, and one tenant's by half that


class Resource:
    """There is `limit` of it, and one tenant may have `quota`."""

    is_held_while_waiting = False

    def __init__(self, name: str, limit: int, quota: int) -> None:
        self.name, self.limit, self.quota = name, limit, quota
        self.claimed, self.claimed_by = 0, Counter[str]()

    def used(self, tenant: str | None = None) -> int:
        return self.claimed if tenant is None else self.claimed_by[tenant]

    def evict_to_fit(self, tenant: str | None, more: int, is_small: bool, *, eventually: bool = False) -> bool:
        """In a tenant's quota, or with None in the limit."""
        return self.used(tenant) + more <= (self.limit if tenant is None else self.quota)


class Reclaimer(Protocol):
    """What has the tensors and buffers that a memory counts. With None for a tenant, a method is about all of them."""

    def evictable(self, memory: "Memory", tenant: str | None) -> int:
        """Return the bytes of the tensors that could be dropped now, and loaded again later."""

    def evict(self, memory: "Memory", tenant: str | None, size: int) -> None:
        """Drop this many bytes of those, as far as there are any. It may take effect later."""

    def idle_bytes(self, memory: "Memory") -> int: ...

    def trim(self, memory: "Memory", limit: int) -> None:
        """Leave at most this many bytes in idle buffers."""


class Memory(Resource):
    """The host's or a GPU's. Tensors that outlive a request count beside the claims, and idle buffers give way."""

    is_held_while_waiting = True

    def __init__(self, name: str, limit: int, quota: int, reclaimer: Reclaimer) -> None:
        super().__init__(name, limit, quota)
        self.reclaimer, self.capacity = reclaimer, limit
        self.overhead = 0  # of the worker processes; it counts against the limit, and against no quota
        self._resident: dict[str, MemoryCounter] = {}

    def account(self, tenant: str) -> MemoryCounter:
        return self._resident.get(tenant) or self._resident.setdefault(tenant, MemoryCounter())

    def resident(self, tenant: str | None = None) -> int:
        if tenant is not None:
            return self.account(tenant).live
        return self.overhead + sum([usage.live for usage in list(self._resident.values())])

    def used(self, tenant: str | None = None) -> int:
        return super().used(tenant) + self.resident(tenant)

    def evict_to_fit(self, tenant: str | None, more: int, is_small: bool, *, eventually: bool = False) -> bool:
        """If there is none, this evicts. With `eventually`, an eviction that has not yet happened counts too."""
        bound = self.limit if tenant is None else self.quota
        if (excess := self.used(tenant) + more - bound) <= 0:
            return True
        self.reclaimer.evict(self, tenant, excess)
        bound += 0 if not is_small else HEADROOM if tenant is None else HEADROOM // 2
        return self.used(tenant) + more - (self.reclaimer.evictable(self, tenant) if eventually else 0) <= bound

    def assume_free(self, size: int) -> None:
        """In a worker process: let `free` give what the scheduler has said, until this process keeps or frees more."""
        self.claimed = self.limit - self.resident() - size

    def free(self, tenant: str) -> int:
        return min(self.quota - self.used(tenant), self.limit - self.used())

    def require_possible(self, needed: int) -> None:
        if needed > self.quota:
            whose = "the limit is" if self.quota == self.limit else "a tenant's quota is"
            detail = f"this request needs {needed} bytes of memory on {self.name}, and {whose} {self.quota}"
            raise TooLargeError(f"{detail}; do it in parts").with_fields(needed=needed, allowed=self.quota)

    def shortage_error(self, tenant: str, more: int) -> TensordError | None:
        """Why `more` would not fit even if nothing else ran."""
        if (needed := self.resident(tenant) - self.reclaimer.evictable(self, tenant) + more) > self.quota:
            return QuotaError(
                f"with what the tenant keeps on {self.name}, this request needs {needed} bytes, and its quota is "
                f"{self.quota}; release some tensors"
            ).with_fields(needed=needed, allowed=self.quota)
        if self.resident() - self.reclaimer.evictable(self, None) + more > self.limit:
            return BusyError(f"resident tensors leave no room on {self.name} for {more} more bytes; try again later")
        return None
