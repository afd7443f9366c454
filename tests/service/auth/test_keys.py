"""Keys, and what one tenant can learn of another."""

import json
import re
import stat
import subprocess

import numpy as np
import pytest

import tensord as td
from tests.support.callers import Caller, keys, path, refusal, shared, step
from tests.support.services import TENSORD, running_service, wait_for

SECRET = 918273.5
PUBLIC = re.compile(r"/(healthz|readyz|v2/health/(live|ready)|docs|openapi\.json|console/[\w.-]+\.(js|css|svg|csv))?")


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("team"), tenants=("ann", "bob")) as served:
        yield served


@pytest.fixture(scope="module")
def routes(tmp_path_factory):
    """Every route of the application itself, so that a new one is walked too."""
    from fastapi.routing import iter_route_contexts

    from tensord_service.api.app import create_app
    from tensord_service.settings import Settings

    app = create_app(Settings(data_dir=tmp_path_factory.mktemp("routes")), is_embedded=True)
    app.executor.close()
    found = {(method, route.path_format) for route in iter_route_contexts(app.routes) for method in route.methods}
    assert {("PUT", "/v1/tensors/{name}"), ("GET", "/metrics"), ("GET", "/docs")} <= found
    return sorted(found)


def call(caller, method, route, ref, name):
    """A request that would use the ref or the name, if the route can."""
    bodies = {
        "/v1/ops/{op}": [{"x": {"ref": ref}}, {"x": {"ref": name}}],
        "/v1/leases": [{"refs": [ref]}],
        "/v1/tensors/{name}": [{"ref": ref}, {"ref": name}],
    }
    programs = [{"inputs": {"x": {"ref": handle}}, "fetch": ["x"]} for handle in (ref, name)] + [{"release": [ref]}]
    if route == "/v2/models/{path}":
        asked = [(f"{name}/infer", {}), *[("positive/infer", {"parameters": {"x": {"ref": r}}}) for r in (ref, name)]]
        asked = asked if method == "POST" else [(name + end, None) for end in ("", "/ready", "/config")]
        return [caller.request(method, route.format(path=target), json=body) for target, body in asked]
    listed = bodies.get(route, programs) if method in ("POST", "PUT") else [None]
    return [caller.request(method, route.format(op="positive", name=name), json=body) for body in listed]


@pytest.mark.parametrize("key", [None, "", "td_000000000000_guess", "ann's id with another secret", "Basic"])
def test_every_route_but_the_public_ones_needs_a_key(team, routes, key):
    key = team.keys["ann"][:16] + "x" * 43 if key and key.startswith("ann") else key
    with Caller(team.url, key) as stranger:
        if key == "Basic":
            stranger.headers["authorization"] = f"Basic {team.keys['ann']}"
        for method, route in routes:
            for reply in call(stranger, method, route, "~ref", "name"):
                assert (reply.status_code == 401) == (not PUBLIC.fullmatch(route)), (method, route)
                assert PUBLIC.fullmatch(route) or reply.headers["www-authenticate"] == "Bearer"


