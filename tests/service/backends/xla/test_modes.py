"""What the modes report of xla's lazy computations. tests/service/modes has what holds on every device."""

import numpy as np

import tensord as td
from tests.service.backends.xla.programs import counts, run, step
from tests.service.modes import test_modes as modes

STEPS = step("sin", "a", x="x"), step("softmax", "b", x="a"), step("add", "c", x1="b", x2=1)


def test_a_trace_forces_nothing_and_tells_of_the_computation_at_its_last_op(runner):
    first, second = (run(runner, {"x": np.ones(3)}, *STEPS, modes=["trace"]).reports["trace"] for _ in range(2))
    assert counts(runner) == (1, 1)
    assert ["xla" in entry for entry in first] == [False, False, True]
    assert (first[0]["dispatch"], first[0]["kernel"]) == ("DispatchKeySet(XLA)", "direct: xla.node")
    compiled, cached = first[-1]["xla"], second[-1]["xla"]
    assert (compiled["hits"], compiled["misses"], compiled["compile_seconds"] > 0) == (0, 1, True)
    assert cached == {"nodes": compiled["nodes"], "hits": 1, "misses": 0, "compile_seconds": 0}


def test_each_block_of_the_sdk_hears_of_the_computations_that_its_ops_were_in(service):
    with td.mode("trace") as outer:
        with td.mode("trace") as inner:
            x = td.asarray([3, 1], dtype="int8") * 1.5
            assert (x - 1).tolist() == [3.5, 0.5]
        assert (x + 1).tolist() == [5.5, 2.5]
    told = [[entry["op"] for entry in trace.report if "xla" in entry] for trace in (inner, outer)]
    assert told == [["subtract"], ["subtract", "add"]]
    assert inner.report[0]["casts"] == [{"operand": "x1", "from": "int8", "to": "float64"}]


def test_a_profile_computes_each_op_by_itself_and_counts_its_bytes(runner):
    outcome = run(runner, {"x": np.ones(100)}, *STEPS, modes=["profile"])
    assert counts(runner) == (0, 3)
    assert [totals["allocated_bytes"] for totals in outcome.reports["profile"]["ops"].values()] == [800] * 3
    np.testing.assert_allclose(outcome.outputs["c"], 1.01)


def test_crosscheck_runs_the_ops_of_the_cpu_again_on_xla(http):
    check = {"name": "crosscheck", "device": "xla"}
    steps = modes.step("cumsum", "a", x=[1.0, 2.0], dim=0), modes.step("take", "b", x="a", indices=[1])
    reply = modes.run(http, *steps, device="cpu", modes=[check], fetch=["b"])
    assert reply["outputs"]["b"]["data"] == [3]
    assert reply["reports"]["crosscheck"] == {"checked": 2, "skipped": 0, "differences": []}
