"""Move bodies between the socket and arrays, within the limits, and with as few copies as the server allows."""

import asyncio
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.buffers import ALIGNMENT
from tensord.spec.dtypes import Array
from tensord.spec.errors import InvalidArgumentError, TooLargeError, show
from tensord.spec.wire.raw import Body
from tensord_service.api import media, parts
from tensord_service.api.connection import SHORT_CUTS, ShortCuts
from tensord_service.api.inflating import inflate
from tensord_service.engine.context import FREE_BYTES, RequestContext

T = TypeVar("T")

EXCHANGE = "tensord.exchange"  # the key in an ASGI scope
HEADED = "JSON, and then bytes"  # a format that has no media type
_SMALL, _PIECE = 64 << 10, 1 << 20
_LIST_HEADERS = (b"accept", b"accept-encoding", b"if-match", b"if-none-match")
_PARSING_SECONDS = 3e-8  # for a byte


def _weights(marks: dict[bytes, int]) -> Array:
    weights = np.full(256, 6)
    for characters, size in marks.items():
        weights[list(characters)] = size
    return weights


# About the memory that parsing takes for each byte of text, by the objects that it opens or ends.
_WEIGHTS = {
    wire.JSON: _weights({b",:": 64, b"[": 128, b"{": 384, b'"': 48}),
    wire.CSV: _weights({b",;\t| ": 192, b"\r\n": 320}),
}


