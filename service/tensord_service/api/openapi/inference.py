"""The routes of the Open Inference Protocol."""

from typing import Any

from tensord.spec import wire
from tensord_service.api.openapi.components import (
    BINARY,
    NAMES,
    STRING,
    closed,
    operation,
    parameter,
    reply,
)
from tensord_service.api.routes.inference.datatypes import DTYPES
from tensord_service.api.routes.inference.routes import LIVE, READY
from tensord_service.api.schemas import Schema, ref

_OBJECT = {"type": "object"}
_MODEL = [{**parameter("name", "path", {**STRING, "minLength": 1}, "An op, or a saved program."), "example": "cummin"}]
_TYPED = {"name": STRING, "datatype": {"enum": list(DTYPES)}, "shape": {"type": "array", "items": {"type": "integer"}}}
_EXAMPLE = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [3], "data": [3, 1, 2]}], "parameters": {"dim": 0}}


def _listed(properties: Schema, *required: str) -> Schema:
    return {"type": "array", "items": closed(properties, *required)}


def _own(name: str, summary: str, parameters: list[Schema], answer: Schema, **more: Any) -> Schema:
    refusal = reply("What was wrong.", {"type": "object", "properties": {"error": STRING}, "required": ["error"]})
    return operation("inference", name, summary, parameters, {"200": answer, "4XX": refusal}, **more)


def paths() -> Schema:
    tensors = _listed({**_TYPED, "parameters": _OBJECT, "data": ref("TensorData")}, *_TYPED)
    asked = _listed({"name": STRING, "parameters": _OBJECT}, "name")
    kserve = {"model_name": STRING, "model_version": STRING, "from_grpc": {"type": "boolean"}}
    request = closed({"id": STRING, "parameters": _OBJECT, "inputs": tensors, "outputs": asked, **kserve})
    body = {"required": True, "content": {wire.JSON: {"schema": request, "example": _EXAMPLE}}}
    fields = {"model_name": STRING, "model_version": STRING, "id": STRING, "parameters": _OBJECT, "outputs": tensors}
    inferred = reply("The outputs.", closed(fields, "model_name", "outputs"), **{"application/octet-stream": BINARY})
    sides = dict.fromkeys(("inputs", "outputs"), _listed(_TYPED, *_TYPED))
    model = reply("The model.", closed({"name": STRING, "versions": NAMES, "platform": STRING, **sides}))
    server = reply("The server.", closed({"name": STRING, "version": STRING, "extensions": NAMES}))
    index = reply("The models.", _listed(dict.fromkeys(("name", "version", "state"), STRING)))
    yes = reply("It is.", _OBJECT)
    return {
        "/v2": {"get": _own("server_metadata", "Describe the server.", [], server)},
        LIVE: {"get": _own("server_live", "The process is alive.", [], yes)},
        READY: {"get": _own("server_ready", "As /readyz.", [], yes)},
        "/v2/repository/index": {"post": _own("list_models", "List the models.", [], index)},
        "/v2/models/{name}": {"get": _own("model_metadata", "Describe a model.", _MODEL, model)},
        "/v2/models/{name}/ready": {"get": _own("model_ready", "The model exists.", _MODEL, yes)},
        "/v2/models/{name}/config": {
            "get": _own("model_config", "Describe it as Triton does.", _MODEL, reply("The model.", _OBJECT))
        },
        "/v2/models/{name}/infer": {"post": _own("infer", "Run a model.", _MODEL, inferred, requestBody=body)},
    }
