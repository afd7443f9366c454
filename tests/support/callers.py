"""Helpers that call a real service by plain HTTP, without the SDK."""

import io
import json
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from tests.support.services import TENSORD, running_service

MiB = 1 << 20
NPY = "application/x-npy"


def step(op, out, **arguments):
    """Return one step of a JSON program. `out` holds the names of its results, separated by spaces."""
    return {"op": op, "args": arguments, "out": out.split()}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def keys(*words, file):
    """Run `tensord keys` on a keys file."""
    return subprocess.run([*TENSORD, "keys", *words, "--keys-file", file], capture_output=True, text=True)


def path(name):
    """Return the URL path of a named tensor."""
    return "/v1/tensors/" + quote(name, safe="").replace(".", "%2E")


class Caller(httpx.Client):
    """An HTTP client with one tenant's key, and short methods for the requests that tests often make."""

    def __init__(self, url, key=None):
        super().__init__(base_url=url, timeout=120, headers={"authorization": f"Bearer {key}"} if key else {})

    def run(self, *steps, headers=None, **fields):
        return self.post("/v1/run", json={"steps": steps, **fields}, headers=headers)

    def keep(self, size):
        """Make a tensor of `size` bytes on the service, and return its ref."""
        return self.run(step("ones", "x", shape=size, dtype="uint8"), keep=["x"]).json()["kept"]["x"]["ref"]

    def save(self, name, array, **headers):
        return self.put(path(name), content=npy(array), headers={"content-type": NPY, **headers})

    def load(self, name, **params):
        reply = self.get(path(name), params=params, headers={"accept": NPY})
        assert reply.status_code == 200, reply.text
        return np.load(io.BytesIO(reply.content))

    def names(self):
        return [entry["name"] for entry in self.get("/v1/tensors", params={"limit": 10_000}).json()["tensors"]]

    def memory(self):
        """Return the CPU's memory figures from `/v1/devices`."""
        return self.get("/v1/devices").json()["devices"][0]["memory"]

    def metric(self, name, **labels):
        """Return the sum of a metric's samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def connection(self):
        """Open a raw socket to the service."""
        return socket.create_connection((self.base_url.host, self.base_url.port), 60)

    def head(self, target, length, method="POST", **headers):
        """Return the request line and headers for a raw socket."""
        headers = {"host": "localhost", "authorization": self.headers.get("authorization", ""), **headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"{method} {target} HTTP/1.1\r\n{lines}content-length: {length}\r\n\r\n".encode()

    def start(self, *steps, accept="*/*", **fields):
        """Send a program, and return the socket without waiting for the reply."""
        body, connection = json.dumps({"steps": steps, **fields}).encode(), self.connection()
        connection.sendall(self.head("/v1/run", len(body), accept=accept) + body)
        return connection


class DeviceClient(httpx.Client):
    """An HTTP client that names one device in each op call and each program that it posts."""

    def __init__(self, url, device):
        super().__init__(base_url=url, timeout=120, verify=False)  # plain HTTP, so no certificates need loading
        self._device = device

    def post(self, path, *, json, params=()):
        if path == "/v1/run":
            return super().post(path, json={"device": self._device, **json})
        return super().post(path, json=json, params={"device": self._device, **dict(params)})


def answer(connection):
    """Read the next reply from a socket, and return its status and JSON."""
    import http.client

    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, json.loads(reply.read())


def endless(size=MiB):
    """Return steps that would run for many minutes, and that need about twice `size` bytes."""
    steps = [step("linspace", "x0", start=0, stop=1, num=size // 8)]
    return (
        steps
        + [step("sort", f"x{n + 1}", x=f"x{n}", descending=bool(n % 2)) for n in range(2)]
        + [step("logcumsumexp", f"y{n}", x="x2", dim=0) for n in range(20_000 * MiB // size)]
    )


def refusal(reply):
    """Return the status and error code of a reply, which must be a problem document."""
    assert reply.headers["content-type"] == "application/problem+json", reply.text[:200]
    return reply.status_code, reply.json()["code"]


@contextmanager
def shared(folder, *flags, tenants=(), **options):
    """Start a service, and yield it with a `Caller` as an attribute for each tenant.

    The caller `anyone` sends no key. Without tenants, the service requires none.
    """
    from tensord_service.auth.keys import add

    file = folder / "keys"
    made = {tenant: add(file, tenant) for tenant in tenants}
    with running_service(folder, *flags, *["--keys-file", file] * bool(tenants), **options) as served:
        with ExitStack() as opened:
            callers = {
                name: opened.enter_context(Caller(served.url, key)) for name, key in {**made, "anyone": None}.items()
            }
            yield SimpleNamespace(**vars(served), **callers, keys=made, keys_file=file, data=folder / "data")
        assert "Traceback" not in served.log.read_text(), served.log.read_text()[-4000:]