def test_on_every_route_anothers_tensor_looks_like_one_that_does_not_exist(team, routes):
    """The two names are equally long, and neither is near an op's, which a hint would tell."""
    ann, bob = team.ann, team.bob
    made = ann.run(inputs={"x": [SECRET]}, keep=["x"], store={"x": "qqqx"}).json()
    assert ann.put("/v1/programs/qqqx", json={"inputs": {"x": [SECRET]}, "fetch": ["x"]}).status_code == 201
    ref = made["kept"]["x"]["ref"]
    never = ref[:-4] + "AAAA"

    def seen(reply, *names):
        headers = {k: v for k, v in reply.headers.items() if k not in ("date", "x-request-id", "server-timing")}
        return reply.status_code, headers, re.sub("|".join(map(re.escape, names)), "?", reply.text)

    for method, route in routes:
        for hers, nobodys in zip(
            *[call(bob, method, route, *handles) for handles in ((ref, "qqqx"), (never, "qqqz"))], strict=True
        ):
            assert "918273" not in hers.text
            assert route in ("/openapi.json", "/v1/ops") or not re.search(r"\bann\b", hers.text)
            if route not in ("/metrics", "/v1/devices", "/readyz", "/v2/health/ready"):  # which change by themselves
                assert seen(hers, ref, "qqqx", "qqqz") == seen(nobodys, never, "qqqx", "qqqz"), (method, route)
    assert bob.names() == bob.get("/v1/programs").json()["programs"] == []
    assert ann.post("/v1/programs/qqqx").json()["outputs"]["x"]["data"] == [SECRET]
    assert bob.memory()["yours"] == 0 < ann.memory()["yours"]
    assert ann.run(inputs={"x": {"ref": ref}}, fetch=["x"]).json()["outputs"]["x"]["data"] == [SECRET]
    bob.save("qqqx", np.ones(1))
    assert (ann.load("qqqx").tolist(), bob.load("qqqx").tolist()) == ([SECRET], [1])
    assert bob.delete(path("qqqx")).status_code == 204
    assert ann.names() == ["qqqx"]


def test_an_idempotency_key_is_one_tenants(team):
    first, second = (
        caller.run(inputs={"x": [1]}, keep=["x"], headers={"idempotency-key": "k"}).json()["kept"]["x"]["ref"]
        for caller in (team.ann, team.bob)
    )
    assert first != second
    team.bob.run(release=[second])


def test_an_executable_is_one_tenants(team):
    def hits(caller):
        program = {"inputs": {"x": [1.0]}, "fetch": ["y"], "device": "xla", "modes": ["trace"]}
        return caller.run(step("exp", "y", x="x"), **program).json()["reports"]["trace"][0]["xla"]["hits"]

    assert [hits(caller) for caller in (team.ann, team.ann, team.bob, team.bob)] == [0, 1, 0, 1]
    assert [team.ann.metric(f"tensord_compile_cache_{name}_total") for name in ("hits", "misses")] == [2, 2]


def test_keys_are_added_listed_and_revoked_while_the_service_runs(team):
    file = team.keys_file
    first, second = (keys("add", "cat", file=file).stdout for _ in range(2))
    assert re.fullmatch(r"\S{50,}\n", first)
    with Caller(team.url, first.strip()) as one, Caller(team.url, second.strip()) as two:
        assert one.save("w", np.ones(2)).status_code == 201
        assert two.names() == ["w"]
        ids = [line.split()[0] for line in keys("list", file=file).stdout.splitlines() if "\tcat\t" in line]
        assert keys("revoke", ids[0], file=file).returncode == 0
        assert [caller.get("/v1/ops").status_code for caller in (one, two)] == [401, 200]
        assert keys("revoke", "cat", file=file).returncode == 0
        assert [caller.get("/v1/ops").status_code for caller in (two, team.ann)] == [401, 200]
    with td.connect(team.url, api_key=keys("add", "cat", file=file).stdout.strip()) as again:
        assert list(again.tensors) == ["w"]
    assert not any(key[16:] in file.read_text() for key in team.keys.values())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    for words, message in ((("revoke", "dog"), "no such key"), (("add", "a b"), "cannot name a tenant")):
        done = keys(*words, file=file)
        assert (done.returncode > 0, done.stdout, message in done.stderr) == (True, "", True)


def test_a_keys_file_that_is_edited_damaged_or_gone_lets_no_one_else_in(team):
    file, whole = team.keys_file, team.keys_file.read_bytes()
    try:
        for content, status in (
            (b"\xef\xbb\xbf# ours\r\n\r\nnonsense\r\n" + whole.replace(b"\n", b"  \r\n"), 200),
            (whole.decode().encode("utf-16"), 401),
            (b"", 401),
        ):
            file.write_bytes(content)
            assert [caller.get("/v1/ops").status_code for caller in (team.ann, team.anyone)] == [status, 401]
        file.unlink()
        assert [caller.get("/v1/ops").status_code for caller in (team.ann, team.anyone)] == [401, 401]
    finally:
        file.write_bytes(whole)
        file.chmod(0o600)


