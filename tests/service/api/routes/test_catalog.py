"""The routes that describe the service and its ops."""

import jsonschema
import psutil
import pytest
from fastapi.openapi.models import OpenAPI

SCANS = ["cummin", "cummax", "cumsum", "cumprod", "logcumsumexp"]


def test_the_ops_are_listed(http):
    assert {*SCANS, "add", "linalg.qr", "fft.rfft"} < {op["name"] for op in http.get("/v1/ops").json()["ops"]}


def test_an_op_shows_its_signature_and_its_table(http):
    op = http.get("/v1/ops/cummin").json()
    assert op["signature"] == "cummin(x, dim, *, reverse=False, dtype=None, reset=None, by=None, carry=False)"
    assert op["outputs"] == ["values", "indices"]
    suffixes = ("CPU", "CUDA", "XLA", "Other", "PrivateUse1", "PrivateUse2", "PrivateUse3")
    recording = {f"Autograd{suffix}": "Autograd alias: autograd.record" for suffix in suffixes}
    direct = {"CPU": "direct: cpu.scan", "CUDA": "direct: cuda.scan", "XLA": "direct: xla.node"}
    assert op["dispatch_table"] == {**direct, "Cluster": "direct: cluster.tasks", "Meta": "direct: meta", **recording}
    assert http.get("/v1/ops/nothing").json()["code"] == "not_found"


def test_the_cpu_is_listed_with_its_memory(http):
    [cpu, *_] = http.get("/v1/devices").json()["devices"]
    assert (cpu["name"], cpu["memory"]["total"]) == ("cpu", psutil.virtual_memory().total)


def test_the_document_is_openapi(http):
    assert {"/v1/ops", "/v1/devices", "/healthz", "/readyz"} < OpenAPI(**http.get("/openapi.json").json()).paths.keys()


@pytest.mark.parametrize("op", SCANS)
def test_an_ops_example_runs_and_its_schemas_describe_request_reply_and_problem(http, op):
    document, path = http.get("/openapi.json").json(), f"/v1/ops/{op}"

    def fits(value, entry):
        return jsonschema.Draft202012Validator({**entry["schema"], "components": document["components"]}).is_valid(
            value
        )

    operation = document["paths"][path]["post"]
    request, responses = operation["requestBody"]["content"]["application/json"], operation["responses"]
    assert fits(request["example"], request)
    assert fits(http.post(path, json=request["example"]).json(), responses["200"]["content"]["application/json"])
    for wrong in ({"dim": "first"}, {"dtype": "float7"}, {"x": {"shape": [1]}}, {"more": 1}):
        body = {**request["example"], **wrong}
        assert not fits(body, request)
        assert fits(http.post(path, json=body).json(), responses["4XX"]["content"]["application/problem+json"])
