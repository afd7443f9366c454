"""The worker's side of a remote program: run it through the same pipeline as the API server, with its own admission."""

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
from tensord_service.backends.cluster.tasks import Call, ChunkRunner, OperandIndex, Requester
from tensord_service.cluster.remote.payloads import (
    SMALL_REPLY,
    NamedTensor,
    PackedArray,
    ProgramRequest,
    ResultArrays,
    ResultSummary,
    TensorMetadata,
)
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


class ResidentTensor:
    """A kept tensor as a Dask value. It moves between workers as a packed array, which is charged on arrival."""

    def __init__(self, tenant: str, device: str, value: Tensor | PackedArray) -> None:
        self._tenant, self._device, self._value, self._lock = tenant, device, value, threading.Lock()
        self._allocation = Allocation(MemoryCounter(), value.nbytes) if isinstance(value, PackedArray) else None
        if self._allocation:
            self._allocation.charge(ProgramHost.current.engine.host.account(tenant))

    def __reduce__(self) -> tuple[type, tuple[str, str, PackedArray]]:
        if isinstance(value := self._value, Tensor):
            value = PackedArray(transfers.download(ProgramHost.current.engine.runner.device(self._device), value))
        return ResidentTensor, (self._tenant, self._device, value)

    def __sizeof__(self) -> int:
        return self._value.nbytes

    def tensor(self, context: RequestContext) -> Tensor:
        """Return the tensor, uploading it to its device if it has just arrived from another worker."""
        if isinstance(self._value, PackedArray) and self._device != "cpu":
            context.reserve({context.engine.memory_of(self._device): self._value.nbytes})
        with self._lock:
            if isinstance(self._value, PackedArray):
                self._value, self._allocation = (
                    tensor_registry.make_resident(context, self._device, self._value.unpack()),
                    None,
                )
            return self._value


class ProgramResult:
    """The result of a program's task.

    It stays on the worker, where the API server asks for its parts, and it keeps the program's memory reserved until it
    is freed.
    """

    def __init__(
        self, summary: ResultSummary, arrays: ResultArrays | None = None, kept: dict[str, ResidentTensor] | None = None
    ) -> None:
        self.summary, self.arrays, self.kept = summary, arrays, kept or {}

    def __reduce__(self) -> tuple[type, tuple[ResultSummary]]:
        """Pickle as an empty result. A retiring worker hands over all its values, and this makes the program rerun."""
        return ProgramResult, (ResultSummary(),)


class _DataNotSent(BaseException):
    """The program needs the data of a named tensor that the worker does not have."""


class _ForwardedContext(RequestContext):
    """The context of a request that the API server forwarded. Its only leases are the tensors that came with it."""

    has_store = False
    ticket: LocalTicket
    stored: dict[str, NamedTensor]

    def close(self) -> None:
        super().close()
        self.ticket.close()

    def read(self, entry: Entry) -> Array:
        if (data := self.stored[entry.version].data) is None:
            raise _DataNotSent
        return data.unpack()


