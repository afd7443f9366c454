"""Blocking, asyncio and TLS sockets with one interface, so that the transport is written once, as coroutines.

The blocking socket's coroutines never suspend, so `run_blocking` can run them without an event loop.
"""

import asyncio
import contextlib
import select
import socket
import ssl
import sys
from collections.abc import Callable, Coroutine
from typing import Any, Self, TypeAlias, TypeVar, cast

T = TypeVar("T")

_PROBE_BYTES = 1 << 10
_TLS_CHUNK_BYTES = 256 << 10  # A chunk of this size stays in the CPU cache between the cipher and the socket.


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("a blocking call tried to suspend")


class BlockingSocket:
    """A TCP socket. `timeout` limits each wait and not a whole transfer, so a slow link does not time out."""

    def __init__(self, raw: socket.socket, timeout: float | None) -> None:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.raw, self._timeout = raw, timeout

    @classmethod
    async def connect(cls, address: tuple[str, int], timeout: float | None) -> Self:
        return cls(socket.create_connection(address, timeout), timeout)

    def set_timeout(self, timeout: float | None) -> None:
        if timeout != self.raw.gettimeout():
            self.raw.settimeout(timeout)

    async def send_all(self, data: bytes | bytearray) -> None:
        view = memoryview(data)
        while view:
            view = view[self.raw.send(view) :]

    async def receive(self, size: int) -> bytes:
        return self.raw.recv(size)

    async def receive_into(self, buffer: memoryview) -> int:
        return self.raw.recv_into(buffer)

    def is_readable(self) -> bool:
        # Prefer poll, because on Unix select fails for a high file descriptor.
        if sys.platform == "win32" or not hasattr(select, "poll"):
            return bool(select.select([self.raw], [], [], 0)[0])
        poller = select.poll()
        poller.register(self.raw, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self.raw.close()


class AsyncioSocket(BlockingSocket):
    """A non-blocking TCP socket that waits on the running event loop."""

    def set_timeout(self, timeout: float | None) -> None:
        self._timeout = timeout

    @classmethod
    async def connect(cls, address: tuple[str, int], timeout: float | None) -> Self:
        loop, failure = asyncio.get_running_loop(), OSError("the host has no address")
        async with asyncio.timeout(timeout):
            for family, kind, protocol, _, resolved in await loop.getaddrinfo(*address, type=socket.SOCK_STREAM):
                try:
                    with contextlib.ExitStack() as cleanup:
                        raw = cleanup.enter_context(socket.socket(family, kind, protocol))
                        raw.setblocking(False)
                        await loop.sock_connect(raw, resolved)
                        cleanup.pop_all()
                        return cls(raw, timeout)
                except OSError as error:
                    failure = error
        raise failure

    async def send_all(self, data: bytes | bytearray) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[self.raw.send(view) :]
            except BlockingIOError:
                # Wait until the socket is writable by sending a little, since some event loops lack `add_writer`.
                async with asyncio.timeout(self._timeout):
                    await asyncio.get_running_loop().sock_sendall(self.raw, view[:_PROBE_BYTES])
                view = view[_PROBE_BYTES:]

    async def receive(self, size: int) -> bytes:
        async with asyncio.timeout(self._timeout):
            return await asyncio.get_running_loop().sock_recv(self.raw, size)

    async def receive_into(self, buffer: memoryview) -> int:
        async with asyncio.timeout(self._timeout):
            return await asyncio.get_running_loop().sock_recv_into(self.raw, buffer)


class TlsSocket:
    """TLS over either kind of socket. It encrypts in memory, so that one system call moves many records."""

    def __init__(self, inner: BlockingSocket, context: ssl.SSLContext, host: str) -> None:
        self._inner, self.set_timeout, self.close = inner, inner.set_timeout, inner.close
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=host)
        self._encrypted = memoryview(bytearray(_TLS_CHUNK_BYTES))
        self._peeked = b""

    async def handshake(self) -> None:
        await self._run_tls(self._tls.do_handshake)

    async def send_all(self, data: bytes | bytearray) -> None:
        view = memoryview(data)
        while view:
            view = view[await self._run_tls(self._tls.write, view[:_TLS_CHUNK_BYTES]) :]

    async def receive(self, size: int) -> bytes:
        peeked, self._peeked = self._peeked, b""
        # Many servers close without a TLS close_notify. The HTTP layer detects a truncated reply.
        with contextlib.suppress(ssl.SSLEOFError):
            return peeked or await self._run_tls(self._tls.read, size)
        return b""

    async def receive_into(self, buffer: memoryview) -> int:
        filled = 0
        with contextlib.suppress(ssl.SSLEOFError, ssl.SSLWantReadError):
            filled = count = await self._run_tls(self._tls.read, len(buffer), buffer)
            while count and filled < len(buffer):  # Each read returns at most one TLS record.
                filled += (count := self._tls.read(len(buffer) - filled, buffer[filled:]))
        return filled

    def is_readable(self) -> bool:
        """Return whether application data has arrived or the peer has closed. TLS session tickets do not count."""
        try:
            if self._inner.is_readable():
                self._feed(self._inner.raw.recv_into(self._encrypted))
            self._peeked = self._tls.read(_TLS_CHUNK_BYTES)
        except OSError as error:
            return not isinstance(error, ssl.SSLWantReadError)
        return True

    async def _run_tls(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        """Retry a TLS operation until it has received all the data it needs, and send any data that it produces."""
        while True:
            try:
                result, is_done = operation(*arguments), True
            except ssl.SSLWantReadError:
                is_done = False
            if self._outgoing.pending:
                await self._inner.send_all(self._outgoing.read())
            if is_done:
                return result
            self._feed(await self._inner.receive_into(self._encrypted))

    def _feed(self, count: int) -> None:
        """Pass the bytes just received to the TLS layer. A count of 0 means that the peer has closed."""
        if count:
            self._incoming.write(self._encrypted[:count])
        else:
            self._incoming.write_eof()


Socket: TypeAlias = BlockingSocket | TlsSocket
