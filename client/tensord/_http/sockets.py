"""One interface to a socket, blocking or on asyncio, so that the transport is written once, as coroutines.

The blocking socket's coroutines never suspend, and `finish` runs one with no event loop.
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

_LITTLE = 1 << 10
_TLS_PIECE = 256 << 10  # small enough to stay in the cache between the cipher and the socket


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("a blocking call tried to suspend")


class BlockingSocket:
    """`timeout` bounds each wait, not a whole transfer, so that a slow link that makes progress does not fail."""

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
        if sys.platform == "win32" or not hasattr(select, "poll"):  # on Unix, select fails on a high descriptor
            return bool(select.select([self.raw], [], [], 0)[0])
        poller = select.poll()
        poller.register(self.raw, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self.raw.close()


class AsyncioSocket(BlockingSocket):
    def set_timeout(self, timeout: float | None) -> None:
        self._timeout = timeout

    @classmethod
    async def connect(cls, address: tuple[str, int], timeout: float | None) -> Self:
        loop, failure = asyncio.get_running_loop(), OSError("the host has no address")
        async with asyncio.timeout(timeout):
            for family, kind, protocol, _, resolved in await loop.getaddrinfo(*address, type=socket.SOCK_STREAM):
                try:
                    with contextlib.ExitStack() as unless_connected:
                        raw = unless_connected.enter_context(socket.socket(family, kind, protocol))
                        raw.setblocking(False)
                        await loop.sock_connect(raw, resolved)
                        unless_connected.pop_all()
                        return cls(raw, timeout)
                except OSError as error:
                    failure = error
        raise failure

    async def send_all(self, data: bytes | bytearray) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[self.raw.send(view) :]
            except BlockingIOError:  # every event loop can wait for room in this way, but not all can poll
                async with asyncio.timeout(self._timeout):
                    await asyncio.get_running_loop().sock_sendall(self.raw, view[:_LITTLE])
                view = view[_LITTLE:]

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
        self._encrypted = memoryview(bytearray(_TLS_PIECE))
        self._peeked = b""

    async def handshake(self) -> None:
        await self._complete(self._tls.do_handshake)

    async def send_all(self, data: bytes | bytearray) -> None:
        view = memoryview(data)
        while view:
            view = view[await self._complete(self._tls.write, view[:_TLS_PIECE]) :]

    async def receive(self, size: int) -> bytes:
        peeked, self._peeked = self._peeked, b""
        with contextlib.suppress(ssl.SSLEOFError):  # many servers close without notice; HTTP tells if a reply is whole
            return peeked or await self._complete(self._tls.read, size)
        return b""

    async def receive_into(self, buffer: memoryview) -> int:
        filled = 0
        with contextlib.suppress(ssl.SSLEOFError, ssl.SSLWantReadError):
            filled = count = await self._complete(self._tls.read, len(buffer), buffer)
            while count and filled < len(buffer):  # each read gives one record
                filled += (count := self._tls.read(len(buffer) - filled, buffer[filled:]))
        return filled

    def is_readable(self) -> bool:
        """Messages of TLS itself, such as session tickets, do not count."""
        try:
            if self._inner.is_readable():
                self._feed(self._inner.raw.recv_into(self._encrypted))
            self._peeked = self._tls.read(_TLS_PIECE)
        except OSError as error:
            return not isinstance(error, ssl.SSLWantReadError)
        return True

    async def _complete(self, operation: Callable[..., Any], *arguments: Any) -> Any:
        """Repeat an operation until it has received all that it needs, and send what it has written."""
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
        if count:
            self._incoming.write(self._encrypted[:count])
        else:
            self._incoming.write_eof()


Socket: TypeAlias = BlockingSocket | TlsSocket
