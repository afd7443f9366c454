"""`/v1/programs`, by plain HTTP."""

import json

import numpy as np
import pytest
import safetensors.numpy

from tests.support.callers import MiB, refusal, step

W = np.arange(6, dtype=np.float32).reshape(3, 2)
X = np.array([[1, -2, 3], [0, 5, -1]], np.float32)
LINEAR = {
    "inputs": {"x": {"dtype": "float32", "shape": ["B", 3]}, "w": {"ref": "w"}, "shift": 0.5},
    "steps": [
        step("matmul", "product", x1="x", x2="w"),
        step("add", "y", x1="product", x2="shift"),
        step("reshape", "flat", x="y", shape=["2*B"]),
    ],
    "fetch": ["y", "flat"],
}
URL = "/v1/programs/linear"


@pytest.fixture
def saved(ann):
    ann.save("w", W)
    reply = ann.put(URL, json=LINEAR)
    assert reply.status_code == 201, reply.text
    return reply.json()


def output(reply, name="y"):
    assert reply.status_code == 200, reply.text
    return np.array(reply.json()["outputs"][name]["data"], reply.json()["outputs"][name]["dtype"])


def test_it_says_what_it_takes_and_gives(ann, saved):
    assert ann.get(URL).json() == saved
    assert saved["inputs"] == {"x": {"dtype": "float32", "shape": ["B", 3]}}
    assert {name: output["shape"] for name, output in saved["outputs"].items()} == {"y": ["B", 2], "flat": ["2*B"]}
    assert (saved["tensors"], saved["device"]) == (["w"], "cpu")
    assert json.loads(ann.get(URL, params={"source": True}).content) == LINEAR
    assert ann.get("/v1/programs").json()["programs"] == [{k: saved[k] for k in ("name", "bytes", "etag", "modified")}]


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_each_call_binds_the_symbols_anew_and_data_takes_the_declared_dtype(ann, saved, device):
    for x in (X, X[:1], X * 2, X[:0], X + 1):
        given = x.tolist() if x.size else {"shape": [0, 3], "data": []}
        reply = ann.post(URL, json={"inputs": {"x": given}, "device": device})
        np.testing.assert_array_equal(output(reply, "flat"), (x @ W + 0.5).ravel(), strict=True)


@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_call_sees_the_present_weights_whatever_their_shape(ann, saved, device):
    for w in (W, W, -W, np.ones((3, 2), np.float64)):
        ann.save("w", w)
        reply = ann.post(URL, json={"inputs": {"x": X.tolist()}, "device": device})
        np.testing.assert_array_equal(output(reply), X @ w + 0.5, strict=True)
    ann.save("w", np.ones((4, 2), np.float32))
    assert (
        "cannot be multiplied" in ann.post(URL, json={"inputs": {"x": X.tolist()}, "device": device}).json()["detail"]
    )
    ann.delete("/v1/tensors/w")
    reply = ann.post(URL, json={"inputs": {"x": X.tolist()}, "device": device})
    assert (*refusal(reply), reply.json()["input"]) == (404, "not_found", "w")


def test_a_weights_shape_may_bind_a_symbol(ann):
    steps = [step("arange", "y", start="N")]
    ann.save("w", np.ones(2))
    ann.put(URL, json={"inputs": {"w": {"ref": "w", "shape": ["N"]}}, "steps": steps, "fetch": ["y"]})
    for size in (2, 2, 5):
        ann.save("w", np.ones(size))
        assert output(ann.post(URL)).tolist() == list(range(size))


