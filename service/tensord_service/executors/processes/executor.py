"""The executor of `tensord serve`. It gives each active tenant a worker process, and counts the memory of them all."""

import asyncio
import contextlib
import logging
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tensord.spec.buffers import BufferPool
from tensord.spec.errors import BusyError
from tensord_service.container import default_memory_limit
from tensord_service.engine.core import COMPILE_COUNTS, create_runner
from tensord_service.executors import Task
from tensord_service.executors.processes import fork_server
from tensord_service.executors.processes.channel import AsyncChannel
from tensord_service.executors.processes.execution import WorkerExecution
from tensord_service.executors.processes.handle import WorkerHandle
from tensord_service.executors.processes.shared_memory import SharedPool, start_freeing_thread
from tensord_service.executors.processes.worker import FORKED_BYTES
from tensord_service.scheduler.accounts import HOST, MemoryAccounts
from tensord_service.scheduler.resources import Memory
from tensord_service.scheduler.scheduler import Scheduler
from tensord_service.scheduler.ticket import LocalTicket
from tensord_service.settings import Settings
from tensord_service.state.leases import Generation
from tensord_service.state.storage.directory import DataDirectory

# The default memory limit already allows for the largest worker's overhead, and for this much more.
_UNCOUNTED_OVERHEAD = 128 << 20
_LARGE_BODY_BYTES = 16 << 20  # copying a larger body into a message would hold up the event loop
_IDLE = "exited because it was idle"
_log = logging.getLogger("tensord")