class Exchange:
    """One request's body, and its reply."""

    context: RequestContext  # on every route that needs a key

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._short_cuts: ShortCuts | None = scope.get("extensions", {}).pop(SHORT_CUTS, None)
        self._is_plain, self._is_head = scope["scheme"] == "http", scope["method"] == "HEAD"
        self.headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        if len(self.headers) < len(scope["headers"]):  # a list may be spread over several lines
            for listed in self.headers.keys() & _LIST_HEADERS:
                lines = [value for name, value in scope["headers"] if name == listed]
                self.headers[listed] = b", ".join(lines).decode("latin-1")
        self.is_lost: Callable[[], bool] = self._short_cuts.is_lost if self._short_cuts else bool
        self._encoding, self.format, self._limit, self._head, self._has_ended = "", wire.JSON, 0, 0, False

    def assign_connection(self, tenant: str) -> None:
        if self._short_cuts:
            self._short_cuts.assign(tenant)

    def close(self) -> None:
        if context := vars(self).pop("context", None):
            context.close()

    async def receive(self, *, given: str | None = None, most: int = sys.maxsize, head: int = 0) -> memoryview:
        """The body as it was sent, in one buffer, once there is room for it.

        `given` is its format, where Content-Type does not say. The buffer is aligned after a `head` of JSON.
        """
        context, headers, settings = self.context, self.headers, self.context.engine.settings
        self._encoding = media.encoding(headers.get(b"content-encoding", ""))
        self.format, self._head = given or media.body_format(headers.get(b"content-type", "")), head
        if head > settings.max_json_size:
            detail = f"the body's JSON has {head} bytes, and the limit is {settings.max_json_size}"
            raise TooLargeError(detail).having(limit=settings.max_json_size)
        most = min(most, settings.max_json_size) if self.format == wire.JSON else most
        self._limit = limit = min(settings.max_body_size, context.engine.host.quota, most)
        role = headers.get(wire.BODY_PARTS_HEADER)
        if role not in (None, "upload", "join"):
            raise InvalidArgumentError(f"Tensord-Body-Parts is {show(role)}; use upload or join, or leave it out")
        context.is_part_upload = role == "upload"
        return await (self._joined(limit) if role == "join" else self._read(limit))

    async def _joined(self, limit: int) -> memoryview:
        listing = await self._read(min(limit, parts.MAX_LISTING_BYTES))
        found = await self.context.perform(lambda: parts.find_parts(self.context, listing))
        self.context.keep_only(0)  # give up the worker slot before waiting for memory

        buffer = await self._allocate(sum([len(part) for part in found]), limit)
        await asyncio.to_thread(parts.join_parts, found, buffer)
        return buffer

    async def _allocate(self, length: int, limit: int) -> memoryview:
        if length > limit:
            raise TooLargeError(f"the body has {length} bytes, and the limit is {limit}").having(limit=limit)
        await self.context.make_room_for_body(length)
        skipped = -self._head % ALIGNMENT
        return self.context.engine.pool.take(skipped + length).data[skipped:]

    async def _read(self, limit: int) -> memoryview:
        if b"transfer-encoding" in self.headers:
            return await self._grown(limit)
        context, length = self.context, int(self.headers.get(b"content-length", 0))
        buffer = await self._allocate(length, limit)
        if self._short_cuts:
            await self._short_cuts.receive_into(buffer, context.require_wanted)
            return buffer
        filled = 0
        while (chunk := await self._next_chunk()) is not None and filled + len(chunk) <= length:
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        if chunk is not None or filled != length:
            raise ClientDisconnect  # the rest of the buffer is an earlier request's
        return buffer

    async def perform(self, work: Callable[[memoryview], T], body: memoryview) -> T:
        """Give `work` the body, inflated, once there is room to parse it."""
        return await self.context.perform(lambda: work(self._opened(body)))

    async def reply(self, body: Body, headers: Iterable[tuple[bytes, bytes]], status: int = 200) -> None:
        """It returns when the socket has taken the last byte, since the reply holds its memory until then."""
        chunks, left, short_cuts = body.chunks, body.size, self._short_cuts
        if status not in (204, 304):
            headers = [(b"content-length", b"%d" % left), *headers]
        if self._is_head:
            chunks, left = [b""], 0
        elif left <= _SMALL:
            chunks = [b"".join(chunks)]
            if short_cuts:
                short_cuts.join_head_and_body()
        elif not self._is_plain:  # TLS encrypts all of a write at once, into a buffer of its own
            chunks = _pieces(chunks)
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        for chunk in chunks:
            left -= len(chunk)
            await self._send({"type": "http.response.body", "body": chunk, "more_body": left > 0})
            if short_cuts and body.size > _SMALL and not await short_cuts.has_sent(len(chunk)):
                return
            if left:
                await asyncio.sleep(0)  # a result that is not contiguous is copied here, a box at a time

    async def _grown(self, limit: int) -> memoryview:
        """For a body of unknown length."""
        grown, room = bytearray(), FREE_BYTES
        while (chunk := await self._next_chunk()) is not None:
            self.context.require_wanted()
            if (size := len(grown) + len(chunk)) > limit:
                raise TooLargeError(f"the body is longer than the limit of {limit} bytes").having(limit=limit)
            if size > room:
                await self.context.make_room_for_body(room := min(size + size // 4, limit))
            grown += chunk
        return memoryview(grown)

    async def _next_chunk(self) -> bytes | None:
        if self._has_ended:
            return None
        message = await self._receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        self._has_ended = not message.get("more_body", False)
        return bytes(message.get("body", b""))

    def _opened(self, body: memoryview) -> memoryview:
        context = self.context

        def make_room(size: int, seconds: float = 0) -> None:
            context.check()
            context.add_inputs(context.engine.host, size)
            context.reserve({}, seconds)

        if self._encoding:
            body = inflate(body, self._encoding, min(self._limit, context.engine.settings.max_inflated_size), make_room)
        text, weights = (
            body[: self._head] if self.format == HEADED else body,
            _WEIGHTS.get(self.format, _WEIGHTS[wire.JSON]),
        )
        if self.format in (wire.SAFETENSORS, wire.NPY):
            header = int.from_bytes(body[:8], "little") if self.format == wire.SAFETENSORS else 0
            text = body[8 : 8 + min(header, len(body))]
        if len(text) > FREE_BYTES:
            counts = sum([np.bincount(np.frombuffer(piece, np.uint8), minlength=256) for piece in _pieces([text])])
            make_room(int(counts @ weights), len(text) * _PARSING_SECONDS)
        return body


def _pieces(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    for chunk in chunks:
        for begin in range(0, len(chunk), _PIECE):
            yield chunk[begin : begin + _PIECE]
