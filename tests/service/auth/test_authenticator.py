"""Which routes need a key, and that one tenant can learn nothing of another."""

import json
import re

import numpy as np
import pytest

from tests.support.callers import Caller, path, step
from tests.support.services import wait_for

SECRET = 918273.5
PUBLIC = re.compile(r"/(healthz|readyz|v2/health/(live|ready)|docs|openapi\.json|console/[\w.-]+\.(js|css|svg|csv))?")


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
