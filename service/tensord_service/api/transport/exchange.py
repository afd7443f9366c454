"""Move a request's body from the socket to the executor, and its reply back, with as few copies as possible."""

import asyncio
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any, TypeVar, cast

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.buffers import ALIGNMENT
from tensord.spec.errors import InvalidArgumentError, TensordError, TooLargeError, show
from tensord_service.api.codecs import media, parts
from tensord_service.api.codecs.bodies import run_with_body
from tensord_service.api.transport.connection import FAST_PATHS, FastPaths
from tensord_service.api.transport.idempotency import KeyLocks
from tensord_service.engine.pipeline import Reply
from tensord_service.executors import Execution, Executor, Task, cached_partial
from tensord_service.scheduler.ticket import UNCOUNTED_BYTES, LocalTicket

T = TypeVar("T")

EXCHANGE = "tensord.exchange"  # the key in an ASGI scope
_SMALL_REPLY_BYTES = 64 << 10  # a reply up to this size is sent in one write
_TLS_WRITE_BYTES = 1 << 20
_LIST_HEADERS = (b"accept", b"accept-encoding", b"if-match", b"if-none-match")


class Exchange:
    """One request and its reply. A route calls `run_task`, and passes the result to `reply`."""

    ticket: LocalTicket  # set for every request that has a tenant

    def __init__(self, executor: Executor, key_locks: KeyLocks, scope: Scope, receive: Receive, send: Send) -> None:
        self._executor, self._key_locks, self._receive, self._send = executor, key_locks, receive, send
        self._fast_paths: FastPaths | None = scope.get("extensions", {}).pop(FAST_PATHS, None)
        self._is_plain_http, self._method, self._path = scope["scheme"] == "http", scope["method"], scope["path"]
        self.headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        if len(self.headers) < len(scope["headers"]):  # a list may be spread over several lines
            for header in self.headers.keys() & _LIST_HEADERS:
                lines = [value for name, value in scope["headers"] if name == header]
                self.headers[header] = b", ".join(lines).decode("latin-1")
        self.is_lost: Callable[[], bool] = self._fast_paths.is_lost if self._fast_paths else lambda: False
        self._execution: Execution | None = None
        self._has_ended = False

    def assign_connection(self, tenant: str) -> None:
        if self._fast_paths:
            self._fast_paths.assign(tenant)

    def close(self) -> None:
        """Release the request's resources. Once a task has been submitted, its execution owns the ticket."""
        if owner := self._execution or vars(self).get("ticket"):
            owner.close()
        self._execution = None

    def body_format(self) -> str:
        return media.body_format(self.headers.get(b"content-type", ""))

    def table_charset(self) -> str | None:
        return media.table_charset(self.headers.get(b"content-type", ""))

    async def run_task(
        self,
        task: Task[T],
        format: str | None = None,
        *,
        idempotent: bool = False,
        max_size: int = sys.maxsize,
        json_size: int = 0,
    ) -> T:
        """Have the executor run a task, and return its result. If a `format` is given, first receive the body.

        With `idempotent`, the request's Idempotency-Key is honoured. The body may have at most `max_size` bytes. If it
        starts with `json_size` bytes of JSON, the buffer is placed so that the binary data after them is aligned.
        """
        ticket, key = self.ticket, self.headers.get(b"idempotency-key") if idempotent else None
        if key is None:
            return await self._run_task(task, format, max_size, json_size)
        await self._key_locks.acquire(ticket, key)
        try:
            ticket.idempotency = key, self._method, self._path
            return await self._run_task(task, format, max_size, json_size)
        finally:
            self._key_locks.release(ticket, key)

    async def reply(self, reply: Reply) -> None:
        """Send a reply. This returns only when the socket has taken the last byte, so its memory can be reused."""
        (remaining, chunks), headers, status = reply
        fast_paths = self._fast_paths
        if status not in (204, 304):
            headers = [(b"content-length", b"%d" % remaining), *headers]
        start = {"type": "http.response.start", "status": status, "headers": headers}
        if remaining <= _SMALL_REPLY_BYTES or self._method == "HEAD":
            if fast_paths and self._method != "HEAD":
                fast_paths.join_head_and_body()
            await self._send(start)
            body = b"" if self._method == "HEAD" else b"".join(chunks)
            await self._send({"type": "http.response.body", "body": body})
            return

        await self._send(start)
        if fast_paths:
            fast_paths.watch_reply(self.ticket.require_progress)
        try:
            # TLS encrypts all of a write at once, into a buffer of its own.
            async for chunk in _pieces(chunks, sys.maxsize if self._is_plain_http else _TLS_WRITE_BYTES):
                remaining -= len(chunk)
                await self._send({"type": "http.response.body", "body": chunk, "more_body": remaining > 0})
                if fast_paths and not await fast_paths.drain_write(len(chunk)):
                    break
        except (TensordError, OSError):  # the worker process has died, or had no descriptor for a chunk
            if not fast_paths:
                raise
            if remaining:
                fast_paths.abort()
        finally:
            if fast_paths:
                fast_paths.watch_reply(None)

    async def _run_task(self, task: Task[T], format: str | None, max_size: int, json_size: int) -> T:
        scheduler, headers = self._executor.scheduler, self.headers
        body, encoding, limit, parts_role = memoryview(b""), "", 0, None
        if format:
            settings, encoding = scheduler.settings, media.encoding(headers.get(b"content-encoding", ""))
            if json_size > settings.max_json_size:
                detail = f"the body's JSON has {json_size} bytes, and the limit is {settings.max_json_size}"
                raise TooLargeError(detail).with_fields(limit=settings.max_json_size)
            max_size = min(max_size, settings.max_json_size) if format == wire.JSON else max_size
            limit = int(min(settings.max_body_size, scheduler.accounts.host.quota, max_size))
            if (parts_role := headers.get(wire.BODY_PARTS_HEADER)) not in (None, "upload", "join"):
                raise InvalidArgumentError(
                    f"Tensord-Body-Parts is {show(parts_role)}; use upload or join, or leave it out"
                )
            body = await self._read(min(limit, parts.MAX_LISTING_BYTES) if parts_role == "join" else limit, json_size)

        await self.ticket.acquire_small_slot()
        wrapped = cached_partial(run_with_body, task, format or "", encoding, json_size, limit, parts_role)
        self._execution = self._executor.submit(self.ticket, wrapped, body)
        del body  # so that its buffer can be reused as soon as the engine has finished with it
        return cast(T, await self._execution.result())

    async def _read(self, limit: int, json_size: int) -> memoryview:
        """Wait until there is memory for the body, and receive it into one buffer."""
        if b"transfer-encoding" in self.headers:
            return await self._read_chunked(limit)
        length = int(self.headers.get(b"content-length", 0))
        parts.require_body_size(length, limit)
        await self.ticket.reserve_body(length)
        padding = -json_size % ALIGNMENT
        buffer = self._executor.body_pool(self.ticket.tenant).take(padding + length).data[padding:]
        if self._fast_paths:
            await self._fast_paths.receive_into(buffer, self._check_upload)
            return buffer

        filled = 0
        while (chunk := await self._next_chunk()) is not None and filled + len(chunk) <= length:
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        if chunk is not None or filled != length:
            raise ClientDisconnect  # the rest of the buffer still holds an earlier request's data
        return buffer

    async def _read_chunked(self, limit: int) -> memoryview:
        """Receive a body of unknown length. A long one gets a buffer of `limit` bytes, whose unused pages are free."""
        buffer, filled, reserved = memoryview(bytearray(min(UNCOUNTED_BYTES, limit))), 0, UNCOUNTED_BYTES
        if self._fast_paths:
            self._fast_paths.watch_body(self._check_upload)
        while (chunk := await self._next_chunk()) is not None:
            if (size := filled + len(chunk)) > limit:
                raise TooLargeError(f"the body is longer than the limit of {limit} bytes").with_fields(limit=limit)
            if size > reserved:
                await self.ticket.reserve_body(reserved := min(size + size // 4, limit))
            if size > len(buffer):
                start, buffer = buffer, self._executor.body_pool(self.ticket.tenant).new_buffer(limit).data
                buffer[: len(start)] = start
            buffer[filled:size], filled = chunk, size
        return buffer[:filled]

    def _check_upload(self, transferred: int) -> None:
        self.ticket.raise_if_cancelled()
        self.ticket.require_progress(transferred)

    async def _next_chunk(self) -> bytes | None:
        if self._has_ended:
            return None
        message = await self._receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        self._has_ended = not message.get("more_body", False)
        return bytes(message.get("body", b""))


async def _pieces(chunks: Iterable[Any] | AsyncIterable[Any], size: int) -> AsyncIterator[memoryview]:
    async for chunk in chunks if isinstance(chunks, AsyncIterable) else _as_async(chunks):
        for start in range(0, len(chunk), size):
            yield memoryview(chunk)[start : start + size]


async def _as_async(chunks: Iterable[Any]) -> AsyncIterator[Any]:
    for chunk in chunks:
        yield chunk
        await asyncio.sleep(0)  # let other requests run, since producing a chunk may copy part of a strided result
