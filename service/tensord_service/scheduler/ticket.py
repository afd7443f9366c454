"""A ticket is a request's handle on the scheduler: it has the deadline, and it acquires memory and a slot."""

import asyncio
import concurrent.futures
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from time import monotonic
from typing import Any

from tensord.spec.errors import BusyError, DeadlineError, ShuttingDownError, TensordError
from tensord_service.scheduler.admission.claim import Claim, Needs
from tensord_service.scheduler.resources import Resource
from tensord_service.scheduler.scheduler import Scheduler, Slot

UNCOUNTED_BYTES = 64 << 10  # smaller bodies and replies reserve no memory, since any connection buffers as much
_ALLOWANCE = _SMALL_BODY = 1 << 20
_POLL_SECONDS = 0.1
_SLOW_BYTES, _SLOW_SECONDS = 4 << 20, 2.0  # a transfer is slow if it moves fewer bytes in this time


class AbandonedError(TensordError):
    """The caller has closed the connection. Only the log and the metrics see this."""

    code, status = "abandoned", 400


class Ticket(ABC):
    """What the engine may ask of the scheduler for one request. Sizes are in bytes, keyed by the memory's name."""

    def __init__(self, id: str, tenant: str, started: float, seconds: float) -> None:
        self.id, self.tenant, self.started, self.seconds = id, tenant, started, seconds
        self.body_size = 0
        self.free_bytes = 0  # the host memory that its tenant had free when it got its small slot
        self.idempotency: tuple[str, str, str] | None = None  # the Idempotency-Key, the method and the path
        self.waited = 0.0  # seconds in the queue

    @property
    def allowance(self) -> int:
        """The bytes that the request may use beside its body without acquiring them."""
        return _ALLOWANCE if self.free_bytes >= _ALLOWANCE else 0

    def raise_if_cancelled(self) -> None:
        """Raise an error if the request should stop, for example because its deadline has passed."""
        if monotonic() > self.started + self.seconds:
            raise DeadlineError(f"the deadline of {self.seconds:g} seconds has passed; nothing was kept or stored")

    def shorten_deadline(self, seconds: float) -> None:
        """Apply a deadline that was not known until the body was read. It too counts from the request's start."""
        self.seconds = min(seconds, self.seconds)

    def begin_op(self, step: int | None) -> None:  # noqa: B027
        """Report the start of a long op in `step`, or of a compile if `step` is None.

        Neither can be interrupted, so the API process may have to kill the worker process to stop it.
        """

    def end_op(self) -> None:  # noqa: B027
        """Report the end of the long op."""

    @abstractmethod
    def acquire(self, sizes: Mapping[str, int], slot: Slot, has_pins: bool) -> None:
        """Hold exactly this memory and this slot, waiting in the queue until they are free.

        `has_pins` says whether the request keeps resident tensors from being freed.
        """

    @abstractmethod
    def shrink(self, size: int, has_pins: bool) -> None:
        """Release the slot, and all memory but `size` bytes on the host."""

    @abstractmethod
    def require_within_quota(self, memories: Collection[str]) -> None:
        """Raise an error unless the tensors that have just been charged to the tenant fit in these memories."""


