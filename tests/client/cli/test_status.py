"""`tensord status`, on real services, and on a fake service for the states that those pass through too quickly."""

import json
import re
import socket
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import tensord as td
from tensord._cli import status
from tensord._display.blocks import byte_size
from tests.support.services import ROOT, Cluster, running_service, wait_for, wait_until_ready

PATIENT = ("--timeout", 120)
READY = {
    "/readyz": (200, {"status": "ready"}),
    "/openapi.json": (200, {"info": {"version": "7.1"}}),
    "/v1/devices": (200, {"devices": [], "workers": [], "queue": {"running": 2, "waiting": 5, "limit": 9}}),
    "/v1/tensors": (200, {"tensors": [], "next": None, "bytes": 0, "quota": 1 << 30}),
}


@pytest.fixture
def fake_service():
    """Gives its URL for some answers by path. `asked` lists the paths that it was asked for."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            serve.asked.append(path := self.path.partition("?")[0])
            code, document = serve.answers[path]
            body = document if isinstance(document, bytes) else json.dumps(document).encode()
            self.send_response(code)
            self.send_header("content-type", "text/html" if body is document else "application/json")
            self.send_header("content-length", len(body))
            self.send_header("connection", "close")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *words):
            pass

    def serve(answers):
        serve.answers, serve.asked = READY | answers, []
        return f"http://127.0.0.1:{server.server_port}"

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield serve
        server.shutdown()
        thread.join()


def lines(text):
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def test_a_ready_service_shows_its_version_its_memory_and_every_page_of_its_tensors(
    command, url, http, service, monkeypatch
):
    wait_until_ready(url)
    monkeypatch.setenv("TENSORD_URL", url)
    monkeypatch.setattr(status, "_PAGE", 2)
    service.tensors.update({f"status/{n}": np.zeros(100) for n in range(3)})
    found, listing = json.loads(command("status", "--json", *PATIENT).out), http.get("/v1/tensors?limit=10000").json()
    monkeypatch.setattr(status, "_PAGE", 10_000)
    shown = lines(command("status", *PATIENT).out)
    for n in range(3):
        del service.tensors[f"status/{n}"]

    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert (found["ready"], found["status"], found["version"], found["error"]) == (True, "ready", version, None)
    assert found["tensors"] == {"count": len(listing["tensors"]), "bytes": listing["bytes"], "quota": listing["quota"]}
    assert shown[:3] == [["service", url], ["status", "ready"], ["version", version]]
    [cpu] = [line for line in shown if line[0] == "cpu"]
    assert cpu[2] == byte_size(http.get("/v1/devices").json()["devices"][0]["memory"]["limit"])


def test_workers_are_listed_and_their_names_cannot_steer_the_terminal(command, fake_service):
    worker = {"name": "[red]w\x1b[2J", "threads": 4, "memory": 3 << 29, "disk": 512, "running": 1, "leaving": True}
    load = {
        **READY["/v1/devices"][1],
        "devices": [{"name": "cuda:0", "workers": [worker["name"]]}],
        "workers": [{**worker, "devices": [{"name": "cpu"}, {"name": "cuda:0"}]}],
    }
    shown = lines(command("status", "--url", fake_service({"/v1/devices": (200, load)})).out)
    assert ["queue", "2 running, 5 waiting (limit 9)"] in shown
    assert ["stored", "0 tensors, 0 B of 1.0 GiB"] in shown
    assert ["cuda:0", "on 1 worker"] in shown
    assert [r"[red]w\x1b[2J", "1", "4", "1.5 GiB", "512 B", "cpu, cuda:0", "leaving"] in shown


@pytest.mark.parametrize(
    ("answers", "state", "code", "message"),
    [
        ({"/readyz": (503, {"status": "compiling"})}, "compiling", "not_ready", "not ready: it is compiling"),
        ({"/v1/devices": (401, {"code": "unauthorized", "detail": "a key"})}, "ready", "unauthorized", "a key"),
        ({"/readyz": (503, b"<h1>Bad gateway")}, None, td.ServiceError.code, "HTTP 503, and not tensord's"),
        ({"/readyz": (200, b"<h1>Hello")}, None, td.ServiceError.code, "not tensord's"),
        ({"/readyz": (200, {"ok": True})}, None, td.ServiceError.code, "not tensord's"),
        ({"/v1/devices": (200, {"devices": 1, "workers": 2, "queue": 3})}, None, td.ServiceError.code, "not tensord's"),
    ],
)
def test_trouble_is_named_at_the_first_try_and_fails_the_command(command, fake_service, answers, state, code, message):
    done = command("status", "--json", "--url", fake_service(answers), status=1)
    found = json.loads(done.out)
    assert (found["status"], found["ready"], found["error"]["code"]) == (state, state == "ready", code)
    assert message in done.err
    assert len(fake_service.asked) == len(set(fake_service.asked))


def test_a_hidden_reference_costs_only_the_version_and_a_password_is_not_shown(command, fake_service):
    url = fake_service({"/openapi.json": (404, b"no")})
    shown = lines(command("status", "--url", url.replace("//", "//ann:secret@")).out)
    assert [shown[0], shown[1], shown[2][0]] == [["service", url], ["status", "ready"], "queue"]


def test_a_closed_port_and_a_silent_one_are_told_apart(command):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        done = command("status", "--url", url, status=1)
        assert (done.out, f"cannot reach {url}" in done.err, "tried" in done.err) == ("", True, False)
        port.listen()
        assert "silent for 0.1 s" in command("status", "--url", url, "--timeout", 0.1, status=1).err


@pytest.mark.parametrize(
    ("count", "text"), [(1023, "1023 B"), (1024, "1.0 KiB"), (2**20 - 1, "1.0 MiB"), (5 << 39, "2.5 TiB")]
)
def test_bytes_are_given_in_the_units_of_the_settings(count, text):
    assert byte_size(count) == text


@pytest.mark.full
def test_a_key_is_asked_for_and_opens_only_its_tenants_figures(command, tmp_path, monkeypatch):
    ann, bob = (command("keys", "add", name, "--keys-file", "keys").out.strip() for name in ("ann", "bob"))
    with running_service(tmp_path, "--keys-file", tmp_path / "keys", "--disk-quota", "1MiB") as served:
        wait_until_ready(served.url)
        done = command("status", "--url", served.url, *PATIENT, status=1)
        assert (["status", "ready"] in lines(done.out), "set TENSORD_API_KEY" in done.err) == (True, True)
        with td.connect(served.url, api_key=ann) as service:
            service.tensors["x"] = np.zeros(1 << 15)
        for key, stored in ((ann, r"1 tensor, 2\d\d\.\d KiB of 1.0 MiB"), (bob, "0 tensors, 0 B of 1.0 MiB")):
            monkeypatch.setenv("TENSORD_API_KEY", key)
            assert re.search(stored, command("status", "--url", served.url, *PATIENT).out)


@pytest.mark.full
def test_a_cluster_is_ready_while_it_has_a_worker_and_a_scheduler(command, tmp_path):
    def says(message):
        return message in command("status", "--url", cluster.url, *PATIENT, status=1).err

    with Cluster(tmp_path, workers=1) as cluster:
        shown = lines(command("status", "--url", cluster.url, *PATIENT).out)
        assert {"cluster", "worker-0"} <= {line[0] for line in shown}
        cluster.kill("worker-0")
        wait_for(lambda: not cluster.listed_workers())
        assert says("it has no worker")
        cluster.scheduler.process.kill()
        wait_for(lambda: says("cannot reach its scheduler"), 60)
