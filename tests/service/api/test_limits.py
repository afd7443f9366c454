"""Each stated limit is a setting: what is at it passes, and what is past it gets a refusal that names it."""

import gzip
import json
import re
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord.spec import limits
from tensord.spec.errors import TooLargeError
from tensord.spec.wire import json_text
from tests.support.callers import NPY, MiB, answer, refusal, shared, step
from tests.support.services import wait_for

FLAGS = {
    "body-size": 300_000, "json-size": 200_000, "inflated-size": 100_000, "json-depth": 12, "rank": 4, "steps": 7,
    "elements": 10**10, "step-work": 2, "modes": 2, "expression-length": 9, "stall-seconds": 0.5,
}  # fmt: skip


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with shared(
        tmp_path_factory.mktemp("limits"), *[f"--max-{name}={value}" for name, value in FLAGS.items()]
    ) as service:
        yield service.anyone


def padded(size):
    return b"{}".ljust(size)


def nested(depth):
    return [nested(depth - 1)] if depth else 1


REQUESTS = {
    "json-size": lambda n: {"content": padded(n)},
    "json-size in chunks": lambda n: {"content": iter([padded(n)])},
    "inflated-size": lambda n: {"content": gzip.compress(padded(n)), "headers": {"content-encoding": "gzip"}},
    "inflated-size by deflate": lambda n: {
        "content": zlib.compress(padded(n)),
        "headers": {"content-encoding": "deflate"},
    },
    "json-depth": lambda n: {"json": {"steps": [step("getitem", "y", x=[1], key=[nested(n - 5)])]}},
    "rank": lambda n: {"json": {"inputs": {"x": nested(n)}}},
    "rank of a result": lambda n: {"json": {"steps": [step("ones", "x", shape=[1] * n)]}},
    "elements": lambda n: {"json": {"steps": [step("broadcast_to", "y", x=[1], shape=[n])]}},
    "elements of an empty tensor": lambda n: {"json": {"inputs": {"x": {"shape": [0, n], "data": []}}}},
    "steps": lambda n: {"json": {"steps": [step("abs", f"y{i}", x=[1]) for i in range(n)]}},
    "modes": lambda n: {"json": {"modes": ["trace"] * n}},
    "expression-length": lambda n: {"json": {"steps": [step("ones", "x", shape=["1".rjust(n)])]}},
}


@pytest.mark.parametrize("case", REQUESTS)
def test_at_a_limit_and_past_it(caller, case):
    limit = FLAGS[case.split()[0]]
    at, past = (caller.post("/v1/run", **REQUESTS[case](n)) for n in (limit, limit + 1))
    assert refusal(past) == (413, "too_large")
    assert re.search(rf"\b{limit}\b", past.json()["detail"])
    assert at.status_code == 200 or (case == "json-depth" and "dims" in at.text), at.text


def test_a_long_body_is_refused_before_it_is_sent(caller):
    with caller.connection() as connection:
        connection.sendall(caller.head("/v1/ops/abs", 300_001, **{"content-type": NPY}))
        status, problem = answer(connection)
    assert (status, problem["limit"]) == (413, 300_000)


def test_compressed_bodies_are_read_whole_or_refused(caller):
    text, headers = b'{"x": [-1, -2]}', {"content-encoding": "gzip"}
    joined = caller.post("/v1/ops/abs", content=gzip.compress(text[:5]) + gzip.compress(text[5:]), headers=headers)
    assert joined.json()["outputs"]["out"]["data"] == [1, 2]
    for body in (b"", gzip.compress(text)[:-1], gzip.compress(text) + b"more"):
        assert refusal(caller.post("/v1/ops/abs", content=body, headers=headers)) == (400, "malformed_data")


def spread(*shape, value=1.0):
    return step("broadcast_to", "x", x=[value], shape=shape)


@pytest.mark.parametrize(
    "steps",
    [
        [spread(6000, 6000), step("linalg.svd", "u s v", x="x")],
        [spread(6000, 6000), step("linalg.pinv", "y", x="x")],
        [spread(3000, 3000, value=1), step("matmul", "y", x1="x", x2="x")],
        [spread(10**10), step("sum", "y", x="x")],
        [spread(10**10), step("nonzero", "y", x="x")],
        [step("ones", "x", shape=[10**9, 0, 0]), step("linalg.eigvalsh", "y", x="x")],
        [step("ones", "x", shape=[10**9, 0, 0]), step("linalg.cholesky", "y", x="x")],
        [
            spread(10**5, value=0),
            step("expand_dims", "i", x="x", axis=1),
            step("setitem", "y", x=[[1]], key=["i", "x"], value=0),
        ],
    ],
    ids=lambda steps: steps[-1]["op"],
)
def test_a_step_that_would_take_long_is_refused_however_little_memory_it_needs(caller, steps):
    problem = caller.run(*steps).json()
    assert (problem["code"], problem["step"]) == ("too_large", len(steps) - 1)
    assert re.search(r"would take about \S+ seconds .* the limit is 2\b", problem["detail"])


@pytest.mark.parametrize(
    "rest", [b"content-length: 99\r\n\r\n{", b"transfer-encoding: chunked\r\n\r\n1\r\n{", b"x-slow: "]
)
def test_a_request_that_stalls_is_refused(caller, rest):
    with caller.connection() as connection:
        connection.sendall(b"POST /v1/run HTTP/1.1\r\nhost: localhost\r\n" + rest)
        status, problem = answer(connection)
        assert (status, problem["code"], connection.recv(1)) == (408, "deadline_exceeded", b"")


def test_a_connection_that_says_nothing_or_reads_nothing_is_closed(caller):
    body = b'{"shape": 8000000}'
    with caller.connection() as silent, caller.connection() as deaf:
        deaf.sendall(caller.head("/v1/ops/ones", len(body), accept=NPY) + body)
        assert silent.recv(1) == b""
        assert deaf.recv(1) == b"H"
        wait_for(lambda: caller.memory()["used"] == 0 == caller.memory()["live"], 20)


def test_the_rest_of_a_refused_body_is_not_read_for_ever(caller):
    def flood(connection):
        connection.sendall(caller.head("/v1/run", 10**15))
        for _ in range(10**6):
            connection.sendall(bytes(MiB))

    with caller.connection() as connection, pytest.raises(ConnectionError):
        flood(connection)


@pytest.mark.parametrize("end", [b"", b"\r\n\r\n"])
def test_a_head_has_a_limit(caller, end):
    with caller.connection() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nx: " + b"y" * 70_000 + end)
        assert answer(connection)[0] == 413


VALUES = st.recursive(
    st.text('[]{}"\\x', max_size=6) | st.integers(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('[]"\\', max_size=3), inner, max_size=3),
)


@given(VALUES)
def test_the_depth_of_json_is_that_of_its_value_whatever_its_strings_hold(value):
    def depth(item):
        inner = item.values() if isinstance(item, dict) else item
        return 1 + max(map(depth, inner), default=0) if isinstance(item, list | dict) else 0

    text, token = json.dumps([value]).encode(), limits.current.set(limits.Limits(json_depth=depth([value])))
    try:
        assert json_text.parse(text) == [value]
        with pytest.raises(TooLargeError):
            json_text.parse(b"[%b]" % text)
    finally:
        limits.current.reset(token)
