"""The resources that requests compete for: memory and slots."""

from collections import Counter
from typing import Protocol

from tensord.spec.errors import BusyError, QuotaError, TensordError, TooLargeError
from tensord_service.dispatch.allocations import MemoryCounter

HEADROOM = 32 << 20  # small requests may exceed a memory's limit by this much, and a tenant's quota by half of it


class Resource:
    """Something countable that requests claim. There is `limit` of it in all, and one tenant may use `quota`.

    A method that takes a tenant is about that tenant and its quota, or with None about all tenants and the limit.
    """

    is_held_while_waiting = False  # whether a claim keeps its part of this while it waits for something else

    def __init__(self, name: str, limit: int, quota: int) -> None:
        self.name, self.limit, self.quota = name, limit, quota
        self.claimed, self.claimed_by = 0, Counter[str]()

    def used(self, tenant: str | None = None) -> int:
        return self.claimed if tenant is None else self.claimed_by[tenant]

    def evict_to_fit(self, tenant: str | None, more: int, is_small: bool, *, eventually: bool = False) -> bool:
        """Return whether `more` fits. Only a `Memory` has anything to evict."""
        return self.used(tenant) + more <= (self.limit if tenant is None else self.quota)


class Reclaimer(Protocol):
    """The owner of the cached tensors and idle buffers in a memory. A tenant of None stands for all tenants."""

    def evictable(self, memory: "Memory", tenant: str | None) -> int:
        """Return the bytes of the tensors that could be dropped now, and loaded again later."""

    def evict(self, memory: "Memory", tenant: str | None, size: int) -> None:
        """Drop up to this many bytes of evictable tensors. The memory may be freed only after this returns."""

    def idle_bytes(self, memory: "Memory") -> int: ...

    def trim(self, memory: "Memory", limit: int) -> None:
        """Free idle buffers until they take at most this many bytes."""


class Memory(Resource):
    """The memory of the host or of a GPU. Its usage is the claims plus the resident tensors, which outlive requests.

    Idle buffers do not count, since they are freed when a claim needs their memory.
    """

    is_held_while_waiting = True

    def __init__(self, name: str, limit: int, quota: int, reclaimer: Reclaimer) -> None:
        super().__init__(name, limit, quota)
        self.reclaimer, self.capacity = reclaimer, limit
        self.overhead = 0  # the worker processes' own memory, which counts against the limit but against no quota
        self._resident: dict[str, MemoryCounter] = {}

    def account(self, tenant: str) -> MemoryCounter:
        """Return the counter of the tenant's resident tensors."""
        return self._resident.get(tenant) or self._resident.setdefault(tenant, MemoryCounter())

    def resident(self, tenant: str | None = None) -> int:
        if tenant is not None:
            return self.account(tenant).live
        return self.overhead + sum([usage.live for usage in list(self._resident.values())])

    def used(self, tenant: str | None = None) -> int:
        return super().used(tenant) + self.resident(tenant)

    def evict_to_fit(self, tenant: str | None, more: int, is_small: bool, *, eventually: bool = False) -> bool:
        """Evict cached tensors if `more` bytes do not fit, and return whether they fit then.

        With `eventually`, tensors that could be evicted count as freed already.
        """
        bound = self.limit if tenant is None else self.quota
        if (excess := self.used(tenant) + more - bound) <= 0:
            return True

        self.reclaimer.evict(self, tenant, excess)
        if is_small:
            bound += HEADROOM if tenant is None else HEADROOM // 2
        if eventually:
            bound += self.reclaimer.evictable(self, tenant)
        return self.used(tenant) + more <= bound

    def assume_free(self, size: int) -> None:
        """Set the free bytes of a worker process's copy of the account to the figure that the scheduler has sent."""
        self.claimed = self.limit - self.resident() - size

    def free(self, tenant: str) -> int:
        return min(self.quota - self.used(tenant), self.limit - self.used())

    def require_possible(self, needed: int) -> None:
        """Raise `TooLargeError` if a request needs more than a tenant can ever have."""
        if needed > self.quota:
            bound_name = "the limit is" if self.quota == self.limit else "a tenant's quota is"
            detail = f"this request needs {needed} bytes of memory on {self.name}, and {bound_name} {self.quota}"
            raise TooLargeError(f"{detail}; do it in parts").with_fields(needed=needed, allowed=self.quota)

    def shortage_error(self, tenant: str, more: int) -> TensordError | None:
        """Return the error to raise if resident tensors alone keep `more` bytes from fitting, or else None."""
        if (needed := self.resident(tenant) - self.reclaimer.evictable(self, tenant) + more) > self.quota:
            return QuotaError(
                f"with what the tenant keeps on {self.name}, this request needs {needed} bytes, and its quota is "
                f"{self.quota}; release some tensors"
            ).with_fields(needed=needed, allowed=self.quota)
        if self.resident() - self.reclaimer.evictable(self, None) + more > self.limit:
            return BusyError(f"resident tensors leave less than {more} bytes free on {self.name}; try again later")
        return None
