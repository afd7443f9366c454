"""The admission queue. A request claims an amount of each resource, and waits until all of it is free.

Tenants are served round-robin. Only a small claim may overtake one that waits for the same resource.

A claim keeps its memory while it waits for more, so waiting claims can deadlock. In that case the claims that hold
memory may overtake too, and if none of them fits, the newest is refused.
"""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import Future

from tensord.spec.errors import BusyError, QuotaError, TensordError
from tensord_service.scheduler.admission.claim import Claim, Needs
from tensord_service.scheduler.resources import Memory, Resource

_NEGLIGIBLE_BYTES = 1 << 20
Limit = tuple[Resource, str | None]  # a tenant's quota of a resource, or with None the limit for all tenants


class AdmissionQueue:
    """The running and the waiting claims of all tenants. Any thread may call its methods."""

    def __init__(self, max_length: int) -> None:
        self._max_length, self._clock = max_length, itertools.count()
        self._waiting: dict[Claim, Future[None]] = {}
        self._running: set[Claim] = set()
        self._last_served = defaultdict[str, int](int)  # by tenant, a reading of the clock
        self._lock = threading.Lock()

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of running and of waiting claims."""
        return len(self._running), len(self._waiting)

    def new_claim(self, tenant: str) -> Claim:
        return Claim(tenant, next(self._clock))

    def request(self, claim: Claim, needs: Needs, *, is_small: bool) -> Future[None] | None:
        """Change a claim to exactly these amounts. Return None if they are granted at once, or else a future."""
        with self._lock:
            claim.requested, claim.is_small = needs, is_small
            if not claim.shortfall() or ((is_small or not self._waiting) and not self._exceeded_limits(claim)):
                self._grant(claim)
                self._advance()
                return None

            self._running.discard(claim)
            retained = {
                resource: amount
                for resource, amount in claim.granted.items()
                if resource.is_held_while_waiting or resource in needs
            }
            self._set_granted(claim, retained)
            future = self._waiting[claim] = Future()
            future.set_running_or_notify_cancel()
            self._advance()
            if len(self._waiting) > self._max_length:
                self._shed_load()
            return future

    def release(self, claim: Claim) -> None:
        """Remove a claim, and free all that it holds."""
        with self._lock:
            self._waiting.pop(claim, None)
            self._running.discard(claim)
            self._set_granted(claim, {})
            self._advance()

    def stop_waiting(self, claim: Claim) -> None:
        """Take a claim out of the queue. It keeps what it holds until it is released."""
        with self._lock:
            self._waiting.pop(claim, None)

    def advance(self) -> None:
        """Grant the waiting claims that fit now. Call this when resident tensors may have been freed."""
        if self._waiting:
            with self._lock:
                self._advance()

    def is_blocking(self, claim: Claim) -> bool:
        """Return whether a claim of another tenant waits for memory that this one holds."""
        with self._lock:
            limits = [self._exceeded_limits(other) for other in self._waiting if other.tenant != claim.tenant]
            awaited = {resource for resource, tenant in itertools.chain(*limits) if tenant is None}
            return any(
                claim.granted.get(resource, 0) > _NEGLIGIBLE_BYTES or (claim.has_pins and isinstance(resource, Memory))
                for resource in awaited
            )

    def require_within_quota(self, claim: Claim | None, tenant: str, memories: Iterable[Memory]) -> None:
        """Raise an error unless a tenant's resident tensors fit, now that a program's results are among them.

        The program's claim is left out, since it would count those results a second time.
        """
        with self._lock:
            for memory in memories:
                granted = claim.granted.get(memory, 0) if claim else 0
                fits = [memory.evict_to_fit(scope, -granted, True, eventually=True) for scope in (tenant, None)]
                if (error := memory.shortage_error(tenant, 0)) or not all(fits):
                    raise error or BusyError(f"{memory.name} is full now; try again")

    def _exceeded_limits(self, claim: Claim) -> list[Limit]:
        """Return the limits that granting a claim would exceed, even after evicting cached tensors."""
        exceeded: list[Limit] = []
        for resource, more in claim.shortfall():
            if resource.quota < resource.limit and not resource.evict_to_fit(claim.tenant, more, claim.is_small):
                return [(resource, claim.tenant)]  # a claim that waits for its own quota must not delay other tenants
            if not resource.evict_to_fit(None, more, claim.is_small):
                exceeded.append((resource, None))
        return exceeded

    def _set_granted(self, claim: Claim, needs: Needs) -> None:
        for sign, amounts in ((-1, claim.granted), (1, needs)):
            for resource, amount in amounts.items():
                resource.claimed += sign * amount
                resource.claimed_by[claim.tenant] += sign * amount
        claim.granted = needs

    def _grant(self, claim: Claim) -> None:
        growth = claim.shortfall()
        self._set_granted(claim, claim.requested)
        self._running.add(claim)
        for resource, _ in growth:
            if isinstance(resource, Memory):
                resource.reclaimer.trim(resource, max(resource.limit - resource.used(), 0))
        if growth and not claim.is_small:
            self._last_served[claim.tenant] = next(self._clock)
        if future := self._waiting.pop(claim, None):
            future.set_result(None)

    def _round_robin(self) -> list[Claim]:
        """Order the waiting claims: each tenant's oldest, then each one's second oldest, and so on.

        Within a round, the tenant that was served longest ago is first. Small and large claims are counted apart.
        """
        ranks, counts = {}, Counter[tuple[str, bool]]()
        for claim in sorted(self._waiting, key=lambda claim: claim.arrival):
            counts[group := (claim.tenant, claim.is_small)] += 1
            ranks[claim] = counts[group], self._last_served[claim.tenant]
        return sorted(ranks, key=ranks.__getitem__)

    def _advance(self) -> None:
        while self._waiting and (stuck := self._grant_waiting()) and (victim := self._deadlock_victim(stuck)):
            self._refuse(victim, BusyError("the service's memory is full; try again"))

    def _grant_waiting(self) -> dict[Claim, list[Limit]]:
        """Grant every claim that fits. Return the stuck ones, which wait for what other waiting claims hold."""
        awaited, awaited_by_stuck = set[Limit](), set[Limit]()
        stuck: dict[Claim, list[Limit]] = {}
        for claim in self._round_robin():
            limits = {(resource, scope) for resource, _ in claim.shortfall() for scope in (None, claim.tenant)}
            # A claim that holds something may overtake a stuck one, since finishing it could end the deadlock.
            would_overtake = limits & awaited or (limits & awaited_by_stuck and not any(claim.granted.values()))
            if would_overtake and not claim.is_small:
                continue

            if not (exceeded := self._exceeded_limits(claim)):
                self._grant(claim)
            elif shortage := _shortage_error(claim):
                if error := self._refusal(claim, shortage):
                    self._refuse(claim, error)
            elif blocking := [limit for limit in exceeded if not self._would_fit(claim, limit)]:
                stuck[claim] = blocking
                awaited_by_stuck.update(blocking)
            else:
                awaited.update(exceeded)
        return {
            claim: blocking
            for claim, blocking in stuck.items()
            if not all(self._would_fit(claim, limit) for limit in blocking)
        }

    def _would_fit(self, claim: Claim, limit: Limit) -> bool:
        """Return whether a claim would fit within a limit once all the running claims have been released."""
        resource, tenant = limit
        running = sum([other.granted.get(resource, 0) for other in self._running if tenant in (None, other.tenant)])
        more = claim.requested[resource] - claim.granted.get(resource, 0) - running
        return resource.evict_to_fit(tenant, more, claim.is_small, eventually=True)

    def _deadlock_victim(self, stuck: dict[Claim, list[Limit]]) -> Claim | None:
        """Return the newest of a set of claims that wait only for each other, if there is such a set."""
        for resource, tenant in {limit for blocking in stuck.values() for limit in blocking}:
            holders = [
                claim for claim in self._waiting if claim.granted.get(resource) and tenant in (None, claim.tenant)
            ]
            if holders and all(claim in stuck for claim in holders):
                return max(holders, key=lambda claim: claim.arrival)
        return None

    def _refusal(self, claim: Claim, shortage: TensordError) -> TensordError | None:
        """Return the error for a claim that resident tensors keep from fitting, or None if it should keep waiting.

        Some of those tensors may be resident only until another request ends.
        """
        tenant = claim.tenant if isinstance(shortage, QuotaError) else None
        claims = (*self._running, *self._waiting)
        others = [other for other in claims if other is not claim and tenant in (None, other.tenant)]
        if any(other in self._running and (other.has_pins or not other.is_small) for other in others):
            return None
        return BusyError("the memory is full; try again") if any(other.has_pins for other in others) else shortage

    def _shed_load(self) -> None:
        """Refuse the newest claim of the tenant that has the most claims waiting."""
        lengths = Counter([claim.tenant for claim in self._waiting])
        newest = max(self._waiting, key=lambda claim: (lengths[claim.tenant], claim.arrival))
        self._refuse(newest, BusyError(f"the queue is full, with {self._max_length} requests; try again"))

    def _refuse(self, claim: Claim, error: TensordError) -> None:
        self._running.add(claim)  # it still holds resources, and like a running claim will soon release them
        self._waiting.pop(claim).set_exception(error)


def _shortage_error(claim: Claim) -> TensordError | None:
    """Return the error for the first memory whose resident tensors alone keep a claim from fitting."""
    for resource, _ in claim.shortfall():
        if isinstance(resource, Memory) and (error := resource.shortage_error(claim.tenant, claim.requested[resource])):
            return error
    return None
