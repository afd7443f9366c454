"""The context of one running request: its tenant, its engine, and the memory and work that it has reserved."""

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

SMALL_BYTES, SMALL_SECONDS = 16 << 20, 0.05  # the most memory and estimated work of a small request
_WORST_SLOWDOWN = 500  # subnormal numbers can make an op over a hundred times slower
_SMALL_WALL_SECONDS = 3.0  # how long it may really take, which leaves time to compile a kernel


class RequestContext(hooks.RequestHooks):
    """Everything that a task needs to run one request. It reserves memory and a slot through the request's ticket.

    A request starts in one of its tenant's slots for small requests. Once it needs more than `SMALL_BYTES` or
    `SMALL_SECONDS`, it waits in the queue for a slot for large ones.
    """

    has_store = True  # False on a Dask worker, which is sent the named tensors that it needs

    def __init__(self, engine: Engine, ticket: Ticket, reply_pool: BufferPool | None = None) -> None:
        self.engine, self.ticket, self.tenant_state = engine, ticket, engine.tenant(ticket.tenant)
        self.id, self.tenant, self.body_size = ticket.id, ticket.tenant, ticket.body_size
        self.reply_pool = reply_pool  # for the results that are fetched and not kept
        self.entries: dict[str, Entry] = {}  # the versions of named tensors that the request uses, by ref
        self.fetched: set[Allocation] = set()  # the tensors' memory that the reply refers to
        self.reply_bytes = 0  # what the reply takes in addition to `fetched`
        self.idempotency_key: IdempotencyKey | None = None
        self.is_part_upload = False  # whether it uploads one part of a large body, which must stay in this process
        self._overhead = {engine.host: ticket.body_size}  # memory other than tensors, such as the body
        self._reserved: dict[Memory, int] = {}  # memory for the program's tensors
        self._granted: tuple[dict[str, int], Slot, bool] | None = None  # what the scheduler last granted
        self._work_seconds, self._op_record_bytes, self._is_small, self._is_remote = 0.0, 0, True, False
        # An op with a lower estimate can neither overrun --max-step-work nor block its process for long.
        self.long_op_seconds = min(engine.settings.max_step_work / _WORST_SLOWDOWN, 0.25)
        self._small_until, self._thread = monotonic() + _SMALL_WALL_SECONDS, threading.get_ident()

    def run_task(self, task: Callable[..., T], *arguments: Any) -> T:
        """Call `task(self, *arguments)` with fresh context variables, so that no earlier request's state is left."""
        try:
            return contextvars.Context().run(self._run_in_context, task, arguments)
        except TensordError as error:
            clear_tracebacks(error)
            raise (error.with_fields(step=None, input=None) if isinstance(error, TRANSIENT_ERRORS) else error) from None

    def check(self) -> None:
        """Raise an error if the request has been cancelled or has passed its deadline.

        A small request that has run for too long becomes a large one here, and so may wait in the queue. That happens
        only on the request's own thread, and not on those that help its kernels.
        """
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
        """Count memory other than the program's tensors. The next call of `reserve` reserves it."""
        self._overhead[memory] = self._overhead.get(memory, 0) + size

    def read(self, entry: Entry) -> Array:
        """Read a named tensor's data. A Dask worker, which has no store, overrides this."""
        return self.engine.store.read(entry)

    def set_remote(self, is_remote: bool) -> None:
        """Take a remote slot in place of a local one while a Dask worker runs the program, or change back."""
        self._is_remote = is_remote
        self.reserve({})

    def reserve_op_records(self, size: int) -> None:
        """Reserve this many bytes in total for the Python objects that record ops, such as a tape's nodes."""
        self.check()
        if size > self._op_record_bytes:
            self.add_overhead(self.engine.host, size - self._op_record_bytes)
            self._op_record_bytes = size
            self.reserve({})

    def reserve_overhead(self, size: int, seconds: float = 0) -> None:
        """Reserve this many more bytes of host memory, for something other than the program's tensors."""
        self.add_overhead(self.engine.host, size)
        self.reserve({}, seconds)

    def reserve(self, sizes: Mapping[Memory, int], seconds: float = 0) -> None:
        """Reserve at least `sizes` in total for tensors, and a slot that suits `seconds` more work.

        This waits in the queue if they are not free. A request that stays within its ticket's allowance does not ask
        the scheduler at all.
        """
        for memory, size in sizes.items():
            self._reserved[memory] = max(size, self._reserved.get(memory, 0))
            self.engine.mark_used(memory, size, has_ended=False)
        needs = {}
        for memory in {**self._overhead, **self._reserved}:
            needs[memory.name] = self._reserved.get(memory, 0) + self._overhead.get(memory, 0)
            memory.require_possible(needs[memory.name])

        total, ticket = sum(needs.values()), self.ticket
        self._work_seconds += seconds
        self._is_small &= self._work_seconds <= SMALL_SECONDS and total <= SMALL_BYTES
        slot = Slot.SMALL if self._is_small else Slot.LARGE
        if self._is_remote:
            slot = Slot.REMOTE
        is_within_allowance = slot is Slot.SMALL and len(needs) == 1 and total <= ticket.body_size + ticket.allowance
        claim = needs, slot, bool(self.entries)
        if claim != self._granted and (self._granted or self.entries or not is_within_allowance):
            ticket.acquire(*claim)
            self._granted = claim

    def reserve_ahead(self, memory: Memory, size: int, seconds: float) -> int:
        """Reserve memory as a program grows op by op, and return how much is then reserved.

        This asks for up to a quarter more than `size`, so that the scheduler is asked less often.
        """
        self.check()
        if size > self._reserved.get(memory, 0):
            available = self._reserved.get(memory, 0) + memory.free(self.tenant)
            self.reserve({memory: max(size, min(size + size // 4, available))}, seconds)
        elif self._is_small and self._work_seconds + seconds > SMALL_SECONDS:
            self.reserve({}, seconds)
        else:
            self._work_seconds += seconds
        return self._reserved.get(memory, 0)

    def require_possible(self, sizes: Mapping[Memory, int]) -> None:
        """Raise an error if these sizes and the request's overhead could never fit the tenant's quota."""
        for memory, size in sizes.items():
            memory.require_possible(size + self._overhead.get(memory, 0))

    def require_within_quota(self, added: Mapping[Memory, int]) -> None:
        """Raise an error unless these bytes, which have just been charged to the tenant, fit its quota."""
        host, allowance = self.engine.host, self.ticket.allowance
        granted = self._granted[0][host.name] if self._granted and self._granted[1] is Slot.LARGE else 0
        if not allowance or added.keys() != {host} or added[host] > granted + allowance:
            self.ticket.require_within_quota([memory.name for memory in added])

    def transfer_to_tenant(self, memory: Memory, size: int) -> None:
        """Release the reservation for memory that is now counted in the tenant's account."""
        self._reserved[memory] = max(self._reserved.get(memory, 0) - size, 0)
        self.reserve({})

    def shrink_to(self, size: int) -> None:
        """Release the slot, and all memory except `size` bytes and the fetched tensors that only the reply needs."""
        account = self.engine.host.account(self.tenant)
        size += sum([allocation.size for allocation in self.fetched if allocation.account is not account])
        self.ticket.shrink(size, bool(self.entries or self.fetched))

    def close(self) -> None:
        """Release the tensors that the request used. Call this once its reply has been sent."""
        if self.entries:
            self.engine.loaded.pin(self.entries.values(), -1)
        self.entries, self.fetched = {}, set()
        for memory, size in self._reserved.items():
            self.engine.mark_used(memory, size, has_ended=True)

    def _run_in_context(self, task: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._thread = threading.get_ident()
        hooks.request.set(self)
        limits.current.set(self.engine.limits)
        return task(self, *arguments)
