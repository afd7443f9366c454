"""One interface to a socket, blocking or on asyncio, so that the transport is written once, as coroutines.

The blocking socket's coroutines never suspend, and `finish` runs one with no event loop.
"""

import asyncio
import contextlib
import select
import socket
import sys
from collections.abc import Coroutine
from typing import Any, Self, TypeVar, cast

T = TypeVar("T")

_LITTLE = 1 << 10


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
        raw.settimeout(timeout)
        self._raw, self._timeout = raw, timeout

    @classmethod
    async def connect(cls, address: tuple[str, int], connect_timeout: float | None, timeout: float | None) -> Self:
        return cls(socket.create_connection(address, connect_timeout), timeout)

    async def send_all(self, data: bytes | bytearray) -> None:
        view = memoryview(data)
        while view:
            view = view[self._raw.send(view) :]

    async def receive(self, size: int) -> bytes:
        return self._raw.recv(size)

    async def receive_into(self, buffer: memoryview) -> int:
        return self._raw.recv_into(buffer)

    def is_readable(self) -> bool:
        if sys.platform == "win32" or not hasattr(select, "poll"):  # on Unix, select fails on a high descriptor
            return bool(select.select([self._raw], [], [], 0)[0])
        poller = select.poll()
        poller.register(self._raw, select.POLLIN)
        return bool(poller.poll(0))

    def close(self) -> None:
        self._raw.close()


class AsyncioSocket(BlockingSocket):
    def __init__(self, raw: socket.socket, timeout: float | None) -> None:
        super().__init__(raw, 0)
        self._timeout = timeout

    @classmethod
    async def connect(cls, address: tuple[str, int], connect_timeout: float | None, timeout: float | None) -> Self:
        loop, failure = asyncio.get_running_loop(), OSError("the host has no address")
        async with asyncio.timeout(connect_timeout):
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
                view = view[self._raw.send(view) :]
            except BlockingIOError:  # every event loop can wait for room in this way, but not all can poll
                async with asyncio.timeout(self._timeout):
                    await asyncio.get_running_loop().sock_sendall(self._raw, view[:_LITTLE])
                view = view[_LITTLE:]

    async def receive(self, size: int) -> bytes:
        async with asyncio.timeout(self._timeout):
            return await asyncio.get_running_loop().sock_recv(self._raw, size)

    async def receive_into(self, buffer: memoryview) -> int:
        async with asyncio.timeout(self._timeout):
            return await asyncio.get_running_loop().sock_recv_into(self._raw, buffer)
