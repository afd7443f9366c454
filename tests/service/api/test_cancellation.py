"""Deadlines, closed connections, repeats of a request, and SIGTERM."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.callers import Caller, MiB, answer, endless, path, refusal, shared, step
from tests.support.services import TENSORD, wait_for, wait_until_ready


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with shared(tmp_path_factory.mktemp("stopping")) as service:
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


def once(key):
    return {"idempotency-key": key}


def test_repeats_keep_once_even_at_the_same_time(caller):
    steps = step("ones", "x", shape=MiB), step("sum", "total", x="x")
    with ThreadPoolExecutor(6) as threads:
        replies = list(
            threads.map(lambda _: caller.run(*steps, keep=["x"], fetch=["total"], headers=once("a")), range(6))
        )
    assert [reply.json() for reply in replies] == [replies[0].json()] * 6
    assert (replies[0].json()["outputs"]["total"]["data"], caller.memory()["live"]) == (MiB, 8 * MiB)
    assert "Idempotency-Key" in caller.run(*steps, keep=["total"], headers=once("a")).json()["detail"]
    caller.run(release=[replies[0].json()["kept"]["x"]["ref"]])
    assert is_empty(caller)


def test_a_request_that_keeps_nothing_or_failed_simply_runs_again(caller):
    assert [
        caller.run(inputs={"x": [n]}, fetch=["x"], headers=once("b")).json()["outputs"]["x"]["data"] for n in (1, 2)
    ] == [[1], [2]]
    program = {"inputs": {"x": {"ref": "later"}}, "store": {"x": "copy"}, "headers": once("c")}
    assert caller.run(**program).status_code == 404
    caller.save("later", np.ones(1))
    assert caller.run(**program).status_code == 200


@pytest.mark.parametrize("more", [{}, {"modes": ["trace"]}, {"shape": ["N"]}], ids=str)
def test_a_repeat_gives_what_was_kept_though_the_first_released_its_input(caller, more):
    x = {"ref": caller.keep(3), "shape": more.get("shape")}
    steps = step("add", "y", x1="x", x2=1), step("sum", "total", x="x")
    program = {"inputs": {"x": x}, "keep": ["y"], "fetch": ["y", "total"], "release": [x["ref"]]}
    first, second = (
        caller.run(*steps, **program, modes=more.get("modes"), headers=once(str(more))).json() for _ in "12"
    )
    assert (second["kept"], second["outputs"], second["lost"]) == (
        first["kept"],
        {"y": first["outputs"]["y"]},
        ["total"],
    )
    caller.run(release=[first["kept"]["y"]["ref"]])


def test_a_repeated_write_does_not_undo_a_later_one(caller):
    first = caller.save("w", np.zeros(1), **once("e"), **{"if-none-match": "*"})
    caller.save("w", np.ones(1))
    assert caller.save("w", np.zeros(1), **once("e"), **{"if-none-match": "*"}).json() == first.json()
    assert caller.delete(path("w"), headers=once("f")).status_code == 204
    caller.save("w", np.full(1, 2))
    assert caller.delete(path("w"), headers=once("f")).status_code == 204
    assert caller.load("w") == 2


@pytest.mark.full
def test_a_store_is_done_once_across_a_crash(tmp_path):
    for attempt in range(2):
        with shared(tmp_path) as served:
            if not attempt:
                served.anyone.save("count", np.zeros(1))
            increment = step("add", "y", x1={"ref": "count"}, x2=1)
            reply = served.anyone.run(increment, store={"y": "count"}, fetch=["y"], headers=once("g"))
            assert reply.json()["outputs"]["y"]["data"] == [1]
            assert served.anyone.load("count") == 1
            served.process.kill()


def test_sigterm_fails_readiness_finishes_what_runs_and_exits(tmp_path):
    with shared(tmp_path) as served, served.anyone.connection() as connection:
        caller, body = served.anyone, b'{"inputs": {"x": [7]}, "store": {"x": "last"}}'.ljust(MiB)
        wait_until_ready(served.url)
        connection.sendall(caller.head("/v1/run", len(body)) + body[:9])
        wait_for(lambda: caller.memory()["used"])
        served.process.send_signal(signal.SIGTERM)
        wait_for(lambda: caller.get("/readyz").status_code == 503)
        assert (caller.get("/readyz").json(), caller.get("/healthz").status_code) == ({"status": "stopping"}, 200)
        assert refusal(caller.run()) == (503, "shutting_down")
        connection.sendall(body[9:])
        assert answer(connection)[0] == 200
        assert served.process.wait(60) == 0
    with shared(tmp_path) as served:
        assert served.anyone.load("last") == 7


@pytest.mark.full
def test_what_outlasts_the_shutdown_time_is_stopped(tmp_path):
    with shared(tmp_path, "--shutdown-seconds", "0.2") as served, served.anyone.start(*endless()) as connection:
        wait_for(lambda: served.anyone.memory()["live"] >= MiB)
        served.process.terminate()
        assert answer(connection)[1]["code"] == "shutting_down"
        assert served.process.wait(60) == 0


@pytest.mark.full
def test_a_log_that_nobody_reads_does_not_stop_the_service(tmp_path):
    command = [*TENSORD, "serve", "--port=0", "--data-dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            with Caller(process.stdout.readline().split()[-1]) as caller:
                assert all(caller.run().is_success for _ in range(1000))  # a pipe holds about 300 lines
        finally:
            process.terminate()
        assert process.wait(60) == 0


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
