"""`POST /v1/run?reuse=true` gives what a plain run gives, however often it is sent."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.support.callers import refusal, step

MEDIA = {"content-type": "application/x-safetensors", "accept": "application/x-safetensors"}
RANDOM = np.random.default_rng(1)
LONG = [step("add", "y0", x1="x", x2=1)] + [step("add", f"y{n + 1}", x1=f"y{n}", x2="x") for n in range(1100)]


def send(caller, arrays, *steps, **fields):
    body = safetensors.numpy.save(arrays, {"tensord": json.dumps({"steps": steps, "fetch": ["y"], **fields})})
    return caller.post("/v1/run?reuse=true", content=body, headers=MEDIA)


def result(reply):
    assert reply.status_code == 200, reply.text
    return safetensors.numpy.load(reply.content)["y"]


@pytest.mark.sampled(6)
@pytest.mark.parametrize("device", ["cpu", "xla"])
@pytest.mark.parametrize(
    ("steps", "reference"),
    [
        ([step("multiply", "t", x1="x", x2=2), step("cumsum", "y", x="t", dim=0)], lambda x: np.cumsum(2 * x)),
        ([step("positive", "y", x="x")], lambda x: x),
        ([step("greater", "m", x1="x", x2=4), step("getitem", "y", x="x", key=["m"])], lambda x: x[x > 4]),
        (
            [step("greater", "m", x1="x", x2=4), step("setitem", "y", x="x", key=["m"], value=[0])],
            lambda x: x * (x <= 4),
        ),
        ([step("to_device", "h", x="x", device="cpu"), step("negative", "y", x="h")], lambda x: -x),
        ([step("linspace", "l", start=0, stop=5, num=6), step("add", "y", x1="x", x2="l")], lambda x: x + np.arange(6)),
        ([step("add", "y", x1="x", x2=[1, 2, 3, 4, 5, 6])], lambda x: x + np.arange(1, 7)),
        ([*LONG, step("subtract", "y", x1="y1100", x2="y0")], lambda x: 1100 * x),
    ],
    ids=["plain", "identity", "sized by data", "by the host", "moved", "made on the host", "constant", "in pieces"],
)
def test_each_run_has_its_own_data(ann, device, steps, reference):
    for x in RANDOM.integers(0, 10, (3, 6)):
        np.testing.assert_array_equal(result(send(ann, {"x": x}, *steps, device=device)), reference(x))


def test_on_xla_a_repeat_is_one_executable_and_still_makes_its_checks(ann):
    def take(index):
        return send(ann, {"i": np.array([index])}, step("getitem", "y", x=[7, 8], key=["i"]), device="xla")

    assert result(take(0)) == [7]
    before = [ann.metric(f"tensord_compile_cache_{what}_total") for what in ("hits", "misses")]
    assert (refusal(failed := take(2)), failed.json()["step"], result(take(1))) == ((422, "out_of_range"), 0, [8])
    assert [ann.metric(f"tensord_compile_cache_{what}_total") for what in ("hits", "misses")] == [
        before[0] + 2,
        before[1],
    ]


def test_two_inputs_that_were_one_tensor_may_differ_later(ann):
    inputs = {name: {"shape": [2]} for name in "ab"}
    program = {"inputs": inputs, "steps": [step("subtract", "y", x1="a", x2="b")], "fetch": ["y"], "device": "xla"}
    ann.put("/v1/programs/p", json=program)
    made = ann.run(inputs={"p": [5.0, 6.0], "q": [1.0, 3.0]}, keep=["p", "q"], device="xla").json()["kept"]
    for a, b, expected in (("p", "p", [0, 0]), ("p", "q", [4, 3]), ("q", "p", [-4, -3]), ("q", "q", [0, 0])):
        call = {"inputs": {"a": {"ref": made[a]["ref"]}, "b": {"ref": made[b]["ref"]}}}
        assert ann.post("/v1/programs/p", json=call).json()["outputs"]["y"]["data"] == expected


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_an_input_may_have_missing_values_in_a_later_call(ann, device):
    program = {"inputs": {"x": {"shape": [2]}}, "steps": [step("sum", "y", x="x")], "fetch": ["y"], "device": device}
    ann.put("/v1/programs/p", json=program)
    for x, expected in (([1, 2], 3), ([None, 2], 2), ([4, 2], 6)):
        assert ann.post("/v1/programs/p", json={"inputs": {"x": x}}).json()["outputs"]["y"]["data"] == expected


def test_a_ref_is_looked_up_each_time_and_by_its_own_tenant(team, ann):
    program = {"inputs": {"x": {"ref": (ref := ann.keep(3))}}, "steps": [step("sum", "y", x="x")], "fetch": ["y"]}
    for _ in range(2):
        assert ann.post("/v1/run?reuse=true", json=program).json()["outputs"]["y"]["data"] == 3
    assert refusal(team.bob.post("/v1/run?reuse=true", json=program)) == (404, "not_found")
    ann.run(release=[ref])
    assert refusal(ann.post("/v1/run?reuse=true", json=program)) == (404, "not_found")
    assert refusal(ann.post("/v1/run?reuse=perhaps", json=program)) == (422, "invalid_argument")


def test_modes_report_each_time_and_a_shorter_body_is_refused(ann):
    for _ in range(2):
        body = {"steps": [step("abs", "y", x=[1])], "modes": ["trace"], "device": "xla"}
        assert [entry["op"] for entry in ann.post("/v1/run?reuse=true", json=body).json()["reports"]["trace"]] == [
            "abs"
        ]
    whole = send(ann, {"y": np.ones(4)}).request.content
    assert refusal(ann.post("/v1/run?reuse=true", content=whole[:-8], headers=MEDIA)) == (400, "malformed_data")
