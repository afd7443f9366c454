"""An httpx transport for plain HTTP/1.1 that copies no body: arrays go to the socket, and the socket fills the result.

httptools (llhttp) reads the status line, the headers and chunked bodies.
"""

import contextlib
import os
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import httptools
import httpx

_READ_BYTES = 64 << 10
_MAX_HEAD_BYTES = 256 << 10
_IDLE_SECONDS = 60.0  # under the service's 75, so that it does not close a connection just as we reuse it


class _Idle(NamedTuple):
    socket: socket.socket
    since: float
    process: int


class DirectTransport(httpx.BaseTransport):
    """For one host. A request must bring its own Content-Length. Threads may share the transport."""

    def __init__(self, host: str, port: int) -> None:
        self._address = (host, port)
        self._idle: deque[_Idle] = deque()
        self._closed = False

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        timeouts = request.extensions["timeout"]
        connection = self._reuse() or self._connect(timeouts["connect"])
        try:
            connection.settimeout(timeouts["read"])
            sent_all = _send(connection, request)
            stream = DirectStream(connection, self._keep if sent_all else socket.socket.close)
            stream.read_head()
        except BaseException:
            connection.close()
            raise
        return httpx.Response(stream.status, headers=stream.headers, stream=stream)

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().socket.close()

    def _connect(self, timeout: float | None) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, timeout)
        except (OSError, UnicodeError) as error:
            raise httpx.ConnectError(str(error)) from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _reuse(self) -> socket.socket | None:
        while True:
            try:
                idle = self._idle.pop()
            except IndexError:
                return None
            # After a fork the parent still uses it. If it can be read while idle, the other end has closed it.
            is_ours = idle.process == os.getpid() and time.monotonic() - idle.since < _IDLE_SECONDS
            if is_ours and not _is_readable(idle.socket):
                return idle.socket
            idle.socket.close()

    def _keep(self, connection: socket.socket) -> None:
        self._idle.append(_Idle(connection, time.monotonic(), os.getpid()))
        if self._closed:
            self.close()


def _is_readable(connection: socket.socket) -> bool:
    if not hasattr(select, "poll"):  # Windows; elsewhere, select fails on a high descriptor
        return bool(select.select([connection], [], [], 0)[0])
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))


def _send(connection: socket.socket, request: httpx.Request) -> bool:
    """Whether all was sent. A service that refuses a body answers before its end, and then the rest is not sent."""
    assert isinstance(request.stream, httpx.SyncByteStream)
    pending = bytearray(b"%b %b HTTP/1.1\r\n" % (request.method.encode(), request.url.raw_path))
    for header in request.headers.raw:
        pending += b"%b: %b\r\n" % header
    pending += b"\r\n"
    try:
        for piece in request.stream:
            if len(pending) + len(piece) <= _READ_BYTES:  # a small request goes out in one packet
                pending += piece
                continue
            if pending:
                _send_all(connection, pending)
                pending = bytearray()
            if _is_readable(connection):
                return False
            _send_all(connection, piece)
        if pending:
            _send_all(connection, pending)
    except TimeoutError as error:
        raise httpx.WriteTimeout(str(error)) from error
    except ConnectionError:
        return False  # an answer may have come before the close
    except OSError as error:
        raise httpx.WriteError(str(error)) from error
    return True


def _send_all(connection: socket.socket, data: bytes | bytearray) -> None:
    """`sendall` would count the timeout over the whole piece, and fail a slow link that is making progress."""
    view = memoryview(data)
    while view:
        view = view[connection.send(view) :]


class DirectStream(httpx.SyncByteStream):
    """A reply. Iterate over its body, or, if it has a Content-Length, take exactly that much with `read_into`."""

    def __init__(self, connection: socket.socket, keep: Callable[[socket.socket], None]) -> None:
        self._connection, self._keep = connection, keep
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)
        self._parsed: deque[bytes] = deque()
        self._left: int | None = None
        self._is_chunked = self._is_complete = self._is_reusable = False
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))
        if name.lower() == b"content-length":
            self._left = int(value)
        self._is_chunked |= name.lower() == b"transfer-encoding"

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) < 200:  # an interim reply
            self.headers.clear()
        else:
            self.status, self._is_reusable = status, self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._parsed.append(body)
        if self._left is not None:
            self._left -= len(body)

    def on_message_complete(self) -> None:
        self._is_complete = self.status > 0

    def read_head(self) -> None:
        received = 0
        while not self.status:
            if not (count := self._feed()):
                raise httpx.RemoteProtocolError("it was closed without a reply")
            if not self.status and (received := received + count) > _MAX_HEAD_BYTES:
                raise httpx.RemoteProtocolError("the reply's headers do not end")

    def read_into(self, buffer: memoryview) -> int:
        if self._parsed:
            chunk = self._parsed.popleft()
            buffer[: len(chunk)] = chunk
            return len(chunk)
        assert self._left is not None
        with _as_read_errors():
            count = self._connection.recv_into(buffer)
        if not count:
            raise httpx.RemoteProtocolError(f"it was closed {self._left} bytes before the reply's end")
        self._left -= count
        self._is_complete = not self._left
        return count

    def __iter__(self) -> Iterator[bytes]:
        while True:
            while self._parsed:
                yield self._parsed.popleft()
            if self._is_complete:
                return
            if not self._feed():
                if self._is_chunked or self._left is not None:
                    raise httpx.RemoteProtocolError("it was closed before the reply's end")
                return

    def close(self) -> None:
        self._parser = None  # it refers back to us
        (self._keep if self._is_complete and self._is_reusable else socket.socket.close)(self._connection)

    def _feed(self) -> int:
        assert self._parser is not None
        with _as_read_errors():
            data = self._connection.recv(_READ_BYTES)
            self._parser.feed_data(data)
        return len(data)


@contextlib.contextmanager
def _as_read_errors() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise httpx.ReadTimeout(str(error)) from error
    except OSError as error:
        raise httpx.ReadError(str(error)) from error
    except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
        raise httpx.RemoteProtocolError(f"the reply is not HTTP ({error})") from error
