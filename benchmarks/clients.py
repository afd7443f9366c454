"""The contenders for a remote cummin. Each starts its server on loopback, and yields a function that makes a call."""

import asyncio
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias
from unittest import mock

import httpx
import numpy as np

import tensord as td
from benchmarks.isolation import SPAWN
from tensord.spec.dtypes import Array
from tensord_service.auth import keys

Call: TypeAlias = Callable[[Array], Any]
OTHER_KEY = "BENCHMARK_OTHER_KEY"  # the environment variable with a second tenant's key
ALL_KEYS = "BENCHMARK_KEYS"  # the environment variable with every tenant's key


@contextmanager
def tensord_service(*flags: str, tenants: int = 2) -> Iterator[tuple[str, int]]:
    """Start `tensord serve`, and yield its URL and process id once it is ready. Its keys are in the environment."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log, mock.patch.dict(os.environ):
        file = Path(folder, "keys")
        api_keys = [keys.add(file, f"tenant{number}") for number in range(tenants)]
        os.environ.update({"TENSORD_API_KEY": api_keys[0], OTHER_KEY: api_keys[1], ALL_KEYS: " ".join(api_keys)})
        command = [sys.executable, "-m", "tensord", "serve", "--host=127.0.0.1", "--port=0", f"--data-dir={folder}"]
        with subprocess.Popen(
            [*command, f"--keys-file={file}", *flags], stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            try:
                assert process.stdout is not None
                url = process.stdout.readline().split()[-1]
                verify = httpx.create_ssl_context()  # it trusts SSL_CERT_FILE
                while httpx.get(f"{url}/readyz", verify=verify, trust_env=False, timeout=60).status_code != 200:
                    time.sleep(0.2)
                yield url, process.pid
            finally:
                process.terminate()


@contextmanager
def certificate() -> Iterator[tuple[str, str]]:
    """Yield the files of a new certificate for loopback and of its key, and make clients trust it."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SSL_CERT_FILE=f"{folder}/cert"):
        request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=benchmark -addext subjectAltName=IP:127.0.0.1"
        subprocess.run(
            [*request.split(), "-keyout", "key", "-out", "cert"], cwd=folder, check=True, capture_output=True
        )
        yield f"{folder}/cert", f"{folder}/key"


@contextmanager
def tensord_blocking(*flags: str) -> Iterator[Call]:
    with tensord_service(*flags) as (url, _), td.connect(url) as service:
        yield lambda x: service.call("cummin", x=x, dim=0)


@contextmanager
def tensord_tls() -> Iterator[Call]:
    with certificate() as (cert, key), tensord_blocking(f"--tls-cert={cert}", f"--tls-key={key}") as call:
        yield call


@contextmanager
def tensord_async() -> Iterator[Call]:
    with tensord_service() as (url, _), asyncio.Runner() as loop:
        service = td.connect_async(url)
        yield lambda x: loop.get_loop().run_until_complete(service.call("cummin", x=x, dim=0))
        loop.run(service.aclose())


class RawEnd:
    """One end of a raw socket. It sends 4 MiB at a time, which was faster than one blocking `sendall`."""

    PIECE = 4 << 20

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(3600)
        self.buffer = np.ones(192 << 20, np.uint8).data

    def send(self, view: memoryview) -> None:
        while view:
            view = view[self._connection.send(view[: self.PIECE]) :]

    def fill(self, view: memoryview) -> bool:
        while view and (count := self._connection.recv_into(view[: self.PIECE])):
            view = view[count:]
        return not view


def _answer_raw(listener: socket.socket, cert_and_key: tuple[str, str] | None) -> None:
    connection = listener.accept()[0]
    if cert_and_key:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*cert_and_key)
        connection = context.wrap_socket(connection, server_side=True)

    end, size, up = RawEnd(connection), memoryview(bytearray(8)), np.ones(64 << 20, np.uint8).data
    while end.fill(size):
        count = int.from_bytes(size, "little")
        end.fill(up[:count])
        end.send(end.buffer[: 3 * count])


