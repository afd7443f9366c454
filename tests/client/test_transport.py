"""The client against what may stand between it and a service: small servers on loopback, scripted by each test."""

import gzip
import socket

import numpy as np
import pytest

import tensord as td
from tests.client.scripting import BODY, CHUNKED, OUT, certified, scripted, sized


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
    tls = certified(tmp_path)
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
