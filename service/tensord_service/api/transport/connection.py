"""uvicorn's HTTP protocol, with two short cuts that ASGI cannot express. The application also runs without them.

- A large body goes from the socket straight into its buffer. uvicorn would copy it four times on the way.
- A small reply's head and body leave in one packet, so the client wakes once.

It also bounds what uvicorn does not: the size of a request's head, pipelining, and how long a caller may stall.

This leans on uvicorn's internals, which is why `pyproject.toml` holds uvicorn to one minor version.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import httptools
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from tensord.spec.errors import DeadlineError, TensordError, TooLargeError
from tensord_service import descriptors
from tensord_service.api import problems

SHORT_CUTS = "tensord.short_cuts"  # the key in an ASGI scope's extensions
MAX_HEAD = 64 << 10
_STRIDE = 64 << 10  # so many bytes are progress
_MAX_PIPELINE = 256


class Accounts(Protocol):
    """What counts each tenant's connections."""

    def assign(self, connection: "Connection", tenant: str) -> None: ...

    def forget(self, connection: "Connection") -> object: ...


class Connection(HttpToolsProtocol):
    listener: Accounts
    has_last_descriptor = False  # if so, it was accepted only to be told that
    is_lost = False
    is_reading = True  # from the start of the connection or of a request, to that request's last byte
    moved = 0  # bytes, either way
    _head: int | None = 0  # its bytes so far, until a head is whole
    _mark: tuple[float, int] | None = None  # the time and count of the last progress
    # Of the request whose body is being read, and of the one whose reply is being sent. They get the bytes moved.
    check: Callable[[int], None] | None = None
    reply_check: Callable[[int], None] | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost, self.check, self.reply_check = True, None, None
        self.listener.forget(self)
        super().connection_lost(exc)

    def is_idle(self) -> bool:
        return self.cycle.response_complete and not self.transport.get_write_buffer_size()

    def watch(self, now: float, seconds: float) -> None:
        """Called a few times a second. A request that waits in the queue, or runs, is not the caller's delay."""
        cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
        is_asked = not (self.flow.read_paused or (cycle and cycle.waiting_for_100_continue and cycle.more_body))
        try:
            if not (unsent or (self.is_reading and is_asked)):
                self._mark = None
            elif self._mark is None or abs(self.moved - unsent - self._mark[1]) >= _STRIDE:
                self._mark = now, self.moved - unsent
            elif now - self._mark[0] > seconds:
                raise DeadlineError(f"the request stalled: less than {_STRIDE} bytes came in {seconds:g} seconds")
            if check := self.reply_check or self.check:
                check(self.moved - unsent)
        except TensordError as error:
            if unsent:
                self.transport.abort()
            else:
                self._refuse(error)

    def _refuse(self, error: TensordError) -> None:
        """Answer past the application, unless this request has had its answer or never began; and close."""
        is_unanswered = bool(self._head) if self._head is not None else not self.cycle.response_started
        if is_unanswered and not self.transport.is_closing():
            body, media = problems.document(getattr(self, "url", b"").decode("latin-1"), error)
            head = b"content-type: %b\r\ncontent-length: %d\r\nconnection: close" % (media.encode(), len(body))
            if error.retry_after:
                head += b"\r\nretry-after: %d" % error.retry_after
            self.transport.write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[error.status], head, body))
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # The rest of a refused body is read for a while, since some clients look for the answer only after its end.
        self.moved += len(data) * (self._head is not None or not self.cycle.response_complete)
        self.is_reading, cycle = True, self.cycle
        while True:
            try:
                self.parser.feed_data(data)
                if self._head is not None and self.cycle is cycle and self.is_reading:
                    self._head += len(data)
                if (self._head or 0) > MAX_HEAD or len(self.pipeline) > _MAX_PIPELINE:
                    self._refuse(_head_too_large())
                return
            except httptools.HttpParserUpgrade as upgrade:
                # `curl --http2` offers HTTP/2 so, and the parser then skips the body. Parse it again without the offer.
                if (method := self.parser.get_method()) == b"CONNECT":
                    break
                headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
                version = self.parser.get_http_version().encode()
                data = b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, headers, data[upgrade.args[0] :])
                self.reset_parser()
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, TensordError):
                    self._head = MAX_HEAD  # the request has begun, so it is owed an answer
                    self._refuse(error.__context__)
                    return
                break
        self.send_400_response("Invalid HTTP request received.")

    def reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            if len(self.url) + sum([len(name) + len(value) for name, value in self.headers]) > MAX_HEAD:
                raise _head_too_large()
            if self.has_last_descriptor:
                raise descriptors.shortage()
            super().on_headers_complete()
            self._head, self.is_reading = None, True
            extensions: Any = {SHORT_CUTS: ShortCuts(self, self.cycle)}
            self.scope["extensions"] = extensions

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self.end_request()

    def end_request(self) -> None:
        self.is_reading, self._head, self._mark, self.check = False, 0, None, None


