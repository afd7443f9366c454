"""The unmodified `tritonclient.http`, against a real service."""

import json
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import tensord as td
from tensord.spec import dtypes
from tensord.spec.ops import OPS
from tests.support.callers import MiB, shared
from tests.support.services import wait_until_ready

X = np.array([[3, 1, np.nan, 1], [-np.inf, 5, -0.0, 7]], np.float32)


def connected(url):
    return closing(triton.InferenceServerClient(url.removeprefix("http://"), network_timeout=120))


@pytest.fixture(scope="module")
def client(url):
    with connected(url) as triton:
        yield triton


def tensors(binary=True, **arrays):
    made = [triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in arrays.items()]
    return [tensor.set_data_from_numpy(x, binary) for tensor, x in zip(made, arrays.values(), strict=True)]


def outputs(result):
    return {output["name"]: result.as_numpy(output["name"]) for output in result.get_response()["outputs"]}


def test_the_server_and_its_models_describe_themselves(client, url):
    wait_until_ready(url)
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert {model["name"] for model in client.get_model_repository_index()} >= OPS.keys()
    ready = [
        client.is_model_ready(*model) for model in (("linalg.qr",), ("cummin", "1"), ("cummin", "2"), ("nothing",))
    ]
    assert ready == [True, True, False, False]
    described, configured = client.get_model_metadata("cummin"), client.get_model_config("cummin", "1")
    assert [tensor["name"] for tensor in described["inputs"] + described["outputs"]] == ["x", "values", "indices"]
    assert configured["output"][1] == {"name": "indices", "data_type": "TYPE_INT64", "dims": [-1]}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize(("binary_in", "binary_out"), [(True, True), (True, False), (False, True), (False, False)])
