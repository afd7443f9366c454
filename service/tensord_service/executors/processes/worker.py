"""A worker process: one tenant's engine, with a thread for each channel on which the API process sends it requests.

On a request's channel, the worker calls methods of the API process's `WorkerExecution`, and ends with `finish`.
On the control channel, each side calls the other's methods, and nobody waits for an answer.
"""

import contextlib
import copy
import functools
import itertools
import logging
import math
import os
import pickle
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

import psutil

from tensord.spec.buffers import SMALLEST_POOLED
from tensord.spec.dtypes import Array
from tensord.spec.errors import ServiceError, TensordError
from tensord.spec.wire.raw import Body
from tensord_service import logs, process
from tensord_service.backends import lost_context
from tensord_service.container import usable_cores
from tensord_service.dispatch import hooks
from tensord_service.dispatch.tracebacks import clear_tracebacks
from tensord_service.engine import pipeline
from tensord_service.engine.context import RequestContext
from tensord_service.engine.core import Engine
from tensord_service.executors.processes.channel import NO_DESCRIPTOR, Channel
from tensord_service.executors.processes.shared_memory import Borrower, SharedPool, start_freeing_thread
from tensord_service.scheduler.accounts import HOST
from tensord_service.scheduler.scheduler import Slot
from tensord_service.scheduler.ticket import AbandonedError, Ticket
from tensord_service.state.leases import Generation
from tensord_service.state.storage.entries import Entry
from tensord_service.state.storage.files import Files
from tensord_service.state.storage.index import Index
from tensord_service.state.storage.store import Store

FORKED_BYTES = 24 << 20  # roughly, the fork server's pages that a new worker writes to, and so must copy
_PIECE_BYTES, _SMALL_CHUNK_BYTES = 4 << 20, 128 << 10
_POLL_SECONDS = 0.001
_unpickled = functools.lru_cache(maxsize=256)(pickle.loads)  # the busiest routes send the same tasks repeatedly
_log = logging.getLogger("tensord")


class _RemoteTicket(Ticket):
    """A ticket whose scheduler is in the API process."""

    def __init__(self, worker: "_Worker", channel: Channel, fields: tuple[Any, ...]) -> None:
        super().__init__(*fields[:4])
        self.body_size, self.waited, self.idempotency, self.free_bytes = fields[4:]
        self._worker, self._channel = worker, channel
        self.cancelled: TensordError | None = None
        worker.engine.host.assume_free(self.free_bytes)

    def notify(self, method: str, *arguments: Any, descriptor: int = NO_DESCRIPTOR) -> None:
        """Call a method of the request's `WorkerExecution`, without waiting for it."""
        self._channel.send((self._worker.report(), method, arguments), descriptor)

    def call(self, method: str, *arguments: Any, descriptor: int = NO_DESCRIPTOR) -> Any:
        """Call a method of the request's `WorkerExecution`, and return its result or raise its error."""
        self.notify(method, *arguments, descriptor=descriptor)
        try:
            (result, error), _ = self._channel.receive()
        except EOFError:
            raise AbandonedError("the API process has gone") from None
        if error is not None:
            raise error
        return result

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise copy.copy(self.cancelled)
        super().raise_if_cancelled()

    def shorten_deadline(self, seconds: float) -> None:
        super().shorten_deadline(seconds)
        self.notify("shorten_deadline", seconds)

    def begin_op(self, step: int | None) -> None:
        self.notify("begin_op", step)

    def end_op(self) -> None:
        self.notify("end_op")

    def acquire(self, sizes: Mapping[str, int], slot: Slot, has_pins: bool) -> None:
        self.waited, free = self.call("acquire", sizes, int(slot), has_pins)
        for name, size in free.items():
            self._worker.engine.accounts[name].assume_free(size)

    def shrink(self, size: int, has_pins: bool) -> None:
        self.notify("shrink", size, has_pins)

    def require_within_quota(self, memories: Collection[str]) -> None:
        self.call("require_within_quota", memories)


class _RemoteIndex:
    """The storage index, which the API process owns. Its methods are called on the current request's channel."""

    def __getattr__(self, method: str) -> Any:
        return partial(_current_ticket().call, "call_index", method)


