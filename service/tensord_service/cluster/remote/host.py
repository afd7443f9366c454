"""A worker's side: it runs an order as the API server would, under an admission of its own."""

import contextlib
import dataclasses
import logging
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from distributed import get_worker, secede
from distributed.worker import thread_state

from tensord.spec import missing
from tensord.spec.dtypes import Array
from tensord.spec.errors import TRANSIENT_ERRORS, OutOfMemoryError, ServiceError, TensordError, to_problem
from tensord.spec.program import Program, Step
from tensord_service.backends.cluster.tasks import Bench, Call, Slot, Sponsor
from tensord_service.cluster.remote.payloads import SMALL_REPLY, Arrays, Kind, Order, Packed, Stored, Summary
from tensord_service.dispatch import tracing
from tensord_service.dispatch.allocations import Allocation, MemoryCounter
from tensord_service.dispatch.tensor import Tensor
from tensord_service.dispatch.tracebacks import clear_tracebacks
from tensord_service.engine import pipeline, tensor_registry, transfers
from tensord_service.engine.context import RequestContext
from tensord_service.engine.core import Engine, TenantState
from tensord_service.engine.runner import Outcome
from tensord_service.modes.masked.tensor import Masked
from tensord_service.scheduler.scheduler import Scheduler
from tensord_service.scheduler.ticket import LocalTicket
from tensord_service.state.idempotency import IdempotencyCache
from tensord_service.state.leases import Leases
from tensord_service.state.storage.entries import Entry

_log = logging.getLogger("tensord")


class Resident:
    """A kept tensor, as Dask holds it. On its way to another worker it is an array, and counts there too."""

    def __init__(self, tenant: str, device: str, held: Tensor | Packed) -> None:
        self._tenant, self._device, self._held, self._lock = tenant, device, held, threading.Lock()
        self._fee = Allocation(MemoryCounter(), held.nbytes) if isinstance(held, Packed) else None
        if self._fee:
            self._fee.charge(Host.here.engine.host.account(tenant))

    def __reduce__(self) -> tuple[type, tuple[str, str, Packed]]:
        if isinstance(held := self._held, Tensor):
            held = Packed(transfers.download(Host.here.engine.runner.device(self._device), held))
        return Resident, (self._tenant, self._device, held)

    def __sizeof__(self) -> int:
        return self._held.nbytes

    def tensor(self, context: RequestContext) -> Tensor:
        if isinstance(self._held, Packed) and self._device != "cpu":
            context.reserve({context.engine.memory_of(self._device): self._held.nbytes})
        with self._lock:
            if isinstance(self._held, Packed):
                self._held, self._fee = (
                    tensor_registry.make_resident(context, self._device, self._held.unpacked()),
                    None,
                )
            return self._held


class Done:
    """A task's result. It stays on the worker, where the API server asks for its parts, and holds its claim."""

    def __init__(self, summary: Summary, arrays: Arrays | None = None, kept: dict[str, Resident] | None = None) -> None:
        self.summary, self.arrays, self.kept = summary, arrays, kept or {}

    def __reduce__(self) -> tuple[type, tuple[Summary]]:
        """A worker that retires hands on all that it holds. This copy only says that the program is to be run again."""
        return Done, (Summary(),)


class _Lacking(BaseException):
    pass


class _Guest(RequestContext):
    """A request of the API server's. Its leases are only the tensors that came with it."""

    ticket: LocalTicket
    stored: dict[str, Stored]

    def close(self) -> None:
        super().close()
        self.ticket.close()

    def read(self, entry: Entry) -> Array:
        if (data := self.stored[entry.name].data) is None:
            raise _Lacking
        return data.unpacked()


