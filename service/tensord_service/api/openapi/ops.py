"""Each op's entry, made from its definition. One route serves them all."""

from tensord.spec import wire
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Op
from tensord_service.api.openapi.components import BINARY, NAMES, PROBLEM, STACK, TENSORS, TEXT
from tensord_service.api.schemas import Schema, ref, request_schema

_OPTIONS: list[tuple[str, Schema, str]] = [
    ("device", {"type": "string", "default": "cpu"}, "Where the op runs."),
    ("mode", NAMES, "The mode stack, from the bottom. Each is a name, or a JSON object with settings too."),
    ("disable", STACK["disable"], "Let the op see plain data; with all, no mode sees it either."),
    ("columns", {"type": "string"}, "For a CSV body: the columns to scan, as A,B."),
    ("decimal", {"enum": [".", ","]}, "For a CSV body: the decimal mark."),
    ("delimiter", {"type": "string"}, "For a CSV body: the character between cells."),
    ("header", {"type": "boolean"}, "For a CSV body: whether its first row names the columns."),
    ("skip", {"type": "integer", "minimum": 0}, "For a CSV body: how many lines are above the table."),
    ("echo", {"type": "boolean"}, "For a CSV body: also send back its numbers, as the output `input`, and its dates."),
]


def _operation(op: Op) -> Schema:
    in_query = [
        ("arg.mode" if name == "mode" else name, schema, "For a body that is not JSON.")
        for name, schema in request_schema(op)["properties"].items()
        if name not in op.tensor_parameters and name != "device"
    ]
    outputs = {**TENSORS, "properties": {name: ref("Tensor") for name in op.outputs}, "required": op.outputs}
    reply = {
        "type": "object",
        "properties": {"outputs": outputs, "reports": {"type": "object"}, "table": {"type": "object"}},
        "required": ["outputs"],
    }
    others = {wire.SAFETENSORS: BINARY, wire.CSV: TEXT}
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
            "content": {wire.JSON: {"schema": request_schema(op), "example": op.example}, wire.NPY: BINARY, **others},
        },
        "responses": {
            "200": {
                "description": "The results, in the format that Accept picks.",
                "content": {wire.JSON: {"schema": reply}, **others, **({} if op.outputs[1:] else {wire.NPY: BINARY})},
            },
            "4XX": PROBLEM,
        },
    }


def paths() -> Schema:
    return {f"/v1/ops/{name}": {"post": _operation(op)} for name, op in OPS.items()}
