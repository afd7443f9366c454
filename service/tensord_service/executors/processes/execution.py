"""One request on a worker process, as the API process sees it. It answers the worker's calls, and watches the clock."""

import asyncio
import contextlib
import copy
import functools
import math
import pickle
from collections.abc import AsyncIterator, Collection, Mapping
from time import monotonic
from typing import TYPE_CHECKING, Any

import psutil

from tensord.spec.errors import TensordError, TooLargeError, WorkerLostError
from tensord.spec.wire.raw import Body
from tensord_service.dispatch.tracebacks import clear_tracebacks
from tensord_service.engine.pipeline import Reply
from tensord_service.executors import Task
from tensord_service.scheduler.scheduler import Slot
from tensord_service.scheduler.ticket import UNCOUNTED_BYTES, AbandonedError, LocalTicket
from tensord_service.state.storage.index import WRITES

if TYPE_CHECKING:
    from tensord_service.executors.processes.executor import ProcessExecutor

_ANSWER_SECONDS = 0.25  # after which a caller gets its error, even though the worker has not stopped
_EXPENDABLE_SECONDS = 2.0  # after which a worker that has not stopped is ended, if nothing else would be lost
# An op is stopped at this many times --max-step-work, and a little more, since its kernel may have to be compiled.
_ESTIMATE_MARGIN, _COMPILE_SECONDS = 2, 3.0
_REMEMBERED_FILES = 1 << 12  # any others that a crash leaves are removed at the next start

_pickled = functools.lru_cache(maxsize=256)(pickle.dumps)  # the busiest routes submit the same tasks again and again