def test_a_call_takes_safetensors_refs_and_modes_and_may_keep_and_store(ann, saved):
    media = {"content-type": "application/x-safetensors", "accept": "application/x-safetensors"}
    reply = ann.post(URL, content=safetensors.numpy.save({"x": X}), headers=media)
    np.testing.assert_array_equal(safetensors.numpy.load(reply.content)["y"], X @ W + 0.5)

    ann.save("x", X)
    call = {"inputs": {"x": {"ref": "x"}}, "keep": ["y"], "store": {"flat": "result"}, "modes": ["trace"]}
    reply = ann.post(URL, json=call).json()
    assert (reply["outputs"], [entry["op"] for entry in reply["reports"]["trace"]]) == (
        {},
        ["matmul", "add", "reshape"],
    )
    np.testing.assert_array_equal(ann.load("result"), (X @ W + 0.5).ravel())
    kept = ann.run(inputs={"y": {"ref": reply["kept"]["y"]["ref"]}}, fetch=["y"])
    np.testing.assert_array_equal(output(kept), X @ W + 0.5)


def test_a_constant_is_the_same_in_every_call(ann):
    """A large operand's memory is reused at its last use."""
    constant = np.arange(5000.0)
    program = {"inputs": {"x": {"shape": []}}, "steps": [step("add", "y", x1="c", x2="x")], "fetch": ["y"]}
    body = safetensors.numpy.save({"c": constant}, {"tensord": json.dumps(program)})
    ann.put(URL, content=body, headers={"content-type": "application/x-safetensors"})
    for x in (1, 2, 3):
        np.testing.assert_array_equal(output(ann.post(URL, json={"inputs": {"x": x}})), constant + x)
    assert ann.get(URL, params={"source": True}).content == body


def test_a_gradient_can_be_saved(ann):
    steps = [step("square", "s", x="x"), step("sum", "y", x="s"), step("grad", "slope", y="y", wrt=["x"])]
    ann.put(URL, json={"inputs": {"x": {"shape": ["N"], "requires_grad": True}}, "steps": steps, "fetch": ["slope"]})
    for device, x in [(device, x) for device in ("cpu", "xla") for x in ([1, 2], [3, -4])]:
        assert output(ann.post(URL, json={"inputs": {"x": x}, "device": device}), "slope").tolist() == [
            2 * n for n in x
        ]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"fetch": []}, 422, "needs fetch"),
        ({"fetch": ["z"]}, 422, "neither an input nor a result"),
        ({"keep": ["y"]}, 422, "has no keep"),
        ({"device": "abacus"}, 422, "no device 'abacus'"),
        ({"modes": ["nothing"]}, 422, "nothing"),
        ({"steps": [step("cumin", "y flat", x="x", dim=0)]}, 404, "did you mean cummin"),
        ({"steps": [step("cummin", "y flat", x="x", dim=2)]}, 422, "dim 2 is out of range"),
        ({"steps": [step("ones", "y", shape="K")], "fetch": ["y"]}, 422, "the symbol K"),
        ({"inputs": {**LINEAR["inputs"], "x": {"shape": ["2*B", 3]}}, "steps": [], "fetch": ["x"]}, 422, "symbol B"),
        ({"inputs": {**LINEAR["inputs"], "x": {"shape": ["B", 4]}}}, 422, "cannot be multiplied"),
        ({"inputs": {**LINEAR["inputs"], "w": {"ref": "gone"}}}, 404, "no stored tensor 'gone'"),
    ],
)
def test_a_faulty_program_is_refused_and_the_earlier_one_stays(ann, saved, change, status, words):
    reply = ann.put(URL, json=LINEAR | change)
    assert (reply.status_code, words in reply.json()["detail"]) == (status, True), reply.text
    assert ann.get(URL).json() == saved


