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
from tensord_service.api.codecs.bodies import with_open_body
from tensord_service.api.transport import idempotency
from tensord_service.api.transport.connection import SHORT_CUTS, ShortCuts
from tensord_service.engine.pipeline import Reply
from tensord_service.executors import Execution, Executor, Task, cached_partial
from tensord_service.scheduler.ticket import UNCOUNTED_BYTES, LocalTicket

T = TypeVar("T")

EXCHANGE = "tensord.exchange"  # the key in an ASGI scope
_SMALL, _PIECE = 64 << 10, 1 << 20
_LIST_HEADERS = (b"accept", b"accept-encoding", b"if-match", b"if-none-match")


class Exchange:
    """One request's body, its task, and its reply."""

    ticket: LocalTicket  # on every route that needs a key

    def __init__(
        self, executor: Executor, key_locks: idempotency.KeyLocks, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._executor, self._key_locks, self._receive, self._send = executor, key_locks, receive, send
        self._short_cuts: ShortCuts | None = scope.get("extensions", {}).pop(SHORT_CUTS, None)
        self._is_plain, self._method, self._path = scope["scheme"] == "http", scope["method"], scope["path"]
        self.headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        if len(self.headers) < len(scope["headers"]):  # a list may be spread over several lines
            for listed in self.headers.keys() & _LIST_HEADERS:
                lines = [value for name, value in scope["headers"] if name == listed]
                self.headers[listed] = b", ".join(lines).decode("latin-1")
        self.is_lost: Callable[[], bool] = self._short_cuts.is_lost if self._short_cuts else lambda: False
        self._execution: Execution | None = None
        self._has_ended = False

    def assign_connection(self, tenant: str) -> None:
        if self._short_cuts:
            self._short_cuts.assign(tenant)

    def close(self) -> None:
        if owner := self._execution or vars(self).get("ticket"):
            owner.close()
        self._execution = None

    def body_format(self) -> str:
        return media.body_format(self.headers.get(b"content-type", ""))

    async def perform(
        self, task: Task[T], format: str | None = None, *, once: bool = False, most: int = sys.maxsize, head: int = 0
    ) -> T:
        """Receive the body, if the task takes one in some `format`, and have the executor run the task.

        With `once`, an Idempotency-Key counts. The body may have `most` bytes, and is aligned after a `head` of JSON.
        """
        ticket, key = self.ticket, self.headers.get(idempotency.HEADER) if once else None
        if key is None:
            return await self._perform(task, format, most, head)
        await self._key_locks.acquire(ticket, key)
        try:
            ticket.idempotency = key, self._method, self._path
            return await self._perform(task, format, most, head)
        finally:
            self._key_locks.release(ticket, key)

    async def reply(self, reply: Reply) -> None:
        """Send a reply. This returns when the socket has taken the last byte, since it holds its memory until then."""
        (left, chunks), headers, status = reply
        short_cuts = self._short_cuts
        if status not in (204, 304):
            headers = [(b"content-length", b"%d" % left), *headers]
        start = {"type": "http.response.start", "status": status, "headers": headers}
        if left <= _SMALL or self._method == "HEAD":
            if short_cuts and self._method != "HEAD":
                short_cuts.join_head_and_body()
            await self._send(start)
            await self._send(
                {"type": "http.response.body", "body": b"" if self._method == "HEAD" else b"".join(chunks)}
            )
            return

        await self._send(start)
        if short_cuts:
            short_cuts.watch_reply(self.ticket.require_progress)
        try:
            # TLS encrypts all of a write at once, into a buffer of its own.
            async for chunk in _pieces(chunks, sys.maxsize if self._is_plain else _PIECE):
                left -= len(chunk)
                await self._send({"type": "http.response.body", "body": chunk, "more_body": left > 0})
                if short_cuts and not await short_cuts.has_sent(len(chunk)):
                    break
        except (TensordError, OSError):  # the worker has gone, or had no descriptor for a chunk
            if not short_cuts:
                raise
            if left:
                short_cuts.abort()
        finally:
            if short_cuts:
                short_cuts.watch_reply(None)

    async def _perform(self, task: Task[T], format: str | None, most: int, head: int) -> T:
        scheduler, headers = self._executor.scheduler, self.headers
        body, encoding, limit, role = memoryview(b""), "", 0, None
        if format:
            settings, encoding = scheduler.settings, media.encoding(headers.get(b"content-encoding", ""))
            if head > settings.max_json_size:
                detail = f"the body's JSON has {head} bytes, and the limit is {settings.max_json_size}"
                raise TooLargeError(detail).with_fields(limit=settings.max_json_size)
            most = min(most, settings.max_json_size) if format == wire.JSON else most
            limit = int(min(settings.max_body_size, scheduler.accounts.host.quota, most))
            if (role := headers.get(wire.BODY_PARTS_HEADER)) not in (None, "upload", "join"):
                raise InvalidArgumentError(f"Tensord-Body-Parts is {show(role)}; use upload or join, or leave it out")
            body = await self._read(min(limit, parts.MAX_LISTING_BYTES) if role == "join" else limit, head)

        await self.ticket.acquire_small_slot()
        opened = cached_partial(with_open_body, task, format or "", encoding, head, limit, role)
        self._execution = self._executor.submit(self.ticket, opened, body)
        del body  # its buffer can serve another request as soon as the engine has done with it
        return cast(T, await self._execution.result())

    async def _read(self, limit: int, head: int) -> memoryview:
        """Return the body as it was sent, in one buffer, once there is room for it."""
        if b"transfer-encoding" in self.headers:
            return await self._read_chunked(limit)
        length = int(self.headers.get(b"content-length", 0))
        parts.require_within(length, limit)
        await self.ticket.reserve_body(length)
        skipped = -head % ALIGNMENT
        buffer = self._executor.body_pool(self.ticket.tenant).take(skipped + length).data[skipped:]
        if self._short_cuts:
            await self._short_cuts.receive_into(buffer, self._check_upload)
            return buffer

        filled = 0
        while (chunk := await self._next_chunk()) is not None and filled + len(chunk) <= length:
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        if chunk is not None or filled != length:
            raise ClientDisconnect  # the rest of the buffer is an earlier request's
        return buffer

    async def _read_chunked(self, limit: int) -> memoryview:
        """A long body of unknown length gets a buffer as large as the limit, whose untouched pages cost nothing."""
        buffer, filled, reserved = memoryview(bytearray(min(UNCOUNTED_BYTES, limit))), 0, UNCOUNTED_BYTES
        if self._short_cuts:
            self._short_cuts.watch_body(self._check_upload)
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

    def _check_upload(self, moved: int) -> None:
        self.ticket.raise_if_cancelled()
        self.ticket.require_progress(moved)

    async def _next_chunk(self) -> bytes | None:
        if self._has_ended:
            return None
        message = await self._receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        self._has_ended = not message.get("more_body", False)
        return bytes(message.get("body", b""))


async def _pieces(chunks: Iterable[Any] | AsyncIterable[Any], size: int) -> AsyncIterator[memoryview]:
    async for chunk in chunks if isinstance(chunks, AsyncIterable) else _one_at_a_time(chunks):
        for start in range(0, len(chunk), size):
            yield memoryview(chunk)[start : start + size]


async def _one_at_a_time(chunks: Iterable[Any]) -> AsyncIterator[Any]:
    for chunk in chunks:
        yield chunk
        await asyncio.sleep(0)  # a result that is not contiguous is copied here, a box at a time
