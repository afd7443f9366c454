"""Move bodies between the socket and arrays with as few copies as the server allows."""

import asyncio
from collections.abc import Iterable

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tensord.spec import wire
from tensord.spec.buffers import BufferPool
from tensord.spec.errors import TooLargeError
from tensord.spec.wire.raw import Body
from tensord_service.api import media
from tensord_service.api.connection import SHORT_CUTS, ShortCuts
from tensord_service.settings import Settings

_SMALL = 64 << 10


def limits(settings: Settings) -> dict[str, int]:
    """The largest body of each format."""
    largest = int(settings.max_body_size)
    return dict.fromkeys(media.FORMATS, largest) | {wire.JSON: min(int(settings.max_json_size), largest)}


class Exchange:
    """One request's body, and its reply."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._short_cuts: ShortCuts | None = scope.get("extensions", {}).pop(SHORT_CUTS, None)
        self.headers = {name: value.decode("latin-1") for name, value in scope["headers"]}

    async def receive(self, limit: int, pool: BufferPool) -> memoryview:
        """The body, in one aligned buffer."""
        if b"transfer-encoding" in self.headers:  # of unknown length, so the buffer grows
            grown = bytearray()
            await self._fill(grown, limit)
            return memoryview(grown)
        length = int(self.headers.get(b"content-length", 0))
        if length > limit:
            raise TooLargeError(f"the body has {length} bytes, and the limit is {limit}").having(limit=limit)
        buffer = pool.take(length).data
        if self._short_cuts:
            await self._short_cuts.receive_into(buffer)
        elif await self._fill(buffer, length) != length:
            raise ClientDisconnect  # the rest of the buffer is an earlier request's
        return buffer

    async def _fill(self, buffer: memoryview | bytearray, limit: int) -> int:
        filled, more = 0, True
        while more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise ClientDisconnect
            chunk, more = message.get("body", b""), message.get("more_body", False)
            if filled + len(chunk) > limit:
                raise TooLargeError(f"the body is longer than the limit of {limit} bytes").having(limit=limit)
            buffer[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
        return filled

    async def reply(self, body: Body, headers: Iterable[tuple[bytes, bytes]]) -> None:
        chunks, left = body.chunks, body.size
        if left <= _SMALL:
            chunks = [b"".join(chunks)]
            if self._short_cuts:
                self._short_cuts.join_head_and_body()
        headers = [(b"content-length", b"%d" % left), *headers]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in chunks:
            left -= len(chunk)
            await self._send({"type": "http.response.body", "body": chunk, "more_body": left > 0})
            if left:
                await asyncio.sleep(0)  # a result that is not contiguous is copied here, a box at a time
