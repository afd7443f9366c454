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

# A task may cross to another process. So it is a module's function, or a `partial` of one with plain arguments,
# which it must not change.
Task: TypeAlias = Callable[[RequestContext, memoryview], T]


class Execution(Protocol):
    """A task that has been submitted. It owns the request's ticket from then on."""

    async def result(self) -> Any:
        """Wait for what the task returns. The chunks of a `Reply` may come as an asynchronous iterable."""

    def close(self) -> None:
        """Note that the reply has been sent, or never will be."""


class Executor(Protocol):
    """Its methods are for the event loop."""

    scheduler: Scheduler
    directory: DataDirectory
    runner: Runner  # for describing the ops and the modes

    def start(self) -> None:
        """Begin to compile the common kernels."""

    def status(self) -> str:
        """Return `ready`, or what the executor still waits for."""

    def body_pool(self, tenant: str) -> BufferPool:
        """Return the pool whose buffers reach this tenant's engine without a copy."""

    def submit(self, ticket: LocalTicket, task: Task[Any], body: memoryview) -> Execution: ...

    def tick(self) -> None:
        """Look after deadlines and idle resources. Call this every `TICK_SECONDS`."""

    def gauges(self) -> Sequence[tuple[str, str, float]]:
        """Return the name, description and value of each metric that only this executor has."""

    def compile_counts(self) -> Sequence[float]:
        """Return the totals of the XLA caches, in the order of `COMPILE_COUNTS`."""

    def close(self) -> None: ...


TICK_SECONDS = 0.1

# For equal arguments it gives the same object, which an executor then need not serialize again.
cached_partial = cast(type[functools.partial[Any]], functools.lru_cache(maxsize=256)(functools.partial))
