"""The executor of `td.embedded()`, and of `tensord serve` on Windows: one engine, on threads of this process."""

import asyncio
import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from tensord.spec.buffers import BufferPool
from tensord_service.engine import pipeline
from tensord_service.engine.context import RequestContext
from tensord_service.engine.core import Engine
from tensord_service.engine.warm_up import common_programs
from tensord_service.executors import Task
from tensord_service.scheduler.scheduler import Scheduler
from tensord_service.scheduler.ticket import LocalTicket
from tensord_service.state.storage.directory import DataDirectory
from tensord_service.state.storage.store import Store

_MAX_THREADS = 1 << 13  # they start as needed, and the queue and the slots bound them long before this
_log = logging.getLogger("tensord")


class InProcessExecutor:
    """Runs each task on a thread, with one engine for all tenants."""

    def __init__(self, engine: Engine, directory: DataDirectory, store: Store, *, warms_up: bool) -> None:
        self.engine, self.directory, self.runner = engine, directory, engine.runner
        self.scheduler, engine.store = Scheduler(engine.accounts), store
        self._threads = ThreadPoolExecutor(_MAX_THREADS, "tensord-request")
        self._is_warm, self._next_sweep = not warms_up, 0.0
        self._sweep: Future[None] | None = None

    def start(self) -> None:
        if not self._is_warm:
            self._threads.submit(self._warm_up)

    def status(self) -> str:
        return "ready" if self._is_warm else "compiling"

    def body_pool(self, tenant: str) -> BufferPool:
        return self.engine.pool

    def submit(self, ticket: LocalTicket, task: Task[Any], body: memoryview) -> "_Execution":
        return _Execution(self._threads, RequestContext(self.engine, ticket), ticket, task, body)

    def tick(self) -> None:
        if time.monotonic() > self._next_sweep and (self._sweep is None or self._sweep.done()):
            self._next_sweep = time.monotonic() + self.engine.settings.sweep_seconds
            self._sweep = self._threads.submit(self.engine.sweep)

    def gauges(self) -> Sequence[tuple[str, str, float]]:
        return ()

    def compile_counts(self) -> Sequence[float]:
        return self.engine.compile_counts()

    def close(self) -> None:
        self.scheduler.is_stopping = True
        self._threads.shutdown(cancel_futures=True)
        self.engine.close()
        self.directory.close()

    def _warm_up(self) -> None:
        try:
            for program in common_programs():
                if not self.scheduler.is_stopping:
                    self.runner.run(program)
            self._is_warm = True
        except Exception:
            _log.exception("A common kernel failed, so the service will not report ready")


class _Execution:
    """A task that runs on a thread of this process."""

    def __init__(
        self,
        threads: ThreadPoolExecutor,
        context: RequestContext,
        ticket: LocalTicket,
        task: Task[Any],
        body: memoryview,
    ) -> None:
        self._context, self._ticket = context, ticket
        self._result: asyncio.Future[Any] | None = asyncio.wrap_future(threads.submit(context.run_task, task, body))

    async def result(self) -> Any:
        # Drop the future, or it would form a cycle with an error's traceback, which refers to this frame.
        future, self._result = self._result, None
        assert future is not None
        result = await future
        if isinstance(result, pipeline.Reply):
            pipeline.finish(self._context, result)
        return result

    def close(self) -> None:
        self._context.close()
        self._ticket.close()
