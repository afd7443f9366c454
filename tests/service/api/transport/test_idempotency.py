"""Requests that are repeated with the same `Idempotency-Key`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.callers import MiB, path, shared, step
from tests.support.services import wait_until_ready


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