class ProcessExecutor:
    """Starts, supervises and ends the worker processes.

    Its memory accounts mirror what the workers report. As the accounts' `Reclaimer`, it tells the workers to evict
    tensors or to free buffers when memory is short.
    """

    def __init__(self, settings: Settings, directory: DataDirectory) -> None:
        # Resolve the default memory limit here, so that every worker uses the same one.
        self.settings = settings.model_copy(update={"memory_limit": settings.memory_limit or default_memory_limit()})
        self.directory, self.runner = directory, create_runner(settings, BufferPool(0))
        self.scheduler = Scheduler(MemoryAccounts(self.settings, self))
        self._workers: dict[str, WorkerHandle] = {}  # by tenant
        self._standby: WorkerHandle | None = None  # started in advance, for the next tenant
        self._fork_server: tuple[subprocess.Popen[bytes], AsyncChannel] | None = None
        self._generations = defaultdict[str, Generation](Generation.first().successor)
        self._bodies = defaultdict[str, SharedPool](lambda: SharedPool(settings.pool_size, _LARGE_BODY_BYTES))
        self._index_thread = ThreadPoolExecutor(1, "tensord-index")
        self._retired_counts = [0.0] * len(COMPILE_COUNTS)
        self._is_warm, self._next_sweep = False, 0.0
        start_freeing_thread()

    def start(self) -> None:
        process, connection = fork_server.start()
        self._fork_server = process, AsyncChannel(connection, self._on_warm, self._on_fork_server_lost)

    def status(self) -> str:
        return "ready" if self._is_warm else "compiling"

    def body_pool(self, tenant: str) -> BufferPool:
        return self._bodies[tenant]

    def submit(self, ticket: LocalTicket, task: Task[Any], body: memoryview) -> WorkerExecution:
        return WorkerExecution(self, ticket, task, body)

    def tick(self) -> None:
        now = time.monotonic()
        if is_time_to_sweep := now > self._next_sweep:
            self._next_sweep = now + self.settings.sweep_seconds
            if self._fork_server is None:
                self.start()
            self.trim(self.scheduler.accounts.host, self.settings.pool_size)
        for worker in list(self._workers.values()):
            for execution in list(worker.executions):
                execution.watch(now)
            is_empty = worker.is_expendable and not any(worker.memory(name).resident for name in worker.usage.memories)
            if is_empty and now - worker.last_active > self.settings.worker_idle_seconds:
                self.retire(worker, _IDLE)
            elif is_time_to_sweep and not worker.control.is_congested:
                worker.notify("sweep")

    def gauges(self) -> Sequence[tuple[str, str, float]]:
        overhead = sum([worker.overhead(HOST) for worker in self._workers.values()])
        return (
            ("worker_processes", "Tenants that have a worker process.", len(self._workers)),
            ("worker_overhead_bytes", "Memory of worker processes other than tensors and buffers.", overhead),
        )

    def compile_counts(self) -> Sequence[float]:
        reported = [worker.usage.compile_counts for worker in self._workers.values() if worker.usage.compile_counts]
        return [sum(counts) for counts in zip(self._retired_counts, *reported, strict=True)]

    def close(self) -> None:
        self.scheduler.is_stopping = True
        for worker in [*self._workers.values(), *filter(None, [self._standby])]:
            self.retire(worker, _IDLE)
        if self._fork_server:
            process, channel = self._fork_server
            channel.close()
            process.kill()
            process.wait()
        self._index_thread.shutdown()
        self.directory.close()

    def worker_for(self, tenant: str) -> WorkerHandle:
        """Return the tenant's worker, assigning one if it has none. An idle worker may be ended to allow that."""
        if worker := self._workers.get(tenant):
            worker.last_active = time.monotonic()
            return worker
        host = self.scheduler.accounts.host
        is_full = len(self._workers) >= self.settings.max_workers and not self._retire_least_recent()
        needed = FORKED_BYTES - host.claimed
        if is_full or (host.overhead and not host.evict_to_fit(None, needed, False, eventually=True)):
            raise BusyError("the service cannot start a worker process for another tenant now; try again")

        worker, self._standby = self._standby or self._start_worker(), None
        generation = self._generations[tenant] = self._generations[tenant].successor()
        worker.tenant, worker.bodies, worker.last_active = tenant, self._bodies[tenant], time.monotonic()
        worker.notify("assign", tenant, generation)
        self._workers[tenant] = worker
        self._count_overhead()
        self._keep_standby()
        return worker

    def retire(self, worker: WorkerHandle, reason: str) -> None:
        """Kill a worker, unless it has already ended, and remove its memory from the accounts."""
        worker.kill()
        if worker is self._standby:
            self._standby = None
        if self._workers.get(worker.tenant) is not worker:
            return
        del self._workers[worker.tenant]
        worker.bodies.end_all_loans()
        worker.bodies.trim(0)
        worker.replies.unmap()
        self._generations[worker.tenant].note_ended(None if reason == _IDLE else reason)
        if reason != _IDLE:
            _log.warning("A worker process %s", reason, extra={"fields": {"tenant": worker.tenant, "pid": worker.pid}})

        for position, count in enumerate(worker.usage.compile_counts[1:], 1):  # the first counts live executables
            self._retired_counts[position] += count
        for memory in self.scheduler.accounts.values():
            memory.account(worker.tenant).live = 0
        self._count_overhead()
        if worker.recent_files:
            self._index_thread.submit(self.directory.remove_orphans, set(worker.recent_files))

    async def call_index(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call a method of the storage index.

        The calls run in order on one thread, so a new worker sees every change that its predecessor asked for.
        """
        future = self._index_thread.submit(getattr(self.directory.index, method), *arguments)
        return await asyncio.shield(asyncio.wrap_future(future))

    def evictable(self, memory: Memory, tenant: str | None) -> int:
        return sum([worker.memory(memory.name).evictable for worker in self._least_recent_first(tenant)])

    def evict(self, memory: Memory, tenant: str | None, size: int) -> None:
        """Ask workers to evict loaded tensors. If that is not enough for the service's limit, end idle workers."""
        for worker in self._least_recent_first(tenant):
            usage = worker.memory(memory.name)
            if (part := min(size, usage.evictable)) > 0:
                worker.reduce("evict", memory.name, usage.resident - part)
                size -= part
        target = max(memory.overhead - size, 0)
        while tenant is None and memory.overhead > target and self._retire_least_recent():
            pass

    def idle_bytes(self, memory: Memory) -> int:
        bodies = sum([pool.idle_bytes for pool in self._bodies.values()]) if memory.name == HOST else 0
        return bodies + sum([worker.idle_bytes(memory.name) for worker in self._workers.values()])

    def trim(self, memory: Memory, limit: int) -> None:
        """Free pooled buffers down to `limit` bytes. A GPU that only one worker uses is left to that worker's pool."""
        if (excess := self.idle_bytes(memory) - limit) <= 0 or (memory.name != HOST and len(self._workers) == 1):
            return
        for pool in self._bodies.values() if memory.name == HOST else ():
            if (idle := pool.idle_bytes) and excess > 0:
                excess -= idle - pool.trim(max(idle - excess, 0))
        for worker in self._least_recent_first(None):
            if (idle := worker.idle_bytes(memory.name)) and excess > 0:
                worker.reduce("trim", memory.name, max(idle - excess, 0))
                excess -= idle

    def _least_recent_first(self, tenant: str | None) -> list[WorkerHandle]:
        """Return one tenant's worker, or all, with the one that has been idle longest first."""
        workers = [worker for worker in self._workers.values() if tenant in (None, worker.tenant)]
        return sorted(workers, key=lambda worker: worker.last_active)

    def _retire_least_recent(self) -> bool:
        """End the expendable worker that has been idle longest, and return whether there was one."""
        for worker in self._least_recent_first(None):
            if worker.is_expendable:
                self.retire(worker, _IDLE)
                return True
        return False

    def _start_worker(self) -> WorkerHandle:
        if self._fork_server is None:
            self.start()
        assert self._fork_server is not None
        worker = WorkerHandle(self._fork_server[1].send_socket(None), self._on_report, self.retire)
        worker.control.send((self.settings, self.directory.files.folder, self.directory.quota))
        return worker

    def _keep_standby(self) -> None:
        if self._is_warm and self._standby is None:
            with contextlib.suppress(OSError):
                self._standby = self._start_worker()

    def _on_report(self, worker: WorkerHandle) -> None:
        """Copy a worker's usage into the accounts, and admit any requests that now fit."""
        if not worker.tenant:
            return
        accounts = self.scheduler.accounts
        for name, (capacity, resident, *_) in worker.usage.memories.items():
            memory = accounts.get(name) or accounts.open(name, capacity)
            memory.account(worker.tenant).live = resident
        if len(self._workers) > 1:
            self._count_overhead()
        self.scheduler.queue.advance()

    def _count_overhead(self) -> None:
        """Count the worker processes' own memory against each limit, beyond what that limit allows for."""
        for memory in self.scheduler.accounts.values():
            sizes = [worker.overhead(memory.name) for worker in self._workers.values()]
            memory.overhead = max(sum(sizes) - max(sizes, default=0) - _UNCOUNTED_OVERHEAD, 0)

    def _on_warm(self, message: str, descriptor: int) -> None:
        """Handle the fork server's one message, which is `ready` or the traceback of a failed kernel."""
        if message == "ready":
            self._is_warm = True
            self._keep_standby()
        else:
            fields = {"exception": message}
            _log.error("A common kernel failed, so the service will not report ready", extra={"fields": fields})

    def _on_fork_server_lost(self, has_unread: bool) -> None:
        assert self._fork_server is not None
        process, self._fork_server = self._fork_server[0], None
        process.kill()
        _log.warning("The fork server ended with status %s, and another will be started", process.wait())
