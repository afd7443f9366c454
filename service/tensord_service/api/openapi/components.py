"""The schemas and parameters that several routes share."""

from typing import Any

from tensord.spec import dtypes, wire
from tensord.spec.program import DISABLE_OPTIONS
from tensord.spec.sizes import MAX_RANK
from tensord_service.api.schemas import Schema, ref
from tensord_service.shapes.meta import FLAGS

BINARY = {"schema": {"type": "string", "format": "binary"}}
TEXT = {"schema": {"type": "string"}}
READ_TABLES = {media: TEXT if media in (wire.CSV, wire.JSON_LINES) else BINARY for media in wire.TABLES}
WRITTEN_TABLES = {media: READ_TABLES[media] for media in wire.WRITTEN_TABLES}
STRING, NUMBER = {"type": "string"}, {"type": "number"}
NAMES = {"type": "array", "items": STRING}
_INPUT_OPTIONS = {"device": STRING, "requires_grad": {"type": "boolean"}}
MODE_FIELDS: dict[str, Schema] = {
    "modes": {"type": "array", "items": ref("Mode")},
    "disable": {"enum": list(DISABLE_OPTIONS)},
}
_SLICE_BOUND = {"anyOf": [{"type": ["integer", "string", "null"]}, ref("Size")]}
_SIZE, _BOOLEAN = {"type": ["integer", "string"]}, {"type": ["boolean", "string"]}
SIZES = {"type": "array", "items": _SIZE, "maxItems": MAX_RANK}
_LAYOUT = {"dtype": {"enum": list(dtypes.BY_NAME)}, "shape": SIZES, "strides": SIZES, "storage_offset": _SIZE}
TENSORS = {"type": "object", "additionalProperties": ref("Tensor")}


def object_schema(properties: dict[str, Any], *required: str) -> Schema:
    """Return the schema of an object that has no properties but these."""
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