def test_a_leased_ref_cannot_be_a_weight(ann):
    for program in (
        {"inputs": {"w": {"ref": (ref := ann.keep(8))}}, "fetch": ["w"]},
        {"steps": [step("abs", "y", x={"ref": ref})], "fetch": ["y"]},
    ):
        assert "store the tensor under a name" in ann.put(URL, json=program).json()["detail"]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({}, "the input 'x' is missing; it takes x"),
        ({"inputs": {"x": X.tolist(), "w": [1]}}, "the input 'w' is not one of the program's"),
        ({"inputs": {"x": [[1, 2]]}}, "input 'x': shape ['B', 3], here (1, 3), disagrees"),
        ({"inputs": {"x": [1, 2, 3]}}, "input 'x': shape ['B', 3] disagrees"),
        ({"inputs": {"x": {"dtype": "int8", "data": [[1, 2, 3]]}}}, "input 'x': its dtype is int8, not float32"),
        ({"inputs": {"x": {"shape": [1, 3]}}}, "needs the field data"),
        ({"inputs": {"x": X.tolist()}, "steps": []}, "has no field 'steps'"),
        ({"inputs": {"x": X.tolist()}, "fetch": ["z"]}, "fetch names 'z'"),
    ],
)
def test_a_faulty_call_says_what_is_wrong(ann, saved, call, words):
    reply = ann.post(URL, json=call)
    assert (reply.status_code, words in reply.json()["detail"]) == (422, True), reply.text


def test_versions_conditions_and_repeats(ann, saved):
    doubled = {"inputs": {"x": {"shape": ["N"]}}, "steps": [step("add", "y", x1="x", x2="x")], "fetch": ["y"]}
    output(ann.post(URL, json={"inputs": {"x": X.tolist()}}))
    assert refusal(ann.put(URL, json=doubled, headers={"if-none-match": "*"})) == (412, "precondition_failed")
    assert ann.get(URL, headers={"if-none-match": saved["etag"]}).status_code == 304
    headers = {"if-match": saved["etag"], "idempotency-key": "once"}
    first, again = (ann.put(URL, json=doubled, headers=headers) for _ in range(2))
    assert (first.status_code, first.json(), first.headers["etag"]) == (200, again.json(), again.json()["etag"])
    assert output(ann.post(URL, json={"inputs": {"x": [2]}})).tolist() == [4]
    for method in ("GET", "POST", "DELETE"):
        assert refusal(ann.request(method, URL, headers={"if-match": saved["etag"]})) == (412, "precondition_failed")
    assert [ann.delete(URL, headers={"idempotency-key": "gone"}).status_code for _ in range(2)] == [204, 204]
    assert {refusal(ann.request(method, URL)) for method in ("GET", "POST", "DELETE")} == {(404, "not_found")}


def test_programs_count_against_the_quota_and_have_a_limit(ann):
    def put(name, size):
        body = safetensors.numpy.save({"c": np.zeros(size, np.uint8)}, {"tensord": '{"fetch": ["c"]}'})
        return ann.put(f"/v1/programs/{name}", content=body, headers={"content-type": "application/x-safetensors"})

    assert refusal(put("a", 16 * MiB)) == (413, "too_large")
    assert [put(name, 15 * MiB).status_code for name in "aab"] == [201, 200, 201]
    assert refusal(put("c", 15 * MiB)) == refusal(ann.save("c", np.zeros(15 * MiB, bool))) == (413, "quota_exceeded")
    assert 30 * MiB < ann.get("/v1/tensors").json()["bytes"] < 31 * MiB
    ann.delete("/v1/programs/a")
    assert put("c", 15 * MiB).status_code == 201


def test_its_guards_are_described_and_enforced(ann, saved):
    assert ann.put(URL, json={**LINEAR, "guards": ["B >= 2"]}).json()["guards"] == ["B >= 2"]
    np.testing.assert_array_equal(output(ann.post(URL, json={"inputs": {"x": X.tolist()}})), X @ W + 0.5)
    reply = ann.post(URL, json={"inputs": {"x": X[:1].tolist()}})
    assert (reply.status_code, "the program needs 'B >= 2', and B is 1" in reply.text) == (422, True)


@pytest.mark.parametrize("guards", [["B + 1"], ["C > 1"], ["B >"], [3], "B > 1", ["B > 3", "B < 2"], ["B < 0"]])
def test_guards_that_are_malformed_or_cannot_hold_are_refused(ann, saved, guards):
    assert ann.put(URL, json={**LINEAR, "guards": guards}).status_code == 422
