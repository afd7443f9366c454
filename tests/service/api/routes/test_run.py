"""`POST /v1/run` and `POST /v1/leases` on a real server."""

import json
import re
import struct

import jsonschema
import numpy as np
import pytest
import safetensors.numpy

from tests.support.services import memory, running_service, wait_for, wait_until_ready

SAFETENSORS = "application/x-safetensors"
DRAWDOWN = {
    "inputs": {"price": {"dtype": "float64", "data": [10, 12, 9, 11]}},
    "steps": [
        {"op": "cummax", "args": {"x": "price", "dim": 0}, "out": ["peak", "peak_at"]},
        {"op": "divide", "args": {"x1": "price", "x2": "peak"}, "out": ["ratio"]},
        {"op": "min", "args": {"x": "ratio"}, "out": ["worst"]},
    ],
    "fetch": ["worst"],
    "keep": ["peak"],
    "device": "cpu",
    "modes": [{"name": "trace"}],
}


def step(op, out, **args):
    return {"op": op, "args": args, "out": out.split()}


def one(rank):
    return {"shape": [1] * rank, "data": [0]}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A service whose count of live bytes no other test moves."""
    import httpx

    with running_service(tmp_path_factory.mktemp("alone")) as served, httpx.Client(base_url=served.url) as client:
        client.timeout, client.memory = 120, lambda: memory(served.url)
        wait_until_ready(served.url)
        yield client
    assert "Traceback" not in served.log.read_text()


def run(http, **program):
    return http.post("/v1/run", json=program).json()


def data(reply):
    return {name: tensor["data"] for name, tensor in reply["outputs"].items()}


def test_a_program_fetches_keeps_and_reports(http):
    reply = run(http, **DRAWDOWN)
    assert reply["outputs"] == {"worst": {"dtype": "float64", "shape": [], "data": 0.75}}
    assert [entry["op"] for entry in reply["reports"]["trace"]] == ["cummax", "divide", "min"]
    kept = reply["kept"]["peak"]
    assert kept.items() >= {"dtype": "float64", "shape": [4], "expires_in": 3600}.items()
    assert re.fullmatch(r"~[\w-]{30}", kept["ref"])
    assert kept["ref"] != run(http, **DRAWDOWN)["kept"]["peak"]["ref"]

    held = {"ref": kept["ref"]}
    assert data(http.post("/v1/ops/negative", json={"x": held}).json()) == {"out": [-10, -12, -12, -12]}
    assert http.post("/v1/leases", json={"refs": [kept["ref"]]}).json() == {"expires_in": 3600, "gone": {}}
    assert data(run(http, inputs={"p": held}, fetch=["p"], release=[kept["ref"]])) == {"p": [10, 12, 12, 12]}
    assert run(http, inputs={"p": held}).items() >= {"status": 404, "code": "not_found", "input": "p"}.items()
    assert run(http, release=[kept["ref"]]) == run(http) == {"outputs": {}}


def test_the_document_describes_a_program_and_its_reply(http):
    document = http.get("/openapi.json").json()
    operation = document["paths"]["/v1/run"]["post"]
    request, reply = (
        part["content"]["application/json"] for part in (operation["requestBody"], operation["responses"]["200"])
    )
    for entry, value in ((request, DRAWDOWN), (request, request["example"]), (reply, run(http, **request["example"]))):
        jsonschema.validate(value, {**entry["schema"], "components": document["components"]})


def test_a_program_in_safetensors_from_and_to_the_library(http):
    program = {
        "steps": [step("matmul", "c", x1="a", x2="b")],
        "inputs": {"b": {"device": "cpu"}},
        "fetch": ["c"],
        "keep": ["c"],
    }
    a, b = np.arange(6, dtype=np.float32).reshape(2, 3), np.ones(3, np.float32)
    body = safetensors.numpy.save({"a": a, "b": b}, metadata={"tensord": json.dumps(program)})
    reply = http.post("/v1/run", content=body, headers={"content-type": SAFETENSORS, "accept": SAFETENSORS}).content
    np.testing.assert_array_equal(safetensors.numpy.load(reply)["c"], a @ b, strict=True)
    header = json.loads(reply[8 : 8 + struct.unpack_from("<Q", reply)[0]])
    assert json.loads(header["__metadata__"]["tensord"])["kept"]["c"]["shape"] == [2]


def test_scalars_indices_and_tensors_written_in_place(http):
    steps = [
        step("multiply", "half", x1="x", x2="rate"),
        step("getitem", "part", x="x", key=["rows", None, "...", {"slice": [None, None, -2]}]),
        step("setitem", "written", x="x", index=[0, -1], value="-Infinity"),
        step("add", "turned", x1=[1, 2], x2={"complex": [0, "NaN"]}),
        step("concat", "joined", arrays=["rows", [7]]),
        step("unstack", "first second", x="x"),
        step("zeros", "none", shape=[0, 2], dtype="int8"),
    ]
    inputs = {"x": {"dtype": "float32", "data": [[1, 2, 3], [4, 5, 6]]}, "rate": 0.5, "rows": [1]}
    reply = run(
        http, inputs=inputs, steps=steps, fetch=["half", "part", "written", "turned", "joined", "second", "none"]
    )
    assert reply["outputs"]["half"]["dtype"] == "float32"
    assert data(reply) == {
        "half": [[0.5, 1, 1.5], [2, 2.5, 3]],
        "part": [[[6, 4]]],
        "written": [[1, 2, "-Infinity"], [4, 5, 6]],
        "turned": [[1, "NaN"], [2, "NaN"]],
        "joined": [1, 7],
        "second": [4, 5, 6],
        "none": [],
    }


def test_the_whole_program_is_checked_before_any_step_runs(http):
    singular = step("linalg.inv", "a", x=[[0.0]])
    assert run(http, steps=[singular])["step"] == 0
    problem = run(http, steps=[singular, step("nonzero", "b", x=[1]), step("add", "c", x1=[1, 2], x2=[1, 2, 3])])
    assert (problem["step"], problem["detail"][:31]) == (2, "add: the shapes (2,) and (3,) d")


def test_a_step_after_a_shape_that_depends_on_data_is_checked_once_that_is_known(http):
    steps = [
        step("nonzero", "at", x="x"),
        step("linalg.inv", "fails_later", x=[[0.0]]),
        step("negative", "minus", x="at"),
        step("add", "out", x1="minus", x2=[1, 2]),
    ]
    assert run(http, inputs={"x": [1, 1, 1]}, steps=steps)["step"] == 3
    del steps[1]
    assert data(run(http, inputs={"x": [1, 0, 1]}, steps=steps, fetch=["out"])) == {"out": [1, 0]}


def test_a_program_that_fails_keeps_nothing_releases_nothing_and_changes_nothing(alone):
    ref = run(alone, steps=[step("ones", "x", shape=50_000)], keep=["x"])["kept"]["x"]["ref"]
    program = {"inputs": {"x": {"ref": ref}}, "keep": ["y"], "release": [ref]}
    write = step("setitem", "y", x="x", key=[0], value=9)
    assert run(alone, **program, steps=[write, step("take", "z", x="y", indices=[50_000])])["step"] == 1
    too_long_as_text = step("broadcast_to", "z", x="y", shape=[10_000, 50_000])
    assert run(alone, **program, steps=[write, too_long_as_text], fetch=["z"])["status"] == 406
    assert alone.memory()["live"] == 400_000
    reply = run(alone, inputs=program["inputs"], steps=[step("sum", "s", x="x")], fetch=["s"], release=[ref])
    assert (data(reply), alone.memory()["live"]) == ({"s": 50_000}, 0)


def test_an_intermediate_is_freed_or_reused_at_its_last_use(alone):
    size, steps = 8 << 20, [step("zeros", "v0", shape=1 << 20)]
    for n in range(30):
        args = [{"op": "add", "x1": f"v{n}", "x2": 1}, {"op": "setitem", "x": f"v{n}", "key": [n], "value": 0}][n % 2]
        steps.append(step(out=f"v{n + 1}", **args))
    assert data(run(alone, steps=[*steps, step("max", "top", x="v30")], fetch=["top"])) == {"top": 15}
    assert size <= alone.memory()["peak"] < size + 1000
    steps += [step("cumsum", f"v{n + 1}", x=f"v{n}", dim=0) for n in range(30, 40)]
    run(alone, steps=steps)
    assert (alone.memory()["peak"], alone.memory()["live"]) == (2 * size, 0)


def test_memory_that_a_view_or_a_later_step_still_needs_is_not_reused(http):
    steps = [
        step("ones", "a", shape=[100, 100]),
        step("permute_dims", "view", x="a", axes=[1, 0]),
        step("astype", "same", x="a", dtype="float64"),
        step("add", "b", x1="a", x2=1),
        step("add", "c", x1="same", x2=2),
        step("setitem", "d", x="c", key=[{"slice": [None, None, -1]}], value="c"),
        *[step("sum", f"sum_{name}", x=name) for name in ("view", "b", "d")],
    ]
    reply = run(http, steps=steps, fetch=["sum_view", "sum_b", "sum_d"])
    assert list(data(reply).values()) == [10_000, 20_000, 30_000]


def test_slices_transposes_and_broadcasts_are_views(alone):
    steps = [
        step("zeros", "x", shape=[4, 6]),
        step("getitem", "part", x="x", key=[{"slice": [1, None, 2]}, {"slice": [None, None, -1]}]),
        step("matrix_transpose", "turned", x="part"),
        step("broadcast_to", "wide", x="turned", shape=[1000, 6, 2]),
    ]
    reply = run(alone, steps=steps, keep=["part", "turned", "wide"], modes=["trace"])
    layouts = [entry["outputs"]["out"] for entry in reply["reports"]["trace"][1:]]
    assert [(out["strides"], out["storage_offset"]) for out in layouts] == [
        ([12, -1], 11),
        ([-1, 12], 11),
        ([0, -1, 12], 11),
    ]
    assert alone.memory()["live"] == 4 * 6 * 8
    run(alone, release=[kept["ref"] for kept in reply["kept"].values()])


def test_a_kept_input_does_not_hold_the_rest_of_its_body(alone):
    tensors = {"small": np.ones(10), "large": np.ones(3 << 20)}
    body = safetensors.numpy.save(tensors, metadata={"tensord": '{"keep": ["small"]}'})
    pooled = alone.memory()["pooled"]
    kept = alone.post("/v1/run", content=body, headers={"content-type": SAFETENSORS}).json()["kept"]
    wait_for(lambda: alone.memory()["pooled"] >= pooled + len(body), 10)  # the body's buffer is idle again
    run(alone, release=[kept["small"]["ref"]])


def test_a_kept_view_of_an_upload_is_no_copy(alone):
    def upload(tensors, **program):
        body = safetensors.numpy.save(tensors, metadata={"tensord": json.dumps(program)})
        return alone.post("/v1/run", content=body, headers={"content-type": SAFETENSORS}).json()["kept"]["x"]["ref"]

    whole = upload({"x": np.ones(1 << 17)}, keep=["x"])
    steps = [step("getitem", "half", x={"ref": whole}, key=[{"slice": [None, None, 2]}])]
    half = run(alone, steps=steps, keep=["half"])["kept"]["half"]["ref"]
    assert alone.memory()["live"] == 8 << 17

    steps = [step("broadcast_to", "x", x="row", shape=[1000, 3])]
    wide = upload({"row": np.arange(3), "other": np.ones(1 << 17)}, steps=steps, keep=["x"])
    reply = run(alone, steps=[step("sum", "s", x={"ref": wide}, axis=0)], fetch=["s"], release=[whole, half])
    assert (data(reply), alone.memory()["live"]) == ({"s": [0, 1000, 2000]}, 3 * 8)
    run(alone, release=[wide])


@pytest.mark.parametrize("name", ["logical_not", "isnan", "isinf", "isfinite", "signbit"])
@pytest.mark.parametrize("dtype", ["bool", "int64", "float16", "float32", "float64"])
def test_a_predicate_takes_any_real_dtype(http, name, dtype):
    x = np.array([0, 1], dtype)
    reply = http.post(f"/v1/ops/{name}", json={"x": {"dtype": dtype, "data": x.tolist()}}).json()
    assert data(reply) == {"out": getattr(np, name)(x).tolist()}


def test_bfloat16_takes_an_integer_beyond_int64(http):
    steps = [
        step("full", "a", shape=1, fill_value=2**63, dtype="bfloat16"),
        step("add", "b", x1="a", x2=2**63),
        step("random.uniform", "c", shape=1, seed=0, low=2**63, high=2**63, dtype="bfloat16"),
    ]
    found = data(run(http, steps=steps, fetch=["a", "b", "c"]))
    np.testing.assert_array_equal(np.array(list(found.values()), np.float32), [[2.0**63], [2.0**64], [2.0**63]])


@pytest.mark.parametrize("offset", [2**31, -(2**63), 2**64])
def test_a_diagonal_far_outside_its_matrix_is_empty(http, offset):
    assert data(http.post("/v1/ops/linalg.diagonal", json={"x": [[1, 2]], "offset": offset}).json()) == {"out": []}


def test_mixed_dtypes_show_their_casts_in_the_trace(http):
    x1, x2 = {"dtype": "int8", "data": [1]}, {"dtype": "float16", "data": [2]}
    steps = [step("add", "mixed", x1=x1, x2=x2), step("add", "same", x1=x1, x2=x1)]
    mixed, same = run(http, steps=steps, modes=["trace"])["reports"]["trace"]
    assert [tuple(cast.values()) for cast in mixed["casts"]] == [
        ("x1", "int8", "float32"),
        ("x2", "float16", "float32"),
        ("out", "float32", "float16"),
    ]
    assert same["casts"] == []


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ({"step": []}, "422 None a program has no field 'step'"),
        ({"steps": {}}, "422 None steps is {}, but should be a list"),
        ({"steps": [3]}, "422 0 a step is"),
        ({"steps": [{"op": "sinn", "out": ["y"]}]}, "404 0 .*did you mean sin"),
        ({"steps": [{**step("sin", "y", x=1), "arg": 1}]}, "422 0 a step has no field 'arg'"),
        ({"steps": [step("sin", "y", x="y")]}, "422 0 sin: 'y' is neither an input nor an earlier result"),
        ({"steps": [step("sin", "y", x=1), step("sin", "y", x=1)]}, "422 1 sin: the name 'y' is taken"),
        ({"steps": [step("cummin", "y", x=[1], dim=0)]}, "422 0 .*gives 2 results: values, indices"),
        ({"steps": [step("sin", "NaN", x=1)]}, "422 0 'NaN' cannot name a tensor"),
        ({"steps": [step("sin", "y", x="\0" + "0")]}, "422 0 sin: x: "),
        ({"steps": [step("sum", "y", x=[1], axis=[0.5])]}, r"422 0 sum: axis is \[0.5\], but should be an integer"),
        ({"steps": [step("getitem", "y", x=[1], key=[{"slice": [1]}])]}, "422 0 getitem: key: .*not a slice"),
        ({"steps": [step("zeros", "y", shape=[2**40, 2**40])]}, "413 0 zeros: .*too large"),
        ({"steps": [step("zeros", "y", shape=2**38)]}, r"413 0 zeros: .*needs \d+ bytes .* limit is \d+"),
        ({"steps": [step("ones", "y", shape=1, device="tpu")]}, "422 0 ones: there is no device 'tpu'"),
        ({"steps": [step("sin", "y", x=1), step("sin", "z", x={"ref": "~"})]}, "404 1 there is no ref"),
        ({"steps": [step("sin", "y", x={"data": 1, "device": "tpu"})]}, "422 0 there is no device 'tpu'"),
        ({"steps": [step("einsum", "y", subscripts="i" * 10**6 + "!", operands=[[1]])]}, "422 0 .*only letters"),
        ({"steps": [step("sort", "y", x=one(33))]}, "413 0 sort: it takes at most 32 dims"),
        ({"steps": [step("linalg.eigh", "y z", x=one(64))]}, "413 0 .*at most 32 dims"),
        ({"steps": [step("scatter_add", "y", x=one(33), dim=0, index=one(33), src=1)]}, "413 0 .*at most 32 dims"),
        ({"steps": [step("vecdot", "y", x1=one(64), x2=one(64))]}, "413 0 vecdot: .*65 dims"),
        ({"steps": [step("getitem", "y", x=[1], key=[True] * 64)]}, "413 0 getitem: .*65 dims"),
        ({"steps": [step("getitem", "y", x=one(64), key=[[0]] * 64)]}, "413 0 getitem: .*64 dims"),
        ({"steps": [step("setitem", "y", x=[1], key=[None] * 64, value=0)]}, "413 0 setitem: .*65 dims"),
        ({"steps": [step("setitem", "y", x=one(9), key=[one(60)], value=0)]}, "413 0 setitem: .*has 68"),
        ({"inputs": {"x": [[1], [1, 2]]}}, "422 None input 'x': the data is ragged"),
        ({"inputs": {"x": {"ref": "~" + "A" * 30}}}, "410 None .*lost in a restart"),
        ({"inputs": {"x": {"ref": "~", "data": []}}}, "422 None input 'x': a ref has its own"),
        ({"fetch": ["y"]}, "422 None fetch names 'y'"),
        ({"keep": ["y"]}, "422 None keep names 'y'"),
        ({"modes": [{"name": "trace", "depth": 1}]}, "422 None the mode trace: there is no setting 'depth'"),
        ({"release": [1]}, "422 None a ref in release is 1"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_program_gets_a_problem_that_names_its_step(http, program, expected):
    problem = run(http, **program)
    assert re.match(expected, f"{problem['status']} {problem.get('step')} {problem['detail']}")


@pytest.mark.parametrize("body", ["", "[]", "{}", '{"refs": [1]}', '{"refs": "~a"}'])
def test_a_bad_renewal_gets_a_problem(http, body):
    assert http.post("/v1/leases", content=body).json()["code"] in ("malformed_data", "invalid_argument")


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_programs_that_differ_only_in_a_float_each_use_their_own(http, device):
    for factor in (2.0, 2.0, 3.0, 3.0, 5.0):
        program = {"device": device, "steps": [step("multiply", "y", x1="x", x2=factor)], "fetch": ["y"]}
        reused = http.post("/v1/run?reuse=true", json={**program, "inputs": {"x": [1.0, 2.0]}})
        http.put("/v1/programs/scale", json={**program, "inputs": {"x": {"shape": [2]}}}).raise_for_status()
        called = http.post("/v1/programs/scale", json={"inputs": {"x": [1.0, 2.0]}})
        assert data(reused.json()) == data(called.json()) == {"y": [factor, 2 * factor]}
    http.delete("/v1/programs/scale")


def test_a_step_has_no_names_only_if_it_has_no_results(http):
    for op, status in (("unstack", 200), ("exp", 422)):
        reply = http.post("/v1/run", json={"inputs": {"x": []}, "steps": [{"op": op, "args": {"x": "x"}, "out": []}]})
        assert reply.status_code == status