def _head_too_large() -> TooLargeError:
    return TooLargeError(f"a request's line and headers may have {MAX_HEAD} bytes")


class ShortCuts:
    """For one request. Take it out of the scope, which it refers back to, or only the garbage collector frees both."""

    def __init__(self, connection: Connection, cycle: RequestResponseCycle) -> None:
        self._connection, self._cycle = connection, cycle

    def is_lost(self) -> bool:
        return self._connection.is_lost

    def assign(self, tenant: str) -> None:
        """Count the connection against this tenant's share, or raise `BusyError`."""
        self._connection.listener.assign(self._connection, tenant)

    def watch_body(self, check: Callable[[int], None]) -> None:
        """Have `check` called a few times a second, until the body has come. If it raises, the socket closes."""
        self._connection.check = check if self._cycle.more_body else None

    def watch_reply(self, check: Callable[[int], None] | None) -> None:
        self._connection.reply_check = check

    def abort(self) -> None:
        """End a reply that has begun and cannot be finished."""
        self._cycle.disconnected = True
        self._connection.transport.abort()

    async def has_sent(self, size: int) -> bool:
        """After a write of this size: wait until the socket has taken it. False if it never will."""
        self._connection.moved += size
        await self._connection.flow.drain()
        return not self._connection.is_lost

    async def receive_into(self, buffer: memoryview, check: Callable[[int], None]) -> None:
        """Fill `buffer`, which is as long as the request's Content-Length, with the body. `check` may give up."""
        connection, cycle = self._connection, self._cycle
        if cycle.disconnected or connection.transport.is_closing():
            raise ClientDisconnect
        parsed = len(cycle.body)
        buffer[:parsed], cycle.body = cycle.body, bytearray()
        if parsed == len(buffer):
            if not connection.pipeline:
                connection.flow.resume_reading()  # or nobody would see the connection close
            return
        if cycle.waiting_for_100_continue:
            connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            cycle.waiting_for_100_continue = False
        reader = _BodyReader(connection, buffer[parsed:])
        connection.transport.set_protocol(reader)
        self.watch_body(check)
        connection.flow.resume_reading()
        if not await reader.is_whole:
            raise ClientDisconnect
        cycle.more_body = False

    def join_head_and_body(self) -> None:
        """Call this just before sending a reply of one small chunk."""
        joined: Any = _JoinedWrites(self._cycle.transport)
        self._cycle.transport = joined


class _BodyReader(asyncio.BufferedProtocol):
    """Stands in for the connection until the body's last byte. It cannot read past that, into the next request."""

    def __init__(self, connection: Connection, rest: memoryview) -> None:
        self._connection, self._rest = connection, rest
        self.is_whole: asyncio.Future[bool] = connection.loop.create_future()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        connection, self._rest = self._connection, self._rest[nbytes:]
        connection.moved += nbytes
        if not self._rest:
            connection.end_request()
            connection.reset_parser()  # the old one still waits for this body
            connection.transport.set_protocol(connection)
            self._finish(is_whole=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
        self._finish(is_whole=False)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def _finish(self, *, is_whole: bool) -> None:
        self._rest = memoryview(b"")
        if not self.is_whole.done():
            self.is_whole.set_result(is_whole)


class _JoinedWrites:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
