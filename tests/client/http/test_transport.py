"""The client against what may stand between it and a service: small servers on loopback, scripted by each test."""

import asyncio
import gzip
import socket

import numpy as np
import pytest

import tensord as td
from tests.support.scripted_servers import BODY, CHUNKED, OUT, certified, scripted, sized
from tests.support.services import running_service


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificate")
    return folder, certified(folder)


@pytest.fixture
def trusted(certificate, monkeypatch):
    """A server's TLS context, whose certificate the client trusts."""
    folder, context = certificate
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "cert"))
    return context


@pytest.fixture(params=["plain", "tls"])
def tls(request, trusted):
    return trusted if request.param == "tls" else None


def test_one_connection_serves_replies_of_every_framing(connected, tls):
    replies = [
        sized(),
        CHUNKED,
        b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + sized(),
        sized(gzip.compress(BODY), extra=b"Content-Encoding: gzip\r\n"),
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
    ]
    with scripted(replies, tls=tls) as (url, _, _), connected(url) as call:
        for _ in replies:
            np.testing.assert_array_equal(out := call(), OUT)
            assert out.flags.writeable


def test_a_connection_that_was_closed_while_idle_is_replaced(connected, tls):
    with scripted([sized()], [sized()], tls=tls) as (url, _, closed), connected(url, retries=0) as call:
        call()
        closed.acquire()
        np.testing.assert_array_equal(call(), OUT)


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        (b"", td.ConnectionFailedError, "without a reply"),
        (sized()[:-9], td.ConnectionFailedError, "9 bytes before the reply's end"),
        (CHUNKED[:-20], td.ConnectionFailedError, "before the reply's end"),
        (b"SSH-2.0\r\n", td.ConnectionFailedError, "not HTTP"),
        (None, td.ConnectionFailedError, "silent for 1.0 s"),
        (sized(b"<h1>Bad Gateway</h1>", b"502 Bad Gateway"), td.ServiceError, "HTTP 502.*Bad Gateway"),
        (sized(b"<html>a page</html>"), td.ServiceError, "not tensord's"),
        (sized(b'{"code": "new_kind", "detail": "later"}', b"409 Conflict"), td.TensordError, "^later$"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_broken_reply_raises_and_the_next_call_works(connected, tls, reply, error, message):
    options = {"timeout": 1.0 if reply is None else 60, "retries": 0}
    with scripted([reply], [sized()], tls=tls) as (url, _, closed), connected(url, **options) as call:
        with pytest.raises(error, match=message):
            call()
        closed.acquire()
        np.testing.assert_array_equal(call(), OUT)


def test_a_service_that_is_not_there(connected):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with (
            connected(f"127.0.0.1:{reserved.getsockname()[1]}") as call,
            pytest.raises(ConnectionError, match="tensord serve"),
        ):
            call()


def test_a_path_in_the_url_and_the_key_are_sent(connected):
    with scripted([sized()]) as (url, requests, _), connected(f"{url}/behind/", api_key="secret") as call:
        call()
    [(target, headers)] = requests
    assert (target, headers["authorization"]) == ("/behind/v1/ops/cumsum", "Bearer secret")


def test_a_proxy_in_the_environment_is_used_unless_the_host_is_exempt(connected, url, monkeypatch):
    with scripted([sized()]) as (proxy, requests, _):
        monkeypatch.setenv("http_proxy", proxy)
        with connected(url) as call:
            np.testing.assert_array_equal(call(), OUT)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with connected(url) as call:
            assert call().tolist() == [1]
    assert [target for target, _ in requests] == [f"{url}/v1/ops/cumsum"]


def test_a_trusted_certificate_for_another_host_is_refused(connected, trusted):
    with (
        scripted([], tls=trusted) as (url, _, _),
        connected(url.replace("127.0.0.1", "localhost")) as call,
        pytest.raises(td.ConnectionFailedError, match="Hostname mismatch"),
    ):
        call()


def test_a_handshake_that_gets_no_answer_times_out(connected, trusted):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        connected(f"https://127.0.0.1:{silent.getsockname()[1]}", timeout=0.2) as call,
        pytest.raises(td.ConnectionFailedError, match=r"cannot reach.*timed out"),
    ):
        call()


@pytest.mark.full
def test_large_bodies_and_an_early_refusal_travel_under_tls(certificate, trusted, tmp_path):
    folder, _ = certificate
    flags = "--tls-cert", folder / "cert", "--tls-key", folder / "key", "--max-body-size", "10MiB"
    arrays = [np.random.default_rng(size).random(size) for size in (1_000_003, 3, 20_000)]
    too_large = np.zeros(8 << 20)

    async def call_async(url, x):
        async with td.connect_async(url, retries=0) as service:
            return await service.call("negative", x=x)

    with running_service(tmp_path, *flags) as served, td.connect(served.url, retries=0) as service:
        for call in (lambda x: service.call("negative", x=x), lambda x: asyncio.run(call_async(served.url, x))):
            with pytest.raises(td.TooLargeError):
                call(too_large)
            for x in arrays:
                np.testing.assert_array_equal(call(x), -x)


@pytest.mark.parametrize(
    "options",
    [
        {"url": "ftp://127.0.0.1"},
        {"url": "http://"},
        {"url": "127.0.0.1:port"},
        {"api_key": "a\r\nb: c"},
        {"timeout": 0},
        {"timeout": float("inf")},
        {"retries": -1},
        {"retries": 1.5},
        {"deadline": 0},
        {"deadline": float("nan")},
        {"deadline": "5"},
    ],
)
def test_a_bad_setting_is_refused_at_once(options):
    with pytest.raises(td.InvalidArgumentError):
        td.connect(**options)
