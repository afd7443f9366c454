"""The routes of stored tensors and saved programs."""

from functools import partial
from typing import Any

from tensord.spec import wire
from tensord_service.api.openapi.components import (
    BINARY,
    DEADLINE,
    NAMES,
    NUMBER,
    ONCE,
    SCHEMAS,
    SIZES,
    STRING,
    TEXT,
    closed,
    operation,
    parameter,
    reply,
)
from tensord_service.api.openapi.run import RAN
from tensord_service.api.routes.resources import MAX_PAGE
from tensord_service.api.schemas import Schema, ref

_NAME = "Any text, unless it starts with ~; or ~b64- and that text in base64url, which no proxy changes."
_NAMED = [
    {**parameter("name", "path", {**STRING, "minLength": 1}, _NAME), "example": "w"},
    parameter("If-Match", "header", STRING, "Only if it has this ETag."),
    parameter("If-None-Match", "header", STRING, "Only if it has not; with *, only if there is none."),
]
_PAGING = [
    parameter("prefix", "query", STRING, "Only names that start so."),
    parameter("after", "query", STRING, "The `next` of the page before."),
    parameter("limit", "query", {"type": "integer", "minimum": 1, "maximum": MAX_PAGE}, "The size of a page."),
]
_UNCHANGED, _GONE = {"304": {"description": "It is as the caller has it."}}, {"204": {"description": "Gone."}}
_SAVED = {
    "inputs": {"x": {"dtype": "float64", "shape": ["N"]}},
    "steps": [{"op": "cummin", "args": {"x": "x", "dim": 0}, "out": ["low", "at"]}],
    "fetch": ["low", "at"],
}


def _page(field: str, entry: Schema) -> Schema:
    listed = {field: {"type": "array", "items": entry}, "next": {"type": ["string", "null"]}}
    return {"200": reply("A page.", closed({**listed, "bytes": NUMBER, "quota": NUMBER}, field, "next"))}


def _written(entry: Schema) -> Schema:
    return {"200": reply("Replaced.", entry), "201": reply("Created.", entry)}


def _body(schema: Schema, example: Any, others: Schema) -> Schema:
    return {"required": True, "content": {wire.JSON: {"schema": schema, "example": example}, **others}}


def _tensors() -> Schema:
    own, files = partial(operation, "tensors"), {wire.SAFETENSORS: BINARY, wire.NPY: BINARY, wire.CSV: TEXT}
    body, read = _body(ref("TensorInput"), [1.0, 2.0], files), {"200": reply("The tensor.", ref("Tensor"), **files)}
    stored = SCHEMAS["Stored"] | {"properties": SCHEMAS["Stored"]["properties"] | {"table": {"type": "object"}}}
    index = parameter("index", "query", STRING, "A part, as Python writes it: -5:,3")
    return {
        "/v1/tensors": {
            "get": own("list_tensors", "List the stored tensors.", _PAGING, _page("tensors", ref("Stored")))
        },
        "/v1/tensors/{name}": {
            "put": own("put_tensor", "Store a tensor.", [*_NAMED, ONCE], _written(stored), requestBody=body),
            "get": own("get_tensor", "Read a tensor.", [*_NAMED, index], read | _UNCHANGED),
            "delete": own("delete_tensor", "Delete a tensor.", [*_NAMED, ONCE], _GONE),
        },
    }


def _programs() -> Schema:
    own, binary = partial(operation, "programs"), {wire.SAFETENSORS: BINARY}
    entry = {**dict.fromkeys(("name", "etag", "modified"), STRING), "bytes": NUMBER}
    typed = closed({"dtype": STRING, "shape": SIZES, "masked": {"const": True}}, "dtype", "shape")
    fields = entry | {side: {"type": "object", "additionalProperties": typed} for side in ("inputs", "outputs")}
    fields |= {"guards": NAMES, "tensors": NAMES, "device": STRING}
    whole, call = closed(fields, *fields), {k: v for k, v in SCHEMAS["Program"]["properties"].items() if k != "steps"}
    source = parameter("source", "query", {"type": "boolean"}, "Give the body that saved it.")
    read = {"200": reply("What it takes and gives, or its source.", {"anyOf": [whole, {"type": "object"}]}, **binary)}
    saving, calling = _body(ref("Program"), _SAVED, binary), _body(closed(call), {"inputs": {"x": [3, 1, 2]}}, binary)
    ran = {"200": reply("Done.", RAN, **binary)}
    return {
        "/v1/programs": {
            "get": own("list_programs", "List the saved programs.", _PAGING, _page("programs", closed(entry, *entry)))
        },
        "/v1/programs/{name}": {
            "put": own("put_program", "Save a program.", [*_NAMED, ONCE], _written(whole), requestBody=saving),
            "get": own("get_program", "Describe a saved program.", [*_NAMED, source], read | _UNCHANGED),
            "post": own("call_program", "Run a saved program.", [*_NAMED, ONCE, DEADLINE], ran, requestBody=calling),
            "delete": own("delete_program", "Delete a saved program.", [*_NAMED, ONCE], _GONE),
        },
    }


def paths() -> Schema:
    return _programs() | _tensors()
