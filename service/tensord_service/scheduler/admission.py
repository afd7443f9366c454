"""The queue. A request claims so much of each resource, and waits until all of that is free.

Tenants take turns. A claim that waits for a resource is not overtaken for it, except by small ones. A claim keeps its
memory while it waits for more, so claims could wait for each other for ever: then those that hold memory may overtake,
and if none of them can go, the youngest is sent away.
"""

import itertools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future

from tensord.spec.errors import BusyError, QuotaError, TensordError, TooLargeError
from tensord_service.dispatch.allocations import Usage

HEADROOM = 32 << 20  # by which small claims may pass a memory's limit, and one tenant's by half that


class Resource:
    """There is `limit` of it, and one tenant may have `quota`."""

    is_held_while_waiting = False

    def __init__(self, name: str, limit: int, quota: int) -> None:
        self.name, self.limit, self.quota = name, limit, quota
        self.claimed, self.claimed_by = 0, Counter[str]()

    def used(self, tenant: str | None = None) -> int:
        return self.claimed if tenant is None else self.claimed_by[tenant]

    def has_room(self, tenant: str | None, more: int, is_small: bool) -> bool:
        """In a tenant's quota, or with None in the limit."""
        return self.used(tenant) + more <= (self.limit if tenant is None else self.quota)


class Memory(Resource):
    """The host's or a card's. Tensors that outlive a request count beside the claims, and idle buffers give way.

    `evict` lets go of one tensor that can be loaded again, if there is one. `trim` leaves at most so many idle bytes.
    """

    is_held_while_waiting = True

    def __init__(
        self, name: str, limit: int, quota: int, evict: Callable[[str, str | None], bool], trim: Callable[[int], None]
    ) -> None:
        super().__init__(name, limit, quota)
        self._evict, self.trim = evict, trim
        self._resident: dict[str, Usage] = {}

    def account(self, tenant: str) -> Usage:
        return self._resident.get(tenant) or self._resident.setdefault(tenant, Usage())

    def resident(self, tenant: str | None = None) -> int:
        return sum([own.live for own in list(self._resident.values())]) if tenant is None else self.account(tenant).live

    def used(self, tenant: str | None = None) -> int:
        return super().used(tenant) + self.resident(tenant)

    def has_room(self, tenant: str | None, more: int, is_small: bool) -> bool:
        while not super().has_room(tenant, more, is_small):
            if not self._evict(self.name, tenant):
                return is_small and super().has_room(tenant, more - (HEADROOM >> (tenant is not None)), is_small)
        return True

    def free(self, tenant: str) -> int:
        return min(self.quota - self.used(tenant), self.limit - self.used())

    def require_possible(self, needed: int) -> None:
        if needed > self.quota:
            whose = "the limit is" if self.quota == self.limit else "a tenant's quota is"
            detail = f"this request needs {needed} bytes of memory on {self.name}, and {whose} {self.quota}"
            raise TooLargeError(f"{detail}; do it in parts").having(needed=needed, allowed=self.quota)

    def shortage(self, tenant: str, more: int) -> TensordError | None:
        """Why `more` would not fit even if nothing else ran."""
        if (needed := self.resident(tenant) + more) > self.quota:
            return QuotaError(
                f"with what the tenant keeps on {self.name}, this request needs {needed} bytes, and its quota is "
                f"{self.quota}; release some tensors"
            ).having(needed=needed, allowed=self.quota)
        if self.resident() + more > self.limit:
            return BusyError(f"resident tensors leave no room on {self.name} for {more} more bytes; try again later")
        return None


Needs = Mapping[Resource, int]
Bound = tuple[Resource, str | None]  # a tenant's quota of it, or with None its limit


class Claim:
    def __init__(self, tenant: str, age: int) -> None:
        self.tenant, self.age, self.is_small = tenant, age, True
        self.has_pins = False  # whether its request keeps resident tensors from being freed
        self.held: Needs = {}
        self.wanted: Needs = {}

    def lacks(self) -> list[tuple[Resource, int]]:
        return [(own, more) for own, need in self.wanted.items() if (more := need - self.held.get(own, 0)) > 0]


class Admission:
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

    def ask(self, claim: Claim, needs: Needs, *, is_small: bool) -> Future[None] | None:
        """Have the claim hold just this. Gives None if it does so at once, or else what to wait for."""
        with self._lock:
            claim.wanted, claim.is_small = needs, is_small
            if not claim.lacks() or ((is_small or not self._waiting) and not self._short_of(claim)):
                self._grant(claim)
                self._advance()
                return None
            self._running.discard(claim)
            self._hold(claim, {own: n for own, n in claim.held.items() if own.is_held_while_waiting or own in needs})
            turn = self._waiting[claim] = Future()
            turn.set_running_or_notify_cancel()
            self._advance()
            if len(self._waiting) > self._max_queue:
                self._shorten()
            return turn

    def leave(self, claim: Claim) -> None:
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
        with self._lock:
            self._advance()

    def require_kept(self, claim: Claim | None, tenant: str, memories: Iterable[Memory]) -> None:
        """After a program's results have been charged to its tenant. Its claim has no more to do with them."""
        with self._lock:
            for memory in memories:
                own = claim.held.get(memory, 0) if claim else 0
                has_room = memory.has_room(tenant, -own, True) & memory.has_room(None, -own, True)  # which evict
                if (error := memory.shortage(tenant, 0)) or not has_room:
                    raise error or BusyError(f"{memory.name} is full now; try again")

    def _short_of(self, claim: Claim) -> list[Bound]:
        short: list[Bound] = []
        for resource, more in claim.lacks():
            if resource.quota < resource.limit and not resource.has_room(claim.tenant, more, claim.is_small):
                return [(resource, claim.tenant)]  # which is no reason to hold up other tenants
            if not resource.has_room(None, more, claim.is_small):
                short.append((resource, None))
        return short

    def _hold(self, claim: Claim, needs: Needs) -> None:
        for sign, amounts in ((-1, claim.held), (1, needs)):
            for resource, amount in amounts.items():
                resource.claimed += sign * amount
                resource.claimed_by[claim.tenant] += sign * amount
        claim.held = needs

    def _grant(self, claim: Claim) -> None:
        grown = claim.lacks()
        self._hold(claim, claim.wanted)
        self._running.add(claim)
        for resource, _ in grown:
            if isinstance(resource, Memory):
                resource.trim(max(resource.limit - resource.used(), 0))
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
            bounds = {(own, whose) for own, _ in claim.lacks() for whose in (None, claim.tenant)}
            if not claim.is_small and (
                bounds & awaited or (bounds & awaited_in_a_jam and not any(claim.held.values()))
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
        leaving = sum([other.held.get(resource, 0) for other in self._running if whose in (None, other.tenant)])
        return resource.has_room(whose, claim.wanted[resource] - claim.held.get(resource, 0) - leaving, claim.is_small)

    def _cause_of(self, jammed: dict[Claim, list[Bound]]) -> Claim | None:
        """The youngest of some claims that wait for nothing but each other."""
        for resource, whose in {bound for stuck in jammed.values() for bound in stuck}:
            holders = [claim for claim in self._waiting if claim.held.get(resource) and whose in (None, claim.tenant)]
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
    found = [own.shortage(claim.tenant, claim.wanted[own]) for own, _ in claim.lacks() if isinstance(own, Memory)]
    return next(filter(None, found), None)
