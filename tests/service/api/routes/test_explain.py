"""Symbolic sizes and `POST /v1/explain` on a real server."""

import json
import re

import jsonschema
import numpy as np
import pytest
import safetensors.numpy
import torch

from tests.service.api.routes.test_run import SAFETENSORS, alone, data, run, step  # noqa: F401
from tests.service.shapes.test_meta import DERIVED, pytorch
from tests.support.expressions import python

IMAGES = {"dtype": "float32", "shape": ["B", 3, "H", "W"]}
PAIRS = [
    step("getitem", "even", x="x", key=[{"slice": [None, "N // 2 * 2", None]}]),
    step("reshape", "pairs", x="even", shape=["N // 2", 2]),
    step("arange", "numbers", start="N // 2"),
    step("multiply", "scaled", x1="numbers", x2={"size": "N"}),
    step("getitem", "last", x="x", key=[{"size": "N - 1"}]),
]


def explain(http, status=200, **program):
    reply = http.post("/v1/explain", json=program)
    assert reply.status_code == status, reply.text
    return reply.json()


@pytest.mark.parametrize("n", [1, 2, 7])
def test_one_program_serves_every_length(http, n):
    x, fetch = np.arange(n) * 3, ["pairs", "scaled", "last"]
    expected = dict(
        zip(fetch, [x[: n // 2 * 2].reshape(-1, 2).tolist(), [*range(0, n // 2 * n, n)], x[-1]], strict=True)
    )
    ref = run(http, inputs={"x": x.tolist()}, keep=["x"])["kept"]["x"]["ref"]
    for entry in ({"data": x.tolist()}, {"ref": ref, "dtype": "int64"}):
        assert data(run(http, inputs={"x": {"shape": ["N"], **entry}}, steps=PAIRS, fetch=fetch)) == expected
    program = {"inputs": {"x": {"shape": ["N"]}}, "steps": PAIRS, "fetch": fetch}
    body = safetensors.numpy.save({"x": x}, {"tensord": json.dumps(program)})
    assert data(http.post("/v1/run", content=body, headers={"content-type": SAFETENSORS}).json()) == expected


def test_flat_data_tells_one_size_and_an_expression_may_come_before_its_symbol(http):
    inputs = {"a": {"shape": ["N + 1"], "data": [1, 2, 3]}, "b": {"shape": ["N", 2], "data": [1, None, 3, 4]}}
    outputs = run(http, inputs=inputs, fetch=["b"])["outputs"]
    assert (outputs["b"]["shape"], outputs["b"]["mask"]) == ([2, 2], [[False, True], [False, False]])


@pytest.mark.parametrize(
    ("inputs", "steps", "words"),
    [
        (
            {"a": {"shape": ["N"], "data": [1]}, "b": {"shape": ["N"], "data": [1, 2]}},
            [],
            r"'b'.*here \(1,\), disagrees",
        ),
        ({"a": {"shape": ["N", "M"], "data": [1, 2]}}, [], "flat data does not tell"),
        ({"a": {"shape": ["N", 2], "data": [1, 2, 3]}}, [], "disagrees"),
        ({"a": {"shape": ["N"], "data": [[1]]}}, [], "disagrees"),
        ({"a": {"shape": ["2*N"], "data": [1, 2]}}, [], "the symbol N has no value"),
        ({"a": {"shape": ["N", 1.5], "data": [1]}}, [], "not a list of up to 64"),
        ({"a": {"shape": ["N"]}}, [], "only an explanation"),
        ({}, [step("zeros", "z", shape=["M"])], "zeros: shape: the symbol M has no value"),
        ({}, [step("zeros", "z", shape="1 - 2")], "negative size"),
        ({}, [step("zeros", "z", shape="9**64")], "at most 64 bits"),
        ({}, [step("zeros", "z", shape="open('x')")], "not an expression"),
    ],
)
def test_a_run_refuses_sizes_that_do_not_add_up(http, inputs, steps, words):
    problem = run(http, inputs=inputs, steps=steps)
    assert 400 <= problem["status"] < 500
    assert re.search(words, problem["detail"]), problem


@pytest.mark.parametrize("memory_format", ["contiguous", "channels_last"])
def test_contiguous_gives_pytorchs_layout_in_a_run_and_in_an_explanation(http, memory_format):
    steps = [
        step("permute_dims", "turned", x="x", axes=[0, 1, 3, 2]),
        step("contiguous", "y", x="turned", memory_format=memory_format),
        step("contiguous", "z", x="y", memory_format=memory_format),
    ]
    x = torch.zeros(2, 3, 4, 5)
    y = x.mT.contiguous(memory_format=getattr(torch, f"{memory_format}{'_format' * (memory_format == 'contiguous')}"))
    reports = run(http, inputs={"x": {**IMAGES, "data": x.tolist()}}, steps=steps, modes=["trace", "profile"])[
        "reports"
    ]
    assert tuple(reports["trace"][1]["outputs"]["out"]["strides"]) == y.stride()
    assert reports["profile"]["ops"]["contiguous"]["allocated_bytes"] == x.nbytes  # the second copies nothing

    found, point = explain(http, inputs={"x": IMAGES}, steps=steps), {"B": 2, "H": 4, "W": 5}
    assert tuple(python(stride)(point) for stride in found["values"]["z"]["strides"]) == y.stride()
    assert {name: python(found["values"]["z"][name])(point) for name in DERIVED} == pytorch(y.shape, y.stride())
    assert (found["guards"], found["peak_bytes"]) == ([], "24*B*H*W")


def test_an_input_may_have_strides_and_an_offset(http):
    x = {"shape": ["B", 4], "strides": ["S", 1], "storage_offset": "K"}
    found = explain(http, inputs={"x": x}, steps=[step("getitem", "y", x="x", key=[{"slice": [1, None, None]}, 2])])
    assert found["values"]["x"]["is_contiguous"] == "B <= 1 or S == 4"
    assert [found["values"]["y"][field] for field in ("shape", "strides", "storage_offset")] == [
        ["max(B - 1, 0)"],
        ["S"],
        "K + S + 2",
    ]


def test_guards_say_what_the_program_needs_and_simplify_the_answer(http):
    inputs = {"a": {"shape": ["B", "K"]}, "b": {"shape": ["L", 8]}, "table": {"shape": [100, 8]}}
    steps = [
        step("matmul", "c", x1="a", x2="b"),
        step("getitem", "rows", x="table", key=[{"slice": [0, "B", None]}]),
        step("add", "d", x1="c", x2="rows"),
        step("max", "e", x="d", axis=0),
    ]
    found = explain(http, inputs=inputs, steps=steps)
    assert (found["guards"], found["values"]["rows"]["shape"]) == (["B >= 1 and B <= 100", "K == L"], ["B", 8])


def test_a_size_that_depends_on_data_gets_a_symbol_and_a_bound(http):
    steps = [
        step("greater", "m", x1="x", x2=0),
        step("getitem", "a", x="x", key=["m"]),
        step("getitem", "b", x="x", key=["m"]),
        {**step("unique_values", "c", x="a"), "symbols": ["K"]},
        step("zeros", "d", shape=["K", "u0"]),
    ]
    found = explain(http, inputs={"x": {"shape": ["u0", 2]}}, steps=steps)
    assert [found["values"][name]["shape"] for name in "abcd"] == [["u1"], ["u1"], ["K"], ["K", "u0"]]
    assert found["symbols"] == {"u1": {"step": 1, "max": "2*u0"}, "K": {"step": 3, "max": "u1"}}
    holds = python(" and ".join(found["guards"]))
    assert [holds({"u0": 2, "u1": u1, "K": k}) for u1, k in ((4, 4), (5, 4), (3, 4))] == [True, False, False]


@pytest.mark.parametrize("mode", ["trace", "profile", "check_finite", "crosscheck", "autocast"])
def test_modes_and_gradients_are_explained_as_they_run(http, mode):
    x = {"dtype": "float32", "shape": ["B", 2], "data": [[1, 2], [3, 4], [5, 6]], "requires_grad": True}
    steps = [
        step("matmul", "y", x1="x", x2={"dtype": "float32", "data": [1, 2]}),
        step("cummin", "low at", x="y", dim=0),
        step("sum", "total", x="low"),
        step("grad", "slope", y="total", wrt=["x"]),
    ]
    program = {"inputs": {"x": x}, "steps": steps, "modes": [mode], "fetch": ["y", "low", "total", "slope"]}
    found, outputs = explain(http, **program), run(http, **program)["outputs"]
    assert found["steps"][1]["dispatch"] == "DispatchKeySet(AutogradCPU, CPU)"
    for name, real in outputs.items():
        said = found["values"][name]
        assert (said["dtype"], [python(size)({"B": 3}) for size in said["shape"]]) == (real["dtype"], real["shape"])


def test_a_peak_of_many_cases_is_bounded_by_a_sum(http):
    peak = python(explain(http, steps=[step("zeros", f"z{n}", shape=f"N{n}") for n in range(40)])["peak_bytes"])
    for sizes in np.eye(40, dtype=int):
        assert peak({f"N{n}": size for n, size in enumerate(sizes)}) == 8


def test_xla_has_an_ir_and_the_cpu_none(http):
    program = {"inputs": {"x": IMAGES}, "steps": [step("cummin", "v i", x="x", dim=1)], "fetch": ["v"]}
    found = explain(http, **program, device="xla")
    assert "cummin(%0, dim=1) : float32[B, 3, H, W], int64[B, 3, H, W]" in found["ir"]
    assert (found["steps"][0]["dispatch"], "ir" in explain(http, **program)) == ("DispatchKeySet(XLA)", False)


def test_it_allocates_nothing_and_releases_nothing(alone):  # noqa: F811
    ref, steps = run(alone, inputs={"w": [1.0, 2.0]}, keep=["w"])["kept"]["w"]["ref"], []
    steps += [step("ones", "big", shape=[10**11, 2]), step("multiply", "y", x1="big", x2="w")]
    before = alone.memory()
    found = explain(alone, inputs={"w": {"ref": ref}}, steps=steps, keep=["y"], release=[ref])
    assert (found["peak_bytes"], found["resident_bytes"]) == (16 * 10**11 + 16, 16)
    assert [alone.memory()[name] for name in ("live", "peak")] == [before["live"], before["peak"]]
    assert data(run(alone, inputs={"w": {"ref": ref}}, fetch=["w"])) == {"w": [1, 2]}


@pytest.mark.parametrize(
    ("x", "steps", "words"),
    [
        ({"dtype": "float32"}, [], "needs the field data, or else shape"),
        ({"shape": ["B"], "strides": [1, 1]}, [], "1 sizes, and 2 strides"),
        ({"shape": ["B"], "storage_offset": -1}, [], "storage_offset is -1"),
        ({"shape": ["B"], "colour": 1}, [], "no 'colour'"),
        ({"shape": ["B"], "masked": 1}, [], "masked is 1"),
        ({"shape": ["-1 - B"]}, [], "negative size"),
        ({"shape": ["B"] * 11}, [], "may have 10 dims"),
        ({"shape": [f"max({','.join(f'n{n}' for n in range(33))})"]}, [], "32 cases"),
        ({"shape": "B"}, [], "not a list"),
        ({"shape": ["B"], "dtype": "int8", "requires_grad": True}, [], "needs a real floating dtype"),
        ({"shape": ["B"], "device": "abacus"}, [], "no device"),
        ({"shape": ["B", 3]}, [step("matmul", "y", x1="x", x2=[1, 2])], r"matmul: the shapes \(B, 3\) and \(2,\)"),
        ({"shape": ["B"]}, [step("unstack", "y", x="x")], "unstack: B is symbolic"),
        ({"shape": ["B"]}, [step("sum", "y", x="x", axis="B")], "axis is 'B', but should be"),
        ({"shape": ["B"]}, [step("getitem", "y", x="x", key=[{"slice": [0, 1, "B"]}])], "B is symbolic"),
        (
            {"shape": ["B"]},
            [step("reshape", n, x="x", shape=int(n)) for n in "23"],
            "needs B == 3, but the program already needs B == 2",
        ),
    ],
)
def test_a_bad_question_gets_a_problem(http, x, steps, words):
    problem = http.post("/v1/explain", json={"inputs": {"x": x}, "steps": steps}).json()
    assert 400 <= problem["status"] < 500
    assert re.search(words, problem["detail"]), problem


def test_a_size_halved_layer_after_layer_stays_short(http):
    steps = [step("getitem", f"x{n + 1}", x=f"x{n}", key=[{"slice": [1, None, 2]}]) for n in range(20)]
    reply = explain(http, inputs={"x0": {"shape": ["H"]}}, steps=steps)
    assert reply["values"]["x20"]["shape"] == [f"H//{2**20}"]


def test_the_reference_describes_it(http):
    document = http.get("/openapi.json").json()
    operation = document["paths"]["/v1/explain"]["post"]
    request, reply = (
        part["content"]["application/json"] for part in (operation["requestBody"], operation["responses"]["200"])
    )
    for value, entry in ((request["example"], request), (explain(http, **request["example"]), reply)):
        jsonschema.Draft202012Validator({**entry["schema"], "components": document["components"]}).validate(value)
