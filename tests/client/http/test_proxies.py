"""The proxy variables. `service.test` is never looked up: only the test's own proxy is told that name."""

import gc
import socket
import threading
from contextlib import contextmanager

import httpx
import numpy as np
import pytest

import tensord as td
from tensord._http.proxies import proxy_for
from tests.support.scripted_servers import OUT, scripted, sized

REMOTE = "http://service.test:8470"


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@contextmanager
def socks_proxy(greeting=b"\x05\x00"):
    """It accepts one connection by RFC 1928, notes the host that is asked for, and answers in that host's place."""
    hosts = []

    def serve():
        with listener.accept()[0] as connection, connection.makefile("rb") as file:
            file.read(file.read(2)[1])
            connection.sendall(greeting)
            if request := file.read(5):
                hosts.append((file.read(request[4]).decode(), int.from_bytes(file.read(2))))
                connection.sendall(b"\x05\x00\x00\x01" + bytes(6))
                file.readline()
                connection.sendall(sized())
                file.read()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", hosts
        thread.join(30)


@pytest.mark.parametrize("variable", ["ALL_PROXY", "all_proxy", "HTTP_PROXY", "https_proxy"])
@pytest.mark.parametrize("scheme", ["socks5", "socks4"])
def test_a_socks_proxy_is_not_used_for_loopback(connected, url, monkeypatch, closed_port, variable, scheme):
    monkeypatch.setenv(variable, f"{scheme}://{closed_port}")
    for address in (url, url.replace("127.0.0.1", "user:password@localhost")):
        with connected(address) as call:
            assert call().tolist() == [1]


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
def test_another_host_is_reached_through_a_socks_proxy(connected, monkeypatch, scheme):
    with socks_proxy() as (address, hosts):
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{address}")
        with connected(REMOTE) as call:
            np.testing.assert_array_equal(call(), OUT)
    assert hosts == [("service.test", 8470)]


@pytest.mark.parametrize(
    ("variable", "scheme", "target"),
    [("ALL_PROXY", "socks5", REMOTE), ("http_proxy", "http", REMOTE), ("HTTPS_PROXY", "http", "https://service.test")],
)
def test_a_connection_error_names_the_proxy_without_its_password(
    connected, monkeypatch, closed_port, variable, scheme, target
):
    monkeypatch.setenv(variable, f"{scheme}://me:secret@{closed_port}")
    with connected(target, retries=0) as call, pytest.raises(td.ConnectionFailedError) as raised:
        call()
    assert f"through the proxy {scheme}://{closed_port}" in str(raised.value)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("status", [403, 407, 502, 503])
def test_a_proxys_own_refusal_names_it(connected, monkeypatch, status):
    with scripted([sized(b"<h1>No</h1>", b"%d No" % status)]) as (proxy, _, _):
        monkeypatch.setenv("http_proxy", proxy)
        with connected(REMOTE, retries=0) as call, pytest.raises(td.ServiceError, match=f"{proxy} is HTTP {status}"):
            call()


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_proxy_that_does_not_speak_socks_is_named(monkeypatch):
    with socks_proxy(b"HTTP/1.1 400 Bad Request\r\n\r\n") as (address, _):
        monkeypatch.setenv("ALL_PROXY", f"socks5://{address}")
        with td.connect(REMOTE) as service, pytest.raises(td.ConnectionFailedError, match=f"socks5://{address}"):
            service.call("sum", x=[1])
        gc.collect()  # httpcore leaves the socket of a failed handshake open


@pytest.mark.parametrize("value", ["socks4://me:secret@proxy.test", "http://me:secret@proxy.test:port", "http://"])
def test_an_unusable_proxy_is_an_error_that_names_the_variable(monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value)
    with pytest.raises(td.InvalidArgumentError, match="ALL_PROXY") as raised:
        td.connect(REMOTE)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("target", "no_proxy", "expected"),
    [
        (REMOTE, "", "all.test"),
        ("https://service.test", "", "https.test"),
        *[(f"http://{host}", "", None) for host in ("127.0.0.2", "[::1]", "LOCALHOST", "a.localhost", "0.0.0.0")],
        *[(REMOTE, entry, None) for entry in ("*", "a, *", "test", ".test", "*.test", "SERVICE.test:8470", REMOTE)],
        *[(REMOTE, entry, "all.test") for entry in ("vice.test", "service.test:80", "https://service.test", ".")],
        ("https://service.test", "service.test:443", None),
        ("http://192.0.2.7", "192.0.2.0/24", None),
        ("http://192.0.2.7", "192.0.2.0/30", "all.test"),
        *[("http://[2001:db8::1]", entry, None) for entry in ("2001:db8::1", "[2001:db8::1]:80", "2001:db8::/32")],
    ],
)
def test_which_proxy_applies(monkeypatch, target, no_proxy, expected):
    for name, value in {"ALL_PROXY": "all.test:3128", "HTTPS_PROXY": "http://https.test", "NO_PROXY": no_proxy}.items():
        monkeypatch.setenv(name, value)
    proxy = proxy_for(httpx.URL(target))
    assert (proxy and proxy.url.host) == expected