@contextmanager
def raw_socket(cert_and_key: tuple[str, str] | None = None) -> Iterator[Call]:
    """Move the same bytes and compute nothing. Both ends reuse their buffers, so there are no page faults."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = SPAWN.Process(target=_answer_raw, args=(listener, cert_and_key))
        server.start()
        connection = socket.create_connection(listener.getsockname())
        if cert_and_key:
            connection = ssl.create_default_context().wrap_socket(connection, server_hostname="127.0.0.1")

        with connection:
            end = RawEnd(connection)

            def call(x: Array) -> None:
                end.send(memoryview(x.nbytes.to_bytes(8, "little")))
                end.send(x.view(np.uint8).data)
                assert end.fill(end.buffer[: 3 * x.nbytes])

            yield call
        server.join()


@contextmanager
def raw_tls_socket() -> Iterator[Call]:
    with certificate() as cert_and_key, raw_socket(cert_and_key) as call:
        yield call


def _join_rpc(rank: int, rendezvous: str, tcp_only: bool) -> Any:
    from torch.distributed import rpc

    only = {"_transports": ["uv"], "_channels": ["basic"]} if tcp_only else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{rendezvous}", rpc_timeout=0, **only)
    rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    return rpc


def _answer_rpc(rendezvous: str, tcp_only: bool) -> None:
    _join_rpc(1, rendezvous, tcp_only).shutdown()


def _torch_cummin(x: Any) -> Any:
    import torch

    return tuple(torch.cummin(x, 0))


@contextmanager
def rpc_pair(*, tcp_only: bool) -> Iterator[Any]:
    """Start torch RPC with huge pages, its fastest setting. Unless `tcp_only`, it uses shared memory."""
    os.environ.update(THP_MEM_ALLOC_ENABLE="1", TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo", PYTHONWARNINGS="ignore")
    warnings.simplefilter("ignore")  # PyTorch warns about its own internals
    with tempfile.TemporaryDirectory() as folder:
        server = SPAWN.Process(target=_answer_rpc, args=(f"{folder}/meeting", tcp_only))
        server.start()
        rpc = _join_rpc(0, f"{folder}/meeting", tcp_only)
        yield rpc
        rpc.shutdown()
        server.join()


@contextmanager
def torch_rpc(*, tcp_only: bool) -> Iterator[Call]:
    with rpc_pair(tcp_only=tcp_only) as rpc:
        import torch

        yield lambda x: rpc.rpc_sync("rank1", _torch_cummin, (torch.from_numpy(x),))


def _numpy_cummin(x: Array) -> Any:
    import torch

    return tuple(result.numpy() for result in torch.cummin(torch.from_numpy(np.require(x, requirements="W")), 0))


@contextmanager
def dask_client(workers: int = 1, threads: int = 2) -> Iterator[Any]:
    import distributed

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=workers, threads_per_worker=threads, silence_logs=50, **options) as cluster,
        distributed.Client(cluster, direct_to_workers=True) as client,
    ):
        yield client


@contextmanager
def dask() -> Iterator[Call]:
    with dask_client() as client:

        def call(x: Array) -> Any:
            sent = client.scatter(x, hash=False) if x.nbytes > 1 << 20 else x
            return client.submit(_numpy_cummin, sent, pure=False).result()

        yield call


CONTENDERS: dict[str, Callable[[], AbstractContextManager[Call]]] = {
    "tensord": tensord_blocking,
    "raw socket": raw_socket,
    "tensord, TLS": tensord_tls,
    "raw TLS socket": raw_tls_socket,
    "tensord, async": tensord_async,
    "torch RPC, TCP": partial(torch_rpc, tcp_only=True),
    "torch RPC, shared memory": partial(torch_rpc, tcp_only=False),
    "Dask": dask,
}
