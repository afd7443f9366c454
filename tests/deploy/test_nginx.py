"""The SDK and REST behind a real nginx: with its default settings, and with `deploy/nginx.conf`."""

import asyncio
import io
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
import safetensors.numpy
import tritonclient.http as triton

import tensord as td
from tests.deploy.nginx import default_nginx, default_server, free_port, running_nginx
from tests.support.callers import NPY, npy, path
from tests.support.scripted_servers import certified
from tests.support.services import ROOT, TENSORD, Cluster, memory, running_service, wait_for, wait_until_ready

LARGE = np.arange(600_000)  # 4.8 MB, where nginx takes 1 MiB
NAMES = [
    "a/b", "a//b", "a/./b", "/a/b", "a/b/", "y", "x/../y", "./y", "../y", "../../../y", ".", "..", "y.", "y ", "y;v=1",
    "a\\b", "a%2Fb", "a%252Fb", "y?index=0", "y#", "a+b", "a b", "a\nb", "nul\0", "\xe9", "e\u0301", "🙂" * 256,
    "y/ready", "y/config", "y/versions/1",
]  # fmt: skip


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("behind-nginx"), "--max-body-size=6MiB") as service:
        wait_until_ready(service.url)
        yield service
    assert "Traceback" not in service.log.read_text()


@pytest.fixture
def nginx(served, tmp_path):
    with default_nginx(tmp_path, served.url) as proxy:
        yield proxy
    with td.connect(served.url) as direct:
        direct.tensors.clear()
        for name in direct.programs:
            del direct.programs[name]
    wait_for(lambda: memory(served.url)["used"] == 0, 10)  # no part of a body is left


def test_a_tensor_is_uploaded_in_parts_and_the_limit_is_remembered(nginx):
    with td.connect(nginx.url):
        np.testing.assert_array_equal(td.cumsum(td.asarray(LARGE), 0).numpy(), LARGE.cumsum())
        refusals = nginx.statuses().count(413)
        np.testing.assert_array_equal((td.asarray(LARGE[::-1]) + 1).numpy(), LARGE[::-1] + 1)
    assert 0 < refusals == nginx.statuses().count(413)


def test_a_call_is_uploaded_in_parts(nginx):
    async def call():
        async with td.connect_async(nginx.url) as service:
            return await service.call("cumsum", x=LARGE, dim=0)

    np.testing.assert_array_equal(asyncio.run(call()), LARGE.cumsum())

    shown = []
    with td.connect(nginx.url) as service:
        reply = service.request("cumsum", {"x": LARGE, "dim": 0}, progress=lambda *step: shown.append(step))
    np.testing.assert_array_equal(reply.outputs["out"], LARGE.cumsum())
    _, sent, size = [step for step in shown if step[0] == "upload"][-1]
    assert sent == size > LARGE.nbytes


def test_stored_tensors_and_saved_programs_are_uploaded_in_parts(nginx):
    with td.connect(nginx.url) as service:
        first = service.tensors.put("w", np.ma.masked_equal(LARGE, 7), overwrite=False)
        assert service.tensors.read("w", np.s_[6:9]).tolist() == [6, None, 8]
        service.tensors.put("w", -LARGE, if_match=first.etag)
        with pytest.raises(td.PreconditionError):
            service.tensors.put("w", LARGE, if_match=first.etag)
        np.testing.assert_array_equal(service.tensors.read("w"), -LARGE)

        program = service.programs.save("p", lambda x: x * td.asarray(LARGE), td.placeholder("x", (600_000,), td.int64))
        np.testing.assert_array_equal(program(LARGE), LARGE**2)


def test_a_checkpoint_is_pushed_and_pulled(nginx, tmp_path):
    safetensors.numpy.save_file({"a//b": LARGE, "a/b": LARGE[:3]}, tmp_path / "in")
    for command, file in (("push", "in"), ("pull", "out")):
        subprocess.run([*TENSORD, command, tmp_path / file, "--url", nginx.url], check=True)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "out"), {"a//b": LARGE, "a/b": LARGE[:3]})


def test_the_services_own_limit_holds_for_the_joined_body(nginx):
    x = np.arange(900_000)
    with td.connect(nginx.url) as service:
        with pytest.raises(td.TooLargeError) as raised:
            service.call("sum", x=x)
        assert raised.value.limit == 6 << 20
        assert int(td.asarray(x).sum()) == x.sum()


def test_a_limit_that_is_not_a_power_of_two_is_found(served, tmp_path):
    with default_nginx(tmp_path, served.url, "client_max_body_size 50000;") as proxy, td.connect(proxy.url) as service:
        assert service.call("sum", x=LARGE[:40_000]) == LARGE[:40_000].sum()


def test_a_limit_too_low_for_any_part_is_named(served, tmp_path):
    with (
        default_nginx(tmp_path, served.url, "client_max_body_size 500;") as proxy,
        td.connect(proxy.url) as service,
        pytest.raises(td.TooLargeError, match="client_max_body_size"),
    ):
        service.call("sum", x=LARGE)


def test_each_name_reaches_its_own_tensor(nginx, served):
    with td.connect(nginx.url) as service, td.connect(served.url) as direct:
        for number, name in enumerate(NAMES):
            assert service.tensors.put(name, [number]).name == name
        assert sorted(direct.tensors) == sorted(NAMES)
        for number, name in enumerate(NAMES):
            assert service.tensors.read(name).tolist() == [number]
            del service.tensors[name]
            assert sorted(direct.tensors) == sorted(NAMES[number + 1 :])


