"""What the engine knows of the request that it runs: its tenant, and the memory and work that it has reserved."""

import contextvars
import threading
from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any, TypeVar

from tensord.spec import limits
from tensord.spec.buffers import BufferPool
from tensord.spec.dtypes import Array
from tensord.spec.errors import TRANSIENT_ERRORS, TensordError
from tensord_service.dispatch import hooks, tracing
from tensord_service.dispatch.allocations import Allocation
from tensord_service.dispatch.tracebacks import clear_tracebacks
from tensord_service.engine.core import Engine
from tensord_service.scheduler.resources import Memory
from tensord_service.scheduler.scheduler import Slot
from tensord_service.scheduler.ticket import Ticket
from tensord_service.state.idempotency import IdempotencyKey
from tensord_service.state.storage.entries import Entry

T = TypeVar("T")

SMALL_BYTES, SMALL_SECONDS = 16 << 20, 0.05
_WORST_SLOWDOWN = 500  # subnormal numbers can make an op over a hundred times slower
_LONGEST_SMALL = 3.0  # seconds by the clock, which leaves time to compile a kernel


class RequestContext(hooks.RequestHooks):
    """A request is small until it needs much memory or time. Then it waits for a slot among the large ones."""

    def __init__(self, engine: Engine, ticket: Ticket, reply_pool: BufferPool | None = None) -> None:
        self.engine, self.ticket, self.tenant_state = engine, ticket, engine.tenant(ticket.tenant)
        self.id, self.tenant, self.body_size = ticket.id, ticket.tenant, ticket.body_size
        self.reply_pool = reply_pool  # for the results that are fetched and not kept
        self.entries: dict[str, Entry] = {}  # the stored tensors that it uses, by name
        self.fetched: set[Allocation] = set()  # what its reply reads from
        self.reply_bytes = 0  # that its reply takes beside those
        self.idempotency_key: IdempotencyKey | None = None
        self.is_part_upload = False  # it keeps a part of a later request's body, which must stay in this process
        self._inputs = {engine.host: ticket.body_size}  # the body, what is parsed from it, and its copies
        self._reserved: dict[Memory, int] = {}
        self._held: tuple[dict[str, int], Slot, bool] | None = None  # what the scheduler last granted
        self._work, self._books, self._is_small, self._is_away = 0.0, 0, True, False
        # An op whose estimate is less could not overrun --max-step-work, nor hold up its process for long.
        self.long_op_seconds = min(engine.settings.max_step_work / _WORST_SLOWDOWN, 0.25)
        self._small_until, self._thread = monotonic() + _LONGEST_SMALL, threading.get_ident()

    def run_task(self, task: Callable[..., T], *arguments: Any) -> T:
        """Call `task(self, *arguments)` with fresh context variables, so that no earlier request's state is left."""
        try:
            return contextvars.Context().run(self._perform, task, arguments)
        except TensordError as error:
            clear_tracebacks(error)
            raise (error.with_fields(step=None, input=None) if isinstance(error, TRANSIENT_ERRORS) else error) from None

    def check(self) -> None:
        """Raise an error if the request should stop. On its own thread, a small one that turns out slow may wait."""
        self.ticket.raise_if_cancelled()
        if self._is_small and monotonic() > self._small_until and threading.get_ident() == self._thread:
            self.reserve({}, SMALL_SECONDS * 2)

    def begin_long_op(self, *, has_work_limit: bool = True) -> None:
        self.ticket.begin_op(tracing.step.get() if has_work_limit else None)

    def end_long_op(self) -> None:
        self.ticket.end_op()

    def has_free_memory(self, size: int) -> bool:
        return self.engine.host.free(self.tenant) >= size

    def add_overhead(self, memory: Memory, size: int) -> None:
        """Count memory that is not a tensor of the program's, from the next `reserve` on."""
        self._inputs[memory] = self._inputs.get(memory, 0) + size

    def read(self, entry: Entry) -> Array:
        return self.engine.store.read(entry)

    def set_remote(self, is_away: bool) -> None:
        """While a Dask worker runs the program, the request holds no slot among those that run here."""
        self._is_away = is_away
        self.reserve({})

    def reserve_op_records(self, size: int) -> None:
        """Reserve this much in all for Python's own objects for the program's ops."""
        self.check()
        if size > self._books:
            self.add_overhead(self.engine.host, size - self._books)
            self._books = size
            self.reserve({})

    def reserve_overhead(self, size: int, seconds: float = 0) -> None:
        """Count this many more bytes of the host's memory among the inputs, and wait until they are reserved."""
        self.add_overhead(self.engine.host, size)
        self.reserve({}, seconds)

    def reserve(self, sizes: Mapping[Memory, int], seconds: float = 0) -> None:
        """Hold at least so much for tensors, in all, and a slot for so much more work. It may wait in the queue."""
        for memory, size in sizes.items():
            self._reserved[memory] = max(size, self._reserved.get(memory, 0))
            self.engine.mark_used(memory, size, has_ended=False)
        needs = {}
        for memory in {**self._inputs, **self._reserved}:
            needs[memory.name] = self._reserved.get(memory, 0) + self._inputs.get(memory, 0)
            memory.require_possible(needs[memory.name])

        total, ticket = sum(needs.values()), self.ticket
        self._work += seconds
        self._is_small &= self._work <= SMALL_SECONDS and total <= SMALL_BYTES
        slot = Slot.REMOTE if self._is_away else Slot.SMALL if self._is_small else Slot.LARGE
        is_allowed = slot is Slot.SMALL and len(needs) == 1 and total <= ticket.body_size + ticket.allowance
        wanted = needs, slot, bool(self.entries)
        if wanted != self._held and (self._held or self.entries or not is_allowed):
            ticket.acquire(*wanted)
            self._held = wanted

    def reserve_ahead(self, memory: Memory, size: int, seconds: float) -> int:
        """As `reserve`, for one op after another: it asks for more than it needs, to ask less often.

        Returns what is reserved.
        """
        self.check()
        if size > self._reserved.get(memory, 0):
            room = self._reserved.get(memory, 0) + memory.free(self.tenant)
            self.reserve({memory: max(size, min(size + size // 4, room))}, seconds)
        elif self._is_small and self._work + seconds > SMALL_SECONDS:
            self.reserve({}, seconds)
        else:
            self._work += seconds
        return self._reserved.get(memory, 0)

    def require_possible(self, sizes: Mapping[Memory, int]) -> None:
        for memory, size in sizes.items():
            memory.require_possible(size + self._inputs.get(memory, 0))

    def require_within_quota(self, added: Mapping[Memory, int]) -> None:
        """Raise an error unless these bytes, which have just been charged to the tenant, fit its quota."""
        host, allowance = self.engine.host, self.ticket.allowance
        granted = self._held[0][host.name] if self._held and self._held[1] is Slot.LARGE else 0
        if not allowance or added.keys() != {host} or added[host] > granted + allowance:
            self.ticket.require_within_quota([memory.name for memory in added])

    def transfer_to_tenant(self, memory: Memory, size: int) -> None:
        """Note that so much of what is reserved is now in the tenant's account."""
        self._reserved[memory] = max(self._reserved.get(memory, 0) - size, 0)
        self.reserve({})

    def shrink_to(self, size: int) -> None:
        """Give back the slot, and all memory but this much and the fetched tensors that the tenant does not keep."""
        account = self.engine.host.account(self.tenant)
        size += sum([allocation.size for allocation in self.fetched if allocation.account is not account])
        self.ticket.shrink(size, bool(self.entries or self.fetched))

    def close(self) -> None:
        """Let go of the tensors that the reply has read."""
        if self.entries:
            self.engine.loaded.pin(self.entries.values(), -1)
        self.entries, self.fetched = {}, set()
        for memory, size in self._reserved.items():
            self.engine.mark_used(memory, size, has_ended=True)

    def _perform(self, task: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._thread = threading.get_ident()
        hooks.request.set(self)
        limits.current.set(self.engine.limits)
        return task(self, *arguments)
