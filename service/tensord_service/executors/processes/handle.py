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
from typing import TYPE_CHECKING, Any, NamedTuple

from tensord_service.executors.processes.channel import AsyncChannel
from tensord_service.executors.processes.shared_memory import Borrower, SharedPool
from tensord_service.executors.processes.worker import FORKED_BYTES
from tensord_service.scheduler.accounts import HOST

if TYPE_CHECKING:
    from tensord_service.executors.processes.execution import WorkerExecution

_IDLE_CHANNELS = 4
_GPU_CONTEXT_BYTES = 512 << 20  # an estimate, since a driver does not tell one process's share


class MemoryUsage(NamedTuple):
    capacity: int = 0
    resident: int = 0
    evictable: int = 0  # the part of `resident` that could be loaded again
    idle: int = 0


class Usage(NamedTuple):
    """What a worker last reported."""

    memories: dict[str, tuple[int, ...]] = {}  # noqa: RUF012
    idle_shared: int = 0
    overhead: int = FORKED_BYTES  # the host memory that it takes beside tensors and buffers
    leases: int = 0
    compile_counts: tuple[float, ...] = ()


class WorkerHandle:
    """`on_report` is called when the worker's usage has changed, and `on_exit` when it has gone."""

    def __init__(
        self,
        connection: socket.socket,
        on_report: Callable[["WorkerHandle"], None],
        on_exit: Callable[["WorkerHandle", str], None],
    ) -> None:
        self.tenant = ""  # until a tenant adopts it
        self.pid: int | None = None
        self.usage, self.last_active = Usage(), time.monotonic()
        self.executions: set[WorkerExecution] = set()
        self.unsettled_files = OrderedDict[str, None]()  # which it has lately written or replaced
        self.bodies = SharedPool(0)  # its tenant's, once it has one
        self.replies = Borrower(self._give_back)
        self.control = AsyncChannel(connection, self._on_message, lambda _: on_exit(self, "crashed"))
        self._on_report, self._loop, self._serial = on_report, asyncio.get_running_loop(), -1
        self._idle_channels: list[AsyncChannel] = []
        self._requested: dict[tuple[str, str], int] = {}

    @property
    def is_expendable(self) -> bool:
        """Whether ending it would cost its tenant nothing but time."""
        return not (self.executions or self.usage.leases)

    def memory(self, name: str) -> MemoryUsage:
        return MemoryUsage(*self.usage.memories.get(name, ()))

    def idle_bytes(self, name: str) -> int:
        shared = self.usage.idle_shared if name == HOST else 0
        return min(self.memory(name).idle + shared, self._requested.get(("trim", name), sys.maxsize))

    def overhead(self, name: str) -> int:
        return self.usage.overhead if name == HOST else _GPU_CONTEXT_BYTES * (name in self.usage.memories)

    def tell(self, method: str, *arguments: Any) -> None:
        self.control.send((method, arguments))

    def reduce(self, method: str, memory: str, target: int) -> None:
        """Ask the worker to `evict` or `trim` down to a target, unless it has been asked since its last report."""
        if target < self._requested.get((method, memory), sys.maxsize):
            self._requested[method, memory] = target
            self.tell(method, memory, target)

    def note_report(self, report: tuple[int, tuple[Any, ...]]) -> None:
        """Reports come on several channels, so one may be overtaken by a later one."""
        serial, usage = report
        if serial > self._serial and not self.control.is_closed:
            self._serial = serial
            self._requested.clear()
            if usage != self.usage:
                self.usage = Usage(*usage)
                self._on_report(self)

    def take_channel(self, execution: "WorkerExecution") -> AsyncChannel:
        """Return a channel for one request. The worker has a thread for each."""
        while self._idle_channels and self._idle_channels[-1].is_closed:
            self._idle_channels.pop()
        if self._idle_channels:
            channel = self._idle_channels.pop()
            channel.on_message, channel.on_lost = execution.on_message, execution.on_lost
        else:
            channel = AsyncChannel(
                self.control.send_socket(("open_channel", ())), execution.on_message, execution.on_lost
            )
        self.executions.add(execution)
        return channel

    def return_channel(self, execution: "WorkerExecution", channel: AsyncChannel) -> None:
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
        if method == "greet":
            [self.pid] = arguments
        elif method == "take_back":
            self.bodies.take_back(*arguments)
        self.note_report(report)

    def _give_back(self, id: int) -> None:
        with contextlib.suppress(RuntimeError):  # the event loop has closed
            self._loop.call_soon_threadsafe(self.tell, "take_back", id)


def _ignore(*arguments: Any) -> None:
    pass
