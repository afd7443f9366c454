"""Accept connections, and divide the file descriptors that they take among the tenants.

Connections get half of the process's descriptors. A quarter of that half is for anonymous connections, which have not
yet sent a key or finished their TLS handshake; the oldest of these is closed for a new one. Tenants share the rest.
"""

import asyncio
import contextlib
import socket
from collections import defaultdict
from typing import TypeAlias

import uvicorn

from tensord.spec.errors import BusyError
from tensord_service import descriptors
from tensord_service.api.transport.connection import Connection

_Sockets: TypeAlias = dict[Connection, socket.socket]  # the least recently used comes first
_RETRY_SECONDS = 0.25


class Listener:
    """Replaces `asyncio.Server`, which would hide a connection until its TLS handshake has ended."""

    def __init__(self, listening: socket.socket, server: uvicorn.Server) -> None:
        self._server, self._loop = server, asyncio.get_running_loop()
        self._anonymous_limit = descriptors.limit() // 8
        self._tenants_limit = 3 * self._anonymous_limit
        self._anonymous: _Sockets = {}
        self._by_tenant: defaultdict[str, _Sockets] = defaultdict(dict)
        self._tenant_of: dict[Connection, str] = {}
        self._handshakes: set[asyncio.Task[None]] = set()
        self._reserve = descriptors.take_one()  # closed when no other is left, to accept a caller and send the error
        listening.setblocking(False)
        self._task = self._loop.create_task(self._accept(listening))

    def close(self) -> None:
        self._task.cancel()
        if self._reserve:
            self._reserve.close()

    async def wait_closed(self) -> None:
        await asyncio.wait([self._task])

    def assign(self, connection: Connection, tenant: str) -> None:
        """Count a connection as this tenant's. A tenant may take another while it holds fewer than remain free."""
        connections = self._by_tenant[tenant]
        if connection not in connections and len(connections) >= self._tenants_limit - len(self._tenant_of):
            candidates = (*connections, *max(self._by_tenant.values(), key=len))
            if (idle := next((other for other in candidates if other.is_idle()), None)) is None:
                raise BusyError(f"the tenant has {len(connections)} busy connections, which is its share; try again")
            self._disconnect(idle)

        if accepted := self.forget(connection):
            connections[connection], self._tenant_of[connection] = accepted, tenant

    def forget(self, connection: Connection) -> socket.socket | None:
        """Stop counting a connection. Return its socket, if it was counted."""
        tenant = self._tenant_of.pop(connection, None)
        return (self._anonymous if tenant is None else self._by_tenant[tenant]).pop(connection, None)

    async def _accept(self, listening: socket.socket) -> None:
        while True:
            try:
                accepted, _ = await self._loop.sock_accept(listening)
            except ConnectionError:
                pass  # the caller has left already
            except OSError:
                await self._free_descriptor()
            else:
                if len(self._anonymous) >= self._anonymous_limit:
                    self._disconnect(next(iter(self._anonymous)))
                self._add(accepted)
            await asyncio.sleep(0)  # or a flood would keep the loop from closing what it replaces

    async def _free_descriptor(self) -> None:
        """Close the reserved descriptor. If that is gone, close a connection that has had time to send a key."""
        if self._reserve:
            self._reserve.close()
            self._reserve = None
            return
        waiting = next(iter(self._anonymous), None)
        await asyncio.sleep(_RETRY_SECONDS)
        if waiting is not None and waiting in self._anonymous:
            self._disconnect(waiting)

    def _add(self, accepted: socket.socket) -> None:
        server = self._server
        connection = Connection(server.config, server.server_state, server.lifespan.state)
        self._reserve = self._reserve or descriptors.take_one()
        connection.listener, connection.has_last_descriptor = self, self._reserve is None
        self._anonymous[connection] = accepted
        self._handshakes.add(task := self._loop.create_task(self._connect(connection, accepted)))
        task.add_done_callback(self._handshakes.discard)

    async def _connect(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._server.config.ssl)
        except OSError:
            self.forget(connection)
            accepted.close()

    def _disconnect(self, connection: Connection) -> None:
        """Shut a socket down. The event loop then closes it, whether or not its handshake is done."""
        if accepted := self.forget(connection):
            with contextlib.suppress(OSError):
                accepted.shutdown(socket.SHUT_RDWR)
