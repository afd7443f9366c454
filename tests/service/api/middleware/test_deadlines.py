"""Requests that are stopped by a deadline or a closed connection, and the metrics that count them."""

import pytest

from tests.support.callers import MiB, endless, refusal, shared, step
from tests.support.services import wait_for, wait_until_ready


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("service")) as service:
        wait_until_ready(service.url)
        yield service


@pytest.fixture
def caller(served):
    return served.anyone


def is_empty(caller):
    return caller.memory()["live"] == 0 == caller.memory()["used"]


def test_a_deadline_stops_a_program_and_frees_its_memory(caller):
    reply = caller.run(*endless(), keep=["x0"], store={"x0": "late"}, headers={"tensord-deadline": "1.5"})
    assert refusal(reply) == (408, "deadline_exceeded")
    assert "step" not in reply.json()
    assert is_empty(caller)
    assert caller.names() == []


def test_a_deadline_stops_an_explanation_and_the_inside_of_a_step(caller):
    sizes = [f"max(a{n},b)*(min(c{n},d)+1)-min(a{n},c{n})//3" for n in range(20_000)]
    question = {"inputs": {f"x{n}": {"shape": [size, "B"]} for n, size in enumerate(sizes)}}
    assert caller.post("/v1/explain", json=question, headers={"tensord-deadline": "1"}).status_code == 408
    steps = step("ones", "x", shape=30 * MiB, dtype="float16"), step("diff", "y", x="x", n=1000)
    assert caller.run(*steps, headers={"tensord-deadline": "1"}).status_code == 408


@pytest.mark.parametrize("given", ["0", "-1", "soon", "nan", "1e999", ""])
def test_a_deadline_is_a_positive_number(caller, given):
    assert refusal(caller.run(headers={"tensord-deadline": given})) == (422, "invalid_argument")


def test_a_closed_connection_stops_a_program_and_frees_its_memory(caller):
    before = caller.metric("tensord_requests_total", code="abandoned")
    with caller.start(*endless(), keep=["x0"]):
        wait_for(lambda: caller.memory()["live"] >= MiB)
    wait_for(lambda: is_empty(caller), 20)
    assert caller.metric("tensord_requests_total", route="/v1/run", code="abandoned") == before + 1


def test_metrics_count_requests_under_labels_that_no_caller_chooses(caller):
    before = caller.metric("tensord_request_seconds_count", route="/v1/ops/{op}")
    for n in range(5):
        caller.post(f"/v1/ops/odd{n}", json={})
        caller.get(f"/v1/tensors/odd{n}")
        caller.request("PATCH", f"/odd{n}")
    assert caller.metric("tensord_request_seconds_count", route="/v1/ops/{op}") == before + 5
    assert caller.metric("tensord_requests_total", route="none", method="other", status="404") == 5
    assert "odd" not in caller.get("/metrics").text
    before, ref = caller.metric("tensord_memory_bytes", device="cpu", kind="resident"), caller.keep(MiB)
    assert caller.metric("tensord_memory_bytes", device="cpu", kind="resident") == before + MiB + 1024
    caller.run(release=[ref])
