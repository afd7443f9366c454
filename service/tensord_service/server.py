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
_LAST_SECONDS = 5  # for replies that are still on their way when all work has ended


class _Uvicorn(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, app: Application, settings: Settings, patience: float) -> None:
        super().__init__(config)
        self._app, self._stall_seconds, self._patience = app, settings.max_stall_seconds, patience

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self.servers = [cast(asyncio.Server, Listener(listening, self)) for listening in sockets or ()]

    async def on_tick(self, counter: int) -> bool:
        if counter % 3 == 0:
            self._watch()
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn would raise the signal again in the end, and a clean stop would look like a crash."""
        self._patience *= not (self.should_exit and sig == signal.SIGINT)
        self._app.gate.is_draining = self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """It listens until the last request has ended, so that `/readyz` can say why it takes no more."""
        gate, started = self._app.gate, time.monotonic()
        gate.is_draining = True
        while gate.under_way and time.monotonic() - started < self._patience:
            self._watch()
            await asyncio.sleep(0.05)
        self._app.executor.scheduler.is_stopping = True
        await super().shutdown(sockets)

    def _watch(self) -> None:
        now = time.monotonic()
        for connection in list(self.server_state.connections):
            cast(Connection, connection).watch(now, self._stall_seconds)


class Server:
    """It listens from the moment it is made, so a client may connect before `run` or `start`."""

    def __init__(self, options: Mapping[str, Any], *, embedded: bool) -> None:
        settings = Settings.from_options(options)
        if not embedded:
            logs.install(settings.log_level)
        if settings.tls_key and not settings.tls_cert:
            raise StartupError("--tls-key needs --tls-cert")
        with contextlib.ExitStack() as unless_started:
            self._socket = unless_started.enter_context(_listen(settings))
            app = create_app(settings, is_embedded=embedded)
            unless_started.callback(app.executor.close)
            config = _configured(app, settings)
            unless_started.pop_all()
        (host, port), scheme = self._socket.getsockname()[:2], "https" if settings.tls_cert else "http"
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        self._uvicorn = _Uvicorn(config, app, settings, 0 if embedded else settings.shutdown_seconds)
        self._thread = threading.Thread(target=self.run, name="tensord-service", daemon=True)
        if not embedded:
            facts = {
                "url": self.url,
                "memory_limit": app.executor.scheduler.accounts.host.limit,
                "keys": bool(settings.keys_file),
            }
            _log.info("listening", extra={"fields": facts})

    def run(self) -> None:
        with self._socket:
            self._uvicorn.run([self._socket])

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()


def serve(flags: Sequence[str]) -> None:
    """`tensord serve`."""
    process.prepare()
    server = Server(Settings.parse_flags(flags), embedded=False)
    logs.announce(f"listening on {server.url}")
    server.run()


def _configured(app: Application, settings: Settings) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="on",
        log_config=None,  # an embedded service leaves its host's logging alone
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_LAST_SECONDS,
        ssl_certfile=settings.tls_cert and settings.tls_cert.expanduser(),
        ssl_keyfile=settings.tls_key and settings.tls_key.expanduser(),
    )
    try:
        config.load()
    except OSError as error:
        raise StartupError(f"cannot use the TLS certificate {settings.tls_cert} and its key: {error}") from None
    return config


def _listen(settings: Settings) -> socket.socket:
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