def test_cummin_equals_pytorchs_in_every_encoding(client, compression, binary_in, binary_out):
    x = np.tile(X, (1, 3000))
    result = client.infer(
        "cummin",
        tensors(binary_in, x=x),
        outputs=[triton.InferRequestedOutput("indices", binary_out), triton.InferRequestedOutput("values", binary_in)],
        request_id="é1",
        parameters={"dim": 1},
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    values, indices = torch.cummin(torch.from_numpy(x), 1)
    np.testing.assert_array_equal(result.as_numpy("values"), values.numpy(), strict=True)
    np.testing.assert_array_equal(result.as_numpy("indices"), indices.numpy(), strict=True)
    assert (result.get_response()["id"], "data" in result.get_output("indices")) == ("é1", not binary_out)


@pytest.mark.parametrize("dtype", [dtype for dtype in dtypes.NAMES if dtype not in dtypes.COMPLEXES], ids=str)
def test_every_datatype_survives_at_its_limits_and_at_any_offset(client, dtype):
    limits = ml_dtypes.finfo if dtypes.is_inexact(dtype) else np.iinfo
    x = np.array([False, True] if dtype == np.bool_ else [limits(dtype).min, limits(dtype).max], dtype)
    for binary in (True, False)[: 1 + (dtype != dtypes.bfloat16)]:
        given = tensors(binary, condition=np.array([[True]]), x1=x, x2=x[:1].reshape(()))
        found = client.infer("where", given, outputs=[triton.InferRequestedOutput("out", binary)]).as_numpy("out")
        assert (found.dtype, found.shape, found.tobytes()) == (dtype, (1, 2), x.tobytes())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
@pytest.mark.parametrize("binary", [True, False])
def test_a_scalar_and_an_empty_tensor(client, shape, binary):
    wanted = [triton.InferRequestedOutput("out", binary)]
    found = client.infer("negative", tensors(binary, x=np.ones(shape)), outputs=wanted).as_numpy("out")
    np.testing.assert_array_equal(found, -np.ones(shape), strict=True)


@pytest.mark.parametrize(
    ("model", "given", "parameters", "expected"),
    [
        ("sum", {"x": X[1:, 1:]}, {"axis": "0,1", "keepdims": True}, [[12]]),
        ("add", {"x1": X[1, 1:]}, {"x2": 0.5, "device": "xla"}, [5.5, 0.5, 7.5]),
        ("concat", {f"arrays.{n}": np.array([n]) for n in (10, 2, 0)}, {}, [0, 2, 10]),
        ("getitem", {"x": X, "key.0": np.array([1, 3])}, {"key": '[1, "key.0"]'}, [5, 7]),
        ("pad", {"x": X[0, :2]}, {"pad_width": 1, "arg.mode": "edge"}, [3, 3, 1, 1]),
        ("arange", {}, {"start": 3, "dtype": "int8"}, [0, 1, 2]),
        ("permute_dims", {"x": X[:, :2]}, {"axes": "[1, 0]"}, X[:, :2].T),
    ],
)
def test_other_arguments_are_parameters_and_the_clients_own_are_not(client, model, given, parameters, expected):
    standard = {"sequence_id": 7, "sequence_start": True, "priority": 2, "timeout": 60_000_000}
    found = client.infer(model, tensors(**given), parameters=parameters, **standard).as_numpy("out")
    np.testing.assert_array_equal(found, expected)


def test_every_op_answers_as_under_v1_and_as_its_metadata_says(client, service):
    """`grad` needs a program, and the examples of the other three have missing values."""
    for name, op in OPS.items():
        if name in ("grad", "mask_of", "filled", "forward_fill"):
            continue
        described = client.get_model_metadata(name)
        arrays, paired = {}, []
        for output_name in described["inputs"]:
            argument, _, position = output_name["name"].partition(".")
            example = op.example[argument][int(position)] if position else op.example[argument]
            x = np.array(example["data"] if isinstance(example, dict) else example)
            arrays[output_name["name"]] = x.astype(triton.triton_to_np_dtype(output_name["datatype"]))
            paired += [output_name["name"]] * (isinstance(example, dict) and "complex" in example.get("dtype", ""))
        listed = {key.partition(".")[0] for key in arrays}
        parameters = {f"arg.{key}": value for key, value in op.example.items() if key not in listed}
        parameters["complex_pairs"] = ",".join(paired) or True
        found = outputs(client.infer(name, tensors(**arrays), parameters=parameters))
        request = service._connection.send(td._http.calls.json_request(f"/v1/ops/{name}", op.example))
        for output_name, expected in json.loads(bytes(request.body))["outputs"].items():
            np.testing.assert_array_equal(
                found[output_name], np.array(expected["data"], found[output_name].dtype), name
            )
        assert {output["name"]: output["datatype"] for output in described["outputs"]}.items() <= {
            key: np_to_triton_dtype(x.dtype) for key, x in found.items()
        }.items()


def test_complex_numbers_are_pairs_for_those_who_ask(client):
    pairs = np.random.default_rng(0).standard_normal((3, 4, 2))
    found = client.infer("fft.fft", tensors(x=pairs), parameters={"complex_pairs": "x", "axis": 0}).as_numpy("out")
    np.testing.assert_allclose(found[..., 0] + 1j * found[..., 1], np.fft.fft(pairs @ [1, 1j], axis=0))
    with pytest.raises(InferenceServerException, match="set the parameter complex_pairs"):
        client.infer("fft.fft", tensors(x=pairs))


def test_an_input_may_bring_a_mask_and_a_plain_output_has_an_empty_one(client):
    x, mask, wanted = np.array([3, 0, 2]), np.array([False, True, False]), [triton.InferRequestedOutput("out.mask")]
    result = client.infer("cumsum", tensors(x=x + 1, **{"x.mask": mask}), parameters={"dim": 0})
    assert (result.as_numpy("out")[2], result.as_numpy("out.mask").tolist()) == (7, mask.tolist())
    assert client.infer("abs", tensors(x=x), outputs=wanted).as_numpy("out.mask").tolist() == [False] * 3
    with pytest.raises(InferenceServerException, match=r"must be BOOL, with the shape \[3\]"):
        client.infer("abs", tensors(x=x, **{"x.mask": mask[:2]}))


def test_a_mask_comes_with_its_tensor_and_a_report_as_text(client):
    wanted = [triton.InferRequestedOutput("out")]
    result = client.infer("mask_nans", tensors(x=X), outputs=wanted, parameters={"mode": "trace"})
    np.testing.assert_array_equal(result.as_numpy("out.mask"), np.isnan(X))
    assert json.loads(result.get_response()["parameters"]["reports"])["trace"][0]["op"] == "mask_nans"


def test_a_reply_too_large_for_the_client_to_inflate_comes_plain(client):
    parameters = {"shape": 33 * MiB, "dtype": "uint8"}
    found = client.infer("ones", [], parameters=parameters, response_compression_algorithm="gzip").as_numpy("out")
    assert (found.size, found.all()) == (33 * MiB, True)


@pytest.mark.parametrize(
    ("model", "options", "status", "words"),
    [
        ("cumin", {}, 404, "there is no model 'cumin'; did you mean cummin?"),
        ("cummin", {}, 422, "cummin: the argument dim is missing"),
        ("cummin", {"parameters": {"dim": 5}}, 422, "cummin: dim 5 is out of range"),
        ("abs", {"model_version": "2"}, 404, "no version '2'"),
        ("abs", {"outputs": [triton.InferRequestedOutput("y")]}, 422, "there is no output 'y'; it has out"),
        ("abs", {"outputs": [triton.InferRequestedOutput("out", class_count=2)]}, 422, "classification"),
        ("abs", {"timeout": 1}, 408, "deadline"),
    ],
)
def test_an_error_reaches_the_client_as_text(client, model, options, status, words):
    with pytest.raises(InferenceServerException) as raised:
        client.infer(model, tensors(x=X), response_compression_algorithm="gzip", **options)
    assert (raised.value.status(), words in raised.value.message()) == (str(status), True), raised.value


@pytest.mark.full
def test_keys_and_limits_hold_and_a_saved_program_answers_after_a_restart(tmp_path):
    w, x = np.arange(6, dtype=np.float32).reshape(3, 2), np.ones((4, 3), np.float32)
    with (
        shared(tmp_path, tenants=("ann", "bob")) as served,
        td.connect(served.url, api_key=served.keys["ann"]) as connection,
    ):
        connection.tensors["w"] = w
        for name in ("models/linear.v1", "abs"):
            connection.programs.save(
                name, lambda x: {"y": x @ connection.tensors["w"]}, td.placeholder("x", ("B", 3), td.float32)
            )
        served.process.kill()

    limits = "--max-body-size=1MiB", "--max-inflated-size=1MiB", "--memory-limit=256MiB"
    with shared(tmp_path, *limits, tenants=("ann", "bob")) as served, connected(served.url) as client:

        def infer(tenant, model, given, **options):
            headers = {"Authorization": f"Bearer {served.keys.get(tenant)}"}
            try:
                return outputs(client.infer(model, given, headers=headers, **options))
            except InferenceServerException as error:
                return error.status()

        for name in ("models/linear.v1", "abs"):
            np.testing.assert_array_equal(infer("ann", name, tensors(x=x), parameters={"device": "xla"})["y"], x @ w)
        key = {"Authorization": f"Bearer {served.keys['ann']}"}
        assert client.get_model_metadata("models/linear.v1", "1", dict(key))["inputs"] == [
            {"name": "x", "datatype": "FP32", "shape": [-1, 3]}
        ]
        assert "models/linear.v1" in [model["name"] for model in client.get_model_repository_index(dict(key))]
        assert infer("bob", "abs", tensors(x=x)).keys() == {"out"}
        assert [infer(tenant, "models/linear.v1", tensors(x=x)) for tenant in ("bob", "eve")] == ["404", "401"]
        assert infer("ann", "abs", tensors(x=x.astype(np.float64))) == "422"
        assert client.is_server_live()
        large = tensors(x=np.zeros(MiB, np.float32))
        assert [infer("bob", "abs", large, request_compression_algorithm=how) for how in (None, "gzip")] == ["413"] * 2
        assert infer("bob", "ones", [], parameters={"shape": 1 << 30}) == "413"