class _ReportedFiles(Files):
    """Tensor files that are reported to the API process, so that it can remove them if this worker crashes."""

    def write(self, tensors: Collection[tuple[Entry, Array]], check: Callable[[], None]) -> None:
        _current_ticket().notify("note_files", [entry.file for entry, _ in tensors])
        super().write(tensors, check)


def _current_ticket() -> _RemoteTicket:
    return cast(_RemoteTicket, cast(RequestContext, hooks.request.get()).ticket)


class _Worker:
    """The state of a worker process. It reads its settings from the control channel when it starts."""

    def __init__(self, control: Channel) -> None:
        (settings, folder, disk_quota), _ = control.receive()
        self._control, self._baseline = control, _private_bytes()
        self.engine = Engine(settings)
        self.engine.store = Store(_ReportedFiles(folder), cast(Index, _RemoteIndex()), disk_quota)
        logs.install(settings.log_level)  # only now, since the API process has already logged the plug-ins

        self._outbox = queue.SimpleQueue[tuple[str, tuple[Any, ...]]]()  # safe to use from a finalizer
        self._replies = SharedPool(settings.pool_size)
        self._bodies = Borrower(lambda id: self._outbox.put(("end_loan", (id,))))
        self._tickets: dict[str, _RemoteTicket] = {}
        self._writing: set[str] = set()  # the requests whose large replies are being sent
        self._overhead, self._may_poll = FORKED_BYTES, usable_cores() > 1
        self._serial, self._report_lock = itertools.count(), threading.Lock()

    def serve(self) -> None:
        """Run the API process's calls on the control channel, until that closes."""
        start_freeing_thread()
        self._outbox.put(("started", (os.getpid(),)))
        threading.Thread(target=self._send_outbox, name="tensord-outbox", daemon=True).start()
        while True:
            (method, arguments), descriptor = self._control.receive()
            getattr(self, method)(*([descriptor] if method == "open_channel" else arguments))

    def report(self) -> tuple[Any, ...]:
        """Return a serial number and the fields of a `WorkerUsage`. Every message to the API process has a report."""
        engine = self.engine
        with self._report_lock:
            memories = {
                name: (memory.capacity, memory.resident(), engine.evictable(memory, None), engine.idle_bytes(memory))
                for name, memory in list(engine.accounts.items())
            }
            leases = sum([len(tenant.leases) for tenant in list(engine.tenants.values())])
            # Lent buffers count as idle, since they will be before the next report.
            shared = self._replies.idle_bytes + self._replies.lent_bytes
            return next(self._serial), (memories, shared, self._overhead, leases, engine.compile_counts())

    # The API process calls these on the control channel.

    def assign(self, tenant: str, generation: Generation) -> None:
        _log.info("A worker process started", extra={"fields": {"tenant": tenant, "pid": os.getpid()}})
        self.engine.generation = generation

    def open_channel(self, descriptor: int) -> None:
        if descriptor != NO_DESCRIPTOR:
            channel = Channel(socket.socket(fileno=descriptor))
            threading.Thread(target=self._serve_channel, args=[channel], name="tensord-request", daemon=True).start()

    def cancel(self, id: str, error: TensordError) -> None:
        if ticket := self._tickets.get(id):
            ticket.cancelled = error

    def end_loan(self, id: int) -> None:
        self._replies.end_loan(id)

    def evict(self, name: str, target: int) -> None:
        memory = self.engine.accounts[name]
        self.engine.evict(memory, None, memory.resident() - target)
        self._outbox.put(("report", ()))

    def trim(self, name: str, limit: int) -> None:
        if name == HOST:
            self.engine.trim(self.engine.host, limit - self._replies.trim(limit))
        else:
            self.engine.free_pool(self.engine.accounts[name])
        self._outbox.put(("report", ()))

    def sweep(self) -> None:
        """Free what has expired, and measure the memory that no account counts: libraries, caches and compilers."""
        engine = self.engine
        engine.sweep()
        counted = engine.host.resident() + engine.idle_bytes(engine.host)
        if not self._tickets:
            self._overhead = FORKED_BYTES + max(_private_bytes() - self._baseline - counted, 0)
        self._outbox.put(("report", ()))

    def _send_outbox(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                method, arguments = self._outbox.get()
                self._control.send((self.report(), method, arguments))

    def _serve_channel(self, channel: Channel) -> None:
        """Run the requests that arrive on one channel, one after another."""
        with contextlib.suppress(EOFError, OSError), contextlib.closing(channel):
            pause = math.inf
            while True:
                idle_since = time.monotonic()
                # When a client sends one small request after another, waking from sleep would be a sixth of each.
                if pause < _POLL_SECONDS and self._may_poll and not self._tickets:
                    channel.poll(idle_since + _POLL_SECONDS)
                (fields, task, loan), descriptor = channel.receive()
                pause = time.monotonic() - idle_since
                ticket = self._tickets[fields[0]] = _RemoteTicket(self, channel, fields)
                try:
                    last_call = self._run_request(ticket, task, loan, descriptor)
                finally:
                    del self._tickets[ticket.id]
                    self._writing.discard(ticket.id)
                ticket.notify(*last_call)

    def _run_request(self, ticket: _RemoteTicket, task: bytes, loan: Any, descriptor: int) -> tuple[Any, ...]:
        """Run a task, and send its reply if that is large. Return the method and arguments that end the request."""
        context = RequestContext(self.engine, ticket, self._replies)
        try:
            result = context.run_task(_unpickled(task), self._bodies.borrow(loan, descriptor))
            if not isinstance(result, pipeline.Reply):
                return "finish", result, None
            if result.body.size < SMALLEST_POOLED:
                return "finish_with_reply", b"".join(result.body.chunks), result.headers, result.status
            pipeline.finish(context, result)
            ticket.notify("begin_reply", result.body.size, result.headers, result.status)
            self._send_reply(ticket, result.body)
            return "finish", None, None
        except (TensordError, MemoryError, OSError) as error:
            clear_tracebacks(error)
            return "finish", None, error
        except Exception:
            _log.exception("The request failed", extra={"fields": {"request_id": ticket.id}})
            return "finish", None, ServiceError("the service failed on this request; its log has the cause")
        finally:
            context.close()

    def _send_reply(self, ticket: _RemoteTicket, body: Body) -> None:
        """Send a large reply. Chunks in shared memory are lent in place, and others are copied a piece at a time."""
        # No account counts the pieces, so the more replies are being sent, the smaller a new one's pieces are.
        size, copied = max(_PIECE_BYTES >> len(self._writing), _SMALL_CHUNK_BYTES), 0
        self._writing.add(ticket.id)
        for chunk in _coalesced(body.chunks):
            is_shared = self._replies.locate(chunk) is not None
            for start in range(0, len(chunk), len(chunk) if is_shared else size):
                piece = memoryview(chunk) if is_shared else memoryview(chunk)[start : start + size]
                if copied >= size:
                    copied = 0
                    ticket.call("drain")
                copied += 0 if is_shared else len(piece)
                if not is_shared and len(piece) >= SMALLEST_POOLED:
                    source, piece = piece, self._replies.take(size).data[: len(piece)]
                    piece[:] = source
                loan, descriptor = self._replies.lend(piece)
                ticket.notify("write", loan, descriptor=descriptor)


def _coalesced(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Yield the same bytes, with each run of small chunks joined."""
    small = bytearray()
    for chunk in chunks:
        if is_small := len(chunk) < _SMALL_CHUNK_BYTES:
            small += chunk
        if small and (not is_small or len(small) >= _SMALL_CHUNK_BYTES):
            yield bytes(small)
            small.clear()
        if not is_small:
            yield chunk
    if small:
        yield bytes(small)


def _private_bytes() -> int:
    """Return the resident memory that this process shares with no other."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def main(descriptor: int) -> NoReturn:
    """Run a worker process, whose control channel is the socket with this descriptor."""
    lost_context.exit_on_loss()
    # When the machine runs out of memory, Linux should end a worker and not the API process.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("500")
    try:
        _Worker(Channel(socket.socket(fileno=descriptor))).serve()
    except (EOFError, ConnectionError):
        pass  # the API process has gone
    except Exception:
        _log.exception("A worker process failed")
        logging.shutdown()
    os._exit(0)


if __name__ == "__main__":
    process.prepare()
    main(int(sys.argv[1]))
