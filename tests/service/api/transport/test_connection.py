"""Bodies on the socket itself: caps, `Expect`, pipelining, slow readers and broken uploads."""

import asyncio
import http.client
import io
import json
import socket

import httpx
import numpy as np
import pytest

import tensord as td
from tensord_service.api.app import create_app
from tensord_service.settings import Settings
from tests.support.services import running_service


def connect(url):
    return socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60)


def head(length, media="application/x-npy", extra=""):
    lines = (
        f"Host: localhost\r\nContent-Type: {media}\r\nAccept: application/x-npy\r\nContent-Length: {length}\r\n{extra}"
    )
    return f"POST /v1/ops/cumsum?dim=0 HTTP/1.1\r\n{lines}\r\n".encode()


def ones(size, value=1):
    file = io.BytesIO()
    np.save(file, np.full(size, value))
    return file.getvalue()


def read_reply(file):
    status = int(file.readline().split()[1])
    body = file.read(int(http.client.parse_headers(file).get("content-length", 0)))
    return status, np.load(io.BytesIO(body)) if status == 200 else body


@pytest.mark.parametrize(("media", "cap"), [("application/x-npy", 1 << 30), ("application/json", 64 << 20)])
def test_a_body_over_the_default_cap_is_refused_before_it_is_sent(url, media, cap):
    for length, expected in [(cap + 1, 413), (cap, 100)]:
        with connect(url) as connection, connection.makefile("rb") as file:
            connection.sendall(head(length, media, "Expect: 100-continue\r\n"))
            status, body = read_reply(file)
        assert status == expected
        assert status == 100 or str(cap) in json.loads(body)["detail"]


def test_the_caps_are_settings_and_hold_for_chunked_bodies_and_the_sdk(tmp_path):
    with (
        running_service(tmp_path, "--max-body-size=1MiB", env={"TENSORD_MAX_JSON_SIZE": "100"}) as served,
        td.connect(served.url) as service,
    ):
        body = b'{"x": [1], "dim": 0}'
        statuses = [
            httpx.post(f"{served.url}/v1/ops/cumsum", content=iter([body.ljust(n)]), timeout=60).status_code
            for n in (100, 101)
        ]
        assert statuses == [200, 413]
        sent = []
        with pytest.raises(td.TooLargeError, match="the limit is 1048576"):
            service.request("cumsum", {"x": np.zeros(1 << 26), "dim": 0}, progress=lambda *step: sent.append(step))
        assert max(done for _, done, _ in sent) < 1 << 28  # the upload stopped once the refusal came
        assert service.call("cumsum", x=[1, 2], dim=0).tolist() == [1, 3]


def test_pipelined_requests_of_any_size_each_get_their_own_body(url):
    sizes = [3, 100_000, 5, 40_000, 7]
    data = b"".join(head(len(body := ones(size))) + body for size in sizes)

    async def main():
        sending = asyncio.to_thread(connection.sendall, data)
        _, replies = await asyncio.gather(sending, asyncio.to_thread(lambda: [read_reply(file) for _ in sizes]))
        return replies

    with connect(url) as connection, connection.makefile("rb") as file:
        assert [out[-1] for _, out in asyncio.run(main())] == sizes


def test_a_body_that_waits_for_100_continue_and_comes_in_drips(url):
    body = ones(3)
    with connect(url) as connection, connection.makefile("rb") as file:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):
            connection.sendall(head(len(body), extra="Expect: 100-continue\r\n"))
            assert read_reply(file)[0] == 100
            for byte in body:
                connection.sendall(bytes([byte]))
            assert read_reply(file)[1].tolist() == [1, 2, 3]


def test_an_offer_of_http2_is_passed_over(url):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    with connect(url) as connection, connection.makefile("rb") as file:
        for size in (3, 100_000, 4):
            connection.sendall(head(len(body := ones(size)), extra=offer) + body)
            assert read_reply(file)[1][-1] == size


@pytest.mark.parametrize("data", [b"hello\r\n\r\n", b"CONNECT t:1 HTTP/1.1\r\nHost: t\r\n\r\n"])
def test_what_is_no_request_is_refused(url, data):
    with connect(url) as connection, connection.makefile("rb") as file:
        connection.sendall(data)
        assert read_reply(file)[0] == 400


def test_an_upload_that_stops_halfway_gets_no_reply_from_a_reused_buffer(url, service):
    body = ones(500_000)
    service.call("cumsum", x=np.full(500_000, 7), dim=0)
    with connect(url) as connection:
        connection.sendall(head(len(body)) + body[:100_000])
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(100) == b""


def test_a_reply_that_is_read_slowly_keeps_its_buffer(url, service):
    size = 4_000_000
    with connect(url) as connection, connection.makefile("rb") as file:
        connection.sendall(head(len(body := ones(size))) + body)
        assert file.peek(1)
        for value in range(2, 6):
            assert service.call("cumsum", x=np.full(size, value), dim=0)[-1] == value * size
        np.testing.assert_array_equal(read_reply(file)[1], np.arange(1, size + 1))


def test_the_application_runs_on_plain_asgi_too(tmp_path):
    async def main():
        app = create_app(Settings(data_dir=tmp_path), is_embedded=True)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://localhost/v1/ops/cumsum", json={"x": [1, 2], "dim": 0})

    assert asyncio.run(main()).json()["outputs"]["out"]["data"] == [1, 3]
