"""Each op's entry in the OpenAPI document, made from its definition. One route serves them all."""

from typing import Any

from tensord.spec import dtypes, wire
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Op
from tensord.spec.sizes import MAX_RANK
from tensord_service.api.arguments import settings_model
from tensord_service.modes import MODES

Schema = dict[str, Any]


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_BINARY = {"schema": {"type": "string", "format": "binary"}}
_TEXT = {"schema": {"type": "string"}}
_TENSOR = {
    "type": "object",
    "properties": {
        "dtype": {"enum": list(dtypes.BY_NAME)},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": MAX_RANK},
        "data": _ref("TensorData"),
    },
    "additionalProperties": False,
}
_SCHEMAS: dict[str, Schema] = {
    "TensorData": {
        "description": "An element, or nested lists of them. A complex element is [re, im].",
        "anyOf": [
            {"type": ["number", "boolean"]},
            {"enum": ["NaN", "Infinity", "-Infinity"]},
            {"type": "array", "items": _ref("TensorData")},
        ],
    },
    "Tensor": {**_TENSOR, "required": ["dtype", "shape", "data"]},
    "TensorInput": {
        "description": "A tensor, whose data may be flat if it has a shape; or its data alone.",
        "anyOf": [{**_TENSOR, "required": ["data"]}, _ref("TensorData")],
    },
    "Problem": {
        "type": "object",
        "properties": {
            **{name: {"type": "string"} for name in ("type", "title", "code", "detail")},
            "status": {"type": "integer"},
        },
        "required": ["type", "title", "status", "code", "detail"],
    },
}
_PROBLEM = {"description": "What was wrong.", "content": {wire.PROBLEM: {"schema": _ref("Problem")}}}
_OPTIONS: list[tuple[str, Schema, str]] = [
    ("device", {"type": "string", "default": "cpu"}, "Where the op runs."),
    ("mode", {"type": "array", "items": {"enum": list(MODES)}}, "The mode stack, from the bottom."),
    ("columns", {"type": "string"}, "For a CSV body: the columns to scan, as A,B."),
    ("decimal", {"enum": [".", ","]}, "For a CSV body: the decimal mark."),
    ("delimiter", {"type": "string"}, "For a CSV body: the character between cells."),
    ("header", {"type": "boolean"}, "For a CSV body: whether its first row names the columns."),
    ("skip", {"type": "integer", "minimum": 0}, "For a CSV body: how many lines are above the table."),
]


def request_schema(op: Op) -> Schema:
    settings = settings_model(op).model_json_schema()
    return {
        "type": "object",
        "properties": {**{name: _ref("TensorInput") for name in op.tensors}, **settings["properties"]},
        "required": [*op.tensors, *settings.get("required", ())],
        "additionalProperties": False,
    }


def _operation(op: Op) -> Schema:
    in_query = [
        (name, schema, "For a body that is not JSON.")
        for name, schema in settings_model(op).model_json_schema()["properties"].items()
    ]
    outputs = {"type": "object", "properties": {name: _ref("Tensor") for name in op.outputs}, "required": op.outputs}
    reply = {
        "type": "object",
        "properties": {"outputs": outputs, "reports": {"type": "object"}, "table": {"type": "object"}},
        "required": ["outputs"],
    }
    others = {wire.SAFETENSORS: _BINARY, wire.CSV: _TEXT}
    return {
        "tags": ["ops"],
        "operationId": op.name,
        "summary": op.doc.partition("\n")[0],
        "description": op.doc,
        "parameters": [
            {
                "name": name,
                "in": "query",
                "schema": {k: v for k, v in schema.items() if k != "default"},
                "description": text,
            }
            for name, schema, text in (*_OPTIONS, *in_query)
        ],
        "requestBody": {
            "required": True,
            "content": {wire.JSON: {"schema": request_schema(op), "example": op.example}, wire.NPY: _BINARY, **others},
        },
        "responses": {
            "200": {
                "description": "The results, in the format that Accept picks.",
                "content": {wire.JSON: {"schema": reply}, **others, **({} if op.outputs[1:] else {wire.NPY: _BINARY})},
            },
            "4XX": _PROBLEM,
        },
    }


def add_ops(document: Schema) -> None:
    """Complete the document that FastAPI made of the other routes."""
    schemas = document["components"]["schemas"]
    for unused in ("HTTPValidationError", "ValidationError"):  # FastAPI's own error format
        schemas.pop(unused, None)
    schemas.update(_SCHEMAS)
    for path in document["paths"].values():
        for operation in path.values():
            if operation["responses"].pop("422", None):
                operation["responses"]["4XX"] = _PROBLEM
    document["paths"] = {f"/v1/ops/{name}": {"post": _operation(op)} for name, op in OPS.items()} | document["paths"]
