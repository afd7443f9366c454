"""`td.mode` blocks: which ops they see, when those run, and whose report has them."""

import asyncio
import inspect
import json
import threading

import numpy as np
import pytest

import tensord as td
from tests.support.services import running_service


@pytest.fixture(autouse=True)
def connection(url):
    with td.connect(url) as service:
        yield service


def ops(trace):
    return [entry["op"] for entry in trace.report]


def test_an_op_keeps_the_modes_of_its_recording_and_each_block_has_its_own_report(programs):
    before = td.arange(4.0) + 1
    with td.mode("trace") as outer:
        y, line = td.sin(before), inspect.currentframe().f_lineno
        with td.mode("trace") as inner:
            td.cos(y)  # nothing holds it
        z = td.exp(y)
    assert len(programs) == 2
    np.testing.assert_allclose((z * 2).numpy(), 2 * np.exp(np.sin([1, 2, 3, 4])))
    assert (ops(outer), ops(inner)) == (["sin", "cos", "exp"], ["cos"])
    assert outer.report[0]["source"] == f"{__file__}:{line}"


def test_reading_a_report_runs_what_is_pending_and_an_empty_block_sends_nothing(programs):
    with td.mode("trace") as trace, td.mode("profile") as profile:
        assert (trace.report, profile.report, programs) == ([], {}, [])
        x = td.ones(3)
        assert ops(trace) == ["ones"]
        repr(td.concat([x] * 400))
    assert (ops(trace), list(profile.report["ops"])) == (["ones", "concat"], ["ones", "concat"])


def test_a_view_is_seen_once_where_it_is_made():
    x = td.ones((2, 3))
    early = x[0]
    with td.mode("trace") as trace:
        turned = x.T
        turned + turned
        early * 2
    (turned + 1).numpy()
    assert ops(trace) == ["permute_dims", "add", "multiply"]


def test_an_op_that_runs_again_for_a_gradient_is_reported_once():
    def function(x):
        y = td.sin(x)
        y.numpy()
        return y.sum()

    with td.mode("trace") as trace:
        slope = td.grad(function)(np.zeros(2))
    assert (ops(trace), slope.tolist()) == (["track", "sin", "sum", "grad"], [1, 1])


def test_threads_and_tasks_have_their_own_stacks():
    x, barrier, found = td.ones(2), threading.Barrier(4), {}

    def work(name):
        with td.mode("trace") as trace:
            for _ in range(20):
                barrier.wait()
                getattr(td, name)(x).numpy()
        found[name] = ops(trace)

    async def task(name):
        with td.mode("trace") as trace:
            for _ in range(20):
                await asyncio.sleep(0)
                getattr(td, name)(x)
        found[name] = ops(trace)

    async def both():
        await asyncio.gather(task("abs"), task("sqrt"))

    threads = [threading.Thread(target=work, args=(name,)) for name in ("sin", "cos", "exp", "tan")]
    for thread in threads:
        thread.start()
    asyncio.run(both())
    for thread in threads:
        thread.join()
    assert found == {name: [name] * 20 for name in ("sin", "cos", "exp", "tan", "abs", "sqrt")}


def test_calls_run_under_the_blocks_and_under_their_own_modes(connection, url):
    async def call():
        async with td.connect_async(url) as service:
            await service.call("cumsum", x=[1], dim=0)

    with td.mode("trace") as trace:
        given = {"x1": [[1.0]], "x2": [[2.0]]}
        reply = connection.request("matmul", given, modes=[{"name": "autocast", "dtype": td.float16}])
        asyncio.run(call())
    assert (reply.outputs["out"].dtype, list(reply.reports)) == (td.float16, ["autocast"])
    assert ops(trace) == ["astype", "astype", "matmul", "cumsum"]


def test_check_finite_raises_at_the_end_of_its_block_and_names_the_line_and_the_element():
    def block():
        with td.mode("check_finite"):
            kept.append(td.sqrt(x * x))
            td.log(x) * 0  # the first

    x, kept = td.asarray([[1.0, 2.0], [-3.0, 4.0]]), []
    with pytest.raises(td.NotFiniteError, match=r"(?s)^log: out\[1, 0\] is nan.*# the first"):
        block()
    assert kept[0].tolist() == [[1, 2], [3, 4]]


def test_many_failures_do_not_each_send_every_step_again(programs):
    def block():
        with td.mode("trace") as trace, td.mode("check_finite"):
            kept.append(trace)
            for _ in range(200):
                td.log(x)
                kept.append(kept[-1] + 1 if len(kept) > 1 else x + 1)

    x, kept = td.zeros(2), []
    with pytest.raises(td.NotFiniteError):
        block()
    assert (ops(kept[0]), kept[-1].tolist()) == (["add"] * 200, [200, 200])
    assert sum(len(program.steps) for program in programs) < 8000