class Host:
    here: ClassVar["Host"]

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self._name = engine, name
        self.scheduler = Scheduler(engine.accounts)
        self.jobs = weakref.WeakSet[RequestContext]()
        self._entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        Host.here, Bench.here = self, Bench(name, engine.pool, self._run_gathered)

    def forget(self, files: Iterable[str]) -> None:
        """These versions of named tensors have been replaced or deleted."""
        gone = [entry for file in files if (entry := self._entries.get(file))]
        for entry in gone:
            entry.is_stale = True
        self.engine.loaded.drop(gone)

    def refusal(self, tenant: str, size: int) -> dict[str, Any] | None:
        """Why so many more bytes of a tenant's could not come here."""
        host = self.engine.host
        for whose in (tenant, None):
            host.evict_to_fit(whose, size, False)  # which evicts named tensors
        return to_problem(error) if (error := host.shortage_error(tenant, size)) else None

    def run(self, order: Order, residents: Sequence[Resident]) -> Done:
        context = self._guest(order.id, order.tenant, order.policy)
        try:
            done = context.run_task(self._answer, order, residents)
        finally:
            context.tenant_state.leases.clear()
            context.stored = {}
        weakref.finalize(done, context.close)
        return done

    def _run_gathered(self, sponsor: Sponsor, call: Call, size: int, join: Callable[[], list[Array]]) -> list[Array]:
        def work(context: RequestContext) -> list[Array]:
            tracing.dask_worker.set(self._name)
            context.reserve_overhead(size)
            step = Step(call.op, call.op.replace(call.arguments, lambda slot: f"<{slot}>", Slot), None)
            program = Program({f"<{slot}>": x for slot, x in enumerate(join())}, [step], None)
            return list(pipeline.execute(context, program).outputs.values())

        with contextlib.closing(context := self._guest(sponsor.id, sponsor.tenant, sponsor.policy)):
            return context.run_task(work)

    def _guest(self, id: str, tenant: str, policy: Mapping[str, Any]) -> _Guest:
        """For a task of Dask's. It leaves Dask's few threads to chunks, since it may wait for its turn."""
        worker, key = get_worker(), thread_state.key
        secede()

        def is_abandoned() -> bool:
            task = worker.state.tasks.get(key)
            return task is None or task.state == "cancelled" or worker.status.name in ("closing", "closed", "failed")

        self._follow(policy)
        context = _Guest(self.engine, LocalTicket(self.scheduler, id, tenant, math.inf, is_abandoned))
        context.tenant_state = TenantState(Leases(math.inf, 0, self.engine.generation), IdempotencyCache())
        self.jobs.add(context)
        return context

    def _follow(self, policy: Mapping[str, Any]) -> None:
        """Take the API server's limits and quotas."""
        engine, accounts = self.engine, self.engine.accounts
        if policy != engine.settings.policy:
            engine.settings = accounts.settings = self.scheduler.settings = engine.settings.model_copy(update=policy)
            engine.limits = engine.settings.limits
            for slots in self.scheduler.slots.values():
                slots.quota = engine.settings.tenant_quota(slots.limit)
            for memory in list(accounts.values()):
                accounts.open(memory.name, memory.capacity)

    def _answer(self, context: _Guest, order: Order, residents: Sequence[Resident]) -> Done:
        tracing.dask_worker.set(self._name)
        error: TensordError
        try:
            return self._done(context, self._execute(context, order, residents))
        except _Lacking:
            return Done(Summary(lacks=[name for name, sent in order.stored.items() if sent.data is None]))
        except TensordError as raised:
            error = raised.with_fields(step=None, input=None) if isinstance(raised, TRANSIENT_ERRORS) else raised
            clear_tracebacks(raised)
        except MemoryError:
            error = OutOfMemoryError("the worker has no memory for this request now; try again, or ask for less")
        except Exception:
            _log.exception("A program failed")
            error = ServiceError(f"the worker {self._name} failed on this request; its log has the cause")
        context.shrink_to(0)
        return Done(Summary(problem=to_problem(error), waited=context.ticket.waited))

    def _execute(self, context: _Guest, order: Order, residents: Sequence[Resident]) -> Outcome:
        context.stored, context.body_size = order.stored, order.nbytes
        context.reserve_overhead(sum([packed.nbytes for packed in order.inline.values()]))
        for name, sent in order.stored.items():
            new = Entry(order.tenant, name, sent.file, sent.dtype, sent.shape, sent.is_masked, 0)
            with self._lock:
                context.entries[name] = self._entries.setdefault(sent.file, new)
            self.engine.loaded.pin([context.entries[name]])
        held = dict(zip(order.resident, residents, strict=True))
        held |= {ref: Resident(order.tenant, device, data) for ref, (device, data) in order.carried.items()}
        context.tenant_state.leases.commit({ref: (parcel.tensor(context), None) for ref, parcel in held.items()}, ())
        inputs = {**order.program.inputs, **{name: packed.unpacked() for name, packed in order.inline.items()}}
        return pipeline.execute(context, dataclasses.replace(order.program, inputs=inputs))

    def _done(self, context: RequestContext, outcome: Outcome) -> Done:
        if outcome.kept:
            homes = {tensor_registry.charge(context, x)[0].name for x in outcome.kept.values()}
            context.ticket.require_within_quota(homes)
        fetched, stored = ({name: Packed(x) for name, x in part.items()} for part in (outcome.outputs, outcome.stored))
        arrays = Arrays(fetched, stored)
        context.shrink_to(context.reply_bytes + sum([packed.nbytes for packed in stored.values()]))
        summary = Summary(
            kept={
                name: Kind(x.dtype, x.shape, x.meta.strides, x.device, isinstance(x, Masked))
                for name, x in outcome.kept.items()
            },
            fetched=list(map(_kind, outcome.outputs.values())),
            stored=list(map(_kind, outcome.stored.values())),
            reports=outcome.reports,
            copy_seconds=outcome.copy_seconds,
            waited=context.ticket.waited,
            arrays=arrays if arrays.__sizeof__() <= SMALL_REPLY else None,
        )
        return Done(summary, arrays, {name: Resident(context.tenant, x.device, x) for name, x in outcome.kept.items()})


def _kind(array: Array) -> Kind:
    return Kind(array.dtype, array.shape, (0,) * array.ndim, "", missing.is_masked(array))


def run(order: Order, *residents: Resident) -> Done:
    return Host.here.run(order, residents)


def pick(done: Done, position: int) -> Any:
    """A kept tensor gets a key of its own, so that Dask frees and moves it by itself."""
    return done.kept[list(done.summary.kept)[position]] if done.kept else None
