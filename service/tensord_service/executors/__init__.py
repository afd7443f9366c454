"""Executors run the API's tasks on an engine: in this process, in a process for each tenant, or on Dask workers."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from tensord.spec.buffers import BufferPool
from tensord_service.engine.context import RequestContext
from tensord_service.engine.runner import Runner
from tensord_service.scheduler.scheduler import Scheduler
from tensord_service.scheduler.ticket import LocalTicket
from tensord_service.state.storage.directory import DataDirectory

T = TypeVar("T")

# A task may be sent to another process. It must therefore be a module-level function, or a `partial` of one with
# arguments that can be pickled. It must not change those arguments, since they are cached.
Task: TypeAlias = Callable[[RequestContext, memoryview], T]


class Execution(Protocol):
    """A task that has been submitted. It is responsible for closing the request's ticket."""

    async def result(self) -> Any:
        """Wait for what the task returns. The chunks of a `Reply` may come as an asynchronous iterable."""

    def close(self) -> None:
        """Note that the reply has been sent, or never will be."""


class Executor(Protocol):
    """Runs tasks for the API. Call its methods on the event loop."""

    scheduler: Scheduler
    directory: DataDirectory
    runner: Runner  # for describing the ops and the modes

    def start(self) -> None:
        """Begin to compile the common kernels."""

    def status(self) -> str:
        """Return `ready`, or what the executor still waits for."""

    def body_pool(self, tenant: str) -> BufferPool:
        """Return the pool whose buffers reach this tenant's engine without a copy."""

    def submit(self, ticket: LocalTicket, task: Task[Any], body: memoryview) -> Execution:
        """Start running `task(context, body)` on the engine of the ticket's tenant."""

    def tick(self) -> None:
        """Enforce deadlines and free idle resources. Call this every `TICK_SECONDS`."""

    def gauges(self) -> Sequence[tuple[str, str, float]]:
        """Return the name, description and value of each metric that only this executor has."""

    def compile_counts(self) -> Sequence[float]:
        """Return the totals of the XLA caches, in the order of `COMPILE_COUNTS`."""

    def close(self) -> None: ...


TICK_SECONDS = 0.1

# A `partial` that returns the same object for equal arguments. The busiest routes build their tasks with it, so that
# the process executor can look up a task's pickle by identity, and not pickle it again for each request.
cached_partial = cast(type[functools.partial[Any]], functools.lru_cache(maxsize=256)(functools.partial))
