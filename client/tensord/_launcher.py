"""The one place where the client reaches the service's package."""

import contextlib
import os
import tempfile
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from tensord._client.service import Service
from tensord.spec.errors import StartupError

# Whatever the environment says, an embedded service is for its own process, which has no key.
_EMBEDDED = {"host": "127.0.0.1", "port": 0, "keys_file": None, "tls_cert": None, "tls_key": None, "scheduler": None}


@contextlib.contextmanager
def _needing(extra: typing.Literal["service", "cluster"]) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"in tensord's checkout run: pip install '.[{extra}]'"
        if extra == "service":
            advice += " (or name the URL of a service that runs elsewhere)"
        raise StartupError(f"a {extra} needs the package {error.name}; {advice}") from None


def serve(flags: Sequence[str]) -> None:
    with _needing("service"):
        from tensord_service import server
    server.serve(flags)


def schedule(flags: Sequence[str]) -> None:
    with _needing("cluster"):
        from tensord_service.cluster import scheduler
    scheduler.main(flags)


def work(flags: Sequence[str]) -> None:
    with _needing("cluster"):
        from tensord_service.cluster import worker
    worker.main(flags)


def flags(command: str) -> list[tuple[str, str, tuple[str, ...] | None]]:
    """Those of `serve`, `scheduler` or `worker`: each with its help, and its choices, or None if it takes no value."""
    try:
        from tensord_service.settings import Settings

        fields = Settings.model_fields
        if command != "serve":  # these import Dask, which a service may lack
            from tensord_service.cluster.options import SchedulerOptions, WorkerOptions

            fields = WorkerOptions.model_fields if command == "worker" else SchedulerOptions.model_fields
    except ModuleNotFoundError:
        return []
    found = []
    for name, field in fields.items():
        choices = tuple(word for word in typing.get_args(field.annotation) if isinstance(word, str))
        about = field.description or ""
        found.append((f"--{name.replace('_', '-')}", about, None if field.annotation is bool else choices))
    return found


def keys() -> ModuleType:
    with _needing("service"):
        from tensord_service.auth import keys
    return keys


def make_certificates(folder: Path) -> bool:
    with _needing("cluster"):
        from tensord_service.auth import certificates

        return certificates.create(folder)


def embedded(
    *, data_dir: str | os.PathLike[str] | None = None, device: str | None = None, eager: bool | None = None
) -> Service:
    """Start a service inside this process, on a free loopback port, and connect to it.

    Closing the connection stops it. Its data goes in a temporary directory unless `data_dir` is given.
    It needs the `service` extra.
    """
    with _needing("service"):
        from tensord_service.server import Server
    with contextlib.ExitStack() as cleanup:
        if data_dir is None:
            data_dir = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tensord-"))
        server = Server({**_EMBEDDED, "data_dir": data_dir}, embedded=True)
        server.start()
        cleanup.callback(server.stop)
        service = Service(server.url, api_key="", device=device, timeout=None, eager=eager, _may_proxy=False)
        service._cleanup.push(cleanup.pop_all())
        return service
