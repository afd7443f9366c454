"""The API process's side of one request on a worker process. It answers the worker's calls, and enforces deadlines."""

import asyncio
import contextlib
import copy
import functools
import math
import pickle
from collections.abc import AsyncIterator, Collection, Mapping
from operator import attrgetter
from time import monotonic
from typing import Any, Protocol

import psutil

from tensord.spec.errors import TensordError, TooLargeError, WorkerLostError
from tensord.spec.wire.raw import Body
from tensord_service.dispatch.tracebacks import clear_tracebacks
from tensord_service.engine.pipeline import Reply
from tensord_service.executors import Task
from tensord_service.executors.processes.handle import WorkerHandle
from tensord_service.scheduler.scheduler import Scheduler, Slot
from tensord_service.scheduler.ticket import UNCOUNTED_BYTES, AbandonedError, LocalTicket
from tensord_service.settings import Settings
from tensord_service.state.storage.index import COMMITS

_ERROR_SECONDS = 0.25  # this long after a cancellation, the client gets its error even if the op is still running
_EXPENDABLE_SECONDS = 2.0  # this long after a cancellation, the worker is killed if nothing else would be lost
# An op is stopped after this many times --max-step-work, plus the seconds that compiling its kernel may take.
_ESTIMATE_MARGIN, _COMPILE_SECONDS = 2, 3.0
_MAX_RECENT_FILES = 1 << 12  # any older ones that a crash leaves behind are removed at the next start

_TICKET_FIELDS = attrgetter("id", "tenant", "started", "seconds", "body_size", "waited", "idempotency", "free_bytes")
_pickled = functools.lru_cache(maxsize=256)(pickle.dumps)  # see `cached_partial`


class Supervisor(Protocol):
    """What a request needs of the `ProcessExecutor`."""

    settings: Settings
    scheduler: Scheduler

    def worker_for(self, tenant: str) -> WorkerHandle: ...
    def retire(self, worker: WorkerHandle, reason: str) -> None: ...
    async def call_index(self, method: str, arguments: tuple[Any, ...]) -> Any: ...


