"""The OpenAPI entry of each op, derived from its definition. A single route serves them all."""

from tensord.spec import wire
from tensord.spec.ops import OPS
from tensord.spec.ops.definition import Op
from tensord_service.api.openapi.components import (
    BINARY,
    MODE_FIELDS,
    NAMES,
    READ_TABLES,
    TENSORS,
    WRITTEN_TABLES,
    operation,
    parameter,
    reply,
    request_body,
)
from tensord_service.api.schemas import Schema, ref, request_schema

_OPTIONS: list[tuple[str, Schema, str]] = [
    ("device", {"type": "string", "default": "cpu"}, "The device that the op runs on."),
    ("mode", NAMES, "The mode stack, from the bottom up. Each is a name, or a JSON object that has settings too."),
    ("disable", MODE_FIELDS["disable"], "Bypass tensor subclasses for this op. With all, bypass the modes too."),
    ("columns", {"type": "string"}, "For a table: the columns to read, as A,B."),
    ("sheet", {"type": "string"}, "For an xlsx body: the sheet to read."),
    ("encoding", {"type": "string"}, "For a CSV or JSON Lines body: its encoding, in place of a charset."),
    ("decimal", {"enum": [".", ","]}, "For a table: the decimal mark."),
    ("delimiter", {"type": "string"}, "For a CSV body: the character between cells."),
    ("header", {"type": "boolean"}, "For a CSV or xlsx body: whether its first row names the columns."),
    ("skip", {"type": "integer", "minimum": 0}, "For a CSV or xlsx body: how many lines are above the table."),
    ("echo", {"type": "boolean"}, "For a table: also send back its numbers, as `input`, its dates and its groups."),
]


def _operation(op: Op) -> Schema:
    in_query = [
        ("arg.mode" if name == "mode" else name, schema, "The op's argument, if the body is not JSON.")
        for name, schema in request_schema(op)["properties"].items()
        if name not in op.tensor_parameters and name != "device"
    ]
    outputs = {**TENSORS, "properties": {name: ref("Tensor") for name in op.outputs}, "required": op.outputs}
    results = {
        "type": "object",
        "properties": {"outputs": outputs, "reports": {"type": "object"}, "table": {"type": "object"}},
        "required": ["outputs"],
    }
    others = {wire.SAFETENSORS: BINARY, **WRITTEN_TABLES}
    if "by" in op.parameters:
        in_query.append(("by", {"type": "string"}, "For a table: the columns that group its rows, as A,B."))
    parameters = [
        parameter(name, "query", {key: value for key, value in schema.items() if key != "default"}, text)
        for name, schema, text in (*_OPTIONS, *in_query)
    ]
    body = request_body(request_schema(op), op.example, {wire.NPY: BINARY, **others, **READ_TABLES})
    if len(op.outputs) <= 1:
        others[wire.NPY] = BINARY
    replies = {"200": reply("The results, in the format that the Accept header selects.", results, **others)}
    summary = op.doc.partition("\n")[0]
    return operation("ops", op.name, summary, parameters, replies, description=op.doc, requestBody=body)


def paths() -> Schema:
    return {f"/v1/ops/{name}": {"post": _operation(op)} for name, op in OPS.items()}