class WorkerExecution:
    """The ticket is held until the worker has finished and the reply has been sent, whichever is later."""

    def __init__(self, executor: "ProcessExecutor", ticket: LocalTicket, task: Task[Any], body: memoryview) -> None:
        self._executor, self._ticket, self._loop = executor, ticket, asyncio.get_running_loop()
        self._request: tuple[Task[Any], memoryview] | None = task, body  # until the worker is known to have it
        self._result: asyncio.Future[list[tuple[Any, BaseException | None]]] = self._loop.create_future()
        self._chunks: asyncio.Queue[memoryview | BaseException | None] | None = None
        self._answering: asyncio.Task[None] | None = None
        self._stop: tuple[float, TensordError] | None = None  # when and why the worker was told to stop
        self._op: tuple[int | None, float] | None = None  # a long op's step, or None for a compile, and its start
        self._op_cpu_start, self._waited_until = math.inf, 0.0
        self._is_finished = self._is_closed = self._has_written = self._is_draining = False
        self._start()

    async def result(self) -> Any:
        result, error = (await self._result).pop()  # taken out, since an error's traceback leads back to the future
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._is_closed = True
        if self._is_finished:
            self._ticket.close()
        elif self._is_draining:
            self.drain()

    def watch(self, now: float) -> None:
        """Tell the worker to stop if the request is no longer wanted, and end the worker if it does not."""
        if self._chunks or self._has_written:
            return  # the request has taken effect, so its caller gets its answer
        if self._stop is None:
            try:
                self._ticket.raise_if_cancelled()
                if self._op and self._op[0] is not None and self._has_overrun(now):
                    detail = f"an op took far more than the limit of {self._executor.settings.max_step_work:g} seconds"
                    raise TooLargeError(f"{detail}, as it can on subnormal numbers").with_fields(step=self._op[0])
                return
            except TensordError as error:
                self._stop = now, error.with_traceback(None)

        (since, reason), worker = self._stop, self._worker
        if not worker.control.is_congested:  # again and again, since the request may not have begun there yet
            worker.tell("cancel", self._ticket.id, reason)
        if now - since >= _ANSWER_SECONDS:
            self._resolve(None, copy.copy(reason))
        wanted = [other for other in worker.executions if not other._stop]
        if not isinstance(reason, TooLargeError) and any(other._op or not self._op for other in wanted):
            self._waited_until = now  # this one may only be waiting for the global lock, which the other holds
        patience = self._executor.settings.stop_seconds
        if not (wanted or worker.usage.leases):
            patience = min(patience, _EXPENDABLE_SECONDS)
        if now - max(since, self._waited_until) >= patience:
            self._executor.retire(worker, "was ended to stop an op that nobody waited for any more")

    def on_message(self, message: Any, descriptor: int) -> None:
        report, method, arguments = message
        self._request = None
        self._worker.note_report(report)
        if method == "write":
            self.write(arguments[0], descriptor)
        elif method in ("shrink", "shorten_deadline"):
            getattr(self._ticket, method)(*arguments)
        elif method in ("acquire", "require_within_quota", "call_index"):
            self._answering = self._loop.create_task(self._answer(method, arguments))
        else:
            getattr(self, method)(*arguments)

    def on_lost(self, has_unread: bool) -> None:
        worker = self._worker
        self._executor.retire(worker, "crashed")
        if has_unread and self._request and worker.pid and not self._stop:  # it died before it had read the request
            worker.return_channel(self, self._channel)
            with contextlib.suppress(TensordError, OSError):
                self._start()
                return
        if self._answering:
            self._answering.cancel()
        detail = "the tenant's worker process ended during this request, and its leased tensors are lost"
        self.finish(None, self._stop[1] if self._stop else WorkerLostError(detail))

    # The worker calls these.

    def finish(self, result: Any, error: BaseException | None, reply_size: int = 0) -> None:
        self._worker.return_channel(self, self._channel)
        self._is_finished, self._is_draining, self._request = True, False, None
        if self._chunks:
            self._chunks.put_nowait(error)
        else:
            self._resolve(result, error)
        if reply_size > UNCOUNTED_BYTES:
            self._ticket.shrink(reply_size, False)
        if self._is_closed or not (self._chunks or reply_size > UNCOUNTED_BYTES):
            self._ticket.close()

    def finish_with_reply(self, body: bytes, headers: list[tuple[bytes, bytes]], status: int) -> None:
        self.finish(Reply(Body(len(body), [body]), headers, status), None, len(body))

    def begin_reply(self, size: int, headers: list[tuple[bytes, bytes]], status: int) -> None:
        self._chunks = asyncio.Queue()
        self._resolve(Reply(Body(size, self._stream(self._chunks)), headers, status), None)  # type: ignore[arg-type]

    def write(self, lent: Any, descriptor: int) -> None:
        assert self._chunks is not None
        try:
            self._chunks.put_nowait(self._worker.replies.borrow(lent, descriptor))
        except OSError as error:
            self._chunks.put_nowait(error)

    def drain(self) -> None:
        """Answer once the last chunk has been taken, so that the worker prepares the next while that one is sent."""
        assert self._chunks is not None
        self._is_draining = not (self._is_closed or self._chunks.empty())
        if not self._is_draining:
            self._channel.send((None, AbandonedError("the connection closed") if self._is_closed else None))

    def note_files(self, files: list[str]) -> None:
        self._worker.unsettled_files.update(dict.fromkeys(files))
        while len(self._worker.unsettled_files) > max(_REMEMBERED_FILES, len(files)):
            self._worker.unsettled_files.popitem(last=False)

    def begin_op(self, step: int | None) -> None:
        self._op, self._op_cpu_start = (step, monotonic()), math.inf

    def end_op(self) -> None:
        self._op = None

    async def acquire(self, sizes: Mapping[str, int], slot: int, has_pins: bool) -> tuple[float, dict[str, int]]:
        ticket, accounts = self._ticket, self._executor.scheduler.accounts
        await ticket.acquire_async(sizes, Slot(slot), has_pins)
        self._op_cpu_start = math.inf
        return ticket.waited, {name: accounts[name].free(ticket.tenant) for name in sizes}

    async def require_within_quota(self, memories: Collection[str]) -> None:
        self._ticket.require_within_quota(memories)

    async def call_index(self, method: str, *arguments: Any) -> Any:
        if method in WRITES:
            if self._stop or self._worker.control.is_closed:  # its new files are being removed then
                raise AbandonedError("the request has been stopped")
            self._has_written = True
        if method == "change":
            self.note_files([entry.file for entry in arguments[1]])
        return await self._executor.call_index(method, arguments)

    def _start(self) -> None:
        assert self._request is not None
        ticket, (task, body) = self._ticket, self._request
        self._worker = self._executor.worker_for(ticket.tenant)
        self._channel = self._worker.take_channel(self)
        fields = ticket.id, ticket.tenant, ticket.started, ticket.seconds, ticket.body_size
        lent, descriptor = self._worker.bodies.lend(body)
        try:
            self._channel.send(
                ((*fields, ticket.waited, ticket.idempotency, ticket.free_bytes), _pickled(task), lent), descriptor
            )
        except OSError:
            self._worker.return_channel(self, self._channel)
            raise

    async def _answer(self, method: str, arguments: tuple[Any, ...]) -> None:
        try:
            self._channel.send((await getattr(self, method)(*arguments), None))
        except Exception as error:
            self._channel.send((None, error))
            clear_tracebacks(error)

    async def _stream(self, chunks: asyncio.Queue[memoryview | BaseException | None]) -> AsyncIterator[memoryview]:
        while (chunk := await chunks.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            if self._is_draining:
                self.drain()
            yield chunk

    def _has_overrun(self, now: float) -> bool:
        """An op's estimate is for one core, so it is held to the processor time that its worker takes meanwhile."""
        assert self._op is not None
        try:
            used = sum(psutil.Process(self._worker.pid).cpu_times()[:2])
        except (psutil.Error, OSError):
            return False
        self._op_cpu_start = min(self._op_cpu_start, used)
        most = self._executor.settings.max_step_work
        return used - self._op_cpu_start > _ESTIMATE_MARGIN * most + _COMPILE_SECONDS and now - self._op[1] > most

    def _resolve(self, result: Any, error: BaseException | None) -> None:
        if not self._result.done():
            self._result.set_result([(result, error)])