class WorkerExecution:
    """One request on a worker process.

    Its ticket is closed once the worker has finished and the reply has been sent, whichever is later.
    """

    def __init__(self, executor: Supervisor, ticket: LocalTicket, task: Task[Any], body: memoryview) -> None:
        self._executor, self._ticket, self._loop = executor, ticket, asyncio.get_running_loop()
        self._request: tuple[Task[Any], memoryview] | None = task, body  # until the worker is known to have it
        self._result: asyncio.Future[list[tuple[Any, BaseException | None]]] = self._loop.create_future()
        self._chunks: asyncio.Queue[memoryview | BaseException | None] | None = None
        self._answering: asyncio.Task[None] | None = None
        self.stop: tuple[float, TensordError] | None = None
        self.long_op: tuple[int | None, float] | None = None
        self._op_cpu_start, self._waited_until = math.inf, 0.0
        self._is_finished = self._is_closed = self._has_written = self._is_draining = False
        self._start()

    async def result(self) -> Any:
        result, error = (await self._result).pop()  # popped, to avoid a cycle through an error's traceback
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
        """Tell the worker to stop a request that is cancelled, late or over its work limit. Kill it if it does not."""
        if self._chunks or self._has_written:
            return  # the request has taken effect, so the client must get its reply
        if self.stop is None:
            try:
                self._ticket.raise_if_cancelled()
                if self.long_op and self.long_op[0] is not None and self._has_overrun(now):
                    detail = f"an op took far more than the limit of {self._executor.settings.max_step_work:g} seconds"
                    raise TooLargeError(f"{detail}, as it can on subnormal numbers").with_fields(step=self.long_op[0])
                return
            except TensordError as error:
                self.stop = now, error.with_traceback(None)

        (since, reason), worker = self.stop, self._worker
        if not worker.control.is_congested:  # repeated, since the request may not have begun there yet
            worker.notify("cancel", self._ticket.id, reason)
        if now - since >= _ERROR_SECONDS:
            self._resolve(None, copy.copy(reason))
        active = [other for other in worker.executions if not other.stop]
        if not isinstance(reason, TooLargeError) and any(other.long_op or not self.long_op for other in active):
            self._waited_until = now  # this request may just be waiting for the GIL, which another one holds
        timeout = self._executor.settings.stop_seconds
        if not (active or worker.usage.leases):
            timeout = min(timeout, _EXPENDABLE_SECONDS)
        if now - max(since, self._waited_until) >= timeout:
            self._executor.retire(worker, "was ended to stop an op that nobody waited for any more")

    def on_message(self, message: Any, descriptor: int) -> None:
        """Handle a call from the worker. A call of one of the coroutines below gets an answer."""
        report, method, arguments = message
        self._request = None
        self._worker.apply_report(report)
        if method == "write":
            self.write(arguments[0], descriptor)
        elif method in ("shrink", "shorten_deadline"):
            getattr(self._ticket, method)(*arguments)
        elif method in ("acquire", "require_within_quota", "call_index"):
            self._answering = self._loop.create_task(self._answer(method, arguments))
        else:
            getattr(self, method)(*arguments)

    def on_lost(self, has_unread: bool) -> None:
        """Handle the death of the worker: start again on a new one if the request had not begun, or else fail."""
        worker = self._worker
        self._executor.retire(worker, "crashed")
        if has_unread and self._request and worker.pid and not self.stop:  # it died before it had read the request
            worker.return_channel(self, self._channel)
            with contextlib.suppress(TensordError, OSError):
                self._start()
                return
        if self._answering:
            self._answering.cancel()
        detail = "the tenant's worker process ended during this request, and its leased tensors are lost"
        self.finish(None, self.stop[1] if self.stop else WorkerLostError(detail))

    # The worker calls these.

    def finish(self, result: Any, error: BaseException | None, reply_size: int = 0) -> None:
        """End the request with the task's result or error. A small reply stays counted until it has been sent."""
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
        """Start a large reply, whose chunks follow in calls of `write`."""
        self._chunks = asyncio.Queue()
        self._resolve(Reply(Body(size, self._stream(self._chunks)), headers, status), None)  # type: ignore[arg-type]

    def write(self, loan: Any, descriptor: int) -> None:
        assert self._chunks is not None
        try:
            self._chunks.put_nowait(self._worker.replies.borrow(loan, descriptor))
        except OSError as error:
            self._chunks.put_nowait(error)

    def drain(self) -> None:
        """Answer once the last chunk has been taken, so that the worker prepares the next while that one is sent."""
        assert self._chunks is not None
        self._is_draining = not (self._is_closed or self._chunks.empty())
        if not self._is_draining:
            self._channel.send((None, AbandonedError("the connection closed") if self._is_closed else None))

    def note_files(self, files: list[str]) -> None:
        """Remember files that the worker writes or replaces, so that they can be cleaned up if it crashes."""
        self._worker.recent_files.update(dict.fromkeys(files))
        while len(self._worker.recent_files) > max(_MAX_RECENT_FILES, len(files)):
            self._worker.recent_files.popitem(last=False)

    def begin_op(self, step: int | None) -> None:
        self.long_op, self._op_cpu_start = (step, monotonic()), math.inf

    def end_op(self) -> None:
        self.long_op = None

    async def acquire(self, sizes: Mapping[str, int], slot: int, has_pins: bool) -> tuple[float, dict[str, int]]:
        """Wait for a reservation. Return the request's time in the queue, and what is then free in each memory."""
        ticket, accounts = self._ticket, self._executor.scheduler.accounts
        await ticket.acquire_async(sizes, Slot(slot), has_pins)
        self._op_cpu_start = math.inf
        return ticket.waited, {name: accounts[name].free(ticket.tenant) for name in sizes}

    async def require_within_quota(self, memories: Collection[str]) -> None:
        self._ticket.require_within_quota(memories)

    async def call_index(self, method: str, *arguments: Any) -> Any:
        if method in COMMITS:
            if self.stop or self._worker.control.is_closed:  # its new files are already being removed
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
        loan, descriptor = self._worker.bodies.lend(body)
        try:
            self._channel.send((_TICKET_FIELDS(ticket), _pickled(task), loan), descriptor)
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
        """Return whether the running op is far past `--max-step-work`.

        That limit is in seconds of one core, so it is compared with the CPU time that the worker has used meanwhile.
        """
        assert self.long_op is not None
        try:
            used = sum(psutil.Process(self._worker.pid).cpu_times()[:2])
        except (psutil.Error, OSError):
            return False
        self._op_cpu_start = min(self._op_cpu_start, used)
        limit = self._executor.settings.max_step_work
        return used - self._op_cpu_start > _ESTIMATE_MARGIN * limit + _COMPILE_SECONDS and now - self.long_op[1] > limit

    def _resolve(self, result: Any, error: BaseException | None) -> None:
        if not self._result.done():
            self._result.set_result([(result, error)])
