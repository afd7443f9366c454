"""The queue. A request claims so much of each resource, and waits until all of that is free.

Tenants take turns. A claim that waits for a resource is not overtaken for it, except by small ones. A claim keeps its
memory while it waits for more, so claims could wait for each other for ever: then those that hold memory may overtake,
and if none of them can go, the youngest is sent away.
"""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import Future

from tensord.spec.errors import BusyError, QuotaError, TensordError
from tensord_service.scheduler.admission.claim import Claim, Needs
from tensord_service.scheduler.resources import Memory, Resource

_NEGLIGIBLE = 1 << 20
Bound = tuple[Resource, str | None]  # a tenant's quota of it, or with None its limit


class AdmissionQueue:
    def __init__(self, max_queue: int) -> None:
        self._max_queue, self._clock = max_queue, itertools.count()
        self._waiting: dict[Claim, Future[None]] = {}
        self._running: set[Claim] = set()
        self._last_turn = defaultdict[str, int](int)
        self._lock = threading.Lock()

    @property
    def counts(self) -> tuple[int, int]:
        """How many claims run, and how many wait."""
        return len(self._running), len(self._waiting)

    def new_claim(self, tenant: str) -> Claim:
        return Claim(tenant, next(self._clock))

    def request(self, claim: Claim, needs: Needs, *, is_small: bool) -> Future[None] | None:
        """Have the claim hold just this. Gives None if it does so at once, or else what to wait for."""
        with self._lock:
            claim.requested, claim.is_small = needs, is_small
            if not claim.shortfall() or ((is_small or not self._waiting) and not self._short_of(claim)):
                self._grant(claim)
                self._advance()
                return None
            self._running.discard(claim)
            self._hold(claim, {own: n for own, n in claim.granted.items() if own.is_held_while_waiting or own in needs})
            turn = self._waiting[claim] = Future()
            turn.set_running_or_notify_cancel()
            self._advance()
            if len(self._waiting) > self._max_queue:
                self._shorten()
            return turn

    def release(self, claim: Claim) -> None:
        with self._lock:
            self._waiting.pop(claim, None)
            self._running.discard(claim)
            self._hold(claim, {})
            self._advance()

    def stop_waiting(self, claim: Claim) -> None:
        with self._lock:
            self._waiting.pop(claim, None)

    def advance(self) -> None:
        """For when resident tensors may have gone."""
        if self._waiting:
            with self._lock:
                self._advance()

    def is_blocking(self, claim: Claim) -> bool:
        """Return whether a claim of another tenant waits for memory that this one holds."""
        with self._lock:
            others = [other for other in self._waiting if other.tenant != claim.tenant]
            awaited = {resource for other in others for resource, whose in self._short_of(other) if whose is None}
            return any(
                claim.granted.get(resource, 0) > _NEGLIGIBLE or (claim.has_pins and isinstance(resource, Memory))
                for resource in awaited
            )

    def require_within_quota(self, claim: Claim | None, tenant: str, memories: Iterable[Memory]) -> None:
        """After a program's results have been charged to its tenant. Its claim has no more to do with them."""
        with self._lock:
            for memory in memories:
                held = claim.granted.get(memory, 0) if claim else 0
                has_room = [memory.evict_to_fit(whose, -held, True, eventually=True) for whose in (tenant, None)]
                if (error := memory.shortage_error(tenant, 0)) or not all(has_room):
                    raise error or BusyError(f"{memory.name} is full now; try again")

    def _short_of(self, claim: Claim) -> list[Bound]:
        short: list[Bound] = []
        for resource, more in claim.shortfall():
            if resource.quota < resource.limit and not resource.evict_to_fit(claim.tenant, more, claim.is_small):
                return [(resource, claim.tenant)]  # which is no reason to hold up other tenants
            if not resource.evict_to_fit(None, more, claim.is_small):
                short.append((resource, None))
        return short

    def _hold(self, claim: Claim, needs: Needs) -> None:
        for sign, amounts in ((-1, claim.granted), (1, needs)):
            for resource, amount in amounts.items():
                resource.claimed += sign * amount
                resource.claimed_by[claim.tenant] += sign * amount
        claim.granted = needs

    def _grant(self, claim: Claim) -> None:
        grown = claim.shortfall()
        self._hold(claim, claim.requested)
        self._running.add(claim)
        for resource, _ in grown:
            if isinstance(resource, Memory):
                resource.reclaimer.trim(resource, max(resource.limit - resource.used(), 0))
        if grown and not claim.is_small:
            self._last_turn[claim.tenant] = next(self._clock)
        if turn := self._waiting.pop(claim, None):
            turn.set_result(None)

    def _in_turns(self) -> list[Claim]:
        places, counts = {}, Counter[tuple[str, bool]]()
        for claim in sorted(self._waiting, key=lambda claim: claim.age):
            counts[line := (claim.tenant, claim.is_small)] += 1
            places[claim] = counts[line], self._last_turn[claim.tenant]
        return sorted(places, key=places.__getitem__)

    def _advance(self) -> None:
        while self._waiting and (jammed := self._take_turns()) and (last := self._cause_of(jammed)):
            self._refuse(last, BusyError("the service's memory is full; try again"))

    def _take_turns(self) -> dict[Claim, list[Bound]]:
        """Grant what can be granted. Gives the claims that wait for what other waiting claims hold."""
        awaited, awaited_in_a_jam, jammed = set[Bound](), set[Bound](), dict[Claim, list[Bound]]()
        for claim in self._in_turns():
            bounds = {(own, whose) for own, _ in claim.shortfall() for whose in (None, claim.tenant)}
            if not claim.is_small and (
                bounds & awaited or (bounds & awaited_in_a_jam and not any(claim.granted.values()))
            ):
                continue
            if not (short := self._short_of(claim)):
                self._grant(claim)
            elif shortage := _shortage(claim):
                if error := self._final(claim, shortage):
                    self._refuse(claim, error)
            elif stuck := [bound for bound in short if not self._would_fit(claim, bound)]:
                awaited_in_a_jam.update(jammed.setdefault(claim, stuck))
            else:
                awaited.update(short)
        return {claim: stuck for claim, stuck in jammed.items() if not all(self._would_fit(claim, b) for b in stuck)}

    def _would_fit(self, claim: Claim, bound: Bound) -> bool:
        """If all the claims that run were to leave."""
        resource, whose = bound
        leaving = sum([other.granted.get(resource, 0) for other in self._running if whose in (None, other.tenant)])
        more = claim.requested[resource] - claim.granted.get(resource, 0) - leaving
        return resource.evict_to_fit(whose, more, claim.is_small, eventually=True)

    def _cause_of(self, jammed: dict[Claim, list[Bound]]) -> Claim | None:
        """The youngest of some claims that wait for nothing but each other."""
        for resource, whose in {bound for stuck in jammed.values() for bound in stuck}:
            holders = [
                claim for claim in self._waiting if claim.granted.get(resource) and whose in (None, claim.tenant)
            ]
            if holders and all(claim in jammed for claim in holders):
                return max(holders, key=lambda claim: claim.age)
        return None

    def _final(self, claim: Claim, shortage: TensordError) -> TensordError | None:
        """Resident tensors leave no room. But some may be there only for another request's sake."""
        whose = claim.tenant if isinstance(shortage, QuotaError) else None
        others = [own for own in (*self._running, *self._waiting) if own is not claim and whose in (None, own.tenant)]
        if any(own in self._running and (own.has_pins or not own.is_small) for own in others):
            return None
        return BusyError("the memory is full; try again") if any(own.has_pins for own in others) else shortage

    def _shorten(self) -> None:
        """The tenant with the longest line loses its youngest."""
        lengths = Counter([claim.tenant for claim in self._waiting])
        last = max(self._waiting, key=lambda claim: (lengths[claim.tenant], claim.age))
        self._refuse(last, BusyError(f"the queue is full, with {self._max_queue} requests; try again"))

    def _refuse(self, claim: Claim, error: TensordError) -> None:
        self._running.add(claim)  # until it leaves, and gives back what it holds
        self._waiting.pop(claim).set_exception(error)


def _shortage(claim: Claim) -> TensordError | None:
    found = [
        own.shortage_error(claim.tenant, claim.requested[own])
        for own, _ in claim.shortfall()
        if isinstance(own, Memory)
    ]
    return next(filter(None, found), None)