_TENSOR: Schema = {
    "type": "object",
    "properties": {
        "dtype": {"enum": list(dtypes.BY_NAME)},
        "shape": {"type": "array", "items": {"type": "integer", "minimum": 0}, "maxItems": MAX_RANK},
        "data": ref("TensorData"),
        "mask": ref("TensorData"),
    },
    "additionalProperties": False,
}
SCHEMAS: dict[str, Schema] = {
    "TensorData": {
        "description": "An element, or nested lists of elements. A complex one is [re, im], and a missing one is null.",
        "anyOf": [
            {"type": ["number", "boolean", "null"]},
            {"enum": ["NaN", "Infinity", "-Infinity"]},
            {"type": "array", "items": ref("TensorData")},
        ],
    },
    "Tensor": {**_TENSOR, "required": ["dtype", "shape", "data"]},
    "TensorInput": {
        "description": "A tensor, a ref to one, or bare data. A tensor's data may be flat if it has a shape.",
        "anyOf": [
            {**_TENSOR, "properties": {**_TENSOR["properties"], **_INPUT_OPTIONS}, "required": ["data"]},
            object_schema({"ref": STRING, **_INPUT_OPTIONS}, "ref"),
            ref("TensorData"),
        ],
    },
    "Size": object_schema({"size": {"type": "string", "description": "An expression over the symbols."}}, "size"),
    "NamedInput": {
        "description": "A program's input. Its shape may have symbols. To be explained or saved, it needs no data.",
        "anyOf": [
            object_schema(
                {
                    **_TENSOR["properties"],
                    **_LAYOUT,
                    **_INPUT_OPTIONS,
                    "ref": STRING,
                    "masked": {"type": "boolean"},
                }
            ),
            ref("TensorData"),
            ref("Complex"),
        ],
    },
    "Complex": object_schema(
        {"complex": {"type": "array", "items": ref("TensorData"), "minItems": 2, "maxItems": 2}}, "complex"
    ),
    "Index": {
        "type": "array",
        "items": {
            "anyOf": [
                {"type": ["integer", "null"]},
                {"const": "..."},
                object_schema({"slice": {"type": "array", "items": _SLICE_BOUND}}, "slice"),
                ref("Size"),
                ref("TensorInput"),
            ]
        },
    },
    "Mode": {
        "description": "A mode's name, or an object with its name and its settings. GET /v1/modes lists the modes.",
        "anyOf": [STRING, {"type": "object", "properties": {"name": STRING, "id": STRING}, "required": ["name"]}],
    },
    "Program": object_schema(
        {
            "inputs": {"type": "object", "additionalProperties": ref("NamedInput")},
            "steps": {
                "type": "array",
                "items": object_schema(
                    {"op": STRING, "args": {"type": "object"}, "out": NAMES, "symbols": NAMES, **MODE_FIELDS},
                    "op",
                    "out",
                ),
            },
            **dict.fromkeys(("guards", "fetch", "keep", "release"), NAMES),
            "store": {"type": "object", "additionalProperties": STRING},
            "device": STRING,
            **MODE_FIELDS,
        }
    ),
    "Explanation": object_schema(
        {
            "values": {
                "type": "object",
                "additionalProperties": object_schema(
                    {
                        **_LAYOUT,
                        "numel": _SIZE,
                        **dict.fromkeys(FLAGS, _BOOLEAN),
                        "device": STRING,
                        "masked": {"const": True},
                    },
                    *(*_LAYOUT, "numel", *FLAGS, "device"),
                ),
            },
            "guards": NAMES,
            "symbols": {
                "type": "object",
                "additionalProperties": object_schema({"step": {"type": "integer"}, "max": _SIZE}),
            },
            "steps": {
                "type": "array",
                "items": object_schema({"op": STRING, "out": NAMES, "dispatch": STRING, "casts": {"type": "array"}}),
            },
            "peak_bytes": _SIZE,
            "resident_bytes": _SIZE,
            "ir": STRING,
        },
        *("values", "guards", "symbols", "steps", "peak_bytes", "resident_bytes"),
    ),
    "Kept": object_schema(
        {"ref": STRING, "dtype": STRING, "shape": {"type": "array"}, "device": STRING, "expires_in": NUMBER}
        | {"masked": {"const": True}},
        *("ref", "dtype", "shape", "device", "expires_in"),
    ),
    "Stored": object_schema(
        {**dict.fromkeys(("name", "dtype", "etag", "modified"), STRING), "shape": {"type": "array"}, "bytes": NUMBER}
        | {"masked": {"const": True}},
        *("name", "dtype", "shape", "bytes", "etag", "modified"),
    ),
    "Problem": {
        "type": "object",
        "properties": {
            **{name: {"type": "string"} for name in ("type", "title", "code", "detail", "input", "mode")},
            **{name: {"type": "integer"} for name in ("status", "step", "limit", "needed", "allowed", "retry_after")},
            "sheet": {"type": "string"},
            "sheets": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["type", "title", "status", "code", "detail"],
    },
}
PROBLEM = {"description": "The request failed.", "content": {wire.PROBLEM: {"schema": ref("Problem")}}}


def parameter(name: str, location: str, schema: Schema, text: str) -> Schema:
    return {"name": name, "in": location, "schema": schema, "description": text, "required": location == "path"}


def operation(tag: str, name: str, summary: str, parameters: list[Schema], replies: Schema, **more: Any) -> Schema:
    head = {"tags": [tag], "operationId": name, "summary": summary, "parameters": parameters}
    return {**head, "responses": {"4XX": PROBLEM, **replies}, **more}


def request_body(schema: Schema, example: Any, others: Schema) -> Schema:
    """Describe a JSON body, with the other media types that the route accepts."""
    return {"required": True, "content": {wire.JSON: {"schema": schema, "example": example}, **others}}


def reply(text: str, schema: Schema, **others: Any) -> Schema:
    return {"description": text, "content": {wire.JSON: {"schema": schema}, **others}}


IDEMPOTENCY_KEY = parameter(
    "Idempotency-Key", "header", STRING, "If the request is repeated with this key, it takes effect only once."
)
DEADLINE = parameter("Tensord-Deadline", "header", NUMBER, "The seconds after which the program is stopped.")
