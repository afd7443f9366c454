"""What is sent again, after what wait, and that it takes effect once."""

import asyncio
import email.utils
import json
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensord as td
from tensord._http.connections import AsyncConnection, Connection
from tests.client.http.lossy_proxy import lossy_proxy
from tests.support.scripted_servers import CHUNKED, OUT, certified, scripted, sized
from tests.support.services import memory, running_service, wait_until_ready


def refusal(status, code, retry_after=None):
    extra = b"" if retry_after is None else f"Retry-After: {retry_after}\r\n".encode()
    return sized(json.dumps({"code": code, "detail": code}).encode(), b"%d No" % status, extra)


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the client would sleep, in place of the sleep."""
    asked = []

    async def note(self, seconds):
        asked.append(seconds)

    for kind in (Connection, AsyncConnection):
        monkeypatch.setattr(kind, "_sleep", note)
    return asked


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("retries")) as service:
        wait_until_ready(service.url)
        yield service


def test_lost_connections_and_refusals_are_retried_with_growing_waits(connected, waits):
    refusals = [refusal(429, "busy"), refusal(503, "shutting_down"), sized(b"<h1>No</h1>", b"503 Unavailable")]
    script = [b""], [sized()[:-9]], [CHUNKED[:-20]], [*refusals, sized()]
    with scripted(*script) as (url, requests, _), connected(url) as call:
        np.testing.assert_array_equal(call(), OUT)
    assert (len(requests), len(set(waits)), sorted(waits)) == (7, 6, waits)
    assert {(headers["idempotency-key"], headers["tensord-deadline"]) for _, headers in requests} == {(None, None)}


def test_the_default_waits_outlast_a_restart_and_differ_between_clients(connected, waits):
    for _ in range(2):
        with scripted([refusal(429, "busy")] * 11) as (url, _, _), connected(url) as call, pytest.raises(td.BusyError):
            call()
    assert (len(set(waits)), 10 < sum(waits[:10]) < 20) == (20, True)


@pytest.mark.parametrize("form", [str, lambda seconds: email.utils.formatdate(time.time() + seconds, usegmt=True)])
def test_retry_after_is_honoured(connected, waits, form):
    replies = [refusal(503, "out_of_memory", form(50)), refusal(429, "busy", "soon"), sized()]
    with scripted(replies) as (url, _, _), connected(url) as call:
        call()
    assert (30 < waits[0] <= 75, waits[1] < 1) == (True, True)


@pytest.mark.parametrize(
    ("reply", "options", "error"),
    [
        (None, {"timeout": 0.2}, td.ConnectionFailedError),
        (b"SSH-2.0\r\n", {}, td.ConnectionFailedError),
        (refusal(401, "unauthorized"), {}, td.UnauthorizedError),
        (refusal(408, "deadline_exceeded"), {}, td.DeadlineError),
        (refusal(413, "quota_exceeded"), {}, td.QuotaError),
        (refusal(500, "tensor_damaged"), {}, td.DamagedError),
        (refusal(507, "storage_failed"), {}, td.StorageError),
        (refusal(429, "busy"), {"retries": 0}, td.BusyError),
        (refusal(429, "busy", 3600), {}, td.BusyError),
        (refusal(503, "shutting_down", 50), {"deadline": 40}, td.ShuttingDownError),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_another_try_would_not_fix_is_raised_at_once(connected, waits, reply, options, error):
    with scripted([reply]) as (url, _, _), connected(url, **options) as call, pytest.raises(error):
        call()
    assert waits == []


def test_a_certificate_that_is_refused_is_not_retried(connected, waits, tmp_path):
    with (
        scripted([], tls=certified(tmp_path)) as (url, _, _),
        connected(url) as call,
        pytest.raises(td.ConnectionFailedError, match="CERTIFICATE_VERIFY_FAILED"),
    ):
        call()
    assert waits == []


def test_a_connection_lost_under_tls_is_retried(connected, waits, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    with scripted([b""], [sized()[:-9]], [sized()], tls=certified(tmp_path)) as (url, _, _), connected(url) as call:
        np.testing.assert_array_equal(call(), OUT)


def test_a_service_that_was_never_reached_gets_half_a_second(connected, waits):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with connected(f"127.0.0.1:{reserved.getsockname()[1]}") as call, pytest.raises(ConnectionError):
            call()
    assert 0 < sum(waits) < 0.5


def test_each_try_is_given_what_is_left_of_the_deadline(connected):
    with scripted([refusal(429, "busy", 1), sized()]) as (url, requests, _), connected(url, deadline=600) as call:
        call()
    first, second = [float(headers["tensord-deadline"]) for _, headers in requests]
    assert 0 < second <= first - 1 <= 599


def test_a_body_of_any_layout_is_sent_again_whole(served):
    x = np.arange(600_000, dtype=">i8").reshape(600, 1000)[::-1, ::2]

    async def call(url):
        async with td.connect_async(url) as service:
            return await service.call("cumsum", x=x, dim=0)

    with lossy_proxy(served.url) as proxy, td.connect(proxy.url) as service:
        for attempt in (lambda: service.call("cumsum", x=x, dim=0), lambda: asyncio.run(call(proxy.url))):
            proxy.lose(2, after=30)
            np.testing.assert_array_equal(attempt(), np.cumsum(x, 0))
            assert proxy.cuts == []


@pytest.mark.parametrize("after", [0, 30])
def test_a_lost_reply_keeps_nothing_twice(served, after):
    with lossy_proxy(served.url) as proxy, td.connect(proxy.url):
        x = td.arange(20_000) * 2
        proxy.lose(2, after)
        assert int(x.sum()) == 19_999 * 20_000
        assert memory(served.url)["live"] == 160_000
        assert int(x.max()) == 39_998  # which keeps nothing, and so has no key
        keys = re.findall(rb"idempotency-key: (\w+)", proxy.sent)
        assert (len(keys), len(set(map(bytes, keys)))) == (3, 1)
    assert memory(served.url)["live"] == 0


def test_a_lost_reply_stores_and_deletes_once(served):
    with lossy_proxy(served.url) as proxy, td.connect(proxy.url) as service:
        stored = service.tensors
        proxy.lose()
        first = stored.put("once", [1, 2], overwrite=False)
        proxy.lose()
        second = stored.put("once", [3, 4], if_match=first.etag)
        assert (stored.info("once"), stored.read("once").tolist()) == (second, [3, 4])
        proxy.lose()
        assert stored.put("once", td.arange(3)) == stored.info("once")
        proxy.lose()
        assert stored["once"].tolist() == [0, 1, 2]
        proxy.lose()
        del stored["once"]
        assert ("once" in stored, proxy.cuts) == (False, [])
    assert memory(served.url)["live"] == 0


@pytest.mark.full
def test_a_call_rides_out_a_restart(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with td.connect(f"http://127.0.0.1:{port}", retries=40) as service, ThreadPoolExecutor(1) as thread:
        with running_service(tmp_path, f"--port={port}"):
            service.tensors["w"] = [1, 2, 3]
        waiting = thread.submit(lambda: service.tensors["w"].sum().item())
        with running_service(tmp_path, f"--port={port}"):
            assert waiting.result() == 6


@pytest.mark.full
def test_closing_does_not_wait_out_a_silent_service(served):
    service = td.connect(served.url, timeout=None)
    x = td.ones(3, device=service._session().device("cpu"))
    td.sync(x)
    served.process.send_signal(signal.SIGSTOP)
    try:
        service.close()
    finally:
        served.process.send_signal(signal.SIGCONT)
