"""Serve the application with uvicorn: in the foreground, or on a thread of the caller's process."""

import socket
import threading
from collections.abc import Mapping
from typing import Any

import pydantic
import uvicorn

from tensord.spec.errors import StartupError, show
from tensord_service.api.app import create_app
from tensord_service.api.connection import Connection
from tensord_service.settings import Settings


class Server:
    """It listens from the moment it is made, so a client may connect before `run` or `start`."""

    def __init__(self, options: Mapping[str, Any], *, embedded: bool) -> None:
        settings = _settings(options)
        try:
            settings.data_dir.expanduser().mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(f"cannot use {settings.data_dir} as the data directory: {error.strerror}") from None
        self._socket = _listen(settings.host, settings.port)
        host, port = self._socket.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        config = uvicorn.Config(
            create_app(settings, warm_up=not embedded),
            http=Connection,
            ws="none",
            lifespan="on",
            log_config=None,  # an embedded service leaves its host's logging alone
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=30,
        )
        self._uvicorn = uvicorn.Server(config)
        self._thread = threading.Thread(target=self.run, name="tensord-service", daemon=True)

    def run(self) -> None:
        with self._socket:
            self._uvicorn.run([self._socket])

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._uvicorn.should_exit = True
        self._thread.join()


def _settings(options: Mapping[str, Any]) -> Settings:
    try:
        return Settings(**options)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"the setting {first['loc'][0]} is {show(first['input'])}: {first['msg']}") from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