def test_a_failure_that_was_caught_inside_is_not_raised_again_and_an_exception_is_not_hidden():
    with td.mode("check_finite") as check:
        with pytest.raises(FloatingPointError):
            (1 / td.zeros(1) + 1).item()
        td.ones(1)
    assert check.report == {"checked": 2}
    with pytest.raises(ZeroDivisionError), td.mode("check_finite"):
        td.log(td.zeros(1)) + 1 / 0
    assert td.log(td.zeros(())).item() == -np.inf


def test_autocasts_dtypes_are_known_at_once():
    a = td.full((2, 300), 1.0, dtype=td.float32)
    with td.mode("autocast"):
        low = a @ a.T
        with td.mode("autocast", dtype="float16"):
            inner = td.einsum("ij,kj->ik", a, a)
        wide, plain = td.cumsum(low, dim=0), low + low
        a[:, :2] += low
    tensors = low, inner, wide, plain, a
    expected = [td.bfloat16, td.float16, td.float32, td.bfloat16, td.float32]
    assert [x.dtype for x in tensors] == [x.numpy().dtype for x in tensors] == expected
    assert (wide.tolist(), a[0, 0].item()) == ([[300, 300], [600, 600]], 301)


def test_autocast_holds_when_its_op_runs_again_for_a_gradient():
    def function(x):
        with td.mode("autocast") as autocast:
            y = x @ x
        counts.append(autocast)
        return y.astype(td.float64)

    counts = []
    assert td.grad(function)(np.array([1.001])).tolist() == [2.0]
    assert counts[0].report == {"lowered": 2, "widened": 0}


def test_reports_of_several_requests_are_joined(tmp_path):
    with td.mode("profile") as profile, td.mode("crosscheck", top=2) as cross:
        for small in (1e-9, 1e-8, 1e-10):
            (td.asarray([1.0], dtype=td.float32) + small).numpy()
    assert cross.report["checked"] == 3
    assert [entry["absolute"] for entry in cross.report["differences"]] == pytest.approx([1e-8, 1e-9], rel=1e-4)
    profile.export(tmp_path / "profile.json")
    events = json.loads((tmp_path / "profile.json").read_text())["traceEvents"]
    assert ([event["name"] for event in events], profile.report["ops"]["add"]["count"]) == (["add"] * 3, 3)
    assert events[0]["ts"] < events[1]["ts"] < events[2]["ts"]


def test_disabling():
    x = td.asarray(np.ma.array([1.0, 5.0, 2.0], mask=[0, 1, 0]))
    with td.mode("trace") as trace:
        with td.disable("subclasses"):
            total, view, element = x.sum(), x[1:], x[1]
        with td.disable("all"):
            hidden = x.max()
    assert (total.item(), view.tolist(), (view + 0).tolist(), element.item()) == (8, [5, 2], [5, 2], 5)
    assert (hidden.item(), x.sum().item(), ops(trace)) == (5, 3, ["sum", "getitem", "getitem"])


def test_a_mode_that_the_service_refuses_fails_its_block_in_one_request(programs):
    def block():
        with td.mode("trce"):
            for _ in range(50):
                td.ones(2)

    other = td.arange(2)
    with pytest.raises(td.InvalidArgumentError, match="there is no mode 'trce'; use trace"):
        block()
    assert (len(programs), other.tolist()) == (2, [0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.mode(print), "not a mode's name"),
        (lambda: td.mode("trace", id="x"), "no mode has the setting id"),
        (lambda: td.mode("trace", hook=print), "cannot be sent"),
        (lambda: td.mode("autocast", dtype=td.int8), "dtype is 'int8'"),
        (lambda: td.disable("modes").__enter__(), "takes 'subclasses' or 'all'"),
    ],
)
def test_a_mistake_is_raised_at_the_call(call, message):
    with pytest.raises(td.TensordError, match=message):
        call()


@pytest.mark.full
def test_a_block_around_a_connection_and_over_a_small_cap_loses_nothing(tmp_path):
    served = running_service(tmp_path, env={"TENSORD_MAX_BODY_SIZE": "16384"})
    with served as service, td.mode("trace") as trace, td.connect(service.url):
        with_missing = np.ma.masked_less(np.arange(5000.0), 10)
        x = td.asarray(with_missing)
        assert x.mean().item() == with_missing.mean()
        for _ in range(300):
            td.sin(x[:1]), td.cos(x)
    assert ops(trace) == ["mean", *["getitem", "sin", "cos"] * 300]
