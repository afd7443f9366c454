"""Messages between a service's own processes, over a Unix socket pair. A message may bring one file descriptor.

Messages are pickled. That is safe because only the service's own code creates them, and a client's bytes appear in them
only as data.
"""

import asyncio
import contextlib
import errno
import os
import pickle
import select
import socket
import struct
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

NO_DESCRIPTOR = -1
_HEADER = struct.Struct("q?")  # a message's length, and whether a descriptor comes with it
_DESCRIPTOR = struct.Struct("i")
_ANCILLARY_BYTES = socket.CMSG_SPACE(8 * _DESCRIPTOR.size)
_READ_BYTES = 1 << 18
_TRANSIT_SECONDS = 10
_scratch = threading.local()


class _Endpoint:
    """One end of a channel: the framing that the blocking and the asynchronous ends share."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unread, self._descriptors = bytearray(), deque[int]()

    def close(self) -> None:
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _write(self, data: bytes | memoryview, descriptor: int) -> int:
        if descriptor == NO_DESCRIPTOR:
            return self._socket.send(data)
        try:
            return socket.send_fds(self._socket, [data], [descriptor])
        except OSError as error:
            if error.errno in (errno.EMSGSIZE, errno.ENOBUFS):  # on macOS, these mean that the socket is nearly full
                raise BlockingIOError from None
            raise

    def _read(self) -> None:
        if not hasattr(_scratch, "view"):
            _scratch.view = memoryview(bytearray(_READ_BYTES))
        count, ancillary, _, _ = self._socket.recvmsg_into([_scratch.view], _ANCILLARY_BYTES)
        if not count:
            raise EOFError
        self._unread += _scratch.view[:count]
        for _, _, data in ancillary:
            self._descriptors.extend([descriptor for (descriptor,) in _DESCRIPTOR.iter_unpack(data)])

    def _messages(self) -> Iterator[tuple[Any, int]]:
        """Yield each complete message with its descriptor, which is lost if this process has too many files open."""
        while len(self._unread) >= _HEADER.size:
            length, has_descriptor = _HEADER.unpack_from(self._unread)
            if len(self._unread) < (end := _HEADER.size + length):
                return
            data = self._unread[_HEADER.size : end]
            del self._unread[:end]
            descriptor = self._descriptors.popleft() if has_descriptor and self._descriptors else NO_DESCRIPTOR
            yield pickle.loads(data), descriptor  # noqa: S301


def _frame(message: Any, descriptor: int) -> bytes:
    """Return a message's bytes, with the header in front."""
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _HEADER.pack(len(data), descriptor != NO_DESCRIPTOR) + data


class Channel(_Endpoint):
    """A blocking end of a channel. One thread may send while another receives."""

    def send(self, message: Any, descriptor: int = NO_DESCRIPTOR) -> None:
        data, sent = _frame(message, descriptor), 0
        while not sent:
            try:
                sent = self._write(data, descriptor)
            except BlockingIOError:
                time.sleep(0.001)
        if sent < len(data):
            self._socket.sendall(memoryview(data)[sent:])

    def poll(self, until: float) -> None:
        """Busy-wait for a message, until a time on the monotonic clock."""
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        while not readable.poll(0) and time.monotonic() < until:
            os.sched_yield()

    def receive(self) -> tuple[Any, int]:
        """Return the next message and its descriptor, or raise `EOFError` or `OSError` if the other end has gone."""
        while not (self._unread and (received := next(self._messages(), None))):
            self._read()
        return received


class AsyncChannel(_Endpoint):
    """An end of a channel for the event loop. It never blocks, even if the other end has stopped reading.

    `on_message` is called with each message and its descriptor. `on_lost` is called once the other end has gone, with
    whether it left any message unread.
    """

    def __init__(
        self, connection: socket.socket, on_message: Callable[[Any, int], None], on_lost: Callable[[bool], None]
    ) -> None:
        super().__init__(connection)
        self.on_message, self.on_lost = on_message, on_lost
        self._loop, self._unsent = asyncio.get_running_loop(), deque[tuple[memoryview, int]]()
        self.is_closed, self._in_transit = False, weakref.WeakSet[socket.socket]()
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._on_readable)

    @property
    def is_congested(self) -> bool:
        """Whether messages are queued here because the socket's buffer is full."""
        return bool(self._unsent)

    def send(self, message: Any, descriptor: int = NO_DESCRIPTOR) -> None:
        if self.is_closed:
            return
        data, sent = _frame(message, descriptor), 0
        if not self._unsent:
            with contextlib.suppress(OSError):  # `_on_writable` tells a full socket from a broken one
                sent = self._write(data, descriptor)
            if sent == len(data):
                return
            self._loop.add_writer(self._socket.fileno(), self._on_writable)
        is_descriptor_unsent = descriptor != NO_DESCRIPTOR and not sent
        self._unsent.append((memoryview(data)[sent:], os.dup(descriptor) if is_descriptor_unsent else NO_DESCRIPTOR))

    def send_socket(self, message: Any) -> socket.socket:
        """Send one end of a new socket pair with a message, and return the other."""
        ours, theirs = socket.socketpair()
        with theirs:
            self.send(message, theirs.fileno())
            if sys.platform == "darwin":  # macOS may close a socket in transit that no process has open
                self._in_transit.add(duplicate := theirs.dup())
                self._loop.call_later(_TRANSIT_SECONDS, duplicate.close)
        return ours

    def close(self) -> None:
        for duplicate in self._in_transit:
            duplicate.close()
        if not self.is_closed:
            self.is_closed = True
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._descriptors.extend([descriptor for _, descriptor in self._unsent if descriptor != NO_DESCRIPTOR])
            super().close()

    def _on_readable(self) -> None:
        try:
            self._read()
        except BlockingIOError:
            return
        except (EOFError, OSError) as error:
            self._lose(bool(self._unsent) or isinstance(error, ConnectionResetError))
            return
        for message, descriptor in self._messages():
            self.on_message(message, descriptor)

    def _on_writable(self) -> None:
        while self._unsent:
            data, descriptor = self._unsent[0]
            try:
                sent = self._write(data, descriptor)
            except BlockingIOError:
                return
            except OSError:
                self._lose(True)
                return
            self._unsent.popleft()
            if descriptor != NO_DESCRIPTOR:
                os.close(descriptor)
            if sent < len(data):
                self._unsent.appendleft((data[sent:], NO_DESCRIPTOR))
        self._loop.remove_writer(self._socket.fileno())

    def _lose(self, has_unread: bool) -> None:
        self.close()
        self.on_lost(has_unread)
