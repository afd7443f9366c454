"""Move bodies between the socket and arrays with as few copies as the server allows."""

import mmap
from collections.abc import Iterable

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tensord.spec.buffers import BufferPool
from tensord.spec.errors import TooLargeError
from tensord.spec.wire.raw import Body

# An ASGI extension of our own server: an async function that fills a buffer with the whole body.
RECEIVE_INTO = "tensord.receive_into"

_SMALL = 64 << 10


async def receive_body(scope: Scope, receive: Receive, length: int | None, limit: int, pool: BufferPool) -> memoryview:
    """The body in one aligned buffer. `length` is None for a chunked one."""
    if length is not None and length > limit:
        raise TooLargeError(f"the body has {length} bytes, and the limit is {limit}")
    if length is None:
        return await _receive_chunked(receive, limit)
    buffer = pool.take(length).data
    receive_into = scope.get("extensions", {}).get(RECEIVE_INTO)
    if receive_into is not None:
        await receive_into(buffer)
    elif await _fill(buffer, receive) != length:
        raise ClientDisconnect  # the rest of the buffer is an earlier request's
    return buffer


async def _receive_chunked(receive: Receive, limit: int) -> memoryview:
    # Reserve address space for the largest body allowed. Only the pages that are written take memory.
    buffer = memoryview(mmap.mmap(-1, max(limit, 1)))[:limit]
    return buffer[: await _fill(buffer, receive)]


async def _fill(buffer: memoryview, receive: Receive) -> int:
    filled, more = 0, True
    while more:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunk, more = message.get("body", b""), message.get("more_body", False)
        if filled + len(chunk) > len(buffer):
            raise TooLargeError(f"the body is longer than the limit of {len(buffer)} bytes")
        buffer[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return filled


def ready_to_send(body: Body) -> Body:
    """Do a body's copying now, on the worker. A small one goes out in one write."""
    return Body(body.size, [b"".join(body.chunks)] if body.size <= _SMALL else list(body.chunks))


async def send_body(send: Send, body: Body, headers: Iterable[tuple[bytes, bytes]]) -> None:
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % body.size), *headers]}
    )
    *chunks, last = body.chunks
    for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": last})
