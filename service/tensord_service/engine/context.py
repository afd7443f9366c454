"""One request on its way through the service: its tenant, its deadline, and its claim on memory and a place to run."""

import asyncio
import concurrent.futures
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import TypeVar

from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.errors import PASSING, BusyError, DeadlineError, ShuttingDownError, TensordError
from tensord_service.dispatch import budget
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.frames import let_go
from tensord_service.engine.core import Engine, Tenant
from tensord_service.scheduler.admission import Claim, Memory, Needs, Resource
from tensord_service.state.storage.entries import Entry

T = TypeVar("T")

FREE_BYTES = 64 << 10  # of a body; the server buffers as much for any connection
SMALL_BODY, SMALL_BYTES, SMALL_SECONDS = 1 << 20, 16 << 20, 0.05
_LONGEST_SMALL = 3.0  # seconds by the clock, which leaves time to compile a kernel
_POLL_SECONDS = 0.1


class AbandonedError(TensordError):
    """The caller has closed the connection. Only the log and the metrics see this."""

    code, status = "abandoned", 400


class RequestContext(budget.Caller):
    """Work is small until it needs much memory or time."""

    def __init__(self, engine: Engine, tenant: Tenant, id: str, seconds: float, is_abandoned: Callable[[], bool]):
        self.engine, self.tenant, self.id, self.owner = engine, tenant, id, tenant.name
        self._seconds, self._deadline, self._is_abandoned = seconds, monotonic() + seconds, is_abandoned
        self.claim: Claim | None = None
        self.entries: dict[str, Entry] = {}  # the stored tensors that it uses, by name
        self.fetched: set[Allocation] = set()  # what its reply reads from
        self.reply_pool: BufferPool | None = None  # for the results that are fetched and not kept
        self.waited, self.body_size = 0.0, 0
        self._inputs: dict[Memory, int] = {engine.host: 0}  # the body, what is parsed from it, and its copies
        self._reserved: dict[Memory, int] = {}
        self._work, self._is_small, self._small_until, self._books = 0.0, True, math.inf, 0
        self._is_away = False
        self.is_part_upload = False  # it keeps a part of a later request's body, which the API server must hold

    def check(self) -> None:
        """For work that `perform` runs. Small work that turns out slow gives up its place, and may wait for another."""
        self.require_wanted()
        if self._is_small and monotonic() > self._small_until:
            self.reserve({}, SMALL_SECONDS * 2)

    def begin_long_op(self) -> None:
        """Note that a kernel is about to start that may run for long, and cannot be stopped halfway."""

    def end_long_op(self) -> None:
        """Note that the kernel which `begin_long_op` announced has ended."""

    def shorten(self, seconds: float) -> None:
        """A deadline that was not known until the body was read. It counts from the request's start too."""
        if seconds < self._seconds:
            self._seconds, self._deadline = seconds, self._deadline - self._seconds + seconds
        self.require_wanted()

    def require_wanted(self) -> None:
        if monotonic() > self._deadline:
            raise DeadlineError(f"the deadline of {self._seconds:g} seconds has passed; nothing was kept or stored")
        if self._is_abandoned():
            raise AbandonedError("the connection closed")
        if self.engine.is_stopping:
            raise ShuttingDownError("the service stopped before this request's end; nothing was kept or stored")

    async def make_room_for_body(self, size: int) -> None:
        engine = self.engine
        self._inputs[engine.host] = self.body_size = size
        if size > FREE_BYTES:
            needs: dict[Resource, int] = {engine.host: size}
            if size > SMALL_BODY:
                needs[engine.uploads] = min(size, engine.uploads.quota)
            await self._hold_async(needs, is_small=size <= SMALL_BODY)

    async def perform(self, work: Callable[[], T]) -> T:
        """`work` must have no effect until it ends, since it may be started again."""
        try:
            await self._enter()
            return await self.engine.workers.run(
                partial(self._within, work),
            )
        except TensordError as error:
            let_go(error)
            raise (error.having(step=None, input=None) if isinstance(error, PASSING) else error) from None

    def add_inputs(self, memory: Memory, size: int) -> None:
        """It counts from the next `reserve` on. This and the next three are for work that `perform` runs."""
        self._inputs[memory] = self._inputs.get(memory, 0) + size

    def read(self, entry: Entry) -> Array:
        return self.engine.store.read(entry)

    def go_away(self) -> None:
        """While a worker runs its program, it holds no place among those that run here."""
        self._is_away = True
        self.reserve({})

    def come_back(self) -> None:
        self._is_away = False
        self.reserve({})

    def keep_books(self, size: int) -> None:
        """Python's own objects for the program's ops take this much in all."""
        self.check()
        if size > self._books:
            self.add_inputs(self.engine.host, size - self._books)
            self._books = size
            self.reserve({})

    def reserve(self, sizes: Mapping[Memory, int], seconds: float = 0) -> None:
        """Hold at least so much for tensors, in all, and a place for so much more work. It may wait."""
        self._reserved.update({memory: max(size, self._reserved.get(memory, 0)) for memory, size in sizes.items()})
        self._work += seconds
        size = sum(self._inputs.values()) + sum(self._reserved.values())
        self._is_small &= self._work <= SMALL_SECONDS and size <= SMALL_BYTES
        if turn := self._ask(self._needs(), self._is_small):
            with self._waiting(turn) as keep_waiting:
                while keep_waiting():
                    concurrent.futures.wait([turn], _POLL_SECONDS)

    def demand(self, memory: Memory, size: int, seconds: float) -> int:
        """As `reserve`, for each op. Gives what is reserved."""
        self.check()
        if size > self._reserved.get(memory, 0):
            room = self._reserved.get(memory, 0) + memory.free(self.owner)
            self.reserve({memory: max(size, min(size + size // 4, room))}, seconds)
        elif self._is_small and self._work + seconds > SMALL_SECONDS:
            self.reserve({}, seconds)
        else:
            self._work += seconds
        return self._reserved.get(memory, 0)

    def require_possible(self, sizes: Mapping[Memory, int]) -> None:
        for memory, size in sizes.items():
            memory.require_possible(size + self._inputs.get(memory, 0))

    def hand_over(self, memory: Memory, size: int) -> None:
        """So much of what is reserved is now in the tenant's account."""
        self._reserved[memory] = max(self._reserved.get(memory, 0) - size, 0)
        self.reserve({})

    def keep_only(self, size: int) -> None:
        """When the work is done: give back all but this much, and the fetched tensors that the tenant does not keep."""
        if (claim := self.claim) is not None:
            host, claim.has_pins = self.engine.host, bool(self.entries or self.fetched)
            size += sum([own.size for own in self.fetched if own.account is not host.account(self.owner)])
            self.engine.admission.ask(claim, {host: min(size, claim.held.get(host, 0))}, is_small=claim.is_small)

    def close(self) -> None:
        for entry in self.entries.values():
            entry.users.discard(self.id)
        self.entries, self.fetched = {}, set()
        if self.claim is not None:
            self.engine.admission.leave(self.claim)
            for memory in self._reserved:
                self.engine.mark_used(memory)

    def _within(self, work: Callable[[], T]) -> T:
        budget.caller.set(self)
        return work()

    async def _enter(self) -> None:
        """Before a thread is taken. A large body stays among the uploads until its program has a place."""
        needs = {**(self.claim.held if self.claim else {}), self.engine.small_places: 1}
        await self._hold_async(needs, is_small=True)
        self._small_until = monotonic() + _LONGEST_SMALL

    def _needs(self) -> Needs:
        engine = self.engine
        place = engine.remote_places if self._is_away else engine.small_places if self._is_small else engine.places
        needs: dict[Resource, int] = {place: 1}
        for memory in {*self._inputs, *self._reserved}:
            needs[memory] = self._reserved.get(memory, 0) + self._inputs.get(memory, 0)
            memory.require_possible(needs[memory])
        return needs

    def _ask(self, needs: Needs, is_small: bool) -> Future[None] | None:
        self.claim = self.claim or self.engine.admission.new_claim(self.owner)
        self.claim.has_pins = bool(self.entries)
        return self.engine.admission.ask(self.claim, needs, is_small=is_small)

    async def _hold_async(self, needs: Needs, *, is_small: bool) -> None:
        if turn := self._ask(needs, is_small):
            loop, is_done = asyncio.get_running_loop(), asyncio.Event()
            turn.add_done_callback(lambda _: loop.call_soon_threadsafe(is_done.set))
            with self._waiting(turn) as keep_waiting:
                while keep_waiting():
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(is_done.wait(), _POLL_SECONDS)

    @contextlib.contextmanager
    def _waiting(self, turn: Future[None]) -> Iterator[Callable[[], bool]]:
        started, patience = monotonic(), self.engine.settings.queue_seconds

        def keep_waiting() -> bool:
            self.require_wanted()
            if not turn.done() and monotonic() - started > patience:
                raise BusyError(f"the request had no turn in {patience:g} seconds; try again")
            return not turn.done()

        try:
            yield keep_waiting
            turn.result()
        finally:
            assert self.claim is not None
            self.engine.admission.stop_waiting(self.claim)
            self.waited += monotonic() - started
