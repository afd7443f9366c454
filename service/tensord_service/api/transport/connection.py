"""uvicorn's HTTP protocol, with two fast paths that ASGI cannot express. The application also runs without them.

- A large body goes from the socket straight into its buffer. uvicorn would copy it four times on the way.
- A small reply's headers and body leave in one packet, so the client wakes once.

It also limits what uvicorn does not: the size of a request's head (its first line and its headers), the number of
pipelined requests, and how long a caller may stall.

This depends on uvicorn's internals, which is why `pyproject.toml` pins uvicorn to one minor version.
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

FAST_PATHS = "tensord.fast_paths"  # the key in an ASGI scope's extensions
MAX_HEAD = 64 << 10
_PROGRESS_BYTES = 64 << 10  # a transfer counts as stalled until it has moved this many bytes
_MAX_PIPELINE = 256


class ConnectionCounter(Protocol):
    """The part of `Listener` that counts each tenant's connections."""

    def assign(self, connection: "Connection", tenant: str) -> None: ...

    def forget(self, connection: "Connection") -> object: ...


class Connection(HttpToolsProtocol):
    """One client connection, which tracks its own progress so that a stalled one can be closed."""

    listener: ConnectionCounter
    has_last_descriptor = False  # it took the last file descriptor, and was accepted only to be sent that error
    is_lost = False
    is_reading = True  # from the start of the connection or of a request, to that request's last byte
    transferred = 0  # bytes received and sent
    _head_bytes: int | None = 0  # the bytes received of a request's head, or None once that is complete
    _last_progress: tuple[float, int] | None = None  # the time and the byte count at the last progress
    # These are called with the byte count while a body is read or a reply is sent. They raise to close the connection.
    body_check: Callable[[int], None] | None = None
    reply_check: Callable[[int], None] | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost, self.body_check, self.reply_check = True, None, None
        self.listener.forget(self)
        super().connection_lost(exc)

    def is_idle(self) -> bool:
        return self.cycle.response_complete and not self.transport.get_write_buffer_size()

    def check_progress(self, now: float, seconds: float) -> None:
        """Close the connection if its caller has stalled for `seconds`. The server calls this a few times a second.

        The time that a request spends in the queue or running is not the caller's, and does not count.
        """
        cycle, unsent = self.cycle, self.transport.get_write_buffer_size()
        is_held_back = self.flow.read_paused or (cycle and cycle.waiting_for_100_continue and cycle.more_body)
        try:
            if not (unsent or (self.is_reading and not is_held_back)):
                self._last_progress = None
            elif (
                self._last_progress is None
                or abs(self.transferred - unsent - self._last_progress[1]) >= _PROGRESS_BYTES
            ):
                self._last_progress = now, self.transferred - unsent
            elif now - self._last_progress[0] > seconds:
                raise DeadlineError(
                    f"the request stalled: less than {_PROGRESS_BYTES} bytes came in {seconds:g} seconds"
                )
            if check := self.reply_check or self.body_check:
                check(self.transferred - unsent)
        except TensordError as error:
            if unsent:
                self.transport.abort()
            else:
                self._refuse(error)

    def _refuse(self, error: TensordError) -> None:
        """Close the connection. If a request has begun and has no reply yet, first write the error to the socket."""
        is_unanswered = bool(self._head_bytes) if self._head_bytes is not None else not self.cycle.response_started
        if is_unanswered and not self.transport.is_closing():
            body, media = problems.document(getattr(self, "url", b"").decode("latin-1"), error)
            head = b"content-type: %b\r\ncontent-length: %d\r\nconnection: close" % (media.encode(), len(body))
            if error.retry_after:
                head += b"\r\nretry-after: %d" % error.retry_after
            self.transport.write(b"%b%b\r\n\r\n%b" % (STATUS_LINE[error.status], head, body))
        self.transport.close()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # The rest of a refused body is not progress. It is still read until that counts as a stall, because some
        # clients look for the reply only after they have sent everything.
        if self._head_bytes is not None or not self.cycle.response_complete:
            self.transferred += len(data)
        self.is_reading, cycle = True, self.cycle
        while True:
            try:
                self.parser.feed_data(data)
                if self._head_bytes is not None and self.cycle is cycle and self.is_reading:
                    self._head_bytes += len(data)
                if (self._head_bytes or 0) > MAX_HEAD or len(self.pipeline) > _MAX_PIPELINE:
                    self._refuse(_head_too_large())
                return
            except httptools.HttpParserUpgrade as upgrade:
                # `curl --http2` sends an Upgrade header, which makes the parser skip the body. Parse again without it.
                if (method := self.parser.get_method()) == b"CONNECT":
                    break
                headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
                version = self.parser.get_http_version().encode()
                data = b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, headers, data[upgrade.args[0] :])
                self.reset_parser()
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, TensordError):
                    self._head_bytes = MAX_HEAD  # the request has begun, so it is owed an answer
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
            self._head_bytes, self.is_reading = None, True
            extensions: Any = {FAST_PATHS: FastPaths(self, self.cycle)}
            self.scope["extensions"] = extensions

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()
            self.end_request()

    def end_request(self) -> None:
        self.is_reading, self._head_bytes, self._last_progress, self.body_check = False, 0, None, None


