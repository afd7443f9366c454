"""The schemas and parameters that several routes share."""

from typing import Any

from tensord.spec import dtypes, wire
from tensord.spec.program import DISABLE_OPTIONS
from tensord.spec.sizes import MAX_RANK
from tensord_service.api.schemas import Schema, ref
from tensord_service.shapes.meta import FLAGS

BINARY = {"schema": {"type": "string", "format": "binary"}}
TEXT = {"schema": {"type": "string"}}
STRING, NUMBER = {"type": "string"}, {"type": "number"}
NAMES = {"type": "array", "items": STRING}
_OPTIONS_OF_AN_INPUT = {"device": STRING, "requires_grad": {"type": "boolean"}}
STACK: dict[str, Schema] = {
    "modes": {"type": "array", "items": ref("Mode")},
    "disable": {"enum": list(DISABLE_OPTIONS)},
}
_BOUND = {"anyOf": [{"type": ["integer", "string", "null"]}, ref("Size")]}
_SIZE, _TRUTH = {"type": ["integer", "string"]}, {"type": ["boolean", "string"]}
SIZES = {"type": "array", "items": _SIZE, "maxItems": MAX_RANK}
_LAYOUT = {"dtype": {"enum": list(dtypes.BY_NAME)}, "shape": SIZES, "strides": SIZES, "storage_offset": _SIZE}
TENSORS = {"type": "object", "additionalProperties": ref("Tensor")}


def closed(properties: dict[str, Any], *required: str) -> Schema:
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
        "description": "An element, or nested lists of them. A complex element is [re, im], and a missing one null.",
        "anyOf": [
            {"type": ["number", "boolean", "null"]},
            {"enum": ["NaN", "Infinity", "-Infinity"]},
            {"type": "array", "items": ref("TensorData")},
        ],
    },
    "Tensor": {**_TENSOR, "required": ["dtype", "shape", "data"]},
    "TensorInput": {
        "description": "A tensor, whose data may be flat if it has a shape; a ref; or the data alone.",
        "anyOf": [
            {**_TENSOR, "properties": {**_TENSOR["properties"], **_OPTIONS_OF_AN_INPUT}, "required": ["data"]},
            closed({"ref": STRING, **_OPTIONS_OF_AN_INPUT}, "ref"),
            ref("TensorData"),
        ],
    },
    "Size": closed({"size": {"type": "string", "description": "An expression over the symbols."}}, "size"),
    "NamedInput": {
        "description": "A program's input. Its shape may have symbols. For an explanation it needs no data.",
        "anyOf": [
            closed(
                {
                    **_TENSOR["properties"],
                    **_LAYOUT,
                    **_OPTIONS_OF_AN_INPUT,
                    "ref": STRING,
                    "masked": {"type": "boolean"},
                }
            ),
            ref("TensorData"),
            ref("Complex"),
        ],
    },
    "Complex": closed(
        {"complex": {"type": "array", "items": ref("TensorData"), "minItems": 2, "maxItems": 2}}, "complex"
    ),
    "Index": {
        "type": "array",
        "items": {
            "anyOf": [
                {"type": ["integer", "null"]},
                {"const": "..."},
                closed({"slice": {"type": "array", "items": _BOUND}}, "slice"),
                ref("Size"),
                ref("TensorInput"),
            ]
        },
    },
    "Mode": {
        "description": "A mode's name, with its settings beside it. GET /v1/modes lists them.",
        "anyOf": [STRING, {"type": "object", "properties": {"name": STRING, "id": STRING}, "required": ["name"]}],
    },
    "Program": closed(
        {
            "inputs": {"type": "object", "additionalProperties": ref("NamedInput")},
            "steps": {
                "type": "array",
                "items": closed(
                    {"op": STRING, "args": {"type": "object"}, "out": NAMES, "symbols": NAMES, **STACK}, "op", "out"
                ),
            },
            **dict.fromkeys(("fetch", "keep", "release"), NAMES),
            "store": {"type": "object", "additionalProperties": STRING},
            "device": STRING,
            **STACK,
        }
    ),
    "Explanation": closed(
        {
            "values": {
                "type": "object",
                "additionalProperties": closed(
                    {
                        **_LAYOUT,
                        "numel": _SIZE,
                        **dict.fromkeys(FLAGS, _TRUTH),
                        "device": STRING,
                        "masked": {"const": True},
                    },
                    *(*_LAYOUT, "numel", *FLAGS, "device"),
                ),
            },
            "guards": NAMES,
            "symbols": {"type": "object", "additionalProperties": closed({"step": {"type": "integer"}, "max": _SIZE})},
            "steps": {
                "type": "array",
                "items": closed({"op": STRING, "out": NAMES, "dispatch": STRING, "casts": {"type": "array"}}),
            },
            "peak_bytes": _SIZE,
            "resident_bytes": _SIZE,
            "ir": STRING,
        },
        *("values", "guards", "symbols", "steps", "peak_bytes", "resident_bytes"),
    ),
    "Kept": closed(
        {"ref": STRING, "dtype": STRING, "shape": {"type": "array"}, "device": STRING, "expires_in": NUMBER}
        | {"masked": {"const": True}},
        *("ref", "dtype", "shape", "device", "expires_in"),
    ),
    "Stored": closed(
        {**dict.fromkeys(("name", "dtype", "etag", "modified"), STRING), "shape": {"type": "array"}, "bytes": NUMBER}
        | {"masked": {"const": True}},
        *("name", "dtype", "shape", "bytes", "etag", "modified"),
    ),
    "Problem": {
        "type": "object",
        "properties": {
            **{name: {"type": "string"} for name in ("type", "title", "code", "detail", "input", "mode")},
            **{name: {"type": "integer"} for name in ("status", "step", "limit", "needed", "allowed", "retry_after")},
        },
        "required": ["type", "title", "status", "code", "detail"],
    },
}
PROBLEM = {"description": "What was wrong.", "content": {wire.PROBLEM: {"schema": ref("Problem")}}}


def parameter(name: str, place: str, schema: Schema, text: str) -> Schema:
    return {"name": name, "in": place, "schema": schema, "description": text, "required": place == "path"}


def operation(tag: str, name: str, summary: str, parameters: list[Schema], replies: Schema, **more: Any) -> Schema:
    head = {"tags": [tag], "operationId": name, "summary": summary, "parameters": parameters}
    return {**head, "responses": {"4XX": PROBLEM, **replies}, **more}


def reply(text: str, schema: Schema, **others: Any) -> Schema:
    return {"description": text, "content": {wire.JSON: {"schema": schema}, **others}}


ONCE = parameter("Idempotency-Key", "header", STRING, "A repeat of this request keeps and stores nothing anew.")
DEADLINE = parameter("Tensord-Deadline", "header", NUMBER, "Seconds, after which the program stops.")
