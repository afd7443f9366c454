"""What the API server, the scheduler and the workers have in common: addresses, TLS, a version and Dask's settings."""

import functools
import hashlib
import ipaddress
import logging
import socket
import sys
from importlib.metadata import version as installed
from pathlib import Path
from urllib.parse import urlsplit

import dask.config
from distributed import Security

import tensord.spec
import tensord_service
from tensord.spec.errors import StartupError, show
from tensord_service.auth.certificates import CA, CERT, KEY

PORT = 8786
BATCH_SECONDS = 0.0005  # Dask's own 2 to 10 ms would be most of a small program's time

_SETTINGS = {
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.low-level-log-length": 100,
    "distributed.admin.large-graph-warning-threshold": "1GB",
    "distributed.comm.compression": False,
    "distributed.comm.offload": False,  # arrays go as they lie, and to size up each message costs more than to pack it
    "distributed.comm.timeouts.connect": "5s",
    "distributed.diagnostics.computations.max-history": 1,
    "distributed.diagnostics.nvml": False,
    "distributed.scheduler.http.routes": [],
    "distributed.scheduler.worker-ttl": "60s",
    "distributed.worker.http.routes": [],
    # Admission counts the memory. Dask goes by the process's size, and would pause a worker that is merely busy.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.spill-compression": False,
    "distributed.worker.profile.enabled": False,
}


def configure() -> None:
    dask.config.set(_SETTINGS)
    for name in ("distributed", "distributed.client", "tornado", "tornado.application"):
        own = logging.getLogger(name)
        own.handlers, own.propagate = [], True
        own.setLevel(logging.WARNING)


@functools.cache
def version() -> str:
    """Nodes trade pickles of this source's objects, and two checkouts may differ under one version number."""
    digest = hashlib.sha256()
    for package in (tensord.spec, tensord_service):
        for file in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(file.read_text(encoding="utf-8").encode())
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    libraries = [f"{name} {installed(name)}" for name in ("dask", "distributed", "numpy")]
    return ", ".join([f"tensord {installed('tensord')} (source {digest.hexdigest()[:12]})", python, *libraries])


class Network:
    """Dask runs whatever reaches its ports. So without certificates, every address must be loopback."""

    def __init__(self, certificates: Path | None) -> None:
        self.scheme = "tls" if certificates else "tcp"
        self.security = _mutual_tls(certificates.expanduser()) if certificates else Security(require_encryption=False)

    def address(self, flag: str, text: str, port: int = PORT) -> str:
        """From `HOST`, `HOST:PORT`, or what a node prints."""
        try:
            parts = urlsplit(text if "://" in text else f"//{text}")
            host, port = parts.hostname, parts.port or port
        except ValueError:
            host = None
        if not host or parts.path.strip("/") or parts.scheme not in ("", "tcp", "tls"):
            raise StartupError(f"{flag} is {show(text)}; give HOST:PORT")
        if parts.scheme not in ("", self.scheme):
            advice = "give --cluster-tls" if parts.scheme == "tls" else "but --cluster-tls is given"
            raise StartupError(f"{flag} is a {parts.scheme}:// address; {advice}")
        return self.joined(flag, host, port)

    def joined(self, flag: str, host: str, port: int) -> str:
        if self.scheme == "tcp" and not _is_loopback(host):
            raise StartupError(
                f"{flag} is {show(host)}, which is not loopback, and Dask runs any code that reaches its port; make "
                "certificates with `tensord certs DIR`, and give every node --cluster-tls DIR"
            )
        return f"{self.scheme}://[{host}]:{port}" if ":" in host else f"{self.scheme}://{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, UnicodeError):
        return False


def _mutual_tls(folder: Path) -> Security:
    files = {
        f"tls_{role}_{part}": str(folder / name)
        for role in ("client", "scheduler", "worker")
        for part, name in (("cert", CERT), ("key", KEY))
    }
    security = Security(require_encryption=True, tls_ca_file=str(folder / CA), **files)
    try:
        security.get_listen_args("worker")
    except OSError as error:
        raise StartupError(
            f"cannot use {CA}, {CERT} and {KEY} in {folder}: {error.strerror}; `tensord certs` makes them"
        ) from None
    return security