def _head_too_large() -> TooLargeError:
    return TooLargeError(f"a request's line and headers may have {MAX_HEAD} bytes")


class FastPaths:
    """One request's direct access to its connection.

    Pop it from the ASGI scope. It refers back to the scope, so otherwise only the garbage collector would free the two.
    """

    def __init__(self, connection: Connection, cycle: RequestResponseCycle) -> None:
        self._connection, self._cycle = connection, cycle

    def is_lost(self) -> bool:
        return self._connection.is_lost

    def assign(self, tenant: str) -> None:
        """Count the connection against this tenant's share, or raise `BusyError`."""
        self._connection.listener.assign(self._connection, tenant)

    def watch_body(self, check: Callable[[int], None]) -> None:
        """Have `check` called a few times a second, until the body is complete. If it raises, the socket closes."""
        self._connection.body_check = check if self._cycle.more_body else None

    def watch_reply(self, check: Callable[[int], None] | None) -> None:
        self._connection.reply_check = check

    def abort(self) -> None:
        """End a reply that has begun and cannot be finished."""
        self._cycle.disconnected = True
        self._connection.transport.abort()

    async def drain_write(self, size: int) -> bool:
        """Wait until the socket has taken a write of this size. Return False if the connection was lost."""
        self._connection.transferred += size
        await self._connection.flow.drain()
        return not self._connection.is_lost

    async def receive_into(self, buffer: memoryview, check: Callable[[int], None]) -> None:
        """Fill `buffer`, whose size is the Content-Length, with the body. `check` may raise to cancel."""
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
        if not await reader.is_complete:
            raise ClientDisconnect
        cycle.more_body = False

    def join_head_and_body(self) -> None:
        """Make the headers and the body of a reply leave in one write. Call this just before sending one chunk."""
        joined: Any = _JoinedWrites(self._cycle.transport)
        self._cycle.transport = joined


class _BodyReader(asyncio.BufferedProtocol):
    """Replaces the connection's protocol until the body's last byte. It cannot read on into the next request."""

    def __init__(self, connection: Connection, rest: memoryview) -> None:
        self._connection, self._rest = connection, rest
        self.is_complete: asyncio.Future[bool] = connection.loop.create_future()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._rest

    def buffer_updated(self, nbytes: int) -> None:
        connection, self._rest = self._connection, self._rest[nbytes:]
        connection.transferred += nbytes
        if not self._rest:
            connection.end_request()
            connection.reset_parser()  # the old one still waits for this body
            connection.transport.set_protocol(connection)
            self._finish(is_complete=True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.connection_lost(exc)
        self._finish(is_complete=False)

    def pause_writing(self) -> None:
        self._connection.pause_writing()

    def resume_writing(self) -> None:
        self._connection.resume_writing()

    def _finish(self, *, is_complete: bool) -> None:
        self._rest = memoryview(b"")
        if not self.is_complete.done():
            self.is_complete.set_result(is_complete)


class _JoinedWrites:
    """Wraps a transport, holding back the first write to send it together with the second."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._first: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._first is None:
            self._first = data
        else:
            self._transport.write(self._first + data)
            self._first = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
