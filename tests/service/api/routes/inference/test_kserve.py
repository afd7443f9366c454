"""KServe's own Python client. `scripts/setup-kserve` installs it, and one process of it sends every case."""

import json
import sys
from math import inf, nan
from pathlib import Path

import numpy as np
import pytest

import tensord as td
from tests.deploy.nginx import default_nginx
from tests.deploy.tools import output, unavailable
from tests.support.services import wait_until_ready

PYTHON = Path(sys.prefix, "kserve/bin/python")
DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"]
PROGRAMS = ["kserve/y", "kserve/x/../y", "kserve//y", "kserve/./y"]
CUMMIN = {"model": "cummin", "x": [3, 1, 2], "parameters": {"dim": 0}}
CASES = {
    "plain": CUMMIN,
    "optional fields": {
        **CUMMIN,
        "id": "request-1",
        "parameters": {"dim": 0, "reverse": True, "binary_data_output": True},
        "input_parameters": {"content_type": "np"},
        "outputs": {"indices": None},
    },
    "mixed outputs": {**CUMMIN, "outputs": {"values": {"binary_data": True}, "indices": {"binary_data": False}}},
    "another name in the body": {**CUMMIN, "model_in_body": "transformer"},
    "scalar": {"model": "negative", "x": 2},
    "empty": {"model": "negative", "x": [[], []]},
    "results that are not finite": {"model": "log", "x": [-1, 0, 1]},
    "inputs that are not finite": {"model": "negative", "x": [nan, inf, 1]},
    **{dtype: {"model": "flip", "x": [[1, 0]], "dtype": dtype} for dtype in DTYPES},
    **{name: {"model": name, "x": [0]} for name in PROGRAMS},
}
both_encodings = pytest.mark.parametrize("encoding", ["json", "binary"])


@pytest.fixture(scope="module")
def replies(url, service, tmp_path_factory):
    if not PYTHON.exists():
        unavailable("KServe's client is not installed; scripts/setup-kserve brings it")
    cases = {
        f"{name}, {encoding}": {**case, "binary": encoding == "binary"}
        for name, case in CASES.items()
        for encoding in ("json", "binary")
    }
    cases["dict"] = {**CUMMIN, "binary": False, "as_dict": True}
    cases["float16"] = {"model": "negative", "x": [1.5], "dtype": "float16", "binary": True}

    wait_until_ready(url)
    for number, name in enumerate(PROGRAMS):
        service.programs.save(name, lambda x, n=number: x + n, td.placeholder("x", (1,), td.float32))
    with default_nginx(tmp_path_factory.mktemp("kserve"), url) as proxy:
        client = Path(__file__).with_name("kserve_client.py")
        printed = output(PYTHON, "-I", client, proxy.url, input=json.dumps(cases))
    for name in PROGRAMS:
        del service.programs[name]
    return json.loads(printed.splitlines()[-1])


@both_encodings
@pytest.mark.parametrize("case", ["plain", "mixed outputs", "another name in the body"])
def test_an_op_is_a_model(replies, case, encoding):
    assert replies[f"{case}, {encoding}"]["outputs"] == {
        "values": ["float32", [3, 1, 1]],
        "indices": ["int64", [0, 1, 1]],
    }


@both_encodings
def test_the_optional_fields_are_honoured(replies, encoding):
    expected = {"model": "cummin", "id": "request-1", "outputs": {"indices": ["int64", [1, 1, 2]]}}
    assert replies[f"optional fields, {encoding}"] == expected


def test_a_request_may_be_given_as_its_dict(replies):
    assert replies["dict"]["outputs"]["values"] == ["float32", [3, 1, 1]]


@both_encodings
def test_every_dtype_and_shape_comes_back(replies, encoding):
    assert [replies[f"{dtype}, {encoding}"]["outputs"]["out"] for dtype in DTYPES] == [[d, [[0, 1]]] for d in DTYPES]
    assert replies[f"scalar, {encoding}"]["outputs"]["out"] == ["float32", -2]
    assert replies[f"empty, {encoding}"]["outputs"]["out"] == ["float32", [[], []]]
    assert replies["float16"]["outputs"]["out"] == ["float16", [-1.5]]


@both_encodings
def test_the_client_can_read_results_that_are_not_finite(replies, encoding):
    np.testing.assert_equal(replies[f"results that are not finite, {encoding}"]["outputs"]["out"][1], [nan, -inf, 0])


def test_inputs_that_are_not_finite_arrive_in_binary_and_are_refused_where_json_lost_them(replies):
    np.testing.assert_equal(replies["inputs that are not finite, binary"]["outputs"]["out"][1], [nan, -inf, -1])
    assert "send it in binary" in replies["inputs that are not finite, json"]["error"]


@both_encodings
def test_a_name_that_the_client_or_the_proxy_normalises_reaches_its_own_model(replies, encoding):
    assert [replies[f"{name}, {encoding}"]["outputs"]["out"][1] for name in PROGRAMS] == [[0], [1], [2], [3]]


def test_the_health_routes_answer(replies):
    assert replies["health"] == [True, True, True, False]


@pytest.mark.parametrize(("version", "status"), [("1", 200), ("", 200), (None, 200), ("2", 404), (1, 422)])
def test_a_version_in_the_body_must_exist(http, version, status):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]
    assert http.post("/v2/models/abs/infer", json={"model_version": version, "inputs": inputs}).status_code == status