class ProgramHost:
    """Runs programs and gathered ops on a worker's engine. A process has one, which tasks find as `current`."""

    current: ClassVar["ProgramHost"]

    def __init__(self, engine: Engine, name: str) -> None:
        self.engine, self._name = engine, name
        self.scheduler = Scheduler(engine.accounts)
        self.requests = weakref.WeakSet[RequestContext]()
        self._entries: weakref.WeakValueDictionary[str, Entry] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        ProgramHost.current, ChunkRunner.current = self, ChunkRunner(name, engine.pool, self._run_gathered)

    def forget(self, versions: Iterable[str]) -> None:
        """Drop the versions of named tensors that have been replaced or deleted."""
        gone = [entry for version in versions if (entry := self._entries.get(version))]
        for entry in gone:
            entry.is_current = False
        self.engine.loaded.drop(gone)

    def check_memory(self, tenant: str, size: int) -> dict[str, Any] | None:
        """Return a problem document if the tenant cannot have `size` more bytes here, and otherwise None."""
        host = self.engine.host
        for owner in (tenant, None):
            host.evict_to_fit(owner, size, False)  # called only to evict named tensors
        return to_problem(error) if (error := host.shortage_error(tenant, size)) else None

    def run(self, request: ProgramRequest, residents: Sequence[ResidentTensor]) -> ProgramResult:
        context = self._create_context(request.id, request.tenant, request.policy)
        try:
            result = context.run_task(self._run_and_report, request, residents)
        finally:
            context.tenant_state.leases.clear()
            context.stored = {}
        weakref.finalize(result, context.close)
        return result

    def _run_gathered(
        self, requester: Requester, call: Call, size: int, join: Callable[[], list[Array]]
    ) -> list[Array]:
        def work(context: RequestContext) -> list[Array]:
            tracing.dask_worker.set(self._name)
            context.reserve_overhead(size)
            step = Step(call.op, call.op.replace(call.arguments, lambda slot: f"<{slot}>", OperandIndex), None)
            program = Program({f"<{slot}>": x for slot, x in enumerate(join())}, [step], None)
            return list(pipeline.execute(context, program).outputs.values())

        with contextlib.closing(context := self._create_context(requester.id, requester.tenant, requester.policy)):
            return context.run_task(work)

    def _create_context(self, id: str, tenant: str, policy: Mapping[str, Any]) -> _ForwardedContext:
        """Create a context for the current Dask task.

        The task secedes from Dask's thread pool, because it may wait in the queue while chunk tasks need those threads.
        """
        worker, key = get_worker(), thread_state.key
        secede()

        def is_abandoned() -> bool:
            task = worker.state.tasks.get(key)
            return task is None or task.state == "cancelled" or worker.status.name in ("closing", "closed", "failed")

        self._apply_policy(policy)
        context = _ForwardedContext(self.engine, LocalTicket(self.scheduler, id, tenant, math.inf, is_abandoned))
        context.tenant_state = TenantState(Leases(math.inf, 0, self.engine.generation), IdempotencyCache())
        self.requests.add(context)
        return context

    def _apply_policy(self, policy: Mapping[str, Any]) -> None:
        """Adopt the API server's limits and quotas."""
        engine, accounts = self.engine, self.engine.accounts
        if policy != engine.settings.policy:
            engine.settings = accounts.settings = self.scheduler.settings = engine.settings.model_copy(update=policy)
            engine.limits = engine.settings.limits
            for slots in self.scheduler.slots.values():
                slots.quota = engine.settings.tenant_quota(slots.limit)
            for memory in list(accounts.values()):
                accounts.open(memory.name, memory.capacity)

    def _run_and_report(
        self, context: _ForwardedContext, request: ProgramRequest, residents: Sequence[ResidentTensor]
    ) -> ProgramResult:
        """Run a program, and return any error as part of its result."""
        tracing.dask_worker.set(self._name)
        error: TensordError
        try:
            return self._result(context, self._execute(context, request, residents))
        except _DataNotSent:
            return ProgramResult(
                ResultSummary(absent=[version for version, sent in request.stored.items() if sent.data is None])
            )
        except TensordError as raised:
            error = raised.with_fields(step=None, input=None) if isinstance(raised, TRANSIENT_ERRORS) else raised
            clear_tracebacks(raised)
        except MemoryError:
            error = OutOfMemoryError("the worker has no memory for this request now; try again, or ask for less")
        except Exception:
            _log.exception("A program failed")
            error = ServiceError(f"the worker {self._name} failed on this request; its log has the cause")
        context.shrink_to(0)
        return ProgramResult(ResultSummary(problem=to_problem(error), waited=context.ticket.waited))

    def _execute(
        self, context: _ForwardedContext, request: ProgramRequest, residents: Sequence[ResidentTensor]
    ) -> Outcome:
        context.stored, context.body_size = request.stored, request.nbytes
        context.reserve_overhead(sum([packed.nbytes for packed in request.inline.values()]))
        for ref, version in request.versions.items():
            named = request.stored[version]
            new = Entry(request.tenant, ref, version, named.dtype, named.shape, named.is_masked, 0)
            with self._lock:
                entry = self._entries.setdefault(version, new)
            tensor_registry.pin(context, {ref: entry})
        tensors = dict(zip(request.resident, residents, strict=True))
        tensors |= {ref: ResidentTensor(request.tenant, device, data) for ref, (device, data) in request.leased.items()}
        context.tenant_state.leases.commit({ref: (tensor.tensor(context), None) for ref, tensor in tensors.items()}, ())
        inputs = {**request.program.inputs, **{name: packed.unpack() for name, packed in request.inline.items()}}
        return pipeline.execute(context, dataclasses.replace(request.program, inputs=inputs))

    def _result(self, context: RequestContext, outcome: Outcome) -> ProgramResult:
        if outcome.kept:
            accounts = {tensor_registry.charge(context, x)[0].name for x in outcome.kept.values()}
            context.ticket.require_within_quota(accounts)
        fetched, stored = (
            {name: PackedArray(x) for name, x in part.items()} for part in (outcome.outputs, outcome.stored)
        )
        arrays = ResultArrays(fetched, stored)
        context.shrink_to(context.reply_bytes + sum([packed.nbytes for packed in stored.values()]))
        summary = ResultSummary(
            kept={
                name: TensorMetadata(x.dtype, x.shape, x.meta.strides, x.device, isinstance(x, Masked))
                for name, x in outcome.kept.items()
            },
            fetched=list(map(_metadata, outcome.outputs.values())),
            stored=list(map(_metadata, outcome.stored.values())),
            reports=outcome.reports,
            copy_seconds=outcome.copy_seconds,
            waited=context.ticket.waited,
            arrays=arrays if arrays.__sizeof__() <= SMALL_REPLY else None,
        )
        return ProgramResult(
            summary, arrays, {name: ResidentTensor(context.tenant, x.device, x) for name, x in outcome.kept.items()}
        )


def _metadata(array: Array) -> TensorMetadata:
    return TensorMetadata(array.dtype, array.shape, (0,) * array.ndim, "", missing.is_masked(array))


def run(request: ProgramRequest, *residents: ResidentTensor) -> ProgramResult:
    return ProgramHost.current.run(request, residents)


def pick(result: ProgramResult, position: int) -> Any:
    """Select one kept tensor from a result. With a key of its own, Dask can move and free it separately."""
    return result.kept[list(result.summary.kept)[position]] if result.kept else None
