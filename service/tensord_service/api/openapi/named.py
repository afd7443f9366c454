"""The OpenAPI entries of the routes of stored tensors and saved programs."""

from functools import partial

from tensord.spec import wire
from tensord_service.api.openapi.components import (
    BINARY,
    DEADLINE,
    IDEMPOTENCY_KEY,
    NAMES,
    NUMBER,
    READ_TABLES,
    SCHEMAS,
    SIZES,
    STRING,
    WRITTEN_TABLES,
    object_schema,
    operation,
    parameter,
    reply,
    request_body,
)
from tensord_service.api.openapi.run import RUN_REPLY
from tensord_service.api.routes.resources import MAX_PAGE
from tensord_service.api.schemas import Schema, ref

_NAME = "Any text that does not start with ~. To keep a proxy from changing it, send ~b64- and the name in base64url."
_COMMON = [
    {**parameter("name", "path", {**STRING, "minLength": 1}, _NAME), "example": "w"},
    parameter("If-Match", "header", STRING, "Proceed only if the present version has this ETag."),
    parameter("If-None-Match", "header", STRING, "Proceed only if the ETag differs. With *, only if the name is new."),
]
_PAGING = [
    parameter("prefix", "query", STRING, "List only the names that start with this."),
    parameter("after", "query", STRING, "The `next` field of the previous page."),
    parameter("limit", "query", {"type": "integer", "minimum": 1, "maximum": MAX_PAGE}, "The size of a page."),
]
_UNCHANGED = {"304": {"description": "The caller's copy is up to date."}}
_DELETED = {"204": {"description": "Deleted."}}
_EXAMPLE = {
    "inputs": {"x": {"dtype": "float64", "shape": ["N"]}},
    "steps": [{"op": "cummin", "args": {"x": "x", "dim": 0}, "out": ["low", "at"]}],
    "fetch": ["low", "at"],
}


def _page(field: str, entry: Schema) -> Schema:
    fields = {field: {"type": "array", "items": entry}, "next": {"type": ["string", "null"]}}
    return {"200": reply("A page.", object_schema({**fields, "bytes": NUMBER, "quota": NUMBER}, field, "next"))}


def _written(entry: Schema) -> Schema:
    return {"200": reply("Replaced.", entry), "201": reply("Created.", entry)}


def _tensors() -> Schema:
    describe, files = partial(operation, "tensors"), {wire.SAFETENSORS: BINARY, wire.NPY: BINARY, **WRITTEN_TABLES}
    body, read = (
        request_body(ref("TensorInput"), [1.0, 2.0], files | READ_TABLES),
        {"200": reply("The tensor.", ref("Tensor"), **files)},
    )
    stored = SCHEMAS["Stored"] | {"properties": SCHEMAS["Stored"]["properties"] | {"table": {"type": "object"}}}
    index = parameter("index", "query", STRING, "Read only this part, written as a Python index: -5:,3")
    rounding = parameter(
        "round",
        "query",
        {"type": "boolean"},
        "Whether floats may be rounded to the stored dtype. By default, only those in text without a dtype are.",
    )
    appended = {"200": reply("Appended.", stored)}
    return {
        "/v1/tensors": {
            "get": describe("list_tensors", "List the stored tensors.", _PAGING, _page("tensors", ref("Stored")))
        },
        "/v1/tensors/{name}": {
            "put": describe(
                "put_tensor", "Store a tensor.", [*_COMMON, IDEMPOTENCY_KEY], _written(stored), requestBody=body
            ),
            "post": describe(
                "append_tensor",
                "Append rows to a tensor.",
                [*_COMMON, IDEMPOTENCY_KEY, rounding],
                appended,
                requestBody=body,
            ),
            "get": describe("get_tensor", "Read a tensor.", [*_COMMON, index], read | _UNCHANGED),
            "delete": describe("delete_tensor", "Delete a tensor.", [*_COMMON, IDEMPOTENCY_KEY], _DELETED),
        },
    }


def _programs() -> Schema:
    describe, binary = partial(operation, "programs"), {wire.SAFETENSORS: BINARY}
    entry = {**dict.fromkeys(("name", "etag", "modified"), STRING), "bytes": NUMBER}
    tensor_type = object_schema({"dtype": STRING, "shape": SIZES, "masked": {"const": True}}, "dtype", "shape")
    fields = entry | {side: {"type": "object", "additionalProperties": tensor_type} for side in ("inputs", "outputs")}
    fields |= {"guards": NAMES, "tensors": NAMES, "device": STRING}
    signature = object_schema(fields, *fields)
    call = {name: schema for name, schema in SCHEMAS["Program"]["properties"].items() if name != "steps"}
    source = parameter("source", "query", {"type": "boolean"}, "Return the request body that saved the program.")
    read = {
        "200": reply("The program's signature, or its source.", {"anyOf": [signature, {"type": "object"}]}, **binary)
    }
    program = request_body(ref("Program"), _EXAMPLE, binary)
    call_body = request_body(object_schema(call), {"inputs": {"x": [3, 1, 2]}}, binary)
    results = {"200": reply("The program's results.", RUN_REPLY, **binary)}
    return {
        "/v1/programs": {
            "get": describe(
                "list_programs", "List the saved programs.", _PAGING, _page("programs", object_schema(entry, *entry))
            )
        },
        "/v1/programs/{name}": {
            "put": describe(
                "put_program", "Save a program.", [*_COMMON, IDEMPOTENCY_KEY], _written(signature), requestBody=program
            ),
            "get": describe("get_program", "Describe a saved program.", [*_COMMON, source], read | _UNCHANGED),
            "post": describe(
                "call_program",
                "Run a saved program.",
                [*_COMMON, IDEMPOTENCY_KEY, DEADLINE],
                results,
                requestBody=call_body,
            ),
            "delete": describe("delete_program", "Delete a saved program.", [*_COMMON, IDEMPOTENCY_KEY], _DELETED),
        },
    }


def paths() -> Schema:
    return _programs() | _tensors()