class LocalTicket(Ticket):
    """A ticket in the scheduler's own process. The coroutines are for the event loop, and the rest for any thread."""

    def __init__(
        self, scheduler: Scheduler, id: str, tenant: str, seconds: float, is_abandoned: Callable[[], bool]
    ) -> None:
        super().__init__(id, tenant, monotonic(), seconds)
        self._scheduler, self._is_abandoned = scheduler, is_abandoned
        self._claim: Claim | None = None
        self._small_slot: tuple[asyncio.AbstractEventLoop, asyncio.Semaphore] | None = None
        self._progress: tuple[float, int] | None = None  # when a transfer was last checked, and its bytes until then

    def raise_if_cancelled(self) -> None:
        super().raise_if_cancelled()
        if self._is_abandoned():
            raise AbandonedError("the connection closed")
        if self._scheduler.is_stopping:
            raise ShuttingDownError("the service stopped before this request's end; nothing was kept or stored")

    def require_progress(self, transferred: int) -> None:
        """Raise an error if the body or the reply moves slowly, while another tenant waits for its memory."""
        if self._claim and self._claim.shortfall():  # it is waiting in the queue, which is not the caller's fault
            self._progress = None
        since, before = self._progress = self._progress or (monotonic(), transferred)
        if monotonic() - since < _SLOW_SECONDS:
            return
        self._progress = monotonic(), transferred
        if transferred - before < _SLOW_BYTES and self._claim and self._scheduler.queue.is_blocking(self._claim):
            raise BusyError("the body came too slowly while others waited for its memory; try again")

    async def reserve_body(self, size: int) -> None:
        """Wait until there is memory for a request body of this size."""
        scheduler, self.body_size = self._scheduler, size
        if size > UNCOUNTED_BYTES:
            needs: dict[Resource, int] = {scheduler.accounts.host: size}
            if size > _SMALL_BODY:
                needs[scheduler.uploads] = min(size, scheduler.uploads.quota)
            await self._wait(self._request(needs, size <= _SMALL_BODY, False))

    async def acquire_small_slot(self) -> None:
        """Take one of the tenant's small slots, in which the request is decoded and planned."""
        slots, self._progress = self._scheduler.small_slots[self.tenant], None
        if slots.locked():
            acquiring = asyncio.ensure_future(slots.acquire())
            try:
                await self._poll(acquiring)
            except BaseException:
                if not acquiring.cancel():
                    slots.release()
                raise
        else:
            await slots.acquire()
        self._small_slot = asyncio.get_running_loop(), slots
        self.free_bytes = self._scheduler.accounts.host.free(self.tenant)

    def acquire(self, sizes: Mapping[str, int], slot: Slot, has_pins: bool) -> None:
        if future := self._request_slot(sizes, slot, has_pins):
            with self._waiting(future) as keep_waiting:
                while keep_waiting():
                    concurrent.futures.wait([future], _POLL_SECONDS)

    async def acquire_async(self, sizes: Mapping[str, int], slot: Slot, has_pins: bool) -> None:
        await self._wait(self._request_slot(sizes, slot, has_pins))

    def shrink(self, size: int, has_pins: bool) -> None:
        self._release_small_slot()
        claim, host = self._claim, self._scheduler.accounts.host
        if claim or has_pins or size > UNCOUNTED_BYTES:
            granted = claim.granted.get(host, 0) if claim else 0
            self._request({host: min(size, max(granted, self.allowance))}, not claim or claim.is_small, has_pins)

    def require_within_quota(self, memories: Collection[str]) -> None:
        accounts = self._scheduler.accounts
        self._scheduler.queue.require_within_quota(self._claim, self.tenant, [accounts[name] for name in memories])

    def close(self) -> None:
        """Release everything. If the request has a small slot, call this on the event loop."""
        if self._small_slot:
            self._small_slot[1].release()
        if self._claim:
            self._scheduler.queue.release(self._claim)
        self._small_slot = self._claim = None

    def _request_slot(self, sizes: Mapping[str, int], slot: Slot, has_pins: bool) -> Future[None] | None:
        scheduler = self._scheduler
        needs: dict[Resource, int] = {scheduler.accounts[name]: size for name, size in sizes.items()}
        if slot != Slot.SMALL:
            needs[scheduler.slots[slot]] = 1
        future = self._request(needs, slot == Slot.SMALL, has_pins)
        if future or slot != Slot.SMALL:
            self._release_small_slot()
        return future

    def _request(self, needs: Needs, is_small: bool, has_pins: bool) -> Future[None] | None:
        queue = self._scheduler.queue
        self._claim = self._claim or queue.new_claim(self.tenant)
        self._claim.has_pins = has_pins
        return queue.request(self._claim, needs, is_small=is_small)

    def _release_small_slot(self) -> None:
        if self._small_slot:
            (loop, slots), self._small_slot = self._small_slot, None
            loop.call_soon_threadsafe(slots.release)

    async def _wait(self, future: Future[None] | None) -> None:
        if future:
            await self._poll(asyncio.wrap_future(future))

    async def _poll(self, future: asyncio.Future[Any]) -> None:
        # Retrieve the exception in any case, or asyncio would log a refusal that comes after the wait has ended.
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        with self._waiting(future) as keep_waiting:
            while keep_waiting():
                await asyncio.wait([future], timeout=_POLL_SECONDS)

    @contextlib.contextmanager
    def _waiting(self, future: Future[None] | asyncio.Future[Any]) -> Iterator[Callable[[], bool]]:
        """Time a wait, and leave the queue however it ends. Yield a function that says whether to keep waiting."""
        started = monotonic()
        try:
            yield partial(self._keeps_waiting, future, started)
            future.result()
        finally:
            if self._claim:
                self._scheduler.queue.stop_waiting(self._claim)
            self.waited += monotonic() - started

    def _keeps_waiting(self, future: Future[None] | asyncio.Future[Any], started: float) -> bool:
        self.raise_if_cancelled()
        timeout = self._scheduler.settings.queue_seconds
        if not future.done() and monotonic() - started > timeout:
            raise BusyError(f"the request waited in the queue for {timeout:g} seconds; try again")
        return not future.done()
