"""The OpenAPI entries of the Open Inference Protocol's routes."""

from typing import Any

from tensord_service.api.openapi.components import (
    BINARY,
    NAMES,
    STRING,
    object_schema,
    operation,
    parameter,
    reply,
    request_body,
)
from tensord_service.api.routes.inference.datatypes import DTYPES
from tensord_service.api.routes.inference.routes import LIVE, READY
from tensord_service.api.schemas import Schema, ref

_OBJECT = {"type": "object"}
_MODEL = [
    {**parameter("name", "path", {**STRING, "minLength": 1}, "An op's or a saved program's name."), "example": "cummin"}
]
_TENSOR_FIELDS = {
    "name": STRING,
    "datatype": {"enum": list(DTYPES)},
    "shape": {"type": "array", "items": {"type": "integer"}},
}
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": [3, 1, 2]}], "parameters": {"dim": 0}}


def _list_of(properties: Schema, *required: str) -> Schema:
    return {"type": "array", "items": object_schema(properties, *required)}


def _operation(name: str, summary: str, parameters: list[Schema], answer: Schema, **more: Any) -> Schema:
    error = reply("The request failed.", {"type": "object", "properties": {"error": STRING}, "required": ["error"]})
    return operation("inference", name, summary, parameters, {"200": answer, "4XX": error}, **more)


def paths() -> Schema:
    tensors = _list_of({**_TENSOR_FIELDS, "parameters": _OBJECT, "data": ref("TensorData")}, *_TENSOR_FIELDS)
    requested = _list_of({"name": STRING, "parameters": _OBJECT}, "name")
    kserve = {"model_name": STRING, "model_version": STRING, "from_grpc": {"type": "boolean"}}
    request = object_schema({"id": STRING, "parameters": _OBJECT, "inputs": tensors, "outputs": requested, **kserve})
    body = request_body(request, _EXAMPLE, {})
    fields = {"model_name": STRING, "model_version": STRING, "id": STRING, "parameters": _OBJECT, "outputs": tensors}
    inferred = reply(
        "The outputs.", object_schema(fields, "model_name", "outputs"), **{"application/octet-stream": BINARY}
    )
    sides = dict.fromkeys(("inputs", "outputs"), _list_of(_TENSOR_FIELDS, *_TENSOR_FIELDS))
    model = reply("The model.", object_schema({"name": STRING, "versions": NAMES, "platform": STRING, **sides}))
    server = reply("The server.", object_schema({"name": STRING, "version": STRING, "extensions": NAMES}))
    index = reply("The models.", _list_of(dict.fromkeys(("name", "version", "state"), STRING)))
    passed = reply("The check has passed.", _OBJECT)
    return {
        "/v2": {"get": _operation("server_metadata", "Describe the server.", [], server)},
        LIVE: {"get": _operation("server_live", "Check that the process is alive.", [], passed)},
        READY: {"get": _operation("server_ready", "Check that the service is ready, as /readyz does.", [], passed)},
        "/v2/repository/index": {"post": _operation("list_models", "List the models.", [], index)},
        "/v2/models/{name}": {"get": _operation("model_metadata", "Describe a model.", _MODEL, model)},
        "/v2/models/{name}/ready": {"get": _operation("model_ready", "Check that a model exists.", _MODEL, passed)},
        "/v2/models/{name}/config": {
            "get": _operation("model_config", "Describe a model as Triton does.", _MODEL, reply("The model.", _OBJECT))
        },
        "/v2/models/{name}/infer": {"post": _operation("infer", "Run a model.", _MODEL, inferred, requestBody=body)},
    }
