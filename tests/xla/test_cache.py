"""The cache of executables, and what does and does not compile anew."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.datasets import load_digits

import tensord as td
from examples import digits
from tensord_service.backends.xla.cache import Cache
from tests.xla.programs import counts, run, step


def test_the_entry_that_was_used_longest_ago_goes_first():
    cache = Cache(2)
    was_built = [cache.get(key, key.upper)[1] is not None for key in "abacab"]
    assert was_built == [True, True, False, True, False, True]
    assert [cache.describe()[name] for name in ("count", "hits", "misses")] == [2, 2, 4]


def test_threads_with_one_key_share_one_build_and_others_do_not_wait():
    cache, started, may_end, builds = Cache(), threading.Event(), threading.Event(), []

    def slow():
        builds.append(1)
        started.set()
        assert may_end.wait(60)
        return "slow"

    with ThreadPoolExecutor(8) as threads:
        waiting = [threads.submit(cache.get, "key", slow) for _ in range(8)]
        assert started.wait(60)
        assert cache.get("other", lambda: "quick")[0] == "quick"
        may_end.set()
    assert ([future.result()[0] for future in waiting], builds) == (["slow"] * 8, [1])


def test_a_failed_build_is_not_kept():
    cache = Cache()
    with pytest.raises(ZeroDivisionError):
        cache.get("key", lambda: 1 / 0)
    assert cache.get("key", lambda: 2)[0] == 2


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
