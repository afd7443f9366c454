"""Serve the application with uvicorn: in the foreground, or on a thread of the caller's process."""

import asyncio
import contextlib
import ipaddress
import logging
import signal
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, cast

import uvicorn

from tensord.spec.errors import StartupError
from tensord_service import logs, process
from tensord_service.api.app import Application, create_app
from tensord_service.api.transport.connection import Connection
from tensord_service.api.transport.listener import Listener
from tensord_service.settings import Settings

_log = logging.getLogger("tensord")
_FLUSH_SECONDS = 5  # for replies that are still on their way when all work has ended


class _Uvicorn(uvicorn.Server):
    """uvicorn's server, with our listener, a check for stalled connections, and a graceful shutdown."""

    def __init__(self, config: uvicorn.Config, app: Application, settings: Settings, grace_seconds: float) -> None:
        super().__init__(config)
        self._app, self._stall_seconds, self._grace_seconds = app, settings.max_stall_seconds, grace_seconds

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self.servers = [cast(asyncio.Server, Listener(listening, self)) for listening in sockets or ()]

    async def on_tick(self, counter: int) -> bool:
        if counter % 3 == 0:
            self._check_connections()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin the shutdown. A second Ctrl-C ends the grace period.

        uvicorn's own handler would raise the signal again at the end, so that a clean stop would look like a crash.
        """
        if self.should_exit and sig == signal.SIGINT:
            self._grace_seconds = 0
        self._app.lifecycle.is_draining = self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Wait for the running requests, and keep listening meanwhile, so that `/readyz` can report the shutdown."""
        started, self._app.lifecycle.is_draining = time.monotonic(), True
        while self._app.lifecycle.in_flight and time.monotonic() - started < self._grace_seconds:
            self._check_connections()
            await asyncio.sleep(0.05)
        self._app.executor.scheduler.is_stopping = True
        await super().shutdown(sockets)

    def _check_connections(self) -> None:
        now = time.monotonic()
        for connection in list(self.server_state.connections):
            cast(Connection, connection).check_progress(now, self._stall_seconds)


class Server:
    """A service. It listens as soon as it is created, so a client may connect before `run` or `start`."""

    def __init__(self, options: Mapping[str, Any], *, embedded: bool) -> None:
        settings = Settings.from_options(options)
        if not embedded:
            logs.install(settings.log_level)
        if settings.tls_key and not settings.tls_cert:
            raise StartupError("--tls-key needs --tls-cert")
        with contextlib.ExitStack() as on_failure:
            self._socket = on_failure.enter_context(_listen(settings))
            app = create_app(settings, is_embedded=embedded)
            on_failure.callback(app.executor.close)
            config = _uvicorn_config(app, settings)
            on_failure.pop_all()
        (host, port), scheme = self._socket.getsockname()[:2], "https" if settings.tls_cert else "http"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        self._uvicorn = _Uvicorn(config, app, settings, 0 if embedded else settings.shutdown_seconds)
        self._thread = threading.Thread(target=self.run, name="tensord-service", daemon=True)
        if not embedded:
            memory_limit = app.executor.scheduler.accounts.host.limit
            fields = {"url": self.url, "memory_limit": memory_limit, "keys": bool(settings.keys_file)}
            _log.info("listening", extra={"fields": fields})

    def run(self) -> None:
        """Serve on this thread until the service is told to stop."""
        with self._socket:
            self._uvicorn.run([self._socket])

    def start(self) -> None:
        """Serve on a background thread."""
        self._thread.start()

    def stop(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()


def serve(flags: Sequence[str]) -> None:
    """Run the command `tensord serve`."""
    process.prepare()
    server = Server(Settings.parse_flags(flags), embedded=False)
    logs.announce(f"listening on {server.url}")
    server.run()


def _uvicorn_config(app: Application, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="on",
        log_config=None,  # an embedded service leaves its host's logging alone
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
        ssl_certfile=settings.tls_cert and settings.tls_cert.expanduser(),
        ssl_keyfile=settings.tls_key and settings.tls_key.expanduser(),
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"cannot use the TLS certificate {settings.tls_cert} and its key: {error}") from None
    return config


def _listen(settings: Settings) -> socket.socket:
    """Open the listening socket. An address other than loopback needs keys, or `--open-to-anyone`."""
    host, port = settings.host, settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        if not (settings.keys_file or settings.open_to_anyone or ipaddress.ip_address(address[0]).is_loopback):
            raise StartupError(
                f"{host} is not loopback, and without keys anyone who reaches it could use the service and read its "
                "tensors; give --keys-file, or else --open-to-anyone"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None