def test_each_name_reaches_its_own_program(nginx):
    with td.connect(nginx.url) as service:
        for number, name in enumerate(NAMES):
            service.programs.save(name, lambda x, n=number: x + n, td.placeholder("x", (1,), td.int64))
        assert [service.programs[name]([0]).item() for name in NAMES] == list(range(len(NAMES)))

    given = triton.InferInput("x", [1], "INT64").set_data_from_numpy(np.array([0]))
    with triton.InferenceServerClient(nginx.url.removeprefix("http://")) as client:
        for name, encoded in (("a//b", "~b64-YS8vYg"), ("x/../y", "~b64-eC8uLi95"), ("y/config", "~b64-eS9jb25maWc=")):
            assert client.get_model_metadata(encoded)["name"] == name
            assert client.infer(encoded, [given]).as_numpy("out").item() == NAMES.index(name)


def test_a_cache_serves_each_format(served, tmp_path):
    caching = "proxy_cache tensors; proxy_cache_valid 1h; proxy_ignore_headers Cache-Control;"
    port = free_port()
    block = f"proxy_cache_path {tmp_path}/cache keys_zone=tensors:1m; {default_server(served.url, port, caching)}"
    with running_nginx(tmp_path, port, block) as proxy, httpx.Client(base_url=proxy.url) as http:
        http.put("/v1/tensors/cached", json=[1, 2])
        etag = http.get("/v1/tensors/cached").headers["etag"]
        for _ in range(2):
            reply = http.get("/v1/tensors/cached", headers={"accept": NPY, "if-none-match": etag})
            assert np.load(io.BytesIO(reply.content)).tolist() == [1, 2]
        http.delete("/v1/tensors/cached")


@pytest.mark.full
def test_a_502_is_retried_until_the_service_is_up(tmp_path):
    port = free_port()
    with (
        default_nginx(tmp_path, f"http://127.0.0.1:{port}") as proxy,
        td.connect(proxy.url, retries=60) as service,
        ThreadPoolExecutor(1) as thread,
    ):
        waiting = thread.submit(service.tensors.put, "w", [1, 2])
        wait_for(lambda: 502 in proxy.statuses())
        with running_service(tmp_path, f"--port={port}"):
            assert waiting.result().shape == (2,)


@pytest.mark.parametrize(("status", "advice"), [(502, "cannot reach the service"), (504, "proxy_read_timeout")])
def test_the_last_gateway_error_says_what_to_do(tmp_path, status, advice):
    with socket.socket() as upstream:
        upstream.bind(("127.0.0.1", 0))
        if status == 504:
            upstream.listen()  # and never answer
        url = f"http://127.0.0.1:{upstream.getsockname()[1]}"
        with default_nginx(tmp_path, url, "proxy_read_timeout 100ms;") as proxy:
            with td.connect(proxy.url, retries=2) as service, pytest.raises(td.ServiceError, match=advice) as raised:
                service.call("sum", x=[1])
            wait_for(lambda: proxy.statuses() == [status] * 3, 10)
    assert raised.value.status == status


@pytest.mark.full
def test_the_shipped_configuration_passes_bodies_names_and_etags_unchanged(served, tmp_path, monkeypatch):
    certified(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    port, block = free_port(), (ROOT / "deploy/nginx.conf").read_text()
    for shipped, here in {
        "127.0.0.1:8470": served.url.removeprefix("http://"),
        "listen 443": f"listen 127.0.0.1:{port}",
        "/etc/tensord/cert.pem": str(tmp_path / "cert"),
        "/etc/tensord/key.pem": str(tmp_path / "key"),
    }.items():
        assert block.count(shipped) == 1
        block = block.replace(shipped, here)

    url = f"https://127.0.0.1:{port}"
    with ExitStack() as opened:
        proxy = opened.enter_context(running_nginx(tmp_path, port, f"gzip on; gzip_types *; {block}"))
        service = opened.enter_context(td.connect(url))
        http = opened.enter_context(httpx.Client(base_url=url, verify=ssl.create_default_context()))
        np.testing.assert_array_equal(service.call("cumsum", x=LARGE, dim=0), LARGE.cumsum())

        for name in ("a//b", "x/../y"):
            stored = http.put(path(name), content=npy(LARGE), headers={"content-type": NPY, "origin": url})
            assert stored.json()["name"] == name
            etag = http.get(path(name), params={"index": ":1000"}).headers["etag"]
            assert http.delete(path(name), headers={"if-match": etag}).status_code == 204
        assert 413 not in proxy.statuses()

        with pytest.raises(td.TooLargeError) as raised:
            service.call("sum", x=np.arange(900_000))
        assert raised.value.limit == 6 << 20


@pytest.mark.full
def test_parts_are_joined_by_a_service_that_has_workers(tmp_path):
    with (
        Cluster(tmp_path, "--local-elements=0", workers=1) as cluster,
        default_nginx(tmp_path, cluster.url) as proxy,
        td.connect(proxy.url) as service,
    ):
        np.testing.assert_array_equal(service.call("cumsum", x=LARGE, dim=0), LARGE.cumsum())
        assert int(td.asarray(LARGE, device="cluster").sum()) == LARGE.sum()


@pytest.mark.full
def test_an_upload_starts_again_if_the_service_restarts_between_two_parts(tmp_path):
    port = free_port()
    with ExitStack() as first, ExitStack() as second:
        url = first.enter_context(running_service(tmp_path, f"--port={port}")).url
        restarts = []

        def restart_once(direction, sent, size):
            if 413 in proxy.statuses() and 200 in proxy.statuses() and not restarts:
                first.close()
                restarts.append(second.enter_context(running_service(tmp_path, f"--port={port}")))

        with default_nginx(tmp_path, url) as proxy, td.connect(proxy.url) as service:
            reply = service.request("sum", {"x": LARGE}, progress=restart_once)
            assert (reply.outputs["out"], 410 in proxy.statuses()) == (LARGE.sum(), True)
