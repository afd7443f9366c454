"""The API process's handle on one worker process."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tensord.spec.errors import TensordError
from tensord_service.backends.cuda.device import STAGING_BYTES
from tensord_service.executors.processes.channel import AsyncChannel
from tensord_service.executors.processes.shared_memory import Borrower, SharedPool
from tensord_service.executors.processes.worker import FORKED_BYTES
from tensord_service.scheduler.accounts import HOST

_IDLE_CHANNELS = 4
_GPU_CONTEXT_BYTES = 512 << 20  # an estimate, since a driver does not tell one process's share


class MemoryUsage(NamedTuple):
    """What a worker process has in one memory, in bytes."""

    capacity: int = 0
    resident: int = 0
    evictable: int = 0  # the part of `resident` that could be loaded again
    idle: int = 0


class WorkerUsage(NamedTuple):
    """What a worker process last reported."""

    memories: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    idle_shared: int = 0  # the bytes of its reply buffers
    overhead: int = FORKED_BYTES  # its host memory other than tensors and buffers
    leases: int = 0
    compile_counts: tuple[float, ...] = ()


class RunningRequest(Protocol):
    """A request that a worker process is running. `WorkerExecution` implements this."""

    stop: tuple[float, TensordError] | None  # when and why the worker was told to stop it
    long_op: tuple[int | None, float] | None  # the step of the running long op (None for a compile), and its start

    def on_message(self, message: Any, descriptor: int) -> None: ...
    def on_lost(self, has_unread: bool) -> None: ...
    def watch(self, now: float) -> None: ...


class WorkerHandle:
    """The state of one worker process, and the channels to it.

    `on_report` is called when the worker's usage has changed, and `on_exit` when the process has gone.
    """

    def __init__(
        self,
        connection: socket.socket,
        on_report: Callable[["WorkerHandle"], None],
        on_exit: Callable[["WorkerHandle", str], None],
    ) -> None:
        self.tenant = ""  # until it is assigned to a tenant
        self.pid: int | None = None
        self.usage, self.last_active = WorkerUsage(), time.monotonic()
        self.executions: set[RunningRequest] = set()
        self.recent_files = OrderedDict[str, None]()  # checked for orphans if the worker ends
        self.bodies = SharedPool(0)  # replaced by its tenant's pool
        self.replies = Borrower(self._return_loan)
        self.control = AsyncChannel(connection, self._on_message, lambda _: on_exit(self, "crashed"))
        self._on_report, self._loop, self._serial = on_report, asyncio.get_running_loop(), -1
        self._idle_channels: list[AsyncChannel] = []
        self._requested: dict[tuple[str, str], int] = {}

    @property
    def is_expendable(self) -> bool:
        """Whether the worker has no requests and no leased tensors, so that ending it would lose nothing."""
        return not (self.executions or self.usage.leases)

    def memory(self, name: str) -> MemoryUsage:
        return MemoryUsage(*self.usage.memories.get(name, ()))

    def idle_bytes(self, name: str) -> int:
        """Return the bytes of its pooled buffers in a memory, assuming that a pending `trim` has taken effect."""
        shared = self.usage.idle_shared if name == HOST else 0
        return min(self.memory(name).idle + shared, self._requested.get(("trim", name), sys.maxsize))

    def overhead(self, name: str) -> int:
        """Return what the process itself takes in a memory, apart from tensors and buffers."""
        if name != HOST:
            return _GPU_CONTEXT_BYTES * (name in self.usage.memories)
        # The worker cannot measure its pinned buffers, which the system reports as shared memory.
        return self.usage.overhead + 2 * STAGING_BYTES * sum([gpu.startswith("cuda") for gpu in self.usage.memories])

    def notify(self, method: str, *arguments: Any) -> None:
        """Call a method of the worker on the control channel, without waiting for it."""
        self.control.send((method, arguments))

    def reduce(self, method: str, memory: str, target: int) -> None:
        """Ask the worker to `evict` or `trim` down to a target, unless it has been asked since its last report."""
        if target < self._requested.get((method, memory), sys.maxsize):
            self._requested[method, memory] = target
            self.notify(method, memory, target)

    def apply_report(self, report: tuple[int, tuple[Any, ...]]) -> None:
        """Take the usage that came with a message. Reports come on several channels, so an outdated one is ignored."""
        serial, usage = report
        if serial > self._serial and not self.control.is_closed:
            self._serial = serial
            self._requested.clear()
            if usage != self.usage:
                self.usage = WorkerUsage(*usage)
                self._on_report(self)

    def take_channel(self, execution: RunningRequest) -> AsyncChannel:
        """Return a channel for one request. The worker has a thread for each."""
        while self._idle_channels and self._idle_channels[-1].is_closed:
            self._idle_channels.pop()
        if self._idle_channels:
            channel = self._idle_channels.pop()
            channel.on_message, channel.on_lost = execution.on_message, execution.on_lost
        else:
            connection = self.control.send_socket(("open_channel", ()))
            channel = AsyncChannel(connection, execution.on_message, execution.on_lost)
        self.executions.add(execution)
        return channel

    def return_channel(self, execution: RunningRequest, channel: AsyncChannel) -> None:
        """Note that a request has ended, and keep its channel for a later one."""
        self.executions.discard(execution)
        self.last_active = time.monotonic()
        channel.on_message = channel.on_lost = _ignore
        if len(self._idle_channels) < _IDLE_CHANNELS and not self.control.is_closed:
            self._idle_channels.append(channel)
        else:
            channel.close()

    def kill(self) -> None:
        """End the process. Its requests learn of that when their own channels close."""
        if self.pid and not self.control.is_closed:  # after its exit, the id may be another process's
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        for channel in (self.control, *self._idle_channels):
            channel.close()

    def _on_message(self, message: Any, descriptor: int) -> None:
        report, method, arguments = message
        if method == "started":
            [self.pid] = arguments
        elif method == "end_loan":
            self.bodies.end_loan(*arguments)
        self.apply_report(report)

    def _return_loan(self, id: int) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self.notify, "end_loan", id)


def _ignore(*arguments: Any) -> None:
    pass
