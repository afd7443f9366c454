"""The cache of executables, and what does and does not compile anew."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

import tensord as td
from examples import digits
from tensord_service.backends.xla.cache import Cache, Entry
from tests.service.backends.xla.programs import counts, run, step
from tests.support.callers import Caller
from tests.support.callers import step as http_step


def get(cache, key, build, size=1, check=lambda: None):
    return cache.load(cache.entry(key, lambda: Entry(build, size)), check)


def give_up():
    raise td.DeadlineError("too late")


@pytest.mark.parametrize("bound", [{"capacity": 2}, {"max_bytes": 25}])
def test_the_entry_that_was_used_longest_ago_goes_first(bound):
    cache = Cache(**bound)
    was_built = [get(cache, key, key.upper, size=10)[1] is not None for key in "abacab"]
    assert was_built == [True, True, False, True, False, True]
    assert [cache.describe()[name] for name in ("count", "hits", "misses")] == [2, 2, 4]


def test_the_cache_works_on_a_system_without_proc(monkeypatch, tmp_path):
    monkeypatch.setattr("tensord_service.backends.xla.cache.Path", lambda _, name: tmp_path / name)
    cache = Cache()
    assert [get(cache, key, key.upper)[0] for key in "aba"] == ["A", "B", "A"]
    assert cache.describe()["hits"] == 1


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits memory mappings")
def test_many_shapes_stay_under_the_limit_of_mappings_and_an_evicted_program_runs_again(monkeypatch):
    caches = []
    monkeypatch.setattr("tensord_service.backends.xla.device.Cache", lambda: caches.append(Cache()) or caches[-1])

    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    def call(service, rows):
        """A saved program keeps what it launched for each shape, so that a repeat goes straight to it."""
        x = np.random.default_rng(rows).random((rows, 4))
        expected = np.cumsum(np.exp(x) / np.exp(x).sum(-1, keepdims=True), 0)
        reply = service.post("/v1/programs/model", json={"inputs": {"x": x.tolist()}})
        np.testing.assert_allclose(np.reshape(reply.json()["outputs"]["y"]["data"], x.shape), expected)

    program = {
        "inputs": {"x": {"shape": ["n", 4]}},
        "steps": [http_step("softmax", "s", x="x", dim=-1), http_step("cumsum", "y", x="s", dim=0)],
        "fetch": ["y"],
        "device": "xla",
    }
    with td.embedded() as embedded, Caller(embedded.url) as service:
        assert service.put("/v1/programs/model", json=program).status_code == 201
        for rows in (2, 3, 4):  # JAX loads its libraries and starts its threads
            before = mappings()
            call(service, rows)
        cache, each = caches[-1], mappings() - before
        assert each >= 3
        cache.max_mappings = limit = mappings() + 3 * each

        for rows in range(5, 17):
            call(service, rows)
            assert mappings() <= limit + each

        misses = cache.describe()["misses"]
        for rows in (16, 2, 2):
            call(service, rows)
        assert cache.describe()["misses"] == misses + 1


@contextmanager
def slow_build(cache, threads, outcome):
    """Give the future of a build of "key" that has started, and that ends with the block."""
    started, may_end = threading.Event(), threading.Event()
    outcomes = iter([outcome, lambda: "second"])

    def build():
        started.set()
        assert may_end.wait(60)
        return next(outcomes)()

    first = threads.submit(get, cache, "key", build)
    assert started.wait(60)
    try:
        yield first
    finally:
        may_end.set()


def test_threads_with_one_key_share_one_build_and_others_do_not_wait():
    cache = Cache()
    with ThreadPoolExecutor(8) as threads, slow_build(cache, threads, lambda: "slow") as first:
        waiting = [first, *[threads.submit(get, cache, "key", list) for _ in range(7)]]
        assert get(cache, "other", lambda: "quick")[0] == "quick"
    assert [future.result()[0] for future in waiting] == ["slow"] * 8
    assert cache.describe()["misses"] == 2


def test_a_request_that_waits_for_another_build_stops_at_its_own_deadline():
    cache, checks = Cache(), iter([list, list, give_up])
    with ThreadPoolExecutor(1) as threads, slow_build(cache, threads, lambda: "slow") as first:
        with pytest.raises(td.DeadlineError):
            get(cache, "key", list, check=lambda: next(checks)())
        assert not first.done()


def test_a_request_that_waits_builds_for_itself_if_the_first_fails():
    cache, is_waiting = Cache(), threading.Event()
    with ThreadPoolExecutor(2) as threads, slow_build(cache, threads, give_up) as first:
        second = threads.submit(get, cache, "key", list, check=is_waiting.set)
        assert is_waiting.wait(60)
    assert isinstance(first.exception(), td.DeadlineError)
    assert second.result()[0] == "second"


def test_a_request_that_is_abandoned_during_its_build_stops_and_leaves_the_result():
    cache, checks = Cache(), iter([list, give_up])
    with pytest.raises(td.DeadlineError):
        get(cache, "key", lambda: "built", check=lambda: next(checks)())
    assert get(cache, "key", list) == ("built", None)


def test_an_abandoned_request_starts_no_build():
    with pytest.raises(td.DeadlineError):
        get(Cache(), "key", lambda: pytest.fail("it was built"), check=give_up)


def test_scalars_and_offsets_compile_nothing(runner):
    x = np.arange(40.0).reshape(10, 4)
    for start, rate in enumerate([0.5, 1.0, 0.0, -np.inf]):
        steps = [
            step("getitem", "rows", x="x", key=(slice(start, start + 6, 2), start - 3)),
            step("multiply", "scaled", x1="rows", x2=rate),
            step("arange", "count", start=start, stop=start + 3),
            step("add", "total", x1="scaled", x2="count"),
            step("setitem", "y", x="x", key=(start, slice(start % 2, start % 2 + 3)), value="total"),
        ]
        expected = x.copy()
        expected[start, start % 2 : start % 2 + 3] = x[start : start + 6 : 2, start - 3] * rate + start + np.arange(3)
        np.testing.assert_array_equal(run(runner, {"x": x}, *steps).outputs["y"], expected)
    assert counts(runner) == (3, 1)


def test_graphs_with_one_hash_and_other_wiring_or_shapes_get_their_own_executables(runner):
    inputs = {"a": np.array([5, 7, 9]), "b": np.array([1, 2, 3])}
    for (x1, x2), expected in {"aa": [0, 0, 0], "ab": [4, 5, 6], "ba": [-4, -5, -6]}.items():
        assert run(runner, inputs, step("subtract", "y", x1=x1, x2=x2)).outputs["y"].tolist() == expected
    assert counts(runner) == (1, 2)
    for stop, expected in ((1, 5), (2, 12)):
        steps = step("getitem", "part", x="a", key=(slice(0, stop),)), step("sum", "y", x="part")
        assert run(runner, inputs, *steps).outputs["y"] == expected


def test_a_long_loop_compiles_its_body_once_and_holds_little_memory(runner):
    steps = [
        step(("add", "bitwise_xor", "multiply")[i % 3], f"x{i + 1}", x1=f"x{i}", x2=2 * i + 1) for i in range(6000)
    ]
    expected = x = np.arange(1000)
    for i in range(len(steps)):
        expected = (np.add, np.bitwise_xor, np.multiply)[i % 3](expected, 2 * i + 1)
    np.testing.assert_array_equal(run(runner, {"x0": x}, *steps).outputs["x6000"], expected)
    assert counts(runner)[1] == 3  # the first piece, the loop's, and the last
    assert runner.device("xla").describe()["memory"]["peak"] <= 3 * x.nbytes


def test_the_training_example_compiles_once_and_has_the_losses_of_the_cpu(url):
    images, labels = load_digits(return_X_y=True)
    losses = {}
    for device in ("cpu", "xla"):
        with td.connect(url, device=device):
            weights, resident = digits.initial(), (td.asarray(images / 16), td.asarray(labels))
            with td.mode("trace") as trace:
                losses[device] = list(digits.train(weights, *resident, 40))
    told = [entry["xla"] for entry in trace.report if "xla" in entry]
    assert [facts["misses"] for facts in told] == [1] + [0] * 39
    np.testing.assert_allclose(losses["xla"], losses["cpu"], rtol=1e-9)
