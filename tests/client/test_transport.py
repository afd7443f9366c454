"""The client against what may stand between it and a service: small servers on loopback, scripted by each test."""

import asyncio
import gzip
import http.client
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
import safetensors.numpy

import tensord as td

OUT = np.arange(50_000)
BODY = safetensors.numpy.save({"out": OUT})


def sized(body=BODY, status=b"200 OK", extra=b""):
    return b"HTTP/1.1 %b\r\n%bContent-Length: %d\r\n\r\n%b" % (status, extra, len(body), body)


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\n%b\r\n%x\r\n%b\r\n0\r\n\r\n" % (
    BODY[:5], len(BODY) - 5, BODY[5:],
)  # fmt: skip


@contextmanager
def scripted(*connections, tls=None):
    """Each connection is a list of replies, and is closed after its last. None is silence."""
    requests, closed = [], threading.Semaphore(0)

    def serve():
        for replies in connections:
            connection = listener.accept()[0]
            connection = tls.wrap_socket(connection, server_side=True) if tls else connection
            with connection, connection.makefile("rb") as file, suppress(ConnectionError):
                for reply in replies:
                    line, headers = file.readline(), http.client.parse_headers(file)
                    file.read(int(headers["content-length"]))
                    requests.append((line.decode().split()[1], headers))
                    file.read() if reply is None else connection.sendall(reply)
            closed.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        thread = threading.Thread(target=serve)
        thread.start()
        yield f"http{'s' if tls else ''}://127.0.0.1:{listener.getsockname()[1]}", requests, closed
        thread.join()


@pytest.fixture(params=["blocking", "async"])
def connected(request):
    """Gives a function that makes one call, on either kind of client."""

    @contextmanager
    def connect(url, **options):
        if request.param == "blocking":
            with td.connect(url, **options) as service:
                yield lambda: service.call("cumsum", x=[1], dim=0)
        else:
            with asyncio.Runner() as loop:
                service = td.connect_async(url, **options)
                try:
                    yield lambda: loop.run(service.call("cumsum", x=[1], dim=0))
                finally:
                    loop.run(service.aclose())

    return connect


def test_one_connection_serves_replies_of_every_framing(connected):
    replies = [
        sized(),
        CHUNKED,
        b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + sized(),
        sized(gzip.compress(BODY), extra=b"Content-Encoding: gzip\r\n"),
        b"HTTP/1.0 200 OK\r\n\r\n" + BODY,
    ]
    with scripted(replies) as (url, _, _), connected(url) as call:
        for _ in replies:
            np.testing.assert_array_equal(out := call(), OUT)
            assert out.flags.writeable


def test_a_connection_that_was_closed_while_idle_is_replaced(connected):
    with scripted([sized()], [sized()]) as (url, _, closed), connected(url) as call:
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
def test_a_broken_reply_raises_and_the_next_call_works(connected, reply, error, message):
    options = {"timeout": 1.0 if reply is None else 60, "retries": 0}
    with scripted([reply], [sized()]) as (url, _, closed), connected(url, **options) as call:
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


def test_tls(connected, tmp_path, monkeypatch):
    options = "-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    subprocess.run(["openssl", "req", *options.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    with scripted([sized()], tls=tls) as (url, _, _), connected(url) as call:
        np.testing.assert_array_equal(call(), OUT)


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
