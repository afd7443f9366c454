"""A real service that may have few file descriptors: how connections share them, and what happens when none is left."""

import http.client
import json
import os
import select
import socket
import ssl
import sys
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import psutil
import pytest

from tensord_service.auth import keys
from tests.support.callers import NPY, npy, path, refusal, shared
from tests.support.scripted_servers import certified
from tests.support.services import TENSORD, running_service, wait_for, wait_until_ready

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it changes the limits of a running process")

LIMIT = 128
SERVE = ("sh", "-c", f'ulimit -n {LIMIT} && exec "$@"', "sh", *TENSORD, "serve")


class Connections(ExitStack):
    """Opens connections to a service, and closes them all in the end."""

    def __init__(self, served):
        super().__init__()
        self._served = served

    def silent(self):
        return self.enter_context(socket.create_connection(("127.0.0.1", self._served.port), 60))

    def http(self):
        if tls := self._served.tls:
            connection = http.client.HTTPSConnection("127.0.0.1", self._served.port, timeout=60, context=tls)
        else:
            connection = http.client.HTTPConnection("127.0.0.1", self._served.port, timeout=60)
        return self.enter_context(closing(connection))

    def key(self, tenant):
        return {"authorization": f"Bearer {self._served.keys[tenant]}"}

    def get(self, target, tenant=None, connection=None):
        connection = connection or self.http()
        connection.request("GET", target, headers=self.key(tenant) if tenant else {})
        reply = connection.getresponse()
        reply.body = reply.read()
        return reply

    def start_upload(self, tenant):
        """Return the first line of the answer to a request that waits to be asked for its body."""
        connection = self.http()
        connection.request(
            "POST", "/v1/run", headers={**self.key(tenant), "content-length": 9, "expect": "100-continue"}
        )
        return connection.sock.recv(1 << 16).partition(b"\r\n")[0]

    def count(self):
        """The connections that the service has accepted and not closed."""
        return sum(bool(held.raddr) for held in psutil.Process(self._served.process.pid).net_connections("tcp"))


@pytest.fixture(scope="module", params=["plain", pytest.param("tls", marks=pytest.mark.full)])
def served(request, tmp_path_factory):
    folder, flags, tls = tmp_path_factory.mktemp("listener"), [], None
    if request.param == "tls":
        certified(folder)
        flags = ["--tls-cert", folder / "cert", "--tls-key", folder / "key"]
        tls = ssl.create_default_context(cafile=folder / "cert")
    made = {tenant: keys.add(folder / "keys", tenant) for tenant in ("greedy", "also", "modest")}
    with running_service(folder, "--keys-file", folder / "keys", *flags, command=SERVE) as service:
        service.keys, service.tls, service.port = made, tls, int(service.url.rpartition(":")[2])
        yield service
    assert "Traceback" not in service.log.read_text(), service.log.read_text()


@pytest.fixture
def connections(served):
    with Connections(served) as opened:
        yield opened
    wait_for(lambda: opened.count() == 0)


def assert_others_get_through(connections):
    assert connections.get("/healthz").status == 200
    assert connections.get("/v1/tensors", "modest").status == 200
    assert connections.count() <= LIMIT // 2


def test_the_oldest_silent_connections_are_closed_for_new_ones(connections):
    established = connections.http()
    assert connections.get("/v1/tensors", "modest", established).status == 200

    silent = [connections.silent() for _ in range(2 * LIMIT)]

    assert_others_get_through(connections)
    assert silent[0].recv(1) == b""
    assert not select.select([silent[-1]], [], [], 0)[0]
    assert connections.get("/v1/tensors", "modest", established).status == 200


def test_a_tenant_past_its_share_loses_its_idle_connections(connections):
    established = connections.http()
    assert connections.get("/v1/tensors", "modest", established).status == 200

    for tenant in ("greedy", "also"):
        assert {connections.get("/v1/tensors", tenant).status for _ in range(LIMIT)} == {200}

    assert_others_get_through(connections)
    assert connections.get("/v1/tensors", "modest", established).status == 200


def test_a_tenant_whose_share_is_busy_is_told_to_try_again(connections):
    answers = [connections.start_upload("greedy") for _ in range(LIMIT)]

    share = 3 * LIMIT // 16
    assert answers == [b"HTTP/1.1 100 Continue"] * share + [b"HTTP/1.1 429 Too Many Requests"] * (LIMIT - share)
    assert connections.get("/v1/tensors", "greedy").headers["retry-after"] == "1"
    assert_others_get_through(connections)


@contextmanager
def lowered_limit(processes, soft):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_NOFILE, (soft, LIMIT))
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):  # A worker that was still starting could not open its files.
                process.rlimit(psutil.RLIMIT_NOFILE, (LIMIT, LIMIT))


def test_a_connection_that_cannot_be_accepted_gets_503(served, connections):
    wait_for(lambda: connections.get("/readyz").status == 200)
    connections.close()
    wait_for(lambda: connections.count() == 0)
    lowest_free = min(set(range(LIMIT)) - set(map(int, os.listdir(f"/proc/{served.process.pid}/fd"))))
    with lowered_limit([psutil.Process(served.process.pid)], lowest_free + 1):
        wait_for(lambda: connections.get("/healthz").status != 200, 20)  # the first takes the last descriptor
        connections.silent()  # it takes the reserved descriptor, and must not keep it
        replies = [connections.get("/healthz") for _ in range(3)]

    refused = replies[0]
    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    assert json.loads(refused.body)["code"] == "out_of_descriptors"
    assert {reply.status for reply in replies} <= {200, 503}
    assert_others_get_through(connections)


@pytest.mark.full
def test_a_file_that_cannot_be_opened_gives_503_and_nothing_is_forgotten(tmp_path):
    with shared(tmp_path, tenants=["first"], command=SERVE) as served:
        wait_until_ready(served.url)
        caller, x = served.first, np.arange(5)
        assert caller.save("x", x).status_code == 201
        service = psutil.Process(served.process.pid)
        processes = [service, *service.children(recursive=True)]

        with lowered_limit(processes, 3):
            replies = [
                caller.put(path("y"), content=npy(x), headers={"content-type": NPY}),
                caller.delete(path("x")),  # SQLite opens its journal
                caller.get("/console/main.js"),
            ]
        keys.add(served.keys_file, "second")
        with lowered_limit(processes, 3):
            replies.append(caller.get("/v1/tensors"))

        assert [refusal(reply) for reply in replies] == [(503, "out_of_descriptors")] * 4
        assert all(reply.headers["retry-after"] == "1" and "file descriptors" in reply.text for reply in replies)
        assert caller.names() == ["x"]
        np.testing.assert_array_equal(caller.load("x"), x)
