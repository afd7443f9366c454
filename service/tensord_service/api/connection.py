"""uvicorn's HTTP protocol, with two short cuts that ASGI cannot express. The application also runs without them.

- A large body goes from the socket straight into its buffer. uvicorn would copy it four times on the way.
- A small reply's head and body leave in one packet, so the client wakes once.

This leans on uvicorn's internals, which is why `pyproject.toml` holds uvicorn to one minor version.
"""

import asyncio
from typing import Any

import httptools
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

SHORT_CUTS = "tensord.short_cuts"  # the key in an ASGI scope's extensions


class Connection(HttpToolsProtocol):
    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                # `curl --http2` offers HTTP/2 so, and the parser then skips the body. Parse it again without the offer.
                if (method := self.parser.get_method()) == b"CONNECT":
                    break
                headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
                version = self.parser.get_http_version().encode()
                data = b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, headers, data[upgrade.args[0] :])
                self.reset_parser()
            except httptools.HttpParserError:
                break
        self.send_400_response("Invalid HTTP request received.")

    def reset_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            extensions: Any = {SHORT_CUTS: ShortCuts(self, self.cycle)}
            self.scope["extensions"] = extensions

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()


class ShortCuts:
    """For one request. Take it out of the scope, which it refers back to, or only the garbage collector frees both."""

    def __init__(self, connection: Connection, cycle: RequestResponseCycle) -> None:
        self._connection, self._cycle = connection, cycle

    async def receive_into(self, buffer: memoryview) -> None:
        """Fill `buffer`, which is as long as the request's Content-Length, with the body."""
        connection, cycle = self._connection, self._cycle
        if cycle.disconnected or connection.transport.is_closing():
            raise ClientDisconnect
        parsed = len(cycle.body)
        buffer[:parsed], cycle.body = cycle.body, bytearray()
        if parsed == len(buffer):
            return
        if cycle.waiting_for_100_continue:
            connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            cycle.waiting_for_100_continue = False
        reader = _BodyReader(connection, buffer[parsed:])
        connection.transport.set_protocol(reader)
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
        self._rest = self._rest[nbytes:]
        if not self._rest:
            connection = self._connection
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