def test_no_key_reaches_the_log_and_each_line_has_its_requests_id(team):
    key = team.keys["ann"]
    replies = [team.ann.get(f"/v1/{key}"), team.anyone.get(path(key)), team.ann.get("/v1/tensors", params={"key": key})]
    wait_for(lambda: replies[-1].headers["x-request-id"] in team.log.read_text())
    text = team.log.read_text()
    assert key[16:] not in text + team.ann.get("/metrics").text
    lines = [json.loads(line) for line in text.splitlines() if not line.startswith("tensord: listening")]
    by_id = {line.get("request_id"): line for line in lines}
    found = [by_id[reply.headers["x-request-id"]] for reply in replies]
    assert [(line["tenant"], line["route"], line["status"], line["code"]) for line in found] == [
        ("ann", "none", 404, "not_found"),
        (None, "none", 401, "unauthorized"),
        ("ann", "/v1/tensors", 422, "invalid_argument"),
    ]


@pytest.mark.full
def test_what_was_stored_without_keys_is_the_tenant_defaults(tmp_path):
    with shared(tmp_path) as served:
        served.anyone.save("w", np.arange(3))
    with shared(tmp_path, tenants=("default", "ann")) as served:
        assert (served.default.names(), served.ann.names()) == (["w"], [])


@pytest.mark.parametrize(
    ("headers", "is_allowed"),
    [
        ({"host": "localhost:1"}, True),
        ({"host": "[::1]:8470"}, True),
        ({"host": "LOCALHOST", "origin": "http://localhost"}, True),
        ({"host": "evil.example"}, False),
        ({"host": "127.0.0.1.evil.example"}, False),
        ({"host": "localhost@evil.example"}, False),
        ({"host": "192.0.2.1"}, False),
        ({"host": "evil.example", "origin": "http://evil.example"}, False),
        ({"origin": "https://evil.example"}, False),
        ({"origin": "http://127.0.0.1:1"}, False),
        ({"origin": "null"}, False),
    ],
)
def test_without_keys_a_foreign_host_or_origin_is_refused(http, team, headers, is_allowed):
    assert http.post("/v1/run", json={}, headers=headers).status_code == (200 if is_allowed else 403)
    assert team.ann.run(headers=headers).status_code == 200


def test_without_keys_it_does_not_listen_beyond_loopback(tmp_path):
    """The refusal comes before any socket is bound."""
    flags = "--host", "0.0.0.0", "--port", "0", "--data-dir", tmp_path
    done = subprocess.run([*TENSORD, "serve", *flags], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "--keys-file, or else --open-to-anyone" in done.stderr


def test_an_open_service_takes_addresses_and_the_names_that_it_is_given(tmp_path):
    with shared(tmp_path, "--open-to-anyone", "--allowed-hosts", "gpu.lab, Other") as served:
        hosts = "192.0.2.1:8470", "gpu.lab", "other:1", "evil.example"
        assert [served.anyone.run(headers={"host": host}).status_code for host in hosts] == [200, 200, 200, 403]
        assert refusal(served.anyone.run(headers={"origin": "http://evil.example"})) == (403, "forbidden")


@pytest.mark.full
def test_tls_carries_large_calls_both_ways(tmp_path, monkeypatch):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    with running_service(tmp_path, "--tls-cert", cert, "--tls-key", key) as served:
        assert served.url.startswith("https://")
        with td.connect(served.url) as service, pytest.raises(td.ConnectionFailedError, match="CERTIFICATE"):
            service.call("abs", x=[1])
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        with td.connect(served.url) as service:
            for size in (3, 20_000, 3_000_000, 5):
                x = np.random.default_rng(size).random(size)
                np.testing.assert_array_equal(service.call("cummin", x=x, dim=0).values, np.minimum.accumulate(x))
    flags = "--port", "0", "--data-dir", tmp_path / "data", "--tls-cert", key
    done = subprocess.run([*TENSORD, "serve", *flags], capture_output=True, text=True, timeout=60)
    assert (done.returncode, "cannot use the TLS certificate" in done.stderr) == (1, True)
